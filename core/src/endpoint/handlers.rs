//! Handlers of active messages.

use alloc::boxed::Box;

use super::Endpoint;
use crate::device::Device;
use crate::engine::{ActiveMessage, Engine, Post, Queue};
use crate::memory::{try_box, try_push};
use crate::{Peer, Result};

pub(super) type Handler = Box<dyn FnMut(&ActiveMessage, &mut Reply<'_>) + Send>;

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
) -> Result<()> {
    engine
        .send_active(
            peer,
            handler,
            args,
            payload,
            Post {
                queue: Queue::NONE,
                ..Post::default()
            },
        )
        .map(drop)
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
        self.handlers.retain(|(known, _)| *known != number);
        try_push(&mut self.handlers, (number, handler))
    }

    /// Has the peer run a handler. The message is copied if it cannot leave at once, and then
    /// leaves during later progress.
    pub fn send_active(
        &mut self,
        peer: Peer,
        handler: u32,
        args: &[u64],
        payload: &[u8],
    ) -> Result<()> {
        send(&mut self.engine, peer, handler, args, payload)
    }

    #[inline(never)]
    pub(super) fn run_handlers(&mut self) -> bool {
        let mut ran = false;
        while let Some(message) = self.engine.next_active() {
            ran = true;
            let (engine, source) = (&mut self.engine, message.source());
            match self
                .handlers
                .iter_mut()
                .find(|(number, _)| *number == message.handler())
            {
                Some((_, handler)) => handler(
                    &message,
                    &mut Reply(&mut |number, args, payload| {
                        send(engine, source, number, args, payload)
                    }),
                ),
                None => log::warn!(
                    "dropped an active message for handler {}, which is not set",
                    message.handler()
                ),
            }
            self.engine.recycle(message);
        }
        ran
    }
}
