//! Compiles a loop whose trips are independent into one kernel, with a work item for each trip.
//!
//! A thread takes a trip through all its steps, products included, while the values between them are in its cache. Each
//! thread needs its own memory for those values, so they lie in the kernel's scratch memory instead of where the buffer
//! plan has put them. Every other array is an argument of its own. So the code holds no offset from the plan, and the
//! layers of a model share one kernel.

use backend::lower::{Part, slice_of};
use buffer_plan::{Placement, SMALL_VALUE_BYTES, Step, StepKind, ValueId};
use cpu_runtime::program::{CpuOp, KernelCall};
use executable::BUFFER_ALIGNMENT;
use kernel_ir::{Bound, Builder, Cast, Memory, Pointer, Scalar};
use rustc_hash::FxHashMap;

use crate::inliner::{Inliner, STOP_FLAG, cost, polls};
use crate::kernels::Kernels;
use crate::levels::Cost;
use crate::lower::Work;
use crate::primitives::ProductCalls;

/// Where the kernel has its values.
struct Frame<'a> {
    builder: &'a Builder,
    placement: &'a Placement,
    kernels: &'a Kernels,
    /// The place of each of the plan's buffers.
    places: FxHashMap<usize, Pointer>,
    /// The scratch memory holds the large values of a trip, and then the packed operands of one product.
    values_bytes: usize,
    packing_bytes: usize,
}

/// Returns `None` unless `step` is a parallel loop all of whose steps generated code can do.
pub(crate) fn compile(step: &Step<Work>, placement: &Placement, kernels: &mut Kernels) -> Option<CpuOp> {
    let StepKind::Loop { variables, body, trips: Some(trips), is_parallel: true, .. } = &step.kind else { return None };
    let ((&counter, outputs), builder) = (variables.split_last()?, kernels.builder());
    let argument = |number| Pointer { memory: Memory::Argument(number), offset_bytes: 0 };
    let (mut inputs, stop_flag) = (Vec::new(), polls(step, kernels).then_some(STOP_FLAG));
    list_inputs(&body.steps, step.reads(), &mut inputs);
    let arrays = inputs.iter().chain(outputs).zip(usize::from(stop_flag.is_some())..);
    let places = arrays.map(|(&value, number)| (placement.buffer_of(value), argument(number))).collect();
    let mut frame = Frame { builder: &builder, placement, kernels, places, values_bytes: 0, packing_bytes: 0 };
    frame.place(counter);
    frame.add(&body.steps)?;

    let locate = |value| frame.places[&placement.buffer_of(value)];
    let packing = Some(Pointer { memory: Memory::Scratch, offset_bytes: frame.values_bytes });
    let inliner = Inliner {
        builder: &builder,
        kernels,
        placement,
        locate: &locate,
        stop_flag: stop_flag.map(|_| argument(0)),
        packing,
    };
    let trip = builder.begin_loop(&[builder.bound(Bound::Begin)])[0];
    let counter_type = Scalar::integer(8 * placement.of(counter).size_bytes as u32);
    builder.store(trip.cast(Cast::Signed, counter_type), locate(counter), builder.index(0), None);
    inliner.steps(&body.steps);
    builder.repeat_while(inliner.unless_stopped(step, (trip + 1).lt(builder.bound(Bound::End))), &[trip + 1]);

    let (scratch_bytes, once) = (frame.values_bytes + frame.packing_bytes, cost(&body.steps, kernels));
    let cost = Cost { work: once.work * *trips as f64, o0_penalty: once.o0_penalty * *trips as f64 };
    let slice = |&value: &ValueId| slice_of(placement, value);
    let reads = stop_flag.into_iter().chain(inputs.iter().map(slice)).collect();
    let call =
        KernelCall::new(kernels.add_function(builder.finish(), cost), reads, outputs.iter().map(slice).collect());
    Some(CpuOp::Kernel { call, items: *trips, grain: 1, scratch_bytes })
}

/// Lists the values among `outer` that `steps` use, in the order of their first uses, which is the same in every layer.
fn list_inputs(steps: &[Step<Work>], outer: &[ValueId], inputs: &mut Vec<ValueId>) {
    for step in steps {
        step.regions().into_iter().for_each(|region| list_inputs(&region.steps, outer, inputs));
        let parts: Vec<&Part> = match &step.kind {
            StepKind::Operation(Work::Kernels(launches)) => launches.iter().flat_map(|launch| &launch.reads).collect(),
            StepKind::Operation(Work::Gemm(gemm)) => gemm.product.factors.iter().map(|factor| &factor.part).collect(),
            _ => Vec::new(),
        };
        for value in parts.into_iter().map(|part| &part.value).chain(step.reads()) {
            if outer.contains(value) && !inputs.contains(value) {
                inputs.push(*value);
            }
        }
    }
}

impl Frame<'_> {
    fn place(&mut self, value: ValueId) -> Pointer {
        let size_bytes = self.placement.of(value).size_bytes;
        *self.places.entry(self.placement.buffer_of(value)).or_insert_with(|| {
            if size_bytes <= SMALL_VALUE_BYTES {
                return self.builder.local(size_bytes);
            }
            let offset_bytes = self.values_bytes;
            self.values_bytes += size_bytes.next_multiple_of(BUFFER_ALIGNMENT);
            Pointer { memory: Memory::Scratch, offset_bytes }
        })
    }

    /// Places the values that `steps` write. Fails if a step needs the runtime, or copies into an array that all trips share.
    fn add(&mut self, steps: &[Step<Work>]) -> Option<()> {
        for step in steps {
            step.written().for_each(|value| _ = self.place(value));
            match &step.kind {
                StepKind::Operation(Work::Runtime(_)) => return None,
                StepKind::Operation(Work::Gemm(gemm)) => {
                    self.packing_bytes = self.packing_bytes.max(ProductCalls::plan(gemm, self.kernels)?.packing_bytes())
                }
                // Such a copy would overwrite the parts of all other trips.
                StepKind::Copy { to, .. } if matches!(self.place(*to).memory, Memory::Argument(_)) => return None,
                _ => step.regions().into_iter().try_for_each(|region| self.add(&region.steps))?,
            }
        }
        Some(())
    }
}
