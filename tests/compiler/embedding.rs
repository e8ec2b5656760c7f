//! What a framework relies on: its own memory, its own threads, and a guest that cleans up.

use std::process::Command;
use std::sync::{Arc, Barrier};
use std::{env, fs, thread};

use helio::ElementType::{F32, S4, U8};
use helio::builder::{Builder, CustomCall};
use helio::{
    Argument, ArgumentError, ArrayShape, Buffer, BufferError, BufferView, BufferViewMut, Cache, Client, CompileOptions,
    Compiled, CustomCallError, Device, DeviceBuffer, Element, Error, Executable, ExecuteError, ExecuteOptions, Module,
    Platform, bf16, f16,
};
use ndarray::{ArrayViewD, array};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use crate::support::{numbers, parse, run};

/// Returns `x * factor`, and `x + 1` in the memory of `x` if that is donated.
fn scale_and_increment(length: usize, factor: usize) -> Module {
    let b = Builder::new("scale_and_increment");
    let x = b.parameter("x", F32, &[length]);
    let incremented = x + 1;
    b.donate(x, incremented);
    b.build([x * factor, incremented]).unwrap()
}

fn compiled(client: &Client, module: Module) -> Box<dyn Executable> {
    client.compile(module, &CompileOptions::default()).unwrap()
}

/// On the CPU, on the interpreter and on a simulated GPU.
fn everywhere(module: &Module) -> [Box<dyn Executable>; 3] {
    let gpu = Client::new(Device::simulated_gpu());
    [
        compiled(&Client::cpu(), module.clone()),
        Client::cpu().interpret(module.clone()).unwrap(),
        compiled(&gpu, module.clone()),
    ]
}

