//! The application's memory, on its way to the engine's raw calls.
//!
//! libfabric's manual has the application leave a buffer to the provider until its operation ends,
//! or for the length of the call where it is injected. That is what each raw call asks for. A
//! [`UserBuffers`] can be made only from the pointers that C passed us, so posting one is safe.

#![allow(unsafe_code)]

use tagwire::raw::{Atomic, Buffers, ClaimId, Engine, Inject, OpId, Post, Span};
use tagwire::{Datatype, Envelope, Filter, Operation, Peer, Region, RegionOptions, Remote};

use crate::abi::*;

/// One piece of memory.
#[derive(Clone, Copy)]
pub struct Piece(Span);

/// Any number of pieces.
pub struct UserBuffers(Pieces);

enum Pieces {
    One(Piece),
    Many(Buffers),
}

impl Piece {
    #[inline(always)]
    pub fn new(start: Buffer, len: usize) -> Self {
        Self(start.span(len))
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    /// Sends it if it is very short and nothing is in the way. This makes no call.
    #[inline(always)]
    pub fn send_express(self, engine: &mut Engine, to: Peer, envelope: Envelope) -> bool {
        // SAFETY: the promise of this module.
        engine.send_express(to, envelope, unsafe { self.0.bytes() })
    }

    /// The same, and reports it as `post` says.
    #[inline(always)]
    pub fn send_express_with(
        self,
        engine: &mut Engine,
        to: Peer,
        envelope: Envelope,
        post: Post,
    ) -> bool {
        // SAFETY: the promise of this module.
        engine.send_express_with(to, envelope, unsafe { self.0.bytes() }, post)
    }

    /// Posts a receive if no message waits and there is room. This makes no call.
    #[inline(always)]
    pub fn recv_express(
        self,
        engine: &mut Engine,
        from: Option<Peer>,
        filter: Filter,
        post: Post,
    ) -> bool {
        // SAFETY: the promise of this module.
        unsafe { engine.recv_express(from, filter, self.0, post) }.is_some()
    }

    /// Sends it now if the link allows, and returns whether it did.
    #[inline(always)]
    pub fn inject(self, engine: &mut Engine, to: Peer, envelope: Envelope) -> Result<bool> {
        // SAFETY: the promise of this module.
        let bytes = unsafe { self.0.bytes() };
        Ok(engine.inject(to, envelope, bytes)? == Inject::Sent)
    }

    pub fn recv_many(
        self,
        engine: &mut Engine,
        from: Option<Peer>,
        filter: Filter,
        min_free: usize,
        post: Post,
    ) -> Result<OpId> {
        // SAFETY: the promise of this module.
        Ok(unsafe { engine.recv_many(from, filter, self.0, min_free, post) }?)
    }
}

impl From<IoVec> for Piece {
    #[inline(always)]
    fn from(piece: IoVec) -> Self {
        Self::new(piece.iov_base, piece.iov_len)
    }
}

impl From<Piece> for UserBuffers {
    #[inline(always)]
    fn from(piece: Piece) -> Self {
        Self(Pieces::One(piece))
    }
}

impl UserBuffers {
    #[inline(always)]
    pub fn new(start: Buffer, len: usize) -> Self {
        Piece::new(start, len).into()
    }

    #[inline(always)]
    pub fn vectored(pieces: Array<IoVec>, count: usize) -> Result<Self> {
        Self::gather(pieces.items(count)?.iter().map(|piece| Piece::from(*piece)))
    }

    #[inline(always)]
    pub fn gather(mut pieces: impl ExactSizeIterator<Item = Piece>) -> Result<Self> {
        match pieces.len() {
            0 | 1 => Ok(pieces.next().unwrap_or(Piece(Span::EMPTY)).into()),
            _ => Ok(Self(Pieces::Many(Buffers::vectored(
                pieces.map(|piece| piece.0),
            )?))),
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        match &self.0 {
            Pieces::One(piece) => piece.len(),
            Pieces::Many(buffers) => buffers.len(),
        }
    }

    /// The only piece, if there is just one.
    #[inline(always)]
    pub fn piece(&self) -> Option<Piece> {
        match self.0 {
            Pieces::One(piece) => Some(piece),
            Pieces::Many(_) => None,
        }
    }

    #[inline(always)]
    fn buffers(self) -> Buffers {
        match self.0 {
            Pieces::One(piece) => piece.0.into(),
            Pieces::Many(buffers) => buffers,
        }
    }

    #[inline(always)]
    pub fn send(
        self,
        engine: &mut Engine,
        to: Peer,
        envelope: Envelope,
        post: Post,
    ) -> Result<Option<OpId>> {
        // SAFETY: the promise of this module.
        Ok(unsafe { engine.send(to, envelope, self.buffers(), post) }?)
    }

    #[inline(always)]
    pub fn recv(
        self,
        engine: &mut Engine,
        from: Option<Peer>,
        filter: Filter,
        post: Post,
    ) -> Result<OpId> {
        // SAFETY: the promise of this module.
        Ok(unsafe { engine.recv(from, filter, self.buffers(), post) }?)
    }

    #[inline(always)]
    pub fn recv_claimed(self, engine: &mut Engine, claim: ClaimId, post: Post) -> Result<OpId> {
        // SAFETY: the promise of this module.
        Ok(unsafe { engine.recv_claimed(claim, self.buffers(), post) }?)
    }

    pub fn put(
        self,
        engine: &mut Engine,
        to: Peer,
        at: Remote,
        data: Option<u64>,
        post: Post,
    ) -> Result<Option<OpId>> {
        // SAFETY: the promise of this module.
        Ok(unsafe { engine.put(to, at, self.buffers(), data, post) }?)
    }

    pub fn get(
        self,
        engine: &mut Engine,
        from: Peer,
        at: Remote,
        post: Post,
    ) -> Result<Option<OpId>> {
        // SAFETY: the promise of this module.
        Ok(unsafe { engine.get(from, at, self.buffers(), post) }?)
    }
}

/// An atomic operation with its buffers.
pub struct LentAtomic {
    pub datatype: Datatype,
    pub operation: Operation,
    pub operands: UserBuffers,
    pub compare: UserBuffers,
    pub results: Option<UserBuffers>,
}

impl LentAtomic {
    pub fn post(
        self,
        engine: &mut Engine,
        to: Peer,
        at: Remote,
        post: Post,
    ) -> Result<Option<OpId>> {
        let atomic = Atomic {
            datatype: self.datatype,
            operation: self.operation,
            operands: self.operands.buffers(),
            compare: self.compare.buffers(),
            results: self.results.map(UserBuffers::buffers),
        };
        // SAFETY: the promise of this module.
        Ok(unsafe { engine.atomic(to, at, atomic, post) }?)
    }
}

/// Opens memory to peers or, without `options`, only lets cards keep it registered.
pub fn register(
    domain: &tagwire::Domain,
    segments: &[IoVec],
    options: Option<&RegionOptions>,
) -> Result<Region> {
    let mut spans = Vec::new();
    spans.try_reserve(segments.len())?;
    spans.extend(segments.iter().map(|segment| Piece::from(*segment).0));
    // SAFETY: the application keeps the memory until it has closed the region, which revokes it.
    Ok(unsafe {
        match options {
            Some(options) => domain.register(&spans, options),
            None => domain.register_buffers(&spans),
        }
    }?)
}
