//! The pointers by which the application holds our objects.
//!
//! Each object is an `Arc`. The application owns one count and every object that depends on it
//! another, so closing too early is refused, not undefined.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use tagwire::raw::memory::try_arc;

use super::arguments::{Buffer, Context};
use super::constants::{FI_EBUSY, FI_EINVAL, FI_ENOSYS};
use super::declare::structures;
use super::error::{Errno, Result, required};

structures! {
    Fid = fid {
        fclass: usize,
        context: Context,
        ops: &'static FidOps,
    }

    FidOps <= fi_ops {
        size: usize,
        close: extern "C" fn(Object) -> c_int,
        bind: extern "C" fn(Object, Object, u64) -> c_int,
        control: extern "C" fn(Object, c_int, Buffer) -> c_int,
        ops_open: Missing,
    }
}

/// An entry for a call that we do not offer. C's caller cleans up, so any arguments will do.
pub type Missing = extern "C" fn() -> isize;

/// Fills a [`Missing`] entry. It has one address, which marks an object as ours.
#[inline(never)]
pub extern "C" fn missing() -> isize {
    -FI_ENOSYS as isize
}

/// A type of object. Implement it with [`class!`].
///
/// # Safety
/// The type starts with a [`Fid`], and no other type has any of its `CLASSES`.
pub unsafe trait Class: Send + Sync + Sized + 'static {
    const CLASSES: &[usize];
}

/// Says which of libfabric's classes a type stands for. Its first field is `head`.
macro_rules! class {
    ($type:ty: $($class:ident),+) => {
        const _: () = assert!(std::mem::offset_of!($type, head.fid) == 0);

        #[allow(unsafe_code)]
        // SAFETY: the layout was just checked, and a class that is named twice does not compile.
        unsafe impl Class for $type {
            const CLASSES: &[usize] = &[$($class),+];
        }

        $(impl Taken for [(); $class] {})+
    };
}
pub(crate) use class;

/// Implemented once for each class, so that two types cannot claim the same.
#[allow(
    dead_code,
    reason = "only conflicts between its implementations matter"
)]
pub trait Taken {}

/// An open object of a known type.
#[repr(transparent)]
pub struct Handle<T>(NonNull<T>);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> Deref for Handle<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the application passes only open objects.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Handle<T> {
    /// Keeps the object from being closed.
    pub fn share(self) -> Arc<T> {
        // SAFETY: the pointer is into an `Arc`, of which the application still holds a count.
        unsafe {
            Arc::increment_strong_count(self.0.as_ptr());
            Arc::from_raw(self.0.as_ptr())
        }
    }
}

/// An open object of any type, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Object(*const Fid);

impl Object {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn downcast<T: Class>(self) -> Option<Handle<T>> {
        // SAFETY: the application passes only open objects.
        let fid = unsafe { self.0.as_ref() }?;
        // Another provider's object has one of the same classes, but not our `ops_open`.
        let ours = ptr::fn_addr_eq(fid.ops.ops_open, missing as Missing);
        let start = NonNull::new(self.0.cast_mut().cast())?;
        (ours && T::CLASSES.contains(&fid.fclass)).then_some(Handle(start))
    }

    /// [`downcast`](Self::downcast), where nothing else will do.
    pub fn expect<T: Class>(self) -> Result<Handle<T>> {
        self.downcast().ok_or_else(|| {
            log::info!("the object is not a {}", std::any::type_name::<T>());
            Errno(FI_EINVAL)
        })
    }

    /// `fi_close`: drops the object, unless others still use it or `last_step` fails.
    pub fn close<T: Class>(self, last_step: impl FnOnce(&T) -> Result) -> Result {
        let this = self.expect::<T>()?;
        let object = this.share();
        if Arc::strong_count(&object) > 2 {
            log::info!("other objects still use the one being closed");
            return Err(Errno(FI_EBUSY));
        }
        last_step(&object)?;
        // SAFETY: the application gives up its count.
        unsafe { Arc::decrement_strong_count(this.0.as_ptr()) };
        Ok(())
    }
}

/// Where an opening call stores the new object.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out(Option<NonNull<Object>>);

impl Out {
    /// Hands an object to the application.
    pub fn give<T: Class>(self, object: T) -> Result {
        self.give_after(object, |_| Ok(()))
    }

    /// Like [`give`](Self::give), with a last step that needs the object at its final address.
    pub fn give_after<T: Class>(
        self,
        object: T,
        last_step: impl FnOnce(Handle<T>) -> Result,
    ) -> Result {
        let (place, object) = (required(self.0)?, try_arc(object)?);
        let pointer = Object(Arc::as_ptr(&object).cast());
        last_step(pointer.expect()?)?;
        std::mem::forget(object);
        // SAFETY: the application passed a place for it.
        unsafe { place.write(pointer) };
        Ok(())
    }
}
