//! Loop-invariant code motion: moves each pure instruction out of the loops that it does not depend on.
//!
//! The backends already place each node of a formula in the outermost possible loop. But one node can expand to several
//! instructions, of which some are invariant, such as the reciprocal in a division by a scalar, or the outer terms of
//! an index. Hoisting never adds work, because a loop runs at least once and nothing is moved out of an `If`.

use crate::{Access, Function, Inst, Scalar, ValueId};

impl Inst {
    fn operands_mut(&mut self) -> Vec<&mut ValueId> {
        match self {
            Self::Constant(_)
            | Self::LaneIndex
            | Self::Bound(_)
            | Self::Coordinate(_)
            | Self::Barrier
            | Self::Poll(_)
            | Self::Address(_)
            | Self::Primitive(..)
            | Self::Copy { .. }
            | Self::Loop
            | Self::EndIf => Vec::new(),
            Self::Splat(x)
            | Self::Unary(_, x)
            | Self::Cast(_, x)
            | Self::Any(x)
            | Self::Exchange(x, _)
            | Self::Library(_, x)
            | Self::Carried(x)
            | Self::If(x) => vec![x],
            Self::Binary(_, x, y)
            | Self::LoadAt(x, y)
            | Self::Compare(_, x, y)
            | Self::Merge { taken: x, skipped: y } => vec![x, y],
            Self::Shuffle(operands, _) => operands.iter_mut().collect(),
            Self::MatrixProduct(_, operands) => operands.iter_mut().collect(),
            Self::Fma(operands) | Self::Select(operands) => operands.iter_mut().collect(),
            Self::Load(Access { index, mask, .. }) | Self::Prefetch(Access { index, mask, .. }) => {
                [index].into_iter().chain(mask).collect()
            }
            Self::Store(Access { index, mask, .. }, value) => [index, value].into_iter().chain(mask).collect(),
            Self::Repeat { condition, next } => [condition].into_iter().chain(next).collect(),
        }
    }

    fn is_pure(&self) -> bool {
        use Inst::*;
        matches!(
            self,
            Constant(_)
                | LaneIndex
                | Bound(_)
                | Address(_)
                | Coordinate(_)
                | Splat(_)
                | Unary(..)
                | Binary(..)
                | Fma(_)
                | Compare(..)
                | Select(_)
                | Cast(..)
                | Shuffle(..)
        )
    }
}

pub(crate) fn hoist(mut function: Function) -> Function {
    // For each open loop or `If`: its instructions, and the depth of the outermost level that they may move to.
    let mut open: Vec<(Vec<usize>, usize)> = vec![(Vec::new(), 0)];
    let mut depths = vec![0; function.body.len()];
    for (at, (inst, ty)) in function.body.iter_mut().enumerate() {
        let limit = open[open.len() - 1].1;
        match inst {
            Inst::Loop => open.push((Vec::new(), limit)),
            Inst::If(_) => open.push((Vec::new(), open.len())),
            _ => {}
        }
        // Vectors of conditions stay where they are. Without mask registers, LLVM repacks one whenever it crosses into
        // another basic block.
        let may_move = inst.is_pure() && (ty.scalar != Scalar::Bool || ty.lanes == 1);
        depths[at] = match may_move {
            true => inst.operands_mut().iter().map(|operand| depths[operand.index()]).fold(limit, usize::max),
            false => open.len() - 1,
        };
        open[depths[at]].0.push(at);
        if let Inst::Repeat { .. } | Inst::EndIf = inst {
            let (closed, _) = open.pop().expect("it was opened");
            closed.iter().for_each(|&inside| depths[inside] = open.len() - 1);
            open.last_mut().expect("the function's own level stays open").0.extend(closed);
        }
    }
    let (order, mut new_ids) = (open.swap_remove(0).0, vec![ValueId(0); depths.len()]);
    order.iter().enumerate().for_each(|(new, &old)| new_ids[old] = ValueId(new as u32));
    let mut body: Vec<_> = order.iter().map(|&old| function.body[old].clone()).collect();
    body.iter_mut().flat_map(|(inst, _)| inst.operands_mut()).for_each(|operand| *operand = new_ids[operand.index()]);
    Function { body, ..function }
}
