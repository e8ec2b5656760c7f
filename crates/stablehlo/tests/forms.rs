//! Every form of a program gives the same module, with its names, locations, donations and shardings.

use bytes::Bytes;
use hlo_ir::sharding::MeshRef;
use hlo_ir::{ArrayShape, ElementType, Instruction, Module, Op};
use stablehlo::{ErrorKind, Program};

fn bytes(file: &str) -> Bytes {
    std::fs::read(format!("{}/tests/data/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap().into()
}

fn read(file: &str) -> Program {
    assert!(stablehlo::is_stablehlo(&bytes(file)), "{file}");
    Program::read(bytes(file)).unwrap_or_else(|error| panic!("{file}: {error}"))
}

fn module(file: &str) -> Module {
    read(file).specialize_sizes(&[]).unwrap_or_else(|error| panic!("{file}: {error}"))
}

fn instructions(module: &Module) -> impl Iterator<Item = &Instruction> {
    module.computations().iter().flat_map(|computation| computation.instructions())
}

/// The instructions without their locations, which MLIR fills in where the text has none.
fn without_locations(module: &Module) -> Vec<Instruction> {
    let strip = |instruction: &Instruction| {
        let mut annotations = instruction.annotations.as_deref().cloned().unwrap_or_default();
        annotations.metadata = Default::default();
        Instruction { annotations: Some(annotations.into()), ..instruction.clone() }
    };
    instructions(module).map(strip).collect()
}

const OPS: [&str; 5] = ["ops.mlir", "ops.generic.mlir", "ops.mlirbc", "ops.1.3.0.vhlo", "ops.1.25.0.vhlo"];
const SHARDED: [&str; 4] = ["sharded.mlir", "sharded.generic.mlir", "sharded.mlirbc", "sharded.1.25.0.vhlo"];
const RESOURCE: [&str; 3] = ["resource.mlir", "resource.generic.mlir", "resource.mlirbc"];

#[test]
fn all_forms_agree() {
    for files in [&OPS[..], &SHARDED, &RESOURCE] {
        let first = module(files[0]);
        for file in &files[1..] {
            let other = module(file);
            assert_eq!(first.config(), other.config(), "{file}");
            assert_eq!(without_locations(&first), without_locations(&other), "{file}");
        }
    }
}

#[test]
fn hlo_is_not_taken_for_stablehlo() {
    for hlo in ["HloModule m", "ENTRY e { x = f32[] parameter(0) }", "module { x = f32[] parameter(0) }", "\n\x01m", ""]
    {
        assert!(!stablehlo::is_stablehlo(hlo.as_bytes()), "{hlo}");
    }
}

#[test]
fn locations_become_metadata_and_names() {
    for file in OPS {
        let (program, module) = (read(file), module(file));
        let names: Vec<_> = program.parameters().iter().map(|parameter| parameter.name().unwrap()).collect();
        assert_eq!(names, ["x", "m", "i"], "{file}");
        assert_eq!(module.result_names(), [Some("result['sum']".to_owned()), None, None, None, None], "{file}");
        let sum = module.entry().instructions().iter().find(|found| found.op.name() == "add").unwrap();
        let metadata = &sum.annotations.as_ref().unwrap().metadata;
        assert_eq!((&*metadata.op_name, &*metadata.source_file, metadata.source_line), ("jit(f)/add", "model.py", 7));
    }
}

#[test]
fn donations_become_aliases() {
    let module = module("ops.mlir");
    let pairs: Vec<_> = module.config().aliases.iter().map(|alias| (alias.parameter, alias.output[0])).collect();
    assert_eq!(pairs, [(0, 0), (1, 1)]);
}

#[test]
fn a_custom_call_keeps_typed_attributes_and_layouts() {
    let module = module("ops.1.25.0.vhlo");
    let calls =
        instructions(&module).filter_map(|found| if let Op::CustomCall(call) = &found.op { Some(call) } else { None });
    // The composite `chlo.erf` became the op, so its decomposition's call is not among them.
    let [call] = calls.collect::<Vec<_>>()[..] else { panic!("expected one custom call") };
    let config = &call.backend_config;
    assert_eq!((config.integer("mode"), config.string("name"), config.float("scale")), (Ok(76), Ok("a\"b"), Ok(0.5)));
    assert_eq!(config.integers("taps"), Ok(vec![1, -2]));
    assert_eq!(call.operand_layouts.as_ref().unwrap()[0].to_string(), "f32[2,2]{0,1}");
    assert_eq!(call.aliases.len(), 1);
}

#[test]
fn binary_constants_are_not_copied() {
    for (file, shape) in [("resource.mlirbc", "s32[4]"), ("ops.mlirbc", "f32[4]"), ("ops.1.25.0.vhlo", "f32[4]")] {
        let input = bytes(file);
        let module = Program::read(input.clone()).unwrap().specialize_sizes(&[]).unwrap();
        let data = instructions(&module).find_map(|found| match &found.op {
            Op::Constant(literal) if literal.shape().to_string() == shape => Some(literal.bytes()),
            _ => None,
        });
        assert!(input.as_ptr_range().contains(&data.unwrap().as_ptr()), "{file}");
    }
}

#[test]
fn shardings_are_typed_and_survive_hlo_text() {
    let module = module("sharded.1.25.0.vhlo");
    let shardings = |module: &Module| -> Vec<_> {
        let annotations = module.entry().instructions().iter().filter_map(|found| found.annotations.as_ref());
        annotations.flat_map(|annotations| annotations.shardy_shardings.clone()).collect()
    };
    let all = shardings(&module);
    assert_eq!(all.len(), 6);
    assert!(matches!(&all[0].mesh, MeshRef::Inline(mesh) if mesh.axes.len() == 2));
    let [rows, columns] = &all[0].axes.dimensions[..] else { panic!("expected two dimensions") };
    assert_eq!((rows.axes[0].sub_axis.unwrap().size, columns.is_open, columns.priority), (2, true, Some(1)));
    assert_eq!(shardings(&hlo_ir::parse_text(&module.to_string()).unwrap()), all);
    assert!(hlo_ir::check_devices(&module).unwrap_err().to_string().contains("SPMD partitioner"));

    let groups = instructions(&module)
        .find_map(|found| if let Op::Collective(op) = &found.op { Some(&op.groups) } else { None });
    assert_eq!(groups.unwrap(), &[[0, 4, 1, 5], [2, 6, 3, 7]]);
}

#[test]
fn an_export_takes_every_leaf_of_its_arguments() {
    let program = read("step.export");
    let described = program.parameters().iter().map(|parameter| format!("{}: {parameter}", parameter.name().unwrap()));
    let expected = [
        "params['layers'][0]: f32[2, 2]",
        "params['unused']: bf16[3]",
        "args[1]: u32[2]",
        "x: f32[2, 2]",
        "scale: f32[]",
    ];
    assert_eq!(described.collect::<Vec<_>>(), expected);
    let results: Vec<_> = module("step.export").result_names().into_iter().flatten().collect();
    assert_eq!(results, ["result['parts'][0]", "result['parts'][1]", "result['y']"]);
    let module = module("step.export");
    assert_eq!(module.entry().parameters().len(), 5);
    assert_eq!(module.config().aliases[0].parameter, 3);
}

#[test]
fn symbolic_shapes_are_listed_and_checked() {
    let program = read("ragged.export");
    assert_eq!(program.variables(), ["b", "n"]);
    assert_eq!(program.parameters()[0].to_string(), "f32[2*b, n]");
    let shapes = |rows| [ArrayShape::new(ElementType::F32, &[rows, 3]), ArrayShape::scalar(ElementType::S32)];
    assert_eq!(program.specialize(&shapes(4)).unwrap(), program.specialize_sizes(&[("n", 3), ("b", 2)]).unwrap());
    for (result, message) in [
        (program.specialize(&shapes(5)), "Division had remainder 1 when computing the value of 'b'"),
        (program.specialize_sizes(&[("b", 0), ("n", 3)]), "Expected value >= 1 for dimension variable 'b'"),
        (program.specialize_sizes(&[]), "symbolic dimensions, which need sizes: b, n"),
        (program.specialize_sizes(&[("b", 1), ("m", 3)]), "are b, n, but sizes are given for b, m"),
        (program.specialize(&shapes(4)[..1]), "expected 2 arguments, found 1"),
        (
            program.specialize(&[shapes(4)[1].clone(), shapes(4)[1].clone()]),
            "argument 0 (`x`) should be f32[2*b, n], but is s32[]",
        ),
    ] {
        let error = result.unwrap_err();
        assert!(error.kind() == ErrorKind::Sizes && error.to_string().contains(message), "{error}");
    }
}

#[test]
fn a_program_can_be_shared_between_threads() {
    let program = read("ragged.export");
    let rows = std::thread::scope(|scope| {
        let module = scope.spawn(|| program.specialize_sizes(&[("b", 4), ("n", 1)])).join().unwrap().unwrap();
        module.entry()[module.entry().parameters()[0]].array().dims()[0]
    });
    assert_eq!(rows, 8);
}
