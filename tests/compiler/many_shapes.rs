//! Symbolic modules, the dispatcher that compiles them for each call, and bundles.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use helio::ElementType::{F32, S32};
use helio::builder::Builder;
use helio::{
    ArrayShape, Buffer, Bundle, Client, CompileOptions, Compiled, Device, Dispatcher, Error, ErrorKind, ExecuteOptions,
    Platform, SymbolicModule,
};

use crate::support::numbers;

const DENSE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/crates/stablehlo/tests/data/dense.export");
const WIDTH: usize = 256;

fn filled(dims: &[usize], value: f32) -> Buffer {
    Buffer::from_vec(dims, vec![value; dims.iter().product()]).unwrap()
}

fn counting(dims: &[usize]) -> Buffer {
    Buffer::from_vec(dims, (0..dims.iter().product()).map(|number: usize| number as f32).collect()).unwrap()
}

/// Takes `x: f32[b, 4]`, and returns the sum of `y = x @ w + bias`, and then `y`.
fn dense() -> SymbolicModule {
    let weights = [("layer.w", counting(&[4, WIDTH])), ("layer.bias", filled(&[WIDTH], 0.5))];
    SymbolicModule::from_file(DENSE).unwrap().with_weights(weights).unwrap()
}

fn call(dispatcher: &Dispatcher, x: Buffer) -> Result<Vec<Buffer>, Error> {
    dispatcher.execute(dispatcher.bind([("x", x)])?, &ExecuteOptions::default())
}

fn assert_is_dense(dispatcher: &Dispatcher, batch: usize) {
    let row = (0..WIDTH).map(|column| (4 * column + 6 * WIDTH) as f64 + 0.5);
    let expected: Vec<_> = row.cycle().take(batch * WIDTH).collect();
    assert_eq!(numbers(&call(dispatcher, filled(&[batch, 4], 1.0)).unwrap()[1]), expected);
}

/// The sum of `x: f32[n]`, and the number of times that the closure has been called.
fn counted_sum() -> (SymbolicModule, Arc<AtomicUsize>) {
    let builds = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&builds);
    let module = SymbolicModule::from_fn(&["x: f32[n]"], move |sizes| {
        counter.fetch_add(1, SeqCst);
        let b = Builder::new("sum");
        b.build(b.parameter("x", F32, &[sizes["n"]]).reduce_sum(&[0]))
    });
    (module.unwrap(), builds)
}

fn dispatcher(module: SymbolicModule, capacity: usize) -> Dispatcher {
    Client::cpu().compile_symbolic(module, &CompileOptions::default(), capacity.try_into().unwrap())
}

fn file_of(bundle: &Bundle) -> Vec<u8> {
    let mut file = Vec::new();
    bundle.write_to(&mut file).unwrap();
    file
}

fn read(file: Vec<u8>) -> Result<Bundle, Error> {
    // SAFETY: these tests compile the code themselves, and a damaged file fails its checksum.
    unsafe { Bundle::from_bytes(file) }
}

#[test]
fn an_export_is_specialized_to_each_call() {
    let dense = dispatcher(dense(), 4);
    for batch in [1, 7, 1] {
        assert_is_dense(&dense, batch);
    }
    let error = call(&dense, filled(&[0, 4], 1.0)).unwrap_err().to_string();
    assert!(error.contains("Expected value >= 1 for dimension variable 'b'"), "{error}");
    let error = call(&dense, filled(&[2, 5], 1.0)).unwrap_err().to_string();
    assert!(error.contains("parameter 0 (x) is f32[b,4], but its array is f32[2,5]"), "{error}");
}

#[test]
fn the_dispatcher_keeps_only_the_most_recently_used() {
    let (module, builds) = counted_sum();
    let sum = dispatcher(module, 2);
    for (length, expected_builds) in [(1, 1), (2, 2), (1, 2), (3, 3), (1, 3), (2, 4)] {
        assert_eq!(numbers(&call(&sum, filled(&[length], 1.0)).unwrap()[0]), [length as f64]);
        assert_eq!(builds.load(SeqCst), expected_builds);
    }
}

