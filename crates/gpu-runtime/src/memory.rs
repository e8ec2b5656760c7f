//! An open GPU with its allocator, and the arrays that live on it.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bytes::Bytes;
use cpu_runtime::CpuDevice;
use executable::{Buffer, DeviceArray, DeviceBuffer, DeviceCounter, ExecuteError, RangeProfiler};
use hlo_ir::ArrayShape;
use runtime_core::{Allocator, Block, Lifetime, MemorySource};

use crate::cuda::{self, CudaDevice};
use crate::device::{Address, Blas, Device, DeviceError, Stream};
use crate::streams::StreamPool;

/// An open GPU, which owns the memory and the streams that all its executables use.
pub struct Gpu {
    pub(crate) streams: StreamPool,
    allocator: Allocator<GpuMemory>,
    /// The constants of the loaded executables, by the address and the size of their bytes on the host.
    constants: Mutex<HashMap<(usize, usize), Weak<Constant>>>,
    pub(crate) device: Arc<dyn Device>,
    /// Runs the host computations, and provides the host memory that results are downloaded to.
    pub(crate) host: Arc<CpuDevice>,
}

/// Memory from a GPU's driver.
pub struct GpuMemory(Arc<dyn Device>);

/// One allocation of the driver's, which is freed on drop.
pub struct DriverAllocation {
    device: Arc<dyn Device>,
    address: Address,
}

impl MemorySource for GpuMemory {
    type Memory = DriverAllocation;
    type Error = DeviceError;

    fn allocate(&self, size_bytes: usize) -> Result<DriverAllocation, DeviceError> {
        Ok(DriverAllocation { address: self.0.allocate(size_bytes)?, device: Arc::clone(&self.0) })
    }
}

impl Drop for DriverAllocation {
    fn drop(&mut self) {
        // SAFETY: the address came from this device, and a `Memory` is dropped only when no stream uses it.
        unsafe { self.device.free(self.address) };
    }
}

/// Tells apart two allocations that have had the same address: the serial number within its [`Gpu`], and the address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AllocationId(u64, Address);

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    pub fn new(device: impl Device + 'static, host: Arc<CpuDevice>) -> Arc<Self> {
        let device: Arc<dyn Device> = Arc::new(device);
        let allocator = Allocator::new(GpuMemory(Arc::clone(&device)));
        Arc::new(Self { streams: StreamPool::default(), allocator, constants: Mutex::default(), device, host })
    }

    /// Loads the CUDA driver, and opens the primary context of one of its devices.
    pub fn cuda(ordinal: usize, host: Arc<CpuDevice>) -> Result<Arc<Self>, DeviceError> {
        Ok(Self::new(CudaDevice::open(ordinal)?, host))
    }

    /// How many GPUs the CUDA driver offers. It is zero if there is no usable driver.
    pub fn cuda_count() -> usize {
        cuda::device_count().unwrap_or(0)
    }

    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    pub fn allocator(&self) -> &Allocator<GpuMemory> {
        &self.allocator
    }

    /// Frees the idle memory, and the idle streams with their graphs and cuBLAS workspaces.
    pub fn trim(&self) {
        self.streams.drop_idle();
        self.allocator.trim();
    }

    /// Copies an array to this GPU.
    pub fn upload_buffer(self: &Arc<Self>, buffer: &Buffer) -> Result<DeviceBuffer, ExecuteError> {
        Ok(DeviceBuffer::on_device(GpuArray { shape: buffer.shape().clone(), memory: self.upload(buffer.as_bytes())? }))
    }

    pub(crate) fn allocate(self: &Arc<Self>, size_bytes: usize, lifetime: Lifetime) -> Result<Memory, DeviceError> {
        let block = (size_bytes > 0).then(|| self.allocator.allocate(size_bytes, lifetime)).transpose()?;
        let address = block.as_ref().map_or(0, |block| block.memory().address);
        Ok(Memory { block, gpu: Arc::clone(self), address, size_bytes })
    }

    /// Uploads a constant, unless another executable has uploaded the same bytes, as one for other shapes of the same
    /// model has.
    pub(crate) fn constant(self: &Arc<Self>, bytes: &Bytes) -> Result<Arc<Constant>, DeviceError> {
        let (key, mut constants) = ((bytes.as_ptr().addr(), bytes.len()), lock(&self.constants));
        if let Some(constant) = constants.get(&key).and_then(Weak::upgrade) {
            return Ok(constant);
        }
        if constants.len() == constants.capacity() {
            constants.retain(|_, constant| constant.strong_count() > 0);
        }
        let constant = Arc::new(Constant { memory: self.upload(bytes)?, _original: bytes.clone() });
        constants.insert(key, Arc::downgrade(&constant));
        Ok(constant)
    }

    fn upload(self: &Arc<Self>, bytes: &[u8]) -> Result<Memory, DeviceError> {
        self.with_stream(|stream| self.upload_on(stream, bytes))
    }

    pub(crate) fn upload_on(self: &Arc<Self>, stream: &mut dyn Stream, bytes: &[u8]) -> Result<Memory, DeviceError> {
        let memory = self.allocate(bytes.len(), Lifetime::Unbounded)?;
        if !bytes.is_empty() {
            // SAFETY: the memory has this size, and nobody else knows of it.
            unsafe { stream.upload(bytes, memory.address) }?;
        }
        Ok(memory)
    }

    fn with_stream<T>(&self, work: impl FnOnce(&mut dyn Stream) -> Result<T, DeviceError>) -> Result<T, DeviceError> {
        let mut pooled = self.streams.take(self.device(), Blas::Unneeded)?;
        let outcome = work(&mut *pooled.stream)?;
        self.streams.give_back(pooled);
        Ok(outcome)
    }
}

