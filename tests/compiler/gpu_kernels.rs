//! The GPU's kernels for tensor cores, attention, long sorts and crowded scatters, on the simulated device.

use helio::{Buffer, CompileOptions, OptPreset};

use crate::gpu::{dump, options, simulated};
use crate::support::{Random, arguments, difference, fractions, interpreted, numbers, run};

fn fast() -> CompileOptions {
    options(OptPreset::FastRuntime)
}

/// Small whole numbers, whose products and sums are exact in every type.
fn whole_numbers(text: &str) -> Vec<Buffer> {
    let mut random = Random::new(7);
    arguments(text, || random.between(-4, 4) as f64)
}

#[track_caller]
fn assert_exact(text: &str, options: CompileOptions, instruction: &str) {
    let arguments = whole_numbers(text);
    assert_eq!(
        difference(&run(&*simulated(text, &options), &arguments), &interpreted(text, &arguments), 0.0),
        None,
        "{text}"
    );
    assert!(dump(text, options).contains(instruction), "no {instruction} in {text}");
}

#[test]
fn convolutions_use_tensor_cores_in_each_type_and_layout() {
    let layouts = [
        ("2,9,10,16", "3,3,16,70", "2,9,10,70", "b01f_01io->b01f"),
        ("1,7,7,32", "24,3,3,32", "1,7,7,24", "b01f_o01i->b01f"),
        ("2,5,11,9", "7,5,3,3", "2,7,11,9", "bf01_oi01->bf01"),
        ("1,3,3,256", "3,3,256,8", "1,3,3,8", "b01f_01io->b01f"),
    ];
    let types = [
        ("bf16", "f32", "m16n8k16.row.col.f32.bf16.bf16"),
        ("f16", "f32", "m16n8k16.row.col.f32.f16.f16"),
        ("f32", "f32", "m16n8k8.row.col.f32.tf32.tf32"),
        ("s8", "s32", "m16n8k32.row.col.s32.s8.s8"),
    ];
    for ((image, window, result, labels), (from, to, form)) in
        layouts.into_iter().flat_map(|layout| types.map(|of| (layout, of)))
    {
        let text = format!(
            "e {{ x = {from}[{image}] parameter(0)  w = {from}[{window}] parameter(1)
                 y = {to}[{result}] convolution(x, w), window={{size=3x3 pad=1_1x1_1}}, dim_labels={labels} }}"
        );
        assert_exact(&text, fast().with_tf32(true), &format!("mma.sync.aligned.{form}"));
        assert_eq!(dump(&text, fast()).contains("mma.sync"), from != "f32", "{text}");
    }
}

fn dot(types: [&str; 3], [rows, depth, columns]: [usize; 3]) -> String {
    let [lhs, rhs, result] = types;
    format!(
        "e {{ x = {lhs}[{rows},{depth}] parameter(0)  w = {rhs}[{columns},{depth}] parameter(1)
             a = {result}[{rows},{depth}] convert(x)  b = {result}[{columns},{depth}] convert(w)
             y = dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}} }}"
    )
}

#[test]
fn dots_of_bytes_use_tensor_cores() {
    assert_exact(&dot(["u8", "s8", "s32"], [70, 80, 33]), fast(), "s32.u8.s8.s32");
    assert_exact(&dot(["s8", "u8", "s32"], [17, 75, 9]), fast(), "s32.s8.u8.s32");
    assert_exact(&dot(["u8", "u8", "u8"], [20, 64, 20]), fast(), "s32.u8.u8.s32");
    assert_exact(&dot(["bf16", "s4", "f32"], [20, 64, 20]), fast(), "f32.bf16.bf16.f32");
    // Enough tiles for blocks of 128 rows.
    assert_exact(&dot(["s8", "s8", "s32"], [32_800, 16, 5]), fast(), "257 blocks");
}

#[test]
fn tf32_rounds_to_nearest_and_keeps_nans() {
    let text = "e { x = f32[1,40,8] parameter(0)  w = f32[2,8,8] parameter(1)
        y = f32[1,39,8] convolution(x, w), window={size=2}, dim_labels=b0f_0io->b0f }";
    let (mut image, mut window) = (vec![0.0f32; 320], vec![0.0f32; 128]);
    (image[0], image[160], window[0]) = (1.0 + 0.75 / 1024.0, f32::from_bits(0x7f80_0001), 1.0);
    let arguments = [Buffer::from_vec(&[1, 40, 8], image).unwrap(), Buffer::from_vec(&[2, 8, 8], window).unwrap()];
    let results = numbers(&run(&*simulated(text, &fast().with_tf32(true)), &arguments)[0]);
    assert!(results[0] == 1.0 + 1.0 / 1024.0 && results[160].is_nan(), "{results:?}");
}

