//! Executables kept on disk, so that a module is compiled once.

mod index;

use std::fmt;
use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use executable::ResolvedTarget;
use fingerprint::CacheKey;

use self::index::{Index, entry_path};
use crate::compile::{compile, compiler_versions};
use crate::{CompileOptions, Compiled, Error, HloFingerprint, Module};

/// A folder of executables, which any number of threads and processes may use at once.
///
/// An entry gets its name only once it is complete, and is never changed, so the folder needs no lock. A cache and its
/// clones remember what is in the folder, so keep one for many compilations instead of opening the folder for each.
#[derive(Clone)]
pub struct Cache {
    folder: PathBuf,
    max_bytes: u64,
    index: Arc<Mutex<Index>>,
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("folder", &self.folder).field("max_bytes", &self.max_bytes).finish()
    }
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
        Ok(Self { folder, max_bytes, index: Arc::default() })
    }

    /// Does what [`compile`] does, unless the result is in the cache. A damaged entry, or one that cannot be stored, is
    /// no error: the outcome tells of it.
    pub fn compile(&self, module: Module, options: &CompileOptions) -> Result<(Compiled, CacheOutcome), Error> {
        Error::from_panics("using the cache", || self.find_or_compile(module, options))
    }

    fn find_or_compile(&self, module: Module, options: &CompileOptions) -> Result<(Compiled, CacheOutcome), Error> {
        let target = ResolvedTarget::new(options.target()).map_err(|error| Error::of_compile(error.into()))?.named;
        let (fingerprint, target) = (module.fingerprint(), [target.triple(), target.cpu(), target.features()]);
        let key =
            CacheKey::new(module.ir(), fingerprint, &cpu_backend::settings(options), target, &compiler_versions());
        let found = match options.dump_dir() {
            Some(_) => Err(Some("a dump needs a compilation".to_owned())),
            None => self.find(&key, fingerprint),
        };
        let mut reason = match found {
            Ok(compiled) => return Ok((compiled, CacheOutcome { miss: None })),
            Err(reason) => {
                let mut index = self.index();
                index.note_miss(&self.folder, self.max_bytes);
                reason.unwrap_or_else(|| match index.nearest_differences(&key) {
                    Some(parts) => format!("the nearest entry for this module differs in its {}", parts.join(" and ")),
                    None => "there is no entry for this module".into(),
                })
            }
        };
        let compiled = compile(module, options)?;
        if let Err(error) = self.store(&key, &compiled) {
            reason += &format!("; the executable was not stored: {error}");
        }
        let mut index = self.index();
        index.add(&self.folder, key);
        index.evict(&self.folder, self.max_bytes);
        Ok((compiled, CacheOutcome { miss: Some(reason) }))
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails with the reason why the entry cannot be used, or with `None` if there is no entry.
    fn find(&self, key: &CacheKey, fingerprint: HloFingerprint) -> Result<Compiled, Option<String>> {
        let path = entry_path(&self.folder, key);
        // SAFETY: whoever opened the cache vouched for the folder, and entries are never written in place.
        match unsafe { Compiled::from_file(&path) } {
            Ok(compiled) if compiled.hlo_fingerprint() == fingerprint => {
                // This fails in a cache that is only readable, where nothing is evicted either.
                let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
                Ok(compiled)
            }
            Ok(_) => Err(Some("the entry holds another module".into())),
            Err(error) => Err(path.exists().then(|| format!("the entry is unusable: {error}"))),
        }
    }

    fn store(&self, key: &CacheKey, compiled: &Compiled) -> io::Result<()> {
        whole_file::write(&entry_path(&self.folder, key), whole_file::PRIVATE, |draft| {
            compiled.write_to(&mut *draft)?;
            draft.flush()?;
            if draft.get_ref().metadata()?.len() > self.max_bytes {
                return Err(io::Error::other("it is larger than the cache"));
            }
            draft.get_ref().set_modified(SystemTime::now())
        })
    }
}
