//! Ops that treat each element alike, and `rng`.

use hlo_ir::{BinaryOp, Direction, ElementType, Op, Order, RngDistribution, UnaryOp, ValueId};

use super::{Converter, Site};
use crate::error::{Result, ensure};
use crate::ir::Operation;

fn unary(name: &str) -> Option<UnaryOp> {
    use UnaryOp::*;
    Some(match name {
        "abs" => Abs,
        "cbrt" => Cbrt,
        "ceil" => Ceil,
        "cosine" => Cos,
        "count_leading_zeros" => Clz,
        "exp2" => Exp2,
        "exponential" => Exp,
        "exponential_minus_one" => Expm1,
        "floor" => Floor,
        "imag" => Imag,
        "is_finite" => IsFinite,
        "log" => Log,
        "log2" => Log2,
        "log_plus_one" => Log1p,
        "logistic" => Logistic,
        "negate" => Negate,
        "not" => Not,
        "popcnt" => Popcount,
        "real" => Real,
        "round_nearest_afz" => RoundNearestAfz,
        "round_nearest_even" => RoundNearestEven,
        "rsqrt" => Rsqrt,
        "sign" => Sign,
        "sine" => Sin,
        "sqrt" => Sqrt,
        "tan" => Tan,
        "tanh" => Tanh,
        _ => return None,
    })
}

fn binary(name: &str) -> Option<BinaryOp> {
    use BinaryOp::*;
    Some(match name {
        "add" => Add,
        "and" => And,
        "atan2" => Atan2,
        "complex" => Complex,
        "divide" => Divide,
        "maximum" => Maximum,
        "minimum" => Minimum,
        "multiply" => Multiply,
        "or" => Or,
        "power" => Power,
        "remainder" => Remainder,
        "shift_left" => ShiftLeft,
        "shift_right_arithmetic" => ShiftRightArithmetic,
        "shift_right_logical" => ShiftRightLogical,
        "subtract" => Subtract,
        "xor" => Xor,
        _ => return None,
    })
}

