use executable::*;
use hlo_ir::ElementType::{F32, S32, U8};
use hlo_ir::{Alias, ArrayShape, Computation, ComputationId, InstrId, Instruction, Module, ModuleConfig, Op, Shape};

#[test]
fn buffers_are_aligned_zeroed_and_typed() {
    for count in [0, 1, 1000, 200_000, 700_000] {
        let buffer = Buffer::zeroed(ArrayShape::new(F32, &[count])).unwrap();
        assert_eq!(buffer.as_bytes().as_ptr().addr() % BUFFER_ALIGNMENT, 0);
        assert_eq!(buffer.as_slice::<f32>().unwrap(), vec![0.0; count]);
        assert!(matches!(buffer.as_slice::<i32>(), Err(BufferError::WrongType { .. })));
    }
    assert!(matches!(Buffer::from_slice(&[3], &[1.0f32]), Err(BufferError::WrongSize { .. })));
    for size in [1 << 60, usize::MAX] {
        assert!(matches!(Buffer::zeroed(ArrayShape::new(U8, &[size])), Err(BufferError::OutOfMemory { .. })));
    }
}

#[test]
fn clones_share_memory_until_one_is_written() {
    let elements = vec![1i64, 2, 3];
    let address = elements.as_ptr().cast();
    let mut first = Buffer::from_vec(&[3], elements).unwrap();
    let mut second = first.clone();
    assert_eq!([first.as_bytes().as_ptr(), second.as_bytes().as_ptr()], [address; 2]);
    assert!(Argument::from(first.clone()).take_donated().is_none());
    first.as_mut_slice::<i64>().unwrap()[0] = 7;
    second.as_mut_slice::<i64>().unwrap()[1] = 8;
    assert_eq!((first.as_slice(), second.as_slice()), (Ok(&[7i64, 2, 3][..]), Ok(&[1i64, 8, 3][..])));
    assert_eq!(second.as_bytes().as_ptr(), address);
    assert!(matches!(Buffer::from_vec(&[2], vec![1u8]), Err(BufferError::WrongSize { .. })));
    assert_eq!(
        Buffer::from_vec(&[0], Vec::<u8>::new())
            .unwrap()
            .with_shape(ArrayShape::new(F32, &[0]))
            .unwrap()
            .as_slice::<f32>(),
        Ok(&[][..])
    );
}

#[test]
fn a_mapping_is_adopted_in_parts_and_never_written() {
    let mut mapping = memmap2::MmapMut::map_anon(16).unwrap();
    mapping.iter_mut().zip(0..).for_each(|(byte, value)| *byte = value);
    let mapping = mapping.make_read_only().unwrap();
    let address = mapping.as_ptr();
    let whole = Buffer::from_owner(ArrayShape::new(U8, &[16]), mapping).unwrap();
    let part = |offset_bytes| whole.sub_buffer(offset_bytes, ArrayShape::new(U8, &[2]));
    let (mut aligned, unaligned) = (part(8).unwrap(), part(3).unwrap());
    assert!([15, usize::MAX].map(part).iter().all(|part| matches!(part, Err(BufferError::WrongSize { .. }))));
    drop(whole);
    assert_eq!((aligned.as_bytes().as_ptr(), unaligned.as_bytes()), (address.wrapping_add(8), &[3, 4][..]));
    aligned.as_bytes_mut()[0] = 0;
    assert_eq!(aligned.as_bytes(), [0, 9]);
}

#[test]
fn the_clone_of_a_view_outlives_the_borrow() {
    let mut elements = vec![1u64, 2];
    let view = BufferView::from_slice(&[2], &elements).unwrap();
    let (whole, part) = (Buffer::clone(&view), view.sub_buffer(8, ArrayShape::new(U8, &[1])).unwrap());
    drop(view);
    elements.fill(0);
    assert_eq!((whole.as_slice(), part.as_bytes()), (Ok(&[1u64, 2][..]), &[2][..]));
}

#[test]
fn predicates_are_viewed_as_bool_only_if_they_are_zero_or_one() {
    let mut mask = Buffer::from_vec(&[2], vec![true, false]).unwrap();
    mask.as_mut_slice::<bool>().unwrap()[1] = true;
    assert_eq!((mask.shape().to_string().as_str(), mask.as_slice()), ("pred[2]", Ok(&[true, true][..])));
    mask.as_bytes_mut()[0] = 2;
    assert!(matches!(mask.as_slice::<bool>(), Err(BufferError::InvalidPred { .. })));
    assert!(matches!(mask.as_mut_slice::<bool>(), Err(BufferError::InvalidPred { .. })));
}

