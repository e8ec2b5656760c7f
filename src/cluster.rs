//! Running on several devices, in one process or across an MPI job.

mod launcher;

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use collectives::{Endpoint, Layout, Run};
use executable::Communicator;

use crate::queue::{Job, Queue, run_together};
use crate::{Error, ErrorKind, ExecuteOptions};

/// Each device has a thread.
const MAX_LOCAL_DEVICES: usize = 1024;

/// How often a run looks for a device that outlives a failure.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

type StuckHandler = dyn Fn(&Error) + Send + Sync;

/// The processes that share the devices of a run. Every wait for another device or process ends within the timeout.
///
/// All ranks must make the same calls in the same order.
///
/// ```
/// use helio::{Buffer, Client, Cluster, ExecuteOptions, Module};
///
/// type Failure = Box<dyn std::error::Error + Send + Sync>;
///
/// let module = Module::from_text(
///     "HloModule m, replica_count=4
///      sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
///      ENTRY main { x = f32[1] parameter(0)  ROOT y = f32[1] all-reduce(x), to_apply=sum }",
/// )?;
/// let executable = Client::cpu().interpret(module)?;
/// let cluster = Cluster::local(Cluster::DEFAULT_TIMEOUT);
/// let totals = cluster.run(4, vec![1.0f32, 2.0, 3.0, 4.0], |device, x| {
///     let options = device.options(ExecuteOptions::default());
///     let results = executable.execute(vec![Buffer::from_slice(&[1], &[x])?.into()], &options)?;
///     Ok::<_, Failure>(results[0].as_slice::<f32>()?[0])
/// })?;
/// assert_eq!(totals, [10.0; 4]);
/// # Ok::<(), Failure>(())
/// ```
pub struct Cluster {
    /// This process's part in the MPI job. Without one, a failure affects only the run that it happens in.
    job: Option<Arc<collectives::Job>>,
    timeout: Duration,
    on_stuck: Option<Box<StuckHandler>>,
    /// The threads that earlier runs have used. A run takes its own out, so that concurrent runs never share one.
    idle_queues: Mutex<Vec<Queue>>,
}

/// One device during [`Cluster::run`].
pub struct Participant {
    endpoint: Arc<Endpoint>,
    local_index: usize,
}

fn failed(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::new(ErrorKind::Cluster, cause)
}

impl Cluster {
    /// The usual timeout, which is five minutes.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

    /// Makes a cluster of this process alone.
    pub fn local(timeout: Duration) -> Self {
        Self { job: None, timeout, on_stuck: None, idle_queues: Mutex::default() }
    }

    /// The MPI job if `mpirun` or `srun` started this process as one of several, and otherwise this process alone.
    ///
    /// It loads and starts MPI, so it needs the feature `mpi` and can be called once. Dropping it ends MPI. After a
    /// failure the process should exit, as MPI cannot recover.
    pub fn from_launcher(timeout: Duration) -> Result<Self, Error> {
        let job = launcher::join(timeout).map_err(failed)?.map(|network| Arc::new(collectives::Job::new(network)));
        Ok(Self { job, ..Self::local(timeout) })
    }

    /// Has `handler` called if a device is still computing one timeout after the run has failed. Its thread cannot be
    /// stopped, so [`run`](Self::run) goes on waiting unless the handler ends the process.
    pub fn on_stuck(mut self, handler: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        self.on_stuck = Some(Box::new(handler));
        self
    }

    /// The number of this process, from zero.
    pub fn rank(&self) -> usize {
        self.job.as_ref().map_or(0, |job| job.network().rank())
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.job.as_ref().map_or(1, |job| job.network().size())
    }

    /// The devices of this process: an equal, contiguous share. They are numbered
    /// `replica * num_partitions + partition`.
    pub fn local_devices(&self, device_count: usize) -> Result<Range<usize>, Error> {
        let (size, share) = (self.size(), device_count / self.size());
        if device_count == 1 && size > 1 {
            return Err(failed(format!(
                "a module for one device cannot be shared among {size} processes. Set its count of replicas or of \
                 partitions"
            )));
        }
        if share == 0 || share * size != device_count {
            return Err(failed(format!("{device_count} devices cannot be shared equally among {size} processes")));
        }
        if share > MAX_LOCAL_DEVICES {
            return Err(failed(format!("a process holds at most {MAX_LOCAL_DEVICES} devices, not {share}")));
        }
        Ok(self.rank() * share..(self.rank() + 1) * share)
    }

