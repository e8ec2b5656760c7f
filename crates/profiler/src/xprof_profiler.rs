//! The profiler of CPU and GPU executables.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use executable::{ExecuteOptions, TracedDevice, TracedProgram, Tracer};

use crate::counting::CountingTracer;
use crate::multi_pass::{Call, Order};
use crate::plan::CounterSchedule;
use crate::profile::{CounterPass, NamedRange, TimelinePass};
use crate::ranges::RangeTracer;
use crate::timeline::{Lane, TimelineTracer, nanoseconds};
use crate::{MultiPassProfiler, Profile, ProfileError, ProfileOptions};

/// Takes a timeline in its first pass, and reads one group of counters in each of the others.
///
/// During a pass, execute with the options that [`trace`](Self::trace) returns.
pub struct XProfProfiler {
    program: Arc<TracedProgram>,
    device: TracedDevice,
    plan: CounterSchedule,
    order: Order,
    pass: Option<Pass>,
    timeline: TimelinePass,
    counted: Vec<CounterPass>,
    /// One for each GPU that counts in ranges, from the end of the timeline on.
    range_tracers: Vec<Arc<RangeTracer>>,
}

/// There is one tracer for each device.
enum Pass {
    Timeline { origin: Instant, open_ranges: Vec<usize>, tracers: Vec<Arc<TimelineTracer>> },
    Counters(Vec<Arc<CountingTracer>>),
    Ranges,
}

impl XProfProfiler {
    /// Settles the passes. `devices` are the ids of those that this process runs.
    #[doc(hidden)]
    pub fn new(
        program: TracedProgram,
        device: TracedDevice,
        devices: Range<usize>,
        options: &ProfileOptions,
    ) -> Result<Self, ProfileError> {
        let plan = CounterSchedule::new(options, &device)?;
        Ok(Self::with_plan(program, device, devices, plan))
    }

    pub(crate) fn with_plan(
        program: TracedProgram,
        device: TracedDevice,
        devices: Range<usize>,
        plan: CounterSchedule,
    ) -> Self {
        let (order, timeline) = (Order::new(1 + plan.groups.len()), TimelinePass::new(devices));
        let (counted, range_tracers) = Default::default();
        Self { program: Arc::new(program), device, plan, order, pass: None, timeline, counted, range_tracers }
    }

    /// One line about the counters that are left out, if any are.
    pub fn notice(&self) -> Option<&str> {
        self.plan.notice.as_deref()
    }

    /// Returns `options` with which an execution is recorded in the current pass. `local_index` is the position of its
    /// device among those of this process, so zero if there is only one.
    pub fn trace(&self, local_index: usize, options: ExecuteOptions) -> Result<ExecuteOptions, ProfileError> {
        self.order.check(Call::Trace)?;
        let tracer = match self.pass.as_ref().expect("the order allows this only in a pass") {
            Pass::Timeline { tracers, .. } => tracers.get(local_index).map(|tracer| tracer.clone() as Arc<dyn Tracer>),
            Pass::Counters(tracers) => tracers.get(local_index).map(|tracer| tracer.clone() as Arc<dyn Tracer>),
            Pass::Ranges => self.range_tracers.get(local_index).map(|tracer| tracer.clone() as Arc<dyn Tracer>),
        };
        let unknown = ProfileError::OutOfOrder { call: "trace", when: "for a device that this process does not run" };
        Ok(options.with_tracer(tracer.ok_or(unknown)?))
    }
}

impl executable::Sealed for XProfProfiler {}

impl MultiPassProfiler for XProfProfiler {
    fn needs_more_passes(&self) -> bool {
        self.order.needs_more_passes()
    }

    fn start_pass(&mut self) -> Result<(), ProfileError> {
        self.order.accept(Call::StartPass)?;
        let (devices, thunk_count) = (self.timeline.devices.clone(), self.program.thunks.len());
        self.pass = Some(if self.timeline.started.is_none() {
            self.timeline.started = Some(SystemTime::now());
            let origin = Instant::now();
            let tracers = devices.map(|_| Arc::new(TimelineTracer::new(origin, thunk_count))).collect();
            Pass::Timeline { origin, open_ranges: Vec::new(), tracers }
        } else if !self.range_tracers.is_empty() {
            Pass::Ranges
        } else {
            let group = &self.plan.groups[self.counted.len()];
            Pass::Counters(devices.map(|_| Arc::new(CountingTracer::new(group.clone(), thunk_count))).collect())
        });
        Ok(())
    }

    fn push_range(&mut self, name: &str) -> Result<(), ProfileError> {
        self.order.accept(Call::PushRange)?;
        if let Some(Pass::Timeline { origin, open_ranges, .. }) = &mut self.pass {
            open_ranges.push(self.timeline.ranges.len());
            let start_ns = nanoseconds(origin.elapsed());
            self.timeline.ranges.push(NamedRange { name: name.to_owned(), start_ns, duration_ns: 0 });
        }
        Ok(())
    }

    fn pop_range(&mut self) -> Result<(), ProfileError> {
        self.order.accept(Call::PopRange)?;
        if let Some(Pass::Timeline { origin, open_ranges, .. }) = &mut self.pass {
            let range = &mut self.timeline.ranges[open_ranges.pop().expect("the order allows this only in a range")];
            range.duration_ns = nanoseconds(origin.elapsed()) - range.start_ns;
        }
        Ok(())
    }

    fn stop_pass(&mut self) -> Result<(), ProfileError> {
        self.order.accept(Call::StopPass)?;
        match self.pass.take().expect("the order allows this only in a pass") {
            Pass::Timeline { origin, tracers, .. } => {
                self.timeline.duration = origin.elapsed();
                self.timeline.lanes = tracers.iter().map(|tracer| tracer.take_lanes()).collect();
                if let (TracedDevice::Gpu { ranges: Some(_), .. }, Some(all)) = (&self.device, self.plan.groups.last())
                {
                    let tracer = |lanes: &Vec<Lane>| {
                        RangeTracer::new(all, self.program.thunks.len(), lanes.iter().map(Lane::run_count).sum())
                    };
                    self.range_tracers = self.timeline.lanes.iter().map(tracer).collect();
                }
            }
            Pass::Ranges => {
                let is_last = !self.order.needs_more_passes();
                let tallies = self.range_tracers.iter().map(|tracer| tracer.end_pass(is_last)).collect();
                self.counted.push(CounterPass { group: self.plan.groups[self.counted.len()].clone(), tallies });
            }
            Pass::Counters(tracers) => self.counted.push(CounterPass {
                group: self.plan.groups[self.counted.len()].clone(),
                tallies: tracers.iter().map(|tracer| tracer.take_tallies()).collect(),
            }),
        }
        Ok(())
    }

    fn collect(&mut self) -> Result<Profile, ProfileError> {
        self.order.accept(Call::Collect)?;
        let timeline = std::mem::replace(&mut self.timeline, TimelinePass::new(0..0));
        Profile::merge(self.program.clone(), self.device.clone(), timeline, &self.counted, self.plan.notice.clone())
    }
}

impl fmt::Debug for XProfProfiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("XProfProfiler").field("plan", &self.plan).field("order", &self.order).finish_non_exhaustive()
    }
}
