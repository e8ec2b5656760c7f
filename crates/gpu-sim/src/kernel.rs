//! Kernels in the form that is executed.

use crate::alu::Compute;
use crate::ptx::Type;

pub(crate) const WARP_SIZE: usize = 32;

/// One register in all lanes of a warp. The bits above a register's width are arbitrary, so whatever reads a value
/// cuts it to its type first. A predicate is the lowest bit.
pub(crate) type Row = [u64; WARP_SIZE];

/// An index into a warp's rows. Immediates, parameters and special registers have rows too.
pub(crate) type RowId = usize;

/// The lanes of a mask, in ascending order.
pub(crate) struct Lanes(pub u32);

impl Iterator for Lanes {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        if self.0 == 0 {
            return None;
        }
        let lane = self.0.trailing_zeros() as usize % WARP_SIZE;
        self.0 &= self.0 - 1;
        Some(lane)
    }
}

/// The lanes in which a predicate holds.
pub(crate) fn true_lanes(row: &Row) -> u32 {
    row.iter().enumerate().fold(0, |mask, (lane, &value)| mask | ((value as u32 & 1) << lane))
}

#[derive(Default)]
pub(crate) struct Kernel {
    pub name: String,
    pub parameter_count: usize,
    pub max_threads: Option<u64>,
    pub required_threads: Option<u64>,
    pub shared: Vec<Variable>,
    pub local: Vec<Variable>,
    pub row_count: usize,
    pub presets: Vec<(RowId, Preset)>,
    /// The last one is an unguarded exit.
    pub steps: Vec<MicroOp>,
}

/// An array in shared or local memory.
#[derive(Clone, Copy)]
pub(crate) struct Variable {
    pub size_bytes: usize,
    pub alignment: usize,
}

/// A variable of the module, in global or constant memory.
pub(crate) struct Table {
    pub size_bytes: usize,
    /// The rest is zero.
    pub leading_bytes: Vec<u8>,
    pub is_constant: bool,
}

/// The content of a row that no instruction writes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Preset {
    Constant(u64),
    Parameter(usize),
    TableAddress(usize),
    Lane,
    Thread,
    Block,
    BlockSize,
    GridSize,
}

/// An instruction, or a part of one that has several results.
pub(crate) struct MicroOp {
    pub action: Action,
    /// A predicate, and whether it is negated.
    pub guard: Option<(RowId, bool)>,
    pub line: u32,
    pub starts_instruction: bool,
}

pub(crate) enum Action {
    Compute { compute: Compute, result: RowId, operands: [RowId; 4] },
    Access(Access),
    Collective(Collective),
    Branch(usize),
    IndexedBranch { index: RowId, targets: Vec<usize> },
    ActiveMask(RowId),
    Barrier,
    Fence,
    Trap,
    Exit,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Space {
    Global,
    Constant,
    Shared,
    Local,
    Parameter,
    Generic,
}

/// The new content of memory, from the old content and two operands.
pub(crate) type Update = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

pub(crate) struct Access {
    pub kind: AccessKind,
    pub space: Space,
    pub base: RowId,
    pub offset: u64,
    pub element: Type,
    pub element_count: usize,
    /// A row for each element. An atomic has its result and then its operands here.
    pub values: [RowId; 4],
}

pub(crate) enum AccessKind {
    Load,
    Store,
    Atomic(Update),
}

/// An instruction that waits for the lanes of a member mask.
pub(crate) struct Collective {
    pub kind: CollectiveKind,
    pub members: RowId,
    pub result: RowId,
    pub predicate_result: RowId,
    pub operands: [RowId; 3],
}

pub(crate) enum CollectiveKind {
    Shuffle(Shuffle),
    All,
    Any,
    Uniform,
    Ballot,
    MatchAny(Type),
    MatchAll(Type),
    Reduce(Update),
    MatrixProduct(Box<MatrixProduct>),
    Sync,
}

/// An `mma` of the shape `m16n8` whose operands are 32 bytes deep: `d = a * b + c`.
pub(crate) struct MatrixProduct {
    /// The types of `a` and `b`. A float of 32 bits is TF32.
    pub types: [Type; 2],
    pub a: [RowId; 4],
    pub b: [RowId; 2],
    pub c: [RowId; 4],
    pub d: [RowId; 4],
}

#[derive(Clone, Copy)]
pub(crate) enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}
