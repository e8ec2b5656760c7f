//! Convolutions of dilated and of padded inputs, depthwise ones, those to few features, and Winograd's method.

use helio::{Buffer, Client, CompileOptions, Device, OptPreset};

use crate::support::{
    Random, assert_agrees_with_interpreter, assert_results_on_each_device, compiled, difference, dumped, fractions,
    interpreted, numbers, parse, run, small_integers,
};

#[test]
fn an_infinite_weight_does_not_meet_the_holes_of_a_dilated_input() {
    let text = "e { x = f32[1,3,1] constant({{{1}, {2}, {3}}})  w = f32[2,1,1] constant({{{inf}}, {{1}}})
        y = convolution(x, w), window={size=2 lhs_dilate=2}, dim_labels=b0f_0io->b0f }";
    assert_results_on_each_device(text, &[&[f64::INFINITY, 2.0, f64::INFINITY, 3.0]]);
}

#[test]
fn dilated_inputs_agree_with_the_interpreter() {
    let mut random = Random::new(5);
    for _ in 0..40 {
        let mut pair = |low: i64, high: i64| [(); 2].map(|_| random.between(low, high));
        let [sizes, taps, strides, dilations, tap_dilations, lows, highs, reversals] =
            [(4, 7), (1, 4), (1, 3), (1, 4), (1, 2), (-1, 5), (5, 6), (0, 1)].map(|(low, high)| pair(low, high));
        let by = |[a, b]: [i64; 2]| format!("{a}x{b}");
        let window = format!(
            "size={} stride={} pad={}_{}x{}_{} lhs_dilate={} rhs_dilate={} rhs_reversal={}",
            by(taps),
            by(strides),
            lows[0],
            highs[0],
            highs[1],
            lows[1],
            by(dilations),
            by(tap_dilations),
            by(reversals)
        );
        let (groups, features, [height, width]) = (random.pick(&[1, 1, 2]), random.pick(&[2, 16]), sizes);
        let (input, labels) = match random.one_in(2) {
            true => (format!("2,{height},{width},6"), "b01f_01io->b01f"),
            false => (format!("2,6,{height},{width}"), "bf01_01io->bf01"),
        };
        let text = format!(
            "e {{ x = f32[{input}] parameter(0)  w = f32[{},{},{},{features}] parameter(1)
                  y = convolution(x, w), window={{{window}}}, dim_labels={labels}, feature_group_count={groups} }}",
            taps[0],
            taps[1],
            6 / groups
        );
        let arguments = fractions(&text);
        let results = run(&*compiled(&text, &CompileOptions::default()), &arguments);
        assert_eq!(difference(&results, &interpreted(&text, &arguments), 16.0), None, "{text}");
    }
}

#[test]
fn the_gradient_of_a_patch_embedding_stores_no_holes() {
    let text = "e { g = f32[2,4,4,32] parameter(0)  w = f32[16,16,3,32] parameter(1)
        y = convolution(g, w), window={size=16x16 pad=15_15x15_15 lhs_dilate=16x16}, dim_labels=b01f_01oi->b01f }";
    assert!(!dumped(text, "after_fusion.hlo").contains(" pad("));
    let arguments = fractions(text);
    let results = run(&*compiled(text, &CompileOptions::default()), &arguments);
    assert_eq!(difference(&results, &interpreted(text, &arguments), 16.0), None);
}

#[test]
fn a_convolution_to_few_features_is_a_fused_loop() {
    for (input, kernel, window, labels) in [
        ("2,30,32,64", "3,3,64,1", "size=3x3 pad=1_1x1_1", "b01f_01io->b01f"),
        ("1,24,24,40", "3,40,5,5", "size=5x5 pad=2_2x2_2", "b01f_oi01->b01f"),
        ("1,8,20,41", "2,8,4,4", "size=4x4 stride=2x2 pad=1_1x1_1", "bf01_oi01->bf01"),
    ] {
        let text = format!(
            "e {{ x = f32[{input}] parameter(0)  w = f32[{kernel}] parameter(1)
                  y = convolution(x, w), window={{{window}}}, dim_labels={labels} }}"
        );
        assert_agrees_with_interpreter(&text, &small_integers(&text), 0.0);
        assert!(!dumped(&text, "thunks.txt").contains("gemm"), "{text}");
    }
}

