//! Arrays that stay where an executable runs.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use hlo_ir::ArrayShape;

use crate::{Buffer, ExecuteError};

/// An array in the memory of the device that runs an executable. For the CPU, that is a [`Buffer`].
///
/// Every executable that is loaded on the same device accepts it, and it may outlive them. Clones share the
/// memory; donating a buffer that has a clone copies it.
#[derive(Clone)]
pub struct DeviceBuffer(Place);

#[derive(Clone)]
enum Place {
    Host(Buffer),
    Device(Arc<dyn DeviceArray>),
}

/// What a runtime with memory of its own keeps in a [`DeviceBuffer`].
pub trait DeviceArray: Any + Send + Sync {
    /// The element type and the dimensions.
    fn shape(&self) -> &ArrayShape;

    /// Copies the array to host memory.
    fn download(&self) -> Result<Buffer, ExecuteError>;
}

impl DeviceBuffer {
    /// The element type and the dimensions.
    #[inline]
    pub fn shape(&self) -> &ArrayShape {
        match &self.0 {
            Place::Host(buffer) => buffer.shape(),
            Place::Device(array) => array.shape(),
        }
    }

    /// Copies the array to host memory.
    pub fn to_host(&self) -> Result<Buffer, ExecuteError> {
        match &self.0 {
            Place::Host(buffer) => Ok(buffer.try_clone()?),
            Place::Device(array) => array.download(),
        }
    }

    /// Copies the array to host memory, unless it is there.
    pub fn into_host(self) -> Result<Buffer, ExecuteError> {
        match self.0 {
            Place::Host(buffer) => Ok(buffer),
            Place::Device(array) => array.download(),
        }
    }

    #[doc(hidden)]
    #[inline]
    pub fn on_host(buffer: Buffer) -> Self {
        Self(Place::Host(buffer))
    }

    #[doc(hidden)]
    pub fn on_device(array: impl DeviceArray) -> Self {
        Self(Place::Device(Arc::new(array)))
    }

    #[doc(hidden)]
    pub fn as_device_array<T: DeviceArray>(&self) -> Option<&T> {
        let Place::Device(array) = &self.0 else { return None };
        (&**array as &dyn Any).downcast_ref()
    }

    #[doc(hidden)]
    pub fn into_device_array<T: DeviceArray>(self) -> Option<Arc<T>> {
        let Place::Device(array) = self.0 else { return None };
        (array as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// Unwraps an array in host memory, and gives any other back.
    pub(crate) fn try_into_host(self) -> Result<Buffer, Self> {
        match self.0 {
            Place::Host(buffer) => Ok(buffer),
            on_device => Err(Self(on_device)),
        }
    }

    #[inline]
    pub(crate) fn as_host(&self) -> Option<&Buffer> {
        let Place::Host(buffer) = &self.0 else { return None };
        Some(buffer)
    }

    #[inline]
    pub(crate) fn as_host_mut(&mut self) -> Option<&mut Buffer> {
        let Place::Host(buffer) = &mut self.0 else { return None };
        Some(buffer)
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({})", self.shape())
    }
}
