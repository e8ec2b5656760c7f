//! What a program takes and returns, with names and symbolic shapes.

use std::fmt;

use hlo_ir::{ArrayShape, ElementType};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::{Error, Result, bail, ensure};
use crate::export::{Export, Root};
use crate::ir::{Attribute, Element, Name, Operation, TensorType, Type};
use crate::size::Size;
use crate::symbols::{Symbols, function_type};

/// Longer names are left out, because many parameters could share one.
const MAX_NAME_BYTES: usize = 4096;

/// An array that a program takes. It displays as its shape, such as `f32[b, 384]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    name: Option<String>,
    element_type: ElementType,
    sizes: Vec<Size>,
}

impl Parameter {
    /// The name as JAX spells it, such as `x` or `params['layers'][0]`. No two parameters have the same.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// The type of the elements. For a quantized array this is the storage type.
    pub fn element_type(&self) -> ElementType {
        self.element_type
    }

    /// The size of each dimension.
    pub fn sizes(&self) -> &[Size] {
        &self.sizes
    }

    /// Whether the element type, the rank and the constant sizes agree.
    pub(crate) fn admits(&self, shape: &ArrayShape) -> bool {
        let fits = |(size, &actual): (&Size, &usize)| size.constant().is_none_or(|size| size == actual);
        self.element_type == shape.element_type()
            && self.sizes.len() == shape.rank()
            && self.sizes.iter().zip(shape.dims()).all(fits)
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.sizes.iter().map(Size::to_string).collect();
        write!(f, "{}[{}]", self.element_type, sizes.join(", "))
    }
}

/// A parameter of the HLO module: an array, a token or a tuple.
pub(crate) struct Input {
    pub(crate) name: Option<String>,
    pub(crate) value_type: Type,
    /// Among the arguments of `main`. There is none for an argument of an exported function that the module does not use.
    pub(crate) position: Option<usize>,
    /// The sizes of an array, if an export gives them.
    sizes: Option<Vec<Size>>,
}

/// An argument of `main` that is fixed before compiling: the index of the platform, or a dimension variable.
pub(crate) struct Global {
    pub(crate) name: Name,
    pub(crate) position: usize,
    pub(crate) value: Option<usize>,
}

pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) inputs: Vec<Input>,
    pub(crate) globals: Vec<Global>,
    /// The arrays in the inputs.
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) variables: Vec<String>,
    /// One for each array in the results.
    pub(crate) result_names: Vec<Option<String>>,
}

impl Interface {
    pub(crate) fn new(symbols: &Symbols, export: Option<&Export>) -> Result<Self> {
        let main = symbols.main()?;
        let (mut inputs, mut globals) = (Vec::new(), Vec::new());
        let arguments = symbols.value_types[main.region(0)?.arguments.clone()].iter();
        for (position, (value_type, name)) in arguments.zip(argument_names(symbols, main)?).enumerate() {
            match main.of_port("arg_attrs", position, "jax.global_constant").and_then(Attribute::string) {
                Some(name) if !name.is_empty() => globals.push(Global { name: name.clone(), position, value: None }),
                _ => inputs.push(Input { name, value_type: value_type.clone(), position: Some(position), sizes: None }),
            }
        }
        if let Some(export) = export {
            choose_platform(export, &mut globals)?;
            inputs = exported_inputs(export, inputs)?;
        }
        let mut taken = FxHashSet::default();
        for input in &mut inputs {
            let is_array = matches!(input.value_type, Type::Tensor(_));
            input.name.take_if(|name| !is_array || !taken.insert(name.clone()));
        }
        let in_main = |error| symbols.place(main, error);
        let parameters = parameters(&inputs).map_err(in_main)?;
        let name = symbols.module.get("sym_name").and_then(Attribute::string).map_or("main", |name| name).to_owned();
        let (variables, result_names) =
            (variables(&parameters, &globals)?, result_names(main, export).map_err(in_main)?);
        Ok(Self { name, inputs, globals, parameters, variables, result_names })
    }
}

/// The names in the attributes or the locations of `main`'s arguments.
///
/// The `main` of an exported module has none. It hands its arguments on to a function that has them.
fn argument_names(symbols: &Symbols, main: &Operation) -> Result<Vec<Option<String>>> {
    let name_in = |function: &Operation, position: usize| {
        let written = function.of_port("arg_attrs", position, "jax.arg_info").and_then(Attribute::string);
        let location = *function.regions.first()?.argument_locations.get(position)?;
        let name: &str = written.map(|name| &**name).unwrap_or_else(|| symbols.locations.origin(location).op_name);
        (1..=MAX_NAME_BYTES).contains(&name.len()).then(|| name.to_owned())
    };
    let body = main.region(0)?;
    let mut names: Vec<_> = (0..body.arguments.len()).map(|position| name_in(main, position)).collect();
    let wrapped = body.operations.iter().find_map(|op| {
        let callee = op.get("callee")?.string().filter(|callee| callee.starts_with("_wrapped_jax_export_main"))?;
        Some((op, symbols.function(callee).ok()?))
    });
    if let Some((call, function)) = wrapped {
        for (position, operand) in
            call.operands.iter().enumerate().filter(|(_, operand)| body.arguments.contains(operand))
        {
            let name = &mut names[operand - body.arguments.start];
            *name = name.take().or_else(|| name_in(function, position));
        }
    }
    Ok(names)
}

