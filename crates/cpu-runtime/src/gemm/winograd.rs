//! Convolutions with a 3 by 3 window by Winograd's minimal filtering, in the form F(4×4, 3×3) of Lavin and Gray.
//!
//! The output is cut into *tiles* of 4 by 4 pixels, each of which depends on 6 by 6 pixels of the input. A linear
//! [transform](super::transforms) turns those pixels into 36 *points*, and another turns each 3 by 3 window of weights into
//! 36 points. At each point, the tiles' channels times the weights is an ordinary matrix product. A third transform
//! turns a tile's 36 results into its 16 pixels. That takes 36 multiplications where the direct sum takes 144.
//!
//! The [weights](super::winograd_weights) are transformed first, into panels that all threads share. Then each task takes
//! a few tiles through all three steps while they are in its cache. A tile's result does not depend on its task, and so
//! not on the threads.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use hlo_ir::ElementType;

use super::kernels::Kernels;
use super::loop_nest::LoopNest;
use super::panel_product::PanelProduct;
use super::simd::InstructionSet;
use super::tile::{MAX_TILE_ROWS, STRIP_BYTES};
use super::transforms::{Grid, OUTPUT_SIDE, POINTS, Transform, Transforms, WINDOW_SIDE, point_stride};
use super::vector::MAX_LANES;
use super::winograd_weights::{Transformed, Weights};
use crate::CpuDevice;
use crate::addresses::Pointer;
use crate::program::{Axis, Contraction};
use crate::scratch::{ScratchSize, carve, carved_bytes};
use crate::team::{Team, part};

const ELEMENT_BYTES: usize = size_of::<f32>();

/// With fewer channels on either side, the transforms cost more than the saved multiplications.
const MIN_CHANNELS: usize = 32;
/// With more, the transformed weights would take hundreds of megabytes.
const MAX_CHANNEL_PAIRS: usize = 1 << 19;
/// With fewer tiles, transforming the weights costs more than it saves.
const MIN_TILES: usize = 16;
/// Tiles hang over the edges of an image. At least this many of a tile's 16 pixels must be in it, on average.
const MIN_PIXELS_PER_TILE: usize = 10;

/// The points of a task's tiles, before and after the products, should fit in the second-level cache.
const TASK_BYTES: usize = 320 << 10;
/// Each task reads all the weights, so it needs this many tiles to reuse them.
const MIN_TASK_TILES: usize = 4 * MAX_TILE_ROWS;

/// Smaller transformed weights stay in the second-level cache, and are not prefetched.
const MIN_PREFETCHED_BYTES: usize = 256 << 10;

/// A contraction that is a convolution over images whose channels are innermost.
pub(super) struct Winograd {
    kernels: &'static Kernels,
    transforms: Transforms,
    images: LoopNest,
    image_count: usize,
    /// The height and the width of the output.
    size: [usize; 2],
    /// The distances in bytes between two rows and between two pixels of the input.
    input_strides: [usize; 2],
    /// The rows and the columns of the padded input that are not padding.
    image: [Range<usize>; 2],
    weights: Weights,
    /// Constant weights, which no execution has to transform.
    kept: Option<Arc<Transformed>>,
}

