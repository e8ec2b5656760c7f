//! The interface of every executable: buffers, signatures, targets, options and custom calls.
//! This crate never depends on LLVM, on the passes or on a runtime.

#![warn(missing_docs)]

mod arena;
mod buffer;
mod call;
mod collective;
#[expect(missing_docs, reason = "the facade does not export these")]
mod debug_info;
mod device_buffer;
mod element;
mod execute;
mod interop;
mod observer;
mod options;
mod panic;
#[expect(missing_docs, reason = "the facade hides these")]
mod parameters;
mod pending;
#[expect(missing_docs, reason = "the facade does not export these")]
mod ranges;
mod registry;
mod signature;
mod stop;
mod storage;
mod stream_call;
mod target;
#[expect(missing_docs, reason = "the facade does not export these")]
mod tracer;
mod view;

pub use arena::{Arena, Piece};
pub use buffer::{Buffer, BufferBytes, BufferError, SMALL_BUFFER_BYTES};
pub use call::{Call, CallError, CallSite, CustomCall, HandlerError, Operand, Workers};
pub use collective::{
    CollectiveError, Communicator, DeviceId, Exchange, Leakable, Messages, Pattern, Transfers, Underway,
};
pub use debug_info::{BufferHome, DebugInfo, InstructionRef, PlannedBuffer, ThunkOrigin, ThunkSummary, TracedProgram};
pub use device_buffer::{DeviceArray, DeviceBuffer};
pub use element::{Element, NativeType};
pub use execute::{Argument, Executable, ExecuteError, execute_and_copy};
pub use half::{bf16, f16};
pub use hlo_ir::{Attribute, AttributeError, Attributes};
pub use num_complex::Complex;
pub use observer::Observer;
pub use options::ExecuteOptions;
pub use panic::catch_panic;
pub use parameters::{Dimension, Parameter, Parameters, Wanted, numbered, printable};
pub use pending::{Completion, Enqueued, PendingBuffer, Promise, execute_when_ready};
pub use ranges::{DeviceCounter, RangeProfiler, RangeSession, Ranges};
pub use registry::{CustomCallError, CustomCallRegistry};
pub use signature::{ArgumentError, Signature, SignatureError};
pub use stop::{CancelToken, StopFlag, StopReason};
pub use storage::{BUFFER_ALIGNMENT, Storage};
pub use stream_call::{StreamCall, StreamHandler};
pub use target::{HostError, Platform, ResolvedTarget, TargetError, TargetMachineOptions, check_host};
pub use tracer::{DeviceCounts, ThreadRole, TracedDevice, Tracer};
pub use view::{BufferView, BufferViewMut};

/// A supertrait that the facade does not export. A trait that requires it cannot be implemented outside Helio, and so
/// can gain methods without breaking anyone.
pub trait Sealed {}
