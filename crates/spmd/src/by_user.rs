//! Custom calls that the user's own code partitions, as with JAX's `custom_partitioning`.
//!
//! That code is told which shardings propagation gives the call. It answers with the program of one device, and with the
//! shardings that this expects and yields. The call then becomes a manual region around that program.

use hlo_ir::sharding::{Placement, Replication, Sharding};
use hlo_ir::{
    Computation, ComputationId, CustomCall, Instruction, Module, ModuleBuilder, Op, Shape, ShapeError, ValueId,
};

use crate::graph::Port;
use crate::{OpenPorts, PartitionError, Result, ports};

/// A call over whole arrays.
pub struct UserCall<'a> {
    pub target: &'a str,
    pub backend_config: &'a str,
    pub operands: Vec<(&'a Shape, Sharding)>,
    pub result: (&'a Shape, Sharding),
}

/// What one device does for a [`UserCall`].
pub struct UserProgram {
    pub module: Module,
    pub operand_shardings: Vec<Sharding>,
    pub result_sharding: Sharding,
}

/// Replaces each call of one of `targets` by the program that `ask` returns for it. A call that is reached from several
/// places is asked about once, and resharded at the others.
pub fn expand_user_calls(
    module: Module,
    open: &OpenPorts,
    targets: &[String],
    mut ask: impl FnMut(UserCall<'_>) -> std::result::Result<UserProgram, String>,
) -> Result<Module> {
    let is_users =
        |instruction: &Instruction| matches!(&instruction.op, Op::CustomCall(call) if targets.contains(&call.target));
    if !module.computations().iter().flat_map(Computation::instructions).any(is_users) {
        return Ok(module);
    }
    let (graph, mut added, mut replaced) = (crate::propagated(&module, open)?.0, Vec::new(), Vec::new());
    for node in graph.nodes.iter().filter(|node| is_users(node.source.0)) {
        let (instruction, computation) = node.source;
        let Op::CustomCall(call) = &instruction.op else { unreachable!("only a custom call has a target") };
        if replaced.iter().any(|&(known, _)| std::ptr::eq(known, instruction)) {
            continue;
        }
        let shapes: Vec<_> = instruction.operands.iter().map(|&id| &computation[id].shape).collect();
        if shapes.iter().copied().chain(instruction.shape.parts()).any(|shape| shape.as_array().is_none()) {
            return Err(PartitionError::unsupported(
                instruction,
                "a custom partitioning of tokens or of nested tuples",
            ));
        }
        let ports: Vec<_> = node.arrays().map(|value| Port { value, foreign: None }).collect();
        let mut shardings: Vec<_> = ports::tiles(&graph, &ports).iter().map(|tiles| tiles.to_sharding()).collect();
        let mut of_results = shardings.split_off(shapes.len());
        let result = if instruction.shape.as_tuple().is_some() {
            Placement::Tuple(of_results).into()
        } else {
            of_results.remove(0)
        };
        let (operands, result) = (shapes.iter().copied().zip(shardings).collect(), (&instruction.shape, result));
        let asked = UserCall { target: &call.target, backend_config: call.backend_config.raw(), operands, result };
        let program = ask(asked).map_err(|cause| PartitionError::invalid(instruction, cause))?;
        let region = manual_region(program, &shapes, &instruction.shape)
            .map_err(|cause| PartitionError::invalid(instruction, cause))?;
        let ((_, computations, entry), first) = (region.into_parts(), added.len());
        added.extend(computations.iter().map(|computation| moved(computation, first, |_| None)));
        replaced.push((instruction, ComputationId::new(first + entry.index())));
    }
    let (first, callee) =
        (added.len(), |old: &Instruction| replaced.iter().find(|pair| std::ptr::eq(pair.0, old)).map(|pair| pair.1));
    added.extend(module.computations().iter().map(|computation| moved(computation, first, callee)));
    Ok(Module::new(module.config().clone(), added, ComputationId::new(first + module.entry_id().index())))
}

/// A copy whose callees come `shift` places later, and in which an instruction calls its `replacement` if it has one.
fn moved(
    computation: &Computation,
    shift: usize,
    replacement: impl Fn(&Instruction) -> Option<ComputationId>,
) -> Computation {
    let copy = |old: &Instruction| {
        let mut op = old.op.clone();
        op.callees_mut().into_iter().for_each(|callee| *callee = ComputationId::new(callee.index() + shift));
        Instruction { op: replacement(old).map_or(op, |to_apply| Op::Call { to_apply }), ..old.clone() }
    };
    Computation::new(
        computation.name().clone(),
        computation.instructions().iter().map(copy).collect(),
        computation.root(),
    )
}

/// A module over whole arrays that runs `program` on their parts.
fn manual_region(program: UserProgram, operands: &[&Shape], result: &Shape) -> std::result::Result<Module, ShapeError> {
    let (local, mut builder) = (program.module.entry(), ModuleBuilder::default());
    let result_shardings = match program.result_sharding.placement {
        Placement::Tuple(elements) => elements,
        placement => vec![placement.into()],
    };
    let counts = [
        local.parameters().len(),
        program.operand_shardings.len(),
        local.result_shape().parts().len(),
        result_shardings.len(),
    ];
    if counts != [operands.len(), operands.len(), result.parts().len(), result.parts().len()] {
        return Err(ShapeError::Invalid("its partitioned form has other numbers of operands or of results".into()));
    }
    program.module.computations().iter().for_each(|computation| _ = builder.import(computation.clone()));
    let mut parts = Vec::new();
    for ((&whole, sharding), &part) in operands.iter().zip(program.operand_shardings).zip(local.parameters()) {
        let operand = builder.parameter(&format!("operand.{}", parts.len()), whole.clone())?;
        let sharded = annotated(&mut builder, "Sharding", operand, whole, sharding)?;
        let manual = Placement::Untiled(Replication::Manual).into();
        parts.push(annotated(&mut builder, "SPMDFullToShardShape", sharded, &local[part].shape, manual)?);
    }
    let (computed, mut results) =
        (builder.add(Op::Call { to_apply: program.module.entry_id() }, &parts, None)?, Vec::new());
    for (index, (whole, sharding)) in result.parts().iter().zip(result_shardings).enumerate() {
        let part = match local.result_shape().as_tuple() {
            Some(_) => builder.add(Op::GetTupleElement { index }, &[computed], None)?,
            None => computed,
        };
        results.push(annotated(&mut builder, "SPMDShardToFullShape", part, whole, sharding)?);
    }
    if result.as_tuple().is_some() {
        results = vec![builder.add(Op::Tuple, &results, None)?];
    }
    builder.into_module(program.module.config().clone(), &results)
}

fn annotated(
    builder: &mut ModuleBuilder,
    target: &str,
    operand: ValueId,
    shape: &Shape,
    sharding: Sharding,
) -> std::result::Result<ValueId, ShapeError> {
    let call = CustomCall { target: target.into(), ..CustomCall::default() };
    let id = builder.add(Op::CustomCall(call.into()), &[operand], Some(shape.clone()))?;
    if let Some(annotations) = builder.annotations_mut(id) {
        annotations.sharding = Some(Box::new(sharding));
    }
    Ok(id)
}
