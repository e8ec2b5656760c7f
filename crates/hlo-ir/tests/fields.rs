//! Fields of XLA's protos that change a module's meaning: each is kept, or refused by name.

use hlo_ir::{Module, ProtoError, check_devices, parse_proto};

/// One field of a message, which holds bytes or another message.
fn field(number: u32, contents: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::bytes::encode(number, &contents.to_vec(), &mut bytes);
    bytes
}

fn integer(number: u32, value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::uint64::encode(number, &value, &mut bytes);
    bytes
}

/// Reads a module of one instruction, an `f32[]` with these further fields. It need not be valid.
fn read(opcode: &str, instruction_fields: &[u8], module_fields: &[u8]) -> Result<Module, ProtoError> {
    let shape = field(3, &integer(2, 11));
    let instruction = [&field(1, b"x"), &field(2, opcode.as_bytes()), &shape, instruction_fields].concat();
    let computation = [field(1, b"main"), field(2, &instruction)].concat();
    Ok(parse_proto([&field(1, b"m"), &field(3, &computation), module_fields].concat().into())?.module)
}

fn sharding_of(module: &Module) -> String {
    module.entry().instructions()[0].annotations.as_ref().unwrap().sharding.as_ref().unwrap().to_string()
}

/// Splits one dimension along an axis of the mesh `['x'=2]`.
fn named_sharding(axis: u64) -> Vec<u8> {
    let mesh = field(1, &[field(1, b"x"), integer(2, 2)].concat());
    let dimension = [field(1, &integer(1, axis)), integer(2, 1)].concat();
    field(40, &field(14, &[field(2, &mesh), field(3, &dimension)].concat()))
}

#[test]
fn a_named_sharding_asks_for_the_partitioner() {
    let two_partitions = field(15, &[integer(1, 1), integer(2, 2)].concat());
    let module = read("parameter", &named_sharding(0), &two_partitions).unwrap();
    assert_eq!((&*sharding_of(&module), module.config().num_partitions), ("{mesh['x'=2], [{'x'}]}", 2));
    assert!(check_devices(&module).unwrap_err().to_string().contains("SPMD partitioner"));
    assert_eq!(read("parameter", &named_sharding(1), &[]).unwrap_err().to_string(), "x: the mesh has no axis 1");
}

#[test]
fn a_damaged_sharding_names_its_instruction() {
    let shardy = field(68, &field(1, &[field(1, b"xla.sdy.sharding"), field(2, b"#sdy.sharding<@m [{}]>")].concat()));
    for (fields, message) in [
        (field(40, &integer(1, 9)), "x: the sharding has the unknown kind 9"),
        (field(40, &integer(1, 1)), "x: a maximal sharding needs exactly one device"),
        (field(40, &integer(1, 3)), "x: a tiled sharding has no devices"),
        (shardy, "x: expected `,` in column 18 of `xla.sdy.sharding`"),
    ] {
        assert_eq!(read("parameter", &fields, &[]).unwrap_err().to_string(), message);
    }
}

#[test]
fn what_helio_does_not_implement_is_refused() {
    let tiled_shape = field(3, &field(5, &field(6, &integer(1, 8))));
    for (opcode, fields, name) in [
        ("convolution", field(98, &field(2, &integer(2, 4))), "`sparsity_config`"),
        ("convolution", field(101, &field(1, &[])), "`block_scaling_config`"),
        ("convolution", integer(97, 2), "`convolution_kind`"),
        ("custom-call", field(8, &[]), "`literal`"),
        ("custom-call", field(15, &field(1, &integer(1, 2))), "`window`"),
        ("custom-call", integer(75, 2), "`padding_type`"),
        ("collective-permute", integer(20, 1), "`slice_sizes`"),
        ("bitcast", tiled_shape, "tiled layout"),
    ] {
        let error = read(opcode, &fields, &[]).unwrap_err();
        assert!(matches!(error, ProtoError::Unsupported { .. }) && error.to_string().contains(name), "{error}");
    }
    // XLA writes these messages on every convolution, empty where they do not apply.
    assert!(read("convolution", &[field(98, &[]), field(101, &[]), integer(97, 1)].concat(), &[]).is_ok());
}

#[test]
fn older_and_rarer_spellings_are_kept() {
    assert!(read("all-reduce", &integer(45, 7), &[]).unwrap().to_string().contains("channel_id=7"));
    let buffer = field(3, &[integer(2, 34), field(4, &[integer(2, 4), integer(3, 5)].concat())].concat());
    assert_eq!(read("parameter", &buffer, &[]).unwrap().entry().result_shape().to_string(), "s32[5]");
}

#[test]
fn a_bitcast_of_tiles_is_refused_however_it_is_written() {
    let tiled = "f32[4,4]{1,0:T(2,2)} parameter(0)";
    for body in [
        format!("x = {tiled}  y = f32[16] bitcast(x)"),
        format!("x = {tiled}  y = f32[16] negate(f32[16] bitcast(x))"),
        format!("y = f32[16] bitcast({tiled})"),
        format!("ROOT y = f32[16] bitcast(x)  x = {tiled}"),
    ] {
        let error = hlo_ir::parse_text(&format!("e {{ {body} }}")).unwrap_err();
        assert!(error.to_string().contains("tiled layout"), "{error}");
    }
}
