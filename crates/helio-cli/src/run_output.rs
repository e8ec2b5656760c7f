//! What `helio run` prints and writes.

use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueEnum};
use helio::Buffer;
use helio::runner::{self, Outcome, OutputMode, Program, RunOptions};

use crate::profile_flags::write_profile;
use crate::report::{self, Identity, Preparation, milliseconds};
use crate::{arrays, output, progress, summary};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    #[value(name = "return_outputs")]
    All,
    #[value(name = "return_device_0_outputs")]
    First,
    #[value(name = "not_return_outputs")]
    Nothing,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Output")]
pub(crate) struct OutputFlags {
    /// Writes the results of the last repeat, and prints no summary
    #[arg(long, value_name = "FILE.npz")]
    pub(crate) outputs: Option<PathBuf>,
    /// Writes times, sizes and fingerprints
    #[arg(long, value_name = "FILE.json")]
    report: Option<PathBuf>,
    /// Whose results reach the host
    #[arg(long, value_enum, value_name = "MODE", default_value = "return_outputs")]
    output_mode: Mode,
    /// Prints the arguments and the results on standard error
    #[arg(long)]
    pub(crate) log_output: bool,
    /// Writes each result as text, to NAME.task_T.device_D.literal_L.txt
    #[arg(long, value_name = "NAME.txt")]
    dump_output_literal_to: Option<PathBuf>,
    /// Writes a hash of every thunk's output in the last repeat, for `helio diff`
    #[arg(long, value_name = "FILE")]
    dump_value_hashes: Option<PathBuf>,
    /// Prints the time of each repeat as XLA's runner does, and the summary on standard error
    #[arg(long)]
    profile_execution: bool,
    /// With --profile_execution, appends the mean time of each file to NAME.csv
    #[arg(long, value_name = "NAME")]
    pub(crate) append_profile_to_csv_file: Option<PathBuf>,
}

/// All that is known of one file.
pub(crate) struct Finished<'a> {
    pub(crate) path: &'a Path,
    pub(crate) identity: &'a Identity,
    pub(crate) preparation: &'a Preparation,
    pub(crate) program: &'a Program<'a>,
    /// Absent if nothing ran.
    pub(crate) outcome: Option<&'a Outcome>,
}

impl OutputFlags {
    /// Why the flags cannot be used together, if so.
    pub(crate) fn conflict(&self, file_count: usize) -> Option<&'static str> {
        let files = [&self.outputs, &self.report, &self.dump_output_literal_to, &self.dump_value_hashes];
        if file_count > 1 && files.iter().any(|file| file.is_some()) {
            Some("--outputs, --report, --dump_output_literal_to and --dump_value_hashes take one module at a time")
        } else if self.dump_output_literal_to.as_ref().is_some_and(|path| path.extension() != Some("txt".as_ref())) {
            Some("the name given to --dump_output_literal_to must end in .txt")
        } else if self.output_mode == Mode::Nothing && self.outputs.is_some() {
            Some("--outputs needs results, and --output_mode=not_return_outputs returns none")
        } else if self.append_profile_to_csv_file.is_some() && !self.profile_execution {
            Some("--append_profile_to_csv_file needs --profile_execution")
        } else {
            None
        }
    }

    pub(crate) fn options(&self) -> RunOptions {
        RunOptions::default().with_value_hashes(self.dump_value_hashes.is_some()).with_output_mode(
            match self.output_mode {
                Mode::All => OutputMode::AllDevices,
                Mode::First => OutputMode::FirstDevice,
                Mode::Nothing => OutputMode::Nothing,
            },
        )
    }

    /// Whether one of the files is standard output, which nothing else must then write to.
    pub(crate) fn uses_stdout(&self) -> bool {
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let files = [&self.outputs, &self.report, &self.dump_value_hashes].into_iter().flatten();
        files.filter_map(|path| identity(path)).any(|file| Some(file) == identity(Path::new("/dev/stdout")))
    }

    /// The line with which XLA's runner starts each file. With --outputs, standard output may be the results.
    pub(crate) fn announce(&self, verb: &str, path: &Path, rank: usize) -> io::Result<()> {
        if self.profile_execution || (rank == 0 && self.outputs.is_none()) {
            writeln!(output::stdout(), "\n** {verb} {} **", path.display())?;
        }
        Ok(())
    }

    pub(crate) fn write(&self, finished: &Finished, rank: usize) -> Result<()> {
        if let Some(outcome) = finished.outcome {
            self.write_for_process(finished.path, outcome)?;
        }
        if rank == 0 { self.write_for_cluster(finished) } else { Ok(()) }
    }

    fn write_for_process(&self, path: &Path, outcome: &Outcome) -> Result<()> {
        if self.profile_execution {
            for (repeat, time) in outcome.run_times().iter().enumerate() {
                let (file, nanoseconds) = (path.display(), time.as_nanos());
                writeln!(output::stdout(), "## Execution time, file={file} repeat={repeat} duration={nanoseconds}ns")?;
            }
        }
        if self.log_output {
            outcome.local_results().for_each(|(device, results)| log_arrays(device, "result", results));
        }
        for (path, result) in self.dump_output_literal_to.iter().flat_map(|path| outcome.literal_files(path)) {
            output::write_file(&path, |file| Ok(write!(file, "{}", runner::literal(result))?))?;
        }
        Ok(())
    }

    fn write_for_cluster(&self, finished: &Finished) -> Result<()> {
        let &Finished { identity, preparation, program, outcome, .. } = finished;
        let results = outcome.and_then(Outcome::results);
        let run_ms: Vec<f64> = outcome.into_iter().flat_map(Outcome::run_times).copied().map(milliseconds).collect();
        if let (Some(path), Some(results)) = (&self.outputs, results) {
            output::write_file(path, |file| arrays::write_npz(file, results))?;
            if preparation.was_serialized {
                identity.write(&mut output::stderr())?;
            }
            write_profile(&mut output::stderr(), outcome)?;
        } else {
            let mut out: Box<dyn Write> =
                if self.profile_execution { Box::new(output::stderr()) } else { Box::new(output::stdout()) };
            identity.write(&mut out)?;
            preparation.write(&mut out)?;
            summary::write(&mut out, &run_ms, program.signature(), results.unwrap_or_default())?;
            write_profile(&mut out, outcome)?;
        }
        if let (Some(path), Some(hashes)) = (&self.dump_value_hashes, outcome.and_then(Outcome::value_hashes)) {
            output::write_file(path, |file| Ok(write!(file, "{hashes}")?))?;
        }
        let Some(path) = &self.report else { return Ok(()) };
        let mut report = preparation.to_json(identity);
        report["run_ms"] = run_ms.into();
        report["temp_bytes"] = program.temp_bytes().into();
        if let Some(results) = results {
            report["results_fingerprint"] = helio::results_fingerprint(results).to_string().into();
        }
        report::write_file(path, &report)
    }
}

pub(crate) fn log_arrays(device: usize, role: &str, arrays: &[Buffer]) {
    let mut out = BufWriter::new(io::stderr().lock());
    for (position, array) in arrays.iter().enumerate() {
        // With standard error closed there is nobody left to tell.
        let _ = writeln!(out, "{}device {device}, {role} {position}: {}", progress::eraser(), runner::literal(array));
    }
}
