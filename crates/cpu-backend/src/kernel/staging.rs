//! Finds expensive values that a reduction over a row computes, and that the result's loop over that row needs again.
//!
//! A softmax computes `exp(x[i, k])` for its sum, and `exp(x[i, j])` for its result. The two nodes are *twins*: they
//! differ only in the loop variable. The first is *staged*, which means that it is saved in a row on the stack, and the
//! second becomes a load from that row.

use hlo_indexing::{Atom, Variable, op_cost};
use kernel_ir::formula::{Expression, Formula, NodeId, symbols};
use rustc_hash::FxHashMap;

use super::plan::VectorLoop;

/// A longer row would not fit in the first-level cache together with the row that it is computed from.
const MAX_ROW_ELEMENTS: i64 = 4096;
const MIN_STAGED_COST: usize = 6;
const MAX_STAGED: usize = 2;

#[derive(Clone, Copy, Debug)]
pub(super) struct Staged {
    /// The result of the reduction that computes `source` along its loop.
    pub(super) reduced: NodeId,
    pub(super) source: NodeId,
    /// The same value along the innermost loop of the result.
    pub(super) twin: NodeId,
}

pub(super) fn find(
    formula: &Formula,
    vector: Option<VectorLoop>,
    reduction_vectors: &[Option<VectorLoop>],
) -> Vec<Staged> {
    let row = vector
        .map(|vector| vector.variable)
        .filter(|row| formula.variables.last() == Some(row) && row.extent <= MAX_ROW_ELEMENTS);
    let (Some(row), false) = (row, formula.reductions.is_empty()) else { return Vec::new() };
    let mut staged: Vec<Staged> = Vec::new();
    for (at, node) in formula.nodes.iter().enumerate() {
        let Expression::Reduced { reduction, .. } = node.expression else { continue };
        let (&[along], Some(_)) = (&formula.reductions[reduction].variables[..], reduction_vectors[reduction]) else {
            continue;
        };
        // Wherever else these loops run, they must also run across lanes.
        let is_scalar_elsewhere = formula
            .reductions
            .iter()
            .zip(reduction_vectors)
            .any(|(other, vector)| other.variables == [along] && vector.is_none());
        if along.extent != row.extent || node.variables.contains(row) || is_scalar_elsewhere {
            continue;
        }
        let (twins, mut pending) = (twins(formula, along, row), formula.reductions[reduction].inputs.clone());
        let mut is_seen = vec![false; formula.nodes.len()];
        while let Some(source) = pending.pop() {
            let Expression::Apply { op, operands } = &formula[source].expression else { continue };
            if !formula[source].variables.contains(along) || std::mem::replace(&mut is_seen[source.index()], true) {
                continue;
            }
            match twins[source.index()]
                .filter(|_| op_cost(op) >= MIN_STAGED_COST && formula[source].element_type.is_float())
            {
                Some(twin) if staged.iter().any(|known| known.twin == twin) => {}
                Some(twin) => staged.push(Staged { reduced: NodeId(at as u32), source, twin }),
                None => pending.extend(operands),
            }
        }
    }
    staged.truncate(MAX_STAGED);
    staged
}

/// For each node, the node that is equal to it except for using the variable `to` instead of `from`, if there is one.
fn twins(formula: &Formula, from: Variable, to: Variable) -> Vec<Option<NodeId>> {
    let by_content: FxHashMap<_, _> = formula
        .nodes
        .iter()
        .enumerate()
        .map(|(at, node)| ((&node.expression, node.element_type), NodeId(at as u32)))
        .collect();
    let mut twins: Vec<Option<NodeId>> = Vec::with_capacity(formula.nodes.len());
    for (at, node) in formula.nodes.iter().enumerate() {
        let mut renamed = node.expression.clone();
        let exists = match &mut renamed {
            _ if !node.variables.contains(from) => {
                twins.push(Some(NodeId(at as u32)));
                continue;
            }
            Expression::Apply { operands, .. } => {
                operands.iter_mut().all(|operand| twins[operand.index()].map(|twin| *operand = twin).is_some())
            }
            other => other
                .index_mut()
                .filter(|index| symbols(index).iter().all(|&symbol| !formula[symbol].variables.contains(from)))
                .is_some_and(|index| {
                    *index = index.substitute(&|atom| (*atom == Atom::Variable(from)).then(|| to.into()));
                    true
                }),
        };
        twins.push(exists.then(|| by_content.get(&(&renamed, node.element_type)).copied()).flatten());
    }
    twins
}
