//! The state behind `rng`: seeds, executions, devices, and its way through control flow.

use std::collections::BTreeSet;

use helio::runner::{ArgumentMode, Arguments, DeviceType, Program, RunOptions};
use helio::{Buffer, Cluster, CompileOptions, Executable, ExecuteOptions};

use crate::support::{numbers, on_each_device, parse};

const DRAW: &str = "rng(f64[] constant(0), f64[] constant(1)), distribution=rng_uniform";

fn drawn(executable: &dyn Executable, options: ExecuteOptions) -> Vec<f64> {
    executable.execute(Vec::new(), &options).unwrap().iter().flat_map(numbers).collect()
}

fn are_distinct(numbers: &[f64]) -> bool {
    BTreeSet::from_iter(numbers.iter().map(|number| number.to_bits())).len() == numbers.len()
}

#[test]
fn executions_differ_unless_they_have_one_seed() {
    for (device, executable) in on_each_device(&format!("ENTRY main {{ ROOT r = f64[5] {DRAW} }}")) {
        let seeded = |seed| drawn(&*executable, ExecuteOptions::default().with_seed(seed));
        let unseeded = || drawn(&*executable, ExecuteOptions::default());
        assert_eq!(seeded(7), seeded(7), "{device}");
        assert!(are_distinct(&[seeded(7), seeded(8), unseeded(), unseeded()].concat()), "{device}");
    }
}

#[test]
fn no_two_draws_of_an_execution_are_alike_wherever_they_stand() {
    let text = format!(
        "draw {{ x = f64[] parameter(0)  ROOT r = f64[] {DRAW} }}
         combine {{ a = f64[] parameter(0)  b = f64[] parameter(1)  ROOT r = f64[] {DRAW} }}
         ENTRY main {{ x = f64[] constant(0)  xs = f64[3] constant(0)  table = f64[2,2] constant(0)
           a = f64[] call(x), to_apply=draw  b = f64[] call(x), to_apply=draw  c = f64[] fusion(x), kind=kLoop, calls=draw
           mapped = f64[3] map(xs), dimensions={{0}}, to_apply=draw
           scanned = f64[3] scan(xs), dimensions={{0}}, num_carries=0, to_apply=draw
           reduced = f64[2] reduce(table, x), dimensions={{0}}, to_apply=combine
           chosen = f64[] conditional(pred[] constant(true), x, x), true_computation=draw, false_computation=draw
           start = ((f64[]), f64[], u32[]) async-start(x), calls=draw  done = f64[] async-done(start)
           normal = f64[3] rng(x, f64[] constant(1)), distribution=rng_normal
           ROOT r = tuple(a, b, c, mapped, scanned, reduced, chosen, done, normal) }}"
    );
    for (device, executable) in on_each_device(&text) {
        let numbers = drawn(&*executable, ExecuteOptions::default().with_seed(1));
        assert!(numbers.len() == 16 && are_distinct(&numbers), "{device}: {numbers:?}");
    }
}

#[test]
fn the_state_starts_as_in_xla_and_advances_by_each_delta() {
    // The condition runs four times, and the body three.
    let text = "more { i = s32[] parameter(0)  state = u64[2] rng-get-and-update-state(), delta=100
          ROOT r = pred[] compare(i, s32[] constant(3)), direction=LT }
        step { i = s32[] parameter(0)  state = u64[2] rng-get-and-update-state(), delta=10  ROOT r = add(i, s32[] constant(1)) }
        ENTRY main { first = u64[2] rng-get-and-update-state(), delta=1
          loop = s32[] while(s32[] constant(0)), condition=more, body=step
          second = u64[2] rng-get-and-update-state(), delta=-117515589
          third = u64[2] rng-get-and-update-state(), delta=0  ROOT r = tuple(first, second, third) }";
    let printed = helio::Module::from_proto(parse(text).to_module_proto()).unwrap().to_string();
    for (device, executable) in on_each_device(&printed) {
        let states = executable.execute(Vec::new(), &ExecuteOptions::default().with_seed(5)).unwrap();
        let states: Vec<_> = states.iter().map(|state| state.as_slice::<u64>().unwrap()).collect();
        assert_eq!(states, [[0x701_2395, 5], [0x701_2395 + 431, 5], [u64::MAX, 4]], "{device}");
    }
}

#[test]
fn the_runner_repeats_its_draws_and_its_devices_draw_their_own() {
    let text = format!("HloModule m, replica_count=2, num_partitions=2 ENTRY main {{ ROOT r = f64[3] {DRAW} }}");
    let (cluster, calls) = (Cluster::local(Cluster::DEFAULT_TIMEOUT), helio::builtin_custom_calls());
    let load = |device: DeviceType| {
        let compiled = helio::compile(parse(&text), &CompileOptions::default().with_platform(device.platform()));
        Program::load(compiled.unwrap(), device, &calls, &cluster)
    };
    for program in
        [load(DeviceType::Host), load(DeviceType::SimulatedGpu), Program::interpret(parse(&text), &calls, &cluster)]
    {
        let (program, options) = (program.unwrap(), RunOptions::default().with_repeats(3).with_determinism_check(true));
        let outcome = program.run(Arguments::MadeUp(ArgumentMode::DeviceId), &options).unwrap();
        let results: &[Buffer] = outcome.results().unwrap();
        assert!(numbers(&results[0]).len() == 12 && are_distinct(&numbers(&results[0])));
    }
}
