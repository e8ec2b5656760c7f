//! The executable that users hold. It wraps that of a runtime or of the interpreter, and adds what is the same for all:
//! the device's queue, cancellation and deadlines, and the conversion of panics to errors.

use std::io;
use std::sync::Arc;

use executable::{Promise, StopFlag, catch_panic, execute_when_ready};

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

impl Loaded {
    /// Calls `execute` with options whose stop flag follows their token and their deadline, if they have either.
    #[inline]
    fn supervise<T, E: From<ExecuteError>>(
        &self,
        options: &ExecuteOptions,
        execute: impl FnOnce(&ExecuteOptions) -> Result<T, E>,
    ) -> Result<T, E> {
        if options.cancel_token().is_none() && options.deadline().is_none() {
            return without_panics(|| execute(options));
        }
        let flag = Arc::new(StopFlag::new(options.shared_communicator(self.signature())));
        options.cancel_token().inspect(|token| token.attach(&flag));
        let watch = |deadline| self.device.0.deadlines.watch(deadline, &flag).map_err(no_thread);
        let _deadline = options.deadline().map(watch).transpose()?;
        let outcome = without_panics(|| execute(&options.clone().with_stop_flag(Arc::clone(&flag))));
        // Stopping causes other errors, such as that of an abandoned collective, and the caller wants the cause.
        flag.finish()?;
        outcome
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
        self.inner.upload(buffer)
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
        let queue = self.device.queue(communicator.as_ref().map_or(0, |it| it.device())).map_err(no_thread)?;
        let (promise, enqueued) = Promise::new(self.signature().results(), queue.thread_id());
        let (this, options) = (self.clone(), options.clone());
        queue.push(move || {
            let outcome = this.supervise(&options, |options| execute_when_ready(&*this.inner, arguments, options));
            // The caller may not look at the error for a long time, while the other devices wait for this one.
            if let (Err(error), Some(communicator)) = (&outcome, communicator) {
                communicator.fail(error);
            }
            promise.fulfil(outcome);
        });
        Ok(enqueued)
    }
}
