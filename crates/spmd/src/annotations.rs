//! Reads the shardings of a module, in XLA's notations or in Shardy's, as axes of one [`Grid`].

use std::rc::Rc;

use hlo_ir::sharding::{
    AxisRef, AxisSharding, DimSharding, Mesh, MeshAxis, MeshRef, Placement, Replication, Sharding, ShardySharding,
    Tiling, parse_shardy,
};
use hlo_ir::{Computation, Instruction, Module, Op};

use crate::graph::Spec;
use crate::grid::{Axes, Grid, Split};
use crate::{PartitionError, Result};

/// What an annotation says of one array.
#[derive(Clone)]
pub(crate) enum Annotation {
    Mesh(Mesh, AxisSharding),
    Replicated,
    OneDevice(usize),
}

/// An annotation in terms of a grid.
pub(crate) enum Request {
    Native(Spec),
    /// The module's grid cannot express the sharding, as one of 2 by 3 devices cannot express a mesh of 3 by 2. Such an
    /// array is replicated on its way in and out.
    Foreign(Rc<Grid>, Split),
}

/// The value of one of an instruction's frontend attributes.
pub(crate) fn frontend_attribute<'i>(instruction: &'i Instruction, key: &str) -> Option<&'i str> {
    let attributes = &instruction.annotations.as_ref()?.frontend_attributes;
    attributes.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
}

/// The annotation of each of the `count` arrays and tokens that an instruction yields, or else an empty list.
pub(crate) fn of_instruction(
    module: &Module,
    instruction: &Instruction,
    count: usize,
) -> Result<Vec<Option<Annotation>>> {
    let Some(annotations) = &instruction.annotations else { return Ok(Vec::new()) };
    let spelled =
        ["xla.sdy.in_shardings", "xla.sdy.out_shardings"].iter().find_map(|key| frontend_attribute(instruction, key));
    let parsed = spelled.map(|text| parse_shardy(&text.replace("\\\"", "\""))).transpose();
    let parsed = parsed
        .map_err(|error| PartitionError::invalid(instruction, format!("a sharding is malformed: {}", error.kind())))?;
    let shardy = parsed.as_deref().unwrap_or(&annotations.shardy_shardings);
    let resolved: Option<Vec<_>> = shardy.iter().map(|sharding| of_shardy(module, sharding)).collect();
    let mut all = match (resolved, &annotations.sharding) {
        (Some(resolved), _) if !resolved.is_empty() => resolved,
        (_, Some(sharding)) => {
            let mut all = Vec::new();
            add_xla(sharding, &mut all).map_err(|cause| PartitionError::invalid(instruction, cause))?;
            open_unspecified_dims(instruction, &mut all);
            all
        }
        (None, None) => {
            return Err(PartitionError::invalid(instruction, "its sharding names a mesh that the module lacks"));
        }
        (Some(_), None) => return Ok(Vec::new()),
    };
    match all.len() {
        1 => all.resize(count.max(1), all[0].clone()),
        length if length < count => {
            return Err(PartitionError::invalid(instruction, format!("it has {length} shardings for {count} results")));
        }
        _ => {}
    }
    Ok(all)
}

/// Returns `None` if the mesh is unknown.
fn of_shardy(module: &Module, ShardySharding { mesh, axes }: &ShardySharding) -> Option<Option<Annotation>> {
    let mesh = match mesh {
        MeshRef::Inline(mesh) => mesh.clone(),
        MeshRef::Symbol(name) => module.config().meshes.get(name)?,
    };
    Some(on_mesh(mesh, axes.clone()))
}

fn on_mesh(mesh: Mesh, axes: AxisSharding) -> Option<Annotation> {
    match mesh.only_device() {
        Some(device) => Some(Annotation::OneDevice(device)),
        // JAX leaves such a mesh in a function that was exported for one device, and may then call it on several.
        None if !mesh.axes.is_empty() && mesh.axes.iter().all(|axis| axis.size == 1) => None,
        None if !mesh.axes.is_empty() => Some(Annotation::Mesh(mesh, axes)),
        None => axes.dimensions.iter().all(|dimension| !dimension.is_open).then_some(Annotation::Replicated),
    }
}

fn add_xla(sharding: &Sharding, all: &mut Vec<Option<Annotation>>) -> std::result::Result<(), &'static str> {
    let annotation = match &sharding.placement {
        Placement::Tuple(elements) => return elements.iter().try_for_each(|element| add_xla(element, all)),
        Placement::Untiled(Replication::Unreduced) => return Err("an unreduced array is not supported"),
        Placement::Untiled(Replication::Unknown) => None,
        Placement::Untiled(_) => Some(Annotation::Replicated),
        &Placement::OneDevice(device) => {
            Some(usize::try_from(device).map_or(Annotation::Replicated, Annotation::OneDevice))
        }
        Placement::Named(mesh, axes) => on_mesh(mesh.clone(), axes.clone()),
        Placement::Tiled(tiling) => Some(of_tiling(tiling)?),
    };
    all.push(annotation);
    Ok(())
}

