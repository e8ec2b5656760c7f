//! The thunk that calls a handler or a host computation: on the GPU's stream, or else on copies in host memory.

use std::sync::Arc;

use cpu_runtime::{CpuDevice, CpuExecutable};
use executable::{
    Argument, Buffer, CallSite, CustomCallError, CustomCallRegistry, Executable, ExecuteError, ExecuteOptions, Operand,
    Platform, StreamHandler, TargetMachineOptions,
};
use hlo_ir::ArrayShape;
use runtime_core::{Access, Invalid, Place, require, require_disjoint};

use crate::commands::CommandStream;
use crate::ops::Binder;
use crate::program::{Callee, CustomCall, HostProgram, Program, Slice};
use crate::{Gpu, LoadError};

/// What the custom calls of one program may call, and the one target that they all share.
pub(crate) struct Callees<'a> {
    registry: &'a CustomCallRegistry,
    target: &'a Arc<TargetMachineOptions>,
    host: &'a Arc<CpuDevice>,
    has_native_streams: bool,
    host_programs: Vec<Arc<CpuExecutable>>,
}

impl<'a> Callees<'a> {
    /// # Safety
    /// As for [`CpuExecutable::load`], for each host program.
    pub(crate) unsafe fn load(
        program: &Program,
        target: &'a Arc<TargetMachineOptions>,
        gpu: &'a Gpu,
        registry: &'a CustomCallRegistry,
    ) -> Result<Self, LoadError> {
        let (host, has_native_streams) = (&gpu.host, gpu.device().has_native_streams());
        let mut callees = Self { registry, target, host, has_native_streams, host_programs: Vec::new() };
        let on_host = program.custom_call_targets().filter(|target| !callees.is_on_stream(target));
        let for_cpu = on_host.filter(|target| callees.platform_of(target) == Platform::Cpu);
        if let Err(CustomCallError::Missing { targets, .. }) = registry.check_targets(Platform::Cpu, for_cpu) {
            return Err(LoadError::MissingCustomCalls(CustomCallError::Missing { platform: Platform::Gpu, targets }));
        }
        for (index, HostProgram { program, signature }) in program.host_programs.iter().cloned().enumerate() {
            // SAFETY: the caller vouches for the code.
            let loaded = unsafe { CpuExecutable::load(program, signature, target, host, registry) };
            callees.host_programs.push(loaded.map_err(|error| LoadError::HostProgram { index, error })?.into());
        }
        Ok(callees)
    }

    fn is_on_stream(&self, target: &str) -> bool {
        self.has_native_streams && self.registry.has_stream_handler(target)
    }

    fn platform_of(&self, target: &str) -> Platform {
        if self.registry.check_targets(Platform::Gpu, [target]).is_ok() { Platform::Gpu } else { Platform::Cpu }
    }

    fn host_program(&self, index: usize, call: &CustomCall) -> Result<Arc<CpuExecutable>, Invalid> {
        let program =
            self.host_programs.get(index).ok_or_else(|| Invalid(format!("there is no host program {index}")))?;
        let signature = program.signature();
        for (expected, actual) in [(signature.parameters(), &call.operands), (signature.results(), &call.results)] {
            let sizes_agree =
                expected.iter().map(ArrayShape::size_bytes).eq(actual.iter().map(|array| array.0.size_bytes()));
            require!(sizes_agree, "its arrays differ from those of host program {index} in number or size");
        }
        Ok(Arc::clone(program))
    }
}

pub(crate) struct BoundCustomCall {
    host: Arc<CpuDevice>,
    operands: Vec<(ArrayShape, Place)>,
    results: Vec<Place>,
    function: Function,
}

enum Function {
    OnStream(Box<StreamHandler>),
    OnHost(HostFunction),
}

enum HostFunction {
    Handler {
        handler: Box<executable::CustomCall>,
        /// For each operand, the result that aliases it.
        aliases: Vec<Option<usize>>,
        result_shapes: Vec<ArrayShape>,
    },
    HostProgram(Arc<CpuExecutable>),
}

