//! Convolutions with a 3 by 3 window by Winograd's minimal filtering, in the form F(4×4, 3×3) of Lavin and Gray.
//!
//! The output is cut into *tiles* of 4 by 4 pixels, each of which depends on 6 by 6 pixels of the input. A linear
//! [transform](super::transforms) turns those pixels into 36 *points*, and another turns each 3 by 3 window of weights into
//! 36 points. At each point, the tiles' channels times the weights is an ordinary matrix product. A third transform
//! turns a tile's 36 results into its 16 pixels. That takes 36 multiplications where the direct sum takes 144.
//!
//! The weights are transformed first, into panels that all threads share. Then each task takes a few tiles through all
//! three steps while they are in its cache. A tile's result does not depend on its task, and so not on the threads.

use std::ops::Range;

use hlo_ir::ElementType;

use super::kernels::{Kernels, OperandKernels};
use super::loop_nest::{LoopNest, Run, Runs};
use super::pack::Pack;
use super::rows::RowTiles;
use super::simd::InstructionSet;
use super::tile::{CACHE_LINE_BYTES, MAX_TILE_ROWS, StripCopies, TileRow};
use super::transforms::{Grid, Transform, Transforms};
use super::vector::MAX_LANES;
use crate::addresses::Pointer;
use crate::program::{Axis, Contraction};
use crate::scratch::{ScratchSize, carve};
use crate::team::{Team, part};

const WINDOW_SIDE: usize = 3;
const OUTPUT_SIDE: usize = 4;
const INPUT_SIDE: usize = 6;
const POINTS: usize = INPUT_SIDE * INPUT_SIDE;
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

/// The weights are gathered for this many input channels at a time, before they are transformed.
const GATHERED_CHANNELS: usize = MAX_LANES;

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
    inputs: usize,
    outputs: usize,
    weight_readers: OperandKernels,
    /// The strides of the weights in bytes: along the window's rows and columns, and the input channels.
    weight_strides: [usize; 3],
    weight_outputs: LoopNest,
}

