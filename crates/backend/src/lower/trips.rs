//! Finds how often a counting loop runs.

use std::rc::Rc;

use hlo_ir::{BinaryOp, Computation, ComputationId, Direction, ElementKind, ElementType, InstrId, Module, Op};

/// What is known of a scalar.
#[derive(Clone)]
enum Known {
    Nothing,
    Constant(i128),
    /// An element of the loop's state, plus a constant.
    State {
        index: usize,
        offset: i128,
    },
    Comparison {
        direction: Direction,
        element_type: ElementType,
        sides: Rc<[Known; 2]>,
    },
}

/// Counters are computed in a few steps, and this keeps the search cheap in a large body.
const MAX_DEPTH: usize = 12;

/// What supplies the parameters of a computation.
#[derive(Clone, Copy)]
enum Caller<'a> {
    Unknown,
    Loop,
    Fusion { scope: &'a Scope<'a>, operands: &'a [InstrId] },
}

struct Scope<'a> {
    module: &'a Module,
    computation: &'a Computation,
    caller: Caller<'a>,
}

impl Scope<'_> {
    /// What is known of `id`, or of one element of it if it is a tuple.
    fn evaluate(&self, id: InstrId, element: Option<usize>, depth: usize) -> Known {
        let instruction = &self.computation[id];
        let Some(depth) = depth.checked_sub(1) else { return Known::Nothing };
        let operand = |at: usize| self.evaluate(instruction.operands[at], None, depth);
        match (&instruction.op, element, self.caller) {
            (Op::Parameter { .. }, Some(index), Caller::Loop) => Known::State { index, offset: 0 },
            (Op::Parameter { number }, _, Caller::Fusion { scope, operands }) => {
                scope.evaluate(operands[*number], element, depth)
            }
            (Op::Tuple, Some(index), _) => operand(index),
            (&Op::GetTupleElement { index }, None, _) => self.evaluate(instruction.operands[0], Some(index), depth),
            (&Op::Fusion { calls, .. }, ..) => {
                let (computation, caller) =
                    (&self.module[calls], Caller::Fusion { scope: self, operands: &instruction.operands });
                Scope { module: self.module, computation, caller }.evaluate(computation.root(), element, depth)
            }
            (Op::Constant(literal), ..)
                if literal.shape().rank() == 0 && range(literal.shape().element_type()).is_some() =>
            {
                Known::Constant(literal.integer(0))
            }
            (&Op::Binary(op @ (BinaryOp::Add | BinaryOp::Subtract)), ..) => match (operand(0), operand(1), op) {
                (Known::State { index, offset }, Known::Constant(more), BinaryOp::Add)
                | (Known::Constant(more), Known::State { index, offset }, BinaryOp::Add) => {
                    Known::State { index, offset: offset + more }
                }
                (Known::State { index, offset }, Known::Constant(less), _) => {
                    Known::State { index, offset: offset - less }
                }
                _ => Known::Nothing,
            },
            (&Op::Compare { direction, .. }, ..) => {
                let element_type = self.computation[instruction.operands[0]].array().element_type();
                Known::Comparison { direction, element_type, sides: Rc::new([operand(0), operand(1)]) }
            }
            _ => Known::Nothing,
        }
    }
}

fn range(element_type: ElementType) -> Option<std::ops::Range<i128>> {
    let count = 1i128 << element_type.bits().min(64);
    match element_type.kind() {
        ElementKind::Signed => Some(-count / 2..count / 2),
        ElementKind::Unsigned => Some(0..count),
        _ => None,
    }
}

/// The trips of a loop whose condition compares two numbers that start as constants and move by constants, without
/// wrapping around. `initial` is the loop's state in `outer`.
pub(super) fn count(
    module: &Module,
    outer: &Computation,
    initial: InstrId,
    [condition, body]: [ComputationId; 2],
) -> Option<u64> {
    let root = |id: ComputationId, element| {
        let computation = &module[id];
        Scope { module, computation, caller: Caller::Loop }.evaluate(computation.root(), element, MAX_DEPTH)
    };
    let Known::Comparison { direction, element_type, sides } = root(condition, None) else { return None };
    let start_and_step = |side: &Known| match *side {
        Known::Constant(value) => Some((value, 0)),
        Known::State { index, offset } => {
            let start =
                Scope { module, computation: outer, caller: Caller::Unknown }.evaluate(initial, Some(index), MAX_DEPTH);
            match (start, root(body, Some(index))) {
                (Known::Constant(start), Known::State { index: same, offset: step }) if same == index => {
                    Some((start + offset, step))
                }
                _ => None,
            }
        }
        _ => None,
    };
    let (left, right) = (start_and_step(&sides[0])?, start_and_step(&sides[1])?);
    // The loop runs while a gap that closes at a steady rate is positive.
    let (gap, rate) = (right.0 - left.0, left.1 - right.1);
    let (gap, rate) = match direction {
        Direction::Lt => (gap, rate),
        Direction::Le => (gap + 1, rate),
        Direction::Gt => (-gap, -rate),
        Direction::Ge => (1 - gap, -rate),
        Direction::Eq | Direction::Ne => return None,
    };
    let trips = if gap <= 0 { 0 } else { (rate > 0).then(|| (gap + rate - 1) / rate)? };
    let range = range(element_type)?;
    let stays_in_range = |(start, step): (i128, i128)| {
        range.contains(&start)
            && step.checked_mul(trips).is_some_and(|moved| range.contains(&start.saturating_add(moved)))
    };
    u64::try_from(trips).ok().filter(|_| stays_in_range(left) && stays_in_range(right))
}

/// How often the most deeply repeated instruction of the module runs, if that is known for every loop.
pub(crate) fn max_repeats(module: &Module) -> Option<u64> {
    // A computation follows those that it calls, so their numbers are already here.
    let mut repeats: Vec<Option<u64>> = Vec::with_capacity(module.computations().len());
    for computation in module.computations() {
        let most = computation.instructions().iter().try_fold(1, |most: u64, instruction| {
            let inside = instruction.op.callees().try_fold(1, |most: u64, id| Some(most.max(repeats[id.index()]?)))?;
            let trips = match instruction.op {
                Op::While { condition, body } => {
                    count(module, computation, instruction.operands[0], [condition, body])?
                }
                _ => 1,
            };
            Some(most.max(inside.saturating_mul(trips)))
        });
        repeats.push(most);
    }
    repeats[module.entry_id().index()]
}
