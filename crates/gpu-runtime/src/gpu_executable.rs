//! A loaded program. Each execution borrows its memory and a stream from the GPU.

use std::sync::Arc;
use std::{fmt, mem};

use executable::{
    Argument, ArgumentError, Buffer, CustomCallRegistry, DeviceBuffer, Executable, ExecuteError, ExecuteOptions,
    Signature, TargetMachineOptions,
};
use runtime_core::{BoundThunk, Lifetime, Place, all_operations, all_thunks, bind_thunks, run_thunks};

use crate::commands::{Bases, Command, CommandStream};
use crate::custom_call::Callees;
use crate::device::{Blas, DeviceError, Stream};
use crate::memory::{Constant, GpuArray, Memory};
use crate::modules::Modules;
use crate::ops::{self, Binder, BoundOp};
use crate::program::{GpuOp, Program, ThunkKind};
use crate::runner::GpuRunner;
use crate::streams::PooledStream;
use crate::tracing::Tracing;
use crate::{Gpu, LoadError, batching};

/// A program that is ready to run on one GPU.
pub struct GpuExecutable {
    signature: Signature,
    /// The host. Every custom call shares it.
    target: Arc<TargetMachineOptions>,
    /// The thunks one by one, for an execution that is observed or traced.
    thunks: Box<[BoundThunk<BoundOp>]>,
    /// The same thunks with their commands in batches, for any other execution.
    batched_thunks: Box<[BoundThunk<BoundOp>]>,
    graph_commands: Vec<Arc<[Command]>>,
    kernel_arguments: Box<[Place]>,
    blas: Blas,
    has_collectives: bool,
    temp_bytes: usize,
    constants: Vec<Arc<Constant>>,
    modules: Arc<Modules>,
    gpu: Arc<Gpu>,
}

/// An argument in the memory of the GPU.
enum Input<'a> {
    Borrowed(&'a Memory),
    /// It was donated, but a clone still refers to it.
    Shared(Arc<GpuArray>),
    Owned(Memory),
    /// It has become the result that aliases it.
    Taken,
}

impl Input<'_> {
    fn memory(&self) -> Option<&Memory> {
        match self {
            Self::Borrowed(memory) => Some(memory),
            Self::Shared(array) => Some(&array.memory),
            Self::Owned(memory) => Some(memory),
            Self::Taken => None,
        }
    }
}

impl GpuExecutable {
    /// Loads the program's PTX, validates its thunks, instantiates its custom calls, uploads its constants and starts
    /// cuBLAS if the program needs it.
    ///
    /// # Safety
    /// The program's code is to be trusted like a shared library. Each kernel must stay within the slices that it is
    /// launched with, and each host program must be fit for `CpuExecutable::load`.
    pub unsafe fn load(
        program: Program,
        signature: Signature,
        target: Arc<TargetMachineOptions>,
        gpu: &Arc<Gpu>,
        registry: &CustomCallRegistry,
    ) -> Result<Self, LoadError> {
        let properties = gpu.device().properties();
        let (needed, actual) = (program.compute_capability, properties.compute_capability);
        if actual < needed {
            return Err(LoadError::OldDevice { needed, device: properties.name.clone(), actual });
        }
        // SAFETY: the caller vouches for the host programs.
        let callees = unsafe { Callees::load(&program, &target, gpu, registry) }?;
        let modules = Modules::load(gpu, &program)?;
        let mut binder = Binder::new(&signature, &program.constants, program.temp_bytes, &modules.kernels);
        let thunks =
            bind_thunks(&program.thunks, &mut binder, |name, op, binder| ops::bind(name, op, binder, &callees))?;
        let (batched_thunks, graph_commands) = batching::batch(&thunks);
        let has_gemm = all_operations(&program.thunks).any(|(_, op)| matches!(op, GpuOp::Gemm(_)));
        let blas = if has_gemm { Blas::Needed } else { Blas::Unneeded };
        // A missing cuBLAS is reported now, and the first execution finds a stream ready.
        gpu.streams.give_back(gpu.streams.take(gpu.device(), blas)?);
        Ok(Self {
            thunks,
            batched_thunks,
            graph_commands,
            kernel_arguments: binder.into_kernel_arguments(),
            blas,
            has_collectives: all_thunks(&program.thunks).any(|thunk| matches!(thunk.kind, ThunkKind::Collective(_))),
            temp_bytes: program.temp_bytes,
            constants: program.constants.iter().map(|constant| gpu.constant(constant)).collect::<Result<_, _>>()?,
            modules: Arc::new(modules),
            gpu: Arc::clone(gpu),
            signature,
            target,
        })
    }

