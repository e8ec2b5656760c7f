//! The functions that generated code may call. Stored executables rely on this list, so it may only grow.
//!
//! The math is Rust code, mostly from the `libm` crate, so its results are the same on every machine.

use std::ffi::{c_int, c_void};

use crate::gemm::{multiply_v1, pack_v1};
use crate::primitives::{MultiplyV1, PackV1};

unsafe extern "C" {
    fn memcpy(to: *mut c_void, from: *const c_void, size: usize) -> *mut c_void;
    fn memmove(to: *mut c_void, from: *const c_void, size: usize) -> *mut c_void;
    fn memset(to: *mut c_void, byte: c_int, size: usize) -> *mut c_void;
}

macro_rules! math {
    ($function:path, $float:ty, $($argument:ident),*) => {{
        extern "C" fn wrapper($($argument: $float),*) -> $float {
            $function($($argument),*)
        }
        wrapper as *const ()
    }};
}

pub(super) fn address(name: &[u8]) -> Option<usize> {
    let function = match name {
        b"memcpy" => memcpy as *const (),
        b"memmove" => memmove as *const (),
        b"memset" => memset as *const (),
        b"fmodf" => math!(libm::fmodf, f32, x, y),
        b"fmod" => math!(libm::fmod, f64, x, y),
        b"fmaf" => math!(crate::fma::fmaf, f32, x, y, z),
        b"fma" => math!(libm::fma, f64, x, y, z),
        b"floorf" => math!(libm::floorf, f32, x),
        b"floor" => math!(libm::floor, f64, x),
        b"ceilf" => math!(libm::ceilf, f32, x),
        b"ceil" => math!(libm::ceil, f64, x),
        b"truncf" => math!(libm::truncf, f32, x),
        b"trunc" => math!(libm::trunc, f64, x),
        b"roundevenf" => math!(libm::roundevenf, f32, x),
        b"roundeven" => math!(libm::roundeven, f64, x),
        b"rintf" => math!(libm::rintf, f32, x),
        b"rint" => math!(libm::rint, f64, x),
        b"sinf" => math!(libm::sinf, f32, x),
        b"sin" => math!(libm::sin, f64, x),
        b"cosf" => math!(libm::cosf, f32, x),
        b"cos" => math!(libm::cos, f64, x),
        b"tanf" => math!(libm::tanf, f32, x),
        b"tan" => math!(libm::tan, f64, x),
        _ if name == PackV1::<usize>::SYMBOL.as_bytes() => pack_v1 as *const (),
        _ if name == MultiplyV1::<usize>::SYMBOL.as_bytes() => multiply_v1 as *const (),
        _ => return None,
    };
    Some(function.expose_provenance())
}
