//! Emits the loops over the blocks of a chain, which fill its outputs band by band.

use hlo_ir::{BinaryOp, CustomCall, Dims, ElementType, Op};

use super::blocks::{Band, Blocks};
use super::chain::Chain;
use super::part::Part;
use crate::UNINITIALIZED;
use crate::expand::build::{counted_loop, working_type, zeros};
use crate::node::Node;

/// Returns the chain's outputs, given its inputs.
pub(super) fn emit<'e>(chain: &Chain, blocks: &Blocks, inputs: &[Node<'e>]) -> Vec<Node<'e>> {
    let initial = |&link: &usize| {
        let (shape, emitter) = (&chain.links[link].shape, inputs[0].emitter());
        match (is_sum(chain, blocks, link), blocks.is_parallel) {
            (true, _) => zeros(emitter, &shape.with_element_type(working_type(shape.element_type()))),
            (false, true) => {
                let call = CustomCall { target: UNINITIALIZED.to_owned(), ..CustomCall::default() };
                emitter.push(Op::CustomCall(Box::new(call)), &[], shape.clone())
            }
            (false, false) => zeros(emitter, shape),
        }
    };
    let outputs = chain.outputs.iter().map(initial).collect();
    let outputs =
        blocks.bands.iter().fold(outputs, |outputs, band| BandLoops::new(chain, blocks, band).emit(outputs, inputs));
    outputs
        .iter()
        .zip(&chain.outputs)
        .map(|(node, &link)| node.convert(chain.links[link].shape.element_type()))
        .collect()
}

/// Whether several blocks add to the same part of an output, as they do to the gradient of the keys.
fn is_sum(chain: &Chain, blocks: &Blocks, output: usize) -> bool {
    blocks.inner_axes.iter().any(|&axis| !chain.runs_along(output, axis))
}

struct BandLoops<'p> {
    chain: &'p Chain,
    blocks: &'p Blocks,
    band: &'p Band,
    /// For each axis, the band's first position and its number of blocks.
    firsts: Dims,
    counts: Dims,
}

impl<'p> BandLoops<'p> {
    fn new(chain: &'p Chain, blocks: &'p Blocks, band: &'p Band) -> Self {
        let mut counts: Dims = chain.sizes.iter().zip(&band.block).map(|(size, block)| size / block).collect();
        let mut firsts: Dims = counts.iter().map(|_| 0).collect();
        (firsts[blocks.query_axis], firsts[chain.key_axis]) = (band.queries.start, band.keys.start);
        (counts[blocks.query_axis], counts[chain.key_axis]) = (band.queries.len() / band.block[blocks.query_axis], 1);
        Self { chain, blocks, band, firsts, counts }
    }

    fn trips(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.counts[axis]).product()
    }

    fn emit<'e>(&self, outputs: Vec<Node<'e>>, inputs: &[Node<'e>]) -> Vec<Node<'e>> {
        let Blocks { outer_axes, inner_axes, is_parallel, .. } = self.blocks;
        repeat(self.trips(outer_axes), *is_parallel, [&outputs, inputs], |outer, [outputs, inputs]| {
            repeat(self.trips(inner_axes), false, [outputs, &[inputs, &[outer]].concat()], |inner, [outputs, rest]| {
                let (&outer, inputs) = rest.split_last().expect("the outer trip was added");
                self.emit_block([outer, inner], outputs, inputs)
            })
        })
    }

    /// The number of the block along `axis`, unless there is only one, in the given trips of the two loops.
    fn block_number<'e>(&self, trips: [Node<'e>; 2], axis: usize) -> Option<Node<'e>> {
        let mut loops = [&self.blocks.outer_axes, &self.blocks.inner_axes].into_iter().zip(trips);
        let digit = loops.find_map(|(axes, trip)| {
            let at = axes.iter().position(|&own| own == axis).filter(|_| self.counts[axis] > 1)?;
            Some(trip.convert(ElementType::S64) / self.trips(&axes[at + 1..]) as f64)
        });
        Some(digit?.binary(BinaryOp::Remainder, self.counts[axis] as f64))
    }

    /// Returns the outputs after one block has been added.
    fn emit_block<'e>(&self, trips: [Node<'e>; 2], outputs: &[Node<'e>], inputs: &[Node<'e>]) -> Vec<Node<'e>> {
        let (chain, emitter) = (self.chain, inputs[0].emitter());
        let start = |axis: usize| match self.block_number(trips, axis) {
            Some(number) => number * self.band.block[axis] as f64 + self.firsts[axis] as f64,
            None => emitter.scalar(ElementType::S64, self.firsts[axis] as f64),
        };
        let starts = (0..chain.sizes.len()).map(start).collect();
        let part = Part { chain, inputs: inputs.to_vec(), sizes: self.band.block.clone(), starts };
        let normalized = self.blocks.softmax.map(|softmax| match &self.blocks.online {
            Some(online) => online.emit(&part, &self.band.visible, self.block_number(trips, self.blocks.query_axis)),
            None => {
                // The undivided results are in a wide type, because they could overflow a narrow float.
                let operand = |link, at| chain.operand(link, at).expect("a softmax has no inputs");
                let (exponentials, sums) = (operand(softmax.division, 0), operand(operand(softmax.division, 1), 0));
                let rows = part.emit(&[exponentials, sums], |_| None);
                let undivided = |link| (link == softmax.division).then(|| rows.get(exponentials));
                let product = part.emit(&[chain.dot], undivided).get(chain.dot);
                product
                    / part.aligned(rows.get(sums).convert(product.element_type()), &chain.links[sums].axes, chain.dot)
            }
        });
        let results = part.emit(&chain.outputs, |link| normalized.filter(|_| link == chain.dot));
        let update = |(&whole, &link): (&Node<'e>, &usize)| {
            let mut result = results.get(link).convert(whole.element_type());
            if result.dims() == whole.dims() && !is_sum(chain, self.blocks, link) {
                return result;
            } else if is_sum(chain, self.blocks, link) {
                result = part.slice(whole, link) + result;
            }
            emitter.push(Op::DynamicUpdateSlice, &[vec![whole, result], part.corner(link)].concat(), whole.shape())
        };
        outputs.iter().zip(&chain.outputs).map(update).collect()
    }
}

/// Passes `changing` through `count` trips of `body`, which is given the number of the trip and both kinds of array.
fn repeat<'e>(
    count: usize,
    is_parallel: bool,
    [changing, fixed]: [&[Node<'e>]; 2],
    body: impl for<'b> Fn(Node<'b>, [&[Node<'b>]; 2]) -> Vec<Node<'b>>,
) -> Vec<Node<'e>> {
    let emitter = changing[0].emitter();
    if count == 1 {
        return body(emitter.scalar(ElementType::S32, 0.0), [changing, fixed]);
    }
    let mut state = counted_loop(count, &[changing, fixed].concat(), |trip, state| {
        let (changing, fixed) = state.split_at(changing.len());
        [&body(trip, [changing, fixed])[..], fixed].concat()
    });
    if is_parallel {
        emitter.make_parallel(state[0].operand(0));
    }
    state.truncate(changing.len());
    state
}
