//! The instructions that compute a value from values.

use inkwell::types::{BasicTypeEnum, VectorType};
use inkwell::values::{BasicMetadataValueEnum, BasicValueEnum, InstructionOpcode as Opcode};
use inkwell::{FloatPredicate, IntPredicate};
use kernel_ir::{Binary, Cast, Function, Inst, Library, Memory, Predicate, Scalar, Type, Unary, ValueId};

use crate::translate::{Built, Translator, with_lanes};

/// Calls a builder method that inkwell types differently for scalars and vectors.
macro_rules! on_lanes {
    ($into_scalar:ident, |$($operand:ident),+| $call:expr) => {
        if [$($operand),+][0].is_vector_value() {
            $(let $operand = $operand.into_vector_value();)+
            $call.map(Into::into)
        } else {
            $(let $operand = $operand.$into_scalar();)+
            $call.map(Into::into)
        }
    };
}

/// Whether an addition is `total + (a + b)` on scalar integers, where `total` is a variable of a loop.
fn adds_sum_to_local(function: &Function, operands: [ValueId; 2]) -> bool {
    let [(total, ty), (addend, _)] = operands.map(|operand| &function.body()[operand.index()]);
    matches!((ty.lanes, ty.scalar), (1, Scalar::I32 | Scalar::I64))
        && matches!(total, Inst::Load(access) if matches!(access.base.memory, Memory::Local(_)))
        && matches!(addend, Inst::Binary(Binary::Add, ..))
}

