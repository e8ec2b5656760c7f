//! Kernels for NVIDIA GPUs.

use inkwell::AddressSpace;
use inkwell::attributes::AttributeLoc;
use inkwell::builder::BuilderError;
use inkwell::context::Context;
use inkwell::module::Linkage;
use inkwell::passes::PassBuilderOptions;
use inkwell::targets::FileType;
use inkwell::types::BasicMetadataTypeEnum;
use inkwell::values::BasicValueEnum;
use kernel_ir::{Coordinate, Function, MatrixType, Memory, Type, ValueId};

use crate::translate::{Built, Translator};
use crate::{CodegenError, CodegenLevel, Machine, failed_to, prepare};

/// LLVM's numbers for NVPTX.
const KERNEL_CALLING_CONVENTION: u32 = 71;
const GLOBAL_MEMORY: u16 = 1;
const SHARED_MEMORY: u16 = 3;

/// A function with its parameters, which are addresses and then 64-bit scalars.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GpuKernel {
    pub function: Function,
    pub address_count: usize,
    pub scalar_count: usize,
    pub threads_per_block: u32,
}

/// Compiles named kernels into one module of PTX, and also returns the LLVM IR if that is asked for.
/// LLVM writes the oldest version of PTX that knows `arch`.
pub fn compile_to_ptx(
    kernels: &[(&str, &GpuKernel)],
    arch: &str,
    level: CodegenLevel,
    with_listing: bool,
) -> Result<(Vec<u8>, Option<String>), CodegenError> {
    let context = Context::create();
    let (target_machine, module) =
        prepare(&context, Machine { triple: "nvptx64-nvidia-cuda", cpu: arch, features: "", level })?;
    let mut translator = Translator::new(&context, &module);
    translator.is_gpu = true;
    for (name, kernel) in kernels {
        translator.gpu_kernel(name, kernel).map_err(failed_to("build a kernel"))?;
    }
    if cfg!(debug_assertions) {
        module.verify().map_err(failed_to("verify a kernel"))?;
    }
    // A thread computes on scalars. Only its loads and stores stay vectors.
    module
        .run_passes("scalarizer", &target_machine, PassBuilderOptions::create())
        .map_err(failed_to("run its passes"))?;
    let listing = with_listing.then(|| module.to_string());
    let text =
        target_machine.write_to_memory_buffer(&module, FileType::Assembly).map_err(failed_to("generate code"))?;
    Ok((text.as_slice().iter().copied().take_while(|&byte| byte != 0).collect(), listing))
}

impl<'c> Translator<'c, '_> {
    fn gpu_kernel(&mut self, name: &str, kernel: &GpuKernel) -> Result<(), BuilderError> {
        let mut parameters: Vec<BasicMetadataTypeEnum<'c>> =
            vec![self.context.ptr_type(GLOBAL_MEMORY.into()).into(); kernel.address_count];
        parameters.resize(kernel.address_count + kernel.scalar_count, self.context.i64_type().into());
        let defined = self.module.add_function(name, self.context.void_type().fn_type(&parameters, false), None);
        defined.set_call_conventions(KERNEL_CALLING_CONVENTION);
        // With this the assembler knows how many registers a thread may have.
        let threads = self.context.create_string_attribute("nvvm.reqntid", &kernel.threads_per_block.to_string());
        defined.add_attribute(AttributeLoc::Function, threads);
        self.builder.position_at_end(self.context.append_basic_block(defined, ""));

        let parameters = defined.get_params();
        let (addresses, scalars) = parameters.split_at(kernel.address_count);
        self.bases.clear();
        // Otherwise a choice between two arrays becomes a load from a computed address among the parameters.
        for (number, &address) in addresses.iter().enumerate() {
            self.bases.insert(Memory::Argument(number), self.frozen(address).into_pointer_value());
        }
        for (number, &size_bytes) in kernel.function.locals_bytes().iter().enumerate() {
            let bytes = self.context.i8_type().array_type(size_bytes as u32);
            let shared = self.module.add_global(
                bytes,
                Some(AddressSpace::from(SHARED_MEMORY)),
                &format!("{name}_shared{number}"),
            );
            shared.set_linkage(Linkage::Internal);
            shared.set_initializer(&bytes.get_undef());
            shared.set_alignment(16);
            self.bases.insert(Memory::Local(number), shared.as_pointer_value());
        }
        self.body(&kernel.function, scalars)
    }

    pub(crate) fn coordinate(&self, coordinate: Coordinate) -> Built<'c> {
        let name = match coordinate {
            Coordinate::Block => "llvm.nvvm.read.ptx.sreg.ctaid.x",
            Coordinate::Thread => "llvm.nvvm.read.ptx.sreg.tid.x",
        };
        Ok(self.call_intrinsic(name, &[], &[])?.try_as_basic_value().unwrap_basic())
    }

    pub(crate) fn exchange(&self, word: BasicValueEnum<'c>, bits: u32) -> Built<'c> {
        let [whole_warp, bits, last_lane] =
            [u32::MAX, bits, 31].map(|number| self.context.i32_type().const_int(number.into(), false).into());
        let arguments = [whole_warp, word.into(), bits, last_lane];
        Ok(self.call_intrinsic("llvm.nvvm.shfl.sync.bfly.i32", &[], &arguments)?.try_as_basic_value().unwrap_basic())
    }

    pub(crate) fn matrix_product(&self, types: [MatrixType; 2], operands: &[ValueId; 10], ty: Type) -> Built<'c> {
        use MatrixType::*;
        let form = match types {
            // This form is named after its sums.
            [F16, F16] => "m16n8k16.row.col.f32.f32",
            [BF16, BF16] => "m16n8k16.row.col.bf16",
            [TF32, TF32] => "m16n8k8.row.col.tf32",
            [S8, S8] => "m16n8k32.row.col.s8",
            [S8, U8] => "m16n8k32.row.col.s8.u8",
            [U8, S8] => "m16n8k32.row.col.u8.s8",
            [U8, U8] => "m16n8k32.row.col.u8",
            _ => unreachable!("tensor cores do not multiply {types:?}"),
        };
        let mut arguments = operands.map(|operand| self.value(operand));
        for word in arguments[..6].iter_mut().filter(|_| types[0] == F16) {
            *word = self.builder.build_bit_cast(*word, self.context.f16_type().vec_type(2), "")?;
        }
        let call = self.call_intrinsic(&format!("llvm.nvvm.mma.{form}"), &[], &arguments.map(Into::into))?;
        let sums = call.try_as_basic_value().unwrap_basic().into_struct_value();
        let mut vector = self.llvm_type(ty).into_vector_type().get_poison();
        for lane in 0..ty.lanes {
            let (sum, place) = (
                self.builder.build_extract_value(sums, lane, "")?,
                self.context.i32_type().const_int(lane.into(), false),
            );
            vector = self.builder.build_insert_element(vector, sum, place, "")?;
        }
        Ok(vector.into())
    }

    pub(crate) fn barrier(&self) -> Result<(), BuilderError> {
        let number = self.context.i32_type().const_zero().into();
        self.call_intrinsic("llvm.nvvm.barrier.cta.sync.aligned.all", &[], &[number]).map(drop)
    }
}
