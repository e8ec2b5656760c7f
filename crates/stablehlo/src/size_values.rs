//! Finds the values that a size may be computed from.
//!
//! A function is converted once for each set of constants that it is passed. Were every integer to count, a block that
//! is called with the number of its layer would be copied for each layer. So only the arguments that are found here
//! count. The search starts at the operands that give a size, an assertion or the choice of a branch, and goes backwards
//! through arithmetic, calls and regions. It does not tell the callers of a function apart, so it may find too many
//! values, but never too few.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Attribute, Element, Operation, Region, Value};
use crate::symbols::Symbols;

/// How many operands of `op` are data, if the others must be known while it is converted.
pub(crate) fn data_operand_count(op: &Operation) -> Option<usize> {
    match op.name.strip_prefix("stablehlo.")? {
        "dynamic_iota" => Some(0),
        "dynamic_broadcast_in_dim" | "dynamic_reshape" | "real_dynamic_slice" => Some(1),
        "get_dimension_size" | "set_dimension_size" => Some(1),
        "dynamic_conv" | "dynamic_gather" | "dynamic_pad" | "rng" => Some(2),
        "custom_call" => {
            let target = op.get("call_target_name").and_then(Attribute::string)?;
            let takes_sizes = &**target == "shape_assertion" || target.starts_with("stablehlo.dynamic_");
            (takes_sizes || op.get("indices_of_shape_operands").is_some()).then_some(0)
        }
        _ => None,
    }
}

pub(crate) fn size_values<'a>(symbols: &Symbols, functions: impl Iterator<Item = &'a Operation>) -> FxHashSet<Value> {
    let mut search = Search { symbols, sources: FxHashMap::default(), pending: Vec::new() };
    functions.flat_map(|function| &function.regions).for_each(|body| search.add_region(body));
    let is_float = |value: Value| {
        let tensor = symbols.value_types[value].tensor();
        tensor.is_ok_and(|tensor| matches!(tensor.element, Element::Plain(element) if element.is_float()))
    };
    let mut found = FxHashSet::default();
    while let Some(value) = search.pending.pop() {
        if !is_float(value) && found.insert(value) {
            search.pending.extend(search.sources.remove(&value).unwrap_or_default());
        }
    }
    found
}

struct Search<'a> {
    symbols: &'a Symbols,
    /// The values that each value is known from.
    sources: FxHashMap<Value, Vec<Value>>,
    pending: Vec<Value>,
}

impl Search<'_> {
    fn add_region(&mut self, region: &Region) {
        for op in &region.operations {
            let is_branch = matches!(&*op.name, "stablehlo.if" | "stablehlo.case");
            let data_count = if is_branch { Some(0) } else { data_operand_count(op) };
            self.pending.extend(op.operands.iter().skip(data_count.unwrap_or(usize::MAX)));

            let callee = op.get("callee").or_else(|| op.get("decomposition")).and_then(Attribute::string);
            let callee = callee.and_then(|name| self.symbols.function(name).ok());
            let bodies = callee.map_or(&op.regions, |function| &function.regions);
            for body in bodies {
                let returned = body.operations.last().map_or(&[][..], |last| &last.operands);
                self.link(body.arguments.clone().zip(op.operands.iter().copied()));
                self.link(op.results.clone().zip(returned.iter().copied()));
            }
            match op.results.len() {
                _ if !bodies.is_empty() || &*op.name == "stablehlo.get_dimension_size" => {}
                1 => self.link(op.operands.iter().map(|&operand| (op.results.start, operand))),
                _ => self.link(op.results.clone().zip(op.operands.iter().copied())),
            }
            op.regions.iter().for_each(|region| self.add_region(region));
        }
    }

    fn link(&mut self, pairs: impl Iterator<Item = (Value, Value)>) {
        pairs.for_each(|(value, source)| self.sources.entry(value).or_default().push(source));
    }
}
