//! The runner as a library, and the changes that make a dumped module replayable.

use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex};

use helio::runner::{ArgumentMode, Arguments, DeviceType, Event, Program, RunOptions};
use helio::{Buffer, Call, Cluster, CompileOptions, CustomCallRegistry, ErrorKind, Module, Platform};

fn cluster() -> Cluster {
    Cluster::local(Cluster::DEFAULT_TIMEOUT)
}

/// The module on the CPU, with and without simplification, and in the interpreter.
fn programs<'a>(module: &Module, handlers: &CustomCallRegistry, cluster: &'a Cluster) -> [Program<'a>; 3] {
    let [simplified, as_written] = [true, false].map(|enabled| {
        let compiled = helio::compile(module.clone(), &CompileOptions::default().with_simplification(enabled)).unwrap();
        assert_eq!(compiled.hlo_fingerprint(), module.fingerprint());
        Program::load(compiled, DeviceType::Host, handlers, cluster).unwrap()
    });
    [simplified, as_written, Program::interpret(module.clone(), handlers, cluster).unwrap()]
}

#[track_caller]
fn assert_yields(module: &Module, argument: i32, expected: &[i32]) {
    let cluster = cluster();
    for program in programs(module, &helio::builtin_custom_calls(), &cluster) {
        let arguments = Arguments::Stacked(vec![Buffer::from_slice(&[], &[argument]).unwrap()]);
        let outcome = program.run(arguments, &RunOptions::default().with_repeats(2)).unwrap();
        let results = outcome.results().unwrap().iter().flat_map(|result| result.as_slice::<i32>().unwrap());
        assert_eq!(results.copied().collect::<Vec<_>>(), expected);
    }
}

#[test]
fn nested_loops_take_the_forced_trip_count() {
    // The inner loop would never end, and the outer one never start.
    let text = "always { p = s32[] parameter(0)  r = pred[] constant(true) }
        inner { p = s32[] parameter(0)  one = s32[] constant(1)  r = add(p, one) }
        never { p = (s32[], s32[]) parameter(0)  r = pred[] constant(false) }
        outer { p = (s32[], s32[]) parameter(0)  a = get-tuple-element(p), index=0  b = get-tuple-element(p), index=1
            w = s32[] while(a), condition=always, body=inner  r = tuple(w, b) }
        ENTRY e { x = s32[] parameter(0)  t = tuple(x, x)  r = (s32[], s32[]) while(t), condition=never, body=outer }";
    let module = Module::from_text(text).unwrap();
    assert_yields(&module.clone().with_while_execution_count(3).unwrap(), 5, &[14, 5]);
    assert_yields(&module.with_while_execution_count(20).unwrap(), 5, &[405, 5]);
}

#[test]
fn an_infeed_becomes_zeros_and_an_outfeed_nothing() {
    let text = r#"e { x = s32[] parameter(0)  t = token[] after-all()
        fed = ((s32[], f32[2]), token[]) infeed(t), infeed_config="queue"
        data = get-tuple-element(fed), index=0  next = token[] get-tuple-element(fed), index=1
        n = get-tuple-element(data), index=0  y = subtract(n, x)
        out = token[] outfeed(data, next), outfeed_shape=(s32[], f32[2]{0})  r = tuple(y, out) }"#;
    let module = Module::from_text(text).unwrap();
    assert_eq!(module.find_infeed_or_outfeed(), Some("fed"));
    let module = module.remove_infeed_outfeed().unwrap();
    assert_eq!(module.find_infeed_or_outfeed(), None);
    assert_yields(&module, 7, &[-7]);
    let error = Module::from_text("e { fed = (f32[], token[]) infeed() }").unwrap_err();
    assert!(error.to_string().contains("an infeed takes a token"), "{error}");
}

