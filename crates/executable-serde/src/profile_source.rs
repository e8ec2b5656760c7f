//! What a profile needs to know of a program. It is cheap to keep, and decoded only for a profile.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use executable::{DebugInfo, Signature, ThunkOrigin, ThunkSummary, TracedProgram};
use fingerprint::ExecutableFingerprint;
use gpu_runtime::program::GpuOp;
use hlo_ir::{Computation, ComputationId, ElementType, InstrId, Instruction, Module, Op, Operands, Shape};
use runtime_core::{Thunk, ThunkKind, all_thunks};

use crate::debug_info::{decode, encode, read_module};
use crate::error::{ReadError, malformed};
use crate::packed::Packed;
use crate::{Build, Program};

#[derive(Clone)]
pub(crate) enum Origins {
    Compiled(Arc<DebugInfo>),
    Stored(Packed),
    /// The input module, for an executable that was saved without debug information.
    Input(Packed),
}

impl Origins {
    pub(crate) fn encoded(&self) -> Option<Packed> {
        match self {
            Self::Compiled(info) => Some(Packed::plain(encode(&with_unique_names(info)))),
            Self::Stored(encoded) => Some(encoded.clone()),
            Self::Input(_) => None,
        }
    }
}

pub struct ProfileSource {
    origins: Origins,
    thunks: Vec<ThunkSummary>,
    temp_bytes: usize,
}

impl ProfileSource {
    pub(crate) fn new(Build { program, .. }: &Build, origins: Origins) -> Self {
        Self { origins, thunks: summaries(program), temp_bytes: program.temp_bytes() }
    }

    /// The signature and the fingerprint are the program's.
    pub fn decode(
        &self,
        signature: &Signature,
        fingerprint: ExecutableFingerprint,
    ) -> Result<TracedProgram, ReadError> {
        let debug_info = match &self.origins {
            Origins::Compiled(info) => DebugInfo::clone(info),
            Origins::Stored(encoded) => decode(&encoded.contents()?, signature)?,
            Origins::Input(input) => by_names(input.contents()?, signature, &self.thunks)?,
        };
        if debug_info.thunks.len() != self.thunks.len() {
            return Err(malformed("its debug information differs from its thunks"));
        }
        let [a, b, c, d, ..] = *fingerprint.as_bytes();
        Ok(TracedProgram {
            debug_info: with_unique_names(&with_copies(debug_info, &self.thunks)),
            has_exact_origins: !matches!(self.origins, Origins::Input(_)),
            thunks: self.thunks.clone(),
            temp_bytes: self.temp_bytes,
            // XProf takes zero for no program.
            id: u32::from_le_bytes([a, b, c, d]).max(1),
        })
    }
}

/// The copies that the buffer plan adds have no instruction, but a profile needs one. This adds a computation that
/// nothing calls, with one `copy` instruction for each size.
fn with_copies(mut info: DebugInfo, thunks: &[ThunkSummary]) -> DebugInfo {
    let (config, mut computations, entry) = info.module.into_parts();
    let (mut instructions, mut of_size) = (Vec::new(), HashMap::new());
    for (origin, thunk) in info.thunks.iter_mut().zip(thunks).filter(|(origin, _)| origin.instructions.is_empty()) {
        let Some(size_bytes) = thunk.copied_bytes else { continue };
        let mut push = |name: &str, op, operands| {
            let shape = Shape::array(ElementType::U8, &[size_bytes]);
            instructions.push(Instruction { name: name.into(), op, operands, shape, annotations: None });
            InstrId::new(instructions.len() - 1)
        };
        let number = of_size.len();
        let copy = of_size.entry(size_bytes).or_insert_with(|| {
            let original = push("original", Op::Parameter { number }, Operands::new());
            push("copy", Op::Copy, Operands::from_slice(&[original]))
        });
        origin.instructions.push((ComputationId::new(computations.len()), *copy));
    }
    if let Some(last) = instructions.len().checked_sub(1) {
        computations.push(Computation::new("added_copies".into(), instructions, InstrId::new(last)));
    }
    DebugInfo { module: Module::new(config, computations, entry), ..info }
}

/// The passes may give several instructions one name. Among those, the first that a thunk computes keeps the name, and
/// the others are renamed.
fn with_unique_names(info: &DebugInfo) -> DebugInfo {
    let running = info.thunks.iter().flat_map(|thunk| thunk.instructions.iter().copied());
    DebugInfo {
        module: info.module.with_unique_names(running),
        thunks: info.thunks.clone(),
        buffers: info.buffers.clone(),
    }
}

/// Guesses each thunk's origin: the instruction of the input module that has the thunk's name.
fn by_names(input: Bytes, signature: &Signature, thunks: &[ThunkSummary]) -> Result<DebugInfo, ReadError> {
    let module = read_module(input, signature)?;
    let mut places = HashMap::new();
    for (index, computation) in module.computations().iter().enumerate() {
        places.extend(computation.iter().map(|(id, named)| (&*named.name, (ComputationId::new(index), id))));
    }
    let origin = |thunk: &ThunkSummary| ThunkOrigin {
        instructions: places.get(thunk.name.as_str()).copied().into_iter().collect(),
        is_partial: false,
    };
    let thunks = thunks.iter().map(origin).collect();
    Ok(DebugInfo { module, thunks, buffers: Vec::new() })
}

/// Summarizes the leaf thunks, in order.
fn summaries(program: &Program) -> Vec<ThunkSummary> {
    match program {
        Program::Cpu(program) => leaf_summaries(&program.thunks, |_| None),
        Program::Gpu(program) => leaf_summaries(&program.thunks, |op| match op {
            GpuOp::Kernel(launch) => Some([launch.blocks, launch.threads_per_block]),
            _ => None,
        }),
    }
}

fn leaf_summaries<Op>(thunks: &[Thunk<Op>], launch_of: fn(&Op) -> Option<[u32; 2]>) -> Vec<ThunkSummary> {
    let summary = |Thunk { name, kind }: &Thunk<Op>| ThunkSummary {
        name: name.clone(),
        copied_bytes: if let ThunkKind::Copy { to, .. } = kind { Some(to.size_bytes) } else { None },
        launch: if let ThunkKind::Op(op) = kind { launch_of(op) } else { None },
    };
    all_thunks(thunks).filter(|thunk| thunk.kind.is_leaf()).map(summary).collect()
}
