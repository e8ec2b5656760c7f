//! Where each rank's profile is written.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use crate::profiling::Profile;
use crate::{Cluster, Error, write_whole_file};

/// Within XProf's log folder.
const RUNS_FOLDER: &str = "plugins/profile";

#[derive(Debug)]
pub(super) enum Recorded {
    Own(Box<Profile>),
    /// A plugin's serialized `XSpace`.
    XSpace(Vec<u8>),
}

impl Recorded {
    pub(super) fn own(&self) -> Option<&Profile> {
        if let Self::Own(profile) = self { Some(profile) } else { None }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct ProfileFiles {
    pub(super) xspace: Option<PathBuf>,
    pub(super) trace: Option<PathBuf>,
    pub(super) log_dir: Option<PathBuf>,
}

impl ProfileFiles {
    pub(super) fn are_wanted(&self) -> bool {
        self.xspace.is_some() || self.trace.is_some() || self.log_dir.is_some()
    }

    /// Finds a mistyped folder before a long run does.
    pub(super) fn prepare(&self) -> Result<(), Error> {
        for path in self.xspace.iter().chain(&self.trace) {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
            fs::metadata(folder.join(".")).map_err(|cause| Error::of_file("write", path, cause))?;
            if path.is_dir() {
                return Err(Error::of_file("write", path, io::ErrorKind::IsADirectory.into()));
            }
        }
        self.log_dir.iter().try_for_each(|dir| create_folder(&dir.join(RUNS_FOLDER)))
    }

    /// Every rank calls this, with a profile or without. Returns the files that this one has written.
    pub(super) fn write(&self, recorded: Option<&Recorded>, cluster: &Cluster) -> Result<Vec<PathBuf>, Error> {
        let run_folder = self.agree_on_run_folder(cluster)?;
        let Some(recorded) = recorded else { return Ok(Vec::new()) };
        let host = host_name(cluster);
        let paths = |chosen: &Option<PathBuf>, extension: &str| {
            let in_run = run_folder.iter().map(|folder| folder.join(format!("{host}.{extension}")));
            in_run.chain(chosen.iter().map(|path| for_rank(path, cluster.rank()))).collect::<Vec<_>>()
        };
        let (xspaces, traces) = (paths(&self.xspace, "xplane.pb"), paths(&self.trace, "trace.json"));
        for path in &xspaces {
            let written = write_whole_file(path, |file| match recorded {
                Recorded::Own(profile) => profile.write_xspace(&host, file),
                Recorded::XSpace(bytes) => file.write_all(bytes),
            });
            written.map_err(|cause| Error::of_file("write", path, cause))?;
        }
        let Some(profile) = recorded.own() else { return Ok(xspaces) };
        for path in &traces {
            let written = write_whole_file(path, |file| profile.write_trace(file));
            written.map_err(|cause| Error::of_file("write", path, cause))?;
        }
        Ok([xspaces, traces].concat())
    }

    /// The ranks' clocks differ, so rank 0 names the run.
    fn agree_on_run_folder(&self, cluster: &Cluster) -> Result<Option<PathBuf>, Error> {
        const WHAT: &str = "naming the profile's folder";
        if !cluster.any(WHAT, self.log_dir.is_some())? {
            return Ok(None);
        }
        let runs = self.log_dir.as_ref().map(|dir| dir.join(RUNS_FOLDER));
        let name = if cluster.rank() == 0 { new_run(runs.as_deref())? } else { String::new() };
        let name = cluster.broadcast(WHAT, name.into_bytes())?;
        let folder = runs.map(|runs| runs.join(&*String::from_utf8_lossy(&name)));
        folder.iter().try_for_each(|folder| create_folder(folder))?;
        Ok(folder)
    }
}

fn create_folder(folder: &Path) -> Result<(), Error> {
    fs::create_dir_all(folder).map_err(|cause| Error::of_file("create", folder, cause))
}

/// The time in UTC, with a number if `runs` has that name already: XProf would show what it has cached of that run.
fn new_run(runs: Option<&Path>) -> Result<String, Error> {
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let time = now.trim_end_matches('Z').replace(['-', 'T', ':'], "_");
    let Some(runs) = runs else { return Ok(time) };
    let (mut name, mut number) = (time.clone(), 0);
    while let Err(cause) = fs::create_dir(runs.join(&name)) {
        if cause.kind() != io::ErrorKind::AlreadyExists {
            return Err(Error::of_file("create", &runs.join(name), cause));
        }
        number += 1;
        name = format!("{time}_{number}");
    }
    Ok(name)
}

fn host_name(cluster: &Cluster) -> String {
    let system = rustix::system::uname();
    let harmless = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    let name: String = system.nodename().to_string_lossy().chars().map(harmless).collect();
    if cluster.size() > 1 { format!("{name}_{}", cluster.rank()) } else { name }
}

/// For `a.xplane.pb`, rank 1 writes `a.task_1.xplane.pb`.
fn for_rank(path: &Path, rank: usize) -> PathBuf {
    let (Some(name), Some(stem), 1..) = (path.file_name(), path.file_prefix(), rank) else { return path.to_owned() };
    let mut numbered = OsString::from(stem);
    numbered.push(format!(".task_{rank}{}", String::from_utf8_lossy(&name.as_encoded_bytes()[stem.len()..])));
    path.with_file_name(numbered)
}
