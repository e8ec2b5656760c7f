//! Checks slices at load, and turns them into places whose addresses an execution can compute without further checks.
//!
//! An execution lists the start address of each allocation, its *base*, in this order: the parameters, the results, the
//! temporary memory, the constants and the stop flag. A [`Place`] is an offset from one entry of that list.

use bytes::Bytes;
use executable::Signature;

use crate::{Allocation, Invalid, KernelCall, Slice, checked_product, invalid, require, require_disjoint};

/// Every base is a multiple of this, so it is the most alignment that an offset can ensure.
const BASE_ALIGNMENT: usize = 8;

/// The start of a slice that has been checked against the size of its allocation.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    /// An index into the execution's bases.
    pub base: usize,
    pub offset_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// Whether the parts of one kernel call may run at the same time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Concurrency {
    /// The call has one work item or one block, whose code fixes the order of its loads and stores.
    Serial,
    Parallel,
}

/// A kernel call whose arguments have been checked. `K` is how the platform refers to loaded code.
#[derive(Clone, Copy)]
pub struct BoundKernel<K> {
    pub function: K,
    /// The call's arguments are consecutive entries of [`Binder::into_kernel_arguments`], starting with this one.
    pub first_argument: usize,
}

/// Checks the slices and the kernel calls of one program.
pub struct Binder<'a, K> {
    signature: &'a Signature,
    is_aliased_parameter: Vec<bool>,
    constants: &'a [Bytes],
    temp_bytes: usize,
    has_stop_flag: bool,
    kernels: &'a [K],
    kernel_arguments: Vec<Place>,
}

impl<'a, K: Copy> Binder<'a, K> {
    pub fn new(signature: &'a Signature, constants: &'a [Bytes], temp_bytes: usize, kernels: &'a [K]) -> Self {
        let mut is_aliased_parameter = vec![false; signature.parameters().len()];
        for parameter in (0..signature.results().len()).filter_map(|result| signature.aliased_parameter(result)) {
            is_aliased_parameter[parameter] = true;
        }
        let (has_stop_flag, kernel_arguments) = (false, Vec::new());
        Self { signature, is_aliased_parameter, constants, temp_bytes, has_stop_flag, kernels, kernel_arguments }
    }

    /// Accepts slices of [`Allocation::StopFlag`], for a platform whose executions have that base.
    pub fn with_stop_flag(self) -> Self {
        Self { has_stop_flag: true, ..self }
    }

    pub fn signature(&self) -> &Signature {
        self.signature
    }

    /// How many bases an execution has.
    pub fn base_count(&self) -> usize {
        let arrays = self.signature.parameters().len() + self.signature.results().len() + self.constants.len();
        arrays + 1 + usize::from(self.has_stop_flag)
    }

    /// The arguments of all the kernel calls that were bound, one call after another.
    pub fn into_kernel_arguments(self) -> Box<[Place]> {
        self.kernel_arguments.into()
    }

    /// The base of an allocation and its size in bytes, if the program has that allocation.
    fn locate(&self, allocation: Allocation) -> Option<(usize, usize)> {
        let (parameters, results) = (self.signature.parameters(), self.signature.results());
        let temp = parameters.len() + results.len();
        match allocation {
            Allocation::Parameter(index) => parameters.get(index).map(|shape| (index, shape.size_bytes())),
            Allocation::Result(index) => results.get(index).map(|shape| (parameters.len() + index, shape.size_bytes())),
            Allocation::Temp => Some((temp, self.temp_bytes)),
            Allocation::Constant(index) => self.constants.get(index).map(|bytes| (temp + 1 + index, bytes.len())),
            Allocation::StopFlag => self.has_stop_flag.then_some((temp + 1 + self.constants.len(), 1)),
        }
    }

    fn locate_within_bounds(&self, slice: Slice) -> Result<Place, Invalid> {
        let Slice { allocation, offset_bytes, size_bytes } = slice;
        let (base, capacity_bytes) = self.locate(allocation).ok_or_else(|| invalid!("there is no {allocation:?}"))?;
        require!(
            offset_bytes.checked_add(size_bytes).is_some_and(|end| end <= capacity_bytes),
            "{size_bytes} bytes at offset {offset_bytes} do not fit in the {capacity_bytes} of {allocation:?}"
        );
        Ok(Place { base, offset_bytes })
    }

