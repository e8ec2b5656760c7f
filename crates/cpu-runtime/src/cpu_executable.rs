//! A loaded program. It is immutable: each execution borrows its memory and its threads from the device.

use std::fmt;
use std::mem::{self, MaybeUninit};
use std::sync::Arc;

use bytes::Bytes;
use executable::{
    Argument, BUFFER_ALIGNMENT, Buffer, BufferBytes, BufferError, BufferViewMut, CustomCallRegistry, Executable,
    ExecuteError, ExecuteOptions, Leakable, Platform, Signature, TargetMachineOptions,
};
use hlo_ir::{ArrayShape, ElementType};
use runtime_core::{BoundThunk, bind_thunks, run_thunks};

use crate::addresses::{Binder, Pointer};
use crate::loader::Code;
use crate::ops::{BoundOp, OpBinder};
use crate::program::Program;
use crate::runner::{self, CpuRunner};
use crate::scratch::ScratchSize;
use crate::team::Team;
use crate::workspace::WorkspaceLayout;
use crate::{CpuDevice, LoadError};

/// A program that is ready to run on a CPU device.
pub struct CpuExecutable {
    signature: Signature,
    thunks: Box<[BoundThunk<BoundOp>]>,
    /// The distinct lists of groups in the collectives.
    groupings: Vec<Vec<Vec<usize>>>,
    temp_bytes: usize,
    scratch_size: ScratchSize,
    workspace: WorkspaceLayout,
    constants: Vec<Bytes>,
    device: Arc<CpuDevice>,
    _code: Code,
}

impl CpuExecutable {
    /// Validates `program`, maps its code and instantiates its custom calls.
    ///
    /// # Safety
    /// The program's objects are native code, to be trusted like a shared library. Each kernel must follow
    /// [`KernelFn`](crate::program::KernelFn), stay within the slices that it is called with, and use only
    /// instructions that this CPU has.
    pub unsafe fn load(
        program: Program,
        signature: Signature,
        target: &Arc<TargetMachineOptions>,
        device: &Arc<CpuDevice>,
        registry: &CustomCallRegistry,
    ) -> Result<Self, LoadError> {
        registry.check_targets(Platform::Cpu, program.custom_call_targets()).map_err(LoadError::MissingCustomCalls)?;
        let groupings = program.groupings();
        let Program { thunks, temp_bytes, constants, objects, kernels } = program;
        let code = Code::load(&objects, &kernels)?;
        let constants: Vec<Bytes> = constants.into_iter().map(aligned).collect::<Result<_, _>>()?;
        let mut binder = Binder::new(&signature, &constants, temp_bytes, code.kernels()).with_stop_flag();
        let mut ops = OpBinder::new(registry, target, device, &constants);
        let thunks = bind_thunks(&thunks, &mut binder, |name, op, binder| ops.bind(name, op, binder))?;
        let (base_count, kernel_arguments) = (binder.base_count(), binder.into_kernel_arguments());
        Ok(Self {
            thunks,
            groupings,
            workspace: WorkspaceLayout::new(temp_bytes, ops.scratch_size, base_count, &kernel_arguments),
            temp_bytes,
            scratch_size: ops.scratch_size,
            constants,
            signature,
            device: Arc::clone(device),
            _code: code,
        })
    }

