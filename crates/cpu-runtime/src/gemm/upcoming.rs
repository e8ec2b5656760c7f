//! The strips of the operands and of the epilogue's arrays that a row of tiles is to prefetch.

use std::mem;

use super::plan::Plan;
use super::tiling::Tiling;
use crate::scratch::{carve, carved_bytes};

pub(super) struct Upcoming<'a> {
    addresses: &'a mut [usize],
    count: usize,
}

impl<'a> Upcoming<'a> {
    /// One for each step of each tile in a row.
    fn capacity(plan: &Plan, tiling: &Tiling) -> usize {
        plan.block_depth * tiling.block_columns / tiling.panel_columns
    }

    pub(super) fn scratch_bytes(plan: &Plan, tiling: &Tiling) -> usize {
        carved_bytes(Self::capacity(plan, tiling), size_of::<usize>())
    }

    pub(super) fn new(plan: &Plan, tiling: &Tiling, scratch: &mut &'a mut [u8]) -> Self {
        Self { addresses: carve(scratch, Self::capacity(plan, tiling)), count: 0 }
    }

    /// Adds as many as there is room for.
    #[inline]
    pub(super) fn add(&mut self, start: usize, stride: usize, count: usize) {
        let mut address = start;
        for entry in self.addresses[self.count..].iter_mut().take(count) {
            *entry = address;
            address += stride;
        }
        self.count = self.addresses.len().min(self.count + count);
    }

    pub(super) fn take(&mut self) -> &[usize] {
        &self.addresses[..mem::take(&mut self.count)]
    }
}
