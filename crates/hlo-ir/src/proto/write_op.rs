//! The attributes of ops to the wire.

use super::literal::{write_literal, write_shape};
use super::{Numbered, numbers, wire};
use crate::attributes::*;
use crate::spelling::{DOT_ALGORITHMS, Spelled};
use crate::{Instruction, Op};

pub(super) fn write_op(instruction: &Instruction, to: &mut wire::Instruction) {
    match &instruction.op {
        Op::ElidedConstant | Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Clamp | Op::Fma | Op::Convert => {}
        Op::BitcastConvert | Op::Map { .. } | Op::Copy | Op::Bitcast | Op::Reshape | Op::DynamicUpdateSlice => {}
        Op::Tuple | Op::Call { .. } | Op::While { .. } | Op::Conditional { .. } | Op::OptBarrier | Op::AfterAll => {}
        Op::AddDependency | Op::CopyStart | Op::CopyDone | Op::AsyncUpdate | Op::AsyncDone => {}
        Op::StochasticConvert => {}
        Op::Parameter { number } => to.parameter_number = *number as u64,
        Op::Constant(literal) => to.literal = Some(write_literal(literal, instruction.array())),
        Op::Iota { dimension } | Op::GetDimensionSize { dimension } | Op::Concatenate { dimension } => {
            to.dimensions = vec![*dimension as u64]
        }
        Op::Compare { direction, order } => {
            to.comparison_direction = direction.name().into();
            if *order == Order::Total {
                (to.comparison_order, to.comparison_type) = (order.name().into(), "TOTALORDER".into());
            }
        }
        Op::ReducePrecision { exponent_bits, mantissa_bits } => {
            (to.exponent_bits, to.mantissa_bits) = (*exponent_bits, *mantissa_bits)
        }
        Op::Broadcast { dimensions }
        | Op::Transpose { permutation: dimensions }
        | Op::Reverse { dimensions }
        | Op::Reduce { dimensions, combiner: _ } => to.dimensions = numbers(dimensions),
        Op::Slice(slices) => {
            let slice = |dim: &SliceDim| wire::SliceDim {
                start: dim.start as u64,
                limit: dim.limit as u64,
                stride: dim.stride as u64,
            };
            to.slice = slices.iter().map(slice).collect();
        }
        Op::Pad(padding) => {
            let pad = |dim: &PadDim| wire::padding::Dim { low: dim.low, high: dim.high, interior: dim.interior as u64 };
            to.padding = Some(wire::Padding { dimensions: padding.iter().map(pad).collect() });
        }
        Op::DynamicSlice => to.dynamic_slice_sizes = numbers(instruction.array().dims()),
        Op::Gather(gather) => {
            (to.gather_slice_sizes, to.indices_are_sorted) = (numbers(&gather.slice_sizes), gather.indices_are_sorted);
            to.gather = Some(wire::IndexDimensions {
                window: numbers(&gather.offset_dims),
                collapsed: numbers(&gather.collapsed_slice_dims),
                index_map: numbers(&gather.start_index_map),
                index_vector_dim: gather.index_vector_dim as u64,
                operand_batching: numbers(&gather.operand_batching_dims),
                indices_batching: numbers(&gather.start_indices_batching_dims),
            });
        }
        Op::Scatter(scatter) => {
            (to.unique_indices, to.indices_are_sorted) = (scatter.unique_indices, scatter.indices_are_sorted);
            to.scatter = Some(wire::IndexDimensions {
                window: numbers(&scatter.update_window_dims),
                collapsed: numbers(&scatter.inserted_window_dims),
                index_map: numbers(&scatter.scatter_dims_to_operand_dims),
                index_vector_dim: scatter.index_vector_dim as u64,
                operand_batching: numbers(&scatter.input_batching_dims),
                indices_batching: numbers(&scatter.scatter_indices_batching_dims),
            });
        }
        Op::ReduceWindow { window, .. } | Op::SelectAndScatter { window, .. } => to.window = Some(write_window(window)),
        &Op::Scan(Scan { dimension, num_carries, is_reverse, is_associative, to_apply: _ }) => {
            (to.dimensions, to.num_carries) = (vec![dimension as u64], num_carries as u64);
            (to.is_reverse, to.is_associative) = (is_reverse, is_associative.into());
        }
        Op::Dot(dot) => to.dot = Some(write_dot(dot, to)),
        Op::RaggedDot(ragged) => {
            let (lhs_ragged, rhs_group) = (numbers(&ragged.lhs_ragged), numbers(&ragged.rhs_group));
            to.ragged_dot =
                Some(wire::RaggedDotDimensions { dot: Some(write_dot(&ragged.dot, to)), lhs_ragged, rhs_group });
        }
        Op::Convolution(conv) => write_convolution(conv, to),
        Op::Sort { dimension, is_stable, comparator: _ } => {
            (to.dimensions, to.is_stable) = (vec![*dimension as u64], *is_stable)
        }
        Op::TopK { k, largest } => (to.k, to.largest, to.is_stable) = (*k as u64, *largest, true),
        Op::Fft { fft_type, lengths } => (to.fft_type, to.fft_length) = (fft_type.number(), numbers(lengths)),
        Op::Cholesky { lower } => to.cholesky = Some(wire::Cholesky { lower: *lower }),
        &Op::TriangularSolve(TriangularSolve { left_side, lower, unit_diagonal, transpose_a }) => {
            to.triangular_solve =
                Some(wire::TriangularSolve { left_side, lower, unit_diagonal, transpose_a: transpose_a.number() });
        }
        Op::BatchNorm { kind: _, epsilon_bits, feature_index } => {
            (to.epsilon_bits, to.feature_index) = (*epsilon_bits, *feature_index as u64)
        }
        Op::Rng(distribution) => to.distribution = distribution.number(),
        Op::RngBitGenerator(algorithm) => to.rng_algorithm = algorithm.number(),
        Op::RngGetAndUpdateState { delta } => to.delta = *delta,
        Op::GetTupleElement { index } => to.tuple_index = *index as u64,
        Op::Fusion { kind, calls: _ } => to.fusion_kind = kind.name().into(),
        Op::Collective(collective) => super::collective::write(collective, to),
        Op::CollectiveDone(_) | Op::ReplicaId | Op::PartitionId => {}
        Op::CustomCall(call) => write_custom_call(call, to),
        Op::AsyncStart { calls: _ } => to.async_execution_thread = "main".into(),
    }
}

