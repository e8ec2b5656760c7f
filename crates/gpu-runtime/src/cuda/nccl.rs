//! NCCL, which is loaded at run time and only sends and receives: its reductions promise no order.
//!
//! The communicator does not block, so every wait is a poll that a timeout or another device's failure can end.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use executable::{CollectiveError, Communicator, ExecuteError};

use super::context::Context;
use super::driver::{Handle, Status};
use super::libraries::{self, functions};
use super::pointer;
use crate::device::{DeviceError, Message};
use crate::memory::lock;

/// NCCL 2.18 has every field that is set here, and later releases accept its `ncclConfig_t`.
const MIN_VERSION: c_int = 21800;
const CONFIG_MAGIC: c_uint = 0xcafe_beef;
const CONFIG_UNSET: c_int = c_int::MIN;

/// The values of `ncclResult_t` that are no failure, and the `ncclDataType_t` of a byte.
const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
const BYTE: c_int = 1;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId([u8; 128]);

/// `ncclConfig_t`.
#[repr(C)]
pub(super) struct Config {
    size_bytes: usize,
    magic: c_uint,
    version: c_uint,
    is_blocking: c_int,
    cluster_size: c_int,
    min_blocks: c_int,
    max_blocks: c_int,
    network_name: *const c_char,
    split_share: c_int,
    /// These bytes are padding in 2.18. NCCL 2.26 reads them whatever version the struct states, so they must be set.
    traffic_class: c_int,
}

functions! {
    Functions -> c_int {
        ncclGetVersion(*mut c_int);
        ncclGetUniqueId(*mut UniqueId);
        ncclCommInitRankConfig(*mut Handle, c_int, UniqueId, c_int, *mut Config);
        ncclCommGetAsyncError(Handle, *mut c_int);
        ncclCommFinalize(Handle);
        ncclCommDestroy(Handle);
        ncclCommAbort(Handle);
        ncclGroupStart();
        ncclGroupEnd();
        ncclSend(*const c_void, usize, c_int, c_int, Handle, Handle);
        ncclRecv(*mut c_void, usize, c_int, c_int, Handle, Handle);
    }
}

/// How long a communicator may take to flush before it is aborted.
const MAX_FINALIZE_TIME: Duration = Duration::from_secs(10);

const CONNECTING: &str = "connecting the GPUs";

/// One GPU's rank in a communicator of all devices.
pub(super) struct Nccl {
    context: Arc<Context>,
    library: &'static Functions,
    /// Null once it has been aborted.
    handle: Handle,
}

// SAFETY: a communicator may be used by any thread, one at a time.
unsafe impl Send for Nccl {}

fn failed(collective: &str, reason: impl Into<String>) -> ExecuteError {
    CollectiveError::Transport { collective: collective.into(), reason: reason.into() }.into()
}

/// Whether the call has completed.
fn status(collective: &str, function: &str, status: c_int) -> Result<bool, ExecuteError> {
    let name = match status {
        SUCCESS => return Ok(true),
        IN_PROGRESS => return Ok(false),
        1 => "ncclUnhandledCudaError",
        2 => "ncclSystemError",
        3 => "ncclInternalError",
        4 => "ncclInvalidArgument",
        5 => "ncclInvalidUsage",
        6 => "ncclRemoteError",
        other => &format!("error {other}"),
    };
    Err(failed(collective, format!("{function} failed with {name}; NCCL_DEBUG=WARN says more")))
}

fn library() -> Result<&'static Functions, DeviceError> {
    static LIBRARY: OnceLock<Result<Functions, String>> = OnceLock::new();
    let load = || {
        let (library, mut version) = (libraries::nccl()?, 0);
        let functions = Functions::look_up(&library)?;
        // SAFETY: it writes one integer.
        unsafe { (functions.ncclGetVersion)(&mut version) };
        (version >= MIN_VERSION).then_some(functions).ok_or_else(|| format!("{} is older", library.path().display()))
    };
    LIBRARY.get_or_init(load).as_ref().map_err(|tried| {
        let need = "collectives need NCCL 2.18 or later, which comes with JAX's CUDA packages";
        DeviceError::Unavailable(format!("{need}: {tried}"))
    })
}

