//! How a program refers to memory.

use std::ops::Range;

use crate::{Invalid, require};

/// A block of memory that exists for a whole execution. Only results and the temporary memory are ever written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Allocation {
    /// One array of the parameters. If a result aliases it, the program reaches it only through that result.
    Parameter(usize),
    /// One array of the result. If it aliases a parameter, it starts with that argument's contents.
    Result(usize),
    Constant(usize),
    Temp,
    /// One byte, which another thread sets when the execution is to stop. A kernel that contains a long loop polls it,
    /// and may then return with its outputs unfinished. Only the CPU has it.
    StopFlag,
}

/// A range of bytes within an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slice {
    pub allocation: Allocation,
    pub offset_bytes: usize,
    pub size_bytes: usize,
}

impl Slice {
    /// The bytes that both slices cover, which may be none.
    pub(crate) fn overlap(self, other: Self) -> Range<usize> {
        if self.allocation != other.allocation {
            return 0..0;
        }
        let end = |slice: Self| slice.offset_bytes.saturating_add(slice.size_bytes);
        self.offset_bytes.max(other.offset_bytes)..end(self).min(end(other))
    }
}

/// Refuses a write that overlaps a read or another write.
pub fn require_disjoint(reads: &[Slice], writes: &[Slice]) -> Result<(), Invalid> {
    for (position, write) in writes.iter().enumerate() {
        for other in reads.iter().chain(&writes[..position]) {
            let overlap = write.overlap(*other);
            require!(overlap.is_empty(), "its slices overlap at bytes {overlap:?} of {:?}", write.allocation);
        }
    }
    Ok(())
}
