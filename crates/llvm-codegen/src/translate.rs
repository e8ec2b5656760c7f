//! Walks a kernel, and turns its structured control flow into blocks and phis.

use inkwell::AddressSpace;
use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::basic_block::BasicBlock;
use inkwell::builder::{Builder, BuilderError};
use inkwell::context::Context;
use inkwell::intrinsics::Intrinsic;
use inkwell::llvm_sys::core::LLVMBuildFreeze;
use inkwell::module::Module;
use inkwell::types::{BasicTypeEnum, VectorType};
use inkwell::values::{
    AsValueRef, BasicMetadataValueEnum, BasicValueEnum, CallSiteValue, FunctionValue, PhiValue, PointerValue,
};
use kernel_ir::{Bound, Function, Inst, Memory, Scalar, Type, ValueId};
use rustc_hash::FxHashMap;

pub(crate) type Built<'c> = Result<BasicValueEnum<'c>, BuilderError>;

pub(crate) struct Translator<'c, 'm> {
    pub(crate) context: &'c Context,
    pub(crate) module: &'m Module<'c>,
    pub(crate) builder: Builder<'c>,
    pub(crate) bases: FxHashMap<Memory, PointerValue<'c>>,
    pub(crate) is_gpu: bool,
    values: Vec<Option<BasicValueEnum<'c>>>,
}

/// A loop or an `If` that has been opened.
struct Open<'c> {
    /// The block that was current when it was opened.
    before: BasicBlock<'c>,
    /// A loop's first block, or the block after an `If`.
    target: BasicBlock<'c>,
    phis: Vec<PhiValue<'c>>,
}

impl<'c, 'm> Translator<'c, 'm> {
    pub(crate) fn new(context: &'c Context, module: &'m Module<'c>) -> Self {
        Self {
            context,
            module,
            builder: context.create_builder(),
            bases: FxHashMap::default(),
            is_gpu: false,
            values: Vec::new(),
        }
    }

