//! What every executable shares: buffers, signatures, targets and custom calls.
//! This crate never depends on LLVM, on the passes or on a runtime.

#![warn(missing_docs)]

mod buffer;
mod call;
mod collective;
#[expect(missing_docs, reason = "the facade does not export these")]
mod debug_info;
mod device_buffer;
mod execute;
mod interop;
mod observer;
mod registry;
mod signature;
mod storage;
mod target;
#[expect(missing_docs, reason = "the facade does not export these")]
mod tracer;
mod view;

pub use buffer::{Buffer, BufferError, BufferPool, Element};
pub use call::{Call, CallError, CallSite, CustomCall, HandlerError, Operand, Workers};
pub use collective::{CollectiveError, Communicator, DeviceId, Exchange, Pattern, Transfers};
pub use debug_info::{BufferHome, DebugInfo, InstructionRef, PlannedBuffer, ThunkOrigin, ThunkSummary, TracedProgram};
pub use device_buffer::{DeviceArray, DeviceBuffer};
pub use execute::{Argument, Executable, ExecuteError, ExecuteOptions, execute_and_copy};
pub use half::{bf16, f16};
pub use hlo_ir::{Attribute, AttributeError, Attributes};
pub use num_complex::Complex;
pub use observer::Observer;
pub use registry::{CustomCallError, CustomCallRegistry};
pub use signature::{ArgumentError, Signature, SignatureError};
pub use storage::BUFFER_ALIGNMENT;
pub use target::{HostError, Platform, ResolvedTarget, TargetError, TargetMachineOptions, check_host};
pub use tracer::{DeviceCounts, ThreadRole, TracedDevice, Tracer};
pub use view::{BufferView, BufferViewMut};

/// Keeps a trait that the facade exports from being implemented outside Helio, so that it can gain methods. The facade
/// does not export this one.
pub trait Sealed {}
