//! Finds the keys that a mask hides from a band of queries, by evaluating the chain on intervals.
//!
//! Over a rectangle of queries and keys, each array of the chain gets the least and the greatest value that it can
//! have. A counter has the ends of its range, and a score is taken to be moderate. If the mask is false throughout,
//! the masked scores are hugely negative, so their exponentials, and the weights of the last dots, are exactly zero.
//! Those keys can be left out, provided that they change no reduction either. None of this depends on how the mask or
//! the softmax is spelled.

use std::ops::Range;

use hlo_ir::{BinaryOp, Computation, Direction, ElementKind, ElementType, Literal, Op, UnaryOp};

use super::chain::{Chain, Link};

/// The first dot's results are taken to be smaller than this in magnitude, here and under masks that depend on data.
pub(super) const MAX_SCORE: f64 = 1e6;
/// A row has a key that is not masked if one of its scores is sure to be above this.
const MIN_UNMASKED: f64 = -1e8;
/// This stands for infinity, so that the ends of intervals can be added and multiplied without making NaNs.
const HUGE: f64 = 1e150;
/// An exponential of less is zero in every type.
const UNDERFLOW: f64 = -800.0;
/// The kept keys begin and end at multiples of this, so that they fill whole vectors.
const KEY_MULTIPLE: usize = 16;

/// The least and the greatest value. False is 0, and true is 1.
type Interval = [f64; 2];

const ANY: Interval = [-HUGE, HUGE];
const ZERO: Interval = [0.0; 2];

pub(super) struct Masks<'c> {
    pub(super) computation: &'c Computation,
    pub(super) chain: &'c Chain,
    pub(super) query_axis: usize,
}

/// The number of leading values of `0..count` that satisfy `holds`, if all that do come first. Otherwise any result
/// `n > 0` still satisfies `holds(n - 1)`.
fn count_while(count: usize, holds: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if holds(middle) { (middle + 1, high) } else { (low, middle) };
    }
    low
}

impl Masks<'_> {
    /// The keys that `queries` can attend to.
    pub(super) fn visible_keys(&self, queries: &Range<usize>) -> Range<usize> {
        let keys = self.chain.sizes[self.chain.key_axis];
        let (start, end) = (count_while(keys, |n| self.are_hidden(queries, 0..n + 1)), self.visible_end(queries));
        match (start, end) != (0, keys) && self.each_sees_a_key(queries, &(start..end)) {
            true => start - start % KEY_MULTIPLE..end.next_multiple_of(KEY_MULTIPLE).min(keys),
            false => 0..keys,
        }
    }

    fn visible_end(&self, queries: &Range<usize>) -> usize {
        let keys = self.chain.sizes[self.chain.key_axis];
        keys - count_while(keys, |n| self.are_hidden(queries, keys - 1 - n..keys))
    }

    /// A row that is masked entirely attends to all keys alike. So every query must be sure to see one of `keys`. The last
    /// key that the first query sees is the likeliest to serve for all.
    fn each_sees_a_key(&self, queries: &Range<usize>, keys: &Range<usize>) -> bool {
        let witness = self.visible_end(&(queries.start..queries.start + 1)).saturating_sub(1);
        let (values, middle) = (self.evaluate(queries, witness..witness + 1), queries.start.midpoint(queries.end));
        let is_seen =
            self.reductions().all(|(op, operand)| op != BinaryOp::Maximum || values[operand][0] >= MIN_UNMASKED);
        let halves = [queries.start..middle, middle..queries.end];
        (is_seen && keys.contains(&witness))
            || (queries.len() >= 2 * KEY_MULTIPLE && halves.iter().all(|half| self.each_sees_a_key(half, keys)))
    }

    /// The op and the operand of each reduction over the keys.
    fn reductions(&self) -> impl Iterator<Item = (BinaryOp, usize)> {
        (0..self.chain.links.len()).filter_map(|link| self.chain.reduction(link))
    }

    fn are_hidden(&self, queries: &Range<usize>, keys: Range<usize>) -> bool {
        let values = self.evaluate(queries, keys);
        let changes_nothing = |(op, operand): (BinaryOp, usize)| match op {
            BinaryOp::Add => values[operand] == ZERO,
            BinaryOp::Maximum => values[operand][1] < MIN_UNMASKED,
            _ => false,
        };
        let last_dots = self.chain.links.iter().filter(|link| !link.has_scores && matches!(link.op, Op::Dot(_)));
        let mut weights =
            last_dots.flat_map(|dot| dot.operands.iter().flatten()).filter(|&&link| self.chain.links[link].has_scores);
        weights.all(|&link| values[link] == ZERO) && self.reductions().all(changes_nothing)
    }

    fn evaluate(&self, queries: &Range<usize>, keys: Range<usize>) -> Vec<Interval> {
        let mut values: Vec<Interval> = Vec::with_capacity(self.chain.links.len());
        for (index, link) in self.chain.links.iter().enumerate() {
            let instruction = &self.computation[link.id];
            let range = |dim: usize| match link.axes[dim] {
                Some(axis) if axis == self.query_axis => queries.clone(),
                Some(axis) if axis == self.chain.key_axis => keys.clone(),
                _ => 0..instruction.array().dims()[dim],
            };
            let element_type = instruction.array().element_type();
            let operand_type = |at: usize| self.computation[instruction.operands[at]].array().element_type();
            let [low, high] = match &instruction.op {
                Op::Constant(literal) if literal.shape().rank() == 0 => of_scalar(literal),
                _ if link.operands.is_none() => ANY,
                &Op::Iota { dimension } => [range(dimension).start, range(dimension).end - 1].map(|end| end as f64),
                // The intervals of floats ignore rounding, so no exact decision may rest on them.
                Op::Compare { .. } | Op::Convert if operand_type(0).is_float() && !element_type.is_float() => ANY,
                Op::Convert if element_type == ElementType::Pred => ANY,
                Op::Binary(BinaryOp::Divide) if !element_type.is_float() => ANY,
                Op::Unary(UnaryOp::Not) if element_type == ElementType::Pred => {
                    binary(BinaryOp::Subtract, [1.0; 2], values[link.operands.as_ref().expect("it is no input")[0]])
                }
                Op::Reduce { .. } if self.chain.reduction(index).is_none() => ANY,
                op => of_op(op, link, &values),
            };
            // An integer that leaves the range of its type wraps.
            let limit = 2f64.powi(element_type.bits().min(53) as i32 - 1);
            values.push(match element_type.kind() {
                ElementKind::Pred if low < 0.0 || high > 1.0 => [0.0, 1.0],
                ElementKind::Signed if low < -limit || high >= limit => ANY,
                ElementKind::Unsigned if low < 0.0 || high >= limit => ANY,
                _ => [low, high].map(|end| end.clamp(-HUGE, HUGE)),
            });
        }
        values
    }
}