    fn process(&self) -> Endpoint {
        Endpoint::of_process(self.job.clone(), 0..self.size(), self.timeout)
    }

    pub(crate) fn begin(&self, layout: Arc<Layout>) -> Arc<Run> {
        Arc::new(Run::new(layout, self.job.clone(), self.timeout))
    }

    /// Calls `work` for all devices of this process at once, each on a thread of its own and with its own element of
    /// `inputs`, then waits for the other processes. If any device fails, the collectives of all others fail too, and
    /// the first error is returned.
    ///
    /// The first device runs on the calling thread. The cluster keeps the other threads for its later runs.
    pub fn run<I: Send, T: Send, E: From<Error> + Display + Send>(
        &self,
        device_count: usize,
        inputs: Vec<I>,
        work: impl Fn(&Participant, I) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let share = self.local_devices(device_count)?.len();
        let layout = Layout::new((0..device_count).map(|device| device / share), self.rank());
        let results = self.run_local_devices(Arc::new(layout), inputs, work)?;
        self.any("the end of the run", false)?;
        Ok(results)
    }

    /// Like [`run`](Self::run) for any layout that has a device in this process, and without the wait at the end.
    pub(crate) fn run_local_devices<I: Send, T: Send, E: From<Error> + Display + Send>(
        &self,
        layout: Arc<Layout>,
        inputs: Vec<I>,
        work: impl Fn(&Participant, I) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let (devices, run) = (layout.local_devices(), self.begin(Arc::clone(&layout)));
        if inputs.len() != devices.len() {
            return Err(failed(format!("{} inputs were given for {} devices", inputs.len(), devices.len())).into());
        }
        let first_to_fail = OnceLock::new();
        let drive = |local_index: usize, input: I| {
            let participant = Participant::new(&run, local_index);
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| work(&participant, input)));
            let reason: &dyn Display = match &outcome {
                Ok(Ok(_)) => return outcome,
                Ok(Err(error)) => error,
                Err(_) => &"it panicked",
            };
            first_to_fail.get_or_init(|| local_index);
            participant.endpoint.fail(reason);
            outcome
        };
        let on_stuck = self.on_stuck.as_deref().filter(|_| devices.len() > 1 || self.size() > 1);
        let queues = self.take_queues(devices.len() - 1 + usize::from(on_stuck.is_some())).inspect_err(|error| {
            run.fail(&error.to_string());
        })?;
        let mut outcomes: Vec<_> = devices.iter().map(|_| None).collect();
        let (running, all_ended) = mpsc::channel::<()>();
        let job = |(index, (input, outcome)): (usize, (I, _))| -> Job<'_> {
            let (drive, running, outcome): (_, _, &mut Option<_>) = (&drive, running.clone(), outcome);
            Box::new(move || {
                *outcome = Some(drive(index, input));
                drop(running);
            })
        };
        let mut jobs: Vec<_> = inputs.into_iter().zip(&mut outcomes).enumerate().map(job).collect();
        drop(running);
        let (first, run) = (jobs.remove(0), &*run);
        jobs.extend(on_stuck.map(|handler| Box::new(move || self.watch(run, &all_ended, handler)) as Job<'_>));
        run_together(&queues, jobs, first);
        self.idle_queues().extend(queues);
        let mut results: Vec<_> = outcomes
            .into_iter()
            .map(|outcome| outcome.expect("every device has ended").unwrap_or_else(|cause| panic::resume_unwind(cause)))
            .collect();
        if let Some(&index) = first_to_fail.get() {
            results.swap(0, index);
        }
        results.into_iter().collect()
    }

    fn idle_queues(&self) -> MutexGuard<'_, Vec<Queue>> {
        self.idle_queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes threads for one run, and starts new ones only if too few are idle.
    fn take_queues(&self, count: usize) -> Result<Vec<Queue>, Error> {
        let mut idle = self.idle_queues();
        while idle.len() < count {
            let started = Queue::start(format!("helio-device-{}", idle.len() + 1));
            idle.push(started.map_err(|error| failed(format!("cannot start a thread: {error}")))?);
        }
        let kept = idle.len() - count;
        Ok(idle.split_off(kept))
    }

    /// Calls `handler` if the devices have not all ended one timeout after a failure.
    fn watch(&self, run: &Run, all_ended: &mpsc::Receiver<()>, handler: &StuckHandler) {
        let mut failed_at = None;
        while all_ended.recv_timeout(WATCH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            if let Some(reason) = run.failure()
                && failed_at.get_or_insert_with(Instant::now).elapsed() > self.timeout
            {
                return handler(&failed(format!("{reason}; a device was still computing {:?} later", self.timeout)));
            }
        }
    }

    /// Fails on every rank unless all give the same value, such as an executable's fingerprint. The message lists which
    /// ranks hold what.
    pub fn agree(&self, what: &str, value: impl Display) -> Result<(), Error> {
        self.agree_among(&Vec::from_iter(0..self.size()), what, &value.to_string())
    }

    pub(crate) fn agree_among(&self, ranks: &[usize], what: &str, value: &str) -> Result<(), Error> {
        let process = Endpoint::of_process(self.job.clone(), ranks.iter().copied(), self.timeout);
        let step = format!("comparing the {what}");
        if process.is_unanimous(&step, blake3::hash(value.as_bytes()).into()).map_err(failed)? {
            return Ok(());
        }
        let values = process.gather(&step, value.as_bytes()).map_err(failed)?;
        let differences = process.broadcast(&step, differences(ranks, &values).into_bytes()).map_err(failed)?;
        // Without this, one rank's notice of its failure could reach another before the list does.
        _ = process.any(&step, false);
        Err(failed(format!("the ranks differ in their {what}: {}", String::from_utf8_lossy(&differences))))
    }

    /// Rank zero gets the bytes of every rank, and the others get nothing. `what` names the step in errors.
    pub fn gather(&self, what: &str, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        self.process().gather(what, bytes).map_err(failed)
    }

    /// Every rank gets the bytes of rank zero.
    pub(crate) fn broadcast(&self, what: &str, bytes: Vec<u8>) -> Result<Vec<u8>, Error> {
        self.process().broadcast(what, bytes).map_err(failed)
    }

    /// Whether the flag is set on any rank.
    pub fn any(&self, what: &str, flag: bool) -> Result<bool, Error> {
        self.process().any(what, flag).map_err(failed)
    }

    /// Tells the other ranks that this one has failed, so that they stop waiting for it.
    pub fn fail(&self, reason: impl Display) {
        self.process().fail(&reason);
    }
}

