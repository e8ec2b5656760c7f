//! Bad input gives an error that names its place, and never a panic.

use std::fmt::Write;

use fastrand::Rng;
use stablehlo::limits::{MAX_CALL_DEPTH, MAX_NESTING};
use stablehlo::{Error, ErrorKind, Program};

/// Reads a program and specializes it, with 2 for each variable.
fn convert(bytes: impl Into<Vec<u8>>) -> Result<hlo_ir::Module, Error> {
    let program = Program::read(bytes.into().into())?;
    program.specialize_sizes(&program.variables().iter().map(|name| (name.as_str(), 2)).collect::<Vec<_>>())
}

fn function(body: &str) -> String {
    format!("func.func @main(%x: tensor<2xf32>, %n: tensor<1xi32>) {{\n{body}\nreturn\n}}")
}

#[test]
fn errors_name_the_place_and_the_cause() {
    use ErrorKind::*;
    for (body, kind, message) in [
        ("%0 = stablehlo.add %x, %y : tensor<2xf32>", Invalid, "2:24: the value is not defined, at `%y"),
        ("%x = stablehlo.abs %x : tensor<2xf32>", Invalid, "2:1: %x is defined twice"),
        ("%0 = stablehlo.abs %x : tensor<2xf33>", Invalid, "2:34: expected a type"),
        ("%0 = stablehlo.abs %x : (tensor<3xf32>) -> tensor<2xf32>", Invalid, "2:26: operand 0 has another type"),
        ("%0 = stablehlo.constant dense<[1, 2]> : tensor<3xi8>", Invalid, "2:31: expected 3 elements, found 2"),
        ("%0 = stablehlo.constant dense<256> : tensor<i8>", Invalid, "2:31: expected a number of type i8"),
        ("%0 = stablehlo.constant dense<\"0x00\"> : tensor<f32>", Invalid, "2:31: 1 bytes are not the data"),
        (
            "%0 = stablehlo.constant dense_resource<w> : tensor<f32>",
            Invalid,
            "2:1: stablehlo.constant: the file has no",
        ),
        (
            "%0 = stablehlo.abs %x : tensor<3xf32> loc(\"jit(f)/abs\"(\"f.py\":4:1))",
            Invalid,
            "2:1: stablehlo.abs (jit(f)/abs, at f.py:4): result 0 is f32[2], but its type is written as tensor<3xf32>",
        ),
        (
            "call @main(%x, %n) : (tensor<2xf32>, tensor<1xi32>) -> ()",
            Unsupported,
            "2:1: func.call @main: the recursive",
        ),
        ("%0 = stablehlo.reverse %x, axes = [0] : tensor<2xf32>", Invalid, "2:28: the op has no such attribute"),
        (
            "%0 = \"stablehlo.reverse\"(%x) {dimension = array<i64: 0>} : (tensor<2xf32>) -> tensor<2xf32>",
            Invalid,
            "2:1: stablehlo.reverse: the attribute `dimensions` is missing",
        ),
        (
            "%0 = stablehlo.compare LT, %x, %x, TOTAL_ORDER : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xi1>",
            Invalid,
            "2:1: stablehlo.compare: the attribute `compare_type` cannot be TOTAL_ORDER",
        ),
        ("%0 = stablehlo.frob %x : tensor<2xf32>", Unsupported, "2:1: stablehlo.frob: this op is not supported"),
        ("%0 = arith.addf %x, %x : tensor<2xf32>", Unsupported, "2:6: the op `arith.addf` is not supported"),
        (
            "%0 = stablehlo.convert %x : (tensor<2xf32>) -> tensor<2xtf32>",
            Unsupported,
            "2:1: stablehlo.convert: the element",
        ),
        (
            "%0 = stablehlo.dynamic_iota %n, dim = 0 : (tensor<1xi32>) -> tensor<?xi32>",
            Unsupported,
            "2:1: stablehlo.dynamic_iota: taking the shape from data that is known only at run time",
        ),
    ] {
        let error = convert(function(body)).unwrap_err();
        assert!(error.kind() == kind && error.to_string().starts_with(message), "{error}");
    }
}

/// Functions that each call the next `calls` times, each time with another size.
fn call_chain(length: usize, calls: usize) -> String {
    const TYPE: &str = "tensor<i64>";
    let mut text = format!(
        "func.func @main(%n: {TYPE} {{jax.global_constant = \"n\"}}) {{ call @f0(%n) : ({TYPE}) -> () return }}\n"
    );
    for level in 0..length {
        writeln!(text, "func.func @f{level}(%n: {TYPE}) {{ %twice = stablehlo.add %n, %n : {TYPE}").unwrap();
        // Only a value that a size or an assertion depends on makes a new version of a function.
        text += "%yes = stablehlo.constant dense<true> : tensor<i1>\n";
        writeln!(text, "stablehlo.custom_call @shape_assertion(%yes, %n) : (tensor<i1>, {TYPE}) -> ()").unwrap();
        for call in 0..if level + 1 < length { calls } else { 0 } {
            writeln!(text, "%c{call} = stablehlo.constant dense<{call}> : {TYPE}").unwrap();
            writeln!(text, "%v{call} = stablehlo.add %twice, %c{call} : {TYPE}").unwrap();
            writeln!(text, "call @f{}(%v{call}) : ({TYPE}) -> ()", level + 1).unwrap();
        }
        text += "return }\n";
    }
    text
}

