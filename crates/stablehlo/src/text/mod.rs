//! Reads MLIR's text, in the custom form that JAX prints and in the generic form.

mod attributes;
mod cursor;
mod custom;
mod dense;
mod locations;
mod types;

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use self::cursor::Cursor;
use crate::error::{Error, Result, ensure};
use crate::ir::{Attribute, Location, LocationId, Name, Operation, Region, Type, Unit, Value};
use crate::limits::{Budget, check_nesting};

/// Whether these bytes begin as MLIR's text does, and not as HLO's.
pub(crate) fn is_text(bytes: &[u8]) -> bool {
    // Only the start is looked at, so that a large file of another format is not validated twice.
    let start = bytes[..bytes.len().min(1 << 16)].utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let mut cursor = Cursor::new(start.strip_prefix('\u{feff}').unwrap_or(start));
    let starts_op = |mut cursor: Cursor| {
        let is_symbol = ["func.func", "sdy.mesh", "module"].iter().any(|name| cursor.eat_keyword(name));
        cursor.peek() == b'"' || (is_symbol && matches!(cursor.peek(), b'@' | b'a'..=b'z'))
    };
    if starts_op(cursor) || matches!(cursor.peek(), b'#' | b'!') {
        return true;
    }
    // A computation of HLO may be called `module`, too.
    cursor.eat_keyword("module") && cursor.eat(b'{') && starts_op(cursor)
}

pub(crate) fn parse(bytes: &[u8]) -> Result<Unit> {
    let not_text = |error: std::str::Utf8Error| Error::invalid(format_args!("byte {}: not UTF-8", error.valid_up_to()));
    let text = str::from_utf8(bytes).map_err(not_text)?;
    ensure!(u32::try_from(text.len()).is_ok(), "the text exceeds the limit of 4 GiB");
    let mut parser = Parser::new(text.strip_prefix('\u{feff}').unwrap_or(text));
    match parser.file() {
        Ok(()) => Ok(parser.unit),
        Err(error) => Err(parser.cursor.place(error)),
    }
}

/// Reads an attribute that bytecode stores as text, as it does for those that have no binary encoding.
pub(crate) fn parse_attribute(text: &str) -> Result<Attribute> {
    Parser::new(text).attribute()
}

pub(crate) fn parse_type(text: &str) -> Result<Type> {
    Parser::new(text).any_type()
}

/// What `#name` or `!name` stands for, with the size and the depth that it would have if written out.
struct Alias {
    value: Attribute,
    size: usize,
    depth: usize,
}

/// What `%name` stands for, and the depth of the region that defines it.
#[derive(Clone)]
struct Binding {
    values: Range<Value>,
    depth: usize,
}

/// An argument of a region, before it has a [`Value`].
#[derive(Clone)]
struct Argument<'a> {
    name: &'a str,
    value_type: Type,
    location: Option<LocationId>,
}

