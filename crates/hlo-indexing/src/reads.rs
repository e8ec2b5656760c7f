//! For each op, the elements of its operands that one element of its result is made from.
//!
//! Windows must have no padding, base dilation or reversal, and no operand may be empty.

use hlo_ir::{Computation, Convolution, Dims, Dot, Gather, InstrId, Instruction, Op, Scatter, WindowDim};
use smallvec::{SmallVec, smallvec};

use crate::{Index, Position, linearize};

/// A start index that is known only at run time: an element of an operand, to be clamped to `0..=max`.
pub struct RuntimeStart {
    pub operand: InstrId,
    pub position: Position,
    pub max: i64,
}

/// Whether a `concatenate` joins pieces of one shape into many short rows, as stacking the parts of complex numbers does.
/// On a CPU, one loop then computes all the pieces.
pub fn interleaves(computation: &Computation, instruction: &Instruction) -> bool {
    const MAX_ROW_LENGTH: usize = 16;
    const MIN_ROWS: usize = 64;
    // Pairs are interleaved with two shuffles, which pays even for one vector of them.
    const MIN_PAIRS: usize = 8;
    let Op::Concatenate { dimension } = instruction.op else { return false };
    let (outer, row) = instruction.array().dims().split_at(dimension);
    let length = |piece: InstrId| computation[piece].array().dims()[dimension];
    let row_length: usize = row.iter().product();
    row_length <= MAX_ROW_LENGTH
        && outer.iter().product::<usize>() >= if row_length == 2 { MIN_PAIRS } else { MIN_ROWS }
        && instruction.operands.iter().all(|&piece| length(piece) == length(instruction.operands[0]))
}

/// Whether each element of the result depends only on the same element of each operand, or on a scalar.
pub fn is_elementwise(op: &Op) -> bool {
    matches!(
        op,
        Op::Unary(_)
            | Op::Binary(_)
            | Op::Compare { .. }
            | Op::Select
            | Op::Clamp
            | Op::Fma
            | Op::Convert
            | Op::ReducePrecision { .. }
            | Op::BitcastConvert
    )
}

/// The extents of the loops that combine many elements into one, for the ops that have such loops.
pub fn reduced_extents(computation: &Computation, instruction: &Instruction) -> Option<Dims> {
    let dims = |operand: usize| computation[instruction.operands[operand]].array().dims();
    Some(match &instruction.op {
        Op::Reduce { dimensions, .. } => sorted(dimensions).iter().map(|&dim| dims(0)[dim]).collect(),
        Op::ReduceWindow { window, .. } => window.iter().map(|dim| dim.size).collect(),
        Op::Dot(dot) => sorted(&dot.lhs_contracting).iter().map(|&dim| dims(0)[dim]).collect(),
        Op::Convolution(convolution) => depth_dims(convolution).iter().map(|&(_, dim)| dims(1)[dim]).collect(),
        _ => return None,
    })
}