impl<'c> Translator<'c, '_> {
    /// The same integer, passed through empty assembly. LLVM's x86 backend would turn `total + (a + b)` into two
    /// additions to `total`, and so double the time for which one trip of a loop waits for the last.
    fn fenced(&self, value: BasicValueEnum<'c>) -> Built<'c> {
        let ty = value.into_int_value().get_type().fn_type(&[value.get_type().into()], false);
        let fence = self.context.create_inline_asm(ty, String::new(), "=r,0".into(), false, false, None, false);
        Ok(self.builder.build_indirect_call(ty, fence, &[value.into()], "")?.try_as_basic_value().unwrap_basic())
    }

    pub(crate) fn arithmetic(&self, inst: &Inst, ty: Type, function: &Function) -> Built<'c> {
        let builder = &self.builder;
        match *inst {
            Inst::Constant(bits) => self.constant(bits, ty),
            Inst::LaneIndex => Ok(self.lane_numbers(0..ty.lanes, ty.scalar).into()),
            Inst::Splat(scalar) => {
                let (poison, zero) =
                    (self.llvm_type(ty).into_vector_type().get_poison(), self.context.i32_type().const_zero());
                self.shuffle(
                    builder.build_insert_element(poison, self.value(scalar), zero, "")?.into(),
                    &vec![0; ty.lanes as usize],
                )
            }
            Inst::Unary(op, operand) => self.unary(op, self.value(operand), ty.scalar),
            Inst::Binary(op, lhs, rhs) if self.divides_in_floats(op, ty, self.value(rhs)) => {
                self.divide_in_floats(op, [lhs, rhs].map(|operand| self.value(operand)), ty)
            }
            Inst::Binary(Binary::Add, total, addend)
                if !self.is_gpu && adds_sum_to_local(function, [total, addend]) =>
            {
                self.binary(Binary::Add, self.value(total), self.fenced(self.value(addend))?, ty.scalar)
            }
            Inst::Binary(op, lhs, rhs) => self.binary(op, self.value(lhs), self.value(rhs), ty.scalar),
            Inst::Library(library, operand) => self.library(library, self.value(operand), ty),
            Inst::Fma(operands) => self.intrinsic("llvm.fma", &operands.map(|operand| self.value(operand))),
            Inst::Compare(predicate, lhs, rhs) => {
                self.compare(predicate, self.value(lhs), self.value(rhs), function.type_of(lhs).scalar)
            }
            Inst::Select(operands) => {
                let [condition, on_true, on_false] = operands.map(|operand| self.value(operand));
                on_lanes!(into_int_value, |condition| builder.build_select(condition, on_true, on_false, ""))
            }
            Inst::Cast(cast, operand) => self.cast(cast, self.value(operand), function.type_of(operand).scalar, ty),
            Inst::Shuffle([first, second], ref lanes)
                if lanes.iter().any(|&at| at >= function.type_of(first).lanes) =>
            {
                let [first, second] = [first, second].map(|vector| self.value(vector).into_vector_value());
                let picks = self.lane_numbers(lanes.iter().copied(), Scalar::I32);
                builder.build_shuffle_vector(first, second, picks, "").map(Into::into)
            }
            Inst::Shuffle([vector, _], ref lanes) => self.shuffle(self.value(vector), lanes),
            // A GPU has no vectors of conditions, and LLVM would pack them into the bits of an integer.
            Inst::Any(vector) if self.is_gpu => {
                let lane = |lane| self.shuffle(self.value(vector), &[lane]);
                (1..function.type_of(vector).lanes)
                    .try_fold(lane(0)?, |any, at| self.binary(Binary::Or, any, lane(at)?, Scalar::Bool))
            }
            Inst::Any(vector) => self.intrinsic("llvm.vector.reduce.or", &[self.value(vector)]),
            _ => unreachable!("{inst:?} is not arithmetic"),
        }
    }

    fn constant(&self, bits: u64, Type { scalar, lanes }: Type) -> Built<'c> {
        let integer = if scalar.is_float() { Scalar::integer(scalar.bits()) } else { scalar };
        let bits = self.llvm_type(Type { scalar: integer, lanes: 1 }).into_int_type().const_int(bits, false);
        let element = self.builder.build_bit_cast(bits, self.llvm_type(Type { scalar, lanes: 1 }), "")?;
        Ok(if lanes == 1 { element } else { VectorType::const_vector(&vec![element; lanes as usize]).into() })
    }

    fn shuffle(&self, vector: BasicValueEnum<'c>, lanes: &[u32]) -> Built<'c> {
        let vector = vector.into_vector_value();
        if let [lane] = *lanes {
            return self.builder.build_extract_element(
                vector,
                self.context.i32_type().const_int(lane.into(), false),
                "",
            );
        }
        let mask = self.lane_numbers(lanes.iter().copied(), Scalar::I32);
        self.builder.build_shuffle_vector(vector, vector.get_type().get_poison(), mask, "").map(Into::into)
    }

    /// Calls an intrinsic that is overloaded on its first argument.
    fn intrinsic(&self, name: &str, arguments: &[BasicValueEnum<'c>]) -> Built<'c> {
        let as_metadata: Vec<BasicMetadataValueEnum<'c>> = arguments.iter().map(|&argument| argument.into()).collect();
        Ok(self.call_intrinsic(name, &[arguments[0].get_type()], &as_metadata)?.try_as_basic_value().unwrap_basic())
    }

    fn library(&self, library: Library, x: BasicValueEnum<'c>, ty: Type) -> Built<'c> {
        let names = match library {
            Library::Sin => ["sinf", "sin"],
            Library::Cos => ["cosf", "cos"],
            Library::Tan => ["tanf", "tan"],
        };
        let (name, float) = (names[usize::from(ty.scalar == Scalar::F64)], self.llvm_type(ty).into_float_type());
        let declare = || self.module.add_function(name, float.fn_type(&[float.into()], false), None);
        let callee = self.module.get_function(name).unwrap_or_else(declare);
        Ok(self.builder.build_call(callee, &[x.into()], "")?.try_as_basic_value().unwrap_basic())
    }

    fn unary(&self, op: Unary, x: BasicValueEnum<'c>, scalar: Scalar) -> Built<'c> {
        let never_poison = self.context.bool_type().const_zero().into();
        match (op, scalar.is_float()) {
            (Unary::Negate, true) => on_lanes!(into_float_value, |x| self.builder.build_float_neg(x, "")),
            (Unary::Negate, false) => on_lanes!(into_int_value, |x| self.builder.build_int_neg(x, "")),
            (Unary::Abs, true) => self.intrinsic("llvm.fabs", &[x]),
            (Unary::Abs, false) => self.intrinsic("llvm.abs", &[x, never_poison]),
            (Unary::Sqrt, _) => self.intrinsic("llvm.sqrt", &[x]),
            (Unary::Floor, _) => self.intrinsic("llvm.floor", &[x]),
            (Unary::Ceil, _) => self.intrinsic("llvm.ceil", &[x]),
            (Unary::Trunc, _) => self.intrinsic("llvm.trunc", &[x]),
            (Unary::RoundEven, _) => self.intrinsic("llvm.roundeven", &[x]),
            (Unary::LeadingZeros, _) => self.intrinsic("llvm.ctlz", &[x, never_poison]),
            (Unary::Popcount, _) => self.intrinsic("llvm.ctpop", &[x]),
        }
    }

    fn binary(&self, op: Binary, lhs: BasicValueEnum<'c>, rhs: BasicValueEnum<'c>, scalar: Scalar) -> Built<'c> {
        let instruction =
            |float, integer| self.builder.build_binop(if scalar.is_float() { float } else { integer }, lhs, rhs, "");
        let integer = |opcode| instruction(opcode, opcode);
        let intrinsic = |float, integer| self.intrinsic(if scalar.is_float() { float } else { integer }, &[lhs, rhs]);
        match op {
            Binary::Add => instruction(Opcode::FAdd, Opcode::Add),
            Binary::Subtract => instruction(Opcode::FSub, Opcode::Sub),
            Binary::Multiply => instruction(Opcode::FMul, Opcode::Mul),
            Binary::Divide => instruction(Opcode::FDiv, Opcode::SDiv),
            Binary::Remainder => instruction(Opcode::FRem, Opcode::SRem),
            Binary::DivideUnsigned => integer(Opcode::UDiv),
            Binary::RemainderUnsigned => integer(Opcode::URem),
            Binary::And => integer(Opcode::And),
            Binary::Or => integer(Opcode::Or),
            Binary::Xor => integer(Opcode::Xor),
            Binary::ShiftLeft => integer(Opcode::Shl),
            Binary::ShiftRight => integer(Opcode::AShr),
            Binary::ShiftRightUnsigned => integer(Opcode::LShr),
            Binary::Min => intrinsic("llvm.minimum", "llvm.smin"),
            Binary::Max => intrinsic("llvm.maximum", "llvm.smax"),
            Binary::MinUnsigned => self.intrinsic("llvm.umin", &[lhs, rhs]),
            Binary::MaxUnsigned => self.intrinsic("llvm.umax", &[lhs, rhs]),
            Binary::CopySign => self.intrinsic("llvm.copysign", &[lhs, rhs]),
        }
    }

    /// CPUs divide vectors of floats but not of integers. LLVM turns a constant divisor into a multiplication.
    fn divides_in_floats(&self, op: Binary, ty: Type, divisor: BasicValueEnum<'c>) -> bool {
        matches!(op, Binary::Divide | Binary::DivideUnsigned | Binary::Remainder | Binary::RemainderUnsigned)
            && !self.is_gpu
            && !ty.scalar.is_float()
            && ty.scalar.bits() <= 32
            && ty.lanes > 1
            && !divisor.into_vector_value().is_const()
    }

    /// The float has more bits than the integers, so a quotient is never rounded up to the next whole number.
    fn divide_in_floats(&self, op: Binary, [lhs, rhs]: [BasicValueEnum<'c>; 2], ty: Type) -> Built<'c> {
        let cast = if matches!(op, Binary::Divide | Binary::Remainder) { Cast::Signed } else { Cast::Unsigned };
        let float = if ty.scalar.bits() <= 16 { Scalar::F32 } else { Scalar::F64 };
        let widen = |value| self.cast(cast, value, ty.scalar, Type { scalar: float, ..ty });
        let quotient = self.cast(cast, self.binary(Binary::Divide, widen(lhs)?, widen(rhs)?, float)?, float, ty)?;
        match op {
            Binary::Divide | Binary::DivideUnsigned => Ok(quotient),
            _ => {
                self.binary(Binary::Subtract, lhs, self.binary(Binary::Multiply, quotient, rhs, ty.scalar)?, ty.scalar)
            }
        }
    }

    fn compare(
        &self,
        predicate: Predicate,
        lhs: BasicValueEnum<'c>,
        rhs: BasicValueEnum<'c>,
        scalar: Scalar,
    ) -> Built<'c> {
        let (float, integer) = match predicate {
            Predicate::Eq => (FloatPredicate::OEQ, IntPredicate::EQ),
            Predicate::Ne => (FloatPredicate::UNE, IntPredicate::NE),
            Predicate::Lt => (FloatPredicate::OLT, IntPredicate::SLT),
            Predicate::Le => (FloatPredicate::OLE, IntPredicate::SLE),
            Predicate::LtUnsigned => (FloatPredicate::OLT, IntPredicate::ULT),
            Predicate::LeUnsigned => (FloatPredicate::OLE, IntPredicate::ULE),
        };
        match scalar.is_float() {
            true => on_lanes!(into_float_value, |lhs, rhs| self.builder.build_float_compare(float, lhs, rhs, "")),
            false => on_lanes!(into_int_value, |lhs, rhs| self.builder.build_int_compare(integer, lhs, rhs, "")),
        }
    }

    fn cast(&self, cast: Cast, value: BasicValueEnum<'c>, from: Scalar, to: Type) -> Built<'c> {
        let convert = |opcode, value, ty: BasicTypeEnum<'c>| self.builder.build_cast(opcode, value, ty, "");
        let (half, result) = (with_lanes(self.context.f16_type().into(), to.lanes), self.llvm_type(to));
        let by_sign = |signed, unsigned| if cast == Cast::Signed { signed } else { unsigned };
        let opcode = match (cast, from.is_float(), to.scalar.is_float(), from.bits() < to.scalar.bits()) {
            (Cast::FromHalf, ..) => return convert(Opcode::FPExt, convert(Opcode::BitCast, value, half)?, result),
            (Cast::ToHalf, ..) => return convert(Opcode::BitCast, convert(Opcode::FPTrunc, value, half)?, result),
            (Cast::Bits, ..) => Opcode::BitCast,
            (_, true, true, true) => Opcode::FPExt,
            (_, true, true, false) => Opcode::FPTrunc,
            (_, true, false, _) => by_sign(Opcode::FPToSI, Opcode::FPToUI),
            (_, false, true, _) => by_sign(Opcode::SIToFP, Opcode::UIToFP),
            (_, false, false, true) => by_sign(Opcode::SExt, Opcode::ZExt),
            (_, false, false, false) => Opcode::Trunc,
        };
        convert(opcode, value, result)
    }
}
