//! Which counters to read in which pass. This is settled before anything runs.

use std::num::NonZeroUsize;

use executable::{RangeProfiler, TracedDevice};
use indexmap::{IndexMap, IndexSet};

use crate::{Counter, ProfileError, perf};

/// What a profile measures. By default that is one pass, which takes the timeline.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProfileOptions {
    is_multipass: bool,
    counters: Option<Vec<Counter>>,
    max_passes: Option<NonZeroUsize>,
}

impl ProfileOptions {
    /// The timeline, and then every counter that the device can give. The others get a notice.
    pub fn multipass() -> Self {
        Self { is_multipass: true, ..Self::default() }
    }

    /// Reads just these counters after the timeline. One that cannot be read is an error.
    pub fn with_counters(self, counters: impl IntoIterator<Item = Counter>) -> Self {
        let counters = counters.into_iter().collect::<IndexSet<_>>().into_iter().collect();
        Self { is_multipass: true, counters: Some(counters), ..self }
    }

    /// Limits the passes, the timeline's included. A counter that would need another cannot be read.
    pub fn with_max_passes(self, max_passes: NonZeroUsize) -> Self {
        Self { max_passes: Some(max_passes), ..self }
    }

    #[doc(hidden)]
    pub fn is_multipass(&self) -> bool {
        self.is_multipass
    }

