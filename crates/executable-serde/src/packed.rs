//! The modules that an executable carries for profiles. They are much larger than its code, so a bundle, which has
//! them once for each entry, compresses them.

use bytes::Bytes;
use miniz_oxide::deflate::{CompressionLevel, compress_to_vec};
use miniz_oxide::inflate::decompress_to_vec;

use crate::error::{ReadError, malformed};

/// Bytes in the form in which a file holds them.
#[derive(Clone)]
pub(crate) struct Packed {
    pub(crate) bytes: Bytes,
    pub(crate) is_deflated: bool,
}

impl Packed {
    pub(crate) fn plain(bytes: impl Into<Bytes>) -> Self {
        Self { bytes: bytes.into(), is_deflated: false }
    }

    /// What is compressed already stays so, whatever `deflates` is.
    pub(crate) fn into_stored(self, deflates: bool) -> Bytes {
        match deflates && !self.is_deflated {
            true => compress_to_vec(&self.bytes, CompressionLevel::DefaultLevel as u8).into(),
            false => self.bytes,
        }
    }

    pub(crate) fn contents(&self) -> Result<Bytes, ReadError> {
        if !self.is_deflated {
            return Ok(self.bytes.clone());
        }
        decompress_to_vec(&self.bytes).map(Bytes::from).map_err(|_| malformed("a compressed module is damaged"))
    }
}
