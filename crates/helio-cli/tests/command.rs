#[cfg(all(feature = "mpi", feature = "compiler"))]
mod launched;

use std::fs;
use std::io::{Cursor, Read, Write};
use std::process::{Command, Stdio};

use helio::{Buffer, Module};
use serde_json::Value;
use tempfile::TempDir;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

const NEGATE: &str = "HloModule m, input_output_alias={ {}: (0, {}) }\ne { x = s16[2,2] parameter(0)  y = negate(x) }";
const NEGATED: &str = "result 0: s16[2,2] {-1, -2, -3, -4}";
const ELEMENTS: [u8; 8] = [1, 0, 2, 0, 3, 0, 4, 0];

struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, &[u8])]) -> Self {
        let folder = TempDir::new().unwrap();
        for (name, bytes) in [("m.hlo", NEGATE.as_bytes())].iter().chain(files) {
            fs::write(folder.path().join(name), bytes).unwrap();
        }
        Self(folder)
    }

    /// Checks the exit status, and that the output has the expected text. Returns the output.
    #[track_caller]
    fn helio(&self, arguments: &str, status: i32, expected: &str) -> String {
        let arguments = arguments.replacen("run", "run --device_type=interpreter", 1);
        let output =
            Command::new(env!("CARGO_BIN_EXE_helio")).current_dir(&self.0).args(arguments.split(' ')).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.code() == Some(status) && text.contains(expected), "{}: {text}", output.status);
        text
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }
}

fn npy(descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': ({shape}), }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn npz(name: &str, array: &[u8]) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    archive
        .start_file(name, SimpleFileOptions::default().compression_method(zip::CompressionMethod::Deflated))
        .unwrap();
    archive.write_all(array).unwrap();
    archive.finish().unwrap().into_inner()
}

const SHARDED: &str =
    "HloModule m, num_partitions=2 e { x = s16[2,2] parameter(0), sharding={devices=[1,2]<=[2]}  y = negate(x) }";

#[test]
fn a_sharded_module_takes_and_returns_whole_arrays() {
    let symbolic = r#"module attributes {mhlo.num_partitions = 2 : i32} {
        sdy.mesh @mesh = <["a"=2]>
        func.func @main(%x: tensor<?x2xi16> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}) -> tensor<?x2xi16> {
          %0 = stablehlo.negate %x : tensor<?x2xi16>
          return %0 : tensor<?x2xi16>
        }}"#;
    let x = npy("<i2", "False", "2, 2", &ELEMENTS);
    let folder = Folder::with(&[("s.hlo", SHARDED.as_bytes()), ("s.mlir", symbolic.as_bytes()), ("x.npy", &x)]);
    folder.helio("run s.hlo --inputs=x.npy --use_spmd_partitioning", 0, NEGATED);
    folder.helio("run s.mlir --inputs=x.npy", 0, NEGATED);
}

#[test]
fn reads_each_form_of_arguments() {
    let header = br#"{"arr_0":{"dtype":"I16","shape":[2,2],"data_offsets":[0,8]}}"#;
    for file in [
        npy("<i2", "False", "2, 2", &ELEMENTS),
        npz("arr_0.npy", &npy(">i2", "True", "2, 2", &[0, 1, 0, 3, 0, 2, 0, 4])),
        npz("x.npy", &npy("<i2", "False", "2, 2", &ELEMENTS)),
        [&(header.len() as u64).to_le_bytes()[..], header, &ELEMENTS].concat(),
    ] {
        Folder::with(&[("x", &file)]).helio("run m.hlo --inputs x --num-repeats=2", 0, NEGATED);
    }
}

#[test]
fn narrow_arguments_are_normalized() {
    let module = b"e { p = pred[] parameter(0)  n = s4[] parameter(1)  f = f8e5m2[] parameter(2)
        r = tuple(u8[] convert(p), u8[] bitcast(n), f) }";
    let (p, n, f) = (npy("|b1", "False", "", &[7]), npy("|V1", "False", "", &[0xff]), npy("<f1", "False", "", &[0x3c]));
    Folder::with(&[("n.hlo", module), ("p", &p), ("n", &n), ("f", &f)]).helio(
        "run n.hlo --inputs=p --inputs=n --inputs=f",
        0,
        "result 0: u8[] {1}\n  result 1: u8[] {15}\n  result 2: f8e5m2[] {1.0}",
    );
}

