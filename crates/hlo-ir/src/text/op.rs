//! Makes an op from its opcode and attributes.

use super::attributes::Attributes;
use super::cursor::Cursor;
use super::parser::Parser;
use super::{ParseErrorKind, Result};
use crate::attributes::*;
use crate::spelling::{API_VERSIONS, BACKWARD_CONVOLUTION, DOT_ALGORITHMS, Spelled};
use crate::{Alias, CollectiveKind, ComputationId, ElementType, Op, Shape};

impl<'a> Parser<'a> {
    /// Returns `None` for an unknown opcode.
    pub(super) fn op(&mut self, opcode: &str, found: &mut Attributes<'a>, shape: Option<&Shape>) -> Result<Option<Op>> {
        let op = match opcode {
            "broadcast" => Op::Broadcast { dimensions: found.dims("dimensions")? },
            "get-tuple-element" => Op::GetTupleElement { index: found.required("index", Cursor::unsigned)? },
            "iota" => Op::Iota { dimension: found.required("iota_dimension", Cursor::unsigned)? },
            "get-dimension-size" => {
                Op::GetDimensionSize { dimension: found.required("dimensions", Cursor::single_dimension)? }
            }
            "compare" => Op::Compare { direction: found.required("direction", Cursor::spelled)?, order: order(found)? },
            "reduce-precision" => Op::ReducePrecision {
                exponent_bits: found.required("exponent_bits", Cursor::unsigned)?,
                mantissa_bits: found.required("mantissa_bits", Cursor::unsigned)?,
            },
            "map" => {
                found.dims("dimensions")?;
                Op::Map { to_apply: self.callee_in(found, "to_apply")? }
            }
            "transpose" => Op::Transpose { permutation: found.required("dimensions", Cursor::dims)? },
            "reverse" => Op::Reverse { dimensions: found.required("dimensions", Cursor::dims)? },
            "slice" => Op::Slice(found.required("slice", |cursor| cursor.list(Cursor::slice_dim))?),
            "pad" => Op::Pad(found.or_default("padding", Cursor::padding)?),
            "concatenate" => Op::Concatenate { dimension: found.required("dimensions", Cursor::single_dimension)? },
            "dynamic-slice" => {
                found.required("dynamic_slice_sizes", |cursor| {
                    let (start, sizes) = (*cursor, cursor.dims()?);
                    match shape.and_then(Shape::as_array) {
                        Some(array) if array.dims() == &sizes[..] => Ok(()),
                        _ => Err(start.expected("the sizes written in the result's shape")),
                    }
                })?;
                Op::DynamicSlice
            }
            "gather" => Op::Gather(Box::new(Gather {
                offset_dims: found.required("offset_dims", Cursor::dims)?,
                collapsed_slice_dims: found.dims("collapsed_slice_dims")?,
                start_index_map: found.required("start_index_map", Cursor::dims)?,
                operand_batching_dims: found.dims("operand_batching_dims")?,
                start_indices_batching_dims: found.dims("start_indices_batching_dims")?,
                index_vector_dim: found.required("index_vector_dim", Cursor::unsigned)?,
                slice_sizes: found.required("slice_sizes", Cursor::dims)?,
                indices_are_sorted: found.flag("indices_are_sorted")?,
            })),
            "scatter" => Op::Scatter(Box::new(Scatter {
                update_window_dims: found.required("update_window_dims", Cursor::dims)?,
                inserted_window_dims: found.dims("inserted_window_dims")?,
                scatter_dims_to_operand_dims: found.required("scatter_dims_to_operand_dims", Cursor::dims)?,
                input_batching_dims: found.dims("input_batching_dims")?,
                scatter_indices_batching_dims: found.dims("scatter_indices_batching_dims")?,
                index_vector_dim: found.required("index_vector_dim", Cursor::unsigned)?,
                indices_are_sorted: found.flag("indices_are_sorted")?,
                unique_indices: found.flag("unique_indices")?,
                combiner: self.callee_in(found, "to_apply")?,
            })),
            "reduce" => Op::Reduce {
                dimensions: found.required("dimensions", Cursor::dims)?,
                combiner: self.callee_in(found, "to_apply")?,
            },
            "reduce-window" => Op::ReduceWindow {
                window: found.or_default("window", Cursor::window)?,
                combiner: self.callee_in(found, "to_apply")?,
            },
            "select-and-scatter" => Op::SelectAndScatter {
                window: found.or_default("window", Cursor::window)?,
                select: self.callee_in(found, "select")?,
                scatter: self.callee_in(found, "scatter")?,
            },
            "scan" => Op::Scan(Scan {
                dimension: found.required("dimensions", Cursor::single_dimension)?,
                num_carries: found.required("num_carries", Cursor::unsigned)?,
                is_reverse: found.flag("is_reverse")?,
                is_associative: found.flag("is_associative")?,
                to_apply: self.callee_in(found, "to_apply")?,
            }),
            "dot" => Op::Dot(Box::new(dot(found)?)),
            "ragged-dot" => Op::RaggedDot(Box::new(RaggedDot {
                dot: dot(found)?,
                lhs_ragged: found.dims("lhs_ragged_dims")?,
                rhs_group: found.dims("rhs_group_dims")?,
            })),
            "convolution" => Op::Convolution(Box::new(convolution(found)?)),
            "sort" => Op::Sort {
                dimension: found.required("dimensions", Cursor::single_dimension)?,
                is_stable: found.flag("is_stable")?,
                comparator: self.callee_in(found, "to_apply")?,
            },
            "topk" => Op::TopK {
                k: found.required("k", Cursor::unsigned)?,
                largest: found.optional("largest", Cursor::boolean)?.unwrap_or(true),
            },
            "fft" => {
                Op::Fft { fft_type: found.required("fft_type", Cursor::spelled)?, lengths: found.dims("fft_length")? }
            }
            "cholesky" => Op::Cholesky { lower: found.flag("lower")? },
            "triangular-solve" => Op::TriangularSolve(TriangularSolve {
                left_side: found.flag("left_side")?,
                lower: found.flag("lower")?,
                unit_diagonal: found.flag("unit_diagonal")?,
                transpose_a: found.optional("transpose_a", Cursor::spelled)?.unwrap_or(MatrixTranspose::None),
            }),
            "rng" => Op::Rng(found.required("distribution", Cursor::spelled)?),
            "rng-bit-generator" => Op::RngBitGenerator(found.required("algorithm", Cursor::spelled)?),
            "rng-get-and-update-state" => Op::RngGetAndUpdateState { delta: found.required("delta", Cursor::signed)? },
            "call" => Op::Call { to_apply: self.callee_in(found, "to_apply")? },
            "fusion" => {
                Op::Fusion { kind: found.required("kind", Cursor::spelled)?, calls: self.callee_in(found, "calls")? }
            }
            "while" => {
                Op::While { condition: self.callee_in(found, "condition")?, body: self.callee_in(found, "body")? }
            }
            "conditional" => Op::Conditional {
                branches: match found.optional("branch_computations", |cursor| self.callees(cursor))? {
                    Some(branches) => branches,
                    None => {
                        vec![self.callee_in(found, "true_computation")?, self.callee_in(found, "false_computation")?]
                    }
                },
            },
            "custom-call" => Op::CustomCall(Box::new(self.custom_call(found)?)),
            "async-start" => Op::AsyncStart { calls: self.callee_in(found, "calls")? },
            _ if let Some((kind, is_start)) = CollectiveKind::of_opcode(opcode) => {
                Op::Collective(Box::new(self.collective(kind, is_start, found)?))
            }
            _ => match BatchNormKind::from_name(opcode) {
                Some(kind) => Op::BatchNorm {
                    kind,
                    epsilon_bits: found.required("epsilon", |cursor| cursor.scalar(ElementType::F32))? as u32,
                    feature_index: found.required("feature_index", Cursor::unsigned)?,
                },
                None => return Ok(Op::without_attributes(opcode)),
            },
        };
        Ok(Some(op))
    }

