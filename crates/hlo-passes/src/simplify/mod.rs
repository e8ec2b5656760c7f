//! Inlining, tuple removal, algebraic rules, constant folding, common subexpression elimination (CSE), loop-invariant
//! code motion and dead code removal.
//!
//! These are one pass because each creates work for the others, so separate passes would have to be repeated. A
//! computation is imported into a [`graph::Graph`], in which a loop or a branch can use the values around it directly.
//! As each value is added, the rules simplify it, it is shared with an equal value if there is one, and it is placed
//! outside any loop that it does not depend on. Exporting then writes the live values as HLO again.
//!
//! For example, take a loop whose state is `(i, x, w)`, whose body computes `x + exp(w * 1)`, and which passes `w` on
//! unchanged. The import sees that `w` does not vary, and uses the outer value for it. Then `w * 1` simplifies to `w`,
//! and `exp(w)` has no operand inside the loop, so it is placed before the loop. The export passes `exp(w)` in as a new
//! element of the state, and drops `w`.
//!
//! Afterwards no shape has a layout. The state of a loop, and the operand and the result of a branch, are flat tuples.
//!
//! Each rewrite is logged through `tracing`, at the level `DEBUG`.

mod bounds;
mod control_flow;
mod dots;
mod elementwise;
mod export;
mod graph;
mod import;
mod movement;
mod partial_updates;
mod quantized;
mod reassociation;
mod sparse_sums;

use hlo_ir::{BinaryOp, Computation, ComputationId, ElementType, InstrId, Instruction, Module, Op, Operands, Shape};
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

    /// The simplified form of a computation that is not inlined, such as a combiner. Equal computations get the same
    /// id, so that CSE can recognize their callers as equal.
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

    /// The combiner that applies `op` to the old and the new value, or else replaces the old one.
    fn combiner(&mut self, element_type: ElementType, op: Option<BinaryOp>) -> ComputationId {
        let scalar = |name: &str, op: Op, operands: &[InstrId]| Instruction {
            name: name.into(),
            op,
            operands: operands.into(),
            shape: Shape::array(element_type, &[]),
            annotations: None,
        };
        let mut instructions =
            vec![scalar("old", Op::Parameter { number: 0 }, &[]), scalar("new", Op::Parameter { number: 1 }, &[])];
        instructions.extend(op.map(|op| scalar("combined", Op::Binary(op), &[0, 1].map(InstrId::new))));
        let root = InstrId::new(instructions.len() - 1);
        self.intern(Computation::new("update".into(), instructions, root))
    }
}
