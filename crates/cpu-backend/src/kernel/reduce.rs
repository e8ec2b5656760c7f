//! Emits the loops of reductions.
//!
//! A vectorized reduction keeps one total in each lane. With 4 lanes, lane 0 sums the elements 0, 4, 8 and so on. After
//! the loop, the upper half of the lanes is combined with the lower half until one total is left. Independent
//! reductions over the same loops, such as a sum and a sum of squares, share one pass over the data.
//!
//! A long float sum is also blocked. An inner loop sums one block from zero, and an outer loop adds up the blocks. The
//! rounding error then grows with about the square root of the length instead of with the length.

use hlo_indexing::{Variable, VariableSet, identity_of};
use hlo_ir::{BinaryOp, ElementType};
use kernel_ir::formula::{Combiner, Expression, NodeId, ScalarFunction};
use kernel_ir::{Binary, Element, Value};

use super::emit::Emitter;
use super::plan::VectorLoop;
use super::word_halves;

/// The least number of iterations in a block of a float sum.
const SUM_BLOCK_STEPS: i64 = 64;

/// The op and the type with which one input of a simple reduction is combined.
#[derive(Clone, Copy)]
struct Fold {
    op: BinaryOp,
    element_type: ElementType,
}

impl Fold {
    /// For the minimum or maximum of floats, the offset that is added to their integer encoding.
    ///
    /// Such a reduction compares integers that are ordered like the floats, because a float `maximum` that respects NaN
    /// and the sign of zero takes many instructions. The encoding puts NaNs at both ends of the range. Adding the
    /// offset wraps those at the losing end around to the winning end.
    fn rank_offset(self) -> Option<i64> {
        let nan_count = (1 << self.element_type.float_format()?.mantissa_bits) - 1;
        match self.op {
            BinaryOp::Maximum => Some(-nan_count),
            BinaryOp::Minimum => Some(nan_count),
            _ => None,
        }
    }

