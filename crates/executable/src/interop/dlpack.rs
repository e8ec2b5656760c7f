//! Adopts tensors from DLPack, the C interface through which NumPy, PyTorch and JAX share memory.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::slice;

use hlo_ir::ElementType::{self, *};
use hlo_ir::limits::{MAX_ARRAY_BYTES, MAX_RANK};
use hlo_ir::{ArrayShape, Dims};

use crate::{Buffer, BufferError};

/// The major version whose layout is declared here.
const MAJOR_VERSION: u32 = 1;

/// The device types whose memory the CPU reads directly: its own, and memory that CUDA has pinned.
const HOST_DEVICE_TYPES: [i32; 2] = [1, 3];

/// The element types by their DLPack type code. The width of a type follows from its size.
const TYPE_CODES: [(u8, &[ElementType]); 14] = [
    (0, &[S8, S16, S32, S64]),
    (1, &[U8, U16, U32, U64]),
    (2, &[F16, F32, F64]),
    (4, &[BF16]),
    (5, &[C64, C128]),
    (6, &[Pred]),
    (7, &[F8E3M4]),
    (8, &[F8E4M3]),
    (9, &[F8E4M3B11FNUZ]),
    (10, &[F8E4M3FN]),
    (11, &[F8E4M3FNUZ]),
    (12, &[F8E5M2]),
    (13, &[F8E5M2FNUZ]),
    (14, &[F8E8M0FNU]),
];

/// `DLTensor`, with its nested structs flattened.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    rank: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    dims: *const i64,
    /// In elements. Null means row-major.
    strides: *const i64,
    offset_bytes: u64,
}

type Deleter = Option<unsafe extern "C" fn(*mut c_void)>;

/// `DLManagedTensorVersioned`. Only the fields up to the deleter are the same in every major version.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: Deleter,
    flags: u64,
    tensor: Tensor,
}

/// `DLManagedTensor`, from before DLPack 1.0.
#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Deleter,
}

/// Hands a tensor back to its producer when dropped.
struct Managed {
    handle: NonNull<c_void>,
    deleter: Deleter,
}

impl Drop for Managed {
    fn drop(&mut self) {
        if let Some(delete) = self.deleter {
            // SAFETY: the caller of `from_dlpack` gave up the tensor, and this is the only call of its deleter.
            unsafe { delete(self.handle.as_ptr()) }
        }
    }
}

/// The bytes of a row-major tensor, and what keeps them alive.
struct Adopted {
    bytes: *const [u8],
    _managed: Managed,
}

// SAFETY: the caller of `from_dlpack` promised that any thread may call the deleter.
unsafe impl Send for Adopted {}
// SAFETY: a shared reference only reads the bytes.
unsafe impl Sync for Adopted {}

impl AsRef<[u8]> for Adopted {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the caller of `from_dlpack` promised that the bytes are valid and unchanged until the deleter runs.
        unsafe { &*self.bytes }
    }
}

impl Buffer {
    /// Adopts a `DLManagedTensorVersioned` of DLPack 1.x in host memory, which Helio never writes. The elements are
    /// copied only if they are not row-major or do not start at a multiple of 8 bytes.
    ///
    /// The tensor's deleter is called exactly once: when its memory is no longer needed, or before an error is returned.
    ///
    /// # Safety
    /// `tensor` points to a valid tensor, which the caller gives up. Nothing writes to its elements until the deleter
    /// is called, and any thread may call the deleter.
    pub unsafe fn from_dlpack(tensor: NonNull<c_void>) -> Result<Self, BufferError> {
        let versioned = tensor.cast::<Versioned>().as_ptr();
        // SAFETY: every version has these two fields.
        let (major, managed) =
            unsafe { ((*versioned).major, Managed { handle: tensor, deleter: (*versioned).deleter }) };
        if major != MAJOR_VERSION {
            return Err(refusal(format!("of version {major}")));
        }
        // SAFETY: the layout is that of this version, and the caller vouches for the contents.
        unsafe { adopt((&raw const (*versioned).tensor).read(), managed) }
    }

