//! Devices at work: queues, cancellation, shared workers, and the allocator with its limit.

use std::cell::Cell;
use std::collections::HashSet;
use std::error::Error as _;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Condvar, Mutex, mpsc};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};
use std::{fs, io};

use executable::{ThreadRole, Tracer};
use helio::ElementType::{F32, Pred, S32};
use helio::builder::{Builder, CustomCall};
use helio::{
    ArgumentError, Buffer, BufferError, Call, CancelToken, Client, Cluster, CompileOptions, Compiled, Device, Error,
    ErrorKind, Executable, ExecuteError, ExecuteOptions, HandlerError, Module, PendingBuffer, Platform,
};

use crate::collectives::Failure;
use crate::support::{PRESETS, dumped, numbers, parse};

/// Only a test that is about to fail waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

/// Enough elements for a kernel to be parallel.
const PARALLEL_LENGTH: usize = 1 << 17;

/// A client whose device no other test shares.
fn client(threads: usize) -> Client {
    Client::new(Device::cpu(threads.try_into().unwrap()).unwrap())
}

fn compiled(client: &Client, module: Module) -> Box<dyn Executable> {
    client.compile(module, &CompileOptions::default()).unwrap()
}

fn filled(length: usize, value: f32) -> Buffer {
    Buffer::from_vec(&[length], vec![value; length]).unwrap()
}

fn first_element(pending: PendingBuffer) -> f64 {
    numbers(&pending.wait().unwrap().into_host().unwrap())[0]
}

/// Enqueues an executable of one argument and one result.
fn enqueued(executable: &dyn Executable, argument: impl Into<PendingBuffer>) -> PendingBuffer {
    executable.enqueue(vec![argument.into()], &ExecuteOptions::default()).unwrap().results.remove(0)
}

/// Returns `x + 1`, in the memory of `x` if that is donated.
fn increment(length: usize) -> Module {
    let b = Builder::new("increment");
    let x = b.parameter("x", F32, &[length]);
    let next = x + 1;
    b.donate(x, next);
    b.build(next).unwrap()
}

