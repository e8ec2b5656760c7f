use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::{env, fs};

use bytes::Bytes;
use cpu_runtime::program::{Allocation, KernelSymbol, Program, Slice, Thunk, ThunkKind};
use cpu_runtime::{CpuDevice, CpuExecutable, LoadError};
use executable::{CustomCallRegistry, ExecuteOptions, Signature, TargetMachineOptions};
use proptest::test_runner::{Config, RngSeed};

const KERNELS: [&str; 5] = ["increment", "is_below_ten", "use_imports", "less_by_second", "erratic"];

/// Built by the C compiler that Rust links with, or by `CC` when testing another target.
static OBJECT: LazyLock<Bytes> = LazyLock::new(|| {
    let path = format!("{}/kernels-{}.o", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let mut compiler = Command::new(env::var("CC").unwrap_or("cc".into()));
    compiler.args([
        "-O2",
        "-fPIC",
        "-fno-builtin",
        "-fno-stack-protector",
        "-c",
        "tests/common/kernels.c",
        "-o",
        &path,
    ]);
    assert!(compiler.status().unwrap().success());
    let object = fs::read(&path).unwrap();
    fs::remove_file(path).unwrap();
    object.into()
});

pub(crate) fn kernel(name: &str) -> usize {
    KERNELS.iter().position(|&kernel| kernel == name).unwrap()
}

pub(crate) fn slice(allocation: Allocation, size_bytes: usize) -> Slice {
    Slice { allocation, offset_bytes: 0, size_bytes }
}

pub(crate) fn thunks(kinds: impl IntoIterator<Item = ThunkKind>) -> Vec<Thunk> {
    kinds.into_iter().map(|kind| Thunk { name: "step".into(), kind }).collect()
}

pub(crate) fn program(kinds: impl IntoIterator<Item = ThunkKind>) -> Program {
    let kernels =
        KERNELS.iter().enumerate().map(|(index, &name)| KernelSymbol { object: index % 2, name: name.into() });
    Program {
        thunks: thunks(kinds),
        temp_bytes: 64,
        constants: vec![],
        objects: vec![OBJECT.clone(); 2],
        kernels: kernels.collect(),
    }
}

pub(crate) fn load(
    program: Program,
    signature: Signature,
    registry: &CustomCallRegistry,
) -> Result<CpuExecutable, LoadError> {
    // SAFETY: the tests give each kernel the slices that it needs, and never run damaged code.
    unsafe {
        CpuExecutable::load(
            program,
            signature,
            &TargetMachineOptions::default().into(),
            &CpuDevice::new(None),
            registry,
        )
    }
}

pub(crate) fn threads(count: usize) -> ExecuteOptions {
    ExecuteOptions::default()
        .with_thread_pool(Arc::new(rayon::ThreadPoolBuilder::new().num_threads(count).build().unwrap()))
}

pub(crate) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
