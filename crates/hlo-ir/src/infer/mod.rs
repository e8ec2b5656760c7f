//! Shape inference, which also checks every operand and attribute of an op.

mod collective;
mod control;
mod elementwise;
mod indexing;
mod linear;
mod movement;
mod reduction;

use smallvec::SmallVec;

pub(crate) use self::collective::resized;
use crate::limits::{MAX_ARRAY_BYTES, MAX_NESTING, MAX_RANK, MAX_SHAPE_NODES};
use crate::{ArrayShape, Computation, ComputationId, ElementType, Op, Shape};

/// Why an op cannot apply to its operands.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ShapeError {
    #[error("expected {expected} operands, found {actual}")]
    OperandCount { expected: usize, actual: usize },
    #[error("{what} should be {expected}, but is {actual}")]
    Mismatch { what: &'static str, expected: String, actual: String },
    #[error("is not defined for elements of type {0}")]
    ElementType(ElementType),
    #[error("{what} exceeds the limit of {limit}")]
    Limit { what: &'static str, limit: usize },
    #[error("the shape of the result cannot be inferred, and must be written")]
    Undeclared,
    #[error("{0}")]
    Invalid(String),
}

type Result<T, E = ShapeError> = std::result::Result<T, E>;

impl ShapeError {
    #[cold]
    pub(crate) fn mismatch(what: &'static str, expected: &impl ToString, actual: &impl ToString) -> Self {
        Self::Mismatch { what, expected: expected.to_string(), actual: actual.to_string() }
    }

    pub fn at_most(what: &'static str, value: usize, limit: usize) -> Result<()> {
        if value <= limit { Ok(()) } else { Err(Self::Limit { what, limit }) }
    }
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::ShapeError::Invalid(format!($($message)+))),
        }
    };
}
pub(crate) use ensure;

/// The row-major shape of `op` applied to operands whose shapes are within the [`crate::limits`].
///
/// `declared` supplies only what the operands cannot: all of a parameter's or a custom call's shape, the dimensions of a
/// reshape, broadcast, iota or dynamic-slice, and the element type of a conversion. The element type of a dot or a
/// convolution is the left operand's unless it is declared.
pub fn infer_shape(
    op: &Op,
    operands: &[&Shape],
    declared: Option<&Shape>,
    computations: &[Computation],
) -> Result<Shape> {
    infer_with_layouts(op, operands, declared, computations).map(|shape| shape.without_layout())
}

