//! The one error type of reading, compiling and loading.

use std::panic::Location;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use executable_serde::ReadError;
use gpu_runtime::device::DeviceError;
use hlo_interpreter::LoadError;
use hlo_ir::{ParseError, ParseErrorKind, ProtoError};

use crate::builder::BuildError;
use crate::module::StablehloError;
use crate::{ArgumentError, BufferError, CollectiveError, ExecuteError};

/// Why a module or an executable could not be built, read, compiled, loaded or run.
///
/// The message names the place and the cause, and is complete without the [`source`](std::error::Error::source). That
/// is the [`io::Error`] if a file has failed, and the [`ExecuteError`] if this was converted from one.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    cause: Box<dyn std::error::Error + Send + Sync>,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.cause)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        // A cause whose type is private is of no use to the caller, who has its message already.
        match self.cause.downcast_ref::<Arc<ExecuteError>>() {
            Some(shared) => Some(&**shared),
            None if self.cause.is::<ExecuteError>() || self.cause.is::<CollectiveError>() => Some(&*self.cause),
            None => self.cause.source(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {source}", path.display())]
struct FileError {
    action: String,
    path: PathBuf,
    source: io::Error,
}

/// What kind of failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The input is damaged, is not valid HLO, or is beyond Helio's limits.
    InvalidModule,
    /// The input is valid, but uses something that Helio does not implement.
    Unsupported,
    /// A custom call has no handler, or its handler refused it.
    CustomCall,
    /// An execution was given the wrong arguments, or failed.
    Execution,
    /// Repeats of an execution gave different results.
    Nondeterministic,
    /// Memory could not be allocated or mapped, or a device's limit on it was reached.
    OutOfMemory,
    /// A file could not be read or written.
    Io,
    /// The target's triple, its CPU or one of its features is unknown.
    InvalidTarget,
    /// The bytes are not an executable, or are truncated or damaged.
    InvalidExecutable,
    /// The executable was written by a later release, and uses something that this one does not know.
    NewerExecutable,
    /// The executable is for another architecture, platform or GPU, or needs features that this CPU lacks.
    WrongMachine,
    /// The platform cannot be profiled, or a counter that was asked for by name cannot be read.
    Profiling,
    /// There is no such GPU, its driver or cuBLAS is missing, the driver has failed, or a CPU device cannot start its
    /// threads.
    Device,
    /// The devices or processes of a run could not be joined, disagree, or did not answer.
    Cluster,
    /// The execution's [token](crate::CancelToken) was cancelled.
    Cancelled,
    /// The execution had not ended by its deadline.
    DeadlineExceeded,
    /// The compiler or a runtime panicked, which is a bug in Helio. Clients and executables can still be used.
    Internal,
}

fn execute_error_kind(error: &ExecuteError) -> ErrorKind {
    match error {
        ExecuteError::Buffer(BufferError::OutOfMemory { .. } | BufferError::MemoryLimit { .. }) => {
            ErrorKind::OutOfMemory
        }
        ExecuteError::Cancelled => ErrorKind::Cancelled,
        ExecuteError::DeadlineExceeded => ErrorKind::DeadlineExceeded,
        ExecuteError::Internal { .. } => ErrorKind::Internal,
        _ => ErrorKind::Execution,
    }
}

impl From<ExecuteError> for Error {
    fn from(error: ExecuteError) -> Self {
        Self::new(execute_error_kind(&error), error)
    }
}

/// Converts the error of an enqueued execution.
impl From<Arc<ExecuteError>> for Error {
    fn from(error: Arc<ExecuteError>) -> Self {
        Self::new(execute_error_kind(&error), error)
    }
}

impl From<ArgumentError> for Error {
    fn from(error: ArgumentError) -> Self {
        ExecuteError::from(error).into()
    }
}

impl From<BufferError> for Error {
    fn from(error: BufferError) -> Self {
        ExecuteError::from(error).into()
    }
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self { kind, cause: cause.into() }
    }

    /// Runs `work`, and turns its panic into an error that says what Helio was `doing`.
    pub(crate) fn from_panics<T>(doing: &str, work: impl FnOnce() -> Result<T, Self>) -> Result<T, Self> {
        let internal = |message| Self::new(ErrorKind::Internal, format!("internal error while {doing}: {message}"));
        executable::catch_panic(work).map_err(internal)?
    }

    pub(crate) fn invalid(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::new(ErrorKind::InvalidModule, cause)
    }

    pub(crate) fn of_text(error: ParseError) -> Self {
        match error.kind() {
            ParseErrorKind::Unsupported(_) | ParseErrorKind::StableHlo => Self::new(ErrorKind::Unsupported, error),
            _ => Self::invalid(error),
        }
    }

    pub(crate) fn of_proto(error: ProtoError) -> Self {
        match error {
            ProtoError::Unsupported { .. } => Self::new(ErrorKind::Unsupported, error),
            _ => Self::invalid(error),
        }
    }

    pub(crate) fn of_interpreter(error: LoadError) -> Self {
        match error {
            LoadError::CustomCall(_) => Self::new(ErrorKind::CustomCall, error),
            _ => Self::invalid(error),
        }
    }

    pub(crate) fn of_file(action: &str, path: &Path, cause: io::Error) -> Self {
        Self::new(ErrorKind::Io, FileError { action: action.to_owned(), path: path.to_owned(), source: cause })
    }

    #[cfg(feature = "compiler")]
    pub(crate) fn of_compile(error: cpu_backend::CompileError) -> Self {
        use cpu_backend::CompileError;
        let kind = match error {
            CompileError::Target(_) | CompileError::UnknownGpuArch { .. } => ErrorKind::InvalidTarget,
            CompileError::Dump { .. } => ErrorKind::Io,
            CompileError::Signature(_) | CompileError::ElidedConstant { .. } => ErrorKind::InvalidModule,
            CompileError::Pass(ref error) if error.is_out_of_memory() => ErrorKind::OutOfMemory,
            CompileError::Pass(ref error) if error.is_about_devices() => ErrorKind::InvalidModule,
            _ => ErrorKind::Unsupported,
        };
        Self::new(kind, error)
    }

    pub(crate) fn of_package(error: ReadError) -> Self {
        match error {
            ReadError::Version { .. } | ReadError::Unknown(_) => Self::new(ErrorKind::NewerExecutable, error),
            _ => Self::new(ErrorKind::InvalidExecutable, error),
        }
    }

    pub(crate) fn of_load(error: cpu_runtime::LoadError) -> Self {
        Self::new(load_error_kind(&error), error)
    }

    pub(crate) fn of_gpu_load(error: gpu_runtime::LoadError) -> Self {
        use gpu_runtime::LoadError::*;
        match error {
            OldDevice { .. } => Self::new(ErrorKind::WrongMachine, error),
            MissingCustomCalls(_) | CustomCall { .. } => Self::new(ErrorKind::CustomCall, error),
            HostProgram { error: ref cause, .. } => Self::new(load_error_kind(cause), error),
            Device(error) => Self::of_device(error),
            _ => Self::new(ErrorKind::InvalidExecutable, error),
        }
    }

    pub(crate) fn of_device(error: DeviceError) -> Self {
        match error {
            DeviceError::OutOfMemory { .. } | DeviceError::Buffer(_) => Self::new(ErrorKind::OutOfMemory, error),
            _ => Self::new(ErrorKind::Device, error),
        }
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The place in the caller's source of a [builder](crate::builder)'s error. The message starts with it.
    pub fn location(&self) -> Option<&'static Location<'static>> {
        self.cause.downcast_ref().map(|error: &BuildError| error.location)
    }

    /// The line and the column, counted from one, of an error in the text of a module. The message starts with them.
    pub fn position(&self) -> Option<(usize, usize)> {
        let in_stablehlo = || self.cause.downcast_ref().and_then(StablehloError::position);
        self.cause.downcast_ref().map(ParseError::position).or_else(in_stablehlo)
    }
}

fn load_error_kind(error: &cpu_runtime::LoadError) -> ErrorKind {
    use cpu_runtime::LoadError::*;
    match error {
        MissingCustomCalls(_) | CustomCall { .. } => ErrorKind::CustomCall,
        Mapping(_) | Buffer(_) => ErrorKind::OutOfMemory,
        _ => ErrorKind::InvalidExecutable,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The compiler's threads are those of rayon, which passes a panic on to the thread that waits for them.
    #[test]
    fn a_panic_on_another_thread_becomes_an_internal_error() {
        let work = || {
            rayon::in_place_scope(|scope| scope.spawn(|_| panic!("a broken invariant")));
            Ok(())
        };
        let error = Error::from_panics("compiling", work).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Internal);
        assert_eq!(error.to_string(), "internal error while compiling: a broken invariant");
    }
}