#[test]
fn winograd_is_close_and_is_not_used_where_sums_must_be_plain() {
    let text = |precision: &str| {
        format!(
            "e {{ x = f32[2,14,19,32] parameter(0)  w = f32[3,3,32,48] parameter(1)  skip = f32[2,14,19,48] parameter(2)
                  y = f32[2,14,19,48] convolution(x, w), window={{size=3x3 pad=1_1x1_1}}, dim_labels=b01f_01io->b01f,
                      operand_precision={{{precision},{precision}}}
                  z = add(y, skip) }}"
        )
    };
    let arguments = small_integers(&text("default"));
    let exact = interpreted(&text("default"), &arguments);
    let results = |precision, preset| run(&*compiled(&text(precision), &CompileOptions::new(preset)), &arguments);
    let by_winograd = results("default", OptPreset::FastRuntime);
    assert_eq!(difference(&by_winograd, &exact, 128.0), None);
    // Plain sums of small integers are exact, and the transforms' fractions are not.
    assert_ne!(difference(&by_winograd, &exact, 0.0), None);
    assert_eq!(difference(&results("highest", OptPreset::FastRuntime), &exact, 0.0), None);
    assert_eq!(difference(&results("default", OptPreset::FastCompile), &exact, 0.0), None);
}

#[test]
fn images_with_their_features_outside_are_transposed_for_winograd() {
    for (labels, dims) in [("bf01_oi01->bf01", "2,32,17,18"), ("f01b_i01o->0bf1", "32,17,18,2")] {
        let kernel = if labels.contains("oi01") { "48,32,3,3" } else { "32,3,3,48" };
        let text = format!(
            "e {{ x = f32[{dims}] parameter(0)  w = f32[{kernel}] parameter(1)
                  y = convolution(x, w), window={{size=3x3 pad=1_1x0_2}}, dim_labels={labels} }}"
        );
        assert_agrees_with_interpreter(&text, &fractions(&text), 128.0);
        assert!(dumped(&text, "after_canonical.hlo").contains("->b01f"), "{text}");
    }
}

#[test]
fn a_depthwise_convolution_after_a_product_needs_no_padded_copy() {
    for (channels, stride, side) in [(48, 1, 30), (20, 2, 15)] {
        let text = format!(
            "e {{ x = f32[1,30,30,8] parameter(0)  w = f32[8,{channels}] parameter(1)  k = f32[3,3,1,{channels}] parameter(2)
                  y = f32[1,30,30,{channels}] dot(x, w), lhs_contracting_dims={{3}}, rhs_contracting_dims={{0}}
                  a = multiply(y, y)  b = add(a, y)  c = maximum(b, y)  d = subtract(c, a)
                  z = f32[1,{side},{side},{channels}] convolution(d, k), window={{size=3x3 stride={stride}x{stride} pad=1_1x1_1}},
                      dim_labels=b01f_01io->b01f, feature_group_count={channels} }}"
        );
        crate::support::assert_agrees_with_interpreter(&text, &crate::support::small_integers(&text), 0.0);
        assert!(
            !crate::support::dumped(&text, "thunks.txt").contains(&format!(":{}", 32 * 32 * channels * 4)),
            "{text}"
        );
    }
}

#[test]
fn padded_images_are_read_in_place() {
    let (mut random, mut in_place) = (Random::new(9), 0);
    for _ in 0..40 {
        let mut pair = |low: i64, high: i64| [(); 2].map(|_| random.between(low, high));
        let [sizes, taps, strides, dilations, lows, highs] =
            [(7, 20), (2, 4), (1, 3), (1, 2), (0, 5), (3, 6)].map(|(low, high)| pair(low, high));
        let (inputs, outputs) = (random.pick(&[1, 3, 20, 70]), random.pick(&[8, 24, 64]));
        let (narrow, sum) =
            random.pick(&[("f32", "f32"), ("f32", "f32"), ("f64", "f64"), ("bf16", "f32"), ("s8", "s32")]);
        let by = |[a, b]: [i64; 2]| format!("{a}x{b}");
        let padding = format!("{}_{}x{}_{}", lows[0], highs[0], lows[1], highs[1]);
        let text = format!(
            "e {{ x = {narrow}[2,{},{},{inputs}] parameter(0)  w = {narrow}[{},{},{inputs},{outputs}] parameter(1)
                  y = {sum}[2,{},{},{outputs}] convolution(x, w), dim_labels=b01f_01io->b01f,
                      window={{size={} stride={} pad={padding} rhs_dilate={}}}, operand_precision={{highest,highest}} }}",
            sizes[0],
            sizes[1],
            taps[0],
            taps[1],
            (sizes[0] + lows[0] + highs[0] - (taps[0] - 1) * dilations[0] - 1) / strides[0] + 1,
            (sizes[1] + lows[1] + highs[1] - (taps[1] - 1) * dilations[1] - 1) / strides[1] + 1,
            by(taps),
            by(strides),
            by(dilations),
        );
        let arguments = small_integers(&text);
        let results = run(&*compiled(&text, &CompileOptions::default()), &arguments);
        assert_eq!(numbers(&results[0]), numbers(&interpreted(&text, &arguments)[0]), "{text}");
        in_place += usize::from(dumped(&text, "thunks.txt").lines().count() == 1);
    }
    assert!(in_place >= 30, "{in_place}");
}

