//! Tells which ops a GEMM can do while it reads an operand: following strides, widening narrow types, starting at an index
//! that is known only at run time, and sliding a window over the zeros around an image.

use hlo_indexing::{Index, Loops, Position, VariableSet, linearize};
use hlo_ir::{Computation, ElementType, InstrId, Instruction, Op, PadDim};

use super::cost::Role;
use super::overwrites::{Overwrites, storage_of};
use crate::Capabilities;
use crate::canonical::widens_quantized;
use crate::packing::is_panel_index;

/// A tile of the GEMM has about this many windows, and gathers all of them if one overhangs the image.
const TILE_WINDOWS: f64 = 6.0;
/// Gathering a window takes about this many cycles, and one more for each vector of its elements.
const GATHER_CYCLES: f64 = 100.0;
/// Making a padded copy takes about this many cycles for each element.
const COPIED_ELEMENT_CYCLES: f64 = 0.4;
/// Gathering may take this many cycles more than a padded copy would, since the copy also needs a kernel and a buffer.
const SPARE_CYCLES: f64 = 50_000.0;
/// Gathering may also take this many cycles for each multiply-add, which is about a twentieth of the product's time.
const SPARE_TERM_CYCLES: f64 = 0.003;

pub(super) struct GemmOperands<'c> {
    pub(super) computation: &'c Computation,
    pub(super) target: Capabilities,
    pub(super) roles: &'c [Role],
    pub(super) overwrites: &'c Overwrites,
    pub(super) product: &'c Instruction,
    pub(super) loops: &'c Loops,
}

impl GemmOperands<'_> {
    /// Whether the GEMM, which needs `id` at `position`, can read the operand of `id` instead.
    pub(super) fn reads_through(&self, id: InstrId, position: &Position) -> bool {
        let (computation, instruction) = (self.computation, &self.computation[id]);
        let Some(&operand) = instruction.operands.first().filter(|_| self.roles[id.index()] != Role::Opaque) else {
            return false;
        };
        let sums_floats = self.product.array().element_type().is_float();
        match &instruction.op {
            Op::Convert => match (computation[operand].array().element_type(), instruction.array().element_type()) {
                (ElementType::BF16 | ElementType::F16, ElementType::F32) => true,
                // A float GEMM uses an `s32` only as a start index, which it must load.
                (from, ElementType::S32) if from.bits() < 8 || sums_floats => false,
                (from, to) => {
                    self.target.gemm_widens_bytes && widens_quantized(from, to) && to.is_float() == sums_floats
                }
            },
            Op::Pad(padding) => {
                self.target.gemm_reads_padding && self.slides_over(id, padding, position) && self.borders_are_cheap(id)
            }
            Op::DynamicSlice if !(sums_floats && self.takes_starts(instruction, position)) => false,
            Op::Reshape | Op::Transpose { .. } | Op::Slice(_) | Op::DynamicSlice => {
                let reads = hlo_indexing::reads(computation, instruction, position, &[], &mut |_| Index::from(0));
                let index = linearize(&reads[0].1, computation[operand].array().dims());
                let column = self.loops.result_variables().last().copied();
                let reads_panels = self.target.panel_columns.is_some();
                index.is_affine() || (reads_panels && column.is_some_and(|column| is_panel_index(&index, column)))
            }
            _ => false,
        }
    }

    /// Whether the GEMM should read a `dynamic-slice`, such as one layer of stacked weights, without copying it.
    fn takes_starts(&self, slice: &Instruction, position: &Position) -> bool {
        let whole = storage_of(self.computation, slice.operands[0]);
        // The whole array must be in memory anyway. Otherwise it would be computed for the sake of one part, or be
        // copied to protect it from an update in place.
        let stays_stored = matches!(self.roles[whole.index()], Role::Opaque | Role::Root | Role::Gemm)
            && !self.overwrites.is_updated(whole);
        let is_whole_bytes = |&start: &InstrId| self.computation[start].array().element_type().bits() >= 8;
        // A start index is a scalar, so a use that runs through many integers reads quantized weights.
        let is_factor = slice.array().element_type().is_float() || self.loops.trips(position) > 1;
        self.target.gemm_reads_dynamic_slices
            && stays_stored
            && is_factor
            && slice.operands[1..].iter().all(is_whole_bytes)
    }

    /// Whether the product is a convolution with its features innermost, and `pad` only puts zeros around its images.
    fn slides_over(&self, pad: InstrId, padding: &[PadDim], position: &Position) -> bool {
        let (computation, Op::Convolution(convolution)) = (self.computation, &self.product.op) else { return false };
        let (input, dims) = (&computation[self.product.operands[0]], self.product.array().dims());
        let is_input = self.product.operands[0] == pad || (input.op == Op::Convert && input.operands[0] == pad);
        let [image, value] = [0, 1].map(|at| &computation[computation[pad].operands[at]]);
        let is_zero = matches!(&value.op, Op::Constant(literal) if literal.bytes().iter().all(|&byte| byte == 0));
        let of_result = VariableSet::of(&self.loops.result_variables());
        // Along a padded dimension both the window and its tap must move, and some tap must reach the image.
        let slides = |((index, dim), &size): ((&Index, &PadDim), &usize)| {
            let moves = size > 1 && index.terms().len() == 2 && index.variables().intersects(of_result);
            let reaches = (0..=index.bounds().1).contains(&dim.low) && dim.high >= 0 && dim.interior == 0;
            *dim == PadDim::default() || (moves && reaches && index.is_affine())
        };
        // A view of the image has to be copied to be read well, and that copy may as well be padded.
        let is_copied = self.roles[storage_of(computation, computation[pad].operands[0]).index()] == Role::View;
        is_input
            && is_zero
            && !is_copied
            && image.array().element_count() > 0
            && convolution.feature_group_count * convolution.batch_group_count == 1
            && [convolution.input_feature, convolution.output_feature] == [dims.len() - 1; 2]
            && dims[dims.len() - 1] > 1
            && position.iter().zip(padding).zip(image.array().dims()).all(slides)
    }

    /// Whether a convolution that [slides over](Self::slides_over) `pad` gathers few windows for its amount of work. Small
    /// images with few features are better copied.
    fn borders_are_cheap(&self, pad: InstrId) -> bool {
        let [padded, image, kernel] =
            [pad, self.computation[pad].operands[0], self.product.operands[1]].map(|id| self.computation[id].array());
        let (result, dims) = (self.product.array(), self.product.array().dims());
        let [windows, depth] = [result, kernel].map(|array| (array.element_count() / dims[dims.len() - 1]) as f64);
        // The share of padding in the image estimates the share of windows that overhang it. At each end of a row of
        // windows, the rest of a tile is gathered with them.
        let overhanging = 1.0 - image.element_count() as f64 / padded.element_count() as f64;
        let gathered = (overhanging + TILE_WINDOWS / dims[dims.len() - 2] as f64).min(1.0) * windows;
        let spare = SPARE_CYCLES + SPARE_TERM_CYCLES * result.element_count() as f64 * depth;
        gathered * (GATHER_CYCLES + depth / 8.0) <= COPIED_ELEMENT_CYCLES * padded.element_count() as f64 + spare
    }
}
