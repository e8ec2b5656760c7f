//! Attention, which is computed in blocks and without the keys that a mask hides.

use helio::{Buffer, Client, CompileOptions, Device, OptPreset};

use crate::support::{compiled, difference, dumped, fractions, interpreted, numbers, parse, run, small_integers};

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

/// Checks both presets against the interpreter, and that the number of threads changes no bit.
fn assert_is_right_for(text: &str, arguments: &[Buffer], ulps: f64) {
    let expected = interpreted(text, arguments);
    for preset in [OptPreset::FastRuntime, OptPreset::FastCompile] {
        let [one, three] = [1, 3].map(|threads| {
            let client = Client::new(Device::cpu(threads.try_into().unwrap()).unwrap());
            run(&*client.compile(parse(text), &CompileOptions::new(preset)).unwrap(), arguments)
        });
        assert_eq!(difference(&one, &expected, ulps), None, "{preset:?}\n{text}");
        assert!(one.iter().zip(&three).all(|(one, three)| one.as_bytes() == three.as_bytes()), "{preset:?}\n{text}");
    }
}

fn assert_is_right(text: &str) {
    assert_is_right_for(text, &fractions(text), 256.0);
}

/// The queries that read the values of `key`, which shows when those are NaN. `rest` are the arguments after the values.
fn readers(text: &str, key: usize, rest: &[Buffer]) -> Vec<usize> {
    let mut arguments = [&fractions(text)[..3], rest].concat();
    let (dims, mut values) = (arguments[2].shape().dims().to_vec(), arguments[2].as_slice::<f32>().unwrap().to_vec());
    values[key * dims[1] * dims[2]] = f32::NAN;
    arguments[2] = Buffer::from_vec(&dims, values).unwrap();
    let results = numbers(&run(&*compiled(text, &CompileOptions::default()), &arguments)[0]);
    (0..arguments[0].shape().dims()[0]).filter(|query| results[query * dims[2]].is_nan()).collect()
}

/// The number of kernels that are parallel loops. Fails if the module has a product outside them.
fn kernel_count(text: &str) -> usize {
    let thunks = dumped(text, "thunks.txt");
    assert!(!thunks.contains("gemm") && !thunks.contains("while"), "{thunks}");
    thunks.matches("bytes of scratch").count()
}

const WINDOW: &str = "distance = subtract(i, j)  n = s32[] constant(50)  ns = s32ALL broadcast(n), dimensions={}
    far = compare(distance, ns), direction=GT  near = not(far)  past = compare(i, j), direction=GE
    m = and(near, past)  masked = select(m, s, hidden)";

#[test]
fn hidden_keys_are_left_out_however_the_mask_is_spelled() {
    let added = "m = compare(i, j), direction=LT  bias = select(m, hidden, zeros)  masked = add(s, bias)";
    let infinite = "m = compare(j, i), direction=LE  none = f32ALL broadcast(lowest), dimensions={}
                    masked = select(m, s, none)";
    for masking in [CAUSAL, added, infinite, WINDOW] {
        let text = attention([2, 700, 700], masking);
        assert_is_right(&text);
        assert_eq!(kernel_count(&text), 1);
        assert!(readers(&text, 699, &[])[0] >= 400, "{text}");
    }
    assert!(readers(&attention([2, 700, 700], WINDOW), 0, &[]).iter().all(|&query| query < 400));
}

#[test]
fn hidden_keys_are_left_out_however_the_softmax_is_spelled() {
    let text = attention([4, 400, 400], CAUSAL);
    let by_reciprocal = "one = f32[] constant(1)  ones = f32[4,400,400] broadcast(one), dimensions={}
                         share = divide(ones, totals)  p = multiply(e, share)";
    let by_logarithm =
        "logs = log(totals)  shift = add(logs, tops)  lower = subtract(masked, shift)  p = exponential(lower)";
    let divided_last = format!(
        "{} sums = f32[4,400,5] broadcast(total), dimensions={{0,1}}  z = divide(y, sums) }}",
        text.replace("dot(p, v)", "dot(e, v)").trim_end().strip_suffix('}').unwrap()
    );
    let respelled = [by_reciprocal, by_logarithm].map(|weights| text.replace("p = divide(e, totals)", weights));
    for text in respelled.into_iter().chain([divided_last]) {
        assert_is_right(&text);
        assert!(kernel_count(&text) > 0 && readers(&text, 399, &[])[0] >= 256, "{text}");
    }
}

