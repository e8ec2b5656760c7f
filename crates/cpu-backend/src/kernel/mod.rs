//! From a formula to explicit vector code.

mod emit;
mod memory;
mod plan;
mod reduce;
pub(crate) mod register_blocking;
mod short_rows;
mod staging;
mod word_halves;

use kernel_ir::formula::Formula;
use kernel_ir::{Builder, Pointer};

pub(crate) use plan::Plan;

/// What the vectorizer knows of the target.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Vectors {
    pub(crate) register_bits: u32,
    /// Every masked load and store is about as fast as a plain one.
    pub(crate) has_mask_registers: bool,
    /// Sums must be taken in the same order on every target.
    pub(crate) is_portable: bool,
    /// Whether more code is a fair price for hiding latency.
    pub(crate) interleaves: bool,
}

/// How a kernel is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Calling {
    /// With a range of work items.
    Items,
    /// With a block of rows and columns, by the GEMM. The formula's innermost loop is over the columns.
    Epilogue,
}

/// Emits `formula` with its arguments at `pointers`.
pub(crate) fn emit(builder: &Builder, formula: &Formula, plan: &Plan, vectors: Vectors, pointers: &[Pointer]) {
    emit::Emitter::new(builder, formula, plan, vectors, pointers).emit_kernel();
}
