//! Buffers: arrays on a device, which may not have been computed yet.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Mutex;

use helio::plugin::{Promise, catch_panic};
use helio::{ArrayShape, DeviceBuffer, PendingBuffer};

use crate::abi::{Address, Handle, Out, Owned, View, arguments};
use crate::device::{Device, Memory};
use crate::error::{Code, Error, Result};
use crate::event::Event;
use crate::{lock, types};

#[derive(Clone)]
pub(crate) enum Contents {
    Ready(helio::Buffer),
    Pending(PendingBuffer),
}

impl Contents {
    pub(crate) fn shape(&self) -> &ArrayShape {
        match self {
            Self::Ready(array) => array.shape(),
            Self::Pending(pending) => pending.shape(),
        }
    }

    /// Whether the array can be had without waiting and without an error.
    pub(crate) fn is_ready(&self) -> bool {
        match self {
            Self::Ready(_) => true,
            Self::Pending(pending) => pending.completion().is_ready() && pending.completion().wait().is_ok(),
        }
    }

    pub(crate) fn wait(self) -> Result<helio::Buffer> {
        match self {
            Self::Ready(array) => Ok(array),
            Self::Pending(pending) => Ok(pending.wait()?.into_host()?),
        }
    }

    pub(crate) fn into_pending(self) -> PendingBuffer {
        match self {
            Self::Ready(array) => array.into(),
            Self::Pending(pending) => pending,
        }
    }

    /// The array of this shape that `step` makes of this one, as soon as this one is ready.
    pub(crate) fn then(
        self,
        shape: &ArrayShape,
        step: impl FnOnce(helio::Buffer) -> Result<helio::Buffer> + Send + 'static,
    ) -> Result<Self> {
        let pending = match self {
            Self::Pending(ref pending) if !self.is_ready() => pending.clone(),
            ready => return step(ready.wait()?).map(Self::Ready),
        };
        let (promise, mut promised) = Promise::new(std::slice::from_ref(shape), None);
        pending.completion().clone().on_ready(move |_| {
            without_nesting(Box::new(move || {
                let outcome = Self::Pending(pending).wait().and_then(step);
                promise.fulfil(outcome.map(|array| vec![DeviceBuffer::on_host(array)]).map_err(Error::into_outcome));
            }))
        });
        Ok(Self::Pending(promised.results.remove(0)))
    }

    pub(crate) fn event(&self) -> Event {
        match self {
            Self::Ready(_) => Event::Done,
            Self::Pending(pending) => Event::of_result(pending.completion()),
        }
    }
}

type Step = Box<dyn FnOnce()>;

/// Runs `step` now, or after the step that this thread is in. Each copy in a chain of pending ones starts the next, and
/// a long chain would otherwise overflow the stack.
fn without_nesting(step: Step) {
    thread_local! {
        static WAITING: RefCell<Option<VecDeque<Step>>> = const { RefCell::new(None) };
    }
    let is_outermost = WAITING.with_borrow_mut(|waiting| {
        let is_outermost = waiting.is_none();
        waiting.get_or_insert_default().push_back(step);
        is_outermost
    });
    if is_outermost {
        while let Some(step) = WAITING.with_borrow_mut(|waiting| waiting.as_mut()?.pop_front()) {
            // A step that panics drops its promise, which reports the failure.
            _ = catch_panic(step);
        }
        WAITING.set(None);
    }
}

pub(crate) struct Buffer {
    pub(crate) shape: ArrayShape,
    pub(crate) memory: &'static Memory,
    /// A token is stored as an empty array.
    is_token: bool,
    state: Mutex<State>,
}

struct State {
    /// This outlives deletion while there are external references.
    contents: Option<Contents>,
    is_deleted: bool,
    /// How many others, such as NumPy arrays, read the memory in place.
    external_references: usize,
}

fn deleted() -> Error {
    Error::invalid("Buffer has been deleted or donated.")
}

impl Buffer {
    pub(crate) fn new(contents: Contents, memory: &'static Memory) -> Self {
        let shape = contents.shape().clone();
        memory.device.count_buffer(shape.size_bytes());
        let state = Mutex::new(State { contents: Some(contents), is_deleted: false, external_references: 0 });
        Self { shape, memory, is_token: false, state }
    }

