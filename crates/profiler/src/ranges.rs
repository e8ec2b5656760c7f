//! The passes in which a GPU reads its hardware counters over each run of a thunk.

use std::sync::{Arc, Mutex};

use executable::{DeviceCounts, Ranges, ThreadRole, Tracer};

use crate::counting::Tally;
use crate::{Counter, lock};

/// Follows one device through all of those passes.
pub(crate) struct RangeTracer {
    ranges: Ranges,
    counter_count: usize,
    /// How often each thunk has run in the current pass.
    runs: Mutex<Vec<u64>>,
    /// Why an earlier pass could not be ended.
    failure: Mutex<Option<String>>,
}

impl RangeTracer {
    pub(crate) fn new(counters: &[Counter], thunk_count: usize, run_count: usize) -> Arc<Self> {
        let ranges = Ranges::new(Counter::on_device(counters), run_count);
        Arc::new(Self {
            ranges,
            counter_count: counters.len(),
            runs: vec![0; thunk_count].into(),
            failure: None.into(),
        })
    }

    /// Returns a tally for each thunk, which has counts only after the last pass.
    pub(crate) fn end_pass(&self, is_last: bool) -> Vec<Tally> {
        let runs: Vec<u64> = lock(&self.runs).iter_mut().map(std::mem::take).collect();
        let tally = |runs, sums| Tally { runs, sums };
        let mut failure = lock(&self.failure);
        if !is_last {
            *failure = failure.take().or(self.ranges.end_pass().err());
            return runs.into_iter().map(|runs| tally(runs, Ok(Vec::new()))).collect();
        }
        let counted = match failure.take().map_or_else(|| self.ranges.finish(), Err) {
            Ok(counted) => counted,
            Err(reason) => return runs.into_iter().map(|runs| tally(runs, Err(reason.clone()))).collect(),
        };
        let mut tallies = vec![tally(0, Ok(vec![0; self.counter_count])); runs.len()];
        for (thunk, counts) in counted {
            if let Some(tally) = tallies.get_mut(thunk) {
                tally.add(1, counts);
            }
        }
        for (tally, runs) in tallies.iter_mut().zip(runs).filter(|(tally, runs)| tally.runs < *runs) {
            tally.add(runs - tally.runs, Err("the GPU counts only in generated kernels and cuBLAS calls".into()));
        }
        tallies
    }
}

impl Tracer for RangeTracer {
    fn begin(&self, _: ThreadRole) {}

    fn end(&self, _: usize) {}

    fn wants_device_counts(&self) -> bool {
        true
    }

    fn ranges(&self) -> Option<&Ranges> {
        Some(&self.ranges)
    }

    fn counted_on_device(&self, thunk: usize, _: Option<DeviceCounts>) {
        if let Some(runs) = lock(&self.runs).get_mut(thunk) {
            *runs += 1;
        }
    }
}

impl std::fmt::Debug for RangeTracer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RangeTracer").finish_non_exhaustive()
    }
}
