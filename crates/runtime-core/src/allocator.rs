//! A device's allocator, which recycles memory between the executions of all its executables.
//!
//! Fresh memory is slow: on the host each page faults at its first use, and freeing on a GPU waits for the whole device.
//! So a dropped block becomes *idle*, and a later request takes an idle block that is large enough. Three rules keep the
//! idle memory from growing with the number of executables:
//!
//! - Temporary memory, which comes back when its execution ends, may take a block of any larger size. A hundred
//!   executables that need 1 to 100 MB and run in turn therefore end up sharing one block of 100 MB.
//! - If no idle block is large enough for temporary memory, the new block replaces the largest idle block that held
//!   temporary memory before. So there are about as many such blocks as there have been executions at once.
//! - When no idle block fits and new memory is needed, the blocks that have been idle longest are freed until the
//!   allocator holds at most twice the most that was ever in use at once, plus [`IDLE_ALLOWANCE_BYTES`].

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use executable::BufferError;

/// Idle memory of this size is kept whatever the peak was, so that small executables never evict each other's blocks.
const IDLE_ALLOWANCE_BYTES: usize = 8 << 20;

/// Each doubling of the size is divided into four size classes.
const CLASS_BITS: u32 = 2;

/// Bounds the time that a search or an eviction takes.
const MAX_IDLE_BLOCKS_PER_CLASS: usize = 1024;

/// Temporary memory of at least this size may take an idle block of any larger size. A smaller request may not, because
/// a concurrent execution might need the large block.
const MIN_BORROWING_BYTES: usize = 256 << 10;

/// Where an allocator gets new memory.
pub trait MemorySource: Send + Sync {
    /// Memory from the source, which is freed when this is dropped.
    type Memory: Send + Sync;
    type Error: From<BufferError>;

    /// `size_bytes` is not zero.
    fn allocate(&self, size_bytes: usize) -> Result<Self::Memory, Self::Error>;
}

/// How long a block will be held, which decides how much larger than the request it may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// The block is dropped when its execution ends.
    Execution,
    /// The block may be kept for ever, as a result is. It is at most half as large again as the request.
    Unbounded,
}

/// The memory of a device at one moment. The sizes are those of whole blocks, which may exceed the arrays in them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryStats {
    bytes_in_use: usize,
    peak_bytes_in_use: usize,
    idle_bytes: usize,
    limit_bytes: Option<usize>,
    system_allocations: u64,
}

impl MemoryStats {
    /// The memory of the executions in progress and of the arrays that the device has allocated.
    pub fn bytes_in_use(&self) -> usize {
        self.bytes_in_use
    }

    /// The most that has been in use at once since the device was opened or last trimmed.
    pub fn peak_bytes_in_use(&self) -> usize {
        self.peak_bytes_in_use
    }

    /// The memory that nothing uses, and that the device keeps for later executions.
    pub fn idle_bytes(&self) -> usize {
        self.idle_bytes
    }

    /// The limit on the sum of the memory in use and the idle memory.
    pub fn limit_bytes(&self) -> Option<usize> {
        self.limit_bytes
    }

    /// How often no idle block fitted, so that the device asked the system for memory.
    pub fn system_allocations(&self) -> u64 {
        self.system_allocations
    }
}

/// Dropping the allocator frees its idle memory. Blocks in use outlive it, and are freed when they are dropped.
pub struct Allocator<S: MemorySource> {
    source: S,
    pool: Arc<Mutex<Pool<S::Memory>>>,
}

/// Memory on loan from an allocator. It holds whatever its last user left in it.
pub struct Block<M> {
    memory: ManuallyDrop<M>,
    size_bytes: usize,
    serial: u64,
    lifetime: Lifetime,
    /// The tag that the last user left, and the one that this user will leave.
    last_tag: Option<NonZeroU64>,
    tag: Option<NonZeroU64>,
    pool: Arc<Mutex<Pool<M>>>,
}

