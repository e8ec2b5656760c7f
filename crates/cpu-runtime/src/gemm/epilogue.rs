//! The generated kernel that finishes blocks of the output, and the large arrays that it goes through.

use std::ops::Range;

use super::tile::STRIP_BYTES;
use super::upcoming::Upcoming;
use crate::addresses::{Access, Address, Addresses, Binder, BoundKernel};
use crate::error::Invalid;
use crate::program::{KernelCall, Slice};

/// A smaller array is assumed to be in cache.
const MIN_STREAM_BYTES: usize = 128 << 10;

/// More would push each other out of the cache.
const MAX_STREAMS: usize = 8;

/// An array with an element for each of the output's. It is only prefetched, so its layout may be guessed wrongly.
struct Stream {
    address: Address,
    element_bytes: usize,
}

pub(super) struct Epilogue {
    pub(super) kernel: BoundKernel,
    streams: Vec<Stream>,
}

impl Epilogue {
    pub(super) fn new(
        call: &KernelCall,
        output: Slice,
        elements: usize,
        binder: &mut Binder<'_>,
    ) -> Result<Self, Invalid> {
        let (kernel, mut streams) = (binder.kernel(call)?, Vec::new());
        let mut seen = vec![output];
        for &slice in call.reads.iter().chain(&call.writes) {
            let element_bytes = [1, 2, 4, 8].into_iter().find(|bytes| bytes * elements == slice.size_bytes);
            if let Some(element_bytes) = element_bytes
                && slice.size_bytes >= MIN_STREAM_BYTES
                && !seen.contains(&slice)
                && streams.len() < MAX_STREAMS
            {
                seen.push(slice);
                streams.push(Stream { address: binder.slice(slice, Access::Read)?, element_bytes });
            }
        }
        Ok(Self { kernel, streams })
    }

    pub(super) fn has_streams(&self) -> bool {
        !self.streams.is_empty()
    }

    /// Asks for a block of each stream. The pieces of its rows are too short for the processor's own prefetchers.
    pub(super) fn prefetch(
        &self,
        addresses: Addresses<'_>,
        [rows, columns]: [Range<usize>; 2],
        row_length: usize,
        upcoming: &mut Upcoming<'_>,
    ) {
        for row in rows {
            for &Stream { address, element_bytes } in &self.streams {
                let start = addresses.get(address).0.addr() + (row * row_length + columns.start) * element_bytes;
                upcoming.add(start, STRIP_BYTES, (columns.len() * element_bytes).div_ceil(STRIP_BYTES));
            }
        }
    }
}
