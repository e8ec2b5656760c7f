//! The parts of a module that run on the host, which the CPU backend compiles for the host's target.

use backend::{CompileError, CompileOptions};
use executable::Platform;
use gpu_runtime::program::HostProgram;
use hlo_ir::{Computation, ComputationId, CustomCall, InstrId, Instruction, Module, ModuleConfig, Op, Shape};
use rustc_hash::FxHashMap;

/// The target of the custom calls that stand for marked instructions while the passes run.
const STAND_IN: &str = "__helio$host";

pub(crate) struct Host<'o> {
    options: &'o CompileOptions,
    /// The computations that `marked` call.
    computations: Vec<Computation>,
    marked: Vec<Part>,
    compiled: FxHashMap<usize, usize>,
    programs: Vec<HostProgram>,
}

/// An instruction, with the shapes of its operands.
#[derive(Clone)]
struct Part {
    instruction: Instruction,
    operands: Vec<Shape>,
}

impl Part {
    fn new(instruction: &Instruction, computation: &Computation) -> Self {
        let operands = instruction.operands.iter().map(|&operand| computation[operand].shape.clone()).collect();
        Self { instruction: instruction.clone(), operands }
    }
}

/// A custom call runs on the host anyway, and the ops that only name or pass on values run nowhere.
fn is_marked(instruction: &Instruction) -> bool {
    let asks_for_host = |(key, value): &(String, String)| key == "_xla_compute_type" && value == "host";
    instruction
        .annotations
        .as_ref()
        .is_some_and(|annotations| annotations.frontend_attributes.iter().any(asks_for_host))
        && !instruction.operands.is_empty()
        && !matches!(
            instruction.op,
            Op::Tuple
                | Op::GetTupleElement { .. }
                | Op::CustomCall(_)
                | Op::CopyStart
                | Op::CopyDone
                | Op::AsyncStart { .. }
                | Op::AsyncUpdate
                | Op::AsyncDone
        )
}

/// Replaces each instruction that is marked for the host by a custom call, which no pass looks into.
pub(crate) fn outline(module: Module, options: &CompileOptions) -> Result<(Module, Host<'_>), CompileError> {
    let mut host = Host {
        options,
        computations: Vec::new(),
        marked: Vec::new(),
        compiled: FxHashMap::default(),
        programs: Vec::new(),
    };
    let instructions = || module.computations().iter().flat_map(Computation::instructions);
    if let Some(reserved) =
        instructions().find(|instruction| matches!(&instruction.op, Op::CustomCall(call) if [STAND_IN, hlo_passes::attention_call::TARGET].contains(&&*call.target)))
    {
        return Err(CompileError::unsupported(reserved));
    }
    if !instructions().any(is_marked) {
        return Ok((module, host));
    }
    // Combiners and comparators are part of the op that applies them.
    let mut is_scalar_function = vec![false; module.computations().len()];
    for (at, computation) in module.computations().iter().enumerate().rev() {
        for Instruction { op, .. } in computation.instructions() {
            let runs_steps =
                matches!(op, Op::Call { .. } | Op::While { .. } | Op::Conditional { .. } | Op::AsyncStart { .. });
            let applies_it = is_scalar_function[at] || !runs_steps;
            op.callees().for_each(|callee| is_scalar_function[callee.index()] |= applies_it);
        }
    }
    // The random state and the devices are known only within the whole module.
    let mut needs_whole: Vec<bool> = Vec::new();
    let needs_module = |op: &Op, known: &[bool]| {
        op.uses_rng_state()
            || matches!(op, Op::Collective(_) | Op::CollectiveDone(_) | Op::ReplicaId | Op::PartitionId)
            || op.callees().any(|callee| known[callee.index()])
    };
    for computation in module.computations() {
        needs_whole
            .push(computation.instructions().iter().any(|instruction| needs_module(&instruction.op, &needs_whole)));
    }
    let has_side_effect = hlo_passes::side_effects(&module);
    let (config, computations, entry) = module.into_parts();
    let mut outlined = Vec::new();
    for (computation, is_scalar_function) in computations.iter().zip(is_scalar_function) {
        let mut instructions = computation.instructions().to_vec();
        let moves = |instruction: &Instruction| {
            !is_scalar_function && is_marked(instruction) && !needs_module(&instruction.op, &needs_whole)
        };
        for instruction in instructions.iter_mut().filter(|instruction| moves(instruction)) {
            let stand_in = CustomCall {
                target: STAND_IN.to_owned(),
                backend_config: format!("{{part = {}}}", host.marked.len()).as_str().into(),
                has_side_effect: has_side_effect(&instruction.op),
                ..CustomCall::default()
            };
            host.marked.push(Part::new(instruction, computation));
            instruction.op = Op::CustomCall(Box::new(stand_in));
        }
        outlined.push(Computation::new(computation.name().clone(), instructions, computation.root()));
    }
    host.computations = computations;
    Ok((Module::new(config, outlined, entry), host))
}

impl Host<'_> {
    /// The number of the program that `call` stands for, if it is a stand-in.
    pub(crate) fn program_of(&mut self, call: &CustomCall) -> Result<Option<usize>, CompileError> {
        let Some(part) = call.backend_config.integer::<usize>("part").ok().filter(|_| call.target == STAND_IN) else {
            return Ok(None);
        };
        if !self.compiled.contains_key(&part) {
            let program = self.compile(self.marked[part].clone(), self.computations.clone())?;
            self.compiled.insert(part, program);
        }
        Ok(Some(self.compiled[&part]))
    }

    /// The number of a program that computes an instruction without callees.
    pub(crate) fn program_for(
        &mut self,
        instruction: &Instruction,
        computation: &Computation,
    ) -> Result<usize, CompileError> {
        self.compile(Part::new(instruction, computation), Vec::new())
    }

    fn compile(
        &mut self,
        Part { instruction, operands }: Part,
        mut computations: Vec<Computation>,
    ) -> Result<usize, CompileError> {
        let (name, root) = (instruction.name.clone(), InstrId::new(operands.len()));
        let parameter = |(number, shape)| Instruction {
            name: format!("operand.{number}").into(),
            op: Op::Parameter { number },
            operands: Default::default(),
            shape,
            annotations: None,
        };
        let mut instructions: Vec<Instruction> = operands.into_iter().enumerate().map(parameter).collect();
        instructions.push(Instruction {
            operands: (0..root.index()).map(InstrId::new).collect(),
            annotations: None,
            ..instruction
        });
        let entry = ComputationId::new(computations.len());
        computations.push(Computation::new(name.clone(), instructions, root));
        let module = hlo_passes::prune(Module::new(ModuleConfig::named(&format!("host_{name}")), computations, entry));
        let compiled = cpu_backend::compile(module, &self.options.clone().with_platform(Platform::Cpu))?;
        self.programs.push(HostProgram { program: compiled.program, signature: compiled.signature });
        Ok(self.programs.len() - 1)
    }

    pub(crate) fn into_programs(self) -> Vec<HostProgram> {
        self.programs
    }
}
