//! A later pass: what one group of counters gains in each thunk, summed over its runs and threads.

use std::sync::Mutex;
use std::thread::{self, ThreadId};

use executable::{DeviceCounts, ThreadRole, Tracer};
use thread_local::ThreadLocal;

use crate::perf::{self, Reading, ThreadCounters};
use crate::{Counter, lock};

/// What a pass has counted in one thunk.
#[derive(Clone, Debug)]
pub(crate) struct Tally {
    pub(crate) runs: u64,
    /// One for each counter of the group. A single reading that failed leaves the sums unknown.
    pub(crate) sums: Result<Vec<u64>, String>,
}

impl Tally {
    pub(crate) fn add(&mut self, runs: u64, gains: Result<Vec<u64>, String>) {
        self.runs += runs;
        match (&mut self.sums, gains) {
            (Ok(sums), Ok(gains)) => sums.iter_mut().zip(gains).for_each(|(sum, gain)| *sum += gain),
            (sums @ Ok(_), failure) => *sums = failure,
            (Err(_), _) => {}
        }
    }
}

struct Thread {
    /// A new thread may be given the entry of one that has ended.
    id: ThreadId,
    role: ThreadRole,
    /// The thread's counters, with their reading at the start of the thunk. A perf event counts only one thread, so
    /// each thread opens its own.
    counters: Option<Result<(ThreadCounters, Reading), String>>,
    tallies: Vec<Tally>,
}

pub(crate) struct CountingTracer {
    group: Vec<Counter>,
    thunk_count: usize,
    /// During the pass each thread locks only its own entry, so the locks are never contended.
    threads: ThreadLocal<Mutex<Thread>>,
}

impl CountingTracer {
    pub(crate) fn new(group: Vec<Counter>, thunk_count: usize) -> Self {
        Self { group, thunk_count, threads: ThreadLocal::new() }
    }

    fn empty_tallies(&self) -> Vec<Tally> {
        vec![Tally { runs: 0, sums: Ok(vec![0; self.group.len()]) }; self.thunk_count]
    }

    fn thread(&self, role: ThreadRole) -> &Mutex<Thread> {
        self.threads.get_or(|| {
            Mutex::new(Thread { id: thread::current().id(), role, counters: None, tallies: self.empty_tallies() })
        })
    }

    fn explain(&self, error: &std::io::Error) -> String {
        perf::explain(self.group[0], error)
    }

    /// Returns a tally for each thunk, and closes the counters.
    pub(crate) fn take_tallies(&self) -> Vec<Tally> {
        let mut totals = self.empty_tallies();
        for thread in &self.threads {
            let mut thread = lock(thread);
            thread.counters = None;
            totals.iter_mut().zip(thread.tallies.drain(..)).for_each(|(total, part)| total.add(part.runs, part.sums));
        }
        totals
    }
}

impl Thread {
    fn record(&mut self, thunk: usize, gains: Result<Vec<u64>, String>) {
        if let Some(tally) = self.tallies.get_mut(thunk) {
            tally.add(u64::from(self.role == ThreadRole::Driver), gains);
        }
    }
}

impl Tracer for CountingTracer {
    fn begin(&self, role: ThreadRole) {
        let mut thread = lock(self.thread(role));
        let id = thread::current().id();
        let own_counters = thread.counters.take().filter(|_| thread.id == id);
        (thread.id, thread.role) = (id, role);
        let opened = match own_counters {
            Some(earlier) => earlier.map(|(counters, _)| counters),
            None => ThreadCounters::open(&self.group).map_err(|error| self.explain(&error)),
        };
        thread.counters = Some(opened.and_then(|mut counters| {
            let reading = counters.read().map_err(|error| self.explain(&error))?;
            Ok((counters, reading))
        }));
    }

    fn end(&self, thunk: usize) {
        let mut thread = lock(self.thread(ThreadRole::Driver));
        let gains = match &mut thread.counters {
            Some(Ok((counters, before))) => {
                counters.read().map_err(|error| self.explain(&error)).and_then(|after| after.since(before))
            }
            Some(Err(reason)) => Err(reason.clone()),
            None => return,
        };
        thread.record(thunk, gains);
    }

    fn wants_device_counts(&self) -> bool {
        true
    }

    fn counted_on_device(&self, thunk: usize, counts: Option<DeviceCounts>) {
        let gain = |counter: &Counter| match counter {
            Counter::Instructions => Some(counts?.instructions),
            Counter::MemoryTransactions => Some(counts?.memory_transactions),
            Counter::Divergence => Some(counts?.divergent_branches),
            _ => None,
        };
        let gains = self.group.iter().map(gain).collect::<Option<_>>();
        let gains = gains.ok_or_else(|| "the device counts only in generated kernels".to_owned());
        lock(self.thread(ThreadRole::Driver)).record(thunk, gains);
    }
}

impl std::fmt::Debug for CountingTracer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("CountingTracer").field(&self.group).finish()
    }
}
