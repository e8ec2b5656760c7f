//! Multiplies a matrix by panels on one thread, for callers that do their own packing and blocking.

use super::kernels::Kernels;
use super::loop_nest::{Run, Runs};
use super::tile::{MAX_TILE_ROWS, RowTiles, StripCopies, TileRow, prefetch_interval};

/// A product of `f32` whose whole depth is summed in one chain. Strides are in bytes.
pub(super) struct PanelProduct<'a> {
    /// The rows, the columns and the depth.
    pub(super) sizes: [usize; 3],
    pub(super) lhs: *const u8,
    /// The distances between two rows, and between two positions of the depth.
    pub(super) lhs_strides: [usize; 2],
    pub(super) panels: *const u8,
    /// A power of two, and a whole number of vectors. Only the microkernel's own width runs at full speed.
    pub(super) panel_columns: usize,
    /// The distances between two panels, and between two lines of a panel.
    pub(super) rhs_strides: [usize; 2],
    pub(super) output: *mut u8,
    pub(super) output_stride: usize,
    pub(super) accumulates: bool,
    /// The addresses of strips to prefetch meanwhile.
    pub(super) prefetches: &'a [usize],
}

impl PanelProduct<'_> {
    /// # Safety
    /// The CPU has the kernels' instruction set, and all that `self` describes is in bounds.
    pub(super) unsafe fn multiply(&self, kernels: &Kernels) {
        let ([rows, columns, depth], [panel_stride, line_stride]) = (self.sizes, self.rhs_strides);
        let (tiles, native_columns) = (RowTiles::new(&(0..rows)), kernels.lanes * kernels.tile_vectors);
        let (panel_shift, tile_columns) = (self.panel_columns.trailing_zeros(), native_columns.min(self.panel_columns));
        let mut shares = self.prefetches.chunks(self.prefetches.len().div_ceil(tiles.count).max(1));
        for rows in (0..tiles.count).map(|tile| tiles.rows(tile, 1)) {
            let lhs_rows: [*const u8; MAX_TILE_ROWS] =
                std::array::from_fn(|row| self.lhs.wrapping_add((rows.start + row) * self.lhs_strides[0]));
            let (mut column, mut prefetches) = (0, shares.next().unwrap_or_default());
            while column < columns {
                let width = tile_columns.min(columns - column);
                let whole_panels = (columns - column) >> panel_shift;
                let count = if self.panel_columns == native_columns { whole_panels.max(1) } else { 1 };
                let last_vector = (width - 1) >> kernels.lanes.trailing_zeros();
                let in_panel = (column & (self.panel_columns - 1)) * size_of::<f32>();
                // SAFETY: the caller vouches for the three matrices.
                unsafe {
                    kernels.tiles[rows.len() - 1][last_vector](&TileRow {
                        lhs_rows: &lhs_rows,
                        depth: Runs { runs: &[Run { offset: 0, count: depth }], step: self.lhs_strides[1] },
                        tiles: count,
                        rhs: self.panels.add((column >> panel_shift) * panel_stride + in_panel),
                        rhs_step: line_stride,
                        panel_stride,
                        output: self.output.add(rows.start * self.output_stride + column * size_of::<f32>()),
                        output_stride: self.output_stride,
                        last_lanes: width - last_vector * kernels.lanes,
                        accumulate: self.accumulates,
                        prefetches,
                        strips: StripCopies::NONE,
                        prefetch_interval: prefetch_interval(prefetches.len(), count, depth),
                    });
                }
                (column, prefetches) = (column + count * width, &[]);
            }
        }
    }
}
