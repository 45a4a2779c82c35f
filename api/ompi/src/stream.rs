//! Long messages whose datatype has gaps, which are packed as they travel.
//!
//! An empty announcement stands for the message in matching, so order and probes are as for any
//! other. The bytes follow in chunks, a window at a time, so that the sender packs one while the
//! receiver unpacks another. The announcement is synchronous, and until it has matched only the
//! first window leaves.

use std::ptr::NonNull;

use tagwire::raw::memory::try_box;
use tagwire::raw::{Completion, Flags, OpId, Post, Span, error};
use tagwire::{ErrorKind, Peer, Result};

use crate::abi::Status;
use crate::envelope::{Announced, Heading};
use crate::pml::{Pml, label};
use crate::transfer::{Ended, Staging, Transfer};

pub const CHUNK: usize = 32 << 10;
/// How many chunks are under way at once, each in a slot.
const WINDOW: usize = 4;
/// More than the longest basic element. The convertor splits none, so a sender packs up to this
/// much past a chunk, and starts the next chunk with it.
const OVERHANG: usize = 64;

pub struct Stream {
    transfer: Transfer,
    peer: Peer,
    announced: Announced,
    side: Side,
    /// The slots, unless the chunks go straight to the program's buffer.
    staging: Staging,
    status: Status,
    /// How many chunks have been posted, and how many of those are done with.
    posted: usize,
    retired: usize,
    slots: [Slot; WINDOW],
    /// The first failure. No chunk is posted after it.
    result: Result<()>,
}

enum Side {
    Sender {
        is_matched: bool,
        /// What was packed past the end of the last chunk.
        overhang: Span,
    },
    Receiver,
}

#[derive(Clone, Copy)]
enum Slot {
    Busy(Option<OpId>),
    Done,
}

impl Stream {
    pub fn send(pml: &mut Pml, heading: Heading, transfer: Transfer) -> Result<()> {
        pml.last_stream = pml.last_stream.wrapping_add(1).max(1);
        let (peer, number) = (heading.to.destination(), pml.last_stream);
        let announced = Announced {
            number,
            len: transfer.len(),
        };
        let side = Side::Sender {
            is_matched: false,
            overhang: Span::EMPTY,
        };
        let staging = Staging::new(announced.len.div_ceil(CHUNK).min(WINDOW) * (CHUNK + OVERHANG))?;
        let stream = Self::new(transfer, peer, announced, side, staging, Status::EMPTY)?;
        let post = Post {
            flags: Flags::SYNC,
            ..pml.post(label::ANNOUNCEMENT, stream.as_ptr() as u64)
        };
        let envelope = heading.announcing(announced);
        // SAFETY: there are no bytes.
        if let Err(error) = unsafe { pml.engine.send(peer, envelope, Span::EMPTY.into(), post) } {
            // SAFETY: no completion will come for it.
            drop(unsafe { Box::from_raw(stream.as_ptr()) });
            return Err(error);
        }
        // SAFETY: it is new. It cannot end here, before its announcement has.
        unsafe { Self::advance(stream, pml) };
        Ok(())
    }

    /// Goes on with a receive that has matched an announcement. If the transfer has gaps, `staging`
    /// is as long as it.
    #[inline(never)]
    pub fn receive(
        pml: &mut Pml,
        source: Peer,
        announced: Announced,
        mut status: Status,
        transfer: Transfer,
        staging: Staging,
    ) -> Option<Ended> {
        status.len = announced.len.min(transfer.len());
        match Self::new(transfer, source, announced, Side::Receiver, staging, status) {
            // SAFETY: it is new.
            Ok(stream) => unsafe { Self::advance(stream, pml) },
            Err(error) => Some(Ended {
                transfer,
                status,
                result: Err(error),
            }),
        }
    }

    /// Its pending operations own it together, and the last one to end frees it.
    fn new(
        transfer: Transfer,
        peer: Peer,
        announced: Announced,
        side: Side,
        staging: Staging,
        status: Status,
    ) -> Result<NonNull<Self>> {
        let stream = try_box(Self {
            transfer,
            peer,
            announced,
            side,
            staging,
            status,
            posted: 0,
            retired: 0,
            slots: [Slot::Done; WINDOW],
            result: Ok(()),
        })?;
        Ok(Box::leak(stream).into())
    }

    /// # Safety
    /// The completion is of a stream's announcement or chunk.
    pub unsafe fn on_completion(pml: &mut Pml, completion: Completion) -> Option<Ended> {
        let mut pointer = NonNull::new(completion.context as *mut Self)?;
        // SAFETY: it lives while it has an operation, and the engine's lock keeps others out.
        let stream = unsafe { pointer.as_mut() };
        match (completion.label.checked_sub(label::CHUNK), &mut stream.side) {
            (Some(slot), _) => stream.slots[usize::from(slot)] = Slot::Done,
            (None, Side::Sender { is_matched, .. }) => *is_matched = true,
            (None, Side::Receiver) => {}
        }
        // A short buffer takes its part of each chunk, and the truncation is reported at the end.
        if completion.error != Some(ErrorKind::Truncated)
            && let Some(error) = pml.engine.explain(completion)
        {
            stream.fail(pml, error);
        }
        // SAFETY: as above.
        unsafe { Self::advance(pointer, pml) }
    }

