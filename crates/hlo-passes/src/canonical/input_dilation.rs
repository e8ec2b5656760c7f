//! Splits a convolution whose input is dilated into plain ones, so that the holes are neither stored nor multiplied.
//!
//! Transposed convolutions and the gradients of strided ones have such inputs. With a dilation of 2, a kernel
//! `[a, b, c]` and a padding of 1, the input is read as `[0, x0, 0, x1, 0, …]`. Even outputs then meet only `b`, and odd
//! ones only `a` and `c`. So the outputs fall into *phases* that repeat with a fixed period, and each phase is a plain
//! convolution of the undilated input with some of the taps. The results of the phases are interleaved afterwards.
//!
//! Neighbouring phases often read the same inputs with neighbouring taps. They form a *run*, which is one convolution
//! with that many times the output features. So the 256 phases of a 16 by 16 patch are one matrix product.

use hlo_indexing::gcd;
use hlo_ir::{ArrayShape, Convolution, Dims, Op, PadDim, SliceDim, WindowDim};

use super::contraction;
use crate::PassOptions;
use crate::node::Node;

/// Beyond these limits the input is padded with zeros instead, which keeps the compile time bounded.
const MAX_PHASES: i64 = 1 << 12;
const MAX_CONVOLUTIONS: usize = 1 << 10;

/// With this many periods, computing one extra period is cheaper than splitting a run into two convolutions.
const MIN_SHIFTED_PERIODS: i64 = 16;

/// Consecutive phases. The first uses the taps from `first_tap` on, and each later one the taps just before those.
struct Run {
    phases: i64,
    first_tap: i64,
    /// The number of taps of each phase. If there are none, the run's outputs are zero.
    taps: i64,
    /// The element of the input that the first tap meets in the first period. It may lie in the padding.
    first_input: i64,
    /// The number of periods in which the run has an output.
    periods: i64,
}

/// How one spatial dimension is split.
struct Split {
    dim: usize,
    runs: Vec<Run>,
    /// The first period begins this many outputs before the real first output, so that it begins with a whole run.
    shift: i64,
    /// The distance between the taps of one phase.
    tap_step: i64,
    /// The stride and the dilation of each phase's window.
    stride: i64,
    dilation: i64,
}

fn div_ceil(a: i64, b: i64) -> i64 {
    (a + b - 1).div_euclid(b)
}

impl Split {
    fn new(dim: usize, window: &WindowDim, outputs: i64) -> Option<Self> {
        let [size, stride, holes, dilation] =
            [window.size, window.stride, window.base_dilation, window.window_dilation].map(|number| number as i64);
        if holes > MAX_PHASES {
            return None;
        }
        let (period, tap_step) = (holes / gcd(stride, holes), holes / gcd(dilation, holes));
        let is_shifted = (stride, dilation) == (1, 1) && outputs >= MIN_SHIFTED_PERIODS * period;
        let shift = if is_shifted { (-window.pad_low - 1).rem_euclid(holes) } else { 0 };
        let mut runs: Vec<Run> = Vec::new();
        for phase in 0..period.min(outputs) {
            let position = |tap: i64| (phase - shift) * stride + tap * dilation - window.pad_low;
            let (first_tap, taps, first_input) = match (0..tap_step.min(size)).find(|&tap| position(tap) % holes == 0) {
                Some(tap) => (tap, div_ceil(size - tap, tap_step), position(tap) / holes),
                None => (0, 0, 0),
            };
            let continues = |run: &Run| {
                (run.taps, run.first_input) == (taps, first_input)
                    && (taps == 0 || run.first_tap - run.phases == first_tap)
            };
            match runs.last_mut() {
                Some(run) if continues(run) => run.phases += 1,
                _ => {
                    let periods = div_ceil(outputs + shift - phase, period);
                    runs.push(Run { phases: 1, first_tap, taps, first_input, periods })
                }
            }
        }
        let [stride, dilation] = [stride, dilation].map(|step| step / gcd(step, holes));
        Some(Self { dim, runs, shift, tap_step, stride, dilation })
    }

    /// The elements of the undilated input that a run reads.
    fn inputs(&self, run: &Run) -> std::ops::Range<i64> {
        run.first_input..run.first_input + (run.periods - 1) * self.stride + (run.taps - 1) * self.dilation + 1
    }

    /// The padding that covers what all runs read.
    fn padding(&self, input_size: usize) -> PadDim {
        let ranges = || self.runs.iter().filter(|run| run.taps > 0).map(|run| self.inputs(run));
        let low = ranges().map(|range| -range.start).fold(0, i64::max);
        PadDim { low, high: ranges().map(|range| range.end - input_size as i64).fold(0, i64::max), interior: 0 }
    }
}

/// `convolution` must not reverse its kernel. Returns `None` if its input is not dilated.
pub(super) fn by_phases<'e>(
    convolution: &Convolution,
    [input, kernel]: [Node<'e>; 2],
    result: &ArrayShape,
    options: PassOptions,
) -> Option<Node<'e>> {
    let dilated = convolution.window.iter().enumerate().filter(|(_, window)| window.base_dilation > 1);
    let split = |(dim, window)| Split::new(dim, window, result.dims()[convolution.output_spatial[dim]] as i64);
    let mut splits: Vec<Split> = dilated.map(split).collect::<Option<_>>()?;
    if splits.is_empty()
        || splits.iter().map(|split| split.runs.len()).fold(1, usize::saturating_mul) > MAX_CONVOLUTIONS
    {
        return None;
    }
    // The input is padded once, and each run reads a slice of that.
    let (mut plain, mut padding) = (convolution.clone(), vec![PadDim::default(); result.rank()]);
    for (window, &dim) in plain.window.iter_mut().zip(&convolution.input_spatial) {
        padding[dim] = super::window::take_padding(window);
    }
    for split in &mut splits {
        let dim = convolution.input_spatial[split.dim];
        padding[dim] = split.padding(input.dims()[dim]);
        split.runs.iter_mut().for_each(|run| run.first_input += padding[dim].low);
    }
    Some(emit(&plain, &splits, [contraction::padded(input, padding), kernel], result, options))
}

