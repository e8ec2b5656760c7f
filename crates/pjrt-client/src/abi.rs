//! The functions of PJRT that a client needs, with their structs of arguments.
//!
//! A test compares each position and layout with the listing that Helio's plugin is checked against.

use std::ffi::c_void;
use std::mem::offset_of;
use std::{ptr, slice};

use crate::{PluginError, Result};

/// An object of the plugin's, or memory of the caller's.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Pointer(pub(crate) *mut c_void);

// SAFETY: PJRT's objects may be used by any thread, and a pointer is only a number until unsafe code follows it.
unsafe impl Send for Pointer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pointer {}

impl Pointer {
    pub(crate) const NULL: Self = Self(ptr::null_mut());

    pub(crate) fn to<T: ?Sized>(target: &T) -> Self {
        Self(ptr::from_ref(target).cast_mut().cast())
    }

    pub(crate) fn to_mut<T: ?Sized>(target: &mut T) -> Self {
        Self(ptr::from_mut(target).cast())
    }

    /// # Safety
    /// This is null, or points to `length` elements that outlive the result.
    pub(crate) unsafe fn elements<'a, T>(self, length: usize) -> &'a [T] {
        // SAFETY: the caller vouches for the elements.
        if self == Self::NULL { &[] } else { unsafe { slice::from_raw_parts(self.0.cast(), length) } }
    }
}

impl Default for Pointer {
    fn default() -> Self {
        Self::NULL
    }
}

/// A struct that starts with its size.
pub(crate) trait Struct: Default {
    const NAME: &'static str;
    /// The end of the last field, without the padding after it.
    const SIZE_BYTES: usize;
    /// The position of its function in a table, if it is a function's arguments.
    const POSITION: usize;
}

