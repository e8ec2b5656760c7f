//! The attributes of an instruction or a module, and the syntax of their values.

use smallvec::SmallVec;

use super::cursor::Cursor;
use super::{ParseErrorKind, Result, shardy_shardings};
use crate::module::FrontendAttributes;
use crate::sharding::ShardySharding;
use crate::{Alias, Dims, Metadata, PadDim, ShapeIndex, SliceDim, WindowDim};

/// Attributes that guide another compiler or describe a tool's findings, and change no result here.
const IGNORED: [&str; 18] = [
    "async_execution_thread",
    "cross_program_prefetch_index",
    "domain",
    "execution_thread",
    "infeed_config",
    "inferred_dimension",
    "is_composite",
    "is_stable",
    "origin",
    "original_value",
    "outfeed_config",
    "outfeed_shape",
    "output_to_operand_aliasing",
    "parameter_replication",
    "result_accuracy",
    "schedule",
    "custom_call_schedule",
    "statistics",
];

struct Attribute<'a> {
    name: &'a str,
    start: Cursor<'a>,
    value: Cursor<'a>,
    end_offset: usize,
}

/// Attributes that have been found but not yet read. They may come in any order, so an op asks for them by name.
pub(super) struct Attributes<'a> {
    owner: Cursor<'a>,
    unread: SmallVec<[Attribute<'a>; 4]>,
}

impl<'a> Attributes<'a> {
    pub(super) fn new(owner: Cursor<'a>) -> Self {
        Self { owner, unread: SmallVec::new() }
    }

    /// Notes the value at `cursor`, and moves past it.
    pub(super) fn add(&mut self, name: &'a str, start: Cursor<'a>, cursor: &mut Cursor<'a>) -> Result<()> {
        let value = *cursor;
        if name == "replica_groups" {
            cursor.skip_replica_groups()?
        } else {
            cursor.raw_value().map(drop)?
        }
        self.unread.push(Attribute { name, start, value, end_offset: cursor.offset() });
        Ok(())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unread.is_empty()
    }

    pub(super) fn optional<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(&mut Cursor<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(position) = self.unread.iter().position(|attribute| attribute.name == name) else { return Ok(None) };
        let Attribute { mut value, end_offset, .. } = self.unread.remove(position);
        if let Some(repeat) = self.unread.iter().find(|attribute| attribute.name == name) {
            return Err(repeat.start.invalid(format!("`{name}` is given twice")));
        }
        let result = read(&mut value)?;
        if value.offset() == end_offset {
            Ok(Some(result))
        } else {
            Err(value.expected(&format!("the end of `{name}`")))
        }
    }

    pub(super) fn required<T>(&mut self, name: &str, read: impl FnOnce(&mut Cursor<'a>) -> Result<T>) -> Result<T> {
        self.optional(name, read)?.ok_or_else(|| self.owner.invalid(format!("the attribute `{name}` is missing")))
    }

    pub(super) fn or_default<T: Default>(
        &mut self,
        name: &str,
        read: impl FnOnce(&mut Cursor<'a>) -> Result<T>,
    ) -> Result<T> {
        self.optional(name, read).map(Option::unwrap_or_default)
    }

    pub(super) fn dims(&mut self, name: &str) -> Result<Dims> {
        self.or_default(name, Cursor::dims)
    }

    pub(super) fn flag(&mut self, name: &str) -> Result<bool> {
        self.or_default(name, Cursor::boolean)
    }

    /// Refuses attributes that change the meaning of an op in a way that Helio does not implement.
    pub(super) fn refuse(&self, opcode: &str, names: &[&str]) -> Result<()> {
        self.unread.iter().find(|found| names.contains(&found.name)).map_or(Ok(()), |found| {
            Err(found.start.error(ParseErrorKind::Unsupported(format!("the `{}` of a {opcode}", found.name))))
        })
    }

    /// Refuses what nothing has asked for, unless it is harmless.
    pub(super) fn finish(&self, also_ignored: &[&str]) -> Result<()> {
        match self.unread.iter().find(|found| !IGNORED.contains(&found.name) && !also_ignored.contains(&found.name)) {
            Some(unknown) => Err(unknown.start.error(ParseErrorKind::UnknownAttribute(unknown.name.to_owned()))),
            None => Ok(()),
        }
    }
}

impl<'a> Cursor<'a> {
    /// The `name=` before a value.
    #[inline]
    pub(super) fn key(&mut self) -> Result<&'a str> {
        let name = self.word("an attribute")?;
        self.expect(b'=').map(|()| name)
    }

    /// Stops at the closing brace.
    pub(super) fn metadata(&mut self) -> Result<Metadata> {
        let mut metadata = Metadata::default();
        self.expect(b'{')?;
        while self.peek() != b'}' {
            match self.key()? {
                "op_name" => metadata.op_name = self.description()?,
                "op_type" => metadata.op_type = self.description()?,
                "source_file" => metadata.source_file = self.description()?,
                "source_line" => metadata.source_line = self.signed()?.try_into().unwrap_or(0),
                "stack_frame_id" => metadata.stack_frame_id = self.unsigned()?,
                _ => drop(self.raw_value()?),
            }
            self.eat(b',');
        }
        Ok(metadata)
    }

    /// Also returns the Shardy shardings that the attributes hold.
    pub(super) fn frontend_attributes(&mut self) -> Result<(FrontendAttributes, Vec<ShardySharding>)> {
        let start = *self;
        let attributes = self.list(|cursor| Ok((cursor.key()?.to_owned(), cursor.string()?)))?;
        let shardings = shardy_shardings(&attributes).map_err(|error| start.invalid(error))?;
        Ok((attributes, shardings))
    }

    pub(super) fn single_dimension(&mut self) -> Result<usize> {
        let start = *self;
        match self.dims()?[..] {
            [dimension] => Ok(dimension),
            _ => Err(start.expected("exactly one dimension")),
        }
    }

    pub(super) fn slice_dim(&mut self) -> Result<SliceDim> {
        self.expect(b'[')?;
        let start = self.unsigned()?;
        self.expect(b':')?;
        let limit = self.unsigned()?;
        let stride = if self.eat(b':') { self.unsigned()? } else { 1 };
        self.expect(b']').map(|()| SliceDim { start, limit, stride })
    }

    /// Values with an `x` between each two.
    fn crossed<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        loop {
            let start = *self;
            items.push(item(self)?);
            // After white space, an `x` starts the next instruction's name.
            if !self.since(&start).ends_with(|last: char| last.is_ascii_digit()) || !self.eat(b'x') {
                return Ok(items);
            }
        }
    }