    pub(crate) fn value(&self, id: ValueId) -> BasicValueEnum<'c> {
        self.values[id.index()].expect("an operand is a value, defined earlier")
    }

    pub(crate) fn llvm_type(&self, Type { scalar, lanes }: Type) -> BasicTypeEnum<'c> {
        let element: BasicTypeEnum<'c> = match scalar {
            Scalar::Bool => self.context.bool_type().into(),
            Scalar::I8 => self.context.i8_type().into(),
            Scalar::I16 => self.context.i16_type().into(),
            Scalar::I32 => self.context.i32_type().into(),
            Scalar::I64 => self.context.i64_type().into(),
            Scalar::F32 => self.context.f32_type().into(),
            Scalar::F64 => self.context.f64_type().into(),
        };
        with_lanes(element, lanes)
    }

    pub(crate) fn lane_numbers(
        &self,
        lanes: impl Iterator<Item = u32>,
        scalar: Scalar,
    ) -> inkwell::values::VectorValue<'c> {
        let element = self.llvm_type(Type { scalar, lanes: 1 }).into_int_type();
        VectorType::const_vector(&lanes.map(|lane| element.const_int(lane.into(), false)).collect::<Vec<_>>())
    }

    pub(crate) fn call_intrinsic(
        &self,
        name: &str,
        overloads: &[BasicTypeEnum<'c>],
        arguments: &[BasicMetadataValueEnum<'c>],
    ) -> Result<CallSiteValue<'c>, BuilderError> {
        let declaration = Intrinsic::find(name).and_then(|intrinsic| intrinsic.get_declaration(self.module, overloads));
        self.builder.build_call(declaration.expect("LLVM has this intrinsic"), arguments, "")
    }

    /// The same value, hidden from LLVM's analysis of induction variables if it could be one. Strength reduction would
    /// take up to half of the compile time, and gains nothing on addresses that are already a base and a scaled index.
    fn opaque(&self, value: BasicValueEnum<'c>) -> BasicValueEnum<'c> {
        if value.is_int_value() { self.frozen(value) } else { value }
    }

    pub(crate) fn frozen(&self, value: BasicValueEnum<'c>) -> BasicValueEnum<'c> {
        // SAFETY: the value is a live object of this builder's context. inkwell has no wrapper for `freeze`.
        unsafe { BasicValueEnum::new(LLVMBuildFreeze(self.builder.as_mut_ptr(), value.as_value_ref(), c"".as_ptr())) }
    }

    fn current_block(&self) -> BasicBlock<'c> {
        self.builder.get_insert_block().expect("the builder is positioned")
    }

    fn new_block(&self) -> BasicBlock<'c> {
        self.context.insert_basic_block_after(self.current_block(), "")
    }

    /// Defines a function with the signature of the runtime's `KernelFn`.
    pub(crate) fn cpu_function(&mut self, name: &str, function: &Function) -> Result<FunctionValue<'c>, BuilderError> {
        let (pointer, index) = (self.context.ptr_type(AddressSpace::default()), self.context.i64_type());
        let parameters = [pointer.into(), index.into(), index.into(), index.into(), index.into()];
        let defined = self.module.add_function(name, self.context.void_type().fn_type(&parameters, false), None);
        // Without it the object would need unwind tables.
        let nounwind = self.context.create_enum_attribute(Attribute::get_named_enum_kind_id("nounwind"), 0);
        defined.add_attribute(AttributeLoc::Function, nounwind);
        // A frame of several pages must not step over the guard page of a stack that is nearly full.
        defined
            .add_attribute(AttributeLoc::Function, self.context.create_string_attribute("probe-stack", "inline-asm"));
        self.builder.position_at_end(self.context.append_basic_block(defined, ""));
        let parameters = defined.get_params();
        self.define_bases(function, parameters[0].into_pointer_value())?;
        let scratch = parameters[1 + Bound::ColumnBegin as usize].into_int_value();
        self.bases.insert(Memory::Scratch, self.builder.build_int_to_ptr(scratch, pointer, "")?);
        self.body(function, &parameters[1..]).map(|()| defined)
    }

    /// Translates `function` into the current block, once its memory has addresses.
    pub(crate) fn body(&mut self, function: &Function, bounds: &[BasicValueEnum<'c>]) -> Result<(), BuilderError> {
        self.values.clear();
        let mut open: Vec<Open<'c>> = Vec::new();
        // The blocks from which the last `EndIf` is reached, when taken and when skipped.
        let mut joined = [self.current_block(); 2];
        for (inst, ty) in function.body() {
            let (here, mut value) = (self.current_block(), None);
            match inst {
                Inst::Bound(bound) => value = Some(bounds[*bound as usize]),
                Inst::Coordinate(coordinate) => value = Some(self.coordinate(*coordinate)?),
                Inst::Exchange(word, bits) => value = Some(self.exchange(self.value(*word), *bits)?),
                Inst::MatrixProduct(types, operands) => value = Some(self.matrix_product(*types, operands, *ty)?),
                Inst::Barrier => self.barrier()?,
                Inst::Loop => {
                    let first = self.new_block();
                    self.builder.build_unconditional_branch(first)?;
                    self.builder.position_at_end(first);
                    open.push(Open { before: here, target: first, phis: Vec::new() });
                }
                Inst::Carried(initial) => {
                    let (phi, innermost) =
                        (self.builder.build_phi(self.llvm_type(*ty), "")?, open.last_mut().expect("a loop is open"));
                    phi.add_incoming(&[(&self.value(*initial), innermost.before)]);
                    innermost.phis.push(phi);
                    value = Some(phi.as_basic_value());
                }
                Inst::Repeat { condition, next } => {
                    let (closed, after) = (open.pop().expect("a loop is open"), self.new_block());
                    closed
                        .phis
                        .iter()
                        .zip(next)
                        .for_each(|(phi, next)| phi.add_incoming(&[(&self.opaque(self.value(*next)), here)]));
                    self.builder.build_conditional_branch(
                        self.value(*condition).into_int_value(),
                        closed.target,
                        after,
                    )?;
                    self.builder.position_at_end(after);
                }
                Inst::If(condition) => {
                    let (after, taken) = (self.new_block(), self.new_block());
                    self.builder.build_conditional_branch(self.value(*condition).into_int_value(), taken, after)?;
                    self.builder.position_at_end(taken);
                    open.push(Open { before: here, target: after, phis: Vec::new() });
                }
                Inst::EndIf => {
                    let closed = open.pop().expect("an If is open");
                    self.builder.build_unconditional_branch(closed.target)?;
                    self.builder.position_at_end(closed.target);
                    joined = [here, closed.before];
                }
                Inst::Merge { taken, skipped } => {
                    let phi = self.builder.build_phi(self.llvm_type(*ty), "")?;
                    phi.add_incoming(&[(&self.value(*taken), joined[0]), (&self.value(*skipped), joined[1])]);
                    value = Some(phi.as_basic_value());
                }
                Inst::Load(access) => value = Some(self.load(access, *ty)?),
                Inst::Address(byte) => value = Some(self.address_as_integer(*byte)?),
                Inst::Primitive(symbol, arguments) => self.call_primitive(symbol, *arguments)?,
                &Inst::LoadAt(address, index) => {
                    value = Some(self.load_at(self.value(address), self.value(index), *ty)?)
                }
                Inst::Poll(byte) => value = Some(self.poll(*byte)?),
                Inst::Store(access, stored) => self.store(access, self.value(*stored), function.type_of(*stored))?,
                Inst::Prefetch(access) => self.prefetch(access, *ty)?,
                Inst::Copy { from, to, size_bytes } => self.copy(*from, *to, *size_bytes)?,
                _ => value = Some(self.arithmetic(inst, *ty, function)?),
            }
            self.values.push(value);
        }
        self.builder.build_return(None).map(drop)
    }
}

pub(crate) fn with_lanes(element: BasicTypeEnum<'_>, lanes: u32) -> BasicTypeEnum<'_> {
    match element {
        _ if lanes == 1 => element,
        BasicTypeEnum::FloatType(float) => float.vec_type(lanes).into(),
        other => other.into_int_type().vec_type(lanes).into(),
    }
}
