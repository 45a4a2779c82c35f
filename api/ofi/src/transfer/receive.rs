//! Receiving, peeking and claiming, tagged or not.

use tagwire::raw::{Buffers, ClaimId};
use tagwire::{Filter, Peer};
use tagwire_core::memory::Span;

use super::many;
use crate::abi::*;
use crate::completion::Entry;
use crate::endpoint::{Endpoint, Manner};
use crate::error::{Result, only, refuse};
use crate::info::limits::RECEIVE_FLAGS;
use crate::port::Port;

/// A receive but for its buffer.
#[derive(Clone, Copy)]
pub struct Receive {
    pub from: FiAddr,
    /// The tag, and the bits of it to ignore.
    pub tag: Option<(u64, u64)>,
    pub context: Context,
}

impl Receive {
    #[inline(always)]
    fn filter(self, endpoint: &Endpoint) -> Filter {
        let filter = self.tag.map_or(Filter::untagged(), |(tag, ignore)| {
            Filter::tagged(tag).ignoring(ignore)
        });
        filter.in_context(endpoint.index)
    }

    #[inline(always)]
    fn source(self, endpoint: &Endpoint, port: &mut Port) -> Result<Option<Peer>> {
        match self.from | endpoint.undirected {
            FI_ADDR_UNSPEC => Ok(None),
            address => Ok(Some(port.destination(address)?.0)),
        }
    }

    #[inline(always)]
    fn kind(self) -> u64 {
        FI_RECV
            | if self.tag.is_some() {
                FI_TAGGED
            } else {
                FI_MSG
            }
    }

    #[inline(always)]
    fn label(self, endpoint: &Endpoint) -> u64 {
        self.kind() | endpoint.source_marks
    }

    /// A receive into one piece, with the default flags.
    #[inline(always)]
    pub fn plain(self, endpoint: &Endpoint, into: Span) -> Result {
        match endpoint.receive.usual() {
            manner if self.tag.is_none() && manner.flags & FI_MULTI_RECV != 0 => {
                self.post_many(endpoint, into, manner)
            }
            manner => self.post(endpoint, into, manner),
        }
    }

    /// A receive with flags of its own, or else the defaults.
    pub fn general(
        self,
        endpoint: &Endpoint,
        pieces: Array<IoVec>,
        count: usize,
        flags: Option<u64>,
    ) -> Result {
        let manner = flags.map_or(endpoint.receive.usual(), |flags| {
            endpoint.receive.manner(flags)
        });
        // Some programs pass the flag that says what they expect in the completion.
        only(
            manner.flags,
            RECEIVE_FLAGS | FI_PEEK | FI_CLAIM | FI_DISCARD | FI_REMOTE_CQ_DATA,
        )?;
        let multi = manner.flags & FI_MULTI_RECV != 0 && (self.tag.is_none() || flags.is_some());
        match manner.flags & (FI_PEEK | FI_CLAIM | FI_DISCARD) {
            0 if !multi => self.post(endpoint, many(pieces, count)?, manner),
            0 => match pieces.items(count)? {
                [piece] => self.post_many(endpoint, piece.span(), manner),
                _ => Err(refuse!(FI_EINVAL, "a multi-receive buffer is in one piece")),
            },
            FI_CLAIM => self.post_claimed(endpoint, many(pieces, count)?, manner),
            FI_DISCARD => Err(refuse!(
                FI_EBADFLAGS,
                "FI_DISCARD needs FI_PEEK or FI_CLAIM"
            )),
            flags => endpoint.with_port(|port| {
                let queue = endpoint.receive_queue()?;
                queue.reserve()?;
                queue.hold(self.inspect(endpoint, port, flags)?);
                Ok(())
            }),
        }
    }

    #[inline(always)]
    fn post(self, endpoint: &Endpoint, into: impl Into<Buffers>, manner: Manner) -> Result {
        endpoint.submit(
            manner,
            self.context,
            #[inline(always)]
            move |port| {
                let (source, filter) = (self.source(endpoint, port)?, self.filter(endpoint));
                let post = endpoint.receive.post(
                    self.label(endpoint) & !(FI_READ | FI_WRITE),
                    manner,
                    self.context,
                );
                // SAFETY: the application leaves the buffer to us until the receive ends.
                Ok(Some(unsafe {
                    port.engine.recv(source, filter, into.into(), post)
                }?))
            },
        )
    }

    #[cold]
    fn post_many(self, endpoint: &Endpoint, into: Span, manner: Manner) -> Result {
        endpoint.submit(manner, self.context, |port| {
            let (source, filter) = (self.source(endpoint, port)?, self.filter(endpoint));
            let (post, least) = (
                endpoint
                    .receive
                    .post(self.label(endpoint), manner, self.context),
                endpoint.min_multi_recv.get(),
            );
            // SAFETY: the application leaves the buffer to us until it is released.
            Ok(Some(unsafe {
                port.engine.recv_many(source, filter, into, least, post)
            }?))
        })
    }

    fn post_claimed(self, endpoint: &Endpoint, into: Buffers, manner: Manner) -> Result {
        endpoint.with_port(|port| {
            let post = endpoint
                .receive
                .post(self.label(endpoint), manner, self.context);
            // SAFETY: the application leaves the buffer to us until the receive ends.
            unsafe { port.engine.recv_claimed(self.claim()?.read()?, into, post) }?;
            Ok(())
        })
    }

    /// Where a claim is kept between the two calls.
    fn claim(self) -> Result<Array<ClaimId>> {
        if self.context.is_null() {
            return Err(refuse!(FI_EINVAL, "FI_CLAIM needs a struct fi_context"));
        }
        // SAFETY: with `FI_CLAIM`, the context is a `fi_context`, which is ours to use.
        Ok(unsafe { Buffer::new(self.context.cast()) }.cast())
    }

    /// Peeks, claims or discards, and returns the entry that says what came of it.
    fn inspect(self, endpoint: &Endpoint, port: &mut Port, flags: u64) -> Result<Entry> {
        let mut entry = Entry::new(CqTaggedEntry {
            op_context: self.context,
            flags: self.kind(),
            len: 0,
            buf: std::ptr::null_mut(),
            data: 0,
            tag: self.tag.map_or(0, |(tag, _)| tag),
        });
        if flags & FI_PEEK == 0 {
            port.engine.discard(self.claim()?.read()?)?;
            return Ok(entry);
        }
        let place = (flags == FI_PEEK | FI_CLAIM)
            .then(|| self.claim())
            .transpose()?;
        let (source, filter) = (self.source(endpoint, port)?, self.filter(endpoint));
        let found = if flags == FI_PEEK {
            port.engine.probe(source, filter)?
        } else if let Some((claim, status)) = port.engine.claim(source, filter)? {
            match place {
                Some(place) => place.set(0, claim),
                None => port.engine.discard(claim)?,
            }
            Some(status)
        } else {
            None
        };
        match found {
            Some(status) => entry.describe(status, self.label(endpoint) as u16, port),
            None => entry.fail(FI_ENOMSG, None),
        }
        Ok(entry)
    }
}
