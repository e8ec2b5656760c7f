//! Writes the code of one thread of each kind of kernel.

pub(crate) mod attention;
mod emit;
mod fragments;
mod loops;
pub(crate) mod merge;
pub(crate) mod plan;
pub(crate) mod product;
mod reduce;
pub(crate) mod scatter;
pub(crate) mod sort;
pub(crate) mod tensor_product;
mod transpose;

use hlo_indexing::Variable;
use hlo_ir::ElementType;
use kernel_ir::elemental::storage_scalar;
use kernel_ir::formula::Formula;
use kernel_ir::{Binary, Builder, Cast, Coordinate, Memory, Pointer, Scalar, Type, Value};

const WARP_THREADS: i64 = 32;
/// Few enough that a thread may have all 255 registers.
const BLOCK_THREADS: i64 = 256;
/// The widest load or store. Every value starts at a multiple of it.
pub(crate) const MAX_ACCESS_BYTES: usize = 16;

/// How a kernel is launched.
pub(crate) struct Geometry {
    pub(crate) blocks: i64,
    pub(crate) threads_per_block: u32,
    pub(crate) address_count: usize,
    pub(crate) scalar_count: usize,
}

impl Geometry {
    fn new(blocks: i64, threads_per_block: i64, address_count: usize) -> Self {
        Self { blocks, threads_per_block: threads_per_block as u32, address_count, scalar_count: 0 }
    }
}

/// What a kernel makes of a formula's long reduction.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Totals {
    Whole,
    /// The outermost variable counts segments of it. Each is totalled apart, without the initial values.
    BySegment,
}

/// `alignments_bytes` has one entry for each argument.
pub(crate) fn emit_formula(
    builder: &Builder,
    formula: &Formula,
    totals: Totals,
    alignments_bytes: &[usize],
) -> Geometry {
    let mut emitter = emit::Emitter::new(builder, formula, alignments_bytes);
    emitter.segment = (totals == Totals::BySegment).then(|| formula.variables[0]);
    match transpose::Transposition::find(formula) {
        Some(transposition) => emitter.transpose(&transposition),
        None if formula.accumulation.is_some() => emitter.scatter_directly(),
        None => emitter.rows(&plan::ThreadPlan::new(formula)),
    }
}

/// How many values the variables take together.
pub(crate) fn count(variables: &[Variable]) -> i64 {
    variables.iter().fold(1, |count, variable| count.saturating_mul(variable.extent))
}

fn div_ceil(count: i64, unit: i64) -> i64 {
    (count as u64).div_ceil(unit as u64) as i64
}

fn power_of_two_from(count: i64) -> i64 {
    (count.min(1 << 62) as u64).next_power_of_two() as i64
}

/// The type for numbers below `limit`, with a margin for the threads past the end.
fn index_type(limit: i64) -> Scalar {
    if limit < 1 << 30 { Scalar::I32 } else { Scalar::I64 }
}

/// The numbers of this block and of this thread in it.
fn coordinates(builder: &Builder, scalar: Scalar) -> [Value<'_>; 2] {
    [Coordinate::Block, Coordinate::Thread]
        .map(|coordinate| builder.coordinate(coordinate).cast(Cast::Unsigned, scalar))
}

/// The digits of `position`, which is below the product of `radices`. The most significant comes first.
fn digits<'b>(mut position: Value<'b>, radices: &[i64]) -> Vec<Value<'b>> {
    let mut digits = vec![position; radices.len()];
    for (at, &radix) in radices.iter().enumerate().skip(1).rev() {
        let quotient = position.binary(Binary::DivideUnsigned, radix);
        (digits[at], digits[0], position) = (position - quotient * radix, quotient, quotient);
    }
    digits
}

/// A position for one of `reached` threads or steps to work at, and whether it is really below `limit` unless all are.
/// The others repeat the last position and write nothing, so that all threads reach every barrier.
fn limited(position: Value<'_>, reached: i64, limit: i64) -> (Value<'_>, Option<Value<'_>>) {
    if reached <= limit {
        (position, None)
    } else {
        (position.binary(Binary::Min, limit - 1), Some(position.lt(limit)))
    }
}

fn both<'b>(a: Option<Value<'b>>, b: Option<Value<'b>>) -> Option<Value<'b>> {
    a.into_iter().chain(b).reduce(|a, b| a & b)
}

fn only_if(builder: &Builder, condition: Option<Value<'_>>, body: impl FnOnce()) {
    match condition {
        Some(condition) => builder.when(condition, body),
        None => body(),
    }
}

fn argument(number: usize) -> Pointer {
    Pointer { memory: Memory::Argument(number), offset_bytes: 0 }
}

/// One element as it is in memory.
fn stored(element_type: ElementType) -> Type {
    Type { scalar: storage_scalar(element_type), lanes: 1 }
}

/// One of a thread's elements. A scalar stands for all of them.
fn lane(value: Value<'_>, lane: u32) -> Value<'_> {
    if value.lanes() == 1 { value } else { value.shuffle([lane]) }
}
