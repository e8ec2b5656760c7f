//! What a transport provides.

use executable::Leakable;

/// Reserved for a network's own notices of failure.
pub const FAILURE_TAG: usize = 0;

/// Messages with the same two ranks and tag arrive in the order in which they were sent.
pub struct Message<Bytes> {
    /// The other end, which may be this process.
    pub rank: usize,
    pub tag: usize,
    pub bytes: Bytes,
}

/// A transfer calls this between polls, and goes on waiting while it returns true.
pub type Wait<'a> = dyn FnMut() -> bool + 'a;

#[derive(Debug)]
pub enum TransferError {
    /// The wait was ended before these messages were done. They are numbered through the receives and then the sends.
    Unfinished(Vec<usize>),
    Failed(String),
}

/// Processes that can send each other messages. Any number of threads may use it at once.
pub trait Network: Send + Sync {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// Makes all transfers at once. Each receive must have the size of its message. `collective` names the step.
    /// Once this returns, the memory of the receives is no longer written, unless a leak has been demanded of `leakable`.
    fn transfer(
        &self,
        collective: &str,
        sends: &[Message<&[u8]>],
        receives: &mut [Message<&mut [u8]>],
        leakable: Option<&Leakable>,
        wait: &mut Wait,
    ) -> Result<(), TransferError>;

    /// Tells everyone that the run has failed. Only the first reason is kept.
    fn fail(&self, reason: &str);

    /// The first failure that this process has heard of.
    fn failure(&self) -> Option<&str>;
}
