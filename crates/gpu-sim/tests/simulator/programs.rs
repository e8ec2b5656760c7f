//! Parts of small programs over vectors of four `s32`.

use std::sync::Arc;

use executable::{Argument, Buffer, CustomCallRegistry, Executable, ExecuteOptions, Signature};
use gpu_runtime::program::*;
use gpu_runtime::{Gpu, GpuExecutable, LoadError};
use gpu_sim::SimDevice;
use hlo_ir::{ArrayShape, ElementType};

use crate::spy::{Log, Spy};

const PTX: &str = ".version 7.8
    .target sm_80
    .address_size 64
    .visible .entry add(.param .u64 from, .param .u64 to, .param .u64 amount) {
        .reg .b32 %r<3>; .reg .b64 %rd<3>;
        mov.u32 %r0, %tid.x;
        ld.param.b64 %rd0, [from];
        ld.param.b64 %rd1, [to];
        ld.param.b64 %rd2, [amount];
        mad.wide.u32 %rd0, %r0, 4, %rd0;
        mad.wide.u32 %rd1, %r0, 4, %rd1;
        cvt.u32.u64 %r2, %rd2;
        ld.global.b32 %r1, [%rd0];
        add.s32 %r1, %r1, %r2;
        st.global.b32 [%rd1], %r1;
        ret;
    }";

pub(crate) const fn whole(allocation: Allocation) -> Slice {
    Slice { allocation, offset_bytes: 0, size_bytes: 16 }
}

pub(crate) const INPUT: Slice = whole(Allocation::Parameter(0));
pub(crate) const OUTPUT: Slice = whole(Allocation::Result(0));
pub(crate) const TEMP: Slice = whole(Allocation::Temp);
/// Holds 10, 20, 30 and 40.
pub(crate) const CONSTANT: Slice = whole(Allocation::Constant(0));

pub(crate) fn thunk(kind: ThunkKind) -> Thunk {
    Thunk { name: "step".into(), kind }
}

pub(crate) fn launch(from: Slice, to: Slice, amount: i32) -> Launch {
    let call = KernelCall::new(0, vec![from], vec![to]);
    Launch { call, blocks: 1, threads_per_block: 4, scalars: vec![amount as u64] }
}

pub(crate) fn add(from: Slice, to: Slice, amount: i32) -> Thunk {
    thunk(ThunkKind::Op(GpuOp::Kernel(launch(from, to, amount))))
}

pub(crate) fn copy(from: Slice, to: Slice) -> Thunk {
    thunk(ThunkKind::Copy { from, to })
}

pub(crate) fn repeat(trips: u64, body: Vec<Thunk>) -> Thunk {
    thunk(ThunkKind::Repeat { trips, body })
}

pub(crate) fn program(thunks: Vec<Thunk>) -> Program {
    Program {
        compute_capability: 80,
        thunks,
        temp_bytes: 32,
        constants: vec![vector([10, 20, 30, 40]).as_bytes().to_vec().into()],
        objects: vec![PTX.into()],
        kernels: vec![KernelSymbol { object: 0, name: "add".into() }],
        host_programs: Vec::new(),
    }
}

pub(crate) fn shape() -> ArrayShape {
    ArrayShape::new(ElementType::S32, &[4])
}

pub(crate) fn vector(values: [i32; 4]) -> Buffer {
    Buffer::from_slice(&[4], &values).unwrap()
}

/// From one vector to one.
pub(crate) fn signature(aliases: &[(usize, usize)]) -> Signature {
    Signature::new(&[shape()], &[shape()], aliases).unwrap()
}

pub(crate) struct Rig {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) log: Log,
    pub(crate) registry: CustomCallRegistry,
}

impl Rig {
    pub(crate) fn new() -> Self {
        let log = Log::default();
        Self {
            gpu: Gpu::new(Spy(SimDevice::new(), log.clone()), cpu_runtime::CpuDevice::new(None)),
            log,
            registry: CustomCallRegistry::new(),
        }
    }

    pub(crate) fn try_load(&self, program: Program, signature: Signature) -> Result<GpuExecutable, LoadError> {
        // SAFETY: the simulator checks every access, and there is no code for the host.
        unsafe { GpuExecutable::load(program, signature, Arc::default(), &self.gpu, &self.registry) }
    }

    pub(crate) fn load(&self, thunks: Vec<Thunk>) -> GpuExecutable {
        self.try_load(program(thunks), signature(&[])).unwrap()
    }
}

pub(crate) fn run<'a>(executable: &GpuExecutable, argument: impl Into<Argument<'a>>) -> Vec<i32> {
    executable.execute(vec![argument.into()], &ExecuteOptions::default()).unwrap()[0].as_slice().unwrap().to_vec()
}
