//! What an executable takes and returns.

use std::borrow::Cow;
use std::sync::Arc;

use hlo_ir::limits::MAX_DEVICES;
use hlo_ir::sharding::{PortTiles, Tiles};
use hlo_ir::{ArrayShape, Label, Module, Shape};

use crate::{Argument, BufferViewMut, Parameters, numbered};

/// The arrays that an executable takes and returns: tuples are flattened depth first, and tokens left out. They are
/// those of one device. Their names are ignored when signatures are compared.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    parameters: Vec<ArrayShape>,
    results: Vec<ArrayShape>,
    aliased_parameters: Vec<Option<usize>>,
    num_replicas: usize,
    num_partitions: usize,
    tiles: Option<Arc<PortTiles>>,
    parameter_names: Label<Arc<[Option<String>]>>,
    result_names: Label<Arc<[Option<String>]>>,
}

/// Why a module or a file has no valid signature.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the variants")]
pub enum SignatureError {
    #[error("result {result} cannot alias parameter {parameter}: {reason}")]
    BadAlias { result: usize, parameter: usize, reason: &'static str },
    #[error("entry {entry} of input_output_alias names no part of the parameters or of the result")]
    DanglingAlias { entry: usize },
    #[error("{num_replicas} replicas of {num_partitions} partitions are not between 1 and {MAX_DEVICES} devices")]
    DeviceCount { num_replicas: usize, num_partitions: usize },
    #[error("the arrays of a device are not the parts of the whole arrays")]
    BadTiles,
}

/// How arguments or outputs differ from a [`Signature`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the fields")]
pub enum ArgumentError {
    /// There are too many arguments, or too few.
    #[error("expected {expected} arguments, got {actual}")]
    WrongCount { expected: usize, actual: usize },
    /// An argument has another element type or other dimensions.
    #[error("parameter {} is {expected}, but its argument is {actual}", numbered(*parameter, expected.label()))]
    WrongShape { parameter: usize, expected: Box<ArrayShape>, actual: Box<ArrayShape> },
    /// A resident argument was uploaded to another device.
    #[error("the argument of parameter {parameter} is on another device than the executable")]
    WrongDevice { parameter: usize },
    /// There are too many outputs, or too few.
    #[error("expected {expected} outputs, got {actual}")]
    WrongOutputCount { expected: usize, actual: usize },
    /// An output has another element type or other dimensions.
    #[error("result {} is {expected}, but its output is {actual}", numbered(*result, expected.label()))]
    WrongOutput { result: usize, expected: Box<ArrayShape>, actual: Box<ArrayShape> },
    /// Arrays that were given by name do not match the parameters. Each list has a description of each case, for people.
    /// If a weight is left over, `unbound` has the parameters that it might have been meant for.
    #[error(
        "the arrays do not match the parameters:{}{}{}{}",
        lines("missing", missing),
        lines("left over", left_over),
        lines("misshapen", misshapen),
        lines("not bound", unbound)
    )]
    #[non_exhaustive]
    Mismatch { missing: Vec<String>, left_over: Vec<String>, misshapen: Vec<String>, unbound: Vec<String> },
}

fn lines(heading: &str, cases: &[String]) -> String {
    cases.iter().map(|case| format!("\n  {heading}: {case}")).collect()
}

impl Signature {
    /// Each of `aliases` is a result and the parameter, of the same size, whose memory it takes over.
    /// Layouts are dropped, since arguments and results are always row-major.
    #[doc(hidden)]
    pub fn new(
        parameters: &[ArrayShape],
        results: &[ArrayShape],
        aliases: &[(usize, usize)],
    ) -> Result<Self, SignatureError> {
        let mut aliased_parameters = vec![None; results.len()];
        let mut taken = vec![false; parameters.len()];
        for &(result, parameter) in aliases {
            let refuse = |reason| Err(SignatureError::BadAlias { result, parameter, reason });
            let (Some(to), Some(from)) = (results.get(result), parameters.get(parameter)) else {
                return refuse("one of them does not exist");
            };
            if to.size_bytes() != from.size_bytes() {
                return refuse("their sizes differ");
            }
            if taken[parameter] || aliased_parameters[result].is_some() {
                return refuse("one of them already has an alias");
            }
            taken[parameter] = true;
            aliased_parameters[result] = Some(parameter);
        }
        let row_major = |shapes: &[ArrayShape]| shapes.iter().map(ArrayShape::without_layout).collect();
        Ok(Self {
            parameters: row_major(parameters),
            results: row_major(results),
            aliased_parameters,
            num_replicas: 1,
            num_partitions: 1,
            tiles: None,
            parameter_names: Label::default(),
            result_names: Label::default(),
        })
    }

