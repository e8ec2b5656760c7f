//! Rewrites any verified module into one that consists of fusions, library calls and control flow.
//!
//! Each pass takes HLO and returns HLO, and [`PIPELINE`] lists them. This crate emits no code, and knows a target only
//! by its [`Capabilities`].

#![forbid(unsafe_code)]

mod attention;
mod batch_exchanges;
mod canonical;
mod capabilities;
mod emit;
mod error;
mod expand;
mod features_last;
mod fusion;
mod log;
mod node;
mod packing;
mod prune;
mod simplify;
mod summary;

use expand::{collectives, combiners, complex, composite, layouts, rng, sequential};
use hlo_ir::{Computation, Instruction, Module, Precision, PrecisionConfig};

pub use attention::call as attention_call;
pub use capabilities::Capabilities;
pub use error::PassError;
pub use prune::run as prune;
pub use summary::side_effects;

/// The target of a custom call whose result may hold anything. The passes leave one only for a backend that has
/// [parallel loops](Capabilities::has_parallel_loops), and only as the output of a loop that writes every element.
pub const UNINITIALIZED: &str = "AllocateBuffer";

#[derive(Clone, Copy, Debug, Default)]
pub struct PassOptions {
    /// Whether a large computation with many callers stays a call, so that it is optimized and fused only once.
    pub flatten_after_fusion: bool,
    pub target: Capabilities,
    /// Whether a rewrite may change the order of a sum, where a factor is applied, or the sign of a zero.
    pub platform_dependent_math: bool,
}

impl PassOptions {
    /// Whether a dot or a convolution may be computed in a way that rounds differently from its plain sum of products.
    fn may_round_differently(self, precision: &PrecisionConfig) -> bool {
        self.platform_dependent_math && !precision.operands.contains(&Precision::Highest)
    }
}

/// A named rewrite of a whole module.
pub type Pass = (&'static str, fn(Module, PassOptions) -> Result<Module, PassError>);

/// The passes in their order. Afterwards the arrays of a module are made only by parameters, constants, fusions,
/// `reshape` and `bitcast` (which move nothing), `sort`, `topk`, `fft`, custom calls, control flow, the ids
/// of devices, the initial random state, and collectives that move one array and reduce nothing.
pub const PIPELINE: &[Pass] = &[
    ("layouts", |module, _| layouts::run(module)),
    ("collectives", |module, _| collectives::run(module)),
    ("sequential", |module, _| sequential::run(module)),
    ("rng", |module, _| Ok(rng::run(module))),
    ("simplify", simplify::run),
    ("batch_exchanges", |module, _| Ok(batch_exchanges::run(module))),
    ("expand", |module, options| then_simplify(module, options, composite::applies, composite::run)),
    ("complex", |module, options| then_simplify(module, options, complex::applies, complex::run)),
    ("combiners", |module, options| {
        if combiners::applies(&module) { simplify::run(combiners::run(module)?, options) } else { Ok(module) }
    }),
    ("features_last", features_last::run),
    ("canonical", |module, options| canonical::run(attention::run(module, options)?, options)),
    ("packing", packing::run),
    ("fusion", |module, options| Ok(fusion::run(module, options))),
];

/// Runs an expander and simplifies its output, but only if the expander applies to some instruction.
fn then_simplify(
    module: Module,
    options: PassOptions,
    applies: fn(&Instruction, &Computation) -> bool,
    expander: fn(Module) -> Result<Module, PassError>,
) -> Result<Module, PassError> {
    let has_work = |computation: &Computation| {
        computation.instructions().iter().any(|instruction| applies(instruction, computation))
    };
    if module.computations().iter().any(has_work) { simplify::run(expander(module)?, options) } else { Ok(module) }
}
