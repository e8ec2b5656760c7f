//! A module that a plugin has compiled, as one Helio executable for each device.
//!
//! PJRT starts all devices in one call, while Helio's runner has a thread for each. So the thread of device 0 collects
//! the arguments of the others, makes the call, and sends each its results.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use executable::{Argument, ArgumentError, Buffer, DeviceBuffer, Executable, ExecuteError, ExecuteOptions, Signature};
use hlo_ir::Module;
use prost::Message;

use crate::abi::*;
use crate::client::{Held, PluginArray};
use crate::{Client, PluginError, Result};

/// The threads come from a barrier, so one that takes this long to arrive has failed.
const MAX_ARRIVAL_TIME: Duration = Duration::from_secs(300);

/// The fields of XLA's `CompileOptionsProto` that are set here.
#[derive(Message)]
struct CompileOptions {
    #[prost(bool, tag = "2")]
    has_tupled_parameters: bool,
    #[prost(message, tag = "3")]
    build: Option<BuildOptions>,
}

#[derive(Message)]
struct BuildOptions {
    /// It must be -1, or XLA compiles for that device alone.
    #[prost(int64, tag = "1")]
    device_ordinal: i64,
    #[prost(int64, tag = "4")]
    num_replicas: i64,
    #[prost(int64, tag = "5")]
    num_partitions: i64,
    /// XLA refuses several partitions without this.
    #[prost(bool, tag = "6")]
    use_spmd_partitioning: bool,
}

/// One device's part in an execution. The buffers stay alive until its thread has the reply.
struct Request {
    device: usize,
    arguments: Vec<Pointer>,
    reply: Sender<Result<Vec<Held>>>,
}

struct Loaded {
    client: Arc<Client>,
    handle: Pointer,
    devices: Vec<Pointer>,
    signature: Signature,
    /// The positions of tokens among the plugin's arguments and among its results. A signature leaves them out.
    tokens: [Vec<usize>; 2],
    temp_bytes: usize,
    requests: (Sender<Request>, Mutex<Receiver<Request>>),
}

/// The part of a plugin's executable that runs on one device. An execution needs a thread in every device's part.
pub struct PluginExecutable {
    loaded: Arc<Loaded>,
    device: usize,
}

impl PluginExecutable {
    /// Compiles a module, which `proto` holds as an `HloModuleProto`, and returns an executable for each of its devices.
    pub fn compile(client: &Arc<Client>, module: &Module, proto: &[u8], signature: Signature) -> Result<Vec<Self>> {
        let (needed, offered, entry) = (signature.device_count(), client.device_count()?, module.entry());
        if offered < needed {
            return Err(PluginError::Unfit(format!("the module needs {needed} devices, and the plugin has {offered}")));
        }
        let parameters: Vec<_> = entry.parameters().iter().map(|&id| &entry[id].shape).collect();
        let build = BuildOptions {
            device_ordinal: -1,
            num_replicas: signature.num_replicas() as i64,
            num_partitions: signature.num_partitions() as i64,
            use_spmd_partitioning: signature.num_partitions() > 1,
        };
        let has_tupled_parameters = matches!(parameters[..], [only] if only.as_tuple().is_some());
        let (options, format) = (CompileOptions { has_tupled_parameters, build: Some(build) }.encode_to_vec(), "hlo");
        let (code, code_bytes) = (Pointer::to(proto), proto.len());
        let source =
            Source { code, code_bytes, format: Pointer::to(format), format_length: format.len(), ..Source::default() };
        let compile = Compile {
            client: client.handle,
            program: Pointer::to(&source),
            options: Pointer::to(&options[..]),
            options_bytes: options.len(),
            ..Compile::default()
        };
        let (sender, receiver) = mpsc::channel();
        let mut loaded = Loaded {
            // SAFETY: the client is live, and the program and the options outlive the call.
            handle: unsafe { client.table.call(compile) }?.loaded,
            client: Arc::clone(client),
            devices: Vec::new(),
            signature,
            tokens: [hlo_ir::token_positions(parameters), hlo_ir::token_positions([entry.result_shape()])],
            temp_bytes: 0,
            requests: (sender, receiver.into()),
        };
        loaded.describe()?;
        let loaded = Arc::new(loaded);
        Ok((0..needed).map(|device| Self { loaded: Arc::clone(&loaded), device }).collect())
    }

    /// The plugin takes over every argument that a result aliases, so such an argument is copied unless it is donated.
    fn resident(&self, parameter: usize, argument: Argument<'_>) -> std::result::Result<DeviceBuffer, ExecuteError> {
        let signature = &self.loaded.signature;
        let is_aliased =
            (0..signature.results().len()).any(|result| signature.aliased_parameter(result) == Some(parameter));
        match argument {
            Argument::BorrowedResident(buffer) if is_aliased => self.upload(buffer.to_host()?),
            Argument::BorrowedResident(buffer) => Ok(buffer.clone()),
            Argument::DonatedResident(buffer) => Ok(buffer),
            on_host => self.upload(on_host.host_buffer(parameter)?.try_clone()?),
        }
    }
}

impl Loaded {
    fn result_count(&self) -> usize {
        self.signature.results().len() + self.tokens[1].len()
    }

