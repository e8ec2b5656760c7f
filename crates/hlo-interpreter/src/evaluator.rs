//! Runs computations, and hands each op to its implementation.

use std::num::Wrapping;

use executable::{DeviceId, ExecuteError, Observer, StopFlag};
use hlo_ir::{
    ArrayShape, BinaryOp, CollectiveKind, Computation, ComputationId, ElementKind, ElementType, InstrId, Op, Shape,
};
use num_complex::Complex64;
use smallvec::SmallVec;

use crate::array::{Array, Bits, Value, read_bits};
use crate::collective::{self, Device};
use crate::custom_call::Handlers;
use crate::scalar::Function;
use crate::{Result, fft, indexing, linear, movement, random, reduction, scan};

#[derive(Debug, thiserror::Error)]
#[error("{0} cannot be evaluated ahead of time")]
struct NotConstant(&'static str);

pub(crate) struct Evaluator<'a> {
    pub(crate) computations: &'a [Computation],
    /// `None` while folding constants.
    handlers: Option<&'a Handlers>,
    pub(crate) rng_state: u128,
    /// `None` while folding constants.
    pub(crate) device: Option<Device<'a>>,
    pub(crate) observer: Option<&'a dyn Observer>,
    pub(crate) stop: &'a StopFlag,
}

/// Calls a function that is generic over the kind of number that holds `$type`.
macro_rules! in_numbers {
    ($type:expr, $module:ident::$function:ident $arguments:tt $(, else $integer:ty)?) => {
        match $type.kind() {
            ElementKind::Complex => $module::$function::<Complex64> $arguments,
            $(ElementKind::Pred | ElementKind::Signed | ElementKind::Unsigned => $module::$function::<$integer> $arguments,)?
            _ => $module::$function::<f64> $arguments,
        }
    };
}

impl<'a> Evaluator<'a> {
    pub(crate) fn new(computations: &'a [Computation], handlers: Option<&'a Handlers>) -> Self {
        Self { computations, handlers, rng_state: 0, device: None, observer: None, stop: StopFlag::never() }
    }

    /// Each value is let go at its last use, so that an update of it can be made in place.
    pub(crate) fn call(&mut self, callee: ComputationId, arguments: Vec<Value>) -> Result<Value> {
        let computation = &self.computations[callee.index()];
        let mut uses = vec![0usize; computation.instructions().len()];
        let operands = computation.instructions().iter().flat_map(|instruction| &instruction.operands);
        operands.chain([&computation.root()]).for_each(|id| uses[id.index()] += 1);
        let mut values = vec![None; uses.len()];
        computation.parameters().iter().zip(arguments).for_each(|(id, argument)| values[id.index()] = Some(argument));
        for (id, instruction) in computation.iter() {
            self.stop.check().map_err(|error| *error)?;
            let take = |operand: &InstrId| {
                uses[operand.index()] -= 1;
                let slot = &mut values[operand.index()];
                if uses[operand.index()] == 0 { slot.take() } else { slot.clone() }.expect("operands come first")
            };
            let operands: Vec<Value> = instruction.operands.iter().map(take).collect();
            let is_plumbing = matches!(instruction.op, Op::Parameter { .. } | Op::Tuple | Op::GetTupleElement { .. });
            let is_control_flow = matches!(instruction.op, Op::While { .. } | Op::Conditional { .. } | Op::Call { .. });
            // What a combiner or a fusion computes inside is no step of its own.
            let observer = if is_control_flow { self.observer } else { self.observer.take() };
            let watching = observer.filter(|_| !is_plumbing).inspect(|observer| observer.start(&instruction.name));
            let value = match (&instruction.op, self.handlers) {
                (Op::Parameter { .. }, _) => {
                    self.observer = observer;
                    continue;
                }
                (Op::Collective(op), _) if let Some(device) = self.device => {
                    collective::run(self, device, &instruction.name, op, &arrays(&operands), &instruction.shape)?
                }
                (Op::CustomCall(_), Some(handlers)) if let Some(handler) = handlers.get(callee, id) => {
                    handler.run(instruction, operands)?
                }
                (Op::Bitcast, _) => {
                    let stored =
                        movement::to_layout(operands[0].array(), computation[instruction.operands[0]].array())?;
                    movement::from_layout(stored, instruction.array())?.into()
                }
                (op, _) => self.evaluate(op, operands, &instruction.shape)?,
            };
            self.observer = observer;
            if let Some(observer) = watching {
                let leaves =
                    if observer.wants_outputs() && !is_control_flow { value.clone().into_leaves() } else { Vec::new() };
                observer.finish(&instruction.name, &leaves.iter().map(|leaf| leaf.bytes()).collect::<Vec<_>>());
            }
            values[id.index()] = (uses[id.index()] > 0).then_some(value);
        }
        Ok(values[computation.root().index()].take().expect("the root has a use"))
    }

