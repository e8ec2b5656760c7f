//! Turns planned steps into thunks. The control flow and the copies are the same on every platform.

use std::fmt::Debug;
use std::slice;

use buffer_plan::{Placement, Region, Step, StepKind, ValueId};
use runtime_core::{KernelCall, Slice, Thunk, ThunkKind};
use rustc_hash::FxHashMap;

use crate::Origins;
use crate::lower::slice_of;

/// How a platform turns its own steps into leaf thunks.
pub trait ThunkEmitter {
    /// The payload of the platform's steps.
    type Work;
    type Op;

    /// Whether a loop with a known number of trips becomes [`ThunkKind::Repeat`] instead of testing its condition.
    const REPEATS_COUNTED_LOOPS: bool;

    /// Returns the thunks of one step, in order.
    fn operation(&mut self, work: &Self::Work, placement: &Placement) -> Vec<ThunkKind<Self::Op>>;

    /// May turn the first few of `steps`, loops included, into a single operation. Returns how many it took.
    fn merge_leading(&mut self, _steps: &[Step<Self::Work>], _placement: &Placement) -> Option<(usize, Self::Op)> {
        None
    }
}

/// Returns the thunks for `steps`, and records in `origins` which instructions each leaf computes.
pub fn emit_thunks<E: ThunkEmitter>(
    steps: &[Step<E::Work>],
    placement: &Placement,
    emitter: &mut E,
    origins: &mut Origins,
) -> Vec<Thunk<E::Op>> {
    let (mut thunks, mut overlaps) = (Vec::new(), Overlaps::default());
    // A merged run must not reach past a step after which a collective is awaited.
    for mut steps in steps.split_inclusive(|step| step.awaited().next().is_some()) {
        let last = steps.last();
        while !steps.is_empty() {
            let count = emit_leading(steps, placement, emitter, origins, &mut thunks);
            overlaps.note_start(&steps[0], &thunks);
            steps = &steps[count..];
        }
        last.into_iter().flat_map(Step::awaited).for_each(|output| overlaps.note_end(output, &mut thunks));
    }
    thunks
}

/// For the output of each collective, the position of its thunk.
#[derive(Default)]
struct Overlaps(FxHashMap<ValueId, usize>);

impl Overlaps {
    fn note_start<W, Op>(&mut self, step: &Step<W>, thunks: &[Thunk<Op>]) {
        if step.is_asynchronous() {
            self.0.extend(step.written().map(|output| (output, thunks.len() - 1)));
        }
    }

    fn note_end<Op>(&mut self, output: ValueId, thunks: &mut [Thunk<Op>]) {
        let (position, last) = (self.0[&output], thunks.len() - 1);
        if let ThunkKind::Collective(collective) = &mut thunks[position].kind {
            collective.overlapped_thunks = last - position;
        }
    }
}

/// Adds the thunks of the first step, or of the first few if they merge. Returns how many steps that took.
fn emit_leading<E: ThunkEmitter>(
    steps: &[Step<E::Work>],
    placement: &Placement,
    emitter: &mut E,
    origins: &mut Origins,
    thunks: &mut Vec<Thunk<E::Op>>,
) -> usize {
    let step = &steps[0];
    if let Some((count, op)) = emitter.merge_leading(steps, placement) {
        let last = &steps[count - 1].name;
        let name = if *last == step.name { last.to_string() } else { format!("{}..{last}", step.name) };
        thunks.push(Thunk { name, kind: op.into() });
        origins.add_thunks(&steps[..count], 1);
        return count;
    }
    let mut inner = |region: &Region<E::Work>| emit_thunks(&region.steps, placement, emitter, origins);
    let kinds = match &step.kind {
        StepKind::Operation(work) => emitter.operation(work, placement),
        StepKind::Copy { from, .. } if placement.of(*from).size_bytes == 0 => Vec::new(),
        StepKind::Copy { from, to } => {
            vec![ThunkKind::Copy { from: slice_of(placement, *from), to: slice_of(placement, *to) }]
        }
        StepKind::Loop { body, trips: Some(trips), .. } if E::REPEATS_COUNTED_LOOPS => {
            vec![ThunkKind::Repeat { trips: *trips, body: inner(body) }]
        }
        StepKind::Loop { condition, body, .. } => vec![ThunkKind::While {
            condition: inner(condition),
            predicate: slice_of(placement, condition.results[0]),
            body: inner(body),
        }],
        StepKind::Conditional { selector, branches } => vec![ThunkKind::Conditional {
            index: slice_of(placement, *selector),
            branches: branches.iter().map(inner).collect(),
        }],
    };
    if step.regions().is_empty() {
        origins.add_thunks(slice::from_ref(step), kinds.len());
    }
    thunks.extend(kinds.into_iter().map(|kind| Thunk { name: step.name.to_string(), kind }));
    1
}

/// One line for each thunk, for `--xla_dump_to`. `describe_op` gives the text of the platform's own operations.
pub fn describe_thunks<Op: Debug>(thunks: &[Thunk<Op>], describe_op: fn(&Op) -> String) -> String {
    let mut text = String::new();
    describe_into(&mut text, thunks, 0, describe_op);
    text
}

fn describe_into<Op: Debug>(text: &mut String, thunks: &[Thunk<Op>], depth: usize, describe_op: fn(&Op) -> String) {
    for Thunk { name, kind } in thunks {
        let what = match kind {
            ThunkKind::Op(op) => describe_op(op),
            ThunkKind::Copy { from, to } => {
                format!("copy {} -> {}", describe_slices(&[*from]), describe_slices(&[*to]))
            }
            ThunkKind::While { .. } => "while".to_owned(),
            ThunkKind::Repeat { trips, .. } => format!("repeat {trips} times"),
            ThunkKind::Conditional { .. } => "conditional".to_owned(),
            other => format!("{other:?}"),
        };
        *text += &format!("{:1$}{name}: {what}\n", "", 2 * depth);
        match kind {
            ThunkKind::While { condition, body, .. } => {
                describe_into(text, condition, depth + 2, describe_op);
                describe_into(text, body, depth + 1, describe_op);
            }
            ThunkKind::Repeat { body, .. } => describe_into(text, body, depth + 1, describe_op),
            ThunkKind::Conditional { branches, .. } => {
                for (number, branch) in branches.iter().enumerate() {
                    *text += &format!("{:1$}branch {number}\n", "", 2 * depth + 2);
                    describe_into(text, branch, depth + 2, describe_op);
                }
            }
            _ => {}
        }
    }
}

/// A kernel call as a dump of thunks shows it.
pub fn describe_call(KernelCall { kernel, reads, writes, .. }: &KernelCall) -> String {
    format!("kernel{kernel}({}) -> {}", describe_slices(reads), describe_slices(writes))
}

fn describe_slices(slices: &[Slice]) -> String {
    let one = |slice: &Slice| format!("{:?}+{}:{}", slice.allocation, slice.offset_bytes, slice.size_bytes);
    slices.iter().map(one).collect::<Vec<_>>().join(" ")
}
