//! The tables of attributes and types. Entries refer to one another in any order, so each is decoded on first use.

use super::Reader;
use super::stream::{Stream, entry};
use crate::error::{Error, Result, bail};
use crate::ir::{Attribute, Name, Type};
use crate::limits::check_nesting;
use crate::text;

pub(super) struct Entry<'a, T> {
    pub(super) dialect: usize,
    /// Whether the dialect's own encoding is used, and not text.
    pub(super) is_binary: bool,
    pub(super) data: Stream<'a>,
    decoded: Option<Box<Decoded<T>>>,
}

/// A value, with the size and the depth that it would have if it shared nothing.
struct Decoded<T> {
    value: T,
    size: usize,
    depth: usize,
}

impl<'a> Reader<'a> {
    pub(super) fn read_entries(&mut self, sizes: &mut Stream, mut data: Stream<'a>) -> Result<()> {
        let (attribute_count, type_count) = (sizes.count()?, sizes.count()?);
        self.attributes.reserve(attribute_count);
        while self.attributes.len() + self.types.len() < attribute_count + type_count {
            let dialect = sizes.index()?;
            entry(&self.dialects, dialect, "dialect")?;
            for _ in 0..sizes.count()? {
                let (size, is_binary) = sizes.flagged()?;
                let data = data.take(size)?;
                if self.attributes.len() < attribute_count {
                    self.attributes.push(Entry { dialect, is_binary, data, decoded: None });
                } else {
                    self.types.push(Entry { dialect, is_binary, data, decoded: None });
                }
            }
        }
        Ok(())
    }

    pub(super) fn attribute_at(&mut self, index: usize) -> Result<Attribute> {
        self.resolve(index, "attribute", |reader| &mut reader.attributes, Self::decode_attribute, text::parse_attribute)
    }

    pub(super) fn type_at(&mut self, index: usize) -> Result<Type> {
        self.resolve(index, "type", |reader| &mut reader.types, Self::decode_type, text::parse_type)
    }

    fn resolve<T: Clone>(
        &mut self,
        index: usize,
        what: &str,
        table: impl for<'r> Fn(&'r mut Self) -> &'r mut Vec<Entry<'a, T>>,
        decode: impl FnOnce(&mut Self, &str, u64, &mut Stream<'a>) -> Result<T>,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<T> {
        let found = entry(table(self), index, what)?;
        if let Some(decoded) = &found.decoded {
            let (value, size, depth) = (decoded.value.clone(), decoded.size, decoded.depth);
            self.deepest = self.deepest.max(self.depth + depth);
            check_nesting(self.depth + depth)?;
            return self.charge(size).map(|()| value);
        }
        let Entry { dialect, is_binary, mut data, .. } = *found;
        let (dialect, size_before, deepest_before) = (self.dialects[dialect].clone(), self.expanded_size, self.deepest);
        // An entry that refers to itself ends here too, at the limit.
        self.depth += 1;
        self.deepest = self.depth;
        let value = data.placing(|data| {
            check_nesting(self.depth)?;
            self.charge(1)?;
            if is_binary {
                return decode(self, &dialect, data.varint()?, data);
            }
            self.charge(data.rest().len())?;
            parse(data.terminated()?)
                .map_err(|error| Error::new(error.kind(), format_args!("in a textual {what}, {error}")))
        })?;
        self.depth -= 1;
        let (size, depth) = (self.expanded_size - size_before, self.deepest - self.depth);
        self.deepest = self.deepest.max(deepest_before);
        table(self)[index].decoded = Some(Box::new(Decoded { value: value.clone(), size, depth }));
        Ok(value)
    }

    fn decode_attribute(&mut self, dialect: &str, code: u64, data: &mut Stream<'a>) -> Result<Attribute> {
        let decoded = match dialect {
            "builtin" => self.builtin_attribute(code, data)?,
            "vhlo" => self.vhlo_attribute(code, data)?,
            "stablehlo" => self.stablehlo_attribute(code, data)?,
            "chlo" => Self::chlo_attribute(code, data)?,
            "sdy" => self.shardy_attribute(code, data)?,
            _ => None,
        };
        // An op that needs this attribute reports it, and other ops are free to ignore it.
        Ok(decoded.unwrap_or_else(|| Attribute::Opaque(format!("attribute {code} of {dialect}").into())))
    }

    fn decode_type(&mut self, dialect: &str, code: u64, data: &mut Stream<'a>) -> Result<Type> {
        let decoded = match (dialect, code) {
            ("builtin", _) => self.builtin_type(code, data)?,
            ("vhlo", _) => self.vhlo_type(code, data)?,
            ("stablehlo", 0) => Some(Type::Token),
            ("stablehlo", 1) => Some(Type::Tuple(self.type_list(data)?.into())),
            ("quant", 4 | 5) => Some(self.quantized_type(code == 5, data)?),
            _ => None,
        };
        Ok(decoded.unwrap_or_else(|| Type::Other(format!("{code} of {dialect}").into())))
    }

    pub(super) fn attribute(&mut self, stream: &mut Stream) -> Result<Attribute> {
        self.attribute_at(stream.index()?)
    }

    pub(super) fn optional_attribute(&mut self, stream: &mut Stream) -> Result<Option<Attribute>> {
        let (index, is_present) = stream.flagged()?;
        is_present.then(|| self.attribute_at(index)).transpose()
    }

    pub(super) fn attribute_list(&mut self, stream: &mut Stream) -> Result<Vec<Attribute>> {
        stream.list(|stream| self.attribute(stream))
    }

    /// An attribute that is a string.
    pub(super) fn name_attribute(&mut self, stream: &mut Stream) -> Result<Name> {
        match self.attribute(stream)? {
            Attribute::String(name) | Attribute::Opaque(name) => Ok(name),
            _ => bail!("a name is not a string"),
        }
    }

    pub(super) fn any_type(&mut self, stream: &mut Stream) -> Result<Type> {
        self.type_at(stream.index()?)
    }

    pub(super) fn type_list(&mut self, stream: &mut Stream) -> Result<Vec<Type>> {
        stream.list(|stream| self.any_type(stream))
    }

    pub(super) fn integer_list(&mut self, stream: &mut Stream) -> Result<Attribute> {
        let integers = stream.list(Stream::signed)?;
        self.charge(integers.len()).map(|()| Attribute::i64_list(integers))
    }
}
