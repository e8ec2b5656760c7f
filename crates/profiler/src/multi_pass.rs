//! The interface of a profiler that needs an execution repeated, and the order of its calls.

use crate::{Profile, ProfileError};

/// Measures an execution that the caller repeats, with the same arguments, for as long as more passes are needed.
///
/// A call out of order is an error, and changes nothing. Only Helio implements this trait.
pub trait MultiPassProfiler: executable::Sealed {
    /// Whether another pass is to be started.
    fn needs_more_passes(&self) -> bool;

    /// Starts a pass. This is allowed between passes, while more are needed.
    fn start_pass(&mut self) -> Result<(), ProfileError>;

    /// Names a stretch of the pass. Ranges nest.
    fn push_range(&mut self, name: &str) -> Result<(), ProfileError>;

    /// Ends the innermost range.
    fn pop_range(&mut self) -> Result<(), ProfileError>;

    /// Ends the pass. This is allowed once every range has ended.
    fn stop_pass(&mut self) -> Result<(), ProfileError>;

    /// Merges the passes. Allowed once, after the last of them.
    fn collect(&mut self) -> Result<Profile, ProfileError>;
}

#[derive(Debug)]
pub(crate) struct Order {
    passes_left: usize,
    state: State,
}

#[derive(Clone, Copy, Debug)]
enum State {
    BetweenPasses,
    InPass { open_ranges: usize },
    Collected,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Call {
    StartPass,
    PushRange,
    PopRange,
    StopPass,
    Trace,
    Collect,
}

impl Order {
    pub(crate) fn new(pass_count: usize) -> Self {
        Self { passes_left: pass_count, state: State::BetweenPasses }
    }

    pub(crate) fn needs_more_passes(&self) -> bool {
        self.passes_left > 0
    }

    pub(crate) fn accept(&mut self, call: Call) -> Result<(), ProfileError> {
        self.state = self.after(call)?;
        self.passes_left -= usize::from(matches!(call, Call::StartPass));
        Ok(())
    }

    pub(crate) fn check(&self, call: Call) -> Result<(), ProfileError> {
        self.after(call).map(drop)
    }

    fn after(&self, call: Call) -> Result<State, ProfileError> {
        use {Call::*, State::*};
        let when = match (self.state, call) {
            (Collected, _) => "after `collect`",
            (BetweenPasses, StartPass) if self.passes_left == 0 => "although no more passes are needed",
            (BetweenPasses, StartPass) => return Ok(InPass { open_ranges: 0 }),
            (BetweenPasses, Collect) if self.passes_left > 0 => "although more passes are needed",
            (BetweenPasses, Collect) => return Ok(Collected),
            (BetweenPasses, PushRange | PopRange | StopPass | Trace) => "outside a pass",
            (InPass { .. }, StartPass | Collect) => "during a pass",
            (InPass { .. }, Trace) => return Ok(self.state),
            (InPass { open_ranges }, PushRange) => return Ok(InPass { open_ranges: open_ranges + 1 }),
            (InPass { open_ranges: 0 }, PopRange) => "outside a range",
            (InPass { open_ranges }, PopRange) => return Ok(InPass { open_ranges: open_ranges - 1 }),
            (InPass { open_ranges: 0 }, StopPass) => return Ok(BetweenPasses),
            (InPass { .. }, StopPass) => "inside a range",
        };
        let call = match call {
            StartPass => "start_pass",
            PushRange => "push_range",
            PopRange => "pop_range",
            StopPass => "stop_pass",
            Trace => "trace",
            Collect => "collect",
        };
        Err(ProfileError::OutOfOrder { call, when })
    }
}
