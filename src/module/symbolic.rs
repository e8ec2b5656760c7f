//! Programs whose dimensions are not all known yet.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use executable::{Dimension, Parameter, Parameters, numbered};
use hlo_ir::Literal;
use stablehlo::Program;

use super::{Module, mlir, weights};
use crate::{ArrayShape, Buffer, ElementType, Error};

type Build = dyn Fn(&BTreeMap<String, usize>) -> Result<Module, Error> + Send + Sync;

/// A program with symbolic dimensions, such as a batch `b`. It gives a [`Module`] for each choice of their sizes, and is
/// cheap to clone.
///
/// `Client::compile_symbolic` compiles it for the shapes of each call, and `compile_bundle` for a list of sizes.
#[derive(Clone)]
pub struct SymbolicModule {
    source: Source,
    /// The variables that are still open, and those that the shapes of the weights have settled.
    variables: Arc<[String]>,
    settled: BTreeMap<String, usize>,
    /// All parameters of the source, and the weight that each is bound to.
    declared: Arc<Parameters>,
    weights: Arc<[Option<Literal>]>,
}

#[derive(Clone)]
enum Source {
    Stablehlo { program: Arc<Program>, file: Option<PathBuf> },
    Closure(Arc<Build>),
}

impl SymbolicModule {
    /// Reads any form that [`Module::from_stablehlo`] does. Only a serialized `jax.export` names its variables. In the
    /// other forms, a `?` in dimension 1 of parameter 0 is the variable `arg0_1`. The ops are checked when the program
    /// is specialized.
    pub fn from_stablehlo(bytes: impl Into<Vec<u8>>) -> Result<Self, Error> {
        Self::read(bytes.into(), None)
    }

