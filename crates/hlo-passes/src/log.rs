//! The log of the decisions that the passes make.
//!
//! Every reason is a static string, and the other fields are evaluated only if a subscriber wants the event. So with
//! logging off, a decision costs one load and one branch.

/// Logs what a pass did with an instruction, and why. Further arguments are fields, in the syntax of `tracing`.
macro_rules! log_decision {
    ($pass:literal, $name:expr, $decision:expr, $reason:expr $(, $($field:tt)+)?) => {
        tracing::debug!(target: concat!("helio::", $pass), instruction = %$name, $($($field)+,)? reason = $reason, "{}", $decision)
    };
}

pub(crate) use log_decision;
