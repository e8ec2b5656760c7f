//! A device's workers, which join the parallel jobs of all its executions.
//!
//! Waking a sleeping thread takes longer than a small kernel does. So a worker is a long-running task on a rayon pool
//! that spins while it waits, and returns its thread to the pool only after [`MAX_IDLE`] without work.
//!
//! A thread that has a job posts it in a free slot and starts on the tasks itself. Each worker watches all slots, enters
//! any job that it has not yet seen, and claims tasks until none is left. The posting thread then closes the slot and
//! waits for the workers that are inside. It never waits for a worker to arrive, so a busy pool costs parallelism but
//! cannot block an execution. Workers know nothing of executables: two that run in turn use the same slot, and two that
//! run at once use two slots and share the workers.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};
use std::{hint, ptr};

use rayon::ThreadPool;

use super::tasks::{Share, Tasks, part};

/// Long enough to span the serial stretches of a program, and the gap between back-to-back executions.
const MAX_IDLE: Duration = Duration::from_micros(400);
/// A pool's thread may take up a worker while it waits in a `join` of someone else's. Under steady traffic the worker
/// never goes idle, so after this long it goes back into the pool's queue, which lets that thread return.
const MAX_STAY: Duration = Duration::from_millis(10);
const SPINS_BEFORE_YIELDING: u32 = 512;
const SPINS_BETWEEN_YIELDS: u32 = 32;

/// How many jobs can be open at once. A further job runs entirely on the thread that has it, since the cores are then
/// busy anyway.
const SLOT_COUNT: usize = 16;

// A slot's state is one word: a count of its jobs, whether the latest may be entered, and how many workers are inside.
const ONE_JOB: u64 = 1 << 32;
const OPEN: u64 = 1 << 31;
const WORKERS_INSIDE: u64 = OPEN - 1;

/// Keeps its contents off the cache lines that other threads write.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// A parallel loop that workers can join. It lives on the stack of the thread that posts it.
struct Job<'a> {
    work: &'a (dyn Fn(Tasks<'_>) + Sync),
    shares: &'a [Share],
    /// A worker's panic, which the posting thread raises again. On the worker, rayon would abort the process.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// The part of a slot that the workers spin on.
#[derive(Default)]
struct Posting {
    state: AtomicU64,
    job: AtomicPtr<()>,
}

#[derive(Default)]
struct Slot {
    posting: Padded<Posting>,
    is_taken: AtomicBool,
    shares: OnceLock<Box<[Share]>>,
}

/// The workers that a device has on one rayon pool. They are numbered from one, since thread zero of a job is the one
/// that posts it.
pub(super) struct WorkerGroup {
    slots: [Slot; SLOT_COUNT],
    /// How many of the first slots have ever been taken. Workers watch only those.
    used_slots: AtomicUsize,
    /// For each thread number, whether its worker is running or waiting in the pool's queue.
    is_spawned: Box<[AtomicBool]>,
}

impl WorkerGroup {
    /// The number of threads that may work on one job, the posting thread included.
    pub(super) fn thread_count(&self) -> usize {
        self.is_spawned.len()
    }

