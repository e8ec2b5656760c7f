//! The options of one execution.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Instant;

use rayon::ThreadPool;

use crate::{CancelToken, CollectiveError, Communicator, Observer, Signature, StopFlag, Tracer};

/// How to run one execution.
#[derive(Clone, Default)]
pub struct ExecuteOptions {
    thread_pool: Option<Arc<ThreadPool>>,
    seed: Option<u64>,
    cancel_token: Option<CancelToken>,
    deadline: Option<Instant>,
    /// Set for one execution by whoever watches the token and the deadline. The runtimes read only this.
    stop_flag: Option<Arc<StopFlag>>,
    communicator: Option<Arc<dyn Communicator>>,
    observer: Option<Arc<dyn Observer>>,
    tracer: Option<Arc<dyn Tracer>>,
}

impl ExecuteOptions {
    /// Runs parallel work on `pool` in place of the device's threads. The calling thread takes part, and no more
    /// threads work on the execution at once than the pool has.
    pub fn with_thread_pool(mut self, pool: Arc<ThreadPool>) -> Self {
        self.thread_pool = Some(pool);
        self
    }

    #[doc(hidden)]
    pub fn thread_pool(&self) -> Option<&Arc<ThreadPool>> {
        self.thread_pool.as_ref()
    }

    /// Makes the execution fail with [`Cancelled`](crate::ExecuteError::Cancelled) once `token` is cancelled.
    ///
    /// The execution stops before its next thunk or at the next trip of a long loop. One op, such as a matrix product
    /// or a custom call, is not interrupted. Donated arguments are lost.
    pub fn with_cancel_token(mut self, token: CancelToken) -> Self {
        self.cancel_token = Some(token);
        self
    }

    #[doc(hidden)]
    #[inline]
    pub fn cancel_token(&self) -> Option<&CancelToken> {
        self.cancel_token.as_ref()
    }

    /// Makes the execution fail with [`DeadlineExceeded`](crate::ExecuteError::DeadlineExceeded) if it has not ended by
    /// `deadline`. It stops at the same places as for [a token](Self::with_cancel_token).
    pub fn with_deadline(mut self, deadline: Instant) -> Self {
        self.deadline = Some(deadline);
        self
    }

    #[doc(hidden)]
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    #[doc(hidden)]
    pub fn with_stop_flag(mut self, flag: Arc<StopFlag>) -> Self {
        self.stop_flag = Some(flag);
        self
    }

    #[doc(hidden)]
    #[inline]
    pub fn stop_flag(&self) -> &StopFlag {
        self.stop_flag.as_deref().unwrap_or(StopFlag::never())
    }

    /// Makes `rng` repeatable: with one seed, an executable always draws the same numbers. Without a seed, every
    /// execution draws new ones. The devices of a cluster draw different numbers even from one seed.
    pub fn with_seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// The counter that an execution's random draws start from. Without a seed each call gives another, so an execution
    /// asks once.
    ///
    /// The draws count up in the low half, which starts where XLA's does. The high half tells the streams apart.
    #[doc(hidden)]
    pub fn initial_rng_state(&self, communicator: Option<&dyn Communicator>) -> u128 {
        const XLA_INITIAL_STATE: u128 = 0x701_2395;
        // A step of 2^64 over the golden ratio keeps the devices' streams far from those of neighbouring seeds.
        const DEVICE_STEP: u64 = 0x9E37_79B9_7F4A_7C15;
        let seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        let device = communicator.map_or(0, Communicator::device) as u64;
        u128::from(seed.wrapping_add(device.wrapping_mul(DEVICE_STEP))) << 64 | XLA_INITIAL_STATE
    }

    #[doc(hidden)]
    pub fn with_communicator(mut self, communicator: Arc<dyn Communicator>) -> Self {
        self.communicator = Some(communicator);
        self
    }

    /// The communicator for an executable with this signature. One of a single device needs none.
    #[doc(hidden)]
    #[inline]
    pub fn communicator(&self, signature: &Signature) -> Result<Option<&dyn Communicator>, CollectiveError> {
        let communicator = self.communicator.as_deref();
        match (signature.device_count(), communicator.map_or(1, Communicator::device_count)) {
            (1, _) => Ok(None),
            (expected, actual) if expected == actual => Ok(communicator),
            (expected, actual) => Err(CollectiveError::DeviceCount { expected, actual }),
        }
    }

    /// Like [`communicator`](Self::communicator), for a caller that keeps it and leaves the check to the execution.
    #[doc(hidden)]
    pub fn shared_communicator(&self, signature: &Signature) -> Option<Arc<dyn Communicator>> {
        self.communicator.clone().filter(|_| signature.device_count() > 1)
    }

    #[doc(hidden)]
    pub fn with_observer(mut self, observer: Arc<dyn Observer>) -> Self {
        self.observer = Some(observer);
        self
    }

    #[doc(hidden)]
    #[inline]
    pub fn observer(&self) -> Option<&dyn Observer> {
        self.observer.as_deref()
    }

    #[doc(hidden)]
    pub fn with_tracer(mut self, tracer: Arc<dyn Tracer>) -> Self {
        self.tracer = Some(tracer);
        self
    }

    #[doc(hidden)]
    pub fn without_tracer(self) -> Self {
        Self { tracer: None, ..self }
    }

    #[doc(hidden)]
    #[inline]
    pub fn tracer(&self) -> Option<&dyn Tracer> {
        self.tracer.as_deref()
    }
}

impl fmt::Debug for ExecuteOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExecuteOptions")
            .field("thread_pool", &self.thread_pool)
            .field("seed", &self.seed)
            .field("cancel_token", &self.cancel_token)
            .field("deadline", &self.deadline)
            .finish_non_exhaustive()
    }
}
