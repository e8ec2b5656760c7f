//! What the CPU and GPU compilers share: options, the passes, lowering to steps, the buffer plan, the thunks of
//! control flow, and dumps. This crate chooses no loops and generates no kernels.

#![forbid(unsafe_code)]

mod codegen;
mod compilation;
mod dump;
mod error;
mod kernel_cache;
pub mod lower;
mod options;
mod origins;
mod thunks;

pub use codegen::compile_in_parallel;
pub use compilation::{Compilation, Compiled, Planned};
pub use dump::Dump;
pub use error::CompileError;
pub use hlo_passes::{Capabilities, UNINITIALIZED};
pub use kernel_cache::KernelCache;
pub use llvm_codegen::{CodegenLevel, llvm_version};
pub use options::{CompileOptions, OptPreset, settings};
pub use origins::Origins;
pub use thunks::{ThunkEmitter, describe_call, describe_thunks, emit_thunks};
