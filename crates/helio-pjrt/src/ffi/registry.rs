//! The handlers and the types that a client has registered, and PJRT's FFI extension, by which it does so.
//!
//! Registration names no client, so it holds for the whole process.

use std::collections::BTreeMap;
use std::sync::Mutex;

use helio::Platform;

use super::{Handler, Stages};
use crate::abi::{Address, Arguments, Extension, Function, Handle, List, arguments, functions};
use crate::client::Client;
use crate::error::{Code, Error, Result};
use crate::execute::Context;
use crate::options::Lapack;
use crate::{lock, profiler, python};

pub(super) type Deleter = Option<unsafe extern "C" fn(Address)>;

/// `None` marks a handler for XLA's untyped interface, which Helio does not call.
static HANDLERS: Mutex<BTreeMap<String, Option<Stages>>> = Mutex::new(BTreeMap::new());
static TYPES: Mutex<BTreeMap<i64, (String, Deleter)>> = Mutex::new(BTreeMap::new());

pub(crate) fn add(target: &str, stages: Option<Stages>) {
    lock(&HANDLERS).insert(target.to_owned(), stages);
}

pub(super) fn deleter(type_id: i64) -> Result<Deleter> {
    let deleter = lock(&TYPES).get(&type_id).map(|known| known.1);
    deleter.ok_or_else(|| Error::new(Code::NotFound, format!("no type is registered with the id {type_id}")))
}

/// Returns a client that has a handler for each of `targets`, unless the built-in handlers serve them all.
pub(crate) fn client_for(client: &Client, targets: &[&str]) -> Result<Option<helio::Client>> {
    let mut extended = None;
    for &target in targets {
        let is_built_in = client.helio.custom_calls().contains(target, Platform::Cpu);
        let registered = lock(&HANDLERS).get(target).copied();
        let mut extend = |register: &dyn Fn(&mut helio::CustomCallRegistry)| {
            register(extended.get_or_insert_with(|| client.helio.clone()).custom_calls_mut())
        };
        match registered {
            _ if python::handles(target) => {
                extend(&|handlers| handlers.register_with_instantiate(target, Platform::Cpu, python::instantiate))
            }
            Some(Some(stages)) if !is_built_in || client.options.lapack == Lapack::Registered => extend(&|handlers| {
                handlers.register_with_instantiate(target, Platform::Cpu, move |site| super::instantiate(stages, site))
            }),
            _ if is_built_in => {}
            Some(_) => {
                return Err(Error::unimplemented(format!(
                    "the custom call {target:?} is registered with api_version=0, and Helio calls only handlers of \
                     XLA's typed FFI"
                )));
            }
            None => {
                return Err(Error::new(
                    Code::NotFound,
                    format!("No FFI handler registered for {}", target.escape_debug()),
                ));
            }
        }
    }
    Ok(extended)
}

#[repr(C)]
struct UserData {
    type_id: i64,
    data: Address,
}

arguments! {
    RegisterType { name: List<u8>, type_id: i64; deleter: Handle<Deleter> }
    AddUserData { context: Handle<Context>, user_data: UserData }
}

/// Gives the type an id unless it has one.
pub(crate) fn register_type(args: &mut RegisterType) -> Result<()> {
    let (name, mut types) = (args.name.text()?, lock(&TYPES));
    if args.type_id == 0 {
        let known = types.iter().find(|(_, known)| known.0 == name).map(|(&id, _)| id);
        args.type_id = known.unwrap_or_else(|| (1..).find(|id| !types.contains_key(id)).expect("some id is free"));
    }
    types.insert(args.type_id, (name.to_owned(), args.deleter.optional().copied().flatten()));
    Ok(())
}

fn add_user_data(args: &mut AddUserData) -> Result<()> {
    lock(&args.context.get()?.0).push((args.user_data.type_id, args.user_data.data));
    Ok(())
}

/// Unlike the other structs, this has no list of extensions.
#[repr(C)]
struct RegisterHandler {
    _size_bytes: usize,
    target: List<u8>,
    execute: Option<Handler>,
    platform: List<u8>,
    _traits: u32,
}

// SAFETY: the struct starts with its size, and its fields are numbers and pointers that may be null.
unsafe impl Arguments for RegisterHandler {
    const SIZE_BYTES: usize = std::mem::offset_of!(Self, _traits) + size_of::<u32>();

    #[cfg(test)]
    fn offsets() -> Vec<usize> {
        use std::mem::offset_of;
        vec![offset_of!(Self, target), offset_of!(Self, execute), offset_of!(Self, platform), offset_of!(Self, _traits)]
    }
}

/// A handler for another platform is of no use here, and is left out.
fn register_handler(args: &mut RegisterHandler) -> Result<()> {
    let execute = args.execute.ok_or_else(|| Error::invalid("the handler is null"))?;
    if ["cpu", "host", "helio"].contains(&&*args.platform.text()?.to_lowercase()) {
        add(args.target.text()?, Some(Stages { instantiate: None, execute }));
    }
    Ok(())
}

functions! {
    PJRT_FFI_Type_Register: register_type,
    PJRT_FFI_UserData_Add: add_user_data,
    PJRT_FFI_Register_Handler: register_handler,
}

pub(crate) static EXTENSION: Extension<[Function; FUNCTIONS.len()]> =
    Extension::new(5, Address::of(&profiler::EXTENSION), FUNCTIONS);
