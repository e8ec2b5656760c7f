//! Reads MLIR's bytecode, versions 0 to 6. A portable artifact is bytecode whose ops are of the VHLO dialect.
//!
//! A file is a list of sections. All but one are tables, of strings, op names, attributes, types, properties and
//! resources. The last holds the ops, which refer to those tables by index.

mod builtin;
mod dialects;
mod operations;
mod properties;
mod shardy;
mod stream;
mod table;

use bytes::Bytes;

use self::properties::OpKind;
use self::stream::{Stream, entry};
use self::table::Entry;
use crate::error::{Error, Result, bail, ensure};
use crate::ir::{Attribute, Name, Type, Unit, Value};
use crate::limits::Budget;

pub(crate) const MAGIC: &[u8] = b"ML\xefR";

/// The versions of the container, each named for what it added.
mod version {
    pub(super) const DIALECT_VERSIONS: u64 = 1;
    pub(super) const REGION_SECTIONS: u64 = 2;
    pub(super) const USE_LIST_ORDERS: u64 = 3;
    pub(super) const OPTIONAL_ARGUMENT_LOCATIONS: u64 = 4;
    pub(super) const PROPERTIES: u64 = 5;
    pub(super) const LATEST: u64 = 6;
}

/// The numbers of the sections.
mod section {
    pub(super) const STRINGS: usize = 0;
    pub(super) const DIALECTS: usize = 1;
    pub(super) const ENTRIES: usize = 2;
    pub(super) const ENTRY_SIZES: usize = 3;
    pub(super) const OPS: usize = 4;
    pub(super) const RESOURCES: usize = 5;
    pub(super) const RESOURCE_SIZES: usize = 6;
    pub(super) const PROPERTIES: usize = 8;
    pub(super) const COUNT: usize = 9;
}

struct Reader<'a> {
    file: &'a Bytes,
    version: u64,
    producer: &'a str,
    strings: Vec<Attribute>,
    dialects: Vec<Name>,
    op_kinds: Vec<OpKind>,
    attributes: Vec<Entry<'a, Attribute>>,
    types: Vec<Entry<'a, Type>>,
    properties: Vec<Stream<'a>>,
    resource_names: Vec<Name>,
    unit: Unit,
    /// The values that operands can name: those of the open regions, out to the nearest one that is isolated.
    scope: Vec<Option<Value>>,
    budget: Budget,
    /// The total size of the attributes and types that have been referred to.
    expanded_size: usize,
    depth: usize,
    deepest: usize,
}

pub(crate) fn parse(file: &Bytes) -> Result<Unit> {
    let mut sections = [None; section::COUNT];
    let (version, producer) = Stream::new(file).placing(|stream| {
        ensure!(stream.take(MAGIC.len())?.rest() == MAGIC, "this is not MLIR bytecode");
        let (version, producer) = (stream.varint()?, stream.terminated()?);
        if version > version::LATEST {
            return Err(Error::unsupported(format_args!("version {version} of MLIR's bytecode, from {producer},")));
        }
        while !stream.is_empty() {
            let (number, contents) = stream.section()?;
            let Some(slot @ None) = sections.get_mut(number) else { bail!("section {number} is unknown or repeated") };
            *slot = Some(contents);
        }
        match sections[..=section::OPS].iter().position(Option::is_none) {
            Some(number) => bail!("the file ends without section {number}"),
            None => Ok((version, producer)),
        }
    })?;
    let mut sections = sections.map(Option::unwrap_or_default);
    let (entries, resources) = (sections[section::ENTRIES], sections[section::RESOURCES]);
    let mut reader = Reader {
        file,
        version,
        producer,
        strings: sections[section::STRINGS].placing(read_strings)?,
        dialects: Vec::new(),
        op_kinds: Vec::new(),
        attributes: Vec::new(),
        types: Vec::new(),
        properties: Vec::new(),
        resource_names: Vec::new(),
        unit: Unit::default(),
        scope: Vec::new(),
        budget: Budget::for_expansion(file.len()),
        expanded_size: 0,
        depth: 0,
        deepest: 0,
    };
    if !sections[section::PROPERTIES].is_empty() {
        reader.properties = sections[section::PROPERTIES].placing(|stream| stream.list(Stream::blob))?;
    }
    sections[section::DIALECTS].placing(|stream| reader.read_dialects(stream))?;
    sections[section::RESOURCE_SIZES].placing(|stream| reader.read_resources(stream, resources))?;
    sections[section::ENTRY_SIZES].placing(|stream| reader.read_entries(stream, entries))?;
    reader.read_locations()?;
    reader.unit.operations = sections[section::OPS].placing(|stream| reader.block(stream, &mut (0..0)))?.operations;
    Ok(reader.unit)
}

