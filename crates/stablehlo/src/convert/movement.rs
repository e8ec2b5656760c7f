//! Constants, and ops that move elements without computing on them. Each dynamic op is next to its static twin.

use hlo_ir::{Dims, ElementType, Gather, Literal, Op, PadDim, SliceDim, ValueId};

use super::{Converter, Site};
use crate::error::{Error, Result, bail, ensure};
use crate::ir::{Attribute, Elements, Operation};

impl Converter<'_> {
    pub(super) fn movement(&mut self, site: &Site) -> Result<Option<ValueId>> {
        let Site { op, operands, .. } = *site;
        Ok(Some(match site.name {
            "constant" => self.constant_op(op)?,
            "iota" | "dynamic_iota" => {
                let dims = self.result_dims(site, operands)?;
                self.add_shaped(
                    Op::Iota { dimension: op.index("iota_dimension")? },
                    &[],
                    site.result_element()?,
                    &dims,
                )?
            }
            "reshape" | "dynamic_reshape" | "broadcast_in_dim" | "dynamic_broadcast_in_dim" => {
                let Some((&operand, shape)) = operands.split_first() else { bail!("the operand is missing") };
                let dims = self.result_dims(site, shape)?;
                match site.name.ends_with("reshape") {
                    true => self.reshape(operand, &dims)?,
                    false => self.broadcast(operand, op.dims("broadcast_dimensions")?, &dims)?,
                }
            }
            "broadcast" => {
                let ([operand], leading) = (site.operands()?, op.dims("broadcast_sizes")?);
                let dims = [&leading[..], &self.dims(operand)?].concat();
                self.broadcast(operand, (leading.len()..dims.len()).collect(), &dims)?
            }
            "transpose" => self.add(Op::Transpose { permutation: op.dims("permutation")? }, operands)?,
            "reverse" => {
                // No check of the result's type would notice a misspelled name.
                let dimensions = op.required("dimensions", "a short list of integers from 0", Attribute::dims)?;
                self.add(Op::Reverse { dimensions }, operands)?
            }
            "concatenate" => self.add(Op::Concatenate { dimension: op.index("dimension")? }, operands)?,
            "slice" => {
                let ranges = [op.dims("start_indices")?, op.dims("limit_indices")?, op.dims("strides")?];
                self.slice(site.operands::<1>()?[0], ranges)?
            }
            "real_dynamic_slice" => self.real_dynamic_slice(site)?,
            "dynamic_slice" => {
                self.add_shaped(Op::DynamicSlice, operands, site.result_element()?, &op.dims("slice_sizes")?)?
            }
            "dynamic_update_slice" => self.add(Op::DynamicUpdateSlice, operands)?,
            "pad" => {
                let (low, high) = (op.integers("edge_padding_low")?, op.integers("edge_padding_high")?);
                self.pad(site.operands()?, &low, &high, &op.dims("interior_padding")?)?
            }
            "dynamic_pad" => {
                let [operand, value, low, high, interior] = site.operands()?;
                let (low, high) = (self.known_integers(low, "the padding")?, self.known_integers(high, "the padding")?);
                self.pad([operand, value], &low, &high, &self.known_dims(interior, "the interior padding")?)?
            }
            "gather" => self.gather(op, site.operands()?, op.dims("slice_sizes")?)?,
            "dynamic_gather" => {
                let [operand, indices, sizes] = site.operands()?;
                self.gather(op, [operand, indices], self.known_dims(sizes, "the sizes of the slices")?)?
            }
            "torch_index_select" => self.index_select(site)?,
            "get_dimension_size" => {
                let size = self.dimension_size(site.operands::<1>()?[0], op.index("dimension")?)?;
                ensure!(i32::try_from(size).is_ok(), "the size {size} does not fit in 32 bits");
                self.constant(Literal::scalar_from_bits(ElementType::S32, size as u64))?
            }
            "set_dimension_size" => {
                let ([operand, size], dimension) = (site.operands()?, op.index("dimension")?);
                self.dimension_size(operand, dimension)?;
                let [size] = self.known_dims(size, "the size")?[..] else { bail!("the size should be a scalar") };
                self.slice_along(operand, dimension, 0..size)?
            }
            _ => return Ok(None),
        }))
    }

    /// The dimensions of a result: those of its type, or for a dynamic op the contents of `shape`, its last operand.
    fn result_dims(&self, site: &Site, shape: &[ValueId]) -> Result<Dims> {
        match (site.name.starts_with("dynamic_"), shape) {
            (false, []) => site.result_dims(),
            (true, &[shape]) => self.known_dims(shape, "the shape").or_else(|error| site.result_dims().or(Err(error))),
            _ => bail!("there cannot be {} operands", site.operands.len()),
        }
    }

    fn dimension_size(&self, value: ValueId, dimension: usize) -> Result<usize> {
        let array = self.array(value)?;
        let size = array.dims().get(dimension).copied();
        size.ok_or_else(|| Error::invalid(format_args!("{array} has no dimension {dimension}")))
    }

    pub(super) fn constant_op(&mut self, op: &Operation) -> Result<ValueId> {
        let resource;
        let elements = match op.required("value", "an array", Some)? {
            Attribute::Elements(elements) => elements,
            Attribute::Resource(tensor, name) => {
                let Some(data) = self.symbols.resources.get(name) else { bail!("the file has no data for `{name}`") };
                // Narrow elements are checked one by one, each time that the resource is used.
                self.budget.spend(if tensor.element.bits() < 8 { data.len() / 1024 } else { 0 })?;
                resource = Elements::from_raw(tensor, data.clone())?;
                &resource
            }
            Attribute::Opaque(description) => return Err(Error::unsupported(description)),
            _ => bail!("the attribute `value` should be an array"),
        };
        let value = self.constant(elements.literal.clone())?;
        if *elements.literal.shape() == elements.shape {
            return Ok(value);
        }
        self.broadcast(value, Dims::new(), elements.shape.dims())
    }

    /// StableHLO lets a dimension of size 1 grow, and HLO does not, so such dimensions are reshaped away first.
    pub(super) fn broadcast(&mut self, mut value: ValueId, mut dimensions: Dims, dims: &[usize]) -> Result<ValueId> {
        let (sizes, element) = (self.dims(value)?, self.element(value)?);
        if *sizes == *dims && dimensions.iter().copied().eq(0..dims.len()) {
            return Ok(value);
        }
        let grows =
            |&(&size, &dimension): &(&usize, &usize)| size == 1 && dims.get(dimension).is_some_and(|&to| to != 1);
        if sizes.len() == dimensions.len() && sizes.iter().zip(&dimensions).any(|pair| grows(&pair)) {
            let kept: Dims;
            (kept, dimensions) =
                sizes.iter().zip(&dimensions).filter(|pair| !grows(pair)).map(|(a, b)| (*a, *b)).unzip();
            value = self.reshape(value, &kept)?;
        }
        self.add_shaped(Op::Broadcast { dimensions }, &[value], element, dims)
    }

    fn slice(&mut self, value: ValueId, [starts, limits, strides]: [Dims; 3]) -> Result<ValueId> {
        ensure!(starts.len() == limits.len() && starts.len() == strides.len(), "the lists of indices differ in length");
        let range = |dim: usize| SliceDim { start: starts[dim], limit: limits[dim], stride: strides[dim] };
        self.add(Op::Slice((0..starts.len()).map(range).collect()), &[value])
    }

    fn slice_along(&mut self, value: ValueId, dimension: usize, range: std::ops::Range<usize>) -> Result<ValueId> {
        let mut limits = self.dims(value)?;
        let (mut starts, strides) = (Dims::from_elem(0, limits.len()), Dims::from_elem(1, limits.len()));
        (starts[dimension], limits[dimension]) = (range.start, range.end);
        self.slice(value, [starts, limits, strides])
    }

    /// The elements at `position` along the last dimension, without that dimension.
    pub(super) fn column(&mut self, value: ValueId, position: usize) -> Result<ValueId> {
        let mut dims = self.dims(value)?;
        ensure!(dims.pop().is_some(), "an operand should not be a scalar");
        let column = self.slice_along(value, dims.len(), position..position + 1)?;
        self.reshape(column, &dims)
    }

    fn real_dynamic_slice(&mut self, site: &Site) -> Result<ValueId> {
        let [operand, starts, limits, strides] = site.operands()?;
        let strides = self.known_dims(strides, "the strides")?;
        if self.known(starts).is_some() && self.known(limits).is_some() {
            let ranges = [self.known_dims(starts, "the starts")?, self.known_dims(limits, "the limits")?, strides];
            return self.slice(operand, ranges);
        }
        // JAX writes a `dynamic_slice` of symbolic sizes as one whose limits are its starts plus those sizes.
        let extents = match self.expressions.difference(limits, starts) {
            Some(extents) => self.known_dims(extents, "the sizes")?,
            None => {
                let dims = site.result_dims().map_err(|_| Error::unsupported("a slice whose size depends on data"))?;
                let extent = |(&size, &stride): (&usize, &usize)| {
                    size.saturating_sub(1).saturating_mul(stride).saturating_add(size.min(1))
                };
                dims.iter().zip(&strides).map(extent).collect()
            }
        };
        let mut operands = vec![operand];
        for dim in 0..extents.len() {
            operands.push(self.column(starts, dim)?);
        }
        let window = self.add_shaped(Op::DynamicSlice, &operands, self.element(operand)?, &extents)?;
        self.slice(window, [Dims::from_elem(0, extents.len()), extents, strides])
    }

    fn pad(&mut self, operands: [ValueId; 2], low: &[i64], high: &[i64], interior: &[usize]) -> Result<ValueId> {
        ensure!(low.len() == high.len() && low.len() == interior.len(), "the lists of padding differ in length");
        let padding = |dim: usize| PadDim { low: low[dim], high: high[dim], interior: interior[dim] };
        self.add(Op::Pad((0..low.len()).map(padding).collect()), &operands)
    }

    fn gather(&mut self, op: &Operation, operands: [ValueId; 2], slice_sizes: Dims) -> Result<ValueId> {
        let gather = Gather {
            offset_dims: op.dims("offset_dims")?,
            collapsed_slice_dims: op.dims("collapsed_slice_dims")?,
            start_index_map: op.dims("start_index_map")?,
            operand_batching_dims: op.dims("operand_batching_dims")?,
            start_indices_batching_dims: op.dims("start_indices_batching_dims")?,
            index_vector_dim: op.index_or_zero("index_vector_dim")?,
            slice_sizes,
            indices_are_sorted: op.flag("indices_are_sorted")?,
        };
        self.add(Op::Gather(Box::new(gather)), &operands)
    }

    /// Replaces one dimension of the operand with those of the indices, which share its leading `batch_dims`.
    fn index_select(&mut self, site: &Site) -> Result<ValueId> {
        let ([operand, indices], dim, batch) = (site.operands()?, site.op.index("dim")?, site.op.index("batch_dims")?);
        let (mut slice_sizes, index_rank) = (self.dims(operand)?, self.array(indices)?.rank());
        let rank = slice_sizes.len();
        ensure!(batch <= dim && dim < rank && batch <= index_rank, "`dim` or `batch_dims` is out of range");
        (0..batch).chain([dim]).for_each(|dim| slice_sizes[dim] = slice_sizes[dim].min(1));
        let gather = Gather {
            offset_dims: (batch..dim).chain((dim..rank - 1).map(|after| after + index_rank - batch)).collect(),
            collapsed_slice_dims: Dims::from_elem(dim, 1),
            start_index_map: Dims::from_elem(dim, 1),
            operand_batching_dims: (0..batch).collect(),
            start_indices_batching_dims: (0..batch).collect(),
            index_vector_dim: index_rank,
            slice_sizes,
            indices_are_sorted: false,
        };
        self.add(Op::Gather(Box::new(gather)), &[operand, indices])
    }
}