/// An executable that calls `handler`, and then returns its one element in place.
fn calling(
    client: &Client,
    handler: impl Fn(&mut Call<'_>) -> Result<(), HandlerError> + Send + Sync + 'static,
) -> Box<dyn Executable> {
    let mut client = client.clone();
    client.custom_calls_mut().register("handler", Platform::Cpu, move |call| {
        call.result_from_operand::<f32>(0, 0)?;
        handler(call)
    });
    let b = Builder::new("calling");
    let x = b.parameter("x", F32, &[1]);
    let result = b.custom_call(&CustomCall::new("handler").alias(0, 0), &[x], &[x.shape().unwrap()])[0];
    b.donate(x, result);
    compiled(&client, b.build(result).unwrap())
}

/// An executable that returns its argument, but only once for each message that it is sent.
fn gate(client: &Client) -> (Box<dyn Executable>, mpsc::Sender<()>) {
    let (open, opened) = mpsc::channel();
    let opened = Mutex::new(opened);
    (calling(client, move |_| Ok(opened.lock().unwrap().recv()?)), open)
}

#[test]
fn enqueued_executions_run_in_order_and_outlive_their_executables() {
    for client in [client(2), Client::new(Device::simulated_gpu())] {
        let ((gate, open), increment) = (gate(&client), compiled(&client, increment(1)));
        let (mut state, (tell, told)) = (enqueued(&*gate, client.upload(filled(1, 0.0)).unwrap()), mpsc::channel());
        for step in 0..20 {
            state = enqueued(&*increment, state);
            let tell = tell.clone();
            state.completion().on_ready(move |outcome| tell.send((step, outcome.is_ok())).unwrap());
        }
        drop((client, gate, increment, tell));
        assert!(!state.completion().is_ready() && told.try_recv().is_err());
        assert_eq!(state.shape().to_string(), "f32[1]");
        open.send(()).unwrap();
        assert_eq!(first_element(state), 20.0);
        assert_eq!(Vec::from_iter(told), Vec::from_iter((0..20).map(|step| (step, true))));
    }
}

#[test]
fn a_buffer_that_is_not_ready_can_be_donated() {
    let client = client(1);
    let ((gate, open), increment) = (gate(&client), compiled(&client, increment(1)));
    let argument = filled(1, 1.0);
    let address = argument.as_bytes().as_ptr();
    let unready = enqueued(&*gate, argument);
    // The first use copies, because the second still refers to the array. The second is then its only user.
    let (copied, in_place) = (enqueued(&*increment, unready.clone()), enqueued(&*increment, unready));
    let in_place = enqueued(&*increment, in_place);
    assert!(!in_place.completion().is_ready());
    open.send(()).unwrap();
    let [copied, in_place] = [copied, in_place].map(|result| result.wait().unwrap().into_host().unwrap());
    assert_eq!([numbers(&copied), numbers(&in_place)], [[2.0], [3.0]]);
    assert_eq!(in_place.as_bytes().as_ptr(), address);
}

#[test]
fn a_donated_buffer_that_has_a_clone_is_left_unchanged() {
    let gpu = Client::new(Device::simulated_gpu());
    for (client, interprets) in [(client(1), false), (client(1), true), (gpu, false)] {
        let executable =
            if interprets { client.interpret(increment(2)).unwrap() } else { compiled(&client, increment(2)) };
        let kept = client.upload(filled(2, 1.0)).unwrap();
        let results = executable.execute(vec![kept.clone().into()], &ExecuteOptions::default()).unwrap();
        assert_eq!([numbers(&results[0]), numbers(&kept.into_host().unwrap())], [[2.0; 2], [1.0; 2]]);
    }
}

#[test]
fn an_error_travels_with_the_buffers_to_other_devices() {
    let [first, second] = [client(1), client(1)];
    let (failing, increment) = (calling(&first, |_| Err("no luck".into())), compiled(&second, increment(1)));
    let failed = enqueued(&*failing, filled(1, 0.0));
    let downstream = enqueued(&*increment, enqueued(&*increment, failed.clone()));
    let (error, original) = (downstream.wait().unwrap_err(), failed.wait().unwrap_err());
    assert!(Arc::ptr_eq(&error, &original) && error.to_string().ends_with("no luck"));
    let error = Error::from(error);
    assert!(matches!(error.source().unwrap().downcast_ref(), Some(ExecuteError::CustomCall { .. })));
    assert_eq!(first_element(enqueued(&*increment, filled(1, 1.0))), 2.0);
    let refusal = increment.enqueue(vec![filled(2, 0.0).into()], &ExecuteOptions::default());
    assert!(matches!(refusal, Err(ExecuteError::Argument(ArgumentError::WrongShape { .. }))));
}

#[test]
fn a_callback_that_panics_or_waits_for_its_own_queue_does_not_block_it() {
    let client = client(1);
    let ((gate, open), increment) = (gate(&client), compiled(&client, increment(1)));
    let first = enqueued(&*gate, filled(1, 0.0));
    let (second, (tell, told)) = (enqueued(&*increment, first.clone()), mpsc::channel());
    let later = second.completion().clone();
    first.completion().on_ready(|_| panic!("a careless callback"));
    first.completion().on_ready(move |_| tell.send(later.wait()).unwrap());
    open.send(()).unwrap();
    assert!(matches!(*told.recv().unwrap().unwrap_err(), ExecuteError::Deadlock));
    assert_eq!(first_element(second), 1.0);
}

/// Loops that never end, or not for years, when `x` starts at zero.
/// The first three become one native function each, and the last is a `While` thunk around a parallel kernel.
fn endless_loops() -> [String; 4] {
    let with = |length: usize, step: &str, test: &str| {
        let x = format!("f32[{length}]");
        format!(
            "positive {{ x = {x} parameter(0)  head = f32[1] slice(x), slice={{[0:1]}}  first = f32[] reshape(head)
                         zero = f32[] constant(0)  ROOT go = pred[] compare(first, zero), direction=GE }}
             root {{ x = {x} parameter(0)  ROOT y = {x} sqrt(x) }}
             body {{ state = (s64[], {x}) parameter(0)  i = s64[] get-tuple-element(state), index=0
                     x = {x} get-tuple-element(state), index=1  one = s64[] constant(1)  j = s64[] add(i, one)
                     next = {x} {step}  ROOT new = (s64[], {x}) tuple(j, next) }}
             test {{ state = (s64[], {x}) parameter(0)  i = s64[] get-tuple-element(state), index=0
                     x = {x} get-tuple-element(state), index=1  {test} }}
             ENTRY main {{ x = {x} parameter(0)  zero = s64[] constant(0)  start = (s64[], {x}) tuple(zero, x)
                           end = (s64[], {x}) while(start), condition=test, body=body
                           ROOT y = {x} get-tuple-element(end), index=1 }}"
        )
    };
    let on_data = "ROOT go = pred[] call(x), to_apply=positive";
    let counted = |trips: u64| format!("n = s64[] constant({trips})  ROOT go = pred[] compare(i, n), direction=LT");
    [
        with(1, "sqrt(x)", on_data),
        with(1, "sqrt(x)", &counted(1 << 60)),
        with(1, "while(x), condition=positive, body=root", &counted(3)),
        with(PARALLEL_LENGTH, "sqrt(x)", on_data),
    ]
}

