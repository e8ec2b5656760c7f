//! Loads, stores and atomics.

use super::warp::Warp;
use super::{LaneFault, Machine};
use crate::fault::Cause;
use crate::kernel::{Access, AccessKind, Lanes, Row, Space, WARP_SIZE};
use crate::memory::{Storage, load, offset_within, slot_of};

const SECTOR_BYTES: u64 = 32;
const WINDOW_BITS: u32 = 32;

/// What is added to an address in a space to make a generic one.
pub(crate) fn generic_window(space: Space) -> u64 {
    match space {
        Space::Shared => 1 << WINDOW_BITS,
        Space::Local => 2 << WINDOW_BITS,
        Space::Global | Space::Constant | Space::Parameter | Space::Generic => 0,
    }
}

fn lanes_where(addresses: &Row, condition: impl Fn(u64) -> bool) -> u32 {
    addresses.iter().enumerate().fold(0, |mask, (lane, &address)| mask | (u32::from(condition(address)) << lane))
}

impl Machine<'_> {
    pub(super) fn access(&mut self, warp: &mut Warp, access: &Access, mask: u32) -> Result<(), LaneFault> {
        let mut addresses = warp.rows[access.base];
        for address in &mut addresses {
            *address = address.wrapping_add(access.offset);
        }
        let size = access.element.size_bytes() * access.element_count;
        let misaligned = mask & lanes_where(&addresses, |address| address & (size as u64 - 1) != 0);
        if let Some(lane) = Lanes(misaligned).next() {
            return Err((lane, Cause::Misaligned { address: addresses[lane], size }));
        }
        if access.space != Space::Generic {
            return self.access_space(warp, access, access.space, &addresses, mask);
        }
        let mut global = mask;
        for space in [Space::Shared, Space::Local] {
            let within = addresses.map(|address| address.wrapping_sub(generic_window(space)));
            let lanes = mask & lanes_where(&within, |address| address >> WINDOW_BITS == 0);
            self.access_space(warp, access, space, &within, lanes)?;
            global &= !lanes;
        }
        self.access_space(warp, access, Space::Generic, &addresses, global)
    }

    fn access_space(
        &mut self,
        warp: &mut Warp,
        access: &Access,
        space: Space,
        addresses: &Row,
        mask: u32,
    ) -> Result<(), LaneFault> {
        let (first_thread, mut resolved) = (warp.first_thread, *addresses);
        if matches!(space, Space::Global | Space::Generic) {
            self.counters.memory_transactions += sector_count(addresses, mask);
            self.arguments.resolve(access, &mut resolved, first_thread, mask)?;
        }
        let addresses = &resolved;
        let mut transfer = Transfer { access, addresses, rows: &mut warp.rows, first_thread };
        match space {
            Space::Shared => return transfer.run(&mut self.shared, mask),
            Space::Local => return transfer.run(&mut warp.local, mask),
            Space::Parameter => return transfer.run(&mut Parameters(bytemuck::cast_slice(&self.parameters)), mask),
            Space::Constant | Space::Global | Space::Generic => {}
        }
        let mut remaining = mask;
        while let Some(lane) = Lanes(remaining).next() {
            let address = addresses[lane];
            let allocation = self.memory.allocation(address).map_err(|cause| (lane, cause))?;
            if space != Space::Generic && allocation.is_constant != (space == Space::Constant) {
                let space = if space == Space::Constant { "constant" } else { "global" };
                return Err((lane, Cause::Unmapped { space, address }));
            }
            let lanes = remaining & lanes_where(addresses, |other| slot_of(other) == slot_of(address));
            transfer.run(allocation, lanes)?;
            remaining &= !lanes;
        }
        Ok(())
    }
}

/// An aligned access has at most 16 bytes, so it lies in one sector.
fn sector_count(addresses: &Row, mask: u32) -> u64 {
    let mut sectors = [0_u64; WARP_SIZE];
    let (mut count, mut is_ascending) = (0_usize, true);
    for lane in Lanes(mask) {
        let sector = addresses[lane] / SECTOR_BYTES;
        if count == 0 || sectors[count - 1] != sector {
            is_ascending &= count == 0 || sectors[count - 1] < sector;
            sectors[count] = sector;
            count += 1;
        }
    }
    if is_ascending {
        return count as u64;
    }
    sectors[..count].sort_unstable();
    sectors[..count].chunk_by(|a, b| a == b).count() as u64
}

/// The parameters of a launch, from address zero. LLVM takes their addresses in order to select between two.
struct Parameters<'a>(&'a [u8]);

impl Storage for Parameters<'_> {
    fn read<const N: usize>(&mut self, address: u64, _: usize) -> Result<u64, Cause> {
        Ok(load::<N>(self.0, offset_within("parameter", (0, self.0.len()), address, N)?))
    }

    fn write<const N: usize>(&mut self, _: u64, _: usize, _: u64) -> Result<(), Cause> {
        Err(Cause::ReadOnly)
    }
}

struct Transfer<'a> {
    access: &'a Access,
    addresses: &'a Row,
    rows: &'a mut [Row],
    first_thread: usize,
}

impl Transfer<'_> {
    fn run<S: Storage>(&mut self, storage: &mut S, mask: u32) -> Result<(), LaneFault> {
        match self.access.element.size_bytes() {
            1 => self.run_sized::<S, 1>(storage, mask),
            2 => self.run_sized::<S, 2>(storage, mask),
            4 => self.run_sized::<S, 4>(storage, mask),
            _ => self.run_sized::<S, 8>(storage, mask),
        }
    }

    fn run_sized<S: Storage, const N: usize>(&mut self, storage: &mut S, mask: u32) -> Result<(), LaneFault> {
        let (access, addresses, first_thread) = (self.access, self.addresses, self.first_thread);
        let width = access.element.width();
        for (index, &row) in access.values[..access.element_count].iter().enumerate() {
            let address = |lane: usize| addresses[lane].wrapping_add((index * N) as u64);
            match &access.kind {
                AccessKind::Load => {
                    let row = &mut self.rows[row];
                    for lane in Lanes(mask) {
                        let value = storage.read::<N>(address(lane), first_thread + lane);
                        row[lane] = width.extend(value.map_err(|cause| (lane, cause))?);
                    }
                }
                AccessKind::Store => {
                    let row = &self.rows[row];
                    for lane in Lanes(mask) {
                        let stored = storage.write::<N>(address(lane), first_thread + lane, row[lane]);
                        stored.map_err(|cause| (lane, cause))?;
                    }
                }
                AccessKind::Atomic(update) => {
                    for lane in Lanes(mask) {
                        let (b, c) = (self.rows[access.values[1]][lane], self.rows[access.values[2]][lane]);
                        let old = storage.update::<N>(address(lane), first_thread + lane, |old| update(old, b, c));
                        self.rows[row][lane] = old.map_err(|cause| (lane, cause))?;
                    }
                }
            }
        }
        Ok(())
    }
}
