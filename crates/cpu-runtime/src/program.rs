//! A compiled CPU program as plain data: what the backend emits, and what is validated and loaded before a run.

use bytes::Bytes;
use executable::Pattern;
use hlo_ir::{ArrayShape, ElementType, FftType};
pub use runtime_core::{Allocation, Axis, Collective, KernelCall, KernelSymbol, Padding, Slice};
use runtime_core::{Outputs, all_operations, all_thunks};

/// The calling convention of every generated function.
///
/// `arguments` holds one address per slice of the [`KernelCall`]. The function does the work items
/// `begin..end`, a range that is never empty. Only an epilogue is given columns. A kernel that has scratch
/// memory gets its address as `column_begin`, and other kernels get zeros.
pub type KernelFn =
    unsafe extern "C" fn(arguments: *const *mut u8, begin: u64, end: u64, column_begin: u64, column_end: u64);

#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    pub thunks: Vec<Thunk>,
    pub temp_bytes: usize,
    pub constants: Vec<Bytes>,
    /// Relocatable ELF objects. No object refers to a symbol of another.
    pub objects: Vec<Bytes>,
    pub kernels: Vec<KernelSymbol>,
}

impl Program {
    /// The target of each custom call, with repeats.
    pub fn custom_call_targets(&self) -> impl Iterator<Item = &str> {
        all_operations(&self.thunks).filter_map(|(_, op)| match op {
            CpuOp::CustomCall(call) => Some(call.target.as_str()),
            _ => None,
        })
    }

    /// The distinct lists of groups in the collectives. Those of permutes are left out, since they are only pairs.
    pub(crate) fn groupings(&self) -> Vec<Vec<Vec<usize>>> {
        let mut groupings = Vec::new();
        for thunk in all_thunks(&self.thunks) {
            if let ThunkKind::Collective(collective) = &thunk.kind
                && collective.exchange.pattern != Pattern::Permute
                && !groupings.contains(&collective.exchange.groups)
            {
                groupings.push(collective.exchange.groups.clone());
            }
        }
        groupings
    }
}

pub type Thunk = runtime_core::Thunk<CpuOp>;
pub type ThunkKind = runtime_core::ThunkKind<CpuOp>;

/// The leaf thunks that only the CPU has.
#[derive(Clone, Debug, PartialEq)]
pub enum CpuOp {
    /// Runs the work items `0..items`, in any order and on any threads, at least `grain` at a time.
    Kernel {
        call: KernelCall,
        items: u64,
        grain: u64,
        /// The size of the aligned memory that each call has to itself. Its contents are unspecified.
        scratch_bytes: usize,
    },
    Contraction(Box<Contraction>),
    Sort(Box<Sort>),
    TopK(Box<TopK>),
    Fft(Box<Fft>),
    CustomCall(Box<CustomCall>),
}

impl Outputs for CpuOp {
    fn outputs(&self) -> Vec<Slice> {
        match self {
            Self::Kernel { call, .. } => call.writes.clone(),
            Self::Contraction(gemm) => {
                let further = gemm.epilogue.iter().flat_map(|call| &call.writes).filter(|&&write| write != gemm.output);
                [&gemm.output].into_iter().chain(further).copied().collect()
            }
            Self::Sort(sort) => sort.outputs.iter().map(|output| output.slice).collect(),
            Self::TopK(top_k) => vec![top_k.values, top_k.indices],
            Self::Fft(fft) => vec![fft.output],
            Self::CustomCall(call) => call.results.iter().map(|result| result.1).collect(),
        }
    }
}

/// A start index that is read at run time, as a `dynamic-slice` does. It picks one position along an axis of the
/// operands, such as one layer of stacked weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StartIndex {
    pub axis: Axis,
    /// An integer of at least 8 bits, which is clamped to the axis.
    pub index: Slice,
    pub index_type: ElementType,
}

