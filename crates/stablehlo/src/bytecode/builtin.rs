//! The binary encodings of MLIR's builtin attributes, types and locations, and of quantized types.

use std::sync::Arc;

use super::Reader;
use super::stream::{Stream, entry};
use crate::error::{Error, Result};
use crate::ir::{Attribute, Element, FunctionType, Location, LocationId, Quantization, Sizes, TensorType, Type};

/// The float types from code 3 on, and those from code 21 on.
const WIDE_FLOATS: [&str; 6] = ["bf16", "f16", "f32", "f64", "f80", "f128"];
const NARROW_FLOATS: [&str; 12] = [
    "tf32",
    "f8E5M2",
    "f8E4M3",
    "f8E4M3FN",
    "f8E5M2FNUZ",
    "f8E4M3FNUZ",
    "f8E4M3B11FNUZ",
    "f8E3M4",
    "f4E2M1FN",
    "f6E2M3FN",
    "f6E3M2FN",
    "f8E8M0FNU",
];

pub(super) fn scalar_named(name: &str) -> Option<Type> {
    Element::named(name).map(Type::Scalar)
}

impl Reader<'_> {
    pub(super) fn builtin_attribute(&mut self, code: u64, data: &mut Stream) -> Result<Option<Attribute>> {
        Ok(Some(match code {
            0 => Attribute::List(self.attribute_list(data)?.into()),
            1 => self.dictionary(data)?,
            // A string, without or with a type.
            2 | 3 => self.string(data)?,
            // A reference to a symbol, which starts with its name.
            4 | 5 => self.attribute(data)?,
            6 => Attribute::Type(self.any_type(data)?),
            7 => Attribute::Bool(true),
            8 | 9 => self.number(data)?,
            16 => {
                let tensor = self.any_type(data)?.tensor()?.clone();
                Attribute::Resource(tensor, entry(&self.resource_names, data.index()?, "resource")?.clone())
            }
            17 => {
                let element = self.any_type(data)?.element()?.clone();
                let sizes = [Some(data.index()?)].into_iter().collect();
                Attribute::dense(&TensorType { sizes, element }, self.file.slice(data.blob()?.range()))?
            }
            18 => self.dense(data)?,
            _ => return Ok(None),
        }))
    }

    pub(super) fn dictionary(&mut self, data: &mut Stream) -> Result<Attribute> {
        Ok(Attribute::Dictionary(data.list(|data| Ok((self.name_attribute(data)?, self.attribute(data)?)))?.into()))
    }

    pub(super) fn number(&mut self, data: &mut Stream) -> Result<Attribute> {
        let element = self.any_type(data)?.element()?.clone();
        let bits = data.bits(element.bits())?;
        Ok(match element {
            Element::Plain(plain) if !plain.is_complex() => Attribute::number(plain, bits),
            _ => Attribute::Opaque(format!("a number of type {element}").into()),
        })
    }

    pub(super) fn dense(&mut self, data: &mut Stream) -> Result<Attribute> {
        let tensor = self.any_type(data)?;
        Attribute::dense(tensor.tensor()?, self.file.slice(data.blob()?.range()))
    }

    pub(super) fn builtin_type(&mut self, code: u64, data: &mut Stream) -> Result<Option<Type>> {
        Ok(match code {
            0 => {
                const UNSIGNED: u64 = 2;
                let packed = data.varint()?;
                Some(Type::Scalar(Element::integer(
                    (packed >> 2).try_into().unwrap_or(u32::MAX),
                    packed & 3 == UNSIGNED,
                )))
            }
            1 => scalar_named("index"),
            2 => Some(self.function_type(data)?),
            3..=8 => scalar_named(WIDE_FLOATS[code as usize - 3]),
            9 => Some(Type::Scalar(Element::complex(&self.any_type(data)?)?)),
            // A buffer or a tensor.
            10 | 13 => Some(self.tensor_type(data)?),
            // The same, after a memory space or an encoding, which changes no value.
            11 | 14 => Some(data.index().and_then(|_| self.tensor_type(data))?),
            12 => Some(Type::Other("none".into())),
            15 => Some(Type::Tuple(self.type_list(data)?.into())),
            18 => Some(Type::Other("tensor<*>".into())),
            21..=32 => scalar_named(NARROW_FLOATS[code as usize - 21]),
            _ => None,
        })
    }

    pub(super) fn function_type(&mut self, data: &mut Stream) -> Result<Type> {
        Ok(Type::Function(Arc::new(FunctionType { inputs: self.type_list(data)?, results: self.type_list(data)? })))
    }

    pub(super) fn tensor_type(&mut self, data: &mut Stream) -> Result<Type> {
        const DYNAMIC: i64 = i64::MIN;
        let size = |size: i64| match size {
            DYNAMIC => Ok(None),
            _ => size.try_into().map(Some).map_err(|_| Error::invalid(format_args!("a size cannot be {size}"))),
        };
        let sizes = (0..data.count()?).map(|_| size(data.signed()?)).collect::<Result<Sizes>>()?;
        Ok(Type::Tensor(TensorType::new(sizes, self.any_type(data)?.element()?.clone())?))
    }

    /// VHLO and the quant dialect lay these out alike.
    pub(super) fn quantized_type(&mut self, has_axis: bool, data: &mut Stream) -> Result<Type> {
        let is_signed = data.varint()? & 1 == 1;
        let storage = Quantization::storage_for(self.any_type(data)?.element()?.bits(), is_signed)?;
        let expressed = self.any_type(data)?.element()?.storage()?;
        let (axis, range, scales, zero_points);
        if has_axis {
            (axis, range) = (Some(data.index()?), (data.signed()?, data.signed()?));
            (scales, zero_points) = (data.list(Stream::f64)?, data.list(Stream::signed)?);
        } else {
            (scales, zero_points) = (vec![data.f64()?], vec![data.signed()?]);
            (axis, range) = (None, (data.signed()?, data.signed()?));
        }
        self.charge(scales.len())?;
        Quantization { storage, expressed, range, axis, scales, zero_points }.into_type()
    }

    /// Gives each attribute the location of the same number, which is unknown for those that are not locations.
    pub(super) fn read_locations(&mut self) -> Result<()> {
        self.unit.locations.0.reserve(self.attributes.len());
        for index in 0..self.attributes.len() {
            let found = &self.attributes[index];
            let (mut data, is_builtin) = (found.data, found.is_binary && &*self.dialects[found.dialect] == "builtin");
            let location = if is_builtin { data.placing(|data| self.location(data))? } else { Location::Unknown };
            self.unit.locations.add(location);
        }
        Ok(())
    }

    fn location(&mut self, data: &mut Stream) -> Result<Location> {
        let line = |line: u64| line.try_into().unwrap_or(0);
        Ok(match data.varint()? {
            10 => Location::Several([self.location_id(data)?, self.location_id(data)?].into()),
            11 => Location::File { path: self.name_attribute(data)?, line: line(data.varint()?) },
            12 | 13 => Location::Several(data.list(|data| self.location_id(data))?.into()),
            14 => Location::Named { name: self.name_attribute(data)?, child: Some(self.location_id(data)?) },
            // A range: up to four numbers, of which the first is the line where it starts.
            22 => {
                let path = self.name_attribute(data)?;
                Location::File { path, line: if data.count()? > 0 { line(data.varint()?) } else { 0 } }
            }
            _ => Location::Unknown,
        })
    }

    pub(super) fn location_id(&self, stream: &mut Stream) -> Result<LocationId> {
        let index = stream.index()?;
        entry(&self.attributes, index, "location").map(|_| index as LocationId)
    }
}
