//! A bitonic sorting network that sorts many rows at once, one in each lane of a vector.
//!
//! The rows are first transposed, so that *line* `i` holds element `i` of every row. A network compares the same
//! positions whatever the data, so one vector minimum and one maximum of two lines order that pair in every row. For
//! example, the rows `3 1` and `2 4` become the lines `3 2` and `1 4`. Their minimum `1 2` and maximum `3 4` transpose
//! back to `1 3` and `2 4`. No branch depends on the data, and only the two transpositions shuffle lanes.

use std::mem::{self, MaybeUninit};

use super::exchange::{self, Passes};
use super::keys::Word;
use super::wide::with_wide_vectors;

/// The size of a line, which holds one position of every row.
pub(super) const LINE_BYTES: usize = 64;

/// The lines of longer rows do not fit in the second-level cache, and a radix sort is faster for them.
pub(super) const MAX_LENGTH: usize = 4096;

/// This many lines stay in the first-level cache through all their passes.
const CACHED_LINES: usize = 256;

pub(super) fn is_supported() -> bool {
    exchange::available::<u8>().next().is_some()
}

/// The length to which rows must be padded.
pub(super) fn padded_length(length: usize, word_bytes: usize) -> usize {
    length.next_power_of_two().max(LINE_BYTES / word_bytes)
}

/// Sorts each row in `rows`. There is one row for each lane of a line, and each is padded with the largest word from
/// position `length` on. `spare` is scratch of the same size.
pub(super) fn sort_rows<W: Word>(rows: &mut [W], spare: &mut [W], length: usize) {
    let lanes = LINE_BYTES / size_of::<W>();
    let (squares, padded) = (length.div_ceil(lanes), rows.len() / lanes);
    for square in 0..squares {
        transpose(&rows[square * lanes..], padded, &mut spare[square * lanes * lanes..], lanes);
    }
    spare[squares * lanes * lanes..].fill(W::max_value());
    let passes = exchange::available::<W>().next().expect("the network is only chosen where it is supported");
    sort(&passes, bytemuck::cast_slice_mut(spare), length);
    for square in 0..squares {
        transpose(&spare[square * lanes * lanes..], lanes, &mut rows[square * lanes..], padded);
    }
}

#[repr(align(64))]
struct Square<W>([MaybeUninit<W>; LINE_BYTES * LINE_BYTES]);

/// Transposes a square of as many lines as a line has lanes, by log2(lanes) perfect shuffles.
fn transpose<W: Word>(from: &[W], from_stride: usize, to: &mut [W], to_stride: usize) {
    with_wide_vectors(
        #[inline(always)]
        || {
            let lanes = LINE_BYTES / size_of::<W>();
            let mut buffers = [const { Square::<W>([MaybeUninit::uninit(); _]) }; 2];
            let [mut square, mut shuffled] = buffers.each_mut().map(|buffer| &mut buffer.0[..lanes * lanes]);
            for (index, line) in square.chunks_exact_mut(lanes).enumerate() {
                line.write_copy_of_slice(&from[index * from_stride..][..lanes]);
            }
            for _ in 0..lanes.ilog2() {
                let (low, high) = square.split_at(lanes * lanes / 2);
                for ((pair, &low), &high) in shuffled.as_chunks_mut().0.iter_mut().zip(low).zip(high) {
                    *pair = [low, high];
                }
                mem::swap(&mut square, &mut shuffled);
            }
            for (index, line) in square.chunks_exact(lanes).enumerate() {
                // SAFETY: every shuffle writes a whole square from a whole square.
                to[index * to_stride..][..lanes].copy_from_slice(unsafe { line.assume_init_ref() });
            }
        },
    );
}

/// Sorts the lines in every lane. The lines from `length` on are padding, which is already in its final place.
fn sort(passes: &Passes, lines: &mut [u8], length: usize) {
    let count = lines.len() / LINE_BYTES;
    if count <= CACHED_LINES {
        for span in (1..=count.ilog2()).map(|level| 1 << level) {
            merge(passes, &mut lines[..count.min(length.next_multiple_of(span)) * LINE_BYTES], span, true);
        }
        return;
    }
    let (low, high) = lines.split_at_mut(lines.len() / 2);
    sort(passes, low, length);
    if length > count / 2 {
        sort(passes, high, length - count / 2);
        merge(passes, lines, count, true);
    }
}

/// Sorts every group of `span` lines. A group is two sorted halves if `mirrored`, and otherwise a bitonic sequence.
fn merge(passes: &Passes, lines: &mut [u8], span: usize, mirrored: bool) {
    let stages = match span {
        1 => return,
        2 => 1,
        4 | 16 => 2,
        _ => 3,
    };
    // SAFETY: only passes that this CPU can run are available.
    unsafe { passes[stages - 1](lines, span, mirrored) };
    let remaining = span >> stages;
    lines.chunks_mut(remaining.max(CACHED_LINES) * LINE_BYTES).for_each(|part| merge(passes, part, remaining, false));
}

#[cfg(test)]
mod tests {
    use hlo_ir::{ArrayShape, ElementType};

    use super::*;

    fn check<W: Word>() {
        let (lanes, length) = (LINE_BYTES / size_of::<W>(), 512);
        for passes in exchange::available::<W>() {
            let mut buffer =
                executable::Buffer::zeroed(ArrayShape::new(ElementType::U8, &[length, LINE_BYTES])).unwrap();
            let words = bytemuck::cast_slice_mut::<u8, W>(buffer.as_bytes_mut());
            for (index, word) in (0u64..).zip(words.iter_mut()) {
                *word = W::truncate(index.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29));
            }
            let row = |words: &[W], lane| {
                words.iter().skip(lane).step_by(lanes).map(|word| word.low_bits()).collect::<Vec<_>>()
            };
            let mut expected: Vec<_> = (0..lanes).map(|lane| row(words, lane)).collect();
            expected.iter_mut().for_each(|row| row.sort_unstable());
            sort(&passes, bytemuck::cast_slice_mut(words), length);
            assert!((0..lanes).map(|lane| row(words, lane)).eq(expected));
        }
    }

    #[test]
    fn every_instruction_set_sorts_each_lane() {
        check::<u8>();
        check::<u16>();
        check::<u32>();
        check::<u64>();
    }
}