    /// Runs the program, and hands its results and its idle stream to `finish`.
    fn execute_then<T>(
        &self,
        arguments: Vec<Argument<'_>>,
        options: &ExecuteOptions,
        finish: impl FnOnce(Vec<Memory>, &mut dyn Stream) -> Result<T, DeviceError>,
    ) -> Result<T, ExecuteError> {
        self.signature.check_arguments(arguments.iter().map(Argument::shape))?;
        // The memory is declared before the stream, so after a failure the stream is dropped first. That waits for the
        // work that uses the memory.
        let (mut inputs, mut results) = (Vec::new(), Vec::new());
        let temp = self.gpu.allocate(self.temp_bytes, Lifetime::Execution)?;
        let mut own = self.gpu.streams.take(self.gpu.device(), self.blas)?;
        for (parameter, argument) in arguments.into_iter().enumerate() {
            inputs.push(self.input(parameter, argument, &mut *own.stream)?);
        }
        self.allocate_results(&mut inputs, &mut results, &mut *own.stream)?;
        self.run(&mut own, &inputs, &results, &temp, options)?;
        let outcome = finish(results, &mut *own.stream)?;
        self.gpu.streams.give_back(own);
        Ok(outcome)
    }

    fn input<'a>(
        &self,
        parameter: usize,
        argument: Argument<'a>,
        stream: &mut dyn Stream,
    ) -> Result<Input<'a>, ExecuteError> {
        let input = match argument {
            Argument::BorrowedResident(buffer) => {
                buffer.as_device_array().map(|array: &GpuArray| Input::Borrowed(&array.memory))
            }
            Argument::DonatedResident(buffer) => buffer
                .into_device_array::<GpuArray>()
                .map(|array| Arc::try_unwrap(array).map_or_else(Input::Shared, |array| Input::Owned(array.memory))),
            on_host => Some(Input::Owned(self.gpu.upload_on(stream, on_host.host_buffer(parameter)?.as_bytes())?)),
        };
        let input = input.filter(|input| input.memory().is_some_and(|memory| memory.is_on(&self.gpu)));
        Ok(input.ok_or(ArgumentError::WrongDevice { parameter })?)
    }

    fn allocate_results(
        &self,
        inputs: &mut [Input<'_>],
        results: &mut Vec<Memory>,
        stream: &mut dyn Stream,
    ) -> Result<(), DeviceError> {
        for (index, shape) in self.signature.results().iter().enumerate() {
            let mut aliased = self.signature.aliased_parameter(index).map(|parameter| &mut inputs[parameter]);
            if let Some(input @ Input::Owned(_)) = &mut aliased
                && let Input::Owned(memory) = mem::replace(*input, Input::Taken)
            {
                results.push(memory);
                continue;
            }
            let result = results.push_mut(self.gpu.allocate(shape.size_bytes(), Lifetime::Unbounded)?);
            if let Some(contents) = aliased.as_deref().and_then(Input::memory).filter(|memory| memory.size_bytes > 0) {
                // SAFETY: a signature aliases only arrays of one size, and both outlive the stream's work.
                unsafe { stream.copy(contents.address, result.address, contents.size_bytes) }?;
            }
        }
        Ok(())
    }

    fn run(
        &self,
        pooled: &mut PooledStream,
        inputs: &[Input<'_>],
        results: &[Memory],
        temp: &Memory,
        options: &ExecuteOptions,
    ) -> Result<(), ExecuteError> {
        let (stream, graphs) = pooled.with_graphs_of(&self.modules);
        let communicator = options.communicator(&self.signature)?;
        let peers = communicator.filter(|_| self.has_collectives);
        if let Some(communicator) = peers {
            stream.connect(communicator)?;
        }
        if options.observer().is_some_and(|observer| observer.wants_outputs()) {
            let fresh =
                results.iter().enumerate().filter(|(index, _)| self.signature.aliased_parameter(*index).is_none());
            for memory in fresh.map(|(_, memory)| memory).chain([temp]).filter(|memory| memory.size_bytes > 0) {
                // SAFETY: the memory has this size, and outlives the stream's work.
                unsafe { stream.memset(memory.address, 0, memory.size_bytes) }?;
            }
        }
        let varying = inputs.iter().map(Input::memory).chain(results.iter().chain([temp]).map(Some));
        let bases = varying.clone().chain(self.constants.iter().map(|constant| Some(&constant.memory)));
        let bases: Vec<_> = bases.map(|memory| memory.map_or(0, |memory| memory.address)).collect();
        // An argument that became a result keeps its place in the key, or two different calls could have the same key.
        let key = varying.map(|memory| memory.map(Memory::id)).collect();
        // SAFETY: these graphs are only ever used with this stream.
        let graphs = unsafe { graphs.select(key, self.graph_commands.len(), &mut *stream) };
        let commands = CommandStream {
            stream: &mut *stream,
            bases: Bases(&bases),
            kernel_arguments: &self.kernel_arguments,
            parameters: Vec::new(),
        };
        let tracing = options.tracer().map(|tracer| Tracing::new(tracer, self.gpu.device()));
        let mut runner = GpuRunner { commands, graphs, captures_on_the_way: peers.is_none(), options, tracing };
        let is_watched = options.observer().is_some() || options.tracer().is_some();
        if let Some(communicator) = peers {
            for (graph, commands) in runner.graphs.iter_mut().zip(&self.graph_commands).filter(|_| !is_watched) {
                // SAFETY: the graphs were selected for these bases, and are in the order of their commands.
                unsafe { graph.capture(commands, &mut runner.commands) }?;
            }
            runner.commands.stream.meet(communicator)?;
        }
        let thunks = if is_watched { &self.thunks } else { &self.batched_thunks };
        // SAFETY: the bases are in the binder's order and have the sizes that it checked. They outlive the stream's work.
        unsafe { run_thunks(thunks, &mut runner, options, communicator) }.map_err(|error| *error)?;
        if let Some(tracing) = &mut runner.tracing {
            tracing.report(runner.commands.stream)?;
        }
        stream.synchronize()?;
        peers.map_or(Ok(()), |communicator| stream.meet(communicator))
    }
}

impl executable::Sealed for GpuExecutable {}

impl Executable for GpuExecutable {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn temp_bytes(&self) -> usize {
        self.temp_bytes
    }

    fn execute(&self, arguments: Vec<Argument<'_>>, options: &ExecuteOptions) -> Result<Vec<Buffer>, ExecuteError> {
        self.execute_then(arguments, options, |results, stream| {
            results
                .iter()
                .zip(self.signature.results())
                .map(|(memory, shape)| memory.download_on(stream, shape))
                .collect()
        })
    }

    fn upload(&self, buffer: Buffer) -> Result<DeviceBuffer, ExecuteError> {
        self.gpu.upload_buffer(&buffer)
    }

    fn execute_resident(
        &self,
        arguments: Vec<Argument<'_>>,
        options: &ExecuteOptions,
    ) -> Result<Vec<DeviceBuffer>, ExecuteError> {
        self.execute_then(arguments, options, |results, _| {
            let results = results.into_iter().zip(self.signature.results().iter().cloned());
            Ok(results.map(|(memory, shape)| DeviceBuffer::on_device(GpuArray { shape, memory })).collect())
        })
    }
}

impl Drop for GpuExecutable {
    fn drop(&mut self) {
        self.gpu.streams.retire(&self.modules);
    }
}

impl fmt::Debug for GpuExecutable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("GpuExecutable");
        fields.field("signature", &self.signature).field("target", &self.target).finish_non_exhaustive()
    }
}
