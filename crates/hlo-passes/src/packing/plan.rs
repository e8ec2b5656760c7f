//! Decides which arrays are packed.
//!
//! First each product's wish for a layout travels from users to operands. An array is wanted packed
//! only if all its users agree, since it would otherwise be kept in both forms. Then the wishes that have reached a
//! constant or the start of a loop are granted, and that news travels back to the products.

use hlo_ir::{Computation, InstrId, Instruction, Module, Op};

use super::layout::{Layout, MIN_ELEMENTS, Weights};
use super::nibbles;
use crate::PassOptions;

/// Weights that are packed before a loop are a copy, so large ones are left alone. Reading those is limited by memory
/// in either layout.
const MAX_COPIED_BYTES: usize = 4 << 20;

/// What becomes of an instruction.
pub(super) enum Plan {
    /// The constant is packed, or without a layout only stored in nibbles.
    Constant(Option<Layout>),
    /// Its operand is packed, and is what its result would be.
    Reshape,
    Convert,
    /// These elements of the initial state are packed first.
    Loop(Vec<(usize, Layout)>),
    Product {
        side: usize,
        layout: Layout,
        is_in_nibbles: bool,
    },
}

#[derive(Clone, Default)]
enum Wish {
    #[default]
    Unused,
    /// `rows` is the most that any product multiplies by the weights.
    Packed {
        layout: Layout,
        rows: usize,
    },
    Plain,
}

impl Wish {
    fn is_packed(&self) -> bool {
        matches!(self, Self::Packed { .. })
    }

    fn join(&mut self, other: Self) {
        *self = match (std::mem::take(self), other) {
            (Self::Unused, wish) | (wish, Self::Unused) => wish,
            (Self::Packed { layout, rows }, Self::Packed { layout: other, rows: more }) if layout == other => {
                Self::Packed { layout, rows: rows.max(more) }
            }
            _ => Self::Plain,
        };
    }
}

/// The form that an array has after the pass.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Plain,
    Packed,
    PackedInNibbles,
}

struct Planner<'m> {
    module: &'m Module,
    options: PassOptions,
    caller_counts: Vec<usize>,
    /// For each computation that has been visited, what the users of each instruction wish.
    wishes: Vec<Vec<Wish>>,
}

/// Returns a plan for each instruction of each computation.
pub(super) fn plan(module: &Module, options: PassOptions) -> Vec<Vec<Option<Plan>>> {
    let mut caller_counts = vec![0; module.computations().len()];
    let instructions = module.computations().iter().flat_map(Computation::instructions);
    instructions.flat_map(|caller| caller.op.callees()).for_each(|callee| caller_counts[callee.index()] += 1);
    let mut planner = Planner { module, options, caller_counts, wishes: Vec::new() };
    for computation in module.computations() {
        let wishes = planner.wishes(computation);
        planner.wishes.push(wishes);
    }
    let mut forms: Vec<_> = planner.wishes.iter().map(|wishes| vec![Form::Plain; wishes.len()]).collect();
    let mut plans: Vec<_> = (0..forms.len()).rev().map(|index| planner.grant(index, &mut forms)).collect();
    plans.reverse();
    plans
}

/// The instructions that read an element of a loop's state.
fn readers(computation: &Computation, index: usize) -> impl Iterator<Item = InstrId> {
    let reads = move |instruction: &Instruction| {
        instruction.op == Op::GetTupleElement { index } && instruction.operands[..] == computation.parameters()[..]
    };
    computation.iter().filter(move |(_, instruction)| reads(instruction)).map(|(id, _)| id)
}

