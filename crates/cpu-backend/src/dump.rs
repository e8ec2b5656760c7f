//! Thunks as `--xla_dump_to` shows them.

use std::fmt::Write;

use backend::describe_slices as slices;
use cpu_runtime::program::{KernelCall, Thunk, ThunkKind};

/// One line for each thunk.
pub(crate) fn thunks(thunks: &[Thunk]) -> String {
    let mut text = String::new();
    write_thunks(&mut text, thunks, 0).expect("a string takes any text");
    text
}

fn call(KernelCall { kernel, reads, writes }: &KernelCall) -> String {
    format!("kernel{kernel}({}) -> {}", slices(reads), slices(writes))
}

fn write_thunks(text: &mut String, thunks: &[Thunk], depth: usize) -> std::fmt::Result {
    for Thunk { name, kind } in thunks {
        write!(text, "{:1$}{name}: ", "", 2 * depth)?;
        match kind {
            ThunkKind::Kernel { call: kernel, items, grain } => {
                writeln!(text, "{}, {items} items by {grain}", call(kernel))?
            }
            ThunkKind::Copy { from, to } => writeln!(text, "copy {} -> {}", slices(&[*from]), slices(&[*to]))?,
            ThunkKind::Contraction(gemm) => {
                let starts = gemm.starts.iter().map(|start| start.axis).collect();
                let axes = [&gemm.batch, &gemm.rows, &gemm.columns, &gemm.depth, &starts].map(|axes| {
                    axes.iter()
                        .map(|axis| format!("{}({},{})", axis.size, axis.lhs_stride, axis.rhs_stride))
                        .collect::<Vec<_>>()
                        .join(" ")
                });
                let ([batch, rows, columns, depth, starts], epilogue) =
                    (axes, gemm.epilogue.as_ref().map(call).unwrap_or_default());
                write!(text, "gemm batch [{batch}] rows [{rows}] columns [{columns}] depth [{depth}] ")?;
                writeln!(text, "starts [{starts}] {epilogue}")?;
            }
            ThunkKind::While { condition, body, .. } => {
                writeln!(text, "while")?;
                write_thunks(text, condition, depth + 2)?;
                write_thunks(text, body, depth + 1)?;
            }
            ThunkKind::Conditional { branches, .. } => {
                writeln!(text, "conditional")?;
                for (number, branch) in branches.iter().enumerate() {
                    writeln!(text, "{:1$}branch {number}", "", 2 * depth + 2)?;
                    write_thunks(text, branch, depth + 2)?;
                }
            }
            other => writeln!(text, "{other:?}")?,
        }
    }
    Ok(())
}
