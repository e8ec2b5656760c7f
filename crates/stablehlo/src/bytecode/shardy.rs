//! The binary encodings of Shardy's attributes.

use hlo_ir::sharding::{AxisRef, AxisSharding, DimSharding, Mesh, MeshRef, Reduction, ShardySharding};

use super::Reader;
use super::dialects::{axis, mesh_axis};
use super::stream::{Stream, entry};
use crate::error::{Result, bail};
use crate::ir::Attribute;

const DIMENSION: u64 = 5;
/// The three codes of a sharding. Each adds a field to the one before.
const SHARDING: u64 = 6;
const SHARDING_WITH_UNREDUCED_AXES: u64 = 15;
const SHARDING_WITH_REDUCTION: u64 = 17;

impl Reader<'_> {
    pub(super) fn shardy_attribute(&mut self, code: u64, data: &mut Stream) -> Result<Option<Attribute>> {
        Ok(Some(match code {
            // The names of manual axes.
            0 => Attribute::List(self.attribute_list(data)?.into()),
            1 => mesh_axis(self.string(data)?, data)?,
            2 => Attribute::mesh(&self.attribute_list(data)?, Some(&self.integer_list(data)?))?,
            3 => self.sub_axis(data)?,
            4 => axis(self.name(data.index()?)?, self.optional_attribute(data)?)?,
            SHARDING | SHARDING_WITH_UNREDUCED_AXES | SHARDING_WITH_REDUCTION => {
                Attribute::Shardings([self.sharding(code, data)?].into())
            }
            // A sharding for each value.
            7 | 16 => {
                let each = data.list(|data| match self.attribute(data)? {
                    Attribute::Shardings(shardings) if shardings.len() == 1 => Ok(shardings[0].clone()),
                    _ => bail!("expected a sharding"),
                });
                Attribute::Shardings(each?.into())
            }
            // The factors of a dimension, and those of each dimension of an array.
            8 => {
                let factors = data.list(|data| data.signed().map(factor_name))?;
                self.rule_text(factors.concat())?
            }
            9 => {
                let dimensions = self.rule_parts(data)?;
                self.rule_text(format!("[{dimensions}]"))?
            }
            10 => self.sharding_rule(data)?,
            _ => return Ok(None),
        }))
    }

    fn sharding_rule(&mut self, data: &mut Stream) -> Result<Attribute> {
        let sizes = data.list(Stream::signed)?.into_iter().zip(0..);
        let sizes: Vec<_> = sizes.map(|(size, factor)| format!("{}={size}", factor_name(factor))).collect();
        let mut text = format!("<({})->({}) {{{}}}", self.rule_parts(data)?, self.rule_parts(data)?, sizes.join(", "));
        for kind in ["reduction", "need_replication", "permutation", "blocked_propagation"] {
            let factors = data.list(|data| data.signed().map(factor_name))?;
            if !factors.is_empty() {
                text += &format!(" {kind}={{{}}}", factors.join(", "));
            }
        }
        self.rule_text(text + if data.byte()? != 0 { ", custom>" } else { ">" })
    }

    fn rule_parts(&mut self, data: &mut Stream) -> Result<String> {
        let parts = data.list(|data| match self.attribute(data)? {
            Attribute::ShardingRule(text) => Ok(text.to_string()),
            _ => bail!("expected a part of a sharding rule"),
        });
        Ok(parts?.join(", "))
    }

    fn rule_text(&mut self, text: String) -> Result<Attribute> {
        self.charge(text.len()).map(|()| Attribute::ShardingRule(text.as_str().into()))
    }

    fn sharding(&mut self, code: u64, data: &mut Stream) -> Result<ShardySharding> {
        let mesh = match self.attribute(data)? {
            Attribute::String(name) => MeshRef::Symbol(name.to_string()),
            Attribute::Mesh(mesh) => MeshRef::Inline(Mesh::clone(&mesh)),
            _ => bail!("expected a mesh or its name"),
        };
        let dimensions = data.list(|data| self.dimension(data))?;
        let mut axes = AxisSharding { dimensions, replicated: self.axes(data)?, ..AxisSharding::default() };
        if code >= SHARDING_WITH_UNREDUCED_AXES {
            axes.unreduced = self.axes(data)?;
        }
        if code >= SHARDING_WITH_REDUCTION {
            axes.reduction = *entry(&[Reduction::Sum, Reduction::Max, Reduction::Min], data.size()?, "reduction")?;
        }
        Ok(ShardySharding { mesh, axes })
    }

    /// The sharding of a dimension occurs only inside that of an array, so it is decoded there and not kept.
    fn dimension(&mut self, stream: &mut Stream) -> Result<DimSharding> {
        let mut data = entry(&self.attributes, stream.index()?, "attribute")?.data;
        if data.varint()? != DIMENSION {
            bail!("expected the sharding of a dimension");
        }
        self.charge(1)?;
        let (axes, is_closed, (priority, has_priority)) = (self.axes(&mut data)?, data.byte()? != 0, data.flagged()?);
        Ok(DimSharding { axes, is_open: !is_closed, priority: has_priority.then_some(priority as u64) })
    }

    fn axes(&mut self, data: &mut Stream) -> Result<Vec<AxisRef>> {
        data.list(|data| match self.attribute(data)? {
            Attribute::Axis(axis) => Ok(AxisRef::clone(&axis)),
            _ => bail!("expected an axis"),
        })
    }
}

/// Shardy calls the factors `i` to `z`, and then `z_1` and so on.
fn factor_name(number: i64) -> String {
    match number {
        0..18 => char::from(b'i' + number as u8).to_string(),
        _ => format!("z_{}", number.wrapping_sub(17)),
    }
}
