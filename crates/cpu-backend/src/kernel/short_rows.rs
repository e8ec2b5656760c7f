//! Transposes short rows, so that each lane of a vector can work on a row of its own.
//!
//! An `argmax` over rows of 7 elements is best vectorized across the rows. Element `k` of 16 rows then lies at a stride
//! of 7, which would take a gather. Instead, each step of the vector loop loads its 16 rows as 7 whole vectors,
//! transposes them, and keeps the 7 columns in local memory, where the loops inside find them. A result with short
//! rows goes the other way: its columns are collected in local memory, and transposed at the end of the step.
//!
//! The transposition is a perfect shuffle, repeated. Interleaving the two halves of `n` elements moves position `i` to
//! `2i mod (n - 1)`. With 16 rows of 7, four rounds move `7 * row + k` to `16 * (7 * row + k) mod 111`, which is
//! `16 * k + row`. So the cost is at most four shuffles for each vector, whatever the length of a row.
//! Reading eight rows of 32-bit elements has a cheaper method, in `columns_by_quads`.

use hlo_indexing::{Atom, Index, Variable, VariableSet};
use hlo_ir::ElementType;
use kernel_ir::elemental::storage_scalar;
use kernel_ir::formula::{Expression, Formula, symbols};
use kernel_ir::{Binary, Pointer, Type, Value};

use super::emit::{Active, Emitter};
use super::memory::MAX_SHUFFLED_STRIDE;

/// A longer row fills vectors well enough by itself.
const MAX_ROW_LENGTH: i64 = 32;
/// No vector has more lanes than this. So a partial last iteration can always start earlier, and load whole vectors
/// that end at the last row.
const MIN_ROWS: i64 = 64;
/// A block that is written does not start earlier, so it is transposed as soon as its rows fill a vector.
const MIN_WRITTEN_ROWS: i64 = 8;
/// If fewer than one in this many elements of a row are read, gathering them is as fast.
const MAX_SPARSITY: i64 = 4;
/// A transposition is unrolled into much code. These limits bound the compile time that this adds, and restrict
/// transposition to arrays that are large enough to gain from it.
const MIN_ELEMENTS: i64 = 4096;
const MAX_TOTAL_LENGTH: i64 = 128;

/// The consecutive rows of an argument that one step of the vector loop reads or writes.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct RowBlock {
    argument: usize,
    element_type: ElementType,
    /// Where the row of the first lane begins.
    start: Index,
    pub(super) row_length: i64,
    is_written: bool,
}

impl RowBlock {
    /// If an access stays within one short row throughout the loops inside the vector loop, returns the index of that
    /// row's first element and the row's length.
    fn around(formula: &Formula, vector: Variable, argument: usize, index: &Index) -> Option<(Index, i64)> {
        let row_length = index.stride_along(vector).filter(|length| (2..=MAX_ROW_LENGTH).contains(length))?;
        let inner = inner_variables(formula, vector, index);
        let is_outer = |(atom, _): &&(Atom, i64)| !atom.variables().intersects(inner);
        let term = |(atom, coefficient): &(Atom, i64)| Index::from(atom.clone()) * *coefficient;
        let outer = index.terms().iter().filter(is_outer).map(term).fold(Index::from(0), |sum, term| sum + term);
        let (first, last) = (index.clone() + outer.clone() * -1).bounds();
        let row_start = first.div_euclid(row_length) * row_length;
        let start = outer + row_start;
        let fits = last - row_start < row_length && start.is_within(formula.extents[argument] - row_length + 1);
        // An offset that is read at run time, as in the update of one row by a `scan`, must be known before all loops.
        let has_fixed_offsets = symbols(index).iter().all(|&symbol| formula[symbol].variables.is_empty())
            && symbols(&(index.clone() + start.clone() * -1)).is_empty();
        (fits && has_fixed_offsets).then_some((start, row_length))
    }

    /// The position within a row of an access to this block.
    pub(super) fn column(&self, formula: &Formula, vector: Variable, argument: usize, index: &Index) -> Option<Index> {
        let is_inside = argument == self.argument
            && Self::around(formula, vector, argument, index)
                .is_some_and(|(start, row_length)| start == self.start && row_length == self.row_length);
        is_inside.then(|| index.clone() + self.start.clone() * -1)
    }

    /// The size of the block's local memory. It has a spare vector, because the last iteration may read that far past
    /// the columns.
    pub(super) fn local_bytes(&self, lanes: u32) -> usize {
        (self.row_length as usize + 1) * lanes as usize * self.element_type.size_bytes()
    }
}

