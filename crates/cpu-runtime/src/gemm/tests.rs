use std::sync::Arc;

use executable::{Buffer, Signature};
use half::{bf16, f16};
use hlo_ir::ElementType::{self, BF16, F16, F32, F64, S4, S8, S32, U4, U8};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rayon::ThreadPool;

use super::*;
use crate::CpuDevice;
use crate::program::{Allocation, Axis, EPILOGUE_COLUMN_MULTIPLE, KernelCall, KernelFn, Padding, Slice};
use crate::team::tests::{pool, with_team};

/// The sizes of the batch, row, column and depth axes.
type Sizes = [Vec<usize>; 4];

/// Half an epsilon for each addition of a whole block, and for those between blocks.
const WORST_CASE: f64 = 200.0;

struct Problem {
    axes: [Vec<Axis>; 4],
    types: [ElementType; 3],
    /// As stored, and as `f64`.
    operands: [(Vec<u8>, Vec<f64>); 2],
    padding: Vec<Padding>,
    allows_winograd: bool,
}

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    /// Dense strides in any order, now and then with a gap, an overlap or a broadcast.
    fn strides(&mut self, sizes: &Sizes, mut kinds: [usize; 3]) -> ([Vec<usize>; 4], usize) {
        kinds.swap(0, self.below(2));
        let mut order: Vec<_> =
            kinds.iter().flat_map(|&kind| (0..sizes[kind].len()).rev().map(move |axis| (kind, axis))).collect();
        if order.len() > 1 && self.below(3) == 0 {
            let (a, b) = (self.below(order.len()), self.below(order.len()));
            order.swap(a, b);
        }
        let (mut strides, mut dense, mut extent) = (sizes.clone().map(|sizes| vec![0; sizes.len()]), 1, 1);
        for (kind, axis) in order {
            let stride = [0, dense / 2, dense + 3].get(self.below(18)).copied().unwrap_or(dense);
            strides[kind][axis] = stride;
            extent += stride * (sizes[kind][axis] - 1);
            dense = extent;
        }
        (strides, extent)
    }

    fn array(&mut self, element_type: ElementType, count: usize) -> (Vec<u8>, Vec<f64>) {
        let mut bytes = Vec::new();
        let element = |_| {
            let value = self.below(1 << 30) as f64 / f64::from(3 << 27) - 1.0;
            let (narrow, half) = (bf16::from_f64(value), f16::from_f64(value));
            let (integer, byte) = ((value * 1e4) as i32, (value * 1e4) as i32 as u8);
            let (stored, exact): (&[u8], f64) = match element_type {
                // The unused half of a 4-bit integer's byte holds anything.
                S4 => (&[byte], ((byte << 4) as i8 >> 4).into()),
                U4 => (&[byte], (byte & 0xf).into()),
                S8 => (&[byte], (byte as i8).into()),
                U8 => (&[byte], byte.into()),
                S32 => (&(integer / 32).to_ne_bytes(), (integer / 32).into()),
                BF16 => (&narrow.to_ne_bytes(), narrow.into()),
                F16 => (&half.to_ne_bytes(), half.into()),
                F32 => (&(value as f32).to_ne_bytes(), (value as f32).into()),
                _ => (&value.to_ne_bytes(), value),
            };
            bytes.extend(stored);
            exact
        };
        let values = (0..count).map(element).collect();
        (bytes, values)
    }
}

fn offsets(axes: &[Axis]) -> Vec<[usize; 2]> {
    axes.iter().fold(vec![[0, 0]], |outer, axis| {
        let step = |[lhs, rhs]: [usize; 2]| {
            (0..axis.size).map(move |i| [lhs + i * axis.lhs_stride, rhs + i * axis.rhs_stride])
        };
        outer.into_iter().flat_map(step).collect()
    })
}