fn write_window(window: &[WindowDim]) -> wire::Window {
    let write = |dim: &WindowDim| wire::window::Dim {
        size: dim.size as u64,
        stride: dim.stride as u64,
        pad_low: dim.pad_low,
        pad_high: dim.pad_high,
        window_dilation: dim.window_dilation as u64,
        base_dilation: dim.base_dilation as u64,
        reversed: dim.reversed,
    };
    wire::Window { dimensions: window.iter().map(write).collect() }
}

fn write_precision(precision: &PrecisionConfig) -> wire::PrecisionConfig {
    let algorithm = DOT_ALGORITHMS.iter().position(|&name| Some(name) == precision.algorithm.as_deref());
    wire::PrecisionConfig {
        operands: precision.operands.map(Numbered::number).into(),
        algorithm: algorithm.unwrap_or(0) as u32,
    }
}

fn write_dot(dot: &Dot, to: &mut wire::Instruction) -> wire::DotDimensions {
    to.precision = Some(write_precision(&dot.precision));
    wire::DotDimensions {
        lhs_contracting: numbers(&dot.lhs_contracting),
        rhs_contracting: numbers(&dot.rhs_contracting),
        lhs_batch: numbers(&dot.lhs_batch),
        rhs_batch: numbers(&dot.rhs_batch),
    }
}

fn write_convolution(conv: &Convolution, to: &mut wire::Instruction) {
    (to.window, to.precision) = (Some(write_window(&conv.window)), Some(write_precision(&conv.precision)));
    (to.feature_group_count, to.batch_group_count) = (conv.feature_group_count as u64, conv.batch_group_count as u64);
    to.convolution = Some(wire::ConvolutionDimensions {
        input_batch: conv.input_batch as u64,
        input_feature: conv.input_feature as u64,
        input_spatial: numbers(&conv.input_spatial),
        kernel_input_feature: conv.kernel_input_feature as u64,
        kernel_output_feature: conv.kernel_output_feature as u64,
        kernel_spatial: numbers(&conv.kernel_spatial),
        output_batch: conv.output_batch as u64,
        output_feature: conv.output_feature as u64,
        output_spatial: numbers(&conv.output_spatial),
    });
}

fn write_custom_call(call: &CustomCall, to: &mut wire::Instruction) {
    let CustomCall {
        target,
        backend_config,
        api_version,
        operand_layouts,
        aliases,
        has_side_effect,
        called_computations: _,
    } = call;
    let alias = |alias: &OperandAlias| wire::Alias {
        output: numbers(&alias.output),
        source: alias.operand as u64,
        source_index: numbers(&alias.operand_index),
        kind: 0,
    };
    (to.custom_call_target, to.backend_config) = (target.clone(), backend_config.raw().to_owned().into());
    (to.api_version, to.has_side_effect) = (u32::from(*api_version), *has_side_effect);
    to.constrain_layout = operand_layouts.is_some();
    to.operand_layouts = operand_layouts.iter().flatten().map(write_shape).collect();
    to.operand_aliases = aliases.iter().map(alias).collect();
}
