//! The driver's devices, contexts, memory and modules.

use std::env;
use std::ffi::{CStr, c_char, c_void};

use gpu_runtime::device::{Address, Device};

use crate::export;
use crate::state::*;

const COMPUTE_CAPABILITY: u32 = 90;
/// The handle of the first GPU's primary context. The others follow.
const FIRST_CONTEXT: Handle = 0x100;

pub(crate) fn gpu_of_context(context: Handle) -> Result<usize> {
    let gpu = context.checked_sub(FIRST_CONTEXT).filter(|&gpu| gpu < DEVICE_COUNT);
    gpu.ok_or(Failure::BrokenRule(INVALID_CONTEXT, "the handle must be a context's"))
}

/// Copies as much of `text` as fits in a buffer, with a terminator.
///
/// # Safety
/// `to` has `capacity` bytes.
unsafe fn write_text(text: &str, to: *mut u8, capacity: usize) {
    let Some(length) = capacity.checked_sub(1).map(|room| room.min(text.len())) else { return };
    // SAFETY: the caller vouches for the buffer.
    unsafe {
        to.copy_from_nonoverlapping(text.as_ptr(), length);
        to.add(length).write(0);
    }
}

export! {
    fn cuInit(state, flags: u32) {
        require(flags == 0, INVALID_VALUE, "the flags must be zero").map(|()| state.initialize())
    }

    fn cuDriverGetVersion(_, version: Out<i32>) {
        version.set(env::var("STAND_IN_VERSION").ok().and_then(|text| text.parse().ok()).unwrap_or(12080))
    }

    fn cuGetErrorName(_, status: i32, name: Out<*const c_char>) {
        name.set(if status == 719 { c"CUDA_ERROR_LAUNCH_FAILED".as_ptr() } else { std::ptr::null() })
    }

    fn cuDeviceGetCount(state, count: Out<i32>) {
        state.gpu(0)?;
        count.set(DEVICE_COUNT as i32)
    }

    fn cuDeviceGet(state, device: Out<i32>, ordinal: i32) {
        state.gpu(ordinal)?;
        device.set(ordinal)
    }

    fn cuDeviceGetName(state, name: *mut u8, capacity: i32, device: i32) {
        state.gpu(device)?;
        // SAFETY: the caller passes this many bytes.
        unsafe { write_text("Stand-in GPU", name, capacity as usize) };
        Ok(())
    }

    fn cuDeviceGetAttribute(state, value: Out<u32>, attribute: i32, device: i32) {
        let properties = state.gpu(device)?.device.properties();
        value.set(match attribute {
            13 => properties.clock_khz,
            16 => properties.multiprocessor_count,
            75 => COMPUTE_CAPABILITY / 10,
            76 => COMPUTE_CAPABILITY % 10,
            _ => return Err(Failure::BrokenRule(INVALID_VALUE, "the attribute is not modelled")),
        })
    }

    fn cuDeviceTotalMem_v2(state, size_bytes: Out<usize>, device: i32) {
        size_bytes.set(state.gpu(device)?.device.properties().memory_bytes)
    }

    fn cuDevicePrimaryCtxRetain(state, context: Out<Handle>, device: i32) {
        state.gpu(device)?.retains += 1;
        context.set(FIRST_CONTEXT + device as usize)
    }

    fn cuDevicePrimaryCtxRelease_v2(state, device: i32) {
        let (gpu, number) = (state.gpu(device)?, device as usize);
        require(gpu.retains > 0, INVALID_CONTEXT, "a context is released no more often than it is retained")?;
        gpu.retains -= 1;
        let is_settled = gpu.retains > 0 || gpu.has_faulted;
        let objects = [state.streams.on(number), state.modules.on(number), state.graphs.on(number), state.instances.on(number),
            state.events.on(number), state.blas.on(number), state.profilers.on(number)];
        let is_empty = objects.iter().all(Vec::is_empty) && state.gpus[number].allocations.is_empty();
        require(is_settled || is_empty, INVALID_VALUE, "a context that others may share must be left without leaks")
    }

    fn cuCtxPushCurrent_v2(state, context: Handle) {
        let gpu = gpu_of_context(context)?;
        require(state.gpu(gpu as i32)?.retains > 0, INVALID_CONTEXT, "the context must be retained")?;
        CONTEXTS.with_borrow_mut(|contexts| contexts.push(gpu));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(_, context: Out<Handle>) {
        let gpu = CONTEXTS.with_borrow_mut(Vec::pop);
        context.set(FIRST_CONTEXT + gpu.ok_or(Failure::BrokenRule(INVALID_CONTEXT, "a context must be current"))?)
    }

    fn cuMemAlloc_v2(state, address: Out<Address>, size_bytes: usize) {
        const OUT_OF_MEMORY: i32 = 2;
        require(size_bytes > 0, INVALID_VALUE, "an allocation cannot be empty")?;
        let gpu = state.current_while_idle()?;
        let gpu = &mut state.gpus[gpu];
        let allocated = gpu.device.allocate(size_bytes).map_err(|_| Failure::Status(OUT_OF_MEMORY))?;
        address.set(*gpu.allocations.push_mut(allocated))
    }

    fn cuMemFree_v2(state, address: Address) {
        let number = state.current_while_idle()?;
        state.advance_all(number)?;
        let gpu = &mut state.gpus[number];
        let position = gpu.allocations.iter().position(|&own| own == address);
        gpu.allocations.swap_remove(position.ok_or(Failure::BrokenRule(INVALID_VALUE, "the address must be an allocation's"))?);
        // SAFETY: the simulator checks every address.
        unsafe { gpu.device.free(address) };
        Ok(())
    }

    fn cuModuleLoadDataEx(state, module: Out<Handle>, image: *const c_char, count: u32, options: *const i32, values: *const *mut c_void) {
        const INVALID_PTX: i32 = 218;
        let gpu = state.current_while_idle()?;
        // SAFETY: the caller passes terminated text, and a value for each option.
        let (text, option) = unsafe {
            let value = move |wanted| (0..count as usize).find(|&at| *options.add(at) == wanted).map(|at| *values.add(at));
            (CStr::from_ptr(image).to_string_lossy().into_owned(), [value(5), value(6)])
        };
        let target = text.split_once(".target sm_").and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
        let loaded = match target.is_some_and(|target: u32| target > COMPUTE_CAPABILITY) {
            true => Err("the target is newer than the GPU".to_owned()),
            false => state.gpus[gpu].device.load_module(&text).map_err(|error| error.to_string()),
        };
        if let (Err(reason), [Some(log), Some(capacity)]) = (&loaded, option) {
            // SAFETY: the second option is the size of the first one's buffer.
            unsafe { write_text(reason, log.cast(), capacity.addr()) };
        }
        let handle = loaded.map_err(|_| Failure::Status(INVALID_PTX))?;
        module.set(state.modules.add(gpu, Module { handle, text }))
    }

    fn cuModuleGetFunction(state, function: Out<Handle>, module: Handle, name: *const c_char) {
        const NOT_FOUND: i32 = 500;
        let gpu = state.current()?;
        let Module { handle, text } = state.modules.get(gpu, module)?;
        // SAFETY: the caller passes terminated text, and the simulator checks the handle.
        let (name, kernel) = unsafe {
            let name = CStr::from_ptr(name).to_string_lossy();
            let kernel = state.gpus[gpu].device.kernel(*handle, &name);
            (name, kernel.map_err(|_| Failure::Status(NOT_FOUND))?)
        };
        let signature = text.split_once(&format!(".entry {name}(")).and_then(|(_, rest)| rest.split(')').next());
        let parameter_count = signature.unwrap_or_default().matches(".param ").count();
        function.set(state.functions.add(gpu, Function { module, kernel, parameter_count }))
    }

    fn cuModuleUnload(state, module: Handle) {
        let gpu = state.current_while_idle()?;
        state.advance_all(gpu)?;
        let module = state.modules.remove(gpu, module)?;
        // SAFETY: the simulator checks every handle, so a graph that outlives its kernels fails.
        unsafe { state.gpus[gpu].device.unload_module(module.handle) };
        Ok(())
    }
}
