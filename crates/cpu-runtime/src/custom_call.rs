//! The step that calls a registered handler.

use std::panic::{self, AssertUnwindSafe};
use std::slice;
use std::sync::{Arc, Mutex, PoisonError};

use executable::{CallSite, CustomCallRegistry, ExecuteError, Operand, Platform, TargetMachineOptions, Workers};
use hlo_ir::ArrayShape;

use crate::LoadError;
use crate::addresses::{Access, Address, Addresses, Binder, require_disjoint};
use crate::error::Invalid;
use crate::program::{CustomCall, Slice};
use crate::team::Team;

#[derive(Clone, Copy)]
struct Array {
    address: Address,
    size_bytes: usize,
}

#[derive(Clone, Copy)]
enum Input {
    Separate(Array),
    InResult(usize),
}

pub(crate) struct CustomCallStep {
    instruction: String,
    handler: executable::CustomCall,
    operands: Vec<Input>,
    results: Vec<Array>,
}

impl CustomCallStep {
    #[inline(never)]
    pub(crate) fn new(
        name: &str,
        call: &CustomCall,
        binder: &mut Binder<'_>,
        registry: &CustomCallRegistry,
        target: &Arc<TargetMachineOptions>,
    ) -> Result<Box<Self>, LoadError> {
        let (operands, results) =
            bind(call, binder).map_err(|Invalid(reason)| LoadError::InvalidThunk { thunk: name.to_owned(), reason })?;
        let shapes = |arrays: &[(ArrayShape, Slice)]| arrays.iter().map(|array| array.0.clone()).collect();
        let site =
            CallSite::new(&call.target, &call.backend_config, shapes(&call.operands), shapes(&call.results), target);
        let instruction = name.to_owned();
        match registry.instantiate(Platform::Cpu, site) {
            Ok(handler) => Ok(Box::new(Self { instruction, handler, operands, results })),
            Err(error) => Err(LoadError::CustomCall { instruction, error }),
        }
    }

    /// # Safety
    /// `addresses` is the resolved table of this step's program.
    #[inline(never)]
    pub(crate) unsafe fn run(&self, addresses: Addresses<'_>, team: &mut Team<'_>) -> Result<(), Box<ExecuteError>> {
        let operands = self.operands.iter().map(|&input| match input {
            Input::Separate(Array { address, size_bytes }) => {
                // SAFETY: `bind` checked the bounds, and that no result overlaps it.
                Operand::Bytes(unsafe { slice::from_raw_parts(addresses.get(address).0, size_bytes) })
            }
            Input::InResult(result) => Operand::InResult(result),
        });
        let results = self.results.iter().map(|&Array { address, size_bytes }| {
            // SAFETY: `bind` checked the bounds, and that nothing else that the handler sees overlaps it.
            unsafe { slice::from_raw_parts_mut(addresses.get(address).0, size_bytes) }
        });
        let locate = |error| Box::new(ExecuteError::CustomCall { instruction: self.instruction.clone(), error });
        let team = Mutex::new(team);
        let run_tasks = |count: usize, task: &(dyn Fn(usize) + Sync)| match team.try_lock() {
            Ok(mut team) => run_on_team(&mut team, count, task),
            // The caller is itself a task, so the other threads are busy.
            Err(_) => (0..count).for_each(task),
        };
        self.handler.execute_with_workers(operands, results, Workers::new(&run_tasks)).map_err(locate)
    }
}

/// A task's panic moves to the calling thread, where it becomes the handler's error. On a helper it would abort.
fn run_on_team(team: &mut Team<'_>, count: usize, task: &(dyn Fn(usize) + Sync)) {
    let panicked = Mutex::new(None);
    team.run(count, &|tasks, _| {
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| tasks.for_each(task))) {
            *panicked.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    });
    if let Some(payload) = panicked.into_inner().unwrap_or_else(PoisonError::into_inner) {
        panic::resume_unwind(payload);
    }
}

fn bind(call: &CustomCall, binder: &mut Binder<'_>) -> Result<(Vec<Input>, Vec<Array>), Invalid> {
    let mut bind_array = |(shape, slice): &(ArrayShape, Slice), access| {
        let part_bytes = shape.element_type().real_type().size_bytes();
        let address = binder.array(*slice, access, shape.size_bytes().div_ceil(part_bytes), part_bytes)?;
        Ok::<_, Invalid>(Array { address, size_bytes: shape.size_bytes() })
    };
    let results: Vec<_> =
        call.results.iter().map(|result| bind_array(result, Access::Write)).collect::<Result<_, _>>()?;
    let writes: Vec<_> = call.results.iter().map(|result| result.1).collect();
    let (mut operands, mut reads) = (Vec::new(), Vec::new());
    for operand in &call.operands {
        let array = bind_array(operand, Access::Read)?;
        match writes.iter().position(|&write| write == operand.1 && array.size_bytes > 0) {
            Some(result) if results[result].size_bytes == array.size_bytes => operands.push(Input::InResult(result)),
            _ => {
                operands.push(Input::Separate(array));
                reads.push(operand.1);
            }
        }
    }
    require_disjoint(&reads, &writes)?;
    Ok((operands, results))
}