impl Planner<'_> {
    fn wishes(&self, computation: &Computation) -> Vec<Wish> {
        let mut wishes = vec![Wish::Unused; computation.instructions().len()];
        let is_entry = std::ptr::eq(computation, self.module.entry());
        for (id, instruction) in computation.iter().rev() {
            if id == computation.root() {
                wishes[id.index()] = Wish::Plain;
            }
            let mut of_operands = vec![Wish::Plain; instruction.operands.len()];
            if let Some(Weights { side, layout, rows }) = Weights::of(computation, instruction, self.options) {
                of_operands[side] = Wish::Packed { layout, rows };
            } else if let Wish::Packed { layout, rows } = &wishes[id.index()]
                && let Some(layout) = of_operand(computation, instruction, layout)
            {
                of_operands[0] = Wish::Packed { layout, rows: *rows };
            } else if id == computation.root() && instruction.op == Op::Tuple && !is_entry {
                // A loop's body may pass an array on in any form.
                for (index, wish) in of_operands.iter_mut().enumerate() {
                    let element = &computation[instruction.operands[index]];
                    if element.op == (Op::GetTupleElement { index })
                        && element.operands[..] == *computation.parameters()
                    {
                        *wish = Wish::Unused;
                    }
                }
            }
            for (operand, wish) in instruction.operands.iter().zip(of_operands) {
                wishes[operand.index()].join(wish);
            }
        }
        wishes
    }

    /// If products are the only users of an element of a loop's state, which the loop passes on, returns their wish.
    fn wish_of_loop(&self, computation: &Computation, id: InstrId, index: usize) -> Option<(Layout, usize)> {
        let Op::While { condition, body } = computation[id].op else { return None };
        let (inner, mut wish) = (&self.module[body], Wish::Unused);
        readers(inner, index).for_each(|reader| wish.join(self.wishes[body.index()][reader.index()].clone()));
        let Wish::Packed { layout, rows } = wish else { return None };
        let takes_it = |user: &Instruction| {
            user.operands.contains(&id) && !matches!(user.op, Op::GetTupleElement { index: other } if other != index)
        };
        let next = &inner[inner.root()];
        let is_private = next.op == Op::Tuple
            && readers(inner, index).any(|reader| reader == next.operands[index])
            && readers(&self.module[condition], index).next().is_none()
            && self.caller_counts[body.index()] == 1
            && id != computation.root()
            && !computation.instructions().iter().any(takes_it);
        is_private.then_some((layout, rows))
    }

    /// Plans one computation, after those that call it.
    fn grant(&self, index: usize, forms: &mut [Vec<Form>]) -> Vec<Option<Plan>> {
        let (computation, wishes) = (&self.module.computations()[index], &self.wishes[index]);
        let mut plan = |(id, instruction): (InstrId, &Instruction)| {
            let wished = match &wishes[id.index()] {
                Wish::Packed { layout, .. } => Some(layout),
                _ => None,
            };
            let form_of = |operand: usize| forms[index][instruction.operands[operand].index()];
            match &instruction.op {
                Op::Constant(literal) => {
                    let is_in_nibbles = nibbles::suit(literal.shape());
                    if wished.is_some() {
                        forms[index][id.index()] = if is_in_nibbles { Form::PackedInNibbles } else { Form::Packed };
                    }
                    (wished.is_some() || is_in_nibbles).then(|| Plan::Constant(wished.cloned()))
                }
                &Op::While { body, .. } if self.wishes[body.index()].iter().any(Wish::is_packed) => {
                    let (initial, mut copies) = (&computation[instruction.operands[0]], Vec::new());
                    for (at, element) in initial.operands.iter().enumerate().filter(|_| initial.op == Op::Tuple) {
                        // A vector reads a matrix well in any layout, and one of several matrices is read in one trip.
                        if let Some(array) = computation[*element].shape.as_array()
                            && array.element_count() >= MIN_ELEMENTS
                            && array.size_bytes() <= MAX_COPIED_BYTES
                            && let Some((layout, 2..)) = self.wish_of_loop(computation, id, at)
                            && array.element_count() == layout.element_count()
                        {
                            readers(&self.module[body], at)
                                .for_each(|reader| forms[body.index()][reader.index()] = Form::Packed);
                            copies.push((at, layout));
                        }
                    }
                    (!copies.is_empty()).then_some(Plan::Loop(copies))
                }
                Op::Dot(_) | Op::Convolution(_) => {
                    let Weights { side, layout, .. } = Weights::of(computation, instruction, self.options)?;
                    let is_in_nibbles = form_of(side) == Form::PackedInNibbles;
                    (form_of(side) != Form::Plain).then_some(Plan::Product { side, layout, is_in_nibbles })
                }
                op if wished.is_some() && !instruction.operands.is_empty() && form_of(0) != Form::Plain => {
                    forms[index][id.index()] = form_of(0);
                    match op {
                        Op::Convert => Some(Plan::Convert),
                        Op::Reshape | Op::Transpose { .. } => Some(Plan::Reshape),
                        _ => None,
                    }
                }
                _ => None,
            }
        };
        computation.iter().map(&mut plan).collect()
    }
}

/// If `instruction` can get its result packed in `layout` from a packed operand, returns the layout of that operand.
fn of_operand(computation: &Computation, instruction: &Instruction, layout: &Layout) -> Option<Layout> {
    let operand = computation[*instruction.operands.first()?].shape.as_array()?;
    match instruction.op {
        Op::Convert | Op::Reshape => Some(layout.clone()),
        Op::Slice(_) | Op::DynamicSlice => {
            let sizes = instruction.array().dims().iter().zip(operand.dims()).rev();
            let whole: usize = sizes.take_while(|(kept, all)| kept == all).map(|(kept, _)| kept).product();
            whole.is_multiple_of(layout.element_count()).then(|| layout.clone())
        }
        _ => layout.before(instruction, operand),
    }
}
