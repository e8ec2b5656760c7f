//! A matrix product through tiles in shared memory, with any strides. A convolution is one without a copy of its
//! windows: an implicit GEMM.

use backend::lower::Product;
use hlo_ir::{ElementType, Op};
use kernel_ir::{Binary, Builder, Element, Pointer, Type, Value};
use runtime_core::Axis;

use super::{Geometry, argument, both, coordinates, digits, div_ceil, index_type, lane, limited, only_if, stored};

/// The threads of a block make a square of this side, which is also the depth of a tile.
const SIDE: i64 = 16;
/// The most rows, and the most columns, that one thread sums.
const MAX_PER_THREAD: i64 = 4;
/// Fewer blocks leave multiprocessors idle, so the depth is then cut into segments of at least this length.
const ENOUGH_BLOCKS: i64 = 256;
const MIN_SEGMENT: i64 = 512;

/// Axes that are walked as one index: their sizes, and their strides in the two operands and the output.
#[derive(Default)]
struct Walk {
    sizes: Vec<i64>,
    strides: Vec<[i64; 3]>,
}

const OUTPUT: usize = 2;

impl Walk {
    fn prepend(&mut self, axis: &Axis, output_stride: i64) {
        self.sizes.insert(0, axis.size as i64);
        self.strides.insert(0, [axis.lhs_stride as i64, axis.rhs_stride as i64, output_stride]);
    }

    fn count(&self) -> i64 {
        self.sizes.iter().product()
    }

    fn offset<'b>(&self, position: Value<'b>, array: usize) -> Value<'b> {
        let terms = digits(position, &self.sizes).into_iter().zip(&self.strides);
        terms.fold(position.like(0), |offset, (digit, strides)| offset + digit * strides[array])
    }

    /// How many of its positions one thread takes.
    fn per_thread(&self) -> i64 {
        super::power_of_two_from(div_ceil(self.count(), SIDE)).min(MAX_PER_THREAD)
    }

    fn tiles(&self) -> i64 {
        div_ceil(self.count(), SIDE * self.per_thread())
    }
}

pub(crate) struct Tiled<'p> {
    product: &'p Product,
    batch: Walk,
    /// The rows, which only the left operand has, and the columns.
    sides: [Walk; 2],
    depth: Walk,
    output_count: i64,
}

impl<'p> Tiled<'p> {
    pub(crate) fn new(product: &'p Product) -> Self {
        let mut tiled = Self {
            product,
            batch: Walk::default(),
            sides: Default::default(),
            depth: Walk::default(),
            output_count: 1,
        };
        for axis in product.batch.iter().chain(&product.rows).chain(&product.columns).rev() {
            let walk = match (axis.lhs_stride, axis.rhs_stride) {
                (0, _) => &mut tiled.sides[1],
                (_, 0) => &mut tiled.sides[0],
                _ => &mut tiled.batch,
            };
            walk.prepend(axis, tiled.output_count);
            tiled.output_count *= axis.size as i64;
        }
        product.depth.iter().rev().for_each(|axis| tiled.depth.prepend(axis, 0));
        tiled
    }

    fn steps_per_segment(&self) -> i64 {
        let blocks = self.batch.count() * self.sides[0].tiles() * self.sides[1].tiles();
        let wanted = (ENOUGH_BLOCKS / blocks).min(self.depth.count() / MIN_SEGMENT).max(1);
        div_ceil(div_ceil(self.depth.count(), SIDE), wanted)
    }

    /// The kernel writes this many partial outputs, one after another, which are to be added up.
    pub(crate) fn segments(&self) -> i64 {
        div_ceil(self.depth.count(), SIDE * self.steps_per_segment())
    }

    /// The arguments are the two operands and the output.
    pub(crate) fn emit(&self, builder: &Builder) -> Geometry {
        let (sum, [rows, columns]) = (stored(self.product.sum_type), &self.sides);
        let sizes = self.product.factors.map(|factor| factor.part.size_bytes as i64);
        let largest =
            sizes.into_iter().chain([self.output_count * self.segments(), self.depth.count()]).fold(1, i64::max);
        let [block, thread] = coordinates(builder, index_type(largest));
        let grid = [self.segments(), self.batch.count(), rows.tiles(), columns.tiles()];
        let (block, thread, steps) = (digits(block, &grid), digits(thread, &[SIDE, SIDE]), self.steps_per_segment());
        // The slack keeps vectors aligned, and spreads a column over the banks.
        let tile_row = |side: usize| SIDE * self.sides[side].per_thread() + MAX_PER_THREAD;
        let tiles =
            [0, 1].map(|side| builder.local((SIDE * tile_row(side)) as usize * self.product.sum_type.size_bytes()));

        let zeros =
            vec![builder.constant(sum.scalar, 0).splat(columns.per_thread() as u32); rows.per_thread() as usize];
        let mut totals = builder.begin_loop(&[&zeros[..], &[block[0] * steps]].concat());
        let step = totals.pop().expect("the counter is there");
        for side in [0, 1] {
            self.fill_tile(builder, side, (tiles[side], tile_row(side)), [block[1], block[2 + side], step], &thread);
        }
        builder.barrier();
        // Each tile is summed from zero, which keeps the error of a long sum small.
        let mut sums = zeros;
        for depth in 0..SIDE {
            let [left, right] = [0, 1].map(|side| {
                let lanes = self.sides[side].per_thread();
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
        let end = ((block[0] + 1) * steps).binary(Binary::Min, div_ceil(self.depth.count(), SIDE));
        builder.repeat_while((step + 1).lt(end), &[&totals[..], &[step + 1]].concat());

        let places = [0, 1].map(|side| {
            let (walk, count) = (&self.sides[side], self.sides[side].per_thread());
            let first = (block[2 + side] * SIDE + thread[side]) * count;
            let place = |at: i64| limited(first + at, walk.tiles() * SIDE * count, walk.count());
            (0..count)
                .map(place)
                .map(|(position, is_real)| (walk.offset(position, OUTPUT), is_real))
                .collect::<Vec<_>>()
        });
        let start = block[0] * self.output_count + self.batch.offset(block[1], OUTPUT);
        for (&(row, has_row), &total) in places[0].iter().zip(&totals) {
            for (at, &(column, has_column)) in (0..).zip(&places[1]) {
                only_if(builder, both(has_row, has_column), || {
                    builder.store(lane(total, at), argument(OUTPUT), start + row + column, None)
                });
            }
        }
        Geometry::new(grid.into_iter().fold(1, i64::saturating_mul), SIDE * SIDE, 3)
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
        let innermost_stride = |walk: &Walk| walk.strides.last().map_or(i64::MAX, |strides| strides[side]);
        let (across, down) = if innermost_stride(&self.depth) < innermost_stride(walk) {
            (thread[0], thread[1])
        } else {
            (thread[1], thread[0])
        };
        let (depth, has_depth) =
            limited(step * SIDE + down, div_ceil(self.depth.count(), SIDE) * SIDE, self.depth.count());
        let width = SIDE * walk.per_thread();
        for at in 0..walk.per_thread() {
            let column = across + at * SIDE;
            let (position, _) = limited(part * width + column, walk.tiles() * width, walk.count());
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

fn widened(element: Element<'_>, to: ElementType) -> Value<'_> {
    if element.element_type() == to { element } else { Element::apply(&Op::Convert, &[element], to) }.stored()
}
