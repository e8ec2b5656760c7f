//! The loop around the [kernels for a vector and a matrix](super::matrix_vector), as one thread runs it.

use std::iter;

use super::job::{Job, Task};
use super::loop_nest::{Run, Runs};
use super::matrix_vector::MatrixVector;
use super::pack::Pack;
use super::plan::{MAX_DOT_DEPTH, MAX_VECTOR_COLUMNS, Method};
use crate::scratch::{carve, carved_bytes};

pub(super) const SCRATCH_BYTES: usize =
    carved_bytes(MAX_DOT_DEPTH, size_of::<f64>()) + carved_bytes(MAX_VECTOR_COLUMNS, size_of::<f64>());

/// Runs one task, panel by panel and block by block. A matrix that is not stored in panels is like one wide panel.
///
/// # Safety
/// No other thread runs this task.
pub(super) unsafe fn run(job: &Job<'_>, task: &Task, mut scratch: &mut [u8]) {
    let plan = job.plan;
    let (lhs, rhs) = (&plan.lhs, &plan.rhs);
    let packed_vector = carve::<f64>(&mut scratch, MAX_DOT_DEPTH).as_mut_ptr().cast::<u8>();
    let sums = carve::<f64>(&mut scratch, MAX_VECTOR_COLUMNS).as_mut_ptr().cast::<u8>();
    let (kernel, stride) = match plan.method {
        Method::DotColumns => (rhs.readers.dot_columns, rhs.outer.step()),
        _ => (rhs.readers.sum_scaled_rows, rhs.depth.step()),
    };
    let width = rhs.stored_panel_columns().unwrap_or(task.columns.len());
    let panels = task.columns.clone().step_by(width);
    // The part of the vector that has been packed.
    let mut packed = 0..0;
    for (column, depth) in panels.flat_map(|column| iter::repeat(column).zip(plan.depth_blocks(task.depth.clone()))) {
        let output = task.output.wrapping_add(column * plan.element_bytes);
        let mut vector = task.lhs.wrapping_add(lhs.depth.offset(depth.start));
        let matrix = task.rhs.wrapping_add(rhs.depth.offset(depth.start) + rhs.outer.offset(column));
        // SAFETY: the plan was checked against the slices, and blocks and tasks fit in the scratch.
        unsafe {
            if lhs.element_bytes != plan.element_bytes || lhs.depth.step() != plan.element_bytes {
                if !packed.contains(&depth.start) {
                    // A whole number of blocks, so that the next panel seldom has to pack the vector again.
                    packed =
                        depth.start..task.depth.end.min(depth.start + MAX_DOT_DEPTH - MAX_DOT_DEPTH % plan.block_depth);
                    let lanes = Runs { runs: &[Run { offset: 0, count: packed.len() }], step: lhs.depth.step() };
                    let lines = Runs { runs: &[Run { offset: 0, count: 1 }], step: 0 };
                    let target = packed_vector;
                    (lhs.readers.pack)(&Pack { source: vector, lanes, lines, target, target_stride: 0, may_pad: true });
                }
                vector = packed_vector.add((depth.start - packed.start) * plan.element_bytes);
            }
            let is_first = depth.start == task.depth.start;
            let is_direct = is_first && width.is_multiple_of(plan.kernels.lanes);
            kernel(&MatrixVector {
                vector,
                matrix,
                stride,
                depth: depth.len(),
                columns: width,
                output: if is_direct { output } else { sums },
            });
            if !is_first {
                plan.add(output, sums, width);
            } else if !is_direct {
                output.copy_from_nonoverlapping(sums, width * plan.element_bytes);
            }
        }
    }
    // SAFETY: the block is complete, and belongs to this task.
    unsafe { job.finish(task, 0..1) };
}
