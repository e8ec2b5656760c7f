//! The shapes of values: arrays, tuples and tokens.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;

use crate::ElementType;

/// Dimension sizes, or a list of dimension numbers.
pub type Dims = SmallVec<[usize; 4]>;

/// An element type with dimensions.
///
/// The layout never changes an array's values. It matters only to `bitcast` and to custom calls.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ArrayShape {
    element_type: ElementType,
    dims: Dims,
    /// `None` is row-major, so that equal shapes compare equal however they were written.
    minor_to_major: Option<Arc<Dims>>,
    label: Label<Option<Arc<String>>>,
}

/// A name for people, which is ignored when its owner is compared or hashed.
#[derive(Clone, Debug, Default)]
pub struct Label<T>(pub T);

impl<T> PartialEq for Label<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl<T> Eq for Label<T> {}

impl<T> Hash for Label<T> {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

#[warn(missing_docs)]
impl ArrayShape {
    /// A row-major shape.
    pub fn new(element_type: ElementType, dims: &[usize]) -> Self {
        Self { element_type, dims: Dims::from_slice(dims), minor_to_major: None, label: Label(None) }
    }

    /// A shape of rank 0.
    pub fn scalar(element_type: ElementType) -> Self {
        Self::new(element_type, &[])
    }

    /// The same shape with its dimensions in this order in memory, from the one that varies fastest.
    #[doc(hidden)]
    pub fn with_layout(mut self, minor_to_major: &[usize]) -> Self {
        let row_major = minor_to_major.iter().copied().eq((0..self.rank()).rev());
        self.minor_to_major = (!row_major).then(|| Arc::new(Dims::from_slice(minor_to_major)));
        self
    }

    /// Attaches the name of a parameter or a result. The released errors about arguments cannot gain a field, so the
    /// shape that they expect carries the name into their messages.
    #[doc(hidden)]
    pub fn with_label(self, label: Option<&str>) -> Self {
        Self { label: Label(label.map(|label| Arc::new(label.to_owned()))), ..self }
    }

    #[doc(hidden)]
    pub fn label(&self) -> Option<&str> {
        self.label.0.as_deref().map(String::as_str)
    }

    /// A row-major shape with the same dimensions.
    pub fn with_element_type(&self, element_type: ElementType) -> Self {
        Self::new(element_type, &self.dims)
    }

    /// The same shape, row-major.
    pub fn without_layout(&self) -> Self {
        self.with_element_type(self.element_type)
    }

    /// The type of the elements.
    pub fn element_type(&self) -> ElementType {
        self.element_type
    }

    /// The size of each dimension.
    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.dims.len()
    }

    /// The layout, unless it is row-major.
    pub fn minor_to_major(&self) -> Option<&[usize]> {
        self.minor_to_major.as_deref().map(Dims::as_slice)
    }

    /// Saturates, though only for shapes that the verifier refuses.
    pub fn element_count(&self) -> usize {
        self.dims.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// Saturates, though only for shapes that the verifier refuses.
    pub fn size_bytes(&self) -> usize {
        self.element_count().saturating_mul(self.element_type.size_bytes())
    }

    /// The distance in elements between neighbours along each dimension, in row-major order.
    #[doc(hidden)]
    pub fn strides(&self) -> Dims {
        let mut strides = Dims::from_elem(1, self.rank());
        for dim in (1..self.rank()).rev() {
            strides[dim - 1] = strides[dim].saturating_mul(self.dims[dim]);
        }
        strides
    }
}

/// The shape of an instruction's value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    Array(ArrayShape),
    Tuple(Arc<[Shape]>),
    Token,
}

impl Shape {
    pub fn array(element_type: ElementType, dims: &[usize]) -> Self {
        Self::Array(ArrayShape::new(element_type, dims))
    }

    pub fn tuple(elements: impl IntoIterator<Item = Shape>) -> Self {
        Self::Tuple(elements.into_iter().collect())
    }

    pub fn as_array(&self) -> Option<&ArrayShape> {
        match self {
            Self::Array(array) => Some(array),
            _ => None,
        }
    }

    pub fn as_tuple(&self) -> Option<&[Shape]> {
        match self {
            Self::Tuple(elements) => Some(elements),
            _ => None,
        }
    }

    /// The elements of a tuple, or any other shape alone.
    pub fn parts(&self) -> &[Shape] {
        self.as_tuple().unwrap_or(std::slice::from_ref(self))
    }

    /// The arrays in this shape, depth first. Tokens are left out.
    pub fn leaves(&self) -> Vec<&ArrayShape> {
        match self {
            Self::Array(array) => vec![array],
            Self::Tuple(elements) => elements.iter().flat_map(Shape::leaves).collect(),
            Self::Token => Vec::new(),
        }
    }

    /// The part of this shape at a path into nested tuples.
    pub fn subshape(&self, index: &[usize]) -> Option<&Shape> {
        index.iter().try_fold(self, |shape, &position| shape.as_tuple()?.get(position))
    }

    /// This shape with every array row-major.
    pub fn without_layout(&self) -> Shape {
        match self {
            _ if self.is_row_major() => self.clone(),
            Self::Array(array) => array.without_layout().into(),
            Self::Tuple(elements) => Self::tuple(elements.iter().map(Shape::without_layout)),
            Self::Token => Self::Token,
        }
    }

    fn is_row_major(&self) -> bool {
        match self {
            Self::Array(array) => array.minor_to_major.is_none(),
            Self::Tuple(elements) => elements.iter().all(Shape::is_row_major),
            Self::Token => true,
        }
    }

    /// Whether the two differ at most in layout.
    pub fn is_compatible(&self, other: &Shape) -> bool {
        match (self, other) {
            (Self::Array(a), Self::Array(b)) => a.element_type == b.element_type && a.dims == b.dims,
            (Self::Tuple(a), Self::Tuple(b)) => {
                Arc::ptr_eq(a, b) || (a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| a.is_compatible(b)))
            }
            (Self::Token, Self::Token) => true,
            _ => false,
        }
    }
}

impl From<ArrayShape> for Shape {
    fn from(array: ArrayShape) -> Self {
        Self::Array(array)
    }
}

fn write_list<T: fmt::Display>(f: &mut fmt::Formatter<'_>, brackets: [&str; 2], gap: &str, items: &[T]) -> fmt::Result {
    f.write_str(brackets[0])?;
    for (position, item) in items.iter().enumerate() {
        write!(f, "{}{item}", if position == 0 { "" } else { gap })?;
    }
    f.write_str(brackets[1])
}

impl fmt::Display for ArrayShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.element_type)?;
        write_list(f, ["[", "]"], ",", &self.dims)?;
        self.minor_to_major().map_or(Ok(()), |layout| write_list(f, ["{", "}"], ",", layout))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Array(array) => array.fmt(f),
            Self::Tuple(elements) => write_list(f, ["(", ")"], ", ", elements),
            Self::Token => f.write_str("token[]"),
        }
    }
}
