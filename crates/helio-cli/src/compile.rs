//! `helio compile`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use helio::Bundle;

use crate::binding::BindingFlags;
use crate::compiler::{CompilerFlags, ThreadFlags};
use crate::input::{self, Input};
use crate::module_flags::{Implied, ModuleFlags};
use crate::output;
use crate::progress::Progress;
use crate::report::{self, Identity, Preparation};

#[derive(Clone, Copy, ValueEnum)]
enum Platform {
    Cpu,
    Gpu,
    #[value(hide = true)]
    Tpu,
}

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub(crate) struct Flags {
    /// The module
    #[arg(long, value_name = "FILE")]
    module_file: PathBuf,
    /// Where to write the executable
    #[arg(long, value_name = "FILE")]
    output_file: PathBuf,
    /// What will run it
    #[arg(long, value_enum, ignore_case = true, default_value = "cpu")]
    platform: Platform,
    /// [default: what the file's contents show]
    #[arg(long, value_enum, value_name = "FORMAT")]
    input_format: Option<input::Format>,
    /// Writes times and fingerprints
    #[arg(long, value_name = "FILE.json")]
    report: Option<PathBuf>,
    #[command(flatten)]
    threads: ThreadFlags,
    #[command(flatten)]
    binding: BindingFlags,
    #[command(flatten)]
    module: ModuleFlags,
    #[command(flatten)]
    compiler: CompilerFlags,
}

pub(crate) fn compile(flags: &Flags) -> Result<()> {
    let platform = match flags.platform {
        Platform::Cpu => helio::Platform::Cpu,
        Platform::Gpu => helio::Platform::Gpu,
        Platform::Tpu => bail!("--platform=tpu: only libtpu compiles for a TPU; use `helio run --device_type=tpu`"),
    };
    flags.threads.start()?;
    let progress = Progress::start("compiling");
    let (name, mut preparation) = (flags.module_file.display(), Preparation::default());
    let input = preparation.stage("read", || input::read(&flags.module_file, flags.input_format))?;
    ensure!(matches!(input, Input::Module(..) | Input::Symbolic(_)), "{name} is already an executable");
    let input = flags.binding.apply(input, &mut preparation).with_context(|| name.to_string())?;
    let mut compile = |entry, module| {
        let module = preparation.timed(|_| flags.module.apply(module, Implied::default()))?;
        flags.compiler.compile(module, platform, entry, &mut preparation)
    };
    let identity = match input {
        Input::Symbolic(module) => {
            let sizes = flags.binding.all_sizes(module.variables(), "").with_context(|| name.to_string())?;
            let bundle = Bundle::build(&module, &sizes, |entry, module| {
                progress.label().set(format!("compiling entry {}", entry + 1));
                compile(Some(entry), module)
            });
            let bundle = bundle.with_context(|| name.to_string())?;
            drop(progress);
            preparation.stage("write", || output::write_file(&flags.output_file, |file| Ok(bundle.write_to(file)?)))?;
            Identity::of_bundle(&bundle)?
        }
        Input::Module(module, _) => {
            let compiled = compile(None, module).with_context(|| name.to_string())?;
            drop(progress);
            preparation
                .stage("write", || output::write_file(&flags.output_file, |file| Ok(compiled.write_to(file)?)))?;
            Identity::of_executable(&compiled)
        }
        Input::Executable(_) | Input::Bundle(_) => unreachable!("executables were refused above"),
    };
    // Standard output may be the executable.
    identity.write(&mut output::stderr())?;
    flags.report.iter().try_for_each(|path| report::write_file(path, &preparation.to_json(&identity)))
}
