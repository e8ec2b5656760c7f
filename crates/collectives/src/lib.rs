//! Connects the devices of a run, and the processes that hold them. This crate moves bytes and bounds every wait; it
//! never computes on what it moves, and never depends on MPI.
//!
//! Each device has an [`Endpoint`], which picks one of three ways for an exchange:
//!
//! - Devices of one process copy from each other's memory (`mailboxes`).
//! - A group that has equally many members in each of several processes is one collective of the [`Network`] (`team`).
//! - Anything else is a message for each pair of devices (`messages`), which the process's [`Job`] sends and sorts.

mod endpoint;
mod job;
mod layout;
mod mailboxes;
mod messages;
mod network;
mod staging;
mod team;
mod wait;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use endpoint::{Endpoint, Run};
pub use executable::Pattern;
pub use job::Job;
pub use layout::Layout;
pub use network::{MAX_TRANSFER_BYTES, Network, Ticket};

/// No update under these locks can panic half way.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns an empty vector with room for this many bytes.
pub fn reserve(size_bytes: usize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size_bytes).map_err(|_| format!("cannot allocate {size_bytes} bytes"))?;
    Ok(bytes)
}

fn zeroed(size_bytes: usize) -> Result<Vec<u8>, String> {
    let mut bytes = reserve(size_bytes)?;
    bytes.resize(size_bytes, 0);
    Ok(bytes)
}
