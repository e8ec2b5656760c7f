//! Symbolic index arithmetic: which elements of its operands an op reads, as expressions over loop variables.
//!
//! Fusion prices its choices with these expressions, and kernels are generated from the same ones. This crate
//! rewrites no HLO and emits no code.

#![forbid(unsafe_code)]

mod combiner;
mod cost;
mod index;
mod loops;
mod reads;

pub use combiner::{identity_of, may_be_reordered, simple_combiner};
pub use cost::op_cost;
pub use index::{Atom, Index, Variable, VariableSet, gcd};
pub use loops::{Loops, Position, linearize};
pub use reads::{RuntimeStart, interleaves, inverse_gather, is_elementwise, reads, reduced_extents, update_target};
