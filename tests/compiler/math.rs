//! Functions whose generated code takes different paths for different arguments.

use helio::{Buffer, CompileOptions};

use crate::gpu::simulated;
use crate::support::{
    PRESETS, Random, arguments, assert_agrees_with_interpreter, assert_results_on_each_device, compiled, dumped,
    interpreted, numbers, on_each_device, run,
};

/// Checks each result on the CPU and the simulated GPU, to within its number of `ulps` of `floor` or its own size.
fn assert_accurate(text: &str, arguments: &[Buffer], ulps: &[f64], floor: f64) {
    let expected = interpreted(text, arguments);
    let epsilon = if text.contains("f64") { f64::EPSILON } else { f32::EPSILON.into() };
    for options in PRESETS.map(CompileOptions::new) {
        for executable in [compiled(text, &options), simulated(text, &options)] {
            for ((result, expected), ulps) in run(&*executable, arguments).iter().zip(&expected).zip(ulps) {
                for ((got, wanted), x) in numbers(result).into_iter().zip(numbers(expected)).zip(numbers(&arguments[0]))
                {
                    let is_close = got == wanted || (got - wanted).abs() <= ulps * epsilon * wanted.abs().max(floor);
                    let has_sign = got.signum() == wanted.signum() || floor > 0.0;
                    let is_right =
                        if wanted.is_finite() { is_close && has_sign } else { got.to_string() == wanted.to_string() };
                    assert!(is_right, "at {x:e}: {got:e}, expected {wanted:e}\n{text}");
                }
            }
        }
    }
}

#[test]
fn angles_of_any_size_and_remainders_are_accurate() {
    const COUNT: usize = 2048;
    let mut random = Random::new(3);
    let mut any_double = || f64::from_bits((random.below(1 << 32) as u64) << 32 | random.below(1 << 32) as u64);
    let mut x: Vec<f64> = (0..COUNT).map(|_| any_double()).collect();
    let mut y: Vec<f64> = (0..COUNT).map(|_| any_double()).collect();
    // The first is the double that is closest to a multiple of π/2.
    let special = [6381956970095103.0 * 2f64.powi(797), f64::MAX, f64::INFINITY, f64::NAN, -0.0, 3e-320, -7.5, 1e22];
    x[..8].copy_from_slice(&special);
    y[..8].copy_from_slice(&[5e-324, 3.0, 1.0, 1.0, 2.0, 7e-322, f64::INFINITY, 0.0]);
    let narrow =
        |numbers: &[f64]| numbers.iter().map(|x| f32::from_bits((x.to_bits() >> 32) as u32)).collect::<Vec<_>>();
    let doubles = [&x, &y].map(|numbers| Buffer::from_slice(&[COUNT], numbers).unwrap());
    let singles = [&x, &y].map(|numbers| Buffer::from_slice(&[COUNT], &narrow(numbers)).unwrap());
    for (ty, arguments) in [("f64", doubles), ("f32", singles)] {
        let text = format!(
            "e {{ x = {ty}[{COUNT}] parameter(0)  y = {ty}[{COUNT}] parameter(1)
               s = sine(x)  c = cosine(x)  t = tan(x)  m = remainder(x, y)  r = tuple(s, c, t, m) }}"
        );
        assert_accurate(&text, &arguments, &[3.0, 3.0, 3.0, 0.0], 0.0);
    }
}

fn gamma_functions(ty: &str, operand: &str) -> String {
    let call = |name: &str| {
        format!(
            "{name} = {ty} custom-call(x), custom_call_target=\"cpu_{name}_ffi\", api_version=API_VERSION_TYPED_FFI"
        )
    };
    format!("e {{ x = {ty} {operand}  {}  {}  r = tuple(lgamma, digamma) }}", call("lgamma"), call("digamma"))
}

