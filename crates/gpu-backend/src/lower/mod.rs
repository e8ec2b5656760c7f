//! What each instruction becomes on a GPU: launches of generated kernels, cuBLAS calls, or calls on the host.

mod attention;
mod collective;
mod formulas;
mod product;
mod scatter;
mod sort;
mod stages;

use std::collections::hash_map::Entry;
use std::rc::Rc;

use backend::Capabilities;
use backend::lower::{Backend, FULL_ALIGNMENT_BYTES, LibraryCall, Part, Site, Template, fusion_writes};
use backend::{CompileError, CompileOptions};
use buffer_plan::{Placement, ValueId, Write};
use gpu_runtime::program::{Callee, CustomCall, GpuOp, ThunkKind};
use hlo_ir::{ComputationId, FusionKind, Op};
use kernel_ir::formula::{self, Formula, Layout};
use rustc_hash::FxHashMap;

use crate::host::Host;
use crate::kernel::{self, Totals};
use crate::kernels::{Call, Kernels};

type Launch = backend::lower::Launch<Call>;

pub(crate) enum Work {
    Launches(Vec<Launch>),
    Runtime(Box<dyn Fn(&Placement) -> ThunkKind>),
}

pub(crate) struct Lowerer<'o> {
    options: &'o CompileOptions,
    pub(crate) kernels: Kernels,
    pub(crate) host: Host<'o>,
    /// A fusion in a computation that is inlined many times is turned into formulas once.
    templates: FxHashMap<ComputationId, Rc<[Template<Rc<Formula>>]>>,
}

impl Backend for Lowerer<'_> {
    type Work = Work;

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            splits_long_reductions: true,
            gemm_sums_any_integer: true,
            gemm_widens_bytes: true,
            panel_columns: None,
            prefers_features_last: false,
            gemm_reads_padding: false,
            gemm_has_epilogues: false,
            has_parallel_loops: false,
            // Blocks take more launches, so they are for scores that would not fit in a large GPU's L2 cache anyway.
            min_blocked_scores: 1 << 25,
            block_scores: 1 << 23,
            has_attention_kernel: true,
            gemm_reads_dynamic_slices: false,
            vectorizes_thin_products: false,
            vectorizes_nested_reductions: false,
            interleaves_concatenations: false,
        }
    }

    fn lower(&mut self, site: &mut Site<'_, Work>) -> Result<(), CompileError> {
        let callee = match &site.instruction.op {
            &Op::Fusion { kind: FusionKind::Custom, calls } => return self.product(site, calls),
            &Op::Fusion { calls, .. } => return self.fusion(site, calls),
            &Op::Sort { dimension, comparator, .. } => return self.sort(site, dimension, comparator),
            &Op::TopK { k, largest } => return self.top_k(site, k, largest),
            Op::Collective(_) | Op::ReplicaId | Op::PartitionId => return collective::lower(site),
            Op::RngGetAndUpdateState { delta: 0 } => {
                LibraryCall::push(site, |call| {
                    Work::Runtime(Box::new(move |placement| ThunkKind::RngState {
                        output: call.placed(placement)[1][0].1,
                    }))
                });
                return Ok(());
            }
            Op::CustomCall(call) if call.target == hlo_passes::attention_call::TARGET => {
                return self.attention(site, call);
            }
            Op::Fft { .. } => Callee::HostProgram(self.host.program_for(site.instruction, site.computation)?),
            Op::CustomCall(call) => match self.host.program_of(call)? {
                Some(program) => Callee::HostProgram(program),
                None => Callee::Handler { target: call.target.clone(), backend_config: call.backend_config.clone() },
            },
            _ => return Err(CompileError::unsupported(site.instruction)),
        };
        LibraryCall::push(site, |call| {
            Work::Runtime(Box::new(move |placement| {
                let [operands, results] = call.placed(placement);
                ThunkKind::Op(GpuOp::CustomCall(Box::new(CustomCall { callee: callee.clone(), operands, results })))
            }))
        });
        Ok(())
    }
}

impl<'o> Lowerer<'o> {
    pub(crate) fn new(options: &'o CompileOptions, host: Host<'o>) -> Self {
        Self { options, kernels: Kernels::new(options), host, templates: FxHashMap::default() }
    }

    fn fusion(&mut self, site: &mut Site<'_, Work>, calls: ComputationId) -> Result<(), CompileError> {
        let (fused, operands) = (&site.module[calls], site.operands());
        if let Entry::Vacant(new) = self.templates.entry(calls) {
            let formulas = formula::of_fusion(site.module, fused, Layout::Threads)?;
            new.insert(formulas.into_iter().map(|bound| Template::new(bound, Rc::new)).collect());
        }
        let (templates, mut launches) = (Rc::clone(&self.templates[&calls]), Vec::new());
        for template in templates.iter() {
            let backend::lower::Launch { kernel: formula, mut reads, writes } =
                template.launch(&operands, site.results);
            let kernel = match kernel::scatter::targets_to_sort(&formula) {
                Some(targets) => self.sorted_scatter(site, &formula, &mut reads, targets)?,
                None => {
                    let last_stage = self.split_off_stages(site, Formula::clone(&formula), &mut reads)?;
                    self.kernels.of_formula(site.instruction, last_stage, Totals::Whole, reads.iter().chain(&writes))?
                }
            };
            launches.push(Launch { kernel, reads, writes });
        }
        let reads = launches.iter().flat_map(|launch| &launch.reads).map(|part| part.value).collect();
        site.push(Work::Launches(launches), reads, fusion_writes(fused, &templates[0], &operands, site.results));
        Ok(())
    }

    /// Adds a step that computes a formula which is no fusion's.
    fn push_formula(
        &mut self,
        site: &mut Site<'_, Work>,
        formula: Formula,
        reads: Vec<Part>,
        write: Part,
    ) -> Result<(), CompileError> {
        let kernel = self.kernels.of_formula(site.instruction, formula, Totals::Whole, reads.iter().chain([&write]))?;
        push_launches(site, vec![Launch { kernel, reads, writes: vec![write] }]);
        Ok(())
    }
}

fn whole(value: ValueId, size_bytes: usize) -> Part {
    Part { value, offset_bytes: 0, size_bytes, alignment_bytes: FULL_ALIGNMENT_BYTES }
}

fn scratch(site: &mut Site<'_, Work>, size_bytes: usize) -> Part {
    whole(site.scratch(size_bytes), size_bytes)
}

/// Adds a step whose launches write only new values, which later ones among them may read.
fn push_launches(site: &mut Site<'_, Work>, launches: Vec<Launch>) {
    let mut written: Vec<ValueId> = launches.iter().flat_map(|launch| &launch.writes).map(|part| part.value).collect();
    written.sort_unstable();
    written.dedup();
    let read = launches.iter().flat_map(|launch| &launch.reads).map(|part| part.value);
    let reads = read.filter(|value| !written.contains(value)).collect();
    site.push(Work::Launches(launches), reads, written.into_iter().map(|value| Write::new(value, None)).collect());
}
