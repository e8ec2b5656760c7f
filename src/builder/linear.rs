//! Products, transforms and factorizations.

use hlo_ir::{Dims, FftType, MatrixTranspose, Op, Precision, PrecisionConfig, RaggedDot, Shape};

use super::{Value, Window};
use crate::ElementType;

/// The dimension numbers of [`Value::dot`]. The result has the batch dimensions, then the other dimensions of the left
/// operand, then those of the right.
#[derive(Clone, Debug)]
#[must_use]
pub struct Dot(hlo_ir::Dot, Option<ElementType>);

impl Dot {
    /// Sums over these dimensions of the left and of the right operand, pair by pair.
    pub fn contracting(lhs: &[usize], rhs: &[usize]) -> Self {
        Self(hlo_ir::Dot { lhs_contracting: lhs.into(), rhs_contracting: rhs.into(), ..Default::default() }, None)
    }

    /// Makes a separate product for each position along these dimensions of the left and of the right operand.
    pub fn batch(mut self, lhs: &[usize], rhs: &[usize]) -> Self {
        (self.0.lhs_batch, self.0.rhs_batch) = (lhs.into(), rhs.into());
        self
    }

    /// The type of the result, in place of the left operand's.
    pub fn result_type(self, element_type: ElementType) -> Self {
        Self(self.0, Some(element_type))
    }

    /// Keeps a GPU from rounding `f32` operands to fewer bits.
    pub fn highest_precision(mut self) -> Self {
        self.0.precision.operands = [Precision::Highest; 2];
        self
    }
}

/// The dimension numbers of [`Value::convolution`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Convolution(Attributes);

#[derive(Clone, Debug)]
struct Attributes {
    labels: String,
    feature_groups: usize,
    batch_groups: usize,
    result_type: Option<ElementType>,
    precision: PrecisionConfig,
}

impl Convolution {
    /// Names the dimensions of the input, the kernel and the result as HLO text does. `b` is the batch, `f` the
    /// features, `i` and `o` the kernel's input and output features, and digits the spatial dimensions. So NHWC is
    /// `b01f_01io->b01f`, and PyTorch's order is `bf01_oi01->bf01`.
    pub fn new(labels: &str) -> Self {
        let (labels, precision) = (labels.to_owned(), PrecisionConfig::default());
        Self(Attributes { labels, feature_groups: 1, batch_groups: 1, result_type: None, precision })
    }

    setters! {
        /// Splits the features into groups, each with its own kernels. A depthwise convolution has one per feature.
        feature_groups(count: usize) => feature_groups;
        /// Splits the batch into groups, as the kernel's gradient in a grouped convolution needs.
        batch_groups(count: usize) => batch_groups;
        /// The type of the result, in place of the input's.
        result_type(element_type: ElementType) => result_type;
    }

    /// Keeps a GPU from rounding `f32` operands to fewer bits.
    pub fn highest_precision(mut self) -> Self {
        self.0.precision.operands = [Precision::Highest; 2];
        self
    }

    /// With an empty window. `None` if the labels are malformed.
    fn numbers(&self) -> Option<hlo_ir::Convolution> {
        let (operands, output) = self.0.labels.split_once("->")?;
        let (input, kernel) = operands.split_once('_')?;
        let positions = |labels: &str, [first, second]: [char; 2]| {
            let digits = (0..labels.len().checked_sub(2)?).map(|digit| labels.find(&digit.to_string()));
            Some((labels.find(first)?, labels.find(second)?, digits.collect::<Option<Dims>>()?))
        };
        let (input_batch, input_feature, input_spatial) = positions(input, ['b', 'f'])?;
        let (kernel_input_feature, kernel_output_feature, kernel_spatial) = positions(kernel, ['i', 'o'])?;
        let (output_batch, output_feature, output_spatial) = positions(output, ['b', 'f'])?;
        Some(hlo_ir::Convolution {
            window: Vec::new(),
            input_batch,
            input_feature,
            input_spatial,
            kernel_input_feature,
            kernel_output_feature,
            kernel_spatial,
            output_batch,
            output_feature,
            output_spatial,
            feature_group_count: self.0.feature_groups,
            batch_group_count: self.0.batch_groups,
            precision: self.0.precision.clone(),
        })
    }
}

