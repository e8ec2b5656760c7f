//! One device, or one whole process, as a member of a run.

use std::any::Any;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use executable::{CollectiveError, Communicator, Exchange, Leakable, Underway};

use crate::layout::Seat;
use crate::mailboxes::Mailboxes;
use crate::messages::{Lane, Messages};
use crate::team::{self, Membership, Participation};
use crate::wait::Started;
use crate::{Job, Layout, zeroed};

/// Beyond this, a list of peers in a message helps nobody.
const MAX_NAMED_PEERS: usize = 8;

/// What the members of a run in one process share.
pub struct Run {
    pub(crate) layout: Arc<Layout>,
    pub(crate) mailboxes: Mailboxes,
    pub(crate) timeout: Duration,
    job: Option<Arc<Job>>,
    /// The lane of the members' own messages, which tells whether they are devices or processes.
    lane: Lane,
    /// Without a job, a failure affects only this run.
    failure: OnceLock<String>,
}

impl Run {
    /// Makes a run of devices. Without a job, they can reach only those of this process.
    pub fn new(layout: Arc<Layout>, job: Option<Arc<Job>>, timeout: Duration) -> Self {
        let mailboxes = Mailboxes::new(layout.local_devices().len());
        Self { layout, mailboxes, timeout, job, lane: Lane::Devices, failure: OnceLock::new() }
    }

    /// Returns the endpoint of the device at this position within the process.
    pub fn endpoint(self: &Arc<Self>, local_index: usize) -> Endpoint {
        Endpoint { run: Arc::clone(self), id: self.layout.local_devices()[local_index], attachment: OnceLock::new() }
    }

    /// Tells everyone that the run has failed. Only the first reason is kept.
    pub fn fail(&self, reason: &str) {
        match &self.job {
            Some(job) => job.fail(reason),
            None => _ = self.failure.set(reason.to_owned()),
        }
    }

    /// Looks for notices of failure, and returns the first that this process has heard of.
    pub fn failure(&self) -> Option<&str> {
        self.job.as_ref().map_or_else(|| self.known_failure(), |job| job.failure())
    }

    fn known_failure(&self) -> Option<&str> {
        self.job.as_ref().map_or_else(|| self.failure.get().map(String::as_str), |job| job.known_failure())
    }
}

pub struct Endpoint {
    pub(crate) run: Arc<Run>,
    id: usize,
    attachment: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Endpoint {
    /// Makes this process a member of a run whose members are `ranks`, which include its own.
    pub fn of_process(job: Option<Arc<Job>>, ranks: impl IntoIterator<Item = usize>, timeout: Duration) -> Self {
        let layout = Layout::new(ranks, job.as_ref().map_or(0, |job| job.network().rank()));
        Arc::new(Run { lane: Lane::Processes, ..Run::new(Arc::new(layout), job, timeout) }).endpoint(0)
    }

    pub(crate) fn job(&self) -> Option<&Job> {
        self.run.job.as_deref()
    }

    pub(crate) fn seat(&self) -> Seat {
        self.run.layout.seats[self.id]
    }

    pub(crate) fn describe(&self, peers: &BTreeSet<usize>) -> String {
        let layout = &self.run.layout;
        let name = |&peer: &usize| match self.run.lane {
            Lane::Processes => format!("rank {}", layout.seats[peer].rank),
            _ if layout.ranks().len() == 1 => format!("device {peer}"),
            _ => format!("device {peer} (rank {})", layout.seats[peer].rank),
        };
        let mut names: Vec<_> = peers.iter().take(MAX_NAMED_PEERS).map(name).collect();
        names.extend((peers.len() > MAX_NAMED_PEERS).then(|| format!("{} more", peers.len() - MAX_NAMED_PEERS)));
        if names.is_empty() { "its group".into() } else { names.join(", ") }
    }

    pub(crate) fn check_for_failure(&self, collective: &str) -> Result<(), CollectiveError> {
        let abandoned =
            |reason: &str| CollectiveError::Abandoned { collective: collective.into(), reason: reason.into() };
        self.run.known_failure().map_or(Ok(()), |reason| Err(abandoned(reason)))
    }

    /// Messages are now out of step, so nobody may go on.
    pub(crate) fn give_up(&self, error: CollectiveError) -> CollectiveError {
        self.fail(&error);
        error
    }

    /// A transport also fails when a peer has failed and left, and that peer's own reason says more.
    pub(crate) fn transport_failed(&self, collective: &str, reason: String) -> CollectiveError {
        self.run.failure();
        let own = || self.give_up(CollectiveError::Transport { collective: collective.into(), reason });
        self.check_for_failure(collective).err().unwrap_or_else(own)
    }

    fn allocate(&self, what: &str, length: [u8; size_of::<usize>()]) -> Result<Vec<u8>, CollectiveError> {
        zeroed(usize::from_le_bytes(length)).map_err(|reason| self.transport_failed(what, reason))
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
        let mut all = lengths.into_iter().map(|length| self.allocate(what, length)).collect::<Result<Vec<_>, _>>()?;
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
                let sends = Vec::from_iter((1..self.device_count()).map(|peer| (peer, message)));
                self.exchange(what, None, &sends, &mut [])?;
            }
            return Ok(bytes);
        }
        self.exchange(what, None, &[], &mut [(0, &mut length)])?;
        let mut bytes = self.allocate(what, length)?;
        self.exchange(what, None, &[], &mut [(0, &mut bytes)]).map(|()| bytes)
    }

    /// The bits that any member has set. It is a barrier too: each round doubles the members that one has heard from.
    fn union<const N: usize>(&self, what: &str, mut known: [u8; N]) -> Result<[u8; N], CollectiveError> {
        let (count, mut distance, mut heard) = (self.device_count(), 1, [0; N]);
        while distance < count {
            let (next, previous) = ((self.id + distance) % count, (self.id + count - distance) % count);
            self.exchange(what, None, &[(next, &known)], &mut [(previous, &mut heard)])?;
            known.iter_mut().zip(heard).for_each(|(known, heard)| *known |= heard);
            distance *= 2;
        }
        Ok(known)
    }

    /// Whether any member's flag is set.
    pub fn any(&self, what: &str, flag: bool) -> Result<bool, CollectiveError> {
        Ok(self.union(what, [flag.into()])? != [0])
    }

    /// Whether all members give the same hash. They do if no bit is set by one member and clear in another.
    pub fn is_unanimous(&self, what: &str, hash: [u8; 32]) -> Result<bool, CollectiveError> {
        let own: [u8; 64] = std::array::from_fn(|at| if at < 32 { hash[at] } else { !hash[at - 32] });
        Ok(self.union(what, own)? == own)
    }
}

