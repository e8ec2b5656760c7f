//! The table of PJRT's functions, as of version 0.114.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use crate::abi::Handle;
use crate::abi::{
    Address, CountedView, Function, NamedValue, Nothing, Owned, OwnedBytes, Version, View, act, arguments, destroy,
    functions, get, missing, report, try_get,
};
use crate::buffer::{self, Buffer};
use crate::client::{self, Client};
use crate::device::{self, Device, Memory};
use crate::error::{Error, Result};
use crate::event::{self, Event};
use crate::execute::{self, Context};
use crate::loaded::{self, Loaded};
use crate::program::{self, Program};
use crate::{layout, shardings, transfer};

#[repr(C)]
pub(crate) struct Api {
    size_bytes: usize,
    extensions: AtomicPtr<c_void>,
    version: Version,
    pub(crate) functions: [Function; FUNCTIONS.len()],
}

pub(crate) static API: Api = Api {
    size_bytes: size_of::<Api>(),
    extensions: AtomicPtr::new(Address::of(&layout::EXTENSION).0),
    version: Version::new(0, 114),
    functions: FUNCTIONS,
};

/// Adds the extension for layouts to the front of the list, or takes it off.
pub(crate) fn offer_layouts(is_offered: bool) {
    let first = if is_offered { Address::of(&layout::EXTENSION) } else { Address::of(&shardings::EXTENSION) };
    API.extensions.store(first.0, Relaxed);
}

/// A client writes StableHLO of the lower of its own version and the plugin's current one.
static ATTRIBUTES: [NamedValue; 3] = [
    NamedValue::integers("stablehlo_current_version", &[1, 25, 0]),
    NamedValue::integers("stablehlo_minimum_version", &[0, 9, 0]),
    NamedValue::integers("sdy_current_version", &[0, 0, 1]),
];

arguments! {
    ForEachPayload { error: Handle<Error>, _visitor: Address, _visitor_argument: Address }
    UpdateProcesses { client: Handle<Arc<Client>>, _processes: View }
}

/// Helio's errors have no payloads.
fn for_each_payload(args: &mut ForEachPayload) -> Result<()> {
    args.error.get().map(drop)
}

/// Helio hears of the other processes through MPI, so there is nothing to note.
fn update_processes(args: &mut UpdateProcesses) -> Result<()> {
    args.client.get().map(drop)
}

