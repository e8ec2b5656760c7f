//! Which attributes each op stores as properties.
//!
//! Bytecode does not name an op's properties: it lists their values in the alphabetical order of their names. So the
//! reader has to know every op. Below, a layout is those names, with `?` after each one that may be absent.

use std::sync::Arc;

use super::stream::Stream;
use crate::error::{Error, Result};
use crate::ir::Name;

pub(super) struct Property {
    pub(super) name: Name,
    pub(super) is_optional: bool,
}

/// An entry of the table of op names.
pub(super) struct OpKind {
    /// For a VHLO op, this is the name of its twin in StableHLO.
    pub(super) name: Name,
    pub(super) is_registered: bool,
    /// The layouts that releases of MLIR have used, from the shortest. There are none for an unknown op.
    layouts: Vec<Arc<[Property]>>,
}

impl OpKind {
    pub(super) fn new(dialect: &str, name: &str, is_registered: bool, producer: &str) -> Result<Self> {
        let parse = |layout: &str, may_be_absent: bool| {
            let property = |word: &str| Property {
                name: word.trim_end_matches('?').into(),
                is_optional: may_be_absent && word.ends_with('?'),
            };
            layout.split_whitespace().map(property).collect()
        };
        if dialect != "vhlo" {
            let layouts = if dialect == "stablehlo" { stablehlo_layout(name) } else { other_layouts(dialect, name) };
            let layouts = layouts.into_iter().flat_map(|all| all.split('|')).map(|layout| parse(layout, true));
            return Ok(Self { name: format!("{dialect}.{name}").into(), is_registered, layouts: layouts.collect() });
        }
        let unknown = || Error::unsupported(format_args!("the op `vhlo.{name}`, from {producer},"));
        let (base, version) = name.rsplit_once("_v").ok_or_else(unknown)?;
        // VHLO writes out every attribute, with a default value if need be.
        let layouts = vec![parse(&vhlo_layout(base, version).ok_or_else(unknown)?, false)];
        let dialect = if matches!(base, "func" | "call") { "func" } else { "stablehlo" };
        Ok(Self { name: format!("{dialect}.{base}").into(), is_registered, layouts })
    }

    /// The layout of `data`: the longest for which it has enough values. Later releases may have added more at the end.
    pub(super) fn properties(&self, mut data: Stream) -> Result<Arc<[Property]>> {
        let unknown = || Error::unsupported(format_args!("the op `{}`", self.name));
        let (shortest, longer) = self.layouts.split_first().ok_or_else(unknown)?;
        let most = longer.last().map_or(0, |layout| layout.len());
        let count = (0..most).take_while(|_| !data.is_empty() && data.varint().is_ok()).count();
        Ok(longer.iter().rfind(|layout| layout.len() <= count).unwrap_or(shortest).clone())
    }
}

/// Whether the op has a `result_accuracy` and no other attribute.
fn has_accuracy(name: &str) -> bool {
    "cbrt cosine exp2 exponential exponential_minus_one log log2 log_plus_one logistic rsqrt sine sqrt tan tanh"
        .split(' ')
        .any(|known| known == name)
}

fn has_no_attributes(name: &str) -> bool {
    "abs add after_all and async_done async_start atan2 bitcast_convert case ceil clamp complex convert \
     count_leading_zeros create_token divide dynamic_pad dynamic_reshape dynamic_update_slice floor fma if imag \
     is_finite maximum minimum multiply negate not optimization_barrier or partition_id popcnt power real \
     real_dynamic_slice remainder replica_id reshape return round_nearest_afz round_nearest_even select shift_left \
     shift_right_arithmetic shift_right_logical sign subtract tuple uniform_dequantize uniform_quantize while xor"
        .split(' ')
        .any(|known| known == name)
}

