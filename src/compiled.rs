//! Compiled programs, and their files.

use std::fmt;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use executable_serde::{Package, Program};

use crate::{
    CustomCallRegistry, Device, Error, ErrorKind, Executable, ExecutableFingerprint, HloFingerprint, Platform,
    Signature, TargetMachineOptions, files,
};

/// Native code with everything that it needs to run. It may be for another machine; a [`Client`](crate::Client) loads it.
#[derive(Clone)]
pub struct Compiled {
    pub(crate) package: Package,
    /// A rough bound on the instructions of one execution. It is known only for what this process compiled.
    #[cfg_attr(not(feature = "compiler"), expect(dead_code, reason = "only the plugin reads it"))]
    pub(crate) max_instructions: Option<u64>,
    pub(crate) stages: Vec<(&'static str, Duration)>,
    pub(crate) warnings: Vec<String>,
}

impl Compiled {
    /// The bytes with which every serialized executable starts.
    pub const MAGIC: [u8; 8] = executable_serde::MAGIC;

    /// Reads what [`write_to`](Self::write_to) wrote, in this release or an earlier one. Constants are used where they
    /// lie if `bytes` start at a multiple of 64, and are otherwise copied by [`Client::load`](crate::Client::load).
    ///
    /// # Safety
    /// An executable is native code, to be trusted like a shared library. Its checksum finds damage, not malice.
    pub unsafe fn from_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self, Error> {
        let package = Package::read(&Bytes::from_owner(bytes)).map_err(Error::of_package)?;
        Ok(Self::of_stored(package))
    }

    pub(crate) fn of_stored(package: Package) -> Self {
        Self { package, max_instructions: None, stages: Vec::new(), warnings: Vec::new() }
    }

    /// Maps a file into memory and reads it. Constants are never copied.
    ///
    /// # Safety
    /// As for [`from_bytes`](Self::from_bytes). Also, nobody may write to the file while the result, or an executable
    /// loaded from it, is alive. Deleting it, or renaming another file over it, is fine.
    pub unsafe fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        // SAFETY: the caller vouches for the contents, and that they do not change.
        unsafe { Self::from_bytes(files::map(path.as_ref())?) }
    }

    /// Serializes the executable. The same module, options, target and versions always give the same bytes.
    pub fn write_to(&self, writer: impl Write) -> io::Result<()> {
        self.package.write(writer)
    }

    /// Writes the executable to a file, which appears whole or not at all. An existing file is replaced by renaming, so
    /// a process that has it [mapped](Self::from_file) keeps the old contents.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let written = whole_file::write(path.as_ref(), whole_file::SHARED, |file| self.write_to(file));
        written.map_err(|cause| Error::of_file("write", path.as_ref(), cause))
    }

    /// Fails unless this machine can run the executable's code for the host.
    pub(crate) fn check_host(&self) -> Result<(), Error> {
        if self.platform() != Platform::Cpu && !self.package.build().program.has_host_code() {
            return Ok(());
        }
        let fits = executable::check_host(self.target().triple(), self.required_features());
        fits.map_err(|error| Error::new(ErrorKind::WrongMachine, error))
    }

    /// Loads the program of one device.
    pub(crate) fn load_on(
        self,
        device: &Device,
        custom_calls: &CustomCallRegistry,
    ) -> Result<Box<dyn Executable>, Error> {
        self.check_host()?;
        tracing::info!(
            module = self.name(),
            instruction_count = self.instruction_count(),
            hlo_fingerprint = %self.hlo_fingerprint(),
            executable_fingerprint = %self.fingerprint(),
            "loading an executable"
        );
        // SAFETY: the compiler made the code, or whoever read it vouched for it. This CPU has all that the code uses.
        let load = || unsafe { device.runtime().load(self.package.into_build(), custom_calls) };
        Ok(device.adopt(Error::from_panics("loading", load)?))
    }

    /// The name of the module.
    pub fn name(&self) -> &str {
        self.package.name()
    }

    /// The number of instructions in the module as it was given to the compiler.
    pub fn instruction_count(&self) -> usize {
        self.package.instruction_count()
    }

    /// The fingerprint of the module as it was given to the compiler.
    pub fn hlo_fingerprint(&self) -> HloFingerprint {
        self.package.hlo_fingerprint()
    }

    /// The fingerprint of the code and of all else that affects how it runs.
    pub fn fingerprint(&self) -> ExecutableFingerprint {
        self.package.fingerprint()
    }

    /// The version of the file format.
    pub fn format_version(&self) -> u32 {
        self.package.format_version()
    }

    /// The kind of device that runs the executable.
    pub fn platform(&self) -> Platform {
        self.package.build().program.platform()
    }

    /// The oldest GPU that runs this, such as `sm_80`; `None` if it is for the CPU.
    pub fn gpu_arch(&self) -> Option<String> {
        let Program::Gpu(program) = &self.package.build().program else { return None };
        Some(format!("sm_{}", program.compute_capability))
    }

    /// The arrays that the executable takes and returns on each device.
    pub fn signature(&self) -> &Signature {
        &self.package.build().signature
    }

    /// The CPU that the executable is for. For a GPU executable, that is the host which drives the GPU.
    pub fn target(&self) -> &TargetMachineOptions {
        &self.package.build().target
    }

    /// The features of the instruction set that a CPU needs to run this, such as `avx2`.
    pub fn required_features(&self) -> &[String] {
        &self.package.build().required_features
    }

    /// The custom calls that need a handler.
    pub fn custom_call_targets(&self) -> Vec<&str> {
        self.package.build().custom_call_targets()
    }

    /// The names and values of the options that it was compiled with. The names may change between releases.
    pub fn settings(&self) -> &[(String, String)] {
        &self.package.build().settings
    }

    /// How long each stage of the compilation took, in order; empty if this was read. The stages may change between
    /// releases.
    pub fn stage_times(&self) -> &[(&'static str, Duration)] {
        &self.stages
    }

    /// What the compiler has logged at the level `WARN`; empty if this was read. Public only for the command.
    #[doc(hidden)]
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// One line, for people, about each difference in the module, the options, the target or the kernels.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        executable_serde::differences(&self.package, &other.package)
    }
}

impl fmt::Debug for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiled").field("name", &self.name()).field("target", self.target()).finish_non_exhaustive()
    }
}
