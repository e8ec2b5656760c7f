//! Carries out leaf thunks on a GPU's stream.

use executable::{Buffer, Communicator, ExecuteError, ExecuteOptions, Observer};
use hlo_ir::{ArrayShape, ElementType};
use runtime_core::{BoundCollective, Label, Place, Runner};

use crate::collective;
use crate::commands::{CommandKind, CommandStream};
use crate::device::DeviceError;
use crate::graphs::Graph;
use crate::ops::BoundOp;
use crate::tracing::Tracing;

type Result<T = ()> = std::result::Result<T, Box<ExecuteError>>;

/// One execution in progress. The bases of `commands` are those of the program's allocations, and live until its stream
/// is synchronized. The graphs are those of this program, these bases and this stream. The unsafe blocks below rely on
/// both.
pub(crate) struct GpuRunner<'a> {
    pub(crate) commands: CommandStream<'a>,
    pub(crate) graphs: &'a mut [Graph],
    /// False if graphs may be instantiated only before the run: see [`Stream::meet`](crate::device::Stream::meet).
    pub(crate) captures_on_the_way: bool,
    pub(crate) options: &'a ExecuteOptions,
    pub(crate) tracing: Option<Tracing<'a>>,
}

fn at(label: &Label) -> impl Fn(DeviceError) -> Box<ExecuteError> {
    |error| Box::new(error.at(&label.name).into())
}

// The methods are not inlined, so that the frames of the walker's recursion stay small.
impl Runner for GpuRunner<'_> {
    type Op = BoundOp;

    #[inline(never)]
    unsafe fn run(&mut self, op: &BoundOp, label: &Label) -> Result {
        if let (BoundOp::Command(command), Some(tracing)) = (op, &mut self.tracing) {
            tracing.note(command).map_err(at(label))?;
        }
        // SAFETY: the operation was bound in this execution's program.
        let enqueued = unsafe {
            match op {
                BoundOp::Command(command) => self.commands.enqueue_one(command, label),
                BoundOp::Batch { commands, graph: None } => self.commands.enqueue(commands),
                BoundOp::Batch { commands, graph: Some(graph) } => {
                    if self.captures_on_the_way {
                        self.graphs[*graph].capture(commands, &mut self.commands).map_err(at(label))?;
                    }
                    self.graphs[*graph].enqueue(commands, &mut self.commands)
                }
                BoundOp::CustomCall(call) => return Ok(call.run(&label.name, &mut self.commands, self.options)?),
            }
        };
        enqueued.map_err(|error| Box::new(error.into()))
    }

    #[inline(never)]
    unsafe fn copy(&mut self, from: Place, to: Place, size_bytes: usize, label: &Label) -> Result {
        // SAFETY: the places were bound in this execution's program.
        unsafe { self.run(&BoundOp::Command(CommandKind::Copy { from, to, size_bytes }), label) }
    }

    #[inline(never)]
    unsafe fn exchange(
        &mut self,
        collective: &BoundCollective,
        communicator: Option<&dyn Communicator>,
        label: &Label,
    ) -> Result {
        // SAFETY: the collective was bound in this execution's program, which has connected the stream.
        Ok(unsafe { collective::run(collective, &label.name, &mut self.commands, communicator) }?)
    }

    #[inline(never)]
    unsafe fn read<const BYTES: usize>(&mut self, from: Place, label: &Label) -> Result<[u8; BYTES]> {
        let mut bytes = [0; BYTES];
        // SAFETY: the place was bound for this size.
        unsafe { self.commands.download(from, &mut bytes) }.map_err(at(label))?;
        Ok(bytes)
    }

    #[inline(never)]
    unsafe fn write(&mut self, from: &[u8], to: Place, label: &Label) -> Result {
        // SAFETY: the place was bound for writing this size.
        unsafe { self.commands.upload(from, to) }.map_err(at(label))
    }

    fn begin_trace(&mut self, leaf_number: usize, label: &Label) -> Result {
        self.tracing
            .as_mut()
            .map_or(Ok(()), |tracing| tracing.begin(leaf_number, self.commands.stream))
            .map_err(at(label))
    }

    fn end_trace(&mut self, _: usize, label: &Label) -> Result {
        self.tracing.as_mut().map_or(Ok(()), |tracing| tracing.end(self.commands.stream)).map_err(at(label))
    }

    unsafe fn report(&mut self, observer: &dyn Observer, label: &Label) -> Result {
        self.commands.stream.synchronize().map_err(at(label))?;
        let mut copies = Vec::new();
        for &(place, size_bytes) in label.outputs.iter().filter(|_| observer.wants_outputs()) {
            let copy = Buffer::zeroed(ArrayShape::new(ElementType::U8, &[size_bytes])).map_err(ExecuteError::from)?;
            // SAFETY: the output was bound for this size.
            unsafe { self.commands.download(place, copies.push_mut(copy).as_bytes_mut()) }.map_err(at(label))?;
        }
        observer.finish(&label.name, &copies.iter().map(Buffer::as_bytes).collect::<Vec<_>>());
        Ok(())
    }
}
