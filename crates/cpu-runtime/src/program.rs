//! A compiled program as plain data: what the backend emits, and what is validated and loaded before a run.

use bytes::Bytes;
use executable::{DeviceId, Exchange};
use hlo_ir::{ArrayShape, ElementType, FftType};

/// The calling convention of every generated function.
///
/// `arguments` holds one address per slice of the [`KernelCall`]. The function does the work items
/// `begin..end`, a range that is never empty. Only an epilogue reads the columns; the others get zeros.
pub type KernelFn =
    unsafe extern "C" fn(arguments: *const *mut u8, begin: u64, end: u64, column_begin: u64, column_end: u64);

#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    pub thunks: Vec<Thunk>,
    pub temp_bytes: usize,
    pub constants: Vec<Bytes>,
    /// Relocatable ELF objects. None refers to another.
    pub objects: Vec<Bytes>,
    pub kernels: Vec<KernelSymbol>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelSymbol {
    pub object: usize,
    pub name: String,
}

/// A block of memory that exists for a whole execution. Parameters and constants are never written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Allocation {
    /// A leaf of the parameters. One that a result aliases is only ever reached through that result.
    Parameter(usize),
    /// A leaf of the result. If it aliases a parameter it starts with that argument's contents.
    Result(usize),
    Constant(usize),
    Temp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slice {
    pub allocation: Allocation,
    pub offset_bytes: usize,
    pub size_bytes: usize,
}

impl Slice {
    /// Says why this may not be used, given the size of its allocation and which parameters a result aliases.
    pub fn check(self, capacity_bytes: usize, is_written: bool, is_aliased: &[bool]) -> Result<(), String> {
        let Self { allocation, offset_bytes, size_bytes } = self;
        match allocation {
            _ if offset_bytes.checked_add(size_bytes).is_none_or(|end| end > capacity_bytes) => Err(format!(
                "{size_bytes} bytes at offset {offset_bytes} do not fit in the {capacity_bytes} of {allocation:?}"
            )),
            _ if size_bytes == 0 => Ok(()),
            Allocation::Parameter(_) | Allocation::Constant(_) if is_written => {
                Err(format!("it writes to {allocation:?}"))
            }
            Allocation::Parameter(index) if is_aliased[index] => {
                Err(format!("it reads {allocation:?}, which a result aliases"))
            }
            _ => Ok(()),
        }
    }
}

/// One step of a program. Steps run in order, and may be parallel inside.
#[derive(Clone, Debug, PartialEq)]
pub struct Thunk {
    /// The HLO instruction that this step computes, for messages and profiles.
    pub name: String,
    pub kind: ThunkKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ThunkKind {
    /// Runs the work items `0..items`, in any order and on any threads, at least `grain` at a time.
    Kernel {
        call: KernelCall,
        items: u64,
        grain: u64,
    },
    /// The slices have one size and do not overlap.
    Copy {
        from: Slice,
        to: Slice,
    },
    Contraction(Box<Contraction>),
    Sort(Box<Sort>),
    TopK(Box<TopK>),
    Fft(Box<Fft>),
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
    /// Runs the branch that the `s32` at `index` selects; the last one if it is out of range.
    Conditional {
        index: Slice,
        branches: Vec<Vec<Thunk>>,
    },
}

impl ThunkKind {
    pub fn has_inner_thunks(&self) -> bool {
        matches!(self, Self::While { .. } | Self::Conditional { .. })
    }
}

/// All thunks at any depth, each before those inside it.
pub fn all_thunks(thunks: &[Thunk]) -> impl Iterator<Item = &Thunk> {
    let mut pending: Vec<_> = thunks.iter().rev().collect();
    std::iter::from_fn(move || {
        let thunk = pending.pop()?;
        match &thunk.kind {
            ThunkKind::While { condition, body, .. } => pending.extend(condition.iter().chain(body).rev()),
            ThunkKind::Conditional { branches, .. } => pending.extend(branches.iter().flatten().rev()),
            _ => {}
        }
        Some(thunk)
    })
}

#[derive(Clone, Debug, PartialEq)]
pub struct KernelCall {
    /// An index into [`Program::kernels`].
    pub kernel: usize,
    pub reads: Vec<Slice>,
    /// Passed after `reads`.
    pub writes: Vec<Slice>,
}

/// A loop of a contraction, with the distance in elements that one step moves in each operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub size: usize,
    pub lhs_stride: usize,
    pub rhs_stride: usize,
}

/// An axis of a contraction of which one position is used, chosen at run time as by a `dynamic-slice`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Start {
    pub axis: Axis,
    /// An integer of at least 8 bits, which is clamped to the axis.
    pub index: Slice,
    pub index_type: ElementType,
}

/// A dot or a convolution: `output[batch, row, column] = Σ lhs[batch, row, depth] * rhs[batch, depth, column]`.
///
/// Each of the four indices is a list of axes, outermost first, none of size zero; an empty list has one position.
/// Axes may overlap in an operand, which is how a window slides over an input that is already padded. Row axes have
/// no `rhs_stride`, and column axes no `lhs_stride`. The output is dense and overlaps neither operand.
#[derive(Clone, Debug, PartialEq)]
pub struct Contraction {
    pub batch: Vec<Axis>,
    pub rows: Vec<Axis>,
    pub columns: Vec<Axis>,
    pub depth: Vec<Axis>,
    pub starts: Vec<Start>,
    pub lhs: Slice,
    /// `bf16`, `f16` or `f32` for an `f32` output; `f64` for an `f64` output. The same goes for `rhs_type`.
    pub lhs_type: ElementType,
    pub rhs: Slice,
    pub rhs_type: ElementType,
    pub output: Slice,
    pub output_type: ElementType,
    /// Whether the result must have the same bits on every CPU.
    pub portable: bool,
    /// Called once for each finished block of the output while it is in cache, and may overwrite it. Its items are
    /// the rows, counted through all batches. Its columns start at a multiple of [`EPILOGUE_COLUMN_MULTIPLE`], and
    /// end at one or at the last column.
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

/// An exchange of bytes with other devices. The slices do not overlap.
#[derive(Clone, Debug, PartialEq)]
pub struct Collective {
    pub exchange: Exchange,
    pub input: Slice,
    pub output: Slice,
}
