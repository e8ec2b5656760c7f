//! Aligned, initialized host memory whose allocation may fail.

use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr::NonNull;

use memmap2::{MmapMut, UncheckedAdvice};

/// The alignment in bytes of the memory that Helio allocates for a [`Buffer`](crate::Buffer).
pub const BUFFER_ALIGNMENT: usize = 64;

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// An allocation gets a huge page only if it fills at least this much of the page.
const MIN_HUGE_PAGE_USE_BYTES: usize = HUGE_PAGE_BYTES / 4;

/// Host memory from the system, which is freed on drop. It gives out an address and never touches the bytes itself.
pub struct Storage {
    start: NonNull<u8>,
    source: Source,
}

enum Source {
    Heap(Layout),
    Mapping(MmapMut),
}

// SAFETY: the memory is owned as by a `Box<[u8]>`, and any thread may free it.
unsafe impl Send for Storage {}
// SAFETY: a shared reference only yields the address, and using that is unsafe.
unsafe impl Sync for Storage {}

impl Storage {
    /// Allocates zeros at a multiple of [`BUFFER_ALIGNMENT`], or returns `None` if the system refuses.
    pub fn zeroed(size_bytes: usize) -> Option<Self> {
        if size_bytes >= MIN_HUGE_PAGE_USE_BYTES {
            return Self::in_huge_pages(size_bytes);
        }
        let layout = Layout::from_size_align(size_bytes.max(1), BUFFER_ALIGNMENT).ok()?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        Some(Self { start, source: Source::Heap(layout) })
    }

    /// Streaming a large array through small pages is limited by TLB misses. The mapping is made larger than needed so
    /// that it contains an aligned start; the unused parts cost only address space.
    fn in_huge_pages(size_bytes: usize) -> Option<Self> {
        let mapped_bytes = size_bytes.checked_next_multiple_of(HUGE_PAGE_BYTES)?.checked_add(HUGE_PAGE_BYTES)?;
        let mut mapping = MmapMut::map_anon(mapped_bytes).ok()?;
        let offset = mapping.as_ptr().align_offset(HUGE_PAGE_BYTES);
        #[cfg(target_os = "linux")]
        {
            let huge_bytes = (size_bytes - MIN_HUGE_PAGE_USE_BYTES + 1).next_multiple_of(HUGE_PAGE_BYTES);
            // A kernel without transparent huge pages refuses the advice, and small pages work too.
            let _ = mapping.advise_range(memmap2::Advice::HugePage, offset, huge_bytes);
        }
        let start = NonNull::from(&mut mapping[offset..]).cast();
        Some(Self { start, source: Source::Mapping(mapping) })
    }

    /// The address of the first byte, which is valid for reads and writes while `self` lives.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// Gives the whole pages within a range of the bytes back to the system, if the storage is a mapping.
    ///
    /// # Safety
    /// Nothing refers to these bytes, which may become zeros.
    pub(crate) unsafe fn release(&self, range: Range<usize>) {
        let Source::Mapping(mapping) = &self.source else { return };
        let (page_bytes, first) = (rustix::param::page_size(), self.start.addr().get() - mapping.as_ptr().addr());
        let (start, end) = (range.start.next_multiple_of(page_bytes), range.end - range.end % page_bytes);
        if start < end {
            // SAFETY: the caller vouches that the contents are not needed. If the call fails, the pages only stay.
            let _ = unsafe { mapping.unchecked_advise_range(UncheckedAdvice::DontNeed, first + start, end - start) };
        }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Source::Heap(layout) = self.source {
            // SAFETY: `zeroed` allocated the memory with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), layout) }
        }
    }
}
