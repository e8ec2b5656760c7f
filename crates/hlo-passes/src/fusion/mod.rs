//! Groups instructions into fusions, each of which becomes one kernel or one GEMM.
//!
//! Within a fusion, values pass from op to op in registers. Between fusions they are *stored* in memory. Fusion has
//! four stages:
//!
//! 1. [`grouping`] decides which values are stored. Each stored value is the root of a group, which also holds the
//!    instructions that are *inlined* into the root's loops.
//! 2. [`merging`] joins groups that run the same loops into one fusion with several outputs.
//! 3. [`epilogues`] picks the fusions that a GEMM runs on its output.
//! 4. [`outline`] writes each fusion as a computation of its own.
//!
//! The first three log each decision and its reason through `tracing`, at the level `DEBUG`.

mod cost;
mod epilogues;
mod gemm_operands;
mod grouping;
mod merging;
mod outline;
mod overwrites;

use hlo_ir::{Module, Op};

use crate::{PassOptions, summary};

pub(crate) fn run(module: Module, options: PassOptions) -> Module {
    // The entry and the computations of control flow are fused. Combiners and comparators are only copied, because
    // kernels apply them to scalars. A computation that is used in both ways gets both forms.
    let mut holds_kernels = vec![false; module.computations().len()];
    let mut is_scalar_function = holds_kernels.clone();
    holds_kernels[module.entry_id().index()] = true;
    let mut is_in_parallel_loop = is_scalar_function.clone();
    for (index, computation) in module.computations().iter().enumerate().rev() {
        for instruction in computation.instructions() {
            let role = if is_control_flow(&instruction.op) { &mut holds_kernels } else { &mut is_scalar_function };
            for callee in instruction.op.callees() {
                role[callee.index()] = true;
                is_in_parallel_loop[callee.index()] |= is_in_parallel_loop[index] || instruction.is_parallel_loop();
            }
        }
    }

    let has_side_effect = summary::side_effects(&module);
    let mut outliner = outline::Outliner::default();
    for (index, computation) in module.computations().iter().enumerate() {
        let plain = is_scalar_function[index].then(|| outliner.copy(computation));
        let fused = holds_kernels[index].then(|| {
            let groups = grouping::group(&module, computation, options);
            let mut units = merging::merge(computation, groups, &has_side_effect);
            // The values of a parallel loop stay in cache anyway.
            if options.target.gemm_has_epilogues && !is_in_parallel_loop[index] {
                epilogues::choose(computation, &mut units);
            }
            outliner.outline(computation, units)
        });
        outliner.define(plain, fused);
    }
    let (computations, entry) = outliner.finish(module.entry_id());
    Module::new(module.config().clone(), computations, entry)
}

fn is_control_flow(op: &Op) -> bool {
    matches!(op, Op::While { .. } | Op::Conditional { .. } | Op::Call { .. })
}
