//! Custom calls, among them those that stand for dynamic ops and for the checks of symbolic sizes.

use hlo_ir::{ArrayShape, ComputationId, CustomCall, Dims, Op, OperandAlias, Shape, ValueId};

use super::reduction::Window;
use super::{Converter, Site, Values};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::ir::{Attribute, Operation};

/// The number of XLA's `API_VERSION_TYPED_FFI`, whose `backend_config` is a dictionary.
const TYPED_FFI: u8 = 4;

impl<'a> Converter<'a> {
    pub(super) fn custom_call(&mut self, op: &'a Operation, site: &Site) -> Result<Values> {
        let callees = op.list("called_computations")?.iter().map(|name| self.named_computation(name));
        let callees = callees.collect::<Result<_>>()?;
        self.call_target(site, callees)
    }

    /// This is never inlined, so that its frame is not on the stack while the callees are converted.
    #[inline(never)]
    fn call_target(&mut self, site: &Site, callees: Vec<ComputationId>) -> Result<Values> {
        let (op, target) = (site.op, &**site.op.string("call_target_name")?);
        // Where results have dynamic sizes, the last operands hold their shapes.
        let shape_positions = op.integers("indices_of_shape_operands")?;
        let first_shape = site.operands.len().saturating_sub(shape_positions.len());
        if !shape_positions.iter().copied().eq(first_shape as i64..site.operands.len() as i64) {
            return Err(Error::unsupported("a shape operand that is not among the last operands"));
        }
        let (operands, shapes) = site.operands.split_at(first_shape);
        let value = match (target, operands) {
            ("shape_assertion", _) => return self.check_assertion(site).map(|()| Values::new()),
            // Before `composite` existed, these stood for the ops that StableHLO lacks.
            ("mhlo.erf" | "mhlo.tan" | "mhlo.topk", _)
                if let name = target["mhlo.".len()..].replace("topk", "top_k")
                    && let Some(results) = self.native_chlo(&name, op.get("mhlo.attributes"), operands)? =>
            {
                return Ok(results);
            }
            ("stablehlo.dynamic_top_k", &[operand, k]) => {
                self.add(Op::TopK { k: self.known_k(k)?, largest: true }, &[operand])?
            }
            ("stablehlo.dynamic_rng_bit_generator", &[state, shape]) => {
                let element = site.result(1)?.tensor()?.element.storage()?;
                self.random_bits(op, state, Shape::array(element, &self.known_dims(shape, "the shape")?))?
            }
            ("stablehlo.dynamic_reduce_window", &[ref inputs @ .., sizes, strides, base, dilations, padding]) => {
                let [combiner] = callees[..] else { bail!("there should be one combiner") };
                let window = Window {
                    sizes: self.known_dims(sizes, "the window")?,
                    strides: self.known_dims(strides, "the strides")?,
                    base_dilations: self.known_dims(base, "the dilations")?,
                    window_dilations: self.known_dims(dilations, "the dilations")?,
                    padding: &self.known_integers(padding, "the padding")?,
                    reversal: &[],
                };
                self.add(Op::ReduceWindow { window: window.dimensions()?, combiner }, inputs)?
            }
            ("stablehlo.dynamic_approx_top_k", [inputs @ .., _k]) => {
                self.opaque_call(site, "ApproxTopK", inputs, shapes, callees)?
            }
            _ => self.opaque_call(site, target, operands, shapes, callees)?,
        };
        self.unpack(value, site.results.len())
    }

    fn known_k(&self, k: ValueId) -> Result<usize> {
        match self.known_dims(k, "`k`")?[..] {
            [k] => Ok(k),
            _ => bail!("`k` should be a scalar"),
        }
    }

