//! Shares a formula's loops out among threads.
//!
//! The loops outside the long reductions make the rows. Each row belongs to a team of threads, which shares those
//! reductions and the remaining loops. Without a long reduction every element is a row, and a team is one thread.

use hlo_indexing::{Variable, VariableSet, op_cost};
use kernel_ir::formula::{Combiner, Expression, Formula, Reduction};

use super::{BLOCK_THREADS, WARP_THREADS, count, power_of_two_from};

/// A shorter reduction is no work for more than one thread.
const MIN_SHARED_LENGTH: i64 = 32;
/// A combiner that may not even be associative keeps its order unless that would take very long.
const MIN_SHARED_ORDERED_LENGTH: i64 = 1024;
/// About as many threads as a large GPU keeps in flight.
const ENOUGH_THREADS: i64 = 1 << 17;
/// Each member of a team takes at least this many steps, which pays for combining their totals.
const MIN_STEPS: i64 = 4;
/// Fewer or shorter segments do not pay for the launches that they add.
const MIN_SEGMENTS: i64 = 4;
const MIN_SEGMENT_STEPS: i64 = 8;
/// A block this large leaves a thread 64 registers, so it is for small formulas only.
const MAX_BLOCK_THREADS: i64 = 1024;
const MAX_COST_IN_LARGE_BLOCKS: usize = 24;

/// Four `f32` are one load of the widest kind.
pub(super) const LANES: u32 = 4;
/// Lanes multiply the code. That pays for large arrays, and for work that is bound by memory.
const MIN_VECTORIZED_ELEMENTS: i64 = 4096;
const MAX_VECTORIZED_COST: usize = 128;

pub(crate) struct ThreadPlan {
    /// How many of the outermost variables make the rows.
    pub(crate) row_depth: usize,
    pub(super) team_size: i64,
    pub(super) rows_per_block: i64,
    /// Whether neighbouring threads belong to neighbouring rows, as they must to read down columns together.
    pub(super) is_by_column: bool,
    pub(super) vectorized: VariableSet,
    /// The steps of the longest loop that a team shares.
    shared_steps: i64,
    rows: i64,
}

pub(super) fn is_worth_sharing(reduction: &Reduction) -> bool {
    let is_ordered = matches!(reduction.combiner, Combiner::Ordered(_));
    count(&reduction.variables) >= if is_ordered { MIN_SHARED_ORDERED_LENGTH } else { MIN_SHARED_LENGTH }
}

/// Each reduction, with what its result depends on.
pub(super) fn places(formula: &Formula) -> impl Iterator<Item = (&Reduction, VariableSet)> {
    formula.nodes.iter().filter_map(|node| match node.expression {
        Expression::Reduced { reduction, .. } => Some((&formula.reductions[reduction], node.variables)),
        _ => None,
    })
}

/// The size of the arrays that are read or written contiguously along `variable`.
fn contiguous_elements(formula: &Formula, variable: Variable) -> i64 {
    let loads = formula.nodes.iter().filter_map(|node| match &node.expression {
        Expression::Load { argument, index } => Some((*argument, index)),
        _ => None,
    });
    let accesses = loads.chain(formula.stores.iter().map(|store| (store.argument, &store.index)));
    let contiguous = accesses.filter(|(_, index)| index.stride_along(variable) == Some(1));
    contiguous.fold(0, |sum, (argument, _)| formula.extents[argument].saturating_add(sum))
}

fn cost(formula: &Formula) -> usize {
    let of_node = |expression: &Expression| if let Expression::Apply { op, .. } = expression { op_cost(op) } else { 1 };
    formula.nodes.iter().map(|node| of_node(&node.expression)).sum()
}

