//! What a runtime tells a profiler.
//!
//! A thunk is identified by its position among the leaf thunks, those that contain no others, in the order of the
//! program's text. A loop's condition precedes its body.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::{RangeProfiler, Ranges};

/// What runs an executable, as far as a profiler needs to know.
#[derive(Clone, Debug)]
pub enum TracedDevice {
    Cpu,
    Gpu {
        name: String,
        /// How it counts, or `None` if it gives [`DeviceCounts`] after each thunk, as the simulator does.
        ranges: Option<Arc<dyn RangeProfiler>>,
        /// Ten times the major number plus the minor. With the next two it gives the peak rate of arithmetic.
        compute_capability: u32,
        multiprocessor_count: u32,
        clock_khz: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ThreadRole {
    /// The thread that runs the thunks in order.
    Driver,
    /// A thread that joins parallel work, perhaps several times in one thunk.
    Worker,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceCounts {
    pub instructions: u64,
    pub memory_transactions: u64,
    pub divergent_branches: u64,
}

/// Records one pass of a profile on one device.
pub trait Tracer: Debug + Send + Sync {
    /// The calling thread starts to work on a thunk of a CPU program.
    fn begin(&self, role: ThreadRole);

    /// The calling thread has finished what it began.
    fn end(&self, thunk: usize);

    /// Whether a GPU is to report its counters in place of times.
    fn wants_device_counts(&self) -> bool;

    /// Where a GPU is to count, if it counts in ranges. It then reports each thunk without counts.
    fn ranges(&self) -> Option<&Ranges> {
        None
    }

    fn ran_on_device(&self, _thunk: usize, _start: Instant, _duration: Duration) {}

    /// `None` if the device does not see into this thunk.
    fn counted_on_device(&self, _thunk: usize, _counts: Option<DeviceCounts>) {}
}
