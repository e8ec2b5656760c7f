//! The logarithm of the gamma function and its derivative, for every float type.

use std::f64::consts::PI;

use executable::{CallSite, HandlerError};
use hlo_ir::ElementType;

use crate::site::{Handler, expect_shapes};

/// Applies `function` to each element in double precision, and rounds once.
pub(crate) fn map(site: &CallSite, function: fn(f64) -> f64) -> Result<Handler, HandlerError> {
    let shape = [site.operands().first().ok_or("operand 0 is missing")?.without_layout()];
    expect_shapes(site, &shape, &shape)?;
    let element_type = shape[0].element_type();
    if !element_type.is_float() {
        return Err(format!("operand 0 is {}, expected a float type", shape[0]).into());
    }
    Ok(Box::new(move |call| {
        if element_type == ElementType::F32 {
            call.result_from_operand::<f32>(0, 0)?.iter_mut().for_each(|x| *x = function(f64::from(*x)) as f32);
            return Ok(());
        }
        let result = call.result_bytes(0)?;
        // An aliased operand is already there.
        if let Ok(operand) = call.operand_bytes(0) {
            result.copy_from_slice(operand);
        }
        for element in result.chunks_exact_mut(element_type.size_bytes()) {
            let bits = element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
            let bits = element_type.bits_from_f64(function(element_type.bits_to_f64(bits)));
            element.copy_from_slice(&bits.to_le_bytes()[..element.len()]);
        }
        Ok(())
    }))
}

/// The positive zero of digamma, as the sum of two numbers.
const ROOT: [f64; 2] = [1.461_632_144_968_362_2, 9.549_995_429_965_697e-17];

/// From here on, the asymptotic series is exact to double precision.
const SHIFT: f64 = 12.0;

/// `B(2k) / 2k`, for the Bernoulli numbers from `k = 1`.
const SERIES: [f64; 8] =
    [1.0 / 12.0, -1.0 / 120.0, 1.0 / 252.0, -1.0 / 240.0, 1.0 / 132.0, -691.0 / 32760.0, 1.0 / 12.0, -3617.0 / 8160.0];

pub(crate) fn digamma(x: f64) -> f64 {
    if x == 0.0 {
        -x.recip()
    } else if x < 0.0 {
        let fraction = x - x.round();
        let cotangent = match fraction.abs() {
            0.0 => f64::NAN,
            ..0.25 => libm::tan(PI * fraction).recip(),
            distance => libm::tan(PI * (0.5 - distance)).copysign(fraction),
        };
        digamma(1.0 - x) - PI * cotangent
    } else if x < SHIFT {
        near_root(x)
    } else {
        let inverse_square = (x * x).recip();
        libm::log(x) - 0.5 / x - SERIES.iter().rfold(0.0, |sum, term| (sum + term) * inverse_square)
    }
}

/// Computes `digamma(x) - digamma(ROOT)` with `x - ROOT` factored out of each term, so that nothing cancels.
fn near_root(x: f64) -> f64 {
    let distance = x - ROOT[0] - ROOT[1];
    let recurrence: f64 = (0..SHIFT as u8).rev().map(f64::from).map(|k| distance / (ROOT[0] + k) / (x + k)).sum();
    let (a, b) = ((ROOT[0] + SHIFT).recip(), (x + SHIFT).recip());
    // `quotient` is `(a^2k - b^2k) / (a - b)`.
    let (mut series, mut quotient, mut power) = (0.5, a + b, b * b);
    for term in SERIES {
        series += term * quotient;
        quotient = quotient * a * a + power * (a + b);
        power *= b * b;
    }
    recurrence + libm::log1p(distance * a) + distance * a * b * series
}
