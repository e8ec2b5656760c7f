//! An exchange as one message for each pair of devices.

use std::collections::BTreeSet;

use crate::job::{Address, Letter};
use crate::mailboxes::Posted;
use crate::wait::Pending;
use crate::{Endpoint, Job, Ticket};

/// A longer message between processes goes in parts, since MPI counts bytes in an `int`.
const MAX_PART_BYTES: usize = 1 << 30;

/// Messages in one lane arrive in order. The lanes are independent, since different threads may use them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    Processes,
    /// The runtime's own messages between devices, such as those of a barrier.
    Devices,
    Collectives,
}

/// The two ends of a message, each by its position within its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Envelope {
    pub(crate) lane: Lane,
    pub(crate) from: usize,
    pub(crate) to: usize,
}

/// Why a message does not fit the receive that it has met.
pub(crate) enum Mismatch {
    Collective,
    Size { sent: usize, expected: usize },
}

impl Mismatch {
    pub(crate) fn check([ours, theirs]: [u64; 2], sent: usize, expected: usize) -> Result<(), Self> {
        if ours != theirs {
            return Err(Self::Collective);
        }
        if sent == expected { Ok(()) } else { Err(Self::Size { sent, expected }) }
    }

    pub(crate) fn describe(self, endpoint: &Endpoint, peer: usize) -> String {
        let peer = endpoint.describe(&[peer].into());
        match self {
            Self::Collective => format!("{peer} is in a different collective"),
            Self::Size { sent, expected } => {
                format!("a message to or from {peer} has {sent} bytes where {expected} were expected")
            }
        }
    }
}

/// One part of a message that another process is to send.
struct Expected<'a> {
    peer: usize,
    address: Address,
    total_bytes: usize,
    part: &'a mut [u8],
}

pub(crate) struct Messages<'a> {
    endpoint: &'a Endpoint,
    identity: u64,
    local: Posted<'a>,
    /// The network sends from copies of its own, so a late peer never reads the caller's memory.
    sent: Vec<(usize, Ticket)>,
    expected: Vec<Expected<'a>>,
}

impl<'a> Messages<'a> {
    /// # Safety
    /// The result is dropped, and not forgotten.
    pub(crate) unsafe fn start(
        endpoint: &'a Endpoint,
        lane: Lane,
        identity: u64,
        sends: &[(usize, &'a [u8])],
        receives: Vec<(usize, &'a mut [u8])>,
    ) -> Result<Self, String> {
        let (layout, own) = (&*endpoint.run.layout, endpoint.seat().index);
        let peers = sends.iter().map(|send| send.0).chain(receives.iter().map(|receive| receive.0));
        let local_count = peers.filter(|&peer| layout.is_local(peer)).count();
        // SAFETY: it is dropped here or with the result.
        let local = unsafe { Posted::new(&endpoint.run.mailboxes, identity, local_count) };
        let mut this = Self { endpoint, identity, local, sent: Vec::new(), expected: Vec::new() };
        for &(peer, bytes) in sends {
            let (seat, total_bytes) = (layout.seats[peer], bytes.len());
            let envelope = Envelope { lane, from: own, to: seat.index };
            if layout.is_local(peer) {
                this.local.send(peer, envelope, bytes).map_err(|mismatch| mismatch.describe(endpoint, peer))?;
                continue;
            }
            for part in bytes.chunks(MAX_PART_BYTES) {
                this.sent.push((peer, this.job()?.send(seat.rank, envelope, identity, total_bytes, part)?));
            }
        }
        for (peer, bytes) in receives {
            let (seat, total_bytes) = (layout.seats[peer], bytes.len());
            let envelope = Envelope { lane, from: seat.index, to: own };
            if layout.is_local(peer) {
                this.local.receive(peer, envelope, bytes).map_err(|mismatch| mismatch.describe(endpoint, peer))?;
                continue;
            }
            for part in bytes.chunks_mut(MAX_PART_BYTES) {
                this.expected.push(Expected {
                    peer,
                    address: this.job()?.expect(seat.rank, envelope),
                    total_bytes,
                    part,
                });
            }
        }
        Ok(this)
    }

    fn job(&self) -> Result<&'a Job, String> {
        self.endpoint.job().ok_or_else(|| "a device is in another process, and this one has joined no job".into())
    }

    fn deliver(&self, letter: &Letter, expected: Expected) -> Result<(), String> {
        Mismatch::check([self.identity, letter.identity], letter.total_bytes, expected.total_bytes)
            .and_then(|()| Mismatch::check([0; 2], letter.part().len(), expected.part.len()))
            .map_err(|mismatch| mismatch.describe(self.endpoint, expected.peer))?;
        expected.part.copy_from_slice(letter.part());
        Ok(())
    }
}

impl Pending for Messages<'_> {
    fn poll(&mut self) -> Result<bool, String> {
        for at in (0..self.expected.len()).rev() {
            if let Some(letter) = self.job()?.collect(self.expected[at].address) {
                let expected = self.expected.swap_remove(at);
                self.deliver(&letter, expected)?;
            }
        }
        for at in (0..self.sent.len()).rev() {
            if self.job()?.network().test(self.sent[at].1)? {
                self.sent.swap_remove(at);
            }
        }
        Ok(!self.needs_network() && self.local.is_done())
    }

    fn needs_network(&self) -> bool {
        !(self.sent.is_empty() && self.expected.is_empty())
    }

    fn missing(&self) -> BTreeSet<usize> {
        let remote = self.sent.iter().map(|send| send.0).chain(self.expected.iter().map(|expected| expected.peer));
        self.local.missing().chain(remote).collect()
    }
}
