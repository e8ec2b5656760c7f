//! Builds the graph of a module.
//!
//! Each call is inlined, so that each gets shardings of its own. For the same reason, each user of a constant expression
//! gets a copy of it: users that only share a constant should not be sharded alike.

mod borders;
mod liveness;

use std::rc::Rc;

use hlo_ir::limits::MAX_INSTRUCTIONS;
use hlo_ir::{Computation, ComputationId, Instruction, Module, Op, Shape, ShapeError};
use rustc_hash::FxHashMap;

use crate::annotations::{self, Annotation, Meshes, Request};
use crate::graph::{Graph, Kind, Node, Port, Region, Spec, Value, ValueId, leaves};
use crate::grid::{Grid, replicated};
use crate::rules::is_partitioned_callback;
use crate::{OpenPorts, PartitionError, Result};

/// A constant expression of more ops than this is shared like any other value.
const MAX_COPIED_NODES: usize = 24;

type Source<'m> = (&'m Instruction, &'m Computation);

/// The arrays and tokens of an instruction, depth first.
type Leaves = Rc<[ValueId]>;

struct Importer<'m> {
    module: &'m Module,
    meshes: Meshes,
    values: Vec<Value>,
    nodes: Vec<Node<'m>>,
    /// The nodes of the innermost open region.
    current: Vec<usize>,
    /// For each value, the node that yields it.
    definers: Vec<Option<usize>>,
    /// For each value that is a constant expression, its number of nodes.
    constant_sizes: FxHashMap<ValueId, usize>,
    /// The closed constraint on a value, or `None` if it has several that differ.
    constraints: FxHashMap<ValueId, Option<Spec>>,
    groups: Vec<(u64, ValueId)>,
    visited: usize,
    /// The innermost open call that has a source line.
    caller: Option<&'m Instruction>,
}

pub(crate) fn import<'m>(module: &'m Module, open: &OpenPorts) -> Result<Graph<'m>> {
    let (values, nodes, current, definers, constant_sizes, constraints, groups) = Default::default();
    let meshes = Meshes::new(module)?;
    let mut importer = Importer {
        module,
        meshes,
        values,
        nodes,
        current,
        definers,
        constant_sizes,
        constraints,
        groups,
        visited: 0,
        caller: None,
    };
    let (entry, mut parameters, mut arguments) = (module.entry(), Vec::new(), Vec::new());
    let is_open = |flags: &[bool], position: usize| flags.get(position).or(flags.first()).is_none_or(|&flag| flag);
    for &id in entry.parameters() {
        let (source, shapes) = ((&entry[id], entry), leaves(&entry[id].shape));
        let given = annotations::of_instruction(module, source.0, shapes.len())?;
        let leaf = |(at, shape): (usize, &Shape)| {
            let annotation = given.get(at).cloned().flatten();
            let annotation =
                annotation.or((!is_open(&open.parameters, parameters.len())).then_some(Annotation::Replicated));
            importer.parameter(source, shape, annotation, &mut parameters)
        };
        arguments.push(shapes.into_iter().enumerate().map(leaf).collect::<Result<Leaves>>()?);
    }
    let (returned, source) = (importer.inline(module.entry_id(), &arguments)?, (&entry[entry.root()], entry));
    let given = importer.result_annotations(entry)?;
    let port = |(at, (&value, annotation)): (usize, (&ValueId, Option<Annotation>))| {
        importer.result(source, value, annotation.or((!is_open(&open.results, at)).then_some(Annotation::Replicated)))
    };
    let results: Vec<Port> = returned.iter().zip(given).enumerate().map(port).collect::<Result<_>>()?;
    Ok(importer.finish(parameters, results))
}

