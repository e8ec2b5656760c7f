use executable::{Buffer, Call, CustomCallRegistry, Executable, ExecuteOptions, Platform};
use hlo_interpreter::{Interpreter, fold};
use hlo_ir::{ArrayShape, BinaryOp, ElementType, Literal, Op, Shape, parse_text};

const CALLEES: &str = "
    add { a = f32[] parameter(0)  b = f32[] parameter(1)  r = add(a, b) }
    less { a = f32[] parameter(0)  b = f32[] parameter(1)  r = compare(a, b), direction=LT }
    minus { a = f32[] parameter(0)  b = f32[] parameter(1)  r = f32[] reshape(f32[1] reshape(subtract(a, b))) }
    small { i = s32[] parameter(0)  r = compare(i, s32[] constant(100)), direction=LT }
    double { i = s32[] parameter(0)  r = add(i, i) }
    negate { i = s32[] parameter(0)  r = negate(i) }";

fn load(body: &str, registry: &CustomCallRegistry) -> Result<Interpreter, hlo_interpreter::LoadError> {
    Interpreter::new(parse_text(&format!("{CALLEES} ENTRY e {{ {body} }}")).unwrap(), registry)
}

fn run(body: &str, registry: &CustomCallRegistry) -> Vec<Buffer> {
    load(body, registry).unwrap().execute(Vec::new(), &ExecuteOptions::default().with_seed(0)).unwrap()
}

/// Evaluates an expression in which `$shape value$` is a constant, and compares its bits with such a constant's.
#[track_caller]
fn check(expression: &str, expected: &str) {
    let constant = |text: &str| {
        let (shape, value) =
            text.split_at(if text.starts_with('(') { text.find(") ").unwrap() + 1 } else { text.find(' ').unwrap() });
        format!("{shape} constant({value})")
    };
    let parts = expression
        .split('$')
        .enumerate()
        .map(|(position, part)| if position % 2 == 1 { constant(part) } else { part.into() });
    let [actual, expected] = [parts.collect(), constant(expected)].map(|text: String| {
        let results = run(&format!("r = {text}"), &CustomCallRegistry::new());
        results.iter().map(|result| (result.shape().to_string(), result.as_bytes().to_vec())).collect::<Vec<_>>()
    });
    assert_eq!(actual, expected);
}

#[test]
fn integer_corners() {
    check("divide($s8[3] {5,-128,-7}$, $s8[3] {0,-1,2}$)", "s8[3] {-1,-128,-3}");
    check("remainder($s8[3] {5,-128,-7}$, $s8[3] {0,-1,2}$)", "s8[3] {5,0,-1}");
    check("shift-right-arithmetic($u4[2] {8,4}$, $u4[2] {9,1}$)", "u4[2] {15,2}");
    check("shift-left($s64[2] {1,1}$, $s64[2] {64,-1}$)", "s64[2] {0,0}");
    check("mulhi($u64[] 18446744073709551615$, $u64[] 18446744073709551615$)", "u64[] 18446744073709551614");
    check("power($s32[4] {3,2,-1,0}$, $s32[4] {4,-1,-3,0}$)", "s32[4] {81,0,-1,1}");
    check("count-leading-zeros($s4[2] {0,1}$)", "s4[2] {4,3}");
}

#[test]
fn floats_round_once() {
    check("s8[3] convert($f32[3] {nan,1e9,-1.9}$)", "s8[3] {0,127,-1}");
    // 2^60 + 2^36 + 1 is just above a tie, which f64 would make exact.
    check("f32[] convert($s64[] 1152921573326323713$)", "f32[] 1152921642045800448");
    check("fma($bf16[] 7$, $bf16[] 37$, $bf16[] -1e-30$)", "bf16[] 258");
    check("maximum($f32[2] {-0,1}$, $f32[2] {0,nan}$)", "f32[2] {0,nan}");
    check("compare($f32[2] {-0,-nan}$, $f32[2] {0,-inf}$), direction=LT, order=TOTAL", "pred[2] {true,true}");
    check("reduce-precision($f32[3] {1.375,1e6,1e-6}$), exponent_bits=5, mantissa_bits=2", "f32[3] {1.5,inf,0}");
    check("reduce($f32[3] {1e9,1,-1e9}$, $f32[] 2$), dimensions={0}, to_apply=add", "f32[] 3");
    check("sqrt($c64[2] {(-4,-0),(3,4)}$)", "c64[2] {(0,-2),(2,1)}");
    check("divide($c128[] (1e300,1e300)$, $c128[] (1e300,1e300)$)", "c128[] (1,0)");
}

