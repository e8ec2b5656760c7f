//! Emits a chain again, band by band and block by block.

use hlo_ir::{ArrayShape, BinaryOp, Dims, ElementType, Op, SliceDim};

use super::chain::Link;
use super::{Band, MIN_BLOCK_QUERIES, Plan};
use crate::expand::build::{counted_loop, working_type, zeros};
use crate::node::Node;

/// The op and the shape of each link, as they are in the computation that is being built.
type Originals = Vec<(Op, ArrayShape)>;

/// The part of the scores that is being computed: its size and its first position along each axis.
struct Part<'e> {
    sizes: Dims,
    starts: Vec<Node<'e>>,
}

/// Returns a replacement for `dot`, the last dot of the plan's chain.
pub(super) fn emit<'e>(plan: &Plan, dot: Node<'e>) -> Node<'e> {
    let links = &plan.chain.links;
    let nodes = plan.chain.nodes(dot);
    let originals: Originals = nodes.iter().map(|node| (node.op(), node.array())).collect();
    let inputs: Vec<_> =
        links.iter().zip(nodes).filter(|(link, _)| link.operands.is_none()).map(|(_, node)| node).collect();
    let bands: Vec<_> = plan.bands.iter().map(|band| emit_band(plan, band, &originals, &inputs)).collect();
    let query_dim = plan.chain.last().axes.iter().position(|&axis| axis == Some(plan.query_axis));
    match bands[..] {
        [only] => only,
        _ => dot.emitter().concatenate(&bands, query_dim.expect("the queries are an axis of the result")),
    }
}

/// The sizes of a block. Heads are divided before queries, since no work is repeated between heads.
fn block_sizes(plan: &Plan, band: &Dims) -> Dims {
    let (mut block, key_axis) = (band.clone(), plan.chain.key_axis);
    if band.iter().product::<usize>() <= 2 * plan.block_scores {
        return block;
    }
    for axis in (0..band.len()).filter(|axis| ![key_axis, plan.query_axis].contains(axis)).chain([plan.query_axis]) {
        let others = block.iter().product::<usize>() / block[axis];
        let most = (plan.block_scores / others).max(if axis == plan.query_axis { MIN_BLOCK_QUERIES } else { 1 });
        // A last block that would pass the end is moved back, and so repeats some work. Repeating a few queries is cheap.
        // Repeating a whole head is not, so the blocks of any other axis must divide it evenly.
        block[axis] = match axis == plan.query_axis {
            true => band[axis].div_ceil(band[axis].div_ceil(most)),
            false => (1..=most.min(band[axis])).rfind(|&size| band[axis].is_multiple_of(size)).unwrap_or(1),
        };
    }
    block
}

fn emit_band<'e>(plan: &Plan, band: &Band, originals: &Originals, inputs: &[Node<'e>]) -> Node<'e> {
    let (chain, emitter) = (&plan.chain, inputs[0].emitter());
    let (mut sizes, mut firsts) = (chain.sizes.clone(), vec![0; chain.sizes.len()]);
    for (axis, range) in [(plan.query_axis, &band.queries), (chain.key_axis, &band.keys)] {
        (sizes[axis], firsts[axis]) = (range.len(), range.start);
    }
    let block = block_sizes(plan, &sizes);
    if block == sizes {
        let starts = firsts.iter().map(|&first| emitter.scalar(ElementType::S64, first as f64)).collect();
        return emit_part(plan, originals, inputs, &Part { sizes, starts });
    }
    let counts: Dims = sizes.iter().zip(&block).map(|(size, block)| size.div_ceil(*block)).collect();
    let result = &originals[chain.links.len() - 1].1;
    let state = [&[zeros(emitter, &part_shape(chain.last(), result, &sizes))], inputs].concat();
    counted_loop(counts.iter().product(), &state, |step, state| {
        let step = step.convert(ElementType::S64);
        let offset = |axis: usize| {
            let (inner, count) = (counts[axis + 1..].iter().product::<usize>() as f64, counts[axis] as f64);
            let number = (step / inner).binary(BinaryOp::Remainder, count);
            (number * block[axis] as f64).binary(BinaryOp::Minimum, (sizes[axis] - block[axis]) as f64)
        };
        let offsets: Vec<_> =
            (0..sizes.len()).map(|axis| if counts[axis] > 1 { offset(axis) } else { step.like(0.0) }).collect();
        let start = |axis: usize| match counts[axis] {
            1 => step.like(firsts[axis] as f64),
            _ => offsets[axis] + firsts[axis] as f64,
        };
        let part = Part { sizes: block.clone(), starts: (0..sizes.len()).map(start).collect() };
        let mut operands = vec![state[0], emit_part(plan, originals, &state[1..], &part)];
        operands.extend(chain.last().axes.iter().map(|axis| axis.map_or(step.like(0.0), |axis| offsets[axis])));
        [&[step.emitter().push(Op::DynamicUpdateSlice, &operands, state[0].shape())], &state[1..]].concat()
    })[0]
}

