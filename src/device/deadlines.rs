//! A device's timer thread, which raises the stop flags of executions whose deadlines pass.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Instant;
use std::{io, thread};

use executable::{StopFlag, StopReason};

use super::lock;

/// The thread starts with the first deadline, and ends when this is dropped.
#[derive(Default)]
pub(super) struct DeadlineTimer(Arc<Shared>);

#[derive(Default)]
struct Shared {
    schedule: Mutex<Schedule>,
    changed: Condvar,
}

/// A deadline, and a serial number that tells equal ones apart.
type Key = (Instant, u64);

#[derive(Default)]
struct Schedule {
    flags: BTreeMap<Key, Arc<StopFlag>>,
    serial: u64,
    /// When the thread will wake by itself, if it will.
    wakes_at: Option<Instant>,
    has_thread: bool,
    is_closed: bool,
}

/// Withdraws a deadline when dropped.
pub(super) struct Deadline {
    timer: Arc<Shared>,
    key: Key,
}

impl DeadlineTimer {
    /// Raises `flag` at `deadline`, unless the result has been dropped by then.
    pub(super) fn watch(&self, deadline: Instant, flag: &Arc<StopFlag>) -> io::Result<Option<Deadline>> {
        if deadline <= Instant::now() {
            flag.raise(StopReason::DeadlineExceeded);
            return Ok(None);
        }
        let mut schedule = lock(&self.0.schedule);
        if !schedule.has_thread {
            let shared = Arc::clone(&self.0);
            thread::Builder::new().name("helio-deadlines".into()).spawn(move || shared.run())?;
            schedule.has_thread = true;
        }
        schedule.serial += 1;
        let key = (deadline, schedule.serial);
        schedule.flags.insert(key, Arc::clone(flag));
        // A service gives each request a later deadline than the last, so it seldom pays for waking the thread.
        if schedule.wakes_at.is_none_or(|wakes_at| deadline < wakes_at) {
            schedule.wakes_at = Some(deadline);
            self.0.changed.notify_one();
        }
        Ok(Some(Deadline { timer: Arc::clone(&self.0), key }))
    }
}

impl Shared {
    fn run(&self) {
        let mut schedule = lock(&self.schedule);
        while !schedule.is_closed {
            let now = Instant::now();
            if let Some(due) = schedule.flags.first_entry().filter(|entry| entry.key().0 <= now) {
                let flag = due.remove();
                // Raising a flag may send messages to other processes, which must not hold up new executions.
                drop(schedule);
                flag.raise(StopReason::DeadlineExceeded);
                schedule = lock(&self.schedule);
                continue;
            }
            // A planned time is kept even if its deadline has been withdrawn, so that later deadlines need no wake-up.
            let earliest = schedule.flags.keys().next().map(|key| key.0);
            schedule.wakes_at = schedule.wakes_at.filter(|&planned| planned > now).into_iter().chain(earliest).min();
            schedule = match schedule.wakes_at {
                Some(time) => self.changed.wait_timeout(schedule, time - now).unwrap_or_else(PoisonError::into_inner).0,
                None => self.changed.wait(schedule).unwrap_or_else(PoisonError::into_inner),
            };
        }
    }
}

impl Drop for Deadline {
    fn drop(&mut self) {
        let flag = lock(&self.timer.schedule).flags.remove(&self.key);
        // The flag may own an enqueued execution, which must not be dropped under the lock.
        drop(flag);
    }
}

impl Drop for DeadlineTimer {
    fn drop(&mut self) {
        lock(&self.0.schedule).is_closed = true;
        self.0.changed.notify_one();
    }
}
