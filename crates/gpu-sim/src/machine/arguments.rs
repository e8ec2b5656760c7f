//! Keeps a kernel within the slices that it is launched with, and finds races in those that it writes.
//!
//! Each argument gets a slot of addresses to itself for the launch. So an access is checked against the very argument
//! that its address was computed from, even if it strays into another slice of the same allocation.

use gpu_runtime::device::{Address, Extent, MAX_PARAMETER_BYTES};
use gpu_runtime::program::ALLOCATION_ALIGNMENT;
use rustc_hash::FxHashMap;

use super::{LaneFault, Launch};
use crate::fault::Cause;
use crate::kernel::{Access, AccessKind, Action, Kernel, Lanes, Row, Space, WARP_SIZE};
use crate::memory::{FIRST_RESERVED_SLOT, middle_of, offset_within, slot_of};

const _: () = assert!(FIRST_RESERVED_SLOT + (MAX_PARAMETER_BYTES as u64 / 8) <= slot_of(Address::MAX));

const PAGE_CELLS: usize = 256;

struct Argument {
    /// The address that the kernel gets, and the one in the allocation.
    given: Address,
    actual: Address,
    extent: Extent,
    /// Whether it is written, or overlaps an argument that is.
    may_race: bool,
}

/// The last write of a piece of memory in this launch, and its reads. A time of zero means that there were none.
#[derive(Clone, Copy, Default)]
struct Cell {
    write_time: u32,
    read_time: u32,
    writer: u16,
    /// The lowest and the highest warp that read at that time.
    readers: [u8; 2],
}

/// Counts the starts of blocks and their barriers, from one.
#[derive(Clone, Copy, Default)]
struct Clock {
    now: u32,
    block_start: u32,
}

impl Clock {
    /// Fails unless an access at `time` is ordered before one now. Nothing orders the blocks of a launch.
    fn check(self, time: u32, is_own: bool, offset: usize) -> Result<(), Cause> {
        match time {
            0 => Ok(()),
            _ if time < self.block_start => Err(Cause::GlobalRace { other: "another block", offset }),
            _ if time == self.now && !is_own => Err(Cause::GlobalRace { other: "another thread of the block", offset }),
            _ => Ok(()),
        }
    }

    /// A thread may overwrite what its own warp has read, since a value that matters has arrived by then.
    fn visit(self, cell: &mut Cell, thread: usize, is_write: bool, offset: usize) -> Result<(), Cause> {
        let warp = (thread / WARP_SIZE) as u8;
        self.check(cell.write_time, usize::from(cell.writer) == thread, offset)?;
        if is_write {
            self.check(cell.read_time, cell.readers == [warp; 2], offset)?;
            (cell.write_time, cell.writer) = (self.now, thread as u16);
        } else if cell.read_time == self.now {
            cell.readers = [cell.readers[0].min(warp), cell.readers[1].max(warp)];
        } else if cell.read_time == 0 || cell.read_time >= self.block_start {
            (cell.read_time, cell.readers) = (self.now, [warp; 2]);
        }
        Ok(())
    }
}

pub(super) struct Arguments {
    arguments: Vec<Argument>,
    clock: Clock,
    /// The logarithm of a cell's size, which is that of the kernel's narrowest store.
    cell_shift: u32,
    /// A kernel may touch little of a large array, so cells are made a page at a time.
    pages: FxHashMap<u64, Box<[Cell; PAGE_CELLS]>>,
}

impl Arguments {
    pub(super) fn new(kernel: &Kernel, launch: &Launch) -> Self {
        let all = || launch.parameters.iter().copied().zip(launch.extents.iter().copied());
        let argument = |((actual, extent), slot): ((Address, Extent), u64)| {
            let meets = |(start, other): (Address, Extent)| {
                other.is_written
                    && start < actual + extent.size_bytes as u64
                    && actual < start + other.size_bytes as u64
            };
            let given = middle_of(slot) + actual % ALLOCATION_ALIGNMENT as u64;
            Argument { given, actual, extent, may_race: all().any(meets) }
        };
        let store_sizes = kernel.steps.iter().filter_map(|step| match &step.action {
            Action::Access(Access {
                kind: AccessKind::Store, space: Space::Global | Space::Generic, element, ..
            }) => Some(element.size_bytes()),
            _ => None,
        });
        Self {
            arguments: all().zip(FIRST_RESERVED_SLOT..).map(argument).collect(),
            clock: Clock::default(),
            cell_shift: store_sizes.min().unwrap_or(8).ilog2(),
            pages: FxHashMap::default(),
        }
    }

    /// The parameters as the kernel gets them.
    pub(super) fn parameters(&self, launch: &Launch) -> Vec<u64> {
        let scalars = launch.parameters[self.arguments.len()..].iter().copied();
        self.arguments.iter().map(|argument| argument.given).chain(scalars).collect()
    }

    pub(super) fn start_block(&mut self) {
        self.pass_barrier();
        self.clock.block_start = self.clock.now;
    }

    pub(super) fn pass_barrier(&mut self) {
        self.clock.now += 1;
    }

    /// Checks the accesses of the lanes in `mask`, and turns their addresses into those of the allocations.
    pub(super) fn resolve(
        &mut self,
        access: &Access,
        addresses: &mut Row,
        first_thread: usize,
        mask: u32,
    ) -> Result<(), LaneFault> {
        let size = access.element.size_bytes() * access.element_count;
        let (is_load, is_store) = (matches!(access.kind, AccessKind::Load), matches!(access.kind, AccessKind::Store));
        for lane in Lanes(mask) {
            let number = slot_of(addresses[lane]).wrapping_sub(FIRST_RESERVED_SLOT);
            let Some(argument) = self.arguments.get(number as usize) else { continue };
            let within =
                offset_within("an argument's", (argument.given, argument.extent.size_bytes), addresses[lane], size);
            let offset = within.map_err(|cause| (lane, cause))?;
            if !is_load && !argument.extent.is_written {
                return Err((lane, Cause::ReadOnlyArgument { number }));
            }
            addresses[lane] = argument.actual + offset as u64;
            if argument.may_race && (is_load || is_store) {
                let [first, last] = [0, size as u64 - 1].map(|byte| (addresses[lane] + byte) >> self.cell_shift);
                // An access is aligned to its size, so it lies in one page.
                let page =
                    self.pages.entry(first / PAGE_CELLS as u64).or_insert_with(|| Box::new([Cell::default(); _]));
                for cell in &mut page[first as usize % PAGE_CELLS..=last as usize % PAGE_CELLS] {
                    self.clock.visit(cell, first_thread + lane, is_store, offset).map_err(|cause| (lane, cause))?;
                }
            }
        }
        Ok(())
    }
}
