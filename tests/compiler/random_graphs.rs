//! Random modules agree between the interpreter, the CPU and the simulated GPU. `PROPTEST_CASES` sets how many are tried.

use std::sync::Arc;

use helio::{CompileOptions, ExecuteOptions, OptPreset, TargetMachineOptions};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::generator;
use crate::gpu::simulated;
use crate::support::{NARROWER_TARGETS, PRESETS, Random, arguments, compiled, difference, interpreted, parse, run};

pub(crate) fn config() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn each_device_agrees_with_the_interpreter(seed in any::<u64>().no_shrink(), op_count in 1..20usize) {
        let mut random = Random::new(!seed);
        let preset = random.pick(&PRESETS);
        let text = generator::module(seed, op_count, preset);
        // Whole numbers bring ties and zeros, and the others bring rounding.
        let denominator = random.pick(&[1, 999_999_937, 999_999_937]);
        let arguments = arguments(&text, || random.between(-7 * denominator, 7 * denominator) as f64 / denominator as f64);
        let expected = interpreted(&text, &arguments);
        let options = CompileOptions::new(preset).with_buffer_reuse(!random.one_in(8));
        let options = options.with_target(TargetMachineOptions::new("", "", random.pick(NARROWER_TARGETS)));
        let pool = Arc::new(rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap());
        let on_three_threads = ExecuteOptions::default().with_thread_pool(pool);
        for (device, executable) in [("cpu", compiled(&text, &options)), ("gpu_sim", simulated(&text, &options))] {
            let donated = arguments.iter().map(|argument| argument.try_clone().unwrap().into()).collect();
            let with_donation = executable.execute(donated, &on_three_threads).unwrap();
            for results in [with_donation, run(&*executable, &arguments)] {
                prop_assert_eq!(difference(&results, &expected, 0.0), None, "{}, {:?}\n{}", device, options, text);
            }
        }
    }

    #[test]
    fn text_and_protos_keep_a_module(seed in any::<u64>().no_shrink(), op_count in 1..20usize) {
        let module = parse(&generator::module(seed, op_count, OptPreset::FastRuntime));
        let printed = module.to_string();
        prop_assert_eq!(&parse(&printed).to_string(), &printed);
        // A proto needs names that are unique in the whole module, so writing the first one may change some.
        let read = helio::Module::from_proto(module.to_module_proto()).unwrap();
        prop_assert_eq!(read.fingerprint(), module.fingerprint());
        prop_assert_eq!(helio::Module::from_proto(read.to_module_proto()).unwrap().to_string(), read.to_string());
    }
}

#[test]
fn a_large_shared_call_is_right_when_it_is_fused_before_it_is_inlined() {
    let chain: String = (0..150)
        .map(|at| format!("a{} = s32[40] add(a{at}, b{at})\nb{} = s32[40] xor(a{}, y)\n", at + 1, at + 1, at + 1))
        .collect();
    let text = format!(
        "step {{ a0 = s32[40] parameter(0)  y = s32[40] parameter(1)  b0 = s32[40] not(y)\n{chain}\
           ROOT r = (s32[40], s32[40]) tuple(a150, a0) }}
         ENTRY main {{
           x = s32[40] parameter(0)  y = s32[40] parameter(1)
           first = (s32[40], s32[40]) call(x, y), to_apply=step
           p = s32[40] get-tuple-element(first), index=0  q = s32[40] get-tuple-element(first), index=1
           ROOT second = (s32[40], s32[40]) call(q, p), to_apply=step
         }}"
    );
    let mut random = Random::new(1);
    let arguments = arguments(&text, || random.between(-99, 99) as f64);
    let results = run(&*compiled(&text, &CompileOptions::new(OptPreset::FastCompile)), &arguments);
    assert_eq!(difference(&results, &interpreted(&text, &arguments), 0.0), None);
}
