//! Modules over whole arrays give the same results however they are sharded.

use std::fmt::Write;

use helio::builder::Builder;
use helio::runner::{ArgumentMode, Arguments, DeviceType, Program, RunOptions};
use helio::{Buffer, Client, Cluster, CompileOptions, ElementType, ErrorKind, OptPreset};
use proptest::prelude::*;

use crate::generator;
use crate::random_graphs::config;
use crate::support::{Random, arguments, compiled, difference, dumped, interpreted, parse, run, small_integers};

/// Meshes of the same number of devices. Some of them do not refine each other.
const MESHES: [&[&[usize]]; 6] =
    [&[&[2]], &[&[3]], &[&[4], &[2, 2]], &[&[2, 3], &[3, 2], &[6]], &[&[2, 4], &[4, 2], &[2, 2, 2], &[8]], &[&[1, 5]]];

/// Gives a random sharding to about one array in `odds`, and to most parameters.
fn with_shardings(text: &str, random: &mut Random, odds: usize) -> String {
    let meshes = random.pick(&MESHES);
    let count: usize = meshes[0].iter().product();
    let (usual, mut sharded) = (random.pick(meshes), String::new());
    for line in text.lines() {
        sharded += &line.replace("HloModule random", &format!("HloModule random, num_partitions={count}"));
        let shape = line.split_whitespace().skip_while(|&word| word != "=").nth(1).unwrap_or("[]");
        let is_chosen = if line.contains("parameter(") { !random.one_in(4) } else { random.one_in(odds) };
        if is_chosen && !shape.starts_with('(') && !shape.ends_with("[]") {
            let (mesh, rank) = (if random.one_in(8) { random.pick(meshes) } else { usual }, shape.split(',').count());
            let mut dims = vec![Vec::new(); rank];
            for axis in random.permutation(mesh.len()) {
                dims.get_mut(random.below(rank * 4) / 3).into_iter().for_each(|dim| dim.push(format!("'a{axis}'")));
            }
            dims.iter_mut().filter(|_| random.one_in(5)).for_each(|dim| dim.push("?".into()));
            let dims: Vec<_> = dims.iter().map(|dim| format!("{{{}}}", dim.join(","))).collect();
            let axes: Vec<_> = mesh.iter().enumerate().map(|(axis, size)| format!("'a{axis}'={size}")).collect();
            let order: Vec<_> = random.permutation(count).iter().map(usize::to_string).collect();
            let order = if random.one_in(20) { format!(", device_ids=({})", order.join(",")) } else { String::new() };
            write!(sharded, ", sharding={{mesh[{}]{order}, [{}]}}", axes.join(","), dims.join(", ")).unwrap();
        }
        sharded.push('\n');
    }
    sharded
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn random_shardings_change_no_result(seed in any::<u64>().no_shrink(), op_count in 1..12usize) {
        let mut random = Random::new(!seed);
        let (text, odds) = (generator::module(seed, op_count, OptPreset::FastCompile), random.pick(&[2, 4, 16]));
        let arguments = arguments(&text, || random.between(-700, 700) as f64 / 100.0);
        let (expected, text) = (interpreted(&text, &arguments), with_shardings(&text, &mut random, odds));
        // If no sharding splits an array, this is the program of each of several devices.
        let executable = compiled(&text, &CompileOptions::new(OptPreset::FastCompile));
        if executable.signature().device_count() == 1 {
            prop_assert_eq!(difference(&run(&*executable, &arguments), &expected, 0.0), None, "{}", text);
        }
    }
}

const COMBINERS: &str = "sum { a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }
    at_least { a = f32[] parameter(0)  b = f32[] parameter(1)  c = pred[] compare(a, b), direction=GE }";

