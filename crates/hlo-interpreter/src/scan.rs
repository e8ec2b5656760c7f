//! `scan`, one step after another.

use hlo_ir::{ArrayShape, Dims, Scan, Shape};

use crate::array::{Array, Value};
use crate::evaluator::Evaluator;
use crate::{Result, movement};

pub(crate) fn scan(evaluator: &mut Evaluator, scan: &Scan, mut inputs: Vec<Value>, shape: &Shape) -> Result<Value> {
    let mut carries = inputs.split_off(inputs.len() - scan.num_carries);
    let output_shapes = &shape.parts()[..shape.parts().len() - scan.num_carries];
    let outputs = output_shapes.iter().flat_map(Shape::leaves).map(Array::zeroed);
    let mut outputs = outputs.collect::<Result<Vec<_>>>()?;
    let length = inputs.first().map_or_else(|| &outputs[0], Value::array).dims()[scan.dimension];
    for step in 0..length {
        let position = if scan.is_reverse { length - 1 - step } else { step };
        let slices = inputs.iter().map(|input| slice_at(input.array(), scan.dimension, position).map(Value::from));
        let mut arguments = slices.collect::<Result<Vec<_>>>()?;
        arguments.append(&mut carries);
        let mut results = match evaluator.call(scan.to_apply, arguments)? {
            // A token is an empty tuple too.
            Value::Tuple(elements) if elements.len() == shape.parts().len() => elements.to_vec(),
            only => vec![only],
        };
        carries = results.split_off(outputs.len());
        for (output, slice) in outputs.iter_mut().zip(results) {
            let mut dims = Dims::from_slice(output.dims());
            dims[scan.dimension] = 1;
            let slice = slice.into_array()?.reshaped(&ArrayShape::new(output.element_type(), &dims))?;
            movement::insert(output, &slice, position * output.shape().strides()[scan.dimension]);
        }
    }
    let mut results: Vec<Value> = outputs.into_iter().map(Value::from).chain(carries).collect();
    Ok(if shape.as_tuple().is_some() { Value::tuple(results) } else { results.remove(0) })
}

/// The elements at `position` of `dimension`, without that dimension.
fn slice_at(array: &Array, dimension: usize, position: usize) -> Result<Array> {
    let (mut dims, mut strides) = (Dims::from_slice(array.dims()), array.shape().strides());
    dims.remove(dimension);
    let start = position * strides.remove(dimension);
    movement::strided(array, &ArrayShape::new(array.element_type(), &dims), start, &strides)
}
