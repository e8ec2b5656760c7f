//! Sort, top-k and FFT against naive references.

mod common;

use std::cmp::Ordering;
use std::f64::consts::TAU;

use common::*;
use cpu_runtime::program::Allocation::{Parameter, Result as Output};
use cpu_runtime::program::*;
use executable::{Argument, Buffer, CustomCallRegistry, Executable, Signature};
use hlo_ir::ElementType::{BF16, F16, F32, F64, U8};
use hlo_ir::{ArrayShape, FftType};
use proptest::prelude::*;
use rustfft::num_complex::Complex64;

/// Runs one thunk on arrays of bytes, on one thread and on several.
fn run(kind: ThunkKind, inputs: &[Vec<u8>], output_bytes: &[usize]) -> Vec<Vec<u8>> {
    let inputs: Vec<_> = inputs.iter().map(|bytes| Buffer::from_slice(&[bytes.len()], bytes).unwrap()).collect();
    let parameters: Vec<_> = inputs.iter().map(|input| input.shape().clone()).collect();
    let results: Vec<_> = output_bytes.iter().map(|&size| ArrayShape::new(U8, &[size])).collect();
    let signature = Signature::new(&parameters, &results, &[]).unwrap();
    let executable = load(program([kind]), signature, &CustomCallRegistry::new()).unwrap();
    let results =
        [1, 3].map(|count| executable.execute(inputs.iter().map(Argument::from).collect(), &threads(count)).unwrap());
    let [alone, together] = results.map(|results| results.iter().map(|result| result.as_bytes().to_vec()).collect());
    assert!(alone == together);
    alone
}

fn random(state: &mut u64) -> u64 {
    *state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
    *state ^ *state >> 32
}

#[derive(Clone, Copy, Debug)]
struct Key {
    bytes: usize,
    encoding: KeyEncoding,
    descending: bool,
}

impl Key {
    /// With many ties, zeros and NaNs of both signs.
    fn values(self, count: usize, state: &mut u64) -> Vec<u64> {
        let sign = 1u64 << (8 * self.bytes - 1);
        let mask = [u64::MAX, sign | 3, sign | sign >> 1 | 0xff][random(state) as usize % 3];
        let value = |_| {
            (random(state) & mask ^ if random(state).is_multiple_of(9) { u64::MAX } else { 0 }) & (sign | (sign - 1))
        };
        (0..count).map(value).collect()
    }

    fn store(self, values: impl IntoIterator<Item = u64>) -> Vec<u8> {
        values.into_iter().flat_map(|value| value.to_le_bytes().into_iter().take(self.bytes)).collect()
    }

    fn compare(self, left: u64, right: u64) -> Ordering {
        let [left, right] = if self.descending { [right, left] } else { [left, right] };
        let top = |bits: u64| bits << (64 - 8 * self.bytes);
        match self.encoding {
            KeyEncoding::Unsigned => left.cmp(&right),
            KeyEncoding::Signed => (top(left) as i64).cmp(&(top(right) as i64)),
            KeyEncoding::Float => f64::from_bits(top(left)).total_cmp(&f64::from_bits(top(right))),
            KeyEncoding::NanLast(float) => {
                let [left, right] = [left, right].map(|bits| match float {
                    F16 => half::f16::from_bits(bits as u16).into(),
                    BF16 => half::bf16::from_bits(bits as u16).into(),
                    F32 => f32::from_bits(bits as u32).into(),
                    _ => f64::from_bits(bits),
                });
                left.partial_cmp(&right).unwrap_or(left.is_nan().cmp(&right.is_nan()))
            }
        }
    }
}

const POSITIONS: Key = Key { bytes: 4, encoding: KeyEncoding::Signed, descending: false };

fn key() -> impl Strategy<Value = Key> {
    use prop::sample::select;
    let plain =
        (select(&[1, 2, 4, 8][..]), select(&[KeyEncoding::Unsigned, KeyEncoding::Signed, KeyEncoding::Float][..]));
    let nan_last =
        select(&[F16, BF16, F32, F64][..]).prop_map(|float| (float.size_bytes(), KeyEncoding::NanLast(float)));
    (prop_oneof![plain, nan_last], any::<bool>()).prop_map(|((bytes, encoding), descending)| Key {
        bytes,
        encoding,
        descending,
    })
}

