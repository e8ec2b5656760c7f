//! Emits the links of a chain on one part of its scores.

use hlo_ir::{ArrayShape, Dims, ElementType, Op, SliceDim};

use super::chain::{Axes, Chain, Link};
use crate::expand::build::working_type;
use crate::node::Node;

/// The part of the scores that is being computed.
#[derive(Clone)]
pub(super) struct Part<'c, 'e> {
    pub(super) chain: &'c Chain,
    /// The whole array of each input of the chain.
    pub(super) inputs: Vec<Node<'e>>,
    /// The size along each axis, and the first position as an `s64`.
    pub(super) sizes: Dims,
    pub(super) starts: Vec<Node<'e>>,
}

/// The part of each link that has been emitted.
pub(super) struct Emitted<'e>(Vec<Option<Node<'e>>>);

impl<'e> Emitted<'e> {
    pub(super) fn get(&self, link: usize) -> Node<'e> {
        self.0[link].expect("the link was asked for")
    }
}

impl<'e> Part<'_, 'e> {
    pub(super) fn shape(&self, link: usize) -> ArrayShape {
        let Link { shape, axes, .. } = &self.chain.links[link];
        let size = |(axis, &size): (&Option<usize>, &usize)| axis.map_or(size, |axis| self.sizes[axis]);
        ArrayShape::new(shape.element_type(), &axes.iter().zip(shape.dims()).map(size).collect::<Dims>())
    }

    /// Where this part of a link starts in the whole array.
    pub(super) fn corner(&self, link: usize) -> Vec<Node<'e>> {
        let start = |axis: &Option<usize>| axis.map_or_else(|| self.starts[0].like(0.0), |axis| self.starts[axis]);
        self.chain.links[link].axes.iter().map(start).collect()
    }

    /// Emits the links `wanted`, and all that they need. A link for which `given` returns a node is that node.
    ///
    /// A dot that sums over the scores, and its transposition, are left in the type of the sum.
    pub(super) fn emit(&self, wanted: &[usize], given: impl Fn(usize) -> Option<Node<'e>>) -> Emitted<'e> {
        let links = &self.chain.links;
        let mut emitted = Emitted((0..links.len()).map(given).collect());
        for index in self.chain.needed_for(wanted, |link| emitted.0[link].is_some()) {
            if emitted.0[index].is_none() {
                let operands: Vec<_> = links[index].operands.iter().flatten().map(|&link| emitted.get(link)).collect();
                emitted.0[index] = Some(self.emit_link(index, &operands));
            }
        }
        emitted
    }

    fn emit_link(&self, index: usize, operands: &[Node<'e>]) -> Node<'e> {
        let (link, shape, emitter) = (&self.chain.links[index], self.shape(index), self.starts[0].emitter());
        match &link.op {
            _ if link.operands.is_none() => {
                let number = self.chain.links[..index].iter().filter(|link| link.operands.is_none()).count();
                self.slice(self.inputs[number], index)
            }
            &Op::Iota { dimension } if let Some(axis) = link.axes[dimension] => {
                let counter = emitter.iota(shape.with_element_type(ElementType::S32), dimension);
                (counter + self.starts[axis].convert(ElementType::S32)).convert(shape.element_type())
            }
            Op::Reduce { dimensions, .. } if let Some(op) = link.combiner => {
                operands[0].reduce(op, operands[1], dimensions)
            }
            Op::Transpose { permutation } => operands[0].transpose(permutation),
            Op::Dot(_) if !link.has_scores => {
                emitter.push(link.op.clone(), operands, shape.with_element_type(working_type(shape.element_type())))
            }
            op => emitter.push(op.clone(), operands, shape),
        }
    }

    /// This part of `whole`, which has the axes of `link`. It is a static slice if its position is known.
    pub(super) fn slice(&self, whole: Node<'e>, link: usize) -> Node<'e> {
        let shape = self.shape(link).with_element_type(whole.element_type());
        if whole.dims()[..] == *shape.dims() {
            return whole;
        }
        let operands = [vec![whole], self.corner(link)].concat();
        let known = |(start, &size): (&Node<'e>, &usize)| match start.op() {
            Op::Constant(start) => {
                Some(start.integer(0) as usize).map(|start| SliceDim { start, limit: start + size, stride: 1 })
            }
            _ => None,
        };
        match operands[1..].iter().zip(shape.dims()).map(known).collect() {
            Some(slice) => whole.emitter().push(Op::Slice(slice), &[whole], shape),
            None => whole.emitter().push(Op::DynamicSlice, &operands, shape),
        }
    }

    /// Broadcasts `node`, which has the axes `from`, to this part of the link `to`.
    pub(super) fn aligned(&self, node: Node<'e>, from: &Axes, to: usize) -> Node<'e> {
        let (axes, shape) = (&self.chain.links[to].axes, self.shape(to));
        let place = |axis: &usize| axes.iter().position(|other| *other == Some(*axis)).expect("the link has the axis");
        let places: Dims = from.iter().flatten().map(place).collect();
        node.reshape(&places.iter().map(|&place| shape.dims()[place]).collect::<Dims>())
            .broadcast(shape.dims(), &places)
    }
}
