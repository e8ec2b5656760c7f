//! Recognizes the usual form of a softmax in a chain, whose steps may then be taken in another order.

use hlo_ir::{BinaryOp, Op, UnaryOp};

use super::chain::Chain;

/// The links of `exp(logits - max(logits)) / divisor`.
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    pub(super) logits: usize,
    pub(super) division: usize,
    /// Whether the divisor is just the sum of the exponentials.
    pub(super) is_normalized: bool,
}

impl Softmax {
    /// The links from the first dots and the inputs to the logits, which are last. Returns `None` unless the softmax is
    /// normalized and each logit depends only on its own score, so that the keys can be taken a few at a time.
    pub(super) fn logit_links(&self, chain: &Chain) -> Option<Vec<usize>> {
        let links = chain.needed_for(&[self.logits], |link| chain.is_first_dot(link));
        (self.is_normalized && links.iter().all(|&link| chain.links[link].combiner.is_none())).then_some(links)
    }
}

/// Finds `exp(x - max(x)) / sum` behind the weights of the last dot. The largest of a row's exponentials is then 1, so
/// they neither overflow nor vanish without the division.
pub(super) fn find(chain: &Chain) -> Option<Softmax> {
    let op = |link: usize| &chain.links[link].op;
    let operand = |link: usize, at: usize| chain.operand(link, at);
    // Skips the ops that only move elements, or that convert them between floats of at least 16 bits.
    let source = |mut link: usize| {
        loop {
            let element_type = chain.links[link].shape.element_type();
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
    let (BinaryOp::Maximum, reduced) = chain.reduction(shift)? else { return None };
    if source(reduced) != source(operand(shifted, 0)?) {
        return None;
    }
    let divisor = operand(division, 1)?;
    let is_by_row =
        matches!(op(divisor), Op::Broadcast { .. }) && !chain.runs_along(operand(divisor, 0)?, chain.key_axis);
    let is_sum = |sum: usize| {
        let (combiner, terms) = chain.reduction(sum)?;
        let starts_at_zero = matches!(op(operand(sum, 1)?), Op::Constant(literal) if literal.float(0) == 0.0);
        Some(combiner == BinaryOp::Add && starts_at_zero && source(terms)? == exponentials)
    };
    let is_normalized = source(divisor).and_then(is_sum) == Some(true);
    is_by_row.then_some(Softmax { logits: operand(shifted, 0)?, division, is_normalized })
}
