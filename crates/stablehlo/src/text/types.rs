//! Reads types.

use std::sync::Arc;

use hlo_ir::ElementKind;

use super::Parser;
use crate::error::{Result, bail};
use crate::ir::{Attribute, Element, FunctionType, Quantization, Sizes, TensorType, Type};

impl Parser<'_> {
    pub(super) fn any_type(&mut self) -> Result<Type> {
        // Nearly every type is a tensor that has been met before, and that has no brackets inside.
        let rest = self.cursor.rest();
        let end = rest.strip_prefix("tensor<").and_then(|_| rest.bytes().take(80).position(|byte| byte == b'>'));
        let spelling = end.map(|end| &rest[..=end]);
        if let Some((spelling, known)) = spelling.and_then(|spelling| self.tensor_types.get_key_value(spelling)) {
            self.cursor.advance(spelling.len());
            return Ok(known.clone());
        }
        let parsed = self.nested(Self::new_type)?;
        if let Some(simple) = spelling.filter(|spelling| !spelling["tensor<".len()..].contains(['<', '!', '/', ','])) {
            self.tensor_types.insert(simple, parsed.clone());
        }
        Ok(parsed)
    }

    /// Reads `-> type` or `-> (types)`.
    pub(super) fn result_types(&mut self) -> Result<Vec<Type>> {
        if !self.cursor.eat_text("->") {
            return Err(self.cursor.expected("`->`"));
        }
        if self.cursor.peek() == b'(' { self.list(b"()", Self::any_type) } else { Ok(vec![self.any_type()?]) }
    }

    pub(super) fn type_with_attributes(&mut self) -> Result<(Type, Attribute)> {
        let (value_type, mut entries) = (self.any_type()?, Vec::new());
        if self.cursor.peek() == b'{' {
            self.dictionary_into(&mut entries)?;
        }
        Ok((value_type, Attribute::Dictionary(entries.into())))
    }

    fn new_type(&mut self) -> Result<Type> {
        match self.cursor.peek() {
            b'!' => return self.dialect_type(),
            b'(' => {
                let inputs = self.list(b"()", Self::any_type)?;
                return Ok(Type::Function(Arc::new(FunctionType { inputs, results: self.result_types()? })));
            }
            _ => {}
        }
        let start = self.cursor;
        match self.cursor.word("a type")? {
            "tensor" | "memref" => self.tensor(),
            "tuple" => Ok(Type::Tuple(self.list(b"<>", Self::any_type)?.into())),
            "complex" => {
                self.cursor.expect(b'<')?;
                let complex = Element::complex(&self.any_type()?).map_err(|error| start.place(error))?;
                self.cursor.expect(b'>').map(|()| Type::Scalar(complex))
            }
            "none" => Ok(Type::Other("none".into())),
            word => Element::named(word).map(Type::Scalar).ok_or_else(|| start.expected("a type")),
        }
    }

    fn tensor(&mut self) -> Result<Type> {
        self.cursor.expect(b'<')?;
        let is_unranked = self.cursor.eat_text("*x");
        let mut sizes = Sizes::new();
        while matches!(self.cursor.peek(), b'0'..=b'9' | b'?') {
            sizes.push(if self.cursor.eat(b'?') { None } else { Some(self.cursor.unsigned()?) });
            self.cursor.expect(b'x')?;
        }
        let element = self.any_type()?.element()?.clone();
        // What follows gives bounds to dynamic sizes, or a layout to a buffer. Neither changes a value.
        while self.cursor.eat(b',') {
            self.attribute()?;
        }
        self.cursor.expect(b'>')?;
        if is_unranked {
            return Ok(Type::Other(format!("tensor<*x{element}>").into()));
        }
        Ok(Type::Tensor(TensorType::new(sizes, element)?))
    }

    fn dialect_type(&mut self) -> Result<Type> {
        match self.cursor.name_after(b'!')? {
            "stablehlo.token" => Ok(Type::Token),
            "stablehlo.future" => Ok(Type::Tuple(self.list(b"<>", Self::any_type)?.into())),
            "quant.uniform" => self.quantized(),
            name if name.contains('.') => {
                if self.cursor.peek() == b'<' {
                    self.cursor.bracketed()?;
                }
                Ok(Type::Other(format!("!{name}").into()))
            }
            name => match self.alias(b'!', name)? {
                Attribute::Type(aliased) => Ok(aliased),
                _ => bail!("!{name} is not a type"),
            },
        }
    }

    /// Reads `<i8<-127:127>:f32, 0.5:3>`, or with an axis `<i8:f32:1, {0.5:3, 0.25}>`.
    fn quantized(&mut self) -> Result<Type> {
        self.cursor.expect(b'<')?;
        let start = self.cursor;
        let sign = self.cursor.token("a storage type", |byte| matches!(byte, b'i' | b'u' | b's'))?;
        let bits: u32 = self.cursor.unsigned()?;
        let storage = Quantization::storage_for(bits, !sign.starts_with('u')).map_err(|error| start.place(error))?;
        let least = if storage.kind() == ElementKind::Signed { -1 << (bits - 1) } else { 0 };
        let mut range = (least, least + (1 << bits) - 1);
        if self.cursor.eat(b'<') {
            range.0 = self.cursor.signed()?;
            self.cursor.expect(b':')?;
            range.1 = self.cursor.signed()?;
            self.cursor.expect(b'>')?;
        }
        self.cursor.expect(b':')?;
        let expressed = self.any_type()?.element()?.storage()?;
        let axis = if self.cursor.eat(b':') { Some(self.cursor.unsigned()?) } else { None };
        self.cursor.expect(b',')?;
        let pair = |parser: &mut Self| {
            let start = parser.cursor;
            let scale = parser.cursor.number()?.parse::<f64>().map_err(|_| start.expected("a scale"))?;
            Ok((scale, if parser.cursor.eat(b':') { parser.cursor.signed()? } else { 0 }))
        };
        let pairs = if axis.is_some() { self.list(b"{}", pair)? } else { vec![pair(self)?] };
        self.cursor.expect(b'>')?;
        let (scales, zero_points) = pairs.into_iter().unzip();
        Quantization { storage, expressed, range, axis, scales, zero_points }.into_type()
    }
}
