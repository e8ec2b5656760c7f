//! Connects the devices of a run, and the processes that hold them. This crate moves bytes and bounds every wait; it
//! never computes on what it moves, and never depends on MPI.

mod endpoint;
mod network;
mod threads;

pub use endpoint::Endpoint;
pub use executable::Leakable;
pub use network::{FAILURE_TAG, Message, Network, TransferError, Wait};
pub use threads::Threads;
