//! Executes a launch, one block after another.

mod access;
mod arguments;
mod collective;
mod matrix;
mod variables;
mod warp;

use gpu_runtime::device::{Address, Counters, Extent, MAX_BLOCKS, MAX_THREADS_PER_BLOCK};

use crate::fault::{Cause, Fault};
use crate::kernel::{Kernel, Preset, Row, WARP_SIZE};
use crate::memory::Memory;
pub(crate) use access::generic_window;
use arguments::Arguments;
pub(crate) use variables::variable_address;
use variables::{LocalMemory, SharedMemory};
use warp::{Groups, Warp};

/// What registers hold at first. Reading one is no fault, since that is how LLVM writes a value that does not matter.
const UNSET_REGISTER: u64 = 0xdead_beef_dead_beef;

type LaneFault = (usize, Cause);

pub(crate) struct Launch {
    pub blocks: u32,
    pub threads_per_block: u32,
    pub parameters: Vec<u64>,
    /// The extents of the leading parameters. Without them, only allocations bound the kernel's accesses.
    pub extents: Vec<Extent>,
}

impl Launch {
    /// Why the driver would refuse this launch, if it would.
    pub(crate) fn objection(&self, kernel: &Kernel) -> Option<String> {
        let (blocks, threads, count) = (self.blocks, self.threads_per_block, self.parameters.len());
        if !(1..=MAX_BLOCKS).contains(&blocks) {
            Some(format!("{blocks} blocks are not between 1 and {MAX_BLOCKS}"))
        } else if !(1..=MAX_THREADS_PER_BLOCK).contains(&threads) {
            Some(format!("{threads} threads are not between 1 and {MAX_THREADS_PER_BLOCK}"))
        } else if let Some(limit) = kernel.max_threads.filter(|&limit| u64::from(threads) > limit) {
            Some(format!("{threads} threads exceed .maxntid {limit}"))
        } else if let Some(required) = kernel.required_threads.filter(|&required| u64::from(threads) != required) {
            Some(format!("{threads} threads differ from .reqntid {required}"))
        } else if self.extents.len() > count {
            Some(format!("{} extents are given for {count} parameters", self.extents.len()))
        } else {
            (count != kernel.parameter_count)
                .then(|| format!("{count} parameters are given, and it has {}", kernel.parameter_count))
        }
    }
}

/// Runs a launch to which there is no objection. `tables` holds the addresses of the module's variables.
pub(crate) fn run(
    kernel: &Kernel,
    tables: &[Address],
    launch: &Launch,
    memory: &mut Memory,
    counters: &mut Counters,
) -> Result<(), Fault> {
    let shared = SharedMemory::new(kernel, launch.threads_per_block as usize);
    let arguments = Arguments::new(kernel, launch);
    let parameters = arguments.parameters(launch);
    let mut machine =
        Machine { kernel, tables, launch, arguments, parameters, memory, counters, shared, block: 0, idle: Vec::new() };
    (0..launch.blocks).rev().try_for_each(|block| machine.run_block(block))
}

struct Machine<'a> {
    kernel: &'a Kernel,
    tables: &'a [Address],
    launch: &'a Launch,
    arguments: Arguments,
    parameters: Vec<u64>,
    memory: &'a mut Memory,
    counters: &'a mut Counters,
    shared: SharedMemory,
    block: u32,
    /// Warps that have exited. Reusing them keeps a kernel without barriers to one set of registers.
    idle: Vec<Warp>,
}

impl Machine<'_> {
    fn run_block(&mut self, block: u32) -> Result<(), Fault> {
        self.block = block;
        self.shared.start_block();
        self.arguments.start_block();
        let mut waiting = Vec::new();
        let mut has_exits = false;
        for first_thread in (0..self.launch.threads_per_block as usize).step_by(WARP_SIZE).rev() {
            let warp = self.start_warp(first_thread);
            has_exits |= self.advance(warp, &mut waiting)?;
        }
        while let Some(first) = waiting.first() {
            let (barrier, first_thread) = (first.at_barrier.0[0], first.first_thread);
            let is_elsewhere = |warp: &Warp| warp.at_barrier.0.iter().any(|group| group.step != barrier.step);
            if has_exits || waiting.iter().any(is_elsewhere) {
                return Err(self.fault(barrier.step, first_thread + barrier.first_lane(), Cause::DivergentBarrier));
            }
            self.shared.pass_barrier();
            self.arguments.pass_barrier();
            for mut warp in std::mem::take(&mut waiting) {
                warp.at_barrier.0.clear();
                warp.ready.add(barrier.step + 1, warp.live);
                has_exits |= self.advance(warp, &mut waiting)?;
            }
        }
        Ok(())
    }

    /// Runs a warp to a barrier or to its end, and says whether any of its lanes has exited.
    fn advance(&mut self, mut warp: Warp, waiting: &mut Vec<Warp>) -> Result<bool, Fault> {
        self.run_warp(&mut warp)?;
        let has_exits = warp.has_exits;
        if warp.live == 0 {
            self.idle.push(warp);
        } else {
            waiting.push(warp);
        }
        Ok(has_exits)
    }

    fn start_warp(&mut self, first_thread: usize) -> Warp {
        let (mut warp, is_new) = match self.idle.pop() {
            Some(warp) => (warp, false),
            None => (self.new_warp(), true),
        };
        for &(row, preset) in &self.kernel.presets {
            if is_new || matches!(preset, Preset::Thread | Preset::Block) {
                warp.rows[row] = self.preset_row(preset, first_thread);
            }
        }
        let lane_count = (self.launch.threads_per_block as usize - first_thread).min(WARP_SIZE);
        warp.first_thread = first_thread;
        warp.live = u32::MAX >> (WARP_SIZE - lane_count);
        warp.has_exits = false;
        warp.local.forget();
        warp.ready.add(0, warp.live);
        warp
    }

    fn new_warp(&self) -> Warp {
        Warp {
            rows: vec![[UNSET_REGISTER; WARP_SIZE]; self.kernel.row_count],
            local: LocalMemory::new(self.kernel),
            first_thread: 0,
            live: 0,
            has_exits: false,
            ready: Groups::default(),
            at_collective: Groups::default(),
            at_barrier: Groups::default(),
        }
    }

    fn preset_row(&self, preset: Preset, first_thread: usize) -> Row {
        let uniform = match preset {
            Preset::Lane => return std::array::from_fn(|lane| lane as u64),
            Preset::Thread => return std::array::from_fn(|lane| (first_thread + lane) as u64),
            Preset::Constant(value) => value,
            Preset::Parameter(index) => self.parameters[index],
            Preset::TableAddress(index) => self.tables[index],
            Preset::Block => u64::from(self.block),
            Preset::BlockSize => u64::from(self.launch.threads_per_block),
            Preset::GridSize => u64::from(self.launch.blocks),
        };
        [uniform; WARP_SIZE]
    }

    #[cold]
    fn fault(&self, step: usize, thread: usize, cause: Cause) -> Fault {
        let (kernel, line) = (self.kernel.name.clone(), self.kernel.steps[step].line);
        Fault { kernel, line, block: self.block, thread: thread as u32, cause }
    }
}
