//! Products of integers, and of floats with quantized weights.

use crate::support::{Random, arguments, assert_agrees_with_interpreter, dumped, small_integers};

#[test]
fn integer_products_are_exact_and_wrap_at_the_width_of_their_result() {
    let types = [
        ["s8", "s8", "s32"],
        ["u8", "s8", "s32"],
        ["s4", "u8", "s32"],
        ["u4", "s4", "s32"],
        ["s8", "s8", "s8"],
        ["u8", "u8", "u16"],
        ["s16", "s8", "s32"],
        ["u32", "u32", "u32"],
        ["s32", "s32", "s32"],
    ];
    for [lhs, rhs, result] in types {
        for product in [
            format!(
                "a = {lhs}[19,77] parameter(0)  b = {rhs}[77,45] parameter(1)
                 c = {result}[19,45] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
            ),
            format!(
                "a = {lhs}[1,7,6,5] parameter(0)  b = {rhs}[3,3,5,20] parameter(1)
                 c = {result}[1,7,6,20] convolution(a, b), window={{size=3x3 pad=1_1x1_1}}, dim_labels=b01f_01io->b01f"
            ),
        ] {
            let (text, mut random) = (format!("e {{ {product} }}"), Random::new(3));
            let arguments = arguments(&text, || (random.between(-300, 300) << (random.below(3) / 2 * 22)) as f64);
            assert_agrees_with_interpreter(&text, &arguments, 0.0);
            assert!(dumped(&text, "thunks.txt").contains("gemm"), "{text}");
        }
    }
}

#[test]
fn requantizing_is_an_epilogue() {
    let text = "e { a = s8[70,64] parameter(0)  b = s8[64,80] parameter(1)  scale = f32[80] parameter(2)
        c = s32[70,80] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        floats = f32[70,80] convert(c)  scales = f32[70,80] broadcast(scale), dimensions={1}
        scaled = multiply(floats, scales)  rounded = round-nearest-even(scaled)  bytes = s8[70,80] convert(rounded) }";
    assert_agrees_with_interpreter(text, &small_integers(text), 0.0);
    assert_eq!(dumped(text, "thunks.txt").lines().count(), 1);
}

/// Defines `w`, which is 128 deep and 72 wide, from `q` and from coefficients `s` and `z` for each of `blocks` blocks.
fn weights(integer: &str, blocks: usize, is_depth_last: bool, formula: &str) -> String {
    let block = 128 / blocks;
    let (flat, split, small, kept) = match is_depth_last {
        true => ("72,128", format!("72,{blocks},{block}"), format!("72,{blocks}"), "0,1"),
        false => ("128,72", format!("{blocks},{block},72"), format!("{blocks},72"), "0,2"),
    };
    format!(
        "stored = {integer}[{flat}] parameter(0)  scale = f32[{small}] parameter(1)  zero = f32[{small}] parameter(2)
         wide = f32[{flat}] convert(stored)  q = f32[{split}] reshape(wide)
         s = f32[{split}] broadcast(scale), dimensions={{{kept}}}  z = f32[{split}] broadcast(zero), dimensions={{{kept}}}
         {formula}  w = f32[{flat}] reshape(v)"
    )
}

#[test]
fn quantized_weights_are_never_written_as_floats() {
    let formulas =
        ["v = multiply(s, q)", "t = subtract(q, z)  v = multiply(t, s)", "t = multiply(q, s)  v = add(z, t)"];
    let mut random = Random::new(5);
    for (blocks, is_depth_last, rows) in [(1, false, 1), (1, true, 9), (4, false, 1), (2, false, 5), (4, true, 1)] {
        for formula in formulas {
            let weights = weights(random.pick(&["s8", "u8", "s4", "u4"]), blocks, is_depth_last, formula);
            let depth = usize::from(is_depth_last);
            let product = match random.one_in(2) {
                true => format!("dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{{depth}}}"),
                false => format!("dot(w, x), lhs_contracting_dims={{{depth}}}, rhs_contracting_dims={{1}}"),
            };
            let text = format!("e {{ {weights}  x = f32[{rows},128] parameter(3)  y = {product} }}");
            // Which zero a sum gives depends on where the scale is applied, so no argument is zero or negative.
            let arguments = arguments(&text, || random.between(1, 7) as f64);
            assert_agrees_with_interpreter(&text, &arguments, 0.0);
            assert!(!dumped(&text, "thunks.txt").contains(&format!(":{}", 128 * 72 * 4)), "{text}");
        }
    }
}

#[test]
fn a_scale_that_varies_along_the_depth_stays_on_the_weights() {
    let text = "e { x = f32[2,128] parameter(0)  stored = s8[128,72] parameter(1)  scale = f32[128] parameter(2)
        q = f32[128,72] convert(stored)  s = f32[128,72] broadcast(scale), dimensions={0}  w = multiply(q, s)
        y = dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0} }";
    assert_agrees_with_interpreter(text, &small_integers(text), 0.0);
}

#[test]
fn a_loop_does_not_hoist_the_floats_of_its_quantized_weights() {
    let state = "(s32[], f32[1,96], s8[96,96], f32[96])";
    let text = format!(
        "more {{ state = {state} parameter(0)  i = s32[] get-tuple-element(state), index=0  n = s32[] constant(2)
                 go = pred[] compare(i, n), direction=LT }}
         step {{ state = {state} parameter(0)  i = s32[] get-tuple-element(state), index=0
                 x = get-tuple-element(state), index=1  q = get-tuple-element(state), index=2
                 scale = get-tuple-element(state), index=3  one = s32[] constant(1)  next = add(i, one)
                 wide = f32[96,96] convert(q)  s = f32[96,96] broadcast(scale), dimensions={{1}}  w = multiply(wide, s)
                 y = dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
                 new = tuple(next, y, q, scale) }}
         ENTRY main {{ x = f32[1,96] parameter(0)  q = s8[96,96] parameter(1)  scale = f32[96] parameter(2)
                       zero = s32[] constant(0)  first = tuple(zero, x, q, scale)
                       last = {state} while(first), condition=more, body=step  y = get-tuple-element(last), index=1 }}"
    );
    let mut random = Random::new(6);
    assert_agrees_with_interpreter(&text, &arguments(&text, || random.between(1, 3) as f64), 0.0);
    assert!(!dumped(&text, "thunks.txt").contains(&format!(":{}", 96 * 96 * 4)));
}