    /// The first operand is a condition on sizes. The others replace `{0}`, `{1}` and so on in the message.
    fn check_assertion(&self, site: &Site) -> Result<()> {
        let Some((&condition, values)) = site.operands.split_first() else { bail!("the condition is missing") };
        if self.known_integers(condition, "the condition")?.iter().all(|&holds| holds != 0) {
            return Ok(());
        }
        let mut pieces = site.op.string("error_message")?.split('{');
        let mut message = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let filled = piece.split_once('}').and_then(|(number, rest)| {
                let value = *values.get(number.parse::<usize>().ok()?)?;
                Some(format!("{}{rest}", self.known_integers(value, "a value").ok()?.first()?))
            });
            message += &filled.unwrap_or_else(|| format!("{{{piece}"));
        }
        // The message names the argument at fault, which says more than the place of the check would.
        Err(Error::new(ErrorKind::Sizes, message).placed(None, str::to_owned))
    }

    fn opaque_call(
        &mut self,
        site: &Site,
        target: &str,
        operands: &[ValueId],
        shapes: &[ValueId],
        called_computations: Vec<ComputationId>,
    ) -> Result<ValueId> {
        let op = site.op;
        let written_version =
            op.optional("api_version", "a small integer", |version| version.index()?.try_into().ok())?;
        let (config, api_version) = match op.get("mhlo.backend_config").or_else(|| op.get("backend_config")) {
            // A portable artifact writes an absent dictionary as an empty one, and every form must give the same module.
            None if written_version == Some(TYPED_FFI) => ("{}".to_owned(), TYPED_FFI),
            None => (String::new(), written_version.unwrap_or(1)),
            Some(Attribute::String(text)) => (text.to_string(), written_version.unwrap_or(1)),
            Some(dictionary @ Attribute::Dictionary(_)) => (dictionary.to_string(), TYPED_FFI),
            Some(_) => return Err(Error::unsupported("a `backend_config` that is neither UTF-8 nor a dictionary")),
        };
        self.budget.spend((config.len() + target.len()) / 256)?;
        let mut call = CustomCall {
            target: target.to_owned(),
            backend_config: config.as_str().into(),
            api_version,
            operand_layouts: None,
            aliases: op.list("output_operand_aliases")?.iter().map(alias).collect::<Result<_>>()?,
            has_side_effect: op.flag("has_side_effect")?,
            called_computations,
        };
        let mut result = match operands {
            [only] if call.is_identity() && shapes.is_empty() && site.result(0)?.static_shape().is_err() => {
                self.shape(*only)?.clone()
            }
            _ => self.result_shape(site, shapes)?,
        };
        let (operand_layouts, result_layouts) = (op.list("operand_layouts")?, op.list("result_layouts")?);
        if !operand_layouts.is_empty() || !result_layouts.is_empty() {
            ensure!(operand_layouts.len() == site.operands.len(), "`operand_layouts` should have one for each operand");
            call.operand_layouts = Some(laid_out(&self.shapes(operands)?, operand_layouts)?);
            ensure!(result_layouts.len() == result.parts().len(), "`result_layouts` should have one for each result");
            let mut parts = laid_out(result.parts(), result_layouts)?;
            result = if result.as_tuple().is_some() { Shape::tuple(parts) } else { parts.swap_remove(0) };
        }
        let value = self.add_declared(Op::CustomCall(Box::new(call)), operands, Some(result))?;
        self.annotate_call(op, value).map(|()| value)
    }

    fn result_shape(&self, site: &Site, shapes: &[ValueId]) -> Result<Shape> {
        let mut shapes = shapes.iter();
        let mut array = |tensor: &crate::ir::TensorType| match shapes.next() {
            Some(&shape) => Ok(ArrayShape::new(tensor.element.storage()?, &self.known_dims(shape, "the shape")?)),
            None => tensor.static_shape(),
        };
        match site.results {
            [only] => only.shape_with(&mut array),
            several => {
                Ok(Shape::Tuple(several.iter().map(|result| result.shape_with(&mut array)).collect::<Result<_>>()?))
            }
        }
    }
}

fn laid_out(shapes: &[Shape], layouts: &[Attribute]) -> Result<Vec<Shape>> {
    let one = |(shape, layout): (&Shape, &Attribute)| match (shape, layout.dims()) {
        (Shape::Array(array), Some(layout)) => Ok(array.clone().with_layout(&layout).into()),
        (_, Some(_)) => Ok(shape.clone()),
        (_, None) => bail!("a layout should be a list of dimensions"),
    };
    shapes.iter().zip(layouts).map(one).collect()
}

fn alias(fields: &Attribute) -> Result<OperandAlias> {
    let path = |name| fields.get(name).map_or(Some(Dims::new()), Attribute::dims).map(|path| path[..].into());
    match (
        path("output_tuple_indices"),
        fields.get("operand_index").and_then(Attribute::index),
        path("operand_tuple_indices"),
    ) {
        (Some(output), Some(operand), Some(operand_index)) => Ok(OperandAlias { output, operand, operand_index }),
        _ => bail!("an entry of `output_operand_aliases` is malformed"),
    }
}
