//! The custom call that stands for a whole attention, for a backend that has a kernel for it.
//!
//! It computes `softmax(logit(queries · keys, inputs…)) · values`, where `logit` is its called computation. Every array
//! but the ranges starts with the same *outer* dimensions, such as batches and heads, and has a size of 1 in those along
//! which it does not vary. The last two dimensions are:
//!
//! | Array | Dimensions |
//! |---|---|
//! | Operand 0, the queries | `[queries, depth]` |
//! | Operand 1, the keys | `[padded keys, depth]` |
//! | Operand 2, the values | `[width, padded keys]` |
//! | Operand 3, the ranges | `[tiles of queries, 2]`: the first key that the tile can see, and the end of those keys |
//! | Further operands, the inputs | `[queries or 1, keys or 1]` |
//! | The result | `[queries, width]` |
//!
//! The queries and the keys have one type, which is `bf16` or `f16`, and so have the values. All padding is zeros, and
//! the attribute `keys` has their number without it.

pub const TARGET: &str = "__helio$attention";

/// The queries in a tile. The keys are padded to a multiple of it too.
pub const TILE: usize = 64;

/// The depth and the width are padded to a multiple of this.
pub const WIDTH_MULTIPLE: usize = 32;

/// A tile of deeper queries would not fit in registers.
pub const MAX_DEPTH: usize = 256;
