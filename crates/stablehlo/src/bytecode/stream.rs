//! The integers, lists and sections that bytecode is made of.

use std::ops::Range;

use crate::error::{Error, Result, bail, ensure};

/// A part of a file that is read from its start. Offsets count from the start of the file.
#[derive(Clone, Copy, Default)]
pub(super) struct Stream<'a> {
    /// The file, up to the end of this part.
    bytes: &'a [u8],
    offset: usize,
}

impl<'a> Stream<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, offset: 0 }
    }

    pub(super) fn rest(&self) -> &'a [u8] {
        &self.bytes[self.offset..]
    }

    pub(super) fn range(&self) -> Range<usize> {
        self.offset..self.bytes.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.offset == self.bytes.len()
    }

    /// Runs `read`, and gives its error the offset that it had reached.
    pub(super) fn placing<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        read(self).map_err(|error| error.placed(None, |message| format!("byte {}: {message}", self.offset)))
    }

    #[inline]
    pub(super) fn byte(&mut self) -> Result<u8> {
        let Some(&byte) = self.bytes.get(self.offset) else { bail!("the data ends too early") };
        self.offset += 1;
        Ok(byte)
    }

    pub(super) fn take(&mut self, length: usize) -> Result<Self> {
        ensure!(length <= self.rest().len(), "{length} bytes are needed, but {} are left", self.rest().len());
        let part = Self { bytes: &self.bytes[..self.offset + length], offset: self.offset };
        self.offset += length;
        Ok(part)
    }

    /// The number of zeros at the low end of the first byte is the number of bytes that follow it.
    #[inline]
    pub(super) fn varint(&mut self) -> Result<u64> {
        let first = self.byte()?;
        if first & 1 == 1 {
            return Ok((first >> 1).into());
        }
        let extra = first.trailing_zeros() as usize;
        let rest = self.take(extra)?.rest().iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
        Ok(if extra == 8 { rest } else { (rest << 8 | u64::from(first)) >> (extra + 1) })
    }

    pub(super) fn signed(&mut self) -> Result<i64> {
        self.varint().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    #[inline]
    pub(super) fn index(&mut self) -> Result<usize> {
        Ok(self.varint()?.try_into().unwrap_or(usize::MAX))
    }

    /// A number with a flag in its lowest bit.
    pub(super) fn flagged(&mut self) -> Result<(usize, bool)> {
        self.index().map(|value| (value >> 1, value & 1 == 1))
    }

    /// A signed number that must not be negative.
    pub(super) fn size(&mut self) -> Result<usize> {
        let value = self.signed()?;
        value.try_into().map_err(|_| Error::invalid(format_args!("a size cannot be {value}")))
    }

    /// The bits of an integer or a float of this width, up to 64 of them.
    pub(super) fn bits(&mut self, width: u32) -> Result<u64> {
        match width {
            ..=8 => self.byte().map(u64::from),
            9..=64 => self.signed().map(|bits| bits as u64),
            _ => Ok(self.list(Self::signed)?.first().map_or(0, |&low| low as u64)),
        }
    }

    pub(super) fn f64(&mut self) -> Result<f64> {
        self.bits(64).map(f64::from_bits)
    }

    /// The length of a list. Each item takes a byte at least, so a damaged length cannot exhaust memory.
    pub(super) fn count(&mut self) -> Result<usize> {
        let count = self.index()?;
        ensure!(count <= self.rest().len(), "a list of {count} items cannot fit in {} bytes", self.rest().len());
        Ok(count)
    }

    pub(super) fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.count()?).map(|_| item(self)).collect()
    }

    pub(super) fn blob(&mut self) -> Result<Self> {
        let length = self.index()?;
        self.take(length)
    }

    /// A string that ends with a zero byte.
    pub(super) fn terminated(&mut self) -> Result<&'a str> {
        let Some(length) = memchr::memchr(0, self.rest()) else { bail!("a string does not end") };
        str::from_utf8(&self.take(length + 1)?.rest()[..length]).map_err(|_| Error::invalid("a string is not UTF-8"))
    }

    pub(super) fn align(&mut self, alignment: usize) -> Result<()> {
        ensure!(alignment.is_power_of_two(), "an alignment cannot be {alignment}");
        self.take(self.offset.wrapping_neg() & (alignment - 1)).map(drop)
    }

    /// The number of a section, and its contents.
    pub(super) fn section(&mut self) -> Result<(usize, Self)> {
        const IS_ALIGNED: u8 = 0x80;
        let (tag, length) = (self.byte()?, self.index()?);
        if tag & IS_ALIGNED != 0 {
            let alignment = self.index()?;
            self.align(alignment)?;
        }
        Ok(((tag & !IS_ALIGNED).into(), self.take(length)?))
    }
}

/// An entry of one of the file's tables.
pub(super) fn entry<'a, T>(table: &'a [T], index: usize, what: &str) -> Result<&'a T> {
    table.get(index).ok_or_else(|| Error::invalid(format_args!("there is no {what} {index}")))
}
