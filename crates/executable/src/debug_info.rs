//! What ties a program to the HLO that it was lowered from. Only a profile reads it.

use hlo_ir::{ComputationId, InstrId, Module};
use smallvec::SmallVec;

/// An instruction of [`DebugInfo::module`].
pub type InstructionRef = (ComputationId, InstrId);

#[derive(Clone, Debug, PartialEq)]
pub struct DebugInfo {
    /// The module after the passes.
    pub module: Module,
    /// One for each thunk, as a [`Tracer`](crate::Tracer) counts them.
    pub thunks: Vec<ThunkOrigin>,
    pub buffers: Vec<PlannedBuffer>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ThunkOrigin {
    /// What the thunk computes, the main one first. None for a copy that the buffer plan has added.
    pub instructions: SmallVec<[InstructionRef; 2]>,
    /// Whether a later thunk completes the same instructions.
    pub is_partial: bool,
}

/// The memory of one array, or of several arrays that update each other in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlannedBuffer {
    /// The instruction that makes the array, and which leaf of its shape that is.
    pub instruction: InstructionRef,
    pub leaf: usize,
    pub home: BufferHome,
    pub offset_bytes: usize,
    pub size_bytes: usize,
    /// The first and the last step that need it.
    pub lifetime: [usize; 2],
}

/// The allocation that holds a buffer. Parameters and results are numbered with their tuples flattened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BufferHome {
    Parameter(usize),
    Result(usize),
    Constant(usize),
    Temp,
}

/// A program as a profiler sees it.
#[derive(Clone, Debug)]
pub struct TracedProgram {
    /// The names of its module are unique.
    pub debug_info: DebugInfo,
    /// False if the executable was saved without its origins. The module is then the input, and a thunk may compute
    /// more than the instruction of its name.
    pub has_exact_origins: bool,
    /// One for each of [`DebugInfo::thunks`].
    pub thunks: Vec<ThunkSummary>,
    pub temp_bytes: usize,
    /// Tells programs apart.
    pub id: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ThunkSummary {
    pub name: String,
    pub copied_bytes: Option<usize>,
    /// The blocks of a GPU kernel, and the threads of each.
    pub launch: Option<[u32; 2]>,
}
