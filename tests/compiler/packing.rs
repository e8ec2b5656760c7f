//! Weights that are packed before an execution.

use helio::{Buffer, Client, CompileOptions, Compiled, Module, OptPreset, TargetMachineOptions};

use crate::support::{Random, arguments, difference, dumped, interpreted, parse, run};

/// Binds the first parameter of `text` as weights, and checks the result, which is exact in any order of summation.
/// Returns the size of the executable's file.
fn check(text: &str, options: &CompileOptions) -> usize {
    let mut random = Random::new(11);
    let values = arguments(text, || random.between(-4, 7) as f64);
    let compiled = helio::compile(with_weights(text, &values[0]), options).unwrap();
    let size_bytes = file(&compiled).len();
    let results = run(&*Client::cpu().load(compiled).unwrap(), &values[1..]);
    assert_eq!(difference(&results, &interpreted(text, &values), 0.0), None, "{text}");
    size_bytes
}

fn with_weights(text: &str, weights: &Buffer) -> Module {
    parse(text).with_weights([("arr_0", weights.clone())]).unwrap()
}

fn file(compiled: &Compiled) -> Vec<u8> {
    let mut bytes = Vec::new();
    compiled.write_to(&mut bytes).unwrap();
    bytes
}

/// The thunks of `text` with its first parameter as a constant.
fn thunks(text: &str) -> String {
    let mut random = Random::new(11);
    let values = arguments(text, || random.between(-4, 7) as f64);
    dumped(&with_weights(text, &values[0]).to_string(), "thunks.txt")
}

fn dot(element: &str, rows: usize, weights: &str) -> String {
    let sum = if element == "u8" { "s32" } else { "f32" };
    let (stored, view, depth) = match weights {
        "plain" => ("80,128", "reshape(wide)", 0),
        "transposed" => ("128,80", "transpose(wide), dimensions={1,0}", 0),
        _ => ("128,80", "reshape(wide)", 1),
    };
    let shape = if depth == 0 { "80,128" } else { "128,80" };
    format!(
        "e {{ q = {element}[{stored}] parameter(0)  x = {}[{rows},80] parameter(1)
              wide = {sum}[{stored}] convert(q)  w = {sum}[{shape}] {view}  y = {sum}[{rows},80] convert(x)
              z = {sum}[{rows},128] dot(y, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{{depth}}} }}",
        if sum == "s32" { "s8" } else { "f32" }
    )
}

#[test]
fn constant_weights_of_any_type_and_layout_are_stored_in_panels() {
    for element in ["f32", "bf16", "s8", "u8", "s4", "u4"] {
        for (rows, weights) in [(1, "plain"), (9, "transposed"), (1, "depth last"), (20, "plain"), (3, "depth last")] {
            let text = dot(element, rows, weights);
            check(&text, &CompileOptions::default());
            let thunks = thunks(&text);
            assert!(!thunks.contains("columns [128("), "{text}\n{thunks}");
            assert_eq!(thunks.contains("gemm"), rows > 8 || !element.ends_with('4'), "{text}\n{thunks}");
        }
    }
}

#[test]
fn panels_of_another_width_are_read_too() {
    let text = dot("f32", 20, "plain");
    check(&text, &CompileOptions::new(OptPreset::FastCompile));
    let baseline = TargetMachineOptions::new("", if cfg!(target_arch = "x86_64") { "x86-64" } else { "generic" }, "");
    check(&text, &CompileOptions::default().with_target(baseline));
}

#[test]
fn weights_of_four_bits_take_half_a_byte_whatever_reads_them() {
    let users = [
        "w = f32[256,512] convert(q)  y = f32[512] dot(x, w), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
        "w = f32[256,512] convert(q)  b = f32[256,512] broadcast(x), dimensions={0}  y = multiply(w, b)",
        "s = f32[8,512] iota(), iota_dimension=0  scales = f32[8,32,512] broadcast(s), dimensions={0,2}
         wide = f32[256,512] convert(q)  blocks = f32[8,32,512] reshape(wide)  v = multiply(blocks, scales)
         w = f32[256,512] reshape(v)  y = f32[512] dot(x, w), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
    ];
    for user in users {
        let text = format!("e {{ q = s4[256,512] parameter(0)  x = f32[256] parameter(1)  {user} }}");
        let packed = check(&text, &CompileOptions::default());
        let plain = check(&text, &CompileOptions::default().with_weight_packing(false));
        assert!(packed < 90_000 && plain > 256 * 512, "{packed} and {plain} bytes for {text}");
    }
}

