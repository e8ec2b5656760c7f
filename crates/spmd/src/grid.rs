//! The devices as a grid whose axes have prime sizes.
//!
//! An axis of a mesh is a list of such axes: one of size 4 is two of size 2. So a part of a mesh's axis needs no notation
//! of its own, and meshes of different shapes over the same devices, such as 2 by 4 and 4 by 2, share one grid.

use std::collections::BTreeSet;

use smallvec::SmallVec;

/// The number of an axis of the grid.
pub(crate) type Axis = u8;

/// The axes that divide one dimension or factor, from major to minor.
pub(crate) type Axes = SmallVec<[Axis; 8]>;

/// The axes of each dimension of an array. No axis occurs twice, and the array is replicated along the others.
pub(crate) type Split = Vec<Axes>;

pub(crate) struct Grid {
    sizes: Vec<usize>,
    strides: Vec<usize>,
    /// The device at each position of the grid, in row-major order.
    devices: Vec<usize>,
    positions: Vec<usize>,
}

impl Grid {
    /// `devices` is a permutation. Each of `strides` becomes the stride of an axis, unless it conflicts with earlier ones.
    pub(crate) fn new(devices: Vec<usize>, strides: impl IntoIterator<Item = usize>) -> Self {
        let mut cuts = BTreeSet::from([1, devices.len()]);
        for stride in strides {
            if stride > 0 && cuts.iter().all(|&cut| cut.is_multiple_of(stride) || stride.is_multiple_of(cut)) {
                cuts.insert(stride.min(devices.len()));
            }
        }
        let (mut sizes, mut strides, mut stride) = (Vec::new(), Vec::new(), devices.len());
        for &cut in cuts.iter().rev() {
            while stride > cut {
                let prime =
                    (2..).find(|&factor| (stride / cut).is_multiple_of(factor)).expect("a number divides itself");
                stride /= prime;
                sizes.push(prime);
                strides.push(stride);
            }
        }
        let mut positions = vec![0; devices.len()];
        devices.iter().enumerate().for_each(|(position, &device)| positions[device] = position);
        Self { sizes, strides, devices, positions }
    }

    pub(crate) fn device_count(&self) -> usize {
        self.devices.len()
    }

    pub(crate) fn size(&self, axis: Axis) -> usize {
        self.sizes[usize::from(axis)]
    }

    /// The number of parts into which `axes` divide.
    pub(crate) fn count(&self, axes: &[Axis]) -> usize {
        axes.iter().map(|&axis| self.size(axis)).product()
    }

    /// The size of each part of a dimension.
    pub(crate) fn part_size(&self, size: usize, axes: &[Axis]) -> usize {
        size.div_ceil(self.count(axes))
    }

    pub(crate) fn part_dims(&self, dims: &[usize], split: &[Axes]) -> hlo_ir::Dims {
        dims.iter().zip(split).map(|(&size, axes)| self.part_size(size, axes)).collect()
    }

    fn coordinate(&self, axis: Axis, device: usize) -> usize {
        self.positions[device] / self.strides[usize::from(axis)] % self.size(axis)
    }

    /// Which of the parts along `axes` a device has.
    pub(crate) fn index(&self, axes: &[Axis], device: usize) -> usize {
        axes.iter().fold(0, |index, &axis| index * self.size(axis) + self.coordinate(axis, device))
    }

    /// The device that has part `index` along `axes`, and is like `device` along all other axes.
    pub(crate) fn neighbour(&self, device: usize, axes: &[Axis], mut index: usize) -> usize {
        let mut position = self.positions[device];
        for &axis in axes.iter().rev() {
            let stride = self.strides[usize::from(axis)];
            position = position - self.coordinate(axis, device) * stride + index % self.size(axis) * stride;
            index /= self.size(axis);
        }
        self.devices[position]
    }

    /// The groups of devices that differ only along `axes`, each in the order of its parts.
    pub(crate) fn groups(&self, axes: &[Axis]) -> Vec<Vec<usize>> {
        let firsts = (0..self.device_count()).filter(|&device| self.index(axes, device) == 0);
        firsts.map(|first| (0..self.count(axes)).map(|index| self.neighbour(first, axes, index)).collect()).collect()
    }

    /// The axes that give each device the part `indices[device]`, if there are such.
    pub(crate) fn express(&self, indices: &[usize]) -> Option<Axes> {
        let weight = |axis: Axis| indices[self.devices[self.strides[usize::from(axis)]]];
        let mut axes: Axes = (0..self.sizes.len() as Axis).filter(|&axis| weight(axis) > 0).collect();
        axes.sort_by_key(|&axis| std::cmp::Reverse(weight(axis)));
        indices.iter().enumerate().all(|(device, &index)| self.index(&axes, device) == index).then_some(axes)
    }
}

pub(crate) fn replicated(rank: usize) -> Split {
    vec![Axes::new(); rank]
}

pub(crate) fn is_replicated(split: &[Axes]) -> bool {
    split.iter().all(Axes::is_empty)
}

pub(crate) fn uses(split: &[Axes], axis: Axis) -> bool {
    split.iter().any(|axes| axes.contains(&axis))
}

/// The length of the longest prefix that two lists share.
pub(crate) fn shared_length(first: &[Axis], second: &[Axis]) -> usize {
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}
