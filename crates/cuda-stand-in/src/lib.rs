//! A stand-in for `libcuda.so.1`, cuBLAS, NCCL and CUPTI, with which tests execute Helio's CUDA layer without a GPU.
//!
//! One library has the functions of all four, and is linked to under each name. Kernels run on the simulator. Work is
//! put off until something waits for it, so that a missing wait gives wrong results. A call that breaks a documented rule
//! fails, and prints the rule after `stand-in:`. The declarations are written apart from the runtime's, on purpose.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `STAND_IN_VERSION` | The driver's version of CUDA. The default is 12080 |
//! | `STAND_IN_DENIES_COUNTERS` | CUPTI reports that a permission is missing |
//! | `STAND_IN_ABORTS` | A broken rule ends the process, even where the caller ignores errors |

mod cublas;
mod cupti;
mod driver;
mod nccl;
mod state;
mod streams;

/// Exports functions whose bodies get the locked state and return a `Result` with the status as the error.
///
/// Every pointer is as the real function's documentation asks, which all `unsafe` blocks of the bodies rely on.
macro_rules! export {
    ($(fn $name:ident($state:pat $(, $parameter:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> i32 {
            #[allow(clippy::too_many_arguments, reason = "the library's function has these")]
            fn body($state: &mut $crate::state::State, $($parameter: $type),*) -> $crate::state::Result $body
            $crate::state::report(stringify!($name), body(&mut $crate::state::lock(), $($parameter),*))
        }
    )*};
}
use export;
