//! Streams, which run their work at once unless they are capturing it.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpu_runtime::device::{
    Address, Blas, Counters, DeviceError, EventHandle, Extent, GemmCall, GraphHandle, KernelHandle, Stream,
};

use crate::device::SharedState;
use crate::machine::Launch;
use crate::{gemm, machine};

enum Command {
    Launch(KernelHandle, Launch),
    Gemm(GemmCall),
    Copy { from: Address, to: Address, size_bytes: usize },
    Memset { to: Address, byte: u8, size_bytes: usize },
}

pub(crate) struct SimStream {
    state: SharedState,
    blas: Blas,
    capture: Option<Vec<Command>>,
    graphs: Vec<Option<Arc<[Command]>>>,
    events: Vec<Instant>,
    counters: Counters,
    next_extents: Vec<Extent>,
}

fn failed(message: impl Display) -> DeviceError {
    DeviceError::Failed(message.to_string())
}

impl SimStream {
    pub(crate) fn new(state: SharedState, blas: Blas) -> Self {
        let (capture, graphs, events, counters, next_extents) = Default::default();
        Self { state, blas, capture, graphs, events, counters, next_extents }
    }

    fn enqueue(&mut self, command: Command) -> Result<(), DeviceError> {
        let Some(commands) = &mut self.capture else { return self.run(&command) };
        commands.push(command);
        Ok(())
    }

    fn run(&mut self, command: &Command) -> Result<(), DeviceError> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        match *command {
            Command::Launch(handle, ref launch) => {
                let loaded = state.kernels.get(&handle).ok_or_else(|| failed("invalid launch: no such kernel"))?;
                if let Some(objection) = launch.objection(&loaded.kernel) {
                    return Err(failed(format!("invalid launch of kernel {}: {objection}", loaded.kernel.name)));
                }
                machine::run(&loaded.kernel, &loaded.tables, launch, &mut state.memory, &mut self.counters)
                    .map_err(failed)
            }
            Command::Gemm(ref call) => gemm::run(call, &mut state.memory).map_err(failed),
            Command::Copy { from, to, size_bytes } if from.abs_diff(to) < size_bytes as u64 => {
                Err(failed("copy: the ranges overlap"))
            }
            Command::Copy { from, to, size_bytes } => {
                state.memory.copy(from, to, size_bytes).map_err(|cause| failed(format!("copy: {cause}")))
            }
            Command::Memset { to, byte, size_bytes } => {
                let filled = state.memory.overwrite(to, size_bytes).map(|bytes| bytes.fill(byte));
                filled.map_err(|cause| failed(format!("memset: {cause}")))
            }
        }
    }

    fn refuse_during_capture(&self, call: &str) -> Result<(), DeviceError> {
        match self.capture {
            Some(_) => Err(failed(format!("{call} is not allowed while a stream is capturing"))),
            None => Ok(()),
        }
    }
}

impl Stream for SimStream {
    unsafe fn launch(
        &mut self,
        kernel: KernelHandle,
        blocks: u32,
        threads_per_block: u32,
        parameters: &[u64],
    ) -> Result<(), DeviceError> {
        let (parameters, extents) = (parameters.to_vec(), std::mem::take(&mut self.next_extents));
        self.enqueue(Command::Launch(kernel, Launch { blocks, threads_per_block, parameters, extents }))
    }

    fn confine_next_launch(&mut self, extents: &[Extent]) {
        self.next_extents = extents.to_vec();
    }

    unsafe fn gemm(&mut self, call: &GemmCall) -> Result<(), DeviceError> {
        match self.blas {
            Blas::Needed => self.enqueue(Command::Gemm(*call)),
            Blas::Unneeded => Err(failed("GEMM: the stream was created without cuBLAS")),
        }
    }

    unsafe fn copy(&mut self, from: Address, to: Address, size_bytes: usize) -> Result<(), DeviceError> {
        self.enqueue(Command::Copy { from, to, size_bytes })
    }

    unsafe fn memset(&mut self, to: Address, byte: u8, size_bytes: usize) -> Result<(), DeviceError> {
        self.enqueue(Command::Memset { to, byte, size_bytes })
    }

    unsafe fn upload(&mut self, from: &[u8], to: Address) -> Result<(), DeviceError> {
        self.refuse_during_capture("an upload")?;
        let copied = self.state.lock().memory.overwrite(to, from.len()).map(|bytes| bytes.copy_from_slice(from));
        copied.map_err(|cause| failed(format!("upload: {cause}")))
    }

    unsafe fn download(&mut self, from: Address, to: &mut [u8]) -> Result<(), DeviceError> {
        self.refuse_during_capture("a download")?;
        self.state.lock().memory.download(from, to).map_err(|cause| failed(format!("download: {cause}")))
    }

    fn synchronize(&mut self) -> Result<(), DeviceError> {
        self.refuse_during_capture("synchronizing")
    }

    fn begin_capture(&mut self) -> Result<(), DeviceError> {
        self.refuse_during_capture("another capture")?;
        self.capture = Some(Vec::new());
        Ok(())
    }

    fn end_capture(&mut self) -> Result<GraphHandle, DeviceError> {
        let commands = self.capture.take().ok_or_else(|| failed("the stream is not capturing"))?;
        self.graphs.push(Some(commands.into()));
        Ok(GraphHandle(self.graphs.len() - 1))
    }

    unsafe fn replay(&mut self, graph: GraphHandle) -> Result<(), DeviceError> {
        self.refuse_during_capture("a replay")?;
        let commands = self.graphs.get(graph.0).cloned().flatten().ok_or_else(|| failed("no such graph"))?;
        commands.iter().try_for_each(|command| self.run(command))
    }

    unsafe fn destroy_graph(&mut self, graph: GraphHandle) {
        if let Some(commands) = self.graphs.get_mut(graph.0) {
            *commands = None;
        }
    }

    fn record_event(&mut self) -> Result<EventHandle, DeviceError> {
        self.refuse_during_capture("an event")?;
        self.events.push(Instant::now());
        Ok(EventHandle(self.events.len() - 1))
    }

    fn elapsed(&mut self, from: EventHandle, to: EventHandle) -> Result<Duration, DeviceError> {
        self.refuse_during_capture("waiting for an event")?;
        let time = |event: EventHandle| self.events.get(event.0).copied().ok_or_else(|| failed("no such event"));
        Ok(time(to)?.duration_since(time(from)?))
    }

    fn clear_events(&mut self) {
        self.events.clear();
    }

    fn take_counters(&mut self) -> Option<Counters> {
        Some(std::mem::take(&mut self.counters))
    }
}