struct Pool<M> {
    /// The idle blocks of each size class, ordered by serial number. Taking the oldest that fits gives a repeated
    /// execution the same addresses, which keeps its data in the same caches and a GPU's captured graphs valid.
    classes: Vec<VecDeque<IdleBlock<M>>>,
    stats: MemoryStats,
    /// The part of the memory in use that the source has been asked for and may yet refuse. The peak leaves it out.
    reserved_bytes: usize,
    /// Counts the blocks that have come back, to tell which has been idle longest.
    release_count: u64,
    is_closed: bool,
}

struct IdleBlock<M> {
    memory: M,
    size_bytes: usize,
    serial: u64,
    tag: Option<NonZeroU64>,
    last_lifetime: Lifetime,
    released_at: u64,
}

fn lock<M>(pool: &Mutex<Pool<M>>) -> MutexGuard<'_, Pool<M>> {
    pool.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the size class of a block. As in a floating-point format, the class consists of the size's exponent and its
/// leading bits.
#[inline]
fn class_of(size_bytes: usize) -> usize {
    let shift = (size_bytes | 1 << CLASS_BITS).ilog2() - CLASS_BITS;
    ((shift as usize) << CLASS_BITS) + (size_bytes >> shift)
}

impl<S: MemorySource> Allocator<S> {
    pub fn new(source: S) -> Self {
        let (classes, stats) = Default::default();
        let pool = Pool { classes, stats, reserved_bytes: 0, release_count: 0, is_closed: false };
        Self { source, pool: Arc::new(Mutex::new(pool)) }
    }

    /// Returns a block of at least `size_bytes`, which is not zero.
    #[inline]
    pub fn allocate(&self, size_bytes: usize, lifetime: Lifetime) -> Result<Block<S::Memory>, S::Error> {
        let idle = lock(&self.pool).take_idle(size_bytes, lifetime);
        match idle {
            Some(IdleBlock { memory, size_bytes, serial, tag, .. }) => {
                Ok(self.lend(memory, size_bytes, serial, lifetime, tag))
            }
            None => self.allocate_new(size_bytes, lifetime),
        }
    }

    /// The source is never called under the lock, since it may be slow. The bytes count as in use meanwhile, so that
    /// concurrent requests cannot exceed the limit together.
    #[cold]
    fn allocate_new(&self, size_bytes: usize, lifetime: Lifetime) -> Result<Block<S::Memory>, S::Error> {
        let (serial, evicted) = lock(&self.pool).reserve(size_bytes, lifetime)?;
        drop(evicted);
        let allocated = self.source.allocate(size_bytes).or_else(|_| {
            let evicted = lock(&self.pool).evict_down_to(0);
            drop(evicted);
            self.source.allocate(size_bytes)
        });
        let mut pool = lock(&self.pool);
        pool.reserved_bytes -= size_bytes;
        let memory = allocated.inspect_err(|_| pool.stats.bytes_in_use -= size_bytes)?;
        pool.update_peak();
        Ok(self.lend(memory, size_bytes, serial, lifetime, None))
    }

    fn lend(
        &self,
        memory: S::Memory,
        size_bytes: usize,
        serial: u64,
        lifetime: Lifetime,
        last_tag: Option<NonZeroU64>,
    ) -> Block<S::Memory> {
        Block {
            memory: ManuallyDrop::new(memory),
            size_bytes,
            serial,
            lifetime,
            last_tag,
            tag: None,
            pool: Arc::clone(&self.pool),
        }
    }

    pub fn stats(&self) -> MemoryStats {
        lock(&self.pool).stats
    }

    /// Sets or removes the limit, and frees the idle memory beyond it. Blocks in use stay valid even if they exceed it.
    pub fn set_limit(&self, limit_bytes: Option<usize>) {
        let mut pool = lock(&self.pool);
        pool.stats.limit_bytes = limit_bytes;
        let room_bytes = pool.limit_bytes().saturating_sub(pool.stats.bytes_in_use);
        let evicted = pool.evict_down_to(room_bytes);
        drop(pool);
        drop(evicted);
    }

