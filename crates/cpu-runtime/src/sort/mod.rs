//! Stable sorts along one dimension of an array. A *row* is one sequence to be sorted.
//!
//! If the compiler recognized the comparator as a comparison of keys, each key is encoded as an unsigned integer
//! ([`keys`]). Many short rows then go through a sorting [`network`] together, and other rows through a [`radix`] sort.
//! Any other comparator is called as a kernel from a [`merge`] sort. Except when the key is the only output, sorting
//! yields a permutation of the positions, by which each output is then gathered ([`row`]).

mod exchange;
mod keys;
mod merge;
mod network;
mod radix;
mod row;
mod top_k;
mod wide;

use std::ops::Range;
use std::slice;

use runtime_core::{Access, Invalid, Place, checked_product, invalid, require, require_disjoint};

use self::keys::{Key, KeyOrder, Word, with_key_type};
use self::network::LINE_BYTES;
use self::radix::RowWorkers;
use self::row::Row;
pub(crate) use self::top_k::TopKRoutine;
use crate::addresses::{Addresses, Binder};
use crate::ops::Routine;
use crate::program::{KernelFn, Sort, SortOrder};
use crate::scratch::{ScratchSize, carve, carved_bytes};
use crate::team::Team;

/// The longest row. Positions within a row must fit in an `s32`.
const MAX_LENGTH: usize = i32::MAX as usize;

/// The least work that is worth a task, in elements and, for the network, in lines.
const GRAIN_ELEMENTS: usize = 1024;
const NETWORK_GRAIN_LINES: usize = 256;

/// All threads sort each row together if rows are at least this long and there are at most `MAX_SHARED_ROWS` of them.
const MIN_SHARED_LENGTH: usize = 1 << 16;
const MAX_SHARED_ROWS: usize = 3;

#[derive(Clone, Copy)]
struct Array {
    address: Place,
    element_bytes: usize,
}

enum Method {
    /// The only key is also the only output, so the keys are sorted without their positions.
    Values {
        input: usize,
        order: KeyOrder,
    },
    /// The input and the order of each key, from the most significant to the least.
    Keys(Vec<(usize, KeyOrder)>),
    Comparator(KernelFn),
}

pub(crate) struct SortRoutine {
    rows: usize,
    length: usize,
    /// The distance between consecutive elements of a row, in elements.
    inner: usize,
    inputs: Vec<Array>,
    /// Each output with the input that it is a permutation of. An output without an input receives the positions.
    outputs: Vec<(Place, Option<usize>)>,
    method: Method,
}

fn key_and_position_bytes(order: KeyOrder) -> usize {
    if order.key_bytes > 4 { size_of::<u128>() } else { size_of::<u64>() }
}

impl SortRoutine {
    pub(crate) fn new(sort: &Sort, binder: &mut Binder<'_>) -> Result<Self, Invalid> {
        let count = checked_product([sort.outer, sort.length, sort.inner])?;
        require!(sort.length <= MAX_LENGTH, "its rows are longer than {MAX_LENGTH}");
        let mut inputs = Vec::new();
        for input in &sort.inputs {
            let element_bytes = input.element_bytes;
            require!(matches!(element_bytes, 1 | 2 | 4 | 8 | 16), "an element has {element_bytes} bytes");
            inputs
                .push(Array { address: binder.array(input.slice, Access::Read, count, element_bytes)?, element_bytes });
        }
        let element_bytes = |input: usize| {
            inputs.get(input).map(|array| array.element_bytes).ok_or_else(|| invalid!("there is no input {input}"))
        };
        let mut outputs = Vec::new();
        for output in &sort.outputs {
            let element_bytes = output.input.map_or(Ok(size_of::<i32>()), element_bytes)?;
            outputs.push((binder.array(output.slice, Access::Write, count, element_bytes)?, output.input));
        }
        let reads: Vec<_> = sort.inputs.iter().map(|input| input.slice).collect();
        require_disjoint(&reads, &sort.outputs.iter().map(|output| output.slice).collect::<Vec<_>>())?;
        let method = match &sort.order {
            SortOrder::Comparator { kernel } => Method::Comparator(binder.function(*kernel)?),
            SortOrder::Keys(keys) => {
                let keys = keys.iter().map(|key| {
                    Ok((key.input, KeyOrder::new(key.encoding, element_bytes(key.input)?, key.descending)?))
                });
                let keys = keys.collect::<Result<Vec<_>, Invalid>>()?;
                match (&keys[..], &outputs[..]) {
                    (&[(input, order)], &[(_, output)]) if output == Some(input) => Method::Values { input, order },
                    _ => Method::Keys(keys),
                }
            }
        };
        let rows = count.checked_div(sort.length).unwrap_or(0);
        Ok(Self { rows, length: sort.length, inner: sort.inner, inputs, outputs, method })
    }

    fn shares_rows(&self) -> bool {
        self.rows <= MAX_SHARED_ROWS
            && self.length >= MIN_SHARED_LENGTH
            && !matches!(self.method, Method::Comparator(_))
    }

