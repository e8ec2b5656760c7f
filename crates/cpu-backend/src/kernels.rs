//! Deduplicates a module's kernels. Equal formulas are planned once, and equal functions are compiled once.

use std::fmt;

use buffer_plan::Placement;
use cpu_runtime::program::KernelCall;
use indexmap::IndexMap;
use kernel_ir::formula::Formula;
use kernel_ir::{Arithmetic, Builder, Function, Memory, Pointer};
use rustc_hash::FxBuildHasher;

use crate::kernel::{self, Calling, LoopPlan, Vectors};
use crate::levels::Cost;
use crate::lower::Launch;
use crate::target::Target;
use crate::{CodegenLevel, CompileOptions};

#[derive(Clone, Copy)]
pub(crate) struct FormulaId(usize);

struct Entry {
    plan: LoopPlan,
    launch_count: usize,
    function: Option<usize>,
}

pub(crate) struct Kernels {
    arithmetic: Arithmetic,
    vectors: Vectors,
    panel_columns: usize,
    formulas: IndexMap<(Formula, Calling), Entry, FxBuildHasher>,
    functions: IndexMap<Function, Cost, FxBuildHasher>,
}

impl Kernels {
    pub(crate) fn new(target: &Target, options: &CompileOptions) -> Self {
        let is_portable = !options.platform_dependent_math();
        let arithmetic = Arithmetic {
            fuse_multiply_add: !is_portable && target.has_fma(),
            excess_precision: !is_portable,
            half_conversions: target.has_half_conversions(),
            has_library: true,
        };
        let vectors = Vectors {
            register_bits: target.register_bits(),
            has_mask_registers: target.has_mask_registers(),
            is_portable,
            interleaves: options.codegen_level() >= CodegenLevel::O2,
        };
        Self {
            arithmetic,
            vectors,
            panel_columns: target.panel_columns(),
            formulas: IndexMap::default(),
            functions: IndexMap::default(),
        }
    }

    pub(crate) fn is_portable(&self) -> bool {
        self.vectors.is_portable
    }

    /// The width of the panels that the GEMM multiplies fastest on the target.
    pub(crate) fn panel_columns(&self) -> usize {
        self.panel_columns
    }

    pub(crate) fn intern(&mut self, formula: Formula, calling: Calling) -> FormulaId {
        let key = (formula, calling);
        if let Some(known) = self.formulas.get_index_of(&key) {
            return FormulaId(known);
        }
        let plan = LoopPlan::new(&key.0, calling, self.vectors);
        if self.vectors.interleaves
            && let Some(unrolled) = kernel::register_blocking::unrolled(&key.0, &plan, self.vectors.is_portable)
        {
            return self.intern(unrolled, calling);
        }
        FormulaId(self.formulas.insert_full(key, Entry { plan, launch_count: 0, function: None }).0)
    }

    pub(crate) fn count_launch(&mut self, id: FormulaId) {
        self.formulas[id.0].launch_count += 1;
    }

    pub(crate) fn launch_count(&self, id: FormulaId) -> usize {
        self.formulas[id.0].launch_count
    }

    pub(crate) fn formula(&self, id: FormulaId) -> &Formula {
        &self.formulas.get_index(id.0).expect("the id came from this table").0.0
    }

    pub(crate) fn plan(&self, id: FormulaId) -> &LoopPlan {
        &self.formulas[id.0].plan
    }

    pub(crate) fn builder(&self) -> Builder {
        Builder::new(self.arithmetic)
    }

    pub(crate) fn emit(&self, builder: &Builder, id: FormulaId, pointers: &[Pointer]) {
        kernel::emit(builder, self.formula(id), self.plan(id), self.vectors, pointers);
    }

    /// Adds a function unless an equal one is known, and returns its number as a kernel.
    pub(crate) fn add_function(&mut self, function: Function, cost: Cost) -> usize {
        let entry = self.functions.entry(function);
        let kernel = entry.index();
        // A kernel gets its range of work as an argument, so formulas of different sizes can give equal functions. The
        // largest of them decides the penalty.
        entry.and_modify(|known| known.o0_penalty = known.o0_penalty.max(cost.o0_penalty)).or_insert(cost);
        kernel
    }

    pub(crate) fn call(&mut self, launch: &Launch, placement: &Placement) -> KernelCall {
        launch.call(self.kernel_of(launch.kernel), placement)
    }

    /// The number of the kernel that computes a formula on its own.
    pub(crate) fn kernel_of(&mut self, id: FormulaId) -> usize {
        if let Some(known) = self.formulas[id.0].function {
            return known;
        }
        let (builder, count) = (self.builder(), self.formula(id).extents.len());
        let pointers: Vec<_> =
            (0..count).map(|number| Pointer { memory: Memory::Argument(number), offset_bytes: 0 }).collect();
        self.emit(&builder, id, &pointers);
        let kernel = self.add_function(builder.finish(), Cost::of(self.plan(id)));
        *self.formulas[id.0].function.insert(kernel)
    }

    pub(crate) fn functions(&self) -> Vec<&Function> {
        self.functions.keys().collect()
    }

    pub(crate) fn costs(&self) -> Vec<Cost> {
        self.functions.values().copied().collect()
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ((formula, _), Entry { plan, launch_count, function }) in &self.formulas {
            let place = function.map_or("inlined".to_owned(), |kernel| format!("kernel{kernel}"));
            writeln!(f, "formula, {place}, launched {launch_count} times, {plan:?}\n{formula}")?;
        }
        self.functions.keys().enumerate().try_for_each(|(kernel, function)| writeln!(f, "kernel{kernel}:\n{function}"))
    }
}
