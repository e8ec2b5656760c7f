//! The calling convention of PJRT, which XLA's FFI shares.
//!
//! Every function takes a pointer to a struct of arguments, and returns an error or null. The struct starts with its own
//! size, because later versions add fields at the end. [`dispatch`] copies as much of the struct as both sides know into
//! a zeroed one, lets a handler work on the copy, and copies the same bytes back. So a field that an older caller lacks
//! reads as zero, and nothing past the caller's size is touched.
//!
//! The pointers in these structs have the types of [`fields`], which Rust code cannot make for itself. The promise that
//! they are valid is thus made once, by the caller of `dispatch`, and most handlers need no `unsafe`.

mod fields;
mod named_value;

use std::ffi::c_void;
use std::mem::{self, MaybeUninit};
use std::ptr;

use helio::plugin::catch_panic;

pub(crate) use self::fields::{Address, CountedView, Given, Handle, List, Nested, Out, Owned, OwnedBytes, View};
pub(crate) use self::named_value::NamedValue;
use crate::error::{Code, Error, Result};

/// A function of a table. A few are declared to return nothing, and their callers ignore the null that they get.
pub(crate) type Function = unsafe extern "C" fn(*mut c_void) -> *mut Error;

/// The start of most structs: their size, and a list of extensions that Helio does not read.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Header {
    size_bytes: usize,
    extensions: Address,
}

impl Header {
    pub(crate) const fn new(size_bytes: usize) -> Self {
        Self { size_bytes, extensions: Address::NULL }
    }

    pub(crate) fn size_bytes(self) -> usize {
        self.size_bytes
    }
}

/// A struct that a C caller fills in.
///
/// # Safety
/// It is `repr(C)`, starts with a `usize`, and is valid when any of its fields are zero.
pub(crate) unsafe trait Arguments {
    /// The end of the last field, without the padding after it.
    const SIZE_BYTES: usize;
    /// The size in the oldest version that is accepted.
    const MIN_SIZE_BYTES: usize = Self::SIZE_BYTES;
    /// False for the few structs whose size XLA leaves unset or sets too small. Those are always taken whole.
    const STATES_ITS_SIZE: bool = true;

    #[cfg(test)]
    fn offsets() -> Vec<usize>;
}

