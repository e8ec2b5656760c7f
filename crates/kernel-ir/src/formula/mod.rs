//! What a fusion computes, as scalar expressions over loop variables.
//!
//! For example, a fusion that adds `bias: f32[8]` to each row of `x: f32[4,8]` has the variables `i < 4` and `j < 8`.
//! Its nodes are the loads `arg0[8 * i + j]` and `arg1[j]` and their sum, which it stores to `arg2[8 * i + j]`. The
//! broadcast of `bias` has no node: like every view, it has become part of an index.
//!
//! A formula holds no instruction's name and no offset into a buffer. So fusions that differ only in those have equal
//! formulas, and share one kernel. A load whose index can leave its argument, as under a `pad`, must be guarded by the
//! backend.

mod build;
mod evaluate;
mod print;
mod refine;
mod scalar_function;
mod values;

use std::ops;

use hlo_indexing::{Atom, Index, Variable, VariableSet};
use hlo_ir::{BinaryOp, ElementType, Op};
use smallvec::SmallVec;

pub use build::{Layout, of_comparator, of_fusion, of_scalar_function};
pub use values::NodeValues;

#[derive(Debug, thiserror::Error)]
#[error("{instruction}: {what} is not supported")]
pub struct Unsupported {
    instruction: String,
    what: String,
}

/// The position of a node in its formula. An index that uses a node's value has this id as the key of an
/// [`Atom::Symbol`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub u32);

impl NodeId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expression {
    /// A constant, as the bits that it has in memory.
    Constant(u64),
    /// A parameter of a [`ScalarFunction`].
    Input(usize),
    /// The value of an index, as an `s32` or an `s64` that is wide enough for it.
    Index(Index),
    /// Whether `index` is in `0..size`.
    InRange { index: Index, size: i64 },
    /// An element of an argument. The value is unspecified if `index` is outside the argument's extent.
    Load { argument: usize, index: Index },
    /// An elementwise op.
    Apply { op: Op, operands: SmallVec<[NodeId; 3]> },
    /// One result of one of the formula's reductions.
    Reduced { reduction: usize, result: usize },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub expression: Expression,
    pub element_type: ElementType,
    /// The loop variables that the value depends on.
    pub variables: VariableSet,
}

/// A function of scalars, such as the combiner of a reduction.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ScalarFunction {
    nodes: Vec<Node>,
    results: Vec<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Combiner {
    /// One commutative and associative op for each input.
    Simple(Vec<BinaryOp>),
    /// The function picks one of its two sides and breaks ties by position, as in `argmax`. So the order does not
    /// matter, and the initial values may be combined any number of times.
    Selecting(ScalarFunction),
    /// Any other function. It is applied in the order of the loops, with the totals as its first arguments.
    Ordered(ScalarFunction),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    /// The variables that are reduced over, outermost first. Reductions whose results depend on the same outer
    /// variables may share them.
    pub variables: Vec<Variable>,
    pub inputs: Vec<NodeId>,
    pub initial: Vec<NodeId>,
    pub combiner: Combiner,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    pub argument: usize,
    pub index: Index,
    pub value: NodeId,
}

/// How a `scatter` writes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Accumulation {
    /// Nothing is written where this is false.
    pub guard: NodeId,
    /// The function that gives the values to write. Its arguments are the old values, followed by the stores' values.
    pub combiner: ScalarFunction,
    /// The variables along which two iterations may write the same element. Such writes must happen in order.
    pub colliding: VariableSet,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Formula {
    /// The variables of the loops over the result, outermost first. Each store depends on a prefix of them.
    pub variables: Vec<Variable>,
    /// The nodes in dependency order.
    pub nodes: Vec<Node>,
    pub reductions: Vec<Reduction>,
    pub stores: Vec<Store>,
    pub accumulation: Option<Accumulation>,
    /// How many elements of each argument may be touched. The arguments that are read come first.
    pub extents: Vec<i64>,
}