    /// Frees all idle memory, and starts the peak again from the memory in use.
    pub fn trim(&self) {
        let mut pool = lock(&self.pool);
        pool.stats.peak_bytes_in_use = pool.stats.bytes_in_use - pool.reserved_bytes;
        let evicted = pool.evict_down_to(0);
        drop(pool);
        drop(evicted);
    }

    /// Frees all idle memory, and from now on every block that comes back.
    pub fn close(&self) {
        lock(&self.pool).is_closed = true;
        self.trim();
    }
}

impl<S: MemorySource> Drop for Allocator<S> {
    fn drop(&mut self) {
        self.close();
    }
}

impl<M> Pool<M> {
    fn limit_bytes(&self) -> usize {
        self.stats.limit_bytes.unwrap_or(usize::MAX)
    }

    #[inline]
    fn take_idle(&mut self, size_bytes: usize, lifetime: Lifetime) -> Option<IdleBlock<M>> {
        let larger_classes = match lifetime {
            Lifetime::Execution if size_bytes >= MIN_BORROWING_BYTES => match self.stats.limit_bytes {
                None => usize::MAX,
                // The whole block counts against the limit, so one that is far too large would make other requests fail.
                Some(_) => 3,
            },
            _ => 1,
        };
        let mut classes = self.classes.iter_mut().skip(class_of(size_bytes)).take(larger_classes.saturating_add(1));
        let block = classes.find_map(|blocks| {
            let position = blocks.iter().position(|block| block.size_bytes >= size_bytes)?;
            if position == 0 { blocks.pop_front() } else { blocks.remove(position) }
        })?;
        self.stats.idle_bytes -= block.size_bytes;
        self.stats.bytes_in_use += block.size_bytes;
        self.update_peak();
        Some(block)
    }

    #[inline]
    fn update_peak(&mut self) {
        self.stats.peak_bytes_in_use = self.stats.peak_bytes_in_use.max(self.stats.bytes_in_use - self.reserved_bytes);
    }

    /// Counts a new block as in use. Returns its serial number, and the idle blocks to free before it is allocated.
    fn reserve(&mut self, size_bytes: usize, lifetime: Lifetime) -> Result<(u64, Vec<IdleBlock<M>>), BufferError> {
        let (before, limit_bytes) = (self.stats.bytes_in_use, self.limit_bytes());
        let after = before.checked_add(size_bytes).filter(|&after| after <= limit_bytes);
        let after = after.ok_or_else(|| BufferError::memory_limit(size_bytes, before, limit_bytes))?;
        let peak_bytes = self.stats.peak_bytes_in_use.max(after);
        let max_held_bytes = peak_bytes.saturating_mul(2).saturating_add(IDLE_ALLOWANCE_BYTES).min(limit_bytes);
        self.stats.bytes_in_use = after;
        self.reserved_bytes += size_bytes;
        self.stats.system_allocations += 1;
        let is_borrowing = lifetime == Lifetime::Execution && size_bytes >= MIN_BORROWING_BYTES;
        let outgrown = is_borrowing.then(|| self.take_outgrown(size_bytes)).flatten();
        let mut evicted = self.evict_down_to(max_held_bytes - after);
        evicted.extend(outgrown);
        Ok((self.stats.system_allocations, evicted))
    }

    /// Removes an idle block of temporary memory from the largest class that has one smaller than `size_bytes`.
    fn take_outgrown(&mut self, size_bytes: usize) -> Option<IdleBlock<M>> {
        let is_outgrown = |block: &IdleBlock<M>| {
            block.last_lifetime == Lifetime::Execution && (MIN_BORROWING_BYTES..size_bytes).contains(&block.size_bytes)
        };
        let block =
            self.classes.iter_mut().rev().find_map(|blocks| blocks.remove(blocks.iter().position(is_outgrown)?))?;
        self.stats.idle_bytes -= block.size_bytes;
        Some(block)
    }

