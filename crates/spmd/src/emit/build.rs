//! Short ways to add the instructions that a device's program is made of.

use hlo_ir::{
    ArrayShape, BinaryOp, Collective, CollectiveKind, Computation, ComputationId, Dims, Direction, ElementType,
    InstrId, Instruction, Literal, Module, ModuleBuilder, Op, Order, PadDim, Shape, SliceDim,
};
use rustc_hash::FxHashMap;

use crate::Result;
use crate::graph::{Graph, Node, leaves};
use crate::grid::{Axis, Grid};

pub(super) type Id = hlo_ir::ValueId;

pub(super) struct Build<'g> {
    pub(super) builder: ModuleBuilder,
    pub(super) grid: &'g Grid,
    module: &'g Module,
    /// The type of positions within arrays.
    pub(super) index_type: ElementType,
    last_channel: u64,
    callees: FxHashMap<ComputationId, ComputationId>,
    combiners: FxHashMap<(BinaryOp, ElementType), ComputationId>,
}

impl<'g> Build<'g> {
    pub(super) fn new(graph: &'g Graph<'g>) -> Self {
        // Offsets are added to positions, and may pass the end of an array.
        let is_large = graph.values.iter().flat_map(|value| value.dims()).any(|&size| size >= 1 << 28);
        let channel = |node: &Node<'_>| {
            if let Op::Collective(collective) = &node.source.0.op { collective.channel_id } else { None }
        };
        Self {
            builder: ModuleBuilder::default(),
            grid: &graph.grid,
            module: graph.module,
            index_type: if is_large { ElementType::S64 } else { ElementType::S32 },
            last_channel: graph.nodes.iter().filter_map(channel).max().unwrap_or(0),
            callees: FxHashMap::default(),
            combiners: FxHashMap::default(),
        }
    }

    pub(super) fn array(&self, id: Id) -> Result<ArrayShape> {
        Ok(self.builder.instruction(id)?.array().without_layout())
    }

    pub(super) fn dims(&self, id: Id) -> Result<Dims> {
        Ok(self.builder.instruction(id)?.array().dims().into())
    }

    pub(super) fn element_type(&self, id: Id) -> Result<ElementType> {
        Ok(self.builder.instruction(id)?.array().element_type())
    }

    pub(super) fn add(&mut self, op: Op, operands: &[Id]) -> Result<Id> {
        Ok(self.builder.add(op, operands, None)?)
    }

    /// Adds an op that is told its dimensions, and has the element type of its first operand.
    pub(super) fn shaped(&mut self, op: Op, operands: &[Id], dims: &[usize]) -> Result<Id> {
        Ok(self.builder.add(op, operands, Some(Shape::array(self.element_type(operands[0])?, dims)))?)
    }

    /// Adds `op` in place of that of `node`, with the same tuples around the arrays, and returns the leaves of its result.
    pub(super) fn same_op(
        &mut self,
        node: &Node<'_>,
        mut op: Op,
        operands: &[Id],
        shapes: &[Shape],
    ) -> Result<Vec<Id>> {
        let ((instruction, computation), mut operands) = (node.source, operands.iter().copied());
        let operands = instruction
            .operands
            .iter()
            .map(|&id| self.pack(&computation[id].shape, &mut operands))
            .collect::<Result<Vec<_>>>()?;
        op.callees_mut().into_iter().for_each(|callee| *callee = self.callee(*callee));
        let mut declared = super::like(&instruction.shape, &mut shapes.iter().cloned());
        if let Op::CustomCall(call) = &mut op {
            declared = laid_out_like(&declared, &instruction.shape);
            for (layout, &operand) in call.operand_layouts.iter_mut().flatten().zip(&operands) {
                *layout = laid_out_like(&self.builder.instruction(operand)?.shape, layout);
            }
        }
        let result = self.builder.add(op, &operands, Some(declared))?;
        self.unpack(result)
    }

    /// The copy of a scalar computation, without its requests for shardings.
    pub(super) fn callee(&mut self, id: ComputationId) -> ComputationId {
        if let Some(&known) = self.callees.get(&id) {
            return known;
        }
        let (old, mut instructions, mut new_ids) = (&self.module[id], Vec::new(), Vec::<InstrId>::new());
        for instruction in old.instructions() {
            let (mut op, operands) =
                (instruction.op.clone(), instruction.operands.iter().map(|id| new_ids[id.index()]));
            let operands: hlo_ir::Operands = operands.collect();
            if matches!(&op, Op::CustomCall(call) if call.is_identity()) && operands.len() == 1 {
                new_ids.push(operands[0]);
                continue;
            }
            op.callees_mut().into_iter().for_each(|callee| *callee = self.callee(*callee));
            new_ids.push(InstrId::new(instructions.len()));
            instructions.push(Instruction {
                name: instruction.name.clone(),
                op,
                operands,
                shape: instruction.shape.clone(),
                annotations: None,
            });
        }
        let new = self.builder.import(Computation::new(old.name().clone(), instructions, new_ids[old.root().index()]));
        *self.callees.entry(id).or_insert(new)
    }

    pub(super) fn combiner(&mut self, op: BinaryOp, element_type: ElementType) -> Result<ComputationId> {
        if let Some(&known) = self.combiners.get(&(op, element_type)) {
            return Ok(known);
        }
        let pair = self.builder.open(vec![Shape::array(element_type, &[]); 2])?;
        let combined = self.add(Op::Binary(op), &pair)?;
        let closure = self.builder.close(&[combined])?;
        let new = self.builder.define("combiner", closure)?;
        Ok(*self.combiners.entry((op, element_type)).or_insert(new))
    }

    /// Puts the next few of `ids` into the tuples of `shape`.
    pub(super) fn pack(&mut self, shape: &Shape, ids: &mut dyn Iterator<Item = Id>) -> Result<Id> {
        let Some(elements) = shape.as_tuple() else { return Ok(ids.next().expect("there is a value for each leaf")) };
        let elements = elements.iter().map(|element| self.pack(element, ids)).collect::<Result<Vec<_>>>()?;
        self.add(Op::Tuple, &elements)
    }

    pub(super) fn unpack(&mut self, id: Id) -> Result<Vec<Id>> {
        let Some(count) = self.builder.instruction(id)?.shape.as_tuple().map(<[Shape]>::len) else {
            return Ok(vec![id]);
        };
        let mut all = Vec::new();
        for index in 0..count {
            let element = self.add(Op::GetTupleElement { index }, &[id])?;
            all.extend(self.unpack(element)?);
        }
        Ok(all)
    }

    pub(super) fn constant(&mut self, literal: Literal) -> Result<Id> {
        self.add(Op::Constant(Box::new(literal)), &[])
    }

    pub(super) fn integer(&mut self, element_type: ElementType, value: i64) -> Result<Id> {
        self.constant(Literal::scalar_from_bits(element_type, value as u64))
    }

    pub(super) fn zero(&mut self, element_type: ElementType) -> Result<Id> {
        let scalar = ArrayShape::scalar(element_type);
        self.constant(Literal::from_bytes(&scalar, vec![0; scalar.size_bytes()]).expect("the sizes agree"))
    }

    pub(super) fn zeros(&mut self, shape: &ArrayShape) -> Result<Id> {
        let zero = self.zero(shape.element_type())?;
        self.splat(zero, shape.dims())
    }

    /// The scalar that `op` changes nothing by.
    pub(super) fn identity(&mut self, op: BinaryOp, element_type: ElementType) -> Result<Id> {
        let real = self.constant(hlo_indexing::identity_of(op, element_type.real_type()))?;
        self.convert(real, element_type)
    }

    pub(super) fn splat(&mut self, scalar: Id, dims: &[usize]) -> Result<Id> {
        if dims.is_empty() {
            Ok(scalar)
        } else {
            self.shaped(Op::Broadcast { dimensions: Dims::new() }, &[scalar], dims)
        }
    }

    pub(super) fn convert(&mut self, id: Id, element_type: ElementType) -> Result<Id> {
        match self.element_type(id)? == element_type {
            true => Ok(id),
            false => Ok(self.builder.add(Op::Convert, &[id], Some(Shape::array(element_type, &[])))?),
        }
    }

    /// Applies `op` to `id` and to a scalar, which is converted to its type.
    pub(super) fn with_scalar(&mut self, op: Op, id: Id, scalar: Id) -> Result<Id> {
        let scalar = self.convert(scalar, self.element_type(id)?)?;
        let all = self.splat(scalar, &self.dims(id)?)?;
        self.add(op, &[id, all])
    }

    pub(super) fn with_integer(&mut self, op: Op, id: Id, value: i64) -> Result<Id> {
        let scalar = self.integer(self.element_type(id)?, value)?;
        self.with_scalar(op, id, scalar)
    }

    pub(super) fn compare(&mut self, id: Id, direction: Direction, value: i64) -> Result<Id> {
        self.with_integer(Op::Compare { direction, order: Order::Partial }, id, value)
    }

    pub(super) fn is_within(&mut self, positions: Id, range: std::ops::Range<i64>) -> Result<Id> {
        let ends =
            [self.compare(positions, Direction::Ge, range.start)?, self.compare(positions, Direction::Lt, range.end)?];
        self.add(Op::Binary(BinaryOp::And), &ends)
    }

    /// `id` where `mask` holds, and elsewhere the scalar `fill`.
    pub(super) fn masked(&mut self, id: Id, mask: Id, fill: Id) -> Result<Id> {
        let fill = self.splat(fill, &self.dims(id)?)?;
        self.add(Op::Select, &[mask, id, fill])
    }

    /// A scalar that has its own value on each device.
    pub(super) fn table(&mut self, value: impl Fn(usize) -> i64) -> Result<Id> {
        let (values, width) = (Vec::from_iter((0..self.grid.device_count()).map(value)), self.index_type.size_bytes());
        if values.iter().all(|&value| value == values[0]) {
            return self.integer(self.index_type, values[0]);
        }
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(width)).collect();
        let table =
            Literal::from_bytes(&ArrayShape::new(self.index_type, &[values.len()]), bytes).expect("the sizes agree");
        let operands = [self.constant(table)?, self.add(Op::PartitionId, &[])?];
        let entry = self.shaped(Op::DynamicSlice, &operands, &[1])?;
        self.shaped(Op::Reshape, &[entry], &[])
    }

    /// The first position of this device's part, if parts along `axes` have `part_size` elements.
    pub(super) fn offset(&mut self, axes: &[Axis], part_size: usize) -> Result<Id> {
        let grid = self.grid;
        self.table(|device| (grid.index(axes, device) * part_size) as i64)
    }

    /// An array of `dims` that counts along `dimension` from the scalar `first`.
    pub(super) fn positions(&mut self, dims: &[usize], dimension: usize, first: Id) -> Result<Id> {
        let counted = self.builder.add(Op::Iota { dimension }, &[], Some(Shape::array(self.index_type, dims)))?;
        self.with_scalar(Op::Binary(BinaryOp::Add), counted, first)
    }

    /// Replaces the padding of a dimension of `size` elements in all by `fill`.
    pub(super) fn without_padding(&mut self, id: Id, dim: usize, size: usize, axes: &[Axis], fill: Id) -> Result<Id> {
        if size.is_multiple_of(self.grid.count(axes)) {
            return Ok(id);
        }
        let dims = self.dims(id)?;
        let first = self.offset(axes, dims[dim])?;
        let positions = self.positions(&dims, dim, first)?;
        let is_real = self.compare(positions, Direction::Lt, size as i64)?;
        self.masked(id, is_real, fill)
    }

    pub(super) fn slice(&mut self, id: Id, dim: usize, range: std::ops::Range<usize>) -> Result<Id> {
        let mut slice: Vec<_> = self.dims(id)?.iter().map(|&limit| SliceDim { start: 0, limit, stride: 1 }).collect();
        if range.len() == slice[dim].limit {
            return Ok(id);
        }
        slice[dim] = SliceDim { start: range.start, limit: range.end, stride: 1 };
        self.add(Op::Slice(slice), &[id])
    }

    /// Takes `length` elements of one dimension from the scalar `start`.
    pub(super) fn slice_from(&mut self, id: Id, dim: usize, start: Id, length: usize) -> Result<Id> {
        let (mut dims, zero) = (self.dims(id)?, self.zero(self.element_type(start)?)?);
        let starts = (0..dims.len()).map(|other| if other == dim { start } else { zero });
        let operands = Vec::from_iter([id].into_iter().chain(starts));
        dims[dim] = length;
        self.shaped(Op::DynamicSlice, &operands, &dims)
    }

    /// Adds elements that mean nothing before and after one dimension.
    pub(super) fn extended(&mut self, id: Id, dim: usize, [low, high]: [usize; 2]) -> Result<Id> {
        if low + high == 0 {
            return Ok(id);
        }
        let (mut padding, zero) = (vec![PadDim::default(); self.dims(id)?.len()], self.zero(self.element_type(id)?)?);
        padding[dim] = PadDim { low: low as i64, high: high as i64, interior: 0 };
        self.add(Op::Pad(padding), &[id, zero])
    }

    /// `groups` list partitions, and apply within each replica.
    pub(super) fn collective(
        &mut self,
        kind: CollectiveKind,
        id: Id,
        mut groups: Vec<Vec<usize>>,
        dimension: Option<usize>,
        op: Option<BinaryOp>,
    ) -> Result<Id> {
        // These ops can name partitions only by the numbers of their devices.
        let use_global_device_ids = kind.reduces() || kind == CollectiveKind::AllGather;
        if use_global_device_ids {
            let firsts = (0..self.module.config().replica_count).map(|replica| replica * self.grid.device_count());
            groups = firsts
                .flat_map(|first| groups.iter().map(move |group| group.iter().map(|id| first + id).collect()))
                .collect();
        }
        let combiner = op.map(|op| self.combiner(op, self.element_type(id)?)).transpose()?;
        self.last_channel = self.last_channel.wrapping_add(1).max(1);
        let channel_id = Some(self.last_channel);
        let collective =
            Collective { kind, is_start: false, groups, channel_id, use_global_device_ids, dimension, combiner };
        self.add(Op::Collective(Box::new(collective)), &[id])
    }
}

fn laid_out_like(shape: &Shape, model: &Shape) -> Shape {
    let laid_out =
        |(shape, model): (&Shape, &Shape)| match (shape, model.as_array().and_then(ArrayShape::minor_to_major)) {
            (Shape::Array(array), Some(layout)) => array.clone().with_layout(layout).into(),
            _ => shape.without_layout(),
        };
    super::like(model, &mut leaves(shape).into_iter().zip(leaves(model)).map(laid_out))
}
