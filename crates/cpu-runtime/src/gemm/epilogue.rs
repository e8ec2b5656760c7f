//! The epilogue: a generated kernel that applies elementwise ops, such as a bias and an activation, to each finished
//! part of the output while that part is still in cache.

use std::ops::Range;

use runtime_core::{Access, Concurrency, Invalid, Place};

use super::prefetch_queue::PrefetchQueue;
use super::tile::STRIP_BYTES;
use crate::addresses::{Addresses, Binder, BoundKernel};
use crate::program::{KernelCall, Slice};

/// An array smaller than this is assumed to be in cache, and is not prefetched.
const MIN_STREAM_BYTES: usize = 128 << 10;

/// At most this many arrays are prefetched. More would evict each other from the cache.
const MAX_STREAMS: usize = 8;

/// A large array that the epilogue reads or writes, with one element for each element of the output.
///
/// The array is assumed to be laid out like the output. A wrong guess only wastes prefetches.
struct Stream {
    address: Place,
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
        let (kernel, mut streams) = (binder.kernel(call, Concurrency::Parallel)?, Vec::new());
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

    /// Queues prefetches for a rectangle of each stream. The rows of the rectangle are too short for the hardware
    /// prefetchers to detect.
    pub(super) fn prefetch(
        &self,
        addresses: Addresses<'_>,
        [rows, columns]: [Range<usize>; 2],
        row_length: usize,
        prefetches: &mut PrefetchQueue<'_>,
    ) {
        for row in rows {
            for &Stream { address, element_bytes } in &self.streams {
                let start = addresses.get(address).0.addr() + (row * row_length + columns.start) * element_bytes;
                prefetches.add(start, STRIP_BYTES, (columns.len() * element_bytes).div_ceil(STRIP_BYTES));
            }
        }
    }
}
