//! A CPU's counters, through Linux's perf events.

use std::hint::black_box;
use std::path::Path;
use std::sync::OnceLock;
use std::{fs, io};

use perf_event::events::{Event, Hardware, Software};
use perf_event::{Builder, Group};

use crate::Counter;

/// Larger than a core's own caches.
const PROBE_BYTES: usize = 8 << 20;
const PROBE_STEPS: usize = 20_000;

/// A generic hardware event is for one type of core if the number of that type's PMU is in the upper half of its
/// configuration.
const PMU_TYPE_SHIFT: u32 = 32;

/// The share of the time for which the groups of a hybrid CPU must have run together. They are read one after another,
/// so their times do not add up exactly.
const MIN_HYBRID_COVERAGE_PERCENT: u64 = 90;

/// The PMU of each type of core of a hybrid Intel CPU. Any other CPU has a single one, which needs no number.
fn core_types(event_sources: &Path) -> Vec<u64> {
    let number = |name| fs::read_to_string(event_sources.join(name).join("type")).ok()?.trim().parse().ok();
    ["cpu_core", "cpu_atom", "cpu_lowpower"].into_iter().filter_map(number).collect()
}

/// Each group's type of core, and the positions of its members among `counters`.
///
/// A group runs only while its thread is on a core that has all its events. So each type of core gets a group of the
/// hardware counters, and the others get one that runs on every core.
fn groups(counters: &[Counter], core_types: &[u64]) -> Vec<(Option<u64>, Vec<usize>)> {
    let (by_core, anywhere): (Vec<_>, Vec<_>) =
        (0..counters.len()).partition(|&at| is_hardware(counters[at]) && !core_types.is_empty());
    let of_cores = core_types.iter().map(|&core_type| (Some(core_type), by_core.clone()));
    of_cores.chain([(None, anywhere)]).filter(|(_, members)| !members.is_empty()).collect()
}

/// Counters of the thread that opened them.
pub(crate) struct ThreadCounters {
    groups: Vec<OpenGroup>,
    count: usize,
}

/// Counters that run together and are read in one call, each with its position among the thread's.
struct OpenGroup {
    group: Group,
    members: Vec<(usize, perf_event::Counter)>,
    is_for_one_core_type: bool,
}

#[derive(Default)]
pub(crate) struct Reading {
    /// Summed over the types of core.
    values: Vec<u64>,
    /// For how long the kernel has had to leave the group for every core off the CPU's few counters.
    unscheduled_ns: u64,
    /// For how long the first group for one type of core has been enabled, and for how long all of those have run.
    hybrid_enabled_ns: u64,
    hybrid_running_ns: u64,
}

impl ThreadCounters {
    pub(crate) fn open(counters: &[Counter]) -> io::Result<Self> {
        static CORE_TYPES: OnceLock<Vec<u64>> = OnceLock::new();
        let core_types = CORE_TYPES.get_or_init(|| core_types(Path::new("/sys/bus/event_source/devices")));
        let open = |(core_type, positions): (Option<u64>, Vec<usize>)| {
            let (mut group, mut members) = (Group::new()?, Vec::new());
            for position in positions {
                let counter = counters[position];
                let mut builder =
                    Builder::new().group(&mut group).kind(event(counter).ok_or(io::ErrorKind::Unsupported)?);
                builder.attrs_mut().config |= core_type.unwrap_or(0) << PMU_TYPE_SHIFT;
                // A switch happens in the kernel, so a count that leaves the kernel out is always zero.
                builder.exclude_kernel(counter != Counter::ContextSwitches);
                members.push((position, builder.build()?));
            }
            group.enable()?;
            Ok(OpenGroup { group, members, is_for_one_core_type: core_type.is_some() })
        };
        let groups = groups(counters, core_types).into_iter().map(open).collect::<io::Result<_>>()?;
        Ok(Self { groups, count: counters.len() })
    }

    pub(crate) fn read(&mut self) -> io::Result<Reading> {
        let mut reading = Reading { values: vec![0; self.count], ..Reading::default() };
        for OpenGroup { group, members, is_for_one_core_type } in self.groups.iter_mut().rev() {
            let counts = group.read()?;
            for (position, member) in members {
                reading.values[*position] += counts.get(member).ok_or(io::ErrorKind::InvalidData)?;
            }
            if *is_for_one_core_type {
                reading.hybrid_enabled_ns = counts.time_enabled();
                reading.hybrid_running_ns += counts.time_running();
            } else {
                reading.unscheduled_ns = counts.time_enabled() - counts.time_running();
            }
        }
        Ok(reading)
    }
}

