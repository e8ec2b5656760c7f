//! Moves arrays between the caller's memory and buffers, without a copy where that is allowed.

use std::ptr;
use std::sync::Arc;

use helio::ArrayShape;
use helio::plugin::Promise;

use crate::abi::{Address, Handle, List, Out, Owned, arguments};
use crate::buffer::Buffer;
use crate::client::Client;
use crate::device::{Device, Memory};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::host_array::HostArray;
use crate::layout::{MemoryLayout, is_row_major};
use crate::types::{TOKEN_CODE, shape_of, token_shape};

/// XLA copies a host array unless it has this alignment. Programs that change a NumPy array after passing it rely on
/// that copy without knowing, so Helio, which needs less alignment, follows the same rule.
const ZERO_COPY_ALIGNMENT: usize = 64;
/// The alignment that Helio's code needs of an argument.
const MIN_ALIGNMENT: usize = 8;
/// The first of the values of `PJRT_HostBufferSemantics` that let the plugin keep the caller's memory.
const ZERO_COPY: i32 = 2;

arguments! {
    Upload {
        _client: Handle<Arc<Client>>,
        data: Address,
        type_code: i32,
        dims: List<i64>,
        strides_bytes: List<isize>,
        semantics: i32,
        device: Handle<Device>,
        memory: Handle<Memory>,
        device_layout: Handle<MemoryLayout>,
        done_with_data: Out<Owned<Event>>,
        buffer: Out<Owned<Buffer>>,
    }
    Adopt {
        _client: Handle<Arc<Client>>,
        data: Address,
        dims: List<i64>,
        type_code: i32,
        layout: Handle<MemoryLayout>,
        device: Handle<Device>,
        release: Option<unsafe extern "C" fn(Address, Address)>,
        release_argument: Address,
        _stream: isize,
        buffer: Out<Owned<Buffer>>;
        memory: Handle<Memory>
    }
    Allocate {
        _client: Handle<Arc<Client>>,
        dims: List<i64>,
        type_code: i32,
        layout: Handle<MemoryLayout>,
        device: Handle<Device>,
        memory: Handle<Memory>,
        buffer: Out<Owned<Buffer>>,
    }
    Download {
        buffer: Handle<Buffer>,
        layout: Handle<MemoryLayout>,
        target: Address,
        target_bytes: usize,
        done: Out<Owned<Event>>,
    }
    DownloadBytes { buffer: Handle<Buffer>, target: Address, offset_bytes: usize, size_bytes: usize, done: Out<Owned<Event>> }
}

fn placed(array: helio::Buffer, code: i32, device: &Handle<Device>, memory: &Handle<Memory>) -> Result<Owned<Buffer>> {
    let memory = match memory.optional() {
        Some(memory) => memory.lasting(),
        None => device.get()?.default_memory(),
    };
    memory.device.require_local()?;
    let make = if code == TOKEN_CODE { Buffer::token } else { Buffer::new };
    Ok(Owned::new(make(memory.device.resident(array)?, memory)))
}

fn strides(layout: &Handle<MemoryLayout>, shape: &ArrayShape) -> Result<Option<Vec<isize>>> {
    layout.optional().filter(|_| shape.size_bytes() > 0).map(|layout| layout.strides_bytes(shape)).transpose()
}

fn require_row_major(layout: &Handle<MemoryLayout>, shape: &ArrayShape) -> Result<()> {
    if strides(layout, shape)?.is_none_or(|strides_bytes| is_row_major(shape, &strides_bytes)) {
        return Ok(());
    }
    Err(Error::unimplemented(format!("Helio stores arrays in row-major order, and {shape} asks for another")))
}

pub(crate) fn upload(args: &mut Upload) -> Result<()> {
    let shape = shape_of(args.type_code, args.dims.get()?)?;
    require_row_major(&args.device_layout, &shape)?;
    let strides_bytes = Some(args.strides_bytes.get()?.to_vec()).filter(|strides| !strides.is_empty());
    let host = HostArray::new(args.data, shape, strides_bytes)?;
    let (array, done) = if args.semantics >= ZERO_COPY && host.is_usable_in_place(ZERO_COPY_ALIGNMENT) {
        let (promise, returned) = Promise::new(&[], None);
        // SAFETY: with these semantics, the caller keeps the array unchanged until the event fires.
        (unsafe { host.lend(|| promise.fulfil(Ok(Vec::new())))? }, Event::Pending(returned.completion))
    } else {
        // SAFETY: the caller's array is valid during the call.
        (unsafe { host.to_buffer()? }, Event::Done)
    };
    args.buffer.set(placed(array, args.type_code, &args.device, &args.memory)?);
    args.done_with_data.finish(Owned::new(done))
}

