//! The driver's streams, with their work, their capture into graphs, and their events.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::slice;
use std::time::Instant;

use gpu_runtime::device::{Address, DeviceError, GemmCall, KernelHandle, MAX_BLOCKS, MAX_THREADS_PER_BLOCK};

use crate::export;
use crate::nccl::Exchange;
use crate::state::*;

const NOT_READY: i32 = 600;
const LAUNCH_FAILED: i32 = 719;
const ILLEGAL_STATE: i32 = 401;
const CAPTURE_UNSUPPORTED: i32 = 900;
const CAPTURE_INVALIDATED: i32 = 901;

#[derive(Clone)]
pub(crate) enum Work {
    Launch {
        kernel: KernelHandle,
        blocks: u32,
        threads: u32,
        parameters: Vec<u64>,
    },
    Gemm(GemmCall),
    Copy {
        from: Address,
        to: Address,
        size_bytes: usize,
    },
    Memset {
        to: Address,
        byte: u8,
        size_bytes: usize,
    },
    /// The driver stages pageable memory before the call returns.
    Upload(Vec<u8>, Address),
    Event(Handle),
    Exchange(Exchange),
}

#[derive(Default)]
pub(crate) struct Queue {
    pub(crate) pending: VecDeque<Work>,
    capture: Option<Capture>,
}

#[derive(Default)]
struct Capture {
    work: Vec<Work>,
    is_invalid: bool,
}

impl Queue {
    pub(crate) fn has_exchange(&self) -> bool {
        self.pending.iter().any(|work| matches!(work, Work::Exchange(_)))
    }

    /// Fails for a call that cannot be captured, which also spoils the capture.
    fn refuse_capture(&mut self) -> Result<&mut Self> {
        let Some(capture) = &mut self.capture else { return Ok(self) };
        capture.is_invalid = true;
        Err(Failure::BrokenRule(CAPTURE_UNSUPPORTED, "the call is not allowed while the stream is capturing"))
    }
}

impl State {
    pub(crate) fn enqueue(&mut self, stream: Handle, work: Work) -> Result {
        let gpu = self.current()?;
        let queue = self.streams.get(gpu, stream)?;
        match (&mut queue.capture, &work) {
            (Some(capture), Work::Launch { .. } | Work::Gemm(_) | Work::Copy { .. } | Work::Memset { .. }) => {
                capture.work.push(work)
            }
            _ => queue.refuse_capture()?.pending.push_back(work),
        }
        Ok(())
    }

    /// Runs a stream's work, up to an exchange that waits for another GPU.
    fn advance(&mut self, gpu: usize, stream: Handle) -> Result {
        while let Some(mut work) = self.streams.get(gpu, stream)?.pending.pop_front() {
            match self.perform(gpu, &mut work) {
                Ok(true) => {}
                Ok(false) => {
                    self.streams.get(gpu, stream)?.pending.push_front(work);
                    return Err(Failure::Status(NOT_READY));
                }
                Err(fault) => {
                    eprintln!("the stand-in GPU faults: {fault}");
                    self.gpus[gpu].has_faulted = true;
                }
            }
        }
        if self.gpus[gpu].has_faulted { Err(Failure::Status(LAUNCH_FAILED)) } else { Ok(()) }
    }

    pub(crate) fn advance_all(&mut self, gpu: usize) -> Result {
        self.streams.on(gpu).into_iter().try_for_each(|stream| self.advance(gpu, stream))
    }

    /// Runs the work of a stream of the current context, for a call that waits.
    fn finish(&mut self, stream: Handle) -> Result<usize> {
        let gpu = self.current()?;
        self.streams.get(gpu, stream)?.refuse_capture()?;
        self.advance(gpu, stream).map(|()| gpu)
    }

    /// Returns whether the work is done.
    fn perform(&mut self, gpu: usize, work: &mut Work) -> std::result::Result<bool, DeviceError> {
        let Gpu { engine, has_faulted: false, .. } = &mut self.gpus[gpu] else { return Ok(true) };
        // SAFETY: the simulator checks every address and handle.
        unsafe {
            match *work {
                Work::Launch { kernel, blocks, threads, ref parameters } => {
                    engine.launch(kernel, blocks, threads, parameters)?
                }
                Work::Gemm(ref call) => engine.gemm(call)?,
                Work::Copy { from, to, size_bytes } => engine.copy(from, to, size_bytes)?,
                Work::Memset { to, byte, size_bytes } => engine.memset(to, byte, size_bytes)?,
                Work::Upload(ref bytes, to) => engine.upload(bytes, to)?,
                Work::Event(event) => _ = self.events.get(gpu, event).map(|time| *time = Some(Instant::now())),
                Work::Exchange(ref mut exchange) => return self.nccl.progress(exchange, &mut **engine),
            }
        }
        Ok(true)
    }
}

