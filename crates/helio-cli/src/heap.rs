//! Puts the C library's heaps on huge pages.
//!
//! A new process touches its heap for the first time while it compiles. For a small module, the page faults take about a
//! tenth of that time. One huge page replaces hundreds of them.

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Makes heaps grow in steps that hold a whole huge page.
pub(crate) fn configure() {
    // SAFETY: both settings only tune the allocator.
    unsafe {
        libc::mallopt(libc::M_TOP_PAD, 3 * HUGE_PAGE_BYTES as i32);
        // The first setting stops this threshold from adapting, and it would stay at 128 KiB.
        libc::mallopt(libc::M_MMAP_THRESHOLD, HUGE_PAGE_BYTES as i32);
    }
}

/// Moves this thread's next allocations to the start of a huge page. The memory that is skipped is never touched.
pub(crate) fn start_huge_page() {
    let leak = |size_bytes: usize| Vec::<u8>::with_capacity(size_bytes).leak().as_ptr().addr() + size_bytes;
    // No free block is this large yet, so the allocation shows where the used part of the heap ends. It also makes the
    // main thread's heap grow, which was created before `configure` was called.
    let end = std::hint::black_box(leak(256 << 10));
    let start = (end + 4096).next_multiple_of(HUGE_PAGE_BYTES);
    // SAFETY: the advice changes no contents, and is ignored for addresses that are not mapped.
    unsafe { libc::madvise(start as *mut _, 2 * HUGE_PAGE_BYTES, libc::MADV_HUGEPAGE) };
    // The gap is filled to just short of the huge page, so a thread that allocates little never touches that page.
    std::hint::black_box(leak(start - end - 2048));
}
