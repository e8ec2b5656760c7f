//! Float dots go to cuBLAS. So does a convolution that is a plain matrix product; the others, and integer dots, get a
//! tiled kernel. Quantized weights are read as they are stored, except by a large product with `f32`.

use backend::CompileError;
use backend::lower::{Factor, Part, Product, Site};
use buffer_plan::Write;
use gpu_runtime::program::{Gemm, GpuOp, Matrices, ThunkKind};
use hlo_ir::{ComputationId, ElementType, Op, Precision, PrecisionConfig};
use kernel_ir::MatrixType;
use runtime_core::Axis;

use super::{Launch, Lowerer, Work, formulas, push_launches, scratch, whole};
use crate::kernel::product::Tiled;
use crate::kernel::tensor_product::matrix_types;

/// cuBLAS takes sizes and leading strides as `int`.
const MAX_CUBLAS_SIZE: usize = i32::MAX as usize;

/// With no more rows than this, a product with quantized weights is bound by reading them, which plain sums do best.
const MAX_THIN_ROWS: usize = 4;

/// The size and the stride of each axis of an operand's batch, rows and columns.
type Walks = [Vec<(usize, usize)>; 3];

/// Where an operand's matrices are, but for its slice.
#[derive(Clone, Copy)]
struct Strides {
    is_transposed: bool,
    leading: usize,
    batch: usize,
}

fn size(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.size).product()
}

fn walks(Product { batch, rows, columns, depth, .. }: &Product) -> [Walks; 2] {
    [
        [batch, rows, depth].map(|axes| axes.iter().map(|axis| (axis.size, axis.lhs_stride)).collect()),
        [batch, depth, columns].map(|axes| axes.iter().map(|axis| (axis.size, axis.rhs_stride)).collect()),
    ]
}

/// The one size and stride that the axes amount to.
fn joined(axes: &[(usize, usize)]) -> Option<(usize, usize)> {
    let are_nested = axes.windows(2).all(|pair| pair[0].1 == pair[1].0 * pair[1].1);
    are_nested.then(|| (axes.iter().map(|axis| axis.0).product(), axes.last().map_or(0, |axis| axis.1)))
}

fn strides(walks: &Walks) -> Option<Strides> {
    let (batch, rows, columns) = (joined(&walks[0])?.1, joined(&walks[1])?, joined(&walks[2])?);
    let with_contiguous = |inner: (usize, usize), outer: (usize, usize), is_transposed| {
        let leading = if outer.0 == 1 { inner.0 } else { outer.1 };
        let fits = (inner.0 == 1 || inner.1 == 1) && (inner.0..=MAX_CUBLAS_SIZE).contains(&leading);
        fits.then_some(Strides { is_transposed, leading, batch })
    };
    with_contiguous(columns, rows, false).or_else(|| with_contiguous(rows, columns, true))
}

