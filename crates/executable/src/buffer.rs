//! Reference-counted arrays in host memory.

use std::cell::UnsafeCell;
use std::num::NonZero;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{self, Ordering};
use std::{fmt, slice};

use bytemuck::checked;
use hlo_ir::{ArrayShape, ElementType};

use crate::{BUFFER_ALIGNMENT, NativeType, Storage};

/// The alignment that a program may assume of an argument or a result. It does not depend on the element type, because
/// a `bitcast` can read the bytes as any other type.
pub(crate) const MIN_ALIGNMENT: usize = 8;

/// An array of up to this size shares one heap allocation with its reference count. That is quicker than an aligned
/// allocation, and than taking a block from a device's allocator.
pub const SMALL_BUFFER_BYTES: usize = 256;

struct SmallStorage(UnsafeCell<[u8; SMALL_BUFFER_BYTES + BUFFER_ALIGNMENT]>);

// SAFETY: the bytes are reached only through a `Buffer`, which writes them only as their sole owner.
unsafe impl Sync for SmallStorage {}

pub(crate) fn is_aligned(start: *const u8) -> bool {
    start.addr().is_multiple_of(MIN_ALIGNMENT)
}

/// Why an array cannot be made or viewed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the fields")]
pub enum BufferError {
    /// The allocation failed.
    #[error("cannot allocate {} bytes for {shape}", shape.size_bytes())]
    OutOfMemory { shape: ArrayShape },
    /// The data is not as long as the shape says.
    #[error("{shape} takes {} bytes, not {actual_bytes}", shape.size_bytes())]
    WrongSize { shape: ArrayShape, actual_bytes: usize },
    /// The array has another element type.
    #[error("{shape} cannot be viewed as {requested}")]
    WrongType { shape: ArrayShape, requested: ElementType },
    /// A conversion to or from another library's arrays met a type or a shape that one side lacks.
    #[error("{what} has no counterpart to convert to")]
    NoCounterpart { what: String },
    /// The allocation would take a device beyond its memory limit.
    #[error("cannot allocate {size_bytes} bytes: the device's limit is {limit_bytes}, and {bytes_in_use} are in use")]
    #[non_exhaustive]
    MemoryLimit { size_bytes: usize, bytes_in_use: usize, limit_bytes: usize },
    /// An array of `pred` cannot be viewed as `bool`.
    #[error("an element of {shape} is neither 0 nor 1")]
    #[non_exhaustive]
    InvalidPred { shape: ArrayShape },
}

impl BufferError {
    #[doc(hidden)]
    pub fn memory_limit(size_bytes: usize, bytes_in_use: usize, limit_bytes: usize) -> Self {
        Self::MemoryLimit { size_bytes, bytes_in_use, limit_bytes }
    }
}

pub(crate) fn check_type<T: NativeType>(shape: &ArrayShape) -> Result<(), BufferError> {
    if shape.element_type() == T::ELEMENT_TYPE {
        Ok(())
    } else {
        Err(BufferError::WrongType { shape: shape.clone(), requested: T::ELEMENT_TYPE })
    }
}

pub(crate) fn check_size(shape: &ArrayShape, actual_bytes: usize) -> Result<(), BufferError> {
    if shape.size_bytes() == actual_bytes {
        Ok(())
    } else {
        Err(BufferError::WrongSize { shape: shape.clone(), actual_bytes })
    }
}

/// An array in host memory.
///
/// Clones share the memory, and behave as if each had its own: writing to shared or read-only memory, or donating it,
/// copies the array first. Memory that Helio allocates is aligned to 64 bytes, and adopted memory to at least 8.
///
/// ```
/// # use executable::Buffer;
/// let mut matrix = Buffer::from_vec(&[2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?;
/// let original = matrix.clone();
/// matrix.as_mut_slice::<f32>()?[3] = 0.0;
/// assert_eq!(matrix.shape().to_string(), "f32[2,2]");
/// assert_eq!((matrix.as_slice::<f32>()?[3], original.as_slice::<f32>()?[3]), (0.0, 4.0));
/// # Ok::<(), executable::BufferError>(())
/// ```
pub struct Buffer {
    shape: ArrayShape,
    start: NonNull<u8>,
    size_bytes: usize,
    owner: Owner,
}

/// What keeps a buffer's memory alive. No `Weak` of these is ever made, so a strong count of one means sole ownership.
#[derive(Clone)]
enum Owner {
    /// The buffer is empty, or is inside a [`BufferView`](crate::BufferView), whose lifetime protects the memory.
    Nobody,
    ReadOnly {
        _freed_on_drop: Arc<dyn Send + Sync>,
    },
    Writable(Arc<dyn Send + Sync>),
}

// SAFETY: the owner is `Send + Sync`, and the bytes are written only through `&mut self` by their sole owner.
unsafe impl Send for Buffer {}
// SAFETY: a shared reference only reads the bytes.
unsafe impl Sync for Buffer {}

