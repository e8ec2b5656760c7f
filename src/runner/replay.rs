//! What one device does in a run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::passes::Passes;
use super::value_hashes::{Hasher, Trace};
use super::{Event, OutputMode, RunOptions, failed};
use crate::{Argument, Buffer, DeviceBuffer, Error, Executable, ExecuteOptions, Participant};

/// Every execution gets this seed, so that repeats, profiles and whole runs can be compared even if they use `rng`.
const SEED: u64 = 0;

/// An argument between executions.
enum Held {
    Resident(DeviceBuffer),
    /// An execution uses it up, so each gets a copy.
    Donated(Buffer),
}

pub(super) struct Replay<'a> {
    executable: &'a dyn Executable,
    pub(super) participant: &'a Participant,
    arguments: Vec<Held>,
    pub(super) options: &'a RunOptions,
}

/// The first sign that a device's results differ between repeats. Divergences are ordered by time.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Divergence {
    pub(super) repeat: usize,
    pub(super) step: usize,
    pub(super) description: String,
}

#[derive(Debug)]
pub(super) struct DeviceOutcome {
    pub(super) device: usize,
    pub(super) run_times: Vec<Duration>,
    /// The results of the last repeat, if the output mode asks for them.
    pub(super) results: Option<Vec<Buffer>>,
    /// The hashes of the last repeat, which are empty unless they were asked for.
    pub(super) trace: Trace,
    pub(super) divergence: Option<Divergence>,
}

impl<'a> Replay<'a> {
    pub(super) fn new(
        executable: &'a dyn Executable,
        participant: &'a Participant,
        arrays: Vec<Buffer>,
        options: &'a RunOptions,
    ) -> Result<Self, Error> {
        let signature = executable.signature();
        signature.check_arguments(arrays.iter().map(Buffer::shape)).map_err(failed)?;
        options.tell(Event::Arguments { device: participant.device(), arrays: &arrays });
        let mut is_donated = vec![false; arrays.len()];
        for parameter in (0..signature.results().len()).filter_map(|result| signature.aliased_parameter(result)) {
            is_donated[parameter] = true;
        }
        let hold = |(array, is_donated): (Buffer, bool)| {
            if is_donated { Ok(Held::Donated(array)) } else { executable.upload(array).map(Held::Resident) }
        };
        let arguments = arrays.into_iter().zip(is_donated).map(hold).collect::<Result<_, _>>().map_err(failed)?;
        Ok(Self { executable, participant, arguments, options })
    }

    pub(super) fn repeat(&self, passes: &Passes) -> Result<DeviceOutcome, Error> {
        let (device, count) = (self.participant.device(), self.options.repeats());
        let (mut results, mut run_times) = (Vec::new(), Vec::new());
        let (mut first_trace, mut trace, mut divergence) = (None::<Trace>, Trace::default(), None);
        for repeat in 0..count {
            if self.participant.local_index() == 0 {
                self.options.tell(Event::Repeat { repeat, count });
            }
            // The device can reuse the memory of results that have been dropped.
            results.clear();
            let time;
            if self.options.checks_determinism || (self.options.keeps_value_hashes && repeat + 1 == count) {
                let hasher = Arc::new(Hasher::default());
                for (position, held) in self.arguments.iter().enumerate() {
                    match held {
                        Held::Resident(array) => hasher.add_argument(position, &array.to_host().map_err(failed)?),
                        Held::Donated(array) => hasher.add_argument(position, array),
                    }
                }
                (results, time) = self.execute(ExecuteOptions::default().with_observer(hasher.clone()))?;
                trace = hasher.conclude(&results)?;
            } else {
                (results, time) = self.execute(ExecuteOptions::default())?;
            }
            run_times.push(time);
            // Other devices may see no difference, and expect this one in their collectives, so it carries on.
            if self.options.checks_determinism && divergence.is_none() {
                let first = first_trace.get_or_insert_with(|| trace.clone());
                let difference = first.first_difference(&trace).filter(|_| !first.ends_like(&trace, results.len()));
                divergence = difference.map(|(step, what)| Divergence {
                    repeat,
                    step,
                    description: format!("repeat {repeat} differs from repeat 0 on device {device}: {what}"),
                });
            }
        }
        let results = passes.run(self, results)?;
        let is_wanted = match self.options.output_mode {
            OutputMode::AllDevices => true,
            OutputMode::FirstDevice => device == 0,
            OutputMode::Nothing => false,
        };
        let downloaded =
            is_wanted.then(|| results.into_iter().map(DeviceBuffer::into_host).collect::<Result<Vec<_>, _>>());
        Ok(DeviceOutcome { device, run_times, results: downloaded.transpose().map_err(failed)?, trace, divergence })
    }

    /// One execution, which every device of the cluster must take part in. Its clock starts when all of them have their
    /// arguments in their own memory, and stops with the results still there.
    pub(super) fn execute(&self, options: ExecuteOptions) -> Result<(Vec<DeviceBuffer>, Duration), Error> {
        let mut arguments = Vec::with_capacity(self.arguments.len());
        for held in &self.arguments {
            arguments.push(match held {
                Held::Resident(array) => Argument::from(array),
                Held::Donated(array) => {
                    Argument::from(self.executable.upload(array.try_clone().map_err(failed)?).map_err(failed)?)
                }
            });
        }
        let options = self.participant.options(options.with_seed(SEED));
        self.participant.barrier("the start of an execution")?;
        let start = Instant::now();
        let results = self.executable.execute_resident(arguments, &options).map_err(failed)?;
        Ok((results, start.elapsed()))
    }
}
