//! Fourier transforms, one dimension after another.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use bytemuck::Pod;
use hlo_ir::{ElementType, FftType};
use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};
use runtime_core::{Access, Invalid, Place, checked_product, invalid, require, require_disjoint};
use rustfft::num_complex::Complex;
use rustfft::{FftDirection, FftPlanner};

use crate::addresses::{Addresses, Binder, Pointer};
use crate::dft_matrix::{DftMatrix, Real};
use crate::ops::Routine;
use crate::program::Fft;
use crate::scratch::ScratchSize;
use crate::team::Team;

const GRAIN_ELEMENTS: usize = 4096;

/// Short lines are transformed in blocks of about this many elements, since a call costs as much as a short transform.
/// The blocks follow from the shape alone, because a kernel may round differently for a line at the end of one.
const BLOCK_ELEMENTS: usize = 1024;

/// Strided lines are gathered this many at a time, to use whole cache lines.
const LINES_PER_GATHER: usize = 8;

/// A bound on the tables of a plan, in complex numbers for each element of the transform.
const PLAN_ELEMENTS_PER_ELEMENT: usize = 16;

/// Planners share tables between the transforms of a program.
#[derive(Default)]
pub(crate) struct FftPlanners {
    single: Option<Planners<f32>>,
    double: Option<Planners<f64>>,
}

type Planners<T> = (FftPlanner<T>, RealFftPlanner<T>);

impl FftPlanners {
    pub(crate) fn plan(&mut self, fft: &Fft, binder: &mut Binder<'_>) -> Result<Box<dyn Routine>, Invalid> {
        match fft.real_type {
            ElementType::F32 => Ok(Box::new(FftRoutine::new(fft, &mut self.single, binder)?)),
            ElementType::F64 => Ok(Box::new(FftRoutine::new(fft, &mut self.double, binder)?)),
            other => Err(invalid!("there is no FFT of {other}")),
        }
    }
}

/// The transform of the last dimension, which is the only one that may be real.
enum LastDimension<T> {
    Complex(Arc<dyn rustfft::Fft<T>>),
    FromReal(Arc<dyn RealToComplex<T>>),
    ToReal(Arc<dyn ComplexToReal<T>>),
    /// Any of the three transforms above, computed as a matrix product. That is faster for many short rows.
    Matrix(DftMatrix<T>),
}

struct FftRoutine<T> {
    input: Place,
    output: Place,
    fft_type: FftType,
    last: LastDimension<T>,
    others: Vec<Arc<dyn rustfft::Fft<T>>>,
    /// The number of transforms of the last dimension.
    rows: usize,
    row_length: usize,
    /// The length of a row of complex numbers.
    spectrum_length: usize,
    /// For an inverse transform, unless its matrix includes the factor.
    scale: Option<T>,
}

impl<T: Real> FftRoutine<T> {
    fn new(fft: &Fft, planners: &mut Option<Planners<T>>, binder: &mut Binder<'_>) -> Result<Self, Invalid> {
        let (&row_length, others) = fft.lengths.split_last().ok_or_else(|| invalid!("it has no dimension"))?;
        let points = checked_product(fft.lengths.iter().copied())?;
        let elements = checked_product([fft.batch, points])?;
        require!(elements > 0, "it is empty");
        let rows = elements / row_length;
        let is_real = matches!(fft.fft_type, FftType::Rfft | FftType::Irfft);
        let spectrum_length = if is_real { row_length / 2 + 1 } else { row_length };
        let reals = |is_real| if is_real { elements } else { 2 * rows * spectrum_length };
        let input = binder.array(fft.input, Access::Read, reals(fft.fft_type == FftType::Rfft), size_of::<T>())?;
        let output = binder.array(fft.output, Access::Write, reals(fft.fft_type == FftType::Irfft), size_of::<T>())?;
        require_disjoint(&[fft.input], &[fft.output])?;
        // The planners abort the process when memory runs out, so first check that the memory can be allocated.
        let plan_elements = fft.lengths.iter().sum::<usize>() * PLAN_ELEMENTS_PER_ELEMENT;
        let mut probe = Vec::<Complex<T>>::new();
        require!(probe.try_reserve_exact(plan_elements).is_ok(), "there is not enough memory to plan it");
        drop(std::hint::black_box(probe));

        let (complex, real) = planners.get_or_insert_with(|| (FftPlanner::new(), RealFftPlanner::new()));
        let is_inverse = matches!(fft.fft_type, FftType::Ifft | FftType::Irfft);
        let direction = if is_inverse { FftDirection::Inverse } else { FftDirection::Forward };
        let scale = if is_inverse { 1.0 / points as f64 } else { 1.0 };
        let last = match fft.fft_type {
            fft_type if DftMatrix::<T>::pays(fft_type, row_length, rows) => {
                LastDimension::Matrix(DftMatrix::new(fft_type, row_length, scale))
            }
            FftType::Fft | FftType::Ifft => LastDimension::Complex(complex.plan_fft(row_length, direction)),
            FftType::Rfft => LastDimension::FromReal(real.plan_fft_forward(row_length)),
            FftType::Irfft => LastDimension::ToReal(real.plan_fft_inverse(row_length)),
        };
        let others = others.iter().map(|&length| complex.plan_fft(length, direction)).collect();
        let scale = T::from_f64(scale).filter(|_| is_inverse && !matches!(last, LastDimension::Matrix(_)));
        Ok(Self { input, output, fft_type: fft.fft_type, last, others, rows, row_length, spectrum_length, scale })
    }