impl Winograd {
    /// Returns `None` unless `contraction`, which has been validated, has the right form and would gain.
    pub(super) fn new(contraction: &Contraction, instruction_set: InstructionSet) -> Option<Self> {
        let Contraction { batch, rows, columns, depth, starts, padding, .. } = contraction;
        let kernels = instruction_set.kernels(contraction.output_type, contraction.portable)?;
        let transforms = kernels.transforms.filter(|_| contraction.allows_winograd)?;
        let [images @ .., height, width] = &rows[..] else { return None };
        let outputs: usize = columns.iter().map(|axis| axis.size).product();
        // The window's columns and the channels are one axis if they continue each other in both operands.
        let split = |&axis: &Axis| match (axis.lhs_stride, width.lhs_stride) {
            (1, channels) if channels.checked_mul(WINDOW_SIDE) == Some(axis.size) && depth.len() == 2 => {
                let across = Axis { size: WINDOW_SIDE, lhs_stride: channels, rhs_stride: channels * axis.rhs_stride };
                vec![across, Axis { size: channels, ..axis }]
            }
            _ => vec![axis],
        };
        let depth: Vec<Axis> = depth.iter().flat_map(split).collect();
        let find = |size: Range<usize>, stride: usize| {
            depth.iter().find(|axis| size.contains(&axis.size) && axis.lhs_stride == stride)
        };
        let [down, across] = [height, width].map(|axis| find(WINDOW_SIDE..WINDOW_SIDE + 1, axis.lhs_stride));
        let (down, across, inputs) = (down?, across?, find(MIN_CHANNELS..usize::MAX, 1)?);
        let mut image = [height, width].map(|axis| 0..axis.size + WINDOW_SIDE - 1);
        for padding in padding {
            let (side, stride) = (padding.row_axis.checked_sub(images.len())?, rows[padding.row_axis].lhs_stride);
            if contraction.depth[padding.depth_axis] != *[down, across][side] {
                return None;
            }
            image[side] = padding.before.div_ceil(stride)..(padding.before + padding.last) / stride + 1;
        }
        let weight_stride = |axis: &Axis| axis.rhs_stride * contraction.rhs_type.size_bytes();
        let winograd = Self {
            kernels,
            transforms,
            images: LoopNest::new(images.iter().map(|axis| (axis.size, axis.lhs_stride)), ELEMENT_BYTES),
            image_count: images.iter().map(|axis| axis.size).product(),
            size: [height.size, width.size],
            input_strides: [height, width].map(|axis| axis.lhs_stride * ELEMENT_BYTES),
            image,
            weights: Weights {
                element_type: contraction.rhs_type,
                inputs: inputs.size,
                outputs,
                strides: [down, across, inputs].map(weight_stride),
                output_offsets: LoopNest::new(
                    columns.iter().map(|axis| (axis.size, axis.rhs_stride)),
                    contraction.rhs_type.size_bytes(),
                ),
                panel_columns: kernels.lanes * kernels.tile_vectors,
            },
            kept: None,
        };
        let has_the_form = contraction.lhs_type == ElementType::F32
            && (batch.len(), starts.len(), depth.len()) == (0, 0, 3)
            && height.lhs_stride != width.lhs_stride
            && [inputs.size, outputs].iter().all(|channels| channels.is_multiple_of(MAX_LANES));
        let gains = outputs >= MIN_CHANNELS
            && inputs.size.saturating_mul(outputs) <= MAX_CHANNEL_PAIRS
            && winograd.tile_count() >= MIN_TILES
            && winograd.image_count * height.size * width.size / winograd.tile_count() >= MIN_PIXELS_PER_TILE;
        (has_the_form && gains).then_some(winograd)
    }

    /// Transforms constant weights now, unless the device lacks the memory to keep them.
    ///
    /// # Safety
    /// `weights` is the right operand.
    pub(super) unsafe fn keep_weights(&mut self, weights: Bytes, device: &CpuDevice) {
        // SAFETY: the caller vouches for the weights, and the kernels are for this CPU.
        self.kept = unsafe { self.weights.kept(self.kernels, weights, device) };
    }

    /// The numbers of tiles down and across one image.
    fn tiles(&self) -> [usize; 2] {
        self.size.map(|size| size.div_ceil(OUTPUT_SIDE))
    }

    fn tile_count(&self) -> usize {
        self.image_count * self.tiles()[0] * self.tiles()[1]
    }

    fn max_task_tiles(&self) -> usize {
        let fitting = TASK_BYTES / (POINTS * (self.weights.inputs + self.weights.outputs) * ELEMENT_BYTES);
        (fitting - fitting % MAX_TILE_ROWS).max(MIN_TASK_TILES)
    }

    /// The number of strips in the weights of one point.
    fn max_prefetches(&self) -> usize {
        self.weights.point_stride() / STRIP_BYTES
    }

    pub(super) fn scratch_size(&self) -> ScratchSize {
        let Weights { inputs, outputs, .. } = self.weights;
        let [before, after] = [inputs, outputs].map(|channels| point_stride(self.max_task_tiles(), channels));
        let for_tiles = POINTS * (before + after) + carved_bytes(self.max_prefetches(), size_of::<usize>());
        let shared = if self.kept.is_some() { 0 } else { self.weights.transformed_bytes() };
        ScratchSize { per_thread: self.weights.scratch_bytes().max(for_tiles), shared }
    }

    /// Computes the output, and calls `finish` once for each part of it, with its pixels and channels, as they are done.
    ///
    /// # Safety
    /// The arrays are those that the contraction describes, with `input` at the corner of any padding, and the team has
    /// the scratch.
    pub(super) unsafe fn run(
        &self,
        [input, weights, output]: [Pointer; 3],
        team: &mut Team<'_>,
        finish: impl Fn(Range<usize>, &Range<usize>) + Sync,
    ) {
        let panels = self.kept.as_ref().map_or(team.shared_scratch(), |kept| kept.panels());
        if self.kept.is_none() {
            team.for_ranges(self.weights.parts(), 1, |parts, scratch| {
                for part in parts {
                    // SAFETY: the caller vouches for the arrays, and each part has its own place in the panels.
                    unsafe { self.weights.transform(self.kernels, [weights, panels], part, scratch.as_mut_ptr()) };
                }
            });
        }
        // If the tiles are too few for each thread to reuse the weights, the threads divide the output channels instead.
        // Each of those tasks transforms the same input.
        let (tiles, threads, unit) = (self.tile_count(), team.threads(), self.weights.panel_columns.max(MAX_LANES));
        let (min_groups, units) = (tiles.div_ceil(self.max_task_tiles()), self.weights.outputs.div_ceil(unit));
        let (groups, channel_parts) = match threads / min_groups {
            parts @ 2.. if units >= parts => (min_groups, parts),
            _ => (min_groups.next_multiple_of(threads).min(tiles), 1),
        };
        team.run(groups * channel_parts, &|tasks, scratch| {
            for task in tasks {
                let (tiles, units) =
                    (part(tiles, groups, task / channel_parts), part(units, channel_parts, task % channel_parts));
                let channels = units.start * unit..self.weights.outputs.min(units.end * unit);
                // SAFETY: the caller vouches for the arrays, and each task has its own part of the output.
                unsafe { self.convolve([tiles, channels], [input, panels, output], scratch, &finish) };
            }
        });
    }

