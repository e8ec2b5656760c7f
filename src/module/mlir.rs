//! Modules from StableHLO.

use std::fmt;
use std::path::{Path, PathBuf};

use stablehlo::Program;

use super::Module;
use crate::{Error, ErrorKind};

impl Module {
    /// Reads StableHLO in any form: text, MLIR bytecode, a portable artifact, or the bytes of `jax.export`'s
    /// `Exported.serialize()`. The constants of a binary form stay in `bytes`, and are not copied.
    ///
    /// A module has static shapes, so a program with symbolic dimensions is an error. A
    /// [`SymbolicModule`](crate::SymbolicModule) holds such a program.
    ///
    /// ```
    /// let module = helio::Module::from_stablehlo(
    ///     "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
    ///         %0 = stablehlo.add %x, %x : tensor<2xf32>
    ///         return %0 : tensor<2xf32>
    ///     }",
    /// )?;
    /// assert_eq!(module.signature().results()[0].dims(), [2]);
    /// # Ok::<(), helio::Error>(())
    /// ```
    pub fn from_stablehlo(bytes: impl Into<Vec<u8>>) -> Result<Self, Error> {
        read(bytes.into(), None)
    }

    /// Public only for the command.
    #[doc(hidden)]
    pub fn is_stablehlo(bytes: &[u8]) -> bool {
        stablehlo::is_stablehlo(bytes)
    }
}

/// `file` is where the bytes came from, for errors.
pub(super) fn read(bytes: Vec<u8>, file: Option<&Path>) -> Result<Module, Error> {
    let module = Error::from_panics("reading StableHLO", || {
        Ok(Program::read(bytes.into()).and_then(|program| program.specialize_sizes(&[])))
    })?;
    module.map(Module).map_err(|cause| failed(cause, file))
}

pub(crate) fn failed(cause: stablehlo::Error, file: Option<&Path>) -> Error {
    let kind = match cause.kind() {
        stablehlo::ErrorKind::Unsupported => ErrorKind::Unsupported,
        stablehlo::ErrorKind::Invalid | stablehlo::ErrorKind::Sizes => ErrorKind::InvalidModule,
    };
    Error::new(kind, StablehloError { file: file.map(Path::to_owned), cause })
}

/// An error in StableHLO, with the file that it is in.
#[derive(Debug, thiserror::Error)]
pub(crate) struct StablehloError {
    file: Option<PathBuf>,
    cause: stablehlo::Error,
}

impl StablehloError {
    pub(crate) fn position(&self) -> Option<(usize, usize)> {
        self.cause.position()
    }
}

impl fmt::Display for StablehloError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = &self.file {
            // Editors follow `file:line:column:`.
            write!(f, "{}:{}", file.display(), if self.position().is_some() { "" } else { " " })?;
        }
        self.cause.fmt(f)
    }
}
