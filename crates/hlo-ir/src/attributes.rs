//! The compound attributes of ops, named as in XLA.

use smallvec::SmallVec;

use crate::{ComputationId, Dims, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

/// How `compare` orders floats. Other types always use `Partial`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// IEEE comparison: NaN is unordered and the zeros are equal.
    Partial,
    /// -NaN < -inf < -0 < +0 < +inf < +NaN.
    Total,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SliceDim {
    pub start: usize,
    pub limit: usize,
    pub stride: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PadDim {
    pub low: i64,
    pub high: i64,
    pub interior: usize,
}

impl PadDim {
    /// The window of one element that reads this padding.
    pub fn as_window(&self) -> WindowDim {
        WindowDim { pad_low: self.low, pad_high: self.high, base_dilation: self.interior + 1, ..WindowDim::of_size(1) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowDim {
    pub size: usize,
    pub stride: usize,
    pub pad_low: i64,
    pub pad_high: i64,
    /// `lhs_dilate` in HLO text.
    pub base_dilation: usize,
    /// `rhs_dilate` in HLO text.
    pub window_dilation: usize,
    pub reversed: bool,
}

impl WindowDim {
    /// A dense window that moves one element at a time.
    pub fn of_size(size: usize) -> Self {
        Self { size, stride: 1, pad_low: 0, pad_high: 0, base_dilation: 1, window_dilation: 1, reversed: false }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    #[default]
    Default,
    High,
    Highest,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PrecisionConfig {
    pub operands: [Precision; 2],
    /// As spelled in HLO text, such as `dot_bf16_bf16_f32`.
    pub algorithm: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Dot {
    pub lhs_batch: Dims,
    pub rhs_batch: Dims,
    pub lhs_contracting: Dims,
    pub rhs_contracting: Dims,
    pub precision: PrecisionConfig,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RaggedDot {
    pub dot: Dot,
    pub lhs_ragged: Dims,
    pub rhs_group: Dims,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub window: Vec<WindowDim>,
    pub input_batch: usize,
    pub input_feature: usize,
    pub input_spatial: Dims,
    pub kernel_input_feature: usize,
    pub kernel_output_feature: usize,
    pub kernel_spatial: Dims,
    pub output_batch: usize,
    pub output_feature: usize,
    pub output_spatial: Dims,
    pub feature_group_count: usize,
    pub batch_group_count: usize,
    pub precision: PrecisionConfig,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Gather {
    pub offset_dims: Dims,
    pub collapsed_slice_dims: Dims,
    pub start_index_map: Dims,
    pub operand_batching_dims: Dims,
    pub start_indices_batching_dims: Dims,
    pub index_vector_dim: usize,
    pub slice_sizes: Dims,
    pub indices_are_sorted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scatter {
    pub update_window_dims: Dims,
    pub inserted_window_dims: Dims,
    pub scatter_dims_to_operand_dims: Dims,
    pub input_batching_dims: Dims,
    pub scatter_indices_batching_dims: Dims,
    pub index_vector_dim: usize,
    pub indices_are_sorted: bool,
    pub unique_indices: bool,
    pub combiner: ComputationId,
}

/// A loop along one dimension. The operands are the inputs, then the initial carries. Each step passes a slice of every
/// input and the carries to `to_apply`, which returns a slice of every output and the next carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scan {
    pub dimension: usize,
    pub num_carries: usize,
    pub is_reverse: bool,
    /// Whether the steps may be regrouped.
    pub is_associative: bool,
    pub to_apply: ComputationId,
}

impl Scan {
    /// The number of steps: the size of the first input along the dimension, or without inputs that of the first output.
    pub fn length(&self, operands: &[&Shape], result: Option<&Shape>) -> Option<usize> {
        let first = if operands.len() > self.num_carries {
            operands[0]
        } else {
            result.map(Shape::parts).filter(|parts| parts.len() > self.num_carries)?.first()?
        };
        first.as_array()?.dims().get(self.dimension).copied()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FftType {
    Fft,
    Ifft,
    Rfft,
    Irfft,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RngAlgorithm {
    Default,
    ThreeFry,
    Philox,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RngDistribution {
    Uniform,
    Normal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MatrixTranspose {
    None,
    Transpose,
    Adjoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TriangularSolve {
    pub left_side: bool,
    pub lower: bool,
    pub unit_diagonal: bool,
    pub transpose_a: MatrixTranspose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BatchNormKind {
    Training,
    Inference,
    Grad,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FusionKind {
    Loop,
    Input,
    Output,
    Custom,
}

/// A path into nested tuples.
pub type ShapeIndex = SmallVec<[usize; 2]>;

/// A result that starts as the contents of an operand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OperandAlias {
    pub output: ShapeIndex,
    pub operand: usize,
    pub operand_index: ShapeIndex,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct CustomCall {
    pub target: String,
    pub backend_config: crate::Attributes,
    /// The number of XLA's `CustomCallApiVersion`.
    pub api_version: u8,
    /// The layouts in which the handler wants its operands; with them, the result's layout counts too.
    pub operand_layouts: Option<Vec<Shape>>,
    pub aliases: Vec<OperandAlias>,
    pub has_side_effect: bool,
    pub called_computations: Vec<ComputationId>,
}

impl CustomCall {
    /// Whether this only annotates its operand with a sharding or a placement, so that on one device it is a copy.
    /// The verifier checks that it has one operand, shaped like the result, unless it is a manual border.
    pub fn is_identity(&self) -> bool {
        match self.target.as_str() {
            "Sharding" | "SPMDFullToShardShape" | "SPMDShardToFullShape" | "LayoutConstraint" => true,
            "annotate_device_placement" | "MoveToHost" | "MoveToDevice" | "Pin" | "Unpin" => true,
            "xla.sdy.ShardingGroup" => false,
            other => other.starts_with("xla.sdy."),
        }
    }

    /// Whether this enters or leaves a region in which the user's code manages each device's part.
    pub fn is_manual_border(&self) -> bool {
        self.is_sharding_request() && self.target.ends_with("Shape")
    }

    /// Whether this is addressed to the SPMD partitioner, which removes it.
    pub(crate) fn is_sharding_request(&self) -> bool {
        matches!(self.target.as_str(), "Sharding" | "SPMDFullToShardShape" | "SPMDShardToFullShape")
            || self.target.starts_with("xla.sdy.")
    }

    /// Whether this is `topk` with `largest=true`, and `k` given by the result's shape, which the verifier checks.
    pub fn is_top_k(&self) -> bool {
        self.target == "TopK"
    }

    /// Whether this asks for memory whose contents are unspecified. Helio gives zeros, so that results are repeatable.
    pub fn is_allocation(&self) -> bool {
        matches!(self.target.as_str(), "AllocateBuffer" | "CreateBuffer")
    }

    /// Whether this is `ApproxTopK`: arrays and an initial value for each, and a comparator as for `sort`. The exact
    /// answer meets any recall target, so it is the start of the sorted arrays, as long as the result's shape says.
    pub fn is_approx_top_k(&self) -> bool {
        self.target == "ApproxTopK"
    }

    /// The dimension that an `ApproxTopK` sorts, from its `backend_config` in MLIR's syntax or in JSON.
    pub fn reduction_dim(&self) -> Option<usize> {
        self.backend_config.integer("reduction_dim").ok().or_else(|| self.backend_config.json_integer("reduction_dim"))
    }

    /// Whether Helio computes this itself, so that it needs no handler.
    pub fn is_intrinsic(&self) -> bool {
        self.is_identity() || self.is_top_k() || self.is_allocation() || self.is_approx_top_k()
    }
}
