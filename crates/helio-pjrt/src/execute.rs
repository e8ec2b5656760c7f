//! Runs a loaded program.
//!
//! A program usually goes to the device's queue, and the call returns buffers that become ready later. It runs on the
//! caller's thread instead if it is quick and its arguments are ready, or if it calls back into the client. A callback
//! may then run other programs and wait for them, which it could not do on the queue's own thread.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::{ptr, slice};

use helio::plugin::Promise;
use helio::{Argument, Completion, Enqueued, Executable, ExecuteOptions, PendingBuffer};

use crate::abi::{Address, Handle, List, Nested, Owned, arguments};
use crate::buffer::{Buffer, Contents};
use crate::device::Device;
use crate::error::{Code, Error, Result};
use crate::event::Event;
use crate::ffi::Run;
use crate::loaded::Loaded;
use crate::types::token_shape;
use crate::{lock, profiler, together};

/// What the client passes to an execution's custom calls: pointers, each with the number of its type.
#[derive(Default)]
pub(crate) struct Context(pub(crate) Mutex<Vec<(i64, Address)>>);

arguments! {
    Options {
        _transfer_callbacks: [Address; 2],
        send_count: usize,
        receive_count: usize,
        _launch_id: i32;
        kept_arguments: List<i64>,
        context: Handle<Context>
    }
    Execute {
        loaded: Handle<Loaded>,
        options: Nested<Options>,
        arguments: *const *const Handle<Buffer>,
        device_count: usize,
        argument_count: usize,
        results: *const *mut Owned<Buffer>,
        events: *mut Owned<Event>,
        device: Handle<Device>,
    }
}

/// The arguments of one device.
pub(crate) struct Inputs {
    pub(crate) device: &'static Device,
    pub(crate) arrays: Vec<Contents>,
    tokens: Vec<Contents>,
}

impl Inputs {
    /// Whether the execution cannot go to a queue, which waits only for arrays. A token that is not ready may come from
    /// another thread, or carry an error.
    pub(crate) fn needs_caller(&self, loaded: &Loaded) -> bool {
        loaded.calls_client || !self.tokens.iter().all(Contents::is_ready) || !loaded.client.options.is_asynchronous
    }
}

pub(crate) enum Outputs {
    Ready(Vec<helio::Buffer>),
    Pending(Vec<PendingBuffer>, Completion),
}

impl From<Enqueued> for Outputs {
    fn from(Enqueued { results, completion, .. }: Enqueued) -> Self {
        Self::Pending(results, completion)
    }
}

pub(crate) fn execute(args: &mut Execute) -> Result<()> {
    let (loaded, options) = (args.loaded.get()?, args.options.read()?);
    let (executable, chosen) =
        (loaded.executable()?, args.device.optional().map(|device| [device.default_memory().device]));
    let devices = chosen.as_ref().map_or(&loaded.devices[..], |device| device);
    check_counts(args, loaded, devices.len())?;
    let (kept, context) = match &options {
        Some(options) if options.send_count + options.receive_count > 0 => {
            return Err(Error::unimplemented("Helio has no callbacks for `send` and `recv`"));
        }
        Some(options) => (options.kept_arguments.get()?, options.context.optional()),
        None => (&[][..], None),
    };

    let inputs = |index: usize| {
        let buffers = match args.argument_count {
            0 => &[],
            // SAFETY: the caller passes a list of this many buffers for each device.
            count => unsafe { slice::from_raw_parts(*args.arguments.add(index), count) },
        };
        take_inputs(loaded, devices[index], buffers, kept)
    };
    let deliver = |index: usize, outputs: Outputs| {
        // SAFETY: for each device, the caller passes room for every result.
        let put =
            |position: usize, result| unsafe { (*args.results.add(index)).add(position).write(Owned::new(result)) };
        let event = distribute(loaded, devices[index], outputs, put)?;
        if !args.events.is_null() {
            // SAFETY: the caller passes room for an event for each device.
            unsafe { args.events.add(index).write(Owned::new(event)) };
        }
        Ok(())
    };
    if executable.signature().device_count() == 1 && devices.len() == 1 {
        let outcome = run(loaded, &*executable, inputs(0)?, context);
        return deliver(0, outcome.or_else(|error| if_cancelled(&*executable, error))?);
    }
    let outputs =
        match together::run(loaded, &executable, (0..devices.len()).map(inputs).collect::<Result<_>>()?, context) {
            Ok(outputs) => outputs,
            Err(error) => devices.iter().map(|_| if_cancelled(&*executable, error.clone())).collect::<Result<_>>()?,
        };
    outputs.into_iter().enumerate().try_for_each(|(index, outputs)| deliver(index, outputs))
}

fn check_counts(args: &Execute, loaded: &Loaded, device_count: usize) -> Result<()> {
    let program = &loaded.program;
    let needed = if loaded.is_portable() { 1 } else { loaded.devices.len() };
    if args.device_count != needed || device_count != needed {
        let lists = args.device_count;
        return Err(Error::invalid(format!(
            "the program runs on {needed} devices of this process, and is given {device_count} with {lists} lists of \
             arguments"
        )));
    }
    if needed == 0 {
        return Ok(());
    }
    if args.argument_count != program.parameters.len() {
        let (given, expected) = (args.argument_count, program.parameters.len());
        return Err(Error::invalid(format!(
            "Execution supplied {given} buffers but compiled program expected {expected} buffers"
        )));
    }
    if (args.arguments.is_null() && args.argument_count > 0) || (args.results.is_null() && program.results.len() > 0) {
        return Err(Error::invalid("the lists of arguments or of results are null"));
    }
    Ok(())
}