    #[doc(hidden)]
    pub fn with_names(self, parameters: Vec<Option<String>>, results: Vec<Option<String>>) -> Self {
        Self { parameter_names: Label(parameters.into()), result_names: Label(results.into()), ..self }
    }

    #[doc(hidden)]
    pub fn with_device_counts(self, num_replicas: usize, num_partitions: usize) -> Result<Self, SignatureError> {
        match num_replicas.checked_mul(num_partitions) {
            Some(1..=MAX_DEVICES) => Ok(Self { num_replicas, num_partitions, ..self }),
            _ => Err(SignatureError::DeviceCount { num_replicas, num_partitions }),
        }
    }

    /// Says of which whole arrays those of a device are parts.
    #[doc(hidden)]
    pub fn with_tiles(self, tiles: Option<Arc<PortTiles>>) -> Result<Self, SignatureError> {
        let fit = |all: &[Tiles], parts: &[ArrayShape]| {
            all.iter().map(Tiles::part).eq(parts.iter().cloned())
                && all.iter().all(|tiles| tiles.of_partitions().len() == self.num_partitions)
        };
        match &tiles {
            Some(tiles) if !fit(&tiles.parameters, &self.parameters) || !fit(&tiles.results, &self.results) => {
                Err(SignatureError::BadTiles)
            }
            _ => Ok(Self { tiles, ..self }),
        }
    }

    /// Present if Helio has partitioned the module.
    #[doc(hidden)]
    pub fn tiles(&self) -> Option<&PortTiles> {
        self.tiles.as_deref()
    }

