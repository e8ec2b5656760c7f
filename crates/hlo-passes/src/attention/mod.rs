//! Computes attention in blocks, so that its scores stay in the cache and their memory is linear in the length.
//!
//! Attention is a [chain]: a dot with a large result, ops that treat each row of that result on its own, and a dot that
//! sums over the rows. Any part of the last dot's result needs only the same part of every array in the chain. So the
//! chain is emitted again on slices of its inputs, in a loop over blocks of heads and queries. Each result is computed
//! from the same terms as before.
//!
//! Where math may depend on the platform, two more things are done. The queries are cut into *bands*, each with a loop
//! of its own that leaves out the keys that a [mask](masks) hides from it. And a softmax divides the results of the
//! last dot instead of its weights, of which there are many more.
//!
//! A backend that has a kernel for a whole attention gets one [call] in its place, where the [chain suits it](fused).
//!
//! The *scores* are the first dot's results, and the *weights* are the last dot's large operand. Both have a row for
//! each *query* and a column for each *key*.

pub mod call;
mod chain;
mod emit;
mod fused;
mod masks;

use std::ops::Range;

use hlo_ir::{BinaryOp, Computation, InstrId, Module, Op, UnaryOp};

use self::chain::Chain;
use self::fused::Fused;
use self::masks::Masks;
use crate::emit::rewrite_planned;
use crate::log::log_decision;
use crate::{PassError, PassOptions};

/// Fewer scores than this stay in cache anyway, and their divisions cost less than another kernel.
const MIN_SCORES: usize = 1 << 16;
/// Each block packs the keys and the values again, so it needs this many queries to reuse them.
const MIN_BLOCK_QUERIES: usize = 192;
/// Each band has kernels of its own, so more bands would cost more compile time than the few scores that they save.
const MAX_BANDS: usize = 8;
const MIN_BAND_QUERIES: usize = 128;

/// Some queries, and the keys that they attend to.
struct Band {
    queries: Range<usize>,
    keys: Range<usize>,
}

struct Plan {
    chain: Chain,
    query_axis: usize,
    bands: Vec<Band>,
    /// The link of a softmax's division, if that is put off until after the last dot.
    deferred_division: Option<usize>,
    block_scores: usize,
    /// If this is there, the backend's kernel computes the chain, and there are no bands.
    fused: Option<Fused>,
}

/// The links of `exp(logits - max(logits)) / divisor`.
struct Softmax {
    logits: usize,
    division: usize,
    /// Whether the divisor is just the sum of the exponentials.
    is_normalized: bool,
}

pub(crate) fn run(module: Module, options: PassOptions) -> Result<Module, PassError> {
    let combiners: Vec<_> = module.computations().iter().map(hlo_indexing::simple_combiner).collect();
    let plans = module.computations().iter().map(|computation| {
        let mut use_counts = vec![0; computation.instructions().len()];
        let operands = computation.instructions().iter().flat_map(|user| &user.operands);
        operands.chain([&computation.root()]).for_each(|id| use_counts[id.index()] += 1);
        computation.iter().map(|(id, _)| plan(computation, id, &combiners, &use_counts, options)).collect()
    });
    let plans = plans.collect();
    rewrite_planned(module, plans, |emitter, plan: Box<Plan>, instruction, operands| {
        log_decision!("fusion", instruction.name, "rewritten", "it ends an attention", bands = plan.bands.len());
        let dot = emitter.push(instruction.op.clone(), operands, instruction.shape.clone());
        Ok(Some(plan.fused.as_ref().map_or_else(|| emit::emit(&plan, dot), |fused| fused.emit(&plan, dot))))
    })
}

