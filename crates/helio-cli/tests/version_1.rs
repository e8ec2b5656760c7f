//! Executables of format version 1, which every later build must load and run. Never compile them again.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use helio::runner::{ArgumentMode, Arguments, DeviceType, Program, RunOptions};
use helio::{ArrayShape, Buffer, Bundle, Client, Cluster, Device, ExecuteOptions};
use serde_json::Value;

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/version_1").join(name)
}

fn run(name: &str, device: &str) -> Value {
    let report = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_helio"));
    command.arg("run").arg(stored(name)).args(["--device_type", device]).arg("--report").arg(report.path());
    let output = command.arg("--inputs").arg(stored("every_thunk.in.npz")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&fs::read(report.path()).unwrap()).unwrap()
}

#[test]
fn the_stored_executable_gives_the_stored_results() {
    let (native, reference) = (run(&format!("{ARCH}.helio"), "host"), run("every_thunk.hlo", "interpreter"));
    let expected = fs::read_to_string(stored("results_fingerprint.txt")).unwrap();
    assert_eq!(native["results_fingerprint"], expected.trim());
    assert_eq!(run(&format!("gpu.{ARCH}.helio"), "gpu_sim")["results_fingerprint"], expected.trim());
    assert_eq!(reference["results_fingerprint"], expected.trim());
    assert_eq!(native["hlo_fingerprint"], reference["hlo_fingerprint"]);
}

#[test]
fn both_architectures_are_written_back_as_they_were_read() {
    for name in ["x86_64.helio", "aarch64.helio", "gpu.x86_64.helio", "gpu.aarch64.helio", "primitives.x86_64.helio"] {
        // SAFETY: the project's own compiler made these files, and nothing writes to them.
        let compiled = unsafe { helio::Compiled::from_file(stored(name)) }.unwrap();
        let mut written = Vec::new();
        compiled.write_to(&mut written).unwrap();
        assert!(compiled.format_version() == 1 && written == fs::read(stored(name)).unwrap(), "{name}");
    }
}

