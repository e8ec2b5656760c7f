//! The GPU compiler, on the simulated device.

use std::fs;

use helio::{
    Buffer, Client, CompileOptions, Compiled, Device, ErrorKind, Executable, OptPreset, Platform, TargetMachineOptions,
};

use crate::ops::{ULPS, files};
use crate::support::{PRESETS, difference, fractions, interpreted, numbers, parse, run};

pub(crate) fn options(preset: OptPreset) -> CompileOptions {
    CompileOptions::new(preset).with_platform(Platform::Gpu)
}

fn serialized(text: &str, options: &CompileOptions) -> Vec<u8> {
    let (compiled, mut bytes) =
        (helio::compile(parse(text), options).unwrap_or_else(|error| panic!("{error}\n{text}")), Vec::new());
    compiled.write_to(&mut bytes).unwrap();
    bytes
}

fn load(bytes: Vec<u8>) -> Result<Box<dyn Executable>, helio::Error> {
    // SAFETY: the bytes come from the compiler.
    Client::new(Device::simulated_gpu()).load(unsafe { Compiled::from_bytes(bytes) }?)
}

pub(crate) fn simulated(text: &str, options: &CompileOptions) -> Box<dyn Executable> {
    load(serialized(text, &options.clone().with_platform(Platform::Gpu)))
        .unwrap_or_else(|error| panic!("{error}\n{text}"))
}

/// The thunks and the PTX.
pub(crate) fn dump(text: &str, options: CompileOptions) -> String {
    let folder = tempfile::tempdir().unwrap();
    serialized(text, &options.with_dump_dir(folder.path()));
    let paths = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
    let wanted = paths.filter(|path| [".ptx", "thunks.txt"].iter().any(|end| path.to_str().unwrap().ends_with(end)));
    wanted.map(|path| fs::read_to_string(path).unwrap()).collect()
}

#[test]
fn each_op_and_each_kind_of_kernel_agrees_with_the_interpreter() {
    let mut failures = Vec::new();
    for (path, preset) in files("gpu", 18).into_iter().chain(files("ops", 21)).zip(PRESETS.into_iter().cycle()) {
        let text = fs::read_to_string(&path).unwrap();
        let arguments = fractions(&text);
        let problem =
            difference(&run(&*simulated(&text, &options(preset)), &arguments), &interpreted(&text, &arguments), ULPS);
        failures.extend(problem.map(|problem| format!("{}, {preset:?}: {problem}", path.display())));
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

/// The first line of each module lists what its thunks or its PTX must hold.
#[test]
fn each_kind_of_kernel_is_chosen_where_it_belongs() {
    for path in files("gpu", 18) {
        let text = fs::read_to_string(&path).unwrap();
        let code = dump(&text, options(OptPreset::FastRuntime));
        for expected in text.lines().next().unwrap().strip_prefix("// Expect: ").unwrap().split(", ") {
            assert!(code.contains(expected), "{} has no {expected}:\n{code}", path.display());
        }
    }
}

#[test]
fn a_loop_is_counted_only_if_its_counter_does_not_wrap() {
    let text = |start: i32, step: i32, direction: &str, limit: i32| {
        format!(
            "c {{ s = (s8[], s32[]) parameter(0)  i = get-tuple-element(s), index=0  n = s8[] constant({limit})
                  r = compare(i, n), direction={direction} }}
             b {{ s = (s8[], s32[]) parameter(0)  i = get-tuple-element(s), index=0  t = get-tuple-element(s), index=1
                  k = s8[] constant({step})  j = add(i, k)  one = s32[] constant(1)  u = add(t, one)  r = tuple(j, u) }}
             ENTRY e {{ i = s8[] constant({start})  t = s32[] parameter(0)  s = tuple(i, t)
                  w = while(s), condition=c, body=b  ROOT trips = get-tuple-element(w), index=1 }}"
        )
    };
    let cases =
        [(text(100, -7, "GE", 2), 15, true), (text(-9, 4, "LT", 60), 18, true), (text(1, 5, "GT", 0), 26, false)];
    for (text, trips, is_counted) in cases {
        let options = options(OptPreset::FastRuntime);
        let results = run(&*simulated(&text, &options), &[Buffer::from_slice(&[], &[0i32]).unwrap()]);
        assert_eq!(numbers(&results[0]), [f64::from(trips)]);
        assert_eq!(dump(&text, options).contains(&format!("repeat {trips} times")), is_counted, "{text}");
    }
}

#[test]
fn tf32_needs_the_option_or_the_algorithm() {
    let rounds = |attributes: &str, is_allowed| {
        let text = format!(
            "e {{ x = f32[32,32] parameter(0)  y = f32[32,32] dot(x, x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}{attributes} }}"
        );
        dump(&text, options(OptPreset::FastRuntime).with_tf32(is_allowed)).contains("allows_tf32: true")
    };
    assert!(!rounds("", false) && rounds("", true) && rounds(", algorithm=dot_tf32_tf32_f32", false));
    assert!(!rounds(", operand_precision={highest,highest}", true));
}

#[test]
fn host_code_is_compiled_for_the_target_host_and_refused_elsewhere() {
    let text = include_str!("../data/gpu/host_computation.hlo");
    let triple = if cfg!(target_arch = "x86_64") { "aarch64-unknown-linux-gnu" } else { "x86_64-unknown-linux-gnu" };
    let options =
        options(OptPreset::FastRuntime).with_gpu_arch("sm_90").with_target(TargetMachineOptions::new(triple, "", ""));
    let bytes = serialized(text, &options);
    assert_eq!(bytes, serialized(text, &options));
    let occurrences = |needle: &str| bytes.windows(needle.len()).filter(|window| *window == needle.as_bytes()).count();
    assert_eq!(occurrences(triple), 1);
    assert!(occurrences(".target sm_90") > 0);
    assert_eq!(load(bytes).err().unwrap().kind(), ErrorKind::WrongMachine);
}

#[test]
fn marked_copies_and_random_numbers_stay_on_the_device() {
    let mark = r#"frontend_attributes={_xla_compute_type="host"}"#;
    let text = format!(
        "e {{ low = f32[] constant(0)  high = f32[] constant(1)
           a = f32[8] rng(low, high), distribution=rng_uniform, {mark}  b = f32[8] rng(low, high), distribution=rng_uniform, {mark}
           start = (f32[8], f32[8], u32[]) copy-start(a), {mark}  done = f32[8] copy-done(start), {mark}  r = subtract(done, b) }}"
    );
    let results = run(&*simulated(&text, &CompileOptions::default()), &[]);
    assert!(numbers(&results[0]).iter().all(|&difference| difference != 0.0));
}

#[test]
fn what_a_gpu_cannot_run_is_refused() {
    let refusal = |text: &str, options: CompileOptions| helio::compile(parse(text), &options).unwrap_err().to_string();
    let gpu = || options(OptPreset::FastCompile);
    let arch = refusal("e { x = f32[] parameter(0) }", gpu().with_gpu_arch("sm_70"));
    assert!(arch.starts_with("\"sm_70\" is not a GPU architecture"), "{arch}");
    let blocks = refusal("e { huge = s8[1048576,4194304] iota(), iota_dimension=0 }", gpu());
    assert!(blocks.starts_with("huge: it needs 4294967296 blocks"), "{blocks}");
}
