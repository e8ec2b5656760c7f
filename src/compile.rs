//! Compilation, for either platform.

use std::time::Instant;

pub use cpu_backend::{CodegenLevel, CompileOptions, OptPreset};
use executable_serde::{Build, Input, Package, Program};

use crate::{Bundle, Compiled, Error, Module, Platform, SymbolicModule};

/// Compiles a module to native code or PTX, using the current rayon pool. The result can be saved, and may be for
/// another machine. To run a module here and now, use [`Client::compile`](crate::Client::compile).
///
/// ```
/// use helio::{CompileOptions, Module, TargetMachineOptions};
///
/// let module = Module::from_text("ENTRY main { x = f32[2] parameter(0)  ROOT y = f32[2] multiply(x, x) }")?;
/// let target = TargetMachineOptions::new("aarch64-unknown-linux-gnu", "neoverse-v2", "");
/// let mut file = Vec::new();
/// helio::compile(module, &CompileOptions::default().with_target(target))?.write_to(&mut file)?;
/// assert!(file.starts_with(&helio::Compiled::MAGIC));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn compile(module: Module, options: &CompileOptions) -> Result<Compiled, Error> {
    Error::from_panics("compiling", || run_backend(module, options))
}

/// Compiles a module for every combination of the `sizes` of its variables.
///
/// ```
/// use helio::{CompileOptions, SymbolicModule};
///
/// let module = SymbolicModule::from_stablehlo(
///     "func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
///         %0 = stablehlo.add %x, %x : tensor<?xf32>
///         return %0 : tensor<?xf32>
///     }",
/// )?;
/// let bundle = helio::compile_bundle(&module, &[("arg0_0", &[1, 8, 64])], &CompileOptions::default())?;
/// assert_eq!(bundle.entries().len(), 3);
/// # Ok::<(), helio::Error>(())
/// ```
pub fn compile_bundle(
    module: &SymbolicModule,
    sizes: &[(&str, &[usize])],
    options: &CompileOptions,
) -> Result<Bundle, Error> {
    Bundle::build(module, sizes, |entry, module| compile(module, &options.clone().for_bundle_entry(entry)))
}

fn run_backend(module: Module, options: &CompileOptions) -> Result<Compiled, Error> {
    let module = module.into_ir();
    let (start, (input, warnings)) = (Instant::now(), crate::sharded::partition_if_needed(module.clone())?);
    let partitioning =
        (input.config().is_partitioned != module.config().is_partitioned).then(|| ("partition", start.elapsed()));
    let (input, module) = (crate::callbacks::with_source_lines(input), Input::new(module));
    let made = match options.platform() {
        Platform::Gpu => gpu_backend::compile(input, options).map(|made| made.map_program(Program::Gpu)),
        _ => cpu_backend::compile(input, options).map(|made| made.map_program(Program::Cpu)),
    };
    let cpu_backend::Compiled { program, signature, target, debug_info, max_instructions, stages } =
        made.map_err(Error::of_compile)?;
    let features = target.features().split(',').filter_map(|feature| feature.strip_prefix('+'));
    let required_features = if program.has_host_code() { features.map(str::to_owned).collect() } else { Vec::new() };
    let (settings, compiler) = (cpu_backend::settings(options), compiler_versions());
    let build = Build { program, signature, target, required_features, settings, compiler };
    let (package, stages) =
        (Package::new(module, build).with_debug_info(debug_info), partitioning.into_iter().chain(stages));
    Ok(Compiled { package, max_instructions, stages: stages.collect(), warnings })
}

pub(crate) fn compiler_versions() -> String {
    format!("Helio {}, LLVM {}", env!("CARGO_PKG_VERSION"), cpu_backend::llvm_version())
}
