//! Real MPI jobs on this machine, over shared memory and loopback.

mod late_peer;

use std::fs;
use std::process::Command;

use crate::Folder;

const MPIRUN: &str = "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca pml ob1 \
    --mca btl self,vader --mca oob_tcp_if_include lo --mca orte_allowed_exit_without_sync 1";

/// The sums round, and the first is large enough to be reduced in pieces. On two ranks, some groups have their members
/// out of order, and some have more in one rank than in the other.
const STEP: &str = "HloModule step, replica_count=4
    sum { a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }
    ENTRY main {
      x = f32[9001] parameter(0)
      y = f32[4,3] parameter(1)
      total = f32[9001] all-reduce(x), to_apply=sum
      shuffled = f32[9001] all-reduce(total), replica_groups={{2,0,3,1}}, to_apply=sum
      uneven = f32[9001] all-reduce(x), replica_groups={{3,0,1},{2}}, to_apply=sum
      swapped = f32[4,3] all-to-all(y), replica_groups={{1,3,2,0}}, dimensions={0}
      gathered = f32[36004] all-gather(x), replica_groups={{3,1,0,2}}, dimensions={0}
      spread = f32[9001] collective-broadcast(x), replica_groups={{3,0,2,1}}
      piece = f32[2,3] reduce-scatter(y), replica_groups={{3,0},{1,2}}, dimensions={0}, to_apply=sum
      next = f32[2,3] collective-permute(piece), source_target_pairs={{0,1},{1,2},{2,3}}
      passed = f32[9001] collective-permute(x), source_target_pairs={{0,3},{3,1},{1,0}}
      all = tuple(total, shuffled, uneven, swapped, gathered, spread, next, passed)
    }";

/// Replica 1 never leaves the loop, so it never reaches the all-reduce.
const STALLS: &str = "HloModule stalls, replica_count=2
    sum { a = u32[] parameter(0)  b = u32[] parameter(1)  c = u32[] add(a, b) }
    is_odd { x = u32[] parameter(0)  one = u32[] constant(1)  bit = and(x, one)  odd = compare(bit, one), direction=EQ }
    square { x = u32[] parameter(0)  y = multiply(x, x) }
    ENTRY main {
      id = u32[] replica-id()
      even = u32[] while(id), condition=is_odd, body=square
      gradients = u32[] all-reduce(even), to_apply=sum
    }";

fn folder() -> Folder {
    Folder::with(&[("step.hlo", STEP.as_bytes()), ("stalls.hlo", STALLS.as_bytes())])
}

/// Runs one line of shell as each rank, and returns its status and its standard error. `mpirun` sees only successes,
/// so it stops nobody, and each rank has to end by itself, as under `srun`.
fn launch(folder: &Folder, ranks: &[&str]) -> Vec<(i32, String)> {
    let mut mpirun = Command::new("mpirun");
    mpirun.current_dir(&folder.0).env("HELIO", env!("CARGO_BIN_EXE_helio")).args(MPIRUN.split(' '));
    for (rank, line) in ranks.iter().enumerate() {
        let script = format!("({line}) 2>{rank}.log; echo $? >{rank}.status");
        mpirun.args((rank > 0).then_some(":")).args(["-n", "1", "sh", "-c", &script]);
    }
    let output = mpirun.output().expect("the feature `mpi` needs mpirun");
    assert!(output.status.success(), "{output:?}");
    let text = |name: String| String::from_utf8(folder.read(&name)).unwrap();
    (0..ranks.len())
        .map(|rank| (text(format!("{rank}.status")).trim().parse().unwrap(), text(format!("{rank}.log"))))
        .collect()
}

#[track_caller]
fn assert_failed((status, message): &(i32, String), expected: &str) {
    assert!(*status == 1 && message.contains(expected), "{status}: {message}");
}

/// Runs a line as each of `count` ranks, and returns the file `out.npz` that they write.
fn outputs(folder: &Folder, line: &str, count: usize) -> Vec<u8> {
    let ranks = launch(folder, &vec![line; count]);
    assert!(ranks.iter().all(|rank| rank.0 == 0), "{ranks:?}");
    let results = folder.read("out.npz");
    fs::remove_file(folder.0.path().join("out.npz")).unwrap();
    results
}

#[test]
fn threads_and_ranks_give_the_same_bits() {
    let folder = folder();
    let results =
        [1, 2, 4].map(|count| outputs(&folder, "$HELIO run step.hlo --num_repeats=2 --outputs=out.npz", count));
    assert!(results[0].len() > 4 * 4 * 9001 && results[0] == results[1] && results[0] == results[2]);
}

