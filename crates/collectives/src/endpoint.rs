//! One device, or one whole process, as a member of a network.

use std::any::Any;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use executable::{CollectiveError, Communicator, Leakable, Pattern};

use crate::{FAILURE_TAG, Message, Network, TransferError};

/// The tag of messages between whole processes. The higher tags are for messages between devices, and encode the
/// position of the sender and of the receiver within their processes.
const PROCESS_TAG: usize = FAILURE_TAG + 1;
/// A pair of devices has a tag for each pattern, and one for the runtime's own messages.
const TAGS_PER_PAIR: usize = 5;

/// Beyond this, a list of peers in a message helps nobody.
const MAX_NAMED_PEERS: usize = 8;

pub struct Endpoint {
    network: Arc<dyn Network>,
    id: usize,
    /// `None` if the members are the processes themselves.
    devices_per_rank: Option<usize>,
    timeout: Duration,
    attachment: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Endpoint {
    pub fn of_process(network: Arc<dyn Network>, timeout: Duration) -> Self {
        Self { id: network.rank(), network, devices_per_rank: None, timeout, attachment: OnceLock::new() }
    }

    pub fn of_device(network: Arc<dyn Network>, device: usize, devices_per_rank: usize, timeout: Duration) -> Self {
        Self { network, id: device, devices_per_rank: Some(devices_per_rank), timeout, attachment: OnceLock::new() }
    }

    fn message<Bytes>(
        &self,
        peer: usize,
        [from, to]: [usize; 2],
        pattern: Option<Pattern>,
        bytes: Bytes,
    ) -> Message<Bytes> {
        match self.devices_per_rank {
            None => Message { rank: peer, tag: PROCESS_TAG, bytes },
            Some(count) => {
                let (pair, kind) =
                    (from % count * count + to % count, pattern.map_or(0, |pattern| 1 + pattern as usize));
                Message { rank: peer / count, tag: PROCESS_TAG + 1 + pair * TAGS_PER_PAIR + kind, bytes }
            }
        }
    }

    fn describe(&self, peers: &BTreeSet<usize>) -> String {
        let name = |&peer: &usize| match self.devices_per_rank {
            None => format!("rank {peer}"),
            Some(_) if self.network.size() == 1 => format!("device {peer}"),
            Some(count) => format!("device {peer} (rank {})", peer / count),
        };
        let mut names: Vec<_> = peers.iter().take(MAX_NAMED_PEERS).map(name).collect();
        names.extend((peers.len() > MAX_NAMED_PEERS).then(|| format!("{} more", peers.len() - MAX_NAMED_PEERS)));
        names.join(", ")
    }

    fn check_for_failure(&self, collective: &str) -> Result<(), CollectiveError> {
        let abandoned =
            |reason: &str| CollectiveError::Abandoned { collective: collective.into(), reason: reason.into() };
        self.network.failure().map_or(Ok(()), |reason| Err(abandoned(reason)))
    }

    /// Member zero gets every member's bytes, and the others get nothing.
    pub fn gather(&self, what: &str, bytes: &[u8]) -> Result<Vec<Vec<u8>>, CollectiveError> {
        let length = bytes.len().to_le_bytes();
        if self.id != 0 {
            self.exchange(what, None, &[(0, &length)], &mut [])?;
            return self.exchange(what, None, &[(0, bytes)], &mut []).map(|()| Vec::new());
        }
        let mut lengths = vec![length; self.device_count()];
        self.receive_from_others(what, lengths.iter_mut().map(|length| &mut length[..]))?;
        let mut all = lengths.into_iter().map(|length| allocate(what, length)).collect::<Result<Vec<_>, _>>()?;
        all[0].copy_from_slice(bytes);
        self.receive_from_others(what, all.iter_mut().map(Vec::as_mut_slice))?;
        Ok(all)
    }

    fn receive_from_others<'a>(
        &self,
        what: &str,
        places: impl Iterator<Item = &'a mut [u8]>,
    ) -> Result<(), CollectiveError> {
        self.exchange(what, None, &[], &mut places.enumerate().skip(1).collect::<Vec<_>>())
    }