    /// Calls `place` with each counter that is wanted, and returns a line about those that it refuses. `foreign` says why
    /// one is not among those `offered`.
    fn place_each(
        &self,
        offered: &[Counter],
        foreign: &str,
        mut place: impl FnMut(Counter) -> Result<(), String>,
    ) -> Result<Option<String>, ProfileError> {
        let mut left_out: IndexMap<String, Vec<Counter>> = IndexMap::new();
        for &counter in self.counters.as_deref().unwrap_or(if self.is_multipass { offered } else { &[] }) {
            match if offered.contains(&counter) { place(counter) } else { Err(foreign.to_owned()) } {
                Ok(()) => {}
                Err(reason) if self.counters.is_some() => {
                    return Err(ProfileError::UnavailableCounter { counter, reason });
                }
                Err(reason) => left_out.entry(reason).or_default().push(counter),
            }
        }
        let parts: Vec<_> =
            left_out.iter().map(|(reason, counters)| format!("{} ({reason})", Counter::list(counters))).collect();
        Ok((!parts.is_empty()).then(|| format!("not counted: {}", parts.join("; "))))
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct CounterSchedule {
    /// The counters of each pass after the timeline.
    pub(crate) groups: Vec<Vec<Counter>>,
    /// One line about the counters that are left out.
    pub(crate) notice: Option<String>,
}

impl CounterSchedule {
    pub(crate) fn new(options: &ProfileOptions, device: &TracedDevice) -> Result<Self, ProfileError> {
        match device {
            TracedDevice::Cpu => Self::choose(options, Counter::OF_CPUS, "only a GPU has it", perf::try_together),
            TracedDevice::Gpu { ranges: None, .. } => {
                Self::choose(options, Counter::OF_SIMULATOR, "the simulator does not count it", |_| Ok(()))
            }
            TracedDevice::Gpu { ranges: Some(device), .. } => Self::in_ranges(options, &**device),
        }
    }

    /// The device reads all counters as one group, and decides how many passes that takes. It has the counts only after
    /// the last, so the passes before that have no counters of their own.
    fn in_ranges(options: &ProfileOptions, device: &dyn RangeProfiler) -> Result<Self, ProfileError> {
        let max_passes = options.max_passes.map_or(usize::MAX, NonZeroUsize::get);
        let passes = |group: &[Counter]| match device.pass_count(&Counter::on_device(group))? {
            count if count < max_passes => Ok(count),
            _ => Err(too_many_passes(max_passes)),
        };
        let mut group = Vec::new();
        let mut pass_count = 0;
        let notice = options.place_each(Counter::OF_GPUS, "only a CPU has it", |counter| {
            pass_count = passes(&[&group, &[counter][..]].concat())?.max(1);
            group.push(counter);
            Ok(())
        })?;
        let mut groups = vec![Vec::new(); pass_count];
        if let Some(last) = groups.last_mut() {
            *last = group;
        }
        Ok(Self { groups, notice })
    }

    /// Puts each counter into the first group that takes it.
    fn choose(
        options: &ProfileOptions,
        offered: &[Counter],
        foreign: &str,
        try_together: impl Fn(&[Counter]) -> Result<(), String>,
    ) -> Result<Self, ProfileError> {
        let max_passes = options.max_passes.map_or(usize::MAX, NonZeroUsize::get);
        let mut groups: Vec<Vec<Counter>> = Vec::new();
        let notice = options.place_each(offered, foreign, |counter| {
            try_together(&[counter])?;
            if let Some(group) = groups.iter_mut().find(|group| try_together(&[group, &[counter][..]].concat()).is_ok())
            {
                group.push(counter);
            } else if groups.len() + 1 < max_passes {
                groups.push(vec![counter]);
            } else {
                return Err(too_many_passes(max_passes));
            }
            Ok(())
        })?;
        Ok(Self { groups, notice })
    }
}

fn too_many_passes(max_passes: usize) -> String {
    format!("that would take more passes than the limit of {max_passes}")
}

#[cfg(test)]
mod tests {
    use Counter::*;

    use super::*;

    /// A CPU that reads `width` hardware counters at once.
    fn plan(options: &ProfileOptions, width: usize) -> Result<CounterSchedule, ProfileError> {
        CounterSchedule::choose(options, Counter::OF_CPUS, "foreign", |group| {
            let hardware = group.iter().filter(|counter| Counter::OF_CPUS[..4].contains(counter)).count();
            if hardware <= width { Ok(()) } else { Err("no room".into()) }
        })
    }

    fn at_most(max_passes: usize) -> ProfileOptions {
        ProfileOptions::multipass().with_max_passes(max_passes.try_into().unwrap())
    }

    #[test]
    fn counters_share_a_pass_where_they_can() {
        let all = ProfileOptions::multipass();
        assert_eq!(plan(&all, 4), Ok(CounterSchedule { groups: vec![Counter::OF_CPUS.into()], notice: None }));
        let groups = [&[Cycles, Instructions, CpuTime, PageFaults, ContextSwitches][..], &[CacheMisses, BranchMisses]];
        assert_eq!(plan(&all, 2).unwrap().groups, groups);
        assert_eq!(plan(&all, 1).unwrap().groups.len(), 4);
        assert_eq!(plan(&ProfileOptions::default(), 4), Ok(CounterSchedule { groups: Vec::new(), notice: None }));
        assert_eq!(
            plan(&all.with_counters([PageFaults, Cycles, PageFaults]), 1).unwrap().groups,
            [[PageFaults, Cycles]]
        );
    }

    #[test]
    fn missing_counters_get_one_line_unless_they_were_named() {
        let CounterSchedule { groups, notice } = plan(&ProfileOptions::multipass(), 0).unwrap();
        assert_eq!(groups, [[CpuTime, PageFaults, ContextSwitches]]);
        assert_eq!(notice.unwrap(), "not counted: cycles, instructions, cache_misses, branch_misses (no room)");
        let named = |counter| plan(&ProfileOptions::default().with_counters([CpuTime, counter]), 0).unwrap_err();
        assert_eq!(named(Cycles).to_string(), "cannot count cycles: no room");
        assert_eq!(named(Divergence).to_string(), "cannot count divergence: foreign");
    }

    #[test]
    fn the_limit_on_passes_counts_the_timeline() {
        assert!(plan(&at_most(1), 4).unwrap().groups.is_empty());
        let CounterSchedule { groups, notice } = plan(&at_most(2), 3).unwrap();
        assert_eq!(groups.len(), 1);
        assert_eq!(notice.unwrap(), "not counted: branch_misses (that would take more passes than the limit of 2)");
        let error = plan(&at_most(2).with_counters([Cycles, Instructions]), 1).unwrap_err();
        assert!(matches!(error, ProfileError::UnavailableCounter { counter: Instructions, .. }));
    }

    /// A GPU that reads three counters in a pass.
    #[derive(Debug)]
    struct Gpu;

    impl RangeProfiler for Gpu {
        fn pass_count(&self, counters: &[executable::DeviceCounter]) -> Result<usize, String> {
            Ok(counters.len().div_ceil(3))
        }
    }

    #[test]
    fn a_gpu_decides_the_number_of_passes() {
        let groups = CounterSchedule::in_ranges(&ProfileOptions::multipass(), &Gpu).unwrap().groups;
        assert_eq!(groups, [&[][..], Counter::OF_GPUS]);
        let CounterSchedule { groups, notice } = CounterSchedule::in_ranges(&at_most(2), &Gpu).unwrap();
        assert_eq!(groups, [&Counter::OF_GPUS[..3]]);
        assert_eq!(
            notice.unwrap(),
            "not counted: memory_transactions (that would take more passes than the limit of 2)"
        );
        assert!(CounterSchedule::in_ranges(&ProfileOptions::default(), &Gpu).unwrap().groups.is_empty());
    }
}
