//! The packed order of a matrix: panel after panel, each with one short line of columns for every position of the depth.
//!
//! A matrix of `[depth, columns]` becomes `[columns / width, depth, width]`. The dimensions of a batch count as the
//! leading part of the depth.

use hlo_indexing::{Atom, Index, Variable};
use hlo_ir::{ArrayShape, Computation, Dims, ElementType, InstrId, Instruction, Op};

use super::{nibbles, reshaped};
use crate::PassOptions;
use crate::canonical::runs_as_gemm;
use crate::node::Node;

/// Lines of narrow types are this long, so that they fill a cache line and a vector times them has enough sums.
pub(crate) const MAX_PANEL_COLUMNS: usize = 64;

/// Packing a smaller matrix takes no time worth saving.
pub(super) const MIN_ELEMENTS: usize = 4096;

/// How the trailing dimensions of an array are packed. Any dimensions before them number separate matrices.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Layout {
    dims: Dims,
    /// The permutation of `dims` that puts the depth first and the columns last.
    order: Dims,
    pub(super) columns: usize,
    pub(super) width: usize,
}

/// The weights of a product that runs on the GEMM.
pub(super) struct Weights {
    pub(super) side: usize,
    pub(super) layout: Layout,
    /// How many rows multiply each weight.
    pub(super) rows: usize,
}

impl Weights {
    /// Returns `None` unless `product` has an operand that the GEMM would read faster if it were packed.
    pub(super) fn of(computation: &Computation, product: &Instruction, options: PassOptions) -> Option<Self> {
        let (Op::Dot(_) | Op::Convolution(_)) = product.op else { return None };
        let (operands, result) = ([0, 1].map(|side| computation[product.operands[side]].array()), product.array());
        if !matches!(result.element_type(), ElementType::F32 | ElementType::S32)
            || !runs_as_gemm(&product.op, operands, result, options)
        {
            return None;
        }
        let (side, batch, depth) = roles(&product.op, operands, result)?;
        let dims = Dims::from_slice(operands[side].dims());
        let free: Dims = (0..dims.len()).filter(|dim| !batch.contains(dim) && !depth.contains(dim)).collect();
        let size_of = |some: &[usize]| some.iter().map(|&dim| dims[dim]).product::<usize>();
        let (columns, stored) = (size_of(&free), stored_array(computation, product.operands[side]));
        let width = match stored.element_type().size_bytes() {
            _ if nibbles::suit(stored) => nibbles::WORDS,
            ..4 => MAX_PANEL_COLUMNS,
            _ => options.target.panel_columns?,
        };
        let innermost = free.iter().map(|&dim| dims[dim]).rfind(|&size| size > 1)?;
        let suits = innermost.is_multiple_of(width) && operands[side].element_count() >= MIN_ELEMENTS;
        let rows = result.element_count() / (size_of(&batch) * columns);
        let order = [batch, depth, free].concat().into();
        suits.then_some(Self { side, layout: Layout { dims, order, columns, width }, rows })
    }
}

/// The operand that has the product's columns, with its dimensions of the batch, and of the depth in the order of the sum.
fn roles(op: &Op, [_, rhs]: [&ArrayShape; 2], result: &ArrayShape) -> Option<(usize, Dims, Dims)> {
    let ordered = |mut pairs: Vec<(usize, usize)>, side: usize| {
        pairs.sort_unstable();
        pairs.into_iter().map(|(lhs, rhs)| [lhs, rhs][side]).collect()
    };
    match op {
        Op::Dot(dot) => {
            let is_bound = |dim: &usize| dot.rhs_batch.contains(dim) || dot.rhs_contracting.contains(dim);
            let side = usize::from((0..rhs.rank()).any(|dim| !is_bound(&dim) && rhs.dims()[dim] > 1));
            let depth = dot.lhs_contracting.iter().copied().zip(dot.rhs_contracting.iter().copied());
            Some((side, [&dot.lhs_batch, &dot.rhs_batch][side].clone(), ordered(depth.collect(), side)))
        }
        Op::Convolution(convolution) => {
            let spatial = convolution.input_spatial.iter().copied().zip(convolution.kernel_spatial.iter().copied());
            let depth = spatial.chain([(convolution.input_feature, convolution.kernel_input_feature)]);
            let is_plain = convolution.feature_group_count * convolution.batch_group_count == 1
                && convolution.output_feature + 1 == result.rank();
            is_plain.then(|| (1, Dims::new(), ordered(depth.collect(), 1)))
        }
        _ => None,
    }
}

