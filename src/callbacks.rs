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

/// Begins the name of a callback's instruction, if `file:line` follows.
const LOCATED: &str = "callback@";

/// Names each callback after its source line. An executable keeps its instructions' names, outside its fingerprint.
pub(crate) fn with_source_lines(module: hlo_ir::Module) -> hlo_ir::Module {
    hlo_ir::edit_custom_calls(module, |call, name, Metadata { source_file, source_line, .. }| {
        if TARGETS.contains(&&*call.target) && !source_file.is_empty() {
            *name = format!("{LOCATED}{}:{source_line}", executable::printable(source_file)).into();
        }
    })
}

fn source_line(site: &CallSite) -> Option<&str> {
    site.instruction().strip_prefix(LOCATED)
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
        // A GPU falls back on the CPU's handlers. One of its own would hide a handler that replaces this.
        registry.register_with_instantiate(target, Platform::Cpu, instantiate);
    }
}

fn described(site: &CallSite) -> impl Display {
    fmt::from_fn(|f| match (source_line(site), site.attributes().integer::<u64>("index")) {
        (Some(source), _) => write!(f, "the Python callback at {source}"),
        (_, Ok(index)) => write!(f, "Python callback {index} (lower with debug_info=True to see its source line)"),
        _ => f.write_str("a Python callback"),
    })
}

fn stand_in(call: &Call<'_>, listener: impl CallbackListener) -> Result<(), HandlerError> {
    let site = call.site();
    if !site.results().is_empty() {
        let remedy = "If it is one of Equinox's run-time checks, that check has failed; EQX_ON_ERROR=nan exports without \
                      them. Otherwise, export the function without the callback, or register a Rust handler for this \
                      custom call";
        // The runtime's error begins with the instruction's name, and so with the source line.
        return Err(format!("a Python callback was reached, and there is no Python to run it. {remedy}").into());
    }
    let operands =
        (0..site.operands().len()).map(|operand| call.operand_bytes(operand)).collect::<Result<Vec<_>, _>>()?;
    listener.print(&fmt::from_fn(|f| {
        write!(f, "{}:", source_line(site).unwrap_or("callback"))?;
        let mut arrays = site.operands().iter().zip(&operands);
        arrays.try_for_each(|(shape, bytes)| write!(f, " {}", hlo_ir::display_array(shape, bytes)))
    }));
    Ok(())
}
