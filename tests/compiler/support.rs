//! Running one module in several ways, and comparing the results.

use std::collections::BTreeSet;
use std::fmt::Debug;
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

/// Runs with a fixed seed, so that a test of `rng` cannot fail by chance.
pub(crate) fn run(executable: &dyn Executable, arguments: &[Buffer]) -> Vec<Buffer> {
    executable.execute(arguments.iter().map(Into::into).collect(), &ExecuteOptions::default().with_seed(0)).unwrap()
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

/// Arguments in -4..=4, whose sums and products are exact in any order.
pub(crate) fn small_integers(text: &str) -> Vec<Buffer> {
    let mut random = Random::new(11);
    arguments(text, || random.between(-4, 4) as f64)
}

/// The elements as numbers; a complex one is two.
pub(crate) fn numbers(buffer: &Buffer) -> Vec<f64> {
    let part = buffer.shape().element_type().real_type();
    let count = buffer.as_bytes().len() / part.size_bytes();
    let literal = Literal::from_bytes(&ArrayShape::new(part, &[count]), buffer.as_bytes().to_vec()).unwrap();
    (0..count).map(|at| if part.is_float() { literal.float(at) } else { literal.integer(at) as f64 }).collect()
}

/// Describes the first element that is wrong.
///
/// A finite float may be off by `ulps` units in the last place of its magnitude plus the array's typical one, which
/// allows for cancellation. A type narrower than `f32` is computed in `f32`, so it may be off by one such unit at most.
/// All NaNs are alike. Anything else must have the same bits, so a zero has to have the right sign.
pub(crate) fn difference(actual: &[Buffer], expected: &[Buffer], ulps: f64) -> Option<String> {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).enumerate().find_map(|(result, (actual, expected))| {
        assert_eq!(actual.shape(), expected.shape());
        let part = expected.shape().element_type().real_type();
        let (got, wanted) = (numbers(actual), numbers(expected));
        let ulps = if part.is_narrow_float() { ulps.min(1.0) } else { ulps };
        let tolerance = part.float_format().map_or(0.0, |format| ulps / 2f64.powi(format.mantissa_bits as i32));
        let typical = if tolerance > 0.0 { median_magnitude(&wanted) } else { 0.0 };
        let agrees = |got: f64, wanted: f64| match wanted {
            _ if wanted.is_nan() => got.is_nan(),
            _ if wanted.is_infinite() || got == wanted => got.to_bits() == wanted.to_bits(),
            _ => (got - wanted).abs() <= tolerance * wanted.abs() + tolerance * typical,
        };
        match (0..got.len()).find(|&at| !agrees(got[at], wanted[at])) {
            Some(at) => Some(format!("result {result} has {:?} at {at}, expected {:?}", got[at], wanted[at])),
            // An `f64` cannot tell all 64-bit integers apart.
            None => (part.kind() != ElementKind::Float && actual.as_bytes() != expected.as_bytes())
                .then(|| format!("result {result} differs")),
        }
    })
}

/// Leaves out zeros, infinities and NaNs.
fn median_magnitude(numbers: &[f64]) -> f64 {
    let mut magnitudes: Vec<f64> = numbers.iter().map(|number| number.abs()).collect();
    magnitudes.retain(|magnitude| magnitude.is_finite() && *magnitude > 0.0);
    magnitudes.sort_unstable_by(f64::total_cmp);
    magnitudes.get(magnitudes.len().saturating_sub(1) / 2).copied().unwrap_or(0.0)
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

fn assert_exactly(results: &[Buffer], expected: &[&[f64]], way: impl Debug) {
    // Printing tells the two zeros apart, and makes all NaNs alike.
    let results: Vec<_> = results.iter().map(numbers).collect();
    assert_eq!(format!("{results:?}"), format!("{expected:?}"), "{way:?}");
}

/// Checks that both presets give `expected` exactly.
pub(crate) fn assert_results(text: &str, arguments: &[Buffer], expected: &[&[f64]]) {
    for preset in PRESETS {
        assert_exactly(&run(&*compiled(text, &CompileOptions::new(preset)), arguments), expected, preset);
    }
}

/// The module on the interpreter, the CPU and the simulated GPU, each with its name.
pub(crate) fn on_each_device(text: &str) -> [(&'static str, Box<dyn Executable>); 3] {
    let options = CompileOptions::default();
    [
        ("interpreter", Client::cpu().interpret(parse(text)).unwrap()),
        ("cpu", compiled(text, &options)),
        ("gpu_sim", crate::gpu::simulated(text, &options)),
    ]
}

/// Checks that a module without parameters gives `expected` exactly on each device, after a trip through a proto.
pub(crate) fn assert_results_on_each_device(text: &str, expected: &[&[f64]]) {
    let printed = Module::from_proto(parse(text).to_module_proto()).unwrap().to_string();
    assert_eq!(parse(&printed).fingerprint(), parse(text).fingerprint());
    for (device, executable) in on_each_device(&printed) {
        assert_exactly(&run(&*executable, &[]), expected, device);
    }
}

#[test]
fn the_comparison_is_strict() {
    let differs = |shape: &str, got: &str, wanted: &str, ulps: f64| {
        let [got, wanted] =
            [got, wanted].map(|values| interpreted(&format!("e {{ x = {shape} constant({values}) }}"), &[]));
        difference(&got, &wanted, ulps).is_some()
    };
    assert!(differs("f32[2]", "{-0.0, 1}", "{0, 1}", 64.0));
    assert!(differs("f32[3]", "{1, 2, 1e9}", "{1, 2.5, 1e9}", 64.0));
    assert!(differs("bf16[2]", "{1, 1.0625}", "{1, 1}", 64.0));
    assert!(differs("f32[1]", "{3e38}", "{inf}", 64.0));
    assert!(!differs("f32[3]", "{nan, 1.0000001, 1e-9}", "{-nan, 1, 0}", 1.0));
}
