//! Compiles programs, and loads them on devices.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use helio::{Module, plugin};
use prost::Message;

use crate::abi::{Address, Handle, List, Nested, Out, Owned, arguments};
use crate::client::Client;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::program::Program;
use crate::{ffi, layout, lock, partitioners, wire};

/// A program of at most this many instructions runs on the caller's thread. It then takes about as long as handing it
/// to the queue's thread and waking the caller would, which is some tens of microseconds.
const MAX_QUICK_INSTRUCTIONS: u64 = 250_000;

/// A smaller array costs too little to gather for a warning to be of use.
const MIN_REPORTED_GATHER_BYTES: usize = 1 << 20;

pub(crate) struct Loaded {
    pub(crate) client: Arc<Client>,
    pub(crate) program: Arc<Program>,
    /// The program's devices in all processes. A portable executable has none, and is given one for each execution.
    all_devices: Vec<&'static Device>,
    pub(crate) assignment: plugin::Assignment,
    /// Those of them that are in this process.
    pub(crate) devices: Vec<&'static Device>,
    /// The replica and the partition of each device.
    pub(crate) logical_ids: Vec<[i32; 2]>,
    /// For each array parameter, whether a result takes over its memory.
    pub(crate) is_donated: Vec<bool>,
    pub(crate) is_quick: bool,
    /// Whether it calls Python or a handler that the client has registered.
    pub(crate) calls_client: bool,
    /// `None` once it has been deleted.
    executable: Mutex<Option<Arc<dyn helio::Executable>>>,
}

impl Loaded {
    fn new(client: &Arc<Client>, program: Arc<Program>, request: &wire::CompileOptions) -> Result<Owned<Self>> {
        let signature = program.compiled.signature();
        let all_devices = assigned_devices(client, request, signature.device_count())?;
        let ranks: Vec<_> = all_devices.iter().map(|device| device.location.rank).collect();
        let assignment = plugin::Assignment::new(&program.compiled, &ranks, client.rank());
        let local = || assignment.local_devices().iter().copied();
        let with_handlers = ffi::registry::client_for(client, &program.compiled.custom_call_targets())?;
        let executable = plugin::load(with_handlers.as_ref().unwrap_or(&client.helio), program.compiled.clone())?;
        let mut is_donated = vec![false; signature.parameters().len()];
        let aliased = (0..signature.results().len()).filter_map(|result| signature.aliased_parameter(result));
        aliased.for_each(|parameter| is_donated[parameter] = true);
        let partitions = signature.num_partitions() as i32;
        Ok(Owned::new(Self {
            client: Arc::clone(client),
            logical_ids: local().map(|number| [number as i32 / partitions, number as i32 % partitions]).collect(),
            devices: local().map(|number| all_devices[number]).collect(),
            all_devices,
            assignment,
            is_donated,
            // Only the queue leaves results on a GPU.
            is_quick: program.compiled.platform() == helio::Platform::Cpu
                && program.max_instructions().is_some_and(|count| count <= MAX_QUICK_INSTRUCTIONS),
            calls_client: with_handlers.is_some(),
            executable: Mutex::new(Some(executable.into())),
            program,
        }))
    }

    pub(crate) fn is_portable(&self) -> bool {
        self.all_devices.is_empty()
    }

    pub(crate) fn executable(&self) -> Result<Arc<dyn helio::Executable>> {
        lock(&self.executable).clone().ok_or_else(|| Error::invalid("the executable has been deleted"))
    }

    pub(crate) fn delete(&self) -> Result<()> {
        let executable = lock(&self.executable).take();
        drop(executable);
        Ok(())
    }

    /// The devices as a `DeviceAssignmentProto`, which is empty for a portable executable.
    pub(crate) fn assignment(&self) -> Vec<u8> {
        if self.is_portable() {
            return Vec::new();
        }
        let signature = self.program.compiled.signature();
        let (replica_count, count) = (signature.num_replicas() as i32, signature.num_partitions());
        let partition = |first| wire::Partition {
            device_ids: self.all_devices[first..].iter().step_by(count).map(|device| device.id.into()).collect(),
        };
        let partitions = (0..count).map(partition).collect();
        wire::DeviceAssignment { replica_count, partition_count: count as i32, partitions }.encode_to_vec()
    }
}

fn assigned_devices(client: &Client, request: &wire::CompileOptions, count: usize) -> Result<Vec<&'static Device>> {
    let ids: Vec<i64> = match request.build.as_ref().and_then(|build| build.assignment.as_ref()) {
        _ if request.is_portable && count == 1 => return Ok(Vec::new()),
        Some(assignment) => assignment.by_replica(),
        None => return Ok(client.default_devices(count)?.to_vec()),
    };
    if ids.len() != count {
        return Err(Error::invalid(format!("a program for {count} devices is assigned to {}", ids.len())));
    }
    ids.into_iter().map(|id| client.device(id)).collect()
}

