//! Replaces a chain by the [call](super::call) of a backend's attention kernel.

use hlo_ir::{ArrayShape, Computation, CustomCall, Dims, ElementType, InstrId, Literal, Op, PadDim, Shape};

use super::call::{MAX_DEPTH, TARGET, TILE, WIDTH_MULTIPLE};
use super::chain::{Axes, Chain};
use super::masks::Masks;
use super::softmax::Softmax;
use crate::emit::Emitter;
use crate::node::Node;

/// With fewer queries most of a tile would be idle, and the scores take no more memory than the keys do.
const MIN_QUERIES: usize = 16;
/// The kernel has a copy of the logit's code for each score that a thread holds.
const MAX_LOGIT_COST: usize = 128;

pub(super) struct Fused {
    /// The links of the first dot, of its two operands, and of the values.
    scores: usize,
    queries: usize,
    keys: usize,
    values: usize,
    query_axis: usize,
    /// The links from the scores and the inputs to the logits, which are last.
    logit: Vec<usize>,
    ranges: Vec<i32>,
}

/// The type of an array before it was converted to `f32`, if that is one which tensor cores multiply.
fn half_type(computation: &Computation, id: InstrId) -> Option<ElementType> {
    let element_type = |id: InstrId| computation[id].array().element_type();
    let is_widened = computation[id].op == Op::Convert && element_type(id) == ElementType::F32;
    let source = if is_widened { computation[id].operands[0] } else { id };
    Some(element_type(source)).filter(|half| matches!(half, ElementType::BF16 | ElementType::F16))
}

impl Fused {
    /// Returns `None` unless the kernel can compute the chain without rounding an operand that the module does not.
    pub(super) fn find(masks: &Masks<'_>, softmax: &Softmax) -> Option<Self> {
        let &Masks { computation, chain, query_axis } = masks;
        let instruction = |link: usize| &computation[chain.links[link].id];
        let (values, logit) = (chain.values(), softmax.logit_links(chain).filter(|links| is_cheap(chain, links))?);
        let mut dots = logit.iter().copied().filter(|&link| chain.is_first_dot(link));
        let (Some(scores), None) = (dots.next(), dots.next()) else { return None };
        let factors = chain.links[scores].operands.as_ref()?;
        let along = |axis, not_along| {
            factors.iter().copied().find(|&link| chain.runs_along(link, axis) && !chain.runs_along(link, not_along))
        };
        let (queries, keys) = (along(query_axis, chain.key_axis)?, along(chain.key_axis, query_axis)?);
        let half = |link: usize| half_type(computation, chain.links[link].id);
        let runs = chain.links[keys].axes.iter().flatten().map(|&axis| chain.sizes[axis]).product::<usize>();
        let (query_count, key_count) = (chain.sizes[query_axis], chain.sizes[chain.key_axis]);
        let suits = half(queries)? == half(keys)?
            && half(chain.weights)? == half(values)?
            && [scores, softmax.logits, chain.dot]
                .iter()
                .all(|&link| (16..=32).contains(&instruction(link).array().element_type().bits()))
            && (1..=MAX_DEPTH).contains(&(instruction(keys).array().element_count() / runs))
            && instruction(values).array().element_count() > 0
            && query_count >= MIN_QUERIES
            && key_count <= i32::MAX as usize / 2;
        let range = |start: usize| {
            let visible = masks.visible_keys(&(start..query_count.min(start + TILE)));
            [visible.start as i32, visible.end as i32]
        };
        suits.then(|| {
            let ranges = (0..query_count).step_by(TILE).flat_map(range).collect();
            Self { scores, queries, keys, values, query_axis, logit, ranges }
        })
    }

