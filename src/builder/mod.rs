//! Modules made from Rust. This needs no LLVM.
//!
//! A [`Builder`] makes parameters and constants, and has the ops that take several arrays or a closure. The other ops
//! are methods and operators of [`Value`]. Each has the meaning that
//! [XLA gives it](https://openxla.org/xla/operation_semantics), and infers its shape.
//!
//! ```
//! use helio::ElementType::F32;
//! use helio::builder::Builder;
//!
//! let b = Builder::new("dense");
//! let x = b.parameter("x", F32, &[8, 3]);
//! let (weights, bias) = (b.parameter("weights", F32, &[3, 5]), b.parameter("bias", F32, &[5]));
//! let module = b.build((x.matmul(weights) + bias).max(0.0))?;
//! assert_eq!(module.signature().results()[0].to_string(), "f32[8,5]");
//! # Ok::<(), helio::Error>(())
//! ```
//!
//! # Errors
//!
//! No op panics or returns a `Result`. The builder keeps its first error and ignores the ops that follow, and
//! [`Builder::build`] returns that error with the line that caused it.
//!
//! ```
//! # use helio::{ElementType::F32, builder::Builder};
//! let b = Builder::new("mismatch");
//! let x = b.parameter("x", F32, &[2, 3]);
//! let (product, line) = (x.matmul(x), line!());
//! let error = b.build(product.tanh()).unwrap_err();
//! assert_eq!(error.location().unwrap().line(), line);
//! assert!(error.to_string().ends_with("dot(f32[2,3], f32[2,3]): contracting sizes differ, [3] vs [2]"));
//! ```
//!
//! # Closures
//!
//! A closure runs once, at once, and its ops become a computation. That of a loop, a branch or a call may use any value
//! from outside. A combiner or a comparator may use only its arguments and scalar constants.
//!
//! ```
//! # use helio::{ElementType::{F32, S32}, builder::Builder};
//! let b = Builder::new("power");
//! let x = b.parameter("x", F32, &[4, 4]);
//! let [_, power] = b.while_loop([b.scalar(S32, 1), x], |[i, _]| i.lt(10), |[i, power]| [i + 1, power.matmul(x)]);
//! b.build(power)?;
//! # Ok::<(), helio::Error>(())
//! ```

/// Defines methods that each set one field of the attributes that `Self` wraps, in `.0`.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($argument:ident: $type:ty) => $field:ident;)*) => {
        $($(#[$doc])*
        pub fn $name(mut self, $argument: $type) -> Self {
            let attributes = &mut self.0;
            attributes.$field = $argument.into();
            self
        })*
    };
}

mod collective;
mod control;
mod custom_call;
mod elementwise;
mod handle;
mod indexing;
mod layers;
mod linear;
mod movement;
mod operand;
mod random;
mod reduction;
mod sharding;
mod value;
mod window;

use std::cell::{Cell, RefCell};
use std::panic::Location;
use std::{fmt, ptr};

use hlo_ir::sharding::Mesh;
use hlo_ir::{Alias, Closure, Literal, ModuleBuilder, ModuleConfig, Op, Shape, ShapeError, ValueId};

pub use self::custom_call::CustomCall;
use self::handle::BuilderId;
pub use self::handle::ValueHandle;
pub use self::indexing::{Gather, Scatter};
pub use self::linear::{Convolution, Dot, TriangularSolve};
pub use self::operand::{Number, Operand};
pub use self::value::{Value, Values};
pub use self::window::Window;
use crate::{ArrayShape, Buffer, ElementType, Error, Module};

const FOREIGN_VALUE: &str = "a value belongs to another builder";

/// A mistake in the caller's use of a builder.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{location}: {cause}")]
pub(crate) struct BuildError {
    pub(crate) location: &'static Location<'static>,
    cause: ShapeError,
}

/// A module under construction. See [the module's documentation](self).
pub struct Builder {
    id: BuilderId,
    config: ModuleConfig,
    mesh: Mesh,
    /// The module so far, or the first error.
    state: RefCell<Result<ModuleBuilder, BuildError>>,
    donations: RefCell<Vec<Donation>>,
    channel_count: Cell<u64>,
}

struct Donation {
    parameter: usize,
    result: ValueId,
    location: &'static Location<'static>,
}

impl Builder {
    /// Starts a module for one device.
    pub fn new(name: &str) -> Self {
        let state = RefCell::new(Ok(ModuleBuilder::default()));
        Self {
            id: BuilderId::unique(),
            config: ModuleConfig::named(name),
            mesh: Mesh::default(),
            state,
            donations: RefCell::default(),
            channel_count: Cell::new(0),
        }
    }

    /// Makes the module run on `replicas * partitions` devices at once.
    pub fn with_devices(mut self, replicas: usize, partitions: usize) -> Self {
        (self.config.replica_count, self.config.num_partitions) = (replicas, partitions);
        self
    }

