//! Finds the best `k` elements of each row without sorting the rest. The best elements have the smallest encoded keys.
//!
//! The row is split into blocks, and one vectorized pass finds the best key in each. The best `k` elements all lie in
//! the `k` blocks with the best such keys, so only those blocks are read again. For example, the 2 largest of `1 9 | 3
//! 2 | 7 8 | 4 5` lie in the first and third blocks, whose maxima are 9 and 8. No element below 8 can qualify.

use std::slice;

use runtime_core::{Access, Invalid, Place, checked_product, require, require_disjoint};

use super::keys::{Key, KeyOrder, Word, with_key_type};
use super::wide::with_wide_vectors;
use super::{MAX_LENGTH, key_and_position_bytes};
use crate::addresses::{Addresses, Binder};
use crate::ops::Routine;
use crate::program::TopK;
use crate::scratch::{ScratchSize, carve, carved_bytes};
use crate::team::Team;

const GRAIN_ELEMENTS: usize = 8192;

/// Block lengths are multiples of this, so that the scan of a block is whole vectors.
const BLOCK_UNIT: usize = 32;

pub(crate) struct TopKRoutine {
    rows: usize,
    length: usize,
    k: usize,
    /// This is `None` if `k` is so large that few blocks could be ruled out. Every element is then a candidate.
    block_length: Option<usize>,
    order: KeyOrder,
    input: Place,
    values: Place,
    indices: Place,
}

impl TopKRoutine {
    pub(crate) fn new(top_k: &TopK, binder: &mut Binder<'_>) -> Result<Self, Invalid> {
        let &TopK { rows, length, k, input, encoding, largest, values, indices } = top_k;
        require!(length <= MAX_LENGTH, "its rows are longer than {MAX_LENGTH}");
        require!(k <= length, "it takes {k} elements of {length}");
        require_disjoint(&[input.slice], &[values, indices])?;
        let (input_count, output_count) = (checked_product([rows, length])?, checked_product([rows, k])?);
        // Short blocks make choosing among the blocks slow, and long blocks make reading `k` of them again slow. This
        // length balances the two.
        let block_length = (2 * (length / k.max(1)).isqrt()).next_power_of_two().max(BLOCK_UNIT);
        Ok(Self {
            rows: if k == 0 { 0 } else { rows },
            length,
            k,
            block_length: (length / block_length >= 2 * k).then_some(block_length),
            order: KeyOrder::new(encoding, input.element_bytes, largest)?,
            input: binder.array(input.slice, Access::Read, input_count, input.element_bytes)?,
            values: binder.array(values, Access::Write, output_count, input.element_bytes)?,
            indices: binder.array(indices, Access::Write, output_count, size_of::<i32>())?,
        })
    }

    /// The number of blocks, and the most candidates that a row can have.
    fn scratch_counts(&self) -> (usize, usize) {
        if self.rows == 0 {
            return (0, 0);
        }
        self.block_length.map_or((0, self.length), |block| (self.length.div_ceil(block), self.k * block))
    }

    /// # Safety
    /// As for [`Routine::run`].
    unsafe fn run_rows<K: Key>(&self, addresses: Addresses<'_>, team: &mut Team<'_>) {
        let &Self { length, k, .. } = self;
        team.for_ranges(self.rows, GRAIN_ELEMENTS.div_ceil(length.max(1)), |rows, scratch| {
            for row in rows {
                // SAFETY: `new` checked the slices, and the row belongs to this task.
                unsafe {
                    let input = slice::from_raw_parts(addresses.get(self.input).at::<K>(row * length), length);
                    for (index, &word) in (row * k..).zip(self.select(input, scratch)) {
                        *addresses.get(self.values).at(index) = input[word.position()];
                        *addresses.get(self.indices).at(index) = word.position() as u32;
                    }
                }
            }
        });
    }

    /// Returns the best `k` keys of a row with their positions, in order.
    fn select<'a, K: Key>(&self, row: &[K], mut scratch: &'a mut [u8]) -> &'a [K::WithPosition] {
        let (order, (blocks, mut count)) = (self.order, self.scratch_counts());
        let (blocks, candidates) = (carve::<K::WithPosition>(&mut scratch, blocks), carve(&mut scratch, count));
        if let Some(block_length) = self.block_length {
            count = with_wide_vectors(
                #[inline(always)]
                || {
                    rank_blocks(row, block_length, order, blocks);
                    collect_candidates(row, block_length, order, smallest(blocks, self.k), candidates)
                },
            );
        } else {
            candidates
                .iter_mut()
                .zip(row)
                .enumerate()
                .for_each(|(index, (word, &bits))| *word = Word::with_position(order.encode(bits), index));
        }
        let chosen = smallest(&mut candidates[..count], self.k);
        chosen.sort_unstable();
        chosen
    }
}

/// Moves the `k` smallest words to the front, with the largest of them last, and returns them.
fn smallest<W: Word>(words: &mut [W], k: usize) -> &mut [W] {
    words.select_nth_unstable(k - 1);
    &mut words[..k]
}

/// Pairs the best key of each block with the block's number.
#[inline(always)]
fn rank_blocks<K: Key>(row: &[K], block_length: usize, order: KeyOrder, ranks: &mut [K::WithPosition]) {
    for (index, (rank, block)) in ranks.iter_mut().zip(row.chunks(block_length)).enumerate() {
        *rank = Word::with_position(best_key(block, order), index);
    }
}

#[inline(always)]
fn best_key<K: Key>(elements: &[K], order: KeyOrder) -> K {
    let mut best = K::max_value();
    for &bits in elements {
        best = best.min(order.encode(bits));
    }
    best
}

/// Collects the elements of the chosen `blocks` that are at least as good as the best key of the last block, which is
/// the worst of the chosen ones. Returns the number of candidates.
#[inline(always)]
fn collect_candidates<K: Key>(
    row: &[K],
    block_length: usize,
    order: KeyOrder,
    blocks: &[K::WithPosition],
    candidates: &mut [K::WithPosition],
) -> usize {
    let (threshold, mut count) = (K::truncate((blocks[blocks.len() - 1] >> (K::WithPosition::BITS / 2)).low_bits()), 0);
    for start in blocks.iter().map(|block| block.position() * block_length) {
        let block = &row[start..row.len().min(start + block_length)];
        for (start, unit) in (start..).step_by(BLOCK_UNIT).zip(block.chunks(BLOCK_UNIT)) {
            if <&[K; BLOCK_UNIT]>::try_from(unit).is_ok_and(|unit| best_key(unit, order) > threshold) {
                continue;
            }
            let mut keys = [K::zero(); BLOCK_UNIT];
            keys.iter_mut().zip(unit).for_each(|(key, &bits)| *key = order.encode(bits));
            for (index, &key) in (start..).zip(&keys[..unit.len()]) {
                candidates[count] = Word::with_position(key, index);
                count += usize::from(key <= threshold);
            }
        }
    }
    count
}

impl Routine for TopKRoutine {
    fn scratch_size(&self) -> ScratchSize {
        let ((blocks, candidates), word_bytes) = (self.scratch_counts(), key_and_position_bytes(self.order));
        ScratchSize { per_thread: carved_bytes(blocks, word_bytes) + carved_bytes(candidates, word_bytes), shared: 0 }
    }

    unsafe fn run(&self, addresses: Addresses<'_>, team: &mut Team<'_>) {
        // SAFETY: the caller's promises are the same.
        unsafe { with_key_type!(self.order.key_bytes, self.run_rows(addresses, team)) }
    }
}
