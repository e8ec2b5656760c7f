//! The shardings of a module's parameters and results.

use hlo_ir::sharding::Tiles;

use crate::graph::{Graph, Port};
use crate::grid::{Axes, Split};

/// Cuts back what propagation has given the ports to what a client can describe: whole axes of one mesh, which divide
/// their dimensions without padding.
pub(crate) fn settle(graph: &mut Graph<'_>) {
    for port in graph.parameters.iter().chain(&graph.results) {
        let value = &graph.values[port.value];
        let on_mesh = |mesh: &Vec<Axes>| -> Split {
            let of_dim = |((axes, &size), &is_open): ((&Axes, &usize), &bool)| {
                let mut length = if is_open { 0 } else { axes.len() };
                while let Some(whole) = mesh.iter().find(|whole| axes[length..].starts_with(whole))
                    && size.is_multiple_of(graph.grid.count(&axes[..length + whole.len()]))
                {
                    length += whole.len();
                }
                Axes::from_slice(&axes[..length])
            };
            value.spec.split.iter().zip(value.dims()).zip(&value.spec.is_open).map(of_dim).collect()
        };
        let finest =
            graph.meshes.iter().rev().map(on_mesh).max_by_key(|split| split.iter().map(Axes::len).sum::<usize>());
        if let Some(split) = finest {
            graph.values[port.value].spec.split = split;
        }
    }
}

/// Which part of each array among `ports` each device has.
pub(crate) fn tiles(graph: &Graph<'_>, ports: &[Port]) -> Vec<Tiles> {
    let of_port = |port: &Port| {
        let value = &graph.values[port.value];
        let (whole, grid, split) = match &port.foreign {
            Some((whole, grid, split)) => (whole, &**grid, split),
            None => (value.shape.as_array()?, &graph.grid, &value.spec.split),
        };
        let all: Axes = split.iter().flatten().copied().collect();
        let of_devices = (0..grid.device_count()).map(|device| grid.index(&all, device)).collect();
        Tiles::new(whole.clone(), split.iter().map(|axes| grid.count(axes)).collect(), of_devices)
    };
    ports.iter().filter_map(of_port).collect()
}
