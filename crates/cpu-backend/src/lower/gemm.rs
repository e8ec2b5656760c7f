//! Lowers a dot or a convolution to a contraction thunk.
//!
//! If the product's only user is an elementwise fusion, as in `relu(x @ w + bias)`, that fusion becomes the thunk's
//! *epilogue*. The GEMM calls the epilogue on each finished part of the product, while that part is still in cache. The
//! thunk is then emitted in the user's place, because the epilogue's other operands may be computed after the dot.

use std::ops::RangeInclusive;
use std::sync::Arc;

use backend::lower::{Product, Site, Template, slice_of, updated_operand};
use buffer_plan::{Step, ValueId, Write};
use cpu_runtime::program::{Contraction, CpuOp, StartIndex, ThunkKind};
use hlo_ir::{ComputationId, FusionKind, InstrId, Op};
use kernel_ir::formula::{self, Expression, Layout};

use super::{Launch, Lowerer, Work};
use crate::CompileError;
use crate::kernel::Calling;
use crate::kernels::FormulaId;

/// A smaller product needs no epilogue, because it is still in cache when the next kernel reads it.
const MIN_EPILOGUE_ELEMENTS: usize = 4096;

/// The number of large arrays that an epilogue may read or write, counting the product. An epilogue visits short pieces
/// of rows, so it streams through memory more slowly than a kernel of its own would.
const MAX_EPILOGUE_STREAMS: usize = 4;

/// A large, deep product has time to prefetch the epilogue's arrays while it multiplies, so it may have this many. That
/// saves 40% of the time of Adam's update of large weights. Small weights gain nothing, because they are in cache
/// anyway, and delaying their product until the update would keep its operands alive for longer.
const MAX_HIDDEN_STREAMS: usize = 8;
const MIN_HIDING_DEPTH: usize = 128;
const MIN_HIDING_ELEMENTS: usize = 1 << 17;

/// In a batch of products with this few rows, as when grouped heads decode, each row is multiplied as a vector. That
/// streams a matrix without packing it, and the other rows then find the matrix in cache, if it is of such a size.
const MAX_VECTOR_ROWS: usize = 4;
const CACHED_MATRIX_BYTES: RangeInclusive<usize> = 32 << 10..=512 << 10;

struct Gemm {
    name: Arc<str>,
    product: Product,
    output: ValueId,
}

pub(super) struct PendingGemm {
    gemm: Gemm,
    epilogue: Template<FormulaId>,
}

impl Lowerer {
    /// Lowers a GEMM fusion. If the GEMM gets an epilogue, its step is added later, when that user is lowered.
    pub(super) fn gemm(&mut self, site: &mut Site<'_, Work>, calls: ComputationId) -> Result<(), CompileError> {
        let gemm = Gemm {
            name: site.instruction.name.clone(),
            product: with_rows_as_vectors(Product::of(site, calls)?),
            output: site.results[0],
        };
        let sizes =
            [&gemm.product.columns, &gemm.product.depth].map(|axes| axes.iter().map(|axis| axis.size).product());
        match self.epilogue(site, sizes)? {
            Some((user, epilogue)) => {
                drop(self.waiting_gemms.insert((site.computation_id, user), PendingGemm { gemm, epilogue }))
            }
            None => site.push_step(gemm_step(gemm, None, vec![Write::new(site.results[0], None)])),
        }
        Ok(())
    }

