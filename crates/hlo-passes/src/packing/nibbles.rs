//! Stores constants of 4 bits in half a byte each.
//!
//! The elements are taken in groups of 8 lines of 16, and a group becomes 16 words of 32 bits. Each word has one column
//! of the group, with the first line in its lowest bits. So two shifts of a vector of words give part of a line.

use hlo_ir::{ArrayShape, BinaryOp, Dims, ElementKind, ElementType, Instruction, Op};

use super::layout::{Layout, MIN_ELEMENTS};
use super::reshaped;
use crate::node::Node;

/// The number of words in a group.
pub(super) const WORDS: usize = 16;
const LINES: usize = 8;
const BITS: usize = 4;
/// With more rows, writing the weights out for the GEMM is repaid.
const MAX_LOOPED_ROWS: usize = 8;

/// Whether a constant of this shape is stored in nibbles.
pub(super) fn suit(shape: &ArrayShape) -> bool {
    matches!(shape.element_type(), ElementType::S4 | ElementType::U4)
        && shape.element_count() >= MIN_ELEMENTS
        && shape.element_count().is_multiple_of(LINES * WORDS)
        && shape.dims().last().is_some_and(|size| size.is_multiple_of(WORDS))
}

pub(super) fn words_shape(shape: &ArrayShape) -> ArrayShape {
    ArrayShape::new(ElementType::S32, &[shape.element_count() / (LINES * WORDS), WORDS])
}

/// Writes the words for `elements`, which take a byte each.
pub(super) fn join(elements: &[u8], words: &mut [u8]) {
    for (group, words) in elements.as_chunks::<{ LINES * WORDS }>().0.iter().zip(words.chunks_mut(4 * WORDS)) {
        for (column, word) in words.as_chunks_mut().0.iter_mut().enumerate() {
            let nibble = |line: usize| u32::from(group[line * WORDS + column] & 0xf) << (BITS * line);
            *word = (0..LINES).map(nibble).sum::<u32>().to_le_bytes();
        }
    }
}

/// The array of `shape` that `words` hold.
pub(super) fn split<'e>(words: Node<'e>, shape: &ArrayShape) -> Node<'e> {
    let dims = [words.dims()[0], LINES, WORDS];
    let line = words.emitter().iota(ArrayShape::new(ElementType::S32, &dims), 1);
    let to_the_top = line * -(BITS as f64) + (32 - BITS) as f64;
    let down = match shape.element_type().kind() {
        ElementKind::Signed => BinaryOp::ShiftRightArithmetic,
        _ => BinaryOp::ShiftRightLogical,
    };
    let values = (words.broadcast(&dims, &[0, 2]) << to_the_top).binary(down, (32 - BITS) as f64);
    values.convert(shape.element_type()).reshape(shape.dims())
}

/// If the dot `product` multiplies its packed operand at `side` by a few rows, writes it as sums that fusion turns into one
/// loop over the words. The GEMM would need all the weights written out as bytes first.
pub(super) fn looped_product<'e>(
    product: &Instruction,
    operands: &[Node<'e>],
    side: usize,
    layout: &Layout,
) -> Option<Node<'e>> {
    let Op::Dot(dot) = &product.op else { return None };
    let (vectors, batch) = (operands[1 - side], [&dot.lhs_batch, &dot.rhs_batch][1 - side]);
    let &[depth_dim] = &[&dot.lhs_contracting, &dot.rhs_contracting][1 - side][..] else { return None };
    let (dims, depth) = (vectors.dims(), vectors.dims()[depth_dim]);
    let rows = vectors.array().element_count() / layout.depth();
    if rows > MAX_LOOPED_ROWS || !depth.is_multiple_of(LINES) {
        return None;
    }
    let free = (0..dims.len()).filter(|dim| !batch.contains(dim) && *dim != depth_dim);
    let order: Dims = batch.iter().copied().chain(free).chain([depth_dim]).collect();
    let all = [layout.columns / WORDS, layout.depth() / depth, rows, depth / LINES, LINES, WORDS];
    let vectors = vectors.transpose(&order).reshape(&all[1..5]).broadcast(&all, &[1, 2, 3, 4]);
    let of_words = (vectors * for_each_row(operands[side], &all)).reduce(BinaryOp::Add, -0.0, &[4]);
    Some(of_words.reduce(BinaryOp::Add, 0.0, &[3]).transpose(&[1, 2, 0, 3]).reshape(product.array().dims()))
}

/// Broadcasts `weights` to the dimensions `all`, whose third counts the rows.
///
/// Fusion would store the unpacked weights if several rows read them. So the broadcast is applied to the packed words, and
/// the ops that unpack them are repeated after it. Those ops do not depend on the row, so an unrolled kernel shares them.
fn for_each_row<'e>(weights: Node<'e>, all: &[usize; 6]) -> Node<'e> {
    let operand = |at: usize| for_each_row(weights.operand(at), all);
    match weights.op() {
        _ if all[2] == 1 => reshaped(weights, all),
        Op::Reshape => operand(0),
        Op::Convert => operand(0).convert(weights.element_type()),
        Op::Binary(op) => operand(0).binary(op, operand(1)),
        _ => weights.reshape(&[&all[..2], &all[3..]].concat()).broadcast(all, &[0, 1, 3, 4, 5]),
    }
}
