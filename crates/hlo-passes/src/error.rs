//! What can stop a pass.

use hlo_ir::Instruction;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PassError {
    #[error("{instruction}: {what} is not supported")]
    Unsupported { instruction: String, what: String },
    #[error(transparent)]
    Devices(#[from] hlo_ir::DeviceError),
    #[error(transparent)]
    Memory(#[from] executable::BufferError),
    #[error("inlining the calls of {computation} would give more than {limit} instructions")]
    TooLarge { computation: String, limit: usize },
}

impl PassError {
    /// Whether the module does not fit its counts of devices, as opposed to using something that the passes do not
    /// support.
    pub fn is_about_devices(&self) -> bool {
        matches!(self, Self::Devices(_))
    }

    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Memory(_))
    }

    pub(crate) fn unsupported(instruction: &Instruction, what: impl Into<String>) -> Self {
        Self::Unsupported { instruction: instruction.name.to_string(), what: what.into() }
    }
}
