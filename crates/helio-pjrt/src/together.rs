//! Runs a program of several devices on those of them that are in this process.
//!
//! The devices of a run start together, each on a lasting thread of the client's, and their results become ready
//! together. Runs wait in a queue of their own, unless they are made on the caller's thread for the reasons that
//! [`execute`](crate::execute) gives.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use helio::plugin::{Assignment, RunQueue};
use helio::{Argument, CancelToken, Cluster, Enqueued, Executable, ExecuteError, ExecuteOptions, Participant};

use crate::buffer::Contents;
use crate::error::{Code, Error, Result};
use crate::execute::{Context, Inputs, Outputs, run_here};
use crate::loaded::Loaded;
use crate::processes::Turn;
use crate::{lock, profiler};

/// The threads of a client's runs.
pub(crate) struct Threads {
    cluster: Arc<Cluster>,
    queue: Mutex<Option<RunQueue>>,
}

impl Threads {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { cluster: Arc::new(Cluster::local(timeout)), queue: Mutex::default() }
    }
}

/// One run, with the cluster that it is to be made on.
struct Run {
    assignment: Assignment,
    local: Arc<Cluster>,
    turn: Option<Turn>,
}

impl Run {
    fn new(loaded: &Loaded) -> Result<Self> {
        let (assignment, local) = (loaded.assignment.clone(), Arc::clone(&loaded.client.threads.cluster));
        Ok(Self { turn: assignment.needs_job().then(Turn::take).transpose()?, assignment, local })
    }

    fn make<I: Send>(
        self,
        inputs: Vec<I>,
        work: impl Fn(&Participant, I) -> Result<Vec<helio::Buffer>> + Sync,
    ) -> Result<Vec<Vec<helio::Buffer>>> {
        match self.turn {
            Some(turn) => turn.run(|cluster| self.assignment.run(cluster, inputs, work)),
            None => self.assignment.run(&self.local, inputs, work),
        }
    }
}

/// Returns the outputs of each local device.
pub(crate) fn run(
    loaded: &Loaded,
    executable: &Arc<dyn Executable>,
    inputs: Vec<Inputs>,
    context: Option<&Context>,
) -> Result<Vec<Outputs>> {
    let work = |device: &Participant, inputs| {
        run_here(loaded, &**executable, inputs, context, device.options(ExecuteOptions::default()))
    };
    // Quick devices that cannot wait for each other run in turn, which takes less time than waking their threads.
    let is_quick = loaded.is_quick && inputs.iter().all(|inputs| inputs.arrays.iter().all(Contents::is_ready));
    if inputs.is_empty() || (is_quick && !loaded.calls_client && !loaded.assignment.has_collectives()) {
        let devices = loaded.assignment.participants(&loaded.client.threads.cluster);
        return devices.zip(inputs).map(|(device, inputs)| work(&device, inputs).map(Outputs::Ready)).collect();
    }
    if inputs.iter().any(|inputs| inputs.needs_caller(loaded)) {
        return Ok(Run::new(loaded)?.make(inputs, work)?.into_iter().map(Outputs::Ready).collect());
    }
    let (device_count, result_count) = (inputs.len(), executable.signature().results().len());
    let Enqueued { results, completion, .. } =
        loaded.client.in_flight.enqueue(|token| enqueue(loaded, Arc::clone(executable), inputs, token))?;
    let mut results = results.into_iter();
    let outputs = |_| Outputs::Pending(results.by_ref().take(result_count).collect(), completion.clone());
    Ok((0..device_count).map(outputs).collect())
}

/// The results are those of the first device, then those of the second, and so on.
fn enqueue(
    loaded: &Loaded,
    executable: Arc<dyn Executable>,
    inputs: Vec<Inputs>,
    token: CancelToken,
) -> Result<Enqueued> {
    let shapes: Vec<_> = inputs.iter().flat_map(|_| executable.signature().results()).cloned().collect();
    let prepare = |Inputs { device, arrays, .. }| {
        executable.signature().check_arguments(arrays.iter().map(Contents::shape)).map_err(ExecuteError::from)?;
        Ok((arrays, profiler::trace(loaded, device, ExecuteOptions::default().with_cancel_token(token.clone()))?))
    };
    let inputs = inputs.into_iter().map(prepare).collect::<Result<Vec<_>>>()?;
    let work = move |device: &Participant, (arrays, options): (Vec<Contents>, _)| {
        let arguments = arrays.into_iter().map(|array| array.wait().map(Argument::Donated)).collect::<Result<_>>()?;
        Ok(executable.execute(arguments, &device.options(options))?)
    };
    // The turn is taken under the queue's lock, so that the queue never waits for a turn that is behind it.
    let mut queue = lock(&loaded.client.threads.queue);
    let no_thread = |cause| Error::new(Code::ResourceExhausted, format!("cannot start a thread: {cause}"));
    let started = queue.take().map_or_else(RunQueue::start, Ok).map_err(no_thread)?;
    let (queue, run) = (queue.insert(started), Run::new(loaded)?);
    Ok(queue.enqueue(&shapes, move || match run.make(inputs, work) {
        Ok(results) => Ok(results.into_iter().flatten().collect()),
        // The first device to fail may be one whose collective was given up because another had stopped.
        Err(_) if token.is_cancelled() => Err(ExecuteError::Cancelled.into()),
        Err(error) => Err(error.into_outcome()),
    }))
}
