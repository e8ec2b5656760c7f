//! Global and constant memory.

use std::ops::Range;

use gpu_runtime::device::Address;
use gpu_runtime::program::ALLOCATION_ALIGNMENT;
use rustc_hash::FxHashMap;

use crate::fault::Cause;

pub(crate) const CAPACITY_BYTES: usize = 16 << 30;

/// Each allocation lies in the middle of a slot of addresses that is never used again, so a stray or stale address
/// reaches no other allocation.
const SLOT_BITS: u32 = 36;

/// The slots from this one on are for the arguments of a launch.
pub(crate) const FIRST_RESERVED_SLOT: u64 = slot_of(Address::MAX) - 1024;

pub(crate) const fn slot_of(address: Address) -> u64 {
    address >> SLOT_BITS
}

/// An address that is aligned as allocations are promised to be, and no better.
pub(crate) fn middle_of(slot: u64) -> Address {
    (slot << SLOT_BITS) + (1 << (SLOT_BITS - 1)) + ALLOCATION_ALIGNMENT as u64
}

/// Memory that a thread reads and writes in elements of `N` bytes.
pub(crate) trait Storage {
    fn read<const N: usize>(&mut self, address: Address, thread: usize) -> Result<u64, Cause>;

    fn write<const N: usize>(&mut self, address: Address, thread: usize, value: u64) -> Result<(), Cause>;

    /// Returns the old value.
    #[inline(always)]
    fn update<const N: usize>(
        &mut self,
        address: Address,
        thread: usize,
        update: impl FnOnce(u64) -> u64,
    ) -> Result<u64, Cause> {
        let old = self.read::<N>(address, thread)?;
        self.write::<N>(address, thread, update(old))?;
        Ok(old)
    }
}

#[inline(always)]
pub(crate) fn load<const N: usize>(bytes: &[u8], offset: usize) -> u64 {
    let mut value = [0; 8];
    value[..N].copy_from_slice(&bytes[offset..][..N]);
    u64::from_le_bytes(value)
}

#[inline(always)]
pub(crate) fn store<const N: usize>(bytes: &mut [u8], offset: usize, value: u64) {
    bytes[offset..][..N].copy_from_slice(&value.to_le_bytes()[..N]);
}

/// The offset of an access in an array of `size` bytes at `base`.
#[inline(always)]
pub(crate) fn offset_within(
    space: &'static str,
    (base, size): (Address, usize),
    address: Address,
    length: usize,
) -> Result<usize, Cause> {
    let offset = address.wrapping_sub(base) as usize;
    if offset <= size && length <= size - offset {
        Ok(offset)
    } else {
        Err(Cause::OutOfBounds { space, offset: offset as i64, size })
    }
}

/// Bytes that know whether they have been written.
pub(crate) struct TrackedBytes {
    bytes: Vec<u8>,
    /// One or zero for each byte.
    written: Vec<u8>,
}

impl TrackedBytes {
    pub(crate) fn new(size: usize) -> Self {
        Self { bytes: vec![0; size], written: vec![0; size] }
    }

    fn try_new(size: usize) -> Option<Self> {
        let zeroed = || bytemuck::allocation::try_zeroed_vec::<u8>(size).ok();
        Some(Self { bytes: zeroed()?, written: zeroed()? })
    }

    pub(crate) fn forget(&mut self) {
        self.written.fill(0);
    }

    #[inline(always)]
    pub(crate) fn get<const N: usize>(&self, offset: usize) -> Option<u64> {
        let all_written = 0x0101_0101_0101_0101_u64 >> (64 - 8 * N);
        (load::<N>(&self.written, offset) == all_written).then_some(load::<N>(&self.bytes, offset))
    }

    #[inline(always)]
    pub(crate) fn set<const N: usize>(&mut self, offset: usize, value: u64) {
        store::<N>(&mut self.bytes, offset, value);
        store::<N>(&mut self.written, offset, 0x0101_0101_0101_0101);
    }
}

pub(crate) struct Allocation {
    base: Address,
    content: TrackedBytes,
    pub is_constant: bool,
}

impl Allocation {
    #[inline(always)]
    fn range(&self, address: Address, length: usize) -> Result<Range<usize>, Cause> {
        let offset = offset_within("global", (self.base, self.content.bytes.len()), address, length)?;
        Ok(offset..offset + length)
    }
}

impl Storage for Allocation {
    #[inline(always)]
    fn read<const N: usize>(&mut self, address: Address, _: usize) -> Result<u64, Cause> {
        let offset = self.range(address, N)?.start;
        self.content.get::<N>(offset).ok_or(Cause::Unwritten { space: "global", offset })
    }

    #[inline(always)]
    fn write<const N: usize>(&mut self, address: Address, _: usize, value: u64) -> Result<(), Cause> {
        if self.is_constant {
            return Err(Cause::ReadOnly);
        }
        let offset = self.range(address, N)?.start;
        self.content.set::<N>(offset, value);
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Memory {
    allocations: FxHashMap<u64, Allocation>,
    last_slot: u64,
    used_bytes: usize,
}

impl Memory {
    pub(crate) fn allocate(&mut self, size_bytes: usize, is_constant: bool) -> Option<Address> {
        if size_bytes > CAPACITY_BYTES - self.used_bytes || self.last_slot + 1 == FIRST_RESERVED_SLOT {
            return None;
        }
        let content = TrackedBytes::try_new(size_bytes)?;
        self.last_slot += 1;
        self.used_bytes += size_bytes;
        let base = middle_of(self.last_slot);
        self.allocations.insert(self.last_slot, Allocation { base, content, is_constant });
        Some(base)
    }

    pub(crate) fn free(&mut self, address: Address) {
        if let Some(allocation) = self.allocations.remove(&slot_of(address)) {
            self.used_bytes -= allocation.content.bytes.len();
        }
    }

    pub(crate) fn allocation(&mut self, address: Address) -> Result<&mut Allocation, Cause> {
        self.allocations.get_mut(&slot_of(address)).ok_or(Cause::Unmapped { space: "global", address })
    }

    /// Bytes and their flags.
    fn span(&mut self, address: Address, length: usize) -> Result<(&mut [u8], &mut [u8]), Cause> {
        let allocation = self.allocation(address)?;
        let range = allocation.range(address, length)?;
        Ok((&mut allocation.content.bytes[range.clone()], &mut allocation.content.written[range]))
    }

    /// Bytes that the caller will fill, and that count as written.
    pub(crate) fn overwrite(&mut self, address: Address, length: usize) -> Result<&mut [u8], Cause> {
        let (bytes, written) = self.span(address, length)?;
        written.fill(1);
        Ok(bytes)
    }

    pub(crate) fn download(&mut self, from: Address, to: &mut [u8]) -> Result<(), Cause> {
        to.copy_from_slice(self.span(from, to.len())?.0);
        Ok(())
    }

    pub(crate) fn copy(&mut self, from: Address, to: Address, length: usize) -> Result<(), Cause> {
        let source = self.span(from, length).map(|(bytes, written)| (bytes.to_vec(), written.to_vec()))?;
        let (bytes, written) = self.span(to, length)?;
        bytes.copy_from_slice(&source.0);
        written.copy_from_slice(&source.1);
        Ok(())
    }
}
