//! Thunks, gathered by the instructions that they compute.

use std::cmp::Reverse;
use std::time::Duration;

use executable::{InstructionRef, ThunkOrigin, ThunkSummary, TracedProgram};
use indexmap::IndexMap;

use crate::Counter;
use crate::cost::{self, Cost};
use crate::profile::ThunkTotals;

/// An instruction of the optimized module, or a few that run as one. Its figures are sums over all its executions on
/// all devices of the process.
#[derive(Clone, Debug)]
pub struct OpProfile {
    name: String,
    source_name: Option<String>,
    /// `file:line` in the user's program.
    pub(crate) source_line: Option<String>,
    /// The op's main instruction, if the executable records it.
    pub(crate) instruction: Option<InstructionRef>,
    /// The names of the other instructions.
    pub(crate) companions: Vec<String>,
    /// The cost of one execution of the op.
    pub(crate) cost: Cost,
    executions: u64,
    time: Duration,
    counts: Vec<(Counter, Option<u64>)>,
}

impl OpProfile {
    fn new(program: &TracedProgram, thunk: &ThunkSummary, origin: &ThunkOrigin, counters: &[Counter]) -> Self {
        let module = &program.debug_info.module;
        let instructions = origin.instructions.iter().map(|&(computation, id)| &module[computation][id]);
        let mut names = instructions.clone().map(|instruction| instruction.name.to_string());
        let mut metadata = instructions.filter_map(|instruction| Some(&instruction.annotations.as_ref()?.metadata));
        let metadata = metadata.find(|metadata| !metadata.op_name.is_empty() || !metadata.source_file.is_empty());
        let located = metadata.filter(|metadata| !metadata.source_file.is_empty());
        let source_line = located.map(|metadata| format!("{}:{}", metadata.source_file, metadata.source_line));
        let op_name = metadata.map(|metadata| metadata.op_name.clone()).filter(|name| !name.is_empty());
        Self {
            name: names.next().unwrap_or_else(|| thunk.name.clone()),
            source_name: op_name.or_else(|| source_line.clone()),
            source_line,
            instruction: origin.instructions.first().copied(),
            companions: names.collect(),
            cost: match program.has_exact_origins && !origin.instructions.is_empty() {
                true => cost::of_op(module, &origin.instructions),
                false => Cost::UNKNOWN,
            },
            executions: 0,
            time: Duration::ZERO,
            counts: counters.iter().map(|&counter| (counter, Some(0))).collect(),
        }
    }

    /// The name of the instruction.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The `op_name` that the framework gave it, such as `jit(f)/dot_general`.
    pub fn source_name(&self) -> Option<&str> {
        self.source_name.as_deref()
    }

    /// How often it ran. A loop that is compiled to one function is one op, and counts once.
    pub fn executions(&self) -> u64 {
        self.executions
    }

    /// Wall-clock time.
    pub fn time(&self) -> Duration {
        self.time
    }

    /// Floating-point operations, where shapes tell them.
    pub fn flops(&self) -> Option<f64> {
        self.cost.flops.map(|flops| flops * self.executions as f64)
    }

    /// The bytes that it has to read and write, where shapes tell them.
    pub fn bytes(&self) -> Option<f64> {
        self.cost.bytes.map(|bytes| bytes * self.executions as f64)
    }

    /// Summed over all threads. `None` unless the counter was read in every execution.
    pub fn count(&self, counter: Counter) -> Option<u64> {
        self.counts.iter().find(|(read, _)| *read == counter)?.1
    }
}

/// Returns the ops that ran, the slowest first, and the position of each thunk's op.
pub(crate) fn of_thunks(
    program: &TracedProgram,
    totals: &[Vec<ThunkTotals>],
    counters: &[Counter],
) -> (Vec<OpProfile>, Vec<Option<usize>>) {
    let key = |thunk: usize| {
        let (summary, origin) = (&program.thunks[thunk], &program.debug_info.thunks[thunk]);
        (&origin.instructions, origin.instructions.is_empty().then_some(&summary.name))
    };
    let mut ops = IndexMap::new();
    for (thunk, total) in totals.iter().flat_map(|totals| totals.iter().enumerate()).filter(|(_, total)| total.runs > 0)
    {
        let (summary, origin) = (&program.thunks[thunk], &program.debug_info.thunks[thunk]);
        let op = ops.entry(key(thunk)).or_insert_with(|| OpProfile::new(program, summary, origin, counters));
        op.executions += if origin.is_partial { 0 } else { total.runs };
        op.time += Duration::from_nanos(total.duration_ns);
        for ((_, sum), count) in op.counts.iter_mut().zip(&total.counts) {
            *sum = sum.zip(*count).map(|(sum, count)| sum + count);
        }
    }
    ops.sort_by_key(|_, op| Reverse(op.time));
    let op_of_thunk = (0..program.thunks.len()).map(|thunk| ops.get_index_of(&key(thunk))).collect();
    (ops.into_values().collect(), op_of_thunk)
}
