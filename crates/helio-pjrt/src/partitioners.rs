//! PJRT's extension by which a client partitions custom calls itself. It serves JAX's `custom_partitioning`.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::slice;
use std::sync::Mutex;

use helio::plugin::{self, UserCall, UserProgram};

use crate::abi::{Address, Extension, Function, List, View};
use crate::error::{Error, Result};
use crate::{ffi, lock};

/// The address of each target's [`Callbacks`]. Registration names no client, and holds for the life of the process.
static REGISTERED: Mutex<BTreeMap<String, Address>> = Mutex::new(BTreeMap::new());

/// The start of the client's table. The later entries serve XLA's older propagation.
#[repr(C)]
struct Callbacks {
    _version: i64,
    _data: Address,
    _destroy: Address,
    partition: unsafe extern "C" fn(Address, *mut Request),
}

/// A serialized `ShapeProto` and `OpSharding`.
#[repr(C)]
struct Array {
    shape: View,
    has_sharding: bool,
    sharding: View,
}

#[repr(C)]
struct Request {
    version: i64,
    /// The answer's memory, and the function that frees it.
    storage: Address,
    release: Option<unsafe extern "C" fn(Address)>,
    has_error: bool,
    _code: i32,
    message: List<u8>,
    operand_count: usize,
    operands: Address,
    result: Array,
    backend_config: View,
    module: List<u8>,
    operand_shardings: *const List<u8>,
    result_sharding: List<u8>,
}

impl Request {
    fn answer(&self) -> Result<UserProgram> {
        if self.has_error {
            return Err(Error::invalid(self.message.text()?));
        }
        let operands = match self.operand_count {
            0 => &[],
            // SAFETY: an answer without an error has a sharding for each operand.
            count => unsafe { slice::from_raw_parts(self.operand_shardings, count) },
        };
        let operands = operands.iter().map(List::get).collect::<Result<Vec<_>>>()?;
        Ok(plugin::read_user_program(self.module.get()?, &operands, self.result_sharding.get()?)?)
    }
}

pub(crate) fn targets() -> Vec<String> {
    lock(&REGISTERED).keys().cloned().collect()
}

/// Asks the client for the program of one device. The call's target is one of the [`targets`].
pub(crate) fn ask(call: UserCall<'_>) -> std::result::Result<UserProgram, String> {
    let callbacks = lock(&REGISTERED)[call.target];
    let protos: Vec<_> = call
        .operands
        .iter()
        .chain([&call.result])
        .map(|(shape, sharding)| [shape.to_proto(), sharding.to_proto()])
        .collect();
    let array = |[shape, sharding]: &[Vec<u8>; 2]| Array {
        shape: View::of(shape),
        has_sharding: true,
        sharding: View::of(sharding),
    };
    let mut arrays: Vec<_> = protos.iter().map(array).collect();
    let request = &mut Request {
        result: arrays.pop().expect("the result comes last"),
        operand_count: arrays.len(),
        operands: Address::of(&arrays[..]),
        backend_config: View::text(call.backend_config),
        // SAFETY: zero is a value of every field: a number, a null pointer, `false` or `None`.
        ..unsafe { MaybeUninit::zeroed().assume_init() }
    };
    // SAFETY: the client has registered this table, and the request's memory outlives the call.
    unsafe { ((*callbacks.0.cast::<Callbacks>()).partition)(callbacks, request) };
    let program = request.answer().map_err(|error| error.to_string());
    if let Some(release) = request.release {
        // SAFETY: the answer has been copied, and is released once.
        unsafe { release(request.storage) };
    }
    program
}

/// These arguments have a size but, unlike all others, no list of extensions.
#[repr(C)]
struct Registration {
    _size_bytes: usize,
    target: List<u8>,
    callbacks: Address,
}

unsafe extern "C" fn register(raw: *mut c_void) -> *mut Error {
    // SAFETY: the caller passes the arguments that the extension specifies.
    let Registration { target, callbacks, .. } = unsafe { &*raw.cast() };
    Error::into_raw(target.text().map(|target| _ = lock(&REGISTERED).insert(target.to_owned(), *callbacks)))
}

/// Any call with the attribute `num_batch_dims` is divided along its batch already.
extern "C" fn register_batched(_: *mut c_void) -> *mut Error {
    Error::into_raw(Ok(()))
}

pub(crate) static EXTENSION: Extension<[Function; 2]> =
    Extension::new(2, Address::of(&ffi::registry::EXTENSION), [register, register_batched]);