impl<'m> Importer<'m> {
    fn finish(mut self, parameters: Vec<Port>, results: Vec<Port>) -> Graph<'m> {
        // As in Shardy, a closed constraint is also the sharding of its operand, if that has no other.
        for (value, constraint) in self.constraints {
            let is_variable =
                self.definers[value].is_some_and(|node| matches!(self.nodes[node].kind, Kind::While { .. }));
            if let Some(spec) = constraint.filter(|_| !self.values[value].spec.is_given && !is_variable) {
                self.values[value].spec = spec;
            }
        }
        self.groups.sort_unstable();
        let groups = self.groups.chunk_by(|a, b| a.0 == b.0).map(|group| group.iter().map(|member| member.1).collect());
        let mut graph = Graph {
            module: self.module,
            meshes: self.meshes.whole_axes(),
            grid: self.meshes.grid,
            values: self.values,
            nodes: self.nodes,
            main: Region { nodes: self.current, results: results.iter().map(|port| port.value).collect() },
            parameters,
            results,
            groups: groups.collect(),
        };
        liveness::drop_dead_nodes(&mut graph);
        graph
    }

    fn value(&mut self, shape: &Shape) -> ValueId {
        let rank = shape.as_array().map_or(0, |array| array.rank());
        self.values.push(Value { shape: shape.without_layout(), spec: Spec::open(rank), use_count: 0 });
        self.definers.push(None);
        self.values.len() - 1
    }

    fn values(&mut self, shape: &Shape) -> Vec<ValueId> {
        leaves(shape).into_iter().map(|leaf| self.value(leaf)).collect()
    }

    fn push(&mut self, source: Source<'m>, kind: Kind, operands: &[ValueId], results: Vec<ValueId>) {
        let operands: Vec<_> = operands.iter().map(|&operand| self.own_copy(operand)).collect();
        results.iter().for_each(|&result| self.definers[result] = Some(self.nodes.len()));
        if let (Kind::Op, &[result]) = (&kind, &results[..]) {
            let size = operands.iter().map(|operand| self.constant_sizes.get(operand)).sum::<Option<usize>>();
            let size = match &source.0.op {
                Op::Broadcast { dimensions } if dimensions.is_empty() => Some(0),
                Op::Constant(_) | Op::Iota { .. } | Op::Broadcast { .. } | Op::Reshape | Op::Slice(_) => size,
                op => size.filter(|_| hlo_indexing::is_elementwise(op)),
            };
            // A scalar is never copied.
            let own_size = size.map(|size| if self.values[result].dims().is_empty() { 0 } else { size + 1 });
            self.constant_sizes.extend(own_size.filter(|&size| size <= MAX_COPIED_NODES).map(|size| (result, size)));
        }
        self.current.push(self.nodes.len());
        self.nodes.push(Node { source, caller: self.caller, kind, operands, results });
    }

    /// Adds a node with one operand and one result.
    fn derive(
        &mut self,
        source: Source<'m>,
        kind: Kind,
        operand: ValueId,
        shape: &Shape,
        spec: Option<Spec>,
    ) -> ValueId {
        let result = self.value(shape);
        spec.into_iter().for_each(|spec| self.values[result].spec = spec);
        self.push(source, kind, &[operand], vec![result]);
        result
    }

    fn copy(&mut self, source: Source<'m>, operand: ValueId, spec: Option<Spec>) -> ValueId {
        self.derive(source, Kind::Copy, operand, &self.values[operand].shape.clone(), spec)
    }

    /// `value`, or a new copy of it if it is a constant expression that has a user already.
    fn own_copy(&mut self, value: ValueId) -> ValueId {
        self.values[value].use_count += 1;
        let is_copied = self.values[value].use_count > 1
            && !self.values[value].spec.is_given
            && self.constant_sizes.get(&value).is_some_and(|&size| size > 0);
        let Some(node) = self.definers[value].filter(|_| is_copied) else { return value };
        let (copy, operands) = (self.value(&self.values[value].shape.clone()), self.nodes[node].operands.clone());
        self.push(self.nodes[node].source, Kind::Op, &operands, vec![copy]);
        self.own_copy(copy)
    }

    fn region(&mut self, id: ComputationId, argument: Leaves) -> Result<Region> {
        let outer = std::mem::take(&mut self.current);
        let results = self.inline(id, &[argument])?.iter().map(|&result| self.own_copy(result)).collect();
        Ok(Region { nodes: std::mem::replace(&mut self.current, outer), results })
    }

    fn inline(&mut self, id: ComputationId, arguments: &[Leaves]) -> Result<Leaves> {
        let computation = &self.module[id];
        self.visited += computation.instructions().len();
        ShapeError::at_most("the number of instructions after inlining", self.visited, MAX_INSTRUCTIONS)?;
        let mut all: Vec<Leaves> = Vec::with_capacity(computation.instructions().len());
        for instruction in computation.instructions() {
            let source = (instruction, computation);
            let operands: Vec<Leaves> = instruction.operands.iter().map(|id| all[id.index()].clone()).collect();
            let first_new = self.values.len();
            let results = match &instruction.op {
                // The entry's parameters have been given their shardings.
                Op::Parameter { number } if id == self.module.entry_id() => {
                    all.push(arguments[*number].clone());
                    continue;
                }
                Op::CustomCall(call) if call.is_manual_border() => {
                    all.push(self.border(source, &operands.concat())?.into());
                    continue;
                }
                Op::Parameter { number } => arguments[*number].clone(),
                Op::Call { to_apply: callee } | Op::Fusion { calls: callee, .. } => {
                    let outer = self.caller;
                    self.caller = crate::source_line(instruction).map(|_| instruction).or(outer);
                    let results = self.inline(*callee, &operands)?;
                    self.caller = outer;
                    results
                }
                _ => self.instruction(source, &operands)?,
            };
            all.push(self.annotated(source, results, first_new)?);
        }
        Ok(all.swap_remove(computation.root().index()))
    }

    fn instruction(&mut self, source: Source<'m>, operands: &[Leaves]) -> Result<Leaves> {
        let (instruction, computation) = source;
        let (kind, operands) = match &instruction.op {
            Op::Tuple | Op::Copy => return Ok(operands.concat().into()),
            Op::CustomCall(call) if call.is_identity() => return Ok(operands[0].clone()),
            Op::CustomCall(call) if call.target == "xla.sdy.ShardingGroup" => {
                let id = annotations::frontend_attribute(instruction, "xla.sdy.sharding_group_id");
                let id = id.and_then(|id| id.split_whitespace().next()?.parse().ok());
                self.groups.extend(id.zip(operands.concat().first().copied()));
                return match instruction.operands[..] {
                    _ if leaves(&instruction.shape).is_empty() => Ok(Rc::new([])),
                    [only] if computation[only].shape.is_compatible(&instruction.shape) => Ok(operands[0].clone()),
                    _ => Err(PartitionError::invalid(instruction, "it must return its only operand, or nothing")),
                };
            }
            &Op::GetTupleElement { index } => {
                let before = &computation[instruction.operands[0]].shape.parts()[..index];
                let first = before.iter().map(|shape| leaves(shape).len()).sum();
                return Ok(operands[0][first..][..leaves(&instruction.shape).len()].into());
            }
            Op::Bitcast | Op::AsyncStart { .. } => {
                return Err(PartitionError::unsupported(instruction, instruction.op.name()));
            }
            &Op::While { condition, body } => {
                let variables = self.values(&instruction.shape);
                let [condition, body] = [condition, body].map(|id| self.region(id, variables[..].into()));
                self.push(source, Kind::While { condition: condition?, body: body? }, &operands[0], variables.clone());
                return Ok(variables.into());
            }
            Op::Conditional { branches } => {
                let branches =
                    branches.iter().zip(&operands[1..]).map(|(&id, argument)| self.region(id, argument.clone()));
                (Kind::Conditional(branches.collect::<Result<_>>()?), operands[0].to_vec())
            }
            &Op::Concatenate { dimension } => {
                let (sources, ranges) = operands.iter().map(|piece| self.unsliced(piece[0], dimension)).unzip();
                (Kind::Concatenate { dimension, ranges }, sources)
            }
            Op::CustomCall(call) if is_partitioned_callback(call) => (Kind::Op, operands.concat()),
            Op::CustomCall(_)
                if let [Some(Annotation::OneDevice(device)), ..] =
                    annotations::of_instruction(self.module, instruction, 1)?[..] =>
            {
                if device >= self.meshes.grid.device_count() {
                    return Err(PartitionError::invalid(instruction, format!("there is no device {device}")));
                }
                (Kind::OnOneDevice(device), operands.concat())
            }
            _ => (Kind::Op, operands.concat()),
        };
        let results = self.values(&instruction.shape);
        self.push(source, kind, &operands, results.clone());
        Ok(results.into())
    }

    /// The array of which `piece` is a range along `dimension`, and that range. A roll or a periodic border is then one
    /// exchange between neighbours.
    fn unsliced(&self, piece: ValueId, dimension: usize) -> (ValueId, std::ops::Range<usize>) {
        let whole = (piece, 0..self.values[piece].dims()[dimension]);
        let Some(node) = self.definers[piece].map(|node| &self.nodes[node]) else { return whole };
        let (Kind::Op, Op::Slice(slice)) = (&node.kind, &node.source.0.op) else { return whole };
        let (source, kept) = (&self.values[node.operands[0]], &self.values[piece]);
        let keeps_others = (0..slice.len()).all(|dim| dim == dimension || source.dims()[dim] == kept.dims()[dim]);
        match keeps_others && slice[dimension].stride == 1 && !kept.spec.is_given {
            true => (node.operands[0], slice[dimension].start..slice[dimension].limit),
            false => whole,
        }
    }

    /// Gives the results of an instruction its shardings. The values from `first_new` on were made for it.
    fn annotated(&mut self, source: Source<'m>, results: Leaves, first_new: ValueId) -> Result<Leaves> {
        let instruction = source.0;
        let group = instruction.annotations.as_ref().and_then(|annotations| annotations.sharding.as_ref()?.group);
        // The complement keeps XLA's numbers of groups apart from Shardy's.
        self.groups.extend(group.iter().zip(results.first()).map(|(group, &value)| (!group.id, value)));
        let given = annotations::of_instruction(self.module, instruction, results.len())?;
        if given.is_empty() {
            return Ok(results);
        }
        let is_computed = !matches!(instruction.op, Op::While { .. } | Op::Call { .. } | Op::Fusion { .. });
        let is_constraint = matches!(&instruction.op, Op::CustomCall(call) if call.target == "Sharding");
        let annotate = |(&value, annotation): (&ValueId, Option<Annotation>)| {
            let rank = self.values[value].dims().len();
            let request =
                annotation.filter(|_| rank > 0).map(|given| self.meshes.request(instruction, &given, rank, &[]));
            // A sharding changes no value, so one that is foreign may be ignored.
            let Some(Request::Native(spec)) = request.transpose()? else { return Ok(value) };
            if value >= first_new && is_computed {
                self.values[value].spec = spec;
                return Ok(value);
            }
            Ok(if is_constraint { self.constrained(source, value, spec) } else { self.copy(source, value, Some(spec)) })
        };
        results.iter().zip(given).map(annotate).collect()
    }

    fn constrained(&mut self, source: Source<'m>, value: ValueId, spec: Spec) -> ValueId {
        let closed = Some(spec.clone()).filter(|spec| !spec.is_open.contains(&true));
        let copy = self.copy(source, value, Some(spec));
        let operand = self.nodes[self.nodes.len() - 1].operands[0];
        let known = self.constraints.entry(operand).or_insert_with(|| closed.clone());
        if *known != closed {
            *known = None;
        }
        copy
    }

    fn parameter(
        &mut self,
        source: Source<'m>,
        shape: &Shape,
        annotation: Option<Annotation>,
        ports: &mut Vec<Port>,
    ) -> Result<ValueId> {
        let request = annotation
            .zip(shape.as_array())
            .map(|(given, array)| self.meshes.request(source.0, &given, array.rank(), &[]));
        if let (Some(array), Some(Ok(Request::Foreign(grid, split)))) = (shape.as_array(), &request) {
            let value = self.value(&part_shape(shape, grid, split));
            self.values[value].spec = Spec::closed(replicated(array.rank()));
            ports.push(Port { value, foreign: Some((array.without_layout(), grid.clone(), split.clone())) });
            return Ok(self.derive(source, Kind::Join(grid.clone(), split.clone()), value, shape, None));
        }
        let value = self.value(shape);
        if let Some(Request::Native(spec)) = request.transpose()? {
            self.values[value].spec = spec;
        }
        ports.push(Port { value, foreign: None });
        Ok(value)
    }

    /// The annotation of each result: that of the root, or else that of the copy which the root returns.
    fn result_annotations(&self, entry: &Computation) -> Result<Vec<Option<Annotation>>> {
        let of = |instruction: &Instruction| {
            let (count, is_port) = (leaves(&instruction.shape).len(), std::ptr::eq(instruction, &entry[entry.root()]));
            let is_copy = match &instruction.op {
                Op::CustomCall(call) => call.target == "xla.sdy.FuncResultSharding",
                op => *op == Op::Copy,
            };
            let is_border =
                matches!(&instruction.op, Op::CustomCall(call) if call.is_manual_border() || call.target == "Sharding");
            let mut given = match (is_port && !is_border) || is_copy {
                true => annotations::of_instruction(self.module, instruction, count)?,
                false => Vec::new(),
            };
            given.resize(count, None);
            Ok(given)
        };
        let root = &entry[entry.root()];
        let mut all = of(root)?;
        if root.op == Op::Tuple {
            let of_elements = root.operands.iter().map(|&id| of(&entry[id])).collect::<Result<Vec<_>>>()?;
            all.iter_mut().zip(of_elements.into_iter().flatten()).for_each(|(own, inner)| *own = own.take().or(inner));
        }
        Ok(all)
    }

    fn result(&mut self, source: Source<'m>, value: ValueId, annotation: Option<Annotation>) -> Result<Port> {
        let Shape::Array(array) = self.values[value].shape.clone() else { return Ok(Port { value, foreign: None }) };
        Ok(match annotation.map(|given| self.meshes.request(source.0, &given, array.rank(), &[])).transpose()? {
            Some(Request::Foreign(grid, split)) => {
                let (part, spec) =
                    (part_shape(&array.clone().into(), &grid, &split), Spec::closed(replicated(array.rank())));
                let value = self.derive(source, Kind::Cut(grid.clone(), split.clone()), value, &part, Some(spec));
                Port { value, foreign: Some((array, grid, split)) }
            }
            Some(Request::Native(spec)) => Port { value: self.copy(source, value, Some(spec)), foreign: None },
            None => Port { value: self.copy(source, value, None), foreign: None },
        })
    }
}

fn part_shape(whole: &Shape, grid: &Grid, split: &crate::grid::Split) -> Shape {
    let array = whole.as_array().expect("only an array has a sharding");
    Shape::array(array.element_type(), &grid.part_dims(array.dims(), split))
}
