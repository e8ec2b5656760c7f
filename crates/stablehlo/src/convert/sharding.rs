//! Shardy's ops, and the shardings and frontend attributes that any op or argument may carry.

use std::fmt::Write;

use hlo_ir::sharding::{self, AxisRef, DeviceOrder, MeshRef, Placement, Reduction, Sharding, ShardySharding};
use hlo_ir::{CustomCall, Op, Shape, ValueId};
use smallvec::smallvec;

use super::{Converter, Site, Values};
use crate::error::{Error, Result, bail, ensure};
use crate::ir::{Attribute, Operation, Quoted};

/// The frontend attribute in which HLO's text and protos hold Shardy's shardings.
const SHARDY_KEY: &str = "xla.sdy.sharding";

/// What an op or an argument says about its values, besides how they are computed.
#[derive(Default)]
struct Notes<'a> {
    shardy: &'a [ShardySharding],
    xla: Option<Sharding>,
    frontend: Vec<(String, String)>,
}

impl<'a> Notes<'a> {
    fn read(attribute: impl Fn(&str) -> Option<&'a Attribute>) -> Result<Option<Self>> {
        let mut notes = Notes { shardy: shardings(attribute("sdy.sharding"))?, ..Notes::default() };
        notes.xla = match attribute("mhlo.sharding").map(Attribute::string) {
            Some(Some(text)) if text.starts_with('{') => {
                let malformed =
                    |error: hlo_ir::ParseError| Error::invalid(format_args!("`mhlo.sharding`: {}", error.kind()));
                Some(sharding::parse_xla(text).map_err(malformed)?)
            }
            // This is the proto of a replicated sharding, in which every field has its default.
            Some(Some(text)) if text.is_empty() => None,
            Some(_) => return Err(Error::unsupported("an `mhlo.sharding` that is a binary proto")),
            None => None,
        };
        if let Some(Attribute::Dictionary(entries)) = attribute("mhlo.frontend_attributes") {
            let text = |value: &Attribute| value.string().map_or_else(|| value.to_string(), |text| text.to_string());
            notes.frontend = entries.iter().map(|(key, value)| (key.to_string(), text(value))).collect();
        }
        if let Some(rule @ Attribute::ShardingRule(_)) = attribute("sdy.sharding_rule") {
            notes.frontend.push(("xla.sdy.sharding_rule".to_owned(), rule.to_string()));
        }
        Ok((!notes.shardy.is_empty() || notes.xla.is_some() || !notes.frontend.is_empty()).then_some(notes))
    }

    /// What applies to one of `count` results.
    fn of_result(&self, position: usize, count: usize) -> Self {
        let xla = match self.xla.as_ref().map(|sharding| &sharding.placement) {
            Some(Placement::Tuple(elements)) if count > 1 => elements.get(position).cloned(),
            _ => self.xla.clone(),
        };
        let shardy = self.shardy.get(position..=position).unwrap_or_default();
        Self { shardy, xla, frontend: if position == 0 { self.frontend.clone() } else { Vec::new() } }
    }
}

fn shardings(attribute: Option<&Attribute>) -> Result<&[ShardySharding]> {
    match attribute {
        None => Ok(&[]),
        Some(Attribute::Shardings(shardings)) => Ok(shardings),
        Some(other) => bail!("expected a sharding, found {other}"),
    }
}

impl<'a> Converter<'a> {
    pub(super) fn shardy(&mut self, op: &'a Operation, site: &Site) -> Result<Values> {
        match site.name {
            "constant" => Ok(smallvec![self.constant_op(op)?]),
            "manual_computation" | "named_computation" => self.sharded_region(op, site),
            "sharding_group" => self.sharding_group(site),
            // These only steer the propagation of shardings.
            "propagation_barrier" | "func_data_flow_edge" => Ok(site.operands.into()),
            // A Shardy collective, too, leaves the whole array as it is, and changes only which device holds what.
            "sharding_constraint"
            | "reshard"
            | "data_flow_edge"
            | "all_gather"
            | "all_reduce"
            | "all_slice"
            | "all_to_all"
            | "collective_permute"
            | "reduce_scatter"
            | "sharded_to_unreduced"
            | "replicated_to_unreduced" => {
                let ([operand], shardy) =
                    (site.operands()?, shardings(op.get("sharding").or_else(|| op.get("out_sharding")))?);
                // Under an explicit mesh, JAX constrains even the sizes, which have to stay known.
                if site.name == "sharding_constraint" && self.known(operand).is_some() {
                    return Ok(smallvec![operand]);
                }
                Ok(smallvec![self.request("Sharding", operand, None, Notes { shardy, ..Notes::default() })?])
            }
            _ => site.unknown(),
        }
    }

    fn sharding_group(&mut self, site: &Site) -> Result<Values> {
        let ([operand], id) = (site.operands()?, site.op.index("group_id")?);
        if super::config(&self.symbols.module, "")?.num_partitions > 1 {
            let frontend = vec![("xla.sdy.sharding_group_id".to_owned(), format!("{id} : i64"))];
            self.request("xla.sdy.ShardingGroup", operand, None, Notes { frontend, ..Notes::default() })?;
        }
        Ok(Values::new())
    }

