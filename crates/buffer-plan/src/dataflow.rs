//! A program as values, each written once, and the steps between them.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(u32);

impl ValueId {
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// A block of memory that exists for a whole execution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Home {
    Parameter(usize),
    Constant(usize),
    Result(usize),
    Temp,
}

impl Home {
    pub(crate) fn is_writable(self) -> bool {
        matches!(self, Self::Result(_) | Self::Temp)
    }
}

/// The values of a program.
#[derive(Default)]
pub struct Dataflow {
    pub(crate) sizes_bytes: Vec<usize>,
    pub(crate) inputs: Vec<(ValueId, Home)>,
}

impl Dataflow {
    pub fn add_value(&mut self, size_bytes: usize) -> ValueId {
        self.sizes_bytes.push(size_bytes);
        ValueId(self.sizes_bytes.len() as u32 - 1)
    }

    /// A value that is in `home` from the start. A donated argument starts in the result that it aliases.
    pub fn add_input(&mut self, size_bytes: usize, home: Home) -> ValueId {
        let value = self.add_value(size_bytes);
        self.inputs.push((value, home));
        value
    }

    pub(crate) fn size_bytes(&self, value: ValueId) -> usize {
        self.sizes_bytes[value.index()]
    }
}

#[derive(Clone, Debug)]
pub struct Write {
    pub value: ValueId,
    /// The value that this memory must hold when the step begins.
    pub updates: Option<ValueId>,
    /// Values that the step reads, of the same size, and still reads correctly if this overwrites them.
    pub may_share: SmallVec<[ValueId; 2]>,
}

impl Write {
    pub fn new(value: ValueId, updates: Option<ValueId>) -> Self {
        Self { value, updates, may_share: SmallVec::new() }
    }
}

/// Steps that may also use the values of the regions around them.
pub struct Region<T> {
    pub steps: Vec<Step<T>>,
    pub results: Vec<ValueId>,
}

pub struct Step<T> {
    /// For messages and profiles.
    pub name: Arc<str>,
    /// The caller's own number for it. A copy that the plan adds has none.
    pub origin: Option<usize>,
    pub kind: StepKind<T>,
    /// Without repeats. For a loop or a conditional, the outer values that it uses.
    pub(crate) reads: Vec<ValueId>,
    pub(crate) writes: Vec<Write>,
    /// Such steps keep their order among themselves.
    pub(crate) has_side_effect: bool,
    /// Whether it may go on while later steps run, as a collective does.
    pub(crate) is_asynchronous: bool,
    /// The input and the output of each asynchronous step that ends only after this one.
    pub(crate) awaits: Vec<[ValueId; 2]>,
}

pub enum StepKind<T> {
    Operation(T),
    Copy {
        from: ValueId,
        to: ValueId,
    },
    /// The condition's one result is its answer; the body's are the next values of the variables.
    Loop {
        variables: Vec<ValueId>,
        condition: Region<T>,
        body: Region<T>,
        /// How often the body runs, if that is known and the condition does nothing else.
        trips: Option<u64>,
        /// Whether the trips may run at the same time. The last variable then counts them from zero.
        is_parallel: bool,
    },
    Conditional {
        selector: ValueId,
        branches: Vec<Region<T>>,
    },
}

impl<T> Step<T> {
    fn new(name: Arc<str>, kind: StepKind<T>, reads: Vec<ValueId>, writes: Vec<Write>, has_side_effect: bool) -> Self {
        Self { name, origin: None, kind, reads, writes, has_side_effect, is_asynchronous: false, awaits: Vec::new() }
    }

    pub fn operation(
        name: Arc<str>,
        payload: T,
        mut reads: Vec<ValueId>,
        writes: Vec<Write>,
        has_side_effect: bool,
    ) -> Self {
        reads.sort_unstable();
        reads.dedup();
        Self::new(name, StepKind::Operation(payload), reads, writes, has_side_effect)
    }

    /// Each of `writes` is the final value of a variable, and updates its initial value.
    pub fn repeat(
        name: Arc<str>,
        variables: Vec<ValueId>,
        [condition, body]: [Region<T>; 2],
        trips: Option<u64>,
        writes: Vec<Write>,
    ) -> Self {
        let (reads, has_side_effect) = outer_uses([&condition, &body], &variables, Vec::new());
        let trips = trips.filter(|_| condition.steps.iter().all(|step| !step.has_side_effect));
        let kind = StepKind::Loop { variables, condition, body, trips, is_parallel: false };
        Self::new(name, kind, reads, writes, has_side_effect)
    }

    pub fn conditional(name: Arc<str>, selector: ValueId, branches: Vec<Region<T>>, results: &[ValueId]) -> Self {
        let (reads, has_side_effect) = outer_uses(&branches, &[], vec![selector]);
        let writes = results.iter().map(|&value| Write::new(value, None)).collect();
        Self::new(name, StepKind::Conditional { selector, branches }, reads, writes, has_side_effect)
    }

    pub(crate) fn copy(from: ValueId, to: ValueId) -> Self {
        Self::new("copy".into(), StepKind::Copy { from, to }, vec![from], vec![Write::new(to, None)], false)
    }

    /// Lets an operation go on while later steps run. It must have a side effect, one input and one new output.
    pub fn make_asynchronous(&mut self) {
        assert!(self.has_side_effect && self.reads.len() == 1 && self.writes.len() == 1, "it is a collective");
        self.is_asynchronous = true;
    }

    /// Notes that the trips of a loop may run at the same time. The plan still gives them memory for one at a time.
    pub fn make_parallel(&mut self) {
        let StepKind::Loop { is_parallel, .. } = &mut self.kind else { panic!("only a loop has trips") };
        *is_parallel = true;
    }

    pub fn is_asynchronous(&self) -> bool {
        self.is_asynchronous
    }

    /// The outputs of the asynchronous steps that must be waited for after this step. One that no step awaits ends before
    /// the next step starts.
    pub fn awaited(&self) -> impl Iterator<Item = ValueId> {
        self.awaits.iter().map(|&[_, output]| output)
    }

    pub fn reads(&self) -> &[ValueId] {
        &self.reads
    }

    pub fn written(&self) -> impl Iterator<Item = ValueId> {
        self.writes.iter().map(|write| write.value)
    }

    /// Every value that must exist when the step begins, possibly more than once.
    pub(crate) fn uses(&self) -> impl Iterator<Item = ValueId> {
        let updated = self.writes.iter().filter_map(|write| write.updates);
        self.reads.iter().chain(self.awaits.as_flattened()).copied().chain(updated)
    }

    pub fn regions(&self) -> Vec<&Region<T>> {
        match &self.kind {
            StepKind::Operation(_) | StepKind::Copy { .. } => Vec::new(),
            StepKind::Loop { condition, body, .. } => vec![condition, body],
            StepKind::Conditional { branches, .. } => branches.iter().collect(),
        }
    }
}

fn outer_uses<'r, T: 'r>(
    regions: impl IntoIterator<Item = &'r Region<T>>,
    variables: &[ValueId],
    mut uses: Vec<ValueId>,
) -> (Vec<ValueId>, bool) {
    let (mut inner, mut has_side_effect): (FxHashSet<ValueId>, _) = (variables.iter().copied().collect(), false);
    for region in regions {
        inner.extend(region.steps.iter().flat_map(Step::written));
        uses.extend(region.steps.iter().flat_map(Step::uses).chain(region.results.iter().copied()));
        has_side_effect |= region.steps.iter().any(|step| step.has_side_effect);
    }
    uses.retain(|value| !inner.contains(value));
    uses.sort_unstable();
    uses.dedup();
    (uses, has_side_effect)
}
