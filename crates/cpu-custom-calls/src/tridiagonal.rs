//! Tridiagonal systems, by Gaussian elimination with partial pivoting.
//!
//! All three diagonals have the full length: the first element of the lower and the last of the upper are unused.

use executable::CallSite;
use faer::{c32, c64};
use hlo_ir::ElementType;

use crate::Result;
use crate::parallel::for_each_matrix;
use crate::scalar::{Scalar, zeros};
use crate::site::{Batch, Handler, expect_shapes, operand_shape};

/// A step waits for a division, which takes about as long as this many multiplications of a matrix product.
const WORK_PER_ELEMENT: usize = 32;

pub(crate) fn gtsv<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let batch = Batch::of_operand(site, 3)?;
    let (order, columns) = (batch.rows, batch.columns);
    let diagonal = || batch.shape(T::TYPE, &[order]);
    let results = [diagonal(), diagonal(), diagonal(), batch.shape(T::TYPE, &[order, columns]), batch.info()];
    expect_shapes(site, &results[..4], &results)?;
    Ok(Box::new(move |call| {
        let mut take = |position| call.result_from_operand::<T>(position, position);
        let arrays = (take(0)?, take(1)?, take(2)?, take(3)?, call.result::<i32>(4)?);
        let work = order * columns * WORK_PER_ELEMENT;
        for_each_matrix(call.workers(), batch.count, work, arrays, |(lower, main, upper, sides, info), _| {
            let mut system = System { lower, main, upper, sides };
            system.eliminate_with_pivoting();
            info[0] = system.main.iter().position(|&pivot| pivot == T::ZERO).map_or(0, |row| row as i32 + 1);
            if info[0] == 0 {
                system.substitute(|pivot, _| pivot);
            }
            Ok(())
        })
    }))
}

/// cuSPARSE's form, which returns only the solutions. Those of a singular system are not finite.
pub(crate) fn gtsv2<T: Scalar>(site: &CallSite) -> Result<Handler> {
    solve_on_copies::<T>(site, |mut system| {
        system.eliminate_with_pivoting();
        system.substitute(|pivot, _| pivot);
    })
}

/// Solves systems that may be singular, as those of inverse iteration are, by moving pivots away from zero.
pub(crate) fn solve_perturbed(site: &CallSite) -> Result<Handler> {
    let sides = operand_shape(site, 3)?;
    match sides.element_type() {
        ElementType::F32 => solve_perturbed_in::<f32>(site),
        ElementType::F64 => solve_perturbed_in::<f64>(site),
        ElementType::C64 => solve_perturbed_in::<c32>(site),
        ElementType::C128 => solve_perturbed_in::<c64>(site),
        _ => Err(format!("operand 3 is {sides}, expected f32, f64, c64 or c128").into()),
    }
}

fn solve_perturbed_in<T: Scalar>(site: &CallSite) -> Result<Handler> {
    solve_on_copies::<T>(site, |mut system| system.solve_perturbed())
}

/// A call that leaves its diagonals as they are.
fn solve_on_copies<T: Scalar>(site: &CallSite, solve: fn(System<'_, T>)) -> Result<Handler> {
    let batch = Batch::of_operand(site, 3)?;
    let (order, columns) = (batch.rows, batch.columns);
    let diagonal = || batch.shape(T::TYPE, &[order]);
    let operands = [diagonal(), diagonal(), diagonal(), batch.shape(T::TYPE, &[order, columns])];
    expect_shapes(site, &operands, &operands[3..])?;
    Ok(Box::new(move |call| {
        let arrays = (call.operand(0)?, call.operand(1)?, call.operand(2)?, call.result_from_operand::<T>(0, 3)?);
        let work = order * columns * WORK_PER_ELEMENT;
        for_each_matrix(call.workers(), batch.count, work, arrays, |(lower, main, upper, sides), _| {
            let mut copies = zeros::<T>(3 * order)?;
            copies.chunks_mut(order).zip([lower, main, upper]).for_each(|(copy, from)| copy.copy_from_slice(from));
            let (lower, rest) = copies.split_at_mut(order);
            let (main, upper) = rest.split_at_mut(order);
            upper[order - 1] = T::ZERO;
            solve(System { lower, main, upper, sides });
            Ok(())
        })
    }))
}

struct System<'a, T> {
    lower: &'a mut [T],
    main: &'a mut [T],
    upper: &'a mut [T],
    /// The right-hand sides, one after another.
    sides: &'a mut [T],
}