    pub(crate) fn evaluate(&mut self, op: &Op, mut operands: Vec<Value>, shape: &Shape) -> Result<Value> {
        match op {
            Op::Tuple => Ok(Value::tuple(operands)),
            Op::GetTupleElement { index } => Ok(operands[0].element(*index)),
            Op::CopyDone => Ok(operands[0].element(0)),
            Op::CollectiveDone(CollectiveKind::AllReduce) => Ok(operands.swap_remove(0)),
            Op::ReplicaId | Op::PartitionId if let Some(Device { config, communicator }) = self.device => {
                let which = if *op == Op::ReplicaId { DeviceId::Replica } else { DeviceId::Partition };
                let id = which.of(communicator, config.num_partitions);
                Array::from_bytes(&ArrayShape::scalar(ElementType::U32), &id.to_le_bytes()).map(Value::from)
            }
            Op::Collective(_) | Op::ReplicaId | Op::PartitionId => {
                Err(ExecuteError::Backend(Box::new(NotConstant(op.name()))))
            }
            Op::AsyncDone | Op::CollectiveDone(_) => Ok(operands[0].element(1)),
            Op::Copy | Op::OptBarrier | Op::AddDependency | Op::AsyncUpdate => Ok(operands.swap_remove(0)),
            Op::CustomCall(call) if call.is_identity() => Ok(operands.swap_remove(0)),
            Op::CustomCall(call) if call.is_allocation() => Value::zeroed(shape),
            Op::AfterAll => Value::zeroed(shape),
            Op::Call { to_apply: callee } | Op::Fusion { calls: callee, .. } => self.call(*callee, operands),
            Op::CopyStart => with_context([operands[0].clone(), operands[0].clone()], shape),
            Op::AsyncStart { calls } => {
                with_context([Value::tuple(operands.clone()), self.call(*calls, operands)?], shape)
            }
            Op::Conditional { branches } => {
                let selector = operands[0].array();
                let branch = match selector.element_type() {
                    ElementType::Pred => usize::from(selector.get(0) == 0),
                    _ => (selector.get(0) as usize).min(branches.len() - 1),
                };
                let argument = operands.swap_remove(branch + 1);
                drop(operands);
                self.call(branches[branch], vec![argument])
            }
            Op::While { condition, body } if self.handlers.is_some() => {
                while self.call(*condition, operands.clone())?.array().get(0) != 0 {
                    operands = vec![self.call(*body, operands)?];
                }
                Ok(operands.swap_remove(0))
            }
            Op::Scan(options) if self.handlers.is_some() => scan::scan(self, options, operands, shape),
            Op::While { .. }
            | Op::Scan(_)
            | Op::Rng(_)
            | Op::RngGetAndUpdateState { .. }
            | Op::CustomCall(_)
            | Op::ElidedConstant
            | Op::Parameter { .. }
                if self.handlers.is_none() =>
            {
                Err(ExecuteError::Backend(Box::new(NotConstant(op.name()))))
            }
            _ => match shape {
                Shape::Array(array) if array.element_count() == 0 => Value::zeroed(shape),
                Shape::Array(array) => self.single_result(op, operands, array).map(Value::from),
                _ if shape.leaves().iter().all(|leaf| leaf.element_count() == 0) => Value::zeroed(shape),
                _ => self.results(op, operands, &shape.leaves()).map(Value::tuple),
            },
        }
    }

