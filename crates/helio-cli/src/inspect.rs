//! `helio inspect`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use helio::{ArrayShape, Call, Client, Compiled, Device, ErrorKind, Platform};
use serde_json::{Map, Value, json};

use crate::input::{self, Input};
use crate::output;
use crate::report::Identity;

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub(crate) struct Flags {
    file: PathBuf,
    /// [default: what the file's contents show]
    #[arg(long, value_enum, value_name = "FORMAT")]
    input_format: Option<input::Format>,
    /// Prints one JSON object
    #[arg(long)]
    json: bool,
}

/// Facts by their key in the JSON.
type Facts = Vec<(&'static str, Value)>;

pub(crate) fn inspect(flags: &Flags) -> Result<()> {
    let (identity, signature, mut facts) = match input::read(&flags.file, flags.input_format)? {
        Input::Module(module, _) => {
            let facts = vec![("has_elided_constants", module.has_elided_constants().into())];
            (Identity::of_module(&module), module.signature(), facts)
        }
        Input::Executable(compiled) => (
            Identity::of_executable(&compiled),
            compiled.signature().clone(),
            executable_facts(*compiled).with_context(|| flags.file.display().to_string())?,
        ),
    };
    facts.push(("num_replicas", signature.num_replicas().into()));
    facts.push(("num_partitions", signature.num_partitions().into()));
    let names = |shapes: &[ArrayShape]| shapes.iter().map(ToString::to_string).collect::<Vec<_>>();
    let (parameters, results) = (names(signature.parameters()), names(signature.results()));
    let mut out = output::stdout();
    if flags.json {
        let mut description = identity.to_json();
        for (key, value) in facts.into_iter().chain([("parameters", parameters.into()), ("results", results.into())]) {
            description[key] = value;
        }
        return Ok(writeln!(out, "{description:#}")?);
    }
    identity.write(&mut out)?;
    facts.iter().try_for_each(|(key, value)| writeln!(out, "  {}: {}", key.replace('_', " "), for_people(value)))?;
    for (role, shapes) in [("parameter", parameters), ("result", results)] {
        shapes.iter().enumerate().try_for_each(|(position, shape)| writeln!(out, "  {role} {position}: {shape}"))?;
    }
    Ok(())
}

fn executable_facts(compiled: Compiled) -> Result<Facts> {
    let target = compiled.target();
    let target = json!({ "triple": target.triple(), "cpu": target.cpu(), "features": target.features() });
    let options: Map<_, _> = compiled.settings().iter().map(|(name, value)| (name.clone(), json!(value))).collect();
    let mut facts = vec![
        ("format_version", compiled.format_version().into()),
        ("platform", compiled.platform().to_string().into()),
        ("target_machine_options", target),
        ("required_features", compiled.required_features().into()),
        ("compile_options", options.into()),
        ("custom_calls", compiled.custom_call_targets().into()),
    ];
    let arch = compiled.settings().iter().find(|(name, _)| name == "gpu_arch");
    facts.extend(arch.map(|(_, arch)| ("gpu_arch", arch.as_str().into())));
    // Loading checks every thunk. The handlers may be a framework's, so any name will do.
    let device = if compiled.platform() == Platform::Gpu { Device::simulated_gpu() } else { Device::host() };
    let mut client = Client::new(device);
    for target in compiled.custom_call_targets() {
        client
            .custom_calls_mut()
            .register(target, compiled.platform(), |_: &mut Call<'_>| Err("nothing runs here".into()));
    }
    match client.load(compiled) {
        Ok(executable) => {
            facts.extend([("fits_this_machine", true.into()), ("temp_bytes", executable.temp_bytes().into())])
        }
        Err(error) if error.kind() == ErrorKind::WrongMachine => {
            facts.extend([("fits_this_machine", false.into()), ("reason", error.to_string().into())]);
        }
        Err(error) => return Err(error.into()),
    }
    Ok(facts)
}

fn for_people(value: &Value) -> String {
    let text = match value {
        Value::String(text) => text.escape_debug().to_string(),
        Value::Array(items) => items.iter().map(for_people).collect::<Vec<_>>().join(", "),
        Value::Object(entries) => {
            let entries = entries.iter().map(|(key, value)| format!("{}={}", key.escape_debug(), for_people(value)));
            entries.collect::<Vec<_>>().join(" ")
        }
        other => other.to_string(),
    };
    if text.is_empty() { "none".into() } else { text }
}
