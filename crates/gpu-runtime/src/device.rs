//! What the runtime needs of a GPU. The CUDA driver and the simulator implement it.
//!
//! The calls mirror those of the CUDA driver and of cuBLAS, so that the simulator can model their documented meaning.

use std::ffi::c_void;
use std::time::Duration;

use executable::{BufferError, Communicator, DeviceCounter, ExecuteError, RangeSession};
use hlo_ir::ElementType;

/// A position in device memory. Zero is never inside an allocation.
pub type Address = u64;

/// The limits of a launch on every GPU of compute capability 8.0 or later.
pub const MAX_BLOCKS: u32 = (1 << 31) - 1;
pub const MAX_THREADS_PER_BLOCK: u32 = 1024;
/// PTX ISA 8.1 allows more, but only with a driver of release 530 or later.
pub const MAX_PARAMETER_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DeviceError {
    /// There is no driver or no such device, or a library or a permission is missing.
    #[error("{0}")]
    Unavailable(String),
    #[error("cannot allocate {size_bytes} bytes on the GPU")]
    OutOfMemory { size_bytes: usize },
    /// The device's memory limit is reached, or host memory has run out.
    #[error(transparent)]
    Buffer(#[from] BufferError),
    /// The PTX is refused, or lacks a kernel.
    #[error("{0}")]
    InvalidCode(String),
    /// A call was refused, or a kernel faulted.
    #[error("{0}")]
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceProperties {
    pub name: String,
    /// Ten times the major number plus the minor.
    pub compute_capability: u32,
    pub multiprocessor_count: u32,
    pub clock_khz: u32,
    pub memory_bytes: usize,
}

/// Handles mean something only to the device or the stream that gave them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ModuleHandle(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KernelHandle(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GraphHandle(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EventHandle(pub usize);

/// One GPU. Any thread may call it, and several at once.
pub trait Device: Send + Sync {
    fn properties(&self) -> &DeviceProperties;

    /// Whether its streams answer [`Stream::take_counters`].
    fn has_counters(&self) -> bool {
        false
    }

    /// How many passes it takes to read these hardware counters.
    fn range_passes(&self, _counters: &[DeviceCounter]) -> Result<usize, DeviceError> {
        Err(no_hardware_counters())
    }

    /// Prepares to read hardware counters in up to `capacity` ranges.
    fn count_ranges(
        &self,
        _counters: &[DeviceCounter],
        _capacity: usize,
    ) -> Result<Box<dyn RangeSession>, DeviceError> {
        Err(no_hardware_counters())
    }

    /// Whether its streams are CUDA's, and so answer [`Stream::lend`].
    fn has_native_streams(&self) -> bool {
        false
    }

    /// Two devices return the same number exactly if each can use the other's allocations.
    fn address_space(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Unwritten memory at a multiple of [`ALLOCATION_ALIGNMENT`](crate::program::ALLOCATION_ALIGNMENT).
    /// The size is not zero.
    fn allocate(&self, size_bytes: usize) -> Result<Address, DeviceError>;

    /// # Safety
    /// `address` came from [`allocate`](Self::allocate), and no stream uses it any more.
    unsafe fn free(&self, address: Address);

    fn load_module(&self, ptx: &str) -> Result<ModuleHandle, DeviceError>;

    /// # Safety
    /// `module` is loaded.
    unsafe fn kernel(&self, module: ModuleHandle, name: &str) -> Result<KernelHandle, DeviceError>;

    /// # Safety
    /// `module` is loaded, and no stream or graph uses its kernels any more.
    unsafe fn unload_module(&self, module: ModuleHandle);

    fn create_stream(&self, blas: Blas) -> Result<Box<dyn Stream>, DeviceError>;
}

fn no_hardware_counters() -> DeviceError {
    DeviceError::Unavailable("the device has no hardware counters".into())
}

/// What a kernel may do with the memory at one of its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub size_bytes: usize,
    pub is_written: bool,
}

/// Whether [`Stream::gemm`] will be called. cuBLAS is large and slow to start, so it is loaded only then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blas {
    Needed,
    Unneeded,
}

/// A queue of work that runs in order, perhaps after the call that enqueues it has returned. So a failure may be
/// reported by a later call. Dropping a stream waits for it, and destroys its graphs and events.
///
/// The unsafe methods share one requirement: their handles are live, and the memory that they reach stays allocated,
/// and is written by no other stream, until this one is synchronized. No size is zero.
#[expect(clippy::missing_safety_doc, reason = "the requirement is stated once, above")]
pub trait Stream: Send {
    /// A one-dimensional grid of one-dimensional blocks, without dynamic shared memory. There is one of `parameters`
    /// for each of the kernel's, which all have 64 bits.
    unsafe fn launch(
        &mut self,
        kernel: KernelHandle,
        blocks: u32,
        threads_per_block: u32,
        parameters: &[u64],
    ) -> Result<(), DeviceError>;

    /// States the extent of each address among the parameters of the next launch, for a device that can check them.
    fn confine_next_launch(&mut self, _extents: &[Extent]) {}

    unsafe fn gemm(&mut self, call: &GemmCall) -> Result<(), DeviceError>;

    /// The ranges do not overlap. Unwritten bytes may be copied, and are then unwritten at `to`.
    unsafe fn copy(&mut self, from: Address, to: Address, size_bytes: usize) -> Result<(), DeviceError>;

    unsafe fn memset(&mut self, to: Address, byte: u8, size_bytes: usize) -> Result<(), DeviceError>;

    /// Returns when the copy, and so all earlier work, is done.
    unsafe fn upload(&mut self, from: &[u8], to: Address) -> Result<(), DeviceError>;

    /// Returns when the copy, and so all earlier work, is done.
    unsafe fn download(&mut self, from: Address, to: &mut [u8]) -> Result<(), DeviceError>;

    fn synchronize(&mut self) -> Result<(), DeviceError>;

    /// Prepares for [`exchange`](Self::exchange). Every device calls it before an execution that has collectives.
    fn connect(&mut self, _communicator: &dyn Communicator) -> Result<(), ExecuteError> {
        Ok(())
    }

    /// Waits for the other devices of this process, before and after an execution that has collectives.
    ///
    /// NCCL's kernel on one GPU spins until its peers' kernels run. Allocating, freeing and instantiating a graph can
    /// wait for that kernel, while they hold a lock of the driver's that a peer needs for its launch. So no device does
    /// any of these between the two meetings.
    fn meet(&mut self, _communicator: &dyn Communicator) -> Result<(), ExecuteError> {
        Ok(())
    }

    /// Calls `work` with the `CUstream`, while the device's context is current.
    fn lend(&mut self, _work: &mut dyn FnMut(*mut c_void)) -> Result<(), DeviceError> {
        Err(DeviceError::Unavailable("the device has no CUDA stream".into()))
    }

    /// Sends to and receives from other devices, all at once, and returns when that is done. Unless the device has a
    /// transport of its own, the bytes go through the host.
    unsafe fn exchange(
        &mut self,
        collective: &str,
        identity: u64,
        communicator: &dyn Communicator,
        sends: &[Message],
        receives: &[Message],
    ) -> Result<(), ExecuteError> {
        // SAFETY: the caller vouches for the messages.
        unsafe { crate::collective::through_host(self, collective, identity, communicator, [sends, receives]) }
    }

    /// Until [`end_capture`](Self::end_capture), `launch`, `gemm`, `copy` and `memset` are recorded and not run, and
    /// every other call is an error.
    fn begin_capture(&mut self) -> Result<(), DeviceError>;

    /// Ends the capture, even if it fails.
    fn end_capture(&mut self) -> Result<GraphHandle, DeviceError>;

    /// Enqueues what was recorded, with the addresses that it had then.
    unsafe fn replay(&mut self, graph: GraphHandle) -> Result<(), DeviceError>;

    /// A replay that is already enqueued still runs.
    unsafe fn destroy_graph(&mut self, graph: GraphHandle);

    /// Marks the time at which the work enqueued so far ends.
    fn record_event(&mut self) -> Result<EventHandle, DeviceError>;

    /// Waits for `to`, which was recorded after `from`.
    fn elapsed(&mut self, from: EventHandle, to: EventHandle) -> Result<Duration, DeviceError>;

    /// Forgets every event, whose handles may then be given out again.
    fn clear_events(&mut self);

    /// What the kernels of this stream have done since the last call, if the device can count it.
    fn take_counters(&mut self) -> Option<Counters> {
        None
    }
}

/// Memory that is sent to, or received from, another device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub peer: usize,
    pub address: Address,
    pub size_bytes: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// An instruction counts once for each warp that executes it.
    pub instructions: u64,
    /// The 32-byte sectors of global memory that each load, store or atomic of a warp touches.
    pub memory_transactions: u64,
    /// The branches at which the threads of a warp went different ways.
    pub divergent_branches: u64,
}

