//! Matrices in the widest type, and calls of the handlers on them.

use executable::{Buffer, CallSite, CustomCallError, Operand, Platform, TargetMachineOptions, Workers};
use hlo_ir::ArrayShape;
use hlo_ir::ElementType::{self, C64, C128, F32, F64, S32, S64};
use num_complex::Complex64 as C;

pub(crate) const TYPES: [ElementType; 4] = [F32, F64, C64, C128];

/// Stored by columns. A vector is one column.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Matrix(pub(crate) usize, pub(crate) usize, pub(crate) Vec<C>);

impl Matrix {
    pub(crate) fn new(rows: usize, columns: usize, element: impl Fn(usize, usize) -> C) -> Self {
        Self(rows, columns, (0..rows * columns).map(|at| element(at % rows, at / rows)).collect())
    }

    pub(crate) fn real(rows: usize, by_columns: &[f64]) -> Self {
        Self(rows, by_columns.len() / rows, by_columns.iter().map(C::from).collect())
    }

    /// Exact in every type.
    pub(crate) fn random(element_type: ElementType, rows: usize, columns: usize) -> Self {
        let part = |at: usize| ((at as f64 + 1.0).powi(2).sin() * 1024.0).round() / 1024.0;
        let imaginary = f64::from(element_type.is_complex());
        Self::new(rows, columns, |i, j| C::new(part(i * 101 + j), imaginary * part(i + j * 103 + 7)))
    }

    pub(crate) fn identity(order: usize) -> Self {
        Self::new(order, order, |i, j| f64::from(i == j).into())
    }

    pub(crate) fn at(&self, row: usize, column: usize) -> C {
        self.2[column * self.0 + row]
    }

    pub(crate) fn map(&self, element: impl Fn(usize, usize, C) -> C) -> Self {
        Self::new(self.0, self.1, |i, j| element(i, j, self.at(i, j)))
    }

    pub(crate) fn part(&self, rows: usize, columns: usize, keep: impl Fn(usize, usize) -> bool) -> Self {
        Self::new(rows, columns, |i, j| if keep(i, j) { self.at(i, j) } else { C::ZERO })
    }

    pub(crate) fn times(&self, other: &Self) -> Self {
        let mut product = Self::new(self.0, other.1, |_, _| C::ZERO);
        for (j, sums) in product.2.chunks_mut(self.0.max(1)).enumerate() {
            for (k, column) in self.2.chunks(self.0).enumerate() {
                let weight = other.at(k, j);
                sums.iter_mut().zip(column).for_each(|(sum, x)| *sum += x * weight);
            }
        }
        product
    }

    pub(crate) fn adjoint(&self) -> Self {
        Self::new(self.1, self.0, |i, j| self.at(j, i).conj())
    }

    #[track_caller]
    pub(crate) fn assert_near(&self, expected: &Self, element_type: ElementType) {
        let tolerance = if element_type.real_type() == F32 { 2e-4 } else { 1e-11 };
        assert_eq!((self.0, self.1), (expected.0, expected.1));
        for (actual, expected) in self.2.iter().zip(&expected.2) {
            assert!((actual - expected).norm() <= tolerance, "{element_type}: {actual} is not {expected}");
        }
    }
}

pub(crate) type Array<'a> = (ElementType, &'a [usize]);

pub(crate) fn buffer((element_type, dims): Array<'_>, elements: &[C]) -> Buffer {
    let mut bytes = Vec::new();
    for part in elements.iter().flat_map(|x| [x.re, x.im].into_iter().take(1 + usize::from(element_type.is_complex())))
    {
        match element_type {
            S32 => bytes.extend((part as i32).to_le_bytes()),
            S64 => bytes.extend((part as i64).to_le_bytes()),
            F32 | C64 => bytes.extend((part as f32).to_le_bytes()),
            _ => bytes.extend(part.to_le_bytes()),
        }
    }
    Buffer::from_bytes(ArrayShape::new(element_type, dims), &bytes).unwrap()
}

