//! What the libraries know, behind one lock.

use std::cell::RefCell;
use std::collections::HashMap;
use std::env;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use gpu_runtime::device::{Address, Blas, Device, KernelHandle, ModuleHandle, Stream};
use gpu_sim::SimDevice;

use crate::streams::{Queue, Work};
use crate::{cublas, cupti, nccl};

pub(crate) const DEVICE_COUNT: usize = 4;

pub(crate) const INVALID_VALUE: i32 = 1;
pub(crate) const INVALID_CONTEXT: i32 = 201;
const INVALID_HANDLE: i32 = 400;

pub(crate) enum Failure {
    /// A status that correct callers may get too.
    Status(i32),
    BrokenRule(i32, &'static str),
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

pub(crate) fn require(holds: bool, status: i32, rule: &'static str) -> Result {
    if holds { Ok(()) } else { Err(Failure::BrokenRule(status, rule)) }
}

pub(crate) fn report(function: &str, outcome: Result) -> i32 {
    match outcome {
        Ok(()) => 0,
        Err(Failure::Status(status)) => status,
        Err(Failure::BrokenRule(status, rule)) => {
            eprintln!("stand-in: {function}: {rule}");
            if env::var_os("STAND_IN_ABORTS").is_some() {
                std::process::abort();
            }
            status
        }
    }
}

/// A caller's pointer to one value that a function writes.
#[repr(transparent)]
pub(crate) struct Out<T>(*mut T);

impl<T> Out<T> {
    pub(crate) fn set(self, value: T) -> Result {
        require(!self.0.is_null(), INVALID_VALUE, "a result needs a place")?;
        // SAFETY: only a C caller makes an `Out`, and it passes room for the value.
        unsafe { self.0.write(value) };
        Ok(())
    }
}

/// A number that stands for an object. Numbers are never reused, so a stale handle is an error.
pub(crate) type Handle = usize;

/// The objects of one kind, each with the GPU whose context it belongs to.
pub(crate) struct Objects<T>(HashMap<Handle, (usize, T)>);

impl<T> Default for Objects<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Objects<T> {
    pub(crate) fn add(&mut self, gpu: usize, object: T) -> Handle {
        static LAST: Mutex<Handle> = Mutex::new(0x1000);
        let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
        *last += 0x10;
        self.0.insert(*last, (gpu, object));
        *last
    }

    pub(crate) fn get(&mut self, gpu: usize, handle: Handle) -> Result<&mut T> {
        let (owner, object) =
            self.0.get_mut(&handle).ok_or(Failure::BrokenRule(INVALID_HANDLE, "a handle must be live"))?;
        require(*owner == gpu, INVALID_CONTEXT, "an object's own context must be current").map(|()| object)
    }

    pub(crate) fn remove(&mut self, gpu: usize, handle: Handle) -> Result<T> {
        self.get(gpu, handle)?;
        Ok(self.0.remove(&handle).expect("it has just been found").1)
    }

    pub(crate) fn on(&self, gpu: usize) -> Vec<Handle> {
        self.0.iter().filter(|(_, (owner, _))| *owner == gpu).map(|(&handle, _)| handle).collect()
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &T> {
        self.0.values().map(|(_, object)| object)
    }
}

pub(crate) struct Gpu {
    pub(crate) device: SimDevice,
    /// Runs the work of all this GPU's streams.
    pub(crate) engine: Box<dyn Stream>,
    pub(crate) retains: usize,
    pub(crate) allocations: Vec<Address>,
    /// A fault leaves a context unusable.
    pub(crate) has_faulted: bool,
}

pub(crate) struct Module {
    pub(crate) handle: ModuleHandle,
    pub(crate) text: String,
}

#[derive(Clone, Copy)]
pub(crate) struct Function {
    pub(crate) module: Handle,
    pub(crate) kernel: KernelHandle,
    pub(crate) parameter_count: usize,
}

#[derive(Default)]
pub(crate) struct State {
    /// There are none before `cuInit`.
    pub(crate) gpus: Vec<Gpu>,
    pub(crate) modules: Objects<Module>,
    pub(crate) functions: Objects<Function>,
    pub(crate) streams: Objects<Queue>,
    pub(crate) graphs: Objects<Vec<Work>>,
    pub(crate) instances: Objects<Vec<Work>>,
    pub(crate) events: Objects<Option<std::time::Instant>>,
    pub(crate) blas: Objects<cublas::Blas>,
    pub(crate) nccl: nccl::Network,
    pub(crate) profilers: Objects<cupti::Profiler>,
    pub(crate) metric_lists: Objects<Vec<u8>>,
}

thread_local! {
    /// The GPUs whose contexts this thread has pushed.
    pub(crate) static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn lock() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    pub(crate) fn initialize(&mut self) {
        self.gpus.resize_with(DEVICE_COUNT, || {
            let device = SimDevice::new();
            let engine = device.create_stream(Blas::Needed).expect("the simulator always has a stream");
            Gpu { device, engine, retains: 0, allocations: Vec::new(), has_faulted: false }
        });
    }

    pub(crate) fn gpu(&mut self, ordinal: i32) -> Result<&mut Gpu> {
        const NOT_INITIALIZED: i32 = 3;
        const INVALID_DEVICE: i32 = 101;
        require(!self.gpus.is_empty(), NOT_INITIALIZED, "cuInit comes first")?;
        self.gpus.get_mut(ordinal as usize).ok_or(Failure::BrokenRule(INVALID_DEVICE, "the device must exist"))
    }

    /// The GPU whose context is current.
    pub(crate) fn current(&self) -> Result<usize> {
        let current =
            CONTEXTS.with_borrow(|contexts| contexts.last().copied()).filter(|&gpu| self.gpus[gpu].retains > 0);
        current.ok_or(Failure::BrokenRule(INVALID_CONTEXT, "a retained context must be current"))
    }

    /// The current GPU, for a call that may wait for every GPU of the process.
    pub(crate) fn current_while_idle(&self) -> Result<usize> {
        let is_exchanging = self.streams.all().any(Queue::has_exchange);
        require(!is_exchanging, INVALID_VALUE, "this can deadlock while a GPU of the process is in NCCL's kernel")?;
        self.current()
    }
}