    /// Removes the blocks that have been idle longest, until at most `max_idle_bytes` remain.
    fn evict_down_to(&mut self, max_idle_bytes: usize) -> Vec<IdleBlock<M>> {
        if self.stats.idle_bytes <= max_idle_bytes {
            return Vec::new();
        }
        let mut blocks: Vec<_> = self.classes.iter_mut().flat_map(|blocks| blocks.drain(..)).collect();
        blocks.sort_unstable_by_key(|block| block.released_at);
        let mut evicted = Vec::new();
        for block in blocks {
            if self.stats.idle_bytes > max_idle_bytes {
                self.stats.idle_bytes -= block.size_bytes;
                evicted.push(block);
            } else {
                self.insert(block);
            }
        }
        evicted
    }

    #[inline]
    fn insert(&mut self, block: IdleBlock<M>) {
        let blocks = &mut self.classes[class_of(block.size_bytes)];
        if blocks.back().is_none_or(|last| last.serial < block.serial) {
            blocks.push_back(block);
        } else {
            blocks.insert(blocks.partition_point(|other| other.serial < block.serial), block);
        }
    }

    /// Takes a block back, and returns its memory if that is to be freed instead of kept.
    #[inline]
    fn release(
        &mut self,
        memory: M,
        size_bytes: usize,
        serial: u64,
        last_lifetime: Lifetime,
        tag: Option<NonZeroU64>,
    ) -> Option<M> {
        let (class, held_bytes) = (class_of(size_bytes), self.stats.bytes_in_use.saturating_add(self.stats.idle_bytes));
        self.stats.bytes_in_use -= size_bytes;
        if self.classes.len() <= class {
            self.classes.resize_with(class + 1, VecDeque::new);
        }
        if self.is_closed || held_bytes > self.limit_bytes() || self.classes[class].len() == MAX_IDLE_BLOCKS_PER_CLASS {
            return Some(memory);
        }
        self.stats.idle_bytes += size_bytes;
        self.release_count += 1;
        self.insert(IdleBlock { memory, size_bytes, serial, tag, last_lifetime, released_at: self.release_count });
        None
    }
}

impl<M> Block<M> {
    #[inline]
    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Tags the block's contents for its next user, and returns whether its last user left the same tag. If so, the
    /// contents are still that user's. A user who does not call this method clears the tag.
    #[inline]
    pub fn retag(&mut self, tag: NonZeroU64) -> bool {
        self.tag = Some(tag);
        self.last_tag == self.tag
    }

    /// Tells apart the allocator's blocks, even two that have had the same address. A recycled block keeps its number.
    pub fn serial(&self) -> u64 {
        self.serial
    }
}

