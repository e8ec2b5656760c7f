//! PJRT's extension that reports the shardings of a program's parameters and results.
//!
//! Without the extension, JAX would fetch and parse each optimized module to learn them.

use std::sync::Arc;

use crate::abi::{Address, Extension, Function, functions, get};
use crate::partitioners;
use crate::program::Program;

functions! {
    PJRT_Shardings_PJRT_Executable_ParameterShardings: get(|program: &Arc<Program>| program.parameters.shardings()),
    PJRT_Shardings_PJRT_Executable_OutputShardings: get(|program: &Arc<Program>| program.results.shardings()),
}

pub(crate) static EXTENSION: Extension<[Function; FUNCTIONS.len()]> =
    Extension::new(19, Address::of(&partitioners::EXTENSION), FUNCTIONS);
