//! The types of the fields in C structs.
//!
//! Those that Rust reads through ([`Handle`], [`Given`], [`List`] and [`Nested`]) can be made only null, so any other
//! comes from a C caller, who vouches for it until the call returns. Those that Rust makes cannot be read through.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use super::{Arguments, copy_in};
use crate::error::{Error, Result};

/// A pointer that is only passed on, or that needs `unsafe` to be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Address(pub(crate) *mut c_void);

// SAFETY: the address is only a number until somebody dereferences it, which is unsafe.
unsafe impl Send for Address {}
// SAFETY: as for `Send`.
unsafe impl Sync for Address {}

impl Address {
    pub(crate) const NULL: Self = Self(ptr::null_mut());

    pub(crate) const fn of<T: ?Sized>(target: &T) -> Self {
        Self(ptr::from_ref(target).cast_mut().cast())
    }
}

/// An object that the caller lends to a function.
#[repr(transparent)]
pub(crate) struct Handle<T>(*const T);

impl<T> Handle<T> {
    #[inline]
    pub(crate) fn optional(&self) -> Option<&T> {
        // SAFETY: the caller of the C function passes null or a live object.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub(crate) fn get(&self) -> Result<&T> {
        self.optional().ok_or_else(|| {
            let name = std::any::type_name::<T>().trim_end_matches('>').rsplit(':').next().unwrap_or_default();
            Error::invalid(format!("a pointer to a {name} is null"))
        })
    }
}

/// An object that the plugin gives away, and gets back as a [`Given`].
#[repr(transparent)]
pub(crate) struct Owned<T>(*mut T);

impl<T> Owned<T> {
    #[inline]
    pub(crate) fn new(object: T) -> Self {
        Self(Box::into_raw(Box::new(object)))
    }

    pub(crate) fn null() -> Self {
        Self(ptr::null_mut())
    }
}

/// An object that the caller hands back for good.
#[repr(transparent)]
pub(crate) struct Given<T>(*mut T);

impl<T> Given<T> {
    pub(crate) const NULL: Self = Self(ptr::null_mut());

    #[inline]
    pub(crate) fn take(&mut self) -> Option<Box<T>> {
        let object = std::mem::take(&mut self.0);
        // SAFETY: the caller passes null or an object that the plugin boxed, and does not use that again.
        (!object.is_null()).then(|| unsafe { Box::from_raw(object) })
    }
}

/// A field that the function sets. Before that it may hold anything.
#[repr(transparent)]
pub(crate) struct Out<T>(MaybeUninit<T>);

impl<T> Out<T> {
    #[inline]
    pub(crate) fn set(&mut self, value: T) {
        self.0.write(value);
    }

    /// Sets the field as a handler's last step.
    #[inline]
    pub(crate) fn finish(&mut self, value: T) -> Result<()> {
        self.set(value);
        Ok(())
    }
}

/// An array or a string of the caller's: a pointer and then a length.
#[repr(C)]
pub(crate) struct List<T> {
    start: *const T,
    length: usize,
}

impl<T> List<T> {
    #[inline]
    pub(crate) fn get(&self) -> Result<&[T]> {
        match (self.length, self.start.is_null()) {
            (0, _) => Ok(&[]),
            (length, true) => Err(Error::invalid(format!("the pointer to {length} elements is null"))),
            // SAFETY: the caller of the C function passes this many elements.
            (length, false) => Ok(unsafe { slice::from_raw_parts(self.start, length) }),
        }
    }
}

impl List<u8> {
    pub(crate) fn text(&self) -> Result<&str> {
        str::from_utf8(self.get()?).map_err(|cause| Error::invalid(format!("a name is not text: {cause}")))
    }
}

/// A pointer to another struct that starts with its size.
#[repr(transparent)]
pub(crate) struct Nested<A>(*const A);

impl<A: Arguments> Nested<A> {
    /// Copies the struct as [`dispatch`](super::dispatch) does, unless the pointer is null.
    #[inline]
    pub(crate) fn read(&self) -> Result<Option<A>> {
        if self.0.is_null() {
            return Ok(None);
        }
        let mut copy = MaybeUninit::zeroed();
        // SAFETY: the caller of the C function vouches for the struct. Each field is then the caller's or zero.
        unsafe { copy_in(self.0.cast(), &mut copy).map(|_| Some(copy.assume_init())) }
    }
}

/// An array or a string of the plugin's: a pointer and then a length. It must live as long as the object it describes.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct View {
    start: Address,
    length: usize,
}

impl View {
    pub(crate) const EMPTY: Self = Self { start: Address::NULL, length: 0 };

    pub(crate) const fn of<T>(elements: &[T]) -> Self {
        Self { start: Address::of(elements), length: elements.len() }
    }

    pub(crate) const fn text(text: &str) -> Self {
        Self::of(text.as_bytes())
    }
}

/// A [`View`] whose length comes first.
#[repr(C)]
pub(crate) struct CountedView {
    length: usize,
    start: Address,
}

impl CountedView {
    pub(crate) const fn of<T>(elements: &[T]) -> Self {
        Self { length: elements.len(), start: Address::of(elements) }
    }
}

/// Bytes that the caller frees, by passing `owner` to `free`.
#[repr(C)]
pub(crate) struct OwnedBytes {
    bytes: View,
    owner: Owned<Vec<u8>>,
    free: extern "C" fn(Given<Vec<u8>>),
}

impl OwnedBytes {
    pub(crate) fn new(bytes: Vec<u8>) -> Self {
        extern "C" fn free(mut owner: Given<Vec<u8>>) {
            drop(owner.take());
        }
        Self { bytes: View::of(&bytes), owner: Owned::new(bytes), free }
    }
}
