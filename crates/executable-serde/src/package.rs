//! All that an executable's file holds.

use std::io::{self, Write};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use executable::{DebugInfo, Signature, TargetMachineOptions};
use fingerprint::{ExecutableFingerprint, HloFingerprint};
use hlo_ir::{Computation, Module, Op};
use prost::Message;
use rustc_hash::FxHashSet;

use crate::container::{self, Blobs, Data};
use crate::error::{ReadError, malformed};
use crate::packed::Packed;
use crate::profile_source::{Origins, ProfileSource};
use crate::read::{self, required};
use crate::{Program, wire, write};

/// Larger constants are stored only in the program. A profile needs no more than loop bounds and the like.
const MAX_SOURCE_CONSTANT_BYTES: usize = 64;

const MAX_KEPT_CONSTANTS_BYTES: usize = 1 << 20;

/// What a compiler made, and how.
#[derive(Clone, Debug, PartialEq)]
pub struct Build {
    pub program: Program,
    pub signature: Signature,
    pub target: TargetMachineOptions,
    /// The features of the instruction set that the program's code for the host may use.
    pub required_features: Vec<String>,
    pub settings: Vec<(String, String)>,
    /// The versions of Helio and LLVM.
    pub compiler: String,
}

impl Build {
    /// Sorted, and without repeats.
    pub fn custom_call_targets(&self) -> Vec<&str> {
        self.program.custom_call_targets().into_iter().collect()
    }
}

/// A build with the module that it was compiled from. Little is hashed or encoded until it is asked for, so that a
/// program that is only run does not pay for that.
#[derive(Clone)]
pub struct Package {
    build: Build,
    source: Source,
    origins: Option<Origins>,
    fingerprint: OnceLock<ExecutableFingerprint>,
}

#[derive(Clone)]
enum Source {
    Compiled { module: Arc<Module>, fingerprint: OnceLock<HloFingerprint> },
    Read { name: String, instruction_count: usize, fingerprint: HloFingerprint, module_proto: Packed },
}

/// What a package keeps of the module that it was compiled from.
pub struct Input {
    module: Module,
    fingerprint: OnceLock<HloFingerprint>,
}

impl Input {
    /// A compiler may replace large constants by packed ones. So if there are many, they are hashed now and not kept.
    pub fn new(module: Module) -> Self {
        let instructions = module.computations().iter().flat_map(Computation::instructions);
        let constants = instructions.filter(|instruction| matches!(instruction.op, Op::Constant(_)));
        if constants.map(|constant| constant.array().size_bytes()).sum::<usize>() <= MAX_KEPT_CONSTANTS_BYTES {
            return Self { module, fingerprint: OnceLock::new() };
        }
        Self { fingerprint: fingerprint::of_module(&module).into(), module: without_large_constants(module) }
    }
}

impl Package {
    pub fn new(Input { module, fingerprint }: Input, build: Build) -> Self {
        let source = Source::Compiled { module: Arc::new(module), fingerprint };
        Self { build, source, origins: None, fingerprint: OnceLock::new() }
    }

    pub fn with_debug_info(self, info: DebugInfo) -> Self {
        let info = DebugInfo { module: without_large_constants(info.module), ..info };
        Self { origins: Some(Origins::Compiled(Arc::new(info))), ..self }
    }

    /// The constants and the code share the memory of `file`.
    pub fn read(file: &Bytes) -> Result<Self, ReadError> {
        let (encoded, data) = container::read(file)?;
        Self::decode(read::message(encoded)?, &data)
    }

    pub(crate) fn decode(message: wire::Executable, data: &Data) -> Result<Self, ReadError> {
        let wire::Executable {
            program,
            fingerprint,
            source,
            settings,
            compiler,
            thunk_names,
            debug_info,
            parameter_names,
            result_names,
            variables,
            entries,
            has_deflated_modules,
        } = message;
        if !variables.is_empty() || !entries.is_empty() {
            return Err(ReadError::Bundle);
        }
        let wire::Program { signature, target, required_features, custom_call_targets, platform } =
            required(program, "program")?;
        let wire::TargetMachineOptions { triple, cpu, features } = required(target, "target")?;
        let build = Build {
            program: read::program(required(platform, "platform")?, thunk_names, data)?,
            signature: read::named(read::signature(required(signature, "signature")?)?, parameter_names, result_names)?,
            target: TargetMachineOptions::new(triple, cpu, features),
            required_features,
            settings: settings.into_iter().map(|setting| (setting.name, setting.value)).collect(),
            compiler,
        };
        if build.custom_call_targets() != custom_call_targets {
            return Err(malformed("its list of custom calls differs from its thunks"));
        }
        let digest = |bytes: Vec<u8>| bytes.try_into().map_err(|_| malformed("a fingerprint has the wrong length"));
        let source = required(source, "source")?;
        let packed = |blob| data.blob(blob).map(|bytes| Packed { bytes, is_deflated: has_deflated_modules });
        let source = Source::Read {
            name: source.name,
            instruction_count: source.instruction_count as usize,
            fingerprint: HloFingerprint::from_bytes(digest(source.fingerprint)?),
            module_proto: packed(required(source.module, "module")?)?,
        };
        let origins = debug_info.map(packed).transpose()?.map(Origins::Stored);
        Ok(Self { build, source, origins, fingerprint: ExecutableFingerprint::from_bytes(digest(fingerprint)?).into() })
    }

