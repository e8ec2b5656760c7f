//! The flags that ask for a profile.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use helio::profiling::{Counter, ProfileOptions};
use helio::runner::{Outcome, RunOptions};

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Profiling")]
pub(crate) struct ProfileFlags {
    /// After the repeats, takes a timeline and then reads every counter that there is, in further executions
    #[arg(long)]
    multipass_profiling: bool,
    /// Reads just these, and fails if one cannot be read: cycles, instructions, cache_misses, branch_misses, cpu_time,
    /// page_faults, context_switches; on a GPU cycles, instructions, cache_misses, memory_transactions; on gpu_sim
    /// instructions, memory_transactions, divergence
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    profile_counters: Option<Vec<Counter>>,
    /// Limits the passes, the timeline's included
    #[arg(long, value_name = "N")]
    profile_max_passes: Option<NonZeroUsize>,
    /// Writes each host's profile to a new run in this folder, for `xprof --logdir`
    #[arg(long, value_name = "DIR")]
    profile_dir: Option<PathBuf>,
    /// Writes the profile for XProf
    #[arg(long, alias = "xla_gpu_dump_xspace_to", value_name = "FILE.xplane.pb")]
    xspace_dump_to: Option<PathBuf>,
    /// Writes the timeline for Perfetto
    #[arg(long, value_name = "FILE.json")]
    trace_dump_to: Option<PathBuf>,
}

impl ProfileFlags {
    pub(crate) fn conflict(&self, file_count: usize) -> Option<&'static str> {
        (file_count > 1 && (self.xspace_dump_to.is_some() || self.trace_dump_to.is_some())).then_some(
            "--xspace_dump_to and --trace_dump_to take one module at a time, and --profile_dir takes several",
        )
    }

    /// `None` if nothing asks for a profile.
    pub(crate) fn options(&self) -> Option<ProfileOptions> {
        let has_file = self.profile_dir.is_some() || self.xspace_dump_to.is_some() || self.trace_dump_to.is_some();
        let options = match &self.profile_counters {
            Some(counters) => ProfileOptions::multipass().with_counters(counters.iter().copied()),
            None if self.multipass_profiling || self.profile_max_passes.is_some() => ProfileOptions::multipass(),
            None => has_file.then(ProfileOptions::default)?,
        };
        Some(self.profile_max_passes.into_iter().fold(options, ProfileOptions::with_max_passes))
    }

    pub(crate) fn add_to(&self, options: RunOptions) -> RunOptions {
        let options = self.options().into_iter().fold(options, RunOptions::with_profiling);
        let options = self.profile_dir.iter().fold(options, RunOptions::with_profile_dir);
        let options = self.xspace_dump_to.iter().fold(options, RunOptions::with_xspace_file);
        self.trace_dump_to.iter().fold(options, RunOptions::with_trace_file)
    }
}

pub(crate) fn write_profile(out: &mut dyn Write, outcome: Option<&Outcome>) -> io::Result<()> {
    let Some(outcome) = outcome else { return Ok(()) };
    outcome.profile().map_or(Ok(()), |profile| write!(out, "\n{profile}"))?;
    outcome.profile_files().iter().try_for_each(|path| writeln!(out, "wrote {}", path.display()))
}
