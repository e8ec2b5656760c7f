//! How an executable reaches the other devices of its run.
//!
//! The compiler spells reductions as kernels between exchanges. So a transport only moves bytes, and cannot change a
//! result.

use std::any::Any;
use std::fmt::Display;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hlo_ir::{Collective, CollectiveKind, ModuleConfig};

/// One device's connection to the others. Devices are numbered `replica * num_partitions + partition`.
pub trait Communicator: Send + Sync {
    /// This device's number.
    fn device(&self) -> usize;

    /// How many devices the run has.
    fn device_count(&self) -> usize;

    /// How many of them are in this process, and so share its cores.
    fn local_device_count(&self) -> usize;

    /// The devices that may be in this process, this one included.
    fn local_devices(&self) -> Range<usize> {
        0..self.device_count()
    }

    /// Makes all the sends and receives at once. Each names the device at its other end, and `collective` names the
    /// step in errors.
    ///
    /// Messages between two devices arrive in order. `identity` is that of an [`Exchange`], and a send that meets a
    /// receive with another identity is an error. The runtime's own messages have none, and meet only each other.
    fn exchange(
        &self,
        collective: &str,
        identity: Option<u64>,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> Result<(), CollectiveError>;

    /// Lets the transport set up collectives of its own for these lists of groups, unless it has done so before. Either
    /// every device of the run calls this, with the same lists and while it has no exchange under way, or none does.
    fn prepare(&self, groupings: &[Vec<Vec<usize>>]) -> Result<(), CollectiveError>;

    /// Starts this device's part in an exchange whose output is not empty. With `leakable`, a transport may use the
    /// caller's memory in place of its own.
    ///
    /// # Safety
    /// The result is finished or dropped, and not forgotten, because other threads use the two slices until then.
    unsafe fn start<'a>(
        &'a self,
        collective: &'a str,
        exchange: &Exchange,
        input: &'a [u8],
        output: &'a mut [u8],
        leakable: Option<&Leakable>,
    ) -> Result<Box<dyn Underway + 'a>, CollectiveError>;

    /// Tells every device of the run that this one has failed, which ends their waits and its own.
    fn fail(&self, reason: &dyn Display);

    /// For a device that waits on a transport of its own, such as NCCL: fails if it has `waited` too long, or if
    /// another device has failed.
    fn keep_waiting(&self, collective: &str, waited: Duration) -> Result<(), CollectiveError>;

    /// Where such a transport keeps its connection from one execution to the next.
    fn attachment(&self) -> &OnceLock<Box<dyn Any + Send + Sync>>;
}

/// An exchange that has been started. Dropping it gives the exchange up.
pub trait Underway {
    /// Keeps the bytes moving while the device does other work.
    fn continue_in_background(&mut self);

    /// Waits until the output is complete and the input is no longer needed.
    fn finish(self: Box<Self>) -> Result<(), CollectiveError>;
}

/// A caller's offer to leak the input and the output of an exchange. Clones are the same offer.
///
/// MPI cannot cancel a collective. After a timeout, a late peer or a network card may still read the input and write the
/// output, so that memory can never be used again. Without this offer, the transport copies through memory of its own.
#[derive(Clone)]
pub struct Leakable {
    must_leak: Arc<AtomicBool>,
}

impl Leakable {
    /// # Safety
    /// If [`must_leak`](Self::must_leak) is true after an exchange that was given this has ended, its input is never
    /// changed or freed, and its output is never used or freed.
    pub unsafe fn new() -> Self {
        Self { must_leak: Arc::default() }
    }

    /// Tells the caller that the exchange is given up unfinished.
    pub fn demand_leak(&self) {
        self.must_leak.store(true, Relaxed);
    }

    /// Whether the transport has taken up the offer.
    pub fn must_leak(&self) -> bool {
        self.must_leak.load(Relaxed)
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
    /// Differs between collectives that must not meet. It is zero in the files of releases up to 0.1.1.
    pub channel: u32,
}

/// Messages for [`Communicator::exchange`]: the sends, and then the receives.
pub type Messages<'a> = (Vec<(usize, &'a [u8])>, Vec<(usize, &'a mut [u8])>);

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
        let channel = collective.channel_id.unwrap_or(0) as u32;
        Some(Self { pattern, groups: collective.device_groups(config), channel })
    }

    /// What the devices in an exchange compare, so that those in different ones fail instead of mixing their data.
    pub fn identity(&self, input_bytes: usize) -> u64 {
        u64::from(self.channel) << 32 ^ (input_bytes as u64) << 2 ^ self.pattern as u64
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

    /// Writes the part of `output` that needs no other device, and returns the messages that remain.
    pub fn messages<'a>(&self, device: usize, input: &'a [u8], output: &'a mut [u8]) -> Messages<'a> {
        let Transfers { sends, sources } = self.transfers(device, input.len());
        if sources.is_empty() {
            output.fill(0);
        }
        let mut sends: Vec<_> = sends.into_iter().map(|(target, part)| (target, &input[part])).collect();
        let pieces = output.chunks_exact_mut((output.len() / sources.len().max(1)).max(1));
        let mut receives: Vec<_> = sources.into_iter().zip(pieces).collect();
        if let (Some(from), Some(to)) = (take_own(&mut sends, device), take_own(&mut receives, device)) {
            to.copy_from_slice(from);
        }
        (sends, receives)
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
        match communicator.filter(|_| !output.is_empty()) {
            // SAFETY: the exchange is finished at once.
            Some(communicator) => unsafe { communicator.start(name, self, input, output, leakable) }?.finish(),
            None => {
                self.messages(0, input, output);
                Ok(())
            }
        }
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
