//! Running an executable.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::{fmt, mem};

use hlo_ir::ArrayShape;
use rayon::ThreadPool;

use crate::{
    ArgumentError, Buffer, BufferError, BufferViewMut, CollectiveError, Communicator, CustomCallError, DeviceBuffer,
    Observer, Sealed, Signature, Tracer,
};

/// A loaded program. It is immutable, and may run on many threads at once. Only Helio implements this trait.
pub trait Executable: Send + Sync + Sealed {
    /// What it takes and returns.
    fn signature(&self) -> &Signature;

    /// The temporary memory of one execution.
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
}

impl std::fmt::Debug for dyn Executable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Executable").field("signature", self.signature()).finish_non_exhaustive()
    }
}

/// [`Executable::execute_into`] for outputs that a program cannot write directly.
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
    /// Becomes the result that aliases the parameter, if there is one.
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

    /// Takes the contents if they are donated and in host memory. An empty array stays behind.
    #[doc(hidden)]
    #[inline]
    pub fn take_donated(&mut self) -> Option<Buffer> {
        let donated = match self {
            Self::Donated(buffer) => buffer,
            Self::DonatedResident(buffer) => buffer.as_host_mut()?,
            Self::Borrowed(_) | Self::BorrowedResident(_) => return None,
        };
        Some(mem::replace(donated, Buffer::empty()))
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

/// How to run one execution.
#[derive(Clone, Default)]
pub struct ExecuteOptions {
    thread_pool: Option<Arc<ThreadPool>>,
    seed: Option<u64>,
    communicator: Option<Arc<dyn Communicator>>,
    observer: Option<Arc<dyn Observer>>,
    tracer: Option<Arc<dyn Tracer>>,
}

impl ExecuteOptions {
    /// Runs parallel work on `pool` in place of the current rayon pool. The calling thread takes part, and no more
    /// threads work at once than the pool has.
    pub fn with_thread_pool(mut self, pool: Arc<ThreadPool>) -> Self {
        self.thread_pool = Some(pool);
        self
    }

    #[doc(hidden)]
    pub fn thread_pool(&self) -> Option<&Arc<ThreadPool>> {
        self.thread_pool.as_ref()
    }

    /// Makes `rng` repeatable: with one seed, an executable always draws the same numbers. Without a seed, every
    /// execution draws new ones. The devices of a cluster draw different numbers even from one seed.
    pub fn with_seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// The counter that an execution's random draws start from. Without a seed each call gives another, so an execution
    /// asks once.
    ///
    /// The draws count up in the low half, which starts where XLA's does. The high half tells the streams apart.
    #[doc(hidden)]
    pub fn initial_rng_state(&self, communicator: Option<&dyn Communicator>) -> u128 {
        const XLA_INITIAL_STATE: u128 = 0x701_2395;
        // A step of 2^64 over the golden ratio keeps the devices' streams far from those of neighbouring seeds.
        const DEVICE_STEP: u64 = 0x9E37_79B9_7F4A_7C15;
        let seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        let device = communicator.map_or(0, Communicator::device) as u64;
        u128::from(seed.wrapping_add(device.wrapping_mul(DEVICE_STEP))) << 64 | XLA_INITIAL_STATE
    }

    #[doc(hidden)]
    pub fn with_communicator(mut self, communicator: Arc<dyn Communicator>) -> Self {
        self.communicator = Some(communicator);
        self
    }

    /// The communicator for an executable with this signature. One of a single device needs none.
    #[doc(hidden)]
    #[inline]
    pub fn communicator(&self, signature: &Signature) -> Result<Option<&dyn Communicator>, CollectiveError> {
        let communicator = self.communicator.as_deref();
        match (signature.device_count(), communicator.map_or(1, Communicator::device_count)) {
            (1, _) => Ok(None),
            (expected, actual) if expected == actual => Ok(communicator),
            (expected, actual) => Err(CollectiveError::DeviceCount { expected, actual }),
        }
    }

    #[doc(hidden)]
    pub fn with_observer(mut self, observer: Arc<dyn Observer>) -> Self {
        self.observer = Some(observer);
        self
    }

    #[doc(hidden)]
    #[inline]
    pub fn observer(&self) -> Option<&dyn Observer> {
        self.observer.as_deref()
    }

    #[doc(hidden)]
    pub fn with_tracer(mut self, tracer: Arc<dyn Tracer>) -> Self {
        self.tracer = Some(tracer);
        self
    }

    #[doc(hidden)]
    pub fn without_tracer(self) -> Self {
        Self { tracer: None, ..self }
    }

    #[doc(hidden)]
    #[inline]
    pub fn tracer(&self) -> Option<&dyn Tracer> {
        self.tracer.as_deref()
    }
}

impl fmt::Debug for ExecuteOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExecuteOptions")
            .field("thread_pool", &self.thread_pool)
            .field("seed", &self.seed)
            .finish_non_exhaustive()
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
}
