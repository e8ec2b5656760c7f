//! Handlers and host computations.

use std::sync::{Arc, Barrier};
use std::thread;

use cpu_runtime::program as cpu;
use executable::{Call, Executable, ExecuteError, ExecuteOptions, Platform};
use gpu_runtime::program::*;

use crate::programs::*;

fn call(callee: Callee, from: Slice, to: Slice) -> Thunk {
    thunk(ThunkKind::Op(GpuOp::CustomCall(
        CustomCall { callee, operands: vec![(shape(), from)], results: vec![(shape(), to)] }.into(),
    )))
}

fn handler(target: &str, from: Slice, to: Slice) -> Thunk {
    call(Callee::Handler { target: target.into(), backend_config: "{factor = 3}".into() }, from, to)
}

fn register_scale(rig: &mut Rig, target: &str, platform: Platform, sign: i32) {
    rig.registry.register_with_instantiate(target, platform, move |site| {
        let factor = sign * site.attributes().integer::<i32>("factor")?;
        Ok(move |call: &mut Call<'_>| {
            call.result_from_operand::<i32>(0, 0)?.iter_mut().for_each(|value| *value *= factor);
            Ok(())
        })
    });
}

#[test]
fn a_handler_for_the_gpu_comes_before_one_for_the_cpu() {
    let mut rig = Rig::new();
    register_scale(&mut rig, "both", Platform::Cpu, 1);
    register_scale(&mut rig, "both", Platform::Gpu, -1);
    register_scale(&mut rig, "cpu", Platform::Cpu, 1);
    let executable = rig.load(vec![handler("both", INPUT, TEMP), add(TEMP, OUTPUT, 1), handler("cpu", OUTPUT, OUTPUT)]);
    assert_eq!(run(&executable, vector([0, 1, 2, 3])), [3, -6, -15, -24]);
}

#[test]
fn all_missing_handlers_are_named_and_a_failure_names_its_instruction() {
    let mut rig = Rig::new();
    rig.registry.register("failing", Platform::Gpu, |_| Err("no luck".into()));
    let thunks =
        vec![handler("b", INPUT, TEMP), handler("failing", INPUT, TEMP), repeat(2, vec![handler("a", TEMP, OUTPUT)])];
    let error = rig.try_load(program(thunks), signature(&[])).unwrap_err();
    assert_eq!(error.to_string(), r#"no handler is registered on gpu for the custom calls ["a", "b"]"#);
    let executable = rig.load(vec![handler("failing", INPUT, OUTPUT)]);
    let error = executable.execute(vec![vector([0; 4]).into()], &ExecuteOptions::default()).unwrap_err();
    assert!(matches!(error, ExecuteError::CustomCall { instruction, .. } if instruction == "step"));
}

#[test]
fn a_host_program_runs_between_kernels() {
    let mut rig = Rig::new();
    register_scale(&mut rig, "scale", Platform::Cpu, 1);
    let (operands, results) = (vec![(shape(), INPUT)], vec![(shape(), OUTPUT)]);
    let scale = cpu::CustomCall { target: "scale".into(), backend_config: "{factor = 5}".into(), operands, results };
    let thunks =
        vec![cpu::Thunk { name: "scale".into(), kind: cpu::ThunkKind::Op(cpu::CpuOp::CustomCall(scale.into())) }];
    let on_host =
        cpu::Program { thunks, temp_bytes: 0, constants: Vec::new(), objects: Vec::new(), kernels: Vec::new() };
    let calling = |index| Program {
        host_programs: vec![HostProgram { program: on_host.clone(), signature: signature(&[]) }],
        ..program(vec![add(INPUT, TEMP, 1), call(Callee::HostProgram(index), TEMP, OUTPUT), add(OUTPUT, OUTPUT, 2)])
    };
    assert_eq!(run(&rig.try_load(calling(0), signature(&[])).unwrap(), vector([0, 1, 2, 3])), [7, 12, 17, 22]);
    assert!(rig.try_load(calling(1), signature(&[])).unwrap_err().to_string().contains("no host program 1"));
}

#[test]
fn executions_that_overlap_have_their_own_streams_and_temporaries() {
    let mut rig = Rig::new();
    let barrier = Arc::new(Barrier::new(3));
    rig.registry.register("meet", Platform::Gpu, move |call| {
        barrier.wait();
        Ok(call.result_from_operand::<i32>(0, 0).map(drop)?)
    });
    let executable = rig.load(vec![add(INPUT, TEMP, 1), handler("meet", INPUT, OUTPUT), add(TEMP, OUTPUT, 1)]);
    rig.log.take([]);
    thread::scope(|scope| {
        for value in 0..3 {
            let executable = &executable;
            scope.spawn(move || (0..2).for_each(|_| assert_eq!(run(executable, vector([value; 4])), [value + 2; 4])));
        }
    });
    assert_eq!(rig.log.take(["create_stream"]), [2]);
}
