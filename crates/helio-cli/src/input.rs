//! Reads the file that holds a module or an executable.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use clap::ValueEnum;
use helio::{Buffer, Bundle, Compiled, Module, SymbolicModule};

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum Format {
    /// HLO text
    Text,
    /// A binary HloModuleProto, HloProto or HloSnapshot
    #[value(alias = "snapshot_proto_binary")]
    ProtoBinary,
    /// A binary HloUnoptimizedSnapshot, which only this flag selects
    UnoptimizedSnapshotProtoBinary,
    /// What `helio compile` writes
    #[value(alias = "serialized_pjrt_executable")]
    Executable,
    /// StableHLO as text, bytecode or a portable artifact, or a serialized jax.export
    Stablehlo,
    // XLA's other formats, which are refused with advice.
    #[value(hide = true, alias = "unoptimized_snapshot_proto_text")]
    ProtoText,
}

impl Format {
    fn of(bytes: &[u8]) -> Self {
        match bytes {
            [first, ..] if *first == Compiled::MAGIC[0] => Self::Executable,
            _ if Module::is_stablehlo(bytes) => Self::Stablehlo,
            _ if Module::is_proto(bytes) => Self::ProtoBinary,
            _ => Self::Text,
        }
    }
}

pub(crate) enum Input {
    /// With the arguments of each device, if it was saved with any.
    Module(Module, Vec<Vec<Buffer>>),
    Executable(Box<Compiled>),
    /// It has at least one variable.
    Symbolic(SymbolicModule),
    /// It has at least one variable.
    Bundle(Bundle),
}

impl Input {
    fn of_bundle(bundle: Bundle) -> Result<Self, helio::Error> {
        let variable_count = bundle.first().sizes().len();
        match variable_count {
            0 => Ok(Self::Executable(bundle.first().compiled()?.into())),
            _ => Ok(Self::Bundle(bundle)),
        }
    }

    pub(crate) fn of_stablehlo(module: SymbolicModule) -> Result<Self, helio::Error> {
        match module.variables() {
            [] => Ok(Self::Module(module.specialize(&[])?, Vec::new())),
            _ => Ok(Self::Symbolic(module)),
        }
    }
}

pub(crate) fn read(path: &Path, format: Option<Format>) -> Result<Input> {
    let cannot_read = || format!("cannot read {}", path.display());
    let (mut file, mut bytes) = (File::open(path).with_context(cannot_read)?, Vec::new());
    (&mut file).take(1).read_to_end(&mut bytes).with_context(cannot_read)?;
    // A pipe cannot be mapped.
    if matches!(format.unwrap_or_else(|| Format::of(&bytes)), Format::Executable) && path.is_file() {
        // SAFETY: to name an executable on the command line is to trust it, as with any program.
        let bundle = unsafe { Bundle::from_file(path) };
        return bundle.and_then(Input::of_bundle).map_err(|error| located(path, &error));
    }
    file.read_to_end(&mut bytes).with_context(cannot_read)?;
    parse(path, bytes, format)
}

/// `bytes` are the contents of `path`.
pub(crate) fn parse(path: &Path, bytes: Vec<u8>, format: Option<Format>) -> Result<Input> {
    let name = path.display();
    let format = format.unwrap_or_else(|| Format::of(&bytes));
    let read = match format {
        Format::Executable => {
            // SAFETY: to name an executable on the command line is to trust it, as with any program.
            unsafe { Bundle::from_bytes(bytes) }.and_then(Input::of_bundle)
        }
        Format::ProtoBinary => Module::from_proto_with_arguments(bytes)
            .map(|(module, arguments)| Input::Module(module, arguments.into_iter().collect())),
        Format::UnoptimizedSnapshotProtoBinary => {
            Module::from_unoptimized_snapshot(bytes).map(|(module, arguments)| Input::Module(module, arguments))
        }
        Format::Text => {
            let text = str::from_utf8(&bytes).with_context(|| format!("{name} is not HLO text in UTF-8"))?;
            Module::from_text(text).map(|module| Input::Module(module, Vec::new()))
        }
        Format::ProtoText => bail!(
            "{name}: Helio does not read protos as text; use the binary form, with --input_format=proto_binary or \
             unoptimized_snapshot_proto_binary, or HLO text"
        ),
        Format::Stablehlo => SymbolicModule::from_stablehlo(bytes).and_then(Input::of_stablehlo),
    };
    read.map_err(|error| located(path, &error))
}

pub(crate) fn located(path: &Path, error: &helio::Error) -> anyhow::Error {
    // Editors follow `file:line:column:`.
    let gap = if error.position().is_some() { "" } else { " " };
    anyhow!("{}:{gap}{error}", path.display())
}