/// Checks a module on four devices against one, and returns the collectives of its partitioned form with their shapes.
/// `ROWS`, `COLUMNS` and `WHOLE` stand for the shardings of a matrix.
fn collectives_of(body: &str) -> Vec<String> {
    let text = format!("HloModule m, num_partitions=4\n{COMBINERS}\nENTRY main {{ {body} }}")
        .replace("ROWS", "sharding={devices=[4,1]<=[4]}")
        .replace("COLUMNS", "sharding={devices=[1,4]<=[4]}")
        .replace("WHOLE", "sharding={replicated}");
    let single = text.replace("num_partitions=4", "num_partitions=1");
    let arguments = small_integers(&single);
    let expected = interpreted(&single, &arguments);
    for results in [interpreted(&text, &arguments), run(&*compiled(&text, &CompileOptions::default()), &arguments)] {
        assert_eq!(difference(&results, &expected, 0.0), None, "{text}");
    }
    let collective = |line: &str| {
        let (shape, op) = line.split_once(" = ")?.1.split_once('(')?.0.split_once(' ')?;
        ["all-", "collective-", "reduce-scatter"]
            .iter()
            .any(|start| op.starts_with(start))
            .then(|| format!("{op} {shape}"))
    };
    dumped(&text, "input.hlo").lines().filter_map(collective).collect()
}

#[test]
fn a_product_sums_its_parts_with_the_cheapest_collective() {
    let product = |x: &str, w: &str, y: &str| {
        collectives_of(&format!(
            "x = f32[16,64] parameter(0), {x}  w = f32[64,8] parameter(1), {w}
             y = f32[16,8] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}, {y}"
        ))
    };
    assert_eq!(product("ROWS", "WHOLE", "ROWS"), [""; 0]);
    assert_eq!(product("COLUMNS", "ROWS", "WHOLE"), ["all-reduce f32[16,8]"]);
    assert_eq!(product("COLUMNS", "ROWS", "ROWS"), ["reduce-scatter f32[4,8]"]);
}

#[test]
fn a_window_exchanges_only_its_halos() {
    let window = "x = f32[30,5] parameter(0), ROWS  zero = f32[] constant(0)
        y = f32[30,5] reduce-window(x, zero), window={size=3x1 pad=1_1x0_0}, to_apply=sum, ROWS";
    assert_eq!(collectives_of(window), ["collective-permute f32[1,5]"; 2]);
    let roll = "x = f32[32,5] parameter(0), ROWS
        a = f32[2,5] slice(x), slice={[30:32], [0:5]}  b = f32[30,5] slice(x), slice={[0:30], [0:5]}
        y = f32[32,5] concatenate(a, b), dimensions={0}, ROWS";
    assert_eq!(collectives_of(roll), ["collective-permute f32[2,5]"]);
}

#[test]
fn the_gradient_of_a_pool_exchanges_only_its_halos() {
    for (size, stride, rows) in [(3, 2, 29), (2, 2, 32), (2, 3, 31), (5, 1, 14)] {
        let windows = (rows - size) / stride + 1;
        let maximum = format!(
            "x = f32[{rows},5] parameter(0), ROWS  dy = f32[{windows},5] parameter(1), ROWS  zero = f32[] constant(0)
             dx = f32[{rows},5] select-and-scatter(x, dy, zero), window={{size={size}x1 stride={stride}x1}},
               select=at_least, scatter=sum, ROWS"
        );
        assert!(collectives_of(&maximum).iter().all(|op| op.starts_with("collective-permute")), "{maximum}");
    }
    let spread = "x = f32[16,5] parameter(0), ROWS  zero = f32[] constant(0)
        y = f32[34,5] pad(x, zero), padding=2_1_1x0_0_0, ROWS";
    assert!(collectives_of(spread).iter().all(|op| op == "collective-permute f32[1,5]"));
}

#[test]
fn a_cumulative_sum_exchanges_only_its_totals() {
    for padding in ["29_0", "0_29"] {
        let scan = format!(
            "x = f32[30,5] parameter(0), ROWS  zero = f32[] constant(0)
             y = f32[30,5] reduce-window(x, zero), window={{size=30x1 pad={padding}x0_0}}, to_apply=sum, ROWS"
        );
        assert_eq!(collectives_of(&scan), ["all-gather f32[4,5]"]);
    }
}