impl Lowerer<'_> {
    pub(super) fn product(&mut self, site: &mut Site<'_, Work>, calls: ComputationId) -> Result<(), CompileError> {
        let (product, fused) = (Product::of(site, calls)?, &site.module[calls]);
        assert!(product.starts.is_empty(), "fusion for a GPU stores each dynamic slice");
        let (walks, output) = (walks(&product), whole(site.results[0], site.instruction.array().size_bytes()));
        let [batch, rows, columns, depth] =
            [&product.batch, &product.rows, &product.columns, &product.depth].map(|axes| size(axes));
        let (precision, is_dot) = match &fused[fused.root()].op {
            Op::Dot(dot) => (&dot.precision, true),
            Op::Convolution(convolution) => (&convolution.precision, false),
            _ => return Err(CompileError::unsupported(site.instruction)),
        };
        let [lhs, rhs] = product.factors;
        let has_small_integers =
            [lhs, rhs].iter().any(|factor| factor.element_type.is_integer() && factor.element_type.bits() <= 8);
        if is_dot && has_small_integers && rows.min(columns) <= MAX_THIN_ROWS {
            return self.fusion(site, calls);
        }
        let matrix_types = matrix_types(&product, self.allows_tf32(precision));
        let reads_small_integers = has_small_integers && matrix_types.is_some_and(|types| types[0] != MatrixType::TF32);
        let suits_cublas = product.sum_type.is_float()
            && !reads_small_integers
            && [batch, rows, columns, depth].iter().all(|&size| size <= MAX_CUBLAS_SIZE)
            && (is_dot || walks.iter().all(|walks| strides(walks).is_some()));
        if !suits_cublas {
            return self.tiled_product(site, &product, matrix_types, output);
        }

        let operand_type = if lhs.element_type == rhs.element_type && !has_small_integers {
            lhs.element_type
        } else {
            product.sum_type
        };
        let operands =
            [self.matrices(site, lhs, &walks[0], operand_type)?, self.matrices(site, rhs, &walks[1], operand_type)?];
        let (output_type, allows_tf32) =
            (product.sum_type, operand_type == ElementType::F32 && self.allows_tf32(precision));
        let work = Work::Runtime(Box::new(move |placement| {
            let [lhs, rhs] = operands.map(|(part, Strides { is_transposed, leading, batch })| Matrices {
                slice: part.slice(placement),
                is_transposed,
                leading_stride: leading,
                batch_stride: batch,
            });
            let output = output.slice(placement);
            ThunkKind::Op(GpuOp::Gemm(Box::new(Gemm {
                batch,
                rows,
                columns,
                depth,
                lhs,
                rhs,
                operand_type,
                output,
                output_type,
                allows_tf32,
            })))
        }));
        site.push(work, operands.map(|(part, _)| part.value).into(), vec![Write::new(output.value, None)]);
        Ok(())
    }

    fn allows_tf32(&self, precision: &PrecisionConfig) -> bool {
        match precision.algorithm.as_deref() {
            Some("dot_tf32_tf32_f32") => true,
            None | Some("unset") => self.options.allows_tf32() && !precision.operands.contains(&Precision::Highest),
            Some(_) => false,
        }
    }

    /// An operand where it is if cuBLAS can read it there, or else a dense copy.
    fn matrices(
        &mut self,
        site: &mut Site<'_, Work>,
        Factor { part, element_type }: Factor,
        walks: &Walks,
        wanted: ElementType,
    ) -> Result<(Part, Strides), CompileError> {
        if let Some(strides) = strides(walks).filter(|_| element_type == wanted) {
            return Ok((part, strides));
        }
        let [batch, rows, columns] = walks.each_ref().map(|axes| axes.iter().map(|axis| axis.0).product::<usize>());
        let dense = scratch(site, batch * rows * columns * wanted.size_bytes());
        let packing =
            formulas::packing(&walks.concat(), part.size_bytes / element_type.size_bytes(), element_type, wanted);
        self.push_formula(site, packing, vec![part], dense)?;
        Ok((dense, Strides { is_transposed: false, leading: columns, batch: rows * columns }))
    }

    fn tiled_product(
        &mut self,
        site: &mut Site<'_, Work>,
        product: &Product,
        matrix_types: Option<[MatrixType; 2]>,
        output: Part,
    ) -> Result<(), CompileError> {
        let tiled = Tiled::new(product, matrix_types);
        let (kernel, segments) =
            (self.kernels.add(site.instruction, |builder| tiled.emit(builder))?, tiled.segments() as usize);
        let partial = if segments == 1 { output } else { scratch(site, segments * output.size_bytes) };
        push_launches(
            site,
            vec![Launch { kernel, reads: product.factors.map(|factor| factor.part).into(), writes: vec![partial] }],
        );
        if segments > 1 {
            let sum = formulas::sum_of_segments(segments, site.instruction.array().element_count(), product.sum_type);
            self.push_formula(site, sum, vec![partial], output)?;
        }
        Ok(())
    }
}
