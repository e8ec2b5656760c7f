//! `rng-bit-generator`, with the bits and the next state of XLA:CPU.
//!
//! The generators are Philox-4x32-10 and Threefry-2x32-20, from Salmon et al., "Parallel random numbers: as easy as
//! 1, 2, 3". The state is a key followed by a counter.

use std::cmp::Reverse;

use hlo_ir::ElementType::{U32, U64};
use hlo_ir::{ArrayShape, BinaryOp, Direction, ElementType, RngAlgorithm};

use crate::node::Node;

const PHILOX_MULTIPLIERS: [u32; 2] = [0xD251_1F53, 0xCD9E_8D57];
const PHILOX_KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];
const THREEFRY_PARITY: u32 = 0x1BD1_1BDA;
const THREEFRY_ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];

pub(super) fn expand<'e>(algorithm: RngAlgorithm, state: Node<'e>, output: &ArrayShape) -> Node<'e> {
    let (word_count, output_type) = (state.dims()[0], output.element_type());
    let unsigned = ElementType::unsigned(output_type.bits()).expect("the verifier allows only integers and floats");
    // A narrow element is the low bits of a 32-bit one.
    let shape = output.with_element_type(if unsigned == U64 { U64 } else { U32 });
    let word = |index: usize| state.slice_in(0, index..index + 1).reshape(&[]);
    let (key, low) = (word(0), word(1));
    let mut next = vec![key];
    let bits = if algorithm == RngAlgorithm::ThreeFry {
        let (bits, block_count) = threefry_bits(key, low, &shape);
        next.push(low + block_count as f64);
        bits
    } else {
        // In a state of two words the key doubles as the counter's high word, and never changes.
        let high = if word_count > 2 { word(2) } else { key };
        let (bits, block_count) = philox_bits(key, [low, high], &shape);
        next.extend(advance([low, high], low.like(block_count as f64)).into_iter().take(word_count - 1));
        bits
    };
    let pieces: Vec<_> = next.iter().map(|value| value.reshape(&[1])).collect();
    let bits = bits.convert(unsigned);
    let bits = if unsigned == output_type { bits } else { bits.bitcast_convert(output_type) };
    state.emitter().tuple(&[state.emitter().concatenate(&pieces, 0), bits])
}

/// An array of `u32` or `u64`, and the number of counter values that it used. Low words come first.
pub(crate) fn philox_bits<'e>(key: Node<'e>, counter: [Node<'e>; 2], shape: &ArrayShape) -> (Node<'e>, usize) {
    let emitter = key.emitter();
    let block_count = shape.size_bytes().div_ceil(16);
    let offsets = emitter.iota(ArrayShape::new(U64, &[block_count, 1]), 0);
    let [low, high] = advance(counter, offsets).map(split);
    let block = philox(split(key), [low[0], low[1], high[0], high[1]]);
    let words = match shape.element_type() {
        U64 => vec![join([block[0], block[1]]), join([block[2], block[3]])],
        _ => block.to_vec(),
    };
    let flat = emitter.concatenate(&words, 1).reshape(&[block_count * words.len()]);
    (flat.slice_in(0, 0..shape.element_count()).reshape(shape.dims()), block_count)
}

fn philox<'e>(mut key: [Node<'e>; 2], mut block: [Node<'e>; 4]) -> [Node<'e>; 4] {
    let [first, second] = PHILOX_MULTIPLIERS.map(f64::from);
    for _ in 0..10 {
        block = [
            block[2].binary(BinaryOp::Mulhi, second) ^ block[1] ^ key[0],
            block[2] * second,
            block[0].binary(BinaryOp::Mulhi, first) ^ block[3] ^ key[1],
            block[0] * first,
        ];
        key = [key[0] + f64::from(PHILOX_KEY_STEPS[0]), key[1] + f64::from(PHILOX_KEY_STEPS[1])];
    }
    block
}

/// An array of `u32` or `u64`, and the number of counter values that it used.
fn threefry_bits<'e>(key: Node<'e>, counter: Node<'e>, shape: &ArrayShape) -> (Node<'e>, usize) {
    let emitter = key.emitter();
    let blocks = |count: usize| threefry(split(key), split(counter + emitter.iota(ArrayShape::new(U64, &[count]), 0)));
    let count = shape.element_count();
    if shape.element_type() == U64 || count == 0 {
        return (join(blocks(count)).convert(shape.element_type()).reshape(shape.dims()), count);
    }
    // A block's two words are neighbours along the first even dimension, or else the first of the longest.
    let dims: &[usize] = if shape.rank() == 0 { &[1] } else { shape.dims() };
    let longest = (0..dims.len()).min_by_key(|&dim| Reverse(dims[dim])).unwrap_or(0);
    let paired = dims.iter().position(|size| size.is_multiple_of(2)).unwrap_or(longest);
    let outer: usize = dims[..paired].iter().product();
    let inner: usize = dims[paired + 1..].iter().product();
    let pair_count = dims[paired].div_ceil(2);
    let block_count = outer * pair_count * inner;
    let words = blocks(block_count).map(|word| word.reshape(&[outer, pair_count, 1, inner]));
    let padded = emitter.concatenate(&words, 2).reshape(&[outer, 2 * pair_count, inner]);
    (padded.slice_in(1, 0..dims[paired]).reshape(shape.dims()), block_count)
}

pub(crate) fn threefry<'e>(key: [Node<'e>; 2], block: [Node<'e>; 2]) -> [Node<'e>; 2] {
    let keys = [key[0], key[1], key[0] ^ key[1] ^ f64::from(THREEFRY_PARITY)];
    let (mut first, mut second) = (block[0] + keys[0], block[1] + keys[1]);
    for group in 1..=5_usize {
        for rotation in THREEFRY_ROTATIONS[(group - 1) % 2] {
            first = first + second;
            second = first ^ ((second << f64::from(rotation)) | (second >> f64::from(32 - rotation)));
        }
        first = first + keys[group % 3];
        second = second + (keys[(group + 1) % 3] + group as f64);
    }
    [first, second]
}

/// Adds to a counter of 128 bits.
pub(crate) fn advance<'e>([low, high]: [Node<'e>; 2], offset: Node<'e>) -> [Node<'e>; 2] {
    let sum = low + offset;
    [sum, high + sum.compare(Direction::Lt, low).convert(U64)]
}

fn split(word: Node<'_>) -> [Node<'_>; 2] {
    [word.convert(U32), (word >> 32.0).convert(U32)]
}

fn join([low, high]: [Node<'_>; 2]) -> Node<'_> {
    low.convert(U64) | (high.convert(U64) << 32.0)
}
