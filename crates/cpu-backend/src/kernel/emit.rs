//! Emits the loops of a formula. Each value is computed in the outermost loop in which all its variables are defined.

use hlo_indexing::{Variable, VariableSet};
use hlo_ir::Op;
use kernel_ir::elemental::register_scalar;
use kernel_ir::formula::{Expression, Formula, NodeId, NodeValues, Store};
use kernel_ir::{Binary, Bound, Builder, Element, Pointer, Type, Value};

use super::plan::LoopPlan;
use super::staging::Staged;
use super::{Calling, Vectors, interior};

/// The greatest number of lanes that a staged value can have.
const MAX_LANES: usize = 256;

/// A loop that is being emitted.
#[derive(Clone, Copy)]
pub(super) struct Active<'b> {
    pub(super) variable: Variable,
    /// The variable's value in the first lane.
    pub(super) value: Value<'b>,
    pub(super) lanes: u32,
    /// Whether a partial last iteration is emitted separately, so that this loop needs no masks.
    pub(super) is_whole: bool,
}

pub(super) struct Emitter<'b, 'f> {
    pub(super) builder: &'b Builder,
    pub(super) formula: &'f Formula,
    pub(super) plan: &'f LoopPlan,
    pub(super) vectors: Vectors,
    pub(super) pointers: &'f [Pointer],
    /// The loops that are open, outermost first.
    pub(super) active: Vec<Active<'b>>,
    pub(super) values: NodeValues<'b, 'f>,
    /// Whether the loop that is being emitted runs only where all of the plan's interior tests hold.
    pub(super) is_interior: bool,
    /// A row of zeros, from which windows [read their padding](super::interior).
    pub(super) zeros: Option<Pointer>,
    /// The memory for each of the plan's staged values.
    rows: Vec<Pointer>,
    /// The memory for the columns of each of the plan's row blocks.
    pub(super) block_memory: Vec<Pointer>,
}

impl<'b, 'f> Emitter<'b, 'f> {
    pub(super) fn new(
        builder: &'b Builder,
        formula: &'f Formula,
        plan: &'f LoopPlan,
        vectors: Vectors,
        pointers: &'f [Pointer],
    ) -> Self {
        // A row has room for the lanes past its end, so that it needs no masks.
        let row = |staged: &Staged| {
            let length = formula.variables[formula.variables.len() - 1].extent as usize + MAX_LANES;
            builder.local(length * register_scalar(formula[staged.source].element_type).bits().div_ceil(8) as usize)
        };
        let rows = plan.staged.iter().map(row).collect();
        let lanes = plan.vector.map_or(1, |vector| vector.lanes);
        Self {
            builder,
            rows,
            block_memory: plan.row_blocks.iter().map(|block| builder.local(block.local_bytes(lanes))).collect(),
            formula,
            plan,
            vectors,
            pointers,
            active: Vec::new(),
            is_interior: false,
            zeros: interior::row_of_zeros(builder, formula, plan),
            values: NodeValues::new(builder, formula),
        }
    }

    pub(super) fn emit_kernel(&mut self) {
        let (builder, plan) = (self.builder, self.plan);
        if plan.parallel_loops == 0 {
            return self.result_loops(0);
        }
        self.hoist(&self.formula.roots());
        let mut rest = builder.begin_loop(&[builder.bound(Bound::Begin)])[0];
        let (next, mut steps_outside) = (rest + 1, Vec::new());
        for (depth, &variable) in self.formula.variables[..plan.parallel_loops].iter().enumerate().rev() {
            let steps = plan.steps_of(variable);
            let step = if depth == 0 { rest } else { rest.binary(Binary::RemainderUnsigned, steps) };
            rest = if depth == 0 { rest } else { rest.binary(Binary::DivideUnsigned, steps) };
            let lanes = plan.lanes_of(variable);
            steps_outside.push(Active {
                variable,
                value: if lanes == 1 { step } else { step * i64::from(lanes) },
                lanes,
                is_whole: false,
            });
        }
        self.active.extend(steps_outside.into_iter().rev());
        self.result_loops(plan.parallel_loops);
        builder.repeat_while(next.lt(builder.bound(Bound::End)), &[next]);
    }

