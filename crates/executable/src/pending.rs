//! The results of an execution that has been enqueued and may not have run yet.

use std::fmt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use hlo_ir::ArrayShape;

use crate::{Argument, Buffer, DeviceBuffer, Executable, ExecuteError, ExecuteOptions, StopFlag, catch_panic};

/// How often an execution that waits for another device's result looks at its own stop flag.
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// How an execution ended. The error is shared, since it reaches every result and every execution that uses one.
type Outcome<T = ()> = Result<T, Arc<ExecuteError>>;

/// What [`Executable::enqueue`] returns. Dropping it does not stop the execution.
#[derive(Debug)]
#[non_exhaustive]
pub struct Enqueued {
    /// One buffer for each result of the signature.
    pub results: Vec<PendingBuffer>,
    /// The end of the execution, which can be awaited even if it has no results.
    pub completion: Completion,
}

/// The end of an enqueued execution, with its error if it failed. Clones refer to the same execution.
#[derive(Clone)]
pub struct Completion(Arc<Event>);

struct Event {
    outcome: OnceLock<Outcome>,
    /// The functions to call at the end. The outcome is set under this lock, so that no waiter misses it.
    callbacks: Mutex<Vec<Callback>>,
    ended: Condvar,
    /// The thread of the queue that runs the execution.
    producer: Option<ThreadId>,
}

type Callback = Box<dyn FnOnce(Outcome) + Send>;

impl Completion {
    fn new(outcome: OnceLock<Outcome>, producer: Option<ThreadId>) -> Self {
        Self(Arc::new(Event { outcome, callbacks: Mutex::default(), ended: Condvar::new(), producer }))
    }

    fn callbacks(&self) -> MutexGuard<'_, Vec<Callback>> {
        self.0.callbacks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the execution has ended, with or without an error.
    pub fn is_ready(&self) -> bool {
        self.0.outcome.get().is_some()
    }

    /// Blocks until the execution has ended, and returns its error if it failed.
    ///
    /// A custom call or a callback that runs on a queue cannot wait for later work of the same queue. It gets
    /// [`ExecuteError::Deadlock`] instead.
    pub fn wait(&self) -> Result<(), Arc<ExecuteError>> {
        self.wait_or_stop(None)
    }

    fn wait_or_stop(&self, stop: Option<&StopFlag>) -> Outcome {
        let mut callbacks = self.callbacks();
        loop {
            if let Some(outcome) = self.0.outcome.get() {
                return outcome.clone();
            }
            if self.0.producer == Some(thread::current().id()) {
                return Err(ExecuteError::Deadlock.into());
            }
            callbacks = match stop {
                None => self.0.ended.wait(callbacks).unwrap_or_else(PoisonError::into_inner),
                Some(stop) => {
                    stop.check()?;
                    self.0.ended.wait_timeout(callbacks, STOP_POLL_INTERVAL).unwrap_or_else(PoisonError::into_inner).0
                }
            };
        }
    }

    /// Calls `callback` once the execution has ended: at once if it has, and otherwise on the queue's thread, where
    /// it delays the next execution. If the execution is stopped before it starts, the callback runs on the thread that
    /// stops it. On either thread, a panic of the callback is caught and has no further effect.
    pub fn on_ready(&self, callback: impl FnOnce(Result<(), Arc<ExecuteError>>) + Send + 'static) {
        let mut callbacks = self.callbacks();
        let Some(outcome) = self.0.outcome.get() else { return callbacks.push(Box::new(callback)) };
        drop(callbacks);
        callback(outcome.clone());
    }

    /// Only the first call has an effect.
    fn end(&self, outcome: Outcome) {
        let callbacks = {
            let mut callbacks = self.callbacks();
            if self.0.outcome.set(outcome.clone()).is_err() {
                return;
            }
            std::mem::take(&mut *callbacks)
        };
        self.0.ended.notify_all();
        callbacks.into_iter().for_each(|callback| _ = catch_panic(|| callback(outcome.clone())));
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Completion").field(&self.0.outcome.get()).finish()
    }
}

