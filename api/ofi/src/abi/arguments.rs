//! The pointers that C passes us.
//!
//! Rust code cannot make one that points anywhere else, so each stands for the promise in
//! libfabric's manual: it is null, or valid for the length that came with it, for as long as the
//! call or the operation lasts. That lets the entry points be safe code.

#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use tagwire::raw::Span;

use super::constants::{FI_EINVAL, FI_ENOMEM};
use super::error::{Errno, Result};

/// A local memory descriptor, which we never need.
pub type Desc = usize;

/// A peer, as an address vector numbers it.
pub type FiAddr = u64;

/// `FI_VERSION`.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// What the application passes with a call, and gets back with its completion.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Context(usize);

impl Context {
    pub const NONE: Self = Self(0);

    #[inline(always)]
    pub fn bits(self) -> u64 {
        self.0 as u64
    }

    /// The structure that a flag of the call says it points to.
    #[inline(always)]
    pub fn pointee<T>(self) -> Array<T> {
        Array(ptr::with_exposed_provenance_mut(self.0))
    }
}

/// `count` items, where `count` is another argument.
#[repr(transparent)]
pub struct Array<T>(*mut T);

impl<T> Clone for Array<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Array<T> {}

impl<T> Array<T> {
    pub const NULL: Self = Self(ptr::null_mut());

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn address(self) -> usize {
        self.0.expose_provenance()
    }

    /// The items of an input.
    #[inline]
    pub fn items(&self, count: usize) -> Result<&[T]> {
        match count {
            0 => Ok(&[]),
            _ if self.is_null() => Err(Errno(FI_EINVAL)),
            // SAFETY: the promise of this module.
            _ => Ok(unsafe { slice::from_raw_parts(self.0, count) }),
        }
    }

    /// Stores one item of an output, unless the application passed null to do without it.
    #[inline]
    pub fn set(self, index: usize, item: T) {
        if !self.is_null() {
            // SAFETY: the promise of this module.
            unsafe { self.0.add(index).write_unaligned(item) };
        }
    }

    /// Stores the first `len` bytes of an item, for an application that knows no more of it.
    pub fn set_start(self, len: usize, item: &T) {
        if !self.is_null() {
            let (from, len) = (ptr::from_ref(item).cast::<u8>(), len.min(size_of::<T>()));
            // SAFETY: the promise of this module, and `item` is at least that long.
            unsafe { from.copy_to_nonoverlapping(self.0.cast(), len) };
        }
    }

    /// The same memory, as what another argument says that it holds.
    #[inline]
    pub fn cast<U>(self) -> Array<U> {
        Array(self.0.cast())
    }

    /// The first item.
    #[inline]
    pub fn read(self) -> Result<T>
    where
        T: Copy,
    {
        // SAFETY: the promise of this module.
        let read = || unsafe { self.0.read_unaligned() };
        (!self.is_null()).then(read).ok_or(Errno(FI_EINVAL))
    }

    /// What follows the first `count` items.
    pub fn skip(self, count: usize) -> Self {
        if self.is_null() {
            self
        } else {
            Self(self.0.wrapping_add(count))
        }
    }
}

/// The application's bytes.
pub type Buffer = Array<u8>;

impl Buffer {
    /// A copy on C's heap, for libfabric to free.
    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        // SAFETY: `malloc` has no requirements.
        let copy = Self(unsafe { libc::malloc(bytes.len()) }.cast());
        copy.store(bytes.len(), bytes);
        (!copy.is_null()).then_some(copy).ok_or(Errno(FI_ENOMEM))
    }

    #[inline]
    pub fn span(self, len: usize) -> Span {
        Span { start: self.0, len }
    }

    /// Stores as much of `bytes` as fits in `room`, and returns how much that was.
    pub fn store(self, room: usize, bytes: &[u8]) -> usize {
        if self.is_null() {
            return 0;
        }
        // SAFETY: the promise of this module.
        unsafe { self.span(room).store(bytes) }
    }

    /// Stores as much of `text` as fits in `room`, as a C string.
    pub fn store_text(self, room: usize, text: &str) -> *const u8 {
        if let Some(room) = room.checked_sub(1) {
            self.set(self.store(room, text.as_bytes()), 0);
        }
        self.0
    }

    pub fn as_text(self) -> Text {
        Text(self.0.cast())
    }
}

/// A C string.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    /// A copy on C's heap, for libfabric to free.
    pub fn copy_of(text: &CStr) -> Result<Self> {
        Buffer::copy_of(text.to_bytes_with_nul()).map(Buffer::as_text)
    }

    pub(super) fn bytes(self) -> Buffer {
        Array(self.0.cast_mut().cast())
    }

    pub fn c_str(&self) -> Option<&CStr> {
        // SAFETY: the promise of this module.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }

    pub fn get(&self) -> Option<Cow<'_, str>> {
        self.c_str().map(CStr::to_string_lossy)
    }
}

/// One of the structures that an `fi_info` points to. Hints may leave any of them out.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Part<T>(*mut T);

impl<T: Copy> Part<T> {
    /// libfabric copies these structures by its own sizes, which grow with its version. The
    /// longest so far has 232 bytes.
    const ROOM: usize = 1024;

    /// A structure of zeros on C's heap, for libfabric to free.
    ///
    /// # Safety
    /// All zeros are a valid `T`.
    pub(super) unsafe fn zeroed() -> Result<Self> {
        const { assert!(size_of::<T>() <= Self::ROOM) };
        // SAFETY: `calloc` has no requirements.
        let start = unsafe { libc::calloc(1, Self::ROOM) };
        (!start.is_null())
            .then_some(Self(start.cast()))
            .ok_or(Errno(FI_ENOMEM))
    }

    pub(super) fn bytes(self) -> Buffer {
        Array(self.0.cast())
    }

    pub fn get(&self) -> Option<&T> {
        // SAFETY: the promise of this module.
        unsafe { self.0.as_ref() }
    }

    pub fn get_mut(&mut self) -> Result<&mut T> {
        // SAFETY: the promise of this module.
        unsafe { self.0.as_mut() }.ok_or(Errno(FI_EINVAL))
    }
}
