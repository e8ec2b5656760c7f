//! The functions that a handler can call: for errors, state, futures, threads and facts about its execution.

use std::ffi::{CStr, c_char};
use std::sync::{Arc, Mutex, OnceLock};

use super::attributes::Dictionary;
use super::registry::{self, Deleter};
use super::{INSTANTIATE, Run};
use crate::abi::{
    Address, Function, Given, Handle, Header, Out, Owned, Version, Whole, arguments, destroy, functions, get, missing,
    report, try_get,
};
use crate::error::{Code, Error, Result};
use crate::lock;

/// One call of a handler.
pub(super) struct Invocation<'a> {
    /// There is none while the handler is instantiated.
    pub(super) run: Option<Arc<Run>>,
    pub(super) state: &'a Mutex<Option<State>>,
}

impl Invocation<'_> {
    fn run(&self) -> Result<&Run> {
        self.run.as_deref().ok_or_else(|| Error::new(Code::FailedPrecondition, "no execution is running"))
    }
}

/// What a handler's `instantiate` stage has left for its `execute` stage.
pub(super) struct State {
    type_id: i64,
    data: Address,
    deleter: Deleter,
}

impl Drop for State {
    fn drop(&mut self) {
        // SAFETY: the deleter was registered for the type of this data, which the handler has handed over.
        self.deleter.inspect(|deleter| unsafe { deleter(self.data) });
    }
}

/// The outcome of an asynchronous handler. Whoever completes it holds a clone, since the waiter then frees this at once.
#[derive(Clone, Default)]
pub(super) struct Future(Arc<OnceLock<Result<()>>>);

fn complete(future: &Handle<Future>, outcome: Result<()>) -> Result<()> {
    let Future(shared) = future.get()?.clone();
    shared.set(outcome).map_err(|_| Error::new(Code::FailedPrecondition, "the future is already complete"))
}

impl Given<Future> {
    pub(super) fn wait(&mut self) -> Result<()> {
        self.take().map_or(Ok(()), |future| future.0.wait().clone())
    }
}

