//! Turns instructions into steps. Each function returns `None` for a form that it does not know.

use super::scope::{CARRY, Operand, SCRATCH, SINK, Scope};
use super::{Class, Opcode, Type};
use crate::alu::{self, Compute, dense, sparse};
use crate::kernel::{
    Access, AccessKind, Action, Collective, CollectiveKind, MatrixProduct, Preset, RowId, Shuffle, Space,
};
use crate::machine::generic_window;

pub(super) fn instruction<'a>(scope: &mut Scope<'a, '_>, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Option<()> {
    let action = match (opcode.name, operands) {
        ("mov", [Operand::Vector(parts), whole]) => return unpack(scope, opcode, parts, whole),
        ("mov", [whole, Operand::Vector(parts)]) => {
            let bits = part_bits(opcode, parts.len())?;
            let mask = u64::MAX >> (64 - bits);
            let count = parts.len();
            let pack =
                sparse(move |parts| parts[..count].iter().rfold(0_u64, |high, part| (high << bits) | (part & mask)));
            computation(scope, pack, whole, parts)?
        }
        ("cvta", [result, address]) => {
            opcode.require("u64")?;
            let window = generic_window(space(opcode));
            let shift = if opcode.take("to") { window.wrapping_neg() } else { window };
            let compute = dense(move |address, _, _| address.wrapping_add(shift));
            computation(scope, compute, result, std::slice::from_ref(address))?
        }
        ("ld", [result, Operand::Address(name, offset)]) if scope.parameters.contains_key(name) => {
            opcode.require("param")?;
            let element = opcode.take_type().filter(|element| *offset <= 8 - element.size_bytes() as u64)?;
            let (width, shift) = (element.width(), *offset * 8);
            let index = *scope.parameters.get(name)?;
            let operands = [scope.preset(Preset::Parameter(index)); 4];
            let compute = dense(move |parameter, _, _| width.extend(parameter >> shift));
            Action::Compute { compute, result: scope.result(result)?, operands }
        }
        ("ld", [values, address]) => transfer(scope, opcode, AccessKind::Load, address, values)?,
        ("st", [address, values]) => transfer(scope, opcode, AccessKind::Store, address, values)?,
        ("atom", [result, address, values @ ..]) => {
            let result = scope.result(result)?;
            atomic(scope, opcode, result, address, values)?
        }
        ("red", [address, values @ ..]) => atomic(scope, opcode, SINK, address, values)?,
        ("bra", [Operand::Name(label)]) => {
            opcode.take("uni");
            scope.branches.push((scope.kernel.steps.len(), *label));
            Action::Branch(0)
        }
        ("brx", [index, Operand::Name(list)]) => {
            opcode.require("idx")?;
            opcode.take("uni");
            scope.branches.push((scope.kernel.steps.len(), *list));
            Action::IndexedBranch { index: scope.value(index)?, targets: Vec::new() }
        }
        ("bar", [_]) if opcode.take("warp") => collective(scope, opcode, operands)?,
        ("bar" | "barrier", [Operand::Number(0..=15)]) => {
            opcode.take("cta");
            opcode.require("sync")?;
            (opcode.name == "bar" || opcode.take("aligned")).then_some(Action::Barrier)?
        }
        ("shfl" | "vote" | "match" | "redux", _) => collective(scope, opcode, operands)?,
        ("mma", [Operand::Vector(d), Operand::Vector(a), Operand::Vector(b), Operand::Vector(c)]) => {
            matrix_product(scope, opcode, [d, a, b, c])?
        }
        ("activemask", [result]) => {
            opcode.require("b32")?;
            Action::ActiveMask(scope.result(result)?)
        }
        ("fence" | "membar", []) => {
            opcode.take("sc");
            opcode.take("gl");
            take_ordering(opcode);
            Action::Fence
        }
        ("ret" | "exit", []) => Action::Exit,
        ("trap", []) => Action::Trap,
        ("addc" | "subc", [result, lhs, rhs]) => {
            let sets_carry = opcode.take("cc");
            return with_carry(scope, opcode, sets_carry, [result, lhs, rhs]);
        }
        ("add" | "sub", [result, lhs, rhs]) if opcode.take("cc") => {
            return with_carry(scope, opcode, true, [result, lhs, rhs]);
        }
        (_, [result, inputs @ ..]) => computation(scope, alu::select(opcode, inputs.len())?, result, inputs)?,
        _ => return None,
    };
    scope.push(action);
    Some(())
}

