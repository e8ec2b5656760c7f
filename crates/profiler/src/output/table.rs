//! The slowest ops, for a terminal.

use std::fmt;
use std::time::Duration;

use executable::TracedDevice;

use crate::{Counter, OpProfile, Profile};

const MAX_OPS: usize = 20;
const MAX_NAME_CHARS: usize = 48;
const UNKNOWN: &str = "-";

pub(crate) fn write_table(profile: &Profile, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let (ops, counters) = (&profile.ops[..], &profile.counters[..]);
    let total: Duration = ops.iter().map(OpProfile::time).sum();
    let device = match &profile.device {
        TracedDevice::Cpu => "the CPU",
        TracedDevice::Gpu { name, .. } => name,
    };
    let passes = profile.pass_count();
    write!(f, "profile on {device}, {passes} {}", if passes == 1 { "pass" } else { "passes" })?;
    match profile.timeline.devices.len() {
        1 => writeln!(f)?,
        count => writeln!(f, ", summed over {count} devices")?,
    }

    let row = |name: String, ops: &[OpProfile]| {
        let time: Duration = ops.iter().map(OpProfile::time).sum();
        let only = if let [only] = ops { Some(only) } else { None };
        let rate = |amount: Option<f64>| match amount.filter(|_| !time.is_zero()) {
            Some(amount) => format!("{:.1}", amount / time.as_secs_f64() / 1e9),
            None => UNKNOWN.into(),
        };
        let mut cells = vec![
            name,
            ops.iter().map(OpProfile::executions).sum::<u64>().to_string(),
            format!("{:.3}", time.as_secs_f64() * 1e3),
            format!("{:.1}%", 100.0 * time.as_secs_f64() / total.as_secs_f64().max(f64::MIN_POSITIVE)),
            rate(only.and_then(OpProfile::flops)),
            rate(only.and_then(OpProfile::bytes)),
        ];
        cells.extend(counters.iter().map(
            |&counter| match ops.iter().map(|op| op.count(counter)).sum::<Option<u64>>() {
                Some(nanoseconds) if counter == Counter::CpuTime => format!("{:.3}", nanoseconds as f64 / 1e6),
                Some(count) => count.to_string(),
                None => UNKNOWN.into(),
            },
        ));
        cells.push(only.and_then(source).as_deref().map(printable).unwrap_or_default());
        cells
    };
    let mut header = ["op", "runs", "ms", "share", "GFLOP/s", "GB/s"].map(String::from).to_vec();
    header.extend(counters.iter().map(|counter| counter.to_string().replace("cpu_time", "cpu_time_ms")));
    header.push(if ops.iter().any(|op| op.source_name().is_some()) { "source" } else { "" }.into());
    let (top, rest) = ops.split_at(if ops.len() > MAX_OPS + 1 { MAX_OPS } else { ops.len() });
    let mut rows = vec![header];
    rows.extend(top.chunks(1).map(|op| row(printable(op[0].name()), op)));
    rows.extend((!rest.is_empty()).then(|| row(format!("{} more ops", rest.len()), rest)));
    rows.extend((ops.len() > 1).then(|| row("total".into(), ops)));
    write_aligned(&rows, f)?;
    profile.gaps.iter().try_for_each(|reason| writeln!(f, "some ops have no counts: {reason}"))
}

/// Keeps the end of a long name, where a framework puts the op itself.
fn printable(name: &str) -> String {
    let chars: Vec<char> = name.chars().map(|c| if c.is_control() { '?' } else { c }).collect();
    match chars.len() > MAX_NAME_CHARS {
        true => ['…'].iter().chain(&chars[chars.len() + 1 - MAX_NAME_CHARS..]).collect(),
        false => chars.iter().collect(),
    }
}

/// The first and the last column hold names, and the others numbers.
fn write_aligned(rows: &[Vec<String>], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let last = rows[0].len() - 1;
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    for row in rows {
        let cells = row.iter().enumerate().map(|(column, cell)| match column == 0 || column == last {
            true => format!("{cell:<0$}", width(column)),
            false => format!("{cell:>0$}", width(column)),
        });
        writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}

/// The op's name in the framework, and its line without the file's folders.
fn source(op: &OpProfile) -> Option<String> {
    let name = op.source_name()?;
    Some(match op.source_line.as_deref().filter(|&line| line != name).and_then(|line| line.rsplit('/').next()) {
        Some(line) => format!("{name} ({line})"),
        None => name.to_owned(),
    })
}
