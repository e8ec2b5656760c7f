//! Parameters and results by name, and weights that are bound before compiling.

use helio::ElementType::F32;
use helio::builder::Builder;
use helio::{Argument, Buffer, Client, CompileOptions, Compiled, ExecuteOptions, Module, Signature};

use crate::support::{numbers, parse, run};

fn vector(elements: &[f32]) -> Buffer {
    Buffer::from_slice(&[elements.len()], elements).unwrap()
}

fn parameter_names(signature: &Signature) -> Vec<Option<&str>> {
    (0..signature.parameters().len()).map(|position| signature.parameter_name(position)).collect()
}

fn results_of(module: Module, arguments: &[Buffer]) -> Vec<Vec<f64>> {
    let executable = Client::cpu().compile(module, &CompileOptions::default()).unwrap();
    run(&*executable, arguments).iter().map(numbers).collect()
}

/// Computes `x * params['w'] + params['layers'][0]`.
fn affine() -> Module {
    let b = Builder::new("affine");
    let [bias, w, x] = ["params['layers'][0]", "params['w']", "x"].map(|name| b.parameter(name, F32, &[2]));
    b.build_named(&[("y", x * w + bias), ("doubled x", x + x)]).unwrap()
}

#[test]
fn names_come_from_hlo() {
    let module = parse(
        r#"e { Arg_0.1 = f32[] parameter(0), metadata={op_name="params['w']"}
            x.2 = f32[] parameter(1)  twin.3 = f32[] parameter(2)  twin.4 = f32[] parameter(3)
            state = (f32[], token[], (f32[], f32[])) parameter(4)
            loss = add(x.2, twin.3)  add.7 = add(x.2, twin.4)  r = tuple(loss, add.7) }"#,
    );
    let signature = module.signature();
    let expected = ["params['w']", "x", "twin.3", "twin.4", "state[0]", "state[2][0]", "state[2][1]"];
    assert_eq!(parameter_names(&signature), expected.map(Some));
    assert_eq!([0, 1, 2].map(|position| signature.result_name(position)), [Some("loss"), None, None]);
}

#[test]
fn a_saved_executable_keeps_its_names_outside_its_fingerprint() {
    let (compiled, mut file) = (helio::compile(affine(), &CompileOptions::default()).unwrap(), Vec::new());
    compiled.write_to(&mut file).unwrap();
    // SAFETY: this test has just compiled it.
    let read = unsafe { Compiled::from_bytes(file) }.unwrap();
    assert_eq!(parameter_names(read.signature()), ["params['layers'][0]", "params['w']", "x"].map(Some));
    assert_eq!([0, 1].map(|position| read.signature().result_name(position)), [Some("y"), Some("doubled x")]);

    let b = Builder::new("renamed");
    let [bias, w, x] = ["a", "b", "c"].map(|name| b.parameter(name, F32, &[2]));
    let renamed = helio::compile(b.build([x * w + bias, x + x]).unwrap(), &CompileOptions::default()).unwrap();
    assert_eq!(renamed.fingerprint(), read.fingerprint());
}

#[test]
fn arguments_bind_by_each_spelling_of_their_names() {
    let executable = Client::cpu().compile(affine(), &CompileOptions::default()).unwrap();
    let (x, w, bias) = (vector(&[1.0, 2.0]), vector(&[10.0, 20.0]), vector(&[0.5, 0.25]));
    for names in
        [["x", "params['w']", "params['layers'][0]"], ["x", "params.w", "params/layers/0"], ["arr_2", "w", "layers.0"]]
    {
        let arguments = executable.signature().bind(names.into_iter().zip([&x, &w, &bias])).unwrap();
        assert_eq!(numbers(&executable.execute(arguments, &ExecuteOptions::default()).unwrap()[0]), [10.5, 40.25]);
    }
}

#[test]
fn a_short_name_that_two_parameters_share_binds_neither() {
    let b = Builder::new("two");
    let [encoder, decoder] = ["encoder['w']", "decoder['w']"].map(|name| b.parameter(name, F32, &[1]));
    let signature = b.build(encoder + decoder).unwrap().signature();
    let error = signature.bind([("w", vector(&[1.0]))]).unwrap_err().to_string();
    assert!(
        error.contains("left over: w, which may be parameter 0 (encoder['w']) or parameter 1 (decoder['w'])")
            && error.matches("missing").count() == 2,
        "{error}"
    );
}

