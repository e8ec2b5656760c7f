//! The rule of each op.

use hlo_indexing::{gcd, may_be_reordered};
use hlo_ir::{
    BinaryOp, Computation, Convolution, Dot, ElementType, Gather, InstrId, Op, RngAlgorithm, Scatter, WindowDim,
};

use super::Role::{self, Parallel, Reduced, Shifted, Whole};
use super::{Factor, Rule, custom};
use crate::Result;
use crate::graph::{Graph, Kind, Node};

/// Each piece of a concatenation along a divided dimension costs a pass over the result.
const MAX_SHIFTED_PIECES: usize = 8;

/// A rule in the making, with the dimensions of the operands and then of the results.
struct Table<'g> {
    rule: Rule,
    dims: Vec<&'g [usize]>,
    /// The number of the first result.
    result: usize,
}

pub(crate) fn of(graph: &Graph<'_>, node: &Node<'_>) -> Result<Rule> {
    let dims: Vec<_> = node.arrays().map(|value| graph.values[value].dims()).collect();
    let has_empty_array = dims.iter().any(|dims| dims.contains(&0));
    let mut table = Table { rule: Rule::new(dims.iter().map(|dims| dims.len())), dims, result: node.operands.len() };
    match &node.kind {
        Kind::Copy => table.leading(usize::MAX),
        Kind::Border { manual, is_entry } => {
            let [outer, inner] = if *is_entry { [0, 1] } else { [1, 0] };
            for (dim, axes) in manual.iter().enumerate() {
                table.rule.add(graph.grid.count(axes), Parallel, [(outer, dim)]);
                table.rule.add(table.dims[inner][dim], Parallel, [(outer, dim), (inner, dim)]);
            }
        }
        Kind::Concatenate { dimension, ranges } => {
            let is_short = ranges.len() <= MAX_SHIFTED_PIECES && !has_empty_array;
            table.each_dim(|dim| {
                if dim != *dimension {
                    Parallel
                } else if is_short {
                    Shifted
                } else {
                    Whole
                }
            });
        }
        Kind::Op if !has_empty_array || hlo_indexing::is_elementwise(&node.source.0.op) => table.op(graph, node)?,
        _ => {}
    }
    Ok(table.rule)
}

/// The commutative op that a combiner applies to its two parameters, if it does nothing else.
pub(crate) fn reducing_op(combiner: &Computation) -> Option<BinaryOp> {
    let uncopied = |mut id: InstrId| {
        while matches!(&combiner[id].op, Op::CustomCall(call) if call.is_identity()) {
            id = combiner[id].operands[0];
        }
        id
    };
    let root = &combiner[uncopied(combiner.root())];
    let (&Op::Binary(op), &[first, second]) = (&root.op, combiner.parameters()) else { return None };
    let operands = [0, 1].map(|side| uncopied(root.operands[side]));
    let has_identity = root.array().element_type() != ElementType::F8E8M0FNU;
    ((operands == [first, second] || operands == [second, first]) && may_be_reordered(op) && has_identity).then_some(op)
}

