//! A matrix product through tiles in shared memory, with any strides. A convolution is one without a copy of its
//! windows: an implicit GEMM. This file divides the work, and has the kernel that needs no tensor cores.

use backend::lower::Product;
use hlo_ir::{ElementType, Op};
use kernel_ir::{Binary, Builder, Element, MatrixType, Pointer, Type, Value};
use runtime_core::Axis;

use super::tensor_product::{ROWS_AT_ONCE, panel_depth};
use super::{
    Geometry, argument, coordinates, digits, div_ceil, index_type, lane, limited, only_if, power_of_two_from, stored,
};

/// The threads of a block make a square of this side, which is also the depth of a tile.
const SIDE: i64 = 16;
/// The most rows, and the most columns, that one thread sums.
const MAX_PER_THREAD: i64 = 4;
/// Fewer blocks leave multiprocessors idle, so the depth is then cut into segments of at least this length.
const ENOUGH_BLOCKS: i64 = 256;
const MIN_SEGMENT: i64 = 512;

/// Axes that are walked as one index: their sizes, and their strides in the two operands and the output.
#[derive(Default)]
pub(super) struct Walk {
    sizes: Vec<i64>,
    pub(super) strides: Vec<[i64; 3]>,
}

const OUTPUT: usize = 2;

impl Walk {
    fn prepend(&mut self, axis: &Axis, output_stride: i64) {
        self.sizes.insert(0, axis.size as i64);
        self.strides.insert(0, [axis.lhs_stride as i64, axis.rhs_stride as i64, output_stride]);
    }

    pub(super) fn count(&self) -> i64 {
        self.sizes.iter().product()
    }

    pub(super) fn offset<'b>(&self, position: Value<'b>, array: usize) -> Value<'b> {
        let terms = digits(position, &self.sizes).into_iter().zip(&self.strides);
        terms.fold(position.like(0), |offset, (digit, strides)| offset + digit * strides[array])
    }

    pub(super) fn innermost_stride(&self, array: usize) -> i64 {
        self.strides.last().map_or(i64::MAX, |strides| strides[array])
    }

    /// Whether every aligned run of `length` positions stays within the innermost axis.
    pub(super) fn has_runs_of(&self, length: i64) -> bool {
        self.sizes.last().is_some_and(|size| size % length == 0)
    }
}

pub(crate) struct Tiled<'p> {
    pub(super) product: &'p Product,
    pub(super) batch: Walk,
    /// The rows, which only the left operand has, and the columns.
    pub(super) sides: [Walk; 2],
    pub(super) depth: Walk,
    output_count: i64,
    /// The types in which tensor cores multiply, if they do.
    matrix_types: Option<[MatrixType; 2]>,
    /// The rows and the columns of a block, and the depth of each of its steps.
    pub(super) tile: [i64; 2],
    pub(super) step_depth: i64,
}

impl<'p> Tiled<'p> {
    pub(crate) fn new(product: &'p Product, matrix_types: Option<[MatrixType; 2]>) -> Self {
        let (mut batch, mut sides, mut depth, mut output_count) =
            (Walk::default(), <[Walk; 2]>::default(), Walk::default(), 1);
        for axis in product.batch.iter().chain(&product.rows).chain(&product.columns).rev() {
            let walk = match (axis.lhs_stride, axis.rhs_stride) {
                (0, _) => &mut sides[1],
                (_, 0) => &mut sides[0],
                _ => &mut batch,
            };
            walk.prepend(axis, output_count);
            output_count *= axis.size as i64;
        }
        product.depth.iter().rev().for_each(|axis| depth.prepend(axis, 0));
        let (least, step_depth) = matrix_types.map_or((SIDE, SIDE), |types| (ROWS_AT_ONCE, panel_depth(types[0])));
        let tile = sides.each_ref().map(|walk| power_of_two_from(walk.count()).clamp(least, SIDE * MAX_PER_THREAD));
        let mut tiled = Self { product, batch, sides, depth, output_count, matrix_types, tile, step_depth };
        // Twice the rows reuse each column twice as often. Their loads fit in registers only as whole vectors.
        if matrix_types.is_some_and(|types| tiled.loads_vectors(0, types[0]))
            && tiled.tiles(0) > 1
            && tiled.blocks_per_segment() >= 2 * ENOUGH_BLOCKS
        {
            tiled.tile[0] *= 2;
        }
        tiled
    }

