//! Singular values and vectors of a real upper bidiagonal matrix, which is square or has one more column than rows.

use std::ops::Range;

use executable::Workers;
use faer::MatMut;
use faer::reborrow::ReborrowMut;

use crate::Result;
use crate::matrix::{Matrix, column_mut};
use crate::rank_one::{Halves, MAX_LEAF_ORDER, solve_halves};
use crate::rotation::{Orientation, Rotation};
use crate::scalar::{Scalar, largest_part};

/// A singular value takes two or three sweeps with a shift. After this many without one, every sweep has one, and
/// after twice as many, accuracy relative to the whole block will do.
const PATIENT_SWEEPS: usize = 30;
const MAX_SWEEPS: usize = 300;

/// The matrix has a norm of at least about one, so nothing this small matters.
const NEGLIGIBLE: f64 = 1e-290;

/// Replaces `main` by the singular values, in no order, and returns whether they converged. The vectors start as zeros,
/// and have no rows if they are not wanted. With an extra column, the last right vector spans the null space.
///
/// Gu and Eisenstat's divide and conquer: taking out the middle row leaves two independent halves, of which the top one
/// has an extra column.
pub(super) fn solve<P: Scalar>(
    main: &mut [f64],
    off: &mut [f64],
    mut left: MatMut<'_, P>,
    mut right: MatMut<'_, P>,
    workers: Workers<'_>,
) -> Result<bool> {
    let order = main.len();
    if order <= MAX_LEAF_ORDER || left.nrows() == 0 {
        return solve_leaf(main, off, [left.rb_mut(), right.rb_mut()]);
    }
    let (middle, split) = (order / 2, order / 2 + 1);
    let row = [std::mem::take(&mut main[middle]), off[middle]];
    let ((top_main, bottom_main), (top_off, bottom_off)) = (main.split_at_mut(split), off.split_at_mut(split));
    let (top_left, _, _, bottom_left) = left.rb_mut().split_at_mut(split, split);
    let (top_right, _, _, bottom_right) = right.rb_mut().split_at_mut(split, split);
    let top = (&mut top_main[..middle], &mut top_off[..middle], top_left.get_mut(..middle, ..middle), top_right);
    let halves = [top, (bottom_main, bottom_off, bottom_left, bottom_right)];
    if !solve_halves(order, halves, workers, |half, workers| solve(half.0, half.1, half.2, half.3, workers))? {
        return Ok(false);
    }
    left[(middle, middle)] = P::ONE;
    let element = |index: usize| {
        let half = usize::from(index >= split);
        row[half] * right[(middle + half, index)].real_part()
    };
    let mut z: Vec<_> = (0..right.ncols()).map(element).collect();
    if z.len() > order {
        // Of the null vectors of the two halves, one combination is the null vector of the whole.
        let rotation;
        (rotation, z[middle]) = Rotation::zeroing(z[middle], z[order]);
        rotation.apply_to_view(right.rb_mut(), middle, order);
        z.pop();
    }
    Halves { values: main, z, split, right: right.rb_mut(), left: Some(left.rb_mut()) }.merge(workers)?;
    Ok(true)
}

