//! Writes the live nodes of a graph as HLO. An HLO computation cannot use outer values, so those that a loop or a
//! branch needs are added to the tuple that it is given.

use std::sync::Arc;

use hlo_ir::{Computation, ComputationId, InstrId, Instruction, Op, Operands, Shape};
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::graph::{Control, Graph, OUTERMOST, ScopeId};
use crate::log::log_decision;

/// The longest chain of views that is repeated inside a loop or a branch, instead of being stored outside it.
const MAX_RECOMPUTED_DEPTH: usize = 6;

pub(super) fn export(
    graph: &Graph,
    root: InstrId,
    name: &Arc<str>,
    computations: &mut Vec<Computation>,
) -> Computation {
    let (is_live, live_results) = liveness(graph, root);
    let mut members = vec![Vec::new(); graph.scopes.len()];
    for (index, node) in graph.nodes.iter().enumerate() {
        if is_live[index] {
            members[graph.scope_of[index]].push(InstrId::new(index));
        } else if !node.operands.is_empty() {
            // A loop is a placeholder op in the graph, so the op's name is left out.
            log_decision!("simplify", node.name, "removed", "nothing uses it");
        }
    }
    let mut exporter =
        Exporter { graph, members: &members, live_results, computations, local: vec![root; graph.nodes.len()] };
    let mut writer = Writer::new(OUTERMOST, Inputs::default());
    exporter.write_members(&mut writer);
    Computation::new(name.clone(), writer.instructions, exporter.local[root.index()])
}

/// Finds the live nodes and, for each loop or conditional, the sorted indices of the live elements of its result.
fn liveness(graph: &Graph, root: InstrId) -> (Vec<bool>, FxHashMap<InstrId, Vec<usize>>) {
    let mut loop_of = FxHashMap::default();
    for (&node, control) in &graph.controls {
        if let Control::Loop { condition, body } = control {
            loop_of.extend([(*condition, node), (*body, node)]);
        }
    }
    let mut is_live = vec![false; graph.nodes.len()];
    let mut live_results: FxHashMap<InstrId, Vec<usize>> = FxHashMap::default();
    let mut pending: Vec<InstrId> = graph.pinned.iter().copied().chain([root]).collect();
    while let Some(id) = pending.pop() {
        if std::mem::replace(&mut is_live[id.index()], true) {
            continue;
        }
        let node = &graph[id];
        match graph.controls.get(&id) {
            Some(Control::Loop { condition, .. }) => pending.extend(&graph.scopes[*condition].results),
            _ => pending.extend(&node.operands),
        }
        let Op::GetTupleElement { index } = node.op else { continue };
        let owner = node.operands.first().copied().unwrap_or_else(|| loop_of[&graph.scope_of[id.index()]]);
        match graph.controls.get(&owner) {
            Some(Control::Loop { body, .. }) => {
                pending.extend([graph[owner].operands[index], graph.scopes[*body].results[index]]);
            }
            Some(Control::Branches(scopes)) => pending.extend(scopes.iter().map(|&s| graph.scopes[s].results[index])),
            None => continue,
        }
        live_results.entry(owner).or_default().push(index);
    }
    for indices in live_results.values_mut() {
        indices.sort_unstable();
        indices.dedup();
    }
    (is_live, live_results)
}

/// The elements of the tuple that a scope is given: a loop's live variables, then the outer values that it uses.
#[derive(Default)]
struct Inputs {
    variables: Vec<usize>,
    captured: IndexSet<InstrId, FxBuildHasher>,
}

/// A computation being written. In a nested scope the first instruction is the parameter.
struct Writer {
    scope: ScopeId,
    instructions: Vec<Instruction>,
    inputs: Inputs,
    from_outside: FxHashMap<InstrId, InstrId>,
}

impl Writer {
    fn new(scope: ScopeId, inputs: Inputs) -> Self {
        Self { scope, instructions: Vec::new(), inputs, from_outside: FxHashMap::default() }
    }

    fn push(&mut self, like: &Instruction, op: Op, operands: Operands, shape: Shape) -> InstrId {
        self.instructions.push(Instruction {
            name: like.name.clone(),
            op,
            operands,
            shape,
            annotations: like.annotations.clone(),
        });
        InstrId::new(self.instructions.len() - 1)
    }

    fn input(&mut self, like: &Instruction, index: usize) -> InstrId {
        self.push(like, Op::GetTupleElement { index }, [InstrId::new(0)][..].into(), like.shape.clone())
    }

    fn tuple(&mut self, like: &Instruction, elements: Operands) -> InstrId {
        let shape = Shape::tuple(elements.iter().map(|element| self.instructions[element.index()].shape.clone()));
        self.push(like, Op::Tuple, elements, shape)
    }

    fn shape(&self, id: InstrId) -> Shape {
        self.instructions[id.index()].shape.clone()
    }
}

struct Exporter<'g> {
    graph: &'g Graph,
    members: &'g [Vec<InstrId>],
    live_results: FxHashMap<InstrId, Vec<usize>>,
    computations: &'g mut Vec<Computation>,
    /// For each node that has been written, its instruction in its own scope's computation.
    local: Vec<InstrId>,
}

