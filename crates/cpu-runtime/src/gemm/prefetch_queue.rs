//! The addresses of the strips that the next row of tiles will prefetch, from the operands and the epilogue's arrays.

use std::mem;

use super::plan::GemmPlan;
use super::tile::STRIP_BYTES;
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

/// The strips of a block of stored panels that have yet to be prefetched.
pub(super) struct PanelPrefetches {
    /// The address of the block's part of the current panel.
    panel: usize,
    panel_stride: usize,
    panel_strips: usize,
    done_in_panel: usize,
    remaining: usize,
    strips_per_tile_row: usize,
}

impl PanelPrefetches {
    /// Spreads `size_bytes` from each of `panels` panels over `tile_rows` rows of tiles.
    pub(super) fn new(first: usize, panels: usize, [size_bytes, panel_stride]: [usize; 2], tile_rows: usize) -> Self {
        let panel_strips = size_bytes.div_ceil(STRIP_BYTES);
        let remaining = panels * panel_strips;
        let strips_per_tile_row = remaining.div_ceil(tile_rows);
        Self { panel: first, panel_stride, panel_strips, done_in_panel: 0, remaining, strips_per_tile_row }
    }

    /// Queues the strips of one row of tiles.
    #[inline]
    pub(super) fn queue_share(&mut self, queue: &mut PrefetchQueue<'_>) {
        let mut share = self.strips_per_tile_row.min(self.remaining);
        self.remaining -= share;
        while share > 0 {
            let count = share.min(self.panel_strips - self.done_in_panel);
            queue.add(self.panel + self.done_in_panel * STRIP_BYTES, STRIP_BYTES, count);
            (share, self.done_in_panel) = (share - count, self.done_in_panel + count);
            if self.done_in_panel == self.panel_strips {
                (self.panel, self.done_in_panel) = (self.panel + self.panel_stride, 0);
            }
        }
    }
}
