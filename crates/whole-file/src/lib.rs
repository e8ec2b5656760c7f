//! Files that appear whole or not at all.
//!
//! The contents go to a draft in the same folder. Where the system allows it, the draft has no name until it is
//! complete, so the kernel removes it however the process ends, and no signal handler is needed.

#![forbid(unsafe_code)]

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::{AtFlags, CWD};
use tempfile::NamedTempFile;

/// How the name of a draft starts, if it has one.
pub const DRAFT_PREFIX: &str = ".helio-draft-";

/// The usual mode of a new file, from which the umask takes its bits.
pub const SHARED: u32 = 0o666;
/// The mode of a file that only its owner may read.
pub const PRIVATE: u32 = 0o600;

/// Creates or replaces the file at `path` with what `write` writes. A new file gets `new_mode`, less the umask. A
/// replaced one keeps its mode, and its owner and group as far as the process may set them.
pub fn write<E: From<io::Error>>(
    path: &Path,
    new_mode: u32,
    write: impl FnOnce(&mut BufWriter<&File>) -> Result<(), E>,
) -> Result<(), E> {
    let fill = |file: &File| {
        let mut writer = BufWriter::new(file);
        write(&mut writer)?;
        Ok(writer.flush()?)
    };
    let existing = fs::metadata(path).ok();
    // Renaming onto a device or a pipe would remove it, and onto a link would cut it.
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return fill(&File::create(path)?);
    }
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = target.parent().ok_or_else(|| io::Error::other("it names no file"))?;
    let draft = Draft::create(folder, if existing.is_some() { PRIVATE } else { new_mode })?;
    if let Some(existing) = &existing {
        inherit(draft.file(), existing)?;
    }
    fill(draft.file())?;
    Ok(draft.publish(folder, &target)?)
}

fn inherit(draft: &File, existing: &Metadata) -> io::Result<()> {
    let (owner, group) = (Some(existing.uid()), Some(existing.gid()));
    let has_group = draft.metadata()?.gid() == existing.gid();
    let has_group = fchown(draft, owner, group).is_ok() || has_group || fchown(draft, None, group).is_ok();
    // Another group must not gain the rights that were given to the old one.
    let mode = existing.mode() & if has_group { 0o777 } else { 0o707 };
    // Some file systems have one mode for all files, and refuse to set even that.
    if draft.metadata()?.mode() & 0o777 == mode { Ok(()) } else { draft.set_permissions(Permissions::from_mode(mode)) }
}

enum Draft {
    Nameless(File),
    Named(NamedTempFile),
}

impl Draft {
    fn create(folder: &Path, mode: u32) -> io::Result<Self> {
        // A nameless file can be linked only through /proc, which a container may lack.
        match create_nameless(folder, mode).filter(|file| Path::new(&descriptor_path(file)).exists()) {
            Some(file) => Ok(Self::Nameless(file)),
            None => draft_names().permissions(Permissions::from_mode(mode)).tempfile_in(folder).map(Self::Named),
        }
    }

    fn file(&self) -> &File {
        match self {
            Self::Nameless(file) => file,
            Self::Named(file) => file.as_file(),
        }
    }

    fn publish(self, folder: &Path, target: &Path) -> io::Result<()> {
        match self {
            Self::Named(file) => Ok(file.persist(target).map(drop)?),
            Self::Nameless(file) => {
                let source = descriptor_path(&file);
                let link = |name: &Path| Ok(rustix::fs::linkat(CWD, &source, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
                // A link cannot replace a file, so the complete draft then takes a name for the moment before a rename.
                link(target).or_else(|_| Ok(draft_names().make_in(folder, link)?.persist(target)?))
            }
        }
    }
}

fn draft_names() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(DRAFT_PREFIX);
    builder
}

fn descriptor_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

#[cfg(target_os = "linux")]
fn create_nameless(folder: &Path, mode: u32) -> Option<File> {
    use rustix::fs::{Mode, OFlags};
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    rustix::fs::open(folder, flags, Mode::from_raw_mode(mode)).ok().map(File::from)
}

#[cfg(not(target_os = "linux"))]
fn create_nameless(_folder: &Path, _mode: u32) -> Option<File> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(folder: &Path) -> Vec<String> {
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    #[test]
    fn a_replaced_file_keeps_its_mode() {
        let folder = tempfile::tempdir().unwrap();
        let (path, mode) = (folder.path().join("a"), |path: &Path| fs::metadata(path).unwrap().mode() & 0o777);
        write(&path, PRIVATE, |file| file.write_all(b"old")).unwrap();
        assert_eq!(mode(&path), 0o600);
        for kept in [0o600, 0o444, 0o775] {
            fs::set_permissions(&path, Permissions::from_mode(kept)).unwrap();
            write(&path, SHARED, |file| write!(file, "{kept}")).unwrap();
            assert_eq!((mode(&path), fs::read_to_string(&path).unwrap()), (kept, kept.to_string()));
        }
        assert_eq!(names(folder.path()), ["a"]);
    }

    /// What the folder holds during the write is what a killed process would leave.
    #[test]
    fn an_unfinished_write_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let (path, can_be_nameless) = (folder.path().join("a"), create_nameless(folder.path(), PRIVATE).is_some());
        fs::write(&path, "old").unwrap();
        let outcome = write(&path, SHARED, |file| {
            file.write_all(&[0; 100_000])?;
            assert_eq!(names(folder.path()).len(), if can_be_nameless { 1 } else { 2 });
            Err(io::Error::other("stopped"))
        });
        assert_eq!(outcome.unwrap_err().to_string(), "stopped");
        assert_eq!(
            (names(folder.path()), fs::read_to_string(&path).unwrap()),
            (vec!["a".to_owned()], "old".to_owned())
        );
    }
}