fn rows<'a, const N: usize>(scope: &mut Scope<'a, '_>, operands: &[Operand<'a>]) -> Option<[RowId; N]> {
    let mut rows = [SINK; N];
    for (index, operand) in operands.iter().enumerate() {
        *rows.get_mut(index)? = scope.value(operand)?;
    }
    Some(rows)
}

fn computation<'a>(
    scope: &mut Scope<'a, '_>,
    compute: Compute,
    result: &Operand<'a>,
    inputs: &[Operand<'a>],
) -> Option<Action> {
    Some(Action::Compute { compute, result: scope.result(result)?, operands: rows(scope, inputs)? })
}

fn part_bits(opcode: &mut Opcode, count: usize) -> Option<u32> {
    let whole = opcode.take_type()?;
    (whole.class == Class::Bits && matches!(count, 2 | 4)).then(|| whole.bits / count as u32)
}

fn unpack<'a>(
    scope: &mut Scope<'a, '_>,
    opcode: &mut Opcode,
    parts: &[Operand<'a>],
    whole: &Operand<'a>,
) -> Option<()> {
    let bits = part_bits(opcode, parts.len())?;
    for (index, part) in parts.iter().enumerate() {
        let shift = index as u32 * bits;
        let action = computation(scope, dense(move |whole, _, _| whole >> shift), part, std::slice::from_ref(whole))?;
        scope.push(action);
    }
    Some(())
}

fn with_carry<'a>(
    scope: &mut Scope<'a, '_>,
    opcode: &mut Opcode,
    sets_carry: bool,
    [result, lhs, rhs]: [&Operand<'a>; 3],
) -> Option<()> {
    let Type { bits, .. } = opcode.take_type().filter(|element| element.is_integer() && element.bits >= 32)?;
    let width = Type::new(Class::Unsigned, bits).width();
    let direction: i128 = if opcode.name.starts_with("add") { 1 } else { -1 };
    let carry = if opcode.name.ends_with('c') { CARRY } else { scope.preset(Preset::Constant(0)) };
    let operands = [scope.value(lhs)?, scope.value(rhs)?, carry, SINK];
    let total = move |shift: u32| {
        sparse(move |[a, b, c, _]| {
            ((width.exact(a) + direction * (width.exact(b) + i128::from(c & 1))) >> shift) as u64
        })
    };
    // The result may be an operand too, so it is written last.
    scope.push(Action::Compute { compute: total(0), result: SCRATCH, operands });
    if sets_carry {
        scope.push(Action::Compute { compute: total(bits), result: CARRY, operands });
    }
    let result = scope.result(result)?;
    scope.push(Action::Compute { compute: dense(|sum, _, _| sum), result, operands: [SCRATCH; 4] });
    Some(())
}

fn space(opcode: &mut Opcode) -> Space {
    match opcode.take_any(&["global", "const", "shared", "local"]) {
        Some("global") => Space::Global,
        Some("const") => Space::Constant,
        Some("shared") => Space::Shared,
        Some(_) => Space::Local,
        None => Space::Generic,
    }
}

/// Accesses happen one after another here, which satisfies every ordering.
fn take_ordering(opcode: &mut Opcode) {
    opcode.take_any(&["weak", "volatile", "relaxed", "acquire", "release", "acq_rel"]);
    opcode.take_any(&["cta", "gpu", "sys"]);
}

fn transfer<'a>(
    scope: &mut Scope<'a, '_>,
    opcode: &mut Opcode,
    kind: AccessKind,
    address: &Operand<'a>,
    values: &Operand<'a>,
) -> Option<Action> {
    let &Operand::Address(base, offset) = address else { return None };
    take_ordering(opcode);
    let space = if matches!(kind, AccessKind::Load) && opcode.take("param") { Space::Parameter } else { space(opcode) };
    let element = opcode.take_type().filter(|element| element.bits >= 8 && !element.is_pair)?;
    let operands = match values {
        Operand::Vector(elements) if elements.len() == 2 && opcode.take("v2") => elements.as_slice(),
        Operand::Vector(elements) if elements.len() == 4 && element.bits <= 32 && opcode.take("v4") => {
            elements.as_slice()
        }
        scalar => std::slice::from_ref(scalar),
    };
    if matches!(kind, AccessKind::Load) {
        if space == Space::Global {
            opcode.take("nc");
        }
        operands.iter().try_for_each(|operand| scope.result(operand).map(drop))?;
    }
    let (base, values) = (scope.named_value(base)?, rows(scope, operands)?);
    Some(Action::Access(Access { kind, space, base, offset, element, element_count: operands.len(), values }))
}