#[test]
fn wrong_arguments_name_the_parameter_and_leave_no_file() {
    let right = npy("<i2", "False", "2, 2", &ELEMENTS);
    let empty = ZipWriter::new(Cursor::new(Vec::new())).finish().unwrap().into_inner();
    for (file, expected) in [
        (npy("<u2", "False", "2, 2", &ELEMENTS), "parameter 0 (x) is s16[2,2], but its array is u16[2,2]"),
        (npy("<i2", "False", "4,", &ELEMENTS), "parameter 0 (x) is s16[2,2], but its array is s16[4]"),
        (npy("<i2", "False", "2, 2", &ELEMENTS[1..]), "cut short"),
        (npz("z.npy", &right), "missing: parameter 0 (x), s16[2,2]\n  left over: z"),
        (empty, "missing: parameter 0 (x), s16[2,2]"),
    ] {
        let folder = Folder::with(&[("x", &file)]);
        folder.helio("run m.hlo --inputs=x --outputs=out.npz --report=report.json", 1, expected);
        assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 2);
    }
    Folder::with(&[("x", &right)]).helio("run m.hlo --inputs=x --inputs=x", 1, "left over: arr_1");
}

#[test]
fn writes_results_and_a_report() {
    let folder = Folder::with(&[("x", &npy("<i2", "False", "2, 2", &ELEMENTS))]);
    assert_eq!(folder.helio("run m.hlo --inputs=x --outputs=out.npz --report=r.json --num_repeats=2", 0, ""), "");
    let mut array = Vec::new();
    ZipArchive::new(Cursor::new(folder.read("out.npz")))
        .unwrap()
        .by_name("arr_0.npy")
        .unwrap()
        .read_to_end(&mut array)
        .unwrap();
    assert_eq!(array[array.len() - 8..], [255, 255, 254, 255, 253, 255, 252, 255]);
    folder.helio("run m.hlo --inputs=out.npz", 0, "{1, 2, 3, 4}");

    let (report, description) = (folder.json("r.json"), folder.helio("inspect m.hlo --json", 0, ""));
    assert_eq!(report["hlo_fingerprint"], serde_json::from_str::<Value>(&description).unwrap()["hlo_fingerprint"]);
    let results = [Buffer::from_slice::<i16>(&[2, 2], &[-1, -2, -3, -4]).unwrap()];
    assert_eq!(report["results_fingerprint"], helio::results_fingerprint(&results).to_string());
    assert_eq!(report["run_ms"].as_array().unwrap().len(), 2);
    folder.helio("run m.hlo --compile_only --report=r.json", 0, "");
    assert_eq!(folder.json("r.json")["run_ms"], serde_json::json!([]));
}

#[test]
fn runs_each_form_of_proto() {
    let (module, arguments) =
        (Module::from_text(NEGATE).unwrap(), [Buffer::from_slice::<i16>(&[2, 2], &[1, 2, 3, 4]).unwrap()]);
    let folder = Folder::with(&[
        ("a", &module.to_module_proto()),
        ("b", &module.to_hlo_proto()),
        ("c", &module.to_snapshot_proto(&arguments).unwrap()),
    ]);
    let output = folder.helio("run a b c --hlo_argument_mode=use_zeros_as_input", 0, NEGATED);
    assert_eq!(output.matches("{0, 0, 0, 0}").count(), 2);
    assert_eq!(output.matches(&module.fingerprint().to_string()).count(), 3);
}

#[test]
fn elided_constants_are_made_up_only_when_that_cannot_mislead() {
    let module = b"e { x = s16[2,2] parameter(0)  c = f32[20] constant({...}) }";
    let folder = Folder::with(&[("e.hlo", module), ("x", &npy("<i2", "False", "2, 2", &ELEMENTS))]);
    folder.helio("run e.hlo", 0, "warning");
    folder.helio("run e.hlo --inputs=x", 1, "--fill_elided_constants");
    folder.helio("run e.hlo --fill_elided_constants=false", 1, "left out");
    folder.helio("run --fill-elided-constants e.hlo --inputs=x", 0, "result 0: f32[20]");
}

