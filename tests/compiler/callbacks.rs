//! Programs that were exported with Python callbacks.

use std::sync::{Arc, Mutex};

use helio::{Buffer, Call, Client, CompileOptions, Device, Executable, ExecuteOptions, Module, Platform};

use crate::support::numbers;

/// Reports `x + 1`, and returns `2 * x`. If `x[0]` is negative, it returns what a callback on line 58 does instead.
fn checked(form: &str) -> Module {
    Module::from_file(format!("{}/crates/stablehlo/tests/data/callbacks.{form}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn call(executable: &dyn Executable, x: [f32; 2]) -> Result<Vec<f64>, String> {
    let results = executable.execute(vec![Buffer::from_slice(&[2], &x).unwrap().into()], &ExecuteOptions::default());
    results.map(|results| numbers(&results[0])).map_err(|error| error.to_string())
}

#[test]
fn only_reaching_a_callback_that_returns_values_is_an_error() {
    for form in ["mlir", "hlo", "pb"] {
        let compile = |device| Client::minimal(device).compile(checked(form), &CompileOptions::default());
        for executable in
            [compile(Device::host()), compile(Device::simulated_gpu()), Client::cpu().interpret(checked(form))]
        {
            let executable = executable.unwrap();
            assert_eq!(call(&*executable, [1.0, 2.0]), Ok(vec![2.0, 4.0]), "{form}");
            let error = call(&*executable, [-1.0, 2.0]).unwrap_err();
            assert!(
                error.contains("@make_stablehlo_fixtures.py:58") && error.contains("Rust handler"),
                "{form}: {error}"
            );
        }
    }
}

#[test]
fn a_rust_handler_replaces_both_kinds() {
    let (mut client, reported) = (Client::cpu(), Arc::new(Mutex::new(Vec::new())));
    let log = Arc::clone(&reported);
    client.custom_calls_mut().register("xla_ffi_python_cpu_callback", Platform::Cpu, move |call: &mut Call<'_>| {
        match call.site().attributes().integer::<u64>("index")? {
            0 => log.lock().unwrap().extend_from_slice(call.operand::<f32>(0)?),
            _ => call.result_from_operand::<f32>(0, 0)?.iter_mut().for_each(|x| *x = x.abs()),
        }
        Ok(())
    });
    let executable = client.compile(checked("mlir"), &CompileOptions::default()).unwrap();
    assert_eq!(call(&*executable, [-1.0, 2.0]), Ok(vec![1.0, 2.0]));
    assert_eq!(*reported.lock().unwrap(), [0.0, 3.0]);
}

#[test]
fn the_source_line_is_saved_and_is_no_part_of_the_fingerprint() {
    let text = include_str!("../../crates/stablehlo/tests/data/callbacks.mlir");
    let [here, moved] = ["make_stablehlo_fixtures.py", "elsewhere.py"].map(|file| {
        let module = Module::from_stablehlo(text.replace("make_stablehlo_fixtures.py", file)).unwrap();
        helio::compile(module, &CompileOptions::default()).unwrap()
    });
    assert_eq!(here.fingerprint(), moved.fingerprint());
    let mut file = Vec::new();
    moved.write_to(&mut file).unwrap();
    // SAFETY: this test has just compiled it.
    let executable = Client::cpu().load(unsafe { helio::Compiled::from_bytes(file) }.unwrap()).unwrap();
    assert!(call(&*executable, [-1.0, 2.0]).unwrap_err().contains("elsewhere.py:58"));
}