// The owner is never used, only dropped, so a panic cannot leave it half changed.
impl UnwindSafe for Buffer {}
impl RefUnwindSafe for Buffer {}

impl Buffer {
    /// Allocates an array whose bytes are all zero.
    #[inline]
    pub fn zeroed(shape: ArrayShape) -> Result<Self, BufferError> {
        match shape.size_bytes() {
            0 => Ok(Self::empty(shape)),
            size_bytes @ ..=SMALL_BUFFER_BYTES => {
                let owner = Arc::new(SmallStorage(UnsafeCell::new([0; _])));
                let bytes = NonNull::from(&owner.0).cast::<u8>();
                // SAFETY: the storage has room for the largest small array after any amount of padding.
                let start = unsafe { bytes.add(bytes.addr().get().wrapping_neg() % BUFFER_ALIGNMENT) };
                Ok(Self { shape, start, size_bytes, owner: Owner::Writable(owner) })
            }
            size_bytes => match Storage::zeroed(size_bytes) {
                // SAFETY: the storage is new, aligned and large enough.
                Some(storage) => Ok(unsafe { Self::from_raw_parts(shape, storage.start(), storage) }),
                None => Err(BufferError::OutOfMemory { shape }),
            },
        }
    }

    /// Makes a buffer for a shape without elements.
    pub(crate) fn empty(shape: ArrayShape) -> Self {
        let start = NonNull::without_provenance(const { NonZero::new(BUFFER_ALIGNMENT).unwrap() });
        Self { shape, start, size_bytes: 0, owner: Owner::Nobody }
    }

