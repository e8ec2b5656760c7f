//! Sorts one row: reads its keys, finds their order, and writes the row of each output.

use std::mem;
use std::ops::Range;

use super::keys::{Key, KeyOrder, Word, with_key_type};
use super::radix::{self, RowWorkers};
use super::wide::with_wide_vectors;
use super::{Array, Method, SortRoutine, merge};
use crate::addresses::{Addresses, Pointer};
use crate::program::KernelFn;
use crate::scratch::carve;

/// A loop shorter than this does not repay the cost of selecting an instruction set at run time.
const MIN_WIDE_LENGTH: usize = 32;

/// The elements of one array that belong to one row.
#[derive(Clone, Copy)]
struct StridedRow {
    start: Pointer,
    stride: usize,
}

impl StridedRow {
    fn at<T>(self, position: usize) -> *mut T {
        self.start.at(position * self.stride)
    }

    /// Visits the elements at `positions`, in a loop that vectorizes when they are contiguous.
    #[inline(always)]
    fn zip<T, U>(self, positions: Range<usize>, others: impl Iterator<Item = U>, mut visit: impl FnMut(*mut T, U)) {
        if self.stride == 1 && positions.len() >= MIN_WIDE_LENGTH {
            with_wide_vectors(
                #[inline(always)]
                move || positions.zip(others).for_each(|(position, other)| visit(self.start.at(position), other)),
            );
        } else {
            positions.zip(others).for_each(|(position, other)| visit(self.at(position), other));
        }
    }
}

/// One row of a running sort. In every array the row is in bounds and aligned, and no other thread writes to it.
#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    step: &'a SortRoutine,
    addresses: Addresses<'a>,
    first: usize,
}

impl<'a> Row<'a> {
    /// # Safety
    /// `addresses` are those of an execution of the step's program, and nobody else works on this row.
    pub(super) unsafe fn new(step: &'a SortRoutine, addresses: Addresses<'a>, index: usize) -> Self {
        let first = if step.inner == 1 {
            index * step.length
        } else {
            index / step.inner * step.length * step.inner + index % step.inner
        };
        Self { step, addresses, first }
    }

    fn row_of(self, Array { address, element_bytes }: Array) -> StridedRow {
        StridedRow {
            start: Pointer(self.addresses.get(address).at(self.first * element_bytes)),
            stride: self.step.inner,
        }
    }

    pub(super) fn sort(self, mut scratch: &mut [u8], workers: &mut RowWorkers<'_, '_>) {
        let length = self.step.length;
        match self.step.method {
            Method::Values { input, order } => {
                with_key_type!(order.key_bytes, self.sort_values(input, order, scratch, workers))
            }
            Method::Keys(ref keys) => {
                let (mut sorted, mut spare) = (identity(carve(&mut scratch, length)), carve(&mut scratch, length));
                // Each round is stable, so sorting by the least significant key first gives the lexicographic order.
                for (round, &(input, order)) in keys.iter().rev().enumerate() {
                    let previous = (round > 0).then_some(&*sorted);
                    with_key_type!(order.key_bytes, self.sort_by_key(input, order, previous, spare, scratch, workers));
                    mem::swap(&mut sorted, &mut spare);
                }
                self.write_outputs(sorted, workers);
            }
            Method::Comparator(comparator) => {
                let (items, spare) = (identity(carve(&mut scratch, length)), carve(&mut scratch, length));
                let arguments = carve::<usize>(&mut scratch, 2 * self.step.inputs.len() + 1);
                let sorted =
                    merge::sort(items, spare, |left, right| self.compare(comparator, arguments, [left, right]));
                self.write_outputs(sorted, workers);
            }
        }
    }

    /// Calls the comparator's kernel to ask whether the first position goes before the second.
    fn compare(self, comparator: KernelFn, arguments: &mut [usize], positions: [u32; 2]) -> bool {
        let (pairs, result) = arguments.as_chunks_mut::<2>();
        for (pair, &input) in pairs.iter_mut().zip(&self.step.inputs) {
            let row = self.row_of(input);
            *pair = positions.map(|position| row.at::<u8>(position as usize * input.element_bytes).expose_provenance());
        }
        let mut goes_before = 0u8;
        result[0] = (&raw mut goes_before).expose_provenance();
        // SAFETY: these are the arguments of a comparator, and whoever loaded the program vouched for its code.
        unsafe { comparator(arguments.as_ptr().cast(), 0, 1, 0, 0) };
        goes_before != 0
    }

    fn sort_values<K: Key>(
        self,
        input: usize,
        order: KeyOrder,
        mut scratch: &mut [u8],
        workers: &mut RowWorkers<'_, '_>,
    ) {
        let (keys, spare) = (carve::<K>(&mut scratch, self.step.length), carve(&mut scratch, self.step.length));
        workers.for_parts(keys, |range, keys| self.read_keys(input, order, range, keys, |key: K, _| key));
        self.write_values(input, order, radix::sort(keys, spare, 0..K::BITS, workers), workers);
    }