    /// Runs the program. If `outputs` is empty, the results are allocated and returned. Otherwise `outputs` must have
    /// an aligned view of the right shape for each result, and the results are written there.
    fn run(
        &self,
        arguments: &mut [Argument<'_>],
        outputs: &mut [BufferViewMut<'_>],
        options: &ExecuteOptions,
    ) -> Result<Vec<Buffer>, ExecuteError> {
        self.signature.check_arguments(arguments.iter().map(Argument::shape))?;
        let communicator = options.communicator(&self.signature)?;
        let starts_as_zeros = options.observer().is_some_and(|observer| observer.wants_outputs());
        let mut stack = MaybeUninit::uninit();
        let mut workspace = self.workspace.allocate(&self.device, &mut stack)?;
        // SAFETY: the workspace reserves this scratch, and outlives the team.
        let mut team =
            unsafe { Team::new(&self.device, options.thread_pool(), self.scratch_size, workspace.scratch()) };
        if let Some(communicator) = communicator {
            communicator.prepare(&self.groupings)?;
            team.compete_with(communicator.local_device_count());
        }

        for (parameter, argument) in arguments.iter().enumerate() {
            workspace.set_base(parameter, Pointer::read_only(argument.host_buffer(parameter)?.as_bytes()));
        }
        let mut results = Vec::with_capacity(self.signature.results().len() - outputs.len());
        for (index, shape) in self.signature.results().iter().enumerate() {
            let aliased = self.signature.aliased_parameter(index);
            let donated =
                aliased.filter(|_| outputs.is_empty()).and_then(|parameter| arguments[parameter].take_donated());
            if let Some(donated) = donated {
                let result = results.push_mut(donated.with_shape(shape.clone())?);
                workspace.set_base(arguments.len() + index, Pointer(result.as_bytes_mut().as_mut_ptr()));
                continue;
            }
            let bytes = match outputs.get_mut(index) {
                Some(output) => output.as_bytes_mut(),
                None => results.push_mut(self.device.allocate_buffer(shape)?).as_bytes_mut(),
            };
            if starts_as_zeros {
                bytes.fill(0);
            }
            let start = Pointer(bytes.as_mut_ptr());
            if let Some(parameter) = aliased {
                // SAFETY: a signature aliases only arrays of one size, and the argument was checked against it. The
                // result is borrowed exclusively, so the two do not overlap.
                unsafe { runner::copy(workspace.addresses().bases[parameter], start, bytes.len(), &mut team) };
            }
            workspace.set_base(arguments.len() + index, start);
        }
        if starts_as_zeros {
            // SAFETY: the workspace starts with this much temporary memory.
            unsafe { workspace.temp().0.write_bytes(0, self.temp_bytes) };
        }
        let temp_base = arguments.len() + self.signature.results().len();
        workspace.set_base(temp_base, workspace.temp());
        for (index, constant) in self.constants.iter().enumerate() {
            workspace.set_base(temp_base + 1 + index, Pointer::read_only(constant));
        }
        workspace.set_base(temp_base + 1 + self.constants.len(), Pointer(options.stop_flag().as_ptr()));

        let can_leak =
            communicator.is_some() && outputs.is_empty() && host_buffers(arguments).all(Buffer::is_kept_by_clone);
        // SAFETY: if a transport leaves an exchange unfinished, all that a slice can lie in is leaked below. The caller's
        // views and the stack cannot be leaked. So there is no `Leakable` if there are views, and the runner withholds
        // it for a slice that is small enough to be on the stack.
        let leakable = can_leak.then(|| unsafe { Leakable::new() });
        let addresses = workspace.addresses();
        let mut runner =
            CpuRunner { addresses, team: &mut team, tracer: options.tracer(), leakable: leakable.as_ref() };
        // SAFETY: each base points to an allocation of the size that the binder checked against, and the team has the
        // scratch that the routines asked for.
        let Err(error) = (unsafe { run_thunks(&self.thunks, &mut runner, options, communicator) }) else {
            return Ok(results);
        };
        if leakable.is_some_and(|leakable| leakable.must_leak()) {
            let arguments: Vec<Buffer> = host_buffers(arguments).cloned().collect();
            mem::forget((results, workspace, arguments, self.constants.clone()));
        }
        Err(*error)
    }
}

fn host_buffers<'a>(arguments: &'a [Argument<'_>]) -> impl Iterator<Item = &'a Buffer> {
    arguments.iter().enumerate().filter_map(|(parameter, argument)| argument.host_buffer(parameter).ok())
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

/// Returns the constant itself if it is aligned, and otherwise an aligned copy.
fn aligned(constant: Bytes) -> Result<Bytes, BufferError> {
    if constant.as_ptr().addr().is_multiple_of(BUFFER_ALIGNMENT) {
        return Ok(constant);
    }
    let copy = Buffer::from_bytes(ArrayShape::new(ElementType::U8, &[constant.len()]), &constant)?;
    Ok(Bytes::from_owner(BufferBytes(copy)))
}
