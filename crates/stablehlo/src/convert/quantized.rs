//! Quantized types. A quantized value is an array of its storage type, and the program's types say what it stands for.
//!
//! As StableHLO specifies, an op that computes on such values dequantizes its operands, works on floats, and quantizes
//! its results.

use hlo_ir::{ArrayShape, BinaryOp, Dims, ElementType, Literal, UnaryOp, ValueId};

use super::{Converter, Site, Values};
use crate::error::{Result, ensure};
use crate::ir::{Element, Operation, Quantization, TensorType, Type, Value};

impl<'a> Converter<'a> {
    pub(super) fn computes_on_quantized(&self, site: &Site) -> bool {
        let operands = site.op.operands.iter().map(|&operand| &self.symbols.value_types[operand]);
        let mut quantizations = operands.chain(site.results).filter_map(Type::quantization);
        let Some(first) = quantizations.next() else { return false };
        match site.name {
            // These hand on what is stored. An op with a region leaves the arithmetic to the ops inside it.
            _ if !site.op.regions.is_empty() => false,
            "constant"
            | "bitcast_convert"
            | "tuple"
            | "get_tuple_element"
            | "optimization_barrier"
            | "custom_call"
            | "composite"
            | "async_done"
            | "infeed"
            | "outfeed"
            | "get_dimension_size"
            | "set_dimension_size"
            | "reshape"
            | "dynamic_reshape"
            | "transpose"
            | "reverse"
            | "broadcast"
            | "broadcast_in_dim"
            | "dynamic_broadcast_in_dim"
            | "slice"
            | "dynamic_slice"
            | "real_dynamic_slice"
            | "gather"
            | "dynamic_gather"
            | "all_gather"
            | "all_to_all"
            | "collective_permute"
            | "collective_broadcast" => false,
            "concatenate" | "pad" | "dynamic_pad" | "dynamic_update_slice" | "select" => {
                quantizations.any(|other| other != first)
            }
            _ => true,
        }
    }

    #[inline(never)]
    pub(super) fn quantized(&mut self, op: &'a Operation, site: &Site) -> Result<Values> {
        let mut operands = Values::from_slice(site.operands);
        for (operand, &source) in operands.iter_mut().zip(&op.operands) {
            *operand = self.dequantize(*operand, self.symbols.value_types[source].quantization())?;
        }
        let expressed = |result: &Type| match result.quantization() {
            Some(quantization) => Ok(Type::Tensor(TensorType::new(
                result.tensor()?.sizes.clone(),
                Element::Plain(quantization.expressed),
            )?)),
            None => Ok(result.clone()),
        };
        let results = site.results.iter().map(expressed).collect::<Result<Vec<_>>>()?;
        let name = if site.name.starts_with("uniform_") { "convert" } else { site.name };
        let mut values = self.stablehlo(op, &Site { op, name, operands: &operands, results: &results })?;
        for (value, result) in values.iter_mut().zip(site.results) {
            *value = self.quantize(*value, result.quantization())?;
        }
        Ok(values)
    }

    /// Gives `value`, which was converted from `source`, the element type of `to`.
    pub(super) fn promote(&mut self, value: ValueId, source: Value, to: &Type) -> Result<ValueId> {
        let (from, to_element) = (&self.symbols.value_types[source], &to.tensor()?.element);
        if from.tensor()?.element == *to_element {
            return Ok(value);
        }
        let value = self.dequantize(value, from.quantization())?;
        match to.quantization() {
            Some(_) => self.quantize(value, to.quantization()),
            None => self.convert_to(value, to_element.storage()?),
        }
    }

    fn dequantize(&mut self, value: ValueId, quantization: Option<&Quantization>) -> Result<ValueId> {
        let Some(quantization) = quantization else { return Ok(value) };
        // The difference of two stored values needs more bits than either has.
        let wide = if quantization.storage.bits() < 32 { ElementType::S32 } else { ElementType::S64 };
        let (scales, zero_points) = self.parameters(value, quantization, wide)?;
        self.formula([value, scales, zero_points], |[stored, scale, zero_point]| {
            (stored.convert(wide) - zero_point).convert(quantization.expressed) * scale
        })
    }

    fn quantize(&mut self, value: ValueId, quantization: Option<&Quantization>) -> Result<ValueId> {
        let Some(quantization @ &Quantization { storage, expressed, range, .. }) = quantization else {
            return Ok(value);
        };
        let (scales, zero_points) = self.parameters(value, quantization, expressed)?;
        self.formula([value, scales, zero_points], |[value, scale, zero_point]| {
            let scaled = value.convert(expressed) / scale + zero_point;
            let clamped = scaled.combine(BinaryOp::Maximum, range.0 as f64).combine(BinaryOp::Minimum, range.1 as f64);
            clamped.apply(UnaryOp::RoundNearestEven).convert(storage)
        })
    }

    /// The scale and the zero point of each element of `value`, the latter in the type `zero_type`.
    fn parameters(
        &mut self,
        value: ValueId,
        quantization: &Quantization,
        zero_type: ElementType,
    ) -> Result<(ValueId, ValueId)> {
        let (dims, count) = (self.dims(value)?, quantization.scales.len());
        let expected = quantization.axis.map_or(Some(1), |axis| dims.get(axis).copied());
        ensure!(expected == Some(count), "{count} scales do not fit an array of the sizes {dims:?}");
        self.budget.spend(count / 256)?;
        let dimensions: Dims = quantization.axis.into_iter().collect();
        let mut spread = |element: ElementType, numbers: &mut dyn Iterator<Item = f64>| {
            let bytes = |number| element.bits_from_f64(number).to_le_bytes().into_iter().take(element.size_bytes());
            let shape = ArrayShape::new(element, &[count][..dimensions.len()]);
            let literal = Literal::from_bytes(&shape, numbers.flat_map(bytes).collect::<Vec<_>>());
            let constant = self.constant(literal.expect("there is a zero point for each scale"))?;
            self.broadcast(constant, dimensions.clone(), &dims)
        };
        let scales = spread(quantization.expressed, &mut quantization.scales.iter().copied())?;
        Ok((scales, spread(zero_type, &mut quantization.zero_points.iter().map(|&point| point as f64))?))
    }
}
