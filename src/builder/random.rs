//! Random numbers.

use hlo_ir::{Op, RngAlgorithm, RngDistribution, Shape};

use super::{Builder, Operand, Value};
use crate::ElementType;

/// # Random bits
///
/// The value is the generator's state, a `u64[2]`. Each op returns the next state and an array of random bits.
impl Value<'_> {
    /// Uses the ThreeFry algorithm.
    #[track_caller]
    pub fn threefry_bits(self, element_type: ElementType, dims: &[usize]) -> [Self; 2] {
        self.random_bits(RngAlgorithm::ThreeFry, Shape::array(element_type, dims))
    }

    /// Uses the Philox algorithm, whose state may also be a `u64[3]`.
    #[track_caller]
    pub fn philox_bits(self, element_type: ElementType, dims: &[usize]) -> [Self; 2] {
        self.random_bits(RngAlgorithm::Philox, Shape::array(element_type, dims))
    }

    #[track_caller]
    fn random_bits(self, algorithm: RngAlgorithm, bits: Shape) -> [Self; 2] {
        let declared = Shape::tuple([self.array().into(), bits]);
        self.builder.add(Op::RngBitGenerator(algorithm), &[self], Some(declared)).elements(2)
    }
}

/// # Random numbers
///
/// Every execution draws new numbers, unless it is given a [seed](crate::ExecuteOptions::with_seed). For numbers that
/// depend only on an argument, use [`Value::threefry_bits`].
impl Builder {
    /// Numbers drawn evenly from `low` up to but not including `high`, which are scalars.
    #[track_caller]
    pub fn rng_uniform<'b>(&'b self, low: Value<'b>, high: impl Operand<'b>, dims: &[usize]) -> Value<'b> {
        self.add(Op::Rng(RngDistribution::Uniform), &[low, low.operand(high)], Some(low.with_dims(dims)))
    }

    /// Numbers from the normal distribution with this mean and standard deviation, which are scalars.
    #[track_caller]
    pub fn rng_normal<'b>(&'b self, mean: Value<'b>, deviation: impl Operand<'b>, dims: &[usize]) -> Value<'b> {
        self.add(Op::Rng(RngDistribution::Normal), &[mean, mean.operand(deviation)], Some(mean.with_dims(dims)))
    }
}
