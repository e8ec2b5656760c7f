//! What the PJRT plugin needs beyond the stable interface. Nothing here is stable.

mod assignment;

pub use cpu_backend::KernelCache;
pub use executable::{Promise, catch_panic};
pub use hlo_ir::limits::{MAX_ARRAY_BYTES, MAX_RANK};
pub use hlo_ir::sharding::Tiles;
pub use hlo_ir::{OPERAND_TOKENS, RESULT_TOKENS};
pub use pjrt_client::{TOKEN_CODE, TYPE_CODES};
pub use profiler::joint_xspace;
pub use spmd::{Gathered, OpenPorts, UserCall, UserProgram};

use hlo_ir::sharding::{Placement, Replication, Sharding};

pub use self::assignment::{Assignment, RunQueue, all_gather, announce_exit};
use crate::module::mlir;
use crate::profiling::{ProfileOptions, Subject, XProfProfiler};
use crate::{Client, Compiled, Device, Error, Executable, Module};

/// What StableHLO's `main` asks of the memory of its arrays, which a module does not keep.
#[derive(Default)]
pub struct Placements {
    /// For each result, a kind such as `pinned_host`, or else nothing.
    pub result_memory_kinds: Vec<String>,
    /// For each argument and result, `default`, `auto`, a layout such as `{0,1}`, or else nothing.
    pub layouts: Vec<String>,
}

/// Reads StableHLO in any form.
pub fn read_stablehlo(bytes: Vec<u8>) -> Result<(Module, Placements), Error> {
    let read = || {
        let program = stablehlo::Program::read(bytes.into())?;
        let [_, result_memory_kinds] = program.port_attributes("mhlo.memory_kind")?;
        let placements =
            Placements { result_memory_kinds, layouts: program.port_attributes("mhlo.layout_mode")?.concat() };
        Ok((Module(program.specialize_sizes(&[])?), placements))
    };
    Error::from_panics("reading StableHLO", || read().map_err(|cause| mlir::failed(cause, None)))
}

/// The positions of the tokens among the flattened parameters, and among the flattened results. A signature leaves
/// tokens out, but a PJRT client passes a buffer for each.
pub fn token_positions(module: &Module) -> [Vec<usize>; 2] {
    let entry = module.ir().entry();
    let parameters = entry.parameters().iter().map(|&id| &entry[id].shape);
    [hlo_ir::token_positions(parameters), hlo_ir::token_positions([entry.result_shape()])]
}

/// Gives custom calls the attributes [`OPERAND_TOKENS`] and [`RESULT_TOKENS`].
pub fn record_token_positions(module: Module) -> Module {
    Module(hlo_ir::record_token_positions(module.into_ir()))
}

/// Makes the program of one device, unless the module is one already. A client's module of several partitions is over
/// whole arrays even if it has no sharding. `ask` partitions the custom calls of `user_targets`.
pub fn partition(
    module: Module,
    open: &OpenPorts,
    user_targets: &[String],
    ask: impl FnMut(UserCall<'_>) -> Result<UserProgram, String>,
) -> Result<(Module, Vec<Gathered>), Error> {
    if module.ir().config().num_partitions == 1 && !hlo_ir::needs_partitioning(module.ir()) {
        return Ok((module, Vec::new()));
    }
    let partition = || spmd::partition(&spmd::expand_user_calls(module.into_ir(), open, user_targets, ask)?, open);
    let partitioned = Error::from_panics("partitioning", || partition().map_err(crate::sharded::failed))?;
    Ok((Module(partitioned.module), partitioned.gathers))
}

/// Reads StableHLO, and the serialized `OpSharding`s of its operands and of its result.
pub fn read_user_program(code: &[u8], operands: &[&[u8]], result: &[u8]) -> Result<UserProgram, Error> {
    let read = |bytes: &[u8]| Sharding::from_proto(bytes).ok_or_else(|| Error::invalid("a sharding is malformed"));
    Ok(UserProgram {
        module: record_token_positions(Module::from_stablehlo(code)?).into_ir(),
        operand_shardings: operands.iter().copied().map(read).collect::<Result<_, _>>()?,
        result_sharding: read(result)?,
    })
}

/// A module as a binary `HloModuleProto`, without the values of large constants.
pub fn outline(module: &Module) -> Vec<u8> {
    hlo_ir::elide_constants(module.ir().clone(), 1024).to_module_proto()
}

/// The serialized `OpSharding` of an array that every device has.
pub fn replicated_sharding() -> Vec<u8> {
    Sharding::from(Placement::Untiled(Replication::Replicated)).to_proto()
}

/// Loads the program of one device, even if it was made from whole arrays.
pub fn load(client: &Client, compiled: Compiled) -> Result<Box<dyn Executable>, Error> {
    compiled.load_on(client.device(), client.custom_calls())
}

/// A rough bound on the instructions of one execution, if every loop's length is known. It is never known for an
/// executable that was read.
pub fn max_instructions(compiled: &Compiled) -> Option<u64> {
    compiled.max_instructions
}

/// The size of the machine code's object files.
pub fn code_bytes(compiled: &Compiled) -> usize {
    compiled.package.build().program.host_code_bytes()
}

/// The temporary memory of one execution.
pub fn temp_bytes(compiled: &Compiled) -> usize {
    compiled.package.build().program.temp_bytes()
}

/// The module after the passes, without the values of large constants.
pub fn optimized_module(compiled: &Compiled) -> Result<Module, Error> {
    let program = compiled.package.profile_source().decode(compiled.signature(), compiled.fingerprint());
    // A profile has a computation after the entry, for the copies of the buffer plan.
    let (config, mut computations, entry) = program.map_err(Error::of_package)?.debug_info.module.into_parts();
    computations.truncate(entry.index() + 1);
    Ok(Module(hlo_ir::Module::new(config, computations, entry)))
}

/// The floating-point operations and the bytes of memory traffic of an [optimized module](optimized_module).
pub fn cost(module: &Module) -> [f64; 2] {
    profiler::module_cost(module.ir())
}

/// A profiler that takes the timeline of one device, which it calls `device_id`.
pub fn timeline_profiler(compiled: &Compiled, device: &Device, device_id: usize) -> Result<XProfProfiler, Error> {
    Subject::new(compiled, device).profiler(compiled.signature(), device_id..device_id + 1, &ProfileOptions::default())
}

/// The versions of Helio and LLVM, and the CPU that code is compiled for by default.
pub fn build_description() -> String {
    let host = executable::ResolvedTarget::new(&Default::default()).map(|target| target.named).unwrap_or_default();
    format!("{}, {} {}", crate::compile::compiler_versions(), host.triple(), host.features())
}