/// `|` separates the layouts of different releases.
fn stablehlo_layout(name: &str) -> Option<&'static str> {
    Some(match name {
        "all_gather" => "all_gather_dim channel_handle? replica_groups use_global_device_ids?",
        "all_reduce" => "channel_handle? replica_groups use_global_device_ids?",
        "all_to_all" => "channel_handle? concat_dimension replica_groups split_count split_dimension",
        "collective_broadcast" => "channel_handle? replica_groups | channel_handle? has_dynamic_root? replica_groups",
        "collective_permute" => "channel_handle? source_target_pairs",
        "collective_reduce" => "channel_handle? has_dynamic_root? replica_groups use_global_device_ids?",
        "convolution" => {
            "batch_group_count dimension_numbers feature_group_count lhs_dilation? padding? precision_config? \
             rhs_dilation? window_reversal? window_strides?"
        }
        "dot_general" => "dot_dimension_numbers precision_config? | algorithm? dot_dimension_numbers precision_config?",
        "dynamic_conv" => {
            "batch_group_count dimension_numbers feature_group_count lhs_dilation? precision_config? rhs_dilation? \
             window_reversal? window_strides?"
        }
        "dynamic_gather" => "dimension_numbers indices_are_sorted?",
        "gather" => "dimension_numbers indices_are_sorted? slice_sizes",
        "recv" | "send" => "channel_handle is_host_transfer?",
        "reduce_scatter" => "channel_handle? replica_groups scatter_dimension use_global_device_ids?",
        "scatter" => "indices_are_sorted? scatter_dimension_numbers unique_indices?",
        _ if has_accuracy(name) => "result_accuracy?",
        _ => return shared_layout(name),
    })
}

/// The ops whose attributes are the same in StableHLO and in the first version of VHLO.
fn shared_layout(name: &str) -> Option<&'static str> {
    Some(match name {
        "batch_norm_grad" | "batch_norm_inference" | "batch_norm_training" => "epsilon feature_index",
        "broadcast" => "broadcast_sizes",
        "broadcast_in_dim" => "broadcast_dimensions",
        "cholesky" => "lower?",
        "compare" => "compare_type? comparison_direction",
        "composite" => "composite_attributes? decomposition name version?",
        "concatenate" | "get_dimension_size" | "set_dimension_size" => "dimension",
        "constant" => "value",
        "cross-replica-sum" => "replica_groups",
        "custom_call" => {
            "api_version? backend_config? call_target_name called_computations? has_side_effect? operand_layouts? \
             output_operand_aliases? result_layouts?"
        }
        "dot" => "precision_config?",
        "dynamic_broadcast_in_dim" => "broadcast_dimensions known_expanding_dimensions? known_nonexpanding_dimensions?",
        "dynamic_iota" | "iota" => "iota_dimension",
        "dynamic_slice" => "slice_sizes",
        "einsum" | "unary_einsum" => "einsum_config",
        "fft" => "fft_length fft_type",
        "get_tuple_element" => "index",
        "infeed" => "infeed_config? layout?",
        "map" | "reduce" | "reverse" => "dimensions",
        "outfeed" => "outfeed_config?",
        "pad" => "edge_padding_high edge_padding_low interior_padding",
        "reduce_precision" => "exponent_bits mantissa_bits",
        "reduce_window" => "base_dilations? padding? window_dilations? window_dimensions window_strides?",
        "rng" => "rng_distribution",
        "rng_bit_generator" => "rng_algorithm",
        "select_and_scatter" => "padding? window_dimensions? window_strides?",
        "slice" => "limit_indices start_indices strides",
        "sort" => "dimension? is_stable?",
        "torch_index_select" => "batch_dims dim",
        "transpose" => "permutation",
        "triangular_solve" => "left_side lower transpose_a unit_diagonal",
        _ if has_no_attributes(name) => "",
        _ => return None,
    })
}