    /// Emits all that lies inside the `depth` outermost loops of the result.
    fn result_loops(&mut self, depth: usize) {
        let vector_step = self.active.last().copied().filter(|active| active.lanes > 1);
        vector_step.inspect(|&vector| self.read_row_blocks(vector));
        self.hoist(&self.formula.roots());
        let guard = self.formula.accumulation.as_ref().map(|accumulation| accumulation.guard);
        let guard = guard.filter(|&guard| self.belongs_at(depth, self.formula[guard].variables));
        match guard.map(|guard| self.values.get(guard).register()) {
            Some(guard) if guard.lanes() == 1 && guard.as_constant() != Some(1) => {
                self.builder.when(guard, || self.stores_and_inner_loops(depth))
            }
            _ => self.stores_and_inner_loops(depth),
        }
        vector_step.inspect(|&vector| self.write_row_blocks(vector));
    }

    /// Whether the `depth` outermost loops of the result are the fewest that give a value to all of `variables`.
    fn belongs_at(&self, depth: usize, variables: VariableSet) -> bool {
        let loops = &self.formula.variables;
        !variables.intersects(VariableSet::of(&loops[depth..]))
            && (depth == self.plan.parallel_loops || variables.contains(loops[depth - 1]))
    }

    /// Emits the loops over the result from `depth` inwards, with each store in the innermost loop that its index uses.
    fn stores_and_inner_loops(&mut self, depth: usize) {
        let formula = self.formula;
        match formula.variables.get(depth) {
            // A scatter stores in the innermost loop, even if its index does not depend on that loop, because every
            // update must be combined.
            None if formula.accumulation.is_some() => return self.accumulate(),
            _ if formula.accumulation.is_some() => {}
            _ => {
                let here = formula.stores.iter().filter(|store| self.belongs_at(depth, store.index.variables()));
                here.for_each(|store| self.store(store, self.values.get(store.value), None));
            }
        }
        let Some(&variable) = formula.variables.get(depth) else { return self.prefetch_next_row() };
        let range = match (self.plan.calling, depth) {
            (Calling::Epilogue, _) | (Calling::EpilogueByColumns, 0) => Some([Bound::ColumnBegin, Bound::ColumnEnd]),
            (Calling::EpilogueByColumns, _) => Some([Bound::Begin, Bound::End]),
            _ => None,
        };
        let range = range.map(|bounds| bounds.map(|bound| self.builder.bound(bound)));
        let emit_loop = |this: &mut Self| {
            this.repeat(variable, this.plan.lanes_of(variable), range, Vec::new(), &mut |this, nothing| {
                this.result_loops(depth + 1);
                nothing
            });
        };
        let tests = &self.plan.interior_tests;
        if depth + 1 < formula.variables.len() || tests.is_empty() {
            return emit_loop(self);
        }
        let outcomes = tests.iter().map(|&test| self.values.get(test).register());
        let is_interior = outcomes.reduce(|all, outcome| all & outcome).expect("there are tests");
        self.builder.when(!is_interior, || emit_loop(self));
        self.is_interior = true;
        self.builder.when(is_interior, || emit_loop(self));
        self.is_interior = false;
    }

    fn accumulate(&mut self) {
        let formula = self.formula;
        let Some(accumulation) = &formula.accumulation else { return };
        // A guard that is the same in every lane has been tested by a branch already.
        let mask = Some(self.values.get(accumulation.guard).register()).filter(|guard| guard.lanes() > 1);
        let load = |store: &Store| self.load(store.argument, &store.index, formula[store.value].element_type);
        let updates = formula.stores.iter().map(|store| self.values.get(store.value));
        let arguments: Vec<_> = formula.stores.iter().map(load).chain(updates).collect();
        let combined = accumulation.combiner.emit(self.builder, &arguments);
        formula.stores.iter().zip(combined).for_each(|(store, value)| self.store(store, value, mask));
    }

