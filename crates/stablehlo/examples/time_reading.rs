//! Prints the milliseconds that reading a file takes, and those until it is a verified HLO module.

use std::time::Instant;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bytes = std::fs::read(std::env::args().nth(1).ok_or("usage: time_reading FILE")?)?;
    let start = Instant::now();
    let program = stablehlo::Program::read(bytes.into())?;
    let read = start.elapsed();
    let _module = program.specialize_sizes(&[])?;
    println!("{} {}", read.as_secs_f64() * 1e3, start.elapsed().as_secs_f64() * 1e3);
    Ok(())
}
