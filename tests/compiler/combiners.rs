//! Combiners and comparators that are more than straight-line code on scalars.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use helio::runner::{ArgumentMode, Arguments, DeviceType, Program, RunOptions};
use helio::{Call, Client, Cluster, CompileOptions, Platform};

use crate::support::{assert_results_on_each_device, numbers, parse, run};

/// `gcd` is Euclid's loop. `append` adds a decimal digit by counting up to it, so its result shows the order of calls.
const FUNCTIONS: &str = "
    has_rest { s = (s32[], s32[]) parameter(0)  b = get-tuple-element(s), index=1
      ROOT r = compare(b, s32[] constant(0)), direction=NE }
    divide { s = (s32[], s32[]) parameter(0)  a = get-tuple-element(s), index=0  b = get-tuple-element(s), index=1
      ROOT r = tuple(b, remainder(a, b)) }
    gcd { a = s32[] parameter(0)  b = s32[] parameter(1)  last = while(tuple(a, b)), condition=has_rest, body=divide
      ROOT r = get-tuple-element(last), index=0 }
    count { s = (s32[], s32[]) parameter(0)  a = get-tuple-element(s), index=0  b = get-tuple-element(s), index=1
      one = s32[] constant(1)  ROOT r = tuple(add(a, one), subtract(b, one)) }
    append { a = s32[] parameter(0)  b = s32[] parameter(1)
      last = while(tuple(multiply(a, s32[] constant(10)), b)), condition=has_rest, body=count
      ROOT r = get-tuple-element(last), index=0 }
    shares_more { a = s32[] parameter(0)  b = s32[] parameter(1)  twelve = s32[] constant(12)
      p = call(a, twelve), to_apply=gcd  q = call(b, twelve), to_apply=gcd  ROOT r = compare(p, q), direction=GT }";

fn check(entry: &str, expected: &[&[f64]]) {
    let constants = "x = s32[2,3] constant({{1, 2, 3}, {4, 5, 6}})  zero = s32[] constant(0)";
    assert_results_on_each_device(&format!("{FUNCTIONS} ENTRY main {{ {constants} {entry} }}"), expected);
}

#[test]
fn a_reduction_may_loop() {
    check(
        "rows = reduce(x, zero), dimensions={1}, to_apply=append  columns = reduce(x, zero), dimensions={0}, to_apply=append
         all = reduce(x, zero), dimensions={1,0}, to_apply=append
         windows = reduce-window(x, zero), window={size=2x2 stride=1x2 pad=0_0x1_0 lhs_dilate=1x2 rhs_dilate=1x3}, to_apply=append
         ROOT r = tuple(rows, columns, all, windows)",
        &[&[123.0, 456.0], &[14.0, 25.0, 36.0], &[123_456.0], &[205.0, 306.0]],
    );
}

#[test]
fn a_scatter_may_loop_and_still_drops_windows_that_do_not_fit() {
    check(
        "target = s32[4] constant({7, 0, 0, 0})  starts = s32[4] constant({1, 3, 0, -1})
         updates = s32[2,4] constant({{1, 2, 3, 4}, {5, 6, 7, 8}})
         windows = scatter(target, starts, updates), update_window_dims={0}, inserted_window_dims={},
           scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=append
         places = u8[2,2,1] constant({{{2}, {2}}, {{0}, {3}}})  digits = s32[2,2] constant({{7, 8}, {9, 1}})
         batched = scatter(x, places, digits), update_window_dims={}, inserted_window_dims={1}, input_batching_dims={0},
           scatter_indices_batching_dims={0}, scatter_dims_to_operand_dims={1}, index_vector_dim=2, to_apply=append
         ROOT r = tuple(windows, batched)",
        &[&[73.0, 17.0, 5.0, 0.0], &[1.0, 2.0, 378.0, 49.0, 5.0, 6.0]],
    );
}