#[test]
fn keys_stay_where_a_row_could_be_hidden_entirely_or_only_weakly() {
    let strictly_before = "m = compare(j, i), direction=LT  masked = select(m, s, hidden)";
    let by_scores = "past = compare(j, i), direction=LE  positive = compare(s, zeros), direction=GT
                     m = and(past, positive)  masked = select(m, s, hidden)";
    let weakly = "m = compare(j, i), direction=LE  masked = select(m, s, zeros)";
    for masking in [strictly_before, by_scores, weakly] {
        let text = attention([1, 600, 600], masking);
        assert_is_right(&text);
        assert_eq!(readers(&text, 599, &[])[0], 0, "{text}");
    }
}

#[test]
fn keys_that_data_hides_are_left_out() {
    let masking = "is_real = pred[1000] parameter(3)  m = predALL broadcast(is_real), dimensions={2}
                   masked = select(m, s, hidden)";
    let text = attention([3, 96, 1000], masking);
    for real in [0..1000, 0..1, 999..1000, 340..650, 0..0] {
        let is_real = Buffer::from_vec(&[1000], (0..1000).map(|key| real.contains(&key)).collect()).unwrap();
        assert_is_right_for(&text, &[&fractions(&text)[..3], std::slice::from_ref(&is_real)].concat(), 256.0);
        // If every key is hidden, all of them count alike.
        for key in [0, 999] {
            let is_read = !readers(&text, key, std::slice::from_ref(&is_real)).is_empty();
            assert_eq!(is_read, real.contains(&key) || real.is_empty(), "{real:?} {key}");
        }
    }
}

#[test]
fn a_moderate_bias_hides_no_key_however_great_the_scores_are() {
    let masking = "bias = f32[900] parameter(3)  biases = f32ALL broadcast(bias), dimensions={2}
                   c = f32[] constant(1e-6)  scale = f32ALL broadcast(c), dimensions={}
                   scaled = multiply(s, scale)  masked = add(scaled, biases)";
    let text = attention([2, 160, 900], masking);
    // Only the last key has a score, whose logit of 1600 outweighs its bias.
    let of_last_key = |width: usize, value: f32| {
        let elements = (0..900 * 2 * width).map(|at| if at / (2 * width) == 899 { value } else { 0.0 });
        Buffer::from_vec(&[900, 2, width], elements.collect()).unwrap()
    };
    let arguments = [
        Buffer::from_vec(&[160, 2, 4], vec![2e4f32; 1280]).unwrap(),
        of_last_key(4, 2e4),
        of_last_key(5, 7.0),
        Buffer::from_vec(&[900], (0..900).map(|key| if key < 100 { 0.0f32 } else { -1100.0 }).collect()).unwrap(),
    ];
    assert_eq!(numbers(&run(&*compiled(&text, &CompileOptions::default()), &arguments)[0]), [7.0; 1600]);
}

#[test]
fn integer_scores_are_not_cut_into_blocks_for_one_thread() {
    let text = attention([4, 300, 300], "masked = add(s, s)")
        .replace(
            "s = dot(q, k)",
            "q8 = s8[300,4,4] convert(q)  k8 = s8[300,4,4] convert(k)  t = s32[4,300,300] dot(q8, k8)",
        )
        .replace("masked =", "s = f32[4,300,300] convert(t)  masked =");
    assert_is_right_for(&text, &small_integers(&text), 256.0);
    assert!(!dumped(&text, "thunks.txt").contains("while"));
}

#[test]
fn a_logit_that_falls_again_as_the_score_rises_hides_no_key() {
    let masking = "gain = f32[600] parameter(3)  gains = f32ALL broadcast(gain), dimensions={2}
                   square = multiply(s, s)  masked = multiply(square, gains)";
    let text = attention([8, 64, 600], masking);
    let gains = Buffer::from_vec(&[600], (0..600).map(|key| if key < 100 { 0.0f32 } else { -0.1 }).collect()).unwrap();
    assert_is_right_for(&text, &[&fractions(&text)[..3], &[gains]].concat(), 256.0);
}