    fn encode(self, element: Element<'_>) -> Value<'_> {
        self.rank_offset()
            .map_or_else(|| element.register(), |offset| flip_negative(element.register().to_bits()) + offset)
    }

    fn decode(self, total: Value<'_>) -> Element<'_> {
        Element::from_register(
            self.element_type,
            self.rank_offset().map_or(total, |offset| flip_negative(total - offset).to_float_bits()),
        )
    }

    fn combine<'b>(self, total: Value<'b>, other: Value<'b>) -> Value<'b> {
        match self.rank_offset() {
            Some(offset) => total.binary(if offset < 0 { Binary::Max } else { Binary::Min }, other),
            None => self.decode(total).binary(self.op, self.decode(other)).register(),
        }
    }
}

/// Converts the sign and magnitude of a float to an integer with the same order. The function is its own inverse.
fn flip_negative(bits: Value<'_>) -> Value<'_> {
    let sign_shift = i64::from(bits.scalar().bits()) - 1;
    bits ^ (bits.binary(Binary::ShiftRight, sign_shift) & (i64::MAX >> (63 - sign_shift)))
}

enum Method<'f> {
    Folds(Vec<Fold>),
    Function(&'f ScalarFunction),
}

/// One pass over the loops of one or more reductions.
struct ReductionPass<'f> {
    variables: &'f [Variable],
    vector: Option<VectorLoop>,
    inputs: Vec<NodeId>,
    method: Method<'f>,
    /// The lanes of each total.
    lanes: u32,
}

impl ReductionPass<'_> {
    fn lanes_of(&self, variable: Variable) -> u32 {
        self.vector.filter(|vector| vector.variable == variable).map_or(1, |vector| vector.lanes)
    }

    fn steps_from(&self, depth: usize) -> i64 {
        let steps = |&variable: &Variable| (variable.extent as u64).div_ceil(self.lanes_of(variable).into()) as i64;
        self.variables[depth..].iter().map(steps).fold(1, i64::saturating_mul)
    }

    fn has_float_sum(&self) -> bool {
        matches!(&self.method, Method::Folds(folds) if folds.iter().any(|fold| fold.op == BinaryOp::Add && fold.element_type.is_float()))
    }
}

impl<'b, 'f> Emitter<'b, 'f> {
    /// Emits a reduction whose result depends on the variables `place`, and any others that can share its loops.
    pub(super) fn reduce(&mut self, reduction: usize, place: VariableSet) {
        let formula = self.formula;
        let own = &formula.reductions[reduction];
        self.hoist(&own.inputs);
        let members = self.values.companions(reduction, place);
        let of_members = || members.iter().map(|&member| &formula.reductions[member]);
        let inputs: Vec<NodeId> = of_members().flat_map(|member| member.inputs.iter().copied()).collect();
        let initial: Vec<NodeId> = of_members().flat_map(|member| member.initial.iter().copied()).collect();
        let method = match &own.combiner {
            Combiner::Selecting(function) | Combiner::Ordered(function) => Method::Function(function),
            Combiner::Simple(_) => {
                let ops = of_members()
                    .flat_map(|member| if let Combiner::Simple(ops) = &member.combiner { &ops[..] } else { &[] });
                Method::Folds(
                    ops.zip(&inputs)
                        .map(|(&op, &input)| Fold { op, element_type: formula[input].element_type })
                        .collect(),
                )
            }
        };
        let outer_lanes = self.vector_of(place).map(|vector| vector.lanes);
        let vector = self.plan.reduction_vectors[reduction].filter(|_| outer_lanes.is_none());
        let lanes = outer_lanes.or(vector.map(|vector| vector.lanes)).unwrap_or(1);
        let pass = ReductionPass { variables: &own.variables, vector, inputs, method, lanes };

        self.hoist(&initial);
        let start = match &pass.method {
            Method::Folds(_) => self.identities(&pass),
            Method::Function(_) => {
                initial.iter().map(|&initial| self.values.get(initial).register().splat(lanes)).collect()
            }
        };
        let mut totals = self.reduction_loops(&pass, 0, start);
        if self.is_split(&pass) {
            totals = totals.into_iter().map(|total| word_halves::join(total, self.vectors)).collect();
        }
        let mut width = vector.map_or(1, |vector| vector.lanes);
        while width > 1 {
            width /= 2;
            let [mut low, mut high] = [0, width]
                .map(|first| totals.iter().map(|total| total.shuffle(first..first + width)).collect::<Vec<_>>());
            if let Combiner::Selecting(_) = own.combiner {
                let in_order = own.is_earlier(formula, &low, &high);
                for (low, high) in low.iter_mut().zip(&mut high) {
                    (*low, *high) = (in_order.select(*low, *high), in_order.select(*high, *low));
                }
            }
            totals = self.combine(&pass, &low, &high).into_iter().map(|total| total.splat(width)).collect();
        }

        let result = |at: usize| match &pass.method {
            Method::Folds(folds) => {
                let is_identity = formula[initial[at]].expression
                    == Expression::Constant(identity_of(folds[at].op, folds[at].element_type).bits(0));
                folds[at].decode(if is_identity {
                    totals[at]
                } else {
                    folds[at].combine(folds[at].encode(self.values.get(initial[at])), totals[at])
                })
            }
            Method::Function(_) => Element::from_register(formula[initial[at]].element_type, totals[at]),
        };
        let results: Vec<Element<'b>> = (0..totals.len()).map(result).collect();
        self.values.set_reduced(&members, &results);
    }

    fn is_split(&self, pass: &ReductionPass<'_>) -> bool {
        self.plan.split_loops.intersects(VariableSet::of(pass.variables))
    }