#[test]
fn handles_can_be_shared_between_threads() {
    fn is_shared<T: Send + Sync>() {}
    is_shared::<(Client, Device, Cache, Module, Compiled, Box<dyn Executable>, CompileOptions, ExecuteOptions)>();
    is_shared::<(helio::Enqueued, helio::PendingBuffer, helio::CancelToken, helio::Cluster)>();
    fn is_unwind_safe<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    is_unwind_safe::<(Buffer, BufferView<'_>)>();
    is_shared::<(Buffer, DeviceBuffer, BufferView<'_>, BufferViewMut<'_>, Argument<'_>, Error, ExecuteError)>();
}

#[test]
fn a_view_borrows_aligned_memory_and_copies_the_rest() {
    let memory = Buffer::from_slice(&[40], &Vec::from_iter((0..40).map(|x| x as f32))).unwrap();
    let executables = everywhere(&scale_and_increment(33, 2));
    for (start, is_borrowed) in [(0, true), (1, false), (2, true)] {
        let elements = &memory.as_slice::<f32>().unwrap()[start..start + 33];
        let view = BufferView::from_slice(&[33], elements).unwrap();
        assert_eq!(view.as_slice::<f32>().unwrap().as_ptr() == elements.as_ptr(), is_borrowed);
        for executable in &executables {
            let results = executable.execute(vec![(&view).into()], &ExecuteOptions::default()).unwrap();
            assert_eq!(numbers(&results[1]), Vec::from_iter((start + 1..start + 34).map(|x| x as f64)));
        }
    }
    assert_eq!(numbers(&memory), Vec::from_iter((0..40).map(f64::from)));
    assert!(matches!(BufferView::from_slice(&[2], &[1u8]), Err(BufferError::WrongSize { .. })));
    assert!(BufferView::from_slice::<f64>(&[0], &[]).unwrap().as_slice::<f64>().unwrap().is_empty());
}

#[test]
fn routines_need_no_more_alignment_than_a_view_has() {
    let module = parse(
        "less { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=LT }
         ENTRY main {
           x = f32[64,64] parameter(0)
           product = f32[64,64] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
           sorted = f32[64,64] sort(x), dimensions={1}, to_apply=less
           spectrum = c64[64,33] fft(x), fft_type=RFFT, fft_length={64}
           top = (f32[64,3], s32[64,3]) topk(x), k=3, largest=true
           ROOT all = tuple(product, sorted, spectrum, top)
         }",
    );
    let executable = compiled(&Client::cpu(), module);
    let memory = Buffer::from_slice(&[4098], &Vec::from_iter((0..4098).map(|x| (x * 37 % 101) as f32))).unwrap();
    let view = BufferView::from_slice(&[64, 64], &memory.as_slice::<f32>().unwrap()[2..]).unwrap();
    let expected = run(&*executable, &[view.try_clone().unwrap()]);
    let padded = |result: &Buffer| Buffer::zeroed(ArrayShape::new(U8, &[8 + result.as_bytes().len()])).unwrap();
    let mut memories: Vec<_> = expected.iter().map(padded).collect();
    let outputs = memories.iter_mut().zip(&expected).map(|(memory, result)| {
        BufferViewMut::from_bytes(result.shape().clone(), &mut memory.as_bytes_mut()[8..]).unwrap()
    });
    executable
        .execute_into(vec![(&view).into()], &mut outputs.collect::<Vec<_>>(), &ExecuteOptions::default())
        .unwrap();
    for (memory, result) in memories.iter().zip(&expected) {
        assert_eq!(&memory.as_bytes()[8..], result.as_bytes());
    }
}

#[test]
fn results_go_into_the_callers_memory_and_nowhere_else() {
    let (x, options) = (Buffer::from_slice(&[3], &[1.0f32, 2.0, 3.0]).unwrap(), ExecuteOptions::default());
    for executable in everywhere(&scale_and_increment(3, 2)) {
        for start in [1, 2] {
            let (mut memory, mut second) = (Buffer::from_slice(&[6], &[9.0f32; 6]).unwrap(), x.try_clone().unwrap());
            let first = BufferViewMut::from_slice(&[3], &mut memory.as_mut_slice::<f32>().unwrap()[start..start + 3]);
            executable.execute_into(vec![(&x).into()], &mut [first.unwrap(), (&mut second).into()], &options).unwrap();
            assert_eq!(numbers(&memory)[start - 1..start + 4], [9.0, 2.0, 4.0, 6.0, 9.0]);
            assert_eq!(numbers(&second), [2.0, 3.0, 4.0]);
        }
        let refusal = |outputs: &mut [BufferViewMut<'_>]| {
            let error = executable.execute_into(vec![(&x).into()], outputs, &options).unwrap_err();
            assert!(matches!(
                error,
                ExecuteError::Argument(ArgumentError::WrongOutputCount { .. } | ArgumentError::WrongOutput { .. })
            ));
            error.to_string()
        };
        assert_eq!(refusal(&mut []), "expected 2 outputs, got 0");
        let (mut right, mut wrong) = (x.try_clone().unwrap(), Buffer::from_slice(&[3], &[0i32; 3]).unwrap());
        assert_eq!(
            refusal(&mut [(&mut right).into(), (&mut wrong).into()]),
            "result 1 is f32[3], but its output is s32[3]"
        );
    }
}

#[test]
fn a_handler_sees_the_callers_own_memory() {
    let mut client = Client::cpu();
    client.custom_calls_mut().register("addresses", Platform::Cpu, |call| {
        let (operand, result) = (call.operand::<u64>(0)?, call.result::<u64>(0)?);
        result.copy_from_slice(&[operand.as_ptr().addr() as u64, result.as_ptr().addr() as u64]);
        Ok(())
    });
    let b = Builder::new("addresses");
    let x = b.parameter("x", u64::TYPE, &[2]);
    let module = b.build(b.custom_call(&CustomCall::new("addresses"), &[x], &[x.shape().unwrap()])).unwrap();
    let (input, mut output) = ([0u64; 2], [0u64; 2]);
    let view = BufferView::from_slice(&[2], &input).unwrap();
    let outputs = &mut [BufferViewMut::from_slice(&[2], &mut output).unwrap()];
    compiled(&client, module).execute_into(vec![(&view).into()], outputs, &ExecuteOptions::default()).unwrap();
    assert_eq!(output, [input.as_ptr().addr() as u64, output.as_ptr().addr() as u64]);
}

#[test]
fn a_donated_buffer_becomes_its_result() {
    let executable = compiled(&Client::cpu(), scale_and_increment(2, 1));
    let x = Buffer::from_slice(&[2], &[1.0f32, 2.0]).unwrap();
    let address = x.as_bytes().as_ptr();
    let results = executable.execute(vec![x.into()], &ExecuteOptions::default()).unwrap();
    assert_eq!((results[1].as_bytes().as_ptr(), numbers(&results[1])), (address, vec![2.0, 3.0]));
}

#[test]
fn sixteen_bit_floats_are_elements() {
    let b = Builder::new("halves");
    let module = b.build(b.parameter("x", f16::TYPE, &[1]).convert(bf16::TYPE) * 2).unwrap();
    let results = run(&*compiled(&Client::cpu(), module), &[Buffer::from_slice(&[1], &[f16::from_f32(1.5)]).unwrap()]);
    assert_eq!(results[0].as_slice::<bf16>().unwrap(), [bf16::from_f32(3.0)]);
}

#[test]
fn a_client_compiles_through_its_cache() {
    let folder = tempfile::tempdir().unwrap();
    // SAFETY: nobody else knows of the folder.
    let client = Client::cpu().with_cache(unsafe { Cache::open(folder.path(), 1 << 20) }.unwrap());
    let x = [Buffer::from_slice(&[1], &[5.0f32]).unwrap()];
    for (factor, entries) in [(2, 1), (2, 1), (3, 2)] {
        assert_eq!(numbers(&run(&*compiled(&client, scale_and_increment(1, factor)), &x)[0]), [5.0 * factor as f64]);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), entries);
    }
    // SAFETY: as above.
    let cache = unsafe { Cache::open(folder.path(), 1 << 20) }.unwrap();
    let is_hit = || cache.compile(scale_and_increment(1, 4), &helio::CompileOptions::default()).unwrap().1.is_hit();
    assert_eq!([is_hit(), is_hit()], [false, true]);
}

