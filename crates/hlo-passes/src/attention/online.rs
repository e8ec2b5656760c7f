//! Takes the keys of a softmax a *chunk* at a time, by the online method of Milakov and Gimelshein.
//!
//! Each row keeps the greatest logit so far, the sum of its exponentials, and the sum of its weighted values. Both sums
//! are relative to that maximum. When a chunk raises the maximum from `old` to `new`, they are first multiplied by
//! `exp(old - new)`. So a block needs memory for one chunk of scores whatever the length, and visits only the chunks that
//! its queries can see.

use std::ops::Range;

use hlo_ir::{ArrayShape, BinaryOp, Dims, Direction, ElementType, Literal, Op, UnaryOp};

use super::chain::{Axes, Chain};
use super::masks::{MAX_SCORE, Masks};
use super::part::Part;
use super::softmax::Softmax;
use crate::expand::build::{loop_between, zeros};
use crate::node::Node;

/// Shorter rows are taken whole, unless a mask hides part of them.
const MAX_WHOLE_KEYS: usize = 512;
/// A chunk is a whole number of panels of the GEMM.
const CHUNK_MULTIPLE: usize = 16;
const CHUNKS: Range<usize> = 128..321;
/// Rescaling the sums after a chunk takes about as long as this many more keys would.
const CHUNK_OVERHEAD_KEYS: usize = 8;
/// A logit that lies this far below the greatest of its row is masked. A far smaller gap would give a weight of zero too,
/// but scores beyond [`MAX_SCORE`] could close that one.
const NEGLIGIBLE_LOGIT: f64 = 1e8;

pub(super) struct Online {
    pub(super) chunk: usize,
    /// Whether the keys that a block sees depend on its queries.
    pub(super) is_masked: bool,
    logits: usize,
    /// The links that the logits are computed from, if data may hide keys and two scores tell which.
    data_mask: Option<Vec<usize>>,
}

/// The chunks that each block of a band attends to.
pub(super) enum Visible {
    All,
    /// The first chunk and the end of the chunks, for each block of queries.
    Listed(Vec<[i32; 2]>),
}

impl Online {
    /// Returns `None` unless the softmax can be taken online, and would gain. `is_masked` tells whether a mask that is
    /// known now hides many keys.
    pub(super) fn plan(chain: &Chain, softmax: &Softmax, is_masked: bool) -> Option<Self> {
        let (links, keys) = (softmax.logit_links(chain)?, chain.sizes[chain.key_axis]);
        if keys > i32::MAX as usize || keys <= if is_masked { CHUNKS.start } else { MAX_WHOLE_KEYS } {
            return None;
        }
        // The cost is in keys. Under a mask, each query also computes half a chunk of hidden keys on average.
        let cost = |&chunk: &usize| {
            keys.div_ceil(chunk) * (chunk + CHUNK_OVERHEAD_KEYS) + if is_masked { chunk / 2 } else { 0 }
        };
        let chunk = CHUNKS.step_by(CHUNK_MULTIPLE).filter(|&chunk| chunk <= keys).min_by_key(cost)?;
        let data_mask = (!is_masked && may_hide(chain, &links) && is_monotonic(chain, &links)).then_some(links);
        Some(Self { chunk, is_masked, logits: softmax.logits, data_mask })
    }

    /// Lists the chunks for blocks of `length` queries, if there are `masks`.
    pub(super) fn visible(&self, masks: Option<&Masks<'_>>, queries: Range<usize>, length: usize) -> Visible {
        let Some(masks) = masks else { return Visible::All };
        let chunks = |start: usize| {
            let keys = masks.visible_keys(&(start..start + length));
            [keys.start / self.chunk, keys.end.div_ceil(self.chunk)].map(|chunk| chunk as i32)
        };
        Visible::Listed(queries.step_by(length).map(chunks).collect())
    }

