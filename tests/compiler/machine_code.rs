//! What the dumps show: vector instructions, and how many thunks a module takes.

use helio::CompileOptions;

use crate::support::{compiled, difference, dumped, fractions, interpreted, run};

const ADD: &str = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }";

#[test]
fn loops_and_reductions_are_vector_code() {
    for root in [
        "f32[48,256] add(x, x)",
        "f32[48] reduce(x, zero), dimensions={1}, to_apply=add",
        "f32[256] reduce(x, zero), dimensions={0}, to_apply=add",
    ] {
        let assembly = dumped(
            &format!("{ADD} ENTRY main {{ x = f32[48,256] parameter(0)  zero = f32[] constant(0)  ROOT y = {root} }}"),
            ".s",
        );
        let vector_add = if cfg!(target_arch = "x86_64") { "addps" } else { "fadd\tv" };
        assert!(assembly.contains(vector_add), "{assembly}");
    }
}

#[test]
fn a_softmax_is_one_kernel() {
    let text = format!(
        "{ADD} ENTRY main {{
           x = f32[64,256] parameter(0)  e = f32[64,256] exponential(x)  zero = f32[] constant(0)
           sum = f32[64] reduce(e, zero), dimensions={{1}}, to_apply=add
           sums = f32[64,256] broadcast(sum), dimensions={{0}}  ROOT y = f32[64,256] divide(e, sums) }}"
    );
    assert_eq!(dumped(&text, "thunks.txt").lines().count(), 1);
}

#[test]
fn a_layer_with_bf16_weights_is_one_gemm() {
    let text = "ENTRY main {
        x = f32[128,64] parameter(0)  w = bf16[96,64] parameter(1)  bias = f32[96] parameter(2)
        wide = f32[96,64] convert(w)  turned = f32[64,96] transpose(wide), dimensions={1,0}
        product = f32[128,96] dot(x, turned), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        biases = f32[128,96] broadcast(bias), dimensions={1}  sum = f32[128,96] add(product, biases)
        ROOT y = f32[128,96] tanh(sum) }";
    let thunks = dumped(text, "thunks.txt");
    assert!(thunks.lines().count() == 1 && thunks.contains("gemm"), "{thunks}");
    assert_eq!(compiled(text, &CompileOptions::default()).temp_bytes(), 0);
}

#[test]
fn a_small_loop_is_one_function() {
    let text = "is_small { x = f32[] parameter(0)  limit = f32[] constant(9)  ROOT y = pred[] compare(x, limit), direction=LT }
        double { x = f32[] parameter(0)  ROOT y = f32[] add(x, x) }
        ENTRY main { x = f32[] parameter(0)  ROOT y = f32[] while(x), condition=is_small, body=double }";
    let thunks = dumped(text, "thunks.txt");
    assert!(thunks.lines().last().is_some_and(|last| last.starts_with("y: kernel")), "{thunks}");
}

#[test]
fn a_softmax_computes_each_exponential_once() {
    let text = format!(
        "{ADD} ENTRY main {{
           x = f32[9,70] parameter(0)  e = f32[9,70] exponential(x)  zero = f32[] constant(0)
           sum = f32[9] reduce(e, zero), dimensions={{1}}, to_apply=add
           sums = f32[9,70] broadcast(sum), dimensions={{0}}  ROOT y = f32[9,70] divide(e, sums) }}"
    );
    assert!(dumped(&text, "kernels.txt").contains("Local(0)"));
    let arguments = fractions(&text);
    let results = run(&*compiled(&text, &CompileOptions::default()), &arguments);
    assert_eq!(difference(&results, &interpreted(&text, &arguments), 8.0), None);
}
