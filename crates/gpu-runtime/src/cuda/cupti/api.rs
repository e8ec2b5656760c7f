//! The functions of CUPTI's range profiler that Helio calls, with their parameters as they are in CUDA 12.6.
//!
//! Each function takes one struct, which starts with its size up to the end of its last field. A later CUPTI sees from
//! that size which of its newer fields are absent.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;
use std::sync::OnceLock;

use crate::cuda::driver::Handle;
use crate::cuda::libraries;
use crate::device::DeviceError;

/// The values of `CUpti_ProfilerType`, `CUpti_ProfilerRange` and `CUpti_ProfilerReplayMode`.
pub(super) const RANGE_PROFILER: c_int = 0;
pub(super) const USER_RANGE: c_int = 2;
pub(super) const USER_REPLAY: c_int = 3;

/// The parameters of one function.
///
/// # Safety
/// The struct has the fields that follow `structSize` and `pPriv` in that function's parameters.
pub(super) unsafe trait Parameters {
    const FUNCTION: &'static str;
    const FIELD_BYTES: usize;
}

/// Declares parameters. Pointers are left null and numbers zero unless they are set.
macro_rules! parameters {
    ($($name:ident for $function:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        const FUNCTIONS: &[&str] = &[$(stringify!($function)),*];
        $(
            #[derive(Default)]
            #[repr(C)]
            pub(super) struct $name { $(pub(super) $field: $type),* }

            // SAFETY: the fields are those of the header.
            unsafe impl Parameters for $name {
                const FUNCTION: &'static str = stringify!($function);
                const FIELD_BYTES: usize = {
                    let ends = [0, $(offset_of!($name, $field) + size_of::<$type>()),*];
                    ends[ends.len() - 1]
                };
            }
        )*
    };
}

type Names = *const *const c_char;

parameters! {
    Initialize for cuptiProfilerInitialize {}
    ChipName for cuptiDeviceGetChipName { device: usize, name: *const c_char }
    Availability for cuptiProfilerGetCounterAvailability { context: Handle, size_bytes: usize, image: *mut u8 }
    CreateHost for cuptiProfilerHostInitialize { kind: c_int, chip: *const c_char, availability: *const u8, host: Handle }
    DestroyHost for cuptiProfilerHostDeinitialize { host: Handle }
    AddMetrics for cuptiProfilerHostConfigAddMetrics { host: Handle, names: Names, count: usize }
    ConfigSize for cuptiProfilerHostGetConfigImageSize { host: Handle, size_bytes: usize }
    ConfigImage for cuptiProfilerHostGetConfigImage { host: Handle, size_bytes: usize, image: *mut u8 }
    PassCount for cuptiProfilerHostGetNumOfPasses { size_bytes: usize, image: *mut u8, passes: usize }
    Evaluate for cuptiProfilerHostEvaluateToGpuValues {
        host: Handle, data: *const u8, data_bytes: usize, range: usize, names: Names, count: usize, values: *mut f64,
    }
    Enable for cuptiRangeProfilerEnable { context: Handle, profiler: Handle }
    Disable for cuptiRangeProfilerDisable { profiler: Handle }
    DataSize for cuptiRangeProfilerGetCounterDataSize {
        profiler: Handle, names: Names, count: usize, max_ranges: usize, max_tree_nodes: u32, data_bytes: usize,
    }
    InitializeData for cuptiRangeProfilerCounterDataImageInitialize { profiler: Handle, data_bytes: usize, data: *mut u8 }
    SetConfig for cuptiRangeProfilerSetConfig {
        profiler: Handle, config_bytes: usize, config: *const u8, data_bytes: usize, data: *mut u8, range_mode: c_int,
        replay_mode: c_int, max_ranges: usize, nesting_levels: u16, min_nesting_level: u16, pass: usize,
        target_nesting_level: u16,
    }
    Start for cuptiRangeProfilerStart { profiler: Handle }
    Stop for cuptiRangeProfilerStop { profiler: Handle, pass: usize, target_nesting_level: usize, is_complete: u8 }
    PushRange for cuptiRangeProfilerPushRange { profiler: Handle, name: *const c_char }
    PopRange for cuptiRangeProfilerPopRange { profiler: Handle }
    Decode for cuptiRangeProfilerDecodeData { profiler: Handle, dropped_ranges: usize }
    RangeCount for cuptiRangeProfilerGetCounterDataInfo { data: *const u8, data_bytes: usize, ranges: usize }
    RangeName for cuptiRangeProfilerCounterDataGetRangeInfo {
        data: *const u8, data_bytes: usize, range: usize, delimiter: *const c_char, name: *const c_char,
    }
}

#[repr(C)]
struct Call<P> {
    size_bytes: usize,
    private: Handle,
    fields: P,
    /// Zeros stand where a later version has more fields, in case it reads one without looking at the size.
    later_fields: [usize; 4],
}

type Function = unsafe extern "C" fn(Handle) -> c_int;

/// One function for each of [`FUNCTIONS`].
pub(super) struct Cupti(Vec<Function>);

impl Cupti {
    pub(super) fn get(driver_version: c_int) -> Result<&'static Self, DeviceError> {
        static LIBRARY: OnceLock<Result<Cupti, String>> = OnceLock::new();
        let load = || {
            let library = libraries::cupti(driver_version)?;
            // SAFETY: each of these functions takes one pointer and returns a status.
            FUNCTIONS.iter().map(|name| unsafe { library.function(name) }).collect::<Result<_, _>>().map(Self)
        };
        LIBRARY.get_or_init(load).as_ref().map_err(|tried| {
            let package = if driver_version >= 13000 { "nvidia-cuda-cupti" } else { "nvidia-cuda-cupti-cu12" };
            DeviceError::Unavailable(format!("they need CUPTI 12.6 or later, from `pip install {package}`: {tried}"))
        })
    }

    /// Calls the function that takes these parameters, and returns them with what it has written.
    ///
    /// # Safety
    /// The pointers among the parameters are what the function's documentation asks for.
    pub(super) unsafe fn call<P: Parameters>(&self, fields: P) -> Result<P, DeviceError> {
        let size_bytes = offset_of!(Call<P>, fields) + P::FIELD_BYTES;
        let mut parameters = Call { size_bytes, private: Handle::default(), fields, later_fields: [0; _] };
        let position = FUNCTIONS.iter().position(|&name| name == P::FUNCTION).expect("the macro lists every function");
        // SAFETY: the struct has the function's layout, and the caller vouches for its pointers.
        let advice = match unsafe { self.0[position]((&raw mut parameters).cast()) } {
            0 => return Ok(parameters.fields),
            35 | 40 => "reading them is not permitted; run as root or with CAP_SYS_ADMIN, or load the kernel module \
                        nvidia with NVreg_RestrictProfilingToAdminUsers=0"
                .to_owned(),
            26 | 39 => "another profiler is using them; stop Nsight, or pause DCGM with `dcgmi profile --pause`".into(),
            27 | 33 | 41..=45 => "CUPTI cannot profile this GPU, or not in its mode, such as MIG or vGPU".into(),
            status => format!("CUPTI reports error {status}; check that it is no older than the driver and the GPU"),
        };
        Err(DeviceError::Unavailable(format!("{advice} ({} failed)", P::FUNCTION)))
    }
}
