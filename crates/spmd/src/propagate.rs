//! Spreads shardings from the arrays that have one to all others, forward and backward.
//!
//! One *step* looks at the arrays of one op. For each factor it finds the longest list of axes on which they agree, and
//! extends each array's open dimensions towards that list, as far as the array does not use those axes already. Steps are
//! repeated until nothing changes. A sharding only ever grows, so that ends.
//!
//! Where shardings conflict, the order of the steps decides. It is Shardy's, since users expect its choices. Dimensions
//! with a lower priority number go first. Then come five phases, which begin with the ops that need no communication.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::VecDeque;

use hlo_ir::Op;

use crate::graph::{Graph, Kind, Node, Region, Value, ValueId};
use crate::grid::{Axes, Grid, is_replicated, shared_length, uses};
use crate::rules::{Role, Rule};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// Through ops that only pass their elements on, and whose operands have no other users.
    SingleUses,
    PassThrough,
    /// Along the parallel factors of all ops, but not forward through a broadcast.
    ParallelFactors,
    AllFactors,
    Everything,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Elementwise,
    PassThrough,
    /// A dynamic slice or update, which passes shardings forward early.
    Dynamic,
    Broadcast,
    Other,
}

/// Arrays that a rule ties together.
struct Link<'r> {
    rule: Cow<'r, Rule>,
    arrays: Vec<ValueId>,
    operand_count: usize,
    class: Class,
}

pub(crate) fn propagate(graph: &mut Graph<'_>, rules: &[Rule]) {
    let mut links = Vec::new();
    add_links(graph, &graph.main, rules, &mut links);
    links.extend(graph.groups.iter().filter_map(|group| alike(graph, group.clone())));
    let mut links_of = vec![Vec::new(); graph.values.len()];
    for (index, link) in links.iter().enumerate() {
        link.arrays.iter().for_each(|&value| links_of[value].push(index));
    }

    // A dimension looks closed and unsharded until its priority has its turn.
    let mut waiting = Vec::new();
    for (id, Value { spec, .. }) in graph.values.iter_mut().enumerate() {
        for (dim, &priority) in spec.priorities.iter().enumerate().filter(|(_, priority)| **priority > 0) {
            spec.kept_out.extend_from_slice(&spec.split[dim]);
            waiting.push((
                priority,
                id,
                dim,
                std::mem::take(&mut spec.split[dim]),
                std::mem::take(&mut spec.is_open[dim]),
            ));
        }
    }
    waiting.sort_unstable();
    for turn in [&[][..]].into_iter().chain(waiting.chunk_by(|a, b| a.0 == b.0)) {
        for (_, id, dim, axes, is_open) in turn {
            (graph.values[*id].spec.split[*dim], graph.values[*id].spec.is_open[*dim]) = (axes.clone(), *is_open);
        }
        for phase in
            [Phase::SingleUses, Phase::PassThrough, Phase::ParallelFactors, Phase::AllFactors, Phase::Everything]
        {
            let (mut queue, mut is_queued) = (VecDeque::from_iter(0..links.len()), vec![true; links.len()]);
            while let Some(index) = queue.pop_front() {
                is_queued[index] = false;
                for changed in links[index].step(&mut graph.values, &graph.grid, phase) {
                    let others = links_of[changed].iter().filter(|&&other| other != index);
                    others
                        .filter(|&&other| !std::mem::replace(&mut is_queued[other], true))
                        .for_each(|&other| queue.push_front(other));
                }
            }
        }
    }
}

/// Ties arrays of the same dimensions together. The last counts as the result.
fn alike<'r>(graph: &Graph<'_>, arrays: Vec<ValueId>) -> Option<Link<'r>> {
    let dims = graph.values[arrays[0]].dims();
    (!dims.is_empty() && arrays.iter().all(|&array| graph.values[array].dims() == dims)).then(|| {
        let rule = Cow::Owned(Rule::pointwise(dims, arrays.len()));
        Link { rule, operand_count: arrays.len() - 1, arrays, class: Class::PassThrough }
    })
}

fn add_links<'r>(graph: &Graph<'_>, region: &Region, rules: &'r [Rule], links: &mut Vec<Link<'r>>) {
    for &index in &region.nodes {
        let (node, regions) = (&graph.nodes[index], graph.nodes[index].kind.regions());
        regions.iter().for_each(|inner| add_links(graph, inner, rules, links));
        for (at, &result) in node.results.iter().enumerate() {
            let sources = match &node.kind {
                Kind::While { body, .. } => vec![node.operands[at], body.results[at]],
                Kind::Conditional(branches) => branches.iter().map(|branch| branch.results[at]).collect(),
                _ => break,
            };
            links.extend(alike(graph, sources.into_iter().chain([result]).collect()));
        }
        if !rules[index].factors.is_empty() {
            let (arrays, operand_count) = (node.arrays().collect(), node.operands.len());
            links.push(Link { rule: Cow::Borrowed(&rules[index]), arrays, operand_count, class: class_of(node) });
        }
    }
}

fn class_of(node: &Node<'_>) -> Class {
    match (&node.kind, &node.source.0.op) {
        (Kind::Copy, _) => Class::Elementwise,
        (Kind::Op, op) if hlo_indexing::is_elementwise(op) => Class::Elementwise,
        (Kind::Border { .. }, _) | (Kind::Op, Op::Reshape | Op::Transpose { .. } | Op::OptBarrier) => {
            Class::PassThrough
        }
        (Kind::Op, Op::DynamicSlice | Op::DynamicUpdateSlice) => Class::Dynamic,
        (Kind::Op, Op::Broadcast { .. }) => Class::Broadcast,
        _ => Class::Other,
    }
}

