//! `helio run`.

use std::mem;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum, value_parser};
use helio::profiling::ProfileError;
use helio::runner::{Arguments, DeviceType, Event, PjrtPlugin, ProfileTable, Program, RunOptions};
use helio::{ArrayShape, Buffer, Cluster, Parameters, Platform};

use crate::arguments::ArgumentFlags;
use crate::binding::{self, BindingFlags};
use crate::cluster::ClusterFlags;
use crate::compiler::{CompilerFlags, ThreadFlags};
use crate::input::{self, Input};
use crate::module_flags::{Implied, ModuleFlags};
use crate::profile_flags::ProfileFlags;
use crate::progress::{Label, Progress};
use crate::report::{Identity, Preparation};
use crate::run_output::{Finished, OutputFlags, log_arrays};

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Device {
    Host,
    Gpu,
    GpuSim,
    Interpreter,
    Tpu,
}

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub(crate) struct Flags {
    /// Modules or executables, which run in order
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// [default: what the file's contents show]
    #[arg(long, value_enum, value_name = "FORMAT")]
    input_format: Option<input::Format>,
    /// What runs the modules [default: an executable's own platform, else host]
    #[arg(long, value_enum, ignore_case = true)]
    device_type: Option<Device>,
    /// Compiles and runs through this PJRT plugin, on its devices
    #[arg(long, value_name = "LIBRARY")]
    pjrt_plugin: Option<PathBuf>,
    /// How often to run, each time with the same arguments
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    num_repeats: u32,
    /// Compiles and loads, but allocates and runs nothing
    #[arg(long)]
    compile_only: bool,
    /// If false, the same as --compile_only [default: true]
    #[arg(long)]
    run: Option<bool>,
    /// Runs at least twice, and fails if the results differ, naming the first instruction whose output does
    #[arg(long)]
    check_determinism: bool,
    #[command(flatten)]
    threads: ThreadFlags,
    #[command(flatten)]
    arguments: ArgumentFlags,
    #[command(flatten)]
    binding: BindingFlags,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    profile: ProfileFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten)]
    module: ModuleFlags,
    #[command(flatten)]
    compiler: CompilerFlags,
}

