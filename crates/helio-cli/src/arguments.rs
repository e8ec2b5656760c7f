//! Where the arguments of a run come from.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use helio::runner::{ArgumentMode, Arguments};
use helio::{Buffer, Dimension, Parameters, Wanted};

use crate::arrays;

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    /// Floats uniform in [-0.1, 0.2), integers from 0 to 7; each device has its own
    #[value(name = "use_random_inputs")]
    Random,
    /// The same, with one set for all devices
    #[value(name = "use_shared_random_inputs")]
    SharedRandom,
    /// Floats from the standard normal distribution, integers from 0 to 7
    #[value(name = "use_random_normal_inputs")]
    RandomNormal,
    /// The device's id; `pred` is true for even ids
    #[value(name = "use_device_id_as_input")]
    DeviceId,
    /// Zeros
    #[value(name = "use_zeros_as_input", alias = "uninitialized")]
    Zeros,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Arguments")]
pub(crate) struct ArgumentFlags {
    /// An .npz, .npy or .safetensors file, whose arrays go by name or as arr_N; repeat the flag for several
    #[arg(long, value_name = "FILE")]
    inputs: Vec<PathBuf>,
    /// How to make up the arguments without --inputs
    #[arg(long, value_enum, value_name = "MODE", default_value = "use_random_inputs")]
    hlo_argument_mode: Mode,
    /// Seeds the two uniform modes
    #[arg(long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    random_seed: i64,
}

impl ArgumentFlags {
    pub(crate) fn are_given(&self) -> bool {
        !self.inputs.is_empty()
    }

    /// Reads the files. With several devices, each array has a leading axis for them.
    pub(crate) fn read(&self, mut parameters: Parameters, device_count: usize) -> Result<Vec<Buffer>> {
        if device_count > 1 {
            parameters.0.iter_mut().for_each(|parameter| parameter.dims.insert(0, Dimension::Fixed(device_count)));
        }
        let arrays = arrays::read(&self.inputs, &parameters, Wanted::All);
        let arrays = match device_count {
            1 => arrays?,
            count => arrays.with_context(|| format!("with a leading axis for the {count} devices"))?,
        };
        Ok(arrays.into_iter().flatten().collect())
    }

    /// The arguments of a run without files. `saved` are those of each device in a snapshot.
    pub(crate) fn without_files(&self, saved: Vec<Vec<Buffer>>) -> Arguments {
        if !saved.is_empty() {
            return Arguments::PerDevice(saved);
        }
        let seed = self.random_seed as u64;
        Arguments::MadeUp(match self.hlo_argument_mode {
            Mode::Random => ArgumentMode::Random { seed },
            Mode::SharedRandom => ArgumentMode::SharedRandom { seed },
            // As in XLA, --random_seed does not apply.
            Mode::RandomNormal => ArgumentMode::RandomNormal { seed: u64::MAX },
            Mode::DeviceId => ArgumentMode::DeviceId,
            Mode::Zeros => ArgumentMode::Zeros,
        })
    }
}
