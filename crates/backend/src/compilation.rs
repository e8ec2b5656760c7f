//! The stages from a module to planned steps, with their times and dumps.

use std::time::{Duration, Instant};

use buffer_plan::{Placement, Reuse, Step};
use bytes::Bytes;
use executable::{DebugInfo, Signature, TargetMachineOptions};
use hlo_ir::Module;
use hlo_passes::{PIPELINE, PassOptions};

use crate::lower::{Backend, lower, trips};
use crate::{CompileError, CompileOptions, Dump, Origins};

pub struct Compiled<P> {
    pub program: P,
    pub signature: Signature,
    pub target: TargetMachineOptions,
    pub debug_info: DebugInfo,
    /// A rough bound on the instructions of one execution, if the backend has one and every loop's length is known.
    pub max_instructions: Option<u64>,
    /// The time that each stage took, in order.
    pub stages: Vec<(&'static str, Duration)>,
}

impl<P> Compiled<P> {
    pub fn map_program<Q>(self, convert: impl FnOnce(P) -> Q) -> Compiled<Q> {
        let Self { program, signature, target, debug_info, max_instructions, stages } = self;
        Compiled { program: convert(program), signature, target, debug_info, max_instructions, stages }
    }
}

pub struct Planned<W> {
    pub steps: Vec<Step<W>>,
    pub placement: Placement,
    pub constants: Vec<Bytes>,
}

pub struct Compilation<'o> {
    options: &'o CompileOptions,
    signature: Signature,
    pub dump: Dump,
    pub origins: Origins,
    /// Once the module is planned, and still without thunks.
    debug_info: Option<DebugInfo>,
    stages: Vec<(&'static str, Duration)>,
    last_lap: Instant,
}

impl<'o> Compilation<'o> {
    /// `module` has passed the verifier.
    pub fn begin(module: &Module, options: &'o CompileOptions) -> Result<Self, CompileError> {
        let (last_lap, dump) = (Instant::now(), Dump::new(options.dump_dir(), &module.config().name)?);
        dump.write("00.input.hlo", || module.to_string())?;
        let (signature, origins) = (Signature::of_module(module)?, Origins::default());
        Ok(Self { options, signature, dump, origins, debug_info: None, stages: Vec::new(), last_lap })
    }

    /// Ends a stage.
    pub fn lap(&mut self, stage: &'static str) {
        self.stages.push((stage, std::mem::replace(&mut self.last_lap, Instant::now()).elapsed()));
    }

    /// Runs the passes, lowers what they leave, and gives every value its memory.
    pub fn plan<B: Backend>(&mut self, mut module: Module, backend: &mut B) -> Result<Planned<B::Work>, CompileError> {
        let pass_options = PassOptions {
            flatten_after_fusion: self.options.flatten_after_fusion(),
            target: backend.capabilities(),
            platform_dependent_math: self.options.platform_dependent_math(),
        };
        if !self.options.simplification() {
            module = hlo_ir::isolate_instructions(module);
        }
        for (number, &(name, pass)) in PIPELINE.iter().enumerate() {
            module = pass(module, pass_options)?;
            if cfg!(debug_assertions) {
                hlo_ir::verify(&module).unwrap_or_else(|error| panic!("the {name} pass broke the module: {error}"));
            }
            self.dump.write(&format!("{:02}.after_{name}.hlo", number + 1), || module.to_string())?;
            self.lap(name);
        }
        let lowered = lower(&module, &self.signature, backend, &mut self.origins)?;
        self.lap("lower");
        let reuse = if self.options.buffer_reuse() { Reuse::Memory } else { Reuse::Nothing };
        let (steps, placement) = buffer_plan::plan(lowered.dataflow, lowered.main, reuse)?;
        let buffers = self.origins.buffers(&steps, &placement);
        self.debug_info = Some(DebugInfo { module, thunks: Vec::new(), buffers });
        self.lap("buffer_plan");
        Ok(Planned { steps, placement, constants: lowered.constants })
    }

    /// `instructions` estimates the work of running each thunk and each loop's body once.
    pub fn finish<P>(self, program: P, target: TargetMachineOptions, instructions: Option<f64>) -> Compiled<P> {
        let planned = self.debug_info.expect("a program is made from a plan");
        let debug_info = DebugInfo { thunks: self.origins.into_thunks(), ..planned };
        let max_instructions =
            instructions.and_then(|once| Some((once * trips::max_repeats(&debug_info.module)? as f64) as u64));
        Compiled { program, signature: self.signature, target, debug_info, max_instructions, stages: self.stages }
    }
}