#[test]
fn a_sort_may_loop_and_is_still_stable() {
    check(
        "y = s32[2,7] constant({{5, 8, 9, 24, 7, 4, 6}, {1, 2, 3, 4, 5, 6, 7}})
         rows = sort(y), dimensions={1}, to_apply=shares_more  columns = sort(x), dimensions={0}, to_apply=shares_more
         ROOT r = tuple(rows, columns)",
        &[&[24.0, 6.0, 8.0, 4.0, 9.0, 5.0, 7.0, 6.0, 4.0, 3.0, 2.0, 1.0, 5.0, 7.0], &[4.0, 2.0, 6.0, 1.0, 5.0, 3.0]],
    );
}

#[test]
fn both_functions_of_a_select_and_scatter_may_loop() {
    check(
        "source = s32[2,2] constant({{1, 2}, {3, 4}})  y = s32[2,3] constant({{5, 12, 4}, {6, 7, 8}})
         ROOT r = select-and-scatter(y, source, zero), window={size=1x2}, select=shares_more, scatter=append",
        &[&[0.0, 12.0, 0.0, 3.0, 0.0, 4.0]],
    );
}

#[test]
fn a_combiner_may_hold_arrays_complex_numbers_and_several_results() {
    let text = "less { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = compare(a, b), direction=LT }
        both { low = f32[] parameter(0)  product = c64[] parameter(1)  x = f32[] parameter(2)  z = c64[] parameter(3)
          pair = f32[2] concatenate(f32[1] reshape(low), f32[1] reshape(x)), dimensions={0}
          sorted = sort(pair), dimensions={0}, to_apply=less  first = f32[1] slice(sorted), slice={[0:1]}
          ROOT r = tuple(f32[] reshape(first), multiply(product, z)) }
        ENTRY main { x = f32[3] constant({4, -2, 9})  z = c64[3] constant({(0, 1), (1, 1), (2, 0)})
          ROOT r = reduce(x, z, f32[] constant(inf), c64[] constant((1, 0))), dimensions={0}, to_apply=both }";
    assert_results_on_each_device(text, &[&[-2.0], &[-2.0, 2.0]]);
}

#[test]
fn an_all_reduce_may_loop() {
    let text = format!(
        "HloModule m, replica_count=3 {FUNCTIONS}
         ENTRY main {{ id = s32[2] parameter(0)  ROOT r = s32[2] all-reduce(add(id, s32[2] constant({{1, 4}}))), to_apply=append }}"
    );
    let cluster = Cluster::local(Cluster::DEFAULT_TIMEOUT);
    for device in [DeviceType::Host, DeviceType::SimulatedGpu] {
        let compiled =
            helio::compile(parse(&text), &CompileOptions::default().with_platform(device.platform())).unwrap();
        let program = Program::load(compiled, device, &helio::builtin_custom_calls(), &cluster).unwrap();
        let outcome = program.run(Arguments::MadeUp(ArgumentMode::DeviceId), &RunOptions::default()).unwrap();
        assert_eq!(numbers(&outcome.results().unwrap()[0]), [123.0, 456.0].repeat(3));
    }
}

#[test]
fn a_side_effect_in_a_combiner_happens_for_each_element_even_if_the_result_is_unused() {
    let text = r#"noisy { a = s32[] parameter(0)  b = s32[] parameter(1)
          tick = () custom-call(), custom_call_target="tick", custom_call_has_side_effect=true  ROOT r = add(a, b) }
        ENTRY main { x = s32[5] iota(), iota_dimension=0  zero = s32[] constant(0)
          unused = reduce(x, zero), dimensions={0}, to_apply=noisy  ROOT r = reduce(x, zero), dimensions={0}, to_apply=noisy }"#;
    let (ticks, mut client) = (Arc::new(AtomicUsize::new(0)), Client::cpu());
    let counted = Arc::clone(&ticks);
    client.custom_calls_mut().register("tick", Platform::Cpu, move |_: &mut Call<'_>| {
        counted.fetch_add(1, Ordering::Relaxed);
        Ok(())
    });
    let results = run(&*client.compile(parse(text), &CompileOptions::default()).unwrap(), &[]);
    assert_eq!((numbers(&results[0]), ticks.load(Ordering::Relaxed)), (vec![10.0], 10));
}
