//! Arrays in the caller's own memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use hlo_ir::ArrayShape;

use crate::buffer::{check_size, is_aligned};
use crate::{Argument, Buffer, BufferError, Element, NativeType};

/// An array in memory that the caller owns. It reads like a [`Buffer`], and a reference to it is an [`Argument`].
///
/// Nothing is copied if the memory starts at a multiple of 8 bytes, as the usual allocators' does. Otherwise the view
/// holds a copy. Large arrays are read fastest from a multiple of 64.
pub struct BufferView<'a> {
    /// Only lent out as `&Buffer`, which cannot change the memory or outlive `self`. Its clones are copies.
    buffer: Buffer,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> BufferView<'a> {
    /// Views elements in row-major order.
    pub fn from_slice<T: NativeType>(dims: &[usize], elements: &'a [T]) -> Result<Self, BufferError> {
        Self::from_bytes(ArrayShape::new(T::ELEMENT_TYPE, dims), bytemuck::cast_slice(elements))
    }

    /// Views bytes that are as [`Buffer::from_bytes`] takes them.
    pub fn from_bytes(shape: ArrayShape, bytes: &'a [u8]) -> Result<Self, BufferError> {
        check_size(&shape, bytes.len())?;
        if !is_aligned(bytes.as_ptr()) {
            return Buffer::from_bytes(shape, bytes).map(Self::from);
        }
        // SAFETY: the size and the alignment were just checked, and the view keeps `bytes` borrowed.
        Ok(Self { buffer: unsafe { Buffer::borrowing(shape, bytes) }, borrow: PhantomData })
    }
}

/// Wraps an owned buffer, so that a function can return either borrowed memory or a copy.
impl From<Buffer> for BufferView<'_> {
    fn from(buffer: Buffer) -> Self {
        Self { buffer, borrow: PhantomData }
    }
}

impl Deref for BufferView<'_> {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl<'a> From<&'a BufferView<'_>> for Argument<'a> {
    fn from(view: &'a BufferView<'_>) -> Self {
        Self::Borrowed(&view.buffer)
    }
}

impl fmt::Debug for BufferView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BufferView({})", self.shape())
    }
}

/// Memory of the caller's for a result of [`Executable::execute_into`](crate::Executable::execute_into).
pub struct BufferViewMut<'a> {
    shape: ArrayShape,
    bytes: &'a mut [u8],
}

impl<'a> BufferViewMut<'a> {
    /// Takes the result's elements in row-major order. A `pred` result is received as bytes, since an execution that
    /// fails may leave values that are no `bool`.
    pub fn from_slice<T: Element>(dims: &[usize], elements: &'a mut [T]) -> Result<Self, BufferError> {
        Self::from_bytes(ArrayShape::new(T::TYPE, dims), bytemuck::cast_slice_mut(elements))
    }

    /// Takes the little-endian bytes of the result's elements in row-major order.
    pub fn from_bytes(shape: ArrayShape, bytes: &'a mut [u8]) -> Result<Self, BufferError> {
        check_size(&shape, bytes.len())?;
        Ok(Self { shape, bytes })
    }

    /// The element type and the dimensions.
    pub fn shape(&self) -> &ArrayShape {
        &self.shape
    }

    /// The memory.
    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        self.bytes
    }

    /// Whether a program can write here directly.
    #[doc(hidden)]
    pub fn is_aligned(&self) -> bool {
        is_aligned(self.bytes.as_ptr())
    }
}

impl<'a> From<&'a mut Buffer> for BufferViewMut<'a> {
    fn from(buffer: &'a mut Buffer) -> Self {
        Self { shape: buffer.shape().clone(), bytes: buffer.as_bytes_mut() }
    }
}

impl fmt::Debug for BufferViewMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BufferViewMut({})", self.shape)
    }
}