/// Negates its block, so that an element that is visited twice, too early or never comes out wrong.
unsafe extern "C" fn negate<T: Copy + std::ops::Neg<Output = T>>(
    arguments: *const *mut u8,
    begin: u64,
    end: u64,
    first: u64,
    last: u64,
) {
    // SAFETY: `Problem::run` passes the number of columns and the output.
    let (columns, output) = unsafe { (*(*arguments).cast::<u64>(), (*arguments.add(1)).cast::<T>()) };
    let is_boundary = |column: u64| column.is_multiple_of(EPILOGUE_COLUMN_MULTIPLE as u64);
    assert!(
        begin < end && first < last && last <= columns && is_boundary(first) && (is_boundary(last) || last == columns)
    );
    for index in (begin..end).flat_map(|row| row * columns + first..row * columns + last) {
        // SAFETY: the block is part of the output.
        unsafe { *output.add(index as usize) = -*output.add(index as usize) };
    }
}

impl Problem {
    fn new(sizes: &Sizes, types: [ElementType; 3], seed: u64) -> Self {
        let mut random = Random(seed);
        let ((lhs, lhs_extent), (rhs, rhs_extent)) =
            (random.strides(sizes, [3, 1, 0]), random.strides(sizes, [2, 3, 0]));
        let axes = [0, 1, 2, 3].map(|kind| {
            let axis =
                |(index, &size): (usize, _)| Axis { size, lhs_stride: lhs[kind][index], rhs_stride: rhs[kind][index] };
            sizes[kind].iter().enumerate().map(axis).collect()
        });
        let operands = [random.array(types[0], lhs_extent), random.array(types[1], rhs_extent)];
        Self { axes, types, operands, padding: Vec::new(), allows_winograd: false }
    }

    /// Each element, with the sum of the magnitudes of its terms.
    fn reference(&self) -> Vec<(f64, f64)> {
        let [batch, rows, columns, depth] = &self.axes;
        let depth = offsets(depth);
        let element = |[lhs, rhs]: [usize; 2]| {
            let terms = depth.iter().map(|[l, r]| self.operands[0].1[lhs + l] * self.operands[1].1[rhs + r]);
            terms.fold((0.0, 0.0), |(sum, magnitude), term| (sum + term, magnitude + term.abs()))
        };
        offsets(&[&batch[..], rows, columns].concat()).into_iter().map(element).collect()
    }

    fn run(&self, instruction_set: InstructionSet, portable: bool, pool: &Arc<ThreadPool>) -> Vec<f64> {
        const GUARD_BYTES: usize = 64;
        let ([batch, rows, columns, depth], [lhs_type, rhs_type, output_type]) = (self.axes.clone(), self.types);
        let size = |axes: &[Axis]| axes.iter().map(|axis| axis.size).product::<usize>();
        let output_bytes = size(&batch) * size(&rows) * size(&columns) * output_type.size_bytes();
        let constants = [&self.operands[0].0[..], &self.operands[1].0, &size(&columns).to_ne_bytes()]
            .map(bytes::Bytes::copy_from_slice);
        let constant = |index: usize| Slice {
            allocation: Allocation::Constant(index),
            offset_bytes: 0,
            size_bytes: constants[index].len(),
        };
        let output = Slice { allocation: Allocation::Temp, offset_bytes: 0, size_bytes: output_bytes };
        let kernel = [F32, F64, S32].iter().position(|&negated| negated == output_type).unwrap();
        let epilogue = Some(KernelCall::new(kernel, vec![constant(2)], vec![output]));
        let (lhs, rhs) = (constant(0), constant(1));
        let contraction = Contraction {
            batch,
            rows,
            columns,
            depth,
            starts: vec![],
            lhs,
            lhs_type,
            rhs,
            rhs_type,
            output,
            output_type,
            portable,
            padding: self.padding.clone(),
            allows_winograd: self.allows_winograd,
            epilogue,
        };

        let (signature, kernels) =
            (Signature::new(&[], &[], &[]).unwrap(), [negate::<f32> as KernelFn, negate::<f64>, negate::<i32>]);
        let mut binder = Binder::new(&signature, &constants, output_bytes, &kernels);
        let step = ContractionRoutine::new(&contraction, instruction_set, &mut binder).unwrap();
        assert_eq!(step.winograd.is_some(), self.allows_winograd);
        let arguments = binder.into_kernel_arguments();
        let copy = |bytes: &[u8]| Buffer::from_slice(&[bytes.len()], bytes).unwrap();
        let mut buffers: Vec<Buffer> = vec![copy(&vec![0xff; output_bytes + GUARD_BYTES])];
        buffers.extend(constants.iter().map(|constant| copy(constant)));
        let bases: Vec<_> = buffers.iter_mut().map(|buffer| Pointer(buffer.as_bytes_mut().as_mut_ptr())).collect();
        let table: Vec<_> = arguments.iter().map(|place| Pointer(bases[place.base].at(place.offset_bytes))).collect();
        let addresses = Addresses { bases: &bases, argument_table: &table };
        // SAFETY: the bases are the temporary memory and the constants, and the team has the step's scratch.
        let run = |team: &mut Team<'_>| unsafe { step.run(addresses, team) };
        with_team(&CpuDevice::new(None), Some(pool), step.scratch_size(), run);

        let (output, guard) = buffers[0].as_bytes().split_at(output_bytes);
        assert_eq!(guard, [0xff; GUARD_BYTES]);
        match output_type {
            F32 => bytemuck::cast_slice::<_, f32>(output).iter().map(|&value| -f64::from(value)).collect(),
            S32 => bytemuck::cast_slice::<_, i32>(output).iter().map(|&value| f64::from(-value)).collect(),
            _ => bytemuck::cast_slice::<_, f64>(output).iter().map(|&value| -value).collect(),
        }
    }