    /// Like [`from_dlpack`](Self::from_dlpack), for the older `DLManagedTensor`, which has no version.
    ///
    /// # Safety
    /// As for `from_dlpack`.
    pub unsafe fn from_dlpack_unversioned(tensor: NonNull<c_void>) -> Result<Self, BufferError> {
        // SAFETY: the caller vouches for the tensor.
        unsafe {
            let Unversioned { tensor: description, deleter, .. } = tensor.cast().read();
            adopt(description, Managed { handle: tensor, deleter })
        }
    }
}

fn refusal(property: String) -> BufferError {
    BufferError::NoCounterpart { what: format!("a DLPack tensor {property}") }
}

/// # Safety
/// `tensor` describes valid memory, which `managed` keeps alive.
unsafe fn adopt(tensor: Tensor, managed: Managed) -> Result<Buffer, BufferError> {
    if !HOST_DEVICE_TYPES.contains(&tensor.device_type) {
        return Err(refusal(format!("on a device of type {}", tensor.device_type)));
    }
    // SAFETY: the caller vouches for the tensor.
    let shape = unsafe { shape_of(&tensor) }?;
    if shape.size_bytes() == 0 {
        return Buffer::zeroed(shape);
    }
    if tensor.data.is_null() {
        return Err(refusal("without data".into()));
    }
    let start = tensor.data.wrapping_add(tensor.offset_bytes as usize);
    if !tensor.strides.is_null() {
        // SAFETY: a tensor that has strides has one for each dimension.
        let strides = unsafe { slice::from_raw_parts(tensor.strides, shape.rank()) };
        let row_major = shape.strides();
        if (0..shape.rank()).any(|dim| shape.dims()[dim] > 1 && strides[dim] != row_major[dim] as i64) {
            // SAFETY: the caller vouches for the elements, and `managed` lives until this function returns.
            return unsafe { copy_strided(shape, start, strides) };
        }
    }
    let bytes = std::ptr::slice_from_raw_parts(start.cast_const(), shape.size_bytes());
    Buffer::from_owner(shape, Adopted { bytes, _managed: managed })
}

/// # Safety
/// `tensor.dims` is null or has as many entries as the rank says.
unsafe fn shape_of(tensor: &Tensor) -> Result<ArrayShape, BufferError> {
    let &Tensor { type_code, type_bits, type_lanes, rank, .. } = tensor;
    let types = TYPE_CODES.iter().filter(|entry| entry.0 == type_code && type_lanes == 1).flat_map(|entry| entry.1);
    let Some(&element_type) = types.into_iter().find(|known| known.size_bytes() * 8 == usize::from(type_bits)) else {
        return Err(refusal(format!("of type code {type_code} with {type_lanes} lanes of {type_bits} bits")));
    };
    let dims = match usize::try_from(rank) {
        Ok(0) => &[],
        // SAFETY: the caller vouches for the dimensions.
        Ok(rank @ ..=MAX_RANK) if !tensor.dims.is_null() => unsafe { slice::from_raw_parts(tensor.dims, rank) },
        _ => return Err(refusal(format!("of rank {rank}"))),
    };
    let sizes: Option<Dims> = dims.iter().map(|&size| usize::try_from(size).ok()).collect();
    let shape = sizes.map(|sizes| ArrayShape::new(element_type, &sizes));
    shape.filter(|shape| shape.size_bytes() <= MAX_ARRAY_BYTES).ok_or_else(|| refusal(format!("of shape {dims:?}")))
}