struct Parser<'a> {
    text: &'a str,
    cursor: Cursor<'a>,
    unit: Unit,
    names: FxHashSet<Name>,
    bindings: FxHashMap<&'a str, Binding>,
    /// Each name that an open region defines, with what it meant before.
    shadowed: Vec<(&'a str, Option<Binding>)>,
    aliases: FxHashMap<(u8, &'a str), Alias>,
    /// Locations may be used before they are defined, so each gets its number when it is first met.
    location_aliases: FxHashMap<&'a str, LocationId>,
    /// The simple tensor types that have been read, by their spelling.
    tensor_types: FxHashMap<&'a str, Type>,
    budget: Budget,
    /// The total size of the aliases that have been used.
    expanded_size: usize,
    depth: usize,
    deepest: usize,
    /// The offset of the last op, the number of its line, and the offset at which that line starts.
    last_op: (usize, usize, usize),
}

impl<'a> Parser<'a> {
    fn new(text: &'a str) -> Self {
        Self {
            text,
            cursor: Cursor::new(text),
            unit: Unit::default(),
            names: FxHashSet::default(),
            bindings: FxHashMap::default(),
            shadowed: Vec::new(),
            aliases: FxHashMap::default(),
            location_aliases: FxHashMap::default(),
            tensor_types: FxHashMap::default(),
            budget: Budget::for_expansion(text.len()),
            expanded_size: 0,
            depth: 0,
            deepest: 0,
            last_op: (0, 1, 0),
        }
    }

    fn file(&mut self) -> Result<()> {
        while !self.cursor.rest().is_empty() {
            if let sigil @ (b'#' | b'!') = self.cursor.peek() {
                self.alias_definition(sigil)?;
            } else if self.cursor.eat_text("{-#") {
                self.resources()?;
            } else {
                let operation = self.operation()?;
                self.unit.operations.push(operation);
            }
        }
        Ok(())
    }

    fn alias_definition(&mut self, sigil: u8) -> Result<()> {
        let name = self.cursor.name_after(sigil)?;
        self.cursor.expect(b'=')?;
        if let Some(location) = self.optional_location()? {
            let id = self.location_alias(name);
            self.unit.locations.0[id as usize] = Location::Several([location].into_iter().collect());
            return Ok(());
        }
        let start = self.cursor.offset() + self.expanded_size;
        self.deepest = 0;
        let value = self.attribute()?;
        let size = self.cursor.offset() + self.expanded_size - start;
        self.aliases.insert((sigil, name), Alias { value, size, depth: self.deepest });
        Ok(())
    }

    fn alias(&mut self, sigil: u8, name: &'a str) -> Result<Attribute> {
        let undefined = || Error::invalid(format_args!("{}{name} is not defined", sigil as char));
        let alias = self.aliases.get(&(sigil, name)).ok_or_else(undefined)?;
        self.budget.spend(alias.size)?;
        self.expanded_size += alias.size;
        self.deepest = self.deepest.max(self.depth + alias.depth);
        check_nesting(self.depth + alias.depth)?;
        Ok(alias.value.clone())
    }

    fn intern(&mut self, name: &str) -> Name {
        if let Some(known) = self.names.get(name) {
            return known.clone();
        }
        let name = Name::from(name);
        self.names.insert(name.clone());
        name
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.depth += 1;
        self.deepest = self.deepest.max(self.depth);
        check_nesting(self.depth)?;
        let value = read(self)?;
        self.depth -= 1;
        Ok(value)
    }

    /// Reads items between `brackets`, with commas between them.
    fn each(&mut self, brackets: &[u8; 2], mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.cursor.expect(brackets[0])?;
        while !self.cursor.eat(brackets[1]) {
            item(self)?;
            self.cursor.end_item(brackets[1])?;
        }
        Ok(())
    }

    fn list<T>(&mut self, brackets: &[u8; 2], mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        self.each(brackets, |parser| item(parser).map(|value| items.push(value)))?;
        Ok(items)
    }

    /// The line and the column of the cursor. Only the text since the last call is searched.
    fn position(&mut self) -> (u32, u32) {
        let (from, mut line, mut line_start) = self.last_op;
        let offset = self.cursor.offset();
        for newline in memchr::memchr_iter(b'\n', &self.text.as_bytes()[from..offset]) {
            (line, line_start) = (line + 1, from + newline + 1);
        }
        self.last_op = (offset, line, line_start);
        (line as u32, (offset - line_start + 1) as u32)
    }

    fn operation(&mut self) -> Result<Operation> {
        let start = self.cursor;
        let mut op = Operation { position: Some(self.position()), ..Operation::default() };
        let mut names = smallvec::SmallVec::<[(&str, u32); 2]>::new();
        while self.cursor.peek() == b'%' {
            let name = self.cursor.name_after(b'%')?;
            names.push((name, if self.cursor.eat(b':') { self.cursor.unsigned()? } else { 1 }));
            if !self.cursor.eat(b',') {
                self.cursor.expect(b'=')?;
                break;
            }
        }
        let result_types = if self.cursor.peek() == b'"' { self.generic(&mut op)? } else { self.custom(&mut op)? };
        op.location = self.optional_location()?;
        op.results = self.unit.add_values(result_types);
        let (named, count) = (names.iter().map(|name| name.1 as usize).sum::<usize>(), op.results.len());
        if !names.is_empty() && named != count {
            return Err(start.invalid(format_args!("{named} results are named, but the op has {count}")));
        }
        let mut next = op.results.start;
        for (name, count) in names {
            self.bind(name, next..next + count as usize).map_err(|error| start.place(error))?;
            next += count as usize;
        }
        Ok(op)
    }

    /// Reads `"name"(operands) <{properties}> (regions) {attributes} : type`, and returns the types of the results.
    fn generic(&mut self, op: &mut Operation) -> Result<Vec<Type>> {
        let name = self.cursor.string()?;
        op.name = self.intern(&name);
        self.operand_list(op)?;
        if self.cursor.eat(b'<') {
            self.dictionary_into(&mut op.attributes)?;
            self.cursor.expect(b'>')?;
        }
        if self.cursor.peek() == b'(' {
            op.regions = self.list(b"()", |parser| parser.region(Vec::new()))?;
        }
        self.optional_dictionary(op)?;
        self.cursor.expect(b':')?;
        self.signature(op)
    }

    /// Reads `(operand types) -> result types`, checks the first, and returns the second.
    fn signature(&mut self, op: &Operation) -> Result<Vec<Type>> {
        let (start, mut count) = (self.cursor, 0);
        self.each(b"()", |parser| {
            let start = parser.cursor;
            let written = parser.any_type()?;
            let actual = op.operands.get(count).map(|&operand| &parser.unit.value_types[operand]);
            if let Some(actual) = actual.filter(|actual| **actual != written) {
                return Err(start.invalid(format_args!("operand {count} has another type, {actual}")));
            }
            count += 1;
            Ok(())
        })?;
        if count != op.operands.len() {
            return Err(start.invalid(format_args!("{count} types are given for {} operands", op.operands.len())));
        }
        self.result_types()
    }

    fn operand(&mut self) -> Result<Value> {
        let start = self.cursor;
        let name = self.cursor.name_after(b'%')?;
        let index: u32 = if self.cursor.eat(b'#') { self.cursor.unsigned()? } else { 0 };
        let value = self.bindings.get(name).and_then(|binding| binding.values.clone().nth(index as usize));
        value.ok_or_else(|| start.invalid("the value is not defined"))
    }

    fn operand_list(&mut self, op: &mut Operation) -> Result<()> {
        self.each(b"()", |parser| parser.operand().map(|value| op.operands.push(value)))
    }

    fn bind(&mut self, name: &'a str, values: Range<Value>) -> Result<()> {
        let before = self.bindings.insert(name, Binding { values, depth: self.depth });
        ensure!(before.as_ref().is_none_or(|before| before.depth < self.depth), "%{name} is defined twice");
        self.shadowed.push((name, before));
        Ok(())
    }

    /// Reads `%name: type {attributes} loc(…)`. Only the arguments of a function have attributes.
    fn argument(&mut self) -> Result<(Argument<'a>, Attribute)> {
        let name = self.cursor.name_after(b'%')?;
        self.cursor.expect(b':')?;
        let (value_type, attributes) = self.type_with_attributes()?;
        Ok((Argument { name, value_type, location: self.optional_location()? }, attributes))
    }

    fn argument_list(&mut self) -> Result<Vec<Argument<'a>>> {
        self.list(b"()", |parser| Ok(parser.argument()?.0))
    }

    /// Reads `{ ops }`. The arguments were either written before it, or follow a label inside.
    fn region(&mut self, mut arguments: Vec<Argument<'a>>) -> Result<Region> {
        self.cursor.expect(b'{')?;
        let outer_count = self.shadowed.len();
        let region = self.nested(|parser| {
            if arguments.iter().all(|argument| argument.name.is_empty()) && parser.cursor.peek() == b'^' {
                parser.cursor.name_after(b'^')?;
                if parser.cursor.peek() == b'(' {
                    arguments = parser.argument_list()?;
                }
                parser.cursor.expect(b':')?;
            }
            let mut region = parser.empty_region(&arguments);
            for (argument, value) in arguments.iter().zip(region.arguments.clone()) {
                parser.bind(argument.name, value..value + 1)?;
            }
            while !parser.cursor.eat(b'}') {
                if parser.cursor.peek() == b'^' {
                    return Err(Error::unsupported("a region of several blocks"));
                }
                region.operations.push(parser.operation()?);
            }
            Ok(region)
        })?;
        for (name, before) in self.shadowed.drain(outer_count..).rev() {
            match before {
                Some(binding) => self.bindings.insert(name, binding),
                None => self.bindings.remove(name),
            };
        }
        Ok(region)
    }

    fn empty_region(&mut self, arguments: &[Argument]) -> Region {
        Region {
            arguments: self.unit.add_values(arguments.iter().map(|argument| argument.value_type.clone())),
            argument_locations: arguments.iter().map(|argument| argument.location).collect(),
            operations: Vec::new(),
        }
    }
}