functions! {
    PJRT_Error_Destroy: destroy::<Error>,
    PJRT_Error_Message: get(|error: &Error| View::text(error.message())),
    PJRT_Error_GetCode: get(Error::code),
    PJRT_Plugin_Initialize: |_: &mut Nothing| Ok(()),
    PJRT_Plugin_Attributes: report(|| View::of(&ATTRIBUTES)),
    PJRT_Event_Destroy: destroy::<Event>,
    PJRT_Event_IsReady: get(Event::is_ready),
    PJRT_Event_Error: act(Event::wait),
    PJRT_Event_Await: act(Event::wait),
    PJRT_Event_OnReady: event::on_ready,
    PJRT_Client_Create: client::create,
    PJRT_Client_Destroy: client::destroy,
    PJRT_Client_PlatformName: get(|_: &Arc<Client>| View::text(client::PLATFORM_NAME)),
    PJRT_Client_ProcessIndex: get(|client: &Arc<Client>| client.options.process_index as i32),
    PJRT_Client_PlatformVersion: get(|client: &Arc<Client>| View::text(&client.version)),
    PJRT_Client_Devices: get(|client: &Arc<Client>| View::of(&client.devices)),
    PJRT_Client_AddressableDevices: get(|client: &Arc<Client>| View::of(&client.local_devices)),
    PJRT_Client_LookupDevice: client::look_up_device,
    PJRT_Client_LookupAddressableDevice: client::look_up_local_device,
    PJRT_Client_AddressableMemories: get(|client: &Arc<Client>| View::of(&client.memories)),
    PJRT_Client_Compile: loaded::compile,
    PJRT_Client_DefaultDeviceAssignment: client::default_assignment,
    PJRT_Client_BufferFromHostBuffer: transfer::upload,
    PJRT_DeviceDescription_Id: get(|device: &Device| device.id),
    PJRT_DeviceDescription_ProcessIndex: get(|device: &Device| device.location.process_index),
    PJRT_DeviceDescription_Attributes: get(|_: &Device| CountedView::of::<NamedValue>(&[])),
    PJRT_DeviceDescription_Kind: get(|_: &Device| View::text(client::PLATFORM_NAME)),
    PJRT_DeviceDescription_DebugString: get(|device: &Device| View::text(&device.short_name)),
    PJRT_DeviceDescription_ToString: get(|device: &Device| View::text(&device.name)),
    PJRT_Device_GetDescription: get(Address::of::<Device>),
    PJRT_Device_IsAddressable: get(Device::is_local),
    PJRT_Device_LocalHardwareId: get(|device: &Device| device.location.local_id.unwrap_or(-1)),
    PJRT_Device_AddressableMemories: get(|device: &Device| View::of(device.memories())),
    PJRT_Device_DefaultMemory: get(Device::default_memory),
    PJRT_Device_MemoryStats: device::memory_stats,
    PJRT_Memory_Id: get(Memory::id),
    PJRT_Memory_Kind: get(|memory: &Memory| View::text(memory.kind())),
    PJRT_Memory_DebugString: get(|memory: &Memory| View::text(&memory.name)),
    PJRT_Memory_ToString: get(|memory: &Memory| View::text(&memory.name)),
    PJRT_Memory_AddressableByDevices: get(|memory: &Memory| View::of(std::slice::from_ref(&memory.device))),
    PJRT_Executable_Destroy: destroy::<Arc<Program>>,
    PJRT_Executable_Name: get(|program: &Arc<Program>| View::text(program.compiled.name())),
    PJRT_Executable_NumReplicas: get(|program: &Arc<Program>| program.compiled.signature().num_replicas()),
    PJRT_Executable_NumPartitions: get(|program: &Arc<Program>| program.compiled.signature().num_partitions()),
    PJRT_Executable_NumOutputs: get(|program: &Arc<Program>| program.results.len()),
    PJRT_Executable_SizeOfGeneratedCodeInBytes: get(|program: &Arc<Program>| program.code_bytes()),
    PJRT_Executable_GetCostAnalysis: try_get(|program: &Arc<Program>| program.cost()),
    PJRT_Executable_OutputMemoryKinds: get(|program: &Arc<Program>| program.results.memory_kinds()),
    PJRT_Executable_OptimizedProgram: program::optimized,
    PJRT_Executable_Serialize: try_get(|program: &Arc<Program>| program.serialize().map(OwnedBytes::new)),
    PJRT_LoadedExecutable_Destroy: destroy::<Loaded>,
    PJRT_LoadedExecutable_GetExecutable: get(|loaded: &Loaded| Owned::new(Arc::clone(&loaded.program))),
    PJRT_LoadedExecutable_AddressableDevices: get(|loaded: &Loaded| View::of(&loaded.devices)),
    PJRT_LoadedExecutable_Delete: act(Loaded::delete),
    PJRT_LoadedExecutable_IsDeleted: get(|loaded: &Loaded| loaded.executable().is_err()),
    PJRT_LoadedExecutable_Execute: execute::execute,
    PJRT_Executable_DeserializeAndLoad: loaded::deserialize,
    PJRT_LoadedExecutable_Fingerprint: get(|loaded: &Loaded| loaded.program.fingerprint()),
    PJRT_Buffer_Destroy: destroy::<Buffer>,
    PJRT_Buffer_ElementType: get(Buffer::type_code),
    PJRT_Buffer_Dimensions: get(Buffer::dims),
    PJRT_Buffer_UnpaddedDimensions: get(Buffer::dims),
    PJRT_Buffer_DynamicDimensionIndices: get(|_: &Buffer| View::EMPTY),
    PJRT_Buffer_GetMemoryLayout: layout::of_buffer,
    PJRT_Buffer_OnDeviceSizeInBytes: get(|buffer: &Buffer| buffer.shape.size_bytes()),
    PJRT_Buffer_Device: get(|buffer: &Buffer| buffer.memory.device),
    PJRT_Buffer_Memory: get(|buffer: &Buffer| buffer.memory),
    PJRT_Buffer_Delete: act(Buffer::delete),
    PJRT_Buffer_IsDeleted: get(Buffer::is_deleted),
    PJRT_Buffer_CopyToDevice: buffer::copy_to_device,
    PJRT_Buffer_ToHostBuffer: transfer::download,
    PJRT_Buffer_IsOnCpu: get(|buffer: &Buffer| buffer.memory.device.is_host()),
    PJRT_Buffer_ReadyEvent: get(|buffer: &Buffer| Owned::new(buffer.ready_event())),
    PJRT_Buffer_UnsafePointer: try_get(Buffer::address),
    PJRT_Buffer_IncreaseExternalReferenceCount: act(Buffer::add_external_reference),
    PJRT_Buffer_DecreaseExternalReferenceCount: act(Buffer::drop_external_reference),
    PJRT_Buffer_OpaqueDeviceMemoryDataPointer: try_get(Buffer::external_address),
    PJRT_CopyToDeviceStream_Destroy: missing,
    PJRT_CopyToDeviceStream_AddChunk: missing,
    PJRT_CopyToDeviceStream_TotalBytes: missing,
    PJRT_CopyToDeviceStream_GranuleSize: missing,
    PJRT_CopyToDeviceStream_CurrentBytes: missing,
    PJRT_TopologyDescription_Create: missing,
    PJRT_TopologyDescription_Destroy: missing,
    PJRT_TopologyDescription_PlatformName: missing,
    PJRT_TopologyDescription_PlatformVersion: missing,
    PJRT_TopologyDescription_GetDeviceDescriptions: missing,
    PJRT_TopologyDescription_Serialize: missing,
    PJRT_TopologyDescription_Attributes: missing,
    PJRT_Compile: missing,
    PJRT_Executable_OutputElementTypes: get(|program: &Arc<Program>| program.results.type_codes()),
    PJRT_Executable_OutputDimensions: get(|program: &Arc<Program>| program.results.dims()),
    PJRT_Buffer_CopyToMemory: buffer::copy_to_memory,
    PJRT_Client_CreateViewOfDeviceBuffer: transfer::adopt,
    PJRT_Executable_Fingerprint: get(|program: &Arc<Program>| program.fingerprint()),
    PJRT_Client_TopologyDescription: missing,
    PJRT_Executable_GetCompiledMemoryStats: program::memory_stats,
    PJRT_Memory_Kind_Id: get(Memory::kind_id),
    PJRT_ExecuteContext_Create: report(|| Owned::new(Context::default())),
    PJRT_ExecuteContext_Destroy: destroy::<Context>,
    PJRT_Buffer_CopyRawToHost: transfer::download_bytes,
    PJRT_AsyncHostToDeviceTransferManager_Destroy: missing,
    PJRT_AsyncHostToDeviceTransferManager_TransferData: missing,
    PJRT_Client_CreateBuffersForAsyncHostToDevice: missing,
    PJRT_AsyncHostToDeviceTransferManager_RetrieveBuffer: missing,
    PJRT_AsyncHostToDeviceTransferManager_Device: missing,
    PJRT_AsyncHostToDeviceTransferManager_BufferCount: missing,
    PJRT_AsyncHostToDeviceTransferManager_BufferSize: missing,
    PJRT_AsyncHostToDeviceTransferManager_SetBufferError: missing,
    PJRT_AsyncHostToDeviceTransferManager_AddMetadata: missing,
    PJRT_Client_DmaMap: missing,
    PJRT_Client_DmaUnmap: missing,
    PJRT_Client_CreateUninitializedBuffer: transfer::allocate,
    PJRT_Client_UpdateGlobalProcessInfo: update_processes,
    PJRT_TopologyDescription_Deserialize: missing,
    PJRT_Client_CreateAliasBuffer: missing,
    PJRT_Client_FulfillAliasBuffer: missing,
    PJRT_LoadedExecutable_GetDeviceAssignment: get(|loaded: &Loaded| OwnedBytes::new(loaded.assignment())),
    PJRT_Client_CreateErrorBuffer: missing,
    PJRT_AsyncHostToDeviceTransferManager_TransferLiteral: missing,
    PJRT_Buffer_CopyRawToHostFuture: missing,
    PJRT_Device_PoisonExecution: missing,
    PJRT_Device_CreateAsyncTrackingEvent: missing,
    PJRT_AsyncTrackingEvent_Destroy: missing,
    PJRT_Executable_GetCompileOptions: get(|program: &Arc<Program>| OwnedBytes::new(program.compile_options().into())),
    PJRT_Buffer_DonateWithControlDependency: missing,
    PJRT_Event_Create: missing,
    PJRT_Event_Set: missing,
    PJRT_Device_GetAttributes: get(|_: &Device| OwnedBytes::new(Vec::new())),
    PJRT_Client_Load: loaded::load,
    PJRT_LoadedExecutable_AddressableDeviceLogicalIds: get(|loaded: &Loaded| View::of(&loaded.logical_ids)),
    PJRT_Buffer_Bitcast: missing,
    PJRT_Error_ForEachPayload: for_each_payload,
    PJRT_TopologyDescription_Fingerprint: missing,
    PJRT_Executable_ParameterMemoryKinds: get(|program: &Arc<Program>| program.parameters.memory_kinds()),
    PJRT_Device_ClearMemoryStats: act(Device::reset_peak),
    PJRT_TopologyDescription_MakeCanonicalShapeForMemorySpace: missing,
    PJRT_TopologyDescription_GetMemorySpaceKindIds: missing,
}

#[cfg(test)]
pub(crate) fn layout() -> crate::tests::Layout {
    crate::tests::layout!(PJRT_Api = Api: extensions, version, functions)
}
