//! The product of a matrix in compressed sparse row form with a dense one. Unlike LAPACK's, these are stored by rows.

use executable::{CallSite, Element};
use faer::{c32, c64};
use hlo_ir::{ArrayShape, ElementType};

use crate::Result;
use crate::parallel::{for_each, task_count};
use crate::site::{Handler, expect_shapes, operand_shape};
use crate::vector::with_simd;

const MIN_TASK_WORK: usize = 1 << 14;

trait Number: Element + Default {
    /// `self + a * b`, which wraps around for integers.
    fn plus_product(self, a: Self, b: Self) -> Self;
}

macro_rules! numbers {
    ($($type:ty),* => |$sum:ident, $a:ident, $b:ident| $result:expr) => {$(
        impl Number for $type {
            #[inline(always)]
            fn plus_product(self, $a: Self, $b: Self) -> Self {
                let $sum = self;
                $result
            }
        }
    )*};
}

numbers!(i32, i64 => |sum, a, b| sum.wrapping_add(a.wrapping_mul(b)));
numbers!(f32, f64, c32, c64 => |sum, a, b| sum + a * b);

/// The operands are the stored values, the offset of each row's first value followed by the end of the last row, the
/// column of each value, and the dense matrix or vector.
pub(crate) fn csr_times_dense(site: &CallSite) -> Result<Handler> {
    let offsets = operand_shape(site, 1)?;
    match offsets.element_type() {
        ElementType::S32 => with_indices::<i32>(site),
        ElementType::S64 => with_indices::<i64>(site),
        _ => Err(format!("operand 1 is {offsets}, expected s32 or s64").into()),
    }
}

fn with_indices<I: Element + Into<i64>>(site: &CallSite) -> Result<Handler> {
    let values = operand_shape(site, 0)?;
    match values.element_type() {
        ElementType::S32 => instantiate::<i32, I>(site),
        ElementType::S64 => instantiate::<i64, I>(site),
        ElementType::F32 => instantiate::<f32, I>(site),
        ElementType::F64 => instantiate::<f64, I>(site),
        ElementType::C64 => instantiate::<c32, I>(site),
        ElementType::C128 => instantiate::<c64, I>(site),
        _ => Err(format!("operand 0 is {values}, expected s32, s64, f32, f64, c64 or c128").into()),
    }
}

fn instantiate<T: Number, I: Element + Into<i64>>(site: &CallSite) -> Result<Handler> {
    let (stored, dense) = (operand_shape(site, 0)?.element_count(), operand_shape(site, 3)?);
    let rows = operand_shape(site, 1)?.element_count().saturating_sub(1);
    let (depth, width, result_dims) = match *dense.dims() {
        [depth] => (depth, 1, vec![rows]),
        [depth, width] => (depth, width, vec![rows, width]),
        _ => return Err(format!("operand 3 is {dense}, expected a vector or a matrix").into()),
    };
    let operands = [(T::TYPE, &[stored][..]), (I::TYPE, &[rows + 1]), (I::TYPE, &[stored]), (T::TYPE, dense.dims())];
    let operands = operands.map(|(element_type, dims)| ArrayShape::new(element_type, dims));
    expect_shapes(site, &operands, &[ArrayShape::new(T::TYPE, &result_dims)])?;
    Ok(Box::new(move |call| {
        let (values, offsets, columns) = (call.operand::<T>(0)?, call.operand::<I>(1)?, call.operand::<I>(2)?);
        let (dense, result) = (call.operand::<T>(3)?, call.result::<T>(0)?);
        check_offsets(offsets, stored)?;
        if result.is_empty() {
            return Ok(());
        }
        let height = rows.div_ceil(task_count((stored + rows).saturating_mul(width), MIN_TASK_WORK));
        for_each(call.workers(), result.chunks_mut(height * width).enumerate(), |(task, strip)| {
            for (sums, ends) in strip.chunks_mut(width).zip(offsets[task * height..].windows(2)) {
                let run = ends[0].into() as usize..ends[1].into() as usize;
                let entries = values[run.clone()].iter().zip(&columns[run]);
                // JAX pads a sparse matrix with entries whose indices are out of range, and they count for nothing.
                let entries = entries.map(|(&value, &column)| (value, column.into() as usize)).filter(|e| e.1 < depth);
                sum_rows(sums, entries, dense);
            }
            Ok(())
        })
    }))
}

fn check_offsets<I: Element + Into<i64>>(offsets: &[I], stored: usize) -> Result {
    let mut previous = 0;
    for (row, offset) in offsets.iter().map(|&offset| offset.into()).enumerate() {
        if !(previous..=stored as i64).contains(&offset) {
            return Err(
                format!("operand 1: the offset of row {row} is {offset}, expected {previous} to {stored}").into()
            );
        }
        previous = offset;
    }
    Ok(())
}

/// Sets `sums` to a weighted sum of rows of `dense`. Each entry is a weight and a row.
#[inline]
fn sum_rows<T: Number>(sums: &mut [T], entries: impl Iterator<Item = (T, usize)>, dense: &[T]) {
    if let [sum] = sums {
        *sum = entries.fold(T::default(), |sum, (weight, row)| sum.plus_product(weight, dense[row]));
        return;
    }
    sums.fill(T::default());
    with_simd!(|_simd| {
        for (weight, row) in entries {
            let terms = &dense[row * sums.len()..][..sums.len()];
            for (sum, &term) in sums.iter_mut().zip(terms) {
                *sum = sum.plus_product(weight, term);
            }
        }
    });
}
