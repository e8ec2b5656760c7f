//! Attention, which is computed in blocks and without the keys that a mask hides.

use helio::{CompileOptions, OptPreset};

use crate::support::{compiled, difference, dumped, fractions, interpreted, run};

/// Attention whose scores `s` become `masked` by `masking`, which may use the positions `i` and `j` of the query and
/// the key. `ALL` stands for the dimensions of the scores.
fn attention([heads, queries, keys]: [usize; 3], masking: &str) -> String {
    let (scores, rows) = (format!("[{heads},{queries},{keys}]"), format!("[{heads},{queries}]"));
    let masking = masking.replace("ALL", &scores);
    format!(
        "max {{ a = f32[] parameter(0)  b = f32[] parameter(1)  c = maximum(a, b) }}
         sum {{ a = f32[] parameter(0)  b = f32[] parameter(1)  c = add(a, b) }}
         ENTRY main {{
           q = f32[{queries},{heads},4] parameter(0)  k = f32[{keys},{heads},4] parameter(1)
           v = f32[{keys},{heads},5] parameter(2)
           s = dot(q, k), lhs_batch_dims={{1}}, rhs_batch_dims={{1}}, lhs_contracting_dims={{2}}, rhs_contracting_dims={{2}}
           i = s32{scores} iota(), iota_dimension=1  j = s32{scores} iota(), iota_dimension=2
           lowest = f32[] constant(-inf)  zero = f32[] constant(0)  huge = f32[] constant(-1e30)
           hidden = f32{scores} broadcast(huge), dimensions={{}}  zeros = f32{scores} broadcast(zero), dimensions={{}}
           {masking}
           top = f32{rows} reduce(masked, lowest), dimensions={{2}}, to_apply=max
           tops = f32{scores} broadcast(top), dimensions={{0,1}}  shifted = subtract(masked, tops)  e = exponential(shifted)
           total = f32{rows} reduce(e, zero), dimensions={{2}}, to_apply=sum
           totals = f32{scores} broadcast(total), dimensions={{0,1}}  p = divide(e, totals)
           y = dot(p, v), lhs_batch_dims={{0}}, rhs_batch_dims={{1}}, lhs_contracting_dims={{2}}, rhs_contracting_dims={{0}}
         }}"
    )
}

const CAUSAL: &str = "m = compare(j, i), direction=LE  masked = select(m, s, hidden)";

fn assert_is_right(text: &str) {
    let arguments = fractions(text);
    let expected = interpreted(text, &arguments);
    for preset in [OptPreset::FastRuntime, OptPreset::FastCompile] {
        let results = run(&*compiled(text, &CompileOptions::new(preset)), &arguments);
        assert_eq!(difference(&results, &expected, 256.0), None, "{preset:?}\n{text}");
    }
}

/// The number of keys of each product with the values.
fn depths(text: &str) -> Vec<usize> {
    let thunks = dumped(text, "thunks.txt");
    let depths = thunks.lines().filter_map(|line| line.split_once("depth [")?.1.split_once('(')?.0.parse().ok());
    depths.filter(|&depth| depth != 4).collect()
}

#[test]
fn hidden_keys_are_left_out_however_the_mask_is_spelled() {
    let added = "m = compare(i, j), direction=LT  bias = select(m, hidden, zeros)  masked = add(s, bias)";
    let window = "distance = subtract(i, j)  n = s32[] constant(150)  ns = s32ALL broadcast(n), dimensions={}
                  far = compare(distance, ns), direction=GT  near = not(far)  past = compare(i, j), direction=GE
                  m = and(near, past)  masked = select(m, s, hidden)";
    for (masking, expected) in
        [(CAUSAL, [128, 256, 384, 500]), (added, [128, 256, 384, 500]), (window, [128, 256, 288, 276])]
    {
        let text = attention([2, 500, 500], masking);
        assert_is_right(&text);
        assert_eq!(depths(&text), expected, "{text}");
    }
}

#[test]
fn keys_stay_where_a_row_could_be_hidden_entirely_or_only_weakly() {
    let strictly_before = "m = compare(j, i), direction=LT  masked = select(m, s, hidden)";
    let by_data = "past = compare(j, i), direction=LE  positive = compare(s, zeros), direction=GT
                   m = and(past, positive)  masked = select(m, s, hidden)";
    let weakly = "m = compare(j, i), direction=LE  masked = select(m, s, zeros)";
    for masking in [strictly_before, by_data, weakly] {
        let text = attention([1, 400, 400], masking);
        assert_is_right(&text);
        assert_eq!(depths(&text)[0], 400, "{text}");
    }
}

#[test]
fn many_scores_are_computed_in_blocks() {
    let alibi = "distance = subtract(j, i)  far = f32ALL convert(distance)  bias = tanh(far)  masked = add(s, bias)";
    for sizes in [[1, 2099, 2050], [6, 900, 800]] {
        let text = attention(sizes, alibi);
        assert_is_right(&text);
        let all_scores = format!("f32[{},{},{}]", sizes[0], sizes[1], sizes[2]);
        assert!(!dumped(&text, "after_fusion.hlo").contains(&all_scores), "{text}");
    }
}

#[test]
fn weights_that_are_also_a_result_are_computed_once() {
    let text = attention([1, 400, 400], CAUSAL);
    let text = format!("{} both = tuple(y, p) }}", text.trim_end().strip_suffix('}').unwrap());
    assert_is_right(&text);
    assert_eq!(dumped(&text, "thunks.txt").matches("gemm").count(), 2);
}

#[test]
fn exponentials_that_are_not_shifted_by_their_maximum_are_divided_before_they_are_narrowed() {
    for shift in ["-15", "30"] {
        let text = attention([1, 256, 256], &format!("c = f32[] constant({shift})  masked = f32ALL add(s, zeros)"))
            .replace("broadcast(top), dimensions={0,1}", "broadcast(c), dimensions={}")
            .replace("y = dot(p, v)", "narrow = f16[1,256,256] convert(p)  y = f32[1,256,5] dot(narrow, v)");
        let arguments = fractions(&text);
        let results = run(&*compiled(&text, &CompileOptions::default()), &arguments);
        // A weight that rounds the other way changes by a thousandth.
        assert_eq!(difference(&results, &interpreted(&text, &arguments), 32768.0), None, "{text}");
    }
}
