//! How an executable reaches the other devices of its run.
//!
//! The compiler spells reductions as kernels between exchanges. So a transport only moves bytes, and cannot change a
//! result.

use std::any::Any;
use std::cell::Cell;
use std::fmt::Display;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::Duration;

use hlo_ir::{Collective, CollectiveKind, ModuleConfig};

/// One device's connection to the others. Devices are numbered `replica * num_partitions + partition`.
pub trait Communicator: Send + Sync {
    /// This device's number.
    fn device(&self) -> usize;

    /// How many devices the run has.
    fn device_count(&self) -> usize;

    /// The devices that may be in this process, this one included.
    fn local_devices(&self) -> Range<usize> {
        0..self.device_count()
    }

    /// Makes all the sends and receives at once. Each names the device at its other end, and `collective` names the
    /// step in errors.
    ///
    /// Messages between two devices arrive in order. A send matches only a receive of the same `pattern`, which is
    /// `None` for the runtime's own messages. So devices that have entered different kinds of collective time out
    /// instead of mixing their data.
    fn exchange(
        &self,
        collective: &str,
        pattern: Option<Pattern>,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> Result<(), CollectiveError> {
        self.exchange_leakable(collective, pattern, sends, receives, None)
    }

    /// Like [`exchange`](Self::exchange). With `leakable`, a transport may receive straight into the caller's memory.
    fn exchange_leakable(
        &self,
        collective: &str,
        pattern: Option<Pattern>,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
        leakable: Option<&Leakable>,
    ) -> Result<(), CollectiveError>;

    /// Tells every device of the run that this one has failed, which ends their waits and its own.
    fn fail(&self, reason: &dyn Display);

    /// For a device that waits on a transport of its own, such as NCCL: fails if it has `waited` too long, or if
    /// another device has failed.
    fn keep_waiting(&self, collective: &str, waited: Duration) -> Result<(), CollectiveError>;

    /// Where such a transport keeps its connection from one execution to the next.
    fn attachment(&self) -> &OnceLock<Box<dyn Any + Send + Sync>>;
}

/// A caller's offer to leak the memory that it receives into.
///
/// MPI cannot cancel a receive once its message has begun to arrive. If the sender then stalls, a network card may write
/// the rest at any later time, so that memory can never be used again. Without this offer, the transport must receive
/// into memory of its own and copy.
pub struct Leakable {
    must_leak: Cell<bool>,
}

impl Leakable {
    /// # Safety
    /// If [`must_leak`](Self::must_leak) is true after an exchange that was given this, the memory of that exchange's
    /// receives is never used or freed.
    pub unsafe fn new() -> Self {
        Self { must_leak: Cell::new(false) }
    }

    /// Tells the caller that a receive is unfinished. The exchange must then fail.
    pub fn demand_leak(&self) {
        self.must_leak.set(true);
    }

    /// Whether the transport has taken up the offer.
    pub fn must_leak(&self) -> bool {
        self.must_leak.get()
    }
}

/// Why devices could not communicate.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the fields")]
pub enum CollectiveError {
    /// The executable needs another number of devices than it is run on.
    #[error("the executable is for {expected} devices, but is run on {actual}; `Cluster::run` provides several")]
    DeviceCount { expected: usize, actual: usize },
    /// Another device did not take part in time.
    #[error("{collective}: no answer from {peers} within {timeout:?}")]
    Timeout { collective: String, peers: String, timeout: Duration },
    /// Another device failed.
    #[error("{collective} was given up because {reason}")]
    Abandoned { collective: String, reason: String },
    /// MPI or NCCL failed, or the devices disagree about the collective.
    #[error("{collective}: {reason}")]
    Transport { collective: String, reason: String },
}

/// Which bytes go to which devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// The output is the inputs of the group's members, in the group's order.
    AllGather,
    /// The input has an equal piece for each member, and the output is the piece from each.
    AllToAll,
    /// Each group is a source and the target that gets its input.
    Permute,
    /// The first member's input goes to all members.
    Broadcast,
}

/// A movement of bytes from one input on each device to one output. A device that gets nothing gets zeros.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exchange {
    /// Which bytes go to which members of a group.
    pub pattern: Pattern,
    /// The devices' numbers.
    pub groups: Vec<Vec<usize>>,
}

/// One device's part in an exchange, what it sends to itself included.
#[derive(Default)]
pub struct Transfers {
    /// Each is a device and the part of the input that goes to it.
    pub sends: Vec<(usize, Range<usize>)>,
    /// The devices whose messages, of one size, make up the output.
    pub sources: Vec<usize>,
}