    /// Emits a loop over `range`, or else over the whole variable, and returns the last values of `carried`.
    pub(super) fn repeat(
        &mut self,
        variable: Variable,
        lanes: u32,
        range: Option<[Value<'b>; 2]>,
        carried: Vec<Value<'b>>,
        body: &mut dyn FnMut(&mut Self, Vec<Value<'b>>) -> Vec<Value<'b>>,
    ) -> Vec<Value<'b>> {
        let builder = self.builder;
        let runs_once = variable.extent <= lanes.into();
        let tail = variable.extent % i64::from(lanes);
        let is_whole = tail > 0 && range.is_none() && !runs_once && self.plan.peeled_loops.contains(variable);
        let whole_range = [0, if is_whole { variable.extent - tail } else { variable.extent }];
        let [begin, end] = range.filter(|_| !runs_once).unwrap_or(whole_range.map(|bound| builder.index(bound)));
        let mut state = [carried, vec![begin]].concat();
        if !runs_once {
            state = builder.begin_loop(&state);
        }
        let value = state.pop().expect("the counter is there");
        let mut step = |this: &mut Self, value, is_whole, state| {
            this.active.push(Active { variable, value, lanes, is_whole });
            let results = body(this, state);
            this.active.pop();
            this.values.forget(variable);
            results
        };
        let results = step(self, value, is_whole, state);
        if !runs_once {
            let next = value + i64::from(lanes);
            builder.repeat_while(next.lt(end), &[&results[..], &[next]].concat());
        }
        if is_whole { step(self, end, false, results) } else { results }
    }

    fn bound_variables(&self) -> VariableSet {
        self.active.iter().fold(VariableSet::default(), |all, active| all | VariableSet::of(&[active.variable]))
    }

    /// The open vectorized loop whose variable is among `variables`. A value that depends on none is a scalar.
    pub(super) fn vector_of(&self, variables: VariableSet) -> Option<Active<'b>> {
        self.active.iter().copied().find(|active| active.lanes > 1 && variables.contains(active.variable))
    }

    /// Emits the nodes that `roots` need and that depend only on the loops that are open.
    pub(super) fn hoist(&mut self, roots: &[NodeId]) {
        let staged = |id| self.plan.staged.iter().find(|staged| staged.twin == id).map(|staged| staged.reduced);
        for id in self.values.ready(roots, self.bound_variables(), staged) {
            if !self.values.is_known(id) {
                let element = self.staged_or_computed(id);
                self.values.set(id, element);
            }
        }
    }

    fn staged_or_computed(&mut self, id: NodeId) -> Element<'b> {
        let (node, plan) = (&self.formula[id], self.plan);
        let along = |this: &Self| this.vector_of(node.variables).expect("a staged value is a vector");
        if let Some(at) = plan.staged.iter().position(|staged| staged.twin == id) {
            let ty = Type { scalar: register_scalar(node.element_type), lanes: along(self).lanes };
            return Element::from_register(
                node.element_type,
                self.builder.load(ty, self.rows[at], along(self).value, None),
            );
        }
        let element = self.node(id);
        if let Some(at) = plan.staged.iter().position(|staged| staged.source == id) {
            self.builder.store(element.register().splat(along(self).lanes), self.rows[at], along(self).value, None);
        }
        element
    }

    fn node(&mut self, id: NodeId) -> Element<'b> {
        let (node, element_type) = (&self.formula[id], self.formula[id].element_type);
        match &node.expression {
            Expression::Constant(bits) => Element::constant(self.builder, element_type, *bits),
            Expression::Index(index) => Element::from_register(element_type, self.index_as(index, element_type)),
            Expression::InRange { index, size } => Element::from_register(element_type, self.in_range(index, *size)),
            Expression::Load { argument, index } => self.load(*argument, index, element_type),
            Expression::Apply { op: Op::Select, operands }
                if self.is_interior && self.plan.interior_tests.contains(&operands[0]) =>
            {
                self.values.get(operands[1])
            }
            Expression::Apply { op: Op::Select, .. } if let Some(element) = self.load_or_zeros(id) => element,
            Expression::Apply { op, operands } => self.values.apply(id, op, operands),
            Expression::Reduced { reduction, .. } => {
                self.reduce(*reduction, node.variables);
                self.values.get(id)
            }
            Expression::Input(_) => unreachable!("only scalar functions have inputs"),
        }
    }
}
