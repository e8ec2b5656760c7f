//! What the command does in place of Python callbacks.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;
use std::sync::{Mutex, PoisonError};

use helio::{CallbackListener, CustomCallRegistry};

use crate::output;

#[derive(Clone, Copy)]
struct Printer {
    is_stdout_free: bool,
}

impl CallbackListener for Printer {
    fn warn(self, warning: &dyn Display) {
        // One line of a library can become many calls.
        static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        if GIVEN.lock().unwrap_or_else(PoisonError::into_inner).insert(warning.to_string()) {
            crate::note(format_args!("warning: {warning}"));
        }
    }

    fn print(self, line: &dyn Display) {
        let line = format!("{line}\n");
        // These streams keep their failures for the end of the command.
        _ = match self.is_stdout_free {
            true => output::stdout().write_all(line.as_bytes()),
            false => output::stderr().write_all(line.as_bytes()),
        };
    }
}

/// The built-in handlers, with callbacks that print on standard output unless that may hold the results.
pub(crate) fn custom_calls(is_stdout_free: bool) -> CustomCallRegistry {
    let mut registry = helio::builtin_custom_calls();
    helio::register_python_callbacks(&mut registry, Printer { is_stdout_free });
    registry
}
