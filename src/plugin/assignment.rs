//! Runs a program on devices that a PJRT client has chosen, in any processes and in any order.

use std::fmt::Display;
use std::sync::Arc;

use collectives::Layout;
use executable::{Promise, catch_panic};

use crate::queue::Queue;
use crate::{ArrayShape, Buffer, Cluster, Compiled, DeviceBuffer, Enqueued, Error, ExecuteError, Participant};

const FINGERPRINT: &str = "executable fingerprint";

/// Which process runs each device of one program.
#[derive(Clone)]
pub struct Assignment {
    layout: Arc<Layout>,
    has_collectives: bool,
    /// What the processes must agree on. It is absent if they need not hear from each other.
    identity: Option<Arc<str>>,
}

impl Assignment {
    /// `device_ranks` has the rank of each of the program's devices.
    pub fn new(compiled: &Compiled, device_ranks: &[usize], own_rank: usize) -> Self {
        let layout = Arc::new(Layout::new(device_ranks.iter().copied(), own_rank));
        let has_collectives = device_ranks.len() > 1 && compiled.package.build().program.has_collectives();
        let identity = (has_collectives && layout.ranks().len() > 1).then(|| {
            let ranks = blake3::hash(format!("{device_ranks:?}").as_bytes()).to_hex();
            format!("{} with the device assignment {}", compiled.fingerprint(), &ranks[..8]).into()
        });
        Self { layout, has_collectives, identity }
    }

    /// The numbers of the devices that this process runs.
    pub fn local_devices(&self) -> &[usize] {
        self.layout.local_devices()
    }

    /// Whether the devices wait for each other, and so must run at once.
    pub fn has_collectives(&self) -> bool {
        self.has_collectives
    }

    /// Whether it must run on the cluster of the job. Such runs must not overlap in a process, and must have the same
    /// order in all.
    pub fn needs_job(&self) -> bool {
        self.identity.is_some()
    }

    /// Like [`Cluster::run`], but the processes compare fingerprints first, and do not wait for each other at the end.
    pub fn run<I: Send, T: Send, E: From<Error> + Display + Send>(
        &self,
        cluster: &Cluster,
        inputs: Vec<I>,
        work: impl Fn(&Participant, I) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        if let Some(identity) = &self.identity {
            cluster.agree_among(self.layout.ranks(), FINGERPRINT, identity)?;
        }
        cluster.run_local_devices(Arc::clone(&self.layout), inputs, work)
    }

    /// Returns the devices of this process, so that a program without collectives can run as each in turn.
    pub fn participants(&self, cluster: &Cluster) -> impl Iterator<Item = Participant> + use<> {
        let run = cluster.begin(Arc::clone(&self.layout));
        (0..self.local_devices().len()).map(move |local_index| Participant::new(&run, local_index))
    }
}

/// Gives every rank the bytes of all, one after another.
pub fn all_gather(cluster: &Cluster, what: &str, bytes: &[u8]) -> Result<Vec<u8>, Error> {
    cluster.broadcast(what, cluster.gather(what, bytes)?.concat())
}

/// Waits until the other processes are exiting too. One that starts another run instead is told at once why that fails.
pub fn announce_exit(cluster: &Cluster) {
    if let Err(error) = cluster.agree(FINGERPRINT, "none, as it is exiting") {
        cluster.fail(error);
    }
}

/// A thread that carries out runs of several devices in order.
pub struct RunQueue(Queue);

impl RunQueue {
    /// Starts the thread, which ends when this is dropped and its runs are done.
    pub fn start() -> std::io::Result<Self> {
        Queue::start("helio-runs".into()).map(Self)
    }

    /// Promises arrays of these shapes, which `run` returns in its turn.
    pub fn enqueue(
        &self,
        shapes: &[ArrayShape],
        run: impl FnOnce() -> Result<Vec<Buffer>, Arc<ExecuteError>> + Send + 'static,
    ) -> Enqueued {
        let (promise, enqueued) = Promise::new(shapes, Some(self.0.thread_id()));
        self.0.push(move || {
            let outcome = catch_panic(run).unwrap_or_else(|message| Err(ExecuteError::Internal { message }.into()));
            promise.fulfil(outcome.map(|arrays| arrays.into_iter().map(DeviceBuffer::on_host).collect()));
        });
        enqueued
    }
}
