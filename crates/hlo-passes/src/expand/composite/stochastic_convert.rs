//! `stochastic-convert`: a float is rounded away from zero with the probability of its fractional part.

use hlo_ir::{Direction, ElementType, UnaryOp};

use crate::expand::build::working_type;
use crate::node::Node;

/// Every step is exact, and the last conversion saturates and turns NaN into zero.
pub(super) fn expand<'e>(operand: Node<'e>, random: Node<'e>, result_type: ElementType) -> Node<'e> {
    let value = operand.convert(working_type(operand.element_type()));
    let magnitude = value.unary(UnaryOp::Abs);
    let whole = magnitude.unary(UnaryOp::Floor);
    // The fraction in fixed point, with the highest bit of the random type standing for one half.
    let threshold =
        ((magnitude - whole) * (1_u128 << random.element_type().bits()) as f64).convert(random.element_type());
    let rounded = random.compare(Direction::Lt, threshold).select(whole + 1.0, whole);
    value.compare(Direction::Lt, 0.0).select(-rounded, rounded).convert(result_type)
}