    /// Checks that a slice lies within its allocation, and that the allocation allows the access.
    pub fn slice(&self, slice: Slice, access: Access) -> Result<Place, Invalid> {
        // The flag changes while the program runs, which Rust code that reads a slice does not expect.
        require!(slice.allocation != Allocation::StopFlag, "only a kernel may read the stop flag");
        let place = self.locate_within_bounds(slice)?;
        match slice.allocation {
            _ if slice.size_bytes == 0 => Ok(place),
            allocation @ (Allocation::Parameter(_) | Allocation::Constant(_)) if access == Access::Write => {
                Err(invalid!("it writes to {allocation:?}"))
            }
            allocation @ Allocation::Parameter(index) if self.is_aliased_parameter[index] => {
                Err(invalid!("it reads {allocation:?}, which a result aliases"))
            }
            _ => Ok(place),
        }
    }

    /// Like [`slice`](Self::slice), and checks that the slice holds `count` aligned elements.
    pub fn array(&self, slice: Slice, access: Access, count: usize, element_bytes: usize) -> Result<Place, Invalid> {
        let needed_bytes = checked_product([count, element_bytes])?;
        require!(needed_bytes <= slice.size_bytes, "it needs {needed_bytes} bytes of a slice of {}", slice.size_bytes);
        if count > 0 {
            require_aligned(slice, element_bytes)?;
        }
        self.slice(slice, access)
    }

    /// The loaded code of a kernel.
    pub fn function(&self, kernel: usize) -> Result<K, Invalid> {
        self.kernels.get(kernel).copied().ok_or_else(|| invalid!("there is no kernel {kernel}"))
    }

    /// Checks the bounds, the alignment and the overlap of a call's arguments.
    pub fn kernel(&mut self, call: &KernelCall, concurrency: Concurrency) -> Result<BoundKernel<K>, Invalid> {
        let KernelCall { kernel, reads, writes, alignments_bytes } = call;
        let bound = BoundKernel { function: self.function(*kernel)?, first_argument: self.kernel_arguments.len() };
        for (slices, access) in [(reads, Access::Read), (writes, Access::Write)] {
            for &slice in slices {
                let is_poll = slice.allocation == Allocation::StopFlag && access == Access::Read;
                let place = if is_poll { self.locate_within_bounds(slice) } else { self.slice(slice, access) };
                self.kernel_arguments.push(place?);
            }
        }
        let (alignment_count, argument_count) = (alignments_bytes.len(), reads.len() + writes.len());
        require!(
            alignment_count == 0 || alignment_count == argument_count,
            "it has {alignment_count} alignments for {argument_count} arguments"
        );
        for (&slice, &alignment_bytes) in reads.iter().chain(writes).zip(alignments_bytes) {
            require!(alignment_bytes.is_power_of_two(), "an alignment of {alignment_bytes} bytes is impossible");
            require_aligned(slice, alignment_bytes)?;
        }
        require_disjoint(&[], writes)?;
        if concurrency == Concurrency::Parallel {
            require_disjoint_or_in_place(reads, writes)?;
        }
        Ok(bound)
    }
}

fn require_aligned(Slice { offset_bytes, .. }: Slice, element_bytes: usize) -> Result<(), Invalid> {
    require!(
        offset_bytes.is_multiple_of(element_bytes.min(BASE_ALIGNMENT)),
        "offset {offset_bytes} is not aligned for elements of {element_bytes} bytes"
    );
    Ok(())
}

/// A parallel kernel may update a slice in place, because each work item then reads only the elements that it writes.
/// With any other overlap, one item could read what another is writing.
fn require_disjoint_or_in_place(reads: &[Slice], writes: &[Slice]) -> Result<(), Invalid> {
    for write in writes {
        reads.iter().filter(|&read| read != write).try_for_each(|&read| require_disjoint(&[read], &[*write]))?;
    }
    Ok(())
}