    pub fn write(&self, writer: impl Write) -> io::Result<()> {
        let mut blobs = Blobs::default();
        container::write(&self.encode(&mut blobs, false), &blobs, writer)
    }

    /// Returns the message, and adds what it refers to to `blobs`.
    pub(crate) fn encode(&self, blobs: &mut Blobs, deflates: bool) -> Vec<u8> {
        let input = self.packed_input();
        let has_deflated_modules = deflates || input.is_deflated;
        let (program, thunk_names) = write::program(&self.build, blobs);
        let [parameter_names, result_names] = write::names(&self.build.signature);
        let setting = |(name, value): &(String, String)| wire::Setting { name: name.clone(), value: value.clone() };
        let message = wire::Executable {
            program: Some(program),
            fingerprint: self.fingerprint().as_bytes().into(),
            source: Some(wire::Source {
                name: self.name().to_owned(),
                instruction_count: self.instruction_count() as u64,
                fingerprint: self.hlo_fingerprint().as_bytes().into(),
                module: Some(blobs.add(&input.into_stored(deflates))),
            }),
            settings: self.build.settings.iter().map(setting).collect(),
            compiler: self.build.compiler.clone(),
            thunk_names,
            debug_info: self
                .origins
                .as_ref()
                .and_then(Origins::encoded)
                .map(|info| blobs.add(&info.into_stored(deflates))),
            parameter_names,
            result_names,
            variables: Vec::new(),
            entries: Vec::new(),
            has_deflated_modules,
        };
        message.encode_to_vec()
    }

    /// Replaces each constant of a CPU program by an equal one in `known`, or else adds it there.
    pub fn share_constants(&mut self, known: &mut FxHashSet<Bytes>) {
        let Program::Cpu(program) = &mut self.build.program else { return };
        for constant in &mut program.constants {
            match known.get(constant) {
                Some(equal) => *constant = equal.clone(),
                None => _ = known.insert(constant.clone()),
            }
        }
    }

    pub fn format_version(&self) -> u32 {
        container::VERSION
    }

    pub fn build(&self) -> &Build {
        &self.build
    }

    pub fn into_build(self) -> Build {
        self.build
    }

    pub fn name(&self) -> &str {
        match &self.source {
            Source::Compiled { module, .. } => &module.config().name,
            Source::Read { name, .. } => name,
        }
    }

    pub fn instruction_count(&self) -> usize {
        match &self.source {
            Source::Compiled { module, .. } => module.instruction_count(),
            Source::Read { instruction_count, .. } => *instruction_count,
        }
    }

    pub fn hlo_fingerprint(&self) -> HloFingerprint {
        match &self.source {
            Source::Compiled { module, fingerprint } => *fingerprint.get_or_init(|| fingerprint::of_module(module)),
            Source::Read { fingerprint, .. } => *fingerprint,
        }
    }

    pub fn fingerprint(&self) -> ExecutableFingerprint {
        *self.fingerprint.get_or_init(|| {
            let mut blobs = Blobs::default();
            let (program, _) = write::program(&self.build, &mut blobs);
            fingerprint::of_executable(&program.encode_to_vec(), blobs.contents.iter().map(|blob| &**blob))
        })
    }

    /// All that a profile needs of this package. Nothing is decoded yet.
    pub fn profile_source(&self) -> ProfileSource {
        ProfileSource::new(&self.build, self.origins.clone().unwrap_or_else(|| Origins::Input(self.packed_input())))
    }

    /// The input as an `HloModuleProto`, without the values of large constants.
    pub fn module_proto(&self) -> Result<Bytes, ReadError> {
        self.packed_input().contents()
    }

    fn packed_input(&self) -> Packed {
        match &self.source {
            Source::Compiled { module, .. } => {
                Packed::plain(without_large_constants(Module::clone(module)).to_module_proto())
            }
            Source::Read { module_proto, .. } => module_proto.clone(),
        }
    }
}

fn without_large_constants(module: Module) -> Module {
    hlo_ir::elide_constants(module, MAX_SOURCE_CONSTANT_BYTES)
}
