//! Chooses an executable by the shapes of a call's arguments.

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, PoisonError};

use executable::Parameters;
use lru::LruCache;

use crate::{Argument, ArgumentError, ArrayShape, Buffer, Error, Executable, ExecuteOptions};

type Prepare = dyn Fn(&[ArrayShape]) -> Result<Box<dyn Executable>, Error> + Send + Sync;

/// Runs one program on arguments of many shapes. It compiles or loads an executable for each set of shapes on first use,
/// and keeps the most recently used ones. Any number of threads may call it at once.
///
/// [`Client::load_bundle`](crate::Client::load_bundle) makes one, and so does `Client::compile_symbolic`.
pub struct Dispatcher {
    parameters: Parameters,
    prepare: Box<Prepare>,
    ready: Mutex<LruCache<Vec<ArrayShape>, Arc<dyn Executable>>>,
    /// Held while an executable is prepared, so that threads which meet the same new shapes do not all compile them.
    /// Calls whose executables are ready never wait for it.
    preparing: Mutex<()>,
}

impl Dispatcher {
    pub(crate) fn new(
        parameters: Parameters,
        capacity: NonZeroUsize,
        prepare: impl Fn(&[ArrayShape]) -> Result<Box<dyn Executable>, Error> + Send + Sync + 'static,
    ) -> Self {
        // Unlike `LruCache::new`, this allocates nothing for a capacity that is never reached.
        let mut ready = LruCache::unbounded();
        ready.resize(capacity);
        Self { parameters, prepare: Box::new(prepare), ready: Mutex::new(ready), preparing: Mutex::new(()) }
    }

    /// Runs the executable for these arguments' shapes, as [`Executable::execute`] does.
    pub fn execute(&self, arguments: Vec<Argument<'_>>, options: &ExecuteOptions) -> Result<Vec<Buffer>, Error> {
        let shapes: Vec<_> = arguments.iter().map(|argument| argument.shape().clone()).collect();
        Ok(self.executable_for(&shapes)?.execute(arguments, options)?)
    }

    /// Puts named arguments in the order of the parameters, as [`Signature::bind`](crate::Signature::bind) does.
    pub fn bind<'a>(
        &self,
        arguments: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Argument<'a>>)>,
    ) -> Result<Vec<Argument<'a>>, ArgumentError> {
        self.parameters.bind(arguments)
    }

    /// The executable for arguments of these shapes. It stays valid after the dispatcher has let go of it.
    pub fn executable_for(&self, shapes: &[ArrayShape]) -> Result<Arc<dyn Executable>, Error> {
        let ready = || self.ready.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(executable) = ready().get(shapes) {
            return Ok(Arc::clone(executable));
        }
        // A thread of a rayon pool that is compiling may pick up the caller's next request, and would wait for itself.
        let _turn = match rayon::current_thread_index() {
            None => Some(self.preparing.lock().unwrap_or_else(PoisonError::into_inner)),
            Some(_) => None,
        };
        if let Some(executable) = ready().get(shapes) {
            return Ok(Arc::clone(executable));
        }
        let executable: Arc<dyn Executable> = (self.prepare)(shapes)?.into();
        let evicted = ready().push(shapes.to_vec(), Arc::clone(&executable));
        drop(evicted);
        Ok(executable)
    }
}

impl fmt::Debug for Dispatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.parameters.0.iter().map(ToString::to_string)).finish()
    }
}