/// A tag for each pair of these devices would pass 32,767, which is all that MPI has to offer.
#[test]
fn a_rank_may_hold_hundreds_of_devices() {
    let pairs = (0..384).map(|device| format!("{{{device},{}}}", 383 - device)).collect::<Vec<_>>().join(",");
    let text = format!(
        "HloModule many, replica_count=384
        ENTRY main {{ x = f32[384] parameter(0)  y = f32[384] collective-permute(x), source_target_pairs={{{pairs}}}
            z = f32[384] all-to-all(y), dimensions={{0}} }}"
    );
    let folder = Folder::with(&[("many.hlo", text.as_bytes())]);
    let [threads, ranks] = [1, 2].map(|count| outputs(&folder, "$HELIO run many.hlo --outputs=out.npz", count));
    assert!(threads.len() > 4 * 384 * 384 && threads == ranks);
}

#[test]
fn a_launcher_that_sets_only_the_rank_is_noticed() {
    let (folder, run) = (folder(), "env -u OMPI_COMM_WORLD_SIZE -u OMPI_COMM_WORLD_RANK $HELIO run step.hlo");
    let ranks =
        launch(&folder, &[&format!("{run} --num_nodes=2 --task_id=0"), &format!("{run} --num_nodes=2 --task_id=1")]);
    assert!(ranks.iter().all(|rank| rank.0 == 0), "{ranks:?}");
}

#[test]
fn a_missing_library_is_named() {
    for rank in launch(&folder(), &["HELIO_MPI_LIBRARY=./absent.so $HELIO run step.hlo"; 2]) {
        assert_failed(&rank, "2 processes were launched: no MPI library can be loaded (./absent.so: ");
    }
}

#[test]
fn ranks_in_different_collectives_do_not_mix_their_data() {
    let swap = "collective-permute(x), source_target_pairs={{0,1},{1,0}}, channel_id";
    for [first, second] in [
        ["all-reduce(x), to_apply=sum", "all-reduce(x), to_apply=max"],
        ["all-reduce(x), to_apply=sum", "all-to-all(x), dimensions={0}"],
        [&format!("{swap}=1"), &format!("{swap}=2")],
    ] {
        let text = format!(
            "HloModule m, num_partitions=2
            sum {{ a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }}
            max {{ a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] maximum(a, b) }}
            first {{ x = f32[2000] parameter(0)  y = {first} }}
            second {{ x = f32[2000] parameter(0)  z = {second} }}
            ENTRY main {{ x = f32[2000] parameter(0)  branch = s32[] convert(u32[] partition-id())
                r = f32[2000] conditional(branch, x, x), branch_computations={{first, second}} }}"
        );
        let in_replicas = text.replace("num_partitions", "replica_count").replace("partition-id", "replica-id");
        let text = if first.contains("channel_id") { text } else { in_replicas };
        for rank in launch(&Folder::with(&[("m.hlo", text.as_bytes())]), &["$HELIO run m.hlo"; 2]) {
            assert_failed(&rank, "is in a different collective");
        }
    }
}

/// A stopped process looks to the others like one behind a cut link. It leaves a message unfinished at each of them.
#[test]
fn a_lost_rank_is_named_with_the_timeout() {
    let text = "HloModule m, replica_count=3
        sum { a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }
        ENTRY main { x = f32[300000] parameter(0)  gradients = f32[300000] all-reduce(x), to_apply=sum }";
    let run = "$HELIO run m.hlo --num_repeats=100000000 --collective_timeout_sec=6";
    let lost = format!(
        "{run} & until grep -q Running 0.out; do sleep 0.1; done; sleep 1; kill -STOP $!; \
         until [ -e 0.status -a -e 1.status ]; do sleep 0.1; done; kill -KILL $!"
    );
    let ranks = launch(&Folder::with(&[("m.hlo", text.as_bytes())]), &[&format!("{run} >0.out"), run, &lost]);
    ranks[..2].iter().for_each(|rank| assert_failed(rank, "rank 2"));
    ranks[..2].iter().for_each(|rank| assert_failed(rank, " within 6s"));
}

