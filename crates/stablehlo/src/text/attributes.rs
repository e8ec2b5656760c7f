//! Reads attributes.

use std::sync::Arc;

use hlo_ir::ElementType;
use hlo_ir::sharding::{self, AxisRef, DeviceOrder, Mesh, MeshAxis, SubAxis};

use super::Parser;
use crate::error::Result;
use crate::ir::{Attribute, Element, Name, Operation};

/// The three arrays of a convolution, each with the letters and the names of its two dimensions that are not spatial.
const CONVOLUTION_ARRAYS: [(&str, [(&str, &str); 2]); 3] = [
    ("input", [("b", "batch"), ("f", "feature")]),
    ("kernel", [("i", "input_feature"), ("o", "output_feature")]),
    ("output", [("b", "batch"), ("f", "feature")]),
];

impl Parser<'_> {
    pub(super) fn attribute(&mut self) -> Result<Attribute> {
        self.nested(|parser| match parser.cursor.peek() {
            b'"' => Ok(Attribute::from_string_bytes(&parser.cursor.string_bytes()?)),
            b'[' => Ok(Attribute::List(parser.list(b"[]", Self::attribute)?.into())),
            b'{' => {
                let mut entries = Vec::new();
                parser.dictionary_into(&mut entries)?;
                Ok(Attribute::Dictionary(entries.into()))
            }
            b'@' => parser.symbol().map(Attribute::String),
            b'#' => parser.dialect_attribute(),
            b'0'..=b'9' | b'-' => parser.typed_number(),
            _ => parser.keyword_attribute(),
        })
    }

    pub(super) fn symbol(&mut self) -> Result<Name> {
        self.cursor.expect(b'@')?;
        let name = self.cursor.word_or_string("the name of a symbol")?;
        Ok(self.intern(&name))
    }

    pub(super) fn optional_dictionary(&mut self, op: &mut Operation) -> Result<()> {
        if self.cursor.peek() == b'{' { self.dictionary_into(&mut op.attributes) } else { Ok(()) }
    }

    pub(super) fn dictionary_into(&mut self, entries: &mut Vec<(Name, Attribute)>) -> Result<()> {
        self.each(b"{}", |parser| {
            let key = parser.cursor.word_or_string("the name of an attribute")?;
            let value = if parser.cursor.eat(b'=') { parser.attribute()? } else { Attribute::Bool(true) };
            entries.push((parser.intern(&key), value));
            Ok(())
        })
    }

    fn typed_number(&mut self) -> Result<Attribute> {
        let mut start = self.cursor;
        let spelling = self.cursor.number()?;
        let element = match self.cursor.eat(b':') {
            true => self.any_type()?.element()?.clone(),
            false => Element::Plain(if spelling.contains('.') { ElementType::F64 } else { ElementType::S64 }),
        };
        match element {
            Element::Plain(plain) if !plain.is_complex() => Ok(Attribute::number(plain, start.number_bits(plain)?)),
            _ => Ok(Attribute::Opaque(format!("a number of type {element}").into())),
        }
    }

    fn keyword_attribute(&mut self) -> Result<Attribute> {
        let start = self.cursor;
        if !start.peek().is_ascii_alphabetic() && !matches!(start.peek(), b'!' | b'(') {
            return Err(start.expected("an attribute"));
        }
        let word = if start.peek().is_ascii_alphabetic() { self.cursor.word("an attribute")? } else { "" };
        match word {
            "true" | "unit" => Ok(Attribute::Bool(true)),
            "false" => Ok(Attribute::Bool(false)),
            "dense" => Ok(self.dense()?.0),
            "array" => self.dense_array(),
            "dense_resource" => Ok(self.dense_resource()?.0),
            "loc" | "affine_map" | "strided" => self.cursor.bracketed().map(|_| Attribute::Opaque(word.into())),
            // The custom form writes enumerators bare, and in capitals.
            _ if word.starts_with(|first: char| first.is_ascii_uppercase()) => Ok(Attribute::String(self.intern(word))),
            _ => {
                self.cursor = start;
                self.any_type().map(Attribute::Type)
            }
        }
    }

    fn dialect_attribute(&mut self) -> Result<Attribute> {
        let start = self.cursor;
        let name = self.cursor.name_after(b'#')?;
        if self.cursor.peek() != b'<' {
            return match name.contains('.') {
                true => Ok(Attribute::Opaque(name.into())),
                false => self.alias(b'#', name).map_err(|error| start.place(error)),
            };
        }
        match name.split_once('.').unwrap_or((name, "")) {
            ("stablehlo" | "chlo", "") => {
                self.cursor.expect(b'<')?;
                self.cursor.word("the name of an enumeration")?;
                let enumerator = self.cursor.word("an enumerator")?;
                self.cursor.expect(b'>').map(|()| Attribute::String(self.intern(enumerator)))
            }
            ("stablehlo", "conv") => {
                self.cursor.expect(b'<')?;
                let numbers = self.convolution_dimensions()?;
                self.cursor.expect(b'>').map(|()| numbers)
            }
            ("stablehlo", "axis_ref") => self.axis_ref(),
            ("stablehlo", "mesh") => self.stablehlo_mesh(),
            (
                "stablehlo" | "chlo",
                "dot"
                | "dot_algorithm"
                | "ragged_dot"
                | "gather"
                | "scatter"
                | "channel_handle"
                | "output_operand_alias"
                | "replica_group_mesh_axes"
                | "mesh_axis",
            ) => self.fields(),
            ("sdy", "mesh") => self.shardy_mesh(),
            ("sdy", "sharding" | "sharding_per_value") => self.shardings(name),
            ("sdy", "op_sharding_rule") => self.cursor.bracketed().map(|rule| Attribute::ShardingRule(rule.into())),
            ("sdy", "") if self.cursor.rest().starts_with("<manual_axes") => {
                self.cursor.eat_text("<manual_axes");
                let axes = self.manual_axes()?;
                self.cursor.expect(b'>').map(|()| axes)
            }
            _ => self.cursor.bracketed().map(|_| Attribute::Opaque(name.into())),
        }
    }

    /// Reads `<name = value, …>`.
    pub(super) fn fields(&mut self) -> Result<Attribute> {
        Ok(Attribute::Fields(self.list(b"<>", Self::field)?.into()))
    }

    fn field(&mut self) -> Result<(Name, Attribute)> {
        let key = self.cursor.word("the name of a field")?;
        self.cursor.expect(b'=')?;
        Ok((self.intern(key), self.attribute()?))
    }

    /// Reads `[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]`, or `raw` and the fields.
    pub(super) fn convolution_dimensions(&mut self) -> Result<Attribute> {
        let mut fields = Vec::new();
        if self.cursor.eat_keyword("raw") {
            while self.cursor.peek() != b'>' {
                fields.push(self.field()?);
                self.cursor.end_item(b'>')?;
            }
            return Ok(Attribute::Fields(fields.into()));
        }
        for ((array, letters), separator) in CONVOLUTION_ARRAYS.into_iter().zip(["", "x", "->"]) {
            if !self.cursor.eat_text(separator) {
                return Err(self.cursor.expected(&format!("`{separator}`")));
            }
            let start = self.cursor;
            let labels = self.list(b"[]", |parser| parser.cursor.word("the label of a dimension"))?;
            let position = |label: &str| {
                let found = labels.iter().take(hlo_ir::limits::MAX_RANK).position(|other| *other == label);
                found.map(|dim| dim as i64).ok_or_else(|| start.invalid(format_args!("no dimension is `{label}`")))
            };
            for (letter, role) in letters {
                fields.push((self.intern(&format!("{array}_{role}_dimension")), Attribute::i64(position(letter)?)));
            }
            let spatial = (0..labels.len() - 2).map(|dim| position(&dim.to_string())).collect::<Result<Vec<_>>>()?;
            fields.push((self.intern(&format!("{array}_spatial_dimensions")), Attribute::i64_list(spatial)));
        }
        Ok(Attribute::Fields(fields.into()))
    }

    /// Reads `<name = "x", sub_axis_info = (1)2>`.
    fn axis_ref(&mut self) -> Result<Attribute> {
        self.cursor.expect(b'<')?;
        self.cursor.expect_key("name")?;
        let mut axis = AxisRef { name: self.cursor.string()?.into(), sub_axis: None };
        if self.cursor.eat(b',') {
            self.cursor.expect_key("sub_axis_info")?;
            self.cursor.eat_text("#stablehlo.sub_axis_info");
            self.cursor.expect(b'(')?;
            let major_size = self.cursor.unsigned()?;
            self.cursor.expect(b')')?;
            axis.sub_axis = Some(SubAxis { major_size, size: self.cursor.unsigned()? });
        }
        self.cursor.expect(b'>').map(|()| Attribute::Axis(Arc::new(axis)))
    }

    /// Reads `<axes=[<name = "x", size = 2>], device_ids=dense<…>>`.
    fn stablehlo_mesh(&mut self) -> Result<Attribute> {
        self.cursor.expect(b'<')?;
        self.cursor.expect_key("axes")?;
        let axes = self.list(b"[]", |parser| {
            parser.cursor.eat_text("#stablehlo.mesh_axis");
            parser.fields()
        })?;
        let device_ids = if self.cursor.eat(b',') { Some(self.field()?.1) } else { None };
        self.cursor.expect(b'>')?;
        Attribute::mesh(&axes, device_ids.as_ref())
    }

    /// Reads `<["x"=2, "y"=4], device_ids=[…]>`.
    pub(super) fn shardy_mesh(&mut self) -> Result<Attribute> {
        self.cursor.expect(b'<')?;
        let axes = self.list(b"[]", |parser| {
            let name = parser.cursor.string()?.into();
            parser.cursor.expect(b'=')?;
            Ok(MeshAxis { name, size: parser.cursor.unsigned()? })
        })?;
        let mut mesh = Mesh { axes, devices: DeviceOrder::default() };
        if self.cursor.eat(b',') {
            self.cursor.expect_key("device_ids")?;
            mesh.devices = DeviceOrder::Listed(self.list(b"[]", |parser| parser.cursor.unsigned())?);
        }
        self.cursor.expect(b'>').map(|()| Attribute::Mesh(Arc::new(mesh)))
    }

    /// Reads the bracketed part of the attribute `name`, or the bare list of a `sdy.sharding_per_value`.
    pub(super) fn shardings(&mut self, name: &str) -> Result<Attribute> {
        let start = self.cursor;
        let text = match self.cursor.bracketed()? {
            list if list.starts_with('[') => format!("#{name}<{list}>"),
            body => format!("#{name}{body}"),
        };
        let shardings = sharding::parse_shardy(&text).map_err(|error| start.invalid(error.kind()))?;
        Ok(Attribute::Shardings(shardings.into()))
    }

    /// Reads `{"x", "y"}`.
    pub(super) fn manual_axes(&mut self) -> Result<Attribute> {
        let names = self.list(b"{}", |parser| Ok(Attribute::String(parser.cursor.string()?.into())))?;
        Ok(Attribute::List(names.into()))
    }
}
