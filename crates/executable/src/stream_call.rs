//! A custom call whose handler enqueues work on a GPU's stream.

use std::ffi::c_void;

use crate::registry::catch_handler_panic;
use crate::{CallError, CallSite, CustomCallError, HandlerError};

pub(crate) type EnqueueFn = dyn Fn(&StreamCall<'_>) -> Result<(), HandlerError> + Send + Sync;

/// One execution of a custom call on a CUDA device, whose primary context is current during the handler.
///
/// The addresses are in the GPU's memory, and are valid for work on [`stream`](Self::stream) alone. The operands may not
/// have been computed yet, and the handler need not wait for its own work. An operand must not be written unless a
/// result aliases it, and the two then have the same address.
#[derive(Debug)]
pub struct StreamCall<'a> {
    operands: &'a [u64],
    results: &'a [u64],
    stream: *mut c_void,
}

impl StreamCall<'_> {
    /// The `CUstream` of the execution, which the CUDA runtime's functions take as a `cudaStream_t`.
    pub fn stream(&self) -> *mut c_void {
        self.stream
    }

    /// The `CUdeviceptr` of an operand.
    pub fn operand_address(&self, operand: usize) -> Result<u64, CallError> {
        self.operands.get(operand).copied().ok_or(CallError::NoOperand(operand))
    }

    /// The `CUdeviceptr` of a result.
    pub fn result_address(&self, result: usize) -> Result<u64, CallError> {
        self.results.get(result).copied().ok_or(CallError::NoResult(result))
    }
}

/// A stream's handler, instantiated for one call.
pub struct StreamHandler {
    pub(crate) site: CallSite,
    pub(crate) enqueue: Box<EnqueueFn>,
}

impl StreamHandler {
    /// Runs the handler, and turns its panic into an error.
    pub fn enqueue(&self, operands: &[u64], results: &[u64], stream: *mut c_void) -> Result<(), CustomCallError> {
        let (call, target) = (StreamCall { operands, results, stream }, self.site.target());
        let outcome = catch_handler_panic(target, || (self.enqueue)(&call))?;
        outcome.map_err(|error| CustomCallError::Failed { target: target.to_owned(), error })
    }
}
