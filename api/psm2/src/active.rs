//! Active messages. Handlers run one at a time, with no lock held, so they may call anything.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};

use tagwire::raw::{Flags, OpId, Post, Queue};
use tagwire::{ActiveMessage, ErrorKind, Peer};

use crate::abi::*;
use crate::endpoint::Open;
use crate::error::{Failure, Outcome, array, call, given, invalid};
use crate::{Endpoint, Epaddr};

/// Those of the real library, for which programs have chosen their sizes.
pub(crate) const PARAMETERS: ActiveParameters = ActiveParameters {
    max_handlers: 256,
    max_nargs: 10,
    max_request_short: 8128,
    max_reply_short: 8128,
};

// What the engine's handler number holds above the program's.
/// The handler may not reply.
const FINAL: u32 = 1 << 16;
/// The sender wants a receipt once the handler has run.
const WANTS_RECEIPT: u32 = 1 << 17;
/// It runs the oldest completion function that waits for this peer. Handlers run in order.
const RECEIPT: u32 = 1 << 18;

/// `psm2_am_handler_fn_t`.
pub type Handler = unsafe extern "C" fn(&Token, *mut u64, c_int, *mut c_void, u32) -> c_int;
/// `psm2_am_handler_2_fn_t`.
pub type Handler2 =
    unsafe extern "C" fn(&Token, *mut u64, c_int, *mut c_void, u32, *mut c_void) -> c_int;
/// `psm2_am_completion_fn_t`.
pub type CompletionFn = unsafe extern "C" fn(*mut c_void);

/// What `psm2_am_token_t` points to, while a handler runs.
pub struct Token {
    source: &'static Epaddr,
    may_reply: Cell<bool>,
}

/// Contexts are kept as numbers, since they are only handed back.
#[derive(Clone, Copy)]
enum Registered {
    Plain(Handler),
    WithContext(Handler2, usize),
}

#[derive(Clone, Copy)]
struct Callback(CompletionFn, usize);

enum Due {
    Handler(ActiveMessage, Option<Registered>, &'static Epaddr),
    Callback(Callback),
}

#[derive(Default)]
pub(crate) struct Active {
    /// Until then, messages wait for their handlers, and progress does not look for them.
    pub is_used: bool,
    is_running: bool,
    handlers: Vec<Registered>,
    awaiting_receipt: VecDeque<(Peer, Callback)>,
}

impl Open {
    fn next_due(&mut self) -> Outcome<Option<Due>> {
        while let Some(message) = self.engine.next_active() {
            let source = message.source();
            if message.handler() & RECEIPT == 0 {
                let handler = self.active.handlers.get(message.handler() as u16 as usize);
                let (handler, source) =
                    (handler.copied(), self.peers.address(&self.engine, source)?);
                return Ok(Some(Due::Handler(message, handler, source)));
            }
            self.engine.recycle(message);
            let awaiting = &mut self.active.awaiting_receipt;
            let oldest = awaiting.iter().position(|(peer, _)| *peer == source);
            if let Some((_, callback)) = oldest.and_then(|at| awaiting.remove(at)) {
                return Ok(Some(Due::Callback(callback)));
            }
        }
        // No receipt comes from a peer that is lost, and the program may be waiting for it.
        let is_lost = |(peer, _): &mut (Peer, _)| self.engine.is_connected(*peer).is_err();
        let orphan = self.active.awaiting_receipt.pop_front_if(is_lost);
        Ok(orphan.map(|(_, callback)| Due::Callback(callback)))
    }

    fn finish_handling(&mut self, message: ActiveMessage) {
        if message.handler() & WANTS_RECEIPT != 0 {
            // A peer that is gone needs none.
            let _ = (self.engine).send_active(message.source(), RECEIPT, &[], &[], UNHEARD);
        }
        self.engine.recycle(message);
    }
}

const UNHEARD: Post = Post {
    context: 0,
    label: 0,
    queue: Queue::NONE,
    counter: None,
    flags: Flags::QUIET,
};

impl Endpoint {
    /// Runs what is due, unless a handler is running already. Returns whether there was any.
    #[inline(never)]
    pub(crate) fn run_handlers(&self) -> Outcome<bool> {
        /// Peers that keep sending must not keep the program from its own work for ever.
        const BATCH: usize = 1024;
        let (mut ran, mut handled) = (0, None);
        loop {
            let due = self.with(|open| {
                if ran == 0 && open.active.is_running {
                    return Ok(None);
                }
                open.active.is_running = false;
                if let Some(message) = handled.take() {
                    open.finish_handling(message);
                }
                let due = if ran < BATCH { open.next_due()? } else { None };
                open.active.is_running = due.is_some();
                Ok(due)
            })?;
            match due {
                None => return Ok(ran > 0),
                // SAFETY: the promise made when the message was sent.
                Some(Due::Callback(Callback(function, context))) => unsafe {
                    function(context as *mut c_void);
                },
                Some(Due::Handler(message, handler, source)) => {
                    handler.inspect(|handler| handler.run(&message, source));
                    handled = Some(message);
                }
            }
            ran += 1;
        }
    }
}

impl Registered {
    fn run(self, message: &ActiveMessage, source: &'static Epaddr) {
        let token = Token {
            source,
            may_reply: Cell::new(message.handler() & FINAL == 0),
        };
        let mut args = [0; tagwire::raw::MAX_ACTIVE_ARGS];
        let (count, payload) = (message.args().len(), message.payload());
        args[..count].copy_from_slice(message.args());
        let (args, count) = (args.as_mut_ptr(), count as c_int);
        let (start, len) = (payload.as_ptr().cast_mut().cast(), payload.len() as u32);
        // SAFETY: the promise made when the handler was registered.
        unsafe {
            match self {
                Self::Plain(handler) => handler(&token, args, count, start, len),
                Self::WithContext(handler, context) => {
                    handler(&token, args, count, start, len, context as *mut c_void)
                }
            };
        }
    }
}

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

/// A request or a reply, checked.
struct Outgoing<'a> {
    handler: u32,
    args: &'a [u64],
    payload: &'a [u8],
    callback: Option<Callback>,
}

