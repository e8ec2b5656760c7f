//! `helio compile`, and what the other commands and the scripts do with its files.
#![cfg(feature = "compiler")]

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

const HELIO: &str = env!("CARGO_BIN_EXE_helio");
const EVERY_THUNK: &str = include_str!("version_1/every_thunk.hlo");
const TWO_KERNELS: &str = "HloModule m\ne { x = f32[65536] parameter(0)  y = s32[300,300] parameter(1)
    c = f32[] constant(2.5)  b = f32[65536] broadcast(c), dimensions={}
    scaled = multiply(x, b)  negated = negate(y)  r = tuple(scaled, negated) }";
const FOREIGN: &str = if cfg!(target_arch = "x86_64") { "aarch64-linux-gnu" } else { "x86_64-linux-gnu" };

struct Folder(TempDir);

impl Folder {
    fn with(module: &str) -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write("m.hlo", module);
        folder
    }

    fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.0).args(arguments.split(' '));
        command
    }

    /// Checks the exit status, and that the output has the expected text. Returns the output.
    #[track_caller]
    fn helio(&self, arguments: &str, status: i32, expected: &str) -> String {
        let output = self.command(HELIO, arguments).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.code() == Some(status) && text.contains(expected), "{}: {text}", output.status);
        text
    }

    #[track_caller]
    fn compile(&self, output: &str, flags: &str) -> Vec<u8> {
        let arguments = format!("compile --platform=cpu --module_file=m.hlo --output_file={output} {flags}");
        self.helio(arguments.trim_end(), 0, "executable fingerprint");
        self.read(output)
    }

    fn report(&self, file: &str) -> Value {
        self.helio(&format!("run {file} --report=r.json"), 0, "executable fingerprint");
        serde_json::from_slice(&self.read("r.json")).unwrap()
    }

    fn inspect(&self, file: &str) -> Value {
        serde_json::from_str(&self.helio(&format!("inspect {file} --json"), 0, "")).unwrap()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.0.path().join(folder)).unwrap();
        entries.map(|entry| format!("{folder}/{}", entry.unwrap().file_name().display())).collect()
    }
}

#[test]
fn a_file_runs_as_its_text_does() {
    let folder = Folder::with(EVERY_THUNK);
    folder.compile("x", "");
    let (from_text, from_file) = (folder.report("m.hlo"), folder.report("x"));
    for key in ["hlo_fingerprint", "executable_fingerprint", "results_fingerprint", "temp_bytes", "instruction_count"] {
        assert!(!from_text[key].is_null() && from_text[key] == from_file[key], "{key}");
    }
    assert!(from_file["load_ms"].is_f64() && from_file["compile_ms"].is_null());
    folder.helio("run x --opt_preset=fast_compile", 0, "no effect");
    folder.helio("run x --device_type=interpreter", 1, "runs modules");
}

#[test]
fn bytes_are_the_same_in_any_process_folder_and_thread_count() {
    let [one, seven] =
        ["--threads=1", "--threads=7 --xla_dump_to=d"].map(|flags| Folder::with(EVERY_THUNK).compile("x", flags));
    assert!(one == seven);
}

#[test]
fn names_change_neither_fingerprint() {
    let [first, second] = [EVERY_THUNK.to_owned(), EVERY_THUNK.replace("product", "a_matrix").replace("every_", "")]
        .map(|text| Folder::with(&text).report("m.hlo"));
    assert_ne!(first["name"], second["name"]);
    assert_eq!(first["hlo_fingerprint"], second["hlo_fingerprint"]);
    assert_eq!(first["executable_fingerprint"], second["executable_fingerprint"]);
}

