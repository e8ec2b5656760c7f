//! A loaded program, and the memory of its executions.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use executable::{
    Argument, BUFFER_ALIGNMENT, Buffer, BufferError, BufferPool, BufferViewMut, CustomCallRegistry, Executable,
    ExecuteError, ExecuteOptions, Platform, Signature, TargetMachineOptions,
};

use crate::LoadError;
use crate::addresses::{Addresses, Binder, TableLayout, resolve};
use crate::loader::Code;
use crate::observed::{ObservedRun, Tracing};
use crate::program::{Program, Thunk};
use crate::scratch::ScratchSize;
use crate::steps::{self, Step, StepBuilder};
use crate::team::{Pointer, Roster, Team, allocate_bytes};

/// A program that is ready to run on this CPU.
pub struct CpuExecutable {
    signature: Signature,
    steps: Box<[Step]>,
    /// For observers and tracers.
    thunks: Vec<Thunk>,
    table_layout: TableLayout,
    temp_bytes: usize,
    scratch_size: ScratchSize,
    constants: Vec<Bytes>,
    result_pools: Vec<BufferPool>,
    /// As many as have ever run at once.
    #[expect(clippy::vec_box, reason = "a workspace moves in and out on every execution")]
    idle_workspaces: Mutex<Vec<Box<Workspace>>>,
    _code: Code,
}

/// What one execution needs besides its arguments and results.
struct Workspace {
    _temp: Buffer,
    temp_start: Pointer,
    table: Vec<Pointer>,
    /// The parameters, followed by the results.
    bases: Vec<Pointer>,
    roster: Roster,
}

impl CpuExecutable {
    /// Validates `program`, maps its code and instantiates its custom calls. Temporary memory is allocated by the
    /// first execution.
    ///
    /// # Safety
    /// The program's objects are native code, to be trusted like a shared library. Each kernel must follow
    /// [`KernelFn`](crate::program::KernelFn), stay within the slices that it is called with, and use only
    /// instructions that this CPU has.
    pub unsafe fn load(
        program: Program,
        signature: Signature,
        target: &Arc<TargetMachineOptions>,
        registry: &CustomCallRegistry,
    ) -> Result<Self, LoadError> {
        let Program { thunks, temp_bytes, constants, objects, kernels } = program;
        registry
            .check_targets(Platform::Cpu, steps::custom_call_targets(&thunks))
            .map_err(LoadError::MissingCustomCalls)?;
        let code = Code::load(&objects, &kernels)?;
        let mut builder =
            StepBuilder::new(Binder::new(&signature, &constants, temp_bytes, code.kernels()), registry, target);
        let steps = builder.build(&thunks, 0)?;
        Ok(Self {
            steps,
            thunks,
            scratch_size: builder.scratch_size,
            table_layout: builder.binder.finish(),
            temp_bytes,
            constants: constants.into_iter().map(aligned).collect::<Result<_, _>>()?,
            result_pools: signature.results().iter().cloned().map(BufferPool::new).collect(),
            signature,
            idle_workspaces: Mutex::default(),
            _code: code,
        })
    }

    #[expect(clippy::vec_box, reason = "as for the field")]
    fn idle_workspaces(&self) -> MutexGuard<'_, Vec<Box<Workspace>>> {
        self.idle_workspaces.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn new_workspace(&self) -> Result<Box<Workspace>, BufferError> {
        let mut temp = allocate_bytes(self.temp_bytes)?;
        let temp_start = writable(&mut temp);
        let mut bases = vec![temp_start];
        bases.extend(self.constants.iter().map(|constant| read_only(constant)));
        let mut table = vec![Pointer::NULL; self.table_layout.len()];
        resolve(&self.table_layout.fixed, &bases, &mut table);
        Ok(Box::new(Workspace { _temp: temp, temp_start, table, bases, roster: Roster::new(self.scratch_size)? }))
    }

