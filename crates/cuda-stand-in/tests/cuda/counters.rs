//! Profiles through CUDA's events and CUPTI.

use helio::profiling::{Counter, MultiPassProfiler, Profile, ProfileOptions};
use helio::{Client, Device, ExecuteOptions};

use crate::{LOOP, Machine, PACKAGES, compile, run};

fn profile(device: Device, options: &ProfileOptions) -> Profile {
    let compiled = compile(LOOP);
    let mut profiler = compiled.profiler(&device, options).unwrap();
    let executable = Client::new(device).load(compiled).unwrap();
    while profiler.needs_more_passes() {
        profiler.start_pass().unwrap();
        run(&*executable, &profiler.trace(0, ExecuteOptions::default()).unwrap());
        profiler.stop_pass().unwrap();
    }
    profiler.collect().unwrap()
}

#[test]
fn cupti_decides_the_passes_and_each_thunk_gets_its_own_counts() {
    Machine::new().run(|| {
        let [real, simulated] = [Device::cuda(0).unwrap(), Device::simulated_gpu()]
            .map(|device| profile(device, &ProfileOptions::multipass()));
        assert_eq!((real.pass_count(), simulated.pass_count()), (3, 2));
        let counts = |profile: &Profile, name: &str| {
            let op = profile.ops().iter().find(|op| op.name() == name).unwrap_or_else(|| panic!("{profile}"));
            (op.executions(), [Counter::Instructions, Counter::MemoryTransactions].map(|of| op.count(of)))
        };
        assert_eq!(counts(&real, "z"), counts(&simulated, "z"));
        assert!(matches!(counts(&real, "z"), (3, [Some(1..), Some(1..)])), "{real}");
        // The simulator does not count within cuBLAS, but a range lies around it.
        assert_eq!(counts(&real, "y"), (3, [Some(0); 2]));
        let few = ProfileOptions::default().with_counters([Counter::Cycles]);
        assert_eq!(profile(Device::cuda(0).unwrap(), &few).pass_count(), 2);
    });
}

fn assert_advises(remedy: &str) {
    let (compiled, device) = (compile(LOOP), Device::cuda(0).unwrap());
    let profiler = compiled.profiler(&device, &ProfileOptions::multipass()).unwrap();
    assert!(profiler.notice().unwrap().contains(remedy), "{:?}", profiler.notice());
    let error = compiled.profiler(&device, &ProfileOptions::default().with_counters([Counter::Cycles])).unwrap_err();
    assert!(error.to_string().contains(remedy), "{error}");
    assert_eq!(profile(device, &ProfileOptions::multipass()).pass_count(), 1);
}

#[test]
fn a_missing_permission_gets_its_remedy() {
    Machine::new()
        .with("STAND_IN_DENIES_COUNTERS", "1")
        .run(|| assert_advises("NVreg_RestrictProfilingToAdminUsers=0"));
}

#[test]
fn a_missing_library_gets_its_remedy() {
    let machine = Machine::new();
    std::fs::remove_file(machine.file(&format!("{PACKAGES}/cuda_cupti/lib/libcupti.so.12"))).unwrap();
    machine.run(|| assert_advises("pip install nvidia-cuda-cupti-cu12"));
}
