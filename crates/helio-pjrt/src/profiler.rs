//! PJRT's profiler extension, by which `jax.profiler.trace` gets the timeline of Helio's ops.
//!
//! Its structs have no list of extensions, and XLA does not set their sizes, so they are taken whole.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use helio::profiling::{MultiPassProfiler, Profile, XProfProfiler};
use helio::{ExecutableFingerprint, ExecuteOptions, plugin};

use crate::abi::{
    Address, Arguments, Extension, Function, Given, Handle, Out, Owned, View, Whole, destroy, functions, get, missing,
};
use crate::device::Device;
use crate::error::{Code, Error, Result};
use crate::loaded::Loaded;
use crate::{lock, python};

/// A profiler for each program and device that has run since the recording began, if one is going on. A profiler is
/// made without a client, so a recording covers the process.
static RECORDING: Mutex<Option<HashMap<(ExecutableFingerprint, i32), XProfProfiler>>> = Mutex::new(None);
/// Saves executions the lock while nothing is recorded.
static IS_RECORDING: AtomicBool = AtomicBool::new(false);

/// Returns the options with which an execution is recorded, if a recording is going on.
#[inline]
pub(crate) fn trace(loaded: &Loaded, device: &Device, options: ExecuteOptions) -> Result<ExecuteOptions> {
    if IS_RECORDING.load(Relaxed) { record(loaded, device, options) } else { Ok(options) }
}

fn record(loaded: &Loaded, device: &Device, options: ExecuteOptions) -> Result<ExecuteOptions> {
    let (compiled, mut recording) = (&loaded.program.compiled, lock(&RECORDING));
    let Some(profilers) = &mut *recording else { return Ok(options) };
    let profiler = match profilers.entry((compiled.fingerprint(), device.id)) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => {
            let mut profiler = plugin::timeline_profiler(compiled, loaded.client.helio.device(), device.id as usize)?;
            profiler.start_pass()?;
            new.insert(profiler)
        }
    };
    Ok(profiler.trace(0, options)?)
}

#[derive(Default)]
struct Session {
    is_recording: AtomicBool,
    /// The serialized `XSpace`, once the recording has stopped.
    space: Mutex<Vec<u8>>,
}

impl Session {
    fn start(&self) -> Result<()> {
        let mut recording = lock(&RECORDING);
        if recording.is_some() {
            return Err(Error::new(Code::FailedPrecondition, "another profile is being recorded"));
        }
        *recording = Some(HashMap::new());
        self.is_recording.store(true, Relaxed);
        IS_RECORDING.store(true, Relaxed);
        Ok(())
    }

    fn stop(&self) -> Result<()> {
        if !self.is_recording.swap(false, Relaxed) {
            return Ok(());
        }
        IS_RECORDING.store(false, Relaxed);
        let profilers = lock(&RECORDING).take().unwrap_or_default();
        let collect = |mut profiler: XProfProfiler| profiler.stop_pass().and_then(|()| profiler.collect());
        let profiles: Vec<Profile> = profilers.into_values().map(collect).collect::<std::result::Result<_, _>>()?;
        *lock(&self.space) = plugin::joint_xspace(&profiles);
        Ok(())
    }
}

/// The arguments of a function of the profiler: an unset size, and then `first` and `second`.
#[repr(C)]
struct Unsized<A, B = ()> {
    _size_bytes: Out<usize>,
    first: A,
    second: B,
}

// SAFETY: the struct starts with a `usize`, and is used only with pointers that may be null.
unsafe impl<A, B> Arguments for Unsized<A, B> {
    const SIZE_BYTES: usize = size_of::<Self>();
    const STATES_ITS_SIZE: bool = false;

    #[cfg(test)]
    fn offsets() -> Vec<usize> {
        vec![std::mem::offset_of!(Self, first)]
    }
}

fn create(args: &mut Unsized<Out<View>, Out<Owned<Session>>>) -> Result<()> {
    args.second.finish(Owned::new(Session::default()))
}

fn destroy_session(args: &mut Unsized<Given<Session>>) -> Result<()> {
    args.first.take().map_or(Ok(()), |session| session.stop())
}

fn collect(args: &mut Unsized<Handle<Session>, Out<View>>) -> Result<()> {
    args.second.finish(View::of(&lock(&args.first.get()?.space)))
}

functions! {
    PLUGIN_Profiler_Error_Destroy: |args: &mut Whole<_>| destroy::<Error>(&mut args.0),
    PLUGIN_Profiler_Error_Message: |args: &mut Whole<_>| get(|error: &Error| View::text(error.message()))(&mut args.0),
    PLUGIN_Profiler_Error_GetCode: |args: &mut Whole<_>| get(Error::code)(&mut args.0),
    PLUGIN_Profiler_Create: create,
    PLUGIN_Profiler_Destroy: destroy_session,
    PLUGIN_Profiler_Start: |args: &mut Unsized<Handle<Session>>| args.first.get()?.start(),
    PLUGIN_Profiler_Stop: |args: &mut Unsized<Handle<Session>>| args.first.get()?.stop(),
    PLUGIN_Profiler_CollectData: collect,
    PLUGIN_Profiler_Consume: |args: &mut Whole<_>| missing(&mut args.0),
    PLUGIN_Profiler_ConsumeResult_Destroy: |_: &mut Unsized<Address>| Ok(()),
    PLUGIN_Profiler_Serialize: |args: &mut Whole<_>| missing(&mut args.0),
}

#[repr(C)]
struct Api {
    header: crate::abi::Header,
    functions: [Function; FUNCTIONS.len()],
}

static API: Api = Api { header: crate::abi::Header::new(size_of::<Api>()), functions: FUNCTIONS };

/// The second field is the id of a trace's context, which only a caller's extension has.
pub(crate) static EXTENSION: Extension<[Address; 2]> =
    Extension::new(1, Address::of(&python::EXTENSION), [Address::of(&API), Address::NULL]);