/// A tiling is a mesh with an axis for each dimension and each subgroup.
fn of_tiling(tiling: &Tiling) -> std::result::Result<Annotation, &'static str> {
    if tiling.subgroups.contains(&Replication::Unreduced) {
        return Err("an unreduced array is not supported");
    }
    let axes =
        tiling.tile_counts.iter().enumerate().map(|(dim, &size)| MeshAxis { name: dim.to_string().into(), size });
    let mesh = Mesh { axes: axes.collect(), devices: tiling.devices.clone() };
    let subgroups = tiling.subgroups.len() + usize::from(tiling.last_tile_dim_replicate);
    let rank = mesh.axes.len().checked_sub(subgroups).ok_or("its sharding has more subgroups than counts of tiles")?;
    let along = |axis: AxisRef| DimSharding { axes: vec![axis], ..DimSharding::default() };
    let dimensions = mesh.every_axis().into_iter().take(rank).map(along).collect();
    Ok(Annotation::Mesh(mesh, AxisSharding { dimensions, ..AxisSharding::default() }))
}

/// XLA's older notation lists the open dimensions of a constraint as `unspecified_dims=[0,2]`.
fn open_unspecified_dims(instruction: &Instruction, all: &mut [Option<Annotation>]) {
    let (Op::CustomCall(call), [only]) = (&instruction.op, all) else { return };
    let Some(listed) = call.backend_config.raw().strip_prefix("unspecified_dims=[") else { return };
    let Some(Annotation::Mesh(_, axes)) = only else { return *only = None };
    for dim in listed.split([',', ']']).filter_map(|dim| dim.trim().parse::<usize>().ok()) {
        axes.dimensions.get_mut(dim).into_iter().for_each(|dimension| dimension.is_open = true);
    }
}

/// The devices of a mesh in row-major order, or why it is no mesh of `device_count` devices.
fn devices_of(mesh: &Mesh, device_count: usize) -> std::result::Result<Vec<usize>, String> {
    let size = mesh.axes.iter().fold(1usize, |size, axis| size.saturating_mul(axis.size));
    if size != device_count {
        return Err(format!(
            "its sharding is over {size} devices, but the module has {device_count} partitions, which --num_partitions sets"
        ));
    }
    let devices = mesh.devices.list(size).map_err(|error| error.to_string())?;
    let mut sorted = devices.clone();
    sorted.sort_unstable();
    sorted
        .into_iter()
        .eq(0..size)
        .then_some(devices)
        .ok_or_else(|| "its sharding does not list each device once".to_owned())
}

/// The size and the stride, among the positions of a mesh, of an axis or of a part of one.
fn span(mesh: &Mesh, axis: &AxisRef) -> Option<[usize; 2]> {
    let at = mesh.axes.iter().position(|known| known.name == axis.name)?;
    let whole = mesh.axes[at].size;
    let (major, size) = axis.sub_axis.map_or((1, whole), |part| (part.major_size, part.size));
    let minor: usize = mesh.axes[at + 1..].iter().map(|axis| axis.size).product();
    major
        .checked_mul(size)
        .filter(|&span| span > 0 && whole.is_multiple_of(span))
        .map(|span| [size, whole / span * minor])
}

/// The strides at which a grid must be cut for the axes that a sharding on `mesh` may use.
fn cuts<'a>(mesh: &'a Mesh, sharding: &'a AxisSharding) -> impl Iterator<Item = usize> + 'a {
    let parts = sharding.dimensions.iter().flat_map(|dimension| &dimension.axes).cloned();
    let spans = mesh.every_axis().into_iter().chain(parts).filter_map(|axis| span(mesh, &axis));
    spans.flat_map(|[size, stride]| [stride, stride * size])
}

/// A mesh that has been checked, with what its axes are on the module's grid.
struct KnownMesh {
    mesh: Mesh,
    devices: Vec<usize>,
    axes: Vec<(AxisRef, Option<Axes>)>,
}

impl KnownMesh {
    fn on_grid(&self, grid: &Grid, axis: &AxisRef) -> Option<Axes> {
        let [size, stride] = span(&self.mesh, axis)?;
        let mut indices = vec![0; self.devices.len()];
        self.devices.iter().enumerate().for_each(|(position, &device)| indices[device] = position / stride % size);
        grid.express(&indices)
    }
}

/// The grid of a module, and the meshes that have been met.
pub(crate) struct Meshes {
    pub(crate) grid: Grid,
    known: Vec<KnownMesh>,
}

