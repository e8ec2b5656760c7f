//! The operations that MPI has started, with the memory that it uses for them.
//!
//! MPI cannot cancel a send or a collective, and Open MPI's shared-memory transport lets a peer read the sender's memory
//! at any later time, even if the sender never calls MPI again. So memory is freed only once its operation has ended
//! well, and is leaked otherwise.

use std::mem::{self, ManuallyDrop};

use collectives::{Pattern, Ticket};
use rustc_hash::FxHashMap;

use crate::abi::Handle;
use crate::calls::{Library, Request};

/// A request with memory that must outlive it.
struct Lent<H> {
    request: Request<H>,
    memory: ManuallyDrop<Vec<u8>>,
}

enum Tested<H> {
    Unfinished(Lent<H>),
    Ended(Vec<u8>),
}

impl<H: Handle> Lent<H> {
    fn test(self, library: &mut Library<H>) -> Result<Tested<H>, String> {
        Ok(match library.test(self.request)? {
            Some(request) => Tested::Unfinished(Self { request, memory: self.memory }),
            None => Tested::Ended(ManuallyDrop::into_inner(self.memory)),
        })
    }
}

enum Operation<H> {
    Send(Lent<H>),
    /// A collective whose ranks are still comparing their identities. Each gives its identity and the complement of
    /// that, so the union of all equals a rank's own only if they agree.
    Comparing {
        identities: Lent<H>,
        transfer: Request<H>,
    },
    Transfer(Request<H>),
    /// The session's thread fills in the outcome.
    Forming(Option<Result<(), String>>),
}

pub(crate) struct Operations<H> {
    /// Absent while the session's thread is in a call that waits for other ranks, and after the end.
    pub(crate) library: Option<Library<H>>,
    started: FxHashMap<Ticket, Operation<H>>,
    ticket_count: u64,
    /// The messages that have begun to arrive, each with its sender and its size.
    arriving: Vec<(usize, usize, Lent<H>)>,
    pub(crate) arrived: Vec<(usize, Vec<u8>)>,
    /// A failure to receive, which is kept because the session's thread may be the one to meet it.
    failure: Option<String>,
}

impl<H: Handle> Operations<H> {
    pub(crate) fn new(library: Library<H>) -> Self {
        let (started, arriving, arrived) = Default::default();
        Self { library: Some(library), started, ticket_count: 0, arriving, arrived, failure: None }
    }

    fn library(&mut self) -> Result<&mut Library<H>, String> {
        self.library.as_mut().ok_or_else(|| "MPI is still forming a communicator".into())
    }

    fn add(&mut self, operation: Operation<H>) -> Ticket {
        self.ticket_count += 1;
        self.started.insert(Ticket(self.ticket_count), operation);
        Ticket(self.ticket_count)
    }

    pub(crate) fn send(&mut self, rank: usize, message: Vec<u8>) -> Result<Ticket, String> {
        // SAFETY: the message is freed only after its request has ended.
        let request = unsafe { self.library()?.send(rank, &message) }?;
        Ok(self.add(Operation::Send(Lent { request, memory: ManuallyDrop::new(message) })))
    }

    /// # Safety
    /// As for [`Network::start_collective`](collectives::Network::start_collective).
    pub(crate) unsafe fn start_collective(
        &mut self,
        team: usize,
        pattern: Pattern,
        identity: u64,
        (input, output): (*const [u8], *mut [u8]),
    ) -> Result<Ticket, String> {
        let library = self.library()?;
        let mut memory = ManuallyDrop::new([identity, !identity, 0, 0].map(u64::to_le_bytes).concat());
        let (own, union) = memory.split_at_mut(2 * size_of::<u64>());
        // SAFETY: the identities are freed only after their request has ended, and the caller vouches for the rest.
        let (request, transfer) =
            unsafe { (library.union(team, own, union)?, library.collective(team, pattern, input, output)?) };
        Ok(self.add(Operation::Comparing { identities: Lent { request, memory }, transfer }))
    }

    pub(crate) fn begin_forming(&mut self) -> Ticket {
        self.add(Operation::Forming(None))
    }

    pub(crate) fn end_forming(&mut self, ticket: Ticket, outcome: Result<(), String>) {
        self.started.insert(ticket, Operation::Forming(Some(outcome)));
    }

    pub(crate) fn test(&mut self, ticket: Ticket) -> Result<bool, String> {
        let Some(library) = &mut self.library else { return Ok(false) };
        let unfinished = match self.started.remove(&ticket).ok_or("an operation of MPI was tested after its end")? {
            Operation::Send(lent) => match lent.test(library)? {
                Tested::Unfinished(lent) => Some(Operation::Send(lent)),
                Tested::Ended(_) => None,
            },
            Operation::Comparing { identities, transfer } => match identities.test(library)? {
                Tested::Unfinished(identities) => Some(Operation::Comparing { identities, transfer }),
                Tested::Ended(both) if both[..both.len() / 2] == both[both.len() / 2..] => {
                    library.test(transfer)?.map(Operation::Transfer)
                }
                Tested::Ended(_) => return Err("a device of its group is in a different collective".into()),
            },
            Operation::Transfer(transfer) => library.test(transfer)?.map(Operation::Transfer),
            Operation::Forming(None) => Some(Operation::Forming(None)),
            Operation::Forming(Some(outcome)) => outcome.map(|()| None)?,
        };
        Ok(unfinished.map(|operation| self.started.insert(ticket, operation)).is_none())
    }

    /// Moves all operations on, and adds the messages that are complete to `arrived`.
    pub(crate) fn progress(&mut self) -> Result<(), String> {
        if self.failure.is_none() {
            self.failure = self.take_in_messages().err();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn take_in_messages(&mut self) -> Result<(), String> {
        let Some(library) = &mut self.library else { return Ok(()) };
        while let Some((rank, size_bytes)) = library.probe()? {
            // SAFETY: the memory is used or freed only after its request has ended.
            let (request, memory) = unsafe { library.receive(rank, size_bytes) }?;
            self.arriving.push((rank, size_bytes, Lent { request, memory: ManuallyDrop::new(memory) }));
        }
        for (rank, size_bytes, lent) in mem::take(&mut self.arriving) {
            match lent.test(library)? {
                Tested::Unfinished(lent) => self.arriving.push((rank, size_bytes, lent)),
                Tested::Ended(mut message) => {
                    // SAFETY: MPI has written the whole message, which has the size that the probe gave.
                    unsafe { message.set_len(size_bytes) };
                    self.arrived.push((rank, message));
                }
            }
        }
        Ok(())
    }
}