    /// `tolerance` is relative to the magnitudes of the terms, in units of the output's epsilon.
    fn check(&self, tolerance: f64) {
        let (reference, pools) = (self.reference(), [1, 2, 7].map(pool));
        // The reference is itself a plain sum in `f64`.
        let epsilon = if self.types[2] == F32 { f32::EPSILON.into() } else { 16.0 * f64::EPSILON };
        let bits = |values: Vec<f64>| values.into_iter().map(f64::to_bits).collect::<Vec<_>>();
        let portable = bits(self.run(InstructionSet::best(), true, &pools[0]));
        for instruction_set in InstructionSet::available() {
            let output = self.run(instruction_set, false, &pools[0]);
            for (index, (actual, (expected, magnitude))) in output.iter().zip(&reference).enumerate() {
                assert!(
                    (actual - expected).abs() <= tolerance * epsilon * magnitude,
                    "{index}: {actual} for {expected} in {:?}",
                    self.axes
                );
            }
            let output = bits(output);
            assert!(
                pools[1..].iter().all(|pool| bits(self.run(instruction_set, false, pool)) == output),
                "{:?}",
                self.axes
            );
            assert!(bits(self.run(instruction_set, true, &pools[1])) == portable, "{:?}", self.axes);
        }
    }
}

fn types() -> impl Strategy<Value = [ElementType; 3]> {
    let narrow = || prop::sample::select(&[F32, F32, BF16, F16, S8, U8, S4, U4][..]);
    let mixed = (narrow(), narrow()).prop_map(|(lhs, rhs)| [lhs, rhs, F32]);
    let integer = || prop::sample::select(&[S8, S8, U8, U8, S32][..]);
    let integers = (integer(), integer()).prop_map(|(lhs, rhs)| [lhs, rhs, S32]);
    prop_oneof![2 => Just([F32; 3]), 1 => Just([F64; 3]), 1 => Just([BF16, BF16, F32]), 3 => mixed, 2 => integers]
}

