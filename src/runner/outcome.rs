//! What a run leaves, once the devices and the ranks have put theirs together.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::profile_files::Recorded;
use super::replay::{DeviceOutcome, Divergence};
use super::{OutputMode, RunOptions, ValueHashes, device_axis};
use crate::profiling::Profile;
use crate::{Buffer, Cluster, Error, ErrorKind, Signature};

/// The times and the results of a run.
#[derive(Debug)]
pub struct Outcome {
    rank: usize,
    run_times: Vec<Duration>,
    /// The devices of this process whose results were returned, with those.
    local: Vec<(usize, Vec<Buffer>)>,
    /// If the results of several devices were returned.
    stacked: Option<Vec<Buffer>>,
    value_hashes: Option<ValueHashes>,
    profile: Option<Recorded>,
    profile_files: Vec<PathBuf>,
}

impl Outcome {
    pub(super) fn collect(
        cluster: &Cluster,
        signature: &Signature,
        fingerprint: &str,
        devices: Vec<DeviceOutcome>,
        profile: Option<Recorded>,
        options: &RunOptions,
    ) -> Result<Self, Error> {
        if options.checks_determinism {
            check_determinism(cluster, devices.iter().filter_map(|device| device.divergence.as_ref()).min())?;
        }
        let run_times = slowest_times(cluster, &devices)?;
        let mut value_hashes = None;
        if options.keeps_value_hashes {
            value_hashes = ValueHashes::gather(cluster, fingerprint, devices.iter().map(|device| &device.trace))?;
        }
        let local: Vec<_> = devices.into_iter().filter_map(|device| Some((device.device, device.results?))).collect();
        let mut stacked = None;
        if options.output_mode == OutputMode::AllDevices && signature.device_count() > 1 {
            let lists: Vec<_> = local.iter().map(|(_, results)| results.as_slice()).collect();
            stacked = Some(device_axis::gather(cluster, signature, &lists)?);
        }
        let profile_files = options.profile_files.write(profile.as_ref(), cluster)?;
        Ok(Self { rank: cluster.rank(), run_times, local, stacked, value_hashes, profile, profile_files })
    }

    /// The time of the slowest device in each repeat. Rank 0 considers the whole cluster, and any other rank only its
    /// own devices.
    pub fn run_times(&self) -> &[Duration] {
        &self.run_times
    }

    /// On rank 0, the results of the last repeat that the [`OutputMode`] asks for. Those of several devices are put
    /// together as [`Program::stacked_parameters`](super::Program::stacked_parameters) are.
    pub fn results(&self) -> Option<&[Buffer]> {
        let only = self.local.first().map(|(_, results)| results);
        self.stacked.as_ref().or(only).filter(|_| self.rank == 0).map(Vec::as_slice)
    }

    /// The id and the results of each device of this process that the [`OutputMode`] asks for.
    pub fn local_results(&self) -> impl Iterator<Item = (usize, &[Buffer])> {
        self.local.iter().map(|(device, results)| (*device, results.as_slice()))
    }

    /// Each of the [`local_results`](Self::local_results) with the file that XLA's runner would dump it to: for
    /// `a.txt`, `a.task_T.device_D.literal_L.txt`.
    #[doc(hidden)]
    pub fn literal_files(&self, path: &Path) -> Vec<(PathBuf, &Buffer)> {
        let mut files = Vec::new();
        for (device, results) in self.local_results() {
            for (position, result) in results.iter().enumerate() {
                let suffix = format!("task_{}.device_{device}.literal_{position}.txt", self.rank);
                files.push((path.with_extension(suffix), result));
            }
        }
        files
    }

    /// On rank 0, those of all devices, if they were asked for.
    pub fn value_hashes(&self) -> Option<&ValueHashes> {
        self.value_hashes.as_ref()
    }

    /// That of the devices of this process, if it was asked for. A PJRT plugin's is only in the files.
    pub fn profile(&self) -> Option<&Profile> {
        self.profile.as_ref()?.own()
    }

    /// Where this process has written its profile.
    pub fn profile_files(&self) -> &[PathBuf] {
        &self.profile_files
    }
}

fn slowest_times(cluster: &Cluster, devices: &[DeviceOutcome]) -> Result<Vec<Duration>, Error> {
    let slowest = |repeat: usize| devices.iter().map(|device| device.run_times[repeat]).max().unwrap_or_default();
    let mut times: Vec<_> = (0..devices[0].run_times.len()).map(slowest).collect();
    let nanoseconds: Vec<u8> = times.iter().flat_map(|time| (time.as_nanos() as u64).to_le_bytes()).collect();
    for theirs in cluster.gather("gathering the times", &nanoseconds)? {
        for (time, bytes) in times.iter_mut().zip(theirs.as_chunks::<8>().0) {
            *time = Duration::from_nanos(u64::from_le_bytes(*bytes)).max(*time);
        }
    }
    Ok(times)
}

/// Fails on every rank if any has a divergence. Collectives spread a difference, so the cause is the earliest of all.
fn check_determinism(cluster: &Cluster, earliest: Option<&Divergence>) -> Result<(), Error> {
    const WHAT: &str = "the determinism check";
    // With numbers of one width in front, the least text is the earliest divergence.
    let sortable = earliest.map(|found| format!("{:020}{:020} {}", found.repeat, found.step, found.description));
    let all = cluster.gather(WHAT, sortable.unwrap_or_default().as_bytes())?;
    if !cluster.any(WHAT, earliest.is_some())? {
        return Ok(());
    }
    let first = all.iter().filter(|text| !text.is_empty()).min().map(|text| String::from_utf8_lossy(text));
    let cause = first.as_ref().and_then(|text| text.split_once(' ')).map_or("rank 0 says where", |(_, cause)| cause);
    Err(Error::new(ErrorKind::Nondeterministic, format!("the results are not deterministic: {cause}")))
}
