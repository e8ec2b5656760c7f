//! The device interface over the CUDA driver, which is loaded at run time.
//!
//! `cudarc` panics if a library or a function is missing, so both are established before anything is called.

mod blas;
mod context;
mod nccl;
mod stream;

use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute, CUjit_option, CUresult};

use self::context::{Context, check};
use self::stream::CudaStream;
use crate::device::{Address, Blas, Device, DeviceError, DeviceProperties, KernelHandle, ModuleHandle, Stream};

/// CUDA 11.4 has the youngest function that is called here, `cuGraphInstantiateWithFlags`.
const MIN_DRIVER_VERSION: i32 = 11040;

pub(crate) struct CudaDevice {
    context: Arc<Context>,
    properties: DeviceProperties,
}

impl CudaDevice {
    pub(crate) fn open(ordinal: usize) -> Result<Self, DeviceError> {
        let opened = find(ordinal).and_then(|device| {
            // SAFETY: the driver is initialized, and has this device.
            unsafe { Ok(Self { properties: properties(device)?, context: Context::retain_primary(device)?.into() }) }
        });
        opened.map_err(|error| DeviceError::Unavailable(format!("no GPU is available: {error}")))
    }
}

/// Loads and initializes the driver, and asks for the number of its GPUs.
pub(crate) fn device_count() -> Result<usize, DeviceError> {
    let refuse = |reason: String| Err(DeviceError::Unavailable(reason));
    let (mut version, mut count) = (0, 0);
    // SAFETY: whoever asks for a GPU trusts its driver. Every version has these functions, which write one integer.
    unsafe {
        if !sys::is_culib_present() {
            return refuse("the CUDA driver, libcuda.so.1, is not installed".into());
        }
        check("cuInit", sys::cuInit(0))?;
        check("cuDriverGetVersion", sys::cuDriverGetVersion(&mut version))?;
        if version < MIN_DRIVER_VERSION {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return refuse(format!("the driver is for CUDA {major}.{minor}, and 11.4 is the least"));
        }
        check("cuDeviceGetCount", sys::cuDeviceGetCount(&mut count))?;
    }
    Ok(usize::try_from(count).unwrap_or(0))
}

fn find(ordinal: usize) -> Result<sys::CUdevice, DeviceError> {
    let (count, mut device) = (device_count()?, 0);
    if ordinal >= count {
        let reason = format!("the CUDA driver has {count} devices, and none with the ordinal {ordinal}");
        return Err(DeviceError::Unavailable(reason));
    }
    // SAFETY: the driver is initialized, and the function writes one integer.
    check("cuDeviceGet", unsafe { sys::cuDeviceGet(&mut device, ordinal as i32) })?;
    Ok(device)
}

/// # Safety
/// The driver is initialized.
unsafe fn properties(device: sys::CUdevice) -> Result<DeviceProperties, DeviceError> {
    use CUdevice_attribute::*;
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: it writes one integer.
        check("cuDeviceGetAttribute", unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) })?;
        Ok::<_, DeviceError>(value as u32)
    };
    let (mut name, mut memory_bytes) = ([0u8; 256], 0);
    // SAFETY: each writes no more than it is given.
    unsafe {
        check("cuDeviceGetName", sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
        check("cuDeviceTotalMem", sys::cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
    }
    Ok(DeviceProperties {
        name: text(&name),
        compute_capability: 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        multiprocessor_count: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        clock_khz: attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?,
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

    fn address_space(&self) -> usize {
        self.context.identity()
    }

    fn allocate(&self, size_bytes: usize) -> Result<Address, DeviceError> {
        self.context.allocate(size_bytes)
    }

    unsafe fn free(&self, address: Address) {
        // SAFETY: the caller vouches for the address.
        self.context.release(|| unsafe { sys::cuMemFree_v2(address) });
    }

    fn load_module(&self, ptx: &str) -> Result<ModuleHandle, DeviceError> {
        let (ptx, mut module, mut log) = (terminated(ptx)?, ptr::null_mut(), [0u8; 4096]);
        let mut options = [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        // The size is passed in place of a pointer.
        let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len())];
        // SAFETY: the text is terminated, and there is a value for each option.
        let status = self.context.enter(|| unsafe {
            sys::cuModuleLoadDataEx(&mut module, ptx.as_ptr().cast(), 2, options.as_mut_ptr(), values.as_mut_ptr())
        })?;
        match status {
            CUresult::CUDA_ERROR_INVALID_PTX | CUresult::CUDA_ERROR_INVALID_IMAGE => {
                Err(DeviceError::InvalidCode(format!("the driver refuses it: {}", text(&log))))
            }
            CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
                Err(DeviceError::Unavailable(format!("the CUDA driver is too old for this PTX: {}", text(&log))))
            }
            _ => check("cuModuleLoadDataEx", status).map(|()| ModuleHandle(module.expose_provenance())),
        }
    }

    unsafe fn kernel(&self, module: ModuleHandle, name: &str) -> Result<KernelHandle, DeviceError> {
        let (symbol, mut function) = (terminated(name)?, ptr::null_mut());
        // SAFETY: the caller vouches for the module.
        let look_up = || unsafe { sys::cuModuleGetFunction(&mut function, pointer(module.0), symbol.as_ptr()) };
        match self.context.enter(look_up)? {
            CUresult::CUDA_ERROR_NOT_FOUND => Err(DeviceError::InvalidCode(format!("it has no kernel named {name:?}"))),
            status => check("cuModuleGetFunction", status).map(|()| KernelHandle(function.expose_provenance())),
        }
    }

    unsafe fn unload_module(&self, module: ModuleHandle) {
        // SAFETY: the caller vouches for the module.
        self.context.release(|| unsafe { sys::cuModuleUnload(pointer(module.0)) });
    }

    fn create_stream(&self, blas: Blas) -> Result<Box<dyn Stream>, DeviceError> {
        Ok(Box::new(CudaStream::new(&self.context, blas, self.properties.compute_capability)?))
    }
}
