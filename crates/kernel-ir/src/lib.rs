//! The two forms that a kernel takes between HLO and LLVM. This crate knows no target.
//!
//! A [`formula::Formula`] says what a fusion computes, as scalar expressions over loop variables. A backend chooses
//! loops and vectors for the formula, and writes the result as a [`Function`]: typed SSA instructions that map directly
//! to LLVM's. The [`elemental`] module gives every elementwise op of HLO, including the math functions, in terms of
//! those instructions.

#![forbid(unsafe_code)]

mod builder;
mod element;
pub mod elemental;
pub mod formula;
mod function;
mod hoist;
mod math;
mod value;

pub use builder::{Arithmetic, Builder};
pub use element::Element;
pub use function::*;
pub use value::{IntoValue, Value};
