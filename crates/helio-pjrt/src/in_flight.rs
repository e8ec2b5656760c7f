//! The executions that have not ended: how many may wait in the queue, and how they are stopped.

use std::collections::VecDeque;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use helio::plugin::Promise;
use helio::{CancelToken, Completion, Enqueued, ExecuteOptions};

use crate::error::{Code, Error, Result};
use crate::{interrupt, lock};

/// A caller that is this many executions ahead of the queue waits, as it does with XLA. Otherwise a training loop would
/// enqueue all its steps at once, and hold all their inputs.
const MAX_QUEUED: usize = 32;

/// How long each execution may go on once it has been asked to stop. The steps of a training loop then end by
/// themselves, so a program that catches `KeyboardInterrupt` can still save its weights.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Execution {
    completion: Completion,
    token: CancelToken,
}

pub(crate) struct InFlight {
    is_interruptible: bool,
    /// The executions of the queue, in its order. Some at the front may have ended.
    queued: Mutex<VecDeque<Execution>>,
    /// The executions on their callers' threads. Some may have ended.
    blocking: Mutex<Vec<Execution>>,
}

impl InFlight {
    pub(crate) fn new(is_interruptible: bool) -> Self {
        Self { is_interruptible, queued: Mutex::default(), blocking: Mutex::default() }
    }

    fn new_token(&self) -> CancelToken {
        if self.is_interruptible {
            interrupt::listen();
        }
        CancelToken::new()
    }

    /// Calls `enqueue` with the token by which its execution is to be stopped, once there is room for one more.
    pub(crate) fn enqueue(&self, enqueue: impl FnOnce(CancelToken) -> Result<Enqueued>) -> Result<Enqueued> {
        let token = self.new_token();
        let oldest = {
            let mut queued = lock(&self.queued);
            while queued.pop_front_if(|execution| execution.completion.is_ready()).is_some() {}
            queued.front().filter(|_| queued.len() >= MAX_QUEUED).cloned()
        };
        // An earlier execution's failure is not this one's, but an interrupt while it waits is.
        let failure = oldest.and_then(|oldest| oldest.completion.wait().err()).map(Error::from);
        if let Some(error) = failure.filter(|error| error.is(Code::Cancelled)) {
            return Err(error);
        }
        let enqueued = enqueue(token.clone())?;
        lock(&self.queued).push_back(Execution { completion: enqueued.completion.clone(), token });
        Ok(enqueued)
    }

    /// Calls `execute` with options by which the execution can be stopped.
    pub(crate) fn run_here<T>(
        &self,
        options: ExecuteOptions,
        execute: impl FnOnce(&ExecuteOptions) -> Result<T>,
    ) -> Result<T> {
        let (token, (promise, promised)) = (self.new_token(), Promise::new(&[], None));
        let mut blocking = lock(&self.blocking);
        blocking.retain(|execution| !execution.completion.is_ready());
        blocking.push(Execution { completion: promised.completion, token: token.clone() });
        drop(blocking);
        let outcome = execute(&options.with_cancel_token(token));
        promise.fulfil(Ok(Vec::new()));
        outcome
    }

    /// Waits for the present executions in turn. If one takes longer than [`GRACE`], it and the rest are cancelled.
    pub(crate) fn stop_long_executions(&self) {
        let mut executions = Vec::from(lock(&self.queued).clone());
        executions.extend(lock(&self.blocking).iter().cloned());
        let Some(long) = executions.iter().position(|execution| !ends_in_time(&execution.completion)) else { return };
        // The last is cancelled first, so that none starts only because the one before it has stopped.
        executions[long..].iter().rev().for_each(|execution| execution.token.cancel());
        ends_in_time(&executions[long].completion);
    }
}

fn ends_in_time(completion: &Completion) -> bool {
    let (sender, ended) = mpsc::channel();
    completion.on_ready(move |_| _ = sender.send(()));
    ended.recv_timeout(GRACE).is_ok()
}