#[test]
fn exit_status_tells_bad_input_from_bad_usage() {
    let folder = Folder::with(&[("bad.hlo", b"e {\n x = f32[] frob() }"), ("f.mlirbc", b"ML\xefR\x01")]);
    folder.helio("inspect bad.hlo", 1, "bad.hlo:2:12: unknown op `frob`");
    folder.helio("inspect f.mlirbc", 1, "f.mlirbc: byte 5: a string does not end");
    folder.helio("inspect missing.hlo", 1, "cannot read missing.hlo");
    folder.helio("run m.hlo --outputs=missing/out.npz", 1, "cannot write missing/out.npz");
    folder.helio("run m.hlo --xla_cpu_opt_preset=FAST_COMPILE --compile_only=false --threads 3", 0, "result 0");
    for usage in ["run", "run m.hlo --num_repeats=0", "run m.hlo --compile_only=maybe", "run m.hlo m.hlo --report=r"] {
        folder.helio(usage, 2, "error");
    }
}

#[test]
fn each_mode_makes_its_arguments_for_each_device() {
    let module = b"e { p = pred[] parameter(0)  c = c64[] parameter(1)  r = tuple(p, c) }";
    let folder = Folder::with(&[("d.hlo", module)]);
    let run = |flags: &str, expected| folder.helio(&format!("run d.hlo --num_replicas=2 {flags}"), 0, expected);
    let by_id = "result 0: pred[2] {true, false}  (p)\n  result 1: c64[2] {(0.0, 0.0), (1.0, 0.0)}";
    run("--hlo_argument_mode=use_device_id_as_input --num_partitions=-1", by_id);
    run("--hlo_argument_mode=uninitialized --output_mode=return_device_0_outputs", "result 1: c64[] {(0.0, 0.0)}");
    assert!(!run("--output_mode=not_return_outputs", "run: ").contains("result"));
    let of_each_device = |flags: &str| {
        run(&format!("--dump_output_literal_to=a.txt {flags}"), "");
        [0, 1].map(|device| folder.read(&format!("a.task_0.device_{device}.literal_1.txt")))
    };
    let (own, reseeded) = (of_each_device("--random_seed=1"), of_each_device("--random_seed=2"));
    let shared = of_each_device("--random_seed=1 --hlo_argument_mode=use_shared_random_inputs");
    let normal = of_each_device("--hlo_argument_mode=use_random_normal_inputs");
    assert!(own[0] != own[1] && own[0] != reseeded[0] && normal[0] != normal[1]);
    assert!(shared[0] == own[0] && shared[1] == own[0]);
}

#[test]
fn several_devices_have_a_leading_axis() {
    let stacked = npy("<i2", "False", "2, 2, 2", &[ELEMENTS, [5, 0, 6, 0, 7, 0, 8, 0]].concat());
    let folder = Folder::with(&[("x", &stacked), ("one", &npy("<i2", "False", "2, 2", &ELEMENTS))]);
    let log = folder.helio("run m.hlo --num_partitions=2 --inputs=x --outputs=out.npz --log_output", 0, "");
    assert!(log.contains("device 1, argument 0: s16[2,2] {\n  { 5, 6 },\n  { 7, 8 }\n}"), "{log}");
    assert!(log.contains("device 0, result 0: s16[2,2] {\n  { -1, -2 },"), "{log}");
    folder.helio("run m.hlo --num_replicas=2 --inputs=out.npz", 0, "s16[2,2,2] {1, 2, 3, 4, 5, 6, ...}");
    folder.helio("run m.hlo --num_replicas=2 --inputs=one", 1, "leading axis for the 2 devices");
}

#[test]
fn an_unoptimized_snapshot_gives_each_device_its_arguments() {
    let with_length = |bytes: &[u8]| [&[bytes.len() as u8 | 0x80, (bytes.len() >> 7) as u8][..], bytes].concat();
    let field = |tag: u8, bytes: &[u8]| [vec![tag], with_length(bytes)].concat();
    let module = Module::from_text("e { p = pred[3] parameter(0)  n = s8[3] convert(p) }");
    // The length of the shape, `pred[3]`, and a byte with one bit for each element.
    let argument = |bits: u8| vec![5, 0, 0, 0, 0, 0, 0, 0, 0x10, 1, 0x1a, 1, 3, bits];
    let device = field(0x12, &field(0x12, &[0x10, 14]));
    let message = [field(0x0a, &module.unwrap().to_module_proto()), device.clone(), device].concat();
    let file = [with_length(&message), argument(0b001), argument(0b110)].concat();
    let folder = Folder::with(&[("s", &file), ("short", &file[..file.len() - 1])]);
    let run = |rest: &str, status, expected| {
        folder.helio(&format!("run --input_format=unoptimized_snapshot_proto_binary {rest}"), status, expected)
    };
    run("s --num_partitions=2", 0, "s8[2,3] {1, 0, 0, 0, 1, 1}");
    run("s", 1, "there are arguments for 2 devices");
    run("short", 1, "the arguments of device 1: the data is cut short");
}