/// Leaves in the layouts of shapes that pass through unchanged, which saves walking them.
pub(crate) fn infer_with_layouts(
    op: &Op,
    operands: &[&Shape],
    declared: Option<&Shape>,
    computations: &[Computation],
) -> Result<Shape> {
    let site = &Site { operands, declared, computations };
    let array = match op {
        Op::Parameter { .. } => return site.operands::<0>().and_then(|_| site.declared().cloned()),
        Op::Constant(literal) => site.operands::<0>().map(|_| literal.shape().clone()),
        Op::ElidedConstant => site.operands::<0>().and_then(|_| site.declared_array().cloned()),
        Op::Iota { dimension } => movement::iota(site, *dimension),
        Op::GetDimensionSize { dimension } => movement::dimension_size(site, *dimension),

        Op::Unary(op) => elementwise::unary(site, *op),
        Op::Binary(op) => elementwise::binary(site, *op),
        Op::Compare { direction, order } => elementwise::compare(site, *direction, *order),
        Op::Select => elementwise::select(site),
        Op::Clamp => elementwise::clamp(site),
        Op::Fma => elementwise::fma(site),
        Op::Convert => elementwise::convert(site),
        Op::BitcastConvert => elementwise::bitcast_convert(site),
        Op::StochasticConvert => elementwise::stochastic_convert(site),
        Op::ReducePrecision { exponent_bits, mantissa_bits } => {
            elementwise::reduce_precision(site, *exponent_bits, *mantissa_bits)
        }
        Op::Map { to_apply } => elementwise::map(site, *to_apply),

        Op::Copy | Op::OptBarrier | Op::AsyncUpdate => return site.operands().map(|[operand]| operand.clone()),
        Op::Bitcast => movement::bitcast(site),
        Op::Reshape => movement::reshape(site),
        Op::Broadcast { dimensions } => movement::broadcast(site, dimensions),
        Op::Transpose { permutation } => movement::transpose(site, permutation),
        Op::Reverse { dimensions } => movement::reverse(site, dimensions),
        Op::Slice(slices) => movement::slice(site, slices),
        Op::Pad(padding) => movement::pad(site, padding),
        Op::Concatenate { dimension } => movement::concatenate(site, *dimension),
        Op::DynamicSlice => indexing::dynamic_slice(site),
        Op::DynamicUpdateSlice => indexing::dynamic_update_slice(site),
        Op::Gather(gather) => indexing::gather(site, gather),
        Op::Scatter(scatter) => return indexing::scatter(site, scatter),

        Op::Reduce { dimensions, combiner } => return reduction::reduce(site, dimensions, *combiner),
        Op::ReduceWindow { window, combiner } => return reduction::reduce_window(site, window, *combiner),
        Op::SelectAndScatter { window, select, scatter } => {
            reduction::select_and_scatter(site, window, *select, *scatter)
        }
        Op::Scan(scan) => return control::scan(site, scan),
        Op::Sort { dimension, comparator, .. } => return reduction::sort(site, *dimension, *comparator),
        Op::TopK { k, .. } => return reduction::top_k(site, *k),
        Op::BatchNorm { kind, feature_index, .. } => return reduction::batch_norm(site, *kind, *feature_index),
        Op::Dot(dot) => linear::dot(site, dot),
        Op::RaggedDot(ragged) => linear::ragged_dot(site, ragged),
        Op::Convolution(convolution) => linear::convolution(site, convolution),
        Op::Fft { fft_type, lengths } => linear::fft(site, *fft_type, lengths),
        Op::Cholesky { .. } => linear::cholesky(site),
        Op::TriangularSolve(options) => linear::triangular_solve(site, options),
        Op::Rng(distribution) => elementwise::rng(site, *distribution),
        Op::RngBitGenerator(algorithm) => return elementwise::rng_bit_generator(site, *algorithm),
        Op::RngGetAndUpdateState { .. } => site.operands::<0>().map(|_| ArrayShape::new(ElementType::U64, &[2])),

        Op::Tuple => return Ok(Shape::tuple(operands.iter().copied().cloned())),
        Op::GetTupleElement { index } => return control::tuple_element(site, *index),
        Op::CopyDone => return control::tuple_element(site, 0),
        Op::AsyncDone => return control::tuple_element(site, 1),
        Op::Call { to_apply: callee } | Op::Fusion { calls: callee, .. } => {
            return site.call(*callee, operands.iter().copied()).cloned();
        }
        Op::While { condition, body } => return control::while_loop(site, *condition, *body),
        Op::Conditional { branches } => return control::conditional(site, branches),
        Op::CustomCall(call) => return control::custom_call(site, call),
        Op::Collective(collective) => return collective::collective(site, collective),
        Op::CollectiveDone(kind) => return collective::done(site, *kind),
        Op::ReplicaId | Op::PartitionId => site.operands::<0>().map(|_| ArrayShape::scalar(ElementType::U32)),
        Op::AfterAll => return control::after_all(site),
        Op::AddDependency => return site.operands().map(|[operand, _]| operand.clone()),
        Op::CopyStart => return control::copy_start(site),
        Op::AsyncStart { calls } => return control::async_start(site, *calls),
    };
    array.map(Shape::Array)
}

