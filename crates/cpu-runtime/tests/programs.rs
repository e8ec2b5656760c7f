//! Loading, validation and control flow.

mod common;

use common::*;
use cpu_runtime::program::Allocation::{Constant, Parameter, Result as Output, Temp};
use cpu_runtime::program::*;
use cpu_runtime::{CpuExecutable, LoadError};
use executable::{
    Buffer, CustomCallRegistry, Exchange, Executable, ExecuteError, ExecuteOptions, Pattern, Platform, Signature,
};
use hlo_ir::ElementType::{F32, F64, S32};
use hlo_ir::{ArrayShape, ElementType, FftType};
use proptest::prelude::*;

fn call(name: &str, from: Slice, to: Slice, items: usize) -> ThunkKind {
    let call = KernelCall::new(kernel(name), vec![from], vec![to]);
    ThunkKind::Op(CpuOp::Kernel { call, items: items as u64, grain: 8, scratch_bytes: 0 })
}

fn unary(element_type: ElementType, count: usize, aliases: &[(usize, usize)]) -> Signature {
    let shapes = [ArrayShape::new(element_type, &[count])];
    Signature::new(&shapes, &shapes, aliases).unwrap()
}

fn load_unary(program: Program, element_type: ElementType, count: usize) -> Result<CpuExecutable, LoadError> {
    load(program, unary(element_type, count, &[]), &CustomCallRegistry::new())
}

fn run<T: executable::Element>(executable: &CpuExecutable, input: &[T], options: &ExecuteOptions) -> Vec<T> {
    let input = Buffer::from_slice(&[input.len()], input).unwrap();
    executable.execute(vec![(&input).into()], options).unwrap()[0].as_slice().unwrap().to_vec()
}

#[test]
fn code_reaches_its_data_and_imports() {
    let program = program([call("use_imports", slice(Parameter(0), 12), slice(Output(0), 12), 1)]);
    assert_eq!(run(&load_unary(program, F32, 3).unwrap(), &[9.5f32, 2.0, 7.0], &threads(1)), [2.0, 10.0, 7.0]);
}

#[test]
fn many_threads_run_parallel_kernels_and_copies_at_once() {
    const COUNT: usize = 50_001;
    let [input, temp, output] = [Parameter(0), Temp, Output(0)].map(|allocation| slice(allocation, 4 * COUNT));
    let steps = [ThunkKind::Copy { from: input, to: temp }, call("increment", temp, output, COUNT)];
    let (executable, options) =
        (load_unary(Program { temp_bytes: 4 * COUNT, ..program(steps) }, S32, COUNT).unwrap(), threads(3));
    std::thread::scope(|scope| {
        for first in 0..8 {
            let (executable, options) = (&executable, &options);
            scope.spawn(move || {
                let input: Vec<i32> = (first..).take(COUNT).collect();
                (0..20)
                    .for_each(|_| assert!(run(executable, &input, options).into_iter().eq((first + 1..).take(COUNT))));
            });
        }
    });
}

#[test]
fn a_loop_updates_a_donated_argument_and_copies_a_borrowed_one() {
    let (counter, predicate) = (slice(Output(0), 4), slice(Temp, 1));
    let (condition, body) =
        (thunks([call("is_below_ten", counter, predicate, 1)]), thunks([call("increment", counter, counter, 1)]));
    let program = program([ThunkKind::While { condition, predicate, body }]);
    let executable = load(program, unary(S32, 1, &[(0, 0)]), &CustomCallRegistry::new()).unwrap();
    assert_eq!(run(&executable, &[12], &threads(1)), [12]);
    let argument = Buffer::from_slice(&[1], &[3]).unwrap();
    let borrowed = executable.execute(vec![(&argument).into()], &threads(1)).unwrap();
    assert_eq!((argument.as_slice(), borrowed[0].as_slice()), (Ok(&[3][..]), Ok(&[10][..])));
    let address = argument.as_bytes().as_ptr();
    let donated = executable.execute(vec![argument.into()], &threads(1)).unwrap();
    assert_eq!((donated[0].as_bytes().as_ptr(), donated[0].as_slice()), (address, Ok(&[10][..])));
    assert!(matches!(executable.execute(vec![], &threads(1)), Err(ExecuteError::Argument(_))));
}

