//! Finds the ops between two dots, and follows each dimension of the scores through them.

use hlo_ir::{ArrayShape, BinaryOp, Computation, Dims, Dot, InstrId, Instruction, Op};
use smallvec::SmallVec;

/// A longer chain is not followed, which bounds the work for each dot.
const MAX_LINKS: usize = 128;

/// For each dimension of an array, the *axis* that it runs along: a dimension of the second dot's large operand.
pub(super) type Axes = SmallVec<[Option<usize>; 6]>;

/// One array of a chain.
pub(super) struct Link {
    pub(super) id: InstrId,
    pub(super) op: Op,
    pub(super) shape: ArrayShape,
    pub(super) axes: Axes,
    /// The links of the operands. This is `None` for an *input*, which is computed outside the chain and only sliced.
    pub(super) operands: Option<SmallVec<[usize; 3]>>,
    /// The op of a reduction's combiner.
    pub(super) combiner: Option<BinaryOp>,
    /// Whether this array is computed from a first dot, and not through a dot that sums over the scores.
    pub(super) has_scores: bool,
}

/// A dot with a large result, the ops that treat each row of that result on its own, and a dot that sums over the rows.
pub(super) struct Chain {
    /// The operands come before their users.
    pub(super) links: Vec<Link>,
    /// The links of the second dot, and of its large operand.
    pub(super) dot: usize,
    pub(super) weights: usize,
    /// The links that are needed outside the chain. The first is the second dot, or its transposition.
    pub(super) outputs: Vec<usize>,
    /// The size of each axis.
    pub(super) sizes: Dims,
    /// The axis that the second dot sums over.
    pub(super) key_axis: usize,
}

/// The dimensions of a dot's operand that appear in its result, each with its place there.
pub(super) fn kept_dims(dot: &Dot, ranks: [usize; 2], side: usize) -> Vec<(usize, usize)> {
    let (batch, contracting) = [(&dot.lhs_batch, &dot.lhs_contracting), (&dot.rhs_batch, &dot.rhs_contracting)][side];
    let first_free = if side == 0 { batch.len() } else { ranks[0] - dot.lhs_contracting.len() };
    let free = (0..ranks[side]).filter(|dim| !batch.contains(dim) && !contracting.contains(dim));
    batch.iter().copied().zip(0..).chain(free.zip(first_free..)).collect()
}

/// Whether `large` has so many more elements than `small` that it is worth keeping out of memory.
pub(super) fn dwarfs(large: &Instruction, small: &Instruction) -> bool {
    large.array().element_count() / 2 >= small.array().element_count()
}

pub(super) struct Finder<'c> {
    pub(super) computation: &'c Computation,
    /// The op of each computation that is a simple combiner.
    combiners: &'c [Option<BinaryOp>],
    pub(super) chain: Chain,
    visits: usize,
}

impl Chain {
    pub(super) fn score_count(&self) -> usize {
        self.sizes.iter().product()
    }

    pub(super) fn runs_along(&self, link: usize, axis: usize) -> bool {
        self.links[link].axes.contains(&Some(axis))
    }

    /// The link of an operand, unless `link` is an input.
    pub(super) fn operand(&self, link: usize, at: usize) -> Option<usize> {
        Some(self.links[link].operands.as_ref()?[at])
    }

    /// The link of the second dot's small operand.
    pub(super) fn values(&self) -> usize {
        let mut operands = self.links[self.dot].operands.iter().flatten().copied();
        operands.find(|&link| link != self.weights).expect("a dot has two operands")
    }

    pub(super) fn is_first_dot(&self, link: usize) -> bool {
        self.links[link].has_scores && matches!(self.links[link].op, Op::Dot(_))
    }

    /// The op and the operand of a reduction over the keys.
    pub(super) fn reduction(&self, link: usize) -> Option<(BinaryOp, usize)> {
        let (op, operand) = (self.links[link].combiner?, self.operand(link, 0)?);
        (self.runs_along(operand, self.key_axis) && !self.runs_along(link, self.key_axis)).then_some((op, operand))
    }

    /// The links that `wanted` are computed from, and those themselves, in order. The operands of a link for which
    /// `is_given` holds are not needed.
    pub(super) fn needed_for(&self, wanted: &[usize], is_given: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut is_needed: Vec<bool> = (0..self.links.len()).map(|link| wanted.contains(&link)).collect();
        for link in (0..self.links.len()).rev() {
            if is_needed[link] && !is_given(link) {
                self.links[link].operands.iter().flatten().for_each(|&operand| is_needed[operand] = true);
            }
        }
        (0..self.links.len()).filter(|&link| is_needed[link]).collect()
    }
}

fn dot_operand_axes(dot: &Dot, ranks: [usize; 2], side: usize, of_result: &Axes) -> Axes {
    let mut axes: Axes = std::iter::repeat_n(None, ranks[side]).collect();
    kept_dims(dot, ranks, side).into_iter().for_each(|(dim, place)| axes[dim] = of_result[place]);
    axes
}

/// The axes of an array of dimensions `to`, which is one of dimensions `from` with other dimensions of size 1.
pub(super) fn reshaped_axes(from: &[usize], axes: &Axes, to: &[usize]) -> Option<Axes> {
    let mut long = from.iter().zip(axes).filter(|(size, _)| **size > 1);
    let axis = |size: &usize| match size {
        1 => Some(None),
        _ => long.next().filter(|(other, _)| *other == size).map(|(_, &axis)| axis),
    };
    to.iter().map(axis).collect()
}

