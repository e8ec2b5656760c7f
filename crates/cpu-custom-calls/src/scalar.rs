//! LAPACK's four element types.

use std::ops::{Add, Mul, Neg, Sub};

use executable::Element;
use faer::traits::ComplexField;
use faer::{c32, c64};

use crate::Result;
use crate::vector::Lanes;

pub(crate) trait Scalar:
    Element + ComplexField + Lanes + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Neg<Output = Self>
{
    /// The type of the real and imaginary parts.
    type Part: Scalar;
    type Complex: Scalar;

    const ZERO: Self;
    const ONE: Self;
    /// The distance from one to the next number.
    const EPSILON: f64;
    const MIN_NORMAL: f64;
    const MAX_FINITE: f64;

    fn widen(self) -> c64;

    /// Rounds; a real type drops the imaginary part.
    fn narrow(value: c64) -> Self;

    /// A quotient that does not overflow in the square of a complex divisor.
    fn over(self, divisor: Self) -> Self;

    #[inline(always)]
    fn of_real(value: f64) -> Self {
        Self::narrow(value.into())
    }

    #[inline(always)]
    fn real_part(self) -> f64 {
        self.widen().re
    }

    #[inline(always)]
    fn cast<To: Scalar>(self) -> To {
        To::narrow(self.widen())
    }

    #[inline(always)]
    fn conjugated(self) -> Self {
        Self::narrow(self.widen().conj())
    }

    #[inline(always)]
    fn scaled(self, factor: f64) -> Self {
        Self::narrow(self.widen() * factor)
    }

    /// The sum of the magnitudes of the parts, by which LAPACK chooses pivots and tests convergence.
    #[inline(always)]
    fn size(self) -> f64 {
        if Self::IS_REAL { self.real_part().abs() } else { self.widen().l1_norm() }
    }

    #[inline(always)]
    fn modulus(self) -> f64 {
        if Self::IS_REAL { self.size() } else { self.widen().norm() }
    }

    #[inline(always)]
    fn squared_modulus(self) -> f64 {
        if Self::IS_REAL { self.real_part() * self.real_part() } else { self.widen().norm_sqr() }
    }
}

macro_rules! scalars {
    ($($real:ty, $complex:ty);*) => {$(
        impl Scalar for $real {
            type Part = $real;
            type Complex = $complex;

            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const EPSILON: f64 = <$real>::EPSILON as f64;
            const MIN_NORMAL: f64 = <$real>::MIN_POSITIVE as f64;
            const MAX_FINITE: f64 = <$real>::MAX as f64;

            #[inline(always)]
            fn widen(self) -> c64 {
                c64::new(self.into(), 0.0)
            }

            #[inline(always)]
            fn narrow(value: c64) -> Self {
                value.re as Self
            }

            #[inline(always)]
            fn over(self, divisor: Self) -> Self {
                self / divisor
            }

            #[inline(always)]
            fn conjugated(self) -> Self {
                self
            }
        }

        impl Scalar for $complex {
            type Part = $real;
            type Complex = $complex;

            const ZERO: Self = Self::new(0.0, 0.0);
            const ONE: Self = Self::new(1.0, 0.0);
            const EPSILON: f64 = <$real as Scalar>::EPSILON;
            const MIN_NORMAL: f64 = <$real>::MIN_NORMAL;
            const MAX_FINITE: f64 = <$real>::MAX_FINITE;

            #[inline(always)]
            fn widen(self) -> c64 {
                c64::new(self.re.into(), self.im.into())
            }

            #[inline(always)]
            fn narrow(value: c64) -> Self {
                Self::new(value.re as $real, value.im as $real)
            }

            #[inline]
            fn over(self, divisor: Self) -> Self {
                Self::narrow(smith_quotient(self.widen(), divisor.widen()))
            }

            #[inline(always)]
            fn conjugated(self) -> Self {
                self.conj()
            }
        }
    )*};
}

scalars!(f32, c32; f64, c64);

/// Smith's division, which works with the ratio of the divisor's parts instead of their squares.
#[inline]
fn smith_quotient(dividend: c64, divisor: c64) -> c64 {
    if divisor.im == 0.0 {
        dividend / divisor.re
    } else if divisor.im.abs() <= divisor.re.abs() {
        let ratio = divisor.im / divisor.re;
        dividend * c64::new(1.0, -ratio) / (divisor.re + divisor.im * ratio)
    } else {
        let ratio = divisor.re / divisor.im;
        dividend * c64::new(ratio, -1.0) / (divisor.im + divisor.re * ratio)
    }
}

/// Working memory, whose lack is an error.
pub(crate) fn zeros<T: Scalar>(count: usize) -> Result<Vec<T>> {
    let mut elements = Vec::new();
    elements.try_reserve_exact(count)?;
    elements.resize(count, T::ZERO);
    Ok(elements)
}

/// Marks the result of a routine that failed.
pub(crate) fn fill_with_nan<T: Scalar>(elements: &mut [T]) {
    elements.fill(T::narrow(c64::new(f64::NAN, f64::NAN)));
}

pub(crate) fn all_finite<T: Scalar>(elements: &[T]) -> bool {
    // Without an early exit the loop vectorizes.
    elements.iter().fold(true, |finite, element| finite & element.widen().is_finite())
}

/// The largest magnitude of any part of any element. NaN is passed over.
pub(crate) fn largest_part<T: Scalar>(elements: &[T]) -> f64 {
    let larger = |largest: f64, part: f64| if part.abs() > largest { part.abs() } else { largest };
    let visit = |largest: f64, element: &T| larger(larger(largest, element.real_part()), element.widen().im);
    let (groups, rest) = elements.as_chunks::<4>();
    let lanes = groups.iter().fold([0.0; 4], |lanes, group| std::array::from_fn(|i| visit(lanes[i], &group[i])));
    rest.iter().fold(lanes.into_iter().fold(0.0, larger), visit)
}

/// A power of two that brings `magnitude` just under one, or as near as a factor with a finite inverse can.
pub(crate) fn unit_scale(magnitude: f64) -> f64 {
    libm::scalbn(1.0, -libm::frexp(magnitude).1.clamp(-1000, 1000))
}

pub(crate) fn scale<T: Scalar>(elements: &mut [T], factor: f64) {
    if factor != 1.0 {
        elements.iter_mut().for_each(|element| *element = element.scaled(factor));
    }
}

/// Scales a finite matrix by a power of two, so that products of two elements neither overflow nor, where they
/// matter, underflow. Returns the factor that undoes it. A huge matrix shrinks no more than it must, which spares its
/// smallest elements.
pub(crate) fn normalize<T: Scalar>(elements: &mut [T]) -> f64 {
    /// Leaves room for sums over a row and a column.
    const HEADROOM: f64 = (1 << 20) as f64;
    let (largest, limit) = (largest_part(elements), T::MAX_FINITE.sqrt() / HEADROOM);
    let factor = match largest {
        ..0.0625 => unit_scale(largest),
        _ if largest > limit => unit_scale(largest / limit),
        _ => 1.0,
    };
    scale(elements, factor);
    factor.recip()
}