impl BoundCustomCall {
    pub(crate) fn new(
        name: &str,
        call: &CustomCall,
        binder: &Binder<'_>,
        callees: &Callees<'_>,
    ) -> Result<Self, LoadError> {
        let locate = |invalid: Invalid| invalid.of_thunk(name);
        let bind = |arrays: &[(ArrayShape, Slice)], access| {
            let places = arrays.iter().map(|(shape, slice)| binder.array(*slice, access, shape.size_bytes(), 1));
            places.collect::<Result<Vec<_>, _>>().map_err(locate)
        };
        let (operands, results) = (bind(&call.operands, Access::Read)?, bind(&call.results, Access::Write)?);
        require_disjoint(&[], &call.results.iter().map(|result| result.1).collect::<Vec<_>>()).map_err(locate)?;
        let shapes = |arrays: &[(ArrayShape, Slice)]| arrays.iter().map(|array| array.0.clone()).collect::<Vec<_>>();
        let (operand_shapes, function) = match &call.callee {
            Callee::HostProgram(index) => {
                let program = callees.host_program(*index, call).map_err(locate)?;
                (program.signature().parameters().to_vec(), Function::OnHost(HostFunction::HostProgram(program)))
            }
            Callee::Handler { target, backend_config } => {
                let site = CallSite::new(
                    target,
                    backend_config,
                    shapes(&call.operands),
                    shapes(&call.results),
                    callees.target,
                );
                let (site, refused) =
                    (site.of_instruction(name), |error| LoadError::CustomCall { instruction: name.to_owned(), error });
                let function = if callees.is_on_stream(target) {
                    Function::OnStream(callees.registry.instantiate_on_stream(site).map_err(refused)?.into())
                } else {
                    let handler =
                        callees.registry.instantiate(callees.platform_of(target), site).map_err(refused)?.into();
                    let aliases = call.operands.iter().map(|operand| aliasing_result(call, operand)).collect();
                    Function::OnHost(HostFunction::Handler { handler, aliases, result_shapes: shapes(&call.results) })
                };
                (shapes(&call.operands), function)
            }
        };
        let operands = operand_shapes.into_iter().zip(operands).collect();
        Ok(Self { host: Arc::clone(callees.host), operands, results, function })
    }

    /// # Safety
    /// The bases of `commands` are those of this call's program.
    pub(crate) unsafe fn run(
        &self,
        name: &str,
        commands: &mut CommandStream<'_>,
        options: &ExecuteOptions,
    ) -> Result<(), ExecuteError> {
        let on_device = |error: crate::device::DeviceError| ExecuteError::from(error.at(name));
        let function = match &self.function {
            Function::OnHost(function) => function,
            Function::OnStream(handler) => {
                let operands: Vec<_> = self.operands.iter().map(|operand| commands.bases.address(operand.1)).collect();
                let results: Vec<_> = self.results.iter().map(|&place| commands.bases.address(place)).collect();
                let mut outcome = Ok(());
                commands
                    .stream
                    .lend(&mut |stream| outcome = handler.enqueue(&operands, &results, stream))
                    .map_err(on_device)?;
                return outcome.map_err(|error| ExecuteError::CustomCall { instruction: name.to_owned(), error });
            }
        };
        // A call without operands must still come after the work before it.
        commands.stream.synchronize().map_err(on_device)?;
        let mut operands = Vec::with_capacity(self.operands.len());
        for (shape, place) in &self.operands {
            let operand = operands.push_mut(self.host.allocate_buffer(shape)?);
            // SAFETY: the place was bound for this size.
            unsafe { commands.download(*place, operand.as_bytes_mut()) }.map_err(on_device)?;
        }
        for (result, place) in self.call(function, name, operands, options)?.iter().zip(&self.results) {
            // SAFETY: the place was bound for this size.
            unsafe { commands.upload(result.as_bytes(), *place) }.map_err(on_device)?;
        }
        Ok(())
    }

    fn call(
        &self,
        function: &HostFunction,
        name: &str,
        operands: Vec<Buffer>,
        options: &ExecuteOptions,
    ) -> Result<Vec<Buffer>, ExecuteError> {
        let (handler, aliases, result_shapes) = match function {
            HostFunction::HostProgram(program) => {
                // A tracer sees the whole host program as this one thunk.
                let options = options.clone().without_tracer();
                return program.execute(operands.into_iter().map(Argument::Donated).collect(), &options);
            }
            HostFunction::Handler { handler, aliases, result_shapes } => (handler, aliases, result_shapes),
        };
        let mut results =
            result_shapes.iter().map(|shape| self.host.allocate_buffer(shape)).collect::<Result<Vec<_>, _>>()?;
        let passed = operands.iter().zip(aliases).map(|(operand, alias)| match *alias {
            Some(result) => {
                results[result].as_bytes_mut().copy_from_slice(operand.as_bytes());
                Operand::InResult(result)
            }
            None => Operand::Bytes(operand.as_bytes()),
        });
        let passed: Vec<_> = passed.collect();
        let called = handler.execute(passed, results.iter_mut().map(Buffer::as_bytes_mut));
        called.map_err(|error| ExecuteError::CustomCall { instruction: name.to_owned(), error })?;
        Ok(results)
    }
}

fn aliasing_result(call: &CustomCall, (shape, slice): &(ArrayShape, Slice)) -> Option<usize> {
    let size_bytes = shape.size_bytes();
    call.results.iter().position(|result| size_bytes > 0 && result.1 == *slice && result.0.size_bytes() == size_bytes)
}
