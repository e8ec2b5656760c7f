//! Extends chains to all users of their scores, so that no scores have to be stored for anything else.
//!
//! The gradient of an attention multiplies the softmax's results, or arrays made from them, three more times. Each of
//! those dots is either the end of a chain of its own, which computes the scores again, or becomes a further *output* of
//! such a chain. So does a row's sum or maximum that is used elsewhere. If anything else needs the scores, they must be
//! stored anyway, and every chain that has them is given up.

use hlo_ir::{Computation, InstrId, Instruction, Op};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::chain::{Axes, Chain, Finder, Link, reshaped_axes};

/// The most ops that are emitted early, because they lead to an input but come after the first output.
const MAX_LATE_OPS: usize = 32;

/// Returns the chains that can be extended so. Scores are computed twice only for chains that are worth repeating.
pub(super) fn complete(
    computation: &Computation,
    mut finders: Vec<Finder<'_>>,
    is_worth_repeating: impl Fn(&Chain) -> bool,
) -> Vec<Chain> {
    let mut users = vec![SmallVec::<[InstrId; 2]>::new(); computation.instructions().len()];
    for (id, instruction) in computation.iter() {
        instruction.operands.iter().for_each(|operand| users[operand.index()].push(id));
    }
    let mut inside: FxHashSet<(InstrId, InstrId)> = finders.iter().flat_map(|finder| uses(&finder.chain, 0)).collect();
    // Later chains choose first, since it is likelier that all they need is known before their first output is.
    let mut is_whole = vec![false; finders.len()];
    for (finder, is_whole) in finders.iter_mut().zip(&mut is_whole).rev() {
        *is_whole = extend(finder, &users, &mut inside).is_some() && late_ops(computation, &finder.chain).is_some();
    }
    let scores =
        |chain: &Chain| chain.links.iter().filter(|link| link.has_scores).map(|link| link.id).collect::<Vec<_>>();
    let scores: Vec<_> = finders.iter().map(|finder| scores(&finder.chain)).collect();
    let mut holders: FxHashMap<InstrId, SmallVec<[usize; 2]>> = FxHashMap::default();
    (0..finders.len()).for_each(|at| scores[at].iter().for_each(|&id| holders.entry(id).or_default().push(at)));
    let sharers = |at: usize| scores[at].iter().flat_map(|id| &holders[id]).copied().filter(move |&other| other != at);
    let fails =
        |&at: &usize| !is_whole[at] || (sharers(at).next().is_some() && !is_worth_repeating(&finders[at].chain));
    let (mut pending, mut is_kept): (Vec<usize>, _) =
        ((0..finders.len()).filter(fails).collect(), vec![true; finders.len()]);
    while let Some(at) = pending.pop() {
        if std::mem::take(&mut is_kept[at]) {
            pending.extend(sharers(at));
        }
    }
    finders.into_iter().zip(is_kept).filter(|(_, is_kept)| *is_kept).map(|(finder, _)| finder.chain).collect()
}

/// The pairs of an array and its user that are both computed in a chain, for the users from the link `first` on.
fn uses(chain: &Chain, first: usize) -> impl Iterator<Item = (InstrId, InstrId)> {
    chain.links[first..].iter().flat_map(|user| {
        let operands = user.operands.iter().flatten().map(|&operand| &chain.links[operand]);
        operands.filter(|operand| operand.operands.is_some()).map(|operand| (operand.id, user.id))
    })
}

