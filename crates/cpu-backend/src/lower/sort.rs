//! Sorts. A comparator that only orders by keys is recognized, so that the runtime can use a radix sort.

use backend::lower::{Site, slice_of};
use buffer_plan::{ValueId, Write};
use cpu_runtime::program::{CpuOp, KeyEncoding, Sort, SortInput, SortKey, SortOrder, SortOutput, ThunkKind};
use hlo_ir::{
    BinaryOp, Computation, ComputationId, Direction, ElementKind, ElementType, InstrId, Instruction, Module, Op, Order,
};
use kernel_ir::formula;

use super::{Lowerer, Work};
use crate::CompileError;
use crate::kernel::Calling;

pub(super) fn total_order(element_type: ElementType) -> KeyEncoding {
    match element_type.kind() {
        ElementKind::Signed => KeyEncoding::Signed,
        ElementKind::Float => KeyEncoding::Float,
        _ => KeyEncoding::Unsigned,
    }
}

/// Whether an operand of a sort is an `iota` along the sorted dimension, as in `argsort`. The runtime can produce those
/// positions itself, so the operand need not be computed.
pub(super) fn is_implied(
    module: &Module,
    computation: &Computation,
    instruction: &Instruction,
    operand: usize,
) -> bool {
    let (&Op::Sort { dimension, comparator, .. }, Op::Fusion { calls, .. }) =
        (&instruction.op, &computation[instruction.operands[operand]].op)
    else {
        return false;
    };
    let fused = &module[*calls];
    let root = &fused[fused.root()];
    let counts_along = match &root.op {
        Op::Iota { dimension } => Some(*dimension),
        Op::Broadcast { dimensions } => match fused[root.operands[0]].op {
            Op::Iota { dimension } => Some(dimensions[dimension]),
            _ => None,
        },
        _ => None,
    };
    counts_along == Some(dimension)
        && root.array().element_type() == ElementType::S32
        && keys(&module[comparator]).is_some_and(|keys| keys.iter().all(|key| key.input != operand))
}

impl Lowerer {
    pub(super) fn sort(
        &mut self,
        site: &mut Site<'_, Work>,
        dimension: usize,
        comparator: ComputationId,
    ) -> Result<(), CompileError> {
        let (module, instruction, results) = (site.module, site.instruction, site.results);
        let shapes = instruction.shape.leaves();
        let stored: Vec<usize> =
            (0..shapes.len()).filter(|&at| !is_implied(module, site.computation, instruction, at)).collect();
        let input_of = |operand: usize| stored.iter().position(|&at| at == operand);
        let order = match keys(&module[comparator]) {
            Some(keys) => Ok(keys
                .into_iter()
                .map(|key| SortKey { input: input_of(key.input).expect("a key is stored"), ..key })
                .collect::<Vec<_>>()),
            None => Err(self.kernels.intern(formula::of_comparator(module, &module[comparator])?, Calling::Items)),
        };
        let input = |&at: &usize| (site.operand(at), shapes[at].element_type().size_bytes());
        let inputs: Vec<(ValueId, usize)> = stored.iter().map(input).collect();
        let outputs: Vec<(ValueId, Option<usize>)> =
            (0..shapes.len()).filter(|&at| site.is_used(at)).map(|at| (results[at], input_of(at))).collect();
        let dims = shapes[0].dims();
        let (outer, length, inner) =
            (dims[..dimension].iter().product(), dims[dimension], dims[dimension + 1..].iter().product());

        let (reads, writes) = (
            inputs.iter().map(|input| input.0).collect(),
            outputs.iter().map(|output| Write::new(output.0, None)).collect(),
        );
        let work = Work::Runtime(Box::new(move |placement, kernels| {
            let inputs = inputs
                .iter()
                .map(|&(value, element_bytes)| SortInput { slice: slice_of(placement, value), element_bytes })
                .collect();
            let outputs =
                outputs.iter().map(|&(value, input)| SortOutput { slice: slice_of(placement, value), input }).collect();
            let order = order
                .clone()
                .map_or_else(|formula| SortOrder::Comparator { kernel: kernels.kernel_of(formula) }, SortOrder::Keys);
            ThunkKind::Op(CpuOp::Sort(Box::new(Sort { outer, length, inner, inputs, order, outputs })))
        }));
        site.push(work, reads, writes);
        Ok(())
    }
}

