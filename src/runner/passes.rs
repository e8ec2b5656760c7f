//! The executions that follow the repeats, for as long as any rank's profiler needs them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pjrt_client::Recording;

use super::profile_files::Recorded;
use super::replay::Replay;
use super::{Event, failed, pjrt};
use crate::profiling::{self, MultiPassProfiler, ProfileError, XProfProfiler};
use crate::{Buffer, DeviceBuffer, Error, ErrorKind, ExecuteOptions, ResultsFingerprint};

/// The profiler that the devices of a process share. The first of them starts and stops its passes.
pub(super) struct Passes {
    own: Option<Mutex<XProfProfiler>>,
    /// A plugin records one pass.
    of_plugin: Option<Recording>,
}

impl Passes {
    /// Without a profiler, this process still executes in each pass, so that the other ranks' collectives complete.
    pub(super) fn new(profiler: Option<XProfProfiler>) -> Self {
        Self { own: profiler.map(Mutex::new), of_plugin: None }
    }

    pub(super) fn of_plugin(recording: Option<Recording>) -> Self {
        Self { own: None, of_plugin: recording }
    }

    fn profiler(&self) -> Option<MutexGuard<'_, XProfProfiler>> {
        Some(self.own.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Takes the results of the last repeat, and returns those of the last pass, which are the same.
    pub(super) fn run(&self, replay: &Replay<'_>, mut results: Vec<DeviceBuffer>) -> Result<Vec<DeviceBuffer>, Error> {
        let (participant, mut expected) = (replay.participant, None);
        for pass in 1.. {
            let is_needed = self.profiler().is_some_and(|profiler| profiler.needs_more_passes())
                || (self.of_plugin.is_some() && pass == 1);
            // Most runs have no profile, and this is where they wait for a device that has stalled.
            if !participant.any("the end of an execution", is_needed)? {
                break;
            }
            let expected = match expected {
                Some(known) => known,
                None => *expected.insert(fingerprint(&results)?),
            };
            if participant.local_index() == 0 {
                replay.options.tell(Event::ProfilePass { pass });
            }
            // As between repeats, the device gets their memory back, so that no pass sees it being allocated.
            results.clear();
            results = self.execute(replay, is_needed)?;
            if fingerprint(&results)? != expected {
                let difference =
                    format!("on device {} its results differ from the last repeat's", participant.device());
                return Err(profiling::failed(ProfileError::pass_differs(pass, difference)));
            }
        }
        Ok(results)
    }

    fn execute(&self, replay: &Replay<'_>, records: bool) -> Result<Vec<DeviceBuffer>, Error> {
        let profiler = || records.then(|| self.profiler()).flatten();
        let participant = replay.participant;
        let leads = participant.local_index() == 0;
        if let Some(mut profiler) = profiler().filter(|_| leads) {
            profiler.start_pass().and_then(|()| profiler.push_range("execution")).map_err(profiling::failed)?;
        }
        if let Some(recording) = self.of_plugin.as_ref().filter(|_| leads) {
            recording.start().map_err(pjrt::failed(ErrorKind::Profiling))?;
        }
        participant.barrier("the start of a pass of the profile")?;
        let traced = profiler().map(|profiler| profiler.trace(participant.local_index(), ExecuteOptions::default()));
        let (results, _) = replay.execute(traced.transpose().map_err(profiling::failed)?.unwrap_or_default())?;
        participant.barrier("the end of a pass of the profile")?;
        if let Some(mut profiler) = profiler().filter(|_| leads) {
            profiler.pop_range().and_then(|()| profiler.stop_pass()).map_err(profiling::failed)?;
        }
        Ok(results)
    }

    pub(super) fn collect(&self) -> Result<Option<Recorded>, Error> {
        if let Some(recording) = &self.of_plugin {
            return Ok(Some(Recorded::XSpace(recording.finish().map_err(pjrt::failed(ErrorKind::Profiling))?)));
        }
        self.profiler()
            .map(|mut profiler| Ok(Recorded::Own(profiler.collect()?.into())))
            .transpose()
            .map_err(profiling::failed)
    }
}

fn fingerprint(results: &[DeviceBuffer]) -> Result<ResultsFingerprint, Error> {
    let on_host = results.iter().map(DeviceBuffer::to_host).collect::<Result<Vec<Buffer>, _>>().map_err(failed)?;
    Ok(crate::results_fingerprint(&on_host))
}
