//! The entry computation: its parameters, its donated arguments, and the module's attributes.

use hlo_ir::{Alias, ArrayShape, Literal, Module, ModuleConfig, Shape};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Converter;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::interface::Interface;
use crate::ir::{Attribute, Operation};
use crate::symbols::Symbols;

/// `shapes` are those of the interface's parameters, and `sizes` gives values to its global constants.
pub(crate) fn convert(
    symbols: &Symbols,
    interface: &Interface,
    shapes: &[ArrayShape],
    sizes: &[(&str, usize)],
) -> Result<Module> {
    let main = symbols.main()?;
    let mut converter = Converter::new(symbols);
    let slots = main.region(0)?.arguments.clone();
    let (mut arguments, mut numbers) = (vec![None; slots.len()], vec![None; slots.len()]);
    let mut shapes = shapes.iter();
    for (number, input) in interface.inputs.iter().enumerate() {
        let shape = input
            .value_type
            .shape_with(&mut |_| Ok(shapes.next().expect("each array has a shape").without_layout()))?;
        let name = input.name.clone().unwrap_or_else(|| format!("arg{number}"));
        let parameter = converter.builder.parameter(&name, shape).map_err(|error| Error::from(error).within(&name))?;
        // JAX's HLO names its parameters in the same way.
        if input.name.is_some()
            && let Some(annotations) = converter.builder.annotations_mut(parameter)
        {
            annotations.metadata.op_name = name;
        }
        if let Some(position) = input.position {
            (arguments[position], numbers[position]) = (Some(parameter), Some(number));
        }
    }
    for global in &interface.globals {
        let given = || sizes.iter().find(|(name, _)| *name == &*global.name).map(|size| size.1);
        let Some(value) = global.value.or_else(given) else {
            return Err(Error::new(
                ErrorKind::Sizes,
                format_args!(
                    "the shapes do not give the value of `{}`; read the serialized export, or give a size for every variable",
                    global.name
                ),
            ));
        };
        let element = symbols.value_types[slots.start + global.position].tensor()?.element.storage()?;
        if !element.is_integer() || Literal::from_f64(element, value as f64).integer(0) != value as i128 {
            return Err(Error::new(
                ErrorKind::Sizes,
                format_args!("`{}` is {element}, and cannot be {value}", global.name),
            ));
        }
        arguments[global.position] = Some(converter.constant(Literal::scalar_from_bits(element, value as u64))?);
    }
    let Some(arguments) = arguments.into_iter().collect::<Option<Vec<_>>>() else {
        bail!("an argument of @main has no value")
    };
    let in_main = |error| symbols.place(main, error);
    converter.annotate_arguments(main, &arguments).map_err(in_main)?;
    let mut results = converter.function_body(main, &arguments).map_err(in_main)?;
    converter.annotate_returned(main, &mut results).map_err(in_main)?;

    let mut module = converter.builder.into_module(config(&symbols.module, &interface.name)?, &results)?;
    module.config_mut().aliases = aliases(&module, symbols, &numbers, results.len())?;
    module.config_mut().result_names.clone_from(&interface.result_names);
    hlo_ir::verify(&module).map_err(Error::invalid)?;
    Ok(module)
}

pub(crate) fn config(module: &Operation, name: &str) -> Result<ModuleConfig> {
    let count = |name| Ok::<_, Error>(module.optional(name, "a count", Attribute::index)?.unwrap_or(1));
    let (replica_count, num_partitions) = (count("mhlo.num_replicas")?, count("mhlo.num_partitions")?);
    Ok(ModuleConfig { replica_count, num_partitions, ..ModuleConfig::named(name) })
}

/// Pairs donated arguments with results. `numbers` has the parameter that each argument of `main` became, if any.
///
/// Donation only permits the reuse of memory, so a pair that does not fit is left out.
fn aliases(module: &Module, symbols: &Symbols, numbers: &[Option<usize>], result_count: usize) -> Result<Vec<Alias>> {
    let (main, entry) = (symbols.main()?, module.entry());
    let parameter_shape = |number: usize| Some(&entry[*entry.parameters().get(number)?].shape);
    let pair = |parameter, result: usize| {
        let output = if result_count == 1 && result == 0 { &[][..] } else { &[result] };
        Alias { output: output.into(), parameter, parameter_index: Default::default(), must_alias: false }
    };
    let arguments = || numbers.iter().enumerate().filter_map(|(position, number)| Some((position, (*number)?)));
    let chosen = arguments().filter_map(|(position, number)| {
        Some(pair(number, main.of_port("arg_attrs", position, "tf.aliasing_output")?.index()?))
    });
    let listed = symbols.module.list("mhlo.input_output_alias")?.iter().filter_map(|listed| {
        let source = listed.get("alias")?;
        Some(Alias {
            output: listed.get("output_index")?.dims()?[..].into(),
            parameter: (*numbers.get(source.get("parameter_number")?.index()?)?)?,
            parameter_index: source.get("parameter_index")?.dims()?[..].into(),
            must_alias: source.get("kind")?.string().is_some_and(|kind| &**kind == "must_alias"),
        })
    });
    let (mut outputs, mut donors) = (FxHashSet::default(), FxHashSet::default());
    let mut claim = |alias: &Alias| {
        let size = |shape: Option<&Shape>, path: &[usize]| Some(shape?.subshape(path)?.as_array()?.size_bytes());
        let output_size = size(Some(entry.result_shape()), &alias.output);
        output_size.is_some()
            && output_size == size(parameter_shape(alias.parameter), &alias.parameter_index)
            && !outputs.contains(&alias.output)
            && donors.insert((alias.parameter, alias.parameter_index.clone()))
            && outputs.insert(alias.output.clone())
    };
    let mut aliases: Vec<_> = chosen.chain(listed).filter(&mut claim).collect();

    // A `jax.buffer_donor` takes the first free result of its shape, or else of its size.
    let is_donor =
        |position| main.of_port("arg_attrs", position, "jax.buffer_donor").and_then(Attribute::boolean) == Some(true);
    let mut open: Vec<_> = arguments().filter(|&(position, _)| is_donor(position)).map(|(_, number)| number).collect();
    for by_shape in [true, false] {
        let key = |shape: Option<&Shape>| {
            shape?.as_array().map(|array| (array.size_bytes(), by_shape.then(|| array.clone())))
        };
        let taken: FxHashSet<_> = aliases.iter().map(|alias| alias.output.clone()).collect();
        let mut free: FxHashMap<_, Vec<usize>> = FxHashMap::default();
        for result in (0..result_count).rev().filter(|&result| !taken.contains(&pair(0, result).output)) {
            free.entry(key(entry.result_shape().subshape(&pair(0, result).output))).or_default().push(result);
        }
        open.retain(|&number| {
            let Some(result) = free.get_mut(&key(parameter_shape(number))).and_then(Vec::pop) else { return true };
            aliases.extend(Some(pair(number, result)).filter(&mut claim));
            false
        });
    }
    Ok(aliases)
}
