//! What the entry points of all transfers have in common.

use crate::abi::*;
use crate::endpoint::state::Endpoint;

/// Declares entry points that take an endpoint and return zero or a negated error.
///
/// A body gives a `Result`. In `{ short } else { general }`, each body but the last gives an
/// `Option` of one, and `None` passes the call on. Each is a function of its own that ends in a jump
/// to the next, so the short ones save no registers for the sake of the general one.
macro_rules! entry_points {
    ($(fn $name:ident $parameters:tt $first:block $(else $later:block)*)*) => {
        $(entry_points!(@one $name $parameters $first $($later)*);)*
    };
    (@one $name:ident($this:ident $(, $argument:ident: $type:ty)* $(,)?) $body:block) => {
        #[inline(never)]
        extern "C" fn $name($this: Handle<Endpoint>, $($argument: $type),*) -> isize {
            super::entry_points::finish($this, posted(move || $body))
        }
    };
    (
        @one $name:ident($this:ident $(, $argument:ident: $type:ty)* $(,)?)
        $first:block $($later:block)+
    ) => {
        #[inline(never)]
        extern "C" fn $name($this: Handle<Endpoint>, $($argument: $type),*) -> isize {
            entry_points!(@one next($this $(, $argument: $type)*) $($later)+);
            match super::entry_points::attempt(#[inline(always)] move || $first) {
                Some(result) => super::entry_points::finish($this, result),
                None => next($this, $($argument),*),
            }
        }
    };
}
pub(super) use entry_points;

/// Like [`posted`], for a body that may decline.
#[inline(always)]
pub fn attempt(body: impl FnOnce() -> Option<Result>) -> Option<isize> {
    let mut taken = true;
    let result = posted(
        #[inline(always)]
        || {
            body().unwrap_or_else(|| {
                taken = false;
                Ok(())
            })
        },
    );
    taken.then_some(result)
}

#[inline(always)]
pub fn finish(endpoint: Handle<Endpoint>, result: isize) -> isize {
    if result == 0 {
        0
    } else {
        after_failure(endpoint, result)
    }
}

/// A failed call sends what `FI_MORE` has held back. After `FI_EAGAIN` it makes progress too, since
/// some programs try again without reading a queue.
#[cold]
extern "C" fn after_failure(endpoint: Handle<Endpoint>, result: isize) -> isize {
    status(|| {
        let mut port = endpoint
            .enabled
            .get()
            .ok_or(Errno(FI_EOPBADSTATE))?
            .port()
            .lock();
        port.engine.end_batch();
        if result == -FI_EAGAIN as isize {
            port.progress();
        }
        Ok(())
    });
    result
}
