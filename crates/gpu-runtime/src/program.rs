//! A compiled GPU program as plain data: what the backend emits, and what is validated and loaded before a run.

use bytes::Bytes;
use executable::{DeviceId, Signature};
use hlo_ir::{ArrayShape, ElementType};

pub use cpu_runtime::program::{Allocation, Collective, KernelSymbol, Slice};

/// Every allocation starts at a multiple of this on the device.
pub const ALLOCATION_ALIGNMENT: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// The least compute capability that runs the PTX, as in `sm_80`: ten times the major number plus the minor.
    pub compute_capability: u32,
    pub thunks: Vec<Thunk>,
    pub temp_bytes: usize,
    pub constants: Vec<Bytes>,
    /// Modules of PTX text. None refers to another.
    pub objects: Vec<Bytes>,
    pub kernels: Vec<KernelSymbol>,
    pub host_programs: Vec<HostProgram>,
}

impl Program {
    /// All thunks at any depth, each before those inside it.
    pub fn all_thunks(&self) -> impl Iterator<Item = &Thunk> {
        let mut pending: Vec<_> = self.thunks.iter().rev().collect();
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
}

/// A computation that runs on the host, compiled for the executable's one `TargetMachineOptions`.
#[derive(Clone, Debug, PartialEq)]
pub struct HostProgram {
    pub program: cpu_runtime::program::Program,
    pub signature: Signature,
}

/// One step of a program. Steps run in order on one stream.
#[derive(Clone, Debug, PartialEq)]
pub struct Thunk {
    /// The HLO instruction that this step computes, for messages and profiles.
    pub name: String,
    pub kind: ThunkKind,
}

impl Thunk {
    /// The name of the handler that this calls, if any.
    pub fn custom_call_target(&self) -> Option<&str> {
        let ThunkKind::CustomCall(call) = &self.kind else { return None };
        let Callee::Handler { target, .. } = &call.callee else { return None };
        Some(target)
    }
}

impl ThunkKind {
    pub fn has_inner_thunks(&self) -> bool {
        matches!(self, Self::While { .. } | Self::Repeat { .. } | Self::Conditional { .. })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum ThunkKind {
    Kernel(Launch),
    Gemm(Box<Gemm>),
    /// The slices have one size and do not overlap.
    Copy {
        from: Slice,
        to: Slice,
    },
    Memset {
        to: Slice,
        byte: u8,
    },
    CustomCall(Box<CustomCall>),
    Collective(Box<Collective>),
    /// Writes the number as a `u32`.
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
        condition: Vec<Thunk>,
        predicate: Slice,
        body: Vec<Thunk>,
    },
    /// A loop whose number of trips is known, so that nothing is read back.
    Repeat {
        trips: u64,
        body: Vec<Thunk>,
    },
    /// Runs the branch that the `s32` at `index` selects; the last one if it is out of range.
    Conditional {
        index: Slice,
        branches: Vec<Vec<Thunk>>,
    },
}

/// A one-dimensional grid of one-dimensional blocks, with no dynamic shared memory. Every parameter of the kernel
/// has 64 bits: the addresses of `reads`, then those of `writes`, then `scalars`. A write may overlap a read.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    /// An index into [`Program::kernels`].
    pub kernel: usize,
    pub blocks: u32,
    pub threads_per_block: u32,
    pub reads: Vec<Slice>,
    pub writes: Vec<Slice>,
    pub scalars: Vec<u64>,
}

/// `output[batch, row, column] = Σ lhs[batch, row, depth] * rhs[batch, depth, column]`, by cuBLAS.
///
/// No size is zero. The output is dense and row-major, and overlaps neither operand.
#[derive(Clone, Debug, PartialEq)]
pub struct Gemm {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub lhs: Matrices,
    pub rhs: Matrices,
    /// `bf16`, `f16` or `f32` for an `f32` output; `f64` for an `f64` output.
    pub operand_type: ElementType,
    pub output: Slice,
    pub output_type: ElementType,
    /// Whether `f32` operands may be rounded to TF32.
    pub allows_tf32: bool,
}

/// An operand of a [`Gemm`]. Distances are in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrices {
    pub slice: Slice,
    /// Whether the first of the two indices is the contiguous one, so that the matrix is column-major.
    pub is_transposed: bool,
    /// The distance that a step of the other index moves: at least the size of the contiguous one.
    pub leading_stride: usize,
    pub batch_stride: usize,
}

/// A call that runs on the host, on copies of its operands. A result that aliases an operand has that operand's slice.
#[derive(Clone, Debug, PartialEq)]
pub struct CustomCall {
    pub callee: Callee,
    pub operands: Vec<(ArrayShape, Slice)>,
    pub results: Vec<(ArrayShape, Slice)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Callee {
    /// The handler that is registered for the GPU, or else the one for the CPU.
    Handler { target: String, backend_config: hlo_ir::Attributes },
    /// An index into [`Program::host_programs`].
    HostProgram(usize),
}
