//! The validator, which turns thunks into the bound form that can run.

use std::collections::BTreeMap;
use std::sync::Arc;

use executable::{DeviceId, Exchange};

use crate::{
    Access, Binder, Collective, Invalid, InvalidThunk, MAX_NESTING, Outputs, Place, Slice, Thunk, ThunkKind,
    all_thunks, invalid, require, require_disjoint,
};

/// A thunk whose slices have been checked. `Op` is the bound form of a platform's own operations.
#[derive(Clone)]
pub struct BoundThunk<Op> {
    pub kind: BoundKind<Op>,
    pub label: Arc<Label>,
}

/// The variants mean what those of [`ThunkKind`] do. The tag is a plain byte, which the walker decodes fastest.
#[derive(Clone)]
#[repr(u8)]
pub enum BoundKind<Op> {
    Op(Op),
    Copy {
        from: Place,
        to: Place,
        size_bytes: usize,
    },
    Collective(Box<BoundCollective>),
    /// Waits for the overlapped collective that has the same label. The validator adds this after the last thunk that
    /// the collective overlaps.
    Await,
    DeviceId {
        id: DeviceId,
        num_partitions: usize,
        output: Place,
    },
    RngState {
        output: Place,
    },
    While {
        condition: Box<[BoundThunk<Op>]>,
        predicate: Place,
        body: Box<[BoundThunk<Op>]>,
    },
    Repeat {
        trips: u64,
        body: Box<[BoundThunk<Op>]>,
    },
    /// There is at least one branch.
    Conditional {
        index: Place,
        branches: Box<[Box<[BoundThunk<Op>]>]>,
    },
}

/// An exchange whose groups fit the sizes of its input and output, which do not overlap.
#[derive(Clone)]
pub struct BoundCollective {
    pub exchange: Exchange,
    pub input: Place,
    pub input_bytes: usize,
    pub output: Place,
    pub output_bytes: usize,
    /// Whether an [`Await`](BoundKind::Await) for it follows in its sequence.
    pub is_overlapped: bool,
}

/// What errors, observers and profiles say about a thunk. An ordinary execution never reads it.
pub struct Label {
    pub name: String,
    /// The thunk's position among the program's leaf thunks, which identifies it to a tracer. Loops and conditionals
    /// have no number.
    pub leaf_number: Option<usize>,
    /// Where the thunk writes, with the sizes in bytes.
    pub outputs: Box<[(Place, usize)]>,
}

/// Validates thunks at every depth.
///
/// `bind_op` validates one of the platform's own operations, given the name of its thunk. It returns `None` for an
/// operation that has nothing to do, which is then left out.
pub fn bind_thunks<'a, Op: Outputs, Bound, K: Copy, E: From<InvalidThunk>>(
    thunks: &[Thunk<Op>],
    binder: &mut Binder<'a, K>,
    bind_op: impl FnMut(&str, &Op, &mut Binder<'a, K>) -> Result<Option<Bound>, E>,
) -> Result<Box<[BoundThunk<Bound>]>, E> {
    Validator { binder, bind_op, leaf_count: 0 }.sequence(thunks, 0)
}

struct Validator<'v, 'a, K, F> {
    binder: &'v mut Binder<'a, K>,
    bind_op: F,
    leaf_count: usize,
}

type Sequence<Op> = Box<[BoundThunk<Op>]>;

