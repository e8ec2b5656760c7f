//! Canonicalizes `reduce-window`: padding becomes a `pad`, and a running total takes linear time instead of quadratic.
//!
//! JAX writes `cumsum` as a window as long as the array. Here the array is cut into blocks, and a running total is
//! taken within each. The blocks' last elements get a running total of their own, recursively, which is then added to
//! the following blocks. With blocks of 2, `1 2 | 3 4` gives `1 3 | 3 7`, and adding 3 to the second block gives `1 3 6
//! 10`.

use hlo_indexing::{identity_of, simple_combiner};
use hlo_ir::{BinaryOp, Computation, ComputationId, Dims, Op, PadDim, Shape, WindowDim};

use crate::emit::Emitter;
use crate::expand::build::working_type;
use crate::expand::on_arrays::{apply_elementwise, is_elementwise};
use crate::node::Node;

/// A running total is taken directly within blocks of this length, and recursively across them.
const SCAN_BLOCK: usize = 16;

/// Removes the padding and base dilation from `window`, and returns them.
pub(super) fn take_padding(window: &mut WindowDim) -> PadDim {
    let padding = PadDim { low: window.pad_low, high: window.pad_high, interior: window.base_dilation - 1 };
    (window.pad_low, window.pad_high, window.base_dilation) = (0, 0, 1);
    padding
}

pub(super) fn reduce_window<'e>(operands: &[Node<'e>], window: &[WindowDim], combiner: ComputationId) -> Node<'e> {
    running_total(operands, window, combiner).unwrap_or_else(|| over_padded(operands, window.to_vec(), combiner))
}

fn over_padded<'e>(operands: &[Node<'e>], mut window: Vec<WindowDim>, combiner: ComputationId) -> Node<'e> {
    let padding: Vec<PadDim> = window.iter_mut().map(take_padding).collect();
    let (mut operands, count) = (operands.to_vec(), operands.len() / 2);
    if padding.iter().any(|dim| *dim != PadDim::default()) {
        for input in 0..count {
            operands[input] = operands[input].pad(operands[count + input], padding.clone());
        }
    }
    operands[0].emitter().infer(Op::ReduceWindow { window, combiner }, &operands)
}

/// Recognizes the windows in which JAX writes `cumsum` and its relatives.
fn running_total<'e>(operands: &[Node<'e>], window: &[WindowDim], combiner: ComputationId) -> Option<Node<'e>> {
    let (inputs, inits) = operands.split_at(operands.len() / 2);
    let mut sliding = window.iter().enumerate().filter(|(_, dim)| **dim != WindowDim::of_size(1));
    let ((dim, &sliding), None) = (sliding.next()?, sliding.next()) else { return None };
    let (emitter, length) = (inputs[0].emitter(), inputs[0].dims()[dim]);
    let whole = WindowDim::of_size(length);
    let is_backward = sliding == WindowDim { pad_high: length as i64 - 1, ..whole };
    if length <= 2 * SCAN_BLOCK || !(is_backward || sliding == WindowDim { pad_low: length as i64 - 1, ..whole }) {
        return None;
    }
    let function = emitter.callee(combiner);
    let scan = match simple_combiner(&function) {
        Some(op) => Scan::of_op(op, inits[0])?,
        None => Scan::of_function(&function, inits, is_backward)?,
    };
    let oriented = |node: Node<'e>| match is_backward {
        true => emitter.infer(Op::Reverse { dimensions: Dims::from_slice(&[dim]) }, &[node]),
        false => node,
    };
    let forward: Vec<_> =
        inputs.iter().zip(&scan.inits).map(|(input, init)| oriented(input.convert(init.element_type()))).collect();
    let totals: Vec<_> = (scan.along(&forward, dim).into_iter().zip(inputs))
        .map(|(total, input)| oriented(total).convert(input.element_type()))
        .collect();
    Some(array_or_tuple(emitter, &totals))
}

fn array_or_tuple<'e>(emitter: &'e Emitter<'e>, arrays: &[Node<'e>]) -> Node<'e> {
    if arrays.len() == 1 { arrays[0] } else { emitter.tuple(arrays) }
}

/// Forward running totals of one or more arrays, which have the types of `inits`.
struct Scan<'e> {
    combiner: ComputationId,
    inits: Vec<Node<'e>>,
}