fn check_sort([outer, length, inner]: [usize; 3], keys: &[Key], outputs: &[Option<usize>], mut seed: u64) {
    let count = outer * length * inner;
    let values: Vec<_> = keys.iter().map(|key| key.values(count, &mut seed)).collect();
    let mut sources = vec![0; count];
    for first in (0..outer * inner).map(|row| row / inner * length * inner + row % inner) {
        let mut row: Vec<_> = (0..length).map(|position| first + position * inner).collect();
        row.sort_by(|&l, &r| {
            keys.iter().zip(&values).fold(Ordering::Equal, |order, (key, v)| order.then(key.compare(v[l], v[r])))
        });
        row.into_iter().enumerate().for_each(|(position, source)| sources[first + position * inner] = source);
    }
    let expected = outputs.iter().map(|output| match *output {
        Some(input) => keys[input].store(sources.iter().map(|&source| values[input][source])),
        None => POSITIONS.store(sources.iter().map(|&source| (source / inner % length) as u64)),
    });
    let expected: Vec<_> = expected.collect();
    let sizes: Vec<_> = expected.iter().map(Vec::len).collect();
    let sort = Sort {
        outer,
        length,
        inner,
        inputs: keys
            .iter()
            .enumerate()
            .map(|(i, key)| SortInput { slice: slice(Parameter(i), count * key.bytes), element_bytes: key.bytes })
            .collect(),
        order: SortOrder::Keys(
            keys.iter()
                .enumerate()
                .map(|(input, key)| SortKey { input, encoding: key.encoding, descending: key.descending })
                .collect(),
        ),
        outputs: outputs
            .iter()
            .enumerate()
            .map(|(i, &input)| SortOutput { slice: slice(Output(i), sizes[i]), input })
            .collect(),
    };
    let inputs: Vec<_> = keys.iter().zip(values).map(|(key, values)| key.store(values)).collect();
    assert!(run(ThunkKind::Op(CpuOp::Sort(Box::new(sort))), &inputs, &sizes) == expected);
}

#[test]
fn many_rows_of_a_few_thousand_are_sorted() {
    let key = Key { bytes: 2, encoding: KeyEncoding::NanLast(BF16), descending: false };
    for (seed, length) in [513, 1100, 4096].into_iter().enumerate() {
        check_sort([35, length, 1], &[key], &[Some(0)], seed as u64);
        check_sort([17, length, 1], &[key], &[None], seed as u64);
    }
}

#[test]
fn a_long_row_is_sorted_by_all_threads() {
    let float = Key { bytes: 4, encoding: KeyEncoding::NanLast(F32), descending: true };
    for seed in 0..3 {
        check_sort([1, 70_001, 1], &[float], &[Some(0)], seed);
        check_sort([1, 70_001, 2], &[float, POSITIONS], &[Some(1), None], seed);
    }
}

/// Sorts payloads of 16 bytes by keys, and returns the permutation.
fn sort_with_comparator(name: &str, keys: &[i32]) -> Vec<usize> {
    let (length, payload) = (keys.len(), |position: usize| (position as u128 * (u128::MAX / 999)).to_le_bytes());
    let input =
        |index, element_bytes| SortInput { slice: slice(Parameter(index), length * element_bytes), element_bytes };
    let outputs = vec![
        SortOutput { slice: slice(Output(0), 16 * length), input: Some(0) },
        SortOutput { slice: slice(Output(1), 4 * length), input: None },
    ];
    let order = SortOrder::Comparator { kernel: kernel(name) };
    let sort = Sort { outer: 1, length, inner: 1, inputs: vec![input(0, 16), input(1, 4)], order, outputs };
    let inputs = [(0..length).flat_map(payload).collect(), bytemuck::cast_slice(keys).to_vec()];
    let results = run(ThunkKind::Op(CpuOp::Sort(Box::new(sort))), &inputs, &[16 * length, 4 * length]);
    let permutation: Vec<_> =
        results[1].as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes) as usize).collect();
    assert!(permutation.iter().copied().flat_map(payload).eq(results[0].iter().copied()));
    permutation
}

/// Transforms one dimension by the definition.
fn transform(values: &[Complex64], length: usize, stride: usize, sign: f64) -> Vec<Complex64> {
    let element = |index: usize| {
        let frequency = index / stride % length;
        let term = |n: usize| {
            values[index - frequency * stride + n * stride]
                * Complex64::cis(sign * TAU * (n * frequency) as f64 / length as f64)
        };
        (0..length).map(term).sum::<Complex64>() / if sign > 0.0 { length as f64 } else { 1.0 }
    };
    (0..values.len()).map(element).collect()
}