/// Device zero makes the id, and sends it to the others through the host's network.
fn shared_id(nccl: &Functions, communicator: &dyn Communicator) -> Result<UniqueId, ExecuteError> {
    let mut id = UniqueId([0; _]);
    if communicator.device() == 0 {
        // SAFETY: it writes one id.
        status(CONNECTING, "ncclGetUniqueId", unsafe { (nccl.ncclGetUniqueId)(&mut id) })?;
        let sends: Vec<_> = (1..communicator.device_count()).map(|peer| (peer, &id.0[..])).collect();
        communicator.exchange(CONNECTING, None, &sends, &mut [])?;
    } else {
        communicator.exchange(CONNECTING, None, &[], &mut [(0, &mut id.0)])?;
    }
    Ok(id)
}

/// Returns when every device of this process has called it.
pub(super) fn meet_local_devices(communicator: &dyn Communicator) -> Result<(), ExecuteError> {
    let peers: Vec<usize> = communicator.local_devices().filter(|&peer| peer != communicator.device()).collect();
    let mut bytes = vec![[0u8]; peers.len()];
    let sends: Vec<_> = peers.iter().map(|&peer| (peer, &[0u8][..])).collect();
    let mut receives: Vec<_> = peers.iter().zip(&mut bytes).map(|(&peer, byte)| (peer, &mut byte[..])).collect();
    Ok(communicator.exchange("the meeting of this process's GPUs", None, &sends, &mut receives)?)
}

