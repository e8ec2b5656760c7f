//! The profiler, driven by a made-up runtime.

use std::time::{Duration, Instant};

use executable::*;
use hlo_ir::{InstrId, Module};
use prost::Message;

use crate::output::wire::{self, stat};
use crate::plan::CounterSchedule;
use crate::timeline::MAX_SPANS;
use crate::{Counter, MultiPassProfiler, Profile, ProfileError, ProfileOptions, XProfProfiler, cost};

const MODULE: &str = r#"
    product { a = f32[8,4] parameter(0)  b = f32[4,2] parameter(1)
      ROOT c = f32[8,2] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0} }
    bias { d = f32[8,2] parameter(0)  e = f32[100,2] parameter(1)  f = f32[8,2] slice(e), slice={[0:8], [0:2]}
      g = f32[8,2] add(d, f)  ROOT h = f32[8,2] tanh(g) }
    update { i = f32[100,2] parameter(0)  j = f32[8,2] parameter(1)  k = s32[] constant(0)
      ROOT l = f32[100,2] dynamic-update-slice(i, j, k, k) }
    ENTRY main { x = f32[8,4] parameter(0)  w = f32[4,2] parameter(1)  table = f32[100,2] parameter(2)
      dot = f32[8,2] fusion(x, w), kind=kCustom, calls=product, metadata={op_name="jit(f)/\"dot\"\n"}
      act = f32[8,2] fusion(dot, table), kind=kLoop, calls=bias
      ROOT put = f32[100,2] fusion(table, act), kind=kLoop, calls=update }"#;

fn places<const N: usize>(module: &Module, positions: [usize; N]) -> Vec<InstructionRef> {
    positions.map(|position| (module.entry_id(), InstrId::new(position))).into()
}

/// `dot` takes two thunks, `act` one, and the fourth has no instruction.
fn program() -> TracedProgram {
    let module = hlo_ir::parse_text(MODULE).unwrap();
    let origin = |position, is_partial| ThunkOrigin { instructions: places(&module, [position]).into(), is_partial };
    let origins = vec![origin(3, true), origin(3, false), origin(4, false), ThunkOrigin::default()];
    let summary = |name: &str| ThunkSummary { name: name.into(), copied_bytes: None, launch: None };
    let thunks = ["dot", "dot", "act", "copy"].map(summary).into();
    let debug_info = DebugInfo { module, thunks: origins, buffers: Vec::new() };
    TracedProgram { debug_info, has_exact_origins: true, thunks, temp_bytes: 0, id: 7 }
}

fn gpu(name: &str) -> TracedDevice {
    TracedDevice::Gpu { name: name.into(), ranges: None, compute_capability: 80, multiprocessor_count: 1, clock_khz: 1 }
}

fn gpu_profiler(groups: &[&[Counter]]) -> XProfProfiler {
    let plan = CounterSchedule { groups: groups.iter().map(|group| group.to_vec()).collect(), notice: None };
    XProfProfiler::with_plan(program(), gpu("a GPU"), 2..4, plan)
}

/// Runs each thunk `runs(pass)` times on both devices. Thunk `n` takes `n + 1` microseconds, and the copy has no counts.
fn profile(mut profiler: XProfProfiler, runs: impl Fn(usize) -> usize) -> Result<Profile, ProfileError> {
    let mut pass = 0;
    while profiler.needs_more_passes() {
        pass += 1;
        profiler.start_pass()?;
        for local_index in 0..2 {
            let options = profiler.trace(local_index, ExecuteOptions::default())?;
            let tracer = options.tracer().unwrap();
            let mut now = Instant::now();
            for thunk in (0..runs(pass)).flat_map(|_| 0..4) {
                let (n, duration) = (thunk as u64 + 1, Duration::from_micros(thunk as u64 + 1));
                let counts = DeviceCounts { instructions: 100 * n, memory_transactions: 10 * n, divergent_branches: 0 };
                match tracer.wants_device_counts() {
                    true => tracer.counted_on_device(thunk, (thunk < 3).then_some(counts)),
                    false => tracer.ran_on_device(thunk, now, duration),
                }
                now += duration;
            }
        }
        profiler.stop_pass()?;
    }
    profiler.collect()
}

