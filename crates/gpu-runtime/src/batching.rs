//! Joins consecutive commands into batches, each of which the host can launch as one graph.
//!
//! A counted loop whose body has only commands is unrolled into a batch. For example, 300 trips of two kernels become
//! four launches of a batch with 64 trips, followed by the remaining 44 trips, which join the commands after the loop.

use std::mem;
use std::sync::Arc;

use runtime_core::{BoundKind, BoundThunk, Label};

use crate::commands::{Command, CommandKind, call_count};
use crate::ops::BoundOp;

/// A batch with fewer calls is enqueued directly. Neither this nor the next constant has been tuned on hardware.
const MIN_GRAPH_CALLS: u64 = 3;
/// A counted loop is unrolled up to this many calls, so that one launch of a graph makes many trips.
const MAX_UNROLLED_CALLS: u64 = 128;

type Thunks = Box<[BoundThunk<BoundOp>]>;

/// Returns thunks that do the same as `thunks`, and the commands of each graph that they refer to.
pub(crate) fn batch(thunks: &[BoundThunk<BoundOp>]) -> (Thunks, Vec<Arc<[Command]>>) {
    let mut batcher = Batcher { graphs: Vec::new() };
    (batcher.batch(thunks), batcher.graphs)
}

/// The thunks that have been produced so far, and the commands that follow them and are not yet in a batch.
#[derive(Default)]
struct Sequence {
    thunks: Vec<BoundThunk<BoundOp>>,
    commands: Vec<Command>,
}

struct Batcher {
    graphs: Vec<Arc<[Command]>>,
}

impl Batcher {
    fn batch(&mut self, thunks: &[BoundThunk<BoundOp>]) -> Thunks {
        let sequence = self.sequence(thunks);
        self.finish(sequence)
    }

    fn sequence(&mut self, thunks: &[BoundThunk<BoundOp>]) -> Sequence {
        let mut sequence = Sequence::default();
        for BoundThunk { kind, label } in thunks {
            let kind = match *kind {
                BoundKind::Repeat { trips, ref body } => {
                    let body = self.sequence(body);
                    self.add_repeat(label, trips, body, &mut sequence);
                    continue;
                }
                BoundKind::While { ref condition, predicate, ref body } => {
                    BoundKind::While { condition: self.batch(condition), predicate, body: self.batch(body) }
                }
                BoundKind::Conditional { index, ref branches } => {
                    let mut batched = Vec::new();
                    for branch in branches {
                        batched.push(self.batch(branch));
                    }
                    BoundKind::Conditional { index, branches: batched.into() }
                }
                _ => kind.clone(),
            };
            self.add(label, kind, &mut sequence);
        }
        sequence
    }

    /// This and the next method are not inlined, so that the recursion's frames stay small.
    #[inline(never)]
    fn add(&mut self, label: &Arc<Label>, kind: BoundKind<BoundOp>, sequence: &mut Sequence) {
        let label = Arc::clone(label);
        match kind {
            BoundKind::Op(BoundOp::Command(kind)) => sequence.commands.push(Command { label, kind }),
            BoundKind::Copy { from, to, size_bytes } => {
                sequence.commands.push(Command { label, kind: CommandKind::Copy { from, to, size_bytes } })
            }
            kind => {
                self.close_batch(sequence);
                sequence.thunks.push(BoundThunk { kind, label });
            }
        }
    }

    #[inline(never)]
    fn add_repeat(&mut self, label: &Arc<Label>, trips: u64, body: Sequence, sequence: &mut Sequence) {
        if !body.thunks.is_empty() {
            let body = self.finish(body);
            return self.add(label, BoundKind::Repeat { trips, body }, sequence);
        }
        let Some(unrolled_trips) = MAX_UNROLLED_CALLS.checked_div(call_count(&body.commands)) else { return };
        let (unrolled_trips, body) = (unrolled_trips.max(1), Arc::<[Command]>::from(body.commands));
        let repeat =
            |trips| Command { label: Arc::clone(label), kind: CommandKind::Repeat { trips, body: body.clone() } };
        let mut remaining_trips = trips;
        if trips > unrolled_trips {
            let body = self.finish(Sequence { thunks: Vec::new(), commands: vec![repeat(unrolled_trips)] });
            self.add(label, BoundKind::Repeat { trips: trips / unrolled_trips, body }, sequence);
            remaining_trips %= unrolled_trips;
        }
        sequence.commands.extend((remaining_trips > 0).then(|| repeat(remaining_trips)));
    }

    fn close_batch(&mut self, sequence: &mut Sequence) {
        let commands: Arc<[Command]> = mem::take(&mut sequence.commands).into();
        let Some(label) = commands.first().map(|first| Arc::clone(&first.label)) else { return };
        let graph = (call_count(&commands) >= MIN_GRAPH_CALLS).then_some(self.graphs.len());
        self.graphs.extend(graph.map(|_| Arc::clone(&commands)));
        sequence.thunks.push(BoundThunk { kind: BoundKind::Op(BoundOp::Batch { commands, graph }), label });
    }

    fn finish(&mut self, mut sequence: Sequence) -> Thunks {
        self.close_batch(&mut sequence);
        sequence.thunks.into()
    }
}
