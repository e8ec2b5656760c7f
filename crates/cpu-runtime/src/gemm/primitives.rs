//! Implements the [primitives](crate::primitives) that generated code calls, with the best kernels for this CPU.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut as pointer;

use hlo_ir::ElementType;

use super::kernels::Kernels;
use super::loop_nest::{Run, Runs};
use super::pack::Pack;
use super::panel_product::PanelProduct;
use super::plan::block_depth;
use super::simd::InstructionSet;
use super::tile::prefetch_lines;
use crate::primitives::{MultiplyV1, PACKED_TYPES, PackV1};

/// The number of contiguous lines that are packed between two rounds of prefetches.
const LINES_AT_ONCE: usize = 16;
/// The hardware prefetches the rest of a longer stretch.
const MAX_PREFETCHED_BYTES: usize = 512;

fn kernels(is_portable: bool) -> &'static Kernels {
    InstructionSet::best().kernels(ElementType::F32, is_portable).expect("every instruction set multiplies `f32`")
}

/// # Safety
/// The arguments are as [`PackV1`] describes them, and the two arrays do not overlap.
pub(crate) unsafe extern "C" fn pack_v1(arguments: &PackV1<usize>) {
    let &PackV1 { source, source_type, lines, line_stride, columns, column_stride, target, panel_columns } = arguments;
    let pack = kernels(false).reader(PACKED_TYPES[source_type]).expect("vectors of `f32` read these types").pack;
    let (line_bytes, element_bytes) = (panel_columns * size_of::<f32>(), PACKED_TYPES[source_type].size_bytes());
    let pack_part = |lines_here: Range<usize>, first: usize| {
        let lanes = [Run { offset: first * column_stride, count: panel_columns.min(columns - first) }];
        let run = [Run { offset: lines_here.start * line_stride, count: lines_here.len() }];
        // SAFETY: the caller vouches for both arrays, and a panel is a whole number of vectors.
        unsafe {
            pack(&Pack {
                source: pointer(source),
                lanes: Runs { runs: &lanes, step: column_stride },
                lines: Runs { runs: &run, step: line_stride },
                target: pointer(target + first * lines * size_of::<f32>() + lines_here.start * line_bytes),
                target_stride: line_bytes,
                may_pad: true,
            });
        }
    };
    // The source is often short stretches that lie far apart, such as one head of many, which the hardware does not
    // prefetch. So it is packed a few stretches at a time, while the next few are fetched.
    let prefetch = |stretches: Range<usize>, stride: usize, length: usize| {
        stretches.for_each(|at| prefetch_lines(source + at * stride, MAX_PREFETCHED_BYTES.min(length * element_bytes)));
    };
    let part = |start: usize, length: usize, end: usize| start..end.min(start + length);
    if column_stride == element_bytes {
        for start in (0..lines).step_by(LINES_AT_ONCE) {
            prefetch(part(start + LINES_AT_ONCE, LINES_AT_ONCE, lines), line_stride, columns);
            (0..columns).step_by(panel_columns).for_each(|first| pack_part(part(start, LINES_AT_ONCE, lines), first));
        }
    } else {
        for first in (0..columns).step_by(panel_columns) {
            prefetch(part(first + panel_columns, panel_columns, columns), column_stride, lines);
            pack_part(0..lines, first);
        }
    }
}

/// # Safety
/// The arguments are as [`MultiplyV1`] describes them, and the output overlaps neither operand.
pub(crate) unsafe extern "C" fn multiply_v1(arguments: &MultiplyV1<usize>) {
    let &MultiplyV1 { rows, row_stride, depth, depth_stride, columns, output_stride, .. } = arguments;
    let &MultiplyV1 { panel_columns, panel_stride, line_stride, .. } = arguments;
    let (kernels, block_depth) = (kernels(arguments.is_portable != 0), block_depth(depth));
    for first in (0..depth).step_by(block_depth) {
        let block = PanelProduct {
            sizes: [rows, columns, block_depth.min(depth - first)],
            lhs: pointer(arguments.lhs + first * depth_stride),
            lhs_strides: [row_stride, depth_stride],
            panels: pointer(arguments.panels + first * line_stride),
            panel_columns,
            rhs_strides: [panel_stride, line_stride],
            output: pointer(arguments.output),
            output_stride,
            accumulates: arguments.accumulates != 0 || first > 0,
            prefetches: &[],
        };
        // SAFETY: the caller vouches for the whole product, of which this is a part.
        unsafe { block.multiply(kernels) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_matrices_are_multiplied_at_any_width_of_panel() {
        for (case, [rows, columns, depth]) in
            [[1usize, 1, 1], [13, 70, 9], [6, 64, 800], [20, 131, 64]].into_iter().enumerate()
        {
            for (panel_columns, is_transposed) in [(16, false), (16, true), (32, true), (64, false), (128, true)] {
                let lhs: Vec<f32> = (0..rows * depth).map(|at| (at % 7) as f32 - 3.0).collect();
                let rhs: Vec<i8> = (0..depth * columns).map(|at| (at % 11) as i8 - 5).collect();
                let [line_stride, column_stride] = if is_transposed { [1, depth] } else { [columns, 1] };
                let mut panels = vec![f32::NAN; depth * columns.next_multiple_of(panel_columns)];
                let (mut output, panels) = (vec![1f32; rows * (columns + 1)], panels.as_mut_ptr().expose_provenance());
                let (source, source_type) = (rhs.as_ptr().expose_provenance(), 3);
                let packing = PackV1 {
                    source,
                    source_type,
                    lines: depth,
                    line_stride,
                    columns,
                    column_stride,
                    target: panels,
                    panel_columns,
                };
                let product = MultiplyV1 {
                    lhs: lhs.as_ptr().expose_provenance(),
                    rows,
                    row_stride: 4 * depth,
                    depth,
                    depth_stride: 4,
                    panels,
                    panel_columns,
                    panel_stride: 4 * depth * panel_columns,
                    line_stride: 4 * panel_columns,
                    columns,
                    output: output.as_mut_ptr().expose_provenance(),
                    output_stride: 4 * (columns + 1),
                    accumulates: case % 2,
                    is_portable: case / 2,
                };
                // SAFETY: the arguments describe the arrays above.
                unsafe {
                    pack_v1(&packing);
                    multiply_v1(&product);
                }
                let expected = (0..output.len()).map(|at| {
                    let (row, column) = (at / (columns + 1), at % (columns + 1));
                    let term =
                        |line| lhs[row * depth + line] * f32::from(rhs[line * line_stride + column * column_stride]);
                    if column == columns { 1.0 } else { (case % 2) as f32 + (0..depth).map(term).sum::<f32>() }
                });
                assert_eq!(output, expected.collect::<Vec<_>>(), "{case} {panel_columns} {is_transposed}");
            }
        }
    }
}
