//! Ops from the wire.

use std::mem::take;

use super::literal::read_shape;
use super::read::read_alias;
use super::{Numbered, Problem, Result, dims, invalid, refuse_fields, wire};
use crate::attributes::*;
use crate::spelling::{BACKWARD_CONVOLUTION, DOT_ALGORITHMS, Spelled, is_unsupported_opcode};
use crate::{CollectiveKind, ComputationId, Op, Shape};

fn spelled<T: Spelled>(name: &str) -> Result<T> {
    T::from_name(name).ok_or_else(|| invalid(format!("an attribute has the unknown value {name:?}")))
}

/// A custom call takes the `backend_config` for itself.
pub(super) fn read_op(
    from: &mut wire::Instruction,
    shape: &Shape,
    callees: Vec<ComputationId>,
    backend_config: &mut String,
) -> Result<Op> {
    let callee =
        |position: usize| callees.get(position).copied().ok_or_else(|| invalid("a called computation is missing"));
    let dimensions = dims(&from.dimensions);
    let dimension =
        || if dimensions.len() == 1 { Ok(dimensions[0]) } else { Err(invalid("expected exactly one dimension")) };
    Ok(match from.opcode.as_str() {
        "parameter" => Op::Parameter { number: from.parameter_number as usize },
        "constant" => Op::ElidedConstant,
        "iota" => Op::Iota { dimension: dimension()? },
        "get-dimension-size" => Op::GetDimensionSize { dimension: dimension()? },
        "compare" => {
            let order = match (from.comparison_order.as_str(), from.comparison_type.as_str()) {
                ("", "TOTALORDER") => Order::Total,
                ("", _) => Order::Partial,
                (order, _) => spelled(order)?,
            };
            Op::Compare { direction: spelled(&from.comparison_direction)?, order }
        }
        "reduce-precision" => {
            Op::ReducePrecision { exponent_bits: from.exponent_bits, mantissa_bits: from.mantissa_bits }
        }
        "map" => Op::Map { to_apply: callee(0)? },
        "broadcast" => Op::Broadcast { dimensions },
        "transpose" => Op::Transpose { permutation: dimensions },
        "reverse" => Op::Reverse { dimensions },
        "slice" => {
            let slice = |dim: &wire::SliceDim| SliceDim {
                start: dim.start as usize,
                limit: dim.limit as usize,
                stride: dim.stride as usize,
            };
            Op::Slice(from.slice.iter().map(slice).collect())
        }
        "pad" => {
            let pad =
                |dim: &wire::padding::Dim| PadDim { low: dim.low, high: dim.high, interior: dim.interior as usize };
            Op::Pad(from.padding.iter().flat_map(|padding| &padding.dimensions).map(pad).collect())
        }
        "concatenate" => Op::Concatenate { dimension: dimension()? },
        "dynamic-slice" if shape.as_array().is_some_and(|array| *array.dims() == *dims(&from.dynamic_slice_sizes)) => {
            Op::DynamicSlice
        }
        "dynamic-slice" => return Err(invalid("the slice's sizes are not those of the result")),
        "gather" => {
            let numbers = from.gather.take().unwrap_or_default();
            Op::Gather(Box::new(Gather {
                offset_dims: dims(&numbers.window),
                collapsed_slice_dims: dims(&numbers.collapsed),
                start_index_map: dims(&numbers.index_map),
                operand_batching_dims: dims(&numbers.operand_batching),
                start_indices_batching_dims: dims(&numbers.indices_batching),
                index_vector_dim: numbers.index_vector_dim as usize,
                slice_sizes: dims(&from.gather_slice_sizes),
                indices_are_sorted: from.indices_are_sorted,
            }))
        }
        "scatter" => {
            let numbers = from.scatter.take().unwrap_or_default();
            Op::Scatter(Box::new(Scatter {
                update_window_dims: dims(&numbers.window),
                inserted_window_dims: dims(&numbers.collapsed),
                scatter_dims_to_operand_dims: dims(&numbers.index_map),
                input_batching_dims: dims(&numbers.operand_batching),
                scatter_indices_batching_dims: dims(&numbers.indices_batching),
                index_vector_dim: numbers.index_vector_dim as usize,
                indices_are_sorted: from.indices_are_sorted,
                unique_indices: from.unique_indices,
                combiner: callee(0)?,
            }))
        }
        "reduce" => Op::Reduce { dimensions, combiner: callee(0)? },
        "reduce-window" => Op::ReduceWindow { window: window(from), combiner: callee(0)? },
        "select-and-scatter" => Op::SelectAndScatter { window: window(from), select: callee(0)?, scatter: callee(1)? },
        "scan" => Op::Scan(Scan {
            dimension: dimension()?,
            num_carries: from.num_carries as usize,
            is_reverse: from.is_reverse,
            is_associative: from.is_associative == 1,
            to_apply: callee(0)?,
        }),
        "dot" => Op::Dot(Box::new(dot(from.dot.take(), from)?)),
        "ragged-dot" => {
            let numbers = from.ragged_dot.take().unwrap_or_default();
            let (lhs_ragged, rhs_group) = (dims(&numbers.lhs_ragged), dims(&numbers.rhs_group));
            Op::RaggedDot(Box::new(RaggedDot { dot: dot(numbers.dot, from)?, lhs_ragged, rhs_group }))
        }
        "convolution" => Op::Convolution(Box::new(convolution(from)?)),
        "sort" => Op::Sort { dimension: dimension()?, is_stable: from.is_stable, comparator: callee(0)? },
        "topk" => Op::TopK { k: from.k as usize, largest: from.largest },
        "fft" => Op::Fft { fft_type: Numbered::from_number(from.fft_type)?, lengths: dims(&from.fft_length) },
        "cholesky" => Op::Cholesky { lower: from.cholesky.is_some_and(|options| options.lower) },
        "triangular-solve" => {
            let wire::TriangularSolve { left_side, lower, unit_diagonal, transpose_a } =
                from.triangular_solve.unwrap_or_default();
            Op::TriangularSolve(TriangularSolve {
                left_side,
                lower,
                unit_diagonal,
                transpose_a: Numbered::from_number(transpose_a)?,
            })
        }
        "rng" => Op::Rng(Numbered::from_number(from.distribution)?),
        "rng-bit-generator" => Op::RngBitGenerator(Numbered::from_number(from.rng_algorithm)?),
        "rng-get-and-update-state" => Op::RngGetAndUpdateState { delta: from.delta },
        "get-tuple-element" => Op::GetTupleElement { index: from.tuple_index as usize },
        "call" => Op::Call { to_apply: callee(0)? },
        "fusion" => Op::Fusion { kind: spelled(&from.fusion_kind)?, calls: callee(0)? },
        "while" => Op::While { body: callee(0)?, condition: callee(1)? },
        "conditional" => Op::Conditional { branches: callees },
        "custom-call" => {
            refuse_convolution_fields(from)?;
            let layouts = from.operand_layouts.iter().map(|shape| read_shape(Some(shape)));
            Op::CustomCall(Box::new(CustomCall {
                target: take(&mut from.custom_call_target),
                backend_config: take(backend_config).as_str().into(),
                api_version: from.api_version.try_into().map_err(|_| invalid("the API version is unknown"))?,
                operand_layouts: from.constrain_layout.then(|| layouts.collect()).transpose()?,
                aliases: from.operand_aliases.iter().map(|alias| read_alias(alias).into_operand_alias()).collect(),
                has_side_effect: from.has_side_effect,
                called_computations: callees,
            }))
        }
        "async-start" => Op::AsyncStart { calls: callee(0)? },
        opcode if let Some(form) = CollectiveKind::of_opcode(opcode) => {
            Op::Collective(Box::new(super::collective::read(from, form, callees.first().copied())?))
        }
        opcode if is_unsupported_opcode(opcode) => return Err(Problem::Unsupported(format!("the op `{opcode}`"))),
        opcode => match BatchNormKind::from_name(opcode) {
            Some(kind) => {
                Op::BatchNorm { kind, epsilon_bits: from.epsilon_bits, feature_index: from.feature_index as usize }
            }
            None => Op::without_attributes(opcode).ok_or_else(|| invalid(format!("unknown op {opcode:?}")))?,
        },
    })
}

