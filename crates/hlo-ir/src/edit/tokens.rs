//! Where the tokens of a custom call are.
//!
//! Tokens take no memory, so a compiled custom call has only arrays. A handler that was written for XLA expects a
//! placeholder for each token. So the positions are recorded in the call's attributes, which reach the handler.

use crate::{Computation, Instruction, Module, Op, Shape};

/// The attribute that lists the positions of tokens among a call's flattened operands.
pub const OPERAND_TOKENS: &str = "helio.operand_tokens";
/// The attribute that lists the positions of tokens among a call's flattened results.
pub const RESULT_TOKENS: &str = "helio.result_tokens";

/// The positions of the tokens when `shapes` are flattened depth first into arrays and tokens.
pub fn token_positions<'a>(shapes: impl IntoIterator<Item = &'a Shape>) -> Vec<usize> {
    fn flatten(shape: &Shape, is_token: &mut Vec<bool>) {
        match shape {
            Shape::Tuple(elements) => elements.iter().for_each(|element| flatten(element, is_token)),
            leaf => is_token.push(*leaf == Shape::Token),
        }
    }
    let mut is_token = Vec::new();
    shapes.into_iter().for_each(|shape| flatten(shape, &mut is_token));
    (0..is_token.len()).filter(|&position| is_token[position]).collect()
}

/// Adds [`OPERAND_TOKENS`] and [`RESULT_TOKENS`] to each custom call that has tokens and a dictionary of attributes.
pub fn record_token_positions(module: Module) -> Module {
    let (config, computations, entry) = module.into_parts();
    let edited = computations.into_iter().map(|computation| {
        let recorded = |(id, instruction): (crate::InstrId, _)| Some((id, with_positions(&computation, instruction)?));
        let changes: Vec<_> = computation.iter().filter_map(recorded).collect();
        if changes.is_empty() {
            return computation;
        }
        let (name, root) = (computation.name().clone(), computation.root());
        let mut instructions = computation.into_instructions();
        changes.into_iter().for_each(|(id, op)| instructions[id.index()].op = op);
        Computation::new(name, instructions, root)
    });
    Module::new(config, edited.collect(), entry)
}

fn with_positions(computation: &Computation, instruction: &Instruction) -> Option<Op> {
    let Op::CustomCall(call) = &instruction.op else { return None };
    let operands = token_positions(instruction.operands.iter().map(|&operand| &computation[operand].shape));
    let lists = [(OPERAND_TOKENS, operands), (RESULT_TOKENS, token_positions([&instruction.shape]))];
    let missing = lists.iter().filter(|(name, list)| !list.is_empty() && call.backend_config.get(name).is_none());
    let mut entries: Vec<_> = missing.map(|(name, list)| format!("{name} = {list:?}")).collect();
    if entries.is_empty() {
        return None;
    }
    let written = call.backend_config.raw().trim().strip_prefix('{')?.strip_suffix('}')?.trim();
    entries.extend((!written.is_empty()).then(|| written.to_owned()));
    let mut call = call.clone();
    call.backend_config = format!("{{{}}}", entries.join(", ")).as_str().into();
    Some(Op::CustomCall(call))
}
