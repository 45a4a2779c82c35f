//! Sending, tagged or not.
//!
//! The `try_` calls are the short way, for a peer that was used before and an endpoint with nothing
//! special about it. They give `None` where it takes [`Send::post`].

use tagwire::raw::{Engine, Flags, Post, Queue};
use tagwire::{Envelope, Peer};

use super::call::{Call, Message, Mode, kind_of};
use crate::abi::*;
use crate::endpoint::state::Endpoint;
use crate::info::limits::INJECT_SIZE;
use crate::lent::{Piece, UserBuffers};

/// A message but for its bytes.
#[derive(Clone, Copy)]
pub struct Send {
    to: FiAddr,
    tag: Option<u64>,
    data: Option<u64>,
}

impl Send {
    #[inline(always)]
    pub fn untagged(to: FiAddr) -> Self {
        Self {
            to,
            tag: None,
            data: None,
        }
    }

    #[inline(always)]
    pub fn tagged(to: FiAddr, tag: u64) -> Self {
        Self {
            to,
            tag: Some(tag),
            data: None,
        }
    }

    #[inline(always)]
    pub fn with_data(self, data: u64) -> Self {
        Self {
            data: Some(data),
            ..self
        }
    }

    #[inline(always)]
    fn envelope(self) -> Envelope {
        let envelope = self.tag.map_or(Envelope::untagged(), Envelope::tagged);
        self.data.map_or(envelope, |data| envelope.with_data(data))
    }

    #[inline(always)]
    fn label(self) -> u64 {
        FI_SEND | kind_of(self.tag)
    }

    /// [`try_inject`](Self::try_inject) for a few bytes, with no call at all.
    #[inline(always)]
    pub fn try_express(self, endpoint: &Endpoint, bytes: Buffer, len: usize) -> Option<Result> {
        endpoint.enabled.get()?.if_uncontended(
            #[inline(always)]
            move |port, posting| {
                let peer = port.peers.known(self.to)?;
                let sent = posting.transmit.is_uncounted
                    && Piece::new(bytes, len).send_express(&mut port.engine, peer, self.envelope());
                sent.then_some(Ok(()))
            },
        )
    }

    #[inline(always)]
    pub fn try_inject(self, endpoint: &Endpoint, bytes: Buffer, len: usize) -> Option<Result> {
        endpoint.enabled.get()?.if_uncontended(
            #[inline(always)]
            move |port, posting| {
                if len > INJECT_SIZE || !posting.transmit.is_plain {
                    return None;
                }
                let peer = port.peers.known(self.to)?;
                let sent = Piece::new(bytes, len).inject(&mut port.engine, peer, self.envelope());
                let count = || port.engine.count(posting.transmit.reports.messages);
                sent.map(|sent| sent.then(count)).transpose()
            },
        )
    }

    #[inline(always)]
    pub fn try_post(self, endpoint: &Endpoint, bytes: Piece, context: Context) -> Option<Result> {
        self.if_plain::<false>(
            endpoint,
            context,
            #[inline(always)]
            move |engine, peer, post| {
                let sent = UserBuffers::from(bytes).send(engine, peer, self.envelope(), post);
                Some(sent.map(drop))
            },
        )
    }

    /// [`try_post`](Self::try_post) for a few bytes, with no call at all.
    #[inline(always)]
    pub fn try_post_express(
        self,
        endpoint: &Endpoint,
        bytes: Piece,
        context: Context,
    ) -> Option<Result> {
        self.if_plain::<true>(
            endpoint,
            context,
            #[inline(always)]
            move |engine, peer, post| {
                let is_sent = bytes.send_express_with(engine, peer, self.envelope(), post);
                is_sent.then_some(Ok(()))
            },
        )
    }

    #[inline(always)]
    fn if_plain<const EXPRESS: bool>(
        self,
        endpoint: &Endpoint,
        context: Context,
        post: impl FnOnce(&mut Engine, Peer, Post) -> Option<Result>,
    ) -> Option<Result> {
        endpoint.enabled.get()?.if_uncontended(
            #[inline(always)]
            move |port, posting| {
                let how = (posting.transmit).plain_post::<EXPRESS>(self.label() as u16, context);
                let how = how.filter(|_| !port.cancellable.is_in_use())?;
                post(&mut port.engine, port.peers.known(self.to)?, how)
            },
        )
    }

    pub fn inject(self, endpoint: &Endpoint, bytes: Buffer, len: usize) -> Result {
        self.post(Call::inject(endpoint, len)?, UserBuffers::new(bytes, len))
    }

    pub fn post(self, call: Call<'_>, bytes: UserBuffers) -> Result {
        call.transmit(self.label(), |port, posting, post| {
            let engine = &mut port.engine;
            let (peer, context) = port.peers.destination(engine, self.to)?;
            let envelope = self.envelope().to_context(context);
            if posting.orders_sends && !post.flags.contains(Flags::HELD) {
                // Unlike a fence, this does not wait for earlier sends, which may never be matched.
                let unheard = Post {
                    queue: Queue::NONE,
                    flags: Flags::QUIET,
                    ..Post::default()
                };
                engine.flush(peer, unheard)?;
            }
            if let (Mode::Inject, Some(piece)) = (call.mode, bytes.piece())
                && inject_with_progress(piece, engine, peer, envelope)?
            {
                engine.count(post.counter);
                return Ok(None);
            }
            bytes.send(engine, peer, envelope, post)
        })
    }
}

/// Returns whether it was sent. A copy would wait for the application's next call, which may be
/// long in coming, so this first takes any credit that has arrived.
fn inject_with_progress(
    piece: Piece,
    engine: &mut Engine,
    to: Peer,
    envelope: Envelope,
) -> Result<bool> {
    if piece.inject(engine, to, envelope)? {
        return Ok(true);
    }
    engine.progress();
    piece.inject(engine, to, envelope)
}

/// `fi_sendmsg` and `fi_tsendmsg`.
pub fn message(call: Call<'_>, message: Message) -> Result {
    let send = Send {
        to: message.address,
        tag: message.tag.map(|(tag, _)| tag),
        data: call.data(message.data),
    };
    send.post(call, UserBuffers::vectored(message.pieces, message.count)?)
}
