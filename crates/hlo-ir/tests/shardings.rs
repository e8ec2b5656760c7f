//! Shardings in XLA's and Shardy's syntax: their typed values, their round trips and their errors.

use hlo_ir::sharding::*;
use hlo_ir::{Annotations, Module, ParseError, check_devices, parse_proto, parse_text};

const XLA_FORMS: [&str; 17] = [
    "{replicated}",
    "{manual}",
    "{maximal device=3}",
    "{}",
    "{devices=[2,2]0,2,1,3}",
    "{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}",
    "{devices=[1,1,2,2]<=[4] last_tile_dims={manual, replicated}}",
    "{devices=[2,1]<=[2] shard_as 4}",
    "{unknown shard_like 1}",
    r#"{unreduced metadata={op_type="sdy::reduction_op" op_name="MIN"}}"#,
    "{{replicated}, {devices=[2,1]1,0}}",
    "{mesh['x'=2,'y'=4], [{'x'}, {'y':(1)2, ?}], replicated={'y':(2)2}}",
    "{mesh['x'=2,'y'=2], device_ids=([2,2]T(1,0)), [{?}, {'y'}], unreduced=max{'x'}}",
    "{mesh['x'=2,'y'=2], device_ids=(3,1,2,0), [{}, {'y'}], manual={'x'}}",
    "{{mesh['x'=2], manual}, {mesh['x'=2], replicated}, {maximal_mesh[device_id=3]}}",
    "{mesh['x'=2], [{}, {?}]}",
    "{maximal device=-1}",
];

fn with_attribute(attribute: &str) -> Result<Module, ParseError> {
    parse_text(&format!("HloModule m, num_partitions=4 e {{ x = f32[4,4] parameter(0),\n{attribute} }}"))
}

fn xla(sharding: &str) -> Result<Module, ParseError> {
    with_attribute(&format!("sharding={sharding}"))
}

fn shardy(sharding: &str) -> Result<Module, ParseError> {
    with_attribute(&format!("frontend_attributes={{xla.sdy.sharding={sharding:?}}}"))
}

fn annotations(module: &Module) -> &Annotations {
    module.entry().instructions()[0].annotations.as_ref().unwrap()
}

fn sharding_of(text: &str) -> Sharding {
    *annotations(&xla(text).unwrap()).sharding.clone().unwrap()
}

fn assert_round_trips(module: &Module) {
    assert_eq!(annotations(&parse_text(&module.to_string()).unwrap()), annotations(module));
    assert_eq!(annotations(&parse_proto(module.to_module_proto().into()).unwrap().module), annotations(module));
}

fn axis(name: &str) -> AxisRef {
    AxisRef { name: name.into(), sub_axis: None }
}

#[test]
fn every_form_survives_text_and_protos() {
    for text in XLA_FORMS {
        assert_eq!(sharding_of(text).to_string(), text);
        assert_round_trips(&xla(text).unwrap());
    }
}

#[test]
fn other_spellings_give_the_same_value() {
    for (other, usual) in [
        (r#"{replicated metadata={op_name="devices=[2]"}}"#, "{replicated}"),
        (r#"{unreduced metadata={{op_name="a"}, {op_type="sdy::reduction_op" op_name="MIN"}}}"#, XLA_FORMS[9]),
        ("{ /*index=0*/ {replicated}, { devices=[2, 1] 1, 0 } }", XLA_FORMS[10]),
        ("{mesh[x=2], [{0}]}", "{mesh['x'=2], [{'x'}]}"),
        ("{mesh['x'=2], unreduced}", "{mesh['x'=2], [], unreduced={'x'}}"),
        ("{single_device[device_id=1]}", "{maximal_mesh[device_id=1]}"),
    ] {
        assert_eq!(sharding_of(other), sharding_of(usual));
    }
}

#[test]
fn a_tiling_has_its_counts_and_its_order() {
    let devices = DeviceOrder::Iota { dimensions: vec![2, 2], permutation: vec![1, 0] };
    let tiling = Tiling { tile_counts: vec![2, 1, 2], devices, last_tile_dim_replicate: true, subgroups: Vec::new() };
    assert_eq!(sharding_of(XLA_FORMS[5]), Placement::Tiled(tiling).into());
}

#[test]
fn shardy_shardings_are_read_from_their_frontend_attribute() {
    let text = r#"#sdy.sharding_per_value<[<@m, [{"x", "y":(2)4, ?}p1, {}], replicated={"z"}>,
                  <mesh<["x"=2], device_ids=[1, 0]>, [], unreduced={"x"}>]>"#
        .replace('\n', "");
    let part = AxisRef { sub_axis: Some(SubAxis { major_size: 2, size: 4 }), ..axis("y") };
    let dimensions =
        vec![DimSharding { axes: vec![axis("x"), part], is_open: true, priority: Some(1) }, DimSharding::default()];
    let mesh = Mesh { axes: vec![MeshAxis { name: "x".into(), size: 2 }], devices: DeviceOrder::Listed(vec![1, 0]) };
    let expected = [
        (MeshRef::Symbol("m".into()), AxisSharding { dimensions, replicated: vec![axis("z")], ..Default::default() }),
        (MeshRef::Inline(mesh), AxisSharding { unreduced: vec![axis("x")], ..Default::default() }),
    ];
    let expected = expected.map(|(mesh, axes)| ShardySharding { mesh, axes });
    for text in [text.replace('"', "\\\""), text] {
        let module = shardy(&text).unwrap();
        assert_eq!(annotations(&module).shardy_shardings, expected);
        assert_round_trips(&module);
    }
}

#[test]
fn only_a_split_array_needs_the_partitioner() {
    for (module, is_split) in [
        (xla("{{replicated}, {devices=[2,1]1,0}}"), true),
        (xla("{mesh['x'=4], [{?}, {'x'}]}"), true),
        (shardy(r#"#sdy.sharding<@m, [{}, {"x"}]>"#), true),
        (xla(r#"{replicated metadata={op_name="devices=[2]"}}"#), false),
        (xla("{mesh['x'=4], [{}, {}], replicated={'x'}}"), false),
        (shardy(r#"#sdy.sharding<mesh<["x"=4]>, [{}, {?}]>"#), false),
    ] {
        let module = module.unwrap();
        assert_eq!(check_devices(&module).is_err(), is_split, "{module}");
    }
}

#[test]
fn a_mistake_is_reported_with_its_place() {
    let too_deep = format!("{}{}", "{".repeat(10_000), "}".repeat(10_000));
    for (module, message) in [
        (xla("{scattered}"), "2:11: expected a sharding"),
        (xla("{devices=[2]}"), "2:22: expected a number"),
        (xla("{replicated last_tile_dim_replicate}"), "2:22: expected the end of the sharding"),
        (xla("{mesh['x'=2], [{'y'}]}"), "2:26: expected an axis of the mesh"),
        (xla(&too_deep), "2:74: the nesting"),
        (shardy("#sdy.sharding<@m, [{}]"), "2:21: expected `>` in column 23 of `xla.sdy.sharding`"),
        (shardy(r#"#sdy.sharding<mesh<[]>, [{"x"}]>"#), "2:21: expected an axis of the mesh in column 27"),
    ] {
        let error = module.unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
}

#[test]
fn a_sharding_with_a_character_missing_is_refused_or_round_trips_as_text() {
    for text in XLA_FORMS {
        let damaged = (0..text.len()).filter_map(|gap| xla(&format!("{}{}", &text[..gap], &text[gap + 1..])).ok());
        for module in damaged {
            assert_eq!(annotations(&parse_text(&module.to_string()).unwrap()), annotations(&module));
        }
    }
}
