//! Running an executable.

use std::mem;

use hlo_ir::{ArrayShape, ElementType};

use crate::{
    ArgumentError, Buffer, BufferError, BufferViewMut, CollectiveError, CustomCallError, DeviceBuffer, Enqueued,
    ExecuteOptions, PendingBuffer, Promise, Sealed, Signature, execute_when_ready,
};

/// A loaded program. It is immutable, and may run on many threads at once. Only Helio implements this trait.
pub trait Executable: Send + Sync + Sealed {
    /// The arrays that the executable takes and returns.
    fn signature(&self) -> &Signature;

    /// The temporary memory of one execution, which it borrows from the device while it runs.
    fn temp_bytes(&self) -> usize;

    /// Takes one argument for each parameter of the signature, and returns one buffer for each result.
    fn execute(&self, arguments: Vec<Argument<'_>>, options: &ExecuteOptions) -> Result<Vec<Buffer>, ExecuteError>;

    /// Like [`execute`](Self::execute), with one output for each result. On the CPU, results are computed where they
    /// belong if every output starts at a multiple of 8 bytes, and are otherwise copied there. After an error, the
    /// outputs hold anything.
    fn execute_into(
        &self,
        arguments: Vec<Argument<'_>>,
        outputs: &mut [BufferViewMut<'_>],
        options: &ExecuteOptions,
    ) -> Result<(), ExecuteError> {
        execute_and_copy(self, arguments, outputs, options)
    }

    /// Moves an array to the device that runs this executable. For the CPU, nothing is copied.
    fn upload(&self, buffer: Buffer) -> Result<DeviceBuffer, ExecuteError> {
        Ok(DeviceBuffer::on_host(buffer))
    }

    /// Like [`execute`](Self::execute), but the results stay on the device. It returns when they are complete.
    fn execute_resident(
        &self,
        arguments: Vec<Argument<'_>>,
        options: &ExecuteOptions,
    ) -> Result<Vec<DeviceBuffer>, ExecuteError> {
        Ok(self.execute(arguments, options)?.into_iter().map(DeviceBuffer::on_host).collect())
    }

    /// Adds an execution to the queue of the executable's device, and returns without waiting for it or for its
    /// arguments. The queue runs its executions one at a time, in the order in which they were enqueued.
    ///
    /// Arguments of the wrong number or shape are refused at once. Any other error is carried by the results, and from
    /// them to the results of every execution that takes one as an argument.
    ///
    /// Every argument is donated. To keep one, pass a clone: an array is updated in place only if nothing else refers
    /// to it when the execution starts.
    fn enqueue(&self, arguments: Vec<PendingBuffer>, options: &ExecuteOptions) -> Result<Enqueued, ExecuteError> {
        // A runtime has no queue, and executes now. The facade wraps every executable in one that has.
        self.signature().check_arguments(arguments.iter().map(PendingBuffer::shape))?;
        let (promise, enqueued) = Promise::new(self.signature().results(), None);
        promise.fulfil(execute_when_ready(self, arguments, options));
        Ok(enqueued)
    }
}

impl std::fmt::Debug for dyn Executable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Executable").field("signature", self.signature()).finish_non_exhaustive()
    }
}