#[test]
fn targets_are_recorded_and_checked() {
    let folder = Folder::with(TWO_KERNELS);
    folder.compile("x", "--target_triple=x86_64-unknown-linux-gnu --target_cpu=nehalem --target_features -sse4.1");
    let description = folder.inspect("x");
    let target = json!({ "triple": "x86_64-unknown-linux-gnu", "cpu": "nehalem", "features": "+sse3,+ssse3,+popcnt" });
    assert_eq!(description["target_machine_options"], target);
    assert_eq!(description["required_features"], json!(["sse3", "ssse3", "popcnt"]));
    assert_eq!((&description["format_version"], &description["platform"]), (&json!(1), &json!("cpu")));

    folder.compile("foreign", &format!("--target_triple={FOREIGN}"));
    assert_eq!(folder.inspect("foreign")["fits_this_machine"], false);
    folder.helio("run foreign", 1, &format!("the executable is for {FOREIGN}"));
    folder.helio(&format!("run m.hlo --target_triple={FOREIGN}"), 1, "the executable is for");
    for flag in ["--target_cpu=z80", "--target_features=+mmx9", "--target_triple=vax"] {
        folder.helio(&format!("compile --module_file=m.hlo --output_file=none {flag}"), 1, "unknown");
    }
    assert!(!folder.0.path().join("none").exists());

    folder.write("m.hlo", "e { x = f32[65536] parameter(0) }");
    folder.compile("x", "--target_triple=x86_64-linux-gnu --target_cpu=x86-64-v4");
    assert_eq!(folder.inspect("x")["required_features"], json!([]));
}

#[test]
fn damaged_files_and_missing_handlers_are_refused() {
    let folder = Folder::with("e { x = f32[2] parameter(0)  y = f32[2] custom-call(x), custom_call_target=\"mine\" }");
    let mut file = folder.compile("x", "");
    assert_eq!(folder.inspect("x")["custom_calls"], json!(["mine"]));
    folder.helio("run x", 1, "for the custom calls [\"mine\"]");
    folder.write("short", &file[..100]);
    folder.helio("run short", 1, "short: the executable is truncated");
    file[100] ^= 1;
    folder.write("flipped", &file);
    folder.helio("inspect flipped", 1, "checksum");
}

#[test]
fn diff_names_causes_and_kernels() {
    let folder = Folder::with(TWO_KERNELS);
    folder.compile("a", "");
    folder.helio("diff a a", 0, "the same");
    folder.helio("diff a m.hlo", 1, "is a module");
    folder.compile("b", &format!("--opt_preset=fast_compile --target_triple={FOREIGN}"));
    let text = folder.helio("diff a b", 0, "options: opt_preset: fast_runtime -> fast_compile");
    assert!(text.contains("target: triple") && !text.contains("module:"), "{text}");
    folder.write("m.hlo", TWO_KERNELS.replace("2.5", "3.5"));
    folder.compile("b", "");
    let text = folder.helio("diff a b", 0, "kernel: scaled: its code differs");
    assert!(
        text.contains("module: HLO fingerprint") && !text.contains("negated") && !text.contains("options"),
        "{text}"
    );
    folder.write("m.hlo", TWO_KERNELS.replace("scaled", "other"));
    folder.compile("b", "");
    assert_eq!(folder.helio("diff a b", 0, "only the names").lines().count(), 1);
}

#[test]
fn the_passes_log_their_decisions_when_asked() {
    let folder = Folder::with(
        "add { a = f32[] parameter(0)  b = f32[] parameter(1)  r = add(a, b) }
         ENTRY main { x = f32[64,1000] parameter(0)  zero = f32[] constant(0)  one = f32[64,1000] constant(1)
           same = multiply(x, one)  e = exponential(same)  twin = exponential(x)  dead = tanh(x)
           rows = reduce(e, zero), dimensions={1}, to_apply=add  b = f32[64,1000] broadcast(rows), dimensions={0}
           y = divide(twin, b)  l = log(x)  columns = reduce(l, zero), dimensions={0}, to_apply=add
           c = f32[64,1000] broadcast(columns), dimensions={1}  z = divide(l, c)  r = tuple(y, z) }",
    );
    let log = |flags: &str| {
        let arguments = format!("compile --module_file=m.hlo --output_file=logged{flags}");
        folder.helio(&arguments, 0, "executable fingerprint")
    };
    let both = log(" --log_passes=simplify,fusion");
    for line in [
        r#"simplify: rewritten instruction=same op="multiply" reason="an operand is the identity of the op""#,
        r#"simplify: shared instruction=twin op="exponential" reason="an equal value has been computed already""#,
        r#"simplify: removed instruction=dead reason="nothing uses it""#,
        r#"fusion: inlined instruction=rows uses=1 trips=64 reason="its only user needs each total once""#,
        r#"fusion: inlined instruction=e uses=2 trips=128000 reason="one kernel repeats it on a row that is still"#,
        r#"fusion: stored instruction=columns uses=1 trips=64000 reason="the loops of its user would repeat the"#,
        r#"fusion: stored instruction=l uses=2 trips=128000 reason="repeating it is more expensive than"#,
        r#"fusion: not merged instruction=columns with=l reason="their loops differ""#,
        r#"fusion: merged instruction=l with=y"#,
    ] {
        assert!(both.contains(line), "{line} is not in {both}");
    }
    assert_eq!(folder.read("logged"), folder.compile("quiet", ""));
    assert!(!log(" --log_passes=fusion").contains("helio::simplify") && !log("").contains("reason="));
}

