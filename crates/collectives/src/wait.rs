//! Waiting for other devices, and saying whom a wait was for when it times out.
//!
//! A collective of the network does not tell who is missing from it, and a device may be late only because it waits for
//! a third. So shortly before its timeout a device calls the roll: each process that is waiting itself answers, and those
//! that stay silent are blamed.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use executable::{CollectiveError, Underway};

use crate::Endpoint;

/// How long before the timeout the roll is called, unless that is more than half of the timeout.
const ROLL_CALL_TIME: Duration = Duration::from_secs(2);

/// A waiting device yields its core for this long before it sleeps. Waking it takes longer than a small exchange does,
/// even when devices outnumber the cores.
const MAX_BUSY_WAIT: Duration = Duration::from_micros(500);
/// A poll that takes this long has moved bytes.
const MIN_WORKING_POLL: Duration = Duration::from_micros(20);
/// The network wakes nobody, and moves nothing unless it is polled.
const NETWORK_NAP: Duration = Duration::from_micros(50);
/// A device of this process wakes the sleeper, which otherwise looks only for a failure.
const LOCAL_NAP: Duration = Duration::from_millis(10);

/// Something that a device waits for.
pub(crate) trait Pending {
    /// Does what can be done without waiting, and returns whether that was all.
    fn poll(&mut self) -> Result<bool, String>;

    /// Whether it has to be polled. If not, the thread that started it is woken when that changes or when it is done.
    fn needs_network(&self) -> bool;

    /// The devices that it may still be waiting for.
    fn missing(&self) -> BTreeSet<usize>;
}

impl Endpoint {
    pub(crate) fn wait(&self, collective: &str, pending: &mut dyn Pending) -> Result<(), CollectiveError> {
        let (start, timeout) = (Instant::now(), self.run.timeout);
        let (roll_call_time, mut has_called_roll) = (ROLL_CALL_TIME.min(timeout / 2), false);
        let mut last_progress = start;
        loop {
            let before = Instant::now();
            let is_done = self.job().map_or(Ok(()), |job| job.attend()).and_then(|()| pending.poll());
            if is_done.map_err(|reason| self.transport_failed(collective, reason))? {
                return Ok(());
            }
            self.check_for_failure(collective)?;
            let now = Instant::now();
            if now - start >= timeout {
                let peers = self.describe(&self.blame(pending.missing(), 2 * roll_call_time));
                return Err(self.give_up(CollectiveError::Timeout { collective: collective.into(), peers, timeout }));
            }
            if let Some(job) = self.job().filter(|_| !has_called_roll && now - start >= timeout - roll_call_time) {
                job.call_roll(self.run.layout.ranks(), roll_call_time / 2);
                has_called_roll = true;
            }
            if now - before >= MIN_WORKING_POLL {
                last_progress = now;
            }
            match pending.needs_network() {
                _ if now - last_progress < MAX_BUSY_WAIT => thread::yield_now(),
                true => thread::park_timeout(NETWORK_NAP),
                false => thread::park_timeout(LOCAL_NAP),
            }
        }
    }

    /// Narrows the `missing` devices down to those that have been silent for `span` or are of this process. If all of
    /// them are waiting too, the cause lies with whichever other devices are silent.
    fn blame(&self, missing: BTreeSet<usize>, span: Duration) -> BTreeSet<usize> {
        let (Some(job), layout) = (self.job(), &self.run.layout) else { return missing };
        let is_silent = |&device: &usize| job.is_silent(layout.seats[device].rank, span);
        let direct = missing.iter().copied().filter(|device| is_silent(device) || layout.is_local(*device)).collect();
        let indirect = (0..layout.seats.len()).filter(is_silent).collect();
        [direct, indirect].into_iter().find(|devices: &BTreeSet<usize>| !devices.is_empty()).unwrap_or(missing)
    }
}

/// An exchange as its device's runtime holds it.
pub(crate) struct Started<'a, P> {
    endpoint: &'a Endpoint,
    collective: &'a str,
    pending: P,
    is_in_background: bool,
}

impl<'a, P: Pending + 'a> Started<'a, P> {
    pub(crate) fn boxed(endpoint: &'a Endpoint, collective: &'a str, pending: P) -> Box<dyn Underway + 'a> {
        Box::new(Self { endpoint, collective, pending, is_in_background: false })
    }
}

impl<P> Started<'_, P> {
    fn set_background(&mut self, is_wanted: bool) {
        if let Some(job) = self.endpoint.job().filter(|_| self.is_in_background != is_wanted) {
            job.network().progress_in_background(is_wanted);
            self.is_in_background = is_wanted;
        }
    }
}

impl<P: Pending> Underway for Started<'_, P> {
    fn continue_in_background(&mut self) {
        self.set_background(self.pending.needs_network());
    }

    fn finish(mut self: Box<Self>) -> Result<(), CollectiveError> {
        self.set_background(false);
        self.endpoint.wait(self.collective, &mut self.pending)
    }
}

impl<P> Drop for Started<'_, P> {
    fn drop(&mut self) {
        self.set_background(false);
    }
}