#[test]
fn gamma_functions_are_accurate_and_fuse() {
    for ty in ["f32[1024]", "f64[1024]"] {
        let (text, mut random) = (gamma_functions(ty, "parameter(0)"), Random::new(9));
        let mut magnitude = || 2f64.powf(random.between(-30_000, 30_000) as f64 / random.pick(&[1e3, 1e4]));
        assert_accurate(&text, &arguments(&text, &mut magnitude), &[8.0, 8.0], 0.5);
        // Between its poles, each is a difference of terms that may be much larger.
        assert_accurate(&text, &arguments(&text, || -magnitude()), &[64.0, 64.0], 1.0);
        assert!(!dumped(&text, "thunks.txt").contains("custom"));
    }
}

#[test]
fn gamma_functions_have_their_known_values() {
    let text = gamma_functions("f32[6]", "constant({1, 2, 0.5, -2, inf, nan})");
    let [infinity, nan] = [f64::INFINITY, f64::NAN];
    let single = |value: f64| f64::from(value as f32);
    let (euler, log_two) = (0.577_215_664_901_532_9, std::f64::consts::LN_2);
    let lgamma = [0.0, 0.0, std::f64::consts::PI.ln() / 2.0, infinity, infinity, nan].map(single);
    let digamma = [-euler, 1.0 - euler, -euler - 2.0 * log_two, nan, infinity, nan].map(single);
    assert_results_on_each_device(&text, &[&lgamma, &digamma]);
    let values = [1.0_f32, 2.0, 0.5, -2.0, f32::INFINITY, f32::NAN];
    let arguments = [Buffer::from_slice(&[6], &values).unwrap()];
    assert_accurate(&gamma_functions("f32[6]", "parameter(0)"), &arguments, &[0.0, 0.0], 0.0);
}

#[test]
fn zero_to_a_complex_power_with_a_positive_real_part_is_zero() {
    for ty in ["c64", "c128"] {
        let text = format!("e {{ x = {ty}[4] parameter(0)  y = {ty}[4] parameter(1)  z = power(x, y) }}");
        let mut parts = [0.0; 8].into_iter().chain([2.0, 3.0, 0.5, -1.0, 1.0, 0.0, 0.0, 0.0]);
        let arguments = arguments(&text, || parts.next().unwrap());
        for (device, executable) in on_each_device(&text) {
            assert_eq!(
                numbers(&run(&*executable, &arguments)[0]),
                [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0],
                "{device}"
            );
        }
    }
}

#[test]
fn integer_division_in_vectors_is_exact() {
    for (ty, bits) in [("s32", 32), ("u32", 32), ("s16", 16), ("u16", 16), ("s8", 8), ("u8", 8)] {
        let text = format!(
            "e {{ x = {ty}[999] parameter(0)  y = {ty}[999] parameter(1)  q = divide(x, y)  m = remainder(x, y)
                  r = tuple(q, m) }}"
        );
        let (least, mut random) = (if ty.starts_with('s') { -1 << (bits - 1) } else { 0_i64 }, Random::new(2));
        let greatest = least + (1 << bits) - 1;
        let arguments = arguments(&text, || {
            let any = random.between(least, greatest) >> random.below(bits);
            random.pick(&[any, any, any, least, greatest, greatest - 1, 0, least.signum()]) as f64
        });
        assert_agrees_with_interpreter(&text, &arguments, 0.0);
    }
}

#[test]
fn a_scalar_angle_is_accurate_on_both_sides_of_its_branches() {
    let text = "e { x = f32[] parameter(0)  s = sine(x)  c = cosine(x)  r = tuple(s, c) }";
    let quarter_turns =
        [0, 1, 2, -2, 3, 4, 7, -1001, 1002, 83_441, 83_442].map(|count| count as f64 * std::f64::consts::FRAC_PI_2);
    for angle in quarter_turns.into_iter().chain([1e-9, 1.569, -1.5701, 3.12, 3.13, -3.2, 100.0, 131_000.0]) {
        assert_accurate(text, &arguments(text, || angle), &[3.0; 2], 0.0);
    }
}

#[test]
fn a_large_scalar_angle_is_accurate() {
    for ty in ["f32", "f64"] {
        let text =
            format!("e {{ x = {ty}[] parameter(0)  s = sine(x)  c = cosine(x)  t = tan(x)  r = tuple(s, c, t) }}");
        assert_accurate(&text, &arguments(&text, || -1.2345e22), &[3.0; 3], 0.0);
    }
}
