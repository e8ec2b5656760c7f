//! The section that holds the ops.

use std::ops::Range;

use super::stream::{Stream, entry};
use super::{Reader, version};
use crate::error::{Error, Result, bail, ensure};
use crate::ir::{Attribute, Name, Operation, Region, Value};
use crate::limits::check_nesting;

// The bits that say which parts an op has.
const HAS_ATTRIBUTES: u8 = 0x01;
const HAS_RESULTS: u8 = 0x02;
const HAS_OPERANDS: u8 = 0x04;
const HAS_SUCCESSORS: u8 = 0x08;
const HAS_REGIONS: u8 = 0x10;
const HAS_USE_LIST_ORDERS: u8 = 0x20;
const HAS_PROPERTIES: u8 = 0x40;

impl Reader<'_> {
    /// `slots` are the places in the scope that the region has reserved for its values and not yet filled.
    pub(super) fn block(&mut self, stream: &mut Stream, slots: &mut Range<usize>) -> Result<Region> {
        let (op_count, has_arguments) = stream.flagged()?;
        let mut region = Region::default();
        if has_arguments {
            let mut types = Vec::new();
            for _ in 0..stream.count()? {
                let (index, has_location) = self.flagged_since(version::OPTIONAL_ARGUMENT_LOCATIONS, stream)?;
                let has_location = has_location || self.version < version::OPTIONAL_ARGUMENT_LOCATIONS;
                types.push(self.type_at(index)?);
                region.argument_locations.push(has_location.then(|| self.location_id(stream)).transpose()?);
            }
            region.arguments = self.unit.add_values(types);
            self.define(region.arguments.clone(), slots)?;
            if self.version >= version::USE_LIST_ORDERS && stream.byte()? != 0 {
                skip_use_list_orders(stream, region.arguments.len())?;
            }
        }
        for _ in 0..op_count {
            region.operations.push(self.operation(stream, slots)?);
        }
        Ok(region)
    }

    fn define(&mut self, values: Range<Value>, slots: &mut Range<usize>) -> Result<()> {
        for value in values {
            let Some(slot) = slots.next() else { bail!("a region defines more values than it declares") };
            self.scope[slot] = Some(value);
        }
        Ok(())
    }

    fn operation(&mut self, stream: &mut Stream, slots: &mut Range<usize>) -> Result<Operation> {
        let kind = stream.index()?;
        let (name, parts) = (entry(&self.op_kinds, kind, "op name")?.name.clone(), stream.byte()?);
        let mut op = Operation {
            name,
            location: Some(self.location_id(stream)?),
            operands: Default::default(),
            results: 0..0,
            attributes: Vec::new(),
            regions: Vec::new(),
            position: None,
        };
        let dictionary = (parts & HAS_ATTRIBUTES != 0).then(|| self.attribute(stream)).transpose()?;
        if parts & HAS_PROPERTIES != 0 {
            let mut data = *entry(&self.properties, stream.index()?, "list of properties")?;
            data.placing(|data| self.read_properties(kind, data, &mut op))?;
        }
        if let Some(dictionary) = dictionary {
            op.attributes.push(shared(dictionary)?);
        }
        if parts & HAS_RESULTS != 0 {
            let first = self.unit.value_types.len();
            for _ in 0..stream.count()? {
                let result = self.any_type(stream)?;
                self.unit.value_types.push(result);
            }
            op.results = first..self.unit.value_types.len();
        }
        if parts & HAS_OPERANDS != 0 {
            for _ in 0..stream.count()? {
                let index = stream.index()?;
                let Some(&Some(value)) = self.scope.get(index) else { bail!("value {index} is not defined") };
                op.operands.push(value);
            }
        }
        if parts & HAS_SUCCESSORS != 0 {
            return Err(Error::unsupported("a branch between blocks"));
        }
        if parts & HAS_USE_LIST_ORDERS != 0 {
            skip_use_list_orders(stream, op.results.len())?;
        }
        if parts & HAS_REGIONS != 0 {
            op.regions = self.regions(stream)?;
        }
        self.define(op.results.clone(), slots)?;
        Ok(op)
    }

    fn read_properties(&mut self, kind: usize, data: &mut Stream, op: &mut Operation) -> Result<()> {
        // The writer did not know this op, and stored its properties as a dictionary.
        if !self.op_kinds[kind].is_registered {
            op.attributes.push(shared(self.attribute(data)?)?);
            return Ok(());
        }
        for property in self.op_kinds[kind].properties(*data)?.iter() {
            let value = if property.is_optional { self.optional_attribute(data)? } else { Some(self.attribute(data)?) };
            op.attributes.extend(value.map(|value| (property.name.clone(), value)));
        }
        Ok(())
    }

    fn regions(&mut self, stream: &mut Stream) -> Result<Vec<Region>> {
        let (count, is_isolated) = stream.flagged()?;
        self.depth += 1;
        check_nesting(self.depth)?;
        let outer_scope = is_isolated.then(|| std::mem::take(&mut self.scope));
        let has_section = is_isolated && self.version >= version::REGION_SECTIONS;
        let mut read_all = |stream: &mut Stream| (0..count).map(|_| self.region(stream)).collect::<Result<Vec<_>>>();
        let regions = match has_section {
            true => stream.section()?.1.placing(read_all)?,
            false => read_all(stream)?,
        };
        if let Some(outer_scope) = outer_scope {
            self.scope = outer_scope;
        }
        self.depth -= 1;
        Ok(regions)
    }

    fn region(&mut self, stream: &mut Stream) -> Result<Region> {
        match stream.index()? {
            0 => return Ok(Region::default()),
            1 => {}
            _ => return Err(Error::unsupported("a region of several blocks")),
        }
        let first = self.scope.len();
        let mut slots = first..first + stream.count()?;
        self.scope.resize(slots.end, None);
        let region = self.block(stream, &mut slots)?;
        ensure!(slots.is_empty(), "a region defines fewer values than it declares");
        self.scope.truncate(first);
        Ok(region)
    }
}

/// Makes the entries of a dictionary attributes of an op without copying them, since many ops may share it.
fn shared(dictionary: Attribute) -> Result<(Name, Attribute)> {
    match dictionary {
        Attribute::Dictionary(entries) => Ok((Name::default(), Attribute::Fields(entries))),
        _ => bail!("the attributes of an op are not a dictionary"),
    }
}

/// The order in which MLIR lists the users of a value has no meaning.
fn skip_use_list_orders(stream: &mut Stream, value_count: usize) -> Result<()> {
    for _ in 0..if value_count > 1 { stream.count()? } else { 1 } {
        if value_count > 1 {
            let _value = stream.index()?;
        }
        for _ in 0..stream.flagged()?.0 {
            stream.varint()?;
        }
    }
    Ok(())
}
