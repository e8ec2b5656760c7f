//! A plugin's client, and the arrays on its devices.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use executable::{Buffer, DeviceArray, ExecuteError};
use hlo_ir::{ArrayShape, ElementType};
use library_search::Library;

use crate::abi::*;
use crate::{PluginError, Result, TOKEN_CODE, TYPE_CODES};

/// XLA accepts plugins from this minor version on. Later ones only add fields at the ends of structs.
const MIN_MINOR_VERSION: i32 = 29;
/// The `PJRT_HostBufferSemantics` under which the plugin reads the caller's memory until an event fires.
const IMMUTABLE_UNTIL_TRANSFER_COMPLETES: i32 = 1;

/// The start of a `PJRT_Api`, which the functions follow.
#[repr(C)]
struct Api {
    size_bytes: usize,
    extensions: Pointer,
    version_header: [usize; 2],
    major: i32,
    minor: i32,
}

/// Where libtpu is: at `TPU_LIBRARY_PATH`, or else in a Python package, or else on the library path.
pub fn tpu_library() -> PathBuf {
    const NAME: &str = "libtpu.so";
    let named = env::var_os("TPU_LIBRARY_PATH").filter(|path| !path.is_empty()).map(PathBuf::from);
    let installed = || {
        library_search::in_python_packages(&["libtpu"])
            .iter()
            .map(|folder| folder.join(NAME))
            .find(|file| file.exists())
    };
    named.or_else(installed).unwrap_or_else(|| NAME.into())
}

/// The devices that a plugin offers to this process.
pub struct Client {
    pub(crate) table: Table,
    pub(crate) extensions: Pointer,
    pub(crate) handle: Pointer,
}

impl Client {
    /// Loads a plugin, and creates a client with its default options.
    ///
    /// # Safety
    /// The library is trusted, and its `GetPjrtApi` follows PJRT's specification.
    pub unsafe fn open(library: &Path) -> Result<Arc<Self>> {
        /// A plugin must be initialized only once.
        static INITIALIZED: Mutex<Vec<Pointer>> = Mutex::new(Vec::new());
        // SAFETY: the caller vouches for the library, which is never unloaded, and so for the struct that it returns.
        unsafe {
            let loaded = Library::open(library).map_err(PluginError::Load)?;
            let api = loaded.function::<unsafe extern "C" fn() -> Pointer>("GetPjrtApi").map_err(PluginError::Load)?();
            let refuse = |what: &str| Err(PluginError::Load(format!("{} {what}", library.display())));
            let Some(&Api { extensions, major, minor, .. }) = api.0.cast::<Api>().as_ref() else {
                return refuse("returns no functions");
            };
            if major != 0 || minor < MIN_MINOR_VERSION {
                return refuse(&format!(
                    "is for PJRT {major}.{minor}, and 0.{MIN_MINOR_VERSION} or a later 0.x is needed"
                ));
            }
            let (table, mut initialized) =
                (Table::new(api, size_of::<Api>()), INITIALIZED.lock().unwrap_or_else(PoisonError::into_inner));
            if !initialized.contains(&api) {
                table.call(Initialize::default())?;
                initialized.push(api);
            }
            Ok(Arc::new(Self { table, extensions, handle: table.call(CreateClient::default())?.client }))
        }
    }

    /// The name that the plugin gives its platform, such as `tpu`.
    pub fn platform_name(&self) -> Result<String> {
        // SAFETY: the client is live, and owns the name.
        unsafe {
            let name = self.table.call(PlatformName { client: self.handle, ..PlatformName::default() })?;
            Ok(String::from_utf8_lossy(name.text.elements(name.length)).into_owned())
        }
    }

    pub(crate) fn device_count(&self) -> Result<usize> {
        // SAFETY: the client is live.
        Ok(unsafe { self.table.call(ClientDevices { client: self.handle, ..ClientDevices::default() }) }?.count)
    }

    /// Copies an array to `device`, which is one of this client's, or makes a token there.
    pub(crate) fn upload(self: &Arc<Self>, array: Option<&Buffer>, device: Pointer) -> Result<Held> {
        let code =
            |element_type| TYPE_CODES.iter().find(|entry| entry.0 == element_type).expect("every type has one").1;
        // A dimension is far below 2^63, so C can read a `usize` as an `int64_t`.
        let (dims, bytes) = array.map_or((&[][..], &[0u8][..]), |array| (array.shape().dims(), array.as_bytes()));
        let upload = Upload {
            client: self.handle,
            data: Pointer::to(bytes),
            type_code: array.map_or(TOKEN_CODE, |array| code(array.shape().element_type())),
            dims: Pointer::to(dims),
            rank: dims.len(),
            semantics: IMMUTABLE_UNTIL_TRANSFER_COMPLETES,
            device,
            ..Upload::default()
        };
        // SAFETY: the bytes are dense and row-major, and are borrowed until the plugin is done with them.
        unsafe {
            let Upload { done_with_data, buffer, .. } = self.table.call(upload)?;
            let held = Held { client: Arc::clone(self), handle: buffer };
            self.table.finish(done_with_data)?;
            // The transfer must not count as a part of the next execution's time.
            self.table.finish(self.table.call(ReadyEvent { buffer, ..ReadyEvent::default() })?.event)?;
            Ok(held)
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: every buffer and executable holds the client, so none is left.
        _ = unsafe { self.table.call(DestroyClient { client: self.handle, ..DestroyClient::default() }) };
    }
}

/// A `PJRT_Buffer`, which is destroyed on drop.
pub(crate) struct Held {
    pub(crate) client: Arc<Client>,
    pub(crate) handle: Pointer,
}

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: this owns the buffer.
        _ = unsafe { self.client.table.call(DestroyBuffer { buffer: self.handle, ..DestroyBuffer::default() }) };
    }
}

/// What a `DeviceBuffer` holds on a plugin's device.
pub(crate) struct PluginArray {
    pub(crate) shape: ArrayShape,
    pub(crate) buffer: Held,
}

impl DeviceArray for PluginArray {
    fn shape(&self) -> &ArrayShape {
        &self.shape
    }

    fn download(&self) -> std::result::Result<Buffer, ExecuteError> {
        let (mut array, table) = (Buffer::zeroed(self.shape.clone())?, self.buffer.client.table);
        if self.shape.size_bytes() == 0 {
            return Ok(array);
        }
        // Without a layout, the array would arrive in that of the device.
        let minor_to_major: Vec<i64> = (0..self.shape.rank() as i64).rev().collect();
        let tiled =
            Tiled { minor_to_major: Pointer::to(&minor_to_major[..]), rank: minor_to_major.len(), ..Tiled::default() };
        let layout = Layout { tiled, ..Layout::default() };
        let (target, target_bytes) = (Pointer::to_mut(array.as_bytes_mut()), self.shape.size_bytes());
        let download = Download {
            buffer: self.buffer.handle,
            layout: Pointer::to(&layout),
            target,
            target_bytes,
            ..Download::default()
        };
        // SAFETY: the target has the size that is given, and is borrowed until the copy is done.
        unsafe { table.finish(table.call(download)?.done) }?;
        // A plugin may extend the sign of a value that is narrower than its byte.
        let element_type = self.shape.element_type();
        if element_type != ElementType::Pred && element_type.bits() < 8 {
            array.as_bytes_mut().iter_mut().for_each(|byte| *byte &= (1 << element_type.bits()) - 1);
        }
        Ok(array)
    }
}
