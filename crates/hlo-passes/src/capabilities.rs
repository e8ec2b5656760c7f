//! What a backend can do, as far as that changes the form in which the passes leave a module.

/// The passes ask these questions of a target, and never which target it is.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// Whether the backend divides a long reduction among threads itself. Otherwise the `canonical` pass rewrites such
    /// a reduction in two stages.
    pub splits_long_reductions: bool,
    /// Whether the GEMM sums in every integer type of 8 bits or more. Otherwise it sums only in `s32`, and a product of
    /// wider integers is fused as a loop.
    pub gemm_sums_any_integer: bool,
    /// Whether the GEMM widens small integers as it reads them: those of 4 or 8 bits to `f32`, and of 8 bits to `s32`.
    pub gemm_widens_bytes: bool,
    /// If weights are to be packed ahead of time, the number of columns of `f32` that the GEMM reads side by side.
    pub panel_columns: Option<usize>,
    /// Whether convolutions are faster if their features are innermost.
    pub prefers_features_last: bool,
    /// Whether the GEMM can slide a window over the zeros around an image without their being in memory.
    pub gemm_reads_padding: bool,
    /// Whether the GEMM can run an elementwise fusion on each finished part of its output.
    pub gemm_has_epilogues: bool,
    /// Whether threads share the trips of a [parallel loop](hlo_ir::Instruction::is_parallel_loop) with products of `f32`.
    pub has_parallel_loops: bool,
    /// An attention with fewer scores than this stores them all at once. A larger one may be computed in blocks.
    pub min_blocked_scores: usize,
    /// The scores of one such block. They should stay in the last-level cache, and still give every thread work.
    pub block_scores: usize,
    /// Whether the backend has a kernel for the [call](crate::attention_call) that is a whole attention of 16-bit floats.
    pub has_attention_kernel: bool,
    /// Whether the GEMM can offset an operand by start indices that are known only at run time. Otherwise a
    /// `dynamic-slice` is copied before it is multiplied.
    pub gemm_reads_dynamic_slices: bool,
    /// Whether a fused loop beats the GEMM on a product with very few columns, by vectorizing along the depth.
    pub vectorizes_thin_products: bool,
    /// Whether a reduction inside another reduction's loop is still vectorized. Otherwise one thread would run all of
    /// the inner reduction serially, so its result is stored.
    pub vectorizes_nested_reductions: bool,
    /// Whether one loop writes all the pieces of a `concatenate` that interleaves them, so that the pieces can share
    /// work. Otherwise each piece is a kernel of its own.
    pub interleaves_concatenations: bool,
}

/// The capabilities of a target that runs vectorized loop nests on a few threads, as a CPU does.
impl Default for Capabilities {
    fn default() -> Self {
        Self {
            splits_long_reductions: false,
            gemm_sums_any_integer: false,
            gemm_widens_bytes: true,
            panel_columns: Some(16),
            prefers_features_last: true,
            gemm_reads_padding: true,
            gemm_has_epilogues: true,
            has_parallel_loops: true,
            min_blocked_scores: 0,
            block_scores: 1 << 21,
            has_attention_kernel: false,
            gemm_reads_dynamic_slices: true,
            vectorizes_thin_products: true,
            vectorizes_nested_reductions: true,
            interleaves_concatenations: true,
        }
    }
}
