//! Where each device's arguments come from.

use std::f64::consts::TAU;
use std::ops::Range;

use fastrand::Rng;
use hlo_ir::sharding::Tiles;

use super::{device_axis, failed};
use crate::sharded::cut_tile;
use crate::{ArrayShape, Buffer, ElementType, Error, ErrorKind, Signature};

/// Where each device's arguments come from.
#[derive(Debug)]
#[non_exhaustive]
pub enum Arguments {
    /// The runner makes them up.
    MadeUp(ArgumentMode),
    /// The arrays of all devices, shaped as [`Program::stacked_parameters`](super::Program::stacked_parameters) says.
    Stacked(Vec<Buffer>),
    /// A list of arrays for each device of the cluster, or one list for all of them. If Helio has partitioned the module,
    /// a single list has the whole arrays.
    PerDevice(Vec<Vec<Buffer>>),
}

/// How to make up arguments. A device gets the same ones in whichever process it runs. Random integers are from 0 to 7.
///
/// If Helio has partitioned the module, these describe the whole arrays, with the replica in place of the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ArgumentMode {
    /// Floats are uniform in [-0.1, 0.2), and differ between devices.
    Random {
        /// The same seed gives the same arguments.
        seed: u64,
    },
    /// Every device gets what [`Random`](Self::Random) gives the first.
    SharedRandom {
        /// The same seed gives the same arguments.
        seed: u64,
    },
    /// Floats are from the standard normal distribution, and differ between devices.
    RandomNormal {
        /// The same seed gives the same arguments.
        seed: u64,
    },
    /// Every element is the device's id, and a `pred` is true for even ids.
    DeviceId,
    /// Every byte is zero.
    Zeros,
}

impl Arguments {
    /// One list of arrays for each of `devices`.
    pub(super) fn distribute(self, signature: &Signature, devices: Range<usize>) -> Result<Vec<Vec<Buffer>>, Error> {
        let count = signature.device_count();
        match self {
            Self::MadeUp(mode) if let Some(tiles) = signature.tiles() => mode.make_tiles(&tiles.parameters, devices),
            Self::MadeUp(mode) => devices.map(|device| mode.make(signature.parameters(), device)).collect(),
            Self::Stacked(arrays) if count == 1 => Ok(vec![arrays]),
            Self::Stacked(arrays) => device_axis::split(arrays, signature, devices),
            Self::PerDevice(mut lists) if lists.len() == count => Ok(lists.drain(devices).collect()),
            Self::PerDevice(mut lists) if lists.len() == 1 && signature.tiles().is_some() => {
                device_axis::split(lists.remove(0), signature, devices)
            }
            Self::PerDevice(lists) if lists.len() == 1 => {
                devices.map(|_| lists[0].iter().map(|array| array.try_clone().map_err(failed)).collect()).collect()
            }
            Self::PerDevice(lists) => Err(Error::new(
                ErrorKind::Execution,
                format!(
                    "there are arguments for {} devices, but num_replicas times num_partitions is {count}",
                    lists.len()
                ),
            )),
        }
    }
}

impl ArgumentMode {
    fn make(self, parameters: &[ArrayShape], device: usize) -> Result<Vec<Buffer>, Error> {
        let mut rng = self.rng(device);
        parameters.iter().map(|shape| self.array(shape, device, &mut rng)).collect()
    }

    /// Makes one whole array at a time, so the values do not depend on the shardings.
    fn make_tiles(self, parameters: &[Tiles], devices: Range<usize>) -> Result<Vec<Vec<Buffer>>, Error> {
        let partitions = parameters.first().map_or(1, |tiles| tiles.of_partitions().len());
        let mut lists: Vec<_> = devices.map(|device| (device, Vec::new())).collect();
        for of_replica in lists.chunk_by_mut(|a, b| a.0 / partitions == b.0 / partitions) {
            let replica = of_replica[0].0 / partitions;
            let mut rng = self.rng(replica);
            for tiles in parameters {
                let whole = self.array(tiles.whole(), replica, &mut rng)?;
                for (device, list) in &mut *of_replica {
                    list.push(cut_tile(tiles, *device % partitions, whole.as_bytes()).map_err(failed)?);
                }
            }
        }
        Ok(lists.into_iter().map(|(_, list)| list).collect())
    }

    fn rng(self, device: usize) -> Rng {
        // An odd multiplier puts the devices' streams far apart, so that neighbouring seeds do not share any.
        let stream = (device as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Rng::with_seed(match self {
            Self::Random { seed } | Self::RandomNormal { seed } => seed ^ stream,
            Self::SharedRandom { seed } => seed,
            Self::DeviceId | Self::Zeros => 0,
        })
    }

    fn array(self, shape: &ArrayShape, device: usize, rng: &mut Rng) -> Result<Buffer, Error> {
        let (mut buffer, part) = (Buffer::zeroed(shape.clone()).map_err(failed)?, shape.element_type().real_type());
        // Zeros are written too: pages that were never touched are all the same page, which would flatter the timings.
        for (position, bytes) in buffer.as_bytes_mut().chunks_exact_mut(part.size_bytes()).enumerate() {
            let value: f64 = match self {
                Self::Zeros => 0.0,
                Self::DeviceId if part == ElementType::Pred => device.is_multiple_of(2).into(),
                Self::DeviceId if shape.element_type().is_complex() && position % 2 == 1 => 0.0,
                Self::DeviceId => device as f64,
                _ if part == ElementType::Pred => rng.bool().into(),
                _ if part.is_integer() => rng.u8(0..8).into(),
                Self::Random { .. } | Self::SharedRandom { .. } => rng.f64() * 0.3 - 0.1,
                Self::RandomNormal { .. } => (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos(),
            };
            bytes.copy_from_slice(&part.bits_from_f64(value).to_le_bytes()[..bytes.len()]);
        }
        Ok(buffer)
    }
}
