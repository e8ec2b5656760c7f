//! Common layers of neural networks, spelled in elementwise ops and reductions.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use super::{Operand, Value};
use crate::ElementType;

/// The coefficient of `x³` in the usual approximation of GELU.
const GELU_CUBIC: f64 = 0.044715;

/// # Layers
///
/// These take floats. A type narrower than `f32` is computed in `f32`, and rounded once at the end.
impl<'b> Value<'b> {
    /// `exp(x)`, divided by its sum along `dimension`. The maximum is subtracted first, so `exp` cannot overflow.
    #[track_caller]
    pub fn softmax(self, dimension: usize) -> Self {
        let x = self.widened("softmax");
        let weights = (x - x.reduce_max_keepdims(&[dimension])).exp();
        (weights / weights.reduce_sum_keepdims(&[dimension])).with_type_of(self)
    }

    /// `(x - mean) / sqrt(variance + epsilon) * scale + offset`, with the mean and the biased variance of the last
    /// dimension. `scale` and `offset` are numbers, or values that broadcast against the array.
    #[track_caller]
    pub fn layer_norm(self, scale: impl Operand<'b>, offset: impl Operand<'b>, epsilon: f64) -> Self {
        let x = self.widened("layer_norm");
        let last = [x.array().rank().saturating_sub(1)];
        let centered = x - x.mean_keepdims(&last);
        let normal = centered * ((centered * centered).mean_keepdims(&last) + epsilon).rsqrt();
        let (scale, offset) = (x.operand(scale).widened("layer_norm"), x.operand(offset).widened("layer_norm"));
        (normal * scale + offset).with_type_of(self)
    }

    /// The Gaussian error linear unit, `x / 2 * (1 + erf(x / sqrt(2)))`.
    #[track_caller]
    pub fn gelu(self) -> Self {
        let x = self.widened("gelu");
        (x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1.0)).with_type_of(self)
    }

    /// The approximation of [`gelu`](Self::gelu) by `tanh`, which GPT-2 was trained with and which is JAX's default.
    #[track_caller]
    pub fn gelu_tanh(self) -> Self {
        let x = self.widened("gelu_tanh");
        (x * 0.5 * (((x + x * x * x * GELU_CUBIC) * (2.0 / PI).sqrt()).tanh() + 1.0)).with_type_of(self)
    }

    /// This array of floats, converted to `f32` if its type is narrower. `op` is named if it is not of floats.
    #[track_caller]
    pub(super) fn widened(self, op: &str) -> Self {
        match self.array().element_type() {
            narrow if narrow.is_narrow_float() => self.convert(ElementType::F32),
            float if float.is_float() => self,
            _ => self.builder.fail(format!("{op} needs floats, but is given {}", self.array())),
        }
    }

    #[track_caller]
    pub(super) fn with_type_of(self, other: Self) -> Self {
        let element_type = other.array().element_type();
        if self.array().element_type() == element_type { self } else { self.convert(element_type) }
    }
}
