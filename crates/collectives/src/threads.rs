//! The network of one process. A receiver copies straight from the sender's memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::{Leakable, Message, Network, TransferError, Wait};

/// Enough that the devices of one process rarely want the same lock.
const MAILBOX_COUNT: usize = 61;

/// After this, a waiting device leaves its core to those that it waits for.
const MAX_BUSY_WAIT: Duration = Duration::from_micros(500);
const NAP: Duration = Duration::from_micros(50);

/// A sender's bytes, until they have been copied or the sender has taken them back.
struct Loan(Mutex<Option<*const [u8]>>);

// SAFETY: the pointer is only followed under the lock, and a `Lender` clears it before the bytes' borrow ends.
unsafe impl Send for Loan {}
// SAFETY: as for `Send`.
unsafe impl Sync for Loan {}

/// Takes its loans back when dropped, waiting for a copy that is under way.
struct Lender(Vec<Arc<Loan>>);

impl Drop for Lender {
    fn drop(&mut self) {
        self.0.iter().for_each(|loan| *lock(&loan.0) = None);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The messages that wait for their receivers, by tag.
type Mailbox = FxHashMap<usize, VecDeque<Arc<Loan>>>;

pub struct Threads {
    mailboxes: [Mutex<Mailbox>; MAILBOX_COUNT],
    failure: OnceLock<String>,
}

impl Default for Threads {
    fn default() -> Self {
        Self { mailboxes: std::array::from_fn(|_| Mutex::default()), failure: OnceLock::new() }
    }
}

impl Threads {
    fn mailbox(&self, tag: usize) -> MutexGuard<'_, Mailbox> {
        lock(&self.mailboxes[tag % MAILBOX_COUNT])
    }

    /// Whether the message had come.
    fn try_receive(&self, message: &mut Message<&mut [u8]>) -> Result<bool, TransferError> {
        let Some(loan) = self.mailbox(message.tag).get_mut(&message.tag).and_then(VecDeque::pop_front) else {
            return Ok(false);
        };
        let mut loan = lock(&loan.0);
        // A sender that has given up also reports its failure, which ends this wait.
        let Some(lent) = *loan else { return Ok(false) };
        if lent.len() != message.bytes.len() {
            let (sent, expected) = (lent.len(), message.bytes.len());
            return Err(TransferError::Failed(format!("a device sent {sent} bytes where {expected} were expected")));
        }
        // SAFETY: the loan is locked and has not been taken back.
        message.bytes.copy_from_slice(unsafe { &*lent });
        *loan = None;
        Ok(true)
    }
}

impl Network for Threads {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn transfer(
        &self,
        _: &str,
        sends: &[Message<&[u8]>],
        receives: &mut [Message<&mut [u8]>],
        _: Option<&Leakable>,
        wait: &mut Wait,
    ) -> Result<(), TransferError> {
        let mut lender = Lender(Vec::with_capacity(sends.len()));
        for message in sends {
            let loan = Arc::new(Loan(Mutex::new(Some(std::ptr::from_ref(message.bytes)))));
            lender.0.push(loan.clone());
            self.mailbox(message.tag).entry(message.tag).or_default().push_back(loan);
        }
        let (mut pending, mut idle_since) = (Vec::from_iter(0..receives.len() + sends.len()), Instant::now());
        loop {
            let (before, mut at) = (pending.len(), 0);
            while let Some(&position) = pending.get(at) {
                let is_done = match position.checked_sub(receives.len()) {
                    None => self.try_receive(&mut receives[position])?,
                    Some(send) => lender.0[send].0.try_lock().is_ok_and(|loan| loan.is_none()),
                };
                if is_done { _ = pending.remove(at) } else { at += 1 }
            }
            match pending.len() {
                0 => return Ok(()),
                left if left < before => idle_since = Instant::now(),
                _ if !wait() => return Err(TransferError::Unfinished(pending)),
                _ if idle_since.elapsed() < MAX_BUSY_WAIT => thread::yield_now(),
                _ => thread::sleep(NAP),
            }
        }
    }

    fn fail(&self, reason: &str) {
        self.failure.get_or_init(|| reason.to_owned());
    }

    fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }
}
