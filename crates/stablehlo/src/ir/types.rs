//! The types of values and of attributes.

use std::fmt;
use std::sync::Arc;

use hlo_ir::limits::MAX_RANK;
use hlo_ir::{ArrayShape, Dims, ElementKind, ElementType, Shape};
use smallvec::SmallVec;

use super::Name;
use crate::error::{Error, Result, bail, ensure};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Type {
    Scalar(Element),
    /// A tensor, or the buffer of one.
    Tensor(Arc<TensorType>),
    Token,
    /// A tuple, or the future results of an asynchronous op.
    Tuple(Arc<[Type]>),
    Function(Arc<FunctionType>),
    /// A type that no HLO value can have, with its name for messages.
    Other(Name),
}

#[derive(Debug, PartialEq)]
pub(crate) struct FunctionType {
    pub(crate) inputs: Vec<Type>,
    pub(crate) results: Vec<Type>,
}

/// The size of each dimension, or `None` where it is dynamic.
pub(crate) type Sizes = SmallVec<[Option<usize>; 4]>;

#[derive(Debug, PartialEq)]
pub(crate) struct TensorType {
    pub(crate) sizes: Sizes,
    pub(crate) element: Element,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Element {
    Plain(ElementType),
    Quantized(Arc<Quantization>),
    /// A number that HLO lacks, such as `tf32`.
    Other {
        name: Name,
        bits: u32,
    },
}

/// Integers that stand for the floats `(integer - zero_point) * scale`.
#[derive(Debug, PartialEq)]
pub(crate) struct Quantization {
    pub(crate) storage: ElementType,
    pub(crate) expressed: ElementType,
    pub(crate) range: (i64, i64),
    /// The dimension that indexes the scales and the zero points. Without one, there is one of each.
    pub(crate) axis: Option<usize>,
    pub(crate) scales: Vec<f64>,
    pub(crate) zero_points: Vec<i64>,
}

const FLOATS: [(&str, ElementType); 15] = [
    ("f32", ElementType::F32),
    ("f64", ElementType::F64),
    ("bf16", ElementType::BF16),
    ("f16", ElementType::F16),
    ("f4E2M1FN", ElementType::F4E2M1FN),
    ("f6E2M3FN", ElementType::F6E2M3FN),
    ("f6E3M2FN", ElementType::F6E3M2FN),
    ("f8E3M4", ElementType::F8E3M4),
    ("f8E4M3", ElementType::F8E4M3),
    ("f8E4M3FN", ElementType::F8E4M3FN),
    ("f8E4M3FNUZ", ElementType::F8E4M3FNUZ),
    ("f8E4M3B11FNUZ", ElementType::F8E4M3B11FNUZ),
    ("f8E5M2", ElementType::F8E5M2),
    ("f8E5M2FNUZ", ElementType::F8E5M2FNUZ),
    ("f8E8M0FNU", ElementType::F8E8M0FNU),
];

impl Element {
    /// The type that MLIR's text spells `name`.
    pub(crate) fn named(name: &str) -> Option<Self> {
        if let Some(float) = FLOATS.iter().find(|float| float.0 == name) {
            return Some(Self::Plain(float.1));
        }
        let other = |bits| Some(Self::Other { name: name.into(), bits });
        match name {
            "index" => Some(Self::Plain(ElementType::S64)),
            "tf32" => other(19),
            "f80" => other(80),
            "f128" => other(128),
            _ => {
                let (sign, bits) = name.split_once('i').filter(|(sign, _)| matches!(*sign, "" | "s" | "u"))?;
                Some(Self::integer(bits.parse().ok()?, sign == "u"))
            }
        }
    }

    pub(crate) fn integer(bits: u32, is_unsigned: bool) -> Self {
        let kind = match (is_unsigned, bits) {
            (true, _) => ElementKind::Unsigned,
            (false, 1) => ElementKind::Pred,
            (false, _) => ElementKind::Signed,
        };
        match ElementType::all().find(|candidate| candidate.kind() == kind && candidate.bits() == bits) {
            Some(plain) => Self::Plain(plain),
            None => Self::Other { name: format!("{}i{bits}", if is_unsigned { "u" } else { "" }).into(), bits },
        }
    }

    pub(crate) fn complex(part: &Type) -> Result<Self> {
        let plain = part.element()?.storage().ok().and_then(ElementType::complex_type);
        plain.map(Self::Plain).ok_or_else(|| Error::unsupported(format_args!("a complex number of {part}")))
    }

    /// The type of the elements in memory.
    pub(crate) fn storage(&self) -> Result<ElementType> {
        match self {
            Self::Plain(plain) => Ok(*plain),
            Self::Quantized(quantization) => Ok(quantization.storage),
            Self::Other { name, .. } => Err(Error::unsupported(format_args!("the element type {name}"))),
        }
    }

    pub(crate) fn bits(&self) -> u32 {
        match self {
            Self::Plain(plain) => plain.bits(),
            Self::Quantized(quantization) => quantization.storage.bits(),
            Self::Other { bits, .. } => *bits,
        }
    }
}

impl Quantization {
    /// The storage type for integers of this width. HLO lacks some widths, which are then stored in the next wider.
    pub(crate) fn storage_for(bits: u32, is_signed: bool) -> Result<ElementType> {
        ensure!((1..=32).contains(&bits), "a quantized type cannot be stored in {bits} bits");
        Element::integer(bits.next_power_of_two().max(2), !is_signed).storage()
    }

