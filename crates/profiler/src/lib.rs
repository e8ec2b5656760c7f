//! Replays an execution in several passes, and merges what each has measured into one profile.
//! This crate never depends on LLVM, on the passes or on a runtime.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod cost;
mod counter;
mod counting;
mod error;
mod multi_pass;
mod ops;
mod output;
mod perf;
mod plan;
mod profile;
mod ranges;
#[cfg(test)]
mod tests;
mod timeline;
mod xprof_profiler;

pub use cost::module_cost;
pub use counter::Counter;
pub use error::ProfileError;
pub use multi_pass::MultiPassProfiler;
pub use ops::OpProfile;
pub use output::joint_xspace;
pub use plan::ProfileOptions;
pub use profile::Profile;
pub use xprof_profiler::XProfProfiler;

/// A tracer's state stays usable after a panic elsewhere, since every update of it is complete in itself.
fn lock<T>(state: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    state.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
