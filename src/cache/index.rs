//! What a process knows about the entries in a cache's folder, so that a miss need not list the folder.
//!
//! Other processes add and delete entries too, so the index goes stale and is rebuilt from time to time: once the misses
//! since the last listing exceed an eighth of the entries that it found, or their bytes an eighth of the cache's limit.
//! With 800 entries, for example, one listing serves 100 misses. So a miss looks at a constant number of files on
//! average, and a cache with only a few entries is listed on every miss.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use fingerprint::CacheKey;
use whole_file::DRAFT_PREFIX;

const ENTRY_SUFFIX: &str = ".helio";

/// A draft that has not been written to for this long was left by a process that died.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// The index is rebuilt when this process may have changed more than one part in this many of the cache.
const STALE_RATIO: u64 = 8;

pub(super) fn entry_path(folder: &Path, key: &CacheKey) -> PathBuf {
    folder.join(format!("{key}{ENTRY_SUFFIX}"))
}

#[derive(Clone, Copy, PartialEq)]
struct Entry {
    /// The file's time of modification, which every hit updates.
    last_used: SystemTime,
    size_bytes: u64,
}

impl Entry {
    fn of_file(path: &Path) -> Option<Self> {
        let metadata = fs::metadata(path).ok()?;
        Some(Self { last_used: metadata.modified().ok()?, size_bytes: metadata.len() })
    }
}

#[derive(Default)]
pub(super) struct Index {
    entries: BTreeMap<CacheKey, Entry>,
    by_last_use: BTreeSet<(SystemTime, CacheKey)>,
    total_bytes: u128,
    misses_until_listing: u64,
    bytes_since_listing: u64,
}

impl Index {
    /// Counts a miss, and lists the folder if the index is stale.
    pub(super) fn note_miss(&mut self, folder: &Path, max_bytes: u64) {
        if self.misses_until_listing == 0 || self.bytes_since_listing > max_bytes / STALE_RATIO {
            *self = Self::of_folder(folder);
        } else {
            self.misses_until_listing -= 1;
        }
    }

    /// Also deletes abandoned drafts. Other processes delete files too, so a file that has gone is no error.
    fn of_folder(folder: &Path) -> Self {
        let mut index = Self::default();
        for file in fs::read_dir(folder).into_iter().flatten().flatten() {
            let (Ok(name), path) = (file.file_name().into_string(), file.path()) else { continue };
            let is_abandoned = |draft: Entry| draft.last_used.elapsed().is_ok_and(|age| age > ABANDONED_AFTER);
            if let Some(key) = name.strip_suffix(ENTRY_SUFFIX).and_then(CacheKey::parse) {
                index.set(key, Entry::of_file(&path));
            } else if name.starts_with(DRAFT_PREFIX) && Entry::of_file(&path).is_some_and(is_abandoned) {
                let _ = fs::remove_file(path);
            }
        }
        index.misses_until_listing = index.entries.len() as u64 / STALE_RATIO;
        index
    }

    fn set(&mut self, key: CacheKey, entry: Option<Entry>) {
        if let Some(old) = self.entries.remove(&key) {
            self.by_last_use.remove(&(old.last_used, key));
            self.total_bytes -= u128::from(old.size_bytes);
        }
        if let Some(entry) = entry {
            self.entries.insert(key, entry);
            self.by_last_use.insert((entry.last_used, key));
            self.total_bytes += u128::from(entry.size_bytes);
        }
    }