    /// Whether the other dimensions are transformed before the last. An inverse real transform needs that order,
    /// because its last dimension yields reals. The complex values in between then need scratch memory.
    fn ends_with_rows(&self) -> bool {
        self.fft_type == FftType::Irfft && !self.others.is_empty()
    }

    /// # Safety
    /// Both hold all rows, and do not overlap.
    unsafe fn transform_rows(&self, from: Pointer, to: Pointer, team: &mut Team<'_>) {
        let (length, spectrum_length) = (self.row_length, self.spectrum_length);
        let from_reals = if self.fft_type == FftType::Rfft { length } else { 2 * spectrum_length };
        let to_reals = if self.fft_type == FftType::Irfft { length } else { 2 * spectrum_length };
        let block_rows = if length > BLOCK_ELEMENTS / LINES_PER_GATHER { 1 } else { lines_per_block(length) };
        let grain = GRAIN_ELEMENTS.div_ceil(length * block_rows);
        team.for_ranges(self.rows.div_ceil(block_rows), grain, |blocks, scratch| {
            let scratch = complex_scratch::<T>(scratch);
            for first in blocks.map(|block| block * block_rows) {
                let rows = block_rows.min(self.rows - first);
                // SAFETY: these rows are in bounds, and belong to this task.
                let (input, output) = unsafe {
                    let input = slice::from_raw_parts(from.at::<T>(first * from_reals), rows * from_reals);
                    (input, slice::from_raw_parts_mut(to.at::<T>(first * to_reals), rows * to_reals))
                };
                self.last.transform(input, output, scratch);
                if let Some(scale) = self.scale {
                    output.iter_mut().for_each(|value| *value = *value * scale);
                }
            }
        });
    }

    /// Transforms every dimension but the last.
    ///
    /// # Safety
    /// Both hold all rows of complex numbers, and are the same or do not overlap.
    unsafe fn transform_others(&self, mut from: Pointer, to: Pointer, team: &mut Team<'_>) {
        let mut stride = self.spectrum_length;
        for plan in self.others.iter().rev() {
            let (length, block_lines) = (plan.len(), lines_per_block(plan.len()));
            let line_count = self.rows * self.spectrum_length / length;
            let grain = GRAIN_ELEMENTS.div_ceil(length * block_lines);
            team.for_ranges(line_count.div_ceil(block_lines), grain, |blocks, scratch| {
                for first in blocks.map(|block| block * block_lines) {
                    let block = first..line_count.min(first + block_lines);
                    let (lines, scratch) = complex_scratch::<T>(scratch).split_at_mut(block.len() * length);
                    for_each_point(block.clone(), length, stride, |gathered, spread| {
                        // SAFETY: these lines are in bounds, and belong to this task.
                        lines[gathered] = unsafe { *from.at(spread) };
                    });
                    plan.process_with_scratch(lines, scratch);
                    // SAFETY: as for the reads.
                    for_each_point(block, length, stride, |gathered, spread| unsafe {
                        *to.at(spread) = lines[gathered]
                    });
                }
            });
            (from, stride) = (to, stride * length);
        }
    }
}

