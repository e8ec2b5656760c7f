//! The three transforms of [Winograd's method](super::winograd). Each applies a small matrix to the columns of a tile
//! and then to its rows, with channels in the lanes.
//!
//! The polynomials are evaluated at 0, ±`A`, ±`B` and infinity. Points in pairs let the transforms share most of their
//! additions. These two are exact in binary and lie on both sides of 1, so their powers differ less than those of the
//! usual 1 and 2, and less is lost to cancellation.

use super::tile::CACHE_LINE_BYTES;
use super::vector::Vector;

const A: f32 = 0.625;
const B: f32 = 1.5;

/// The arguments of a transform of one tile, each of whose elements is `vectors` contiguous vectors.
pub(super) struct Transform {
    pub(super) source: Grid,
    pub(super) target: Grid,
    pub(super) vectors: usize,
}

/// Where the elements of a tile lie.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub(super) start: *mut u8,
    /// The distances in bytes between two rows and between two columns.
    pub(super) strides: [usize; 2],
    /// The rows and the columns that exist are those from `first` up to `end`. Any others read as zero, and are not
    /// written.
    pub(super) first: [usize; 2],
    pub(super) end: [usize; 2],
}

pub(super) const WINDOW_SIDE: usize = 3;
pub(super) const OUTPUT_SIDE: usize = 4;
pub(super) const INPUT_SIDE: usize = 6;
pub(super) const POINTS: usize = INPUT_SIDE * INPUT_SIDE;

impl Grid {
    /// The 36 points of one tile, or of one window of weights.
    pub(super) fn points(start: *mut u8, stride: usize) -> Self {
        Self { start, strides: [INPUT_SIDE * stride, stride], first: [0; 2], end: [INPUT_SIDE; 2] }
    }

    fn is_whole(&self, side: usize) -> bool {
        (self.first, self.end) == ([0; 2], [side; 2])
    }
}

/// The distance between the matrices of two points. An odd number of cache lines spreads them over the cache's sets.
pub(super) fn point_stride(rows: usize, columns: usize) -> usize {
    ((rows * columns * size_of::<f32>()).div_ceil(CACHE_LINE_BYTES) | 1) * CACHE_LINE_BYTES
}

#[derive(Clone, Copy)]
pub(super) struct Transforms {
    pub(super) input: unsafe fn(&Transform),
    pub(super) weights: unsafe fn(&Transform),
    pub(super) output: unsafe fn(&Transform),
}

/// `x * factor + y`.
#[inline(always)]
unsafe fn scaled<V: Vector<Scalar = f32>>(x: V, factor: f32, y: V) -> V {
    // SAFETY: the caller vouches for the instruction set.
    unsafe { x.mul_add(V::splat(factor), y) }
}

/// Defines a transform of square tiles by its effect on one row or column.
macro_rules! transform {
    ($name:ident: $from:literal => $to:literal, |$line:pat_param| $body:expr) => {
        /// # Safety
        /// The CPU has the instruction set, and all that `tile` describes is in bounds.
        #[inline(always)]
        pub(super) unsafe fn $name<V: Vector<Scalar = f32>>(tile: &Transform) {
            #[inline(always)]
            unsafe fn line<V: Vector<Scalar = f32>>($line: [V; $from]) -> [V; $to] {
                // SAFETY: the caller vouches for the instruction set.
                unsafe { $body }
            }

            #[inline(always)]
            unsafe fn run<V: Vector<Scalar = f32>, const IS_WHOLE: bool>(tile: &Transform) {
                let &Transform { source, target, vectors } = tile;
                for offset in (0..vectors).map(|vector| vector * size_of::<V>()) {
                    let find = |grid: Grid, row: usize, column: usize| {
                        let start = grid.start.wrapping_add(offset + row * grid.strides[0] + column * grid.strides[1]);
                        let has = |side: usize, at: usize| (grid.first[side]..grid.end[side]).contains(&at);
                        (IS_WHOLE || (has(0, row) && has(1, column))).then_some(start.cast::<f32>())
                    };
                    // SAFETY: the caller's promises are the same.
                    unsafe {
                        let mut halfway = [[V::zero(); $from]; $to];
                        for column in 0..$from {
                            let mut elements = [V::zero(); $from];
                            for (row, element) in elements.iter_mut().enumerate() {
                                if let Some(from) = find(source, row, column) {
                                    *element = V::load(from);
                                }
                            }
                            for (row, element) in halfway.iter_mut().zip(line(elements)) {
                                row[column] = element;
                            }
                        }
                        for (row, &elements) in halfway.iter().enumerate() {
                            for (column, element) in line(elements).into_iter().enumerate() {
                                if let Some(to) = find(target, row, column) {
                                    element.store(to);
                                }
                            }
                        }
                    }
                }
            }

            let is_whole = V::IS_UNROLLED && tile.source.is_whole($from) && tile.target.is_whole($to);
            // SAFETY: the caller's promises are the same.
            unsafe { if is_whole { run::<V, true>(tile) } else { run::<V, false>(tile) } }
        }
    };
}

// Each result has the coefficients of the polynomial whose roots are all the other points.
transform!(input: 6 => 6, |[d0, d1, d2, d3, d4, d5]| {
    let (product, sum) = (A * A * B * B, A * A + B * B);
    let (even_a, odd_a) = (scaled(d2, -B * B, d4), scaled(d1, -B * B, d3));
    let (even_b, odd_b) = (scaled(d2, -A * A, d4), scaled(d1, -A * A, d3));
    [
        scaled(d0, product, scaled(d2, -sum, d4)),
        scaled(odd_a, A, even_a),
        scaled(odd_a, -A, even_a),
        scaled(odd_b, B, even_b),
        scaled(odd_b, -B, even_b),
        scaled(d1, product, scaled(d3, -sum, d5)),
    ]
});

// Each result is the window's polynomial at a point, over the value there of the polynomial that `input` uses.
transform!(weights: 3 => 6, |[g0, g1, g2]| {
    let (over_a, over_b) = (0.5 / (A * A * (A * A - B * B)), 0.5 / (B * B * (B * B - A * A)));
    let even_a = scaled(scaled(g2, A * A, g0), over_a, V::zero());
    let even_b = scaled(scaled(g2, B * B, g0), over_b, V::zero());
    [
        scaled(g0, 1.0 / (A * A * B * B), V::zero()),
        scaled(g1, A * over_a, even_a),
        scaled(g1, -A * over_a, even_a),
        scaled(g1, B * over_b, even_b),
        scaled(g1, -B * over_b, even_b),
        g2,
    ]
});

// Result `i` is the sum of the products, each times its point to the power `i`.
transform!(output: 6 => 4, |[m0, m1, m2, m3, m4, m5]| {
    let (even_a, odd_a) = (m1.add(m2), scaled(m2, -1.0, m1));
    let (even_b, odd_b) = (m3.add(m4), scaled(m4, -1.0, m3));
    [
        m0.add(even_a).add(even_b),
        scaled(odd_a, A, scaled(odd_b, B, V::zero())),
        scaled(even_a, A * A, scaled(even_b, B * B, V::zero())),
        scaled(odd_a, A * A * A, scaled(odd_b, B * B * B, m5)),
    ]
});
