//! The addresses of one execution's slices, and calls of generated code with them.

use runtime_core::Place;

use crate::program::KernelFn;

pub(crate) type Binder<'a> = runtime_core::Binder<'a, KernelFn>;
pub(crate) type BoundKernel = runtime_core::BoundKernel<KernelFn>;

/// A pointer that threads may share. Each use says why they do not race.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Pointer(pub(crate) *mut u8);

// SAFETY: an address is plain data, and every access through it is unsafe.
unsafe impl Send for Pointer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pointer {}

impl Pointer {
    pub(crate) fn read_only(bytes: &[u8]) -> Self {
        Self(bytes.as_ptr().cast_mut())
    }

    pub(crate) fn at<T>(self, index: usize) -> *mut T {
        self.0.cast::<T>().wrapping_add(index)
    }
}

/// Where the slices of a program are during one execution.
#[derive(Clone, Copy)]
pub(crate) struct Addresses<'a> {
    /// The start of each allocation, in the binder's order.
    pub(crate) bases: &'a [Pointer],
    /// The arguments of all kernel calls. Those of one call are neighbours, so a call passes a pointer into this table
    /// and copies nothing.
    pub(crate) argument_table: &'a [Pointer],
}

impl Addresses<'_> {
    #[inline]
    pub(crate) fn get(self, place: Place) -> Pointer {
        Pointer(self.bases[place.base].at(place.offset_bytes))
    }

    /// Runs the work items `items[0]..items[1]` of a kernel. `columns` are as [`KernelFn`] describes them.
    ///
    /// # Safety
    /// These are the addresses of an execution of the kernel's program, and no other thread runs the same items.
    #[inline]
    pub(crate) unsafe fn call(self, kernel: BoundKernel, items: [usize; 2], columns: [usize; 2]) {
        let arguments = self.argument_table.as_ptr().wrapping_add(kernel.first_argument).cast();
        // SAFETY: the binder checked the arguments, and whoever loaded the program vouched for its code.
        unsafe { (kernel.function)(arguments, items[0] as u64, items[1] as u64, columns[0] as u64, columns[1] as u64) }
    }
}
