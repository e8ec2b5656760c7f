//! The protocol buffers that cross the interface, with only the fields that Helio uses.

use std::collections::BTreeMap;

use prost::Message;

/// XLA's `CompileOptionsProto`.
#[derive(Message)]
pub(crate) struct CompileOptions {
    #[prost(message, tag = "3")]
    pub(crate) build: Option<BuildOptions>,
    /// Whether the device is chosen for each execution.
    #[prost(bool, tag = "4")]
    pub(crate) is_portable: bool,
    #[prost(btree_map = "string, message", tag = "7")]
    pub(crate) overrides: BTreeMap<String, Override>,
}

#[derive(Message)]
pub(crate) struct BuildOptions {
    #[prost(int64, tag = "4")]
    pub(crate) num_replicas: i64,
    #[prost(int64, tag = "5")]
    pub(crate) num_partitions: i64,
    #[prost(message, tag = "9")]
    pub(crate) assignment: Option<DeviceAssignment>,
    /// Whether each result may get a sharding by propagation. One flag stands for all.
    #[prost(bool, repeated, tag = "12")]
    pub(crate) open_results: Vec<bool>,
    #[prost(bool, repeated, tag = "18")]
    pub(crate) open_parameters: Vec<bool>,
}

#[derive(Message, PartialEq)]
pub(crate) struct Override {
    #[prost(string, optional, tag = "1")]
    pub(crate) text: Option<String>,
}

/// XLA's `DeviceAssignmentProto`.
#[derive(Message)]
pub(crate) struct DeviceAssignment {
    #[prost(int32, tag = "1")]
    pub(crate) replica_count: i32,
    #[prost(int32, tag = "2")]
    pub(crate) partition_count: i32,
    #[prost(message, repeated, tag = "3")]
    pub(crate) partitions: Vec<Partition>,
}

impl DeviceAssignment {
    /// The devices in Helio's order, which lists all partitions of one replica after another.
    pub(crate) fn by_replica(&self) -> Vec<i64> {
        let replicas = self.partitions.iter().map(|partition| partition.device_ids.len()).max().unwrap_or(0);
        let of_replica =
            |replica| self.partitions.iter().filter_map(move |partition| partition.device_ids.get(replica));
        (0..replicas).flat_map(of_replica).copied().collect()
    }
}

#[derive(Message)]
pub(crate) struct Partition {
    /// The device of each replica.
    #[prost(int64, repeated, tag = "1")]
    pub(crate) device_ids: Vec<i64>,
}

/// XLA's `HloModuleProtoWithConfig`.
#[derive(Message)]
pub(crate) struct ModuleWithConfig {
    #[prost(bytes, tag = "1")]
    pub(crate) module: Vec<u8>,
    #[prost(message, tag = "2")]
    pub(crate) config: Option<ModuleConfig>,
}

#[derive(Message)]
pub(crate) struct ModuleConfig {
    #[prost(bytes, tag = "1")]
    pub(crate) program_shape: Vec<u8>,
    #[prost(int64, tag = "4")]
    pub(crate) num_replicas: i64,
    #[prost(int64, tag = "5")]
    pub(crate) num_partitions: i64,
}

/// XLA's `HloModuleProto`.
#[derive(Message)]
pub(crate) struct Module {
    #[prost(bytes, tag = "4")]
    pub(crate) program_shape: Vec<u8>,
}

/// What PJRT knows of a program and Helio's executable does not. It is stored, so its field numbers never change.
#[derive(Clone, Message)]
pub(crate) struct Interface {
    /// The positions of tokens among the arguments.
    #[prost(uint64, repeated, tag = "1")]
    pub(crate) parameter_tokens: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    pub(crate) result_tokens: Vec<u64>,
    /// The kind of memory of each result, tokens included. A missing or empty one is the default.
    #[prost(string, repeated, tag = "3")]
    pub(crate) result_memory_kinds: Vec<String>,
    /// A rough bound on the instructions of one execution, if there is one.
    #[prost(uint64, optional, tag = "4")]
    pub(crate) max_instructions: Option<u64>,
    /// The `CompileOptionsProto` that the program was compiled with.
    #[prost(bytes, tag = "5")]
    pub(crate) compile_options: Vec<u8>,
    /// If there are several partitions, the `HloModuleProto` of one, without the values of large constants.
    #[prost(bytes, optional, tag = "6")]
    pub(crate) partitioned_module: Option<Vec<u8>>,
}