#[test]
fn the_stored_collectives_give_their_results() {
    let expected: [&[i32]; 6] = [
        &[2, 2, 4, 4, 2, 2, 4, 4],
        &[1, 0, 1, 0, 3, 2, 3, 2],
        &[2, 2, 3, 3, 0, 0, 0, 0],
        &[1, 1, 1, 1, 3, 3, 3, 3],
        &[0, 0, 1, 1],
        &[0, 1, 0, 1],
    ];
    let expected = expected.map(|numbers| numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>());
    let cluster = Cluster::local(Cluster::DEFAULT_TIMEOUT);
    // The file `overlapped` is of the same module, and has channels and overlapped thunks.
    let (host, gpu) = (DeviceType::Host, DeviceType::SimulatedGpu);
    for (name, device) in [("collectives", host), ("collectives", gpu), ("overlapped", host)] {
        let path = stored(&format!("{name}.{}.{ARCH}.helio", device.platform()));
        // SAFETY: the project's own compiler made these files, and nothing writes to them.
        let compiled = unsafe { helio::Compiled::from_file(path) }.unwrap();
        let program = Program::load(compiled, device, &helio::builtin_custom_calls(), &cluster).unwrap();
        let outcome = program.run(Arguments::MadeUp(ArgumentMode::DeviceId), &RunOptions::default()).unwrap();
        assert_eq!(outcome.results().unwrap().iter().map(|result| result.as_bytes()).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn the_stored_partitioned_executable_takes_and_returns_whole_arrays() {
    // SAFETY: the project's own compiler made these files, and nothing writes to them.
    let compiled = unsafe { helio::Compiled::from_file(stored(&format!("sharded.{ARCH}.helio"))) }.unwrap();
    let x = Buffer::from_vec(&[3, 4], Vec::from_iter(0..12i32)).unwrap();
    let results = Client::cpu().load(compiled).unwrap().execute(vec![x.into()], &ExecuteOptions::default()).unwrap();
    assert_eq!(results[0].as_slice::<i32>().unwrap(), [14, 38, 62, 38, 126, 214, 62, 214, 366]);
}

#[test]
fn the_stored_random_state_follows_the_seed() {
    for device in [Device::host(), Device::simulated_gpu()] {
        let path = stored(&format!("rng_state.{}.{ARCH}.helio", device.platform()));
        // SAFETY: the project's own compiler made these files, and nothing writes to them.
        let executable = Client::new(device).load(unsafe { helio::Compiled::from_file(path) }.unwrap()).unwrap();
        let results = executable.execute(Vec::new(), &ExecuteOptions::default().with_seed(9)).unwrap();
        assert_eq!(results[0].as_slice::<u64>().unwrap(), [0x701_2395, 9, 0x701_2398, 9]);
    }
}

#[test]
fn the_stored_quantized_products_and_convolution_give_their_results() {
    // SAFETY: the project's own compiler made these files, and nothing writes to them.
    let compiled = unsafe { helio::Compiled::from_file(stored(&format!("products.{ARCH}.helio"))) }.unwrap();
    let executable = Client::cpu().load(compiled).unwrap();
    let elements: [&[u8]; 6] =
        [&[200], &[0xfd], &1.5f32.to_le_bytes(), &[0xe], &2f32.to_le_bytes(), &3f32.to_le_bytes()];
    let filled = |(shape, element): (&ArrayShape, &[u8])| {
        Buffer::from_bytes(shape.clone(), &element.repeat(shape.element_count())).unwrap()
    };
    let arguments: Vec<_> = executable.signature().parameters().iter().zip(elements).map(filled).collect();
    let results = executable.execute(arguments.iter().map(Into::into).collect(), &ExecuteOptions::default()).unwrap();
    assert_eq!(results[0].as_slice::<i32>().unwrap(), [32 * 200 * -3; 128]);
    assert_eq!(results[1].as_slice::<f32>().unwrap(), [32.0 * 1.5 * -2.0; 128]);
    assert!(results[2].as_slice::<f32>().unwrap().iter().all(|sum| (sum - 288.0 * 6.0).abs() < 0.05));
}

#[test]
fn the_stored_calls_of_primitives_and_the_stored_padding_give_their_results() {
    // SAFETY: the project's own compiler made these files, and nothing writes to them.
    let compiled = unsafe { helio::Compiled::from_file(stored(&format!("primitives.{ARCH}.helio"))) }.unwrap();
    let module = helio::Module::from_text(&fs::read_to_string(stored("primitives.hlo")).unwrap()).unwrap();
    // The upper half of each of these numbers is the same number as a `bf16`.
    let filled = |shape: &ArrayShape| {
        let skipped = 4 - shape.element_type().size_bytes();
        let element = |at: usize| ((at * at % 17) as f32 / 8.0 - 1.0).to_le_bytes()[skipped..].to_vec();
        Buffer::from_bytes(shape.clone(), &(0..shape.element_count()).flat_map(element).collect::<Vec<_>>()).unwrap()
    };
    let arguments: Vec<_> = module.signature().parameters().iter().map(filled).collect();
    let [actual, expected] = [Client::cpu().load(compiled), Client::cpu().interpret(module)].map(|executable| {
        let results =
            executable.unwrap().execute(arguments.iter().map(Into::into).collect(), &ExecuteOptions::default());
        results.unwrap().iter().flat_map(|result| result.as_slice::<f32>().unwrap().to_vec()).collect::<Vec<_>>()
    });
    assert_eq!(actual.len(), 4 * 128 * 8 + 5 * 9 * 16);
    assert!(actual.iter().zip(&expected).all(|(actual, expected)| (actual - expected).abs() < 1e-5));
}

#[test]
fn the_stored_executable_is_profiled_without_debug_information() {
    let trace = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_helio"));
    command.arg("run").arg(stored(&format!("{ARCH}.helio"))).arg("--inputs").arg(stored("every_thunk.in.npz"));
    let output = command.arg("--multipass_profiling").arg("--trace_dump_to").arg(trace.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let trace: Value = serde_json::from_slice(&fs::read(trace.path()).unwrap()).unwrap();
    let arguments = || trace["traceEvents"].as_array().unwrap().iter().map(|event| &event["args"]);
    assert!(
        arguments().filter(|of| of["hlo_op"].is_string()).count() > 3 && arguments().all(|of| of["flops"].is_null())
    );
}

/// These were compiled from `dense.export` of the crate `stablehlo`, with every weight 2 and every bias 0.5.
#[test]
fn the_stored_bundle_keeps_its_names_its_weights_and_its_sizes() {
    for device in [Device::host(), Device::simulated_gpu()] {
        let path = stored(&format!("bundle.{}.{ARCH}.helio", device.platform()));
        // SAFETY: the project's own compiler made these files, and nothing writes to them.
        let bundle = unsafe { Bundle::from_file(path) }.unwrap();
        let dispatcher = Client::minimal(device).load_bundle(&bundle).unwrap();
        assert_eq!(bundle.entries().len(), 2);
        for (entry, batch) in bundle.entries().zip([1, 3]) {
            assert_eq!(Vec::from_iter(entry.sizes()), [("b", batch)]);
            assert_eq!(entry.compiled().unwrap().signature().result_name(0), Some("result['total']"));
            let x = Buffer::from_vec(&[batch, 4], vec![1.0f32; batch * 4]).unwrap();
            let results = dispatcher.execute(dispatcher.bind([("x", x)]).unwrap(), &ExecuteOptions::default()).unwrap();
            assert_eq!(results[0].as_slice::<f32>().unwrap(), [2176.0 * batch as f32]);
            assert_eq!(results[1].as_slice::<f32>().unwrap(), vec![8.5; batch * 256]);
        }
    }
}
