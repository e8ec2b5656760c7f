//! What collectives compute, on the CPU, a simulated GPU and the interpreter, with threads as devices.

use helio::{Buffer, Client, Cluster, CompileOptions, Device, ErrorKind, Executable, ExecuteOptions, Module};

use crate::support::{PRESETS, Random, arguments, compiled, difference, numbers, parse};

pub(crate) type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The results of each device, given its arguments.
pub(crate) fn run_on_all(executable: &dyn Executable, arguments: &[Vec<Buffer>]) -> Vec<Vec<Buffer>> {
    let cluster = Cluster::local(Cluster::DEFAULT_TIMEOUT);
    let results = cluster.run(arguments.len(), arguments.iter().collect(), |device, arguments| {
        let options = device.options(ExecuteOptions::default());
        Ok::<_, Failure>(executable.execute(arguments.iter().map(Into::into).collect(), &options)?)
    });
    results.unwrap()
}

pub(crate) fn on_simulated_gpu(text: &str) -> Box<dyn Executable> {
    Client::new(Device::simulated_gpu()).compile(parse(text), &CompileOptions::default()).unwrap()
}

pub(crate) fn every_way(text: &str) -> Vec<Box<dyn Executable>> {
    let mut all = vec![Client::cpu().interpret(parse(text)).unwrap()];
    all.extend(PRESETS.map(|preset| compiled(text, &CompileOptions::new(preset))));
    all.push(on_simulated_gpu(text));
    all
}

/// Checks the result on each of two replicas of two partitions, where `x` is the device's number plus one.
fn assert_on_four(body: &str, expected: [&[f64]; 4]) {
    let text = format!(
        "HloModule m, replica_count=2, num_partitions=2
        sum {{ a = s32[] parameter(0)  b = s32[] parameter(1)  c = s32[] add(a, b) }}
        digits {{ a = s32[] parameter(0)  b = s32[] parameter(1)  ten = s32[] constant(10)  c = s32[] add(multiply(a, ten), b) }}
        ENTRY main {{ x = s32[1] parameter(0)  {body} }}"
    );
    let inputs: Vec<_> = (1..=4).map(|x| vec![Buffer::from_slice(&[1], &[x]).unwrap()]).collect();
    for executable in every_way(&text) {
        let flat = |results: &Vec<Buffer>| results.iter().flat_map(numbers).collect::<Vec<_>>();
        assert_eq!(run_on_all(&*executable, &inputs).iter().map(flat).collect::<Vec<_>>(), expected, "{body}");
    }
}

#[test]
fn channels_decide_what_the_ids_in_groups_mean() {
    assert_on_four("y = s32[2] all-gather(x), dimensions={0}", [&[1., 3.], &[2., 4.], &[1., 3.], &[2., 4.]]);
    assert_on_four(
        "y = s32[4] all-gather(x), dimensions={0}, channel_id=1, replica_groups={{1,0}}",
        [&[3., 4., 1., 2.]; 4],
    );
    assert_on_four(
        "y = s32[2] all-gather(x), dimensions={0}, channel_id=1, use_global_device_ids=true, replica_groups={{3,0},{1,2}}",
        [&[4., 1.], &[2., 3.], &[2., 3.], &[4., 1.]],
    );
    assert_on_four("y = s32[1] collective-permute(x), source_target_pairs={{0,1}}", [&[0.], &[0.], &[1.], &[2.]]);
    assert_on_four(
        "y = s32[1] collective-permute(x), channel_id=1, source_target_pairs={{0,1}}",
        [&[0.], &[1.], &[0.], &[3.]],
    );
    assert_on_four(
        "y = s32[1] collective-broadcast(x), channel_id=1, replica_groups={{1}}",
        [&[0.], &[2.], &[0.], &[4.]],
    );
    assert_on_four(
        "y = (s32[1], s32[1]) all-to-all(x, negate(x)), channel_id=1",
        [&[1., 2.], &[-1., -2.], &[3., 4.], &[-3., -4.]],
    );
    assert_on_four("y = tuple(replica-id(), partition-id())", [&[0., 0.], &[0., 1.], &[1., 0.], &[1., 1.]]);
}

#[test]
fn members_are_combined_in_the_order_of_their_group() {
    let all_reduce = "y = s32[1] all-reduce(x), to_apply=digits, channel_id=1, use_global_device_ids=true";
    assert_on_four(&format!("{all_reduce}, replica_groups={{{{2,0,3,1}}}}"), [&[3142.]; 4]);
    assert_on_four(&format!("{all_reduce}, replica_groups={{{{3,0,1}},{{2}}}}"), [&[412.], &[412.], &[3.], &[412.]]);
}

#[test]
fn a_collective_stays_in_its_branch_even_if_nothing_uses_it() {
    let text = "HloModule m, replica_count=2
        sum { a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }
        uses { x = f32[] parameter(0)  y = f32[] all-reduce(x), to_apply=sum  z = f32[] all-reduce(x), to_apply=sum  w = f32[] add(y, z) }
        ignores { ROOT x = f32[] parameter(0)  y = f32[] all-reduce(x), to_apply=sum  n = f32[] negate(x)  z = f32[] all-reduce(n), to_apply=sum }
        ENTRY main {
          x = f32[] parameter(0)
          id = s32[] convert(u32[] replica-id())
          y = f32[] conditional(id, x, x), branch_computations={uses, ignores}
        }";
    let inputs = [1f32, 5.].map(|x| vec![Buffer::from_slice(&[], &[x]).unwrap()]);
    for executable in every_way(text) {
        let results = run_on_all(&*executable, &inputs);
        assert_eq!([numbers(&results[0][0]), numbers(&results[1][0])], [[2.], [5.]]);
    }
}

