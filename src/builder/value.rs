//! The handles of values, alone and in lists.

use std::fmt;
use std::panic::Location;

use hlo_ir::{Op, Shape, ShapeError, ValueId};

use super::{BuildError, Builder};
use crate::{ArrayShape, ElementType, Error};

/// An array that a module computes; now and then a tuple or a token. It is cheap to copy, and borrows its
/// [`Builder`]. A [`ValueHandle`](super::ValueHandle) refers to the same array without borrowing.
///
/// The operators and the other elementwise ops broadcast as NumPy does. They never convert: both operands have one
/// element type, which a Rust number takes from the other operand.
#[derive(Clone, Copy)]
#[must_use = "a value that leads to no result is not computed"]
pub struct Value<'b> {
    pub(super) builder: &'b Builder,
    /// `None` after an error.
    pub(super) id: Option<ValueId>,
}

impl<'b> Value<'b> {
    /// The builder that made the value.
    pub fn builder(self) -> &'b Builder {
        self.builder
    }

    /// The inferred shape. Fails with the builder's first error if it has one, and for a tuple or a token.
    #[track_caller]
    pub fn shape(self) -> Result<ArrayShape, Error> {
        let (location, state) = (Location::caller(), self.builder.state.borrow());
        let ir = state.as_ref().map_err(|error| Error::invalid(error.clone()))?;
        let shape = self.builder.id(self).and_then(|id| as_array(&ir.instruction(id)?.shape));
        shape.map_err(|cause| Error::invalid(BuildError { location, cause }))
    }

    /// The inferred dimensions. Fails when [`shape`](Self::shape) does.
    #[track_caller]
    pub fn dims(self) -> Result<Vec<usize>, Error> {
        self.shape().map(|shape| shape.dims().to_vec())
    }

    /// The size of one dimension. Like an op, this leaves any error to [`Builder::build`], and it then returns 1.
    #[track_caller]
    pub fn dim(self, dimension: usize) -> usize {
        let shape = self.array();
        if let Some(&size) = shape.dims().get(dimension) {
            return size;
        }
        let _ = self.builder.fail(format!("{shape} has no dimension {dimension}"));
        1
    }

    /// The shape, or a stand-in after an error.
    #[track_caller]
    pub(super) fn array(self) -> ArrayShape {
        let shape = self.builder.step(|ir| as_array(&ir.instruction(self.builder.id(self)?)?.shape));
        shape.unwrap_or_else(|| ArrayShape::scalar(ElementType::F32))
    }

    /// Applies an op of one operand that infers its whole shape.
    #[track_caller]
    pub(super) fn apply(self, op: Op) -> Self {
        self.builder.add(op, &[self], None)
    }

    /// The first elements of a tuple.
    #[track_caller]
    pub(super) fn elements<V: Values<'b>>(self, count: usize) -> V {
        let mut elements = Vec::with_capacity(count);
        for index in 0..count {
            elements.push(self.get_tuple_element(index));
        }
        V::from_vec(elements)
    }

    /// The results of an op that returns a tuple unless it has only one.
    #[track_caller]
    pub(super) fn results<V: Values<'b>>(self, count: usize) -> V {
        if count == 1 { V::from_vec(vec![self]) } else { self.elements(count) }
    }
}

fn as_array(shape: &Shape) -> Result<ArrayShape, ShapeError> {
    let array = shape.as_array().map(ArrayShape::without_layout);
    array.ok_or_else(|| ShapeError::Invalid(format!("expected an array, found {shape}")))
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.shape() {
            Ok(shape) => write!(f, "Value({shape})"),
            Err(error) => write!(f, "Value({error})"),
        }
    }
}

/// A [`Value`], an array of them or a `Vec` of them. An op that takes a list gives its closure and its caller the same
/// kind of list.
pub trait Values<'b>: sealed::List<'b> {}

impl<'b> Values<'b> for Value<'b> {}
impl<'b, const N: usize> Values<'b> for [Value<'b>; N] {}
impl<'b> Values<'b> for Vec<Value<'b>> {}

pub(super) mod sealed {
    use super::Value;

    pub trait List<'b> {
        fn into_vec(self) -> Vec<Value<'b>>;

        /// `values` has the length of a list of this type.
        fn from_vec(values: Vec<Value<'b>>) -> Self;
    }

    impl<'b> List<'b> for Value<'b> {
        fn into_vec(self) -> Vec<Value<'b>> {
            vec![self]
        }

        fn from_vec(values: Vec<Value<'b>>) -> Self {
            values[0]
        }
    }

    impl<'b, const N: usize> List<'b> for [Value<'b>; N] {
        fn into_vec(self) -> Vec<Value<'b>> {
            self.to_vec()
        }

        fn from_vec(values: Vec<Value<'b>>) -> Self {
            std::array::from_fn(|position| values[position])
        }
    }

    impl<'b> List<'b> for Vec<Value<'b>> {
        fn into_vec(self) -> Vec<Value<'b>> {
            self
        }

        fn from_vec(values: Vec<Value<'b>>) -> Self {
            values
        }
    }
}