impl<T: Scalar> System<'_, T> {
    fn eliminate_with_pivoting(&mut self) {
        self.eliminate(|system, row| system.lower[row + 1].size() > system.main[row].size());
    }

    /// Makes the matrix upper triangular. `swaps` decides whether a row changes places with the next one.
    /// `lower[row + 1]` ends as the element two to the right of `main[row]`.
    fn eliminate(&mut self, mut swaps: impl FnMut(&Self, usize) -> bool) {
        let order = self.main.len();
        for (row, next) in (0..order).zip(1..order) {
            let swaps = swaps(self, row);
            let Self { lower, main, upper, sides } = self;
            if swaps {
                (main[row], lower[next]) = (lower[next], main[row]);
                (upper[row], main[next]) = (main[next], upper[row]);
            } else if lower[next] == T::ZERO {
                continue;
            }
            let factor = lower[next].over(main[row]);
            main[next] -= factor * upper[row];
            lower[next] = T::ZERO;
            if swaps && next + 1 < order {
                (lower[next], upper[next]) = (upper[next], -factor * upper[next]);
            }
            for side in sides.chunks_mut(order) {
                if swaps {
                    side.swap(row, next);
                }
                side[next] -= factor * side[row];
            }
        }
    }

    /// Solves the triangular system. `divisor` is given each pivot and the largest number that it is to divide.
    fn substitute(&mut self, divisor: impl Fn(T, f64) -> T) {
        let order = self.main.len();
        for row in (0..order).rev() {
            let mut largest = 0f64;
            for side in self.sides.chunks_mut(order) {
                if row + 1 < order {
                    side[row] -= self.upper[row] * side[row + 1];
                }
                if row + 2 < order {
                    side[row] -= self.lower[row + 1] * side[row + 2];
                }
                largest = largest.max(side[row].size());
            }
            let divisor = divisor(self.main[row], largest);
            self.sides.chunks_mut(order).for_each(|side| side[row] = side[row].over(divisor));
        }
    }

    /// The method of LAPACK's `lagtf` and `lagts`. Pivots are chosen relative to the sizes of their rows. One whose
    /// quotients would overflow grows by the rounding error of the triangular factor, and then by twice as much, until
    /// they do not.
    fn solve_perturbed(&mut self) {
        let (order, first_row) = (self.main.len(), [self.main[0], self.upper[0]]);
        // The size of the row that stayed below in the last step, unless a swap has changed that row.
        let mut known_size = None;
        self.eliminate(|Self { lower, main, upper, .. }, row| {
            let size = known_size.unwrap_or_else(|| main[row].modulus() + upper[row].modulus());
            let next_size = lower[row + 1].modulus() + main[row + 1].modulus() + upper[row + 1].modulus();
            let share = |pivot: T, size: f64| if pivot == T::ZERO { 0.0 } else { pivot.modulus() / size };
            let swaps = share(lower[row + 1], next_size) > share(main[row], size);
            known_size = (!swaps).then_some(next_size);
            swaps
        });
        // The solution of a singular system is in inverse proportion to this, so it covers the elements that jaxlib's
        // does: the first row of the matrix, and every row of the factor but the last but one.
        let rows = (0..order.saturating_sub(2)).flat_map(|row| [self.main[row], self.upper[row], self.lower[row + 1]]);
        let largest = rows.chain(first_row).chain([self.main[order - 1]]).map(T::modulus).fold(0.0, f64::max);
        self.substitute(|mut pivot, dividend| {
            let mut step = (T::EPSILON * largest).max(T::MIN_NORMAL).copysign(pivot.real_part());
            while pivot == T::ZERO || (pivot.modulus() < 1.0 && dividend * T::MIN_NORMAL > pivot.modulus()) {
                pivot += T::of_real(step);
                step *= 2.0;
            }
            pivot
        });
    }
}
