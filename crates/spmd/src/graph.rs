//! A module without calls and tuples, in which every array has a sharding.

use std::ops::Range;
use std::rc::Rc;

use hlo_ir::{ArrayShape, Computation, Instruction, Module, Shape};
use smallvec::{SmallVec, smallvec};

use crate::grid::{Axes, Grid, Split, replicated};

/// The position of a value in [`Graph::values`].
pub(crate) type ValueId = usize;

/// The sharding of a value, and what propagation may still do to it.
#[derive(Clone, PartialEq)]
pub(crate) struct Spec {
    pub(crate) split: Split,
    /// Whether each dimension may get more axes.
    pub(crate) is_open: SmallVec<[bool; 8]>,
    /// Axes that no dimension may get.
    pub(crate) kept_out: Axes,
    /// Dimensions with lower numbers propagate first. The list is empty if all are zero.
    pub(crate) priorities: SmallVec<[u64; 2]>,
    /// Whether the module gave this sharding.
    pub(crate) is_given: bool,
}

impl Spec {
    pub(crate) fn open(rank: usize) -> Self {
        Self { is_open: smallvec![true; rank], is_given: false, ..Self::closed(replicated(rank)) }
    }

    pub(crate) fn closed(split: Split) -> Self {
        let (is_open, kept_out, priorities) = (smallvec![false; split.len()], Axes::new(), SmallVec::new());
        Self { split, is_open, kept_out, priorities, is_given: true }
    }
}

/// An array or a token. Within a manual region, an array is whole only along the axes that are not manual.
pub(crate) struct Value {
    pub(crate) shape: Shape,
    pub(crate) spec: Spec,
    pub(crate) use_count: usize,
}

pub(crate) struct Node<'m> {
    /// The instruction that the node comes from, and its computation.
    pub(crate) source: (&'m Instruction, &'m Computation),
    /// The innermost call around it that has a source line. JAX gives none to the ops of its library's functions.
    pub(crate) caller: Option<&'m Instruction>,
    pub(crate) kind: Kind,
    pub(crate) operands: Vec<ValueId>,
    pub(crate) results: Vec<ValueId>,
}

#[derive(Clone)]
pub(crate) enum Kind {
    /// The op of the node's instruction.
    Op,
    /// The same, run on one device for all.
    OnOneDevice(usize),
    /// The same array with a sharding of its own.
    Copy,
    /// Joins a range of each operand.
    Concatenate { dimension: usize, ranges: Vec<Range<usize>> },
    /// Enters or leaves a manual region. Outside it, each dimension is divided first by the `manual` axes, and inside it
    /// the array is one of those parts.
    Border { manual: Split, is_entry: bool },
    /// Takes this device's part of a replicated array, on a grid other than the module's.
    Cut(Rc<Grid>, Split),
    /// The inverse of `Cut`.
    Join(Rc<Grid>, Split),
    /// The node's results are also the variables of the condition and of the body.
    While { condition: Region, body: Region },
    /// The only operand is the selector. The branches use the values around them directly.
    Conditional(Vec<Region>),
}

#[derive(Clone, Default)]
pub(crate) struct Region {
    /// Positions in [`Graph::nodes`].
    pub(crate) nodes: Vec<usize>,
    pub(crate) results: Vec<ValueId>,
}

/// One array or token of the module's parameters or results.
pub(crate) struct Port {
    pub(crate) value: ValueId,
    /// If the port's sharding is foreign, the value is one device's part, and this is the whole with its division.
    pub(crate) foreign: Option<(ArrayShape, Rc<Grid>, Split)>,
}

pub(crate) struct Graph<'m> {
    pub(crate) module: &'m Module,
    pub(crate) grid: Grid,
    /// For each mesh, the axes of the grid that make up each of its axes.
    pub(crate) meshes: Vec<Vec<Axes>>,
    pub(crate) values: Vec<Value>,
    pub(crate) nodes: Vec<Node<'m>>,
    pub(crate) main: Region,
    pub(crate) parameters: Vec<Port>,
    pub(crate) results: Vec<Port>,
    /// Sets of values that are to be sharded alike.
    pub(crate) groups: Vec<Vec<ValueId>>,
}

impl Value {
    /// A token has none.
    pub(crate) fn dims(&self) -> &[usize] {
        self.shape.as_array().map_or(&[], ArrayShape::dims)
    }

    pub(crate) fn array(&self) -> &ArrayShape {
        self.shape.as_array().expect("the verifier has checked that this is an array")
    }
}

impl Kind {
    pub(crate) fn regions(&self) -> Vec<&Region> {
        match self {
            Self::While { condition, body } => vec![condition, body],
            Self::Conditional(branches) => branches.iter().collect(),
            _ => Vec::new(),
        }
    }
}

impl Node<'_> {
    /// The operands, then the results.
    pub(crate) fn arrays(&self) -> impl Iterator<Item = ValueId> + Clone {
        self.operands.iter().chain(&self.results).copied()
    }
}

/// The arrays and tokens of a shape, depth first.
pub(crate) fn leaves(shape: &Shape) -> Vec<&Shape> {
    match shape.as_tuple() {
        Some(elements) => elements.iter().flat_map(leaves).collect(),
        None => vec![shape],
    }
}