#[test]
fn prints_and_appends_times_as_xla_does() {
    let folder = Folder::with(&[("a.hlo", NEGATE.as_bytes())]);
    let command = "run m.hlo a.hlo --num_repeats=2 --profile_execution --append_profile_to_csv_file=times";
    folder.helio(command, 0, "");
    let text = folder.helio(command, 0, "");
    let start = "\n** Running m.hlo **\n## Execution time, file=m.hlo repeat=0 duration=";
    let (nanoseconds, rest) = text.strip_prefix(start).unwrap().split_once("ns\n").unwrap();
    assert!(nanoseconds.parse::<u64>().is_ok() && rest.starts_with("## Execution time, file=m.hlo repeat=1 "));
    assert!(rest.contains("ns\n\n** Running a.hlo **\n"), "{text}");
    let table = String::from_utf8(folder.read("times.csv")).unwrap();
    let lines: Vec<_> = table.lines().collect();
    assert_eq!((lines.len(), lines[0]), (3, "Datetime,a.hlo,m.hlo"));
    assert!(lines[2].find(", ") == Some(19) && lines[2].matches("ms").count() == 2, "{table}");
    assert!(!folder.helio("run m.hlo --run=false", 0, "\n** Compiling m.hlo **\n").contains("result"));
}

#[test]
fn files_are_written_whatever_becomes_of_the_standard_streams() {
    let closed_pipe = || Stdio::from(std::io::pipe().unwrap().1);
    let full_disk = || Stdio::from(fs::File::create("/dev/full").unwrap());
    let cases: [(&dyn Fn() -> Stdio, &str, i32); 4] = [
        (&closed_pipe, "--profile_execution --append_profile_to_csv_file=times", 0),
        (&closed_pipe, "--log_output", 0),
        (&closed_pipe, "--outputs=/dev/stdout", 1),
        (&full_disk, "--num_repeats=2", 1),
    ];
    for (stream, flags, status) in cases {
        let folder = Folder::with(&[]);
        let mut command = Command::new(env!("CARGO_BIN_EXE_helio"));
        command.args(["run", "m.hlo", "--device_type=interpreter", "--report=r.json"]).args(flags.split(' '));
        let outcome = command.current_dir(&folder.0).stdout(stream()).stderr(stream()).status().unwrap();
        assert_eq!(outcome.code(), Some(status), "{flags}");
        assert!(folder.json("r.json")["results_fingerprint"].is_string());
        assert_eq!(folder.0.path().join("times.csv").exists(), flags.contains("csv"));
    }
}

#[test]
fn value_hashes_show_where_two_runs_part() {
    let module = b"e { x = s16[2,2] parameter(0)  same = abs(x)  first = add(same, x)  later = negate(first) }";
    let mut other = ELEMENTS;
    other[..2].copy_from_slice(&(-1i16).to_le_bytes());
    let [x, y] = [ELEMENTS, other].map(|elements| npy("<i2", "False", "2, 2", &elements));
    let folder = Folder::with(&[("h.hlo", module), ("x", &x), ("y", &y)]);
    for (inputs, hashes) in [("x", "a"), ("x", "b"), ("y", "c")] {
        folder.helio(&format!("run h.hlo --inputs={inputs} --dump_value_hashes={hashes} --check_determinism"), 0, "");
    }
    folder.helio("diff a b", 0, "the value hashes are the same");
    folder.helio("diff a c", 0, "device 0: the first output that differs is that of argument 0,");
    let whole = folder.read("a");
    let spoil = |line: &str| match line.split_once(' ') {
        Some((_, name @ ("first" | "later"))) => format!("{:016x} {name}\n", 0),
        _ => format!("{line}\n"),
    };
    fs::write(folder.0.path().join("d"), str::from_utf8(&whole).unwrap().lines().map(spoil).collect::<String>())
        .unwrap();
    folder.helio("diff a d", 0, "device 0: the first output that differs is that of first,");
    fs::write(folder.0.path().join("short"), &whole[..whole.len() - 4]).unwrap();
    folder.helio("diff a short", 1, "cut short");
}

