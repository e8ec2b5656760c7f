//! Lowers a dot or a convolution to a contraction thunk.
//!
//! Fusion may have made the product's only user its *epilogue*, as in `relu(x @ w + bias)`. The GEMM calls the epilogue on
//! each finished part of the product, while that part is still in cache. The thunk is then emitted in the user's place,
//! because the epilogue's other operands may be computed after the dot.

use std::ops::RangeInclusive;
use std::sync::Arc;

use backend::lower::{Product, Site, Template, slice_of};
use buffer_plan::{Placement, Step, ValueId, Write};
use cpu_runtime::program::{Contraction, StartIndex};
use hlo_ir::{ComputationId, FusionKind, InstrId, Op};
use kernel_ir::formula::{self, Expression, Formula, Layout, Node};

use super::{Launch, Lowerer, Work};
use crate::CompileError;
use crate::kernel::Calling;
use crate::kernels::{FormulaId, Kernels};

/// In a batch of products with this few rows, as when grouped heads decode, each row is multiplied as a vector. That
/// streams a matrix without packing it, and the other rows then find the matrix in cache, if it is of such a size.
const MAX_VECTOR_ROWS: usize = 4;
const CACHED_MATRIX_BYTES: RangeInclusive<usize> = 32 << 10..=512 << 10;

/// An epilogue is limited by its loads if it has this many coefficients for each column, and few other nodes.
const MIN_COEFFICIENTS: usize = 2;
const MAX_NODES_PER_COEFFICIENT: usize = 6;

pub(crate) struct Gemm {
    pub(crate) product: Product,
    pub(crate) output: ValueId,
    pub(crate) epilogue: Option<Launch>,
}

pub(super) struct PendingGemm {
    name: Arc<str>,
    gemm: Gemm,
    epilogue: Template<FormulaId>,
}

impl Lowerer {
    /// Lowers a GEMM fusion. If the GEMM has an epilogue, its step is added later, when that user is lowered.
    pub(super) fn gemm(&mut self, site: &mut Site<'_, Work>, calls: ComputationId) -> Result<(), CompileError> {
        let (name, product) = (site.instruction.name.clone(), with_rows_as_vectors(Product::of(site, calls)?));
        let columns = product.columns.iter().map(|axis| axis.size).product();
        let gemm = Gemm { product, output: site.results[0], epilogue: None };
        match self.epilogue(site, columns)? {
            Some((user, epilogue)) => {
                drop(self.waiting_gemms.insert((site.computation_id, user), PendingGemm { name, gemm, epilogue }))
            }
            None => site.push_step(gemm.into_step(name, vec![Write::new(site.results[0], None)])),
        }
        Ok(())
    }

    /// The epilogue of this GEMM, and its formula. The GEMM can call it only if its loops run over whole rows and then
    /// over the columns. Any other runs as a kernel of its own.
    fn epilogue(
        &mut self,
        site: &Site<'_, Work>,
        columns: usize,
    ) -> Result<Option<(InstrId, Template<FormulaId>)>, CompileError> {
        let &[user] = site.users else { return Ok(None) };
        let instruction = &site.computation[user];
        let Op::Fusion { kind: FusionKind::Output, calls } = instruction.op else { return Ok(None) };
        if instruction.operands[0] != site.id {
            return Ok(None);
        }
        let mut bound = formula::of_fusion(site.module, &site.module[calls], Layout::Columns(columns))?.swap_remove(0);
        let fits = matches!(bound.formula.variables[..], [_, .., innermost] if innermost.extent as usize == columns);
        let mut calling = Calling::Epilogue;
        if fits && suits_passes_down_the_rows(&bound.formula) {
            bound.formula.variables.reverse();
            calling = Calling::EpilogueByColumns;
        }
        Ok(fits.then(|| (user, Template::new(bound, |formula| self.kernels.intern(formula, calling)))))
    }

