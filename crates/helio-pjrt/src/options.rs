//! The options of a client, and those of one compilation.

use std::env;
use std::fmt::Display;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use helio::plugin::KernelCache;
use helio::{Cluster, CompileOptions, OptPreset};

use crate::abi::NamedValue;
use crate::error::{Error, Result};
use crate::hardware::Hardware;
use crate::wire;

/// Each device has memories and statistics, so their number is limited to what a mistake cannot exhaust.
const MAX_DEVICES: usize = 4096;

/// About what JAX spends in Python and C++ on a call of a compiled function, which is a few microseconds.
const CALL_OVERHEAD_INSTRUCTIONS: u32 = 40_000;

/// Whose handler serves a custom call that Helio has built in, if the client has registered one too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lapack {
    Helio,
    Registered,
}

pub(crate) struct ClientOptions {
    pub(crate) device_count: usize,
    pub(crate) hardware: Hardware,
    pub(crate) process_count: usize,
    pub(crate) process_index: usize,
    pub(crate) collective_timeout: Duration,
    pub(crate) threads: Option<NonZeroUsize>,
    pub(crate) memory_limit_bytes: Option<usize>,
    pub(crate) preset: OptPreset,
    pub(crate) lapack: Lapack,
    pub(crate) is_asynchronous: bool,
    pub(crate) is_interruptible: bool,
    dump_dir: Option<PathBuf>,
}

impl ClientOptions {
    /// An option that the client does not give is read from the environment: `opt_preset` from `HELIO_OPT_PRESET`.
    /// Unknown options are ignored, because clients pass the same ones to every plugin.
    pub(crate) fn read(given: &[NamedValue]) -> Result<Self> {
        let options = Options(given);
        let (process_index, process_count) =
            (options.parsed("node_id")?.unwrap_or(0), options.parsed("num_nodes")?.unwrap_or(1));
        if process_index >= process_count {
            return Err(Error::invalid(format!(
                "node_id is {process_index}, and must be below num_nodes, {process_count}"
            )));
        }
        let device_count = options.parsed("num_devices")?.unwrap_or(1);
        if !(1..=MAX_DEVICES).contains(&device_count) {
            return Err(Error::invalid(format!(
                "the number of devices must be from 1 to {MAX_DEVICES}, not {device_count}"
            )));
        }
        Ok(Self {
            device_count,
            hardware: options.parsed("device")?.unwrap_or_default(),
            process_count,
            process_index,
            collective_timeout: options.read("collective_timeout_sec", seconds)?.unwrap_or(Cluster::DEFAULT_TIMEOUT),
            threads: options.parsed("threads")?,
            memory_limit_bytes: options.parsed("memory_limit")?,
            preset: options.read("opt_preset", preset)?.unwrap_or_default(),
            lapack: options.read("lapack", lapack)?.unwrap_or(Lapack::Helio),
            is_asynchronous: options.parsed("asynchronous")?.unwrap_or(true),
            is_interruptible: options.parsed("interruptible")?.unwrap_or(false),
            dump_dir: options.parsed("dump_to")?,
        })
    }

    /// The options for one compilation, which JAX's `compiler_options` may override. Each dump gets a folder of its own,
    /// since many programs have the same name.
    pub(crate) fn for_compilation(
        &self,
        request: &wire::CompileOptions,
        cache: &KernelCache,
        number: u64,
    ) -> Result<CompileOptions> {
        let (mut chosen, mut dump_dir) = (self.preset, self.dump_dir.clone());
        for (name, value) in &request.overrides {
            let text = || {
                value
                    .text
                    .as_deref()
                    .ok_or_else(|| Error::invalid(format!("the compile option {name} must be a string")))
            };
            match name.as_str() {
                "helio_opt_preset" | "opt_preset" | "xla_cpu_opt_preset" => {
                    chosen = preset(text()?)
                        .map_err(|cause| Error::invalid(format!("the compile option {name}: {cause}")))?
                }
                "helio_dump_to" | "xla_dump_to" => dump_dir = Some(text()?.into()),
                // XLA's other flags tune XLA, and a program that sets them should still run.
                _ if name.starts_with("xla_") => {}
                _ => return Err(Error::invalid(format!("No such compile option: '{}'", name.escape_debug()))),
            }
        }
        let options =
            CompileOptions::new(chosen).with_kernel_cache(cache.clone()).with_call_overhead(CALL_OVERHEAD_INSTRUCTIONS);
        let options = options.with_platform(self.hardware.platform());
        Ok(match dump_dir {
            Some(dir) => options.with_dump_dir(dir.join(format!("module_{number:04}"))),
            None => options,
        })
    }
}

struct Options<'a>(&'a [NamedValue]);

impl Options<'_> {
    fn read<T, E: Display>(&self, name: &str, parse: fn(&str) -> std::result::Result<T, E>) -> Result<Option<T>> {
        let variable = format!("HELIO_{}", name.to_uppercase());
        let (source, text) = match self.0.iter().find(|option| option.name().is_ok_and(|given| given == name)) {
            Some(option) => (format!("the option {name}"), option.to_text()?),
            None => match env::var_os(&variable).filter(|text| !text.is_empty()) {
                Some(text) => (variable, text.to_string_lossy().into_owned()),
                None => return Ok(None),
            },
        };
        parse(&text).map(Some).map_err(|cause| Error::invalid(format!("{source} is {text:?}: {cause}")))
    }

    fn parsed<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        self.read(name, T::from_str)
    }
}

fn preset(name: &str) -> std::result::Result<OptPreset, &'static str> {
    match name.to_lowercase().trim_start_matches("cpu_opt_preset_") {
        "fast_runtime" => Ok(OptPreset::FastRuntime),
        "fast_compile" => Ok(OptPreset::FastCompile),
        _ => Err("the presets are fast_runtime and fast_compile"),
    }
}

fn seconds(text: &str) -> std::result::Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("expected a positive number of seconds")
}

fn lapack(name: &str) -> std::result::Result<Lapack, &'static str> {
    match name {
        "helio" => Ok(Lapack::Helio),
        "jaxlib" => Ok(Lapack::Registered),
        _ => Err("the choices are helio and jaxlib"),
    }
}
