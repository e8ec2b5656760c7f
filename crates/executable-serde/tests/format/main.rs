mod gpu;

use bytes::Bytes;
use cpu_runtime::program::*;
use executable::{Signature, TargetMachineOptions};
use executable_serde::{Build, Package, ReadError, differences};
use hlo_ir::{ArrayShape, ElementType, FftType, parse_proto, parse_text};

fn slice(allocation: Allocation, offset_bytes: usize) -> Slice {
    Slice { allocation, offset_bytes, size_bytes: offset_bytes + 8 }
}

fn thunk(kind: ThunkKind) -> Thunk {
    Thunk { name: "step".into(), kind }
}

/// Every kind of thunk, with no two neighbouring fields alike. It is not a program that could run.
fn build() -> Build {
    let [a, b, c, d] = [
        (Allocation::Parameter(1), 4),
        (Allocation::Result(2), 8),
        (Allocation::Constant(3), 12),
        (Allocation::Temp, 0),
    ]
    .map(|(allocation, offset_bytes)| slice(allocation, offset_bytes));
    let call = KernelCall::new(1, vec![a, c], vec![b]);
    let axes = |size| vec![Axis { size, lhs_stride: size + 1, rhs_stride: size + 2 }];
    let input = SortInput { slice: a, element_bytes: 2 };
    let outputs = vec![SortOutput { slice: b, input: Some(0) }, SortOutput { slice: d, input: None }];
    let sort = |order| {
        ThunkKind::Op(CpuOp::Sort(
            Sort { outer: 2, length: 3, inner: 4, inputs: vec![input], order, outputs: outputs.clone() }.into(),
        ))
    };
    let encodings =
        [KeyEncoding::Unsigned, KeyEncoding::Signed, KeyEncoding::Float, KeyEncoding::NanLast(ElementType::BF16)];
    let shape = ArrayShape::new(ElementType::C64, &[2, 3]);
    let mut inner = vec![
        ThunkKind::Op(CpuOp::Kernel { call: call.clone(), items: 1 << 40, grain: 7, scratch_bytes: 0 }),
        ThunkKind::Op(CpuOp::Contraction(Box::new(Contraction {
            batch: axes(2),
            rows: axes(3),
            columns: axes(4),
            depth: axes(5),
            starts: vec![],
            lhs: a,
            lhs_type: ElementType::F16,
            rhs: c,
            rhs_type: ElementType::BF16,
            output: b,
            output_type: ElementType::F32,
            portable: true,
            padding: Vec::new(),
            allows_winograd: false,
            epilogue: Some(call),
        }))),
        sort(SortOrder::Comparator { kernel: 0 }),
        sort(SortOrder::Keys(encodings.map(|encoding| SortKey { input: 1, encoding, descending: true }).into())),
        ThunkKind::Op(CpuOp::TopK(
            TopK { rows: 5, length: 6, k: 2, input, encoding: encodings[3], largest: true, values: b, indices: d }
                .into(),
        )),
        ThunkKind::Op(CpuOp::CustomCall(Box::new(CustomCall {
            target: "handler".into(),
            backend_config: "{a = 1}".into(),
            operands: vec![(shape.clone().with_layout(&[0, 1]), a)],
            results: vec![(shape.clone(), b)],
        }))),
    ];
    inner.extend([FftType::Fft, FftType::Ifft, FftType::Rfft, FftType::Irfft].map(|fft_type| {
        ThunkKind::Op(CpuOp::Fft(
            Fft { fft_type, real_type: ElementType::F64, batch: 3, lengths: vec![4, 5], input: a, output: b }.into(),
        ))
    }));
    let inner = inner.into_iter().enumerate().map(|(number, kind)| Thunk { name: format!("inner.{number}"), kind });
    let conditional = thunk(ThunkKind::Conditional { index: c, branches: vec![Vec::new(), inner.collect()] });
    let condition = vec![thunk(ThunkKind::Copy { from: a, to: d })];
    let shapes = [ArrayShape::scalar(ElementType::S4), shape];
    Build {
        program: executable_serde::Program::Cpu(Program {
            thunks: vec![thunk(ThunkKind::While { condition, predicate: d, body: vec![conditional] })],
            temp_bytes: 1 << 33,
            constants: vec![vec![1; 65].into(), Bytes::new(), vec![2; 3].into()],
            objects: vec![vec![3; 10].into()],
            kernels: vec![KernelSymbol { object: 4, name: "kernel".into() }],
        }),
        signature: Signature::new(&shapes, &shapes[1..], &[(0, 1)]).unwrap(),
        target: TargetMachineOptions::new("x86_64-unknown-linux-gnu", "sandybridge", "+avx"),
        required_features: vec!["avx".into()],
        settings: vec![("level".into(), "2".into())],
        compiler: "Helio".into(),
    }
}

