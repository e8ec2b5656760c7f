//! A plugin's profiler extension, which records a timeline as an `XSpace`.

use std::sync::Arc;

use prost::Message;

use crate::abi::*;
use crate::{Client, PluginError, Result};

const PROFILER_EXTENSION: i32 = 1;

/// The start of every extension.
#[repr(C)]
struct Extension {
    size_bytes: usize,
    kind: i32,
    next: Pointer,
}

/// The fields of TensorFlow's `ProfileOptions` that turn the tracers on.
#[derive(Message)]
struct ProfileOptions {
    #[prost(uint32, tag = "2")]
    host_tracer_level: u32,
    #[prost(uint32, tag = "3")]
    device_tracer_level: u32,
    /// Without a version, the other fields are ignored.
    #[prost(uint32, tag = "5")]
    version: u32,
    #[prost(bool, tag = "7")]
    has_hlo_protos: bool,
}

/// A plugin's profiler, which records once.
pub struct Recording {
    table: Table,
    profiler: Pointer,
    _client: Arc<Client>,
}

impl Recording {
    /// Makes a profiler, but does not start it.
    pub fn new(client: &Arc<Client>) -> Result<Self> {
        let options = ProfileOptions { host_tracer_level: 2, device_tracer_level: 1, version: 1, has_hlo_protos: true };
        let options = options.encode_to_vec();
        let create = CreateProfiler {
            options: Pointer::to(&options[..]),
            options_bytes: options.len(),
            ..CreateProfiler::default()
        };
        // SAFETY: the list of extensions is never freed. The profiler's first field points to its table, which starts with
        // a size and a private pointer.
        unsafe {
            let mut extension = client.extensions.0.cast::<Extension>();
            while extension.as_ref().is_some_and(|extension| extension.kind != PROFILER_EXTENSION) {
                extension = (*extension).next.0.cast();
            }
            let api = if extension.is_null() { Pointer::NULL } else { extension.add(1).cast::<Pointer>().read() };
            if api == Pointer::NULL {
                return Err(PluginError::Unfit("the plugin has no profiler extension".into()));
            }
            let table = Table::new(api, 2 * size_of::<usize>());
            Ok(Self { table, profiler: table.call(create)?.profiler, _client: Arc::clone(client) })
        }
    }

    pub fn start(&self) -> Result {
        // SAFETY: the profiler is live.
        unsafe { self.table.call(StartProfiler { profiler: self.profiler, ..StartProfiler::default() }) }.map(drop)
    }

    /// Stops, and returns the serialized `XSpace`.
    pub fn finish(&self) -> Result<Vec<u8>> {
        let profiler = self.profiler;
        // SAFETY: the profiler is live, and owns the bytes that it returns.
        unsafe {
            self.table.call(StopProfiler { profiler, ..StopProfiler::default() })?;
            let collected = self.table.call(CollectProfile { profiler, ..CollectProfile::default() })?;
            Ok(without_terminator(collected.bytes.elements(collected.length)).to_vec())
        }
    }
}

/// Some of XLA's plugins count a zero after the message, which is no valid field.
fn without_terminator(bytes: &[u8]) -> &[u8] {
    match bytes {
        [message @ .., 0] if <()>::decode(bytes).is_err() => message,
        _ => bytes,
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: this owns the profiler.
        _ = unsafe { self.table.call(DestroyProfiler { profiler: self.profiler, ..DestroyProfiler::default() }) };
    }
}

#[test]
fn only_a_zero_after_the_message_is_dropped() {
    assert_eq!(without_terminator(&[0x08, 0x00]), [0x08, 0x00]);
    assert_eq!(without_terminator(&[0x08, 0x00, 0x00]), [0x08, 0x00]);
}
