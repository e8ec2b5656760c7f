//! The kernels for products of a vector and a matrix.
//!
//! Each element of the matrix is used only once, so packing could not pay. The matrix is read in place, in the order in
//! which it lies in memory. A *line* here is a row or a column of the matrix, whichever is contiguous.

use bytemuck::Pod;

use super::tile::CACHE_LINE_BYTES;
use super::vector::{Load, MAX_LANES, Vector, prefetch};

/// The number of lines of the matrix that are read side by side.
const LINES_AT_ONCE: usize = 4;

const PREFETCH_LEAD_BYTES: usize = 2048;

/// The prefetch distance, in lines, when a line is only a few vectors long. It comes to about as many bytes as
/// [`PREFETCH_LEAD_BYTES`], and also works if the lines are not adjacent.
const SHORT_LINES_AHEAD: usize = 32;

/// The sums of exactly this many columns, as a wide panel or an attention's head has, stay in registers.
const WIDE_COLUMNS: usize = 64;
const MAX_SUMS: usize = 16;

/// A dot product has this many bytes of partial sums on every instruction set, so that all add in the same order.
const PARTIAL_SUM_BYTES: usize = 64;
const MAX_PARTIAL_VECTORS: usize = 4;

/// `output[column] = Σ vector[depth] * matrix[depth, column]`, where one index of the matrix is contiguous.
pub(super) struct MatrixVector {
    pub(super) vector: *const u8,
    pub(super) matrix: *const u8,
    /// The distance in bytes between two lines of the matrix.
    pub(super) stride: usize,
    pub(super) depth: usize,
    pub(super) columns: usize,
    /// The sums. The array is written up to a whole number of vectors.
    pub(super) output: *mut u8,
}

/// Prefetches the next lines of the matrix while the current lines are read.
struct Prefetcher {
    next: *const u8,
    line_step: usize,
    step: usize,
}

impl Prefetcher {
    /// Memory delivers one sequential stream faster than several. So adjacent lines are prefetched in the order of
    /// their addresses, and other lines side by side.
    #[inline(always)]
    fn new(first_line: *const u8, stride: usize, line_bytes: usize, step_bytes: usize) -> Self {
        let next = first_line.wrapping_add(LINES_AT_ONCE * stride);
        match stride == line_bytes {
            true => Self {
                next: next.wrapping_add(PREFETCH_LEAD_BYTES),
                line_step: step_bytes,
                step: LINES_AT_ONCE * step_bytes,
            },
            false => {
                let lines_ahead = (PREFETCH_LEAD_BYTES / line_bytes).min(SHORT_LINES_AHEAD);
                Self { next: next.wrapping_add(lines_ahead * stride), line_step: stride, step: step_bytes }
            }
        }
    }

    #[inline(always)]
    fn prefetch(&self, line: usize) {
        prefetch(self.next.wrapping_add(line * self.line_step));
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.next = self.next.wrapping_add(self.step);
    }
}

