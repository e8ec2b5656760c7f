//! Reads the custom form of ops.
//!
//! Most ops share one grammar: operands and `key = value` pairs with commas between them, then a dictionary, then types.
//! The others have a function each. All return the types of the op's results.

use std::sync::Arc;

use super::{Argument, Parser};
use crate::error::{Error, Result};
use crate::ir::{Attribute, FunctionType, Operation, Type};

/// The name of the attribute that the custom form of `op` calls `key`, if it has such a key.
fn attribute_name<'a>(op: &str, key: &'a str) -> Option<&'a str> {
    Some(match (op.strip_prefix("stablehlo.").unwrap_or(op), key) {
        ("iota" | "dynamic_iota", "dim") => "iota_dimension",
        (_, "dim") => "dimension",
        ("transpose", "dims") => "permutation",
        ("reverse", "dims") => "dimensions",
        (_, "dims") => "broadcast_dimensions",
        ("broadcast", "sizes") => "broadcast_sizes",
        (_, "sizes") => "slice_sizes",
        ("rng_bit_generator", "algorithm") => "rng_algorithm",
        (_, "distribution") => "rng_distribution",
        (_, "precision") => "precision_config",
        (_, "config") => "einsum_config",
        (_, "type") => "fft_type",
        (_, "length") => "fft_length",
        (_, "low") => "edge_padding_low",
        (_, "high") => "edge_padding_high",
        (_, "interior") => "interior_padding",
        (_, "stride") => "window_strides",
        (_, "pad") => "padding",
        (_, "lhs_dilate") => "lhs_dilation",
        (_, "rhs_dilate") => "rhs_dilation",
        (_, "reverse") => "window_reversal",
        ("reduce", "dimensions") | ("dot_general", "algorithm") | ("cholesky", "lower") => key,
        ("convolution" | "dynamic_conv", "dim_numbers") => key,
        _ if op.starts_with("chlo.") => key,
        _ => return None,
    })
}

impl<'a> Parser<'a> {
    pub(super) fn custom(&mut self, op: &mut Operation) -> Result<Vec<Type>> {
        let start = self.cursor;
        let name = match self.cursor.word("an op")? {
            "module" => "builtin.module",
            "return" => "func.return",
            "call" => "func.call",
            name => name,
        };
        op.name = self.intern(name);
        match name {
            "builtin.module" => self.module(op),
            "func.func" => self.function(op),
            "stablehlo.while" => self.while_loop(op),
            "stablehlo.reduce" => self.reduce(op),
            "chlo.scan" => self.scan(op),
            "func.return" | "stablehlo.return" | "sdy.return" => self.terminator(op),
            "stablehlo.constant" | "chlo.constant" | "sdy.constant" => self.constant(op),
            "sdy.mesh" => self.mesh(op),
            _ if name.starts_with("sdy.") => self.shardy_op(op),
            _ if matches!(name.split_once('.'), Some(("stablehlo" | "chlo" | "func", _))) => self.plain(op),
            _ => Err(start.place(Error::unsupported(format_args!("the op `{name}`")))),
        }
    }

    fn set(&mut self, op: &mut Operation, name: &str, value: Attribute) {
        op.attributes.push((self.intern(name), value));
    }

    fn set_symbol(&mut self, op: &mut Operation, name: &str) -> Result<()> {
        self.symbol().map(|symbol| self.set(op, name, Attribute::String(symbol)))
    }

    /// Reads `attributes {…}`, if it is there.
    fn attributes_clause(&mut self, op: &mut Operation) -> Result<()> {
        if self.cursor.eat_keyword("attributes") { self.dictionary_into(&mut op.attributes) } else { Ok(()) }
    }

    /// Reads an op of the shared grammar, and what some ops put before or after their operands.
    fn plain(&mut self, op: &mut Operation) -> Result<Vec<Type>> {
        let name = op.name.clone();
        match &*name {
            "func.call" => self.set_symbol(op, "callee")?,
            "stablehlo.custom_call" => self.set_symbol(op, "call_target_name")?,
            "stablehlo.composite" => self.attribute().map(|value| self.set(op, "name", value))?,
            "stablehlo.optimization_barrier" => {
                self.optional_dictionary(op)?;
                if self.cursor.eat(b'(') {
                    return self.cursor.expect(b')').map(|()| Vec::new());
                }
            }
            _ => {}
        }
        if self.cursor.peek() == b'(' && &*name != "stablehlo.composite" {
            self.each(b"()", |parser| parser.item(op))?;
        }
        while !matches!(self.cursor.peek(), b':' | b'{' | b'(') {
            self.item(op)?;
            self.cursor.eat(b',');
        }
        if self.cursor.peek() == b'(' {
            op.regions = self.list(b"()", |parser| parser.region(Vec::new()))?;
        }
        self.trailer(op)
    }