    /// Emits the second dot's results for the block `part`, which is one chunk wide. `block_number` counts the blocks of
    /// queries in the band, if there are several.
    pub(super) fn emit<'e>(&self, part: &Part<'_, 'e>, visible: &Visible, block_number: Option<Node<'e>>) -> Node<'e> {
        let (chain, emitter) = (part.chain, part.starts[0].emitter());
        let scalar = |number: usize| emitter.scalar(ElementType::S32, number as f64);
        let range = match (visible, &self.data_mask) {
            (Visible::Listed(ranges), _) => [0, 1].map(|end| {
                let bytes = ranges.iter().flat_map(|range| range[end].to_le_bytes()).collect::<Vec<u8>>();
                let list = Literal::from_bytes(&ArrayShape::new(ElementType::S32, &[ranges.len()]), bytes);
                let operands =
                    [emitter.constant(list.expect("the sizes agree")), block_number.unwrap_or_else(|| scalar(0))];
                emitter.push(Op::DynamicSlice, &operands, ArrayShape::new(ElementType::S32, &[1])).reshape(&[])
            }),
            (Visible::All, Some(links)) => self.chunks_under_data_mask(part, links),
            (Visible::All, None) => [0, chain.sizes[chain.key_axis].div_ceil(self.chunk)].map(scalar),
        };
        let mut rows = part.sizes.clone();
        rows.remove(chain.key_axis);
        // The maximum starts out finite, so that a chunk of minus infinity adds zeros instead of NaNs.
        let initial = [
            emitter.scalar(ElementType::F32, f32::MIN.into()).splat(&rows),
            zeros(emitter, &ArrayShape::new(ElementType::F32, &rows)),
            zeros(emitter, &part.shape(chain.dot).with_element_type(ElementType::F32)),
        ];
        let sizes = &part.sizes;
        let state = loop_between(range, &[&initial[..], &part.starts, &part.inputs].concat(), |number, state| {
            let (starts, inputs) = state[initial.len()..].split_at(sizes.len());
            let part = Part { chain, inputs: inputs.to_vec(), sizes: sizes.clone(), starts: starts.to_vec() };
            [&self.add_chunk(part, number, [state[0], state[1], state[2]])[..], starts, inputs].concat()
        });
        state[2] / part.aligned(state[1], &row_axes(chain), chain.dot)
    }

    /// Returns the maxima, the sums and the weighted values after the chunk `number`.
    fn add_chunk<'e>(
        &self,
        mut part: Part<'_, 'e>,
        number: Node<'e>,
        [old_top, sums, weighted]: [Node<'e>; 3],
    ) -> [Node<'e>; 3] {
        let (chain, key_axis, keys) = (part.chain, part.chain.key_axis, part.chain.sizes[part.chain.key_axis]);
        let first = number.convert(ElementType::S64) * self.chunk as f64;
        part.starts[key_axis] = first.binary(BinaryOp::Minimum, (keys - self.chunk) as f64);
        let mut logits = self.logits(&part, None);
        // A last chunk that would pass the end is moved back, and the keys that it repeats are hidden.
        if !keys.is_multiple_of(self.chunk) {
            let repeated = (first - part.starts[key_axis]).convert(ElementType::S32);
            let key = number.emitter().iota(ArrayShape::new(ElementType::S32, &[self.chunk]), 0);
            let bias = key.compare(Direction::Lt, repeated).select(logits.like(f64::NEG_INFINITY), 0.0);
            logits = logits + bias.broadcast(&part.sizes, &[key_axis]);
        }
        let top = logits.reduce(BinaryOp::Maximum, f64::NEG_INFINITY, &[key_axis]).binary(BinaryOp::Maximum, old_top);
        let (rows, scale) = (row_axes(chain), (old_top - top).unary(UnaryOp::Exp));
        let weights = (logits - part.aligned(top, &rows, chain.weights)).unary(UnaryOp::Exp);
        let product = part.emit(&[chain.dot], |link| (link == chain.weights).then_some(weights)).get(chain.dot);
        [
            top,
            sums * scale + weights.reduce(BinaryOp::Add, 0.0, &[key_axis]),
            weighted * part.aligned(scale, &rows, chain.dot) + product.convert(ElementType::F32),
        ]
    }

    /// The logits of `part` in `f32`, with the dimensions of the weights. All scores are taken to be `score`, if it is given.
    fn logits<'e>(&self, part: &Part<'_, 'e>, score: Option<f64>) -> Node<'e> {
        let chain = part.chain;
        let given = |link: usize| {
            let (score, shape) = (score.filter(|_| chain.is_first_dot(link))?, part.shape(link));
            Some(part.starts[0].emitter().scalar(shape.element_type(), score).splat(shape.dims()))
        };
        let logits = part.emit(&[self.logits], given).get(self.logits).convert(ElementType::F32);
        part.aligned(logits, &chain.links[self.logits].axes, chain.weights)
    }

    /// Finds the first and the last key that the block `part` can see, from the logits that the least and the greatest
    /// score would give. A key is hidden if even its best logit is negligible beside one that every row is sure to have.
    fn chunks_under_data_mask<'e>(&self, part: &Part<'_, 'e>, links: &[usize]) -> [Node<'e>; 2] {
        let (chain, key_axis, keys) = (part.chain, part.chain.key_axis, part.chain.sizes[part.chain.key_axis]);
        let is_source =
            |&&link: &&usize| chain.links[link].operands.as_ref().is_none_or(|operands| operands.is_empty());
        let varies = |axis: usize| links.iter().filter(is_source).any(|&link| chain.runs_along(link, axis));
        let mut rows = part.clone();
        (0..rows.sizes.len()).filter(|&axis| !varies(axis)).for_each(|axis| rows.sizes[axis] = 1);
        (rows.sizes[key_axis], rows.starts[key_axis]) = (keys, part.starts[0].like(0.0));
        let bound = |op: BinaryOp| self.logits(&rows, Some(-MAX_SCORE)).binary(op, self.logits(&rows, Some(MAX_SCORE)));
        let others: Dims = (0..rows.sizes.len()).filter(|&axis| axis != key_axis).collect();
        let of_rows = bound(BinaryOp::Minimum).reduce(BinaryOp::Maximum, f64::NEG_INFINITY, &[key_axis]);
        let sure = of_rows.reduce(BinaryOp::Minimum, f64::INFINITY, &(0..others.len()).collect::<Dims>());
        let best = bound(BinaryOp::Maximum).reduce(BinaryOp::Maximum, f64::NEG_INFINITY, &others);
        let is_hidden = best.compare(Direction::Lt, sure - NEGLIGIBLE_LOGIT);
        let key = best.emitter().iota(ArrayShape::new(ElementType::S32, &[keys]), 0);
        let extreme = |op: BinaryOp, otherwise: usize| {
            (!is_hidden).select(key, otherwise as f64).reduce(op, otherwise as f64, &[0]) / self.chunk as f64
        };
        [extreme(BinaryOp::Minimum, keys - 1), extreme(BinaryOp::Maximum, 0) + 1.0]
    }
}

