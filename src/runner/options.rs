//! How a program is run.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::profile_files::ProfileFiles;
use crate::Buffer;
use crate::profiling::ProfileOptions;

/// Whose results reach the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutputMode {
    /// Those of every device.
    #[default]
    AllDevices,
    /// Those of device 0.
    FirstDevice,
    /// None, which saves the transfers.
    Nothing,
}

/// What a listener is told. It is called on the devices' threads, and never while a clock runs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A device of this process has its arguments.
    #[non_exhaustive]
    Arguments {
        /// Its id.
        device: usize,
        /// One for each parameter.
        arrays: &'a [Buffer],
    },
    /// The first device of this process starts a repeat. They are counted from zero.
    #[non_exhaustive]
    Repeat {
        /// Which one starts.
        repeat: usize,
        /// How many there will be.
        count: usize,
    },
    /// The first device of this process starts a pass of the profile. They are counted from one.
    #[non_exhaustive]
    ProfilePass {
        /// Which one starts.
        pass: usize,
    },
    /// Before anything runs, one line for the user about the counters that the profile leaves out.
    #[non_exhaustive]
    Notice {
        /// The line.
        text: &'a str,
    },
}

type Listener = dyn Fn(Event<'_>) + Send + Sync;

/// By default a program runs once, and the results of all devices are returned. All ranks must give the same options,
/// except for the listener and the profile.
#[derive(Clone, Default)]
pub struct RunOptions {
    repeats: usize,
    pub(super) output_mode: OutputMode,
    pub(super) checks_determinism: bool,
    pub(super) keeps_value_hashes: bool,
    profiling: Option<ProfileOptions>,
    pub(super) profile_files: ProfileFiles,
    listener: Option<Arc<Listener>>,
}

impl RunOptions {
    /// How often to run; at least once. Every repeat gets the same arguments, donated ones included, and the same seed.
    pub fn with_repeats(self, repeats: usize) -> Self {
        Self { repeats, ..self }
    }

    /// Whose results to return.
    pub fn with_output_mode(self, output_mode: OutputMode) -> Self {
        Self { output_mode, ..self }
    }

    /// Whether to fail if a repeat's results differ from the first's, naming the first instruction whose output
    /// differs. The program then runs at least twice, and the times include hashing every thunk's output.
    pub fn with_determinism_check(self, enabled: bool) -> Self {
        Self { checks_determinism: enabled, ..self }
    }

    /// Whether to hash every thunk's output in the last repeat, whose time then includes that.
    pub fn with_value_hashes(self, enabled: bool) -> Self {
        Self { keeps_value_hashes: enabled, ..self }
    }

    /// After the repeats, executes again for each pass of a profile. Every pass gets the same arguments, and must give
    /// the same results. A rank that needs fewer passes than another keeps executing, so that collectives match.
    pub fn with_profiling(self, options: ProfileOptions) -> Self {
        Self { profiling: Some(options), ..self }
    }

    /// Writes each rank's XSpace and trace to one new run within `dir`, where XProf looks for them. Like the other
    /// files, it implies a profile: by default, of just the timeline.
    pub fn with_profile_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.profile_files.log_dir = Some(dir.into());
        self
    }

    /// Writes the profile for XProf. For `a.xplane.pb`, rank 1 writes `a.task_1.xplane.pb`.
    pub fn with_xspace_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.profile_files.xspace = Some(path.into());
        self
    }

    /// Writes the timeline for Perfetto. Ranks name their files as for [`with_xspace_file`](Self::with_xspace_file).
    pub fn with_trace_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.profile_files.trace = Some(path.into());
        self
    }

    /// Has `listener` told of each [`Event`].
    pub fn with_listener(self, listener: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Arc::new(listener)), ..self }
    }

    pub(super) fn repeats(&self) -> usize {
        self.repeats.max(if self.checks_determinism { 2 } else { 1 })
    }

    pub(super) fn profiling(&self) -> Option<ProfileOptions> {
        self.profiling.clone().or_else(|| self.profile_files.are_wanted().then(ProfileOptions::default))
    }

    pub(super) fn tell(&self, event: Event<'_>) {
        if let Some(listener) = &self.listener {
            listener(event);
        }
    }
}

/// Shows all that ranks must agree on.
impl fmt::Debug for RunOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunOptions")
            .field("repeats", &self.repeats())
            .field("output_mode", &self.output_mode)
            .field("determinism_check", &self.checks_determinism)
            .field("value_hashes", &self.keeps_value_hashes)
            .finish_non_exhaustive()
    }
}