fn cpu(build: &mut Build) -> &mut Program {
    let executable_serde::Program::Cpu(program) = &mut build.program else { panic!("it is for the GPU") };
    program
}

fn package(build: Build) -> Package {
    let text = format!("HloModule m\ne {{ c = u8[65] constant({{{}}}) }}", ["1"; 65].join(","));
    Package::new(executable_serde::Input::new(parse_text(&text).unwrap()), build)
}

fn written(package: &Package) -> Vec<u8> {
    let mut file = Vec::new();
    package.write(&mut file).unwrap();
    file
}

fn refusal(file: Vec<u8>) -> ReadError {
    Package::read(&file.into()).err().expect("the file is refused")
}

fn with_new_checksum(mut file: Vec<u8>) -> Vec<u8> {
    let checksum = blake3::Hasher::new().update(&file[..32]).update(&file[64..]).finalize();
    file[32..64].copy_from_slice(checksum.as_bytes());
    file
}

#[test]
fn reading_gives_back_what_was_written_without_copying_constants() {
    let file = Bytes::from(written(&package(build())));
    let read = Package::read(&file).unwrap();
    assert_eq!(*read.build(), build());
    assert_eq!(written(&read), file);
    assert_eq!(differences(&read, &package(build())), [""; 0]);
    for constant in cpu(&mut read.build().clone()).constants.iter().filter(|constant| !constant.is_empty()) {
        assert!(file.as_ptr_range().contains(&constant.as_ptr()));
        assert_eq!((constant.as_ptr().addr() - file.as_ptr().addr()) % 64, 0);
    }
    assert_eq!(file.windows(65).filter(|window| *window == [1; 65]).count(), 1);
    assert!(hlo_ir::has_elided_constants(&parse_proto(read.module_proto().unwrap()).unwrap().module));
}

#[test]
fn the_stop_flag_and_the_alignments_of_a_kernel_are_kept() {
    let (reads, writes) = (vec![slice(Allocation::StopFlag, 0)], vec![slice(Allocation::Temp, 4)]);
    let call = KernelCall { kernel: 0, reads, writes, alignments_bytes: vec![1, 4] };
    let mut changed = build();
    cpu(&mut changed).thunks.push(thunk(CpuOp::Kernel { call, items: 1, grain: 1, scratch_bytes: 0 }.into()));
    assert_eq!(*Package::read(&written(&package(changed.clone())).into()).unwrap().build(), changed);
}

#[test]
fn the_starts_of_a_contraction_are_kept_and_fingerprinted() {
    let mut changed = build();
    let ThunkKind::While { body, .. } = &mut cpu(&mut changed).thunks[0].kind else { panic!("the loop is first") };
    let ThunkKind::Conditional { branches, .. } = &mut body[0].kind else { panic!("it holds the conditional") };
    let ThunkKind::Op(CpuOp::Contraction(contraction)) = &mut branches[1][1].kind else { panic!("it is second") };
    let axis = Axis { size: 6, lhs_stride: 7, rhs_stride: 8 };
    contraction.starts.push(StartIndex { axis, index: slice(Allocation::Temp, 4), index_type: ElementType::U32 });
    let read = Package::read(&written(&package(changed.clone())).into()).unwrap();
    assert_eq!(*read.build(), changed);
    assert_ne!(read.fingerprint(), package(build()).fingerprint());
}