#[test]
fn threads_that_meet_one_new_shape_compile_it_once() {
    let (module, builds) = counted_sum();
    let sum = dispatcher(module, 2);
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(numbers(&call(&sum, filled(&[9], 1.0)).unwrap()[0]), [9.0]));
        }
    });
    assert_eq!(builds.load(SeqCst), 1);
}

#[test]
fn a_closure_is_held_to_its_declaration() {
    let module = SymbolicModule::from_fn(&["x: f32[n]", "y: f32[n]"], |_| {
        let b = Builder::new("fixed");
        b.build(b.parameter("x", F32, &[2]) + b.parameter("y", F32, &[2]))
    });
    let error = |lengths: [usize; 2]| {
        let shapes = lengths.map(|length| ArrayShape::new(F32, &[length]));
        module.as_ref().unwrap().specialize_for(&shapes).unwrap_err().to_string()
    };
    assert_eq!(error([2, 3]), "`n` is 2 in parameter 0 (x), but 3 in parameter 1 (y)");
    assert!(error([3, 3]).starts_with("the closure's module does not take what was declared"));
    for declaration in ["x", "x: f32", "x: f33[n]", "x: f32[2*n]"] {
        assert!(SymbolicModule::from_fn(&[declaration], |_| unreachable!()).is_err(), "{declaration}");
    }
}

#[test]
fn a_bundle_runs_each_of_its_sizes_on_each_platform() {
    for device in [Device::host(), Device::simulated_gpu()] {
        let options = CompileOptions::default().with_platform(device.platform());
        let file = file_of(&helio::compile_bundle(&dense(), &[("b", &[1, 3, 8])], &options).unwrap());
        let bundle = read(file.clone()).unwrap();
        assert_eq!(file_of(&bundle), file);
        let dense = Client::minimal(device).load_bundle(&bundle).unwrap();
        for batch in [8, 1, 3] {
            assert_is_dense(&dense, batch);
        }
        let error = call(&dense, filled(&[2, 4], 1.0)).unwrap_err().to_string();
        assert_eq!(error, "no entry of the bundle takes f32[2,4] as f32[b,4] for parameter 0 (x); it has b=1,3,8");
    }
}

#[test]
fn the_smallest_entry_that_fits_is_found() {
    let module = SymbolicModule::from_fn(&["ids: s32[b, n]"], |sizes| {
        let b = Builder::new("next");
        b.build(b.parameter("ids", S32, &[sizes["b"], sizes["n"]]) + 1)
    });
    let sizes: [(_, &[_]); 2] = [("b", &[4, 1, 2]), ("n", &[16, 8, 8])];
    let bundle = helio::compile_bundle(&module.unwrap(), &sizes, &CompileOptions::default()).unwrap();
    assert_eq!(bundle.entries().len(), 6);
    let fitting = |dims: [usize; 2]| {
        bundle.smallest_fitting(&[ArrayShape::new(S32, &dims)]).map(|entry| Vec::from_iter(entry.sizes()))
    };
    assert_eq!(fitting([1, 1]).unwrap(), [("b", 1), ("n", 8)]);
    assert_eq!(fitting([2, 9]).unwrap(), [("b", 2), ("n", 16)]);
    assert_eq!(fitting([3, 8]).unwrap(), [("b", 4), ("n", 8)]);
    assert!(fitting([5, 8]).unwrap_err().to_string().ends_with("it has b=4,1,2 n=16,8"));
}

