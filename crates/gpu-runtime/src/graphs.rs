//! Replays batches of commands as CUDA graphs, so that the host pays for one launch instead of one for each command.
//!
//! A graph holds addresses, so each set of arguments, results and temporary memory has graphs of its own.

use crate::commands::{Command, CommandStream};
use crate::device::{DeviceError, GraphHandle, Stream};
use crate::memory::AllocationId;

/// Enough for a caller who alternates between a few sets of buffers.
const MAX_GRAPH_SETS: usize = 8;

#[derive(Clone, Copy)]
pub(crate) enum Graph {
    /// Building a graph costs more than enqueuing its commands, so that waits until they are run a second time.
    NeverRun,
    RunOnce,
    Captured(GraphHandle),
}

impl Graph {
    /// Captures the commands if they have run before, and runs nothing.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub(crate) unsafe fn capture(
        &mut self,
        commands: &[Command],
        target: &mut CommandStream<'_>,
    ) -> Result<(), DeviceError> {
        if matches!(self, Self::RunOnce) {
            target.stream.begin_capture()?;
            // SAFETY: the caller vouches for the bases.
            let recorded = unsafe { target.enqueue(commands) };
            // Another thread spoils a capture by waiting for the whole device, as destroying a cuBLAS handle does. The
            // commands are then enqueued one by one, and a failure of the commands themselves will recur.
            if let Ok(graph) = recorded.and(target.stream.end_capture()) {
                *self = Self::Captured(graph);
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`CommandStream::enqueue`]. This graph is only ever used with these commands, bases and stream.
    pub(crate) unsafe fn enqueue(
        &mut self,
        commands: &[Command],
        target: &mut CommandStream<'_>,
    ) -> Result<(), DeviceError> {
        let Self::Captured(graph) = *self else {
            *self = Self::RunOnce;
            // SAFETY: the caller vouches for the bases.
            return unsafe { target.enqueue(commands) };
        };
        // SAFETY: it was captured on this stream, with these bases.
        let replayed = unsafe { target.stream.replay(graph) };
        replayed.map_err(|error| error.at(&format!("the graph that starts with {}", commands[0].label.name)))
    }
}

/// The allocation behind each base address of an execution, or `None` for an argument that became a result.
type GraphKey = Vec<Option<AllocationId>>;

/// The graphs of one program on one stream, the most recently used last.
#[derive(Default)]
pub(crate) struct GraphSets(Vec<(GraphKey, Box<[Graph]>)>);

impl GraphSets {
    /// The graphs for executions whose memory has the ids in `key`.
    ///
    /// # Safety
    /// `stream` is the one on which all of these graphs are captured.
    pub(crate) unsafe fn select(&mut self, key: GraphKey, count: usize, stream: &mut dyn Stream) -> &mut [Graph] {
        let graphs = match self.0.iter().rposition(|set| set.0 == key) {
            Some(position) => self.0.remove(position).1,
            None => vec![Graph::NeverRun; count].into(),
        };
        if self.0.len() == MAX_GRAPH_SETS {
            // SAFETY: the caller vouches for the stream.
            unsafe { Self(vec![self.0.remove(0)]).destroy(stream) };
        }
        &mut self.0.push_mut((key, graphs)).1
    }

    /// # Safety
    /// As for [`select`](Self::select).
    pub(crate) unsafe fn destroy(self, stream: &mut dyn Stream) {
        for graph in self.0.into_iter().flat_map(|set| set.1) {
            if let Graph::Captured(graph) = graph {
                // SAFETY: the graph is this stream's, and is forgotten here.
                unsafe { stream.destroy_graph(graph) };
            }
        }
    }
}
