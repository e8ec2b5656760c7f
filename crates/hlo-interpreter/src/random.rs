//! Random numbers. The generators are those of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".

use std::f64::consts::TAU;

use hlo_ir::{ArrayShape, Dims, RngAlgorithm, RngDistribution};

use crate::array::{Array, Bits};
use crate::number::Number;
use crate::{Result, scalar};

fn three_fry(key: u64, counter: u64) -> u64 {
    const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    let keys = [key as u32, (key >> 32) as u32, 0x1BD1_1BDA ^ key as u32 ^ (key >> 32) as u32];
    let (mut low, mut high) = ((counter as u32).wrapping_add(keys[0]), ((counter >> 32) as u32).wrapping_add(keys[1]));
    for group in 1..=5 {
        for rotation in ROTATIONS[(group - 1) % 2] {
            low = low.wrapping_add(high);
            high = high.rotate_left(rotation) ^ low;
        }
        low = low.wrapping_add(keys[group % 3]);
        high = high.wrapping_add(keys[(group + 1) % 3]).wrapping_add(group as u32);
    }
    u64::from(high) << 32 | u64::from(low)
}

fn philox(key: u64, counter: u128) -> u128 {
    let mut keys = [key as u32, (key >> 32) as u32];
    let mut words = [0, 32, 64, 96].map(|shift| (counter >> shift) as u32);
    for _ in 0..10 {
        let (first, second) = (u64::from(words[0]) * 0xD251_1F53, u64::from(words[2]) * 0xCD9E_8D57);
        words = [
            (second >> 32) as u32 ^ words[1] ^ keys[0],
            second as u32,
            (first >> 32) as u32 ^ words[3] ^ keys[1],
            first as u32,
        ];
        keys = [keys[0].wrapping_add(0x9E37_79B9), keys[1].wrapping_add(0xBB67_AE85)];
    }
    words.iter().rev().fold(0, |bits, &word| bits << 32 | u128::from(word))
}

/// The new state and the bits, as XLA's CPU backend makes them. Narrow types take the low bits of 32.
pub(crate) fn bit_generator(state: &Array, shape: &ArrayShape, algorithm: RngAlgorithm) -> Result<Vec<Array>> {
    let (key, width) = (state.get(0) as u64, shape.element_type().bits().max(32) as usize);
    // With a state of two words, the high half of Philox's counter is the key.
    let counter = state.get(1) | state.get(if state.len() == 3 { 2 } else { 0 }) << 64;
    let three_fry_block = |block: usize| Bits::from(three_fry(key, (counter as u64).wrapping_add(block as u64)));
    let (bits, blocks) = match algorithm {
        RngAlgorithm::Default | RngAlgorithm::Philox => {
            let lanes = 128 / width;
            let element =
                |offset: usize| philox(key, counter.wrapping_add((offset / lanes) as u128)) >> (offset % lanes * width);
            (Array::from_fn(shape, element)?, shape.element_count().div_ceil(lanes))
        }
        RngAlgorithm::ThreeFry if width == 64 || shape.rank() == 0 => {
            (Array::from_fn(shape, three_fry_block)?, shape.element_count())
        }
        RngAlgorithm::ThreeFry => {
            // The two words of a block are neighbours along the first even dimension, or else the first longest.
            let dims = shape.dims();
            let longest = (0..dims.len()).rev().max_by_key(|&dim| dims[dim]);
            let split = dims.iter().position(|size| size % 2 == 0).or(longest).expect("the rank is not zero");
            let mut halved = Dims::from_slice(dims);
            halved[split] = dims[split].div_ceil(2);
            let element = |index: &[usize]| {
                let block = (0..dims.len())
                    .fold(0, |block, dim| block * halved[dim] + (index[dim] >> usize::from(dim == split)));
                three_fry_block(block) >> (index[split] % 2 * 32)
            };
            (Array::from_indices(shape, element)?, halved.iter().product())
        }
    };
    let counter = counter.wrapping_add(blocks as u128);
    Ok(vec![Array::from_fn(state.shape(), |word| [key.into(), counter, counter >> 64][word])?, bits])
}

/// Each element is drawn from its own counter, counting up from `state`.
pub(crate) fn rng(
    [a, b]: [&Array; 2],
    shape: &ArrayShape,
    distribution: RngDistribution,
    state: u128,
) -> Result<Array> {
    let element_type = shape.element_type();
    let unit = |bits: u128| (bits as u64 >> 11) as f64 / (1u64 << 53) as f64;
    let (first, second) = (f64::decode(element_type, a.get(0)), f64::decode(element_type, b.get(0)));
    Array::from_fn(shape, |offset| {
        let counter = state.wrapping_add(offset as u128);
        let bits = philox(0, counter);
        if distribution == RngDistribution::Normal {
            let radius = (-2.0 * libm::log(1.0 - unit(bits))).sqrt();
            return (first + second * radius * libm::cos(TAU * unit(bits >> 64))).encode(element_type);
        }
        if !element_type.is_float() {
            let range = (b.integer(0) - a.integer(0)).max(1);
            return scalar::wrapped(element_type, a.integer(0) + (bits % range as u128) as i128);
        }
        // Rounding may reach the upper bound, which is excluded.
        let draws = (0..64).map(|attempt| unit(philox(attempt, counter)));
        let mut rounded = draws.map(|share| (first * (1.0 - share) + second * share).encode(element_type));
        rounded.find(|&bits| (first..second).contains(&f64::decode(element_type, bits))).unwrap_or(a.get(0))
    })
}

/// Saturates as `convert` does.
pub(crate) fn stochastic_convert(operand: &Array, random: &Array, shape: &ArrayShape) -> Result<Array> {
    let scale = (1u128 << random.element_type().bits()) as f64;
    Array::from_fn(shape, |offset| {
        let value = f64::decode(operand.element_type(), operand.get(offset));
        let rounds_away = random.get(offset) < (value.abs().fract() * scale) as Bits;
        (value.trunc() + if rounds_away { value.signum() } else { 0.0 }).encode(shape.element_type())
    })
}