/// Implements [`Executable::execute_into`] for outputs that a program cannot write directly.
pub fn execute_and_copy(
    executable: &(impl Executable + ?Sized),
    arguments: Vec<Argument<'_>>,
    outputs: &mut [BufferViewMut<'_>],
    options: &ExecuteOptions,
) -> Result<(), ExecuteError> {
    executable.signature().check_outputs(outputs)?;
    for (output, result) in outputs.iter_mut().zip(executable.execute(arguments, options)?) {
        output.as_bytes_mut().copy_from_slice(result.as_bytes());
    }
    Ok(())
}

/// An array that is passed to an executable. `into()` makes one of a buffer, or of a reference to one.
#[derive(Debug)]
#[non_exhaustive]
pub enum Argument<'a> {
    /// Never changed: if a result aliases the parameter, the result starts as a copy.
    Borrowed(&'a Buffer),
    /// Becomes the result that aliases the parameter, if there is one. Shared or read-only memory is copied first.
    Donated(Buffer),
    /// Like `Borrowed`, and already on the executable's device.
    BorrowedResident(&'a DeviceBuffer),
    /// Like `Donated`, and already on the executable's device.
    DonatedResident(DeviceBuffer),
}

impl Argument<'_> {
    /// The element type and the dimensions.
    #[inline]
    pub fn shape(&self) -> &ArrayShape {
        match self {
            Self::Borrowed(buffer) => buffer.shape(),
            Self::Donated(buffer) => buffer.shape(),
            Self::BorrowedResident(buffer) => buffer.shape(),
            Self::DonatedResident(buffer) => buffer.shape(),
        }
    }

    /// The contents, for an executable that runs on the host and takes this as `parameter`.
    #[doc(hidden)]
    #[inline]
    pub fn host_buffer(&self, parameter: usize) -> Result<&Buffer, ArgumentError> {
        let buffer = match self {
            Self::Borrowed(buffer) => Some(*buffer),
            Self::Donated(buffer) => Some(buffer),
            Self::BorrowedResident(buffer) => buffer.as_host(),
            Self::DonatedResident(buffer) => buffer.as_host(),
        };
        let Some(buffer) = buffer else { return Err(ArgumentError::WrongDevice { parameter }) };
        Ok(buffer)
    }

    /// Takes the contents if they are donated, in host memory and can be updated in place. An empty array stays behind.
    #[doc(hidden)]
    #[inline]
    pub fn take_donated(&mut self) -> Option<Buffer> {
        let donated = match self {
            Self::Donated(buffer) => buffer,
            Self::DonatedResident(buffer) => buffer.as_host_mut()?,
            Self::Borrowed(_) | Self::BorrowedResident(_) => return None,
        };
        donated.is_exclusive().then(|| mem::replace(donated, Buffer::empty(ArrayShape::new(ElementType::U8, &[0]))))
    }
}

impl<'a> From<&'a Buffer> for Argument<'a> {
    fn from(buffer: &'a Buffer) -> Self {
        Self::Borrowed(buffer)
    }
}

impl From<Buffer> for Argument<'_> {
    fn from(buffer: Buffer) -> Self {
        Self::Donated(buffer)
    }
}

impl<'a> From<&'a DeviceBuffer> for Argument<'a> {
    fn from(buffer: &'a DeviceBuffer) -> Self {
        Self::BorrowedResident(buffer)
    }
}

impl From<DeviceBuffer> for Argument<'_> {
    fn from(buffer: DeviceBuffer) -> Self {
        Self::DonatedResident(buffer)
    }
}

/// Why an execution failed. The executable can still be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the fields")]
pub enum ExecuteError {
    /// The arguments or the outputs do not fit the signature.
    #[error(transparent)]
    Argument(#[from] ArgumentError),
    /// Memory ran out.
    #[error(transparent)]
    Buffer(#[from] BufferError),
    /// A handler failed or panicked.
    #[error("{instruction}: {error}")]
    CustomCall { instruction: String, error: CustomCallError },
    /// The devices could not communicate.
    #[error(transparent)]
    Collective(#[from] CollectiveError),
    /// A failure particular to one kind of executable.
    #[error(transparent)]
    Backend(Box<dyn std::error::Error + Send + Sync>),
    /// The execution's [token](crate::CancelToken) was cancelled.
    #[error("the execution was cancelled")]
    Cancelled,
    /// The execution had not ended by its [deadline](ExecuteOptions::with_deadline).
    #[error("the execution did not end by its deadline")]
    DeadlineExceeded,
    /// A queue's own thread tried to wait for an execution that only that thread can run.
    #[error("a custom call or a callback cannot wait for a later execution of the queue that it runs on")]
    Deadlock,
    /// Helio panicked, which is a bug in Helio.
    #[error("internal error: {message}")]
    Internal { message: String },
}
