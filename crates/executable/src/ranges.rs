//! A GPU's hardware counters, which are read over ranges of work and need the same work repeated in several passes.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The counts of each range take memory on the host and on the GPU, and time to decode.
const MAX_RANGES: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceCounter {
    Cycles,
    Instructions,
    CacheMisses,
    MemoryTransactions,
}

/// A device that may be able to count in ranges.
pub trait RangeProfiler: fmt::Debug + Send + Sync {
    /// How many passes these counters take together, or why they cannot be read.
    fn pass_count(&self, counters: &[DeviceCounter]) -> Result<usize, String>;
}

/// The counting on one device, through all its passes. Ranges do not nest, and every pass has the same ones.
pub trait RangeSession: Send {
    fn push_range(&mut self, number: usize) -> Result<(), String>;

    /// The work in the range must have finished.
    fn pop_range(&mut self) -> Result<(), String>;

    fn end_pass(&mut self) -> Result<(), String>;

    /// After the last pass, each range's number with one count for each counter.
    fn counts(&mut self) -> Result<Vec<(usize, Vec<u64>)>, String>;
}

/// One count for each counter, or why there are none.
type Counts = Result<Vec<u64>, String>;

/// What a profiler and a device's runtime share during the passes. Each run of a thunk is one range.
pub struct Ranges {
    counters: Vec<DeviceCounter>,
    capacity: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Only the runtime knows the device, so the session is opened with the first range.
    session: Option<Box<dyn RangeSession>>,
    /// The thunk of each run in the current pass, whether or not there was room for its range.
    thunks: Vec<usize>,
    is_in_range: bool,
}

impl Ranges {
    /// `run_count` is how many thunks one pass runs.
    pub fn new(counters: Vec<DeviceCounter>, run_count: usize) -> Self {
        Self { counters, capacity: run_count.min(MAX_RANGES), state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a range for a run of `thunk`. `open` gets the counters and the number of ranges to make room for.
    pub fn begin(
        &self,
        thunk: usize,
        open: impl FnOnce(&[DeviceCounter], usize) -> Result<Box<dyn RangeSession>, String>,
    ) -> Result<(), String> {
        let state = &mut *self.state();
        let session = match &mut state.session {
            Some(session) => session,
            none => none.insert(open(&self.counters, self.capacity)?),
        };
        if state.thunks.len() < self.capacity {
            session.push_range(state.thunks.len())?;
            state.is_in_range = true;
        }
        state.thunks.push(thunk);
        Ok(())
    }

    /// Ends the range that is open, if one is.
    pub fn end(&self) -> Result<(), String> {
        let state = &mut *self.state();
        let is_in_range = std::mem::take(&mut state.is_in_range);
        state.session.as_mut().filter(|_| is_in_range).map_or(Ok(()), |session| session.pop_range())
    }

    /// Ends a pass other than the last.
    pub fn end_pass(&self) -> Result<(), String> {
        let state = &mut *self.state();
        state.thunks.clear();
        state.session.as_mut().map_or(Ok(()), |session| session.end_pass())
    }

    /// Ends the last pass, and returns for each run its thunk and its counts.
    pub fn finish(&self) -> Result<Vec<(usize, Counts)>, String> {
        let State { session, thunks, .. } = std::mem::take(&mut *self.state());
        let Some(mut session) = session else { return Ok(Vec::new()) };
        session.end_pass()?;
        let mut counts: HashMap<_, _> = session.counts()?.into_iter().collect();
        let missing = |number| match number < self.capacity {
            true => "the GPU dropped some of its ranges".to_owned(),
            false => format!("a GPU counts in the first {MAX_RANGES} kernels of a pass"),
        };
        let of_run = |(number, thunk)| (thunk, counts.remove(&number).ok_or_else(|| missing(number)));
        Ok(thunks.into_iter().enumerate().map(of_run).collect())
    }
}
