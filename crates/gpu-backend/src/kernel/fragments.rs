//! How operands reach the tensor cores: in *panels* of rows that are 64 bytes deep, kept in shared memory.
//!
//! In an `mma`, the four threads of a *quad* share one row of each operand, and each holds two of its 32-bit words. A sum
//! does not depend on which words those are, as long as both operands agree. So a thread takes a *quarter* of a panel's
//! row, which is four neighbouring words and one load, and uses it in two instructions.

use kernel_ir::{Builder, Cast, MatrixType, Pointer, Scalar, Type, Value};

pub(super) const QUAD_THREADS: i64 = 4;
pub(super) const QUARTER_BYTES: i64 = 16;
pub(super) const PANEL_BYTES: i64 = QUAD_THREADS * QUARTER_BYTES;
/// The rows and the columns of the sums of one instruction. A quad has the rows `quad` and `quad + 8`, and a thread of it
/// the columns `2 * quarter` and the next.
pub(super) const SUM_ROWS: i64 = 16;
pub(super) const SUM_COLUMNS: i64 = 8;

pub(super) const QUARTER: Type = Type { scalar: Scalar::I32, lanes: 4 };

pub(super) type Words<'b> = [Value<'b>; 4];

pub(super) fn words(quarter: Value<'_>) -> Words<'_> {
    [0, 1, 2, 3].map(|lane| quarter.shuffle([lane]))
}

/// Joins integers of 8, 16 or 32 bits into a word, with the first in the lowest bits.
pub(super) fn word<'b>(elements: &[Value<'b>]) -> Value<'b> {
    let placed = |(element, at): (&Value<'b>, i64)| {
        let wide = element.cast(Cast::Unsigned, Scalar::I32);
        if at == 0 { wide } else { wide << (at * i64::from(element.scalar().bits())) }
    };
    elements.iter().zip(0..).map(placed).reduce(|low, high| low | high).expect("a word has an element")
}

/// Rows of panels in shared memory.
#[derive(Clone, Copy)]
pub(super) struct Panels(Pointer);

impl Panels {
    pub(super) fn new(builder: &Builder, rows: i64) -> Self {
        Self(builder.local((rows * PANEL_BYTES) as usize))
    }

    /// Eight threads access shared memory at once: two whole rows, or the same quarter of eight rows. Permuting the
    /// quarters of each pair of rows differently spreads both patterns over all banks.
    fn place<'b>(row: Value<'b>, quarter: Value<'b>) -> Value<'b> {
        (row * QUAD_THREADS + (quarter ^ ((row >> 1) & 3))) * i64::from(QUARTER.lanes)
    }

    pub(super) fn load<'b>(self, row: Value<'b>, quarter: Value<'b>) -> Words<'b> {
        words(row.builder().load(QUARTER, self.0, Self::place(row, quarter), None))
    }

    pub(super) fn store<'b>(self, row: Value<'b>, quarter: Value<'b>, words: Words<'b>) {
        let pair = |at: usize| words[at].splat(2).shuffle_with(words[at + 1].splat(2), [0, 2]);
        row.builder().store(pair(0).shuffle_with(pair(2), 0..4), self.0, Self::place(row, quarter), None);
    }
}

/// Adds the products over one panel's depth. `rows` are this thread's quarters of its two rows, and `column` is its
/// quarter of the column whose number is that of its quad.
pub(super) fn multiply<'b>(
    types: [MatrixType; 2],
    [upper, lower]: [Words<'b>; 2],
    column: Words<'b>,
    sums: Words<'b>,
) -> Words<'b> {
    [0, 2].into_iter().fold(sums, |sums, at| {
        let rows = [upper[at], lower[at], upper[at + 1], lower[at + 1]];
        sums[0].builder().matrix_product(types, rows, [column[at], column[at + 1]], sums)
    })
}
