//! Kernels over many short rows, which give each lane of a vector a row of its own.

use crate::support::{Random, arguments, assert_agrees_with_interpreter, dumped, fractions, small_integers};

fn argmax(ty: &str, rows: usize, length: usize) -> String {
    format!(
        "pick {{ a = {ty}[] parameter(0)  i = s64[] parameter(1)  b = {ty}[] parameter(2)  j = s64[] parameter(3)
           greater = compare(a, b), direction=GT  nan = compare(a, a), direction=NE  wins = or(greater, nan)
           equal = compare(a, b), direction=EQ  earlier = compare(i, j), direction=LT  tie = and(equal, earlier)
           stays = or(wins, tie)  value = select(wins, a, b)  at = select(stays, i, j)  ROOT r = tuple(value, at) }}
         ENTRY main {{ x = {ty}[{rows},{length}] parameter(0)  at = s64[{rows},{length}] iota(), iota_dimension=1
           least = {ty}[] constant(-100)  zero = s64[] constant(0)
           ROOT r = reduce(x, at, least, zero), dimensions={{1}}, to_apply=pick }}"
    )
}

#[track_caller]
fn assert_transposes_rows(text: &str) {
    assert!(dumped(text, "kernels.txt").contains("RowBlock"), "{text}");
}

#[test]
fn argmax_finds_the_first_greatest_of_each_row() {
    for (ty, rows, length) in [("f32", 3001, 7), ("f32", 256, 21), ("f64", 467, 10), ("bf16", 590, 8), ("s8", 830, 5)] {
        let text = argmax(ty, rows, length);
        assert_agrees_with_interpreter(&text, &small_integers(&text), 0.0);
        assert_transposes_rows(&text);
    }
}

#[test]
fn rows_of_every_length_reach_their_lanes() {
    for length in 5..=13 {
        let text = argmax("f32", 1003, length);
        assert_agrees_with_interpreter(&text, &fractions(&text), 0.0);
    }
}

#[test]
fn a_softmax_reads_and_writes_whole_rows() {
    let text = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = add(a, b) }
        ENTRY main { x = f32[3,1003,10] parameter(0)  y = f32[3,1003,10] reverse(x), dimensions={0}  e = exponential(y)
          zero = f32[] constant(0)  sum = reduce(e, zero), dimensions={2}, to_apply=add
          sums = f32[3,1003,10] broadcast(sum), dimensions={0,1}  ROOT r = divide(e, sums) }";
    assert_agrees_with_interpreter(text, &fractions(text), 8.0);
    assert_transposes_rows(text);
}

#[test]
fn transposing_to_and_from_short_rows_moves_every_element() {
    for (ty, dims) in [("f32", "603,7"), ("f32", "7,603"), ("pred", "750,6"), ("s16", "4,99"), ("f64", "12,365")] {
        let text = format!("e {{ x = {ty}[{dims}] parameter(0)  y = transpose(x), dimensions={{1,0}} }}");
        let mut random = Random::new(1);
        let arguments = arguments(&text, || random.below(if ty == "pred" { 2 } else { 999 }) as f64);
        assert_agrees_with_interpreter(&text, &arguments, 0.0);
    }
}

#[test]
fn a_part_of_each_row_is_read_or_written_without_its_neighbours() {
    let text = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = add(a, b) }
        ENTRY main { x = f32[801,9] parameter(0)  u = f32[6,801] parameter(1)  zero = f32[] constant(0)
          part = slice(x), slice={[3:799], [2:8]}  sums = reduce(part, zero), dimensions={1}, to_apply=add
          rows = transpose(u), dimensions={1,0}  top = s32[] constant(0)  left = s32[] constant(2)
          updated = dynamic-update-slice(x, rows, top, left)  ROOT r = tuple(sums, updated) }";
    assert_agrees_with_interpreter(text, &small_integers(text), 0.0);
}

#[test]
fn stacked_arrays_are_written_by_one_kernel() {
    for (pieces, dims) in
        [("p, q", "77,1"), ("p, q", "16,1"), ("p, q", "9,1"), ("p, q", "3,13,1"), ("p, q, x, y, p", "5,80,3")]
    {
        let last = dims.matches(',').count();
        let text = format!(
            "e {{ x = f32[{dims}] parameter(0)  y = f32[{dims}] parameter(1)  p = add(x, y)  q = multiply(x, y)
                  r = concatenate({pieces}), dimensions={{{last}}} }}"
        );
        assert_agrees_with_interpreter(&text, &small_integers(&text), 0.0);
        assert_eq!(dumped(&text, "thunks.txt").matches("kernel").count(), 1, "{text}");
    }
}

#[test]
fn wide_positions_are_narrowed_only_if_they_fit() {
    let text = argmax("f32", 3001, 7);
    assert!(dumped(&text, "kernels.txt").contains("s32 = reduce selecting"));
    // No element beats the initial value, so the initial position is the result.
    for start in ["-1", "-5000000000"] {
        let text = text
            .replace("constant(-100)", "constant(100)")
            .replace("s64[] constant(0)", &format!("s64[] constant({start})"));
        assert_agrees_with_interpreter(&text, &small_integers(&text), 0.0);
    }
}

#[test]
fn rows_may_start_at_an_offset_that_is_read_at_run_time() {
    let text = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = add(a, b) }
        ENTRY main { x = f32[9,803,7] parameter(0)  u = f32[1,7,803] parameter(1)  at = s32[] parameter(2)
          zero = f32[] constant(0)  top = s32[] constant(0)
          part = f32[1,803,7] dynamic-slice(x, at, top, top), dynamic_slice_sizes={1,803,7}
          sums = reduce(part, zero), dimensions={2}, to_apply=add  rows = transpose(u), dimensions={0,2,1}
          updated = dynamic-update-slice(x, rows, at, top, top)  ROOT r = tuple(sums, updated) }";
    for at in [-2, 3, 20] {
        let mut arguments = small_integers(text);
        arguments[2] = helio::Buffer::from_slice(&[], &[at]).unwrap();
        assert_agrees_with_interpreter(text, &arguments, 0.0);
    }
    let kernels = dumped(text, "kernels.txt");
    assert!(kernels.contains("is_written: true") && kernels.contains("is_written: false"), "{kernels}");
}
