//! Reads the windows of a convolution whose input is padded, without a padded copy of that input.
//!
//! Each row of the left operand is one window. An *interior* window lies wholly within the image, and is read in place
//! like any other row. A window that overhangs a border is *gathered*: its part of the image is copied into a row of
//! zeros. Both give the same terms in the same order, so it does not matter which windows share a tile.

use std::ops::Range;

use runtime_core::{Invalid, require};
use smallvec::SmallVec;

use crate::program::{Contraction, Padding};

/// The most axes in the depth of a padded contraction, which bounds the recursion over them.
const MAX_DEPTH_AXES: usize = 64;

/// An axis of the depth.
struct DepthAxis {
    size: usize,
    stride_bytes: usize,
    /// The number of positions of the depth that one step along this axis covers.
    span: usize,
}

/// A padded dimension of the image. Distances are in elements, from the start of the padding.
struct PaddedDimension {
    /// The number of consecutive rows whose windows start at the same place in this dimension.
    row_span: usize,
    window_count: usize,
    window_stride: usize,
    depth_axis: usize,
    tap_stride: usize,
    image: Range<usize>,
    /// The windows that do not overhang the image.
    interior: Range<usize>,
}

pub(super) struct Borders {
    dimensions: Vec<PaddedDimension>,
    depth: Vec<DepthAxis>,
    /// From this axis of the depth on, a window is contiguous in memory, and no later axis is padded.
    first_contiguous_axis: usize,
    element_bytes: usize,
    /// The number of elements from the corner of the padding to the first element of the image.
    pub(super) before: usize,
    /// One more than the index of the last element of the image that can be read.
    pub(super) extent: usize,
}

/// The taps, among `count`, for which `start + tap * stride` lies in `image`.
fn within(image: &Range<usize>, start: usize, stride: usize, count: usize) -> Range<usize> {
    let first_from = |bound: usize| bound.saturating_sub(start).div_ceil(stride).min(count);
    first_from(image.start)..first_from(image.end)
}

impl Borders {
    /// Returns `None` if there is no padding. No axis is empty, and `extent` is what the left operand's would be if the
    /// padding were in memory.
    pub(super) fn new(contraction: &Contraction, mut extent: usize) -> Result<Option<Self>, Invalid> {
        let Contraction { rows, depth, padding, .. } = contraction;
        if padding.is_empty() {
            return Ok(None);
        }
        require!(depth.len() <= MAX_DEPTH_AXES, "the depth of a padded operand has more than {MAX_DEPTH_AXES} axes");
        require!(isize::try_from(extent).is_ok(), "the padded operand is too large");
        let mut dimensions = Vec::new();
        for (at, &Padding { row_axis, depth_axis, before, last }) in padding.iter().enumerate() {
            require!(row_axis < rows.len() && depth_axis < depth.len(), "a padded axis does not exist");
            let shares_an_axis = |other: &Padding| other.row_axis == row_axis || other.depth_axis == depth_axis;
            require!(!padding[..at].iter().any(shares_an_axis), "an axis is padded twice");
            let (windows, taps) = (rows[row_axis], depth[depth_axis]);
            require!(windows.lhs_stride > 0 && taps.lhs_stride > 0, "a padded axis does not move");
            let window_reach = (taps.size - 1) * taps.lhs_stride;
            let reach = (windows.size - 1) * windows.lhs_stride + window_reach;
            require!(before <= reach && last <= reach - before, "the windows do not reach all of a padded dimension");
            extent -= reach - last;
            let image = before..before + last + 1;
            let interior_starts = before..image.end.saturating_sub(window_reach);
            dimensions.push(PaddedDimension {
                row_span: rows[row_axis + 1..].iter().map(|axis| axis.size).product(),
                window_count: windows.size,
                window_stride: windows.lhs_stride,
                depth_axis,
                tap_stride: taps.lhs_stride,
                interior: within(&interior_starts, 0, windows.lhs_stride, windows.size),
                image,
            });
        }
        let element_bytes = contraction.lhs_type.size_bytes();
        let axis = |at: usize| DepthAxis {
            size: depth[at].size,
            stride_bytes: depth[at].lhs_stride.saturating_mul(element_bytes),
            span: depth[at + 1..].iter().map(|axis| axis.size).product(),
        };
        let depth: Vec<_> = (0..depth.len()).map(axis).collect();
        let last_strided = depth.iter().rposition(|axis| axis.stride_bytes != axis.span.saturating_mul(element_bytes));
        let after_strided = last_strided.map_or(0, |axis| axis + 1);
        Ok(Some(Self {
            first_contiguous_axis: padding.iter().map(|padding| padding.depth_axis).fold(after_strided, usize::max),
            before: padding.iter().map(|padding| padding.before).sum(),
            dimensions,
            depth,
            element_bytes,
            extent,
        }))
    }

