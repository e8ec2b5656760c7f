//! Sorts tiles in shared memory with a bitonic network, which moves keys together with their `s32` positions.
//!
//! Ties go to the lower position, so the sort is stable, and whatever a comparator answers the result is a permutation.
//! A place without an element comes after all others.

use hlo_ir::{Direction, ElementType, Op, Order};
use kernel_ir::formula::ScalarFunction;
use kernel_ir::{Builder, Cast, Element, Pointer, Scalar, Value};

use super::{
    BLOCK_THREADS, Geometry, WARP_THREADS, argument, coordinates, digits, div_ceil, index_type, power_of_two_from,
    stored,
};

/// Each thread has a pair of elements, and a block of 512 threads leaves each 128 registers.
const MAX_TILE: i64 = 1024;
const MIN_BLOCK_ELEMENTS: i64 = 2 * WARP_THREADS;
const SHARED_BYTES: i64 = 32 << 10;
/// The position of a place past the end of a row.
pub(super) const NO_POSITION: i64 = -1;

pub(crate) enum Ordering {
    /// The total order of the one key.
    Total(Direction),
    /// A comparator, with the types of all its operands and the numbers of those that are keys.
    Comparator { function: ScalarFunction, operand_types: Vec<ElementType>, keys: Vec<usize> },
}

pub(crate) struct Network {
    pub(crate) rows: i64,
    pub(crate) key_types: Vec<ElementType>,
    pub(crate) ordering: Ordering,
}

/// One launch that works on tiles in shared memory. It reads the keys, and the positions unless it makes them up, and
/// writes both, in dense rows.
#[derive(Clone, Copy)]
pub(crate) struct TilePass {
    pub(crate) length: i64,
    /// How far apart the elements of a row are in what it reads, which has the shape `[_, length, inner]`.
    pub(crate) inner: i64,
    pub(crate) reads_positions: bool,
    /// How many of the first elements of each tile are written.
    pub(crate) kept: i64,
}

/// What is already in order within a tile.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Runs {
    Single,
    /// The elements rise and then fall, so that only the last merge is left.
    Bitonic,
}

/// The keys of an element as they are in memory, followed by its position.
pub(super) type Record<'b> = Vec<Value<'b>>;

impl Network {
    pub(crate) fn field_types(&self) -> impl Iterator<Item = ElementType> {
        self.key_types.iter().copied().chain([ElementType::S32])
    }

    fn max_tile(&self) -> i64 {
        let record_bytes = self.field_types().map(|field| field.size_bytes() as i64).sum();
        (SHARED_BYTES / power_of_two_from(record_bytes)).clamp(MIN_BLOCK_ELEMENTS, MAX_TILE)
    }

    pub(crate) fn tile(&self, length: i64) -> i64 {
        power_of_two_from(length).clamp(2, self.max_tile())
    }

    /// The length of the rows that a pass writes.
    pub(crate) fn length_after(&self, &TilePass { length, kept, .. }: &TilePass) -> i64 {
        let tile = self.tile(length);
        length / tile * kept.min(tile) + kept.min(length % tile)
    }