impl Flags {
    /// Why the flags cannot be used together, if so.
    pub(crate) fn conflict(&self) -> Option<&'static str> {
        if self.pjrt_plugin.is_some() && !matches!(self.device_type, None | Some(Device::Tpu)) {
            return Some("--pjrt_plugin runs on the plugin's devices, and cannot be used with this --device_type");
        }
        self.output.conflict(self.files.len()).or(self.profile.conflict(self.files.len()))
    }

    /// Loads the plugin that the flags ask for, if they do.
    fn plugin(&self) -> Result<Option<PjrtPlugin>> {
        let (library, platform) = match (&self.pjrt_plugin, self.device_type) {
            // A bare name would be looked up on the library path, and miss a file in this folder.
            (Some(library), _) if library.is_file() => (Path::new(".").join(library), library.display().to_string()),
            (Some(library), _) => (library.clone(), library.display().to_string()),
            (None, Some(Device::Tpu)) => (PjrtPlugin::tpu_library(), "tpu".to_owned()),
            (None, _) => return Ok(None),
        };
        // Loading a plugin may take a device from other processes, so this is refused first.
        if let Some(options) = self.profile.options().filter(|options| options.is_multipass()) {
            let refusal = ProfileError::unsupported_platform(&platform, &options);
            bail!("{refusal}: a PJRT plugin records one pass, which --profile_dir writes");
        }
        if self.compiler != CompilerFlags::default() {
            crate::note("warning: the compiler's flags have no effect on a PJRT plugin");
        }
        // SAFETY: to name a library or a device on the command line is to trust it, as with any program.
        let plugin = unsafe { PjrtPlugin::load(library) };
        Ok(Some(match self.pjrt_plugin {
            Some(_) => plugin?,
            None => plugin.context("a TPU needs libtpu, from `pip install libtpu` or at TPU_LIBRARY_PATH")?,
        }))
    }

    /// `None` is the interpreter, or a plugin.
    fn device_type(&self, input: &Input) -> Option<DeviceType> {
        let is_for_gpu = matches!(input, Input::Executable(compiled) if compiled.platform() == Platform::Gpu);
        match self.device_type.unwrap_or(if is_for_gpu { Device::Gpu } else { Device::Host }) {
            Device::Host => Some(DeviceType::Host),
            Device::Gpu => Some(DeviceType::Gpu),
            Device::GpuSim => Some(DeviceType::SimulatedGpu),
            Device::Interpreter | Device::Tpu => None,
        }
    }

    /// Turns a program of many shapes into a module or an executable. Also returns the arguments if it had to read them.
    fn choose_shapes(
        &self,
        path: &Path,
        input: Input,
        preparation: &mut Preparation,
    ) -> Result<(Input, Option<Vec<Buffer>>)> {
        let (parameters, device_count) = match &input {
            Input::Symbolic(module) => (module.parameters(), self.module.argument_set_count(module)),
            Input::Bundle(bundle) => (bundle.parameters(), bundle.first().signature().whole().device_count()),
            Input::Module(..) | Input::Executable(_) => return Ok((input, None)),
        };
        let uses_arguments = self.arguments.are_given() && !self.binding.has_sizes();
        let arguments = uses_arguments.then(|| self.arguments.read(parameters, device_count)).transpose()?;
        let of_one_device = |array: &Buffer| {
            ArrayShape::new(array.shape().element_type(), &array.shape().dims()[usize::from(device_count > 1)..])
        };
        let shapes: Option<Vec<_>> = arguments.as_ref().map(|arrays| arrays.iter().map(of_one_device).collect());
        let (in_file, located) = (|| path.display().to_string(), |error| input::located(path, &error));
        let chosen = preparation.stage("specialize", || match (input, shapes) {
            (Input::Symbolic(module), shapes) => {
                let specialized = match shapes {
                    Some(shapes) => module.specialize_for(&shapes),
                    None => {
                        self.binding.all_sizes(module.variables(), ", or --inputs").with_context(in_file)?;
                        module.specialize(&self.binding.sizes()?)
                    }
                };
                Ok(Input::Module(specialized.map_err(located)?, Vec::new()))
            }
            (Input::Bundle(bundle), shapes) => {
                let entry = match shapes {
                    Some(shapes) => bundle.entry_for(&shapes).map_err(located)?,
                    None => self.binding.entry(&bundle).with_context(in_file)?,
                };
                if !uses_arguments {
                    crate::note(format_args!("running the entry for {}", binding::describe(entry.sizes())));
                }
                Ok(Input::Executable(entry.compiled().map_err(located)?.into()))
            }
            (input, _) => anyhow::Ok(input),
        })?;
        Ok((chosen, arguments))
    }

    fn load<'a>(
        &self,
        input: Input,
        implied: Implied,
        (cluster, plugin): (&'a Cluster, Option<&PjrtPlugin>),
        preparation: &mut Preparation,
        label: &Label,
    ) -> Result<(Program<'a>, Identity)> {
        let (device_type, custom_calls) = (
            self.device_type(&input),
            preparation.timed(|_| crate::callbacks::custom_calls(!self.output.uses_stdout())),
        );
        let (compiled, device_type) = match (input, device_type) {
            (Input::Executable(_), _) if plugin.is_some() => bail!("a PJRT plugin runs modules, not executables"),
            (Input::Executable(_), None) => bail!("the interpreter runs modules, not executables"),
            (Input::Executable(compiled), Some(device_type)) => {
                self.module.check_executable(compiled.signature())?;
                if self.compiler != CompilerFlags::default() {
                    crate::note("warning: the compiler's flags have no effect on an executable");
                }
                preparation.was_serialized = true;
                (*compiled, device_type)
            }
            (Input::Module(module, _), device_type) => {
                let module = preparation.timed(|_| self.module.apply(module, implied))?;
                if let Some(plugin) = plugin {
                    label.set("compiling".to_owned());
                    return Ok((Program::through_plugin(&module, plugin, cluster)?, Identity::of_module(&module)));
                }
                let Some(device_type) = device_type else {
                    let identity = Identity::of_module(&module);
                    return Ok((Program::interpret(module, &custom_calls, cluster)?, identity));
                };
                label.set("compiling".to_owned());
                (self.compiler.compile(module, device_type.platform(), None, preparation)?, device_type)
            }
            (Input::Symbolic(_) | Input::Bundle(_), _) => unreachable!("the shapes have been chosen"),
        };
        label.set("loading".to_owned());
        let identity = Identity::of_executable(&compiled);
        Ok((Program::load(compiled, device_type, &custom_calls, cluster)?, identity))
    }

    fn options(&self, label: Label) -> RunOptions {
        let logs = self.output.log_output;
        let options = self.profile.add_to(self.output.options()).with_repeats(self.num_repeats as usize);
        options.with_determinism_check(self.check_determinism).with_listener(move |event| match event {
            Event::Arguments { device, arrays, .. } if logs => log_arrays(device, "argument", arrays),
            Event::Repeat { repeat, count, .. } => label.set(format!("running repeat {} of {count}", repeat + 1)),
            Event::ProfilePass { pass, .. } => label.set(format!("profiling, pass {pass}")),
            Event::Notice { text, .. } => crate::note(text),
            _ => {}
        })
    }
}