#[test]
fn a_vector_times_quantized_weights_never_stores_their_floats() {
    let text = "e { x = f32[1,512] parameter(0)  q = s8[512,256] parameter(1)  s = f32[256] parameter(2)
        floats = f32[512,256] convert(q)  scales = f32[512,256] broadcast(s), dimensions={1}  w = multiply(floats, scales)
        y = dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0} }";
    let (executable, arguments) = (simulated(text, &fast()), whole_numbers(text));
    // Scaling the sums may change the sign of a zero, which this comparison ignores.
    assert_eq!(numbers(&run(&*executable, &arguments)[0]), numbers(&interpreted(text, &arguments)[0]));
    assert!(executable.temp_bytes() < 512 * 256);
}

/// Grouped attention in `half`, whose scores `s` become `masked` by `masking`. It may use the positions `i` and `j` of the
/// query and the key, and `ALL` stands for the dimensions of the scores.
fn attention(half: &str, [queries, keys, depth, width]: [usize; 4], masking: &str) -> String {
    let (scores, rows) = (format!("[2,{queries},2,{keys}]"), format!("[2,{queries},2]"));
    let masking = masking.replace("ALL", &scores);
    format!(
        "max {{ a = f32[] parameter(0)  b = f32[] parameter(1)  c = maximum(a, b) }}
         sum {{ a = f32[] parameter(0)  b = f32[] parameter(1)  c = add(a, b) }}
         ENTRY main {{
           q = {half}[{queries},2,2,{depth}] parameter(0)  k = {half}[{keys},2,{depth}] parameter(1)
           v = {half}[{keys},2,{width}] parameter(2)  bias = f32[2,{keys}] parameter(3)
           s = f32{scores} dot(q, k), lhs_batch_dims={{1}}, rhs_batch_dims={{1}}, lhs_contracting_dims={{3}}, rhs_contracting_dims={{2}}
           i = s32{scores} iota(), iota_dimension=1  j = s32{scores} iota(), iota_dimension=3
           lowest = f32[] constant(-inf)  zero = f32[] constant(0)  hidden = f32{scores} broadcast(lowest), dimensions={{}}
           {masking}
           top = f32{rows} reduce(masked, lowest), dimensions={{3}}, to_apply=max
           tops = f32{scores} broadcast(top), dimensions={{0,1,2}}  shifted = subtract(masked, tops)  e = exponential(shifted)
           total = f32{rows} reduce(e, zero), dimensions={{3}}, to_apply=sum
           totals = f32{scores} broadcast(total), dimensions={{0,1,2}}  p = divide(e, totals)  w = {half}{scores} convert(p)
           y = f32[2,{queries},2,{width}] dot(w, v), lhs_batch_dims={{0}}, rhs_batch_dims={{1}}, lhs_contracting_dims={{3}}, rhs_contracting_dims={{0}}
         }}"
    )
}

const CAUSAL: &str = "m = compare(j, i), direction=LE  masked = select(m, s, hidden)";
const BIASED: &str =
    "biases = f32ALL broadcast(bias), dimensions={2,3}  capped = tanh(s)  masked = add(capped, biases)";
/// The first tiles of keys are hidden from the later queries by a mask that is known only at run time.
const LATE: &str = "biases = f32ALL broadcast(bias), dimensions={2,3}  known = compare(biases, biases), direction=EQ
    later = compare(j, i), direction=GE  m = and(known, later)  masked = select(m, s, hidden)";

#[test]
fn attention_is_one_kernel_on_tensor_cores() {
    let cases = [
        ("bf16", [192, 192, 64, 64], CAUSAL, 1e-2),
        ("f16", [130, 141, 20, 9], BIASED, 2e-3),
        ("bf16", [150, 170, 32, 32], LATE, 1e-2),
        ("f16", [330, 330, 144, 160], CAUSAL, 2e-3),
    ];
    for (half, sizes, masking, tolerance) in cases {
        let text = attention(half, sizes, masking);
        let (code, arguments) = (dump(&text, fast()), fractions(&text));
        assert!(code.contains(&format!("row.col.f32.{half}.{half}.f32")) && !code.contains("Gemm"), "{text}");
        let [ours, theirs] =
            [run(&*simulated(&text, &fast()), &arguments), interpreted(&text, &arguments)].map(|all| numbers(&all[0]));
        let largest = theirs.iter().fold(0.0, |largest, value| value.abs().max(largest));
        let wrong = ours
            .iter()
            .zip(&theirs)
            .position(|(ours, theirs)| ours.is_nan() || (ours - theirs).abs() > tolerance * largest);
        assert_eq!(wrong.map(|at| (at, ours[at], theirs[at])), None, "{text}");
    }
}

#[test]
fn the_memory_of_attention_is_linear_in_its_length() {
    for half in ["bf16", "f32"] {
        let temp_bytes = |length| simulated(&attention(half, [length, length, 64, 64], CAUSAL), &fast()).temp_bytes();
        let (short, long) = (temp_bytes(8192), temp_bytes(32_768));
        assert!(long <= 4 * short + 4096 && long < 32_768 * 32_768 / 2, "{half}: {short} and {long} bytes");
    }
}

