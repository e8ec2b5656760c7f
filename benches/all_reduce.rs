//! A compiled all-reduce of 64 MiB beside a plain `MPI_Allreduce`, on two ranks of this machine.
//!
//! It starts itself under `mpirun`. The two take turns, so that a busy machine slows both alike.

use std::env;
use std::ffi::{c_int, c_void};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use helio::{Buffer, Client, Cluster, CompileOptions, ExecuteOptions, Module};
use libloading::os::unix::Library;

type Failure = Box<dyn std::error::Error + Send + Sync>;

const LENGTH: usize = (64 << 20) / size_of::<f32>();
const WARM_UPS: usize = 3;
const ROUNDS: usize = 25;

const MPIRUN: &str = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader \
    --mca oob_tcp_if_include lo -n 2";

/// Sums with Open MPI's own all-reduce.
///
/// # Safety
/// Open MPI is running, and no other thread calls it meanwhile.
unsafe fn mpi_all_reduce(input: &[f32], output: &mut [f32]) -> Result<(), Failure> {
    type Handle = *mut c_void;
    type AllReduce = unsafe extern "C" fn(*const f32, *mut f32, c_int, Handle, Handle, Handle) -> c_int;
    let (library, count) = (Library::this(), input.len().min(output.len()).try_into()?);
    // SAFETY: the function has this type, and Open MPI's handles are the addresses of these globals.
    let status = unsafe {
        let handle = |name: &str| library.get::<Handle>(name).map(|global| *global);
        let (float, sum, world) =
            (handle("ompi_mpi_float")?, handle("ompi_mpi_op_sum")?, handle("ompi_mpi_comm_world")?);
        library.get::<AllReduce>("MPI_Allreduce")?(input.as_ptr(), output.as_mut_ptr(), count, float, sum, world)
    };
    if status == 0 { Ok(()) } else { Err("MPI_Allreduce failed".into()) }
}

fn median_ms(times: &mut [Duration]) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e3
}

fn main() -> Result<ExitCode, Failure> {
    let cluster = Cluster::from_launcher(Cluster::DEFAULT_TIMEOUT)?;
    if cluster.size() == 1 {
        let status = Command::new("mpirun").args(MPIRUN.split(' ')).arg(env::current_exe()?).status()?;
        return Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    // MPI sums on one thread, so Helio does too.
    rayon::ThreadPoolBuilder::new().num_threads(1).build_global()?;
    let text = format!(
        "sum {{ a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }}
        ENTRY main {{ x = f32[{LENGTH}] parameter(0)  y = f32[{LENGTH}] all-reduce(x), to_apply=sum }}"
    );
    let module = Module::from_text(&text)?.with_device_counts(Some(cluster.size()), None)?;
    let executable = Client::cpu().compile(module, &CompileOptions::default())?;
    let values: Vec<f32> = (0..LENGTH).map(|at| (at % 1000 + cluster.rank()) as f32).collect();
    let operand = Buffer::from_slice(&[LENGTH], &values)?;

    let mut times = cluster.run(cluster.size(), vec![operand.try_clone()?], |device, mut expected| {
        let options = device.options(ExecuteOptions::default());
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..WARM_UPS + ROUNDS {
            device.barrier("timing")?;
            let start = Instant::now();
            // SAFETY: the cluster has started MPI, and calls it only during its own exchanges.
            unsafe { mpi_all_reduce(operand.as_slice()?, expected.as_mut_slice()?) }?;
            device.barrier("timing")?;
            let middle = Instant::now();
            let results = executable.execute(vec![(&operand).into()], &options)?;
            device.barrier("timing")?;
            ours.push(middle.elapsed());
            theirs.push(middle - start);
            assert!(results[0].as_bytes() == expected.as_bytes(), "the sums differ");
        }
        Ok::<_, Failure>([ours, theirs])
    })?;
    if cluster.rank() == 0 {
        let [ours, theirs] = times[0].each_mut().map(|times| median_ms(&mut times[WARM_UPS..]));
        println!("64 MiB of f32 on {} ranks, median of {ROUNDS}:", cluster.size());
        println!("Helio {ours:.1} ms, MPI_Allreduce {theirs:.1} ms, ratio {:.2}", ours / theirs);
    }
    Ok(ExitCode::SUCCESS)
}
