//! Loading GPU executables: their devices, and their one host target.

use std::sync::{Arc, Mutex};

use executable_serde::{Build, Package};
use gpu_runtime::program::*;
use helio::{
    ArgumentError, ArrayShape, Buffer, Call, Client, CompileOptions, Compiled, Device, ElementType, ErrorKind,
    ExecuteError, ExecuteOptions, Module, Platform, Signature, TargetMachineOptions,
};

const NEGATE: &str = "ENTRY main { x = s32[] parameter(0)  ROOT y = s32[] negate(x) }";
const SCALAR: Slice = Slice { allocation: Allocation::Result(0), offset_bytes: 0, size_bytes: 4 };

fn foreign_host() -> TargetMachineOptions {
    match std::env::consts::ARCH {
        "aarch64" => TargetMachineOptions::new("x86_64-unknown-linux-gnu", "haswell", ""),
        _ => TargetMachineOptions::new("aarch64-unknown-linux-gnu", "neoverse-v2", "+neon"),
    }
}

fn thunk(kind: ThunkKind) -> Thunk {
    Thunk { name: "step".into(), kind }
}

fn call(callee: Callee) -> Thunk {
    let arrays = vec![(ArrayShape::scalar(ElementType::S32), SCALAR)];
    thunk(ThunkKind::Op(GpuOp::CustomCall(CustomCall { callee, operands: arrays.clone(), results: arrays }.into())))
}

fn program(thunks: Vec<Thunk>, host_programs: Vec<HostProgram>) -> Program {
    let (constants, objects, kernels) = Default::default();
    Program { compute_capability: 90, thunks, temp_bytes: 0, constants, objects, kernels, host_programs }
}

/// An executable that updates one `s32` in place, after a round trip through its bytes.
fn stored(program: Program, target: TargetMachineOptions) -> Compiled {
    let scalar = [ArrayShape::scalar(ElementType::S32)];
    let (required_features, settings, compiler) = Default::default();
    let (program, signature) =
        (executable_serde::Program::Gpu(program), Signature::new(&scalar, &scalar, &[(0, 0)]).unwrap());
    let build = Build { program, signature, target, required_features, settings, compiler };
    let mut bytes = Vec::new();
    Package::new(executable_serde::Input::new(hlo_ir::parse_text(NEGATE).unwrap()), build).write(&mut bytes).unwrap();
    // SAFETY: it was just written.
    unsafe { Compiled::from_bytes(bytes) }.unwrap()
}

fn for_cpu(options: &CompileOptions) -> Compiled {
    helio::compile(Module::from_text(NEGATE).unwrap(), options).unwrap()
}

/// An executable that negates on the host.
fn with_host_code(options: &CompileOptions) -> Compiled {
    let mut bytes = Vec::new();
    for_cpu(options).write_to(&mut bytes).unwrap();
    let Build { program: on_host, signature, target, .. } = Package::read(&bytes.into()).unwrap().into_build();
    let executable_serde::Program::Cpu(on_host) = on_host else { panic!("it is for the GPU") };
    stored(program(vec![call(Callee::HostProgram(0))], vec![HostProgram { program: on_host, signature }]), target)
}

fn scalar(value: i32) -> Buffer {
    Buffer::from_slice(&[], &[value]).unwrap()
}

#[test]
fn every_custom_call_shares_one_target_which_is_the_executables() {
    let decrement = || call(Callee::Handler { target: "decrement".into(), backend_config: "".into() });
    let calls = || vec![decrement(); 10];
    let conditional = thunk(ThunkKind::Conditional { index: SCALAR, branches: vec![calls(), calls()] });
    let body = vec![thunk(ThunkKind::Repeat { trips: 2, body: vec![conditional] })];
    let thunks = [calls(), vec![thunk(ThunkKind::While { condition: calls(), predicate: SCALAR, body })]].concat();
    let compiled = stored(program(thunks, Vec::new()), foreign_host());
    assert_eq!((compiled.platform(), compiled.gpu_arch()), (Platform::Gpu, Some("sm_90".into())));

    let (mut client, addresses) = (Client::new(Device::simulated_gpu()), Arc::new(Mutex::new(Vec::new())));
    let seen = Arc::clone(&addresses);
    client.custom_calls_mut().register_with_instantiate("decrement", Platform::Gpu, move |site| {
        assert_eq!(*site.target_machine(), foreign_host());
        seen.lock().unwrap().push(std::ptr::from_ref(site.target_machine()).addr());
        Ok(|call: &mut Call<'_>| {
            call.result_from_operand::<i32>(0, 0)?[0] -= 1;
            Ok(())
        })
    });
    let executable = client.load(compiled).unwrap();
    let addresses = addresses.lock().unwrap().clone();
    assert_eq!(addresses, [addresses[0]; 40]);
    let results = executable.execute(vec![scalar(256 + 80).into()], &ExecuteOptions::default()).unwrap();
    assert_eq!(results[0].as_slice::<i32>().unwrap(), [256]);
}

#[test]
fn host_code_runs_if_it_fits_the_machine_and_is_otherwise_refused() {
    let client = Client::new(Device::simulated_gpu());
    let executable = client.load(with_host_code(&CompileOptions::default())).unwrap();
    let results = executable.execute(vec![scalar(7).into()], &ExecuteOptions::default()).unwrap();
    assert_eq!(results[0].as_slice::<i32>().unwrap(), [-7]);
    let foreign = with_host_code(&CompileOptions::default().with_target(foreign_host()));
    let error = client.load(foreign).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::WrongMachine);
    assert!(error.to_string().contains(foreign_host().triple()), "{error}");
}

#[test]
fn the_wrong_device_is_refused() {
    let gpu = Client::new(Device::simulated_gpu());
    let empty =
        |compute_capability| stored(Program { compute_capability, ..program(Vec::new(), Vec::new()) }, foreign_host());
    for (compiled, client) in
        [(empty(90), &Client::cpu()), (empty(990), &gpu), (for_cpu(&CompileOptions::default()), &gpu)]
    {
        assert_eq!(client.load(compiled).err().unwrap().kind(), ErrorKind::WrongMachine);
    }
    let error = Device::cuda(usize::MAX).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Device);
    assert!(error.to_string().starts_with("no GPU is available: "), "{error}");
}

#[test]
fn host_executables_take_resident_buffers_without_a_copy_and_refuse_those_of_a_gpu() {
    let (client, options) = (Client::cpu(), ExecuteOptions::default());
    let on_gpu =
        Client::new(Device::simulated_gpu()).load(stored(program(Vec::new(), Vec::new()), foreign_host())).unwrap();
    let interpreter = client.interpret(Module::from_text(NEGATE).unwrap()).unwrap();
    for executable in [client.load(for_cpu(&CompileOptions::default())).unwrap(), interpreter] {
        let argument = scalar(3);
        let address = argument.as_bytes().as_ptr();
        let resident = executable.upload(argument).unwrap();
        let negated = executable.execute_resident(vec![(&resident).into()], &options).unwrap().remove(0);
        assert_eq!(negated.to_host().unwrap().as_slice::<i32>().unwrap(), [-3]);
        assert_eq!(executable.execute(vec![negated.into()], &options).unwrap()[0].as_slice::<i32>().unwrap(), [3]);
        assert_eq!(resident.into_host().unwrap().as_bytes().as_ptr(), address);
        let refused = executable.execute(vec![on_gpu.upload(scalar(3)).unwrap().into()], &options);
        assert!(matches!(refused, Err(ExecuteError::Argument(ArgumentError::WrongDevice { parameter: 0 }))));
    }
}
