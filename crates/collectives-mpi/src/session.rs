//! The thread that makes the calls of MPI which wait for other ranks: starting it, forming a team, and ending it. They
//! have no limit of their own, so whoever needs one waits for this thread instead, and can give up.
//!
//! MPI moves bytes only while it is being called. So this thread also polls it while a device computes during a
//! collective.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use collectives::Ticket;

use crate::abi::{Api, Handle};
use crate::calls::Library;
use crate::operations::Operations;

/// At 10 Gbit/s this is the time of 250 kB, which a socket's buffer can hold.
const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// The thread stays awake for this many intervals without work. Waking it takes ten times as long as a small exchange.
const MAX_IDLE_INTERVALS: usize = 50;

enum Command {
    FormTeam(Ticket, Vec<usize>),
    StartPolling,
    /// The sender is dropped when MPI has ended.
    Finalize(Sender<()>),
}

struct Shared<H> {
    operations: Mutex<Operations<H>>,
    /// How many exchanges are under way while their devices compute.
    unattended: AtomicUsize,
    is_polling: AtomicBool,
}

impl<H> Shared<H> {
    fn operations(&self) -> MutexGuard<'_, Operations<H>> {
        self.operations.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Dropping it ends the thread, and leaves MPI running unless it has been finalized.
pub(crate) struct Session<H> {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    shared: Arc<Shared<H>>,
    commands: Sender<Command>,
    timeout: Duration,
}

impl<H: Handle> Session<H> {
    pub(crate) fn start(api: Api<H>, timeout: Duration) -> Result<Self, String> {
        let ((commands, received), (report, reports)) = (mpsc::channel(), mpsc::channel());
        let main = move || {
            let started = Library::start(api).and_then(|library| {
                let (rank, size) = library.rank_and_size()?;
                let shared = Shared {
                    operations: Mutex::new(Operations::new(library)),
                    unattended: 0.into(),
                    is_polling: false.into(),
                };
                Ok((rank, size, Arc::new(shared)))
            });
            _ = report.send(started.clone());
            if let Ok((.., shared)) = started {
                serve(&shared, &received);
            }
        };
        let spawned = thread::Builder::new().name("helio-mpi".into()).spawn(main);
        spawned.map_err(|error| format!("cannot start a thread for MPI: {error}"))?;
        let late = |_| format!("MPI_Init: not all ranks arrived within {timeout:?}");
        let (rank, size, shared) = reports.recv_timeout(timeout).map_err(late)??;
        Ok(Self { rank, size, shared, commands, timeout })
    }

    pub(crate) fn operations(&self) -> MutexGuard<'_, Operations<H>> {
        self.shared.operations()
    }

    pub(crate) fn form_team(&self, ranks: &[usize]) -> Result<Ticket, String> {
        let ticket = self.operations().begin_forming();
        self.commands.send(Command::FormTeam(ticket, ranks.to_vec())).map_err(|_| "MPI has been ended")?;
        Ok(ticket)
    }

    pub(crate) fn progress_in_background(&self, is_wanted: bool) {
        if !is_wanted {
            self.shared.unattended.fetch_sub(1, SeqCst);
            return;
        }
        self.shared.unattended.fetch_add(1, SeqCst);
        if !self.shared.is_polling.swap(true, SeqCst) {
            _ = self.commands.send(Command::StartPolling);
        }
    }

    pub(crate) fn finalize(&self) {
        let (running, ended) = mpsc::channel();
        _ = self.commands.send(Command::Finalize(running));
        // If some rank never gets here, the process ends without it.
        _ = ended.recv_timeout(self.timeout);
    }
}

fn serve<H: Handle>(shared: &Shared<H>, commands: &Receiver<Command>) {
    let mut idle_intervals = MAX_IDLE_INTERVALS;
    loop {
        // The flag is cleared before the count is read, so a device that this thread misses will wake it.
        if idle_intervals >= MAX_IDLE_INTERVALS {
            shared.is_polling.store(false, SeqCst);
        }
        let command = match idle_intervals < MAX_IDLE_INTERVALS || shared.unattended.load(SeqCst) > 0 {
            true => commands.recv_timeout(POLL_INTERVAL),
            false => commands.recv().map_err(RecvTimeoutError::from),
        };
        // The library is taken out for a call that waits, so that the devices' polls do not wait for the lock.
        let take_library = || shared.operations().library.take().expect("only this thread takes the library");
        match command {
            Ok(Command::FormTeam(ticket, ranks)) => {
                let mut library = take_library();
                let (outcome, mut operations) = (library.form_team(&ranks), shared.operations());
                operations.library = Some(library);
                operations.end_forming(ticket, outcome);
            }
            Ok(Command::StartPolling) => idle_intervals = 0,
            Ok(Command::Finalize(_running)) => return take_library().finalize(),
            Err(RecvTimeoutError::Timeout) if shared.unattended.load(SeqCst) == 0 => idle_intervals += 1,
            Err(RecvTimeoutError::Timeout) => {
                idle_intervals = 0;
                // A failure is kept for the next device that polls.
                _ = shared.operations().progress();
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
