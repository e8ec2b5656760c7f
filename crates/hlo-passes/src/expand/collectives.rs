//! Rewrites every collective in terms of four that only move the bytes of one array: an all-gather and an all-to-all
//! along the first dimension, a permute and a broadcast.
//!
//! A reduction first brings all members' values for an element to one device. There an ordinary kernel combines them,
//! from the first member to the last. For example, in an all-reduce of `[a0, a1]` and `[b0, b1]` on two devices, an
//! all-to-all gives `[a0, b0]` to the first device and `[a1, b1]` to the second. Each adds its pair, and an all-gather
//! gives both sums to both devices. So any combiner and any type work on any device, and no transport can change the
//! order.

use std::collections::BTreeMap;

use hlo_ir::{
    ArrayShape, BinaryOp, Collective, CollectiveKind, Computation, ComputationId, Direction, ElementType, Instruction,
    Literal, Module, ModuleConfig, Op, PadDim,
};

use super::build::{assemble, counted_loop, slice_at, working_type, zeros};
use crate::PassError;
use crate::emit::{Emitter, rewrite};
use crate::node::Node;

/// An all-reduce of at most this many bytes in all is limited by latency. It gathers every operand on every device,
/// which takes one exchange instead of two.
const MAX_GATHERED_BYTES: usize = 32 << 10;

/// The members of a larger group are combined by a loop, so that code does not grow with the cluster.
const MAX_UNROLLED_MEMBERS: usize = 16;

/// Who takes part in the exchanges that one collective becomes.
#[derive(Clone, Copy)]
struct Groups<'g> {
    devices: &'g [Vec<usize>],
    /// The collective's rendezvous key, which its exchanges carry as their channel.
    channel: u32,
}

pub(crate) fn run(module: Module) -> Result<Module, PassError> {
    hlo_ir::check_devices(&module)?;
    let config = module.config().clone();
    let applies = |instruction: &Instruction, _: &Computation| match instruction.op {
        Op::Collective(_) | Op::CollectiveDone(_) => true,
        Op::ReplicaId => config.replica_count == 1,
        Op::PartitionId => config.num_partitions == 1,
        _ => false,
    };
    rewrite(module, applies, |emitter, instruction, operands| {
        Ok(Some(match &instruction.op {
            Op::Collective(collective) => {
                let results = expand(collective, &config, operands);
                let has_operands_first = collective.is_start && collective.kind != CollectiveKind::AllReduce;
                let echoed = if has_operands_first { operands } else { &[] };
                // The remaining arrays are the context of an asynchronous start, and are filled with zeros.
                assemble(emitter, &instruction.shape, &mut echoed.iter().copied().chain(results))
            }
            Op::CollectiveDone(CollectiveKind::AllReduce) => operands[0],
            Op::CollectiveDone(_) => operands[0].element(1),
            _ => emitter.scalar(ElementType::U32, 0.0),
        }))
    })
}

fn expand<'e>(collective: &Collective, config: &ModuleConfig, operands: &[Node<'e>]) -> Vec<Node<'e>> {
    use CollectiveKind::*;
    let shapes: Vec<_> = operands.iter().map(|operand| operand.array()).collect();
    let combiner = collective.combiner.map(|id| operands[0].emitter().callee(id));
    let channel = collective.rendezvous_key(&Vec::from_iter(&shapes), combiner.as_ref());
    let groups = Groups { devices: &collective.device_groups(config), channel };
    let size = groups.devices.first().map_or(1, Vec::len);
    let each = |expand: &dyn Fn(Node<'e>) -> Node<'e>| operands.iter().copied().map(expand).collect();
    match (collective.kind, collective.dimension, collective.combiner) {
        (AllReduce, _, Some(combiner)) => all_reduce(operands, groups, combiner, config),
        (ReduceScatter, Some(dimension), Some(combiner)) => each(&|operand| {
            let mut dims = operand.dims();
            dims[dimension] /= size;
            combine(exchange(AllToAll, groups, split(operand, dimension, size)), combiner).reshape(&dims)
        }),
        (AllGather, Some(dimension), _) => each(&|operand| {
            let mut dims = operand.dims();
            dims[dimension] *= size;
            join(exchange(AllGather, groups, row(operand)), dimension, &dims)
        }),
        (AllToAll, Some(dimension), _) => each(&|operand| {
            join(exchange(AllToAll, groups, split(operand, dimension, size)), dimension, &operand.dims())
        }),
        (AllToAll, None, _) => {
            let rows: Vec<_> = operands.iter().copied().map(row).collect();
            let swapped = exchange(AllToAll, groups, operands[0].emitter().concatenate(&rows, 0));
            (0..size).map(|member| swapped.slice_in(0, member..member + 1).reshape(&operands[0].dims())).collect()
        }
        (kind, ..) => each(&|operand| exchange(kind, groups, operand)),
    }
}

/// For an all-gather or an all-to-all, the result has a row from each member.
fn exchange<'e>(kind: CollectiveKind, groups: Groups, operand: Node<'e>) -> Node<'e> {
    let (emitter, mut collective) = (operand.emitter(), Collective::among(kind, groups.devices.to_vec()));
    collective.channel_id = Some(groups.channel.into());
    let mut dims = operand.dims();
    if matches!(kind, CollectiveKind::AllGather | CollectiveKind::AllToAll) {
        (collective.dimension, dims[0]) = (Some(0), groups.devices[0].len());
        if dims[0] == 1 {
            return operand;
        }
    }
    let shape = ArrayShape::new(operand.element_type(), &dims);
    if shape.element_count() == 0 || groups.devices.is_empty() {
        return zeros(emitter, &shape);
    }
    emitter.push(Op::Collective(Box::new(collective)), &[operand], shape)
}

