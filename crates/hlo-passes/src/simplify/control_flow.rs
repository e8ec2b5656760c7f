//! Imports loops and conditionals. A short loop is unrolled, a conditional with a constant selector becomes its branch,
//! and a loop's state keeps only the arrays that the body changes.

use hlo_ir::{ArrayShape, BinaryOp, Computation, ComputationId, Direction, ElementType, InstrId, Op, Operands, Shape};

use super::bounds::{self, Bounds};
use super::graph::{Control, ScopeId};
use super::import::{Importer, Value};
use crate::log::log_decision;

/// A short elementwise loop, such as the rounds of a random number generator, is unrolled so that it fuses into one
/// pass over memory. The limits keep the result within what one kernel holds.
const MAX_UNROLLED_TRIPS: usize = 8;
const MAX_UNROLLED_SIZE: usize = 800;

enum LoopPart {
    Condition,
    Body,
}

impl Importer<'_, '_> {
    pub(super) fn import_loop(
        &mut self,
        condition: ComputationId,
        body: ComputationId,
        initial: &Value,
        shape: &Shape,
    ) -> Value {
        let (source, summaries) = (self.simplifier.source, self.simplifier.summaries);
        let (condition_summary, summary) = (summaries[condition.index()], summaries[body.index()]);
        let (condition, body) = (&source[condition], &source[body]);
        let is_worth_unrolling = |&trips: &usize| {
            let fuses = summary.is_elementwise && trips.saturating_mul(summary.inlined_size) <= MAX_UNROLLED_SIZE;
            !condition_summary.has_side_effect && (trips <= 1 || fuses)
        };
        let trips = self.trip_count(condition, body, initial);
        if let Some(trips) = trips.filter(|&trips| trips <= MAX_UNROLLED_TRIPS).filter(is_worth_unrolling) {
            let reason = if trips <= 1 { "it runs at most once" } else { "it is short, and fuses into one kernel" };
            log_decision!("simplify", self.graph.origin.0, "unrolled", reason, trips);
            return (0..trips).fold(initial.clone(), |state, _| self.inline(body, &[state]));
        }
        let reason = match trips {
            None => "its trip count is unknown",
            Some(trips) if trips > MAX_UNROLLED_TRIPS => "it has too many trips to unroll",
            Some(_) => "unrolled, it would not fuse into one kernel",
        };
        log_decision!("simplify", self.graph.origin.0, "kept", reason, trips);

        let (counters, totals) = (self.counters(condition, body, initial, trips), self.totals_from_zero(body, initial));
        let initial = initial.leaves();
        let varies = varying_leaves(body, shape);
        let varying = |leaves: &[InstrId]| -> Vec<InstrId> {
            leaves.iter().zip(&varies).filter(|(_, varies)| **varies).map(|(&leaf, _)| leaf).collect()
        };
        let state = |variables: &[InstrId]| {
            let mut variables = variables.iter();
            let leaf = |(&initial, &varies)| if varies { *variables.next().expect("one for each") } else { initial };
            Value::from_leaves(shape, &mut initial.iter().zip(&varies).map(leaf))
        };
        let operands = varying(&initial);
        let shapes: Vec<Shape> = operands.iter().map(|&operand| self.graph[operand].shape.clone()).collect();
        let mut import_scope = |computation: &Computation, part: LoopPart| {
            self.graph.open_loop_scope();
            let stand_in = |(index, shape): (usize, &Shape)| {
                self.graph.add_unique(Op::GetTupleElement { index }, Operands::new(), shape.clone())
            };
            let carried: Vec<InstrId> = shapes.iter().enumerate().map(stand_in).collect();
            let argument = state(&carried);
            if let LoopPart::Body = part {
                for &(element, bounds) in &counters {
                    self.graph.set_bounds(argument.element(element).array(), bounds);
                }
                self.graph.never_negative_zero.extend(totals.iter().map(|&element| argument.element(element).array()));
            }
            let mut results = self.inline(computation, &[argument]).leaves();
            if let LoopPart::Body = part {
                let accumulate = |(&variable, next)| self.graph.accumulate_last(variable, next);
                results = carried.iter().zip(varying(&results)).map(accumulate).collect();
            }
            self.graph.close_scope(carried, results)
        };
        let control = Control::Loop {
            condition: import_scope(condition, LoopPart::Condition),
            body: import_scope(body, LoopPart::Body),
        };
        let has_side_effect = condition_summary.has_side_effect || summary.has_side_effect;
        state(&self.add_control(control, operands.into(), Shape::tuple(shapes), has_side_effect))
    }