    pub(crate) fn into_type(self) -> Result<Type> {
        ensure!(self.expressed.is_float(), "a quantized type cannot stand for {}", self.expressed);
        ensure!(self.range.0 < self.range.1, "the range of a quantized type is empty");
        let (scales, zero_points) = (self.scales.len(), self.zero_points.len());
        ensure!(scales == zero_points, "a quantized type has {scales} scales, but {zero_points} zero points");
        Ok(Type::Scalar(Element::Quantized(Arc::new(self))))
    }
}

impl TensorType {
    pub(crate) fn new(sizes: Sizes, element: Element) -> Result<Arc<Self>> {
        ensure!(sizes.len() <= MAX_RANK, "the rank exceeds the limit of {MAX_RANK}");
        Ok(Arc::new(Self { sizes, element }))
    }

    pub(crate) fn static_dims(&self) -> Option<Dims> {
        self.sizes.iter().copied().collect()
    }

    pub(crate) fn static_shape(&self) -> Result<ArrayShape> {
        let Some(dims) = self.static_dims() else { bail!("the sizes of {self} are not known") };
        Ok(ArrayShape::new(self.element.storage()?, &dims))
    }

    pub(crate) fn admits(&self, array: &ArrayShape) -> bool {
        self.element.storage().is_ok_and(|element| element == array.element_type())
            && self.sizes.len() == array.rank()
            && self.sizes.iter().zip(array.dims()).all(|(size, actual)| size.is_none_or(|size| size == *actual))
    }
}

impl Type {
    pub(crate) fn tensor(&self) -> Result<&Arc<TensorType>> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            Self::Other(name) => Err(Error::unsupported(format_args!("the type {name}"))),
            _ => bail!("expected a tensor, found {self}"),
        }
    }

    pub(crate) fn element(&self) -> Result<&Element> {
        match self {
            Self::Scalar(element) => Ok(element),
            Self::Other(name) => Err(Error::unsupported(format_args!("the element type {name}"))),
            _ => bail!("expected the type of a number, found {self}"),
        }
    }

    pub(crate) fn quantization(&self) -> Option<&Quantization> {
        match self {
            Self::Tensor(tensor) if let Element::Quantized(quantization) = &tensor.element => Some(quantization),
            _ => None,
        }
    }

    /// The shape of a value of this type, with `array` giving those of its tensors in order.
    pub(crate) fn shape_with(&self, array: &mut impl FnMut(&TensorType) -> Result<ArrayShape>) -> Result<Shape> {
        match self {
            Self::Token => Ok(Shape::Token),
            Self::Tuple(types) => {
                Ok(Shape::Tuple(types.iter().map(|element| element.shape_with(array)).collect::<Result<_>>()?))
            }
            _ => Ok(array(self.tensor()?)?.into()),
        }
    }

    pub(crate) fn static_shape(&self) -> Result<Shape> {
        self.shape_with(&mut TensorType::static_shape)
    }

    /// The tensors in this type, depth first.
    pub(crate) fn leaves(&self) -> Result<Vec<&TensorType>> {
        match self {
            Self::Token => Ok(Vec::new()),
            Self::Tuple(types) => Ok(types.iter().map(Self::leaves).collect::<Result<Vec<_>>>()?.concat()),
            _ => Ok(vec![self.tensor()?]),
        }
    }

    /// Whether a value of this type may have that shape.
    pub(crate) fn admits(&self, shape: &Shape) -> bool {
        match (self, shape) {
            (Self::Tensor(tensor), Shape::Array(array)) => tensor.admits(array),
            (Self::Token, Shape::Token) => true,
            (Self::Tuple(types), Shape::Tuple(shapes)) => {
                types.len() == shapes.len() && types.iter().zip(shapes.iter()).all(|(a, b)| a.admits(b))
            }
            _ => false,
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Other { name, .. } => f.write_str(name),
            Self::Quantized(quantization) => {
                write!(
                    f,
                    "!quant.uniform<{}:{}>",
                    Self::Plain(quantization.storage),
                    Self::Plain(quantization.expressed)
                )
            }
            Self::Plain(plain) => match plain.kind() {
                ElementKind::Pred | ElementKind::Signed => write!(f, "i{}", plain.bits()),
                ElementKind::Unsigned => write!(f, "ui{}", plain.bits()),
                ElementKind::Complex => write!(f, "complex<{}>", plain.real_type()),
                ElementKind::Float => {
                    f.write_str(FLOATS.iter().find(|float| float.1 == *plain).map_or(plain.name(), |float| float.0))
                }
            },
        }
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("tensor<")?;
        for size in &self.sizes {
            match size {
                Some(size) => write!(f, "{size}x")?,
                None => f.write_str("?x")?,
            }
        }
        write!(f, "{}>", self.element)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joined = |types: &[Type]| types.iter().map(Type::to_string).collect::<Vec<_>>().join(", ");
        match self {
            Self::Scalar(element) => element.fmt(f),
            Self::Tensor(tensor) => tensor.fmt(f),
            Self::Token => f.write_str("!stablehlo.token"),
            Self::Tuple(types) => write!(f, "tuple<{}>", joined(types)),
            Self::Function(function) => write!(f, "({}) -> ({})", joined(&function.inputs), joined(&function.results)),
            Self::Other(name) => f.write_str(name),
        }
    }
}
