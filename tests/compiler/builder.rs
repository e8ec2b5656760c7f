//! Each op of the builder, with values worked out independently, on the interpreter and on the CPU.

use helio::ElementType::{BF16, C64, F8E4M3FN, F16, F32, Pred, S8, S32, U8, U32, U64};
use helio::builder::{
    Builder, Convolution, CustomCall, Dot, Gather, Scatter, TriangularSolve, Value, ValueHandle, Window,
};
use helio::{Buffer, Client, Cluster, CompileOptions, Element, ErrorKind, ExecuteOptions, Module, Platform};

use crate::support::{numbers, run};

fn array<'b, T: Element>(b: &'b Builder, dims: &[usize], elements: &[T]) -> Value<'b> {
    b.constant(&Buffer::from_slice(dims, elements).unwrap())
}

fn floats<'b>(b: &'b Builder, elements: &[f32]) -> Value<'b> {
    array(b, &[elements.len()], elements)
}

/// `[[1, 2, 3], [4, 5, 6]]`.
fn matrix(b: &Builder) -> Value<'_> {
    (b.iota(F32, &[6], 0) + 1).reshape(&[2, 3])
}

/// Also sends the module through its text and its proto.
#[track_caller]
fn check(b: &Builder, cases: &[(Value<'_>, &[f64])]) {
    let module = b.build(cases.iter().map(|case| case.0).collect::<Vec<_>>()).unwrap();
    let (text, client) = (module.to_string(), Client::cpu());
    let executables = [
        client.interpret(Module::from_text(&text).unwrap()).unwrap(),
        client.interpret(Module::from_proto(module.to_module_proto()).unwrap()).unwrap(),
        client.compile(module, &CompileOptions::default()).unwrap(),
    ];
    for executable in executables {
        let results = run(&*executable, &[]);
        assert_eq!(results.len(), cases.len());
        for (case, (result, (_, expected))) in results.iter().zip(cases).enumerate() {
            let actual = numbers(result);
            let is_close = |(a, b): (&f64, &f64)| a == b || (a - b).abs() < 1e-5 * b.abs().clamp(1.0, 100.0);
            let is_right = actual.len() == expected.len() && actual.iter().zip(*expected).all(is_close);
            assert!(is_right, "case {case}: {actual:?}, expected {expected:?}");
        }
    }
}

#[test]
fn functions_of_one_number() {
    let b = Builder::new("unary");
    let (x, n) = (b.scalar(F32, 0.5), 0.5f64);
    let (tie, bits) = (b.scalar(F32, -2.5), b.scalar(U8, 0b0010_1100));
    check(
        &b,
        &[
            (tie.abs(), &[2.5]),
            (x.acos(), &[n.acos()]),
            ((x + 1).acosh(), &[1.5f64.acosh()]),
            (x.asin(), &[n.asin()]),
            (x.asinh(), &[n.asinh()]),
            (x.atanh(), &[n.atanh()]),
            (x.cbrt(), &[n.cbrt()]),
            (tie.ceil(), &[-2.0]),
            (bits.clz(), &[2.0]),
            (x.cos(), &[n.cos()]),
            (x.cosh(), &[n.cosh()]),
            (x.erf(), &[0.520_499_88]),
            (x.exp(), &[n.exp()]),
            (x.exp2(), &[n.exp2()]),
            (x.expm1(), &[n.exp_m1()]),
            (tie.floor(), &[-3.0]),
            (x.complex(3).imag(), &[3.0]),
            ((x / 0).is_finite(), &[0.0]),
            (x.log(), &[n.ln()]),
            (x.log1p(), &[n.ln_1p()]),
            (x.log2(), &[-1.0]),
            (x.logistic(), &[1.0 / (1.0 + (-n).exp())]),
            (bits.popcount(), &[3.0]),
            (x.complex(3).real(), &[0.5]),
            (tie.round_nearest_afz(), &[-3.0]),
            (tie.round_nearest_even(), &[-2.0]),
            (x.rsqrt(), &[1.0 / n.sqrt()]),
            (tie.sign(), &[-1.0]),
            (x.sin(), &[n.sin()]),
            (x.sinh(), &[n.sinh()]),
            (x.sqrt(), &[n.sqrt()]),
            (x.tan(), &[n.tan()]),
            (x.tanh(), &[n.tanh()]),
            (-x, &[-0.5]),
            (!bits, &[211.0]),
            (tie.convert(S32), &[-2.0]),
            (x.bitcast_convert(U8), &[0.0, 0.0, 0.0, 63.0]),
            (b.scalar(F32, 1.3).reduce_precision(8, 2), &[1.25]),
        ],
    );
}

#[test]
fn operators_broadcast_and_take_numbers() {
    let b = Builder::new("binary");
    let (x, row, negative) = (matrix(&b), floats(&b, &[1.0, 2.0, 3.0]), b.scalar(S8, -8));
    let (column, zero) = (array(&b, &[2, 1], &[10.0f32, 20.0]), b.scalar(F32, 0));
    check(
        &b,
        &[
            (x - row, &[0.0, 0.0, 0.0, 3.0, 3.0, 3.0]),
            (row * column, &[10.0, 20.0, 30.0, 20.0, 40.0, 60.0]),
            (6.0 / row + 1, &[7.0, 4.0, 3.0]),
            (10 - row % 2usize, &[9.0, 10.0, 9.0]),
            (row.pow(2).min(5).max(2), &[2.0, 4.0, 5.0]),
            (row.clamp(1.5, 2.5), &[1.5, 2.0, 2.5]),
            (row.fma(2, row), &[3.0, 6.0, 9.0]),
            (row.gt(1).select(column, 0), &[0.0, 10.0, 10.0, 0.0, 20.0, 20.0]),
            (zero.atan2(-1), &[std::f64::consts::PI]),
            (row.eq(2), &[0.0, 1.0, 0.0]),
            (row.ne(2), &[1.0, 0.0, 1.0]),
            (row.lt(2), &[1.0, 0.0, 0.0]),
            (row.le(2), &[1.0, 1.0, 0.0]),
            (row.ge(2), &[0.0, 1.0, 1.0]),
            ((-zero).total_lt(zero), &[1.0]),
            ((-zero).total_eq(zero), &[0.0]),
            (negative.total_lt(0), &[1.0]),
            (((negative & 0x1c) | 1) ^ 3, &[26.0]),
            (negative << 1, &[-16.0]),
            (negative >> 1, &[-4.0]),
            (negative.bitcast_convert(U8) >> 1, &[124.0]),
            (negative.shift_right_logical(1), &[124.0]),
            (negative.bitcast_convert(U8).shift_right_arithmetic(1), &[252.0]),
            (negative.mulhi(64), &[-2.0]),
            (b.scalar(C64, 2) * 1.5, &[3.0, 0.0]),
            (b.scalar(BF16, 257), &[256.0]),
            (b.scalar(U64, u64::MAX) - (u64::MAX - 1), &[1.0]),
        ],
    );
}

#[test]
fn movement_and_indexing() {
    let b = Builder::new("movement");
    let (x, [zero, one]) = (matrix(&b), [0, 1].map(|index| b.scalar(S32, index)));
    let (indices, pair) = (array(&b, &[2], &[2, 0]), floats(&b, &[7.0, 8.0]));
    let each_row = Gather::new(&[1, 1], 1).collapsed_slice_dims(&[1]).start_index_map(&[1]);
    let each_row = each_row.operand_batching_dims(&[0]).start_indices_batching_dims(&[0]);
    let columns = Scatter::new(1).inserted_window_dims(&[1]).scatter_dims_to_operand_dims(&[1]);
    let into_each_row = columns.clone().unique_indices().input_batching_dims(&[0]).scatter_indices_batching_dims(&[0]);
    let (columns, square) = (columns.update_window_dims(&[0]), x.slice_in_dim(1, 0..2));
    check(
        &b,
        &[
            (x.transpose(&[1, 0]), &[1.0, 4.0, 2.0, 5.0, 3.0, 6.0]),
            (x.reverse(&[1]), &[3.0, 2.0, 1.0, 6.0, 5.0, 4.0]),
            (pair.broadcast_in_dim(&[2, 2], &[0]), &[7.0, 7.0, 8.0, 8.0]),
            (pair.broadcast_to(&[2, 2]), &[7.0, 8.0, 7.0, 8.0]),
            (x.slice(&[1, 0], &[2, 3], &[1, 2]), &[4.0, 6.0]),
            (square, &[1.0, 2.0, 4.0, 5.0]),
            (pair.pad(9, &[(1, 2, 1)]), &[9.0, 7.0, 9.0, 8.0, 9.0, 9.0]),
            (b.concatenate(&[pair, -pair], 0), &[7.0, 8.0, -7.0, -8.0]),
            (x.dynamic_slice(&[one, one], &[1, 2]), &[5.0, 6.0]),
            (x.dynamic_update_slice(pair.reshape(&[2, 1]), &[zero, one]), &[1.0, 7.0, 3.0, 4.0, 8.0, 6.0]),
            (x.take(1, indices), &[3.0, 1.0, 6.0, 4.0]),
            (x.take(0, one), &[4.0, 5.0, 6.0]),
            (x.gather(indices, &each_row), &[3.0, 4.0]),
            (b.scatter(x, indices, pair, &into_each_row, |old, new| old - new), &[1.0, 2.0, -4.0, -4.0, 5.0, 6.0]),
            (b.scatter(x, indices, square, &columns, |_, new| new), &[2.0, 2.0, 1.0, 5.0, 5.0, 4.0]),
        ],
    );
}

#[test]
fn reductions_and_sorts() {
    let b = Builder::new("reductions");
    let (x, keys) = (matrix(&b), floats(&b, &[3.0, 1.0, 4.0, 2.0]));
    let (positions, zero, pairs) = (b.iota(S32, &[4], 0), b.scalar(F32, 0), Window::new().strides(&[2]));
    let [sum, product] = b.reduce([x, x], [zero, zero + 1], &[1], |[s, p], [t, q]| [s + t, p * q]);
    let sorted = b.sort(vec![keys, positions], 0, |first, second| first[0].lt(second[0]));
    let ([top, top_positions], [bottom, _]) = (keys.top_k(2), keys.bottom_k(1));
    let spread = Window::new().padding(&[(1, 0)]).base_dilation(&[2]).window_dilation(&[3]);
    let (ones, zeros) = (floats(&b, &[1.0; 3]), floats(&b, &[0.0; 3]));
    let [normal, mean, variance] = x.batch_norm_training([ones * 2, ones], 0.0, 1);
    let [_, scale_gradient, offset_gradient] = x.batch_norm_grad([ones, mean, variance, x], 0.0, 1);
    let gradient = [keys, floats(&b, &[7.0, 8.0]), zero];
    check(
        &b,
        &[
            (x.reduce_sum(&[0]), &[5.0, 7.0, 9.0]),
            ((-x).reduce_max(&[1]), &[-1.0, -4.0]),
            (x.convert(S32).reduce_min(&[0, 1]), &[1.0]),
            ((-x).convert(F8E4M3FN).reduce_max(&[1]), &[-1.0, -4.0]),
            (x.gt(2).reduce_min(&[1]), &[0.0, 1.0]),
            (sum, &[6.0, 15.0]),
            (product, &[6.0, 120.0]),
            (b.reduce_window(keys, zero, &[2], &pairs, |a, b| a.max(b)), &[3.0, 4.0]),
            (b.reduce_window(keys, zero, &[2], &spread, |a, b| a + b), &[1.0, 3.0, 4.0, 1.0, 2.0]),
            (b.select_and_scatter(gradient, &[2], &pairs, |a, b| a.ge(b), |a, b| a + b), &[7.0, 0.0, 8.0, 0.0]),
            (sorted[1], &[1.0, 3.0, 0.0, 2.0]),
            (top, &[4.0, 3.0]),
            (top_positions, &[2.0, 0.0]),
            (bottom, &[1.0]),
            (b.map([keys, positions], |[key, at]| key - at.convert(F32) + zero), &[3.0, 0.0, 2.0, -1.0]),
            (normal, &[-1.0, -1.0, -1.0, 3.0, 3.0, 3.0]),
            (variance, &[2.25; 3]),
            (x.batch_norm_inference([ones, zeros, mean, variance], 6.75, 1), &[-0.5, -0.5, -0.5, 0.5, 0.5, 0.5]),
            (scale_gradient, &[3.0; 3]),
            (offset_gradient, &[5.0, 7.0, 9.0]),
        ],
    );
}

#[test]
fn linear_algebra() {
    let b = Builder::new("linear");
    let (x, signal) = (matrix(&b), floats(&b, &[1.0, 2.0, 3.0, 4.0]));
    let (bytes, rows) = ((x * 20).convert(S8), Dot::contracting(&[1], &[1]));
    let (factor, rhs) = (array(&b, &[2, 2], &[4.0f32, 2.0, 2.0, 2.0]).cholesky(), array(&b, &[2, 1], &[2.0f32, 3.0]));
    let (taps, channels_first) = (array(&b, &[1, 1, 2], &[1.0f32, 10.0]), Convolution::new("bf0_oi0->bf0"));
    let convolve = |window: Window| signal.reshape(&[1, 1, 4]).convolution(taps, &channels_first, &window);
    let depthwise = Convolution::new("b0f_0io->b0f").feature_groups(3).highest_precision();
    let experts = b.iota(F32, &[2, 3, 1], 0) + 1;
    let wave = signal.complex(0);
    check(
        &b,
        &[
            (x.matmul(x.transpose(&[1, 0])), &[14.0, 32.0, 32.0, 77.0]),
            (x.matmul(floats(&b, &[1.0, 0.0, 1.0])), &[4.0, 10.0]),
            (x.reshape(&[2, 1, 3]).matmul(x.reshape(&[2, 3, 1])), &[14.0, 77.0]),
            (bytes.dot(bytes, &rows.batch(&[0], &[0]).result_type(S32)), &[5600.0, 30800.0]),
            (x.ragged_dot(experts, array(&b, &[2], &[1, 1]), &Dot::contracting(&[1], &[1]), 0, Some(0)), &[6.0, 30.0]),
            (convolve(Window::new()), &[21.0, 32.0, 43.0]),
            (convolve(Window::new().strides(&[2]).padding(&[(1, 1)]).reversed(&[true])), &[1.0, 23.0, 40.0]),
            (x.reshape(&[1, 2, 3]).convolution(x.reshape(&[2, 1, 3]), &depthwise, &Window::new()), &[17.0, 29.0, 45.0]),
            (factor, &[2.0, 0.0, 1.0, 1.0]),
            (factor.triangular_solve(rhs, TriangularSolve::lower()), &[1.0, 2.0]),
            (factor.triangular_solve(rhs, TriangularSolve::lower().transposed()), &[-0.5, 3.0]),
            (factor.triangular_solve(rhs, TriangularSolve::lower().unit_diagonal().adjoint()), &[-1.0, 3.0]),
            (factor.triangular_solve(rhs.reshape(&[1, 2]), TriangularSolve::upper().right_side()), &[1.0, 3.0]),
            (wave.fft(&[4]).imag(), &[0.0, 2.0, 0.0, -2.0]),
            (wave.ifft(&[4]).imag(), &[0.0, -0.5, 0.0, 0.5]),
            (signal.rfft(&[4]), &[10.0, 0.0, -2.0, 2.0, -2.0, 0.0]),
            (signal.rfft(&[4]).irfft(&[4]), &[1.0, 2.0, 3.0, 4.0]),
        ],
    );
}

#[test]
fn means_and_kept_dimensions() {
    let b = Builder::new("means");
    let x = matrix(&b);
    assert_eq!((x.mean_keepdims(&[0]).dims().unwrap(), x.dim(1)), (vec![1, 3], 3));
    // Neither the sum nor the count fits in an `f16`.
    let narrow_mean = b.scalar(F16, 2).broadcast_to(&[70_000]).mean(&[0]);
    assert_eq!(narrow_mean.shape().unwrap().element_type(), F16);
    check(
        &b,
        &[
            (x.mean(&[0]), &[2.5, 3.5, 4.5]),
            (x.mean(&[0, 1]), &[3.5]),
            (x.complex(-x).mean(&[1]).imag(), &[-2.0, -5.0]),
            (narrow_mean, &[2.0]),
            (x - x.mean_keepdims(&[1]), &[-1.0, 0.0, 1.0, -1.0, 0.0, 1.0]),
            (x.reduce_sum_keepdims(&[1]) - x, &[5.0, 4.0, 3.0, 11.0, 10.0, 9.0]),
            (x.reduce_max_keepdims(&[1]) * x.reduce_min_keepdims(&[0]), &[3.0, 6.0, 9.0, 6.0, 12.0, 18.0]),
        ],
    );
}

#[test]
fn argmax_takes_the_first_of_equals_and_prefers_nan() {
    let b = Builder::new("argmax");
    let (nan, low) = (f32::NAN, f32::NEG_INFINITY);
    let x = array(&b, &[3, 4], &[1.0, 7.0, 7.0, 1.0, 9.0, 0.0, nan, nan, low, low, low, low]);
    let sawtooth = b.iota(S32, &[100_000], 0) % 777;
    check(
        &b,
        &[
            (x.argmax(1), &[1.0, 2.0, 0.0]),
            (x.argmin(1), &[0.0, 2.0, 0.0]),
            (x.argmax(0), &[1.0, 0.0, 1.0, 1.0]),
            (x.gt(5).argmax(1), &[1.0, 0.0, 0.0]),
            (array(&b, &[3], &[-128i8, -127, -128]).argmax(0), &[1.0]),
            (sawtooth.argmax(0), &[776.0]),
            (sawtooth.ge(500).select(nan, 1.0).argmin(0), &[500.0]),
        ],
    );
}

#[test]
fn layers() {
    let b = Builder::new("layers");
    let (x, points) = (matrix(&b), floats(&b, &[-1.0, 0.0, 2.0]));
    let (row, column, unit) = ([0.0900306, 0.2447285, 0.665241], [0.0474259, 0.9525741], 1.5f64.sqrt());
    let (scale, offset) = (floats(&b, &[1.0, 2.0, 3.0]), floats(&b, &[10.0, 20.0, 30.0]));
    check(
        &b,
        &[
            ((x + 1000).softmax(1), &[row, row].concat()),
            (x.softmax(0), &[[column[0]; 3], [column[1]; 3]].concat()),
            (x.layer_norm(scale, offset, 0.0), &[[10.0 - unit, 20.0, 30.0 + 3.0 * unit]; 2].concat()),
            (x.layer_norm(2, 1, 1.0 / 3.0), &[-1.0, 1.0, 3.0, -1.0, 1.0, 3.0]),
            // The squares overflow an `f16`.
            (floats(&b, &[-1000.0, 1000.0]).convert(F16).layer_norm(b.scalar(F16, 2), 0.5, 0.0), &[-1.5, 2.5]),
            (points.gelu(), &[-0.1586553, 0.0, 1.9544997]),
            (points.gelu_tanh(), &[-0.158808, 0.0, 1.9545977]),
        ],
    );
    let narrow = x.convert(BF16);
    for result in [narrow.softmax(0), narrow.layer_norm(1, 0, 1e-5), narrow.gelu(), narrow.gelu_tanh()] {
        assert_eq!(result.shape().unwrap(), narrow.shape().unwrap());
    }
}

#[test]
fn assignments_leave_copies_alone() {
    let b = Builder::new("assignments");
    let first = array(&b, &[2], &[5, -6]);
    let (mut number, mut bits) = (first, first);
    number += first;
    number -= 1;
    number *= 3;
    number /= 2;
    number %= 7;
    bits <<= 3;
    bits >>= 1;
    bits |= 3;
    bits &= !1;
    bits ^= 8;
    check(&b, &[(first, &[5.0, -6.0]), (number, &[6.0, -5.0]), (bits, &[30.0, -30.0])]);
}

#[test]
fn select_takes_numbers_on_either_side() {
    let b = Builder::new("select");
    let x = array(&b, &[2], &[1u8, 9]);
    let mask = x.gt(5);
    let choices = [mask.select(0, x), mask.select(2, 3), mask.select(2, 0.5), mask.select(0.5, 2)];
    assert_eq!(choices.map(|choice| choice.shape().unwrap().element_type()), [U8, S32, F32, F32]);
    let expected: [&[f64]; 4] = [&[1.0, 0.0], &[3.0, 2.0], &[0.5, 2.0], &[2.0, 0.5]];
    check(&b, &choices.into_iter().zip(expected).collect::<Vec<_>>());
}

#[test]
fn matmul_broadcasts_its_batches() {
    let b = Builder::new("batches");
    let counting = |dims: &[usize]| b.iota(F32, &[dims.iter().product()], 0).reshape(dims);
    let mut cases = Vec::new();
    for (lhs, rhs, batch) in [
        (&[][..], &[2][..], &[2][..]),
        (&[2, 1], &[3], &[2, 3]),
        (&[3], &[2, 1], &[2, 3]),
        (&[2, 3, 2], &[2, 1, 2], &[2, 3, 2]),
        (&[1, 1, 2, 3], &[1, 2, 1, 3], &[1, 2, 2, 3]),
    ] {
        let (lhs, rhs) = (counting(&[lhs, &[4, 2]].concat()), counting(&[rhs, &[2, 5]].concat()));
        let product = lhs.matmul(rhs);
        assert_eq!(product.dims().unwrap(), [batch, &[4, 5]].concat());
        let copied = lhs.broadcast_to(&[batch, &[4, 2]].concat()).matmul(rhs.broadcast_to(&[batch, &[2, 5]].concat()));
        cases.push((
            (product - copied).abs().reshape(&[batch.iter().product::<usize>() * 20]).reduce_max(&[0]),
            &[0.0][..],
        ));
    }
    cases.push((floats(&b, &[1.0, 10.0]).matmul(counting(&[2, 2, 2])), &[20.0, 31.0, 64.0, 75.0]));
    check(&b, &cases);
}

#[test]
fn a_handle_outlives_a_move_of_its_builder_and_suits_no_other() {
    let b = Builder::new("owner");
    let handle: ValueHandle = matrix(&b).handle();
    let (b, sum) = std::thread::spawn(move || {
        let sum = b.resolve(handle).reduce_sum(&[1]).handle();
        (b, sum)
    })
    .join()
    .unwrap();
    assert_eq!(b.resolve(handle).handle(), handle);
    check(&b, &[(b.resolve(sum), &[6.0, 15.0])]);
    refuses("belongs to another builder", |b, _| b.resolve(handle));
}

#[test]
fn a_module_is_read_from_a_file_in_either_form() {
    let (b, folder) = (Builder::new("stored"), tempfile::tempdir().unwrap());
    let (module, path) = (b.build(matrix(&b)).unwrap(), folder.path().join("module"));
    assert_eq!(Module::from_file(&path).unwrap_err().kind(), ErrorKind::Io);
    let read = |bytes: &[u8]| std::fs::write(&path, bytes).map(|()| Module::from_file(&path)).unwrap();
    for bytes in [module.to_string().into_bytes(), module.to_module_proto(), module.to_hlo_proto()] {
        assert_eq!(read(&bytes).unwrap().fingerprint(), module.fingerprint());
    }
    assert_eq!(read(b"e {\n x = ? }").unwrap_err().position(), Some((2, 6)));
    for (bytes, kind, message) in [
        (&b"e {\n x = ? }"[..], ErrorKind::InvalidModule, ":2:6: expected"),
        (b"e { x = f32[] parameter(0) y = s32[] negate(x) }", ErrorKind::InvalidModule, ": "),
        (&module.to_module_proto()[..40], ErrorKind::InvalidModule, ": the HLO proto"),
        (b"\xff\xfe", ErrorKind::InvalidModule, ": this is neither"),
        (&helio::Compiled::MAGIC, ErrorKind::InvalidModule, ": this is a saved executable"),
        (b"ML\xefR", ErrorKind::InvalidModule, ": byte 4: the data ends too early"),
        (b"func.func @f() { stablehlo.? }", ErrorKind::InvalidModule, ":1:28: expected"),
    ] {
        let error = read(bytes).unwrap_err();
        assert!(
            error.kind() == kind && error.to_string().starts_with(&format!("{}{message}", path.display())),
            "{error}"
        );
    }
}

#[test]
fn closures_use_values_from_outside() {
    let b = Builder::new("control");
    let (step, limit, zero) = (floats(&b, &[1.0, 10.0]), b.scalar(S32, 2) + 1, b.scalar(S32, 0));
    let [trips, total] = b.while_loop(
        [zero, step * 0.0],
        |[trip, _]| trip.lt(limit),
        |[trip, total]| {
            // Two levels down, and from both levels above.
            [trip + 1, b.conditional(trip.eq(1), || total * 2, || total + step)]
        },
    );
    let branch = |index| b.switch(b.scalar(S32, index), 2, |number| step * number);
    let [sum, difference] = b.call(total, |total| [total + step, total - step]);
    let ordered = step.add_dependency(b.after_all(&[b.after_all(&[])]));
    check(
        &b,
        &[
            (trips, &[3.0]),
            (total, &[3.0, 30.0]),
            (b.while_loop(b.scalar(S32, 1), |x| x.lt(100), |x| x * limit), &[243.0]),
            (branch(1), &[1.0, 10.0]),
            (branch(-1), &[2.0, 20.0]),
            (sum, &[4.0, 40.0]),
            (b.optimization_barrier(difference), &[2.0, 20.0]),
            (b.tuple(&[trips, ordered]).get_tuple_element(1), &[1.0, 10.0]),
        ],
    );
}

#[test]
fn random_numbers() {
    let b = Builder::new("random");
    let (zero, state) = (b.scalar(F32, 0), array(&b, &[2], &[0u64, 0]));
    let ([next, threefry], [_, philox]) = (state.threefry_bits(U32, &[2]), state.philox_bits(U32, &[4]));
    let (uniform, normal) = (b.rng_uniform(zero + 2, 3, &[1000]), b.rng_normal(zero + 7, 0.1, &[1000]));
    check(
        &b,
        &[
            (next, &[0.0, 1.0]),
            // The answers that Random123 publishes for a key and a counter of zero.
            (threefry, &[0x6b20_0159u32, 0x99ba_4efe].map(f64::from)),
            (philox, &[0x6627_e8d5u32, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8].map(f64::from)),
            (uniform.floor().reduce_sum(&[0]), &[2000.0]),
            ((normal.reduce_sum(&[0]) / 100).round_nearest_even(), &[70.0]),
        ],
    );
}

#[test]
fn collectives_number_devices_alike_in_every_mesh() {
    for (replicas, partitions) in [(4, 1), (1, 4), (2, 2)] {
        let b = Builder::new("collectives").with_devices(replicas, partitions);
        let device = (b.replica_id() * partitions + b.partition_id()).convert(F32);
        let (x, pairs): (_, &[&[usize]]) = (floats(&b, &[0.0, 10.0]) + device, &[&[0, 3], &[2, 1]]);
        let results = [
            x.all_reduce(&[], |a, b| a + b),
            x.reduce_scatter(0, pairs, |a, b| a + b),
            x.all_gather(0, pairs),
            x.all_to_all(0, pairs),
            x.collective_broadcast(pairs),
            x.collective_permute(&[(3, 1)]),
        ];
        let module = Module::from_text(&b.build(results).unwrap().to_string()).unwrap();
        let executable = Client::cpu().compile(module, &CompileOptions::default()).unwrap();
        let results = Cluster::local(Cluster::DEFAULT_TIMEOUT).run(4, vec![(); 4], |device, ()| {
            anyhow::Ok(executable.execute(Vec::new(), &device.options(ExecuteOptions::default()))?)
        });
        let expected: [&[f64]; 6] =
            [&[6.0, 46.0], &[23.0], &[2.0, 12.0, 1.0, 11.0], &[12.0, 11.0], &[2.0, 12.0], &[3.0, 13.0]];
        assert_eq!(results.unwrap()[1].iter().map(numbers).collect::<Vec<_>>(), expected, "{replicas} replicas");
    }
}

#[test]
fn a_custom_call_gets_its_attributes_layouts_and_aliases() {
    let mut client = Client::cpu();
    client.custom_calls_mut().register("add_first", Platform::Cpu, |call| {
        let addend = call.operand::<f32>(1)?[call.site().attributes().integer::<usize>("at")?];
        call.result_from_operand::<f32>(0, 0)?.iter_mut().for_each(|x| *x += addend);
        Ok(())
    });
    let b = Builder::new("custom");
    let x = floats(&b, &[10.0, 20.0]);
    let call = CustomCall::new("add_first").attributes("{at = 1}").alias(0, 0).operand_layouts(&[&[0], &[0, 1]]);
    let module = b.build(b.custom_call(&call, &[x, matrix(&b)], &[x.shape().unwrap()])).unwrap();
    let executable = client.compile(module, &CompileOptions::default()).unwrap();
    assert_eq!(numbers(&run(&*executable, &[])[0]), [14.0, 24.0]);
}

#[test]
fn names_stay_text() {
    let b = Builder::new("a \"model\" {");
    let [x, y] = [(); 2].map(|()| b.parameter("h.0 = }\n", F32, &[]));
    let module = b.build(x - y).unwrap();
    for module in [Module::from_text(&module.to_string()), Module::from_proto(module.to_module_proto())] {
        let arguments = [5.0f32, 3.0].map(|x| Buffer::from_slice(&[], &[x]).unwrap());
        assert_eq!(numbers(&run(&*Client::cpu().interpret(module.unwrap()).unwrap(), &arguments)[0]), [2.0]);
    }
}

/// `mistake` is written on the caller's line, and is given the builder and an `f32[2,3]`.
#[track_caller]
fn refuses(message: &str, mistake: impl for<'b> FnOnce(&'b Builder, Value<'b>) -> Value<'b>) {
    let (b, caller) = (Builder::new("wrong"), std::panic::Location::caller());
    let result = mistake(&b, b.parameter("x", F32, &[2, 3]));
    let error = b.build((result.exp() + 1).reduce_sum(&[7])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidModule);
    assert_eq!(error.location().map(|at| (at.file(), at.line())), Some((caller.file(), caller.line())), "{error}");
    assert!(error.to_string().contains(message), "{error}");
    assert_eq!(result.shape().unwrap_err().to_string(), error.to_string());
}

#[test]
fn the_first_error_names_the_callers_line() {
    refuses("add(f32[2,3], f32[3,2]): sizes 3 and 2 do not broadcast", |_, x| x + x.reshape(&[3, 2]));
    refuses("the second operand should be f32[2,3], but is s32[2,3]", |_, x| x * x.convert(S32));
    refuses("s32 cannot hold 0.5", |_, x| 0.5 * x.convert(S32));
    refuses("u8 cannot hold -1", |_, x| x.convert(U8).max(-1));
    refuses("pred cannot hold 2", |b, _| b.scalar(Pred, 2));
    refuses("f32[2,3] does not broadcast to [3]", |_, x| x.broadcast_to(&[3]));
    refuses("dimension 2 is out of range", |_, x| x.reduce_max(&[2]));
    refuses("has no dimension 2", |_, x| x.take(2, x));
    refuses("has no dimension 5", |_, x| x.slice_in_dim(5, 0..1));
    refuses("has no dimension 2", |b, x| b.iota(F32, &[6 / x.dim(2)], 0));
    refuses("has no dimension 3", |_, x| x.argmax(3));
    refuses("argmin needs from 1", |_, x| x.slice_in_dim(0, 0..0).argmin(0));
    refuses("argmax cannot order", |_, x| x.convert(C64).argmax(0));
    refuses("mean needs floats, but is given s32[2,3]", |_, x| x.convert(S32).mean_keepdims(&[0]));
    refuses("dimension 2 is out of range", |_, x| x.softmax(2));
    refuses("dimension 0 is out of range", |b, _| b.scalar(F32, 1).layer_norm(1, 0, 0.0));
    refuses("gelu needs floats", |_, x| x.gt(0).gelu());
    refuses("s32 cannot hold 0.5", |_, x| x.gt(0).select(0.5, x.convert(S32)));
    refuses("batch sizes 2 and 3 do not broadcast", |_, x| x.reshape(&[2, 3, 1]).matmul(x.reshape(&[3, 1, 2])));
    refuses("as many limits", |_, x| x.slice(&[0, 0], &[1], &[]));
    refuses("exceeds the limit", |b, _| b.iota(F32, &[usize::MAX, 2], 0));
    refuses("has fewer than 4 elements", |_, x| x.top_k(4)[1]);
    refuses("does not label", |_, x| x.convolution(x, &Convolution::new("bf_ié->"), &Window::new()));
    let uneven = Window::new().strides(&[1]);
    refuses("has a list of 1", |b, x| b.reduce_window(x, b.scalar(F32, 0), &[1, 1], &uneven, |a, _| a));
    refuses("only its own arguments", |b, x| b.sort(x, 0, |a, _| a.lt(x.reduce_sum(&[0, 1]))));
    refuses("but its body returns (f32[6])", |b, x| b.while_loop(x, |_| b.scalar(Pred, 0), |x| x.reshape(&[6])));
    refuses("the condition's result should be pred[]", |b, x| b.while_loop(x, |x| x.gt(0), |x| x));
    refuses("a branch's result", |b, x| b.conditional(b.scalar(Pred, 0), || vec![x], || vec![x, x])[0]);
    refuses("inside a closure", |b, x| b.call(x, |_| b.parameter("y", F32, &[])));
    refuses("expected an array", |b, x| b.tuple(&[x]) + 1);
    refuses("there is no device 1", |_, x| x.all_gather(0, &[&[0, 1]]));
}

#[test]
fn values_stay_in_their_closure_and_their_builder() {
    let (b, other, mut escaped) = (Builder::new("one"), Builder::new("other"), None);
    let x = b.call(b.scalar(F32, 1), |x| *escaped.insert(-x));
    assert!(b.build(escaped.unwrap()).unwrap_err().to_string().contains("outside the closure"));
    assert!(other.build(x).unwrap_err().to_string().contains("another builder"));
    check(&b, &[(x, &[-1.0])]);
}

#[test]
fn donations_are_checked() {
    let donate = |choose: for<'b> fn(Value<'b>) -> [Value<'b>; 3]| {
        let b = Builder::new("donor");
        let [parameter, result, returned] = choose(b.parameter("x", F32, &[2]));
        b.donate(parameter, result);
        b.build(returned).map(|module| module.signature().aliased_parameter(0)).map_err(|error| error.to_string())
    };
    assert_eq!(donate(|x| [x; 3]), Ok(Some(0)));
    assert!(donate(|x| [-x; 3]).unwrap_err().contains("only a parameter"));
    assert!(donate(|x| [x, x.gt(0), x]).unwrap_err().contains("size differs"));
    assert!(donate(|x| [x, -x, x]).unwrap_err().contains("not among the module's results"));
}