    fn pad_dim(&mut self) -> Result<PadDim> {
        let start = *self;
        let low = self.signed()?;
        self.expect(b'_')?;
        let high = self.signed()?;
        let has_interior = self.since(&start).ends_with(|last: char| last.is_ascii_digit()) && self.eat(b'_');
        Ok(PadDim { low, high, interior: if has_interior { self.unsigned()? } else { 0 } })
    }

    pub(super) fn padding(&mut self) -> Result<Vec<PadDim>> {
        self.crossed(Self::pad_dim)
    }

    pub(super) fn window(&mut self) -> Result<Vec<WindowDim>> {
        let start = *self;
        let mut fields = Attributes::new(start);
        self.expect(b'{')?;
        while !self.eat(b'}') {
            let field = *self;
            fields.add(self.key()?, field, self)?;
        }
        let sizes = fields.or_default("size", |cursor| cursor.crossed(Self::unsigned))?;
        let mut window: Vec<_> = sizes.into_iter().map(WindowDim::of_size).collect();
        let wrong_length = |name: &str| start.invalid(format!("the window's `{name}` and `size` differ in length"));
        type Setter = fn(&mut WindowDim, usize);
        let setters: [(&str, Setter); 4] = [
            ("stride", |dim, value| dim.stride = value),
            ("lhs_dilate", |dim, value| dim.base_dilation = value),
            ("rhs_dilate", |dim, value| dim.window_dilation = value),
            ("rhs_reversal", |dim, value| dim.reversed = value != 0),
        ];
        for (name, set) in setters {
            match fields.optional(name, |cursor| cursor.crossed(Self::unsigned))? {
                Some(values) if values.len() != window.len() => return Err(wrong_length(name)),
                values => window.iter_mut().zip(values.into_iter().flatten()).for_each(|(dim, value)| set(dim, value)),
            }
        }
        if let Some(padding) = fields.optional("pad", Self::padding)? {
            if padding.len() != window.len() || padding.iter().any(|pad| pad.interior > 0) {
                return Err(wrong_length("pad"));
            }
            for (dim, pad) in window.iter_mut().zip(padding) {
                (dim.pad_low, dim.pad_high) = (pad.low, pad.high);
            }
        }
        fields.finish(&[]).map(|()| window)
    }

    /// For the input, the kernel and the output: the places of the two letters, then of the digits.
    pub(super) fn dim_labels(&mut self) -> Result<[(usize, usize, Dims); 3]> {
        let start = *self;
        let places = |labels: &str, [first, second]: [char; 2]| {
            let digits =
                (0..labels.len().checked_sub(2)?).map(|digit| labels.find(char::from_digit(digit as u32, 10)?));
            Some((labels.find(first)?, labels.find(second)?, digits.collect::<Option<Dims>>()?))
        };
        let labels = self.raw_value()?.split_once("->").and_then(|(operands, output)| {
            let (input, kernel) = operands.split_once('_')?;
            Some([places(input, ['b', 'f'])?, places(kernel, ['i', 'o'])?, places(output, ['b', 'f'])?])
        });
        labels.ok_or_else(|| start.expected("labels such as `b01f_01io->b01f`"))
    }

    fn shape_index(&mut self) -> Result<ShapeIndex> {
        self.dims().map(|dims| dims.into_iter().collect())
    }

    /// `{output}: (parameter, {index}, kind)`, where the kind may be left out.
    pub(super) fn alias(&mut self) -> Result<Alias> {
        let output = self.shape_index()?;
        self.expect(b':')?;
        self.expect(b'(')?;
        let parameter = self.unsigned()?;
        self.expect(b',')?;
        let parameter_index = self.shape_index()?;
        let kind = |word: &str| matches!(word, "may-alias" | "must-alias").then(|| word == "must-alias");
        let must_alias = self.eat(b',') && self.choice("`may-alias` or `must-alias`", kind)?;
        self.expect(b')').map(|()| Alias { output, parameter, parameter_index, must_alias })
    }
}
