//! The network of an MPI job. This is the only crate that calls libmpi.
//!
//! No call here blocks without a limit: transfers are polled, and MPI is started and ended on a thread of its own.

#![cfg(feature = "mpi")]

mod calls;
mod session;

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use collectives::{FAILURE_TAG, Leakable, Message, Network, TransferError, Wait};

/// For the benchmark, which times MPI's own all-reduce.
pub use mpi;

use crate::calls::{Library, Request};
use crate::session::Session;

/// MPI counts bytes in an `int`, so longer messages go in parts.
const MAX_PART_BYTES: usize = 1 << 30;

/// Short enough to be sent without waiting for the receiver.
const MAX_NOTICE_BYTES: usize = 1000;

/// How long a rank that has failed goes on with its notices, and with transfers that had begun.
const GRACE: Duration = Duration::from_secs(1);

pub struct Mpi {
    /// MPI is called by one thread at a time, which costs it less than `MPI_THREAD_MULTIPLE`.
    library: Mutex<Library>,
    rank: usize,
    size: usize,
    failure: OnceLock<String>,
    /// Memory to receive into for callers whose own is not [`Leakable`]. There is one for each concurrent transfer.
    idle_inboxes: Mutex<Vec<Vec<u8>>>,
    session: Session,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Mpi {
    /// Starts MPI, which a process can do only once. Dropping the result ends it, unless the run has failed: the
    /// launcher then sees a process leave early, and stops the others.
    pub fn start(timeout: Duration) -> Result<Self, String> {
        let (session, library) = Session::start(timeout)?;
        let (rank, size) = library.rank_and_size();
        Ok(Self {
            library: Mutex::new(library),
            rank,
            size,
            failure: OnceLock::new(),
            idle_inboxes: Mutex::default(),
            session,
        })
    }

    fn library(&self) -> MutexGuard<'_, Library> {
        lock(&self.library)
    }

    /// Removes the requests that have ended, well or badly.
    fn poll(&self, pending: &mut Vec<(usize, Request)>) -> Result<(), String> {
        let (mut library, mut outcome) = (self.library(), Ok(()));
        pending.retain_mut(|(_, request)| library.test(request).map_err(|error| outcome = Err(error)) == Ok(false));
        outcome
    }

    /// Polls the requests until they have ended or [`GRACE`] has passed.
    fn settle(&self, pending: &mut Vec<(usize, Request)>) {
        let start = Instant::now();
        while !pending.is_empty() && start.elapsed() < GRACE {
            // The run has failed already.
            let _ = self.poll(pending);
            thread::yield_now();
        }
    }

    /// Gives up on unfinished requests. Returns whether MPI may still write to the memory of a receive.
    fn withdraw(&self, collective: &str, mut pending: Vec<(usize, Request)>, receive_count: usize) -> bool {
        pending.iter_mut().for_each(|(_, request)| self.library().cancel_receive(request));
        self.settle(&mut pending);
        let is_receiving = pending.iter().any(|&(position, _)| position < receive_count);
        if !pending.is_empty() {
            let reason = if is_receiving { ": a rank stopped in the middle of a message" } else { "" };
            self.fail(&format!("rank {} gave up waiting in {collective}{reason}", self.rank));
            // Open MPI cannot cancel a send, so it must make no further progress in this process.
            self.library().close();
        }
        is_receiving
    }

