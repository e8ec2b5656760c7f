//! Stopping an execution before its end.
//!
//! An execution that has a cancel token or a deadline gets a [`StopFlag`] of its own. The token, or the device's timer
//! thread, raises the flag. The runtime reads it between thunks, and generated code reads it in each trip of a long
//! loop. So a running execution only ever loads one byte, and never asks for the time.

use std::fmt;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::ExecuteError;

/// Cancels the executions whose [options](crate::ExecuteOptions::with_cancel_token) hold it or a clone of it.
#[derive(Clone, Default)]
pub struct CancelToken(Arc<Mutex<TokenState>>);

#[derive(Default)]
struct TokenState {
    is_cancelled: bool,
    /// The flags of the executions in progress, and some of executions that have ended.
    flags: Vec<Weak<StopFlag>>,
}

impl CancelToken {
    /// Makes a token that is not cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    fn state(&self) -> MutexGuard<'_, TokenState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes the token's running executions, and all its later ones, fail with [`ExecuteError::Cancelled`]. This does
    /// not wait for them to stop, and cannot be undone.
    pub fn cancel(&self) {
        let flags = {
            let mut state = self.state();
            state.is_cancelled = true;
            std::mem::take(&mut state.flags)
        };
        flags.iter().filter_map(Weak::upgrade).for_each(|flag| flag.raise(StopReason::Cancelled));
    }

    /// Whether [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.state().is_cancelled
    }

    /// Raises `flag` when the token is cancelled, or now if it already is.
    #[doc(hidden)]
    pub fn attach(&self, flag: &Arc<StopFlag>) {
        let mut state = self.state();
        if state.is_cancelled {
            drop(state);
            return flag.raise(StopReason::Cancelled);
        }
        state.flags.retain(|flag| flag.strong_count() > 0);
        state.flags.push(Arc::downgrade(flag));
    }
}

impl fmt::Debug for CancelToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CancelToken").field("is_cancelled", &self.is_cancelled()).finish()
    }
}

/// Why an execution is told to stop.
#[derive(Clone, Copy, Debug)]
pub enum StopReason {
    /// Its token was cancelled.
    Cancelled = 1,
    /// Its deadline has passed.
    DeadlineExceeded = 2,
}

const RUNNING: u8 = 0;
const FINISHED: u8 = u8::MAX;

/// Tells one execution to stop.
pub struct StopFlag {
    /// `RUNNING`, then either a [`StopReason`] or `FINISHED`. Generated code tests this byte against zero.
    state: AtomicU8,
    on_raise: Option<Box<OnRaise>>,
}

type OnRaise = dyn Fn(ExecuteError) + Send + Sync;

impl StopFlag {
    /// Makes the flag of an execution. `on_raise` is given the execution's error. It ends the waits that do not poll the
    /// flag, such as those of collectives.
    pub fn new(on_raise: impl Fn(ExecuteError) + Send + Sync + 'static) -> Self {
        Self { state: AtomicU8::new(RUNNING), on_raise: Some(Box::new(on_raise)) }
    }

    /// The flag of the executions that nothing can stop.
    #[inline]
    pub fn never() -> &'static Self {
        static NEVER: StopFlag = StopFlag { state: AtomicU8::new(RUNNING), on_raise: None };
        &NEVER
    }

    /// Tells the execution to stop, unless it has finished or has been told before.
    pub fn raise(&self, reason: StopReason) {
        if let Some(on_raise) = &self.on_raise
            && self.state.compare_exchange(RUNNING, reason as u8, Relaxed, Relaxed).is_ok()
        {
            on_raise(*error_of(reason as u8));
        }
    }

    /// Fails if the flag has been raised.
    #[inline]
    pub fn check(&self) -> Result<(), Box<ExecuteError>> {
        match self.state.load(Relaxed) {
            RUNNING => Ok(()),
            reason => Err(error_of(reason)),
        }
    }

    /// Ends the execution, so that raising the flag has no effect any more. Fails if it has been raised already.
    pub fn finish(&self) -> Result<(), ExecuteError> {
        if self.on_raise.is_none() {
            return Ok(());
        }
        self.state.compare_exchange(RUNNING, FINISHED, Relaxed, Relaxed).map(drop).map_err(|reason| *error_of(reason))
    }

    /// The address of the byte that generated code polls. It must only be read.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.state.as_ptr()
    }
}

#[cold]
fn error_of(reason: u8) -> Box<ExecuteError> {
    let is_late = reason == StopReason::DeadlineExceeded as u8;
    Box::new(if is_late { ExecuteError::DeadlineExceeded } else { ExecuteError::Cancelled })
}
