//! Picks the *epilogues*: elementwise fusions, such as a bias and an activation, that a GEMM runs on each finished part of
//! its output while that part is still in cache.
//!
//! An epilogue is outlined as a fusion of the kind `kOutput`, whose first operand is the product.

use hlo_ir::{Computation, InstrId, Op};

use super::merging::{Unit, Units};
use crate::log::log_decision;

/// A smaller product needs no epilogue, because it is still in cache when the next kernel reads it.
const MIN_ELEMENTS: usize = 4096;

/// The number of large arrays that an epilogue may read or write, counting the product. An epilogue visits short pieces
/// of rows, so it streams through memory more slowly than a kernel of its own would.
const MAX_STREAMS: usize = 4;

/// A large, deep product has time to prefetch the epilogue's arrays while it multiplies, so it may have this many. That
/// saves 40% of the time of Adam's update of large weights. Small weights gain nothing, because they are in cache
/// anyway, and delaying their product until the update would keep its operands alive for longer.
const MAX_HIDDEN_STREAMS: usize = 8;
const MIN_HIDING_DEPTH: usize = 128;
const MIN_HIDING_ELEMENTS: usize = 1 << 17;

pub(super) fn choose(computation: &Computation, Units { units, unit_of }: &mut Units) {
    for (id, product) in computation.iter() {
        let unit = &units[id.index()];
        if !unit.is_gemm || id == computation.root() || product.array().element_count() < MIN_ELEMENTS {
            continue;
        }
        let mut users = unit.users.iter().map(|user| unit_of[user.index()]);
        let Some(user) = users.next().filter(|&user| users.all(|other| other == user) && units[user].is_loop()) else {
            continue;
        };
        let outcome = check(computation, id, &units[user]);
        let (verb, reason) = match outcome {
            Ok(()) => ("made an epilogue", "it is the only user of a product, and works element by element"),
            Err(reason) => ("not made an epilogue", reason),
        };
        log_decision!("fusion", computation.instructions()[user].name, verb, reason, of = %product.name);
        if outcome.is_ok() {
            units[user].epilogue_of = Some(id);
        }
    }
}

/// Fails with the reason why `user`, the only user of `product`, should run as a kernel of its own.
fn check(computation: &Computation, product: InstrId, user: &Unit) -> Result<(), &'static str> {
    let count_of = |id: InstrId| computation[id].array().element_count();
    let count = count_of(product);
    let mut streams: Vec<InstrId> =
        user.inputs.iter().map(|input| input.0).filter(|&id| count_of(id) >= count).collect();
    streams.sort_unstable();
    streams.dedup();
    let depth: usize = hlo_indexing::reduced_extents(computation, &computation[product]).iter().flatten().product();
    let hides_memory = depth >= MIN_HIDING_DEPTH && count >= MIN_HIDING_ELEMENTS;
    let reduces = |&id: &InstrId| {
        matches!(computation[id].op, Op::Reduce { .. } | Op::ReduceWindow { .. } | Op::Dot(_) | Op::Convolution(_))
    };
    if user.epilogue_of.is_some() {
        Err("it is the epilogue of another product")
    } else if user.members.iter().any(reduces) {
        Err("it has a reduction")
    } else if user.roots.iter().any(|&root| count_of(root) != count) || user.reordered.contains(&product) {
        Err("it does not read each element of the product where it writes its own")
    } else if streams.len() + user.roots.len() > if hides_memory { MAX_HIDDEN_STREAMS } else { MAX_STREAMS } {
        Err("it streams through too many large arrays")
    } else {
        Ok(())
    }
}
