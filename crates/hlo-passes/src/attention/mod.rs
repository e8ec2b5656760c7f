//! Computes attention in blocks, so that its scores stay in the cache and their memory is linear in the length.
//!
//! Attention is a [chain]: a dot with a large result, ops that treat each row of that result on its own, and a dot that
//! sums over the rows. Any part of the last dot's result needs only the same part of every array in the chain. So the
//! chain is emitted again on a [part] of its inputs, in [loops] over [blocks] of heads and queries. The CPU makes those
//! loops one kernel. A gradient is a chain with further [outputs].
//!
//! Where math may depend on the platform, more is done. Keys that a [mask](masks) hides are left out. A [softmax] divides
//! the results of the last dot instead of its weights, of which there are many more, and takes long rows [online].
//!
//! A backend that has a kernel for a whole attention gets one [call] in its place, where the [chain suits it](fused).
//!
//! The *scores* are the first dot's results, and the *weights* are the last dot's large operand. Both have a row for
//! each *query* and a column for each *key*.

mod blocks;
pub mod call;
mod chain;
mod fused;
mod loops;
mod masks;
mod online;
mod outputs;
mod part;
mod softmax;

use hlo_ir::{BinaryOp, Computation, InstrId, Instruction, Module, Op};
use rustc_hash::FxHashMap;

use self::blocks::Blocks;
use self::chain::{Chain, Finder};
use self::fused::Fused;
use self::masks::Masks;
use crate::emit::{Emitter, rewrite_planned};
use crate::log::log_decision;
use crate::node::Node;
use crate::{PassError, PassOptions};

/// Fewer scores than this stay in cache anyway, and their divisions cost less than another kernel.
const MIN_SCORES: usize = 1 << 16;
/// If the entry computation has fewer scores than this in all, they stay in the second-level caches between separate kernels. One kernel
/// for everything would take twice as long to compile, and run no faster.
const MIN_KERNEL_SCORES: usize = 1 << 18;
/// Fewer scores than this are kept for a gradient, since reading them is a fifth faster than computing them again.
const MIN_REPEATED_SCORES: usize = 1 << 25;
/// Under a mask that hides many of them, computing them again pays sooner.
const MIN_REPEATED_MASKED_SCORES: usize = 1 << 22;

enum Method {
    Blocks(Blocks),
    /// The backend's own kernel computes the chain.
    Fused(Fused),
}

struct Plan {
    chain: Chain,
    method: Method,
    /// The instructions that lead to the chain's inputs, but come after its first output.
    late_ops: Vec<(InstrId, Instruction)>,
}

pub(crate) fn run(module: Module, options: PassOptions) -> Result<Module, PassError> {
    let combiners: Vec<_> = module.computations().iter().map(hlo_indexing::simple_combiner).collect();
    let plan = |computation| plan_all(computation, std::ptr::eq(computation, module.entry()), &combiners, options);
    let plans = module.computations().iter().map(plan).collect();
    // The outputs that have been emitted, by the instructions that they replace.
    let mut emitted: FxHashMap<InstrId, InstrId> = FxHashMap::default();
    rewrite_planned(module, plans, |emitter, (id, plan): (InstrId, Option<Box<Plan>>), instruction, _| {
        if let Some(plan) = plan {
            log_decision!("fusion", instruction.name, "rewritten", "it ends an attention");
            let ids = plan.chain.outputs.iter().map(|&link| plan.chain.links[link].id);
            emitted.extend(ids.zip(emit(emitter, &plan).into_iter().map(Node::id)));
        }
        Ok(emitted.remove(&id).map(|new| emitter.node(new)))
    })
}

