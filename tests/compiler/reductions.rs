//! Reductions whose lanes do not take the elements in order.

use crate::support::{Random, arguments, assert_agrees_with_interpreter, dumped, small_integers};

const COMBINERS: &str = "
    add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
    max { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] maximum(a, b) }";

/// Reduces the rows of the array that `definition` gives.
fn row_reduction(columns: usize, definition: &str, combiner: &str) -> String {
    let [narrow, wide] = ["bf16", "f32"].map(|float| format!("{float}[3,{columns}]"));
    format!(
        "{COMBINERS} ENTRY main {{
           a = {narrow} parameter(0)  b = {narrow} parameter(1)  z = {wide} parameter(2)
           x = {wide} convert(a)  y = {wide} convert(b)  zero = f32[] constant(0)
           backwards = {wide} reverse(y), dimensions={{1}}  column = {wide} iota(), iota_dimension=1
           term = {wide} {definition}
           ROOT totals = f32[3] reduce(term, zero), dimensions={{1}}, to_apply={combiner} }}"
    )
}

#[test]
fn bf16_rows_meet_the_right_elements_of_other_arrays() {
    let terms = ["negate(x)", "multiply(x, y)", "multiply(x, z)", "multiply(x, backwards)", "multiply(x, column)"];
    for columns in [128, 256, 768, 1000, 1024] {
        for (term, combiner) in terms.into_iter().flat_map(|term| [(term, "add"), (term, "max")]) {
            let text = row_reduction(columns, term, combiner);
            // Sums of such small integers are exact in any order.
            let mut random = Random::new(3);
            let arguments = arguments(&text, || random.between(-9, 9) as f64);
            assert_agrees_with_interpreter(&text, &arguments, 0.0);
        }
    }
}

#[test]
fn a_softmax_of_bf16_keeps_its_columns_in_order() {
    let text = format!(
        "{COMBINERS} ENTRY main {{
           a = bf16[5,1024] parameter(0)  x = f32[5,1024] convert(a)  e = f32[5,1024] exponential(x)
           zero = f32[] constant(0)  sum = f32[5] reduce(e, zero), dimensions={{1}}, to_apply=add
           sums = f32[5,1024] broadcast(sum), dimensions={{0}}  ROOT y = f32[5,1024] divide(e, sums) }}"
    );
    let mut random = Random::new(5);
    let arguments = arguments(&text, || random.between(-16, 16) as f64 / 8.0);
    assert_agrees_with_interpreter(&text, &arguments, 32.0);
}

#[test]
fn sums_down_bf16_columns_keep_the_columns_in_order() {
    for (columns, term) in [(128, "multiply(x, x)"), (100, "negate(x)"), (128, "multiply(x, per_column)")] {
        let text = format!(
            "{COMBINERS} ENTRY main {{
               a = bf16[20,{columns}] parameter(0)  x = f32[20,{columns}] convert(a)  c = f32[{columns}] parameter(1)
               per_column = f32[20,{columns}] broadcast(c), dimensions={{1}}  term = {term}  zero = f32[] constant(0)
               ROOT totals = reduce(term, zero), dimensions={{0}}, to_apply=add }}"
        );
        assert_agrees_with_interpreter(&text, &small_integers(&text), 0.0);
    }
}

#[test]
fn a_total_of_everything_is_not_repeated_by_each_task_of_its_user() {
    let text = format!(
        "{COMBINERS} ENTRY main {{
           x = f32[500000] parameter(0)  y = f32[250000] parameter(1)  zero = f32[] constant(0)
           total = reduce(x, zero), dimensions={{0}}, to_apply=add
           totals = f32[250000] broadcast(total), dimensions={{}}  ROOT shares = divide(y, totals) }}"
    );
    let thunks = dumped(&text, "thunks.txt");
    assert!(thunks.lines().last().is_some_and(|last| !last.contains("Parameter(0)")), "{thunks}");
}

#[test]
fn a_large_softmax_over_ragged_rows_is_one_kernel_that_works_in_place() {
    let text = "max { a = f32[] parameter(0)  b = f32[] parameter(1)  c = maximum(a, b) }
        add { a = f32[] parameter(0)  b = f32[] parameter(1)  c = add(a, b) }
        ENTRY e { a = f32[1400,8] parameter(0)  b = f32[8,301] parameter(1)  low = f32[] constant(-inf)  zero = f32[] constant(0)
            x = f32[1400,301] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
            top = f32[1400] reduce(x, low), dimensions={1}, to_apply=max  tops = f32[1400,301] broadcast(top), dimensions={0}
            shifted = subtract(x, tops)  e = exponential(shifted)  sum = f32[1400] reduce(e, zero), dimensions={1}, to_apply=add
            both = (f32[1400,301], f32[1400]) tuple(e, sum) }";
    crate::support::assert_agrees_with_interpreter(text, &crate::support::small_integers(text), 16.0);
    let thunks = crate::support::dumped(text, "thunks.txt");
    assert!(thunks.lines().count() == 2 && !thunks.contains("Temp"), "{thunks}");
}