/// Declares structs of arguments. The fields after a semicolon came with later versions, and may be absent.
macro_rules! arguments {
    ($($(#[$doc:meta])* $name:ident $(<$($generic:ident),*>)? {
        $($field:ident: $type:ty),* $(; $($later:ident: $later_type:ty),*)? $(,)?
    })*) => {$(
        $(#[$doc])*
        #[repr(C)]
        pub(crate) struct $name $(<$($generic),*>)? {
            _header: $crate::abi::Header,
            $($field: $type,)*
            $($($later: $later_type,)*)?
        }

        // SAFETY: the struct starts with a header, and its fields are numbers and pointers that may be null.
        unsafe impl $(<$($generic),*>)? $crate::abi::Arguments for $name $(<$($generic),*>)? {
            const MIN_SIZE_BYTES: usize = $crate::abi::last(&[
                size_of::<$crate::abi::Header>(),
                $(::std::mem::offset_of!(Self, $field) + size_of::<$type>()),*
            ]);
            const SIZE_BYTES: usize = $crate::abi::last(&[
                Self::MIN_SIZE_BYTES,
                $($(::std::mem::offset_of!(Self, $later) + size_of::<$later_type>()),*)?
            ]);

            #[cfg(test)]
            fn offsets() -> Vec<usize> {
                vec![$(::std::mem::offset_of!(Self, $field),)* $($(::std::mem::offset_of!(Self, $later),)*)?]
            }
        }
    )*};
}
pub(crate) use arguments;

pub(crate) const fn last(ends: &[usize]) -> usize {
    ends[ends.len() - 1]
}

arguments! {
    /// The arguments of a function that needs none.
    Nothing {}
    /// The arguments of a function that acts on one object.
    Action<O> { object: Handle<O> }
    /// The arguments of a function that reports one property of an object.
    Query<O, T> { object: Handle<O>, value: Out<T> }
    /// The arguments of a function that only reports a value.
    Report<T> { value: Out<T> }
    /// The arguments of a function that frees an object.
    Release<O> { object: Given<O> }
}

/// Arguments that are taken whole, whatever size they state.
#[repr(transparent)]
pub(crate) struct Whole<A>(pub(crate) A);

// SAFETY: the layout is that of `A`.
unsafe impl<A: Arguments> Arguments for Whole<A> {
    const SIZE_BYTES: usize = A::SIZE_BYTES;
    const STATES_ITS_SIZE: bool = false;

    #[cfg(test)]
    fn offsets() -> Vec<usize> {
        A::offsets()
    }
}

/// The handler of a function that Helio does not implement.
pub(crate) fn missing(_: &mut Nothing) -> Result<()> {
    Err(Error::new(Code::Unimplemented, ""))
}

pub(crate) fn act<O>(action: impl Fn(&O) -> Result<()>) -> impl Fn(&mut Action<O>) -> Result<()> {
    move |args| action(args.object.get()?)
}

pub(crate) fn get<O, T>(property: impl Fn(&O) -> T) -> impl Fn(&mut Query<O, T>) -> Result<()> {
    try_get(move |object| Ok(property(object)))
}

pub(crate) fn try_get<O, T>(property: impl Fn(&O) -> Result<T>) -> impl Fn(&mut Query<O, T>) -> Result<()> {
    move |args| args.value.finish(property(args.object.get()?)?)
}

pub(crate) fn report<T>(value: impl Fn() -> T) -> impl Fn(&mut Report<T>) -> Result<()> {
    move |args| args.value.finish(value())
}

/// Frees an object. Null is allowed.
pub(crate) fn destroy<O>(args: &mut Release<O>) -> Result<()> {
    drop(args.object.take());
    Ok(())
}

/// Copies the fields that both sides know into `copy`, and returns their size.
///
/// # Safety
/// `from` is null, or points to a struct of some version of `A` that states its true size.
#[inline]
unsafe fn copy_in<A: Arguments>(from: *const u8, copy: &mut MaybeUninit<A>) -> Result<usize> {
    if from.is_null() {
        return Err(Error::invalid("the pointer to a struct of arguments is null"));
    }
    // SAFETY: every version starts with its size.
    let stated_bytes = if A::STATES_ITS_SIZE { unsafe { *from.cast::<usize>() } } else { A::SIZE_BYTES };
    if stated_bytes < A::MIN_SIZE_BYTES {
        return Err(Error::invalid(format!(
            "struct_size is {stated_bytes}, and must be at least {}",
            A::MIN_SIZE_BYTES
        )));
    }
    // Without later fields the size is a constant, and the copy is a few instructions.
    let size_bytes = if A::MIN_SIZE_BYTES == A::SIZE_BYTES { A::SIZE_BYTES } else { stated_bytes.min(A::SIZE_BYTES) };
    // SAFETY: both structs have this size.
    unsafe { ptr::copy_nonoverlapping(from, copy.as_mut_ptr().cast(), size_bytes) };
    Ok(size_bytes)
}

/// Calls `handler` for the C function `name`, and turns its panic into an error.
///
/// # Safety
/// `raw` is null, or points to a struct of some version of `A` whose contents follow the function's specification.
#[inline]
pub(crate) unsafe fn dispatch<A: Arguments>(
    name: &str,
    raw: *mut c_void,
    handler: impl FnOnce(&mut A) -> Result<()>,
) -> *mut Error {
    let call = || {
        let mut copy = MaybeUninit::zeroed();
        // SAFETY: the caller vouches for the struct.
        let size_bytes = unsafe { copy_in(raw.cast(), &mut copy) }.map_err(|error| error.in_function(name))?;
        // SAFETY: each field is the caller's or zero, and both are valid.
        let outcome = handler(unsafe { copy.assume_init_mut() });
        // SAFETY: these bytes were read from there.
        unsafe { ptr::copy_nonoverlapping(copy.as_ptr().cast::<u8>(), raw.cast(), size_bytes) };
        outcome.map_err(|error| error.or_missing_function(name))
    };
    let internal = |message| Err(Error::new(Code::Internal, format!("internal error in {name}: {message}")));
    Error::into_raw(catch_panic(call).unwrap_or_else(internal))
}

/// Defines `FUNCTIONS`, which has a C function for each handler, in order.
macro_rules! functions {
    ($($name:ident: $handler:expr,)*) => {
        const FUNCTIONS: [$crate::abi::Function; [$(stringify!($name)),*].len()] = [$({
            unsafe extern "C" fn entry(raw: *mut ::std::ffi::c_void) -> *mut $crate::error::Error {
                let handler = $handler;
                // SAFETY: a table is given only to C callers, who must follow each function's specification.
                unsafe { $crate::abi::dispatch(stringify!($name), raw, handler) }
            }
            entry
        }),*];

        #[cfg(test)]
        #[allow(dead_code, reason = "Helio's own extension has no header to be compared with")]
        pub(crate) fn layouts() -> Vec<$crate::tests::Layout> {
            vec![$($crate::tests::Layout::of_handler(stringify!($name), $handler)),*]
        }
    };
}
pub(crate) use functions;

/// An entry in the plugin's list of extensions, followed by the extension's own fields.
#[repr(C)]
pub(crate) struct Extension<T> {
    size_bytes: usize,
    kind: i32,
    next: Address,
    fields: T,
}

impl<T> Extension<T> {
    pub(crate) const fn new(kind: i32, next: Address, fields: T) -> Self {
        Self { size_bytes: mem::offset_of!(Self, fields) + size_of::<T>(), kind, next, fields }
    }
}

/// The version of an interface.
#[repr(C)]
pub(crate) struct Version {
    header: Header,
    major: i32,
    minor: i32,
}

impl Version {
    pub(crate) const fn new(major: i32, minor: i32) -> Self {
        Self { header: Header::new(size_of::<Self>()), major, minor }
    }
}

#[cfg(test)]
pub(crate) fn layouts() -> Vec<crate::tests::Layout> {
    vec![named_value::layout(), crate::tests::layout!(PJRT_Extension_Base = Extension<()>: kind, next)]
}