/// The form of the equation that [`Value::triangular_solve`] solves: by default `a * x = b`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct TriangularSolve(hlo_ir::TriangularSolve);

impl TriangularSolve {
    /// Reads only the lower triangle of `a`.
    pub fn lower() -> Self {
        let transpose_a = MatrixTranspose::None;
        Self(hlo_ir::TriangularSolve { left_side: true, lower: true, unit_diagonal: false, transpose_a })
    }

    /// Reads only the upper triangle of `a`.
    pub fn upper() -> Self {
        Self(hlo_ir::TriangularSolve { lower: false, ..Self::lower().0 })
    }

    /// Solves `x * a = b`.
    pub fn right_side(self) -> Self {
        Self(hlo_ir::TriangularSolve { left_side: false, ..self.0 })
    }

    /// Takes the diagonal of `a` to be ones.
    pub fn unit_diagonal(self) -> Self {
        Self(hlo_ir::TriangularSolve { unit_diagonal: true, ..self.0 })
    }

    /// Uses the transpose of `a`.
    pub fn transposed(self) -> Self {
        Self(hlo_ir::TriangularSolve { transpose_a: MatrixTranspose::Transpose, ..self.0 })
    }

    /// Uses the conjugate transpose of `a`.
    pub fn adjoint(self) -> Self {
        Self(hlo_ir::TriangularSolve { transpose_a: MatrixTranspose::Adjoint, ..self.0 })
    }
}

fn of_type(element_type: Option<ElementType>) -> Option<Shape> {
    element_type.map(|element_type| Shape::array(element_type, &[]))
}