#[test]
fn a_device_is_sent_only_the_rows_that_it_lacks() {
    let half = "x = f32[32,5] parameter(0), ROWS  y = f32[16,5] slice(x), slice={[0:16], [0:5]}, ROWS";
    assert_eq!(collectives_of(half), ["collective-permute f32[4,5]"; 2]);
    let flat = "x = f32[15,8] parameter(0), ROWS  y = f32[60,2] reshape(x), ROWS";
    assert_eq!(collectives_of(flat), ["collective-permute f32[6]"]);
}

#[test]
fn partial_sums_that_are_added_share_a_collective() {
    let gradient = "x = f32[64,4] parameter(0), ROWS  y = f32[64,4] parameter(1), ROWS
        a = f32[4,4] dot(x, y), lhs_contracting_dims={0}, rhs_contracting_dims={0}
        b = f32[4,4] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}
        turned = f32[4,4] transpose(a), dimensions={1,0}  total = f32[4,4] add(turned, b), WHOLE";
    assert_eq!(collectives_of(gradient), ["all-reduce f32[4,4]"]);
}

#[test]
fn a_sharded_table_stays_where_it_is() {
    let lookup = "table = f32[99,8] parameter(0), ROWS  ids = s32[6,1] parameter(1), WHOLE
        y = f32[6,8] gather(table, ids), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0},
            index_vector_dim=1, slice_sizes={1,8}, WHOLE";
    assert_eq!(collectives_of(lookup), ["all-reduce f32[6,8]"]);
}

#[test]
fn another_dimension_is_reached_by_an_all_to_all() {
    assert_eq!(
        collectives_of("x = f32[16,8] parameter(0), ROWS  y = f32[16,8] copy(x), COLUMNS"),
        ["all-to-all f32[4,8]"]
    );
}

#[test]
fn each_device_draws_its_own_rows_of_the_same_bits() {
    let bits = "state = u64[2] constant({7, 18446744073709551614})
        drawn = (u64[2], u32[16,6]) rng-bit-generator(state), algorithm=rng_philox
        next = u64[2] get-tuple-element(drawn), index=0  bits = u32[16,6] get-tuple-element(drawn), index=1, ROWS
        both = (u64[2], u32[16,6]) tuple(next, bits)";
    assert_eq!(collectives_of(bits), [""; 0]);
}

#[test]
fn gathering_everything_is_reported_with_the_source_line() {
    let text = r#"HloModule m, num_partitions=2
        library { x = c64[8] parameter(0)  y = c64[8] fft(x), fft_type=FFT, fft_length={8} }
        ENTRY main { x = c64[8] parameter(0), sharding={devices=[2]<=[2]}
          z = c64[8] call(x), to_apply=library, metadata={source_file="model.py" source_line=12} }"#;
    let compiled = helio::compile(parse(text), &CompileOptions::default()).unwrap();
    let expected =
        "y at model.py:12: fft cannot be divided along dimension 0 of its operand c64[8], so the devices gather that";
    assert_eq!(compiled.warnings(), [expected]);
}

