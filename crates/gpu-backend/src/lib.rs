//! The compiler for NVIDIA GPUs: from a verified module to thunks and PTX. It needs no GPU and runs nothing.

#![forbid(unsafe_code)]

mod host;
mod kernel;
mod kernels;
mod lower;
mod thunks;

use backend::{Compilation, CompileError, CompileOptions, Compiled, Planned};
use executable::ResolvedTarget;
use hlo_ir::Module;

pub use gpu_runtime::program::{Program, Thunk, ThunkKind};

/// The compute capabilities that LLVM knows, from the oldest that Helio supports.
const COMPUTE_CAPABILITIES: [u32; 10] = [80, 86, 87, 89, 90, 100, 103, 110, 120, 121];

fn compute_capability(arch: &str) -> Result<u32, CompileError> {
    let names = COMPUTE_CAPABILITIES.map(|capability| format!("sm_{capability}"));
    match names.iter().position(|name| name == arch) {
        Some(at) => Ok(COMPUTE_CAPABILITIES[at]),
        None => Err(CompileError::UnknownGpuArch { arch: arch.to_owned(), known: names.join(", ") }),
    }
}

/// Compiles a module that has passed the verifier. Kernels are compiled on the current rayon pool.
pub fn compile(module: Module, options: &CompileOptions) -> Result<Compiled<Program>, CompileError> {
    let (compute_capability, target) =
        (compute_capability(options.gpu_arch())?, ResolvedTarget::new(options.target())?);
    let mut compilation = Compilation::begin(&module, options)?;
    let (module, host) = host::outline(module, options)?;
    let mut lowerer = lower::Lowerer::new(options, host);
    let Planned { steps, placement, constants } = compilation.plan(module, &mut lowerer)?;

    let kernels = lowerer.kernels.all();
    let thunks = backend::emit_thunks(&steps, &placement, &mut thunks::GpuThunks, &mut compilation.origins);
    compilation.dump.write("thunks.txt", || backend::describe_thunks(&thunks, thunks::describe))?;
    compilation.dump.write("kernels.txt", || lowerer.kernels.to_string())?;
    compilation.lap("thunks");

    let (dump, functions) = (&compilation.dump, kernels.iter().map(|kernel| &kernel.function).collect::<Vec<_>>());
    let levels = vec![options.codegen_level(); kernels.len()];
    let (objects, kernels) = backend::compile_in_parallel(&functions, &levels, options, |number, level, members| {
        let named: Vec<_> = members.iter().map(|&(name, kernel)| (name, kernels[kernel])).collect();
        let (ptx, listing) = llvm_codegen::compile_to_ptx(&named, options.gpu_arch(), level, dump.is_enabled())?;
        dump.write(&format!("object{number}.ll"), || listing.unwrap_or_default())?;
        dump.write(&format!("object{number}.ptx"), || String::from_utf8_lossy(&ptx).into_owned())?;
        Ok(ptx.into())
    })?;
    compilation.lap("llvm");

    let (temp_bytes, host_programs) = (placement.temp_bytes(), lowerer.host.into_programs());
    let program = Program { compute_capability, thunks, temp_bytes, constants, objects, kernels, host_programs };
    Ok(compilation.finish(program, target.named, None))
}