/// A dot or a convolution: `output[batch, row, column] = Σ lhs[batch, row, depth] * rhs[batch, depth, column]`.
///
/// Each of the four indices is a list of axes, outermost first, none of size zero; an empty list has one position.
/// Axes may overlap in an operand, which is how a window slides over an image. Row axes have no `rhs_stride`, and column
/// axes no `lhs_stride`. The output is dense and overlaps neither operand.
#[derive(Clone, Debug, PartialEq)]
pub struct Contraction {
    pub batch: Vec<Axis>,
    pub rows: Vec<Axis>,
    pub columns: Vec<Axis>,
    pub depth: Vec<Axis>,
    pub starts: Vec<StartIndex>,
    pub padding: Vec<Padding>,
    pub lhs: Slice,
    /// This is the output's type, or one that the GEMM widens to it: `bf16`, `f16` and integers of 4 or 8 bits to `f32`,
    /// and integers of 8 bits to `s32`. The same goes for `rhs_type`.
    pub lhs_type: ElementType,
    pub rhs: Slice,
    pub rhs_type: ElementType,
    pub output: Slice,
    /// `f32`, `f64` or `s32`.
    pub output_type: ElementType,
    /// Whether the result must have the same bits on every CPU.
    pub portable: bool,
    /// Whether a convolution may be computed by Winograd's method, which rounds differently from a sum.
    pub allows_winograd: bool,
    /// Called once for each finished block of the output while it is in cache, and may overwrite it. Its work items are
    /// the rows, numbered consecutively through all batches. Its columns start at a multiple of
    /// [`EPILOGUE_COLUMN_MULTIPLE`], and end at such a multiple or at the end of the row.
    pub epilogue: Option<KernelCall>,
}

pub const EPILOGUE_COLUMN_MULTIPLE: usize = 16;

/// A stable sort along the middle dimension of arrays of shape `[outer, length, inner]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Sort {
    pub outer: usize,
    pub length: usize,
    pub inner: usize,
    pub inputs: Vec<SortInput>,
    pub order: SortOrder,
    /// No output overlaps an input. An input that only serves as a key has no output.
    pub outputs: Vec<SortOutput>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SortInput {
    pub slice: Slice,
    /// 1, 2, 4, 8 or 16.
    pub element_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SortOutput {
    pub slice: Slice,
    /// The input to permute. `None` yields the permutation itself, as `s32`.
    pub input: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SortOrder {
    /// Lexicographic, with the most significant key first.
    Keys(Vec<SortKey>),
    /// A kernel of one item. It reads a left and a right element of each input in turn, and writes one byte that
    /// is not zero if left goes before right. Its answers may be inconsistent.
    Comparator { kernel: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SortKey {
    pub input: usize,
    pub encoding: KeyEncoding,
    pub descending: bool,
}

/// How the bits of a key of 1, 2, 4 or 8 bytes are ordered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyEncoding {
    Unsigned,
    Signed,
    /// Sign and magnitude: the total order of floats.
    Float,
    /// The order in which NumPy and JAX sort a float of this type: the zeros are equal, and all NaNs are equal and
    /// above every number. The type is `f16`, `bf16`, `f32` or `f64`.
    NanLast(ElementType),
}

/// The first `k` elements of each row in sorted order, with their `s32` positions. Ties go to the lower position.
#[derive(Clone, Debug, PartialEq)]
pub struct TopK {
    pub rows: usize,
    pub length: usize,
    pub k: usize,
    pub input: SortInput,
    pub encoding: KeyEncoding,
    pub largest: bool,
    pub values: Slice,
    pub indices: Slice,
}

/// `batch` transforms over the trailing dimensions `lengths`, as HLO's `fft` defines them. Nothing is empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Fft {
    pub fft_type: FftType,
    /// `f32` or `f64`.
    pub real_type: ElementType,
    pub batch: usize,
    pub lengths: Vec<usize>,
    pub input: Slice,
    pub output: Slice,
}

/// A call of a registered handler. A result that aliases an operand has that operand's slice.
#[derive(Clone, Debug, PartialEq)]
pub struct CustomCall {
    pub target: String,
    pub backend_config: hlo_ir::Attributes,
    pub operands: Vec<(ArrayShape, Slice)>,
    pub results: Vec<(ArrayShape, Slice)>,
}
