//! Converts ops to HLO, given the shapes of the entry's arguments.
//!
//! The conversion walks each function once for each set of argument shapes that it is called with, and HLO's shape
//! inference gives every value a static shape. A type in the program is only checked against that shape, so a dynamic
//! size in it needs no special care.
//!
//! What remains are the ops that take sizes as operands, such as `dynamic_reshape`. In a program that has any, arithmetic
//! on small integer constants is folded as it is converted, and `get_dimension_size` yields a constant. So the operand
//! that holds the sizes is a constant by the time that it is needed, and the op becomes its static twin. Constants are
//! followed into calls, out of them again, into loops that do not change them, and through branches that they select.
//! Only the arguments that the module `size_values` finds are followed into a call.

mod chlo;
mod coefficients;
mod collective;
mod control;
mod custom_call;
mod elementwise;
mod entry;
mod formula;
mod linear;
mod movement;
mod quantized;
mod reduction;
mod sharding;
mod special;
mod tracking;

use std::sync::Arc;

use hlo_ir::{Annotations, ArrayShape, Dims, ElementType, Literal, Metadata, ModuleBuilder, Op, Shape, ValueId};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

pub(crate) use self::entry::{config, convert};
use crate::error::{Error, Result, bail, ensure};
use crate::ir::{LocationId, Operation, Region, Type};
use crate::limits::{Budget, MAX_CALL_DEPTH};
use crate::symbols::Symbols;

/// Longer names in locations are cut, because every instruction may hold a copy.
const MAX_NAME_BYTES: usize = 1024;

type Values = SmallVec<[ValueId; 2]>;

/// An op with its converted operands.
struct Site<'a> {
    op: &'a Operation,
    /// Without the dialect.
    name: &'a str,
    operands: &'a [ValueId],
    results: &'a [Type],
}

impl Site<'_> {
    fn operands<const N: usize>(&self) -> Result<[ValueId; N]> {
        let wrong = |_| Error::invalid(format_args!("expected {N} operands, found {}", self.operands.len()));
        self.operands.try_into().map_err(wrong)
    }

    fn result(&self, position: usize) -> Result<&Type> {
        self.results.get(position).ok_or_else(|| Error::invalid(format_args!("result {position} is missing")))
    }

    fn result_element(&self) -> Result<ElementType> {
        self.result(0)?.tensor()?.element.storage()
    }

    fn result_dims(&self) -> Result<Dims> {
        Ok(self.result(0)?.tensor()?.static_shape()?.dims().into())
    }

    fn unknown<T>(&self) -> Result<T> {
        Err(Error::unsupported("this op"))
    }
}

struct Converter<'a> {
    symbols: &'a Symbols,
    builder: ModuleBuilder,
    /// Indexed by [`crate::ir::Value`]. Functions cannot recurse, so their versions take turns with these slots.
    values: Vec<Option<ValueId>>,
    versions: FxHashMap<control::Call<'a>, Option<control::Version>>,
    expressions: tracking::Expressions,
    /// Indexed by [`LocationId`].
    annotations: Vec<Option<Option<Arc<Annotations>>>>,
    budget: Budget,
    depth: usize,
}

impl<'a> Converter<'a> {
    fn new(symbols: &'a Symbols) -> Self {
        Self {
            symbols,
            builder: ModuleBuilder::default(),
            values: vec![None; symbols.value_types.len()],
            versions: FxHashMap::default(),
            expressions: Default::default(),
            annotations: vec![None; symbols.locations.0.len()],
            budget: Budget::for_conversion(symbols.size),
            depth: 0,
        }
    }

    /// Converts a region's ops into the open computation, and returns the values that it returns.
    fn inline(&mut self, region: &'a Region, arguments: &[ValueId]) -> Result<Values> {
        self.depth += 1;
        ensure!(self.depth <= MAX_CALL_DEPTH, "the depth of calls and regions exceeds the limit of {MAX_CALL_DEPTH}");
        self.bind("argument", region.arguments.clone(), arguments)?;
        let Some((last, body)) = region.operations.split_last().filter(|(last, _)| last.name.ends_with(".return"))
        else {
            bail!("a region does not end with a return");
        };
        let outer = self.builder.set_annotations(None);
        for op in body {
            self.operation(op).map_err(|error| self.symbols.place(op, error))?;
        }
        self.builder.set_annotations(outer);
        self.depth -= 1;
        self.operands_of(last).map_err(|error| self.symbols.place(last, error))
    }

    fn operands_of(&mut self, op: &Operation) -> Result<Values> {
        self.budget.spend(1 + op.operands.len() + op.results.len())?;
        let undefined = || Error::invalid("an operand is defined outside its function");
        op.operands.iter().map(|&operand| self.values[operand].ok_or_else(undefined)).collect()
    }

    /// Gives values of the program their HLO values, which must have the types that the program says.
    fn bind(&mut self, what: &str, slots: std::ops::Range<usize>, values: &[ValueId]) -> Result<()> {
        ensure!(slots.len() == values.len(), "expected {} {what}s, found {}", values.len(), slots.len());
        for (position, (slot, &value)) in slots.zip(values).enumerate() {
            let (written, shape) = (&self.symbols.value_types[slot], self.shape(value)?);
            if !written.admits(shape) {
                written.leaves()?.iter().try_for_each(|tensor| tensor.element.storage().map(drop))?;
                bail!("{what} {position} is {shape}, but its type is written as {written}");
            }
            self.values[slot] = Some(value);
        }
        Ok(())
    }

