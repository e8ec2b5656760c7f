//! Events: the end of an execution or of a transfer.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use helio::plugin::Promise;
use helio::{Completion, ExecuteError};

use crate::abi::{Address, Handle, arguments};
use crate::error::{Code, Error, Result};

/// JAX looks for signals after each 200 ms of waiting for an event.
const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(300);

#[derive(Clone)]
pub(crate) enum Event {
    Done,
    Failed(Error),
    Pending(Completion),
}

impl Event {
    /// The event of an execution's result.
    ///
    /// If Ctrl-C has cancelled the execution, the event fails only after a moment. JAX then finds the signal while it
    /// waits, and raises `KeyboardInterrupt` instead of the execution's error.
    pub(crate) fn of_result(completion: &Completion) -> Self {
        let failure = completion.is_ready().then(|| completion.wait().err()).flatten();
        let Some(error) = failure.filter(|error| Error::from(&**error).is(Code::Cancelled)) else {
            return Self::Pending(completion.clone());
        };
        let (promise, delayed) = Promise::new(&[], None);
        let fail_later = move || {
            thread::sleep(SIGNAL_POLL_INTERVAL);
            promise.fulfil(Err(error));
        };
        let has_thread = thread::Builder::new().spawn(fail_later).is_ok();
        Self::Pending(if has_thread { delayed.completion } else { completion.clone() })
    }

    pub(crate) fn is_ready(&self) -> bool {
        !matches!(self, Self::Pending(completion) if !completion.is_ready())
    }

    pub(crate) fn wait(&self) -> Result<()> {
        match self {
            Self::Done => Ok(()),
            Self::Failed(error) => Err(error.clone()),
            Self::Pending(completion) => Ok(completion.wait()?),
        }
    }
}

arguments! {
    OnReady {
        event: Handle<Event>,
        callback: Option<unsafe extern "C" fn(*mut Error, Address)>,
        callback_argument: Address,
    }
}

pub(crate) fn on_ready(args: &mut OnReady) -> Result<()> {
    let (callback, argument) =
        (args.callback.ok_or_else(|| Error::invalid("the callback is null"))?, args.callback_argument);
    // SAFETY: the caller's function takes an outcome and its own argument, once, on any thread.
    let report = move |outcome| unsafe { callback(Error::into_raw(outcome), argument) };
    match args.event.get()? {
        Event::Pending(completion) => completion
            .clone()
            .on_ready(move |outcome: std::result::Result<(), Arc<ExecuteError>>| report(outcome.map_err(Error::from))),
        ready => report(ready.wait()),
    }
    Ok(())
}
