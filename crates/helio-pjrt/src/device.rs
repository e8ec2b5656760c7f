//! Devices and their memories. All are the host's, and differ only in their labels and statistics.
//!
//! Each is a few hundred bytes that are never freed. So a buffer can refer to its memory without a count of references,
//! even if it outlives its client.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, Weak};

use crate::abi::{Address, Handle, Header, Out, arguments};
use crate::client::Client;
use crate::error::{Error, Result};
use crate::lock;

/// The kinds that XLA gives a CPU device. The first is the default.
pub(crate) const MEMORY_KINDS: [&str; 3] = ["device", "pinned_host", "unpinned_host"];

/// The position of a kind in [`MEMORY_KINDS`]. An empty name is the default.
pub(crate) fn memory_kind_id(name: &str) -> Result<usize> {
    let position = MEMORY_KINDS.iter().position(|&kind| kind == name || name.is_empty());
    position.ok_or_else(|| Error::invalid(format!("{name:?} is none of the memory kinds {MEMORY_KINDS:?}")))
}

/// Where a device is among the processes.
#[derive(Clone, Copy)]
pub(crate) struct Location {
    pub(crate) process_index: i32,
    pub(crate) rank: usize,
    /// The device's position in its process, if that is this one.
    pub(crate) local_id: Option<i32>,
}

/// This serves as its own `PJRT_DeviceDescription`.
pub(crate) struct Device {
    pub(crate) id: i32,
    pub(crate) location: Location,
    pub(crate) name: String,
    pub(crate) short_name: String,
    memories: OnceLock<[&'static Memory; MEMORY_KINDS.len()]>,
    /// The size of the buffers on this device that have not been deleted.
    bytes_in_use: AtomicUsize,
    peak_bytes_in_use: AtomicUsize,
    client: Weak<Client>,
}

impl Device {
    pub(crate) fn new(id: i32, location: Location, client: &Weak<Client>) -> &'static Self {
        let device: &'static Self = Box::leak(Box::new(Self {
            id,
            location,
            name: format!("CpuDevice(id={id})"),
            short_name: format!("cpu:{id}"),
            memories: OnceLock::new(),
            bytes_in_use: AtomicUsize::new(0),
            peak_bytes_in_use: AtomicUsize::new(0),
            client: client.clone(),
        }));
        device.memories.get_or_init(|| std::array::from_fn(|kind_id| Memory::new(device, kind_id)));
        device
    }

    pub(crate) fn is_local(&self) -> bool {
        self.location.local_id.is_some()
    }

    pub(crate) fn require_local(&self) -> Result<()> {
        if self.is_local() {
            return Ok(());
        }
        Err(Error::invalid(format!("{} belongs to process {}", self.short_name, self.location.process_index)))
    }

    pub(crate) fn memories(&self) -> &[&'static Memory] {
        self.memories.get().expect("a device is made with its memories")
    }

    pub(crate) fn default_memory(&self) -> &'static Memory {
        self.memories()[0]
    }

    pub(crate) fn client(&self) -> Option<std::sync::Arc<Client>> {
        self.client.upgrade()
    }

    pub(crate) fn count_buffer(&self, size_bytes: usize) {
        let total_bytes = self.bytes_in_use.fetch_add(size_bytes, Relaxed) + size_bytes;
        if total_bytes > self.peak_bytes_in_use.load(Relaxed) {
            self.peak_bytes_in_use.fetch_max(total_bytes, Relaxed);
        }
    }

    pub(crate) fn discount_buffer(&self, size_bytes: usize) {
        self.bytes_in_use.fetch_sub(size_bytes, Relaxed);
    }

    pub(crate) fn reset_peak(&self) -> Result<()> {
        self.peak_bytes_in_use.store(self.bytes_in_use.load(Relaxed), Relaxed);
        Ok(())
    }
}

/// A number that may be absent.
#[repr(C)]
struct Statistic {
    value: i64,
    is_set: bool,
}

impl From<Option<usize>> for Statistic {
    fn from(value: Option<usize>) -> Self {
        Self { value: value.unwrap_or(0) as i64, is_set: value.is_some() }
    }
}