/// Makes a buffer of memory that stays the caller's, as for DLPack. If Helio cannot use it in place, JAX takes the error
/// as the cue to copy.
pub(crate) fn adopt(args: &mut Adopt) -> Result<()> {
    let shape = shape_of(args.type_code, args.dims.get()?)?;
    let host = HostArray::new(args.data, shape.clone(), strides(&args.layout, &shape)?)?;
    let (release, data, argument) = (args.release, args.data, args.release_argument);
    // SAFETY: the caller's function takes the address and its own argument, once, on any thread.
    let release = move || release.into_iter().for_each(|release| unsafe { release(data, argument) });
    let array = if host.is_usable_in_place(MIN_ALIGNMENT) {
        // SAFETY: the caller keeps the memory valid until `release` is called.
        unsafe { host.lend(release)? }
    } else if shape.size_bytes() == 0 {
        release();
        helio::Buffer::zeroed(shape)?
    } else if data.0.addr().is_multiple_of(MIN_ALIGNMENT) {
        return Err(Error::invalid(format!(
            "Helio uses in place only row-major arrays of whole bytes, unlike this {shape}"
        )));
    } else {
        // JAX looks for these words.
        return Err(Error::invalid(format!("the data of {shape} is not aligned to {MIN_ALIGNMENT} bytes.")));
    };
    args.buffer.finish(placed(array, args.type_code, &args.device, &args.memory)?)
}

pub(crate) fn allocate(args: &mut Allocate) -> Result<()> {
    let shape = shape_of(args.type_code, args.dims.get()?)?;
    require_row_major(&args.layout, &shape)?;
    args.buffer.finish(placed(helio::Buffer::zeroed(shape)?, args.type_code, &args.device, &args.memory)?)
}

/// Calls `write` with the buffer's array once that is ready, and returns the event of its having done so.
fn when_ready(buffer: &Buffer, write: impl FnOnce(&helio::Buffer) + Send + 'static) -> Result<Owned<Event>> {
    let step = |array| {
        write(&array);
        Ok(helio::Buffer::zeroed(token_shape())?)
    };
    Ok(Owned::new(buffer.share()?.then(&token_shape(), step)?.event()))
}

/// Without a target, this only reports the size that the target needs.
pub(crate) fn download(args: &mut Download) -> Result<()> {
    let buffer = args.buffer.get()?;
    let size_bytes = buffer.shape.size_bytes();
    if args.target == Address::NULL {
        args.target_bytes = size_bytes;
        return args.done.finish(Owned::null());
    }
    let target = HostArray::new(args.target, buffer.shape.clone(), strides(&args.layout, &buffer.shape)?)?;
    let needed_bytes = target.extent_bytes();
    if args.target_bytes < needed_bytes {
        let (shape, given) = (&buffer.shape, args.target_bytes);
        return Err(Error::invalid(format!("{shape} needs {needed_bytes} bytes on the host, and has {given}")));
    }
    // SAFETY: the target's size was checked, and the caller keeps it valid until the event fires.
    let write = move |array: &helio::Buffer| unsafe { HostArray::of_buffer(array).copy_into(&target) };
    args.done.finish(when_ready(buffer, write)?)
}

pub(crate) fn download_bytes(args: &mut DownloadBytes) -> Result<()> {
    let (buffer, target) = (args.buffer.get()?, args.target);
    let range = args.offset_bytes..args.offset_bytes.saturating_add(args.size_bytes);
    if range.end > buffer.shape.size_bytes() || (target == Address::NULL && !range.is_empty()) {
        return Err(Error::invalid(format!("cannot copy the bytes {range:?} of {} to {:?}", buffer.shape, target.0)));
    }
    let write = move |array: &helio::Buffer| {
        let (bytes, target) = (&array.as_bytes()[range], target);
        // SAFETY: the caller keeps this many bytes valid until the event fires.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target.0.cast(), bytes.len()) }
    };
    args.done.finish(when_ready(buffer, write)?)
}
