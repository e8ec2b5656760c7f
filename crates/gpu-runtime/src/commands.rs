//! Commands: the work that the host enqueues on a stream without waiting for it.

use std::sync::Arc;

use runtime_core::{BoundKernel, Concurrency, Invalid, Label, Place, require};

use crate::device::{
    Address, DeviceError, Extent, KernelHandle, MAX_BLOCKS, MAX_PARAMETER_BYTES, MAX_THREADS_PER_BLOCK, Stream,
};
use crate::gemm::BoundGemm;
use crate::ops::Binder;
use crate::program::Launch;

pub(crate) struct Command {
    pub(crate) label: Arc<Label>,
    pub(crate) kind: CommandKind,
}

/// No command is empty: its sizes and its number of blocks are not zero.
#[derive(Clone)]
pub(crate) enum CommandKind {
    Launch {
        kernel: BoundKernel<KernelHandle>,
        extents: Box<[Extent]>,
        blocks: u32,
        threads_per_block: u32,
        scalars: Box<[u64]>,
    },
    Gemm(Arc<BoundGemm>),
    Copy {
        from: Place,
        to: Place,
        size_bytes: usize,
    },
    Memset {
        to: Place,
        byte: u8,
        size_bytes: usize,
    },
    /// A loop with so few trips that a graph can hold all of them.
    Repeat {
        trips: u64,
        body: Arc<[Command]>,
    },
}

impl CommandKind {
    /// Returns `None` for a valid launch without blocks.
    pub(crate) fn launch(launch: &Launch, binder: &mut Binder<'_>) -> Result<Option<Self>, Invalid> {
        let &Launch { ref call, blocks, threads_per_block, ref scalars } = launch;
        require!(blocks <= MAX_BLOCKS, "it has {blocks} blocks, and a grid has at most {MAX_BLOCKS}");
        require!(
            (1..=MAX_THREADS_PER_BLOCK).contains(&threads_per_block),
            "its blocks have {threads_per_block} threads, and a block has from 1 to {MAX_THREADS_PER_BLOCK}"
        );
        let argument_count = call.reads.len() + call.writes.len();
        let parameter_bytes = (argument_count + scalars.len()) * size_of::<u64>();
        require!(
            parameter_bytes <= MAX_PARAMETER_BYTES,
            "its parameters take {parameter_bytes} bytes, and a kernel has at most {MAX_PARAMETER_BYTES}"
        );
        let kernel = binder.kernel(call, if blocks > 1 { Concurrency::Parallel } else { Concurrency::Serial })?;
        let scalars = scalars[..].into();
        let extents = [(&call.reads, false), (&call.writes, true)].into_iter().flat_map(|(slices, is_written)| {
            slices.iter().map(move |slice| Extent { size_bytes: slice.size_bytes, is_written })
        });
        let extents = extents.collect();
        Ok((blocks > 0).then_some(Self::Launch { kernel, extents, blocks, threads_per_block, scalars }))
    }
}

/// How many calls of the driver it takes to enqueue `commands`.
pub(crate) fn call_count(commands: &[Command]) -> u64 {
    let count = |command: &Command| match &command.kind {
        CommandKind::Repeat { trips, body } => trips * call_count(body),
        _ => 1,
    };
    commands.iter().map(count).sum()
}

/// The start of each allocation of an execution, in the binder's order.
#[derive(Clone, Copy)]
pub(crate) struct Bases<'a>(pub(crate) &'a [Address]);

impl Bases<'_> {
    pub(crate) fn address(self, place: Place) -> Address {
        self.0[place.base] + place.offset_bytes as u64
    }
}

/// The stream of one execution, with what its commands refer to.
pub(crate) struct CommandStream<'a> {
    pub(crate) stream: &'a mut dyn Stream,
    pub(crate) bases: Bases<'a>,
    pub(crate) kernel_arguments: &'a [Place],
    /// The parameters of the latest launch, kept so that a launch allocates nothing.
    pub(crate) parameters: Vec<u64>,
}

impl CommandStream<'_> {
    /// # Safety
    /// The bases and the kernel arguments are those of the commands' program. The bases and the program's code live
    /// until the stream is synchronized.
    pub(crate) unsafe fn enqueue(&mut self, commands: &[Command]) -> Result<(), DeviceError> {
        // SAFETY: the caller promises the same.
        commands.iter().try_for_each(|command| unsafe { self.enqueue_one(&command.kind, &command.label) })
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub(crate) unsafe fn enqueue_one(&mut self, command: &CommandKind, label: &Label) -> Result<(), DeviceError> {
        let bases = self.bases;
        // SAFETY: the binder checked every place against the size of its base, and the loader vouched for the kernels.
        let enqueued = unsafe {
            match *command {
                CommandKind::Launch { kernel, ref extents, blocks, threads_per_block, ref scalars } => {
                    let places = &self.kernel_arguments[kernel.first_argument..][..extents.len()];
                    self.parameters.clear();
                    self.parameters.extend(places.iter().map(|&place| bases.address(place)));
                    self.parameters.extend(scalars);
                    self.stream.confine_next_launch(extents);
                    self.stream.launch(kernel.function, blocks, threads_per_block, &self.parameters)
                }
                CommandKind::Gemm(ref gemm) => self.stream.gemm(&gemm.call(bases)),
                CommandKind::Copy { from, to, size_bytes } => {
                    self.stream.copy(bases.address(from), bases.address(to), size_bytes)
                }
                CommandKind::Memset { to, byte, size_bytes } => self.stream.memset(bases.address(to), byte, size_bytes),
                CommandKind::Repeat { trips, ref body } => (0..trips).try_for_each(|_| self.enqueue(body)),
            }
        };
        enqueued.map_err(|error| error.at(&label.name))
    }

    /// Copies bytes to the host, after all earlier work.
    ///
    /// # Safety
    /// `from` was bound, for at least this size, in the program of the bases.
    pub(crate) unsafe fn download(&mut self, from: Place, to: &mut [u8]) -> Result<(), DeviceError> {
        // SAFETY: the caller vouches for the range.
        if to.is_empty() { Ok(()) } else { unsafe { self.stream.download(self.bases.address(from), to) } }
    }

    /// # Safety
    /// `to` was bound for writing, for at least this size, in the program of the bases.
    pub(crate) unsafe fn upload(&mut self, from: &[u8], to: Place) -> Result<(), DeviceError> {
        // SAFETY: the caller vouches for the range.
        if from.is_empty() { Ok(()) } else { unsafe { self.stream.upload(from, self.bases.address(to)) } }
    }
}
