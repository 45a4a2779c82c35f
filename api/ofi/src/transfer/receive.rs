//! Receiving, peeking and claiming, tagged or not.

use tagwire::raw::{ClaimId, Engine, Post};
use tagwire::{Filter, Peer, Status};

use super::call::{Call, Message, Mode, kind_of};
use crate::abi::*;
use crate::endpoint::posting::{Posting, engine_flags};
use crate::endpoint::state::Endpoint;
use crate::info::limits::RECEIVE_FLAGS;
use crate::lent::{Piece, UserBuffers};
use crate::port::entry::{Cause, Entry};
use crate::port::feed::Feed;
use crate::port::peers::PeerCache;
use crate::port::state::Port;

const INSPECTING: u64 = FI_PEEK | FI_CLAIM | FI_DISCARD;

/// A receive but for its buffer.
#[derive(Clone, Copy)]
pub struct Receive {
    from: FiAddr,
    /// The tag, and the bits of it to ignore.
    tag: Option<(u64, u64)>,
}

impl Receive {
    #[inline(always)]
    pub fn untagged(from: FiAddr) -> Self {
        Self { from, tag: None }
    }

    #[inline(always)]
    pub fn tagged(from: FiAddr, tag: u64, ignore: u64) -> Self {
        Self {
            from,
            tag: Some((tag, ignore)),
        }
    }

    #[inline(always)]
    fn filter(self, posting: &Posting) -> Filter {
        self.filter_in(posting.receive_context)
    }

    #[inline(always)]
    fn filter_in(self, context: u16) -> Filter {
        let tagged = |(tag, ignore): (u64, u64)| Filter::tagged(tag).ignoring(ignore);
        self.tag
            .map_or(Filter::untagged(), tagged)
            .in_context(context)
    }

    #[inline(always)]
    fn source(self, port: &mut Port, posting: &Posting) -> Result<Option<Peer>> {
        match self.from | posting.undirected {
            FI_ADDR_UNSPEC => Ok(None),
            address => port.peers.sender(&mut port.engine, address).map(Some),
        }
    }

    /// The same, unless that takes a look-up.
    #[inline(always)]
    fn known_source(self, peers: &PeerCache, posting: &Posting) -> Option<Option<Peer>> {
        match self.from | posting.undirected {
            FI_ADDR_UNSPEC => Some(None),
            address => peers.known(address).map(Some),
        }
    }

    #[inline(always)]
    fn kind(self) -> u64 {
        FI_RECV | kind_of(self.tag)
    }

    #[inline(always)]
    fn label(self, posting: &Posting) -> u16 {
        self.kind() as u16 | posting.source_marks
    }

    /// The short way, for a source that was used before and an endpoint with nothing special about
    /// it. `None` means that it takes [`post`](Self::post).
    #[inline(always)]
    pub fn try_post(self, endpoint: &Endpoint, into: Piece, context: Context) -> Option<Result> {
        self.if_plain::<false>(
            endpoint,
            context,
            #[inline(always)]
            move |engine, source, filter, post| {
                Some(
                    UserBuffers::from(into)
                        .recv(engine, source, filter, post)
                        .map(drop),
                )
            },
        )
    }

    /// [`try_post`](Self::try_post) while no message waits, with no call at all.
    #[inline(always)]
    pub fn try_express(self, endpoint: &Endpoint, into: Piece, context: Context) -> Option<Result> {
        self.if_plain::<true>(
            endpoint,
            context,
            #[inline(always)]
            move |engine, source, filter, post| {
                into.recv_express(engine, source, filter, post)
                    .then_some(Ok(()))
            },
        )
    }

    #[inline(always)]
    fn if_plain<const EXPRESS: bool>(
        self,
        endpoint: &Endpoint,
        context: Context,
        post: impl FnOnce(&mut Engine, Option<Peer>, Filter, Post) -> Option<Result>,
    ) -> Option<Result> {
        endpoint.enabled.get()?.if_uncontended(
            #[inline(always)]
            move |port, posting| {
                let (label, filter) = match EXPRESS {
                    true => (self.kind() as u16, self.filter_in(0)),
                    false => (self.label(posting), self.filter(posting)),
                };
                let how = posting.receive.plain_post::<EXPRESS>(label, context);
                let how = how.filter(|_| !port.cancellable.is_in_use())?;
                let source = self.known_source(&port.peers, posting)?;
                post(&mut port.engine, source, filter, how)
            },
        )
    }

    pub fn post(self, call: Call<'_>, into: UserBuffers) -> Result {
        call.endpoint.with_port(|port, posting| {
            // `FI_MULTI_RECV` among an endpoint's defaults is not meant for tagged receives.
            let takes_many = call.flags(&posting.receive) & FI_MULTI_RECV != 0
                && !(self.tag.is_some() && matches!(call.mode, Mode::Defaults));
            let (source, filter) = (self.source(port, posting)?, self.filter(posting));
            call.submit(port, &posting.receive, self.label(posting), |port, post| {
                if !takes_many {
                    return into.recv(&mut port.engine, source, filter, post).map(Some);
                }
                let in_pieces = || refuse!(FI_EINVAL, "a multi-receive buffer is in one piece");
                let (piece, least) = (into.piece().ok_or_else(in_pieces)?, posting.min_multi_recv);
                piece
                    .recv_many(&mut port.engine, source, filter, least, post)
                    .map(Some)
            })
        })
    }

    #[inline(always)]
    fn post_claimed(self, call: Call<'_>, into: UserBuffers) -> Result {
        let claim = claim_in(call.context)?.read()?;
        call.endpoint.with_port(|port, posting| {
            let side = &posting.receive;
            let flags = engine_flags(call.flags(side) & FI_COMPLETION);
            let post = side
                .reports
                .message_post(self.label(posting), flags, call.context);
            into.recv_claimed(&mut port.engine, claim, post).map(drop)
        })
    }

