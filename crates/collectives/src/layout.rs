//! Which process holds each device of a run.

use rustc_hash::FxHashMap;

/// Where a device is: its process, and its position among the run's devices in that process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Seat {
    pub(crate) rank: usize,
    pub(crate) index: usize,
}

pub struct Layout {
    pub(crate) seats: Vec<Seat>,
    pub(crate) own_rank: usize,
    local_devices: Vec<usize>,
    ranks: Vec<usize>,
}

impl Layout {
    /// Takes the rank of each device.
    pub fn new(device_ranks: impl IntoIterator<Item = usize>, own_rank: usize) -> Self {
        let mut counts: FxHashMap<usize, usize> = FxHashMap::default();
        let seat = |rank: usize| {
            let count = counts.entry(rank).or_default();
            Seat { rank, index: std::mem::replace(count, *count + 1) }
        };
        let seats: Vec<Seat> = device_ranks.into_iter().map(seat).collect();
        let local_devices = (0..seats.len()).filter(|&device| seats[device].rank == own_rank).collect();
        let mut ranks = Vec::from_iter(counts.into_keys());
        ranks.sort_unstable();
        Self { seats, own_rank, local_devices, ranks }
    }

    /// The devices of this process, in ascending order.
    pub fn local_devices(&self) -> &[usize] {
        &self.local_devices
    }

    /// The processes that hold a device, in ascending order.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    pub(crate) fn is_local(&self, device: usize) -> bool {
        self.seats[device].rank == self.own_rank
    }
}
