//! Orders steps so that memory is freed early, and so that a value is read before it is overwritten in place.
//! [`overlap`](crate::overlap) has the rules for asynchronous steps.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::overlap::{self, InFlight};
use crate::{Dataflow, Home, Region, Step, StepKind, ValueId};

/// Among steps of one urgency the program's own order stands.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    FreesMemory,
    Ordinary,
    /// It would wait for an asynchronous step that has had little time.
    Waits,
    /// Running it now would force a copy of a value that other steps still read.
    Overwrites,
}

pub(crate) fn schedule<T>(dataflow: &Dataflow, main: &mut Region<T>) {
    let donated = dataflow.inputs.iter().filter_map(|&(value, home)| match home {
        Home::Result(result) => Some((main.results[result], value)),
        _ => None,
    });
    let replaces = donated.collect();
    schedule_region(dataflow, main, &replaces);
}

/// `replaces` maps a result of the region to the value whose memory it must end up in.
fn schedule_region<T>(dataflow: &Dataflow, region: &mut Region<T>, replaces: &FxHashMap<ValueId, ValueId>) {
    for step in &mut region.steps {
        match &mut step.kind {
            StepKind::Loop { variables, condition, body, .. } => {
                schedule_region(dataflow, condition, &FxHashMap::default());
                let replaces = body.results.iter().copied().zip(variables.iter().copied()).collect();
                schedule_region(dataflow, body, &replaces);
            }
            StepKind::Conditional { branches, .. } => {
                branches.iter_mut().for_each(|branch| schedule_region(dataflow, branch, &FxHashMap::default()));
            }
            StepKind::Operation(_) | StepKind::Copy { .. } => {}
        }
    }
    let order = Scheduler::new(dataflow, region, replaces).order();
    let mut steps: Vec<Option<Step<T>>> = std::mem::take(&mut region.steps).into_iter().map(Some).collect();
    region.steps = order.into_iter().filter_map(|index| steps[index].take()).collect();
    overlap::place_awaits(&mut region.steps, replaces);
}

struct Scheduler<'r, T> {
    dataflow: &'r Dataflow,
    steps: &'r [Step<T>],
    replaces: &'r FxHashMap<ValueId, ValueId>,
    results: FxHashSet<ValueId>,
    writer: FxHashMap<ValueId, usize>,
    /// For each value, the steps that use it and have not been scheduled.
    readers: FxHashMap<ValueId, BTreeSet<usize>>,
    ready: BTreeSet<(Urgency, usize)>,
    urgency_of_ready: Vec<Option<Urgency>>,
    /// Side effects keep their order, so at most one asynchronous step is ready. It is not among `ready`.
    ready_to_start: Option<usize>,
    /// The last asynchronous step that was started ahead of its place in the program.
    started_early: Option<usize>,
    in_flight: InFlight,
}

impl<'r, T> Scheduler<'r, T> {
    fn new(dataflow: &'r Dataflow, region: &'r Region<T>, replaces: &'r FxHashMap<ValueId, ValueId>) -> Self {
        let (mut writer, mut readers) = (FxHashMap::default(), FxHashMap::<_, BTreeSet<_>>::default());
        for (index, step) in region.steps.iter().enumerate() {
            writer.extend(step.written().map(|value| (value, index)));
            for value in step.uses() {
                readers.entry(value).or_default().insert(index);
            }
        }
        let (steps, results) = (&region.steps[..], region.results.iter().copied().collect());
        Self {
            dataflow,
            steps,
            replaces,
            results,
            writer,
            readers,
            ready: BTreeSet::new(),
            urgency_of_ready: vec![None; steps.len()],
            ready_to_start: None,
            started_early: None,
            in_flight: InFlight::default(),
        }
    }

    fn order(mut self) -> Vec<usize> {
        let (mut successors, mut waiting_for) = (vec![Vec::new(); self.steps.len()], vec![0; self.steps.len()]);
        let mut last_side_effect = None;
        for (index, step) in self.steps.iter().enumerate() {
            let earlier_effect = step.has_side_effect.then(|| last_side_effect.replace(index)).flatten();
            for predecessor in step.uses().filter_map(|value| self.writer.get(&value).copied()).chain(earlier_effect) {
                successors[predecessor].push(index);
                waiting_for[index] += 1;
            }
        }
        (0..self.steps.len()).filter(|&index| waiting_for[index] == 0).for_each(|index| self.rank(index));
        let mut order = Vec::with_capacity(self.steps.len());
        while let Some(index) = self.next_start().or_else(|| Some(self.ready.pop_first()?.1)) {
            order.push(index);
            self.urgency_of_ready[index] = None;
            for arrived in self.in_flight.advance(self.dataflow, &self.steps[index]) {
                let readers = self.readers.get(&arrived).into_iter().flatten().copied();
                let ready: Vec<usize> = readers.filter(|&reader| self.urgency_of_ready[reader].is_some()).collect();
                ready.into_iter().for_each(|reader| self.rank(reader));
            }
            for value in self.steps[index].uses() {
                let readers = self.readers.get_mut(&value).expect("every use is listed");
                let last = (readers.remove(&index) && readers.len() <= 1).then(|| readers.first().copied());
                // The one reader left may now free the value, and whatever replaces it may now be written.
                if let Some(last) = last.flatten().filter(|&last| self.urgency_of_ready[last].is_some()) {
                    self.rank(last);
                }
            }
            for &successor in &successors[index] {
                waiting_for[successor] -= 1;
                if waiting_for[successor] == 0 {
                    self.rank(successor);
                }
            }
        }
        order
    }

    /// An asynchronous step starts as soon as it can, but only one at a time runs ahead of its place in the program.
    /// Otherwise a model would gather the weights of all its layers at the start.
    fn next_start(&mut self) -> Option<usize> {
        let index = self.ready_to_start?;
        let urgencies = [Urgency::FreesMemory, Urgency::Ordinary, Urgency::Waits];
        let first_of = |urgency| Some(self.ready.range((urgency, 0)..=(urgency, usize::MAX)).next()?.1);
        let position = urgencies.into_iter().filter_map(first_of).min().unwrap_or(usize::MAX);
        if position < index {
            if self.started_early.is_some_and(|earlier| position < earlier) {
                return None;
            }
            self.started_early = Some(index);
        }
        self.ready_to_start.take()
    }

    fn rank(&mut self, index: usize) {
        let step = &self.steps[index];
        if step.is_asynchronous {
            self.ready_to_start = Some(index);
            return;
        }
        let is_read_by_others = |value: &ValueId| {
            self.readers.get(value).is_some_and(|readers| readers.iter().any(|&other| other != index))
        };
        let mut overwritten =
            step.writes.iter().flat_map(|write| write.updates.iter().chain(self.replaces.get(&write.value)));
        let bytes = |values: &mut dyn Iterator<Item = ValueId>| {
            let temporary = values.filter(|value| !self.results.contains(value));
            temporary.map(|value| self.dataflow.size_bytes(value)).fold(0, usize::saturating_add)
        };
        let freed =
            bytes(&mut step.uses().filter(|value| self.writer.contains_key(value) && !is_read_by_others(value)));
        let urgency = match overwritten.any(is_read_by_others) {
            true => Urgency::Overwrites,
            false if step.uses().any(|value| self.in_flight.contains(value)) => Urgency::Waits,
            false if freed > 0 && freed >= bytes(&mut step.written()) => Urgency::FreesMemory,
            false => Urgency::Ordinary,
        };
        if let Some(old) = self.urgency_of_ready[index].replace(urgency) {
            self.ready.remove(&(old, index));
        }
        self.ready.insert((urgency, index));
    }
}