    /// Returns a row such that all windows from `row` up to that one are interior. It is `row` only if that window is not.
    pub(super) fn interior_end(&self, row: usize) -> usize {
        let end = |dimension: &PaddedDimension| {
            let outer = row / dimension.row_span;
            let window = outer % dimension.window_count;
            match dimension.interior.contains(&window) {
                true => (outer + dimension.interior.end - window) * dimension.row_span,
                false => row,
            }
        };
        self.dimensions.iter().map(end).fold(usize::MAX, usize::min)
    }

    /// Copies the positions `depth` of the window of `row` to `target`, with zeros for the padding. `window` is where the
    /// window would start if the padding were in memory.
    ///
    /// # Safety
    /// `window` is that of `row` in an image of [`Self::extent`] elements, and `target` has room for `depth`.
    pub(super) unsafe fn gather(&self, row: usize, window: *const u8, depth: &Range<usize>, target: *mut u8) {
        let mut taps: SmallVec<[Range<usize>; 4]> = self.depth.iter().map(|axis| 0..axis.size).collect();
        let mut overhangs = false;
        for dimension in &self.dimensions {
            let (number, taps) = (row / dimension.row_span % dimension.window_count, &mut taps[dimension.depth_axis]);
            if !dimension.interior.contains(&number) {
                *taps = within(&dimension.image, number * dimension.window_stride, dimension.tap_stride, taps.end);
                overhangs = true;
            }
        }
        // SAFETY: the caller vouches for the target, and these taps are in the image.
        unsafe {
            if overhangs {
                target.write_bytes(0, depth.len() * self.element_bytes);
            }
            self.copy(&taps, 0, (0, window), depth, target);
        }
    }

    /// Copies `taps` of the axes from `axis` on, as far as they lie in `depth`. The outer axes have brought the depth to
    /// `position`, and the address to `source`.
    ///
    /// # Safety
    /// As for [`Self::gather`], and all of `taps` are in the image.
    unsafe fn copy(
        &self,
        taps: &[Range<usize>],
        axis: usize,
        (position, source): (usize, *const u8),
        depth: &Range<usize>,
        target: *mut u8,
    ) {
        let copy_contiguous = |position: usize, source: *const u8| {
            let inner = self.first_contiguous_axis;
            let [first, end] = self
                .depth
                .get(inner)
                .map_or([0, 1], |axis| [taps[inner].start, taps[inner].end].map(|tap| tap * axis.span));
            let (start, end) = (depth.start.max(position + first), depth.end.min(position + end));
            if start < end {
                let [from, to, count] =
                    [start - position, start - depth.start, end - start].map(|n| n * self.element_bytes);
                // SAFETY: the caller vouches for both ranges.
                unsafe { target.add(to).copy_from_nonoverlapping(source.wrapping_add(from), count) };
            }
        };
        if axis == self.first_contiguous_axis {
            return copy_contiguous(position, source);
        }
        let DepthAxis { stride_bytes, span, .. } = self.depth[axis];
        for tap in taps[axis].clone() {
            let (position, source) = (position + tap * span, source.wrapping_add(tap * stride_bytes));
            if position >= depth.end {
                break;
            } else if axis + 1 == self.first_contiguous_axis {
                copy_contiguous(position, source);
            } else if position + span > depth.start {
                // SAFETY: the caller's promises are the same.
                unsafe { self.copy(taps, axis + 1, (position, source), depth, target) };
            }
        }
    }
}
