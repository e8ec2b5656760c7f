//! Divides the tasks of a job among threads, with work stealing.
//!
//! The tasks `0..count` are cut into one contiguous share for each thread. A thread takes tasks from the front of its
//! own share, and when that is empty, from the back of the others'. With ten tasks and two threads, thread 0 runs
//! 0, 1, 2, 3, 4 and then, if thread 1 is late, 9, 8 and so on. Consecutive jobs of similar size thus give each thread
//! the same part of the data, which its cache still holds.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The most tasks that one parallel job may have, since a share packs two task numbers into one word.
pub(super) const MAX_TASKS: usize = u32::MAX as usize;

/// The `index`th of `count` nearly equal parts of `0..total`.
pub(crate) fn part(total: usize, count: usize, index: usize) -> Range<usize> {
    if count == 1 {
        return 0..total;
    }
    let (size, longer) = (total / count, total % count);
    let start = index * size + index.min(longer);
    start..start + size + usize::from(index < longer)
}

/// The unclaimed tasks of one thread: the first in the low half of the word, and the end in the high half. The
/// alignment keeps each share on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Share(AtomicU64);

impl Share {
    pub(super) fn assign(&self, tasks: Range<usize>) {
        self.0.store(tasks.start as u64 | (tasks.end as u64) << 32, Relaxed);
    }

    fn unpack(word: u64) -> Range<usize> {
        word as u32 as usize..(word >> 32) as usize
    }

    /// Applies `change` to the word unless the share is empty, and returns the tasks that it had before.
    fn claim(&self, change: impl Fn(u64) -> u64) -> Option<Range<usize>> {
        let claim = |word| (!Self::unpack(word).is_empty()).then(|| change(word));
        self.0.fetch_update(Relaxed, Relaxed, claim).ok().map(Self::unpack)
    }

    fn take_first(&self) -> Option<usize> {
        self.claim(|word| word + 1).map(|tasks| tasks.start)
    }

    fn take_last(&self) -> Option<usize> {
        self.claim(|word| word - (1 << 32)).map(|tasks| tasks.end - 1)
    }
}

/// One thread's view of a job: an iterator over the tasks that the thread claims.
pub(crate) struct Tasks<'a> {
    /// All the tasks, if the job has only this thread.
    private: Range<usize>,
    shares: &'a [Share],
    /// The thread's number within the job. The thread that started the job is number zero.
    pub(super) thread: usize,
    /// How many shares, counted from this thread's own, are known to be empty.
    exhausted: usize,
}

impl<'a> Tasks<'a> {
    pub(super) fn alone(count: usize) -> Self {
        Self { private: 0..count, shares: &[], thread: 0, exhausted: 0 }
    }

    pub(super) fn shared(shares: &'a [Share], thread: usize) -> Self {
        Self { private: 0..0, shares, thread, exhausted: 0 }
    }

    /// The next task of this thread's own share, whose data is worth prefetching. Another thread may still steal it.
    pub(crate) fn likely_next(&self) -> Option<usize> {
        match self.shares.get(self.thread) {
            Some(share) => Share::unpack(share.0.load(Relaxed)).next(),
            None => self.private.clone().next(),
        }
    }
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while self.exhausted < self.shares.len() {
            let claimed = match self.exhausted {
                0 => self.shares[self.thread].take_first(),
                distance => self.shares[(self.thread + distance) % self.shares.len()].take_last(),
            };
            if claimed.is_some() {
                return claimed;
            }
            self.exhausted += 1;
        }
        self.private.next()
    }
}
