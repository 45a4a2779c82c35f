//! Handlers of active messages.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::fmt;

use super::lent::without_unwinding;
use super::{Endpoint, is_busy};
use crate::device::Device;
use crate::engine::{ActiveMessage, Engine, OpId, Post, Queue};
use crate::memory::{try_box, try_push};
use crate::{Instant, Peer, Result};

type Handler = Box<dyn FnMut(&ActiveMessage, &mut Reply<'_>) + Send>;

#[derive(Default)]
pub(super) struct Handlers {
    by_number: Vec<(u32, Handler)>,
    /// Messages that were taken while a reply was held back.
    backlog: VecDeque<ActiveMessage>,
}

impl Handlers {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.by_number.is_empty()
    }
}

/// Lets a handler answer the sender of its message.
pub struct Reply<'a>(&'a mut Sender<'a>);

type Sender<'a> = dyn FnMut(u32, &[u64], &[u8]) -> Result<()> + 'a;

impl Reply<'_> {
    /// As [`Endpoint::send_active`], to the sender.
    pub fn send(&mut self, handler: u32, args: &[u64], payload: &[u8]) -> Result<()> {
        (self.0)(handler, args, payload)
    }
}

fn send<F: Device>(
    engine: &mut Engine<F>,
    peer: Peer,
    handler: u32,
    args: &[u64],
    payload: &[u8],
) -> Result<Option<OpId>> {
    let post = Post {
        queue: Queue::NONE,
        ..Post::default()
    };
    without_unwinding(|| engine.send_active(peer, handler, args, payload, post))
}

/// Repeats `post` while the send budget is spent. No other handler can run meanwhile, but messages
/// are still taken in: the peer may be held back in a handler too, until we take its replies.
fn reply<F: Device>(
    engine: &mut Engine<F>,
    backlog: &mut VecDeque<ActiveMessage>,
    post: impl Fn(&mut Engine<F>) -> Result<Option<OpId>>,
) -> Result<()> {
    let mut outcome = Ok(());
    engine.wait_until(Instant::NEVER, |engine| {
        outcome = post(engine).map(drop);
        while is_busy(&outcome)
            && backlog.try_reserve(1).is_ok()
            && let Some(message) = engine.next_active()
        {
            backlog.push_back(message);
        }
        !is_busy(&outcome)
    });
    outcome
}

impl<F: Device> Endpoint<F> {
    /// Has `handler` run, during progress, for each active message with this number, in place of
    /// any earlier one. Until the first handler is set, active messages wait; after that, one for
    /// an unknown number is logged and dropped.
    pub fn set_handler(
        &mut self,
        number: u32,
        handler: impl FnMut(&ActiveMessage, &mut Reply<'_>) + Send + 'static,
    ) -> Result<()> {
        let handler: Handler = try_box(handler)?;
        let handlers = &mut self.handlers.by_number;
        handlers.retain(|(known, _)| *known != number);
        try_push(handlers, (number, handler))
    }

    /// Has the peer run a handler. The message is copied if it cannot leave at once, and then
    /// leaves during later progress. This waits while such copies fill `TAGWIRE_SEND_BUDGET`.
    pub fn send_active(
        &mut self,
        peer: Peer,
        handler: u32,
        args: &[u64],
        payload: &[u8],
    ) -> Result<()> {
        self.post_within_budget(|engine| send(engine, peer, handler, args, payload))
    }

    #[inline(never)]
    pub(super) fn run_handlers(&mut self) -> bool {
        let mut ran = false;
        let (engine, Handlers { by_number, backlog }) = (&mut self.engine, &mut self.handlers);
        while let Some(message) = backlog.pop_front().or_else(|| engine.next_active()) {
            ran = true;
            let source = message.source();
            let mut answer = |number, args: &[u64], payload: &[u8]| {
                reply(engine, backlog, |engine| {
                    send(engine, source, number, args, payload)
                })
            };
            match by_number
                .iter_mut()
                .find(|(number, _)| *number == message.handler())
            {
                Some((_, handler)) => handler(&message, &mut Reply(&mut answer)),
                None => crate::warn!(
                    "dropped an active message for handler {}, which is not set",
                    message.handler()
                ),
            }
            engine.recycle(message);
        }
        ran
    }
}

impl fmt::Debug for Reply<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").finish_non_exhaustive()
    }
}
