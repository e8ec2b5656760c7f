//! A simulated device that logs what is asked of it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use gpu_runtime::device::*;
use gpu_sim::SimDevice;

#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Vec<&'static str>>>);

impl Log {
    fn add(&self, call: &'static str) {
        self.0.lock().unwrap().push(call);
    }

    /// How often each of `calls` was made since the last time.
    pub(crate) fn take<const N: usize>(&self, calls: [&str; N]) -> [usize; N] {
        let made = std::mem::take(&mut *self.0.lock().unwrap());
        calls.map(|call| made.iter().filter(|&&other| other == call).count())
    }
}

pub(crate) struct Spy<T>(pub(crate) T, pub(crate) Log);

macro_rules! forward {
    ($receiver:ty, $([$($unsafety:tt)?] $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        $($unsafety)? fn $name(self: $receiver, $($argument: $type),*) -> $result {
            self.1.add(stringify!($name));
            // SAFETY: the caller vouches for the same call.
            $($unsafety)? { self.0.$name($($argument),*) }
        }
    )*};
}

type Outcome<T = ()> = Result<T, DeviceError>;

impl Device for Spy<SimDevice> {
    forward! {
        &Self,
        [] properties() -> &DeviceProperties;
        [] allocate(size_bytes: usize) -> Outcome<Address>;
        [unsafe] free(address: Address) -> ();
        [] load_module(ptx: &str) -> Outcome<ModuleHandle>;
        [unsafe] kernel(module: ModuleHandle, name: &str) -> Outcome<KernelHandle>;
        [unsafe] unload_module(module: ModuleHandle) -> ();
    }

    fn create_stream(&self, blas: Blas) -> Outcome<Box<dyn Stream>> {
        self.1.add(if blas == Blas::Needed { "create_blas_stream" } else { "create_stream" });
        Ok(Box::new(Spy(self.0.create_stream(blas)?, self.1.clone())))
    }
}

impl Stream for Spy<Box<dyn Stream>> {
    forward! {
        &mut Self,
        [unsafe] launch(kernel: KernelHandle, blocks: u32, threads: u32, parameters: &[u64]) -> Outcome;
        [] confine_next_launch(extents: &[Extent]) -> ();
        [unsafe] gemm(call: &GemmCall) -> Outcome;
        [unsafe] copy(from: Address, to: Address, size_bytes: usize) -> Outcome;
        [unsafe] memset(to: Address, byte: u8, size_bytes: usize) -> Outcome;
        [unsafe] upload(from: &[u8], to: Address) -> Outcome;
        [unsafe] download(from: Address, to: &mut [u8]) -> Outcome;
        [] synchronize() -> Outcome;
        [] begin_capture() -> Outcome;
        [] end_capture() -> Outcome<GraphHandle>;
        [unsafe] replay(graph: GraphHandle) -> Outcome;
        [unsafe] destroy_graph(graph: GraphHandle) -> ();
        [] record_event() -> Outcome<EventHandle>;
        [] elapsed(from: EventHandle, to: EventHandle) -> Outcome<Duration>;
        [] clear_events() -> ();
    }
}
