//! `map`: its computation on whole arrays where that is possible, else a loop over the elements.

use hlo_ir::{ArrayShape, Computation};

use crate::emit::Emitter;
use crate::expand::build::{counted_loop, inline, slice_at, update_at, zeros};
use crate::expand::on_arrays::{apply_elementwise, is_elementwise};
use crate::node::Node;

pub(crate) fn expand<'e>(
    emitter: &'e Emitter<'e>,
    computation: &Computation,
    operands: &[Node<'e>],
    result: &ArrayShape,
) -> Node<'e> {
    let count = result.element_count();
    if count == 0 {
        return zeros(emitter, result);
    }
    if result.rank() == 0 {
        return inline(emitter, computation, operands);
    }
    if is_elementwise(computation) {
        return apply_elementwise(emitter, computation, operands)[0].splat(result.dims());
    }
    let mut state = vec![zeros(emitter, &ArrayShape::new(result.element_type(), &[count]))];
    state.extend(operands.iter().map(|operand| operand.reshape(&[count])));
    let state = counted_loop(count, &state, |index, state| {
        let arguments: Vec<_> = state[1..].iter().map(|&operand| slice_at(operand, 0, index).reshape(&[])).collect();
        let element = inline(index.emitter(), computation, &arguments);
        let mut next = state.to_vec();
        next[0] = update_at(state[0], 0, index, element.reshape(&[1]));
        next
    });
    state[0].reshape(result.dims())
}
