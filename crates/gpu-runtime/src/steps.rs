//! Thunks in their validated form, and the loop that runs them.

use std::sync::Arc;
use std::{mem, slice};

use executable::{Communicator, DeviceId, ExecuteError, ExecuteOptions};

use crate::LoadError;
use crate::collective::CollectiveThunk;
use crate::commands::{Command, CommandKind, Queue, call_count};
use crate::custom_call::{Callees, CustomCallThunk};
use crate::error::Invalid;
use crate::gemm::BoundGemm;
use crate::graphs::Graph;
use crate::label::Label;
use crate::places::{Access, Binder, Place};
use crate::program::{Thunk, ThunkKind};
use crate::tracing::{Traced, Tracing};

/// Bounds the recursion over loops and conditionals.
const MAX_NESTING: usize = 512;

/// A shorter run of commands is enqueued directly. Neither of these two has been tuned on hardware.
const MIN_GRAPH_CALLS: u64 = 3;
/// A counted loop is unrolled up to this many calls, so that one replay makes many trips.
const MAX_UNROLLED_CALLS: u64 = 128;

pub(crate) enum Step {
    /// A run of thunks for which the host does not wait, with the index of its graph if it is worth one.
    Commands {
        commands: Vec<Command>,
        graph: Option<usize>,
    },
    Repeat {
        trips: u64,
        body: Vec<Step>,
    },
    Host(Label, HostStep),
}

/// A thunk in which the host has a part.
pub(crate) enum HostStep {
    CustomCall(Box<CustomCallThunk>),
    Collective(Box<CollectiveThunk>),
    DeviceId { id: DeviceId, num_partitions: usize, output: Place },
    RngState { output: Place },
    While { condition: Vec<Step>, predicate: Place, body: Vec<Step> },
    Conditional { index: Place, branches: Vec<Vec<Step>> },
}

/// Steps that are being built, and the commands after the last of them.
#[derive(Default)]
struct Sequence {
    steps: Vec<Step>,
    commands: Vec<Command>,
}

pub(crate) struct StepBuilder<'a> {
    pub(crate) binder: Binder<'a>,
    pub(crate) callees: Callees<'a>,
    pub(crate) graph_count: usize,
    /// The thunks so far that contain no others.
    pub(crate) traced_count: usize,
}