impl Outgoing<'_> {
    /// # Safety
    /// The arrays have the lengths that come with them.
    unsafe fn new(
        handler: u32,
        (args, count): (*const u64, c_int),
        (payload, len): (*const c_void, usize),
        (completion, context): (Option<CompletionFn>, *mut c_void),
    ) -> Outcome<Self> {
        let ActiveParameters {
            max_handlers,
            max_nargs,
            max_request_short: longest,
            ..
        } = PARAMETERS;
        if handler >= max_handlers || count as u32 > max_nargs || len > longest as usize {
            return Err(invalid(format_args!(
                "an active message has a handler below {max_handlers}, and at most {max_nargs} \
                 arguments and {longest} bytes"
            )));
        }
        Ok(Self {
            handler: handler | completion.map_or(0, |_| WANTS_RECEIPT),
            // SAFETY: the caller's promise.
            args: unsafe { array(args, count, "args") }?,
            // SAFETY: the caller's promise.
            payload: unsafe { array(payload.cast(), len, "src") }?,
            callback: completion.map(|function| Callback(function, context as usize)),
        })
    }

    /// Returns once the message has left, since the program may not call again for long. A handler
    /// cannot wait for that: the peer may be waiting in one too.
    fn send(&self, to: &Epaddr) -> Outcome {
        let endpoint = to.endpoint;
        let posted = endpoint.wait(None, |open| self.post(open, to.peer))?;
        posted
            .flatten()
            .map_or(Ok(PSM2_OK), |op| endpoint.wait_for_send(op))
    }

    /// `None` if there is no room now, and else the operation to wait for, if any.
    fn post(&self, open: &mut Open, peer: Peer) -> Outcome<Option<Option<OpId>>> {
        let Open { engine, active, .. } = open;
        let post = if active.is_running {
            UNHEARD
        } else {
            Post::default()
        };
        active.is_used = true;
        (active.awaiting_receipt.try_reserve(1)).map_err(tagwire::Error::from)?;
        let op = match engine.send_active(peer, self.handler, self.args, self.payload, post) {
            Err(error) if error.kind() == ErrorKind::Busy => return Ok(None),
            sent => sent?,
        };
        (active.awaiting_receipt).extend(self.callback.map(|callback| (peer, callback)));
        Ok(Some(op.filter(|_| !active.is_running)))
    }
}

/// Has a peer run a handler. `completion` is called once it has, or once the peer is lost.
///
/// # Safety
/// `args` has `count` items and `payload` has `len` bytes; `completion` may be called later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_am_request_short(
    to: Addr,
    handler: u32,
    args: *const u64,
    count: c_int,
    payload: *const c_void,
    len: usize,
    flags: c_int,
    completion: Option<CompletionFn>,
    context: *mut c_void,
) -> Code {
    call(to.map(|to| to.endpoint), || {
        // SAFETY: the caller's promise.
        let mut request = unsafe {
            Outgoing::new(
                handler,
                (args, count),
                (payload, len),
                (completion, context),
            )
        }?;
        if flags & PSM2_AM_FLAG_NOREPLY != 0 {
            request.handler |= FINAL;
        }
        request.send(given(to, "the address")?)
    })
}

/// Answers the request whose handler is running.
///
/// # Safety
/// As for [`psm2_am_request_short`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_am_reply_short(
    token: Option<&Token>,
    handler: u32,
    args: *const u64,
    count: c_int,
    payload: *const c_void,
    len: usize,
    _flags: c_int,
    completion: Option<CompletionFn>,
    context: *mut c_void,
) -> Code {
    call(token.map(|token| token.source.endpoint), || {
        let token = given(token, "the token")?;
        // SAFETY: the caller's promise.
        let mut reply = unsafe {
            Outgoing::new(
                handler,
                (args, count),
                (payload, len),
                (completion, context),
            )
        }?;
        if !token.may_reply.replace(false) {
            let rule = "only a request without PSM2_AM_FLAG_NOREPLY takes a reply, and only one";
            return Err(Failure::new(PSM2_AM_INVALID_REPLY, rule));
        }
        reply.handler |= FINAL;
        reply.send(token.source)
    })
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
