//! Runs GPU programs on a device. This crate never depends on LLVM or on the passes.
//!
//! `runtime-core` validates a program's thunks and follows their control flow. This crate carries out the leaves on a
//! stream of a [`device::Device`], which is the CUDA driver or the simulator.

mod batching;
mod collective;
mod commands;
mod cuda;
mod custom_call;
pub mod device;
mod error;
mod gemm;
mod gpu_executable;
mod graphs;
mod memory;
mod modules;
mod ops;
pub mod program;
mod runner;
mod streams;
mod tracing;

pub use error::LoadError;
pub use gpu_executable::GpuExecutable;
pub use memory::{DriverAllocation, Gpu, GpuMemory};
