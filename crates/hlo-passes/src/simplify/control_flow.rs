//! Imports loops and conditionals: resolves those that are known, and keeps only what varies as loop state.

use std::ops::Range;

use hlo_ir::{BinaryOp, Computation, ComputationId, Direction, InstrId, Op, Operands, Shape};

use super::graph::{Control, ScopeId};
use super::import::{Importer, Value};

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
        let counter = self.counter(condition, body, initial);
        let trips = counter.as_ref().and_then(|(_, range)| usize::try_from((range.end - range.start).max(0)).ok());
        if let Some(trips) = trips.filter(|&trips| trips <= MAX_UNROLLED_TRIPS).filter(is_worth_unrolling) {
            return (0..trips).fold(initial.clone(), |state, _| self.inline(body, &[state]));
        }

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
            if let Some((element, _)) = counter.as_ref().filter(|(_, range)| range.start >= 0) {
                self.graph.never_negative.insert(argument.element(*element).array());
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
        let common: Vec<bool> = (0..first_results.len()).map(is_common).collect();
        let flat_shape = Shape::tuple(first_results.iter().map(|&result| self.graph[result].shape.clone()));
        let has_side_effect = branches.iter().any(|branch| summaries[branch.index()].has_side_effect);
        let chosen = self.add_control(Control::Branches(scopes), [selector][..].into(), flat_shape, has_side_effect);
        Value::from_leaves(
            shape,
            &mut (0..chosen.len()).map(|at| if common[at] { first_results[at] } else { chosen[at] }),
        )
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

    /// For a loop that counts up from one constant to another, which element of its state counts, and through what.
    fn counter(&self, condition: &Computation, body: &Computation, initial: &Value) -> Option<(usize, Range<i128>)> {
        let integer = |computation: &Computation, id: InstrId| match &computation[id].op {
            Op::Constant(literal) if literal.shape().element_type().is_integer() => Some(literal.integer(0)),
            _ => None,
        };
        let test = &condition[condition.root()];
        let (Op::Compare { direction: Direction::Lt, .. }, Op::Tuple) = (&test.op, &body[body.root()].op) else {
            return None;
        };
        let (counter, limit) = (state_element(condition, test.operands[0])?, integer(condition, test.operands[1])?);
        let next = &body[body[body.root()].operands[counter]];
        if next.op != Op::Binary(BinaryOp::Add) || state_element(body, next.operands[0]) != Some(counter) {
            return None;
        }
        // With a step of one the counter cannot wrap around before it meets the limit.
        integer(body, next.operands[1]).filter(|&step| step == 1)?;
        let start = self.graph.as_uniform(initial.element(counter).array())?.integer(0);
        Some((counter, start..limit))
    }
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
