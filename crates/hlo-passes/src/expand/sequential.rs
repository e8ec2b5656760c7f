//! Rewrites as loops the ops whose steps must all run, and in order. Those are `scan`, and any op whose combiner or
//! other computation draws random numbers or has a side effect.
//!
//! This pass runs before simplification, which assumes that such ops are pure, and would share or drop them.

use hlo_ir::{Computation, Instruction, Module, Op};

use super::composite::{map, select_and_scatter};
use super::{combiners, scan};
use crate::PassError;
use crate::emit::rewrite;
use crate::summary::has_side_effect;

pub(crate) fn run(module: Module) -> Result<Module, PassError> {
    let calls_impure = impure_callers(&module);
    let applies = |instruction: &Instruction, _: &Computation| match instruction.op {
        Op::Scan(_) => true,
        Op::Map { .. } | Op::SelectAndScatter { .. } => calls_impure(&instruction.op),
        _ => false,
    };
    let module = rewrite(module, applies, |emitter, instruction, operands| {
        Ok(match &instruction.op {
            Op::Scan(options) => Some(scan::expand(emitter, *options, operands, &instruction.shape)),
            Op::Map { to_apply } => {
                Some(map::expand(emitter, &emitter.callee(*to_apply), operands, instruction.array()))
            }
            Op::SelectAndScatter { window, select, scatter } => {
                Some(select_and_scatter::expand(window, *select, *scatter, operands))
            }
            _ => None,
        })
    })?;
    // A `select-and-scatter` has left new combiners behind.
    let calls_impure = impure_callers(&module);
    combiners::expand_where(module, calls_impure)
}

/// Tells whether an op of `module` calls a computation that draws random numbers or has a side effect, at any depth.
fn impure_callers(module: &Module) -> impl Fn(&Op) -> bool + use<> {
    let calls_any = |op: &Op, marked: &[bool]| op.callees().any(|callee| marked[callee.index()]);
    let mut is_impure = Vec::with_capacity(module.computations().len());
    for computation in module.computations() {
        let mut ops = computation.instructions().iter().map(|instruction| &instruction.op);
        is_impure.push(ops.any(|op| op.uses_rng_state() || has_side_effect(op) || calls_any(op, &is_impure)));
    }
    move |op| calls_any(op, &is_impure)
}