/// Returns `None` unless `id` is the last dot of a chain that would gain.
fn plan(
    computation: &Computation,
    id: InstrId,
    combiners: &[Option<BinaryOp>],
    use_counts: &[usize],
    options: PassOptions,
) -> Option<Box<Plan>> {
    let instruction = &computation[id];
    let Op::Dot(dot) = &instruction.op else { return None };
    let count = |side: usize| computation[instruction.operands[side]].array().element_count();
    let side = usize::from(count(1) > count(0));
    if count(side) < MIN_SCORES || !instruction.array().element_type().is_float() {
        return None;
    }
    let chain = Chain::find(computation, id, side, combiners, use_counts)?;
    let values = chain.last().operands.as_ref()?[1 - side];
    let free_axes = chain.last().axes.iter().flatten().copied().filter(|&axis| !chain.runs_along(values, axis));
    let query_axis = free_axes.max_by_key(|&axis| chain.sizes[axis])?;

    let may_differ = options.may_round_differently(&dot.precision);
    let (block_scores, masks) = (options.target.block_scores, Masks { computation, chain: &chain, query_axis });
    let softmax = may_differ.then(|| softmax(computation, &chain)).flatten();
    let for_kernel = softmax.as_ref().filter(|_| options.target.has_attention_kernel);
    if let fused @ Some(_) = for_kernel.and_then(|softmax| Fused::find(&masks, softmax, values)) {
        return Some(Box::new(Plan {
            chain,
            query_axis,
            bands: Vec::new(),
            deferred_division: None,
            block_scores,
            fused,
        }));
    }
    if count(side) < options.target.min_blocked_scores {
        return None;
    }
    let whole = || vec![Band { queries: 0..chain.sizes[query_axis], keys: 0..chain.sizes[chain.key_axis] }];
    let bands = may_differ.then(|| bands(&masks)).flatten().unwrap_or_else(whole);
    let deferred_division = softmax.map(|softmax| softmax.division);
    let gains = count(side) > 2 * block_scores || bands.len() > 1 || deferred_division.is_some();
    gains.then(|| Box::new(Plan { chain, query_axis, bands, deferred_division, block_scores, fused: None }))
}

/// Cuts the queries into bands, if that leaves out a fifth of the scores.
fn bands(masks: &Masks<'_>) -> Option<Vec<Band>> {
    let [queries, keys] = [masks.query_axis, masks.chain.key_axis].map(|axis| masks.chain.sizes[axis]);
    let length = queries.div_ceil(MAX_BANDS).next_multiple_of(MIN_BAND_QUERIES);
    let band = |start: usize| {
        let queries = start..queries.min(start + length);
        Band { keys: masks.visible_keys(&queries), queries }
    };
    let bands: Vec<Band> = (0..queries).step_by(length).map(band).collect();
    let kept: usize = bands.iter().map(|band| band.queries.len() * band.keys.len()).sum();
    (kept / 4 <= queries * keys / 5).then_some(bands)
}

/// Finds `exp(x - max(x)) / sum` behind the weights of the last dot. The largest of a row's exponentials is then 1, so
/// they neither overflow nor vanish without the division.
fn softmax(computation: &Computation, chain: &Chain) -> Option<Softmax> {
    let op = |link: usize| &computation[chain.links[link].id].op;
    let operand = |link: usize, at: usize| Some(chain.links[link].operands.as_ref()?[at]);
    // Skips the ops that only move elements, or that convert them between floats of at least 16 bits.
    let source = |mut link: usize| {
        loop {
            let element_type = computation[chain.links[link].id].array().element_type();
            let is_wide = element_type.is_float() && element_type.bits() >= 16;
            match op(link) {
                Op::Reshape | Op::Transpose { .. } | Op::Broadcast { .. } | Op::Convert if is_wide => {
                    link = operand(link, 0)?
                }
                _ => return is_wide.then_some(link),
            }
        }
    };
    let is = |link: usize, expected: Op| (*op(link) == expected).then_some(link);
    let division = is(source(chain.weights)?, Op::Binary(BinaryOp::Divide))?;
    let exponentials = is(source(operand(division, 0)?)?, Op::Unary(UnaryOp::Exp))?;
    let shifted = is(source(operand(exponentials, 0)?)?, Op::Binary(BinaryOp::Subtract))?;
    let mut shift = source(operand(shifted, 1)?)?;
    // JAX takes the maximum with minus infinity once more.
    if is(shift, Op::Binary(BinaryOp::Maximum)).is_some() {
        let pair = [source(operand(shift, 0)?)?, source(operand(shift, 1)?)?];
        let is_lowest = |link: usize| match op(link) {
            Op::Constant(literal) => literal.shape().rank() == 0 && literal.float(0) == f64::NEG_INFINITY,
            _ => false,
        };
        shift = pair[1 - pair.into_iter().position(is_lowest)?];
    }
    if chain.links[shift].combiner != Some(BinaryOp::Maximum)
        || source(operand(shift, 0)?) != source(operand(shifted, 0)?)
    {
        return None;
    }
    let divisor = operand(division, 1)?;
    let is_by_row =
        matches!(op(divisor), Op::Broadcast { .. }) && !chain.runs_along(operand(divisor, 0)?, chain.key_axis);
    let is_sum = |sum: usize| {
        let starts_at_zero = matches!(op(operand(sum, 1)?), Op::Constant(literal) if literal.float(0) == 0.0);
        Some(chain.links[sum].combiner? == BinaryOp::Add && starts_at_zero && source(operand(sum, 0)?)? == exponentials)
    };
    let is_normalized = source(divisor).and_then(is_sum) == Some(true);
    is_by_row.then_some(Softmax { logits: operand(shifted, 0)?, division, is_normalized })
}