/// The axes of an array with one element for each row of the weights.
fn row_axes(chain: &Chain) -> Axes {
    chain.links[chain.weights].axes.iter().copied().filter(|&axis| axis != Some(chain.key_axis)).collect()
}

/// Whether the logits depend on data in a way that could make some keys negligible. An input with a float for every score
/// is a learned bias rather than a mask, and is not worth reading twice.
fn may_hide(chain: &Chain, links: &[usize]) -> bool {
    let selects = links.iter().any(|&link| chain.links[link].op == Op::Select);
    let inputs = || links.iter().copied().filter(|&link| chain.links[link].operands.is_none());
    let is_bias = |shape: &ArrayShape| shape.element_type().is_float() && shape.element_count() >= chain.score_count();
    inputs().any(|link| selects || chain.runs_along(link, chain.key_axis))
        && !inputs().any(|link| is_bias(&chain.links[link].shape))
}

/// Whether each logit only rises or only falls with its score.
fn is_monotonic(chain: &Chain, links: &[usize]) -> bool {
    use BinaryOp::{Add, Divide, Maximum, Minimum, Multiply, Subtract};
    let keeps_order = |&link: &usize| {
        let operands = chain.links[link].operands.iter().flatten();
        let with_scores: Dims =
            (0..).zip(operands).filter(|(_, link)| chain.links[**link].has_scores).map(|(at, _)| at).collect();
        let is_float = chain.links[link].shape.element_type().is_float();
        match (&chain.links[link].op, &with_scores[..]) {
            (_, []) => true,
            (Op::Reshape | Op::Transpose { .. } | Op::Broadcast { .. } | Op::Convert, _)
            | (Op::Unary(UnaryOp::Negate | UnaryOp::Tanh), _)
            | (Op::Binary(Add | Subtract | Multiply | Maximum | Minimum), [_])
            | (Op::Binary(Divide), [0])
            | (Op::Select, [1 | 2]) => is_float,
            _ => false,
        }
    };
    links.iter().all(keeps_order)
}
