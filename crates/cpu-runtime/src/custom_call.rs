//! The thunk that calls a registered handler.

use std::slice;
use std::sync::{Arc, Mutex};

use executable::{CallSite, CustomCallRegistry, ExecuteError, Operand, Platform, TargetMachineOptions, Workers};
use hlo_ir::ArrayShape;
use runtime_core::{Access, Invalid, Place, require_disjoint};

use crate::LoadError;
use crate::addresses::{Addresses, Binder};
use crate::program::{CustomCall, Slice};
use crate::team::Team;

#[derive(Clone, Copy)]
struct Array {
    place: Place,
    size_bytes: usize,
}

#[derive(Clone, Copy)]
enum Input {
    Separate(Array),
    InResult(usize),
}

pub(crate) struct BoundCustomCall {
    handler: executable::CustomCall,
    operands: Vec<Input>,
    results: Vec<Array>,
}

impl BoundCustomCall {
    pub(crate) fn new(
        name: &str,
        call: &CustomCall,
        binder: &Binder<'_>,
        registry: &CustomCallRegistry,
        target: &Arc<TargetMachineOptions>,
    ) -> Result<Self, LoadError> {
        let (operands, results) = bind(call, binder).map_err(|reason| reason.of_thunk(name))?;
        let shapes = |arrays: &[(ArrayShape, Slice)]| arrays.iter().map(|array| array.0.clone()).collect();
        let site =
            CallSite::new(&call.target, &call.backend_config, shapes(&call.operands), shapes(&call.results), target);
        match registry.instantiate(Platform::Cpu, site.of_instruction(name)) {
            Ok(handler) => Ok(Self { handler, operands, results }),
            Err(error) => Err(LoadError::CustomCall { instruction: name.to_owned(), error }),
        }
    }

    /// # Safety
    /// `addresses` are those of an execution of this call's program.
    #[inline(never)]
    pub(crate) unsafe fn run(
        &self,
        name: &str,
        addresses: Addresses<'_>,
        team: &mut Team<'_>,
    ) -> Result<(), Box<ExecuteError>> {
        let operands = self.operands.iter().map(|&input| match input {
            Input::Separate(Array { place, size_bytes }) => {
                // SAFETY: `bind` checked the bounds, and that no result overlaps it.
                Operand::Bytes(unsafe { slice::from_raw_parts(addresses.get(place).0, size_bytes) })
            }
            Input::InResult(result) => Operand::InResult(result),
        });
        let results = self.results.iter().map(|&Array { place, size_bytes }| {
            // SAFETY: `bind` checked the bounds, and that nothing else that the handler sees overlaps it.
            unsafe { slice::from_raw_parts_mut(addresses.get(place).0, size_bytes) }
        });
        let locate = |error| Box::new(ExecuteError::CustomCall { instruction: name.to_owned(), error });
        let team = Mutex::new(team);
        let run_tasks = |count: usize, task: &(dyn Fn(usize) + Sync)| match team.try_lock() {
            Ok(mut team) => team.run(count, &|tasks, _| tasks.for_each(task)),
            // This call comes from inside another parallel task of the handler, so the threads are already busy.
            Err(_) => (0..count).for_each(task),
        };
        self.handler.execute_with_workers(operands, results, Workers::new(&run_tasks)).map_err(locate)
    }
}

fn bind(call: &CustomCall, binder: &Binder<'_>) -> Result<(Vec<Input>, Vec<Array>), Invalid> {
    let bind_array = |(shape, slice): &(ArrayShape, Slice), access| {
        let part_bytes = shape.element_type().real_type().size_bytes();
        let place = binder.array(*slice, access, shape.size_bytes().div_ceil(part_bytes), part_bytes)?;
        Ok::<_, Invalid>(Array { place, size_bytes: shape.size_bytes() })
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