/// The operands and positions that the element at `position` reads, in operand order, for one value of the
/// `reduced` loops. Start indices are read through `start` instead.
///
/// The operands of `pad` and `concatenate` are read everywhere, also where the position lies outside them.
pub fn reads(
    computation: &Computation,
    instruction: &Instruction,
    position: &Position,
    reduced: &[Index],
    start: &mut impl FnMut(RuntimeStart) -> Index,
) -> SmallVec<[(InstrId, Position); 3]> {
    let operands = &instruction.operands;
    let dims = |operand: usize| computation[operands[operand]].array().dims();
    let scalar = || Position::from([]);
    let only = |position: Position| smallvec![(operands[0], position)];
    let with_inits = |position: Position| {
        let (inputs, inits) = operands.split_at(operands.len() / 2);
        inputs.iter().map(|&id| (id, position.clone())).chain(inits.iter().map(|&id| (id, scalar()))).collect()
    };
    let both = |[lhs, rhs]: [Position; 2]| smallvec![(operands[0], lhs), (operands[1], rhs)];
    let indices = || position.iter().cloned().enumerate();
    // An index into a dimension of one element matters only where it is zero.
    let unless_unit = |index: Index, size: usize| if size == 1 { Index::from(0) } else { index };
    match &instruction.op {
        Op::Constant(_) | Op::Iota { .. } => SmallVec::new(),
        Op::Reshape => only(reshape(position, instruction.array().dims(), dims(0))),
        Op::Broadcast { dimensions } => {
            only(dimensions.iter().zip(dims(0)).map(|(&dim, &size)| unless_unit(position[dim].clone(), size)).collect())
        }
        Op::Transpose { permutation } => only(place(position.len(), [(&permutation[..], &position[..])], &[])),
        Op::Reverse { dimensions } => {
            let flip = |(dim, index): (usize, Index)| match dimensions.contains(&dim) {
                true => index * -1 + (dims(0)[dim] as i64 - 1),
                false => index,
            };
            only(indices().map(flip).collect())
        }
        Op::Slice(slice) => {
            only(indices().map(|(dim, index)| index * slice[dim].stride as i64 + slice[dim].start as i64).collect())
        }
        Op::Pad(padding) => {
            let unpad = |(dim, index): (usize, Index)| {
                let step = (padding[dim].interior as i64).saturating_add(1);
                unless_unit((index + padding[dim].low.wrapping_neg()).div_floor(step), dims(0)[dim])
            };
            both([indices().map(unpad).collect(), scalar()])
        }
        Op::Concatenate { dimension } => {
            let mut offset = 0;
            let piece = |operand: usize| {
                let (mut shifted, size) = (position.to_vec(), dims(operand)[*dimension]);
                shifted[*dimension] = unless_unit(position[*dimension].clone() + -offset, size);
                offset += size as i64;
                (operands[operand], shifted.into())
            };
            (0..operands.len()).map(piece).collect()
        }
        Op::DynamicSlice => {
            only(offset_by_starts(position, instruction.array().dims(), dims(0), &operands[1..], start))
        }
        Op::Gather(gather) => only(gathered(gather, position, dims(0), (operands[1], dims(1).len()), start)),
        Op::Reduce { dimensions, .. } => with_inits(place(dims(0).len(), [(&sorted(dimensions), reduced)], position)),
        Op::ReduceWindow { window, .. } => {
            with_inits(indices().map(|(dim, index)| slide(&window[dim], index, &reduced[dim])).collect())
        }
        Op::Dot(dot) => both(contracted(dot, position, reduced, [dims(0).len(), dims(1).len()])),
        Op::Convolution(convolution) => both(convolved(convolution, position, reduced, [dims(0), dims(1)])),
        op => {
            assert!(is_elementwise(op), "{} cannot be fused", op.name());
            let same =
                |operand| (operands[operand], if dims(operand).is_empty() { scalar() } else { position.clone() });
            (0..operands.len()).map(same).collect()
        }
    }
}

/// Where a `dynamic-update-slice` or `scatter` puts the element at `position` of its update.
pub fn update_target(
    computation: &Computation,
    instruction: &Instruction,
    position: &Position,
    start: &mut impl FnMut(RuntimeStart) -> Index,
) -> Position {
    let operands = &instruction.operands;
    let dims = |operand: usize| computation[operands[operand]].array().dims();
    let Op::Scatter(scatter) = &instruction.op else {
        return offset_by_starts(position, dims(1), dims(0), &operands[2..], start);
    };
    let indices = operands.len() / 2;
    let gather = inverse_gather(scatter, dims(0).len(), dims(indices + 1));
    gathered(&gather, position, dims(0), (operands[indices], dims(indices).len()), start)
}

