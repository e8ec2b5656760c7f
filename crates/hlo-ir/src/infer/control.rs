//! Tuples, control flow, custom calls and asynchronous ops.

use rustc_hash::FxHashSet;

use super::*;
use crate::{CustomCall, Dims, Scan};

pub(super) fn tuple_element(site: &Site, index: usize) -> Result<Shape> {
    let [operand] = site.operands()?;
    operand.subshape(&[index]).cloned().ok_or_else(|| ShapeError::Invalid(format!("{operand} has no element {index}")))
}

pub(super) fn while_loop(site: &Site, condition: ComputationId, body: ComputationId) -> Result<Shape> {
    let [state] = site.operands()?;
    let predicate = Shape::array(ElementType::Pred, &[]);
    same_shape("the condition's result", &predicate, site.call(condition, [state].into_iter())?)?;
    same_shape("the body's result", state, site.call(body, [state].into_iter())?)?;
    Ok(state.clone())
}

pub(super) fn scan(site: &Site, scan: &Scan) -> Result<Shape> {
    let Scan { dimension, num_carries, to_apply, .. } = *scan;
    ensure!(num_carries <= site.operands.len(), "has {num_carries} carries, but {} operands", site.operands.len());
    let (inputs, carries) = site.operands.split_at(site.operands.len() - num_carries);
    let Some(length) = scan.length(site.operands, site.declared) else {
        return Err(ShapeError::Invalid(format!("needs an input or an output that has a dimension {dimension}")));
    };
    let mut arguments = Vec::new();
    for input in inputs {
        let input = array("an input", input)?;
        ensure!(input.dims().get(dimension) == Some(&length), "dimension {dimension} of {input} should be {length}");
        let dims: Dims = other_sizes(input.dims(), &[dimension]).collect();
        arguments.push(Shape::array(input.element_type(), &dims));
    }
    arguments.extend(carries.iter().copied().cloned());
    let step = site.call(to_apply, arguments.iter())?;
    ensure!(num_carries <= step.parts().len(), "has {num_carries} carries, but a step returns {step}");
    let (slices, next_carries) = step.parts().split_at(step.parts().len() - num_carries);
    let mut results = Vec::new();
    for slice in slices {
        let slice = array("a step's output", slice)?;
        distinct("dimensions", &[dimension], slice.rank() + 1)?;
        let mut dims = Dims::from_slice(slice.dims());
        dims.insert(dimension, length);
        results.push(Shape::array(slice.element_type(), &dims));
    }
    for (&carry, next) in carries.iter().zip(next_carries) {
        same_shape("a step's carry", carry, next)?;
        results.push(carry.clone());
    }
    // One result may be written with or without a tuple around it, whichever way the step returns it.
    let is_bare = results.len() == 1 && site.declared.unwrap_or(step).as_tuple().is_none();
    Ok(if is_bare { results.remove(0) } else { Shape::tuple(results) })
}

pub(super) fn conditional(site: &Site, branches: &[ComputationId]) -> Result<Shape> {
    ensure!(!branches.is_empty(), "needs at least one branch");
    if site.operands.len() != branches.len() + 1 {
        return Err(ShapeError::OperandCount { expected: branches.len() + 1, actual: site.operands.len() });
    }
    let selector = array("the selector", site.operands[0])?;
    let is_boolean = selector.element_type() == ElementType::Pred && branches.len() == 2;
    is_array("the selector", if is_boolean { ElementType::Pred } else { ElementType::S32 }, &[], selector)?;
    let result = site.computation(branches[0])?.result_shape();
    for (&branch, &argument) in branches.iter().zip(&site.operands[1..]) {
        same_shape("a branch's result", result, site.call(branch, [argument].into_iter())?)?;
    }
    Ok(result.clone())
}

pub(super) fn custom_call(site: &Site, call: &CustomCall) -> Result<Shape> {
    let result = site.declared()?;
    ensure!(
        usize::from(call.api_version) < crate::spelling::API_VERSIONS.len(),
        "unknown api_version {}",
        call.api_version
    );
    call.called_computations.iter().try_for_each(|&id| site.computation(id).map(drop))?;
    if let Some(layouts) = &call.operand_layouts {
        one_per_dimension("operand_layout_constraints", layouts.len(), site.operands.len())?;
        for (layout, operand) in layouts.iter().zip(site.operands) {
            check_limits(layout)?;
            same_shape("an operand's layout constraint", operand, layout)?;
        }
    }
    let (mut outputs, mut sources) = (FxHashSet::default(), FxHashSet::default());
    for alias in &call.aliases {
        let source = site.operands.get(alias.operand).and_then(|operand| operand.subshape(&alias.operand_index));
        let (Some(output), Some(source)) = (result.subshape(&alias.output), source) else {
            return Err(ShapeError::Invalid(format!("the alias of output {:?} is out of range", alias.output)));
        };
        ensure!(output.as_tuple().is_none(), "output {:?} is a tuple, and cannot be aliased", alias.output);
        same_shape("an aliased output", source, output)?;
        let is_new = outputs.insert(&alias.output) && sources.insert((alias.operand, &alias.operand_index));
        ensure!(is_new, "output {:?} or its operand is aliased twice", alias.output);
    }
    // The partitioner checks a border against its shardings.
    if call.is_manual_border() {
        return Ok(result.clone());
    }
    crate::edit::feeds::check(call, site.operands, result)?;
    if call.is_identity() {
        return site.operands().map(|[operand]| operand.clone());
    }
    if call.is_top_k() {
        let k = result.subshape(&[0]).and_then(|values| values.as_array()?.dims().last());
        return reduction::top_k(site, k.copied().unwrap_or(0));
    }
    if call.is_approx_top_k() {
        return reduction::approx_top_k(site, call);
    }
    if call.is_allocation() {
        site.operands::<0>()?;
    }
    Ok(result.clone())
}

pub(super) fn after_all(site: &Site) -> Result<Shape> {
    site.operands.iter().try_for_each(|operand| same_shape("an operand", &Shape::Token, operand))?;
    Ok(Shape::Token)
}

pub(super) fn copy_start(site: &Site) -> Result<Shape> {
    let [operand] = site.operands()?;
    Ok(Shape::tuple([operand.clone(), operand.clone(), Shape::array(ElementType::U32, &[])]))
}

/// The operands, the result, and any context that was declared.
pub(super) fn async_start(site: &Site, calls: ComputationId) -> Result<Shape> {
    let result = site.call(calls, site.operands.iter().copied())?;
    let context = site.declared.and_then(|declared| declared.as_tuple()?.get(2..)).unwrap_or_default();
    let operands = Shape::tuple(site.operands.iter().copied().cloned());
    Ok(Shape::tuple([operands, result.clone()].into_iter().chain(context.iter().cloned())))
}
