//! What the CPU and GPU runtimes share. This crate never depends on LLVM, on the passes or on a platform.
//!
//! A program is a tree of [`Thunk`]s. The inner nodes are loops and conditionals. The leaves are copies, collectives and
//! the like, which every platform has, and the platform's own operations, such as kernel calls. A runtime takes three
//! steps with it:
//!
//! 1. At load, [`bind_thunks`] validates the tree, and a [`Binder`] turns each [`Slice`] into a checked [`Place`].
//! 2. An execution takes its memory from the device's [`Allocator`].
//! 3. [`run_thunks`] walks the bound tree, and hands each leaf to the platform's [`Runner`].

mod allocator;
mod binder;
mod bound;
mod error;
mod slice;
mod thunk;
mod walk;

pub use allocator::{Allocator, Block, Lifetime, MemorySource, MemoryStats};
pub use binder::{Access, Binder, BoundKernel, Concurrency, Place};
pub use bound::{BoundCollective, BoundKind, BoundThunk, Label, bind_thunks};
pub use error::{Invalid, InvalidThunk, checked_product};
pub use slice::{Allocation, Slice, require_disjoint};
pub use thunk::{
    Axis, Collective, KernelCall, KernelSymbol, MAX_NESTING, Outputs, Padding, Thunk, ThunkKind, all_operations,
    all_thunks,
};
pub use walk::{Runner, run_thunks};
