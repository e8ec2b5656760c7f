//! Stand-ins for the Python callbacks of an exported JAX program.
//!
//! Equinox's run-time checks, and so every diffrax program, have callbacks on branches that a correct run never takes.
//! So a callback must not keep a module from loading, and fails only if it is reached and has to return something.

use std::fmt::{self, Display};

use hlo_ir::Metadata;

use crate::{Call, CallSite, CustomCallRegistry, HandlerError, Platform};

const TARGETS: [&str; 8] = [
    "xla_ffi_python_cpu_callback",
    "xla_ffi_python_gpu_callback",
    "xla_ffi_partitioned_python_cpu_callback",
    "xla_ffi_partitioned_python_gpu_callback",
    "xla_buffer_python_cpu_callback",
    "xla_buffer_python_gpu_callback",
    "xla_python_cpu_callback",
    "xla_python_gpu_callback",
];

/// The attribute that holds a callback's `file:line`.
const SOURCE: &str = "source";

/// Copies each callback's source line into its attributes, which are all that an executable keeps of a call.
pub(crate) fn with_source_lines(module: hlo_ir::Module) -> hlo_ir::Module {
    hlo_ir::edit_custom_calls(module, |call, Metadata { source_file, source_line, .. }| {
        if TARGETS.contains(&&*call.target) && !source_file.is_empty() {
            call.backend_config = call.backend_config.with_string(SOURCE, &format!("{source_file}:{source_line}"));
        }
    })
}

/// Where the stand-ins report.
pub trait CallbackListener: Copy + Send + Sync + 'static {
    /// A callback has been loaded.
    fn warn(self, warning: &dyn Display);

    /// A callback that returns nothing has been reached.
    fn print(self, line: &dyn Display);
}

/// Reports through `tracing`.
#[derive(Clone, Copy)]
pub(crate) struct Log;

impl CallbackListener for Log {
    fn warn(self, warning: &dyn Display) {
        tracing::warn!("{warning}");
    }

    fn print(self, line: &dyn Display) {
        tracing::info!("{line}");
    }
}

/// Registers the stand-ins, for every target that JAX has used for a callback.
pub fn register_python_callbacks(registry: &mut CustomCallRegistry, listener: impl CallbackListener) {
    let instantiate = move |site: &CallSite| {
        let effect = if site.results().is_empty() { "only report its operands" } else { "fail the execution" };
        listener.warn(&format_args!("{} has no handler; if it is reached, it will {effect}", described(site)));
        Ok(move |call: &mut Call<'_>| stand_in(call, listener))
    };
    for target in TARGETS {
        registry.register_with_instantiate(target, Platform::Cpu, instantiate);
        registry.register_with_instantiate(target, Platform::Gpu, instantiate);
    }
}

fn described(site: &CallSite) -> impl Display {
    fmt::from_fn(|f| match (site.attributes().string(SOURCE), site.attributes().integer::<u64>("index")) {
        (Ok(source), _) => write!(f, "the Python callback at {}", source.escape_debug()),
        (_, Ok(index)) => write!(f, "Python callback {index} (export with debug_info=True to see its source line)"),
        _ => f.write_str("a Python callback"),
    })
}

fn stand_in(call: &Call<'_>, listener: impl CallbackListener) -> Result<(), HandlerError> {
    let site = call.site();
    if !site.results().is_empty() {
        let remedy = "If it is one of Equinox's run-time checks, that check has failed; EQX_ON_ERROR=nan exports without \
                      them. Otherwise, export the function without the callback, or register a Rust handler for this \
                      custom call";
        return Err(format!("{} was reached, and there is no Python to run it. {remedy}", described(site)).into());
    }
    let operands =
        (0..site.operands().len()).map(|operand| call.operand_bytes(operand)).collect::<Result<Vec<_>, _>>()?;
    listener.print(&fmt::from_fn(|f| {
        match site.attributes().string(SOURCE) {
            Ok(source) => write!(f, "{}:", source.escape_debug())?,
            Err(_) => f.write_str("callback:")?,
        }
        let mut arrays = site.operands().iter().zip(&operands);
        arrays.try_for_each(|(shape, bytes)| write!(f, " {}", hlo_ir::display_array(shape, bytes)))
    }));
    Ok(())
}