/// Tells when the first thunk of an execution is about to start.
struct Started(mpsc::Sender<()>);

impl helio::Observer for Started {
    fn wants_outputs(&self) -> bool {
        false
    }

    fn start(&self, _: &str) {
        _ = self.0.send(());
    }

    fn finish(&self, _: &str, _: &[&[u8]]) {}
}

#[test]
fn an_endless_loop_is_stopped_by_a_token_and_by_a_deadline() {
    let (cpu, gpu) = (client(2), Client::new(Device::simulated_gpu()));
    for (number, text) in endless_loops().iter().enumerate() {
        let mut executables = PRESETS
            .map(|preset| cpu.compile(parse(text), &CompileOptions::new(preset)).unwrap())
            .into_iter()
            .collect::<Vec<_>>();
        if number < 3 {
            executables.extend([cpu.interpret(parse(text)).unwrap(), compiled(&gpu, parse(text))]);
        }
        for executable in executables {
            let zeros = Buffer::zeroed(executable.signature().parameters()[0].clone()).unwrap();
            let soon = ExecuteOptions::default().with_deadline(Instant::now() + Duration::from_millis(2));
            let error = Error::from(executable.execute(vec![(&zeros).into()], &soon).unwrap_err());
            assert_eq!(error.kind(), ErrorKind::DeadlineExceeded);

            let (token, (tell, started)) = (CancelToken::new(), mpsc::channel());
            let options =
                ExecuteOptions::default().with_cancel_token(token.clone()).with_observer(Arc::new(Started(tell)));
            let execution = executable.enqueue(vec![zeros.into()], &options).unwrap();
            started.recv().unwrap();
            token.cancel();
            assert_eq!(Error::from(execution.completion.wait().unwrap_err()).kind(), ErrorKind::Cancelled);
        }
    }
    assert_eq!([cpu, gpu].map(|client| client.device().memory_stats().bytes_in_use() < 1024), [true; 2]);
}

#[test]
fn only_loops_that_may_be_long_poll_the_stop_flag() {
    let [unknown, long, nested, parallel] = endless_loops();
    let short = long.replace(&(1u64 << 60).to_string(), "100");
    for (text, polls, is_native) in [
        (unknown, true, true),
        (long, true, true),
        (nested, true, true),
        (short, false, true),
        (parallel, false, false),
    ] {
        let thunks = dumped(&text, "thunks.txt");
        assert_eq!((thunks.contains("StopFlag"), !thunks.contains(": while")), (polls, is_native), "{thunks}");
    }
}

