//! The calls that every libfabric object has.

use crate::abi::*;

/// What an object does for those calls.
pub trait Control: Class {
    /// `fi_close`, just before the object is dropped. An error leaves it open.
    fn close(&self) -> Result {
        Ok(())
    }

    /// The `fi_*_bind` calls.
    fn bind(_this: Handle<Self>, _other: Object, _flags: u64) -> Result {
        Err(Errno(FI_ENOSYS))
    }

    /// `fi_control`.
    fn control(_this: Handle<Self>, _command: c_int, _argument: Buffer) -> Result {
        Err(Errno(FI_ENOSYS))
    }
}

/// The start of a new object, in the first of its type's classes.
pub fn fid<T: Control>(context: Context) -> Fid {
    Fid {
        fclass: T::CLASSES[0],
        context,
        ops: &const {
            FidOps {
                size: size_of::<FidOps>(),
                close: close::<T>,
                bind: bind::<T>,
                control: control::<T>,
                ops_open: missing,
            }
        },
    }
}

extern "C" fn close<T: Control>(this: Object) -> c_int {
    status(|| this.close(T::close))
}

extern "C" fn bind<T: Control>(this: Object, other: Object, flags: u64) -> c_int {
    status(|| T::bind(this.expect()?, other, flags))
}

extern "C" fn control<T: Control>(this: Object, command: c_int, argument: Buffer) -> c_int {
    status(|| T::control(this.expect()?, command, argument))
}
