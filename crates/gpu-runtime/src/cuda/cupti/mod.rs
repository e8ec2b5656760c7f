//! A GPU's hardware counters, through CUPTI's range profiler.
//!
//! CUPTI turns a list of metrics into a configuration, which takes some number of passes. The same ranges are pushed and
//! popped in every pass, and the values can be decoded only after the last.

mod api;

use std::ffi::{CStr, CString, c_char};
use std::sync::Arc;

use executable::{DeviceCounter, RangeSession};

use self::api::*;
use super::context::Context;
use super::driver::Handle;
use crate::device::DeviceError;

/// The metrics whose sum is the counter.
fn metrics(counter: DeviceCounter) -> &'static [&'static CStr] {
    match counter {
        DeviceCounter::Cycles => &[c"gpc__cycles_elapsed.max"],
        DeviceCounter::Instructions => &[c"smsp__inst_executed.sum"],
        DeviceCounter::CacheMisses => &[c"lts__t_sectors_lookup_miss.sum"],
        DeviceCounter::MemoryTransactions => {
            &[c"l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum", c"l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum"]
        }
    }
}

/// How many passes these counters take. It sets up all that a profile would, so that a missing permission shows now.
pub(super) fn pass_count(context: &Arc<Context>, counters: &[DeviceCounter]) -> Result<usize, DeviceError> {
    let mut session = Session::new(context, counters, 1)?;
    let (size_bytes, image) = (session.config.len(), session.config.as_mut_ptr());
    // SAFETY: the image has this size.
    Ok(unsafe { session.call(PassCount { size_bytes, image, passes: 0 }) }?.passes)
}

pub(super) struct Session {
    context: Arc<Context>,
    cupti: &'static Cupti,
    counters: Vec<DeviceCounter>,
    names: Vec<*const c_char>,
    /// CUPTI's objects, which are null until they have been made.
    host: Handle,
    profiler: Handle,
    /// CUPTI may keep pointers to these three images.
    availability: Vec<u8>,
    config: Vec<u8>,
    data: Vec<u8>,
    is_in_pass: bool,
    is_complete: bool,
}

// SAFETY: CUPTI's objects may be used by any thread on which their context is current, and the names are static.
unsafe impl Send for Session {}

impl Session {
    /// Prepares to count in up to `capacity` ranges.
    pub(super) fn new(
        context: &Arc<Context>,
        counters: &[DeviceCounter],
        capacity: usize,
    ) -> Result<Self, DeviceError> {
        let (host, profiler, availability, config, data) = Default::default();
        let mut session = Self {
            context: Arc::clone(context),
            cupti: Cupti::get(context.driver.version)?,
            counters: counters.to_vec(),
            names: counters.iter().flat_map(|&counter| metrics(counter)).map(|name| name.as_ptr()).collect(),
            host,
            profiler,
            availability,
            config,
            data,
            is_in_pass: false,
            is_complete: false,
        };
        session.schedule()?;
        session.enable(capacity.max(1))?;
        Ok(session)
    }

    /// # Safety
    /// As for [`Cupti::call`].
    unsafe fn call<P: Parameters>(&self, parameters: P) -> Result<P, DeviceError> {
        // SAFETY: the caller vouches for the parameters.
        self.context.enter(|_| unsafe { self.cupti.call(parameters) })?
    }

    /// Makes the configuration for this chip.
    fn schedule(&mut self) -> Result<(), DeviceError> {
        let (context, device) = (self.context.handle, self.context.device as usize);
        // SAFETY: each image has the size that CUPTI has just asked for, and each object is made before it is used.
        unsafe {
            self.call(Initialize {})?;
            let chip = self.call(ChipName { device, ..ChipName::default() })?.name;
            let size_bytes = self.call(Availability { context, ..Availability::default() })?.size_bytes;
            self.availability = vec![0; size_bytes];
            let image = self.availability.as_mut_ptr();
            self.call(Availability { context, size_bytes, image })?;
            self.host =
                self.call(CreateHost { kind: RANGE_PROFILER, chip, availability: image, host: self.host })?.host;
            self.call(AddMetrics { host: self.host, names: self.names.as_ptr(), count: self.names.len() })?;
            let size_bytes = self.call(ConfigSize { host: self.host, size_bytes: 0 })?.size_bytes;
            self.config = vec![0; size_bytes];
            let image = self.config.as_mut_ptr();
            self.call(ConfigImage { host: self.host, size_bytes, image }).map(drop)
        }
    }

