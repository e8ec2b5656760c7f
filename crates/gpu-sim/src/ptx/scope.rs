//! The names of a kernel that is being read, and the rows that they stand for.

use rustc_hash::FxHashMap;

use super::{ModuleVariable, ModuleVariables, Opcode, decode};
use crate::fault::PtxError;
use crate::kernel::{Action, Kernel, MicroOp, Preset, RowId, Space, Variable, WARP_SIZE};
use crate::machine::variable_address;

/// Takes the results that nothing reads, and stands for operands that an instruction does not have.
pub(super) const SINK: RowId = 0;
/// The carry flag.
pub(super) const CARRY: RowId = 1;
/// Holds a value between the steps of one instruction.
pub(super) const SCRATCH: RowId = 2;

pub(super) struct Statement<'a> {
    pub line: u32,
    /// Whether the predicate is negated, and its name.
    pub guard: Option<(bool, &'a str)>,
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

pub(super) enum Operand<'a> {
    Name(&'a str),
    Number(u64),
    Address(&'a str, u64),
    Vector(Vec<Operand<'a>>),
    /// A result and a predicate: `d|p`.
    Both(&'a str, &'a str),
}

pub(super) struct Scope<'a, 'm> {
    pub kernel: Kernel,
    pub parameters: FxHashMap<&'a str, usize>,
    /// The prefixes and counts of declarations like `%r<8>`.
    pub register_families: FxHashMap<&'a str, u64>,
    pub labels: FxHashMap<&'a str, usize>,
    pub target_lists: FxHashMap<&'a str, Vec<&'a str>>,
    /// Branch steps, and the names of their targets.
    pub branches: Vec<(usize, &'a str)>,
    module_variables: &'m ModuleVariables<'a>,
    variable_addresses: FxHashMap<&'a str, u64>,
    registers: FxHashMap<&'a str, RowId>,
    presets: FxHashMap<Preset, RowId>,
    /// The name that the current instruction could not resolve.
    unknown_name: Option<&'a str>,
}

impl<'a, 'm> Scope<'a, 'm> {
    pub(super) fn new(name: &str, module_variables: &'m ModuleVariables<'a>) -> Self {
        Self {
            kernel: Kernel { name: name.into(), row_count: SCRATCH + 1, ..Kernel::default() },
            parameters: FxHashMap::default(),
            register_families: FxHashMap::default(),
            labels: FxHashMap::default(),
            target_lists: FxHashMap::default(),
            branches: Vec::new(),
            module_variables,
            variable_addresses: FxHashMap::default(),
            registers: FxHashMap::default(),
            presets: FxHashMap::default(),
            unknown_name: None,
        }
    }

    pub(super) fn declare_register(&mut self, name: &'a str) -> RowId {
        let row = self.kernel.row_count;
        self.kernel.row_count += 1;
        self.registers.insert(name, row);
        row
    }

    pub(super) fn declare_variable(&mut self, name: &'a str, space: Space, variable: Variable) -> u64 {
        let variables = if space == Space::Shared { &mut self.kernel.shared } else { &mut self.kernel.local };
        let address = variable_address(variables.len(), variable);
        variables.push(variable);
        self.variable_addresses.insert(name, address);
        address
    }

    pub(super) fn preset(&mut self, preset: Preset) -> RowId {
        let kernel = &mut self.kernel;
        *self.presets.entry(preset).or_insert_with(|| {
            kernel.presets.push((kernel.row_count, preset));
            kernel.row_count += 1;
            kernel.row_count - 1
        })
    }

    pub(super) fn register(&mut self, name: &'a str) -> Option<RowId> {
        if name == "_" {
            return Some(SINK);
        }
        if let Some(&row) = self.registers.get(name) {
            return Some(row);
        }
        let prefix = name.trim_end_matches(|last: char| last.is_ascii_digit());
        match (self.register_families.get(prefix), name[prefix.len()..].parse::<u64>()) {
            (Some(&count), Ok(number)) if number < count => Some(self.declare_register(name)),
            _ => {
                self.unknown_name = Some(name);
                None
            }
        }
    }

    pub(super) fn result(&mut self, operand: &Operand<'a>) -> Option<RowId> {
        let Operand::Name(name) = operand else { return None };
        self.register(name)
    }

    pub(super) fn value(&mut self, operand: &Operand<'a>) -> Option<RowId> {
        match *operand {
            Operand::Name(name) => self.named_value(name),
            Operand::Number(value) => Some(self.preset(Preset::Constant(value))),
            _ => None,
        }
    }

    pub(super) fn named_value(&mut self, name: &'a str) -> Option<RowId> {
        let preset = match name {
            "%tid.x" => Preset::Thread,
            "%ctaid.x" => Preset::Block,
            "%ntid.x" => Preset::BlockSize,
            "%nctaid.x" => Preset::GridSize,
            "%laneid" => Preset::Lane,
            "%tid.y" | "%tid.z" | "%ctaid.y" | "%ctaid.z" => Preset::Constant(0),
            "%ntid.y" | "%ntid.z" | "%nctaid.y" | "%nctaid.z" => Preset::Constant(1),
            "WARP_SZ" => Preset::Constant(WARP_SIZE as u64),
            _ if let Some(&index) = self.parameters.get(name) => Preset::Constant(8 * index as u64),
            _ => match (self.variable_addresses.get(name).copied(), self.module_variables.get(name).copied()) {
                (Some(address), _) => Preset::Constant(address),
                (None, Some(ModuleVariable::Table(index))) => Preset::TableAddress(index),
                // A kernel has room only for those of the module's shared variables that it uses.
                (None, Some(ModuleVariable::Shared(variable))) => {
                    Preset::Constant(self.declare_variable(name, Space::Shared, variable))
                }
                (None, None) => return self.register(name),
            },
        };
        Some(self.preset(preset))
    }

    /// Adds a step to the current instruction.
    pub(super) fn push(&mut self, action: Action) {
        self.kernel.steps.push(MicroOp { action, guard: None, line: 0, starts_instruction: false });
    }

    pub(super) fn add(&mut self, statement: &Statement<'a>) -> Result<(), PtxError> {
        self.try_add(statement).ok_or_else(|| PtxError {
            line: statement.line,
            message: match self.unknown_name {
                Some(name) => format!("unknown name `{name}`"),
                None => format!("unknown instruction `{}`, or wrong operands for it", statement.opcode),
            },
        })
    }

    fn try_add(&mut self, statement: &Statement<'a>) -> Option<()> {
        let guard = match statement.guard {
            Some((is_negated, name)) => Some((self.register(name)?, is_negated)),
            None => None,
        };
        let first = self.kernel.steps.len();
        let mut opcode = Opcode::new(statement.opcode);
        decode::instruction(self, &mut opcode, &statement.operands)?;
        for (index, step) in self.kernel.steps[first..].iter_mut().enumerate() {
            step.guard = guard;
            step.line = statement.line;
            step.starts_instruction = index == 0;
        }
        opcode.is_understood().then_some(())
    }

    /// Ends the kernel and resolves its branches.
    pub(super) fn finish(&mut self, line: u32) -> Result<(), PtxError> {
        self.kernel.steps.push(MicroOp { action: Action::Exit, guard: None, line, starts_instruction: false });
        for &(index, name) in &self.branches {
            let step = &mut self.kernel.steps[index];
            let line = step.line;
            let unknown = |label: &str| PtxError { line, message: format!("unknown label `{label}`") };
            let resolve = |label: &str| self.labels.get(label).copied().ok_or_else(|| unknown(label));
            if let Action::IndexedBranch { targets, .. } = &mut step.action {
                let labels = self.target_lists.get(name).ok_or_else(|| unknown(name))?;
                *targets = labels.iter().copied().map(resolve).collect::<Result<_, _>>()?;
            } else {
                step.action = Action::Branch(resolve(name)?);
            }
        }
        Ok(())
    }
}
