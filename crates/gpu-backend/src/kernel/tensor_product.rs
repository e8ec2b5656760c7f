//! The implicit GEMM on tensor cores.
//!
//! Four warps share a tile of the output, two by two. Each step multiplies one [panel](super::fragments) of each operand.
//! The loads for the next step are issued before those multiplications, and are stored in a second pair of panels after
//! them, so that a step needs one barrier and seldom waits for memory.

use backend::lower::Product;
use hlo_ir::ElementType;
use kernel_ir::{Binary, Builder, Cast, Element, MatrixType, Scalar, Value};

use super::fragments::{self, PANEL_BYTES, Panels, QUAD_THREADS, QUARTER, QUARTER_BYTES, SUM_COLUMNS, SUM_ROWS, Words};
use super::product::{Tiled, widened};
use super::{Geometry, WARP_THREADS, argument, digits, div_ceil, limited, stored};

const THREADS: i64 = 4 * WARP_THREADS;
/// The rows of a panel that the threads of a block fill at once, with a quarter each.
pub(super) const ROWS_AT_ONCE: i64 = THREADS / QUAD_THREADS;

/// The types in which tensor cores can multiply the factors without changing their values, or as TF32 if that is allowed.
pub(crate) fn matrix_types(product: &Product, allows_tf32: bool) -> Option<[MatrixType; 2]> {
    use ElementType::{BF16, F16, F32, S4, S8, U4, U8};
    let types = product.factors.map(|factor| factor.element_type);
    let of_byte = |element_type| match element_type {
        S8 => Some(MatrixType::S8),
        U8 => Some(MatrixType::U8),
        _ => None,
    };
    let fit = |half| types.iter().all(|&own| own == half || matches!(own, S4 | U4 | S8 | U8));
    match product.sum_type {
        F32 if fit(BF16) => Some([MatrixType::BF16; 2]),
        F32 if fit(F16) => Some([MatrixType::F16; 2]),
        F32 if allows_tf32 => Some([MatrixType::TF32; 2]),
        // The low bits of a sum depend only on the low bits of its terms.
        sum if sum.is_integer() && sum.bits() <= 32 => Some([of_byte(types[0])?, of_byte(types[1])?]),
        _ => None,
    }
}

fn element_type(matrix_type: MatrixType) -> ElementType {
    match matrix_type {
        MatrixType::F16 => ElementType::F16,
        MatrixType::BF16 => ElementType::BF16,
        MatrixType::TF32 => ElementType::F32,
        MatrixType::S8 => ElementType::S8,
        MatrixType::U8 => ElementType::U8,
    }
}

/// The elements in a row of a panel.
pub(super) fn panel_depth(matrix_type: MatrixType) -> i64 {
    PANEL_BYTES / element_type(matrix_type).size_bytes() as i64
}

/// Rounds the bits of an `f32` to the nearest TF32, since tensor cores would cut them off. A NaN stays one.
fn rounded_to_tf32(bits: Value<'_>) -> Value<'_> {
    (bits & 0x7fff_ffff).gt(0x7f80_0000).select(bits.like(0x7fff_ffff), bits + 0x1000)
}

/// A quarter of a panel's row as it was loaded: one vector of words, or else each element. A part that lies past the end
/// of the depth has a false condition.
struct Loaded<'b> {
    row: Value<'b>,
    quarter: Value<'b>,
    parts: Vec<(Value<'b>, Option<Value<'b>>)>,
}

