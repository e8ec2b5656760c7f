//! One process's part in a job of several: the mail of its devices, notices of failure, and the roll call.
//!
//! Every message starts with a header that says which devices it is between, and which of their messages it is. So the
//! network needs no tag for a pair of devices, and may deliver messages in any order.

use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{mem, thread};

use rustc_hash::FxHashMap;

use crate::messages::{Envelope, Lane};
use crate::team::Teams;
use crate::{Network, Ticket, lock, reserve};

/// Short enough to be sent without waiting for the receiver.
const MAX_NOTICE_BYTES: usize = 1000;

/// How long a process that has failed tries to deliver its notices.
const GRACE: Duration = Duration::from_secs(1);

/// A message starts with one of these bytes, or with the number of a lane.
const FAILURE: u8 = b'F';
const ROLL_CALL: u8 = b'?';
const PRESENT: u8 = b'!';

/// A letter's header is its lane and five words: the two devices, its number, its identity and its whole size.
const HEADER_BYTES: usize = 1 + 5 * size_of::<u64>();

/// Tells a letter from all others that this process receives.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    rank: usize,
    envelope: Envelope,
    number: u64,
}

/// A part of a message between two devices.
pub(crate) struct Letter {
    pub(crate) identity: u64,
    pub(crate) total_bytes: usize,
    message: Vec<u8>,
}

impl Letter {
    fn open(rank: usize, message: Vec<u8>) -> Option<(Address, Self)> {
        let (&lane, words) = message.get(..HEADER_BYTES)?.split_first()?;
        let lane =
            [Lane::Processes, Lane::Devices, Lane::Collectives].into_iter().find(|&known| known as u8 == lane)?;
        let [from, to, number, identity, total_bytes] =
            <[_; 5]>::try_from(words.as_chunks().0).ok()?.map(u64::from_le_bytes);
        let address = Address { rank, envelope: Envelope { lane, from: from as usize, to: to as usize }, number };
        Some((address, Self { identity, total_bytes: total_bytes as usize, message }))
    }

    pub(crate) fn part(&self) -> &[u8] {
        &self.message[HEADER_BYTES..]
    }
}

/// How many letters there have been for each rank and envelope.
#[derive(Default)]
struct Counts(FxHashMap<(usize, Envelope), u64>);

impl Counts {
    fn next(&mut self, rank: usize, envelope: Envelope) -> u64 {
        let count = self.0.entry((rank, envelope)).or_default();
        mem::replace(count, *count + 1)
    }
}

#[derive(Default)]
struct Mail {
    sent: Counts,
    expected: Counts,
    arrived: FxHashMap<Address, Letter>,
    /// The notices, calls and answers that are still being sent.
    unsent: Vec<Ticket>,
    /// The ranks whose roll call has not been answered.
    callers: Vec<usize>,
    last_called: FxHashMap<usize, Instant>,
    last_answered: FxHashMap<usize, Instant>,
}

/// Dropping it leaves the job, unless that has failed. The launcher then sees a process end early, and stops the others.
pub struct Job {
    network: Box<dyn Network>,
    mail: Mutex<Mail>,
    failure: OnceLock<String>,
    pub(crate) teams: Teams,
}

impl Job {
    pub fn new(network: Box<dyn Network>) -> Self {
        Self { network, mail: Mutex::default(), failure: OnceLock::new(), teams: Teams::default() }
    }

    pub fn network(&self) -> &dyn Network {
        &*self.network
    }

    pub(crate) fn send(
        &self,
        rank: usize,
        envelope: Envelope,
        identity: u64,
        total_bytes: usize,
        part: &[u8],
    ) -> Result<Ticket, String> {
        let (mut message, number) = (reserve(HEADER_BYTES + part.len())?, lock(&self.mail).sent.next(rank, envelope));
        let words = [envelope.from as u64, envelope.to as u64, number, identity, total_bytes as u64];
        message.push(envelope.lane as u8);
        message.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
        message.extend_from_slice(part);
        self.network.send(rank, message)
    }

