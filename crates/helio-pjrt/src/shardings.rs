//! PJRT's extension that reports shardings. A program has one partition, and so has none.
//!
//! Without the extension, JAX would fetch and parse each optimized module to learn that.

use std::sync::Arc;

use crate::abi::{Address, Extension, Function, functions, get};
use crate::ffi;
use crate::ports::Ragged;
use crate::program::Program;

functions! {
    PJRT_Shardings_PJRT_Executable_ParameterShardings: get(|_: &Arc<Program>| Ragged::ABSENT),
    PJRT_Shardings_PJRT_Executable_OutputShardings: get(|_: &Arc<Program>| Ragged::ABSENT),
}

pub(crate) static EXTENSION: Extension<[Function; FUNCTIONS.len()]> =
    Extension::new(19, Address::of(&ffi::registry::EXTENSION), FUNCTIONS);
