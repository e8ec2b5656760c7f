//! Maps one index of a contraction, such as the depth, to byte offsets in one operand.
//!
//! An index may stand for several axes. Take a 3 by 3 convolution over an image of 10 by 10 pixels with 8 `f32`
//! channels. Its depth is the window's row, the window's column and the channel, with strides of 320, 32 and 4 bytes.
//! The last two axes continue each other and merge, which leaves 3 *runs* of 24 positions: at offsets 0, 320 and 640,
//! each with a step of 4 bytes. The kernels loop over runs, so their inner loops only add a constant.

use std::ops::Range;

use smallvec::SmallVec;

/// `count` equally spaced positions, the first at the byte `offset`. Their spacing is the step of the [`LoopNest`].
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Run {
    pub(super) offset: usize,
    pub(super) count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Loop {
    size: usize,
    stride: usize,
}

/// The axes of one index as nested loops. Two neighbouring loops are merged if the outer one continues the inner one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct LoopNest {
    inner: Loop,
    /// The other loops, from the innermost to the outermost.
    outer: SmallVec<[Loop; 2]>,
}

impl LoopNest {
    /// `axes` are sizes with strides in elements, outermost first.
    pub(super) fn new(axes: impl DoubleEndedIterator<Item = (usize, usize)>, element_bytes: usize) -> Self {
        let mut loops = SmallVec::<[Loop; 2]>::new();
        for (size, stride) in axes.rev().filter(|axis| axis.0 > 1) {
            let stride = stride * element_bytes;
            match loops.last_mut() {
                Some(inner) if inner.size * inner.stride == stride => inner.size *= size,
                _ => loops.push(Loop { size, stride }),
            }
        }
        let inner = if loops.is_empty() { Loop { size: 1, stride: element_bytes } } else { loops.remove(0) };
        Self { inner, outer: loops }
    }

    /// The distance in bytes between neighbouring positions of a run.
    pub(super) fn step(&self) -> usize {
        self.inner.stride
    }

    /// The number of positions in a run.
    pub(super) fn run_length(&self) -> usize {
        self.inner.size
    }

    pub(super) fn is_one_run(&self) -> bool {
        self.outer.is_empty()
    }

    #[inline]
    pub(super) fn offset(&self, position: usize) -> usize {
        if self.is_one_run() {
            return position * self.inner.stride;
        }
        self.run_offset(position / self.inner.size) + position % self.inner.size * self.inner.stride
    }

    #[inline]
    fn run_offset(&self, mut run: usize) -> usize {
        let (outermost, others) = self.outer.split_last().expect("there are several runs");
        let mut offset = 0;
        for &Loop { size, stride } in others {
            offset += run % size * stride;
            run /= size;
        }
        offset + run * outermost.stride
    }

    #[inline]
    pub(super) fn for_runs(&self, positions: Range<usize>, mut visit: impl FnMut(Run)) {
        if self.is_one_run() {
            return visit(Run { offset: positions.start * self.inner.stride, count: positions.len() });
        }
        let (mut run, mut skipped) = (positions.start / self.inner.size, positions.start % self.inner.size);
        let mut remaining = positions.len();
        while remaining > 0 {
            let count = remaining.min(self.inner.size - skipped);
            visit(Run { offset: self.run_offset(run) + skipped * self.inner.stride, count });
            (run, skipped, remaining) = (run + 1, 0, remaining - count);
        }
    }

    /// Lists the runs that cover `positions`. `buffer` must have room for one run for each position.
    #[inline]
    pub(super) fn runs<'a>(&self, positions: Range<usize>, buffer: &'a mut [Run]) -> Runs<'a> {
        let mut count = 0;
        self.for_runs(positions, |run| {
            buffer[count] = run;
            count += 1;
        });
        Runs { runs: &buffer[..count], step: self.step() }
    }
}

/// A range of positions as an explicit list of runs, with the step within each run.
#[derive(Clone, Copy)]
pub(super) struct Runs<'a> {
    pub(super) runs: &'a [Run],
    pub(super) step: usize,
}
