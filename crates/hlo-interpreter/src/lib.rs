//! The plain reference evaluator of HLO: the oracle of the tests, and the constant folder.
//!
//! Every op rounds its result once, from `f64` or better. This crate shares no math with the code generator, and
//! never depends on LLVM or on the passes.

#![forbid(unsafe_code)]

mod array;
mod collective;
mod complex;
mod custom_call;
mod evaluator;
mod fft;
mod indexing;
mod linear;
mod movement;
mod number;
mod random;
mod reduction;
mod scalar;
mod scan;

use executable::{
    Argument, Buffer, CustomCallError, CustomCallRegistry, Executable, ExecuteError, ExecuteOptions, Signature,
    SignatureError,
};
use hlo_ir::{ArrayShape, Computation, DeviceError, Literal, Module, Op, Shape, VerifyError};
use smallvec::SmallVec;

use crate::array::{Array, Value};
use crate::collective::Device;
use crate::custom_call::Handlers;
use crate::evaluator::Evaluator;

type Result<T, E = ExecuteError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    #[error(transparent)]
    Verify(#[from] VerifyError),
    #[error(transparent)]
    Devices(#[from] DeviceError),
    #[error(transparent)]
    Signature(#[from] SignatureError),
    #[error(transparent)]
    CustomCall(#[from] CustomCallError),
    #[error("the module leaves out the values of a constant")]
    ElidedConstant,
}

/// A module that runs by evaluating one instruction after another, on the calling thread.
pub struct Interpreter {
    module: Module,
    signature: Signature,
    handlers: Handlers,
}

impl Interpreter {
    /// Verifies the module, and instantiates its custom calls with their handlers for the CPU.
    pub fn new(module: Module, registry: &CustomCallRegistry) -> Result<Self, LoadError> {
        hlo_ir::verify(&module)?;
        hlo_ir::check_devices(&module)?;
        if hlo_ir::has_elided_constants(&module) {
            return Err(LoadError::ElidedConstant);
        }
        Ok(Self { signature: Signature::of_module(&module)?, handlers: Handlers::new(&module, registry)?, module })
    }
}

impl executable::Sealed for Interpreter {}

impl Executable for Interpreter {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    /// Nothing is set aside: each value is allocated when it is computed.
    fn temp_bytes(&self) -> usize {
        0
    }

    fn execute(&self, arguments: Vec<Argument<'_>>, options: &ExecuteOptions) -> Result<Vec<Buffer>> {
        self.signature.check_arguments(arguments.iter().map(Argument::shape))?;
        let mut leaves =
            arguments.into_iter().enumerate().map(|(parameter, mut argument)| match argument.take_donated() {
                Some(buffer) => Ok(Array::from(buffer)),
                None => Ok(argument.host_buffer(parameter)?.try_clone()?.into()),
            });
        let entry = self.module.entry();
        let arguments = entry.parameters().iter().map(|&id| Value::from_leaves(&entry[id].shape, &mut leaves));
        let mut evaluator = Evaluator::new(self.module.computations(), Some(&self.handlers));
        let communicator = options.communicator(&self.signature)?;
        evaluator.device = Some(Device { config: self.module.config(), communicator });
        evaluator.rng_state = options.initial_rng_state(communicator);
        evaluator.observer = options.observer();
        evaluator.stop = options.stop_flag();
        let result = evaluator.call(self.module.entry_id(), arguments.collect::<Result<_>>()?)?;
        result.into_leaves().into_iter().map(|leaf| Ok(Array::unshared(leaf)?.into_buffer())).collect()
    }
}

/// The value of a valid instruction with constant operands, which a `bitcast` takes to be row-major.
///
/// Returns `None` if memory runs out, or if the op is or calls a loop, a custom call, a random draw or an elided constant.
pub fn fold(op: &Op, operands: &[&Literal], shape: &ArrayShape, computations: &[Computation]) -> Option<Literal> {
    if let ([first, ..], Some(function)) = (operands, scalar::Function::of(op))
        && shape.element_count() == 1
    {
        let inputs: SmallVec<[_; 3]> = operands.iter().map(|operand| array::read_bits(operand.bytes())).collect();
        let bits = function.apply(first.shape().element_type(), shape.element_type(), &inputs);
        return Literal::from_bytes(shape, bits.to_le_bytes()[..shape.size_bytes()].to_vec());
    }
    let values = operands.iter().map(|&operand| Array::from_literal(operand).map(Value::from));
    let values = values.collect::<Result<_>>().ok()?;
    let result = Evaluator::new(computations, None).evaluate(op, values, &Shape::Array(shape.clone())).ok()?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(shape.size_bytes()).ok()?;
    bytes.extend_from_slice(result.array().bytes());
    Literal::from_bytes(shape, bytes)
}
