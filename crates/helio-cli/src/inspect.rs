//! `helio inspect`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use helio::{
    Bundle, Call, Client, Compiled, Device, ErrorKind, Module, Parameters, Platform, Signature, SymbolicModule,
};
use serde_json::{Map, Value, json};

use crate::binding::BindingFlags;
use crate::input::{self, Input};
use crate::output;
use crate::report::{Identity, Preparation};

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
    #[command(flatten)]
    binding: BindingFlags,
}

/// Facts by their key in the JSON.
type Facts = Vec<(&'static str, Value)>;

struct Description {
    identity: Identity,
    signature: Signature,
    /// With their symbolic dimensions, where the signature has one choice of sizes.
    parameters: Parameters,
    facts: Facts,
}

impl Description {
    fn of_module(module: &Module) -> Self {
        let (signature, facts) =
            (module.signature(), vec![("has_elided_constants", module.has_elided_constants().into())]);
        Self { identity: Identity::of_module(module), parameters: Parameters::of(&signature), signature, facts }
    }

    fn of_executable(compiled: Compiled) -> Result<Self> {
        let (identity, signature) = (Identity::of_executable(&compiled), compiled.signature().clone());
        Ok(Self { identity, parameters: Parameters::of(&signature), signature, facts: executable_facts(compiled)? })
    }

    /// Only a module with sizes can be verified. Without given ones, this takes the first that pass its assertions.
    fn of_symbolic(module: &SymbolicModule, given: Vec<(&str, usize)>) -> Result<Self, helio::Error> {
        const GUESSES: [usize; 12] = [1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 720, 100];
        let attempt = |sizes: Vec<(&str, usize)>| module.specialize(&sizes).map(|module| (module, sizes_fact(sizes)));
        let (names, count) = (module.variables().iter().map(String::as_str), module.variables().len());
        // A constraint may order the variables, so they are tried equal, then rising, and then falling.
        let factors = [vec![1; count], (1..=count).collect(), (1..=count).rev().collect()];
        let mut guesses = factors.iter().flat_map(|factors| {
            GUESSES.map(|size| names.clone().zip(factors.iter().map(|factor| factor * size)).collect())
        });
        let (specialized, sizes) = match given.is_empty() {
            true => match guesses.find_map(|sizes| attempt(sizes).ok()) {
                Some(found) => found,
                // This fails again, and gives the error for the simplest guess.
                None => attempt(names.clone().map(|name| (name, 1)).collect())?,
            },
            false => attempt(given)?,
        };
        let mut description = Self { parameters: module.parameters(), ..Self::of_module(&specialized) };
        description.facts.extend([("variables", module.variables().into()), ("sizes", sizes)]);
        Ok(description)
    }

    /// Checks every entry, and describes the first in full.
    fn of_bundle(bundle: &Bundle) -> Result<Self> {
        let mut entries = Vec::new();
        for entry in bundle.entries() {
            let Self { identity, facts, .. } = Self::of_executable(entry.compiled()?)?;
            let mut summary = identity.to_json();
            summary["sizes"] = sizes_fact(entry.sizes());
            facts.into_iter().filter(|fact| fact.0 == "temp_bytes").for_each(|(key, value)| summary[key] = value);
            entries.push(summary);
        }
        let mut description = Self::of_executable(bundle.first().compiled()?)?;
        (description.identity, description.parameters) = (Identity::of_bundle(bundle)?, bundle.parameters());
        description.facts.push(("variables", bundle.first().sizes().map(|size| size.0).collect()));
        description.facts.extend([("sizes", sizes_fact(bundle.first().sizes())), (ENTRIES, entries.into())]);
        Ok(description)
    }
}

const ENTRIES: &str = "entries";

fn sizes_fact<'a>(sizes: impl IntoIterator<Item = (&'a str, usize)>) -> Value {
    sizes.into_iter().collect()
}

pub(crate) fn inspect(flags: &Flags) -> Result<()> {
    let (input, in_file) = (input::read(&flags.file, flags.input_format)?, || flags.file.display().to_string());
    let description = match flags.binding.apply(input, &mut Preparation::default()).with_context(in_file)? {
        Input::Module(module, _) => Ok(Description::of_module(&module)),
        Input::Executable(compiled) => Description::of_executable(*compiled),
        Input::Symbolic(module) => {
            let described = Description::of_symbolic(&module, flags.binding.sizes()?);
            if described.is_err() && !flags.binding.has_sizes() {
                crate::note("no sizes that were tried give a valid module; to choose them, pass --sizes");
            }
            Ok(described.map_err(|error| input::located(&flags.file, &error))?)
        }
        Input::Bundle(bundle) if flags.binding.has_sizes() => {
            Description::of_executable(flags.binding.entry(&bundle).with_context(in_file)?.compiled()?)
        }
        Input::Bundle(bundle) => Description::of_bundle(&bundle),
    };
    let Description { identity, signature, parameters, mut facts } = description.with_context(in_file)?;
    facts.push(("num_replicas", signature.num_replicas().into()));
    facts.push(("num_partitions", signature.num_partitions().into()));
    let parameters: Vec<_> =
        parameters.0.iter().map(|parameter| (parameter.to_string(), parameter.name.as_deref())).collect();
    let results = signature.results().iter().enumerate();
    let results: Vec<_> =
        results.map(|(position, shape)| (shape.to_string(), signature.result_name(position))).collect();
    let (arrays, mut out) = ([("parameter", parameters), ("result", results)], output::stdout());
    if flags.json {
        let mut description = identity.to_json();
        facts.into_iter().for_each(|(key, value)| description[key] = value);
        for (role, arrays) in arrays {
            description[format!("{role}_names")] = arrays.iter().map(|array| array.1).collect();
            description[format!("{role}s")] = arrays.into_iter().map(|array| array.0).collect();
        }
        return Ok(writeln!(out, "{description:#}")?);
    }
    identity.write(&mut out)?;
    for (key, value) in &facts {
        match value.as_array().filter(|_| *key == ENTRIES) {
            Some(entries) => {
                entries.iter().try_for_each(|entry| writeln!(out, "  entry: {}", for_people(&entry["sizes"])))?
            }
            None => writeln!(out, "  {}: {}", key.replace('_', " "), for_people(value))?,
        }
    }
    for (role, arrays) in arrays {
        for (position, (shape, name)) in arrays.into_iter().enumerate() {
            let name = name.map(|name| format!("  ({})", helio::printable(name))).unwrap_or_default();
            writeln!(out, "  {role} {position}: {shape}{name}")?;
        }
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
