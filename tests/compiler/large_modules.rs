//! Modules at the edges of what is allowed compile, and those beyond them are refused.

use helio::{Buffer, CompileOptions, ErrorKind, ExecuteOptions};

use crate::support::{assert_results, compiled, numbers, parse, run};

fn chain(length: usize, link: impl Fn(usize, usize) -> String) -> String {
    (0..length).map(|at| link(at + 1, at) + "\n").collect()
}

#[test]
fn a_chain_of_200_000_instructions_compiles() {
    let links = chain(200_000, |new, old| format!("x{new} = s32[4] add(x{old}, x0)"));
    let executable =
        compiled(&format!("ENTRY main {{ x0 = s32[4] parameter(0)\n{links} }}"), &CompileOptions::default());
    let results = run(&*executable, &[Buffer::from_slice(&[4], &[1, 2, 3, -4]).unwrap()]);
    assert_eq!(numbers(&results[0]), [200_001.0, 400_002.0, 600_003.0, -800_004.0]);
}

#[test]
fn long_chains_of_shuffles_stay_linear() {
    // A 2x3 transposition read back as 2x3 has order four.
    let links = chain(4000, |new, old| {
        format!("t{new} = s32[3,2] transpose(x{old}), dimensions={{1,0}}  x{new} = s32[2,3] reshape(t{new})")
    });
    let x = Buffer::from_slice(&[2, 3], &[1, 2, 3, 4, 5, 6]).unwrap();
    assert_results(
        &format!("ENTRY main {{ x0 = s32[2,3] parameter(0)\n{links} }}"),
        &[x],
        &[&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]],
    );
}

#[test]
fn loops_nest_as_deep_as_calls_may() {
    let nest = chain(250, |new, old| {
        format!("body{new} {{ x = s32[] parameter(0)  ROOT y = s32[] while(x), condition=is_small, body=body{old} }}")
    });
    let text = format!(
        "is_small {{ x = s32[] parameter(0)  limit = s32[] constant(9)  ROOT y = pred[] compare(x, limit), direction=LT }}
         body0 {{ x = s32[] parameter(0)  one = s32[] constant(1)  ROOT y = s32[] add(x, one) }}
         {nest} ENTRY main {{ x = s32[] parameter(0)  ROOT y = s32[] call(x), to_apply=body250 }}"
    );
    assert_results(&text, &[Buffer::from_slice(&[], &[2]).unwrap()], &[&[9.0]]);
}

#[test]
fn calls_that_double_at_each_level_are_refused() {
    let levels = chain(21, |new, old| {
        format!(
            "f{new} {{ x = s32[] parameter(0)  y = s32[] call(x), to_apply=f{old}  ROOT z = s32[] call(y), to_apply=f{old} }}"
        )
    });
    let text = format!("f0 {{ x = s32[] parameter(0)  ROOT y = s32[] not(x) }}\n{levels}");
    let error = helio::compile(parse(&text), &CompileOptions::default()).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("inlining the calls of f21"), "{error}");
}

#[test]
fn memory_that_cannot_be_had_is_an_error() {
    let text = "ENTRY main { ROOT x = f32[16777216,4194304] iota(), iota_dimension=1 }";
    let error = compiled(text, &CompileOptions::default()).execute(Vec::new(), &ExecuteOptions::default()).unwrap_err();
    assert!(error.to_string().contains("allocate"), "{error}");
}

#[test]
fn a_combiner_too_long_for_a_kernel_runs_in_a_loop() {
    let links = chain(2100, |new, old| format!("x{new} = s32[] add(x{old}, y)"));
    let text = format!(
        "long {{ x0 = s32[] parameter(0)  y = s32[] parameter(1)\n{links} }}
         ENTRY main {{ x = s32[3] parameter(0)  zero = s32[] constant(0)
           ROOT y = s32[] reduce(x, zero), dimensions={{0}}, to_apply=long }}"
    );
    assert_results(&text, &[Buffer::from_slice(&[3], &[1, 2, 3]).unwrap()], &[&[12_600.0]]);
}

#[test]
fn stacking_the_states_of_a_long_recurrence_stays_linear() {
    let links =
        chain(2000, |new, old| format!("y{new} = s32[1] multiply(x{old}, x0)  x{new} = s32[1] add(y{new}, x0)"));
    let states: Vec<String> = (0..=2000).map(|at| format!("x{at}")).collect();
    let text = format!(
        "ENTRY main {{ x0 = s32[1] parameter(0)\n{links} ROOT all = s32[2001] concatenate({}), dimensions={{0}} }}",
        states.join(", ")
    );
    let expected: Vec<f64> = (1..=2001).map(f64::from).collect();
    assert_results(&text, &[Buffer::from_slice(&[1], &[1]).unwrap()], &[&expected]);
}

#[test]
fn a_long_chain_of_broadcasts_does_not_overflow_the_stack() {
    let links = chain(20_000, |new, old| {
        format!("y{new} = s32[2,2] broadcast(x{old}), dimensions={{1,0}}  x{new} = s32[2,2] opt-barrier(y{new})")
    });
    let x = Buffer::from_slice(&[2, 2], &[1, 2, 3, 4]).unwrap();
    assert_results(&format!("ENTRY main {{ x0 = s32[2,2] parameter(0)\n{links} }}"), &[x], &[&[1.0, 2.0, 3.0, 4.0]]);
}