    /// Inlines the body between the custom calls that mark its borders in HLO.
    fn sharded_region(&mut self, op: &'a Operation, site: &Site) -> Result<Values> {
        let (body, is_manual) = (op.region(0)?, site.name == "manual_computation");
        let arguments = self.cross_border(site, "in_shardings", site.operands, body.arguments.clone(), is_manual)?;
        let results = self.inline(body, &arguments)?;
        self.cross_border(site, "out_shardings", &results, op.results.clone(), is_manual)
    }

    #[inline(never)]
    fn cross_border(
        &mut self,
        site: &Site,
        name: &str,
        values: &[ValueId],
        beyond: std::ops::Range<usize>,
        is_manual: bool,
    ) -> Result<Values> {
        let target = match (is_manual, name) {
            (false, _) => "Sharding",
            (true, "in_shardings") => "xla.sdy.GlobalToLocalShape",
            (true, _) => "xla.sdy.LocalToGlobalShape",
        };
        ensure!(values.len() == beyond.len(), "{} values cross into {} others", values.len(), beyond.len());
        let all = shardings(site.op.get(name))?;
        let axes: Vec<_> = site.op.list("manual_axes")?.iter().map(Attribute::to_string).collect();
        let manual_axes = format!("#sdy<manual_axes{{{}}}>", axes.join(", "));
        let mut crossed = Values::new();
        for (position, (&value, slot)) in values.iter().zip(beyond).enumerate() {
            let shardy = all.get(position..=position).unwrap_or_default();
            let is_split = shardy.iter().any(|sharding| self.splits(sharding));
            let shape = match &self.symbols.value_types[slot] {
                _ if !is_manual || !is_split => None,
                written if let Ok(shape) = written.static_shape() => Some(shape),
                _ => Some(self.resized(value, &shardy[0], name == "in_shardings", site)?),
            };
            let frontend =
                is_manual.then(|| ("xla.sdy.manual_axes".to_owned(), manual_axes.clone())).into_iter().collect();
            // A size is the same on every device, and has to stay known.
            let is_plain = (self.known(value).is_some() && shape.is_none()) || (shardy.is_empty() && !is_manual);
            crossed.push(if is_plain {
                value
            } else {
                self.request(target, value, shape, Notes { shardy, xla: None, frontend })?
            });
        }
        Ok(crossed)
    }

    /// The shape of `value` on the other side of a border, where its type leaves sizes open.
    fn resized(&self, value: ValueId, sharding: &ShardySharding, is_entry: bool, site: &Site) -> Result<Shape> {
        let mesh = match &sharding.mesh {
            MeshRef::Inline(mesh) => mesh,
            MeshRef::Symbol(name) => self.symbols.mesh(name)?,
        };
        let manual: Vec<_> = site.op.list("manual_axes")?.iter().filter_map(Attribute::string).collect();
        let mut dims = self.dims(value)?;
        for (size, dimension) in dims.iter_mut().zip(&sharding.axes.dimensions) {
            let is_used = |name| manual.contains(&name) && dimension.axes.iter().any(|axis| axis.name == *name);
            for count in mesh.axes.iter().filter(|axis| is_used(&axis.name)).map(|axis| axis.size.max(1)) {
                ensure!(!is_entry || size.is_multiple_of(count), "{count} devices cannot share a dimension of {size}");
                *size = if is_entry { *size / count } else { size.saturating_mul(count) };
            }
        }
        Ok(Shape::array(self.element(value)?, &dims))
    }

    /// Whether some dimension is split along an axis that has more than one device.
    fn splits(&self, sharding: &ShardySharding) -> bool {
        let mesh = match &sharding.mesh {
            MeshRef::Inline(mesh) => Some(mesh),
            MeshRef::Symbol(name) => self.symbols.mesh(name).ok(),
        };
        let long_axes =
            mesh.iter().flat_map(|mesh| &mesh.axes).filter(|axis| axis.size > 1).take(hlo_ir::limits::MAX_RANK);
        let mut used = sharding.axes.dimensions.iter().flat_map(|dimension| &dimension.axes);
        used.any(|used| long_axes.clone().any(|axis| axis.name == used.name))
    }

    /// Adds a custom call that asks the partitioner for a sharding, and that on one device is a copy.
    fn request(&mut self, target: &str, value: ValueId, shape: Option<Shape>, notes: Notes) -> Result<ValueId> {
        let call = CustomCall { target: target.to_owned(), api_version: 1, ..CustomCall::default() };
        let shape = shape.unwrap_or(self.shape(value)?.without_layout());
        let requested = self.add_declared(Op::CustomCall(Box::new(call)), &[value], Some(shape))?;
        self.attach(requested, notes).map(|()| requested)
    }