#[test]
fn a_stopped_execution_has_no_side_effects_and_spares_the_others() {
    let (client, has_run) = (client(1), Arc::new(AtomicBool::new(false)));
    let witness = has_run.clone();
    let (gate, open) = gate(&client);
    let executable = calling(&client, move |_| {
        witness.store(true, SeqCst);
        Ok(())
    });
    let (token, unused) = (CancelToken::new(), CancelToken::new());
    let waiting = enqueued(&*gate, filled(1, 5.0));
    let options = ExecuteOptions::default().with_cancel_token(token.clone());
    let cancelled = executable.enqueue(vec![waiting.clone()], &options).unwrap();
    let soon = ExecuteOptions::default().with_deadline(Instant::now() + Duration::from_millis(2));
    let overdue = executable.enqueue(vec![waiting.clone()], &soon).unwrap();
    token.cancel();
    // Both end although the gate still holds up the queue.
    assert!(matches!(*cancelled.completion.wait().unwrap_err(), ExecuteError::Cancelled));
    assert!(matches!(*overdue.completion.wait().unwrap_err(), ExecuteError::DeadlineExceeded));
    open.send(()).unwrap();
    let late = ExecuteOptions::default().with_deadline(Instant::now());
    assert!(matches!(executable.execute(vec![filled(1, 0.0).into()], &late), Err(ExecuteError::DeadlineExceeded)));
    assert!(!has_run.load(SeqCst));
    let generous = ExecuteOptions::default().with_cancel_token(unused).with_deadline(Instant::now() + PATIENCE);
    assert_eq!(first_element(executable.enqueue(vec![waiting], &generous).unwrap().results.remove(0)), 5.0);
}

#[test]
fn a_deadline_ends_the_wait_for_another_devices_result() {
    let ((gate, open), increment) = (gate(&client(1)), compiled(&client(1), increment(1)));
    let blocked = enqueued(&*gate, filled(1, 0.0));
    let options = ExecuteOptions::default().with_deadline(Instant::now() + Duration::from_millis(2));
    let error = increment.enqueue(vec![blocked], &options).unwrap().completion.wait().unwrap_err();
    assert!(matches!(*error, ExecuteError::DeadlineExceeded));
    open.send(()).unwrap();
}

const SUM: &str = "HloModule m, replica_count=3
    sum { a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }
    ENTRY main { x = f32[1] parameter(0)  total = f32[1] all-reduce(x), to_apply=sum }";

#[test]
fn a_cluster_keeps_its_threads_and_its_devices_can_enqueue_collectives() {
    let (executable, cluster) = (compiled(&client(1), parse(SUM)), Cluster::local(PATIENCE));
    let run = || {
        let outcomes = cluster.run(3, vec![1.0, 2.0, 3.0], |device, x| {
            let options = device.options(ExecuteOptions::default());
            let total = executable.enqueue(vec![filled(1, x).into()], &options)?.results;
            let total_of_totals = executable.enqueue(total, &options)?.results.remove(0);
            Ok::<_, Failure>((first_element(total_of_totals), thread::current().id()))
        });
        outcomes.unwrap().into_iter().unzip::<_, _, Vec<_>, Vec<_>>()
    };
    let (totals, threads) = run();
    assert_eq!((&totals[..], HashSet::<&ThreadId>::from_iter(&threads).len()), (&[18.0; 3][..], 3));
    assert_eq!(run(), (totals, threads));
}

#[test]
fn two_runs_whose_devices_enqueue_in_opposite_orders_do_not_block_each_other() {
    let (executable, turn) = (compiled(&client(1), parse(SUM)), Barrier::new(6));
    let run = |early_device: usize| {
        let totals = Cluster::local(PATIENCE).run(3, vec![1.0, 2.0, 3.0], |device, x| {
            let enqueue = || executable.enqueue(vec![filled(1, x).into()], &device.options(ExecuteOptions::default()));
            let early = (device.device() == early_device).then(enqueue);
            turn.wait();
            Ok::<_, Failure>(first_element(early.unwrap_or_else(enqueue)?.results.remove(0)))
        });
        assert_eq!(totals.unwrap(), [6.0; 3]);
    };
    thread::scope(|scope| {
        scope.spawn(|| run(0));
        run(1);
    });
}