#[test]
fn calls_out_of_order_are_errors_and_change_nothing() {
    #[track_caller]
    fn refused<T: std::fmt::Debug>(result: Result<T, ProfileError>, message: &str) {
        assert_eq!(result.unwrap_err().to_string(), message);
    }
    let mut profiler = gpu_profiler(&[]);
    refused(profiler.stop_pass(), "`stop_pass` was called outside a pass");
    refused(profiler.push_range("a"), "`push_range` was called outside a pass");
    refused(profiler.trace(0, ExecuteOptions::default()), "`trace` was called outside a pass");
    refused(profiler.collect(), "`collect` was called although more passes are needed");
    profiler.start_pass().unwrap();
    refused(profiler.start_pass(), "`start_pass` was called during a pass");
    refused(profiler.collect(), "`collect` was called during a pass");
    refused(profiler.pop_range(), "`pop_range` was called outside a range");
    profiler.push_range("a").unwrap();
    refused(profiler.stop_pass(), "`stop_pass` was called inside a range");
    profiler.pop_range().unwrap();
    profiler.stop_pass().unwrap();
    refused(profiler.start_pass(), "`start_pass` was called although no more passes are needed");
    assert_eq!(profiler.collect().unwrap().pass_count(), 1);
    refused(profiler.collect(), "`collect` was called after `collect`");
}

#[test]
fn passes_are_merged_by_op_over_thunks_runs_and_devices() {
    let groups: [&[_]; 2] = [&[Counter::Instructions], &[Counter::Divergence, Counter::MemoryTransactions]];
    let profile = profile(gpu_profiler(&groups), |_| 5).unwrap();
    assert_eq!(profile.pass_count(), 3);
    let ops: Vec<_> = profile.ops().iter().map(|op| (op.name(), op.executions(), op.time().as_micros())).collect();
    assert_eq!(ops, [("copy", 10, 40), ("dot", 10, 30), ("act", 10, 30)]);
    let [copy, dot, _] = profile.ops() else { panic!() };
    assert_eq!(
        Counter::OF_SIMULATOR.iter().map(|&of| dot.count(of)).collect::<Vec<_>>(),
        [Some(3000), Some(300), Some(0)]
    );
    assert_eq!((dot.flops(), dot.count(Counter::Cycles)), (Some(1280.0), None));
    assert_eq!((copy.count(Counter::Instructions), copy.bytes()), (None, None));
    assert_eq!(
        profile.to_string(),
        "profile on a GPU, 3 passes, summed over 2 devices\n\
         op     runs     ms   share  GFLOP/s  GB/s  instructions  divergence  memory_transactions  source\n\
         copy     10  0.040   40.0%        -     -             -           -                    -\n\
         dot      10  0.030   30.0%      0.0   0.1          3000           0                  300  jit(f)/\"dot\"?\n\
         act      10  0.030   30.0%      0.0   0.1          3000           0                  300\n\
         total    30  0.100  100.0%        -     -             -           -                    -\n\
         some ops have no counts: the device counts only in generated kernels\n"
    );
}

#[test]
fn a_pass_that_runs_other_thunks_is_not_merged() {
    let error = profile(gpu_profiler(&[&[Counter::Instructions]]), |pass| pass).unwrap_err().to_string();
    assert_eq!(error, "pass 2 of the profile did not repeat the execution: dot ran 2 times, and in the first 1");
}