    /// Reads `{attributes} : types`.
    fn trailer(&mut self, op: &mut Operation) -> Result<Vec<Type>> {
        self.optional_dictionary(op)?;
        self.cursor.expect(b':')?;
        if self.cursor.peek() == b'(' {
            return self.signature(op);
        }
        let mut types = self.type_list()?;
        if self.cursor.rest().starts_with("->") {
            return self.result_types();
        }
        // A short form gives the type of the result last, and leaves out those that follow from it.
        match &*op.name {
            "stablehlo.optimization_barrier" => {}
            "sdy.sharding_group" => types.clear(),
            _ => drop(types.drain(..types.len() - 1)),
        }
        Ok(types)
    }

    fn type_list(&mut self) -> Result<Vec<Type>> {
        let mut types = vec![self.any_type()?];
        while self.cursor.eat(b',') {
            types.push(self.any_type()?);
        }
        Ok(types)
    }

    fn item(&mut self, op: &mut Operation) -> Result<()> {
        match self.cursor.peek() {
            b'%' => return self.operand().map(|value| op.operands.push(value)),
            b'[' if &*op.name == "stablehlo.slice" => return self.slice_ranges(op),
            b'[' => {
                self.cursor.advance(1);
                self.cursor.signed().map(|index| self.set(op, "index", Attribute::i64(index)))?;
                return self.cursor.expect(b']');
            }
            _ => {}
        }
        let start = self.cursor;
        let key = self.cursor.word("an operand, an attribute or `:`")?;
        if &*op.name == "stablehlo.compare" {
            let name = if op.operands.is_empty() { "comparison_direction" } else { "compare_type" };
            let value = Attribute::String(self.intern(key));
            self.set(op, name, value);
            return Ok(());
        }
        self.cursor.expect(b'=')?;
        let value = match key {
            "batching_dims" | "contracting_dims" => return self.dimension_pair(op, key),
            "format" => return self.float_format(op),
            "window" => {
                return self.nested(|parser| parser.each(b"{}", |parser| parser.item(op)));
            }
            "dim_numbers" => self.convolution_dimensions()?,
            _ if self.cursor.peek() == b'<' => self.fields()?,
            // A colon after a number here starts the op's types, and not the number's.
            _ if matches!(self.cursor.peek(), b'0'..=b'9' | b'-') => Attribute::i64(self.cursor.signed()?),
            _ => self.attribute()?,
        };
        let name = attribute_name(&op.name, key).ok_or_else(|| start.invalid("the op has no such attribute"))?;
        self.set(op, name, value);
        Ok(())
    }

    /// Reads `[0, 1] x [1, 2]`.
    fn dimension_pair(&mut self, op: &mut Operation, key: &str) -> Result<()> {
        let names = match key {
            "batching_dims" => ["lhs_batching_dimensions", "rhs_batching_dimensions"],
            _ => ["lhs_contracting_dimensions", "rhs_contracting_dimensions"],
        };
        self.attribute().map(|value| self.set(op, names[0], value))?;
        self.cursor.expect(b'x')?;
        self.attribute().map(|value| self.set(op, names[1], value))
    }

    /// Reads `e5m10`.
    fn float_format(&mut self, op: &mut Operation) -> Result<()> {
        for (letter, name) in [(b'e', "exponent_bits"), (b'm', "mantissa_bits")] {
            self.cursor.expect(letter)?;
            self.cursor.unsigned().map(|bits| self.set(op, name, Attribute::i64(bits)))?;
        }
        Ok(())
    }

    /// Reads `[0:4, 1:9:2]`.
    fn slice_ranges(&mut self, op: &mut Operation) -> Result<()> {
        let ranges = self.list(b"[]", |Parser { cursor, .. }| {
            let start = cursor.signed()?;
            cursor.expect(b':')?;
            Ok([start, cursor.signed()?, if cursor.eat(b':') { cursor.signed()? } else { 1 }])
        })?;
        for (column, name) in ["start_indices", "limit_indices", "strides"].into_iter().enumerate() {
            self.set(op, name, Attribute::i64_list(ranges.iter().map(|range| range[column])));
        }
        Ok(())
    }