fn sizes() -> impl Strategy<Value = Sizes> {
    let axes = |longest: usize| {
        use prop::collection::vec;
        prop_oneof![1 => Just(vec![]), 2 => vec(1..longest, 1), 1 => (1usize..9).prop_map(|size| vec![16 * size]), 2 => vec(1usize..12, 1..4)]
    };
    let sizes = (prop::collection::vec(1usize..4, 0..3), axes(300), axes(400), axes(2500)).prop_map(Sizes::from);
    sizes.prop_filter("quick", |sizes| sizes.iter().flatten().product::<usize>() < 3_000_000)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_axes_match_the_reference_with_the_same_bits_everywhere(sizes in sizes(), types in types(), seed: u64) {
        Problem::new(&sizes, types, seed).check(WORST_CASE);
    }
}

#[test]
fn long_depths_stay_accurate() {
    for (seed, [rows, columns]) in [[1, 1], [1, 20], [20, 1], [3, 5]].into_iter().cycle().take(12).enumerate() {
        let mut problem = Problem::new(&[vec![], vec![rows], vec![columns], vec![100_000]], [F32; 3], seed as u64);
        // Terms of one sign, whose plain sum drifts by tens of epsilons.
        for (bytes, values) in &mut problem.operands {
            values.iter_mut().for_each(|value| *value = value.abs());
            *bytes = values.iter().flat_map(|&value| (value as f32).to_ne_bytes()).collect();
        }
        problem.check(4.0);
    }
}

#[test]
fn transposed_left_operands_are_packed_in_groups() {
    for (seed, [rows, columns, depth]) in [[64, 64, 1600], [211, 300, 45], [1030, 70, 330]].into_iter().enumerate() {
        for types in [[F32; 3], [F64; 3], [BF16, F32, F32]] {
            let mut random = Random(seed as u64);
            let axis = |size, lhs_stride, rhs_stride| vec![Axis { size, lhs_stride, rhs_stride }];
            let axes = [vec![], axis(rows, 1, 0), axis(columns, 0, 1), axis(depth, rows, columns)];
            let operands = [random.array(types[0], rows * depth), random.array(types[1], columns * depth)];
            Problem { axes, types, operands, padding: Vec::new(), allows_winograd: false }.check(WORST_CASE);
        }
    }
}

#[test]
fn bf16_products_keep_subnormals() {
    // Normal operands with subnormal products, a subnormal operand, small normal sums, and products that round to -0.
    for (seed, exponents) in [[-64, -64], [-130, 20], [20, -130], [-40, -40], [-90, -90]].into_iter().enumerate() {
        let mut problem = Problem::new(&[vec![], vec![100], vec![70], vec![33]], [BF16, BF16, F32], seed as u64);
        for ((bytes, values), exponent) in problem.operands.iter_mut().zip(exponents) {
            let scaled: Vec<bf16> = values.iter().map(|value| bf16::from_f64(value * 2f64.powi(exponent))).collect();
            *bytes = bytemuck::cast_slice(&scaled).to_vec();
            *values = scaled.into_iter().map(f64::from).collect();
        }
        let (output, reference) = (problem.run(InstructionSet::best(), false, &pool(2)), problem.reference());
        for (actual, (expected, magnitude)) in output.iter().zip(reference) {
            let last_place = (magnitude * f64::from(f32::EPSILON)).max(f32::from_bits(1).into());
            assert!((actual - expected).abs() <= 33.0 * last_place, "{actual} for {expected} at {exponents:?}");
        }
        let plain = InstructionSet::available().last().unwrap();
        let bits = |set| problem.run(set, true, &pool(1)).into_iter().map(f64::to_bits).collect::<Vec<_>>();
        assert!(bits(InstructionSet::best()) == bits(plain), "{exponents:?}");
    }
}

#[test]
fn large_operands_are_streamed_and_divided() {
    let sizes = [[1, 30, 330, 410], [1, 550, 70, 600], [2, 1, 4200, 100], [1, 9, 520, 400], [2, 700, 5, 480]];
    let types = [[F32; 3], [F64; 3], [F32; 3], [F16, BF16, F32], [BF16, BF16, F32], [BF16, BF16, F32]];
    for seed in 0..30 {
        Problem::new(&sizes[seed % 5].map(|size| vec![size]), types[seed % 6], seed as u64).check(WORST_CASE);
    }
}

