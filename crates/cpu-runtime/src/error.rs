//! Why a program cannot be loaded.

use executable::{BufferError, CustomCallError};
use runtime_core::InvalidThunk;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    #[error(transparent)]
    InvalidThunk(#[from] InvalidThunk),
    #[error("object {object} cannot be loaded: {reason}")]
    InvalidObject { object: usize, reason: String },
    #[error("object {object} has no kernel named {name:?}")]
    MissingKernel { object: usize, name: String },
    #[error("cannot map the code: {0}")]
    Mapping(std::io::Error),
    #[error(transparent)]
    Buffer(#[from] BufferError),
    #[error(transparent)]
    MissingCustomCalls(CustomCallError),
    #[error("{instruction}: {error}")]
    CustomCall { instruction: String, error: CustomCallError },
}