    /// `contents` have the [shape of a token](types::token_shape).
    pub(crate) fn token(contents: Contents, memory: &'static Memory) -> Self {
        let mut token = Self::new(contents, memory);
        token.is_token = true;
        token
    }

    pub(crate) fn type_code(&self) -> i32 {
        types::type_code((!self.is_token).then(|| self.shape.element_type()))
    }

    /// A dimension is far below 2^63, so C can read a `usize` as an `int64_t`.
    pub(crate) fn dims(&self) -> View {
        View::of(if self.is_token { &[] } else { self.shape.dims() })
    }

    pub(crate) fn rank(&self) -> usize {
        if self.is_token { 0 } else { self.shape.rank() }
    }

    /// The contents, which stay in the buffer too.
    pub(crate) fn share(&self) -> Result<Contents> {
        let state = lock(&self.state);
        state.contents.clone().filter(|_| !state.is_deleted).ok_or_else(deleted)
    }

    /// Deletes the buffer and returns its contents. They stay shared while there are external references.
    pub(crate) fn donate(&self) -> Result<Contents> {
        let contents = self.share()?;
        self.delete().map(|()| contents)
    }

    /// Changes the state, and then frees the contents if nobody can use them. That may call the client, so it is done
    /// outside the lock.
    fn release(&self, change: impl FnOnce(&mut State) -> Result<()>) -> Result<()> {
        let mut state = lock(&self.state);
        change(&mut state)?;
        let is_unused = state.is_deleted && state.external_references == 0;
        let unused = state.contents.take_if(|_| is_unused);
        drop((state, unused));
        Ok(())
    }

    pub(crate) fn delete(&self) -> Result<()> {
        self.release(|state| {
            if !std::mem::replace(&mut state.is_deleted, true) {
                self.memory.device.discount_buffer(self.shape.size_bytes());
            }
            Ok(())
        })
    }

    pub(crate) fn is_deleted(&self) -> bool {
        lock(&self.state).is_deleted
    }

    pub(crate) fn add_external_reference(&self) -> Result<()> {
        let mut state = lock(&self.state);
        if state.is_deleted {
            return Err(deleted());
        }
        state.external_references += 1;
        Ok(())
    }

    pub(crate) fn drop_external_reference(&self) -> Result<()> {
        self.release(|state| {
            let fewer = state.external_references.checked_sub(1);
            state.external_references = fewer.ok_or_else(|| Error::invalid("the buffer has no external reference"))?;
            Ok(())
        })
    }

    pub(crate) fn ready_event(&self) -> Event {
        self.share().map_or_else(Event::Failed, |contents| contents.event())
    }

    /// Waits for the array, since its memory is chosen when it is computed.
    pub(crate) fn address(&self) -> Result<Address> {
        if !self.memory.device.is_host() {
            return Err(Error::unimplemented("an array on a GPU has no address on the host; copy it with NumPy"));
        }
        let contents = lock(&self.state).contents.clone().ok_or_else(deleted)?;
        Ok(Address::of(contents.wait()?.as_bytes()))
    }

    /// The address for an external reference. After Ctrl-C it is null, so that JAX goes on to wait for the buffer's
    /// [event](Event::of_result).
    pub(crate) fn external_address(&self) -> Result<Address> {
        self.address().or_else(|error| if error.is(Code::Cancelled) { Ok(Address::NULL) } else { Err(error) })
    }

    fn copy_to(&self, memory: &'static Memory) -> Result<Owned<Self>> {
        let mut copy = Self::new(self.share()?.then(&self.shape, |array| Ok(array.try_clone()?))?, memory);
        copy.is_token = self.is_token;
        Ok(Owned::new(copy))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.state.get_mut().is_ok_and(|state| !state.is_deleted) {
            self.memory.device.discount_buffer(self.shape.size_bytes());
        }
    }
}

arguments! {
    CopyTo<T> { buffer: Handle<Buffer>, target: Handle<T>, copy: Out<Owned<Buffer>> }
}

pub(crate) fn copy_to_device(args: &mut CopyTo<Device>) -> Result<()> {
    args.copy.finish(args.buffer.get()?.copy_to(args.target.get()?.default_memory())?)
}

pub(crate) fn copy_to_memory(args: &mut CopyTo<Memory>) -> Result<()> {
    args.copy.finish(args.buffer.get()?.copy_to(args.target.get()?.lasting())?)
}
