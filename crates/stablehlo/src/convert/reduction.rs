//! Ops that apply a region to elements.

use hlo_ir::{BinaryOp, ComputationId, Dims, ElementType, Literal, Op, Scatter, Shape, ValueId, WindowDim};

use super::{Converter, Site, Values};
use crate::error::{Result, bail, ensure};
use crate::ir::{Attribute, Operation, Region, Type};

/// The lists that describe a window. All but `sizes` may be empty, which gives their defaults.
#[derive(Default)]
pub(super) struct Window<'a> {
    pub(super) sizes: Dims,
    pub(super) strides: Dims,
    pub(super) base_dilations: Dims,
    pub(super) window_dilations: Dims,
    /// The low and the high padding of each dimension.
    pub(super) padding: &'a [i64],
    pub(super) reversal: &'a [i64],
}

impl Window<'_> {
    pub(super) fn dimensions(&self) -> Result<Vec<WindowDim>> {
        let rank = self.sizes.len();
        let lengths = [self.strides.len(), self.base_dilations.len(), self.window_dilations.len(), self.reversal.len()];
        let fits =
            lengths.iter().all(|&length| length == 0 || length == rank) && [0, 2 * rank].contains(&self.padding.len());
        ensure!(fits, "the attributes of the window should each describe {rank} dimensions");
        let dimension = |dim: usize| WindowDim {
            size: self.sizes[dim],
            stride: *self.strides.get(dim).unwrap_or(&1),
            pad_low: *self.padding.get(2 * dim).unwrap_or(&0),
            pad_high: *self.padding.get(2 * dim + 1).unwrap_or(&0),
            base_dilation: *self.base_dilations.get(dim).unwrap_or(&1),
            window_dilation: *self.window_dilations.get(dim).unwrap_or(&1),
            reversed: self.reversal.get(dim).is_some_and(|&flag| flag != 0),
        };
        Ok((0..rank).map(dimension).collect())
    }
}

fn window(op: &Operation) -> Result<Vec<WindowDim>> {
    let window = Window {
        sizes: op.dims("window_dimensions")?,
        strides: op.dims("window_strides")?,
        base_dilations: op.dims("base_dilations")?,
        window_dilations: op.dims("window_dilations")?,
        padding: &op.integers("padding")?,
        reversal: &[],
    };
    window.dimensions()
}

fn scatter(op: &Operation, combiner: ComputationId) -> Result<Op> {
    Ok(Op::Scatter(Box::new(Scatter {
        update_window_dims: op.dims("update_window_dims")?,
        inserted_window_dims: op.dims("inserted_window_dims")?,
        scatter_dims_to_operand_dims: op.dims("scatter_dims_to_operand_dims")?,
        input_batching_dims: op.dims("input_batching_dims")?,
        scatter_indices_batching_dims: op.dims("scatter_indices_batching_dims")?,
        index_vector_dim: op.index_or_zero("index_vector_dim")?,
        indices_are_sorted: op.flag("indices_are_sorted")?,
        unique_indices: op.flag("unique_indices")?,
        combiner,
    })))
}

impl<'a> Converter<'a> {
    pub(super) fn reduction(&mut self, op: &'a Operation, site: &Site) -> Result<Values> {
        let first = match site.name {
            "select_and_scatter" => self.selector(op.region(0)?, site.result_element()?)?,
            _ => self.scalar_computation(site.name, op.region(0)?)?,
        };
        let second = op.regions.get(1).map(|region| self.scalar_computation(site.name, region)).transpose()?;
        self.apply_regions(site, first, second)
    }

    /// This is never inlined, so that its frame is not on the stack while the regions are converted.
    #[inline(never)]
    fn apply_regions(&mut self, site: &Site, first: ComputationId, second: Option<ComputationId>) -> Result<Values> {
        let (op, count) = (site.op, site.results.len());
        let mut operands = Values::from_slice(site.operands);
        // A combiner may work in a wider type than its inputs have. The results then have that type.
        let mut promote = |positions: &mut dyn Iterator<Item = usize>| {
            positions.zip(site.results.iter().cycle()).try_for_each(|(position, result)| {
                let Some(operand) = operands.get_mut(position) else { bail!("operand {position} is missing") };
                self.promote(*operand, op.operands[position], result).map(|promoted| *operand = promoted)
            })
        };
        let reduction = match (site.name, second) {
            ("reduce", _) => {
                promote(&mut (0..2 * count))?;
                Op::Reduce { dimensions: op.dims("dimensions")?, combiner: first }
            }
            ("reduce_window", _) => {
                promote(&mut (0..2 * count))?;
                Op::ReduceWindow { window: window(op)?, combiner: first }
            }
            ("scatter", _) => {
                promote(&mut (0..count).chain(count + 1..2 * count + 1))?;
                scatter(op, first)?
            }
            ("select_and_scatter", Some(scatter)) => {
                promote(&mut (0..3))?;
                Op::SelectAndScatter { window: window(op)?, select: first, scatter }
            }
            ("sort", _) => {
                let rank = operands.first().map_or(Ok(0), |&first| self.array(first).map(|array| array.rank()))? as i64;
                let dimension = op.optional("dimension", "an integer", Attribute::integer)?.unwrap_or(-1);
                ensure!((-rank..rank).contains(&dimension), "dimension {dimension} is out of range for rank {rank}");
                let dimension = dimension.rem_euclid(rank) as usize;
                Op::Sort { dimension, is_stable: op.flag("is_stable")?, comparator: first }
            }
            ("map", _) => Op::Map { to_apply: first },
            _ => bail!("region 1 is missing"),
        };
        let value = self.add(reduction, &operands)?;
        self.unpack(value, count)
    }

    pub(super) fn scalar_computation(&mut self, role: &str, region: &'a Region) -> Result<ComputationId> {
        let shapes = self.symbols.value_types[region.arguments.clone()].iter().map(Type::static_shape);
        self.computation(role, region, shapes.collect::<Result<_>>()?)
    }

    /// HLO's `select-and-scatter` has one type throughout. If the scattering region works in a wider type than the
    /// operand has, the operand is widened, and this computation narrows it back exactly before it selects.
    fn selector(&mut self, region: &'a Region, wide: ElementType) -> Result<ComputationId> {
        let parameters = self.builder.open(vec![Shape::array(wide, &[]); region.arguments.len()])?;
        let narrow = |(&parameter, slot): (_, usize)| {
            self.convert_to(parameter, self.symbols.value_types[slot].tensor()?.element.storage()?)
        };
        let arguments = parameters.iter().zip(region.arguments.clone()).map(narrow).collect::<Result<Values>>()?;
        let results = self.inline(region, &arguments)?;
        let closure = self.builder.close(&results)?;
        self.define_without_captures("select_and_scatter", closure)
    }

    /// A computation that adds two scalars.
    pub(super) fn adder(&mut self, element: ElementType) -> Result<ComputationId> {
        let parameters = self.builder.open(vec![Shape::array(element, &[]); 2])?;
        let sum = self.add(Op::Binary(BinaryOp::Add), &parameters)?;
        let closure = self.builder.close(&[sum])?;
        Ok(self.builder.define("add", closure)?)
    }

    pub(super) fn sum(&mut self, value: ValueId, dimensions: Dims) -> Result<ValueId> {
        let element = self.element(value)?;
        let zero = self.constant(Literal::from_f64(element.real_type(), 0.0))?;
        let (zero, combiner) = (self.convert_to(zero, element)?, self.adder(element)?);
        self.add(Op::Reduce { dimensions, combiner }, &[value, zero])
    }
}
