//! The executable that users hold. It wraps that of a runtime or of the interpreter, and adds what is the same for all:
//! the device's queue, cancellation and deadlines, and the conversion of panics to errors.

use std::io;
use std::sync::{Arc, Mutex};

use executable::{Communicator, Promise, StopFlag, catch_panic, execute_when_ready};

use super::deadlines::Deadline;
use super::lock;
use crate::{
    Argument, Buffer, BufferViewMut, Device, DeviceBuffer, Enqueued, Executable, ExecuteError, ExecuteOptions,
    PendingBuffer, Signature,
};

/// An enqueued execution holds a clone, so the user may drop the executable and the device at any time.
#[derive(Clone)]
struct Loaded {
    inner: Arc<dyn Executable>,
    device: Device,
}

impl Device {
    /// Makes `executable` one of this device's.
    pub(crate) fn adopt(&self, executable: Box<dyn Executable>) -> Box<dyn Executable> {
        Box::new(Loaded { inner: executable.into(), device: self.clone() })
    }
}

#[inline]
fn without_panics<T, E: From<ExecuteError>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    catch_panic(work).unwrap_or_else(|message| Err(ExecuteError::Internal { message }.into()))
}

fn no_thread(cause: io::Error) -> ExecuteError {
    ExecuteError::Backend(format!("cannot start a thread: {cause}").into())
}

/// The stop flag of one execution, which its token and its deadline can raise.
struct Supervisor {
    flag: Arc<StopFlag>,
    _deadline: Option<Deadline>,
}

impl Supervisor {
    fn run<T, E: From<ExecuteError>>(
        self,
        options: &ExecuteOptions,
        execute: impl FnOnce(&ExecuteOptions) -> Result<T, E>,
    ) -> Result<T, E> {
        let outcome = without_panics(|| execute(&options.clone().with_stop_flag(Arc::clone(&self.flag))));
        // Stopping causes other errors, such as that of an abandoned collective, and the caller wants the cause.
        self.flag.finish()?;
        outcome
    }
}

#[inline]
fn can_be_stopped(options: &ExecuteOptions) -> bool {
    options.cancel_token().is_some() || options.deadline().is_some()
}

/// Ends the collectives of all the run's devices, which would otherwise wait for this one until their timeout.
fn tell_other_devices(communicator: Option<&dyn Communicator>, error: &ExecuteError) {
    if let Some(communicator) = communicator {
        communicator.fail(error);
    }
}

impl Loaded {
    /// Starts to follow the token and the deadline of `options`. `on_stop` gets the error if either stops the execution.
    fn supervisor(
        &self,
        options: &ExecuteOptions,
        on_stop: impl Fn(ExecuteError) + Send + Sync + 'static,
    ) -> Result<Supervisor, ExecuteError> {
        let communicator = options.shared_communicator(self.signature());
        let flag = Arc::new(StopFlag::new(move |error| {
            tell_other_devices(communicator.as_deref(), &error);
            on_stop(error);
        }));
        options.cancel_token().inspect(|token| token.attach(&flag));
        let watch = |deadline| self.device.0.deadlines.watch(deadline, &flag).map_err(no_thread);
        Ok(Supervisor { _deadline: options.deadline().map(watch).transpose()?.flatten(), flag })
    }

    /// Calls `execute` with options whose stop flag follows their token and their deadline, if they have either.
    #[inline]
    fn supervise<T>(
        &self,
        options: &ExecuteOptions,
        execute: impl FnOnce(&ExecuteOptions) -> Result<T, ExecuteError>,
    ) -> Result<T, ExecuteError> {
        if !can_be_stopped(options) {
            return without_panics(|| execute(options));
        }
        self.supervisor(options, drop)?.run(options, execute)
    }
}

impl executable::Sealed for Loaded {}

impl Executable for Loaded {
    fn signature(&self) -> &Signature {
        self.inner.signature()
    }

    fn temp_bytes(&self) -> usize {
        self.inner.temp_bytes()
    }

    fn execute(&self, arguments: Vec<Argument<'_>>, options: &ExecuteOptions) -> Result<Vec<Buffer>, ExecuteError> {
        self.supervise(options, |options| self.inner.execute(arguments, options))
    }

    fn execute_into(
        &self,
        arguments: Vec<Argument<'_>>,
        outputs: &mut [BufferViewMut<'_>],
        options: &ExecuteOptions,
    ) -> Result<(), ExecuteError> {
        self.supervise(options, |options| self.inner.execute_into(arguments, outputs, options))
    }

    fn upload(&self, buffer: Buffer) -> Result<DeviceBuffer, ExecuteError> {
        without_panics(|| self.inner.upload(buffer))
    }

    fn execute_resident(
        &self,
        arguments: Vec<Argument<'_>>,
        options: &ExecuteOptions,
    ) -> Result<Vec<DeviceBuffer>, ExecuteError> {
        self.supervise(options, |options| self.inner.execute_resident(arguments, options))
    }

    fn enqueue(&self, arguments: Vec<PendingBuffer>, options: &ExecuteOptions) -> Result<Enqueued, ExecuteError> {
        self.signature().check_arguments(arguments.iter().map(PendingBuffer::shape))?;
        let communicator = options.shared_communicator(self.signature());
        let queue = self.device.queue(communicator.as_ref()).map_err(no_thread)?;
        let (promise, enqueued) = Promise::new(self.signature().results(), Some(queue.thread_id()));
        // Whoever takes the promise first fulfils it: the queue, or a token or a deadline that does not wait for its turn.
        let waiting = Arc::new(Mutex::new(Some((promise, arguments))));
        let withdraw = {
            let waiting = Arc::clone(&waiting);
            move |error: ExecuteError| {
                let Some((promise, arguments)) = lock(&waiting).take() else { return };
                drop(arguments);
                promise.fulfil(Err(error.into()));
            }
        };
        let supervisor = can_be_stopped(options).then(|| self.supervisor(options, withdraw)).transpose()?;
        let (this, options) = (self.clone(), options.clone());
        queue.push(move || {
            let Some((promise, arguments)) = lock(&waiting).take() else { return };
            let execute = |options: &ExecuteOptions| execute_when_ready(&*this.inner, arguments, options);
            let outcome = match supervisor {
                Some(supervisor) => supervisor.run(&options, execute),
                None => without_panics(|| execute(&options)),
            };
            // The caller may not look at the error for a long time, while the other devices wait for this one.
            if let Err(error) = &outcome {
                tell_other_devices(communicator.as_deref(), error);
            }
            // A waiter may end the process, so MPI and the driver must not be left to this thread to shut down.
            drop((this, options, communicator));
            promise.fulfil(outcome);
        });
        Ok(enqueued)
    }
}