arguments! {
    MemoryStats {
        device: Handle<Device>,
        bytes_in_use: Out<usize>,
        peak_bytes_in_use: Out<Statistic>,
        allocation_counts: Out<[Statistic; 2]>,
        limit_bytes: Out<Statistic>,
        reservations: Out<[Statistic; 4]>,
        pool_bytes: Out<Statistic>,
        _peak_pool_bytes: Out<i64>,
        has_peak_pool_bytes: Out<bool>;
        _peak_allocated_bytes: Out<i64>,
        has_peak_allocated_bytes: Out<bool>
    }
}

/// The pool is the allocator that the client's devices share, with its temporary and its idle memory.
pub(crate) fn memory_stats(args: &mut MemoryStats) -> Result<()> {
    let device = args.device.get()?;
    let pool = device.client.upgrade().map(|client| client.helio.device().memory_stats()).unwrap_or_default();
    args.bytes_in_use.set(device.bytes_in_use.load(Relaxed));
    args.peak_bytes_in_use.set(Some(device.peak_bytes_in_use.load(Relaxed)).into());
    args.allocation_counts.set([None; 2].map(Statistic::from));
    args.limit_bytes.set(pool.limit_bytes().into());
    args.reservations.set([None; 4].map(Statistic::from));
    args.pool_bytes.set(Some(pool.bytes_in_use() + pool.idle_bytes()).into());
    args.has_peak_pool_bytes.set(false);
    args.has_peak_allocated_bytes.finish(false)
}

type Destructor = Option<unsafe extern "C" fn(Address)>;

#[repr(C)]
pub(crate) struct Memory {
    /// A `PJRT_Memory` starts with this table.
    methods: &'static Methods,
    pub(crate) device: &'static Device,
    pub(crate) name: String,
    kind_id: usize,
    /// What the client has attached, by the addresses of its keys.
    user_data: Mutex<HashMap<usize, (Address, Destructor)>>,
}

#[repr(C)]
struct Methods {
    header: Header,
    instance_bytes: usize,
    user_data: extern "C" fn(&Memory, usize) -> Address,
    set_user_data: extern "C" fn(&Memory, usize, Address, Destructor),
}

static METHODS: Methods = {
    extern "C" fn user_data(memory: &Memory, key: usize) -> Address {
        lock(&memory.user_data).get(&key).map_or(Address::NULL, |entry| entry.0)
    }
    extern "C" fn set_user_data(memory: &Memory, key: usize, data: Address, destructor: Destructor) {
        let replaced = lock(&memory.user_data).insert(key, (data, destructor));
        if let Some((data, Some(destructor))) = replaced {
            // SAFETY: the client gave this function to free this data.
            unsafe { destructor(data) }
        }
    }
    Methods {
        header: Header::new(size_of::<Methods>()),
        instance_bytes: size_of::<&Methods>(),
        user_data,
        set_user_data,
    }
};

impl Memory {
    fn new(device: &'static Device, kind_id: usize) -> &'static Self {
        let name = format!("CpuMemory(id={}, kind={})", device.id, MEMORY_KINDS[kind_id]);
        Box::leak(Box::new(Self { methods: &METHODS, device, name, kind_id, user_data: Mutex::default() }))
    }

    /// The same memory, for as long as the process lives.
    pub(crate) fn lasting(&self) -> &'static Self {
        self.device.memories()[self.kind_id]
    }

    pub(crate) fn id(&self) -> i32 {
        self.device.id * MEMORY_KINDS.len() as i32 + self.kind_id()
    }

    pub(crate) fn kind(&self) -> &'static str {
        MEMORY_KINDS[self.kind_id]
    }

    pub(crate) fn kind_id(&self) -> i32 {
        self.kind_id as i32
    }
}

#[cfg(test)]
pub(crate) fn layout() -> crate::tests::Layout {
    crate::tests::layout!(PJRT_Memory_FunctionTable = Methods: instance_bytes, user_data, set_user_data)
}
