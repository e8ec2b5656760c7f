//! Loops that a team of threads shares, and the kernel that gives each row to a team.

use hlo_indexing::{Variable, VariableSet};
use kernel_ir::Value;
use kernel_ir::formula::{Expression, NodeId};

use super::emit::Emitter;
use super::plan::{LANES, ThreadPlan, is_worth_sharing, places};
use super::{Geometry, both, coordinates, count, digits, div_ceil, limited};

/// The threads that share a loop. Those of one block have numbers that differ only in a run of bits.
#[derive(Clone, Copy)]
pub(super) struct Team<'b> {
    pub(super) thread: Value<'b>,
    pub(super) member: Value<'b>,
    pub(super) size: i64,
    /// How far apart the members' thread numbers are.
    pub(super) stride: i64,
    pub(super) threads_per_block: i64,
}

pub(super) type Carried<'b> = Vec<Value<'b>>;

/// The body of a loop. It is told whether its position is a real one, unless all are.
pub(super) type Body<'a, 'b, 'f> =
    &'a mut dyn FnMut(&mut Emitter<'b, 'f>, Option<Value<'b>>, Carried<'b>) -> Carried<'b>;

impl<'b, 'f> Emitter<'b, 'f> {
    pub(super) fn rows(&mut self, plan: &ThreadPlan) -> Geometry {
        self.vectorized = plan.vectorized;
        let (outer, inner) = self.formula.variables.split_at(plan.row_depth);
        let ([block, thread], lanes) = (coordinates(self.builder, self.index_type), self.lanes_along(outer));
        let (size, rows_per_block) = (plan.team_size, plan.rows_per_block);
        let (row, member, stride) = if plan.is_by_column {
            let place = digits(thread, &[size, rows_per_block]);
            (place[1], place[0], rows_per_block)
        } else {
            let place = digits(thread, &[rows_per_block, size]);
            (place[0], place[1], 1)
        };
        let threads_per_block = size * rows_per_block;
        self.team =
            (size > 1 || self.segment.is_some()).then_some(Team { thread, member, size, stride, threads_per_block });
        let rows = count(outer) / i64::from(lanes);
        let blocks = div_ceil(rows, rows_per_block);
        let (row, is_inside) = limited(block * rows_per_block + row, blocks.saturating_mul(rows_per_block), rows);
        self.at(outer, row, lanes, |this| this.result_loops(inner, is_inside));
        Geometry::new(blocks, threads_per_block, self.formula.extents.len())
    }

    fn result_loops(&mut self, variables: &[Variable], is_inside: Option<Value<'b>>) {
        if let (Some(is_inside), None) = (is_inside, self.team) {
            // No barrier follows, so a thread past the end has nothing left to do.
            return self.builder.when(is_inside, || self.result_loops(variables, None));
        }
        self.is_inside = is_inside;
        // All members of a team read a row's own element, so they do that before the barrier that precedes its store.
        let is_overwritten = |id: &NodeId| matches!(&self.formula[*id].expression, Expression::Load { index, .. } if self.may_be_overwritten(index));
        self.hoist(&(0..self.formula.nodes.len() as u32).map(NodeId).filter(is_overwritten).collect::<Vec<_>>());
        self.hoist(&self.formula.roots());
        if variables.is_empty() && self.team.is_none() {
            return self.store_results(is_inside);
        }
        let (outer, inner) = self.split_at_reduction(variables);
        self.spread(outer, None, Vec::new(), &mut |this, is_real, nothing| {
            this.result_loops(inner, both(is_inside, is_real));
            nothing
        });
    }

    pub(super) fn lanes_along(&self, variables: &[Variable]) -> u32 {
        if variables.last().is_some_and(|&last| self.vectorized.contains(last)) { LANES } else { 1 }
    }

    /// The outermost variables that can be one loop without repeating a long reduction, and the others.
    fn split_at_reduction<'v>(&self, variables: &'v [Variable]) -> (&'v [Variable], &'v [Variable]) {
        let ends_at = |depth: usize, place: VariableSet| {
            place.contains(variables[depth - 1]) && !place.intersects(VariableSet::of(&variables[depth..]))
        };
        let has_reduction = |depth: &usize| {
            places(self.formula).any(|(reduction, place)| is_worth_sharing(reduction) && ends_at(*depth, place))
        };
        variables.split_at((1..variables.len()).find(has_reduction).unwrap_or(variables.len()))
    }

    /// How often each member of the team runs the body of a loop over `variables`.
    pub(super) fn trips(&self, variables: &[Variable]) -> i64 {
        div_ceil(count(variables) / i64::from(self.lanes_along(variables)), self.team.map_or(1, |team| team.size))
    }

    /// Emits a loop in which the members of the team take turns, for the trips in `range` or else for all.
    pub(super) fn spread(
        &mut self,
        variables: &[Variable],
        range: Option<[Value<'b>; 2]>,
        carried: Carried<'b>,
        body: Body<'_, 'b, 'f>,
    ) -> Carried<'b> {
        let (trips, lanes, team) = (self.trips(variables), self.lanes_along(variables), self.team.take());
        let (steps, reached) =
            (count(variables) / i64::from(lanes), trips.saturating_mul(team.map_or(1, |team| team.size)));
        let range = range.unwrap_or([self.number(0), self.number(trips)]);
        let results = self.repeat(range, carried, |this, trip, carried| {
            let (position, is_real) = limited(team.map_or(trip, |team| trip * team.size + team.member), reached, steps);
            this.at(variables, position, lanes, |this| body(this, is_real, carried))
        });
        self.team = team;
        results
    }

    /// Emits a loop over a range that is not empty, and returns the last values of `carried`.
    pub(super) fn repeat(
        &mut self,
        [begin, end]: [Value<'b>; 2],
        carried: Carried<'b>,
        body: impl FnOnce(&mut Self, Value<'b>, Carried<'b>) -> Carried<'b>,
    ) -> Carried<'b> {
        if (begin.as_constant(), end.as_constant()) == (Some(0), Some(1)) {
            return body(self, begin, carried);
        }
        let mut state = self.builder.begin_loop(&[carried, vec![begin]].concat());
        let counter = state.pop().expect("the counter is there");
        let results = body(self, counter, state);
        self.builder.repeat_while((counter + 1).lt(end), &[&results[..], &[counter + 1]].concat());
        results
    }
}