impl Link<'_> {
    /// Whether a factor of this role may change the operands, and whether the results.
    fn directions(&self, values: &[Value], phase: Phase, role: Role) -> [bool; 2] {
        let is_shared = |&operand: &ValueId| values[operand].use_count > 1 && !values[operand].dims().is_empty();
        match self.class {
            _ if phase == Phase::SingleUses && self.arrays[..self.operand_count].iter().any(is_shared) => [false; 2],
            Class::Elementwise | Class::PassThrough => [true; 2],
            Class::Dynamic => [phase >= Phase::ParallelFactors, true],
            _ if phase < Phase::ParallelFactors || (phase == Phase::ParallelFactors && role != Role::Parallel) => {
                [false; 2]
            }
            class => [true, class != Class::Broadcast || phase == Phase::Everything],
        }
    }

    /// Returns the values that have changed.
    fn step(&self, values: &mut [Value], grid: &Grid, phase: Phase) -> Vec<ValueId> {
        let (rule, specs) = (&*self.rule, self.arrays.iter().map(|&value| &values[value].spec));
        if specs.clone().all(|spec| is_replicated(&spec.split))
            || specs.clone().all(|spec| !spec.is_open.contains(&true))
        {
            return Vec::new();
        }
        let projected: Vec<_> = specs.enumerate().map(|(array, spec)| rule.project(array, &spec.split, grid)).collect();
        // Each factor with its axes, led by what decides between factors that want the same axis.
        let mut wishes = Vec::new();
        for (factor, description) in rule.factors.iter().enumerate().filter(|(_, factor)| factor.propagates) {
            let (directions, axes) =
                (self.directions(values, phase, description.role), agreed(projected.iter().map(|all| &all[factor])));
            let sources = (0..projected.len()).filter(|&array| projected[array][factor].starts_with(&axes));
            let size = |array: usize| values[self.arrays[array]].dims().iter().product::<usize>();
            if let Some(source) = sources
                .min_by_key(|&array| Reverse(size(array)))
                .filter(|_| !axes.is_empty() && directions != [false; 2])
            {
                let parts = if self.class == Class::Elementwise { grid.count(&axes) } else { 0 };
                wishes.push((Reverse((size(source), parts)), source, factor, axes, directions));
            }
        }
        wishes.sort_unstable();
        let mut changed = Vec::new();
        for array in (self.operand_count..self.arrays.len()).chain(0..self.operand_count) {
            let is_result = array >= self.operand_count;
            for (_, _, factor, axes, _) in wishes.iter().filter(|wish| wish.4[usize::from(is_result)]) {
                let mut axes = &axes[..];
                // An operand gains nothing from being divided further than the result is.
                if self.class == Class::Elementwise && !is_result {
                    let last = self.arrays.len() - 1;
                    let of_result = &rule.project(last, &values[self.arrays[last]].spec.split, grid)[*factor];
                    axes = if axes.starts_with(of_result) { &axes[..of_result.len()] } else { axes };
                }
                if extend(rule, [array, *factor], axes, &mut values[self.arrays[array]], grid) {
                    changed.push(self.arrays[array]);
                }
            }
        }
        changed
    }
}

/// The longest list of which every one of `lists` is a prefix or an extension.
fn agreed<'a>(lists: impl Iterator<Item = &'a Axes>) -> Axes {
    let (mut longest, mut may_grow) = (Axes::new(), true);
    for axes in lists {
        let shared = shared_length(&longest, axes);
        if shared < longest.len().min(axes.len()) {
            longest.truncate(shared);
            may_grow = false;
        } else if may_grow && axes.len() > longest.len() {
            longest.clone_from(axes);
        }
    }
    longest
}

/// Extends the axes of one factor of `value` towards `axes`, and returns whether it got any.
fn extend(rule: &Rule, [array, factor]: [usize; 2], axes: &[u8], value: &mut Value, grid: &Grid) -> bool {
    let Some(dim) = rule.dim_of(array, factor).filter(|&dim| value.spec.is_open[dim]) else { return false };
    let (factors, projected) = (&rule.arrays[array][dim], rule.project(array, &value.spec.split, grid));
    let (size, spec, before) =
        (value.dims()[dim], &mut value.spec, factors.iter().take_while(|&&other| other != factor));
    // The new axes go at the end of the dimension, so the factors before this one must be divided completely.
    let is_next = before.clone().all(|&other| grid.count(&projected[other]) == rule.factors[other].size)
        && before.chain([&factor]).map(|&other| projected[other].len()).sum::<usize>() == spec.split[dim].len();
    if !is_next || !axes.starts_with(&projected[factor]) {
        return false;
    }
    let old_length = spec.split[dim].len();
    for end in projected[factor].len() + 1..=axes.len() {
        let fits = match factors.len() {
            1 => grid.count(&spec.split[dim]) < size,
            _ => rule.factors[factor].size.is_multiple_of(grid.count(&axes[..end])),
        };
        if !fits || uses(&spec.split, axes[end - 1]) || spec.kept_out.contains(&axes[end - 1]) {
            break;
        }
        spec.split[dim].push(axes[end - 1]);
    }
    spec.split[dim].len() > old_length
}
