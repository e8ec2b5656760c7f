//! Loads, stores and copies.

use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::builder::BuilderError;
use inkwell::values::{BasicValue, BasicValueEnum, CallSiteValue, PointerValue};
use inkwell::{AddressSpace, AtomicOrdering};
use kernel_ir::{Access, Function, Inst, Memory, Pointer, Scalar, Type};

use crate::translate::{Built, Translator};

const CACHE_LINE_BYTES: u32 = 64;

impl<'c> Translator<'c, '_> {
    /// Allocates the locals and loads the address of each argument, in the entry block.
    pub(crate) fn define_bases(
        &mut self,
        function: &Function,
        arguments: PointerValue<'c>,
    ) -> Result<(), BuilderError> {
        self.bases.clear();
        for (local, &size_bytes) in function.locals_bytes().iter().enumerate() {
            let words = self.context.i64_type().array_type(size_bytes.div_ceil(8) as u32);
            let memory = self.builder.build_alloca(words, "")?;
            // A store that crosses a cache line stalls the loads after it. The stack has the smaller alignment for free.
            if size_bytes >= 16 {
                let alignment = if size_bytes > crate::MAX_REGISTER_LOCAL_BYTES { CACHE_LINE_BYTES } else { 16 };
                let allocation = memory.as_instruction_value().expect("an alloca is an instruction");
                allocation.set_alignment(alignment).expect("an alloca has an alignment");
            }
            self.bases.insert(Memory::Local(local), memory);
        }
        let pointer = self.context.ptr_type(AddressSpace::default());
        for (inst, _) in function.body() {
            let used = match inst {
                Inst::Load(access) | Inst::Store(access, _) | Inst::Prefetch(access) => [access.base; 2],
                Inst::Poll(byte) | Inst::Address(byte) => [*byte; 2],
                Inst::Copy { from, to, .. } => [*from, *to],
                _ => continue,
            };
            for Pointer { memory, .. } in used {
                if let (Memory::Argument(number), false) = (memory, self.bases.contains_key(&memory)) {
                    let slot = self.offset(arguments, Scalar::I64, self.constant_index(number))?.into_pointer_value();
                    self.bases.insert(memory, self.builder.build_load(pointer, slot, "")?.into_pointer_value());
                }
            }
        }
        Ok(())
    }

    fn constant_index(&self, index: usize) -> BasicValueEnum<'c> {
        self.context.i64_type().const_int(index as u64, false).into()
    }

    /// The address of element `index`, or a vector of addresses for a vector of indices.
    fn offset(&self, base: PointerValue<'c>, scalar: Scalar, index: BasicValueEnum<'c>) -> Built<'c> {
        use inkwell::llvm_sys::core::LLVMBuildGEP2;
        use inkwell::types::AsTypeRef;
        use inkwell::values::AsValueRef;
        let (element, mut indices) = (self.llvm_type(Type { scalar, lanes: 1 }).as_type_ref(), [index.as_value_ref()]);
        // SAFETY: the type, the base and the one index are live objects of this builder's context, and an offset
        // that is not `inbounds` may point anywhere. inkwell's own wrapper takes no vector index.
        Ok(unsafe {
            BasicValueEnum::new(LLVMBuildGEP2(
                self.builder.as_mut_ptr(),
                element,
                base.as_value_ref(),
                indices.as_mut_ptr(),
                1,
                c"".as_ptr(),
            ))
        })
    }

    fn start(&self, pointer: Pointer) -> Result<PointerValue<'c>, BuilderError> {
        match (self.bases[&pointer.memory], pointer.offset_bytes) {
            (base, 0) => Ok(base),
            (base, offset_bytes) => {
                Ok(self.offset(base, Scalar::I8, self.constant_index(offset_bytes))?.into_pointer_value())
            }
        }
    }

    /// The address of an access, and its mask unless it is a plain load or store.
    fn address(
        &self,
        access: &Access,
        ty: Type,
    ) -> Result<(BasicValueEnum<'c>, Option<BasicValueEnum<'c>>), BuilderError> {
        let address = self.offset(self.start(access.base)?, ty.scalar, self.value(access.index))?;
        let every_lane = || self.lane_numbers((0..ty.lanes).map(|_| 1), Scalar::Bool).into();
        Ok((address, access.mask.map(|mask| self.value(mask)).or_else(|| address.is_vector_value().then(every_lane))))
    }

    fn alignment_bytes(&self, ty: Type) -> u32 {
        if self.is_gpu { (ty.scalar.bits() / 8 * ty.lanes).min(16) } else { ty.scalar.bits() / 8 }
    }

    fn align(&self, call: CallSiteValue<'c>, parameter: u32, ty: Type) {
        let attribute = self
            .context
            .create_enum_attribute(Attribute::get_named_enum_kind_id("align"), (ty.scalar.bits() / 8).into());
        call.add_attribute(AttributeLoc::Param(parameter), attribute);
    }

    fn plain_load(&self, address: BasicValueEnum<'c>, ty: Type) -> Built<'c> {
        let loaded = self.builder.build_load(self.llvm_type(ty), address.into_pointer_value(), "")?;
        let instruction = loaded.as_instruction_value().expect("a load is an instruction");
        instruction.set_alignment(self.alignment_bytes(ty)).expect("a load has an alignment");
        Ok(loaded)
    }

    pub(crate) fn load_at(&self, address: BasicValueEnum<'c>, index: BasicValueEnum<'c>, ty: Type) -> Built<'c> {
        let pointer = self.context.ptr_type(AddressSpace::default());
        let start = self.builder.build_int_to_ptr(address.into_int_value(), pointer, "")?;
        self.plain_load(self.offset(start, ty.scalar, index)?, ty)
    }

    pub(crate) fn load(&self, access: &Access, ty: Type) -> Built<'c> {
        let (llvm_type, (address, mask)) = (self.llvm_type(ty), self.address(access, ty)?);
        let Some(mask) = mask else { return self.plain_load(address, ty) };
        let name = if address.is_vector_value() { "llvm.masked.gather" } else { "llvm.masked.load" };
        let call = self.call_intrinsic(
            name,
            &[llvm_type, address.get_type()],
            &[address.into(), mask.into(), llvm_type.const_zero().into()],
        )?;
        self.align(call, 0, ty);
        Ok(call.try_as_basic_value().unwrap_basic())
    }

    /// A relaxed atomic load is a plain instruction on every target, which LLVM does not move out of a loop.
    pub(crate) fn poll(&self, byte: Pointer) -> Built<'c> {
        let loaded = self.builder.build_load(self.context.i8_type(), self.start(byte)?, "")?;
        let instruction = loaded.as_instruction_value().expect("a load is an instruction");
        instruction.set_atomic_ordering(AtomicOrdering::Monotonic).expect("a load has an ordering");
        Ok(loaded)
    }

    pub(crate) fn store(&self, access: &Access, value: BasicValueEnum<'c>, ty: Type) -> Result<(), BuilderError> {
        let (address, mask) = self.address(access, ty)?;
        let Some(mask) = mask else {
            let instruction = self.builder.build_store(address.into_pointer_value(), value)?;
            instruction.set_alignment(self.alignment_bytes(ty)).expect("a store has an alignment");
            return Ok(());
        };
        let name = if address.is_vector_value() { "llvm.masked.scatter" } else { "llvm.masked.store" };
        self.align(
            self.call_intrinsic(
                name,
                &[value.get_type(), address.get_type()],
                &[value.into(), address.into(), mask.into()],
            )?,
            1,
            ty,
        );
        Ok(())
    }

    pub(crate) fn prefetch(&self, access: &Access, ty: Type) -> Result<(), BuilderError> {
        let (address, _) = self.address(access, ty)?;
        let [read, keep_close, data] = [0, 3, 1].map(|flag| self.context.i32_type().const_int(flag, false).into());
        self.call_intrinsic("llvm.prefetch", &[address.get_type()], &[address.into(), read, keep_close, data]).map(drop)
    }

    pub(crate) fn address_as_integer(&self, byte: Pointer) -> Built<'c> {
        self.builder.build_ptr_to_int(self.start(byte)?, self.context.i64_type(), "").map(Into::into)
    }

    pub(crate) fn call_primitive(&self, symbol: &str, arguments: Pointer) -> Result<(), BuilderError> {
        let arguments = self.start(arguments)?;
        let signature = self.context.void_type().fn_type(&[arguments.get_type().into()], false);
        let callee =
            self.module.get_function(symbol).unwrap_or_else(|| self.module.add_function(symbol, signature, None));
        self.builder.build_call(callee, &[arguments.into()], "").map(drop)
    }

    pub(crate) fn copy(&self, from: Pointer, to: Pointer, size_bytes: usize) -> Result<(), BuilderError> {
        self.builder
            .build_memcpy(self.start(to)?, 1, self.start(from)?, 1, self.constant_index(size_bytes).into_int_value())
            .map(drop)
    }
}