impl<'e> Scan<'e> {
    fn of_op(op: BinaryOp, init: Node<'e>) -> Option<Self> {
        let element_type = init.element_type();
        // The blocked form combines the initial value a different number of times, so that value must not affect a
        // total.
        let is_idempotent = matches!(op, BinaryOp::Minimum | BinaryOp::Maximum | BinaryOp::And | BinaryOp::Or);
        let is_neutral = |literal: &hlo_ir::Literal| {
            *literal == identity_of(op, element_type) || (op == BinaryOp::Add && literal.bits(0) == 0)
        };
        if !is_idempotent && !matches!(init.op(), Op::Constant(literal) if is_neutral(&literal)) {
            return None;
        }
        let sum_type = working_type(element_type);
        let scalar = Shape::array(sum_type, &[]);
        let combiner = init.emitter().computation(&[scalar.clone(), scalar], |_, pair| pair[0].binary(op, pair[1]));
        Some(Self { combiner, inits: vec![init.convert(sum_type)] })
    }

    /// Like XLA, this takes `function` to be associative and `inits` to be its identity. It need not commute.
    fn of_function(function: &Computation, inits: &[Node<'e>], is_backward: bool) -> Option<Self> {
        if !is_elementwise(function) {
            return None;
        }
        let count = inits.len();
        let shapes: Vec<Shape> = inits.iter().chain(inits).map(|init| init.shape()).collect();
        let combiner = inits[0].emitter().computation(&shapes, |inner, parameters| {
            let mut arguments = parameters.to_vec();
            if is_backward {
                // The arrays are reversed, so the total so far belongs on the right.
                arguments.rotate_left(count);
            }
            array_or_tuple(inner, &apply_elementwise(inner, function, &arguments))
        });
        Some(Self { combiner, inits: inits.to_vec() })
    }

    fn along(&self, inputs: &[Node<'e>], dim: usize) -> Vec<Node<'e>> {
        let (emitter, mut dims) = (inputs[0].emitter(), inputs[0].dims());
        let length = dims[dim];
        if length <= SCAN_BLOCK {
            let mut window = vec![WindowDim::of_size(1); dims.len()];
            window[dim] = WindowDim { pad_low: length as i64 - 1, ..WindowDim::of_size(length) };
            let totals = over_padded(&[inputs, &self.inits[..]].concat(), window, self.combiner);
            return match inputs.len() {
                1 => vec![totals],
                count => (0..count).map(|index| totals.element(index)).collect(),
            };
        }
        let blocks = length.div_ceil(SCAN_BLOCK);
        let padded = self.pad(inputs, dim, 0, (blocks * SCAN_BLOCK - length) as i64);
        let padded_dims = padded[0].dims();
        dims[dim] = blocks;
        let mut blocked_dims = dims.clone();
        blocked_dims.insert(dim + 1, SCAN_BLOCK);
        let blocked: Vec<_> = padded.iter().map(|input| input.reshape(&blocked_dims)).collect();
        let within_blocks = self.along(&blocked, dim + 1);
        let totals: Vec<_> = (within_blocks.iter())
            .map(|within| within.slice_in(dim + 1, SCAN_BLOCK - 1..SCAN_BLOCK).reshape(&dims))
            .collect();
        let before_blocks = self.pad(&self.along(&totals, dim), dim, 1, -1);
        let block_dims: Dims = (0..blocked_dims.len()).filter(|&other| other != dim + 1).collect();
        let arguments: Vec<_> = (before_blocks.iter())
            .map(|before| before.broadcast(&blocked_dims, &block_dims))
            .chain(within_blocks)
            .collect();
        (apply_elementwise(emitter, &emitter.callee(self.combiner), &arguments).into_iter())
            .map(|total| total.splat(&blocked_dims).reshape(&padded_dims).slice_in(dim, 0..length))
            .collect()
    }

    fn pad(&self, inputs: &[Node<'e>], dim: usize, low: i64, high: i64) -> Vec<Node<'e>> {
        if (low, high) == (0, 0) {
            return inputs.to_vec();
        }
        let mut padding = vec![PadDim::default(); inputs[0].dims().len()];
        padding[dim] = PadDim { low, high, interior: 0 };
        inputs.iter().zip(&self.inits).map(|(input, &init)| input.pad(init, padding.clone())).collect()
    }
}