    fn callee_in(&mut self, found: &mut Attributes<'a>, name: &str) -> Result<ComputationId> {
        found.required(name, |cursor| self.callee(cursor))
    }

    fn callees(&mut self, cursor: &mut Cursor<'a>) -> Result<Vec<ComputationId>> {
        cursor.list(|cursor| self.callee(cursor))
    }

    fn custom_call(&mut self, found: &mut Attributes<'a>) -> Result<CustomCall> {
        found.refuse(
            "custom-call",
            &[
                "literal",
                "window",
                "dim_labels",
                "feature_group_count",
                "batch_group_count",
                "padding_type",
                "operand_precision",
            ],
        )?;
        let version = |word: &str| API_VERSIONS.iter().position(|&name| name == word).map(|number| number as u8);
        let mut called_computations = found.or_default("called_computations", |cursor| self.callees(cursor))?;
        called_computations.extend(found.optional("to_apply", |cursor| self.callee(cursor))?);
        Ok(CustomCall {
            target: found.required("custom_call_target", Cursor::string)?,
            backend_config: found.or_default("backend_config", Cursor::string)?.as_str().into(),
            api_version: found.optional("api_version", |cursor| cursor.choice("an API version", version))?.unwrap_or(1),
            operand_layouts: found.optional("operand_layout_constraints", |cursor| cursor.list(Cursor::shape))?,
            aliases: found.or_default("output_to_operand_aliasing", |cursor| {
                cursor.list(|cursor| cursor.alias().map(Alias::into_operand_alias))
            })?,
            has_side_effect: found.flag("custom_call_has_side_effect")?,
            called_computations,
        })
    }
}

