//! Moves a transposition from an op's operand to its result, as in `relu(transpose(x))` to `transpose(relu(x))`.
//!
//! Each rewritten op is followed by a transposition that restores its old layout. A user that can work in the new layout
//! looks through that transposition. If all users do, nothing needs it, and fusion drops it.

use hlo_ir::{ArrayShape, Dims, InstrId, Instruction, Op};
use rustc_hash::FxHashSet;

use crate::node::Node;

/// An array in a new layout.
pub(super) struct Moved<'e> {
    pub(super) node: Node<'e>,
    /// For each of the old dimensions, its place among those of `node`.
    pub(super) places: Dims,
}

#[derive(Default)]
pub(super) struct Sinker {
    /// The transposes that restore an old layout. Those of the module itself stay where they are.
    restoring: FxHashSet<InstrId>,
}

pub(super) fn inverse(permutation: &[usize]) -> Dims {
    let mut inverse: Dims = (0..permutation.len()).collect();
    inverse.sort_unstable_by_key(|&at| permutation[at]);
    inverse
}

/// Transposes `node`. Simplification is over, so this joins with a transposition or a broadcast before it, and is only a
/// reshape if it moves no element.
pub(super) fn transposed<'e>(node: Node<'e>, permutation: &[usize]) -> Node<'e> {
    let old_dims = node.dims();
    let dims: Dims = permutation.iter().map(|&dim| old_dims[dim]).collect();
    match node.op() {
        _ if permutation.is_sorted() => node,
        Op::Transpose { permutation: first } => {
            transposed(node.operand(0), &permutation.iter().map(|&dim| first[dim]).collect::<Dims>())
        }
        Op::Broadcast { dimensions } => {
            let places = inverse(permutation);
            node.operand(0).broadcast(&dims, &dimensions.iter().map(|&dim| places[dim]).collect::<Dims>())
        }
        _ if permutation.iter().filter(|&&dim| old_dims[dim] > 1).is_sorted() => node.reshape(&dims),
        _ => node.transpose(permutation),
    }
}

/// Numbers `keys` from zero in their order. Equal keys keep theirs.
fn ranks(keys: &[usize]) -> Dims {
    let mut order: Dims = (0..keys.len()).collect();
    order.sort_by_key(|&at| keys[at]);
    inverse(&order)
}

fn permuted<T: Clone, C: FromIterator<T>>(items: &[T], order: &[usize]) -> C {
    order.iter().map(|&dim| items[dim].clone()).collect()
}

impl Sinker {
    pub(super) fn moved<'e>(&self, node: Node<'e>) -> Option<Moved<'e>> {
        let Op::Transpose { permutation } = self.restoring.contains(&node.id()).then(|| node.op())? else {
            return None;
        };
        Some(Moved { node: node.operand(0), places: permutation })
    }

    pub(super) fn restore<'e>(&mut self, Moved { node, places }: Moved<'e>) -> Node<'e> {
        let dims = node.dims();
        if places.iter().filter(|&&place| dims[place] > 1).is_sorted() {
            return transposed(node, &places);
        }
        let restored = node.transpose(&places);
        self.restoring.insert(restored.id());
        restored
    }

    /// Returns a replacement for an op that has a moved operand and can work in its layout.
    pub(super) fn sink<'e>(&mut self, instruction: &Instruction, operands: &[Node<'e>]) -> Option<Node<'e>> {
        let Moved { node, places } = operands.iter().find_map(|&operand| self.moved(operand))?;
        let (result, order) = (instruction.shape.as_array()?, inverse(&places));
        let renumbered = |dims: &Dims| dims.iter().map(|&dim| places[dim]).collect::<Dims>();
        let (op, of_result) = match &instruction.op {
            Op::Transpose { permutation } => {
                return Some(self.restore(Moved { node, places: renumbered(permutation) }));
            }
            Op::Reshape => (Op::Reshape, reshaped_places(&operands[0].dims(), &places, result.dims())?),
            Op::Broadcast { dimensions } => {
                // A new dimension follows the one before it, as when each pixel is repeated.
                let key = |dim: usize| (0..=dim).rev().find_map(|dim| dimensions.iter().position(|&old| old == dim));
                let of_result =
                    ranks(&(0..result.rank()).map(|dim| key(dim).map_or(0, |old| 1 + places[old])).collect::<Dims>());
                (Op::Broadcast { dimensions: order.iter().map(|&old| of_result[dimensions[old]]).collect() }, of_result)
            }
            &Op::Reduce { ref dimensions, combiner } => {
                let kept: Dims =
                    (0..places.len()).filter(|dim| !dimensions.contains(dim)).map(|dim| places[dim]).collect();
                let mut dimensions = renumbered(dimensions);
                dimensions.sort_unstable();
                (Op::Reduce { dimensions, combiner }, ranks(&kept))
            }
            &Op::ReduceWindow { ref window, combiner } => {
                (Op::ReduceWindow { window: permuted(window, &order), combiner }, places)
            }
            Op::Pad(padding) => (Op::Pad(permuted(padding, &order)), places),
            Op::Slice(slice) => (Op::Slice(permuted(slice, &order)), places),
            Op::Reverse { dimensions } => (Op::Reverse { dimensions: renumbered(dimensions) }, places),
            &Op::Concatenate { dimension } => (Op::Concatenate { dimension: places[dimension] }, places),
            op if hlo_indexing::is_elementwise(op) && result.rank() == places.len() => (op.clone(), places),
            _ => return None,
        };
        let in_new_layout =
            |&operand: &Node<'e>| if operand.dims().is_empty() { operand } else { transposed(operand, &order) };
        let shape = ArrayShape::new(result.element_type(), &permuted::<_, Dims>(result.dims(), &inverse(&of_result)));
        let node = node.emitter().push(op, &operands.iter().map(in_new_layout).collect::<Vec<_>>(), shape);
        Some(self.restore(Moved { node, places: of_result }))
    }
}

/// The places of the dimensions `to` of a reshape, given those of its operand's dimensions `from`. Returns `None` if the
/// reshape joins dimensions that are no longer neighbours.
fn reshaped_places(from: &[usize], places: &[usize], to: &[usize]) -> Option<Dims> {
    let long: Dims = (0..from.len()).filter(|&dim| from[dim] > 1).collect();
    let long_places = ranks(&long.iter().map(|&dim| places[dim]).collect::<Dims>());
    // Dimensions are matched in runs of equal size. Each new one takes the place of its run, or else of the run before.
    let (mut next, mut key, mut covered, mut needed) = (0, 0, 1, 1);
    let mut keys = Dims::new();
    for &size in to {
        let starts_run = covered == needed;
        needed *= size;
        let first = next;
        while covered < needed {
            if starts_run && next == first {
                key = 1 + *long_places.get(next)?;
            } else if *long_places.get(next)? != long_places[next - 1] + 1 {
                return None;
            }
            (covered, next) = (covered * from[long[next]], next + 1);
        }
        keys.push(key);
    }
    (!from.contains(&0)).then(|| ranks(&keys))
}
