//! CHLO, the ops that front ends write and that StableHLO leaves to be expanded.

use hlo_ir::{ArrayShape, BinaryOp, Dims, ElementType, Literal, Op, RaggedDot, Scan, Shape, UnaryOp, ValueId};
use smallvec::smallvec;

use super::elementwise::word_of;
use super::formula::Term;
use super::{Converter, Site, Values, linear, special};
use crate::error::{Result, bail, ensure};
use crate::ir::{Attribute, Operation, Type};

impl<'a> Converter<'a> {
    pub(super) fn chlo(&mut self, op: &'a Operation, site: &Site) -> Result<Values> {
        if site.name == "scan" { self.scan(op, site) } else { self.chlo_without_regions(site) }
    }

    /// Converts an op that HLO has too, and returns `None` for any other. `attributes` is a dictionary.
    pub(super) fn native_chlo(
        &mut self,
        name: &str,
        attributes: Option<&Attribute>,
        operands: &[ValueId],
    ) -> Result<Option<Values>> {
        use UnaryOp::*;
        let attribute = |name| attributes?.get(name);
        let op = match name {
            "acos" => Op::Unary(Acos),
            "acosh" => Op::Unary(Acosh),
            "asin" => Op::Unary(Asin),
            "asinh" => Op::Unary(Asinh),
            "atanh" => Op::Unary(Atanh),
            "cosh" => Op::Unary(Cosh),
            "digamma" => Op::Unary(Digamma),
            "erf" => Op::Unary(Erf),
            "lgamma" => Op::Unary(Lgamma),
            "sinh" => Op::Unary(Sinh),
            "tan" => Op::Unary(Tan),
            "mulhi" => Op::Binary(BinaryOp::Mulhi),
            "top_k" => {
                let Some(k) = attribute("k").and_then(Attribute::index) else {
                    bail!("`k` should be an integer from 0")
                };
                let largest = attribute("largest").and_then(Attribute::boolean).unwrap_or(true);
                let results = self.add(Op::TopK { k, largest }, operands)?;
                return self.tuple_elements(results, 2).map(Some);
            }
            _ => return Ok(None),
        };
        Ok(Some(smallvec![self.add(op, operands)?]))
    }

    #[inline(never)]
    fn chlo_without_regions(&mut self, site: &Site) -> Result<Values> {
        let op = site.op;
        let attributes = (!op.attributes.is_empty()).then(|| Attribute::Fields(op.attributes.as_slice().into()));
        if let Some(results) = self.native_chlo(site.name, attributes.as_ref(), site.operands)? {
            return Ok(results);
        }
        Ok(smallvec![match site.name {
            "constant" => self.constant_op(op)?,
            "constant_like" => {
                let literal = op.required("value", "a real number", |value| match *value {
                    Attribute::Float(number, element) => Some(Literal::from_f64(element, number)),
                    Attribute::Integer(bits, element) => Some(Literal::scalar_from_bits(element, bits as u64)),
                    _ => Some(Literal::scalar_from_bits(ElementType::Pred, value.boolean()?.into())),
                })?;
                let (scalar, dims) = (self.constant(literal)?, self.dims(site.operands::<1>()?[0])?);
                self.broadcast(scalar, Dims::new(), &dims)?
            }
            "ragged_dot" => {
                let (lhs_ragged, rhs_group) = (op.dims("lhs_ragged_dimensions")?, op.dims("rhs_group_dimensions")?);
                let ragged = RaggedDot { dot: linear::dot(op)?, lhs_ragged, rhs_group };
                self.product(site, Op::RaggedDot(Box::new(ragged)), site.operands)?
            }
            name if let Some(name) = name.strip_prefix("broadcast_") => {
                let site = Site { name, operands: &self.broadcast_operands(site)?, ..*site };
                self.elementwise(&site)?.map_or_else(|| self.expand(&site), Ok)?
            }
            _ => self.expand(site)?,
        }])
    }

