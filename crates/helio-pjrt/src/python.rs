//! Helio's own extension, which serves the package `helio-jax`: Python callbacks, handlers of several stages, Ctrl-C,
//! and the end of MPI.
//!
//! The library does not link Python. The package gives it a `ctypes` function that makes the calls. The extension is
//! private to the package, which ships with the library, and may change with any release.

use std::ffi::{CString, c_char};
use std::sync::OnceLock;

use helio::{Call, CallSite, HandlerError};

use crate::abi::{Address, Extension, Function, Given, List, Nothing, arguments, functions};
use crate::error::{Code, Error, Result};
use crate::ffi::{self, Handler, Run, registry};
use crate::{api, interrupt, processes};

/// The custom calls whose function takes arrays and returns its results.
const RETURNING_TARGETS: [&str; 2] = ["xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback"];
/// The custom call whose function writes its results in place.
const IN_PLACE_TARGET: &str = "xla_buffer_python_cpu_callback";

/// Calls the Python function `function`. `signature` is such as `return token f32[2,3] -> token s32[]`, or starts with
/// `write` for results that are written in place. `addresses` has one for each array that it names.
type Caller =
    unsafe extern "C" fn(function: Address, signature: *const c_char, addresses: *const *mut u8, outcome: &mut Outcome);

/// The caller sets one of the two. If it sets neither, an exception has escaped it.
#[repr(C)]
struct Outcome {
    has_succeeded: usize,
    error: Given<Error>,
}

static CALLER: OnceLock<Caller> = OnceLock::new();

/// The item that JAX adds to each execution's context.
#[repr(C)]
struct Callbacks {
    functions: *const Address,
    count: u32,
}

pub(crate) fn handles(target: &str) -> bool {
    CALLER.get().is_some() && (RETURNING_TARGETS.contains(&target) || target == IN_PLACE_TARGET)
}

pub(crate) fn instantiate(
    site: &CallSite,
) -> std::result::Result<impl Fn(&mut Call<'_>) -> std::result::Result<(), HandlerError> + use<>, HandlerError> {
    let (caller, index) = (*CALLER.get().ok_or("there is no Python")?, site.attributes().integer::<u32>("index")?);
    let [operands, results] = ffi::ports(site)?.map(|shapes| {
        let words =
            shapes.iter().map(|shape| shape.map_or(" token".into(), |shape| format!(" {}", shape.without_layout())));
        words.collect::<String>()
    });
    let style = if site.target() == IN_PLACE_TARGET { "write" } else { "return" };
    let signature = CString::new(format!("{style}{operands} ->{results}"))?;
    Ok(move |call: &mut Call<'_>| {
        let (function, addresses) = (function(index)?, call.addresses()?);
        let mut outcome = Outcome { has_succeeded: 0, error: Given::NULL };
        // SAFETY: the addresses are those of the signature's arrays, and JAX keeps the function alive during the run.
        unsafe { caller(function, signature.as_ptr(), addresses.as_ptr(), &mut outcome) };
        match outcome.error.take() {
            Some(error) => Err(error as HandlerError),
            None if outcome.has_succeeded == 0 => Err("the Python callback was interrupted".into()),
            None => Ok(()),
        }
    })
}

fn function(index: u32) -> Result<Address> {
    let item = Run::current().and_then(|run| run.user_data.first().map(|item| item.1));
    // SAFETY: only JAX installs a caller, and it passes just this item, which lives until the execution has ended.
    let callbacks = item.and_then(|item| unsafe { item.0.cast::<Callbacks>().as_ref() });
    let callbacks = callbacks.filter(|callbacks| index < callbacks.count).ok_or_else(|| {
        Error::new(
            Code::NotFound,
            format!("the execution has no Python callback {index}; a serialized program loses them"),
        )
    })?;
    // SAFETY: the index is within the array.
    Ok(unsafe { *callbacks.functions.add(index as usize) })
}

arguments! {
    SetCaller { caller: Option<Caller> }
    OfferLayouts { is_offered: usize }
    CreateError { message: List<u8> }
    RegisterHandler { target: List<u8>, instantiate: Option<Handler>, execute: Option<Handler> }
}

fn set_caller(args: &mut SetCaller) -> Result<()> {
    let caller = args.caller.ok_or_else(|| Error::invalid("the caller is null"))?;
    CALLER
        .set(caller)
        .map_err(|_| Error::new(Code::FailedPrecondition, "the caller of Python callbacks is already set"))
}

fn offer_layouts(args: &mut OfferLayouts) -> Result<()> {
    api::offer_layouts(args.is_offered != 0);
    Ok(())
}

fn create_error(args: &mut CreateError) -> Result<()> {
    Err(Error::new(Code::Internal, args.message.text()?))
}

/// Without a function to execute, this notes that the target has a handler for XLA's untyped interface.
fn register_handler(args: &mut RegisterHandler) -> Result<()> {
    registry::add(
        args.target.text()?,
        args.execute.map(|execute| ffi::Stages { instantiate: args.instantiate, execute }),
    );
    Ok(())
}

fn act(action: fn()) -> impl Fn(&mut Nothing) -> Result<()> {
    move |_| {
        action();
        Ok(())
    }
}

// The package calls these by their positions.
functions! {
    set_caller: set_caller,
    create_error: create_error,
    register_handler: register_handler,
    register_type: registry::register_type,
    wait_for_interrupt: act(interrupt::wait),
    stop_long_executions: act(interrupt::stop_long_executions),
    offer_layouts: offer_layouts,
    leave_job: act(processes::leave),
}

/// The number is far from those of PJRT's own extensions, and spells `HELI`.
pub(crate) static EXTENSION: Extension<[Function; FUNCTIONS.len()]> =
    Extension::new(0x4845_4C49, Address::NULL, FUNCTIONS);
