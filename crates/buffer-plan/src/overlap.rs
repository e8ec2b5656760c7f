//! Overlaps asynchronous steps, which are collectives, with steps that do not depend on them.
//!
//! The scheduler starts such a step early, and puts off its readers while it is [`InFlight`]. Once the order is fixed,
//! [`place_awaits`] finds the last step that may run before it must have ended. That step counts as a user of its input
//! and of its output, so the memory of neither is given to another value in between.

use rustc_hash::FxHashMap;

use crate::{Dataflow, Step, StepKind, ValueId};

/// A network is slower than memory. So a reader is put off until other steps have touched this many times the bytes
/// that it waits for. Putting it off for good would keep the inputs of all collectives alive at once.
const TOUCHED_BYTES_PER_BYTE: usize = 8;
/// Even the smallest message takes some microseconds, in which a step could touch about this much.
const LATENCY_BYTES: usize = 64 << 10;

/// The most asynchronous steps that are unfinished at once, each of which keeps its input alive.
const MAX_UNFINISHED: usize = 4;

/// The outputs of the asynchronous steps that have probably not ended, each with the bytes that other steps must still
/// touch to hide it.
#[derive(Default)]
pub(crate) struct InFlight(Vec<(ValueId, usize)>);

impl InFlight {
    pub(crate) fn contains(&self, value: ValueId) -> bool {
        self.0.iter().any(|&(output, _)| output == value)
    }

    /// Notes that `step` comes next, and returns the values that are then no longer in flight.
    pub(crate) fn advance<T>(&mut self, dataflow: &Dataflow, step: &Step<T>) -> Vec<ValueId> {
        if self.0.is_empty() && !step.is_asynchronous {
            return Vec::new();
        }
        let sizes = step.uses().chain(step.written()).map(|value| dataflow.size_bytes(value));
        let touched_bytes = if step.is_asynchronous { 0 } else { sizes.fold(0, usize::saturating_add) };
        let has_arrived = |(output, left_bytes): &mut (ValueId, usize)| {
            *left_bytes = left_bytes.saturating_sub(touched_bytes);
            *left_bytes == 0 || step.uses().any(|value| value == *output)
        };
        let mut arrived: Vec<ValueId> = self.0.extract_if(.., has_arrived).map(|(output, _)| output).collect();
        if step.is_asynchronous {
            arrived.extend((self.0.len() == MAX_UNFINISHED).then(|| self.0.remove(0).0));
            let output = step.writes[0].value;
            let hiding_bytes = dataflow.size_bytes(output).saturating_mul(TOUCHED_BYTES_PER_BYTE);
            self.0.push((output, hiding_bytes.max(LATENCY_BYTES)));
        }
        arrived
    }
}

/// `replaces` maps a result of the steps' region to the value whose memory it must end up in.
pub(crate) fn place_awaits<T>(steps: &mut [Step<T>], replaces: &FxHashMap<ValueId, ValueId>) {
    for start in 0..steps.len() {
        if !steps[start].is_asynchronous {
            continue;
        }
        let (input, output, mut unfinished) = (steps[start].reads[0], steps[start].writes[0].value, 1);
        let may_overlap = |step: &&Step<T>| {
            unfinished += usize::from(step.is_asynchronous);
            // Holding on to an input that this step could overwrite would cost a copy.
            let overwrites_input = step.writes.iter().any(|write| {
                write.updates.iter().chain(&write.may_share).chain(replaces.get(&write.value)).any(|&old| old == input)
            });
            // A branch may reuse the memory of any value that its conditional uses last.
            let is_barrier =
                (step.has_side_effect && !step.is_asynchronous) || matches!(step.kind, StepKind::Conditional { .. });
            unfinished <= MAX_UNFINISHED && !is_barrier && !overwrites_input && step.uses().all(|value| value != output)
        };
        if let count @ 1.. = steps[start + 1..].iter().take_while(may_overlap).count() {
            steps[start + count].awaits.push([input, output]);
        }
    }
}
