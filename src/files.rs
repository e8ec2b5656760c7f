//! Files that appear whole or not at all, and files that are mapped.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::Path;

/// Public only for the command.
#[doc(hidden)]
pub fn write_whole_file<E: From<io::Error>>(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<&File>) -> Result<(), E>,
) -> Result<(), E> {
    whole_file::write(path, whole_file::SHARED, write)
}

/// Maps a whole file for reading.
///
/// # Safety
/// Nobody may write to the file while the mapping lives.
pub(crate) unsafe fn map(path: &Path) -> Result<memmap2::Mmap, crate::Error> {
    // SAFETY: the caller vouches that the file does not change.
    let mapped = File::open(path).and_then(|file| unsafe { memmap2::MmapOptions::new().populate().map(&file) });
    mapped.map_err(|cause| crate::Error::of_file("read", path, cause))
}
