//! The presets, and the settings that they supply defaults for.

use std::path::{Path, PathBuf};

use executable::{Platform, TargetMachineOptions};
use llvm_codegen::CodegenLevel;

use crate::KernelCache;

/// What a compilation puts first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OptPreset {
    /// Run time.
    #[default]
    FastRuntime,
    /// Compile time, and the same bits on every CPU.
    FastCompile,
}

/// How to compile. A setting that is given wins over the preset.
#[derive(Clone, Debug, Default)]
pub struct CompileOptions {
    preset: OptPreset,
    codegen_level: Option<CodegenLevel>,
    platform_dependent_math: Option<bool>,
    flatten_after_fusion: Option<bool>,
    buffer_reuse: Option<bool>,
    simplification: Option<bool>,
    weight_packing: Option<bool>,
    platform: Option<Platform>,
    gpu_arch: Option<String>,
    allows_tf32: bool,
    has_separate_kernels: bool,
    kernel_cache: Option<KernelCache>,
    call_overhead_instructions: u32,
    target: TargetMachineOptions,
    dump_dir: Option<PathBuf>,
}

#[warn(missing_docs)]
impl CompileOptions {
    /// The defaults of `preset`.
    pub fn new(preset: OptPreset) -> Self {
        Self { preset, ..Self::default() }
    }

    /// How hard LLVM's code generator works.
    pub fn with_codegen_level(self, level: CodegenLevel) -> Self {
        Self { codegen_level: Some(level), ..self }
    }

    /// Whether a multiply may fuse with an add, 16-bit floats may stay in `f32` between ops, and the order of a sum
    /// may depend on the target. Without it each op rounds as written, to the same bits on every CPU.
    pub fn with_platform_dependent_math(self, allowed: bool) -> Self {
        Self { platform_dependent_math: Some(allowed), ..self }
    }

    /// Whether a large computation that is called from many places is optimized and fused once, before it is inlined.
    pub fn with_flatten_after_fusion(self, enabled: bool) -> Self {
        Self { flatten_after_fusion: Some(enabled), ..self }
    }

    /// Whether arrays take over the memory of those that are no longer needed. Turn it off to rule out the buffer plan
    /// as the cause of a wrong result.
    pub fn with_buffer_reuse(self, enabled: bool) -> Self {
        Self { buffer_reuse: Some(enabled), ..self }
    }

    /// Whether instructions are folded, hoisted and rewritten together. Without it, each is compiled as if an
    /// `opt-barrier` followed it. Lowering and fusion always run.
    pub fn with_simplification(self, enabled: bool) -> Self {
        Self { simplification: Some(enabled), ..self }
    }

    /// Whether the constant weights of products are stored in the order in which a CPU reads them fastest. The executable
    /// then has a copy of its own. Turn this off if several executables are to share the memory of the same weights.
    pub fn with_weight_packing(self, enabled: bool) -> Self {
        Self { weight_packing: Some(enabled), ..self }
    }

    /// The kind of device to compile for. The default is the CPU.
    pub fn with_platform(self, platform: Platform) -> Self {
        Self { platform: Some(platform), ..self }
    }

    /// The oldest GPU that is to run the executable, such as `sm_90`. The default is `sm_80`.
    pub fn with_gpu_arch(self, arch: impl Into<String>) -> Self {
        Self { gpu_arch: Some(arch.into()), ..self }
    }

    /// Whether a GPU may round the operands of an `f32` dot to TF32, unless the dot asks for the highest precision.
    pub fn with_tf32(self, allowed: bool) -> Self {
        Self { allows_tf32: allowed, ..self }
    }

    /// The machine to compile for, which for a GPU executable is the host. The default is this one.
    pub fn with_target(self, target: TargetMachineOptions) -> Self {
        Self { target, ..self }
    }

