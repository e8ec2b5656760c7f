//! Emits a product inside generated code, as loops around calls of the GEMM's [primitives](cpu_runtime::primitives).
//!
//! The primitives take plain matrices, so one axis each of the rows, the columns and the depth goes to them. The other
//! axes become loops. The loops that move the right operand are outermost, so that each of its matrices is packed once.

use backend::lower::{Factor, Part, Product};
use cpu_runtime::primitives::{MultiplyV1, PACKED_TYPES, PANEL_MULTIPLE, PackV1};
use cpu_runtime::program::Axis;
use hlo_ir::{ElementKind, ElementType};
use kernel_ir::{Binary, Builder, Cast, Pointer, Scalar, Type, Value};

use crate::kernels::Kernels;
use crate::levels::Cost;
use crate::lower::Gemm;

const SUM_BYTES: usize = size_of::<f32>();

/// The left operand is packed if its stride along the depth is greater than this. Read in place, the rows of one tile
/// would no longer fit in the first-level cache.
const MAX_IN_PLACE_STEP_BYTES: usize = 512;

/// An axis with its strides in bytes: in the left operand, the right operand and the output.
#[derive(Clone, Copy)]
struct Loop {
    size: usize,
    strides: [usize; 3],
}

const ONCE: Loop = Loop { size: 1, strides: [0; 3] };

pub(crate) struct ProductCalls<'g> {
    product: &'g Product,
    /// The loops over the matrices of the right operand. Those of the depth have no stride in the output.
    outer: Vec<Loop>,
    /// The loops over the matrices of the left operand that multiply one of those.
    inner: Vec<Loop>,
    rows: Loop,
    columns: Loop,
    depth: Loop,
    panel_columns: usize,
    is_portable: bool,
}

impl<'g> ProductCalls<'g> {
    /// Returns `None` unless the primitives can compute the product.
    pub(crate) fn plan(Gemm { product, epilogue, .. }: &'g Gemm, kernels: &Kernels) -> Option<Self> {
        if product.sum_type != ElementType::F32 || epilogue.is_some() || !product.padding.is_empty() {
            return None;
        }
        let [lhs_bytes, rhs_bytes] = product.factors.map(|factor| factor.element_type.size_bytes());
        let to_loop = |axis: &Axis, output_stride| Loop {
            size: axis.size,
            strides: [axis.lhs_stride * lhs_bytes, axis.rhs_stride * rhs_bytes, output_stride],
        };
        let mut output_stride = SUM_BYTES;
        let [mut columns, mut inner, batch] = [&product.columns, &product.rows, &product.batch].map(|axes| {
            let mut loops = Vec::new();
            for axis in axes.iter().rev() {
                loops.insert(0, to_loop(axis, output_stride));
                output_stride *= axis.size;
            }
            loops
        });
        let mut depth: Vec<Loop> = product.depth.iter().map(|axis| to_loop(axis, 0)).collect();
        let take_longest = |loops: &mut Vec<Loop>| {
            (0..loops.len()).max_by_key(|&at| loops[at].size).map_or(ONCE, |at| loops.remove(at))
        };
        Some(Self {
            product,
            rows: take_longest(&mut inner),
            columns: columns.pop().unwrap_or(ONCE),
            depth: take_longest(&mut depth),
            outer: [batch, columns, depth].concat(),
            inner,
            panel_columns: kernels.panel_columns(),
            is_portable: kernels.is_portable(),
        })
    }

    pub(crate) fn cost(Gemm { product, .. }: &Gemm) -> Cost {
        Cost::of_product([&product.batch, &product.rows, &product.columns, &product.depth])
    }

    fn panel_bytes(&self) -> usize {
        self.depth.size * self.panel_columns * SUM_BYTES
    }

    fn packed_rhs_bytes(&self) -> usize {
        self.columns.size.div_ceil(self.panel_columns) * self.panel_bytes()
    }

    /// The length of a packed row of the left operand, unless that operand is read in place.
    fn packed_row_length(&self) -> Option<usize> {
        let is_in_place = self.product.factors[0].element_type == ElementType::F32
            && self.depth.strides[0] <= MAX_IN_PLACE_STEP_BYTES;
        // An odd number of cache lines keeps the rows from all mapping to a few sets of the cache.
        (!is_in_place).then(|| (self.depth.size.div_ceil(PANEL_MULTIPLE) | 1) * PANEL_MULTIPLE)
    }