impl StepBuilder<'_> {
    pub(crate) fn build(&mut self, thunks: &[Thunk], nesting: usize) -> Result<Vec<Step>, LoadError> {
        let sequence = self.sequence(thunks, nesting)?;
        Ok(self.finish(sequence))
    }

    fn sequence(&mut self, thunks: &[Thunk], nesting: usize) -> Result<Sequence, LoadError> {
        let mut sequence = Sequence::default();
        for thunk @ Thunk { name, kind } in thunks {
            if nesting > MAX_NESTING {
                return Err(
                    Invalid(format!("it is inside more than {MAX_NESTING} loops and conditionals")).of_thunk(name)
                );
            }
            let mut inner = Vec::new();
            match kind {
                ThunkKind::Repeat { trips, body } => {
                    let body = self.sequence(body, nesting + 1)?;
                    self.add_repeat(name, *trips, body, &mut sequence);
                    continue;
                }
                ThunkKind::While { condition, body, .. } => {
                    for thunks in [condition, body] {
                        inner.push(self.build(thunks, nesting + 1)?);
                    }
                }
                ThunkKind::Conditional { branches, .. } => {
                    for thunks in branches {
                        inner.push(self.build(thunks, nesting + 1)?);
                    }
                }
                _ => {}
            }
            self.add(thunk, inner, &mut sequence)?;
        }
        Ok(sequence)
    }

    /// Adds a thunk whose `inner` sequences are built. Not inlined, so that the frames of the recursion stay small.
    #[inline(never)]
    fn add(&mut self, thunk: &Thunk, mut inner: Vec<Vec<Step>>, sequence: &mut Sequence) -> Result<(), LoadError> {
        let is_kernel = matches!(thunk.kind, ThunkKind::Kernel(_));
        let traced = (!thunk.kind.has_inner_thunks()).then_some(Traced { number: self.traced_count, is_kernel });
        self.traced_count += usize::from(traced.is_some());
        let (binder, locate) = (&self.binder, |invalid: Invalid| invalid.of_thunk(&thunk.name));
        let label = || Label::new(thunk, traced, binder).map_err(locate);
        let mut add_command = |kind: Result<Option<CommandKind>, Invalid>| {
            if let Some(kind) = kind.map_err(locate)? {
                sequence.commands.push(Command { label: label()?, kind });
            }
            Ok(())
        };
        let step = match &thunk.kind {
            ThunkKind::Kernel(launch) => return add_command(CommandKind::launch(launch, binder)),
            ThunkKind::Gemm(gemm) => {
                return add_command(BoundGemm::new(gemm, binder).map(|gemm| Some(CommandKind::Gemm(gemm.into()))));
            }
            ThunkKind::Copy { from, to } => return add_command(CommandKind::copy(*from, *to, binder)),
            ThunkKind::Memset { to, byte } => return add_command(CommandKind::memset(*to, *byte, binder)),
            ThunkKind::CustomCall(call) => {
                HostStep::CustomCall(CustomCallThunk::new(thunk.name.clone(), call, binder, &self.callees)?.into())
            }
            ThunkKind::Collective(collective) => {
                HostStep::Collective(CollectiveThunk::new(collective, binder).map_err(locate)?.into())
            }
            &ThunkKind::RngState { output } => {
                HostStep::RngState { output: binder.bytes(output, Access::Write, size_of::<u128>()).map_err(locate)? }
            }
            &ThunkKind::DeviceId { id, output } => {
                let output = binder.bytes(output, Access::Write, size_of::<u32>()).map_err(locate)?;
                HostStep::DeviceId { id, num_partitions: binder.signature().num_partitions(), output }
            }
            ThunkKind::While { predicate, .. } => {
                let predicate = binder.bytes(*predicate, Access::Read, 1).map_err(locate)?;
                let (body, condition) = (inner.remove(1), inner.remove(0));
                HostStep::While { condition, predicate, body }
            }
            ThunkKind::Conditional { .. } if inner.is_empty() => {
                return Err(locate(Invalid("it has no branch".into())));
            }
            ThunkKind::Conditional { index, .. } => {
                let index = binder.bytes(*index, Access::Read, size_of::<i32>()).map_err(locate)?;
                HostStep::Conditional { index, branches: inner }
            }
            ThunkKind::Repeat { .. } => unreachable!("`sequence` handles it"),
        };
        self.add_step(Step::Host(label()?, step), sequence);
        Ok(())
    }

    #[inline(never)]
    fn add_repeat(&mut self, name: &str, trips: u64, body: Sequence, sequence: &mut Sequence) {
        if !body.steps.is_empty() {
            let body = self.finish(body);
            return self.add_step(Step::Repeat { trips, body }, sequence);
        }
        let Some(unrolled_trips) = MAX_UNROLLED_CALLS.checked_div(call_count(&body.commands)) else { return };
        let (unrolled_trips, body) = (unrolled_trips.max(1), Arc::<[Command]>::from(body.commands));
        let repeat = |trips| Command {
            label: Label::without_outputs(name),
            kind: CommandKind::Repeat { trips, body: body.clone() },
        };
        let mut remaining_trips = trips;
        if trips > unrolled_trips {
            let body = self.finish(Sequence { steps: Vec::new(), commands: vec![repeat(unrolled_trips)] });
            self.add_step(Step::Repeat { trips: trips / unrolled_trips, body }, sequence);
            remaining_trips %= unrolled_trips;
        }
        sequence.commands.extend((remaining_trips > 0).then(|| repeat(remaining_trips)));
    }

    fn add_step(&mut self, step: Step, sequence: &mut Sequence) {
        sequence.steps = self.finish(mem::take(sequence));
        sequence.steps.push(step);
    }

    fn finish(&mut self, Sequence { mut steps, commands }: Sequence) -> Vec<Step> {
        if !commands.is_empty() {
            let graph = (call_count(&commands) >= MIN_GRAPH_CALLS).then_some(self.graph_count);
            self.graph_count += usize::from(graph.is_some());
            steps.push(Step::Commands { commands, graph });
        }
        steps
    }
}

/// One execution in progress.
pub(crate) struct Run<'a> {
    pub(crate) queue: Queue<'a>,
    pub(crate) graphs: &'a mut [Graph],
    pub(crate) options: &'a ExecuteOptions,
    pub(crate) communicator: Option<&'a dyn Communicator>,
    pub(crate) tracing: Option<Tracing<'a>>,
}