/// Declares structs, each after the name and the position of its function. Every field is zero unless it is set.
macro_rules! structs {
    ($($name:ident for $function:ident $(at $position:literal)? { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            pub(crate) struct $name { pub(crate) size_bytes: usize, $(pub(crate) $field: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    Self { size_bytes: Self::SIZE_BYTES, $($field: Default::default()),* }
                }
            }

            impl Struct for $name {
                const NAME: &'static str = stringify!($function);
                const SIZE_BYTES: usize = {
                    let ends = [$(offset_of!($name, $field) + size_of::<$type>()),*];
                    ends[ends.len() - 1]
                };
                const POSITION: usize = [$($position,)? usize::MAX][0];
            }
        )*

        /// Each struct's name and position, and the offset and the size of each field.
        #[cfg(test)]
        fn layouts() -> Vec<(&'static str, usize, Vec<(usize, usize)>)> {
            vec![$(($name::NAME, $name::POSITION, vec![(0, 8), $((offset_of!($name, $field), size_of::<$type>())),*])),*]
        }
    };
}

type P = Pointer;

structs! {
    DestroyError for PJRT_Error_Destroy at 0 { extensions: P, error: P }
    ErrorMessage for PJRT_Error_Message at 1 { extensions: P, error: P, text: P, length: usize }
    Initialize for PJRT_Plugin_Initialize at 3 { extensions: P }
    DestroyEvent for PJRT_Event_Destroy at 5 { extensions: P, event: P }
    Await for PJRT_Event_Await at 8 { extensions: P, event: P }
    CreateClient for PJRT_Client_Create at 10 {
        extensions: P, options: P, option_count: usize, get: P, get_argument: P, put: P, put_argument: P, client: P,
        try_get: P, try_get_argument: P,
    }
    DestroyClient for PJRT_Client_Destroy at 11 { extensions: P, client: P }
    PlatformName for PJRT_Client_PlatformName at 12 { extensions: P, client: P, text: P, length: usize }
    ClientDevices for PJRT_Client_AddressableDevices at 16 { extensions: P, client: P, devices: P, count: usize }
    Compile for PJRT_Client_Compile at 20 {
        extensions: P, client: P, program: P, options: P, options_bytes: usize, loaded: P,
    }
    Upload for PJRT_Client_BufferFromHostBuffer at 22 {
        extensions: P, client: P, data: P, type_code: i32, dims: P, rank: usize, strides: P, stride_count: usize,
        semantics: i32, device: P, memory: P, layout: P, done_with_data: P, buffer: P,
    }
    DestroyExecutable for PJRT_Executable_Destroy at 40 { extensions: P, executable: P }
    ResultCount for PJRT_Executable_NumOutputs at 44 { extensions: P, executable: P, count: usize }
    DestroyLoaded for PJRT_LoadedExecutable_Destroy at 50 { extensions: P, loaded: P }
    GetExecutable for PJRT_LoadedExecutable_GetExecutable at 51 { extensions: P, loaded: P, executable: P }
    LoadedDevices for PJRT_LoadedExecutable_AddressableDevices at 52 { extensions: P, loaded: P, devices: P, count: usize }
    Execute for PJRT_LoadedExecutable_Execute at 55 {
        extensions: P, loaded: P, options: P, arguments: P, device_count: usize, argument_count: usize, results: P,
        events: P, device: P,
    }
    DestroyBuffer for PJRT_Buffer_Destroy at 58 { extensions: P, buffer: P }
    Download for PJRT_Buffer_ToHostBuffer at 70 {
        extensions: P, buffer: P, layout: P, target: P, target_bytes: usize, done: P,
    }
    ReadyEvent for PJRT_Buffer_ReadyEvent at 72 { extensions: P, buffer: P, event: P }
    MemoryStats for PJRT_Executable_GetCompiledMemoryStats at 96 {
        extensions: P, executable: P, code_bytes: i64, argument_bytes: i64, result_bytes: i64, aliased_bytes: i64,
        temp_bytes: i64, host_code_bytes: i64, host_argument_bytes: i64, host_result_bytes: i64,
        host_aliased_bytes: i64, host_temp_bytes: i64, peak_bytes: i64, total_bytes: i64, later_0: i64, later_1: i64,
        later_2: i64,
    }
    Source for PJRT_Program { extensions: P, code: P, code_bytes: usize, format: P, format_length: usize }
    Options for PJRT_ExecuteOptions {
        extensions: P, send_callbacks: P, receive_callbacks: P, send_count: usize, receive_count: usize, launch_id: i32,
        kept_arguments: P, kept_count: usize, context: P, call_location: P, task_count: usize, task_ids: P,
        incarnation_ids: P, slice_config: P, later_0: u8, later_1: P, later_2: usize,
    }
    Layout for PJRT_Buffer_MemoryLayout { extensions: P, tiled: Tiled, kind: i32 }
    Tiled for PJRT_Buffer_MemoryLayout_Tiled {
        extensions: P, minor_to_major: P, rank: usize, tile_dims: P, tile_ranks: P, tile_count: usize,
    }
    CreateProfiler for PLUGIN_Profiler_Create at 3 { options: P, options_bytes: usize, profiler: P }
    DestroyProfiler for PLUGIN_Profiler_Destroy at 4 { profiler: P }
    StartProfiler for PLUGIN_Profiler_Start at 5 { profiler: P }
    StopProfiler for PLUGIN_Profiler_Stop at 6 { profiler: P }
    CollectProfile for PLUGIN_Profiler_CollectData at 7 { profiler: P, bytes: P, length: usize }
}

type Function = unsafe extern "C" fn(Pointer) -> Pointer;

/// The functions of the plugin, or those of its profiler. Both start with the same two for errors.
#[derive(Clone, Copy)]
pub(crate) struct Table(&'static [Option<Function>]);

impl Table {
    /// # Safety
    /// `api` points to a struct that is never freed, which starts with its size and has only functions after `header_bytes`.
    pub(crate) unsafe fn new(api: Pointer, header_bytes: usize) -> Self {
        // SAFETY: the caller vouches for the struct.
        unsafe {
            let count = api.0.cast::<usize>().read().saturating_sub(header_bytes) / size_of::<Function>();
            Self(Pointer(api.0.byte_add(header_bytes)).elements(count))
        }
    }

    /// Calls the function that takes these arguments, and returns them with what it has written.
    ///
    /// # Safety
    /// The arguments are for this table, and their pointers are what the function's specification asks for.
    pub(crate) unsafe fn call<A: Struct>(self, mut arguments: A) -> Result<A> {
        let function = |position: usize| self.0.get(position).copied().flatten();
        let (Some(called), Some(describe), Some(destroy)) =
            (function(A::POSITION), function(ErrorMessage::POSITION), function(DestroyError::POSITION))
        else {
            return Err(PluginError::Unfit(format!("the plugin has no {}", A::NAME)));
        };
        // SAFETY: the caller vouches for the arguments. An error's text is copied before the error is destroyed.
        unsafe {
            let error = called(Pointer::to_mut(&mut arguments));
            if error == Pointer::NULL {
                return Ok(arguments);
            }
            let mut query = ErrorMessage { error, ..ErrorMessage::default() };
            describe(Pointer::to_mut(&mut query));
            let message = String::from_utf8_lossy(query.text.elements(query.length)).into_owned();
            destroy(Pointer::to_mut(&mut DestroyError { error, ..DestroyError::default() }));
            Err(PluginError::Refused { function: A::NAME, message })
        }
    }

    /// Waits for an event, unless it is null, and destroys it.
    ///
    /// # Safety
    /// The event is the caller's to destroy.
    pub(crate) unsafe fn finish(self, event: Pointer) -> Result {
        if event == Pointer::NULL {
            return Ok(());
        }
        // SAFETY: the caller vouches for the event.
        unsafe {
            let outcome = self.call(Await { event, ..Await::default() });
            outcome.and(self.call(DestroyEvent { event, ..DestroyEvent::default() })).map(drop)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_and_layouts_are_those_of_the_headers() {
        let listing = include_str!("../../helio-pjrt/src/tests/layouts.txt");
        let lines: Vec<_> =
            listing.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once(' ')).collect();
        let line_of = |name: &str| lines.iter().position(|line| line.0 == name).unwrap_or_else(|| panic!("{name}"));
        // The listing has the tiled layout only as a field of the right size.
        for (name, position, fields) in layouts().into_iter().filter(|layout| layout.0 != Tiled::NAME) {
            let fields: Vec<_> = fields.iter().map(|(offset, size)| format!("{offset}+{size}")).collect();
            assert_eq!(fields.join(" "), lines[line_of(name)].1, "{name}");
            let first = if name.starts_with("PLUGIN") { line_of("PLUGIN_Profiler_Error_Destroy") } else { 0 };
            assert!(position == usize::MAX || position == line_of(name) - first, "{name}");
        }
    }
}