    fn identities(&self, pass: &ReductionPass<'_>) -> Vec<Value<'b>> {
        let Method::Folds(folds) = &pass.method else { return Vec::new() };
        let identity = |fold: &Fold| {
            Element::constant(self.builder, fold.element_type, identity_of(fold.op, fold.element_type).bits(0))
        };
        folds.iter().map(|fold| fold.encode(identity(fold)).splat(pass.lanes)).collect()
    }

    fn combine(&self, pass: &ReductionPass<'_>, totals: &[Value<'b>], others: &[Value<'b>]) -> Vec<Value<'b>> {
        match &pass.method {
            Method::Folds(folds) => folds
                .iter()
                .zip(totals)
                .zip(others)
                .map(|((fold, &total), &other)| fold.combine(total, other))
                .collect(),
            Method::Function(function) => {
                let types = pass.inputs.iter().cycle().map(|&input| self.formula[input].element_type);
                let arguments: Vec<_> = types
                    .zip(totals.iter().chain(others))
                    .map(|(ty, &value)| Element::from_register(ty, value))
                    .collect();
                function.emit(self.builder, &arguments).into_iter().map(Element::register).collect()
            }
        }
    }

    /// Whether an input is a product that the sum computes with a fused multiply-add. Only its factors are then
    /// emitted.
    fn is_summed_product(&self, pass: &ReductionPass<'_>, at: usize) -> bool {
        matches!(&pass.method, Method::Folds(folds) if folds[at].op == BinaryOp::Add)
            && self.values.is_fusable_product(pass.inputs[at])
    }

    fn reduction_loops(&mut self, pass: &ReductionPass<'_>, depth: usize, totals: Vec<Value<'b>>) -> Vec<Value<'b>> {
        let needed = |at: usize| match self.is_summed_product(pass, at) {
            true => self.formula.operands(pass.inputs[at]),
            false => [pass.inputs[at]].into_iter().collect(),
        };
        self.hoist(&(0..pass.inputs.len()).flat_map(needed).collect::<Vec<_>>());
        let Some(&variable) = pass.variables.get(depth) else { return self.step(pass, &totals) };
        let (lanes, steps_inside) = (pass.lanes_of(variable), pass.steps_from(depth + 1));
        let is_blocked = pass.has_float_sum() && pass.steps_from(depth) > 4 * SUM_BLOCK_STEPS;
        let own_steps = pass.steps_from(depth) / steps_inside;
        let mut body = |this: &mut Self, totals: Vec<Value<'b>>| match is_blocked && steps_inside >= SUM_BLOCK_STEPS {
            true => {
                let part = this.reduction_loops(pass, depth + 1, this.identities(pass));
                this.combine(pass, &totals, &part)
            }
            false => this.reduction_loops(pass, depth + 1, totals),
        };
        let block_steps = (SUM_BLOCK_STEPS / steps_inside).max(own_steps.isqrt()).max(1);
        if !is_blocked || (steps_inside >= SUM_BLOCK_STEPS && own_steps <= 4 * SUM_BLOCK_STEPS) {
            return self.repeat(variable, lanes, None, totals, &mut body);
        }
        let builder = self.builder;
        let mut totals = builder.begin_loop(&[totals, vec![builder.index(0)]].concat());
        let begin = totals.pop().expect("the counter is there");
        let end = (begin + block_steps * i64::from(lanes)).binary(Binary::Min, variable.extent);
        let part = self.repeat(variable, lanes, Some([begin, end]), self.identities(pass), &mut body);
        let totals = self.combine(pass, &totals, &part);
        builder.repeat_while(end.lt(variable.extent), &[&totals[..], &[end]].concat());
        totals
    }

    fn step(&self, pass: &ReductionPass<'_>, totals: &[Value<'b>]) -> Vec<Value<'b>> {
        let updated = match &pass.method {
            Method::Folds(folds) => {
                let update = |at: usize| match self.is_summed_product(pass, at) {
                    true => {
                        self.values.factors(pass.inputs[at])[0].fma(self.values.factors(pass.inputs[at])[1], totals[at])
                    }
                    false => folds[at].combine(totals[at], folds[at].encode(self.values.get(pass.inputs[at]))),
                };
                (0..totals.len()).map(update).collect()
            }
            Method::Function(_) => self.combine(
                pass,
                totals,
                &pass.inputs.iter().map(|&input| self.values.get(input).register()).collect::<Vec<_>>(),
            ),
        };
        let own_loop = pass.vector.and_then(|vector| self.vector_of(VariableSet::of(&[vector.variable])));
        let tail = own_loop.and_then(|active| self.tail_mask(active)).map(|tail| match self.is_split(pass) {
            true => word_halves::split(tail.lanes, self.vectors),
            false => tail.lanes,
        });
        let kept =
            |(new, &old): (Value<'b>, &Value<'b>)| tail.map_or(new, |tail| tail.select(new, old)).splat(pass.lanes);
        updated.into_iter().zip(totals).map(kept).collect()
    }
}