/// The variables of `index` whose loops run inside the vector loop.
fn inner_variables(formula: &Formula, vector: Variable, index: &Index) -> VariableSet {
    let depth = formula.variables.iter().position(|&variable| variable == vector).expect("it is a loop of the result");
    index.variables().without(VariableSet::of(&formula.variables[..=depth]))
}

/// The blocks that are worth transposing if the result is vectorized along `vector`.
pub(super) fn find(formula: &Formula, vector: Variable) -> Vec<RowBlock> {
    if vector.extent < MIN_WRITTEN_ROWS || formula.accumulation.is_some() {
        return Vec::new();
    }
    let loads = formula.nodes.iter().filter_map(|node| match &node.expression {
        Expression::Load { argument, index } => Some((*argument, index, node.element_type, false)),
        _ => None,
    });
    let stores =
        formula.stores.iter().map(|store| (store.argument, &store.index, formula[store.value].element_type, true));
    // Each block, with the number of accesses to each of its rows.
    let mut blocks: Vec<(RowBlock, i64)> = Vec::new();
    for (argument, index, element_type, is_written) in loads.chain(stores) {
        let Some((start, row_length)) = RowBlock::around(formula, vector, argument, index) else { continue };
        let (inner, mut seen, mut accesses) = (inner_variables(formula, vector, index), VariableSet::default(), 1_i64);
        index.visit(&mut |atom| match *atom {
            Atom::Variable(variable) if inner.without(seen).contains(variable) => {
                (seen, accesses) = (seen | VariableSet::of(&[variable]), accesses.saturating_mul(variable.extent));
            }
            _ => {}
        });
        let block = RowBlock { argument, element_type, start, row_length, is_written };
        match blocks.iter_mut().find(|known| known.0 == block) {
            Some(known) => known.1 = known.1.saturating_add(accesses),
            None => blocks.push((block, accesses)),
        }
    }
    // No element is stored twice, so a row with as many stores as elements is written whole.
    let pays = |(block, accesses): &(RowBlock, i64)| match block.is_written {
        true => *accesses == block.row_length,
        false => {
            vector.extent >= MIN_ROWS
                && block.row_length > MAX_SHUFFLED_STRIDE
                && *accesses >= block.row_length / MAX_SPARSITY
        }
    };
    let is_large = |(block, _): &(RowBlock, i64)| {
        block.row_length <= MAX_SHUFFLED_STRIDE || formula.extents[block.argument] >= MIN_ELEMENTS
    };
    let mut room = MAX_TOTAL_LENGTH;
    let has_room = |block: &RowBlock| {
        room -= block.row_length;
        room >= 0
    };
    blocks.into_iter().filter(pays).filter(is_large).map(|(block, _)| block).take_while(has_room).collect()
}

/// Transposes the matrix of `rows` rows that `vectors` hold, one of whose sides is the number of lanes.
///
/// Interleaving the halves takes a round for each bit of the number of rows, and its inverse takes one for each bit of
/// the number of columns. Either side will do if it is a power of two.
fn transpose(mut vectors: Vec<Value<'_>>, rows: u32) -> Vec<Value<'_>> {
    let lanes = vectors[0].lanes();
    let (columns, half) = (vectors.len() as u32 * lanes / rows, vectors.len() as u32 * lanes / 2);
    let interleaves = rows.is_power_of_two() && (rows <= columns || !columns.is_power_of_two());
    let source = |at: u32| if interleaves { at / 2 + at % 2 * half } else { at % half * 2 + at / half };
    for _ in 0..if interleaves { rows } else { columns }.ilog2() {
        // Each new vector draws on at most two old ones.
        let shuffled = |number: u32| {
            let sources = (0..lanes).map(|lane| source(number * lanes + lane));
            let first = source(number * lanes) / lanes;
            let second = sources.clone().map(|at| at / lanes).find(|&other| other != first).unwrap_or(first);
            let picks = sources.map(|at| at % lanes + if at / lanes == first { 0 } else { lanes });
            vectors[first as usize].shuffle_with(vectors[second as usize], picks)
        };
        vectors = (0..vectors.len() as u32).map(shuffled).collect();
    }
    vectors
}

/// The columns of eight rows of 32-bit elements. A quad is four consecutive elements, and a row has at least four.
/// `load_quad` loads the quad at an offset from the start of the first row.
///
/// With AVX2, a shuffle between the halves of a register is slower than one within them. So each vector is loaded with
/// a quad of row `r` in its low half, and the same columns of row `r + 4` in its high half. Two rounds of interleaving
/// then transpose both halves at once, and no element has to change halves.
fn columns_by_quads<'b>(row_length: i64, load_quad: impl Fn(i64) -> Value<'b>) -> Vec<Value<'b>> {
    let mut columns = Vec::new();
    while (columns.len() as i64) < row_length {
        // The last four columns overlap those before them, so that no load passes the end of a row.
        let first = (columns.len() as i64).min(row_length - 4);
        let quad = |row: i64| load_quad(row * row_length + first);
        let mut vectors = [0, 1, 2, 3].map(|row| quad(row).shuffle_with(quad(row + 4), 0..8));
        for _ in 0..2 {
            vectors = [(0, 0), (0, 2), (1, 0), (1, 2)].map(|(pair, from)| {
                let picks = [0, 8, 1, 9, 4, 12, 5, 13].map(|lane| lane + from);
                vectors[pair].shuffle_with(vectors[pair + 2], picks)
            });
        }
        columns.extend_from_slice(&vectors[columns.len() - first as usize..]);
    }
    columns
}