/// The arguments of `cublasGemmStridedBatchedEx` with an alpha of one and a beta of zero: for each of `batch_count`,
/// `C = op(A) op(B)`, where `op(A)` is `m × k`, `op(B)` is `k × n`, and C is not read. Every matrix is column-major.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GemmCall {
    pub transpose_a: bool,
    pub transpose_b: bool,
    pub m: i32,
    pub n: i32,
    pub k: i32,
    pub a: GemmMatrix,
    pub b: GemmMatrix,
    pub c: GemmMatrix,
    pub batch_count: i32,
    pub compute_type: ComputeType,
}

/// As stored, before any transposition: element `(row, column)` of matrix `i` is
/// `i * batch_stride + column * leading_dimension + row` elements from `address`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GemmMatrix {
    pub address: Address,
    pub element_type: ElementType,
    pub leading_dimension: i32,
    pub batch_stride: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ComputeType {
    /// `CUBLAS_COMPUTE_32F`: `bf16`, `f16` or `f32` operands, and an `f32` result.
    F32,
    /// `CUBLAS_COMPUTE_32F_FAST_TF32`: `f32` throughout, but the operands may be rounded to ten bits of fraction.
    F32FastTf32,
    /// `CUBLAS_COMPUTE_64F`: `f64` throughout.
    F64,
}
