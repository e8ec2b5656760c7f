//! Shares kernels out among LLVM modules, and compiles those in parallel.

use std::cmp::Reverse;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use kernel_ir::Function;
use llvm_codegen::CodegenLevel;
use runtime_core::KernelSymbol;

use crate::{CompileError, CompileOptions};

/// What LLVM spends on any function, in instructions' worth of time.
const FUNCTION_OVERHEAD: usize = 40;
/// How many times faster LLVM is at O0.
const O0_SPEEDUP: usize = 3;
/// Each module costs about as much as a small kernel, so there are only as many as there is work to share.
const WEIGHT_PER_MODULE: usize = 6000;
const MAX_MODULES: usize = 16;

/// The kernels of one LLVM module.
struct Share {
    level: CodegenLevel,
    kernels: Vec<usize>,
    weight: usize,
}

/// The split depends on the kernels alone, so that the objects are the same for any number of threads.
fn share_out(functions: &[&Function], levels: &[CodegenLevel]) -> Vec<Share> {
    let weight = |kernel: usize| {
        (functions[kernel].body().len() + FUNCTION_OVERHEAD)
            * if levels[kernel] == CodegenLevel::O0 { 1 } else { O0_SPEEDUP }
    };
    let mut heaviest_first: Vec<usize> = (0..functions.len()).collect();
    heaviest_first.sort_by_key(|&kernel| Reverse(weight(kernel)));
    let total: usize = (0..functions.len()).map(weight).sum();
    let target_weight = total.div_ceil((total / WEIGHT_PER_MODULE).next_power_of_two().clamp(2, MAX_MODULES));
    let mut shares: Vec<Share> = Vec::new();
    for kernel in heaviest_first {
        let (level, weight) = (levels[kernel], weight(kernel));
        match shares.iter_mut().find(|share| share.level == level && share.weight + weight / 2 <= target_weight) {
            Some(share) => {
                share.weight += weight;
                share.kernels.push(kernel);
            }
            None => shares.push(Share { level, kernels: vec![kernel], weight }),
        }
    }
    shares.sort_by_key(|share| Reverse(share.weight));
    shares
}

/// Returns the objects, and where each function is. `compile_object` is given the object's number, its level, and the
/// names and numbers of its functions.
pub fn compile_in_parallel(
    functions: &[&Function],
    levels: &[CodegenLevel],
    options: &CompileOptions,
    compile_object: impl Fn(usize, CodegenLevel, &[(&str, usize)]) -> Result<Bytes, CompileError> + Sync,
) -> Result<(Vec<Bytes>, Vec<KernelSymbol>), CompileError> {
    let alone = |(kernel, &level): (usize, _)| Share { level, kernels: vec![kernel], weight: 0 };
    let is_separate = options.has_separate_kernels();
    let shares =
        if is_separate { levels.iter().enumerate().map(alone).collect() } else { share_out(functions, levels) };
    // A kernel's number differs between executables, so it must not be in an object that they can share.
    let name = |kernel: usize| if is_separate { "kernel".to_owned() } else { format!("kernel{kernel}") };
    let mut symbols: Vec<_> =
        (0..functions.len()).map(|kernel| KernelSymbol { object: 0, name: name(kernel) }).collect();
    for (object, share) in shares.iter().enumerate() {
        share.kernels.iter().for_each(|&kernel| symbols[kernel].object = object);
    }
    let compile_one = |number: usize| {
        let Share { level, kernels, .. } = &shares[number];
        let named: Vec<_> = kernels.iter().map(|&kernel| (symbols[kernel].name.as_str(), kernel)).collect();
        compile_object(number, *level, &named)
    };

    // The calling thread takes part, and every thread takes the heaviest share that is left.
    let (next, objects) = (AtomicUsize::new(0), shares.iter().map(|_| OnceLock::new()).collect::<Vec<_>>());
    let work = || {
        for number in
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&number| number < shares.len())
        {
            objects[number].get_or_init(|| compile_one(number));
        }
    };
    match shares.len() {
        0 | 1 => work(),
        count => rayon::in_place_scope(|scope| {
            (1..count.min(rayon::current_num_threads())).for_each(|_| scope.spawn(|_| work()));
            work();
        }),
    }
    Ok((objects.into_iter().filter_map(OnceLock::into_inner).collect::<Result<_, _>>()?, symbols))
}
