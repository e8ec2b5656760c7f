//! How XLA spells opcodes and the values of attributes.

use crate::attributes::*;
use crate::sharding::{Reduction, Replication};
use crate::{BinaryOp, CollectiveKind, Op, UnaryOp};

pub(crate) trait Spelled: Sized {
    fn name(self) -> &'static str;
    fn from_name(name: &str) -> Option<Self>;
}

macro_rules! spell {
    ($type:ty: $($variant:ident $name:literal),+ $(,)?) => {
        impl Spelled for $type {
            fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name),+
                }
            }

            fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }
    };
}

spell!(Reduction: Sum "sum", Max "max", Min "min");
spell!(Replication:
    Replicated "replicated", Maximal "maximal", Manual "manual", Unknown "unknown", Unreduced "unreduced");
spell!(UnaryOp:
    Abs "abs", Acos "acos", Acosh "acosh", Asin "asin", Asinh "asinh", Atanh "atanh", Cbrt "cbrt", Ceil "ceil",
    Clz "count-leading-zeros", Cos "cosine", Cosh "cosh", Erf "erf", Exp "exponential", Exp2 "exp2",
    Expm1 "exponential-minus-one", Floor "floor", Imag "imag", IsFinite "is-finite", Log "log", Log1p "log-plus-one",
    Log2 "log2", Logistic "logistic", Negate "negate", Not "not", Popcount "popcnt", Real "real",
    RoundNearestAfz "round-nearest-afz", RoundNearestEven "round-nearest-even", Rsqrt "rsqrt", Sign "sign",
    Sin "sine", Sinh "sinh", Sqrt "sqrt", Tan "tan", Tanh "tanh", Digamma "digamma", Lgamma "lgamma",
);
spell!(BinaryOp:
    Add "add", And "and", Atan2 "atan2", Complex "complex", Divide "divide", Maximum "maximum", Minimum "minimum",
    Mulhi "mulhi", Multiply "multiply", Or "or", Power "power", Remainder "remainder", ShiftLeft "shift-left",
    ShiftRightArithmetic "shift-right-arithmetic", ShiftRightLogical "shift-right-logical", Subtract "subtract",
    Xor "xor",
);
spell!(BatchNormKind: Training "batch-norm-training", Inference "batch-norm-inference", Grad "batch-norm-grad");
spell!(Direction: Eq "EQ", Ne "NE", Lt "LT", Le "LE", Gt "GT", Ge "GE");
spell!(Order: Partial "PARTIAL", Total "TOTAL");
spell!(Precision: Default "default", High "high", Highest "highest");
spell!(FftType: Fft "FFT", Ifft "IFFT", Rfft "RFFT", Irfft "IRFFT");
spell!(RngAlgorithm: Default "rng_default", ThreeFry "rng_three_fry", Philox "rng_philox");
spell!(RngDistribution: Uniform "rng_uniform", Normal "rng_normal");
spell!(MatrixTranspose: None "NO_TRANSPOSE", Transpose "TRANSPOSE", Adjoint "ADJOINT");
spell!(FusionKind: Loop "kLoop", Input "kInput", Output "kOutput", Custom "kCustom");

/// Indexed by `CustomCall::api_version`.
pub(crate) const API_VERSIONS: [&str; 5] = [
    "API_VERSION_UNSPECIFIED",
    "API_VERSION_ORIGINAL",
    "API_VERSION_STATUS_RETURNING",
    "API_VERSION_STATUS_RETURNING_UNIFIED",
    "API_VERSION_TYPED_FFI",
];

/// Indexed by XLA's number for the algorithm.
pub(crate) const DOT_ALGORITHMS: [&str; 16] = [
    "unset",
    "dot_any_f8_any_f8_f32",
    "dot_any_f8_any_f8_f32_fast_accum",
    "dot_f16_f16_f16",
    "dot_f16_f16_f32",
    "dot_bf16_bf16_bf16",
    "dot_bf16_bf16_f32",
    "dot_bf16_bf16_f32_x3",
    "dot_bf16_bf16_f32_x6",
    "dot_tf32_tf32_f32",
    "dot_tf32_tf32_f32_x3",
    "dot_f32_f32_f32",
    "dot_f64_f64_f64",
    "dot_bf16_bf16_f32_x9",
    "dot_bf16_bf16_fp8x3",
    "dot_bf16_bf16_fp8x4",
];

/// Whether XLA has this opcode and Helio does not, in its plain or its asynchronous form.
pub(crate) fn is_unsupported_opcode(opcode: &str) -> bool {
    const UNSUPPORTED: &str =
        "collective-reduce ragged-all-to-all send recv dynamic-reshape set-dimension-size scaled-dot shuffle";
    let plain = ["-start", "-update", "-done"].iter().find_map(|suffix| opcode.strip_suffix(suffix));
    UNSUPPORTED.split(' ').any(|name| name == plain.unwrap_or(opcode))
}

/// A tiled layout orders elements in a way that no other op can see, so tiles are dropped everywhere else.
pub(crate) const TILED_BITCAST: &str = "a bitcast to or from a tiled layout";

