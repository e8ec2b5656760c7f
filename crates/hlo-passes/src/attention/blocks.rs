//! Chooses the parts in which the scores of a chain are computed.
//!
//! The queries are cut into *bands*, each of which has code of its own and may leave out the keys that a mask hides from
//! it. A band is cut into equal *blocks* of heads and queries, which are the trips of its loops. Blocks never overlap, so
//! queries that are left over make a band of their own.

use std::ops::Range;

use hlo_ir::{Dims, ElementType, Op};

use super::chain::Link;
use super::masks::Masks;
use super::online::{Online, Visible};
use super::softmax::Softmax;
use crate::Capabilities;

/// Each band has kernels of its own, so more bands would cost more compile time than the few scores that they save.
const MAX_BANDS: usize = 8;
const MIN_BAND_QUERIES: usize = 128;

/// The scores that one thread works on. With the packed keys and values, they stay in a second-level cache of 512 KiB.
const THREAD_SCORES: usize = 80 << 10;
/// A thread takes several heads at once only if they have no more scores than this.
const THREAD_HEAD_SCORES: usize = 1 << 13;
/// Each block packs the keys and the values again, so it needs this many queries to reuse them.
const MIN_BLOCK_QUERIES: usize = 128;
/// Blocks are made smaller, down to this many queries, until there are enough for several threads.
const MIN_SHARED_QUERIES: usize = 32;
const ENOUGH_TRIPS: usize = 8;
/// With fewer trips, threads are better used within each step of a trip.
const MIN_PARALLEL_TRIPS: usize = 4;

/// Some queries, and the keys that they attend to.
pub(super) struct Band {
    pub(super) queries: Range<usize>,
    pub(super) keys: Range<usize>,
    /// The size of a block along each axis, which divides that of the band.
    pub(super) block: Dims,
    /// The keys that each block attends to, if the softmax is online.
    pub(super) visible: Visible,
}

pub(super) struct Blocks {
    pub(super) query_axis: usize,
    /// The axes that every output runs along. Blocks that differ along these write different parts of the outputs.
    pub(super) outer_axes: Dims,
    /// The other axes but that of the keys. Some output is a sum along each of these.
    pub(super) inner_axes: Dims,
    /// Whether threads share the trips over the outer axes.
    pub(super) is_parallel: bool,
    pub(super) bands: Vec<Band>,
    /// If this is there, the division is put off until after the last dot.
    pub(super) softmax: Option<Softmax>,
    pub(super) online: Option<Online>,
}

impl Blocks {
    /// Returns `None` if the chain is best left as it is. `may_skip` allows leaving out hidden keys.
    pub(super) fn plan(
        masks: &Masks<'_>,
        softmax: Option<Softmax>,
        may_skip: bool,
        target: Capabilities,
    ) -> Option<Self> {
        let &Masks { chain, query_axis, .. } = masks;
        let (sizes, scores) = (&chain.sizes, chain.score_count());
        if scores < target.min_blocked_scores {
            return None;
        }
        let axes = (0..sizes.len()).filter(|&axis| axis != chain.key_axis && sizes[axis] > 1);
        let (outer_axes, inner_axes): (Dims, Dims) =
            axes.partition(|&axis| chain.outputs.iter().all(|&output| chain.runs_along(output, axis)));
        let most_trips =
            |&axis: &usize| if axis == query_axis { sizes[axis].div_ceil(MIN_SHARED_QUERIES) } else { sizes[axis] };
        // The primitives that a parallel loop calls sum only in `f32`.
        let sums_in_f32 = |link: &Link| match link.shape.element_type() {
            ElementType::F64 => !link.has_scores,
            other => other.is_float() || !matches!(link.op, Op::Dot(_)),
        };
        let is_parallel = target.has_parallel_loops
            && outer_axes.iter().map(most_trips).product::<usize>() >= MIN_PARALLEL_TRIPS
            && chain.links.iter().all(sums_in_f32);
        let masked = may_skip.then(|| masked_bands(masks)).flatten();
        let online =
            softmax.filter(|_| is_parallel).and_then(|softmax| Online::plan(chain, &softmax, masked.is_some()));
        let gains = is_parallel || scores > 2 * target.block_scores || masked.is_some() || softmax.is_some();
        let mut blocks = Self { query_axis, outer_axes, inner_axes, is_parallel, bands: Vec::new(), softmax, online };

        let is_masked = masked.is_some();
        let whole = || vec![[0..sizes[query_axis], 0..sizes[chain.key_axis]]];
        for [mut queries, keys] in masked.filter(|_| blocks.online.is_none()).unwrap_or_else(whole) {
            while !queries.is_empty() {
                let mut band = sizes.clone();
                band[query_axis] = queries.len();
                band[chain.key_axis] = blocks.online.as_ref().map_or(keys.len(), |online| online.chunk);
                let block = blocks.block_sizes(&band, chain.key_axis, target);
                let end = queries.end - queries.len() % block[query_axis];
                let visible = match &blocks.online {
                    Some(online) => online.visible(is_masked.then_some(masks), queries.start..end, block[query_axis]),
                    None => Visible::All,
                };
                blocks.bands.push(Band { queries: queries.start..end, keys: keys.clone(), block, visible });
                queries.start = end;
            }
        }
        gains.then_some(blocks)
    }

