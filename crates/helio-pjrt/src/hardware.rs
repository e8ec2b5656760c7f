//! What runs a client's programs, and holds its arrays.

use std::str::FromStr;

use helio::{Device, Platform};

use crate::buffer::Contents;
use crate::error::{Error, Result};
use crate::options::ClientOptions;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Hardware {
    #[default]
    Host,
    Gpu,
    SimulatedGpu,
}

impl FromStr for Hardware {
    type Err = &'static str;

    fn from_str(name: &str) -> std::result::Result<Self, Self::Err> {
        match name {
            "host" => Ok(Self::Host),
            "gpu" => Ok(Self::Gpu),
            "gpu_sim" => Ok(Self::SimulatedGpu),
            _ => Err("the devices are host, gpu and gpu_sim"),
        }
    }
}

impl Hardware {
    pub(crate) fn platform(self) -> Platform {
        if self == Self::Host { Platform::Cpu } else { Platform::Gpu }
    }

    pub(crate) fn open(self, options: &ClientOptions) -> Result<Device> {
        Ok(match self {
            Self::Host => options.threads.map_or_else(|| Ok(Device::host()), Device::cpu)?,
            // A client's devices all share one of Helio's, and NCCL refuses two ranks on one GPU.
            Self::Gpu if options.device_count > 1 => {
                return Err(Error::unimplemented(format!("the plugin drives one GPU, not {}", options.device_count)));
            }
            Self::Gpu => Device::cuda(0)?,
            Self::SimulatedGpu => Device::simulated_gpu(),
        })
    }
}

impl crate::device::Device {
    pub(crate) fn is_host(&self) -> bool {
        self.client().is_none_or(|client| client.options.hardware == Hardware::Host)
    }

    /// Moves an array to the GPU, if this is one, so that executions do not each have to.
    pub(crate) fn resident(&self, array: helio::Buffer) -> Result<Contents> {
        match self.client().filter(|client| client.options.hardware != Hardware::Host) {
            Some(client) => Ok(Contents::Pending(client.helio.upload(array)?.into())),
            None => Ok(Contents::Ready(array)),
        }
    }
}
