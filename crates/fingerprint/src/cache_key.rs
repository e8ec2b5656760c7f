//! The key of a cached executable.

use std::fmt;

use hlo_ir::{InstrId, Metadata, Module};

use crate::{Encoder, HloFingerprint};

/// What each part of a key covers.
const PARTS: [&str; 5] = ["module", "names or metadata", "options", "target", "versions of Helio and LLVM"];

/// Identifies all that goes into the bytes of an executable.
///
/// It displays as one hash for each part, joined by hyphens, so that the names in a cache show why it missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CacheKey([u128; PARTS.len()]);

impl CacheKey {
    /// `fingerprint` is that of `module`, and `target` is the triple, the CPU and the features.
    pub fn new(
        module: &Module,
        fingerprint: HloFingerprint,
        settings: &[(String, String)],
        target: [&str; 3],
        versions: &str,
    ) -> Self {
        let settings = settings.iter().flat_map(|(name, value)| [name.as_str(), value]);
        let parts = [fingerprint.0, as_written(module), of_texts(settings), of_texts(target), of_texts([versions])];
        Self(parts.map(|part| part.as_bytes()[..16].iter().fold(0, |bits, &byte| bits << 8 | u128::from(byte))))
    }

    /// Reads what `Display` writes, and nothing else.
    pub fn parse(text: &str) -> Option<Self> {
        let parts: Option<Vec<_>> = text.split('-').map(|part| u128::from_str_radix(part, 16).ok()).collect();
        Some(Self(parts?.try_into().ok()?)).filter(|key| key.to_string() == text)
    }

    /// The parts that differ, or `None` if the keys are for modules that compute different things.
    pub fn differences(&self, other: &Self) -> Option<Vec<&'static str>> {
        let differing = (0..PARTS.len()).filter(|&part| self.0[part] != other.0[part]);
        (self.0[0] == other.0[0]).then(|| differing.map(|part| PARTS[part]).collect())
    }
}

impl fmt::Display for CacheKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|part| format!("{part:032x}")).join("-"))
    }
}

fn of_texts<'a>(texts: impl IntoIterator<Item = &'a str>) -> blake3::Hash {
    texts.into_iter().fold(&mut Encoder::new("texts"), |encoder, text| encoder.bytes(text.as_bytes())).finish()
}

/// Covers what the HLO fingerprint leaves out: names, metadata, order, unused computations and the counts of devices.
fn as_written(module: &Module) -> blake3::Hash {
    let (config, mut encoder) = (module.config(), Encoder::new("module as written"));
    let indices = |ids: &[InstrId]| ids.iter().map(|id| id.index()).collect::<Vec<_>>();
    encoder.bytes(config.name.as_bytes());
    encoder.numbers(&[config.replica_count, config.num_partitions, module.entry_id().index()]);
    if config.is_partitioned {
        encoder.bytes(b"partitioned");
    }
    if let Some(meshes) = config.meshes.text() {
        encoder.bytes(meshes.as_bytes());
    }
    for name in &config.result_names {
        encoder.bytes(name.as_deref().unwrap_or_default().as_bytes());
    }
    for computation in module.computations() {
        encoder.bytes(computation.name().as_bytes());
        encoder.numbers(&[computation.instructions().len(), computation.root().index()]);
        for instruction in computation.instructions() {
            let callees: Vec<_> = instruction.op.callees().map(|callee| callee.index()).collect();
            encoder.bytes(instruction.name.as_bytes()).bytes(&instruction.canonical_bytes()).numbers(&callees);
            encoder.numbers(&indices(&instruction.operands)).numbers(&indices(instruction.control_predecessors()));
            encoder.number(instruction.annotations.is_some().into());
            if let Some(annotations) = &instruction.annotations {
                let Metadata { op_type, op_name, source_file, source_line, stack_frame_id } = &annotations.metadata;
                encoder.bytes(op_type.as_bytes()).bytes(op_name.as_bytes()).bytes(source_file.as_bytes());
                encoder.numbers(&[*source_line as usize, *stack_frame_id as usize]);
            }
        }
    }
    encoder.finish()
}