    /// Runs the tasks `0..count` on the calling thread and on the workers, which are spawned on `pool` or else on the
    /// current pool. No two threads are given the same number at once. A worker's panic continues on the calling thread.
    pub(super) fn run(self: &Arc<Self>, pool: Option<&ThreadPool>, count: usize, work: &(dyn Fn(Tasks<'_>) + Sync)) {
        let Some(slot) = self.take_slot() else { return work(Tasks::alone(count)) };
        let shares = slot.shares.get_or_init(|| (0..self.thread_count()).map(|_| Share::default()).collect());
        for (thread, share) in shares.iter().enumerate() {
            share.assign(part(count, shares.len(), thread));
        }
        let job = Job { work, shares, panic: Mutex::new(None) };
        slot.posting.0.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        slot.posting.0.state.fetch_add(ONE_JOB | OPEN, SeqCst);
        let open = OpenJob(slot);
        for (thread, is_spawned) in self.is_spawned.iter().enumerate().take(count).skip(1) {
            if !is_spawned.load(SeqCst) && !is_spawned.swap(true, SeqCst) {
                let group = Arc::clone(self);
                let worker = move || group.work_until_idle(thread);
                match pool {
                    Some(pool) => pool.spawn(worker),
                    None => rayon::spawn(worker),
                }
            }
        }
        work(Tasks::shared(shares, 0));
        drop(open);
        if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            panic::resume_unwind(payload);
        }
    }

    fn take_slot(&self) -> Option<&Slot> {
        let is_won = |slot: &Slot| !slot.is_taken.load(Relaxed) && !slot.is_taken.swap(true, Acquire);
        let position = self.slots.iter().position(is_won)?;
        if self.used_slots.load(SeqCst) <= position {
            self.used_slots.fetch_max(position + 1, SeqCst);
        }
        Some(&self.slots[position])
    }

    fn used_slots(&self) -> &[Slot] {
        &self.slots[..self.used_slots.load(SeqCst)]
    }

    fn work_until_idle(self: Arc<Self>, thread: usize) {
        // For each slot, the last job that this worker has been in. Entering it again would find no tasks.
        let mut finished = [None; SLOT_COUNT];
        let is_new = |state: u64, finished: Option<u64>| state & OPEN != 0 && Some(state / ONE_JOB) != finished;
        let (mut backoff, mut idle_since, arrival) = (Backoff::default(), None, Instant::now());
        loop {
            let mut found_job = false;
            for (slot, finished) in self.used_slots().iter().zip(&mut finished) {
                let state = slot.posting.0.state.load(Relaxed);
                if is_new(state, *finished) {
                    found_job = true;
                    if slot.posting.0.try_join(state, thread) {
                        *finished = Some(state / ONE_JOB);
                    }
                }
            }
            if found_job && arrival.elapsed() > MAX_STAY {
                return rayon::spawn(move || self.work_until_idle(thread));
            } else if found_job {
                (backoff, idle_since) = (Backoff::default(), None);
            } else if backoff.spin_or_yield() && idle_since.get_or_insert_with(Instant::now).elapsed() > MAX_IDLE {
                self.is_spawned[thread].store(false, SeqCst);
                // A thread that posted a job just now saw this worker as spawned, and so spawned no other.
                let mut slots = self.used_slots().iter().zip(finished);
                let is_needed = slots.any(|(slot, finished)| is_new(slot.posting.0.state.load(SeqCst), finished));
                if !is_needed || self.is_spawned[thread].swap(true, SeqCst) {
                    return;
                }
            }
        }
    }
}

impl Posting {
    /// Works on the open job until it has no tasks left, unless the slot's state has changed from `state`.
    fn try_join(&self, state: u64, thread: usize) -> bool {
        if self.state.compare_exchange_weak(state, state + 1, Acquire, Relaxed).is_err() {
            return false;
        }
        // SAFETY: the job was open when this worker entered, and `OpenJob` keeps it alive until the worker has left.
        let job = unsafe { &*self.job.load(Relaxed).cast::<Job<'_>>() };
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| (job.work)(Tasks::shared(job.shares, thread)))) {
            job.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(payload);
        }
        self.state.fetch_sub(1, Release);
        true
    }
}

/// Closes a job, waits for the workers inside it and frees its slot, even when the posting thread unwinds.
struct OpenJob<'a>(&'a Slot);

impl Drop for OpenJob<'_> {
    fn drop(&mut self) {
        let (posting, mut backoff) = (&self.0.posting.0, Backoff::default());
        let mut state = posting.state.fetch_and(!OPEN, AcqRel);
        while state & WORKERS_INSIDE != 0 {
            backoff.spin_or_yield();
            state = posting.state.load(Acquire);
        }
        self.0.is_taken.store(false, Release);
    }
}

#[derive(Default)]
struct Backoff {
    spins: u32,
}

impl Backoff {
    /// Waits a moment, and returns whether it yielded the core to do so.
    fn spin_or_yield(&mut self) -> bool {
        self.spins += 1;
        if self.spins < SPINS_BEFORE_YIELDING {
            hint::spin_loop();
            return false;
        }
        self.spins -= SPINS_BETWEEN_YIELDS;
        thread::yield_now();
        true
    }
}

/// Identifies the rayon pool that a group's workers run on.
enum PoolId {
    Global,
    Given(Weak<ThreadPool>),
    /// The pool that this thread belongs to. Rayon has no way to compare two threads' pools.
    OfThread(ThreadId),
}

impl PoolId {
    fn of(pool: Option<&Arc<ThreadPool>>) -> Self {
        match pool {
            Some(pool) => Self::Given(Arc::downgrade(pool)),
            None if rayon::current_thread_index().is_some() => Self::OfThread(thread::current().id()),
            None => Self::Global,
        }
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Global, Self::Global) => true,
            (Self::Given(ours), Self::Given(theirs)) => ours.ptr_eq(theirs),
            (Self::OfThread(ours), Self::OfThread(theirs)) => ours == theirs,
            _ => false,
        }
    }
}

