//! Executions: memory, graphs, control flow and matrix products.

use executable::{ArgumentError, Buffer, DeviceBuffer, Executable, ExecuteError, ExecuteOptions, Signature};
use gpu_runtime::program::*;
use hlo_ir::{ArrayShape, ElementType};

use crate::programs::*;

fn values(buffer: &DeviceBuffer) -> Vec<i32> {
    buffer.to_host().unwrap().as_slice().unwrap().to_vec()
}

fn three_steps() -> Vec<Thunk> {
    vec![add(INPUT, TEMP, 1), add(TEMP, TEMP, 10), copy(TEMP, OUTPUT)]
}

#[test]
fn loading_uploads_constants_once_and_the_device_keeps_the_memory() {
    let rig = Rig::new();
    let upper_half = Slice { offset_bytes: 8, size_bytes: 8, ..OUTPUT };
    let executable =
        rig.load(vec![add(CONSTANT, OUTPUT, 1), thunk(ThunkKind::Op(GpuOp::Memset { to: upper_half, byte: 255 }))]);
    assert_eq!(rig.log.take(["allocate", "upload", "create_blas_stream"]), [1, 1, 0]);
    for new_allocations in [3, 0, 0] {
        assert_eq!(run(&executable, vector([0; 4])), [11, 21, -1, -1]);
        assert_eq!(rig.log.take(["allocate", "upload", "create_stream"]), [new_allocations, 1, 0]);
    }
    drop(executable);
    assert_eq!(rig.log.take(["free", "unload_module"]), [0, 1]);
    rig.gpu.trim();
    assert_eq!(rig.log.take(["free"]), [4]);
}

#[test]
fn resident_buffers_pass_between_executables_and_outlive_them() {
    let (rig, options) = (Rig::new(), ExecuteOptions::default());
    let [first, second] = [1, 100].map(|amount| rig.load(vec![add(INPUT, OUTPUT, amount)]));
    let argument = first.upload(vector([1, 2, 3, 4])).unwrap();
    rig.log.take([]);
    let middle = first.execute_resident(vec![(&argument).into()], &options).unwrap().remove(0);
    let result = second.execute_resident(vec![middle.into()], &options).unwrap().remove(0);
    assert_eq!(rig.log.take(["upload", "download", "copy"]), [0; 3]);
    drop((first, second, rig));
    assert_eq!([values(&argument), values(&result)], [[1, 2, 3, 4], [102, 103, 104, 105]]);
}

#[test]
fn a_donated_buffer_is_updated_in_place_and_a_borrowed_one_is_copied() {
    let (rig, options) = (Rig::new(), ExecuteOptions::default());
    let executable = rig.try_load(program(vec![add(OUTPUT, OUTPUT, 1)]), signature(&[(0, 0)])).unwrap();
    let mut state = executable.upload(vector([0, 1, 2, 3])).unwrap();
    assert_eq!(run(&executable, &state), [1, 2, 3, 4]);
    assert_eq!(values(&state), [0, 1, 2, 3]);
    rig.log.take([]);
    for _ in 0..3 {
        state = executable.execute_resident(vec![state.into()], &options).unwrap().remove(0);
    }
    assert_eq!(rig.log.take(["allocate", "copy", "upload", "download"]), [0; 4]);
    let on_host = state.into_host().unwrap();
    assert_eq!(run(&executable, &on_host), [4, 5, 6, 7]);
    assert_eq!(on_host.as_slice::<i32>().unwrap(), [3, 4, 5, 6]);
}

#[test]
fn a_buffer_of_another_device_is_refused() {
    let [ours, theirs] = [(); 2].map(|()| Rig::new().load(three_steps()));
    for foreign in [theirs.upload(vector([0; 4])).unwrap(), DeviceBuffer::on_host(vector([0; 4]))] {
        let borrowed = ours.execute(vec![(&foreign).into()], &ExecuteOptions::default());
        for refused in [borrowed, ours.execute(vec![foreign.into()], &ExecuteOptions::default())] {
            assert!(matches!(refused, Err(ExecuteError::Argument(ArgumentError::WrongDevice { parameter: 0 }))));
        }
    }
    assert_eq!(run(&ours, vector([0; 4])), [11; 4]);
}

#[test]
fn empty_arrays_need_no_memory() {
    let rig = Rig::new();
    let shapes = [ArrayShape::new(ElementType::F32, &[0, 3])];
    let nothing = Slice { size_bytes: 0, ..OUTPUT };
    let thunks = vec![
        thunk(ThunkKind::Op(GpuOp::Memset { to: nothing, byte: 0 })),
        copy(Slice { size_bytes: 0, ..TEMP }, nothing),
    ];
    let program = Program { temp_bytes: 0, constants: vec![Default::default()], ..program(thunks) };
    let executable = rig.try_load(program, Signature::new(&shapes, &shapes, &[(0, 0)]).unwrap()).unwrap();
    let argument = executable.upload(Buffer::zeroed(shapes[0].clone()).unwrap()).unwrap();
    let results = executable.execute_resident(vec![(&argument).into()], &ExecuteOptions::default()).unwrap();
    assert_eq!(*results[0].to_host().unwrap().shape(), shapes[0]);
    assert_eq!(rig.log.take(["allocate", "copy", "memset"]), [0; 3]);
}