#[test]
fn an_index_out_of_range_takes_the_last_branch() {
    let branch = |index: usize| {
        thunks([ThunkKind::Copy {
            from: Slice { offset_bytes: 4 * index, ..slice(Constant(0), 4) },
            to: slice(Output(0), 4),
        }])
    };
    let mut program =
        program([ThunkKind::Conditional { index: slice(Parameter(0), 4), branches: (0..3).map(branch).collect() }]);
    let misaligned = [&[0][..], bytemuck::cast_slice(&[10, 11, 12])].concat();
    program.constants.push(bytes::Bytes::from(misaligned).slice(1..));
    let executable = load_unary(program, S32, 1).unwrap();
    assert_eq!([0, 1, 2, 3, -1].map(|index| run(&executable, &[index], &threads(1))[0]), [10, 11, 12, 12, 12]);
}

fn custom_call(target: &str, operand: Slice, result: Slice) -> ThunkKind {
    let array = |slice| vec![(ArrayShape::new(S32, &[2]), slice)];
    let call = CustomCall {
        target: target.into(),
        backend_config: "{by = 5}".into(),
        operands: array(operand),
        results: array(result),
    };
    ThunkKind::Op(CpuOp::CustomCall(Box::new(call)))
}

#[test]
fn custom_calls_run_in_place_and_report_failures() {
    let mut registry = CustomCallRegistry::new();
    registry.register("add", Platform::Cpu, |call| {
        let by: i32 = call.site().attributes().integer("by")?;
        call.result_from_operand::<i32>(0, 0)?.iter_mut().for_each(|value| *value += by);
        Ok(())
    });
    registry.register("fail", Platform::Cpu, |_| Err("no luck".into()));
    let (input, output) = (slice(Parameter(0), 8), slice(Output(0), 8));
    let load = |first, second| {
        load(
            program([custom_call(first, input, output), custom_call(second, output, output)]),
            unary(S32, 2, &[]),
            &registry,
        )
    };
    assert_eq!(run(&load("add", "add").unwrap(), &[1, 2], &threads(1)), [11, 12]);
    let error =
        load("add", "fail").unwrap().execute(vec![Buffer::from_slice(&[2], &[1, 2]).unwrap().into()], &threads(1));
    assert_eq!(error.unwrap_err().to_string(), r#"step: custom call "fail" failed: no luck"#);
    assert!(load("x", "y").unwrap_err().to_string().ends_with(r#"["x", "y"]"#));
}

#[test]
fn damaged_programs_are_refused() {
    let (input, output) = (slice(Parameter(0), 64), slice(Output(0), 64));
    let copy = |from, to| ThunkKind::Copy { from, to };
    let at = |offset_bytes, slice| Slice { offset_bytes, ..slice };
    let dot = |damage: fn(&mut Contraction)| {
        let axis = |lhs_stride, rhs_stride| vec![Axis { size: 4, lhs_stride, rhs_stride }];
        let (rows, columns, depth) = (axis(4, 0), axis(0, 1), axis(1, 4));
        let mut contraction = Contraction {
            batch: vec![],
            rows,
            columns,
            depth,
            starts: vec![],
            lhs: input,
            lhs_type: F32,
            rhs: input,
            rhs_type: F32,
            output,
            output_type: F32,
            portable: false,
            padding: Vec::new(),
            allows_winograd: false,
            epilogue: None,
        };
        damage(&mut contraction);
        ThunkKind::Op(CpuOp::Contraction(Box::new(contraction)))
    };
    fn padding(row_axis: usize, before: usize, last: usize) -> Padding {
        Padding { row_axis, depth_axis: 0, before, last }
    }
    fn start(size: usize, index_type: ElementType) -> StartIndex {
        StartIndex { axis: Axis { size, lhs_stride: 0, rhs_stride: 2 }, index: slice(Temp, 4), index_type }
    }
    let sort = |length, element_bytes, key| {
        let order =
            SortOrder::Keys(vec![SortKey { input: key, encoding: KeyEncoding::NanLast(F32), descending: false }]);
        let (inputs, outputs) =
            (vec![SortInput { slice: input, element_bytes }], vec![SortOutput { slice: output, input: None }]);
        ThunkKind::Op(CpuOp::Sort(Box::new(Sort { outer: 1, length, inner: 1, inputs, order, outputs })))
    };
    let top_k = TopK {
        rows: 1,
        length: 2,
        k: 3,
        input: SortInput { slice: input, element_bytes: 4 },
        encoding: KeyEncoding::Signed,
        largest: true,
        values: output,
        indices: slice(Temp, 64),
    };
    let fft = Fft { fft_type: FftType::Rfft, real_type: F32, batch: 1, lengths: vec![16], input, output };
    let kernel = |reads: &[Slice], writes: &[Slice], alignments_bytes: &[usize], items| {
        let call = KernelCall {
            kernel: 0,
            reads: reads.into(),
            writes: writes.into(),
            alignments_bytes: alignments_bytes.into(),
        };
        ThunkKind::Op(CpuOp::Kernel { call, items, grain: 1, scratch_bytes: 0 })
    };
    let (low, shifted, flag) = (slice(Temp, 8), at(4, slice(Temp, 8)), slice(Allocation::StopFlag, 1));
    let allowed = [kernel(&[low], &[low], &[], 2), kernel(&[low, flag], &[shifted], &[8, 1, 4], 1)];
    assert!(load_unary(program(allowed), F32, 16).is_ok());
    let nest = |inner, _| ThunkKind::Conditional { index: input, branches: vec![thunks([inner])] };
    assert!(
        load_unary(program([dot(|_| ()), sort(16, 4, 0), (0..512).fold(copy(input, output), nest)]), F32, 16).is_ok()
    );
    let overlapping = |overlapped_thunks, during| {
        let exchange = Exchange { pattern: Pattern::AllGather, groups: vec![vec![0]], channel: 1 };
        let collective = Collective { exchange, input: low, output: at(8, low), overlapped_thunks };
        ThunkKind::Conditional {
            index: input,
            branches: vec![thunks([ThunkKind::Collective(collective.into()), during])],
        }
    };
    assert!(load_unary(program([overlapping(1, copy(low, at(16, low)))]), F32, 16).is_ok());
    let cases = [
        (overlapping(2, copy(input, output)), "overlaps 2 of 1 thunks"),
        (overlapping(1, copy(at(16, low), low)), "overlap at bytes 0..8"),
        (overlapping(1, copy(at(8, low), at(16, low))), "overlap at bytes 8..16"),
        (dot(|dot| dot.padding = vec![padding(1, 1, 2)]), "a padded axis does not exist"),
        (dot(|dot| dot.padding = vec![padding(0, 1, 2); 2]), "padded twice"),
        (dot(|dot| dot.padding = vec![padding(0, usize::MAX, 2)]), "do not reach"),
        (dot(|dot| dot.padding = vec![padding(0, 1, usize::MAX)]), "do not reach"),
        (
            CpuOp::Kernel { call: KernelCall::new(0, vec![], vec![]), items: 1, grain: 1, scratch_bytes: usize::MAX }
                .into(),
            "bytes of scratch memory",
        ),
        (copy(output, input), "writes to Parameter(0)"),
        (copy(at(1, input), output), "do not fit"),
        (copy(at(usize::MAX, input), output), "do not fit"),
        (copy(slice(Constant(0), 64), output), "no Constant(0)"),
        (copy(input, slice(Output(0), 8)), "copies 64 bytes to 8"),
        (copy(slice(Temp, 8), at(4, slice(Temp, 8))), "overlap"),
        (
            ThunkKind::Op(CpuOp::Kernel {
                call: KernelCall::new(99, vec![], vec![]),
                items: 1,
                grain: 1,
                scratch_bytes: 0,
            }),
            "no kernel 99",
        ),
        (kernel(&[low], &[shifted], &[], 2), "overlap at bytes 4..8"),
        (kernel(&[], &[low, shifted], &[], 1), "overlap at bytes 4..8"),
        (kernel(&[input], &[shifted], &[4, 8], 1), "offset 4 is not aligned"),
        (kernel(&[input], &[low], &[4], 1), "1 alignments for 2 arguments"),
        (kernel(&[input], &[low], &[4, 0], 1), "alignment of 0 bytes"),
        (kernel(&[], &[flag], &[], 1), "may read the stop flag"),
        (kernel(&[slice(Allocation::StopFlag, 2)], &[], &[], 1), "do not fit"),
        (copy(flag, slice(Temp, 1)), "only a kernel"),
        (ThunkKind::Conditional { index: input, branches: vec![] }, "no branch"),
        (ThunkKind::Conditional { index: at(2, slice(Temp, 4)), branches: vec![vec![]] }, "not aligned"),
        (ThunkKind::While { condition: vec![], predicate: slice(Temp, 0), body: vec![] }, "needs 1 bytes"),
        ((0..513).fold(copy(input, output), nest), "more than 512"),
        (dot(|dot| dot.depth[0].rhs_stride = 5), "needs 76 bytes"),
        (dot(|dot| dot.depth[0].lhs_stride = usize::MAX), "too large"),
        (dot(|dot| dot.batch.push(Axis { size: 2, lhs_stride: 0, rhs_stride: 0 })), "needs 128 bytes"),
        (dot(|dot| dot.rows[0].size = 0), "empty"),
        (dot(|dot| dot.rows[0].rhs_stride = 1), "row axis"),
        (dot(|dot| dot.lhs_type = F64), "operand of f64"),
        (dot(|dot| dot.lhs = dot.output), "overlap"),
        (dot(|dot| dot.starts.push(start(2, ElementType::S32))), "needs 72 bytes"),
        (dot(|dot| dot.starts.push(start(0, ElementType::S32))), "empty"),
        (dot(|dot| dot.starts.push(start(1, ElementType::S64))), "needs 8 bytes"),
        (dot(|dot| dot.starts.push(start(1, F32))), "cannot be of type f32"),
        (sort(17, 4, 0), "needs 68 bytes"),
        (sort(16, 3, 0), "3 bytes"),
        (sort(16, 2, 0), "ordered as f32"),
        (sort(16, 4, 1), "no input 1"),
        (ThunkKind::Op(CpuOp::TopK(Box::new(top_k))), "3 elements of 2"),
        (ThunkKind::Op(CpuOp::Fft(Box::new(fft))), "needs 72 bytes"),
    ];
    for (kind, reason) in cases {
        let message = load_unary(program([kind]), F32, 16).unwrap_err().to_string();
        assert!(message.starts_with("thunk \"step\"") && message.contains(reason), "{message} lacks {reason}");
    }
}

#[test]
fn damaged_objects_are_refused() {
    let refusal = |damage: &dyn Fn(&mut Vec<u8>)| {
        let mut program = program([]);
        let mut object = program.objects[1].to_vec();
        damage(&mut object);
        program.objects[1] = object.into();
        load_unary(program, F32, 1).unwrap_err().to_string()
    };
    let rename = |name: &'static [u8]| {
        move |object: &mut Vec<u8>| {
            let position = object.windows(name.len()).position(|window| window == name).unwrap();
            object[position] = b'X';
        }
    };
    assert!(refusal(&|object| object[18] = 40).contains("ELF machine 40"));
    assert!(refusal(&rename(b"fmodf")).contains("imports \"Xmodf\""));
    assert!(refusal(&rename(b"is_below_ten")).contains("no kernel named \"is_below_ten\""));
    for length in 0..program([]).objects[1].len() {
        assert!(refusal(&|object| object.truncate(length)).starts_with("object 1"));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_change_to_an_object_loads_or_names_it(changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..20)) {
        let mut program = program([]);
        let mut object = program.objects[0].to_vec();
        changes.into_iter().for_each(|(position, byte)| *position.get_mut(&mut object) = byte);
        program.objects[0] = object.into();
        if let Err(error) = load_unary(program, F32, 1) {
            prop_assert!(error.to_string().starts_with("object 0"));
        }
    }
}
