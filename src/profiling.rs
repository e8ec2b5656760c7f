//! Profiles of executions, for XProf, Perfetto and the terminal.
//!
//! [`RunOptions::with_profiling`](crate::runner::RunOptions::with_profiling) has the runner take one. A framework that
//! executes by itself repeats an execution for as long as the profiler asks:
//!
//! ```
//! # #[cfg(feature = "compiler")] {
//! use helio::profiling::{MultiPassProfiler, ProfileOptions};
//! use helio::{Buffer, CompileOptions, Device, ExecuteOptions, Module};
//!
//! let module = Module::from_text("ENTRY main { x = f32[2] parameter(0)  ROOT y = f32[2] multiply(x, x) }")?;
//! let compiled = helio::compile(module, &CompileOptions::default())?;
//! let mut profiler = compiled.profiler(&Device::host(), &ProfileOptions::multipass())?;
//! let executable = helio::Client::cpu().load(compiled)?;
//! let x = Buffer::from_slice(&[2], &[3.0f32, 4.0])?;
//! while profiler.needs_more_passes() {
//!     profiler.start_pass()?;
//!     executable.execute(vec![(&x).into()], &profiler.trace(0, ExecuteOptions::default())?)?;
//!     profiler.stop_pass()?;
//! }
//! let profile = profiler.collect()?;
//! assert_eq!((profile.ops()[0].name(), profile.ops()[0].flops()), ("y", Some(2.0)));
//! println!("{profile}");
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::ops::Range;

use executable::TracedDevice;
use executable_serde::ProfileSource;
pub use profiler::{Counter, MultiPassProfiler, OpProfile, Profile, ProfileError, ProfileOptions, XProfProfiler};

use crate::{Compiled, Device, Error, ErrorKind, ExecutableFingerprint, Signature};

impl Compiled {
    /// A profiler for the executables that are loaded from this on devices like `device`, all in this process. It
    /// settles the passes now, and fails if a counter that `options` name cannot be read.
    pub fn profiler(&self, device: &Device, options: &ProfileOptions) -> Result<XProfProfiler, Error> {
        Subject::new(self, device).profiler(self.signature(), 0..self.signature().device_count(), options)
    }
}

/// What is kept of a program, once it is loaded, in case it is profiled.
pub(crate) struct Subject {
    source: ProfileSource,
    fingerprint: ExecutableFingerprint,
    device: TracedDevice,
}

impl Subject {
    pub(crate) fn new(compiled: &Compiled, device: &Device) -> Self {
        let device = device.runtime().traced_device();
        Self { source: compiled.package.profile_source(), fingerprint: compiled.fingerprint(), device }
    }

    pub(crate) fn profiler(
        &self,
        signature: &Signature,
        devices: Range<usize>,
        options: &ProfileOptions,
    ) -> Result<XProfProfiler, Error> {
        let program = self.source.decode(signature, self.fingerprint).map_err(Error::of_package)?;
        XProfProfiler::new(program, self.device.clone(), devices, options).map_err(failed)
    }
}

pub(crate) fn failed(error: ProfileError) -> Error {
    let differs = matches!(error, ProfileError::PassDiffers { .. });
    Error::new(if differs { ErrorKind::Nondeterministic } else { ErrorKind::Profiling }, error)
}