impl Meshes {
    /// The grid has the devices in the order of the module's first mesh, and the axes of as many meshes as possible.
    pub(crate) fn new(module: &Module) -> Result<Self> {
        let (count, mut order, mut strides) = (module.config().num_partitions, None, Vec::new());
        let (mut last, computations) = (None, module.computations().iter().rev());
        for instruction in computations.flat_map(Computation::instructions) {
            for annotation in of_instruction(module, instruction, 1)? {
                let Some(Annotation::Mesh(mesh, sharding)) = annotation else { continue };
                let has_parts =
                    sharding.dimensions.iter().flat_map(|dim| &dim.axes).any(|axis| axis.sub_axis.is_some());
                if last.as_ref() == Some(&mesh) && !has_parts {
                    continue;
                }
                let devices = devices_of(&mesh, count).map_err(|cause| PartitionError::invalid(instruction, cause))?;
                if *order.get_or_insert_with(|| devices.clone()) == devices {
                    strides.extend(cuts(&mesh, &sharding));
                }
                last = Some(mesh);
            }
        }
        Ok(Self { grid: Grid::new(order.unwrap_or_else(|| (0..count).collect()), strides), known: Vec::new() })
    }

    /// For each mesh, the axes of the grid that make up each of its axes.
    pub(crate) fn whole_axes(&self) -> Vec<Vec<Axes>> {
        let of_mesh = |known: &KnownMesh| {
            known
                .mesh
                .every_axis()
                .iter()
                .filter_map(|axis| known.on_grid(&self.grid, axis))
                .filter(|axes| !axes.is_empty())
                .collect()
        };
        self.known.iter().map(of_mesh).collect()
    }

    /// Interprets an annotation of an array of `rank` dimensions. The array may not be split along the axes of the mesh
    /// that `manual_axes` names, except as the annotation says.
    pub(crate) fn request(
        &mut self,
        instruction: &Instruction,
        annotation: &Annotation,
        rank: usize,
        manual_axes: &[&str],
    ) -> Result<Request> {
        let Annotation::Mesh(mesh, sharding) = annotation else {
            return Ok(Request::Native(Spec::closed(crate::grid::replicated(rank))));
        };
        let invalid = |cause: String| PartitionError::invalid(instruction, cause);
        if sharding.dimensions.len() != rank {
            return Err(invalid(format!(
                "its sharding has {} dimensions, but its array has {rank}",
                sharding.dimensions.len()
            )));
        } else if !sharding.unreduced.is_empty() {
            return Err(PartitionError::unsupported(instruction, "an unreduced array"));
        }
        let at = match self.known.iter().position(|known| known.mesh == *mesh) {
            Some(at) => at,
            None => {
                let devices = devices_of(mesh, self.grid.device_count()).map_err(invalid)?;
                self.known.push(KnownMesh { mesh: mesh.clone(), devices, axes: Vec::new() });
                self.known.len() - 1
            }
        };
        let (known, grid) = (&mut self.known[at], &self.grid);
        let mut axes_of = |list: &[AxisRef]| {
            let mut all = Axes::new();
            for axis in list {
                if !known.axes.iter().any(|(seen, _)| seen == axis) {
                    known.axes.push((axis.clone(), known.on_grid(grid, axis)));
                }
                all.extend_from_slice(known.axes.iter().find(|(seen, _)| seen == axis)?.1.as_ref()?);
            }
            Some(all)
        };
        let mut kept_out = mesh.every_axis();
        kept_out.retain(|axis| manual_axes.contains(&&*axis.name));
        kept_out.extend_from_slice(&sharding.replicated);
        let split: Option<Split> = sharding.dimensions.iter().map(|dimension| axes_of(&dimension.axes)).collect();
        let request = match split.zip(axes_of(&kept_out)) {
            Some((split, kept_out)) => {
                let is_open = sharding.dimensions.iter().map(|dimension| dimension.is_open).collect();
                let priorities = sharding.dimensions.iter().map(|dimension| dimension.priority.unwrap_or(0)).collect();
                Request::Native(Spec { split, is_open, kept_out, priorities, is_given: true })
            }
            None => {
                let own = Grid::new(known.devices.clone(), cuts(mesh, sharding));
                let of_dimension = |dimension: &DimSharding| {
                    let axes = dimension.axes.iter().map(|axis| known.on_grid(&own, axis));
                    axes.collect::<Option<Vec<_>>>().map(|axes| axes.into_iter().flatten().collect())
                };
                let split = sharding.dimensions.iter().map(of_dimension).collect::<Option<_>>();
                Request::Foreign(
                    own.into(),
                    split.ok_or_else(|| invalid("its sharding has an axis that does not fit its mesh".into()))?,
                )
            }
        };
        let (Request::Native(Spec { split, .. }) | Request::Foreign(_, split)) = &request;
        let mut used = split.iter().flatten().collect::<Vec<_>>();
        used.sort_unstable();
        if used.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err(invalid("its sharding uses an axis twice".into()));
        }
        Ok(request)
    }
}