#[test]
fn eight_threads_compile_and_execute_at_once() {
    // Long enough for an execution to use the pool.
    const LENGTH: usize = 1 << 17;
    let (client, start) = (Client::cpu(), Barrier::new(8));
    let shared = compiled(&client, scale_and_increment(LENGTH, 100));
    let pool = Arc::new(rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap());
    let work = |thread: usize| {
        let options = ExecuteOptions::default();
        let options = if thread.is_multiple_of(2) { options } else { options.with_thread_pool(pool.clone()) };
        let x = Buffer::from_slice(&[LENGTH], &vec![thread as f32; LENGTH]).unwrap();
        start.wait();
        for factor in 0..10 {
            let own = compiled(&client, scale_and_increment(LENGTH, factor));
            for (executable, factor) in [(&own, factor), (&shared, 100)] {
                let results = executable.execute(vec![(&x).into()], &options).unwrap();
                for (result, expected) in results.iter().zip([thread * factor, thread + 1]) {
                    assert!(result.as_slice::<f32>().unwrap().iter().all(|&x| x == expected as f32));
                }
            }
        }
    };
    thread::scope(|scope| {
        for thread in 0..8 {
            scope.spawn(move || work(thread));
        }
    });
}

#[test]
fn a_handler_that_panics_becomes_an_error_and_the_executable_lives_on() {
    let b = Builder::new("fragile");
    let x = b.parameter("x", F32, &[]);
    let module = b.build(b.custom_call(&CustomCall::new("root"), &[x], &[x.shape().unwrap()])).unwrap();
    for (mut client, platform) in
        [(Client::cpu(), Platform::Cpu), (Client::new(Device::simulated_gpu()), Platform::Gpu)]
    {
        client.custom_calls_mut().register("root", platform, |call| {
            let x = call.operand::<f32>(0)?[0];
            assert!(x >= 0.0, "{x} has no root");
            call.result::<f32>(0)?[0] = x.sqrt();
            Ok(())
        });
        let executable = compiled(&client, module.clone());
        let root = |x: f32| executable.execute(vec![Buffer::from_slice(&[], &[x])?.into()], &ExecuteOptions::default());
        match root(-1.0) {
            Err(ExecuteError::CustomCall { error: CustomCallError::Panicked { message, .. }, .. }) => {
                assert_eq!(message, "-1 has no root")
            }
            other => panic!("{other:?}"),
        }
        assert_eq!(numbers(&root(9.0).unwrap()[0]), [3.0]);
    }
}

/// Runs an ignored test of this file in a new process, where no other test's memory counts.
fn run_alone(test: &str) {
    let arguments = ["--ignored", "--exact", &format!("embedding::{test}")];
    let child = Command::new(env::current_exe().unwrap()).args(arguments).output().unwrap();
    let report = String::from_utf8_lossy(&child.stdout);
    assert!(child.status.success() && report.contains("1 passed"), "{report}");
}

fn process_status_kb(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB")).unwrap().parse().unwrap()
}

