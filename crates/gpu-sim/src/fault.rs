//! What stops a kernel, or keeps it from being loaded.

use thiserror::Error;

/// PTX text that is malformed, or that uses something that the simulator does not model.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("PTX line {line}: {message}")]
pub(crate) struct PtxError {
    pub line: u32,
    pub message: String,
}

/// Something that a thread did whose outcome on a GPU is an error or is undefined.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("kernel {kernel}, PTX line {line}, block {block}, thread {thread}: {cause}")]
pub(crate) struct Fault {
    pub kernel: String,
    pub line: u32,
    pub block: u32,
    pub thread: u32,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
pub(crate) enum Cause {
    #[error("out-of-bounds access at byte {offset} of {size} bytes of {space} memory")]
    OutOfBounds { space: &'static str, offset: i64, size: usize },
    #[error("out-of-bounds access: nothing in {space} memory is at {address:#x}")]
    Unmapped { space: &'static str, address: u64 },
    #[error("misaligned access of {size} bytes at {address:#x}")]
    Misaligned { address: u64, size: usize },
    #[error("read of unwritten {space} memory at byte {offset}")]
    Unwritten { space: &'static str, offset: usize },
    #[error("write to constant memory")]
    ReadOnly,
    #[error("shared-memory race with thread {other} at byte {offset}")]
    Race { other: u16, offset: usize },
    #[error("global-memory race with {other} at byte {offset} of an argument")]
    GlobalRace { other: &'static str, offset: usize },
    #[error("write to argument {number}, which the kernel may only read")]
    ReadOnlyArgument { number: u64 },
    #[error("divergent barrier: not every thread of the block reaches it")]
    DivergentBarrier,
    #[error("lanes {lanes:#010x} are needed for a warp-wide instruction and do not take part in it")]
    AbsentLanes { lanes: u32 },
    #[error("the lane is not in its own member mask")]
    NotAMember,
    #[error("branch index {index} is outside the list of targets")]
    BranchIndex { index: u32 },
    #[error("trap")]
    Trap,
}