/// The lengths come first, in reverse order. Each counts a zero byte at the end of its string.
fn read_strings(stream: &mut Stream) -> Result<Vec<Attribute>> {
    let lengths = stream.list(Stream::index)?;
    let string = |length| {
        let bytes = stream.take(length)?.rest();
        Ok(Attribute::from_string_bytes(bytes.strip_suffix(&[0]).unwrap_or(bytes)))
    };
    lengths.into_iter().rev().map(string).collect()
}

impl<'a> Reader<'a> {
    /// A string of the table, which may hold any bytes.
    fn string(&mut self, stream: &mut Stream) -> Result<Attribute> {
        let string = entry(&self.strings, stream.index()?, "string")?.clone();
        self.charge(string.string().map_or(0, |text| text.len()))?;
        Ok(string)
    }

    fn name(&mut self, index: usize) -> Result<Name> {
        let Some(name) = entry(&self.strings, index, "string")?.string().cloned() else { bail!("a name is not UTF-8") };
        self.charge(name.len()).map(|()| name)
    }

    fn charge(&mut self, size: usize) -> Result<()> {
        self.budget.spend(size).map(|()| self.expanded_size += size)
    }

    /// A number that has a flag from the version `since` on.
    fn flagged_since(&self, since: u64, stream: &mut Stream) -> Result<(usize, bool)> {
        if self.version >= since { stream.flagged() } else { Ok((stream.index()?, false)) }
    }

    fn read_dialects(&mut self, stream: &mut Stream) -> Result<()> {
        for _ in 0..stream.count()? {
            let (name, has_version) = self.flagged_since(version::DIALECT_VERSIONS, stream)?;
            let name = self.name(name)?;
            self.dialects.push(name);
            if has_version {
                stream.section()?;
            }
        }
        if self.version >= version::OPTIONAL_ARGUMENT_LOCATIONS {
            let _op_count = stream.index()?;
        }
        while !stream.is_empty() {
            let dialect = entry(&self.dialects, stream.index()?, "dialect")?.clone();
            for _ in 0..stream.count()? {
                let (name, is_registered) = self.flagged_since(version::PROPERTIES, stream)?;
                let name = self.name(name)?;
                self.charge(dialect.len())?;
                self.op_kinds.push(OpKind::new(&dialect, &name, is_registered, self.producer)?);
            }
        }
        Ok(())
    }

    /// Resources come in groups: first those of tools, then those of dialects, which attributes refer to by index.
    fn read_resources(&mut self, sizes: &mut Stream, mut data: Stream) -> Result<()> {
        const BLOB: u8 = 0;
        if sizes.is_empty() {
            return Ok(());
        }
        let mut tool_groups = sizes.index()?;
        while !sizes.is_empty() {
            let _owner = sizes.index()?;
            for _ in 0..sizes.count()? {
                let (name, size, kind) = (self.name(sizes.index()?)?, sizes.index()?, sizes.byte()?);
                let mut resource = data.take(size)?;
                if tool_groups > 0 {
                    continue;
                }
                self.resource_names.push(name.clone());
                if kind == BLOB && !resource.is_empty() {
                    let (alignment, length) = (resource.index()?, resource.index()?);
                    resource.align(alignment)?;
                    self.unit.resources.insert(name, self.file.slice(resource.take(length)?.range()));
                }
            }
            tool_groups = tool_groups.saturating_sub(1);
        }
        Ok(())
    }
}
