//! Profiles of compiled modules, on the CPU and on the simulated GPU.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use helio::profiling::{Counter, OpProfile, Profile, ProfileOptions};
use helio::runner::{ArgumentMode, Arguments, DeviceType, Event, Outcome, Program, RunOptions};
use helio::{Call, Cluster, CompileOptions, Compiled, CustomCallRegistry, Error, ErrorKind, Platform};

use crate::support::parse;

const DEVICES: [DeviceType; 2] = [DeviceType::Host, DeviceType::SimulatedGpu];

/// Donates its argument, and adds to it what the call returns.
const CALLS: &str = r#"HloModule calls, input_output_alias={ {}: (0, {}) }
    ENTRY main {
      x = u32[] parameter(0)
      seen = u32[] custom-call(x), custom_call_target="watch", api_version=API_VERSION_TYPED_FFI
      ROOT y = u32[] add(x, seen)
    }"#;

/// Sorting keeps the loop out of one native function. A third of its 30 trips take the first branch.
const LOOP: &str = r#"HloModule loop
    less { a = f32[] parameter(0)  b = f32[] parameter(1)  c = pred[] compare(a, b), direction=LT }
    sorts { v = f32[16,8] parameter(0)  sorted = f32[16,8] sort(v), dimensions={1}, to_apply=less }
    squares { w = f32[16,8] parameter(0)  m = f32[8,8] slice(w), slice={[0:8], [0:8]}
      product = f32[16,8] dot(w, m), lhs_contracting_dims={1}, rhs_contracting_dims={0}, metadata={op_name="f/dot"} }
    more { s = (s32[], f32[16,8]) parameter(0)  i = get-tuple-element(s), index=0
      n = s32[] constant(30)  go = compare(i, n), direction=LT }
    trip { t = (s32[], f32[16,8]) parameter(0)  j = get-tuple-element(t), index=0  u = get-tuple-element(t), index=1
      one = s32[] constant(1)  three = s32[] constant(3)  branch = remainder(j, three)
      next = f32[16,8] conditional(branch, u, u), branch_computations={sorts, squares}
      k = add(j, one)  state = tuple(k, next) }
    ENTRY main { x = f32[16,8] parameter(0)  zero = s32[] constant(0)  start = tuple(zero, x)
      end = while(start), condition=more, body=trip  y = get-tuple-element(end), index=1  waves = sine(y) }"#;

fn compile(text: &str, device: DeviceType) -> Compiled {
    helio::compile(parse(text), &CompileOptions::default().with_platform(device.platform())).unwrap()
}

fn run(
    compiled: Compiled,
    device: DeviceType,
    calls: &CustomCallRegistry,
    options: &RunOptions,
) -> Result<Outcome, Error> {
    let cluster = Cluster::local(Cluster::DEFAULT_TIMEOUT);
    Program::load(compiled, device, calls, &cluster)?.run(Arguments::MadeUp(ArgumentMode::DeviceId), options)
}

fn profile(compiled: Compiled, device: DeviceType) -> Outcome {
    let options = RunOptions::default().with_profiling(ProfileOptions::multipass());
    run(compiled, device, &helio::builtin_custom_calls(), &options).unwrap()
}

#[track_caller]
fn op<'a>(profile: &'a Profile, name: &str) -> &'a OpProfile {
    profile.ops().iter().find(|op| op.name() == name).unwrap_or_else(|| panic!("{name} is not in\n{profile}"))
}

/// Returns a handler for `watch`, and the operands that it has seen.
fn watcher(answer: impl Fn() -> u32 + Send + Sync + 'static) -> (CustomCallRegistry, Arc<Mutex<Vec<u32>>>) {
    let (mut registry, seen) = (CustomCallRegistry::default(), Arc::new(Mutex::new(Vec::new())));
    let kept = seen.clone();
    registry.register("watch", Platform::Cpu, move |call: &mut Call<'_>| {
        kept.lock().unwrap().push(call.operand::<u32>(0)?[0]);
        call.result::<u32>(0)?[0] = answer();
        Ok(())
    });
    (registry, seen)
}

#[test]
fn every_pass_gets_the_donated_argument_afresh() {
    for (device, options, passes) in [
        (DeviceType::Host, ProfileOptions::default(), 1),
        (DeviceType::Host, ProfileOptions::multipass().with_max_passes(1.try_into().unwrap()), 1),
        (DeviceType::SimulatedGpu, ProfileOptions::multipass(), 2),
    ] {
        let ((calls, seen), options) = (watcher(|| 5), RunOptions::default().with_repeats(2).with_profiling(options));
        let outcome = run(compile(CALLS, device), device, &calls, &options).unwrap();
        assert_eq!((outcome.profile().unwrap().pass_count(), outcome.run_times().len()), (passes, 2));
        assert_eq!(op(outcome.profile().unwrap(), "seen").count(Counter::Instructions), None);
        assert_eq!(*seen.lock().unwrap(), vec![0; 2 + passes]);
        assert_eq!(outcome.results().unwrap()[0].as_slice::<u32>().unwrap(), [5]);
    }
}