    /// A folder for the HLO after each stage, the thunks, the kernel IR, the LLVM IR and the assembly.
    pub fn with_dump_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { dump_dir: Some(dir.into()), ..self }
    }

    /// Gives each kernel an object of its own. That compiles more slowly, but a kernel then has the same bytes in every
    /// entry of a bundle, which stores it once. The entry's dumps go into a folder of their own.
    #[doc(hidden)]
    pub fn for_bundle_entry(self, entry: usize) -> Self {
        let dump_dir = self.dump_dir.map(|dir| dir.join(format!("entry{entry}")));
        Self { has_separate_kernels: true, dump_dir, ..self }
    }

    /// Takes CPU kernels from `cache`, and adds the new ones to it. Each kernel gets an object of its own.
    #[doc(hidden)]
    pub fn with_kernel_cache(self, cache: KernelCache) -> Self {
        Self { has_separate_kernels: true, kernel_cache: Some(cache), ..self }
    }

    #[doc(hidden)]
    pub fn kernel_cache(&self) -> Option<&KernelCache> {
        self.kernel_cache.as_ref()
    }

    /// Says what the caller itself spends on each execution, as Python does. Kernels that add little to that are not
    /// worth optimizing.
    #[doc(hidden)]
    pub fn with_call_overhead(self, instructions: u32) -> Self {
        Self { call_overhead_instructions: instructions, ..self }
    }

    /// The instructions that kernels at O0 may add to an execution beyond their [share](Self::o0_slowdown_allowed).
    #[doc(hidden)]
    pub fn o0_instructions_allowed(&self) -> f64 {
        const SHARE_OF_OVERHEAD: f64 = 0.05;
        if self.codegen_level.is_some() { 0.0 } else { SHARE_OF_OVERHEAD * f64::from(self.call_overhead_instructions) }
    }

    pub(crate) fn has_separate_kernels(&self) -> bool {
        self.has_separate_kernels
    }

    #[doc(hidden)]
    pub fn codegen_level(&self) -> CodegenLevel {
        self.codegen_level.unwrap_or(match self.preset {
            OptPreset::FastRuntime => CodegenLevel::O2,
            OptPreset::FastCompile => CodegenLevel::O1,
        })
    }

    /// Kernels are compiled at O0 until they add this share to the estimated run time, unless a level was given.
    #[doc(hidden)]
    pub fn o0_slowdown_allowed(&self) -> f64 {
        match (self.codegen_level, self.preset) {
            (Some(_), _) => 0.0,
            (None, OptPreset::FastRuntime) => 0.005,
            (None, OptPreset::FastCompile) => 0.25,
        }
    }

    #[doc(hidden)]
    pub fn platform_dependent_math(&self) -> bool {
        self.platform_dependent_math.unwrap_or(self.preset == OptPreset::FastRuntime)
    }

    pub(crate) fn flatten_after_fusion(&self) -> bool {
        self.flatten_after_fusion.unwrap_or(self.preset == OptPreset::FastCompile)
    }

    pub(crate) fn simplification(&self) -> bool {
        self.simplification.unwrap_or(true)
    }

    #[doc(hidden)]
    pub fn weight_packing(&self) -> bool {
        self.weight_packing.unwrap_or(true) && self.platform() == Platform::Cpu
    }

    pub(crate) fn buffer_reuse(&self) -> bool {
        self.buffer_reuse.unwrap_or(true)
    }

    /// The kind of device to compile for.
    pub fn platform(&self) -> Platform {
        self.platform.unwrap_or(Platform::Cpu)
    }

    #[doc(hidden)]
    pub fn gpu_arch(&self) -> &str {
        self.gpu_arch.as_deref().unwrap_or("sm_80")
    }

    #[doc(hidden)]
    pub fn allows_tf32(&self) -> bool {
        self.allows_tf32
    }

    /// As it was given, with no defaults filled in.
    pub fn target(&self) -> &TargetMachineOptions {
        &self.target
    }

    /// The folder for dumps, if there is one.
    pub fn dump_dir(&self) -> Option<&Path> {
        self.dump_dir.as_deref()
    }
}

/// The name and the value of each option that can change a program, the target aside.
pub fn settings(options: &CompileOptions) -> Vec<(String, String)> {
    // Without `..`, so that a new option cannot be left out of the cache's key unnoticed.
    let CompileOptions {
        preset,
        codegen_level: _,
        platform_dependent_math: _,
        flatten_after_fusion: _,
        buffer_reuse: _,
        simplification: _,
        weight_packing,
        platform: _,
        gpu_arch: _,
        allows_tf32,
        has_separate_kernels,
        kernel_cache: _,
        call_overhead_instructions: overhead,
        target: _,
        dump_dir: _,
    } = options;
    let preset = match preset {
        OptPreset::FastRuntime => "fast_runtime",
        OptPreset::FastCompile => "fast_compile",
    };
    let mut settings = vec![
        ("opt_preset", preset.to_owned()),
        ("codegen_level", format!("{:?}", options.codegen_level())),
        ("o0_slowdown_allowed", options.o0_slowdown_allowed().to_string()),
        ("platform_dependent_math", options.platform_dependent_math().to_string()),
        ("flatten_after_fusion", options.flatten_after_fusion().to_string()),
        ("buffer_reuse", options.buffer_reuse().to_string()),
        ("simplification", options.simplification().to_string()),
    ];
    if options.platform() == Platform::Gpu {
        settings.extend([("gpu_arch", options.gpu_arch().to_owned()), ("allow_tf32", allows_tf32.to_string())]);
    }
    settings.extend((*weight_packing == Some(false)).then(|| ("weight_packing", false.to_string())));
    settings.extend(has_separate_kernels.then(|| ("separate_kernels", true.to_string())));
    settings.extend((*overhead > 0).then(|| ("call_overhead_instructions", overhead.to_string())));
    settings.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}
