//! The ops through which devices communicate.

use hlo_ir::limits::MAX_DEVICES;
use hlo_ir::sharding::{AxisRef, DeviceOrder, Mesh};
use hlo_ir::{Collective, CollectiveKind, ComputationId, Dims, Op, ValueId};

use super::{Converter, Site, Values};
use crate::error::{Error, Result, bail, ensure};
use crate::ir::{Attribute, Operation};

impl<'a> Converter<'a> {
    pub(super) fn collective(&mut self, op: &'a Operation, site: &Site) -> Result<Values> {
        let combiner = op.regions.first().map(|region| self.scalar_computation(site.name, region)).transpose()?;
        self.communicate(site, combiner)
    }

    /// This is never inlined, so that its frame is not on the stack while the region is converted.
    #[inline(never)]
    fn communicate(&mut self, site: &Site, mut combiner: Option<ComputationId>) -> Result<Values> {
        use CollectiveKind::*;
        let (op, mut operands) = (site.op, Values::from_slice(site.operands));
        if op.flag("has_dynamic_root")? {
            return Err(Error::unsupported("a root that is chosen at run time"));
        }
        ensure!(operands.len() == site.results.len(), "there should be a result for each operand");
        let (kind, dimension) = match site.name {
            "all_reduce" => (AllReduce, None),
            "cross-replica-sum" => {
                combiner = Some(self.adder(site.result_element()?)?);
                (AllReduce, None)
            }
            "reduce_scatter" => (ReduceScatter, Some(op.index("scatter_dimension")?)),
            "all_gather" => (AllGather, Some(op.index("all_gather_dim")?)),
            "all_to_all" => (AllToAll, Some(op.index("split_dimension")?)),
            "collective_permute" => (Permute, None),
            _ => (Broadcast, None),
        };
        let channel = op.get("channel_id").or_else(|| op.get("handle")).and_then(Attribute::index);
        let collective = Collective {
            kind,
            is_start: false,
            groups: self.groups(op, if kind == Permute { "source_target_pairs" } else { "replica_groups" })?,
            channel_id: channel.filter(|&id| id > 0).map(|id| id as u64),
            use_global_device_ids: op.flag("use_global_device_ids")?,
            dimension,
            combiner,
        };
        self.budget.spend(operands.len().saturating_mul(collective.groups.iter().map(Vec::len).sum()) / 16)?;
        if kind == AllToAll {
            return operands.iter().map(|&operand| self.all_to_all(op, collective.clone(), operand)).collect();
        }
        for ((operand, &source), result) in operands.iter_mut().zip(&op.operands).zip(site.results) {
            *operand = self.promote(*operand, source, result)?;
        }
        // Where the groups do not give the number of devices, the result's type gives the size.
        let declared = match site.results {
            [only] => only.static_shape(),
            several => crate::ir::Type::Tuple(several.into()).static_shape(),
        };
        let value = self.add_declared(Op::Collective(Box::new(collective)), &operands, declared.ok())?;
        self.unpack(value, operands.len())
    }

    /// HLO's op joins the blocks along the dimension that it split, so they are moved to the other one afterwards.
    fn all_to_all(&mut self, op: &Operation, collective: Collective, operand: ValueId) -> Result<ValueId> {
        let (split, joined, count) =
            (op.index("split_dimension")?, op.index("concat_dimension")?, op.index("split_count")?);
        let group_size = collective.groups.first().map_or(count, Vec::len);
        let exchanged = self.add(Op::Collective(Box::new(collective)), &[operand])?;
        let mut dims = self.dims(exchanged)?;
        ensure!(joined < dims.len(), "`concat_dimension` is out of range for rank {}", dims.len());
        ensure!(count > 0 && count == group_size && dims[split] % count == 0, "`split_count` cannot be {count}");
        if split == joined {
            return Ok(exchanged);
        }
        dims[split] /= count;
        let blocks = self.reshape(exchanged, &[&dims[..split], &[count], &dims[split..]].concat())?;
        let mut permutation: Dims = (0..=dims.len()).filter(|&dim| dim != split).collect();
        permutation.insert(joined, split);
        let moved = self.add(Op::Transpose { permutation }, &[blocks])?;
        dims[joined] = dims[joined].saturating_mul(count);
        self.reshape(moved, &dims)
    }