    /// Asks for the devices and the temporary memory, and checks that an execution will write as many results as expected.
    fn describe(&mut self) -> Result {
        let (table, loaded) = (self.client.table, self.handle);
        // SAFETY: the loaded executable is live and owns the list. Its description is destroyed here.
        let (count, stats) = unsafe {
            let listed = table.call(LoadedDevices { loaded, ..LoadedDevices::default() })?;
            self.devices = listed.devices.elements(listed.count).to_vec();
            let executable = table.call(GetExecutable { loaded, ..GetExecutable::default() })?.executable;
            let count = table.call(ResultCount { executable, ..ResultCount::default() });
            let stats = table.call(MemoryStats { executable, ..MemoryStats::default() });
            table.call(DestroyExecutable { executable, ..DestroyExecutable::default() })?;
            (count?.count, stats)
        };
        // A plugin need not know its temporary memory.
        self.temp_bytes = stats.map_or(0, |stats| stats.temp_bytes.try_into().unwrap_or(0));
        let (actual, expected) = ([self.devices.len(), count], [self.signature.device_count(), self.result_count()]);
        if actual == expected {
            return Ok(());
        }
        let counts = |[devices, results]: [usize; 2]| format!("{results} results on {devices} devices");
        Err(PluginError::Unfit(format!(
            "the plugin's executable has {}, and the module {}",
            counts(actual),
            counts(expected)
        )))
    }

    /// Waits for every device's request, runs them, and replies. A request that is dropped tells its thread so.
    fn serve(&self) {
        let receiver = self.requests.1.lock().unwrap_or_else(PoisonError::into_inner);
        let arrivals = (0..self.devices.len()).map(|_| receiver.recv_timeout(MAX_ARRIVAL_TIME).ok());
        let Some(mut requests) = arrivals.collect::<Option<Vec<_>>>() else { return };
        requests.sort_by_key(|request| request.device);
        let mut outcome = self.launch(&requests).map(Vec::into_iter);
        for request in requests {
            let results = outcome.as_mut().map(|results| results.next().unwrap_or_default());
            _ = request.reply.send(results.map_err(|error| error.clone()));
        }
    }

    fn launch(&self, requests: &[Request]) -> Result<Vec<Vec<Held>>> {
        let arguments: Vec<_> = requests.iter().map(|request| Pointer::to(&request.arguments[..])).collect();
        let mut results = vec![vec![Pointer::NULL; self.result_count()]; requests.len()];
        let lists: Vec<_> = results.iter_mut().map(|list| Pointer::to_mut(&mut list[..])).collect();
        let (mut events, mut options, table) =
            (vec![Pointer::NULL; requests.len()], Options::default(), self.client.table);
        let execute = Execute {
            loaded: self.handle,
            options: Pointer::to_mut(&mut options),
            arguments: Pointer::to(&arguments[..]),
            device_count: requests.len(),
            argument_count: requests[0].arguments.len(),
            results: Pointer::to(&lists[..]),
            events: Pointer::to_mut(&mut events[..]),
            ..Execute::default()
        };
        // SAFETY: each device has a list of live buffers, room for all its results, and room for an event.
        unsafe { table.call(execute) }?;
        let hold = |list: Vec<Pointer>| {
            list.into_iter().map(|handle| Held { client: Arc::clone(&self.client), handle }).collect()
        };
        let results = results.into_iter().map(hold).collect();
        // SAFETY: the events were made for this caller. All are waited for, even after a failure.
        events.into_iter().map(|event| unsafe { table.finish(event) }).fold(Ok(()), Result::and).map(|()| results)
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: this owns the executable, and no execution is running.
        _ = unsafe { self.client.table.call(DestroyLoaded { loaded: self.handle, ..DestroyLoaded::default() }) };
    }
}

impl executable::Sealed for PluginExecutable {}

impl Executable for PluginExecutable {
    fn signature(&self) -> &Signature {
        &self.loaded.signature
    }

    fn temp_bytes(&self) -> usize {
        self.loaded.temp_bytes
    }

    fn execute(
        &self,
        arguments: Vec<Argument<'_>>,
        options: &ExecuteOptions,
    ) -> std::result::Result<Vec<Buffer>, ExecuteError> {
        self.execute_resident(arguments, options)?.into_iter().map(DeviceBuffer::into_host).collect()
    }

    fn upload(&self, array: Buffer) -> std::result::Result<DeviceBuffer, ExecuteError> {
        let buffer = self.loaded.client.upload(Some(&array), self.loaded.devices[self.device])?;
        Ok(DeviceBuffer::on_device(PluginArray { shape: array.shape().clone(), buffer }))
    }

    fn execute_resident(
        &self,
        arguments: Vec<Argument<'_>>,
        _: &ExecuteOptions,
    ) -> std::result::Result<Vec<DeviceBuffer>, ExecuteError> {
        let Loaded { client, devices, signature, tokens, requests, .. } = &*self.loaded;
        signature.check_arguments(arguments.iter().map(Argument::shape))?;
        let (mut arrays, mut held_tokens, mut handles) = (Vec::new(), Vec::new(), Vec::new());
        for (parameter, argument) in arguments.into_iter().enumerate() {
            let array = arrays.push_mut(self.resident(parameter, argument)?).as_device_array::<PluginArray>();
            let own = array.filter(|array| Arc::ptr_eq(&array.buffer.client, client));
            handles.push(own.ok_or(ArgumentError::WrongDevice { parameter })?.buffer.handle);
        }
        for &position in &tokens[0] {
            handles.insert(position, held_tokens.push_mut(client.upload(None, devices[self.device])?).handle);
        }
        let (reply, replies) = mpsc::channel();
        requests
            .0
            .send(Request { device: self.device, arguments: handles, reply })
            .expect("the receiver lives as long");
        if self.device == 0 {
            self.loaded.serve();
        }
        let results =
            replies.recv().map_err(|_| PluginError::Unfit("a device did not start the execution".into()))??;
        let arrays = results.into_iter().enumerate().filter(|(position, _)| !tokens[1].contains(position));
        let array = |((_, buffer), shape): (_, &hlo_ir::ArrayShape)| {
            DeviceBuffer::on_device(PluginArray { shape: shape.clone(), buffer })
        };
        Ok(arrays.zip(signature.results()).map(array).collect())
    }
}
