//! Executables kept on disk, so that a module is compiled once.

use std::cmp::Reverse;
use std::fmt;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use executable::ResolvedTarget;
use fingerprint::CacheKey;
use whole_file::DRAFT_PREFIX;

use crate::compile::{compile, compiler_versions};
use crate::{CompileOptions, Compiled, Error, HloFingerprint, Module};

const ENTRY_SUFFIX: &str = ".helio";

/// A draft that has not been written to for this long was left by a process that died.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// A folder of executables, which any number of threads and processes may use at once.
///
/// An entry gets its name only once it is complete, and is never changed, so no lock is needed.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: PathBuf,
    max_bytes: u64,
}

/// Whether an executable came from the cache. It displays as `hit`, or as `miss: ` and the reason.
#[derive(Clone, Debug)]
pub struct CacheOutcome {
    miss: Option<String>,
}

impl CacheOutcome {
    /// Whether no compilation was needed.
    pub fn is_hit(&self) -> bool {
        self.miss.is_none()
    }
}

impl fmt::Display for CacheOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.miss {
            None => f.write_str("hit"),
            Some(reason) => write!(f, "miss: {reason}"),
        }
    }
}

impl Cache {
    /// Creates the folder if need be, for its owner alone. When the entries take more than `max_bytes`, those that have
    /// been unused for longest are deleted. Other files are left alone.
    ///
    /// # Safety
    /// Whoever can write to the folder can run code in this process: see [`Compiled::from_file`].
    pub unsafe fn open(folder: impl Into<PathBuf>, max_bytes: u64) -> Result<Self, Error> {
        let folder = folder.into();
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        created.map_err(|cause| Error::of_file("create", &folder, cause))?;
        Ok(Self { folder, max_bytes })
    }

    /// Does what [`compile`] does, unless the result is in the cache. A damaged entry, or one that cannot be stored, is
    /// no error: the outcome tells of it.
    pub fn compile(&self, module: Module, options: &CompileOptions) -> Result<(Compiled, CacheOutcome), Error> {
        let target = ResolvedTarget::new(options.target()).map_err(|error| Error::of_compile(error.into()))?.named;
        let (fingerprint, target) = (module.fingerprint(), [target.triple(), target.cpu(), target.features()]);
        let key =
            CacheKey::new(module.ir(), fingerprint, &cpu_backend::settings(options), target, &compiler_versions());
        let found = match options.dump_dir() {
            Some(_) => Err("a dump needs a compilation".to_owned()),
            None => self.find(&key, fingerprint),
        };
        let mut reason = match found {
            Ok(compiled) => return Ok((compiled, CacheOutcome { miss: None })),
            Err(reason) => reason,
        };
        let compiled = compile(module, options)?;
        if let Err(error) = self.store(&key, &compiled) {
            reason += &format!("; the executable was not stored: {error}");
        }
        self.evict();
        Ok((compiled, CacheOutcome { miss: Some(reason) }))
    }

    fn path(&self, key: &CacheKey) -> PathBuf {
        self.folder.join(format!("{key}{ENTRY_SUFFIX}"))
    }

    /// Fails with the reason for the miss.
    fn find(&self, key: &CacheKey, fingerprint: HloFingerprint) -> Result<Compiled, String> {
        let path = self.path(key);
        // SAFETY: whoever opened the cache vouched for the folder, and entries are never written in place.
        match unsafe { Compiled::from_file(&path) } {
            Ok(compiled) if compiled.hlo_fingerprint() == fingerprint => {
                // In a cache that is only readable, nothing is evicted either.
                let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
                Ok(compiled)
            }
            Ok(_) => Err("the entry holds another module".into()),
            Err(error) if path.exists() => Err(format!("the entry is unusable: {error}")),
            Err(_) => {
                let differences = self.files().filter_map(|path| key.differences(&key_of(&path)?));
                Err(
                    match differences.filter(|parts| !parts.is_empty()).min_by_key(|parts| (parts.len(), parts.clone()))
                    {
                        Some(parts) => {
                            format!("the nearest entry for this module differs in its {}", parts.join(" and "))
                        }
                        None => "there is no entry for this module".into(),
                    },
                )
            }
        }
    }

    fn store(&self, key: &CacheKey, compiled: &Compiled) -> io::Result<()> {
        whole_file::write(&self.path(key), whole_file::PRIVATE, |draft| {
            compiled.write_to(&mut *draft)?;
            draft.flush()?;
            if draft.get_ref().metadata()?.len() > self.max_bytes {
                return Err(io::Error::other("it is larger than the cache"));
            }
            draft.get_ref().set_modified(SystemTime::now())
        })
    }

    /// Other processes delete files too, so one that has gone is no error.
    fn evict(&self) {
        let mut entries = Vec::new();
        for path in self.files() {
            let Ok((used, size_bytes)) = fs::metadata(&path).and_then(|file| Ok((file.modified()?, file.len()))) else {
                continue;
            };
            if key_of(&path).is_some() {
                entries.push((Reverse(used), size_bytes, path));
            } else if name_of(&path).starts_with(DRAFT_PREFIX) && used.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)
            {
                let _ = fs::remove_file(path);
            }
        }
        entries.sort();
        let mut total_bytes = 0u64;
        for (_, size_bytes, path) in entries {
            total_bytes = total_bytes.saturating_add(size_bytes);
            if total_bytes > self.max_bytes {
                let _ = fs::remove_file(path);
            }
        }
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path())
    }
}

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn key_of(path: &Path) -> Option<CacheKey> {
    CacheKey::parse(name_of(path).strip_suffix(ENTRY_SUFFIX)?)
}
