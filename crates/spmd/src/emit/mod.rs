//! Writes the program of one device.
//!
//! A value stays in the sharding in which it was computed until a user needs another, and every version that has been made
//! is kept for later users. Partial sums wait too. So a user that wants them sharded gets a reduce-scatter, and two that
//! are added share one collective.

mod build;
mod fetch;
mod indexing;
mod moves;
mod ops;
mod reductions;
mod scan;
mod windows;

use std::sync::Arc;

use hlo_ir::sharding::PortTiles;
use hlo_ir::{Alias, Annotations, BinaryOp, Closure, CollectiveKind, Direction, Module, ModuleConfig, Op, Shape};

use self::build::{Build, Id};
use crate::choose::{self, Array};
use crate::graph::{Graph, Kind, Node, Region, ValueId, leaves};
use crate::grid::{Axes, Split, is_replicated, replicated, uses};
use crate::rules::{Role, Rule};
use crate::{Gathered, PartitionError, Partitioned, Result, ports, reshard};

/// What a device has of one value.
#[derive(Clone, Default)]
struct Held {
    versions: Vec<(Split, Id)>,
    /// If present, the only version has yet to be combined along these axes. It may have a wider type than the value.
    partial: Option<(Axes, BinaryOp)>,
}

struct Emitter<'g> {
    graph: &'g Graph<'g>,
    rules: &'g [Rule],
    build: Build<'g>,
    held: Vec<Held>,
    /// The earlier states of `held`, which come back when a region ends.
    undo: Vec<(ValueId, Held)>,
    gathers: Vec<Gathered>,
}

pub(crate) fn emit<'g>(graph: &'g Graph<'g>, rules: &'g [Rule]) -> Result<Partitioned> {
    let held = vec![Held::default(); graph.values.len()];
    let mut emitter = Emitter { graph, rules, build: Build::new(graph), held, undo: Vec::new(), gathers: Vec::new() };
    let (entry, mut ports) = (graph.module.entry(), graph.parameters.iter().map(|port| port.value));
    for parameter in entry.parameters().iter().map(|&id| &entry[id]) {
        let values: Vec<_> = ports.by_ref().take(leaves(&parameter.shape).len()).collect();
        let shape = like(
            &parameter.shape,
            &mut values.iter().map(|&value| emitter.part_shape(value, &graph.values[value].spec.split)),
        );
        let whole = emitter.build.builder.parameter(&parameter.name, shape)?;
        if let (Some(old), Some(new)) = (&parameter.annotations, emitter.build.builder.annotations_mut(whole)) {
            new.metadata = old.metadata.clone();
        }
        let parts = emitter.build.unpack(whole)?;
        emitter.define_as_specified(&values, parts);
    }
    let results = emitter.region(&graph.main, &graph.main.results)?;
    let root = emitter.build.pack(entry.result_shape(), &mut results.into_iter())?;
    let Emitter { build, gathers, .. } = emitter;
    let tiles =
        PortTiles { parameters: ports::tiles(graph, &graph.parameters), results: ports::tiles(graph, &graph.results) };
    let config = ModuleConfig {
        is_partitioned: true,
        tiles: Some(Arc::new(tiles)),
        meshes: Default::default(),
        ..graph.module.config().clone()
    };
    let mut module = build.builder.into_named_module(config, "main_spmd", &[root])?;
    module.config_mut().aliases = aliases_that_fit(&module);
    Ok(Partitioned { module, gathers })
}

/// A donated parameter whose part differs in size from that of its result takes any free result that it fits.
fn aliases_that_fit(module: &Module) -> Vec<Alias> {
    let entry = module.entry();
    let size = |shape: Option<&Shape>| {
        shape.map(|shape| shape.leaves().iter().map(|leaf| leaf.size_bytes()).collect::<Vec<_>>())
    };
    let fits = |alias: &Alias| {
        let donor = entry[entry.parameters()[alias.parameter]].shape.subshape(&alias.parameter_index);
        size(donor) == size(entry.result_shape().subshape(&alias.output))
    };
    let (mut kept, misfits): (Vec<_>, Vec<_>) = module.config().aliases.iter().cloned().partition(fits);
    for misfit in misfits {
        let others = (0..entry.result_shape().as_tuple().map_or(0, <[Shape]>::len))
            .map(|at| Alias { output: [at][..].into(), ..misfit.clone() });
        let is_free =
            |alias: &Alias| kept.iter().all(|taken| !taken.output.is_empty() && taken.output[0] != alias.output[0]);
        let found = others.filter(fits).find(is_free);
        kept.extend(found);
    }
    kept
}