    pub(super) fn gemm_with_epilogue(
        &mut self,
        PendingGemm { name, mut gemm, epilogue }: PendingGemm,
        operands: &[ValueId],
        results: &[ValueId],
    ) -> Step<Work> {
        let mut writes: Vec<Write> =
            results.iter().enumerate().map(|(at, &value)| epilogue.write(at, value, operands)).collect();
        let separate = gemm.output;
        // If one of the epilogue's results can overwrite the product element by element, the GEMM writes the product
        // into that result's memory.
        match writes.iter_mut().find(|write| write.may_share.contains(&separate)) {
            Some(write) => (gemm.output, write.may_share) = (write.value, Default::default()),
            None => writes.push(Write::new(separate, None)),
        }
        for write in &mut writes {
            write.may_share.retain(|value| {
                *value != separate && gemm.product.factors.iter().all(|factor| factor.part.value != *value)
            });
        }
        let operands: Vec<ValueId> =
            operands.iter().map(|&value| if value == separate { gemm.output } else { value }).collect();
        self.kernels.count_launch(epilogue.kernel);
        Gemm { epilogue: Some(epilogue.launch(&operands, results)), ..gemm }.into_step(name, writes)
    }
}

/// Whether an epilogue does little but load several coefficients for each column, as a batch norm does. With the loop over
/// the rows innermost, those stay in registers.
fn suits_passes_down_the_rows(formula: &Formula) -> bool {
    let &[rows, columns] = &formula.variables[..] else { return false };
    let is_coefficient = |node: &&Node| {
        matches!(node.expression, Expression::Load { .. })
            && node.variables.contains(columns)
            && !node.variables.contains(rows)
    };
    let count = formula.nodes.iter().filter(is_coefficient).count();
    count >= MIN_COEFFICIENTS && formula.nodes.len() <= MAX_NODES_PER_COEFFICIENT * count
}

fn with_rows_as_vectors(mut product: Product) -> Product {
    let [rows, columns, depth] =
        [&product.rows, &product.columns, &product.depth].map(|axes| axes.iter().map(|axis| axis.size).product());
    let matrix_bytes = usize::saturating_mul(columns, depth * product.factors[1].element_type.size_bytes());
    let has_contiguous_lines = matches!((&product.columns[..], &product.depth[..]), ([column], [depth])
        if column.rhs_stride == 1 || depth.rhs_stride == 1);
    if !product.batch.is_empty()
        && product.padding.is_empty()
        && rows <= MAX_VECTOR_ROWS
        && has_contiguous_lines
        && CACHED_MATRIX_BYTES.contains(&matrix_bytes)
    {
        product.batch.append(&mut product.rows);
    }
    product
}

impl Gemm {
    fn into_step(self, name: Arc<str>, writes: Vec<Write>) -> Step<Work> {
        let Product { factors, starts, .. } = &self.product;
        let of_epilogue =
            self.epilogue.iter().flat_map(|launch| &launch.reads).filter(|part| part.value != self.output);
        let operands = factors.iter().map(|factor| &factor.part).chain(starts.iter().map(|start| &start.index));
        let reads = operands.chain(of_epilogue).map(|part| part.value).collect();
        Step::operation(name, Work::Gemm(Box::new(self)), reads, writes, false)
    }

    pub(crate) fn thunk(&self, placement: &Placement, kernels: &mut Kernels) -> Contraction {
        let Product { batch, rows, columns, depth, starts, padding, factors: [lhs, rhs], sum_type, suits_winograd } =
            self.product.clone();
        let starts = starts.iter().map(|start| StartIndex {
            axis: start.axis,
            index: start.index.slice(placement),
            index_type: start.index_type,
        });
        Contraction {
            batch,
            rows,
            columns,
            depth,
            starts: starts.collect(),
            padding,
            lhs: lhs.part.slice(placement),
            lhs_type: lhs.element_type,
            rhs: rhs.part.slice(placement),
            rhs_type: rhs.element_type,
            output: slice_of(placement, self.output),
            output_type: sum_type,
            portable: kernels.is_portable(),
            allows_winograd: suits_winograd && !kernels.is_portable(),
            epilogue: self.epilogue.as_ref().map(|launch| kernels.call(launch, placement)),
        }
    }
}
