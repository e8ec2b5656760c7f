//! Turns a module over whole arrays, some of which have shardings, into the one program that every device runs on its own
//! parts. This crate goes from HLO to HLO, and knows no backend.
//!
//! The design follows Shardy's. Each op describes its dimensions as *factors* in a rule, much as an einsum does,
//! and both of the steps below work on those factors.
//!
//! 1. `import` inlines the calls, takes the tuples apart, and reads the annotations into a graph.
//! 2. `propagate` spreads the shardings that were given to all other arrays.
//! 3. `emit` writes each op for one device. It chooses how the op's factors are divided, and
//!    reshards the operands that are divided otherwise.
//!
//! A dimension of size `n` that is split `k` ways has `n.div_ceil(k)` elements on every device. So the last parts may end
//! in *padding*, whose values mean nothing. An op that would combine padding with real elements masks it first.

#![forbid(unsafe_code)]

mod annotations;
mod by_user;
mod choose;
mod emit;
mod graph;
mod grid;
mod import;
mod ports;
mod propagate;
mod reshard;
mod rules;

use std::fmt;

pub use by_user::{UserCall, UserProgram, expand_user_calls};
use hlo_ir::{Instruction, Module, ShapeError};

/// Which parameters and results without a sharding of their own may get one by propagation. The others are replicated.
///
/// Each list has a flag for each array, or one flag for all. An empty list allows it for all.
#[derive(Clone, Debug, Default)]
pub struct OpenPorts {
    pub parameters: Vec<bool>,
    pub results: Vec<bool>,
}

pub struct Partitioned {
    /// Its configuration says which part of each parameter and result a device has.
    pub module: Module,
    pub gathers: Vec<Gathered>,
}

/// An op that cannot be divided as its operand is, so that the devices gather one of its dimensions.
#[derive(Clone, Debug)]
pub struct Gathered {
    place: String,
    op: String,
    dim: usize,
    shape: hlo_ir::ArrayShape,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PartitionError {
    #[error("{place}: {cause}")]
    Invalid { place: String, cause: String },
    #[error("{place}: {what} is not supported in a module that is to be partitioned")]
    Unsupported { place: String, what: String },
    #[error(transparent)]
    Shape(#[from] ShapeError),
}

type Result<T> = std::result::Result<T, PartitionError>;

/// Partitions a verified module over its number of partitions.
pub fn partition(module: &Module, open: &OpenPorts) -> Result<Partitioned> {
    let (graph, rules) = propagated(module, open)?;
    emit::emit(&graph, &rules)
}

/// The graph of a module with all its shardings, and the rule of each node.
fn propagated<'m>(module: &'m Module, open: &OpenPorts) -> Result<(graph::Graph<'m>, Vec<rules::Rule>)> {
    let mut graph = import::import(module, open)?;
    let rules: Vec<_> = graph.nodes.iter().map(|node| rules::of(&graph, node)).collect::<Result<_>>()?;
    propagate::propagate(&mut graph, &rules);
    ports::settle(&mut graph);
    Ok((graph, rules))
}

impl Gathered {
    pub fn size_bytes(&self) -> usize {
        self.shape.size_bytes()
    }
}

impl fmt::Display for Gathered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { place, op, dim, shape } = self;
        write!(
            f,
            "{place}: {op} cannot be divided along dimension {dim} of its operand {shape}, so the devices gather that"
        )
    }
}

impl PartitionError {
    fn invalid(instruction: &Instruction, cause: impl fmt::Display) -> Self {
        Self::Invalid { place: place(instruction, None), cause: cause.to_string() }
    }

    fn unsupported(instruction: &Instruction, what: impl fmt::Display) -> Self {
        Self::Unsupported { place: place(instruction, None), what: what.to_string() }
    }
}

fn source_line(instruction: &Instruction) -> Option<String> {
    let metadata = &instruction.annotations.as_ref()?.metadata;
    (!metadata.source_file.is_empty())
        .then(|| format!("{}:{}", metadata.source_file.escape_debug(), metadata.source_line))
}

/// The name of an instruction, with its source line or else that of its caller.
fn place(instruction: &Instruction, caller: Option<&Instruction>) -> String {
    match source_line(instruction).or_else(|| source_line(caller?)) {
        Some(line) => format!("{} at {line}", instruction.name),
        None => instruction.name.to_string(),
    }
}
