//! Stores the weights of products in the order in which the GEMM reads them, so that no execution has to pack them.
//!
//! Packing is written in ordinary ops. Weights `w` become `unpack(pack(w))`, where both functions are a
//! [transposition](layout) between two reshapes. The GEMM reads through `unpack`, which is only a matter of strides. And
//! `pack` moves up towards the source of the weights: into a constant, which it replaces, or in front of a loop that does
//! not change them. A packed array keeps its shape, so loops and slices of stacked layers pass it on as they did before.
//!
//! Constants of 4 bits are also stored [two to a byte](nibbles).

mod layout;
mod nibbles;
mod plan;

use bytes::Bytes;
use executable::Arena;
use hlo_ir::{ArrayShape, Instruction, Literal, Module, Op};
use rustc_hash::FxHashMap;

use self::layout::Layout;
pub(crate) use self::layout::{MAX_PANEL_COLUMNS, is_panel_index};
use self::plan::Plan;
use crate::emit::{Emitter, rewrite_planned};
use crate::log::log_decision;
use crate::node::Node;
use crate::{PassError, PassOptions};

pub(crate) fn run(module: Module, options: PassOptions) -> Result<Module, PassError> {
    if options.target.panel_columns.is_none() {
        return Ok(module);
    }
    let plans = plan::plan(&module, options);
    let instructions = module.computations().iter().flat_map(|computation| computation.instructions());
    let packed = instructions.zip(plans.iter().flatten()).filter(|(_, plan)| matches!(plan, Some(Plan::Constant(_))));
    let sizes_bytes = packed.map(|(instruction, _)| instruction.array().size_bytes());
    let mut constants = Constants { arena: Arena::new(sizes_bytes)?, known: FxHashMap::default() };
    // Each old constant is dropped as soon as it has been replaced, so a model is never in memory twice.
    rewrite_planned(module, plans, |emitter, plan, instruction, operands| {
        Ok(Some(match plan {
            Plan::Constant(layout) => constants.packed(emitter, instruction, layout),
            Plan::Reshape => reshaped(operands[0], instruction.array().dims()),
            Plan::Convert => {
                unshaped(operands[0]).convert(instruction.array().element_type()).reshape(instruction.array().dims())
            }
            Plan::Loop(copies) => {
                log_decision!("packing", instruction.name, "rewritten", "its weights are the same in every trip");
                let count = operands[0].shape().leaves().len();
                let mut state: Vec<_> = (0..count).map(|index| operands[0].operand(index)).collect();
                copies.iter().for_each(|(index, layout)| state[*index] = layout.pack(state[*index]));
                emitter.push(instruction.op.clone(), &[emitter.tuple(&state)], instruction.shape.clone())
            }
            Plan::Product { side, layout, is_in_nibbles } => {
                let looped = is_in_nibbles.then(|| nibbles::looped_product(instruction, operands, side, &layout));
                looped.flatten().unwrap_or_else(|| {
                    let mut operands = [operands[0], operands[1]];
                    operands[side] = layout.unpack(operands[side]);
                    emitter.push(instruction.op.clone(), &operands, instruction.shape.clone())
                })
            }
        }))
    })
}

/// Makes the new constants.
struct Constants {
    arena: Arena,
    /// Each loop has its own instruction for a constant. The key has the address of the bytes that they share.
    known: FxHashMap<(usize, ArrayShape, Option<Layout>), Bytes>,
}

impl Constants {
    fn packed<'e>(&mut self, emitter: &'e Emitter<'e>, constant: &Instruction, layout: Option<Layout>) -> Node<'e> {
        log_decision!("packing", constant.name, "rewritten", "constant weights can be packed now");
        let Op::Constant(literal) = &constant.op else { unreachable!("only a constant has this plan") };
        let (old, shape) = (literal.bytes(), literal.shape());
        let is_in_nibbles = nibbles::suit(shape);
        let key = (old.as_ptr().addr(), shape.clone(), layout);
        let bytes = self.known.entry(key).or_insert_with_key(|(_, _, layout)| {
            let arrange = |target: &mut [u8]| match layout {
                Some(layout) => layout.copy(old, target, shape.element_type().size_bytes()),
                None => target.copy_from_slice(old),
            };
            Bytes::from_owner(match is_in_nibbles {
                true => self.arena.add(old.len() / 2, |words| {
                    let mut arranged = vec![0; old.len()];
                    arrange(&mut arranged);
                    nibbles::join(&arranged, words);
                }),
                false => self.arena.add(old.len(), arrange),
            })
        });
        let stored = if is_in_nibbles { nibbles::words_shape(shape) } else { shape.clone() };
        let stored = emitter.constant(Literal::from_bytes(&stored, bytes.clone()).expect("the sizes agree"));
        if is_in_nibbles { nibbles::split(stored, shape) } else { stored }
    }
}

/// The array that `node` is a reshape of, or else `node`.
fn unshaped(node: Node<'_>) -> Node<'_> {
    if node.op() == Op::Reshape { node.operand(0) } else { node }
}

/// A reshape that merges with one before it, which keeps index expressions simple.
fn reshaped<'e>(node: Node<'e>, dims: &[usize]) -> Node<'e> {
    unshaped(node).reshape(dims)
}
