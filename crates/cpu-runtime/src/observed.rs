//! Runs steps under an observer or a tracer. This is a loop of its own, so that other executions pay nothing for it.

use std::{ptr, slice};

use executable::{Communicator, ExecuteError, ExecuteOptions, Observer, ThreadRole, Tracer};
use rustc_hash::FxHashMap;

use crate::addresses::Addresses;
use crate::program::{Allocation, Slice, Thunk, ThunkKind, all_thunks};
use crate::steps::{self, Step};
use crate::team::{Pointer, Team};

pub(crate) struct ObservedRun<'a> {
    pub(crate) observer: Option<&'a dyn Observer>,
    pub(crate) tracing: Option<Tracing<'a>>,
    pub(crate) options: &'a ExecuteOptions,
    pub(crate) communicator: Option<&'a dyn Communicator>,
    pub(crate) addresses: Addresses<'a>,
    pub(crate) temp: Pointer,
    pub(crate) results: &'a [Pointer],
}

pub(crate) struct Tracing<'a> {
    tracer: &'a dyn Tracer,
    /// What the tracer calls each thunk.
    numbers: FxHashMap<*const Thunk, usize>,
}

impl<'a> Tracing<'a> {
    pub(crate) fn new(tracer: &'a dyn Tracer, thunks: &[Thunk]) -> Self {
        let innermost = all_thunks(thunks).filter(|thunk| !thunk.kind.has_inner_thunks());
        Self { tracer, numbers: innermost.map(ptr::from_ref).zip(0..).collect() }
    }
}

impl<'a> ObservedRun<'a> {
    /// # Safety
    /// As for [`steps::run`]. `steps` were built from `thunks`, and the pointers are those of the table.
    pub(crate) unsafe fn run(
        &self,
        thunks: &[Thunk],
        steps: &[Step],
        team: &mut Team<'a>,
    ) -> Result<(), Box<ExecuteError>> {
        let thunks = thunks.iter().filter(|thunk| !matches!(thunk.kind, ThunkKind::Kernel { items: 0, .. }));
        for (thunk, step) in thunks.zip(steps) {
            if let Some(observer) = self.observer {
                observer.start(&thunk.name);
            }
            // SAFETY: the builder checked the bounds, alignment and overlap of each slice.
            unsafe {
                match (&thunk.kind, step) {
                    (
                        ThunkKind::While { condition, body, .. },
                        Step::While { condition: test, predicate, body: trip },
                    ) => loop {
                        self.run(condition, test, team)?;
                        if *self.addresses.get(*predicate).0 == 0 {
                            break;
                        }
                        self.run(body, trip, team)?;
                    },
                    (ThunkKind::Conditional { branches, .. }, Step::Conditional { index, branches: built }) => {
                        let taken = (*self.addresses.get(*index).at::<u32>(0) as usize).min(built.len() - 1);
                        self.run(&branches[taken], &built[taken], team)?;
                    }
                    _ => {
                        team.traced =
                            self.tracing.as_ref().map(|with| (with.tracer, with.numbers[&ptr::from_ref(thunk)]));
                        team.traced.inspect(|(tracer, _)| tracer.begin(ThreadRole::Driver));
                        steps::run(slice::from_ref(step), self.addresses, self.options, self.communicator, team)?;
                        team.traced.inspect(|&(tracer, number)| tracer.end(number));
                    }
                }
            }
            let Some(observer) = self.observer else { continue };
            let written = if observer.wants_outputs() { outputs(&thunk.kind) } else { Vec::new() };
            let bytes = |place: Slice| {
                let start = match place.allocation {
                    _ if place.size_bytes == 0 => return &[][..],
                    Allocation::Result(index) => self.results[index],
                    _ => self.temp,
                };
                // SAFETY: a slice that is written lies within a result or the temporary memory, and no step is running.
                unsafe { slice::from_raw_parts(start.at::<u8>(place.offset_bytes), place.size_bytes) }
            };
            observer.finish(&thunk.name, &written.into_iter().map(bytes).collect::<Vec<_>>());
        }
        Ok(())
    }
}

fn outputs(kind: &ThunkKind) -> Vec<Slice> {
    match kind {
        ThunkKind::Kernel { call, .. } => call.writes.clone(),
        ThunkKind::Copy { to: output, .. } | ThunkKind::DeviceId { output, .. } | ThunkKind::RngState { output } => {
            vec![*output]
        }
        ThunkKind::Contraction(gemm) => {
            let further = gemm.epilogue.iter().flat_map(|call| &call.writes).filter(|&&write| write != gemm.output);
            [&gemm.output].into_iter().chain(further).copied().collect()
        }
        ThunkKind::Sort(sort) => sort.outputs.iter().map(|output| output.slice).collect(),
        ThunkKind::TopK(top_k) => vec![top_k.values, top_k.indices],
        ThunkKind::Fft(fft) => vec![fft.output],
        ThunkKind::CustomCall(call) => call.results.iter().map(|result| result.1).collect(),
        ThunkKind::Collective(collective) => vec![collective.output],
        ThunkKind::While { .. } | ThunkKind::Conditional { .. } => Vec::new(),
    }
}
