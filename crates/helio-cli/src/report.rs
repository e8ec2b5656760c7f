//! What is known of a program, and the time that it took to prepare.

use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use helio::{Bundle, Compiled, ExecutableFingerprint, HloFingerprint, Module};
use serde_json::{Map, Value, json};

use crate::output;

/// What people compare to confirm that two machines run the same thing.
pub(crate) struct Identity {
    name: String,
    instruction_count: usize,
    hlo_fingerprint: HloFingerprint,
    executable_fingerprint: Option<ExecutableFingerprint>,
}

impl Identity {
    pub(crate) fn of_module(module: &Module) -> Self {
        Self {
            name: module.name().to_owned(),
            instruction_count: module.instruction_count(),
            hlo_fingerprint: module.fingerprint(),
            executable_fingerprint: None,
        }
    }

    pub(crate) fn of_executable(compiled: &Compiled) -> Self {
        Self {
            name: compiled.name().to_owned(),
            instruction_count: compiled.instruction_count(),
            hlo_fingerprint: compiled.hlo_fingerprint(),
            executable_fingerprint: Some(compiled.fingerprint()),
        }
    }

    /// The name and the size are those of the first entry, and the fingerprints cover all.
    pub(crate) fn of_bundle(bundle: &Bundle) -> Result<Self> {
        let (hlo_fingerprint, executable_fingerprint) = bundle.fingerprints()?;
        let first = Self::of_executable(&bundle.first().compiled()?);
        Ok(Self { hlo_fingerprint, executable_fingerprint: Some(executable_fingerprint), ..first })
    }

    pub(crate) fn write(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "module {}: {} instructions", self.name.escape_debug(), self.instruction_count)?;
        writeln!(out, "  HLO fingerprint: {}", self.hlo_fingerprint)?;
        self.executable_fingerprint.iter().try_for_each(|value| writeln!(out, "  executable fingerprint: {value}"))
    }

    pub(crate) fn to_json(&self) -> Value {
        let mut object = json!({
            "name": self.name,
            "instruction_count": self.instruction_count,
            "hlo_fingerprint": self.hlo_fingerprint.to_string(),
        });
        if let Some(fingerprint) = self.executable_fingerprint {
            object["executable_fingerprint"] = fingerprint.to_string().into();
        }
        object
    }
}

/// How a program was made ready.
#[derive(Default)]
pub(crate) struct Preparation {
    /// Of the work that running needs. Fingerprints that are only shown do not count.
    time: Duration,
    pub(crate) stages: Vec<(&'static str, Duration)>,
    pub(crate) was_serialized: bool,
    pub(crate) cache_outcome: Option<String>,
}

impl Preparation {
    pub(crate) fn timed<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let start = Instant::now();
        let outcome = work(self);
        self.time += start.elapsed();
        outcome
    }

    pub(crate) fn stage<T>(&mut self, name: &'static str, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let outcome = work();
        self.add_stage(name, start.elapsed());
        outcome
    }

    pub(crate) fn add_stage(&mut self, name: &'static str, time: Duration) {
        self.time += time;
        self.stages.push((name, time));
    }

    fn verb(&self) -> &'static str {
        if self.was_serialized { "load" } else { "compile" }
    }

    pub(crate) fn write(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "  {}: {:.3} ms", self.verb(), milliseconds(self.time))
    }

    pub(crate) fn to_json(&self, identity: &Identity) -> Value {
        let mut stages_ms = Map::new();
        for &(name, time) in &self.stages {
            // A stage may run more than once.
            let total = stages_ms.entry(name).or_insert(json!(0.0));
            *total = json!(total.as_f64().unwrap_or_default() + milliseconds(time));
        }
        let mut report = identity.to_json();
        report[format!("{}_ms", self.verb())] = milliseconds(self.time).into();
        report[format!("{}_stages_ms", self.verb())] = stages_ms.into();
        if let Some(outcome) = &self.cache_outcome {
            report["cache"] = outcome.as_str().into();
        }
        report
    }
}

pub(crate) fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub(crate) fn write_file(path: &Path, report: &Value) -> Result<()> {
    output::write_file(path, |file| Ok(writeln!(file, "{report:#}")?))
}
