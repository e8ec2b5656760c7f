//! What the facade needs of the CPU's runtime and of a GPU's.

use std::sync::Arc;

use cpu_runtime::{CpuDevice, CpuExecutable};
use executable::TracedDevice;
use executable_serde::{Build, Program};
use gpu_runtime::{Gpu, GpuExecutable};

use crate::{
    Buffer, CustomCallRegistry, Device, DeviceBuffer, Error, ErrorKind, Executable, ExecuteError, MemoryStats, Platform,
};

pub(crate) trait Runtime: Send + Sync {
    fn platform(&self) -> Platform;

    fn name(&self) -> &str;

    /// Describes the device to a profiler.
    fn traced_device(&self) -> TracedDevice;

    /// # Safety
    /// The build's code is trusted, and this CPU has every feature that its code for the host uses.
    unsafe fn load(&self, build: Build, custom_calls: &CustomCallRegistry) -> Result<Box<dyn Executable>, Error>;

    fn upload(&self, buffer: Buffer) -> Result<DeviceBuffer, ExecuteError>;

    fn memory_stats(&self) -> MemoryStats;

    fn set_memory_limit(&self, limit_bytes: Option<usize>);

    fn trim_memory(&self);

    /// Frees the idle memory, and keeps none from now on.
    fn close(&self);
}

fn wrong_platform(program: &Program, device: Platform) -> Error {
    let cause = format!("the executable is for a {}, and the device is a {device}", program.platform());
    Error::new(ErrorKind::WrongMachine, cause)
}

impl Runtime for Arc<CpuDevice> {
    fn platform(&self) -> Platform {
        Platform::Cpu
    }

    fn name(&self) -> &str {
        "CPU"
    }

    fn traced_device(&self) -> TracedDevice {
        TracedDevice::Cpu
    }

    unsafe fn load(&self, build: Build, custom_calls: &CustomCallRegistry) -> Result<Box<dyn Executable>, Error> {
        let Program::Cpu(program) = build.program else { return Err(wrong_platform(&build.program, Platform::Cpu)) };
        // SAFETY: the caller vouches for the code.
        let loaded = unsafe { CpuExecutable::load(program, build.signature, &build.target.into(), self, custom_calls) };
        Ok(Box::new(loaded.map_err(Error::of_load)?))
    }

    fn upload(&self, buffer: Buffer) -> Result<DeviceBuffer, ExecuteError> {
        Ok(DeviceBuffer::on_host(buffer))
    }

    fn memory_stats(&self) -> MemoryStats {
        self.allocator().stats()
    }

    fn set_memory_limit(&self, limit_bytes: Option<usize>) {
        self.allocator().set_limit(limit_bytes);
    }

    fn trim_memory(&self) {
        self.allocator().trim();
    }

    fn close(&self) {
        self.allocator().close();
    }
}

pub(super) struct GpuRuntime {
    gpu: Arc<Gpu>,
    /// The GPU uses the host's workers and allocator, so the host stays open as the one that `Device::host` returns.
    _host: Device,
}

impl GpuRuntime {
    pub(super) fn new(gpu: Arc<Gpu>, host: Device) -> Self {
        Self { gpu, _host: host }
    }
}

impl Runtime for GpuRuntime {
    fn platform(&self) -> Platform {
        Platform::Gpu
    }

    fn name(&self) -> &str {
        &self.gpu.device().properties().name
    }

    fn traced_device(&self) -> TracedDevice {
        let properties = self.gpu.device().properties();
        TracedDevice::Gpu {
            name: properties.name.clone(),
            ranges: (!self.gpu.device().has_counters()).then(|| Arc::clone(&self.gpu) as _),
            compute_capability: properties.compute_capability,
            multiprocessor_count: properties.multiprocessor_count,
            clock_khz: properties.clock_khz,
        }
    }

    unsafe fn load(&self, build: Build, custom_calls: &CustomCallRegistry) -> Result<Box<dyn Executable>, Error> {
        let Program::Gpu(program) = build.program else { return Err(wrong_platform(&build.program, Platform::Gpu)) };
        // SAFETY: the caller vouches for the code.
        let loaded =
            unsafe { GpuExecutable::load(program, build.signature, build.target.into(), &self.gpu, custom_calls) };
        Ok(Box::new(loaded.map_err(Error::of_gpu_load)?))
    }

    fn upload(&self, buffer: Buffer) -> Result<DeviceBuffer, ExecuteError> {
        self.gpu.upload_buffer(&buffer)
    }

    fn memory_stats(&self) -> MemoryStats {
        self.gpu.allocator().stats()
    }

    fn set_memory_limit(&self, limit_bytes: Option<usize>) {
        self.gpu.allocator().set_limit(limit_bytes);
    }

    fn trim_memory(&self) {
        self.gpu.trim();
    }

    fn close(&self) {
        self.gpu.allocator().close();
        self.gpu.trim();
    }
}
