//! Ops on integers. Every input has a defined result.

use hlo_ir::{BinaryOp, ElementKind, ElementType, UnaryOp};

use crate::{Binary, Cast, Predicate, Scalar, Unary, Value};

pub(super) fn is_signed(ty: ElementType) -> bool {
    ty.kind() == ElementKind::Signed
}

/// The cast that keeps the value of this type.
pub(super) fn value_cast(ty: ElementType) -> Cast {
    if is_signed(ty) { Cast::Signed } else { Cast::Unsigned }
}

/// The number of bits in the register that a type narrower than a byte does not use.
fn spare_bits(ty: ElementType) -> i64 {
    i64::from(8_u32.saturating_sub(ty.bits()))
}

/// The low bits of a constant as a signed number.
pub(super) fn signed_value(ty: ElementType, bits: u64) -> i64 {
    ((bits as i64) << (64 - ty.bits())) >> (64 - ty.bits())
}

pub(super) fn zero_extend(ty: ElementType, x: Value<'_>) -> Value<'_> {
    if ty.bits() < 8 { x & (0xff_i64 >> spare_bits(ty)) } else { x }
}

fn sign_extend(ty: ElementType, x: Value<'_>) -> Value<'_> {
    if ty.bits() < 8 { (x << spare_bits(ty)).binary(Binary::ShiftRight, spare_bits(ty)) } else { x }
}

/// Restores the spare bits of a type narrower than its register.
pub(super) fn wrap(ty: ElementType, x: Value<'_>) -> Value<'_> {
    if is_signed(ty) { sign_extend(ty, x) } else { zero_extend(ty, x) }
}

pub(super) fn unary(op: UnaryOp, ty: ElementType, x: Value<'_>) -> Value<'_> {
    let result = match op {
        UnaryOp::Abs if is_signed(ty) => x.abs(),
        UnaryOp::Abs => x,
        UnaryOp::Sign if is_signed(ty) => x.binary(Binary::Max, -1).binary(Binary::Min, 1),
        UnaryOp::Sign => x.binary(Binary::MinUnsigned, 1),
        UnaryOp::Negate => -x,
        UnaryOp::Not => !x,
        UnaryOp::Popcount => zero_extend(ty, x).unary(Unary::Popcount),
        UnaryOp::Clz if ty.bits() < 8 => zero_extend(ty, x).unary(Unary::LeadingZeros) - spare_bits(ty),
        UnaryOp::Clz => x.unary(Unary::LeadingZeros),
        _ => unreachable!("{op:?} is not arithmetic on {ty}"),
    };
    wrap(ty, result)
}

pub(super) fn binary<'b>(op: BinaryOp, ty: ElementType, x: Value<'b>, y: Value<'b>) -> Value<'b> {
    let result = match op {
        BinaryOp::Add => x + y,
        BinaryOp::Subtract => x - y,
        BinaryOp::Multiply => x * y,
        BinaryOp::And => x & y,
        BinaryOp::Or => x | y,
        BinaryOp::Xor => x ^ y,
        BinaryOp::Maximum => x.binary(if is_signed(ty) { Binary::Max } else { Binary::MaxUnsigned }, y),
        BinaryOp::Minimum => x.binary(if is_signed(ty) { Binary::Min } else { Binary::MinUnsigned }, y),
        BinaryOp::Divide => divide(ty, x, y),
        BinaryOp::Remainder => remainder(ty, x, y),
        BinaryOp::ShiftLeft => zero_if_too_wide(ty, y, x << y),
        BinaryOp::ShiftRightLogical => zero_if_too_wide(ty, y, zero_extend(ty, x) >> y),
        BinaryOp::ShiftRightArithmetic => {
            let amount = if is_safe_shift(ty, y) { y } else { y.binary(Binary::MinUnsigned, i64::from(ty.bits()) - 1) };
            sign_extend(ty, x).binary(Binary::ShiftRight, amount)
        }
        BinaryOp::Mulhi => multiply_high(ty, x, y),
        BinaryOp::Power => power(ty, x, y),
        BinaryOp::Atan2 | BinaryOp::Complex => unreachable!("{op:?} is not arithmetic on {ty}"),
    };
    wrap(ty, result)
}

fn is_safe_shift(ty: ElementType, amount: Value<'_>) -> bool {
    amount.as_constant().is_some_and(|bits| bits < u64::from(ty.bits()))
}

fn zero_if_too_wide<'b>(ty: ElementType, amount: Value<'b>, shifted: Value<'b>) -> Value<'b> {
    if is_safe_shift(ty, amount) {
        return shifted;
    }
    amount.compare(Predicate::LtUnsigned, i64::from(ty.bits())).select(shifted, 0)
}

fn is_safe_divisor(ty: ElementType, y: Value<'_>) -> bool {
    y.as_constant().is_some_and(|bits| bits != 0 && !(is_signed(ty) && signed_value(ty, bits) == -1))
}

/// Returns `y`, or 1 where dividing by `y` would be undefined. Dividing by 1 also gives the defined results for `MIN /
/// -1` and `MIN % -1`.
fn guarded_divisor<'b>(ty: ElementType, x: Value<'b>, y: Value<'b>) -> Value<'b> {
    if is_signed(ty) {
        let overflows = x.eq(-1_i64 << (ty.bits() - 1)) & y.eq(-1);
        (y.eq(0) | overflows).select(y.like(1), y)
    } else {
        y.binary(Binary::MaxUnsigned, 1)
    }
}

fn divide<'b>(ty: ElementType, x: Value<'b>, y: Value<'b>) -> Value<'b> {
    let op = if is_signed(ty) { Binary::Divide } else { Binary::DivideUnsigned };
    if is_safe_divisor(ty, y) {
        return x.binary(op, y);
    }
    y.ne(0).select(x.binary(op, guarded_divisor(ty, x, y)), -1)
}

fn remainder<'b>(ty: ElementType, x: Value<'b>, y: Value<'b>) -> Value<'b> {
    let op = if is_signed(ty) { Binary::Remainder } else { Binary::RemainderUnsigned };
    if is_safe_divisor(ty, y) {
        return x.binary(op, y);
    }
    y.ne(0).select(x.binary(op, guarded_divisor(ty, x, y)), x)
}

fn multiply_high<'b>(ty: ElementType, x: Value<'b>, y: Value<'b>) -> Value<'b> {
    if ty.bits() < 64 {
        let wide = Scalar::integer(2 * ty.bits());
        let product = x.cast(value_cast(ty), wide) * y.cast(value_cast(ty), wide);
        return (product >> i64::from(ty.bits())).cast(Cast::Unsigned, x.scalar());
    }
    let low: i64 = 0xffff_ffff;
    let first = (x >> 32) * (y & low) + (((x & low) * (y & low)) >> 32);
    let second = (x & low) * (y >> 32) + (first & low);
    let unsigned = (x >> 32) * (y >> 32) + (first >> 32) + (second >> 32);
    if is_signed(ty) {
        // Read as unsigned, a negative factor is 2⁶⁴ too large.
        unsigned - (x.binary(Binary::ShiftRight, 63) & y) - (y.binary(Binary::ShiftRight, 63) & x)
    } else {
        unsigned
    }
}

fn power<'b>(ty: ElementType, x: Value<'b>, y: Value<'b>) -> Value<'b> {
    let x = x.splat(y.lanes());
    match y.as_constant() {
        Some(exponent) if !is_signed(ty) || signed_value(ty, exponent) >= 0 => constant_power(x, exponent),
        _ if is_signed(ty) => {
            // A negative power truncates to 0 unless the base is 1 or -1, and then only its parity matters.
            let negative = y.lt(0);
            (negative & x.abs().ne(1)).select(x.like(0), power_loop(x, negative.select(y & 1, y)))
        }
        _ => power_loop(x, y),
    }
}

fn constant_power(x: Value<'_>, exponent: u64) -> Value<'_> {
    match exponent {
        0 => x.like(1).splat(x.lanes()),
        1 => x,
        _ if exponent & 1 == 1 => constant_power(x * x, exponent >> 1) * x,
        _ => constant_power(x * x, exponent >> 1),
    }
}

/// Squares `x` once for each bit of the unsigned `exponent`.
fn power_loop<'b>(x: Value<'b>, exponent: Value<'b>) -> Value<'b> {
    let carried = x.builder().begin_loop(&[x.like(1).splat(x.lanes()), x, exponent]);
    let (product, square, bits) = (carried[0], carried[1], carried[2]);
    let product = (bits & 1).eq(0).select(product, product * square);
    let rest = bits >> 1;
    x.builder().repeat_while(rest.ne(0).any(), &[product, square * square, rest]);
    product
}
