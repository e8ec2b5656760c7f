//! The PTX of a program, loaded on a device.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::device::{Device, DeviceError, KernelHandle, ModuleHandle};
use crate::program::{KernelSymbol, Program};
use crate::{Gpu, LoadError};

/// The modules are unloaded on drop, so this must outlive every stream and graph that uses their kernels.
pub(crate) struct Modules {
    device: Arc<dyn Device>,
    modules: Vec<ModuleHandle>,
    pub(crate) kernels: Vec<KernelHandle>,
    /// Whether the executable has been dropped, so that only streams with its graphs still hold this.
    pub(crate) is_retired: AtomicBool,
}

impl Modules {
    pub(crate) fn load(gpu: &Gpu, program: &Program) -> Result<Self, LoadError> {
        let mut loaded = Self {
            device: Arc::clone(&gpu.device),
            modules: Vec::new(),
            kernels: Vec::new(),
            is_retired: false.into(),
        };
        let locate = |object, error| match error {
            DeviceError::InvalidCode(reason) => LoadError::InvalidObject { object, reason },
            other => other.into(),
        };
        for (object, ptx) in program.objects.iter().enumerate() {
            let text = str::from_utf8(ptx).map_err(|_| DeviceError::InvalidCode("it is not text".into()));
            let module = text.and_then(|text| gpu.device().load_module(text));
            loaded.modules.push(module.map_err(|error| locate(object, error))?);
        }
        for &KernelSymbol { object, ref name } in &program.kernels {
            let module = loaded.modules.get(object).ok_or_else(|| DeviceError::InvalidCode("it does not exist".into()));
            // SAFETY: the module was just loaded.
            let kernel = module.and_then(|&module| unsafe { gpu.device().kernel(module, name) });
            loaded.kernels.push(kernel.map_err(|error| locate(object, error))?);
        }
        Ok(loaded)
    }
}

impl Drop for Modules {
    fn drop(&mut self) {
        for &module in &self.modules {
            // SAFETY: the module is loaded. Every execution and every stream with a graph of it would still hold `self`.
            unsafe { self.device.unload_module(module) };
        }
    }
}