#[test]
fn large_integer_operands_are_streamed_in_pairs() {
    let sizes = [[1, 30, 530, 411], [1, 550, 70, 2601], [1, 9, 520, 400], [2, 700, 5, 481]];
    for seed in 0..16 {
        let types = [[S8, U8][seed / 4 % 2], [S8, U8][seed / 8], S32];
        Problem::new(&sizes[seed % 4].map(|size| vec![size]), types, seed as u64).check(0.0);
    }
}

#[test]
fn extreme_bytes_do_not_saturate() {
    for (types, extremes) in [([U8, S8, S32], [255, -128]), ([S8, S8, S32], [-128, -128]), ([U8, U8, S32], [255, 255])]
    {
        let mut problem = Problem::new(&[vec![], vec![20], vec![40], vec![999]], types, 0);
        for ((bytes, _), extreme) in problem.operands.iter_mut().zip(extremes) {
            bytes.fill(extreme as u8);
        }
        let expected = vec![f64::from(999 * extremes[0] * extremes[1]); 20 * 40];
        assert!(InstructionSet::available().all(|set| problem.run(set, false, &pool(2)) == expected), "{types:?}");
    }
}

#[test]
fn winograd_covers_ragged_images_and_any_layout_of_the_weights() {
    let cases = [[1, 16, 16, 32, 32], [3, 11, 14, 48, 80], [1, 41, 7, 32, 144], [2, 3, 38, 64, 32]];
    for (seed, [images, height, width, inputs, outputs]) in cases.into_iter().enumerate() {
        let axis = |size, lhs_stride, rhs_stride| Axis { size, lhs_stride, rhs_stride };
        let (row, image) = ((width + 2) * inputs, (height + 2) * (width + 2) * inputs);
        let rows = vec![axis(images, image, 0), axis(height, row, 0), axis(width, inputs, 0)];
        let (columns, depth) = match seed % 2 {
            0 => (axis(outputs, 0, 1), vec![axis(3, row, 3 * inputs * outputs), axis(3 * inputs, 1, outputs)]),
            _ => (axis(outputs, 0, 9 * inputs), vec![axis(inputs, 1, 9), axis(3, row, 3), axis(3, inputs, 1)]),
        };
        let (mut random, types) = (Random(seed as u64), [F32, [F32, BF16][seed / 2], F32]);
        let operands = [random.array(F32, images * image), random.array(types[1], 9 * inputs * outputs)];
        let axes = [vec![], rows, vec![columns], depth];
        Problem { axes, types, operands, padding: Vec::new(), allows_winograd: true }.check(30.0);
    }
}

#[test]
fn operands_that_are_stored_in_panels_match_the_reference() {
    let types = [[F32; 3], [F32, BF16, F32], [BF16, BF16, F32], [F32, S8, F32], [S8, S8, S32], [U8, S8, S32]];
    let sizes = [[1, 5, 3300], [7, 3, 77], [50, 9, 801], [1, 70, 40]];
    for seed in 0..48 {
        let ([rows, panels, depth], width, types) = (sizes[seed % 4], [16, 64][seed / 4 % 2], types[seed / 8]);
        let axis = |size, lhs_stride, rhs_stride| Axis { size, lhs_stride, rhs_stride };
        let columns = vec![axis(panels, 0, depth * width), axis(width, 0, 1)];
        let axes = [vec![], vec![axis(rows, depth, 0)], columns, vec![axis(depth, 1, width)]];
        let mut random = Random(seed as u64);
        let operands = [random.array(types[0], rows * depth), random.array(types[1], panels * width * depth)];
        Problem { axes, types, operands, padding: Vec::new(), allows_winograd: false }.check(WORST_CASE);
    }
}

