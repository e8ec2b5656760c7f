//! `reduce` and `reduce-window`: a loop over the results, around a loop over the elements that each combines.

use hlo_ir::{ComputationId, PadDim, WindowDim};

use super::{Grid, flatten, load_each, other_dims, store_each};
use crate::expand::build::{call, counted_loop, parts};
use crate::node::Node;

pub(super) fn reduce<'e>(operands: &[Node<'e>], dimensions: &[usize], combiner: ComputationId) -> Vec<Node<'e>> {
    let ((inputs, inits), shape) = (operands.split_at(operands.len() / 2), operands[0].array());
    let kept = other_dims(shape.rank(), dimensions);
    let [starts, terms] = [&kept, &other_dims(shape.rank(), &kept)].map(|dims| Grid::along(&shape, dims));
    combine(inputs, inits, &starts, &terms, combiner)
}

pub(super) fn reduce_window<'e>(
    operands: &[Node<'e>],
    window: &[WindowDim],
    result_dims: &[usize],
    combiner: ComputationId,
) -> Vec<Node<'e>> {
    let (inputs, inits) = operands.split_at(operands.len() / 2);
    let padding = |dim: &WindowDim| PadDim { low: dim.pad_low, high: dim.pad_high, interior: dim.base_dilation - 1 };
    let padded: Vec<_> =
        inputs.iter().zip(inits).map(|(input, &init)| input.pad(init, window.iter().map(padding).collect())).collect();
    let (mut starts, mut terms) = (Grid(Vec::new()), Grid(Vec::new()));
    for ((dim, &count), stride) in window.iter().zip(result_dims).zip(padded[0].array().strides()) {
        // The product can overflow only if there is a single window, and then the stride is never used.
        starts.0.push((count, dim.stride.saturating_mul(stride)));
        terms.0.push((dim.size, dim.window_dilation.saturating_mul(stride)));
    }
    combine(&padded, inits, &starts, &terms, combiner)
}

/// Returns flat results with one element for each offset in `starts`. Each element combines the inputs at that offset
/// plus each offset in `terms`.
fn combine<'e>(
    inputs: &[Node<'e>],
    inits: &[Node<'e>],
    starts: &Grid,
    terms: &Grid,
    combiner: ComputationId,
) -> Vec<Node<'e>> {
    let count = inputs.len();
    let results: Vec<_> = inits.iter().map(|init| init.splat(&[starts.element_count()])).collect();
    if terms.element_count() == 0 {
        return results;
    }
    let state = [&results, inits, &flatten(inputs)].concat();
    let mut state = counted_loop(starts.element_count(), &state, |position, state| {
        let (results, inits_and_inputs) = state.split_at(count);
        let initial = [inits_and_inputs, &[starts.offset(position)]].concat();
        let totals = counted_loop(terms.element_count(), &initial, |term, state| {
            let (totals, inputs, start) = (&state[..count], &state[count..2 * count], state[2 * count]);
            let elements = load_each(inputs, start + terms.offset(term));
            [&parts(call(combiner, &[totals, &elements].concat())), &state[count..]].concat()
        });
        [&store_each(results, position, &totals[..count]), inits_and_inputs].concat()
    });
    state.truncate(count);
    state
}