/// The part of an operand or result of a fusion that an argument of a formula stands for.
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    /// The number of the operand or result.
    pub array: usize,
    pub offset_bytes: usize,
    pub size_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct BoundFormula {
    pub formula: Formula,
    pub reads: Vec<Binding>,
    pub writes: Vec<Binding>,
    /// Pairs of a result and an operand that may be the same memory, since each element is read just before the
    /// same element is written.
    pub may_share: Vec<(usize, usize)>,
}

impl ops::Index<NodeId> for Formula {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}

/// The nodes whose values `index` uses.
pub fn symbols(index: &Index) -> SmallVec<[NodeId; 3]> {
    let mut found = SmallVec::new();
    index.visit(&mut |atom| {
        if let Atom::Symbol { key, .. } = atom {
            found.push(NodeId(*key));
        }
    });
    found
}

impl Expression {
    pub fn index(&self) -> Option<&Index> {
        match self {
            Self::Index(index) | Self::InRange { index, .. } | Self::Load { index, .. } => Some(index),
            _ => None,
        }
    }

    pub fn index_mut(&mut self) -> Option<&mut Index> {
        match self {
            Self::Index(index) | Self::InRange { index, .. } | Self::Load { index, .. } => Some(index),
            _ => None,
        }
    }
}

impl Formula {
    /// Appends a node whose operands are there already.
    pub fn push(&mut self, expression: Expression, element_type: ElementType) -> NodeId {
        self.nodes.push(Node { variables: self.variables_of(&expression), expression, element_type });
        NodeId(self.nodes.len() as u32 - 1)
    }

    pub fn operands(&self, id: NodeId) -> SmallVec<[NodeId; 3]> {
        match &self[id].expression {
            Expression::Apply { operands, .. } => operands.clone(),
            Expression::Reduced { reduction, .. } => {
                let Reduction { inputs, initial, .. } = &self.reductions[*reduction];
                inputs.iter().chain(initial).copied().collect()
            }
            other => other.index().map(symbols).unwrap_or_default(),
        }
    }

    /// The nodes that the stores need directly.
    pub fn roots(&self) -> Vec<NodeId> {
        let of_stores = self.stores.iter().flat_map(|store| symbols(&store.index).into_iter().chain([store.value]));
        of_stores.chain(self.accumulation.as_ref().map(|accumulation| accumulation.guard)).collect()
    }

    fn variables_of(&self, expression: &Expression) -> VariableSet {
        let of_all = |nodes: &[NodeId]| nodes.iter().fold(VariableSet::default(), |all, &id| all | self[id].variables);
        match expression {
            Expression::Apply { operands, .. } => of_all(operands),
            Expression::Reduced { reduction, .. } => {
                let Reduction { variables, inputs, initial, .. } = &self.reductions[*reduction];
                of_all(inputs).without(VariableSet::of(variables)) | of_all(initial)
            }
            other => other.index().map(Index::variables).unwrap_or_default(),
        }
    }

    /// Recomputes the variables that each node and each symbol depends on, after indices have changed.
    fn recompute_variables(&mut self) {
        let refresh = |index: &mut Index, nodes: &[Node]| {
            if !symbols(index).is_empty() {
                *index = index.substitute(&|atom| match *atom {
                    Atom::Symbol { key, max, .. } => {
                        Some(Atom::Symbol { key, max, variables: nodes[key as usize].variables }.into())
                    }
                    _ => None,
                });
            }
        };
        for at in 0..self.nodes.len() {
            let (earlier, rest) = self.nodes.split_at_mut(at);
            rest[0].expression.index_mut().into_iter().for_each(|index| refresh(index, earlier));
            self.nodes[at].variables = self.variables_of(&self.nodes[at].expression);
        }
        self.stores.iter_mut().for_each(|store| refresh(&mut store.index, &self.nodes));
    }

    fn indices_mut(&mut self) -> impl Iterator<Item = &mut Index> {
        let of_nodes = self.nodes.iter_mut().filter_map(|node| node.expression.index_mut());
        of_nodes.chain(self.stores.iter_mut().map(|store| &mut store.index))
    }

    pub fn indices(&self) -> impl Iterator<Item = &Index> {
        self.nodes.iter().filter_map(|node| node.expression.index()).chain(self.stores.iter().map(|store| &store.index))
    }
}
