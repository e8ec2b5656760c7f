//! Errors, as PJRT, XLA's FFI and the profiler's interface all see them: a code and a message.

use std::fmt;
use std::sync::Arc;

use helio::{BufferError, CustomCallError, ErrorKind, ExecuteError};

use crate::abi::{Address, Given, Handle};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// The status codes that Helio gives. They are those of gRPC.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Code {
    Cancelled = 1,
    InvalidArgument = 3,
    NotFound = 5,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Unimplemented = 12,
    Internal = 13,
}

#[derive(Clone)]
#[repr(C)]
pub(crate) struct Error {
    /// A `PJRT_Error` starts with this table.
    methods: &'static Methods,
    /// A custom call's error may have any code.
    code: i32,
    /// This ends with a zero byte, for XLA's FFI.
    terminated_message: String,
}

#[repr(C)]
struct Methods {
    size_bytes: usize,
    instance_bytes: usize,
    extensions: Address,
    destroy: extern "C" fn(Given<Error>),
    message: extern "C" fn(Handle<Error>, &mut Address, &mut usize),
    code: extern "C" fn(Handle<Error>) -> i32,
    for_each_payload: extern "C" fn(Handle<Error>, Address, Address),
}

static METHODS: Methods = {
    extern "C" fn destroy(mut error: Given<Error>) {
        drop(error.take());
    }
    extern "C" fn message(error: Handle<Error>, start: &mut Address, length: &mut usize) {
        let message = error.optional().map_or("", Error::message);
        (*start, *length) = (Address::of(message), message.len());
    }
    extern "C" fn code(error: Handle<Error>) -> i32 {
        error.optional().map_or(0, Error::code)
    }
    extern "C" fn for_each_payload(_: Handle<Error>, _visitor: Address, _visitor_argument: Address) {}
    let (size_bytes, instance_bytes) = (size_of::<Methods>(), size_of::<&Methods>());
    Methods { size_bytes, instance_bytes, extensions: Address::NULL, destroy, message, code, for_each_payload }
};

impl Error {
    pub(crate) fn new(code: Code, message: impl Into<String>) -> Self {
        Self::with_raw_code(code as i32, message.into())
    }

    pub(crate) fn with_raw_code(code: i32, message: String) -> Self {
        Self { methods: &METHODS, code, terminated_message: message + "\0" }
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    pub(crate) fn unimplemented(message: impl Into<String>) -> Self {
        Self::new(Code::Unimplemented, message)
    }

    #[cold]
    pub(crate) fn in_function(self, function: &str) -> Self {
        Self::with_raw_code(self.code, format!("{function}: {self}"))
    }

    /// Gives the error of [`missing`](crate::abi::missing) its message.
    #[cold]
    pub(crate) fn or_missing_function(self, function: &str) -> Self {
        if self.message().is_empty() && self.is(Code::Unimplemented) {
            return Self::unimplemented(format!("Helio does not implement {function}"));
        }
        self
    }

    pub(crate) fn is(&self, code: Code) -> bool {
        self.code == code as i32
    }

    pub(crate) fn code(&self) -> i32 {
        self.code
    }

    /// The message, which a zero byte follows in memory.
    pub(crate) fn message(&self) -> &str {
        &self.terminated_message[..self.terminated_message.len() - 1]
    }

    /// The form in which C gets an outcome: null, or an error that the receiver must destroy.
    #[inline]
    pub(crate) fn into_raw(outcome: Result<()>) -> *mut Self {
        outcome.err().map_or(std::ptr::null_mut(), |error| Box::into_raw(Box::new(error)))
    }

    /// Wraps the error so that it can travel with a pending buffer.
    pub(crate) fn into_outcome(self) -> Arc<ExecuteError> {
        Arc::new(ExecuteError::Backend(Box::new(self)))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error {}: {self}", self.code)
    }
}

impl std::error::Error for Error {}

impl From<helio::Error> for Error {
    fn from(error: helio::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidModule | ErrorKind::InvalidTarget | ErrorKind::InvalidExecutable => Code::InvalidArgument,
            ErrorKind::CustomCall => Code::InvalidArgument,
            ErrorKind::Unsupported => Code::Unimplemented,
            ErrorKind::OutOfMemory => Code::ResourceExhausted,
            ErrorKind::NewerExecutable | ErrorKind::WrongMachine | ErrorKind::Io => Code::FailedPrecondition,
            ErrorKind::Cancelled => Code::Cancelled,
            _ => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}

impl From<&ExecuteError> for Error {
    fn from(error: &ExecuteError) -> Self {
        let code = match error {
            ExecuteError::Backend(cause)
            | ExecuteError::CustomCall { error: CustomCallError::Failed { error: cause, .. }, .. } => {
                cause.downcast_ref().map_or(Code::Internal as i32, Self::code)
            }
            ExecuteError::Argument(_) => Code::InvalidArgument as i32,
            ExecuteError::Buffer(_) => Code::ResourceExhausted as i32,
            ExecuteError::Cancelled => Code::Cancelled as i32,
            _ => Code::Internal as i32,
        };
        Self::with_raw_code(code, error.to_string())
    }
}

impl From<ExecuteError> for Error {
    fn from(error: ExecuteError) -> Self {
        (&error).into()
    }
}

impl From<Arc<ExecuteError>> for Error {
    fn from(error: Arc<ExecuteError>) -> Self {
        (&*error).into()
    }
}

impl From<BufferError> for Error {
    fn from(error: BufferError) -> Self {
        ExecuteError::from(error).into()
    }
}

impl From<helio::profiling::ProfileError> for Error {
    fn from(error: helio::profiling::ProfileError) -> Self {
        Self::new(Code::Internal, error.to_string())
    }
}

#[cfg(test)]
pub(crate) fn layout() -> crate::tests::Layout {
    crate::tests::layout!(PJRT_Error_FunctionTable = Methods: instance_bytes, extensions, destroy, message, code, for_each_payload)
}