/// Checks sizes, ranks, layouts and nesting, in bounded time.
pub(crate) fn check_limits(shape: &Shape) -> Result<()> {
    fn check(shape: &Shape, depth: usize, nodes: &mut usize) -> Result<()> {
        *nodes += 1;
        ShapeError::at_most("the number of elements in nested tuples", *nodes, MAX_SHAPE_NODES)?;
        match shape {
            Shape::Array(array) => {
                ShapeError::at_most("the rank", array.rank(), MAX_RANK)?;
                let size_bytes = volume(array.dims().iter().copied()).saturating_mul(array.element_type().size_bytes());
                ShapeError::at_most("the array's size in bytes", size_bytes, MAX_ARRAY_BYTES)?;
                array.minor_to_major().map_or(Ok(()), |layout| permutation("the layout", layout, array.rank()))
            }
            Shape::Tuple(elements) => {
                ShapeError::at_most("the nesting of tuples", depth + 1, MAX_NESTING)?;
                elements.iter().try_for_each(|element| check(element, depth + 1, nodes))
            }
            Shape::Token => Ok(()),
        }
    }
    check(shape, 0, &mut 0)
}

/// Counts empty dimensions as one, because strides and loop bounds are products of only some of the sizes.
fn volume(sizes: impl Iterator<Item = usize>) -> usize {
    sizes.fold(1, |volume, size| volume.saturating_mul(size.max(1)))
}

type Arrays<'a> = SmallVec<[&'a ArrayShape; 4]>;

/// An op's surroundings.
struct Site<'a> {
    operands: &'a [&'a Shape],
    declared: Option<&'a Shape>,
    computations: &'a [Computation],
}

impl<'a> Site<'a> {
    fn operands<const N: usize>(&self) -> Result<[&'a Shape; N]> {
        self.operands.try_into().map_err(|_| ShapeError::OperandCount { expected: N, actual: self.operands.len() })
    }

    fn arrays<const N: usize>(&self) -> Result<[&'a ArrayShape; N]> {
        let operands = self.operands::<N>()?;
        operands.iter().try_for_each(|operand| array("an operand", operand).map(drop))?;
        Ok(operands.map(|operand| operand.as_array().expect("checked above")))
    }

    /// One or more arrays.
    fn variadic(&self) -> Result<Arrays<'a>> {
        ensure!(!self.operands.is_empty(), "needs at least one operand");
        self.operands.iter().map(|operand| array("an operand", operand)).collect()
    }

    fn declared(&self) -> Result<&'a Shape> {
        self.declared.ok_or(ShapeError::Undeclared)
    }

    fn declared_array(&self) -> Result<&'a ArrayShape> {
        array("the result", self.declared()?)
    }

    fn computation(&self, id: ComputationId) -> Result<&'a Computation> {
        let missing = || ShapeError::Invalid("calls a computation that does not come before its own".into());
        self.computations.get(id.index()).ok_or_else(missing)
    }

    /// The result of a computation that is passed these arguments.
    fn call<'b>(&self, id: ComputationId, arguments: impl ExactSizeIterator<Item = &'b Shape>) -> Result<&'a Shape> {
        let callee = self.computation(id)?;
        let (name, count) = (callee.name(), callee.parameters().len());
        ensure!(count == arguments.len(), "{name} has {count} parameters, but is passed {}", arguments.len());
        for (number, (&parameter, argument)) in callee.parameters().iter().zip(arguments).enumerate() {
            let parameter = &callee[parameter].shape;
            ensure!(
                parameter.is_compatible(argument),
                "parameter {number} of {name} is {parameter}, but is passed {argument}"
            );
        }
        Ok(callee.result_shape())
    }

    /// The result of a computation that is passed one element of each of these arrays.
    fn call_on_elements<'b>(
        &self,
        id: ComputationId,
        arrays: impl Iterator<Item = &'b ArrayShape>,
    ) -> Result<&'a Shape> {
        let scalars: SmallVec<[Shape; 4]> = arrays.map(|array| Shape::array(array.element_type(), &[])).collect();
        self.call(id, scalars.iter())
    }

    /// Checks a computation that takes an element of each array twice over, and returns one of each.
    fn combiner(&self, id: ComputationId, arrays: &[&ArrayShape]) -> Result<()> {
        let result = self.call_on_elements(id, arrays.iter().chain(arrays).copied())?;
        same_shape("the combiner's result", &each_with_dims(arrays, &[]), result)
    }
}

