//! Thunks as plain data: what a backend emits and a file stores. `Op` is the type of a platform's own operations.

use executable::{DeviceId, Exchange};

use crate::Slice;

/// How deep loops and conditionals may nest. It bounds the recursion of everything that walks or drops thunks.
pub const MAX_NESTING: usize = 512;

/// One unit of work of a program. Thunks run in order, and each may be parallel inside.
#[derive(Clone, Debug, PartialEq)]
pub struct Thunk<Op> {
    /// The HLO instruction that the thunk computes, for messages and profiles.
    pub name: String,
    pub kind: ThunkKind<Op>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ThunkKind<Op> {
    /// An operation that only this platform has.
    Op(Op),
    /// Copies between two slices that have one size and do not overlap.
    Copy {
        from: Slice,
        to: Slice,
    },
    Collective(Box<Collective>),
    /// Writes the device's replica or partition number as a `u32`.
    DeviceId {
        id: DeviceId,
        output: Slice,
    },
    /// Writes the counter that the execution's random draws start from, as two `u64` with the low one first. A program
    /// runs this at most once.
    RngState {
        output: Slice,
    },
    /// Runs `condition`, then `body` if the byte at `predicate` is not zero, and so on.
    While {
        condition: Vec<Thunk<Op>>,
        predicate: Slice,
        body: Vec<Thunk<Op>>,
    },
    /// Runs `body` a known number of times, so that no predicate is read back from the device. Only the GPU's compiler
    /// emits this.
    Repeat {
        trips: u64,
        body: Vec<Thunk<Op>>,
    },
    /// Runs the branch that the `s32` at `index` selects, or the last branch if the index is out of range.
    Conditional {
        index: Slice,
        branches: Vec<Vec<Thunk<Op>>>,
    },
}

impl<Op> From<Op> for ThunkKind<Op> {
    fn from(op: Op) -> Self {
        Self::Op(op)
    }
}

impl<Op> ThunkKind<Op> {
    /// Whether the thunk contains no others. Profiles number these thunks, in the order of [`all_thunks`].
    pub fn is_leaf(&self) -> bool {
        !matches!(self, Self::While { .. } | Self::Repeat { .. } | Self::Conditional { .. })
    }
}

/// Implemented by a platform's operations, so that an observer can be shown what they wrote.
pub trait Outputs {
    /// The slices that the operation writes.
    fn outputs(&self) -> Vec<Slice>;
}

/// All thunks at any depth, each before those inside it.
pub fn all_thunks<Op>(thunks: &[Thunk<Op>]) -> impl Iterator<Item = &Thunk<Op>> {
    let mut pending: Vec<_> = thunks.iter().rev().collect();
    std::iter::from_fn(move || {
        let thunk = pending.pop()?;
        match &thunk.kind {
            ThunkKind::While { condition, body, .. } => pending.extend(condition.iter().chain(body).rev()),
            ThunkKind::Repeat { body, .. } => pending.extend(body.iter().rev()),
            ThunkKind::Conditional { branches, .. } => pending.extend(branches.iter().flatten().rev()),
            _ => {}
        }
        Some(thunk)
    })
}

/// The platform's own operations at any depth, each with the name of its thunk.
pub fn all_operations<Op>(thunks: &[Thunk<Op>]) -> impl Iterator<Item = (&str, &Op)> {
    all_thunks(thunks).filter_map(|thunk| match &thunk.kind {
        ThunkKind::Op(op) => Some((thunk.name.as_str(), op)),
        _ => None,
    })
}

/// An exchange of bytes with other devices. The slices do not overlap.
#[derive(Clone, Debug, PartialEq)]
pub struct Collective {
    pub exchange: Exchange,
    pub input: Slice,
    pub output: Slice,
    /// How many of the thunks that follow in this sequence may run before the exchange has ended. They neither write
    /// its input nor touch its output.
    pub overlapped_thunks: usize,
}

impl Collective {
    /// Makes an exchange that ends before the next thunk starts.
    pub fn new(exchange: Exchange, input: Slice, output: Slice) -> Self {
        Self { exchange, input, output, overlapped_thunks: 0 }
    }
}

/// Where the code of a kernel is: a function's name within one of the program's objects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelSymbol {
    pub object: usize,
    pub name: String,
}

/// A generated function with its arguments: the addresses of `reads`, followed by those of `writes`.
#[derive(Clone, Debug, PartialEq)]
pub struct KernelCall {
    /// An index into the program's kernels.
    pub kernel: usize,
    pub reads: Vec<Slice>,
    pub writes: Vec<Slice>,
    /// For each argument, what its offset must be a multiple of. The compiler leaves the list empty if every offset
    /// suits every element type, and release 0.1 always did.
    pub alignments_bytes: Vec<usize>,
}

impl KernelCall {
    /// Makes a call that states no alignments.
    pub fn new(kernel: usize, reads: Vec<Slice>, writes: Vec<Slice>) -> Self {
        Self { kernel, reads, writes, alignments_bytes: Vec::new() }
    }
}

/// One loop of a matrix product or a convolution, with the distance in elements that a step moves in each operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub size: usize,
    pub lhs_stride: usize,
    pub rhs_stride: usize,
}

/// Zeros around a product's left operand in one of its dimensions, along which a window slides.
///
/// The two axes together move `row * lhs_stride + depth * lhs_stride - before` elements along that dimension. Wherever
/// that distance is outside `0..=last`, the operand reads as zero. The axes reach at least as far as `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Padding {
    /// Positions in the product's rows and in its depth, which no other padding has.
    pub row_axis: usize,
    pub depth_axis: usize,
    pub before: usize,
    pub last: usize,
}