#[test]
fn the_threads_of_a_device_end_when_it_is_dropped() {
    thread_local!(static DROPPED_AT_EXIT: Cell<Option<mpsc::Sender<()>>> = const { Cell::new(None) });
    let (client, (alive, all_ended)) = (client(2), mpsc::channel());
    let executable = calling(&client, move |call| {
        let both = Barrier::new(2);
        call.workers().run(2, &|_| {
            both.wait();
            DROPPED_AT_EXIT.set(Some(alive.clone()));
        });
        Ok(())
    });
    let result = enqueued(&*executable, filled(1, 3.0)).wait().unwrap();
    assert_eq!(all_ended.try_recv(), Err(mpsc::TryRecvError::Empty));
    drop((client, executable));
    assert_eq!(all_ended.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
    assert_eq!(numbers(&result.into_host().unwrap()), [3.0]);
}

#[test]
fn a_deadline_ends_the_wait_in_a_collective_on_every_device() {
    let executable = compiled(&client(1), parse(SUM));
    let errors = Cluster::local(Duration::MAX).run(3, vec![(); 3], |device, ()| {
        let options = match device.device() {
            0 => ExecuteOptions::default().with_deadline(Instant::now() + Duration::from_millis(2)),
            1 => ExecuteOptions::default(),
            _ => return Ok::<_, Failure>(String::new()),
        };
        Ok(executable.execute(vec![filled(1, 0.0).into()], &device.options(options)).unwrap_err().to_string())
    });
    let late = "the execution did not end by its deadline";
    assert_eq!(errors.unwrap(), [late, &format!("total was given up because device 0 failed: {late}"), ""]);
}

/// Panics on the first worker that it sees.
#[derive(Debug)]
struct FaultyTracer;

impl Tracer for FaultyTracer {
    fn begin(&self, role: ThreadRole) {
        assert!(role != ThreadRole::Worker, "a worker has a bug");
    }

    fn end(&self, _: usize) {}

    fn wants_device_counts(&self) -> bool {
        false
    }
}

#[test]
fn a_panicking_worker_becomes_an_internal_error_and_the_device_lives_on() {
    let client = client(3);
    let [.., parallel] = endless_loops();
    // The loop goes on until a worker joins one of its kernels.
    let (endless, increment) = (compiled(&client, parse(&parallel)), compiled(&client, increment(PARALLEL_LENGTH)));
    let (options, zeros) =
        (ExecuteOptions::default().with_tracer(Arc::new(FaultyTracer)), filled(PARALLEL_LENGTH, 0.0));
    let blocking = Error::from(endless.execute(vec![(&zeros).into()], &options).unwrap_err());
    let queued =
        Error::from(endless.enqueue(vec![zeros.clone().into()], &options).unwrap().completion.wait().unwrap_err());
    for error in [blocking, queued] {
        assert_eq!(
            (error.kind(), error.to_string().as_str()),
            (ErrorKind::Internal, "internal error: a worker has a bug")
        );
    }
    assert_eq!(client.device().memory_stats().bytes_in_use(), 0);
    assert_eq!(first_element(enqueued(&*increment, zeros)), 1.0);
}

/// An executable whose eight tasks all wait for each other. It fails unless they get a thread each.
fn needing_eight_threads(client: &Client) -> Box<dyn Executable> {
    calling(client, |call| {
        let (threads, arrived) = (Mutex::new(HashSet::new()), Condvar::new());
        call.workers().run(8, &|_| {
            let mut threads = threads.lock().unwrap();
            threads.insert(thread::current().id());
            arrived.notify_all();
            assert!(!arrived.wait_timeout_while(threads, PATIENCE, |threads| threads.len() < 8).unwrap().1.timed_out());
        });
        Ok(())
    })
}

#[test]
fn two_executables_that_alternate_each_get_all_eight_workers() {
    let client = client(8);
    let pair = [needing_eight_threads(&client), needing_eight_threads(&client)];
    let alternate = || {
        for executable in pair.iter().cycle().take(6) {
            assert_eq!(
                numbers(&executable.execute(vec![filled(1, 4.0).into()], &ExecuteOptions::default()).unwrap()[0]),
                [4.0]
            );
        }
    };
    alternate();
    // They get them even while a third executable never lets the workers go idle.
    let ([.., parallel], token) = (endless_loops(), CancelToken::new());
    let options = ExecuteOptions::default().with_cancel_token(token.clone());
    let busy =
        compiled(&client, parse(&parallel)).enqueue(vec![filled(PARALLEL_LENGTH, 0.0).into()], &options).unwrap();
    alternate();
    assert!(!busy.completion.is_ready());
    token.cancel();
}

#[test]
fn the_memory_limit_refuses_executions_until_there_is_room() {
    const BYTES: usize = 4000;
    for client in [client(2), Client::new(Device::simulated_gpu())] {
        let (device, x) = (client.device(), client.upload(filled(BYTES / 4, 0.0)).unwrap());
        let executable = compiled(&client, increment(BYTES / 4));
        let execute = || executable.execute_resident(vec![(&x).into()], &ExecuteOptions::default());
        let before = device.memory_stats().bytes_in_use();
        device.set_memory_limit(Some(before + 5 * BYTES / 2));
        let held = [execute().unwrap(), execute().unwrap()];
        assert_eq!(device.memory_stats().bytes_in_use(), before + 2 * BYTES);
        let error = execute().unwrap_err();
        assert!(matches!(error, ExecuteError::Buffer(BufferError::MemoryLimit { size_bytes: BYTES, .. })), "{error}");
        assert_eq!(Error::from(enqueued(&*executable, x.clone()).wait().unwrap_err()).kind(), ErrorKind::OutOfMemory);

        drop(held);
        let idle = device.memory_stats();
        assert_eq!(numbers(&execute().unwrap()[0].to_host().unwrap())[0], 1.0);
        assert!(idle.idle_bytes() >= 2 * BYTES && idle.peak_bytes_in_use() <= idle.limit_bytes().unwrap());
        assert_eq!(device.memory_stats().system_allocations(), idle.system_allocations());
        device.trim_memory();
        assert_eq!([device.memory_stats().idle_bytes(), device.memory_stats().peak_bytes_in_use()], [0, before]);
    }
}

#[test]
fn concurrent_executions_stay_within_the_limit_together() {
    let client = client(2);
    let (executable, x) = (compiled(&client, increment(PARALLEL_LENGTH)), filled(PARALLEL_LENGTH, 1.0));
    let limit_bytes = 5 * x.as_bytes().len() / 2;
    client.device().set_memory_limit(Some(limit_bytes));
    let request = || match executable.execute(vec![(&x).into()], &ExecuteOptions::default()) {
        Ok(results) => assert_eq!(results[0].as_slice::<f32>().unwrap().last(), Some(&2.0)),
        Err(error) => assert!(matches!(error, ExecuteError::Buffer(BufferError::MemoryLimit { .. }))),
    };
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| (0..10).for_each(|_| request())))));
    let stats = client.device().memory_stats();
    assert!(stats.bytes_in_use() == 0 && (1..=limit_bytes).contains(&stats.peak_bytes_in_use()), "{stats:?}");
}

