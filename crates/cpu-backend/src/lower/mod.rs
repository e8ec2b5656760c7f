//! What each instruction becomes on the CPU: launches of generated kernels, or a routine of the runtime.

mod gemm;
mod library;
mod sort;

use std::collections::hash_map::Entry;

use backend::Capabilities;
use backend::lower::{Backend, Site, Template, fusion_writes};
use buffer_plan::{Placement, Write};
use cpu_runtime::program::ThunkKind;
use hlo_ir::{Computation, ComputationId, FusionKind, InstrId, Instruction, Module, Op};
use kernel_ir::formula::{self, Layout};
use rustc_hash::FxHashMap;

pub(crate) use self::gemm::Gemm;
use crate::CompileError;
use crate::kernel::Calling;
use crate::kernels::{FormulaId, Kernels};

pub(crate) type Launch = backend::lower::Launch<FormulaId>;

pub(crate) type MakeThunk = dyn Fn(&Placement, &mut Kernels) -> ThunkKind;

pub(crate) enum Work {
    Kernels(Vec<Launch>),
    Gemm(Box<Gemm>),
    Runtime(Box<MakeThunk>),
}

pub(crate) struct Lowerer {
    pub(crate) kernels: Kernels,
    capabilities: Capabilities,
    /// A fusion in a computation that is inlined many times is turned into formulas once.
    templates: FxHashMap<ComputationId, Vec<Template<FormulaId>>>,
    /// The GEMMs that will be emitted with an epilogue, keyed by the fusion that is the epilogue.
    waiting_gemms: FxHashMap<(ComputationId, InstrId), gemm::PendingGemm>,
}

impl Backend for Lowerer {
    type Work = Work;

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn reads_operand(module: &Module, computation: &Computation, instruction: &Instruction, operand: usize) -> bool {
        !sort::is_implied(module, computation, instruction, operand)
    }

    fn lower(&mut self, site: &mut Site<'_, Work>) -> Result<(), CompileError> {
        match site.instruction.op {
            Op::Fusion { kind: FusionKind::Custom, calls } => self.gemm(site, calls),
            Op::Fusion { calls, .. } => self.fusion(site, calls),
            Op::Sort { dimension, comparator, .. } => self.sort(site, dimension, comparator),
            Op::CustomCall(ref call) if call.target == backend::UNINITIALIZED => {
                site.push(Work::Kernels(Vec::new()), Vec::new(), vec![Write::new(site.results[0], None)]);
                Ok(())
            }
            _ => library::lower(site),
        }
    }
}

impl Lowerer {
    pub(crate) fn new(kernels: Kernels, capabilities: Capabilities) -> Self {
        Self { kernels, capabilities, templates: FxHashMap::default(), waiting_gemms: FxHashMap::default() }
    }

    fn fusion(&mut self, site: &mut Site<'_, Work>, calls: ComputationId) -> Result<(), CompileError> {
        let (fused, operands) = (&site.module[calls], site.operands());
        if let Some(waiting) = self.waiting_gemms.remove(&(site.computation_id, site.id)) {
            site.push_step(self.gemm_with_epilogue(waiting, &operands, site.results));
            return Ok(());
        }
        let templates = match self.templates.entry(calls) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let calling = site.parallel_trips.map_or(Calling::Items, |trips| Calling::InParallelLoop { trips });
                let template = |bound| Template::new(bound, |formula| self.kernels.intern(formula, calling));
                new.insert(formula::of_fusion(site.module, fused, Layout::Free)?.into_iter().map(template).collect())
            }
        };
        let launches: Vec<Launch> = templates.iter().map(|template| template.launch(&operands, site.results)).collect();
        launches.iter().for_each(|launch| self.kernels.count_launch(launch.kernel));
        let reads = launches.iter().flat_map(|launch| &launch.reads).map(|part| part.value).collect();
        site.push(Work::Kernels(launches), reads, fusion_writes(fused, &templates[0], &operands, site.results));
        Ok(())
    }
}
