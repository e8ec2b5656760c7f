//! cuBLAS's handles and its strided GEMM.

use std::ffi::c_void;

use gpu_runtime::device::{Address, ComputeType, GemmCall, GemmMatrix};
use hlo_ir::ElementType;

use crate::export;
use crate::state::{Failure, Handle, Out, Result, require};
use crate::streams::Work;

const INVALID_VALUE: i32 = 7;

#[derive(Default)]
pub(crate) struct Blas {
    stream: Handle,
    has_workspace: bool,
}

fn matrix(address: Address, data_type: i32, leading_dimension: i32, batch_stride: i64) -> Result<GemmMatrix> {
    let element_type = match data_type {
        0 => ElementType::F32,
        1 => ElementType::F64,
        2 => ElementType::F16,
        14 => ElementType::BF16,
        _ => return Err(Failure::BrokenRule(INVALID_VALUE, "the data type is not modelled")),
    };
    Ok(GemmMatrix { address, element_type, leading_dimension, batch_stride })
}

export! {
    fn cublasCreate_v2(state, handle: Out<Handle>) {
        let gpu = state.current_while_idle()?;
        handle.set(state.blas.add(gpu, Blas::default()))
    }

    fn cublasDestroy_v2(state, handle: Handle) {
        let gpu = state.current_while_idle()?;
        state.blas.remove(gpu, handle).map(drop)
    }

    fn cublasSetStream_v2(state, handle: Handle, stream: Handle) {
        let gpu = state.current()?;
        state.streams.get(gpu, stream)?;
        *state.blas.get(gpu, handle)? = Blas { stream, has_workspace: false };
        Ok(())
    }

    fn cublasSetWorkspace_v2(state, handle: Handle, workspace: Address, size_bytes: usize) {
        require(workspace.is_multiple_of(256), INVALID_VALUE, "a workspace must be aligned to 256 bytes")?;
        let gpu = state.current()?;
        state.blas.get(gpu, handle)?.has_workspace = size_bytes > 0;
        Ok(())
    }

    fn cublasSetMathMode(state, handle: Handle, mode: i32) {
        let gpu = state.current()?;
        state.blas.get(gpu, handle)?;
        require(mode == 16, INVALID_VALUE, "only the default mode without narrow reductions is modelled")
    }

    fn cublasGemmStridedBatchedEx(
        state, handle: Handle, operation_a: i32, operation_b: i32, m: i32, n: i32, k: i32, alpha: *const c_void,
        a: Address, a_type: i32, a_leading: i32, a_stride: i64,
        b: Address, b_type: i32, b_leading: i32, b_stride: i64, beta: *const c_void,
        c: Address, c_type: i32, c_leading: i32, c_stride: i64,
        batch_count: i32, compute_type: i32, algorithm: i32,
    ) {
        let gpu = state.current()?;
        let Blas { stream, has_workspace } = *state.blas.get(gpu, handle)?;
        require(has_workspace, INVALID_VALUE, "without a workspace, set after the stream, cuBLAS allocates in graphs")?;
        let compute_type = match compute_type {
            68 => ComputeType::F32,
            70 => ComputeType::F64,
            77 => ComputeType::F32FastTf32,
            _ => return Err(Failure::BrokenRule(INVALID_VALUE, "the compute type is not modelled")),
        };
        // SAFETY: the caller passes two numbers of the compute type.
        let factors = [alpha, beta].map(|factor| unsafe {
            if compute_type == ComputeType::F64 { *factor.cast::<f64>() } else { f64::from(*factor.cast::<f32>()) }
        });
        let is_plain = factors == [1.0, 0.0] && algorithm == -1 && (operation_a | operation_b) & !1 == 0;
        require(is_plain, INVALID_VALUE, "only a plain product by the default algorithm is modelled")?;
        let (a, b, c) =
            (matrix(a, a_type, a_leading, a_stride)?, matrix(b, b_type, b_leading, b_stride)?, matrix(c, c_type, c_leading, c_stride)?);
        let (transpose_a, transpose_b) = (operation_a == 1, operation_b == 1);
        state.enqueue(stream, Work::Gemm(GemmCall { transpose_a, transpose_b, m, n, k, a, b, c, batch_count, compute_type }))
    }
}