    /// The image that a tile is in, and the row and the column of its first pixel.
    fn locate(&self, tile: usize) -> [usize; 3] {
        let [down, across] = self.tiles();
        [tile / (down * across), tile / across % down * OUTPUT_SIDE, tile % across * OUTPUT_SIDE]
    }

    /// Computes some output channels of at most [`Self::max_task_tiles`] tiles. The channels begin with a panel.
    ///
    /// # Safety
    /// As for [`Self::run`], with the weights transformed into `panels`. No other thread computes the same part.
    unsafe fn convolve(
        &self,
        [tiles, channels]: [Range<usize>; 2],
        [input, panels, output]: [Pointer; 3],
        mut scratch: &mut [u8],
        finish: impl Fn(Range<usize>, &Range<usize>),
    ) {
        let ([height, width], lanes, weights) = (self.size, self.kernels.lanes, &self.weights);
        let [input_bytes, result_bytes, pixel_bytes] =
            [weights.inputs, channels.len(), weights.outputs].map(|channels| channels * ELEMENT_BYTES);
        let strides = [weights.inputs, channels.len()].map(|channels| point_stride(tiles.len(), channels));
        let [before, after] = strides.map(|stride| carve::<u8>(&mut scratch, POINTS * stride).as_mut_ptr());
        let panels = |point: usize| {
            let first = channels.start / weights.panel_columns * weights.panel_bytes();
            panels.at::<u8>(point % POINTS * weights.point_stride() + first)
        };
        let is_prefetched = weights.transformed_bytes() >= MIN_PREFETCHED_BYTES;
        let strips = if is_prefetched { channels.len() * input_bytes / STRIP_BYTES } else { 0 };
        let prefetches: &mut [usize] = carve(&mut scratch, strips);
        // SAFETY: the grids are cut to the images, and the scratch holds all points of these tiles.
        unsafe {
            for (index, tile) in tiles.clone().enumerate() {
                let [image, row, column] = self.locate(tile);
                let offset = self.images.offset(image) + row * self.input_strides[0] + column * self.input_strides[1];
                let in_tile =
                    |side: usize, at: usize| at.saturating_sub([row, column][side]).min(OUTPUT_SIDE + WINDOW_SIDE - 1);
                let first = [0, 1].map(|side| in_tile(side, self.image[side].start));
                let end = [0, 1].map(|side| in_tile(side, self.image[side].end));
                (self.transforms.input)(&Transform {
                    source: Grid { start: input.at(offset), strides: self.input_strides, first, end },
                    target: Grid::points(before.add(index * input_bytes), strides[0]),
                    vectors: weights.inputs / lanes,
                });
            }
            for point in 0..POINTS {
                let next = panels(point + 1).addr();
                prefetches.iter_mut().zip((next..).step_by(STRIP_BYTES)).for_each(|(entry, strip)| *entry = strip);
                let product = PanelProduct {
                    sizes: [tiles.len(), channels.len(), weights.inputs],
                    lhs: before.add(point * strides[0]),
                    lhs_strides: [input_bytes, ELEMENT_BYTES],
                    panels: panels(point),
                    panel_columns: weights.panel_columns,
                    rhs_strides: [weights.panel_bytes(), weights.line_bytes()],
                    output: after.add(point * strides[1]),
                    output_stride: result_bytes,
                    accumulates: false,
                    prefetches,
                };
                product.multiply(self.kernels);
            }
            let mut finished_columns = self.locate(tiles.start)[2];
            for (index, tile) in tiles.clone().enumerate() {
                let [image, row, column] = self.locate(tile);
                let size = [height - row, width - column].map(|rest| rest.min(OUTPUT_SIDE));
                let pixel = |down: usize, column: usize| (image * height + row + down) * width + column;
                let start = output.at(pixel(0, column) * pixel_bytes + channels.start * ELEMENT_BYTES);
                (self.transforms.output)(&Transform {
                    source: Grid::points(after.add(index * result_bytes), strides[1]),
                    target: Grid { start, strides: [width * pixel_bytes, pixel_bytes], first: [0; 2], end: size },
                    vectors: channels.len() / lanes,
                });
                let end = column + size[1];
                if end == width || tile + 1 == tiles.end {
                    (0..size[0]).for_each(|down| finish(pixel(down, finished_columns)..pixel(down, end), &channels));
                    finished_columns = 0;
                }
            }
        }
    }
}
