//! The formulas of a loop fusion, tied to values. `K` is how a backend names the kernel of a formula.

use buffer_plan::{Placement, ValueId, Write};
use hlo_ir::{Computation, Op};
use kernel_ir::formula::{Binding, BoundFormula, Formula};
use runtime_core::{KernelCall, Slice};

use super::slice_of;

/// An offset that is a multiple of this suits every element type.
pub const FULL_ALIGNMENT_BYTES: usize = 8;

/// A formula of a fusion, not yet tied to values.
pub struct Template<K> {
    pub kernel: K,
    /// Each argument with the size of its elements in bytes.
    reads: Vec<(Binding, usize)>,
    writes: Vec<(Binding, usize)>,
    may_share: Vec<(usize, usize)>,
    /// A kernel without loops has read everything before it writes anything.
    is_single_step: bool,
}

/// A range of bytes within a value.
#[derive(Clone, Copy)]
pub struct Part {
    pub value: ValueId,
    pub offset_bytes: usize,
    pub size_bytes: usize,
    /// What the part's address must be a multiple of.
    pub alignment_bytes: usize,
}

pub struct Launch<K> {
    pub kernel: K,
    pub reads: Vec<Part>,
    pub writes: Vec<Part>,
}

impl Part {
    pub fn slice(&self, placement: &Placement) -> Slice {
        let whole = slice_of(placement, self.value);
        Slice { offset_bytes: whole.offset_bytes + self.offset_bytes, size_bytes: self.size_bytes, ..whole }
    }
}

impl<K> Launch<K> {
    /// The call of kernel number `kernel` with this launch's arguments.
    pub fn call(&self, kernel: usize, placement: &Placement) -> KernelCall {
        let slices = |parts: &[Part]| parts.iter().map(|part| part.slice(placement)).collect();
        let mut call = KernelCall::new(kernel, slices(&self.reads), slices(&self.writes));
        // Alignments are stated only where they can matter, because release 0.1 refuses a file that has them.
        if call.reads.iter().chain(&call.writes).any(|slice| !slice.offset_bytes.is_multiple_of(FULL_ALIGNMENT_BYTES)) {
            call.alignments_bytes = self.reads.iter().chain(&self.writes).map(|part| part.alignment_bytes).collect();
        }
        call
    }
}

impl<K: Clone> Template<K> {
    pub fn new(bound: BoundFormula, kernel_of: impl FnOnce(Formula) -> K) -> Self {
        let BoundFormula { formula, reads, writes, may_share } = bound;
        let mut extents = formula.extents.iter();
        let [reads, writes] = [reads, writes].map(|bindings| {
            let with_element_bytes =
                |(binding, &extent): (Binding, &i64)| (binding, binding.size_bytes / extent as usize);
            bindings.into_iter().zip(&mut extents).map(with_element_bytes).collect()
        });
        Self { is_single_step: formula.variables.is_empty(), kernel: kernel_of(formula), reads, writes, may_share }
    }

    pub fn launch(&self, operands: &[ValueId], results: &[ValueId]) -> Launch<K> {
        let parts = |bindings: &[(Binding, usize)], values: &[ValueId]| {
            let part = |&(Binding { array, offset_bytes, size_bytes }, alignment_bytes): &(Binding, usize)| Part {
                value: values[array],
                offset_bytes,
                size_bytes,
                alignment_bytes,
            };
            bindings.iter().map(part).collect()
        };
        Launch {
            kernel: self.kernel.clone(),
            reads: parts(&self.reads, operands),
            writes: parts(&self.writes, results),
        }
    }

    /// The write of one result. A value that is passed twice may be overwritten only if both uses allow it.
    pub fn write(&self, result: usize, value: ValueId, operands: &[ValueId]) -> Write {
        let allows = |operand: usize| self.may_share.contains(&(result, operand));
        let is_safe =
            |value: &ValueId| (0..operands.len()).all(|operand| operands[operand] != *value || allows(operand));
        let shared = self.may_share.iter().filter(|pair| pair.0 == result).map(|pair| operands[pair.1]);
        Write { value, updates: None, may_share: shared.filter(is_safe).collect() }
    }
}

/// The writes of a fusion whose first formula is `first`.
pub fn fusion_writes<K: Clone>(
    fused: &Computation,
    first: &Template<K>,
    operands: &[ValueId],
    results: &[ValueId],
) -> Vec<Write> {
    let write = |(result, &value): (usize, &ValueId)| match updated_operand(fused, result).map(|at| operands[at]) {
        Some(target) => Write {
            value,
            updates: Some(target),
            may_share: first.is_single_step.then_some(target).into_iter().collect(),
        },
        None => first.write(result, value, operands),
    };
    results.iter().enumerate().map(write).collect()
}

/// The operand of a fusion that one of its results is an in-place update of.
pub fn updated_operand(fused: &Computation, result: usize) -> Option<usize> {
    let root = &fused[fused.root()];
    let (Op::DynamicUpdateSlice | Op::Scatter(_)) = root.op else { return None };
    match fused[root.operands[result]].op {
        Op::Parameter { number } => Some(number),
        _ => unreachable!("fusion passes in the arrays that it updates"),
    }
}