/// Emits the runs of the first split, each of which is split further by the others, and interleaves their results.
fn emit<'e>(
    convolution: &Convolution,
    splits: &[Split],
    [input, kernel]: [Node<'e>; 2],
    result: &ArrayShape,
    options: PassOptions,
) -> Node<'e> {
    let Some((split, others)) = splits.split_first() else {
        return contraction::sliding(convolution.clone(), [input, kernel], result, options);
    };
    let (spatial, feature) = (convolution.output_spatial[split.dim], convolution.output_feature);
    let groups = convolution.feature_group_count * convolution.batch_group_count;
    let periods = split.runs[0].periods as usize;
    let piece = |run: &Run| {
        let phases = run.phases as usize;
        if run.taps == 0 {
            let zero = input.emitter().scalar(result.element_type(), 0.0);
            return zero.splat(&replaced(result.dims(), spatial, &[periods, phases]));
        }
        let mut of_run = convolution.clone();
        of_run.window[split.dim] = WindowDim {
            stride: split.stride as usize,
            window_dilation: split.dilation as usize,
            ..WindowDim::of_size(run.taps as usize)
        };
        let inputs = split.inputs(run);
        let input = input.slice_in(convolution.input_spatial[split.dim], inputs.start as usize..inputs.end as usize);
        let mut dims = replaced(result.dims(), spatial, &[run.periods as usize]);
        let features = std::mem::replace(&mut dims[feature], phases * result.dims()[feature]);
        let operands = [input, kernel_of_run(convolution, split, run, kernel)];
        let output = emit(&of_run, others, operands, &ArrayShape::new(result.element_type(), &dims), options);

        // The phases move from the features to just after the periods.
        let apart = output.reshape(&replaced(&dims, feature, &[groups, phases, features / groups]));
        let periods_dim = if spatial > feature { spatial + 2 } else { spatial };
        let moved = move_after(apart, feature + 1, periods_dim);
        let moved = moved.reshape(&replaced(result.dims(), spatial, &[run.periods as usize, phases]));
        let mut padding = vec![PadDim::default(); result.rank() + 1];
        padding[spatial].high = periods as i64 - run.periods;
        contraction::padded(moved, padding).convert(result.element_type())
    };
    let pieces: Vec<_> = split.runs.iter().map(piece).collect();
    let joined = if let [only] = pieces[..] { only } else { input.emitter().concatenate(&pieces, spatial + 1) };
    let length = periods * joined.dims()[spatial + 1];
    let (interleaved, first) = (joined.reshape(&replaced(result.dims(), spatial, &[length])), split.shift as usize);
    match result.dims()[spatial] {
        outputs if outputs == length => interleaved,
        outputs => interleaved.slice_in(spatial, first..first + outputs),
    }
}

/// The taps of a run, with the output features of each group repeated for each phase.
fn kernel_of_run<'e>(convolution: &Convolution, split: &Split, run: &Run, kernel: Node<'e>) -> Node<'e> {
    let (spatial, feature) = (convolution.kernel_spatial[split.dim], convolution.kernel_output_feature);
    let ([phases, taps, step], mut dims) = ([run.phases, run.taps, split.tap_step].map(|n| n as usize), kernel.dims());
    if phases == 1 {
        let mut slice: Vec<_> = dims.iter().map(|&limit| SliceDim { start: 0, limit, stride: 1 }).collect();
        slice[spatial] = SliceDim { start: run.first_tap as usize, limit: dims[spatial], stride: step };
        return kernel.emitter().infer(Op::Slice(slice), &[kernel]);
    }
    // Each row holds one tap of every phase. The padding only completes the last row, and is sliced away again.
    let (mut padding, least_tap) = (vec![PadDim::default(); dims.len()], run.first_tap + 1 - run.phases);
    padding[spatial] =
        PadDim { low: -least_tap, high: least_tap + (taps * step) as i64 - dims[spatial] as i64, interior: 0 };
    let rows = contraction::padded(kernel, padding).reshape(&replaced(&dims, spatial, &[taps, step]));
    let reverse = Op::Reverse { dimensions: Dims::from_slice(&[spatial + 1]) };
    let by_phase = kernel.emitter().infer(reverse, &[rows.slice_in(spatial + 1, 0..phases)]);

    let groups = convolution.feature_group_count * convolution.batch_group_count;
    let (group_dim, phase_dim) = if feature < spatial { (feature, spatial + 2) } else { (feature + 1, spatial + 1) };
    let apart = by_phase.reshape(&replaced(&by_phase.dims(), group_dim, &[groups, dims[feature] / groups]));
    (dims[spatial], dims[feature]) = (taps, dims[feature] * phases);
    move_after(apart, phase_dim, group_dim).reshape(&dims)
}

/// `dims` with `sizes` in the place of one of them.
fn replaced(dims: &[usize], dim: usize, sizes: &[usize]) -> Dims {
    dims[..dim].iter().chain(sizes).chain(&dims[dim + 1..]).copied().collect()
}

/// Transposes `array` so that the dimension `moved` follows `anchor`.
fn move_after(array: Node<'_>, moved: usize, anchor: usize) -> Node<'_> {
    let others = (0..array.dims().len()).filter(|&dim| dim != moved);
    let order: Dims = others.flat_map(|dim| [dim].into_iter().chain((dim == anchor).then_some(moved))).collect();
    array.transpose(&order)
}