impl Reading {
    /// What each counter has gained since `earlier`, unless they were off for part of that time.
    pub(crate) fn since(mut self, earlier: &Self) -> Result<Vec<u64>, String> {
        let enabled_ns = self.hybrid_enabled_ns.saturating_sub(earlier.hybrid_enabled_ns);
        let running_ns = self.hybrid_running_ns.saturating_sub(earlier.hybrid_running_ns);
        if self.unscheduled_ns != earlier.unscheduled_ns || running_ns * 100 < enabled_ns * MIN_HYBRID_COVERAGE_PERCENT
        {
            return Err("the CPU's counters were needed for something else".into());
        }
        self.values.iter_mut().zip(&earlier.values).for_each(|(value, before)| *value = value.saturating_sub(*before));
        Ok(self.values)
    }
}

fn event(counter: Counter) -> Option<Event> {
    Some(match counter {
        Counter::Cycles => Hardware::CPU_CYCLES.into(),
        Counter::Instructions => Hardware::INSTRUCTIONS.into(),
        Counter::CacheMisses => Hardware::CACHE_MISSES.into(),
        Counter::BranchMisses => Hardware::BRANCH_MISSES.into(),
        Counter::CpuTime => Software::TASK_CLOCK.into(),
        Counter::PageFaults => Software::PAGE_FAULTS.into(),
        Counter::ContextSwitches => Software::CONTEXT_SWITCHES.into(),
        Counter::MemoryTransactions | Counter::Divergence => return None,
    })
}

fn is_hardware(counter: Counter) -> bool {
    matches!(event(counter), Some(Event::Hardware(_)))
}

/// Reads `counters` together, and says why if that fails. The last one is taken to be the cause.
pub(crate) fn try_together(counters: &[Counter]) -> Result<(), String> {
    let Some(&last) = counters.last() else { return Ok(()) };
    let explained = |error| explain(last, &error);
    let mut opened = ThreadCounters::open(counters).map_err(explained)?;
    let before = opened.read().map_err(explained)?;
    if is_hardware(last) {
        miss_caches_and_branches();
    }
    let gains = opened.read().map_err(explained)?.since(&before)?;
    // Some hypervisors offer counters that never move.
    if is_hardware(last) && gains.last() == Some(&0) {
        return Err("the CPU's counter stays at zero, as in some virtual machines".into());
    }
    Ok(())
}

fn miss_caches_and_branches() {
    let (mut memory, mut state) = (vec![0u8; PROBE_BYTES], 1u64);
    for _ in 0..PROBE_STEPS {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        if state >> 63 == 0 {
            *black_box(&mut memory[(state >> 32) as usize % PROBE_BYTES]) ^= 1;
        }
    }
}

pub(crate) fn explain(counter: Counter, error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::ENOENT | libc::ENODEV | libc::EOPNOTSUPP) if is_hardware(counter) => {
            "the kernel finds no such hardware counter, as in many virtual machines".into()
        }
        Some(libc::EACCES | libc::EPERM) => format!(
            "perf events are denied; they need CAP_PERFMON or kernel.perf_event_paranoid at most {}, and in a \
             container the system call perf_event_open",
            if counter == Counter::ContextSwitches { 1 } else { 2 }
        ),
        Some(libc::ENOSYS) => "the kernel has no perf events".into(),
        _ => format!("perf events fail: {error}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_of_core_gets_a_group_of_the_hardware_counters() {
        let sources = tempfile::tempdir().unwrap();
        let counters = [Counter::Cycles, Counter::PageFaults, Counter::Instructions];
        assert_eq!(groups(&counters, &core_types(sources.path())), [(None, vec![0, 1, 2])]);
        for (name, number) in [("cpu_atom", "10\n"), ("cpu_core", "4\n"), ("software", "1\n")] {
            fs::create_dir(sources.path().join(name)).unwrap();
            fs::write(sources.path().join(name).join("type"), number).unwrap();
        }
        let expected = [(Some(4), vec![0, 2]), (Some(10), vec![0, 2]), (None, vec![1])];
        assert_eq!(groups(&counters, &core_types(sources.path())), expected);
    }

    #[test]
    fn a_thread_may_move_between_types_of_core_but_not_go_uncounted() {
        let reading = |value, hybrid_enabled_ns, hybrid_running_ns| Reading {
            values: vec![value],
            unscheduled_ns: 0,
            hybrid_enabled_ns,
            hybrid_running_ns,
        };
        assert_eq!(reading(12, 2000, 1990).since(&reading(5, 1000, 1000)), Ok(vec![7]));
        assert!(reading(12, 2000, 1500).since(&reading(5, 1000, 1000)).is_err());
    }
}
