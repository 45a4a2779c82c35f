//! The life of the objects that the application holds.
//!
//! Each is an `Arc`. The application owns one count and every object that depends on it another,
//! so closing too early is refused, not undefined.

use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use tagwire_core::memory::try_arc;

use crate::abi::*;
use crate::error::{Errno, Result, refuse, required, status};

/// What a libfabric object does for the calls that all of them have.
///
/// # Safety
/// The type is `repr(C)` and starts with a [`Fid`] from [`Class::fid`]. No other type has any of
/// its `CLASSES`.
pub unsafe trait Class: Sized + 'static {
    const CLASSES: &[usize];
    const OPS: &FidOps = &FidOps {
        size: size_of::<FidOps>(),
        close: close::<Self>,
        bind: bind::<Self>,
        control: control::<Self>,
        ops_open: missing,
    };

    fn fid(context: Context) -> Fid {
        Fid {
            fclass: Self::CLASSES[0],
            context,
            ops: Self::OPS,
        }
    }

    /// `fi_close`, just before the object is dropped.
    fn close(&self) {}

    /// The `fi_*_bind` calls.
    fn bind(_this: Handle<Self>, _other: Object, _flags: u64) -> Result {
        Err(Errno(FI_ENOSYS))
    }

    /// `fi_control`.
    fn control(_this: Handle<Self>, _command: c_int, _argument: Buffer) -> Result {
        Err(Errno(FI_ENOSYS))
    }
}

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
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Object(*const Fid);

impl Object {
    pub fn downcast<T: Class>(self) -> Option<Handle<T>> {
        // SAFETY: the application passes only open objects.
        let fid = unsafe { self.0.as_ref() }?;
        // Another provider's object has one of the same classes, but not our `ops_open`.
        let ours = ptr::fn_addr_eq(fid.ops.ops_open, T::OPS.ops_open);
        let start = NonNull::new(self.0.cast_mut().cast())?;
        (ours && T::CLASSES.contains(&fid.fclass)).then_some(Handle(start))
    }

    /// [`downcast`](Self::downcast), where nothing else will do.
    pub fn expect<T: Class>(self) -> Result<Handle<T>> {
        let wanted = std::any::type_name::<T>();
        self.downcast()
            .ok_or_else(|| refuse!(FI_EINVAL, "the object is not a {wanted}"))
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

extern "C" fn close<T: Class>(this: Object) -> c_int {
    status(|| {
        let this = this.expect::<T>()?;
        let object = this.share();
        if Arc::strong_count(&object) > 2 {
            return Err(refuse!(
                FI_EBUSY,
                "other objects still use the one being closed"
            ));
        }
        object.close();
        // SAFETY: the application gives up its count.
        unsafe { Arc::decrement_strong_count(this.0.as_ptr()) };
        Ok(())
    })
}

extern "C" fn bind<T: Class>(this: Object, other: Object, flags: u64) -> c_int {
    status(|| T::bind(this.expect()?, other, flags))
}

extern "C" fn control<T: Class>(this: Object, command: c_int, argument: Buffer) -> c_int {
    status(|| T::control(this.expect()?, command, argument))
}
