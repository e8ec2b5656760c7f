//! Calls, loops, branches, tuples and tokens.

use hlo_ir::{BatchNormKind, Closure, ComputationId, ElementType, Literal, Op, RngAlgorithm, Shape, ValueId};
use smallvec::smallvec;

use super::{Converter, Site, Values};
use crate::error::{Error, Result, bail, ensure};
use crate::ir::{Attribute, Operation, Region};

/// A function with what is known of its arguments. Each distinct call has a [`Version`].
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Call<'a> {
    function: &'a str,
    shapes: Vec<Shape>,
    constants: Vec<Option<Literal>>,
}

#[derive(Clone)]
pub(super) struct Version {
    computation: ComputationId,
    /// The value of each result that is known.
    constants: Vec<Option<Literal>>,
}

impl<'a> Converter<'a> {
    pub(super) fn call(&mut self, function: &'a str, arguments: &[ValueId]) -> Result<Values> {
        let mut constants = self.constants(arguments);
        for (constant, slot) in constants.iter_mut().zip(self.symbols.function(function)?.region(0)?.arguments.clone())
        {
            constant.take_if(|_| !self.symbols.size_values.contains(&slot));
        }
        let call = Call { function, shapes: self.shapes(arguments)?, constants };
        let Version { computation, constants } = self.version(call)?;
        let called = self.add(Op::Call { to_apply: computation }, arguments)?;
        let results = self.unpack(called, constants.len())?;
        self.prefer_constants(&results, &constants)
    }

    /// The computation of a function that an attribute names, for arguments of the types that it declares.
    pub(super) fn named_computation(&mut self, name: &'a Attribute) -> Result<ComputationId> {
        let Some(function) = name.string() else { bail!("`called_computations` should name functions") };
        let arguments = self.symbols.function(function)?.region(0)?.arguments.clone();
        self.budget.spend(arguments.len())?;
        let shapes = self.symbols.value_types[arguments].iter().map(|argument| argument.static_shape());
        let shapes = shapes.collect::<Result<Vec<_>>>()?;
        Ok(self.version(Call { function, constants: vec![None; shapes.len()], shapes })?.computation)
    }

    fn version(&mut self, call: Call<'a>) -> Result<Version> {
        match self.versions.get(&call) {
            Some(Some(version)) => return Ok(version.clone()),
            Some(None) => return Err(Error::unsupported(format_args!("the recursive call of @{}", call.function))),
            None => self.versions.insert(call.clone(), None),
        };
        let function = self.symbols.function(call.function)?;
        let parameters = self.builder.open(call.shapes.clone())?;
        self.annotate_arguments(function, &parameters)?;
        let arguments = self.prefer_constants(&parameters, &call.constants)?;
        let mut results = self.function_body(function, &arguments)?;
        let constants = self.constants(&results);
        self.annotate_returned(function, &mut results)?;
        let closure = self.builder.close(&results)?;
        let version = Version { computation: self.builder.define(call.function, closure)?, constants };
        self.versions.insert(call, Some(version.clone()));
        Ok(version)
    }

    pub(super) fn function_body(&mut self, function: &'a Operation, arguments: &[ValueId]) -> Result<Values> {
        let results = self.inline(function.region(0)?, arguments)?;
        let written = &crate::symbols::function_type(function)?.results;
        let shapes = self.shapes(&results)?;
        let agree = written.len() == shapes.len() && written.iter().zip(&shapes).all(|(a, b)| a.admits(b));
        if !agree {
            let (returned, written) = (Shape::tuple(shapes), crate::ir::Type::Tuple(written.as_slice().into()));
            let error = Error::invalid(format_args!("it returns {returned}, but declares {written}"));
            return Err(self.symbols.place(function, error));
        }
        Ok(results)
    }

    fn constants(&self, values: &[ValueId]) -> Vec<Option<Literal>> {
        values.iter().map(|&value| self.known(value).cloned()).collect()
    }

    fn prefer_constants(&mut self, values: &[ValueId], constants: &[Option<Literal>]) -> Result<Values> {
        let choose =
            |(&value, constant): (_, &Option<Literal>)| constant.clone().map_or(Ok(value), |c| self.constant(c));
        values.iter().zip(constants).map(choose).collect()
    }

    /// Converts a region into a computation of its own. `constants` replace the parameters at their positions.
    fn closure(&mut self, region: &'a Region, shapes: Vec<Shape>, constants: &[Option<Literal>]) -> Result<Closure> {
        let parameters = self.builder.open(shapes)?;
        let arguments = self.prefer_constants(&parameters, constants)?;
        let results = self.inline(region, &arguments)?;
        Ok(self.builder.close(&results)?)
    }

    /// The computation of a region that takes values of these shapes and uses no others, such as a comparator.
    pub(super) fn computation(&mut self, role: &str, region: &'a Region, shapes: Vec<Shape>) -> Result<ComputationId> {
        let constants = vec![None; shapes.len()];
        let closure = self.closure(region, shapes, &constants)?;
        self.define_without_captures(role, closure)
    }

    pub(super) fn define_without_captures(&mut self, role: &str, closure: Closure) -> Result<ComputationId> {
        let captures = |_| {
            Error::unsupported(format_args!("a {role} that uses values from outside, other than scalar constants,"))
        };
        self.builder.define(role, closure).map_err(captures)
    }

