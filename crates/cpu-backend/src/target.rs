//! The CPU that code is generated for.

use backend::{Capabilities, CompileOptions};
use cpu_runtime::primitives::PANEL_MULTIPLE;
use executable::{ResolvedTarget, TargetError, TargetMachineOptions};

pub(crate) struct Target {
    /// The target as it is passed to LLVM.
    pub(crate) options: TargetMachineOptions,
    /// The target as it is recorded in the executable.
    pub(crate) named: TargetMachineOptions,
}

impl Target {
    pub(crate) fn new(requested: &TargetMachineOptions) -> Result<Self, TargetError> {
        let ResolvedTarget { named, for_llvm } = ResolvedTarget::new(requested)?;
        Ok(Self { options: for_llvm, named })
    }

    pub(crate) fn capabilities(&self, options: &CompileOptions) -> Capabilities {
        // Packing can change the order of a sum, so portable results need the same panels on every target.
        let width = if options.platform_dependent_math() { self.panel_columns() } else { PANEL_MULTIPLE };
        Capabilities { panel_columns: options.weight_packing().then_some(width), ..Capabilities::default() }
    }

    /// The width of a tile of `f32` in the GEMM.
    pub(crate) fn panel_columns(&self) -> usize {
        if self.has_mask_registers() { 64 } else { PANEL_MULTIPLE }
    }

    fn has(&self, feature: &str) -> bool {
        self.options.features().split(',').any(|listed| listed.strip_prefix('+') == Some(feature))
    }

    pub(crate) fn has_mask_registers(&self) -> bool {
        ["avx512f", "avx512bw", "avx512dq", "avx512vl"].iter().all(|feature| self.has(feature))
    }

    pub(crate) fn register_bits(&self) -> u32 {
        match (self.has_mask_registers(), self.has("avx2")) {
            (true, _) => 512,
            (false, true) => 256,
            (false, false) => 128,
        }
    }

    pub(crate) fn has_fma(&self) -> bool {
        self.has("fma") || self.has("neon")
    }

    pub(crate) fn has_half_conversions(&self) -> bool {
        self.has("f16c") || self.has("neon")
    }
}
