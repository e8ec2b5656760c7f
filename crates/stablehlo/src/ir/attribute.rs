//! The values of attributes.

use std::fmt;
use std::sync::Arc;

use hlo_ir::limits::MAX_RANK;
use hlo_ir::sharding::{AxisRef, DeviceOrder, Mesh, MeshAxis, ShardySharding};
use hlo_ir::{Dims, ElementKind, ElementType};
use smallvec::SmallVec;

use super::{Element, Elements, Name, TensorType, Type};
use crate::error::{Result, bail};

pub(crate) type Entries = Arc<[(Name, Attribute)]>;
pub(crate) type Integers = SmallVec<[i64; 8]>;

#[derive(Clone, Debug)]
pub(crate) enum Attribute {
    /// A boolean, or a name with no value, which is true.
    Bool(bool),
    /// A `ui64` is stored as its bits.
    Integer(i64, ElementType),
    Float(f64, ElementType),
    /// A string, the name of a symbol, or an enumerator.
    String(Name),
    Type(Type),
    List(Arc<[Attribute]>),
    Dictionary(Entries),
    /// A structured attribute, such as the dimension numbers of a dot. [`find`] looks inside these.
    Fields(Entries),
    Elements(Arc<Elements>),
    /// An array whose data is among the file's resources, under this name.
    Resource(Arc<TensorType>, Name),
    Mesh(Arc<Mesh>),
    Axis(Arc<AxisRef>),
    /// One sharding, or one for each result.
    Shardings(Arc<[ShardySharding]>),
    /// How a custom call may be divided, as Shardy writes it, with the angle brackets.
    ShardingRule(Name),
    /// Something that has no meaning here, with a description for messages.
    Opaque(Name),
}

pub(crate) fn find<'a>(entries: &'a [(Name, Attribute)], name: &str) -> Option<&'a Attribute> {
    entries.iter().find_map(|(key, value)| match value {
        _ if **key == *name => Some(value),
        Attribute::Fields(fields) => find(fields, name),
        _ => None,
    })
}

impl Attribute {
    pub(crate) fn i64(value: i64) -> Self {
        Self::Integer(value, ElementType::S64)
    }

    pub(crate) fn i64_list(values: impl IntoIterator<Item = i64>) -> Self {
        Self::List(values.into_iter().map(Self::i64).collect())
    }

    /// The number of a type that is not complex with the low bits of `bits`.
    pub(crate) fn number(element: ElementType, bits: u64) -> Self {
        let unused = 64 - element.bits();
        match element.kind() {
            ElementKind::Pred => Self::Bool(bits & 1 == 1),
            ElementKind::Signed => Self::Integer((bits << unused) as i64 >> unused, element),
            ElementKind::Unsigned => Self::Integer((bits << unused >> unused) as i64, element),
            _ => Self::Float(element.bits_to_f64(bits << unused >> unused), element),
        }
    }

    /// MLIR's strings may hold any bytes, and HLO's may not.
    pub(crate) fn from_string_bytes(bytes: &[u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => Self::String(text.into()),
            Err(_) => Self::Opaque("a string that is not UTF-8".into()),
        }
    }

