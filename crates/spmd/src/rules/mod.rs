//! How the dimensions of an op's operands and results belong together.
//!
//! A *factor* is one of the op's loops. A matrix product is `[i, k], [k, j] -> [i, j]`. A dimension may be several factors,
//! from major to minor, as in the reshape `[ij, k] -> [i, jk]`. A dimension with no factor must be whole on every device
//! while the op runs.

mod custom;
mod table;

pub(crate) use custom::is_partitioned_callback;
use smallvec::SmallVec;
pub(crate) use table::{of, reducing_op};

use crate::grid::{Axes, Grid, Split};

/// What it takes to divide a factor among devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Nothing: each device computes its own part.
    Parallel,
    /// The results lack the factor, so each device has a partial result, and those must be combined.
    Reduced,
    /// The parts of the operands and of the results do not line up, so elements move between neighbours.
    Shifted,
    /// It cannot be divided, but shardings still propagate along it.
    Whole,
}

#[derive(Clone, Debug)]
pub(crate) struct Factor {
    pub(crate) size: usize,
    pub(crate) role: Role,
    pub(crate) propagates: bool,
    /// Whether the parts must have no padding.
    pub(crate) must_divide: bool,
    /// What the size of a part must be a multiple of.
    pub(crate) part_multiple: usize,
    pub(crate) min_part_size: usize,
}

/// The factors of one dimension, from major to minor.
pub(crate) type Factors = SmallVec<[usize; 2]>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Rule {
    pub(crate) factors: Vec<Factor>,
    /// For each operand and then each result, the factors of each dimension.
    pub(crate) arrays: Vec<Vec<Factors>>,
}

impl Rule {
    pub(crate) fn new(ranks: impl IntoIterator<Item = usize>) -> Self {
        Self { factors: Vec::new(), arrays: ranks.into_iter().map(|rank| vec![Factors::new(); rank]).collect() }
    }

    /// The rule for `count` arrays of the same dimensions, each of which is a factor.
    pub(crate) fn pointwise(dims: &[usize], count: usize) -> Self {
        let mut rule = Self::new(vec![dims.len(); count]);
        for (dim, &size) in dims.iter().enumerate() {
            rule.add(size, Role::Parallel, (0..count).map(|array| (array, dim)));
        }
        rule
    }

    /// Adds a factor as the most minor of each of `places`, which are an array and a dimension. A factor with fewer than
    /// two positions is left out.
    pub(crate) fn add(
        &mut self,
        size: usize,
        role: Role,
        places: impl IntoIterator<Item = (usize, usize)>,
    ) -> Option<&mut Factor> {
        if size <= 1 {
            return None;
        }
        let factor = self.factors.len();
        self.factors.push(Factor {
            size,
            role,
            propagates: true,
            must_divide: false,
            part_multiple: 1,
            min_part_size: 1,
        });
        for (array, dim) in places {
            let all = &mut self.arrays[array][dim];
            all.push(factor);
            // Padding in one factor of several would lie in the middle of the dimension.
            if all.len() > 1 {
                all.iter().for_each(|&factor| self.factors[factor].must_divide = true);
            }
        }
        self.factors.last_mut()
    }

    /// The axes that a sharding of `array` puts on each factor. Axes that fit no factor are left out.
    pub(crate) fn project(&self, array: usize, split: &[Axes], grid: &Grid) -> Vec<Axes> {
        let mut projected = vec![Axes::new(); self.factors.len()];
        for (factors, axes) in self.arrays[array].iter().zip(split) {
            if let [only] = factors[..] {
                projected[only].clone_from(axes);
                continue;
            }
            let mut axes = axes.iter().copied().peekable();
            for &factor in factors {
                let mut left = self.factors[factor].size;
                while let Some(axis) = axes.next_if(|&axis| left.is_multiple_of(grid.size(axis))) {
                    left /= grid.size(axis);
                    projected[factor].push(axis);
                }
                if left > 1 {
                    break;
                }
            }
        }
        projected
    }

    /// The sharding that `array` has if the factors are divided by `assignment`.
    pub(crate) fn split(&self, array: usize, assignment: &[Axes]) -> Split {
        let of_dim =
            |factors: &Factors| factors.iter().flat_map(|&factor| assignment[factor].iter().copied()).collect();
        self.arrays[array].iter().map(of_dim).collect()
    }

    /// The dimension of `array` that has `factor`.
    pub(crate) fn dim_of(&self, array: usize, factor: usize) -> Option<usize> {
        self.arrays[array].iter().position(|factors| factors.contains(&factor))
    }
}
