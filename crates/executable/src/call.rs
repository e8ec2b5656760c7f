//! One custom call: what its handler sees, and how a runtime invokes it.

use std::sync::Arc;

use bytemuck::checked::{self, CheckedCastError};
use hlo_ir::{ArrayShape, ElementType};
use smallvec::SmallVec;

use crate::buffer::{check_size, check_type};
use crate::registry::catch_handler_panic;
use crate::{Attributes, Buffer, BufferError, CustomCallError, NativeType, TargetMachineOptions};

/// Any error, or a message: `Err("the matrix is not square".into())`.
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) type ExecuteFn = dyn Fn(&mut Call<'_>) -> Result<(), HandlerError> + Send + Sync;

/// What is known of a custom call at load.
///
/// Shapes have their logical dimensions. The bytes are in the layout that the call constrained, else row-major.
#[derive(Clone, Debug)]
pub struct CallSite {
    target: String,
    attributes: Attributes,
    operands: Vec<ArrayShape>,
    results: Vec<ArrayShape>,
    target_machine: Arc<TargetMachineOptions>,
    instruction: String,
}

impl CallSite {
    #[doc(hidden)]
    pub fn new(
        target: &str,
        attributes: &Attributes,
        operands: Vec<ArrayShape>,
        results: Vec<ArrayShape>,
        target_machine: &Arc<TargetMachineOptions>,
    ) -> Self {
        let (attributes, target_machine) = (attributes.clone(), Arc::clone(target_machine));
        Self { target: target.to_owned(), attributes, operands, results, target_machine, instruction: String::new() }
    }

    #[doc(hidden)]
    pub fn of_instruction(self, name: &str) -> Self {
        Self { instruction: name.to_owned(), ..self }
    }

    /// The same call as another handler would be given it.
    #[doc(hidden)]
    pub fn restated(&self, attributes: Attributes, operands: Vec<ArrayShape>, results: Vec<ArrayShape>) -> Self {
        Self { attributes, operands, results, ..self.clone() }
    }

    /// The name of the call's instruction.
    #[doc(hidden)]
    pub fn instruction(&self) -> &str {
        &self.instruction
    }

    /// The name that the handler is registered under.
    pub fn target(&self) -> &str {
        &self.target
    }

    /// The call's `backend_config`.
    pub fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    /// The operands' arrays, with tuples flattened.
    pub fn operands(&self) -> &[ArrayShape] {
        &self.operands
    }

    /// The results' arrays, with tuples flattened.
    pub fn results(&self) -> &[ArrayShape] {
        &self.results
    }

    /// The host that the executable was compiled for. All of its calls share this one value.
    pub fn target_machine(&self) -> &TargetMachineOptions {
        &self.target_machine
    }
}

/// How a runtime passes an operand.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Operand<'a> {
    /// The operand has memory of its own.
    Bytes(&'a [u8]),
    /// The result at this position aliases the operand, and starts with its contents.
    InResult(usize),
}

/// Why a handler cannot have an operand or a result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the fields")]
pub enum CallError {
    /// The call has fewer operands.
    #[error("there is no operand {0}")]
    NoOperand(usize),
    /// The call has fewer results.
    #[error("there is no result {0}")]
    NoResult(usize),
    /// Each result can be taken once.
    #[error("result {0} was already taken")]
    ResultTaken(usize),
    /// The operand lives in a result.
    #[error("operand {operand} is aliased by result {result}, and is only visible there")]
    Aliased { operand: usize, result: usize },
    /// The operand has another type.
    #[error("operand {0}: {1}")]
    Operand(usize, BufferError),
    /// The result has another type or size.
    #[error("result {0}: {1}")]
    Result(usize, BufferError),
    /// The executable does not match its own description of the call.
    #[error("the operands and results differ from the call's in number, size or alignment")]
    Mismatch,
}

/// Runs the tasks below a count, in any order and on any threads, and returns when all have finished.
type RunTasks<'a> = dyn Fn(usize, &(dyn Fn(usize) + Sync)) + Sync + 'a;

/// The threads that a runtime lends to a call. The default is the calling thread alone. Public only for the built-in
/// handlers.
#[doc(hidden)]
#[derive(Clone, Copy, Default)]
pub struct Workers<'a>(Option<&'a RunTasks<'a>>);

impl<'a> Workers<'a> {
    /// Workers whose tasks `run` carries out.
    pub fn new(run: &'a RunTasks<'a>) -> Self {
        Self(Some(run))
    }

    /// Runs the tasks `0..count`, which must not wait for each other.
    pub fn run(self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        match self.0 {
            Some(run) if count > 1 => run(count, task),
            _ => (0..count).for_each(task),
        }
    }
}

/// One execution of a custom call.
///
/// Each result can be taken once, and may then be held together with the other results and the operands. Its contents
/// are unspecified unless it aliases an operand.
pub struct Call<'a> {
    site: &'a CallSite,
    operands: SmallVec<[Operand<'a>; 8]>,
    results: SmallVec<[Option<&'a mut [u8]>; 8]>,
    workers: Workers<'a>,
}

impl<'a> Call<'a> {
    #[doc(hidden)]
    pub fn workers(&self) -> Workers<'a> {
        self.workers
    }

    /// The call's attributes and shapes.
    pub fn site(&self) -> &'a CallSite {
        self.site
    }

    /// Fails for an operand that a result aliases: see [`result_from_operand`](Self::result_from_operand).
    pub fn operand_bytes(&self, operand: usize) -> Result<&'a [u8], CallError> {
        match *self.operands.get(operand).ok_or(CallError::NoOperand(operand))? {
            Operand::Bytes(bytes) => Ok(bytes),
            Operand::InResult(result) => Err(CallError::Aliased { operand, result }),
        }
    }

    /// The addresses of the operands and then of the results, for a handler in another language. This takes every
    /// result. An operand that a result aliases has that result's address.
    #[doc(hidden)]
    pub fn addresses(&mut self) -> Result<Vec<*mut u8>, CallError> {
        let mut addresses = vec![std::ptr::null_mut(); self.operands.len()];
        for result in 0..self.results.len() {
            addresses.push(self.result_bytes(result)?.as_mut_ptr());
        }
        for (position, operand) in self.operands.iter().enumerate() {
            addresses[position] = match *operand {
                Operand::Bytes(bytes) => bytes.as_ptr().cast_mut(),
                Operand::InResult(result) => addresses[self.operands.len() + result],
            };
        }
        Ok(addresses)
    }

    /// Fails for an operand that a result aliases: see [`result_from_operand`](Self::result_from_operand).
    pub fn operand<T: NativeType>(&self, operand: usize) -> Result<&'a [T], CallError> {
        let bytes = self.operand_bytes(operand)?;
        check_type::<T>(&self.site.operands[operand]).map_err(|error| CallError::Operand(operand, error))?;
        match checked::try_cast_slice(bytes) {
            _ if bytes.is_empty() => Ok(&[]),
            Ok(elements) => Ok(elements),
            Err(CheckedCastError::PodCastError(_)) => Err(CallError::Mismatch),
            Err(CheckedCastError::InvalidBitPattern) => Err(CallError::Operand(
                operand,
                BufferError::InvalidPred { shape: self.site.operands[operand].clone() },
            )),
        }
    }

    /// Takes a result of any type, to be written.
    pub fn result_bytes(&mut self, result: usize) -> Result<&'a mut [u8], CallError> {
        self.results.get_mut(result).ok_or(CallError::NoResult(result))?.take().ok_or(CallError::ResultTaken(result))
    }

    /// Takes a result whose elements are of type `T`, to be written.
    pub fn result<T: NativeType>(&mut self, result: usize) -> Result<&'a mut [T], CallError> {
        let bytes = self.result_bytes(result)?;
        check_type::<T>(&self.site.results[result]).map_err(|error| CallError::Result(result, error))?;
        if bytes.is_empty() {
            return Ok(&mut []);
        }
        if T::ELEMENT_TYPE == ElementType::Pred {
            // The memory holds whatever an earlier thunk left there, which need not be valid as `bool`.
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        checked::try_cast_slice_mut(bytes).map_err(|_| CallError::Mismatch)
    }

    /// Takes `result` holding the contents of `operand`, which are copied unless the two are aliased.
    pub fn result_from_operand<T: NativeType>(
        &mut self,
        result: usize,
        operand: usize,
    ) -> Result<&'a mut [T], CallError> {
        let elements = self.result::<T>(result)?;
        if !matches!(self.operands.get(operand), Some(&Operand::InResult(alias)) if alias == result) {
            let contents = self.operand::<T>(operand)?;
            check_size(&self.site.results[result], size_of_val(contents))
                .map_err(|error| CallError::Result(result, error))?;
            elements.copy_from_slice(contents);
        }
        Ok(elements)
    }

    fn matches_site(&self) -> bool {
        let result_bytes = |result: usize| Some(self.results.get(result)?.as_ref()?.len());
        let operands = self.operands.iter().map(|operand| match *operand {
            Operand::Bytes(bytes) => Some(bytes.len()),
            Operand::InResult(result) => result_bytes(result),
        });
        let size = |shape: &ArrayShape| Some(shape.size_bytes());
        operands.eq(self.site.operands.iter().map(size))
            && (0..self.results.len()).map(result_bytes).eq(self.site.results.iter().map(size))
    }
}

