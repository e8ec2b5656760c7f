//! Kernel IR to LLVM IR to object code or PTX. This is the only crate that uses LLVM.
//!
//! LLVM ends the process on some mistakes, so a caller passes only triples, CPUs and features that it knows.

mod instructions;
mod memory;
mod ptx;
mod translate;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Once;

use inkwell::OptimizationLevel;
use inkwell::context::Context;
use inkwell::module::Module;
use inkwell::passes::PassBuilderOptions;
use inkwell::targets::{CodeModel, FileType, InitializationConfig, RelocMode, Target, TargetMachine, TargetTriple};
use kernel_ir::Function;

pub use ptx::{GpuKernel, compile_to_ptx};

/// A larger local is a row that loops index, and stays in memory.
const MAX_REGISTER_LOCAL_BYTES: usize = 64;

#[derive(Debug, thiserror::Error)]
#[error("LLVM failed to {action}: {message}")]
pub struct CodegenError {
    action: &'static str,
    message: String,
}

fn failed_to<E: ToString>(action: &'static str) -> impl Fn(E) -> CodegenError {
    move |error| CodegenError { action, message: error.to_string() }
}

/// How hard LLVM's code generator works.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum CodegenLevel {
    /// No optimization: the fastest to compile.
    O0,
    /// LLVM's `Less`.
    O1,
    /// LLVM's `Default`.
    O2,
    /// LLVM's `Aggressive`.
    O3,
}

#[derive(Clone, Copy, Debug)]
pub struct Machine<'a> {
    pub triple: &'a str,
    pub cpu: &'a str,
    pub features: &'a str,
    pub level: CodegenLevel,
}

pub struct Object {
    pub bytes: Vec<u8>,
    /// The LLVM IR and the assembly, if they were asked for.
    pub listings: Option<[String; 2]>,
}

pub fn llvm_version() -> String {
    let (major, minor, patch) = inkwell::support::get_llvm_version();
    format!("{major}.{minor}.{patch}")
}

/// A thread keeps this many code generators: enough for two levels on a CPU and on a GPU.
const KEPT_GENERATORS: usize = 4;

thread_local! {
    /// A code generator builds its tables for the instruction set on first use, which takes longer than a small kernel
    /// does. So each thread keeps those that it made last, with their descriptions.
    static GENERATORS: RefCell<VecDeque<(String, Rc<TargetMachine>)>> = const { RefCell::new(VecDeque::new()) };
}

/// Returns a code generator, and an empty module for it.
fn prepare<'c>(context: &'c Context, machine: Machine<'_>) -> Result<(Rc<TargetMachine>, Module<'c>), CodegenError> {
    let description = format!("{machine:?}");
    let generator = GENERATORS.with_borrow_mut(|kept| {
        if let Some((_, generator)) = kept.iter().find(|(known, _)| *known == description) {
            return Ok(Rc::clone(generator));
        }
        let generator = Rc::new(new_generator(machine)?);
        kept.truncate(KEPT_GENERATORS - 1);
        kept.push_front((description, Rc::clone(&generator)));
        Ok(generator)
    })?;
    let module = context.create_module("kernels");
    module.set_triple(&generator.get_triple());
    module.set_data_layout(&generator.get_target_data().get_data_layout());
    Ok((generator, module))
}

fn new_generator(machine: Machine<'_>) -> Result<TargetMachine, CodegenError> {
    static REGISTER_TARGETS: Once = Once::new();
    REGISTER_TARGETS.call_once(|| {
        let config = InitializationConfig { asm_parser: false, disassembler: false, ..InitializationConfig::default() };
        Target::initialize_x86(&config);
        Target::initialize_aarch64(&config);
        Target::initialize_nvptx(&config);
    });
    let triple = TargetTriple::create(machine.triple);
    let level = match machine.level {
        CodegenLevel::O0 => OptimizationLevel::None,
        CodegenLevel::O1 => OptimizationLevel::Less,
        CodegenLevel::O2 => OptimizationLevel::Default,
        CodegenLevel::O3 => OptimizationLevel::Aggressive,
    };
    Target::from_triple(&triple)
        .map_err(failed_to("find the target"))?
        .create_target_machine(&triple, machine.cpu, machine.features, level, RelocMode::PIC, CodeModel::Small)
        .ok_or(machine.triple)
        .map_err(failed_to("set up the target"))
}

/// Compiles named functions into one relocatable object. Calls on different threads do not wait for each other.
pub fn compile(
    functions: &[(&str, &Function)],
    machine: Machine<'_>,
    with_listings: bool,
) -> Result<Object, CodegenError> {
    let context = Context::create();
    let (target_machine, module) = prepare(&context, machine)?;
    let mut translator = translate::Translator::new(&context, &module);
    for (name, function) in functions {
        let translated = translator.cpu_function(name, function).map_err(failed_to("build a kernel"))?;
        // Kernels are already vectorized, hoisted and free of repeats. Only locals need passes, to become registers.
        if function.locals_bytes().iter().any(|&size_bytes| size_bytes <= MAX_REGISTER_LOCAL_BYTES) {
            let passes = "sroa,early-cse,simplifycfg";
            translated
                .run_passes(passes, &target_machine, PassBuilderOptions::create())
                .map_err(failed_to("run its passes"))?;
        }
    }
    if cfg!(debug_assertions) {
        module.verify().map_err(failed_to("verify a kernel"))?;
    }
    let emit = |module, file_type| {
        target_machine.write_to_memory_buffer(module, file_type).map_err(failed_to("generate code"))
    };
    // Generating code changes a module, so the listing is made from a copy.
    let copy = with_listings.then(|| module.clone());
    let listings = match &copy {
        Some(copy) => {
            Some([copy.to_string(), String::from_utf8_lossy(emit(copy, FileType::Assembly)?.as_slice()).into_owned()])
        }
        None => None,
    };
    Ok(Object { bytes: emit(&module, FileType::Object)?.as_slice().to_vec(), listings })
}
