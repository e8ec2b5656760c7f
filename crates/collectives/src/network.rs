//! What a transport between processes provides.

use executable::Pattern;

/// The most bytes in one message, or in the output of one collective. MPI counts them in an `int`.
pub const MAX_TRANSFER_BYTES: usize = i32::MAX as usize;

/// Stands for an operation that a network has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub u64);

/// Processes that can send each other bytes. Any number of threads may use it at once, and no call waits for another
/// process. Nothing can be cancelled, so an operation that is given up stays unfinished for ever.
pub trait Network: Send + Sync {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// Starts to send a message to another process.
    fn send(&self, rank: usize, message: Vec<u8>) -> Result<Ticket, String>;

    /// Returns the messages that have arrived whole, each with its sender, in any order.
    fn receive(&self) -> Result<Vec<(usize, Vec<u8>)>, String>;

    /// Starts to form a *team*: processes that can do collectives together, in which they have the order of `ranks`.
    /// Teams are numbered from zero as this process forms them. Two processes must form their common teams in the same
    /// order, and may be unable to send or receive until that is done.
    fn form_team(&self, ranks: &[usize]) -> Result<Ticket, String>;

    /// Starts a collective with a block for each process of a team. The first process is the root of a broadcast, which
    /// has only an output. The operation fails unless all processes give the same `identity`.
    ///
    /// # Safety
    /// The slices have the sizes that the pattern requires. Until [`test`](Self::test) has returned `Ok(true)`, the
    /// input is not changed or freed, and the output is not used or freed.
    unsafe fn start_collective(
        &self,
        team: usize,
        pattern: Pattern,
        identity: u64,
        input: *const [u8],
        output: *mut [u8],
    ) -> Result<Ticket, String>;

    /// Whether the operation has ended. The ticket is used up unless this returns `Ok(false)`.
    fn test(&self, ticket: Ticket) -> Result<bool, String>;

    /// Asks the network to keep operations moving although nobody tests them, or withdraws one such request.
    fn progress_in_background(&self, is_wanted: bool);

    /// Ends the job in good order. It is not called after a failure, and no other call follows.
    fn leave(&mut self);
}
