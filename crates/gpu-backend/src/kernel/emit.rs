//! The values, loads and stores of a formula, given where the thread is.

use hlo_indexing::{Atom, Index, Variable, VariableSet};
use hlo_ir::ElementType;
use kernel_ir::elemental::storage_scalar;
use kernel_ir::formula::{Expression, Formula, NodeId, NodeValues, Store};
use kernel_ir::{Binary, Builder, Cast, Element, Predicate, Scalar, Type, Value};

use super::loops::Team;
use super::{MAX_ACCESS_BYTES, argument, both, count, digits, index_type, only_if, stored};

/// A variable that has a value.
#[derive(Clone, Copy)]
pub(super) struct Active<'b> {
    variable: Variable,
    /// In the first lane.
    value: Value<'b>,
    /// How many consecutive values the thread takes at once.
    lanes: u32,
}

pub(super) struct Emitter<'b, 'f> {
    pub(super) builder: &'b Builder,
    pub(super) formula: &'f Formula,
    alignments_bytes: &'f [usize],
    /// How many arguments of the kernel come before the formula's.
    pub(super) first_argument: usize,
    pub(super) index_type: Scalar,
    active: Vec<Active<'b>>,
    pub(super) values: NodeValues<'b, 'f>,
    /// The threads that share the next loop. There is none inside a loop.
    pub(super) team: Option<Team<'b>>,
    /// The variable that counts the segments of the long reduction, if it has any.
    pub(super) segment: Option<Variable>,
    /// The variables along which a thread takes several elements at once.
    pub(super) vectorized: VariableSet,
    /// False in a thread that only repeats the last position, so that it reaches every barrier.
    pub(super) is_inside: Option<Value<'b>>,
}

impl<'b, 'f> Emitter<'b, 'f> {
    pub(super) fn new(builder: &'b Builder, formula: &'f Formula, alignments_bytes: &'f [usize]) -> Self {
        let nests = formula.reductions.iter().map(|reduction| &reduction.variables).chain([&formula.variables]);
        let sizes = formula.nodes.iter().filter_map(|node| match node.expression {
            Expression::InRange { size, .. } => Some(size),
            _ => None,
        });
        let largest =
            nests.map(|nest| count(nest)).chain(sizes).chain(formula.extents.iter().copied()).fold(1, i64::max);
        Self {
            builder,
            formula,
            alignments_bytes,
            first_argument: 0,
            index_type: if formula.indices().all(Index::is_small) { index_type(largest) } else { Scalar::I64 },
            active: Vec::new(),
            values: NodeValues::new(builder, formula),
            team: None,
            segment: None,
            vectorized: VariableSet::default(),
            is_inside: None,
        }
    }

