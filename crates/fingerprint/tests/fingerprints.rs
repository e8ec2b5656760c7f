use std::collections::HashSet;

use fingerprint::{CacheKey, HloFingerprint, of_module, of_results};
use hlo_ir::{ArrayShape, ElementType, parse_proto, parse_text};

const EVERY_OP: &str = include_str!("../../hlo-ir/tests/data/every_op.hlo");

fn of_text(text: &str) -> HloFingerprint {
    of_module(&parse_text(text).unwrap())
}

/// Users keep fingerprints, so these may change only with the module that they are of.
#[test]
fn values_are_pinned() {
    assert_eq!(of_text(EVERY_OP).to_string(), "9c370c7d42d0e10f805ecd0fb9bb95089c6aea26d3e18eb00d60b08a1a012edd");
    let shape = ArrayShape::new(ElementType::F32, &[1]);
    assert_eq!(
        of_results([(&shape, &1.5f32.to_le_bytes()[..])]).to_string(),
        "31ef59f4e39e146c519bc133475ae486dd3759518d7729db40ddd68bd040f3ca"
    );
}

#[test]
fn values_with_shardings_are_pinned() {
    for (sharding, prefix) in [
        ("{maximal device=3}", "49cfb435ba329071"),
        ("{devices=[2,2]0,2,1,3}", "e06da9bcb01ed3a9"),
        ("{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}", "dcfc9681bec767f5"),
        ("{devices=[1,1,2,2]<=[4] last_tile_dims={manual, replicated}}", "7366412f032fdc4b"),
        ("{devices=[2,1]<=[2] shard_as 4}", "ba4f09145bf09ca0"),
        ("{unreduced metadata={op_type=\"sdy::reduction_op\" op_name=\"MIN\"}}", "876b49d942fb022f"),
        ("{mesh['x'=2,'y'=4], [{'x'}, {'y':(1)2, ?}], replicated={'y':(2)2}}", "16add2024e6bac00"),
        ("{mesh['x'=2,'y'=2], device_ids=([2,2]T(1,0)), [{?}, {'y'}], unreduced=max{'x'}}", "4f2fab62db6352dc"),
        ("{mesh['x'=2,'y'=2], device_ids=(3,1,2,0), [{}, {'y'}], manual={'x'}}", "b3ae192e30fd5293"),
        ("{{mesh['x'=2], manual}, {mesh['x'=2], replicated}, {maximal_mesh[device_id=3]}}", "3f2893ddbf83de53"),
        ("{maximal device=-1}", "2d40150005666acb"),
    ] {
        let fingerprint = of_text(&format!("e {{ x = f32[4,4] parameter(0), sharding={sharding} }}"));
        assert_eq!(&fingerprint.to_string()[..16], prefix, "{sharding}");
    }
}

#[test]
fn names_metadata_order_and_form_do_not_count() {
    let from_jaxlib = parse_proto(include_bytes!("../../hlo-ir/tests/data/every_op.pb").as_slice().into()).unwrap();
    assert_eq!(of_module(&from_jaxlib.module), of_text(EVERY_OP));
    assert_eq!(
        of_text(&EVERY_OP.replace("zero", "nought").replace("a.py", "b.py").replace(", ", " ,\n")),
        of_text(EVERY_OP)
    );
    let (callees, entry) = EVERY_OP.split_once("ENTRY main {").unwrap();
    let backwards: Vec<_> = entry.lines().rev().skip(1).collect();
    assert_eq!(
        of_text(&format!("ENTRY e {{ {} }} {}", backwards.join("\n"), callees.split_once('\n').unwrap().1)),
        of_text(EVERY_OP.split_once('\n').unwrap().1)
    );
}

#[test]
fn everything_else_counts() {
    let changes = [
        ("", ""),
        ("f32[] add", "f32[] multiply"),
        ("constant(-0.0)", "constant(0)"),
        ("nan(0x1)", "nan(0x2)"),
        (", order=TOTAL", ""),
        ("{0,1} copy", "{1,0} copy"),
        ("power(x, tanh)", "power(tanh, x)"),
        ("uplo = 76", "uplo = 85"),
        ("[1,2]}", "[1,3]}"),
        ("device=1", "device=0"),
        ("a=\"1\"", "a=\"2\""),
        ("predecessors={count}", "predecessors={}"),
        ("may-alias", "must-alias"),
        ("rhs_reversal=1", "rhs_reversal=0"),
        ("ROOT results", "results = () tuple()\nROOT other"),
    ];
    let distinct: HashSet<_> = changes.iter().map(|(from, to)| of_text(&EVERY_OP.replacen(from, to, 1))).collect();
    assert_eq!(distinct.len(), changes.len());

    let draws = "e { z = f32[] constant(0)  a = f32[] rng(z, z), distribution=rng_normal  b = f32[] rng(z, z), distribution=rng_normal";
    assert_ne!(of_text(&format!("{draws} r = tuple(a, b, a) }}")), of_text(&format!("{draws} r = tuple(a, b, b) }}")));
}

#[test]
fn results_differ_by_shape_and_bits_but_not_by_nan() {
    let of = |element_type, dims: &[usize], bits: u32| {
        of_results([(&ArrayShape::new(element_type, dims), &bits.to_le_bytes()[..])])
    };
    assert_eq!(of(ElementType::F32, &[], 0x7fc0_0000), of(ElementType::F32, &[], 0xffc0_0001));
    assert_ne!(of(ElementType::U32, &[], 0x7fc0_0000), of(ElementType::U32, &[], 0xffc0_0001));
    assert_ne!(of(ElementType::F32, &[], 0), of(ElementType::F32, &[], 0x8000_0000));
    assert_ne!(of(ElementType::F32, &[], 0), of(ElementType::F32, &[1], 0));
    assert_ne!(of(ElementType::F32, &[], 0), of(ElementType::S32, &[], 0));
}

#[test]
fn a_cache_key_says_which_part_differs() {
    let key = |text: &str, level: &str, cpu, versions| {
        let module = parse_text(text).unwrap();
        CacheKey::new(&module, of_module(&module), &[("level".into(), level.into())], ["t", cpu, ""], versions)
    };
    let first = key(EVERY_OP, "1", "a", "1");
    assert_eq!(
        first.to_string(),
        "9c370c7d42d0e10f805ecd0fb9bb9508-43098a950834f19a0732527187db1d31-658bd1d8fbf67d8a42faf6bb0ef998c3-\
         6520532e8919999c1eb4c4692dea8ca8-2e245a037e5128950b03b503b2f2d252"
    );
    assert_eq!(CacheKey::parse(&first.to_string()), Some(first));
    assert_eq!(CacheKey::parse("1-2-3-4-5"), None);
    let differences = |other: CacheKey| first.differences(&other).map(|parts| parts.join(", "));
    assert_eq!(differences(key(&EVERY_OP.replace("zero", "nought"), "1", "a", "1")).unwrap(), "names or metadata");
    assert_eq!(
        differences(key(&EVERY_OP.replace("a.py", "b.py"), "2", "a", "1")).unwrap(),
        "names or metadata, options"
    );
    assert_eq!(differences(key(EVERY_OP, "1", "b", "2")).unwrap(), "target, versions of Helio and LLVM");
    assert_eq!(differences(key(&EVERY_OP.replace("uplo = 76", "uplo = 85"), "1", "a", "1")), None);
}
