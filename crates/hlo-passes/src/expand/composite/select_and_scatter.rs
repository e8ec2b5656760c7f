//! Expands `select-and-scatter`. A `reduce-window` finds the position that each window selects, and the window's
//! element of the source is then combined into that position.

use hlo_ir::{ArrayShape, ComputationId, Dims, Direction, Op, PadDim, Scatter, Shape, WindowDim};

use crate::expand::build::{index_type, inline, scalar_shapes};
use crate::expand::on_arrays::{apply_elementwise, is_elementwise};
use crate::node::Node;

/// The position that is given to padding. No real element has it, and a scatter drops it.
const NOWHERE: f64 = -1.0;

pub(crate) fn expand<'e>(
    window: &[WindowDim],
    select: ComputationId,
    scatter: ComputationId,
    operands: &[Node<'e>],
) -> Node<'e> {
    let (operand, source, init) = (operands[0], operands[1], operands[2]);
    let (emitter, dims) = (operand.emitter(), operand.dims());
    let (count, source_count) = (operand.array().element_count(), source.array().element_count());
    if count == 0 || source_count == 0 {
        return init.splat(&dims);
    }
    let positions = emitter.iota(ArrayShape::new(index_type(count), &[count]), 0).reshape(&dims);
    let chosen = choose(window, select, operand, positions, &source.dims());
    let combiner = emitter.callee(scatter);
    if let Some(tile) = tile_sizes(window, &source.dims()).filter(|_| is_elementwise(&combiner)) {
        let is_chosen = spread(chosen, &tile, window, &dims).compare(Direction::Eq, positions);
        let combined = apply_elementwise(emitter, &combiner, &[init, spread(source, &tile, window, &dims)]);
        return is_chosen.select(combined[0], init);
    }
    let op = Op::Scatter(Box::new(Scatter {
        update_window_dims: Dims::new(),
        inserted_window_dims: Dims::from_slice(&[0]),
        scatter_dims_to_operand_dims: Dims::from_slice(&[0]),
        input_batching_dims: Dims::new(),
        scatter_indices_batching_dims: Dims::new(),
        index_vector_dim: 1,
        indices_are_sorted: false,
        unique_indices: false,
        combiner: scatter,
    }));
    let target = init.splat(&[count]);
    let flat = [target, chosen.reshape(&[source_count, 1]), source.reshape(&[source_count])];
    emitter.push(op, &flat, target.shape()).reshape(&dims)
}

/// The position that each window selects, visiting its elements in order.
fn choose<'e>(
    window: &[WindowDim],
    select: ComputationId,
    operand: Node<'e>,
    positions: Node<'e>,
    window_counts: &[usize],
) -> Node<'e> {
    let emitter = operand.emitter();
    let select = emitter.callee(select);
    let types = [operand.element_type(), positions.element_type()];
    let combiner = emitter.computation(&scalar_shapes(&types.repeat(2)), |inner, parameters| {
        let (best, best_position, next, next_position) = (parameters[0], parameters[1], parameters[2], parameters[3]);
        let is_preferred = best_position.compare(Direction::Ne, NOWHERE) & inline(inner, &select, &[best, next]);
        let stays = is_preferred | next_position.compare(Direction::Eq, NOWHERE);
        inner.tuple(&[stays.select(best, next), stays.select(best_position, next_position)])
    });
    let op = Op::ReduceWindow { window: window.to_vec(), combiner };
    let shape = Shape::tuple(types.map(|element_type| Shape::array(element_type, window_counts)));
    emitter.push(op, &[operand, positions, operand.like(0.0), positions.like(NOWHERE)], shape).element(1)
}

/// The size of the tiles that cut the padded operand so that each holds one window, unless windows overlap.
fn tile_sizes(window: &[WindowDim], window_counts: &[usize]) -> Option<Dims> {
    let tile_size = |(dim, &count): (&WindowDim, &usize)| {
        let extent = dim.size.saturating_sub(1) * dim.window_dilation + 1;
        let size = if count == 1 { extent } else { dim.stride };
        (dim.base_dilation == 1 && extent <= size).then_some(size)
    };
    window.iter().zip(window_counts).map(tile_size).collect()
}

/// Repeats each window's value over its tile, giving an array of `dims`. Elements in no tile get `NOWHERE`.
fn spread<'e>(values: Node<'e>, tile: &[usize], window: &[WindowDim], dims: &[usize]) -> Node<'e> {
    let (mut split_dims, mut window_dims, mut tiled_dims) = (Dims::new(), Dims::new(), Dims::new());
    for (&count, &size) in values.dims().iter().zip(tile) {
        window_dims.push(split_dims.len());
        split_dims.push(count);
        if size > 1 {
            split_dims.push(size);
        }
        tiled_dims.push(count * size);
    }
    let tiled = values.broadcast(&split_dims, &window_dims).reshape(&tiled_dims);
    let padding: Vec<_> = (0..dims.len())
        .map(|dim| {
            let low = -window[dim].pad_low;
            PadDim { low, high: dims[dim] as i64 - tiled_dims[dim] as i64 - low, interior: 0 }
        })
        .collect();
    if padding.iter().all(|dim| *dim == PadDim::default()) { tiled } else { tiled.pad(NOWHERE, padding) }
}
