//! Tests that call the plugin as a C client does. The tests of JAX on the plugin are in `python/tests`.

mod layouts;

use std::ptr;

use helio::Module;
use prost::Message;

pub(crate) use self::layouts::{Layout, layout};
use crate::abi::{Nothing, dispatch};
use crate::api::{self, API};
use crate::error::{Code, Error};
use crate::wire;

const F32: usize = 11;
/// Stands in the words that a function must not touch.
const UNTOUCHED: usize = 0x5A5A_5A5A_5A5A_5A5A;

fn outcome(error: *mut Error) -> Result<(), Error> {
    // SAFETY: a function returns null or a boxed error.
    if error.is_null() { Ok(()) } else { Err(*unsafe { Box::from_raw(error) }) }
}

/// Calls a function with a struct whose fields after the header are `fields`, and returns them.
fn call_sized(name: &str, size_bytes: usize, fields: &[usize]) -> Result<Vec<usize>, Error> {
    let position = api::layouts().iter().position(|layout| layout.name == format!("PJRT_{name}")).unwrap();
    let mut words = [&[size_bytes, 0], fields].concat();
    // SAFETY: each test passes a struct of at least the stated size, with null or valid pointers.
    outcome(unsafe { API.functions[position](words.as_mut_ptr().cast()) }).map(|()| words.split_off(2))
}

fn call(name: &str, fields: &[usize]) -> Result<Vec<usize>, Error> {
    call_sized(name, 8 * (2 + fields.len()), fields)
}

fn at<T>(elements: &[T]) -> usize {
    elements.as_ptr().expose_provenance()
}

fn at_mut<T>(elements: &mut [T]) -> usize {
    elements.as_mut_ptr().expose_provenance()
}

struct Client(usize);

impl Client {
    fn new(device_count: usize) -> Self {
        let name = "num_devices";
        let option = [56, 0, at(name.as_bytes()), name.len(), 1, device_count, 1];
        Self(call("Client_Create", &[at(&option), 1, 0, 0, 0, 0, 0]).unwrap()[6])
    }

    fn upload(&self, device: usize, data: usize, dims: &[i64], strides: &[i64]) -> Result<usize, Error> {
        let device = call("Client_LookupDevice", &[self.0, device, 0])?[2];
        let fields = [self.0, data, F32, at(dims), dims.len(), at(strides), strides.len(), 0, device, 0, 0, 0, 0];
        let fields = call("Client_BufferFromHostBuffer", &fields)?;
        call("Event_Destroy", &[fields[11]]).map(|_| fields[12])
    }

    fn compile(&self, format: &str, code: &[u8], num_replicas: i64) -> Result<usize, Error> {
        let program = [48, 0, at(code), code.len(), at(format.as_bytes()), format.len()];
        let build = Some(wire::BuildOptions { num_replicas, ..Default::default() });
        let options = wire::CompileOptions { build, ..Default::default() }.encode_to_vec();
        call("Client_Compile", &[self.0, at(&program), at(&options), options.len(), 0]).map(|fields| fields[4])
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        call("Client_Destroy", &[self.0]).unwrap();
    }
}

/// Runs a program of one result, with one list of arguments for each device. The options are those of version 0.29.
fn execute(loaded: usize, arguments: &[&[usize]]) -> Result<Vec<usize>, Error> {
    let (options, mut results) = ([52usize, 0, 0, 0, 0, 0, 0], vec![0; arguments.len()]);
    let lists: Vec<_> = arguments.iter().map(|list| at(list)).collect();
    let result_lists: Vec<_> = results.chunks_mut(1).map(at_mut).collect();
    let fields = [loaded, at(&options), at(&lists), lists.len(), arguments[0].len(), at(&result_lists), 0, 0];
    call("LoadedExecutable_Execute", &fields).map(|_| results)
}

fn download<const N: usize>(buffer: usize) -> Result<[f32; N], Error> {
    let mut values = [0.0; N];
    let event = call("Buffer_ToHostBuffer", &[buffer, 0, at_mut(&mut values), 4 * N, 0])?[4];
    call("Event_Await", &[event])?;
    call("Event_Destroy", &[event]).map(|_| values)
}

#[test]
fn every_function_survives_null_pointers() {
    for (function, layout) in API.functions.iter().zip(api::layouts()) {
        // SAFETY: a null struct is refused.
        let error = outcome(unsafe { function(ptr::null_mut()) }).unwrap_err();
        assert!(error.is(Code::InvalidArgument), "{error}");
        let name = &layout.name["PJRT_".len()..];
        let Err(error) = call(name, &[0; 40]) else {
            let needs_no_object = ["Destroy", "Create", "Plugin_"].iter().any(|part| name.contains(part));
            assert!(needs_no_object, "{name} accepted null");
            continue;
        };
        assert!(error.is(Code::InvalidArgument) || error.is(Code::Unimplemented), "{name}: {error}");
    }
    let error = call("Client_DmaMap", &[0; 3]).unwrap_err();
    assert_eq!(error.to_string(), "Helio does not implement PJRT_Client_DmaMap");
}

