//! A CUDA stream, with its graphs and events.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use executable::{Communicator, ExecuteError};

use super::blas::BlasHandle;
use super::context::Context;
use super::driver::Handle;
use super::nccl::{self, Nccl};
use super::pointer;
use crate::device::{Address, Blas, DeviceError, EventHandle, GemmCall, GraphHandle, KernelHandle, Message, Stream};
use crate::memory::lock;

/// The stream does not wait for the default stream, which belongs to the rest of the process.
const STREAM_NON_BLOCKING: c_uint = 1;
/// The default mode would make other threads' allocations fail while this one captures.
const CAPTURE_MODE_RELAXED: c_int = 2;
const EVENT_DEFAULT: c_uint = 0;

pub(super) struct CudaStream {
    context: Arc<Context>,
    handle: Handle,
    blas: Option<BlasHandle>,
    graphs: Vec<GraphHandle>,
    /// The first `recorded_events` are in use.
    events: Vec<Handle>,
    recorded_events: usize,
}

// SAFETY: streams, graphs, events and cuBLAS handles may be used by any thread, one at a time.
unsafe impl Send for CudaStream {}

impl CudaStream {
    pub(super) fn new(context: &Arc<Context>, blas: Blas, compute_capability: u32) -> Result<Self, DeviceError> {
        let mut handle = ptr::null_mut();
        // SAFETY: it writes one handle.
        context.call("cuStreamCreate", |cuda| unsafe { (cuda.cuStreamCreate)(&mut handle, STREAM_NON_BLOCKING) })?;
        let (graphs, events) = Default::default();
        let mut stream = Self { context: Arc::clone(context), handle, blas: None, graphs, events, recorded_events: 0 };
        if blas == Blas::Needed {
            // SAFETY: `drop` destroys it before the stream.
            stream.blas = Some(unsafe { BlasHandle::new(context, handle, compute_capability) }?);
        }
        Ok(stream)
    }

    fn event(&self, event: EventHandle) -> Result<Handle, DeviceError> {
        let found = self.events[..self.recorded_events].get(event.0).copied();
        found.ok_or_else(|| DeviceError::Failed(format!("the stream has no event {}", event.0)))
    }
}

impl Stream for CudaStream {
    unsafe fn launch(
        &mut self,
        kernel: KernelHandle,
        blocks: u32,
        threads_per_block: u32,
        parameters: &[u64],
    ) -> Result<(), DeviceError> {
        let mut pointers: Vec<*mut c_void> =
            parameters.iter().map(|value| ptr::from_ref(value).cast_mut().cast()).collect();
        let pointers = if pointers.is_empty() { ptr::null_mut() } else { pointers.as_mut_ptr() };
        let (function, no_extra) = (pointer(kernel.0), ptr::null_mut());
        // SAFETY: the caller vouches for the kernel and its parameters, which are copied before the call returns.
        self.context.call("cuLaunchKernel", |cuda| unsafe {
            (cuda.cuLaunchKernel)(function, blocks, 1, 1, threads_per_block, 1, 1, 0, self.handle, pointers, no_extra)
        })
    }

    unsafe fn gemm(&mut self, call: &GemmCall) -> Result<(), DeviceError> {
        let blas =
            self.blas.as_mut().ok_or_else(|| DeviceError::Failed("the stream was made without cuBLAS".into()))?;
        // SAFETY: the caller vouches for the matrices.
        unsafe { blas.gemm(call) }
    }

    unsafe fn copy(&mut self, from: Address, to: Address, size_bytes: usize) -> Result<(), DeviceError> {
        // SAFETY: the caller vouches for the ranges.
        self.context
            .call("cuMemcpyDtoDAsync", |cuda| unsafe { (cuda.cuMemcpyDtoDAsync_v2)(to, from, size_bytes, self.handle) })
    }

    unsafe fn memset(&mut self, to: Address, byte: u8, size_bytes: usize) -> Result<(), DeviceError> {
        // SAFETY: the caller vouches for the range.
        self.context
            .call("cuMemsetD8Async", |cuda| unsafe { (cuda.cuMemsetD8Async)(to, byte, size_bytes, self.handle) })
    }

    unsafe fn upload(&mut self, from: &[u8], to: Address) -> Result<(), DeviceError> {
        // SAFETY: the caller vouches for `to`, and `from` is borrowed until the copy is done.
        self.context.call("cuMemcpyHtoDAsync", |cuda| unsafe {
            (cuda.cuMemcpyHtoDAsync_v2)(to, from.as_ptr().cast(), from.len(), self.handle)
        })?;
        self.synchronize()
    }

    unsafe fn download(&mut self, from: Address, to: &mut [u8]) -> Result<(), DeviceError> {
        // SAFETY: the caller vouches for `from`, and `to` is borrowed until the copy is done.
        self.context.call("cuMemcpyDtoHAsync", |cuda| unsafe {
            (cuda.cuMemcpyDtoHAsync_v2)(to.as_mut_ptr().cast(), from, to.len(), self.handle)
        })?;
        self.synchronize()
    }

