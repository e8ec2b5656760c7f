//! The numbers of an `rng`, made from the bits of Philox.

use std::f64::consts::TAU;

use hlo_ir::ElementType::{F64, U32, U64};
use hlo_ir::{ArrayShape, BinaryOp, Direction, RngDistribution, UnaryOp};

use crate::expand::build::working_type;
use crate::expand::composite::random_bits::philox_bits;
use crate::node::Node;

/// Uses at most one value of the counter for each element. Different keys give independent bits.
fn bits<'e>(key: u8, state: Node<'e>, shape: &ArrayShape) -> Node<'e> {
    philox_bits(state.emitter().scalar(U64, key.into()), [state.element(0), state.element(1)], shape).0
}

/// Uniform in [0, 1), for a shape of `f32` or `f64`.
fn fractions<'e>(key: u8, state: Node<'e>, shape: &ArrayShape) -> Node<'e> {
    let (unsigned, precision) =
        if shape.element_type() == F64 { (U64, f64::MANTISSA_DIGITS) } else { (U32, f32::MANTISSA_DIGITS) };
    let integers = bits(key, state, &shape.with_element_type(unsigned)) >> f64::from(unsigned.bits() - precision);
    integers.convert(shape.element_type()) * (1.0 / (1_u64 << precision) as f64)
}

pub(super) fn draw<'e>(
    distribution: RngDistribution,
    operands: &[Node<'e>],
    result: &ArrayShape,
    state: Node<'e>,
) -> Node<'e> {
    let element_type = result.element_type();
    let shape = result.with_element_type(working_type(element_type));
    let [a, b] = [operands[0], operands[1]].map(|operand| operand.convert(shape.element_type()));
    match distribution {
        RngDistribution::Uniform if element_type.is_float() => {
            let fraction = fractions(0, state, &shape);
            // Unlike `b - a`, this cannot overflow. It can round to just outside the interval.
            let value = (a * (-fraction + 1.0) + b * fraction).convert(element_type);
            let is_inside = value.compare(Direction::Ge, operands[0]) & value.compare(Direction::Lt, operands[1]);
            is_inside.select(value, operands[0])
        }
        RngDistribution::Uniform => {
            let (a, b) = (a.convert(U64), b.convert(U64));
            let offset = bits(0, state, &shape.with_element_type(U64)).binary(BinaryOp::Remainder, b - a);
            (a + offset).convert(element_type)
        }
        RngDistribution::Normal => {
            // The Box-Muller transform.
            let radius = ((-fractions(0, state, &shape)).unary(UnaryOp::Log1p) * -2.0).unary(UnaryOp::Sqrt);
            let standard = radius * (fractions(1, state, &shape) * TAU).unary(UnaryOp::Cos);
            (a + b * standard).convert(element_type)
        }
    }
}
