//! cuBLAS, for one stream.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, OnceLock};

use hlo_ir::ElementType;

use super::context::Context;
use super::driver::Handle;
use super::libraries::{self, functions};
use super::pointer;
use crate::device::{Address, ComputeType, DeviceError, GemmCall};

/// A flag on top of the default mode, which is zero and never uses TF32. Atomics are off by default.
const DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;
const DEFAULT_ALGORITHM: c_int = -1;
/// The values of `cublasComputeType_t`.
const COMPUTE_32F: c_int = 68;
const COMPUTE_64F: c_int = 70;
const COMPUTE_32F_FAST_TF32: c_int = 77;

functions! {
    Functions -> c_int {
        cublasCreate_v2(*mut Handle);
        cublasDestroy_v2(Handle);
        cublasSetStream_v2(Handle, Handle);
        cublasSetWorkspace_v2(Handle, *mut c_void, usize);
        cublasSetMathMode(Handle, c_int);
        cublasGemmStridedBatchedEx(
            Handle, c_int, c_int, c_int, c_int, c_int, *const c_void,
            *const c_void, c_int, c_int, i64,
            *const c_void, c_int, c_int, i64, *const c_void,
            *mut c_void, c_int, c_int, i64,
            c_int, c_int, c_int,
        );
    }
}

fn library(driver_version: c_int) -> Result<&'static Functions, DeviceError> {
    static LIBRARY: OnceLock<Result<Functions, String>> = OnceLock::new();
    let loaded = LIBRARY.get_or_init(|| Functions::look_up(&libraries::cublas(driver_version)?));
    loaded.as_ref().map_err(|tried| {
        DeviceError::Unavailable(format!("the executable needs cuBLAS, which comes with JAX's CUDA packages: {tried}"))
    })
}

fn check(function: &str, status: c_int) -> Result<(), DeviceError> {
    let name = match status {
        0 => return Ok(()),
        1 => "NOT_INITIALIZED",
        3 => "ALLOC_FAILED",
        7 => "INVALID_VALUE",
        8 => "ARCH_MISMATCH",
        13 => "EXECUTION_FAILED",
        14 => "INTERNAL_ERROR",
        15 => "NOT_SUPPORTED",
        other => &other.to_string(),
    };
    Err(DeviceError::Failed(format!("{function} failed with CUBLAS_STATUS_{name}")))
}

/// It must be dropped after its stream's work is done.
pub(super) struct BlasHandle {
    context: Arc<Context>,
    cublas: &'static Functions,
    handle: Handle,
    /// With a workspace of its own, a handle gives the same bits whatever other streams do, and allocates nothing in a
    /// graph.
    workspace: Address,
}

impl BlasHandle {
    /// # Safety
    /// `stream` is of this context, and outlives the result.
    pub(super) unsafe fn new(
        context: &Arc<Context>,
        stream: Handle,
        compute_capability: u32,
    ) -> Result<Self, DeviceError> {
        let cublas = library(context.driver.version)?;
        // The sizes that NVIDIA recommends from Hopper on, and before it.
        let workspace_bytes = if compute_capability >= 90 { 32 << 20 } else { 4 << 20 };
        let workspace = context.allocate(workspace_bytes)?;
        let mut blas = Self { context: Arc::clone(context), cublas, handle: ptr::null_mut(), workspace };
        // SAFETY: the library has these functions, and the handle is made before it is used.
        context.enter(|_| unsafe {
            check("cublasCreate", (cublas.cublasCreate_v2)(&mut blas.handle))?;
            // Setting the stream resets the workspace, so it comes first.
            check("cublasSetStream", (cublas.cublasSetStream_v2)(blas.handle, stream))?;
            let workspace = pointer(workspace as usize);
            check("cublasSetWorkspace", (cublas.cublasSetWorkspace_v2)(blas.handle, workspace, workspace_bytes))?;
            check("cublasSetMathMode", (cublas.cublasSetMathMode)(blas.handle, DISALLOW_REDUCED_PRECISION_REDUCTION))
        })??;
        Ok(blas)
    }

    /// # Safety
    /// The matrices stay allocated until the stream is synchronized.
    pub(super) unsafe fn gemm(&mut self, call: &GemmCall) -> Result<(), DeviceError> {
        let &GemmCall { transpose_a, transpose_b, m, n, k, a, b, c, batch_count, compute_type } = call;
        let (cublas, [transpose_a, transpose_b]) = (self.cublas, [transpose_a, transpose_b].map(c_int::from));
        let (a_type, b_type, c_type) =
            (data_type(a.element_type)?, data_type(b.element_type)?, data_type(c.element_type)?);
        // Alpha and beta have the type of the computation. They are on the host, and read before the call returns.
        let (singles, doubles) = ([&1.0f32, &0.0].map(untyped), [&1.0f64, &0.0].map(untyped));
        let (compute_type, [alpha, beta]) = match compute_type {
            ComputeType::F32 => (COMPUTE_32F, singles),
            ComputeType::F32FastTf32 => (COMPUTE_32F_FAST_TF32, singles),
            ComputeType::F64 => (COMPUTE_64F, doubles),
        };
        // SAFETY: the handle is live, and the caller vouches for the matrices.
        let status = self.context.enter(|_| unsafe {
            (cublas.cublasGemmStridedBatchedEx)(
                self.handle,
                transpose_a,
                transpose_b,
                m,
                n,
                k,
                alpha,
                pointer(a.address as usize),
                a_type,
                a.leading_dimension,
                a.batch_stride,
                pointer(b.address as usize),
                b_type,
                b.leading_dimension,
                b.batch_stride,
                beta,
                pointer(c.address as usize),
                c_type,
                c.leading_dimension,
                c.batch_stride,
                batch_count,
                compute_type,
                DEFAULT_ALGORITHM,
            )
        })?;
        check("cublasGemmStridedBatchedEx", status)
    }
}

fn untyped<T>(value: &'static T) -> *const c_void {
    ptr::from_ref(value).cast()
}

/// The value of `cudaDataType_t`.
fn data_type(element_type: ElementType) -> Result<c_int, DeviceError> {
    match element_type {
        ElementType::BF16 => Ok(14),
        ElementType::F16 => Ok(2),
        ElementType::F32 => Ok(0),
        ElementType::F64 => Ok(1),
        other => Err(DeviceError::Failed(format!("cuBLAS is not called with {other}"))),
    }
}

impl Drop for BlasHandle {
    fn drop(&mut self) {
        // SAFETY: this owns both, and the stream is idle.
        self.context.release(|cuda| unsafe {
            if !self.handle.is_null() {
                (self.cublas.cublasDestroy_v2)(self.handle);
            }
            (cuda.cuMemFree_v2)(self.workspace)
        });
    }
}