impl Exchange {
    /// `None` for a collective that reduces.
    pub fn of(collective: &Collective, config: &ModuleConfig) -> Option<Self> {
        let pattern = match collective.kind {
            CollectiveKind::AllGather => Pattern::AllGather,
            CollectiveKind::AllToAll => Pattern::AllToAll,
            CollectiveKind::Permute => Pattern::Permute,
            CollectiveKind::Broadcast => Pattern::Broadcast,
            CollectiveKind::AllReduce | CollectiveKind::ReduceScatter => return None,
        };
        Some(Self { pattern, groups: collective.device_groups(config) })
    }

    /// Checks the groups against the number of devices and the sizes. The other methods rely on this check.
    pub fn validate(&self, device_count: usize, input_bytes: usize, output_bytes: usize) -> Result<(), String> {
        let mut seen = vec![[false; 2]; device_count];
        for group in &self.groups {
            let size = group.len();
            let fits = match self.pattern {
                _ if size == 0 => false,
                Pattern::AllGather => input_bytes.checked_mul(size) == Some(output_bytes),
                Pattern::AllToAll => input_bytes == output_bytes && input_bytes.is_multiple_of(size),
                Pattern::Permute => input_bytes == output_bytes && size == 2,
                Pattern::Broadcast => input_bytes == output_bytes,
            };
            if !fits {
                return Err(format!("a group of {size} devices cannot turn {input_bytes} bytes into {output_bytes}"));
            }
            for (position, &device) in group.iter().enumerate() {
                let roles = seen.get_mut(device).ok_or_else(|| format!("there is no device {device}"))?;
                if std::mem::replace(&mut roles[if self.pattern == Pattern::Permute { position } else { 0 }], true) {
                    return Err(format!("device {device} takes part twice"));
                }
            }
        }
        Ok(())
    }

    /// What `device` sends and receives.
    pub fn transfers(&self, device: usize, input_bytes: usize) -> Transfers {
        let mut transfers = Transfers::default();
        for group in self.groups.iter().filter(|group| group.contains(&device)) {
            let (sources, targets) = match self.pattern {
                Pattern::AllGather | Pattern::AllToAll => (&group[..], &group[..]),
                Pattern::Permute => group.split_at(1),
                Pattern::Broadcast => (&group[..1], &group[..]),
            };
            let piece_bytes = input_bytes / group.len();
            let part = |position: usize| match self.pattern {
                Pattern::AllToAll => position * piece_bytes..(position + 1) * piece_bytes,
                _ => 0..input_bytes,
            };
            if sources.contains(&device) {
                transfers.sends.extend(targets.iter().enumerate().map(|(position, &target)| (target, part(position))));
            }
            if targets.contains(&device) {
                transfers.sources.extend(sources);
            }
        }
        transfers
    }

    /// Runs the exchange on host memory. A device without a communicator is the only one.
    pub fn run(
        &self,
        name: &str,
        communicator: Option<&dyn Communicator>,
        input: &[u8],
        output: &mut [u8],
        leakable: Option<&Leakable>,
    ) -> Result<(), CollectiveError> {
        if output.is_empty() {
            return Ok(());
        }
        let device = communicator.map_or(0, Communicator::device);
        let Transfers { sends, sources } = self.transfers(device, input.len());
        if sources.is_empty() {
            output.fill(0);
        }
        let mut sends: Vec<_> = sends.into_iter().map(|(target, part)| (target, &input[part])).collect();
        let pieces = output.chunks_exact_mut(output.len() / sources.len().max(1));
        let mut receives: Vec<_> = sources.into_iter().zip(pieces).collect();
        let own_send = take_own(&mut sends, device);
        let own_receive = take_own(&mut receives, device);
        if let Some(communicator) = communicator {
            communicator.exchange_leakable(name, Some(self.pattern), &sends, &mut receives, leakable)?;
        }
        if let (Some(from), Some(to)) = (own_send, own_receive) {
            to.copy_from_slice(from);
        }
        Ok(())
    }
}

/// Removes the message that `device` sends to itself. The others are rotated to start with the next device, so that the
/// devices do not all address the same peer first.
fn take_own<T>(messages: &mut Vec<(usize, T)>, device: usize) -> Option<T> {
    let position = messages.iter().position(|message| message.0 == device)?;
    messages.rotate_left(position + 1);
    messages.pop().map(|message| message.1)
}

/// Which of a device's two numbers a program asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceId {
    /// The value of `replica-id`.
    Replica,
    /// The value of `partition-id`.
    Partition,
}

impl DeviceId {
    /// The id of the communicator's device, or 0 without one.
    pub fn of(self, communicator: Option<&dyn Communicator>, num_partitions: usize) -> u32 {
        let device = communicator.map_or(0, Communicator::device);
        (if self == Self::Replica { device / num_partitions } else { device % num_partitions }) as u32
    }
}
