//! The caller's side of PJRT: compiles and runs a module through any plugin, such as libtpu or Helio's own. This crate
//! never depends on LLVM or on a runtime.

mod abi;
mod client;
mod loaded;
mod profiler;
mod types;

pub use client::{Client, tpu_library};
pub use loaded::PluginExecutable;
pub use profiler::Recording;
pub use types::{TOKEN_CODE, TYPE_CODES};

/// Why a plugin cannot be used, or what it has refused.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PluginError {
    #[error("cannot load the PJRT plugin: {0}")]
    Load(String),
    #[error("the plugin's {function} failed: {message}")]
    Refused { function: &'static str, message: String },
    /// The plugin works, but cannot do what is asked.
    #[error("{0}")]
    Unfit(String),
}

impl From<PluginError> for executable::ExecuteError {
    fn from(error: PluginError) -> Self {
        Self::Backend(error.into())
    }
}

type Result<T = ()> = std::result::Result<T, PluginError>;