/// The gather that reads the elements that `scatter` writes.
pub fn inverse_gather(scatter: &Scatter, operand_rank: usize, update_dims: &[usize]) -> Gather {
    let mut window_sizes = scatter.update_window_dims.iter().map(|&dim| update_dims[dim]);
    let is_window = |dim| !scatter.inserted_window_dims.contains(&dim) && !scatter.input_batching_dims.contains(&dim);
    Gather {
        offset_dims: scatter.update_window_dims.clone(),
        collapsed_slice_dims: scatter.inserted_window_dims.clone(),
        start_index_map: scatter.scatter_dims_to_operand_dims.clone(),
        operand_batching_dims: scatter.input_batching_dims.clone(),
        start_indices_batching_dims: scatter.scatter_indices_batching_dims.clone(),
        index_vector_dim: scatter.index_vector_dim,
        slice_sizes: (0..operand_rank)
            .map(|dim| is_window(dim).then(|| window_sizes.next()).flatten().unwrap_or(1))
            .collect(),
        indices_are_sorted: false,
    }
}

fn sorted(dims: &[usize]) -> Dims {
    let mut dims = Dims::from_slice(dims);
    dims.sort_unstable();
    dims
}

/// A position of `rank` with each list of indices at its list of dimensions, and `others` in the gaps in order.
fn place<const N: usize>(rank: usize, placed: [(&[usize], &[Index]); N], others: &[Index]) -> Position {
    let mut others = others.iter();
    let index_of = |dim: usize| {
        let found = placed.iter().find_map(|(dims, indices)| Some(&indices[dims.iter().position(|&d| d == dim)?]));
        found.or_else(|| others.next()).expect("every dimension has an index").clone()
    };
    (0..rank).map(index_of).collect()
}

/// Dimensions are regrouped in the shortest runs of equal size, so that those which a reshape keeps pass unchanged.
fn reshape(position: &[Index], dims: &[usize], operand_dims: &[usize]) -> Position {
    let mut result = vec![Index::from(0); operand_dims.len()];
    let (mut at, mut operand_at) = (0, 0);
    loop {
        at += dims[at..].iter().take_while(|&&size| size == 1).count();
        operand_at += operand_dims[operand_at..].iter().take_while(|&&size| size == 1).count();
        if at == dims.len() {
            return result.into();
        }
        let (first, operand_first) = (at, operand_at);
        let (mut size, mut operand_size) = (1, 1);
        while at == first || size != operand_size {
            if size <= operand_size {
                (size, at) = (size * dims[at], at + 1);
            } else {
                (operand_size, operand_at) = (operand_size * operand_dims[operand_at], operand_at + 1);
            }
        }
        let mut offset = linearize(&position[first..at], &dims[first..at]);
        for dim in (operand_first + 1..operand_at).rev() {
            result[dim] = offset.rem_floor(operand_dims[dim] as i64);
            offset = offset.div_floor(operand_dims[dim] as i64);
        }
        result[operand_first] = offset;
    }
}

fn offset_by_starts(
    position: &[Index],
    slice_dims: &[usize],
    dims: &[usize],
    starts: &[InstrId],
    start: &mut impl FnMut(RuntimeStart) -> Index,
) -> Position {
    let offset = |(dim, index): (usize, &Index)| {
        let max = (dims[dim] - slice_dims[dim]) as i64;
        index.clone() + start(RuntimeStart { operand: starts[dim], position: Position::from([]), max })
    };
    position.iter().enumerate().map(offset).collect()
}