    /// Returns the results, unless `outputs` has an aligned one of the right shape for each.
    #[inline]
    fn run(
        &self,
        arguments: &mut [Argument<'_>],
        outputs: &mut [BufferViewMut<'_>],
        options: &ExecuteOptions,
    ) -> Result<Vec<Buffer>, ExecuteError> {
        self.signature.check_arguments(arguments.iter().map(Argument::shape))?;
        let idle = self.idle_workspaces().pop();
        let mut workspace = idle.map_or_else(|| self.new_workspace(), Ok)?;
        let results = self.execute_in(&mut workspace, arguments, outputs, options);
        self.idle_workspaces().push(workspace);
        results
    }

    fn execute_in(
        &self,
        workspace: &mut Workspace,
        arguments: &mut [Argument<'_>],
        outputs: &mut [BufferViewMut<'_>],
        options: &ExecuteOptions,
    ) -> Result<Vec<Buffer>, ExecuteError> {
        let Workspace { temp_start, table, bases, roster, .. } = workspace;
        let communicator = options.communicator(&self.signature)?;
        let starts_as_zeros = options.observer().is_some_and(|observer| observer.wants_outputs());
        let mut team = roster.team(options.thread_pool());
        bases.clear();
        for (parameter, argument) in arguments.iter().enumerate() {
            bases.push(read_only(argument.host_buffer(parameter)?.as_bytes()));
        }
        for (index, output) in outputs.iter_mut().enumerate() {
            let bytes = output.as_bytes_mut();
            match self.signature.aliased_parameter(index) {
                Some(parameter) => bytes.copy_from_slice(arguments[parameter].host_buffer(parameter)?.as_bytes()),
                None if starts_as_zeros => bytes.fill(0),
                None => {}
            }
            bases.push(Pointer(bytes.as_mut_ptr()));
        }
        let mut results = Vec::with_capacity(self.result_pools.len() - outputs.len());
        for (index, pool) in self.result_pools.iter().enumerate().skip(outputs.len()) {
            let mut result = match self.signature.aliased_parameter(index) {
                Some(parameter) => self.aliased_result(index, parameter, &mut arguments[parameter], &mut team)?,
                None if starts_as_zeros => Buffer::zeroed(self.signature.results()[index].clone())?,
                None => pool.take()?,
            };
            bases.push(writable(&mut result));
            results.push(result);
        }
        resolve(&self.table_layout.varying, bases, table);
        let addresses = Addresses(table);
        // SAFETY: every entry now points into an allocation of the size that it was checked against.
        let outcome = unsafe {
            if starts_as_zeros {
                temp_start.0.write_bytes(0, self.temp_bytes);
            }
            match (options.observer(), options.tracer()) {
                (None, None) => steps::run(&self.steps, addresses, options, communicator, &mut team),
                (observer, tracer) => {
                    let tracing = tracer.map(|tracer| Tracing::new(tracer, &self.thunks));
                    let (temp, results) = (*temp_start, &bases[arguments.len()..]);
                    ObservedRun { observer, tracing, options, communicator, addresses, temp, results }.run(
                        &self.thunks,
                        &self.steps,
                        &mut team,
                    )
                }
            }
        };
        outcome.map_err(|error| *error)?;
        Ok(results)
    }

    fn aliased_result(
        &self,
        index: usize,
        parameter: usize,
        argument: &mut Argument<'_>,
        team: &mut Team<'_>,
    ) -> Result<Buffer, ExecuteError> {
        if let Some(donated) = argument.take_donated() {
            return Ok(donated.with_shape(self.signature.results()[index].clone())?);
        }
        let (contents, mut result) = (argument.host_buffer(parameter)?.as_bytes(), self.result_pools[index].take()?);
        // SAFETY: a signature only aliases arrays of one size, and the argument was checked against it.
        unsafe { steps::copy(read_only(contents), writable(&mut result), contents.len(), team) };
        Ok(result)
    }
}

impl executable::Sealed for CpuExecutable {}

impl Executable for CpuExecutable {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn temp_bytes(&self) -> usize {
        self.temp_bytes
    }

    fn execute(&self, mut arguments: Vec<Argument<'_>>, options: &ExecuteOptions) -> Result<Vec<Buffer>, ExecuteError> {
        self.run(&mut arguments, &mut [], options)
    }

    fn execute_into(
        &self,
        mut arguments: Vec<Argument<'_>>,
        outputs: &mut [BufferViewMut<'_>],
        options: &ExecuteOptions,
    ) -> Result<(), ExecuteError> {
        if !outputs.iter().all(BufferViewMut::is_aligned) {
            return executable::execute_and_copy(self, arguments, outputs, options);
        }
        self.signature.check_outputs(outputs)?;
        self.run(&mut arguments, outputs, options).map(drop)
    }
}

impl fmt::Debug for CpuExecutable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CpuExecutable").field("signature", &self.signature).finish_non_exhaustive()
    }
}

fn read_only(bytes: &[u8]) -> Pointer {
    Pointer(bytes.as_ptr().cast_mut())
}

fn writable(buffer: &mut Buffer) -> Pointer {
    Pointer(buffer.as_bytes_mut().as_mut_ptr())
}

fn aligned(constant: Bytes) -> Result<Bytes, BufferError> {
    struct Owner(Buffer);

    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            self.0.as_bytes()
        }
    }

    if constant.as_ptr().addr().is_multiple_of(BUFFER_ALIGNMENT) {
        return Ok(constant);
    }
    let mut copy = allocate_bytes(constant.len())?;
    copy.as_bytes_mut().copy_from_slice(&constant);
    Ok(Bytes::from_owner(Owner(copy)))
}
