//! Weights as small integers, with a scale for each block of each column.

use anyhow::Result;
use clap::ValueEnum;
use helio::ElementType::{F32, S4, S8};
use helio::builder::{Builder, Value};
use helio::{Buffer, Client, CompileOptions, ExecuteOptions};

/// The rows that share a scale in 4-bit weights. With 8 bits, one scale for a whole column is accurate enough.
const INT4_BLOCK: usize = 32;

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Quantization {
    Int8,
    Int4,
}

impl Quantization {
    /// Returns the integers and the scales of a matrix, or of its transpose.
    pub(crate) fn apply(self, matrix: &Buffer, transposes: bool) -> Result<[Buffer; 2]> {
        let b = Builder::new("quantize");
        let floats = b.parameter("matrix", matrix.shape().element_type(), matrix.shape().dims()).convert(F32);
        let floats = if transposes { floats.transpose(&[1, 0]) } else { floats };
        let (rows, columns) = (floats.dim(0), floats.dim(1));
        let (integer, largest, block) = match self {
            Self::Int8 => (S8, 127.0, rows),
            Self::Int4 => (S4, 7.0, INT4_BLOCK),
        };
        let dims = [rows / block, block, columns];
        let blocks = floats.reshape(&dims);
        let scales = (blocks.abs().reduce_max(&[1]) / largest).max(f32::MIN_POSITIVE);
        let integers = (blocks / scales.broadcast_in_dim(&dims, &[0, 2])).round_nearest_even().convert(integer);
        let executable = Client::cpu().compile(b.build(vec![integers, scales])?, &CompileOptions::default())?;
        let mut results = executable.execute(vec![matrix.into()], &ExecuteOptions::default())?;
        Ok([results.remove(0), results.remove(0)])
    }
}

/// The matrix that [`Quantization::apply`] approximated, from its integers converted to floats. A product with it reads
/// the integers as they are stored.
pub(crate) fn dequantized<'b>(integers: Value<'b>, scales: Value<'b>) -> Value<'b> {
    let dims = [0, 1, 2].map(|dim| integers.dim(dim));
    (integers * scales.broadcast_in_dim(&dims, &[0, 2])).reshape(&[dims[0] * dims[1], dims[2]])
}