#[test]
fn a_sharding_that_does_not_fit_is_an_error() {
    for (body, cause) in [
        ("x = f32[4] parameter(0), sharding={devices=[4]<=[4]}", "x: its sharding is over 4 devices"),
        ("x = f32[4] parameter(0), sharding={devices=[2,1]<=[2]}", "x: its sharding has 2 dimensions"),
        ("x = f32[4] parameter(0), sharding={devices=[2]0,5}", "x: its sharding does not list each device once"),
        (
            "x = f32[4] parameter(0), sharding={devices=[2]<=[2]}
             y = f32[3] custom-call(x), custom_call_target=\"SPMDFullToShardShape\"",
            "y: its sharding does not make f32[3] the part of f32[4]",
        ),
        (
            "x = f32[4] parameter(0), sharding={devices=[2]<=[2]}
             y = f32[3] custom-call(), custom_call_target=\"xla.sdy.ShardingGroup\"",
            "y: it must return its only operand",
        ),
        (
            "x = f32[4,2] parameter(0), sharding={devices=[2,1]<=[2]}
             y = f32[2,2] custom-call(x), custom_call_target=\"SPMDFullToShardShape\"
             z = f32[2,2] custom-call(y), custom_call_target=\"Sharding\", sharding={devices=[1,2]<=[2]}",
            "y: an array inside its region is sharded along a manual axis",
        ),
    ] {
        let module = parse(&format!("HloModule m, num_partitions=2 ENTRY main {{ {body} }}"));
        let error = helio::compile(module, &CompileOptions::default()).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidModule && error.to_string().starts_with(cause), "{error}");
    }
}

#[test]
fn a_module_that_is_said_to_be_partitioned_is_left_alone() {
    let text = "HloModule m, num_partitions=2 ENTRY main { x = f32[4] parameter(0), sharding={devices=[2]<=[2]} }";
    let [parts, given] = [parse(text), parse(text).assume_partitioned()].map(|module| {
        helio::compile(module, &CompileOptions::default()).unwrap().signature().parameters()[0].to_string()
    });
    assert_eq!([parts, given], ["f32[2]", "f32[4]"]);
}

fn layer(b: &Builder, is_sharded: bool) -> helio::Module {
    let (mut x, mut w) = (b.parameter("x", ElementType::S32, &[7, 6]), b.parameter("w", ElementType::S32, &[6, 5]));
    if is_sharded {
        (x, w) = (x.sharded(&[&["data"], &["model"]]), w.sharded(&[&["model"], &[]]));
    }
    b.build(x.matmul(w)).unwrap()
}

#[test]
fn the_runner_makes_up_and_returns_whole_arrays() {
    let cluster = Cluster::local(Cluster::DEFAULT_TIMEOUT);
    let results = |builder: Builder, is_sharded: bool, device: DeviceType| -> Vec<Buffer> {
        let options = CompileOptions::default().with_platform(device.platform());
        let compiled =
            helio::compile(layer(&builder.with_devices(2, if is_sharded { 6 } else { 1 }), is_sharded), &options);
        let program = Program::load(compiled.unwrap(), device, Client::cpu().custom_calls(), &cluster).unwrap();
        assert_eq!(program.stacked_parameters()[0].dims(), [2, 7, 6]);
        let outcome = program.run(Arguments::MadeUp(ArgumentMode::Random { seed: 3 }), &RunOptions::default()).unwrap();
        outcome.results().unwrap().iter().map(|result| result.try_clone().unwrap()).collect()
    };
    let expected = results(Builder::new("layer"), false, DeviceType::Host);
    for device in [DeviceType::Host, DeviceType::SimulatedGpu] {
        let mesh = Builder::new("layer").with_mesh(&[("data", 2), ("model", 3)]);
        assert_eq!(difference(&results(mesh, true, device), &expected, 0.0), None);
    }
}

#[test]
fn the_builder_refuses_axes_that_do_not_fit() {
    for (axes, cause) in [
        (&[&["x"][..], &["x"]][..], "the axis \"x\" is used twice"),
        (&[&["y"], &[]], "the mesh must have exactly one axis \"y\""),
        (&[&["x"]], "there are axes for 1 dimensions of f32[2,2]"),
    ] {
        let b = Builder::new("m").with_mesh(&[("x", 2)]);
        let error = b.build(b.parameter("p", ElementType::F32, &[2, 2]).sharded(axes)).unwrap_err().to_string();
        assert!(error.contains("sharded.rs") && error.ends_with(cause), "{error}");
    }
}
