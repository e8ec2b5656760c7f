//! Kernels, graphs, collectives and custom calls.

use std::ffi::c_void;
use std::thread;
use std::time::Duration;

use helio::{Buffer, Client, Cluster, Device, ExecuteOptions, StreamCall};
use library_search::Library;

use crate::{LOOP, Machine, compile, load, matrix, run};

#[test]
fn direct_runs_and_graphs_give_the_simulators_bits_and_leak_nothing() {
    Machine::new().run(|| {
        let options = ExecuteOptions::default();
        let expected = run(&*Client::new(Device::simulated_gpu()).load(compile(LOOP)).unwrap(), &options);
        let executable = load(LOOP).unwrap();
        (0..4).for_each(|_| assert_eq!(run(&*executable, &options), expected));
    });
}

/// The second GPU comes late to each execution, with memory to allocate and graphs to instantiate.
#[test]
fn no_gpu_allocates_or_instantiates_while_another_is_in_nccl() {
    const SUM: &str = "HloModule m, replica_count=2
        add { a = f32[] parameter(0)  b = f32[] parameter(1)  c = add(a, b) }
        ENTRY e { x = f32[32,32] parameter(0)  y = dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
            z = dot(y, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}  w = floor(z)
            r = f32[32,32] all-reduce(w), replica_groups={}, to_apply=add }";
    Machine::new().run(|| {
        let devices = [0, 1].map(|ordinal| Device::cuda(ordinal).unwrap());
        let executables = devices.clone().map(|device| Client::new(device).load(compile(SUM)).unwrap());
        let sums = Cluster::local(Duration::from_secs(60)).run(2, vec![(), ()], |participant, ()| {
            let (number, options) = (participant.device(), participant.options(ExecuteOptions::default()));
            let repeat = |repeat| {
                thread::sleep(Duration::from_millis(30 * number as u64));
                if repeat == 3 {
                    participant.barrier("trimming").unwrap();
                    devices[number].trim_memory();
                }
                run(&*executables[number], &options)
            };
            Ok::<_, helio::Error>((0..5).map(repeat).collect::<Vec<_>>())
        });
        let alone = SUM.replace("replica_count=2", "replica_count=1");
        let twice: Vec<f32> =
            run(&*load(&alone).unwrap(), &ExecuteOptions::default()).iter().map(|x| 2.0 * x).collect();
        assert_eq!(sums.unwrap().concat(), vec![twice; 10]);
    });
}

#[test]
fn a_handler_enqueues_on_the_stream_between_kernels() {
    const HALVES: &str = r#"e { x = f32[32,32] parameter(0)  y = negate(x)
        z = f32[16,32] custom-call(y), custom_call_target="second_half"  r = add(z, z) }"#;
    type Copy = unsafe extern "C" fn(u64, u64, usize, *mut c_void) -> i32;
    Machine::new().run(|| {
        let register = |mut client: Client| {
            client.custom_calls_mut().register_on_stream("second_half", |site| {
                // SAFETY: the library is the stand-in, and the function has this type.
                let copy: Copy = unsafe { Library::open("libcuda.so.1".as_ref())?.function("cuMemcpyDtoDAsync_v2") }?;
                let size_bytes = site.results()[0].size_bytes();
                Ok(move |call: &StreamCall<'_>| {
                    let (to, from) = (call.result_address(0)?, call.operand_address(0)? + size_bytes as u64);
                    // SAFETY: both ranges lie within the call's arrays.
                    let status = unsafe { copy(to, from, size_bytes, call.stream()) };
                    if status == 0 { Ok(()) } else { Err(format!("status {status}").into()) }
                })
            });
            client.load(compile(HALVES))
        };
        let expected: Vec<f32> = matrix().as_slice::<f32>().unwrap()[512..].iter().map(|x| -2.0 * x).collect();
        assert_eq!(
            run(&*register(Client::new(Device::cuda(0).unwrap())).unwrap(), &ExecuteOptions::default()),
            expected
        );
        let error = register(Client::new(Device::simulated_gpu())).unwrap_err().to_string();
        assert!(error.contains("no handler is registered on gpu"), "{error}");
    });
}

#[test]
fn a_handlers_failure_and_a_gpus_fault_are_errors() {
    type Fill = unsafe extern "C" fn(u64, u8, usize, *mut c_void) -> i32;
    Machine::new().run(|| {
        let mut client = Client::new(Device::cuda(0).unwrap());
        client
            .custom_calls_mut()
            .register_on_stream("fails", |_| Ok(|call: &StreamCall<'_>| Ok(call.operand_address(1).map(drop)?)));
        client.custom_calls_mut().register_on_stream("faults", |_| {
            // SAFETY: the library is the stand-in, and the function has this type.
            let fill: Fill = unsafe { Library::open("libcuda.so.1".as_ref())?.function("cuMemsetD8Async") }?;
            Ok(move |call: &StreamCall<'_>| {
                // SAFETY: the stand-in checks every address.
                unsafe { fill(8, 0, 4, call.stream()) };
                Ok(())
            })
        });
        for (target, expected) in [("fails", "there is no operand 1"), ("faults", "CUDA_ERROR_LAUNCH_FAILED")] {
            let text =
                format!(r#"e {{ x = s32[] parameter(0)  y = s32[] custom-call(x), custom_call_target="{target}" }}"#);
            let argument = Buffer::from_slice(&[], &[1i32]).unwrap();
            let outcome =
                client.load(compile(&text)).unwrap().execute(vec![argument.into()], &ExecuteOptions::default());
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    });
}
