//! Constants whose values are left out, as in a dump.

use crate::{ArrayShape, Computation, Literal, Module, Op};

#[derive(Debug, thiserror::Error)]
#[error("{name}: cannot allocate the {size_bytes} bytes of this constant")]
pub struct FillError {
    name: String,
    size_bytes: usize,
}

pub fn has_elided_constants(module: &Module) -> bool {
    let mut instructions = module.computations().iter().flat_map(Computation::instructions);
    instructions.any(|instruction| matches!(instruction.op, Op::ElidedConstant))
}

/// Leaves out the values of the constants that have more than `max_bytes`.
pub fn elide_constants(module: Module, max_bytes: usize) -> Module {
    let is_large = |op: &Op| matches!(op, Op::Constant(literal) if literal.bytes().len() > max_bytes);
    let (config, computations, entry) = module.into_parts();
    let computations = computations.into_iter().map(|computation| {
        if !computation.instructions().iter().any(|instruction| is_large(&instruction.op)) {
            return computation;
        }
        let (name, root, mut instructions) =
            (computation.name().clone(), computation.root(), computation.into_instructions());
        instructions
            .iter_mut()
            .filter(|constant| is_large(&constant.op))
            .for_each(|large| large.op = Op::ElidedConstant);
        Computation::new(name, instructions, root)
    });
    Module::new(config, computations.collect(), entry)
}

/// Gives every `constant({...})` of a verified module values that are the same in every run: floats between 0 and 1,
/// and integers of 0 or 1, which are valid as indices. They differ between constants, as real ones would.
pub fn fill_elided_constants(module: Module) -> Result<Module, FillError> {
    let (config, computations, entry) = module.into_parts();
    let mut state = 1;
    let fill = |computation: Computation| {
        let (name, root) = (computation.name().clone(), computation.root());
        let mut instructions = computation.into_instructions();
        for instruction in instructions.iter_mut().filter(|instruction| matches!(instruction.op, Op::ElidedConstant)) {
            let shape = instruction.array();
            let error = || FillError { name: instruction.name.to_string(), size_bytes: shape.size_bytes() };
            instruction.op = Op::Constant(Box::new(made_up(shape, &mut state).ok_or_else(error)?));
        }
        Ok(Computation::new(name, instructions, root))
    };
    Ok(Module::new(config, computations.into_iter().map(fill).collect::<Result<_, _>>()?, entry))
}

fn made_up(shape: &ArrayShape, state: &mut u64) -> Option<Literal> {
    let part = shape.element_type().real_type();
    let value = |step: usize| if part.is_float() { (step + 1) as f64 / 64.0 } else { (step % 2) as f64 };
    let choices: [_; 64] = std::array::from_fn(|step| part.bits_from_f64(value(step)).to_le_bytes());
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(shape.size_bytes()).ok()?;
    while bytes.len() < shape.size_bytes() {
        *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        bytes.extend_from_slice(&choices[(*state >> 58) as usize][..part.size_bytes()]);
    }
    Literal::from_bytes(shape, bytes)
}