    /// A mesh from a `name` and a `size` for each axis.
    pub(crate) fn mesh(axes: &[Attribute], device_ids: Option<&Attribute>) -> Result<Self> {
        let axis = |axis: &Self| {
            Some(MeshAxis { name: axis.get("name")?.string()?.clone(), size: axis.get("size")?.index()? })
        };
        let ids = device_ids.map_or(Some(Integers::new()), Self::integers);
        let devices = ids.and_then(|ids| ids.into_iter().map(|id| id.try_into().ok()).collect());
        match (axes.iter().map(axis).collect(), devices.map(DeviceOrder::Listed)) {
            (Some(axes), Some(devices)) => Ok(Self::Mesh(Arc::new(Mesh { axes, devices }))),
            _ => bail!("a mesh should have axes with names and sizes, and devices that are numbered from 0"),
        }
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Attribute> {
        if let Self::Dictionary(entries) | Self::Fields(entries) = self { find(entries, name) } else { None }
    }

    pub(crate) fn boolean(&self) -> Option<bool> {
        self.integer().map(|value| value != 0)
    }

    pub(crate) fn integer(&self) -> Option<i64> {
        match self {
            Self::Integer(value, _) => Some(*value),
            Self::Bool(value) => Some((*value).into()),
            _ => None,
        }
    }

    pub(crate) fn index(&self) -> Option<usize> {
        self.integer()?.try_into().ok()
    }

    pub(crate) fn float(&self) -> Option<f64> {
        if let Self::Float(value, _) = self { Some(*value) } else { None }
    }

    pub(crate) fn string(&self) -> Option<&Name> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    pub(crate) fn list(&self) -> Option<&[Attribute]> {
        if let Self::List(items) = self { Some(items) } else { None }
    }

    /// The integers of an array or a list, with any rows joined.
    pub(crate) fn integers(&self) -> Option<Integers> {
        match self {
            Self::Elements(elements) => elements.numbers()?.map(|number| number.integer()).collect(),
            Self::List(rows) if matches!(rows.first(), Some(Self::List(_))) => {
                let rows: Vec<_> = rows.iter().map(Self::list).collect::<Option<_>>()?;
                rows.into_iter().flatten().map(Self::integer).collect()
            }
            _ => self.list()?.iter().map(Self::integer).collect(),
        }
    }

    /// A list of sizes or of dimension numbers.
    pub(crate) fn dims(&self) -> Option<Dims> {
        let integers = self.integers().filter(|integers| integers.len() <= MAX_RANK)?;
        integers.into_iter().map(|value| value.try_into().ok()).collect()
    }

    fn write_number(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Integer(bits, ElementType::U64) => write!(f, "{}", bits as u64),
            Self::Integer(value, _) => write!(f, "{value}"),
            // MLIR requires a decimal point, and spells an infinity or a NaN as its bits.
            Self::Float(value, _) if value.is_finite() => write!(f, "{value:.16e}"),
            Self::Float(value, element) => write!(f, "0x{:X}", element.bits_from_f64(value)),
            _ => Ok(()),
        }
    }
}

pub(crate) struct Quoted<'a>(pub(crate) &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("\"")?;
        for character in self.0.chars() {
            match character {
                '"' | '\\' | '\0'..='\x1f' => write!(f, "\\{:02X}", character as u8)?,
                _ => write!(f, "{character}")?,
            }
        }
        f.write_str("\"")
    }
}

/// Writes MLIR's syntax, in which HLO holds the attributes of a custom call.
impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gap = |position| if position == 0 { "" } else { ", " };
        match self {
            Self::Bool(_) => self.write_number(f),
            Self::Integer(_, element) | Self::Float(_, element) => {
                self.write_number(f)?;
                write!(f, " : {}", Element::Plain(*element))
            }
            Self::String(text) => Quoted(text).fmt(f),
            Self::Type(value) => value.fmt(f),
            Self::List(items) => {
                f.write_str("[")?;
                items.iter().enumerate().try_for_each(|(position, item)| write!(f, "{}{item}", gap(position)))?;
                f.write_str("]")
            }
            Self::Dictionary(entries) | Self::Fields(entries) => {
                f.write_str("{")?;
                for (position, (key, value)) in entries.iter().enumerate() {
                    if !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_.$".contains(c)) {
                        write!(f, "{}{key} = {value}", gap(position))?;
                    } else {
                        write!(f, "{}{} = {value}", gap(position), Quoted(key))?;
                    }
                }
                f.write_str("}")
            }
            // VHLO does not tell `array<…>` from `dense<…>`, and handlers see both as flat arrays.
            Self::Elements(elements) if let Some(numbers) = elements.numbers() => {
                write!(f, "array<{}", Element::Plain(elements.shape.element_type()))?;
                for (position, number) in numbers.enumerate() {
                    f.write_str(if position == 0 { ": " } else { ", " })?;
                    number.write_number(f)?;
                }
                f.write_str(">")
            }
            Self::Opaque(description) => write!(f, "#opaque<{}>", Quoted(description)),
            Self::ShardingRule(rule) => write!(f, "#sdy.op_sharding_rule{rule}"),
            Self::Elements(_) | Self::Resource(..) | Self::Mesh(_) | Self::Axis(_) | Self::Shardings(_) => {
                f.write_str("#opaque")
            }
        }
    }
}
