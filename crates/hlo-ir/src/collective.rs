//! The ops through which devices communicate, and which devices take part in each.

use std::hash::{Hash, Hasher};

use rustc_hash::FxHasher;

use crate::{ArrayShape, Computation, ComputationId, ModuleConfig};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CollectiveKind {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Permute,
    Broadcast,
}

impl CollectiveKind {
    const ALL: [Self; 6] =
        [Self::AllReduce, Self::AllGather, Self::ReduceScatter, Self::AllToAll, Self::Permute, Self::Broadcast];

    /// The opcode, then those of its start and its done. The kinds that lack these go inside an `async-start`.
    pub(crate) fn opcodes(self) -> &'static [&'static str] {
        match self {
            Self::AllReduce => &["all-reduce", "all-reduce-start", "all-reduce-done"],
            Self::AllGather => &["all-gather", "all-gather-start", "all-gather-done"],
            Self::Permute => &["collective-permute", "collective-permute-start", "collective-permute-done"],
            Self::ReduceScatter => &["reduce-scatter"],
            Self::AllToAll => &["all-to-all"],
            Self::Broadcast => &["collective-broadcast"],
        }
    }

    fn with_opcode(opcode: &str, position: usize) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.opcodes().get(position) == Some(&opcode))
    }

    /// Also returns whether the opcode is that of a start.
    pub(crate) fn of_opcode(opcode: &str) -> Option<(Self, bool)> {
        [false, true].into_iter().find_map(|is_start| Some((Self::with_opcode(opcode, is_start.into())?, is_start)))
    }

    pub(crate) fn of_done_opcode(opcode: &str) -> Option<Self> {
        Self::with_opcode(opcode, 2)
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Collective {
    pub kind: CollectiveKind,
    /// A start yields the operands, the results and any context; that of an all-reduce only the results.
    pub is_start: bool,
    /// As written, so none means all. For a permute, each is a source and its target.
    pub groups: Vec<Vec<usize>>,
    pub channel_id: Option<u64>,
    pub use_global_device_ids: bool,
    /// Along which arrays are gathered, scattered or split. An all-to-all without one swaps whole operands.
    pub dimension: Option<usize>,
    pub combiner: Option<ComputationId>,
}

/// What the numbers in a collective's groups stand for.
#[derive(Clone, Copy)]
pub(crate) enum IdSpace {
    /// Each partition has groups of its own.
    Replicas,
    /// Each replica has groups of its own.
    Partitions,
    /// A replica with all its partitions.
    WholeReplicas,
    Devices,
}

impl IdSpace {
    pub(crate) fn size(self, config: &ModuleConfig) -> usize {
        match self {
            Self::Replicas | Self::WholeReplicas => config.replica_count,
            Self::Partitions => config.num_partitions,
            Self::Devices => config.device_count(),
        }
    }
}

impl Collective {
    /// A synchronous collective among these groups of devices, with no dimension and no combiner.
    pub fn among(kind: CollectiveKind, groups: Vec<Vec<usize>>) -> Self {
        let (channel_id, use_global_device_ids) = (Some(1), true);
        Self { kind, is_start: false, groups, channel_id, use_global_device_ids, dimension: None, combiner: None }
    }

    /// A number that two collectives share if devices in one may meet devices in the other, as they can in the branches
    /// of a conditional. As in XLA, they need the same kind and channel. They must also compute the same function.
    pub fn rendezvous_key(&self, operands: &[&ArrayShape], combiner: Option<&Computation>) -> u32 {
        let mut hasher = FxHasher::default();
        (self.kind, &self.groups, self.channel_id, self.use_global_device_ids, self.dimension).hash(&mut hasher);
        operands.iter().for_each(|shape| (shape.element_type(), shape.dims()).hash(&mut hasher));
        // Each instruction is hashed by what it computes, so that the order in which they are listed does not matter.
        if let Some(combiner) = combiner {
            let mut hashes = Vec::new();
            for instruction in combiner.instructions() {
                let mut hasher = FxHasher::default();
                instruction.op.hash(&mut hasher);
                instruction.operands.iter().for_each(|operand| hasher.write_u64(hashes[operand.index()]));
                hashes.push(hasher.finish());
            }
            hasher.write_u64(hashes[combiner.root().index()]);
        }
        let hash = hasher.finish();
        ((hash >> 32 ^ hash) as u32).max(1)
    }

    pub(crate) fn id_space(&self) -> IdSpace {
        use CollectiveKind::*;
        match (self.channel_id, self.kind) {
            (None, _) => IdSpace::Replicas,
            _ if self.use_global_device_ids => IdSpace::Devices,
            (_, AllReduce | AllGather | ReduceScatter) => IdSpace::WholeReplicas,
            (_, AllToAll | Permute | Broadcast) => IdSpace::Partitions,
        }
    }

    /// The groups in terms of devices, which are numbered `replica * num_partitions + partition`.
    pub fn device_groups(&self, config: &ModuleConfig) -> Vec<Vec<usize>> {
        let (space, partitions) = (self.id_space(), config.num_partitions);
        let everyone;
        let mut written = &self.groups[..];
        if written.is_empty() && self.kind != CollectiveKind::Permute {
            everyone = [Vec::from_iter(0..space.size(config))];
            written = &everyone;
        }
        let repeated = |count: usize, device: &dyn Fn(usize, usize) -> usize| {
            let copy = |copy| written.iter().map(move |group| group.iter().map(|&id| device(copy, id)).collect());
            (0..count).flat_map(copy).collect()
        };
        match space {
            IdSpace::Devices => written.to_vec(),
            IdSpace::Replicas => repeated(partitions, &|partition, replica| replica * partitions + partition),
            IdSpace::Partitions => {
                repeated(config.replica_count, &|replica, partition| replica * partitions + partition)
            }
            IdSpace::WholeReplicas => {
                let devices = |&replica: &usize| replica * partitions..(replica + 1) * partitions;
                written.iter().map(|group| group.iter().flat_map(devices).collect()).collect()
            }
        }
    }
}
