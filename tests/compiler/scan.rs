//! The `scan` op, with answers worked out by arithmetic.

use crate::support::{assert_results_on_each_device, dumped};

const ADD: &str = "add { x = f32[2] parameter(0)  carry = f32[2] parameter(1)  sum = f32[2] add(x, carry)
    ROOT next = (f32[2], f32[2]) tuple(sum, sum) }";

fn running_sums(attributes: &str) -> String {
    format!(
        "{ADD} ENTRY main {{ x = f32[2,3] constant({{{{1, 2, 3}}, {{4, 5, 6}}}})  start = f32[2] constant({{10, 20}})
           ROOT r = (f32[2,3], f32[2]) scan(x, start), dimensions={{1}}, num_carries=1, {attributes}, to_apply=add }}"
    )
}

#[test]
fn sums_run_either_way_whether_or_not_they_may_be_regrouped() {
    for associative in ["is_associative=true", "is_associative=false"] {
        let backwards = running_sums(&format!("is_reverse=true, {associative}"));
        assert_results_on_each_device(
            &running_sums(associative),
            &[&[11.0, 13.0, 16.0, 24.0, 29.0, 35.0], &[16.0, 35.0]],
        );
        assert_results_on_each_device(&backwards, &[&[16.0, 15.0, 13.0, 35.0, 31.0, 26.0], &[16.0, 35.0]]);
    }
}

#[test]
fn an_associative_sum_needs_no_loop() {
    assert!(!dumped(&running_sums("is_associative=true"), "after_sequential.hlo").contains("while("));
    assert!(dumped(&running_sums("is_associative=false"), "after_sequential.hlo").contains("while("));
}

#[test]
fn inputs_outputs_and_carries_differ_in_number_and_shape() {
    let text = "step { digit = s32[] parameter(0)  pair = f32[2] parameter(1)  state = (s32[], pred[]) parameter(2)
          number = s32[] get-tuple-element(state), index=0  flag = pred[] get-tuple-element(state), index=1
          next = (s32[], pred[]) tuple(add(multiply(number, s32[] constant(10)), digit), not(flag))
          swapped = f32[2] reverse(pair), dimensions={0}
          ROOT r = (f32[2], s32[], pred[], (s32[], pred[])) tuple(swapped, number, flag, next) }
        ENTRY main { digits = s32[3] constant({1, 2, 3})  pairs = f32[3,2] constant({{1, 2}, {3, 4}, {5, 6}})
          start = (s32[], pred[]) constant((0, true))
          ROOT r = scan(digits, pairs, start), dimensions={0}, num_carries=1, is_reverse=true, to_apply=step }";
    let expected: [&[f64]; 5] =
        [&[2.0, 1.0, 4.0, 3.0, 6.0, 5.0], &[32.0, 3.0, 0.0], &[1.0, 0.0, 1.0], &[321.0], &[0.0]];
    assert_results_on_each_device(text, &expected);
}

#[test]
fn a_scan_may_lack_inputs_outputs_carries_or_steps() {
    let text = "double { x = s32[] parameter(0)  y = s32[] add(x, x)  ROOT r = (s32[], s32[]) tuple(x, y) }
        subtract { x = s32[] parameter(0)  carry = s32[] parameter(1)  ROOT r = s32[] subtract(x, carry) }
        negate { x = s32[] parameter(0)  ROOT r = s32[] negate(x) }
        ENTRY main { one = s32[] constant(1)  x = s32[3] constant({5, 7, 20})  none = s32[0] constant({})
          powers = (s32[4], s32[]) scan(one), dimensions={0}, num_carries=1, to_apply=double
          folded = s32[] scan(x, one), dimensions={0}, num_carries=1, to_apply=subtract
          mapped = s32[3] scan(x), dimensions={0}, num_carries=0, to_apply=negate
          untouched = s32[] scan(none, one), dimensions={0}, num_carries=1, to_apply=subtract
          ROOT r = tuple(powers, folded, mapped, untouched) }";
    assert_results_on_each_device(text, &[&[1.0, 2.0, 4.0, 8.0], &[16.0], &[17.0], &[-5.0, -7.0, -20.0], &[1.0]]);
}

#[test]
fn a_scan_that_does_not_fit_its_operands_is_refused() {
    let changes = [
        ("num_carries=1", "num_carries=3", "has 3 carries, but 2 operands"),
        ("dimensions={1}", "dimensions={2}", "has a dimension 2"),
        ("dimensions={1}", "dimensions={0}", "parameter 0 of add is f32[2], but is passed f32[3]"),
    ];
    for (from, to, message) in changes {
        let error = helio::Module::from_text(&running_sums("is_reverse=false").replace(from, to)).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}