    /// Fills `words` from the encoded keys at `positions`.
    #[inline(always)]
    pub(super) fn read_keys<K: Key, W>(
        self,
        input: usize,
        order: KeyOrder,
        positions: Range<usize>,
        words: &mut [W],
        word: impl Fn(K, usize) -> W,
    ) {
        self.row_of(self.step.inputs[input]).zip(
            positions.clone(),
            positions.zip(words),
            move |element, (position, target)| {
                // SAFETY: see `Row`.
                *target = word(order.encode(unsafe { *element }), position);
            },
        );
    }

    /// Decodes sorted keys into the only output.
    pub(super) fn write_values<K: Key>(
        self,
        input: usize,
        order: KeyOrder,
        sorted: &[K],
        workers: &mut RowWorkers<'_, '_>,
    ) {
        let from = self.row_of(self.step.inputs[input]);
        let to = self.row_of(Array { address: self.step.outputs[0].0, element_bytes: size_of::<K>() });
        // SAFETY: see `Row`.
        let write = |element: *mut K, bits| unsafe { *element = bits };
        workers.for_ranges(sorted.len(), |range| {
            to.zip(range.clone(), sorted[range].iter(), move |element, &key| write(element, order.decode(key)));
        });
        // Encoding made both zeros one key, and all NaNs another. The sort is stable, so each of the two runs is
        // restored by copying its members from the input in their original order.
        for class in order.merged_classes::<K>() {
            let first = sorted.partition_point(|&key| key < order.encode(class));
            if sorted.get(first) == Some(&order.encode(class)) {
                // SAFETY: see `Row`.
                let elements = (0..sorted.len()).map(|position| unsafe { *from.at::<K>(position) });
                let members = elements.filter(|&bits| order.canonical(bits) == class);
                (first..).zip(members).for_each(|(position, bits)| write(to.at(position), bits));
            }
        }
    }

    /// Sorts the permutation `previous`, or the identity if there is none, stably by one key, into `positions`.
    fn sort_by_key<K: Key>(
        self,
        input: usize,
        order: KeyOrder,
        previous: Option<&[u32]>,
        positions: &mut [u32],
        mut scratch: &mut [u8],
        workers: &mut RowWorkers<'_, '_>,
    ) {
        let (words, spare) =
            (carve::<K::WithPosition>(&mut scratch, positions.len()), carve(&mut scratch, positions.len()));
        workers.for_parts(words, |range, words| {
            let Some(previous) = previous else {
                return self.read_keys::<K, _>(input, order, range, words, Word::with_position);
            };
            let row = self.row_of(self.step.inputs[input]);
            for (index, word) in range.zip(words) {
                // SAFETY: see `Row`; the positions are a permutation.
                *word = Word::with_position(order.encode(unsafe { *row.at::<K>(previous[index] as usize) }), index);
            }
        });
        let position_bits = K::WithPosition::BITS / 2;
        let sorted = &*radix::sort(words, spare, position_bits..position_bits + K::BITS, workers);
        workers.for_parts(positions, |range, positions| {
            for (target, &word) in positions.iter_mut().zip(&sorted[range]) {
                *target = previous.map_or(word.position() as u32, |previous| previous[word.position()]);
            }
        });
    }

    /// Gathers each output from its input in the order of `positions`.
    pub(super) fn write_outputs(self, positions: &[u32], workers: &mut RowWorkers<'_, '_>) {
        fn gather<T: Copy>(from: StridedRow, to: StridedRow, range: Range<usize>, positions: &[u32]) {
            // SAFETY: see `Row`; the positions are a permutation.
            to.zip(range, positions.iter(), |element: *mut T, &position| unsafe {
                *element = *from.at(position as usize)
            });
        }

        workers.for_ranges(positions.len(), |range| {
            let positions = &positions[range.clone()];
            for &(address, input) in &self.step.outputs {
                let Some(input) = input.map(|input| self.step.inputs[input]) else {
                    let to = self.row_of(Array { address, element_bytes: size_of::<u32>() });
                    // SAFETY: see `Row`.
                    to.zip(range.clone(), positions.iter(), |element: *mut u32, &position| unsafe {
                        *element = position
                    });
                    continue;
                };
                let gather = match input.element_bytes {
                    1 => gather::<u8>,
                    2 => gather::<u16>,
                    4 => gather::<u32>,
                    8 => gather::<u64>,
                    _ => gather::<[u64; 2]>,
                };
                gather(self.row_of(input), self.row_of(Array { address, ..input }), range.clone(), positions);
            }
        });
    }
}

fn identity(positions: &mut [u32]) -> &mut [u32] {
    positions.iter_mut().enumerate().for_each(|(index, position)| *position = index as u32);
    positions
}
