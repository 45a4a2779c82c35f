//! Running handlers and completion functions, in the order in which they become due.
//!
//! A completion function waits until the peer's handler has run. The engine can only tell that a
//! message has arrived, so the peer answers with a receipt, which is an active message itself.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::ffi::{c_int, c_void};

use tagwire::raw::{Engine, Flags, Post, Queue};
use tagwire::{ActiveMessage, ErrorKind, Peer};

use crate::endpoint::Open;
use crate::error::Outcome;
use crate::{Endpoint, Epaddr};

// What the engine's handler number holds above the program's.
/// The handler may not reply.
pub(super) const FINAL: u32 = 1 << 16;
/// The sender wants a receipt once the handler has run.
pub(super) const WANTS_RECEIPT: u32 = 1 << 17;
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
    pub(super) source: &'static Epaddr,
    pub(super) may_reply: Cell<bool>,
}

/// Contexts are kept as numbers, since they are only handed back.
#[derive(Clone, Copy)]
pub(super) enum Registered {
    Plain(Handler),
    WithContext(Handler2, usize),
}

#[derive(Clone, Copy)]
pub(super) struct Callback(pub CompletionFn, pub usize);

/// How many handlers and callbacks one call runs, and how many are kept ready for it. Peers that
/// keep sending must neither hold the program up for ever nor fill its memory.
const BATCH: usize = 1024;

enum Due {
    Handler(ActiveMessage),
    Callback(Callback),
}

#[derive(Default)]
pub(crate) struct Active {
    /// Until then, messages wait for their handlers, and progress does not look for them.
    pub is_used: bool,
    pub(super) is_running: bool,
    /// The running handler waits for the send budget. Its peer may be waiting in a handler too,
    /// until we take its messages, so there is then no limit on `due`.
    pub(super) is_held_back: bool,
    pub(super) handlers: Vec<Registered>,
    due: VecDeque<Due>,
    pub(super) awaiting_receipts: HashMap<Peer, Awaiting>,
    /// Receipts for which the send budget had no room.
    owed_receipts: VecDeque<Peer>,
}

/// The callbacks that wait for one peer, oldest first.
#[derive(Default)]
pub(super) struct Awaiting {
    pub(super) callbacks: VecDeque<Callback>,
    pub(super) was_connected: bool,
}

impl Active {
    /// Whether [`Endpoint::run_handlers`] has something to run.
    #[inline(always)]
    pub fn has_due(&self) -> bool {
        !self.due.is_empty() && !self.is_running
    }
}

impl Open {
    /// Lists the handlers and callbacks that have become due, and returns whether there were any.
    #[inline(never)]
    pub(crate) fn collect_active(&mut self) -> bool {
        self.send_receipts();
        let Self { engine, active, .. } = self;
        let before = active.due.len();
        while (active.due.len() < BATCH || active.is_held_back) && active.due.try_reserve(1).is_ok()
        {
            let Some(message) = engine.next_active() else {
                active.give_up_on_lost_peers(engine);
                break;
            };
            if message.handler() & RECEIPT == 0 {
                active.due.push_back(Due::Handler(message));
                continue;
            }
            let awaiting = active.awaiting_receipts.get_mut(&message.source());
            let callback = awaiting.and_then(|awaiting| awaiting.callbacks.pop_front());
            active.due.extend(callback.map(Due::Callback));
            engine.recycle(message);
        }
        active.due.len() > before
    }

    fn finish_handling(&mut self, message: ActiveMessage) {
        if message.handler() & WANTS_RECEIPT != 0 {
            self.active.owed_receipts.push_back(message.source());
            self.send_receipts();
        }
        self.engine.recycle(message);
    }

    fn send_receipts(&mut self) {
        while let Some(&peer) = self.active.owed_receipts.front() {
            match self.engine.send_active(peer, RECEIPT, &[], &[], UNHEARD) {
                Err(error) if error.kind() == ErrorKind::Busy => return,
                // A peer that is gone needs none.
                _ => self.active.owed_receipts.pop_front(),
            };
        }
    }

    /// The next thing to run, with what running it needs.
    fn next_call(&mut self) -> Outcome<Option<Call>> {
        Ok(match self.active.due.pop_front() {
            None => None,
            Some(Due::Callback(callback)) => Some(Call::Callback(callback)),
            Some(Due::Handler(message)) => {
                let handler = self.active.handlers.get(message.handler() as u16 as usize);
                let source = self.peers.address(&self.engine, message.source())?;
                Some(Call::Handler(message, handler.copied(), source))
            }
        })
    }
}

impl Active {
    /// No receipt comes over a link that has ended, and the program may be waiting for one.
    fn give_up_on_lost_peers(&mut self, engine: &Engine) {
        self.awaiting_receipts.retain(|peer, awaiting| {
            let is_lost = match engine.is_connected(*peer) {
                Ok(is_connected) => {
                    awaiting.was_connected |= is_connected;
                    awaiting.was_connected && !is_connected
                }
                Err(_) => true,
            };
            if is_lost && self.due.try_reserve(awaiting.callbacks.len()).is_ok() {
                self.due
                    .extend(awaiting.callbacks.drain(..).map(Due::Callback));
            }
            !awaiting.callbacks.is_empty()
        });
    }
}

enum Call {
    Handler(ActiveMessage, Option<Registered>, &'static Epaddr),
    Callback(Callback),
}

pub(super) const UNHEARD: Post = Post {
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
                let due = if ran < BATCH { open.next_call()? } else { None };
                open.active.is_running = due.is_some();
                Ok(due)
            })?;
            match due {
                None => return Ok(ran > 0),
                // SAFETY: the promise made when the message was sent.
                Some(Call::Callback(Callback(function, context))) => unsafe {
                    function(context as *mut c_void);
                },
                Some(Call::Handler(message, handler, source)) => {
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