fn vectorized(formula: &Formula) -> VariableSet {
    let is_unordered = |reduction: &&Reduction| !matches!(reduction.combiner, Combiner::Ordered(_));
    let nests = formula.reductions.iter().filter(is_unordered).map(|reduction| &reduction.variables);
    let gains = |variable: &Variable| {
        let is_ordered_along =
            |reduction: &Reduction| !is_unordered(&reduction) && reduction.variables.contains(variable);
        variable.extent % i64::from(LANES) == 0
            && contiguous_elements(formula, *variable) >= MIN_VECTORIZED_ELEMENTS
            && places(formula).all(|(reduction, place)| !place.contains(*variable) && !is_ordered_along(reduction))
    };
    let innermost = nests.chain([&formula.variables]).filter_map(|nest| nest.last().copied());
    VariableSet::of(&innermost.filter(|_| cost(formula) <= MAX_VECTORIZED_COST).filter(gains).collect::<Vec<_>>())
}

impl ThreadPlan {
    pub(crate) fn new(formula: &Formula) -> Self {
        let (variables, vectorized) = (&formula.variables[..], vectorized(formula));
        let depth_of = |place: VariableSet| {
            (0..=variables.len()).find(|&depth| place.without(VariableSet::of(&variables[..depth])).is_empty())
        };
        let long = || places(formula).filter(|(reduction, _)| is_worth_sharing(reduction));
        let row_depth = long().filter_map(|(_, place)| depth_of(place)).min().unwrap_or(variables.len());
        let steps = |nest: &[Variable]| {
            count(nest) / if nest.last().is_some_and(|&last| vectorized.contains(last)) { i64::from(LANES) } else { 1 }
        };
        let (rows, of_rows) =
            (steps(&variables[..row_depth]), long().filter(|(_, place)| depth_of(*place) == Some(row_depth)));
        let Some((longest, _)) = of_rows.max_by_key(|(reduction, _)| count(&reduction.variables)) else {
            let rows_per_block = power_of_two_from(rows).clamp(WARP_THREADS, BLOCK_THREADS);
            return Self {
                row_depth,
                team_size: 1,
                rows_per_block,
                is_by_column: false,
                vectorized,
                shared_steps: 1,
                rows,
            };
        };

        let contiguous = |nest: &[Variable]| nest.last().map_or(0, |&last| contiguous_elements(formula, last));
        let is_by_column = row_depth == variables.len() && contiguous(variables) > contiguous(&longest.variables);
        let most_threads = if cost(formula) <= MAX_COST_IN_LARGE_BLOCKS { MAX_BLOCK_THREADS } else { BLOCK_THREADS };
        let least_rows = if is_by_column { power_of_two_from(rows).min(WARP_THREADS) } else { 1 };
        // Along rows it takes a warp to read whole lines of memory, however many rows there are.
        let wanted = power_of_two_from(ENOUGH_THREADS / rows).max(if is_by_column { 1 } else { WARP_THREADS });
        let shared_steps = steps(&longest.variables).max(steps(&variables[row_depth..]));
        let useful = power_of_two_from(shared_steps / MIN_STEPS);
        let team_size = wanted.min(useful).min(most_threads / least_rows);
        let rows_per_block =
            (BLOCK_THREADS / team_size).min(power_of_two_from(rows)).max(least_rows).max(WARP_THREADS / team_size);
        Self { row_depth, team_size, rows_per_block, is_by_column, vectorized, shared_steps, rows }
    }

    /// Into how many parts each team's work should be cut to keep the device busy. One, if it is busy enough.
    pub(crate) fn wanted_segments(&self) -> i64 {
        let segments =
            (ENOUGH_THREADS / self.rows / self.team_size).min(self.shared_steps / self.team_size / MIN_SEGMENT_STEPS);
        if segments < MIN_SEGMENTS { 1 } else { segments }
    }

    /// The reductions that the teams share, in dependency order.
    pub(crate) fn shared_reductions(&self, formula: &Formula) -> Vec<usize> {
        let rows = VariableSet::of(&formula.variables[..self.row_depth]);
        let shared = formula.nodes.iter().filter_map(|node| match node.expression {
            Expression::Reduced { reduction, .. } if node.variables.without(rows).is_empty() => Some(reduction),
            _ => None,
        });
        let mut shared: Vec<usize> =
            shared.filter(|&reduction| is_worth_sharing(&formula.reductions[reduction])).collect();
        shared.dedup();
        shared
    }
}