fn order(found: &mut Attributes) -> Result<Order> {
    let older_spelling = |word: &str| match word {
        "TOTALORDER" => Some(Order::Total),
        "FLOAT" | "SIGNED" | "UNSIGNED" => Some(Order::Partial),
        _ => None,
    };
    let older = found.optional("type", |cursor| cursor.choice("a type of comparison", older_spelling))?;
    Ok(found.optional("order", Cursor::spelled)?.or(older).unwrap_or(Order::Partial))
}

fn precision(found: &mut Attributes) -> Result<PrecisionConfig> {
    let listed = found.or_default("operand_precision", |cursor| cursor.list(Cursor::spelled))?;
    let known = |word: &str| DOT_ALGORITHMS.into_iter().find(|&name| name == word);
    let algorithm = found.optional("algorithm", |cursor| cursor.choice("a dot algorithm", known))?;
    Ok(PrecisionConfig {
        operands: [0, 1].map(|operand| listed.get(operand).copied().unwrap_or_default()),
        algorithm: algorithm.filter(|&name| name != "unset").map(str::to_owned),
    })
}

fn dot(found: &mut Attributes) -> Result<Dot> {
    Ok(Dot {
        lhs_batch: found.dims("lhs_batch_dims")?,
        rhs_batch: found.dims("rhs_batch_dims")?,
        lhs_contracting: found.dims("lhs_contracting_dims")?,
        rhs_contracting: found.dims("rhs_contracting_dims")?,
        precision: precision(found)?,
    })
}

fn convolution(found: &mut Attributes) -> Result<Convolution> {
    found.refuse("convolution", &["sparsity_config", "block_scaling_config"])?;
    found.optional("convolution_kind", |cursor| match (*cursor, cursor.word("a kind of convolution")?) {
        (_, "fprop" | "unset") => Ok(()),
        (start, _) => Err(start.error(ParseErrorKind::Unsupported(BACKWARD_CONVOLUTION.into()))),
    })?;
    let [input, kernel, output] = found.required("dim_labels", Cursor::dim_labels)?;
    Ok(Convolution {
        window: found.or_default("window", Cursor::window)?,
        input_batch: input.0,
        input_feature: input.1,
        input_spatial: input.2,
        kernel_input_feature: kernel.0,
        kernel_output_feature: kernel.1,
        kernel_spatial: kernel.2,
        output_batch: output.0,
        output_feature: output.1,
        output_spatial: output.2,
        feature_group_count: found.optional("feature_group_count", Cursor::unsigned)?.unwrap_or(1),
        batch_group_count: found.optional("batch_group_count", Cursor::unsigned)?.unwrap_or(1),
        precision: precision(found)?,
    })
}
