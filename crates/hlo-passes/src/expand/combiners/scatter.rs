//! `scatter`: one loop over the elements of the updates, window after window.

use hlo_ir::{Direction, ElementType, Scatter};

use super::{Grid, call_if, flatten, load, load_each, other_dims, store_each};
use crate::expand::build::counted_loop;
use crate::node::Node;

pub(super) fn expand<'e>(scatter: &Scatter, operands: &[Node<'e>]) -> Vec<Node<'e>> {
    let count = operands.len() / 2;
    let [target, indices, updates] = [0, count, count + 1].map(|position| operands[position].array());
    if updates.element_count() == 0 {
        return operands[..count].to_vec();
    }
    let (target_strides, index_dims) = (target.strides(), other_dims(indices.rank(), &[scatter.index_vector_dim]));
    let vector_stride = indices.strides().get(scatter.index_vector_dim).copied().unwrap_or(0);

    // Where each window starts in the indices, in the updates and, along the batching dimensions, in the target.
    let index_starts = Grid::along(&indices, &index_dims);
    let update_starts = Grid::along(&updates, &other_dims(updates.rank(), &scatter.update_window_dims));
    let batch_stride = |dim: usize| {
        let batch = scatter.scatter_indices_batching_dims.iter().position(|&batching| batching == dim);
        batch.map_or(0, |batch| target_strides[scatter.input_batching_dims[batch]])
    };
    let batch_starts = Grid(index_dims.iter().map(|&dim| (indices.dims()[dim], batch_stride(dim))).collect());

    // Where the elements of a window lie from its start.
    let window_dims =
        other_dims(target.rank(), &[&scatter.inserted_window_dims[..], &scatter.input_batching_dims].concat());
    let mut window_sizes = vec![1; target.rank()];
    window_dims
        .iter()
        .zip(&scatter.update_window_dims)
        .for_each(|(&dim, &from)| window_sizes[dim] = updates.dims()[from]);
    let in_updates = Grid::along(&updates, &scatter.update_window_dims);
    let in_target = Grid(window_dims.iter().map(|&dim| (window_sizes[dim], target_strides[dim])).collect());

    let mut state = counted_loop(updates.element_count(), &flatten(operands), |step, state| {
        let (targets, indices, updates) = (&state[..count], state[count], &state[count + 1..]);
        // A grid's offsets repeat, so `step` also serves as the position within the window.
        let window = step / in_updates.element_count() as f64;
        let mut offset = batch_starts.offset(window) + in_target.offset(step);
        let mut fits = step.emitter().scalar(ElementType::Pred, 1.0);
        for (component, &dim) in scatter.scatter_dims_to_operand_dims.iter().enumerate() {
            let start = load(indices, index_starts.offset(window) + (component * vector_stride) as f64)
                .convert(ElementType::S64);
            let last_start = (target.dims()[dim] - window_sizes[dim]) as f64;
            fits = fits & start.compare(Direction::Ge, 0.0) & start.compare(Direction::Le, last_start);
            offset = offset + start * target_strides[dim] as f64;
        }
        let (old, new) =
            (load_each(targets, offset), load_each(updates, update_starts.offset(window) + in_updates.offset(step)));
        // A window that does not fit writes back what it has read.
        let combined = call_if(fits, scatter.combiner, &[&old[..], &new].concat(), &old);
        [&store_each(targets, offset, &combined), &state[count..]].concat()
    });
    state.truncate(count);
    state
}