impl<M> Drop for Block<M> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let memory = unsafe { ManuallyDrop::take(&mut self.memory) };
        let unwanted = lock(&self.pool).release(memory, self.size_bytes, self.serial, self.lifetime, self.tag);
        drop(unwanted);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    const MB: usize = 1 << 20;
    const CAPACITY_BYTES: usize = 1000 * MB;

    /// A system that only counts the bytes that it has given out.
    #[derive(Clone, Default)]
    struct Counted(Arc<AtomicUsize>);

    struct Loan(Counted, usize);

    impl Drop for Loan {
        fn drop(&mut self) {
            self.0.0.fetch_sub(self.1, SeqCst);
        }
    }

    impl MemorySource for Counted {
        type Memory = Loan;
        type Error = BufferError;

        fn allocate(&self, size_bytes: usize) -> Result<Loan, BufferError> {
            if self.0.load(SeqCst).saturating_add(size_bytes) > CAPACITY_BYTES {
                return Err(BufferError::NoCounterpart { what: "so much memory".into() });
            }
            self.0.fetch_add(size_bytes, SeqCst);
            Ok(Loan(self.clone(), size_bytes))
        }
    }

    fn allocator() -> (Allocator<Counted>, Arc<AtomicUsize>) {
        let source = Counted::default();
        (Allocator::new(source.clone()), source.0)
    }

    #[test]
    fn classes_grow_with_the_size_and_two_of_them_span_at_most_a_half() {
        assert!((1..5000).all(|size| (0..=1).contains(&(class_of(size + 1) - class_of(size)))));
        assert!((4..5000).all(|size| class_of(size + size / 2 + 1) > class_of(size) + 1));
        assert!(class_of(usize::MAX) < 256);
    }

    #[test]
    fn a_repeated_pattern_gets_the_same_blocks_in_any_order_of_release() {
        let (allocator, _) = allocator();
        for reverses in [false, true, true, false] {
            let mut blocks = [100, 100, 5000, 100].map(|size| allocator.allocate(size, Lifetime::Unbounded).unwrap());
            assert_eq!(blocks.each_ref().map(Block::serial), [1, 2, 3, 4]);
            if reverses {
                blocks.reverse();
            }
        }
    }

    #[test]
    fn a_tag_survives_only_until_another_user_takes_the_block() {
        let (allocator, _) = allocator();
        let finds = |tag| {
            let mut block = allocator.allocate(100, Lifetime::Execution).unwrap();
            NonZeroU64::new(tag).is_some_and(|tag| block.retag(tag))
        };
        assert_eq!([1, 1, 2, 1, 0, 1, 1].map(finds), [false, true, false, false, false, false, true]);
    }

    #[test]
    fn temporaries_of_many_sizes_come_to_share_one_block() {
        let (allocator, held) = allocator();
        let round = || (1..=100).for_each(|size| drop(allocator.allocate(size * MB, Lifetime::Execution).unwrap()));
        round();
        assert_eq!(held.load(SeqCst), 100 * MB);
        let first = allocator.stats();
        round();
        assert_eq!((allocator.stats(), first.peak_bytes_in_use()), (first, 100 * MB));
        assert_eq!(allocator.allocate(MB, Lifetime::Unbounded).unwrap().size_bytes, MB);
    }

    #[test]
    fn an_outgrown_temporary_is_replaced_but_an_idle_result_stays() {
        let (allocator, held) = allocator();
        let temporaries = |sizes: [usize; 2]| sizes.map(|size| allocator.allocate(size * MB, Lifetime::Execution));
        drop((temporaries([10, 20]), allocator.allocate(25 * MB, Lifetime::Unbounded)));
        drop(temporaries([30, 40]));
        assert_eq!(held.load(SeqCst), (25 + 30 + 40) * MB);
    }

    #[test]
    fn the_limit_evicts_idle_memory_before_it_refuses() {
        let (allocator, held) = allocator();
        allocator.set_limit(Some(10 * MB));
        drop(allocator.allocate(9 * MB, Lifetime::Execution).unwrap());
        let blocks = [3, 7].map(|size| allocator.allocate(size * MB, Lifetime::Execution).unwrap());
        assert_eq!(held.load(SeqCst), 10 * MB);
        let refusal = allocator.allocate(1, Lifetime::Execution).err();
        assert_eq!(refusal, Some(BufferError::memory_limit(1, 10 * MB, 10 * MB)));
        allocator.set_limit(Some(MB));
        drop(blocks);
        assert_eq!((held.load(SeqCst), allocator.stats().bytes_in_use()), (0, 0));
    }

    #[test]
    fn a_full_system_gets_the_idle_memory_back_and_a_failure_counts_for_nothing() {
        let (allocator, held) = allocator();
        drop(allocator.allocate(600 * MB, Lifetime::Unbounded).unwrap());
        let block = allocator.allocate(900 * MB, Lifetime::Unbounded).unwrap();
        assert!([200 * MB, usize::MAX].iter().all(|&size| allocator.allocate(size, Lifetime::Unbounded).is_err()));
        let stats = allocator.stats();
        assert_eq!([stats.bytes_in_use(), stats.peak_bytes_in_use(), held.load(SeqCst)], [block.size_bytes; 3]);
    }

    #[test]
    fn blocks_outlive_their_allocator_and_are_then_freed() {
        let (allocator, held) = allocator();
        let [first, second, third] = [100, 20, 3].map(|size| allocator.allocate(size, Lifetime::Unbounded).unwrap());
        drop((first, allocator, second));
        assert_eq!(held.load(SeqCst), 3);
        drop(third);
        assert_eq!(held.load(SeqCst), 0);
    }
}