    /// If Helio has partitioned the module, the signature of one partition that has the whole arrays. Otherwise, this
    /// one.
    #[doc(hidden)]
    pub fn whole(&self) -> Cow<'_, Self> {
        let Some(tiles) = &self.tiles else { return Cow::Borrowed(self) };
        let [parameters, results] = [&tiles.parameters, &tiles.results]
            .map(|all| Vec::from_iter(all.iter().map(|tiles| tiles.whole().clone())));
        let aliased_parameters = vec![None; results.len()];
        Cow::Owned(Self { parameters, results, aliased_parameters, num_partitions: 1, tiles: None, ..self.clone() })
    }

    /// The signature of the entry computation.
    #[doc(hidden)]
    pub fn of_module(module: &Module) -> Result<Self, SignatureError> {
        let entry = module.entry();
        let parameters = Shape::tuple(entry.parameters().iter().map(|&id| entry[id].shape.clone()));
        let (parameter_tree, result_tree) = (LeafTree::new(&parameters, 0), LeafTree::new(entry.result_shape(), 0));
        let mut aliases = Vec::new();
        for (entry, alias) in module.config().aliases.iter().enumerate() {
            let from = parameter_tree.find(&[alias.parameter]).and_then(|tree| tree.find(&alias.parameter_index));
            match (result_tree.find(&alias.output), from) {
                (Some(to), Some(from)) if to.leaves.len() == from.leaves.len() => {
                    aliases.extend(to.leaves.clone().zip(from.leaves.clone()));
                }
                _ => return Err(SignatureError::DanglingAlias { entry }),
            }
        }
        let leaves = |shape: &Shape| shape.leaves().into_iter().cloned().collect::<Vec<_>>();
        Self::new(&leaves(&parameters), &leaves(entry.result_shape()), &aliases)?
            .with_names(module.parameter_names(), module.result_names())
            .with_device_counts(module.config().replica_count, module.config().num_partitions)?
            .with_tiles(module.config().tiles.clone())
    }

    /// The arrays that the executable takes, on each device.
    pub fn parameters(&self) -> &[ArrayShape] {
        &self.parameters
    }

    /// The arrays that the executable returns, on each device.
    pub fn results(&self) -> &[ArrayShape] {
        &self.results
    }

    /// The name of the parameter at this position, such as `x` or `params['w']`, if it has one. No two are equal.
    pub fn parameter_name(&self, parameter: usize) -> Option<&str> {
        self.parameter_names.0.get(parameter)?.as_deref()
    }

    /// The name of the result at this position, such as `result['loss']`, if it has one. No two are equal.
    pub fn result_name(&self, result: usize) -> Option<&str> {
        self.result_names.0.get(result)?.as_deref()
    }

    /// Puts named arguments in the order of the parameters. The error lists all that are missing, left over or misshapen.
    ///
    /// A parameter `params['layers'][0]` answers to that name, to `params.layers.0` with any punctuation, and to that
    /// path without its first one or two parts, as in `layers.0`. A name that fits several parameters is an error.
    /// `arr_3` always means the parameter at position 3.
    pub fn bind<'a>(
        &self,
        arguments: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Argument<'a>>)>,
    ) -> Result<Vec<Argument<'a>>, ArgumentError> {
        Parameters::of(self).bind(arguments)
    }

    /// How many copies of the program run at once, each on its own data.
    pub fn num_replicas(&self) -> usize {
        self.num_replicas
    }

    /// How many devices share one replica.
    pub fn num_partitions(&self) -> usize {
        self.num_partitions
    }

    /// The number of devices, which is replicas times partitions.
    #[inline]
    pub fn device_count(&self) -> usize {
        self.num_replicas * self.num_partitions
    }

    /// The parameter whose memory `result` takes over if its argument is donated.
    #[inline]
    pub fn aliased_parameter(&self, result: usize) -> Option<usize> {
        *self.aliased_parameters.get(result)?
    }

    /// Checks the number and the shapes of arguments, as every execution does first.
    pub fn check_arguments<'a>(
        &self,
        arguments: impl ExactSizeIterator<Item = &'a ArrayShape>,
    ) -> Result<(), ArgumentError> {
        if arguments.len() != self.parameters.len() {
            return Err(ArgumentError::WrongCount { expected: self.parameters.len(), actual: arguments.len() });
        }
        for (parameter, (expected, actual)) in self.parameters.iter().zip(arguments).enumerate() {
            if expected.element_type() != actual.element_type() || !expected.dims().iter().eq(actual.dims()) {
                let (expected, actual) = (expected.clone().with_label(self.parameter_name(parameter)), actual.clone());
                return Err(ArgumentError::WrongShape { parameter, expected: expected.into(), actual: actual.into() });
            }
        }
        Ok(())
    }

    #[doc(hidden)]
    pub fn check_outputs(&self, outputs: &[BufferViewMut<'_>]) -> Result<(), ArgumentError> {
        if outputs.len() != self.results.len() {
            return Err(ArgumentError::WrongOutputCount { expected: self.results.len(), actual: outputs.len() });
        }
        for (result, (expected, actual)) in
            self.results.iter().zip(outputs.iter().map(BufferViewMut::shape)).enumerate()
        {
            if expected.element_type() != actual.element_type() || expected.dims() != actual.dims() {
                return Err(ArgumentError::WrongOutput {
                    result,
                    expected: expected.clone().with_label(self.result_name(result)).into(),
                    actual: actual.clone().into(),
                });
            }
        }
        Ok(())
    }
}

/// The positions of the leaves under each part of a shape.
struct LeafTree {
    leaves: std::ops::Range<usize>,
    children: Vec<LeafTree>,
}

impl LeafTree {
    fn new(shape: &Shape, first: usize) -> Self {
        let mut end = first + usize::from(shape.as_array().is_some());
        let mut children = Vec::new();
        for element in shape.as_tuple().unwrap_or_default() {
            let child = Self::new(element, end);
            end = child.leaves.end;
            children.push(child);
        }
        Self { leaves: first..end, children }
    }

    fn find(&self, index: &[usize]) -> Option<&Self> {
        index.iter().try_fold(self, |tree, &step| tree.children.get(step))
    }
}