#[test]
fn executables_that_share_a_workspace_never_use_each_others_addresses() {
    let client = client(1);
    // The product goes through temporary memory, and the two executables need the same amount of it.
    let scaled_square = |factor: f32| {
        let b = Builder::new("scaled_square");
        let x = b.parameter("x", F32, &[48, 48]);
        let weights = b.constant(&Buffer::from_vec(&[48, 48], vec![factor; 48 * 48]).unwrap());
        (factor, compiled(&client, b.build((x.abs() + weights).matmul(x) + 1).unwrap()))
    };
    let (pair, mut kept) = ([1.0, 2.0].map(scaled_square), Vec::new());
    for (value, position) in [0, 0, 1, 0, 1, 1].into_iter().enumerate() {
        let ((factor, executable), value) = (&pair[position], value as f32);
        let x = Buffer::from_vec(&[48, 48], vec![value; 48 * 48]).unwrap();
        let results = executable.execute(vec![(&x).into()], &ExecuteOptions::default()).unwrap();
        assert_eq!(results[0].as_slice::<f32>().unwrap(), [48.0 * (value + factor) * value + 1.0; 48 * 48]);
        // Keeping them gives the next execution other addresses.
        kept.push((x, results));
    }
    assert_eq!(client.device().memory_stats().system_allocations(), 1 + 6);
}