    fn constant(&mut self, op: &mut Operation) -> Result<Vec<Type>> {
        // StableHLO falls back to the generic syntax after a bare name if the value's type is not the result's.
        if self.cursor.eat_text("()") {
            if self.cursor.eat(b'<') {
                self.dictionary_into(&mut op.attributes)?;
                self.cursor.expect(b'>')?;
            }
            return self.trailer(op);
        }
        self.optional_dictionary(op)?;
        let start = self.cursor;
        let (value, tensor) = match self.cursor.word("an array")? {
            "dense" => self.dense()?,
            "dense_resource" => self.dense_resource()?,
            _ => return Err(start.expected("`dense` or `dense_resource`")),
        };
        self.set(op, "value", value);
        Ok(vec![Type::Tensor(tensor)])
    }

    fn terminator(&mut self, op: &mut Operation) -> Result<Vec<Type>> {
        self.optional_dictionary(op)?;
        while self.cursor.peek() == b'%' {
            op.operands.push(self.operand()?);
            self.cursor.eat(b',');
        }
        if !op.operands.is_empty() {
            self.trailer(op)?;
        }
        Ok(Vec::new())
    }

    fn module(&mut self, op: &mut Operation) -> Result<Vec<Type>> {
        if self.cursor.peek() == b'@' {
            self.set_symbol(op, "sym_name")?;
        }
        self.attributes_clause(op)?;
        op.regions.push(self.region(Vec::new())?);
        Ok(Vec::new())
    }

    fn function(&mut self, op: &mut Operation) -> Result<Vec<Type>> {
        if self.cursor.peek() != b'@' {
            let visibility = self.cursor.word("the name of a function")?;
            self.set(op, "sym_visibility", Attribute::String(visibility.into()));
        }
        self.set_symbol(op, "sym_name")?;
        let arguments = self.list(b"()", |parser| match parser.cursor.peek() {
            b'%' => parser.argument(),
            // A function that is only declared does not name its arguments.
            _ => (parser.type_with_attributes())
                .map(|(value_type, attributes)| (Argument { name: "", value_type, location: None }, attributes)),
        })?;
        let results = match self.cursor.eat_text("->") {
            false => Vec::new(),
            true if self.cursor.peek() == b'(' => self.list(b"()", Self::type_with_attributes)?,
            true => vec![(self.any_type()?, Attribute::Dictionary([].into()))],
        };
        let (arguments, argument_attributes): (Vec<_>, Vec<_>) = arguments.into_iter().unzip();
        let (results, result_attributes): (Vec<_>, Vec<_>) = results.into_iter().unzip();
        let inputs = arguments.iter().map(|argument| argument.value_type.clone()).collect();
        self.set(op, "function_type", Attribute::Type(Type::Function(Arc::new(FunctionType { inputs, results }))));
        self.set(op, "arg_attrs", Attribute::List(argument_attributes.into()));
        self.set(op, "res_attrs", Attribute::List(result_attributes.into()));
        self.attributes_clause(op)?;
        if self.cursor.peek() == b'{' && !self.cursor.rest().starts_with("{-#") {
            op.regions.push(self.region(arguments)?);
        }
        Ok(Vec::new())
    }

    /// Reads `(%name = %initial, …) : types cond {…} do {…}`.
    fn while_loop(&mut self, op: &mut Operation) -> Result<Vec<Type>> {
        let names = self.list(b"()", |parser| {
            let name = parser.cursor.name_after(b'%')?;
            parser.cursor.expect(b'=')?;
            parser.operand().map(|value| op.operands.push(value)).map(|()| name)
        })?;
        let types = if self.cursor.eat(b':') { self.type_list()? } else { Vec::new() };
        if types.len() != names.len() {
            return Err(self.cursor.expected("a type for each operand"));
        }
        self.attributes_clause(op)?;
        let argument = |(name, value_type)| Argument { name, value_type, location: None };
        let arguments: Vec<_> = names.into_iter().zip(types.iter().cloned()).map(argument).collect();
        for keyword in ["cond", "do"] {
            self.cursor.expect_keyword(keyword)?;
            op.regions.push(self.region(arguments.clone())?);
        }
        Ok(types)
    }

