//! The distinct kernels of a module, and the limits of a launch.

use std::fmt;

use backend::lower::Part;
use backend::{CompileError, CompileOptions};
use hlo_ir::Instruction;
use indexmap::{IndexMap, IndexSet};
use kernel_ir::formula::{Expression, Formula};
use kernel_ir::{Arithmetic, Builder};
use llvm_codegen::GpuKernel;
use rustc_hash::FxBuildHasher;

use crate::kernel::{self, Geometry, Totals};

/// CUDA's limits on every supported GPU and driver.
const MAX_BLOCKS: u32 = i32::MAX as u32;
const MAX_PARAMETERS: usize = 4096 / 8;
const MAX_SHARED_BYTES: usize = 48 << 10;

#[derive(Clone)]
pub(crate) enum Call {
    Kernel {
        kernel: usize,
        blocks: u32,
        threads_per_block: u32,
        scalars: Vec<u64>,
    },
    /// Sets every byte of the one thing that it writes.
    Fill(u8),
}

impl Call {
    pub(crate) fn with_scalar(&self, scalar: u64) -> Self {
        let mut call = self.clone();
        if let Self::Kernel { scalars, .. } = &mut call {
            scalars.push(scalar);
        }
        call
    }
}

pub(crate) struct Kernels {
    arithmetic: Arithmetic,
    /// Each formula with the alignment of its arguments.
    formulas: IndexMap<(Formula, Totals, Vec<usize>), Call, FxBuildHasher>,
    kernels: IndexSet<GpuKernel, FxBuildHasher>,
}

impl Kernels {
    pub(crate) fn new(options: &CompileOptions) -> Self {
        let is_free = options.platform_dependent_math();
        let arithmetic = Arithmetic {
            fuse_multiply_add: is_free,
            excess_precision: is_free,
            half_conversions: true,
            has_library: false,
        };
        Self { arithmetic, formulas: IndexMap::default(), kernels: IndexSet::default() }
    }

    /// Adds the kernel that `emit` writes for a part of `instruction`.
    pub(crate) fn add(
        &mut self,
        instruction: &Instruction,
        emit: impl FnOnce(&Builder) -> Geometry,
    ) -> Result<Call, CompileError> {
        let builder = Builder::new(self.arithmetic);
        let Geometry { blocks, threads_per_block, address_count, scalar_count } = emit(&builder);
        let function = builder.finish();
        let refuse = |what| Err(CompileError::BeyondDeviceLimit { instruction: instruction.name.to_string(), what });
        let Some(blocks) = u32::try_from(blocks).ok().filter(|&blocks| blocks <= MAX_BLOCKS) else {
            return refuse(format!("it needs {blocks} blocks of threads, and a GPU launches at most {MAX_BLOCKS}"));
        };
        if address_count + scalar_count > MAX_PARAMETERS {
            return refuse(format!(
                "its kernel needs {address_count} arrays, and a GPU passes at most {MAX_PARAMETERS}"
            ));
        }
        let shared_bytes: usize =
            function.locals_bytes().iter().map(|size_bytes| size_bytes.next_multiple_of(16)).sum();
        if shared_bytes > MAX_SHARED_BYTES {
            return refuse(format!(
                "its kernel needs {shared_bytes} bytes of shared memory, and a GPU has {MAX_SHARED_BYTES}"
            ));
        }
        let (kernel, _) =
            self.kernels.insert_full(GpuKernel { function, address_count, scalar_count, threads_per_block });
        Ok(Call::Kernel { kernel, blocks, threads_per_block, scalars: Vec::new() })
    }

    pub(crate) fn of_formula<'p>(
        &mut self,
        instruction: &Instruction,
        formula: Formula,
        totals: Totals,
        arguments: impl Iterator<Item = &'p Part>,
    ) -> Result<Call, CompileError> {
        if let Some(byte) = filled_byte(&formula) {
            return Ok(Call::Fill(byte));
        }
        let alignments = arguments.map(|part| 1 << (part.offset_bytes | kernel::MAX_ACCESS_BYTES).trailing_zeros());
        let key = (formula, totals, alignments.collect::<Vec<usize>>());
        if let Some(known) = self.formulas.get(&key) {
            return Ok(known.clone());
        }
        let call = self.add(instruction, |builder| kernel::emit_formula(builder, &key.0, totals, &key.2))?;
        Ok(self.formulas.entry(key).or_insert(call).clone())
    }

    pub(crate) fn all(&self) -> Vec<&GpuKernel> {
        self.kernels.iter().collect()
    }
}

/// The byte that a formula writes all over its one result, if that is all it does.
fn filled_byte(formula: &Formula) -> Option<u8> {
    let ([store], None) = (&formula.stores[..], &formula.accumulation) else { return None };
    let Expression::Constant(bits) = formula[store.value].expression else { return None };
    let bytes = &bits.to_le_bytes()[..formula[store.value].element_type.size_bytes()];
    let is_dense = store.index.is_affine() && kernel::count(&formula.variables) == formula.extents[store.argument];
    (is_dense && bytes.iter().all(|&byte| byte == bytes[0])).then_some(bytes[0])
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ((formula, ..), call) in &self.formulas {
            if let Call::Kernel { kernel, .. } = call {
                writeln!(f, "formula of kernel{kernel}\n{formula}")?;
            }
        }
        self.kernels
            .iter()
            .enumerate()
            .try_for_each(|(number, kernel)| writeln!(f, "kernel{number}:\n{}", kernel.function))
    }
}