#[test]
fn without_simplification_nothing_is_folded() {
    let text = "e { a = s32[] constant(2)  b = s32[] constant(3)  r = add(a, b) }";
    let [simplified, as_written] = [true, false].map(|enabled| {
        let options = CompileOptions::default().with_simplification(enabled);
        helio::compile(Module::from_text(text).unwrap(), &options).unwrap().fingerprint()
    });
    let folded = helio::compile(Module::from_text("e { r = s32[] constant(5) }").unwrap(), &CompileOptions::default());
    assert_eq!(folded.unwrap().fingerprint(), simplified);
    assert_ne!(simplified, as_written);
}

#[test]
fn the_determinism_check_names_the_first_instruction_that_differs() {
    let text = r#"e { x = s32[4] parameter(0)  steady = negate(x)
        drifting = s32[4] custom-call(steady), custom_call_target="count"  later = add(drifting, x) }"#;
    let (mut handlers, calls) = (CustomCallRegistry::new(), AtomicI32::new(0));
    handlers.register("count", Platform::Cpu, move |call: &mut Call<'_>| {
        call.result::<i32>(0)?.fill(calls.fetch_add(1, Ordering::Relaxed));
        Ok(())
    });
    let (cluster, options) = (cluster(), RunOptions::default().with_determinism_check(true));
    for program in programs(&Module::from_text(text).unwrap(), &handlers, &cluster) {
        let error = program.run(Arguments::MadeUp(ArgumentMode::Zeros), &options).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Nondeterministic);
        let message = error.to_string();
        assert!(
            message.contains("repeat 1 differs from repeat 0") && message.contains("that of drifting"),
            "{message}"
        );
    }
}

#[test]
fn each_device_gets_its_row_in_every_repeat() {
    let text = "HloModule m, replica_count=3, input_output_alias={ {}: (0, {}) }
        ENTRY e { x = s32[2] parameter(0)  y = add(x, x) }";
    let cluster = cluster();
    for program in programs(&Module::from_text(text).unwrap(), &CustomCallRegistry::new(), &cluster) {
        let repeats = Arc::new(Mutex::new(Vec::new()));
        let seen = repeats.clone();
        let options = RunOptions::default().with_repeats(3).with_determinism_check(true).with_listener(move |event| {
            if let Event::Repeat { repeat, .. } = event {
                seen.lock().unwrap().push(repeat);
            }
        });
        let stacked =
            |dims: &[usize]| Arguments::Stacked(vec![Buffer::from_slice(dims, &[1i32, 2, 3, 4, 5, 6]).unwrap()]);
        let outcome = program.run(stacked(&[3, 2]), &options).unwrap();
        let result = &outcome.results().unwrap()[0];
        assert_eq!(result.shape().dims(), [3, 2]);
        assert_eq!(result.as_slice::<i32>().unwrap(), [2, 4, 6, 8, 10, 12]);
        assert_eq!(*repeats.lock().unwrap(), [0, 1, 2]);
        let error = program.run(stacked(&[2, 3]), &options).unwrap_err();
        assert_eq!(error.to_string(), "parameter 0 (x) is s32[3,2], but its argument is s32[2,3]");
    }
}

#[test]
fn arrays_print_as_xla_prints_literals() {
    let printed = |dims: &[usize]| {
        let elements: Vec<i32> = (1..).take(dims.iter().product()).collect();
        helio::runner::literal(&Buffer::from_slice(dims, &elements).unwrap()).to_string()
    };
    assert_eq!(printed(&[]), "s32[] 1");
    assert_eq!(printed(&[0]), "s32[0] {}");
    assert_eq!(printed(&[2]), "s32[2] {1, 2}");
    assert_eq!(printed(&[2, 2]), "s32[2,2] {\n  { 1, 2 },\n  { 3, 4 }\n}");
    assert_eq!(printed(&[1, 1, 2, 1]), "s32[1,1,2,1] {\n{ /*i0=0*/\n{ /*i1=0*/\n  {1},\n  {2}\n}\n}\n}");
}