#[test]
fn the_cache_says_why_it_misses_and_replaces_damage() {
    let folder = Folder::with(TWO_KERNELS);
    let run = |flags: &str, outcome| folder.helio(&format!("run m.hlo --cache_dir=c{flags}"), 0, outcome);
    run("", "cache miss: there is no entry for this module");
    run("", "cache hit");
    let entry = &folder.list("c")[0];
    assert!(folder.read(entry) == folder.compile("x", ""));
    folder.write(entry, &folder.read("x")[..200]);
    run("", "cache miss: the entry is unusable: the executable is truncated");
    run("", "cache hit");
    run(" --opt_preset=fast_compile", "differs in its options");
    run(" --target_cpu=generic", "differs in its target");
    run(" --xla_dump_to=d", "a dump needs a compilation");
    folder.write("m.hlo", TWO_KERNELS.replace("scaled", "other"));
    run("", "differs in its names or metadata");
}

#[test]
fn the_cache_drops_the_least_recently_used_entry_and_no_other_file() {
    let folder = Folder::with(TWO_KERNELS);
    let room = folder.compile("x", "").len() * 5 / 2;
    let run = |name, max_bytes, outcome| {
        folder.write("m.hlo", TWO_KERNELS.replace("scaled", name));
        folder.helio(&format!("run m.hlo --compile_only --cache_dir=. --cache_max_bytes={max_bytes}"), 0, outcome);
    };
    folder.write("mine.helio", vec![0; room]);
    for (name, outcome) in [("p", "miss"), ("q", "miss"), ("p", "hit"), ("s", "miss"), ("p", "hit"), ("q", "miss")] {
        run(name, room, outcome);
    }
    assert_eq!(folder.list(".").len(), 5);
    run("t", 10, "larger than the cache");
    assert_eq!(folder.list(".").len(), 3);
}

#[test]
fn processes_share_a_cache() {
    let folder = Folder::with(EVERY_THUNK);
    let start = |number| {
        let arguments = format!("compile --module_file=m.hlo --output_file=x{number} --cache_dir=c");
        folder.command(HELIO, &arguments).stderr(Stdio::piped()).spawn().unwrap()
    };
    for child in [0, 1, 2, 3].map(start) {
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success() && !String::from_utf8(output.stderr).unwrap().contains("unusable"));
    }
    let [entry] = &folder.list("c")[..] else { panic!("one entry is left") };
    assert!((0..4).all(|number| folder.read(&format!("x{number}")) == folder.read(entry)));
}