impl RangeProfiler for Gpu {
    fn pass_count(&self, counters: &[DeviceCounter]) -> Result<usize, String> {
        self.device.range_passes(counters).map_err(|error| error.to_string())
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.device.properties().fmt(f)
    }
}

/// Memory on a GPU. Whoever enqueues work on it keeps it until that work is done.
pub(crate) struct Memory {
    /// Empty memory has no block, and its address is zero.
    block: Option<Block<DriverAllocation>>,
    gpu: Arc<Gpu>,
    pub(crate) address: Address,
    pub(crate) size_bytes: usize,
}

impl Memory {
    pub(crate) fn id(&self) -> AllocationId {
        AllocationId(self.block.as_ref().map_or(0, Block::serial), self.address)
    }

    pub(crate) fn is_on(&self, gpu: &Gpu) -> bool {
        self.gpu.device.address_space() == gpu.device.address_space()
    }

    /// Copies the memory to a new host array of `shape`, which has the same size.
    pub(crate) fn download_on(&self, stream: &mut dyn Stream, shape: &ArrayShape) -> Result<Buffer, DeviceError> {
        let mut buffer = self.gpu.host.allocate_buffer(shape)?;
        if self.size_bytes > 0 {
            // SAFETY: the memory has this size, and is written only by an execution that owns it.
            unsafe { stream.download(self.address, &mut buffer.as_bytes_mut()[..self.size_bytes]) }?;
        }
        Ok(buffer)
    }
}

/// A constant on a GPU, which executables share.
pub(crate) struct Constant {
    pub(crate) memory: Memory,
    /// Keeping the bytes on the host keeps their address from meaning other bytes.
    _original: Bytes,
}

/// What a `DeviceBuffer` holds on a GPU.
pub(crate) struct GpuArray {
    pub(crate) shape: ArrayShape,
    pub(crate) memory: Memory,
}

impl DeviceArray for GpuArray {
    fn shape(&self) -> &ArrayShape {
        &self.shape
    }

    fn download(&self) -> Result<Buffer, ExecuteError> {
        Ok(self.memory.gpu.with_stream(|stream| self.memory.download_on(stream, &self.shape))?)
    }
}