    fn operation(&mut self, op: &'a Operation) -> Result<()> {
        let operands = self.operands_of(op)?;
        let annotations = op.location.and_then(|location| self.annotations_at(location));
        self.builder.set_annotations(annotations);
        let (dialect, name) = op.name.split_once('.').unwrap_or_default();
        let site = Site { op, name, operands: &operands, results: &self.symbols.value_types[op.results.clone()] };
        let mut results = match (dialect, name) {
            ("stablehlo", _) if self.computes_on_quantized(&site) => self.quantized(op, &site)?,
            ("stablehlo", _) => self.stablehlo(op, &site)?,
            ("func", "call") => self.call(op.string("callee")?, &operands)?,
            ("chlo", _) => self.chlo(op, &site)?,
            ("sdy", _) => self.shardy(op, &site)?,
            // These stand between VHLO's types and Shardy's, and change nothing.
            ("builtin", "unrealized_conversion_cast") => operands.clone(),
            _ => return site.unknown(),
        };
        if !op.attributes.is_empty() && name != "custom_call" {
            self.annotate_results(&site, &mut results)?;
        }
        self.bind("result", op.results.clone(), &results)
    }

    /// `op` is the site's, with the longer lifetime that its regions need.
    fn stablehlo(&mut self, op: &'a Operation, site: &Site) -> Result<Values> {
        match site.name {
            "while" => self.while_loop(op, site),
            "if" | "case" => self.conditional(op, site),
            "composite" => self.composite(op, site),
            "async_start" => self.async_start(op, site),
            "custom_call" => self.custom_call(op, site),
            "reduce" | "reduce_window" | "select_and_scatter" | "scatter" | "sort" | "map" => self.reduction(op, site),
            "all_reduce"
            | "reduce_scatter"
            | "cross-replica-sum"
            | "all_gather"
            | "all_to_all"
            | "collective_permute"
            | "collective_broadcast" => self.collective(op, site),
            _ => self.without_regions(site),
        }
    }

    /// This is never inlined, so that its large frame is not on the stack at each level of nesting.
    #[inline(never)]
    fn without_regions(&mut self, site: &Site) -> Result<Values> {
        for family in [Self::elementwise, Self::movement, Self::linear] {
            if let Some(value) = family(self, site)? {
                return Ok(smallvec![value]);
            }
        }
        self.with_several_results(site)
    }

    fn annotations_at(&mut self, location: LocationId) -> Option<Arc<Annotations>> {
        let make = || {
            let origin = self.symbols.locations.origin(Some(location));
            let cut = |name: &str| name[..name.floor_char_boundary(MAX_NAME_BYTES)].to_owned();
            let (op_type, op_name, source_file) = (cut(origin.op_type), cut(origin.op_name), cut(origin.source_file));
            let metadata =
                Metadata { op_type, op_name, source_file, source_line: origin.source_line, stack_frame_id: 0 };
            (metadata != Metadata::default()).then(|| Arc::new(Annotations { metadata, ..Annotations::default() }))
        };
        self.annotations[location as usize].get_or_insert_with(make).clone()
    }

    fn shape(&self, value: ValueId) -> Result<&Shape> {
        Ok(&self.builder.instruction(value)?.shape)
    }

    fn shapes(&self, values: &[ValueId]) -> Result<Vec<Shape>> {
        values.iter().map(|&value| self.shape(value).map(Shape::without_layout)).collect()
    }

    fn array(&self, value: ValueId) -> Result<&ArrayShape> {
        let shape = self.shape(value)?;
        shape.as_array().ok_or_else(|| Error::invalid(format_args!("an operand should be an array, but is {shape}")))
    }

    fn dims(&self, value: ValueId) -> Result<Dims> {
        Ok(self.array(value)?.dims().into())
    }

    fn element(&self, value: ValueId) -> Result<ElementType> {
        Ok(self.array(value)?.element_type())
    }

    /// Adds an op whose shape follows from its operands.
    fn add(&mut self, op: Op, operands: &[ValueId]) -> Result<ValueId> {
        self.add_declared(op, operands, None)
    }

    /// Adds an op that is told the element type or the dimensions of its result.
    fn add_shaped(&mut self, op: Op, operands: &[ValueId], element: ElementType, dims: &[usize]) -> Result<ValueId> {
        self.add_declared(op, operands, Some(Shape::array(element, dims)))
    }

    fn add_declared(&mut self, op: Op, operands: &[ValueId], declared: Option<Shape>) -> Result<ValueId> {
        if self.symbols.tracks_values {
            return self.add_tracked(op, operands, declared);
        }
        Ok(self.builder.add(op, operands, declared)?)
    }

    fn constant(&mut self, literal: Literal) -> Result<ValueId> {
        self.add(Op::Constant(Box::new(literal)), &[])
    }

    fn convert_to(&mut self, value: ValueId, element: ElementType) -> Result<ValueId> {
        if self.element(value)? == element { Ok(value) } else { self.add_shaped(Op::Convert, &[value], element, &[]) }
    }

    fn reshape(&mut self, value: ValueId, dims: &[usize]) -> Result<ValueId> {
        self.add_shaped(Op::Reshape, &[value], self.element(value)?, dims)
    }

    fn tuple_elements(&mut self, tuple: ValueId, count: usize) -> Result<Values> {
        (0..count).map(|index| self.add(Op::GetTupleElement { index }, &[tuple])).collect()
    }

    /// The results of an HLO op that yields one result bare, and any other number as a tuple.
    fn unpack(&mut self, value: ValueId, count: usize) -> Result<Values> {
        if count == 1 { Ok(smallvec![value]) } else { self.tuple_elements(value, count) }
    }
}