#[test]
fn the_host_is_one_device_and_the_first_of_the_list() {
    let (executable, listed) = (compiled(&Client::cpu(), increment(100_000)), Device::all().unwrap());
    let held = executable.execute(vec![(&filled(100_000, 0.0)).into()], &ExecuteOptions::default()).unwrap();
    assert_eq!((listed[0].platform(), listed[0].name()), (Platform::Cpu, "CPU"));
    assert!(listed[0].memory_stats().bytes_in_use() >= held[0].as_bytes().len());
    assert!(listed[1..].iter().all(|device| device.platform() == Platform::Gpu));
}

#[test]
fn the_limit_of_the_host_outlives_the_handle_that_set_it() {
    // Other tests share the host, so the limit is one that nothing reaches.
    Device::host().set_memory_limit(Some(1 << 60));
    assert_eq!(Client::cpu().device().memory_stats().limit_bytes(), Some(1 << 60));
}

#[test]
fn a_minimal_client_loads_saved_executables_that_need_no_lapack() {
    let (folder, client) = (tempfile::tempdir().unwrap(), Client::minimal(Device::host()));
    let path = folder.path().join("model.helio");
    let save_and_load = |module| {
        helio::compile(module, &CompileOptions::default())?.save(&path)?;
        // SAFETY: the file was just written, and is only ever replaced by renaming.
        client.load(unsafe { Compiled::from_file(&path) }?)
    };
    let executable = save_and_load(increment(1)).unwrap();
    let lapack = r#"ENTRY e { a = f32[2,2] parameter(0)
        ROOT r = (f32[2,2], s32[]) custom-call(a), custom_call_target="lapack_spotrf_ffi" }"#;
    assert_eq!(save_and_load(parse(lapack)).unwrap_err().kind(), ErrorKind::CustomCall);
    assert_eq!(first_element(enqueued(&*executable, filled(1, 1.0))), 2.0);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);

    let error = helio::compile(increment(1), &CompileOptions::default()).unwrap().save(path.join("below")).unwrap_err();
    let cause: &io::Error = error.source().unwrap().downcast_ref().unwrap();
    assert_eq!((error.kind(), cause.kind()), (ErrorKind::Io, io::ErrorKind::NotADirectory));
}

#[test]
fn predicates_pass_as_bool_to_and_from_handlers() {
    let mut client = Client::cpu();
    client.custom_calls_mut().register("reversed", Platform::Cpu, |call| {
        call.result_from_operand::<bool>(0, 0)?.reverse();
        Ok(())
    });
    let b = Builder::new("masks");
    let mask = b.parameter("mask", Pred, &[3]) & b.iota(S32, &[3], 0).gt(0);
    let module = b.build(b.custom_call(&CustomCall::new("reversed"), &[mask], &[mask.shape().unwrap()])).unwrap();
    let argument = Buffer::from_slice(&[3], &[true, false, true]).unwrap();
    let results = compiled(&client, module).execute(vec![argument.into()], &ExecuteOptions::default()).unwrap();
    assert_eq!(results[0].as_slice::<bool>().unwrap(), [true, false, false]);
}