#[test]
fn movement() {
    check("pad($s8[3] {1,2,3}$, $s8[] 9$), padding=-1_1_1", "s8[5] {9,2,9,3,9}");
    check("s8[4] bitcast($s8[2,2]{0,1} {{1,2},{3,4}}$)", "s8[4] {1,3,2,4}");
    check("u4[1,2] bitcast-convert($u8[1] {33}$)", "u4[1,2] {{1,2}}");
    check("dynamic-update-slice($s8[3] {1,2,3}$, $s8[2] {7,8}$, $u8[] 200$)", "s8[3] {1,7,8}");
    let numbers = "index_vector_dim=1, offset_dims={1}, start_index_map={0}, slice_sizes={2}";
    check(&format!("gather($s8[3] {{1,2,3}}$, $s32[2] {{-5,5}}$), {numbers}"), "s8[2,2] {{1,2},{2,3}}");
    let numbers = "index_vector_dim=1, update_window_dims={1}, scatter_dims_to_operand_dims={0}, to_apply=minus";
    let operands = "$f32[3] {0,0,0}$, $s32[3] {0,2,1}$, $f32[3,2] {{1,2},{4,8},{16,32}}$";
    check(&format!("scatter({operands}), {numbers}"), "f32[3] {-1,-18,-32}");
}

#[test]
fn windows_and_order() {
    check("reduce-window($f32[2] {1,2}$, $f32[] 10$), window={size=2 pad=1_0}, to_apply=add", "f32[2] {21,13}");
    let operands = "$f32[3] {5,1,7}$, $f32[2] {2,4}$, $f32[] 0$";
    check(&format!("select-and-scatter({operands}), window={{size=2}}, select=less, scatter=add"), "f32[3] {0,6,0}");
    check("sort($f32[4] {0,3,-0,-1}$), dimensions={0}, to_apply=less", "f32[4] {-1,0,-0,3}");
    check("topk($f32[4] {1,nan,3,3}$), k=3", "(f32[3], s32[3]) ({nan,3,3}, {1,2,3})");
    let top_k = "(s8[1], s32[1]) custom-call($s8[2] {-1,4}$), custom_call_target=\"TopK\"";
    check(top_k, "(s8[1], s32[1]) ({4}, {1})");
}

#[test]
fn linear_algebra() {
    check(
        "s32[] dot($s8[2] {100,100}$, $u8[2] {200,1}$), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
        "s32[] 20100",
    );
    let numbers = "lhs_contracting_dims={1}, rhs_contracting_dims={1}, lhs_ragged_dims={0}, rhs_group_dims={0}";
    let operands = "$f32[3,1] {{1},{2},{3}}$, $f32[2,1,1] {{{10}},{{100}}}$, $s32[2] {1,1}$";
    check(&format!("ragged-dot({operands}), {numbers}"), "f32[3,1] {{10},{200},{0}}");
    let window = "window={size=2 pad=1_0 rhs_reversal=1}, dim_labels=bf0_oi0->bf0";
    check(
        &format!("convolution($f32[1,1,2] {{{{{{1,2}}}}}}$, $f32[1,1,2] {{{{{{1,10}}}}}}$), {window}"),
        "f32[1,1,2] {{{1,12}}}",
    );
    check("cholesky($f32[2,2] {{4,2},{7,5}}$)", "f32[2,2] {{2,1},{0,2}}");
    check("triangular-solve($f32[2,2] {{2,9},{1,4}}$, $f32[1,2] {{4,8}}$), lower=true", "f32[1,2] {{1,2}}");
    check("fft($c64[3] {(10,0),(-2,2),(-2,0)}$), fft_type=IRFFT, fft_length={4}", "f32[4] {1,2,3,4}");
    check(
        "batch-norm-training($f32[2,1] {{1},{5}}$, $f32[1] {3}$, $f32[1] {1}$), epsilon=0, feature_index=1",
        "(f32[2,1], f32[1], f32[1]) ({{-2},{4}}, {3}, {4})",
    );
}