impl Exporter<'_> {
    fn write_members(&mut self, writer: &mut Writer) {
        let graph = self.graph;
        for &id in &self.members[writer.scope] {
            let node = &graph[id];
            let rank = |live: &[usize], index| live.binary_search(&index).expect("a live element is listed");
            self.local[id.index()] = match (&node.op, graph.controls.get(&id)) {
                (_, Some(control)) => self.write_control(writer, id, control),
                (&Op::GetTupleElement { index }, _) if node.operands.is_empty() => {
                    writer.input(node, rank(&writer.inputs.variables, index))
                }
                (op, _) => {
                    let op = match (op, node.operands.first().and_then(|tuple| self.live_results.get(tuple))) {
                        (&Op::GetTupleElement { index }, Some(live)) => {
                            Op::GetTupleElement { index: rank(live, index) }
                        }
                        _ => op.clone(),
                    };
                    let operands = node.operands.iter().map(|&operand| self.resolve(writer, operand, 0)).collect();
                    writer.push(node, op, operands, node.shape.clone())
                }
            };
        }
    }

    /// The instruction that holds `id` in the writer's computation. An outer value is recomputed there or passed in.
    fn resolve(&self, writer: &mut Writer, id: InstrId, depth: usize) -> InstrId {
        if self.graph.scope_of[id.index()] == writer.scope {
            return self.local[id.index()];
        }
        if let Some(&known) = writer.from_outside.get(&id) {
            return known;
        }
        let node = &self.graph[id];
        let inside = if depth < MAX_RECOMPUTED_DEPTH && self.is_free_where_used(node) {
            let operands = node.operands.iter().map(|&operand| self.resolve(writer, operand, depth + 1)).collect();
            writer.push(node, node.op.clone(), operands, node.shape.clone())
        } else {
            let (position, _) = writer.inputs.captured.insert_full(id);
            writer.input(node, writer.inputs.variables.len() + position)
        };
        writer.from_outside.insert(id, inside);
        inside
    }

    /// Whether fusing `node` into its user costs no more than reading a stored copy would.
    fn is_free_where_used(&self, node: &Instruction) -> bool {
        match node.op {
            Op::Constant(_) | Op::Iota { .. } | Op::Broadcast { .. } | Op::Reshape => true,
            Op::Convert => {
                self.graph[node.operands[0]].array().element_type().is_narrow_float() && node.array().rank() > 1
            }
            _ => false,
        }
    }

    /// Writes a nested scope. Returns its writer, and the instructions for the scope's results at the indices
    /// `results`.
    fn write_scope(
        &mut self,
        owner: &Instruction,
        scope: ScopeId,
        inputs: Inputs,
        results: &[usize],
    ) -> (Writer, Operands) {
        let mut writer = Writer::new(scope, inputs);
        writer.push(owner, Op::Parameter { number: 0 }, Operands::new(), Shape::Token);
        self.write_members(&mut writer);
        let results = results.iter().map(|&at| self.resolve(&mut writer, self.graph.scopes[scope].results[at], 0));
        let results = results.collect();
        (writer, results)
    }

    fn finish(&mut self, mut writer: Writer, parameter: Shape, root: InstrId) -> ComputationId {
        writer.instructions[0].shape = parameter;
        self.computations.push(Computation::new(writer.instructions[0].name.clone(), writer.instructions, root));
        ComputationId::new(self.computations.len() - 1)
    }

    fn write_control(&mut self, outer: &mut Writer, id: InstrId, control: &Control) -> InstrId {
        let graph = self.graph;
        let (node, live) = (&graph[id], self.live_results.get(&id).cloned().unwrap_or_default());
        match control {
            Control::Loop { condition, body } => {
                let inputs = Inputs { variables: live.clone(), ..Inputs::default() };
                let (mut condition, predicate) = self.write_scope(node, *condition, inputs, &[0]);
                let (mut body, mut next) = self.write_scope(node, *body, std::mem::take(&mut condition.inputs), &live);
                let captured = std::mem::take(&mut body.inputs.captured);
                for (position, outside) in captured.iter().enumerate() {
                    next.push(body.input(&graph[*outside], live.len() + position));
                }
                let initial = live.iter().map(|&at| node.operands[at]).chain(captured);
                let initial = initial.map(|value| self.resolve(outer, value, 0)).collect();
                let (initial, next) = (outer.tuple(node, initial), body.tuple(node, next));
                let shape = outer.shape(initial);
                let condition = self.finish(condition, shape.clone(), predicate[0]);
                let body = self.finish(body, shape.clone(), next);
                outer.push(node, Op::While { condition, body }, [initial][..].into(), shape)
            }
            Control::Branches(scopes) => {
                let mut operands = Operands::from_slice(&[self.resolve(outer, node.operands[0], 0)]);
                let (mut branches, mut shape) = (Vec::new(), Shape::Token);
                for &scope in scopes {
                    let (mut branch, results) = self.write_scope(node, scope, Inputs::default(), &live);
                    let root = branch.tuple(node, results);
                    let captured = branch.inputs.captured.iter().map(|&value| self.resolve(outer, value, 0)).collect();
                    let argument = outer.tuple(node, captured);
                    operands.push(argument);
                    shape = branch.shape(root);
                    branches.push(self.finish(branch, outer.shape(argument), root));
                }
                outer.push(node, Op::Conditional { branches }, operands, shape)
            }
        }
    }
}
