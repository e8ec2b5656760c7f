//! The one representation of ops that text, bytecode and portable artifacts are all read into.
//!
//! It follows MLIR's generic form: an op has a name, operands, results, attributes and regions. The readers remove the
//! differences between the forms. A VHLO op gets the name of its StableHLO twin, an enumerator is a string, and the
//! fields of a structured attribute are found as if they were the op's own, which is how VHLO stores them.

mod attribute;
mod elements;
mod location;
mod types;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use hlo_ir::Dims;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub(crate) use self::attribute::{Attribute, Integers, Quoted, find};
pub(crate) use self::elements::Elements;
pub(crate) use self::location::{Location, LocationId, Locations};
pub(crate) use self::types::{Element, FunctionType, Quantization, Sizes, TensorType, Type};
use crate::error::{Error, Result};

pub(crate) type Name = Arc<str>;

/// The number of a result or of a region's argument. It is unique in the whole file.
pub(crate) type Value = usize;

/// The contents of a file.
#[derive(Default)]
pub(crate) struct Unit {
    pub(crate) operations: Vec<Operation>,
    /// Indexed by [`Value`].
    pub(crate) value_types: Vec<Type>,
    pub(crate) locations: Locations,
    /// The data of `dense_resource` constants.
    pub(crate) resources: FxHashMap<Name, Bytes>,
}

impl Unit {
    pub(crate) fn add_values(&mut self, types: impl IntoIterator<Item = Type>) -> Range<Value> {
        let first = self.value_types.len();
        self.value_types.extend(types);
        first..self.value_types.len()
    }
}

#[derive(Default)]
pub(crate) struct Operation {
    /// With its dialect, as in `stablehlo.add`.
    pub(crate) name: Name,
    pub(crate) operands: SmallVec<[Value; 2]>,
    pub(crate) results: Range<Value>,
    pub(crate) attributes: Vec<(Name, Attribute)>,
    pub(crate) regions: Vec<Region>,
    pub(crate) location: Option<LocationId>,
    /// The line and the column, if the op was read from text.
    pub(crate) position: Option<(u32, u32)>,
}

/// A list of ops with arguments. StableHLO's regions have one block at most.
#[derive(Default)]
pub(crate) struct Region {
    pub(crate) arguments: Range<Value>,
    pub(crate) argument_locations: Vec<Option<LocationId>>,
    pub(crate) operations: Vec<Operation>,
}

impl Operation {
    pub(crate) fn get(&self, name: &str) -> Option<&Attribute> {
        find(&self.attributes, name)
    }

    pub(crate) fn text_position(&self) -> Option<(usize, usize)> {
        self.position.map(|(line, column)| (line as usize, column as usize))
    }

    /// Reads an attribute, if it is there. `expected` describes what `convert` accepts.
    pub(crate) fn optional<'a, T>(
        &'a self,
        name: &str,
        expected: &str,
        convert: impl FnOnce(&'a Attribute) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = || Error::invalid(format_args!("the attribute `{name}` should be {expected}"));
        self.get(name).map(|attribute| convert(attribute).ok_or_else(wrong)).transpose()
    }

    pub(crate) fn required<'a, T>(
        &'a self,
        name: &str,
        expected: &str,
        convert: impl FnOnce(&'a Attribute) -> Option<T>,
    ) -> Result<T> {
        let missing = || Error::invalid(format_args!("the attribute `{name}` is missing"));
        self.optional(name, expected, convert)?.ok_or_else(missing)
    }

    pub(crate) fn index(&self, name: &str) -> Result<usize> {
        self.required(name, "an integer from 0", Attribute::index)
    }

    /// The text of a structured attribute leaves out a field that is zero.
    pub(crate) fn index_or_zero(&self, name: &str) -> Result<usize> {
        Ok(self.optional(name, "an integer from 0", Attribute::index)?.unwrap_or(0))
    }

    pub(crate) fn string(&self, name: &str) -> Result<&Name> {
        self.required(name, "a string", Attribute::string)
    }

    /// A flag that is left out is false.
    pub(crate) fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.optional(name, "a boolean", Attribute::boolean)?.unwrap_or(false))
    }

    /// A list that is left out is empty, here and in the methods below.
    pub(crate) fn integers(&self, name: &str) -> Result<Integers> {
        Ok(self.optional(name, "a list of integers", Attribute::integers)?.unwrap_or_default())
    }

    pub(crate) fn dims(&self, name: &str) -> Result<Dims> {
        Ok(self.optional(name, "a short list of integers from 0", Attribute::dims)?.unwrap_or_default())
    }

    pub(crate) fn list(&self, name: &str) -> Result<&[Attribute]> {
        Ok(self.optional(name, "a list", Attribute::list)?.unwrap_or_default())
    }

    /// The meaning of an enumerator.
    pub(crate) fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let word = &**self.string(name)?;
        let unknown = || Error::invalid(format_args!("the attribute `{name}` cannot be {word}"));
        choices.iter().find(|choice| choice.0 == word).map(|choice| choice.1).ok_or_else(unknown)
    }

    pub(crate) fn region(&self, position: usize) -> Result<&Region> {
        self.regions.get(position).ok_or_else(|| Error::invalid(format_args!("region {position} is missing")))
    }

    /// One attribute of a function's argument or result. `list` is `arg_attrs` or `res_attrs`.
    pub(crate) fn of_port(&self, list: &str, position: usize, name: &str) -> Option<&Attribute> {
        self.get(list)?.list()?.get(position)?.get(name)
    }
}