fn lines_per_block(length: usize) -> usize {
    (BLOCK_ELEMENTS / length).max(1).next_multiple_of(LINES_PER_GATHER)
}

/// Visits each point of some `lines`, whose points are `stride` apart in the array. `visit` is given the point's index in
/// a copy of just these lines, one after another, and its index in the array.
#[inline]
fn for_each_point(lines: Range<usize>, length: usize, stride: usize, mut visit: impl FnMut(usize, usize)) {
    let (mut line, mut plane, mut offset) = (0, lines.start / stride, lines.start % stride);
    while line < lines.len() {
        let count = LINES_PER_GATHER.min(stride - offset).min(lines.len() - line);
        for point in 0..length {
            let start = (plane * length + point) * stride + offset;
            (0..count).for_each(|neighbour| visit((line + neighbour) * length + point, start + neighbour));
        }
        line += count;
        (plane, offset) = if offset + count == stride { (plane + 1, 0) } else { (plane, offset + count) };
    }
}

impl<T: Real> LastDimension<T> {
    /// Transforms whole rows. The real transforms destroy their input, so they work on a copy at the start of `scratch`.
    fn transform(&self, input: &[T], output: &mut [T], scratch: &mut [Complex<T>]) {
        match self {
            Self::Matrix(matrix) => matrix.transform(input, output),
            Self::Complex(plan) => {
                output.copy_from_slice(input);
                plan.process_with_scratch(bytemuck::cast_slice_mut(output), scratch);
            }
            Self::FromReal(plan) => {
                let (copy, scratch) = scratch.split_at_mut(plan.complex_len());
                let copy = &mut bytemuck::cast_slice_mut(copy)[..plan.len()];
                let outputs = bytemuck::cast_slice_mut(output).chunks_mut(plan.complex_len());
                for (input, output) in input.chunks(plan.len()).zip(outputs) {
                    copy.copy_from_slice(input);
                    plan.process_with_scratch(copy, output, scratch).expect("the sizes are the plan's");
                }
            }
            Self::ToReal(plan) => {
                let (copy, scratch) = scratch.split_at_mut(plan.complex_len());
                let inputs = bytemuck::cast_slice(input).chunks(plan.complex_len());
                for (input, output) in inputs.zip(output.chunks_mut(plan.len())) {
                    copy.copy_from_slice(input);
                    // The constant and Nyquist terms of a real signal are real.
                    copy[0].im = T::zero();
                    if output.len().is_multiple_of(2) {
                        copy[output.len() / 2].im = T::zero();
                    }
                    plan.process_with_scratch(copy, output, scratch).expect("the sizes are the plan's");
                }
            }
        }
    }
}

/// Views scratch memory as complex numbers. All thunks share the scratch, so it may end in spare bytes, which are left
/// out.
fn complex_scratch<T: Pod>(scratch: &mut [u8]) -> &mut [Complex<T>] {
    bytemuck::pod_align_to_mut(scratch).1
}

impl<T: Real> Routine for FftRoutine<T> {
    fn scratch_size(&self) -> ScratchSize {
        let last = match &self.last {
            LastDimension::Matrix(_) => 0,
            LastDimension::Complex(plan) => plan.get_inplace_scratch_len(),
            LastDimension::FromReal(plan) => self.spectrum_length + plan.get_scratch_len(),
            LastDimension::ToReal(plan) => self.spectrum_length + plan.get_scratch_len(),
        };
        let others =
            self.others.iter().map(|plan| plan.len() * lines_per_block(plan.len()) + plan.get_inplace_scratch_len());
        let per_thread = others.fold(last, usize::max);
        let shared = if self.ends_with_rows() { self.rows * self.spectrum_length } else { 0 };
        ScratchSize { per_thread: per_thread * size_of::<Complex<T>>(), shared: shared * size_of::<Complex<T>>() }
    }

    unsafe fn run(&self, addresses: Addresses<'_>, team: &mut Team<'_>) {
        let (input, output) = (addresses.get(self.input), addresses.get(self.output));
        // SAFETY: `new` checked the slices, and `scratch_size` asked for room for the spectrum.
        unsafe {
            if self.ends_with_rows() {
                let spectrum = team.shared_scratch();
                self.transform_others(input, spectrum, team);
                self.transform_rows(spectrum, output, team);
            } else {
                self.transform_rows(input, output, team);
                self.transform_others(output, output, team);
            }
        }
    }
}