fn row(array: Node) -> Node {
    array.reshape(&[1, array.array().element_count()])
}

/// The number of elements before `dimension`, and of those from it on in one of `count` pieces.
fn piece_sizes(dims: &[usize], dimension: usize, count: usize) -> [usize; 2] {
    [dims[..dimension].iter().product(), dims[dimension..].iter().product::<usize>() / count]
}

/// Cuts `array` into `count` equal pieces along `dimension`, and returns a matrix with a row for each piece.
fn split(array: Node, dimension: usize, count: usize) -> Node {
    let [outer, inner] = piece_sizes(&array.dims(), dimension, count);
    array.reshape(&[outer, count, inner]).transpose(&[1, 0, 2]).reshape(&[count, outer * inner])
}

/// Undoes `split`.
fn join<'e>(rows: Node<'e>, dimension: usize, dims: &[usize]) -> Node<'e> {
    let count = rows.dims()[0];
    let [outer, inner] = piece_sizes(dims, dimension, count);
    rows.reshape(&[count, outer, inner]).transpose(&[1, 0, 2]).reshape(dims)
}

fn all_reduce<'e>(
    operands: &[Node<'e>],
    groups: Groups,
    combiner: ComputationId,
    config: &ModuleConfig,
) -> Vec<Node<'e>> {
    let emitter = operands[0].emitter();
    let mut by_size: BTreeMap<usize, Vec<Vec<usize>>> = BTreeMap::new();
    groups.devices.iter().for_each(|group| by_size.entry(group.len()).or_default().push(group.clone()));
    let reduce = |row: Node<'e>| {
        let mut totals =
            by_size.values().map(|devices| (devices, all_reduce_row(row, Groups { devices, ..groups }, combiner)));
        let (_, first) = totals.next().expect("every device is in a group");
        totals.fold(first, |others, (groups, total)| is_member(emitter, groups, config).select(total, others))
    };
    let mut results = operands.to_vec();
    // Small operands travel together, since a copy costs less than an exchange.
    let (small, large): (Vec<usize>, Vec<usize>) =
        (0..operands.len()).partition(|&at| operands[at].array().size_bytes() <= MAX_GATHERED_BYTES);
    for batch in large.chunks(1).chain([&small[..]]).filter(|batch| !batch.is_empty()) {
        let rows: Vec<_> = batch.iter().map(|&at| row(operands[at])).collect();
        let (total, mut start) = (reduce(emitter.concatenate(&rows, 1)), 0);
        for &at in batch {
            let end = start + operands[at].array().element_count();
            results[at] = total.slice_in(1, start..end).reshape(&operands[at].dims());
            start = end;
        }
    }
    results
}

/// All-reduces one row, among groups that must all have the same size. In a large reduction each member combines one
/// piece, so it sends about twice its operand's size.
fn all_reduce_row<'e>(operand: Node<'e>, groups: Groups, combiner: ComputationId) -> Node<'e> {
    let (size, length) = (groups.devices[0].len(), operand.dims()[1]);
    if operand.array().size_bytes().saturating_mul(size) <= MAX_GATHERED_BYTES {
        return combine(exchange(CollectiveKind::AllGather, groups, operand), combiner);
    }
    let none = PadDim { low: 0, high: 0, interior: 0 };
    let padded = operand.pad(0.0, vec![none, PadDim { high: (length.next_multiple_of(size) - length) as i64, ..none }]);
    let piece = combine(exchange(CollectiveKind::AllToAll, groups, split(padded, 1, size)), combiner);
    row(exchange(CollectiveKind::AllGather, groups, piece)).slice_in(1, 0..length)
}

fn is_member<'e>(emitter: &'e Emitter<'e>, groups: &[Vec<usize>], config: &ModuleConfig) -> Node<'e> {
    let mut table = vec![0u8; config.device_count()];
    groups.iter().flatten().for_each(|&device| table[device] = 1);
    let table = Literal::from_bytes(&ArrayShape::new(ElementType::U8, &[table.len()]), table);
    let [replica, partition] = [Op::ReplicaId, Op::PartitionId].map(|op| emitter.infer(op, &[]));
    let device = replica * config.num_partitions as f64 + partition;
    slice_at(emitter.constant(table.expect("one byte each")), 0, device).reshape(&[]).compare(Direction::Ne, 0.0)
}

/// Combines the rows into one, from the first to the last.
fn combine(rows: Node, combiner: ComputationId) -> Node {
    let (element_type, count) = (rows.element_type(), rows.dims()[0]);
    let is_sum = is_sum(&rows.emitter().callee(combiner));
    let total_type = if is_sum { working_type(element_type) } else { element_type };
    fn step<'e>(total: Node<'e>, next: Node<'e>, to_apply: Option<ComputationId>) -> Node<'e> {
        match to_apply {
            Some(to_apply) => total.emitter().infer(Op::Map { to_apply }, &[total, next]),
            None => total + next.convert(total.element_type()),
        }
    }
    let to_apply = (!is_sum).then_some(combiner);
    let first = rows.slice_in(0, 0..1).convert(total_type);
    let total = if count <= MAX_UNROLLED_MEMBERS {
        (1..count).fold(first, |total, member| step(total, rows.slice_in(0, member..member + 1), to_apply))
    } else {
        counted_loop(count - 1, &[first, rows], |index, state| {
            vec![step(state[0], slice_at(state[1], 0, index + 1.0), to_apply), state[1]]
        })[0]
    };
    total.convert(element_type)
}

fn is_sum(combiner: &Computation) -> bool {
    let root = &combiner[combiner.root()];
    root.op == Op::Binary(BinaryOp::Add) && combiner.parameters().iter().all(|id| root.operands.contains(id))
}
