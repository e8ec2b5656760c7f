//! A lasting thread that runs jobs in order.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, ThreadId};
use std::{io, mem};

use executable::catch_panic;

/// The size of a main thread's stack, for which the limits on a module's nesting are set.
const STACK_BYTES: usize = 8 << 20;

pub(crate) type Job<'a> = Box<dyn FnOnce() + Send + 'a>;

/// A handle to the thread. When the last clone is dropped, the thread finishes its jobs and ends; nobody waits for that.
#[derive(Clone)]
pub(crate) struct Queue {
    jobs: Sender<Job<'static>>,
    thread_id: ThreadId,
}

impl Queue {
    pub(crate) fn start(name: String) -> io::Result<Self> {
        let (jobs, received) = mpsc::channel::<Job<'static>>();
        // Jobs report their own failures. One that panics anyway must not take the later ones with it.
        let run = move || received.into_iter().for_each(|job| _ = catch_panic(job));
        let thread = thread::Builder::new().name(name).stack_size(STACK_BYTES).spawn(run)?;
        Ok(Self { jobs, thread_id: thread.thread().id() })
    }

    pub(crate) fn thread_id(&self) -> ThreadId {
        self.thread_id
    }

    pub(crate) fn push(&self, job: impl FnOnce() + Send + 'static) {
        self.jobs.send(Box::new(job)).expect("the thread runs until every sender is dropped");
    }
}

/// Runs each of `jobs` on the queue at the same position, and `own_job` on the calling thread. Returns when all have
/// ended, so the jobs may borrow from the caller, as those of `thread::scope` do.
pub(crate) fn run_together<'a>(queues: &[Queue], jobs: Vec<Job<'a>>, own_job: impl FnOnce()) {
    /// Waits until every sender has been dropped, even when the calling thread unwinds.
    struct WaitForJobs(Receiver<()>);

    impl Drop for WaitForJobs {
        fn drop(&mut self) {
            _ = self.0.recv();
        }
    }

    assert_eq!(queues.len(), jobs.len(), "there is a queue for each job");
    let (sender, receiver) = mpsc::channel();
    let _wait = WaitForJobs(receiver);
    // Declared after the guard, this sender is dropped before the guard waits.
    let running = sender;
    for (queue, job) in queues.iter().zip(jobs) {
        // SAFETY: only the lifetime changes. The job is consumed before its sender is dropped, whether it returns or
        // panics, and this function does not end before that.
        let (job, running) = (unsafe { mem::transmute::<Job<'a>, Job<'static>>(job) }, running.clone());
        queue.push(move || {
            _ = catch_panic(job);
            drop(running);
        });
    }
    own_job();
}
