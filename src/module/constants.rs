//! Moves the constants of a module out of the file's bytes, which they point into when they have just been read.
//!
//! A constant in a proto starts at any address, but an executable needs it aligned. Copying it while the file's bytes
//! are still held would double the memory of a model. So the constants are copied from the end of the file backwards,
//! and the file's memory is given back as they go.

use bytes::Bytes;
use executable::{Arena, BufferError};
use hlo_ir::{Computation, Literal, Op};

/// A smaller file is not worth the trouble.
const MIN_FILE_BYTES: usize = 1 << 20;

/// The file's memory is given back in pieces of about this size.
const PIECE_BYTES: usize = 4 << 20;

/// Returns `module` with those of its constants that lie in `file` moved to one aligned allocation.
pub(super) fn move_out(module: hlo_ir::Module, file: Bytes) -> Result<hlo_ir::Module, BufferError> {
    if file.len() < MIN_FILE_BYTES {
        return Ok(module);
    }
    let (config, computations, entry) = module.into_parts();
    let take_apart =
        |computation: Computation| (computation.name().clone(), computation.root(), computation.into_instructions());
    let mut computations: Vec<_> = computations.into_iter().map(take_apart).collect();
    // Each constant's offset in the file, its shape, and its op, which holds a stand-in so that the file has one owner.
    let mut constants = Vec::new();
    for instruction in computations.iter_mut().flat_map(|(_, _, instructions)| instructions) {
        if let Op::Constant(literal) = &instruction.op
            && !literal.bytes().is_empty()
            && file.as_ptr_range().contains(&literal.bytes().as_ptr())
        {
            let (source, shape) = (literal.bytes().as_ptr().addr() - file.as_ptr().addr(), literal.shape().clone());
            instruction.op = Op::Tuple;
            constants.push((source, shape, &mut instruction.op));
        }
    }
    constants.sort_unstable_by_key(|(source, ..)| *source);

    let mut arena = Arena::new(constants.iter().map(|(_, shape, _)| shape.size_bytes()))?;
    let mut file = Vec::from(file);
    for (source, shape, op) in constants.into_iter().rev() {
        let moved = arena.add(shape.size_bytes(), |target| {
            for (index, piece) in target.chunks_mut(PIECE_BYTES).enumerate().rev() {
                let start = source + index * PIECE_BYTES;
                piece.copy_from_slice(&file[start..][..piece.len()]);
                if file.len() - start >= PIECE_BYTES {
                    file.truncate(start);
                    file.shrink_to_fit();
                }
            }
        });
        let literal = Literal::from_bytes(&shape, Bytes::from_owner(moved));
        *op = Op::Constant(Box::new(literal.expect("the piece has the size of the shape")));
    }
    let computations =
        computations.into_iter().map(|(name, root, instructions)| Computation::new(name, instructions, root));
    Ok(hlo_ir::Module::new(config, computations.collect(), entry))
}

#[cfg(test)]
mod tests {
    use executable::BUFFER_ALIGNMENT;

    use crate::builder::Builder;
    use crate::{Buffer, Module};

    use super::*;

    #[test]
    fn the_constants_of_a_large_proto_are_aligned_and_keep_their_values() {
        let b = Builder::new("weights");
        let arrays = [3, PIECE_BYTES / 2 + 5, 1001, PIECE_BYTES / 4].map(|count| {
            let values: Vec<f32> = (0..count).map(|at| (at + count) as f32).collect();
            Buffer::from_slice(&[count], &values).unwrap()
        });
        let module = b.build(arrays.iter().map(|array| b.constant(array)).collect::<Vec<_>>()).unwrap();
        let read = Module::from_proto(module.to_module_proto()).unwrap();
        let literals = read.0.entry().instructions().iter().filter_map(|instruction| match &instruction.op {
            Op::Constant(literal) => Some(literal.bytes()),
            _ => None,
        });
        let literals: Vec<_> = literals.collect();
        assert!(literals.iter().map(|bytes| &bytes[..]).eq(arrays.iter().map(Buffer::as_bytes)));
        assert!(literals.iter().all(|bytes| bytes.as_ptr().addr().is_multiple_of(BUFFER_ALIGNMENT)));
    }
}
