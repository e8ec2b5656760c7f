//! Small ops and custom calls that the compiler resolves by itself, with answers worked out by arithmetic.

use crate::support::{assert_results_on_each_device, dumped};

#[test]
fn stochastic_convert_rounds_away_from_zero_below_the_fraction() {
    let text = "ENTRY main {
        x = f32[10] constant({2.25, 2.25, -2.25, -2.25, 3, 127.5, -128.5, -inf, nan, -0.5})
        random = u32[10] constant({1073741823, 1073741824, 1073741823, 1073741824, 0, 0, 0, 0, 0, 4294967295})
        half = f16[3] constant({0.5, 0.5, 65504})  half_random = u16[3] constant({32767, 32768, 0})
        double = f64[2] constant({-7.75, 1e30})  double_random = u64[2] constant({13835058055282163711, 0})
        a = s8[10] stochastic-convert(x, random)  b = s32[3] stochastic-convert(half, half_random)
        c = s16[2] stochastic-convert(double, double_random)  ROOT r = tuple(a, b, c) }";
    let bytes = [3.0, 2.0, -3.0, -2.0, 3.0, 127.0, -128.0, -128.0, 0.0, 0.0];
    assert_results_on_each_device(text, &[&bytes, &[1.0, 0.0, 65504.0], &[-8.0, 32767.0]]);
}

#[test]
fn the_size_of_a_static_dimension_is_a_constant() {
    let text = "ENTRY main { x = f32[4,0,7] iota(), iota_dimension=0
        a = s32[] get-dimension-size(x), dimensions={2}  b = get-dimension-size(x), dimensions={1}  ROOT r = tuple(a, b) }";
    assert_results_on_each_device(text, &[&[7.0], &[0.0]]);
}

#[test]
fn one_element_fills_a_constant() {
    let text = "ENTRY main { a = f32[2,2] constant(-1.5)  b = (pred[2], c64[2]) constant((true, (1, 2)))  ROOT r = tuple(a, b) }";
    assert_results_on_each_device(text, &[&[-1.5; 4], &[1.0, 1.0], &[1.0, 2.0, 1.0, 2.0]]);
}

fn approx_top_k(backend_config: &str) -> String {
    format!(
        r#"greater {{ a = f32[] parameter(0)  b = f32[] parameter(1)  i = s32[] parameter(2)  j = s32[] parameter(3)
             ROOT r = pred[] compare(a, b), direction=GT }}
           ENTRY main {{ x = f32[4,2] constant({{{{1, 8}}, {{5, 2}}, {{3, 8}}, {{7, 4}}}})  i = s32[4,2] iota(), iota_dimension=0
             lowest = f32[] constant(-inf)  nowhere = s32[] constant(-1)
             ROOT r = (f32[2,2], s32[2,2]) custom-call(x, i, lowest, nowhere), custom_call_target="ApproxTopK",
               called_computations={{greater}}, backend_config={backend_config} }}"#
    )
}

#[test]
fn approx_top_k_is_exact() {
    let text = approx_top_k(
        "{aggregate_to_topk = true, recall_target = 0.95 : f32, reduction_dim = 0 : i64, top_k = 2 : i64}",
    );
    assert_results_on_each_device(&text, &[&[7.0, 8.0, 5.0, 8.0], &[3.0, 0.0, 1.0, 2.0]]);
    for (config, message) in [("{top_k = 2 : i64}", "a reduction_dim"), (r#"{"reduction_dim": 2}"#, "out of range")] {
        let error = helio::Module::from_text(&approx_top_k(config)).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}

#[test]
fn buffers_hold_their_arrays_and_start_as_zeros() {
    let text = r#"ENTRY main { x = s32[2,2] constant({{1, 2}, {3, 4}})
        pinned = b(s32[2,2]{1,0}) custom-call(x), custom_call_target="Pin", output_to_operand_aliasing={{}: (0, {})}
        y = s32[2,2] custom-call(b(s32[2,2]) pinned), custom_call_target="Unpin", output_to_operand_aliasing={{}: (0, {})}
        z = s32[2,2]{0,1} custom-call(y), custom_call_target="LayoutConstraint", operand_layout_constraints={s32[2,2]{0,1}}
        created = b(f32[2]) custom-call(), custom_call_target="CreateBuffer"
        allocated = (u8[3]) custom-call(), custom_call_target="AllocateBuffer"
        ROOT r = tuple(z, created, allocated) }"#;
    assert_results_on_each_device(text, &[&[1.0, 2.0, 3.0, 4.0], &[0.0; 2], &[0.0; 3]]);
}

#[test]
fn a_sink_keeps_its_operand_alive() {
    let text = r#"ENTRY main { x = f32[2] constant({1, 2})  unused = f32[2] tanh(opt-barrier(x))
        sink = () custom-call(unused), custom_call_target="dce_sink", custom_call_has_side_effect=true
        ROOT r = f32[2] negate(x) }"#;
    assert_results_on_each_device(text, &[&[-1.0, -2.0]]);
    assert!(dumped(text, "after_fusion.hlo").contains("tanh("));
}
