//! Carries out leaf thunks on the CPU.

use std::{ptr, slice};

use executable::{Communicator, ExecuteError, Leakable, Observer, ThreadRole, Tracer, Underway};
use runtime_core::{BoundCollective, Label, Place, Runner};

use crate::addresses::{Addresses, Pointer};
use crate::ops::BoundOp;
use crate::team::Team;
use crate::workspace::StackSpace;

/// A parallel copy is divided in units of this size, so that each piece is aligned like the whole.
const COPY_UNIT_BYTES: usize = 4096;
const COPY_GRAIN_UNITS: usize = 16;

type Result<T = ()> = std::result::Result<T, Box<ExecuteError>>;

/// One execution in progress. Each base of `addresses` points to an allocation of the size that the binder checked
/// against, and the team has the scratch that the program's routines asked for. The unsafe blocks below rely on both.
pub(crate) struct CpuRunner<'r, 'a> {
    pub(crate) addresses: Addresses<'r>,
    pub(crate) team: &'r mut Team<'a>,
    pub(crate) tracer: Option<&'a dyn Tracer>,
    /// Lets a collective use the execution's memory directly, which must be leaked if the collective never finishes. It
    /// is absent if some of that memory is the caller's.
    pub(crate) leakable: Option<&'r Leakable>,
}

impl CpuRunner<'_, '_> {
    /// The input and the output of a collective, and the offer to leak them unless one may be on the stack.
    ///
    /// # Safety
    /// As for [`Runner::exchange`]. Nothing else writes the input or touches the output while the slices live.
    unsafe fn memory_of<'m>(&self, collective: &BoundCollective) -> (&'m [u8], &'m mut [u8], Option<&Leakable>) {
        let &BoundCollective { input, input_bytes, output, output_bytes, .. } = collective;
        let leakable = self.leakable.filter(|_| input_bytes.min(output_bytes) > size_of::<StackSpace>());
        // SAFETY: the validator checked the bounds of both slices, and that they do not overlap.
        unsafe {
            let input = slice::from_raw_parts(self.addresses.get(input).0, input_bytes);
            (input, slice::from_raw_parts_mut(self.addresses.get(output).0, output_bytes), leakable)
        }
    }

    /// # Safety
    /// As for [`Runner::run`].
    #[inline(never)]
    unsafe fn run_any(&mut self, op: &BoundOp, label: &Label) -> Result {
        let addresses = self.addresses;
        // SAFETY: the binder checked the bounds and the overlap of each slice, and its alignment wherever the program
        // states an element type or an alignment. The team gives each item to one thread.
        unsafe {
            match *op {
                BoundOp::SerialKernel { kernel, items } => addresses.call(kernel, [0, items], [0, 0]),
                BoundOp::ParallelKernel { kernel, items, grain } => {
                    self.team.for_ranges(items, grain, move |items, _| {
                        addresses.call(kernel, [items.start, items.end], [0, 0])
                    })
                }
                BoundOp::Routine(ref routine) => routine.run(addresses, self.team),
                BoundOp::CustomCall(ref call) => call.run(&label.name, addresses, self.team)?,
            }
        }
        Ok(())
    }
}

impl Runner for CpuRunner<'_, '_> {
    type Op = BoundOp;

    /// A small kernel takes only a few nanoseconds, so its call is inlined into the walker, and nothing else is.
    #[inline(always)]
    unsafe fn run(&mut self, op: &BoundOp, label: &Label) -> Result {
        // SAFETY: the caller promises the same.
        let BoundOp::SerialKernel { kernel, items } = *op else { return unsafe { self.run_any(op, label) } };
        // SAFETY: as in `run_any`.
        unsafe { self.addresses.call(kernel, [0, items], [0, 0]) };
        Ok(())
    }

