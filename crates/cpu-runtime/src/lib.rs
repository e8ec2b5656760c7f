//! Loads and runs CPU programs. This crate never depends on LLVM or on the passes.
//!
//! `runtime-core` validates a program's thunks and follows their control flow. This crate supplies the rest: the loader
//! of generated code, the device with its workers, and the routines for matrix products, sorts and FFTs.

mod addresses;
mod cpu_executable;
mod custom_call;
mod device;
mod dft_matrix;
mod error;
mod fft;
mod fma;
mod gemm;
mod loader;
mod ops;
pub mod primitives;
pub mod program;
mod runner;
mod scratch;
mod sort;
mod team;
mod workspace;

pub use cpu_executable::CpuExecutable;
pub use device::{CpuDevice, HostMemory};
pub use error::LoadError;