/// # Safety
/// Every element that `shape` and `strides` reach from `start` is readable.
unsafe fn copy_strided(shape: ArrayShape, start: *const u8, strides: &[i64]) -> Result<Buffer, BufferError> {
    let element_bytes = shape.element_type().size_bytes();
    let mut buffer = Buffer::zeroed(shape.clone())?;
    for (mut position, element) in buffer.as_bytes_mut().chunks_exact_mut(element_bytes).enumerate() {
        let mut offset = 0;
        for (&size, &stride) in shape.dims().iter().zip(strides).rev() {
            offset += (position % size) as isize * stride as isize;
            position /= size;
        }
        // SAFETY: the caller vouches for this element.
        element.copy_from_slice(unsafe {
            slice::from_raw_parts(start.offset(offset * element_bytes as isize), element_bytes)
        });
    }
    Ok(buffer)
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::ptr;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    static ELEMENTS: [i64; 7] = [0, 1, 2, 3, 4, 5, 6];

    /// A 2 by 3 matrix of the numbers from 1.
    fn matrix() -> Tensor {
        Tensor {
            data: ELEMENTS.as_ptr().cast_mut().cast(),
            device_type: 1,
            device_id: 0,
            rank: 2,
            type_code: 0,
            type_bits: 64,
            type_lanes: 1,
            dims: const { &[2i64, 3] }.as_ptr(),
            strides: ptr::null(),
            offset_bytes: 8,
        }
    }

    unsafe extern "C" fn count_deletion(tensor: *mut c_void) {
        // SAFETY: `with_imported` makes the context a counter.
        unsafe { (*(*tensor.cast::<Versioned>()).context.cast::<AtomicUsize>()).fetch_add(1, SeqCst) };
    }

    /// Gives `check` the imported tensor and the number of deletions so far. In the end there must have been one.
    fn with_imported(major: u32, tensor: Tensor, check: impl FnOnce(Result<Buffer, BufferError>, usize)) {
        let deletions = AtomicUsize::new(0);
        let context = ptr::from_ref(&deletions).cast_mut().cast();
        let managed = Versioned { major, minor: 0, context, deleter: Some(count_deletion), flags: 0, tensor };
        // SAFETY: the tensor and the counter outlive the buffer, which `check` consumes.
        let imported = unsafe { Buffer::from_dlpack(NonNull::from(&managed).cast()) };
        check(imported, deletions.load(SeqCst));
        assert_eq!(deletions.load(SeqCst), 1);
    }

    #[test]
    fn the_structs_have_the_layout_of_the_c_header() {
        assert_eq!([size_of::<Tensor>(), offset_of!(Tensor, type_code), offset_of!(Tensor, dims)], [48, 20, 24]);
        assert_eq!([offset_of!(Versioned, deleter), offset_of!(Versioned, tensor)], [16, 32]);
        assert_eq!(offset_of!(Unversioned, deleter), 56);
    }

    #[test]
    fn a_row_major_tensor_is_shared_and_never_written() {
        with_imported(1, matrix(), |buffer, deletions| {
            let mut buffer = buffer.unwrap();
            assert_eq!((buffer.as_slice::<i64>().unwrap().as_ptr(), deletions), (ELEMENTS[1..].as_ptr(), 0));
            buffer.as_mut_slice::<i64>().unwrap()[0] = 9;
            assert_eq!(buffer.as_slice::<i64>().unwrap(), [9, 2, 3, 4, 5, 6]);
        });
        let old = Unversioned { tensor: matrix(), context: ptr::null_mut(), deleter: None };
        // SAFETY: the elements are static.
        let buffer = unsafe { Buffer::from_dlpack_unversioned(NonNull::from(&old).cast()) }.unwrap();
        assert_eq!((buffer.shape().dims(), buffer.as_slice::<i64>().unwrap()), (&[2, 3][..], &ELEMENTS[1..]));
    }

    #[test]
    fn a_strided_tensor_is_copied() {
        let reversed_transpose = Tensor { strides: const { &[-1i64, 2] }.as_ptr(), ..matrix() };
        with_imported(1, reversed_transpose, |buffer, deletions| {
            assert_eq!((buffer.unwrap().as_slice::<i64>().unwrap(), deletions), (&[1, 3, 5, 0, 2, 4][..], 1));
        });
    }

    #[test]
    fn a_tensor_that_helio_cannot_hold_is_refused_and_deleted() {
        let cases = [
            (2, matrix(), "version 2"),
            (1, Tensor { device_type: 2, ..matrix() }, "device of type 2"),
            (1, Tensor { type_lanes: 4, ..matrix() }, "4 lanes"),
            (1, Tensor { rank: -1, ..matrix() }, "rank -1"),
            (1, Tensor { dims: const { &[2i64, -3] }.as_ptr(), ..matrix() }, "[2, -3]"),
            (1, Tensor { dims: const { &[i64::MAX, 3] }.as_ptr(), ..matrix() }, "of shape"),
            (1, Tensor { data: ptr::null_mut(), ..matrix() }, "without data"),
        ];
        for (major, tensor, reason) in cases {
            with_imported(major, tensor, |buffer, _| assert!(buffer.unwrap_err().to_string().contains(reason)));
        }
    }
}
