//! Why bytes are not an executable that this build can read.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    #[error("this is not a Helio executable")]
    NotAnExecutable,
    #[error("the executable has format version {found}, and this build of Helio reads version {supported}")]
    Version { found: u32, supported: u32 },
    #[error("the executable is truncated: it has {actual_bytes} bytes of {expected_bytes}")]
    Truncated { actual_bytes: usize, expected_bytes: u64 },
    #[error("the executable ends after {expected_bytes} bytes, and its file has {actual_bytes}")]
    TrailingBytes { actual_bytes: usize, expected_bytes: u64 },
    #[error("the executable is damaged: its checksum differs")]
    Checksum,
    #[error("the executable needs a newer Helio: this build does not know {0}")]
    Unknown(String),
    #[error("this is a bundle of executables for several shapes, which `Bundle::from_file` reads")]
    Bundle,
    #[error("the executable is malformed: {0}")]
    Malformed(String),
}

pub(crate) fn malformed(cause: impl ToString) -> ReadError {
    ReadError::Malformed(cause.to_string())
}
