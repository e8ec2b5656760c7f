//! The functions of the CUDA driver that Helio calls, as `cuda.h` declares them.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use super::libraries::{self, functions};
use crate::device::{Address, DeviceError};

/// CUDA 11.4 has the youngest function that is called here, `cuGraphInstantiateWithFlags`.
const MIN_VERSION: c_int = 11040;

/// A context, a module, a function, a stream, a graph or an event.
pub(super) type Handle = *mut c_void;

/// A `CUresult`. It is no enum, because a later driver may return a number that is not known here.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Status(c_int);

impl Status {
    pub(super) const SUCCESS: Self = Self(0);
    pub(super) const OUT_OF_MEMORY: Self = Self(2);
    pub(super) const INVALID_IMAGE: Self = Self(200);
    pub(super) const INVALID_PTX: Self = Self(218);
    pub(super) const UNSUPPORTED_PTX_VERSION: Self = Self(222);
    pub(super) const NOT_FOUND: Self = Self(500);
    pub(super) const NOT_READY: Self = Self(600);
}

functions! {
    Functions -> Status {
        cuGetErrorName(Status, *mut *const c_char);
        cuInit(c_uint);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGet(*mut c_int, c_int);
        cuDeviceGetName(*mut c_char, c_int, c_int);
        cuDeviceGetAttribute(*mut c_int, c_int, c_int);
        cuDeviceTotalMem_v2(*mut usize, c_int);
        cuDevicePrimaryCtxRetain(*mut Handle, c_int);
        cuDevicePrimaryCtxRelease_v2(c_int);
        cuCtxPushCurrent_v2(Handle);
        cuCtxPopCurrent_v2(*mut Handle);
        cuMemAlloc_v2(*mut Address, usize);
        cuMemFree_v2(Address);
        cuMemcpyHtoDAsync_v2(Address, *const c_void, usize, Handle);
        cuMemcpyDtoHAsync_v2(*mut c_void, Address, usize, Handle);
        cuMemcpyDtoDAsync_v2(Address, Address, usize, Handle);
        cuMemsetD8Async(Address, u8, usize, Handle);
        cuModuleLoadDataEx(*mut Handle, *const c_void, c_uint, *mut c_int, *mut *mut c_void);
        cuModuleGetFunction(*mut Handle, Handle, *const c_char);
        cuModuleUnload(Handle);
        cuLaunchKernel(
            Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void,
        );
        cuStreamCreate(*mut Handle, c_uint);
        cuStreamQuery(Handle);
        cuStreamSynchronize(Handle);
        cuStreamDestroy_v2(Handle);
        cuStreamBeginCapture_v2(Handle, c_int);
        cuStreamEndCapture(Handle, *mut Handle);
        cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
        cuGraphDestroy(Handle);
        cuGraphLaunch(Handle, Handle);
        cuGraphExecDestroy(Handle);
        cuEventCreate(*mut Handle, c_uint);
        cuEventRecord(Handle, Handle);
        cuEventSynchronize(Handle);
        cuEventElapsedTime(*mut f32, Handle, Handle);
        cuEventDestroy_v2(Handle);
    }
}

/// The driver, loaded and initialized.
pub(super) struct Driver {
    pub(super) functions: Functions,
    /// A thousand times the major version of CUDA, plus ten times the minor.
    pub(super) version: c_int,
}

impl Driver {
    pub(super) fn get() -> Result<&'static Self, DeviceError> {
        static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().map_err(|reason| DeviceError::Unavailable(reason.clone()))
    }

    fn load() -> Result<Self, String> {
        let library = libraries::driver().map_err(|tried| format!("the CUDA driver is not installed: {tried}"))?;
        let mut version = 0;
        // An old driver lacks some of the table's functions, so its version is asked first.
        // SAFETY: every driver has this function, which writes one integer.
        let status = unsafe {
            library.function::<unsafe extern "C" fn(*mut c_int) -> Status>("cuDriverGetVersion")?(&mut version)
        };
        if status == Status::SUCCESS && version < MIN_VERSION {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return Err(format!("the driver is for CUDA {major}.{minor}, and 11.4 is the least"));
        }
        let driver = Self { functions: Functions::look_up(&library)?, version };
        // SAFETY: it takes only flags, which must be zero.
        let initialized = driver.check("cuInit", unsafe { (driver.functions.cuInit)(0) });
        initialized.and(driver.check("cuDriverGetVersion", status)).map_err(|error| error.to_string())?;
        Ok(driver)
    }

    pub(super) fn check(&self, function: &str, status: Status) -> Result<(), DeviceError> {
        if status == Status::SUCCESS {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: it writes null or a terminated string that is never freed.
        let name = unsafe {
            (self.functions.cuGetErrorName)(status, &mut name);
            if name.is_null() { format!("error {}", status.0).into() } else { CStr::from_ptr(name).to_string_lossy() }
        };
        Err(DeviceError::Failed(format!("{function} failed with {name}")))
    }
}
