//! A step of a loop that changes part of an array costs only that part.

use helio::CompileOptions;

use crate::gpu::simulated;
use crate::support::{PRESETS, compiled, difference, dumped, fractions, interpreted, run};

/// A loop of 40 steps. `step` makes `next` from the array `x`, the counter `i` and another row number `j`. The two lie
/// outside the array in some steps, and are equal in others.
fn looped(ty: &str, step: &str) -> String {
    let state = format!("(s32[], {ty}[512,8])");
    let combiner =
        |name: &str, result: &str| format!("{name} {{ a = {ty}[] parameter(0)  b = {ty}[] parameter(1)  {result} }}");
    let rows = "update_window_dims={0}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=0";
    format!(
        "{} {} {}
         same {{ ROOT x = {ty}[512,8] parameter(0) }}
         more {{ s = {state} parameter(0)  i = get-tuple-element(s), index=0  n = s32[] constant(37)
                 ROOT r = compare(i, n), direction=LT }}
         body {{ s = {state} parameter(0)  i = get-tuple-element(s), index=0  x = get-tuple-element(s), index=1
           zero = s32[] constant(0)  one = s32[] constant(1)  square = multiply(i, i)  j = subtract(square, i)
           at_i = s32[1] reshape(i)  at_j = s32[1] reshape(j)
           row_i = {ty}[1,8] dynamic-slice(x, i, zero), dynamic_slice_sizes={{1,8}}  flat_i = {ty}[8] reshape(row_i)
           row_j = {ty}[1,8] dynamic-slice(x, j, zero), dynamic_slice_sizes={{1,8}}  flat_j = {ty}[8] reshape(row_j)
           {}
           count = add(i, one)  ROOT r = tuple(count, next) }}
         ENTRY main {{ x = {ty}[512,8] parameter(0)  first = s32[] constant(-3)  s = tuple(first, x)
           w = while(s), condition=more, body=body  ROOT r = get-tuple-element(w), index=1 }}",
        combiner("sum", "ROOT c = add(a, b)"),
        combiner("product", "ROOT c = multiply(a, b)"),
        combiner("second", "ROOT c = copy(b)"),
        step.replace("ROWS", rows)
    )
}

/// Defines `p`, which holds everywhere if the first element of row `j` of `array` is positive.
fn predicate(array: &str) -> String {
    format!(
        "corner = f32[1,1] dynamic-slice({array}, j, zero), dynamic_slice_sizes={{1,1}}  value = f32[] reshape(corner)
         nought = f32[] constant(0)  is_positive = compare(value, nought), direction=GT
         p = pred[512,8] broadcast(is_positive), dimensions={{}}"
    )
}

/// Checks the results, and that the loop has no room for a second array and no loop over all of the first.
#[track_caller]
fn assert_works_in_place(ty: &str, step: &str) {
    let text = looped(ty, step);
    let arguments = fractions(&text);
    let expected = interpreted(&text, &arguments);
    let on_cpu = PRESETS.map(|preset| compiled(&text, &CompileOptions::new(preset)));
    for executable in on_cpu.into_iter().chain([simulated(&text, &CompileOptions::default())]) {
        assert_eq!(difference(&run(&*executable, &arguments), &expected, 16.0), None, "{text}");
    }
    let temp_bytes = compiled(&text, &CompileOptions::default()).temp_bytes();
    assert!(temp_bytes < 2048, "{temp_bytes} bytes\n{text}");
    let kernels = dumped(&text, "kernels.txt");
    assert!(!["< 512", "< 4096", "< 8192"].iter().any(|whole| kernels.contains(whole)), "{text}\n{kernels}");
}