/// Adds the uses of the chain's scores that are not yet `inside` any chain. Fails if one of them cannot be added.
fn extend(
    finder: &mut Finder<'_>,
    users: &[SmallVec<[InstrId; 2]>],
    inside: &mut FxHashSet<(InstrId, InstrId)>,
) -> Option<()> {
    let (computation, mut link) = (finder.computation, 0);
    while link < finder.chain.links.len() {
        let id = finder.chain.links[link].id;
        let is_by_row = !finder.chain.runs_along(link, finder.chain.key_axis);
        let is_outside = |inside: &FxHashSet<_>, user: InstrId| !inside.contains(&(id, user));
        match (finder.chain.links[link].has_scores, is_by_row) {
            (false, _) => {}
            (true, true) => {
                if id == computation.root() || users[id.index()].iter().any(|&user| is_outside(inside, user)) {
                    inside.extend(users[id.index()].iter().map(|&user| (id, user)));
                    finder.chain.outputs.push(link);
                }
            }
            (true, false) if id == computation.root() => return None,
            (true, false) => {
                for &user in &users[id.index()] {
                    if is_outside(inside, user) {
                        let first_new = finder.chain.links.len();
                        add_user(finder, link, user)?;
                        inside.extend(uses(&finder.chain, first_new));
                        inside.contains(&(id, user)).then_some(())?;
                    }
                }
            }
        }
        link += 1;
    }
    // A dot whose result is only transposed writes its parts in that order.
    for at in 0..finder.chain.outputs.len() {
        let link = finder.chain.outputs[at];
        let Link { id, ref axes, has_scores, .. } = finder.chain.links[link];
        if let (&[user], false) = (&users[id.index()][..], has_scores || id == computation.root())
            && let Op::Transpose { permutation } = &computation[user].op
        {
            let axes = permutation.iter().map(|&dim| axes[dim]).collect();
            finder.chain.outputs[at] = finder.push(user, axes, Some(SmallVec::from_slice(&[link])), false);
        }
    }
    Some(())
}

/// Adds `user`, which has the array of `link` as an operand.
fn add_user(finder: &mut Finder<'_>, link: usize, user: InstrId) -> Option<usize> {
    let (instruction, operand) = (&finder.computation[user], &finder.chain.links[link]);
    let (dims, axes) = (instruction.shape.as_array()?.dims(), &operand.axes);
    let axes: Axes = match &instruction.op {
        Op::Dot(_) => return finder.add_last_dot(user, usize::from(instruction.operands[1] == operand.id), link),
        Op::Reshape => reshaped_axes(operand.shape.dims(), axes, dims)?,
        Op::Transpose { permutation } => permutation.iter().map(|&dim| axes[dim]).collect(),
        Op::Reduce { dimensions, .. } => {
            (0..axes.len()).filter(|dim| !dimensions.contains(dim)).map(|dim| axes[dim]).collect()
        }
        op if hlo_indexing::is_elementwise(op) => axes.clone(),
        _ => return None,
    };
    finder.follow(user, axes)
}

/// A chain is emitted in the place of its first output. Returns the later instructions that its inputs need, in order, or
/// `None` if they are more than a few simple ops.
pub(super) fn late_ops(computation: &Computation, chain: &Chain) -> Option<Vec<(InstrId, Instruction)>> {
    let outputs: Vec<InstrId> = chain.outputs.iter().map(|&link| chain.links[link].id).collect();
    let first = *outputs.iter().min()?;
    let mut pending: Vec<InstrId> =
        chain.links.iter().filter(|link| link.operands.is_none()).map(|link| link.id).collect();
    let mut late = Vec::new();
    while let Some(id) = pending.pop() {
        if id < first || late.contains(&id) {
            continue;
        }
        let op = &computation[id].op;
        let is_simple = hlo_indexing::is_elementwise(op)
            || matches!(op, Op::Reshape | Op::Transpose { .. } | Op::Broadcast { .. } | Op::Slice(_) | Op::Constant(_))
            || matches!(op, Op::GetTupleElement { .. } | Op::Iota { .. });
        if !is_simple || outputs.contains(&id) || late.len() == MAX_LATE_OPS {
            return None;
        }
        late.push(id);
        pending.extend(&computation[id].operands);
    }
    late.sort_unstable();
    Some(late.into_iter().map(|id| (id, computation[id].clone())).collect())
}
