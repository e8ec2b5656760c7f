//! StableHLO computes what its specification says. The crate `stablehlo` tests the forms and the errors.

use helio::{Buffer, Client, ErrorKind, ExecuteOptions, Module};

const RAGGED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/crates/stablehlo/tests/data/ragged.export");

fn run(module: Module, arguments: Vec<Buffer>) -> Vec<Buffer> {
    let arguments = arguments.into_iter().map(Into::into).collect();
    Client::cpu().interpret(module).unwrap().execute(arguments, &ExecuteOptions::default()).unwrap()
}

/// Runs `body`, which computes `%r` of the type `result`, and returns that as `f64`.
fn evaluate(body: &str, result: &str) -> Vec<f64> {
    let wide = format!("{}xf64>", result.rsplit_once('x').unwrap().0);
    let text = format!(
        "func.func @main() -> {wide} {{ {body} %w = stablehlo.convert %r : ({result}) -> {wide} return %w : {wide} }}"
    );
    run(Module::from_text(&text).unwrap(), Vec::new())[0].as_slice().unwrap().to_vec()
}

#[test]
fn special_functions_have_their_known_values() {
    use std::f64::consts::PI;
    let cases: [(&str, &[&str], [f64; 3]); 7] = [
        ("erfc", &["-2.0, 0.5, 3.0"], [1.9953222650189528, 0.4795001221869535, 2.209049699858544e-5]),
        ("erf_inv", &["-0.5, 0.9990234375, 1.0"], [-0.4769362762044699, 2.3314677736219475, f64::INFINITY]),
        ("bessel_i1e", &["-1.0, 0.0, 10.0"], [-0.2079104153497085, 0.0, 0.12126268138445552]),
        ("zeta", &["2.0, 4.0, 1.0", "1.0, 1.0, 1.0"], [PI * PI / 6.0, PI.powi(4) / 90.0, f64::INFINITY]),
        ("polygamma", &["0.0, 1.0, 2.0", "1.0, 0.5, 1.0"], [-0.5772156649015329, PI * PI / 2.0, -2.4041138063191885]),
        ("atan", &["1.0, 0.0, -1.0"], [PI / 4.0, 0.0, -PI / 4.0]),
        ("square", &["1.5, 0.0, -3.0"], [2.25, 0.0, 9.0]),
    ];
    for (element, tolerance) in [("f32", 1e-5), ("f64", 1e-13)] {
        let t = format!("tensor<3x{element}>");
        for (name, operands, expected) in cases {
            let constant = |(number, values)| format!("%{number} = stablehlo.constant dense<[{values}]> : {t} ");
            let constants: String = operands.iter().enumerate().map(constant).collect();
            let rest = if operands.len() == 1 { format!("%0 : {t}") } else { format!("%0, %1 : {t}, {t}") };
            let actual = evaluate(&format!("{constants} %r = chlo.{name} {rest} -> {t}"), &t);
            let is_close = |(a, e): (&f64, f64)| *a == e || (a - e).abs() <= tolerance * e.abs();
            assert!(actual.iter().zip(expected).all(is_close), "{name} of {element}: {actual:?}");
        }
    }
}

#[test]
fn next_after_steps_through_zero() {
    let body = "%x = stablehlo.constant dense<[1.0, -1.0, 0.0, 2.0]> : tensor<4xf32>
        %y = stablehlo.constant dense<[2.0, 2.0, -1.0, 2.0]> : tensor<4xf32>
        %r = chlo.next_after %x, %y : tensor<4xf32>, tensor<4xf32> -> tensor<4xf32>";
    assert_eq!(
        evaluate(body, "tensor<4xf32>"),
        [1f32.next_up(), (-1f32).next_up(), 0f32.next_down(), 2.0].map(f64::from)
    );
}

