//! Object code that earlier compilations have made.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use kernel_ir::Function;
use llvm_codegen::{CodegenLevel, Machine};
use lru::LruCache;
use rustc_hash::FxBuildHasher;

/// The cache drops the kernels that were used longest ago when it holds more than this. That is some thousands.
const CAPACITY_BYTES: usize = 32 << 20;

/// Keeps CPU kernels from one compilation to the next, so that LLVM sees each only once. Clones share their contents.
///
/// The key is all that LLVM is given, so a hit yields the bytes that compiling would.
#[derive(Clone, Default)]
pub struct KernelCache(Arc<Mutex<Contents>>);

struct Contents {
    objects: LruCache<Key, Bytes, FxBuildHasher>,
    size_bytes: usize,
}

impl Default for Contents {
    fn default() -> Self {
        Self { objects: LruCache::unbounded_with_hasher(FxBuildHasher), size_bytes: 0 }
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    function: Function,
    level: CodegenLevel,
    target: String,
}

fn size_bytes(key: &Key, object: &Bytes) -> usize {
    size_of_val(key.function.body()) + key.target.len() + object.len()
}

impl KernelCache {
    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the object that holds just `function`, and calls `compile` for it unless it is known.
    pub fn object<E>(
        &self,
        function: &Function,
        Machine { triple, cpu, features, level }: Machine<'_>,
        compile: impl FnOnce() -> Result<Bytes, E>,
    ) -> Result<Bytes, E> {
        let key = Key { function: function.clone(), level, target: [triple, cpu, features].join(" ") };
        if let Some(object) = self.contents().objects.get(&key) {
            return Ok(object.clone());
        }
        let object = compile()?;
        let mut contents = self.contents();
        let added_bytes = size_bytes(&key, &object);
        // Another thread may have compiled the same kernel meanwhile.
        if contents.objects.put(key, object.clone()).is_none() {
            contents.size_bytes += added_bytes;
        }
        while contents.size_bytes > CAPACITY_BYTES
            && let Some((key, object)) = contents.objects.pop_lru()
        {
            contents.size_bytes -= size_bytes(&key, &object);
        }
        Ok(object)
    }
}

impl fmt::Debug for KernelCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KernelCache").field("kernel_count", &self.contents().objects.len()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_compiled_once_for_each_machine_until_the_cache_is_full() {
        let (cache, function) = (KernelCache::default(), Function::default());
        let is_compiled = |cpu, level, object_bytes| {
            let (machine, mut is_compiled) = (Machine { triple: "", cpu, features: "", level }, false);
            let compile = || {
                is_compiled = true;
                Ok::<_, ()>(vec![0; object_bytes].into())
            };
            assert_eq!(cache.object(&function, machine, compile).unwrap().len(), object_bytes);
            is_compiled
        };
        assert!(is_compiled("a", CodegenLevel::O0, 10));
        assert!(!is_compiled("a", CodegenLevel::O0, 10));
        assert!(is_compiled("a", CodegenLevel::O2, 20));
        assert!(is_compiled("b", CodegenLevel::O0, CAPACITY_BYTES - 30));
        assert!(!is_compiled("a", CodegenLevel::O2, 20));
        assert!(is_compiled("a", CodegenLevel::O0, 10));
    }
}
