//! Which part of a whole array each partition has, once a module has been partitioned.

use std::ops::Range;

use crate::sharding::{DeviceOrder, Placement, Replication, Sharding, Tiling};
use crate::{ArrayShape, Dims};

/// The tiles of each array among a module's parameters, and among its results.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PortTiles {
    pub parameters: Vec<Tiles>,
    pub results: Vec<Tiles>,
}

/// An array cut into a grid of equal tiles. The last tiles along a dimension may reach past the array's end.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tiles {
    whole: ArrayShape,
    counts: Dims,
    of_partitions: Vec<usize>,
}

impl Tiles {
    /// `of_partitions` has the number of each partition's tile, in row-major order. Returns `None` unless there is a count
    /// for each dimension, and every tile is on equally many partitions.
    pub fn new(whole: ArrayShape, counts: Dims, of_partitions: Vec<usize>) -> Option<Self> {
        let count = counts.iter().try_fold(1usize, |all, &count| all.checked_mul(count))?;
        let (mut sorted, copies) =
            (of_partitions.clone(), of_partitions.len().checked_div(count).filter(|&copies| copies > 0)?);
        sorted.sort_unstable();
        let is_even = sorted.into_iter().eq((0..count * copies).map(|at| at / copies));
        (is_even && counts.len() == whole.rank()).then_some(Self { whole, counts, of_partitions })
    }

    pub fn whole(&self) -> &ArrayShape {
        &self.whole
    }

    pub fn counts(&self) -> &[usize] {
        &self.counts
    }

    pub fn of_partitions(&self) -> &[usize] {
        &self.of_partitions
    }

    /// The shape of one tile.
    pub fn part(&self) -> ArrayShape {
        let dims: Dims =
            self.whole.dims().iter().zip(&self.counts).map(|(size, &count)| size.div_ceil(count)).collect();
        ArrayShape::new(self.whole.element_type(), &dims)
    }

    /// Calls `visit` for each stretch of a partition's tile that is contiguous in the whole array, with its bytes there and
    /// the offset of its first byte in the tile.
    pub fn for_runs(&self, partition: usize, mut visit: impl FnMut(Range<usize>, usize)) {
        let (part, element_bytes) = (self.part(), self.whole.element_type().size_bytes());
        let (mut number, mut ranges) = (self.of_partitions[partition], Vec::new());
        for ((&size, &length), &count) in self.whole.dims().iter().zip(part.dims()).zip(&self.counts).rev() {
            let start = size.min(number % count * length);
            ranges.insert(0, start..size.min(start + length));
            number /= count;
        }
        // The dimensions after the last that is cut are whole in both arrays.
        let Some(last) = self.counts.iter().rposition(|&count| count > 1) else {
            return visit(0..self.whole.size_bytes(), 0);
        };
        let (whole_strides, part_strides) = (self.whole.strides(), part.strides());
        let run_bytes = ranges[last].len() * whole_strides[last] * element_bytes;
        for mut run in 0..ranges[..last].iter().map(Range::len).product::<usize>() * usize::from(run_bytes > 0) {
            let (mut in_whole, mut in_part) = (ranges[last].start * whole_strides[last], 0);
            for (dim, range) in ranges[..last].iter().enumerate().rev() {
                in_whole += (range.start + run % range.len()) * whole_strides[dim];
                in_part += run % range.len() * part_strides[dim];
                run /= range.len();
            }
            visit(in_whole * element_bytes..in_whole * element_bytes + run_bytes, in_part * element_bytes);
        }
    }

    /// The same in XLA's notation.
    pub fn to_sharding(&self) -> Sharding {
        let copies = self.of_partitions.iter().filter(|&&tile| tile == 0).count();
        if copies == self.of_partitions.len() {
            return Placement::Untiled(Replication::Replicated).into();
        }
        let mut devices: Vec<usize> = (0..self.of_partitions.len()).collect();
        devices.sort_by_key(|&device| self.of_partitions[device]);
        let tile_counts = self.counts.iter().copied().chain((copies > 1).then_some(copies)).collect();
        let (devices, last_tile_dim_replicate) = (DeviceOrder::Listed(devices), copies > 1);
        Placement::Tiled(Tiling { tile_counts, devices, last_tile_dim_replicate, subgroups: Vec::new() }).into()
    }
}