    fn enable(&mut self, max_ranges: usize) -> Result<(), DeviceError> {
        let (names, count, max_tree_nodes) = (self.names.as_ptr(), self.names.len(), max_ranges as u32);
        // SAFETY: the images have the sizes that are given, and outlive the profiler.
        unsafe {
            self.profiler = self.call(Enable { context: self.context.handle, ..Enable::default() })?.profiler;
            let profiler = self.profiler;
            let DataSize { data_bytes, .. } =
                self.call(DataSize { profiler, names, count, max_ranges, max_tree_nodes, data_bytes: 0 })?;
            self.data = vec![0; data_bytes];
            let data = self.data.as_mut_ptr();
            self.call(InitializeData { profiler, data_bytes, data })?;
            let config = SetConfig {
                profiler,
                config_bytes: self.config.len(),
                config: self.config.as_ptr(),
                data_bytes,
                data,
                range_mode: USER_RANGE,
                replay_mode: USER_REPLAY,
                max_ranges,
                nesting_levels: 1,
                min_nesting_level: 1,
                pass: 0,
                target_nesting_level: 1,
            };
            self.call(config).map(drop)
        }
    }

    fn push(&mut self, number: usize) -> Result<(), DeviceError> {
        let (profiler, name) = (self.profiler, CString::new(number.to_string()).expect("digits are not zero bytes"));
        // SAFETY: the profiler is configured, and the name is terminated.
        unsafe {
            if !self.is_in_pass {
                self.call(Start { profiler })?;
                self.is_in_pass = true;
            }
            self.call(PushRange { profiler, name: name.as_ptr() }).map(drop)
        }
    }

    fn stop(&mut self) -> Result<(), DeviceError> {
        if std::mem::take(&mut self.is_in_pass) {
            // SAFETY: the profiler has been started.
            self.is_complete =
                unsafe { self.call(Stop { profiler: self.profiler, ..Stop::default() }) }?.is_complete != 0;
        }
        Ok(())
    }

    fn decode(&mut self) -> Result<Vec<(usize, Vec<u64>)>, DeviceError> {
        if !self.is_complete {
            return Err(DeviceError::Failed("CUPTI needs more passes than it announced".into()));
        }
        // SAFETY: every pass has been submitted, and the image is the one that the profiler was configured with.
        let RangeCount { ranges, .. } = unsafe {
            self.call(Decode { profiler: self.profiler, dropped_ranges: 0 })?;
            self.call(RangeCount { data: self.data.as_ptr(), data_bytes: self.data.len(), ranges: 0 })?
        };
        (0..ranges).map(|range| self.evaluate(range)).collect()
    }

    /// The number that a range was pushed with, and its counts.
    fn evaluate(&self, range: usize) -> Result<(usize, Vec<u64>), DeviceError> {
        let (data, data_bytes, count) = (self.data.as_ptr(), self.data.len(), self.names.len());
        let mut values = vec![0.0; count];
        // SAFETY: the image has this range, there is a value for each name, and the range's name is null or terminated.
        let number = unsafe {
            let (host, names) = (self.host, self.names.as_ptr());
            self.call(Evaluate { host, data, data_bytes, range, names, count, values: values.as_mut_ptr() })?;
            let query = RangeName { data, data_bytes, range, delimiter: c"/".as_ptr(), ..RangeName::default() };
            let name = Some(self.call(query)?.name).filter(|name| !name.is_null());
            name.and_then(|name| CStr::from_ptr(name).to_str().ok()?.parse().ok())
        };
        let Some(number) = number.filter(|_| values.iter().all(|value: &f64| value.is_finite())) else {
            return Err(DeviceError::Failed(format!("CUPTI has no name or no values for its range {range}")));
        };
        let mut values = values.into_iter();
        let sum = |&counter: &DeviceCounter| values.by_ref().take(metrics(counter).len()).sum::<f64>().round() as u64;
        Ok((number, self.counters.iter().map(sum).collect()))
    }
}

impl RangeSession for Session {
    fn push_range(&mut self, number: usize) -> Result<(), String> {
        self.push(number).map_err(|error| error.to_string())
    }

    fn pop_range(&mut self) -> Result<(), String> {
        // SAFETY: the profiler is configured, and refuses the call if no range is open.
        unsafe { self.call(PopRange { profiler: self.profiler }) }.map(drop).map_err(|error| error.to_string())
    }

    fn end_pass(&mut self) -> Result<(), String> {
        self.stop().map_err(|error| error.to_string())
    }

    fn counts(&mut self) -> Result<Vec<(usize, Vec<u64>)>, String> {
        self.decode().map_err(|error| error.to_string())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // Nothing can be done about a failure here.
        _ = self.stop();
        // SAFETY: each object is live unless it is null, and is not used again.
        unsafe {
            if !self.profiler.is_null() {
                _ = self.call(Disable { profiler: self.profiler });
            }
            if !self.host.is_null() {
                _ = self.call(DestroyHost { host: self.host });
            }
        }
    }
}
