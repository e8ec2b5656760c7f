//! Arrays in the caller's memory, which may have any strides.

use std::{ptr, slice};

use helio::ArrayShape;

use crate::abi::Address;
use crate::error::{Error, Result};
use crate::layout::{is_row_major, row_major_strides};
use crate::types::is_sub_byte;

/// An array in the caller's memory.
pub(crate) struct HostArray {
    start: Address,
    shape: ArrayShape,
    strides_bytes: Vec<isize>,
}

impl HostArray {
    pub(crate) fn new(start: Address, shape: ArrayShape, strides_bytes: Option<Vec<isize>>) -> Result<Self> {
        let strides_bytes = strides_bytes.unwrap_or_else(|| row_major_strides(&shape));
        if shape.size_bytes() > 0 && (start == Address::NULL || strides_bytes.len() != shape.rank()) {
            return Err(Error::invalid(format!(
                "the host's {shape} needs an address, and a stride for each dimension"
            )));
        }
        Ok(Self { start, shape, strides_bytes })
    }

    pub(crate) fn of_buffer(array: &helio::Buffer) -> Self {
        let (start, shape) = (Address::of(array.as_bytes()), array.shape().clone());
        Self { start, strides_bytes: row_major_strides(&shape), shape }
    }

    /// The bytes from the start to the end of the last element. A negative stride makes this `usize::MAX`.
    pub(crate) fn extent_bytes(&self) -> usize {
        let first_end = self.shape.element_type().size_bytes().min(self.shape.size_bytes());
        self.strides_bytes
            .iter()
            .zip(self.shape.dims())
            .filter(|_| first_end > 0)
            .fold(first_end, |end, (&stride, &size)| end.saturating_add((stride as usize).saturating_mul(size - 1)))
    }

    fn is_row_major(&self) -> bool {
        is_row_major(&self.shape, &self.strides_bytes)
    }

    /// Whether a buffer can use this memory as it is. The unused bits of a narrow type may not be zero.
    pub(crate) fn is_usable_in_place(&self, alignment: usize) -> bool {
        self.shape.size_bytes() > 0
            && self.start.0.addr().is_multiple_of(alignment)
            && !is_sub_byte(self.shape.element_type())
            && self.is_row_major()
    }

    /// # Safety
    /// Every element can be read.
    pub(crate) unsafe fn to_buffer(&self) -> Result<helio::Buffer> {
        let mut array = helio::Buffer::zeroed(self.shape.clone())?;
        let packed = Self::new(Address(array.as_bytes_mut().as_mut_ptr().cast()), self.shape.clone(), None)?;
        // SAFETY: the new array has the same shape.
        unsafe { self.copy_into(&packed) };
        if is_sub_byte(self.shape.element_type()) {
            let mask = (1 << self.shape.element_type().bits()) - 1;
            array.as_bytes_mut().iter_mut().for_each(|byte| *byte &= mask);
        }
        Ok(array)
    }

    /// # Safety
    /// The row-major elements stay valid and unchanged until `release` is called.
    pub(crate) unsafe fn lend(self, release: impl FnOnce() + Send + Sync + 'static) -> Result<helio::Buffer> {
        struct Loan<F: FnOnce()>(Address, usize, Option<F>);

        impl<F: FnOnce()> AsRef<[u8]> for Loan<F> {
            fn as_ref(&self) -> &[u8] {
                // SAFETY: the caller of `lend` vouches for these bytes until the loan is dropped.
                unsafe { slice::from_raw_parts(self.0.0.cast(), self.1) }
            }
        }

        impl<F: FnOnce()> Drop for Loan<F> {
            fn drop(&mut self) {
                self.2.take().into_iter().for_each(|release| release());
            }
        }

        let loan = Loan(self.start, self.shape.size_bytes(), Some(release));
        Ok(helio::Buffer::from_owner(self.shape, loan)?)
    }

    /// # Safety
    /// The two have one shape and do not overlap. Every element of this can be read, and of `target` written.
    pub(crate) unsafe fn copy_into(&self, target: &Self) {
        let (from, to) = (self.start.0.cast::<u8>(), target.start.0.cast::<u8>());
        if self.shape.size_bytes() == 0 {
            return;
        }
        let axes = self.shape.dims().iter().zip(&self.strides_bytes).zip(&target.strides_bytes);
        let axes: Vec<_> =
            axes.map(|((&size, &from), &to)| Axis { size, from, to }).filter(|axis| axis.size > 1).collect();
        // SAFETY: the caller vouches for every element.
        unsafe {
            match self.shape.element_type().size_bytes() {
                _ if self.is_row_major() && target.is_row_major() => {
                    ptr::copy_nonoverlapping(from, to, self.shape.size_bytes())
                }
                1 => copy_strided::<1>(from, to, &axes),
                2 => copy_strided::<2>(from, to, &axes),
                4 => copy_strided::<4>(from, to, &axes),
                8 => copy_strided::<8>(from, to, &axes),
                _ => copy_strided::<16>(from, to, &axes),
            }
        }
    }
}

/// A dimension, with its stride in bytes in the source and in the target.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    from: isize,
    to: isize,
}

/// Copies elements of `BYTES` bytes. If the last axis is not contiguous in the source, as in a transposed array, it is
/// copied in narrow strips, so that the rows of a strip reuse the source's cache lines.
///
/// # Safety
/// As for [`HostArray::copy_into`].
unsafe fn copy_strided<const BYTES: usize>(from: *const u8, to: *mut u8, axes: &[Axis]) {
    const STRIP_ELEMENTS: usize = 32;

    unsafe fn copy_rows<const BYTES: usize>(from: *const u8, to: *mut u8, outer: &[Axis], row: Axis) {
        let (axis, rest) = outer.split_first().map_or((row, None), |(axis, rest)| (*axis, Some(rest)));
        for index in 0..axis.size as isize {
            // SAFETY: the index is within the axis.
            unsafe {
                let (from, to) = (from.offset(index * axis.from), to.offset(index * axis.to));
                match rest {
                    Some(rest) => copy_rows::<BYTES>(from, to, rest, row),
                    None => ptr::copy_nonoverlapping(from, to, BYTES),
                }
            }
        }
    }

    let (&row, outer) = axes.split_last().unwrap_or((&Axis { size: 1, from: 0, to: 0 }, &[]));
    let strip = if row.from.unsigned_abs() > BYTES { STRIP_ELEMENTS } else { row.size };
    for start in (0..row.size).step_by(strip) {
        let (part, start) = (Axis { size: strip.min(row.size - start), ..row }, start as isize);
        // SAFETY: the strip is within the last axis.
        unsafe { copy_rows::<BYTES>(from.offset(start * row.from), to.offset(start * row.to), outer, part) };
    }
}
