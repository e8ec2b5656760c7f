//! A CPU device: the threads and the memory that all its executables share.

use std::sync::Arc;

use executable::{Buffer, BufferError, SMALL_BUFFER_BYTES, Storage};
use hlo_ir::{ArrayShape, ElementType};
use rayon::ThreadPool;
use runtime_core::{Allocator, Block, Lifetime, MemorySource};

use crate::gemm::KeptWeights;
use crate::team::WorkerGroups;

/// Memory from the operating system.
pub struct HostMemory;

impl MemorySource for HostMemory {
    type Memory = Storage;
    type Error = BufferError;

    fn allocate(&self, size_bytes: usize) -> Result<Storage, BufferError> {
        let shape = || ArrayShape::new(ElementType::U8, &[size_bytes]);
        Storage::zeroed(size_bytes).ok_or_else(|| BufferError::OutOfMemory { shape: shape() })
    }
}

pub(crate) type HostBlock = Block<Storage>;

/// Owns the allocator and the workers that executions use. An executable owns neither.
pub struct CpuDevice {
    allocator: Allocator<HostMemory>,
    pub(crate) workers: WorkerGroups,
    pub(crate) kept_weights: KeptWeights,
    /// The device's own threads. Without them, work goes to the rayon pool that is current in the calling thread.
    pub(crate) pool: Option<Arc<ThreadPool>>,
}

impl CpuDevice {
    /// Makes a device whose workers run on `pool`, or else on the current rayon pool of whoever executes.
    pub fn new(pool: Option<ThreadPool>) -> Arc<Self> {
        let (allocator, workers) = (Allocator::new(HostMemory), WorkerGroups::default());
        Arc::new(Self { allocator, workers, kept_weights: KeptWeights::default(), pool: pool.map(Arc::new) })
    }

    pub fn allocator(&self) -> &Allocator<HostMemory> {
        &self.allocator
    }

    /// Allocates an array whose contents are left over from earlier executions. Its memory returns to the device when
    /// it is dropped. A very small array comes from the heap instead, and is not counted.
    #[inline]
    pub fn allocate_buffer(&self, shape: &ArrayShape) -> Result<Buffer, BufferError> {
        let size_bytes = shape.size_bytes();
        if size_bytes <= SMALL_BUFFER_BYTES {
            return Buffer::zeroed(shape.clone());
        }
        let block = self.allocator.allocate(size_bytes, Lifetime::Unbounded).map_err(|error| match error {
            BufferError::OutOfMemory { .. } => BufferError::OutOfMemory { shape: shape.clone() },
            other => other,
        })?;
        // SAFETY: the block is aligned, initialized and large enough, and is lent to nobody else until it is dropped.
        Ok(unsafe { Buffer::from_raw_parts(shape.clone(), block.memory().start(), block) })
    }
}
