//! The memory that an execution needs besides its arguments and results.
//!
//! It is one piece with four parts: the program's temporary memory, the scratch for the calling thread's team, the base
//! address of each allocation, and the table of kernel arguments.
//!
//! Each entry of the table is a base plus an offset. A program that runs again usually gets its last workspace back with
//! the bases and the table intact, and then rewrites only the entries of the bases that have moved. That saves time in a
//! program of many small kernels, and leaves the table in the workers' caches.

use std::mem::MaybeUninit;
use std::num::NonZeroU64;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use executable::{BUFFER_ALIGNMENT, BufferError};
use runtime_core::{Lifetime, Place};

use crate::CpuDevice;
use crate::addresses::{Addresses, Pointer};
use crate::device::HostBlock;
use crate::scratch::ScratchSize;
use crate::team::Team;

/// The offsets of the parts of a program's workspace, and which entries of the argument table depend on each base.
pub(crate) struct WorkspaceLayout {
    /// Marks the blocks that hold this layout's bases and table. No other layout ever has the same tag.
    tag: NonZeroU64,
    scratch_offset_bytes: usize,
    bases_offset_bytes: usize,
    size_bytes: usize,
    /// For each base, the entries of the table that point into it.
    entries: Box<[Box<[Entry]>]>,
    table_length: usize,
}

#[derive(Clone)]
struct Entry {
    position: usize,
    offset_bytes: usize,
}

/// Room for a small workspace in the caller's frame. A small execution then takes no lock, which would be a large part
/// of its time and which concurrent callers would contend for.
#[repr(align(64))]
pub(crate) struct StackSpace {
    _bytes: [u8; 2048],
}

const _: () = assert!(align_of::<StackSpace>() == BUFFER_ALIGNMENT);

impl WorkspaceLayout {
    /// Sizes that overflow become `usize::MAX`, which no allocation can satisfy.
    pub(crate) fn new(temp_bytes: usize, scratch_size: ScratchSize, base_count: usize, arguments: &[Place]) -> Self {
        static LAYOUT_COUNT: AtomicU64 = AtomicU64::new(0);
        let mut entries = vec![Vec::new(); base_count];
        for (position, &Place { base, offset_bytes }) in arguments.iter().enumerate() {
            entries[base].push(Entry { position, offset_bytes });
        }
        let scratch_offset_bytes = temp_bytes.checked_next_multiple_of(BUFFER_ALIGNMENT).unwrap_or(usize::MAX);
        let bases_offset_bytes = scratch_offset_bytes.saturating_add(Team::scratch_bytes(scratch_size));
        Self {
            tag: NonZeroU64::MIN.saturating_add(LAYOUT_COUNT.fetch_add(1, Relaxed)),
            scratch_offset_bytes,
            bases_offset_bytes,
            size_bytes: bases_offset_bytes.saturating_add((base_count + arguments.len()) * size_of::<Pointer>()),
            entries: entries.into_iter().map(Vec::into_boxed_slice).collect(),
            table_length: arguments.len(),
        }
    }

    /// Places the workspace in `stack` if it fits, and otherwise in a block of the device's.
    #[inline]
    pub(crate) fn allocate<'a>(
        &'a self,
        device: &CpuDevice,
        stack: &'a mut MaybeUninit<StackSpace>,
    ) -> Result<Workspace<'a>, BufferError> {
        if self.size_bytes <= size_of::<StackSpace>() {
            let start = Pointer(stack.as_mut_ptr().cast());
            // SAFETY: the stack space has at least this size, and is borrowed exclusively.
            unsafe { start.0.write_bytes(0, self.size_bytes) };
            return Ok(Workspace { layout: self, start, _block: None });
        }
        let mut block = device.allocator().allocate(self.size_bytes, Lifetime::Execution)?;
        let has_own_table = block.retag(self.tag);
        let mut workspace =
            Workspace { layout: self, start: Pointer(block.memory().start().as_ptr()), _block: Some(block) };
        if !has_own_table {
            workspace.bases_and_table().0.fill(Pointer(std::ptr::null_mut()));
        }
        Ok(workspace)
    }
}

/// The workspace of one execution. Each base address is either null, which means that it has not been set, or is the
/// address from which its entries of the table were computed.
pub(crate) struct Workspace<'a> {
    layout: &'a WorkspaceLayout,
    start: Pointer,
    _block: Option<HostBlock>,
}

impl Workspace<'_> {
    #[inline]
    pub(crate) fn temp(&self) -> Pointer {
        self.start
    }

    #[inline]
    pub(crate) fn scratch(&self) -> Pointer {
        Pointer(self.start.at(self.layout.scratch_offset_bytes))
    }

    #[inline]
    fn bases_and_table(&mut self) -> (&mut [Pointer], &mut [Pointer]) {
        let (start, base_count) = (self.start.at::<u8>(self.layout.bases_offset_bytes), self.layout.entries.len());
        // SAFETY: the layout reserves this aligned part for the two, and any initialized bytes are a valid pointer.
        unsafe { slice::from_raw_parts_mut(start.cast(), base_count + self.layout.table_length) }
            .split_at_mut(base_count)
    }

    /// Says where the allocation numbered `base`, in the binder's order, starts in this execution.
    #[inline]
    pub(crate) fn set_base(&mut self, base: usize, start: Pointer) {
        let entries = &self.layout.entries[base];
        let (bases, table) = self.bases_and_table();
        if bases[base].0 != start.0 {
            bases[base] = start;
            entries.iter().for_each(|entry| table[entry.position] = Pointer(start.at(entry.offset_bytes)));
        }
    }

    /// The addresses of the execution, once every base has been set.
    #[inline]
    pub(crate) fn addresses(&mut self) -> Addresses<'_> {
        let (bases, argument_table) = self.bases_and_table();
        Addresses { bases, argument_table }
    }
}
