//! Shapes, literals and modules of XLA's HLO. This crate neither evaluates nor optimizes them.

#![forbid(unsafe_code)]

mod attributes;
mod backend_config;
mod builder;
mod collective;
mod devices;
mod edit;
mod element_type;
mod elided;
mod float;
mod groups;
mod infer;
mod interface;
pub mod limits;
mod literal;
mod module;
mod names;
mod op;
mod order;
mod proto;
mod shape;
pub mod sharding;
mod spelling;
mod stack_frames;
mod text;
mod tiles;
mod verify;

pub use attributes::*;
pub use backend_config::{Attribute, AttributeError, Attributes};
pub use builder::{Closure, ModuleBuilder, ValueId};
pub use collective::{Collective, CollectiveKind};
pub use devices::{DeviceError, check_devices, needs_partitioning};
pub use edit::{
    OPERAND_TOKENS, OUTFEED_SINK, RESULT_TOKENS, bind_parameters, edit_custom_calls, find_feed, force_trip_counts,
    isolate_instructions, record_token_positions, remove_feeds, token_positions,
};
pub use element_type::{ElementKind, ElementType, FloatFormat, SpecialValues};
pub use elided::{FillError, elide_constants, fill_elided_constants, has_elided_constants};
pub use infer::{ShapeError, infer_shape};
pub use literal::Literal;
pub use module::{
    Alias, Annotations, Computation, ComputationId, InstrId, Instruction, Metadata, Module, ModuleConfig, Operands,
};
pub use op::{BinaryOp, Op, UnaryOp};
pub use proto::{ProtoError, Snapshot, is_proto, parse_proto, parse_unoptimized_snapshot};
pub use shape::{ArrayShape, Dims, Label, Shape};
pub use text::{ParseError, ParseErrorKind, display_array, parse_text};
pub use verify::{VerifyError, verify};