#[test]
fn nothing_past_the_callers_size_is_touched() {
    let client = Client::new(1);
    let buffer = client.upload(0, at(&[1.0f32]), &[], &[]).unwrap();
    let fields = call_sized("Buffer_IsDeleted", 25, &[buffer, UNTOUCHED]).unwrap();
    assert_eq!(fields[1], UNTOUCHED & !0xFF);
    let larger = call_sized("Buffer_IsDeleted", 40, &[buffer, UNTOUCHED, UNTOUCHED]).unwrap();
    assert_eq!(larger[1..], [UNTOUCHED & !0xFF, UNTOUCHED]);
    let error = call_sized("Buffer_IsDeleted", 24, &[buffer, 0]).unwrap_err();
    assert_eq!(error.to_string(), "PJRT_Buffer_IsDeleted: struct_size is 24, and must be at least 25");

    let loaded = client.compile("mlir", DOUBLE.as_bytes(), 1).unwrap();
    let program = call("LoadedExecutable_GetExecutable", &[loaded, 0]).unwrap()[1];
    let old = call_sized("Executable_GetCompiledMemoryStats", 64, &[program, 0, 0, 0, 0, 0, UNTOUCHED]).unwrap();
    assert_eq!(old[2..], [8, 8, 8, 0, UNTOUCHED]);
}

#[test]
fn a_panic_becomes_an_error() {
    let mut words = [16usize, 0];
    // SAFETY: the struct is a bare header.
    let error =
        unsafe { dispatch("PJRT_Any", words.as_mut_ptr().cast(), |_: &mut Nothing| panic!("a broken invariant")) };
    assert_eq!(outcome(error).unwrap_err().to_string(), "internal error in PJRT_Any: a broken invariant");
}

const DOUBLE: &str = "func.func @main(%x: tensor<2xf32> {tf.aliasing_output = 0 : i32}) -> tensor<2xf32> {
    %0 = stablehlo.add %x, %x : tensor<2xf32>
    return %0 : tensor<2xf32>
}";

#[test]
fn a_donated_buffer_is_deleted_unless_the_call_is_refused() {
    let client = Client::new(2);
    let loaded = client.compile("mlir", DOUBLE.as_bytes(), 1).unwrap();
    let is_deleted = |buffer| call("Buffer_IsDeleted", &[buffer, 0]).unwrap()[1] == 1;
    let values = [1.0f32, 2.0];
    for (device, dims, message) in [(1, [2], "is on cpu:1"), (0, [1], "its argument is f32[1]")] {
        let wrong = client.upload(device, at(&values), &dims, &[]).unwrap();
        let error = execute(loaded, &[&[wrong]]).unwrap_err();
        assert!(error.to_string().contains(message) && !is_deleted(wrong), "{error}");
    }
    let x = client.upload(0, at(&values), &[2], &[]).unwrap();
    assert_eq!(download(execute(loaded, &[&[x]]).unwrap()[0]).unwrap(), [2.0, 4.0]);
    assert!(is_deleted(x) && download::<2>(x).is_err());
}

#[test]
fn replicas_of_an_hlo_proto_run_on_their_devices() {
    let module = Module::from_text(
        "sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
         ENTRY main { x = f32[1] parameter(0)  ROOT y = f32[1] all-reduce(x), to_apply=sum }",
    );
    let (client, proto) = (Client::new(2), module.unwrap().to_module_proto());
    let loaded = client.compile("hlo", &proto, 2).unwrap();
    let [a, b] = [0, 1].map(|device| client.upload(device, at(&[device as f32 + 1.0]), &[1], &[]).unwrap());
    let results = execute(loaded, &[&[a], &[b]]).unwrap();
    assert_eq!([download(results[0]).unwrap(), download(results[1]).unwrap()], [[3.0]; 2]);
    assert_eq!(client.compile("hlo", &proto, 3).unwrap_err().to_string(), "there is no device 2; the client has 2");
}

#[test]
fn host_arrays_may_have_any_strides() {
    let (client, values) = (Client::new(1), [0.0f32, 1.0, 2.0, 3.0, 4.0, 5.0]);
    let read = |start: usize, strides| download::<6>(client.upload(0, at(&values) + 4 * start, &[2, 3], strides)?);
    assert_eq!(read(0, &[4, 8]).unwrap(), [0.0, 2.0, 4.0, 1.0, 3.0, 5.0]);
    assert_eq!(read(5, &[-12, -4]).unwrap(), [5.0, 4.0, 3.0, 2.0, 1.0, 0.0]);
    assert_eq!(read(1, &[0, 4]).unwrap(), [1.0, 2.0, 3.0, 1.0, 2.0, 3.0]);
    assert!(read(0, &[4]).is_err() && client.upload(0, at(&values), &[-1], &[]).is_err());
    let too_small = download::<5>(client.upload(0, at(&values), &[2, 3], &[]).unwrap()).unwrap_err();
    assert_eq!(too_small.to_string(), "f32[2,3] needs 24 bytes on the host, and has 20");
}

#[test]
fn a_damaged_executable_is_refused() {
    let client = Client::new(1);
    let loaded = client.compile("mlir", DOUBLE.as_bytes(), 1).unwrap();
    let program = call("LoadedExecutable_GetExecutable", &[loaded, 0]).unwrap()[1];
    let fields = call("Executable_Serialize", &[program, 0, 0, 0, 0]).unwrap();
    // SAFETY: the plugin has just given these bytes.
    let bytes = unsafe { std::slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(fields[1]), fields[2]) };
    let load = |bytes: &[u8]| call("Executable_DeserializeAndLoad", &[client.0, at(bytes), bytes.len(), 0]);
    let x = client.upload(0, at(&[1.0f32, 2.0]), &[2], &[]).unwrap();
    assert_eq!(download(execute(load(bytes).unwrap()[3], &[&[x]]).unwrap()[0]).unwrap(), [2.0, 4.0]);
    for length in (0..bytes.len()).step_by(13) {
        assert!(load(&bytes[..length]).unwrap_err().is(Code::InvalidArgument));
    }
}
