//! One allocation for the constants of a model.
//!
//! Many constants are too small for a huge page of their own, and streaming them through small pages is limited by TLB
//! misses. Each piece of an arena still gives its memory back when it is dropped.

use std::slice;
use std::sync::Arc;

use hlo_ir::{ArrayShape, ElementType};

use crate::{BUFFER_ALIGNMENT, BufferError, Storage};

/// Memory that is handed out from front to back. The part that has not been handed out costs only address space.
pub struct Arena {
    storage: Arc<Storage>,
    used_bytes: usize,
    size_bytes: usize,
}

/// Bytes of an [`Arena`] that start at a multiple of [`BUFFER_ALIGNMENT`].
pub struct Piece {
    storage: Arc<Storage>,
    offset_bytes: usize,
    size_bytes: usize,
}

impl Arena {
    /// An arena with room for pieces of these sizes.
    pub fn new(sizes_bytes: impl IntoIterator<Item = usize>) -> Result<Self, BufferError> {
        let size_bytes = sizes_bytes.into_iter().map(|size| size.next_multiple_of(BUFFER_ALIGNMENT)).sum();
        let too_large = || BufferError::OutOfMemory { shape: ArrayShape::new(ElementType::U8, &[size_bytes]) };
        let storage = Storage::zeroed(size_bytes).ok_or_else(too_large)?;
        Ok(Self { storage: Arc::new(storage), used_bytes: 0, size_bytes })
    }

    /// The next piece, which `write` fills. There must be room for it.
    pub fn add(&mut self, size_bytes: usize, write: impl FnOnce(&mut [u8])) -> Piece {
        let offset_bytes = self.used_bytes;
        assert!(size_bytes <= self.size_bytes - offset_bytes, "the arena was made for this piece");
        self.used_bytes += size_bytes.next_multiple_of(BUFFER_ALIGNMENT);
        // SAFETY: the range is initialized, lies in the storage, and belongs to no piece yet.
        write(unsafe { slice::from_raw_parts_mut(self.storage.start().as_ptr().add(offset_bytes), size_bytes) });
        Piece { storage: Arc::clone(&self.storage), offset_bytes, size_bytes }
    }
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range belongs to this piece alone, and nothing writes to it while the piece lives.
        unsafe { slice::from_raw_parts(self.storage.start().as_ptr().add(self.offset_bytes), self.size_bytes) }
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        // SAFETY: the range belongs to this piece alone, and is never read again.
        unsafe { self.storage.release(self.offset_bytes..self.offset_bytes + self.size_bytes) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dropping_a_piece_leaves_its_neighbours_whole() {
        let sizes = [5, 700_001, 100_003, 70_000, 1];
        let mut arena = Arena::new(sizes).unwrap();
        let mut pieces: Vec<_> = sizes.iter().map(|&size| arena.add(size, |bytes| bytes.fill(7))).collect();
        pieces.remove(3);
        pieces.remove(1);
        for (piece, size) in pieces.iter().zip([5, 100_003, 1]) {
            assert_eq!(piece.as_ref(), vec![7; size]);
            assert!(piece.as_ref().as_ptr().addr().is_multiple_of(BUFFER_ALIGNMENT));
        }
    }
}
