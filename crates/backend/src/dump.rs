//! The files of `--xla_dump_to`.

use std::io::Write;
use std::path::{Path, PathBuf};

use crate::CompileError;

const MAX_PREFIX_CHARS: usize = 100;

pub struct Dump {
    /// The folder, and the module's name as a part of a file name.
    place: Option<(PathBuf, String)>,
}

impl Dump {
    pub(crate) fn new(dir: Option<&Path>, module_name: &str) -> Result<Self, CompileError> {
        let Some(dir) = dir else { return Ok(Self { place: None }) };
        std::fs::create_dir_all(dir).map_err(|cause| CompileError::Dump { path: dir.to_owned(), cause })?;
        let harmless = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
        let prefix = "module_".chars().chain(module_name.chars().map(harmless)).take(MAX_PREFIX_CHARS).collect();
        Ok(Self { place: Some((dir.to_owned(), prefix)) })
    }

    pub fn is_enabled(&self) -> bool {
        self.place.is_some()
    }

    pub fn write(&self, suffix: &str, text: impl FnOnce() -> String) -> Result<(), CompileError> {
        let Some((dir, prefix)) = &self.place else { return Ok(()) };
        let path = dir.join(format!("{prefix}.{suffix}"));
        let written = whole_file::write(&path, whole_file::SHARED, |file| file.write_all(text().as_bytes()));
        written.map_err(|cause| CompileError::Dump { path: path.clone(), cause })
    }
}
