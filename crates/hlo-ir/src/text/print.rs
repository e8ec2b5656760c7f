//! Writes HLO text that both Helio and XLA read back.

use std::borrow::Cow;
use std::fmt::{self, Display, Formatter, Write};

use super::literal::{write_literal, write_scalar};
use crate::attributes::*;
use crate::names::{sanitized, unique_names};
use crate::spelling::{API_VERSIONS, Spelled};
use crate::{
    Annotations, Collective, CollectiveKind, Computation, ComputationId, ElementType, InstrId, Instruction, Metadata,
    Module, Op,
};

impl Display for Module {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let config = self.config();
        write!(f, "HloModule {}", sanitized(&config.name))?;
        if !config.aliases.is_empty() {
            let aliases = joined(&config.aliases, ", ", |f, alias| {
                let kind = if alias.must_alias { "must-alias" } else { "may-alias" };
                write!(f, "{}: ({}, {}, {kind})", dims(&alias.output), alias.parameter, dims(&alias.parameter_index))
            });
            write!(f, ", input_output_alias={{ {aliases} }}")?;
        }
        for (name, count) in [("replica_count", config.replica_count), ("num_partitions", config.num_partitions)] {
            if count != 1 {
                write!(f, ", {name}={count}")?;
            }
        }
        if let Some(meshes) = config.meshes.text() {
            write!(f, ", frontend_attributes={{{}={meshes}}}", super::MeshTable::KEY)?;
        }
        f.write_char('\n')?;
        let computation_names = unique_names(self.computations().iter().map(|computation| &**computation.name()));
        for (position, computation) in self.computations().iter().enumerate() {
            let entry = if position == self.entry_id().index() { "ENTRY " } else { "" };
            writeln!(f, "\n{entry}%{} {{", computation_names[position])?;
            let names = unique_names(computation.instructions().iter().map(|instruction| &*instruction.name));
            Printer { f, computation, computation_names: &computation_names, names: &names }.body()?;
            f.write_str("}\n")?;
        }
        Ok(())
    }
}

pub(super) fn joined<'a, T>(
    items: &'a [T],
    gap: &'a str,
    write: impl Fn(&mut Formatter<'_>, &T) -> fmt::Result + 'a,
) -> impl Display + 'a {
    fmt::from_fn(move |f| {
        items.iter().enumerate().try_for_each(|(position, item)| {
            f.write_str(if position == 0 { "" } else { gap })?;
            write(f, item)
        })
    })
}

fn braced(inner: impl Display) -> impl Display {
    fmt::from_fn(move |f| write!(f, "{{{inner}}}"))
}

fn dims(dims: &[usize]) -> impl Display {
    braced(joined(dims, ",", |f, dim| write!(f, "{dim}")))
}

fn quoted(text: &str) -> impl Display {
    fmt::from_fn(move |f| {
        f.write_char('"')?;
        for character in text.chars() {
            match character {
                '"' | '\\' => write!(f, "\\{character}")?,
                _ if character.is_ascii_control() => write!(f, "\\{:03o}", character as u32)?,
                _ => f.write_char(character)?,
            }
        }
        f.write_char('"')
    })
}

/// A module that failed verification is printed too, and its references may lead nowhere.
fn reference<'a>(names: &'a [Cow<'a, str>], index: usize) -> impl Display {
    fmt::from_fn(move |f| write!(f, "%{}", names.get(index).map_or("<missing>", |name| name)))
}

struct Printer<'a, 'f> {
    f: &'a mut Formatter<'f>,
    computation: &'a Computation,
    computation_names: &'a [Cow<'a, str>],
    names: &'a [Cow<'a, str>],
}

