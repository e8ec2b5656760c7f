//! Working matrices, and the columns of faer's views as slices.

use std::ops::{Index, IndexMut, Range};

use faer::{MatMut, MatRef};

use crate::Result;
use crate::scalar::{Scalar, zeros};

/// A matrix stored by columns without gaps. Unlike faer's, it reports a lack of memory as an error.
pub(crate) struct Matrix<T> {
    pub(crate) elements: Vec<T>,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

impl<T: Scalar> Matrix<T> {
    pub(crate) fn zeros(rows: usize, columns: usize) -> Result<Self> {
        Ok(Self { elements: zeros(rows.saturating_mul(columns))?, rows, columns })
    }

    pub(crate) fn identity(rows: usize, columns: usize) -> Result<Self> {
        let mut matrix = Self::zeros(rows, columns)?;
        (0..rows.min(columns)).for_each(|index| matrix[(index, index)] = T::ONE);
        Ok(matrix)
    }

    pub(crate) fn from_fn(rows: usize, columns: usize, element: impl Fn(usize, usize) -> T) -> Result<Self> {
        let mut matrix = Self::zeros(rows, columns)?;
        for column in 0..columns {
            matrix.column_mut(column).iter_mut().enumerate().for_each(|(row, slot)| *slot = element(row, column));
        }
        Ok(matrix)
    }

    pub(crate) fn copy_of(source: MatRef<'_, T>) -> Result<Self> {
        let mut matrix = Self::zeros(source.nrows(), source.ncols())?;
        copy(matrix.view_mut(), source);
        Ok(matrix)
    }

    /// An identity matrix whose leading block is `corner`.
    pub(crate) fn around<From: Scalar>(corner: &Matrix<From>, rows: usize, columns: usize) -> Result<Self> {
        let mut matrix = Self::identity(rows, columns)?;
        for column in 0..corner.columns {
            matrix.column_mut(column).iter_mut().zip(corner.column(column)).for_each(|(to, from)| *to = from.cast());
        }
        Ok(matrix)
    }

    #[inline]
    pub(crate) fn view(&self) -> MatRef<'_, T> {
        view(&self.elements, self.rows, self.columns)
    }

    #[inline]
    pub(crate) fn view_mut(&mut self) -> MatMut<'_, T> {
        view_mut(&mut self.elements, self.rows, self.columns)
    }

    #[inline]
    pub(crate) fn block(&self, rows: Range<usize>, columns: Range<usize>) -> MatRef<'_, T> {
        self.view().get(rows, columns)
    }

    #[inline]
    pub(crate) fn block_mut(&mut self, rows: Range<usize>, columns: Range<usize>) -> MatMut<'_, T> {
        self.view_mut().get_mut(rows, columns)
    }

    #[inline]
    pub(crate) fn column(&self, column: usize) -> &[T] {
        &self.elements[column * self.rows..][..self.rows]
    }

    #[inline]
    pub(crate) fn column_mut(&mut self, column: usize) -> &mut [T] {
        &mut self.elements[column * self.rows..][..self.rows]
    }

    /// The columns before `column`, and that column, both from `first_row` down.
    #[inline]
    pub(crate) fn split_at_column(&mut self, first_row: usize, column: usize) -> (MatRef<'_, T>, &mut [T]) {
        let (before, rest) = self.elements.split_at_mut(column * self.rows);
        (view(before, self.rows, column).get(first_row.., ..), &mut rest[first_row..self.rows])
    }
}

impl<T> Index<(usize, usize)> for Matrix<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, (row, column): (usize, usize)) -> &T {
        &self.elements[column * self.rows + row]
    }
}

impl<T> IndexMut<(usize, usize)> for Matrix<T> {
    #[inline(always)]
    fn index_mut(&mut self, (row, column): (usize, usize)) -> &mut T {
        &mut self.elements[column * self.rows + row]
    }
}

#[inline]
pub(crate) fn view<T>(elements: &[T], rows: usize, columns: usize) -> MatRef<'_, T> {
    MatRef::from_column_major_slice(elements, rows, columns)
}

#[inline]
pub(crate) fn view_mut<T>(elements: &mut [T], rows: usize, columns: usize) -> MatMut<'_, T> {
    MatMut::from_column_major_slice_mut(elements, rows, columns)
}

#[inline(always)]
pub(crate) fn column<T>(matrix: MatRef<'_, T>, index: usize) -> &[T] {
    matrix.col(index).try_as_col_major().expect("the matrix is stored by columns").as_slice()
}

#[inline(always)]
pub(crate) fn column_mut<T>(matrix: MatMut<'_, T>, index: usize) -> &mut [T] {
    matrix.col_mut(index).try_as_col_major_mut().expect("the matrix is stored by columns").as_slice_mut()
}

/// Copies between views with any strides. It is never inlined, because faer's copy is a great deal of code.
#[inline(never)]
pub(crate) fn copy<T: Scalar>(mut to: MatMut<'_, T>, from: MatRef<'_, T>) {
    to.copy_from(from);
}
