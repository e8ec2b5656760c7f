//! Inlining, tuple removal, algebraic rules, constant folding, CSE, loop-invariant motion and dead code removal.
//!
//! They are one pass because each feeds the others. A computation is imported into a [`graph::Graph`] in which a loop
//! or branch sees the values around it. Every value is simplified as it is added, shared with an equal one, and
//! placed outside the loops that it does not depend on. Exporting writes what is live as HLO again.
//!
//! Afterwards no shape has a layout, and the state of a loop and the operand and result of a branch are flat tuples.

mod bounds;
mod control_flow;
mod dots;
mod elementwise;
mod export;
mod graph;
mod import;
mod movement;
mod partial_updates;
mod reassociation;

use hlo_ir::{Computation, ComputationId, ElementType, InstrId, Instruction, Module, Op, Operands, Shape};
use rustc_hash::FxHashMap;

use crate::summary::{self, Summary};
use crate::{PassError, PassOptions};

/// Nested calls can double a module's size at each level, so the inlined size is checked first.
const MAX_INLINED_INSTRUCTIONS: usize = 4_000_000;

pub(crate) fn run(module: Module, options: PassOptions) -> Result<Module, PassError> {
    let summaries = summary::summarize(&module);
    if summaries[module.entry_id().index()].inlined_size > MAX_INLINED_INSTRUCTIONS {
        let computation = module.entry().name().to_string();
        return Err(PassError::TooLarge { computation, limit: MAX_INLINED_INSTRUCTIONS });
    }
    let mut simplifier = Simplifier {
        source: &module,
        summaries: &summaries,
        options,
        computations: Vec::new(),
        simplified: FxHashMap::default(),
        by_structure: FxHashMap::default(),
    };
    let entry = simplifier.simplify(module.entry_id(), options.flatten_after_fusion);
    let mut computations = simplifier.computations;
    computations.push(entry);
    let entry = ComputationId::new(computations.len() - 1);
    Ok(crate::prune::run(Module::new(module.config().clone(), computations, entry)))
}

/// A computation without its names.
type Structure = Vec<(Op, Operands, Shape)>;

struct Simplifier<'m> {
    source: &'m Module,
    summaries: &'m [Summary],
    options: PassOptions,
    /// The computations of the new module.
    computations: Vec<Computation>,
    simplified: FxHashMap<(ComputationId, bool), ComputationId>,
    by_structure: FxHashMap<(Structure, usize), ComputationId>,
}

impl Simplifier<'_> {
    /// Simplifies a computation on its own, keeping its signature.
    fn simplify(&mut self, id: ComputationId, keep_calls: bool) -> Computation {
        let source = self.source;
        let (graph, root) = import::Importer::import(self, &source[id], keep_calls);
        export::export(&graph, root, source[id].name(), &mut self.computations)
    }

    /// The new form of a computation that is not inlined. Equal ones become one, so that their callers can be shared.
    fn callee(&mut self, id: ComputationId, keep_calls: bool) -> ComputationId {
        let keep_calls = keep_calls && self.options.flatten_after_fusion;
        if let Some(&known) = self.simplified.get(&(id, keep_calls)) {
            return known;
        }
        let computation = self.simplify(id, keep_calls);
        let new_id = self.intern(computation);
        self.simplified.insert((id, keep_calls), new_id);
        new_id
    }

    fn intern(&mut self, computation: Computation) -> ComputationId {
        let structure = computation.instructions().iter().map(|i| (i.op.clone(), i.operands.clone(), i.shape.clone()));
        *self.by_structure.entry((structure.collect(), computation.root().index())).or_insert_with(|| {
            self.computations.push(computation);
            ComputationId::new(self.computations.len() - 1)
        })
    }

    /// The combiner with which a `scatter` replaces the old value.
    fn overwriting_combiner(&mut self, element_type: ElementType) -> ComputationId {
        let parameter = |(number, name): (usize, &str)| Instruction {
            name: name.into(),
            op: Op::Parameter { number },
            operands: Operands::new(),
            shape: Shape::array(element_type, &[]),
            annotations: None,
        };
        let parameters = ["old", "new"].into_iter().enumerate().map(parameter).collect();
        self.intern(Computation::new("overwrite".into(), parameters, InstrId::new(1)))
    }
}