#[test]
fn interleaved_heads_match_the_reference() {
    let axis = |size, lhs_stride, rhs_stride| Axis { size, lhs_stride, rhs_stride };
    let keys = [vec![axis(3, 128, 64), axis(2, 64, 0)], vec![], vec![axis(300, 0, 192)], vec![axis(64, 1, 1)]];
    let values = [vec![axis(3, 600, 64), axis(2, 300, 0)], vec![], vec![axis(64, 0, 1)], vec![axis(300, 1, 192)]];
    let in_a_batch = |[mut batch, rows, columns, depth]: [Vec<Axis>; 4]| {
        batch.insert(0, axis(2, 1800, 300 * 192));
        [batch, rows, columns, depth]
    };
    for axes in [keys.clone(), values.clone(), in_a_batch(keys), in_a_batch(values)] {
        let mut random = Random(1);
        let operands = [random.array(F32, 2 * 1800), random.array(F32, 2 * 300 * 192)];
        Problem { axes, types: [F32; 3], operands, padding: Vec::new(), allows_winograd: false }.check(WORST_CASE);
    }
}

#[test]
fn padding_gives_the_bits_of_a_padded_copy() {
    let axis = |size, lhs_stride, rhs_stride| Axis { size, lhs_stride, rhs_stride };
    let types = [[F32; 3], [F64; 3], [BF16, BF16, F32], [U8, S8, S32], [F32; 3]];
    for seed in 0..20 {
        let (mut random, types, allows_winograd) = (Random(seed as u64), types[seed % 5], seed % 5 == 4);
        let ([height, width], [top, left]) =
            ([13, 16].map(|least| least + random.below(4)), [0; 2].map(|_| random.below(3)));
        let (inputs, stride) = if allows_winograd { (32, 1) } else { ([3, 50, 130][seed % 3], 1 + random.below(2)) };
        // The features of every fourth image are not contiguous.
        let (outputs, gap) = (48, if seed % 4 == 0 && !allows_winograd { 2 } else { 1 });
        let (pixel, padded) = (gap * inputs, [height + 3, width + 3]);
        let axes = |[height, width]: [usize; 2]| {
            let [down, across] = padded.map(|size| (size - 3) / stride + 1);
            let rows = vec![
                axis(2, height * width * pixel, 0),
                axis(down, stride * width * pixel, 0),
                axis(across, stride * pixel, 0),
            ];
            let depth = vec![
                axis(3, width * pixel, 3 * inputs * outputs),
                axis(3, pixel, inputs * outputs),
                axis(inputs, gap, outputs),
            ];
            [vec![], rows, vec![axis(outputs, 0, 1)], depth]
        };
        let operands =
            [random.array(types[0], 2 * height * width * pixel), random.array(types[1], 9 * inputs * outputs)];
        let line_bytes = width * pixel * types[0].size_bytes();
        let mut copy = vec![0; 2 * padded[0] * padded[1] * pixel * types[0].size_bytes()];
        for (line, bytes) in operands[0].0.chunks(line_bytes).enumerate() {
            let first = (line / height * padded[0] + line % height + top) * padded[1] + left;
            copy[first * line_bytes / width..][..line_bytes].copy_from_slice(bytes);
        }
        let padding =
            [(0, top, height, width * pixel), (1, left, width, pixel)].map(|(side, before, size, unit)| Padding {
                row_axis: 1 + side,
                depth_axis: side,
                before: before * unit,
                last: (size - 1).min((padded[side] - 3) / stride * stride + 2 - before) * unit,
            });
        let of_copy = [(copy, Vec::new()), operands[1].clone()];
        let copied = Problem { axes: axes(padded), types, operands: of_copy, padding: Vec::new(), allows_winograd };
        let in_place =
            Problem { axes: axes([height, width]), types, operands, padding: padding.into(), allows_winograd };
        for (set, threads) in InstructionSet::available().zip([3, 1, 2]) {
            assert!(in_place.run(set, false, &pool(threads)) == copied.run(set, false, &pool(1)), "seed {seed}");
        }
    }
}
