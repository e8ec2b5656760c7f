//! Checks of a call's shapes and attributes.

use executable::{Call, CallSite};
use hlo_ir::{ArrayShape, ElementType};

use crate::Result;

pub(crate) type Handler = Box<dyn Fn(&mut Call<'_>) -> Result + Send + Sync>;
pub(crate) type Instantiate = fn(&CallSite) -> Result<Handler>;

/// LAPACK's `info` for an invalid fourth argument, which is the matrix.
pub(crate) const NOT_FINITE: i32 = -4;
pub(crate) const NO_CONVERGENCE: i32 = 1;

/// The dimensions of an operand that holds a batch of matrices.
pub(crate) struct Batch {
    dims: Vec<usize>,
    pub(crate) count: usize,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

impl Batch {
    pub(crate) fn of_operand(site: &CallSite, operand: usize) -> Result<Self> {
        let shape = operand_shape(site, operand)?;
        let [ref dims @ .., rows, columns] = *shape.dims() else {
            return Err(format!("operand {operand} is {shape}, which holds no matrix").into());
        };
        if i32::try_from(rows.max(columns)).is_err() {
            return Err(format!("operand {operand} is {shape}, which is too large for LAPACK's 32-bit indices").into());
        }
        // A batch of nothing but empty arrays may be of any length, and takes no time.
        let is_empty = site.results().iter().all(|result| result.element_count() == 0);
        let count = if is_empty { 0 } else { ArrayShape::new(shape.element_type(), dims).element_count() };
        Ok(Self { dims: dims.to_vec(), count, rows, columns })
    }

    /// The shape that has an array of `dims` for each matrix.
    pub(crate) fn shape(&self, element_type: ElementType, dims: &[usize]) -> ArrayShape {
        ArrayShape::new(element_type, &[&self.dims, dims].concat())
    }

    pub(crate) fn info(&self) -> ArrayShape {
        self.shape(ElementType::S32, &[])
    }

    /// About the number of multiplications in a factorization of one matrix.
    pub(crate) fn factorization_work(&self) -> usize {
        (self.rows * self.columns).saturating_mul(self.rows.min(self.columns))
    }
}

pub(crate) fn operand_shape(site: &CallSite, operand: usize) -> Result<&ArrayShape> {
    Ok(site.operands().get(operand).ok_or_else(|| format!("operand {operand} is missing"))?)
}

pub(crate) fn expect_shapes(site: &CallSite, operands: &[ArrayShape], results: &[ArrayShape]) -> Result {
    for (role, actual, expected) in [("operand", site.operands(), operands), ("result", site.results(), results)] {
        if actual.len() != expected.len() {
            return Err(format!("expected {} {role}s, got {}", expected.len(), actual.len()).into());
        }
        for (position, (actual, expected)) in actual.iter().map(ArrayShape::without_layout).zip(expected).enumerate() {
            if actual != *expected {
                return Err(format!("{role} {position} is {actual}, expected {expected}").into());
            }
        }
    }
    Ok(())
}

/// One of LAPACK's option letters, which an attribute holds as an ASCII code.
pub(crate) fn letter(site: &CallSite, name: &str, choices: &str) -> Result<char> {
    let letter = char::from(site.attributes().integer::<u8>(name)?);
    if choices.contains(letter) {
        Ok(letter)
    } else {
        Err(format!("attribute {name:?} is {letter:?}, expected one of the letters {choices}").into())
    }
}
