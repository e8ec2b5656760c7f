//! Memory that collectives are copied through. It is kept for later ones, because fresh memory costs a page fault for
//! each page.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use crate::{lock, zeroed};

/// Enough for the input and the output of each collective that can be under way at once.
const MAX_IDLE_BLOCKS: usize = 8;

/// The idle blocks, from the smallest to the largest.
#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Mutex<Vec<Vec<u8>>>>);

impl Pool {
    /// Returns memory whose contents are left over from earlier collectives.
    pub(crate) fn take(&self, size_bytes: usize) -> Result<Staging, String> {
        let mut idle = lock(&self.0);
        let block = match idle.iter().position(|block| block.len() >= size_bytes) {
            Some(position) => idle.remove(position),
            // The new block replaces one that was too small.
            None => {
                idle.pop();
                zeroed(size_bytes)?
            }
        };
        Ok(Staging { block, size_bytes, pool: Some(self.clone()) })
    }
}

#[derive(Default)]
pub(crate) struct Staging {
    block: Vec<u8>,
    size_bytes: usize,
    pool: Option<Pool>,
}

impl Deref for Staging {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.block[..self.size_bytes]
    }
}

impl DerefMut for Staging {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.block[..self.size_bytes]
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let Some(mut idle) = self.pool.as_ref().map(|pool| lock(&pool.0)) else { return };
        if idle.len() < MAX_IDLE_BLOCKS {
            let position = idle.partition_point(|block| block.len() < self.block.len());
            idle.insert(position, std::mem::take(&mut self.block));
        }
    }
}
