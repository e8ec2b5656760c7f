use std::fmt::Write;

use hlo_ir::{Module, Op, ParseErrorKind, parse_text, verify};

const EVERY_OP: &str = include_str!("data/every_op.hlo");

#[track_caller]
fn read(text: &str) -> Module {
    let module = parse_text(text).unwrap();
    verify(&module).unwrap();
    module
}

/// Checks the printed instructions of the entry computation.
#[track_caller]
fn check(text: &str, expected: &[&str]) {
    let printed = read(text).to_string();
    let entry = printed.split_once("ENTRY").unwrap().1.lines().skip(1).take_while(|&line| line != "}");
    assert_eq!(entry.map(str::trim).collect::<Vec<_>>(), expected);
}

#[track_caller]
fn refuses(body: &str, message: &str) {
    assert_eq!(parse_text(&format!("e {{\n{body}\n}}")).unwrap_err().to_string(), message);
}

#[test]
fn printing_then_parsing_changes_nothing() {
    let printed = read(EVERY_OP).to_string();
    assert_eq!(read(&printed).to_string(), printed);
    assert_eq!(read(&printed).entry().instructions().len(), read(EVERY_OP).entry().instructions().len());
    assert!(printed.contains("constant({nan(0x1), -nan, -inf, 1e-45})"));
}

#[test]
fn windows_text_reads_like_clean_text() {
    let messy = format!("\u{feff}{}", EVERY_OP.replace('\n', "\r\n").replace("  ", "\t"));
    assert_eq!(read(&messy), read(EVERY_OP));
}

#[test]
fn long_form_with_tables_tiles_and_comments() {
    check(
        r#"HloModule m, is_scheduled=true, entry_computation_layout={(f32[2,1]{0,1})->f32[2,1]{1,0}}
        FileNames
        1 "a\'.py"
        StackFrames
        1 {file_location_id=1 parent_frame_id=1}
        ENTRY %main.1 (add: f32[2,1]) -> f32[2,1] {
          %add = f32[2,1]{0,1:T(8,128)S(1)} parameter(0), parameter_replication={false} // first
          ROOT %a-b.1.2 = f32[2,1]{1,0} add(f32[2,1]{0,1} %add, /*index=1*/f32[2,1] %add),
            metadata={op_name="caf\303\251" stack_frame_id=1 source_column=3}, statistics={visualizing_index=1,a=2}
        }, execution_thread="main""#,
        &[
            "%add = f32[2,1]{0,1} parameter(0)",
            r#"ROOT %a-b.1.2 = f32[2,1] add(%add, %add), metadata={op_name="café" stack_frame_id=1}"#,
        ],
    );
}

#[test]
fn definitions_may_follow_uses_and_shapes_may_be_left_out() {
    check(
        "ENTRY e { ROOT r = call(negate(p), s32[] constant(2)), to_apply=later  p = s32[] parameter(0) }
         later { a = s32[] parameter(0)  b = s32[] parameter(1)  c = compare(a, b), direction=LT, order=TOTAL }",
        &[
            "%p = s32[] parameter(0)",
            "%negate = s32[] negate(%p)",
            "%constant = s32[] constant(2)",
            "ROOT %r = pred[] call(%negate, %constant), to_apply=%later",
        ],
    );
}

#[test]
fn tuple_constants_become_tuples_with_unique_names() {
    check(
        "e { constant.1 = (f32[], s8[0,2], s8[2,0]) constant((-0, {}, { {}, {} })) }",
        &[
            "%constant = f32[] constant(-0.0)",
            "%constant.2 = s8[0,2] constant({})",
            "%constant.3 = s8[2,0] constant({{}, {}})",
            "ROOT %constant.1 = (f32[], s8[0,2], s8[2,0]) tuple(%constant, %constant.2, %constant.3)",
        ],
    );
}

#[test]
fn errors_give_the_place_and_the_text() {
    refuses("a = f32[] frob()", "2:11: unknown op `frob`, at `frob()`");
    refuses("a = f32[] parameter(0), b=1", "2:25: unknown attribute `b`, at `b=1`");
    refuses("a = f32[] negate(b)", "2:18: `b` is not defined, at `b)`");
    refuses("a = f32[] negate(a)", "2:18: `a` depends on itself, at `a)`");
    refuses("a = s8[] constant(128)", "2:19: expected a value of type s8, at `128)`");
    refuses("a = f16[] constant(1e5)", "2:20: expected a value of type f16, at `1e5)`");
    refuses("a = s8[3] constant({1,2})", "2:20: expected 3 elements, found 2, at `{1,2})`");
    refuses("a = () call(), to_apply=e", "1:1: `e` depends on itself, at `e {`");
    refuses("a = s8[] constant(1)\nb = s8[] abs(s8[1] a)", "3:14: `a` has the shape s8[], at `s8[1] a)`");
}

#[test]
fn a_dump_cut_short_before_its_entry_is_refused() {
    let error = parse_text("HloModule m, entry_computation_layout={()->s8[]}\nhelper { a = s8[] constant(1) }\n");
    assert_eq!(error.unwrap_err().to_string(), "3:1: expected an ENTRY computation, at the end of the text");
}