#[test]
fn any_length_is_computed_in_blocks() {
    let alibi = "distance = subtract(j, i)  far = f32ALL convert(distance)  bias = tanh(far)  masked = add(s, bias)";
    for sizes in [[1, 1009, 1031], [6, 300, 800], [4, 577, 513], [120, 50, 50]] {
        let text = attention(sizes, alibi);
        assert_is_right(&text);
        assert!(dumped(&text, "thunks.txt").contains("bytes of scratch"), "{text}");
        let all_scores = format!("f32[{},{},{}]", sizes[0], sizes[1], sizes[2]);
        assert!(!dumped(&text, "after_fusion.hlo").contains(&all_scores), "{text}");
    }
}

#[test]
fn one_small_attention_is_not_worth_a_kernel() {
    let text = attention([8, 100, 100], "masked = add(s, s)");
    assert_is_right(&text);
    assert_eq!(dumped(&text, "thunks.txt").matches("gemm").count(), 2);
}

#[test]
fn double_precision_is_computed_in_blocks_without_a_kernel() {
    let text = attention([1, 2099, 2050], CAUSAL).replace("f32", "f64");
    assert_is_right(&text);
    assert!(!dumped(&text, "after_fusion.hlo").contains("f64[1,2099,2050]"));
}

#[test]
fn a_gradient_computes_the_scores_again_instead_of_storing_them() {
    let gradient = "g = multiply(y, y)
        dv = dot(p, g), lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={1}, rhs_contracting_dims={1}
        late = transpose(g), dimensions={0,2,1}
        dp = dot(late, v), lhs_batch_dims={0}, rhs_batch_dims={1}, lhs_contracting_dims={1}, rhs_contracting_dims={2}
        weighted = multiply(p, dp)  mean = f32[4,1040] reduce(weighted, zero), dimensions={2}, to_apply=sum
        means = f32[4,1040,1024] broadcast(mean), dimensions={0,1}  centered = subtract(dp, means)
        unmasked = multiply(p, centered)  ds = select(m, unmasked, zeros)
        dq = dot(ds, k), lhs_batch_dims={0}, rhs_batch_dims={1}, lhs_contracting_dims={2}, rhs_contracting_dims={0}
        dk = dot(ds, q), lhs_batch_dims={0}, rhs_batch_dims={1}, lhs_contracting_dims={1}, rhs_contracting_dims={0}
        all = tuple(y, dq, dk, dv) }";
    let text = format!("{} {gradient}", attention([4, 1040, 1024], CAUSAL).trim_end().strip_suffix('}').unwrap());
    // The gradient of the scores is a difference of nearly equal terms.
    assert_is_right_for(&text, &fractions(&text), 4096.0);
    assert!(kernel_count(&text) > 1 && !dumped(&text, "after_fusion.hlo").contains("f32[4,1040,1024]"));
}

#[test]
fn the_layers_of_a_model_share_one_kernel() {
    let layer = attention([4, 200, 200], "masked = add(s, s)").replace("ENTRY main", "layer");
    let text = format!(
        "{layer} ENTRY main {{
           q = f32[200,4,4] parameter(0)  k = f32[200,4,4] parameter(1)  v = f32[200,4,5] parameter(2)
           first = f32[4,200,5] call(q, k, v), to_apply=layer  w = transpose(first), dimensions={{1,0,2}}
           second = f32[4,200,5] call(k, q, w), to_apply=layer  u = transpose(second), dimensions={{1,0,2}}
           r = negate(q)  third = f32[4,200,5] call(r, k, u), to_apply=layer  y = transpose(third), dimensions={{1,0,2}}
         }}"
    );
    assert_is_right(&text);
    assert_eq!(kernel_count(&text), 3);
    assert!(dumped(&text, "kernels.txt").matches("helio_multiply_v1").count() == 2);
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