#[test]
fn each_rank_takes_its_part_of_each_form_of_whole_array() {
    let (header, x) = (br#"{"x":{"dtype":"I16","shape":[2,2],"data_offsets":[0,8]}}"#, crate::ELEMENTS);
    let plain = crate::npy("<i2", "False", "2, 2", &x);
    let folder = Folder::with(&[
        ("s.hlo", crate::SHARDED.as_bytes()),
        ("plain.npy", &plain),
        ("short.npy", &plain[..plain.len() - 1]),
        ("deflated.npz", &crate::npz("x.npy", &crate::npy(">i2", "True", "2, 2", &[0, 1, 0, 3, 0, 2, 0, 4]))),
        ("x.safetensors", &[&(header.len() as u64).to_le_bytes()[..], header, &x].concat()),
    ]);
    folder.helio("run m.hlo --inputs=plain.npy --outputs=negated.npz", 0, "");
    folder.helio("run m.hlo --inputs=negated.npz --outputs=stored.npz", 0, "");
    for file in ["plain.npy", "deflated.npz", "stored.npz", "x.safetensors"] {
        let ranks = launch(&folder, &[&*format!("$HELIO run s.hlo --inputs={file} --outputs={file}.out.npz"); 2]);
        assert_eq!(folder.read(&format!("{file}.out.npz")), folder.read("negated.npz"), "{ranks:?}");
    }
    launch(&folder, &["$HELIO run s.hlo --inputs=short.npy"; 2])
        .iter()
        .for_each(|rank| assert_failed(rank, "cut short"));
}

#[test]
fn every_rank_says_which_ranks_hold_another_executable() {
    let folder = folder();
    fs::write(folder.0.path().join("other.hlo"), STEP.replace("add(", "maximum(")).unwrap();
    let (usual, other) = ("$HELIO run step.hlo", "$HELIO run other.hlo");
    for rank in launch(&folder, &[usual, usual, other, usual]) {
        assert_failed(&rank, "the ranks differ in their executable fingerprint: ranks 0, 1, 3 have ");
        assert_failed(&rank, "; rank 2 has ");
    }
}

#[test]
fn a_rank_that_fails_stops_the_others_with_its_reason() {
    let ranks = launch(&folder(), &["$HELIO run step.hlo", "$HELIO run step.hlo --inputs=missing.npz"]);
    assert_failed(&ranks[0], "was given up because rank 1 failed: ");
    ranks.iter().for_each(|rank| assert_failed(rank, "missing.npz"));
}

#[test]
fn a_stalled_rank_is_named_with_the_collective() {
    for rank in launch(&folder(), &["$HELIO run stalls.hlo --collective_timeout_sec=5"; 2]) {
        assert_failed(&rank, "gradients: no answer from device 1 (rank 1) within 5s");
    }
}

#[test]
fn a_killed_rank_is_named_with_the_collective() {
    let run = "$HELIO run stalls.hlo --collective_timeout_sec=5";
    // The kernel kills it after two seconds of processor time, nearly all of which the loop takes.
    let ranks = launch(&folder(), &[run, &format!("ulimit -t 2; {run}")]);
    assert_failed(&ranks[0], "gradients: no answer from device 1 (rank 1) within 5s");
    assert_eq!(ranks[1].0, 128 + 9, "{ranks:?}");
}

#[test]
fn a_rank_that_never_starts_is_not_waited_for_for_ever() {
    let ranks = launch(
        &folder(),
        &[
            "$HELIO run stalls.hlo --collective_timeout_sec=1; s=$?; touch ended; exit $s",
            "until [ -e ended ]; do sleep 0.1; done",
        ],
    );
    assert_failed(&ranks[0], "MPI_Init: not all ranks arrived within 1s");
}

#[test]
fn task_id_and_num_nodes_are_checked_against_the_job() {
    let run = |task: usize| format!("$HELIO run step.hlo --compile_only --num_nodes=2 --task_id={task}");
    assert!(launch(&folder(), &[&run(0), &run(1)]).iter().all(|rank| rank.0 == 0));
    for rank in launch(&folder(), &[&run(0), &run(0)]) {
        assert_failed(&rank, "--task_id=0 was given, but this process is rank 1 of 2");
    }
}

#[test]
fn ranks_that_want_different_numbers_of_passes_share_one_run_folder() {
    let (folder, run) = (folder(), "$HELIO run step.hlo --device_type=gpu_sim --collective_timeout_sec=60");
    fs::write(folder.0.path().join("step.hlo"), STEP.replace("9001", "16").replace("36004", "64")).unwrap();
    let profiles =
        |passes: usize| format!("{run} --profile_dir=logs --profile_max_passes={passes} --trace_dump_to=t.json");
    let ranks = launch(&folder, &[&profiles(1), &profiles(2), run, run]);
    assert!(ranks.iter().all(|rank| rank.0 == 0), "{ranks:?}");
    let counts = |name: &str| String::from_utf8(folder.read(name)).unwrap().contains("memory_transactions");
    assert_eq!(["t.json", "t.task_1.json"].map(counts), [false, true]);

    let list = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>();
    let [run_folder] = &list(folder.0.path().join("logs/plugins/profile"))[..] else { panic!("not one run") };
    let files = list(run_folder.clone());
    for end in ["_0.xplane.pb", "_1.xplane.pb", "_0.trace.json", "_1.trace.json"] {
        assert!(files.len() == 4 && files.iter().any(|file| file.to_str().unwrap().ends_with(end)), "{files:?}");
    }
}
