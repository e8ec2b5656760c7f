//! Finds the ops between two dots, and follows each dimension of the scores through them.

use hlo_ir::{BinaryOp, Computation, Dims, Dot, InstrId, Instruction, Op};
use smallvec::SmallVec;

use crate::node::Node;

/// A longer chain is not followed, which bounds the work for each dot.
const MAX_LINKS: usize = 128;

/// For each dimension of an array, the *axis* that it runs along: a dimension of the second dot's large operand.
pub(super) type Axes = SmallVec<[Option<usize>; 6]>;

/// One array of a chain.
pub(super) struct Link {
    pub(super) id: InstrId,
    pub(super) axes: Axes,
    /// The links of the operands. This is `None` for an *input*, which is computed outside the chain and only sliced.
    pub(super) operands: Option<SmallVec<[usize; 3]>>,
    /// The op of a reduction's combiner.
    pub(super) combiner: Option<BinaryOp>,
    /// Whether this array is computed from the first dot.
    pub(super) has_scores: bool,
}

/// A dot with a large result, the ops that treat each row of that result on its own, and a dot that sums over the rows.
pub(super) struct Chain {
    /// The operands come before their users, and the second dot is last.
    pub(super) links: Vec<Link>,
    /// The link of the second dot's large operand.
    pub(super) weights: usize,
    /// The size of each axis.
    pub(super) sizes: Dims,
    /// The axis that the second dot sums over.
    pub(super) key_axis: usize,
}

/// The dimensions of a dot's operand that appear in its result, each with its place there.
fn kept_dims(dot: &Dot, ranks: [usize; 2], side: usize) -> Vec<(usize, usize)> {
    let (batch, contracting) = [(&dot.lhs_batch, &dot.lhs_contracting), (&dot.rhs_batch, &dot.rhs_contracting)][side];
    let first_free = if side == 0 { batch.len() } else { ranks[0] - dot.lhs_contracting.len() };
    let free = (0..ranks[side]).filter(|dim| !batch.contains(dim) && !contracting.contains(dim));
    batch.iter().copied().zip(0..).chain(free.zip(first_free..)).collect()
}

/// Whether `large` has so many more elements than `small` that it is worth keeping out of memory.
fn dwarfs(large: &Instruction, small: &Instruction) -> bool {
    large.array().element_count() / 2 >= small.array().element_count()
}

struct Finder<'c> {
    computation: &'c Computation,
    combiners: &'c [Option<BinaryOp>],
    chain: Chain,
    visits: usize,
}

impl Chain {
    /// The chain that ends in `dot`, whose operand at `side` is the large one. `combiners` has the op of each
    /// computation that is a simple combiner, and `use_counts` the number of uses of each instruction.
    pub(super) fn find(
        computation: &Computation,
        id: InstrId,
        side: usize,
        combiners: &[Option<BinaryOp>],
        use_counts: &[usize],
    ) -> Option<Self> {
        let instruction = &computation[id];
        let Op::Dot(dot) = &instruction.op else { return None };
        let [weights, values] = [side, 1 - side].map(|side| &computation[instruction.operands[side]]);
        let contracting = [&dot.lhs_contracting, &dot.rhs_contracting];
        let (&[key_axis], true) = (&contracting[side][..], dwarfs(weights, values) && dwarfs(weights, instruction))
        else {
            return None;
        };
        let sizes = Dims::from_slice(weights.array().dims());
        let own: Axes = (0..sizes.len()).map(|axis| (sizes[axis] > 1).then_some(axis)).collect();
        let ranks = [0, 1].map(|side| computation[instruction.operands[side]].array().rank());
        let mut axes: Axes = std::iter::repeat_n(None, instruction.array().rank()).collect();
        kept_dims(dot, ranks, side).into_iter().for_each(|(dim, place)| axes[place] = own[dim]);
        let mut of_values = dot_operand_axes(dot, ranks, 1 - side, &axes);
        of_values[contracting[1 - side][0]] = Some(key_axis);

        let chain = Self { links: Vec::new(), weights: 0, sizes, key_axis };
        let mut finder = Finder { computation, combiners, chain, visits: 0 };
        let weights = finder.follow(instruction.operands[side], own)?;
        let mut operands = SmallVec::from_slice(&[weights, finder.input(instruction.operands[1 - side], of_values)]);
        operands.rotate_left(side);
        let mut chain = Self { weights, ..finder.chain };
        chain.links.push(Link { id, axes, operands: Some(operands), combiner: None, has_scores: false });
        let normalizes = chain.links.iter().any(|link| link.has_scores && link.combiner.is_some());
        (normalizes && chain.holds_all_uses(use_counts)).then_some(chain)
    }

    /// Whether nothing outside the chain needs the scores, or anything made from them. That would compute them twice.
    fn holds_all_uses(&self, use_counts: &[usize]) -> bool {
        let mut inside = vec![0; self.links.len()];
        self.links.iter().flat_map(|link| link.operands.iter().flatten()).for_each(|&operand| inside[operand] += 1);
        self.links.iter().zip(inside).all(|(link, uses)| !link.has_scores || use_counts[link.id.index()] == uses)
    }

