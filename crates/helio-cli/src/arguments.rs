//! Where the arguments of a run come from.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use helio::runner::{self, ArgumentMode, Arguments};
use helio::{Buffer, Dimension, Parameters, Signature, Wanted};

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
    pub(crate) fn read(&self, parameters: Parameters, device_count: usize) -> Result<Vec<Buffer>> {
        let arrays = with_device_axis(parameters, device_count, |all| arrays::read(&self.inputs, all, Wanted::All))?;
        Ok(arrays.into_iter().flatten().collect())
    }

    /// Reads only what `devices` need of the whole arrays in the files.
    pub(crate) fn read_shares(&self, signature: &Signature, devices: Range<usize>) -> Result<Arguments> {
        let (whole, mut lists) = (signature.whole(), Vec::from_iter((0..signature.device_count()).map(|_| Vec::new())));
        let mut take_shares = |parameter: usize, bytes: &[u8]| {
            for device in devices.clone() {
                lists[device].push(arrays::without_spare_bits(runner::share(signature, parameter, device, bytes)?));
            }
            Ok(())
        };
        let visit = |all: &Parameters| arrays::visit_mapped(&self.inputs, all, &mut take_shares);
        with_device_axis(Parameters::of(&whole), whole.device_count(), visit)?;
        Ok(Arguments::PerDevice(lists))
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

fn with_device_axis<T>(
    mut parameters: Parameters,
    count: usize,
    read: impl FnOnce(&Parameters) -> Result<T>,
) -> Result<T> {
    if count == 1 {
        return read(&parameters);
    }
    parameters.0.iter_mut().for_each(|parameter| parameter.dims.insert(0, Dimension::Fixed(count)));
    read(&parameters).with_context(|| format!("with a leading axis for the {count} devices"))
}