/// Users keep fingerprints, so this may never change.
#[test]
fn the_fingerprint_is_pinned() {
    assert_eq!(
        package(build()).fingerprint().to_string(),
        "2245482808e4ccda0f8dfe4fae07e3fb2ce6860cfa86c333c66be26c0197fa0f"
    );
}

#[test]
fn the_fingerprint_covers_execution_and_no_name() {
    let is_changed = |change: fn(&mut Build)| {
        let mut changed = build();
        change(&mut changed);
        package(changed).fingerprint() != package(build()).fingerprint()
    };
    assert!(!is_changed(|build| cpu(build).thunks[0].name = "other".into()));
    assert!(!is_changed(|build| (build.compiler, build.settings) = Default::default()));
    assert!(is_changed(|build| cpu(build).thunks.clear()));
    assert!(is_changed(|build| cpu(build).temp_bytes += 1));
    assert!(is_changed(|build| cpu(build).constants[2] = vec![2, 2, 3].into()));
    assert!(is_changed(|build| cpu(build).objects[0] = vec![4; 10].into()));
    assert!(is_changed(|build| build.required_features.clear()));
    assert!(is_changed(|build| build.signature = Signature::new(&[], &[], &[]).unwrap()));
}

#[test]
fn every_truncation_and_flipped_byte_is_refused() {
    let file = written(&package(build()));
    for position in 1..file.len() {
        assert!(matches!(refusal(file[..position].to_vec()), ReadError::Truncated { .. }));
    }
    for position in 0..file.len() {
        let mut damaged = file.clone();
        damaged[position] ^= 1 << (position % 8);
        match (position, refusal(damaged)) {
            (0..8, ReadError::NotAnExecutable) | (8..12, ReadError::Version { supported: 1, .. }) => {}
            (16..24, ReadError::Truncated { .. } | ReadError::TrailingBytes { .. }) => {}
            (_, error) => assert_eq!(error, ReadError::Checksum),
        }
    }
    assert!(matches!(refusal([&file[..], &[0]].concat()), ReadError::TrailingBytes { .. }));
}

#[test]
fn wrong_contents_under_a_right_checksum_are_refused_or_read_whole() {
    let file = written(&package(build()));
    let mut errors = String::new();
    for (position, mask) in (0..file.len()).flat_map(|position| [1, 0x40, 0x80].map(|mask| (position, mask))) {
        let mut changed = file.clone();
        changed[position] ^= mask;
        match Package::read(&with_new_checksum(changed).into()) {
            Ok(read) => assert_eq!(Package::read(&written(&read).into()).unwrap().build(), read.build()),
            Err(error) => errors += &error.to_string(),
        }
    }
    let causes = [
        "outside the file",
        "used twice",
        "its thunks or fields",
        "element type",
        "kind of allocation",
        "cannot alias",
    ];
    assert_eq!(causes.map(|cause| errors.contains(cause)), [true; 6]);
}

#[test]
fn an_unknown_thunk_asks_for_a_newer_release() {
    let mut only_copy = build();
    let empty = Slice { allocation: Allocation::Temp, offset_bytes: 0, size_bytes: 0 };
    cpu(&mut only_copy).thunks = vec![thunk(ThunkKind::Copy { from: empty, to: empty })];
    let mut file = written(&package(only_copy));
    let copy = file.windows(6).position(|bytes| bytes == [2 << 3 | 2, 4, 1 << 3 | 2, 0, 2 << 3 | 2, 0]).unwrap();
    file[copy] = 15 << 3 | 2;
    assert!(matches!(refusal(with_new_checksum(file)), ReadError::Unknown(_)));
}

#[test]
fn loops_nest_as_deep_as_the_runtime_allows() {
    let nested = |depth| {
        let predicate = slice(Allocation::Temp, 0);
        let mut build = build();
        cpu(&mut build).thunks = (0..depth)
            .fold(Vec::new(), |body, _| vec![thunk(ThunkKind::While { condition: Vec::new(), predicate, body })]);
        written(&package(build))
    };
    assert_eq!(written(&Package::read(&nested(512).into()).unwrap()), nested(512));
    assert!(refusal(nested(513)).to_string().contains("nest more than 512 deep"));
}