#[test]
fn one_error_lists_everything_that_is_wrong() {
    let arrays =
        [("x", vector(&[1.0])), ("z\n", vector(&[1.0])), ("w", vector(&[1.0, 2.0])), ("arr_1", vector(&[1.0, 2.0]))];
    assert_eq!(
        affine().signature().bind(arrays).unwrap_err().to_string(),
        "the arrays do not match the parameters:
  missing: parameter 0 (params['layers'][0]), f32[2]
  left over: z\\n
  left over: arr_1, a second array for parameter 1 (params['w'])
  misshapen: parameter 2 (x) is f32[2], but its array is f32[1]"
    );
}

#[test]
fn an_argument_by_position_is_blamed_by_name() {
    let executable = Client::cpu().compile(affine(), &CompileOptions::default()).unwrap();
    let arguments = [&[1.0, 2.0][..], &[1.0, 2.0], &[1.0]].map(|elements| Argument::from(vector(elements)));
    let error = executable.execute(arguments.into(), &ExecuteOptions::default()).unwrap_err();
    assert_eq!(error.to_string(), "parameter 2 (x) is f32[2], but its argument is f32[1]");
}

#[test]
fn weights_become_constants_and_the_rest_keep_their_names() {
    let module = affine().with_weights([("w", vector(&[10.0, 20.0]))]).unwrap();
    assert_eq!(parameter_names(&module.signature()), ["params['layers'][0]", "x"].map(Some));
    let module = module.with_weights([("arr_0", vector(&[0.5, 0.25]))]).unwrap();
    assert_eq!(module.signature().result_name(1), Some("doubled x"));
    assert_eq!(results_of(module, &[vector(&[1.0, 2.0])]), [[10.5, 40.25], [2.0, 4.0]]);

    let error = affine().with_weights([("w", vector(&[1.0])), ("v", vector(&[1.0]))]).unwrap_err().to_string();
    assert!(error.contains("left over: v") && error.contains("misshapen") && !error.contains("missing"), "{error}");
    assert!(error.ends_with("not bound: parameter 2 (x), f32[2]"), "{error}");
}

#[test]
fn a_weight_inside_a_tuple_leaves_the_other_arrays_and_their_aliases() {
    let text = "HloModule m, input_output_alias={ {0}: (0, {0}), {1}: (0, {1}) }
        e { s = (f32[2], f32[2]) parameter(0)  x = f32[2] parameter(1)
            a = get-tuple-element(s), index=0  b = get-tuple-element(s), index=1
            p = add(a, x)  q = multiply(a, b)  r = tuple(p, q) }";
    let module = parse(text).with_weights([("s[0]", vector(&[3.0, 4.0]))]).unwrap();
    assert_eq!(parameter_names(&module.signature()), ["s[1]", "x"].map(Some));
    let executable = Client::cpu().compile(module, &CompileOptions::default()).unwrap();
    // A second run would see the first one's result if the weight had been updated in place.
    for _ in 0..2 {
        let donated = vector(&[10.0, 100.0]);
        let address = donated.as_bytes().as_ptr();
        let arguments = vec![donated.into(), vector(&[1.0, 1.0]).into()];
        let results = executable.execute(arguments, &ExecuteOptions::default()).unwrap();
        assert_eq!([numbers(&results[0]), numbers(&results[1])], [[4.0, 5.0], [30.0, 400.0]]);
        assert_eq!(results[1].as_bytes().as_ptr(), address);
    }
}

#[test]
fn the_weights_of_flax_bind_under_the_names_that_their_files_have() {
    let b = Builder::new("flax");
    let [linen, nnx] = ["variables['params']['Dense_0']['bias']", "state['out']['bias'].value"]
        .map(|name| b.parameter(name, F32, &[1]));
    let module = b.build([linen, nnx]).unwrap();
    let module = module.with_weights([("out.bias", vector(&[2.0])), ("Dense_0.bias", vector(&[1.0]))]).unwrap();
    assert_eq!(results_of(module, &[]), [[1.0], [2.0]]);
}