#[test]
fn quantized_ops_round_and_saturate() {
    let (axis, whole) = (
        "tensor<3x!quant.uniform<i8:f32:0, {0.5:-3, 0.25, 1.0:100}>>",
        "tensor<3x!quant.uniform<u8<0:20>:f32, 2.0:1>>",
    );
    let body = format!(
        "%x = stablehlo.constant dense<[1.3, -40.0, 50.0]> : tensor<3xf32>
        %q = stablehlo.uniform_quantize %x : (tensor<3xf32>) -> {axis}
        %s = stablehlo.add %q, %q : ({axis}, {axis}) -> {whole}
        %a = stablehlo.uniform_dequantize %q : ({axis}) -> tensor<3xf32>
        %b = stablehlo.uniform_dequantize %s : ({whole}) -> tensor<3xf32>
        %r = stablehlo.concatenate %a, %b, dim = 0 : (tensor<3xf32>, tensor<3xf32>) -> tensor<6xf32>"
    );
    assert_eq!(evaluate(&body, "tensor<6xf32>"), [1.5, -32.0, 27.0, 2.0, -2.0, 38.0]);
}

#[test]
fn ops_that_hlo_lacks_are_spelled_with_others() {
    let constants = "%m = stablehlo.constant dense<[[1, 2, 3], [4, 5, 6]]> : tensor<2x3xi32>
        %v = stablehlo.constant dense<[2, 0]> : tensor<2xi32>";
    let operands = "(tensor<2x3xi32>, tensor<2xi32>)";
    for (op, result, expected) in [
        (format!("stablehlo.einsum %m, %v, config = \"ij,i->j\" : {operands}"), "tensor<3xi32>", &[2.0, 4.0, 6.0][..]),
        ("stablehlo.unary_einsum %m, config = \"ij->i\" : (tensor<2x3xi32>)".into(), "tensor<2xi32>", &[6.0, 15.0]),
        (
            format!("\"stablehlo.torch_index_select\"(%m, %v) {{dim = 1, batch_dims = 1}} : {operands}"),
            "tensor<2xi32>",
            &[3.0, 4.0],
        ),
        (
            format!("chlo.broadcast_add %m, %v {{broadcast_dimensions = array<i64: 0>}} : {operands}"),
            "tensor<2x3xi32>",
            &[3.0, 4.0, 5.0, 4.0, 5.0, 6.0],
        ),
    ] {
        assert_eq!(evaluate(&format!("{constants} %r = {op} -> {result}"), result), expected, "{op}");
    }
}

#[test]
fn a_slice_has_a_known_size_if_its_limit_repeats_its_start() {
    let (one, all) = ("tensor<1xi32>", "tensor<5xi32>");
    let body = format!(
        "%x = stablehlo.iota dim = 0 : {all}
        %two = stablehlo.constant dense<2> : tensor<i32>
        %unknown = stablehlo.optimization_barrier %two : tensor<i32>
        %start = stablehlo.reshape %unknown : (tensor<i32>) -> {one}
        %again = stablehlo.reshape %unknown : (tensor<i32>) -> {one}
        %size = stablehlo.constant dense<3> : {one}
        %stride = stablehlo.constant dense<2> : {one}
        %limit = stablehlo.add %size, %again : {one}
        %r = stablehlo.real_dynamic_slice %x, %start, %limit, %stride : ({all}, {one}, {one}, {one}) -> tensor<?xi32>"
    );
    assert_eq!(evaluate(&body, "tensor<?xi32>"), [2.0, 4.0]);
}

#[test]
fn booleans_may_be_splats_or_come_from_complex_numbers() {
    let body = "%all = stablehlo.constant dense<true> : tensor<3xi1>
        %z = stablehlo.constant dense<[(1.0, 0.0), (0.0, 1.0), (2.0, 2.0)]> : tensor<3xcomplex<f32>>
        %real = stablehlo.convert %z : (tensor<3xcomplex<f32>>) -> tensor<3xi1>
        %r = stablehlo.and %all, %real : tensor<3xi1>";
    assert_eq!(evaluate(body, "tensor<3xi1>"), [1.0, 0.0, 1.0]);
}