    /// The user of this GEMM and that user's formula, if the user can be an epilogue.
    fn epilogue(
        &mut self,
        site: &Site<'_, Work>,
        [columns, depth]: [usize; 2],
    ) -> Result<Option<(InstrId, Template<FormulaId>)>, CompileError> {
        let (id, element_count) = (site.id, site.instruction.array().element_count());
        let &[user] = site.users else { return Ok(None) };
        let instruction = &site.computation[user];
        let Op::Fusion { kind: FusionKind::Loop, calls } = instruction.op else { return Ok(None) };
        let fused = &site.module[calls];
        let is_candidate = element_count >= MIN_EPILOGUE_ELEMENTS
            && !self.waiting_gemms.contains_key(&(site.computation_id, user))
            && instruction.shape.leaves().iter().all(|leaf| leaf.element_count() == element_count)
            && updated_operand(fused, 0).is_none()
            && !matches!(fused[fused.root()].op, Op::Concatenate { .. });
        if !is_candidate {
            return Ok(None);
        }
        let bound = formula::of_fusion(site.module, fused, Layout::Columns(columns))?.swap_remove(0);
        let formula = &bound.formula;
        let is_in_step = |node: &formula::Node| match &node.expression {
            Expression::Load { argument, index } if instruction.operands[bound.reads[*argument].array] == id => {
                *index == formula.stores[0].index && bound.reads[*argument].offset_bytes == 0
            }
            _ => true,
        };
        let streams = formula.extents.iter().filter(|&&extent| extent as usize >= element_count).count();
        let hides_memory = depth >= MIN_HIDING_DEPTH && element_count >= MIN_HIDING_ELEMENTS;
        let max_streams = if hides_memory { MAX_HIDDEN_STREAMS } else { MAX_EPILOGUE_STREAMS };
        let fits = formula.reductions.is_empty()
            && streams <= max_streams
            && formula.variables.len() > 1
            && formula.variables.last().is_some_and(|innermost| innermost.extent as usize == columns)
            && formula.nodes.iter().all(is_in_step);
        Ok(fits.then(|| (user, Template::new(bound, |formula| self.kernels.intern(formula, Calling::Epilogue)))))
    }

    pub(super) fn gemm_with_epilogue(
        &mut self,
        PendingGemm { mut gemm, epilogue }: PendingGemm,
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
        gemm_step(gemm, Some(epilogue.launch(&operands, results)), writes)
    }
}

fn with_rows_as_vectors(mut product: Product) -> Product {
    let [rows, columns, depth] =
        [&product.rows, &product.columns, &product.depth].map(|axes| axes.iter().map(|axis| axis.size).product());
    let matrix_bytes = usize::saturating_mul(columns, depth * product.factors[1].element_type.size_bytes());
    let has_contiguous_lines = matches!((&product.columns[..], &product.depth[..]), ([column], [depth])
        if column.rhs_stride == 1 || depth.rhs_stride == 1);
    if !product.batch.is_empty()
        && rows <= MAX_VECTOR_ROWS
        && has_contiguous_lines
        && CACHED_MATRIX_BYTES.contains(&matrix_bytes)
    {
        product.batch.append(&mut product.rows);
    }
    product
}

fn gemm_step(Gemm { name, product, output }: Gemm, epilogue: Option<Launch>, writes: Vec<Write>) -> Step<Work> {
    let of_epilogue =
        epilogue.iter().flat_map(|launch| &launch.reads).map(|part| part.value).filter(|&value| value != output);
    let operands =
        product.factors.iter().map(|factor| factor.part).chain(product.starts.iter().map(|start| start.index));
    let reads = operands.map(|part| part.value).chain(of_epilogue).collect();
    let work = Work::Runtime(Box::new(move |placement, kernels| {
        let Product { batch, rows, columns, depth, starts, factors: [lhs, rhs], sum_type, suits_winograd } =
            product.clone();
        let starts = starts.iter().map(|start| StartIndex {
            axis: start.axis,
            index: start.index.slice(placement),
            index_type: start.index_type,
        });
        ThunkKind::Op(CpuOp::Contraction(Box::new(Contraction {
            batch,
            rows,
            columns,
            depth,
            starts: starts.collect(),
            lhs: lhs.part.slice(placement),
            lhs_type: lhs.element_type,
            rhs: rhs.part.slice(placement),
            rhs_type: rhs.element_type,
            output: slice_of(placement, output),
            output_type: sum_type,
            portable: kernels.is_portable(),
            allows_winograd: suits_winograd && !kernels.is_portable(),
            epilogue: epilogue.as_ref().map(|launch| kernels.call(launch, placement)),
        })))
    }));
    Step::operation(name, work, reads, writes, false)
}