pub(crate) fn elements(buffer: &Buffer) -> Vec<C> {
    let (element_type, bytes) = (buffer.shape().element_type(), buffer.as_bytes());
    let parts: Vec<f64> = match element_type {
        S32 => bytes.as_chunks().0.iter().map(|&part| i32::from_le_bytes(part).into()).collect(),
        S64 => bytes.as_chunks().0.iter().map(|&part| i64::from_le_bytes(part) as f64).collect(),
        F32 | C64 => bytes.as_chunks().0.iter().map(|&part| f32::from_le_bytes(part).into()).collect(),
        _ => bytes.as_chunks().0.iter().map(|&part| f64::from_le_bytes(part)).collect(),
    };
    let numbers = parts.chunks(1 + usize::from(element_type.is_complex()));
    numbers.map(|parts| C::new(parts[0], parts.get(1).copied().unwrap_or(0.0))).collect()
}

/// Calls the routine for the type of the first result. Each operand is a matrix and its rank. Unitary routines go by
/// their real names.
pub(crate) fn lapack(
    name: &str,
    letters: &[(&str, char)],
    operands: &[(&Matrix, usize)],
    results: &[Array<'_>],
) -> Result<Vec<Matrix>, CustomCallError> {
    let attributes: Vec<_> = letters.iter().map(|&(name, letter)| format!("{name} = {} : ui8", letter as u8)).collect();
    let operands: Vec<_> = operands.iter().map(|&(matrix, rank)| (results[0].0, matrix, rank)).collect();
    batched(&target(name, results[0].0), &attributes.join(", "), &operands, results)
}

pub(crate) fn target(name: &str, element_type: ElementType) -> String {
    let prefix = ['s', 'd', 'c', 'z'][TYPES.iter().position(|&other| other == element_type).unwrap()];
    match (element_type.is_complex(), name.split_at(2)) {
        (true, ("or", rest)) => format!("lapack_{prefix}un{rest}_ffi"),
        (true, ("sy", rest)) => format!("lapack_{prefix}he{rest}_ffi"),
        _ => format!("lapack_{prefix}{name}_ffi"),
    }
}

/// Runs a batch of two in which the first entry is all zeros, and returns the second.
pub(crate) fn batched(
    target: &str,
    attributes: &str,
    operands: &[(ElementType, &Matrix, usize)],
    results: &[Array<'_>],
) -> Result<Vec<Matrix>, CustomCallError> {
    let buffers = operands.iter().map(|&(element_type, matrix, rank)| {
        buffer(
            (element_type, &[2, matrix.0, matrix.1][..=rank]),
            &[&vec![C::ZERO; matrix.2.len()], &matrix.2[..]].concat(),
        )
    });
    let shapes = results.iter().map(|&(element_type, dims)| ArrayShape::new(element_type, &[&[2], dims].concat()));
    let outputs = call(target, attributes, &buffers.collect::<Vec<_>>(), shapes.collect())?;
    let matrices = outputs.iter().zip(results).map(|(output, &(_, dims))| {
        let (rows, columns) = (*dims.first().unwrap_or(&1), *dims.get(1).unwrap_or(&1));
        Matrix(rows, columns, elements(output).split_off(rows * columns))
    });
    Ok(matrices.collect())
}

/// Also checks that the results depend neither on the order of the handler's tasks, nor on what their memory held.
pub(crate) fn call(
    target: &str,
    attributes: &str,
    operands: &[Buffer],
    results: Vec<ArrayShape>,
) -> Result<Vec<Buffer>, CustomCallError> {
    let shapes = operands.iter().map(|operand| operand.shape().clone()).collect();
    let site = CallSite::new(
        target,
        &format!("{{{attributes}}}").as_str().into(),
        shapes,
        results,
        &TargetMachineOptions::default().into(),
    );
    let handler = cpu_custom_calls::registry().instantiate(Platform::Cpu, site)?;
    let outputs = handler.execute_on_buffers(&Vec::from_iter(operands), &[])?;
    let stale = |like: &Buffer| Buffer::from_bytes(like.shape().clone(), &vec![0x7f; like.as_bytes().len()]).unwrap();
    let mut again: Vec<_> = outputs.iter().map(stale).collect();
    let backward = |count: usize, task: &(dyn Fn(usize) + Sync)| (0..count).rev().for_each(task);
    let operands = operands.iter().map(|operand| Operand::Bytes(operand.as_bytes()));
    handler.execute_with_workers(operands, again.iter_mut().map(Buffer::as_bytes_mut), Workers::new(&backward))?;
    assert!(outputs.iter().map(Buffer::as_bytes).eq(again.iter().map(Buffer::as_bytes)), "{target} is not repeatable");
    Ok(outputs)
}

pub(crate) fn info(results: &[Matrix]) -> f64 {
    results.last().unwrap().2[0].re
}
