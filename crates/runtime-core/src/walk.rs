//! The walker, which runs bound thunks in order and follows their control flow on every platform.

use std::ptr;

use executable::{Communicator, ExecuteError, ExecuteOptions, Observer, StopFlag, Underway};

use crate::{BoundCollective, BoundKind, BoundThunk, Label, Place};

/// The error is boxed so that the result of the usual case fits in a register.
type Result<T = ()> = std::result::Result<T, Box<ExecuteError>>;

/// How a platform carries out leaf thunks during one execution. `label` is that of the thunk being run.
///
/// The unsafe methods share one requirement: their operations and places were bound, for the sizes given, in the
/// program whose execution this runner was made for.
#[expect(clippy::missing_safety_doc, reason = "the requirement is stated once, above")]
pub trait Runner {
    /// The bound form of the platform's own operations.
    type Op;

    unsafe fn run(&mut self, op: &Self::Op, label: &Label) -> Result;

    unsafe fn copy(&mut self, from: Place, to: Place, size_bytes: usize, label: &Label) -> Result;

    /// Carries out a collective. `communicator` is `None` if the run has only this device.
    unsafe fn exchange(
        &mut self,
        collective: &BoundCollective,
        communicator: Option<&dyn Communicator>,
        label: &Label,
    ) -> Result;

    /// Starts a collective, which must be finished or dropped before the execution ends. A platform that cannot overlap
    /// it with other thunks carries it out at once, and returns `None`.
    unsafe fn start_exchange<'a>(
        &mut self,
        collective: &'a BoundCollective,
        communicator: Option<&'a dyn Communicator>,
        label: &'a Label,
    ) -> Result<Option<Box<dyn Underway + 'a>>> {
        // SAFETY: the caller promises the same.
        unsafe { self.exchange(collective, communicator, label) }.map(|()| None)
    }

    /// Brings a few bytes to the host, once all earlier work is done.
    unsafe fn read<const BYTES: usize>(&mut self, from: Place, label: &Label) -> Result<[u8; BYTES]>;

    unsafe fn write(&mut self, from: &[u8], to: Place, label: &Label) -> Result;

    /// Starts to measure a leaf thunk for the execution's tracer. It is called only if there is a tracer.
    fn begin_trace(&mut self, leaf_number: usize, label: &Label) -> Result;

    fn end_trace(&mut self, leaf_number: usize, label: &Label) -> Result;

    /// Waits for the thunk, and calls [`Observer::finish`] with its outputs if the observer wants them.
    unsafe fn report(&mut self, observer: &dyn Observer, label: &Label) -> Result;
}

/// Runs a whole program, and fails as soon as the stop flag of `options` is seen raised.
///
/// # Safety
/// `runner` was made for an execution of the program that `thunks` were bound from.
#[inline]
pub unsafe fn run_thunks<R: Runner>(
    thunks: &[BoundThunk<R::Op>],
    runner: &mut R,
    options: &ExecuteOptions,
    communicator: Option<&dyn Communicator>,
) -> Result {
    let mut walker = Walker { runner, options, communicator, stop: options.stop_flag(), underway: Vec::new() };
    // SAFETY: the caller promises the same.
    let outcome = unsafe {
        match options.observer().is_some() || options.tracer().is_some() {
            true => walker.sequence::<true>(thunks),
            false => walker.sequence::<false>(thunks),
        }
    };
    if let Err(error) = outcome {
        // Giving up a collective leaves the devices' messages out of step, so nobody may go on.
        communicator.filter(|_| !walker.underway.is_empty()).inspect(|communicator| communicator.fail(&error));
        return Err(error);
    }
    // The last kernel may have returned early because of the flag.
    walker.stop.check()
}

struct Walker<'a, R> {
    runner: &'a mut R,
    options: &'a ExecuteOptions,
    communicator: Option<&'a dyn Communicator>,
    stop: &'a StopFlag,
    /// The overlapped collectives that have not been awaited.
    underway: Vec<(&'a Label, Box<dyn Underway + 'a>)>,
}