#[test]
fn a_bundle_holds_its_weights_and_equal_kernels_once() {
    let module = SymbolicModule::from_fn(&["w: f32[512, 512]", "x: f32[b, 512]", "other: f32[100000]"], |sizes| {
        let b = Builder::new("layer");
        let (w, x) = (b.parameter("w", F32, &[512, 512]), b.parameter("x", F32, &[sizes["b"], 512]));
        b.build([x.matmul(w.transpose(&[1, 0])), b.parameter("other", F32, &[100_000]).tanh()])
    });
    let module = module.unwrap().with_weights([("w", counting(&[512, 512]))]).unwrap();
    for (platform, code) in [(Platform::Cpu, &b"\x7fELF"[..]), (Platform::Gpu, b".address_size")] {
        let options = CompileOptions::default().with_platform(platform);
        let file = |sizes| file_of(&helio::compile_bundle(&module, &[("b", sizes)], &options).unwrap());
        let (one, many) = (file(&[1]), file(&[1, 2, 3, 16, 64, 200]));
        assert!(many.len() < 512 * 512 * 4 * 5 / 4, "{platform}: {} bytes", many.len());
        let objects = |file: &[u8]| file.windows(code.len()).filter(|window| window == &code).count();
        let separate: usize = [&[2], &[3], &[16], &[64], &[200]].map(|size| objects(&file(size))).iter().sum();
        // Each entry has the kernel for `other`, so the five further entries save five objects.
        assert!(objects(&many) <= objects(&one) + separate - 5, "{platform}");
    }
}

#[test]
fn an_executable_reads_as_a_bundle_but_not_the_reverse() {
    let options = CompileOptions::default();
    let (compiled, mut file) = (helio::compile(dense().specialize(&[("b", 2)]).unwrap(), &options), Vec::new());
    compiled.unwrap().write_to(&mut file).unwrap();
    assert_is_dense(&Client::cpu().load_bundle(&read(file).unwrap()).unwrap(), 2);

    let file = file_of(&helio::compile_bundle(&dense(), &[("b", &[1, 2])], &options).unwrap());
    // SAFETY: this test has just compiled it.
    let error = unsafe { Compiled::from_bytes(file.clone()) }.unwrap_err();
    assert!(error.to_string().contains("bundle"), "{error}");
    for position in (0..file.len()).step_by(997) {
        let mut damaged = file.clone();
        damaged[position] ^= 1;
        assert_eq!(read(damaged).unwrap_err().kind(), ErrorKind::InvalidExecutable);
    }
}

#[test]
fn the_sizes_must_be_those_of_the_variables() {
    for sizes in [&[][..], &[("b", &[][..])], &[("n", &[1])], &[("b", &[1]), ("b", &[2])], &[("b", &[1]), ("n", &[2])]]
    {
        for module in [dense(), SymbolicModule::from_fn(&["x: f32[b]"], |_| unreachable!()).unwrap()] {
            let error = helio::compile_bundle(&module, sizes, &CompileOptions::default()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidModule, "{sizes:?}: {error}");
        }
    }
}

#[test]
fn weights_settle_the_variables_that_they_have() {
    let module = SymbolicModule::from_fn(&["w: f32[d]", "x: f32[b, d]"], |sizes| {
        let b = Builder::new("scores");
        let w = b.parameter("w", F32, &[sizes["d"]]);
        b.build(b.parameter("x", F32, &[sizes["b"], sizes["d"]]).matmul(w))
    });
    let module = module.unwrap().with_weights([("w", counting(&[4]))]).unwrap();
    assert_eq!(module.variables(), ["b"]);
    assert!(module.specialize(&[("b", 1), ("d", 4)]).is_ok());
    let error = module.specialize(&[("b", 1), ("d", 5)]).unwrap_err();
    assert_eq!(error.to_string(), "`d` is 4 in the weights, and cannot be 5");
    let bundle = helio::compile_bundle(&module, &[("b", &[2])], &CompileOptions::default()).unwrap();
    for scores in [Client::cpu().load_bundle(&bundle).unwrap(), dispatcher(module, 1)] {
        assert_eq!(numbers(&call(&scores, filled(&[2, 4], 1.0)).unwrap()[0]), [6.0, 6.0]);
    }
}