/// Multiplies by a matrix whose rows are contiguous. Each output is summed through the depth in order.
///
/// # Safety
/// The CPU has the instruction set, and all that `product` describes is in bounds.
#[inline(always)]
pub(super) unsafe fn sum_scaled_rows<V: Vector + Load<E>, E: Pod>(product: &MatrixVector) {
    #[inline(always)]
    unsafe fn add_rows<V: Vector + Load<E>, E: Pod, const ROWS: usize>(product: &MatrixVector, first_row: usize) {
        let &MatrixVector { vector, stride, columns, output, .. } = product;
        let (vectors, tail) = (columns / V::LANES, columns % V::LANES);
        // SAFETY: the caller's promises are the same.
        unsafe {
            let (mut from, mut to) = (product.matrix.add(first_row * stride).cast::<E>(), output.cast::<V>());
            let zero = V::zero();
            let (mut earlier, earlier_step) = if first_row == 0 { (&raw const zero, 0) } else { (to.cast_const(), 1) };
            let mut factors = [V::zero(); ROWS];
            for (row, factor) in factors.iter_mut().enumerate() {
                *factor = V::splat(*vector.cast::<V::Scalar>().add(first_row + row));
            }
            let per_cache_line = CACHE_LINE_BYTES / (V::LANES * size_of::<E>());
            let mut prefetcher = Prefetcher::new(from.cast(), stride, columns * size_of::<E>(), CACHE_LINE_BYTES);
            for index in 0..vectors {
                if index % per_cache_line == 0 {
                    (0..ROWS).for_each(|row| prefetcher.prefetch(row));
                    prefetcher.advance();
                }
                let mut sum = earlier.read_unaligned();
                for (row, &factor) in factors.iter().enumerate() {
                    sum = <V as Load<E>>::load(from.byte_add(row * stride)).mul_add(factor, sum);
                }
                to.write_unaligned(sum);
                (from, to, earlier) = (from.add(V::LANES), to.add(1), earlier.add(earlier_step));
            }
            if tail > 0 {
                let mut sum = earlier.read_unaligned();
                for (row, &factor) in factors.iter().enumerate() {
                    sum = <V as Load<E>>::load_first(from.byte_add(row * stride), tail).mul_add(factor, sum);
                }
                to.write_unaligned(sum);
            }
        }
    }

    /// Keeps the sums of a narrow matrix in registers. In memory, each addition would wait for the previous row's
    /// store, which takes longer than loading a row of a few vectors.
    #[inline(always)]
    unsafe fn add_in_registers<V: Vector + Load<E>, E: Pod>(product: &MatrixVector, vectors: usize, is_whole: bool) {
        let &MatrixVector { vector, matrix, stride, depth, columns, output } = product;
        // SAFETY: the caller's promises are the same.
        unsafe {
            let mut sums = [V::zero(); MAX_SUMS];
            for row in 0..depth {
                let (from, factor) =
                    (matrix.add(row * stride).cast::<E>(), V::splat(*vector.cast::<V::Scalar>().add(row)));
                for (index, sum) in sums[..vectors].iter_mut().enumerate() {
                    let from = from.add(index * V::LANES);
                    if (index * V::LANES * size_of::<E>()).is_multiple_of(CACHE_LINE_BYTES) {
                        prefetch(from.wrapping_byte_add(SHORT_LINES_AHEAD * stride).cast());
                    }
                    let elements = match is_whole || index + 1 < vectors {
                        true => <V as Load<E>>::load(from),
                        false => <V as Load<E>>::load_first(from, columns - index * V::LANES),
                    };
                    *sum = elements.mul_add(factor, *sum);
                }
            }
            for (index, sum) in sums[..vectors].iter().enumerate() {
                output.cast::<V>().add(index).write_unaligned(*sum);
            }
        }
    }

    // SAFETY: the caller's promises are the same.
    unsafe {
        match product.columns.div_ceil(V::LANES) {
            _ if !V::IS_UNROLLED => {}
            _ if product.columns == WIDE_COLUMNS && size_of::<V::Scalar>() == 4 => {
                return add_in_registers::<V, E>(product, WIDE_COLUMNS / V::LANES, true);
            }
            // Quantized matrices are seldom narrower.
            _ if size_of::<E>() == 1 => {}
            1 => return add_in_registers::<V, E>(product, 1, false),
            2 => return add_in_registers::<V, E>(product, 2, false),
            3 => return add_in_registers::<V, E>(product, 3, false),
            4 => return add_in_registers::<V, E>(product, 4, false),
            _ => {}
        }
        let groups = if V::IS_UNROLLED { product.depth / LINES_AT_ONCE } else { 0 };
        for group in 0..groups {
            add_rows::<V, E, LINES_AT_ONCE>(product, group * LINES_AT_ONCE);
        }
        for row in groups * LINES_AT_ONCE..product.depth {
            add_rows::<V, E, 1>(product, row);
        }
    }
}