fn decode_options(bytes: &[u8]) -> Result<wire::CompileOptions> {
    wire::CompileOptions::decode(bytes)
        .map_err(|cause| Error::invalid(format!("the compile options are damaged: {cause}")))
}

fn partition(module: Module, request: &wire::CompileOptions) -> Result<Module> {
    // To XLA, an empty list allows nothing.
    let flags = |listed: fn(&wire::BuildOptions) -> &Vec<bool>| {
        request.build.as_ref().map(listed).filter(|flags| !flags.is_empty()).cloned().unwrap_or_else(|| vec![false])
    };
    let open = plugin::OpenPorts {
        parameters: flags(|build| &build.open_parameters),
        results: flags(|build| &build.open_results),
    };
    let (module, gathers) = plugin::partition(module, &open, &partitioners::targets(), partitioners::ask)?;
    for gather in gathers.iter().filter(|gather| gather.size_bytes() >= MIN_REPORTED_GATHER_BYTES) {
        _ = writeln!(io::stderr(), "helio: warning: {gather}");
    }
    Ok(module)
}

/// Reads a module, and the kind of memory that each of its results asks for.
fn read_module(source: &Source) -> Result<(Module, Vec<String>)> {
    let code = source.code.get()?;
    match source.format.text()? {
        "mlir" => {
            let (module, placements) = plugin::read_stablehlo(code.to_vec())?;
            placements.layouts.iter().try_for_each(|requested| layout::require_row_major(requested))?;
            Ok((module, placements.result_memory_kinds))
        }
        "hlo" => Ok((Module::from_proto(code)?, Vec::new())),
        "hlo_with_config" => {
            let damaged = |cause| Error::invalid(format!("the module is damaged: {cause}"));
            Ok((Module::from_proto(wire::ModuleWithConfig::decode(code).map_err(damaged)?.module)?, Vec::new()))
        }
        other => Err(Error::invalid(format!("the formats are mlir, hlo and hlo_with_config, not {other:?}"))),
    }
}

arguments! {
    /// A `PJRT_Program` that the caller has filled in.
    Source { code: List<u8>, format: List<u8> }
    Compile { client: Handle<Arc<Client>>, source: Nested<Source>, options: List<u8>, loaded: Out<Owned<Loaded>> }
    Load { client: Handle<Arc<Client>>, program: Handle<Arc<Program>>, options: List<u8>, loaded: Out<Owned<Loaded>> }
    Deserialize {
        client: Handle<Arc<Client>>,
        bytes: List<u8>,
        loaded: Out<Owned<Loaded>>;
        options: List<u8>,
        _load_options: Address
    }
}

pub(crate) fn compile(args: &mut Compile) -> Result<()> {
    let (client, compile_options) = (args.client.get()?, args.options.get()?);
    let request = decode_options(compile_options)?;
    let options = client.compile_options(&request)?;
    let count = |count: i64| usize::try_from(count).ok().filter(|&count| count > 0);
    let [num_replicas, num_partitions] =
        request.build.as_ref().map_or([None; 2], |build| [build.num_replicas, build.num_partitions].map(count));

    let source = args.source.read()?.ok_or_else(|| Error::invalid("the program is null"))?;
    let (module, result_memory_kinds) = read_module(&source)?;
    let module = module.with_device_counts(num_replicas, num_partitions)?;
    let [parameter_tokens, result_tokens] = plugin::token_positions(&module)
        .map(|positions| positions.into_iter().map(|position| position as u64).collect());
    let module = partition(plugin::record_token_positions(module), &request)?;
    let partitioned_module = (module.signature().num_partitions() > 1).then(|| plugin::outline(&module));
    let compiled = helio::compile(module, &options)?;
    let interface = wire::Interface {
        parameter_tokens,
        result_tokens,
        result_memory_kinds,
        max_instructions: plugin::max_instructions(&compiled),
        compile_options: compile_options.to_vec(),
        partitioned_module,
    };
    args.loaded.finish(Loaded::new(client, Program::new(compiled, interface)?, &request)?)
}

/// Empty `options` stand for those that the program was compiled with.
fn load_with(client: &Arc<Client>, program: Arc<Program>, options: &[u8]) -> Result<Owned<Loaded>> {
    let request = decode_options(if options.is_empty() { program.compile_options() } else { options })?;
    Loaded::new(client, program, &request)
}

pub(crate) fn load(args: &mut Load) -> Result<()> {
    args.loaded.finish(load_with(args.client.get()?, Arc::clone(args.program.get()?), args.options.get()?)?)
}

pub(crate) fn deserialize(args: &mut Deserialize) -> Result<()> {
    // SAFETY: PJRT's callers vouch for what they load, as they do for XLA's executables.
    let program = unsafe { Program::deserialize(args.bytes.get()?)? };
    args.loaded.finish(load_with(args.client.get()?, program, args.options.get()?)?)
}
