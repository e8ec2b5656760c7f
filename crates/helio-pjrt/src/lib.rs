//! Helio as a PJRT plugin: a shared library that exports only [`GetPjrtApi`]. It is a thin layer over the facade.
//!
//! `abi` has the rules of the C interface, and `api` lists its functions in their order. Each function is ordinary Rust
//! in the module of the object that it acts on. `ffi` is the caller's side of XLA's interface for custom calls, and
//! `python` is what the package `helio-jax` uses beyond PJRT.

mod abi;
mod api;
mod buffer;
mod client;
mod device;
mod error;
mod event;
mod execute;
mod ffi;
mod hardware;
mod host_array;
mod in_flight;
mod interrupt;
mod layout;
mod loaded;
mod options;
mod partitioners;
mod ports;
mod processes;
mod profiler;
mod program;
mod python;
mod shardings;
#[cfg(test)]
mod tests;
mod together;
mod transfer;
mod types;
mod wire;

use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Returns the plugin's `PJRT_Api`, which is valid for as long as the library is loaded.
#[unsafe(no_mangle)]
pub extern "C" fn GetPjrtApi() -> *const c_void {
    std::ptr::from_ref(&api::API).cast()
}

/// Every update under the plugin's locks is complete in itself, so a panic leaves nothing half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
