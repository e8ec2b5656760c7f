//! A compiled GPU program as plain data: what the backend emits, and what is validated and loaded before a run.

use bytes::Bytes;
use executable::Signature;
use hlo_ir::{ArrayShape, ElementType};
pub use runtime_core::{Allocation, Collective, KernelCall, KernelSymbol, Slice};
use runtime_core::{Outputs, all_operations};

/// Every allocation starts at a multiple of this on the device.
pub const ALLOCATION_ALIGNMENT: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// The least compute capability that runs the PTX, as in `sm_80`: ten times the major number plus the minor.
    pub compute_capability: u32,
    pub thunks: Vec<Thunk>,
    pub temp_bytes: usize,
    pub constants: Vec<Bytes>,
    /// Modules of PTX text. No module refers to a symbol of another.
    pub objects: Vec<Bytes>,
    pub kernels: Vec<KernelSymbol>,
    pub host_programs: Vec<HostProgram>,
}

impl Program {
    /// The target of each custom call that needs a handler, with repeats. Those of the host programs are left out.
    pub fn custom_call_targets(&self) -> impl Iterator<Item = &str> {
        all_operations(&self.thunks).filter_map(|(_, op)| match op {
            GpuOp::CustomCall(call) if let Callee::Handler { target, .. } = &call.callee => Some(target.as_str()),
            _ => None,
        })
    }
}

/// A computation that runs on the host, compiled for the executable's one `TargetMachineOptions`.
#[derive(Clone, Debug, PartialEq)]
pub struct HostProgram {
    pub program: cpu_runtime::program::Program,
    pub signature: Signature,
}

/// The thunks of a program run in order on one stream.
pub type Thunk = runtime_core::Thunk<GpuOp>;
pub type ThunkKind = runtime_core::ThunkKind<GpuOp>;

/// The leaf thunks that only a GPU has.
#[derive(Clone, Debug, PartialEq)]
pub enum GpuOp {
    Kernel(Launch),
    Gemm(Box<Gemm>),
    Memset { to: Slice, byte: u8 },
    CustomCall(Box<CustomCall>),
}

impl Outputs for GpuOp {
    fn outputs(&self) -> Vec<Slice> {
        match self {
            Self::Kernel(launch) => launch.call.writes.clone(),
            Self::Gemm(gemm) => vec![gemm.output],
            Self::Memset { to, .. } => vec![*to],
            Self::CustomCall(call) => call.results.iter().map(|result| result.1).collect(),
        }
    }
}

/// A one-dimensional grid of one-dimensional blocks, with no dynamic shared memory. Every parameter of the kernel
/// has 64 bits: first the addresses of the call's slices, then `scalars`.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub call: KernelCall,
    pub blocks: u32,
    pub threads_per_block: u32,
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

/// A call of a handler or of a host program. A result that aliases an operand has that operand's slice.
#[derive(Clone, Debug, PartialEq)]
pub struct CustomCall {
    pub callee: Callee,
    pub operands: Vec<(ArrayShape, Slice)>,
    pub results: Vec<(ArrayShape, Slice)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Callee {
    /// The handler that is registered on a stream, or else the one for the GPU, or else the one for the CPU.
    Handler { target: String, backend_config: hlo_ir::Attributes },
    /// An index into [`Program::host_programs`].
    HostProgram(usize),
}