#[test]
fn a_symbolic_export_runs_at_each_size() {
    let program = stablehlo::Program::read(std::fs::read(RAGGED).unwrap().into()).unwrap();
    for (b, n) in [(1, 1), (1, 4), (3, 2)] {
        let module = Module::from_text(&program.specialize_sizes(&[("b", b), ("n", n)]).unwrap().to_string()).unwrap();
        let x: Vec<f32> = (0..2 * b * n).map(|index| index as f32).collect();
        let results =
            run(module, vec![Buffer::from_slice(&[2 * b, n], &x).unwrap(), Buffer::from_slice(&[], &[1]).unwrap()]);
        let expected: [Vec<usize>; 6] = [
            (1..=n).map(|index| 2 * index).collect(),
            (0..b).map(|row| 2 * row * n + n).collect(),
            std::iter::repeat_n(0, n).chain(1..=n).collect(),
            (0..x.len()).rev().take(n).map(|index| 2 * index).collect(),
            (0..n).map(|index| index * (index + 1) / 2).collect(),
            (n..2 * n).collect(),
        ];
        for (result, expected) in results.iter().zip(expected) {
            let expected: Vec<_> = expected.into_iter().map(|value| value as f32).collect();
            assert_eq!(result.as_slice::<f32>().unwrap(), expected, "b = {b}, n = {n}");
        }
    }
}

#[test]
fn the_facade_names_the_file_and_the_position() {
    let error = Module::from_file(RAGGED).unwrap_err();
    assert_eq!(error.to_string(), format!("{RAGGED}: the program has symbolic dimensions, which need sizes: b, n"));
    let error = Module::from_text("func.func @main() {\n  %0 = stablehlo.frob : tensor<f32>\n  return\n}").unwrap_err();
    assert_eq!((error.kind(), error.position()), (ErrorKind::Unsupported, Some((2, 3))));
}

#[test]
fn a_function_is_copied_for_its_sizes_and_not_for_other_integers() {
    let (scalar, one, any) = ("tensor<i32>", "tensor<1xi32>", "tensor<?xi32>");
    let call = |step| {
        format!(
            "%c{step} = stablehlo.constant dense<{step}> : {scalar}
            %x{step} = call @step(%size, %c{step}, %x{}) : ({one}, {scalar}, {any}) -> {any}\n",
            step - 1
        )
    };
    let text = format!(
        "sdy.mesh @mesh = <[\"x\"=1]>
        func.func @main() -> {any} {{
            %plain = stablehlo.constant dense<3> : {one}
            %size = sdy.sharding_constraint %plain <@mesh, [{{}}]> : {one}
            %x0 = stablehlo.dynamic_iota %size, dim = 0 : ({one}) -> {any}
            {} return %x10 : {any}
        }}
        func.func @step({one}, {scalar}, {any}) -> {any} {{ ^bb0(%size: {one}, %step: {scalar}, %x: {any}):
            %all = stablehlo.dynamic_broadcast_in_dim %step, %size, dims = [] : ({scalar}, {one}) -> {any}
            %sum = stablehlo.add %x, %all : {any}
            return %sum : {any}
        }}",
        String::from_iter((1..=10).map(call))
    );
    let module = Module::from_text(&text).unwrap();
    assert_eq!(module.to_string().matches(" broadcast(").count(), 1, "{module}");
    assert_eq!(run(module, Vec::new())[0].as_slice::<i32>().unwrap(), [55, 56, 57]);
}

#[test]
fn select_and_scatter_may_add_in_a_wider_type() {
    let (narrow, wide) = ("tensor<i8>", "tensor<i32>");
    let body = format!(
        "%x = stablehlo.constant dense<[1, 5, 2]> : tensor<3xi8>
        %source = stablehlo.constant dense<100> : tensor<2xi8>
        %zero = stablehlo.constant dense<0> : {narrow}
        %r = \"stablehlo.select_and_scatter\"(%x, %source, %zero) ({{ ^bb0(%a: {narrow}, %b: {narrow}):
            %keeps = stablehlo.compare GE, %a, %b : ({narrow}, {narrow}) -> tensor<i1>
            stablehlo.return %keeps : tensor<i1>
        }}, {{ ^bb0(%a: {wide}, %b: {wide}):
            %sum = stablehlo.add %a, %b : {wide}
            stablehlo.return %sum : {wide}
        }}) {{window_dimensions = array<i64: 2>}} : (tensor<3xi8>, tensor<2xi8>, {narrow}) -> tensor<3xi32>"
    );
    assert_eq!(evaluate(&body, "tensor<3xi32>"), [0.0, 200.0, 0.0]);
}