#[test]
fn control_flow() {
    check("while($s32[] 3$), condition=small, body=double", "s32[] 192");
    check("conditional($s32[] -1$, $s32[] 3$, $s32[] 4$), branch_computations={double, negate}", "s32[] -4");
    check(
        "conditional($pred[] true$, $s32[] 3$, $s32[] 4$), true_computation=double, false_computation=negate",
        "s32[] 6",
    );
    check("async-start($s32[] 3$), calls=double  done = async-done(r)", "s32[] 6");
}

/// The first blocks for a zero key and counter are among the known answers published with the generators.
#[test]
fn bit_generators() {
    check(
        "(u64[2], u32[4]) rng-bit-generator($u64[2] {0,0}$), algorithm=rng_philox",
        &format!(
            "(u64[2], u32[4]) ({{0,1}}, {{{},{},{},{}}})",
            0x6627e8d5u32, 0xe169c58du32, 0xbc57ac4cu32, 0x9b00dbd8u32
        ),
    );
    check(
        "(u64[2], u32[2]) rng-bit-generator($u64[2] {0,0}$), algorithm=rng_three_fry",
        &format!("(u64[2], u32[2]) ({{0,1}}, {{{},{}}})", 0x6b200159u32, 0x99ba4efeu32),
    );
}

#[test]
fn rng_has_the_right_moments() {
    for (distribution, mean, variance) in [("rng_uniform", 4.0, 3.0), ("rng_normal", 1.0, 49.0)] {
        let body = format!("r = f64[100000] rng(f64[] constant(1), f64[] constant(7)), distribution={distribution}");
        let results = run(&body, &CustomCallRegistry::new());
        let moment =
            |power| results[0].as_slice::<f64>().unwrap().iter().map(|x| (x - mean).powi(power)).sum::<f64>() / 1e5;
        assert!(moment(1).abs() < 0.1 && (moment(2) / variance - 1.0).abs() < 0.02, "{distribution}");
    }
}

#[test]
fn handlers_see_their_layouts_and_aliases() {
    let mut registry = CustomCallRegistry::new();
    registry.register("bump", Platform::Cpu, |call: &mut Call| {
        call.result::<i8>(1)?[1] += 10;
        Ok(())
    });
    let body = r#"x = s8[2,2] constant({{1,2},{3,4}})
        r = (s8[0], s8[2,2]{0,1}) custom-call(x), custom_call_target="bump",
            operand_layout_constraints={s8[2,2]{0,1}}, output_to_operand_aliasing={{1}: (0, {})}"#;
    assert_eq!(run(body, &registry)[1].as_bytes(), [1, 2, 13, 4]);

    let body = r#"a = () custom-call(), custom_call_target="one"  b = () custom-call(), custom_call_target="two""#;
    assert!(load(body, &registry).err().unwrap().to_string().contains(r#"["one", "two"]"#));
}

#[test]
fn memory_that_cannot_be_had_is_an_error() {
    let interpreter = load("r = s8[281474976710656] iota(), iota_dimension=0", &CustomCallRegistry::new()).unwrap();
    assert!(
        interpreter
            .execute(Vec::new(), &ExecuteOptions::default())
            .unwrap_err()
            .to_string()
            .contains("cannot allocate")
    );
}

#[test]
fn folding_evaluates_all_but_loops() {
    let module = parse_text(CALLEES).unwrap();
    let (three, scalar) = (Literal::from_f64(ElementType::S32, 3.0), ArrayShape::scalar(ElementType::S32));
    let folded = |op: Op, operands: &[&Literal]| {
        fold(&op, operands, &scalar, module.computations()).map(|value| value.integer(0))
    };
    let (small, double) = (hlo_ir::ComputationId::new(3), hlo_ir::ComputationId::new(4));
    assert_eq!(module[double].result_shape(), &Shape::from(scalar.clone()));
    assert_eq!(folded(Op::Binary(BinaryOp::Multiply), &[&three, &three]), Some(9));
    assert_eq!(folded(Op::Call { to_apply: double }, &[&three]), Some(6));
    assert_eq!(folded(Op::While { condition: small, body: double }, &[&three]), None);
}
