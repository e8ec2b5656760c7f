//! Collectives, by their definitions: a device gets the whole operands of its group, and works out its own result.

use executable::{Communicator, Exchange, Pattern};
use hlo_ir::{ArrayShape, Collective, CollectiveKind, Dims, ModuleConfig, Shape};
use num_complex::Complex64;

use crate::array::{Array, Value};
use crate::evaluator::{Evaluator, ScalarCallee};
use crate::number::{Number, Sum};
use crate::{Result, movement};

/// The device that an evaluator stands for.
#[derive(Clone, Copy)]
pub(crate) struct Device<'a> {
    pub(crate) config: &'a ModuleConfig,
    pub(crate) communicator: Option<&'a dyn Communicator>,
}

pub(crate) fn run(
    evaluator: &mut Evaluator,
    device: Device,
    name: &str,
    collective: &Collective,
    operands: &[&Array],
    shape: &Shape,
) -> Result<Value> {
    use CollectiveKind::*;
    let (groups, id) = (collective.device_groups(device.config), device.communicator.map_or(0, Communicator::device));
    let exchanged = |exchange: &Exchange, operand: &Array, count: usize| -> Result<Vec<Array>> {
        let mut all = Array::zeroed(&ArrayShape::new(operand.element_type(), &[count, operand.len()]))?.into_buffer();
        exchange.run(name, device.communicator, operand.bytes(), all.as_bytes_mut(), None)?;
        let size = operand.bytes().len();
        (0..count).map(|member| Array::from_bytes(operand.shape(), &all.as_bytes()[member * size..][..size])).collect()
    };
    let shapes: Vec<_> = operands.iter().map(|operand| operand.shape()).collect();
    let channel = collective.rendezvous_key(&shapes, collective.combiner.map(|id| &evaluator.computations[id.index()]));
    let mut results = Vec::new();
    if let (Permute | Broadcast, Some(exchange)) = (collective.kind, Exchange::of(collective, device.config)) {
        let exchange = Exchange { channel, ..exchange };
        for operand in operands {
            results.extend(exchanged(&exchange, operand, 1)?);
        }
    } else {
        let place = |group: Vec<usize>| Some((group.iter().position(|&member| member == id)?, group));
        let (position, group) =
            groups.into_iter().find_map(place).expect("the groups were checked to hold every device");
        let (size, gather) = (group.len(), Exchange { pattern: Pattern::AllGather, groups: vec![group], channel });
        for (index, operand) in operands.iter().enumerate() {
            let members = exchanged(&gather, operand, size)?;
            let own_piece = |array: &Array, dimension| piece(array, dimension, position, size);
            match (collective.combiner, collective.dimension) {
                (Some(combiner), dimension) => {
                    let total = combine(&mut evaluator.scalar_callee(combiner), &members)?;
                    results.push(if let Some(dimension) = dimension { own_piece(&total, dimension)? } else { total });
                }
                (None, Some(dimension)) if collective.kind == AllGather => results.push(joined(&members, dimension)?),
                (None, Some(dimension)) => {
                    let pieces = members.iter().map(|member| own_piece(member, dimension));
                    results.push(joined(&pieces.collect::<Result<Vec<_>>>()?, dimension)?);
                }
                (None, None) => results.extend(members.into_iter().filter(|_| index == position)),
            }
        }
    }
    let echoed = if collective.is_start && collective.kind != AllReduce { operands } else { &[] };
    let context = shape.leaves().into_iter().skip(echoed.len() + results.len()).map(Array::zeroed);
    let echoed = echoed.iter().map(|operand| Array::from_bytes(operand.shape(), operand.bytes()));
    Value::from_leaves(shape, &mut echoed.chain(results.into_iter().map(Ok)).chain(context))
}

fn resized(array: &Array, dimension: usize, size: usize) -> ArrayShape {
    let mut dims = Dims::from_slice(array.dims());
    dims[dimension] = size;
    ArrayShape::new(array.element_type(), &dims)
}

/// One of `count` equal parts along `dimension`.
fn piece(array: &Array, dimension: usize, position: usize, count: usize) -> Result<Array> {
    let (size, strides) = (array.dims()[dimension] / count, array.shape().strides());
    movement::strided(array, &resized(array, dimension, size), position * size * strides[dimension], &strides)
}

fn joined(pieces: &[Array], dimension: usize) -> Result<Array> {
    let shape = resized(&pieces[0], dimension, pieces[0].dims()[dimension] * pieces.len());
    movement::concatenate(&pieces.iter().collect::<Vec<_>>(), &shape, dimension)
}

/// From the first member to the last.
fn combine(combiner: &mut ScalarCallee, members: &[Array]) -> Result<Array> {
    let (first, others, element_type) = (&members[0], &members[1..], members[0].element_type());
    if combiner.is_inexact_sum() {
        return Array::from_fn(first.shape(), |offset| {
            let term = |member: &Array| Complex64::decode(element_type, member.get(offset));
            others.iter().map(term).fold(Sum::starting_at(term(first)), Sum::plus).total().encode(element_type)
        });
    }
    let mut total = Array::from_bytes(first.shape(), first.bytes())?;
    for (member, offset) in others.iter().flat_map(|member| (0..first.len()).map(move |offset| (member, offset))) {
        total.set(offset, combiner.apply([total.get(offset), member.get(offset)])?[0]);
    }
    Ok(total)
}
