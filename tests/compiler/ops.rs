//! The ops that are expanded, on the CPU against the interpreter, and on both against XLA's answers.

use std::fs;
use std::path::{Path, PathBuf};

use helio::CompileOptions;

use crate::support::{PRESETS, compiled, difference, fractions, interpreted, run};

/// This allows for the conditioning of solves and complex powers.
pub(crate) const ULPS: f64 = 64.0;

pub(crate) fn files(folder: &str, least_count: usize) -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(folder);
    let mut paths: Vec<PathBuf> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    assert!(paths.len() >= least_count);
    paths
}

#[test]
fn the_cpu_agrees_with_the_interpreter() {
    let mut failures = Vec::new();
    for path in files("ops", 21) {
        let text = fs::read_to_string(&path).unwrap();
        let arguments = fractions(&text);
        let expected = interpreted(&text, &arguments);
        for preset in PRESETS {
            let results = run(&*compiled(&text, &CompileOptions::new(preset)), &arguments);
            failures.extend(
                difference(&results, &expected, ULPS)
                    .map(|problem| format!("{}, {preset:?}: {problem}", path.display())),
            );
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

/// Each fixture is a module that returns the arguments of the op's module, then XLA's results for them.
#[test]
fn both_agree_with_xla() {
    let mut failures = Vec::new();
    for path in files("xla", 21) {
        let text = fs::read_to_string(path.parent().unwrap().join("../ops").join(path.file_name().unwrap())).unwrap();
        let executable = compiled(&text, &CompileOptions::default());
        let arrays = interpreted(&fs::read_to_string(&path).unwrap(), &[]);
        let (arguments, expected) = arrays.split_at(executable.signature().parameters().len());
        for (device, results) in [("cpu", run(&*executable, arguments)), ("interpreter", interpreted(&text, arguments))]
        {
            failures.extend(
                difference(&results, expected, ULPS).map(|problem| format!("{}, {device}: {problem}", path.display())),
            );
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}
