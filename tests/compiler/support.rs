//! Running one module in several ways, and comparing the results.

use std::collections::BTreeSet;
use std::fs;

use helio::{
    ArrayShape, Buffer, Client, CompileOptions, ElementKind, Executable, ExecuteOptions, Module, OptPreset,
    TargetMachineOptions,
};
use hlo_ir::Literal;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

pub(crate) const PRESETS: [OptPreset; 2] = [OptPreset::FastRuntime, OptPreset::FastCompile];

/// This CPU, and this CPU without its wider vectors, which have other ways to mask a load or a store.
pub(crate) const NARROWER_TARGETS: &[&str] =
    if cfg!(target_arch = "x86_64") { &["", "", "-avx512f", "-avx"] } else { &[""] };

pub(crate) struct Random(TestRng);

impl Random {
    pub(crate) fn new(seed: u64) -> Self {
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &[seed.to_le_bytes(); 4].concat()))
    }

    pub(crate) fn below(&mut self, limit: usize) -> usize {
        (self.0.next_u64() % limit as u64) as usize
    }

    pub(crate) fn between(&mut self, low: i64, high: i64) -> i64 {
        low + self.below((high - low + 1) as usize) as i64
    }

    pub(crate) fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub(crate) fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub(crate) fn permutation(&mut self, length: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..length).collect();
        (1..length).for_each(|at| order.swap(at, self.below(at + 1)));
        order
    }
}

pub(crate) fn parse(text: &str) -> Module {
    Module::from_text(text).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

pub(crate) fn compiled(text: &str, options: &CompileOptions) -> Box<dyn Executable> {
    let compiled = helio::compile(parse(text), options).unwrap_or_else(|error| panic!("{error}\n{text}"));
    Client::cpu().load(compiled).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

/// The dumped files whose names end in `suffix`, joined.
pub(crate) fn dumped(text: &str, suffix: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    compiled(text, &CompileOptions::default().with_dump_dir(folder.path()));
    let paths = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.to_string_lossy().ends_with(suffix))
        .map(|path| fs::read_to_string(path).unwrap())
        .collect()
}

pub(crate) fn run(executable: &dyn Executable, arguments: &[Buffer]) -> Vec<Buffer> {
    executable.execute(arguments.iter().map(Into::into).collect(), &ExecuteOptions::default()).unwrap()
}

pub(crate) fn interpreted(text: &str, arguments: &[Buffer]) -> Vec<Buffer> {
    run(&*Client::cpu().interpret(parse(text)).unwrap(), arguments)
}

/// An argument for each parameter, whose parts are drawn from `number`.
pub(crate) fn arguments(text: &str, mut number: impl FnMut() -> f64) -> Vec<Buffer> {
    let argument = |shape: &ArrayShape| {
        let part = shape.element_type().real_type();
        let parts =
            (0..shape.size_bytes() / part.size_bytes()).flat_map(|_| Literal::from_f64(part, number()).bytes().clone());
        Buffer::from_bytes(shape.clone(), &parts.collect::<Vec<u8>>()).unwrap()
    };
    parse(text).signature().parameters().iter().map(argument).collect()
}

/// Arguments in (-2, 2) with many significant bits.
pub(crate) fn fractions(text: &str) -> Vec<Buffer> {
    let mut random = Random::new(7);
    arguments(text, || random.between(-1_999_999, 1_999_999) as f64 / 1e6)
}

/// The elements as numbers; a complex one is two.
pub(crate) fn numbers(buffer: &Buffer) -> Vec<f64> {
    let part = buffer.shape().element_type().real_type();
    let count = buffer.as_bytes().len() / part.size_bytes();
    let literal = Literal::from_bytes(&ArrayShape::new(part, &[count]), buffer.as_bytes().to_vec()).unwrap();
    (0..count).map(|at| if part.is_float() { literal.float(at) } else { literal.integer(at) as f64 }).collect()
}

/// Describes the first float that is off by more than `ulps` of the largest, or the first other element that differs.
pub(crate) fn difference(actual: &[Buffer], expected: &[Buffer], ulps: f64) -> Option<String> {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).enumerate().find_map(|(result, (actual, expected))| {
        assert_eq!(actual.shape(), expected.shape());
        let part = expected.shape().element_type().real_type();
        let (got, wanted) = (numbers(actual), numbers(expected));
        let largest = wanted
            .iter()
            .filter(|number| number.is_finite())
            .fold(0.0, |largest: f64, number| largest.max(number.abs()));
        let allowed = part.float_format().map_or(0.0, |format| ulps * largest / 2f64.powi(format.mantissa_bits as i32));
        let agrees = |at: &usize| {
            got[*at] == wanted[*at]
                || (got[*at] - wanted[*at]).abs() <= allowed
                || (got[*at].is_nan() && wanted[*at].is_nan())
        };
        match (0..got.len()).find(|at| !agrees(at)) {
            Some(at) => Some(format!("result {result} has {} at {at}, expected {}", got[at], wanted[at])),
            None => (part.kind() != ElementKind::Float && actual.as_bytes() != expected.as_bytes())
                .then(|| format!("result {result} differs")),
        }
    })
}

/// Checks that both presets agree with the interpreter, at each width of vectors.
pub(crate) fn assert_agrees_with_interpreter(text: &str, arguments: &[Buffer], ulps: f64) {
    let expected = interpreted(text, arguments);
    for &features in BTreeSet::from_iter(NARROWER_TARGETS) {
        for preset in PRESETS {
            let options = CompileOptions::new(preset).with_target(TargetMachineOptions::new("", "", features));
            let results = run(&*compiled(text, &options), arguments);
            assert_eq!(difference(&results, &expected, ulps), None, "{preset:?} {features}\n{text}");
        }
    }
}

/// Checks that both presets give `expected` exactly.
pub(crate) fn assert_results(text: &str, arguments: &[Buffer], expected: &[&[f64]]) {
    for preset in PRESETS {
        let results = run(&*compiled(text, &CompileOptions::new(preset)), arguments);
        assert_eq!(results.iter().map(numbers).collect::<Vec<_>>(), expected, "{preset:?}");
    }
}