    fn transfer_in_place(
        &self,
        collective: &str,
        sends: &[Message<&[u8]>],
        receives: &mut [Message<&mut [u8]>],
        leakable: &Leakable,
        wait: &mut Wait,
    ) -> Result<(), TransferError> {
        let (receive_count, mut pending) = (receives.len(), Vec::new());
        let mut post = || {
            let mut library = self.library();
            for (position, Message { rank, tag, bytes }) in receives.iter_mut().enumerate() {
                for part in bytes.chunks_mut(MAX_PART_BYTES) {
                    // SAFETY: this function does not return before the request has ended or its memory is to be leaked.
                    pending.push((position, unsafe { library.receive(*rank, *tag, part) }?));
                }
            }
            for (position, Message { rank, tag, bytes }) in sends.iter().enumerate() {
                for part in bytes.chunks(MAX_PART_BYTES) {
                    // SAFETY: this function does not return before the request has ended or the library is closed.
                    pending.push((receive_count + position, unsafe { library.send(*rank, *tag, part) }?));
                }
            }
            Ok(())
        };
        let mut outcome = post();
        let error = loop {
            match outcome.and_then(|()| self.poll(&mut pending)) {
                Err(reason) => break TransferError::Failed(reason),
                Ok(()) if pending.is_empty() => return Ok(()),
                Ok(()) if !wait() => break TransferError::Unfinished(pending.iter().map(|part| part.0).collect()),
                Ok(()) => thread::yield_now(),
            }
            outcome = Ok(());
        };
        if self.withdraw(collective, pending, receive_count) {
            leakable.demand_leak();
        }
        Err(error)
    }

    /// Returns memory of at least `size_bytes` for MPI to receive into.
    fn take_inbox(&self, size_bytes: usize) -> Result<Vec<u8>, TransferError> {
        let mut inbox = lock(&self.idle_inboxes).pop().unwrap_or_default();
        if inbox.len() < size_bytes {
            inbox = Vec::new();
            let failed = |_| TransferError::Failed(format!("cannot allocate {size_bytes} bytes"));
            inbox.try_reserve_exact(size_bytes).map_err(failed)?;
            inbox.resize(size_bytes, 0);
        }
        Ok(inbox)
    }
}

impl Network for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn transfer(
        &self,
        collective: &str,
        sends: &[Message<&[u8]>],
        receives: &mut [Message<&mut [u8]>],
        leakable: Option<&Leakable>,
        wait: &mut Wait,
    ) -> Result<(), TransferError> {
        if let Some(leakable) = leakable {
            return self.transfer_in_place(collective, sends, receives, leakable, wait);
        }
        // The caller cannot give up its memory, so the messages go to memory that can be, and are then copied.
        let mut inbox = self.take_inbox(receives.iter().map(|message| message.bytes.len()).sum())?;
        let mut unused = &mut inbox[..];
        let stage = |&Message { rank, tag, ref bytes }: &Message<&mut [u8]>| Message {
            rank,
            tag,
            bytes: unused.split_off_mut(..bytes.len()).expect("the inbox holds all the messages"),
        };
        let mut staged: Vec<_> = receives.iter().map(stage).collect();
        // SAFETY: the inbox is leaked below if that is demanded, and is not read after a failure.
        let leakable = unsafe { Leakable::new() };
        let outcome = self.transfer_in_place(collective, sends, &mut staged, &leakable, wait);
        if outcome.is_ok() {
            receives.iter_mut().zip(staged).for_each(|(to, from)| to.bytes.copy_from_slice(from.bytes));
        }
        if leakable.must_leak() {
            mem::forget(inbox)
        } else {
            lock(&self.idle_inboxes).push(inbox)
        }
        outcome
    }

    fn fail(&self, reason: &str) {
        if self.failure.set(reason.to_owned()).is_err() {
            return;
        }
        let notice: &'static str = reason[..reason.floor_char_boundary(MAX_NOTICE_BYTES)].to_owned().leak();
        // SAFETY: the notice is never freed. If one cannot be sent, its rank times out instead.
        let send = |rank| unsafe { self.library().send(rank, FAILURE_TAG, notice.as_bytes()) }.ok();
        let others = (0..self.size).filter(|&rank| rank != self.rank);
        self.settle(&mut others.filter_map(send).enumerate().collect());
    }

    fn failure(&self) -> Option<&str> {
        if self.failure.get().is_none()
            && let Some(notice) = self.library().try_receive(FAILURE_TAG, MAX_NOTICE_BYTES)
        {
            self.failure.get_or_init(|| String::from_utf8_lossy(&notice).into_owned());
        }
        self.failure.get().map(String::as_str)
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        if !thread::panicking() && self.failure().is_none() {
            self.session.finalize();
        }
    }
}