impl<'b> Emitter<'b, '_> {
    /// Emits the number of lanes that lie past the last row, which is zero except in the vector loop's last iteration.
    /// Returns `None` if the rows fill whole vectors.
    fn missing_rows(&self, Active { variable, value, lanes, .. }: Active<'b>) -> Option<Value<'b>> {
        let is_ragged = variable.extent % i64::from(lanes) != 0;
        is_ragged.then(|| (value + (i64::from(lanes) - variable.extent)).binary(Binary::Max, 0))
    }

    /// Where an access finds its vector in local memory, if it lies in a block.
    pub(super) fn place_in_block(
        &self,
        vector: Active<'b>,
        argument: usize,
        index: &Index,
    ) -> Option<(Pointer, Value<'b>)> {
        let along = self.plan.vector.filter(|own| own.variable == vector.variable)?.variable;
        let (block, local, column) =
            self.plan.row_blocks.iter().zip(&self.block_memory).find_map(|(block, &local)| {
                block.column(self.formula, along, argument, index).map(|column| (block, local, column))
            })?;
        let first = self.index(&(column * i64::from(vector.lanes)), None);
        let skipped = self.missing_rows(vector).filter(|_| !block.is_written);
        Some((local, skipped.map_or(first, |skipped| first + skipped)))
    }

    /// Begins a step of the vector loop. A last step with too few rows reads earlier rows too, and so needs no masks.
    pub(super) fn read_row_blocks(&self, vector: Active<'b>) {
        let (builder, lanes) = (self.builder, i64::from(vector.lanes));
        for (block, &local) in self.plan.row_blocks.iter().zip(&self.block_memory).filter(|pair| !pair.0.is_written) {
            let (ty, start) = (
                Type { scalar: storage_scalar(block.element_type), lanes: vector.lanes },
                self.index(&block.start, None),
            );
            let start = self.missing_rows(vector).map_or(start, |missing| start - missing * block.row_length);
            let load =
                |lanes, at: i64| builder.load(Type { lanes, ..ty }, self.pointers[block.argument], start + at, None);
            let columns = match (lanes, block.element_type.size_bytes()) {
                (8, 4) => columns_by_quads(block.row_length, |at| load(4, at)),
                _ => transpose((0..block.row_length).map(|at| load(vector.lanes, at * lanes)).collect(), vector.lanes),
            };
            (0..).zip(columns).for_each(|(at, column)| builder.store(column, local, builder.index(at * lanes), None));
        }
    }

    /// Ends a step of the vector loop. A last step with too few rows copies them element by element.
    pub(super) fn write_row_blocks(&self, vector: Active<'b>) {
        let (builder, lanes) = (self.builder, i64::from(vector.lanes));
        for (block, &local) in self.plan.row_blocks.iter().zip(&self.block_memory).filter(|pair| pair.0.is_written) {
            let (scalar, start) = (storage_scalar(block.element_type), self.index(&block.start, None));
            let load = |at| builder.load(Type { scalar, lanes: vector.lanes }, local, builder.index(at * lanes), None);
            let rows = transpose((0..block.row_length).map(load).collect(), block.row_length as u32);
            let result = self.pointers[block.argument];
            let store_all = |to: Pointer, first: Value<'b>| {
                (0..).zip(&rows).for_each(|(at, &part)| builder.store(part, to, first + at * lanes, None))
            };
            let Some(missing) = self.missing_rows(vector) else {
                store_all(result, start);
                continue;
            };
            builder.when(missing.eq(0), || store_all(result, start));
            builder.when(missing.ne(0), || {
                store_all(local, builder.index(0));
                let at = builder.begin_loop(&[builder.index(0)])[0];
                builder.store(builder.load(Type { scalar, lanes: 1 }, local, at, None), result, start + at, None);
                let count = vector.variable.extent % lanes * block.row_length;
                builder.repeat_while((at + 1).lt(count), &[at + 1]);
            });
        }
    }
}