impl Nccl {
    /// The connection that `communicator` keeps. All devices must make their first call together.
    pub(super) fn of<'a>(
        context: &Arc<Context>,
        communicator: &'a dyn Communicator,
    ) -> Result<&'a Mutex<Self>, ExecuteError> {
        let kept = match communicator.attachment().get() {
            Some(kept) => kept,
            None => {
                let connection = Self::connect(context, communicator)?;
                communicator.attachment().get_or_init(|| Box::new(Mutex::new(connection)))
            }
        };
        let is_ours = |kept: &&Mutex<Self>| lock(kept).context.identity() == context.identity();
        kept.downcast_ref()
            .filter(is_ours)
            .ok_or_else(|| failed(CONNECTING, "this device is connected through another GPU"))
    }

    fn connect(context: &Arc<Context>, communicator: &dyn Communicator) -> Result<Self, ExecuteError> {
        let library = library()?;
        let id = context.enter(|_| shared_id(library, communicator))??;
        let mut config = Config {
            size_bytes: size_of::<Config>(),
            magic: CONFIG_MAGIC,
            version: MIN_VERSION as c_uint,
            is_blocking: 0,
            cluster_size: CONFIG_UNSET,
            min_blocks: CONFIG_UNSET,
            max_blocks: CONFIG_UNSET,
            network_name: ptr::null(),
            split_share: CONFIG_UNSET,
            traffic_class: CONFIG_UNSET,
        };
        let (count, rank) = (communicator.device_count() as c_int, communicator.device() as c_int);
        let mut nccl = Self { context: Arc::clone(context), library, handle: ptr::null_mut() };
        nccl.aborting_on_error(|nccl| {
            // SAFETY: it writes one handle, and takes its GPU from the current context.
            let begun = unsafe { (library.ncclCommInitRankConfig)(&mut nccl.handle, count, id, rank, &mut config) };
            status(CONNECTING, "ncclCommInitRankConfig", begun)?;
            wait(CONNECTING, communicator, Instant::now(), || nccl.is_idle(CONNECTING))
        })?;
        Ok(nccl)
    }

    /// Aborting also ends NCCL's kernels, so that the stream can be waited for.
    fn aborting_on_error(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<(), ExecuteError>,
    ) -> Result<(), ExecuteError> {
        Arc::clone(&self.context).enter(|_| work(self).inspect_err(|_| self.abort()))?
    }

    fn abort(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: the handle is live, and is forgotten here.
            unsafe { (self.library.ncclCommAbort)(std::mem::replace(&mut self.handle, ptr::null_mut())) };
        }
    }

    fn is_idle(&self, collective: &str) -> Result<bool, ExecuteError> {
        let mut state = SUCCESS;
        // SAFETY: the handle is live, and one status is written.
        status(collective, "ncclCommGetAsyncError", unsafe {
            (self.library.ncclCommGetAsyncError)(self.handle, &mut state)
        })?;
        status(collective, "NCCL", state)
    }

    /// Returns when the stream is idle, so that a timeout can name the collective.
    ///
    /// # Safety
    /// `stream` is of this context, and the messages are in its memory.
    pub(super) unsafe fn exchange(
        &mut self,
        name: &str,
        communicator: &dyn Communicator,
        stream: Handle,
        [sends, receives]: [&[Message]; 2],
    ) -> Result<(), ExecuteError> {
        if self.handle.is_null() {
            return Err(failed(name, "NCCL is unusable after an earlier failure"));
        }
        let (start, library, driver) = (Instant::now(), self.library, self.context.driver);
        self.aborting_on_error(|nccl| {
            // SAFETY: the caller vouches for the stream and the memory. In a group, the calls make progress together.
            unsafe {
                status(name, "ncclGroupStart", (library.ncclGroupStart)())?;
                let sent = sends.iter().try_for_each(|&Message { peer, address, size_bytes }| {
                    let (from, peer) = (pointer(address as usize), peer as c_int);
                    status(name, "ncclSend", (library.ncclSend)(from, size_bytes, BYTE, peer, nccl.handle, stream))
                        .map(drop)
                });
                let received = receives.iter().try_for_each(|&Message { peer, address, size_bytes }| {
                    let (to, peer) = (pointer(address as usize), peer as c_int);
                    status(name, "ncclRecv", (library.ncclRecv)(to, size_bytes, BYTE, peer, nccl.handle, stream))
                        .map(drop)
                });
                // The group is ended even after an error.
                sent.and(received).and(status(name, "ncclGroupEnd", (library.ncclGroupEnd)()))?;
            }
            // The kernels are in the stream only once the communicator is idle.
            wait(name, communicator, start, || {
                if !nccl.is_idle(name)? {
                    return Ok(false);
                }
                // SAFETY: the stream is live.
                match unsafe { (driver.functions.cuStreamQuery)(stream) } {
                    Status::NOT_READY => Ok(false),
                    other => Ok(driver.check("cuStreamQuery", other).map(|()| true).map_err(|error| error.at(name))?),
                }
            })
        })
    }
}

fn wait(
    collective: &str,
    communicator: &dyn Communicator,
    start: Instant,
    is_done: impl Fn() -> Result<bool, ExecuteError>,
) -> Result<(), ExecuteError> {
    while !is_done()? {
        communicator.keep_waiting(collective, start.elapsed())?;
        thread::yield_now();
    }
    Ok(())
}

impl Drop for Nccl {
    fn drop(&mut self) {
        if self.handle.is_null() {
            return;
        }
        Arc::clone(&self.context).release(|_| {
            // SAFETY: the handle is live.
            let (start, mut state) =
                (Instant::now(), status("", "", unsafe { (self.library.ncclCommFinalize)(self.handle) }));
            while matches!(state, Ok(false)) && start.elapsed() < MAX_FINALIZE_TIME {
                thread::yield_now();
                state = self.is_idle("");
            }
            if matches!(state, Ok(true)) {
                // SAFETY: it has been finalized, and is not used again.
                _ = unsafe { (self.library.ncclCommDestroy)(self.handle) }
            } else {
                self.abort()
            }
        });
    }
}