fn solve_leaf<P: Scalar>(main: &mut [f64], off: &mut [f64], results: [MatMut<'_, P>; 2]) -> Result<bool> {
    let order = main.len();
    let identity = |like: &MatMut<'_, P>| Matrix::<f64>::identity(like.nrows(), like.ncols());
    let mut vectors = [identity(&results[0])?, identity(&results[1])?];
    if let Some(&(mut extra)) = off.get(order - 1) {
        // Rotations with each column in turn move the element of the extra column up and out of the matrix.
        for index in (0..order).rev() {
            let rotation;
            (rotation, main[index]) = Rotation::zeroing(main[index], extra);
            rotation.apply_to_columns(&mut vectors[1], index, order);
            if index > 0 {
                (off[index - 1], extra) = rotation.apply(off[index - 1], 0.0);
            }
        }
    }
    let converged = iterate(main, &mut off[..order - 1], &mut vectors, P::EPSILON);
    for (index, value) in main.iter_mut().enumerate().filter(|(_, value)| value.is_sign_negative()) {
        *value = -*value;
        vectors[1].column_mut(index).iter_mut().for_each(|element| *element = -*element);
    }
    for (mut result, vectors) in results.into_iter().zip(&vectors) {
        for index in 0..vectors.rows {
            let pairs = column_mut(result.rb_mut(), index).iter_mut().zip(vectors.column(index));
            pairs.for_each(|(to, from)| *to = from.cast());
        }
    }
    Ok(converged)
}

/// Demmel and Kahan's QR iteration, which finds even the smallest singular values to high relative accuracy.
fn iterate(main: &mut [f64], off: &mut [f64], vectors: &mut [Matrix<f64>; 2], tolerance: f64) -> bool {
    let block_start = |off: &[f64], range: Range<usize>, floor: f64| {
        (range.start + 1..range.end).rfind(|&index| off[index - 1].abs() <= floor).unwrap_or(range.start)
    };
    let mut end = main.len();
    while end > 0 {
        let start = block_start(off, 0..end, NEGLIGIBLE);
        let orientation = Orientation::of(main, start..end);
        orientation.turn(main, off);
        let (mut high, mut sweeps, mut floor) = (end, 0, NEGLIGIBLE);
        while high > start + 1 {
            let low = block_start(off, start..high, floor);
            if low + 1 == high {
                (high, sweeps) = (low, 0);
                continue;
            }
            let (main, off) = (&mut main[low..high], &mut off[low..high - 1]);
            let Some(smallest) = smallest_unless_split(main, off, tolerance) else { continue };
            let largest = largest_part(main).max(largest_part(off));
            // Reversing a bidiagonal matrix also transposes it, so the sides change places.
            let rotate = |index: usize, rotations: [Rotation; 2]| {
                for (side, rotation) in rotations.into_iter().enumerate() {
                    orientation.rotate(
                        rotation,
                        &mut vectors[side ^ usize::from(orientation.is_reversed)],
                        low + index,
                    );
                }
            };
            // The rounding errors of a shift would swamp a singular value that is far below the largest.
            let limit = if sweeps < PATIENT_SWEEPS { 0.01 / main.len() as f64 } else { f64::EPSILON };
            if smallest <= limit * largest {
                sweep_without_shift(main, off, rotate);
            } else {
                sweep_with_shift(main, off, rotate);
            }
            sweeps += 1;
            if sweeps == 2 * PATIENT_SWEEPS {
                floor = floor.max(tolerance * largest);
            } else if sweeps == MAX_SWEEPS {
                return false;
            }
        }
        orientation.turn(main, off);
        end = start;
    }
    true
}

/// Estimates the smallest singular value of a block, unless it finds an element that it can set to zero without
/// changing any singular value by more than `tolerance` of itself.
fn smallest_unless_split(main: &[f64], off: &mut [f64], tolerance: f64) -> Option<f64> {
    let last = off.len();
    if off[last - 1].abs() <= tolerance * main[last].abs() {
        off[last - 1] = 0.0;
        return None;
    }
    let (mut estimate, mut smallest) = (main[0].abs(), main[0].abs());
    for (element, next) in off.iter_mut().zip(&main[1..]) {
        if element.abs() <= tolerance * estimate {
            *element = 0.0;
            return None;
        }
        estimate = next.abs() * (estimate / (estimate + element.abs()));
        smallest = smallest.min(estimate);
    }
    Some(smallest)
}

/// A sweep that subtracts nothing, so that every element keeps its relative accuracy. `rotate` is given the rotations
/// from the left and from the right.
#[inline]
fn sweep_without_shift(main: &mut [f64], off: &mut [f64], mut rotate: impl FnMut(usize, [Rotation; 2])) {
    let last = off.len();
    let [mut left, mut right] = [Rotation { cos: 1.0, sin: 0.0 }; 2];
    for index in 0..last {
        let length;
        (right, length) = Rotation::zeroing(main[index] * right.cos, off[index]);
        if index > 0 {
            off[index - 1] = left.sin * length;
        }
        (left, main[index]) = Rotation::zeroing(left.cos * length, main[index + 1] * right.sin);
        rotate(index, [left, right]);
    }
    let remainder = main[last] * right.cos;
    (main[last], off[last - 1]) = (remainder * left.cos, remainder * left.sin);
}

/// Golub and Kahan's sweep, shifted by the smaller singular value of the last two rows.
#[inline]
fn sweep_with_shift(main: &mut [f64], off: &mut [f64], mut rotate: impl FnMut(usize, [Rotation; 2])) {
    let last = off.len();
    let (a, b, c) = (main[last - 1].abs(), off[last - 1], main[last].abs());
    let larger = (Rotation::zeroing(a + c, b).1 + Rotation::zeroing((a - c).abs(), b).1) / 2.0;
    let shift = a / larger * c;
    let (mut pivot, mut bulge) = ((main[0].abs() - shift) * (main[0].signum() + shift / main[0]), off[0]);
    for index in 0..last {
        let (right, length) = Rotation::zeroing(pivot, bulge);
        if index > 0 {
            off[index - 1] = length;
        }
        let ((diagonal, above), (below, next)) =
            (right.apply(main[index], off[index]), right.apply(0.0, main[index + 1]));
        let left;
        (left, main[index]) = Rotation::zeroing(diagonal, below);
        (pivot, main[index + 1]) = left.apply(above, next);
        if index + 1 < last {
            (bulge, off[index + 1]) = left.apply(0.0, off[index + 1]);
        }
        rotate(index, [left, right]);
    }
    off[last - 1] = pivot;
}
