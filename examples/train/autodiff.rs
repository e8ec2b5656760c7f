//! Reverse-mode differentiation over the builder. Each op notes on a tape how a gradient passes back through it.

use std::cell::RefCell;
use std::ops::{Add, Mul, Sub};

use helio::Error;
use helio::builder::{Dot, Value};

/// Turns the gradient of an op's result into that of one operand.
type Pullback<'b> = Box<dyn Fn(Value<'b>) -> Result<Value<'b>, Error> + 'b>;

/// For each tensor, its operands' positions and their pullbacks.
#[derive(Default)]
pub(crate) struct Tape<'b>(RefCell<Vec<Vec<(usize, Pullback<'b>)>>>);

#[derive(Clone, Copy)]
pub(crate) struct Tensor<'t, 'b> {
    tape: &'t Tape<'b>,
    position: usize,
    pub(crate) value: Value<'b>,
}

impl<'b> Tape<'b> {
    pub(crate) fn input(&self, value: Value<'b>) -> Tensor<'_, 'b> {
        self.record(value, Vec::new())
    }

    fn record(&self, value: Value<'b>, operands: Vec<(usize, Pullback<'b>)>) -> Tensor<'_, 'b> {
        let mut entries = self.0.borrow_mut();
        entries.push(operands);
        Tensor { tape: self, position: entries.len() - 1, value }
    }

    /// The gradients of a scalar. Those that nobody uses cost nothing, since the compiler drops them.
    pub(crate) fn gradients(&self, of: Tensor<'_, 'b>, inputs: &[Tensor<'_, 'b>]) -> Result<Vec<Value<'b>>, Error> {
        let entries = self.0.borrow();
        let mut gradients: Vec<Option<Value<'b>>> = vec![None; entries.len()];
        gradients[of.position] = Some(filled(of.value, 1.0)?);
        for (position, operands) in entries.iter().enumerate().rev() {
            let Some(gradient) = gradients[position] else { continue };
            for (operand, pullback) in operands {
                let part = pullback(gradient)?;
                gradients[*operand] = Some(gradients[*operand].map_or(part, |sum| sum + part));
            }
        }
        inputs.iter().map(|input| gradients[input.position].map_or_else(|| filled(input.value, 0.0), Ok)).collect()
    }
}

fn filled(like: Value<'_>, number: f64) -> Result<Value<'_>, Error> {
    let shape = like.shape()?;
    Ok(like.builder().scalar(shape.element_type(), number).broadcast_to(shape.dims()))
}

impl<'b> Tensor<'_, 'b> {
    /// This tensor as an operand. If the op broadcast it, its gradient is summed over the copies.
    fn operand(self, pullback: impl Fn(Value<'b>) -> Value<'b> + 'b) -> (usize, Pullback<'b>) {
        let value = self.value;
        let summed = move |gradient: Value<'b>| -> Result<Value<'b>, Error> {
            let gradient = pullback(gradient);
            let (from, to) = (gradient.shape()?, value.shape()?);
            let added = from.rank() - to.rank();
            let copies: Vec<_> = (0..from.rank()).filter(|&dim| dim < added || to.dims()[dim - added] == 1).collect();
            Ok(if from == to { gradient } else { gradient.reduce_sum(&copies).reshape(to.dims()) })
        };
        (self.position, Box::new(summed))
    }

    fn unary(self, result: Value<'b>, pullback: impl Fn(Value<'b>) -> Value<'b> + 'b) -> Self {
        self.tape.record(result, vec![self.operand(pullback)])
    }

    pub(crate) fn matmul(self, other: Self) -> Self {
        let (x, y) = (self.value, other.value);
        let left = self.operand(move |gradient| gradient.dot(y, &Dot::contracting(&[1], &[1])));
        let right = other.operand(move |gradient| x.dot(gradient, &Dot::contracting(&[0], &[0])));
        self.tape.record(x.matmul(y), vec![left, right])
    }

    pub(crate) fn tanh(self) -> Self {
        let y = self.value.tanh();
        self.unary(y, move |gradient| gradient * (1.0 - y * y))
    }

    pub(crate) fn exp(self) -> Self {
        let y = self.value.exp();
        self.unary(y, move |gradient| gradient * y)
    }

    pub(crate) fn log(self) -> Self {
        let x = self.value;
        self.unary(x.log(), move |gradient| gradient / x)
    }

    pub(crate) fn scale(self, factor: f64) -> Self {
        self.unary(self.value * factor, move |gradient| gradient * factor)
    }

    /// Keeps `dimensions`, with a size of 1.
    pub(crate) fn sum(self, dimensions: &[usize]) -> Result<Self, Error> {
        let dims = self.value.dims()?;
        Ok(self.unary(self.value.reduce_sum_keepdims(dimensions), move |gradient| gradient.broadcast_to(&dims)))
    }
}

impl Add for Tensor<'_, '_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let operands = vec![self.operand(|gradient| gradient), other.operand(|gradient| gradient)];
        self.tape.record(self.value + other.value, operands)
    }
}

impl Sub for Tensor<'_, '_> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        let operands = vec![self.operand(|gradient| gradient), other.operand(|gradient| -gradient)];
        self.tape.record(self.value - other.value, operands)
    }
}

impl Mul for Tensor<'_, '_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let (x, y) = (self.value, other.value);
        let operands = vec![self.operand(move |gradient| gradient * y), other.operand(move |gradient| gradient * x)];
        self.tape.record(x * y, operands)
    }
}