    /// Retires and posts what it can. If the stream is then over, it is freed.
    ///
    /// # Safety
    /// The stream is alive.
    unsafe fn advance(mut pointer: NonNull<Self>, pml: &mut Pml) -> Option<Ended> {
        // SAFETY: the caller's promise.
        let stream = unsafe { pointer.as_mut() };
        stream.retire();
        let is_matched = !matches!(
            stream.side,
            Side::Sender {
                is_matched: false,
                ..
            }
        );
        let window_start = if is_matched { stream.retired } else { 0 };
        let end = (window_start + WINDOW).min(stream.announced.len.div_ceil(CHUNK));
        while stream.result.is_ok() && stream.posted < end {
            if let Err(error) = stream.post_chunk(pml, pointer.as_ptr() as u64) {
                stream.fail(pml, error);
            }
        }
        if !is_matched || stream.retired < stream.posted {
            return None;
        }
        // SAFETY: it has no operation left.
        let stream = unsafe { Box::from_raw(pointer.as_ptr()) };
        let fits = stream.announced.len <= stream.transfer.len();
        let truncation = if fits {
            Ok(())
        } else {
            Err(ErrorKind::Truncated.into())
        };
        Some(Ended {
            transfer: stream.transfer,
            status: stream.status,
            result: stream.result.and(truncation),
        })
    }

    /// Chunks may complete in any order, but are unpacked in theirs.
    fn retire(&mut self) {
        while self.retired < self.posted && matches!(self.slots[self.retired % WINDOW], Slot::Done)
        {
            if matches!(self.side, Side::Receiver)
                && self.transfer.contiguous().is_none()
                && self.result.is_ok()
            {
                let bytes = self.place_of(self.retired);
                // SAFETY: the chunk has filled it.
                unsafe { self.transfer.unpack(bytes) };
            }
            self.retired += 1;
        }
    }

    fn post_chunk(&mut self, pml: &mut Pml, context: u64) -> Result<()> {
        let slot = self.posted % WINDOW;
        let post = pml.post(label::CHUNK + slot as u16, context);
        let operation = match self.side {
            Side::Sender { .. } => {
                let (bytes, envelope) = (self.pack_chunk()?, self.announced.chunk_envelope());
                // SAFETY: the slot stays as it is until the chunk is retired.
                unsafe { pml.engine.send(self.peer, envelope, bytes.into(), post)? }
            }
            Side::Receiver => {
                let (bytes, filter) = (self.place_of(self.posted), self.announced.chunk_filter());
                // SAFETY: as above, or the program's buffer.
                Some(unsafe {
                    pml.engine
                        .recv(Some(self.peer), filter, bytes.into(), post)?
                })
            }
        };
        self.slots[slot] = Slot::Busy(operation);
        self.posted += 1;
        Ok(())
    }

    /// How many bytes of a chunk the transfer has, or has room for.
    fn len_of(&self, chunk: usize) -> usize {
        let whole = self.announced.len.min(self.transfer.len());
        whole.saturating_sub(chunk * CHUNK).min(CHUNK)
    }

    /// Where a receiver stores a chunk.
    fn place_of(&mut self, chunk: usize) -> Span {
        let rest = match self.transfer.contiguous() {
            Some(bytes) => bytes.skip(chunk * CHUNK),
            None => self.staging.span().skip(chunk % WINDOW * CHUNK),
        };
        rest.take(self.len_of(chunk))
    }

    fn pack_chunk(&mut self) -> Result<Span> {
        const SLOT: usize = CHUNK + OVERHANG;
        let slot = self
            .staging
            .span()
            .skip(self.posted % WINDOW * SLOT)
            .take(SLOT);
        let len = self.len_of(self.posted);
        if let Side::Sender { overhang, .. } = &mut self.side {
            // SAFETY: the slot is free, and the overhang lies in the one before, past its chunk.
            let packed = unsafe {
                let carried = slot.store(overhang.bytes());
                carried + self.transfer.pack(slot.skip(carried))
            };
            if packed < len {
                return Err(error!(
                    Invalid,
                    "Open MPI packed {packed} bytes of a datatype, not {len}"
                ));
            }
            *overhang = slot.take(packed).skip(len);
        }
        Ok(slot.take(len))
    }

    fn fail(&mut self, pml: &mut Pml, error: tagwire::Error) {
        if self.result.is_ok() {
            self.result = Err(error);
        }
        for slot in self.slots {
            if let Slot::Busy(Some(operation)) = slot {
                pml.engine.cancel(operation);
            }
        }
    }
}