    /// Reads `(%x init: %zero), … across dimensions = […] : type`, with either `applies OP` or `reducer(…) {…}`.
    fn reduce(&mut self, op: &mut Operation) -> Result<Vec<Type>> {
        let mut initial_values = Vec::new();
        while self.cursor.eat(b'(') {
            op.operands.push(self.operand()?);
            self.cursor.expect_keyword("init")?;
            self.cursor.expect(b':')?;
            initial_values.push(self.operand()?);
            self.cursor.expect(b')')?;
            self.cursor.eat(b',');
        }
        op.operands.extend(initial_values);
        let applied =
            if self.cursor.eat_keyword("applies") { Some(self.cursor.word_or_string("an op")?) } else { None };
        self.cursor.expect_keyword("across")?;
        self.item(op)?;
        let results = self.trailer(op)?;
        if let Some(name) = applied {
            return self.applied_region(op, &name).map(|()| results);
        }
        self.cursor.expect_keyword("reducer")?;
        let (mut accumulators, mut elements) = (Vec::new(), Vec::new());
        while self.cursor.eat(b'(') {
            accumulators.push(self.argument()?.0);
            self.cursor.expect(b',')?;
            elements.push(self.argument()?.0);
            self.cursor.expect(b')')?;
        }
        accumulators.append(&mut elements);
        op.regions.push(self.region(accumulators)?);
        Ok(results)
    }

    /// Gives a reduction the region that applies one op to its two arguments.
    fn applied_region(&mut self, op: &mut Operation, name: &str) -> Result<()> {
        let [_, initial] = op.operands[..] else { return Err(self.cursor.invalid("`applies` needs one input")) };
        let value_type = self.unit.value_types[initial].clone();
        let argument = Argument { name: "", value_type: value_type.clone(), location: None };
        let mut region = self.empty_region(&[argument.clone(), argument]);
        let (operands, results) = (region.arguments.clone().collect(), self.unit.add_values([value_type]));
        let (returned, position) = (results.clone().collect(), op.position);
        region.operations = vec![
            Operation { name: self.intern(name), operands, results, position, ..Operation::default() },
            Operation { name: self.intern("stablehlo.return"), operands: returned, position, ..Operation::default() },
        ];
        op.regions.push(region);
        Ok(())
    }

    /// Reads `(inputs) inits (carries) dimension=0 {…} : type`.
    fn scan(&mut self, op: &mut Operation) -> Result<Vec<Type>> {
        self.operand_list(op)?;
        self.cursor.expect_keyword("inits")?;
        self.operand_list(op)?;
        self.item(op)?;
        self.attributes_clause(op)?;
        op.regions.push(self.region(Vec::new())?);
        self.trailer(op)
    }

    fn mesh(&mut self, op: &mut Operation) -> Result<Vec<Type>> {
        self.set_symbol(op, "sym_name")?;
        self.cursor.expect(b'=')?;
        self.shardy_mesh().map(|mesh| self.set(op, "mesh", mesh))?;
        if !self.cursor.rest().starts_with("{-#") {
            self.optional_dictionary(op)?;
        }
        Ok(Vec::new())
    }

    /// Reads one of Shardy's ops, which put no commas between their parts.
    fn shardy_op(&mut self, op: &mut Operation) -> Result<Vec<Type>> {
        // A named computation starts with its name, and a collective with a reduction and axes. The sharding of the
        // result says all that is kept of them.
        while !matches!(self.cursor.peek(), b'%' | b'(') {
            if self.cursor.peek().is_ascii_alphabetic() {
                self.cursor.word("a reduction")?;
            }
            self.cursor.bracketed()?;
        }
        if self.cursor.peek() == b'(' {
            self.operand_list(op)?;
        } else {
            op.operands.push(self.operand()?);
        }
        if self.cursor.peek() == b'<' {
            self.shardings("sdy.sharding").map(|value| self.set(op, "sharding", value))?;
        }
        while self.cursor.peek().is_ascii_alphabetic() {
            let key = self.cursor.word("an attribute")?;
            self.cursor.expect(b'=')?;
            let value = match self.cursor.peek() {
                b'[' => self.shardings("sdy.sharding_per_value")?,
                b'<' => self.shardings("sdy.sharding")?,
                b'{' => self.manual_axes()?,
                _ => Attribute::String(self.cursor.word("a value")?.into()),
            };
            self.set(op, key, value);
        }
        if self.cursor.peek() == b'(' {
            let arguments = self.argument_list()?;
            op.regions.push(self.region(arguments)?);
        }
        self.trailer(op)
    }
}
