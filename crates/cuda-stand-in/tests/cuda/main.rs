//! Helio's CUDA layer, executed over the stand-in.

mod counters;
mod execution;
mod libraries;
mod rules;

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

use helio::{Buffer, Client, CompileOptions, Compiled, Device, Executable, ExecuteOptions, Module, Platform};

/// The folders in which pip puts the libraries of CUDA 12, within an environment.
const PACKAGES: &str = "venv/lib/python3.12/site-packages/nvidia";

/// A machine with a driver on the library path, and the other libraries in a virtual environment.
struct Machine {
    root: tempfile::TempDir,
    variables: Vec<(&'static str, &'static str)>,
}

impl Machine {
    fn new() -> Self {
        let machine = Self { root: tempfile::tempdir().unwrap(), variables: vec![("STAND_IN_ABORTS", "1")] };
        let stand_in = env::current_exe().unwrap().with_file_name("libcuda_stand_in.so");
        symlink(&stand_in, machine.file("lib/libcuda.so.1")).unwrap();
        for library in ["cublas/lib/libcublas.so.12", "nccl/lib/libnccl.so.2", "cuda_cupti/lib/libcupti.so.12"] {
            symlink(&stand_in, machine.file(&format!("{PACKAGES}/{library}"))).unwrap();
        }
        machine
    }

    /// The path of a file, whose folder then exists.
    fn file(&self, relative: &str) -> PathBuf {
        let path = self.root.path().join(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn with(mut self, name: &'static str, value: &'static str) -> Self {
        self.variables.push((name, value));
        self
    }

    /// The loader reads its path when a process starts, so the current test runs again in a process of its own.
    fn run(self, test: impl FnOnce()) {
        const MARK: &str = "STAND_IN_TEST";
        if env::var_os(MARK).is_some() {
            return test();
        }
        let name = thread::current().name().unwrap().to_owned();
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([&name, "--exact", "--nocapture"]).env_clear().env(MARK, "1").envs(self.variables.iter().copied());
        command.env("HOME", self.root.path()).env("VIRTUAL_ENV", self.root.path().join("venv"));
        let output = command.env("LD_LIBRARY_PATH", self.root.path().join("lib")).output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && text.contains("1 passed"), "{}: {text}", output.status);
    }
}

/// A product between kernels in a counted loop, which takes cuBLAS and a graph.
const LOOP: &str = "
    c { s = (s32[], f32[32,32]) parameter(0)  i = get-tuple-element(s), index=0  n = s32[] constant(3)
        r = compare(i, n), direction=LT }
    b { s = (s32[], f32[32,32]) parameter(0)  i = get-tuple-element(s), index=0  x = get-tuple-element(s), index=1
        one = s32[] constant(1)  j = add(i, one)  y = dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
        z = cosine(y)  r = tuple(j, z) }
    ENTRY e { i = s32[] constant(0)  x = f32[32,32] parameter(0)  s = tuple(i, x)  w = while(s), condition=c, body=b
        r = get-tuple-element(w), index=1 }";

fn compile(text: &str) -> Compiled {
    helio::compile(Module::from_text(text).unwrap(), &CompileOptions::default().with_platform(Platform::Gpu)).unwrap()
}

fn load(text: &str) -> Result<Box<dyn Executable>, helio::Error> {
    Client::new(Device::cuda(0)?).load(compile(text))
}

fn matrix() -> Buffer {
    Buffer::from_vec(&[32, 32], (0..1024).map(|at| (at % 13) as f32 / 16.0).collect()).unwrap()
}

fn run(executable: &dyn Executable, options: &ExecuteOptions) -> Vec<f32> {
    executable.execute(vec![matrix().into()], options).unwrap()[0].as_slice::<f32>().unwrap().to_vec()
}
