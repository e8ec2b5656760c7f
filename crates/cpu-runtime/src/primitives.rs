//! The parts of the GEMM that generated code may call: packing an operand, and multiplying by packed panels.
//!
//! A kernel combines them with its own loops, so that a new kind of fusion needs no new kind of thunk. Each primitive is a
//! C function that takes the address of its arguments, which are words of 64 bits in the order of the fields below. It
//! runs on the calling thread, keeps no state and allocates nothing. Stored executables import the primitives by name, so
//! none may ever change. A new meaning needs a new version.
//!
//! The compiler builds the same structs from the values of its kernel IR, which is why they are generic. Strides are in
//! bytes, and no count is zero.

use hlo_ir::ElementType;

/// The types that [`PackV1`] reads, by their codes.
pub const PACKED_TYPES: [ElementType; 7] = {
    use ElementType::{BF16, F16, F32, S4, S8, U4, U8};
    [F32, BF16, F16, S8, U8, S4, U4]
};

/// The width of a panel is a multiple of this.
pub const PANEL_MULTIPLE: usize = 16;

macro_rules! primitive {
    ($(#[$doc:meta])* $name:ident as $symbol:literal { $($(#[$field_doc:meta])* $field:ident,)* }) => {
        $(#[$doc])*
        #[repr(C)]
        pub struct $name<Word> {
            $($(#[$field_doc])* pub $field: Word,)*
        }

        impl<Word> $name<Word> {
            pub const SYMBOL: &'static str = $symbol;

            /// The fields in their order in memory.
            pub fn into_words(self) -> Vec<Word> {
                vec![$(self.$field),*]
            }
        }
    };
}

primitive! {
    /// Copies a matrix into panels of `f32`, as `target[column / panel_columns][line][column % panel_columns]`.
    ///
    /// The target must have room for whole panels. What the last panel holds beyond the matrix is unspecified.
    PackV1 as "helio_pack_v1" {
        source,
        /// A position in [`PACKED_TYPES`].
        source_type,
        lines,
        line_stride,
        columns,
        column_stride,
        target,
        panel_columns,
    }
}

primitive! {
    /// Computes `output[row][column] = Σ lhs[row][line] * panels[column / panel_columns][line][column % panel_columns]`
    /// in `f32`, over `depth` lines.
    ///
    /// The depth is summed in blocks, like one segment of a contraction. Panels may be read to their whole width.
    MultiplyV1 as "helio_multiply_v1" {
        lhs,
        rows,
        row_stride,
        depth,
        depth_stride,
        panels,
        /// A power of two.
        panel_columns,
        panel_stride,
        line_stride,
        columns,
        output,
        /// The distance between two rows of the output, each of which is contiguous.
        output_stride,
        /// If this is not zero, the product is added to the output instead of replacing it.
        accumulates,
        /// If this is not zero, the result has the same bits on every CPU.
        is_portable,
    }
}