/// The keys of a comparator of the form `a0 < b0 or (a0 == b0 and (a1 < b1 or …))`.
fn keys(comparator: &Computation) -> Option<Vec<SortKey>> {
    let either_order = |id: InstrId, op| {
        let instruction = &comparator[id];
        let pairs = (instruction.op == Op::Binary(op))
            .then(|| [[0, 1], [1, 0]].map(|order| order.map(|at| instruction.operands[at])));
        pairs.into_iter().flatten()
    };
    let is_tie_of = |tie: InstrId, less: InstrId| match (&comparator[tie].op, &comparator[less].op) {
        (Op::Compare { direction: Direction::Eq, order }, Op::Compare { order: other, .. }) => {
            order == other && comparator[tie].operands == comparator[less].operands
        }
        _ => false,
    };
    let (mut keys, mut id) = (Vec::new(), comparator.root());
    while let Some((less, rest)) = either_order(id, BinaryOp::Or).find_map(|[less, tied]| {
        either_order(tied, BinaryOp::And).find(|&[tie, _]| is_tie_of(tie, less)).map(|[_, rest]| (less, rest))
    }) {
        keys.push(key(comparator, less)?);
        id = rest;
    }
    keys.push(key(comparator, id)?);
    Some(keys)
}

fn key(comparator: &Computation, id: InstrId) -> Option<SortKey> {
    let Op::Compare { direction: direction @ (Direction::Lt | Direction::Gt), order } = comparator[id].op else {
        return None;
    };
    let [lhs, rhs] = [0, 1].map(|at| comparator[id].operands[at]);
    let (is_canonical, lhs, rhs) =
        match (before_canonicalizing(comparator, lhs), before_canonicalizing(comparator, rhs)) {
            (Some(lhs), Some(rhs)) => (true, lhs, rhs),
            _ => (false, lhs, rhs),
        };
    let (&Op::Parameter { number: left }, &Op::Parameter { number: right }) =
        (&comparator[lhs].op, &comparator[rhs].op)
    else {
        return None;
    };
    let element_type = comparator[lhs].array().element_type();
    let encoding = match element_type.kind() {
        ElementKind::Float if element_type.bits() < 16 => return None,
        ElementKind::Signed if element_type.bits() < 8 => return None,
        // A partial order leaves the place of NaNs unspecified, so putting them last is correct.
        ElementKind::Float if is_canonical || order == Order::Partial => KeyEncoding::NanLast(element_type),
        _ => total_order(element_type),
    };
    (left ^ right == 1).then_some(SortKey {
        input: left / 2,
        encoding,
        descending: (direction == Direction::Gt) != (left > right),
    })
}

/// The `x` of `select(x != x, NaN, select(x == 0, 0, x))`, which is how JAX makes all NaNs, and both zeros, equal.
fn before_canonicalizing(comparator: &Computation, id: InstrId) -> Option<InstrId> {
    let select =
        |id: InstrId| (comparator[id].op == Op::Select).then(|| [0, 1, 2].map(|at| comparator[id].operands[at]));
    let ([is_nan, nan, rest], float) = (select(id)?, |id: InstrId| match &comparator[id].op {
        Op::Constant(literal) if literal.shape().element_type().is_float() => {
            Some((literal.float(0), literal.bits(0) >> (literal.shape().element_type().bits() - 1)))
        }
        _ => None,
    });
    let [is_zero, zero, x] = select(rest)?;
    let compares = |id: InstrId, direction, other| {
        comparator[id].op == Op::Compare { direction, order: Order::Partial }
            && comparator[id].operands[..] == [x, other]
    };
    let has_constants = matches!(float(nan)?, (value, 0) if value.is_nan()) && float(zero)? == (0.0, 0);
    (has_constants && compares(is_nan, Direction::Ne, x) && compares(is_zero, Direction::Eq, zero)).then_some(x)
}
