//! A least-significant-digit radix sort with digits of one byte, on one thread or on several.
//!
//! Each pass is a stable counting sort by one byte. With several threads, each counts the digits in its own chunk of
//! the row. A running total over the digits, and within a digit over the chunks, then tells each chunk where to write,
//! so the result is the same for any number of chunks. A byte that is equal in all words needs no pass.

use std::ops::Range;
use std::sync::Mutex;
use std::{mem, slice};

use super::keys::Word;
use crate::addresses::Pointer;
use crate::team::{Team, part};

/// Below this many words for each byte of the key, a comparison sort is faster.
const MIN_WORDS_PER_PASS: usize = 48;

const MAX_CHUNKS: usize = 16;

/// The threads that work on one row.
pub(super) enum RowWorkers<'a, 'b> {
    Alone,
    Team(&'a mut Team<'b>),
}

impl RowWorkers<'_, '_> {
    fn chunks(&mut self) -> usize {
        match self {
            Self::Alone => 1,
            Self::Team(team) => team.threads().min(MAX_CHUNKS),
        }
    }

    fn for_chunks(&mut self, length: usize, work: impl Fn(usize, Range<usize>) + Sync) {
        let chunks = self.chunks();
        match self {
            Self::Alone => work(0, 0..length),
            Self::Team(team) => {
                team.run(chunks, &|tasks, _| tasks.for_each(|chunk| work(chunk, part(length, chunks, chunk))))
            }
        }
    }

    /// Passes disjoint parts of `target` to `work`, each with its range.
    pub(super) fn for_parts<T: Send>(&mut self, target: &mut [T], work: impl Fn(Range<usize>, &mut [T]) + Sync) {
        let start = Pointer(target.as_mut_ptr().cast());
        self.for_chunks(target.len(), |_, range| {
            // SAFETY: the chunks are disjoint parts of `target`, which is borrowed exclusively.
            work(range.clone(), unsafe { slice::from_raw_parts_mut(start.at(range.start), range.len()) });
        });
    }

    pub(super) fn for_ranges(&mut self, length: usize, work: impl Fn(Range<usize>) + Sync) {
        self.for_chunks(length, |_, range| work(range));
    }
}

/// Sorts `words` by the bits `key_bits`, using `spare` of the same length as scratch. Returns whichever of the two
/// holds the result.
///
/// The words must have no bits above `key_bits`, and must already be in the order of their lower bits, as positions
/// are. Sorting short rows by whole words then gives the same result.
pub(super) fn sort<'a, W: Word>(
    mut words: &'a mut [W],
    mut spare: &'a mut [W],
    key_bits: Range<usize>,
    workers: &mut RowWorkers<'_, '_>,
) -> &'a mut [W] {
    if words.len() < MIN_WORDS_PER_PASS * key_bits.len() / 8 {
        words.sort_unstable();
        return words;
    }
    let varying = words.iter().fold(W::zero(), |varying, &word| varying | (word ^ words[0]));
    for shift in key_bits.step_by(8).filter(|&shift| digit(varying, shift) != 0) {
        match workers {
            RowWorkers::Alone => distribute::<W, 1>(words, spare, shift, workers),
            RowWorkers::Team(_) => distribute::<W, MAX_CHUNKS>(words, spare, shift, workers),
        }
        mem::swap(&mut words, &mut spare);
    }
    words
}

#[inline(always)]
fn digit(word: impl Word, shift: usize) -> usize {
    ((word >> shift).low_bits() as u8).into()
}

/// Copies `from` to `to`, sorted stably by the byte at bit `shift`. The workers must use at most `CHUNKS` chunks.
fn distribute<W: Word, const CHUNKS: usize>(from: &[W], to: &mut [W], shift: usize, workers: &mut RowWorkers<'_, '_>) {
    assert_eq!(from.len(), to.len());
    let mut tables = [const { Mutex::new([0u32; 256]) }; CHUNKS];
    workers.for_chunks(from.len(), |chunk, range| {
        let counts = &mut *tables[chunk].lock().expect("no task panics");
        from[range].iter().for_each(|&word| counts[digit(word, shift)] += 1);
    });
    let mut counts = tables.each_mut().map(|table| table.get_mut().expect("no task panics"));
    let mut start = 0;
    for digit in 0..256 {
        for counts in &mut counts {
            start += mem::replace(&mut counts[digit], start);
        }
    }
    let to = Pointer(to.as_mut_ptr().cast());
    workers.for_chunks(from.len(), |chunk, range| {
        let (starts, to, shift) = (&mut *tables[chunk].lock().expect("no task panics"), to, shift);
        for &word in &from[range] {
            let next = &mut starts[digit(word, shift)];
            let position = mem::replace(next, *next + 1);
            // SAFETY: the counts give each word of each chunk its own position below the length.
            unsafe { *to.at(position as usize) = word };
        }
    });
}
