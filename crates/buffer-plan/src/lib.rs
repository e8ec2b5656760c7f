//! Orders a program's steps and gives each value its memory, with reuse, in-place updates and donation.
//!
//! This crate knows neither HLO nor any device: a step is what it reads and writes, and a payload.

#![forbid(unsafe_code)]

mod assign;
mod check;
mod dataflow;
mod offsets;
mod overlap;
mod schedule;

pub use check::PlanError;
pub use dataflow::{Dataflow, Home, Region, Step, StepKind, ValueId, Write};

/// A value up to this size keeps its memory to itself, so that generated code may hold it in registers instead.
pub const SMALL_VALUE_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    Memory,
    /// Only what the program updates in place shares memory. For telling a wrong plan from a wrong kernel.
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    pub home: Home,
    pub offset_bytes: usize,
    pub size_bytes: usize,
}

/// Where each value is.
pub struct Placement {
    locations: Vec<Location>,
    buffer_numbers: Vec<usize>,
    buffers: Vec<(ValueId, [usize; 2])>,
    temp_bytes: usize,
}

impl Placement {
    pub fn of(&self, value: ValueId) -> Location {
        self.locations[value.index()]
    }

    /// The number of the buffer that holds a value. Values of different buffers share memory only by chance.
    pub fn buffer_of(&self, value: ValueId) -> usize {
        self.buffer_numbers[value.index()]
    }

    /// For each buffer, a value that it holds, and the first and the last step that need it.
    pub fn buffers(&self) -> &[(ValueId, [usize; 2])] {
        &self.buffers
    }

    pub fn temp_bytes(&self) -> usize {
        self.temp_bytes
    }
}

/// Returns the steps in their final order, with the copies that they need, once the checker has accepted them.
///
/// The `n`th result of `main` ends up in `Home::Result(n)`. A loop's variable shares its memory with its initial,
/// next and final values, and the result of a branch with the result of the conditional.
pub fn plan<T>(
    mut dataflow: Dataflow,
    mut main: Region<T>,
    reuse: Reuse,
) -> Result<(Vec<Step<T>>, Placement), PlanError> {
    schedule::schedule(&dataflow, &mut main);
    let buffers = assign::assign(&mut dataflow, &mut main, reuse);
    let placement = offsets::place(&dataflow, &main, &buffers, reuse)?;
    check::check(&dataflow, &main, &placement)?;
    Ok((main.steps, placement))
}
