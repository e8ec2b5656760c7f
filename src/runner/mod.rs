//! Replays a program on one device or across a cluster, as `helio run` does.
//!
//! ```
//! use helio::runner::{ArgumentMode, Arguments, Program, RunOptions};
//! use helio::{Cluster, Module};
//!
//! let module = Module::from_text("HloModule m, replica_count=2 ENTRY e { x = s32[] parameter(0)  y = negate(x) }")?;
//! let cluster = Cluster::local(Cluster::DEFAULT_TIMEOUT);
//! let program = Program::interpret(module, &helio::builtin_custom_calls(), &cluster)?;
//! let outcome = program.run(Arguments::MadeUp(ArgumentMode::DeviceId), &RunOptions::default().with_repeats(3))?;
//! assert_eq!(outcome.results().unwrap()[0].as_slice::<i32>()?, [0, -1]);
//! assert_eq!(outcome.run_times().len(), 3);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod arguments;
mod device_axis;
mod options;
mod outcome;
mod passes;
mod pjrt;
mod profile_files;
mod profile_table;
mod program;
mod replay;
mod value_hashes;

use std::fmt::Display;

pub use arguments::{ArgumentMode, Arguments};
#[doc(hidden)]
pub use device_axis::share;
pub use options::{Event, OutputMode, RunOptions};
pub use outcome::Outcome;
pub use pjrt::PjrtPlugin;
#[doc(hidden)]
pub use profile_table::ProfileTable;
pub use program::{DeviceType, Program};
pub use value_hashes::ValueHashes;

use crate::{Buffer, Error, ExecuteError};

/// Displays an array as XLA prints a literal.
pub fn literal(array: &Buffer) -> impl Display {
    hlo_ir::display_array(array.shape(), array.as_bytes())
}

fn failed(error: impl Into<ExecuteError>) -> Error {
    error.into().into()
}
