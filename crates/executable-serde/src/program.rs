//! A program of either platform.

use std::collections::BTreeSet;

use bytes::Bytes;
use cpu_runtime::program as cpu;
use executable::Platform;
use gpu_runtime::program as gpu;
use runtime_core::all_thunks;

#[derive(Clone, Debug, PartialEq)]
pub enum Program {
    Cpu(cpu::Program),
    Gpu(gpu::Program),
}

impl Program {
    pub fn platform(&self) -> Platform {
        match self {
            Self::Cpu(_) => Platform::Cpu,
            Self::Gpu(_) => Platform::Gpu,
        }
    }

    /// Whether it has machine code for the host.
    pub fn has_host_code(&self) -> bool {
        self.host_programs().iter().any(|program| !program.objects.is_empty())
    }

    /// The size of the object files for the host.
    pub fn host_code_bytes(&self) -> usize {
        self.host_programs().iter().flat_map(|program| &program.objects).map(Bytes::len).sum()
    }

    /// Whether the devices that run the program exchange any bytes.
    pub fn has_collectives(&self) -> bool {
        fn any<Op>(thunks: &[runtime_core::Thunk<Op>]) -> bool {
            runtime_core::all_thunks(thunks).any(|thunk| matches!(thunk.kind, runtime_core::ThunkKind::Collective(_)))
        }
        match self {
            Self::Cpu(program) => any(&program.thunks),
            Self::Gpu(program) => any(&program.thunks),
        }
    }

    /// All that runs on the host, which for the CPU is the program itself.
    pub(crate) fn host_programs(&self) -> Vec<&cpu::Program> {
        match self {
            Self::Cpu(program) => vec![program],
            Self::Gpu(program) => program.host_programs.iter().map(|host| &host.program).collect(),
        }
    }

    /// The thunks at any depth, those of a GPU's host programs included.
    pub(crate) fn thunk_count(&self) -> usize {
        let on_gpu = if let Self::Gpu(program) = self { all_thunks(&program.thunks).count() } else { 0 };
        on_gpu + self.host_programs().into_iter().flat_map(|program| all_thunks(&program.thunks)).count()
    }

    pub(crate) fn custom_call_targets(&self) -> BTreeSet<&str> {
        let mut targets: BTreeSet<_> =
            self.host_programs().into_iter().flat_map(cpu::Program::custom_call_targets).collect();
        if let Self::Gpu(program) = self {
            targets.extend(program.custom_call_targets());
        }
        targets
    }

    pub(crate) fn constants(&self) -> Vec<&Bytes> {
        let on_gpu = if let Self::Gpu(program) = self { &program.constants[..] } else { &[] };
        self.host_programs().into_iter().flat_map(|program| &program.constants).chain(on_gpu).collect()
    }

    pub fn temp_bytes(&self) -> usize {
        match self {
            Self::Cpu(program) => program.temp_bytes,
            Self::Gpu(program) => program.temp_bytes,
        }
    }
}