impl Tiled<'_> {
    /// Whether each quarter of an operand is 16 aligned bytes that need no conversion.
    pub(super) fn loads_vectors(&self, side: usize, matrix_type: MatrixType) -> bool {
        let (factor, count) = (self.product.factors[side], panel_depth(matrix_type) / QUAD_THREADS);
        let Some((innermost, outer)) = self.depth.strides.split_last() else { return false };
        let mut others = outer.iter().chain(&self.batch.strides).chain(&self.sides[side].strides);
        factor.element_type == element_type(matrix_type)
            && factor.part.offset_bytes.is_multiple_of(QUARTER_BYTES as usize)
            && innermost[side] == 1
            && self.depth.has_runs_of(count)
            && others.all(|strides| strides[side] % count == 0)
    }

    pub(super) fn emit_on_tensor_cores<'b>(&self, builder: &'b Builder, types: [MatrixType; 2]) -> Geometry {
        let (block, thread) = self.coordinates(builder);
        let [warp_row, warp_column, quad, quarter] = digits(thread, &[2, 2, SUM_COLUMNS, QUAD_THREADS])[..] else {
            unreachable!("there are four")
        };
        let (first_row, first_column) = (warp_row * (self.tile[0] / 2), warp_column * (self.tile[1] / 2));
        let row_starts: Vec<i64> = (0..self.tile[0] / 2).step_by(SUM_ROWS as usize).collect();
        let column_starts: Vec<i64> = (0..self.tile[1] / 2).step_by(SUM_COLUMNS as usize).collect();
        let panels = self.tile.map(|rows| Panels::new(builder, 2 * rows));
        let load =
            |step| [0, 1].map(|side| self.load_panel(side, types[side], [block[1], block[2 + side], step, thread]));
        let start_of = |step: Value<'b>, side: usize| (step & 1) * self.tile[side];
        let store = |step, loaded: [Vec<Loaded<'b>>; 2]| {
            for (side, loaded) in loaded.into_iter().enumerate() {
                for quarter in loaded {
                    let words = self.converted(side, types[side], &quarter);
                    panels[side].store(start_of(step, side) + quarter.row, quarter.quarter, words);
                }
            }
        };

        let [first_step, end] = self.steps_of(block[0]);
        store(first_step, load(first_step));
        let sum_scalar = if self.product.sum_type.is_float() { Scalar::F32 } else { Scalar::I32 };
        let zeros = vec![builder.constant(sum_scalar, 0); row_starts.len() * column_starts.len() * 4];
        let mut sums = builder.begin_loop(&[zeros, vec![first_step]].concat());
        let step = sums.pop().expect("the counter is there");
        builder.barrier();
        // The last step loads its own panels again, which nothing then reads.
        let upcoming = load((step + 1).binary(Binary::Min, end - 1));
        let quarter_of = |side: usize, row| panels[side].load(start_of(step, side) + row + quad, quarter);
        let columns: Vec<_> = column_starts.iter().map(|&start| quarter_of(1, first_column + start)).collect();
        for (&start, sums) in row_starts.iter().zip(sums.as_chunks_mut::<4>().0.chunks_mut(columns.len())) {
            let rows = [start, start + SUM_ROWS / 2].map(|start| quarter_of(0, first_row + start));
            for (sums, &column) in sums.iter_mut().zip(&columns) {
                *sums = fragments::multiply(types, rows, column, *sums);
            }
        }
        store(step + 1, upcoming);
        builder.repeat_while((step + 1).lt(end), &[&sums[..], &[step + 1]].concat());

        let rows = row_starts.iter().flat_map(|&start| [start, start + SUM_ROWS / 2]).map(|row| first_row + quad + row);
        let columns = column_starts
            .iter()
            .flat_map(|&start| [start, start + 1])
            .map(|column| first_column + quarter * 2 + column);
        self.store_sums(&block, [rows.collect(), columns.collect()], |row, column| {
            let sum = sums[(row / 2 * column_starts.len() + column / 2) * 4 + row % 2 * 2 + column % 2];
            sum.cast(Cast::Signed, stored(self.product.sum_type).scalar)
        });
        self.geometry(THREADS)
    }

    /// Loads this thread's quarters of one operand's panel.
    fn load_panel<'b>(
        &self,
        side: usize,
        matrix_type: MatrixType,
        [batch, part, step, thread]: [Value<'b>; 4],
    ) -> Vec<Loaded<'b>> {
        let (builder, walk, count) = (thread.builder(), &self.sides[side], self.step_depth / QUAD_THREADS);
        let loads_vectors = self.loads_vectors(side, matrix_type);
        // Neighbouring threads go along whichever of the two is closer to contiguous.
        let (first_row, quarter) = match self.has_depth_innermost(side) {
            true => (thread >> 2, thread & (QUAD_THREADS - 1)),
            false => (thread & (ROWS_AT_ONCE - 1), thread.binary(Binary::DivideUnsigned, ROWS_AT_ONCE)),
        };
        let (start, depth) = (step * self.step_depth + quarter * count, self.depth.count());
        let reached = div_ceil(depth, self.step_depth) * self.step_depth;
        let depth_offsets: Vec<_> = if self.depth.has_runs_of(count) {
            let has_depth = limited(start, reached, depth).1;
            let first = self.depth.offset(start.binary(Binary::Min, depth - count), side);
            let stride = self.depth.innermost_stride(side);
            (0..if loads_vectors { 1 } else { count }).map(|at| (first + at * stride, has_depth)).collect()
        } else {
            let positions = (0..count).map(|at| limited(start + at, reached, depth));
            positions.map(|(position, has_depth)| (self.depth.offset(position, side), has_depth)).collect()
        };
        let quarter_at = |row: Value<'b>| {
            let (position, _) = limited(part * self.tile[side] + row, self.tiles(side) * self.tile[side], walk.count());
            let start = self.batch.offset(batch, side) + walk.offset(position, side);
            let load = |offset: Value<'b>| match loads_vectors {
                true => builder.load(QUARTER, argument(side), offset >> i64::from((count / 4).ilog2()), None),
                false => builder.load(stored(self.product.factors[side].element_type), argument(side), offset, None),
            };
            let parts = depth_offsets.iter().map(|&(offset, has_depth)| (load(start + offset), has_depth)).collect();
            Loaded { row, quarter, parts }
        };
        (0..self.tile[side]).step_by(ROWS_AT_ONCE as usize).map(|row| quarter_at(first_row + row)).collect()
    }

    /// The words of a quarter in the type of the multiplication, with zeros past the end of the depth.
    fn converted<'b>(&self, side: usize, matrix_type: MatrixType, loaded: &Loaded<'b>) -> Words<'b> {
        let or_zero =
            |value: Value<'b>, has_depth: Option<Value<'b>>| has_depth.map_or(value, |has| has.select(value, 0));
        let words = if let [(vector, has_depth)] = loaded.parts[..] {
            fragments::words(vector).map(|word| or_zero(word, has_depth))
        } else {
            let element = |&(value, has_depth): &(Value<'b>, _)| {
                let element = Element::from_stored(self.product.factors[side].element_type, value);
                or_zero(widened(element, element_type(matrix_type)).to_bits(), has_depth)
            };
            let elements: Vec<_> = loaded.parts.iter().map(element).collect();
            std::array::from_fn(|at| fragments::word(&elements[at * elements.len() / 4..][..elements.len() / 4]))
        };
        if matrix_type == MatrixType::TF32 { words.map(rounded_to_tf32) } else { words }
    }
}