    /// The ops that yield one array, which is not empty.
    fn single_result(&mut self, op: &Op, mut values: Vec<Value>, shape: &ArrayShape) -> Result<Array> {
        let (operands, element_type) = (arrays(&values), shape.element_type());
        if let Some(function) = Function::of(op) {
            return elementwise(function, &operands, shape);
        }
        match op {
            Op::Constant(literal) => Array::from_literal(literal),
            Op::Iota { dimension } => movement::iota(shape, *dimension),
            Op::BitcastConvert => movement::bitcast_convert(operands[0], shape),
            Op::StochasticConvert => random::stochastic_convert(operands[0], operands[1], shape),
            Op::GetDimensionSize { dimension } => Array::from_fn(shape, |_| operands[0].dims()[*dimension] as Bits),
            Op::Map { to_apply } => {
                let (mut result, mut function) = (Array::zeroed(shape)?, self.scalar_callee(*to_apply));
                for offset in 0..result.len() {
                    result.set(offset, function.apply(operands.iter().map(|operand| operand.get(offset)))?[0]);
                }
                Ok(result)
            }
            Op::Bitcast | Op::Reshape => {
                let operand = values.swap_remove(0).into_array()?;
                if *op == Op::Reshape { operand.reshaped(shape) } else { movement::from_layout(operand, shape) }
            }
            Op::Broadcast { dimensions } => movement::broadcast(operands[0], shape, dimensions),
            Op::Transpose { permutation } => movement::transpose(operands[0], permutation),
            Op::Reverse { dimensions } => movement::reverse(operands[0], dimensions),
            Op::Slice(slices) => movement::slice(operands[0], shape, slices),
            Op::Pad(padding) => movement::pad(operands[0], operands[1], shape, padding),
            Op::Concatenate { dimension } => movement::concatenate(&operands, shape, *dimension),
            Op::DynamicSlice => indexing::dynamic_slice(operands[0], &operands[1..], shape),
            Op::DynamicUpdateSlice => {
                let start = indexing::window_offset(operands[0], operands[1].dims(), &operands[2..]);
                let mut result = values.remove(0).into_array()?;
                movement::insert(&mut result, values[0].array(), start);
                Ok(result)
            }
            Op::Gather(gather) => indexing::gather(operands[0], operands[1], shape, gather),
            Op::SelectAndScatter { window, select, scatter } => {
                let chosen = reduction::select(&mut self.scalar_callee(*select), operands[0], operands[1], window)?;
                reduction::scatter_to_selected(
                    &mut self.scalar_callee(*scatter),
                    &chosen,
                    [0, 1, 2].map(|which| operands[which]),
                )
            }
            Op::Dot(dot) => {
                in_numbers!(element_type, linear::dot(operands[0], operands[1], shape, dot), else Wrapping<i64>)
            }
            Op::RaggedDot(ragged) => {
                in_numbers!(element_type, linear::ragged_dot([0, 1, 2].map(|which| operands[which]), shape, ragged), else Wrapping<i64>)
            }
            Op::Convolution(conv) => {
                in_numbers!(element_type, linear::convolution(operands[0], operands[1], shape, conv), else Wrapping<i64>)
            }
            Op::Fft { fft_type, lengths } => fft::fft(operands[0], shape, *fft_type, lengths),
            Op::Cholesky { lower } => in_numbers!(element_type, linear::cholesky(operands[0], *lower)),
            Op::TriangularSolve(options) => {
                in_numbers!(element_type, linear::triangular_solve(operands[0], operands[1], options))
            }
            Op::Rng(distribution) => {
                let state = self.advance_rng_state(shape.element_count() as i64);
                random::rng([operands[0], operands[1]], shape, *distribution, state)
            }
            Op::RngGetAndUpdateState { delta } => {
                Array::from_bytes(shape, &self.advance_rng_state(*delta).to_le_bytes())
            }
            _ => Ok(self.results(op, values, &[shape])?.swap_remove(0)),
        }
    }

    /// The ops that can yield several arrays.
    fn results(&mut self, op: &Op, mut values: Vec<Value>, shapes: &[&ArrayShape]) -> Result<Vec<Array>> {
        let (operands, dims) = (arrays(&values), shapes[0].dims());
        match op {
            Op::Scatter(scatter) => {
                let mut results = values.drain(..shapes.len()).map(Value::into_array).collect::<Result<Vec<_>>>()?;
                indexing::scatter(self, &mut results, values[0].array(), &arrays(&values[1..]), scatter)
                    .map(|()| results)
            }
            Op::Reduce { dimensions, combiner } => {
                reduction::reduce(&mut self.scalar_callee(*combiner), &operands, dims, dimensions)
            }
            Op::ReduceWindow { window, combiner } => {
                reduction::reduce_window(&mut self.scalar_callee(*combiner), &operands, dims, window)
            }
            Op::Sort { dimension, comparator, .. } => {
                reduction::sort(&mut self.scalar_callee(*comparator), &operands, *dimension)
            }
            Op::TopK { largest, .. } => reduction::top_k(operands[0], shapes[0], *largest),
            Op::CustomCall(call) if call.is_top_k() => reduction::top_k(operands[0], shapes[0], true),
            Op::CustomCall(call) if let Some(dimension) = call.reduction_dim() => {
                let comparator = &mut self.scalar_callee(call.called_computations[0]);
                let sorted = reduction::sort(comparator, &operands[..shapes.len()], dimension)?;
                let start = |(array, shape): (&Array, _)| movement::strided(array, shape, 0, &array.shape().strides());
                sorted.iter().zip(shapes.iter().copied()).map(start).collect()
            }
            Op::BatchNorm { kind, epsilon_bits, feature_index } => {
                reduction::batch_norm(&operands, *kind, f32::from_bits(*epsilon_bits).into(), *feature_index)
            }
            Op::RngBitGenerator(algorithm) => random::bit_generator(operands[0], shapes[1], *algorithm),
            _ => unreachable!("{} was handled before", op.name()),
        }
    }