export! {
    fn cuStreamCreate(state, stream: Out<Handle>, flags: u32) {
        require(flags == 1, INVALID_VALUE, "a stream that waits for the default one cannot be captured safely")?;
        let gpu = state.current()?;
        stream.set(state.streams.add(gpu, Queue::default()))
    }

    fn cuStreamDestroy_v2(state, stream: Handle) {
        let (gpu, finished) = (state.current()?, state.finish(stream));
        state.streams.remove(gpu, stream).and(finished).map(drop)
    }

    fn cuStreamQuery(state, stream: Handle) {
        state.finish(stream).map(drop)
    }

    fn cuStreamSynchronize(state, stream: Handle) {
        let finished = state.finish(stream);
        let waits_for_peer = matches!(finished, Err(Failure::Status(NOT_READY)));
        require(!waits_for_peer, NOT_READY, "waiting for NCCL's kernel without polling could hang for ever")?;
        finished.map(drop)
    }

    fn cuLaunchKernel(
        state, function: Handle, blocks: u32, grid_y: u32, grid_z: u32, threads: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, parameters: *const *const u64, extra: *const c_void,
    ) {
        let gpu = state.current()?;
        let Function { module, kernel, parameter_count } = *state.functions.get(gpu, function)?;
        state.modules.get(gpu, module)?;
        let fits = (1..=MAX_BLOCKS).contains(&blocks) && (1..=MAX_THREADS_PER_BLOCK).contains(&threads);
        require(fits, INVALID_VALUE, "the grid and the block must be within their limits")?;
        let is_plain = [grid_y, grid_z, block_y, block_z] == [1; 4] && shared_bytes == 0 && extra.is_null();
        require(is_plain, INVALID_VALUE, "only one dimension and static shared memory are modelled")?;
        require(parameter_count == 0 || !parameters.is_null(), INVALID_VALUE, "each parameter needs a value")?;
        // SAFETY: the caller passes a pointer for each parameter, and the simulator loads only kernels whose parameters
        // have 64 bits.
        let parameters = (0..parameter_count).map(|at| unsafe { **parameters.add(at) }).collect();
        state.enqueue(stream, Work::Launch { kernel, blocks, threads, parameters })
    }

    fn cuMemcpyDtoDAsync_v2(state, to: Address, from: Address, size_bytes: usize, stream: Handle) {
        state.enqueue(stream, Work::Copy { from, to, size_bytes })
    }

    fn cuMemsetD8Async(state, to: Address, byte: u8, size_bytes: usize, stream: Handle) {
        state.enqueue(stream, Work::Memset { to, byte, size_bytes })
    }

    fn cuMemcpyHtoDAsync_v2(state, to: Address, from: *const u8, size_bytes: usize, stream: Handle) {
        // SAFETY: the caller passes this many bytes.
        state.enqueue(stream, Work::Upload(unsafe { slice::from_raw_parts(from, size_bytes) }.to_vec(), to))
    }

    fn cuMemcpyDtoHAsync_v2(state, to: *mut u8, from: Address, size_bytes: usize, stream: Handle) {
        let gpu = state.finish(stream)?;
        // SAFETY: the caller passes room for this many bytes, and the simulator checks the address.
        let copied = unsafe { state.gpus[gpu].engine.download(from, slice::from_raw_parts_mut(to, size_bytes)) };
        require(copied.is_ok(), INVALID_VALUE, "a copy must stay within an allocation")
    }

    fn cuStreamBeginCapture_v2(state, stream: Handle, mode: i32) {
        require(mode == 2, INVALID_VALUE, "a capture that is not relaxed makes other threads' allocations fail")?;
        let gpu = state.current()?;
        let queue = state.streams.get(gpu, stream)?;
        require(queue.capture.is_none(), ILLEGAL_STATE, "captures do not nest")?;
        queue.capture = Some(Capture::default());
        Ok(())
    }

    fn cuStreamEndCapture(state, stream: Handle, graph: Out<Handle>) {
        let gpu = state.current()?;
        match state.streams.get(gpu, stream)?.capture.take() {
            None => Err(Failure::BrokenRule(ILLEGAL_STATE, "the stream must be capturing")),
            Some(Capture { is_invalid: true, .. }) => Err(Failure::Status(CAPTURE_INVALIDATED)),
            Some(Capture { work, .. }) => graph.set(state.graphs.add(gpu, work)),
        }
    }

    fn cuGraphInstantiateWithFlags(state, instance: Out<Handle>, graph: Handle, flags: u64) {
        require(flags == 0, INVALID_VALUE, "no flag is modelled")?;
        let gpu = state.current_while_idle()?;
        let work = state.graphs.get(gpu, graph)?.clone();
        instance.set(state.instances.add(gpu, work))
    }

    fn cuGraphDestroy(state, graph: Handle) {
        let gpu = state.current()?;
        state.graphs.remove(gpu, graph).map(drop)
    }

    fn cuGraphExecDestroy(state, instance: Handle) {
        let gpu = state.current_while_idle()?;
        state.instances.remove(gpu, instance).map(drop)
    }

    fn cuGraphLaunch(state, instance: Handle, stream: Handle) {
        let gpu = state.current()?;
        state.streams.get(gpu, stream)?.refuse_capture()?.pending.extend(state.instances.get(gpu, instance)?.clone());
        Ok(())
    }

    fn cuEventCreate(state, event: Out<Handle>, flags: u32) {
        require(flags == 0, INVALID_VALUE, "no flag is modelled")?;
        let gpu = state.current()?;
        event.set(state.events.add(gpu, None))
    }

    fn cuEventRecord(state, event: Handle, stream: Handle) {
        let gpu = state.current()?;
        *state.events.get(gpu, event)? = None;
        state.enqueue(stream, Work::Event(event))
    }

    fn cuEventSynchronize(state, event: Handle) {
        let gpu = state.current()?;
        if state.events.get(gpu, event)?.is_none() { state.advance_all(gpu) } else { Ok(()) }
    }

    fn cuEventElapsedTime(state, milliseconds: Out<f32>, from: Handle, to: Handle) {
        let gpu = state.current()?;
        let (Some(from), Some(to)) = (*state.events.get(gpu, from)?, *state.events.get(gpu, to)?) else {
            return Err(Failure::BrokenRule(NOT_READY, "both events must have completed"));
        };
        milliseconds.set((to - from).as_secs_f32() * 1e3)
    }

    fn cuEventDestroy_v2(state, event: Handle) {
        let gpu = state.current()?;
        state.events.remove(gpu, event).map(drop)
    }
}
