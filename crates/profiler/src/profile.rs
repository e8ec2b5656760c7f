//! The passes, merged.

use std::fmt;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use executable::{ThreadRole, TracedDevice, TracedProgram};
use indexmap::IndexSet;

use crate::counting::Tally;
use crate::ops::{self, OpProfile};
use crate::timeline::Lane;
use crate::{Counter, ProfileError, output};

pub(crate) struct NamedRange {
    pub(crate) name: String,
    pub(crate) start_ns: u64,
    pub(crate) duration_ns: u64,
}

pub(crate) struct TimelinePass {
    /// The ids of the devices.
    pub(crate) devices: Range<usize>,
    pub(crate) started: Option<SystemTime>,
    pub(crate) duration: Duration,
    pub(crate) ranges: Vec<NamedRange>,
    /// The lanes of each device.
    pub(crate) lanes: Vec<Vec<Lane>>,
}

impl TimelinePass {
    pub(crate) fn new(devices: Range<usize>) -> Self {
        Self { devices, started: None, duration: Duration::ZERO, ranges: Vec::new(), lanes: Vec::new() }
    }
}

pub(crate) struct CounterPass {
    pub(crate) group: Vec<Counter>,
    /// The tallies, indexed by device and then by thunk.
    pub(crate) tallies: Vec<Vec<Tally>>,
}

/// What all passes say of one thunk on one device.
#[derive(Clone, Default)]
pub(crate) struct ThunkTotals {
    pub(crate) runs: u64,
    pub(crate) duration_ns: u64,
    /// One for each counter of the profile.
    pub(crate) counts: Vec<Option<u64>>,
}

/// The times and the counters of one process's part of an execution. It displays as a table of the slowest ops.
pub struct Profile {
    pub(crate) program: Arc<TracedProgram>,
    pub(crate) device: TracedDevice,
    pub(crate) timeline: TimelinePass,
    pub(crate) counters: Vec<Counter>,
    /// The totals, indexed by device and then by thunk.
    pub(crate) totals: Vec<Vec<ThunkTotals>>,
    pub(crate) ops: Vec<OpProfile>,
    /// For each thunk, its position in `ops`, if it ran.
    pub(crate) op_of_thunk: Vec<Option<usize>>,
    /// A line about the counters that were left out from the start.
    pub(crate) notice: Option<String>,
    /// Why some ops have no counts.
    pub(crate) gaps: IndexSet<String>,
    pass_count: usize,
}

impl Profile {
    pub(crate) fn merge(
        program: Arc<TracedProgram>,
        device: TracedDevice,
        timeline: TimelinePass,
        counted: &[CounterPass],
        notice: Option<String>,
    ) -> Result<Self, ProfileError> {
        let totals = timeline.lanes.iter().map(|lanes| time_thunks(lanes, program.thunks.len()));
        let mut totals = totals.collect::<Result<Vec<_>, _>>()?;
        let mut gaps = IndexSet::new();
        for (pass, CounterPass { group, tallies }) in (2..).zip(counted) {
            let on_each_device = totals.iter_mut().zip(tallies);
            let thunks =
                on_each_device.flat_map(|(totals, tallies)| totals.iter_mut().zip(tallies).zip(&program.thunks));
            for ((total, tally), thunk) in thunks {
                if tally.runs != total.runs {
                    let name = thunk.name.escape_debug();
                    let difference = format!("{name} ran {} times, and in the first {}", tally.runs, total.runs);
                    return Err(ProfileError::PassDiffers { pass, difference });
                }
                total.counts.extend((0..group.len()).map(|at| tally.sums.as_ref().ok().map(|sums| sums[at])));
                gaps.extend(tally.sums.clone().err());
            }
        }
        let counters: Vec<Counter> = counted.iter().flat_map(|pass| &pass.group).copied().collect();
        let (ops, op_of_thunk) = ops::of_thunks(&program, &totals, &counters);
        let pass_count = 1 + counted.len();
        Ok(Self { program, device, timeline, counters, totals, ops, op_of_thunk, notice, gaps, pass_count })
    }

    /// The ops that ran, the slowest first.
    pub fn ops(&self) -> &[OpProfile] {
        &self.ops
    }

    /// The passes that were recorded, the timeline's included.
    pub fn pass_count(&self) -> usize {
        self.pass_count
    }

    /// Writes the `.xplane.pb` file that XProf opens, with the module and its buffer plan.
    pub fn write_xspace(&self, host_name: &str, mut writer: impl Write) -> io::Result<()> {
        writer.write_all(&output::xspace(self, host_name))
    }

    /// Writes the timeline as the JSON that Perfetto and `chrome://tracing` open.
    pub fn write_trace(&self, writer: impl Write) -> io::Result<()> {
        output::write_chrome_trace(self, writer)
    }
}

/// A thunk's time is that of the thread which runs the execution. The workers' time falls within it.
fn time_thunks(lanes: &[Lane], thunk_count: usize) -> Result<Vec<ThunkTotals>, ProfileError> {
    let mut totals = vec![ThunkTotals::default(); thunk_count];
    for lane in lanes {
        for span in lane.spans.iter().chain(&lane.aggregates()) {
            let foreign = || ProfileError::PassDiffers { pass: 1, difference: "it ran another executable".into() };
            let total = totals.get_mut(span.thunk).ok_or_else(foreign)?;
            if lane.role == ThreadRole::Driver {
                total.runs += span.runs;
                total.duration_ns += span.duration_ns;
            }
        }
    }
    Ok(totals)
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        output::write_table(self, f)
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profile").field("pass_count", &self.pass_count).field("ops", &self.ops).finish_non_exhaustive()
    }
}
