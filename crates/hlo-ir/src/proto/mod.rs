//! XLA's binary forms of a module: `HloModuleProto`, `HloProto` and `HloSnapshot`.

mod collective;
mod literal;
mod named_sharding;
mod read;
mod read_op;
mod sharding;
mod unoptimized_snapshot;
mod write;
mod write_op;

#[allow(unreachable_pub, clippy::all)]
mod wire {
    include!(concat!(env!("OUT_DIR"), "/helio.hlo.rs"));
}

pub use read::{Snapshot, is_proto, parse_proto};
pub use unoptimized_snapshot::parse_unoptimized_snapshot;

use crate::{Dims, FftType, MatrixTranspose, Precision, RngAlgorithm, RngDistribution, ShapeError};

/// Why bytes are not a module that Helio can read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProtoError {
    #[error("{place}: {cause}")]
    Invalid { place: String, cause: String },
    /// Valid HLO that Helio does not implement.
    #[error("{place}: {feature} is not supported")]
    Unsupported { place: String, feature: String },
}

/// An error that does not yet know its place.
enum Problem {
    Invalid(String),
    Unsupported(String),
}

type Result<T, E = Problem> = std::result::Result<T, E>;

impl Problem {
    fn at(self, place: &str) -> ProtoError {
        let place = place.escape_debug().to_string();
        match self {
            Self::Invalid(cause) => ProtoError::Invalid { place, cause },
            Self::Unsupported(feature) => ProtoError::Unsupported { place, feature },
        }
    }
}

impl From<prost::DecodeError> for Problem {
    fn from(error: prost::DecodeError) -> Self {
        invalid(error)
    }
}

impl From<ShapeError> for Problem {
    fn from(error: ShapeError) -> Self {
        invalid(error)
    }
}

fn invalid(cause: impl ToString) -> Problem {
    Problem::Invalid(cause.to_string())
}

/// Refuses the first field that is set, of those that change the meaning of an op in a way that Helio does not implement.
fn refuse_fields(opcode: &str, fields: &[(&str, bool)]) -> Result<()> {
    let first = fields.iter().find(|(_, is_set)| *is_set);
    first.map_or(Ok(()), |(name, _)| Err(Problem::Unsupported(format!("the `{name}` of a {opcode}"))))
}

fn dims(numbers: &[u64]) -> Dims {
    numbers.iter().map(|&number| number as usize).collect()
}

fn numbers(dims: &[usize]) -> Vec<u64> {
    dims.iter().map(|&dim| dim as u64).collect()
}

/// An enum whose values have consecutive numbers on the wire.
trait Numbered: Copy + PartialEq + 'static {
    const FIRST: u32 = 0;
    const VALUES: &[Self];

    fn number(self) -> u32 {
        Self::FIRST + Self::VALUES.iter().position(|&value| value == self).expect("every value is listed") as u32
    }

    fn from_number(number: u32) -> Result<Self> {
        let value = Self::VALUES.get(number.wrapping_sub(Self::FIRST) as usize);
        value.copied().ok_or_else(|| invalid(format!("an attribute has the unknown value {number}")))
    }
}

impl Numbered for FftType {
    const VALUES: &[Self] = &[Self::Fft, Self::Ifft, Self::Rfft, Self::Irfft];
}

impl Numbered for Precision {
    const VALUES: &[Self] = &[Self::Default, Self::High, Self::Highest];
}

impl Numbered for RngAlgorithm {
    const VALUES: &[Self] = &[Self::Default, Self::ThreeFry, Self::Philox];
}

impl Numbered for RngDistribution {
    const FIRST: u32 = 1;
    const VALUES: &[Self] = &[Self::Uniform, Self::Normal];
}

impl Numbered for MatrixTranspose {
    const FIRST: u32 = 1;
    const VALUES: &[Self] = &[Self::None, Self::Transpose, Self::Adjoint];
}
