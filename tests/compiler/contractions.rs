//! What is fused into the GEMM: slices of its operands, and epilogues.

use helio::CompileOptions;

use crate::support::{
    Random, arguments, assert_agrees_with_interpreter, compiled, difference, dumped, fractions, interpreted, run,
    small_integers,
};

#[test]
fn dynamic_slices_are_clamped_and_read_in_place() {
    let starts = [("s32", [-3, 0, 2, 1 << 30]), ("u8", [1, 3, 128, 255]), ("s64", [-1, 1, 4, 1 << 40])];
    // The last two exchange their operands in the runtime, and one of them is a vector.
    for (float, [rows, columns]) in [("f32", [20, 24]), ("bf16", [1, 70]), ("f64", [70, 1]), ("bf16", [16, 70])] {
        for (integer, [first, second, third, fourth]) in starts {
            let text = format!(
                "ENTRY main {{ x = {float}[{},64] parameter(0)  stacked = {float}[4,{columns},70] parameter(1)
                   table = {integer}[4] parameter(2)  zero = {integer}[] constant(0)
                   {}
                   ROOT all = ({product}, {product}, {product}, {product}) tuple(y0, y1, y2, y3) }}",
                rows + 5,
                (0..4).map(|at| sliced_product(float, integer, [rows, columns], at)).collect::<String>(),
                product = format!("{float}[{rows},{columns}]"),
            );
            let mut random = Random::new(1);
            let mut table = [first, second, third, fourth].into_iter().map(|start: i64| start as f64);
            let mut floats = (0..(rows + 5) * 64 + 4 * columns * 70).map(|_| random.between(-2, 2) as f64);
            let arguments = arguments(&text, || floats.next().or_else(|| table.next()).unwrap());
            assert_agrees_with_interpreter(&text, &arguments, 0.0);
        }
    }
}

/// Both operands start at entry `at` of the table, one of them in two dimensions.
fn sliced_product(float: &str, integer: &str, [rows, columns]: [usize; 2], at: usize) -> String {
    format!(
        "entry{at} = {integer}[1] slice(table), slice={{[{at}:{}]}}  i{at} = {integer}[] reshape(entry{at})
         x{at} = {float}[{rows},64] dynamic-slice(x, i{at}, zero), dynamic_slice_sizes={{{rows},64}}
         layer{at} = {float}[1,{columns},64] dynamic-slice(stacked, i{at}, zero, i{at}),
           dynamic_slice_sizes={{1,{columns},64}}
         w{at} = {float}[{columns},64] reshape(layer{at})
         y{at} = {float}[{rows},{columns}] dot(x{at}, w{at}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}\n",
        at + 1
    )
}

#[test]
fn an_optimizer_update_is_an_epilogue_that_meets_each_element_once() {
    // The runtime transposes the second product.
    for (rows, columns) in [(401, 330), (40, 3300)] {
        let all = format!("f32[{rows},{columns}]");
        let text = format!(
            "ENTRY main {{ x = f32[128,{rows}] parameter(0)  dy = f32[{columns},128] parameter(1)
               weights = {all} parameter(2)  mean = {all} parameter(3)  square = {all} parameter(4)
               g = {all} dot(x, dy), lhs_contracting_dims={{0}}, rhs_contracting_dims={{1}}
               new_mean = {all} add(mean, g)  gg = {all} multiply(g, g)  new_square = {all} add(square, gg)
               step = {all} minimum(new_mean, new_square)  new_weights = {all} subtract(weights, step)
               ROOT new = ({all}, {all}, {all}) tuple(new_weights, new_mean, new_square) }}"
        );
        let mut random = Random::new(2);
        let arguments = arguments(&text, || random.between(-2, 2) as f64);
        let results = run(&*compiled(&text, &CompileOptions::default()), &arguments);
        assert_eq!(difference(&results, &interpreted(&text, &arguments), 0.0), None);
        assert_eq!(dumped(&text, "thunks.txt").lines().count(), 1);
    }
}

#[test]
fn thin_products_are_fused_loops() {
    for (ty, [rows, depth, columns]) in [
        ("f32", [70, 3, 3]),
        ("f64", [865, 9, 5]),
        ("f32", [20000, 16, 8]),
        ("f32", [2000, 520, 3]),
        ("c64", [567, 4, 4]),
        ("c128", [64, 40, 1]),
    ] {
        let text = format!(
            "e {{ a = {ty}[{rows},{depth}] parameter(0)  b = {ty}[{depth},{columns}] parameter(1)
                  c = dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}} }}"
        );
        assert_agrees_with_interpreter(&text, &small_integers(&text), 0.0);
        assert!(!dumped(&text, "thunks.txt").contains("gemm"), "{text}");
    }
}

#[test]
fn a_complex_product_is_one_real_product_in_every_orientation() {
    for [rows, columns] in [[3, 40], [40, 14]] {
        for [lhs_depth, rhs_depth] in [[0, 0], [0, 1], [1, 0], [1, 1]] {
            let dims = |free: usize, depth: usize| if depth == 0 { format!("20,{free}") } else { format!("{free},20") };
            let text = format!(
                "e {{ a = c64[2,{}] parameter(0)  b = c64[2,{}] parameter(1)
                      c = dot(a, b), lhs_batch_dims={{0}}, rhs_batch_dims={{0}},
                                     lhs_contracting_dims={{{}}}, rhs_contracting_dims={{{}}} }}",
                dims(rows, lhs_depth),
                dims(columns, rhs_depth),
                lhs_depth + 1,
                rhs_depth + 1
            );
            let arguments = fractions(&text);
            let results = run(&*compiled(&text, &CompileOptions::default()), &arguments);
            assert_eq!(difference(&results, &interpreted(&text, &arguments), 16.0), None, "{text}");
            assert_eq!(dumped(&text, "after_complex.hlo").matches(" dot(").count(), 1, "{text}");
        }
    }
}

#[test]
fn a_few_rows_for_each_matrix_of_a_batch_are_multiplied_as_vectors() {
    for (lhs, depth) in [("3,3,64", 2), ("3,3,200", 0)] {
        let text = format!(
            "e {{ q = f32[{lhs}] parameter(0)  cache = f32[200,3,64] parameter(1)
                  s = dot(q, cache), lhs_batch_dims={{0}}, rhs_batch_dims={{1}},
                                     lhs_contracting_dims={{2}}, rhs_contracting_dims={{{depth}}} }}"
        );
        assert_agrees_with_interpreter(&text, &small_integers(&text), 0.0);
        assert!(dumped(&text, "thunks.txt").contains("rows []"), "{text}");
    }
}