/// An op's second version has the attributes of its first, and those that [`vhlo_additions`] lists.
fn vhlo_layout(name: &str, version: &str) -> Option<String> {
    const CONVOLUTION: &str = "batch_group_count feature_group_count input_batch_dimension input_feature_dimension \
        input_spatial_dimensions kernel_input_feature_dimension kernel_output_feature_dimension \
        kernel_spatial_dimensions lhs_dilation output_batch_dimension output_feature_dimension \
        output_spatial_dimensions padding precision_config rhs_dilation window_reversal window_strides";
    let first = match name {
        "all_gather" => "all_gather_dim channel_id replica_groups use_global_device_ids",
        "all_reduce" => "channel_id replica_groups use_global_device_ids",
        "all_to_all" => "channel_id concat_dimension replica_groups split_count split_dimension",
        "call" => "callee",
        "collective_broadcast" => "channel_id replica_groups",
        "collective_permute" => "channel_id source_target_pairs",
        "collective_reduce" => "channel_id has_dynamic_root replica_groups use_global_device_ids",
        "convolution" | "dynamic_conv" => CONVOLUTION,
        "dot_general" => {
            "lhs_batching_dimensions lhs_contracting_dimensions precision_config rhs_batching_dimensions \
             rhs_contracting_dimensions"
        }
        "dynamic_gather" => "collapsed_slice_dims index_vector_dim indices_are_sorted offset_dims start_index_map",
        "exp2" | "log2" => "result_accuracy",
        "func" => "arg_attrs function_type res_attrs sym_name sym_visibility",
        "gather" => "collapsed_slice_dims index_vector_dim indices_are_sorted offset_dims slice_sizes start_index_map",
        "recv" | "send" => "channel_id channel_type is_host_transfer",
        "reduce_scatter" => "channel_id replica_groups scatter_dimension use_global_device_ids",
        "scatter" => {
            "index_vector_dim indices_are_sorted inserted_window_dims scatter_dims_to_operand_dims unique_indices \
             update_window_dims"
        }
        _ if has_accuracy(name) => "",
        _ => shared_layout(name)?,
    };
    match (name, version) {
        (_, "1") => Some(first.to_owned()),
        // This is the one op that has lost an attribute.
        ("dynamic_conv", "2") => Some(first.replace("padding ", "")),
        (_, "2") => {
            let mut names: Vec<_> = first.split(' ').chain(vhlo_additions(name)?.split(' ')).collect();
            names.sort_unstable();
            Some(names.join(" "))
        }
        _ => None,
    }
}

fn vhlo_additions(name: &str) -> Option<&'static str> {
    Some(match name {
        "all_gather" | "all_reduce" | "all_to_all" | "composite" => "",
        "collective_broadcast" => "has_dynamic_root",
        "custom_call" => "result_tilings",
        "dot_general" => {
            "accumulation_type allow_imprecise_accumulation lhs_component_count lhs_precision_type \
             num_primitive_operations rhs_component_count rhs_precision_type"
        }
        "dynamic_gather" | "gather" => "operand_batching_dims start_indices_batching_dims",
        "exp2" | "log2" => return None,
        "recv" | "send" => "source_target_pairs",
        "scatter" => "input_batching_dims scatter_indices_batching_dims",
        _ if has_accuracy(name) => "result_accuracy",
        _ => return None,
    })
}

fn other_layouts(dialect: &str, name: &str) -> Option<&'static str> {
    Some(match (dialect, name) {
        ("builtin", "module") => "sym_name? sym_visibility?",
        ("func", "func") => {
            "arg_attrs? function_type res_attrs? sym_name sym_visibility? | \
             arg_attrs? function_type no_inline? res_attrs? sym_name sym_visibility?"
        }
        ("func", "call") => "callee | arg_attrs? callee res_attrs?",
        ("chlo" | "sdy", "constant" | "constant_like") => "value",
        ("chlo", "broadcast_compare") => "broadcast_dimensions? compare_type? comparison_direction",
        ("chlo", "ragged_dot") => "precision_config? ragged_dot_dimension_numbers",
        ("chlo", "scan") => "dimension is_associative? is_reverse? scan_dim_size?",
        ("chlo", "top_k") => "k | is_stable? k",
        ("chlo", _) if name.starts_with("broadcast_") => "broadcast_dimensions?",
        ("sdy", "mesh") => "mesh sym_name",
        ("sdy", "sharding_constraint" | "reshard") => "sharding",
        ("sdy", "data_flow_edge") => "sharding?",
        ("sdy", "manual_computation") => "in_shardings manual_axes out_shardings",
        ("sdy", "named_computation") => "in_shardings? name out_shardings?",
        ("sdy", "propagation_barrier") => "allowed_direction",
        ("sdy", "sharding_group") => "group_id",
        ("sdy", "all_gather" | "replicated_to_unreduced" | "sharded_to_unreduced") => "axes out_sharding",
        ("sdy", "all_reduce" | "all_slice" | "all_to_all" | "collective_permute" | "reduce_scatter") => "out_sharding",
        _ => return None,
    })
}