/// XLA's own passes put these on the custom calls that stand for its libraries. A handler could not see them.
fn refuse_convolution_fields(from: &wire::Instruction) -> Result<()> {
    let fields = [
        ("window", !window(from).is_empty()),
        ("dim_labels", from.convolution.is_some()),
        ("feature_group_count", from.feature_group_count > 1),
        ("batch_group_count", from.batch_group_count > 1),
        ("padding_type", from.padding_type != 0),
        ("operand_precision", precision(from)? != PrecisionConfig::default()),
    ];
    refuse_fields("custom-call", &fields)
}

fn window(from: &wire::Instruction) -> Vec<WindowDim> {
    let read = |dim: &wire::window::Dim| WindowDim {
        size: dim.size as usize,
        stride: dim.stride as usize,
        pad_low: dim.pad_low,
        pad_high: dim.pad_high,
        base_dilation: dim.base_dilation as usize,
        window_dilation: dim.window_dilation as usize,
        reversed: dim.reversed,
    };
    from.window.iter().flat_map(|window| &window.dimensions).map(read).collect()
}

fn precision(from: &wire::Instruction) -> Result<PrecisionConfig> {
    let Some(config) = &from.precision else { return Ok(PrecisionConfig::default()) };
    let operand = |position: usize| Precision::from_number(config.operands.get(position).copied().unwrap_or(0));
    let unknown = || Problem::Unsupported(format!("dot algorithm number {}", config.algorithm));
    let algorithm = DOT_ALGORITHMS.get(config.algorithm as usize).ok_or_else(unknown)?;
    Ok(PrecisionConfig {
        operands: [operand(0)?, operand(1)?],
        algorithm: (config.algorithm > 0).then(|| algorithm.to_string()),
    })
}