/// Has an entry for each output of a chain that would gain. The first output of each chain has the plan.
fn plan_all(
    computation: &Computation,
    runs_once: bool,
    combiners: &[Option<BinaryOp>],
    mut options: PassOptions,
) -> Vec<Option<(InstrId, Option<Box<Plan>>)>> {
    let find = |(id, instruction): (InstrId, &Instruction)| {
        let Op::Dot(_) = instruction.op else { return None };
        let count = |side: usize| computation[instruction.operands[side]].array().element_count();
        let side = usize::from(count(1) > count(0));
        (count(side) >= MIN_SCORES).then(|| Finder::find(computation, id, side, combiners))?
    };
    let finders: Vec<_> = computation.iter().filter_map(find).collect();
    let mut entries: Vec<_> = computation.iter().map(|_| None).collect();
    if finders.is_empty() {
        return entries;
    }
    let is_worth_repeating = |chain: &Chain| {
        let is_masked = || masks(computation, chain).is_some_and(|masks| blocks::masked_bands(&masks).is_some());
        let scores = chain.score_count();
        scores >= MIN_REPEATED_MASKED_SCORES.max(options.target.min_blocked_scores)
            && (scores >= MIN_REPEATED_SCORES || is_masked())
    };
    let chains = outputs::complete(computation, finders, is_worth_repeating);
    options.target.has_parallel_loops &=
        !runs_once || chains.iter().map(Chain::score_count).sum::<usize>() >= MIN_KERNEL_SCORES;
    for chain in chains {
        let (Some(method), Some(late_ops)) =
            (method(computation, &chain, options), outputs::late_ops(computation, &chain))
        else {
            continue;
        };
        let mut ids: Vec<InstrId> = chain.outputs.iter().map(|&link| chain.links[link].id).collect();
        ids.sort_unstable();
        let mut plan = Some(Box::new(Plan { chain, method, late_ops }));
        ids.into_iter().for_each(|id| entries[id.index()] = Some((id, plan.take())));
    }
    entries
}

/// Returns `None` if the chain has no axis of queries.
fn masks<'c>(computation: &'c Computation, chain: &'c Chain) -> Option<Masks<'c>> {
    let of_result = chain.links[chain.dot].axes.iter().flatten().copied();
    let free_axes = of_result.filter(|&axis| !chain.runs_along(chain.values(), axis));
    Some(Masks { computation, chain, query_axis: free_axes.max_by_key(|&axis| chain.sizes[axis])? })
}

/// Returns `None` unless the chain would gain.
fn method(computation: &Computation, chain: &Chain, options: PassOptions) -> Option<Method> {
    let masks = masks(computation, chain)?;
    let may_differ = chain.links.iter().all(|link| match &link.op {
        Op::Dot(dot) if !link.has_scores => options.may_round_differently(&dot.precision),
        _ => true,
    });
    let softmax = (may_differ && chain.outputs.len() == 1).then(|| softmax::find(chain)).flatten();
    let for_kernel = softmax.as_ref().filter(|_| options.target.has_attention_kernel);
    if let Some(fused) = for_kernel.and_then(|softmax| Fused::find(&masks, softmax)) {
        return Some(Method::Fused(fused));
    }
    Blocks::plan(&masks, softmax, may_differ, options.target).map(Method::Blocks)
}

/// Returns the replacements of the chain's outputs.
fn emit<'e>(emitter: &'e Emitter<'e>, Plan { chain, method, late_ops }: &Plan) -> Vec<Node<'e>> {
    let mut early: FxHashMap<InstrId, Node<'e>> = FxHashMap::default();
    let find =
        |early: &FxHashMap<_, _>, id: InstrId| early.get(&id).copied().unwrap_or_else(|| emitter.replacement(id));
    for (id, instruction) in late_ops {
        let operands: Vec<_> = instruction.operands.iter().map(|&operand| find(&early, operand)).collect();
        early.insert(*id, emitter.push(instruction.op.clone(), &operands, instruction.shape.clone()));
    }
    match method {
        Method::Fused(fused) => vec![fused.emit(chain, emitter)],
        Method::Blocks(blocks) => {
            let inputs = chain.links.iter().filter(|link| link.operands.is_none());
            loops::emit(chain, blocks, &inputs.map(|link| find(&early, link.id)).collect::<Vec<_>>())
        }
    }
}