impl<'a, K: Copy, F> Validator<'_, 'a, K, F> {
    fn sequence<Op: Outputs, Bound, E>(&mut self, thunks: &[Thunk<Op>], nesting: usize) -> Result<Sequence<Bound>, E>
    where
        F: FnMut(&str, &Op, &mut Binder<'a, K>) -> Result<Option<Bound>, E>,
        E: From<InvalidThunk>,
    {
        let mut bound = Vec::with_capacity(thunks.len());
        // The labels of the overlapped collectives, by the position of the last thunk that they overlap.
        let mut awaited: BTreeMap<usize, Vec<Arc<Label>>> = BTreeMap::new();
        for (position, thunk) in thunks.iter().enumerate() {
            if nesting > MAX_NESTING {
                let reason = invalid!("it is inside more than {MAX_NESTING} loops and conditionals");
                return Err(reason.of_thunk(&thunk.name).into());
            }
            let nested = match &thunk.kind {
                ThunkKind::While { condition, body, .. } => vec![condition, body],
                ThunkKind::Repeat { body, .. } => vec![body],
                ThunkKind::Conditional { branches, .. } => branches.iter().collect(),
                _ => Vec::new(),
            };
            let mut inner = Vec::with_capacity(nested.len());
            for thunks in nested {
                inner.push(self.sequence(thunks, nesting + 1)?);
            }
            self.add(thunk, inner, &mut bound)?;
            if let ThunkKind::Collective(collective) = &thunk.kind
                && let (count @ 1.., Some(start)) = (collective.overlapped_thunks, bound.last())
            {
                check_overlap(collective, &thunks[position + 1..]).map_err(|reason| reason.of_thunk(&thunk.name))?;
                awaited.entry(position + count).or_default().push(Arc::clone(&start.label));
            }
            let labels = awaited.remove(&position).into_iter().flatten();
            bound.extend(labels.map(|label| BoundThunk { kind: BoundKind::Await, label }));
        }
        Ok(bound.into())
    }

    /// Adds a thunk whose `inner` sequences are bound. It is not inlined, so that the recursion's frames stay small.
    #[inline(never)]
    fn add<Op: Outputs, Bound, E>(
        &mut self,
        Thunk { name, kind }: &Thunk<Op>,
        inner: Vec<Sequence<Bound>>,
        bound: &mut Vec<BoundThunk<Bound>>,
    ) -> Result<(), E>
    where
        F: FnMut(&str, &Op, &mut Binder<'a, K>) -> Result<Option<Bound>, E>,
        E: From<InvalidThunk>,
    {
        let locate = |reason: Invalid| reason.of_thunk(name);
        let leaf_number = kind.is_leaf().then_some(self.leaf_count);
        self.leaf_count += usize::from(kind.is_leaf());
        let bound_kind = match kind {
            ThunkKind::Op(op) => (self.bind_op)(name, op, self.binder)?.map(BoundKind::Op),
            _ => bind_shared(kind, inner, self.binder).map_err(locate)?,
        };
        let Some(bound_kind) = bound_kind else { return Ok(()) };
        let output = |slice: Slice| Ok((self.binder.slice(slice, Access::Write)?, slice.size_bytes));
        let outputs = outputs(kind).into_iter().map(output).collect::<Result<_, _>>().map_err(locate)?;
        bound
            .push(BoundThunk { kind: bound_kind, label: Arc::new(Label { name: name.clone(), leaf_number, outputs }) });
        Ok(())
    }
}

/// Binds one of the thunks that every platform has. Returns `None` if it has nothing to do.
fn bind_shared<Op, Bound, K: Copy>(
    kind: &ThunkKind<Op>,
    mut inner: Vec<Sequence<Bound>>,
    binder: &Binder<'_, K>,
) -> Result<Option<BoundKind<Bound>>, Invalid> {
    Ok(Some(match *kind {
        ThunkKind::Op(_) => unreachable!("the platform binds its own operations"),
        ThunkKind::Copy { from, to } => {
            let size_bytes = to.size_bytes;
            require!(from.size_bytes == size_bytes, "it copies {} bytes to {size_bytes}", from.size_bytes);
            require_disjoint(&[from], &[to])?;
            let (from, to) = (binder.slice(from, Access::Read)?, binder.slice(to, Access::Write)?);
            return Ok((size_bytes > 0).then_some(BoundKind::Copy { from, to, size_bytes }));
        }
        ThunkKind::Collective(ref collective) => BoundKind::Collective(bind_collective(collective, binder)?.into()),
        ThunkKind::DeviceId { id, output } => BoundKind::DeviceId {
            id,
            num_partitions: binder.signature().num_partitions(),
            output: binder.array(output, Access::Write, 1, size_of::<u32>())?,
        },
        ThunkKind::RngState { output } => {
            BoundKind::RngState { output: binder.array(output, Access::Write, 2, size_of::<u64>())? }
        }
        ThunkKind::While { predicate, .. } => BoundKind::While {
            predicate: binder.array(predicate, Access::Read, 1, 1)?,
            body: inner.remove(1),
            condition: inner.remove(0),
        },
        ThunkKind::Repeat { .. } if inner[0].is_empty() => return Ok(None),
        ThunkKind::Repeat { trips, .. } => BoundKind::Repeat { trips, body: inner.remove(0) },
        ThunkKind::Conditional { index, .. } => {
            require!(!inner.is_empty(), "it has no branch");
            let index = binder.array(index, Access::Read, 1, size_of::<i32>())?;
            BoundKind::Conditional { index, branches: inner.into() }
        }
    }))
}

fn bind_collective<K: Copy>(collective: &Collective, binder: &Binder<'_, K>) -> Result<BoundCollective, Invalid> {
    let &Collective { ref exchange, input, output, overlapped_thunks } = collective;
    exchange.validate(binder.signature().device_count(), input.size_bytes, output.size_bytes).map_err(Invalid)?;
    require_disjoint(&[input], &[output])?;
    Ok(BoundCollective {
        exchange: exchange.clone(),
        input: binder.slice(input, Access::Read)?,
        input_bytes: input.size_bytes,
        output: binder.slice(output, Access::Write)?,
        output_bytes: output.size_bytes,
        is_overlapped: overlapped_thunks > 0,
    })
}

/// Checks the thunks that run during a collective, as far as their slices tell. Those of a platform's own operations
/// do not, since a kernel of several merged steps is given whole allocations.
fn check_overlap<Op>(collective: &Collective, following: &[Thunk<Op>]) -> Result<(), Invalid> {
    let &Collective { input, output, overlapped_thunks, .. } = collective;
    require!(overlapped_thunks <= following.len(), "it overlaps {overlapped_thunks} of {} thunks", following.len());
    for thunk in all_thunks(&following[..overlapped_thunks]) {
        let (from, to) = match &thunk.kind {
            &ThunkKind::Copy { from, to } => (from, to),
            ThunkKind::Collective(other) => (other.input, other.output),
            _ => continue,
        };
        require_disjoint(&[input, from], &[output, to])?;
    }
    Ok(())
}

fn outputs<Op: Outputs>(kind: &ThunkKind<Op>) -> Vec<Slice> {
    match kind {
        ThunkKind::Op(op) => op.outputs(),
        ThunkKind::Copy { to: output, .. } | ThunkKind::DeviceId { output, .. } | ThunkKind::RngState { output } => {
            vec![*output]
        }
        ThunkKind::Collective(collective) => vec![collective.output],
        ThunkKind::While { .. } | ThunkKind::Repeat { .. } | ThunkKind::Conditional { .. } => Vec::new(),
    }
}