#[test]
fn a_signature_flattens_tuples_and_checks_arguments() {
    let (a, b) = (ArrayShape::new(F32, &[2]), ArrayShape::scalar(S32));
    let shape = Shape::tuple([b.clone().into(), Shape::Token, Shape::tuple([a.clone().into()])]);
    let op = Op::Parameter { number: 0 };
    let parameter = Instruction { name: "p".into(), op, operands: Default::default(), shape, annotations: None };
    let mut config = ModuleConfig::named("m");
    let index = || [2, 0].into_iter().collect();
    config.aliases.push(Alias { output: index(), parameter: 0, parameter_index: index(), must_alias: false });
    let entry = Computation::new("e".into(), vec![parameter], InstrId::new(0));
    let signature = Signature::of_module(&Module::new(config, vec![entry], ComputationId::new(0))).unwrap();
    assert_eq!(signature.parameters(), [b.clone(), a.clone()]);
    assert_eq!((signature.aliased_parameter(0), signature.aliased_parameter(1)), (None, Some(1)));
    let error = signature.check_arguments([&b, &b].into_iter()).unwrap_err();
    assert_eq!(error.to_string(), "parameter 1 (p[2][0]) is f32[2], but its argument is s32[]");
    assert!(Signature::new(&[a], &[b], &[(0, 0)]).is_err());
}

#[test]
fn attributes_are_read_from_mlir_dictionaries() {
    let attributes = Attributes::parse(
        r#"{uplo = 76 : ui8, name = "x, \"y\22}", dims = array<i64: 1, -2>, none = array<i64>, f = 1.5e0 : f32,
            b = true, inf = 0x7F800000 : f32, inner = {n = 1}, other = dense<1> : tensor<2xi64>}"#,
    );
    assert_eq!(attributes.integer("uplo"), Ok(b'L'));
    assert_eq!(attributes.string("name"), Ok("x, \"y\"}"));
    assert_eq!(attributes.integers("dims"), Ok(vec![1, -2]));
    assert_eq!(attributes.integers::<u8>("none"), Ok(vec![]));
    assert_eq!((attributes.float("f"), attributes.float("inf")), (Ok(1.5), Ok(f64::INFINITY)));
    assert_eq!(attributes.bool("b"), Ok(true));
    assert_eq!(attributes.get("inner"), Some(&Attribute::Dictionary(Attributes::parse("{n = 1}"))));
    assert_eq!(attributes.get("other"), Some(&Attribute::Raw("dense<1> : tensor<2xi64>".into())));
    assert!(matches!(attributes.integers::<u8>("dims"), Err(AttributeError::WrongType { .. })));
    let json = Attributes::parse(r#"{"a": 1}"#);
    assert_eq!((json.get("a"), json.raw()), (None, r#"{"a": 1}"#));
    assert_eq!(json.bool("a"), Err(AttributeError::Missing { name: "a".into() }));
    for (damaged, column) in [("{é = 1, b c = 2}", 9), (" {a = 1", 8)] {
        assert_eq!(Attributes::parse(damaged).bool("a"), Err(AttributeError::Malformed { name: "a".into(), column }));
    }
    assert!(Attributes::parse(&format!("{{a = {}{}}}", "[".repeat(50_000), "]".repeat(50_000))).get("a").is_some());
}

#[test]
fn custom_calls_run_alias_refuse_and_contain_panics() {
    let mut registry = CustomCallRegistry::new();
    registry.register_with_instantiate("scale", Platform::Cpu, |site| {
        let factor = site.attributes().float("factor")? as f32;
        Ok(move |call: &mut Call| {
            call.result_from_operand::<f32>(0, 0)?.iter_mut().for_each(|x| *x *= factor);
            Ok(())
        })
    });
    registry.register("copy", Platform::Cpu, |call| {
        call.result::<f32>(0)?.copy_from_slice(call.operand(0)?);
        Ok(())
    });
    registry.register("panic", Platform::Cpu, |_| panic!("oops"));
    let input = Buffer::from_slice(&[2], &[1.0f32, 2.0]).unwrap();
    let run = |target, config, aliases: &[(usize, usize)]| {
        let (shapes, machine) = (vec![input.shape().clone()], TargetMachineOptions::new("", "", ""));
        let site = CallSite::new(target, &Attributes::parse(config), shapes.clone(), shapes, &machine.into());
        let results = registry.instantiate(Platform::Cpu, site)?.execute_on_buffers(&[&input], aliases)?;
        Ok::<_, CustomCallError>(results[0].as_slice::<f32>().unwrap().to_vec())
    };
    assert_eq!(run("scale", "{factor = 3.0 : f32}", &[]).unwrap(), [3.0, 6.0]);
    assert_eq!(run("scale", "{factor = 3.0 : f32}", &[(0, 0)]).unwrap(), [3.0, 6.0]);
    assert_eq!(run("copy", "", &[]).unwrap(), [1.0, 2.0]);
    assert!(matches!(run("copy", "", &[(0, 0)]), Err(CustomCallError::Failed { .. })));
    assert!(matches!(run("scale", "", &[]), Err(CustomCallError::Refused { .. })));
    assert_eq!(run("panic", "", &[]).unwrap_err().to_string(), r#"custom call "panic" panicked: oops"#);
    let missing = registry.check_targets(Platform::Cpu, ["b", "copy", "a", "b"]).unwrap_err();
    assert_eq!(missing.to_string(), r#"no handler is registered on cpu for the custom calls ["a", "b"]"#);
}