    /// Writes an elementwise op that HLO lacks as a formula.
    fn expand(&mut self, site: &Site) -> Result<ValueId> {
        use UnaryOp::{Abs, Imag, Real};
        let Some(&first) = site.operands.first() else { return site.unknown() };
        let element = self.element(first)?;
        let is_special = matches!(site.name, "erfc" | "erf_inv" | "bessel_i1e" | "zeta" | "polygamma" | "next_after");
        ensure!(element.is_float() || !is_special, "is not defined for elements of type {element}");
        // The approximations are for `f32` and `f64`, and narrower floats use the former.
        let wide = if element == ElementType::F64 { element } else { ElementType::F32 };
        type Unary = for<'t> fn(Term<'t>, ElementType) -> Term<'t>;
        type Binary = for<'t> fn(Term<'t>, Term<'t>) -> Term<'t>;
        let unary = |converter: &mut Self, function: Unary| {
            converter.formula(site.operands()?, |[x]| function(x.convert(wide), wide).convert(element))
        };
        let binary = |converter: &mut Self, function: Binary| {
            converter.formula(site.operands()?, |[x, y]| function(x.convert(wide), y.convert(wide)).convert(element))
        };
        match site.name {
            "atan" => self.formula(site.operands()?, |[x]| x.combine(BinaryOp::Atan2, 1.0)),
            "conj" if !element.is_complex() => Ok(site.operands::<1>()?[0]),
            "conj" => self.formula(site.operands()?, |[z]| z.apply(Real).combine(BinaryOp::Complex, -z.apply(Imag))),
            "square" if !element.is_complex() => self.formula(site.operands()?, |[x]| x * x),
            "square" => self.formula(site.operands()?, |[z]| {
                // The factored real part neither cancels nor overflows early, but would be NaN for two infinities.
                let (x, y) = (z.apply(Real), z.apply(Imag));
                let cancels = x.apply(UnaryOp::IsFinite) & x.apply(Abs).equals(y.apply(Abs));
                cancels.select(0.0, (x - y) * (x + y)).combine(BinaryOp::Complex, x * y * 2.0)
            }),
            "is_inf" => self.formula(site.operands()?, |[x]| x.convert(wide).apply(Abs).equals(f64::INFINITY)),
            "is_pos_inf" => self.formula(site.operands()?, |[x]| x.convert(wide).equals(f64::INFINITY)),
            "is_neg_inf" => self.formula(site.operands()?, |[x]| x.convert(wide).equals(f64::NEG_INFINITY)),
            "next_after" => {
                let word = word_of(element)?;
                self.formula(site.operands()?, |[x, y]| special::next_after(x, y, element, word))
            }
            "erfc" => unary(self, special::erfc),
            "erf_inv" => unary(self, special::erf_inv),
            "bessel_i1e" => unary(self, special::bessel_i1e),
            "zeta" => binary(self, special::zeta),
            "polygamma" => binary(self, special::polygamma),
            _ => site.unknown(),
        }
    }

    /// Broadcasts the operands to one shape as NumPy does, or as `broadcast_dimensions` places the one of lower rank.
    fn broadcast_operands(&mut self, site: &Site) -> Result<Values> {
        let shapes = site.operands.iter().map(|&operand| self.dims(operand)).collect::<Result<Vec<_>>>()?;
        let (rank, explicit) = (shapes.iter().map(Dims::len).max().unwrap_or(0), site.op.dims("broadcast_dimensions")?);
        let places = |sizes: &Dims| match sizes.len() {
            length if length < rank && length == explicit.len() => explicit.clone(),
            length => (rank - length..rank).collect(),
        };
        let mut dims = Dims::from_elem(1, rank);
        for (place, &size) in shapes.iter().flat_map(|sizes| places(sizes).into_iter().zip(sizes)) {
            if let Some(dim @ 1) = dims.get_mut(place) {
                *dim = size;
            }
        }
        site.operands
            .iter()
            .zip(&shapes)
            .map(|(&operand, sizes)| self.broadcast(operand, places(sizes), &dims))
            .collect()
    }

    fn scan(&mut self, op: &'a Operation, site: &Site) -> Result<Values> {
        let (body, dimension) = (op.region(0)?, op.index("dimension")?);
        let (mut shapes, mut num_carries) = (Vec::new(), 0);
        // The body sees a slice of each input, and each carry whole.
        for (&operand, argument) in site.operands.iter().zip(&self.symbols.value_types[body.arguments.clone()]) {
            let mut dims = self.dims(operand)?;
            if dims.len() == argument.tensor()?.sizes.len() {
                num_carries += 1;
            } else if dimension < dims.len() {
                dims.remove(dimension);
            }
            shapes.push(Shape::from(ArrayShape::new(self.element(operand)?, &dims)));
        }
        let (is_reverse, is_associative) = (op.flag("is_reverse")?, op.flag("is_associative")?);
        let scan = Scan {
            dimension,
            num_carries,
            is_reverse,
            is_associative,
            to_apply: self.computation("scan", body, shapes)?,
        };
        // Without inputs, only the results' types give the number of steps.
        let declared = Type::Tuple(site.results.into()).static_shape().unwrap_or_else(|_| Shape::tuple([]));
        let results = self.add_declared(Op::Scan(scan), site.operands, Some(declared))?;
        self.tuple_elements(results, site.results.len())
    }
}