    pub(super) fn tiles(&self, side: usize) -> i64 {
        div_ceil(self.sides[side].count(), self.tile[side])
    }

    fn blocks_per_segment(&self) -> i64 {
        self.batch.count() * self.tiles(0) * self.tiles(1)
    }

    fn steps_per_segment(&self) -> i64 {
        let wanted = (ENOUGH_BLOCKS / self.blocks_per_segment()).min(self.depth.count() / MIN_SEGMENT).max(1);
        div_ceil(div_ceil(self.depth.count(), self.step_depth), wanted)
    }

    /// The kernel writes this many partial outputs, one after another, which are to be added up.
    pub(crate) fn segments(&self) -> i64 {
        div_ceil(self.depth.count(), self.step_depth * self.steps_per_segment())
    }

    /// The first step of a segment, and the end of its steps.
    pub(super) fn steps_of<'b>(&self, segment: Value<'b>) -> [Value<'b>; 2] {
        let (steps, all) = (self.steps_per_segment(), div_ceil(self.depth.count(), self.step_depth));
        [segment * steps, ((segment + 1) * steps).binary(Binary::Min, all)]
    }

    /// The block's segment, batch, tile of rows and tile of columns; and the thread's number.
    pub(super) fn coordinates<'b>(&self, builder: &'b Builder) -> (Vec<Value<'b>>, Value<'b>) {
        let sizes = self.product.factors.map(|factor| factor.part.size_bytes as i64);
        let largest =
            sizes.into_iter().chain([self.output_count * self.segments(), self.depth.count()]).fold(1, i64::max);
        let [block, thread] = coordinates(builder, index_type(largest));
        (digits(block, &[self.segments(), self.batch.count(), self.tiles(0), self.tiles(1)]), thread)
    }

    pub(super) fn geometry(&self, threads: i64) -> Geometry {
        Geometry::new(self.segments().saturating_mul(self.blocks_per_segment()), threads, 3)
    }

    pub(super) fn has_depth_innermost(&self, side: usize) -> bool {
        self.depth.innermost_stride(side) < self.sides[side].innermost_stride(side)
    }

    /// Stores the sums of a thread, which has these rows and columns of its block's tile.
    pub(super) fn store_sums<'b>(
        &self,
        block: &[Value<'b>],
        own: [Vec<Value<'b>>; 2],
        sum_at: impl Fn(usize, usize) -> Value<'b>,
    ) {
        let places = [0, 1].map(|side| {
            let (walk, tile) = (&self.sides[side], self.tile[side]);
            let place = |&within: &Value<'b>| {
                let (position, is_real) =
                    limited(block[2 + side] * tile + within, self.tiles(side) * tile, walk.count());
                (walk.offset(position, OUTPUT), is_real)
            };
            own[side].iter().map(place).collect::<Vec<_>>()
        });
        let (builder, start) = (block[0].builder(), block[0] * self.output_count + self.batch.offset(block[1], OUTPUT));
        for (at_row, &(row, has_row)) in places[0].iter().enumerate() {
            only_if(builder, has_row, || {
                for (at, &(column, has_column)) in places[1].iter().enumerate() {
                    only_if(builder, has_column, || {
                        builder.store(sum_at(at_row, at), argument(OUTPUT), start + row + column, None)
                    });
                }
            });
        }
    }

    /// The arguments are the two operands and the output.
    pub(crate) fn emit(&self, builder: &Builder) -> Geometry {
        if let Some(types) = self.matrix_types {
            return self.emit_on_tensor_cores(builder, types);
        }
        let (sum, per_thread) = (stored(self.product.sum_type), self.tile.map(|tile| tile / SIDE));
        let (block, thread) = self.coordinates(builder);
        let (thread, [first_step, end]) = (digits(thread, &[SIDE, SIDE]), self.steps_of(block[0]));
        // The slack keeps vectors aligned, and spreads a column over the banks.
        let tile_row = |side: usize| self.tile[side] + MAX_PER_THREAD;
        let tiles =
            [0, 1].map(|side| builder.local((SIDE * tile_row(side)) as usize * self.product.sum_type.size_bytes()));

        let zeros = vec![builder.constant(sum.scalar, 0).splat(per_thread[1] as u32); per_thread[0] as usize];
        let mut totals = builder.begin_loop(&[&zeros[..], &[first_step]].concat());
        let step = totals.pop().expect("the counter is there");
        for side in [0, 1] {
            self.fill_tile(builder, side, (tiles[side], tile_row(side)), [block[1], block[2 + side], step], &thread);
        }
        builder.barrier();
        // Each tile is summed from zero, which keeps the error of a long sum small.
        let mut sums = zeros;
        for depth in 0..SIDE {
            let [left, right] = [0, 1].map(|side| {
                let lanes = per_thread[side];
                builder.load(
                    Type { lanes: lanes as u32, ..sum },
                    tiles[side],
                    thread[side] * lanes + depth * tile_row(side),
                    None,
                )
            });
            for (row, partial) in (0..).zip(&mut sums) {
                *partial = if sum.scalar.is_float() {
                    right.fma(lane(left, row), *partial)
                } else {
                    right * lane(left, row) + *partial
                };
            }
        }
        builder.barrier();
        let totals: Vec<_> = totals.iter().zip(sums).map(|(&total, sum)| total + sum).collect();
        builder.repeat_while((step + 1).lt(end), &[&totals[..], &[step + 1]].concat());

        let own = [0, 1].map(|side| (0..per_thread[side]).map(|at| thread[side] * per_thread[side] + at).collect());
        self.store_sums(&block, own, |row, column| lane(totals[row], column as u32));
        self.geometry(SIDE * SIDE)
    }

    /// Copies a tile of one operand, widened, and with zeros past the end of the depth.
    fn fill_tile<'b>(
        &self,
        builder: &'b Builder,
        side: usize,
        (tile, tile_row): (Pointer, i64),
        [batch, part, step]: [Value<'b>; 3],
        thread: &[Value<'b>],
    ) {
        let (walk, element_type) = (&self.sides[side], self.product.factors[side].element_type);
        // Neighbouring threads go along whichever of the two is closer to contiguous.
        let (across, down) =
            if self.has_depth_innermost(side) { (thread[0], thread[1]) } else { (thread[1], thread[0]) };
        let (depth, has_depth) =
            limited(step * SIDE + down, div_ceil(self.depth.count(), SIDE) * SIDE, self.depth.count());
        let width = self.tile[side];
        for at in 0..width / SIDE {
            let column = across + at * SIDE;
            let (position, _) = limited(part * width + column, self.tiles(side) * width, walk.count());
            let offset = self.batch.offset(batch, side) + walk.offset(position, side) + self.depth.offset(depth, side);
            let loaded =
                Element::from_stored(element_type, builder.load(stored(element_type), argument(side), offset, None));
            let value = widened(loaded, self.product.sum_type);
            let value =
                has_depth.map_or(value, |has_depth| has_depth.select(value, builder.constant(value.scalar(), 0)));
            builder.store(value, tile, down * tile_row + column, None);
        }
    }
}

pub(super) fn widened(element: Element<'_>, to: ElementType) -> Value<'_> {
    if element.element_type() == to { element } else { Element::apply(&Op::Convert, &[element], to) }.stored()
}