    fn is_less<'b>(&self, builder: &'b Builder, left: &Record<'b>, right: &Record<'b>) -> Value<'b> {
        let pair = |key: usize| [left, right].map(|record| Element::from_stored(self.key_types[key], record[key]));
        match &self.ordering {
            &Ordering::Total(direction) => {
                let order = if self.key_types[0].is_float() { Order::Total } else { Order::Partial };
                Element::apply(&Op::Compare { direction, order }, &pair(0), ElementType::Pred).register()
            }
            Ordering::Comparator { function, operand_types, keys } => {
                let of_operand = |(operand, &element_type)| match keys.iter().position(|&key| key == operand) {
                    Some(key) => pair(key),
                    None => [Element::constant(builder, element_type, 0); 2],
                };
                function.emit(builder, &operand_types.iter().enumerate().flat_map(of_operand).collect::<Vec<_>>())[0]
                    .register()
            }
        }
    }

    pub(super) fn load<'b>(&self, builder: &'b Builder, fields: &[Pointer], place: Value<'b>) -> Record<'b> {
        self.field_types().zip(fields).map(|(field, &base)| builder.load(stored(field), base, place, None)).collect()
    }

    /// Whether `high` belongs before `low`.
    pub(super) fn is_misplaced<'b>(&self, builder: &'b Builder, low: &Record<'b>, high: &Record<'b>) -> Value<'b> {
        let (goes_first, stays_last) = (self.is_less(builder, high, low), self.is_less(builder, low, high));
        (goes_first ^ stays_last).select(goes_first, high[high.len() - 1].lt(low[low.len() - 1]))
    }

    pub(super) fn shared_fields(&self, builder: &Builder, places: i64) -> Vec<Pointer> {
        self.field_types().map(|field| builder.local(places as usize * field.size_bytes())).collect()
    }

    /// Sorts each `tile` places of shared memory, between barriers. A thread has one pair of places in each step.
    pub(super) fn sort_shared(&self, shared: &[Pointer], thread: Value<'_>, tile: i64, runs: Runs) {
        let builder = thread.builder();
        builder.barrier();
        // Runs of length `run` merge by comparing mirror images, and then elements ever closer together.
        let first_run = thread.like(if runs == Runs::Bitonic { tile / 2 } else { 1 });
        let [run, distance] = builder.begin_loop(&[first_run; 2])[..] else { unreachable!("there are two") };
        let partner_bits =
            if runs == Runs::Bitonic { distance } else { distance.eq(run).select(distance * 2 - 1, distance) };
        let places = pair(thread, distance, partner_bits);
        let [low, high] = places.map(|place| self.load(builder, shared, place));
        let [has_low, has_high] = [&low, &high].map(|record| record[record.len() - 1].ne(NO_POSITION));
        builder.when((self.is_misplaced(builder, &low, &high) | !has_low) & has_high, || {
            store(builder, shared, places[0], &high);
            store(builder, shared, places[1], &low);
        });
        builder.barrier();
        let next_run = distance.eq(1).select(run * 2, run);
        builder.repeat_while(next_run.lt(tile), &[next_run, distance.eq(1).select(next_run, distance >> 1)]);
    }

    pub(crate) fn emit_tiles(&self, builder: &Builder, pass: TilePass) -> Geometry {
        let TilePass { length, inner, reads_positions, kept } = pass;
        let (tile, field_count) = (self.tile(length), self.key_types.len() + 1);
        let (tiles_per_row, read_count) = (div_ceil(length, tile), self.key_types.len() + usize::from(reads_positions));
        let places = self.rows * tiles_per_row * tile;
        // Short rows share a block.
        let threads =
            power_of_two_from(places).min(2 * BLOCK_THREADS).min(self.max_tile()).max(tile).max(MIN_BLOCK_ELEMENTS) / 2;
        let [block, thread] = coordinates(builder, index_type(places));
        let shared = self.shared_fields(builder, 2 * threads);
        let (sources, results): (Vec<_>, Vec<_>) =
            ((0..read_count).map(argument).collect(), (read_count..read_count + field_count).map(argument).collect());
        // The row of a place in shared memory, its tile in the row, its place in the tile, and whether it is real.
        let locate = |slot| {
            let [row, part, offset] = digits(block * (2 * threads) + slot, &[self.rows, tiles_per_row, tile])[..]
            else {
                unreachable!("there are three")
            };
            (row, part, offset, row.lt(self.rows) & (part * tile + offset).lt(length))
        };

        for slot in [thread, thread + threads] {
            let (row, part, offset, is_real) = locate(slot);
            let (row, position) = (digits(row, &[self.rows / inner, inner]), part * tile + offset);
            let mut record =
                self.load(builder, &sources, is_real.select((row[0] * length + position) * inner + row[1], 0));
            record.resize(field_count, position.cast(Cast::Unsigned, Scalar::I32));
            record[field_count - 1] = is_real.select(record[field_count - 1], NO_POSITION);
            store(builder, &shared, slot, &record);
        }
        self.sort_shared(&shared, thread, tile, Runs::Single);

        for slot in [thread, thread + threads] {
            let (row, part, offset, is_real) = locate(slot);
            let place = row * self.length_after(&pass) + part * kept.min(tile) + offset;
            builder.when(is_real & offset.lt(kept.min(tile)), || {
                store(builder, &results, place, &self.load(builder, &shared, slot))
            });
        }
        Geometry::new(div_ceil(places, 2 * threads), threads, read_count + field_count)
    }
}

/// The places of the pair `number`: the lower has a zero at the bit `distance`, and the higher differs in `partner_bits`.
fn pair<'b>(number: Value<'b>, distance: Value<'b>, partner_bits: Value<'b>) -> [Value<'b>; 2] {
    let low = number + (number & -distance);
    [low, low ^ partner_bits]
}

pub(super) fn store<'b>(builder: &'b Builder, fields: &[Pointer], place: Value<'b>, record: &Record<'b>) {
    fields.iter().zip(record).for_each(|(&base, &value)| builder.store(value, base, place, None));
}