impl Converter<'_> {
    /// Returns `None` for an op of another family, as its siblings do.
    pub(super) fn elementwise(&mut self, site: &Site) -> Result<Option<ValueId>> {
        let Site { op, name, operands, .. } = *site;
        if let Some(binary) = binary(name) {
            return self.add(Op::Binary(binary), operands).map(Some);
        }
        Ok(Some(match name {
            "compare" => self.compare(op, site.operands()?)?,
            "select" => self.add(Op::Select, operands)?,
            "clamp" => self.add(Op::Clamp, operands)?,
            "fma" => self.add(Op::Fma, operands)?,
            // HLO would also ask whether the imaginary part is zero.
            "convert" if site.result_element()? == ElementType::Pred && self.is_complex(operands) => {
                self.formula(site.operands()?, |[z]| z.apply(UnaryOp::Real).convert(ElementType::Pred))?
            }
            "cbrt" if self.is_complex(operands) => {
                self.formula(site.operands()?, |[z]| z.combine(BinaryOp::Power, 1.0 / 3.0))?
            }
            "convert" => self.convert_to(site.operands::<1>()?[0], site.result_element()?)?,
            "bitcast_convert" => self.bitcast(site.operands::<1>()?[0], site.result_element()?)?,
            "reduce_precision" => {
                let bits = |name| op.index(name).map(|bits| bits.try_into().unwrap_or(u32::MAX));
                let (exponent_bits, mantissa_bits) = (bits("exponent_bits")?, bits("mantissa_bits")?);
                self.add(Op::ReducePrecision { exponent_bits, mantissa_bits }, operands)?
            }
            "rng" => {
                let distributions = [("UNIFORM", RngDistribution::Uniform), ("NORMAL", RngDistribution::Normal)];
                let [low, high, shape] = site.operands()?;
                let dims = site.result_dims().or_else(|_| self.known_dims(shape, "the shape"))?;
                let rng = Op::Rng(op.choice("rng_distribution", &distributions)?);
                self.add_shaped(rng, &[low, high], site.result_element()?, &dims)?
            }
            _ => return unary(name).map(|unary| self.add(Op::Unary(unary), operands)).transpose(),
        }))
    }

    fn is_complex(&self, operands: &[ValueId]) -> bool {
        matches!(operands, &[only] if self.element(only).is_ok_and(ElementType::is_complex))
    }

    fn compare(&mut self, op: &Operation, operands: [ValueId; 2]) -> Result<ValueId> {
        use Direction::*;
        let directions = [("EQ", Eq), ("NE", Ne), ("LT", Lt), ("LE", Le), ("GT", Gt), ("GE", Ge)];
        let (direction, element) = (op.choice("comparison_direction", &directions)?, self.element(operands[0])?);
        if element.is_complex() && !matches!(direction, Eq | Ne) {
            // StableHLO orders complex numbers by their real parts and then their imaginary ones. HLO has no such order.
            return self.formula(operands, |[lhs, rhs]| {
                let by = |part| lhs.apply(part).compare(direction, rhs.apply(part));
                lhs.apply(UnaryOp::Real).equals(rhs.apply(UnaryOp::Real)).select(by(UnaryOp::Imag), by(UnaryOp::Real))
            });
        }
        let kinds = ["NOTYPE", "FLOAT", "SIGNED", "UNSIGNED", "TOTALORDER"].map(|kind| (kind, kind == "TOTALORDER"));
        let is_total = op.get("compare_type").is_some() && op.choice("compare_type", &kinds)? && element.is_float();
        self.add(Op::Compare { direction, order: if is_total { Order::Total } else { Order::Partial } }, &operands)
    }

    /// HLO reads only the bits of integers and real floats. StableHLO also reads those of booleans and complex numbers.
    fn bitcast(&mut self, value: ValueId, to: ElementType) -> Result<ValueId> {
        let from = self.element(value)?;
        match (from, to) {
            _ if from == to => Ok(value),
            (ElementType::Pred, _) => self.pack_bits(value, to),
            (_, ElementType::Pred) => self.unpack_bits(value),
            _ if from.is_complex() || to.is_complex() => self.bitcast_complex(value, to),
            _ => self.add_shaped(Op::BitcastConvert, &[value], to, &[]),
        }
    }

    /// The position of each bit, along the last of these dimensions.
    fn bit_positions(&mut self, word: ElementType, dims: &[usize]) -> Result<ValueId> {
        self.add_shaped(Op::Iota { dimension: dims.len() - 1 }, &[], word, dims)
    }

    fn pack_bits(&mut self, value: ValueId, to: ElementType) -> Result<ValueId> {
        let (word, dims) = (word_of(to)?, self.dims(value)?);
        ensure!(dims.last() == Some(&(to.bits() as usize)), "the last dimension must be {} to make {to}", to.bits());
        let operands = [self.convert_to(value, word)?, self.bit_positions(word, &dims)?];
        let shifted = self.add(Op::Binary(BinaryOp::ShiftLeft), &operands)?;
        let words = self.sum(shifted, [dims.len() - 1].into_iter().collect())?;
        self.bitcast(words, to)
    }

    fn unpack_bits(&mut self, value: ValueId) -> Result<ValueId> {
        let (word, mut dims) = (word_of(self.element(value)?)?, self.dims(value)?);
        let (words, kept) = (self.bitcast(value, word)?, (0..dims.len()).collect());
        dims.push(word.bits() as usize);
        let operands = [self.broadcast(words, kept, &dims)?, self.bit_positions(word, &dims)?];
        self.formula(operands, |[words, positions]| {
            let bits = words.combine(BinaryOp::ShiftRightLogical, positions).combine(BinaryOp::And, 1.0);
            bits.equals(1.0)
        })
    }

    /// Goes through an array of the parts, with the real and the imaginary one along a last dimension.
    fn bitcast_complex(&mut self, value: ValueId, to: ElementType) -> Result<ValueId> {
        let (from, dims) = (self.element(value)?, self.dims(value)?);
        ensure!(from.is_complex() && to.is_complex(), "cannot read the bits of {from} as {to}");
        let column = [&dims[..], &[1]].concat();
        let mut parts = [value; 2];
        for (part, op) in parts.iter_mut().zip([UnaryOp::Real, UnaryOp::Imag]) {
            *part = self.add(Op::Unary(op), &[value]).and_then(|part| self.reshape(part, &column))?;
        }
        let joined = self.add(Op::Concatenate { dimension: dims.len() }, &parts)?;
        let joined = self.bitcast(joined, to.real_type())?;
        for (position, part) in parts.iter_mut().enumerate() {
            *part = self.column(joined, position)?;
        }
        self.add(Op::Binary(BinaryOp::Complex), &parts)
    }
}

/// The unsigned type of the same width.
pub(super) fn word_of(element: ElementType) -> Result<ElementType> {
    let unsupported = || crate::Error::unsupported(format_args!("reading the bits of {element}"));
    ElementType::unsigned(element.bits()).filter(|_| !element.is_complex()).ok_or_else(unsupported)
}