    /// Decides whether to use the sorting network. If so, returns the key's input, its order, and the size of a word.
    fn network(&self) -> Option<(usize, KeyOrder, usize)> {
        let (input, order, word_bytes) = match self.method {
            Method::Values { input, order } => (input, order, order.key_bytes),
            Method::Keys(ref keys) if keys.len() == 1 => (keys[0].0, keys[0].1, 2 * keys[0].1.key_bytes.max(2)),
            _ => return None,
        };
        // Even with half of its lanes empty, the network is the fastest.
        let has_enough_rows = self.rows * word_bytes >= LINE_BYTES / 2;
        (network::is_supported()
            && has_enough_rows
            && word_bytes <= size_of::<u64>()
            && self.length <= network::MAX_LENGTH)
            .then_some((input, order, word_bytes))
    }

    /// Sorts `rows` together with the network. There must be no more of them than a line has lanes.
    ///
    /// # Safety
    /// The conditions of [`Row::new`] hold for each of `rows`.
    unsafe fn sort_row_group<K: Key>(
        &self,
        addresses: Addresses<'_>,
        rows: Range<usize>,
        input: usize,
        order: KeyOrder,
        mut scratch: &mut [u8],
    ) {
        // SAFETY: the caller's promises are the same.
        let rows = rows.map(|index| unsafe { Row::new(self, addresses, index) });
        let length = self.length;
        if let Method::Values { .. } = self.method {
            let read = |row: Row<'_>, words: &mut [K]| row.read_keys(input, order, 0..length, words, |key: K, _| key);
            sort_with_network(rows, length, scratch, read, |row, sorted| {
                row.write_values(input, order, sorted, &mut RowWorkers::Alone)
            });
        } else {
            let positions = carve::<u32>(&mut scratch, length);
            let read = |row: Row<'_>, words: &mut [K::WithShortPosition]| {
                row.read_keys::<K, _>(input, order, 0..length, words, Word::with_position)
            };
            sort_with_network(rows, length, scratch, read, |row, sorted| {
                positions.iter_mut().zip(sorted).for_each(|(position, word)| *position = word.position() as u32);
                row.write_outputs(positions, &mut RowWorkers::Alone);
            });
        }
    }

    fn row_scratch_bytes(&self) -> usize {
        if let Some((.., word_bytes)) = self.network() {
            return 2 * network::padded_length(self.length, word_bytes) * LINE_BYTES
                + carved_bytes(self.length, size_of::<u32>());
        }
        let pair = |element_bytes| 2 * carved_bytes(self.length, element_bytes);
        match &self.method {
            Method::Values { order, .. } => pair(order.key_bytes),
            Method::Keys(keys) => {
                pair(size_of::<u32>()) + pair(keys.iter().map(|key| key_and_position_bytes(key.1)).max().unwrap_or(0))
            }
            Method::Comparator(_) => {
                pair(size_of::<u32>()) + carved_bytes(2 * self.inputs.len() + 1, size_of::<usize>())
            }
        }
    }
}

/// Fills scratch memory with the words of each row by `read`, pads and sorts them, and passes each result to `write`.
fn sort_with_network<'a, W: Word>(
    rows: impl Iterator<Item = Row<'a>> + Clone,
    length: usize,
    mut scratch: &mut [u8],
    read: impl Fn(Row<'a>, &mut [W]),
    mut write: impl FnMut(Row<'a>, &[W]),
) {
    let padded = network::padded_length(length, size_of::<W>());
    let [words, spare] = [(); 2].map(|()| carve::<W>(&mut scratch, padded * LINE_BYTES / size_of::<W>()));
    for (row, words) in rows.clone().zip(words.chunks_mut(padded)) {
        read(row, &mut words[..length]);
        words[length..].fill(W::max_value());
    }
    network::sort_rows(words, spare, length);
    rows.zip(words.chunks(padded)).for_each(|(row, sorted)| write(row, &sorted[..length]));
}

impl Routine for SortRoutine {
    fn scratch_size(&self) -> ScratchSize {
        match self.row_scratch_bytes() {
            _ if self.rows == 0 => ScratchSize::default(),
            shared if self.shares_rows() => ScratchSize { per_thread: 0, shared },
            per_thread => ScratchSize { per_thread, shared: 0 },
        }
    }

    unsafe fn run(&self, addresses: Addresses<'_>, team: &mut Team<'_>) {
        // SAFETY: each row goes to one task.
        let row = |index| unsafe { Row::new(self, addresses, index) };
        if let Some((input, order, word_bytes)) = self.network() {
            let lanes = LINE_BYTES / word_bytes;
            team.for_ranges(self.rows.div_ceil(lanes), NETWORK_GRAIN_LINES.div_ceil(self.length), |groups, scratch| {
                for rows in groups.map(|group| group * lanes..self.rows.min((group + 1) * lanes)) {
                    // SAFETY: each row goes to one task.
                    unsafe {
                        with_key_type!(order.key_bytes, self.sort_row_group(addresses, rows, input, order, scratch))
                    };
                }
            });
        } else if self.shares_rows() {
            // SAFETY: `scratch_size` asked for this much.
            let scratch = unsafe { slice::from_raw_parts_mut(team.shared_scratch().0, self.row_scratch_bytes()) };
            (0..self.rows).for_each(|index| row(index).sort(scratch, &mut RowWorkers::Team(team)));
        } else {
            team.for_ranges(self.rows, GRAIN_ELEMENTS.div_ceil(self.length.max(1)), |rows, scratch| {
                rows.for_each(|index| row(index).sort(scratch, &mut RowWorkers::Alone));
            });
        }
    }
}
