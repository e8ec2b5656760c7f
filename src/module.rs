//! Modules, with their representation hidden.

mod constants;
pub(crate) mod mlir;
mod replay;
mod symbolic;
mod weights;

use std::path::Path;
use std::{fmt, fs};

use bytes::Bytes;
use hlo_ir::{Literal, Snapshot};

pub(crate) use self::mlir::StablehloError;
pub use self::symbolic::SymbolicModule;
use crate::{
    ArgumentError, Buffer, Compiled, CustomCallRegistry, Error, ErrorKind, Executable, HloFingerprint, Signature,
};

/// An HLO module that has passed the verifier. It displays as HLO text.
#[derive(Clone)]
pub struct Module(pub(crate) hlo_ir::Module);

impl Module {
    /// Reads the text of HLO or of StableHLO, and tells which it is from its start.
    pub fn from_text(text: &str) -> Result<Self, Error> {
        if Self::is_stablehlo(text.as_bytes()) {
            return Self::from_stablehlo(text);
        }
        Self::verified(hlo_ir::parse_text(text).map_err(Error::of_text)?)
    }

    /// Reads a file of HLO text, a binary proto or [StableHLO](Self::from_stablehlo), and tells which it is from its
    /// contents. An error names the file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let bytes = fs::read(path).map_err(|cause| Error::of_file("read", path, cause))?;
        let in_file = |error: Error| Error::new(error.kind(), format!("{}: {error}", path.display()));
        if Self::is_stablehlo(&bytes) {
            return mlir::read(bytes, Some(path));
        }
        if Self::is_proto(&bytes) {
            return Self::from_proto(bytes).map_err(in_file);
        }
        let text = str::from_utf8(&bytes).map_err(|_| in_file(unknown_format(&bytes)))?;
        let module = hlo_ir::parse_text(text).map_err(|error| Error::of_text(error.in_file(path)))?;
        Self::verified(module).map_err(in_file)
    }

    /// Public only for the command.
    #[doc(hidden)]
    pub fn is_proto(bytes: &[u8]) -> bool {
        hlo_ir::is_proto(bytes)
    }

    /// Reads a binary `HloModuleProto`, `HloProto` or `HloSnapshot`.
    pub fn from_proto(bytes: impl Into<Vec<u8>>) -> Result<Self, Error> {
        Self::from_proto_with_arguments(bytes).map(|(module, _)| module)
    }

    /// Also returns the arguments that an `HloSnapshot` holds, which match the signature. Other protos hold none.
    pub fn from_proto_with_arguments(bytes: impl Into<Vec<u8>>) -> Result<(Self, Option<Vec<Buffer>>), Error> {
        let (file, out_of_memory) = (Bytes::from(bytes.into()), |error| Error::new(ErrorKind::OutOfMemory, error));
        let Snapshot { module, arguments } = hlo_ir::parse_proto(file.clone()).map_err(Error::of_proto)?;
        let module = Self::verified(module)?;
        if !arguments.is_empty() {
            module.signature().check_arguments(arguments.iter().map(Literal::shape)).map_err(Error::invalid)?;
        }
        let buffers =
            arguments.into_iter().map(|argument| Buffer::from_bytes(argument.shape().clone(), argument.bytes()));
        let buffers: Vec<Buffer> = buffers.collect::<Result<_, _>>().map_err(out_of_memory)?;
        let module = Self(constants::move_out(module.0, file).map_err(out_of_memory)?);
        Ok((module, (!buffers.is_empty()).then_some(buffers)))
    }

    /// Writes a binary `HloModuleProto`.
    pub fn to_module_proto(&self) -> Vec<u8> {
        self.0.to_module_proto()
    }

    /// Writes a binary `HloProto`.
    pub fn to_hlo_proto(&self) -> Vec<u8> {
        self.0.to_hlo_proto()
    }

    /// Writes a binary `HloSnapshot` with these arguments.
    pub fn to_snapshot_proto(&self, arguments: &[Buffer]) -> Result<Vec<u8>, ArgumentError> {
        self.signature().check_arguments(arguments.iter().map(Buffer::shape))?;
        let literals =
            arguments.iter().filter_map(|buffer| Literal::from_bytes(buffer.shape(), buffer.as_bytes().to_vec()));
        Ok(self.0.to_snapshot_proto(&literals.collect::<Vec<_>>()))
    }

    pub(crate) fn verified(module: hlo_ir::Module) -> Result<Self, Error> {
        hlo_ir::verify(&module).map_err(Error::invalid)?;
        Ok(Self(module))
    }

    #[cfg(feature = "compiler")]
    pub(crate) fn ir(&self) -> &hlo_ir::Module {
        &self.0
    }

    pub(crate) fn interpreter(self, custom_calls: &CustomCallRegistry) -> Result<Box<dyn Executable>, Error> {
        let load = || {
            let module = crate::callbacks::with_source_lines(crate::sharded::partition_if_needed(self.0)?.0);
            hlo_interpreter::Interpreter::new(module, custom_calls).map_err(Error::of_interpreter)
        };
        Ok(Box::new(Error::from_panics("loading", load)?))
    }

    pub(crate) fn into_ir(self) -> hlo_ir::Module {
        self.0
    }

    /// Sets the numbers of replicas and of partitions, which protos and much text leave out. `None` keeps the module's.
    pub fn with_device_counts(
        mut self,
        num_replicas: Option<usize>,
        num_partitions: Option<usize>,
    ) -> Result<Self, Error> {
        let config = self.0.config_mut();
        config.replica_count = num_replicas.unwrap_or(config.replica_count);
        config.num_partitions = num_partitions.unwrap_or(config.num_partitions);
        Signature::of_module(&self.0).map_err(Error::invalid)?;
        Ok(self)
    }

    /// Declares that the SPMD partitioner has run, so that this is the program of one device. Without this, a module of
    /// several partitions whose shardings say otherwise is partitioned when it is compiled or interpreted.
    pub fn assume_partitioned(mut self) -> Self {
        self.0.config_mut().is_partitioned = true;
        self
    }

    /// The name after `HloModule`.
    pub fn name(&self) -> &str {
        &self.0.config().name
    }

    /// The number of instructions in all its computations.
    pub fn instruction_count(&self) -> usize {
        self.0.instruction_count()
    }

    /// Identifies what it computes.
    pub fn fingerprint(&self) -> HloFingerprint {
        fingerprint::of_module(&self.0)
    }

    /// What an executable of it takes and returns.
    pub fn signature(&self) -> Signature {
        Signature::of_module(&self.0).expect("the verifier has checked the aliases")
    }

    /// Whether the text had a `constant({...})`, as dumps do for large constants. Such a module cannot run.
    pub fn has_elided_constants(&self) -> bool {
        hlo_ir::has_elided_constants(&self.0)
    }

    /// Makes up small values for the elided constants, the same in every run, so that the module can be timed.
    pub fn fill_elided_constants(self) -> Result<Self, Error> {
        hlo_ir::fill_elided_constants(self.0).map(Self).map_err(|error| Error::new(ErrorKind::OutOfMemory, error))
    }
}

/// The error for a file that is neither text nor a proto.
fn unknown_format(bytes: &[u8]) -> Error {
    if bytes.starts_with(&Compiled::MAGIC) {
        Error::invalid("this is a saved executable, which `Compiled::from_file` reads")
    } else {
        Error::invalid("this is neither HLO text in UTF-8, nor a binary HLO proto, nor StableHLO")
    }
}

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Module").field(&self.name()).finish()
    }
}