    pub(super) fn annotate_call(&mut self, op: &Operation, call: ValueId) -> Result<()> {
        Notes::read(|name| op.get(name))?.map_or(Ok(()), |notes| self.attach(call, notes))
    }

    #[inline(never)]
    pub(super) fn annotate_results(&mut self, site: &Site, results: &mut [ValueId]) -> Result<()> {
        let Some(notes) = Notes::read(|name| site.op.get(name))? else { return Ok(()) };
        let count = results.len();
        for (position, result) in results.iter_mut().enumerate() {
            // An op that changes nothing has no instruction of its own.
            if site.operands.first() == Some(result) && self.known(*result).is_none() {
                *result = self.add(Op::Copy, &[*result])?;
            }
            self.attach(*result, notes.of_result(position, count))?;
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn annotate_arguments(&mut self, function: &Operation, parameters: &[ValueId]) -> Result<()> {
        for (position, &parameter) in parameters.iter().enumerate() {
            if let Some(notes) = Notes::read(|name| function.of_port("arg_attrs", position, name))? {
                self.attach(parameter, notes)?;
            }
        }
        Ok(())
    }

    /// A result's sharding goes on a copy, since the value itself may have another.
    #[inline(never)]
    pub(super) fn annotate_returned(&mut self, function: &Operation, results: &mut [ValueId]) -> Result<()> {
        for (position, result) in results.iter_mut().enumerate() {
            if let Some(notes) = Notes::read(|name| function.of_port("res_attrs", position, name))? {
                *result = self.add(Op::Copy, &[*result])?;
                self.attach(*result, notes)?;
            }
        }
        Ok(())
    }

    fn attach(&mut self, value: ValueId, Notes { shardy, xla, mut frontend }: Notes) -> Result<()> {
        // An HLO module has no place for meshes, so each sharding gets its own.
        let mut shardy = shardy.to_vec();
        for sharding in &mut shardy {
            if let MeshRef::Symbol(name) = &sharding.mesh {
                sharding.mesh = MeshRef::Inline(self.symbols.mesh(name)?.clone());
            }
            let text_bytes = spell(sharding).len();
            self.budget.spend(text_bytes / 256)?;
        }
        if !shardy.is_empty() {
            let spelled: Vec<_> = shardy.iter().map(spell).collect();
            frontend.retain(|(key, _)| key != SHARDY_KEY);
            frontend.push((SHARDY_KEY.to_owned(), format!("#sdy.sharding_per_value<[{}]>", spelled.join(", "))));
        }
        // The typed shardings are the meaning of the attribute, whichever way it came.
        if let Some((_, text)) = frontend.iter().find(|(key, _)| key == SHARDY_KEY) {
            let malformed =
                |error: hlo_ir::ParseError| Error::invalid(format_args!("a sharding is malformed: {}", error.kind()));
            shardy = sharding::parse_shardy(&text.replace("\\\"", "\"")).map_err(malformed)?;
        }
        if let Some(annotations) = self.builder.annotations_mut(value) {
            annotations.sharding = xla.map(Box::new).or(annotations.sharding.take());
            if !frontend.is_empty() {
                (annotations.shardy_shardings, annotations.frontend_attributes) = (shardy, frontend);
            }
        }
        Ok(())
    }
}

fn joined(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

fn spell_axis(axis: &AxisRef) -> String {
    let factor = axis.sub_axis.map(|factor| format!(":({}){}", factor.major_size, factor.size));
    format!("{}{}", Quoted(&axis.name), factor.unwrap_or_default())
}

/// Writes a sharding in MLIR's syntax, without the name of the attribute.
fn spell(ShardySharding { mesh, axes }: &ShardySharding) -> String {
    let mut text = match mesh {
        MeshRef::Symbol(name) => format!("<@{}", Quoted(name)),
        MeshRef::Inline(mesh) => {
            let sizes = joined(mesh.axes.iter().map(|axis| format!("{}={}", Quoted(&axis.name), axis.size)));
            match &mesh.devices {
                DeviceOrder::Listed(ids) if !ids.is_empty() => format!("<mesh<[{sizes}], device_ids={ids:?}>"),
                _ => format!("<mesh<[{sizes}]>"),
            }
        }
    };
    let dimensions = axes.dimensions.iter().map(|dimension| {
        let names = joined(dimension.axes.iter().map(spell_axis).chain(dimension.is_open.then(|| "?".to_owned())));
        format!("{{{names}}}{}", dimension.priority.map(|priority| format!("p{priority}")).unwrap_or_default())
    });
    let _ = write!(text, ", [{}]", joined(dimensions));
    let unreduced = match axes.reduction {
        Reduction::Sum => "unreduced=",
        Reduction::Max => "unreduced=max",
        Reduction::Min => "unreduced=min",
    };
    for (key, set) in [("replicated=", &axes.replicated), (unreduced, &axes.unreduced)] {
        if !set.is_empty() {
            let _ = write!(text, ", {key}{{{}}}", joined(set.iter().map(spell_axis)));
        }
    }
    text + ">"
}