    /// The sizes of a block. Heads are divided before queries, since no work is repeated between heads.
    fn block_sizes(&self, band: &Dims, key_axis: usize, target: Capabilities) -> Dims {
        let (mut block, queries) = (band.clone(), band[self.query_axis]);
        let [head_scores, scores] = match self.is_parallel {
            true => [THREAD_HEAD_SCORES, THREAD_SCORES],
            false if band.iter().product::<usize>() <= 2 * target.block_scores => return block,
            false => [target.block_scores; 2],
        };
        let others = |block: &Dims, axis: usize| block.iter().product::<usize>() / block[axis];
        let divisor = |size: usize, range: Range<usize>| range.rev().find(|&part| size.is_multiple_of(part));
        for axis in (0..band.len()).filter(|axis| ![key_axis, self.query_axis].contains(axis)) {
            block[axis] = divisor(band[axis], 1..(head_scores / others(&block, axis)).min(band[axis]) + 1).unwrap_or(1);
        }
        let mut most = (scores / others(&block, self.query_axis)).max(MIN_BLOCK_QUERIES);
        if self.is_parallel && self.outer_axes.contains(&self.query_axis) {
            let heads: usize = self.outer_axes.iter().map(|&axis| band[axis] / block[axis]).product();
            most = most.min(queries.div_ceil(ENOUGH_TRIPS.div_ceil(heads)).max(MIN_SHARED_QUERIES));
        }
        // The last query that a block sees decides the keys of all, so a block under a mask is no taller than it is wide.
        if let Some(Online { chunk, is_masked: true, .. }) = self.online {
            most = most.min(chunk);
        }
        let most = most.min(queries);
        block[self.query_axis] = divisor(queries, most.div_ceil(2)..most + 1)
            .or_else(|| divisor(queries, most..2 * most))
            .unwrap_or(queries / queries.div_ceil(most));
        block
    }
}

/// Cuts the queries into bands, each with its keys, if that leaves out a fifth of the scores.
pub(super) fn masked_bands(masks: &Masks<'_>) -> Option<Vec<[Range<usize>; 2]>> {
    let [queries, keys] = [masks.query_axis, masks.chain.key_axis].map(|axis| masks.chain.sizes[axis]);
    let length = queries.div_ceil(MAX_BANDS).next_multiple_of(MIN_BAND_QUERIES);
    let band = |start: usize| {
        let queries = start..queries.min(start + length);
        [queries.clone(), masks.visible_keys(&queries)]
    };
    let bands: Vec<_> = (0..queries).step_by(length).map(band).collect();
    let kept: usize = bands.iter().map(|[queries, keys]| queries.len() * keys.len()).sum();
    (kept / 4 <= queries * keys / 5).then_some(bands)
}