#[test]
fn a_pass_with_other_results_is_an_error() {
    let (device, count) = (DeviceType::SimulatedGpu, AtomicU32::new(0));
    let (calls, _) = watcher(move || count.fetch_add(1, Relaxed) / 2);
    let options = RunOptions::default().with_profiling(ProfileOptions::multipass());
    let error = run(compile(CALLS, device), device, &calls, &options).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Nondeterministic);
    assert!(
        error.to_string().starts_with("pass 2 of the profile did not repeat the execution: on device 0"),
        "{error}"
    );
}

#[test]
fn a_named_counter_that_is_missing_stops_the_run_before_it_starts() {
    let missing = [(Counter::Divergence, "only a "), (Counter::Cycles, "the simulator does not count it")];
    for (device, (counter, reason)) in DEVICES.into_iter().zip(missing) {
        let (calls, seen) = watcher(|| 0);
        let options = RunOptions::default().with_profiling(ProfileOptions::default().with_counters([counter]));
        let error = run(compile(CALLS, device), device, &calls, &options).unwrap_err();
        assert!(error.to_string().starts_with(&format!("cannot count {counter}: {reason}")), "{error}");
        assert_eq!((error.kind(), seen.lock().unwrap().len()), (ErrorKind::Profiling, 0));
    }
}

#[test]
fn each_cpu_counter_is_either_read_or_in_the_notice() {
    let notices = Arc::new(Mutex::new(Vec::new()));
    let kept = notices.clone();
    let options = RunOptions::default().with_profiling(ProfileOptions::multipass()).with_listener(move |event| {
        if let Event::Notice { text, .. } = event {
            kept.lock().unwrap().push(text.to_owned());
        }
    });
    let outcome = run(compile(CALLS, DeviceType::Host), DeviceType::Host, &watcher(|| 0).0, &options).unwrap();
    let (profile, notices) = (outcome.profile().unwrap(), notices.lock().unwrap());
    assert!(notices.len() <= 1);
    for name in
        ["cycles", "instructions", "cache_misses", "branch_misses", "cpu_time", "page_faults", "context_switches"]
    {
        assert_ne!(
            profile.to_string().contains(name),
            notices.concat().contains(name),
            "{name}: {notices:?}\n{profile}"
        );
    }
}

#[test]
fn ops_in_loops_and_branches_are_counted_from_text_and_from_a_file() {
    for device in DEVICES {
        let (fresh, mut file) = (compile(LOOP, device), Vec::new());
        fresh.write_to(&mut file).unwrap();
        // SAFETY: the compiler has just made it.
        for compiled in [fresh, unsafe { Compiled::from_bytes(file) }.unwrap()] {
            let outcome = profile(compiled, device);
            let profile = outcome.profile().unwrap();
            let [sorted, product, waves] = ["sorted", "product", "waves"].map(|name| op(profile, name));
            assert_eq!([sorted, product, waves].map(OpProfile::executions), [10, 20, 1], "{profile}");
            assert_eq!((product.source_name(), product.flops()), (Some("f/dot"), Some(20.0 * 2.0 * 16.0 * 8.0 * 8.0)));
            assert_eq!((waves.flops(), waves.bytes(), sorted.flops()), (Some(128.0), Some(1024.0), None));
            if device == DeviceType::SimulatedGpu {
                // 512 bytes are read and as many written.
                assert_eq!(waves.count(Counter::MemoryTransactions), Some(32), "{profile}");
                assert!(waves.count(Counter::Instructions) > Some(0));
            }
        }
    }
}

#[test]
fn a_product_and_its_epilogue_are_one_op() {
    let text = "e { a = f32[512,256] parameter(0)  b = f32[256,512] parameter(1)
        product = f32[512,512] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}  y = tanh(product) }";
    let outcome = profile(compile(text, DeviceType::Host), DeviceType::Host);
    let [op] = outcome.profile().unwrap().ops() else { panic!("{outcome:?}") };
    assert_eq!((op.name(), op.flops()), ("product", Some(512.0 * 512.0 * (2.0 * 256.0 + 1.0))));
    assert_eq!(op.bytes(), Some(2.0 * 4.0 * 512.0 * 512.0));
}

#[test]
fn copies_that_the_plan_adds_are_ops() {
    for device in DEVICES {
        let outcome = profile(compile("e { x = f32[1000] parameter(0)  twice = tuple(x, x) }", device), device);
        let [copy] = outcome.profile().unwrap().ops() else { panic!("{outcome:?}") };
        assert_eq!((copy.name(), copy.executions(), copy.bytes()), ("copy", 2, Some(16_000.0)));
    }
}

#[test]
fn the_devices_of_a_process_share_a_profile() {
    let text = "HloModule m, replica_count=3
        sum { a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }
        ENTRY e { x = f32[64] parameter(0)  waves = sine(x)  total = f32[64] all-reduce(waves), to_apply=sum }";
    for device in DEVICES {
        let outcome = profile(compile(text, device), device);
        assert_eq!(op(outcome.profile().unwrap(), "total").executions(), 3);
    }
}