fn part_shape(link: &Link, whole: &ArrayShape, sizes: &[usize]) -> ArrayShape {
    let size = |(axis, &size): (&Option<usize>, &usize)| axis.map_or(size, |axis| sizes[axis]);
    ArrayShape::new(whole.element_type(), &link.axes.iter().zip(whole.dims()).map(size).collect::<Dims>())
}

/// Emits one part of the last dot's result, from the whole `inputs`.
fn emit_part<'e>(plan: &Plan, originals: &Originals, inputs: &[Node<'e>], part: &Part<'e>) -> Node<'e> {
    let (links, emitter, mut inputs) = (&plan.chain.links, inputs[0].emitter(), inputs.iter());
    let mut nodes: Vec<Node<'e>> = Vec::with_capacity(links.len());
    for (index, (link, (op, whole))) in links.iter().zip(originals).enumerate() {
        let shape = part_shape(link, whole, &part.sizes);
        let operands: Vec<_> = link.operands.iter().flatten().map(|&operand| nodes[operand]).collect();
        nodes.push(match (op, plan.deferred_division) {
            _ if link.operands.is_none() => slice(*inputs.next().expect("each input is given"), link, shape, part),
            (&Op::Iota { dimension }, _) if let Some(axis) = link.axes[dimension] => {
                let counter = emitter.iota(shape.with_element_type(ElementType::S32), dimension);
                (counter + part.starts[axis].convert(ElementType::S32)).convert(shape.element_type())
            }
            (_, Some(division)) if index == division => operands[0],
            (_, Some(division)) if index + 1 == links.len() => {
                let operand = |link: usize, at: usize| links[link].operands.as_ref().expect("it is no input")[at];
                let sums = operand(operand(division, 1), 0);
                // The undivided results could overflow a narrow float.
                let wide = shape.with_element_type(working_type(shape.element_type()));
                let divisor = aligned(nodes[sums].convert(wide.element_type()), &links[sums], link, wide.dims());
                (emitter.push(op.clone(), &operands, wide) / divisor).convert(shape.element_type())
            }
            _ => emitter.push(op.clone(), &operands, shape),
        });
    }
    nodes[links.len() - 1]
}

/// Broadcasts `node`, which has the axes of the link `from`, to `dims`, which have the axes of the link `to`.
fn aligned<'e>(node: Node<'e>, from: &Link, to: &Link, dims: &[usize]) -> Node<'e> {
    let place = |axis: &usize| to.axes.iter().position(|other| *other == Some(*axis)).expect("the result has the axis");
    let places: Dims = from.axes.iter().flatten().map(place).collect();
    node.reshape(&places.iter().map(|&place| dims[place]).collect::<Dims>()).broadcast(dims, &places)
}

/// The part of an input, as a static slice if its position is known.
fn slice<'e>(input: Node<'e>, link: &Link, shape: ArrayShape, part: &Part<'e>) -> Node<'e> {
    if input.dims()[..] == *shape.dims() {
        return input;
    }
    let starts = link.axes.iter().map(|axis| axis.map_or(part.starts[0].like(0.0), |axis| part.starts[axis]));
    let operands: Vec<_> = std::iter::once(input).chain(starts).collect();
    let known = |(start, &size): (&Node<'e>, &usize)| match start.op() {
        Op::Constant(start) => {
            Some(start.integer(0) as usize).map(|start| SliceDim { start, limit: start + size, stride: 1 })
        }
        _ => None,
    };
    match operands[1..].iter().zip(shape.dims()).map(known).collect() {
        Some(slice) => input.emitter().push(Op::Slice(slice), &[input], shape),
        None => input.emitter().push(Op::DynamicSlice, &operands, shape),
    }
}
