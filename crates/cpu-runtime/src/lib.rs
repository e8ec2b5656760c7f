//! Loads and runs CPU programs. This crate never depends on LLVM or on the passes.

mod addresses;
mod collective;
mod cpu_executable;
mod custom_call;
mod dft_matrix;
mod error;
mod fft;
mod fma;
mod gemm;
mod loader;
mod observed;
pub mod program;
mod scratch;
mod sort;
mod steps;
mod team;

pub use cpu_executable::CpuExecutable;
pub use error::LoadError;