/// A device's workers. There is one group unless callers bring rayon pools of their own, whose threads must not be
/// lent to anyone else.
#[derive(Default)]
pub(crate) struct WorkerGroups(Mutex<Vec<(PoolId, Arc<WorkerGroup>)>>);

impl WorkerGroups {
    /// The group for `pool`, or else for the current rayon pool.
    pub(super) fn on(&self, pool: Option<&Arc<ThreadPool>>) -> Arc<WorkerGroup> {
        let (id, mut groups) = (PoolId::of(pool), self.0.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some((_, group)) = groups.iter().find(|(known, _)| known.is(&id)) {
            return Arc::clone(group);
        }
        // A group that no worker and no execution holds is cheap to make again, and its pool may be gone.
        groups.retain(|(_, group)| Arc::strong_count(group) > 1);
        let thread_count = pool.map_or_else(rayon::current_num_threads, |pool| pool.current_num_threads());
        let is_spawned = (0..thread_count).map(|_| AtomicBool::new(false)).collect();
        let group = Arc::new(WorkerGroup { slots: Default::default(), used_slots: AtomicUsize::new(0), is_spawned });
        groups.push((id, Arc::clone(&group)));
        group
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;
    use crate::team::tests::pool;

    /// Runs one task on each of the pool's two threads, which the barrier forces.
    fn on_both_threads(group: &Arc<WorkerGroup>, pool: &ThreadPool, task: impl Fn(usize) + Sync) {
        let barrier = Barrier::new(2);
        group.run(Some(pool), 2, &|tasks| {
            for number in tasks {
                barrier.wait();
                task(number);
            }
        });
    }

    #[test]
    fn workers_come_back_after_leaving() {
        let pool = pool(2);
        let group = WorkerGroups::default().on(Some(&pool));
        let done = AtomicUsize::new(0);
        for _ in 0..3 {
            on_both_threads(&group, &pool, |_| _ = done.fetch_add(1, SeqCst));
            while group.is_spawned[1].load(SeqCst) {
                thread::yield_now();
            }
        }
        assert_eq!(done.into_inner(), 6);
    }

    #[test]
    fn a_thread_that_took_up_a_worker_in_a_scope_returns_under_steady_traffic() {
        let pool = pool(2);
        let group = WorkerGroups::default().on(Some(&pool));
        let (is_blocked, has_joined, has_returned) = (Barrier::new(2), AtomicBool::new(false), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                // One thread is busy in the scope's task, so the thread that waits for it is the one to take the worker.
                pool.scope(|waiting| {
                    waiting.spawn(|_| {
                        is_blocked.wait();
                        while !has_joined.load(SeqCst) {
                            thread::yield_now();
                        }
                    });
                });
                has_returned.store(true, SeqCst);
            });
            is_blocked.wait();
            while !has_returned.load(SeqCst) {
                on_both_threads(&group, &pool, |_| has_joined.store(true, SeqCst));
            }
        });
        assert!(has_joined.into_inner());
    }

    #[test]
    fn a_panic_on_either_thread_reaches_the_caller_and_spares_the_group() {
        let pool = pool(2);
        let group = WorkerGroups::default().on(Some(&pool));
        for faulty in [1, 0, 1] {
            let job = || on_both_threads(&group, &pool, |number| assert!(number != faulty, "task {number}"));
            assert_eq!(executable::catch_panic(job), Err(format!("task {faulty}")));
        }
        assert_eq!(group.used_slots().len(), 1);
    }

    #[test]
    fn jobs_beyond_the_slots_run_on_their_own_threads() {
        fn nest(group: &Arc<WorkerGroup>, pool: &ThreadPool, depth: usize, done: &AtomicUsize) {
            let task = |number| match number {
                0 if depth > 1 => nest(group, pool, depth - 1, done),
                _ => _ = done.fetch_add(1, SeqCst),
            };
            group.run(Some(pool), 2, &|tasks| tasks.for_each(task));
        }
        let (pool, done) = (pool(3), AtomicUsize::new(0));
        nest(&WorkerGroups::default().on(Some(&pool)), &pool, 2 * SLOT_COUNT, &done);
        assert_eq!(done.into_inner(), 2 * SLOT_COUNT + 1);
    }
}