impl Communicator for Endpoint {
    fn device(&self) -> usize {
        self.id
    }

    fn device_count(&self) -> usize {
        self.run.layout.seats.len()
    }

    fn local_devices(&self) -> std::ops::Range<usize> {
        let devices = self.run.layout.local_devices();
        devices[0]..devices[devices.len() - 1] + 1
    }

    fn local_device_count(&self) -> usize {
        self.run.layout.local_devices().len()
    }

    fn exchange(
        &self,
        collective: &str,
        identity: Option<u64>,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> Result<(), CollectiveError> {
        self.check_for_failure(collective)?;
        let lane = if identity.is_some() { Lane::Collectives } else { self.run.lane };
        let receives = receives.iter_mut().map(|(peer, bytes)| (*peer, &mut **bytes)).collect();
        // SAFETY: the messages are dropped when this function returns.
        let messages = unsafe { Messages::start(self, lane, identity.unwrap_or(0), sends, receives) };
        self.wait(collective, &mut messages.map_err(|reason| self.transport_failed(collective, reason))?)
    }

    fn prepare(&self, groupings: &[Vec<Vec<usize>>]) -> Result<(), CollectiveError> {
        let Some(job) = self.job() else { return Ok(()) };
        groupings.iter().try_for_each(|groups| team::prepare(self, job, groups))
    }

    unsafe fn start<'a>(
        &'a self,
        collective: &'a str,
        exchange: &Exchange,
        input: &'a [u8],
        output: &'a mut [u8],
        leakable: Option<&Leakable>,
    ) -> Result<Box<dyn Underway + 'a>, CollectiveError> {
        self.check_for_failure(collective)?;
        let (identity, failed) = (exchange.identity(input.len()), |reason| self.transport_failed(collective, reason));
        if let Some(job) = self.job()
            && let Some(membership) = Membership::find(self, job, exchange, output.len())
        {
            // SAFETY: the caller promises the same.
            let round = unsafe { Participation::start((self, job), membership, identity, (input, output), leakable) };
            return Ok(Started::boxed(self, collective, round.map_err(failed)?));
        }
        let (sends, receives) = exchange.messages(self.id, input, output);
        // SAFETY: the caller promises the same.
        let messages = unsafe { Messages::start(self, Lane::Collectives, identity, &sends, receives) };
        Ok(Started::boxed(self, collective, messages.map_err(failed)?))
    }

    fn fail(&self, reason: &dyn Display) {
        self.run.fail(&format!("{} failed: {reason}", self.describe(&[self.id].into())));
    }

    fn keep_waiting(&self, collective: &str, waited: Duration) -> Result<(), CollectiveError> {
        self.run.failure();
        self.check_for_failure(collective)?;
        let timeout = self.run.timeout;
        if waited < timeout {
            return Ok(());
        }
        Err(CollectiveError::Timeout { collective: collective.into(), peers: self.describe(&BTreeSet::new()), timeout })
    }

    fn attachment(&self) -> &OnceLock<Box<dyn Any + Send + Sync>> {
        &self.attachment
    }
}
