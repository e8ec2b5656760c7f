//! A formula with few rows and long loops would keep only a few blocks busy, so its reductions get kernels of their own.
//!
//! One kernel totals segments of a reduction, a second totals those, and the formula then only loads the results.

use backend::CompileError;
use backend::lower::{Part, Site};
use hlo_indexing::{Index, Variable, VariableSet};
use kernel_ir::formula::{Expression, Formula, NodeId, Store};

use super::{Launch, Lowerer, Work, push_launches, scratch};
use crate::kernel::plan::ThreadPlan;
use crate::kernel::{Totals, count};

impl Lowerer<'_> {
    /// Adds the earlier stages that `formula` needs, and returns the last one. `reads` gains the others' results.
    pub(super) fn split_off_stages(
        &mut self,
        site: &mut Site<'_, Work>,
        mut formula: Formula,
        reads: &mut Vec<Part>,
    ) -> Result<Formula, CompileError> {
        while let plan = ThreadPlan::new(&formula)
            && plan.wanted_segments() > 1
            && formula.accumulation.is_none()
        {
            let shared = plan.shared_reductions(&formula);
            for &reduction in &shared {
                let place = formula[results(&formula, reduction)[0]].variables;
                let rows: Vec<Variable> =
                    formula.variables.iter().copied().filter(|&row| place.contains(row)).collect();
                let segments = ThreadPlan::new(&isolated(&formula, reduction, &rows)).wanted_segments();
                if let Some(segment) = unused_variable(&formula, segments).filter(|_| segments > 1) {
                    let variables = [&[segment], &rows[..]].concat();
                    let partial =
                        self.push_stage(site, isolated(&formula, reduction, &variables), Totals::BySegment, reads)?;
                    let loads =
                        add_arguments(&mut formula, reads, partial, &variables).zip(results(&formula, reduction));
                    formula.reductions[reduction].inputs =
                        loads.map(|(load, id)| formula.push(load, formula[id].element_type)).collect();
                    formula.reductions[reduction].variables = vec![segment];
                    prune(&mut formula);
                }
                if plan.row_depth == formula.variables.len() && shared.last() == Some(&reduction) {
                    return Ok(formula);
                }
                let totals = self.push_stage(site, isolated(&formula, reduction, &rows), Totals::Whole, reads)?;
                for (load, id) in add_arguments(&mut formula, reads, totals, &rows).zip(results(&formula, reduction)) {
                    formula.nodes[id.index()].expression = load;
                }
                prune(&mut formula);
            }
        }
        Ok(formula)
    }

    /// Returns the new arrays that the stage writes.
    fn push_stage(
        &mut self,
        site: &mut Site<'_, Work>,
        stage: Formula,
        totals: Totals,
        reads: &[Part],
    ) -> Result<Vec<Part>, CompileError> {
        let array = |store: &Store| {
            scratch(site, count(&stage.variables) as usize * stage[store.value].element_type.size_bytes())
        };
        let writes: Vec<Part> = stage.stores.iter().map(array).collect();
        let kernel = self.kernels.of_formula(site.instruction, stage, totals, reads.iter().chain(&writes))?;
        push_launches(site, vec![Launch { kernel, reads: reads.to_vec(), writes: writes.clone() }]);
        Ok(writes)
    }
}

/// The nodes of a reduction's results, in order.
fn results(formula: &Formula, reduction: usize) -> Vec<NodeId> {
    let is_result =
        |id: &NodeId| matches!(formula[*id].expression, Expression::Reduced { reduction: own, .. } if own == reduction);
    (0..formula.nodes.len() as u32).map(NodeId).filter(is_result).collect()
}

fn dense_index(variables: &[Variable]) -> Index {
    variables.iter().fold(Index::from(0), |index, &variable| index * variable.extent + Index::from(variable))
}

fn unused_variable(formula: &Formula, extent: i64) -> Option<Variable> {
    let nests = formula.reductions.iter().map(|reduction| &reduction.variables).chain([&formula.variables]);
    let used = nests.fold(VariableSet::default(), |all, nest| all | VariableSet::of(nest));
    (0..VariableSet::CAPACITY as u8).map(|id| Variable { id, extent }).find(|&variable| !used.contains(variable))
}

/// The formula that stores only a reduction's results, for each value of `variables`.
fn isolated(formula: &Formula, reduction: usize, variables: &[Variable]) -> Formula {
    let (mut stage, read_count) = (formula.clone(), formula.stores[0].argument);
    let store = |(value, argument)| Store { argument, index: dense_index(variables), value };
    stage.stores = results(formula, reduction).into_iter().zip(read_count..).map(store).collect();
    stage.stores.iter().for_each(|store| stage.nodes[store.value.index()].variables = VariableSet::of(variables));
    stage.variables = variables.to_vec();
    stage.extents.splice(read_count.., stage.stores.iter().map(|_| count(variables)));
    prune(&mut stage);
    stage
}

/// Makes `arrays`, which are dense over `variables`, the last arguments that are read, and returns a load of each.
fn add_arguments(
    formula: &mut Formula,
    reads: &mut Vec<Part>,
    arrays: Vec<Part>,
    variables: &[Variable],
) -> impl Iterator<Item = Expression> + use<> {
    let (first, index) = (reads.len(), dense_index(variables));
    formula.extents.splice(first..first, arrays.iter().map(|_| count(variables)));
    formula.stores.iter_mut().for_each(|store| store.argument += arrays.len());
    reads.extend(arrays);
    (first..reads.len()).map(move |argument| Expression::Load { argument, index: index.clone() })
}

/// Turns the nodes that no store needs into constants, so that they do not sway the plan. A reduction stays whole.
fn prune(formula: &mut Formula) {
    let (mut is_needed, mut pending) = (vec![false; formula.nodes.len()], formula.roots());
    while let Some(id) = pending.pop() {
        if !std::mem::replace(&mut is_needed[id.index()], true) {
            pending.extend(formula.operands(id));
            if let Expression::Reduced { reduction, .. } = formula[id].expression {
                pending.extend(results(formula, reduction));
            }
        }
    }
    for (node, _) in formula.nodes.iter_mut().zip(is_needed).filter(|(_, is_needed)| !is_needed) {
        (node.expression, node.variables) = (Expression::Constant(0), VariableSet::default());
    }
}
