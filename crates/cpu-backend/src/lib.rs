//! The CPU compiler, which turns a verified module into a program of plain data. It runs nothing.
//!
//! After the passes, `lower` turns each fusion into a formula, and each other instruction into a call of a routine of
//! the runtime. The buffer plan gives every value its memory. `thunks` then lists the program's thunks, `kernel`
//! vectorizes each distinct formula, and LLVM compiles the results to object code.

#![forbid(unsafe_code)]

mod inliner;
mod kernel;
mod kernels;
mod levels;
mod lower;
mod native;
mod parallel_loop;
mod primitives;
mod target;
mod thunks;

use backend::{Compilation, Planned};
use cpu_runtime::program::Program;
use hlo_ir::Module;
use llvm_codegen::Machine;

pub use backend::{
    CodegenLevel, CompileError, CompileOptions, Compiled, KernelCache, OptPreset, llvm_version, settings,
};

/// Compiles a module that has passed the verifier. Kernels are compiled on the current rayon pool.
pub fn compile(module: Module, options: &CompileOptions) -> Result<Compiled<Program>, CompileError> {
    let (mut compilation, target) = (Compilation::begin(&module, options)?, target::Target::new(options.target())?);
    let mut lowerer = lower::Lowerer::new(kernels::Kernels::new(&target, options), target.capabilities(options));
    let Planned { steps, placement, constants } = compilation.plan(module, &mut lowerer)?;

    let mut kernels = lowerer.kernels;
    let thunks = backend::emit_thunks(&steps, &placement, &mut kernels, &mut compilation.origins);
    compilation.dump.write("thunks.txt", || backend::describe_thunks(&thunks, thunks::describe))?;
    compilation.dump.write("kernels.txt", || kernels.to_string())?;
    let (levels, instructions) = levels::choose(&thunks, &kernels, options);
    compilation.lap("kernel_ir");

    let (functions, dump, cpu) = (kernels.functions(), &compilation.dump, &target.options);
    let (objects, kernels) = backend::compile_in_parallel(&functions, &levels, options, |number, level, members| {
        let machine = Machine { triple: cpu.triple(), cpu: cpu.cpu(), features: cpu.features(), level };
        let compile = || {
            let named: Vec<_> = members.iter().map(|&(name, kernel)| (name, functions[kernel])).collect();
            let object = llvm_codegen::compile(&named, machine, dump.is_enabled())?;
            for (extension, listing) in ["ll", "s"].into_iter().zip(object.listings.into_iter().flatten()) {
                dump.write(&format!("object{number}.{extension}"), || listing)?;
            }
            Ok(object.bytes.into())
        };
        match (options.kernel_cache(), members) {
            (Some(cache), &[(_, kernel)]) if !dump.is_enabled() => cache.object(functions[kernel], machine, compile),
            _ => compile(),
        }
    })?;
    compilation.lap("llvm");

    let program = Program { thunks, temp_bytes: placement.temp_bytes(), constants, objects, kernels };
    Ok(compilation.finish(program, target.named, Some(instructions)))
}