#[test]
fn many_small_images_with_few_features_get_a_padded_copy() {
    for (images, side, features, is_in_place) in [(256, 8, 16, false), (1, 7, 512, true), (1, 56, 64, true)] {
        let text = format!(
            "e {{ x = f32[{images},{side},{side},{features}] parameter(0)  w = f32[3,3,{features},{features}] parameter(1)
                  y = convolution(x, w), window={{size=3x3 pad=1_1x1_1}}, dim_labels=b01f_01io->b01f }}"
        );
        assert_eq!(dumped(&text, "thunks.txt").contains("padded"), is_in_place, "{text}");
    }
}

#[test]
fn only_zeros_around_an_image_are_left_to_the_gemm() {
    let cases = [
        ("0", "0_0x1_2x2_1x0_0", true),
        ("1", "0_0x1_2x2_1x0_0", false),
        ("0", "0_0x1_1_1x1_1x0_0", false),
        ("0", "0_0x-1_2x2_1x0_0", false),
        ("0", "1_0x1_1x1_1x0_0", false),
    ];
    for (value, padding, is_in_place) in cases {
        let text = format!(
            "e {{ x = f32[2,12,11,8] parameter(0)  w = f32[3,3,8,16] parameter(1)  c = f32[] constant({value})
                  p = pad(x, c), padding={padding}  y = convolution(p, w), window={{size=3x3}}, dim_labels=b01f_01io->b01f }}"
        );
        assert_agrees_with_interpreter(&text, &small_integers(&text), 0.0);
        assert_eq!(dumped(&text, "thunks.txt").contains("padded"), is_in_place, "{text}");
    }
}

#[test]
fn neighbouring_depthwise_windows_are_computed_together() {
    let of_3_taps =
        [(28, 1, "f32"), (14, 1, "bf16"), (7, 1, "f32"), (14, 2, "f32"), (11, 1, "f32")].map(|case| (3, case));
    let larger = [(5, (12, 1, "f32")), (5, (14, 2, "f32")), (7, (7, 1, "f32")), (7, (6, 1, "bf16"))];
    for (taps, (side, stride, element_type)) in of_3_taps.into_iter().chain(larger) {
        let pad = taps / 2;
        let text = format!(
            "e {{ x = {element_type}[4,{side},{side},320] parameter(0)  w = {element_type}[{taps},{taps},1,320] parameter(1)
                  y = convolution(x, w), window={{size={taps}x{taps} stride={stride}x{stride} pad={pad}_{pad}x{pad}_{pad}}},
                      dim_labels=b01f_01io->b01f, feature_group_count=320 }}"
        );
        assert_agrees_with_interpreter(&text, &small_integers(&text), 0.0);
    }
}

#[test]
fn constant_winograd_weights_are_transformed_once_for_all_executables() {
    let weights: Vec<f32> = (0..9 * 64 * 64).map(|at| (at * 7 % 13) as f32 / 8.0 - 0.75).collect();
    let text = "e { x = f32[2,16,16,64] parameter(0)  w = f32[3,3,64,64] parameter(1)
        y = convolution(x, w), window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_01io->b01f }";
    let (client, weights) =
        (Client::new(Device::cpu(2.try_into().unwrap()).unwrap()), Buffer::from_vec(&[3, 3, 64, 64], weights).unwrap());
    let (before, transformed_bytes) = (client.device().memory_stats().bytes_in_use(), 4 * weights.as_bytes().len());
    let kept_bytes = || client.device().memory_stats().bytes_in_use() - before;
    let options = CompileOptions::default().with_weight_packing(false);
    let module = parse(text).with_weights([("w", weights.clone())]).unwrap();
    let executables = [module.clone(), module].map(|module| client.compile(module, &options).unwrap());
    assert_eq!(kept_bytes() / transformed_bytes, 1);
    let arguments = [fractions(text).remove(0), weights];
    let expected = run(&*compiled(text, &options), &arguments);
    for executable in executables {
        assert!(run(&*executable, &arguments[..1])[0].as_bytes() == expected[0].as_bytes());
    }
    assert_eq!(kept_bytes(), 0);
}