    pub(super) fn while_loop(&mut self, op: &'a Operation, site: &Site) -> Result<Values> {
        let (shapes, body) = (self.shapes(site.operands)?, op.region(1)?);
        // A part of the state stays known if the body hands it on unchanged.
        let returned = body.operations.last().map_or(&[][..], |last| &last.operands);
        let mut constants = self.constants(site.operands);
        for (position, constant) in constants.iter_mut().enumerate() {
            constant.take_if(|_| returned.get(position) != Some(&(body.arguments.start + position)));
        }
        let condition = self.closure(op.region(0)?, shapes.clone(), &constants)?;
        let body = self.closure(body, shapes, &constants)?;
        let state = self.builder.while_loop(condition, body, site.operands)?;
        let results = self.tuple_elements(state, site.operands.len())?;
        self.prefer_constants(&results, &constants)
    }

    pub(super) fn conditional(&mut self, op: &'a Operation, site: &Site) -> Result<Values> {
        let ([selector], count) = (site.operands()?, op.regions.len());
        let expected = if site.name == "if" { ElementType::Pred } else { ElementType::S32 };
        let array = self.array(selector)?;
        ensure!(array.element_type() == expected && array.rank() == 0, "the selector cannot be {array}");
        ensure!(if site.name == "if" { count == 2 } else { count > 0 }, "there cannot be {count} branches");
        // The other branches are not converted: they may be for other platforms, or valid only for other sizes.
        if let Some(value) = self.known(selector).map(|literal| literal.integer(0)) {
            let chosen = usize::try_from(if site.name == "if" { 1 - value } else { value }).unwrap_or(count);
            return self.inline(&op.regions[chosen.min(count - 1)], &[]);
        }
        let branches = op.regions.iter().map(|region| self.closure(region, Vec::new(), &[])).collect::<Result<_>>()?;
        let results = self.builder.conditional(selector, branches)?;
        ensure!(self.shape(results)?.parts().len() == site.results.len(), "the branches return other than its results");
        self.tuple_elements(results, site.results.len())
    }

    pub(super) fn composite(&mut self, op: &'a Operation, site: &Site) -> Result<Values> {
        if let Some(name) = op.string("name")?.strip_prefix("chlo.")
            && site.results.iter().all(|result| result.quantization().is_none())
            && let Some(results) = self.native_chlo(name, op.get("composite_attributes"), site.operands)?
        {
            return Ok(results);
        }
        self.call(op.string("decomposition")?, site.operands)
    }

    /// The work is done at once, and the future is the tuple of its results.
    pub(super) fn async_start(&mut self, op: &'a Operation, site: &Site) -> Result<Values> {
        let results = self.inline(op.region(0)?, site.operands)?;
        Ok(smallvec![self.add(Op::Tuple, &results)?])
    }

    /// The ops without regions that are left once those with one array as their result have been tried.
    pub(super) fn with_several_results(&mut self, site: &Site) -> Result<Values> {
        let Site { op, operands, results, .. } = *site;
        let value = match site.name {
            "tuple" => self.add(Op::Tuple, operands)?,
            "get_tuple_element" => self.add(Op::GetTupleElement { index: op.index("index")? }, operands)?,
            "after_all" | "create_token" => self.add(Op::AfterAll, operands)?,
            "replica_id" => self.add(Op::ReplicaId, operands)?,
            "partition_id" => self.add(Op::PartitionId, operands)?,
            "async_done" => return self.tuple_elements(site.operands::<1>()?[0], results.len()),
            "optimization_barrier" => {
                let tuple = self.add(Op::Tuple, operands)?;
                let held = self.add(Op::OptBarrier, &[tuple])?;
                return self.tuple_elements(held, operands.len());
            }
            "batch_norm_inference" => self.batch_norm(site, BatchNormKind::Inference)?,
            "batch_norm_training" => self.batch_norm(site, BatchNormKind::Training)?,
            "batch_norm_grad" => self.batch_norm(site, BatchNormKind::Grad)?,
            "rng_bit_generator" => {
                let bits = site.result(1)?.static_shape()?;
                self.random_bits(op, site.operands::<1>()?[0], bits)?
            }
            "infeed" | "outfeed" => return self.feed(site),
            _ => return site.unknown(),
        };
        self.unpack(value, results.len())
    }

    fn batch_norm(&mut self, site: &Site, kind: BatchNormKind) -> Result<ValueId> {
        let epsilon_bits = (site.op.required("epsilon", "a float", Attribute::float)? as f32).to_bits();
        self.add(Op::BatchNorm { kind, epsilon_bits, feature_index: site.op.index("feature_index")? }, site.operands)
    }

    /// Returns a tuple of the next state and the bits.
    pub(super) fn random_bits(&mut self, op: &Operation, state: ValueId, bits: Shape) -> Result<ValueId> {
        use RngAlgorithm::*;
        let algorithm =
            op.choice("rng_algorithm", &[("DEFAULT", Default), ("THREE_FRY", ThreeFry), ("PHILOX", Philox)])?;
        let declared = Shape::tuple([self.shape(state)?.clone(), bits]);
        self.add_declared(Op::RngBitGenerator(algorithm), &[state], Some(declared))
    }

    /// HLO's feeds carry their data as one tuple.
    fn feed(&mut self, site: &Site) -> Result<Values> {
        let feed = Op::without_attributes(site.name).expect("the caller has matched the name of a feed");
        let Some((&token, data)) = site.operands.split_last() else { bail!("the token is missing") };
        if site.name == "outfeed" {
            let data = self.add(Op::Tuple, data)?;
            return Ok(smallvec![self.add_declared(feed, &[data, token], Some(Shape::Token))?]);
        }
        let types = &site.results[..site.results.len().saturating_sub(1)];
        let data = Shape::Tuple(types.iter().map(|result| result.static_shape()).collect::<Result<_>>()?);
        let fed = self.add_declared(feed, site.operands, Some(Shape::tuple([data, Shape::Token])))?;
        let parts = self.tuple_elements(fed, 2)?;
        let mut results = self.tuple_elements(parts[0], types.len())?;
        results.push(parts[1]);
        Ok(results)
    }
}
