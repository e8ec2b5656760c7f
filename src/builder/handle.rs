//! References to values that do not borrow their builder.

use std::sync::atomic::{AtomicU64, Ordering};

use hlo_ir::ValueId;

use super::{Builder, Value};

/// Tells builders apart. An address cannot, because a builder may move, and another may then take its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct BuilderId(u64);

impl BuilderId {
    pub(super) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A [`Value`] without a lifetime, for a framework to keep in its tensor type. It is `Copy`, `Send` and `Sync`.
///
/// [`Value::handle`] makes one, and [`Builder::resolve`] turns it back into a value. So the framework can own the builder
/// in any way that suits it, such as in an `Rc`, behind a mutex or in a thread-local variable.
///
/// ```
/// use std::rc::Rc;
/// use helio::{ElementType::F32, builder::{Builder, ValueHandle}};
///
/// struct Tensor(Rc<Builder>, ValueHandle);
///
/// impl Tensor {
///     fn relu(&self) -> Tensor {
///         Tensor(self.0.clone(), self.0.resolve(self.1).max(0).handle())
///     }
/// }
///
/// let graph = Rc::new(Builder::new("relu"));
/// let y = Tensor(graph.clone(), graph.parameter("x", F32, &[4]).handle()).relu();
/// assert_eq!(graph.build(graph.resolve(y.1))?.signature().results()[0].to_string(), "f32[4]");
/// # Ok::<(), helio::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ValueHandle {
    builder: BuilderId,
    id: Option<ValueId>,
}

impl Value<'_> {
    /// A reference to this value that does not borrow the builder.
    pub fn handle(self) -> ValueHandle {
        ValueHandle { builder: self.builder.id, id: self.id }
    }
}

impl Builder {
    /// The value that `handle` refers to. A handle from another builder is an error.
    #[track_caller]
    pub fn resolve(&self, handle: ValueHandle) -> Value<'_> {
        if handle.builder == self.id { self.value(handle.id) } else { self.fail(super::FOREIGN_VALUE.into()) }
    }
}