    /// Reads a file of [StableHLO](Self::from_stablehlo). Errors name the file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        Self::read(fs::read(path).map_err(|cause| Error::of_file("read", path, cause))?, Some(path))
    }

    fn read(bytes: Vec<u8>, file: Option<&Path>) -> Result<Self, Error> {
        let read = || Program::read(bytes.into()).map_err(|cause| mlir::failed(cause, file));
        let program = Error::from_panics("reading StableHLO", read)?;
        let declared = program.parameters().iter().map(|parameter| Parameter {
            name: parameter.name().map(str::to_owned),
            element_type: parameter.element_type(),
            dims: parameter.sizes().iter().map(|size| Dimension::parse(&size.to_string())).collect(),
        });
        let (declared, variables) = (declared.collect(), program.variables().to_vec());
        Ok(Self::new(
            Source::Stablehlo { program: Arc::new(program), file: file.map(Path::to_owned) },
            declared,
            variables,
        ))
    }

    /// Makes each module with `build`, which is given the size of each variable. `parameters` declares what those
    /// modules take, such as `["ids: s32[b, n]", "scale: f32[]"]`. Each dimension is a number or a variable.
    pub fn from_fn(
        parameters: &[&str],
        build: impl Fn(&BTreeMap<String, usize>) -> Result<Module, Error> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let parse = |text: &&str| {
            declaration(text)
                .ok_or_else(|| Error::invalid(format!("{text:?} is not a parameter such as \"x: f32[b, 3]\"")))
        };
        let (declared, mut variables): (Vec<_>, _) =
            (parameters.iter().map(parse).collect::<Result<_, _>>()?, Vec::new());
        for dim in declared.iter().flat_map(|parameter: &Parameter| &parameter.dims) {
            if let Dimension::Symbolic(name) = dim
                && !variables.contains(name)
            {
                variables.push(name.clone());
            }
        }
        Ok(Self::new(Source::Closure(Arc::new(build)), declared, variables))
    }

    fn new(source: Source, declared: Vec<Parameter>, variables: Vec<String>) -> Self {
        let weights = vec![None; declared.len()].into();
        Self {
            source,
            variables: variables.into(),
            settled: BTreeMap::new(),
            declared: Arc::new(Parameters(declared)),
            weights,
        }
    }

    /// The names of the symbolic dimensions. A static program has none, and one that a weight has is left out.
    pub fn variables(&self) -> &[String] {
        &self.variables
    }

    /// The parameters that have no weight.
    #[doc(hidden)]
    pub fn parameters(&self) -> Parameters {
        let unbound = self.declared.0.iter().zip(&*self.weights).filter(|(_, weight)| weight.is_none());
        let mut parameters: Vec<_> = unbound.map(|(parameter, _)| parameter.clone()).collect();
        for dim in parameters.iter_mut().flat_map(|parameter| &mut parameter.dims) {
            if let Dimension::Symbolic(name) = dim
                && let Some(&size) = self.settled.get(name)
            {
                *dim = Dimension::Fixed(size);
            }
        }
        Parameters(parameters)
    }

    /// The numbers of replicas and of partitions, where they are known before the sizes are.
    #[doc(hidden)]
    pub fn device_counts(&self) -> [usize; 2] {
        let Source::Stablehlo { program, .. } = &self.source else { return [1; 2] };
        program.device_counts().unwrap_or([1; 2])
    }

    /// Whether its parameters are whole arrays, which its partitions share.
    #[doc(hidden)]
    pub fn is_sharded(&self) -> bool {
        matches!(&self.source, Source::Stablehlo { program, .. } if program.is_sharded())
    }

    /// Does what [`Module::with_weights`] does, for every size. All the modules share one copy of the weights.
    pub fn with_weights(self, weights: impl IntoIterator<Item = (impl AsRef<str>, Buffer)>) -> Result<Self, Error> {
        let mut added = weights::place(&self.parameters(), weights)?.into_iter();
        let weights: Arc<[_]> =
            self.weights.iter().map(|weight| weight.clone().or_else(|| added.next().flatten())).collect();
        let mut settled = self.sizes_in(weights.iter().map(|weight| weight.as_ref().map(Literal::shape)))?;
        // What remains of the dimensions are expressions, such as `2*d`.
        settled.retain(|name, _| self.variables.contains(name) || self.settled.contains_key(name));
        let variables = self.variables.iter().filter(|&name| !settled.contains_key(name)).cloned().collect();
        Ok(Self { weights, variables, settled, ..self })
    }

    /// The module for a size of each variable. The sizes must pass the program's shape assertions.
    pub fn specialize(&self, sizes: &[(&str, usize)]) -> Result<Module, Error> {
        let mut all: Vec<_> = self.settled.iter().map(|(name, &size)| (name.as_str(), size)).collect();
        for &(name, size) in sizes {
            match self.settled.get(name) {
                None => all.push((name, size)),
                Some(&own) if own == size => {}
                Some(own) => {
                    return Err(Error::invalid(format!("`{name}` is {own} in the weights, and cannot be {size}")));
                }
            }
        }
        let module = match &self.source {
            Source::Stablehlo { program, file } => converted(file.as_deref(), || program.specialize_sizes(&all))?,
            Source::Closure(build) => self.built(&**build, &all)?,
        };
        module.with_literals(&self.weights)
    }

    /// The module for arguments of these shapes, which must pass the program's shape assertions.
    pub fn specialize_for(&self, shapes: &[ArrayShape]) -> Result<Module, Error> {
        self.parameters().check(shapes)?;
        let mut given = shapes.iter();
        let all = self.weights.iter().filter_map(|weight| weight.as_ref().map(Literal::shape).or_else(|| given.next()));
        let all: Vec<_> = all.cloned().collect();
        let module = match &self.source {
            Source::Stablehlo { program, file } => converted(file.as_deref(), || program.specialize(&all))?,
            Source::Closure(build) => {
                let sizes = self.sizes_in(all.iter().map(Some))?;
                self.built(&**build, &Vec::from_iter(sizes.iter().map(|(name, &size)| (name.as_str(), size))))?
            }
        };
        module.with_literals(&self.weights)
    }

    /// Reads the symbolic dimensions off `shapes`, which has an element for each declared parameter.
    fn sizes_in<'a>(
        &self,
        shapes: impl Iterator<Item = Option<&'a ArrayShape>>,
    ) -> Result<BTreeMap<String, usize>, Error> {
        let mut sizes = BTreeMap::new();
        for (position, (parameter, shape)) in self.declared.0.iter().zip(shapes).enumerate() {
            for (dim, &size) in parameter.dims.iter().zip(shape.map_or(&[][..], ArrayShape::dims)) {
                let Dimension::Symbolic(name) = dim else { continue };
                let &mut (known, origin) = sizes.entry(name.as_str()).or_insert((size, position));
                if known != size {
                    let [first, second] =
                        [origin, position].map(|it| numbered(it, self.declared.0[it].name.as_deref()));
                    let message = format!("`{name}` is {known} in parameter {first}, but {size} in parameter {second}");
                    return Err(Error::invalid(message));
                }
            }
        }
        Ok(sizes.into_iter().map(|(name, (size, _))| (name.to_owned(), size)).collect())
    }

    /// Calls the closure, and checks its module against the declaration.
    fn built(&self, build: &Build, sizes: &[(&str, usize)]) -> Result<Module, Error> {
        let values: BTreeMap<_, _> = sizes.iter().map(|&(name, size)| (name.to_owned(), size)).collect();
        if sizes.len() != self.variables.len() + self.settled.len()
            || !self.variables.iter().all(|name| values.contains_key(name))
        {
            let given: Vec<_> = sizes.iter().map(|size| size.0).collect();
            return Err(Error::invalid(format!(
                "the symbolic dimensions are {:?}, but sizes are given for {given:?}",
                self.variables
            )));
        }
        let shape = |parameter: &Parameter| {
            let size = |dim: &Dimension| match dim {
                Dimension::Fixed(size) => *size,
                Dimension::Symbolic(name) => values[name],
            };
            ArrayShape::new(parameter.element_type, &parameter.dims.iter().map(size).collect::<Vec<_>>())
        };
        let (module, declared) = (build(&values)?, Vec::from_iter(self.declared.0.iter().map(shape)));
        let differs = |error| Error::invalid(format!("the closure's module does not take what was declared: {error}"));
        module.signature().check_arguments(declared.iter()).map_err(differs)?;
        Ok(module)
    }
}

fn converted(
    file: Option<&Path>,
    convert: impl FnOnce() -> Result<hlo_ir::Module, stablehlo::Error>,
) -> Result<Module, Error> {
    Error::from_panics("reading StableHLO", || convert().map(Module).map_err(|cause| mlir::failed(cause, file)))
}

/// Reads `x: f32[b, 3]`.
fn declaration(text: &str) -> Option<Parameter> {
    let (name, shape) = text.rsplit_once(':')?;
    let (element_type, dims) = shape.trim().strip_suffix(']')?.split_once('[')?;
    let is_word = |dim: &&str| !dim.is_empty() && dim.chars().all(|c| c.is_alphanumeric() || c == '_');
    let dims = dims.trim().split_terminator(',').map(|dim| Some(dim.trim()).filter(is_word).map(Dimension::parse));
    let name = Some(name.trim().to_owned());
    Some(Parameter { name, element_type: ElementType::from_name(element_type)?, dims: dims.collect::<Option<_>>()? })
}

impl fmt::Debug for SymbolicModule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SymbolicModule").field("variables", &self.variables).finish_non_exhaustive()
    }
}