    pub(super) fn number(&self, number: i64) -> Value<'b> {
        self.builder.constant(self.index_type, number as u64)
    }

    /// Emits `body` at one `position` among those of `variables`, of which the last moves by `lanes` at a time.
    pub(super) fn at<T>(
        &mut self,
        variables: &[Variable],
        position: Value<'b>,
        lanes: u32,
        body: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let lanes_of = |at: usize| if at + 1 == variables.len() { lanes } else { 1 };
        let radices: Vec<i64> =
            variables.iter().enumerate().map(|(at, variable)| variable.extent / i64::from(lanes_of(at))).collect();
        for (at, digit) in digits(position, &radices).into_iter().enumerate() {
            let lanes = lanes_of(at);
            let value = if lanes == 1 { digit } else { digit * i64::from(lanes) };
            self.active.push(Active { variable: variables[at], value, lanes });
        }
        let result = body(self);
        self.active.truncate(self.active.len() - variables.len());
        variables.iter().for_each(|&variable| self.values.forget(variable));
        result
    }

    /// Emits whatever `roots` need that the variables so far allow.
    pub(super) fn hoist(&mut self, roots: &[NodeId]) {
        let bound =
            self.active.iter().fold(VariableSet::default(), |all, active| all | VariableSet::of(&[active.variable]));
        for id in self.values.ready(roots, bound, |_| None) {
            if !self.values.is_known(id) {
                let element = self.node(id);
                self.values.set(id, element);
            }
        }
    }

    fn node(&mut self, id: NodeId) -> Element<'b> {
        let (node, element_type) = (&self.formula[id], self.formula[id].element_type);
        match &node.expression {
            Expression::Constant(bits) => Element::constant(self.builder, element_type, *bits),
            Expression::Index(index) => {
                Element::from_register(element_type, self.index(index).cast(Cast::Signed, storage_scalar(element_type)))
            }
            Expression::InRange { index, size } => {
                Element::from_register(element_type, self.index(index).compare(Predicate::LtUnsigned, *size))
            }
            Expression::Load { argument, index } => self.load(*argument, index, element_type),
            Expression::Apply { op, operands } => self.values.apply(id, op, operands),
            Expression::Reduced { reduction, .. } => {
                self.reduce(*reduction, node.variables);
                self.values.get(id)
            }
            Expression::Input(_) => unreachable!("only scalar functions have inputs"),
        }
    }

    /// A vector if it depends on a variable that has lanes.
    pub(super) fn index(&self, index: &Index) -> Value<'b> {
        self.index_with(index, |active| match active.lanes {
            1 => active.value,
            lanes => active.value + self.builder.lane_index(Type { scalar: self.index_type, lanes }),
        })
    }

    fn index_with(&self, index: &Index, value_of: impl Fn(&Active<'b>) -> Value<'b> + Copy) -> Value<'b> {
        let depth = |atom: &Atom| self.active.iter().rposition(|active| atom.variables().contains(active.variable));
        // Outer variables come first, so that partial sums can leave the loops.
        let mut terms: Vec<_> = index.terms().iter().collect();
        terms.sort_by_key(|(atom, _)| depth(atom));
        let term = |(atom, coefficient): &(Atom, i64)| {
            let value = match atom {
                Atom::Variable(variable) => {
                    value_of(self.active.iter().find(|active| active.variable == *variable).expect("it has a value"))
                }
                Atom::Symbol { key, max, .. } => self.values.clamped(NodeId(*key), *max, self.index_type),
                Atom::Div(dividend, divisor) => {
                    self.index_with(dividend, value_of).binary(Binary::DivideUnsigned, *divisor)
                }
                Atom::Mod(dividend, divisor) => {
                    self.index_with(dividend, value_of).binary(Binary::RemainderUnsigned, *divisor)
                }
            };
            if *coefficient == 1 { value } else { value * *coefficient }
        };
        let constant = (index.constant() != 0).then(|| self.number(index.constant()));
        terms.into_iter().map(term).chain(constant).reduce(|sum, term| sum + term).unwrap_or_else(|| self.number(0))
    }

    /// Where an access is, and its lanes: one index if it can be one aligned instruction, else one for each lane.
    fn access(&self, number: usize, index: &Index, element_type: ElementType) -> (Value<'b>, u32) {
        let vector = self.active.iter().find(|active| active.lanes > 1 && index.variables().contains(active.variable));
        let Some(&Active { variable, lanes, .. }) = vector else { return (self.index(index), 1) };
        let is_multiple = |(atom, coefficient): &(Atom, i64)| {
            *atom == Atom::Variable(variable) || coefficient % i64::from(lanes) == 0
        };
        let is_whole = index.stride_along(variable) == Some(1)
            && index.is_within(self.formula.extents[number])
            && index.terms().iter().all(is_multiple)
            && index.constant() % i64::from(lanes) == 0
            && self.alignments_bytes[number] >= MAX_ACCESS_BYTES.min(lanes as usize * element_type.size_bytes());
        (if is_whole { self.index_with(index, |active| active.value) } else { self.index(index) }, lanes)
    }

    pub(super) fn load(&self, number: usize, index: &Index, element_type: ElementType) -> Element<'b> {
        let ((mut offset, lanes), extent) = (self.access(number, index, element_type), self.formula.extents[number]);
        if !index.is_within(extent) {
            offset = offset.compare(Predicate::LtUnsigned, extent).select(offset, 0);
        }
        let ty = Type { lanes, ..stored(element_type) };
        let load = || self.builder.load(ty, argument(self.first_argument + number), offset, None);
        // A thread that repeats a position must not read what that position's own thread overwrites.
        let loaded = match self.is_inside.filter(|_| self.may_be_overwritten(index)) {
            Some(is_inside) => {
                self.builder.replace_when(is_inside, self.builder.constant(ty.scalar, 0).splat(lanes), load)
            }
            None => load(),
        };
        Element::from_stored(element_type, loaded)
    }

    /// Whether an operand that is read at `index` could share its memory with a result.
    pub(super) fn may_be_overwritten(&self, index: &Index) -> bool {
        self.formula.stores.iter().any(|store| store.index == *index)
    }

    pub(super) fn store(&self, store: &Store, element: Element<'b>) {
        let (offset, lanes) = self.access(store.argument, &store.index, element.element_type());
        self.builder.store(element.stored().splat(lanes), argument(self.first_argument + store.argument), offset, None);
    }

    /// Emits the results, once every variable has a value. One that lacks a variable is written where that is zero.
    pub(super) fn store_results(&mut self, is_inside: Option<Value<'b>>) {
        self.is_inside = is_inside;
        self.hoist(&self.formula.roots());
        for alike in self.formula.stores.chunk_by(|a, b| a.index.variables() == b.index.variables()) {
            let lacking = self.active.iter().filter(|active| !alike[0].index.variables().contains(active.variable));
            let condition = lacking.map(|active| Some(active.value.eq(0))).fold(is_inside, both);
            only_if(self.builder, condition, || {
                alike.iter().for_each(|store| self.store(store, self.values.get(store.value)))
            });
        }
    }
}