    /// Adopts writable memory.
    ///
    /// # Safety
    /// `start` is a multiple of 8, and points to as many initialized bytes as `shape` takes. They stay in place when
    /// `owner` moves, and nothing else uses them until it is dropped.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn from_raw_parts(shape: ArrayShape, start: NonNull<u8>, owner: impl Send + Sync + 'static) -> Self {
        Self { size_bytes: shape.size_bytes(), shape, start, owner: Owner::Writable(Arc::new(owner)) }
    }

    /// # Safety
    /// The result must not outlive `bytes`, which are aligned and have the size of `shape`.
    pub(crate) unsafe fn borrowing(shape: ArrayShape, bytes: &[u8]) -> Self {
        Self { shape, start: NonNull::from(bytes).cast(), size_bytes: bytes.len(), owner: Owner::Nobody }
    }

    /// Copies the little-endian bytes of elements in row-major order. A `pred` is 0 or 1, and a type narrower than a byte
    /// takes the low bits of one, with zeros above.
    pub fn from_bytes(shape: ArrayShape, bytes: &[u8]) -> Result<Self, BufferError> {
        check_size(&shape, bytes.len())?;
        let mut buffer = Self::zeroed(shape)?;
        buffer.as_bytes_mut().copy_from_slice(bytes);
        Ok(buffer)
    }

    /// Copies `elements`, which are in row-major order.
    pub fn from_slice<T: NativeType>(dims: &[usize], elements: &[T]) -> Result<Self, BufferError> {
        Self::from_bytes(ArrayShape::new(T::ELEMENT_TYPE, dims), bytemuck::cast_slice(elements))
    }

    /// Adopts `elements`, which are in row-major order. They are copied only if they do not start at a multiple of 8
    /// bytes, which the usual allocators ensure.
    pub fn from_vec<T: NativeType>(dims: &[usize], mut elements: Vec<T>) -> Result<Self, BufferError> {
        let shape = ArrayShape::new(T::ELEMENT_TYPE, dims);
        check_size(&shape, size_of_val(&elements[..]))?;
        let Some(start) = NonNull::new(elements.as_mut_ptr().cast()).filter(|start| is_aligned(start.as_ptr())) else {
            return Self::from_slice(dims, &elements);
        };
        // The buffer may write bytes that are no valid `T`, so the vector must not count them as elements any more.
        // SAFETY: zero is within any capacity.
        unsafe { elements.set_len(0) };
        // SAFETY: the vector's allocation is initialized and of the right size, and does not move with the vector.
        Ok(unsafe { Self::from_raw_parts(shape, start, elements) })
    }

    /// Adopts read-only memory, such as a mapped file or a `bytes::Bytes`, whose bytes are as
    /// [`from_bytes`](Self::from_bytes) takes them. They are copied only if they do not start at a multiple of 8. The
    /// owner is dropped with the last buffer that shares its memory.
    pub fn from_owner(shape: ArrayShape, owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self, BufferError> {
        // The owner moves to its final place first, since it may hold the bytes inline.
        let owner = Arc::new(owner);
        let bytes = (*owner).as_ref();
        check_size(&shape, bytes.len())?;
        if !is_aligned(bytes.as_ptr()) {
            return Self::from_bytes(shape, bytes);
        }
        let (start, size_bytes) = (NonNull::from(bytes).cast(), bytes.len());
        Ok(Self { shape, start, size_bytes, owner: Owner::ReadOnly { _freed_on_drop: owner } })
    }

    /// Returns the array of `shape` that starts `offset_bytes` into this one, such as one tensor of a mapped file. The
    /// two share their memory if the offset is a multiple of 8.
    pub fn sub_buffer(&self, offset_bytes: usize, shape: ArrayShape) -> Result<Self, BufferError> {
        let rest = self.as_bytes().get(offset_bytes..).unwrap_or_default();
        let Some(bytes) = rest.get(..shape.size_bytes()) else {
            return Err(BufferError::WrongSize { shape, actual_bytes: rest.len() });
        };
        if bytes.is_empty() || !is_aligned(bytes.as_ptr()) || matches!(self.owner, Owner::Nobody) {
            return Self::from_bytes(shape, bytes);
        }
        // SAFETY: the offset is within the buffer, as the slicing above has shown.
        let start = unsafe { self.start.add(offset_bytes) };
        Ok(Self { shape, start, size_bytes: bytes.len(), owner: self.owner.clone() })
    }

    /// Copies the array into new memory, unless that runs out. Unlike a clone, the copy shares nothing.
    pub fn try_clone(&self) -> Result<Self, BufferError> {
        Self::from_bytes(self.shape.clone(), self.as_bytes())
    }

    /// Whether a clone keeps these very bytes alive and unchanged, which it cannot do for those of a view.
    #[doc(hidden)]
    pub fn is_kept_by_clone(&self) -> bool {
        self.size_bytes == 0 || !matches!(self.owner, Owner::Nobody)
    }

    /// Gives the same bytes another shape of the same size.
    pub fn with_shape(mut self, shape: ArrayShape) -> Result<Self, BufferError> {
        check_size(&shape, self.size_bytes)?;
        self.shape = shape;
        Ok(self)
    }

    /// The element type and the dimensions.
    #[inline]
    pub fn shape(&self) -> &ArrayShape {
        &self.shape
    }

    /// The little-endian bytes of the elements, in row-major order.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: every constructor provides this many initialized bytes. Only a sole owner writes them, through `&mut`.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.size_bytes) }
    }

    /// Whether the memory can be written without a copy, because it is writable and no other buffer shares it.
    #[inline]
    pub(crate) fn is_exclusive(&mut self) -> bool {
        let Owner::Writable(owner) = &self.owner else { return self.size_bytes == 0 };
        let is_exclusive = Arc::strong_count(owner) == 1;
        // The reads that other threads made before they dropped their clones must come before our writes.
        atomic::fence(Ordering::Acquire);
        is_exclusive
    }

    #[inline]
    fn try_as_bytes_mut(&mut self) -> Result<&mut [u8], BufferError> {
        if !self.is_exclusive() {
            *self = self.try_clone()?;
        }
        // SAFETY: the bytes are initialized and writable, no other buffer shares them, and `self` is borrowed exclusively.
        Ok(unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.size_bytes) })
    }

    /// Like [`as_bytes`](Self::as_bytes), for writing.
    ///
    /// # Panics
    /// If the memory is shared or read-only and there is none left for a copy. [`as_mut_slice`](Self::as_mut_slice)
    /// returns an error instead.
    #[inline]
    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        self.try_as_bytes_mut().expect("there is memory to copy a shared buffer")
    }

    /// The elements in row-major order, if they are of type `T`.
    pub fn as_slice<T: NativeType>(&self) -> Result<&[T], BufferError> {
        check_type::<T>(&self.shape)?;
        // The size and the alignment are right for any type, so only a byte that is no `bool` can fail the cast.
        checked::try_cast_slice(self.as_bytes()).map_err(|_| BufferError::InvalidPred { shape: self.shape.clone() })
    }

    /// Like [`as_slice`](Self::as_slice), for writing.
    pub fn as_mut_slice<T: NativeType>(&mut self) -> Result<&mut [T], BufferError> {
        self.as_slice::<T>()?;
        Ok(checked::cast_slice_mut(self.try_as_bytes_mut()?))
    }
}

/// Shares the memory. Only the buffer inside a [`BufferView`](crate::BufferView) is copied, because its clone may outlive
/// the borrow; that panics if memory runs out.
impl Clone for Buffer {
    fn clone(&self) -> Self {
        match self.owner {
            Owner::Nobody => self.try_clone().expect("there is memory to copy a view"),
            _ => Self { shape: self.shape.clone(), owner: self.owner.clone(), ..*self },
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({})", self.shape)
    }
}

/// A buffer as the owner of plain bytes, which is how it becomes a constant without a copy.
pub struct BufferBytes(pub Buffer);

impl AsRef<[u8]> for BufferBytes {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}