#[test]
fn what_is_valid_but_unsupported_is_named() {
    for (body, name) in [
        ("a = f32[<=2] parameter(0)", "a dynamic dimension"),
        ("a = f32[2] set-dimension-size(b, c), dimensions={0}", "the op `set-dimension-size`"),
        ("a = f32[] convolution(b, c), sparsity_config={rhs={sparsity=1x4}}", "the `sparsity_config` of a convolution"),
        ("a = f32[] convolution(b, c), convolution_kind=dgrad", "a `convolution_kind` other than `fprop`"),
        ("a = f32[] custom-call(), literal=s32[] 1", "the `literal` of a custom-call"),
        ("a = f32[] collective-permute(b), slice_sizes={{1}}", "the `slice_sizes` of a collective-permute"),
        (
            "a = f32[] collective-broadcast(b), has_dynamic_root=true",
            "a broadcast from a root that is chosen at run time",
        ),
        ("b = f32[4,4]{1,0:T(2,2)} parameter(0)  a = f32[16] bitcast(b)", "a bitcast to or from a tiled layout"),
        ("a = f32[] ragged-all-to-all(b), replica_groups=mesh['x'=2] {'x'}", "the op `ragged-all-to-all`"),
        ("a = token[] send-done(b), channel_id=1", "the op `send-done`"),
    ] {
        let error = parse_text(&format!("e {{ {body} }}")).unwrap_err();
        assert!(matches!(error.kind(), ParseErrorKind::Unsupported(what) if what == name), "{error}");
    }
    for mlir in ["module @jit_f attributes {} {", "#loc = loc(unknown)\nmodule {", "module {\n  func.func @main"] {
        assert!(matches!(parse_text(mlir).unwrap_err().kind(), ParseErrorKind::StableHlo));
    }
}

#[test]
fn deep_nesting_is_refused() {
    for opening in ["(", "negate(", "() call(), to_apply={ a = "] {
        let closing = if opening.contains('{') { "}" } else { ")" };
        let error = parse_text(&format!("e {{ a = {}{} }}", opening.repeat(9999), closing.repeat(9999))).unwrap_err();
        assert!(error.to_string().contains("exceeds the limit of 64"), "{error}");
    }
}

#[test]
fn a_long_chain_written_backwards_is_sorted() {
    let mut text = String::from("e { ROOT ");
    (0..200_000).for_each(|link| writeln!(text, "n{link} = f32[] negate(n{})", link + 1).unwrap());
    let module = read(&(text + "n200000 = f32[] parameter(0) }"));
    assert_eq!(module.entry().root().index(), 200_000);
    assert_eq!(module.entry().instructions()[0].op, Op::Parameter { number: 0 });
}

#[test]
fn elided_constants_are_filled_with_valid_indices() {
    let module = read("e { a = s32[99] constant({...}) }");
    assert!(hlo_ir::has_elided_constants(&module));
    let filled = hlo_ir::fill_elided_constants(module).unwrap();
    let Op::Constant(literal) = &filled.entry().instructions()[0].op else { panic!("still elided") };
    assert_eq!((0..99).map(|index| literal.integer(index)).collect::<std::collections::BTreeSet<_>>(), [0, 1].into());
}

fn all_reduce(groups: &str) -> Result<hlo_ir::Module, String> {
    let text = format!(
        "f {{ a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }}
        ENTRY e {{ x = f32[] parameter(0)  y = f32[] all-reduce(x), replica_groups={groups}, channel_id=3, to_apply=f }}"
    );
    let module = hlo_ir::parse_text(&text).map_err(|error| error.to_string())?;
    hlo_ir::verify(&module).map(|()| module).map_err(|error| error.to_string())
}

#[test]
fn every_spelling_of_replica_groups_becomes_a_list() {
    for (written, listed) in [
        ("[2,3]<=[6]", "{{0,1,2},{3,4,5}}"),
        ("[3,2]<=[2,3]T(1,0)", "{{0,3},{1,4},{2,5}}"),
        ("mesh['x'=2,'y'=3] {'x'}", "{{0,3},{1,4},{2,5}}"),
        ("mesh[x=2,y=2] {y,x}", "{{0,2,1,3}}"),
        ("mesh['x'=2] {}", "{{0},{1}}"),
        ("mesh['x'=8] {'x':(2)2}", "{{0,2},{1,3},{4,6},{5,7}}"),
        ("mesh['x'=8] {'x':(4)2,'x':(1)2}", "{{0,4,1,5},{2,6,3,7}}"),
        ("mesh['x'=2,'y'=2], device_ids=(3,2,1,0) {'y'}", "{{3,2},{1,0}}"),
        ("mesh['x'=2,'y'=3], device_ids=([3,2]T(1,0)) {'y'}", "{{0,2,4},{1,3,5}}"),
        ("single_device[device_id=1] {}", "{{1}}"),
    ] {
        let module = all_reduce(written).unwrap();
        assert!(module.to_string().contains(&format!("channel_id=3, replica_groups={listed}, to_apply")), "{module}");
        assert_eq!(
            hlo_ir::parse_proto(module.to_module_proto().into()).unwrap().module.to_string(),
            module.to_string()
        );
    }
}

#[test]
fn impossible_replica_groups_are_refused() {
    for (written, cause) in [
        ("{{0,1},{1}}", "1 is a member of a group twice"),
        ("{{}}", "a replica group is empty"),
        ("[2,2]<=[6]", "6 ids do not make 2 groups of 2"),
        ("[1,4]<=[2,2]T(0,0)", "appears twice"),
        ("[1,99999999999]<=[99999999999]", "the number of devices exceeds"),
        ("mesh['x'=4] {'y'}", "an axis of the mesh"),
        ("mesh['x'=4] {'x','x':(1)2}", "overlap"),
        ("mesh['x'=4] {'x':(0)2}", "no part of an axis"),
    ] {
        let error = all_reduce(written).unwrap_err();
        assert!(error.contains(cause), "{written}: {error}");
    }
}