/// An array that an enqueued execution will produce, or the error that kept it from doing so.
///
/// It can be the argument of another enqueued execution at once. Clones are cheap and share the array. `into()` makes
/// one that is ready from a [`Buffer`] or a [`DeviceBuffer`].
#[derive(Clone)]
pub struct PendingBuffer {
    shape: ArrayShape,
    /// Filled before the completion ends without an error.
    contents: Arc<OnceLock<DeviceBuffer>>,
    completion: Completion,
}

impl PendingBuffer {
    /// The element type and the dimensions, which are known from the start.
    pub fn shape(&self) -> &ArrayShape {
        &self.shape
    }

    /// The end of the execution that produces this array.
    pub fn completion(&self) -> &Completion {
        &self.completion
    }

    /// Blocks as [`Completion::wait`] does, and returns the array. The error is that of the first execution that
    /// failed on the way to it.
    pub fn wait(self) -> Result<DeviceBuffer, Arc<ExecuteError>> {
        self.wait_or_stop(None)
    }

    fn wait_or_stop(self, stop: Option<&StopFlag>) -> Outcome<DeviceBuffer> {
        self.completion.wait_or_stop(stop)?;
        // The last clone moves the array out, so that the array is not shared and can be updated in place.
        let contents = Arc::unwrap_or_clone(self.contents);
        Ok(contents.into_inner().expect("an execution that succeeds fills every result"))
    }
}

impl From<DeviceBuffer> for PendingBuffer {
    fn from(buffer: DeviceBuffer) -> Self {
        let completion = Completion::new(Ok(()).into(), None);
        Self { shape: buffer.shape().clone(), contents: Arc::new(buffer.into()), completion }
    }
}

impl From<Buffer> for PendingBuffer {
    fn from(buffer: Buffer) -> Self {
        DeviceBuffer::on_host(buffer).into()
    }
}

impl fmt::Debug for PendingBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PendingBuffer({})", self.shape)
    }
}

/// The side of an [`Enqueued`] that the queue holds. If it is dropped unfulfilled, the results get an error, so that
/// nobody waits for ever.
pub struct Promise {
    results: Vec<Arc<OnceLock<DeviceBuffer>>>,
    completion: Completion,
}

impl Promise {
    /// Promises results of these shapes, which the thread `producer` will compute if one is given.
    pub fn new(shapes: &[ArrayShape], producer: Option<ThreadId>) -> (Self, Enqueued) {
        let completion = Completion::new(OnceLock::new(), producer);
        let pending = |shape: &ArrayShape| PendingBuffer {
            shape: shape.clone(),
            contents: Arc::default(),
            completion: completion.clone(),
        };
        let results: Vec<_> = shapes.iter().map(pending).collect();
        let contents = results.iter().map(|result| Arc::clone(&result.contents)).collect();
        (Self { results: contents, completion: completion.clone() }, Enqueued { results, completion })
    }

    /// Makes the results ready. The promise lets go of them first, so that a waiter finds them unshared.
    pub fn fulfil(mut self, outcome: Outcome<Vec<DeviceBuffer>>) {
        let places = std::mem::take(&mut self.results);
        let fill = |results| places.into_iter().zip(results).for_each(|(place, result)| _ = place.set(result));
        self.completion.end(outcome.map(fill));
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        if !self.completion.is_ready() {
            let message = "an enqueued execution was dropped before it ran".to_owned();
            self.completion.end(Err(ExecuteError::Internal { message }.into()));
        }
    }
}

/// Waits for the arguments, and executes with each of them donated. An argument's error becomes the execution's.
pub fn execute_when_ready(
    executable: &(impl Executable + ?Sized),
    arguments: Vec<PendingBuffer>,
    options: &ExecuteOptions,
) -> Outcome<Vec<DeviceBuffer>> {
    let argument = |pending: PendingBuffer| {
        let buffer = pending.wait_or_stop(Some(options.stop_flag()))?;
        // A GPU refuses a resident argument in host memory, but uploads a plain one.
        Ok(buffer.try_into_host().map_or_else(Argument::DonatedResident, Argument::Donated))
    };
    let arguments = arguments.into_iter().map(argument).collect::<Outcome<_>>()?;
    Ok(executable.execute_resident(arguments, options)?)
}