#[test]
fn limits_stop_deep_and_explosive_input() {
    let region = "\"stablehlo.case\"(%i) ({";
    let doubling: String = (0..60).map(|level| format!("!t{} = tuple<!t{level}, !t{level}>\n", level + 1)).collect();
    for (text, cause) in [
        (function(&format!("stablehlo.abs %x {{a = {}", "[".repeat(100_000))), "nesting exceeds"),
        (function(&format!("stablehlo.abs %x : {}", "tuple<".repeat(100_000))), "nesting exceeds"),
        (function(&format!("stablehlo.abs %x : f32 loc({}", "\"a\"(".repeat(100_000))), "nesting exceeds"),
        (
            function(&format!("%i = stablehlo.constant dense<0> : tensor<i32> {}", region.repeat(100_000))),
            "nesting exceeds",
        ),
        (format!("!t0 = tensor<f32>\n{doubling}"), "counted once for each use, exceeds"),
        (call_chain(MAX_CALL_DEPTH, 1), "depth of calls and regions exceeds"),
        (call_chain(50, 2), "once for each set of sizes that it is passed, exceeds"),
    ] {
        let error = convert(text).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn the_deepest_programs_fit_a_small_stack() {
    let depth = MAX_NESTING - 4;
    let (open, close) =
        ("\"stablehlo.case\"(%i) ({".repeat(depth), "stablehlo.return }) : (tensor<i32>) -> () ".repeat(depth));
    let regions = function(&format!("%i = stablehlo.constant dense<0> : tensor<i32> {open}{close}"));
    let run =
        move || [regions, call_chain(MAX_CALL_DEPTH - 1, 1)].map(|text| convert(text).unwrap().computations().len());
    let counts = std::thread::Builder::new().stack_size(1 << 20).spawn(run).unwrap().join().unwrap();
    assert_eq!(counts, [depth + 1, MAX_CALL_DEPTH]);
}

fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>, is_text: bool) {
    const NUMBERS: [&str; 8] = ["0", "1", "-1", "?", "65", "4294967296", "9223372036854775807", "-9223372036854775808"];
    let at = rng.usize(..bytes.len());
    let span = at..(at + rng.usize(1..12)).min(bytes.len());
    let word_at = |bytes: &[u8], at: usize| {
        let is_outside = |byte: &u8| !byte.is_ascii_alphanumeric() && *byte != b'_';
        let start = bytes[..at].iter().rposition(is_outside).map_or(0, |before| before + 1);
        start..bytes[at..].iter().position(is_outside).map_or(bytes.len(), |length| at + length)
    };
    match (rng.u8(..12), is_text) {
        (0, _) => bytes.truncate(at + 1),
        (1, _) if span.len() < bytes.len() => drop(bytes.drain(span)),
        (2, _) => {
            let (copied, to) = (bytes[span].to_vec(), rng.usize(..bytes.len()));
            bytes.splice(to..to, copied);
        }
        (3, _) => bytes[at] = rng.u8(..),
        // Most changes keep the syntax whole, so that they reach the conversion.
        (4..8, true) => {
            if let Some(digit) = bytes[at..].iter().position(u8::is_ascii_digit) {
                bytes.splice(at + digit..=at + digit, NUMBERS[rng.usize(..NUMBERS.len())].bytes());
            }
        }
        (_, true) => {
            let other = bytes[word_at(bytes, rng.usize(..bytes.len()))].to_vec();
            bytes.splice(word_at(bytes, at), other);
        }
        (4..8, false) => bytes[at] ^= 1 << rng.u8(..8),
        (_, false) => bytes[at] = rng.u8(..32) << 1 | 1,
    }
}

/// To fuzz for longer, set `MUTATIONS` to the number for each file, and `SEED`. `CORPUS` names another folder of files.
fn survives_mutations(extensions: &[&str]) {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let folder = std::env::var("CORPUS").unwrap_or_else(|_| format!("{}/tests/data", env!("CARGO_MANIFEST_DIR")));
    let mut paths: Vec<_> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| extensions.iter().any(|extension| path.extension().is_some_and(|own| own == *extension)));
    let (mut accepted, mut refused) = (0, 0);
    for path in paths {
        let original = std::fs::read(&path).unwrap();
        for seed in (setting("SEED", 0)..).take(setting("MUTATIONS", 2000) as usize) {
            let (mut rng, mut bytes) = (Rng::with_seed(seed), original.clone());
            (0..rng.u8(1..=2)).for_each(|_| mutate(&mut rng, &mut bytes, extensions == ["mlir"]));
            match std::panic::catch_unwind(|| convert(bytes).is_ok()) {
                Ok(true) => accepted += 1,
                Ok(false) => refused += 1,
                Err(_) => panic!("{} with seed {seed}", path.display()),
            }
        }
    }
    println!("{accepted} were accepted and {refused} refused");
    assert!(accepted > 0 && refused > 0, "the mutations should be neither all harmless nor all fatal");
}

#[test]
fn text_survives_mutations() {
    survives_mutations(&["mlir"]);
}

#[test]
fn bytecode_survives_mutations() {
    survives_mutations(&["mlirbc", "vhlo"]);
}

#[test]
fn exports_survive_mutations() {
    survives_mutations(&["export"]);
}
