//! Ops that treat each element alike, and those that make random ones.

use super::*;
use crate::{BinaryOp, Dims, Direction, ElementKind, Order, RngAlgorithm, RngDistribution, UnaryOp};

pub(super) fn unary(site: &Site, op: UnaryOp) -> Result<ArrayShape> {
    use UnaryOp::*;
    let [operand] = site.arrays()?;
    type_is(operand, |element| match op {
        Abs | Sign => is_inexact(element) || element.kind() == ElementKind::Signed,
        Negate => element != ElementType::Pred,
        Not => !is_inexact(element),
        Clz | Popcount => element.is_integer(),
        Cbrt | Ceil | Digamma | Erf | Floor | IsFinite | Lgamma | RoundNearestAfz | RoundNearestEven => {
            element.is_float()
        }
        Acos | Acosh | Asin | Asinh | Atanh | Cos | Cosh | Exp | Exp2 | Expm1 | Imag | Log | Log1p | Log2
        | Logistic | Real | Rsqrt | Sin | Sinh | Sqrt | Tan | Tanh => is_inexact(element),
    })?;
    Ok(operand.with_element_type(match op {
        Abs | Real | Imag => operand.element_type().real_type(),
        IsFinite => ElementType::Pred,
        _ => operand.element_type(),
    }))
}

pub(super) fn binary(site: &Site, op: BinaryOp) -> Result<ArrayShape> {
    use BinaryOp::*;
    let [lhs, rhs] = site.arrays()?;
    same_array("the second operand", lhs, rhs)?;
    type_is(lhs, |element| match op {
        Add | Multiply | Maximum | Minimum => true,
        Subtract | Divide | Power => element != ElementType::Pred,
        Remainder => element.is_integer() || element.is_float(),
        And | Or | Xor => !is_inexact(element),
        Atan2 => is_inexact(element),
        Complex => element.complex_type().is_some(),
        Mulhi | ShiftLeft | ShiftRightArithmetic | ShiftRightLogical => element.is_integer(),
    })?;
    Ok(lhs.with_element_type(lhs.element_type().complex_type().filter(|_| op == Complex).unwrap_or(lhs.element_type())))
}

pub(super) fn compare(site: &Site, direction: Direction, order: Order) -> Result<ArrayShape> {
    let [lhs, rhs] = site.arrays()?;
    same_array("the second operand", lhs, rhs)?;
    let is_equality = matches!(direction, Direction::Eq | Direction::Ne);
    ensure!(is_equality || !lhs.element_type().is_complex(), "complex numbers have no order");
    ensure!(order == Order::Partial || lhs.element_type().is_float(), "only floats have a total order of their own");
    Ok(lhs.with_element_type(ElementType::Pred))
}

fn scalar_or_like(what: &'static str, element_type: ElementType, like: &ArrayShape, actual: &ArrayShape) -> Result<()> {
    is_array(what, element_type, if actual.rank() == 0 { &[] } else { like.dims() }, actual)
}

pub(super) fn select(site: &Site) -> Result<ArrayShape> {
    let [predicate, on_true, on_false] = site.arrays()?;
    scalar_or_like("the predicate", ElementType::Pred, on_true, predicate)?;
    same_array("the third operand", on_true, on_false)?;
    Ok(on_true.clone())
}

pub(super) fn clamp(site: &Site) -> Result<ArrayShape> {
    let [low, operand, high] = site.arrays()?;
    scalar_or_like("the lower bound", operand.element_type(), operand, low)?;
    scalar_or_like("the upper bound", operand.element_type(), operand, high)?;
    Ok(operand.clone())
}

pub(super) fn fma(site: &Site) -> Result<ArrayShape> {
    let [lhs, rhs, addend] = site.arrays()?;
    type_is(lhs, ElementType::is_float)?;
    same_array("the second operand", lhs, rhs)?;
    same_array("the third operand", lhs, addend)?;
    Ok(lhs.clone())
}

pub(super) fn convert(site: &Site) -> Result<ArrayShape> {
    let [operand] = site.arrays()?;
    Ok(operand.with_element_type(site.declared_array()?.element_type()))
}

pub(super) fn bitcast_convert(site: &Site) -> Result<ArrayShape> {
    let [operand] = site.arrays()?;
    let (from, to) = (operand.element_type(), site.declared_array()?.element_type());
    let is_plain = |element: ElementType| element.is_integer() || element.is_float();
    let is_whole_ratio = from.bits() == to.bits() || (from.bits().is_power_of_two() && to.bits().is_power_of_two());
    ensure!(from == to || (is_plain(from) && is_plain(to) && is_whole_ratio), "cannot read the bits of {from} as {to}");
    let mut dims = Dims::from_slice(operand.dims());
    if from.bits() > to.bits() {
        dims.push((from.bits() / to.bits()) as usize);
    } else if from.bits() < to.bits() {
        let ratio = (to.bits() / from.bits()) as usize;
        ensure!(dims.pop() == Some(ratio), "the last dimension of {operand} must be {ratio} to make {to}");
    }
    Ok(ArrayShape::new(to, &dims))
}

pub(super) fn stochastic_convert(site: &Site) -> Result<ArrayShape> {
    let ([operand, random], declared) = (site.arrays()?, site.declared_array()?);
    type_is(operand, ElementType::is_float)?;
    type_is(declared, |element| element.kind() == ElementKind::Signed)?;
    let unsigned = ElementType::unsigned(operand.element_type().bits());
    let unsigned = unsigned.ok_or(ShapeError::ElementType(operand.element_type()))?;
    is_array("the random operand", unsigned, operand.dims(), random)?;
    Ok(operand.with_element_type(declared.element_type()))
}

pub(super) fn reduce_precision(site: &Site, exponent_bits: u32, mantissa_bits: u32) -> Result<ArrayShape> {
    let [operand] = site.arrays()?;
    type_is(operand, ElementType::is_float)?;
    ensure!(exponent_bits > 0, "exponent_bits must be positive");
    ShapeError::at_most("the number of bits", exponent_bits.max(mantissa_bits) as usize, i32::MAX as usize)?;
    Ok(operand.clone())
}

pub(super) fn map(site: &Site, to_apply: ComputationId) -> Result<ArrayShape> {
    let operands = site.variadic()?;
    same_dims("an operand", &operands)?;
    let result = array("the mapped result", site.call_on_elements(to_apply, operands.iter().copied())?)?;
    is_array("the mapped result", result.element_type(), &[], result)?;
    Ok(operands[0].with_element_type(result.element_type()))
}

pub(super) fn rng(site: &Site, distribution: RngDistribution) -> Result<ArrayShape> {
    let result = site.declared_array()?;
    type_is(result, |element| {
        element.is_float() || (distribution == RngDistribution::Uniform && !element.is_complex())
    })?;
    for operand in site.arrays::<2>()? {
        is_array("an operand", result.element_type(), &[], operand)?;
    }
    Ok(result.clone())
}

pub(super) fn rng_bit_generator(site: &Site, algorithm: RngAlgorithm) -> Result<Shape> {
    let [state] = site.arrays()?;
    let words = if algorithm != RngAlgorithm::ThreeFry && state.dims() == [3] { 3 } else { 2 };
    is_array("the state", ElementType::U64, &[words], state)?;
    let declared = site.declared()?;
    let Some([_, Shape::Array(bits)]) = declared.as_tuple() else {
        return Err(ShapeError::mismatch("the result", &"a state and an array", declared));
    };
    type_is(bits, |element| element.bits() >= 8 && !element.is_complex())?;
    Ok(Shape::tuple([state.clone().into(), bits.clone().into()]))
}