    pub(super) fn import_conditional(
        &mut self,
        branches: &[ComputationId],
        operands: &[Value],
        shape: &Shape,
    ) -> Value {
        let (source, summaries) = (self.simplifier.source, self.simplifier.summaries);
        let selector = operands[0].array();
        if let Some(known) = self.graph.as_uniform(selector) {
            let taken = match known.shape().element_type().is_integer() {
                true => usize::try_from(known.integer(0)).unwrap_or(usize::MAX).min(branches.len() - 1),
                false => usize::from(known.bits(0) == 0),
            };
            log_decision!("simplify", self.graph.origin.0, "inlined", "its selector is a constant", branch = taken);
            return self.inline(&source[branches[taken]], &operands[taken + 1..][..1]);
        }
        let import_branch = |(&branch, operand): (&ComputationId, &Value)| {
            self.graph.open_branch_scope();
            let result = self.inline(&source[branch], std::slice::from_ref(operand));
            self.graph.close_scope(Vec::new(), result.leaves())
        };
        let scopes: Vec<ScopeId> = branches.iter().zip(&operands[1..]).map(import_branch).collect();
        // A result that is the same outer value in every branch does not depend on the choice.
        let first_results = self.graph.scopes[scopes[0]].results.clone();
        let is_common = |at: usize| {
            self.graph.scope_of[first_results[at].index()] < scopes[0]
                && scopes.iter().all(|&scope| self.graph.scopes[scope].results[at] == first_results[at])
        };
        let mut known: Vec<_> = (0..first_results.len()).map(|at| is_common(at).then_some(first_results[at])).collect();
        for (at, result) in known.iter_mut().enumerate().filter(|(_, result)| result.is_none()) {
            *result = self.choice_between_updates(selector, &scopes, at);
        }
        let flat_shape = Shape::tuple(first_results.iter().map(|&result| self.graph[result].shape.clone()));
        let has_side_effect = branches.iter().any(|branch| summaries[branch.index()].has_side_effect);
        let chosen = self.add_control(Control::Branches(scopes), [selector][..].into(), flat_shape, has_side_effect);
        Value::from_leaves(shape, &mut known.into_iter().zip(chosen).map(|(known, chosen)| known.unwrap_or(chosen)))
    }

    /// If result number `at` of both branches is the same array with a few updates, replaces that result by updates in
    /// place that the selector guards.
    fn choice_between_updates(&mut self, selector: InstrId, scopes: &[ScopeId], at: usize) -> Option<InstrId> {
        let graph = &mut self.graph;
        let &[first, second] = scopes else { return None };
        let sides = [first, second].map(|scope| graph.scopes[scope].results[at]);
        let is_update = |side: &InstrId| matches!(graph[*side].op, Op::DynamicUpdateSlice | Op::Scatter(_));
        if sides.iter().any(|side| graph.scope_of[side.index()] >= first) || !sides.iter().any(is_update) {
            return None;
        }
        // A `pred` takes the first branch when it is true, and an integer when it is zero.
        let is_numbered = graph[selector].array().element_type().is_integer();
        let shape = graph[sides[0]].array().clone();
        let is_set = graph.add(Op::Convert, &[selector], ArrayShape::scalar(ElementType::Pred));
        let is_set = graph.splat(is_set, &shape.with_element_type(ElementType::Pred));
        let [on_true, on_false] = if is_numbered { [sides[1], sides[0]] } else { sides };
        self.as_partial_update(&Op::Select, &[is_set, on_true, on_false], &shape)
    }

    fn add_control(
        &mut self,
        control: Control,
        operands: Operands,
        shape: Shape,
        has_side_effect: bool,
    ) -> Vec<InstrId> {
        // The op is a placeholder until the scopes are exported as computations.
        let node = self.graph.add_unique(Op::Conditional { branches: Vec::new() }, operands, shape);
        self.graph.controls.insert(node, control);
        if has_side_effect {
            self.graph.pinned.push(node);
        }
        self.unpack(node).leaves()
    }

