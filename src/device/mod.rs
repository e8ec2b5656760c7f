//! Devices, which own the threads and the memory that executions use.

mod deadlines;
mod loaded;
mod runtime;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::{fmt, io};

use cpu_runtime::CpuDevice;
use executable::Communicator;
use gpu_runtime::Gpu;

use self::deadlines::DeadlineTimer;
use self::runtime::{GpuRuntime, Runtime};
use crate::queue::Queue;
use crate::{Error, ErrorKind, MemoryStats, Platform};

/// The CPU or one GPU, with the threads, the memory and the queue that all its executables share.
///
/// Clones are the same device. It stays open while a clone, a [`Client`](crate::Client) or an executable refers to it.
/// After that its threads end and its idle memory is freed; its buffers stay valid.
///
/// ```
/// let device = helio::Device::cpu(4.try_into()?)?;
/// device.set_memory_limit(Some(1 << 30));
/// let client = helio::Client::new(device);
/// assert_eq!(client.device().memory_stats().bytes_in_use(), 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<DeviceState>);

struct DeviceState {
    /// A trait object, so that a program which opens no GPU does not link the GPU's runtime.
    runtime: Box<dyn Runtime>,
    /// `None` for a device that is not shared, which is one from `Device::cpu` or a simulated GPU.
    hardware: Option<Hardware>,
    queues: Mutex<Queues>,
    deadlines: DeadlineTimer,
}

/// A buffer may outlive its device and keep the allocator alive, but must not keep the idle memory.
impl Drop for DeviceState {
    fn drop(&mut self) {
        self.runtime.close();
    }
}

#[derive(Default)]
struct Queues {
    /// For the executions that have no collectives.
    own: Option<Queue>,
    /// One for each participant of a cluster's run. A collective blocks its queue until all participants have entered
    /// it, so two participants that shared a queue could deadlock, even if they belong to different runs. A queue is
    /// lent again when its participant is gone.
    lent: Vec<(Weak<dyn Communicator>, Queue)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Hardware {
    Host,
    Gpu(usize),
}

/// The hardware that is open in this process. Opening it again yields the same device, since a second set of workers
/// or a second allocator would only compete with the first. The references are weak, and so keep nothing alive.
static OPEN_HOST: Mutex<Option<(Weak<DeviceState>, Weak<CpuDevice>)>> = Mutex::new(None);
static OPEN_GPUS: Mutex<BTreeMap<usize, Weak<DeviceState>>> = Mutex::new(BTreeMap::new());
/// A limit must hold even if the handle that set it was a temporary, so it is applied again when the hardware is reopened.
static MEMORY_LIMITS: Mutex<BTreeMap<Hardware, Option<usize>>> = Mutex::new(BTreeMap::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Device {
    fn new(runtime: impl Runtime + 'static, hardware: Option<Hardware>) -> Self {
        runtime.set_memory_limit(hardware.and_then(|hardware| *lock(&MEMORY_LIMITS).get(&hardware)?));
        let (queues, deadlines) = Default::default();
        Self(Arc::new(DeviceState { runtime: Box::new(runtime), hardware, queues, deadlines }))
    }

    /// This machine's CPU. Every call returns the same device for as long as that is open. Its parallel work runs on
    /// the rayon pool that is current in the thread that executes, which is usually the global one.
    pub fn host() -> Self {
        Self::host_and_runtime().0
    }

    fn host_and_runtime() -> (Self, Arc<CpuDevice>) {
        let mut open = lock(&OPEN_HOST);
        if let Some((state, cpu)) = open.as_ref().and_then(|(state, cpu)| state.upgrade().zip(cpu.upgrade())) {
            return (Self(state), cpu);
        }
        let cpu = CpuDevice::new(None);
        let device = Self::new(Arc::clone(&cpu), Some(Hardware::Host));
        *open = Some((Arc::downgrade(&device.0), Arc::downgrade(&cpu)));
        (device, cpu)
    }

    /// Makes a new CPU device with its own threads, allocator and queue. An execution on it uses at most `threads`
    /// threads, the calling one included. Fails with [`ErrorKind::Device`] if the threads cannot be started.
    pub fn cpu(threads: NonZeroUsize) -> Result<Self, Error> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.get());
        let pool = pool.thread_name(|index| format!("helio-worker-{index}")).build();
        let pool =
            pool.map_err(|cause| Error::new(ErrorKind::Device, format!("cannot start {threads} threads: {cause}")))?;
        Ok(Self::new(CpuDevice::new(Some(pool)), None))
    }

