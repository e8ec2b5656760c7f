//! Proves a plan right by tracing which value each byte holds. It shares no reasoning with the planner.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Dataflow, Home, Location, Placement, Region, Step, StepKind, ValueId};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PlanError {
    #[error("the temporary arrays need more memory than can be addressed")]
    TooLarge,
    #[error("the buffer plan is wrong, which is a bug in Helio: {value:?} {problem}")]
    Wrong { value: ValueId, problem: &'static str },
}

pub(crate) fn check<T>(dataflow: &Dataflow, main: &Region<T>, placement: &Placement) -> Result<(), PlanError> {
    let mut memory = Memory { placement, contents: BTreeMap::new(), changes: Vec::new() };
    dataflow.inputs.iter().for_each(|&(value, _)| memory.write(value));
    memory.region(main)?;
    let is_delivered = |at: usize| placement.of(main.results[at]).home == Home::Result(at);
    (0..main.results.len()).try_for_each(|at| require(is_delivered(at), main.results[at], "is not in its result"))
}

fn require(holds: bool, value: ValueId, problem: &'static str) -> Result<(), PlanError> {
    if holds { Ok(()) } else { Err(PlanError::Wrong { value, problem }) }
}

struct Memory<'p> {
    placement: &'p Placement,
    /// The values that are intact, by where they start.
    contents: BTreeMap<(Home, usize), ValueId>,
    /// What each change replaced, so that a branch can be undone before the next.
    changes: Vec<((Home, usize), Option<ValueId>)>,
}

impl Memory<'_> {
    fn holds(&self, value: ValueId) -> bool {
        let Location { home, offset_bytes, size_bytes } = self.placement.of(value);
        size_bytes == 0 || self.contents.get(&(home, offset_bytes)) == Some(&value)
    }

    fn read(&self, values: impl IntoIterator<Item = ValueId>) -> Result<(), PlanError> {
        values.into_iter().try_for_each(|value| require(self.holds(value), value, "is overwritten before it is read"))
    }

    fn write(&mut self, value: ValueId) {
        let Location { home, offset_bytes, size_bytes } = self.placement.of(value);
        if size_bytes == 0 {
            return;
        }
        while let Some((&start, &old)) = self.contents.range((home, 0)..(home, offset_bytes + size_bytes)).next_back() {
            if start.1 + self.placement.of(old).size_bytes <= offset_bytes {
                break;
            }
            self.set(start, None);
        }
        self.set((home, offset_bytes), Some(value));
    }

    fn set(&mut self, start: (Home, usize), value: Option<ValueId>) {
        let old = self.replace(start, value);
        self.changes.push((start, old));
    }

    fn replace(&mut self, start: (Home, usize), value: Option<ValueId>) -> Option<ValueId> {
        match value {
            Some(value) => self.contents.insert(start, value),
            None => self.contents.remove(&start),
        }
    }

    fn same_place(
        &self,
        values: impl IntoIterator<Item = ValueId>,
        others: impl IntoIterator<Item = ValueId>,
    ) -> Result<(), PlanError> {
        let same =
            |(value, other)| require(self.placement.of(value) == self.placement.of(other), value, "is misplaced");
        values.into_iter().zip(others).try_for_each(same)
    }

    fn region<T>(&mut self, region: &Region<T>) -> Result<(), PlanError> {
        let mut unfinished: BTreeSet<ValueId> = region.steps.iter().flat_map(Step::awaited).collect();
        for step in &region.steps {
            for value in step.reads.iter().copied().chain(step.writes.iter().filter_map(|write| write.updates)) {
                require(!unfinished.contains(&value), value, "is read before it is awaited")?;
            }
            self.step(step)?;
            step.awaited().for_each(|value| _ = unfinished.remove(&value));
        }
        self.read(region.results.iter().copied())
    }

    fn step<T>(&mut self, step: &Step<T>) -> Result<(), PlanError> {
        self.read(step.uses())?;
        for write in &step.writes {
            let Location { home, offset_bytes, size_bytes } = self.placement.of(write.value);
            let fits = home != Home::Temp || offset_bytes + size_bytes <= self.placement.temp_bytes();
            require(home.is_writable() && fits, write.value, "is in memory that may not be written")?;
            self.same_place(write.updates, [write.value])?;
        }
        let mut must_survive: Vec<ValueId> = step.awaits.concat();
        match &step.kind {
            StepKind::Operation(_) | StepKind::Copy { .. } => {
                let is_given_up = |read: &ValueId| {
                    let is_here = |value| self.placement.of(value) == self.placement.of(*read);
                    step.writes.iter().any(|write| write.may_share.contains(read) && is_here(write.value))
                };
                must_survive.extend(step.reads.iter().filter(|read| !is_given_up(read)));
            }
            StepKind::Loop { variables, condition, body, .. } => {
                self.same_place(step.written(), variables.iter().copied())?;
                self.same_place(step.written(), body.results.iter().copied())?;
                variables.iter().for_each(|&variable| self.write(variable));
                self.region(condition)?;
                self.read(variables.iter().copied())?;
                self.region(body)?;
                // If they survive one iteration they survive all.
                must_survive.extend(&step.reads);
            }
            StepKind::Conditional { branches, .. } => {
                let mut lost = Vec::new();
                for branch in branches {
                    let mark = self.changes.len();
                    self.region(branch)?;
                    self.same_place(step.written(), branch.results.iter().copied())?;
                    for (start, old) in self.changes.split_off(mark).into_iter().rev() {
                        self.replace(start, old);
                        lost.push(start);
                    }
                }
                lost.into_iter().for_each(|start| self.set(start, None));
            }
        }
        step.written().for_each(|value| self.write(value));
        self.read(step.written().chain(must_survive))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Write;

    #[test]
    fn a_plan_that_overlaps_live_values_is_refused() {
        let mut dataflow = Dataflow::default();
        let [a, b, sum] = [(); 3].map(|()| dataflow.add_value(128));
        let step = |reads: &[ValueId], value| {
            Step::operation("step".into(), (), reads.to_vec(), vec![Write::new(value, None)], false)
        };
        let main = Region { steps: vec![step(&[], a), step(&[], b), step(&[a, b], sum)], results: vec![sum] };
        let with_b_at = |offset_bytes| {
            let at = |home, offset_bytes| Location { home, offset_bytes, size_bytes: 128 };
            let locations = vec![at(Home::Temp, 0), at(Home::Temp, offset_bytes), at(Home::Result(0), 0)];
            check(
                &dataflow,
                &main,
                &Placement { locations, buffer_numbers: Vec::new(), buffers: Vec::new(), temp_bytes: 256 },
            )
        };
        assert!(with_b_at(128).is_ok());
        assert!(matches!(with_b_at(64), Err(PlanError::Wrong { value, .. }) if value == a));
    }
}