pub(crate) fn run(mut flags: Flags) -> Result<()> {
    let cluster = flags.cluster.join()?;
    if cluster.rank() > 0 {
        // All ranks would write the same files.
        flags.compiler.xla_dump_to = None;
    }
    run_files(&flags, &cluster).inspect_err(|error| cluster.fail(crate::describe(error)))
}

fn run_files(flags: &Flags, cluster: &Cluster) -> Result<()> {
    flags.cluster.check(cluster)?;
    let plugin = flags.plugin()?;
    if flags.profile.options().is_some() && !runs(flags) {
        crate::note("warning: nothing runs, so there is no profile");
    }
    if !runs(flags) && flags.output.outputs.is_some() {
        crate::note("warning: nothing runs, so --outputs is not written");
    }
    cluster
        .agree("count of files", format!("{} to {}", flags.files.len(), if runs(flags) { "run" } else { "compile" }))?;
    flags.threads.start()?;
    let mut table = ProfileTable::default();
    // The times of the files that ran are kept even if a later one fails.
    let outcome = flags.files.iter().try_for_each(|path| run_file(path, flags, (cluster, plugin.as_ref()), &mut table));
    if let Some(stem) = &flags.output.append_profile_to_csv_file {
        table.append_to(stem, cluster)?;
    }
    outcome?;
    // A rank succeeds only if all have written their files.
    cluster.any("the end of the run", false)?;
    Ok(())
}

fn runs(flags: &Flags) -> bool {
    !flags.compile_only && flags.run != Some(false)
}

fn run_file(
    path: &Path,
    flags: &Flags,
    (cluster, plugin): (&Cluster, Option<&PjrtPlugin>),
    table: &mut ProfileTable,
) -> Result<()> {
    flags.output.announce(if runs(flags) { "Running" } else { "Compiling" }, path, cluster.rank())?;
    let (in_file, mut preparation) = (|| path.display().to_string(), Preparation::default());
    let progress = Progress::start("reading");
    let input = preparation.stage("read", || input::read(path, flags.input_format))?;
    let input = flags.binding.apply(input, &mut preparation).with_context(in_file)?;
    let (mut input, read_arguments) = flags.choose_shapes(path, input, &mut preparation)?;
    let saved_arguments = if let Input::Module(_, arguments) = &mut input { mem::take(arguments) } else { Vec::new() };
    let has_arguments = flags.arguments.are_given() || !saved_arguments.is_empty();
    let implied = Implied { remove_infeed_outfeed: true, fill_elided_constants: !has_arguments };
    let loaded = flags.load(input, implied, (cluster, plugin), &mut preparation, &progress.label());
    let (program, identity) = loaded.with_context(in_file)?;
    preparation.add_stage("load", program.load_time());

    let mut outcome = None;
    if runs(flags) {
        progress.label().set("preparing the arguments".to_owned());
        let signature = program.signature();
        let arguments = match read_arguments {
            Some(arrays) => Arguments::Stacked(arrays),
            None if flags.arguments.are_given() && signature.tiles().is_some() && cluster.size() > 1 => {
                flags.arguments.read_shares(signature, cluster.local_devices(signature.device_count())?)?
            }
            None if flags.arguments.are_given() => {
                let whole = signature.whole();
                Arguments::Stacked(flags.arguments.read(Parameters::of(&whole), whole.device_count())?)
            }
            None => flags.arguments.without_files(saved_arguments),
        };
        let ran = program.run(arguments, &flags.options(progress.label())).with_context(in_file)?;
        table.add(path, ran.run_times());
        outcome = Some(ran);
    }
    drop(progress);
    let (identity, preparation, program) = (&identity, &preparation, &program);
    flags.output.write(&Finished { path, identity, preparation, program, outcome: outcome.as_ref() }, cluster.rank())
}
