//! Turns panics into errors, so that none reaches the program that embeds Helio.

use std::panic::{self, AssertUnwindSafe};

/// Runs `work`, and returns the message of its panic as the error. The caller must not use what `work` was changing.
#[inline]
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        message.unwrap_or("no message").to_owned()
    })
}