fn array<'a>(what: &'static str, shape: &'a Shape) -> Result<&'a ArrayShape> {
    shape.as_array().ok_or_else(|| ShapeError::mismatch(what, &"an array", shape))
}

/// An array of each one's type: a tuple of them, unless there is only one.
fn each_with_dims(arrays: &[&ArrayShape], dims: &[usize]) -> Shape {
    match arrays {
        [only] => Shape::array(only.element_type(), dims),
        _ => Shape::tuple(arrays.iter().map(|array| Shape::array(array.element_type(), dims))),
    }
}

fn same_shape(what: &'static str, expected: &Shape, actual: &Shape) -> Result<()> {
    if expected.is_compatible(actual) { Ok(()) } else { Err(ShapeError::mismatch(what, expected, actual)) }
}

fn is_array(what: &'static str, element_type: ElementType, dims: &[usize], actual: &ArrayShape) -> Result<()> {
    if actual.element_type() == element_type && actual.dims() == dims {
        return Ok(());
    }
    Err(ShapeError::mismatch(what, &ArrayShape::new(element_type, dims), actual))
}

fn same_array(what: &'static str, expected: &ArrayShape, actual: &ArrayShape) -> Result<()> {
    is_array(what, expected.element_type(), expected.dims(), actual)
}

fn same_dims(what: &'static str, arrays: &[&ArrayShape]) -> Result<()> {
    arrays.iter().try_for_each(|array| is_array(what, array.element_type(), arrays[0].dims(), array))
}

fn type_is(array: &ArrayShape, allowed: impl Fn(ElementType) -> bool) -> Result<()> {
    if allowed(array.element_type()) { Ok(()) } else { Err(ShapeError::ElementType(array.element_type())) }
}

fn is_inexact(element_type: ElementType) -> bool {
    element_type.is_float() || element_type.is_complex()
}

/// Checks that no dimension number is out of range or repeated.
fn distinct(what: &str, dims: &[usize], rank: usize) -> Result<()> {
    for (position, &dim) in dims.iter().enumerate() {
        ensure!(dim < rank, "{what}: dimension {dim} is out of range for rank {rank}");
        ensure!(!dims[..position].contains(&dim), "{what}: dimension {dim} appears twice");
    }
    Ok(())
}

fn one_per_dimension(what: &str, count: usize, rank: usize) -> Result<()> {
    ensure!(count == rank, "{what}: expected {rank} entries, found {count}");
    Ok(())
}

pub(crate) fn permutation(what: &str, dims: &[usize], rank: usize) -> Result<()> {
    one_per_dimension(what, dims.len(), rank)?;
    distinct(what, dims, rank)
}

/// The sizes of all dimensions but these.
fn other_sizes<'a>(sizes: &'a [usize], excluded: &'a [usize]) -> impl Iterator<Item = usize> + 'a {
    sizes.iter().enumerate().filter(|(dim, _)| !excluded.contains(dim)).map(|(_, &size)| size)
}

/// The size of a dimension whose elements are `step` apart, with padding at both ends. It may be negative.
fn padded_size(size: usize, step: usize, low: i64, high: i64) -> Result<i64> {
    let dilated = if size == 0 { 0 } else { (size - 1).saturating_mul(step).saturating_add(1) };
    for value in [step, dilated, low.unsigned_abs() as usize, high.unsigned_abs() as usize] {
        ShapeError::at_most("the padding or dilation", value, MAX_ARRAY_BYTES)?;
    }
    Ok(dilated as i64 + low + high)
}