/// A handler instantiated for one call.
pub struct CustomCall {
    site: CallSite,
    execute: Box<ExecuteFn>,
}

impl CustomCall {
    pub(crate) fn new(site: CallSite, execute: Box<ExecuteFn>) -> Self {
        Self { site, execute }
    }

    /// Runs the handler, and turns its panic into an error.
    pub fn execute<'a>(
        &'a self,
        operands: impl IntoIterator<Item = Operand<'a>>,
        results: impl IntoIterator<Item = &'a mut [u8]>,
    ) -> Result<(), CustomCallError> {
        self.execute_with_workers(operands, results, Workers::default())
    }

    /// Like [`execute`](Self::execute), and lends threads to the handler.
    #[doc(hidden)]
    pub fn execute_with_workers<'a>(
        &'a self,
        operands: impl IntoIterator<Item = Operand<'a>>,
        results: impl IntoIterator<Item = &'a mut [u8]>,
        workers: Workers<'a>,
    ) -> Result<(), CustomCallError> {
        let (operands, results) = (operands.into_iter().collect(), results.into_iter().map(Some).collect());
        let mut call = Call { site: &self.site, operands, results, workers };
        if !call.matches_site() {
            return Err(self.failed(CallError::Mismatch));
        }
        catch_handler_panic(&self.site.target, || (self.execute)(&mut call))?.map_err(|error| self.failed(error))
    }

    /// Runs the call into new buffers. Each of `aliases` is a result and the operand that it starts as a copy of.
    pub fn execute_on_buffers(
        &self,
        operands: &[&Buffer],
        aliases: &[(usize, usize)],
    ) -> Result<Vec<Buffer>, CustomCallError> {
        let results: Result<Vec<_>, _> = self.site.results.iter().cloned().map(Buffer::zeroed).collect();
        let mut results = results.map_err(|error| self.failed(error))?;
        let mut passed: Vec<_> = operands.iter().map(|operand| Operand::Bytes(operand.as_bytes())).collect();
        for &(result, operand) in aliases {
            match (results.get_mut(result), operands.get(operand)) {
                (Some(to), Some(from)) if to.as_bytes().len() == from.as_bytes().len() => {
                    to.as_bytes_mut().copy_from_slice(from.as_bytes());
                    passed[operand] = Operand::InResult(result);
                }
                _ => return Err(self.failed(CallError::Mismatch)),
            }
        }
        self.execute(passed, results.iter_mut().map(Buffer::as_bytes_mut))?;
        Ok(results)
    }

    fn failed(&self, error: impl Into<HandlerError>) -> CustomCallError {
        CustomCallError::Failed { target: self.site.target.clone(), error: error.into() }
    }
}