impl<'c> Finder<'c> {
    /// Finds the chain that ends in the dot `id`, whose operand at `side` is the large one.
    pub(super) fn find(
        computation: &'c Computation,
        id: InstrId,
        side: usize,
        combiners: &'c [Option<BinaryOp>],
    ) -> Option<Self> {
        let Instruction { op: Op::Dot(dot), operands, .. } = &computation[id] else { return None };
        let &[key_axis] = &[&dot.lhs_contracting, &dot.rhs_contracting][side][..] else { return None };
        let sizes = Dims::from_slice(computation[operands[side]].array().dims());
        let own: Axes = (0..sizes.len()).map(|axis| (sizes[axis] > 1).then_some(axis)).collect();
        let chain = Chain { links: Vec::new(), dot: 0, weights: 0, outputs: Vec::new(), sizes, key_axis };
        let mut finder = Self { computation, combiners, chain, visits: 0 };
        finder.chain.weights = finder.follow(operands[side], own)?;
        finder.chain.dot = finder.add_last_dot(id, side, finder.chain.weights)?;
        let chain = &finder.chain;
        let normalizes =
            (0..chain.links.len()).any(|link| chain.links[link].has_scores && chain.reduction(link).is_some());
        normalizes.then_some(finder)
    }

    /// Adds a dot whose operand at `side` is the link `large`, and makes it an output. Returns `None` unless its other
    /// operand and its result are much smaller.
    pub(super) fn add_last_dot(&mut self, id: InstrId, side: usize, large: usize) -> Option<usize> {
        let instruction = &self.computation[id];
        let Op::Dot(dot) = &instruction.op else { return None };
        let [weights, values] = [side, 1 - side].map(|side| &self.computation[instruction.operands[side]]);
        if !(dwarfs(weights, values) && dwarfs(weights, instruction) && instruction.array().element_type().is_float()) {
            return None;
        }
        let ranks = [0, 1].map(|side| self.computation[instruction.operands[side]].array().rank());
        let (own, contracting) = (&self.chain.links[large].axes, [&dot.lhs_contracting, &dot.rhs_contracting]);
        let mut axes: Axes = std::iter::repeat_n(None, instruction.array().rank()).collect();
        kept_dims(dot, ranks, side).into_iter().for_each(|(dim, place)| axes[place] = own[dim]);
        let mut of_values = dot_operand_axes(dot, ranks, 1 - side, &axes);
        contracting[side].iter().zip(contracting[1 - side]).for_each(|(&dim, &other)| of_values[other] = own[dim]);
        let mut operands =
            SmallVec::from_slice(&[large, self.push(instruction.operands[1 - side], of_values, None, false)]);
        operands.rotate_left(side);
        let link = self.push(id, axes, Some(operands), false);
        self.chain.outputs.push(link);
        Some(link)
    }

    pub(super) fn push(
        &mut self,
        id: InstrId,
        axes: Axes,
        operands: Option<SmallVec<[usize; 3]>>,
        has_scores: bool,
    ) -> usize {
        let instruction = &self.computation[id];
        let combiner = operands.as_ref().and_then(|_| self.combiners[instruction.op.callees().next()?.index()]);
        // An input's op is never looked at, and that of a constant would keep its bytes alive.
        let op = if operands.is_some() { instruction.op.clone() } else { Op::Parameter { number: 0 } };
        self.chain.links.push(Link {
            id,
            op,
            shape: instruction.array().clone(),
            axes,
            operands,
            combiner,
            has_scores,
        });
        self.chain.links.len() - 1
    }

    /// Adds the array `id` to the chain, with all that it is computed from, and returns its link.
    pub(super) fn follow(&mut self, id: InstrId, axes: Axes) -> Option<usize> {
        if let Some(known) = self.chain.links.iter().position(|link| link.id == id && link.axes == axes) {
            return Some(known);
        }
        self.visits += 1;
        if self.visits > MAX_LINKS {
            return None;
        }
        let instruction = &self.computation[id];
        let Some(of_operands) = self.operand_axes(instruction, &axes) else {
            return Some(self.push(id, axes, None, false));
        };
        let is_dot = matches!(instruction.op, Op::Dot(_));
        let mut operands = SmallVec::new();
        for (&operand, axes) in instruction.operands.iter().zip(of_operands) {
            operands.push(if is_dot { self.push(operand, axes, None, false) } else { self.follow(operand, axes)? });
        }
        let has_scores = is_dot || operands.iter().any(|&operand: &usize| self.chain.links[operand].has_scores);
        Some(self.push(id, axes, Some(operands), has_scores))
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
            Op::Reshape => vec![reshaped_axes(instruction.array().dims(), axes, operand(0)?.dims())?],
            Op::Reduce { dimensions, combiner } => {
                let (dims, mut of_operand) = (operand(0)?.dims(), axes.clone());
                self.combiners[combiner.index()]?;
                for dim in (0..dims.len()).filter(|dim| dimensions.contains(dim)) {
                    if dims[dim] != 1 && (dims[dim] != sizes[key_axis] || of_operand.contains(&Some(key_axis))) {
                        return None;
                    }
                    of_operand.insert(dim, (dims[dim] != 1).then_some(key_axis));
                }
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
