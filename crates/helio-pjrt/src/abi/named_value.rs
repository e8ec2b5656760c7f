//! PJRT's pair of a name and a value, in which options and attributes travel.

use std::slice;

use super::{Address, Header};
use crate::error::{Error, Result};

const STRING: i32 = 0;
const INTEGER: i32 = 1;
const INTEGER_LIST: i32 = 2;
const FLOAT: i32 = 3;
const FLAG: i32 = 4;

#[repr(C)]
union Value {
    address: Address,
    integer: i64,
    float: f32,
    flag: u8,
}

/// `name` and, for a string or a list, `value` point to memory that lives as long as this does.
#[repr(C)]
pub(crate) struct NamedValue {
    header: Header,
    name: Address,
    name_length: usize,
    kind: i32,
    value: Value,
    value_length: usize,
}

impl NamedValue {
    const fn new(name: &'static str, kind: i32, value: Value, value_length: usize) -> Self {
        let header = Header::new(size_of::<Self>());
        Self { header, name: Address::of(name), name_length: name.len(), kind, value, value_length }
    }

    pub(crate) const fn integers(name: &'static str, values: &'static [i64]) -> Self {
        Self::new(name, INTEGER_LIST, Value { address: Address::of(values) }, values.len())
    }

    pub(crate) const fn float(name: &'static str, float: f32) -> Self {
        Self::new(name, FLOAT, Value { float }, 1)
    }

    pub(crate) fn name(&self) -> Result<&str> {
        // SAFETY: the name lives as long as `self`.
        unsafe { text(self.name, self.name_length) }
    }

    /// The value as an environment variable would hold it. A list has no such form.
    pub(crate) fn to_text(&self) -> Result<String> {
        // SAFETY: the kind says which member is set, and a string lives as long as `self`.
        unsafe {
            match self.kind {
                STRING => text(self.value.address, self.value_length).map(str::to_owned),
                INTEGER => Ok(self.value.integer.to_string()),
                FLOAT => Ok(self.value.float.to_string()),
                FLAG => Ok((self.value.flag != 0).to_string()),
                _ => Err(Error::invalid(format!("the option {:?} must be a string, a number or a flag", self.name()?))),
            }
        }
    }
}

/// # Safety
/// `start` is null, or points to `length` bytes that outlive the result.
unsafe fn text<'a>(start: Address, length: usize) -> Result<&'a str> {
    // SAFETY: the caller vouches for the bytes.
    let bytes = if start.0.is_null() { &[] } else { unsafe { slice::from_raw_parts(start.0.cast(), length) } };
    str::from_utf8(bytes).map_err(|cause| Error::invalid(format!("an option is not text: {cause}")))
}

#[cfg(test)]
pub(crate) fn layout() -> crate::tests::Layout {
    crate::tests::layout!(PJRT_NamedValue = NamedValue: name, name_length, kind, value, value_length)
}