impl Winograd {
    /// Returns `None` unless `contraction`, which has been validated, has the right form and would gain.
    pub(super) fn new(contraction: &Contraction, instruction_set: InstructionSet) -> Option<Self> {
        let Contraction { batch, rows, columns, depth, starts, .. } = contraction;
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
        let weight_readers = kernels.readers.iter().find(|readers| readers.0 == contraction.rhs_type)?.1;
        let weight_stride = |axis: &Axis| axis.rhs_stride * contraction.rhs_type.size_bytes();
        let winograd = Self {
            kernels,
            transforms,
            images: LoopNest::new(images.iter().map(|axis| (axis.size, axis.lhs_stride)), ELEMENT_BYTES),
            image_count: images.iter().map(|axis| axis.size).product(),
            size: [height.size, width.size],
            input_strides: [height, width].map(|axis| axis.lhs_stride * ELEMENT_BYTES),
            inputs: inputs.size,
            outputs,
            weight_readers,
            weight_strides: [down, across, inputs].map(weight_stride),
            weight_outputs: LoopNest::new(
                columns.iter().map(|axis| (axis.size, axis.rhs_stride)),
                contraction.rhs_type.size_bytes(),
            ),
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

    /// The numbers of tiles down and across one image.
    fn tiles(&self) -> [usize; 2] {
        self.size.map(|size| size.div_ceil(OUTPUT_SIDE))
    }

    fn tile_count(&self) -> usize {
        self.image_count * self.tiles()[0] * self.tiles()[1]
    }

    fn max_task_tiles(&self) -> usize {
        let fitting = TASK_BYTES / (POINTS * (self.inputs + self.outputs) * ELEMENT_BYTES);
        (fitting - fitting % MAX_TILE_ROWS).max(MIN_TASK_TILES)
    }

    fn panel_columns(&self) -> usize {
        self.kernels.lanes * self.kernels.tile_vectors
    }

    fn line_bytes(&self) -> usize {
        self.panel_columns() * ELEMENT_BYTES
    }

    /// The distance between two points of the transformed weights.
    fn weights_stride(&self) -> usize {
        point_stride(self.inputs, self.outputs.next_multiple_of(self.panel_columns()))
    }

    fn gathered_bytes(&self) -> usize {
        WINDOW_SIDE * WINDOW_SIDE * GATHERED_CHANNELS * self.line_bytes()
    }

    pub(super) fn scratch_size(&self) -> ScratchSize {
        let [before, after] = [self.inputs, self.outputs].map(|channels| point_stride(self.max_task_tiles(), channels));
        ScratchSize {
            per_thread: self.gathered_bytes().max(POINTS * (before + after)),
            shared: POINTS * self.weights_stride(),
        }
    }

    /// Computes the output, and calls `finish` once for each of its pixels, in ranges, as they are done.
    ///
    /// # Safety
    /// The arrays are those that the contraction describes, and the team has the scratch.
    pub(super) unsafe fn run(
        &self,
        [input, weights, output]: [Pointer; 3],
        team: &mut Team<'_>,
        finish: impl Fn(Range<usize>) + Sync,
    ) {
        let (panels, groups) = (team.shared_scratch(), self.inputs / GATHERED_CHANNELS);
        team.for_ranges(self.outputs.div_ceil(self.panel_columns()) * groups, 1, |items, scratch| {
            for item in items {
                // SAFETY: the caller vouches for the arrays, and each item has its own part of the panels.
                unsafe { self.transform_weights(weights, panels, [item / groups, item % groups], scratch) };
            }
        });
        let (tiles, threads) = (self.tile_count(), team.threads());
        let count = tiles.div_ceil(self.max_task_tiles()).next_multiple_of(threads).min(tiles);
        team.run(count, &|tasks, scratch| {
            for task in tasks {
                // SAFETY: the caller vouches for the arrays, and each task has its own tiles.
                unsafe { self.convolve(part(tiles, count, task), [input, panels, output], scratch, &finish) };
            }
        });
    }

    /// Transforms the weights of one panel of output channels and one group of input channels.
    unsafe fn transform_weights(
        &self,
        weights: Pointer,
        panels: Pointer,
        [panel, group]: [usize; 2],
        scratch: &mut [u8],
    ) {
        let [down, across, input_step] = self.weight_strides;
        let (first_input, first_output) = (group * GATHERED_CHANNELS, panel * self.panel_columns());
        let (gathered, tap_bytes) = (scratch.as_mut_ptr(), GATHERED_CHANNELS * self.line_bytes());
        let taps: [Run; WINDOW_SIDE * WINDOW_SIDE] = std::array::from_fn(|tap| Run {
            offset: tap / WINDOW_SIDE * down + tap % WINDOW_SIDE * across + first_input * input_step,
            count: GATHERED_CHANNELS,
        });
        let mut lane_runs = [Run { offset: 0, count: 0 }; 4 * MAX_LANES];
        let outputs = first_output..self.outputs.min(first_output + self.panel_columns());
        // SAFETY: the channels exist, and the scratch and the panels have room for whole lines.
        unsafe {
            (self.weight_readers.pack)(&Pack {
                source: weights.0,
                lanes: self.weight_outputs.runs(outputs, &mut lane_runs),
                lines: Runs { runs: &taps, step: input_step },
                target: gathered,
                target_stride: self.line_bytes(),
                may_pad: true,
            });
            (self.transforms.weights)(&Transform {
                source: Grid { start: gathered, strides: [WINDOW_SIDE * tap_bytes, tap_bytes], size: [WINDOW_SIDE; 2] },
                target: points(
                    panels.at((panel * self.inputs + first_input) * self.line_bytes()),
                    self.weights_stride(),
                ),
                vectors: GATHERED_CHANNELS * self.kernels.tile_vectors,
            });
        }
    }

    /// The image that a tile is in, and the row and the column of its first pixel.
    fn locate(&self, tile: usize) -> [usize; 3] {
        let [down, across] = self.tiles();
        [tile / (down * across), tile / across % down * OUTPUT_SIDE, tile % across * OUTPUT_SIDE]
    }

    /// Computes the pixels of at most [`Self::max_task_tiles`] tiles.
    unsafe fn convolve(
        &self,
        tiles: Range<usize>,
        [input, panels, output]: [Pointer; 3],
        mut scratch: &mut [u8],
        finish: impl Fn(Range<usize>),
    ) {
        let ([height, width], lanes) = (self.size, self.kernels.lanes);
        let [input_bytes, output_bytes] = [self.inputs, self.outputs].map(|channels| channels * ELEMENT_BYTES);
        let strides = [self.inputs, self.outputs].map(|channels| point_stride(tiles.len(), channels));
        let [before, after] = strides.map(|stride| carve::<u8>(&mut scratch, POINTS * stride).as_mut_ptr());
        // SAFETY: the grids are cut to the images, and the scratch holds all points of these tiles.
        unsafe {
            for (index, tile) in tiles.clone().enumerate() {
                let [image, row, column] = self.locate(tile);
                let offset = self.images.offset(image) + row * self.input_strides[0] + column * self.input_strides[1];
                let size = [height - row, width - column].map(|rest| rest.min(OUTPUT_SIDE) + WINDOW_SIDE - 1);
                (self.transforms.input)(&Transform {
                    source: Grid { start: input.at(offset), strides: self.input_strides, size },
                    target: points(before.add(index * input_bytes), strides[0]),
                    vectors: self.inputs / lanes,
                });
            }
            for point in 0..POINTS {
                let (lhs, rhs) = (before.add(point * strides[0]), panels.at(point * self.weights_stride()));
                self.multiply(tiles.len(), [lhs, rhs, after.add(point * strides[1])]);
            }
            let mut finished_columns = self.locate(tiles.start)[2];
            for (index, tile) in tiles.clone().enumerate() {
                let [image, row, column] = self.locate(tile);
                let size = [height - row, width - column].map(|rest| rest.min(OUTPUT_SIDE));
                let pixel = |down: usize, column: usize| (image * height + row + down) * width + column;
                let start = output.at(pixel(0, column) * output_bytes);
                (self.transforms.output)(&Transform {
                    source: points(after.add(index * output_bytes), strides[1]),
                    target: Grid { start, strides: [width * output_bytes, output_bytes], size },
                    vectors: self.outputs / lanes,
                });
                let end = column + size[1];
                if end == width || tile + 1 == tiles.end {
                    (0..size[0]).for_each(|down| finish(pixel(down, finished_columns)..pixel(down, end)));
                    finished_columns = 0;
                }
            }
        }
    }

    /// Multiplies `rows` tiles by the weights, at one point.
    unsafe fn multiply(&self, rows: usize, [lhs, rhs, output]: [*mut u8; 3]) {
        let (panel_columns, panel_stride) = (self.panel_columns(), self.inputs * self.line_bytes());
        let (whole_panels, rest) = (self.outputs / panel_columns, self.outputs % panel_columns);
        let groups = RowTiles::new(&(0..rows));
        for rows in (0..groups.count).map(|group| groups.rows(group, 1)) {
            let lhs_rows: [*const u8; MAX_TILE_ROWS] = std::array::from_fn(|row| {
                lhs.wrapping_add((rows.start + row) * self.inputs * ELEMENT_BYTES).cast_const()
            });
            for (first_panel, panels, columns) in [(0, whole_panels, panel_columns), (whole_panels, 1, rest)] {
                let Some(last_vector) = (columns / self.kernels.lanes).checked_sub(1) else { continue };
                // SAFETY: the caller vouches for the three matrices.
                unsafe {
                    self.kernels.tiles[rows.len() - 1][last_vector](&TileRow {
                        lhs_rows: &lhs_rows,
                        depth: Runs { runs: &[Run { offset: 0, count: self.inputs }], step: ELEMENT_BYTES },
                        tiles: panels,
                        rhs: rhs.add(first_panel * panel_stride),
                        rhs_step: self.line_bytes(),
                        panel_stride,
                        output: output.add((rows.start * self.outputs + first_panel * panel_columns) * ELEMENT_BYTES),
                        output_stride: self.outputs * ELEMENT_BYTES,
                        last_lanes: self.kernels.lanes,
                        accumulate: false,
                        prefetches: &[],
                        strips: StripCopies::NONE,
                        prefetch_interval: self.inputs,
                    });
                }
            }
        }
    }
}

/// The distance between the matrices of two points. An odd number of cache lines spreads them over the cache's sets.
fn point_stride(rows: usize, columns: usize) -> usize {
    ((rows * columns * ELEMENT_BYTES).div_ceil(CACHE_LINE_BYTES) | 1) * CACHE_LINE_BYTES
}

/// The 36 points of one tile, or of one window of weights.
fn points(start: *mut u8, stride: usize) -> Grid {
    Grid { start, strides: [INPUT_SIDE * stride, stride], size: [INPUT_SIDE; 2] }
}
