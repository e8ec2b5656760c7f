//! Programs that are refused at load.

use executable::Executable;
use gpu_runtime::program::*;
use gpu_runtime::{GpuExecutable, LoadError};
use hlo_ir::ElementType;

use crate::programs::*;

fn load(program: Program) -> Result<GpuExecutable, LoadError> {
    Rig::new().try_load(program, signature(&[]))
}

fn kernel(change: impl FnOnce(&mut Launch)) -> Thunk {
    let mut launch = launch(INPUT, OUTPUT, 0);
    change(&mut launch);
    thunk(ThunkKind::Op(GpuOp::Kernel(launch)))
}

fn gemm(change: impl FnOnce(&mut Gemm)) -> Thunk {
    let lhs = Matrices { slice: INPUT, is_transposed: false, leading_stride: 2, batch_stride: 0 };
    let (operand_type, output_type) = (ElementType::F32, ElementType::F32);
    let mut gemm = Gemm {
        batch: 1,
        rows: 2,
        columns: 2,
        depth: 2,
        lhs,
        rhs: lhs,
        operand_type,
        output: TEMP,
        output_type,
        allows_tf32: false,
    };
    change(&mut gemm);
    thunk(ThunkKind::Op(GpuOp::Gemm(gemm.into())))
}

#[test]
fn each_invalid_thunk_is_refused_with_its_reason() {
    assert!(load(program(vec![kernel(|_| {}), gemm(|_| {})])).is_ok());
    let short = Slice { size_bytes: 0, ..TEMP };
    let cases = [
        (kernel(|launch| launch.call.kernel = 1), "no kernel 1"),
        (kernel(|launch| launch.blocks = 1 << 31), "a grid has at most"),
        (kernel(|launch| launch.threads_per_block = 0), "from 1 to 1024"),
        (kernel(|launch| launch.threads_per_block = 1025), "from 1 to 1024"),
        (kernel(|launch| launch.scalars = vec![0; 511]), "take 4104 bytes"),
        (add(whole(Allocation::Parameter(1)), OUTPUT, 0), "no Parameter(1)"),
        (add(Slice { offset_bytes: 17, ..TEMP }, OUTPUT, 0), "do not fit"),
        (add(Slice { offset_bytes: usize::MAX, ..TEMP }, OUTPUT, 0), "do not fit"),
        (kernel(|launch| (launch.blocks, launch.call.reads) = (2, vec![Slice { size_bytes: 8, ..OUTPUT }])), "overlap"),
        (kernel(|launch| launch.call.alignments_bytes = vec![4]), "1 alignments for 2"),
        (add(Slice { size_bytes: 1, ..whole(Allocation::StopFlag) }, OUTPUT, 0), "no StopFlag"),
        (add(TEMP, INPUT, 0), "writes to Parameter(0)"),
        (thunk(ThunkKind::Op(GpuOp::Memset { to: CONSTANT, byte: 0 })), "writes to Constant(0)"),
        (copy(TEMP, Slice { offset_bytes: 8, ..TEMP }), "overlap"),
        (copy(short, OUTPUT), "copies 0 bytes to 16"),
        (gemm(|gemm| gemm.depth = 0), "a size is zero"),
        (gemm(|gemm| gemm.rows = 1 << 31), "too large for cuBLAS"),
        (gemm(|gemm| gemm.lhs.leading_stride = 1), "less than the 2"),
        (gemm(|gemm| gemm.rhs.leading_stride = 3), "needs 20 bytes"),
        (gemm(|gemm| gemm.batch = 2), "needs 32 bytes"),
        (gemm(|gemm| (gemm.batch, gemm.lhs.batch_stride) = (5, 1 << 62)), "too large"),
        (gemm(|gemm| gemm.output.offset_bytes = 2), "not aligned"),
        (gemm(|gemm| gemm.lhs.slice = TEMP), "overlap"),
        (gemm(|gemm| gemm.operand_type = ElementType::F64), "multiply f64 into f32"),
        (thunk(ThunkKind::While { condition: Vec::new(), predicate: short, body: Vec::new() }), "needs 1 bytes"),
        (thunk(ThunkKind::Conditional { index: TEMP, branches: Vec::new() }), "no branch"),
    ];
    for (thunk, reason) in cases {
        let message = load(program(vec![repeat(0, vec![thunk])])).unwrap_err().to_string();
        assert!(message.starts_with("thunk \"step\" is invalid") && message.contains(reason), "{message}");
    }
    let aliased = Rig::new().try_load(program(vec![add(INPUT, TEMP, 0)]), signature(&[(0, 0)]));
    assert!(aliased.unwrap_err().to_string().contains("which a result aliases"));
}

#[test]
fn thunks_nest_512_deep_and_no_deeper() {
    let branch = |thunks| thunk(ThunkKind::Conditional { index: INPUT, branches: vec![thunks] });
    for wrap in [&branch as &dyn Fn(_) -> _, &|thunks| repeat(1, thunks)] {
        let nested = |depth| load(program((0..depth).fold(vec![add(INPUT, OUTPUT, 1)], |inner, _| vec![wrap(inner)])));
        assert_eq!(run(&nested(512).unwrap(), vector([1; 4])), [2; 4]);
        assert!(nested(513).unwrap_err().to_string().contains("more than 512"));
    }
}

#[test]
fn wrong_code_and_an_old_gpu_are_refused() {
    let refusal = |change: fn(&mut Program)| {
        let mut program = program(Vec::new());
        change(&mut program);
        load(program).unwrap_err()
    };
    assert!(matches!(refusal(|program| program.compute_capability = 990), LoadError::OldDevice { needed: 990, .. }));
    assert!(matches!(refusal(|program| program.kernels[0].object = 1), LoadError::InvalidObject { object: 1, .. }));
    let changes: [fn(&mut Program); 3] = [
        |program| program.objects[0] = vec![255].into(),
        |program| program.objects[0].truncate(200),
        |program| program.kernels[0].name = "other".into(),
    ];
    for change in changes {
        assert!(matches!(refusal(change), LoadError::InvalidObject { object: 0, .. }));
    }
}

#[test]
fn temporaries_beyond_the_memory_fail_the_run_and_not_the_load() {
    let executable = load(Program { temp_bytes: 1 << 50, ..program(Vec::new()) }).unwrap();
    let error = executable.execute(vec![vector([0; 4]).into()], &Default::default()).unwrap_err();
    assert_eq!(error.to_string(), "cannot allocate 1125899906842624 bytes on the GPU");
}
