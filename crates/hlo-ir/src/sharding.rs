//! How an array is spread over the devices of a program that has not been partitioned yet.
//!
//! There are two notations. XLA's older one counts tiles: `{devices=[2,1]0,1}` cuts the rows of a matrix in two, and
//! gives the halves to devices 0 and 1. The newer one arranges the devices in a mesh with named axes, and lists the
//! axes that split each dimension: the same sharding is `{mesh['x'=2], [{'x'}, {}]}`. Shardy uses the second notation
//! too, and so shares [`AxisSharding`] with it.
//!
//! The readers check the syntax, and that each axis is in its mesh. Whether a sharding fits its array and the number of
//! devices matters only to a partitioner, and is not checked here.

use std::sync::Arc;

pub use crate::text::{MeshTable, parse_shardy, parse_xla};
pub use crate::tiles::{PortTiles, Tiles};

/// The `sharding` of an instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sharding {
    pub placement: Placement,
    pub group: Option<ShardGroup>,
    /// How the parts of an unreduced array combine. A named placement holds its own reduction instead.
    pub reduction: Reduction,
}

/// Which device holds which elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Placement {
    /// A sharding for each array of a tuple.
    Tuple(Vec<Sharding>),
    /// No dimension is split, and all devices have the same role.
    Untiled(Replication),
    /// One device holds the whole array. XLA reserves negative numbers for places that are not devices.
    OneDevice(i64),
    Tiled(Tiling),
    Named(Mesh, AxisSharding),
}

/// What a set of devices holds, if they do not split the array between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replication {
    /// Each device holds a copy.
    Replicated,
    /// One device of the set holds the array.
    Maximal,
    /// Each device holds an array of its own, which the user's code manages.
    Manual,
    /// Propagation has yet to choose.
    Unknown,
    /// Each device holds a partial result, and the array is their [`Reduction`].
    Unreduced,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reduction {
    #[default]
    Sum,
    Max,
    Min,
}

/// Ties together the shardings of all instructions with the same `id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardGroup {
    pub id: u64,
    /// Whether the shardings must be equal (`shard_as`), or only should be (`shard_like`).
    pub is_required: bool,
}

/// An array cut into a grid of tiles, with a device for each tile.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tiling {
    /// The number of tiles along each dimension of the array, followed by the sizes of any subgroups.
    pub tile_counts: Vec<usize>,
    pub devices: DeviceOrder,
    /// Whether the last count is a number of replicas. This is the older spelling of one replicated subgroup.
    pub last_tile_dim_replicate: bool,
    /// The meaning of the last counts, which split no dimension.
    pub subgroups: Vec<Replication>,
}

/// The devices of a grid, in row-major order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceOrder {
    /// In a mesh, an empty list stands for `0, 1, 2, …`.
    Listed(Vec<usize>),
    /// `0, 1, 2, …` shaped as `dimensions`, transposed and flattened: `[2,2]T(1,0)` is `0, 2, 1, 3`.
    Iota { dimensions: Vec<usize>, permutation: Vec<usize> },
}

impl DeviceOrder {
    /// The devices of a grid of `count` positions.
    pub fn list(&self, count: usize) -> Result<Vec<usize>, crate::ShapeError> {
        match self {
            Self::Listed(devices) if devices.is_empty() => Ok((0..count).collect()),
            Self::Listed(devices) => Ok(devices.clone()),
            Self::Iota { dimensions, permutation } => crate::groups::transposed_iota(dimensions, permutation),
        }
    }
}

impl Default for DeviceOrder {
    fn default() -> Self {
        Self::Listed(Vec::new())
    }
}

/// Devices arranged in a grid whose axes have names. A mesh with no axes and one listed device is that device alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mesh {
    pub axes: Vec<MeshAxis>,
    pub devices: DeviceOrder,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MeshAxis {
    pub name: Arc<str>,
    pub size: usize,
}

/// An axis of a mesh, or one factor of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AxisRef {
    pub name: Arc<str>,
    pub sub_axis: Option<SubAxis>,
}

/// A factor of an axis. If an axis of size 8 is seen as 2 by 4, the factors are written `(1)2` and `(2)4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SubAxis {
    /// The product of the sizes of the more major factors.
    pub major_size: usize,
    pub size: usize,
}

/// The axes that split one dimension of an array, from major to minor.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DimSharding {
    pub axes: Vec<AxisRef>,
    /// Whether propagation may add more axes, which is written `?`.
    pub is_open: bool,
    /// Shardy propagates dimensions with lower numbers first. XLA's forms have no priorities.
    pub priority: Option<u64>,
}

/// The role of each axis of a mesh for one array. The array is replicated along an axis that is not mentioned.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AxisSharding {
    pub dimensions: Vec<DimSharding>,
    /// The axes that propagation must not use to split the array.
    pub replicated: Vec<AxisRef>,
    pub unreduced: Vec<AxisRef>,
    pub reduction: Reduction,
    pub manual: Vec<AxisRef>,
}

/// Shardy's sharding of one array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardySharding {
    pub mesh: MeshRef,
    pub axes: AxisSharding,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MeshRef {
    /// The name of a mesh that the module declares.
    Symbol(String),
    Inline(Mesh),
}

impl From<Placement> for Sharding {
    fn from(placement: Placement) -> Self {
        Self { placement, group: None, reduction: Reduction::Sum }
    }
}

impl Sharding {
    pub(crate) fn names_reserved_device(&self) -> bool {
        match &self.placement {
            Placement::Tuple(elements) => elements.iter().any(Self::names_reserved_device),
            placement => matches!(placement, Placement::OneDevice(..0)),
        }
    }

    /// Whether each device holds only a part of some array, so that the program needs partitioning.
    pub(crate) fn is_split(&self) -> bool {
        match &self.placement {
            Placement::Tuple(elements) => elements.iter().any(Self::is_split),
            Placement::Untiled(_) | Placement::OneDevice(_) => false,
            Placement::Tiled(_) => true,
            Placement::Named(_, axes) => axes.is_split(),
        }
    }
}

impl AxisSharding {
    pub(crate) fn is_split(&self) -> bool {
        self.dimensions.iter().any(|dimension| !dimension.axes.is_empty()) || !self.unreduced.is_empty()
    }
}

impl Mesh {
    pub(crate) fn of_one_device(device: usize) -> Self {
        Self { axes: Vec::new(), devices: DeviceOrder::Listed(vec![device]) }
    }

    pub fn only_device(&self) -> Option<usize> {
        match &self.devices {
            DeviceOrder::Listed(devices) if self.axes.is_empty() && devices.len() == 1 => Some(devices[0]),
            _ => None,
        }
    }

    pub fn every_axis(&self) -> Vec<AxisRef> {
        self.axes.iter().map(|axis| AxisRef { name: axis.name.clone(), sub_axis: None }).collect()
    }
}

impl Reduction {
    /// Outside a named sharding, XLA records a reduction as the `op_name` of metadata that has this `op_type`.
    pub(crate) const METADATA_TYPE: &str = "sdy::reduction_op";

    /// A sum is the default, and needs no metadata.
    pub(crate) fn metadata_name(self) -> Option<&'static str> {
        match self {
            Self::Sum => None,
            Self::Max => Some("MAX"),
            Self::Min => Some("MIN"),
        }
    }

    pub(crate) fn of_metadata(op_type: &str, op_name: &str) -> Option<Self> {
        let is_named = |reduction: &Self| op_type == Self::METADATA_TYPE && reduction.metadata_name() == Some(op_name);
        [Self::Max, Self::Min].into_iter().find(is_named)
    }
}
