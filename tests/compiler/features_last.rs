//! Networks whose images have their features first, which are computed with the features last.

use crate::support::{Random, assert_agrees_with_interpreter, dumped, small_integers};

const COMBINERS: &str = "max { a = f32[] parameter(0)  b = f32[] parameter(1)  c = maximum(a, b) }
    sum { a = f32[] parameter(0)  b = f32[] parameter(1)  c = add(a, b) }";

/// Three convolutions of images of `f32[2,16,12,10]`. `between` turns the first one's result `a` into the image `b`.
fn network(between: &str, after: &str) -> String {
    let convolve = "dim_labels=bf01_oi01->bf01, operand_precision={highest,highest}";
    format!(
        "{COMBINERS} ENTRY main {{
           x = f32[2,16,12,10] parameter(0)  w = f32[16,16,3,3] parameter(1)  u = f32[16,1,3,3] parameter(2)
           v = f32[16,16,1,1] parameter(3)  zero = f32[] constant(0)  lowest = f32[] constant(-inf)
           a = convolution(x, w), window={{size=3x3 pad=1_1x1_1}}, {convolve}
           {between}
           c = convolution(b, u), window={{size=3x3 pad=1_1x1_1}}, feature_group_count=16, {convolve}
           y = convolution(c, v), window={{size=1x1}}, {convolve}
           {after}
         }}"
    )
}

#[test]
fn images_are_transposed_only_where_they_enter_and_leave() {
    let layers = [
        "bias = f32[16] parameter(4)  biases = f32[2,16,12,10] broadcast(bias), dimensions={1}  b = maximum(a, biases)",
        "b = reduce-window(a, lowest), window={size=1x1x3x2 stride=1x1x2x1 pad=0_0x0_0x1_0x0_1}, to_apply=max",
        "r = reverse(a), dimensions={1,3}  s = slice(r), slice={[0:2],[0:16],[1:12:2],[0:10]}
         p = pad(s, zero), padding=0_0x0_0x1_2_1x0_0  b = concatenate(p, a), dimensions={2}",
        "tall = f32[2,16,12,2,10] broadcast(a), dimensions={0,1,2,4}  b = f32[2,16,24,10] reshape(tall)",
        "groups = f32[2,4,4,120] reshape(a)  top = f32[2,4] reduce(groups, lowest), dimensions={2,3}, to_apply=max
         tops = f32[2,4,4,120] broadcast(top), dimensions={0,1}  lower = subtract(groups, tops)
         b = f32[2,16,12,10] reshape(lower)",
        "b = transpose(a), dimensions={0,1,3,2}",
    ];
    for between in layers {
        let text = network(between, "");
        assert_agrees_with_interpreter(&text, &small_integers(&text), 0.0);
        let fused = dumped(&text, "after_fusion.hlo");
        let of_images = fused.lines().filter(|line| line.contains(" transpose(") && line.contains("= f32[2,")).count();
        assert!(
            !fused.contains("bf01") && of_images == 2 + usize::from(between.starts_with("b = transpose")),
            "{fused}"
        );
    }
}

#[test]
fn any_reshape_or_reduction_of_a_moved_image_is_right() {
    let mut random = Random::new(3);
    for _ in 0..30 {
        let (mut dims, mut rest) = (Vec::new(), 2 * 16 * 12 * 10);
        while rest > 1 {
            let size = random.pick(&[1, 2, 2, 3, 4, 5, 10, 12, 16]);
            if rest % size == 0 && dims.len() < 7 {
                (rest, _) = (rest / size, dims.push(size));
            } else if dims.len() == 7 {
                (rest, _) = (1, dims.push(rest));
            }
        }
        let listed = dims.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let after = format!(
            "z = f32[{listed}] reshape(y)  n = negate(z)  r = reduce(n, zero), dimensions={{{}}}, to_apply=sum
             both = tuple(n, r)",
            random.below(dims.len())
        );
        let text = network("b = negate(a)", &after);
        assert_agrees_with_interpreter(&text, &small_integers(&text), 0.0);
    }
}

#[test]
fn the_gradients_of_the_weights_read_the_moved_images() {
    let window = "window={size=12x10 pad=1_1x1_1}, dim_labels=fb01_io01->fb01";
    let after = format!(
        "g = sign(y)  dw = f32[16,16,3,3] convolution(b, g), {window}
         du = f32[16,1,3,3] convolution(b, g), {window}, batch_group_count=16  all = tuple(dw, du)"
    );
    let text = network("b = negate(a)", &after);
    assert_agrees_with_interpreter(&text, &small_integers(&text), 0.0);
    assert!(!dumped(&text, "after_fusion.hlo").contains("fb01"));
}

#[test]
fn one_convolution_keeps_its_layout() {
    let text = "e { x = f32[2,16,12,10] parameter(0)  w = f32[16,16,3,3] parameter(1)
        y = convolution(x, w), window={size=3x3}, dim_labels=bf01_oi01->bf01 }";
    assert!(!dumped(text, "after_fusion.hlo").contains("transpose"));
}
