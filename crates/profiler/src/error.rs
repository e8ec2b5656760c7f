//! Why there is no profile.

use crate::Counter;

/// Why an execution cannot be profiled as asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ProfileError {
    /// The platform has no profiler.
    #[error("{} is not supported on the platform `{}`", if *multipass { "multi-pass profiling" } else { "profiling" }, platform.escape_debug())]
    #[non_exhaustive]
    UnsupportedPlatform {
        /// Its name, as `--device_type` spells it.
        platform: String,
        /// Whether several passes were asked for.
        multipass: bool,
    },
    /// No [`Counter`] has this name.
    #[error("there is no counter `{}`; the counters are {}", .0.escape_debug(), Counter::list(Counter::ALL))]
    UnknownCounter(String),
    /// A counter that was asked for by name cannot be read.
    #[error("cannot count {counter}: {reason}")]
    #[non_exhaustive]
    UnavailableCounter {
        /// The first such counter.
        counter: Counter,
        /// Why the counter cannot be read.
        reason: String,
    },
    /// A method of a [`MultiPassProfiler`](crate::MultiPassProfiler) was called at the wrong time.
    #[error("`{call}` was called {when}")]
    #[non_exhaustive]
    OutOfOrder {
        /// The method.
        call: &'static str,
        /// The state that the profiler was in.
        when: &'static str,
    },
    /// A pass did not repeat the execution, so that what it measured cannot be merged.
    #[error("pass {pass} of the profile did not repeat the execution: {difference}")]
    #[non_exhaustive]
    PassDiffers {
        /// The number of the pass, counted from one.
        pass: usize,
        /// How the pass differed from the earlier ones.
        difference: String,
    },
}

impl ProfileError {
    #[doc(hidden)]
    pub fn unsupported_platform(platform: &str, options: &crate::ProfileOptions) -> Self {
        Self::UnsupportedPlatform { platform: platform.to_owned(), multipass: options.is_multipass() }
    }

    #[doc(hidden)]
    pub fn pass_differs(pass: usize, difference: String) -> Self {
        Self::PassDiffers { pass, difference }
    }
}
