//! Drops the nodes that nothing needs. Later passes could not, once those have become collectives, which count as side
//! effects.

use hlo_ir::Op;

use crate::graph::{Graph, Kind, Node, Region, Value};

/// Also sets each value's count of uses.
pub(super) fn drop_dead_nodes(graph: &mut Graph<'_>) {
    graph.values.iter_mut().for_each(|value| value.use_count = 0);
    // The nodes of a region come before the node that has it.
    let mut has_effect: Vec<bool> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let within = node.kind.regions().into_iter().flat_map(|region| &region.nodes).any(|&inner| has_effect[inner]);
        has_effect.push(within || is_effect(node));
    }
    sweep(&mut graph.main, &mut graph.nodes, &mut graph.values, &has_effect);
}

fn is_effect(node: &Node<'_>) -> bool {
    matches!(node.kind, Kind::Op | Kind::OnOneDevice(_))
        && match &node.source.0.op {
            Op::CustomCall(call) => call.has_side_effect,
            op => op.uses_rng_state(),
        }
}

fn sweep(region: &mut Region, nodes: &mut [Node<'_>], values: &mut [Value], has_effect: &[bool]) {
    region.results.iter().for_each(|&result| values[result].use_count += 1);
    region.nodes.reverse();
    region.nodes.retain(|&index| {
        let (earlier, [node, ..]) = nodes.split_at_mut(index) else { unreachable!("a region lists nodes that exist") };
        if !has_effect[index] && node.results.iter().all(|&result| values[result].use_count == 0) {
            return false;
        }
        node.operands.iter().for_each(|&operand| values[operand].use_count += 1);
        match &mut node.kind {
            Kind::While { condition, body } => {
                [body, condition].into_iter().for_each(|inner| sweep(inner, earlier, values, has_effect))
            }
            Kind::Conditional(branches) => {
                branches.iter_mut().for_each(|inner| sweep(inner, earlier, values, has_effect))
            }
            _ => {}
        }
        true
    });
    region.nodes.reverse();
}