/// Multiplies by a matrix whose columns are contiguous.
///
/// Each output has 64 bytes of partial sums, which is 16 for `f32`, and position `i` of the depth is added to sum `i %
/// 16`. At the end the upper half of the partial sums is added to the lower half, until one sum is left.
///
/// # Safety
/// The CPU has the instruction set, and all that `product` describes is in bounds.
#[inline(always)]
pub(super) unsafe fn dot_columns<V: Vector + Load<E>, E: Pod>(product: &MatrixVector) {
    // SAFETY: the caller's promises are the same.
    unsafe {
        for group in 0..product.columns.div_ceil(V::LANES) {
            let (first, mut sums) = (group * V::LANES, [V::zero(); MAX_LANES]);
            let count = V::LANES.min(product.columns - first);
            let together = if V::IS_UNROLLED { count / LINES_AT_ONCE * LINES_AT_ONCE } else { 0 };
            for (index, sums) in sums[..together].as_chunks_mut().0.iter_mut().enumerate() {
                *sums = partial_dots::<V, E, LINES_AT_ONCE>(product, first + index * LINES_AT_ONCE);
            }
            for (column, sum) in (first + together..).zip(&mut sums[together..count]) {
                [*sum] = partial_dots::<V, E, 1>(product, column);
            }
            // Each round halves the lanes of every column, and packs two vectors of them into one.
            macro_rules! halve_if_lanes_exceed {
                ($($half:literal),*) => {$(
                    if V::LANES > $half {
                        for index in 0..$half {
                            let [low, high] = sums[index].interleave(sums[index + $half]);
                            sums[index] = low.add(high);
                        }
                    }
                )*};
            }
            halve_if_lanes_exceed!(8, 4, 2, 1);
            product.output.cast::<V>().add(group).write_unaligned(sums[0]);
        }
    }
}

/// Returns one vector of partial sums for each of `COLUMNS` columns.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
unsafe fn partial_dots<V: Vector + Load<E>, E: Pod, const COLUMNS: usize>(
    product: &MatrixVector,
    first_column: usize,
) -> [V; COLUMNS] {
    let &MatrixVector { vector, matrix, stride, depth, .. } = product;
    let parts = PARTIAL_SUM_BYTES / size_of::<V>();
    let (rounds, tail) = (depth / (parts * V::LANES), depth % (parts * V::LANES));
    let factors = |position: usize| vector.cast::<V::Scalar>().wrapping_add(position);
    let elements = |column: usize, position: usize| {
        matrix.wrapping_add((first_column + column) * stride).cast::<E>().wrapping_add(position)
    };
    // SAFETY: the caller of `dot_columns` vouches for the instruction set and the bounds.
    unsafe {
        let mut sums = [[V::zero(); COLUMNS]; MAX_PARTIAL_VECTORS];
        let round_bytes = parts * V::LANES * size_of::<E>();
        let mut prefetcher = Prefetcher::new(elements(0, 0).cast(), stride, depth * size_of::<E>(), round_bytes);
        for round in 0..rounds {
            for part in 0..parts {
                let position = (round * parts + part) * V::LANES;
                let factors = <V as Load<V::Scalar>>::load(factors(position));
                for column in 0..COLUMNS {
                    if part == 0 {
                        prefetcher.prefetch(column);
                    }
                    sums[part][column] =
                        <V as Load<E>>::load(elements(column, position)).mul_add(factors, sums[part][column]);
                }
            }
            prefetcher.advance();
        }
        if tail > 0 {
            // Even a part with nothing left adds its zeros, which can change the sign of a zero.
            for part in 0..parts {
                let count = tail.saturating_sub(part * V::LANES).min(V::LANES);
                let position = depth.min((rounds * parts + part) * V::LANES);
                let factors = <V as Load<V::Scalar>>::load_first(factors(position), count);
                for column in 0..COLUMNS {
                    let elements = <V as Load<E>>::load_first(elements(column, position), count);
                    sums[part][column] = elements.mul_add(factors, sums[part][column]);
                }
            }
        }
        for half in [2, 1] {
            for part in 0..if parts > half { half } else { 0 } {
                for column in 0..COLUMNS {
                    sums[part][column] = sums[part][column].add(sums[part + half][column]);
                }
            }
        }
        sums[0]
    }
}
