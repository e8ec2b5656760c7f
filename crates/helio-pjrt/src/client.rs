//! The client: the devices of this process, with what their programs share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use helio::OptPreset;
use helio::plugin::{KernelCache, build_description};

use crate::abi::{Address, Given, Handle, List, NamedValue, Out, Owned, arguments};
use crate::device::{Device, Memory};
use crate::error::{Error, Result};
use crate::in_flight::InFlight;
use crate::options::ClientOptions;
use crate::{interrupt, wire};

/// JAX picks its lowering rules by this name, and only `cpu` gets LAPACK calls, callbacks, donation and the cache.
pub(crate) const PLATFORM_NAME: &str = "cpu";

pub(crate) struct Client {
    /// All the PJRT devices share this client's threads, allocator and queue.
    pub(crate) helio: helio::Client,
    pub(crate) options: ClientOptions,
    /// JAX hashes this into the keys of its persistent cache, so it names all that changes the code.
    pub(crate) version: String,
    pub(crate) devices: Vec<&'static Device>,
    pub(crate) memories: Vec<&'static Memory>,
    pub(crate) in_flight: Arc<InFlight>,
    kernel_cache: KernelCache,
    compile_count: AtomicU64,
}

impl Client {
    fn new(options: ClientOptions) -> Result<Arc<Self>> {
        let device = options.hardware.open(&options)?;
        if options.memory_limit_bytes.is_some() {
            device.set_memory_limit(options.memory_limit_bytes);
        }
        let preset = if options.preset == OptPreset::FastCompile { "fast_compile" } else { "fast_runtime" };
        let in_flight = Arc::new(InFlight::new(options.is_interruptible));
        if options.is_interruptible {
            interrupt::watch(&in_flight);
        }
        Ok(Arc::new_cyclic(|client| {
            let devices: Vec<_> = (0..options.device_count as i32).map(|id| Device::new(id, client)).collect();
            Self {
                version: format!("helio ({}, {preset}, {})", build_description(), device.name()),
                helio: helio::Client::new(device),
                options,
                memories: devices.iter().flat_map(|device| device.memories()).copied().collect(),
                devices,
                in_flight,
                kernel_cache: KernelCache::default(),
                compile_count: AtomicU64::new(0),
            }
        }))
    }

    pub(crate) fn device(&self, id: i64) -> Result<&'static Device> {
        let found = usize::try_from(id).ok().and_then(|id| self.devices.get(id).copied());
        found.ok_or_else(|| Error::invalid(format!("there is no device {id}; the client has {}", self.devices.len())))
    }

    pub(crate) fn compile_options(&self, request: &wire::CompileOptions) -> Result<helio::CompileOptions> {
        self.options.for_compilation(request, &self.kernel_cache, self.compile_count.fetch_add(1, Relaxed))
    }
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

pub(crate) fn default_assignment(args: &mut DefaultAssignment) -> Result<()> {
    let count = i64::from(args.num_replicas.max(0)) * i64::from(args.num_partitions.max(0));
    args.client.get()?.device(count - 1)?;
    if args.device_ids.is_null() || args.capacity < count as usize {
        return Err(Error::invalid(format!("there is no room for the ids of {count} devices")));
    }
    // SAFETY: the caller's array has `capacity` elements.
    (0..count as i32).for_each(|id| unsafe { args.device_ids.add(id as usize).write(id) });
    Ok(())
}
