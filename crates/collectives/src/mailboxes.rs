//! Messages between the devices of one process.
//!
//! Of a sender and its receiver, the one that comes first leaves a note of its memory, and the other does the copy. So
//! the bytes are copied once, and a device never has to wake up merely to hand them over. That matters when devices
//! outnumber the cores: a device waits at most once in an exchange, and the last to arrive does not wait at all.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::mem::discriminant;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread::{self, Thread};

use rustc_hash::FxHashMap;

use crate::lock;
use crate::messages::{Envelope, Lane, Mismatch};

#[derive(Clone, Copy)]
enum Memory {
    Source(*const [u8]),
    Target(*mut [u8]),
}

// SAFETY: the pointers are followed only while their party is not withdrawn, and their borrows last until it is.
unsafe impl Send for Memory {}

/// One device's side of an exchange.
struct Party {
    identity: u64,
    thread: Thread,
    is_done: Box<[AtomicBool]>,
    left: AtomicUsize,
    /// A peer holds this for reading while it copies.
    is_withdrawn: RwLock<bool>,
}

impl Party {
    /// Returns whether that was the last message.
    fn complete(&self, position: usize) -> bool {
        self.is_done[position].store(true, Relaxed);
        self.left.fetch_sub(1, AcqRel) == 1
    }
}

struct Note {
    party: Arc<Party>,
    position: usize,
    memory: Memory,
}

/// The notes for one receiver, by sender. A queue holds either sources or targets.
type Mailbox = FxHashMap<(usize, Lane), VecDeque<Note>>;

/// There is one for each device of the process.
pub(crate) struct Mailboxes(Box<[Mutex<Mailbox>]>);

impl Mailboxes {
    pub(crate) fn new(count: usize) -> Self {
        Self((0..count).map(|_| Mutex::default()).collect())
    }
}

/// A device's messages to and from the others of its process. The thread that makes it is woken when all are done.
/// Dropping it takes the memory back, after any copy that is under way.
pub(crate) struct Posted<'a> {
    mailboxes: &'a Mailboxes,
    party: Arc<Party>,
    /// The device at the other end of each message so far.
    peers: Vec<usize>,
    _memory: PhantomData<&'a mut [u8]>,
}

impl<'a> Posted<'a> {
    /// # Safety
    /// The result is dropped, and not forgotten.
    pub(crate) unsafe fn new(mailboxes: &'a Mailboxes, identity: u64, count: usize) -> Self {
        let party = Party {
            identity,
            thread: thread::current(),
            is_done: (0..count).map(|_| AtomicBool::new(false)).collect(),
            left: AtomicUsize::new(count),
            is_withdrawn: RwLock::new(false),
        };
        Self { mailboxes, party: Arc::new(party), peers: Vec::with_capacity(count), _memory: PhantomData }
    }

    pub(crate) fn send(&mut self, peer: usize, envelope: Envelope, bytes: &'a [u8]) -> Result<(), Mismatch> {
        self.post(peer, envelope, Memory::Source(bytes))
    }

    pub(crate) fn receive(&mut self, peer: usize, envelope: Envelope, bytes: &'a mut [u8]) -> Result<(), Mismatch> {
        self.post(peer, envelope, Memory::Target(bytes))
    }

    fn post(&mut self, peer: usize, Envelope { lane, from, to }: Envelope, memory: Memory) -> Result<(), Mismatch> {
        let position = self.peers.len();
        self.peers.push(peer);
        let mut mailbox = lock(&self.mailboxes.0[to]);
        let queue = mailbox.entry((from, lane)).or_default();
        let Some(other) = queue.pop_front_if(|note| discriminant(&note.memory) != discriminant(&memory)) else {
            queue.push_back(Note { party: Arc::clone(&self.party), position, memory });
            return Ok(());
        };
        drop(mailbox);
        let ((Memory::Source(source), Memory::Target(target)) | (Memory::Target(target), Memory::Source(source))) =
            (memory, other.memory)
        else {
            unreachable!("the two notes are of different kinds")
        };
        Mismatch::check([self.party.identity, other.party.identity], source.len(), target.len())?;
        let is_withdrawn = other.party.is_withdrawn.read().unwrap_or_else(PoisonError::into_inner);
        // A device that has given up also reports its failure, which ends this one's wait.
        if *is_withdrawn {
            return Ok(());
        }
        // SAFETY: neither party is withdrawn, so both borrows last. The sizes are equal, and the target is exclusive.
        unsafe { ptr::copy_nonoverlapping(source.cast::<u8>(), target.cast::<u8>(), source.len()) };
        drop(is_withdrawn);
        self.party.complete(position);
        if other.party.complete(other.position) {
            other.party.thread.unpark();
        }
        Ok(())
    }

    pub(crate) fn is_done(&self) -> bool {
        self.party.left.load(Acquire) == 0
    }

    /// The devices at the other end of the unfinished messages.
    pub(crate) fn missing(&self) -> impl Iterator<Item = usize> {
        let peers = self.peers.iter().zip(&self.party.is_done);
        peers.filter(|(_, is_done)| !is_done.load(Relaxed)).map(|(&peer, _)| peer)
    }
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        *self.party.is_withdrawn.write().unwrap_or_else(PoisonError::into_inner) = true;
    }
}
