//! The command's files and standard streams.
//!
//! A stream that fails must not cost the user the files that they asked for. So the command carries on without it, and
//! reports the failure when it ends.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Error, Result};

static FIRST_FAILURE: Mutex<Option<Error>> = Mutex::new(None);

fn postpone(failure: Error) {
    FIRST_FAILURE.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(failure);
}

/// Fails if any output was lost.
pub(crate) fn finish() -> Result<()> {
    stdout().flush()?;
    FIRST_FAILURE.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
}

/// The file appears whole or not at all.
pub(crate) fn write_file(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
    let is_broken_pipe = |error: &Error| {
        error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>()).any(|io| io.kind() == ErrorKind::BrokenPipe)
    };
    match helio::write_whole_file(path, write).with_context(|| format!("cannot write {}", path.display())) {
        Err(error) if is_broken_pipe(&error) => postpone(error),
        outcome => outcome?,
    }
    Ok(())
}

/// A standard stream whose writes always succeed. A reader that has seen enough and left, as `head` does, is no failure.
pub(crate) struct Stream<W>(W, &'static str);

pub(crate) fn stdout() -> Stream<io::StdoutLock<'static>> {
    Stream(io::stdout().lock(), "standard output")
}

pub(crate) fn stderr() -> Stream<io::StderrLock<'static>> {
    Stream(io::stderr().lock(), "standard error")
}

impl<W> Stream<W> {
    fn note(&self, outcome: io::Result<()>) {
        if let Some(error) = outcome.err().filter(|error| error.kind() != ErrorKind::BrokenPipe) {
            postpone(Error::from(error).context(format!("cannot write to {}", self.1)));
        }
    }
}

impl<W: Write> Write for Stream<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let outcome = self.0.write_all(bytes);
        self.note(outcome);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let outcome = self.0.flush();
        self.note(outcome);
        Ok(())
    }
}