#[test]
fn a_choice_between_updates_touches_only_their_rows() {
    let added = "a = scatter(x, at_i, flat_j), ROWS, to_apply=sum";
    let (set, slice) =
        ("b = scatter(x, at_j, flat_i), ROWS, to_apply=second", "c = dynamic-update-slice(x, row_j, i, zero)");
    let swapped = format!("{slice}  d = dynamic-update-slice(c, row_i, j, zero)");
    for (updates, tested, choice) in [
        (added.to_string(), "x", "a, x"),
        (added.to_string(), "a", "x, a"),
        (format!("{added}  {set}"), "x", "a, b"),
        (format!("{added}  {slice}"), "c", "a, c"),
        (swapped.clone(), "x", "x, d"),
        (swapped, "d", "d, x"),
    ] {
        assert_works_in_place("f32", &format!("{updates}  {}  next = select(p, {choice})", predicate(tested)));
    }
}

#[test]
fn a_conditional_between_an_array_and_its_update_touches_only_the_row() {
    let update = format!("a = scatter(x, at_i, flat_j), ROWS, to_apply=sum  {}", predicate("x"));
    for choice in [
        "conditional(is_positive, a, x), true_computation=same, false_computation=same",
        "conditional(j, x, a), branch_computations={same, same}",
    ] {
        assert_works_in_place("f32", &format!("{update}  next = {choice}"));
    }
}

#[test]
fn a_swap_copies_only_its_rows() {
    let step = "y = dynamic-update-slice(x, row_j, i, zero)  next = dynamic-update-slice(y, row_i, j, zero)";
    assert_works_in_place("f32", step);
    assert_works_in_place("c64", step);
}

#[test]
fn an_index_that_is_read_from_the_updated_array_forces_no_copy() {
    let index =
        "corner = slice(row_i), slice={[0:1], [0:1]}  whole = s32[1,1] convert(corner)  k = s32[] reshape(whole)";
    assert_works_in_place("f32", &format!("{index}  next = dynamic-update-slice(x, row_j, k, zero)"));
}

#[test]
fn a_sparse_gradient_is_added_in_place() {
    let zeros = "nought = f32[] constant(0)  zeros = f32[512,8] broadcast(nought), dimensions={}";
    for sum in [
        "g = dynamic-update-slice(zeros, row_j, i, zero)  next = add(x, g)",
        "g = scatter(zeros, at_j, flat_i), ROWS, to_apply=second  next = add(x, g)",
        "g = dynamic-update-slice(zeros, row_j, i, zero)  back = reverse(g), dimensions={0,1}  two = f32[] constant(-2)
         twos = f32[512,8] broadcast(two), dimensions={}  scaled = multiply(twos, back)  next = add(x, scaled)",
        "none = f64[] constant(0)  wide = f64[8,500] broadcast(none), dimensions={}  column = f32[8,1] reshape(row_j)
         double = f64[8,1] convert(column)  g = dynamic-update-slice(wide, double, zero, j)  single = f32[8,500] convert(g)
         rows = transpose(single), dimensions={1,0}  whole = pad(rows, nought), padding=5_7x0_0  next = add(x, whole)",
        "line = f32[512] broadcast(nought), dimensions={}  one_value = slice(flat_i), slice={[0:1]}
         g = dynamic-update-slice(line, one_value, j)  column = f32[512,1] reshape(g)
         whole = pad(column, nought), padding=0_0x1_6  next = add(x, whole)",
        "g = scatter(zeros, at_j, flat_i), ROWS, to_apply=sum  next = subtract(x, g)",
        "g = dynamic-update-slice(zeros, row_j, i, zero)  h = dynamic-update-slice(zeros, row_i, j, zero)
         both = add(g, h)  next = add(both, x)",
    ] {
        assert_works_in_place("f32", &format!("{zeros}  {sum}"));
    }
}

#[test]
fn a_complex_array_is_updated_without_being_split() {
    for combiner in ["sum", "second", "product"] {
        assert_works_in_place("c64", &format!("next = scatter(x, at_i, flat_j), ROWS, to_apply={combiner}"));
    }
    assert_works_in_place("c128", "both = subtract(row_i, row_j)  next = dynamic-update-slice(x, both, i, zero)");
}
