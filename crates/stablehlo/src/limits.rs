//! The largest programs that are read. With those of [`hlo_ir::limits`], they keep time and memory in proportion to the
//! size of the input, and recursion shallow.

use crate::error::{Result, ensure};

/// Of regions, attributes, types, locations, argument trees and size expressions inside one another.
pub const MAX_NESTING: usize = hlo_ir::limits::MAX_NESTING;
/// Of the calls and regions around one op.
pub const MAX_CALL_DEPTH: usize = 128;
/// Of the elements in an attribute that is a list of numbers.
pub const MAX_LIST_LENGTH: usize = 1 << 20;
/// Of the elements in an integer or boolean array whose value is tracked, so that it can give a size.
pub const MAX_TRACKED_ELEMENTS: usize = 2 * hlo_ir::limits::MAX_RANK;

/// An allowance of work, for formats in which a few bytes can refer to something large again and again.
pub(crate) struct Budget {
    left: usize,
    subject: &'static str,
}

impl Budget {
    /// For attributes, types and names, which count each time that they are referred to.
    pub(crate) fn for_expansion(input_bytes: usize) -> Self {
        let left = input_bytes.saturating_mul(256).saturating_add(1 << 20);
        Self { left, subject: "the size of the shared attributes, types and names, counted once for each use," }
    }

    /// For ops and their operands, which count once for each version of their function.
    pub(crate) fn for_conversion(program_size: usize) -> Self {
        let left = program_size.saturating_mul(32).saturating_add(1 << 20);
        Self { left, subject: "the number of ops, counting a function once for each set of sizes that it is passed," }
    }

    pub(crate) fn spend(&mut self, amount: usize) -> Result<()> {
        ensure!(amount <= self.left, "{} exceeds the limit for a program of this size", self.subject);
        self.left -= amount;
        Ok(())
    }
}

pub(crate) fn check_nesting(depth: usize) -> Result<()> {
    ensure!(depth <= MAX_NESTING, "the nesting exceeds the limit of {MAX_NESTING}");
    Ok(())
}