/// Small whole numbers keep every sum exact, so all ways must agree to the bit.
pub(crate) fn assert_all_ways_agree(text: &str, devices: usize) {
    let mut random = Random::new(3);
    let inputs: Vec<_> = (0..devices).map(|_| arguments(text, || random.between(0, 3) as f64)).collect();
    let results: Vec<_> = every_way(text).iter().map(|executable| run_on_all(&**executable, &inputs)).collect();
    for (actual, expected) in results[1..].iter().flat_map(|actual| actual.iter().zip(&results[0])) {
        assert_eq!(difference(actual, expected, 0.0), None, "{text}");
    }
}

#[test]
fn every_type_goes_through_every_collective() {
    for (element_type, op) in [
        ("pred", "xor"),
        ("s4", "add"),
        ("u64", "maximum"),
        ("f8e4m3fn", "add"),
        ("bf16", "add"),
        ("c64", "add"),
        ("f64", "multiply"),
    ] {
        let text = format!(
            "HloModule m, replica_count=3
            f {{ a = $[] parameter(0)  b = $[] parameter(1)  c = $[] {op}(a, b) }}
            ENTRY main {{
              x = $[2,6,5] parameter(0)
              empty = $[0,3] parameter(1)
              reduced = ($[2,6,5], $[0,3]) all-reduce(x, empty), to_apply=f
              scattered = ($[2,2,5], $[0,1]) reduce-scatter(x, empty), dimensions={{1}}, to_apply=f
              gathering = (($[2,6,5], $[0,3]), ($[2,18,5], $[0,9])) all-gather-start(x, empty), dimensions={{1}}
              gathered = ($[2,18,5], $[0,9]) all-gather-done(gathering)
              swapped = $[2,6,5] all-to-all(x), replica_groups={{{{2,0,1}}}}, dimensions={{1}}
              passed = $[2,6,5] collective-permute(x), source_target_pairs={{{{0,0}},{{1,2}}}}
              spread = $[2,6,5] collective-broadcast(x), replica_groups={{{{2,1}}}}
              all = tuple(reduced, scattered, gathered, swapped, passed, spread)
            }}"
        );
        assert_all_ways_agree(&text.replace('$', element_type), 3);
    }
}

#[test]
fn large_arrays_and_large_groups_reduce_like_small_ones() {
    for (devices, length) in [(3, 4001), (19, 450)] {
        let text = format!(
            "HloModule m, replica_count={devices}
            f {{ a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] subtract(b, a) }}
            ENTRY main {{ x = f32[{length}] parameter(0)  y = f32[{length}] all-reduce(x), to_apply=f }}"
        );
        assert_all_ways_agree(&text, devices);
    }
}

#[test]
fn narrow_floats_are_summed_in_f32() {
    let text = "HloModule m, replica_count=3
        f { a = bf16[] parameter(0)  b = bf16[] parameter(1)  c = bf16[] add(a, b) }
        ENTRY main { x = bf16[] parameter(0)  y = bf16[] all-reduce(x), to_apply=f }";
    let inputs = [256., 1., 1.].map(|x| arguments(text, || x));
    for executable in every_way(text) {
        assert_eq!(numbers(&run_on_all(&*executable, &inputs)[0][0]), [258.]);
    }
}

fn refusal(module: Module) -> String {
    let interpreted = Client::cpu().interpret(module.clone()).err().unwrap();
    let error = helio::compile(module, &CompileOptions::default()).unwrap_err();
    assert_eq!(error.to_string(), interpreted.to_string());
    assert_eq!([error.kind(), interpreted.kind()], [ErrorKind::InvalidModule; 2]);
    error.to_string()
}

#[test]
fn groups_must_fit_the_counts_of_devices() {
    let module = |body: &str| parse(&format!("ENTRY main {{ x = f32[2] parameter(0)  {body} }}"));
    let on = |module: Module, replicas| module.with_device_counts(Some(replicas), None).unwrap();
    let pair = module("y = f32[4] all-gather(x), replica_groups={{0,1}}, dimensions={0}");
    assert!(refusal(pair.clone()).starts_with("y: there is no replica 1, with 1 replicas of 1 partitions"));
    assert!(refusal(on(pair.clone(), 4)).starts_with("y: some replica is in no group"));
    assert!(
        refusal(on(module("y = f32[4] all-gather(x), dimensions={0}"), 3)).contains("groups of 3 devices do not give")
    );
    assert!(refusal(on(module("y = all-to-all(x, x)"), 3)).contains("2 operands for groups of 3"));
    assert!(pair.clone().with_device_counts(Some(0), None).is_err());
    assert_eq!(helio::compile(on(pair, 2), &CompileOptions::default()).unwrap().signature().device_count(), 2);
}