    /// Loads the CUDA driver and opens one of its GPUs, counted from zero, unless that GPU is open already. Fails with
    /// [`ErrorKind::Device`] if there is no driver or no such GPU.
    pub fn cuda(ordinal: usize) -> Result<Self, Error> {
        let mut open = lock(&OPEN_GPUS);
        if let Some(state) = open.get(&ordinal).and_then(Weak::upgrade) {
            return Ok(Self(state));
        }
        let (host, cpu) = Self::host_and_runtime();
        let runtime = GpuRuntime::new(Gpu::cuda(ordinal, cpu).map_err(Error::of_device)?, host);
        let device = Self::new(runtime, Some(Hardware::Gpu(ordinal)));
        open.insert(ordinal, Arc::downgrade(&device.0));
        Ok(device)
    }

    /// Makes a new GPU that executes PTX on the calling thread. It is slow, and reports faults that hardware lets pass.
    pub fn simulated_gpu() -> Self {
        let (host, cpu) = Self::host_and_runtime();
        Self::new(GpuRuntime::new(Gpu::new(gpu_sim::SimDevice::new(), cpu), host), None)
    }

    /// Lists the devices of this machine: the [host](Self::host), followed by each GPU of the CUDA driver if there is
    /// one. Every GPU is opened, and one that cannot be is an error.
    pub fn all() -> Result<Vec<Self>, Error> {
        [Ok(Self::host())].into_iter().chain((0..Gpu::cuda_count()).map(Self::cuda)).collect()
    }

    /// The kind of device. A simulated GPU is a GPU.
    pub fn platform(&self) -> Platform {
        self.runtime().platform()
    }

    /// A name for people: `CPU`, or the model of a GPU.
    pub fn name(&self) -> &str {
        self.runtime().name()
    }

    /// Reports the memory that the device's allocator holds.
    ///
    /// That is the results and the temporary memory of executions and, on a GPU, uploaded arrays and constants. On the
    /// CPU it leaves out code, constants, the buffers that the caller makes, results of at most 256 bytes, temporary
    /// memory of at most 2 KiB, and all that the interpreter and the handlers of custom calls allocate.
    pub fn memory_stats(&self) -> MemoryStats {
        self.runtime().memory_stats()
    }

    /// Limits the memory that [`memory_stats`](Self::memory_stats) counts, or lifts the limit. An allocation beyond it
    /// first frees idle memory, and then fails with [`BufferError::MemoryLimit`](crate::BufferError::MemoryLimit).
    /// The limit of the host or of a GPU also holds when that is opened again in this process.
    pub fn set_memory_limit(&self, limit_bytes: Option<usize>) {
        lock(&MEMORY_LIMITS).extend(self.0.hardware.map(|hardware| (hardware, limit_bytes)));
        self.runtime().set_memory_limit(limit_bytes);
    }

    /// Frees the memory that the device keeps for later executions, and resets the peak of its statistics.
    pub fn trim_memory(&self) {
        self.runtime().trim_memory();
    }

    pub(crate) fn runtime(&self) -> &dyn Runtime {
        &*self.0.runtime
    }

    /// The queue for the executions of a cluster's participant, or for all others. Its first use starts its thread.
    fn queue(&self, participant: Option<&Arc<dyn Communicator>>) -> io::Result<Queue> {
        let Queues { own, lent } = &mut *lock(&self.0.queues);
        let Some(participant) = participant.map(Arc::downgrade) else {
            return Ok(match own {
                Some(queue) => queue.clone(),
                None => own.insert(Queue::start("helio-queue".into())?).clone(),
            });
        };
        if let Some((_, queue)) = lent.iter().find(|(holder, _)| holder.ptr_eq(&participant)) {
            return Ok(queue.clone());
        }
        let queue = match lent.iter().position(|(holder, _)| holder.strong_count() == 0) {
            Some(idle) => lent.swap_remove(idle).1,
            None => Queue::start(format!("helio-queue-{}", lent.len()))?,
        };
        lent.push((participant, queue.clone()));
        Ok(queue)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
