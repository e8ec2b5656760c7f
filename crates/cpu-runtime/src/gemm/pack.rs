//! The packing kernel, which copies part of an operand into contiguous lines of the output's type.
//!
//! A *line* is one row of the copy, and a *lane* is a position within a line. For the right operand the lanes are
//! columns, and there is a line for each position of the depth. For the left operand the lanes are the depth, and there
//! is a line for each row. The source's layout selects one of three methods: vector copies if its lanes are contiguous,
//! transposition in registers if its lines are, and otherwise a gather of single elements.

use bytemuck::Pod;

use super::loop_nest::Runs;
use super::vector::{Load, MAX_LANES, Vector};

/// The arguments of the copy `target[line][lane] = source[lines[line] + lanes[lane]]`.
pub(super) struct Pack<'a> {
    pub(super) source: *const u8,
    pub(super) lanes: Runs<'a>,
    pub(super) lines: Runs<'a>,
    pub(super) target: *mut u8,
    pub(super) target_stride: usize,
    /// Whether a line may be padded to a whole number of vectors. Only the transposition obeys `false`, and only
    /// transposing into the real output needs it.
    pub(super) may_pad: bool,
}

/// # Safety
/// The CPU has the instruction set, and all that `pack` describes is in bounds.
#[inline(always)]
pub(super) unsafe fn pack<V: Vector + Load<E>, E: Pod>(pack: &Pack<'_>) {
    // SAFETY: the caller's promises are the same.
    unsafe {
        if pack.lanes.step == size_of::<E>() && (pack.lines.step != size_of::<E>() || pack.lanes.runs.len() == 1) {
            return copy::<V, E>(pack);
        }
        let (mut sources, mut count, mut target) = ([pack.source.cast::<E>(); MAX_LANES], 0, pack.target);
        let mut remaining: usize = pack.lanes.runs.iter().map(|run| run.count).sum();
        for run in pack.lanes.runs {
            for index in 0..run.count {
                sources[count] = pack.source.wrapping_add(run.offset + index * pack.lanes.step).cast();
                (count, remaining) = (count + 1, remaining - 1);
                // In a last, partial vector, the spare entries of `sources` still point to earlier lanes. Reading them
                // again is harmless.
                if count == V::LANES || remaining == 0 {
                    if pack.lines.step == size_of::<E>() {
                        transpose::<V, E>(
                            &sources,
                            if pack.may_pad { V::LANES } else { count },
                            pack.lines,
                            target,
                            pack.target_stride,
                        );
                    } else {
                        gather::<V, E>(&sources, pack.lines, target, pack.target_stride);
                    }
                    (count, target) = (0, target.wrapping_add(size_of::<V>()));
                }
            }
        }
    }
}

/// Packs a source whose lanes are contiguous.
#[inline(always)]
unsafe fn copy<V: Vector + Load<E>, E: Pod>(pack: &Pack<'_>) {
    let &Pack { source, lanes, lines, target_stride, .. } = pack;
    let mut first_lane = 0;
    for (index, lane_run) in lanes.runs.iter().enumerate() {
        let (vectors, tail) = (lane_run.count / V::LANES, lane_run.count % V::LANES);
        let pads_the_line = index + 1 == lanes.runs.len() && first_lane % V::LANES == 0;
        let mut to = pack.target.cast::<V::Scalar>().wrapping_add(first_lane);
        for line_run in lines.runs {
            let mut from = source.wrapping_add(lane_run.offset + line_run.offset).cast::<E>();
            for _ in 0..line_run.count {
                // SAFETY: the caller of `pack` vouches for the instruction set and the bounds.
                unsafe {
                    // A fixed width keeps the compiler from calling `memcpy` for a few vectors.
                    for group in 0..vectors.div_ceil(4) {
                        for vector in 4 * group..4 * group + 4 {
                            if vector < vectors {
                                <V as Load<E>>::load(from.add(vector * V::LANES)).store(to.add(vector * V::LANES));
                            }
                        }
                    }
                    if tail > 0 {
                        let (last, to) = (
                            <V as Load<E>>::load_first(from.add(vectors * V::LANES), tail),
                            to.add(vectors * V::LANES),
                        );
                        if pads_the_line { last.store(to) } else { last.store_first(to, tail) }
                    }
                }
                (from, to) = (from.wrapping_byte_add(lines.step), to.wrapping_byte_add(target_stride));
            }
        }
        first_lane += lane_run.count;
    }
}

/// Packs one vector of lanes, from a source in which consecutive lines are adjacent. It loads a square of elements with
/// one vector for each lane, and transposes the square in registers.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
unsafe fn transpose<V: Vector + Load<E>, E: Pod>(
    sources: &[*const E; MAX_LANES],
    lanes: usize,
    lines: Runs<'_>,
    mut target: *mut u8,
    stride: usize,
) {
    for run in lines.runs {
        let mut done = 0;
        while done < run.count {
            let (offset, count) = (run.offset + done * size_of::<E>(), V::LANES.min(run.count - done));
            // SAFETY: the caller of `pack` vouches for the instruction set and the bounds.
            unsafe {
                let mut square = [V::zero(); MAX_LANES];
                if count == V::LANES {
                    for lane in 0..V::LANES {
                        square[lane] = <V as Load<E>>::load(sources[lane].wrapping_byte_add(offset));
                    }
                } else {
                    for lane in 0..V::LANES {
                        square[lane] = <V as Load<E>>::load_first(sources[lane].wrapping_byte_add(offset), count);
                    }
                }
                V::transpose(&mut square);
                for line in 0..V::LANES {
                    if line < count && lanes == V::LANES {
                        square[line].store(target.add(line * stride).cast());
                    } else if line < count {
                        square[line].store_first(target.add(line * stride).cast(), lanes);
                    }
                }
            }
            (done, target) = (done + count, target.wrapping_add(count * stride));
        }
    }
}

/// Packs one vector of lanes from a source with any strides, an element at a time.
#[inline(always)]
unsafe fn gather<V: Vector + Load<E>, E: Pod>(
    sources: &[*const E; MAX_LANES],
    lines: Runs<'_>,
    mut target: *mut u8,
    stride: usize,
) {
    for run in lines.runs {
        for line in 0..run.count {
            let mut elements = [E::zeroed(); MAX_LANES];
            // SAFETY: the caller of `pack` vouches for the instruction set and the bounds.
            unsafe {
                for lane in 0..V::LANES {
                    elements[lane] = *sources[lane].wrapping_byte_add(run.offset + line * lines.step);
                }
                <V as Load<E>>::load(elements.as_ptr()).store(target.cast());
            }
            target = target.wrapping_add(stride);
        }
    }
}
