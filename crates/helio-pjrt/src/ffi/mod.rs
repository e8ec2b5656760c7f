//! The caller's side of XLA's FFI, version 0.5, so that handlers that were written for XLA's CPU run unchanged.
//!
//! A handler gets a frame with its buffers and attributes, and a table of functions by which it asks for more. Like XLA's
//! CPU, this runs a handler's `instantiate` stage when the program is loaded and its `execute` stage for each call.

mod attributes;
pub(crate) mod registry;
pub(crate) mod services;

use std::cell::RefCell;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use helio::plugin::{OPERAND_TOKENS, RESULT_TOKENS};
use helio::{ArrayShape, Call, CallSite, HandlerError};

use self::attributes::{Dictionary, EncodedAttributes};
use self::services::{Future, Invocation, State};
use crate::abi::{Address, Given, Header};
use crate::error::{Error, Result};
use crate::ports::with_tokens;
use crate::types::{ffi_type_code, is_sub_byte};

const TOKEN_CODE: i32 = 17;
/// The only kind of operand or result that there is.
const BUFFER: i32 = 1;
const INSTANTIATE: i32 = 0;
const EXECUTE: i32 = 3;

pub(crate) type Handler = unsafe extern "C" fn(&mut Frame) -> Given<Error>;

#[derive(Clone, Copy)]
pub(crate) struct Stages {
    pub(crate) instantiate: Option<Handler>,
    pub(crate) execute: Handler,
}

/// One execution, as its custom calls see it.
pub(crate) struct Run {
    id: i64,
    device_id: i32,
    pub(crate) user_data: Vec<(i64, Address)>,
}

thread_local! {
    /// A program that calls the client runs on its caller's thread, and so do its custom calls.
    static CURRENT_RUN: RefCell<Option<Arc<Run>>> = const { RefCell::new(None) };
}

impl Run {
    pub(crate) fn new(device_id: i32, user_data: Option<Vec<(i64, Address)>>) -> Self {
        static RUN_COUNT: AtomicI64 = AtomicI64::new(1);
        Self { id: RUN_COUNT.fetch_add(1, Relaxed), device_id, user_data: user_data.unwrap_or_default() }
    }

    pub(crate) fn current() -> Option<Arc<Self>> {
        CURRENT_RUN.with_borrow(Clone::clone)
    }

    /// Makes this the thread's current run until the result is dropped. A callback may start another meanwhile.
    pub(crate) fn enter(self: Arc<Self>) -> impl Drop {
        struct Restore(Option<Arc<Run>>);

        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT_RUN.set(self.0.take());
            }
        }

        Restore(CURRENT_RUN.replace(Some(self)))
    }
}

/// The operands and the results of a call, with `None` for each token.
pub(crate) fn ports(site: &CallSite) -> Result<[Vec<Option<&ArrayShape>>; 2]> {
    let tokens = |name| site.attributes().integers::<u64>(name).unwrap_or_default();
    Ok([with_tokens(site.operands(), &tokens(OPERAND_TOKENS))?, with_tokens(site.results(), &tokens(RESULT_TOKENS))?])
}

/// An `XLA_FFI_Buffer`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Array {
    header: Header,
    type_code: i32,
    data: Address,
    rank: usize,
    dims: Address,
}

/// An `XLA_FFI_Args` or an `XLA_FFI_Rets`.
#[repr(C)]
struct Arrays {
    header: Header,
    count: usize,
    kinds: Address,
    arrays: Address,
}

/// An `XLA_FFI_CallFrame`.
#[repr(C)]
pub(crate) struct Frame {
    header: Header,
    api: Address,
    invocation: Address,
    stage: i32,
    operands: Arrays,
    results: Arrays,
    attributes: Dictionary,
    /// An asynchronous handler sets this, and completes it later.
    future: Given<Future>,
}

/// A handler that has been instantiated for one call of a program.
struct Instance {
    site: CallSite,
    attributes: EncodedAttributes,
    state: Mutex<Option<State>>,
}

impl Instance {
    /// `addresses` has one for each array of the operands and then of the results, or is empty if they have no memory yet.
    fn call(&self, handler: Handler, stage: i32, addresses: &[*mut u8]) -> Result<()> {
        let ([operands, results], mut addresses) = (ports(&self.site)?, addresses.iter());
        let array = |shape: &Option<&ArrayShape>| Array {
            header: Header::new(size_of::<Array>()),
            type_code: shape.map_or(TOKEN_CODE, |shape| ffi_type_code(shape.element_type())),
            data: shape.and_then(|_| addresses.next()).map_or(Address::NULL, |address| Address(address.cast())),
            rank: shape.map_or(0, ArrayShape::rank),
            dims: shape.map_or(Address::NULL, |shape| Address::of(shape.dims())),
        };
        let arrays: Vec<Array> = operands.iter().chain(&results).map(array).collect();
        let (pointers, kinds) = (Vec::from_iter(arrays.iter().map(Address::of)), vec![BUFFER; arrays.len()]);
        let list = |pointers: &[Address]| Arrays {
            header: Header::new(size_of::<Arrays>()),
            count: pointers.len(),
            kinds: Address::of(&kinds[..]),
            arrays: Address::of(pointers),
        };
        let invocation = Invocation { run: Run::current().filter(|_| stage == EXECUTE), state: &self.state };
        let mut frame = Frame {
            header: Header::new(std::mem::offset_of!(Frame, future)),
            api: Address::of(&services::API),
            invocation: Address::of(&invocation),
            stage,
            operands: list(&pointers[..operands.len()]),
            results: list(&pointers[operands.len()..]),
            attributes: self.attributes.dictionary(),
            future: Given::NULL,
        };
        // SAFETY: the client has vouched for the handler, and all that the frame points to outlives the call and the wait.
        let error = unsafe { handler(&mut frame) }.take();
        error.map_or_else(|| frame.future.wait(), |error| Err(*error))
    }
}

fn instantiate(
    stages: Stages,
    site: &CallSite,
) -> std::result::Result<impl Fn(&mut Call<'_>) -> std::result::Result<(), HandlerError> + use<>, HandlerError> {
    if let Some(shape) = site.operands().iter().chain(site.results()).find(|shape| is_sub_byte(shape.element_type())) {
        return Err(format!("a handler expects {shape} packed, and Helio gives each element a byte").into());
    }
    let attributes = EncodedAttributes::new(site.attributes())?;
    let instance = Instance { site: site.clone(), attributes, state: Mutex::new(None) };
    stages.instantiate.map(|handler| instance.call(handler, INSTANTIATE, &[])).transpose()?;
    Ok(move |call: &mut Call<'_>| Ok(instance.call(stages.execute, EXECUTE, &call.addresses()?)?))
}

#[cfg(test)]
pub(crate) fn layouts() -> Vec<crate::tests::Layout> {
    use crate::tests::layout;
    let own = [
        layout!(XLA_FFI_Buffer = Array: type_code, data, rank, dims),
        layout!(XLA_FFI_Args = Arrays: count, kinds, arrays),
        layout!(XLA_FFI_CallFrame = Frame: api, invocation, stage, operands, results, attributes, future),
    ];
    own.into_iter().chain(attributes::layouts()).collect()
}
