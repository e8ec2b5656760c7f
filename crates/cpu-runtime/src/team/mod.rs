//! Parallel loops that cost well under a microsecond to start.
//!
//! A [`Team`] is one execution's access to threads: the calling thread, the device's workers, and scratch memory for
//! each. A *job* is one parallel loop, and its iterations are *tasks*.

mod tasks;
mod workers;

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use executable::{BUFFER_ALIGNMENT, ThreadRole, Tracer};
use rayon::ThreadPool;
use runtime_core::Lifetime;

use self::tasks::MAX_TASKS;
pub(crate) use self::tasks::{Tasks, part};
use self::workers::WorkerGroup;
pub(crate) use self::workers::WorkerGroups;
use crate::CpuDevice;
use crate::addresses::Pointer;
use crate::device::HostBlock;
use crate::scratch::ScratchSize;

/// Cutting a thread's share into this many tasks is enough for stealing to even out the load.
const MAX_TASKS_PER_THREAD: usize = 16;

/// What each thread of a job runs. It is given the tasks that the thread claims, and the thread's scratch memory.
type Work<'a> = dyn Fn(Tasks<'_>, &mut [u8]) + Sync + 'a;

/// The threads and the scratch memory of one execution.
pub(crate) struct Team<'a> {
    device: &'a CpuDevice,
    pool: Option<&'a Arc<ThreadPool>>,
    scratch_size: ScratchSize,
    shared_scratch: Pointer,
    own_scratch: Pointer,
    workers: Workers,
    /// How many devices of a cluster run in this process, each on a thread of its own.
    local_devices: usize,
    /// While a thunk is traced: the tracer that workers report to, and the thunk's number.
    pub(crate) traced: Option<(&'a dyn Tracer, usize)>,
}

/// An execution looks for workers only at its first parallel job, so that a small program never touches the pool.
enum Workers {
    NotSought,
    None,
    Found { group: Arc<WorkerGroup>, scratch: Option<HostBlock> },
}

impl<'a> Team<'a> {
    /// The memory that [`new`](Self::new) needs: the shared scratch, followed by the calling thread's.
    pub(crate) fn scratch_bytes(size: ScratchSize) -> usize {
        size.shared.next_multiple_of(BUFFER_ALIGNMENT) + size.per_thread.next_multiple_of(BUFFER_ALIGNMENT)
    }

    /// The workers run on `pool` if one is given, and otherwise where the device's do.
    ///
    /// # Safety
    /// `scratch` is aligned, and points to [`scratch_bytes`](Self::scratch_bytes) initialized bytes that nothing else
    /// uses while the team lives.
    #[inline]
    pub(crate) unsafe fn new(
        device: &'a CpuDevice,
        pool: Option<&'a Arc<ThreadPool>>,
        scratch_size: ScratchSize,
        scratch: Pointer,
    ) -> Self {
        Self {
            device,
            pool: pool.or(device.pool.as_ref()),
            scratch_size,
            shared_scratch: scratch,
            own_scratch: Pointer(scratch.at(scratch_size.shared.next_multiple_of(BUFFER_ALIGNMENT))),
            workers: Workers::NotSought,
            local_devices: 1,
            traced: None,
        }
    }

    /// Notes that this many devices share the cores. If they are enough to fill them, the team takes no workers, which
    /// would only spin on cores that other devices need.
    pub(crate) fn compete_with(&mut self, local_devices: usize) {
        self.local_devices = local_devices;
    }

    pub(crate) fn shared_scratch(&self) -> Pointer {
        self.shared_scratch
    }

    /// The most threads that a job can have. This starts the rayon pool, so only parallel work should ask.
    pub(crate) fn threads(&mut self) -> usize {
        if let Workers::NotSought = self.workers {
            self.workers = self.find_workers();
        }
        if let Workers::Found { group, .. } = &self.workers { group.thread_count() } else { 1 }
    }

    fn scratch_stride_bytes(&self) -> usize {
        self.scratch_size.per_thread.next_multiple_of(BUFFER_ALIGNMENT)
    }

    fn find_workers(&self) -> Workers {
        let group = self.device.workers.on(self.pool);
        if self.local_devices > 1 && self.local_devices >= group.thread_count() {
            return Workers::None;
        }
        let scratch = match (group.thread_count() - 1).saturating_mul(self.scratch_stride_bytes()) {
            0 => None,
            size_bytes => match self.device.allocator().allocate(size_bytes, Lifetime::Execution) {
                Ok(block) => Some(block),
                // One thread gives the same results as many, so a lack of memory for the others is no error.
                Err(_) => return Workers::None,
            },
        };
        Workers::Found { group, scratch }
    }

