//! Serves an executable that takes and returns one `f32` array: `cargo run --release -p deploy -- model.helio`.
//!
//! Each line of the standard input is a request, with the array's elements. This program contains no compiler.
//! Because it makes a minimal client, it contains no LAPACK routines and no GPU runtime either.

use std::error::Error;
use std::process::ExitCode;
use std::{env, io};

use helio::{BufferView, BufferViewMut, Client, Compiled, Device, Executable, ExecuteOptions};

fn main() -> ExitCode {
    serve().inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn serve() -> Result<(), Box<dyn Error>> {
    let path = env::args_os().nth(1).ok_or("usage: deploy MODEL.helio")?;
    // SAFETY: an executable is native code, and whoever starts the server chooses one that they trust.
    let model = Client::minimal(Device::host()).load(unsafe { Compiled::from_file(path)? })?;
    let ([_], [result]) = (model.signature().parameters(), model.signature().results()) else {
        return Err("the model must take one array and return one".into());
    };
    let mut response = vec![0.0; result.element_count()];
    for line in io::stdin().lines() {
        match answer(&*model, &line?, &mut response) {
            Ok(()) => println!("{}", response.iter().map(|x| format!("{x:.3}")).collect::<Vec<_>>().join(" ")),
            Err(error) => println!("bad request: {error}"),
        }
    }
    Ok(())
}

/// The model reads and writes the server's own memory.
fn answer(model: &dyn Executable, line: &str, response: &mut [f32]) -> Result<(), Box<dyn Error>> {
    let request = line.split_whitespace().map(str::parse).collect::<Result<Vec<f32>, _>>()?;
    let request = BufferView::from_slice(model.signature().parameters()[0].dims(), &request)?;
    let response = BufferViewMut::from_slice(model.signature().results()[0].dims(), response)?;
    Ok(model.execute_into(vec![(&request).into()], &mut [response], &ExecuteOptions::default())?)
}
