//! `helio diff`.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use helio::runner::ValueHashes;
use helio::{Bundle, Compiled};

use crate::binding::describe;
use crate::input::{self, Input};
use crate::output;

#[derive(Args)]
pub(crate) struct Flags {
    first: PathBuf,
    second: PathBuf,
}

enum Compared {
    Executable(Box<Compiled>),
    Bundle(Bundle),
    Hashes(ValueHashes),
}

pub(crate) fn diff(flags: &Flags) -> Result<()> {
    let (what, lines) = match (read(&flags.first)?, read(&flags.second)?) {
        (Compared::Executable(first), Compared::Executable(second)) => ("executables", first.differences(&second)),
        (Compared::Hashes(first), Compared::Hashes(second)) => ("value hashes", first.differences(&second)),
        (Compared::Bundle(first), Compared::Bundle(second)) => ("bundles", bundle_differences(&first, &second)?),
        (Compared::Hashes(_), _) | (_, Compared::Hashes(_)) => {
            bail!("one file is an executable, and the other holds value hashes")
        }
        _ => bail!("one file is an executable, and the other a bundle of them"),
    };
    let text = if lines.is_empty() { format!("the {what} are the same") } else { lines.join("\n") };
    Ok(writeln!(output::stdout(), "{text}")?)
}

/// Compares the entries that have the same sizes.
fn bundle_differences(first: &Bundle, second: &Bundle) -> Result<Vec<String>> {
    let by_sizes =
        |bundle| Bundle::entries(bundle).map(|entry| (Vec::from_iter(BTreeMap::from_iter(entry.sizes())), entry));
    let (ours, mut theirs, mut lines) = (by_sizes(first), BTreeMap::from_iter(by_sizes(second)), Vec::new());
    for (sizes, entry) in ours {
        let differences = match theirs.remove(&sizes) {
            Some(other) => entry.compiled()?.differences(&other.compiled()?),
            None => vec!["it is only in the first".to_owned()],
        };
        lines.extend(differences.iter().map(|line| format!("{}: {line}", describe(entry.sizes()))));
    }
    lines.extend(theirs.into_values().map(|entry| format!("{}: it is only in the second", describe(entry.sizes()))));
    Ok(lines)
}

fn read(path: &Path) -> Result<Compared> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    if bytes.starts_with(ValueHashes::MAGIC.as_bytes()) {
        let hashes = String::from_utf8_lossy(&bytes).parse::<ValueHashes>();
        return Ok(Compared::Hashes(hashes.with_context(|| path.display().to_string())?));
    }
    match input::parse(path, bytes, None)? {
        Input::Executable(compiled) => Ok(Compared::Executable(compiled)),
        Input::Bundle(bundle) => Ok(Compared::Bundle(bundle)),
        Input::Module(..) | Input::Symbolic(_) => {
            bail!("{} is a module; `helio compile` makes an executable of it", path.display())
        }
    }
}
