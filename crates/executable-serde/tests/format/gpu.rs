use executable::{Signature, TargetMachineOptions};
use executable_serde::{Build, Package, differences};
use gpu_runtime::program::*;
use hlo_ir::{ArrayShape, ElementType};

use crate::{package, slice, with_new_checksum, written};

fn ptx(kernels: [(&str, u32); 2]) -> bytes::Bytes {
    let entry = |(position, (name, value))| {
        format!(
            ".visible .entry {name}(\n.param .u64 {name}_0)\n{{\n$L__BB{position}_1: // {position}\nmov.b32 %r1, {value};\n}}\n"
        )
    };
    kernels.into_iter().enumerate().map(entry).collect::<String>().into()
}

/// Every kind of thunk, with no two neighbouring fields alike. It is not a program that could run.
fn build() -> Build {
    let mut host = crate::build();
    let [a, b, c] = [slice(Allocation::Parameter(1), 4), slice(Allocation::Result(2), 8), slice(Allocation::Temp, 12)];
    let launch = |kernel| {
        ThunkKind::Op(GpuOp::Kernel(Launch {
            call: KernelCall::new(kernel, vec![a], vec![b, c]),
            blocks: 3,
            threads_per_block: 64,
            scalars: vec![0, u64::MAX],
        }))
    };
    let shape = ArrayShape::new(ElementType::F32, &[2, 3]).with_layout(&[0, 1]);
    let call = |callee| {
        let (operands, results) = (vec![(shape.clone(), a)], vec![(shape.clone(), b), (shape.clone(), c)]);
        ThunkKind::Op(GpuOp::CustomCall(CustomCall { callee, operands, results }.into()))
    };
    let handler = || call(Callee::Handler { target: "gpu_handler".into(), backend_config: "{a = 2}".into() });
    let gemm = Gemm {
        batch: 2,
        rows: 3,
        columns: 4,
        depth: 5,
        lhs: Matrices { slice: a, is_transposed: true, leading_stride: 6, batch_stride: 7 },
        rhs: Matrices { slice: c, is_transposed: false, leading_stride: 8, batch_stride: 9 },
        operand_type: ElementType::BF16,
        output: b,
        output_type: ElementType::F32,
        allows_tf32: true,
    };
    let named = |prefix: &str, kinds: Vec<ThunkKind>| -> Vec<_> {
        kinds.into_iter().enumerate().map(|(number, kind)| Thunk { name: format!("{prefix}.{number}"), kind }).collect()
    };
    let inner =
        vec![launch(0), launch(1), ThunkKind::Op(GpuOp::Gemm(gemm.into())), handler(), call(Callee::HostProgram(1))];
    let conditional = ThunkKind::Conditional { index: c, branches: vec![Vec::new(), named("inner", inner)] };
    let repeat = ThunkKind::Repeat { trips: 1 << 40, body: named("repeated", vec![conditional, handler()]) };
    let condition =
        named("condition", vec![ThunkKind::Copy { from: a, to: c }, ThunkKind::Op(GpuOp::Memset { to: b, byte: 200 })]);
    let outer = ThunkKind::While { condition, predicate: c, body: named("body", vec![repeat]) };
    let mut program = crate::cpu(&mut host).clone();
    program.objects.clear();
    let host_program = HostProgram { program, signature: host.signature.clone() };
    let program = Program {
        compute_capability: 90,
        thunks: named("main", vec![outer, handler()]),
        temp_bytes: 1 << 34,
        constants: vec![vec![5; 70].into()],
        objects: vec![ptx([("first", 1), ("second", 2)])],
        kernels: ["first", "second"].map(|name| KernelSymbol { object: 0, name: name.into() }).into(),
        host_programs: vec![host_program; 2],
    };
    Build {
        program: executable_serde::Program::Gpu(program),
        signature: Signature::new(&[], &[shape], &[]).unwrap(),
        target: TargetMachineOptions::new("aarch64-unknown-linux-gnu", "neoverse-v2", "+neon"),
        ..host
    }
}

fn changed(change: impl FnOnce(&mut Program)) -> Package {
    let mut build = build();
    let executable_serde::Program::Gpu(program) = &mut build.program else { panic!("it is for the CPU") };
    change(program);
    package(build)
}

#[test]
fn reading_gives_back_what_was_written_and_the_target_is_stored_once() {
    let file = written(&package(build()));
    let read = Package::read(&file.clone().into()).unwrap();
    assert_eq!(*read.build(), build());
    assert_eq!(read.build().custom_call_targets(), ["gpu_handler", "handler"]);
    assert_eq!(written(&read), file);
    for part in ["aarch64", "neoverse-v2", "+neon"] {
        assert_eq!(file.windows(part.len()).filter(|window| *window == part.as_bytes()).count(), 1);
    }
}

/// Users keep fingerprints, so this may never change.
#[test]
fn the_fingerprint_is_pinned_and_covers_execution_and_no_name() {
    let fingerprint = package(build()).fingerprint();
    assert_eq!(fingerprint.to_string(), "6d52c27574af1860cec3a0cb028c6092d95b36823b85559f23544374e9ecb107");
    assert_eq!(changed(|program| program.thunks[0].name.clear()).fingerprint(), fingerprint);
    assert_ne!(changed(|program| program.compute_capability = 80).fingerprint(), fingerprint);
    assert_ne!(changed(|program| program.objects[0] = ptx([("first", 1), ("second", 3)])).fingerprint(), fingerprint);
    assert_ne!(changed(|program| program.host_programs[1].program.temp_bytes = 0).fingerprint(), fingerprint);
}

#[test]
fn differences_name_the_architecture_and_the_kernels_whose_code_changed() {
    let [first, mut second] = [80, 90].map(|capability| {
        changed(|program| (program.compute_capability, program.host_programs) = (capability, Vec::new()))
    });
    assert!(differences(&first, &second).contains(&"target: GPU: sm_80 -> sm_90".into()));
    second = changed(|program| {
        program.host_programs.clear();
        program.objects[0] = ptx([("second", 3), ("renamed", 1)]);
        program.kernels[0].name = "renamed".into();
    });
    let kernels: Vec<_> = differences(&first, &second).into_iter().filter(|line| line.starts_with("kernel")).collect();
    assert_eq!(kernels, ["kernel: inner.1: its code differs"]);
    assert!(differences(&package(crate::build()), &first).contains(&"target: platform: cpu -> gpu".into()));
}

#[test]
fn wrong_contents_under_a_right_checksum_are_refused_or_read_whole() {
    let file = written(&changed(|program| program.host_programs.truncate(1)));
    let mut errors = String::new();
    for position in 0..file.len() {
        let mut changed = file.clone();
        changed[position] ^= 2;
        match Package::read(&with_new_checksum(changed).into()) {
            Ok(read) => assert_eq!(Package::read(&written(&read).into()).unwrap().build(), read.build()),
            Err(error) => errors += &error.to_string(),
        }
    }
    assert_eq!(["not a byte", "used twice", "list of custom calls"].map(|cause| errors.contains(cause)), [true; 3]);
}