/// The array from which `id` takes its elements.
fn stored_array(computation: &Computation, mut id: InstrId) -> &ArrayShape {
    while let Op::Convert | Op::Reshape | Op::Transpose { .. } | Op::Slice(_) | Op::DynamicSlice = computation[id].op {
        id = computation[id].operands[0];
    }
    computation[id].array()
}

/// Whether the position in memory `index` is affine, but for cutting `column` into panels.
pub(crate) fn is_panel_index(index: &Index, column: Variable) -> bool {
    index.terms().iter().all(|(atom, stride)| match atom {
        Atom::Div(dividend, width) | Atom::Mod(dividend, width) => {
            **dividend == Index::from(column)
                && [nibbles::WORDS, MAX_PANEL_COLUMNS].contains(&(*width as usize))
                && column.extent % width == 0
                && (matches!(atom, Atom::Div(..)) || *stride == 1)
        }
        other => matches!(other, Atom::Variable(_)),
    })
}

impl Layout {
    pub(super) fn element_count(&self) -> usize {
        self.dims.iter().product()
    }

    pub(super) fn depth(&self) -> usize {
        self.element_count() / self.columns
    }

    /// The layout of the operand of `transpose` whose packed form is that of its result in this layout.
    pub(super) fn before(&self, transpose: &Instruction, operand: &ArrayShape) -> Option<Self> {
        let Op::Transpose { permutation } = &transpose.op else { return None };
        (*self.dims == *transpose.array().dims()).then(|| Self {
            dims: Dims::from_slice(operand.dims()),
            order: self.order.iter().map(|&dim| permutation[dim]).collect(),
            ..*self
        })
    }

    fn ordered_dims(&self) -> Dims {
        self.order.iter().map(|&dim| self.dims[dim]).collect()
    }

    /// Packs an array that is one matrix.
    pub(super) fn pack<'e>(&self, array: Node<'e>) -> Node<'e> {
        let matrix = array.reshape(&self.dims).transpose(&self.order);
        let lines = matrix.reshape(&[self.depth(), self.columns / self.width, self.width]);
        lines.transpose(&[1, 0, 2]).reshape(&array.dims())
    }

    /// The inverse of [`Self::pack`].
    pub(super) fn unpack<'e>(&self, packed: Node<'e>) -> Node<'e> {
        let panels = reshaped(packed, &[self.columns / self.width, self.depth(), self.width]);
        let place = |dim| self.order.iter().position(|&old| old == dim).expect("the order has every dimension");
        let restore: Dims = (0..self.dims.len()).map(place).collect();
        panels.transpose(&[1, 0, 2]).reshape(&self.ordered_dims()).transpose(&restore)
    }

    /// Does to the bytes of any number of matrices what [`Self::pack`] does to one.
    pub(super) fn copy(&self, source: &[u8], target: &mut [u8], element_bytes: usize) {
        let strides = ArrayShape::new(ElementType::U8, &self.dims).strides();
        // The offset of each position of the depth and of each column, which are the high and the low digits of a
        // position in the transposed matrix.
        let offset = |mut position: usize| {
            let mut offset = 0;
            for &dim in self.order.iter().rev() {
                offset += position % self.dims[dim] * strides[dim] * element_bytes;
                position /= self.dims[dim];
            }
            offset
        };
        let lines: Vec<_> = (0..self.depth()).map(|line| offset(line * self.columns)).collect();
        let columns: Vec<_> = (0..self.columns).map(offset).collect();
        let run = if columns[1] == element_bytes { self.width } else { 1 };
        let matrix_bytes = self.element_count() * element_bytes;
        for (source, target) in source.chunks(matrix_bytes).zip(target.chunks_mut(matrix_bytes)) {
            let mut runs = target.chunks_mut(run * element_bytes);
            for panel in columns.chunks(self.width) {
                for line in &lines {
                    for (column, target) in panel.iter().step_by(run).zip(&mut runs) {
                        target.copy_from_slice(&source[line + column..][..target.len()]);
                    }
                }
            }
        }
    }
}
