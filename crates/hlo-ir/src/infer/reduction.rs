//! Ops that combine or order the elements along dimensions or in windows.

use super::*;
use crate::{BatchNormKind, CustomCall, Dims, WindowDim};

/// The number of places that a window takes along each dimension.
pub(super) fn window_positions(sizes: &[usize], window: &[WindowDim]) -> Result<Dims> {
    one_per_dimension("window", window.len(), sizes.len())?;
    let (mut positions, mut extents) = (Dims::new(), Dims::new());
    for (&size, dim) in sizes.iter().zip(window) {
        let factors = [dim.size, dim.stride, dim.base_dilation, dim.window_dilation];
        ensure!(!factors.contains(&0), "a window's sizes, strides and dilations must be positive");
        ShapeError::at_most("the stride", dim.stride, MAX_ARRAY_BYTES)?;
        let padded = padded_size(size, dim.base_dilation, dim.pad_low, dim.pad_high)?;
        let span = padded_size(dim.size, dim.window_dilation, 0, 0)?;
        positions.push(if padded < span { 0 } else { (padded - span) as usize / dim.stride + 1 });
        extents.push(padded.max(span) as usize);
    }
    ShapeError::at_most("the size of the padded operand or the window", volume(extents.into_iter()), MAX_ARRAY_BYTES)?;
    Ok(positions)
}

/// The arrays that a reduction reads, without their initial values.
fn inputs<'a>(site: &Site<'a>, combiner: ComputationId) -> Result<Arrays<'a>> {
    let mut arrays = site.variadic()?;
    ensure!(arrays.len() % 2 == 0, "needs as many initial values as arrays");
    let (inputs, initial_values) = arrays.split_at(arrays.len() / 2);
    same_dims("an operand", inputs)?;
    for (input, initial) in inputs.iter().zip(initial_values) {
        is_array("the initial value", input.element_type(), &[], initial)?;
    }
    site.combiner(combiner, inputs)?;
    arrays.truncate(arrays.len() / 2);
    Ok(arrays)
}

pub(super) fn reduce(site: &Site, dimensions: &[usize], combiner: ComputationId) -> Result<Shape> {
    let inputs = inputs(site, combiner)?;
    distinct("dimensions", dimensions, inputs[0].rank())?;
    Ok(each_with_dims(&inputs, &other_sizes(inputs[0].dims(), dimensions).collect::<Dims>()))
}

pub(super) fn reduce_window(site: &Site, window: &[WindowDim], combiner: ComputationId) -> Result<Shape> {
    let inputs = inputs(site, combiner)?;
    Ok(each_with_dims(&inputs, &window_positions(inputs[0].dims(), window)?))
}

fn comparator(site: &Site, id: ComputationId, arrays: &[&ArrayShape]) -> Result<()> {
    let result = site.call_on_elements(id, arrays.iter().flat_map(|&array| [array, array]))?;
    same_shape("the comparison's result", &Shape::array(ElementType::Pred, &[]), result)
}

pub(super) fn select_and_scatter(
    site: &Site,
    window: &[WindowDim],
    select: ComputationId,
    scatter: ComputationId,
) -> Result<ArrayShape> {
    let [operand, source, initial] = site.arrays()?;
    is_array("the source", operand.element_type(), &window_positions(operand.dims(), window)?, source)?;
    is_array("the initial value", operand.element_type(), &[], initial)?;
    comparator(site, select, &[operand])?;
    site.combiner(scatter, &[operand])?;
    Ok(operand.clone())
}

pub(super) fn sort(site: &Site, dimension: usize, compare: ComputationId) -> Result<Shape> {
    let operands = site.variadic()?;
    same_dims("an operand", &operands)?;
    distinct("dimensions", &[dimension], operands[0].rank())?;
    comparator(site, compare, &operands)?;
    Ok(each_with_dims(&operands, operands[0].dims()))
}

pub(super) fn top_k(site: &Site, k: usize) -> Result<Shape> {
    let [operand] = site.arrays()?;
    type_is(operand, |element| !element.is_complex())?;
    let mut dims = Dims::from_slice(operand.dims());
    let length = dims.pop().filter(|&length| k <= length);
    ensure!(length.is_some(), "the last dimension of {operand} has fewer than {k} elements");
    ShapeError::at_most("the last dimension", length.unwrap_or(0), i32::MAX as usize)?;
    dims.push(k);
    Ok(Shape::tuple([Shape::array(operand.element_type(), &dims), Shape::array(ElementType::S32, &dims)]))
}

pub(super) fn approx_top_k(site: &Site, call: &CustomCall) -> Result<Shape> {
    let (arrays, declared) = (site.variadic()?, site.declared()?);
    ensure!(arrays.len() % 2 == 0, "needs as many initial values as arrays");
    let inputs = &arrays[..arrays.len() / 2];
    same_dims("an operand", inputs)?;
    let (&[compare], Some(dimension)) = (&call.called_computations[..], call.reduction_dim()) else {
        return Err(ShapeError::Invalid("needs one comparator, and a reduction_dim in its backend_config".into()));
    };
    distinct("reduction_dim", &[dimension], inputs[0].rank())?;
    comparator(site, compare, inputs)?;
    let mut dims = Dims::from_slice(inputs[0].dims());
    let k = declared.leaves().first().and_then(|first| first.dims().get(dimension)).copied().unwrap_or(0);
    ensure!(k <= dims[dimension], "dimension {dimension} of {} has fewer than {k} elements", inputs[0]);
    dims[dimension] = k;
    Ok(match each_with_dims(inputs, &dims) {
        only @ Shape::Array(_) if declared.as_tuple().is_some() => Shape::tuple([only]),
        results => results,
    })
}

pub(super) fn batch_norm(site: &Site, kind: BatchNormKind, feature_index: usize) -> Result<Shape> {
    let arrays = match kind {
        BatchNormKind::Training => Arrays::from_slice(&site.arrays::<3>()?),
        BatchNormKind::Inference | BatchNormKind::Grad => Arrays::from_slice(&site.arrays::<5>()?),
    };
    let operand = arrays[0];
    type_is(operand, ElementType::is_float)?;
    distinct("feature_index", &[feature_index], operand.rank())?;
    let per_feature = ArrayShape::new(operand.element_type(), &[operand.dims()[feature_index]]);
    for (position, array) in arrays.iter().enumerate().skip(1) {
        let is_gradient = kind == BatchNormKind::Grad && position == 4;
        same_array("an operand", if is_gradient { operand } else { &per_feature }, array)?;
    }
    Ok(match kind {
        BatchNormKind::Inference => operand.clone().into(),
        _ => Shape::tuple([operand.clone(), per_feature.clone(), per_feature].map(Shape::Array)),
    })
}