    fn synchronize(&mut self) -> Result<(), DeviceError> {
        // SAFETY: the stream is live.
        self.context.call("cuStreamSynchronize", |cuda| unsafe { (cuda.cuStreamSynchronize)(self.handle) })
    }

    fn connect(&mut self, communicator: &dyn Communicator) -> Result<(), ExecuteError> {
        Nccl::of(&self.context, communicator).map(drop)
    }

    fn meet(&mut self, communicator: &dyn Communicator) -> Result<(), ExecuteError> {
        nccl::meet_local_devices(communicator)
    }

    fn lend(&mut self, work: &mut dyn FnMut(*mut c_void)) -> Result<(), DeviceError> {
        self.context.enter(|_| work(self.handle))
    }

    unsafe fn exchange(
        &mut self,
        collective: &str,
        _identity: u64,
        communicator: &dyn Communicator,
        sends: &[Message],
        receives: &[Message],
    ) -> Result<(), ExecuteError> {
        let mut nccl = lock(Nccl::of(&self.context, communicator)?);
        // SAFETY: the stream is of the connection's context, and the caller vouches for the messages.
        unsafe { nccl.exchange(collective, communicator, self.handle, [sends, receives]) }
    }

    fn begin_capture(&mut self) -> Result<(), DeviceError> {
        // SAFETY: the stream is live.
        self.context.call("cuStreamBeginCapture", |cuda| unsafe {
            (cuda.cuStreamBeginCapture_v2)(self.handle, CAPTURE_MODE_RELAXED)
        })
    }

    fn end_capture(&mut self) -> Result<GraphHandle, DeviceError> {
        let (mut template, mut graph) = (ptr::null_mut(), ptr::null_mut());
        let stream = self.handle;
        // SAFETY: the stream is live, and one handle is written.
        self.context.call("cuStreamEndCapture", |cuda| unsafe { (cuda.cuStreamEndCapture)(stream, &mut template) })?;
        // SAFETY: the template is live, and its instance does not need it.
        self.context.call("cuGraphInstantiateWithFlags", |cuda| unsafe {
            let status = (cuda.cuGraphInstantiateWithFlags)(&mut graph, template, 0);
            (cuda.cuGraphDestroy)(template);
            status
        })?;
        Ok(*self.graphs.push_mut(GraphHandle(graph.expose_provenance())))
    }

    unsafe fn replay(&mut self, graph: GraphHandle) -> Result<(), DeviceError> {
        // SAFETY: the caller vouches for the graph and its memory.
        self.context.call("cuGraphLaunch", |cuda| unsafe { (cuda.cuGraphLaunch)(pointer(graph.0), self.handle) })
    }

    unsafe fn destroy_graph(&mut self, graph: GraphHandle) {
        self.graphs.retain(|&other| other != graph);
        // SAFETY: the caller vouches for the graph.
        self.context.release(|cuda| unsafe { (cuda.cuGraphExecDestroy)(pointer(graph.0)) });
    }

    fn record_event(&mut self) -> Result<EventHandle, DeviceError> {
        let position = self.recorded_events;
        if position == self.events.len() {
            let mut event = ptr::null_mut();
            // SAFETY: it writes one handle.
            self.context.call("cuEventCreate", |cuda| unsafe { (cuda.cuEventCreate)(&mut event, EVENT_DEFAULT) })?;
            self.events.push(event);
        }
        let event = self.events[position];
        // SAFETY: both are live.
        self.context.call("cuEventRecord", |cuda| unsafe { (cuda.cuEventRecord)(event, self.handle) })?;
        self.recorded_events += 1;
        Ok(EventHandle(position))
    }

    fn elapsed(&mut self, from: EventHandle, to: EventHandle) -> Result<Duration, DeviceError> {
        let (from, to, mut milliseconds) = (self.event(from)?, self.event(to)?, 0.0);
        // SAFETY: the events are live, and one number is written.
        unsafe {
            self.context.call("cuEventSynchronize", |cuda| (cuda.cuEventSynchronize)(to))?;
            self.context.call("cuEventElapsedTime", |cuda| (cuda.cuEventElapsedTime)(&mut milliseconds, from, to))?;
        }
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    fn clear_events(&mut self) {
        self.recorded_events = 0;
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        // SAFETY: this owns them all, and waits until they are idle.
        self.context.release(|cuda| unsafe {
            (cuda.cuStreamSynchronize)(self.handle);
            for graph in &self.graphs {
                (cuda.cuGraphExecDestroy)(pointer(graph.0));
            }
            for &event in &self.events {
                (cuda.cuEventDestroy_v2)(event);
            }
            self.blas = None;
            (cuda.cuStreamDestroy_v2)(self.handle)
        });
    }
}
