//! Executables to and from bytes. This crate never depends on LLVM or on a backend, and runs nothing.
//!
//! Reading checks the container and the message. The runtime checks the thunks' offsets and indices when it loads them,
//! as it does for a program that was just compiled.

#![forbid(unsafe_code)]

mod bundle;
mod container;
mod debug_info;
mod diff;
mod error;
mod kernel_code;
mod package;
mod packed;
mod profile_source;
mod program;
mod ptx_code;
mod read;
mod read_gpu;
mod write;
mod write_gpu;

#[allow(unreachable_pub, clippy::all)]
mod wire {
    include!(concat!(env!("OUT_DIR"), "/helio.executable.rs"));
}

pub use bundle::{Bundle, BundleEntry};
pub use container::MAGIC;
pub use diff::differences;
pub use error::ReadError;
pub use package::{Build, Input, Package};
pub use profile_source::ProfileSource;
pub use program::Program;
