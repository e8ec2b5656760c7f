//! The flags of the compiler.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use helio::{Compiled, Module, Platform};

use crate::report::Preparation;

#[derive(Args)]
pub(crate) struct ThreadFlags {
    /// [default: the CPUs available to the process]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
}

impl ThreadFlags {
    pub(crate) fn start(&self) -> Result<()> {
        let threads =
            self.threads.map_or_else(|| std::thread::available_parallelism().map_or(1, usize::from), usize::from);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads);
        #[cfg(all(feature = "compiler", target_env = "gnu"))]
        let pool = {
            crate::heap::configure();
            crate::heap::start_huge_page();
            pool.start_handler(|_| crate::heap::start_huge_page())
        };
        pool.build_global().context("cannot start the threads")
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Preset {
    #[value(alias = "cpu_opt_preset_fast_runtime")]
    FastRuntime,
    #[value(alias = "cpu_opt_preset_fast_compile")]
    FastCompile,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LoggedPass {
    Fusion,
    Simplify,
}

#[derive(Args, Default, PartialEq)]
#[command(rename_all = "snake_case", next_help_heading = "Compiler")]
pub(crate) struct CompilerFlags {
    /// Supplies the defaults of the compiler's other flags [default: fast_runtime]
    #[arg(long, visible_alias = "xla_cpu_opt_preset", value_enum, ignore_case = true)]
    opt_preset: Option<Preset>,
    /// How hard LLVM's code generator works [default: 2, or 1 in fast_compile]
    #[arg(long, value_name = "0-3", value_parser = clap::value_parser!(u8).range(0..=3))]
    xla_backend_optimization_level: Option<u8>,
    /// Lets results depend on the CPU, for speed [default: true, or false in fast_compile]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    xla_cpu_enable_platform_dependent_math: Option<bool>,
    /// Fuses a large computation with many callers once, then inlines it [default: false, or true in fast_compile]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    flatten_after_fusion: Option<bool>,
    /// Lets arrays take over the memory of those no longer needed [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    buffer_reuse: Option<bool>,
    /// Stores constant weights in the order in which a CPU reads them fastest [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    weight_packing: Option<bool>,
    /// Compiles each instruction as it is written; lowering and fusion still run
    #[arg(long)]
    disable_all_hlo_passes: bool,
    /// The same as --disable_all_hlo_passes
    #[arg(long)]
    run_xla_backend_only: bool,
    /// Writes the program after each stage of compilation into this folder
    #[arg(long, value_name = "DIR")]
    pub(crate) xla_dump_to: Option<PathBuf>,
    /// Prints each decision of these passes, with its reason, on standard error
    #[arg(long, value_name = "LIST", value_enum, value_delimiter = ',')]
    log_passes: Vec<LoggedPass>,
    /// x86_64-unknown-linux-gnu or aarch64-unknown-linux-gnu [default: this machine's]
    #[arg(long, value_name = "TRIPLE")]
    target_triple: Option<String>,
    /// Such as x86-64-v3, znver4, neoverse-v2 or native [default: this machine's, or the baseline of --target_triple]
    #[arg(long, value_name = "CPU")]
    target_cpu: Option<String>,
    /// Changes to the CPU's features, such as +avx2,-fma
    #[arg(long, value_name = "LIST", allow_hyphen_values = true)]
    target_features: Option<String>,
    /// The GPU to compile for, such as sm_90 [default: sm_80]
    #[arg(long, value_name = "ARCH")]
    gpu_arch: Option<String>,
    /// Lets a GPU multiply f32 matrices in TF32, which keeps 10 bits of each mantissa
    #[arg(long)]
    allow_tf32: Option<bool>,
    /// Keeps executables in this folder, and reuses them. It must be trusted like a folder of shared libraries
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The size beyond which the cache drops the entries unused for longest [default: 4 GiB]
    #[arg(long, value_name = "N", requires = "cache_dir")]
    cache_max_bytes: Option<u64>,
}

impl CompilerFlags {
    /// `entry` is the module's number in a bundle, if it is for one.
    #[cfg(feature = "compiler")]
    pub(crate) fn compile(
        &self,
        module: Module,
        platform: Platform,
        entry: Option<usize>,
        preparation: &mut Preparation,
    ) -> Result<Compiled> {
        const DEFAULT_CACHE_BYTES: u64 = 4 << 30;
        self.start_log();
        let options = entry.into_iter().fold(self.options(platform), helio::CompileOptions::for_bundle_entry);
        let compiled = if let Some(folder) = &self.cache_dir {
            // SAFETY: to name the folder on the command line is to trust it.
            let cache = unsafe { helio::Cache::open(folder, self.cache_max_bytes.unwrap_or(DEFAULT_CACHE_BYTES))? };
            let (compiled, outcome) = preparation.timed(|_| cache.compile(module, &options))?;
            crate::note(format_args!("cache {outcome}"));
            preparation.cache_outcome = Some(outcome.to_string());
            compiled
        } else {
            preparation.timed(|_| helio::compile(module, &options))?
        };
        compiled.warnings().iter().for_each(|warning| crate::note(format_args!("warning: {warning}")));
        preparation.stages.extend(compiled.stage_times());
        Ok(compiled)
    }

    #[cfg(feature = "compiler")]
    fn start_log(&self) {
        use tracing_subscriber::filter::{LevelFilter, Targets};
        use tracing_subscriber::prelude::*;
        if self.log_passes.is_empty() {
            return;
        }
        let targets = self.log_passes.iter().map(|pass| match pass {
            LoggedPass::Fusion => ("helio::fusion", LevelFilter::DEBUG),
            LoggedPass::Simplify => ("helio::simplify", LevelFilter::DEBUG),
        });
        let lines = tracing_subscriber::fmt::layer().without_time().with_level(false).log_internal_errors(false);
        let filter: Targets = targets.collect();
        // This fails from the second file of a run on, when the same subscriber is already installed.
        let _ = tracing_subscriber::registry().with(lines.with_writer(std::io::stderr)).with(filter).try_init();
    }

    #[cfg(feature = "compiler")]
    fn options(&self, platform: Platform) -> helio::CompileOptions {
        use helio::{CodegenLevel, CompileOptions, OptPreset};
        let mut options = CompileOptions::new(match self.opt_preset {
            None | Some(Preset::FastRuntime) => OptPreset::FastRuntime,
            Some(Preset::FastCompile) => OptPreset::FastCompile,
        });
        options = options.with_platform(platform);
        options = options.with_simplification(!self.disable_all_hlo_passes && !self.run_xla_backend_only);
        options = self.gpu_arch.iter().fold(options, CompileOptions::with_gpu_arch);
        options = self.allow_tf32.into_iter().fold(options, CompileOptions::with_tf32);
        let levels = [CodegenLevel::O0, CodegenLevel::O1, CodegenLevel::O2, CodegenLevel::O3];
        let level = self.xla_backend_optimization_level.map(|level| levels[usize::from(level)]);
        options = level.into_iter().fold(options, CompileOptions::with_codegen_level);
        options = self
            .xla_cpu_enable_platform_dependent_math
            .into_iter()
            .fold(options, CompileOptions::with_platform_dependent_math);
        options = self.flatten_after_fusion.into_iter().fold(options, CompileOptions::with_flatten_after_fusion);
        options = self.buffer_reuse.into_iter().fold(options, CompileOptions::with_buffer_reuse);
        options = self.weight_packing.into_iter().fold(options, CompileOptions::with_weight_packing);
        let [triple, cpu, features] = [&self.target_triple, &self.target_cpu, &self.target_features]
            .map(|flag| flag.as_deref().unwrap_or_default());
        options = options.with_target(helio::TargetMachineOptions::new(triple, cpu, features));
        self.xla_dump_to.iter().fold(options, CompileOptions::with_dump_dir)
    }

    #[cfg(not(feature = "compiler"))]
    pub(crate) fn compile(&self, _: Module, _: Platform, _: Option<usize>, _: &mut Preparation) -> Result<Compiled> {
        anyhow::bail!("this build has no compiler; give it an executable, or use --device_type=interpreter")
    }
}