impl Table<'_> {
    fn op(&mut self, graph: &Graph<'_>, node: &Node<'_>) -> Result<()> {
        let (result, rank) = (self.result, self.dims.first().map_or(0, |dims| dims.len()));
        let element_type = || graph.values[node.operands[0]].array().element_type();
        // One element is read from the device that has it by adding it to the zeros of the others.
        let picked = || (element_type() != ElementType::F8E8M0FNU).then_some(Reduced);
        match &node.source.0.op {
            Op::BitcastConvert => self.leading(rank),
            op if hlo_indexing::is_elementwise(op) => self.leading(usize::MAX),
            Op::StochasticConvert | Op::Map { .. } | Op::Iota { .. } | Op::AddDependency => self.leading(usize::MAX),
            Op::OptBarrier => (0..result).for_each(|array| self.alike(&[array, result + array], |_| Parallel)),
            Op::Collective(collective) if !collective.is_start => {
                for array in 0..result {
                    for dim in (0..self.dims[array].len()).filter(|&dim| collective.dimension != Some(dim)) {
                        // An all-to-all of several operands gives each result from a different operand.
                        if collective.kind != hlo_ir::CollectiveKind::AllToAll || result == 1 {
                            self.add(Parallel, [(result + array, dim), (array, dim)]);
                        }
                    }
                }
            }
            Op::Broadcast { dimensions } => {
                for dim in 0..self.dims[1].len() {
                    let source = dimensions.iter().position(|&place| place == dim).map(|source| (0, source));
                    self.add(Parallel, [(1, dim)].into_iter().chain(source));
                }
            }
            Op::Transpose { permutation } => permutation
                .iter()
                .enumerate()
                .for_each(|(dim, &source)| _ = self.add(Parallel, [(1, dim), (0, source)])),
            Op::Reshape => self.reshape(),
            Op::Reverse { dimensions } => {
                self.each_dim(|dim| if dimensions.contains(&dim) { Shifted } else { Parallel })
            }
            Op::Slice(_) | Op::DynamicSlice => {
                for dim in 0..rank {
                    let places = [(result, dim), (0, dim)];
                    match (self.dims[result][dim], picked()) {
                        (size, _) if size == self.dims[0][dim] => _ = self.add(Parallel, places),
                        (1, Some(role)) => _ = self.add(role, [(0, dim)]),
                        _ if result == 1 && matches!(node.source.0.op, Op::Slice(_)) => _ = self.add(Shifted, places),
                        _ => {}
                    }
                }
            }
            Op::DynamicUpdateSlice => {
                for dim in 0..rank {
                    match self.dims[0][dim] == self.dims[1][dim] {
                        true => _ = self.add(Parallel, [(result, dim), (0, dim), (1, dim)]),
                        false => _ = self.add(Shifted, [(result, dim), (0, dim)]),
                    }
                }
            }
            Op::Pad(padding) => {
                for (dim, padding) in padding.iter().enumerate() {
                    self.window(&padding.as_window(), [(result, dim), (0, dim)]);
                }
            }
            Op::Gather(gather) => self.gather(gather, picked()),
            Op::Scatter(scatter) => self.scatter(scatter, reducing_op(&graph.module[scatter.combiner]).is_some()),
            Op::Reduce { dimensions, .. } => {
                let (count, mut kept) = (result / 2, 0..);
                for dim in 0..rank {
                    let inputs = (0..count).map(|array| (array, dim));
                    match (!dimensions.contains(&dim)).then(|| kept.next()).flatten() {
                        Some(at) => _ = self.add(Parallel, inputs.chain((0..count).map(|array| (result + array, at)))),
                        None => _ = self.add(Reduced, inputs),
                    }
                }
            }
            Op::ReduceWindow { window, .. } => {
                for (dim, window) in window.iter().enumerate() {
                    self.window(window, (result..self.dims.len()).chain(0..result / 2).map(|array| (array, dim)));
                }
            }
            Op::SelectAndScatter { window, scatter, .. } => {
                for (dim, window) in window.iter().enumerate() {
                    let is_plain = *window == WindowDim { stride: window.stride, ..WindowDim::of_size(window.size) };
                    let role = match is_plain && reducing_op(&graph.module[*scatter]).is_some() {
                        _ if *window == WindowDim::of_size(1) => Parallel,
                        true => Shifted,
                        false => Whole,
                    };
                    self.add(role, [(result, dim), (0, dim), (1, dim)]);
                }
            }
            Op::Dot(dot) => self.dot(dot),
            Op::Convolution(convolution) => self.convolution(convolution),
            &Op::Sort { dimension, .. } => {
                let has_batch = self.dims[0].iter().product::<usize>() > self.dims[0][dimension];
                self.each_dim(|dim| if dim == dimension { Whole } else { Parallel });
                self.rule
                    .factors
                    .iter_mut()
                    .filter(|factor| factor.role == Whole)
                    .for_each(|factor| factor.propagates = has_batch);
            }
            &Op::TopK { k, .. } => {
                self.leading(rank - 1);
                if let Some(row) = self.add(Reduced, [(0, rank - 1)]) {
                    (row.must_divide, row.min_part_size) = (true, k);
                }
            }
            Op::Fft { lengths, .. } => {
                let is_resized = self.dims[0] != self.dims[1];
                self.leading(rank - lengths.len());
                for dim in rank - lengths.len()..rank - usize::from(is_resized) {
                    self.add(Whole, [(1, dim), (0, dim)]);
                }
            }
            Op::Cholesky { .. } => self.each_dim(|dim| if dim + 2 < rank { Parallel } else { Whole }),
            Op::TriangularSolve(solve) => {
                self.leading(rank - 2);
                let independent = if solve.left_side { rank - 1 } else { rank - 2 };
                self.add(Parallel, [(2, independent), (1, independent)]);
            }
            &Op::BatchNorm { feature_index, .. } => {
                let feature = |array: usize| (array, if self.dims[array].len() == rank { feature_index } else { 0 });
                self.add(Parallel, (0..self.dims.len()).map(feature).collect::<Vec<_>>());
            }
            // Philox fills its result in order, 16 bytes from each value of its counter.
            Op::RngBitGenerator(RngAlgorithm::Philox | RngAlgorithm::Default) if !self.dims[2].is_empty() => {
                let bits = graph.values[node.results[1]].array();
                let row_bytes = self.dims[2][1..].iter().product::<usize>() * bits.element_type().size_bytes().max(4);
                if let Some(rows) = self.add(Parallel, [(2, 0)]) {
                    rows.part_multiple = 16 / gcd(16, row_bytes as i64) as usize;
                }
            }
            Op::CustomCall(call) if call.is_top_k() => self.leading(rank - 1),
            Op::CustomCall(call) if call.is_allocation() => self.leading(usize::MAX),
            Op::CustomCall(call) if custom::is_partitioned_callback(call) => {
                for place in (0..result)
                    .flat_map(|array| (0..self.dims[array].len()).map(move |dim| (array, dim)))
                    .collect::<Vec<_>>()
                {
                    self.add(Parallel, [place]).into_iter().for_each(|factor| factor.must_divide = true);
                }
            }
            Op::CustomCall(_) => {
                if let Some(rule) = custom::of(node.source.0, &self.dims, result)? {
                    self.rule = rule;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Adds a factor of the size of the first of `places`. It leaves out the places that have one element.
    fn add(&mut self, role: Role, places: impl IntoIterator<Item = (usize, usize)>) -> Option<&mut Factor> {
        let mut places = places.into_iter().peekable();
        let &(array, dim) = places.peek()?;
        self.rule.add(self.dims[array][dim], role, places.filter(|&(array, dim)| self.dims[array][dim] > 1))
    }

    /// Gives a factor to each dimension of `arrays`, which have one rank.
    fn alike(&mut self, arrays: &[usize], role: impl Fn(usize) -> Role) {
        for dim in 0..self.dims[arrays[0]].len() {
            self.add(role(dim), arrays.iter().map(|&array| (array, dim)));
        }
    }

    fn each_dim(&mut self, role: impl Fn(usize) -> Role) {
        self.alike(&Vec::from_iter((0..self.dims.len()).rev()), role);
    }

    /// Gives a factor to each of the first `count` dimensions that all arrays have, scalars aside.
    fn leading(&mut self, count: usize) {
        let arrays: Vec<_> = (0..self.dims.len()).filter(|&array| !self.dims[array].is_empty()).collect();
        let has_scalar_result = self.dims[self.result..].iter().any(|dims| dims.is_empty());
        let shared = arrays.iter().map(|&array| self.dims[array].len()).min().filter(|_| !has_scalar_result);
        for dim in 0..shared.unwrap_or(0).min(count) {
            self.add(Parallel, arrays.iter().map(|&array| (array, dim)));
        }
    }

    /// Adds the factor of a window that slides along `places`, of which the first is in the result.
    fn window(&mut self, window: &WindowDim, places: impl IntoIterator<Item = (usize, usize)>) {
        self.add(if *window == WindowDim::of_size(1) { Parallel } else { Shifted }, places);
    }

    /// Walks both shapes from the major end, and makes a factor of what the current dimensions have in common. Where they
    /// have nothing in common, no factor is shared until both shapes reach the same position again.
    fn reshape(&mut self) {
        let (mut next, mut done) = ([0; 2], [1usize; 2]);
        let mut left = [1; 2];
        while done[0] < self.dims[0].iter().product() || done[1] < done[0] {
            for side in 0..2 {
                while left[side] == 1 && next[side] < self.dims[side].len() {
                    (left[side], next[side]) = (self.dims[side][next[side]], next[side] + 1);
                }
            }
            let shared = gcd(left[0] as i64, left[1] as i64) as usize;
            if done[0] == done[1] && shared > 1 {
                self.rule.add(shared, Parallel, [(0, next[0] - 1), (1, next[1] - 1)]);
                (left, done) = (left.map(|left| left / shared), done.map(|done| done * shared));
            } else {
                let side = usize::from(done[1] < done[0]);
                self.rule.add(left[side], Whole, [(side, next[side] - 1)]);
                (done[side], left[side]) = (done[side] * left[side], 1);
            }
        }
    }

    fn dot(&mut self, dot: &Dot) {
        let mut next = 0..;
        for ((&lhs, &rhs), dim) in dot.lhs_batch.iter().zip(&dot.rhs_batch).zip(&mut next) {
            self.add(Parallel, [(2, dim), (0, lhs), (1, rhs)]);
        }
        for (side, bound) in
            [[&dot.lhs_batch, &dot.lhs_contracting], [&dot.rhs_batch, &dot.rhs_contracting]].into_iter().enumerate()
        {
            let free = (0..self.dims[side].len()).filter(|dim| !bound.iter().any(|dims| dims.contains(dim)));
            free.zip(&mut next).for_each(|(source, dim)| _ = self.add(Parallel, [(2, dim), (side, source)]));
        }
        dot.lhs_contracting
            .iter()
            .zip(&dot.rhs_contracting)
            .for_each(|(&lhs, &rhs)| _ = self.add(Reduced, [(0, lhs), (1, rhs)]));
    }

    fn convolution(&mut self, convolution: &Convolution) {
        let &Convolution { input_batch, input_feature, output_batch, output_feature, .. } = convolution;
        let outputs = [(1, convolution.kernel_output_feature), (2, output_feature)];
        let groups = [(convolution.batch_group_count, input_batch), (convolution.feature_group_count, input_feature)];
        for (count, dim) in groups {
            self.rule.add(count, Parallel, outputs.into_iter().chain([(0, dim)]));
        }
        self.rule.add(self.dims[2][output_batch], Parallel, [(0, input_batch), (2, output_batch)]);
        for (at, window) in convolution.window.iter().enumerate() {
            let [input, kernel, output] =
                [&convolution.input_spatial, &convolution.kernel_spatial, &convolution.output_spatial]
                    .map(|dims| dims[at]);
            // In the gradient of a kernel, the window is about as large as the image.
            if self.dims[2][output] >= window.size || window.reversed || window.base_dilation > 1 {
                self.window(window, [(2, output), (0, input)]);
            } else if let Some(taps) = self.add(Reduced, [(1, kernel), (0, input)]) {
                taps.must_divide = true;
            }
        }
        let kernel_input = convolution.kernel_input_feature;
        self.rule.add(self.dims[1][kernel_input], Reduced, [(0, input_feature), (1, kernel_input)]);
        self.rule.add(self.dims[2][output_feature] / (groups[0].0 * groups[1].0), Parallel, outputs);
    }

    fn gather(&mut self, gather: &Gather, picked: Option<Role>) {
        let of_indices = (0..self.dims[1].len()).filter(|&dim| dim != gather.index_vector_dim);
        for (dim, source) in (0..self.dims[2].len()).filter(|dim| !gather.offset_dims.contains(dim)).zip(of_indices) {
            let paired = gather.start_indices_batching_dims.iter().position(|&batching| batching == source);
            let in_operand = paired.map(|at| (0, gather.operand_batching_dims[at]));
            self.add(Parallel, [(2, dim), (1, source)].into_iter().chain(in_operand));
        }
        let mut offset_dims = gather.offset_dims.iter();
        for dim in (0..self.dims[0].len()).filter(|dim| !gather.operand_batching_dims.contains(dim)) {
            let in_result = if gather.collapsed_slice_dims.contains(&dim) { None } else { offset_dims.next() };
            match (in_result, picked) {
                (Some(&at), _) if gather.slice_sizes[dim] == self.dims[0][dim] => {
                    _ = self.add(Parallel, [(2, at), (0, dim)])
                }
                (_, Some(role)) if gather.slice_sizes[dim] == 1 && gather.start_index_map.contains(&dim) => {
                    _ = self.add(role, [(0, dim)])
                }
                _ => {}
            }
        }
    }

    fn scatter(&mut self, scatter: &Scatter, is_reducing: bool) {
        let (indices, result) = (self.result / 2, self.result);
        let targets = |dim: usize| (result..result + indices).chain(0..indices).map(move |array| (array, dim));
        let updates = |dim: usize| (indices + 1..result).map(move |array| (array, dim));
        let of_indices = (0..self.dims[indices].len()).filter(|&dim| dim != scatter.index_vector_dim);
        let of_updates = (0..self.dims[indices + 1].len()).filter(|dim| !scatter.update_window_dims.contains(dim));
        for (dim, source) in of_updates.zip(of_indices) {
            let places = updates(dim).chain([(indices, source)]);
            match scatter.scatter_indices_batching_dims.iter().position(|&batching| batching == source) {
                Some(at) => _ = self.add(Parallel, places.chain(targets(scatter.input_batching_dims[at]))),
                None => _ = self.add(if is_reducing { Reduced } else { Whole }, places),
            }
        }
        let mut window_dims = scatter.update_window_dims.iter();
        for dim in (0..self.dims[0].len()).filter(|dim| !scatter.input_batching_dims.contains(dim)) {
            let in_updates =
                if scatter.inserted_window_dims.contains(&dim) { None } else { window_dims.next().copied() };
            let window = in_updates.map_or(1, |at| self.dims[indices + 1][at]);
            match in_updates {
                Some(at) if window == self.dims[0][dim] => _ = self.add(Parallel, targets(dim).chain(updates(at))),
                _ if window == 1 && scatter.scatter_dims_to_operand_dims.contains(&dim) => {
                    _ = self.add(Shifted, targets(dim))
                }
                _ => _ = self.add(Whole, targets(dim)),
            }
        }
    }
}