#[test]
fn memory_follows_the_executions_and_not_the_executables() {
    run_alone("two_hundred_executables_in_a_process_of_their_own");
}

#[test]
#[ignore = "the test above runs it, since other tests' memory would count"]
fn two_hundred_executables_in_a_process_of_their_own() {
    let mut client = Client::cpu();
    // A handler's operand cannot be fused away, so all of it is written to temporary memory.
    client.custom_calls_mut().register("last", Platform::Cpu, |call| {
        call.result::<f32>(0)?[0] = *call.operand::<f32>(0)?.last().unwrap();
        Ok(())
    });
    let load = |number: usize| {
        let b = Builder::new("large_temporary");
        let large = (b.parameter("x", F32, &[]) + number).broadcast_to(&[5_000_000 + 1000 * number]);
        compiled(
            &client,
            b.build(b.custom_call(&CustomCall::new("last"), &[large], &[ArrayShape::scalar(F32)])).unwrap(),
        )
    };
    let (executables, x) = (Vec::from_iter((0..200).map(load)), [Buffer::from_slice(&[], &[0.5f32]).unwrap()]);
    for (number, executable) in executables.iter().enumerate() {
        assert!(executable.temp_bytes() >= 20_000_000);
        assert_eq!(numbers(&run(&**executable, &x)[0]), [number as f64 + 0.5]);
    }
    let peak_kb = process_status_kb("VmHWM:");
    println!("the peak was {peak_kb} kB, with {:?}", client.device().memory_stats());
    assert!(peak_kb * 1024 < 150_000_000);
}

#[test]
fn compiling_and_dropping_leaves_memory_and_mappings_flat() {
    run_alone("two_thousand_rounds_in_a_process_of_their_own");
}

#[test]
#[ignore = "the test above runs it, since other tests' memory would count"]
fn two_thousand_rounds_in_a_process_of_their_own() {
    let (client, x) = (Client::cpu(), [Buffer::from_slice(&[4], &[1.0f32; 4]).unwrap()]);
    let after = |factors: std::ops::Range<usize>| {
        for factor in factors {
            assert_eq!(numbers(&run(&*compiled(&client, scale_and_increment(4, factor)), &x)[0]), [factor as f64; 4]);
        }
        (process_status_kb("RssAnon:"), fs::read_to_string("/proc/self/maps").unwrap().lines().count())
    };
    let ((first_kb, first_mappings), (last_kb, last_mappings)) = (after(0..200), after(200..2200));
    // One page that each round kept would be 8,000 kB.
    assert!(last_kb < first_kb + 1000, "{first_kb} kB grew to {last_kb}");
    assert!(last_mappings < first_mappings + 10, "{first_mappings} mappings grew to {last_mappings}");
}

#[test]
fn ndarray_arrays_convert_in_any_layout() {
    let matrix = array![[1.0f64, 2.0, 3.0], [4.0, 5.0, 6.0]];
    assert_eq!(BufferView::try_from(matrix.view()).unwrap().as_slice::<f64>().unwrap().as_ptr(), matrix.as_ptr());
    let transposed = BufferView::try_from(matrix.t()).unwrap();
    assert_eq!(numbers(&transposed), [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    assert_eq!(ArrayViewD::<f64>::try_from(&*transposed).unwrap(), matrix.t().into_dyn());
    assert!(matches!(ArrayViewD::<f32>::try_from(&*transposed), Err(BufferError::WrongType { .. })));
}

#[test]
fn safetensors_tensors_convert_both_ways() {
    let buffer = Buffer::from_slice(&[1, 2], &[1.5, -2.0].map(bf16::from_f32)).unwrap();
    let file = safetensors::serialize([("x", TensorView::try_from(&buffer).unwrap())], None).unwrap();
    let tensor = SafeTensors::deserialize(&file).unwrap().tensor("x").unwrap();
    let (view, copy) = (BufferView::try_from(&tensor).unwrap(), Buffer::try_from(&tensor).unwrap());
    assert_eq!((view.shape(), view.as_bytes().as_ptr()), (buffer.shape(), tensor.data().as_ptr()));
    assert_eq!(numbers(&copy), [1.5, -2.0]);
    let nibbles = Buffer::zeroed(ArrayShape::new(S4, &[2])).unwrap();
    assert!(matches!(TensorView::try_from(&nibbles), Err(BufferError::NoCounterpart { .. })));
}
