//! A GPU's streams, which its executions borrow. There are as many as have ever been in use at once.
//!
//! A stream that calls cuBLAS has a workspace of up to 32 MiB, so executables must not each keep one. But a graph is
//! captured on one stream and can be replayed only there, so each stream keeps the graphs of every program that it ran.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::device::{Blas, Device, DeviceError, Stream};
use crate::graphs::GraphSets;
use crate::memory::lock;
use crate::modules::Modules;

/// A stream with the graphs that were captured on it. Dropping it waits for its work.
pub(crate) struct PooledStream {
    /// This field is dropped first, which destroys the graphs before their kernels may be unloaded.
    pub(crate) stream: Box<dyn Stream>,
    blas: Blas,
    /// The graphs of each program, by the address of the program's code. The entry keeps that code loaded.
    graphs: HashMap<usize, (GraphSets, Arc<Modules>)>,
    /// The pool's count of retired programs when this stream last destroyed their graphs.
    seen_retirements: u64,
}

impl PooledStream {
    /// The stream, and the graphs that it has of the program whose code is `modules`.
    pub(crate) fn with_graphs_of(&mut self, modules: &Arc<Modules>) -> (&mut dyn Stream, &mut GraphSets) {
        let entry = self.graphs.entry(Arc::as_ptr(modules).addr());
        (&mut *self.stream, &mut entry.or_insert_with(|| (GraphSets::default(), Arc::clone(modules))).0)
    }

    fn forget_retired_programs(&mut self, retirements: u64) {
        if std::mem::replace(&mut self.seen_retirements, retirements) == retirements {
            return;
        }
        for (_, (graphs, _modules)) in self.graphs.extract_if(|_, (_, modules)| modules.is_retired.load(SeqCst)) {
            // SAFETY: the graphs were captured on this stream.
            unsafe { graphs.destroy(&mut *self.stream) };
        }
    }
}

#[derive(Default)]
pub(crate) struct StreamPool {
    idle: Mutex<Vec<PooledStream>>,
    retirements: AtomicU64,
}

impl StreamPool {
    /// Takes the most recently used stream that will do, since that is the likeliest to have the graphs.
    pub(crate) fn take(&self, device: &dyn Device, blas: Blas) -> Result<PooledStream, DeviceError> {
        let mut idle = lock(&self.idle);
        if let Some(position) = idle.iter().rposition(|stream| blas == Blas::Unneeded || stream.blas == Blas::Needed) {
            return Ok(idle.remove(position));
        }
        drop(idle);
        Ok(PooledStream { stream: device.create_stream(blas)?, blas, graphs: HashMap::new(), seen_retirements: 0 })
    }

    /// Returns a stream that has no work left. One whose work has failed is dropped instead.
    pub(crate) fn give_back(&self, mut stream: PooledStream) {
        let mut idle = lock(&self.idle);
        stream.forget_retired_programs(self.retirements.load(SeqCst));
        idle.push(stream);
    }

    /// Destroys the graphs of a program that will not run again. A stream that is in use does so when it comes back.
    pub(crate) fn retire(&self, modules: &Modules) {
        modules.is_retired.store(true, SeqCst);
        self.retirements.fetch_add(1, SeqCst);
        let mut idle = lock(&self.idle);
        idle.iter_mut().for_each(|stream| stream.forget_retired_programs(self.retirements.load(SeqCst)));
    }

    pub(crate) fn drop_idle(&self) {
        let idle = std::mem::take(&mut *lock(&self.idle));
        drop(idle);
    }
}
