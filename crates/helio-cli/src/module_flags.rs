//! The flags that complete or change a module before it is compiled.

use anyhow::{Result, ensure};
use clap::Args;
use helio::{Module, Signature, SymbolicModule};

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Module")]
pub(crate) struct ModuleFlags {
    /// [default, or if negative: the module's]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = device_count)]
    num_replicas: Option<i64>,
    /// [default, or if negative: the module's]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = device_count)]
    num_partitions: Option<i64>,
    /// Says that the module is already the program of one partition
    #[arg(long)]
    is_spmd_partitioned_module: bool,
    /// If positive, every loop runs that many times, whatever its condition
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    while_execution_count: Option<i32>,
    /// Makes each infeed yield zeros, and each outfeed drop its operand [default in `run`: true, with a warning]
    #[arg(long)]
    remove_infeed_outfeed: Option<bool>,
    /// Makes up the values of each `constant({...})` [default in `run`: true, with a warning, unless it has arguments]
    #[arg(long)]
    fill_elided_constants: Option<bool>,
}

/// What is done, with a warning, unless a flag says otherwise.
#[derive(Clone, Copy, Default)]
pub(crate) struct Implied {
    pub(crate) remove_infeed_outfeed: bool,
    pub(crate) fill_elided_constants: bool,
}

fn device_count(text: &str) -> Result<i64, String> {
    match text.parse::<i64>() {
        Ok(0) => Err("there must be at least one".to_owned()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

fn is_allowed(flag: Option<bool>, is_implied: bool, warning: &str) -> bool {
    if flag.is_none() && is_implied {
        crate::note(format_args!("warning: {warning}"));
    }
    flag.unwrap_or(is_implied)
}

impl ModuleFlags {
    fn counts(&self) -> [Option<usize>; 2] {
        [self.num_replicas, self.num_partitions].map(|flag| usize::try_from(flag?).ok())
    }

    /// How many sets of arguments the module takes: one for each device, or for each replica if it is to be partitioned.
    pub(crate) fn argument_set_count(&self, module: &SymbolicModule) -> usize {
        let [replicas, partitions] = [0, 1].map(|at| self.counts()[at].unwrap_or(module.device_counts()[at]));
        if module.is_sharded() && !self.is_spmd_partitioned_module {
            replicas
        } else {
            replicas.saturating_mul(partitions)
        }
    }

    fn trip_count(&self) -> Option<u32> {
        u32::try_from(self.while_execution_count?).ok().filter(|&count| count > 0)
    }

    pub(crate) fn apply(&self, mut module: Module, implied: Implied) -> Result<Module> {
        let [replicas, partitions] = self.counts();
        if replicas.or(partitions).is_some() {
            module = module.with_device_counts(replicas, partitions)?;
        }
        if self.is_spmd_partitioned_module {
            module = module.assume_partitioned();
        }
        if module.has_elided_constants() {
            let warning = "the values of some constants are left out, and will be made up";
            ensure!(
                is_allowed(self.fill_elided_constants, implied.fill_elided_constants, warning),
                "the values of a constant are left out, as `constant({{...}})`; export the module with its large \
                 constants, or pass --fill_elided_constants to make them up"
            );
            module = module.fill_elided_constants()?;
        }
        if let Some(name) = module.find_infeed_or_outfeed() {
            let warning = "each infeed will yield zeros, and each outfeed will be dropped";
            ensure!(
                is_allowed(self.remove_infeed_outfeed, implied.remove_infeed_outfeed, warning),
                "{name}: `infeed` and `outfeed` are not supported; pass --remove_infeed_outfeed to do without them"
            );
            module = module.remove_infeed_outfeed()?;
        }
        Ok(self.trip_count().into_iter().try_fold(module, Module::with_while_execution_count)?)
    }

    /// An executable cannot be changed, so the flags must describe it as it is.
    pub(crate) fn check_executable(&self, signature: &Signature) -> Result<()> {
        let compiled = [("num_replicas", signature.num_replicas()), ("num_partitions", signature.num_partitions())];
        for (given, (flag, count)) in self.counts().into_iter().zip(compiled) {
            ensure!(given.is_none_or(|given| given == count), "the executable was compiled with --{flag}={count}");
        }
        ensure!(
            self.trip_count().is_none(),
            "--while_execution_count cannot change an executable; pass it to `helio compile`"
        );
        Ok(())
    }
}
