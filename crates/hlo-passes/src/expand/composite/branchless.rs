//! A `conditional` in a combiner or comparator, which is straight-line code: every branch runs, and one is selected.

use hlo_ir::{Computation, Direction, ElementType, Instruction, Module, Op, Shape};

use crate::PassError;
use crate::emit::{Emitter, rewrite};
use crate::expand::build::{repeat, replay};
use crate::node::Node;

/// Whether `computation` takes two or more scalars. Loops and branches take one parameter, so they never do.
pub(super) fn could_be_combiner(computation: &Computation) -> bool {
    let mut shapes = computation.parameters().iter().map(|&parameter| &computation[parameter].shape);
    computation.parameters().len() >= 2 && shapes.all(|shape| shape.as_array().is_some_and(|array| array.rank() == 0))
}

pub(super) fn run(module: Module) -> Result<Module, PassError> {
    let (mut has_branches, mut may_always_run) = (Vec::<bool>::new(), Vec::<bool>::new());
    for computation in module.computations() {
        let ops = || computation.instructions().iter().map(|instruction| &instruction.op);
        let is_harmless = ops().all(|op| {
            !matches!(op, Op::While { .. } | Op::CustomCall(_) | Op::Collective(_))
                && op.callees().all(|callee| may_always_run[callee.index()])
        });
        may_always_run.push(is_harmless);
        has_branches.push(ops().any(|op| matches!(op, Op::Conditional { .. })));
    }
    let applies = |instruction: &Instruction, _: &Computation| {
        let op = &instruction.op;
        let combines = matches!(
            op,
            Op::Reduce { .. }
                | Op::ReduceWindow { .. }
                | Op::Scatter(_)
                | Op::SelectAndScatter { .. }
                | Op::Sort { .. }
        );
        combines
            && op.callees().any(|callee| has_branches[callee.index()])
            && op.callees().all(|callee| may_always_run[callee.index()])
    };
    rewrite(module, applies, |emitter, instruction, operands| {
        let mut op = instruction.op.clone();
        for callee in op.callees_mut() {
            let function = emitter.callee(*callee);
            let shapes: Vec<Shape> = function.parameters().iter().map(|&id| function[id].shape.clone()).collect();
            *callee = emitter.computation(&shapes, |inner, parameters| inline_branches(inner, &function, parameters));
        }
        Ok(Some(emitter.push(op, operands, instruction.shape.clone())))
    })
}

fn inline_branches<'e>(emitter: &'e Emitter<'e>, computation: &Computation, arguments: &[Node<'e>]) -> Node<'e> {
    replay(computation, arguments, |instruction, operands| {
        let Op::Conditional { branches } = &instruction.op else { return repeat(emitter, instruction, &operands) };
        let result = |at: usize| inline_branches(emitter, &emitter.callee(branches[at]), &[operands[at + 1]]);
        let selector = operands[0];
        let is_taken = |at: usize| match selector.element_type() {
            ElementType::Pred => selector,
            _ => selector.compare(Direction::Eq, at as f64),
        };
        // An index that is out of range takes the last branch.
        let last = branches.len() - 1;
        (0..last).fold(result(last), |otherwise, at| select_each(is_taken(at), result(at), otherwise))
    })
}

/// `select`, of arrays or of tuples.
fn select_each<'e>(holds: Node<'e>, on_true: Node<'e>, on_false: Node<'e>) -> Node<'e> {
    let Some(count) = on_true.shape().as_tuple().map(|shapes| shapes.len()) else {
        return holds.select(on_true, on_false);
    };
    let elements: Vec<_> = (0..count).map(|at| select_each(holds, on_true.element(at), on_false.element(at))).collect();
    holds.emitter().tuple(&elements)
}