impl<'a, R: Runner> Walker<'a, R> {
    /// `WATCHED` says whether there is an observer or a tracer. It is a constant so that other executions do not pay
    /// for the test. A watched execution overlaps nothing, so that each thunk has a time and outputs of its own.
    ///
    /// # Safety
    /// As for [`run_thunks`].
    unsafe fn sequence<const WATCHED: bool>(&mut self, thunks: &'a [BoundThunk<R::Op>]) -> Result {
        let stop = self.stop;
        for BoundThunk { kind, label } in thunks {
            // A kernel that was stopped leaves unfinished outputs, which no custom call or collective may see.
            stop.check()?;
            if WATCHED {
                if matches!(kind, BoundKind::Await) {
                    continue;
                }
                self.before(label)?;
            }
            // SAFETY: the validator bound each place for the size that is used here, and the caller vouches for the runner.
            unsafe {
                match *kind {
                    BoundKind::Op(ref op) => self.runner.run(op, label)?,
                    BoundKind::Copy { from, to, size_bytes } => self.runner.copy(from, to, size_bytes, label)?,
                    BoundKind::Collective(ref collective) if collective.is_overlapped && !WATCHED => {
                        self.start(collective, label)?
                    }
                    BoundKind::Await => self.finish(label)?,
                    BoundKind::Collective(ref collective) => {
                        self.runner.exchange(collective, self.communicator, label)?
                    }
                    BoundKind::DeviceId { id, num_partitions, output } => {
                        self.runner.write(&id.of(self.communicator, num_partitions).to_le_bytes(), output, label)?
                    }
                    BoundKind::RngState { output } => {
                        let state = self.options.initial_rng_state(self.communicator);
                        self.runner.write(&state.to_le_bytes(), output, label)?
                    }
                    BoundKind::While { ref condition, predicate, ref body } => loop {
                        self.sequence::<WATCHED>(condition)?;
                        if self.runner.read(predicate, label)? == [0] {
                            break;
                        }
                        // The condition and the body may both be empty, and then check nothing.
                        stop.check()?;
                        self.sequence::<WATCHED>(body)?;
                    },
                    BoundKind::Repeat { trips, ref body } => {
                        for _ in 0..trips {
                            self.sequence::<WATCHED>(body)?;
                        }
                    }
                    BoundKind::Conditional { index, ref branches } => {
                        // Read without its sign, a negative index is out of range too.
                        let index = u32::from_le_bytes(self.runner.read(index, label)?) as usize;
                        self.sequence::<WATCHED>(&branches[index.min(branches.len() - 1)])?;
                    }
                }
                if WATCHED {
                    self.after(label)?;
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`run_thunks`].
    #[inline(never)]
    unsafe fn start(&mut self, collective: &'a BoundCollective, label: &'a Label) -> Result {
        // SAFETY: the caller vouches for the runner, and the walker drops the exchange if it does not finish it.
        let started = unsafe { self.runner.start_exchange(collective, self.communicator, label) }?;
        self.underway.extend(started.map(|exchange| (label, exchange)));
        Ok(())
    }

    #[inline(never)]
    fn finish(&mut self, label: &Label) -> Result {
        let Some(position) = self.underway.iter().position(|started| ptr::eq(started.0, label)) else { return Ok(()) };
        self.underway.swap_remove(position).1.finish().map_err(|error| Box::new(error.into()))
    }

    #[inline(never)]
    fn before(&mut self, label: &Label) -> Result {
        if let Some(observer) = self.options.observer() {
            observer.start(&label.name);
        }
        self.traced_number(label).map_or(Ok(()), |number| self.runner.begin_trace(number, label))
    }

    /// # Safety
    /// As for [`run_thunks`].
    #[inline(never)]
    unsafe fn after(&mut self, label: &Label) -> Result {
        if let Some(number) = self.traced_number(label) {
            self.runner.end_trace(number, label)?;
        }
        // SAFETY: the validator bound the label's outputs, and the caller vouches for the runner.
        self.options.observer().map_or(Ok(()), |observer| unsafe { self.runner.report(observer, label) })
    }

    fn traced_number(&self, label: &Label) -> Option<usize> {
        label.leaf_number.filter(|_| self.options.tracer().is_some())
    }
}