    /// Returns a replacement for the chain's output.
    pub(super) fn emit<'e>(&self, chain: &Chain, emitter: &'e Emitter<'e>) -> Node<'e> {
        let nodes: Vec<_> = chain.links[..chain.dot].iter().map(|link| emitter.replacement(link.id)).collect();
        let (query_axis, key_axis, output) = (self.query_axis, chain.key_axis, &chain.links[chain.outputs[0]]);
        let outer: Dims = (0..chain.sizes.len()).filter(|axis| ![query_axis, key_axis].contains(axis)).collect();
        let Op::Dot(first) = nodes[self.scores].op() else { unreachable!("the scores are a dot") };
        // Both factors must have their contracted dimensions in the same order.
        let operand = |link: usize, axis: usize| {
            let depth = match chain.links[self.scores].operands.as_ref().map(|factors| [factors[0], factors[1]]) {
                Some([lhs, _]) if lhs == link => &first.lhs_contracting[..],
                Some([_, rhs]) if rhs == link => &first.rhs_contracting[..],
                _ => &[],
            };
            let node =
                if nodes[link].element_type() == ElementType::F32 { nodes[link].operand(0) } else { nodes[link] };
            arranged(node, &chain.links[link].axes, &[&outer[..], &[axis]].concat(), depth)
        };
        let (rank, values) = (outer.len() + 2, operand(self.values, key_axis));
        let (width, swapped) = (values.dims()[rank - 1], (0..rank - 2).chain([rank - 1, rank - 2]).collect::<Dims>());
        let ranges: Vec<u8> = self.ranges.iter().flat_map(|end| end.to_le_bytes()).collect();
        let ranges = Literal::from_bytes(&ArrayShape::new(ElementType::S32, &[self.ranges.len() / 2, 2]), ranges);
        let mut operands = vec![
            padded(operand(self.queries, query_axis), [1, WIDTH_MULTIPLE]),
            padded(operand(self.keys, key_axis), [TILE, WIDTH_MULTIPLE]),
            padded(values.transpose(&swapped), [WIDTH_MULTIPLE, TILE]),
            emitter.constant(ranges.expect("there are two numbers for each tile")),
        ];

        let all_axes = [&outer[..], &[query_axis, key_axis]].concat();
        let mut parameters = vec![self.scores];
        for &link in self.logit.iter().filter(|&&link| link != self.scores) {
            let (input, axes) = match nodes[link].op() {
                _ if chain.links[link].operands.is_none() => (nodes[link], chain.links[link].axes.clone()),
                Op::Iota { dimension } => {
                    let shape = ArrayShape::new(nodes[link].element_type(), &[nodes[link].dims()[dimension]]);
                    (emitter.iota(shape, 0), Axes::from_slice(&[chain.links[link].axes[dimension]]))
                }
                _ => continue,
            };
            let input = arranged(input, &axes, &all_axes, &[]);
            operands.push(input.reshape(&input.dims()[..rank]));
            parameters.push(link);
        }
        let call = CustomCall {
            target: TARGET.to_owned(),
            backend_config: format!("{{keys = {}}}", chain.sizes[key_axis]).as_str().into(),
            called_computations: vec![self.logit_function(chain, &nodes, &parameters)],
            ..CustomCall::default()
        };
        let result_axes = &all_axes[..rank - 1];
        let dims: Dims =
            result_axes.iter().map(|&axis| chain.sizes[axis]).chain([operands[2].dims()[rank - 2]]).collect();
        let result = emitter.push(
            Op::CustomCall(Box::new(call)),
            &operands,
            ArrayShape::new(output.shape.element_type(), &dims),
        );
        let result = if dims[rank - 1] == width { result } else { result.slice_in(rank - 1, 0..width) };

        let dot = &chain.links[chain.dot];
        let order = order(&dot.axes, result_axes, &[]);
        let mut inverse: Dims = (0..order.len()).collect();
        inverse.sort_unstable_by_key(|&position| order[position]);
        if let Op::Transpose { permutation } = &output.op {
            inverse = permutation.iter().map(|&dim| inverse[dim]).collect();
        }
        transposed(result.reshape(&order.iter().map(|&dim| dot.shape.dims()[dim]).collect::<Dims>()), &inverse)
    }

