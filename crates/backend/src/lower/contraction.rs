//! A dot or convolution as the strides of a matrix product.

use hlo_indexing::{Atom, Index, Variable};
use hlo_ir::{ComputationId, ElementType, Op, Precision};
use kernel_ir::formula::{self, Expression, Formula, Layout, NodeId};
use runtime_core::{Axis, Padding};

use super::{Part, Site};
use crate::CompileError;

/// An operand, from the first element that is read to its end.
#[derive(Clone, Copy)]
pub struct Factor {
    pub part: Part,
    pub element_type: ElementType,
}

/// An axis of which one position is used, and the integer that chooses it.
#[derive(Clone, Copy)]
pub struct SlicedAxis {
    pub axis: Axis,
    pub index: Part,
    pub index_type: ElementType,
}

/// `output[batch, row, column] = Σ lhs[batch, row, depth] * rhs[batch, depth, column]`, with a dense output.
#[derive(Clone)]
pub struct Product {
    pub batch: Vec<Axis>,
    pub rows: Vec<Axis>,
    pub columns: Vec<Axis>,
    pub depth: Vec<Axis>,
    /// This is empty unless the backend's GEMM reads dynamic slices.
    pub starts: Vec<SlicedAxis>,
    /// The zeros around the first factor. This is empty unless the backend's GEMM reads padding.
    pub padding: Vec<Padding>,
    pub factors: [Factor; 2],
    pub sum_type: ElementType,
    /// Whether this is a convolution with a 3 by 3 window that does not ask for the highest precision.
    pub suits_winograd: bool,
}

impl Product {
    /// Reads the axes off the formula of a custom fusion. The innermost loop's operand supplies the columns.
    pub fn of<W>(site: &Site<'_, W>, calls: ComputationId) -> Result<Self, CompileError> {
        let bound = formula::of_fusion(site.module, &site.module[calls], Layout::Contraction)?.swap_remove(0);
        let (formula, unsupported) = (&bound.formula, || CompileError::unsupported(site.instruction));
        let sum = formula.reductions.first().ok_or_else(unsupported)?;
        let product = formula.operands(sum.inputs[0]);
        let load = |at: usize| factor(formula, product[at]).ok_or_else(unsupported);
        let mut factors = [load(0)?, load(1)?];
        if formula.variables.last().is_some_and(|&innermost| factors[1].1.coefficient(innermost) == 0) {
            factors.reverse();
        }
        let axis = |&variable: &Variable| {
            let [lhs_stride, rhs_stride] = factors.map(|(_, index, _)| index.coefficient(variable) as usize);
            Axis { size: variable.extent as usize, lhs_stride, rhs_stride }
        };
        let mut batch: Vec<Axis> = formula.variables.iter().map(axis).collect();
        let mut take_trailing = |belongs: fn(&Axis) -> bool| {
            batch.split_off(batch.iter().rposition(|axis| !belongs(axis)).map_or(0, |at| at + 1))
        };
        let (columns, rows) = (take_trailing(|axis| axis.lhs_stride == 0), take_trailing(|axis| axis.rhs_stride == 0));
        let depth: Vec<Axis> = sum.variables.iter().map(axis).collect();
        let row_variables = &formula.variables[batch.len()..][..rows.len()];
        let padded = |node: &formula::Node| {
            let Expression::InRange { index, size } = &node.expression else { return None };
            let find = |variables: &[Variable]| variables.iter().position(|&variable| index.coefficient(variable) > 0);
            Some(find(row_variables).zip(find(&sum.variables)).map(|(row_axis, depth_axis)| {
                let unit = rows[row_axis].lhs_stride / index.coefficient(row_variables[row_axis]) as usize;
                let [before, last] = [-index.constant(), index.bounds().1.min(size - 1)].map(|at| at as usize * unit);
                Padding { row_axis, depth_axis, before, last }
            }))
        };
        let padding: Vec<Padding> =
            formula.nodes.iter().filter_map(padded).collect::<Option<_>>().ok_or_else(unsupported)?;
        let locate = |(argument, index, element_type): (usize, &Index, ElementType), skipped: usize| {
            let binding = bound.reads[argument];
            let first = index.constant() + skipped as i64;
            let offset_bytes = binding.offset_bytes + first as usize * element_type.size_bytes();
            let whole_bytes = site.computation[site.instruction.operands[binding.array]].array().size_bytes();
            let part = Part {
                value: site.operand(binding.array),
                offset_bytes,
                size_bytes: whole_bytes - offset_bytes,
                alignment_bytes: element_type.size_bytes(),
            };
            Factor { part, element_type }
        };
        let mut starts = Vec::new();
        for (side, (_, index, _)) in factors.iter().enumerate() {
            for (atom, stride) in index.terms() {
                let &Atom::Symbol { key, max, .. } = atom else { continue };
                let node = &formula[NodeId(key)];
                let Expression::Load { argument, index } = &node.expression else { return Err(unsupported()) };
                let Factor { part, element_type } = locate((*argument, index, node.element_type), 0);
                let [lhs_stride, rhs_stride] = [0, 1].map(|moved| if moved == side { *stride as usize } else { 0 });
                let axis = Axis { size: max as usize + 1, lhs_stride, rhs_stride };
                starts.push(SlicedAxis { axis, index: part, index_type: element_type });
            }
        }
        let factors = [locate(factors[0], padding.iter().map(|padding| padding.before).sum()), locate(factors[1], 0)];
        let (fused, sum_type) = (&site.module[calls], site.instruction.array().element_type());
        let suits_winograd = matches!(&fused[fused.root()].op, Op::Convolution(convolution)
            if convolution.window.iter().map(|window| (window.size, window.stride)).eq([(3, 1); 2])
                && !convolution.precision.operands.contains(&Precision::Highest));
        Ok(Self { batch, rows, columns, depth, starts, padding, factors, sum_type, suits_winograd })
    }
}

/// The load behind a factor, through any widening and any padding with zeros.
fn factor(formula: &Formula, id: NodeId) -> Option<(usize, &Index, ElementType)> {
    match &formula[id].expression {
        Expression::Load { argument, index } => {
            let has_strides =
                index.terms().iter().all(|term| matches!(term.0, Atom::Variable(_) | Atom::Symbol { .. }));
            has_strides.then_some((*argument, index, formula[id].element_type))
        }
        Expression::Apply { op: Op::Convert, operands } => factor(formula, operands[0]),
        Expression::Apply { op: Op::Select, operands } => factor(formula, operands[1]),
        _ => None,
    }
}