/// XLA's GPU compiler gives these kinds to convolutions whose operands it has changed to suit cuDNN's backward routines.
pub(crate) const BACKWARD_CONVOLUTION: &str = "a `convolution_kind` other than `fprop`";

pub(crate) const DYNAMIC_ROOT: &str = "a broadcast from a root that is chosen at run time";

impl Op {
    /// The op with this opcode, if it is one that has no attributes.
    pub fn without_attributes(opcode: &str) -> Option<Self> {
        Some(match opcode {
            "select" => Op::Select,
            "clamp" => Op::Clamp,
            "fma" => Op::Fma,
            "convert" => Op::Convert,
            "bitcast-convert" => Op::BitcastConvert,
            "stochastic-convert" => Op::StochasticConvert,
            "copy" | "domain" => Op::Copy,
            "bitcast" => Op::Bitcast,
            "reshape" => Op::Reshape,
            "dynamic-update-slice" => Op::DynamicUpdateSlice,
            "tuple" => Op::Tuple,
            "replica-id" => Op::ReplicaId,
            "partition-id" => Op::PartitionId,
            "opt-barrier" => Op::OptBarrier,
            "after-all" => Op::AfterAll,
            "add-dependency" => Op::AddDependency,
            "copy-start" => Op::CopyStart,
            "copy-done" => Op::CopyDone,
            "infeed" | "outfeed" => crate::edit::feeds::stand_in(opcode),
            "async-update" => Op::AsyncUpdate,
            "async-done" => Op::AsyncDone,
            _ => {
                return BinaryOp::from_name(opcode)
                    .map(Op::Binary)
                    .or_else(|| UnaryOp::from_name(opcode).map(Op::Unary))
                    .or_else(|| CollectiveKind::of_done_opcode(opcode).map(Op::CollectiveDone));
            }
        })
    }

    /// The opcode, as HLO text spells it.
    pub fn name(&self) -> &'static str {
        match self {
            Op::Parameter { .. } => "parameter",
            Op::Constant(_) | Op::ElidedConstant => "constant",
            Op::Iota { .. } => "iota",
            Op::GetDimensionSize { .. } => "get-dimension-size",
            Op::Unary(op) => op.name(),
            Op::Binary(op) => op.name(),
            Op::Compare { .. } => "compare",
            Op::Select => "select",
            Op::Clamp => "clamp",
            Op::Fma => "fma",
            Op::Convert => "convert",
            Op::BitcastConvert => "bitcast-convert",
            Op::StochasticConvert => "stochastic-convert",
            Op::ReducePrecision { .. } => "reduce-precision",
            Op::Map { .. } => "map",
            Op::Copy => "copy",
            Op::Bitcast => "bitcast",
            Op::Reshape => "reshape",
            Op::Broadcast { .. } => "broadcast",
            Op::Transpose { .. } => "transpose",
            Op::Reverse { .. } => "reverse",
            Op::Slice(_) => "slice",
            Op::Pad(_) => "pad",
            Op::Concatenate { .. } => "concatenate",
            Op::DynamicSlice => "dynamic-slice",
            Op::DynamicUpdateSlice => "dynamic-update-slice",
            Op::Gather(_) => "gather",
            Op::Scatter(_) => "scatter",
            Op::Reduce { .. } => "reduce",
            Op::ReduceWindow { .. } => "reduce-window",
            Op::SelectAndScatter { .. } => "select-and-scatter",
            Op::Scan(_) => "scan",
            Op::Dot(_) => "dot",
            Op::RaggedDot(_) => "ragged-dot",
            Op::Convolution(_) => "convolution",
            Op::Sort { .. } => "sort",
            Op::TopK { .. } => "topk",
            Op::Fft { .. } => "fft",
            Op::Cholesky { .. } => "cholesky",
            Op::TriangularSolve(_) => "triangular-solve",
            Op::BatchNorm { kind, .. } => kind.name(),
            Op::Rng(_) => "rng",
            Op::RngBitGenerator(_) => "rng-bit-generator",
            Op::RngGetAndUpdateState { .. } => "rng-get-and-update-state",
            Op::Tuple => "tuple",
            Op::GetTupleElement { .. } => "get-tuple-element",
            Op::Call { .. } => "call",
            Op::Fusion { .. } => "fusion",
            Op::While { .. } => "while",
            Op::Conditional { .. } => "conditional",
            Op::CustomCall(_) => "custom-call",
            Op::Collective(collective) => {
                let opcodes = collective.kind.opcodes();
                opcodes.get(usize::from(collective.is_start)).unwrap_or(&opcodes[0])
            }
            Op::CollectiveDone(kind) => kind.opcodes().get(2).unwrap_or(&"async-done"),
            Op::ReplicaId => "replica-id",
            Op::PartitionId => "partition-id",
            Op::OptBarrier => "opt-barrier",
            Op::AfterAll => "after-all",
            Op::AddDependency => "add-dependency",
            Op::CopyStart => "copy-start",
            Op::CopyDone => "copy-done",
            Op::AsyncStart { .. } => "async-start",
            Op::AsyncUpdate => "async-update",
            Op::AsyncDone => "async-done",
        }
    }
}
