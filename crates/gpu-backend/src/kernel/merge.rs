//! Merges neighbouring sorted runs of a row, which doubles their length. The scalar of both kernels is that length.
//!
//! Each tile of the output takes some elements from the *first* run of its pair and the rest from the *second*. One kernel
//! finds each tile's *split*: how many elements of the first run come before the tile. Another then merges each tile's
//! elements in shared memory.
//!
//! A comparator may be inconsistent, as `<` is with NaNs, and independent searches could then give tiles that overlap. So
//! the middle of a pair is split first, and each half is then split within its own elements. Every thread follows that
//! tree down to its tile, and all threads that pass a node get the same answer there.

use hlo_ir::ElementType;
use kernel_ir::{Binary, Bound, Builder, Cast, Pointer, Scalar, Value};

use super::sort::{NO_POSITION, Network, Runs, store};
use super::{Geometry, WARP_THREADS, argument, coordinates, digits, div_ceil, index_type, limited, only_if, stored};

/// The searches wait for memory, so small blocks spread them over more multiprocessors.
const SEARCH_THREADS: i64 = 2 * WARP_THREADS;

/// A tile of the output, within the pair of runs that it is merged from.
struct Tile<'b> {
    run: Value<'b>,
    /// Where the pair starts in the arrays, and where the tile starts in the pair.
    pair_start: Value<'b>,
    start: Value<'b>,
    first_length: Value<'b>,
    pair_length: Value<'b>,
}

impl Network {
    pub(crate) fn tile_count(&self, length: i64) -> i64 {
        self.rows * div_ceil(length, self.tile(length))
    }

    fn locate<'b>(&self, number: Value<'b>, length: i64) -> Tile<'b> {
        let (tile, run) =
            (self.tile(length), number.builder().bound(Bound::Begin).cast(Cast::Unsigned, number.scalar()));
        let place = digits(number, &[self.rows, div_ceil(length, tile)]);
        let in_row = (place[1] * tile) & -(run * 2);
        let pair_length = (number.like(length) - in_row).binary(Binary::Min, run * 2);
        let first_length = pair_length.binary(Binary::Min, run);
        Tile { run, pair_start: place[0] * length + in_row, start: place[1] * tile - in_row, first_length, pair_length }
    }

    fn fields_from(&self, first: usize) -> Vec<Pointer> {
        (first..=first + self.key_types.len()).map(argument).collect()
    }

    /// Reads the fields, and writes the `s32` split of each tile.
    pub(crate) fn emit_splits(&self, builder: &Builder, length: i64) -> Geometry {
        let (fields, tiles) = (self.fields_from(0), self.tile_count(length));
        let ([block, thread], blocks) =
            (coordinates(builder, index_type(2 * self.rows * length)), div_ceil(tiles, SEARCH_THREADS));
        let (number, is_real) = limited(block * SEARCH_THREADS + thread, blocks * SEARCH_THREADS, tiles);
        let tile = self.locate(number, length);

        // The part of the output that holds the tile, with the splits of its two ends.
        let whole = [tile.run, number.like(0), number.like(0), tile.pair_length, tile.first_length];
        let [half, begin, begin_split, end, end_split] = builder.begin_loop(&whole)[..] else {
            unreachable!("there are five")
        };
        let middle = (begin + half).binary(Binary::Min, end);
        let range = [
            begin_split.binary(Binary::Max, end_split - (end - middle)),
            end_split.binary(Binary::Min, begin_split + (middle - begin)),
        ];
        let [low, high] = builder.begin_loop(&range)[..] else { unreachable!("there are two") };
        let (guess, is_open) = ((low + high) >> 1, low.lt(high));
        let [of_first, of_second] = [guess, tile.first_length + middle - 1 - guess]
            .map(|place| self.load(builder, &fields, tile.pair_start + is_open.select(place, 0)));
        let is_too_many = self.is_misplaced(builder, &of_first, &of_second) | !is_open;
        let (split, high) = (is_too_many.select(low, guess + 1), is_too_many.select(guess, high));
        builder.repeat_while(split.lt(high), &[split, high]);
        let is_after = tile.start.ge(middle);
        let next = [
            half >> 1,
            is_after.select(middle, begin),
            is_after.select(split, begin_split),
            is_after.select(end, middle),
            is_after.select(end_split, split),
        ];
        builder.repeat_while(next[1].ne(tile.start), &next);

        only_if(builder, is_real, || {
            builder.store(next[2].cast(Cast::Unsigned, Scalar::I32), argument(fields.len()), number, None)
        });
        Geometry { scalar_count: 1, ..Geometry::new(blocks, SEARCH_THREADS, fields.len() + 1) }
    }

    /// Reads the splits and the fields, and writes the merged fields elsewhere.
    pub(crate) fn emit_merge(&self, builder: &Builder, length: i64) -> Geometry {
        let (sources, size) = (self.fields_from(1), self.tile(length));
        let (results, shared) = (self.fields_from(1 + sources.len()), self.shared_fields(builder, size));
        let [block, thread] = coordinates(builder, index_type(2 * self.rows * length));
        let tile = self.locate(block, length);
        let split_at = |number| {
            builder.load(stored(ElementType::S32), argument(0), number, None).cast(Cast::Unsigned, block.scalar())
        };
        let (remaining, split) = (tile.pair_length - tile.start, split_at(block));
        let is_last = remaining.le(size);
        let from_first = is_last.select(tile.first_length, split_at(is_last.select(block, block + 1))) - split;
        let count = remaining.binary(Binary::Min, size);

        // The elements of the first run rise from the tile's start, and those of the second from its end.
        for slot in [thread, thread + size / 2] {
            let from_end = slot.like(size - 1) - slot;
            let (is_of_first, is_of_second) = (slot.lt(from_first), from_end.lt(count - from_first));
            let in_second = is_of_second.select(tile.first_length + tile.start - split + from_end, 0);
            let mut record =
                self.load(builder, &sources, tile.pair_start + is_of_first.select(split + slot, in_second));
            let position = record.last_mut().expect("a record has a position");
            *position = (is_of_first | is_of_second).select(*position, NO_POSITION);
            store(builder, &shared, slot, &record);
        }
        self.sort_shared(&shared, thread, size, Runs::Bitonic);
        for slot in [thread, thread + size / 2] {
            builder.when(slot.lt(count), || {
                store(builder, &results, tile.pair_start + tile.start + slot, &self.load(builder, &shared, slot))
            });
        }
        Geometry { scalar_count: 1, ..Geometry::new(self.tile_count(length), size / 2, 1 + 2 * sources.len()) }
    }
}