#[test]
fn the_benchmark_script_carries_on_and_cleans_up() {
    let folder = Folder::with(TWO_KERNELS);
    folder.write("a \"broken\".hlo", "nonsense");
    fs::create_dir(folder.0.path().join("tmp")).unwrap();
    let script = folder.0.path().join("script");
    symlink(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/run_benchmarks.sh"), &script).unwrap();
    let [jit, aot] = ["", "--use_aot "].map(|mode| {
        let arguments = format!("{mode}--json=b.json --num_repeats 3 --opt_preset=fast_compile --threads=1 .");
        let mut command = folder.command(script.to_str().unwrap(), &arguments);
        let output = command.env("HELIO", HELIO).env("TMPDIR", folder.0.path().join("tmp")).output().unwrap();
        assert_eq!((output.status.code(), folder.list("tmp").len()), (Some(1), 0), "{output:?}");
        let rows: Value = serde_json::from_slice(&folder.read("b.json")).unwrap();
        assert!(rows[0]["file"] == "./a \"broken\".hlo" && rows[0]["error"].is_string(), "{rows}");
        assert_eq!(rows[1]["run_ms"].as_array().unwrap().len(), 3, "{rows}");
        rows[1].clone()
    });
    assert!(jit["load_ms"].is_null() && aot["load_ms"].is_f64() && aot["compile_ms"].is_f64());
    assert!(
        jit["executable_fingerprint"].is_string() && jit["executable_fingerprint"] == aot["executable_fingerprint"]
    );
}

#[test]
fn an_executable_keeps_its_counts_of_devices() {
    let folder = Folder::with("e { x = s32[] parameter(0)  y = negate(x) }");
    folder.compile("x", "--num_replicas=2 --num_partitions=2 --is_spmd_partitioned_module --run_xla_backend_only");
    let description = folder.inspect("x");
    assert_eq!((&description["num_replicas"], &description["num_partitions"]), (&json!(2), &json!(2)));
    folder.helio("run x --num_replicas=2 --hlo_argument_mode=use_device_id_as_input", 0, "s32[4] {0, -1, -2, -3}");
    folder.helio("run x --num_partitions=4", 1, "compiled with --num_partitions=2");
    folder.helio("run x --while_execution_count=2", 1, "pass it to `helio compile`");
}

#[test]
fn a_gpu_executable_runs_in_the_simulator() {
    let folder = Folder::with("e { x = s32[3] parameter(0)  y = negate(x) }");
    folder.helio("compile --module_file=m.hlo --output_file=x --platform=gpu --gpu_arch=sm_90", 0, "fingerprint");
    let description = folder.inspect("x");
    assert_eq!((&description["platform"], &description["gpu_arch"]), (&json!("gpu"), &json!("sm_90")));
    let on_host = folder.report("m.hlo");
    for file in ["x", "m.hlo"] {
        let report = folder.report(&format!("{file} --device_type=gpu_sim --num_repeats=2"));
        assert_eq!(report["results_fingerprint"], on_host["results_fingerprint"]);
    }
    folder.helio("run x --device_type=host", 1, "the executable is for a gpu, and the device is a cpu");
    folder.helio("compile --module_file=m.hlo --output_file=x --platform=tpu", 1, "TPU");
}

#[test]
fn the_benchmark_script_puts_a_launcher_before_each_run() {
    let folder = Folder::with("HloModule m, replica_count=3\ne { x = s32[] parameter(0) }");
    folder.write("launch", "echo \"$1 $3\" >>launched; shift; exec \"$@\"");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/run_benchmarks.sh");
    for mode in ["m.hlo", "--use_aot --num_partitions=2 m.hlo"] {
        let mut command = folder.command(script.to_str().unwrap(), mode);
        let output = command.arg("--launcher=sh launch n={n}").env("HELIO", HELIO).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    assert_eq!(folder.read("launched"), b"n=3 run\nn=6 run\n");
}

#[test]
fn each_profile_gets_a_run_of_its_own_and_a_table() {
    let folder = Folder::with(TWO_KERNELS);
    folder.helio("run m.hlo m.hlo --multipass_profiling --profile_dir=logs", 0, "GFLOP/s");
    assert_eq!(fs::read_dir(folder.0.path().join("logs/plugins/profile")).unwrap().count(), 2);
    folder.helio("run m.hlo --xla_gpu_dump_xspace_to=a.xplane.pb --trace_dump_to=a.json", 0, "the CPU, 1 pass\n");
    let trace: Value = serde_json::from_slice(&fs::read(folder.0.path().join("a.json")).unwrap()).unwrap();
    let mut ops: Vec<_> =
        trace["traceEvents"].as_array().unwrap().iter().filter_map(|event| event["args"]["hlo_op"].as_str()).collect();
    ops.sort_unstable();
    assert_eq!(ops, ["negated", "scaled"]);
}

#[test]
fn profiles_that_cannot_be_taken_are_refused_by_name() {
    let folder = Folder::with(TWO_KERNELS);
    for platform in ["tpu", "interpreter"] {
        let refusal = format!("multi-pass profiling is not supported on the platform `{platform}`");
        folder.helio(&format!("run m.hlo --multipass_profiling --device_type={platform}"), 1, &refusal);
    }
    folder.helio("run m.hlo --profile_counters=divergence", 1, "cannot count divergence: only a GPU has it");
    folder.helio("run m.hlo --profile_counters=cpu-time,joules", 2, "there is no counter `joules`");
    folder.helio(
        "run m.hlo --device_type=gpu_sim --profile_counters=divergence --profile_max_passes=1",
        1,
        "limit of 1",
    );
    folder.helio("run m.hlo --trace_dump_to=.", 1, "cannot write .: is a directory");
    folder.helio("run m.hlo --profile_max_passes=0", 2, "profile_max_passes");
    folder.helio("run m.hlo m.hlo --xspace_dump_to=a.xplane.pb", 2, "one module at a time");
    folder.helio("run m.hlo --xspace_dump_to=missing/a.xplane.pb", 1, "cannot write missing/a.xplane.pb");
}

/// A safetensors file of `f32` tensors, each filled with one value.
fn tensors(tensors: &[(&str, &[usize], f32)]) -> Vec<u8> {
    let (mut header, mut data) = (json!({}), Vec::new());
    for &(name, dims, value) in tensors {
        let start = data.len();
        data.extend(value.to_le_bytes().repeat(dims.iter().product()));
        header[name] = json!({ "dtype": "F32", "shape": dims, "data_offsets": [start, data.len()] });
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes()[..], header.as_bytes(), &data].concat()
}

/// The module takes `params` and `x: f32[b, 4]`. With these weights, each row of `x` adds 2176 to the total.
fn dense() -> Folder {
    let folder = Folder::with("");
    folder.write("m.hlo", include_bytes!("../../stablehlo/tests/data/dense.export"));
    folder.write("w", tensors(&[("layer.w", &[4, 256], 2.0), ("layer.bias", &[256], 0.5)]));
    [1, 2, 3].into_iter().for_each(|batch| folder.write(&format!("x{batch}"), tensors(&[("x", &[batch, 4], 1.0)])));
    folder
}

#[test]
fn a_symbolic_module_takes_its_sizes_from_the_arguments() {
    let folder = dense();
    folder.helio("run m.hlo --inputs=x2 --inputs=w", 0, "result 0: f32[] {4352.0}  (result['total'])");
    folder.helio("run m.hlo --weights=w --inputs=x3", 0, "result 0: f32[] {6528.0}");
    folder.helio("run m.hlo --sizes=b=5", 0, "result 1: f32[5,256]");
    folder.helio("run m.hlo", 1, "pass --sizes=b=N, or --inputs");
    folder.helio("run m.hlo --sizes=b=1,2", 1, "only `helio compile` takes several sizes");
    folder.helio("run m.hlo --sizes=b", 2, "such as b=1,2,4");
    folder.helio("run m.hlo --inputs=x2", 1, "missing: parameter 1 (params['layer']['w']), f32[4,256]");
    let description = folder.inspect("m.hlo");
    assert_eq!(description["parameter_names"], json!(["params['layer']['bias']", "params['layer']['w']", "x"]));
    assert_eq!(description["parameters"][2], "f32[b,4]");
}

#[test]
fn a_bundle_picks_its_entry_by_the_arguments() {
    let folder = dense();
    let file = folder.compile("all", "--weights=w --sizes=b=1,3");
    assert_eq!(folder.compile("again", "--weights=w --sizes=b=1,3 --threads=1"), file);
    folder.helio("run all --inputs=x1", 0, "result 0: f32[] {2176.0}");
    folder.helio("run all --inputs=x3", 0, "result 0: f32[] {6528.0}");
    folder.helio("run all --inputs=x2", 1, "it has b=1,3");
    folder.helio("run all --sizes=b=3", 0, "result 1: f32[3,256]");
    folder.helio("run all --sizes=b=3 --multipass_profiling --trace_dump_to=trace", 0, "(make_stablehlo_fixtures.py:");
    assert!(String::from_utf8(folder.read("trace")).unwrap().contains("jit(dense)/dot_general"));
    folder.helio("run all --weights=w", 1, "--weights cannot change an executable");
    let description = folder.inspect("all");
    assert_eq!(
        (&description["parameters"], &description["entries"][1]["sizes"]),
        (&json!(["f32[b,4]"]), &json!({ "b": 3 }))
    );
    folder.compile("other", "--weights=w --sizes=b=1,2");
    folder.helio("diff all other", 0, "b=2");

    let failing = "compile --module_file=m.hlo --output_file=none --sizes=b=1,0";
    folder.helio(failing, 1, "Expected value >= 1");
    assert!(!folder.0.path().join("none").exists());
}
