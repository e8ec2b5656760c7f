//! Offsets the operands by the start index of a `dynamic-slice`, which is known only at run time.
//!
//! A loop over layers multiplies by `weights[layer]`. Reading `layer` here and adding `layer * stride` to the operand's
//! address saves copying the slice.

use hlo_ir::ElementKind;
use runtime_core::{Access, Invalid, Place, require};

use super::plan::GemmPlan;
use crate::addresses::{Addresses, Binder};
use crate::program::StartIndex;

pub(super) struct BoundStartIndex {
    index: Place,
    index_bytes: usize,
    is_signed: bool,
    /// The largest valid index. A larger index is clamped to it, as `dynamic-slice` requires.
    last: usize,
    /// How many elements the plan's left and right operands move when the index grows by one.
    strides: [usize; 2],
}

impl BoundStartIndex {
    pub(super) fn new(start: &StartIndex, plan: &GemmPlan, binder: &mut Binder<'_>) -> Result<Self, Invalid> {
        let &StartIndex { axis, index, index_type } = start;
        require!(index_type.is_integer() && index_type.bits() >= 8, "a start index cannot be of type {index_type}");
        let strides = [axis.lhs_stride, axis.rhs_stride];
        Ok(Self {
            index: binder.array(index, Access::Read, 1, index_type.size_bytes())?,
            index_bytes: index_type.size_bytes(),
            is_signed: index_type.kind() == ElementKind::Signed,
            last: axis.size - 1,
            strides: if plan.is_transposed { [strides[1], strides[0]] } else { strides },
        })
    }

    /// Reads the index, and returns the offset of each operand in elements. The operands' extents cover every offset.
    ///
    /// # Safety
    /// `addresses` are those of an execution of the program that this index belongs to.
    pub(super) unsafe fn offsets(&self, addresses: Addresses<'_>) -> [usize; 2] {
        let mut bytes = [0; size_of::<usize>()];
        // SAFETY: `new` checked that the slice holds an index, and no integer is wider than the array.
        unsafe { addresses.get(self.index).0.copy_to_nonoverlapping(bytes.as_mut_ptr(), self.index_bytes) };
        let is_negative = self.is_signed && bytes[self.index_bytes - 1].cast_signed() < 0;
        let position = if is_negative { 0 } else { usize::from_le_bytes(bytes).min(self.last) };
        self.strides.map(|stride| position * stride)
    }
}
