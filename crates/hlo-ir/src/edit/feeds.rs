//! `infeed` and `outfeed`. Helio has no queues to a host, so they are read as custom calls that can only be removed.

use super::{Builder, rebuild};
use crate::infer::ensure;
use crate::{ArrayShape, Computation, CustomCall, Dims, InstrId, Instruction, Literal, Module, Op, Shape, ShapeError};

const PREFIX: &str = "helio.";

/// The custom call that takes the place of an `outfeed`, as in XLA. It does nothing, but its operands stay computed.
pub const OUTFEED_SINK: &str = "NopReturnToken";

fn side_effect(target: String) -> Op {
    Op::CustomCall(Box::new(CustomCall {
        target,
        backend_config: Default::default(),
        api_version: 1,
        operand_layouts: None,
        aliases: Vec::new(),
        has_side_effect: true,
        called_computations: Vec::new(),
    }))
}

/// `opcode` is `infeed` or `outfeed`.
pub(crate) fn stand_in(opcode: &str) -> Op {
    side_effect(format!("{PREFIX}{opcode}"))
}

fn opcode_of(call: &CustomCall) -> Option<&str> {
    call.target.strip_prefix(PREFIX).filter(|opcode| matches!(*opcode, "infeed" | "outfeed"))
}

fn feed_opcode(instruction: &Instruction) -> Option<&str> {
    if let Op::CustomCall(call) = &instruction.op { opcode_of(call) } else { None }
}

/// Checks the shapes of a call, if it stands for a feed.
pub(crate) fn check(call: &CustomCall, operands: &[&Shape], result: &Shape) -> Result<(), ShapeError> {
    match opcode_of(call) {
        Some("infeed") => ensure!(
            matches!((operands, result.as_tuple()), ([Shape::Token], Some([_, Shape::Token]))),
            "an infeed takes a token, and yields a tuple of its data and a token"
        ),
        Some(_) => ensure!(
            matches!((operands, result), ([_, Shape::Token], Shape::Token)),
            "an outfeed takes its data and a token, and yields a token"
        ),
        None => {}
    }
    Ok(())
}

/// The name of the first `infeed` or `outfeed`.
pub fn find_feed(module: &Module) -> Option<&str> {
    let mut instructions = module.computations().iter().flat_map(Computation::instructions);
    instructions.find(|instruction| feed_opcode(instruction).is_some()).map(|instruction| &*instruction.name)
}

/// Makes each `infeed` yield zeros, and each `outfeed` a call of [`OUTFEED_SINK`].
pub fn remove_feeds(module: Module) -> Module {
    if find_feed(&module).is_none() {
        return module;
    }
    rebuild(module, |builder, instruction, _, _| match feed_opcode(&instruction).map(|opcode| opcode == "infeed") {
        None => builder.append(instruction),
        Some(true) => zeros(builder, &instruction.shape, instruction.operands[0]),
        Some(false) => builder.append(Instruction { op: side_effect(OUTFEED_SINK.to_owned()), ..instruction }),
    })
}

fn zeros(builder: &mut Builder, shape: &Shape, token: InstrId) -> InstrId {
    match shape {
        Shape::Token => token,
        Shape::Tuple(shapes) => {
            let elements: Vec<_> = shapes.iter().map(|shape| zeros(builder, shape, token)).collect();
            builder.tuple(&elements)
        }
        Shape::Array(array) => {
            let scalar = ArrayShape::scalar(array.element_type());
            let zero = Literal::from_bytes(&scalar, vec![0u8; scalar.size_bytes()]).expect("the size is the shape's");
            let zero = builder.constant(zero);
            let filled = builder.push(Op::Broadcast { dimensions: Dims::new() }, &[zero], shape.clone());
            // Or the work on the data would be folded away, and the timings would mean nothing.
            builder.push(Op::OptBarrier, &[filled], shape.clone())
        }
    }
}
