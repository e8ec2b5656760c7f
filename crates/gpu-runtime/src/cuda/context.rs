//! A device's primary context, which Helio shares with the rest of its process.

use std::ffi::c_int;
use std::ptr;

use super::driver::{Driver, Functions, Handle, Status};
use crate::device::{Address, DeviceError};

pub(super) struct Context {
    pub(super) driver: &'static Driver,
    pub(super) device: c_int,
    pub(super) handle: Handle,
}

// SAFETY: a context may be current on any number of threads, and the driver's functions are thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(super) fn retain_primary(driver: &'static Driver, device: c_int) -> Result<Self, DeviceError> {
        let mut handle = ptr::null_mut();
        // SAFETY: it writes one handle.
        let status = unsafe { (driver.functions.cuDevicePrimaryCtxRetain)(&mut handle, device) };
        driver.check("cuDevicePrimaryCtxRetain", status)?;
        Ok(Self { driver, device, handle })
    }

    pub(super) fn identity(&self) -> usize {
        self.handle.addr()
    }

    /// Makes this context current during `work`, and then gives the thread back the one that it had.
    pub(super) fn enter<T>(&self, work: impl FnOnce(&Functions) -> T) -> Result<T, DeviceError> {
        let (driver, cuda) = (self.driver, &self.driver.functions);
        // SAFETY: the context is retained.
        driver.check("cuCtxPushCurrent", unsafe { (cuda.cuCtxPushCurrent_v2)(self.handle) })?;
        let outcome = work(cuda);
        // SAFETY: this pops what was pushed above, and writes one handle.
        driver.check("cuCtxPopCurrent", unsafe { (cuda.cuCtxPopCurrent_v2)(&mut ptr::null_mut()) })?;
        Ok(outcome)
    }

    pub(super) fn call(&self, function: &str, call: impl FnOnce(&Functions) -> Status) -> Result<(), DeviceError> {
        self.driver.check(function, self.enter(call)?)
    }

    /// Calls a function that frees something. It fails only after a fault, which has been reported and which leaves the
    /// context unusable, so there is nothing more to do.
    pub(super) fn release<T>(&self, call: impl FnOnce(&Functions) -> T) {
        let _ = self.enter(call);
    }

    /// The driver aligns every allocation to at least 256 bytes.
    pub(super) fn allocate(&self, size_bytes: usize) -> Result<Address, DeviceError> {
        let mut address = 0;
        // SAFETY: it writes one address.
        match self.enter(|cuda| unsafe { (cuda.cuMemAlloc_v2)(&mut address, size_bytes) })? {
            Status::OUT_OF_MEMORY => Err(DeviceError::OutOfMemory { size_bytes }),
            status => self.driver.check("cuMemAlloc", status).map(|()| address),
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once.
        unsafe { (self.driver.functions.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}