/// An operand with a dimension that must be gathered, because the op cannot divide it and has no other use for its axes.
fn gathered(node: &Node<'_>, rule: &Rule, arrays: &[Array<'_>], assignment: &[Axes]) -> Option<(ValueId, usize)> {
    node.operands.iter().zip(arrays).zip(&rule.arrays).find_map(|((&operand, array), dims)| {
        let is_lost = |dim: &usize| {
            dims[*dim]
                .iter()
                .map(|&factor| &rule.factors[factor])
                .all(|factor| factor.role == Role::Whole || factor.must_divide)
                && array.splits.iter().all(|split| split[*dim].iter().any(|&axis| !uses(assignment, axis)))
        };
        Some((operand, (0..dims.len()).find(is_lost).filter(|_| !array.dims.contains(&0))?))
    })
}

/// A shape with the tuples of `tree` and the given leaves.
fn like(tree: &Shape, leaves: &mut dyn Iterator<Item = Shape>) -> Shape {
    match tree.as_tuple() {
        Some(elements) => Shape::tuple(elements.iter().map(|element| like(element, leaves)).collect::<Vec<_>>()),
        None => leaves.next().expect("there is a shape for each leaf"),
    }
}

impl Emitter<'_> {
    fn part_shape(&self, value: ValueId, split: &Split) -> Shape {
        match &self.graph.values[value].shape {
            Shape::Array(array) => Shape::array(array.element_type(), &self.graph.grid.part_dims(array.dims(), split)),
            token => token.clone(),
        }
    }

    fn hold(&mut self, value: ValueId, held: Held) {
        self.undo.push((value, std::mem::replace(&mut self.held[value], held)));
    }

    fn define(&mut self, value: ValueId, split: Split, id: Id) {
        self.hold(value, Held { versions: vec![(split, id)], partial: None });
    }

    fn define_as_specified(&mut self, values: &[ValueId], ids: Vec<Id>) {
        values
            .iter()
            .zip(ids)
            .for_each(|(&value, id)| self.define(value, self.graph.values[value].spec.split.clone(), id));
    }

    /// This device's part of `value` in the sharding `split`.
    fn get(&mut self, value: ValueId, split: &Split) -> Result<Id> {
        let (grid, own) = (&self.graph.grid, &self.graph.values[value]);
        if let Held { versions, partial: Some((axes, op)) } = self.held[value].clone() {
            let (from, id) = &versions[0];
            let target = if own.use_count == 1 { split } else { &own.spec.split };
            let (reached, id) = self.build.combine(*id, own.dims(), [from, target], &axes, op)?;
            let id = self.build.convert(id, own.array().element_type())?;
            self.define(value, reached, id);
        }
        let versions = &self.held[value].versions;
        if let Some(&(_, id)) = versions.iter().find(|(held, _)| held == split) {
            return Ok(id);
        }
        let (from, id) = versions
            .iter()
            .min_by_key(|(from, _)| reshard::cost(grid, own.dims(), from, split))
            .expect("it is defined");
        let id = self.build.reshard(grid, *id, own.dims(), [from, split])?;
        let versions = [&versions[..], &[(split.clone(), id)]].concat();
        self.hold(value, Held { versions, partial: None });
        Ok(id)
    }

    /// Gets each of `values` in the sharding of its counterpart among `models`.
    fn get_like(&mut self, values: &[ValueId], models: &[ValueId]) -> Result<Vec<Id>> {
        values
            .iter()
            .zip(models)
            .map(|(&value, &model)| self.get(value, &self.graph.values[model].spec.split))
            .collect()
    }

    /// Emits a region, and returns its results in the shardings of `models`.
    fn region(&mut self, region: &Region, models: &[ValueId]) -> Result<Vec<Id>> {
        for &index in &region.nodes {
            let node = &self.graph.nodes[index];
            let metadata = node.source.0.annotations.as_ref().map(|annotations| annotations.metadata.clone());
            self.build
                .builder
                .set_annotations(metadata.map(|metadata| Arc::new(Annotations { metadata, ..Annotations::default() })));
            self.node(node, &self.rules[index]).map_err(|error| match error {
                PartitionError::Shape(cause) => PartitionError::invalid(node.source.0, cause),
                placed => placed,
            })?;
        }
        self.get_like(&region.results, models)
    }

    fn closure(&mut self, region: &Region, variables: &[ValueId], models: &[ValueId]) -> Result<Closure> {
        let shapes =
            variables.iter().map(|&value| self.part_shape(value, &self.graph.values[value].spec.split)).collect();
        let (mark, parameters) = (self.undo.len(), self.build.builder.open(shapes)?);
        self.define_as_specified(variables, parameters);
        let results = self.region(region, models)?;
        self.undo.drain(mark..).rev().for_each(|(value, held)| self.held[value] = held);
        Ok(self.build.builder.close(&results)?)
    }

    fn node(&mut self, node: &Node<'_>, rule: &Rule) -> Result<()> {
        let (graph, results) = (self.graph, &node.results[..]);
        let whole = |value: ValueId| replicated(graph.values[value].dims().len());
        let ids = match &node.kind {
            Kind::Op | Kind::Concatenate { .. } => return self.divided(node, rule),
            Kind::Border { manual, is_entry } => return self.border(node, manual, *is_entry),
            Kind::Copy => self.get_like(&node.operands, results)?,
            Kind::Cut(grid, split) | Kind::Join(grid, split) => {
                let (operand, whole) = (node.operands[0], whole(results[0]));
                let (outer, route) = if let Kind::Cut(..) = node.kind {
                    (operand, [&whole, split])
                } else {
                    (results[0], [split, &whole])
                };
                let id = self.get(operand, &whole)?;
                let id = self.build.reshard(grid, id, graph.values[outer].dims(), route)?;
                self.define(results[0], whole, id);
                return Ok(());
            }
            &Kind::OnOneDevice(device) => {
                let operands = node
                    .operands
                    .iter()
                    .map(|&operand| self.get(operand, &whole(operand)))
                    .collect::<Result<Vec<_>>>()?;
                let ids = self.on_one_device(node, &operands, device)?;
                results.iter().zip(ids).for_each(|(&result, id)| self.define(result, whole(result), id));
                return Ok(());
            }
            Kind::While { condition, body } => {
                let state = self.get_like(&node.operands, results)?;
                let closures =
                    [self.closure(condition, results, &condition.results)?, self.closure(body, results, results)?];
                let [condition, body] = closures;
                let ended = self.build.builder.while_loop(condition, body, &state)?;
                self.build.unpack(ended)?
            }
            Kind::Conditional(branches) => {
                let selector = self.get(node.operands[0], &Split::new())?;
                let closures =
                    branches.iter().map(|branch| self.closure(branch, &[], results)).collect::<Result<_>>()?;
                let chosen = self.build.builder.conditional(selector, closures)?;
                self.build.unpack(chosen)?
            }
        };
        self.define_as_specified(results, ids);
        Ok(())
    }

    /// A device's part is the same on both sides of a border.
    fn border(&mut self, node: &Node<'_>, manual: &Split, is_entry: bool) -> Result<()> {
        let (operand, result) = (node.operands[0], node.results[0]);
        let inner = &self.graph.values[if is_entry { result } else { operand }];
        let mut inside = inner.spec.split.clone();
        if manual.iter().flatten().any(|&axis| uses(&inside, axis)) {
            return Err(PartitionError::invalid(
                node.source.0,
                "an array inside its region is sharded along a manual axis",
            ));
        }
        for ((axes, manual), size) in inside.iter_mut().zip(manual).zip(inner.dims()) {
            while !manual.is_empty() && !size.is_multiple_of(self.graph.grid.count(axes)) {
                axes.pop();
            }
        }
        let outside: Split =
            manual.iter().zip(&inside).map(|(manual, free)| manual.iter().chain(free).copied().collect()).collect();
        let (from, to) = if is_entry { (outside, inside) } else { (inside, outside) };
        let id = self.get(operand, &from)?;
        self.define(result, to, id);
        Ok(())
    }

    /// Runs a call on `device` alone, and sends its results to all.
    fn on_one_device(&mut self, node: &Node<'_>, operands: &[Id], device: usize) -> Result<Vec<Id>> {
        let shapes: Vec<_> = node.results.iter().map(|&result| self.graph.values[result].shape.clone()).collect();
        let build = &mut self.build;
        let is_other = build.table(|other| i64::from(other != device))?;
        let is_chosen = build.compare(is_other, Direction::Eq, 0)?;
        build.builder.open(Vec::new())?;
        let results = build.same_op(node, node.source.0.op.clone(), operands, &shapes)?;
        let call = build.builder.close(&results)?;
        build.builder.open(Vec::new())?;
        let stand_ins = shapes.iter().map(|shape| match shape {
            Shape::Array(array) => build.zeros(array),
            _ => build.add(Op::AfterAll, &[]),
        });
        let stand_ins = stand_ins.collect::<Result<Vec<_>>>()?;
        let skip = build.builder.close(&stand_ins)?;
        let either = build.builder.conditional(is_chosen, vec![call, skip])?;
        let everyone = Vec::from_iter(
            [device].into_iter().chain((0..self.graph.grid.device_count()).filter(|&other| other != device)),
        );
        let results = build.unpack(either)?.into_iter().zip(&shapes);
        let share = |(id, shape): (Id, &Shape)| match shape {
            Shape::Array(_) => build.collective(CollectiveKind::Broadcast, id, vec![everyone.clone()], None, None),
            _ => Ok(id),
        };
        results.map(share).collect()
    }

    /// Emits an op that has a rule.
    fn divided(&mut self, node: &Node<'_>, rule: &Rule) -> Result<()> {
        let graph = self.graph;
        if self.adds_partial_sums(node)? || self.moves_partial_sum(node)? || self.reshapes_rows(node, rule)? {
            return Ok(());
        }
        let array = |(at, value): (usize, ValueId)| {
            let (own, held) = (&graph.values[value], &self.held[value]);
            let is_at_hand = at < node.operands.len() && held.partial.is_none();
            let splits =
                if is_at_hand { held.versions.iter().map(|(split, _)| split).collect() } else { vec![&own.spec.split] };
            Array {
                dims: own.dims(),
                element_bytes: own.shape.as_array().map_or(0, |array| array.element_type().size_bytes()),
                splits,
            }
        };
        let arrays: Vec<_> = node.arrays().enumerate().map(array).collect();
        let assignment = match arrays.iter().all(|array| is_replicated(array.splits[0])) {
            true => vec![Axes::new(); rule.factors.len()],
            false => choose::assignment(rule, &arrays, node.operands.len(), &graph.grid),
        };
        self.gathers.extend(gathered(node, rule, &arrays, &assignment).map(|(operand, dim)| {
            let op = match &node.source.0.op {
                Op::CustomCall(call) => format!("the custom call {:?}", call.target),
                other => other.name().to_owned(),
            };
            Gathered {
                place: crate::place(node.source.0, node.caller),
                op,
                dim,
                shape: graph.values[operand].array().clone(),
            }
        }));
        let splits: Vec<_> = (0..arrays.len()).map(|array| rule.split(array, &assignment)).collect();
        let (of_operands, of_results) = splits.split_at(node.operands.len());
        let operands = node
            .operands
            .iter()
            .zip(of_operands)
            .map(|(&value, split)| self.get(value, split))
            .collect::<Result<_>>()?;
        let shapes = node.results.iter().zip(of_results).map(|(&value, split)| self.part_shape(value, split)).collect();
        let site = ops::Site { graph, node, rule, assignment: &assignment, splits: &splits, operands, shapes };
        let (ids, combiner) = self.build.op(site)?;
        let axes = choose::reduced_axes(rule, &assignment);
        let partial = combiner.filter(|_| !axes.is_empty()).map(|op| (axes, op));
        for ((&value, split), id) in node.results.iter().zip(of_results).zip(ids) {
            self.hold(value, Held { versions: vec![(split.clone(), id)], partial: partial.clone() });
        }
        Ok(())
    }

    /// A partial sum stays partial through a transpose or a reshape that is its only user, as in the gradient of weights.
    fn moves_partial_sum(&mut self, node: &Node<'_>) -> Result<bool> {
        let (Kind::Op, &[operand], &[result]) = (&node.kind, &node.operands[..], &node.results[..]) else {
            return Ok(false);
        };
        let (Held { versions, partial }, op) = (&self.held[operand], &node.source.0.op);
        let ((split, id), dims) = (&versions[0], self.graph.values[result].dims());
        let split: Split = match op {
            _ if partial.is_none() || self.graph.values[operand].use_count > 1 => return Ok(false),
            Op::Transpose { permutation } => permutation.iter().map(|&dim| split[dim].clone()).collect(),
            Op::Reshape if is_replicated(split) && is_replicated(&self.graph.values[result].spec.split) => {
                replicated(dims.len())
            }
            _ => return Ok(false),
        };
        let moved = self.build.shaped(op.clone(), &[*id], &self.graph.grid.part_dims(dims, &split))?;
        self.hold(result, Held { versions: vec![(split, moved)], partial: partial.clone() });
        Ok(true)
    }

    /// If a reshape's operand is divided into rows that do not line up with its factors, shifts the elements between
    /// neighbours instead of gathering them.
    fn reshapes_rows(&mut self, node: &Node<'_>, rule: &Rule) -> Result<bool> {
        let (Kind::Op, Op::Reshape) = (&node.kind, &node.source.0.op) else { return Ok(false) };
        let (graph, held) = (self.graph, &self.held[node.operands[0]]);
        let ((split, id), [from, to]) =
            (&held.versions[0], [node.operands[0], node.results[0]].map(|value| &graph.values[value]));
        let (Some((axes, others)), Some((wanted, also_wanted))) = (split.split_first(), to.spec.split.split_first())
        else {
            return Ok(false);
        };
        let fitting: usize = rule.project(0, split, &graph.grid).iter().map(Axes::len).sum();
        let lines_up = fitting == axes.len()
            && [from, to].iter().all(|value| value.dims()[0].is_multiple_of(graph.grid.count(axes)));
        let is_in_rows =
            is_replicated(others) && is_replicated(also_wanted) && !wanted.is_empty() && axes.starts_with(wanted);
        if lines_up || !is_in_rows || held.partial.is_some() || to.dims().contains(&0) || from.dims()[0] == to.dims()[0]
        {
            return Ok(false);
        }
        let (id, mut split) =
            (self.build.reshape_rows(*id, [from.dims(), to.dims()], axes)?, replicated(to.dims().len()));
        split[0].clone_from(axes);
        self.define(node.results[0], split, id);
        Ok(true)
    }

    /// If `node` adds two partial sums that nothing else needs, leaves their sum partial too.
    fn adds_partial_sums(&mut self, node: &Node<'_>) -> Result<bool> {
        let (Kind::Op, op @ Op::Binary(BinaryOp::Add | BinaryOp::Subtract)) = (&node.kind, &node.source.0.op) else {
            return Ok(false);
        };
        let [first, second] = [0, 1].map(|side| &self.held[node.operands[side]]);
        let ids = [first.versions[0].1, second.versions[0].1];
        let are_alike = matches!(first.partial, Some((_, BinaryOp::Add)))
            && (&first.partial, &first.versions[0].0) == (&second.partial, &second.versions[0].0)
            && self.build.array(ids[0])? == self.build.array(ids[1])?
            && node.operands.iter().all(|&operand| self.graph.values[operand].use_count == 1);
        if are_alike {
            let sum = Held {
                versions: vec![(first.versions[0].0.clone(), self.build.add(op.clone(), &ids)?)],
                partial: first.partial.clone(),
            };
            self.hold(node.results[0], sum);
        }
        Ok(are_alike)
    }
}
