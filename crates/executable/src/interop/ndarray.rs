use ndarray::{ArrayView, ArrayViewD, Dimension};

use crate::{Buffer, BufferError, BufferView, NativeType};

/// Borrows an array in standard layout, and copies any other. Needs the feature `ndarray`.
impl<'a, T: NativeType, D: Dimension> TryFrom<ArrayView<'a, T, D>> for BufferView<'a> {
    type Error = BufferError;

    fn try_from(array: ArrayView<'a, T, D>) -> Result<Self, BufferError> {
        match array.to_slice() {
            Some(elements) => Self::from_slice(array.shape(), elements),
            None => Buffer::try_from(array).map(Self::from),
        }
    }
}

/// Copies the array. Needs the feature `ndarray`.
impl<T: NativeType, D: Dimension> TryFrom<ArrayView<'_, T, D>> for Buffer {
    type Error = BufferError;

    fn try_from(array: ArrayView<'_, T, D>) -> Result<Self, BufferError> {
        let mut buffer = Self::zeroed(hlo_ir::ArrayShape::new(T::ELEMENT_TYPE, array.shape()))?;
        buffer.as_mut_slice()?.iter_mut().zip(array).for_each(|(to, from)| *to = *from);
        Ok(buffer)
    }
}

/// Borrows the buffer. Needs the feature `ndarray`.
impl<'a, T: NativeType> TryFrom<&'a Buffer> for ArrayViewD<'a, T> {
    type Error = BufferError;

    fn try_from(buffer: &'a Buffer) -> Result<Self, BufferError> {
        // It fails only for an empty array whose other dimensions overflow.
        let view = Self::from_shape(buffer.shape().dims(), buffer.as_slice()?);
        view.map_err(|_| BufferError::NoCounterpart { what: buffer.shape().to_string() })
    }
}