    /// Runs the tasks `0..count` on the calling thread.
    pub(crate) fn run_alone(&mut self, count: usize, work: impl FnOnce(Tasks<'_>, &mut [u8])) {
        // SAFETY: the caller of `new` gave the team this memory, and the team is borrowed exclusively.
        work(Tasks::alone(count), unsafe {
            slice::from_raw_parts_mut(self.own_scratch.0, self.scratch_size.per_thread)
        });
    }

    /// Runs the tasks `0..count`, in parallel if there are several. Each thread starts on the same share every time.
    pub(crate) fn run(&mut self, count: usize, work: &Work<'_>) {
        let is_parallel = (2..=MAX_TASKS).contains(&count) && self.threads() > 1;
        let (true, Workers::Found { group, scratch }) = (is_parallel, &self.workers) else {
            return self.run_alone(count, work);
        };
        // Without a block the scratch is empty, and any aligned address serves for it.
        let worker_scratch =
            scratch.as_ref().map_or(self.own_scratch, |block| Pointer(block.memory().start().as_ptr()));
        let (own_scratch, stride_bytes) = (self.own_scratch, self.scratch_stride_bytes());
        let (scratch_bytes, traced) = (self.scratch_size.per_thread, self.traced);
        group.run(self.pool.map(Arc::as_ref), count, &move |tasks| {
            let worker = tasks.thread.checked_sub(1);
            let start = worker.map_or(own_scratch.at(0), |worker| worker_scratch.at(worker * stride_bytes));
            // SAFETY: the team holds this much memory for each thread number, and no two threads have the same number.
            let scratch = unsafe { slice::from_raw_parts_mut(start, scratch_bytes) };
            let Some((tracer, thunk)) = worker.and(traced) else { return work(tasks, scratch) };
            tracer.begin(ThreadRole::Worker);
            work(tasks, scratch);
            tracer.end(thunk);
        });
    }

    /// Covers `0..items` with ranges of at least `grain` items, in parallel if there are two or more.
    pub(crate) fn for_ranges(&mut self, items: usize, grain: usize, work: impl Fn(Range<usize>, &mut [u8]) + Sync) {
        let mut count = (items / grain.max(1)).max(1);
        if count > 1 {
            count = match self.threads() {
                1 => 1,
                threads if count < threads => count,
                threads => (count / threads).min(MAX_TASKS_PER_THREAD) * threads,
            };
        }
        // Spreading the remainder evenly gives each thread the same fraction of the items as in other thunks, so the
        // thread finds its data in its own cache.
        let (size, remainder) = (items / count, items % count);
        let start = move |task: usize| task * size + task * remainder / count;
        self.run(count, &move |tasks, scratch| tasks.for_each(|task| work(start(task)..start(task + 1), scratch)));
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::sync::mpsc;

    use executable::Storage;

    use super::*;

    pub(crate) fn pool(threads: usize) -> Arc<ThreadPool> {
        Arc::new(rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap())
    }

    pub(crate) fn with_team(
        device: &CpuDevice,
        pool: Option<&Arc<ThreadPool>>,
        scratch_size: ScratchSize,
        work: impl FnOnce(&mut Team<'_>),
    ) {
        let scratch = Storage::zeroed(Team::scratch_bytes(scratch_size)).unwrap();
        // SAFETY: the scratch is new, and outlives the team.
        work(&mut unsafe { Team::new(device, pool, scratch_size, Pointer(scratch.start().as_ptr())) });
    }

    fn check_coverage(device: &CpuDevice, pool: Option<&Arc<ThreadPool>>, items: usize, grain: usize) {
        let visits: Vec<_> = (0..items).map(|_| AtomicUsize::new(0)).collect();
        with_team(device, pool, ScratchSize { per_thread: 8, shared: 0 }, |team| {
            team.for_ranges(items, grain, |range, scratch| {
                assert!(range.len() >= grain.min(items));
                scratch.copy_from_slice(&range.start.to_le_bytes());
                visits[range.clone()].iter().for_each(|count| _ = count.fetch_add(1, Relaxed));
                assert_eq!(*std::hint::black_box(scratch), range.start.to_le_bytes());
            })
        });
        assert!(visits.iter().all(|count| count.load(Relaxed) == 1));
    }

    #[test]
    fn every_item_runs_once_on_any_pool() {
        let device = CpuDevice::new(None);
        for threads in [2, 7, 1, 3] {
            let pool = pool(threads);
            (1..1500).for_each(|round| check_coverage(&device, Some(&pool), round, 1 + round % 13));
            pool.install(|| check_coverage(&device, None, 1000, 1));
        }
    }

    #[test]
    fn concurrent_jobs_share_the_workers() {
        let (device, pool) = (CpuDevice::new(None), pool(3));
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (1..300).for_each(|round| check_coverage(&device, Some(&pool), round, 1)));
            }
        });
    }

    #[test]
    fn a_blocked_pool_does_not_stall_the_caller() {
        let pool = pool(2);
        let gates: Vec<_> = (0..2)
            .map(|_| {
                let (gate, wait) = mpsc::channel::<()>();
                pool.spawn(move || _ = wait.recv());
                gate
            })
            .collect();
        check_coverage(&CpuDevice::new(None), Some(&pool), 1000, 1);
        drop(gates);
    }
}