    #[inline]
    unsafe fn copy(&mut self, from: Place, to: Place, size_bytes: usize, _: &Label) -> Result {
        // SAFETY: the validator checked the bounds of both slices, and that they do not overlap.
        unsafe { copy(self.addresses.get(from), self.addresses.get(to), size_bytes, self.team) };
        Ok(())
    }

    #[inline(never)]
    unsafe fn exchange(
        &mut self,
        collective: &BoundCollective,
        communicator: Option<&dyn Communicator>,
        label: &Label,
    ) -> Result {
        // SAFETY: the caller promises the same, and no other thunk runs meanwhile.
        let (input, output, leakable) = unsafe { self.memory_of(collective) };
        let outcome = collective.exchange.run(&label.name, communicator, input, output, leakable);
        outcome.map_err(|error| Box::new(error.into()))
    }

    unsafe fn start_exchange<'a>(
        &mut self,
        collective: &'a BoundCollective,
        communicator: Option<&'a dyn Communicator>,
        label: &'a Label,
    ) -> Result<Option<Box<dyn Underway + 'a>>> {
        // SAFETY: the caller ends the exchange within the execution. Whoever loaded the program vouched that the kernels
        // which it overlaps keep off its slices, and the validator checked that of the other thunks.
        unsafe {
            let Some(communicator) = communicator.filter(|_| collective.output_bytes > 0) else {
                return self.exchange(collective, communicator, label).map(|()| None);
            };
            let (input, output, leakable) = self.memory_of(collective);
            let started = communicator.start(&label.name, &collective.exchange, input, output, leakable);
            let mut started = started.map_err(ExecuteError::from)?;
            started.continue_in_background();
            Ok(Some(started))
        }
    }

    #[inline]
    unsafe fn read<const BYTES: usize>(&mut self, from: Place, _: &Label) -> Result<[u8; BYTES]> {
        // SAFETY: the place was bound for this size.
        Ok(unsafe { *self.addresses.get(from).at(0) })
    }

    unsafe fn write(&mut self, from: &[u8], to: Place, _: &Label) -> Result {
        // SAFETY: the place was bound for writing this size.
        unsafe { self.addresses.get(to).0.copy_from_nonoverlapping(from.as_ptr(), from.len()) };
        Ok(())
    }

    fn begin_trace(&mut self, leaf_number: usize, _: &Label) -> Result {
        self.team.traced = self.tracer.map(|tracer| (tracer, leaf_number));
        self.tracer.inspect(|tracer| tracer.begin(ThreadRole::Driver));
        Ok(())
    }

    fn end_trace(&mut self, leaf_number: usize, _: &Label) -> Result {
        self.tracer.inspect(|tracer| tracer.end(leaf_number));
        Ok(())
    }

    unsafe fn report(&mut self, observer: &dyn Observer, label: &Label) -> Result {
        // SAFETY: each output was bound for its size, and nothing writes between two thunks.
        let bytes =
            |&(place, size_bytes): &_| unsafe { slice::from_raw_parts(self.addresses.get(place).0, size_bytes) };
        let outputs: Vec<&[u8]> = label.outputs.iter().filter(|_| observer.wants_outputs()).map(bytes).collect();
        observer.finish(&label.name, &outputs);
        Ok(())
    }
}

/// Copies bytes, in parallel if there are many.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
pub(crate) unsafe fn copy(from: Pointer, to: Pointer, size_bytes: usize, team: &mut Team<'_>) {
    // SAFETY: the caller vouches for the whole, and the pieces are disjoint parts of it.
    let copy =
        move |start, end: usize| unsafe { ptr::copy_nonoverlapping(from.at::<u8>(start), to.at(start), end - start) };
    let units = size_bytes.div_ceil(COPY_UNIT_BYTES);
    if units < 2 * COPY_GRAIN_UNITS {
        return copy(0, size_bytes);
    }
    team.for_ranges(units, COPY_GRAIN_UNITS, move |units, _| {
        copy(units.start * COPY_UNIT_BYTES, size_bytes.min(units.end * COPY_UNIT_BYTES));
    });
}