impl Run<'_> {
    /// # Safety
    /// The queue's kernels and bases are those of the steps' program, and live until its stream is synchronized. The
    /// graphs are those of this program, these bases and this stream.
    pub(crate) unsafe fn steps(&mut self, steps: &[Step]) -> Result<(), Box<ExecuteError>> {
        let is_watched = self.options.observer().is_some() || self.tracing.is_some();
        for step in steps {
            // SAFETY: each place was bound for the size that is used here, and the caller vouches for the rest.
            unsafe {
                match step {
                    Step::Commands { commands, .. } if is_watched => self.watched_commands(commands)?,
                    Step::Commands { commands, graph } => self.commands(commands, *graph)?,
                    Step::Repeat { trips, body } => {
                        for _ in 0..*trips {
                            self.steps(body)?;
                        }
                    }
                    Step::Host(label, step) => {
                        self.start(label)?;
                        self.host_step(&label.name, step)?;
                        self.finish(label)?;
                    }
                }
            }
        }
        Ok(())
    }

    unsafe fn host_step(&mut self, name: &str, step: &HostStep) -> Result<(), Box<ExecuteError>> {
        // SAFETY: as for `steps`.
        unsafe {
            match step {
                HostStep::CustomCall(call) => call.run(&mut self.queue, self.options),
                HostStep::Collective(collective) => collective.run(name, &mut self.queue, self.communicator),
                HostStep::DeviceId { id, num_partitions, output } => {
                    let bytes = id.of(self.communicator, *num_partitions).to_le_bytes();
                    self.queue.upload(&bytes, *output).map_err(|error| Box::new(error.at(name).into()))
                }
                HostStep::RngState { output } => {
                    let bytes = self.options.initial_rng_state(self.communicator).to_le_bytes();
                    self.queue.upload(&bytes, *output).map_err(|error| Box::new(error.at(name).into()))
                }
                HostStep::While { condition, predicate, body } => loop {
                    self.steps(condition)?;
                    if self.read(name, *predicate)? == [0] {
                        return Ok(());
                    }
                    self.steps(body)?;
                },
                HostStep::Conditional { index, branches } => {
                    let index = u32::from_le_bytes(self.read(name, *index)?) as usize;
                    self.steps(&branches[index.min(branches.len() - 1)])
                }
            }
        }
    }

    /// One at a time, without graphs.
    #[inline(never)]
    unsafe fn watched_commands(&mut self, commands: &[Command]) -> Result<(), Box<ExecuteError>> {
        // SAFETY: as for `steps`.
        commands.iter().try_for_each(|command| unsafe {
            if let CommandKind::Repeat { trips, body } = &command.kind {
                return (0..*trips).try_for_each(|_| self.watched_commands(body));
            }
            self.start(&command.label)?;
            self.commands(slice::from_ref(command), None)?;
            self.finish(&command.label)
        })
    }

    #[inline(never)]
    fn start(&mut self, label: &Label) -> Result<(), Box<ExecuteError>> {
        self.options.observer().inspect(|observer| observer.start(&label.name));
        let (Some(tracing), Some(_)) = (&mut self.tracing, label.traced) else { return Ok(()) };
        tracing.begin(self.queue.stream).map_err(|error| Box::new(error.at(&label.name).into()))
    }

    #[inline(never)]
    unsafe fn finish(&mut self, label: &Label) -> Result<(), Box<ExecuteError>> {
        if let (Some(tracing), Some(thunk)) = (&mut self.tracing, label.traced) {
            tracing.end(thunk, self.queue.stream).map_err(|error| Box::new(error.at(&label.name).into()))?;
        }
        // SAFETY: as for `steps`.
        self.options.observer().map_or(Ok(()), |observer| unsafe { label.finish(observer, &mut self.queue) })
    }

    #[inline(never)]
    unsafe fn commands(&mut self, commands: &[Command], graph: Option<usize>) -> Result<(), Box<ExecuteError>> {
        // SAFETY: as for `steps`.
        let enqueued = unsafe {
            match graph {
                Some(graph) => self.graphs[graph].enqueue(commands, &mut self.queue),
                None => self.queue.enqueue(commands),
            }
        };
        enqueued.map_err(|error| Box::new(error.into()))
    }

    #[inline(never)]
    unsafe fn read<const BYTES: usize>(&mut self, name: &str, from: Place) -> Result<[u8; BYTES], Box<ExecuteError>> {
        let mut bytes = [0; BYTES];
        // SAFETY: as for `steps`.
        unsafe { self.queue.download(from, &mut bytes) }.map_err(|error| Box::new(error.at(name).into()))?;
        Ok(bytes)
    }
}