#[test]
fn a_repeated_run_is_one_replay() {
    let rig = Rig::new();
    let executable = rig.load(three_steps());
    for (value, calls) in [(0, [2, 0, 0]), (1, [2, 1, 1]), (2, [0, 0, 1]), (3, [0, 0, 1])] {
        assert_eq!(run(&executable, vector([value; 4])), [value + 11; 4]);
        assert_eq!(rig.log.take(["launch", "begin_capture", "replay"]), calls);
    }
}

#[test]
fn executables_share_a_stream_and_its_memory_and_take_their_graphs_with_them() {
    let rig = Rig::new();
    let [first, second] = [(); 2].map(|()| rig.load(three_steps()));
    for executable in [&first, &second].repeat(3) {
        assert_eq!(run(executable, vector([0; 4])), [11; 4]);
    }
    assert_eq!(rig.log.take(["create_stream", "allocate", "begin_capture", "replay"]), [1, 2 + 3, 2, 4]);
    drop(first);
    assert_eq!(rig.log.take(["destroy_graph", "unload_module"]), [1, 1]);
    assert_eq!(run(&second, vector([1; 4])), [12; 4]);
    assert_eq!(rig.log.take(["create_stream", "allocate", "destroy_graph"]), [0; 3]);
}

#[test]
fn each_set_of_buffers_has_its_own_graph_and_old_ones_are_destroyed() {
    let rig = Rig::new();
    let executable = rig.load(three_steps());
    let arguments: Vec<_> = (0..10).map(|value| (value, executable.upload(vector([value; 4])).unwrap())).collect();
    for (value, argument) in arguments[..2].iter().cycle().take(8) {
        assert_eq!(run(&executable, argument), [value + 11; 4]);
    }
    assert_eq!(rig.log.take(["begin_capture", "replay", "destroy_graph"]), [2, 6, 0]);
    for (value, argument) in &arguments[2..] {
        assert_eq!(run(&executable, argument), [value + 11; 4]);
    }
    assert_eq!(rig.log.take(["begin_capture", "destroy_graph"]), [0, 2]);
}

#[test]
fn calls_that_donate_different_arguments_do_not_share_a_graph() {
    let (rig, options) = (Rig::new(), ExecuteOptions::default());
    let shapes = vec![ArrayShape::new(ElementType::S32, &[4]); 3];
    let middle = Slice { allocation: Allocation::Parameter(1), ..INPUT };
    let thunks = vec![add(middle, TEMP, 1), add(TEMP, TEMP, 10), copy(TEMP, OUTPUT)];
    let signature = Signature::new(&shapes, &shapes[..2], &[(0, 0), (1, 2)]).unwrap();
    let executable = rig.try_load(program(thunks), signature).unwrap();
    let [p, q, mut first] = [100, 200, 0].map(|value| executable.upload(vector([value; 4])).unwrap());
    let mut second = None;
    for _ in 0..3 {
        drop(second.take());
        let mut results = executable.execute_resident(vec![first.into(), (&p).into(), (&q).into()], &options).unwrap();
        (second, first) = (results.pop(), results.remove(0));
        assert_eq!(values(&first), [111; 4]);
    }
    // This call has the same buffers in the same order, but the one that is missing from the arguments is the last.
    drop(first);
    let results = executable.execute_resident(vec![(&p).into(), (&q).into(), second.unwrap().into()], &options);
    assert_eq!(values(&results.unwrap()[0]), [211; 4]);
}

#[test]
fn counted_loops_make_every_trip_and_read_nothing_back() {
    for (outer, inner) in [(0, 5), (5, 0), (1, 1), (3, 7), (2, 128), (129, 1), (3, 300), (70, 9)] {
        let rig = Rig::new();
        let body = vec![add(OUTPUT, OUTPUT, 10_000), repeat(inner, vec![add(OUTPUT, OUTPUT, 1)])];
        let executable = rig.load(vec![copy(INPUT, OUTPUT), repeat(outer, body), repeat(u64::MAX, Vec::new())]);
        for _ in 0..3 {
            assert_eq!(run(&executable, vector([0; 4])), [(outer * (10_000 + inner)) as i32; 4]);
            assert_eq!(rig.log.take(["download"]), [1]);
        }
    }
}

#[test]
fn a_long_counted_loop_replays_many_trips_at_a_time() {
    let rig = Rig::new();
    let executable = rig.load(vec![copy(INPUT, OUTPUT), repeat(1280, vec![add(OUTPUT, OUTPUT, 1)])]);
    for calls in [[256, 9], [0, 10]] {
        assert_eq!(run(&executable, vector([0; 4])), [1280; 4]);
        assert_eq!(rig.log.take(["launch", "replay"]), calls);
    }
}