    /// Adds the next parameter. Its name shows in the [signature](crate::Signature) and in the module's text.
    #[track_caller]
    pub fn parameter(&self, name: &str, element_type: ElementType, dims: &[usize]) -> Value<'_> {
        self.value(self.step(|ir| ir.parameter(name, Shape::array(element_type, dims))))
    }

    /// Copies an array into the module. Weights are better passed as parameters, which a compilation need not read.
    #[track_caller]
    pub fn constant(&self, array: &Buffer) -> Value<'_> {
        let literal = Literal::from_bytes(array.shape(), array.as_bytes().to_vec());
        self.add(Op::Constant(literal.expect("a buffer has the size of its shape").into()), &[], None)
    }

    /// A constant of rank 0. A float type rounds the number; an integer type must hold it exactly.
    #[track_caller]
    pub fn scalar(&self, element_type: ElementType, number: impl Number) -> Value<'_> {
        match number.to_literal(element_type) {
            Some(literal) => self.add(Op::Constant(literal.into()), &[], None),
            None => self.fail(format!("{element_type} cannot hold {number}")),
        }
    }

    /// An array whose elements are their own positions along `dimension`.
    #[track_caller]
    pub fn iota(&self, element_type: ElementType, dims: &[usize], dimension: usize) -> Value<'_> {
        self.add(Op::Iota { dimension }, &[], Some(Shape::array(element_type, dims)))
    }

    /// Lets `result`, which must be passed to [`build`](Self::build), take over the memory of `parameter` whenever the
    /// argument is [donated](crate::Argument::Donated). That is how state is updated in place.
    #[track_caller]
    pub fn donate(&self, parameter: Value<'_>, result: Value<'_>) {
        let (from, to, location) = (parameter.array(), result.array(), Location::caller());
        self.step(|ir| {
            let (parameter, result) = (self.id(parameter)?, self.id(result)?);
            let (Op::Parameter { number }, true) = (&ir.instruction(parameter)?.op, ir.is_in_entry(parameter)) else {
                return Err(ShapeError::Invalid("only a parameter of the module can be donated".into()));
            };
            if from.size_bytes() != to.size_bytes() {
                return Err(ShapeError::Invalid(format!("{from} cannot be donated to {to}, whose size differs")));
            }
            self.donations.borrow_mut().push(Donation { parameter: *number, result, location });
            Ok(())
        });
    }

    /// The module that computes `results`, or the builder's first error. The builder can go on afterwards.
    #[track_caller]
    pub fn build<'b>(&'b self, results: impl Values<'b>) -> Result<Module, Error> {
        let location = Location::caller();
        let here = |cause| Error::invalid(BuildError { location, cause });
        let ir = self.state.borrow().clone().map_err(Error::invalid)?;
        let results = self.ids(&results.into_vec()).map_err(here)?;
        let mut config = self.config.clone();
        for &Donation { parameter, result, location } in self.donations.borrow().iter() {
            let Some(position) = results.iter().position(|&id| id == result) else {
                let cause = ShapeError::Invalid("the value donated to is not among the module's results".into());
                return Err(Error::invalid(BuildError { location, cause }));
            };
            let output = (results.len() > 1).then_some(position).into_iter().collect();
            config.aliases.push(Alias { output, parameter, parameter_index: Default::default(), must_alias: false });
        }
        let module = ir.into_module(config, &results).map_err(here)?;
        Module::verified(module).map_err(|error| here(ShapeError::Invalid(error.to_string())))
    }

    /// Like [`build`](Self::build), and gives each result a name, which the [signature](crate::Signature) shows.
    #[track_caller]
    pub fn build_named<'b>(&'b self, results: &[(&str, Value<'b>)]) -> Result<Module, Error> {
        let mut module = self.build(results.iter().map(|result| result.1).collect::<Vec<_>>())?.into_ir();
        module.config_mut().result_names = results.iter().map(|result| Some(result.0.to_owned())).collect();
        Module::verified(module)
    }

    /// Runs `work` unless there has been an error, and keeps its own. Only functions with `#[track_caller]` lie
    /// between the user and here: a closure on the way would take the blame.
    #[track_caller]
    fn step<T>(&self, work: impl FnOnce(&mut ModuleBuilder) -> Result<T, ShapeError>) -> Option<T> {
        let (location, mut state) = (Location::caller(), self.state.borrow_mut());
        let ir = state.as_mut().ok()?;
        ir.locate(location.file(), location.line());
        work(ir).map_err(|cause| *state = Err(BuildError { location, cause })).ok()
    }

    fn value(&self, id: Option<ValueId>) -> Value<'_> {
        Value { builder: self, id }
    }

    fn id(&self, value: Value<'_>) -> Result<ValueId, ShapeError> {
        let id = value.id.filter(|_| ptr::eq(self, value.builder));
        id.ok_or_else(|| ShapeError::Invalid(FOREIGN_VALUE.into()))
    }

    fn ids(&self, values: &[Value<'_>]) -> Result<Vec<ValueId>, ShapeError> {
        values.iter().map(|&value| self.id(value)).collect()
    }

    #[track_caller]
    fn add(&self, op: Op, operands: &[Value<'_>], declared: Option<Shape>) -> Value<'_> {
        self.value(self.step(|ir| ir.add(op, &self.ids(operands)?, declared)))
    }

    #[track_caller]
    fn fail(&self, message: String) -> Value<'_> {
        self.value(self.step(|_| Err(ShapeError::Invalid(message))))
    }

    /// Runs `body` inside a new computation with these parameters, and also says how many values it returned.
    #[track_caller]
    fn trace<'b>(
        &'b self,
        parameters: Vec<Shape>,
        body: impl FnOnce(Vec<Value<'b>>) -> Vec<Value<'b>>,
    ) -> (Option<Closure>, usize) {
        let count = parameters.len();
        let ids = self.step(|ir| ir.open(parameters));
        let results = body((0..count).map(|number| self.value(ids.as_ref().map(|ids| ids[number]))).collect());
        (self.step(|ir| ir.close(&self.ids(&results)?)), results.len())
    }

    /// The shapes of `values`, or stand-ins after an error.
    #[track_caller]
    fn shapes(&self, values: &[Value<'_>]) -> Vec<Shape> {
        let shape = |ir: &ModuleBuilder, value| Ok(ir.instruction(self.id(value)?)?.shape.clone());
        let shapes = self.step(|ir| values.iter().map(|&value| shape(ir, value)).collect());
        shapes.unwrap_or_else(|| vec![ArrayShape::scalar(ElementType::F32).into(); values.len()])
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Builder").field(&self.config.name).finish()
    }
}