/// Which of the `ranks` hold each of the `values`.
fn differences(ranks: &[usize], values: &[Vec<u8>]) -> String {
    let mut holders: BTreeMap<&[u8], Vec<usize>> = BTreeMap::new();
    values.iter().zip(ranks).for_each(|(value, &rank)| holders.entry(value).or_default().push(rank));
    let mut holders = Vec::from_iter(holders);
    holders.sort_by_key(|(_, ranks)| ranks[0]);
    let span = |run: &[usize]| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(usize::to_string).collect::<Vec<_>>().join(", "),
    };
    let line = |(value, ranks): (&[u8], Vec<usize>)| {
        let spans = ranks.chunk_by(|a, b| a + 1 == *b).map(span).collect::<Vec<_>>().join(", ");
        let value = String::from_utf8_lossy(value);
        if ranks.len() == 1 { format!("rank {spans} has {value}") } else { format!("ranks {spans} have {value}") }
    };
    holders.into_iter().map(line).collect::<Vec<_>>().join("; ")
}

impl Participant {
    pub(crate) fn new(run: &Arc<Run>, local_index: usize) -> Self {
        Self { endpoint: Arc::new(run.endpoint(local_index)), local_index }
    }

    /// The device's number, which is `replica * num_partitions + partition`.
    pub fn device(&self) -> usize {
        self.endpoint.device()
    }

    /// The device's position among those of this process.
    pub fn local_index(&self) -> usize {
        self.local_index
    }

    /// Makes an execution with these options run as this device.
    pub fn options(&self, options: ExecuteOptions) -> ExecuteOptions {
        options.with_communicator(self.endpoint.clone())
    }

    /// Waits for every device of every process. `what` names the step in errors.
    pub fn barrier(&self, what: &str) -> Result<(), Error> {
        self.any(what, false).map(drop)
    }

    /// Whether the flag is set on any device of any process.
    pub fn any(&self, what: &str, flag: bool) -> Result<bool, Error> {
        self.endpoint.any(what, flag).map_err(failed)
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Participant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Participant").field(&self.device()).finish()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn differences_list_the_ranks_of_each_value() {
        let values = Vec::from_iter("bbbacbbc".bytes().map(|value| vec![value]));
        let text = super::differences(&[0, 1, 2, 3, 4, 5, 6, 9], &values);
        assert_eq!(text, "ranks 0-2, 5, 6 have b; rank 3 has a; ranks 4, 9 have c");
    }
}