    fn groups(&mut self, op: &Operation, name: &str) -> Result<Vec<Vec<usize>>> {
        let written = op.required(name, "groups", Some)?;
        let groups: Vec<Vec<usize>> = if let Attribute::Elements(table) = written {
            let ids = op.integers(name)?;
            let width = table.shape.dims().last().map_or(1, |&width| width.max(1));
            // Groups of different sizes are padded with -1.
            ids.chunks(width).map(|row| row.iter().filter_map(|&id| id.try_into().ok()).collect()).collect()
        } else {
            let axis =
                |axis: &Attribute| if let Attribute::Axis(axis) = axis { Some(AxisRef::clone(axis)) } else { None };
            let axes = written.get("axes").and_then(Attribute::list).and_then(|axes| axes.iter().map(axis).collect());
            let (mesh, axes): (_, Vec<_>) = match (written.get("mesh"), axes) {
                (Some(Attribute::Mesh(mesh)), Some(axes)) => (&**mesh, axes),
                (Some(Attribute::String(name)), Some(axes)) => (self.symbols.mesh(name)?, axes),
                _ => bail!("the attribute `{name}` should be a table of ids, or axes of a mesh"),
            };
            groups_along(mesh, &axes)?
        };
        self.budget.spend(groups.iter().map(|group| 1 + group.len()).sum::<usize>() / 16)?;
        Ok(groups)
    }
}

/// The groups of devices that differ only in their positions along `axes`, in the order that those axes give them.
fn groups_along(mesh: &Mesh, axes: &[AxisRef]) -> Result<Vec<Vec<usize>>> {
    let count = mesh.axes.iter().fold(1usize, |count, axis| count.saturating_mul(axis.size));
    ensure!((1..=MAX_DEVICES).contains(&count), "a mesh should have from 1 to {MAX_DEVICES} devices");
    ensure!(mesh.axes.len().max(axes.len()) <= hlo_ir::limits::MAX_RANK, "a mesh has too many axes");
    // Each axis, or factor of one, is a digit of a device's position in the mesh: a size and a stride.
    let mut digits = Vec::new();
    for axis in axes {
        let Some(dim) = mesh.axes.iter().position(|known| known.name == axis.name) else {
            bail!("the mesh has no axis {:?}", axis.name);
        };
        let whole = mesh.axes[dim].size;
        let (major, size) = axis.sub_axis.map_or((1, whole), |factor| (factor.major_size, factor.size));
        let span = major.saturating_mul(size);
        ensure!(span > 0 && whole.is_multiple_of(span), "the axis {:?} has no factor ({major}){size}", axis.name);
        digits.push((size, whole / span * mesh.axes[dim + 1..].iter().map(|axis| axis.size).product::<usize>()));
    }
    let mut offsets = vec![0];
    for &(size, stride) in &digits {
        ensure!(offsets.len() * size <= count, "the axes of a group overlap");
        offsets = offsets.iter().flat_map(|offset| (0..size).map(move |step| offset + step * stride)).collect();
    }
    let listed: &[usize] = if let DeviceOrder::Listed(devices) = &mesh.devices { devices } else { &[] };
    let device = |position: usize| if listed.is_empty() { Some(position) } else { listed.get(position).copied() };
    let firsts = (0..count).filter(|first| digits.iter().all(|(size, stride)| first / stride % size == 0));
    let group = |first: usize| offsets.iter().map(|offset| device(first + offset)).collect();
    let groups = firsts.take(count / offsets.len()).map(group).collect::<Option<_>>();
    groups.ok_or_else(|| Error::invalid("the mesh lists too few devices"))
}