fn choose_platform(export: &Export, globals: &mut [Global]) -> Result<()> {
    if let Some(index) = globals.iter_mut().find(|global| &*global.name == "_platform_index") {
        let no_cpu =
            || Error::unsupported(format_args!("an export for {} and not for cpu", export.platforms.join(" and ")));
        index.value = Some(export.platforms.iter().position(|platform| platform == "cpu").ok_or_else(no_cpu)?);
    }
    Ok(())
}

/// Gives the inputs the export's names and symbolic sizes, and adds those that the module leaves out.
fn exported_inputs(export: &Export, mut inputs: Vec<Input>) -> Result<Vec<Input>> {
    // Tokens for ordered effects come first.
    let Some(first) = inputs.len().checked_sub(export.kept.len()) else {
        bail!("the export keeps {} arguments, but its module takes {}", export.kept.len(), inputs.len());
    };
    let mut kept: FxHashMap<_, _> = export.kept.iter().copied().zip(inputs.drain(first..)).collect();
    // The trees lack the names of positional arguments, but the names of their leaves in the module start with them.
    let mut roots = FxHashMap::default();
    for (&index, input) in &kept {
        if let Some(name) = &input.name {
            let root = &name[..name.find(['[', '.']).unwrap_or(name.len())];
            if root != "args" && root != "kwargs" {
                roots.insert(&export.arguments[index].root, root.to_owned());
            }
        }
    }
    for (index, argument) in export.arguments.iter().enumerate() {
        let name = match (&argument.root, roots.get(&argument.root)) {
            (Root::Keyword(root), _) | (_, Some(root)) => format!("{root}{}", argument.path),
            (Root::Position(position), None) => format!("args[{position}]{}", argument.path),
        };
        let mut input = match (kept.remove(&index), argument.element_type) {
            (Some(input), _) => input,
            (None, Some(element)) => {
                let tensor =
                    TensorType::new(argument.sizes.iter().map(Size::constant).collect(), Element::Plain(element))?;
                Input { name: None, value_type: Type::Tensor(tensor), position: None, sizes: None }
            }
            (None, None) => return Err(Error::unsupported(format_args!("the element type of `{name}`"))),
        };
        let agrees = input.value_type.tensor()?.sizes.iter().copied().eq(argument.sizes.iter().map(Size::constant));
        ensure!(
            agrees,
            "the export and its module, which takes {}, disagree on the shape of `{name}`",
            input.value_type
        );
        input.sizes = Some(argument.sizes.clone());
        input.name.get_or_insert(name);
        inputs.push(input);
    }
    Ok(inputs)
}

fn parameters(inputs: &[Input]) -> Result<Vec<Parameter>> {
    let mut parameters = Vec::new();
    for input in inputs {
        for tensor in input.value_type.leaves()? {
            // Plain StableHLO does not name its dynamic sizes, so each gets a variable of its own.
            let number = parameters.len();
            let size = |(dim, size): (usize, &Option<usize>)| {
                size.map_or_else(|| Size::new(format!("arg{number}_{dim}")), Size::new)
            };
            let sizes = input.sizes.clone().unwrap_or_else(|| tensor.sizes.iter().enumerate().map(size).collect());
            parameters.push(Parameter { name: input.name.clone(), element_type: tensor.element.storage()?, sizes });
        }
    }
    Ok(parameters)
}

fn variables(parameters: &[Parameter], globals: &[Global]) -> Result<Vec<String>> {
    let mut names: Vec<&str> =
        globals.iter().filter(|global| global.value.is_none()).map(|global| &*global.name).collect();
    for size in parameters.iter().flat_map(Parameter::sizes) {
        size.visit_variables(&mut |name| names.push(name))?;
    }
    let mut seen = FxHashSet::default();
    Ok(names.into_iter().filter(|name| seen.insert(*name)).map(str::to_owned).collect())
}

fn result_names(main: &Operation, export: Option<&Export>) -> Result<Vec<Option<String>>> {
    let results = &function_type(main)?.results;
    let paths = export.map_or(&[][..], |export| &export.result_paths);
    let mut names = Vec::new();
    for (position, result) in results.iter().enumerate() {
        let written = main.of_port("res_attrs", position, "jax.result_info").and_then(Attribute::string);
        // Tokens for ordered effects come first here too. Older versions of JAX write only the path.
        let from_tree = (position + paths.len()).checked_sub(results.len()).map(|leaf| &*paths[leaf]);
        let path = written.map(|name| name.strip_prefix("result").unwrap_or(name)).or(from_tree);
        match result {
            Type::Tensor(_) => names.push(path.map(|path| format!("result{path}"))),
            _ => names.resize(names.len() + result.leaves()?.len(), None),
        }
    }
    Ok(names)
}
