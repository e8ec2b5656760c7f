//! Eigenvalues and eigenvectors of a real symmetric tridiagonal matrix.

use std::ops::Range;

use executable::Workers;
use faer::MatMut;
use faer::reborrow::ReborrowMut;

use crate::Result;
use crate::matrix::{Matrix, column_mut};
use crate::rank_one::{Halves, MAX_LEAF_ORDER, solve_halves};
use crate::rotation::{Orientation, Rotation};
use crate::scalar::{Scalar, largest_part};

/// An eigenvalue takes two or three sweeps. After this many, accuracy relative to the whole block will do.
const PATIENT_SWEEPS: usize = 30;
const MAX_SWEEPS: usize = 300;

/// Replaces `main` by the eigenvalues, in no order, and returns whether they converged. `vectors` starts as zeros, and
/// has no rows if it is not wanted.
///
/// Cuppen's divide and conquer: taking a matrix of rank one from the middle leaves two independent halves.
pub(super) fn solve<P: Scalar>(
    main: &mut [f64],
    off: &mut [f64],
    mut vectors: MatMut<'_, P>,
    workers: Workers<'_>,
) -> Result<bool> {
    let order = main.len();
    if order <= MAX_LEAF_ORDER || vectors.nrows() == 0 {
        let mut leaf = Matrix::identity(vectors.nrows(), order)?;
        let converged = iterate(main, off, &mut leaf, P::EPSILON / 2.0);
        for index in 0..leaf.rows {
            let pairs = column_mut(vectors.rb_mut(), index).iter_mut().zip(leaf.column(index));
            pairs.for_each(|(to, from)| *to = from.cast());
        }
        return Ok(converged);
    }
    let (split, coupling) = (order / 2, off[order / 2 - 1]);
    main[split - 1] -= coupling.abs();
    main[split] -= coupling.abs();
    let ((top_main, bottom_main), (top_off, bottom_off)) = (main.split_at_mut(split), off.split_at_mut(split));
    let (top, _, _, bottom) = vectors.rb_mut().split_at_mut(split, split);
    let halves = [(top_main, &mut top_off[..split - 1], top), (bottom_main, bottom_off, bottom)];
    if !solve_halves(order, halves, workers, |(main, off, vectors), workers| solve(main, off, vectors, workers))? {
        return Ok(false);
    }
    let root = coupling.abs().sqrt();
    let z = (0..order).map(|index| match index < split {
        true => root * vectors[(split - 1, index)].real_part(),
        false => root.copysign(coupling) * vectors[(split, index)].real_part(),
    });
    Halves { values: main, z: z.collect(), split, right: vectors, left: None }.merge(workers)?;
    Ok(true)
}

/// Implicit QR iteration with Wilkinson's shift.
fn iterate(main: &mut [f64], off: &mut [f64], vectors: &mut Matrix<f64>, epsilon: f64) -> bool {
    // The start of the unreduced block that ends with `range`.
    let block_start = |main: &[f64], off: &[f64], range: Range<usize>, floor: f64| {
        let is_negligible = |i: usize| off[i].powi(2) <= epsilon.powi(2) * (main[i] * main[i + 1]).abs() + floor;
        (range.start + 1..range.end).rfind(|&index| is_negligible(index - 1)).unwrap_or(range.start)
    };
    let mut end = main.len();
    while end > 0 {
        let start = block_start(main, off, 0..end, f64::MIN_POSITIVE);
        let orientation = Orientation::of(main, start..end);
        orientation.turn(main, off);
        let (mut high, mut sweeps, mut floor) = (end, 0, f64::MIN_POSITIVE);
        while high > start + 1 {
            let low = block_start(main, off, start..high, floor);
            if low > start {
                off[low - 1] = 0.0;
            }
            if low + 1 == high {
                (high, sweeps) = (low, 0);
                continue;
            }
            sweep(&mut main[low..high], &mut off[low..high - 1], |index, rotation| {
                orientation.rotate(rotation, vectors, low + index);
            });
            sweeps += 1;
            if sweeps == PATIENT_SWEEPS {
                floor += (epsilon * largest_part(&main[low..high]).max(largest_part(&off[low..high - 1]))).powi(2);
            } else if sweeps == MAX_SWEEPS {
                return false;
            }
        }
        orientation.turn(main, off);
        end = start;
    }
    true
}

/// Chases one bulge from the top of an unreduced block to its bottom.
#[inline]
fn sweep(main: &mut [f64], off: &mut [f64], mut rotate: impl FnMut(usize, Rotation)) {
    let last = off.len();
    let half_gap = (main[last - 1] - main[last]) / 2.0;
    let shift =
        main[last] - off[last - 1] * (off[last - 1] / (half_gap + Rotation::zeroing(half_gap, off[last - 1]).1));
    // `pivot` is the element into which the next rotation folds the bulge, and `moved` is what the last rotation has
    // moved from the next diagonal element to the one before it.
    let (mut pivot, mut moved, mut previous) = (main[0] - shift, 0.0, Rotation { cos: 1.0, sin: 1.0 });
    for index in 0..last {
        let (bulge, coupling) = (previous.sin * off[index], previous.cos * off[index]);
        let (rotation, length) = Rotation::zeroing(pivot, bulge);
        if index > 0 {
            off[index - 1] = length;
        }
        let diagonal = main[index] - moved;
        let mixed = (main[index + 1] - diagonal) * rotation.sin + 2.0 * rotation.cos * coupling;
        moved = rotation.sin * mixed;
        main[index] = diagonal + moved;
        (pivot, previous) = (rotation.cos * mixed - coupling, rotation);
        rotate(index, rotation);
    }
    main[last] -= moved;
    off[last - 1] = pivot;
}
