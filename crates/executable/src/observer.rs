//! Watching an execution, thunk by thunk.

/// Is called before and after each thunk, on the thread that runs the execution. The thunks inside a loop or a
/// conditional are reported between its own start and finish.
pub trait Observer: Send + Sync {
    /// Whether [`finish`](Self::finish) gets the outputs. If so, memory starts as zeros, so that the parts of an output
    /// that a thunk leaves alone are the same in every execution.
    fn wants_outputs(&self) -> bool;

    /// The thunk is about to start.
    fn start(&self, name: &str);

    /// The thunk has completed.
    fn finish(&self, name: &str, outputs: &[&[u8]]);
}