impl<'a> Printer<'a, '_> {
    fn body(&mut self) -> fmt::Result {
        let computation = self.computation;
        for (id, instruction) in computation.iter() {
            let root = if id == computation.root() { "ROOT " } else { "" };
            write!(self.f, "  {root}%{} = {} {}(", self.names[id.index()], instruction.shape, instruction.op.name())?;
            match &instruction.op {
                Op::Parameter { number } => write!(self.f, "{number}")?,
                Op::Constant(literal) => write_literal(self.f, literal)?,
                Op::ElidedConstant => self.f.write_str("{...}")?,
                _ => write!(self.f, "{}", self.references(&instruction.operands))?,
            }
            self.f.write_char(')')?;
            self.op(instruction)?;
            instruction.annotations.as_ref().map_or(Ok(()), |annotations| self.annotations(annotations))?;
            self.f.write_char('\n')?;
        }
        Ok(())
    }

    fn references<'b>(&self, ids: &'b [InstrId]) -> impl Display + use<'a, 'b>
    where
        'a: 'b,
    {
        let names = self.names;
        joined(ids, ", ", move |f, id| reference(names, id.index()).fmt(f))
    }

    fn put(&mut self, name: &str, value: impl Display) -> fmt::Result {
        write!(self.f, ", {name}={value}")
    }

    fn put_if(&mut self, condition: bool, name: &str, value: impl Display) -> fmt::Result {
        if condition { self.put(name, value) } else { Ok(()) }
    }

    fn flag(&mut self, name: &str, value: bool) -> fmt::Result {
        self.put_if(value, name, true)
    }

    fn dims_if_any(&mut self, name: &str, list: &[usize]) -> fmt::Result {
        self.put_if(!list.is_empty(), name, dims(list))
    }

    fn callee(&mut self, name: &str, id: ComputationId) -> fmt::Result {
        self.put(name, reference(self.computation_names, id.index()))
    }

    fn callees(&mut self, name: &str, ids: &[ComputationId]) -> fmt::Result {
        let names = self.computation_names;
        self.put_if(!ids.is_empty(), name, braced(joined(ids, ", ", |f, id| reference(names, id.index()).fmt(f))))
    }

    fn op(&mut self, instruction: &Instruction) -> fmt::Result {
        let result_dims = instruction.shape.as_array().map_or(&[][..], |array| array.dims());
        match &instruction.op {
            Op::Parameter { .. } | Op::Constant(_) | Op::ElidedConstant | Op::Unary(_) | Op::Binary(_) => Ok(()),
            Op::Select | Op::Clamp | Op::Fma | Op::Convert | Op::BitcastConvert | Op::Copy | Op::Bitcast => Ok(()),
            Op::Reshape | Op::DynamicUpdateSlice | Op::Tuple | Op::OptBarrier | Op::AfterAll => Ok(()),
            Op::AddDependency | Op::CopyStart | Op::CopyDone | Op::AsyncUpdate | Op::AsyncDone => Ok(()),
            Op::StochasticConvert => Ok(()),
            Op::Iota { dimension } => self.put("iota_dimension", dimension),
            Op::Compare { direction, order } => {
                self.put("direction", direction.name())?;
                // Old and new versions of XLA both read this spelling.
                self.put_if(*order == Order::Total, "type", "TOTALORDER")
            }
            Op::ReducePrecision { exponent_bits, mantissa_bits } => {
                self.put("exponent_bits", exponent_bits)?;
                self.put("mantissa_bits", mantissa_bits)
            }
            Op::Map { to_apply } => {
                self.put("dimensions", dims(&Vec::from_iter(0..result_dims.len())))?;
                self.callee("to_apply", *to_apply)
            }
            Op::Broadcast { dimensions } | Op::Transpose { permutation: dimensions } | Op::Reverse { dimensions } => {
                self.put("dimensions", dims(dimensions))
            }
            Op::Slice(slices) => {
                let slices = joined(slices, ", ", |f, SliceDim { start, limit, stride }| match stride {
                    1 => write!(f, "[{start}:{limit}]"),
                    _ => write!(f, "[{start}:{limit}:{stride}]"),
                });
                self.put("slice", braced(slices))
            }
            Op::Pad(padding) => {
                let has_interior = padding.iter().any(|pad| pad.interior > 0);
                let written = joined(padding, "x", |f, PadDim { low, high, interior }| {
                    if has_interior { write!(f, "{low}_{high}_{interior}") } else { write!(f, "{low}_{high}") }
                });
                self.put_if(!padding.is_empty(), "padding", written)
            }
            Op::Concatenate { dimension } | Op::GetDimensionSize { dimension } => {
                self.put("dimensions", braced(dimension))
            }
            Op::DynamicSlice => self.put("dynamic_slice_sizes", dims(result_dims)),
            Op::Gather(gather) => self.gather(gather),
            Op::Scatter(scatter) => self.scatter(scatter),
            Op::Reduce { dimensions, combiner } => {
                self.put("dimensions", dims(dimensions))?;
                self.callee("to_apply", *combiner)
            }
            Op::ReduceWindow { window, combiner } => {
                self.window(window)?;
                self.callee("to_apply", *combiner)
            }
            Op::SelectAndScatter { window, select, scatter } => {
                self.window(window)?;
                self.callee("select", *select)?;
                self.callee("scatter", *scatter)
            }
            Op::Scan(scan) => {
                self.put("dimensions", braced(scan.dimension))?;
                self.put("num_carries", scan.num_carries)?;
                self.flag("is_reverse", scan.is_reverse)?;
                self.flag("is_associative", scan.is_associative)?;
                self.callee("to_apply", scan.to_apply)
            }
            Op::Dot(dot) => self.dot(dot),
            Op::RaggedDot(ragged) => {
                self.dot(&ragged.dot)?;
                self.put("lhs_ragged_dims", dims(&ragged.lhs_ragged))?;
                self.dims_if_any("rhs_group_dims", &ragged.rhs_group)
            }
            Op::Convolution(convolution) => self.convolution(convolution),
            Op::Sort { dimension, is_stable, comparator } => {
                self.put("dimensions", braced(dimension))?;
                self.flag("is_stable", *is_stable)?;
                self.callee("to_apply", *comparator)
            }
            Op::TopK { k, largest } => write!(self.f, ", k={k}, largest={largest}"),
            Op::Fft { fft_type, lengths } => {
                write!(self.f, ", fft_type={}, fft_length={}", fft_type.name(), dims(lengths))
            }
            Op::Cholesky { lower } => self.flag("lower", *lower),
            Op::TriangularSolve(options) => {
                self.flag("left_side", options.left_side)?;
                self.flag("lower", options.lower)?;
                self.flag("unit_diagonal", options.unit_diagonal)?;
                self.put("transpose_a", options.transpose_a.name())
            }
            Op::BatchNorm { epsilon_bits, feature_index, .. } => {
                self.put("epsilon", fmt::from_fn(|f| write_scalar(f, ElementType::F32, (*epsilon_bits).into())))?;
                self.put("feature_index", feature_index)
            }
            Op::Rng(distribution) => self.put("distribution", distribution.name()),
            Op::RngBitGenerator(algorithm) => self.put("algorithm", algorithm.name()),
            Op::RngGetAndUpdateState { delta } => self.put("delta", delta),
            Op::GetTupleElement { index } => self.put("index", index),
            Op::Call { to_apply } => self.callee("to_apply", *to_apply),
            Op::Fusion { kind, calls } => {
                self.put("kind", kind.name())?;
                self.callee("calls", *calls)
            }
            Op::While { condition, body } => {
                self.callee("condition", *condition)?;
                self.callee("body", *body)
            }
            Op::Conditional { branches } => match branches[..] {
                [on_true, on_false] if self.selects_by_pred(instruction) => {
                    self.callee("true_computation", on_true)?;
                    self.callee("false_computation", on_false)
                }
                _ => self.callees("branch_computations", branches),
            },
            Op::CustomCall(call) => self.custom_call(call),
            Op::Collective(collective) => self.collective(collective),
            Op::CollectiveDone(_) | Op::ReplicaId | Op::PartitionId => Ok(()),
            Op::AsyncStart { calls } => self.callee("calls", *calls),
        }
    }

    fn selects_by_pred(&self, conditional: &Instruction) -> bool {
        let selector = conditional.operands.first().and_then(|id| self.computation.instructions().get(id.index()));
        selector
            .and_then(|selector| selector.shape.as_array())
            .is_some_and(|array| array.element_type() == ElementType::Pred)
    }

    fn collective(&mut self, collective: &Collective) -> fmt::Result {
        collective.channel_id.map_or(Ok(()), |id| self.put("channel_id", id))?;
        let name = if collective.kind == CollectiveKind::Permute { "source_target_pairs" } else { "replica_groups" };
        self.put(name, braced(joined(&collective.groups, ",", |f, group| dims(group).fmt(f))))?;
        self.dims_if_any("dimensions", collective.dimension.as_slice())?;
        self.flag("use_global_device_ids", collective.use_global_device_ids)?;
        collective.combiner.map_or(Ok(()), |combiner| self.callee("to_apply", combiner))
    }

    fn gather(&mut self, gather: &Gather) -> fmt::Result {
        self.put("offset_dims", dims(&gather.offset_dims))?;
        self.put("collapsed_slice_dims", dims(&gather.collapsed_slice_dims))?;
        self.put("start_index_map", dims(&gather.start_index_map))?;
        self.dims_if_any("operand_batching_dims", &gather.operand_batching_dims)?;
        self.dims_if_any("start_indices_batching_dims", &gather.start_indices_batching_dims)?;
        self.put("index_vector_dim", gather.index_vector_dim)?;
        self.put("slice_sizes", dims(&gather.slice_sizes))?;
        self.flag("indices_are_sorted", gather.indices_are_sorted)
    }

    fn scatter(&mut self, scatter: &Scatter) -> fmt::Result {
        self.put("update_window_dims", dims(&scatter.update_window_dims))?;
        self.put("inserted_window_dims", dims(&scatter.inserted_window_dims))?;
        self.put("scatter_dims_to_operand_dims", dims(&scatter.scatter_dims_to_operand_dims))?;
        self.dims_if_any("input_batching_dims", &scatter.input_batching_dims)?;
        self.dims_if_any("scatter_indices_batching_dims", &scatter.scatter_indices_batching_dims)?;
        self.put("index_vector_dim", scatter.index_vector_dim)?;
        self.flag("indices_are_sorted", scatter.indices_are_sorted)?;
        self.flag("unique_indices", scatter.unique_indices)?;
        self.callee("to_apply", scatter.combiner)
    }

    fn window(&mut self, window: &[WindowDim]) -> fmt::Result {
        if window.is_empty() {
            return Ok(());
        }
        type Field = fn(&WindowDim) -> String;
        let fields: [(&str, Field); 5] = [
            ("stride", |dim| dim.stride.to_string()),
            ("pad", |dim| format!("{}_{}", dim.pad_low, dim.pad_high)),
            ("lhs_dilate", |dim| dim.base_dilation.to_string()),
            ("rhs_dilate", |dim| dim.window_dilation.to_string()),
            ("rhs_reversal", |dim| u8::from(dim.reversed).to_string()),
        ];
        write!(self.f, ", window={{size={}", joined(window, "x", |f, dim| write!(f, "{}", dim.size)))?;
        for (name, field) in fields {
            if window.iter().any(|dim| field(dim) != field(&WindowDim::of_size(1))) {
                write!(self.f, " {name}={}", joined(window, "x", |f, dim| f.write_str(&field(dim))))?;
            }
        }
        self.f.write_char('}')
    }

    fn precision(&mut self, precision: &PrecisionConfig) -> fmt::Result {
        let operands = braced(joined(&precision.operands, ",", |f, operand| f.write_str(operand.name())));
        self.put_if(precision.operands != [Precision::Default; 2], "operand_precision", operands)?;
        precision.algorithm.as_ref().map_or(Ok(()), |algorithm| self.put("algorithm", algorithm))
    }

    fn dot(&mut self, dot: &Dot) -> fmt::Result {
        self.dims_if_any("lhs_batch_dims", &dot.lhs_batch)?;
        self.put("lhs_contracting_dims", dims(&dot.lhs_contracting))?;
        self.dims_if_any("rhs_batch_dims", &dot.rhs_batch)?;
        self.put("rhs_contracting_dims", dims(&dot.rhs_contracting))?;
        self.precision(&dot.precision)
    }

    fn convolution(&mut self, conv: &Convolution) -> fmt::Result {
        let labels = |letters: [(usize, char); 2], spatial: &[usize]| {
            let mut labels: Vec<_> = spatial.iter().copied().zip('0'..).chain(letters).collect();
            labels.sort_unstable();
            labels.into_iter().map(|(_, label)| label).collect::<String>()
        };
        let input = labels([(conv.input_batch, 'b'), (conv.input_feature, 'f')], &conv.input_spatial);
        let kernel =
            labels([(conv.kernel_input_feature, 'i'), (conv.kernel_output_feature, 'o')], &conv.kernel_spatial);
        let output = labels([(conv.output_batch, 'b'), (conv.output_feature, 'f')], &conv.output_spatial);
        self.window(&conv.window)?;
        self.put("dim_labels", format_args!("{input}_{kernel}->{output}"))?;
        self.put_if(conv.feature_group_count != 1, "feature_group_count", conv.feature_group_count)?;
        self.put_if(conv.batch_group_count != 1, "batch_group_count", conv.batch_group_count)?;
        self.precision(&conv.precision)
    }

    fn custom_call(&mut self, call: &CustomCall) -> fmt::Result {
        self.put("custom_call_target", quoted(&call.target))?;
        if let Some(layouts) = &call.operand_layouts {
            self.put("operand_layout_constraints", braced(joined(layouts, ", ", |f, shape| shape.fmt(f))))?;
        }
        self.flag("custom_call_has_side_effect", call.has_side_effect)?;
        let aliases = joined(&call.aliases, ", ", |f, alias| {
            write!(f, "{}: ({}, {})", dims(&alias.output), alias.operand, dims(&alias.operand_index))
        });
        self.put_if(!call.aliases.is_empty(), "output_to_operand_aliasing", braced(aliases))?;
        let version = API_VERSIONS.get(usize::from(call.api_version)).unwrap_or(&"<unknown>");
        self.put_if(call.api_version != 1, "api_version", version)?;
        self.callees("called_computations", &call.called_computations)?;
        let backend_config = call.backend_config.raw();
        self.put_if(!backend_config.is_empty(), "backend_config", quoted(backend_config))
    }

    fn annotations(&mut self, annotations: &Annotations) -> fmt::Result {
        // Shardy's shardings are written as the frontend attribute that they were read from.
        let Annotations {
            metadata,
            sharding,
            shardy_shardings: _,
            frontend_attributes,
            backend_config,
            control_predecessors,
            is_parallel_loop: _,
        } = annotations;
        sharding.as_ref().map_or(Ok(()), |sharding| self.put("sharding", sharding))?;
        let pairs =
            joined(frontend_attributes, ",", |f, (key, value)| write!(f, "{}={}", sanitized(key), quoted(value)));
        self.put_if(!frontend_attributes.is_empty(), "frontend_attributes", braced(pairs))?;
        let predecessors = braced(self.references(control_predecessors));
        self.put_if(!control_predecessors.is_empty(), "control-predecessors", predecessors)?;
        let Metadata { op_type, op_name, source_file, source_line, stack_frame_id } = metadata;
        let texts = [("op_type", op_type), ("op_name", op_name), ("source_file", source_file)];
        let texts =
            texts.iter().filter(|(_, text)| !text.is_empty()).map(|(key, text)| format!("{key}={}", quoted(text)));
        let numbers = [("source_line", source_line), ("stack_frame_id", stack_frame_id)];
        let numbers = numbers.iter().filter(|(_, number)| **number != 0).map(|(key, number)| format!("{key}={number}"));
        let fields: Vec<_> = texts.chain(numbers).collect();
        self.put_if(!fields.is_empty(), "metadata", braced(fields.join(" ")))?;
        self.put_if(!backend_config.is_empty(), "backend_config", quoted(backend_config))
    }
}
