//! As much of FlatBuffers as reading an export takes, with every offset checked.
//!
//! The `flatbuffers` crate reads only through unsafe code that is generated from a schema.

use std::ops::Range;

use crate::error::{Error, Result};

fn damaged(offset: usize) -> Error {
    Error::invalid(format_args!("byte {offset}: the export is truncated or damaged"))
}

fn read<const N: usize>(bytes: &[u8], offset: usize) -> Result<[u8; N]> {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or_else(|| damaged(offset))
}

/// The place that the offset at `offset` points to.
fn follow(bytes: &[u8], offset: usize) -> Result<usize> {
    Ok(offset.saturating_add(u32::from_le_bytes(read(bytes, offset)?) as usize))
}

/// The bytes of the vector at `offset`, whose elements take `stride` bytes each.
fn vector(bytes: &[u8], offset: usize, stride: usize) -> Result<Range<usize>> {
    let length = (u32::from_le_bytes(read(bytes, offset)?) as usize).saturating_mul(stride);
    let range = offset + 4..(offset + 4).saturating_add(length);
    if range.end <= bytes.len() { Ok(range) } else { Err(damaged(offset)) }
}

/// A record, whose fields are known by their numbers.
#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    bytes: &'a [u8],
    offset: usize,
    /// The offset of each field from the start of the table, or zero for one that is absent.
    slots: &'a [[u8; 2]],
}

impl<'a> Table<'a> {
    pub(super) fn root(bytes: &'a [u8]) -> Result<Self> {
        Self::at(bytes, follow(bytes, 0)?)
    }

    fn at(bytes: &'a [u8], offset: usize) -> Result<Self> {
        let distance = i32::from_le_bytes(read(bytes, offset)?);
        let layout = usize::try_from(offset as i64 - i64::from(distance)).map_err(|_| damaged(offset))?;
        let length = usize::from(u16::from_le_bytes(read(bytes, layout)?));
        let slots = bytes.get(layout + 4..layout + length).ok_or_else(|| damaged(layout))?;
        Ok(Self { bytes, offset, slots: slots.as_chunks().0 })
    }

    fn field(&self, number: usize) -> Option<usize> {
        let distance = u16::from_le_bytes(*self.slots.get(number)?);
        (distance != 0).then_some(self.offset + usize::from(distance))
    }

    pub(super) fn has(&self, number: usize) -> bool {
        self.field(number).is_some()
    }

    /// A field that is absent is zero, here, or empty, below.
    pub(super) fn byte(&self, number: usize) -> Result<u8> {
        self.field(number).map_or(Ok(0), |offset| Ok(read::<1>(self.bytes, offset)?[0]))
    }

    pub(super) fn table(&self, number: usize) -> Result<Self> {
        Self::at(self.bytes, follow(self.bytes, self.field(number).ok_or_else(|| damaged(self.offset))?)?)
    }

    /// The bytes of a vector whose elements take `stride` bytes each.
    pub(super) fn vector(&self, number: usize, stride: usize) -> Result<Range<usize>> {
        self.field(number).map_or(Ok(0..0), |offset| vector(self.bytes, follow(self.bytes, offset)?, stride))
    }

    /// A vector of unsigned integers of `stride` bytes.
    pub(super) fn indices(&self, number: usize, stride: usize) -> Result<Vec<usize>> {
        let value = |bytes: &[u8]| bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte));
        Ok(self.bytes[self.vector(number, stride)?].chunks(stride).map(value).collect())
    }

    pub(super) fn tables(&self, number: usize) -> Result<Vec<Self>> {
        self.vector(number, 4)?.step_by(4).map(|offset| Self::at(self.bytes, follow(self.bytes, offset)?)).collect()
    }

    /// The strings are left as bytes, so that the caller can count them before it spends time on them.
    pub(super) fn strings(&self, number: usize) -> Result<Vec<&'a [u8]>> {
        let string = |offset| Ok(&self.bytes[vector(self.bytes, follow(self.bytes, offset)?, 1)?]);
        self.vector(number, 4)?.step_by(4).map(string).collect()
    }
}