fn of_scalar(literal: &Literal) -> Interval {
    let value = if literal.shape().element_type().is_float() { literal.float(0) } else { literal.integer(0) as f64 };
    if value.is_nan() { ANY } else { [value; 2] }
}

fn of_op(op: &Op, link: &Link, values: &[Interval]) -> Interval {
    let Some(operands) = &link.operands else { return ANY };
    let operand = |at: usize| values[operands[at]];
    match op {
        Op::Dot(_) => [-MAX_SCORE, MAX_SCORE],
        Op::Reduce { .. } if link.combiner == Some(BinaryOp::Maximum) => [MIN_UNMASKED, HUGE],
        // The terms of a softmax's sum are exponentials, and one of them is 1.
        Op::Reduce { .. } if link.combiner == Some(BinaryOp::Add) && operand(0)[0] >= 0.0 && operand(1) == ZERO => {
            [1.0, HUGE]
        }
        Op::Reshape | Op::Transpose { .. } | Op::Broadcast { .. } | Op::Convert => operand(0),
        Op::Select => match operand(0) {
            ZERO => operand(2),
            [1.0, _] => operand(1),
            _ => [operand(1)[0].min(operand(2)[0]), operand(1)[1].max(operand(2)[1])],
        },
        Op::Compare { direction, .. } => compare(*direction, operand(0), operand(1)),
        Op::Unary(op) => unary(*op, operand(0)),
        Op::Binary(op) => binary(*op, operand(0), operand(1)),
        _ => ANY,
    }
}

fn compare(direction: Direction, a: Interval, b: Interval) -> Interval {
    let (always, sometimes) = match direction {
        // These stand for ends that are not known.
        _ if [a, b].as_flattened().iter().any(|end| end.abs() >= HUGE) => (false, true),
        Direction::Lt => (a[1] < b[0], a[0] < b[1]),
        Direction::Le => (a[1] <= b[0], a[0] <= b[1]),
        Direction::Gt => return compare(Direction::Lt, b, a),
        Direction::Ge => return compare(Direction::Le, b, a),
        Direction::Eq => (a[1] <= b[0] && b[1] <= a[0], a[0] <= b[1] && b[0] <= a[1]),
        Direction::Ne => (a[1] < b[0] || b[1] < a[0], a[0] < b[1] || b[0] < a[1]),
    };
    [always, sometimes].map(|holds| f64::from(u8::from(holds)))
}

fn unary(op: UnaryOp, [low, high]: Interval) -> Interval {
    match op {
        UnaryOp::Exp if high < UNDERFLOW => ZERO,
        UnaryOp::Exp => [0.0, HUGE],
        UnaryOp::Log if low > 0.0 => [low.ln(), HUGE],
        UnaryOp::Tanh => [-1.0, 1.0],
        UnaryOp::Negate => [-high, -low],
        UnaryOp::Abs => [low.max(-high).max(0.0), high.max(-low)],
        _ => ANY,
    }
}

fn binary(op: BinaryOp, a: Interval, b: Interval) -> Interval {
    let corners = |apply: fn(f64, f64) -> f64| {
        let results = [apply(a[0], b[0]), apply(a[0], b[1]), apply(a[1], b[0]), apply(a[1], b[1])];
        [results.into_iter().fold(f64::INFINITY, f64::min), results.into_iter().fold(f64::NEG_INFINITY, f64::max)]
    };
    let are_bits = [a, b].as_flattened().iter().all(|end| (0.0..=1.0).contains(end));
    match op {
        BinaryOp::Add => corners(|a, b| a + b),
        BinaryOp::Subtract => corners(|a, b| a - b),
        BinaryOp::Multiply => corners(|a, b| a * b),
        BinaryOp::Divide if b[0] > 0.0 => corners(|a, b| a / b),
        BinaryOp::Minimum => corners(f64::min),
        BinaryOp::Maximum => corners(f64::max),
        BinaryOp::And if are_bits => corners(f64::min),
        BinaryOp::Or if are_bits => corners(f64::max),
        _ => ANY,
    }
}
