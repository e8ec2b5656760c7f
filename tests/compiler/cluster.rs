//! How devices fail together, and what an observer sees.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use helio::{Buffer, Cluster, CompileOptions, ExecuteOptions, Observer, Participant};

use crate::collectives::{Failure, every_way, on_simulated_gpu};
use crate::support::compiled;

const SUM: &str = "HloModule m, replica_count=3
    sum { a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }
    ENTRY main { x = f32[] parameter(0)  total = f32[] all-reduce(x), to_apply=sum }";

/// Device 1 does `instead`, and the others run an all-reduce. Returns the run's error, and those of the others.
fn without_device_1(cluster: &Cluster, instead: impl Fn() -> Result<(), Failure> + Sync) -> (String, Vec<String>) {
    let (executable, errors) = (compiled(SUM, &CompileOptions::default()), Mutex::new(Vec::new()));
    let work = |device: &Participant, ()| {
        if device.device() == 1 {
            return instead();
        }
        let arguments = vec![Buffer::from_slice(&[], &[1f32])?.into()];
        let error = executable.execute(arguments, &device.options(ExecuteOptions::default())).unwrap_err();
        errors.lock().unwrap().push(error.to_string());
        Err(error.into())
    };
    (cluster.run(3, vec![(); 3], work).unwrap_err().to_string(), errors.into_inner().unwrap())
}

#[test]
fn a_failure_ends_the_others_waits_and_not_the_cluster() {
    let cluster = Cluster::local(Duration::MAX);
    let (error, others) = without_device_1(&cluster, || Err("no input".into()));
    assert_eq!(error, "no input");
    assert_eq!(others, ["total was given up because device 1 failed: no input"; 2]);
    let flags = cluster.run(3, vec![false, false, true], |device, flag| device.any("vote", flag));
    assert_eq!(flags.unwrap(), [true; 3]);
}

#[test]
fn a_device_that_never_arrives_is_named_with_the_collective() {
    let (error, _) = without_device_1(&Cluster::local(Duration::from_millis(300)), || Ok(()));
    assert!(error.contains("total: no answer from device 1") && error.ends_with("within 300ms"), "{error}");
}

#[test]
fn devices_in_different_collectives_do_not_mix_their_data() {
    let (sum, swap) = ("all-reduce(x), to_apply=sum", "collective-permute(x), source_target_pairs={{0,1},{1,0}}");
    let on_channel = |channel: usize| format!("{sum}, channel_id={channel}");
    for [first, second] in [
        [sum, swap],
        [sum, "all-reduce(x), to_apply=max"],
        [sum, "f32[4] all-gather(x), dimensions={0}  part = slice(z), slice={[1:3]}"],
        [&on_channel(1), &on_channel(2)],
        [swap, &format!("s32[2] convert(x)  other = {}  back = f32[2] convert(other)", swap.replace("(x)", "(z)"))],
    ] {
        let text = format!(
            "HloModule m, replica_count=2
            sum {{ a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }}
            max {{ a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] maximum(a, b) }}
            first {{ x = f32[2] parameter(0)  y = {first} }}
            second {{ x = f32[2] parameter(0)  z = {second} }}
            ENTRY main {{ x = f32[2] parameter(0)  id = u32[] replica-id()  branch = s32[] convert(id)
                r = f32[2] conditional(branch, x, x), branch_computations={{first, second}} }}"
        );
        for executable in every_way(&text) {
            let work = |device: &Participant, ()| -> Result<_, Failure> {
                let arguments = vec![Buffer::from_slice(&[2], &[1f32, 2.0])?.into()];
                Ok(executable.execute(arguments, &device.options(ExecuteOptions::default()))?)
            };
            let error = Cluster::local(Cluster::DEFAULT_TIMEOUT).run(2, vec![(); 2], work).unwrap_err().to_string();
            assert!(error.ends_with("is in a different collective"), "{second}: {error}");
        }
    }
}

#[test]
fn a_device_that_outlives_a_failure_is_reported() {
    let (release, released) = mpsc::channel();
    let cluster =
        Cluster::local(Duration::from_millis(50)).on_stuck(move |error| release.send(error.to_string()).unwrap());
    let released = Mutex::new(released);
    without_device_1(&cluster, || {
        let report = released.lock().unwrap().recv()?;
        assert!(report.contains("total: no answer") && report.contains("still computing"), "{report}");
        Ok(())
    });
}

#[test]
fn an_executable_of_several_devices_cannot_run_alone() {
    let arguments = vec![Buffer::from_slice(&[], &[1f32]).unwrap().into()];
    let error = compiled(SUM, &CompileOptions::default()).execute(arguments, &ExecuteOptions::default()).unwrap_err();
    assert!(error.to_string().starts_with("the executable is for 3 devices, but is run on 1"));
}

#[derive(Default)]
struct Outputs(Mutex<Vec<(String, Vec<u8>)>>);

impl Observer for Outputs {
    fn wants_outputs(&self) -> bool {
        true
    }

    fn start(&self, _: &str) {}

    fn finish(&self, name: &str, outputs: &[&[u8]]) {
        self.0.lock().unwrap().push((name.to_owned(), outputs.concat()));
    }
}

#[test]
fn a_large_all_reduce_receives_twice_its_size() {
    let text = SUM.replace("x = f32[]", "x = f32[30000]").replace("total = f32[]", "total = f32[30000]");
    for executable in [compiled(&text, &CompileOptions::default()), on_simulated_gpu(&text)] {
        let seen = Cluster::local(Cluster::DEFAULT_TIMEOUT).run(3, vec![(); 3], |device, ()| {
            let outputs = Arc::new(Outputs::default());
            let options = device.options(ExecuteOptions::default()).with_observer(outputs.clone());
            executable.execute(vec![Buffer::from_slice(&[30000], &[1f32; 30000])?.into()], &options)?;
            Ok::<_, Failure>(std::mem::take(&mut *outputs.0.lock().unwrap()))
        });
        let thunk = |value: f32, count: usize| ("total".to_owned(), value.to_le_bytes().repeat(count));
        let (seen, expected) = (&seen.unwrap()[2], [thunk(1., 30000), thunk(3., 10000), thunk(3., 30000)]);
        assert!(*seen == expected, "{:?}", seen.iter().map(|(name, bytes)| (name, bytes.len())).collect::<Vec<_>>());
    }
}