#[test]
fn loops_and_feeds_are_changed_on_request() {
    let looping = b"c { p = s8[] parameter(0)  r = pred[] constant(true) }
        b { p = s8[] parameter(0)  two = s8[] constant(2)  r = add(p, two) }
        e { zero = s8[] constant(0)  r = s8[] while(zero), condition=c, body=b }";
    let feeding = b"e { t = token[] after-all()  fed = (s8[2], token[]) infeed(t) }";
    let folder = Folder::with(&[("l.hlo", looping), ("f.hlo", feeding)]);
    folder.helio("run l.hlo --while_execution_count=21", 0, "s8[] {42}");
    folder.helio("run m.hlo --while_execution_count -1", 0, "result 0");
    assert!(folder.helio("run f.hlo", 0, "s8[2] {0, 0}").contains("warning"));
    folder.helio("run f.hlo --remove_infeed_outfeed=false", 1, "fed: `infeed` and `outfeed` are not supported");
}

#[test]
fn what_xla_has_and_helio_lacks_gets_advice() {
    Folder::with(&[]).helio("run m.hlo --use_spmd_partitioning=false --dump_output_literal_to=", 0, "result 0");
    let folder = Folder::with(&[]);
    for (flag, status, advice) in [
        ("--address=localhost:1", 2, "mpirun or srun"),
        ("--xla_dump_as_proto=true", 2, "use --xla_dump_to"),
        ("--xla_gpu_enable_triton_gemm=false", 2, "--opt_preset"),
        ("--frobnicate", 2, "unexpected argument"),
        ("--dump_output_literal_to=a.pb", 2, ".txt"),
        ("--collective_timeout_sec=0", 2, "positive"),
        ("--num_replicas=0", 2, "at least one"),
        ("--input_format=proto_text", 1, "--input_format=proto_binary"),
        ("--input_format=stablehlo", 1, "m.hlo:1:1: the op `HloModule`"),
        ("--task_id=1", 1, "rank 0 of 1"),
        ("--num_nodes=2", 1, "mpirun or srun"),
        ("--task_id=0 --num_nodes=1 --collective_timeout_sec=30.5", 0, "result 0"),
    ] {
        folder.helio(&format!("run m.hlo {flag}"), status, advice);
    }
    folder.helio("compile --gpu_target_config=a100.txtpb", 2, "--gpu_arch");
}

#[test]
fn a_callback_warns_at_load_and_prints_or_fails_when_reached() {
    let module = include_bytes!("../../stablehlo/tests/data/callbacks.mlir");
    let x = |first: f32| npy("<f4", "False", "2,", &[first.to_le_bytes(), 2f32.to_le_bytes()].concat());
    let folder = Folder::with(&[("m.mlir", module), ("good", &x(1.0)), ("bad", &x(-1.0))]);
    let output = folder.helio("run m.mlir --inputs=good", 0, "make_stablehlo_fixtures.py:57: f32[2] {2, 3}");
    assert_eq!(output.matches("warning: the Python callback at").count(), 2, "{output}");
    folder.helio("run m.mlir --inputs=bad", 1, "callback@make_stablehlo_fixtures.py:58");
}

#[test]
fn weights_keep_their_positions_and_an_unnamed_array_takes_a_free_one() {
    let module = b"e { a = s8[] parameter(0)  b = s8[] parameter(1)  c = s8[] parameter(2)
        r.1 = s8[3] concatenate(s8[1] reshape(a), s8[1] reshape(b), s8[1] reshape(c)), dimensions={0} }";
    let [ten, twenty, thirty] = [10, 20, 30].map(|value| npy("|i1", "False", "", &[value]));
    let (first, second, named) = (npz("arr_0.npy", &ten), npz("arr_1.npy", &twenty), npz("a.npy", &ten));
    let files: [(_, &[_]); 6] = [
        ("n.hlo", module),
        ("first", &first),
        ("second", &second),
        ("named", &named),
        ("20", &twenty),
        ("30", &thirty),
    ];
    for flags in ["--weights=first --weights=second --inputs=30", "--inputs=20 --inputs=named --inputs=30"] {
        Folder::with(&files).helio(&format!("run n.hlo {flags}"), 0, "s8[3] {10, 20, 30}");
    }
}
