//! Active messages. Handlers run one at a time, with no lock held, so they may call anything.

mod dispatch;
mod send;

use std::ffi::{c_int, c_void};

pub(crate) use dispatch::Active;
use dispatch::Registered;
pub use dispatch::{CompletionFn, Handler, Handler2, Token};
pub use send::*;

use crate::abi::*;
use crate::endpoint::Open;
use crate::error::{Failure, Outcome, array, call, given};

/// Those of the real library, for which programs have chosen their sizes.
pub(crate) const PARAMETERS: ActiveParameters = ActiveParameters {
    max_handlers: 256,
    max_nargs: 10,
    max_request_short: 8128,
    max_reply_short: 8128,
};

/// # Safety
/// `numbers` has room for an item for each handler.
unsafe fn register(ep: Ep, handlers: Option<Vec<Registered>>, numbers: *mut c_int) -> Outcome {
    let handlers = given(handlers, "a handler")?;
    given(
        (handlers.is_empty() || !numbers.is_null()).then_some(()),
        "handlers_idx",
    )?;
    given(ep, "the endpoint")?.with(|Open { active, .. }| {
        let most = PARAMETERS.max_handlers as usize;
        if active.handlers.len() + handlers.len() > most {
            let message = format!("an endpoint has at most {most} handlers");
            return Err(Failure::new(PSM2_EP_NO_RESOURCES, message));
        }
        active.is_used = true;
        for (at, handler) in handlers.into_iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { numbers.add(at).write(active.handlers.len() as c_int) };
            active.handlers.push(handler);
        }
        Ok(PSM2_OK)
    })
}

/// Adds handlers, and gives their numbers.
///
/// # Safety
/// The arrays have `count` items, and the handlers may be called until they are unregistered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_am_register_handlers(
    ep: Ep,
    handlers: *const Option<Handler>,
    count: c_int,
    numbers: *mut c_int,
) -> Code {
    // SAFETY: the caller's promise.
    call(ep, || unsafe {
        let handlers = array(handlers, count, "handlers")?.iter();
        let handlers = handlers.map(|handler| handler.map(Registered::Plain));
        register(ep, handlers.collect(), numbers)
    })
}

/// Adds handlers that each take a context, and gives their numbers.
///
/// # Safety
/// As for [`psm2_am_register_handlers`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_am_register_handlers_2(
    ep: Ep,
    handlers: *const Option<Handler2>,
    count: c_int,
    contexts: *const *mut c_void,
    numbers: *mut c_int,
) -> Code {
    // SAFETY: the caller's promise.
    call(ep, || unsafe {
        let contexts = array(contexts, count, "hctx")?;
        let pairs = array(handlers, count, "handlers")?.iter().zip(contexts);
        let handlers = pairs.map(|(handler, context)| {
            handler.map(|handler| Registered::WithContext(handler, *context as usize))
        });
        register(ep, handlers.collect(), numbers)
    })
}

/// Removes every handler. Messages for them are dropped from now on.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_am_unregister_handlers(ep: Ep) {
    call(ep, || {
        given(ep, "the endpoint")?.with(|open| {
            open.active.handlers.clear();
            Ok(PSM2_OK)
        })
    });
}

/// Who sent the message whose handler is running.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_am_get_source(token: Option<&Token>, source: Out<Addr>) -> Code {
    call(None, || {
        given(source, "epaddr_out")?.write(Some(given(token, "the token")?.source));
        Ok(PSM2_OK)
    })
}

/// Gives as much of the limits as fits, and zeros after them.
///
/// # Safety
/// `out` has `room` writable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_am_get_parameters(
    ep: Ep,
    out: *mut ActiveParameters,
    room: usize,
    written: Out<usize>,
) -> Code {
    call(ep, || {
        let out = given(std::ptr::NonNull::new(out), "parameters")?.cast::<u8>();
        let len = room.min(size_of::<ActiveParameters>());
        // SAFETY: the caller's promise.
        unsafe {
            out.write_bytes(0, room);
            out.copy_from(std::ptr::NonNull::from(&PARAMETERS).cast(), len);
        }
        written.map(|written| written.write(len));
        Ok(PSM2_OK)
    })
}