/// Checks every argument before it donates any, so that a refused call deletes nothing. `kept` are the positions of
/// arguments that must not be donated.
fn take_inputs(loaded: &Loaded, device: &'static Device, buffers: &[Handle<Buffer>], kept: &[i64]) -> Result<Inputs> {
    let (ports, signature) = (&loaded.program.parameters, loaded.program.compiled.signature());
    let mut inputs = Inputs { device, arrays: Vec::with_capacity(buffers.len()), tokens: Vec::new() };
    let mut donated = Vec::new();
    for (position, (port, buffer)) in ports.iter().zip(buffers).enumerate() {
        let buffer = buffer.get()?;
        if !ptr::eq(buffer.memory.device, device) {
            let (actual, expected) = (&buffer.memory.device.short_name, &device.short_name);
            return Err(Error::invalid(format!(
                "argument {position} is on {actual}, and the program runs on {expected}"
            )));
        }
        let contents = buffer.share().map_err(|error| Error::invalid(format!("argument {position}: {error}")))?;
        match port.array {
            None => inputs.tokens.push(contents),
            Some(array) => {
                inputs.arrays.push(contents);
                if loaded.is_donated[array] && !kept.contains(&(position as i64)) {
                    donated.push((array, buffer));
                }
            }
        }
    }
    if donated.is_empty() {
        return Ok(inputs);
    }
    signature.check_arguments(inputs.arrays.iter().map(Contents::shape)).map_err(helio::ExecuteError::from)?;
    let (mut seen, mut repeated) = (HashSet::new(), HashSet::new());
    repeated
        .extend(buffers.iter().filter_map(Handle::optional).map(ptr::from_ref).filter(|&buffer| !seen.insert(buffer)));
    if let Some((array, _)) = donated.iter().find(|&&(_, buffer)| repeated.contains(&ptr::from_ref(buffer))) {
        return Err(Error::invalid(format!(
            "the buffer of parameter {array} is donated, and passed again in the same call"
        )));
    }
    for (array, buffer) in donated {
        inputs.arrays[array] = buffer.donate()?;
    }
    Ok(inputs)
}

fn run(loaded: &Loaded, executable: &dyn Executable, inputs: Inputs, context: Option<&Context>) -> Result<Outputs> {
    let is_quick = loaded.is_quick && inputs.arrays.iter().all(Contents::is_ready);
    if is_quick || inputs.needs_caller(loaded) {
        return run_here(loaded, executable, inputs, context, ExecuteOptions::default()).map(Outputs::Ready);
    }
    let options = profiler::trace(loaded, inputs.device, ExecuteOptions::default())?;
    let arguments = inputs.arrays.into_iter().map(Contents::into_pending).collect();
    let enqueue = |token| Ok(executable.enqueue(arguments, &options.with_cancel_token(token))?);
    loaded.client.in_flight.enqueue(enqueue).map(Outputs::from)
}

pub(crate) fn run_here(
    loaded: &Loaded,
    executable: &dyn Executable,
    Inputs { device, arrays, tokens }: Inputs,
    context: Option<&Context>,
    options: ExecuteOptions,
) -> Result<Vec<helio::Buffer>> {
    tokens.into_iter().try_for_each(|token| token.wait().map(drop))?;
    let arguments = arrays.into_iter().map(|array| array.wait().map(Argument::Donated)).collect::<Result<_>>()?;
    let options = profiler::trace(loaded, device, options)?;
    let execute = |options: &ExecuteOptions| {
        let run = loaded.calls_client.then(|| Run::new(device.id, context.map(|context| lock(&context.0).clone())));
        let _current = run.map(|run| Arc::new(run).enter());
        Ok(executable.execute(arguments, options)?)
    };
    if loaded.is_quick { execute(&options) } else { loaded.client.in_flight.run_here(options, execute) }
}

/// After Ctrl-C, the call returns failed results instead of an error. Python then raises `KeyboardInterrupt`, which an
/// error would hide.
fn if_cancelled(executable: &dyn Executable, error: Error) -> Result<Outputs> {
    if !error.is(Code::Cancelled) {
        return Err(error);
    }
    let (promise, failed) = Promise::new(executable.signature().results(), None);
    promise.fulfil(Err(error.into_outcome()));
    Ok(failed.into())
}

/// Passes each result to `put` with its position, tokens included, and returns the event of the execution's end.
fn distribute(loaded: &Loaded, device: &Device, outputs: Outputs, put: impl Fn(usize, Buffer)) -> Result<Event> {
    let put_all = |arrays: &mut dyn Iterator<Item = Contents>, completion: Option<&Completion>| {
        for (position, port) in loaded.program.results.iter().enumerate() {
            let memory = device.memories()[port.memory_kind_id];
            let result = match port.array {
                Some(_) => Buffer::new(arrays.next().expect("an execution yields every result"), memory),
                None => Buffer::token(token_after(completion)?, memory),
            };
            put(position, result);
        }
        Ok::<_, Error>(())
    };
    match outputs {
        Outputs::Ready(arrays) => put_all(&mut arrays.into_iter().map(Contents::Ready), None).map(|()| Event::Done),
        Outputs::Pending(results, completion) => {
            put_all(&mut results.into_iter().map(Contents::Pending), Some(&completion))?;
            Ok(Event::Pending(completion))
        }
    }
}

/// A token that becomes ready when `completion` does.
fn token_after(completion: Option<&Completion>) -> Result<Contents> {
    let token = helio::Buffer::zeroed(token_shape())?;
    let Some(completion) = completion else { return Ok(Contents::Ready(token)) };
    let (promise, mut promised) = Promise::new(&[token_shape()], None);
    completion.on_ready(|outcome| promise.fulfil(outcome.map(|()| vec![helio::DeviceBuffer::on_host(token)])));
    Ok(Contents::Pending(promised.results.remove(0)))
}
