//! Replaces parameters of the entry by constants.

use std::sync::Arc;

use super::Builder;
use crate::{Alias, InstrId, Instruction, Literal, Module, Op, Shape, ShapeIndex};

/// A parameter of the new entry, with the part of an old parameter that it stands for.
struct Kept {
    old_number: usize,
    path: ShapeIndex,
}

/// What becomes of one old parameter, or of a part of it.
enum Binding {
    Parameter { number: usize, name: Option<String> },
    Constant(Literal),
    Tuple(Vec<Binding>),
}

/// `values` has an element for each array of the entry's parameters, and each value has its array's shape. The arrays
/// without one keep their order and their names, and a tuple that loses an array becomes a parameter for each other.
/// A constant cannot be donated, so its alias is dropped.
pub fn bind_parameters(module: Module, values: &[Option<Literal>]) -> Module {
    let mut planner = Planner { values, names: &module.parameter_names(), kept: Vec::new() };
    let entry = module.entry();
    let plan = |(number, &id): (usize, &InstrId)| planner.plan(&entry[id].shape, number, ShapeIndex::new());
    let bindings: Vec<_> = entry.parameters().iter().enumerate().map(plan).collect();
    let (kept, result_names) = (planner.kept, module.result_names());

    let (mut config, mut computations, entry) = module.into_parts();
    config.result_names = result_names;
    config.aliases = config.aliases.iter().flat_map(|alias| renumbered(alias, &kept)).collect();
    let old = computations.remove(entry.index());
    let name = old.name().clone();
    let mut builder = Builder::new(&name);
    let root = builder.copy(old, |builder, instruction| match instruction.op {
        Op::Parameter { number } => place(builder, &bindings[number], instruction),
        _ => builder.append(instruction),
    });
    computations.insert(entry.index(), crate::Computation::new(name, builder.instructions, root));
    Module::new(config, computations, entry)
}

/// Walks through the arrays of the parameters, and takes each one's value and name off the front of its lists.
struct Planner<'a> {
    values: &'a [Option<Literal>],
    names: &'a [Option<String>],
    kept: Vec<Kept>,
}

impl Planner<'_> {
    fn plan(&mut self, shape: &Shape, old_number: usize, path: ShapeIndex) -> Binding {
        let count = shape.leaves().len();
        let is_untouched = self.values[..count].iter().all(Option::is_none);
        if let Some(elements) = shape.as_tuple().filter(|_| !is_untouched) {
            let inner = |index: usize| path.iter().copied().chain([index]).collect();
            let parts =
                elements.iter().enumerate().map(|(index, element)| self.plan(element, old_number, inner(index)));
            return Binding::Tuple(parts.collect());
        }
        let (value, name) = match shape {
            Shape::Array(_) => (self.values[0].clone(), self.names[0].clone()),
            _ => (None, None),
        };
        (self.values, self.names) = (&self.values[count..], &self.names[count..]);
        value.map(Binding::Constant).unwrap_or_else(|| {
            self.kept.push(Kept { old_number, path });
            Binding::Parameter { number: self.kept.len() - 1, name }
        })
    }
}

/// Appends what stands for `original`, which keeps its name, its shape and its annotations.
fn place(builder: &mut Builder, binding: &Binding, mut original: Instruction) -> InstrId {
    match binding {
        Binding::Constant(literal) => original.op = Op::Constant(Box::new(literal.clone())),
        Binding::Parameter { number, name } => {
            original.op = Op::Parameter { number: *number };
            if let Some(name) = name {
                Arc::make_mut(original.annotations.get_or_insert_default()).metadata.op_name.clone_from(name);
            }
        }
        Binding::Tuple(parts) => {
            let part = |(index, (binding, shape)): (usize, (&Binding, &Shape))| {
                let name = format!("{}[{index}]", original.name).into();
                let blank = Instruction::unnamed(Op::Tuple, Default::default(), shape.clone());
                place(builder, binding, Instruction { name, ..blank })
            };
            original.operands = parts.iter().zip(original.shape.parts()).enumerate().map(part).collect();
            original.op = Op::Tuple;
        }
    }
    builder.append(original)
}

/// The aliases of the new parameters that overlap the source of `alias`.
fn renumbered<'a>(alias: &'a Alias, kept: &'a [Kept]) -> impl Iterator<Item = Alias> + 'a {
    let first = kept.partition_point(|kept| kept.old_number < alias.parameter);
    let parts = kept.iter().enumerate().skip(first).take_while(|(_, kept)| kept.old_number == alias.parameter);
    parts.filter_map(|(parameter, Kept { path, .. })| {
        if let Some(inside) = alias.parameter_index.strip_prefix(&path[..]) {
            return Some(Alias { parameter, parameter_index: inside.into(), ..alias.clone() });
        }
        let output = alias.output.iter().chain(path.strip_prefix(&alias.parameter_index[..])?).copied().collect();
        Some(Alias { output, parameter, parameter_index: ShapeIndex::new(), must_alias: alias.must_alias })
    })
}
