//! The network of an MPI job. This is the only crate that calls libmpi, which it loads at run time.
//!
//! No call here waits without a limit: operations are polled, and what cannot be polled runs on a thread of its own.

mod abi;
mod calls;
mod operations;
mod session;

use std::mem;
use std::time::Duration;

use collectives::{Network, Pattern, Ticket};

use crate::abi::{Family, Handle};
use crate::session::Session;

/// Loads and starts MPI, which a process can do only once.
pub fn start(timeout: Duration) -> Result<Box<dyn Network>, String> {
    Ok(match abi::load()? {
        Family::OpenMpi(api) => Box::new(Session::start(api, timeout)?),
        Family::Mpich(api) => Box::new(Session::start(api, timeout)?),
    })
}

impl<H: Handle> Network for Session<H> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn send(&self, rank: usize, message: Vec<u8>) -> Result<Ticket, String> {
        self.operations().send(rank, message)
    }

    fn receive(&self) -> Result<Vec<(usize, Vec<u8>)>, String> {
        let mut operations = self.operations();
        // What has arrived comes before an error, since it may be the notice that explains the error.
        match operations.progress() {
            Err(reason) if operations.arrived.is_empty() => Err(reason),
            _ => Ok(mem::take(&mut operations.arrived)),
        }
    }

    fn form_team(&self, ranks: &[usize]) -> Result<Ticket, String> {
        Session::form_team(self, ranks)
    }

    unsafe fn start_collective(
        &self,
        team: usize,
        pattern: Pattern,
        identity: u64,
        input: *const [u8],
        output: *mut [u8],
    ) -> Result<Ticket, String> {
        // SAFETY: the caller promises the same.
        unsafe { self.operations().start_collective(team, pattern, identity, (input, output)) }
    }

    fn test(&self, ticket: Ticket) -> Result<bool, String> {
        self.operations().test(ticket)
    }

    fn progress_in_background(&self, is_wanted: bool) {
        Session::progress_in_background(self, is_wanted);
    }

    fn leave(&mut self) {
        self.finalize();
    }
}
