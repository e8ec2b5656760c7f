//! Whether a module can run on its number of devices. The verifier cannot tell, since protos and much text leave the
//! counts to whoever runs them.

use std::sync::Arc;

use crate::collective::IdSpace;
use crate::infer::{ensure, resized};
use crate::{Collective, CollectiveKind, Computation, Instruction, Module, ModuleConfig, Op, ShapeError};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    #[error(
        "{instruction}: {cause}, with {replicas} replicas of {partitions} partitions; \
         --num_replicas and --num_partitions set the counts"
    )]
    Groups { instruction: Arc<str>, cause: ShapeError, replicas: usize, partitions: usize },
    #[error("{instruction} needs the SPMD partitioner, although the module is said to be partitioned")]
    NeedsPartitioner { instruction: Arc<str> },
}

/// Checks that a verified module is the program of one device, and that its groups fit its counts of devices.
pub fn check_devices(module: &Module) -> Result<(), DeviceError> {
    let config = module.config();
    if let Some(instruction) = unpartitioned_instruction(module) {
        return Err(DeviceError::NeedsPartitioner { instruction: instruction.name.clone() });
    }
    for computation in module.computations() {
        for instruction in computation.instructions() {
            let Op::Collective(collective) = &instruction.op else { continue };
            check_groups(collective, instruction, computation, config).map_err(|cause| DeviceError::Groups {
                instruction: instruction.name.clone(),
                cause,
                replicas: config.replica_count,
                partitions: config.num_partitions,
            })?;
        }
    }
    Ok(())
}

/// Whether a module is about whole arrays, and has yet to become the program of one device.
pub fn needs_partitioning(module: &Module) -> bool {
    !module.config().is_partitioned && unpartitioned_instruction(module).is_some()
}

fn unpartitioned_instruction(module: &Module) -> Option<&Instruction> {
    let all = || module.computations().iter().flat_map(Computation::instructions);
    if module.config().num_partitions == 1 || module.config().is_partitioned {
        // Any other request is then a copy.
        return module.computations().iter().find_map(|computation| {
            computation.instructions().iter().find(|found| {
                matches!(&found.op, Op::CustomCall(call) if call.is_manual_border())
                    && !matches!(found.operands[..], [only] if computation[only].shape.is_compatible(&found.shape))
            })
        });
    }
    // The partitioner removes these calls, but may leave shardings on the parameters and the result.
    let request = all().find(|found| matches!(&found.op, Op::CustomCall(call) if call.is_sharding_request()));
    let has_been_partitioned = module.entry().name().contains("_spmd")
        || all().any(|found| matches!(found.op, Op::Collective(_) | Op::PartitionId));
    request.or_else(|| all().find(|found| !has_been_partitioned && is_split(found)))
}

fn is_split(instruction: &Instruction) -> bool {
    instruction.annotations.as_ref().is_some_and(|annotations| {
        annotations.sharding.as_ref().is_some_and(|sharding| sharding.is_split())
            || annotations.shardy_shardings.iter().any(|sharding| sharding.axes.is_split())
    })
}

fn check_groups(
    collective: &Collective,
    instruction: &Instruction,
    computation: &Computation,
    config: &ModuleConfig,
) -> Result<(), ShapeError> {
    let space = collective.id_space();
    let (count, listed) = (space.size(config), collective.groups.iter().flatten());
    let noun = match space {
        IdSpace::Replicas | IdSpace::WholeReplicas => "replica",
        IdSpace::Partitions => "partition",
        IdSpace::Devices => "device",
    };
    let last = listed.clone().copied().max().unwrap_or(0);
    ensure!(last < count, "there is no {noun} {last}");
    if matches!(collective.kind, CollectiveKind::Permute | CollectiveKind::Broadcast) {
        return Ok(());
    }
    ensure!([0, count].contains(&listed.count()), "some {noun} is in no group");
    let devices_per_id = if matches!(space, IdSpace::WholeReplicas) { config.num_partitions } else { 1 };
    let size = collective.groups.first().map_or(count, Vec::len) * devices_per_id;
    let operand_count = instruction.operands.len();
    let Some(dimension) = collective.dimension else {
        let fits = collective.kind != CollectiveKind::AllToAll || operand_count == size;
        ensure!(fits, "it has {operand_count} operands for groups of {size} devices");
        return Ok(());
    };
    let results = instruction.shape.leaves().into_iter().skip(if collective.is_start { operand_count } else { 0 });
    for (&operand, result) in instruction.operands.iter().zip(results) {
        let expected = resized(collective.kind, computation[operand].array().dims()[dimension], size)?;
        ensure!(expected == result.dims()[dimension], "groups of {size} devices do not give the result {result}");
    }
    Ok(())
}