    /// The function from one score and one element of each input to an `f32` logit.
    fn logit_function(&self, chain: &Chain, nodes: &[Node<'_>], parameters: &[usize]) -> hlo_ir::ComputationId {
        let scalar = |link: usize| Shape::array(nodes[link].element_type(), &[]);
        let ops: Vec<_> = self.logit.iter().map(|&link| (link, nodes[link].op(), scalar(link))).collect();
        nodes[0].emitter().computation(
            &parameters.iter().map(|&link| scalar(link)).collect::<Vec<_>>(),
            |inner, given| {
                let mut values = vec![given[0]; chain.links.len()];
                for (link, op, shape) in ops {
                    let operands: Vec<_> =
                        chain.links[link].operands.iter().flatten().map(|&operand| values[operand]).collect();
                    values[link] = match (parameters.iter().position(|&parameter| parameter == link), op) {
                        (Some(position), _) => given[position],
                        (None, Op::Reshape | Op::Transpose { .. } | Op::Broadcast { .. }) => operands[0],
                        (None, op) => inner.push(op, &operands, shape),
                    };
                }
                values[*self.logit.last().expect("it has the scores at least")].convert(ElementType::F32)
            },
        )
    }
}

/// Whether the links of a logit take only a few operations on real numbers.
fn is_cheap(chain: &Chain, links: &[usize]) -> bool {
    let ops = links.iter().map(|&link| &chain.links[link].op).filter(|op| hlo_indexing::is_elementwise(op));
    ops.map(hlo_indexing::op_cost).sum::<usize>() <= MAX_LOGIT_COST
        && links.iter().all(|&link| !chain.links[link].shape.element_type().is_complex())
}

/// The dimensions of an array with `axes`: those along `wanted`, then those in `next`, and then the others.
fn order(axes: &Axes, wanted: &[usize], next: &[usize]) -> Dims {
    let along = wanted.iter().filter_map(|&axis| axes.iter().position(|&own| own == Some(axis)));
    let leading: Dims = along.chain(next.iter().copied()).collect();
    leading.iter().copied().chain((0..axes.len()).filter(|dim| !leading.contains(dim))).collect()
}

/// Gives an array one dimension for each of the axes `wanted`, and a last one for all its others, starting with `next`.
fn arranged<'e>(node: Node<'e>, axes: &Axes, wanted: &[usize], next: &[usize]) -> Node<'e> {
    let size = |&axis: &usize| axes.iter().position(|&own| own == Some(axis)).map_or(1, |dim| node.dims()[dim]);
    let mut dims: Dims = wanted.iter().map(size).collect();
    dims.push(node.array().element_count() / dims.iter().product::<usize>());
    transposed(node, &order(axes, wanted, next)).reshape(&dims)
}

/// Simplification is over, so a transposition that moves no element must not be emitted: it would be a copy.
fn transposed<'e>(node: Node<'e>, permutation: &[usize]) -> Node<'e> {
    let dims = node.dims();
    match permutation.iter().filter(|&&dim| dims[dim] > 1).is_sorted() {
        true => node.reshape(&permutation.iter().map(|&dim| dims[dim]).collect::<Dims>()),
        false => node.transpose(permutation),
    }
}

/// Pads the last two dimensions with zeros, to `multiples`.
fn padded(node: Node<'_>, multiples: [usize; 2]) -> Node<'_> {
    let dims = node.dims();
    let mut padding = vec![PadDim::default(); dims.len()];
    for (dim, multiple) in (dims.len() - 2..).zip(multiples) {
        padding[dim].high = (dims[dim].next_multiple_of(multiple) - dims[dim]) as i64;
    }
    if padding.iter().all(|dim| dim.high == 0) { node } else { node.pad(0.0, padding) }
}
