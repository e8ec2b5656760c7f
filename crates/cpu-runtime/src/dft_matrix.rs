//! Fourier transforms of many short rows, as a product with the transform's matrix.
//!
//! A fast transform of a short row is mostly shuffles and calls, above all if the row is real or its length is odd. The
//! product takes more arithmetic, but all of it is in full vectors. Each row is computed alone, so an infinite or huge
//! one cannot spoil its neighbours.

use std::f64::consts::TAU;

use bytemuck::Pod;
use hlo_ir::FftType;
use num_traits::Float;
use rustfft::FftNum;

/// With fewer rows than this, the time saved does not justify the memory of the matrix.
const MIN_ROWS: usize = 16;

/// The rows whose sums are in flight together, which is enough to hide the latency of a multiply-add.
const TILE_ROWS: usize = 8;

pub(crate) trait Real: FftNum + Float + Pod {}

impl<T: FftNum + Float + Pod> Real for T {}

/// Complex numbers count as two reals throughout.
pub(crate) struct DftMatrix<T> {
    input_length: usize,
    output_length: usize,
    /// The positions of an input row that affect the result. An inverse real transform ignores the imaginary parts of
    /// the constant and Nyquist terms, so those are left out.
    inputs: Vec<usize>,
    /// For each of `inputs`, its weight in each output.
    weights: Vec<T>,
}

/// The reals in a row before and after a transform of `length` points.
fn row_lengths(fft_type: FftType, length: usize) -> (usize, usize) {
    match fft_type {
        FftType::Fft | FftType::Ifft => (2 * length, 2 * length),
        FftType::Rfft => (length, length / 2 * 2 + 2),
        FftType::Irfft => (length / 2 * 2 + 2, length),
    }
}

impl<T: Real> DftMatrix<T> {
    /// Whether the product is faster than rustfft. The limits are where their times cross with AVX2.
    pub(crate) fn pays(fft_type: FftType, length: usize, rows: usize) -> bool {
        let (inputs, outputs) = row_lengths(fft_type, length);
        rows >= MIN_ROWS && inputs.saturating_mul(outputs).saturating_mul(size_of::<T>()) <= 10_000
    }

    pub(crate) fn new(fft_type: FftType, length: usize, scale: f64) -> Self {
        let (input_length, output_length) = row_lengths(fft_type, length);
        let (from_real, to_real) = (fft_type == FftType::Rfft, fft_type == FftType::Irfft);
        let sign = if matches!(fft_type, FftType::Fft | FftType::Rfft) { -1.0 } else { 1.0 };
        // The point that a real belongs to, and whether it is the imaginary part.
        let locate = |is_real: bool, index: usize| if is_real { (index, false) } else { (index / 2, index % 2 == 1) };
        // In the spectrum of a real signal these terms are real, and every other stands for its conjugate too.
        let is_unpaired = |point: usize| (2 * point).is_multiple_of(length);
        let is_ignored = |index: usize| to_real && index % 2 == 1 && is_unpaired(index / 2);
        let inputs: Vec<_> = (0..input_length).filter(|&index| !is_ignored(index)).collect();
        let weight = |input: usize, output: usize| {
            let ((from, from_imaginary), (to, to_imaginary)) = (locate(from_real, input), locate(to_real, output));
            let turn = from * to % length;
            let (sin, cos) = (sign * TAU * turn as f64 / length as f64).sin_cos();
            let (sin, cos) = if (4 * turn).is_multiple_of(length) { (sin.round(), cos.round()) } else { (sin, cos) };
            let part = match (from_imaginary, to_imaginary) {
                (false, true) => sin,
                (true, false) => -sin,
                _ => cos,
            };
            T::from_f64(part * scale * if to_real && !is_unpaired(from) { 2.0 } else { 1.0 }).expect("it is a float")
        };
        let weights = inputs.iter().flat_map(|&input| (0..output_length).map(move |output| weight(input, output)));
        Self { input_length, output_length, weights: weights.collect(), inputs }
    }

    /// Transforms whole rows.
    pub(crate) fn transform(&self, input: &[T], output: &mut [T]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx512f") && self.output_length * size_of::<T>() >= 64 {
            // SAFETY: the CPU has the feature.
            return unsafe { self.transform_with_avx512(input, output) };
        }
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: the CPU has both features.
            return unsafe { self.transform_with_avx2(input, output) };
        }
        self.transform_with::<{ cfg!(target_arch = "aarch64") }>(input, output);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f")]
    fn transform_with_avx512(&self, input: &[T], output: &mut [T]) {
        match size_of::<T>() {
            4 => self.transform_in_lanes::<true, 16>(input, output),
            _ => self.transform_in_lanes::<true, 8>(input, output),
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    fn transform_with_avx2(&self, input: &[T], output: &mut [T]) {
        self.transform_with::<true>(input, output);
    }

    #[inline(always)]
    fn transform_with<const FUSED: bool>(&self, input: &[T], output: &mut [T]) {
        match self.output_length {
            8.. if size_of::<T>() == 4 => self.transform_in_lanes::<FUSED, 8>(input, output),
            4.. => self.transform_in_lanes::<FUSED, 4>(input, output),
            2.. => self.transform_in_lanes::<FUSED, 2>(input, output),
            _ => self.transform_in_lanes::<FUSED, 1>(input, output),
        }
    }

    #[inline(always)]
    fn transform_in_lanes<const FUSED: bool, const LANES: usize>(&self, input: &[T], output: &mut [T]) {
        let mut inputs = input.chunks_exact(TILE_ROWS * self.input_length);
        let mut outputs = output.chunks_exact_mut(TILE_ROWS * self.output_length);
        for (input, output) in (&mut inputs).zip(&mut outputs) {
            self.multiply::<FUSED, TILE_ROWS, LANES>(input, output);
        }
        let last_outputs = outputs.into_remainder().chunks_exact_mut(self.output_length);
        for (input, output) in inputs.remainder().chunks_exact(self.input_length).zip(last_outputs) {
            self.multiply::<FUSED, 1, LANES>(input, output);
        }
    }

    #[inline(always)]
    fn multiply<const FUSED: bool, const ROWS: usize, const LANES: usize>(&self, input: &[T], output: &mut [T]) {
        // Slicing every row to the same length lets the Rust compiler check each index once for all the rows.
        let mut rows = [&input[..self.input_length]; ROWS];
        for (number, row) in rows.iter_mut().enumerate() {
            *row = &input[number * self.input_length..][..self.input_length];
        }
        for start in (0..self.output_length).step_by(LANES) {
            // The last vector overlaps the one before it, so that it is whole.
            let start = start.min(self.output_length - LANES);
            let mut sums = [[T::zero(); LANES]; ROWS];
            for (position, &index) in self.inputs.iter().enumerate() {
                let weights = &self.weights[position * self.output_length + start..];
                let weights: [T; LANES] = *weights.first_chunk().expect("the vector ends within the row");
                for (sums, row) in sums.iter_mut().zip(rows) {
                    let value = row[index];
                    for (sum, weight) in sums.iter_mut().zip(weights) {
                        *sum = if FUSED { value.mul_add(weight, *sum) } else { value * weight + *sum };
                    }
                }
            }
            for (row, sums) in sums.iter().enumerate() {
                output[row * self.output_length + start..][..LANES].copy_from_slice(sums);
            }
        }
    }
}