fn atomic<'a>(
    scope: &mut Scope<'a, '_>,
    opcode: &mut Opcode,
    result: RowId,
    address: &Operand<'a>,
    operands: &[Operand<'a>],
) -> Option<Action> {
    let &Operand::Address(base, offset) = address else { return None };
    take_ordering(opcode);
    let space = space(opcode);
    let element = opcode.take_type().filter(|element| element.bits >= 16 && !element.is_pair)?;
    let operation = opcode.take_first()?;
    if operands.len() != 1 + usize::from(operation == "cas") || matches!(space, Space::Local | Space::Constant) {
        return None;
    }
    let kind = AccessKind::Atomic(alu::update(operation, element, space)?);
    let [first, second] = rows::<2>(scope, operands)?;
    let (base, values) = (scope.named_value(base)?, [result, first, second, SINK]);
    Some(Action::Access(Access { kind, space, base, offset, element, element_count: 1, values }))
}

fn collective<'a>(scope: &mut Scope<'a, '_>, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Option<Action> {
    opcode.require("sync")?;
    let (members, operands) = operands.split_last()?;
    let members = scope.value(members)?;
    let Some((results, inputs)) = operands.split_first() else {
        let kind = (opcode.name == "bar").then_some(CollectiveKind::Sync)?;
        let operands = [SINK; 3];
        return Some(Action::Collective(Collective { kind, members, result: SINK, predicate_result: SINK, operands }));
    };
    let element = opcode.take_type()?;
    let kind = match (opcode.name, opcode.take_first()?, element.bits, inputs.len()) {
        ("shfl", "up", 32, 3) => CollectiveKind::Shuffle(Shuffle::Up),
        ("shfl", "down", 32, 3) => CollectiveKind::Shuffle(Shuffle::Down),
        ("shfl", "bfly", 32, 3) => CollectiveKind::Shuffle(Shuffle::Butterfly),
        ("shfl", "idx", 32, 3) => CollectiveKind::Shuffle(Shuffle::Index),
        ("vote", "all", 1, 1) => CollectiveKind::All,
        ("vote", "any", 1, 1) => CollectiveKind::Any,
        ("vote", "uni", 1, 1) => CollectiveKind::Uniform,
        ("vote", "ballot", 32, 1) => CollectiveKind::Ballot,
        ("match", "any", 32 | 64, 1) => CollectiveKind::MatchAny(element),
        ("match", "all", 32 | 64, 1) => CollectiveKind::MatchAll(element),
        ("redux", operation @ ("add" | "min" | "max" | "and" | "or" | "xor"), 32, 1) if !element.is_float() => {
            CollectiveKind::Reduce(alu::update(operation, element, Space::Generic)?)
        }
        _ => return None,
    };
    let (result, predicate_result) = match *results {
        Operand::Both(result, predicate) => (scope.register(result)?, scope.register(predicate)?),
        _ => (scope.result(results)?, SINK),
    };
    Some(Action::Collective(Collective { kind, members, result, predicate_result, operands: rows(scope, inputs)? }))
}

fn matrix_product<'a>(scope: &mut Scope<'a, '_>, opcode: &mut Opcode, operands: [&[Operand<'a>]; 4]) -> Option<Action> {
    let mut modifiers = Vec::new();
    while let Some(modifier) = opcode.take_first() {
        modifiers.push(modifier);
    }
    let ["sync", "aligned", shape, "row", "col", d_type, a_type, b_type, c_type] = modifiers[..] else { return None };
    let types = match (shape, [d_type, c_type], [a_type, b_type]) {
        ("m16n8k8", ["f32", "f32"], ["tf32", "tf32"]) => [Type::new(Class::Float, 32); 2],
        ("m16n8k16", ["f32", "f32"], ["f16", "f16"] | ["bf16", "bf16"])
        | ("m16n8k32", ["s32", "s32"], ["s8" | "u8", "s8" | "u8"]) => [Type::parse(a_type)?, Type::parse(b_type)?],
        _ => return None,
    };
    let [d, a, b, c] = operands;
    if operands.map(<[_]>::len) != [4, 4, 2, 4] || !d.iter().all(|result| scope.result(result).is_some()) {
        return None;
    }
    let product =
        MatrixProduct { types, a: rows(scope, a)?, b: rows(scope, b)?, c: rows(scope, c)?, d: rows(scope, d)? };
    let (kind, members) =
        (CollectiveKind::MatrixProduct(product.into()), scope.preset(Preset::Constant(u32::MAX.into())));
    Some(Action::Collective(Collective { kind, members, result: SINK, predicate_result: SINK, operands: [SINK; 3] }))
}