#[test]
fn a_long_loop_keeps_its_totals_in_bounded_files() {
    let profile = profile(gpu_profiler(&[&[Counter::Instructions]]), |_| 2 * MAX_SPANS / 4).unwrap();
    let mut file = Vec::new();
    profile.write_xspace("host", &mut file).unwrap();
    let space = wire::Space::decode(&*file).unwrap();
    let names: Vec<_> = space.planes.iter().map(|plane| &plane.name).collect();
    assert_eq!(names, ["/host:CPU", "/device:GPU:2", "/device:GPU:3", "/host:metadata", "Task Environment"]);
    let plane = &space.planes[1];
    assert_eq!(plane.lines.iter().map(|line| line.events.len()).collect::<Vec<_>>(), [MAX_SPANS, 4]);
    let events = || plane.lines.iter().flat_map(|line| &line.events);
    let runs = MAX_SPANS as u64 / 2;
    assert_eq!(events().map(|event| event.duration_ps).sum::<u64>(), runs * 10_000_000);
    let instructions = events().flat_map(|event| &event.stats).map(|stat| match stat.value {
        Some(stat::Value::Number(count)) if plane.stat_kinds[&stat.kind].name == "instructions" => count,
        _ => 0,
    });
    assert_eq!(instructions.sum::<u64>(), runs * 600);
    let (first, last) = (&plane.lines[0].events[0], &plane.lines[1].events[3]);
    assert_eq!(last.start_ps() + last.duration_ps - first.start_ps(), runs * 10_000_000);
}

#[test]
fn names_stay_text_in_the_trace() {
    let mut file = Vec::new();
    profile(gpu_profiler(&[]), |_| 1).unwrap().write_trace(&mut file).unwrap();
    let trace: serde_json::Value = serde_json::from_slice(&file).unwrap();
    let spans: Vec<_> = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X").collect();
    assert_eq!(spans.len(), 8);
    assert_eq!((&spans[1]["dur"], &spans[1]["args"]["tf_op"]), (&2.0.into(), &"jit(f)/\"dot\"\n:".into()));
}

#[test]
fn costs_leave_out_what_is_not_touched() {
    let module = hlo_ir::parse_text(MODULE).unwrap();
    let cost = |members: &[_]| {
        let cost = cost::of_op(&module, members);
        (cost.flops.unwrap(), cost.bytes.unwrap())
    };
    assert_eq!(cost(&places(&module, [3])), (128.0, 128.0 + 32.0 + 64.0));
    assert_eq!(cost(&places(&module, [4])), (32.0, 3.0 * 64.0));
    assert_eq!(cost(&places(&module, [5])), (0.0, 2.0 * 64.0));
    assert_eq!(cost(&places(&module, [3, 4])), (160.0, 128.0 + 32.0 + 2.0 * 64.0));
}

/// Whether perf events are allowed depends on the machine, so both answers are checked.
#[test]
fn a_helpers_page_faults_count_for_the_op() {
    const PAGES: usize = 64;
    let options = ProfileOptions::default().with_counters([Counter::PageFaults, Counter::CpuTime]);
    let mut profiler = match XProfProfiler::new(program(), TracedDevice::Cpu, 0..1, &options) {
        Ok(profiler) => profiler,
        Err(error) => return assert!(error.to_string().contains("perf events"), "{error}"),
    };
    while profiler.needs_more_passes() {
        profiler.start_pass().unwrap();
        let options = profiler.trace(0, ExecuteOptions::default()).unwrap();
        let tracer = options.tracer().unwrap();
        tracer.begin(ThreadRole::Driver);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                tracer.begin(ThreadRole::Worker);
                // Fresh memory, in steps of a huge page.
                let mut memory = vec![0u8; PAGES << 21];
                memory.iter_mut().step_by(1 << 21).for_each(|byte| *std::hint::black_box(byte) = 1);
                tracer.end(2);
            });
        });
        tracer.end(2);
        profiler.stop_pass().unwrap();
    }
    let profile = profiler.collect().unwrap();
    let [op] = profile.ops() else { panic!("{profile}") };
    assert_eq!((op.name(), op.executions(), profile.pass_count()), ("act", 1, 2));
    assert!(op.count(Counter::PageFaults) >= Some(PAGES as u64) && op.count(Counter::CpuTime) > Some(0), "{profile}");
}