#[test]
fn loops_and_conditionals_follow_values_on_the_device() {
    let body = vec![add(TEMP, TEMP, -1), add(OUTPUT, OUTPUT, 2), add(OUTPUT, OUTPUT, 3)];
    let predicate = Slice { offset_bytes: 16, ..TEMP };
    let count_down = thunk(ThunkKind::While { condition: vec![copy(TEMP, predicate)], predicate, body });
    let branches = [1000, 2000, 3000].map(|amount| vec![add(OUTPUT, OUTPUT, amount)]).into();
    let branch = thunk(ThunkKind::Conditional { index: Slice { offset_bytes: 4, size_bytes: 4, ..INPUT }, branches });
    let executable =
        Rig::new().load(vec![copy(CONSTANT, OUTPUT), repeat(2, vec![copy(INPUT, TEMP), count_down]), branch]);
    for (trips, index, expected) in [(0, 0, 1010), (4, 1, 2050), (1, 2, 3020), (7, 3, 3080), (0, -1, 3010)] {
        assert_eq!(run(&executable, vector([trips, index, 0, 0]))[0], expected);
    }
}

#[test]
fn a_fault_names_its_instruction_and_spares_the_next_run() {
    let faulty = Thunk { name: "faulty.1".into(), ..add(TEMP, OUTPUT, 0) };
    let branches = vec![vec![copy(INPUT, OUTPUT)], vec![faulty]];
    let executable = Rig::new().load(vec![thunk(ThunkKind::Conditional { index: INPUT, branches })]);
    let error = executable.execute(vec![vector([1; 4]).into()], &ExecuteOptions::default()).unwrap_err();
    assert!(error.to_string().starts_with("faulty.1: "), "{error}");
    assert_eq!(run(&executable, vector([0, 1, 2, 3])), [0, 1, 2, 3]);
}

#[test]
fn products_are_right_in_every_transposition_and_with_gaps() {
    let (batch, rows, columns, depth) = (2, 3, 4, 5);
    let operands = [1, 3].map(|factor| (0..100).map(|index| (index * factor % 17) as f32).collect::<Vec<_>>());
    let buffers = operands.each_ref().map(|operand| Buffer::from_slice(&[100], operand).unwrap());
    for (lhs_transposed, rhs_transposed) in [(false, false), (false, true), (true, false), (true, true)] {
        let matrices = |parameter, is_transposed, leading_stride, batch_stride| {
            let slice = Slice { allocation: Allocation::Parameter(parameter), offset_bytes: 4, size_bytes: 396 };
            Matrices { slice, is_transposed, leading_stride, batch_stride }
        };
        let (lhs, rhs) = (matrices(0, lhs_transposed, 6, 40), matrices(1, rhs_transposed, 7, 45));
        let (output, f32) = (Slice { size_bytes: 96, ..OUTPUT }, ElementType::F32);
        let gemm = Gemm {
            batch,
            rows,
            columns,
            depth,
            lhs,
            rhs,
            operand_type: f32,
            output,
            output_type: f32,
            allows_tf32: false,
        };
        let shapes = [100, 100, 24].map(|length| ArrayShape::new(f32, &[length]));
        let signature = Signature::new(&shapes[..2], &shapes[2..], &[]).unwrap();
        let executable =
            Rig::new().try_load(program(vec![thunk(ThunkKind::Op(GpuOp::Gemm(gemm.into())))]), signature).unwrap();
        let results = executable.execute(buffers.iter().map(Into::into).collect(), &ExecuteOptions::default()).unwrap();

        let at = |operand: usize, matrices: Matrices, [position, first, second]: [usize; 3]| {
            let (strided, contiguous) = if matrices.is_transposed { (second, first) } else { (first, second) };
            operands[operand][1 + position * matrices.batch_stride + strided * matrices.leading_stride + contiguous]
        };
        for (index, &actual) in results[0].as_slice::<f32>().unwrap().iter().enumerate() {
            let (position, row, column) = (index / (rows * columns), index / columns % rows, index % columns);
            let terms = (0..depth).map(|k| at(0, lhs, [position, row, k]) * at(1, rhs, [position, k, column]));
            assert_eq!(actual, terms.sum::<f32>());
        }
    }
}

#[test]
fn tf32_is_used_only_where_it_is_allowed() {
    let value = 1.0 + 2f32.powi(-20);
    for (allows_tf32, expected) in [(false, value * value), (true, 1.0)] {
        let lhs = Matrices {
            slice: Slice { size_bytes: 4, ..INPUT },
            is_transposed: false,
            leading_stride: 1,
            batch_stride: 0,
        };
        let (output, f32) = (Slice { size_bytes: 4, ..OUTPUT }, ElementType::F32);
        let gemm = Gemm {
            batch: 1,
            rows: 1,
            columns: 1,
            depth: 1,
            lhs,
            rhs: lhs,
            operand_type: f32,
            output,
            output_type: f32,
            allows_tf32,
        };
        let executable = Rig::new().load(vec![thunk(ThunkKind::Op(GpuOp::Gemm(gemm.into())))]);
        assert_eq!(run(&executable, vector([value.to_bits() as i32; 4]))[0] as u32, expected.to_bits());
    }
}