    /// Returns the state from before.
    fn advance_rng_state(&mut self, delta: i64) -> u128 {
        let state = self.rng_state;
        self.rng_state = state.wrapping_add_signed(delta.into());
        state
    }

    pub(crate) fn scalar_callee(&mut self, id: ComputationId) -> ScalarCallee<'_, 'a> {
        let computation = &self.computations[id.index()];
        let mut registers = vec![0; computation.instructions().len()];
        let mut is_plain = true;
        for (id, instruction) in computation.iter() {
            let is_scalar = instruction.shape.as_array().is_some_and(|array| array.rank() == 0);
            match &instruction.op {
                Op::Constant(literal) if is_scalar => registers[id.index()] = read_bits(literal.bytes()),
                Op::Parameter { .. } => {}
                Op::Tuple => is_plain &= id == computation.root(),
                op => is_plain &= is_scalar && Function::of(op).is_some(),
            }
        }
        ScalarCallee { evaluator: self, id, computation, is_plain, registers, outputs: Vec::new() }
    }
}

fn arrays(values: &[Value]) -> Vec<&Array> {
    values.iter().map(Value::array).collect()
}

/// The value of an asynchronous start, whose context is all zeros.
fn with_context(parts: [Value; 2], shape: &Shape) -> Result<Value> {
    let context = shape.as_tuple().unwrap_or_default().iter().skip(2).map(Value::zeroed);
    parts.map(Ok).into_iter().chain(context).collect::<Result<_>>().map(Value::Tuple)
}

fn elementwise(function: Function, operands: &[&Array], shape: &ArrayShape) -> Result<Array> {
    let steps: SmallVec<[usize; 3]> = operands.iter().map(|operand| usize::from(!operand.dims().is_empty())).collect();
    let (from, mut inputs) = (operands[0].element_type(), [0; 3]);
    Array::from_fn(shape, |offset| {
        inputs
            .iter_mut()
            .zip(operands)
            .zip(&steps)
            .for_each(|((input, operand), step)| *input = operand.get(offset * step));
        function.apply(from, shape.element_type(), &inputs)
    })
}

/// A computation from scalars to scalars, such as a combiner or a comparator.
pub(crate) struct ScalarCallee<'e, 'a> {
    evaluator: &'e mut Evaluator<'a>,
    id: ComputationId,
    computation: &'a Computation,
    /// Whether it has only elementwise ops on scalars, and so runs in `registers` without allocating.
    is_plain: bool,
    registers: Vec<Bits>,
    outputs: Vec<Bits>,
}

impl ScalarCallee<'_, '_> {
    /// Whether it just adds two floats or complex numbers.
    pub(crate) fn is_inexact_sum(&self) -> bool {
        let (root, parameters) = (&self.computation[self.computation.root()], self.computation.parameters());
        matches!(root.op, Op::Binary(BinaryOp::Add))
            && matches!(root.array().element_type().kind(), ElementKind::Float | ElementKind::Complex)
            && parameters.iter().all(|parameter| root.operands.contains(parameter))
    }

    pub(crate) fn apply(&mut self, inputs: impl IntoIterator<Item = Bits>) -> Result<&[Bits]> {
        let (computation, registers) = (self.computation, &mut self.registers);
        let inputs = computation.parameters().iter().zip(inputs);
        self.outputs.clear();
        if !self.is_plain {
            let arguments =
                inputs.map(|(&id, bits)| Array::from_fn(computation[id].array(), |_| bits).map(Value::from));
            let result = self.evaluator.call(self.id, arguments.collect::<Result<_>>()?)?;
            self.outputs.extend(result.into_leaves().iter().map(|leaf| leaf.get(0)));
            return Ok(&self.outputs);
        }
        inputs.for_each(|(id, bits)| registers[id.index()] = bits);
        for (id, instruction) in computation.iter() {
            if let Some(function) = Function::of(&instruction.op) {
                let mut inputs = [0; 3];
                inputs.iter_mut().zip(&instruction.operands).for_each(|(input, id)| *input = registers[id.index()]);
                let from = computation[instruction.operands[0]].array().element_type();
                registers[id.index()] = function.apply(from, instruction.array().element_type(), &inputs);
            }
        }
        let root = [computation.root()];
        let results =
            if matches!(computation[root[0]].op, Op::Tuple) { &computation[root[0]].operands[..] } else { &root };
        self.outputs.extend(results.iter().map(|id| registers[id.index()]));
        Ok(&self.outputs)
    }
}
