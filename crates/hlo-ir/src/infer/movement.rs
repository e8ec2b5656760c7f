//! Ops that move elements to places known at compile time.

use super::*;
use crate::{Dims, PadDim, SliceDim};

pub(super) fn iota(site: &Site, dimension: usize) -> Result<ArrayShape> {
    site.operands::<0>()?;
    let result = site.declared_array()?;
    distinct("iota_dimension", &[dimension], result.rank())?;
    Ok(result.clone())
}

pub(super) fn bitcast(site: &Site) -> Result<ArrayShape> {
    let ([operand], result) = (site.arrays()?, site.declared_array()?);
    ensure!(operand.size_bytes() == result.size_bytes(), "{operand} and {result} differ in size");
    // A type narrower than its byte relies on the spare bits being zero.
    let (from, to) = (operand.element_type(), result.element_type());
    let has_integer_twin = |element_type: ElementType| element_type.bits().is_power_of_two();
    let fits = to.bits() >= from.bits().min(8) && has_integer_twin(from) && has_integer_twin(to);
    ensure!(from == to || fits, "cannot read the bytes of {from} as {to}");
    Ok(result.clone())
}

pub(super) fn reshape(site: &Site) -> Result<ArrayShape> {
    let ([operand], result) = (site.arrays()?, site.declared_array()?);
    ensure!(operand.element_count() == result.element_count(), "{operand} and {result} differ in element count");
    Ok(result.with_element_type(operand.element_type()))
}

pub(super) fn broadcast(site: &Site, dimensions: &[usize]) -> Result<ArrayShape> {
    let ([operand], result) = (site.arrays()?, site.declared_array()?);
    one_per_dimension("dimensions", dimensions.len(), operand.rank())?;
    distinct("dimensions", dimensions, result.rank())?;
    let sizes_match = dimensions.iter().zip(operand.dims()).all(|(&dim, &size)| result.dims()[dim] == size);
    ensure!(sizes_match, "dimensions {dimensions:?} of {result} do not have the sizes of {operand}");
    Ok(result.with_element_type(operand.element_type()))
}

pub(super) fn transpose(site: &Site, dimensions: &[usize]) -> Result<ArrayShape> {
    let [operand] = site.arrays()?;
    permutation("dimensions", dimensions, operand.rank())?;
    let dims: Dims = dimensions.iter().map(|&dim| operand.dims()[dim]).collect();
    Ok(ArrayShape::new(operand.element_type(), &dims))
}

pub(super) fn reverse(site: &Site, dimensions: &[usize]) -> Result<ArrayShape> {
    let [operand] = site.arrays()?;
    distinct("dimensions", dimensions, operand.rank())?;
    Ok(operand.clone())
}

pub(super) fn slice(site: &Site, slices: &[SliceDim]) -> Result<ArrayShape> {
    let [operand] = site.arrays()?;
    one_per_dimension("slice", slices.len(), operand.rank())?;
    let mut dims = Dims::new();
    for (&SliceDim { start, limit, stride }, &size) in slices.iter().zip(operand.dims()) {
        ensure!(
            start <= limit && limit <= size && stride > 0,
            "[{start}:{limit}:{stride}] is not a slice of size {size}"
        );
        ShapeError::at_most("the stride", stride, MAX_ARRAY_BYTES)?;
        dims.push((limit - start).div_ceil(stride));
    }
    Ok(ArrayShape::new(operand.element_type(), &dims))
}

pub(super) fn pad(site: &Site, padding: &[PadDim]) -> Result<ArrayShape> {
    let [operand, value] = site.arrays()?;
    is_array("the padding value", operand.element_type(), &[], value)?;
    one_per_dimension("padding", padding.len(), operand.rank())?;
    let mut dims = Dims::new();
    for (&PadDim { low, high, interior }, &size) in padding.iter().zip(operand.dims()) {
        let padded = padded_size(size, interior.saturating_add(1), low, high)?;
        ensure!(padded >= 0, "padding {low}_{high}_{interior} makes size {size} negative");
        dims.push(padded as usize);
    }
    Ok(ArrayShape::new(operand.element_type(), &dims))
}

pub(super) fn concatenate(site: &Site, dimension: usize) -> Result<ArrayShape> {
    let operands = site.variadic()?;
    distinct("dimensions", &[dimension], operands[0].rank())?;
    let mut dims = Dims::from_slice(operands[0].dims());
    let mut total = 0usize;
    for operand in &operands {
        dims[dimension] = operand.dims().get(dimension).copied().unwrap_or(0);
        is_array("an operand", operands[0].element_type(), &dims, operand)?;
        total = total.saturating_add(dims[dimension]);
    }
    dims[dimension] = total;
    Ok(ArrayShape::new(operands[0].element_type(), &dims))
}

pub(super) fn dimension_size(site: &Site, dimension: usize) -> Result<ArrayShape> {
    let [operand] = site.arrays()?;
    distinct("dimensions", &[dimension], operand.rank())?;
    ShapeError::at_most("the dimension's size", operand.dims()[dimension], i32::MAX as usize)?;
    Ok(ArrayShape::scalar(ElementType::S32))
}
