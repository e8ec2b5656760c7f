//! `helio diff`.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use helio::Compiled;
use helio::runner::ValueHashes;

use crate::input::{self, Input};
use crate::output;

#[derive(Args)]
pub(crate) struct Flags {
    first: PathBuf,
    second: PathBuf,
}

enum Compared {
    Executable(Box<Compiled>),
    Hashes(ValueHashes),
}

pub(crate) fn diff(flags: &Flags) -> Result<()> {
    let (what, lines) = match (read(&flags.first)?, read(&flags.second)?) {
        (Compared::Executable(first), Compared::Executable(second)) => ("executables", first.differences(&second)),
        (Compared::Hashes(first), Compared::Hashes(second)) => ("value hashes", first.differences(&second)),
        _ => bail!("one file is an executable, and the other holds value hashes"),
    };
    let text = if lines.is_empty() { format!("the {what} are the same") } else { lines.join("\n") };
    Ok(writeln!(output::stdout(), "{text}")?)
}

fn read(path: &Path) -> Result<Compared> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    if bytes.starts_with(ValueHashes::MAGIC.as_bytes()) {
        let hashes = String::from_utf8_lossy(&bytes).parse::<ValueHashes>();
        return Ok(Compared::Hashes(hashes.with_context(|| path.display().to_string())?));
    }
    match input::parse(path, bytes, None)? {
        Input::Executable(compiled) => Ok(Compared::Executable(compiled)),
        Input::Module(..) => bail!("{} is a module; `helio compile` makes an executable of it", path.display()),
    }
}