#[test]
fn a_few_rows_multiply_weights_of_four_bits_without_writing_them_out() {
    for (element, rows) in [("s4", "2"), ("u4", "2,2"), ("s4", "7")] {
        let text = format!(
            "e {{ q = {element}[256,512] parameter(0)  x = f32[{rows},256] parameter(1)
                  s = f32[8,512] iota(), iota_dimension=0  scales = f32[8,32,512] broadcast(s), dimensions={{0,2}}
                  wide = f32[256,512] convert(q)  blocks = f32[8,32,512] reshape(wide)  v = multiply(blocks, scales)
                  w = f32[256,512] reshape(v)  y = dot(x, w), lhs_contracting_dims={{{}}}, rhs_contracting_dims={{0}} }}",
            rows.split(',').count()
        );
        check(&text, &CompileOptions::default());
        assert!(!thunks(&text).contains("Temp"), "{text}");
    }
}

#[test]
fn weights_with_another_user_are_kept_once() {
    let text = "e { w = f32[128,256] parameter(0)  x = f32[8,128] parameter(1)  row = f32[1,256] slice(w), slice={[5:6], [0:256]}
        y = f32[8,256] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}  t = (f32[8,256], f32[1,256]) tuple(y, row) }";
    assert!(check(text, &CompileOptions::default()) < 128 * 256 * 5);
}

#[test]
fn the_weights_of_convolutions_are_packed() {
    for (labels, kernel, side) in [("01io", "3,3,32,128", 5), ("oi01", "128,32,3,3", 6), ("01io", "3,3,32,128", 16)] {
        let text = format!(
            "e {{ w = f32[{kernel}] parameter(0)  x = f32[1,{side},{side},32] parameter(1)
                  y = f32[1,{side},{side},128] convolution(x, w), window={{size=3x3 pad=1_1x1_1}}, dim_labels=b01f_{labels}->b01f }}"
        );
        assert!(!thunks(&text).contains("columns [128("), "{text}");
        // The larger image takes Winograd's method, which is not exact.
        let mut random = Random::new(2);
        let values = arguments(&text, || random.between(-3, 3) as f64);
        let results = [true, false].map(|packs| {
            let options = CompileOptions::default().with_weight_packing(packs);
            run(&*Client::cpu().compile(with_weights(&text, &values[0]), &options).unwrap(), &values[1..])
        });
        assert_eq!(difference(&results[0], &results[1], 0.0), None, "{text}");
    }
}

/// A loop that multiplies `x` by `w`, which `weights` takes from the array `all` of the shape `stored`.
fn scan(stored: &str, weights: &str) -> String {
    let state = format!("(s32[], f32[4,128], f32[{stored}])");
    format!(
        "condition {{ s = {state} parameter(0)  i = s32[] get-tuple-element(s), index=0  n = s32[] constant(3)
                     go = pred[] compare(i, n), direction=LT }}
         body {{ s = {state} parameter(0)  i = s32[] get-tuple-element(s), index=0  x = f32[4,128] get-tuple-element(s), index=1
                all = f32[{stored}] get-tuple-element(s), index=2  zero = s32[] constant(0)  one = s32[] constant(1)  {weights}
                y = f32[4,128] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}  small = sign(y)
                j = add(i, one)  next = {state} tuple(j, small, all) }}
         ENTRY e {{ all = f32[{stored}] parameter(0)  x = f32[4,128] parameter(1)  i = s32[] constant(0)
                   s = {state} tuple(i, x, all)  end = {state} while(s), condition=condition, body=body
                   y = f32[4,128] get-tuple-element(end), index=1 }}"
    )
}

#[test]
fn stacked_constant_layers_are_packed() {
    let layer = "one_layer = f32[1,128,128] dynamic-slice(all, i, zero, zero), dynamic_slice_sizes={1,128,128}
                 w = f32[128,128] reshape(one_layer)";
    let text = scan("3,128,128", layer);
    check(&text, &CompileOptions::default());
    let thunks = thunks(&text);
    assert!(!thunks.contains("columns [128(") && thunks.contains("starts [3("), "{thunks}");
}

#[test]
fn weights_that_a_loop_does_not_change_are_packed_before_it() {
    let text = scan("128,128", "w = f32[128,128] reshape(all)");
    let mut random = Random::new(4);
    crate::support::assert_agrees_with_interpreter(&text, &arguments(&text, || random.between(-4, 7) as f64), 0.0);
    assert!(!dumped(&text, "thunks.txt").contains("columns [128("));
}
