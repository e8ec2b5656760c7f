//! Reads numbers, and the arrays of them that constants hold.

use std::sync::Arc;

use bytes::Bytes;
use hlo_ir::{ArrayShape, ElementKind, ElementType};

use super::{Cursor, Parser};
use crate::error::Result;
use crate::ir::{Attribute, TensorType};

impl Parser<'_> {
    /// Reads what follows `dense`: `<elements> : type`.
    pub(super) fn dense(&mut self) -> Result<(Attribute, Arc<TensorType>)> {
        self.cursor.expect(b'<')?;
        // The elements cannot be read without their type, which comes after them.
        let start = self.cursor;
        let length = memchr::memchr(b'>', start.rest().as_bytes());
        self.cursor.advance(length.ok_or_else(|| start.invalid("the constant is not closed"))? + 1);
        self.cursor.expect(b':')?;
        let tensor = self.any_type()?.tensor()?.clone();
        let mut cursor = start;
        let data = match tensor.element.storage() {
            Err(_) => Vec::new(),
            Ok(_) => {
                let shape = tensor.static_shape()?;
                let data = if cursor.peek() == b'"' { cursor.hex_string()? } else { cursor.elements(&shape)? };
                cursor.expect(b'>').map(|()| data)?
            }
        };
        Ok((Attribute::dense(&tensor, data.into()).map_err(|error| start.place(error))?, tensor))
    }

    /// Reads what follows `dense_resource`: `<name> : type`.
    pub(super) fn dense_resource(&mut self) -> Result<(Attribute, Arc<TensorType>)> {
        self.cursor.expect(b'<')?;
        let name = self.cursor.word_or_string("the name of a resource")?.into();
        self.cursor.expect(b'>')?;
        self.cursor.expect(b':')?;
        let tensor = self.any_type()?.tensor()?.clone();
        Ok((Attribute::Resource(tensor.clone(), name), tensor))
    }

    /// Reads what follows `array`: `<i64: 1, 2>`.
    pub(super) fn dense_array(&mut self) -> Result<Attribute> {
        self.cursor.expect(b'<')?;
        let element = self.any_type()?.element()?.clone();
        let (storage, mut data) = (element.storage()?, Vec::new());
        let mut has_more = self.cursor.eat(b':');
        while has_more {
            self.cursor.element(storage, &mut data)?;
            has_more = self.cursor.eat(b',');
        }
        self.cursor.expect(b'>')?;
        let sizes = [Some(data.len() / storage.size_bytes())].into_iter().collect();
        Attribute::dense(&TensorType { sizes, element }, data.into())
    }

    /// Reads what follows `{-#`: `dialect_resources: { builtin: { name: "0x…" } } #-}`.
    pub(super) fn resources(&mut self) -> Result<()> {
        while !self.cursor.eat_text("#-}") {
            let section = self.cursor.word("a kind of resources")?;
            self.cursor.expect(b':')?;
            if section == "dialect_resources" {
                self.each(b"{}", |parser| {
                    parser.cursor.word("a dialect")?;
                    parser.cursor.expect(b':')?;
                    parser.each(b"{}", Self::resource)
                })?;
            } else {
                self.cursor.bracketed()?;
            }
            self.cursor.eat(b',');
        }
        Ok(())
    }

    fn resource(&mut self) -> Result<()> {
        const ALIGNMENT_FIELD_BYTES: usize = 4;
        let name = self.cursor.word_or_string("the name of a resource")?;
        self.cursor.expect(b':')?;
        let start = self.cursor;
        let blob = Bytes::from(self.cursor.hex_string()?);
        if blob.len() < ALIGNMENT_FIELD_BYTES {
            return Err(start.invalid("the resource does not start with its alignment"));
        }
        self.unit.resources.insert(name.into(), blob.slice(ALIGNMENT_FIELD_BYTES..));
        Ok(())
    }
}

impl Cursor<'_> {
    fn hex_string(&mut self) -> Result<Vec<u8>> {
        let start = *self;
        let digits = self.raw_string()?.strip_prefix("0x").map(str::as_bytes).unwrap_or(b"?");
        let (pairs, odd) = digits.as_chunks::<2>();
        // The digits are checked apart from decoding them, so that both loops are free of branches and vectorize.
        if !odd.is_empty() || !digits.iter().fold(true, |all, digit| all & digit.is_ascii_hexdigit()) {
            return Err(start.expected("`0x` and pairs of hexadecimal digits"));
        }
        let value = |digit: u8| (digit & 15) + 9 * (digit >> 6);
        Ok(pairs.iter().map(|&[high, low]| value(high) << 4 | value(low)).collect())
    }

    /// Reads nested lists of elements, or one element for all, or nothing for an empty array.
    fn elements(&mut self, shape: &ArrayShape) -> Result<Vec<u8>> {
        let mut data = Vec::new();
        match self.peek() {
            b'>' => {}
            b'[' => self.rows(shape.dims(), shape.element_type(), &mut data)?,
            // In raw data, the byte 1 would be read as packed bits, of which only the first is set.
            _ if shape.element_type() == ElementType::Pred => {
                data.push(if self.number_bits(ElementType::Pred)? == 0 { 0 } else { u8::MAX });
            }
            _ => self.element(shape.element_type(), &mut data)?,
        }
        Ok(data)
    }

    fn rows(&mut self, dims: &[usize], element: ElementType, data: &mut Vec<u8>) -> Result<()> {
        let Some((&size, inner)) = dims.split_first() else { return self.element(element, data) };
        let (start, mut count) = (*self, 0);
        self.each(b"[]", |cursor| cursor.rows(inner, element, data).map(|()| count += 1))?;
        if count == size { Ok(()) } else { Err(start.invalid(format_args!("expected {size} elements, found {count}"))) }
    }

    fn element(&mut self, element: ElementType, data: &mut Vec<u8>) -> Result<()> {
        if element.is_complex() {
            for bracket in [b'(', b','] {
                self.expect(bracket)?;
                self.element(element.real_type(), data)?;
            }
            return self.expect(b')');
        }
        let bits = self.number_bits(element)?;
        data.extend_from_slice(&bits.to_le_bytes()[..element.size_bytes()]);
        Ok(())
    }

    /// Reads a number of a type that is not complex. Bits above the type's width are unspecified.
    pub(super) fn number_bits(&mut self, element: ElementType) -> Result<u64> {
        if element == ElementType::Pred
            && let Some(value) = ["false", "true"].iter().position(|word| self.eat_keyword(word))
        {
            return Ok(value as u64);
        }
        let start = *self;
        let bits = parse_number(self.number()?, element);
        bits.ok_or_else(|| start.expected(&format!("a number of type {}", crate::ir::Element::Plain(element))))
    }
}

fn parse_number(text: &str, element: ElementType) -> Option<u64> {
    let (sign, magnitude) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let value: i128 = match magnitude.strip_prefix("0x") {
        // For a float, these are its bits.
        Some(digits) if sign > 0 || !element.is_float() => u64::from_str_radix(digits, 16).ok()?.into(),
        _ if element.is_float() => return Some(element.bits_from_f64(text.parse().ok()?)),
        _ => magnitude.parse::<u64>().ok()?.into(),
    };
    // MLIR's `i8` has no sign of its own, so it may be written from -128 to 255.
    let least = if element.kind() == ElementKind::Unsigned { 0 } else { -1 << (element.bits() - 1) };
    (least..1 << element.bits()).contains(&(sign * value)).then_some((sign * value) as u64)
}
