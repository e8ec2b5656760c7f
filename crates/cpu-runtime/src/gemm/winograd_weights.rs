//! Transforms the weights of [Winograd's method](super::winograd) into panels, one matrix for each of the 36 points.
//!
//! Constant weights are transformed once, at load, and executables on one device that have the same constant share the
//! result. The compiler could store that form instead. But it is four times as large, and would fix the transform's
//! coefficients for as long as old files must run.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytes::Bytes;
use executable::Storage;
use hlo_ir::ElementType;
use runtime_core::{Block, Lifetime};

use super::kernels::Kernels;
use super::loop_nest::{LoopNest, Run, Runs};
use super::pack::Pack;
use super::transforms::{Grid, POINTS, Transform, WINDOW_SIDE, point_stride};
use super::vector::MAX_LANES;
use crate::CpuDevice;
use crate::addresses::Pointer;

/// The weights are gathered for this many input channels at a time, before they are transformed.
const GATHERED_CHANNELS: usize = MAX_LANES;

/// Where the weights of a convolution lie, before and after the transform.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Weights {
    pub(super) element_type: ElementType,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    /// The strides in bytes: along the window's rows and columns, and the input channels.
    pub(super) strides: [usize; 3],
    pub(super) output_offsets: LoopNest,
    pub(super) panel_columns: usize,
}

/// Constant weights after the transform.
pub(super) struct Transformed {
    /// Holding the constant keeps its address from being used for another.
    source: Bytes,
    weights: Weights,
    panels: Block<Storage>,
}

impl Transformed {
    pub(super) fn panels(&self) -> Pointer {
        Pointer(self.panels.memory().start().as_ptr())
    }
}

/// The transformed weights that the executables of one device hold.
#[derive(Default)]
pub(crate) struct KeptWeights(Mutex<Vec<Weak<Transformed>>>);

impl Weights {
    pub(super) fn line_bytes(&self) -> usize {
        self.panel_columns * size_of::<f32>()
    }

    pub(super) fn panel_bytes(&self) -> usize {
        self.inputs * self.line_bytes()
    }

    /// The distance between the matrices of two points.
    pub(super) fn point_stride(&self) -> usize {
        point_stride(self.inputs, self.outputs.next_multiple_of(self.panel_columns))
    }

    pub(super) fn transformed_bytes(&self) -> usize {
        POINTS * self.point_stride()
    }

    pub(super) fn scratch_bytes(&self) -> usize {
        WINDOW_SIDE * WINDOW_SIDE * GATHERED_CHANNELS * self.line_bytes()
    }

    /// The number of parts that can be transformed independently. Each is one panel of a group of input channels.
    pub(super) fn parts(&self) -> usize {
        self.outputs.div_ceil(self.panel_columns) * (self.inputs / GATHERED_CHANNELS)
    }

    /// Returns the transform of the constant `source`, or `None` if the device has no memory for it.
    ///
    /// # Safety
    /// `source` holds the weights, and the CPU has the instruction set of `kernels`.
    pub(super) unsafe fn kept(&self, kernels: &Kernels, source: Bytes, device: &CpuDevice) -> Option<Arc<Transformed>> {
        let mut kept = device.kept_weights.0.lock().unwrap_or_else(PoisonError::into_inner);
        kept.retain(|known| known.strong_count() > 0);
        let is_same = |known: &Arc<Transformed>| known.source.as_ptr() == source.as_ptr() && known.weights == *self;
        if let known @ Some(_) = kept.iter().filter_map(Weak::upgrade).find(is_same) {
            return known;
        }
        let panels = device.allocator().allocate(self.transformed_bytes(), Lifetime::Unbounded).ok()?;
        let transformed = Arc::new(Transformed { source, weights: self.clone(), panels });
        let (arrays, scratch) =
            ([Pointer::read_only(&transformed.source), transformed.panels()], Storage::zeroed(self.scratch_bytes())?);
        for part in 0..self.parts() {
            // SAFETY: the caller vouches for the source, and the other two were just allocated with their sizes.
            unsafe { self.transform(kernels, arrays, part, scratch.start().as_ptr()) };
        }
        kept.push(Arc::downgrade(&transformed));
        Some(transformed)
    }

    /// Transforms one of the [parts](Self::parts).
    ///
    /// # Safety
    /// `source` holds the weights, the other two have their sizes, and the CPU has the instruction set of `kernels`.
    pub(super) unsafe fn transform(
        &self,
        kernels: &Kernels,
        [source, panels]: [Pointer; 2],
        part: usize,
        scratch: *mut u8,
    ) {
        let ([down, across, input_step], groups) = (self.strides, self.inputs / GATHERED_CHANNELS);
        let (panel, first_input) = (part / groups, part % groups * GATHERED_CHANNELS);
        let tap_bytes = GATHERED_CHANNELS * self.line_bytes();
        let taps: [Run; WINDOW_SIDE * WINDOW_SIDE] = std::array::from_fn(|tap| Run {
            offset: tap / WINDOW_SIDE * down + tap % WINDOW_SIDE * across + first_input * input_step,
            count: GATHERED_CHANNELS,
        });
        let mut lane_runs = [Run { offset: 0, count: 0 }; 4 * MAX_LANES];
        let outputs = panel * self.panel_columns..self.outputs.min((panel + 1) * self.panel_columns);
        let (reader, transforms) =
            kernels.reader(self.element_type).zip(kernels.transforms).expect("the contraction has been validated");
        // SAFETY: the channels exist, and the scratch and the panels have room for whole lines.
        unsafe {
            (reader.pack)(&Pack {
                source: source.0,
                lanes: self.output_offsets.runs(outputs, &mut lane_runs),
                lines: Runs { runs: &taps, step: input_step },
                target: scratch,
                target_stride: self.line_bytes(),
                may_pad: true,
            });
            let strides = [WINDOW_SIDE * tap_bytes, tap_bytes];
            let target = panels.at(panel * self.panel_bytes() + first_input * self.line_bytes());
            (transforms.weights)(&Transform {
                source: Grid { start: scratch, strides, first: [0; 2], end: [WINDOW_SIDE; 2] },
                target: Grid::points(target, self.point_stride()),
                vectors: GATHERED_CHANNELS * kernels.tile_vectors,
            });
        }
    }
}