fn dot(numbers: Option<wire::DotDimensions>, from: &wire::Instruction) -> Result<Dot> {
    let numbers = numbers.unwrap_or_default();
    Ok(Dot {
        lhs_batch: dims(&numbers.lhs_batch),
        rhs_batch: dims(&numbers.rhs_batch),
        lhs_contracting: dims(&numbers.lhs_contracting),
        rhs_contracting: dims(&numbers.rhs_contracting),
        precision: precision(from)?,
    })
}

fn convolution(from: &mut wire::Instruction) -> Result<Convolution> {
    if from.convolution_kind > 1 {
        return Err(Problem::Unsupported(BACKWARD_CONVOLUTION.into()));
    }
    let is_set = |configs: &Option<wire::OperandConfigs>| {
        configs.as_ref().is_some_and(|configs| configs.lhs.is_some() || configs.rhs.is_some())
    };
    let fields = [("sparsity_config", is_set(&from.sparsity)), ("block_scaling_config", is_set(&from.block_scaling))];
    refuse_fields("convolution", &fields)?;
    let numbers = from.convolution.take().unwrap_or_default();
    Ok(Convolution {
        window: window(from),
        input_batch: numbers.input_batch as usize,
        input_feature: numbers.input_feature as usize,
        input_spatial: dims(&numbers.input_spatial),
        kernel_input_feature: numbers.kernel_input_feature as usize,
        kernel_output_feature: numbers.kernel_output_feature as usize,
        kernel_spatial: dims(&numbers.kernel_spatial),
        output_batch: numbers.output_batch as usize,
        output_feature: numbers.output_feature as usize,
        output_spatial: dims(&numbers.output_spatial),
        // Writers from before these fields leave them zero.
        feature_group_count: from.feature_group_count.max(1) as usize,
        batch_group_count: from.batch_group_count.max(1) as usize,
        precision: precision(from)?,
    })
}
