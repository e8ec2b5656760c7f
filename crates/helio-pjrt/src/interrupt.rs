//! Notices Ctrl-C while a long execution runs, for a client that has asked for that.
//!
//! Python runs its own handlers only on the main thread, between bytecodes, so it cannot react while that thread waits
//! in native code. So a handler here is put in front of Python's. It passes the signal on, and wakes a thread of the
//! Python package, which decides whether to stop the executions.

use std::ffi::{c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, Weak};

use crate::abi::Address;
use crate::in_flight::InFlight;
use crate::lock;

static WATCHED: Mutex<Vec<Weak<InFlight>>> = Mutex::new(Vec::new());

/// The handler that was in place when the plugin first listened.
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// A semaphore that counts the signals. Posting to one is among the few things that a signal handler may do.
static SIGNALS: LazyLock<Address> = LazyLock::new(|| {
    let semaphore = Box::leak(Box::new(MaybeUninit::<libc::sem_t>::uninit())).as_mut_ptr();
    // SAFETY: the memory is never freed or moved. With these arguments the call cannot fail.
    unsafe { libc::sem_init(semaphore, 0, 0) };
    Address(semaphore.cast())
});

pub(crate) fn watch(in_flight: &Arc<InFlight>) {
    LazyLock::force(&SIGNALS);
    let mut watched = lock(&WATCHED);
    watched.retain(|earlier| earlier.strong_count() > 0);
    watched.push(Arc::downgrade(in_flight));
}

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let Some(previous) = PREVIOUS.get() else { return };
    // SAFETY: `listen` has checked that the previous handler is a function, and its flags give its type. `watch` has made
    // the semaphore, so reading its address takes no lock.
    unsafe {
        if previous.sa_flags & libc::SA_SIGINFO == 0 {
            mem::transmute::<usize, extern "C" fn(c_int)>(previous.sa_sigaction)(signal);
        } else {
            mem::transmute::<usize, extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void)>(previous.sa_sigaction)(
                signal, info, context,
            );
        }
        libc::sem_post(SIGNALS.0.cast());
    }
}

/// Installs the handler unless it is in place. This is called for each long execution, because `signal.signal` puts
/// Python's handler back, as Jupyter does for each cell. Any other handler is left alone, since it may call this one.
pub(crate) fn listen() {
    let mut current = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: this only reads the action, and zeros are a valid one.
    let current = unsafe {
        libc::sigaction(libc::SIGINT, ptr::null(), current.as_mut_ptr());
        current.assume_init()
    };
    if [libc::SIG_DFL, libc::SIG_IGN].contains(&current.sa_sigaction)
        || PREVIOUS.get_or_init(|| current).sa_sigaction != current.sa_sigaction
    {
        return;
    }
    let mut action = current;
    (action.sa_sigaction, action.sa_flags) = (on_signal as *const () as usize, current.sa_flags | libc::SA_SIGINFO);
    // SAFETY: the handler does only what is allowed in one.
    unsafe { libc::sigaction(libc::SIGINT, &action, ptr::null_mut()) };
}

/// Blocks until the next signal.
pub(crate) fn wait() {
    // SAFETY: the semaphore is initialized. The wait fails only if a signal interrupts it.
    while unsafe { libc::sem_wait(SIGNALS.0.cast()) } != 0 {}
}

pub(crate) fn stop_long_executions() {
    let watched: Vec<_> = lock(&WATCHED).iter().filter_map(Weak::upgrade).collect();
    watched.iter().for_each(|in_flight| in_flight.stop_long_executions());
}