    /// The node of each link in the computation that is being built, given that of the last dot.
    pub(super) fn nodes<'e>(&self, dot: Node<'e>) -> Vec<Node<'e>> {
        let mut nodes = vec![dot; self.links.len()];
        for (index, link) in self.links.iter().enumerate().rev() {
            for (at, &operand) in link.operands.iter().flatten().enumerate() {
                nodes[operand] = nodes[index].operand(at);
            }
        }
        nodes
    }

    pub(super) fn runs_along(&self, link: usize, axis: usize) -> bool {
        self.links[link].axes.contains(&Some(axis))
    }

    pub(super) fn last(&self) -> &Link {
        self.links.last().expect("a chain ends in a dot")
    }
}

fn dot_operand_axes(dot: &Dot, ranks: [usize; 2], side: usize, of_result: &Axes) -> Axes {
    let mut axes: Axes = std::iter::repeat_n(None, ranks[side]).collect();
    kept_dims(dot, ranks, side).into_iter().for_each(|(dim, place)| axes[dim] = of_result[place]);
    axes
}

impl Finder<'_> {
    fn input(&mut self, id: InstrId, axes: Axes) -> usize {
        self.chain.links.push(Link { id, axes, operands: None, combiner: None, has_scores: false });
        self.chain.links.len() - 1
    }

    /// Adds the array `id` to the chain, with all that it is computed from, and returns its link.
    fn follow(&mut self, id: InstrId, axes: Axes) -> Option<usize> {
        if let Some(known) = self.chain.links.iter().position(|link| link.id == id && link.axes == axes) {
            return Some(known);
        }
        self.visits += 1;
        if self.visits > MAX_LINKS {
            return None;
        }
        let instruction = &self.computation[id];
        let Some(of_operands) = self.operand_axes(instruction, &axes) else { return Some(self.input(id, axes)) };
        let is_dot = matches!(instruction.op, Op::Dot(_));
        let mut operands = SmallVec::new();
        for (&operand, axes) in instruction.operands.iter().zip(of_operands) {
            operands.push(if is_dot { self.input(operand, axes) } else { self.follow(operand, axes)? });
        }
        let has_scores = is_dot || operands.iter().any(|&operand: &usize| self.chain.links[operand].has_scores);
        let combiner = instruction.op.callees().next().and_then(|callee| self.combiners[callee.index()]);
        self.chain.links.push(Link { id, axes, operands: Some(operands), combiner, has_scores });
        Some(self.chain.links.len() - 1)
    }

    /// The axes of each operand, or `None` if a part of this array is not computed from the same part of its operands.
    fn operand_axes(&self, instruction: &Instruction, axes: &Axes) -> Option<Vec<Axes>> {
        let operand = |at: usize| self.computation[instruction.operands[at]].shape.as_array();
        let Chain { ref sizes, key_axis, .. } = self.chain;
        Some(match &instruction.op {
            Op::Constant(_) if axes.is_empty() => Vec::new(),
            Op::Iota { .. } => Vec::new(),
            // Any other scalar, or an array that is the same in every part, is best computed once.
            _ if axes.iter().all(Option::is_none) && !matches!(instruction.op, Op::Broadcast { .. }) => return None,
            Op::Broadcast { dimensions } => vec![dimensions.iter().map(|&dim| axes[dim]).collect()],
            Op::Transpose { permutation } => {
                let mut of_operand = axes.clone();
                permutation.iter().zip(axes).for_each(|(&dim, &axis)| of_operand[dim] = axis);
                vec![of_operand]
            }
            Op::Reshape => {
                let (from, to) = (operand(0)?.dims(), instruction.array().dims());
                let mut long = to.iter().zip(axes).filter(|(size, _)| **size > 1);
                let axis = |size: &usize| match size {
                    1 => Some(None),
                    _ => long.next().filter(|(other, _)| *other == size).map(|(_, &axis)| axis),
                };
                vec![from.iter().map(axis).collect::<Option<_>>()?]
            }
            Op::Reduce { dimensions, combiner } => {
                let (&[reduced], Some(_)) = (&dimensions[..], self.combiners[combiner.index()]) else { return None };
                if operand(0)?.dims()[reduced] != sizes[key_axis] || axes.contains(&Some(key_axis)) {
                    return None;
                }
                let mut of_operand = axes.clone();
                of_operand.insert(reduced, Some(key_axis));
                vec![of_operand, Axes::new()]
            }
            Op::Dot(dot) => {
                let is_large = instruction.array().element_count() == sizes.iter().product::<usize>()
                    && instruction.operands.iter().all(|&operand| dwarfs(instruction, &self.computation[operand]));
                let ranks = [operand(0)?.rank(), operand(1)?.rank()];
                is_large.then(|| [0, 1].map(|side| dot_operand_axes(dot, ranks, side, axes)).into())?
            }
            op if hlo_indexing::is_elementwise(op) => {
                let of = |at: usize| Some(if operand(at)?.rank() == 0 { Axes::new() } else { axes.clone() });
                (0..instruction.operands.len()).map(of).collect::<Option<_>>()?
            }
            _ => return None,
        })
    }
}