#[test]
fn attention_is_not_fused_where_that_would_round_more() {
    let wide = attention("f32", [192, 192, 64, 64], CAUSAL);
    let halves = attention("bf16", [192, 192, 64, 64], CAUSAL);
    let unnormalized = halves.replace("reduce(e, zero)", "reduce(s, zero)");
    for (text, preset) in
        [(wide, OptPreset::FastRuntime), (halves, OptPreset::FastCompile), (unnormalized, OptPreset::FastRuntime)]
    {
        assert!(!dump(&text, options(preset)).contains("mma.sync"), "{text}");
    }
}

fn sort([rows, length]: [usize; 2]) -> String {
    format!(
        "less {{ a = f32[] parameter(0)  b = f32[] parameter(1)  c = s32[] parameter(2)  d = s32[] parameter(3)
                r = compare(a, b), direction=LT }}
         ENTRY e {{ x = f32[{rows},{length}] parameter(0)  i = s32[{rows},{length}] iota(), iota_dimension=1
                   s = sort(x, i), dimensions={{1}}, is_stable=true, to_apply=less }}"
    )
}

#[test]
fn long_sorts_merge_and_are_stable() {
    for shape in [[1, 1025], [3, 2048], [2, 5000], [1, 17_409]] {
        assert_exact(&sort(shape), fast(), "kernel2");
    }
    // The first pass, and a search and a merge for each doubling.
    let launches = dump(&sort([1, 1 << 20]), fast()).lines().filter(|line| line.starts_with("s: ")).count();
    assert!((21..=22).contains(&launches), "{launches}");
}

#[test]
fn a_sort_with_an_inconsistent_comparator_is_still_a_permutation() {
    let (text, mut random) = (sort([1, 9000]), Random::new(3));
    let arguments = arguments(&text, || if random.one_in(3) { f64::NAN } else { random.between(-999, 999) as f64 });
    let mut positions = numbers(&run(&*simulated(&text, &fast()), &arguments)[1]);
    positions.sort_by(f64::total_cmp);
    assert!(positions.into_iter().eq((0..9000).map(f64::from)));
}

#[test]
fn a_crowded_scatter_is_totalled_in_chunks_if_its_combiner_allows() {
    let text = |element: &str, combiner: &str| {
        format!(
            "c {{ a = {element}[] parameter(0)  b = {element}[] parameter(1)  {combiner} }}
             ENTRY e {{ x = {element}[3,2] parameter(0)  i = s32[3001,1] parameter(1)  u = {element}[3001,2] parameter(2)
                 y = scatter(x, i, u), update_window_dims={{1}}, inserted_window_dims={{0}}, scatter_dims_to_operand_dims={{0}},
                     index_vector_dim=1, to_apply=c }}"
        )
    };
    let launches = |text: &str, preset| {
        assert_exact(text, options(preset), "kernel0");
        dump(text, options(preset)).matches(" blocks of ").count()
    };
    let serial = launches(&text("s32", "r = subtract(b, a)"), OptPreset::FastRuntime);
    let cases = [
        ("s32", "r = add(a, b)", OptPreset::FastCompile, true),
        ("s32", "", OptPreset::FastCompile, true),
        ("f32", "r = add(a, b)", OptPreset::FastRuntime, true),
        ("f32", "r = add(a, b)", OptPreset::FastCompile, false),
        ("bf16", "r = add(a, b)", OptPreset::FastRuntime, false),
    ];
    for (element, combiner, preset, is_chunked) in cases {
        assert_eq!(
            launches(&text(element, combiner), preset),
            serial + usize::from(is_chunked),
            "{element} {combiner}"
        );
    }
}

/// The simulator reports a race if a thread past the end reads the last element while its own thread writes it.
#[test]
fn threads_past_the_end_leave_an_update_in_place_alone() {
    let header = "HloModule m, input_output_alias={ {}: (0, {}) }
        sum { a = f32[] parameter(0)  b = f32[] parameter(1)  c = add(a, b) }";
    let bodies = [
        "x = f32[300] parameter(0)  r = negate(x)",
        "x = f32[9] parameter(0)  y = f32[9,500] parameter(1)  z = f32[] constant(0)
         s = f32[9] reduce(y, z), dimensions={1}, to_apply=sum  r = add(x, s)",
        "x = f32[9,333] parameter(0)  y = f32[9,333] parameter(1)  z = f32[] constant(0)
         s = f32[9] reduce(y, z), dimensions={1}, to_apply=sum  t = f32[9,333] broadcast(s), dimensions={0}  r = add(x, t)",
        "x = f32[40,50] parameter(0)  y = f32[50,40] parameter(1)  t = f32[40,50] transpose(y), dimensions={1,0}  r = add(x, t)",
    ];
    for body in bodies {
        assert_exact(&format!("{header} ENTRY e {{ {body} }}"), fast(), "kernel0");
    }
}