    /// The memory that [`Self::emit`] needs for packed operands.
    pub(crate) fn packing_bytes(&self) -> usize {
        self.packed_rhs_bytes() + self.packed_row_length().map_or(0, |length| self.rows.size * length * SUM_BYTES)
    }

    /// Emits the product. `locate` tells where its operands are.
    pub(crate) fn emit(&self, builder: &Builder, [output, packing]: [Pointer; 2], locate: impl Fn(&Part) -> Pointer) {
        let Product { factors, starts, .. } = self.product;
        let mut addresses =
            [locate(&factors[0].part), locate(&factors[1].part), output].map(|start| builder.address(start));
        for start in starts {
            let ty = Type { scalar: Scalar::integer(start.index_type.bits()), lanes: 1 };
            let index = builder.load(ty, locate(&start.index), builder.index(0), None);
            let index = match start.index_type.kind() {
                ElementKind::Signed => index.cast(Cast::Signed, Scalar::I64).binary(Binary::Max, 0),
                _ => index.cast(Cast::Unsigned, Scalar::I64),
            };
            let index = index.binary(Binary::MinUnsigned, start.axis.size as i64 - 1);
            for (side, stride) in [start.axis.lhs_stride, start.axis.rhs_stride].into_iter().enumerate() {
                addresses[side] = addresses[side] + index * (stride * factors[side].element_type.size_bytes()) as i64;
            }
        }
        let (word, panels) = (|number: usize| builder.index(number as i64), builder.address(packing));
        nest(&self.outer, addresses, word(0), &|addresses, accumulates| {
            pack(factors[1], [addresses[1], panels], 1, [self.depth, self.columns], self.panel_columns);
            nest(&self.inner, addresses, accumulates, &|[mut lhs, _, output], accumulates| {
                let mut strides = [self.rows.strides[0], self.depth.strides[0]];
                if let Some(length) = self.packed_row_length() {
                    let packed = panels + self.packed_rhs_bytes() as i64;
                    pack(factors[0], [lhs, packed], 0, [self.rows, self.depth], length);
                    (lhs, strides) = (packed, [length * SUM_BYTES, SUM_BYTES]);
                }
                let arguments = MultiplyV1 {
                    lhs,
                    rows: word(self.rows.size),
                    row_stride: word(strides[0]),
                    depth: word(self.depth.size),
                    depth_stride: word(strides[1]),
                    panels,
                    panel_columns: word(self.panel_columns),
                    panel_stride: word(self.panel_bytes()),
                    line_stride: word(self.panel_columns * SUM_BYTES),
                    columns: word(self.columns.size),
                    output,
                    output_stride: word(self.rows.strides[2]),
                    accumulates,
                    is_portable: word(self.is_portable.into()),
                };
                builder.call_primitive(MultiplyV1::<usize>::SYMBOL, &arguments.into_words());
            });
        });
    }
}

/// Packs one matrix of the factor at `side`.
fn pack(
    factor: Factor,
    [source, target]: [Value<'_>; 2],
    side: usize,
    [lines, columns]: [Loop; 2],
    panel_columns: usize,
) {
    let word = |number: usize| source.builder().index(number as i64);
    let source_type = PACKED_TYPES.iter().position(|&known| known == factor.element_type);
    let arguments = PackV1 {
        source,
        source_type: word(source_type.expect("fusion leaves only these types to a GEMM of `f32`")),
        lines: word(lines.size),
        line_stride: word(lines.strides[side]),
        columns: word(columns.size),
        column_stride: word(columns.strides[side]),
        target,
        panel_columns: word(panel_columns),
    };
    source.builder().call_primitive(PackV1::<usize>::SYMBOL, &arguments.into_words());
}

/// Emits `loops` around `body`. That is given the three addresses, and a number that is not zero if an earlier iteration
/// has written the same part of the output.
fn nest<'b>(
    loops: &[Loop],
    addresses: [Value<'b>; 3],
    accumulates: Value<'b>,
    body: &dyn Fn([Value<'b>; 3], Value<'b>),
) {
    let Some((&Loop { size, strides }, inner)) = loops.split_first() else { return body(addresses, accumulates) };
    let builder = accumulates.builder();
    let step = builder.begin_loop(&[builder.index(0)])[0];
    let moved = [0, 1, 2].map(|array| addresses[array] + step * strides[array] as i64);
    nest(inner, moved, if strides[2] == 0 { accumulates | step } else { accumulates }, body);
    builder.repeat_while((step + 1).lt(size as i64), &[step + 1]);
}
