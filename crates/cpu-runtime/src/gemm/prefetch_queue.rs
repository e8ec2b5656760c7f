//! The addresses of the strips that the next row of tiles will prefetch, from the operands and the epilogue's arrays.

use std::mem;

use super::plan::GemmPlan;
use super::tiling::Tiling;
use crate::scratch::{carve, carved_bytes};

pub(super) struct PrefetchQueue<'a> {
    addresses: &'a mut [usize],
    count: usize,
}

impl<'a> PrefetchQueue<'a> {
    /// The microkernel prefetches at most one strip in each step of each tile in a row.
    fn capacity(plan: &GemmPlan, tiling: &Tiling) -> usize {
        plan.block_depth * tiling.block_columns / tiling.panel_columns
    }

    pub(super) fn scratch_bytes(plan: &GemmPlan, tiling: &Tiling) -> usize {
        carved_bytes(Self::capacity(plan, tiling), size_of::<usize>())
    }

    pub(super) fn new(plan: &GemmPlan, tiling: &Tiling, scratch: &mut &'a mut [u8]) -> Self {
        Self { addresses: carve(scratch, Self::capacity(plan, tiling)), count: 0 }
    }

    /// Queues `count` strips that lie `stride` bytes apart. Strips that do not fit in the queue are not prefetched.
    #[inline]
    pub(super) fn add(&mut self, start: usize, stride: usize, count: usize) {
        let mut address = start;
        for entry in self.addresses[self.count..].iter_mut().take(count) {
            *entry = address;
            address += stride;
        }
        self.count = self.addresses.len().min(self.count + count);
    }

    /// Returns the queued addresses, and empties the queue.
    pub(super) fn take(&mut self) -> &[usize] {
        &self.addresses[..mem::take(&mut self.count)]
    }
}