fn reference_fft(fft_type: FftType, lengths: &[usize], input: &[f64]) -> Vec<f64> {
    let (&length, others) = lengths.split_last().unwrap();
    let (half, sign) = (length / 2 + 1, if matches!(fft_type, FftType::Fft | FftType::Rfft) { -1.0 } else { 1.0 });
    let transform_others = |values: Vec<Complex64>, row: usize| {
        others
            .iter()
            .rev()
            .fold((values, row), |(values, stride), &length| {
                (transform(&values, length, stride, sign), stride * length)
            })
            .0
    };
    let complex = || bytemuck::cast_slice::<_, Complex64>(input).to_vec();
    let output = match fft_type {
        FftType::Fft | FftType::Ifft => transform_others(transform(&complex(), length, 1, sign), length),
        FftType::Rfft => {
            let rows = transform(&input.iter().map(Complex64::from).collect::<Vec<_>>(), length, 1, sign);
            transform_others(rows.chunks(length).flat_map(|row| &row[..half]).copied().collect(), half)
        }
        FftType::Irfft => {
            let halves = transform_others(complex(), half);
            let mirror = |row: &[Complex64]| {
                (0..length).map(|n| if n < half { row[n] } else { row[length - n].conj() }).collect::<Vec<_>>()
            };
            let rows: Vec<_> = halves.chunks(half).flat_map(mirror).collect();
            return transform(&rows, length, 1, sign).iter().map(|value| value.re).collect();
        }
    };
    bytemuck::cast_slice(&output).to_vec()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn sorts_by_keys_are_stable(
        dims in prop_oneof![[0usize..5, 0..700, 1..3], [0usize..40, 0..300, 1..3]],
        keys in prop::collection::vec(key(), 1..3),
        outputs in prop::sample::select(vec![vec![Some(0)], vec![None], vec![None, Some(0)]]),
        seed: u64,
    ) {
        check_sort(dims, &keys, &outputs, seed);
    }

    #[test]
    fn comparators_sort_stably_or_at_least_permute(keys in prop::collection::vec(-50..50, 0..200)) {
        let mut expected: Vec<_> = (0..keys.len()).collect();
        let mut erratic = sort_with_comparator("erratic", &keys);
        erratic.sort_unstable();
        prop_assert_eq!(&erratic, &expected);
        expected.sort_by_key(|&position| keys[position]);
        prop_assert_eq!(sort_with_comparator("less_by_second", &keys), expected);
    }

    #[test]
    fn top_k_is_a_prefix_of_the_sort(rows in 0usize..6, length in 1usize..5000, k in prop_oneof![0usize..20, 0usize..5000], key in key(), mut seed: u64) {
        let (k, values) = (k.min(length), key.values(rows * length, &mut seed));
        let chosen = (0..rows).flat_map(|row| {
            let mut row: Vec<_> = (row * length..(row + 1) * length).collect();
            row.sort_by(|&left, &right| key.compare(values[left], values[right]));
            row.into_iter().take(k)
        });
        let chosen: Vec<_> = chosen.collect();
        let expected = [key.store(chosen.iter().map(|&i| values[i])), POSITIONS.store(chosen.iter().map(|i| (i % length) as u64))];
        let (input, sizes) = (key.store(values), expected.each_ref().map(Vec::len));
        let top_k = TopK {
            rows,
            length,
            k,
            input: SortInput { slice: slice(Parameter(0), input.len()), element_bytes: key.bytes },
            encoding: key.encoding,
            largest: key.descending,
            values: slice(Output(0), sizes[0]),
            indices: slice(Output(1), sizes[1]),
        };
        prop_assert!(run(ThunkKind::Op(CpuOp::TopK(Box::new(top_k))), &[input], &sizes) == expected);
    }

    #[test]
    fn transforms_match_their_definition(
        fft_type in prop::sample::select(&[FftType::Fft, FftType::Ifft, FftType::Rfft, FftType::Irfft][..]),
        (batch, lengths) in prop_oneof![
            (1usize..6, prop::collection::vec(1usize..20, 1..4)),
            (10usize..200, prop::collection::vec(1usize..70, 1)),
        ],
        is_double: bool,
        mut seed: u64,
    ) {
        let (length, points) = (*lengths.last().unwrap(), batch * lengths.iter().product::<usize>());
        let count = match fft_type {
            FftType::Rfft => points,
            FftType::Irfft => points / length * (length / 2 + 1) * 2,
            _ => 2 * points,
        };
        let input: Vec<_> = (0..count).map(|_| (random(&mut seed) % 256) as f64 / 128.0 - 1.0).collect();
        let (expected, real_type) = (reference_fft(fft_type, &lengths, &input), if is_double { F64 } else { F32 });
        let single: Vec<_> = input.iter().map(|&value| value as f32).collect();
        let bytes = if is_double { bytemuck::cast_slice(&input).to_vec() } else { bytemuck::cast_slice(&single).to_vec() };
        let output = slice(Output(0), expected.len() * real_type.size_bytes());
        let fft = Fft { fft_type, real_type, batch, lengths, input: slice(Parameter(0), bytes.len()), output };
        let results = run(ThunkKind::Op(CpuOp::Fft(Box::new(fft))), &[bytes], &[output.size_bytes]);
        let scale = expected.iter().fold(0.1, |scale: f64, value| scale.max(value.abs()));
        for (bytes, expected) in results[0].chunks(real_type.size_bytes()).zip(expected) {
            let (actual, tolerance) = match is_double {
                true => (bytemuck::pod_read_unaligned(bytes), 1e-12),
                false => (f64::from(bytemuck::pod_read_unaligned::<f32>(bytes)), 1e-5),
            };
            prop_assert!((actual - expected).abs() <= tolerance * scale, "{actual} for {expected}");
        }
    }
}
