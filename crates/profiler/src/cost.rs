//! The arithmetic and the memory traffic that an op needs, going by its shapes.

use executable::InstructionRef;
use hlo_ir::{Computation, ComputationId, Instruction, Module, Op, Shape};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cost {
    pub(crate) flops: Option<f64>,
    pub(crate) bytes: Option<f64>,
}

impl Cost {
    pub(crate) const UNKNOWN: Self = Self { flops: None, bytes: None };
}

/// The arithmetic and the traffic of one instruction.
struct Work {
    flops: Option<f64>,
    /// The bytes that are read of each operand.
    read_bytes: Vec<f64>,
    written_bytes: f64,
}

/// The cost of instructions that run as one op. The values that they pass among themselves stay in the cache, and do not
/// count as traffic.
pub(crate) fn of_op(module: &Module, members: &[InstructionRef]) -> Cost {
    let operands = |&(computation, id): &InstructionRef| {
        module[computation][id].operands.iter().map(move |&operand| (computation, operand))
    };
    let (mut flops, mut bytes) = (Some(0.0), 0.0);
    for member @ &(computation, id) in members {
        let (computation, instruction) = (&module[computation], &module[computation][id]);
        let work = match instruction.op {
            Op::Fusion { calls, .. } => of_fusion(&module[calls]),
            // The trips and branches inside generated code are not recorded, so the cost is unknown.
            Op::While { .. } | Op::Conditional { .. } => return Cost::UNKNOWN,
            _ => Work {
                flops: None,
                read_bytes: instruction.operands.iter().map(|&id| size_bytes(&computation[id].shape)).collect(),
                written_bytes: size_bytes(&instruction.shape),
            },
        };
        flops = flops.zip(work.flops).map(|(sum, more)| sum + more);
        let outer_reads = operands(member).zip(work.read_bytes).filter(|(operand, _)| !members.contains(operand));
        bytes += outer_reads.map(|(_, bytes)| bytes).sum::<f64>();
        if !members.iter().flat_map(operands).any(|operand| operand == *member) {
            bytes += work.written_bytes;
        }
    }
    Cost { flops, bytes: Some(bytes) }
}

/// The floating-point operations and the bytes of memory traffic of an optimized module. As in XLA's cost analysis, a
/// loop counts as one trip, and a conditional as its costliest branch.
pub fn module_cost(module: &Module) -> [f64; 2] {
    // A computation follows those that it calls, so their costs are already here.
    let mut costs: Vec<[f64; 2]> = Vec::with_capacity(module.computations().len());
    let add = |a: [f64; 2], b: [f64; 2]| [a[0] + b[0], a[1] + b[1]];
    for (index, computation) in module.computations().iter().enumerate() {
        let cost = |(id, instruction): (_, &Instruction)| {
            let callees = instruction.op.callees().map(|callee| costs[callee.index()]);
            match instruction.op {
                Op::Parameter { .. } | Op::Constant(_) | Op::ElidedConstant => [0.0; 2],
                Op::Tuple | Op::GetTupleElement { .. } | Op::Reshape => [0.0; 2],
                Op::While { .. } | Op::Call { .. } => callees.fold([0.0; 2], add),
                Op::Conditional { .. } => callees.fold([0.0f64; 2], |a, b| [a[0].max(b[0]), a[1].max(b[1])]),
                _ => {
                    let Cost { flops, bytes } = of_op(module, &[(ComputationId::new(index), id)]);
                    [flops, bytes].map(Option::unwrap_or_default)
                }
            }
        };
        let total = computation.iter().map(cost).fold([0.0; 2], add);
        costs.push(total);
    }
    costs[module.entry_id().index()]
}

/// Walks from the results to the parameters with the number of elements that are needed of each, so that a slice of
/// a large array costs only its own size.
fn of_fusion(fused: &Computation) -> Work {
    let mut needed = vec![0.0f64; fused.instructions().len()];
    needed[fused.root().index()] = f64::INFINITY;
    let (mut flops, mut written_bytes) = (0.0, size_bytes(fused.result_shape()));
    let mut read_bytes = vec![0.0; fused.parameters().len()];
    for (id, instruction) in fused.iter().rev() {
        let (operands, all) = (&instruction.operands, element_count(&instruction.shape));
        let count = needed[id.index()].min(all);
        let bytes_of = |count: f64| size_bytes(&instruction.shape) * count / all.max(1.0);
        let (mut results, mut of_operands, mut targets) = (count, count, 0);
        match &instruction.op {
            Op::Parameter { number } => read_bytes[*number] = bytes_of(count),
            Op::Tuple | Op::Reduce { .. } | Op::ReduceWindow { .. } | Op::Dot(_) | Op::Convolution(_) => {
                of_operands = f64::INFINITY
            }
            // The array is updated in place.
            Op::DynamicUpdateSlice | Op::Scatter(_) if id == fused.root() => {
                let is_scatter = matches!(instruction.op, Op::Scatter(_));
                targets = if is_scatter { operands.len() / 2 } else { 1 };
                results = element_count(&fused[operands[targets + usize::from(is_scatter)]].shape);
                (written_bytes, of_operands) = (bytes_of(results), f64::INFINITY);
                operands[..targets].iter().for_each(|id| needed[id.index()] += if is_scatter { results } else { 0.0 });
            }
            _ => {}
        }
        operands[targets..].iter().for_each(|operand| needed[operand.index()] += of_operands);
        flops += results * flops_per_result(fused, instruction);
    }
    Work { flops: Some(flops), read_bytes, written_bytes }
}

/// Any function of floats counts as one operation, and a multiply-add as two.
fn flops_per_result(computation: &Computation, instruction: &Instruction) -> f64 {
    let operand = |at: usize| computation[instruction.operands[at]].array();
    let product = |of: &[usize], dims: &[usize]| dims.iter().map(|&dim| of[dim] as f64).product::<f64>();
    let flops = match &instruction.op {
        Op::Unary(_) | Op::Binary(_) | Op::Compare { .. } | Op::Scatter(_) => 1.0,
        Op::Fma | Op::Clamp => 2.0,
        Op::Reduce { dimensions, .. } => product(operand(0).dims(), dimensions),
        Op::ReduceWindow { window, .. } => window.iter().map(|dim| dim.size as f64).product(),
        Op::Dot(dot) => 2.0 * product(operand(0).dims(), &dot.lhs_contracting),
        Op::Convolution(convolution) => {
            let kernel = operand(1).dims();
            2.0 * kernel[convolution.kernel_input_feature] as f64 * product(kernel, &convolution.kernel_spatial)
        }
        _ => return 0.0,
    };
    if operand(0).element_type().is_float() { flops } else { 0.0 }
}

/// The number of elements in the shape's largest array.
fn element_count(shape: &Shape) -> f64 {
    shape.leaves().iter().map(|leaf| leaf.element_count()).max().unwrap_or(0) as f64
}

fn size_bytes(shape: &Shape) -> f64 {
    shape.leaves().iter().map(|leaf| leaf.size_bytes() as f64).sum()
}
