//! Row-major products as cuBLAS's column-major calls.
//!
//! A row-major matrix is its transpose in column-major order, so `output = lhs rhs` is `outputᵀ = rhsᵀ lhsᵀ` to cuBLAS:
//! its A is the right operand, and nothing is moved.

use hlo_ir::ElementType::{self, BF16, F16, F32, F64};
use runtime_core::{Access, Invalid, Place, require, require_disjoint};

use crate::commands::Bases;
use crate::device::{ComputeType, GemmCall, GemmMatrix};
use crate::ops::Binder;
use crate::program::{Gemm, Matrices};

pub(crate) struct BoundGemm {
    /// The call with every address left zero.
    call: GemmCall,
    /// The places of A, B and C.
    places: [Place; 3],
}

impl BoundGemm {
    pub(crate) fn new(gemm: &Gemm, binder: &Binder<'_>) -> Result<Self, Invalid> {
        let &Gemm { batch, rows, columns, depth, lhs, rhs, operand_type, output, output_type, allows_tf32 } = gemm;
        require!(![batch, rows, columns, depth].contains(&0), "a size is zero");
        let compute_type = match (operand_type, output_type) {
            (F32, F32) if allows_tf32 => ComputeType::F32FastTf32,
            (BF16 | F16 | F32, F32) => ComputeType::F32,
            (F64, F64) => ComputeType::F64,
            _ => return Err(Invalid(format!("cuBLAS is not called to multiply {operand_type} into {output_type}"))),
        };
        let (batch_count, m, n, k) = (narrow(batch)?, narrow(columns)?, narrow(rows)?, narrow(depth)?);
        require_disjoint(&[lhs.slice, rhs.slice], &[output])?;
        let dense =
            Matrices { slice: output, is_transposed: false, leading_stride: columns, batch_stride: rows * columns };
        let (a, a_place) = bind(rhs, [batch, depth, columns], operand_type, Access::Read, binder)?;
        let (b, b_place) = bind(lhs, [batch, rows, depth], operand_type, Access::Read, binder)?;
        let (c, c_place) = bind(dense, [batch, rows, columns], output_type, Access::Write, binder)?;
        let (transpose_a, transpose_b) = (rhs.is_transposed, lhs.is_transposed);
        let call = GemmCall { transpose_a, transpose_b, m, n, k, a, b, c, batch_count, compute_type };
        Ok(Self { call, places: [a_place, b_place, c_place] })
    }

    pub(crate) fn call(&self, bases: Bases<'_>) -> GemmCall {
        let mut call = self.call;
        [call.a.address, call.b.address, call.c.address] = self.places.map(|place| bases.address(place));
        call
    }
}

fn narrow<T: TryFrom<usize>>(number: usize) -> Result<T, Invalid> {
    T::try_from(number).map_err(|_| Invalid(format!("the size or stride {number} is too large for cuBLAS")))
}

fn bind(
    Matrices { slice, is_transposed, leading_stride, batch_stride }: Matrices,
    [batch, first, second]: [usize; 3],
    element_type: ElementType,
    access: Access,
    binder: &Binder<'_>,
) -> Result<(GemmMatrix, Place), Invalid> {
    let (contiguous, strided) = if is_transposed { (first, second) } else { (second, first) };
    require!(leading_stride >= contiguous, "a stride of {leading_stride} is less than the {contiguous} that it spans");
    let matrix = GemmMatrix {
        address: 0,
        element_type,
        leading_dimension: narrow(leading_stride)?,
        batch_stride: narrow(batch_stride)?,
    };
    let last_matrix = (batch - 1).saturating_mul(batch_stride);
    let element_count = last_matrix.saturating_add((strided - 1) * leading_stride + contiguous);
    Ok((matrix, binder.array(slice, access, element_count, element_type.size_bytes())?))
}