    /// The parts of `key` that differ from the most similar entry for the same module, if there is one.
    pub(super) fn nearest_differences(&self, key: &CacheKey) -> Option<Vec<&'static str>> {
        // Keys are ordered by their parts, so the entries that share the most leading parts with `key` are next to it.
        // Looking only at those keeps the cost constant even if one module is compiled in thousands of ways.
        const NEIGHBOURS: usize = 64;
        let before = self.entries.range(..key).rev().take(NEIGHBOURS);
        let neighbours = before.chain(self.entries.range(key..).take(NEIGHBOURS));
        let differences = neighbours.filter_map(|(other, _)| key.differences(other));
        differences.filter(|parts| !parts.is_empty()).min_by_key(|parts| (parts.len(), parts.clone()))
    }

    /// Records the entry that was just stored under `key`, if storing it succeeded.
    pub(super) fn add(&mut self, folder: &Path, key: CacheKey) {
        let entry = Entry::of_file(&entry_path(folder, &key));
        self.bytes_since_listing = self.bytes_since_listing.saturating_add(entry.map_or(0, |entry| entry.size_bytes));
        self.set(key, entry);
    }

    /// Deletes the least recently used entries until the rest fit in `max_bytes`.
    pub(super) fn evict(&mut self, folder: &Path, max_bytes: u64) {
        // Hits do not update the index, so an entry's file is checked before it is deleted. Each entry is spared at
        // most once, since other processes could otherwise keep this loop going by using the entries.
        let mut spared = BTreeSet::new();
        while self.total_bytes > max_bytes.into()
            && let Some(&(_, key)) = self.by_last_use.first()
        {
            let path = entry_path(folder, &key);
            let current = Entry::of_file(&path);
            if current != Some(self.entries[&key]) && spared.insert(key) {
                self.set(key, current);
            } else {
                let _ = fs::remove_file(path);
                self.set(key, None);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    const ENTRY_BYTES: u64 = 10;

    fn key(number: u64) -> CacheKey {
        CacheKey::parse(&[number; 5].map(|part| format!("{part:032x}")).join("-")).unwrap()
    }

    fn write_entry(folder: &Path, number: u64, last_used: u64) {
        let file = File::create(entry_path(folder, &key(number))).unwrap();
        file.set_len(ENTRY_BYTES).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(last_used)).unwrap();
    }

    /// Does what a miss does, and returns the number of entries that it listed.
    fn miss(index: &mut Index, folder: &Path, number: u64, max_bytes: u64) -> usize {
        index.note_miss(folder, max_bytes);
        let listed = if index.bytes_since_listing == 0 { index.entries.len() } else { 0 };
        write_entry(folder, number, number);
        index.add(folder, key(number));
        index.evict(folder, max_bytes);
        listed
    }

    fn is_stored(folder: &Path, number: u64) -> bool {
        entry_path(folder, &key(number)).exists()
    }

    #[test]
    fn many_misses_list_a_linear_number_of_files() {
        for capacity in [200, 1000] {
            let (folder, mut index) = (tempfile::tempdir().unwrap(), Index::default());
            let listed: usize = (0..1000).map(|n| miss(&mut index, folder.path(), n, capacity * ENTRY_BYTES)).sum();
            assert!((1000..10_000).contains(&listed), "{listed}");
            assert!((0..1000).all(|number| is_stored(folder.path(), number) == (number + capacity >= 1000)));
        }
    }

    #[test]
    fn an_entry_that_was_used_since_the_listing_is_spared() {
        let (folder, mut index, max_bytes) = (tempfile::tempdir().unwrap(), Index::default(), 100 * ENTRY_BYTES);
        (0..100).for_each(|number| write_entry(folder.path(), number, number));
        miss(&mut index, folder.path(), 100, max_bytes);
        write_entry(folder.path(), 1, 5000);
        assert_eq!(miss(&mut index, folder.path(), 101, max_bytes), 0);
        assert_eq!([0, 1, 2, 3].map(|number| is_stored(folder.path(), number)), [false, true, false, true]);
    }

    #[test]
    fn two_processes_keep_the_folder_near_its_limit() {
        let (folder, mut indexes) = (tempfile::tempdir().unwrap(), [Index::default(), Index::default()]);
        for number in 0..400 {
            miss(&mut indexes[number as usize % 2], folder.path(), number, 80 * ENTRY_BYTES);
            assert!(fs::read_dir(folder.path()).unwrap().count() <= 80 + 80 / 8 + 1);
        }
    }
}
