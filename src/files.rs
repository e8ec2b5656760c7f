//! Files that appear whole or not at all.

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
