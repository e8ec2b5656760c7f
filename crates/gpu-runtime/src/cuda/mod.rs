//! The device interface over the CUDA driver, which is loaded at run time.

mod blas;
mod context;
mod cupti;
mod driver;
mod libraries;
mod nccl;
mod stream;

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use executable::{DeviceCounter, RangeSession};

use self::context::Context;
use self::driver::{Driver, Status};
use self::stream::CudaStream;
use crate::device::{Address, Blas, Device, DeviceError, DeviceProperties, KernelHandle, ModuleHandle, Stream};

/// The values of `CUdevice_attribute`.
const CLOCK_RATE: c_int = 13;
const MULTIPROCESSOR_COUNT: c_int = 16;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const COMPUTE_CAPABILITY_MINOR: c_int = 76;

/// The values of `CUjit_option`.
const ERROR_LOG_BUFFER: c_int = 5;
const ERROR_LOG_BUFFER_SIZE_BYTES: c_int = 6;

pub(crate) struct CudaDevice {
    context: Arc<Context>,
    properties: DeviceProperties,
}

impl CudaDevice {
    pub(crate) fn open(ordinal: usize) -> Result<Self, DeviceError> {
        let open = || {
            let (driver, device) = (Driver::get()?, find(ordinal)?);
            let properties = properties(driver, device)?;
            Ok(Self { properties, context: Context::retain_primary(driver, device)?.into() })
        };
        open().map_err(|error: DeviceError| DeviceError::Unavailable(format!("no GPU is available: {error}")))
    }
}

/// Loads and initializes the driver, and asks for the number of its GPUs.
pub(crate) fn device_count() -> Result<usize, DeviceError> {
    let (driver, mut count) = (Driver::get()?, 0);
    // SAFETY: it writes one integer.
    driver.check("cuDeviceGetCount", unsafe { (driver.functions.cuDeviceGetCount)(&mut count) })?;
    Ok(usize::try_from(count).unwrap_or(0))
}

fn find(ordinal: usize) -> Result<c_int, DeviceError> {
    let (driver, count, mut device) = (Driver::get()?, device_count()?, 0);
    if ordinal >= count {
        let reason = format!("the CUDA driver has {count} devices, and none with the ordinal {ordinal}");
        return Err(DeviceError::Unavailable(reason));
    }
    // SAFETY: it writes one integer.
    driver.check("cuDeviceGet", unsafe { (driver.functions.cuDeviceGet)(&mut device, ordinal as c_int) })?;
    Ok(device)
}

fn properties(driver: &Driver, device: c_int) -> Result<DeviceProperties, DeviceError> {
    let cuda = &driver.functions;
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: it writes one integer.
        driver.check("cuDeviceGetAttribute", unsafe { (cuda.cuDeviceGetAttribute)(&mut value, attribute, device) })?;
        Ok::<_, DeviceError>(value as u32)
    };
    let (mut name, mut memory_bytes) = ([0u8; 256], 0);
    // SAFETY: each writes no more than it is given.
    unsafe {
        driver
            .check("cuDeviceGetName", (cuda.cuDeviceGetName)(name.as_mut_ptr().cast(), name.len() as c_int, device))?;
        driver.check("cuDeviceTotalMem", (cuda.cuDeviceTotalMem_v2)(&mut memory_bytes, device))?;
    }
    Ok(DeviceProperties {
        name: text(&name),
        compute_capability: 10 * attribute(COMPUTE_CAPABILITY_MAJOR)? + attribute(COMPUTE_CAPABILITY_MINOR)?,
        multiprocessor_count: attribute(MULTIPROCESSOR_COUNT)?,
        clock_khz: attribute(CLOCK_RATE)?,
        memory_bytes,
    })
}

fn text(terminated: &[u8]) -> String {
    CStr::from_bytes_until_nul(terminated).unwrap_or_default().to_string_lossy().trim().to_owned()
}

fn terminated(text: &str) -> Result<CString, DeviceError> {
    CString::new(text).map_err(|_| DeviceError::InvalidCode("it contains a zero byte".into()))
}

/// Handles are the driver's pointers, as integers.
fn pointer<T>(handle: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(handle)
}

impl Device for CudaDevice {
    fn properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn has_native_streams(&self) -> bool {
        true
    }

    fn range_passes(&self, counters: &[DeviceCounter]) -> Result<usize, DeviceError> {
        cupti::pass_count(&self.context, counters)
    }

    fn count_ranges(&self, counters: &[DeviceCounter], capacity: usize) -> Result<Box<dyn RangeSession>, DeviceError> {
        Ok(Box::new(cupti::Session::new(&self.context, counters, capacity)?))
    }

    fn address_space(&self) -> usize {
        self.context.identity()
    }

    fn allocate(&self, size_bytes: usize) -> Result<Address, DeviceError> {
        self.context.allocate(size_bytes)
    }

    unsafe fn free(&self, address: Address) {
        // SAFETY: the caller vouches for the address.
        self.context.release(|cuda| unsafe { (cuda.cuMemFree_v2)(address) });
    }

    fn load_module(&self, ptx: &str) -> Result<ModuleHandle, DeviceError> {
        let (ptx, mut module, mut log) = (terminated(ptx)?, ptr::null_mut(), [0u8; 4096]);
        let mut options = [ERROR_LOG_BUFFER, ERROR_LOG_BUFFER_SIZE_BYTES];
        // The size is passed in place of a pointer.
        let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len())];
        // SAFETY: the text is terminated, and there is a value for each option.
        let status = self.context.enter(|cuda| unsafe {
            (cuda.cuModuleLoadDataEx)(&mut module, ptx.as_ptr().cast(), 2, options.as_mut_ptr(), values.as_mut_ptr())
        })?;
        match status {
            Status::INVALID_PTX | Status::INVALID_IMAGE => {
                Err(DeviceError::InvalidCode(format!("the driver refuses it: {}", text(&log))))
            }
            Status::UNSUPPORTED_PTX_VERSION => {
                Err(DeviceError::Unavailable(format!("the CUDA driver is too old for this PTX: {}", text(&log))))
            }
            _ => self
                .context
                .driver
                .check("cuModuleLoadDataEx", status)
                .map(|()| ModuleHandle(module.expose_provenance())),
        }
    }

    unsafe fn kernel(&self, module: ModuleHandle, name: &str) -> Result<KernelHandle, DeviceError> {
        let (symbol, mut function) = (terminated(name)?, ptr::null_mut());
        // SAFETY: the caller vouches for the module.
        let status = self
            .context
            .enter(|cuda| unsafe { (cuda.cuModuleGetFunction)(&mut function, pointer(module.0), symbol.as_ptr()) })?;
        match status {
            Status::NOT_FOUND => Err(DeviceError::InvalidCode(format!("it has no kernel named {name:?}"))),
            status => self
                .context
                .driver
                .check("cuModuleGetFunction", status)
                .map(|()| KernelHandle(function.expose_provenance())),
        }
    }

    unsafe fn unload_module(&self, module: ModuleHandle) {
        // SAFETY: the caller vouches for the module.
        self.context.release(|cuda| unsafe { (cuda.cuModuleUnload)(pointer(module.0)) });
    }

    fn create_stream(&self, blas: Blas) -> Result<Box<dyn Stream>, DeviceError> {
        Ok(Box::new(CudaStream::new(&self.context, blas, self.properties.compute_capability)?))
    }
}
