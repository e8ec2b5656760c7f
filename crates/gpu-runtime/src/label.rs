//! What an observer or a tracer is told of a thunk.

use executable::{Buffer, ExecuteError, Observer};
use hlo_ir::{ArrayShape, ElementType};

use crate::commands::Queue;
use crate::device::DeviceError;
use crate::error::Invalid;
use crate::places::{Access, Binder, Place};
use crate::program::{Slice, Thunk, ThunkKind};
use crate::tracing::Traced;

pub(crate) struct Label {
    pub(crate) name: String,
    pub(crate) traced: Option<Traced>,
    outputs: Box<[(Place, usize)]>,
}

impl Label {
    pub(crate) fn without_outputs(name: &str) -> Self {
        Self { name: name.to_owned(), traced: None, outputs: Box::default() }
    }

    pub(crate) fn new(
        Thunk { name, kind }: &Thunk,
        traced: Option<Traced>,
        binder: &Binder<'_>,
    ) -> Result<Self, Invalid> {
        let written: Vec<Slice> = match kind {
            ThunkKind::Kernel(launch) => launch.writes.clone(),
            ThunkKind::Gemm(gemm) => vec![gemm.output],
            ThunkKind::Copy { to, .. } | ThunkKind::Memset { to, .. } | ThunkKind::DeviceId { output: to, .. } => {
                vec![*to]
            }
            ThunkKind::CustomCall(call) => call.results.iter().map(|result| result.1).collect(),
            ThunkKind::RngState { output } => vec![*output],
            ThunkKind::Collective(collective) => vec![collective.output],
            ThunkKind::While { .. } | ThunkKind::Repeat { .. } | ThunkKind::Conditional { .. } => Vec::new(),
        };
        let outputs = written.into_iter().map(|slice| Ok((binder.slice(slice, Access::Write)?, slice.size_bytes)));
        Ok(Self { name: name.clone(), traced, outputs: outputs.collect::<Result<_, _>>()? })
    }

    /// Waits for the thunk, and tells the observer.
    ///
    /// # Safety
    /// The queue's bases are those of this thunk's program.
    #[inline(never)]
    pub(crate) unsafe fn finish(
        &self,
        observer: &dyn Observer,
        queue: &mut Queue<'_>,
    ) -> Result<(), Box<ExecuteError>> {
        let on_device = |error: DeviceError| ExecuteError::from(error.at(&self.name));
        queue.stream.synchronize().map_err(on_device)?;
        let mut copies = Vec::new();
        for &(place, size_bytes) in self.outputs.iter().filter(|_| observer.wants_outputs()) {
            let copy = Buffer::zeroed(ArrayShape::new(ElementType::U8, &[size_bytes])).map_err(ExecuteError::from)?;
            // SAFETY: it was bound for this size.
            unsafe { queue.download(place, copies.push_mut(copy).as_bytes_mut()) }.map_err(on_device)?;
        }
        observer.finish(&self.name, &copies.iter().map(Buffer::as_bytes).collect::<Vec<_>>());
        Ok(())
    }
}
