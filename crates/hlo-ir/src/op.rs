//! The operations, each with its attributes.

use smallvec::SmallVec;

use crate::attributes::*;
use crate::{Collective, CollectiveKind, ComputationId, Dims, Literal, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    Abs,
    Acos,
    Acosh,
    Asin,
    Asinh,
    Atanh,
    Cbrt,
    Ceil,
    Clz,
    Cos,
    Cosh,
    /// XLA has no such op. It stands for a custom call, so that the call can be fused.
    Digamma,
    Erf,
    Exp,
    Exp2,
    Expm1,
    Floor,
    Imag,
    IsFinite,
    /// Like `Digamma`, this stands for a custom call.
    Lgamma,
    Log,
    Log1p,
    Log2,
    Logistic,
    Negate,
    Not,
    Popcount,
    Real,
    RoundNearestAfz,
    RoundNearestEven,
    Rsqrt,
    Sign,
    Sin,
    Sinh,
    Sqrt,
    Tan,
    Tanh,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    Add,
    And,
    Atan2,
    Complex,
    Divide,
    Maximum,
    Minimum,
    Mulhi,
    Multiply,
    Or,
    Power,
    Remainder,
    ShiftLeft,
    ShiftRightArithmetic,
    ShiftRightLogical,
    Subtract,
    Xor,
}

/// What an instruction computes. Operands are in XLA's order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Parameter {
        number: usize,
    },
    Constant(Box<Literal>),
    /// `constant({...})`: the dump left the values out.
    ElidedConstant,
    Iota {
        dimension: usize,
    },
    GetDimensionSize {
        dimension: usize,
    },

    Unary(UnaryOp),
    Binary(BinaryOp),
    Compare {
        direction: Direction,
        order: Order,
    },
    /// The predicate may be a scalar.
    Select,
    /// Either bound may be a scalar.
    Clamp,
    Fma,
    Convert,
    BitcastConvert,
    /// Rounds a float to an integer, away from zero if the second operand, read as a fraction, is less than the part
    /// that truncation would drop.
    StochasticConvert,
    ReducePrecision {
        exponent_bits: u32,
        mantissa_bits: u32,
    },
    Map {
        to_apply: ComputationId,
    },

    Copy,
    /// Reads the operand's bytes, in its layout, as the result's shape and layout.
    Bitcast,
    Reshape,
    Broadcast {
        dimensions: Dims,
    },
    Transpose {
        permutation: Dims,
    },
    Reverse {
        dimensions: Dims,
    },
    Slice(Vec<SliceDim>),
    Pad(Vec<PadDim>),
    Concatenate {
        dimension: usize,
    },
    /// The slice has the size of the result.
    DynamicSlice,
    DynamicUpdateSlice,
    Gather(Box<Gather>),
    Scatter(Box<Scatter>),

    Reduce {
        dimensions: Dims,
        combiner: ComputationId,
    },
    ReduceWindow {
        window: Vec<WindowDim>,
        combiner: ComputationId,
    },
    SelectAndScatter {
        window: Vec<WindowDim>,
        select: ComputationId,
        scatter: ComputationId,
    },
    Scan(Scan),
    Dot(Box<Dot>),
    RaggedDot(Box<RaggedDot>),
    Convolution(Box<Convolution>),
    Sort {
        dimension: usize,
        is_stable: bool,
        comparator: ComputationId,
    },
    TopK {
        k: usize,
        largest: bool,
    },
    Fft {
        fft_type: FftType,
        lengths: Dims,
    },
    Cholesky {
        lower: bool,
    },
    TriangularSolve(TriangularSolve),
    /// `epsilon_bits` holds an `f32`, so that ops can be hashed.
    BatchNorm {
        kind: BatchNormKind,
        epsilon_bits: u32,
        feature_index: usize,
    },
    Rng(RngDistribution),
    RngBitGenerator(RngAlgorithm),
    /// Yields the execution's counter of 128 bits, low word first, and adds `delta` to it. `rng` draws from that
    /// counter, and adds one for each element.
    RngGetAndUpdateState {
        delta: i64,
    },

    Tuple,
    GetTupleElement {
        index: usize,
    },
    Call {
        to_apply: ComputationId,
    },
    Fusion {
        kind: FusionKind,
        calls: ComputationId,
    },
    While {
        condition: ComputationId,
        body: ComputationId,
    },
    /// An integer selects a branch, the last if out of range. A `pred` selects the first of two when true.
    Conditional {
        branches: Vec<ComputationId>,
    },
    CustomCall(Box<CustomCall>),

    Collective(Box<Collective>),
    CollectiveDone(CollectiveKind),
    ReplicaId,
    PartitionId,

    OptBarrier,
    AfterAll,
    AddDependency,
    CopyStart,
    CopyDone,
    AsyncStart {
        calls: ComputationId,
    },
    AsyncUpdate,
    AsyncDone,
}

/// Lists the computations of an op through either kind of reference.
macro_rules! callees {
    ($op:expr, $($borrow:tt)+) => {
        match $op {
            Op::Map { to_apply: callee }
            | Op::Reduce { combiner: callee, .. }
            | Op::ReduceWindow { combiner: callee, .. }
            | Op::Sort { comparator: callee, .. }
            | Op::Scan(Scan { to_apply: callee, .. })
            | Op::Call { to_apply: callee }
            | Op::Fusion { calls: callee, .. }
            | Op::AsyncStart { calls: callee } => [callee].into_iter().collect(),
            Op::Scatter(scatter) => [$($borrow)+ scatter.combiner].into_iter().collect(),
            Op::SelectAndScatter { select, scatter, .. } => [select, scatter].into(),
            Op::While { condition, body } => [condition, body].into(),
            Op::Conditional { branches } => branches.into_iter().collect(),
            Op::CustomCall(call) => ($($borrow)+ call.called_computations).into_iter().collect(),
            Op::Collective(collective) => ($($borrow)+ collective.combiner).into_iter().collect(),
            _ => SmallVec::new(),
        }
    };
}

impl Op {
    /// The computations that this op calls.
    pub fn callees(&self) -> impl Iterator<Item = ComputationId> {
        let callees: SmallVec<[&ComputationId; 2]> = callees!(self, &);
        callees.into_iter().copied()
    }

    pub fn callees_mut(&mut self) -> SmallVec<[&mut ComputationId; 2]> {
        callees!(self, &mut)
    }

    /// Whether this op itself reads and advances the execution's random state.
    pub fn uses_rng_state(&self) -> bool {
        matches!(self, Op::Rng(_) | Op::RngGetAndUpdateState { .. })
    }

    /// XLA also calls the order of integers total; here only a comparison of floats says so.
    pub(crate) fn drop_needless_order(&mut self, operand: Option<&Shape>) {
        if let (Op::Compare { order, .. }, Some(Shape::Array(operand))) = (self, operand)
            && !operand.element_type().is_float()
        {
            *order = Order::Partial;
        }
    }
}
