//! The events that can be counted.

use std::fmt;
use std::str::FromStr;

use executable::DeviceCounter;

use crate::ProfileError;

/// Something that a profile counts for each op. It displays as, and parses from, its name in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Counter {
    /// A CPU's cycles outside the kernel, or the cycles that pass on a GPU.
    Cycles,
    /// A CPU's instructions outside the kernel. On a GPU, an instruction counts once for each warp.
    Instructions,
    /// Misses of a CPU's cache, which on most is the last level. On a GPU, the sectors that miss the L2 cache.
    CacheMisses,
    /// Branches that a CPU has mispredicted.
    BranchMisses,
    /// The nanoseconds for which threads had a CPU.
    CpuTime,
    /// Minor and major page faults.
    PageFaults,
    /// How often a thread lost or gave up its CPU.
    ContextSwitches,
    /// The 32-byte sectors of a GPU's global memory that each access of a warp touches.
    MemoryTransactions,
    /// Branches at which the threads of a warp went different ways. Only the simulated GPU counts them.
    Divergence,
}

impl Counter {
    pub(crate) const ALL: &[Self] = &[
        Self::Cycles,
        Self::Instructions,
        Self::CacheMisses,
        Self::BranchMisses,
        Self::CpuTime,
        Self::PageFaults,
        Self::ContextSwitches,
        Self::MemoryTransactions,
        Self::Divergence,
    ];
    pub(crate) const OF_CPUS: &[Self] = Self::ALL.split_at(7).0;
    pub(crate) const OF_SIMULATOR: &[Self] = &[Self::Instructions, Self::MemoryTransactions, Self::Divergence];
    /// No hardware counter sees divergence. NVIDIA's tools measure it by patching a kernel's code.
    pub(crate) const OF_GPUS: &[Self] =
        &[Self::Cycles, Self::Instructions, Self::CacheMisses, Self::MemoryTransactions];

    /// The hardware counters of a GPU among `counters`.
    pub(crate) fn on_device(counters: &[Self]) -> Vec<DeviceCounter> {
        let on_device = |counter: &Self| match counter {
            Self::Cycles => Some(DeviceCounter::Cycles),
            Self::Instructions => Some(DeviceCounter::Instructions),
            Self::CacheMisses => Some(DeviceCounter::CacheMisses),
            Self::MemoryTransactions => Some(DeviceCounter::MemoryTransactions),
            Self::BranchMisses | Self::CpuTime | Self::PageFaults | Self::ContextSwitches | Self::Divergence => None,
        };
        counters.iter().filter_map(on_device).collect()
    }

    fn name(self) -> &'static str {
        match self {
            Self::Cycles => "cycles",
            Self::Instructions => "instructions",
            Self::CacheMisses => "cache_misses",
            Self::BranchMisses => "branch_misses",
            Self::CpuTime => "cpu_time",
            Self::PageFaults => "page_faults",
            Self::ContextSwitches => "context_switches",
            Self::MemoryTransactions => "memory_transactions",
            Self::Divergence => "divergence",
        }
    }

    /// The name for a column of plain numbers, which includes the unit if there is one.
    pub(crate) fn name_with_unit(self) -> &'static str {
        if self == Self::CpuTime { "cpu_time_ns" } else { self.name() }
    }

    pub(crate) fn list(counters: &[Self]) -> String {
        counters.iter().map(|counter| counter.name()).collect::<Vec<_>>().join(", ")
    }
}

impl fmt::Display for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Counter {
    type Err = ProfileError;

    /// Hyphens may stand for underscores.
    fn from_str(text: &str) -> Result<Self, ProfileError> {
        let name = text.replace('-', "_");
        let found = Self::ALL.iter().find(|counter| counter.name() == name);
        found.copied().ok_or_else(|| ProfileError::UnknownCounter(text.to_owned()))
    }
}