    /// Everyone gets the bytes of member zero.
    pub fn broadcast(&self, what: &str, bytes: Vec<u8>) -> Result<Vec<u8>, CollectiveError> {
        let mut length = bytes.len().to_le_bytes();
        if self.id == 0 {
            for message in [&length[..], &bytes] {
                self.exchange(
                    what,
                    None,
                    &Vec::from_iter((1..self.device_count()).map(|peer| (peer, message))),
                    &mut [],
                )?;
            }
            return Ok(bytes);
        }
        self.exchange(what, None, &[], &mut [(0, &mut length)])?;
        let mut bytes = allocate(what, length)?;
        self.exchange(what, None, &[], &mut [(0, &mut bytes)]).map(|()| bytes)
    }

    /// Whether any member's flag is set. It is a barrier too: each round doubles the members that one has heard from.
    pub fn any(&self, what: &str, flag: bool) -> Result<bool, CollectiveError> {
        let (count, mut known, mut distance) = (self.device_count(), u8::from(flag), 1);
        while distance < count {
            let (next, previous, mut heard) = ((self.id + distance) % count, (self.id + count - distance) % count, [0]);
            self.exchange(what, None, &[(next, &[known])], &mut [(previous, &mut heard)])?;
            (known, distance) = (known | heard[0], distance * 2);
        }
        Ok(known != 0)
    }
}

fn allocate(what: &str, length: [u8; size_of::<usize>()]) -> Result<Vec<u8>, CollectiveError> {
    let (mut bytes, length) = (Vec::new(), usize::from_le_bytes(length));
    let failed =
        |_| CollectiveError::Transport { collective: what.into(), reason: format!("cannot allocate {length} bytes") };
    bytes.try_reserve_exact(length).map_err(failed)?;
    bytes.resize(length, 0);
    Ok(bytes)
}

impl Communicator for Endpoint {
    fn device(&self) -> usize {
        self.id
    }

    fn device_count(&self) -> usize {
        self.network.size() * self.devices_per_rank.unwrap_or(1)
    }

    fn local_devices(&self) -> std::ops::Range<usize> {
        let count = self.devices_per_rank.unwrap_or(1);
        self.network.rank() * count..(self.network.rank() + 1) * count
    }

    fn exchange_leakable(
        &self,
        collective: &str,
        pattern: Option<Pattern>,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
        leakable: Option<&Leakable>,
    ) -> Result<(), CollectiveError> {
        self.check_for_failure(collective)?;
        let outgoing: Vec<_> =
            sends.iter().map(|&(peer, bytes)| self.message(peer, [self.id, peer], pattern, bytes)).collect();
        let mut incoming: Vec<_> = receives
            .iter_mut()
            .map(|(peer, bytes)| self.message(*peer, [*peer, self.id], pattern, &mut **bytes))
            .collect();
        let start = Instant::now();
        let mut wait = || start.elapsed() < self.timeout && self.network.failure().is_none();
        let error = match self.network.transfer(collective, &outgoing, &mut incoming, leakable, &mut wait) {
            Ok(()) => return Ok(()),
            Err(TransferError::Failed(reason)) => CollectiveError::Transport { collective: collective.into(), reason },
            Err(TransferError::Unfinished(positions)) => {
                self.check_for_failure(collective)?;
                let peer = |at: usize| receives.get(at).map_or_else(|| sends[at - receives.len()].0, |found| found.0);
                let peers = self.describe(&positions.into_iter().map(peer).collect());
                CollectiveError::Timeout { collective: collective.into(), peers, timeout: self.timeout }
            }
        };
        // Messages are now out of step, so nobody may go on.
        self.fail(&error);
        Err(error)
    }

    fn fail(&self, reason: &dyn Display) {
        self.network.fail(&format!("{} failed: {reason}", self.describe(&[self.id].into())));
    }

    fn keep_waiting(&self, collective: &str, waited: Duration) -> Result<(), CollectiveError> {
        self.check_for_failure(collective)?;
        if waited < self.timeout {
            return Ok(());
        }
        Err(CollectiveError::Timeout {
            collective: collective.into(),
            peers: "its group".into(),
            timeout: self.timeout,
        })
    }

    fn attachment(&self) -> &OnceLock<Box<dyn Any + Send + Sync>> {
        &self.attachment
    }
}
