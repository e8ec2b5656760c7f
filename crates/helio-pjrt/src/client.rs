//! The client: the devices of all processes, with what their programs share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use helio::OptPreset;
use helio::plugin::{KernelCache, build_description};

use crate::abi::{Address, Given, Handle, List, NamedValue, Out, Owned, arguments};
use crate::device::{Device, Location, MEMORY_KINDS, Memory};
use crate::error::{Error, Result};
use crate::in_flight::InFlight;
use crate::options::ClientOptions;
use crate::processes::{self, Process};
use crate::{interrupt, together, wire};

/// JAX picks its lowering rules by this name, and only `cpu` gets LAPACK calls, callbacks, donation and the cache.
pub(crate) const PLATFORM_NAME: &str = "cpu";

/// As in XLA, the ids of a process's devices start at its index times this, unless some process has more devices.
const IDS_PER_PROCESS: usize = 2048;

pub(crate) struct Client {
    /// All the PJRT devices share this client's threads, allocator and queue.
    pub(crate) helio: helio::Client,
    pub(crate) options: ClientOptions,
    /// JAX hashes this into the keys of its persistent cache, so it names all that changes the code.
    pub(crate) version: String,
    /// Those of all processes, in the order of their ids.
    pub(crate) devices: Vec<&'static Device>,
    pub(crate) local_devices: Vec<&'static Device>,
    pub(crate) memories: Vec<&'static Memory>,
    pub(crate) in_flight: Arc<InFlight>,
    pub(crate) threads: together::Threads,
    kernel_cache: KernelCache,
    compile_count: AtomicU64,
}

impl Client {
    fn new(options: ClientOptions) -> Result<Arc<Self>> {
        let device = options.hardware.open(&options)?;
        if options.memory_limit_bytes.is_some() {
            device.set_memory_limit(options.memory_limit_bytes);
        }
        let places = device_places(&processes::find(&options)?, options.process_index)?;
        let preset = if options.preset == OptPreset::FastCompile { "fast_compile" } else { "fast_runtime" };
        let in_flight = Arc::new(InFlight::new(options.is_interruptible));
        if options.is_interruptible {
            interrupt::watch(&in_flight);
        }
        Ok(Arc::new_cyclic(|client| {
            let devices: Vec<_> = places.into_iter().map(|(id, location)| Device::new(id, location, client)).collect();
            let local_devices: Vec<_> = devices.iter().copied().filter(|device| device.is_local()).collect();
            Self {
                version: format!("helio ({}, {preset}, {})", build_description(), device.name()),
                helio: helio::Client::new(device),
                threads: together::Threads::new(options.collective_timeout),
                options,
                memories: local_devices.iter().flat_map(|device| device.memories()).copied().collect(),
                devices,
                local_devices,
                in_flight,
                kernel_cache: KernelCache::default(),
                compile_count: AtomicU64::new(0),
            }
        }))
    }

    pub(crate) fn device(&self, id: i64) -> Result<&'static Device> {
        let found = self.devices.binary_search_by_key(&id, |device| device.id.into());
        found.map(|position| self.devices[position]).map_err(|_| self.no_device(id))
    }

    fn no_device(&self, id: i64) -> Error {
        Error::invalid(format!("there is no device {id}; the client has {}", self.devices.len()))
    }

    /// The devices of a program that is assigned none. They are this process's if it has enough.
    pub(crate) fn default_devices(&self, count: usize) -> Result<&[&'static Device]> {
        let devices = self.local_devices.get(..count).or_else(|| self.devices.get(..count));
        devices.ok_or_else(|| self.no_device(self.devices.len() as i64))
    }

    pub(crate) fn rank(&self) -> usize {
        self.local_devices[0].location.rank
    }

    pub(crate) fn compile_options(&self, request: &wire::CompileOptions) -> Result<helio::CompileOptions> {
        self.options.for_compilation(request, &self.kernel_cache, self.compile_count.fetch_add(1, Relaxed))
    }
}

/// The id and the location of every device.
fn device_places(processes: &[Process], own_index: usize) -> Result<Vec<(i32, Location)>> {
    let stride = processes.iter().map(|process| process.device_count).fold(IDS_PER_PROCESS, usize::max);
    if i32::try_from(processes.len() * stride * MEMORY_KINDS.len()).is_err() {
        return Err(Error::invalid(format!("{} processes are too many for PJRT's ids", processes.len())));
    }
    let devices = processes.iter().enumerate().flat_map(|(index, &Process { rank, device_count })| {
        (0..device_count as i32).map(move |position| {
            let local_id = (index == own_index).then_some(position);
            ((index * stride) as i32 + position, Location { process_index: index as i32, rank, local_id })
        })
    });
    Ok(devices.collect())
}

arguments! {
    Create {
        options: List<NamedValue>,
        _key_value_store: [Address; 4],
        client: Out<Owned<Arc<Client>>>;
        _key_value_try_get: [Address; 2]
    }
    Destroy { client: Given<Arc<Client>> }
    LookUpDevice { client: Handle<Arc<Client>>, id: i32, device: Out<&'static Device> }
    DefaultAssignment {
        client: Handle<Arc<Client>>,
        num_replicas: i32,
        num_partitions: i32,
        capacity: usize,
        device_ids: *mut i32,
    }
}

pub(crate) fn create(args: &mut Create) -> Result<()> {
    args.client.finish(Owned::new(Client::new(ClientOptions::read(args.options.get()?)?)?))
}

/// The caller may end the process or free the arguments' memory next, so no execution is left running.
pub(crate) fn destroy(args: &mut Destroy) -> Result<()> {
    if let Some(client) = args.client.take() {
        client.in_flight.stop_long_executions();
    }
    Ok(())
}

pub(crate) fn look_up_device(args: &mut LookUpDevice) -> Result<()> {
    args.device.finish(args.client.get()?.device(args.id.into())?)
}

pub(crate) fn look_up_local_device(args: &mut LookUpDevice) -> Result<()> {
    let client = args.client.get()?;
    let found = usize::try_from(args.id).ok().and_then(|position| client.local_devices.get(position).copied());
    args.device.finish(found.ok_or_else(|| Error::invalid(format!("this process has no device {}", args.id)))?)
}

pub(crate) fn default_assignment(args: &mut DefaultAssignment) -> Result<()> {
    let count = args.num_replicas.max(0) as usize * args.num_partitions.max(0) as usize;
    let devices = args.client.get()?.default_devices(count)?;
    if args.device_ids.is_null() || args.capacity < count {
        return Err(Error::invalid(format!("there is no room for the ids of {count} devices")));
    }
    // SAFETY: the caller's array has `capacity` elements.
    devices.iter().enumerate().for_each(|(position, device)| unsafe { args.device_ids.add(position).write(device.id) });
    Ok(())
}
