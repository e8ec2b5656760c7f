//! The first pass: when each thunk ran on each thread or stream. It reads nothing but the clock.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use executable::{ThreadRole, Tracer};
use thread_local::ThreadLocal;

use crate::lock;

/// Once a lane has this many spans, it only adds up the further runs of a thunk. Viewers are still quick at this size.
pub(crate) const MAX_SPANS: usize = 20_000;

/// Times are in nanoseconds since the start of the pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) thunk: usize,
    pub(crate) start_ns: u64,
    pub(crate) duration_ns: u64,
    /// The runs that this stands for. It starts with the first of them, and is as long as all together.
    pub(crate) runs: u64,
}

/// One thread or stream.
#[derive(Debug)]
pub(crate) struct Lane {
    pub(crate) role: ThreadRole,
    /// The spans in the order of time. Every thunk that ran has at least one.
    pub(crate) spans: Vec<Span>,
    /// For each thunk, the sum of the runs that came after the lane was full, and so have no span of their own.
    aggregates: Vec<Option<Span>>,
    began: Instant,
}

impl Lane {
    fn add(&mut self, span: Span) {
        // A thunk that the profiler does not know is of another executable, and the merge reports it.
        if span.thunk >= self.aggregates.len() {
            self.aggregates.resize(span.thunk + 1, None);
        }
        match &mut self.aggregates[span.thunk] {
            Some(sum) if self.spans.len() >= MAX_SPANS => {
                sum.start_ns = if sum.runs == 0 { span.start_ns } else { sum.start_ns };
                sum.duration_ns += span.duration_ns;
                sum.runs += 1;
            }
            sum => {
                *sum = Some(Span { thunk: span.thunk, ..Span::default() });
                self.spans.push(span);
            }
        }
    }

    pub(crate) fn run_count(&self) -> usize {
        self.spans.len() + self.aggregates.iter().flatten().map(|sum| sum.runs as usize).sum::<usize>()
    }

    /// The runs without a span of their own, laid end to end. No sum starts before its first run, and so the last
    /// ends no later than the last run did.
    pub(crate) fn aggregates(&self) -> Vec<Span> {
        let mut sums: Vec<Span> = self.aggregates.iter().flatten().filter(|sum| sum.runs > 0).copied().collect();
        sums.sort_by_key(|sum| sum.start_ns);
        let mut end_ns = 0;
        for sum in &mut sums {
            sum.start_ns = sum.start_ns.max(end_ns);
            end_ns = sum.start_ns + sum.duration_ns;
        }
        sums
    }
}

#[derive(Debug)]
pub(crate) struct TimelineTracer {
    origin: Instant,
    thunk_count: usize,
    /// A thread has a lane for each role that it has had, with the current one last. Only it takes their lock during
    /// the pass.
    lanes: ThreadLocal<Mutex<Vec<Lane>>>,
}

impl TimelineTracer {
    pub(crate) fn new(origin: Instant, thunk_count: usize) -> Self {
        Self { origin, thunk_count, lanes: ThreadLocal::new() }
    }

    /// Works on this thread's lane for `role`, or else on its current one.
    fn with_lane(&self, role: Option<ThreadRole>, work: impl FnOnce(&mut Lane)) {
        let mut lanes = lock(self.lanes.get_or_default());
        let role = role.or(lanes.last().map(|lane| lane.role)).unwrap_or(ThreadRole::Driver);
        match lanes.iter().position(|lane| lane.role == role) {
            Some(at) => lanes[at..].rotate_left(1),
            None => {
                let (spans, aggregates) = (Vec::with_capacity(self.thunk_count), vec![None; self.thunk_count]);
                lanes.push(Lane { role, spans, aggregates, began: self.origin });
            }
        }
        work(lanes.last_mut().expect("it has just been put there"));
    }

    fn span(&self, thunk: usize, start: Instant, duration: Duration) -> Span {
        let start_ns = nanoseconds(start.saturating_duration_since(self.origin));
        Span { thunk, start_ns, duration_ns: nanoseconds(duration), runs: 1 }
    }

    /// Returns the lanes, with those of the threads that ran executions before those of the workers.
    pub(crate) fn take_lanes(&self) -> Vec<Lane> {
        let mut lanes: Vec<Lane> = self.lanes.iter().flat_map(|lanes| std::mem::take(&mut *lock(lanes))).collect();
        lanes.sort_by_key(|lane| (lane.role, lane.spans.first().map(|span| span.start_ns)));
        lanes
    }
}

pub(crate) fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}

impl Tracer for TimelineTracer {
    fn begin(&self, role: ThreadRole) {
        // The lock is taken first, so that the span leaves it out.
        self.with_lane(Some(role), |lane| lane.began = Instant::now());
    }

    fn end(&self, thunk: usize) {
        let now = Instant::now();
        self.with_lane(None, |lane| lane.add(self.span(thunk, lane.began, now - lane.began)));
    }

    fn wants_device_counts(&self) -> bool {
        false
    }

    fn ran_on_device(&self, thunk: usize, start: Instant, duration: Duration) {
        self.with_lane(Some(ThreadRole::Driver), |lane| lane.add(self.span(thunk, start, duration)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_changes_its_role_has_a_lane_for_each() {
        let tracer = TimelineTracer::new(Instant::now(), 3);
        for (thunk, role) in [ThreadRole::Worker, ThreadRole::Driver, ThreadRole::Worker].into_iter().enumerate() {
            tracer.begin(role);
            tracer.end(thunk);
        }
        let thunks = |lane: &Lane| (lane.role, lane.spans.iter().map(|span| span.thunk).collect());
        let lanes: Vec<(_, Vec<_>)> = tracer.take_lanes().iter().map(thunks).collect();
        assert_eq!(lanes, [(ThreadRole::Driver, vec![1]), (ThreadRole::Worker, vec![0, 2])]);
    }
}
