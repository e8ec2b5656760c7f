//! The processes of `jax.distributed`, which are the ranks of an MPI job.
//!
//! They find each other through MPI, so the client's key-value store is not used. A process can start MPI only once, so
//! the job belongs to the process and serves each client that it makes.

use std::sync::{Arc, Mutex};

use helio::plugin::{self, Promise};
use helio::{Cluster, Completion};

use crate::error::{Code, Error, Result};
use crate::options::ClientOptions;
use crate::{ffi, lock};

struct Job {
    cluster: Arc<Cluster>,
    /// The end of the latest turn.
    last_turn: Option<Completion>,
}

static JOB: Mutex<Option<Job>> = Mutex::new(None);

#[derive(Clone, Copy)]
pub(crate) struct Process {
    pub(crate) rank: usize,
    pub(crate) device_count: usize,
}

/// Returns the processes in the order of their indices, which need not be that of their ranks.
pub(crate) fn find(options: &ClientOptions) -> Result<Vec<Process>> {
    let ClientOptions { process_count, process_index, device_count, .. } = *options;
    if process_count == 1 {
        return Ok(vec![Process { rank: 0, device_count }]);
    }
    join(options)?;
    let own = [process_index, process_count, device_count].map(|number| (number as u64).to_le_bytes());
    let all =
        Turn::take()?.run(|cluster| Ok(plugin::all_gather(cluster, "finding the devices", own.as_flattened())?))?;
    let numbers: Vec<usize> = all.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word) as usize).collect();
    let (ranks, mut processes) = (numbers.as_chunks().0, vec![None; process_count.min(numbers.len())]);
    for (rank, &[index, count, device_count]) in ranks.iter().enumerate() {
        if count != ranks.len() {
            let size = ranks.len();
            return Err(Error::invalid(format!("rank {rank} is one of {count} processes, but the MPI job has {size}")));
        }
        if let Some(Process { rank: other, .. }) =
            processes.get_mut(index).and_then(|process| process.replace(Process { rank, device_count }))
        {
            return Err(Error::invalid(format!("ranks {other} and {rank} both have the process id {index}")));
        }
    }
    Ok(processes.into_iter().flatten().collect())
}

fn join(options: &ClientOptions) -> Result<()> {
    let mut job = lock(&JOB);
    if job.is_some() {
        return Ok(());
    }
    let (count, cluster) = (options.process_count, Cluster::from_launcher(options.collective_timeout)?);
    if cluster.size() == 1 {
        let advice =
            format!("Helio connects processes through MPI, so start the {count} with `mpirun -n {count}` or `srun`");
        return Err(Error::new(Code::FailedPrecondition, advice));
    }
    *job = Some(Job { cluster: Arc::new(cluster), last_turn: None });
    Ok(())
}

/// The right to use the job once the earlier turns have ended. All processes call programs in the same order, so
/// messages of different runs never meet.
pub(crate) struct Turn {
    cluster: Arc<Cluster>,
    previous: Option<Completion>,
    /// Declared last, so that the cluster is let go of before the next turn starts.
    _end: Promise,
}

impl Turn {
    pub(crate) fn take() -> Result<Self> {
        // The callback may be part of the turn that this one would wait for.
        if ffi::Run::current().is_some() {
            return Err(Error::new(Code::FailedPrecondition, "a callback cannot run a program of several processes"));
        }
        let mut job = lock(&JOB);
        let job =
            job.as_mut().ok_or_else(|| Error::new(Code::FailedPrecondition, "this process has left its MPI job"))?;
        let (end, promised) = Promise::new(&[], None);
        Ok(Self { cluster: Arc::clone(&job.cluster), previous: job.last_turn.replace(promised.completion), _end: end })
    }

    pub(crate) fn run<T>(self, work: impl FnOnce(&Cluster) -> Result<T>) -> Result<T> {
        // A turn ends by dropping its promise, so its outcome says nothing.
        _ = self.previous.as_ref().map(Completion::wait);
        work(&self.cluster)
    }
}

/// Finishes the runs that are under way, and ends MPI. A launcher takes a process that exits without this for a failure.
pub(crate) fn leave() {
    let Ok(turn) = Turn::take() else { return };
    let job = lock(&JOB).take();
    _ = turn.run(|cluster| {
        plugin::announce_exit(cluster);
        Ok(())
    });
    drop(job);
}