arguments! {
    CreateError { message: *const c_char, code: i32 }
    ErrorDetails { error: Handle<Error>, message: Out<Address>; code: Out<i32> }
    UserData { invocation: Handle<Invocation<'static>>, type_id: Handle<i64>, data: Out<Address> }
    StateAccess { invocation: Handle<Invocation<'static>>, stage: i32, type_id: Handle<i64>, data: Address }
    Schedule { _invocation: Address, task: Option<unsafe extern "C" fn(Address)>, argument: Address }
    ThreadCount { _invocation: Address, count: *mut i64 }
    FinishFuture { future: Handle<Future> }
    FailFuture { future: Handle<Future>, error: Given<Error> }
    FindExtension { _invocation: Address, _kind: i64, extension: Out<Address> }
}

fn create_error(args: &mut CreateError) -> Result<()> {
    // SAFETY: the handler passes null or a C string.
    let message = if args.message.is_null() { c"" } else { unsafe { CStr::from_ptr(args.message) } };
    Err(Error::with_raw_code(args.code, message.to_string_lossy().into_owned()))
}

fn error_details(args: &mut ErrorDetails) -> Result<()> {
    let error = args.error.get()?;
    args.message.set(Address::of(error.message()));
    args.code.finish(error.code())
}

fn user_data(args: &mut UserData) -> Result<()> {
    let type_id = *args.type_id.get()?;
    let item = args.invocation.get()?.run()?.user_data.iter().find(|item| item.0 == type_id);
    let item =
        item.ok_or_else(|| Error::new(Code::NotFound, format!("the execution has no user data of type {type_id}")))?;
    args.data.finish(item.1)
}

/// The stage is checked first, because older versions of the interface have a pointer in its place.
fn state_type(args: &StateAccess) -> Result<i64> {
    if args.stage != INSTANTIATE {
        return Err(Error::unimplemented(
            "only the `instantiate` stage has state, and only from version 0.3 of the FFI",
        ));
    }
    args.type_id.get().copied()
}

fn set_state(args: &mut StateAccess) -> Result<()> {
    let type_id = state_type(args)?;
    let (deleter, mut state) = (registry::deleter(type_id)?, lock(args.invocation.get()?.state));
    if state.is_some() {
        return Err(Error::new(Code::FailedPrecondition, "the state is already set"));
    }
    *state = Some(State { type_id, data: args.data, deleter });
    Ok(())
}

fn get_state(args: &mut StateAccess) -> Result<()> {
    let type_id = state_type(args)?;
    let data =
        lock(args.invocation.get()?.state).as_ref().filter(|state| state.type_id == type_id).map(|state| state.data);
    args.data = data.ok_or_else(|| Error::new(Code::NotFound, format!("the call has no state of type {type_id}")))?;
    Ok(())
}

fn schedule(args: &mut Schedule) -> Result<()> {
    let (task, argument) = (args.task.ok_or_else(|| Error::invalid("the task is null"))?, args.argument);
    // SAFETY: the handler's function takes its own argument, once, on any thread.
    rayon::spawn(move || unsafe { task(argument) });
    Ok(())
}

fn thread_count(args: &mut ThreadCount) -> Result<()> {
    // SAFETY: the handler passes null or room for the number.
    let count = unsafe { args.count.as_mut() }.ok_or_else(|| Error::invalid("the place for the number is null"))?;
    *count = rayon::current_num_threads() as i64;
    Ok(())
}

fn fail_future(args: &mut FailFuture) -> Result<()> {
    let error = args.error.take().ok_or_else(|| Error::invalid("the error is null"))?;
    complete(&args.future, Err(*error))
}

static NO_OPTIONS: Dictionary = Dictionary::EMPTY;

functions! {
    XLA_FFI_Error_Create: create_error,
    XLA_FFI_Error_GetDetails: error_details,
    XLA_FFI_Error_Destroy: destroy::<Error>,
    XLA_FFI_Handler_Register: missing,
    XLA_FFI_Stream_Get: missing,
    XLA_FFI_Type_Register: missing,
    XLA_FFI_InvokeContext_Get: user_data,
    XLA_FFI_State_Set: set_state,
    XLA_FFI_State_Get: get_state,
    XLA_FFI_DeviceMemory_Allocate: missing,
    XLA_FFI_DeviceMemory_Free: missing,
    XLA_FFI_ThreadPool_Schedule: schedule,
    XLA_FFI_ThreadPool_NumThreads: thread_count,
    // The size that XLA's header gives this struct leaves out its result.
    XLA_FFI_Future_Create: |args: &mut Whole<_>| report(|| Owned::new(Future::default()))(&mut args.0),
    XLA_FFI_Future_SetAvailable: |args: &mut FinishFuture| complete(&args.future, Ok(())),
    XLA_FFI_Future_SetError: fail_future,
    XLA_FFI_RunId_Get: try_get(|invocation: &Invocation<'_>| Ok(invocation.run()?.id)),
    XLA_FFI_DeviceOrdinal_Get: try_get(|invocation: &Invocation<'_>| Ok(invocation.run()?.device_id)),
    XLA_FFI_InvokeContext_FindExtension: |args: &mut FindExtension| args.extension.finish(Address::NULL),
    XLA_FFI_CustomOptions_Get: get(|_: &Invocation<'_>| &NO_OPTIONS),
}

#[repr(C)]
pub(super) struct Api {
    header: Header,
    version: Version,
    /// Only handlers that are linked into XLA itself use this.
    internal_api: Address,
    functions: [Function; FUNCTIONS.len()],
}

pub(super) static API: Api = Api {
    header: Header::new(size_of::<Api>()),
    version: Version::new(0, 5),
    internal_api: Address::NULL,
    functions: FUNCTIONS,
};

#[cfg(test)]
pub(crate) fn layout() -> crate::tests::Layout {
    crate::tests::layout!(XLA_FFI_Api = Api: version, internal_api, functions)
}
