//! Turns a formula, which is scalar, into a kernel with explicit loops and vectors.
//!
//! [`plan`] chooses the loops to vectorize and to run in parallel. [`emit`] then writes the loops, with the help of
//! [`reduce`] for reductions and [`memory`] for loads and stores.

mod emit;
mod interior;
mod memory;
mod plan;
mod reduce;
pub(crate) mod register_blocking;
mod short_rows;
mod staging;
mod unroll;
mod word_halves;

use kernel_ir::formula::Formula;
use kernel_ir::{Builder, Pointer};

pub(crate) use plan::LoopPlan;

/// What the vectorizer knows of the target.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Vectors {
    pub(crate) register_bits: u32,
    /// Whether masked loads and stores are about as fast as plain ones.
    pub(crate) has_mask_registers: bool,
    /// Whether sums must be taken in the same order on every target.
    pub(crate) is_portable: bool,
    /// Whether a loop may process several vectors in each iteration, which hides latency but makes more code.
    pub(crate) interleaves: bool,
}

/// How a kernel is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Calling {
    /// The kernel is given a range of work items, which are iterations of its outermost loops.
    Items,
    /// The GEMM gives the kernel a range of rows and a range of columns. The formula's innermost loop is over the
    /// columns.
    Epilogue,
    /// Like an `Epilogue`, with two loops of which the outer one is over the columns.
    EpilogueByColumns,
    /// The kernel is inlined into a parallel loop, so it runs on one thread, but at least `trips` times.
    InParallelLoop { trips: u64 },
}

/// Emits `formula` with its arguments at `pointers`.
pub(crate) fn emit(builder: &Builder, formula: &Formula, plan: &LoopPlan, vectors: Vectors, pointers: &[Pointer]) {
    emit::Emitter::new(builder, formula, plan, vectors, pointers).emit_kernel();
}