/// # Linear algebra
impl Value<'_> {
    /// The matrix product, as NumPy's `matmul` defines it. Each operand is a vector, a matrix, or a batch of matrices in
    /// its last two dimensions. The batch dimensions broadcast against each other, without copying either operand.
    #[track_caller]
    pub fn matmul(self, rhs: Self) -> Self {
        let (lhs_rank, rhs_rank) = (self.array().rank(), rhs.array().rank());
        if lhs_rank < 2 || rhs_rank <= 2 {
            return self.dot(rhs, &Dot::contracting(&[lhs_rank.saturating_sub(1)], &[rhs_rank.saturating_sub(2)]));
        }
        self.batched_matmul(rhs)
    }

    /// A batch dimension that only one operand has becomes a free dimension of the dot, like the rows or the columns.
    /// So `[5, 1, m, k]` times `[7, k, n]` is a dot of `[5, m, k]` and `[7, k, n]`, whose result `[5, m, 7, n]` is then
    /// transposed to `[5, 7, m, n]`.
    #[track_caller]
    fn batched_matmul(self, rhs: Self) -> Self {
        let shapes = [self.array(), rhs.array()];
        let rank = shapes[0].rank().max(shapes[1].rank());
        let (rows, columns) = (rank - 2, rank - 1);
        let [lhs_dims, rhs_dims] =
            shapes.each_ref().map(|shape| [&vec![1; rank - shape.rank()], shape.dims()].concat());
        let (mut shared, mut lhs_only, mut rhs_only) = (Dims::new(), Dims::new(), Dims::new());
        for dim in 0..rows {
            match (lhs_dims[dim], rhs_dims[dim]) {
                (left, right) if left == right => shared.push(dim),
                (_, 1) => lhs_only.push(dim),
                (1, _) => rhs_only.push(dim),
                (left, right) => {
                    let [lhs, rhs] = shapes;
                    return self
                        .builder
                        .fail(format!("matmul({lhs}, {rhs}): batch sizes {left} and {right} do not broadcast"));
                }
            }
        }
        let (lhs, lhs_batch, lhs_rank) = self.without_dimensions(&lhs_dims, &rhs_only, &shared);
        let (rhs, rhs_batch, rhs_rank) = rhs.without_dimensions(&rhs_dims, &lhs_only, &shared);
        let product = lhs.dot(rhs, &Dot::contracting(&[lhs_rank - 1], &[rhs_rank - 2]).batch(&lhs_batch, &rhs_batch));
        let order = [&shared[..], &lhs_only, &[rows], &rhs_only, &[columns]].concat();
        let mut permutation: Dims = (0..rank).collect();
        permutation.sort_by_key(|&position| order[position]);
        if permutation.is_sorted() { product } else { product.transpose(&permutation) }
    }

    /// Reshapes to `dims` without the `dropped` dimensions, which have size 1. Also returns the new positions of the
    /// `tracked` dimensions, and the new rank.
    #[track_caller]
    fn without_dimensions(self, dims: &[usize], dropped: &[usize], tracked: &[usize]) -> (Self, Dims, usize) {
        let kept: Dims = (0..dims.len()).filter(|dim| !dropped.contains(dim)).collect();
        let sizes: Dims = kept.iter().map(|&dim| dims[dim]).collect();
        let positions = (0..kept.len()).filter(|&position| tracked.contains(&kept[position])).collect();
        (if self.array().dims() == &sizes[..] { self } else { self.reshape(&sizes) }, positions, kept.len())
    }

    /// The general product of two arrays.
    #[track_caller]
    pub fn dot(self, rhs: Self, numbers: &Dot) -> Self {
        self.builder.add(Op::Dot(numbers.0.clone().into()), &[self, rhs], of_type(numbers.1))
    }

    /// A product in groups, as in a mixture of experts. `group_sizes` splits dimension `lhs_ragged` of this array. If
    /// that is neither contracted nor a batch, each group has its own entry of dimension `rhs_group` of `rhs`.
    #[track_caller]
    pub fn ragged_dot(
        self,
        rhs: Self,
        group_sizes: Self,
        numbers: &Dot,
        lhs_ragged: usize,
        rhs_group: Option<usize>,
    ) -> Self {
        let (lhs_ragged, rhs_group) = (Dims::from_slice(&[lhs_ragged]), rhs_group.into_iter().collect());
        let ragged = RaggedDot { dot: numbers.0.clone(), lhs_ragged, rhs_group };
        self.builder.add(Op::RaggedDot(ragged.into()), &[self, rhs, group_sizes], of_type(numbers.1))
    }

    /// The convolution with `kernel`, which is not flipped. The window has the kernel's spatial dimensions.
    #[track_caller]
    pub fn convolution(self, kernel: Self, numbers: &Convolution, window: &Window) -> Self {
        let shape = kernel.array();
        let Some(mut convolution) = numbers.numbers().filter(|found| found.kernel_spatial.len() + 2 == shape.rank())
        else {
            return self.builder.fail(format!("{:?} does not label a convolution with {shape}", numbers.0.labels));
        };
        let sizes: Dims = convolution.kernel_spatial.iter().map(|&dim| shape.dims()[dim]).collect();
        convolution.window = window.of_sizes(&sizes, self.builder);
        self.builder.add(Op::Convolution(convolution.into()), &[self, kernel], of_type(numbers.0.result_type))
    }

    /// The lower Cholesky factor of each matrix in the last two dimensions, of which it reads the lower triangle.
    #[track_caller]
    pub fn cholesky(self) -> Self {
        self.apply(Op::Cholesky { lower: true })
    }

    /// Solves for `x`, where this array is the triangular matrix `a`, or a batch of them.
    #[track_caller]
    pub fn triangular_solve(self, b: Self, form: TriangularSolve) -> Self {
        self.builder.add(Op::TriangularSolve(form.0), &[self, b], None)
    }

    /// The Fourier transform of a complex array over its last one to three dimensions, which have these lengths.
    #[track_caller]
    pub fn fft(self, lengths: &[usize]) -> Self {
        self.apply(Op::Fft { fft_type: FftType::Fft, lengths: lengths.into() })
    }

    /// The inverse of [`fft`](Self::fft).
    #[track_caller]
    pub fn ifft(self, lengths: &[usize]) -> Self {
        self.apply(Op::Fft { fft_type: FftType::Ifft, lengths: lengths.into() })
    }

    /// The Fourier transform of a real array. Of the last dimension, it keeps `length / 2 + 1` elements.
    #[track_caller]
    pub fn rfft(self, lengths: &[usize]) -> Self {
        self.apply(Op::Fft { fft_type: FftType::Rfft, lengths: lengths.into() })
    }

    /// The inverse of [`rfft`](Self::rfft), with the same lengths.
    #[track_caller]
    pub fn irfft(self, lengths: &[usize]) -> Self {
        self.apply(Op::Fft { fft_type: FftType::Irfft, lengths: lengths.into() })
    }
}
