//! Corner cases that are easy to miscompile, with their right answers.

use helio::{ArrayShape, Buffer, CompileOptions, ElementType};

use crate::support::{
    assert_agrees_with_interpreter, assert_results, compiled, difference, fractions, interpreted, parse, run,
};

#[test]
fn a_complex_combiner_is_cleaned_up_after_expansion() {
    let text = "times { a = c64[] parameter(0)  b = c64[] parameter(1)  ROOT c = c64[] multiply(a, b) }
        ENTRY main { x = c64[2] parameter(0)  one = c64[] constant((1, 0))
          ROOT y = c64[] reduce(x, one), dimensions={0}, to_apply=times }";
    let parts = Buffer::from_slice(&[4], &[1.0f32, 2.0, 3.0, 4.0]).unwrap();
    let x = Buffer::from_bytes(ArrayShape::new(ElementType::C64, &[2]), parts.as_bytes()).unwrap();
    assert_results(text, &[x], &[&[-5.0, 10.0]]);
}

#[test]
fn argmax_finds_the_first_of_several_nans() {
    let text = "larger { a = f32[] parameter(0)  i = s32[] parameter(1)  b = f32[] parameter(2)  j = s32[] parameter(3)
          is_above = pred[] compare(a, b), direction=GT  is_nan = pred[] compare(a, a), direction=NE
          wins = pred[] or(is_above, is_nan)  ties = pred[] compare(a, b), direction=EQ
          is_earlier = pred[] compare(i, j), direction=LT  wins_tie = pred[] and(ties, is_earlier)
          keeps = pred[] or(wins, wins_tie)  value = f32[] select(wins, a, b)  index = s32[] select(keeps, i, j)
          ROOT pair = (f32[], s32[]) tuple(value, index) }
        ENTRY main { x = f32[100] parameter(0)  numbers = s32[100] iota(), iota_dimension=0
          least = f32[] constant(-inf)  zero = s32[] constant(0)
          best = (f32[], s32[]) reduce(x, numbers, least, zero), dimensions={0}, to_apply=larger
          ROOT index = s32[] get-tuple-element(best), index=1 }";
    let x: Vec<f32> = (0..100).map(|at| if at == 5 || at == 64 { f32::NAN } else { at as f32 }).collect();
    assert_results(text, &[Buffer::from_slice(&[100], &x).unwrap()], &[&[5.0]]);
}

#[test]
fn an_index_that_cannot_matter_is_not_read() {
    let text = "ENTRY main { x = s32[1,1] parameter(0)  i = s32[1] parameter(1)
        ROOT y = s32[1] gather(x, i), offset_dims={}, collapsed_slice_dims={0,1}, start_index_map={0},
          index_vector_dim=1, slice_sizes={1,1} }";
    assert_results(
        text,
        &[Buffer::from_slice(&[1, 1], &[7]).unwrap(), Buffer::from_slice(&[1], &[3]).unwrap()],
        &[&[7.0]],
    );
}

#[test]
fn a_dot_does_not_narrow_its_operands() {
    let text = "ENTRY main { x = f64[2] parameter(0)  y = f64[2] constant({1, -1})
        ROOT z = f32[] dot(x, y), lhs_contracting_dims={0}, rhs_contracting_dims={0} }";
    assert_results(text, &[Buffer::from_slice(&[2], &[1e9 + 1.0, 1e9]).unwrap()], &[&[1.0]]);
}

#[test]
fn a_sum_that_overflows_its_type_is_not_finite() {
    let text = "ENTRY main { x = f32[] parameter(0)  half = f16[] convert(x)  sum = f16[] add(half, half)
        ROOT y = pred[] is-finite(sum) }";
    assert_results(text, &[Buffer::from_slice(&[], &[60_000.0f32]).unwrap()], &[&[0.0]]);
}

#[test]
fn side_effects_keep_their_order_when_kernels_merge() {
    let text = r#"ENTRY main { x = f32[64] parameter(0)  y = f32[64] parameter(1)
        a = f32[64] negate(x)
        first = f32[64] custom-call(a), custom_call_target="first", custom_call_has_side_effect=true
        second = f32[64] custom-call(y), custom_call_target="second", custom_call_has_side_effect=true
        b = f32[64] abs(x)
        ROOT all = (f32[64], f32[64], f32[64]) tuple(first, second, b) }"#;
    let folder = tempfile::tempdir().unwrap();
    helio::compile(parse(text), &CompileOptions::default().with_dump_dir(folder.path())).unwrap();
    let mut paths = std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
    let thunks =
        std::fs::read_to_string(paths.find(|path| path.to_string_lossy().ends_with("thunks.txt")).unwrap()).unwrap();
    assert!(thunks.find("first:").unwrap() < thunks.find("second:").unwrap(), "{thunks}");
}

#[test]
fn bf16_divided_by_a_scalar_keeps_its_special_values() {
    let text = "ENTRY main { x = f32[32] parameter(0)  d = f32[] parameter(1)  narrow = bf16[32] convert(x)
        divisor = bf16[] convert(d)  divisors = bf16[32] broadcast(divisor), dimensions={}
        ROOT y = bf16[32] divide(narrow, divisors) }";
    let tiny = f32::from_bits(1 << 16);
    let x = [0.0, -0.0, 1.0, -3.0, tiny, 3e38, f32::INFINITY, f32::NAN].repeat(4);
    for divisor in [0.0, tiny, 1e-30, 7.0, -3e38, f32::INFINITY, f32::NAN] {
        let arguments = [Buffer::from_slice(&[32], &x).unwrap(), Buffer::from_slice(&[], &[divisor]).unwrap()];
        assert_agrees_with_interpreter(text, &arguments, 0.0);
    }
}

#[test]
fn a_tiled_transposition_visits_every_element() {
    for (rows, columns) in [(128, 48), (144, 35)] {
        let text = format!(
            "ENTRY main {{ x = f32[2,{rows},{columns}] parameter(0)
               ROOT y = f32[{columns},2,{rows}] transpose(x), dimensions={{2,0,1}} }}"
        );
        let arguments = fractions(&text);
        let results = run(&*compiled(&text, &CompileOptions::default()), &arguments);
        assert_eq!(difference(&results, &interpreted(&text, &arguments), 0.0), None);
    }
}

#[test]
fn a_group_norm_with_short_groups_is_right() {
    for (groups, size) in [(8, 4), (24, 2), (2, 8), (5, 3)] {
        let (whole, each) = (format!("f32[2,4096,{groups},{size}]"), format!("f32[2,{groups}]"));
        let text = format!(
            "add {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }}
             ENTRY main {{ x = {whole} parameter(0)  whole = {whole} floor(x)  one = f32[] constant(1)
               sum = {each} reduce(whole, one), dimensions={{1,3}}, to_apply=add
               sums = {whole} broadcast(sum), dimensions={{0,2}}  ROOT y = {whole} subtract(whole, sums) }}"
        );
        let arguments = fractions(&text);
        let results = run(&*compiled(&text, &CompileOptions::default()), &arguments);
        assert_eq!(difference(&results, &interpreted(&text, &arguments), 0.0), None);
    }
}

#[test]
fn the_spare_bits_of_a_narrow_unsigned_argument_are_ignored() {
    let argument = helio::Buffer::from_bytes(helio::ArrayShape::new(helio::ElementType::U4, &[2]), &[0x12, 0xff]);
    assert_results("e { x = u4[2] parameter(0)  y = s32[2] convert(x) }", &[argument.unwrap()], &[&[2.0, 15.0]]);
}