    /// The number of iterations of a loop that counts up by one from a constant to a constant.
    fn trip_count(&self, condition: &Computation, body: &Computation, initial: &Value) -> Option<usize> {
        let (counter, limit) = tested_counter(condition, body)?;
        let start = self.graph.as_uniform(initial.element(counter).array())?.integer(0);
        usize::try_from((integer(condition, limit)? - start).max(0)).ok()
    }

    /// The elements of a loop's state that move by a constant step, each with its bounds within the body.
    fn counters(
        &self,
        condition: &Computation,
        body: &Computation,
        initial: &Value,
        trips: Option<usize>,
    ) -> Vec<(usize, Bounds)> {
        let Some(trips) = trips else {
            let below_its_limit = |(counter, _)| {
                let start = initial.element(counter).array();
                let (_, greatest) = bounds::of_type(self.graph[start].array().element_type());
                (counter, (self.graph.bounds(start).0.min(greatest - 1), greatest - 1))
            };
            return tested_counter(condition, body).map(below_its_limit).into_iter().collect();
        };
        let bounded = |element: usize| {
            let distance = step(body, element)?.checked_mul(trips.saturating_sub(1) as i128)?;
            let (min, max) = self.graph.bounds(initial.element(element).array());
            Some((element, (min.checked_add(distance.min(0))?, max.checked_add(distance.max(0))?)))
        };
        (0..body[body.root()].operands.len()).filter_map(bounded).collect()
    }

    /// The elements of a loop's state that start at +0 and are only added to. They can never be -0, because a sum is -0
    /// only if both of its terms are.
    fn totals_from_zero(&self, body: &Computation, initial: &Value) -> Vec<usize> {
        let is_total =
            |&element: &usize| addend(body, element).is_some() && self.graph.is_zero(initial.element(element).array());
        (0..body[body.root()].operands.len()).filter(is_total).collect()
    }
}

fn integer(computation: &Computation, id: InstrId) -> Option<i128> {
    match &computation[id].op {
        Op::Constant(literal) if literal.shape().element_type().is_integer() && literal.shape().rank() == 0 => {
            Some(literal.integer(0))
        }
        _ => None,
    }
}

/// If the body only adds something to this element of the loop's state, returns what it adds.
fn addend(body: &Computation, element: usize) -> Option<InstrId> {
    let root = &body[body.root()];
    let next = &body[*root.operands.get(element).filter(|_| root.op == Op::Tuple)?];
    let is_sum = next.op == Op::Binary(BinaryOp::Add);
    (is_sum && state_element(body, next.operands[0]) == Some(element)).then(|| next.operands[1])
}

fn step(body: &Computation, element: usize) -> Option<i128> {
    integer(body, addend(body, element)?)
}

/// For a loop that counts up by one while it is below a limit: the element of its state that counts, and the limit.
/// With that step the counter cannot wrap around before it meets the limit.
fn tested_counter(condition: &Computation, body: &Computation) -> Option<(usize, InstrId)> {
    let test = &condition[condition.root()];
    let Op::Compare { direction: Direction::Lt, .. } = test.op else { return None };
    let counter = state_element(condition, test.operands[0])?;
    (step(body, counter)? == 1).then_some((counter, test.operands[1]))
}

/// Which element of the loop's state `id` is, if it is one.
fn state_element(computation: &Computation, id: InstrId) -> Option<usize> {
    match computation[id].op {
        Op::GetTupleElement { index } if computation[id].operands[0] == computation.parameters()[0] => Some(index),
        _ => None,
    }
}

/// For each array in a loop's state, whether the body may change it.
fn varying_leaves(body: &Computation, shape: &Shape) -> Vec<bool> {
    let root = &body[body.root()];
    let (Op::Tuple, Some(elements)) = (&root.op, shape.as_tuple()) else {
        return vec![true; shape.leaves().len()];
    };
    let element = |(index, shape): (usize, &Shape)| {
        let is_passed_on = state_element(body, root.operands[index]) == Some(index);
        shape.leaves().into_iter().map(|leaf| !is_passed_on && leaf.element_count() > 0).collect::<Vec<_>>()
    };
    elements.iter().enumerate().flat_map(element).collect()
}