fn gathered(
    gather: &Gather,
    position: &[Index],
    dims: &[usize],
    (indices, indices_rank): (InstrId, usize),
    start: &mut impl FnMut(RuntimeStart) -> Index,
) -> Position {
    let batch_dims = (0..position.len()).filter(|dim| !gather.offset_dims.contains(dim));
    let batch: Vec<Index> = batch_dims.map(|dim| position[dim].clone()).collect();
    let indices_position = |component: usize| {
        place(indices_rank, [(&[gather.index_vector_dim], &[Index::from(component as i64)])], &batch)
    };
    let mut offset_dims = gather.offset_dims.iter();
    let index_of = |dim: usize| {
        if let Some(at) = gather.operand_batching_dims.iter().position(|&batching| batching == dim) {
            return indices_position(0)[gather.start_indices_batching_dims[at]].clone();
        }
        let offset_dim = if gather.collapsed_slice_dims.contains(&dim) { None } else { offset_dims.next() };
        let within_slice = offset_dim.map_or(Index::from(0), |&offset_dim| position[offset_dim].clone());
        let Some(component) = gather.start_index_map.iter().position(|&mapped| mapped == dim) else {
            return within_slice;
        };
        let max = (dims[dim] - gather.slice_sizes[dim].max(1)) as i64;
        within_slice + start(RuntimeStart { operand: indices, position: indices_position(component), max })
    };
    (0..dims.len()).map(index_of).collect()
}

fn slide(window: &WindowDim, index: Index, within_window: &Index) -> Index {
    index * window.stride as i64 + within_window.clone() * window.window_dilation as i64
}

fn contracted(dot: &Dot, position: &[Index], reduced: &[Index], [lhs_rank, rhs_rank]: [usize; 2]) -> [Position; 2] {
    let (batch, free) = position.split_at(dot.lhs_batch.len());
    let (lhs_free, rhs_free) = free.split_at(lhs_rank - batch.len() - reduced.len());
    let rank_of = |dim: &usize| dot.lhs_contracting.iter().filter(|other| *other < dim).count();
    let depth: Vec<Index> = dot.lhs_contracting.iter().map(|dim| reduced[rank_of(dim)].clone()).collect();
    [
        place(lhs_rank, [(&dot.lhs_batch, batch), (&dot.lhs_contracting, &depth)], lhs_free),
        place(rhs_rank, [(&dot.rhs_batch, batch), (&dot.rhs_contracting, &depth)], rhs_free),
    ]
}

/// The input and kernel dimensions that a convolution sums over, in the input's order in memory.
fn depth_dims(convolution: &Convolution) -> SmallVec<[(usize, usize); 4]> {
    let spatial = convolution.input_spatial.iter().copied().zip(convolution.kernel_spatial.iter().copied());
    let mut pairs: SmallVec<_> =
        spatial.chain([(convolution.input_feature, convolution.kernel_input_feature)]).collect();
    pairs.sort_unstable();
    pairs
}

fn convolved(
    conv: &Convolution,
    position: &[Index],
    reduced: &[Index],
    [input, kernel]: [&[usize]; 2],
) -> [Position; 2] {
    let (mut in_input, mut in_kernel) = (vec![Index::from(0); input.len()], vec![Index::from(0); kernel.len()]);
    for (&(_, kernel_dim), index) in depth_dims(conv).iter().zip(reduced) {
        in_kernel[kernel_dim] = index.clone();
    }
    for (dim, window) in conv.window.iter().enumerate() {
        let output = position[conv.output_spatial[dim]].clone();
        in_input[conv.input_spatial[dim]] = slide(window, output, &in_kernel[conv.kernel_spatial[dim]]);
    }
    let feature = &position[conv.output_feature];
    let group_start = |group_count: usize, grouped_size: usize| match group_count {
        1 => Index::from(0),
        _ => {
            feature.div_floor((kernel[conv.kernel_output_feature] / group_count) as i64)
                * (grouped_size / group_count) as i64
        }
    };
    in_input[conv.input_feature] =
        group_start(conv.feature_group_count, input[conv.input_feature]) + in_kernel[conv.kernel_input_feature].clone();
    in_input[conv.input_batch] =
        group_start(conv.batch_group_count, input[conv.input_batch]) + position[conv.output_batch].clone();
    in_kernel[conv.kernel_output_feature] = feature.clone();
    [in_input.into(), in_kernel.into()]
}
