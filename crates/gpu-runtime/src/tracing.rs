//! Measures thunks for a profile, with the device's own events and counters.

use std::time::Instant;

use executable::{DeviceCounts, Tracer};

use crate::commands::CommandKind;
use crate::device::{Device, DeviceError, EventHandle, Stream};

/// Reading events waits for the stream and leaves a gap in the timeline, so they are read in large groups. The limit
/// keeps a long loop from using unbounded memory for them.
const MAX_PENDING_THUNKS: usize = 4096;

pub(crate) struct Tracing<'a> {
    tracer: &'a dyn Tracer,
    device: &'a dyn Device,
    /// The number of the thunk being measured.
    thunk: usize,
    /// An event, and the time on the host at which the stream reached it.
    anchor: Option<(EventHandle, Instant)>,
    began: Option<EventHandle>,
    /// Whether the thunk being measured has launched a kernel. The simulator's counters see nothing else.
    is_kernel: bool,
    pending: Vec<(usize, [EventHandle; 2])>,
}

fn counting_failed(reason: String) -> DeviceError {
    DeviceError::Failed(format!("cannot read the GPU's counters: {reason}"))
}

impl<'a> Tracing<'a> {
    pub(crate) fn new(tracer: &'a dyn Tracer, device: &'a dyn Device) -> Self {
        Self { tracer, device, thunk: 0, anchor: None, began: None, is_kernel: false, pending: Vec::new() }
    }

    pub(crate) fn begin(&mut self, leaf_number: usize, stream: &mut dyn Stream) -> Result<(), DeviceError> {
        (self.thunk, self.is_kernel) = (leaf_number, false);
        if self.tracer.wants_device_counts() {
            stream.take_counters();
            return Ok(());
        }
        if self.anchor.is_none() {
            let event = stream.record_event()?;
            stream.synchronize()?;
            self.anchor = Some((event, Instant::now()));
        }
        self.began = Some(stream.record_event()?);
        Ok(())
    }

    /// Is called before a command is enqueued. Only kernels get a range, and not NCCL's, which wait for other GPUs.
    pub(crate) fn note(&mut self, command: &CommandKind) -> Result<(), DeviceError> {
        self.is_kernel = matches!(command, CommandKind::Launch { .. });
        let has_kernels = self.is_kernel || matches!(command, CommandKind::Gemm(_));
        let Some(ranges) = self.tracer.ranges().filter(|_| has_kernels) else { return Ok(()) };
        let begun = ranges.begin(self.thunk, |counters, capacity| {
            self.device.count_ranges(counters, capacity).map_err(|error| error.to_string())
        });
        begun.map_err(counting_failed)
    }

    pub(crate) fn end(&mut self, stream: &mut dyn Stream) -> Result<(), DeviceError> {
        let Some(began) = self.began.take() else {
            stream.synchronize()?;
            self.tracer.ranges().map_or(Ok(()), |ranges| ranges.end()).map_err(counting_failed)?;
            let counts = stream.take_counters().filter(|_| self.is_kernel).map(|counters| DeviceCounts {
                instructions: counters.instructions,
                memory_transactions: counters.memory_transactions,
                divergent_branches: counters.divergent_branches,
            });
            self.tracer.counted_on_device(self.thunk, counts);
            return Ok(());
        };
        self.pending.push((self.thunk, [began, stream.record_event()?]));
        if self.pending.len() < MAX_PENDING_THUNKS { Ok(()) } else { self.report(stream) }
    }

    /// Waits for the thunks so far, and tells the tracer their times.
    pub(crate) fn report(&mut self, stream: &mut dyn Stream) -> Result<(), DeviceError> {
        let Some((anchor, anchor_time)) = self.anchor.take() else { return Ok(()) };
        for (number, [began, ended]) in self.pending.drain(..) {
            let start = anchor_time + stream.elapsed(anchor, began)?;
            self.tracer.ran_on_device(number, start, stream.elapsed(began, ended)?);
        }
        stream.clear_events();
        Ok(())
    }
}
