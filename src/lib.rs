//! Helio compiles XLA's HLO to native code for CPUs and NVIDIA GPUs, and runs it. This crate is its only stable
//! interface.
//!
//! ```
//! # #[cfg(feature = "compiler")] {
//! use helio::{Buffer, Client, CompileOptions, ElementType::F32, ExecuteOptions, builder::Builder};
//!
//! let b = Builder::new("normalize");
//! let x = b.parameter("x", F32, &[2]);
//! let module = b.build(x / (x * x).reduce_sum(&[0]).sqrt())?;
//!
//! let executable = Client::cpu().compile(module, &CompileOptions::default())?;
//! let x = Buffer::from_slice(&[2], &[3.0f32, 4.0])?;
//! let results = executable.execute(vec![x.into()], &ExecuteOptions::default())?;
//! assert_eq!(results[0].as_slice::<f32>()?, [0.6, 0.8]);
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | Make a [`Module`] | [`builder`], [`Module::from_text`], [`Module::from_proto`], [`Module::from_stablehlo`] |
//! | Get an [`Executable`] for a [`Device`] | [`Client`] |
//! | Save an executable, or read one | [`Compiled`] |
//! | Pass weights once, or arguments by name | [`Module::with_weights`], [`Signature::bind`] |
//! | Serve many shapes | [`SymbolicModule`], [`Bundle`], [`Dispatcher`] |
//! | Pass arrays | [`Buffer`], [`BufferView`], [`DeviceBuffer`], [`Argument`] |
//! | Execute without waiting | [`Executable::enqueue`], [`PendingBuffer`] |
//! | Stop an execution | [`CancelToken`], [`ExecuteOptions::with_deadline`] |
//! | Limit or inspect threads and memory | [`Device`] |
//! | Call Rust from a module | [`CustomCallRegistry`] |
//! | Run on several devices | [`Cluster`] |
//! | Find where the time goes | [`profiling`] |
//! | Replay a program as the command does | [`runner`] |
//!
//! Items that are hidden from these pages are not stable. The optional conversions follow `ndarray` 0.17 and
//! `safetensors` 0.8; later versions of those crates will get features of their own.
//!
//! | Feature | Adds |
//! |---|---|
//! | `compiler` (default) | Compilation, which links LLVM. Without it, saved executables still run |
//! | `mpi` | Clusters that span an MPI job |
//! | `ndarray`, `safetensors` | `TryFrom` conversions between those crates' arrays and buffers |

#![warn(missing_docs)]

pub mod builder;
mod bundle;
#[cfg(feature = "compiler")]
mod cache;
mod callbacks;
mod client;
mod cluster;
#[cfg(feature = "compiler")]
mod compile;
mod compiled;
mod device;
mod dispatcher;
mod error;
mod files;
mod module;
#[cfg(feature = "compiler")]
#[doc(hidden)]
pub mod plugin;
pub mod profiling;
mod queue;
pub mod runner;
mod sharded;

pub use bundle::{Bundle, BundleEntry};
#[cfg(feature = "compiler")]
pub use cache::{Cache, CacheOutcome};
#[doc(hidden)]
pub use callbacks::{CallbackListener, register_python_callbacks};
pub use client::Client;
pub use cluster::{Cluster, Participant};
#[cfg(feature = "compiler")]
pub use compile::{CodegenLevel, CompileOptions, OptPreset, compile, compile_bundle};
pub use compiled::Compiled;
pub use device::Device;
pub use dispatcher::Dispatcher;
pub use error::{Error, ErrorKind};
pub use executable::{
    Argument, ArgumentError, Attribute, AttributeError, Attributes, Buffer, BufferError, BufferView, BufferViewMut,
    Call, CallError, CallSite, CancelToken, CollectiveError, Completion, Complex, CustomCallError, CustomCallRegistry,
    DeviceBuffer, Element, Enqueued, Executable, ExecuteError, ExecuteOptions, HandlerError, NativeType, PendingBuffer,
    Platform, Signature, StreamCall, TargetMachineOptions, bf16, f16,
};
#[doc(hidden)]
pub use executable::{Dimension, Observer, Parameter, Parameters, Wanted, printable};
#[doc(hidden)]
pub use files::write_whole_file;
pub use fingerprint::{ExecutableFingerprint, HloFingerprint, ResultsFingerprint};
pub use hlo_ir::{ArrayShape, ElementKind, ElementType};
pub use module::{Module, SymbolicModule};
pub use runtime_core::MemoryStats;

/// Returns the handlers of the custom calls that JAX emits for the CPU, of the one that stands for a removed `outfeed`,
/// and the stand-ins for Python callbacks. [`Client::new`] starts with these.
pub fn builtin_custom_calls() -> CustomCallRegistry {
    with_stand_ins(cpu_custom_calls::registry())
}

fn with_stand_ins(mut registry: CustomCallRegistry) -> CustomCallRegistry {
    for platform in [Platform::Cpu, Platform::Gpu] {
        // A sink does nothing. As a side effect, it keeps its operands from being removed as dead code.
        for sink in [hlo_ir::OUTFEED_SINK, "dce_sink"] {
            registry.register(sink, platform, |_: &mut Call<'_>| Ok(()));
        }
    }
    register_python_callbacks(&mut registry, callbacks::Log);
    registry
}

/// Identifies the shapes and the bits of these arrays, as the command's report does.
pub fn results_fingerprint(results: &[Buffer]) -> ResultsFingerprint {
    fingerprint::of_results(results.iter().map(|result| (result.shape(), result.as_bytes())))
}
