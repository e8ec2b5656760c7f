//! Why a program cannot be loaded or run.

use executable::{CustomCallError, ExecuteError};
use runtime_core::InvalidThunk;

use crate::device::DeviceError;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    #[error("the executable is for sm_{needed} or later, and {device} is sm_{actual}")]
    OldDevice { needed: u32, device: String, actual: u32 },
    #[error(transparent)]
    InvalidThunk(#[from] InvalidThunk),
    #[error("PTX module {object} cannot be loaded: {reason}")]
    InvalidObject { object: usize, reason: String },
    #[error("host computation {index}: {error}")]
    HostProgram { index: usize, error: cpu_runtime::LoadError },
    #[error(transparent)]
    MissingCustomCalls(CustomCallError),
    #[error("{instruction}: {error}")]
    CustomCall { instruction: String, error: CustomCallError },
    #[error(transparent)]
    Device(#[from] DeviceError),
}

impl From<DeviceError> for ExecuteError {
    fn from(error: DeviceError) -> Self {
        match error {
            DeviceError::Buffer(error) => Self::Buffer(error),
            other => Self::Backend(other.into()),
        }
    }
}

impl DeviceError {
    /// Names the instruction at which a failure was noticed. On hardware, its cause may be an earlier one.
    pub(crate) fn at(self, instruction: &str) -> Self {
        match self {
            Self::Failed(cause) => Self::Failed(format!("{instruction}: {cause}")),
            other => other,
        }
    }
}