    /// Returns the address of the next letter in this envelope.
    pub(crate) fn expect(&self, rank: usize, envelope: Envelope) -> Address {
        Address { rank, envelope, number: lock(&self.mail).expected.next(rank, envelope) }
    }

    pub(crate) fn collect(&self, address: Address) -> Option<Letter> {
        lock(&self.mail).arrived.remove(&address)
    }

    /// Takes in what has arrived.
    fn sort_mail(&self) -> Result<(), String> {
        let (messages, mut mail) = (self.network.receive()?, lock(&self.mail));
        for (rank, message) in messages {
            match message[..] {
                [FAILURE, ref reason @ ..] => _ = self.failure.set(String::from_utf8_lossy(reason).into_owned()),
                [ROLL_CALL] => mail.callers.push(rank),
                [PRESENT] => _ = mail.last_answered.insert(rank, Instant::now()),
                _ => {
                    let foreign = || format!("rank {rank} sent a message that this version of Helio cannot read");
                    let (address, letter) = Letter::open(rank, message).ok_or_else(foreign)?;
                    mail.arrived.insert(address, letter);
                }
            }
        }
        mail.unsent.retain(|&ticket| self.network.test(ticket) == Ok(false));
        Ok(())
    }

    /// If this cannot be sent, the other rank times out or is taken for lost, which is the best that can be done.
    fn notify(&self, mail: &mut Mail, rank: usize, message: &[u8]) {
        mail.unsent.extend(self.network.send(rank, message.to_vec()).ok());
    }

    /// Called by a device that waits. Only such a device answers a roll call, so a process that is stuck in a
    /// computation stays as silent as one that is gone.
    pub(crate) fn attend(&self) -> Result<(), String> {
        self.sort_mail()?;
        let mail = &mut *lock(&self.mail);
        mem::take(&mut mail.callers).into_iter().for_each(|rank| self.notify(mail, rank, &[PRESENT]));
        Ok(())
    }

    /// Asks these ranks whether they are waiting too, unless another device has asked them within `recently`.
    pub(crate) fn call_roll(&self, ranks: &[usize], recently: Duration) {
        let mail = &mut *lock(&self.mail);
        for &rank in ranks.iter().filter(|&&rank| rank != self.network.rank()) {
            if mail.last_called.get(&rank).is_none_or(|called| called.elapsed() > recently) {
                mail.last_called.insert(rank, Instant::now());
                self.notify(mail, rank, &[ROLL_CALL]);
            }
        }
    }

    /// Whether a rank has been called, and has not answered for this long.
    pub(crate) fn is_silent(&self, rank: usize, span: Duration) -> bool {
        let mail = lock(&self.mail);
        mail.last_called.contains_key(&rank) && mail.last_answered.get(&rank).is_none_or(|last| last.elapsed() > span)
    }

    /// Tells everyone that the job has failed. Only the first reason is kept.
    pub(crate) fn fail(&self, reason: &str) {
        if self.failure.set(reason.to_owned()).is_err() {
            return;
        }
        let notice = [&[FAILURE], &reason.as_bytes()[..reason.floor_char_boundary(MAX_NOTICE_BYTES)]].concat();
        let others = (0..self.network.size()).filter(|&rank| rank != self.network.rank());
        others.for_each(|rank| self.notify(&mut lock(&self.mail), rank, &notice));
        let start = Instant::now();
        while self.sort_mail().is_ok() && !lock(&self.mail).unsent.is_empty() && start.elapsed() < GRACE {
            thread::yield_now();
        }
    }

    /// The first failure that this process has heard of so far.
    pub(crate) fn known_failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// Like [`known_failure`](Self::known_failure), after a look for new notices.
    pub(crate) fn failure(&self) -> Option<&str> {
        if self.known_failure().is_none()
            && let Err(reason) = self.sort_mail()
        {
            self.fail(&format!("rank {} failed: {reason}", self.network.rank()));
        }
        self.known_failure()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !thread::panicking() && self.failure().is_none() {
            self.network.leave();
        }
    }
}