    /// Peeks, claims or discards, and leaves an entry that says what came of it.
    #[inline(always)]
    fn inspect(self, call: Call<'_>, flags: u64) -> Result {
        call.endpoint.with_port(|port, posting| {
            let feed = posting.receive.reports.feed.ok_or(Errno(FI_ENOCQ))?;
            port.prepare_to_append(feed)?;
            let (mut found, mut missing) = (None, None);
            if flags & FI_PEEK == 0 {
                port.engine.discard(claim_in(call.context)?.read()?)?;
            } else {
                let source = self.source(port, posting)?;
                found = self.peek(&mut port.engine, source, posting, call.context, flags)?;
                missing = found.is_none().then_some(Cause::NoMessage);
            }
            let (fields, peer) = (
                self.answer(call.context, found),
                found.map(|status| status.source),
            );
            let (entry, cause) = port.with_source(fields, peer, posting.source_marks);
            port.feeds[feed].set_aside.push(entry, cause.or(missing));
            Ok(())
        })
    }

    /// The short way of [`inspect`](Self::inspect), for a peek whose source need not be named and
    /// whose queue is empty.
    #[inline(always)]
    fn try_peek(self, endpoint: &Endpoint, context: Context, flags: u64) -> Option<Result> {
        endpoint.enabled.get()?.if_uncontended(
            #[inline(always)]
            move |port, posting| {
                let Feed {
                    queue, set_aside, ..
                } = port.feeds.get_mut(posting.receive.reports.feed?)?;
                if posting.source_marks != 0
                    || !set_aside.has_room()
                    || port.engine.peek(*queue).is_some()
                {
                    return None;
                }
                let source = self.known_source(&port.peers, posting)?;
                let found = self.peek(&mut port.engine, source, posting, context, flags);
                Some(found.map(
                    #[inline(always)]
                    |found| {
                        let (fields, source) = (self.answer(context, found), FI_ADDR_NOTAVAIL);
                        set_aside.push(
                            Entry { fields, source },
                            found.is_none().then_some(Cause::NoMessage),
                        );
                    },
                ))
            },
        )
    }

    /// The entry that says what a peek found.
    #[inline(always)]
    fn answer(self, context: Context, found: Option<Status>) -> CqTaggedEntry {
        let data = found.and_then(|status| status.data);
        let asked = self.tag.map_or(0, |(tag, _)| tag);
        CqTaggedEntry {
            op_context: context.bits() as usize,
            flags: self.kind() | data.map_or(0, |_| FI_REMOTE_CQ_DATA),
            len: found.map_or(0, |status| status.len as usize),
            buf: 0,
            data: data.unwrap_or(0),
            tag: found.map_or(asked, |status| status.tag.low()),
        }
    }

    #[inline(always)]
    fn peek(
        self,
        engine: &mut Engine,
        source: Option<Peer>,
        posting: &Posting,
        context: Context,
        flags: u64,
    ) -> Result<Option<Status>> {
        let filter = self.filter(posting);
        if flags == FI_PEEK {
            return Ok(engine.probe(source, filter)?);
        }
        let place = (flags & FI_DISCARD == 0)
            .then(|| claim_in(context))
            .transpose()?;
        let Some((claim, status)) = engine.claim(source, filter)? else {
            return Ok(None);
        };
        match place {
            Some(place) => place.set(0, claim),
            None => engine.discard(claim)?,
        }
        Ok(Some(status))
    }
}

/// Where a claim is kept between the two calls: in the `fi_context`, which is ours to use.
#[inline(always)]
fn claim_in(context: Context) -> Result<Array<ClaimId>> {
    let place = context.pointee();
    if place.is_null() {
        return Err(refuse!(FI_EINVAL, "FI_CLAIM needs a struct fi_context"));
    }
    Ok(place)
}

/// The short way of [`message`], for the flags that probes use.
#[inline(always)]
pub fn try_message(endpoint: &Endpoint, message: Message, flags: u64) -> Option<Result> {
    const CLAIMING: u64 = FI_PEEK | FI_CLAIM;
    let receive = Receive {
        from: message.address,
        tag: message.tag,
    };
    match flags & !(FI_COMPLETION | FI_REMOTE_CQ_DATA) {
        FI_PEEK => receive.try_peek(endpoint, message.context, FI_PEEK),
        CLAIMING => receive.try_peek(endpoint, message.context, CLAIMING),
        FI_CLAIM if message.count == 1 => {
            let call = Call::with_flags(endpoint, message.context, flags);
            Some(receive.post_claimed(call, Piece::from(message.pieces.read().ok()?).into()))
        }
        _ => None,
    }
}

/// `fi_recvmsg` and `fi_trecvmsg`.
pub fn message(call: Call<'_>, message: Message) -> Result {
    // Some programs pass the flag that says what they expect in the completion.
    only(
        call.given_flags(),
        RECEIVE_FLAGS | INSPECTING | FI_REMOTE_CQ_DATA,
    )?;
    let receive = Receive {
        from: message.address,
        tag: message.tag,
    };
    let into = || UserBuffers::vectored(message.pieces, message.count);
    match call.given_flags() & INSPECTING {
        0 => receive.post(call, into()?),
        _ if matches!(call.mode, Mode::Deferred(..)) => Err(refuse!(
            FI_EBADFLAGS,
            "deferred work cannot peek, claim or discard"
        )),
        FI_CLAIM => receive.post_claimed(call, into()?),
        FI_DISCARD => Err(refuse!(
            FI_EBADFLAGS,
            "FI_DISCARD needs FI_PEEK or FI_CLAIM"
        )),
        flags => receive.inspect(call, flags),
    }
}
